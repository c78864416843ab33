"""The launches of the Hopper kernel for quantized weights. They read only shapes and the names of dtypes."""

from __future__ import annotations

import functools
import importlib.resources
from collections.abc import Mapping

from kernfold._core.dispatch.backend import Config
from kernfold._core.lengths import lesser
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Tensor, dtype_name
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.activations import LEAST_MAGNITUDE
from kernfold._matmul.backends.cuda.tiling import SHARED_BYTES, TYPES, block_of, element_of
from kernfold._matmul.problems.formats import Format, Minifloat, Packed, Storage
from kernfold._matmul.problems.products import Product

_ROUNDING_THREADS = 128
# A block that rounds x holds a group in its registers, and one that sorts x holds a row in shared memory.
LONGEST_GROUP, LONGEST_SORTED_ROW = 2**15, 100_000

# A launch has only those that it needs, since each costs the host time. `operands.cuh` says what they are.
_PARAMETERS = (
    *("const Byte* x", "const int* index", "const Byte* codes", "const Scale* scales", "const Zero* zeros"),
    *("const float* tensor_scale", "const int* group_index", "const int* places", "const int* sizes"),
    *("const int* offset", "int count", "int m", "Byte* out", "Byte* maps", "Byte* prepared", "int* facts"),
)

Constants = dict[str, object]


def matmul(
    launch: Launcher[Tensor],
    processors: int,
    problem: Product,
    config: Config,
    x: Tensor,
    w: Packed,
    *groups: Tensor,
    index: Tensor | None = None,
) -> Tensor:
    """Multiply each group's rows of x by its matrix. `groups` are the sizes and the offset, unless w is one matrix.

    With `index`, whose entries must be in range, those are the rows of x[index].
    """
    storage, block = problem.storage, block_of(problem, config, w)
    assert storage is not None
    m, n, splits = (x if index is None else index).shape[0], problem.width(w), config["splits"]
    matrices = w.codes.shape[0] if groups else 0
    # Each group may end in a tile of its own, and so may the rows before them.
    tiles = lesser(ceil_div(m, config["rows"]) + matrices + bool(groups), m) * ceil_div(n, block.columns)
    programs = tiles * splits if splits > 1 else lesser(tiles, processors)
    rows, prepared, facts = (m, storage.rows), None, None
    if problem.activations:
        prepared = Output(rows, "uint8")
        facts = Output((1 + (problem.activations == "int8"), storage.groups, m), "float32")
    elif w.places is not None:
        prepared, facts = Output(rows, dtype_name(x)), Output((matrices or 1, storage.rows + 1), "int32")
    inputs = x, index, *w, *(groups or (None, None)), groups[0].shape[0] if groups else 0, m
    outputs = Output((m, n), problem.dtype), Output((programs, 256), "uint8") if block.by_tma else None, prepared, facts
    arguments = dict(zip(_PARAMETERS, (*inputs, *outputs), strict=True))
    given = {name: each for name, each in arguments.items() if each is not None}
    constants = _of_operands(problem, dtype_name(x), w) | {"MATRICES": matrices, "IS_INDEXED": index is not None}
    constants["PARAMETERS"] = ", ".join([*given, "void*", "void*"])
    constants["ABSENT"] = " ".join(f"constexpr {name} = nullptr;" for name in arguments if name not in given)
    sizes = {"rows": config["rows"], "splits": splits, "team_depth": config["depth"]}
    source = _matmul_source(problem, sizes | block._asdict(), constants)
    warps = block.warps + block.copying_warps + block.summing_warps
    kernel = Kernel(source, "quantized_matmul", programs, warps, 1, cuda_shared_bytes=SHARED_BYTES)
    if prepared:
        kernel = (_rounding if problem.activations else _sorting)(storage, m, constants)._replace(then=kernel)
    return launch(kernel, *given.values())[0]


def _of_operands(problem: Product, dtype: str, w: Packed) -> Constants:
    assert problem.storage is not None
    constants: Constants = {"K": problem.storage.rows, "N": problem.width(w), "GROUP_SIZE": problem.storage.group_size}
    constants |= {"X_IS_BF16": dtype == "bfloat16", "IS_ROUNDED": bool(problem.activations)}
    constants |= {"IS_SORTED": w.places is not None, "Scale": TYPES[dtype_name(w.scales)][0]}
    return constants | {"Zero": TYPES[dtype_name(w.scales if w.zeros is None else w.zeros)][0]}


def _matmul_source(problem: Product, sizes: Mapping[str, int], constants: Constants) -> str:
    assert problem.storage is not None
    kind, constants = problem.storage.format, constants | {key.upper(): value for key, value in sizes.items()}
    constants |= {"BITS": kind.bits, "ELEMENT": element_of(kind), "SCALE": kind.scale.upper()}
    constants |= {"OUT_IS_BF16": problem.dtype == "bfloat16", "OUT_SIZE": 4 if problem.dtype == "float32" else 2}
    constants |= {"SHARED_BYTES": SHARED_BYTES, "Partial": "int" if problem.activations == "int8" else "float"}
    plain = "f32.bf16.bf16" if constants["X_IS_BF16"] else "f32.f16.f16"
    types = {"int8": "s32.u8.s8", "fp8": "f32.e4m3.e4m3", None: plain}[problem.activations]
    generated = _entries(kind) + _multiply(sizes["rows"], types)
    return _source(constants, generated, "decoding", "tiles", "copies", "consumer", "matmul")


def _rounding(storage: Storage, m: int, constants: Constants) -> Kernel:
    """It finds the codes of x, and for each group and row its scale and the sum of its codes."""
    size = storage.group_size
    lanes = _ROUNDING_THREADS if size > 2048 else min(1 << (size // 32 or 1).bit_length() - 1, 32)
    constants = constants | {"LANES": lanes, "THREADS": _ROUNDING_THREADS, "IS_INTEGER": storage.format.element is None}
    source = _source(constants | {"LEAST_MAGNITUDE": f"{LEAST_MAGNITUDE.hex()}f"}, "", "rounding")
    programs = ceil_div(m * storage.groups, _ROUNDING_THREADS // lanes)
    return Kernel(source, "round_rows", programs, _ROUNDING_THREADS // 32, 1, cuda_shared_bytes=0)


def _sorting(storage: Storage, m: int, constants: Constants) -> Kernel:
    warps = min(ceil_div(storage.rows, 256), 32)
    source = _source(constants | {"THREADS": 32 * warps, "ROWS": 1, "COLUMNS": 1}, "", "tiles", "sorting")
    return Kernel(source, "sort_rows", m, warps, 1, cuda_shared_bytes=2 * storage.rows)


def _entries(kind: Format) -> str:
    """A function that gives what each 4-bit code stands for, and reads no memory."""
    values = () if kind.bits != 4 else kind.element.values if isinstance(kind.element, Minifloat) else kind.element
    cases = "".join(f"value = code == {code} ? {value!r}f : value; " for code, value in enumerate(values or ()))
    return f"INLINED float entry(int code) {{ float value = 0; {cases}return value; }}\n"


def _multiply(rows: int, types: str) -> str:
    """wgmma names each register of its sums, so its text depends on their number."""
    count, is_16_bits = rows // 2, types.endswith("16")
    sums, a = (", ".join(f"%{at}" for at in part) for part in (range(count), range(count, count + 4)))
    constraint, flags = ("r", "") if types.startswith("s32") else ("f", ", 1, 1, 0" if is_16_bits else ", 1, 1")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{rows}k{16 if is_16_bits else 32}.{types}"
    text = f"setp.ne.b32 p, %{count + 5}, 0; {instruction} {{{sums}}}, {{{a}}}, %{count + 4}, p{flags};"
    outputs = ", ".join(f'"+{constraint}"(sums[{at}])' for at in range(count))
    inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds)'
    return (
        "INLINED void multiply(Partial* sums, const unsigned* a, unsigned long long b, int adds) {\n"
        f'  asm volatile("{{ .reg .pred p; {text} }}" : {outputs} : {inputs});\n}}\n'
    )


@functools.cache
def _file(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(f"{name}.cuh").read_text("utf-8")


def _source(constants: Mapping[str, object], generated: str, *files: str) -> str:
    lines = (
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n" for name, value in constants.items()
    )
    return "".join([*lines, _file("instructions"), _file("operands"), generated, *map(_file, files)])
