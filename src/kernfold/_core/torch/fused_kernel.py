"""The Triton kernel of fused equations. Each value is printed at an index, which views and reductions change."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.lax import GatherScatterMode

from kernfold._core.codegen.triton import PRELUDE, number, padded
from kernfold._core.runtime.launch import InPlace, Kernel, Output, Strided
from kernfold._core.torch.launcher import launched
from kernfold._core.torch.printer import Dim, Printer, Shape, Value, dims, rule, size, type_of
from kernfold._core.torch.rules.shapes import compacted
from kernfold._core.torch.statements import indented

Index = tuple[str, ...]

VIEWS = frozenset({"broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose"})
REDUCTIONS = frozenset({"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or"})
UPDATES = frozenset({"scatter", "dynamic_update_slice"})
_JOINS = frozenset({"pad", "concatenate", "stack"})
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OWN_RULES = dict.fromkeys(("convert_element_type", "select_n"), "")
_ANY = {name: f"{{0}} {sign} {{1}}" for name, sign in _COMPARISONS.items()} | _OWN_RULES
_BITWISE = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}"}
_NUMBERS = {"add": "{0} + {1}", "add_any": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "square": "{0} * {0}"}
_INTEGERS = {
    **_ANY,
    **_BITWISE,
    **_NUMBERS,
    **{"max": "tl.maximum({0}, {1})", "min": "tl.minimum({0}, {1})", "not": "~{0}", "neg": "-{0}"},
    **{"abs": "tl.abs({0})", "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0)).to({0}.dtype)"},
}
_SHIFTS = {
    name: f"tl.where({{1}}.to(tl.uint32) < 32, {{0}}.to(tl.uint32) {sign} {{1}}.to(tl.uint32), 0).to({{0}}.dtype)"
    for name, sign in (("shift_left", "<<"), ("shift_right_logical", ">>"))
}
# Narrow floats are computed as float32, and rounded after each operation.
_FLOATS = {
    **_ANY,
    **_NUMBERS,
    **{name: f"libdevice.{name}({{0}})" for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "floor", "ceil")},
    **{name: f"tl.{name}imum({{0}}, {{1}}, tl.PropagateNan.ALL)" for name in ("max", "min")},
    **{"neg": "{0} * -1.0", "div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})", "rsqrt": "1 / tl.sqrt_rn({0})"},
    **{"is_finite": 'tl.abs({0}) < float("inf")', "logistic": "1 / (1 + libdevice.exp({0} * -1.0))"},
}
_FORMS = {
    **dict.fromkeys(("float32", "float16", "bfloat16"), _FLOATS),
    **dict.fromkeys(("int8", "uint8", "int64"), _INTEGERS),
    "uint32": {**_INTEGERS, **_SHIFTS},
    "int32": {
        **_INTEGERS,
        **_SHIFTS,
        "shift_right_arithmetic": "{0} >> tl.minimum({1}.to(tl.uint32), 31).to(tl.int32)",
        "div": "tl.where({1} == 0, -1, truncated_quotient({0}, {1}))",
        "rem": "{0} - truncated_quotient({0}, {1}) * {1}",
    },
    "bool": {**_BITWISE, "not": "{0} == 0", "eq": "{0} == {1}", "ne": "{0} != {1}", **_OWN_RULES},
}
_TILE, _MOST_ENTRIES, _WARPS = 2048, 1024, 4
_FEW_COLUMNS = 1 << 14

fusion_p = Primitive("kernfold_fusion")


@dataclasses.dataclass(frozen=True, eq=False)
class Fusion:
    equations: Mapping[Var, JaxprEqn]
    leaves: list[Var]
    roots: list[Var]


def _dtype(atom: Any) -> str:
    return "uint8" if _is_bits(atom) else str(atom.aval.dtype)


def _is_bits(atom: Any) -> bool:
    return str(atom.aval.dtype).startswith("float8")


def _shape(atom: Any) -> Shape:
    return dims(atom.aval.shape)


def is_elementwise(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name not in {*VIEWS, *REDUCTIONS, *UPDATES, *_JOINS, "gather"}


def operands(eqn: JaxprEqn) -> list[Any]:
    """What a kernel reads for an equation."""
    # A concatenation may have empty parts.
    return [each for each in eqn.invars[eqn.primitive.name in UPDATES :] if 0 not in _shape(each)]


def is_printable(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    atoms = [*(operands(eqn) if name == "concatenate" else eqn.invars), *eqn.outvars]
    if any(_dtype(each) not in _FORMS or 0 in _shape(each) for each in atoms):
        return False
    if any(
        _is_bits(x) and (isinstance(x, Literal) or name not in {*VIEWS - {"iota"}, *UPDATES, "select_n"}) for x in atoms
    ):
        return False
    given, result = _dtype(atoms[0]), _dtype(atoms[-1])
    if name == "scatter":
        return eqn.params["update_jaxpr"] is None
    if name in REDUCTIONS:
        return given in ("bool", "int32") or _FORMS[given] is _FLOATS or (given, name) == ("uint32", "reduce_max")
    if name == "convert_element_type":  # XLA saturates.
        return _FORMS[given] is not _FLOATS or "int" not in result
    if name == "pad":
        return not any(dims(each)[2] for each in eqn.params["padding_config"])
    if name in ("select_n", "reshape"):
        return given == "bool" if name == "select_n" else not eqn.params["dimensions"]
    return not is_elementwise(eqn) or (name in _FORMS[given] and result in (given, "bool"))


def _type(dtype: str) -> str:
    return "tl.float32" if _FORMS[dtype] is _FLOATS else "tl.int1" if dtype == "bool" else f"tl.{dtype}"


def _converted(text: str, dtype: str) -> str:
    if dtype == "bool":
        return f"{text} != 0"
    return f"({text}){f'.to(tl.{dtype})' * ('float16' in dtype)}.to({_type(dtype)})"


def _constant(value: Any, dtype: str) -> str:
    return f"tl.full((), {number(float(value) if _FORMS[dtype] is _FLOATS else int(value))}, {_type(dtype)})"


class _Writer:
    """Tensors in the kernel are (entries, 1), and in the loop of a reduction (entries, terms)."""

    def __init__(self, p: Printer, call: Fusion, leaves: Sequence[Value]) -> None:
        self.p, self.call, self.leaves = p, call, dict(zip(call.leaves, leaves, strict=True))
        self.lines: list[str] = []
        # The parameter for each leaf and each integer, with its argument.
        self.parameters: dict[Any, tuple[str, Any]] = {}
        self.known: dict[Any, str] = {}
        # Of the part being written: the most terms that a reduction takes at once, and its constant for `entries`.
        self.indent, self.terms, self.entries = "", 1, ""

    def begin(self, entries: str, shape: Shape) -> tuple[Index, str]:
        """Start the part for the results of one shape, and return a program's index and mask in them."""
        self.lines = [
            f"entry = one * tl.program_id(0) * {entries} + tl.arange(0, {entries})[:, None]",
            "zero = entry * 0",
        ]
        self.known, self.terms, self.entries = {}, 1, entries
        return self.unflat("entry", shape), self.let(f"entry < {self.product(shape)}")

    def let(self, expression: str) -> str:
        if expression not in self.known and not expression.isidentifier() and not expression.isdigit():
            self.known[expression] = name = f"v{len(self.lines)}"
            self.lines.append(f"{self.indent}{name} = {expression}")
        return self.known.get(expression, expression)

    def parameter(self, key: Any, argument: Any) -> str:
        return self.parameters.setdefault(key, (f"a{len(self.parameters)}", argument))[0]

    def length(self, n: Dim) -> str:
        return str(n) if isinstance(n, int) else self.parameter(n, n)

    def product(self, shape: Sequence[Dim]) -> str:
        """The constant factor stays in sight, since it shows Triton which entries lie together."""
        unknown = [self.length(n) for n in shape if isinstance(n, str)]
        return " * ".join(["one", *unknown, str(math.prod(n for n in shape if isinstance(n, int)))])

    def flat(self, index: Sequence[str], shape: Sequence[Dim]) -> str:
        position = "0"
        for at, n in zip(index, shape, strict=True):
            if n != 1:
                position = at if position == "0" else self.let(f"{position} * {self.length(n)} + {at}")
        return position

    def unflat(self, position: str, shape: Sequence[Dim]) -> Index:
        index = []
        for axis, n in reversed(list(enumerate(shape))):
            is_first = size(tuple(shape[:axis])) == 1
            index.append("0" if n == 1 else position if is_first else self.let(f"{position} % {self.length(n)}"))
            position = position if n == 1 or is_first else self.let(f"{position} // {self.length(n)}")
        return tuple(index[::-1])

    def value(self, atom: Any, index: Index, mask: str) -> str:
        """Where `mask` is false, the index may be out of range."""
        if isinstance(atom, Literal):
            return self.let(_constant(atom.val, _dtype(atom)))
        if (key := (atom, index, mask)) not in self.known:
            eqn = self.call.equations.get(atom)
            self.known[key] = self.let(self.computed(eqn, index, mask) if eqn else self.loaded(atom, index, mask))
        return self.known[key]

    def loaded(self, var: Var, index: Index, mask: str) -> str:
        leaf, dtype = compacted(self.leaves[var]), _dtype(var)
        if leaf.literal is not None:
            return _constant(leaf.literal % 2**32 if dtype == "uint32" else leaf.literal, dtype)
        if leaf.held is None and _FORMS[dtype] is not _FLOATS:
            return _converted(self.length(f"int({leaf.name})"), dtype)
        if leaf.is_dense or leaf.held is None or leaf.name in self.p.known or size(leaf.shape) == 1:
            # Its shape in PyTorch does not matter.
            held = leaf.held or ()
            whole = dataclasses.replace(leaf, shape=held, compact=held, is_dense=True)
            address = f"{self.parameter(var, whole)} + (zero + {self.flat(index, leaf.shape)})"
        else:
            name = self.parameter(var, Strided(leaf, fixed_axes=isinstance(leaf.shape[-1], int) and len(index) > 1))
            steps = [*(f"{name}[{axis}]" for axis in range(1, len(index))), "1"]
            terms = [f"{at} * {step}" for at, step, n in zip(index, steps, leaf.shape, strict=True) if n != 1]
            address = f"{name}[0] + (zero + {' + '.join(terms)})"
        return _converted(f"tl.load({address}, {mask})", dtype)

    def broadcast(self, atom: Any, index: Index, shape: Sequence[Dim], mask: str) -> str:
        """A length that is spelled otherwise than the result's may be 1 in a call."""
        own = [
            at if n == to else "0" if n == 1 else self.let(f"tl.minimum(zero + {at}, {self.length(n)} - 1)")
            for at, n, to in zip(index, _shape(atom), shape, strict=False)
        ]
        return self.value(atom, tuple(own), mask)

    def computed(self, eqn: JaxprEqn, index: Index, mask: str) -> str:
        name, params, shape, dtype = eqn.primitive.name, eqn.params, _shape(eqn.outvars[0]), _dtype(eqn.outvars[0])
        if name in REDUCTIONS:
            return self.reduced(eqn, index, mask)
        if name in _JOINS:
            return self.joined(eqn, index, mask)
        if name == "gather":
            place, inside = self.window(eqn, index, dims(params["slice_sizes"]), mask)
            found = self.value(eqn.invars[0], place, mask)
            is_filled = params["mode"] == GatherScatterMode.FILL_OR_DROP
            return f"tl.where({inside}, {found}, {_constant(params['fill_value'], dtype)})" if is_filled else found
        if name == "iota":
            return _converted(f"zero + {index[params['dimension']]}", dtype)
        operand, own = eqn.invars[0], _shape(eqn.invars[0])
        if name == "broadcast_in_dim":
            axes = params["broadcast_dimensions"]
            return self.broadcast(operand, tuple(index[at] for at in axes), [shape[at] for at in axes], mask)
        if name == "transpose":
            index = tuple(index[params["permutation"].index(axis)] for axis in range(len(own)))
        elif name == "slice":
            starts, steps = map(self.length, dims(params["start_indices"])), dims(params["strides"] or [1] * len(own))
            moves = zip(index, steps, starts, strict=True)
            index = tuple(self.let(at + f" * {n}" * (n != 1) + f" + {to}" * (to != "0")) for at, n, to in moves)
        elif name in VIEWS:
            index = self.reshaped(index, shape, own)
        if name in VIEWS:
            return self.value(operand, index, mask)
        inputs = [self.broadcast(each, index, shape, mask) for each in eqn.invars]
        if name == "select_n":
            return f"tl.where({inputs[0]}, {inputs[2]}, {inputs[1]})"
        if name == "convert_element_type":
            return _converted(f"{inputs[0]}.to(tl.float32)" if "float" in dtype else inputs[0], dtype)
        result = _FORMS[_dtype(operand)][name].format(*inputs)
        return _converted(result, dtype) if "float16" in dtype else result

    def reshaped(self, index: Index, shape: Shape, to: Shape) -> Index:
        """Only the axes that change are flattened."""
        given, wanted = [(at, n) for at, n in zip(index, shape, strict=True) if n != 1], [n for n in to if n != 1]
        ends: tuple[list[str], list[str]] = [], []
        for end in (0, -1):
            while given and wanted and given[end][1] == wanted[end]:
                ends[end].append(given.pop(end)[0])
                wanted.pop(end)
        middle = self.unflat(self.flat([at for at, _ in given], [n for _, n in given]), wanted)
        found = itertools.chain(ends[0], middle, reversed(ends[1]))
        return tuple("0" if n == 1 else next(found) for n in to)

    def joined(self, eqn: JaxprEqn, index: Index, mask: str) -> str:
        def part(atom: Any, starts: Sequence[str], shape: Shape, otherwise: str, dropped: int = -1) -> str:
            own, tests = list(index), [f"({mask})"]
            for axis, (start, n) in enumerate(zip(starts, shape, strict=True)):
                if start != "0" or n != _shape(eqn.outvars[0])[axis]:
                    own[axis] = self.let(f"zero + {index[axis]} - ({start})")
                    tests.append(f"({own[axis]} >= 0) & ({own[axis]} < {self.length(n)})")
            inside = self.let(" & ".join(tests)) if tests[1:] else mask
            found = self.value(atom, tuple(at for axis, at in enumerate(own) if axis != dropped), inside)
            return self.let(f"tl.where({inside}, {found}, {otherwise})") if tests[1:] and otherwise else found

        if eqn.primitive.name == "pad":
            starts = [self.length(dims(each)[0]) for each in eqn.params["padding_config"]]
            return part(eqn.invars[0], starts, _shape(eqn.invars[0]), self.value(eqn.invars[1], (), mask))
        is_stack = eqn.primitive.name == "stack"
        axis, result, start = eqn.params["axis" if is_stack else "dimension"], "", "0"
        for atom in operands(eqn):
            shape = (*_shape(atom)[:axis], 1, *_shape(atom)[axis:]) if is_stack else _shape(atom)
            starts = [start if at == axis else "0" for at in range(len(shape))]
            result = part(atom, starts, shape, result, axis if is_stack else -1)
            start += f" + {self.length(shape[axis])}"
        return result

    def clamped(self, start: str, length: Dim, count: Dim) -> str:
        return self.let(f"tl.minimum(tl.maximum(zero + {start}, 0), {self.length(length)} - {self.length(count)})")

    def window(self, eqn: JaxprEqn, index: Index, sizes: Shape, mask: str) -> tuple[Index, str]:
        """For a gather or a scatter, the index in its operand, and whether the whole window lies inside."""
        window_axes, dropped, indexed, mapped, mapped_along = eqn.params["dimension_numbers"]
        shape, starts = _shape(eqn.invars[0]), eqn.invars[1]
        batch = tuple(at for axis, at in enumerate(index) if axis not in window_axes)
        kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *mapped)]
        place = {axis: index[at] for axis, at in zip(kept, window_axes, strict=True)}
        place |= {axis: batch[at] for axis, at in zip(mapped, mapped_along, strict=True)}
        inside = [mask]
        for at, axis in enumerate(indexed):
            start = self.value(starts, (*batch, str(at)), mask) + ".to(tl.int64)" * (_dtype(starts) != "int32")
            first = self.clamped(start, shape[axis], sizes[axis])
            place[axis] = self.let(f"{first} + {place.get(axis, 0)}")
            inside.append(f"({first} == {start})")
        return tuple(place.get(axis, "0") for axis in range(len(shape))), self.let(" & ".join(inside))

    def updated(self, eqn: JaxprEqn, index: Index, mask: str) -> tuple[Index, str]:
        """Where an entry of the updates goes, and whether it is written."""
        shape, own = _shape(eqn.invars[0]), _shape(_updates(eqn))
        if eqn.primitive.name != "scatter":
            starts = map(self.clamped, [self.value(each, (), mask) for each in eqn.invars[2:]], shape, own)
            return tuple(self.let(f"{start} + {at}") for start, at in zip(starts, index, strict=True)), mask
        window_axes, dropped, _, mapped, _ = eqn.params["dimension_numbers"]
        lengths = (own[axis] for axis in window_axes)
        sizes = tuple(1 if axis in (*dropped, *mapped) else next(lengths) for axis in range(len(shape)))
        place, inside = self.window(eqn, index, sizes, mask)
        return place, mask if eqn.params["mode"] == GatherScatterMode.CLIP else inside

    def store(self, target: str, offset: str, value: str, mask: str) -> None:
        self.lines.append(f"tl.store({target} + ({offset}), {value}.to({target}.dtype.element_ty), {mask})")

    def update(self, eqn: JaxprEqn, pool: Value, index: Index, mask: str) -> None:
        value, (place, mask) = self.value(_updates(eqn), index, mask), self.updated(eqn, index, mask)
        target, steps = self.parameter("pool", InPlace(pool)), (f"{pool.name}.stride({at})" for at in range(len(place)))
        terms = (f"(zero + {at}).to(tl.int64) * {self.length(step)}" for at, step in zip(place, steps, strict=True))
        self.store(target, " + ".join(["zero", *terms]), value, mask)

    def reduced(self, eqn: JaxprEqn, index: Index, mask: str) -> str:
        (operand,), axes, kind = eqn.invars, sorted(eqn.params["axes"]), eqn.primitive.name.removeprefix("reduce_")
        dtype, lengths = _dtype(operand), tuple(_shape(operand)[axis] for axis in axes)
        # Neighbouring threads should read neighbouring entries, unless that leaves too few programs.
        is_few = isinstance(rows := size(_shape(eqn.outvars[0])), int) and rows < _FEW_COLUMNS
        most = 1024 if len(_shape(operand)) - 1 in axes else 128 if is_few else 16
        terms = min(padded(count, 1) if isinstance(count := size(lengths), int) else 256, most)
        self.terms = max(self.terms, terms)
        # Everything but a sum is a maximum, of numbers that are reversed if need be.
        is_float = _FORMS[dtype] is _FLOATS
        held = "float32" if is_float else "int64" if dtype == "uint32" else "int32"
        reverse = "{0}" if kind in ("sum", "max", "or") else "{0} * -1.0" if is_float else "~{0}"
        least = 0 if kind == "sum" or dtype == "uint32" else -math.inf if is_float else -(2**31)
        total, outer = f"total{len(self.lines)}", dict(self.known)
        self.lines.append(f"{total} = tl.full(({self.entries}, {terms}), {number(least)}, tl.{held})")
        self.lines.append(f"for first in range(0, {self.product(lengths)}, {terms}):")
        self.indent = "    "
        term = self.let(f"first + tl.arange(0, {terms})[None, :]")
        inside = self.let(f"{mask} & ({term} < {self.product(lengths)})")
        kept, reduced = iter(index), iter(self.unflat(term, lengths))
        own = tuple(next(reduced if axis in axes else kept) for axis in range(len(_shape(operand))))
        new = self.let(reverse.format(f"{self.value(operand, own, inside)}.to(tl.{held})"))
        step = _FORMS[held]["add" if kind == "sum" else "max"].format(total, new)
        self.lines.append(f"    {total} = tl.where({inside}, {step}, {total})")
        self.indent, self.known = "", outer
        result = f"tl.{'sum' if kind == 'sum' else 'max'}({total}, 1)"
        if is_float and kind != "sum":  # Triton's maximum ignores NaN.
            result += f" + tl.sum(tl.where({total} != {total}, {total}, -0.0), 1)"
        return _converted(reverse.format(self.let(f"({result})[:, None]")), dtype)


def _updates(eqn: JaxprEqn) -> Any:
    return eqn.invars[2 if eqn.primitive.name == "scatter" else 1]


@rule(fusion_p.name)
def _fusion(p: Printer, eqn: JaxprEqn, *given: Value) -> list[Value]:
    call = eqn.params["call"]
    w, last = _Writer(p, call, given[: len(call.leaves)]), call.equations[call.roots[0]]
    is_update = last.primitive.name in UPDATES
    parts: dict[Shape, list[Var]] = collections.defaultdict(list)
    for root in call.roots:
        parts[_shape(_updates(last) if is_update else root)].append(root)
    constants, counts, body = [], [], []
    for at, (shape, roots) in enumerate(parts.items()):
        index, mask = w.begin(name := f"ENTRIES{at}", shape)
        for root in roots:
            if is_update:
                w.update(last, p.owned(given[-1], dense=False), index, mask)
            else:
                target = w.parameter(("result", root), Output(shape, _dtype(root)))
                w.store(target, "entry", w.value(root, index, mask), mask)
        # With tiles of one size, a program's parts read the same entries of what they share, and find them cached.
        entries = _TILE // w.terms if len(parts) > 1 else min(_TILE // w.terms, _MOST_ENTRIES)
        constants.append(f"{name} = tl.constexpr({entries})")
        counts.append(-(-count // entries) if isinstance(count := size(shape), int) else f"-(-{count} // {entries})")
        test = f"if tl.program_id(0) < ({w.product(shape)} + {entries - 1}) // {entries}:"
        body += [test, *indented(w.lines)] if len(parts) > 1 else w.lines
    # Indices have the type of `reach`, which Triton gets in 64 bits only if it needs them.
    sizes = [size(_shape(each)) for each in (*call.equations, *call.leaves)] + list(map(size, parts))
    names, arguments = zip(*w.parameters.values(), strict=True)
    text = "\n    ".join([f"@jit\ndef fused(reach, {', '.join(names)}):", "one = reach * 0 + 1", *body])
    source = "\n".join([PRELUDE, *constants, "", text, ""])
    programs: Any = _greatest(counts)
    found = launched(p, Kernel(source, "fused", programs, _WARPS, stages=1), (_greatest(sizes, _TILE), *arguments))
    results = dict(zip(itertools.chain(*parts.values()), found, strict=True))
    # The kernel knows a float8 only as its bits.
    return [dataclasses.replace(results[root], dtype=type_of(root).dtype) for root in call.roots]


def _greatest(numbers: Sequence[Dim], more: int = 0) -> Dim:
    most = max([0, *(n for n in numbers if isinstance(n, int))])
    unknown = sorted({n for n in numbers if isinstance(n, str)})
    return f"max({most}, {', '.join(unknown)}) + {more}" if unknown else most + more
