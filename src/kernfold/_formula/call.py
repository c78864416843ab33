"""One call of a reduction: find its arrays, check them, and hand them to their framework.

torch.compile traces this file, so it keeps to lists, tuples and dicts.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold import _options
from kernfold._errors import UnsupportedError, ValidationError
from kernfold._formula.build import Line, Request, build
from kernfold._formula.range_mistakes import folded
from kernfold._formula.ranges import Ranges
from kernfold._formula.terms import MAX_LENGTH, Term, check_operations, plain_number
from kernfold._frameworks.base import NUMPY, Framework
from kernfold._frameworks.detect import framework_of
from kernfold._options import FLOAT_DTYPES, Overrides
from kernfold._problems.problem import COLUMN_INTERVALS, NUMBERS, ROW_INTERVALS
from kernfold._runtime.arrays import Array

MAX_ARRAYS = 256
# What the two halves of a complex named variable add to its name.
COMPLEX_PARTS = (".real", ".imag")
_WRAPPERS = {"i": "Vi", "j": "Vj", "": "Param"}


class Spec(NamedTuple):
    """What to do with a formula. `wanted` picks from the reduction's results: values, then indices or signs."""

    formula: Term
    reduction: str
    over: str = ""
    weight: Term | None = None
    keep: Term | None = None
    k: int = 0
    wanted: tuple[int, ...] = (0,)
    overrides: Overrides = ()
    drop_last_axis: bool = False
    ranges: Ranges | None = None
    # The components are the real parts of the result, and then its imaginary parts.
    is_complex: bool = False


def complex_parts(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts. Taking them in the array's framework gives its convention for gradients."""
    framework = framework_of(value)
    if framework is None and not isinstance(value, int | float | complex):
        array = np.asarray(value)
        return array.real.tolist(), array.imag.tolist()
    if framework is None or "complex" in framework.dtype(value):
        return value.real, value.imag
    return value, framework.namespace.zeros_like(value)


class Variable:
    """An array with its role. A `weak` (0-d) or `foreign` one (a list, say) follows the others in dtype and device."""

    def __init__(self, value: Any, axis: str, name: str = "", weak: bool = False) -> None:
        self.axis, self.name, self.weak = axis, name, weak
        framework = framework_of(value)
        self.foreign = framework is None
        if framework is None or (framework is NUMPY and type(value) is not np.ndarray):
            value = self._converted(value)
        self.source, self.framework = value, framework or NUMPY
        self.dtype = self.framework.dtype(value)
        if "complex" in self.dtype:
            raise UnsupportedError(
                f"{self.label} has dtype {self.dtype}. "
                "Solvers, and names declared without complex=True, take real arrays only."
            )
        if self.dtype not in FLOAT_DTYPES and self.dtype != "bool" and not self.dtype.startswith(("int", "uint")):
            raise ValidationError(
                f"{self.label} has dtype {self.dtype}. Expected {', '.join(FLOAT_DTYPES)} or integers."
            )
        if axis and value.ndim == 0:
            raise ValidationError(f"{self.label} is a single number. Expected (..., length, width), or use kf.Param.")
        self.array = value[..., None] if value.ndim == len(axis) else value
        self.dim = operator.index(self.array.shape[-1])
        if self.dim == 0:
            raise ValidationError(
                f"{self.label} has shape {tuple(value.shape)}. Its last axis must have a length of at least 1."
            )

    def _converted(self, value: Any) -> Array:
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise ValidationError(f"{self.label} has masked entries. Fill them, and leave their pairs out with where=.")
        try:
            array = np.asarray(value)
            # pandas gives objects for a table with mixed or nullable columns.
            return array.astype("float64") if array.dtype == object and hasattr(value, "to_numpy") else array
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValidationError(f"{self.label} is not an array of numbers: {error}") from error

    @property
    def label(self) -> str:
        return repr(self.name) if self.name else f"An array given to {_WRAPPERS[self.axis]}"


class Program:
    """A formula as numbered lines, with its leaves gathered into operands."""

    def __init__(self, spec: Spec, bound: Mapping[str, Any]) -> None:
        self.spec, self._bound = spec, bound
        self.lines: list[Line] = []
        self.leaves: list[tuple[Term, str]] = []  # with the axis that each has after transpositions
        self.numbers: dict[str, list[Any]] = {"float": [], "int32": []}
        self.indices = ""
        # A term has a line for each meaning of its i and j: "ij" as written, "ji" in a transpose, "ii" on a diagonal.
        self._lines_of: dict[str, dict[Term, int]] = {"ij": {}, "ji": {}, "ii": {}, "jj": {}}
        self.roots = tuple(
            [None if root is None else self._add(root) for root in (spec.formula, spec.weight, spec.keep)]
        )

    def _add(self, root: Term) -> int:
        stack = [(root, "ij")]
        while stack:
            term, roles = stack[-1]
            inner = roles[::-1] if term.op == "swap" else roles[0] * 2 if term.op == "diagonal" else roles
            missing = [(arg, inner) for arg in term.args[::-1] if arg not in self._lines_of[inner]]
            if missing:
                stack.extend(missing)
                continue
            stack.pop()
            if term not in self._lines_of[roles]:
                args = tuple([self._lines_of[inner][arg] for arg in term.args])
                relabels = term.op in ("swap", "diagonal")
                if not relabels:
                    self.lines.append(self._line(term, args, roles))
                self._lines_of[roles][term] = args[0] if relabels else len(self.lines) - 1
            check_operations(len(self.lines))
        return self._lines_of["ij"][root]

    def _line(self, term: Term, args: tuple[int, ...], roles: str) -> Line:
        op, attr = term.op, term.attr
        if op == "index":
            attr = roles[0] if attr == "i" else roles[1]
            self.indices += attr
        elif op == "number" or (op == "name" and isinstance(self._bound.get(attr[0]), int | float)):
            self.numbers[term.kind].append(attr if op == "number" else self._bound[attr[0]])
            op, attr = "operand", (-1 if term.kind == "float" else -2, len(self.numbers[term.kind]) - 1)
        elif op in ("array", "name", "scalar"):
            axis = attr.axis if op == "array" else attr[1] if op == "name" else ""
            op, attr = "operand", (self._position(term, roles[0] if axis == "i" else roles[1] if axis else ""), 0)
        return op, args, attr, term.dim, term.kind

    def _position(self, term: Term, axis: str) -> int:
        for at, (leaf, its_axis) in enumerate(self.leaves):
            if (leaf.op, leaf.kind, its_axis) == (term.op, term.kind, axis) and _same_leaf(leaf, term):
                return at
        if len(self.leaves) == MAX_ARRAYS:
            raise ValidationError(
                f"This formula has more than {MAX_ARRAYS} arrays, which is the limit. Join some into wider ones."
            )
        self.leaves.append((term, axis))
        return len(self.leaves) - 1

    @property
    def axes(self) -> str:
        """Those on which the formula depends."""
        present = self.indices + "".join([axis for _, axis in self.leaves])
        return "i" * ("i" in present) + "j" * ("j" in present)

    @property
    def number_kinds(self) -> list[str]:
        """The vectors of numbers, which are the last operands. Lines count them from the end."""
        return ["int32", "float"] if self.numbers["int32"] else ["float"] if self.numbers["float"] else []

    def request(self, float_dtype: str, int_dtype: str) -> Request:
        spec, slots = self.spec, [(axis, leaf.dim, leaf.kind) for leaf, axis in self.leaves]
        if spec.ranges is not None:
            slots += [(layout, 2, "int32") for layout in ("i", ROW_INTERVALS, "j", COLUMN_INTERVALS)]
        slots += [(NUMBERS, max(1, len(self.numbers[kind])), kind) for kind in self.number_kinds]
        over = spec.over or {"ij": "", "j": "i"}.get(self.axes, "j")
        return (
            tuple(self.lines),
            self.roots,
            tuple(slots),
            spec.reduction,
            over,
            spec.k,
            spec.wanted,
            float_dtype,
            int_dtype,
        )


def _same_leaf(a: Term, b: Term) -> bool:
    if a.op == "name":
        return bool(a.attr == b.attr and a.dim == b.dim)
    return bool(a.attr.source is b.attr.source if a.op == "array" else a.attr is b.attr)


def _variable(leaf: Term, bound: Mapping[str, Any]) -> Variable:
    if leaf.op == "array":
        return leaf.attr
    if leaf.op == "scalar":
        return Variable(leaf.attr, "", weak=True)
    name, axis = leaf.attr
    variable = Variable(bound[name], axis, name, weak=getattr(bound[name], "ndim", None) == 0)
    if variable.dim != leaf.dim:
        expected = f"(..., {'length, ' if axis else ''}{leaf.dim})"
        raise ValidationError(
            f"{name!r} has width {variable.dim}, but was declared with {leaf.dim}. Expected shape {expected}."
        )
    return variable


def _framework(variables: Sequence[Variable]) -> tuple[Framework, Variable]:
    """The call's framework, and the variable that says on which device it runs."""
    native = [variable for variable in variables if not variable.foreign] or list(variables)
    if any([variable.framework.is_traced(variable.array) for variable in native]):
        # Under a transformation NumPy arrays are constants, as they are to jax.numpy.
        native = [variable for variable in native if variable.framework is not NUMPY]
    leader = ([variable for variable in native if not variable.weak] or native)[0]
    framework, device = leader.framework, ""
    for variable in native:
        if variable.framework is not framework:
            raise ValidationError(
                f"This formula mixes {framework.name} and {variable.framework.name} arrays. Convert them to one kind."
            )
        own = "" if variable.weak else framework.device(variable.array)
        if own and device and own != device:
            raise ValidationError(
                f"This formula has arrays on different devices: {device} and {own}. Move them to one device."
            )
        device = device or own
    return framework, leader


def _float_dtype(framework: Framework, variables: Sequence[Variable]) -> str:
    floats = [variable for variable in variables if variable.dtype in FLOAT_DTYPES]
    strong = [variable for variable in floats if not (variable.weak or variable.foreign)]
    names = [v.dtype for v in strong or [v for v in floats if v.framework is framework and not v.weak]]
    if not names:
        return framework.default_float()
    widest = "float64" if "float64" in names else names[0] if len(set(names)) == 1 else "float32"
    return "float32" if widest == "float64" and framework.widest_int() == "int32" else widest


def _checked_shape(program: Program, variables: Sequence[Variable]) -> tuple[int, ...]:
    """(*batch, M, N)."""
    lengths: dict[str, Any] = {}
    batch: list[Any] = []
    for (_, axis), variable in zip(program.leaves, variables, strict=True):
        shape = tuple(variable.array.shape)
        if axis and lengths.setdefault(axis, shape[-2]) != shape[-2]:
            raise ValidationError(
                f"The variables indexed by {axis} have {lengths[axis]} and {shape[-2]} rows. "
                f"Expected the same number in each. {variable.label} has shape {shape}, read as (..., rows, width)."
            )
        if axis and shape[-2] > MAX_LENGTH:
            raise ValidationError(
                f"{variable.label} has {shape[-2]} rows, and the limit is {MAX_LENGTH}. Reduce it in parts."
            )
        for back, length in enumerate(shape[: -1 - len(axis)][::-1]):
            if back == len(batch):
                batch.append(length)
            elif batch[back] == 1:
                batch[back] = length
            elif length != 1 and length != batch[back]:
                raise ValidationError(
                    f"The batch shapes {tuple(batch[::-1])} and {shape[: -1 - len(axis)]} do not broadcast. "
                    f"{variable.label} has shape {shape}. "
                    "Expected batch axes that are equal or 1, counted from the right."
                )
    ranges = program.spec.ranges
    if ranges is not None and ranges._lengths:
        lengths = {"i": ranges._lengths[0], "j": ranges._lengths[1], **lengths}
    for axis in program.indices + (program.spec.over if ranges is None else "ij"):
        if axis not in lengths:
            raise ValidationError(
                f"This formula has no {_WRAPPERS[axis]} variable, so nothing says how far {axis} runs. Add one."
            )
    return (*batch[::-1], lengths.get("i", 1), lengths.get("j", 1))


class Prepared(NamedTuple):
    """A checked call. There is an operand for each variable, then those of the ranges, and then the numbers."""

    program: Program
    variables: list[Variable]
    operands: list[Array]
    framework: Framework
    shape: tuple[int, ...]
    dtype: str
    request: Request
    overrides: Overrides


def compute(spec: Spec, bound: Mapping[str, Any], dtype: str | None = None, overrides: Overrides = ()) -> Any:
    """The reduction's result, or a tuple of them. `bound` gives the named variables."""
    return complete(prepare(spec, bound, dtype, overrides))


def complete(call: Prepared) -> Any:
    results = folded(call, build)
    finished = tuple([_finished(result, call.program, call.framework, call.dtype) for result in results])
    return finished if len(finished) > 1 else finished[0]


def prepare(spec: Spec, bound: Mapping[str, Any], dtype: str | None = None, overrides: Overrides = ()) -> Prepared:
    program = Program(spec, bound)
    variables = [_variable(leaf, bound) for leaf, _ in program.leaves]
    if not variables:
        raise ValidationError("This formula has no array. Expected at least one made with kf.Vi, kf.Vj or kf.Param.")
    shape = _checked_shape(program, variables)
    tables = [] if spec.ranges is None else spec.ranges._tables(shape[-2], shape[-1])
    # Traced ranges make the call JAX's, and concrete ones go wherever it runs.
    traced = [Variable(tables[0], "")] if tables and framework_of(tables[0]) is not NUMPY else []
    framework, leader = _framework(variables + traced)
    dtype = dtype or _float_dtype(framework, variables)
    # Halves are computed in float32.
    working = "float64" if dtype == "float64" else "float32"

    operands = []
    for (leaf, _), variable in zip(program.leaves, variables, strict=True):
        array, wanted = variable.array, working if leaf.kind == "float" else leaf.kind
        if variable.dtype != wanted or (variable.framework is NUMPY and not array.dtype.isnative):
            array = variable.framework.cast(array, wanted)
        operands.append(framework.adopt(array, leader.array) if variable.weak or variable.foreign else array)
    for table in tables:
        operands.append(framework.adopt(table, leader.array))
    for kind in program.number_kinds:
        operands.append(framework.numbers(program.numbers[kind] or [0], working if kind == "float" else kind))

    request = program.request(working, framework.widest_int())
    overrides = _options.active() + overrides + spec.overrides
    return Prepared(program, variables, operands, framework, shape, dtype, request, overrides)


def _finished(result: Array, program: Program, framework: Framework, dtype: str) -> Array:
    spec = program.spec
    if spec.is_complex:
        half = result.shape[-1] // 2
        result = framework.complex(result[..., :half], result[..., half:])
    elif spec.reduction == "evaluate" and spec.formula.kind == "bool":
        result = framework.cast(result, "bool")
    elif dtype.endswith("16") and framework.dtype(result) == "float32":
        result = framework.cast(result, dtype)
    if spec.reduction == "kmin" and result.shape[-1] > spec.k:
        result = framework.transposed(result.reshape((*result.shape[:-1], result.shape[-1] // spec.k, spec.k)))
    if spec.reduction == "evaluate" and not program.axes:
        result = result[..., 0, :]
    return result[..., 0] if spec.drop_last_axis else result


def as_bound(value: Any, axis: str, dim: int) -> Any:
    """A number for a named parameter travels like the formula's other numbers."""
    number = plain_number(value) if not axis and dim == 1 else value
    if isinstance(number, int | float) and (axis or dim != 1):
        return np.asarray(number)
    return number
