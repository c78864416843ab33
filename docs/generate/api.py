"""The API reference, from signatures and docstrings."""

import enum
import inspect
import itertools
import re
import textwrap

import kernfold as kf
from kernfold._core.report import KernelReport, Report, TileReport
from kernfold._core.runtime.devices import Device
from kernfold._pairwise.linalg.cg import Solution
from kernfold._pairwise.transport.calls import SinkhornResult
from kernfold.compat import flax, jax_nn, pykeops, torch_nn, transformers

HEAD = """\
# API reference

<!-- Written by `python docs/generate`, from the docstrings. -->

The examples assume `import kernfold as kf`, `import numpy as np`, `import jax` and `import jax.numpy as jnp`. In every
call, `backend` forces a [backend](backends.md), and `config` sets its [tile sizes](kernels.md).
"""

# Each section's title, its page in the manual, and its names. `None` takes the formula functions that no other lists.
SECTIONS = [
    ("Variables", "formulas.md#variables", "Vi Vj Param constant index"),
    ("Formulas and reductions", "formulas.md#reductions", "Formula"),
    ("Functions", "formulas.md#operators-and-functions", None),
    (
        "Complex formulas",
        "formulas.md#complex-formulas",
        "ComplexFormula angle complex_formula conj exp1j imag imag2complex real real2complex",
    ),
    ("Named variables", "formulas.md#named-variables", "compile ReductionExpr Reduction RangedReduction"),
    ("Neighbours", "pruning.md", "PointIndex"),
    ("Ranges and clusters", "ranges.md", "Ranges ranges_from_labels grid_cluster sort_clusters cluster_centroids"),
    (
        "Linear algebra",
        "solvers.md",
        "solve conjugate_gradient Solution nystrom LinearOperator ReductionOperator matmul",
    ),
    ("Optimal transport", "transport.md", "sinkhorn SinkhornResult sinkhorn_divergence"),
    ("Attention", "attention.md", "attention merge_attention"),
    ("Serving", "serving.md", "paged_attention append_pages turboquant_pages TurboQuantPages latent_attention"),
    ("Sparse attention", "sparse.md", "selected_attention indexed_attention native_sparse_attention mean_pool"),
    (
        "Linear attention and scans",
        "recurrences.md",
        "linear_attention delta_rule rwkv4 rwkv6 rwkv7 selective_scan ssd causal_conv1d",
    ),
    (
        "Matmuls and losses",
        "matmul.md",
        "moe grouped_matmul quantize dequantize quantized_matmul Quantized linear_cross_entropy linear_kl_divergence",
    ),
    ("Sharding", "devices.md", "ring_attention all_gather_matmul reduce_scatter_matmul"),
    (
        "Options and reports",
        "backends.md",
        "options Backend Platform explain Report KernelReport TileReport diagnostics devices Device",
    ),
    ("Autotuning", "tuning.md#wisdom", "export_wisdom import_wisdom forget_wisdom"),
    ("The registry", "how-to/add-a-backend.md", "register_backend get_backend kernel_registry"),
    (
        "Errors",
        "formulas.md#errors",
        "KernfoldError ValidationError ConstantConversionError BackendUnavailableError UnsupportedError "
        "ConvergenceError",
    ),
]
DROP_INS = [
    (jax_nn, "attention.md#drop-ins"),
    (flax, "attention.md#drop-ins"),
    (torch_nn, "pytorch.md#drop-ins"),
    (transformers, "pytorch.md#transformers"),
    (pykeops, "pykeops.md"),
]
# Calls return these, and nothing exports them.
RETURNED = [Solution, SinkhornResult, Report, KernelReport, TileReport, Device]
# The classes that users construct. Calls return the others.
CONSTRUCTED = [
    kf.LinearOperator,
    kf.PointIndex,
    kf.Ranges,
    kf.options,
    pykeops.Genred,
    pykeops.KernelSolve,
    pykeops.LazyTensor,
]


def signature(function):
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty)).replace("'", '"')


def fields(kind):
    names = getattr(kind, "_fields", None) or kind.__dataclass_fields__
    return [name for name in names if not name.startswith("_")]


def wrapped(text, indent=""):
    # A line that began with one of these signs would be an item of a list.
    glued = re.sub(r" (?=[-+*>#] )", "\0", text)
    return textwrap.fill(glued, 119, subsequent_indent=indent, break_on_hyphens=False).replace("\0", " ")


def described(name, value):
    if not (text := value.__doc__):
        raise SystemExit(f"{name} has no docstring.")
    return inspect.cleandoc(text)


def members(name, kind):
    """A class's own methods and properties. Those that are also functions of `kf` are listed as such."""
    # What it inherits through a public class is listed there.
    bases = itertools.takewhile(lambda base: base.__name__ not in kf.__all__, kind.__mro__[1:])
    private = [base for base in bases if base.__module__.startswith("kernfold")]
    for member, value in inspect.getmembers(kind):
        is_own = any(member in vars(base) for base in (kind, *private))
        is_public = not member.startswith("_") or member in ("__call__", "__matmul__")
        if not (is_own and is_public) or getattr(kf, member, None) is value:
            continue
        if isinstance(value, property):
            yield member, described(f"{name}.{member}", value)
        elif inspect.isfunction(value) or inspect.ismethod(value):
            yield member + signature(value), described(f"{name}.{member}", value)


def entry(name, value):
    """A name with its signature, its docstring and its members, as an item of a list."""
    is_called = inspect.isfunction(value) or any(value is each for each in CONSTRUCTED)
    kind = value if isinstance(value, type) else type(value)
    text = described(name, value)
    if issubclass(kind, enum.Enum):
        text += f"\n\nMembers: {', '.join(f'`{each.name}`' for each in kind)}."
    elif kind in RETURNED:
        text += f"\n\nFields: {', '.join(f'`{each}`' for each in fields(kind))}."
    lines = [item(f"**`{name}`**" + (f"`{signature(value)}`" if is_called else ""), text)]
    if kind.__module__.startswith("kernfold._") and not issubclass(kind, enum.Enum | Exception):
        lines += [item(f"`.{member}`", text, "  ") for member, text in members(name, kind)]
    return "\n".join(lines)


def markdown(paragraph, indent):
    """A docstring's paragraph as blocks of Markdown. Sections may be in Google's style or in NumPy's."""
    if title := re.match(r"([A-Z][\w ]+)(?::\n(?= )|\n-{3,}\n)", paragraph):
        yield f"{indent}*{title[1]}*"
        paragraph = paragraph[title.end() :]
    prose, prompt, example = textwrap.dedent(paragraph).partition(">>> ")
    if prose.startswith("- "):
        yield textwrap.indent(prose.rstrip(), indent)
    elif re.match(r"[\w*, ]+ : .*\n ", prose) or (title and re.match(r"[\w*, ]+: ", prose)):
        entries = re.split(r"\n(?! )", prose.strip())
        entries = (re.sub(r"^([\w*, ]+?) ?: ", r"`\1`: ", re.sub(r"^(.* : .*)\n", r"\1.\n", each)) for each in entries)
        yield "\n".join(wrapped(f"{indent}- {' '.join(each.split())}", indent + "  ") for each in entries)
    elif prose.strip():
        yield wrapped(indent + " ".join(prose.split()), indent)
    if prompt:
        yield textwrap.indent(f"```pycon\n{prompt}{example}\n```", indent)


def item(head, text, indent=""):
    first, *rest = text.split("\n\n")
    inner = indent + "  "
    head, first = f"{indent}- {head}", " ".join(first.split())
    fits = len(head) + len(first) <= 118
    parts = [f"{head}: {first}" if fits else f"{wrapped(head, inner)}\\\n{wrapped(inner + first, inner)}"]
    parts += [part for paragraph in rest for part in markdown(paragraph, inner)]
    return "\n\n".join(parts) + "\n" * bool(rest)


def section(title, link, values):
    entries = "\n".join(entry(name, value) for name, value in values.items())
    return f"## {title}\n\n[In the manual]({link}).\n\n{entries.strip()}\n"


def page():
    listed = {name for *_, names in SECTIONS if names for name in names.split()}
    functions = [name for name in kf.__all__ if name not in listed]
    if unplaced := [name for name in functions if "._pairwise." not in getattr(kf, name).__module__]:
        raise SystemExit(f"No section of {__file__} lists: {', '.join(unplaced)}.")
    entries = {name: (f"kf.{name}", getattr(kf, name)) for name in kf.__all__}
    entries |= {kind.__name__: (kind.__name__, kind) for kind in RETURNED}
    sections = [
        section(title, link, dict(entries[name] for name in (names.split() if names else functions)))
        for title, link, names in SECTIONS
    ]
    for module, link in DROP_INS:
        sections.append(section(f"`{module.__name__}`", link, {name: getattr(module, name) for name in module.__all__}))
    return "\n".join([HEAD, *sections])
