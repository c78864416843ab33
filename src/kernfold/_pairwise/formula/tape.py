"""A formula flattened into a tape of numbered lines, and the arrays that they read. torch.compile traces this file."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import FLOAT_DTYPES, Overrides
from kernfold._core.runtime.arrays import AnyArray
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.formula.build import FLOATS, INTEGERS, Line, Request
from kernfold._pairwise.formula.ranges import Ranges
from kernfold._pairwise.formula.terms import WRAPPERS, Term, check_operations, in_order, rebuilt
from kernfold._pairwise.formula.whole import EXACT_IN
from kernfold._pairwise.frameworks.base import NUMPY, Framework
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold._pairwise.problems.problem import COLUMN_INTERVALS, NUMBERS, ROW_INTERVALS

if TYPE_CHECKING:
    from kernfold._pairwise.formula.traced_ranges import Poison

MAX_ARRAYS = 256
# The greatest length for which an index is exact as a float, which lines assume until `keep_exact` has seen them.
SHORT = EXACT_IN["float32"]
_LABELS = {axis: f"An array given to {wrapper}" for axis, wrapper in WRAPPERS.items()}
# These terms are no operations. They say how their argument is read, or what its arrays must be.
_MARKS = ("swap", "diagonal", "requires")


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

    @property
    def is_mean_of_all(self) -> bool:
        """Whether it is a sum to be divided by the axis's length. Counting the pairs would rule out pruning."""
        return self.reduction == "mean" and self.keep is None and self.ranges is None

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuilt, (in_order(self.formula, self.weight, self.keep), Spec, *self)


class Indexed:
    """The base of `PointIndex`."""

    _points: Any
    _bvh: tuple[Any, ...]  # the arrays of a `KeptBvh` and perhaps a far field's tree, or none
    _is_foreign: bool


class Variable:
    """An array with its role. A `weak` (0-d) or `foreign` one (a list, say) follows the others in dtype and device."""

    def __init__(self, value: Any, axis: str, name: str = "", weak: bool = False, label: str = "") -> None:
        self.given, self.axis, self.name, self.weak = value, axis, name, weak
        self.label = label or (repr(name) if name else _LABELS[axis])
        if is_indexed := isinstance(value, Indexed):
            if not axis:
                raise ValidationError("A PointIndex holds points, not a parameter. Give it to kf.Vj or kf.Vi.")
            self.label = self.label.replace("An array", "The PointIndex")
            value = (framework_of(value._points) or NUMPY).detach(value._points)
        framework = framework_of(value)
        self.foreign = framework is None or (is_indexed and framework is NUMPY and self.given._is_foreign)
        self.source = self._converted(value) if framework is None else plain(self.label, value)
        self.framework = framework or NUMPY
        self.dtype = self.framework.dtype(self.source)
        if self.dtype not in FLOAT_DTYPES:
            self._check_dtype()
        shape = tuple(self.source.shape)
        if axis and not shape:
            raise ValidationError(f"{self.label} is a single number. Expected (..., length, width), or use kf.Param.")
        self._form = (self.source.dtype, shape) if self.source is self.given else None
        self._lacks_width = len(shape) == len(axis)
        self.shape: tuple[int, ...] = (*shape, 1) if self._lacks_width else shape
        self.dim = operator.index(self.shape[-1])
        if self.dim == 0:
            raise ValidationError(f"{self.label} has shape {shape}. Its last axis must have a length of at least 1.")

    def _check_dtype(self) -> None:
        if "complex" in self.dtype:
            raise UnsupportedError(
                f"{self.label} has dtype {self.dtype}. "
                "Solvers, and names declared without complex=True, take real arrays only."
            )
        if self.dtype != "bool" and not self.dtype.startswith(("int", "uint")):
            raise ValidationError(
                f"{self.label} has dtype {self.dtype}. Expected {', '.join(FLOAT_DTYPES)} or integers."
            )

    def _converted(self, value: Any) -> AnyArray:
        checked = plain(self.label, value)
        try:
            array = plain(self.label, np.asarray(checked))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValidationError(f"{self.label} is not an array of numbers: {error}") from error
        # NumPy makes floats or objects of Python's integers if no one type holds them.
        if array.dtype.kind in "fO" and array.size and _are_integers(value):
            entries = np.array(value, object)
            if entries.min() < 0 or entries.max() >= 2**64:
                raise ValidationError(
                    f"{self.label} has integers that neither int64 nor uint64 holds. Write floats to have them rounded."
                )
            return entries.astype("uint64")
        return array

    @property
    def array(self) -> AnyArray:
        """The source with an axis of components. It is not cached, since the source may move to other memory."""
        return self.source[..., None] if self._lacks_width else self.source

    def cast(self, dtype: str) -> AnyArray:
        return self.framework.cast(self.array, dtype)

    def as_it_is_now(self) -> Variable:
        """Programs change an array's dtype or shape in place, as `Module.half()` does. JAX's may have been deleted."""
        given = self.given
        if self.foreign or (self._form == (given.dtype, given.shape) and self.framework.name != "JAX"):
            return self
        now = Variable(given, self.axis, self.name, self.weak)
        if now.dim != self.dim:
            raise ValidationError(
                f"{self.label} had width {self.dim} when the formula was built, and now has shape "
                f"{tuple(now.source.shape)}. Build the formula again."
            )
        return now


def _are_integers(value: Any) -> bool:
    return all(map(_are_integers, value)) if isinstance(value, list | tuple) else isinstance(value, int | np.integer)


class Tape:
    """A formula as numbered lines, with its leaves gathered into operands."""

    def __init__(self, spec: Spec, bound: Mapping[str, Any]) -> None:
        self.spec, self._bound = spec, bound
        self.lines: list[Line] = []
        self.leaves: list[tuple[Term, str]] = []  # with the axis that each has after transpositions
        self.numbers: dict[str, list[Any]] = {"float": [], "int32": []}
        self.indices = ""
        # The width and kind of each operand that is not a plain array of floats.
        self.stored: dict[int, tuple[int, str]] = {}
        # The slots of a `PointIndex`'s BVH and tree.
        self.kept: list[tuple[str, int, str]] = []
        self.requirements: list[Term] = []
        self.leaf_terms: dict[int, Term] = {}  # by line
        # The lines of the variables that a derivative's formula lacks, each with the lines of that formula's leaves.
        self.absent: list[tuple[int, list[int]]] = []
        # A term has a line for each meaning of its i and j: "ij" as written, and "ji" in a transpose. On a diagonal
        # it is "iI": both run along i, but a derivative must still tell the variables apart.
        self._lines_of: dict[str, dict[Term, int]] = {"ij": {}, "ji": {}}
        self._roles: list[str] = []
        self._places: dict[Any, int] = {}
        self._derivatives: list[int] = []
        self.roots = tuple(
            [None if root is None else self._add(root) for root in (spec.formula, spec.weight, spec.keep)]
        )
        if self._derivatives:
            self._find_variables()

    def _add(self, root: Term) -> int:
        stack = [(root, "ij", False)]
        while stack:
            term, roles, has_arguments = stack.pop()
            op, inner, own = term.op, roles, self._lines_of[roles]
            if term in own:
                continue
            if not term.args:
                own[term] = len(self.lines)
                self.lines.append(self._leaf_line(term, roles))
                continue
            if op in _MARKS:
                inner = roles[::-1] if op == "swap" else roles[0] + roles[0].upper() if op == "diagonal" else roles
                self._lines_of.setdefault(inner, {})
            if not has_arguments:
                stack.append((term, roles, True))
                for arg in term.args[::-1]:
                    stack.append((arg, inner, False))
            elif op in _MARKS:
                own[term] = self._lines_of[inner][term.args[0]]
                self.requirements += [term] if op == "requires" else []
            else:
                if op in ("grad", "diff"):
                    self._derivatives.append(len(self.lines))
                own[term] = len(self.lines)
                self.lines.append((op, tuple([own[arg] for arg in term.args]), term.attr, term.dim, term.kind))
        check_operations(len(self.lines))
        return self._lines_of["ij"][root]

    def _leaf_line(self, term: Term, roles: str) -> Line:
        op, attr = term.op, term.attr
        if op == "index":
            attr = (roles[0] if attr == "i" else roles[1]).lower(), SHORT
            self.indices += attr[0]
        elif op == "number" or (op == "name" and isinstance(self._bound.get(attr[0]), int | float)):
            self.leaf_terms[len(self.lines)] = term
            op, attr = "operand", (FLOATS if term.kind == "float" else INTEGERS, self._place(term))
        elif op in ("array", "name", "scalar"):
            self.leaf_terms[len(self.lines)], axis = term, declared_axis(term)
            op, attr = "operand", (self._position(term, roles[0] if axis == "i" else roles[1] if axis else ""), 0)
        return op, (), attr, term.dim, term.kind

    def _place(self, term: Term) -> int:
        """A number has one place, however it is reached."""
        numbers, value = self.numbers[term.kind], self._bound[term.attr[0]] if term.op == "name" else term.attr
        key = term.attr[0] if term.op == "name" else term
        if term.origin is not None:
            key = id(term.origin), repr(value), term.kind
        if key not in self._places:
            self._places[key] = len(numbers)
            numbers.append(value)
        return self._places[key]

    def _position(self, term: Term, role: str) -> int:
        for at, its_role in enumerate(self._roles):
            if its_role == role and _same_leaf(self.leaves[at][0], term):
                if term.op == "array":  # It has a say in the dtype, and a scalar has none.
                    self.leaves[at] = term, role.lower()
                return at
        if len(self.leaves) == MAX_ARRAYS:
            raise ValidationError(
                f"This formula has more than {MAX_ARRAYS} arrays, which is the limit. Join some into wider ones."
            )
        self.leaves.append((term, role.lower()))
        self._roles.append(role)
        return len(self.leaves) - 1

    def _find_variables(self) -> None:
        """Where a formula holds a derivative's variable only in a transpose, the derivative follows it there."""
        under: list[int] = []  # For each line, the lines of the leaves that its value reads, as bits.
        for at, (op, args, _, _, _) in enumerate(self.lines):
            under.append(1 << at if at in self.leaf_terms else 0)
            for arg in args[::2] if op in ("grad", "diff") else args:
                under[at] |= under[arg]
        for at in self._derivatives:
            op, (f, variable, direction), attr, dim, kind = self.lines[at]
            present, term = [line for line in self.leaf_terms if under[f] >> line & 1], self.leaf_terms[variable]
            if any([self.lines[line][2] == self.lines[variable][2] for line in present]):
                continue
            moved = [line for line in present if declared_axis(self.leaf_terms[line]) == declared_axis(term) != ""]
            if moved := [line for line in moved if _same_leaf(self.leaf_terms[line], term)]:
                self.lines[at] = op, (f, moved[0], direction), attr, dim, kind
            else:
                self.absent.append((variable, present))

    @property
    def axes(self) -> str:
        """The axes on which the formula depends: "", "i", "j" or "ij"."""
        present = self.indices + "".join([axis for _, axis in self.leaves])
        return "i" * ("i" in present) + "j" * ("j" in present)

    @property
    def number_kinds(self) -> list[str]:
        """The vectors of numbers, which are the last operands. Lines count them from the end."""
        return ["int32", "float"] if self.numbers["int32"] else ["float"] if self.numbers["float"] else []

    def request(self, float_dtype: str, int_dtype: str) -> Request:
        spec, slots = self.spec, [(axis, leaf.dim, "float") for leaf, axis in self.leaves]
        for at, (dim, kind) in self.stored.items():
            slots[at] = slots[at][0], dim, kind
        if spec.ranges is not None:
            slots += [(layout, 2, "int32") for layout in ("i", ROW_INTERVALS, "j", COLUMN_INTERVALS)]
        slots += self.kept
        slots += [(NUMBERS, max(1, len(self.numbers[kind])), kind) for kind in self.number_kinds]
        name = "sum" if spec.is_mean_of_all else spec.reduction
        reduction = name, spec.over or {"ij": "", "j": "i"}.get(self.axes, "j"), spec.k, spec.wanted
        return tuple(self.lines), self.roots, tuple(slots), *reduction, float_dtype, int_dtype


def declared_axis(leaf: Term) -> str:
    return str(leaf.attr.axis if leaf.op == "array" else leaf.attr[1] if leaf.op == "name" else "")


def _same_leaf(a: Term, b: Term) -> bool:
    if a.op == "name" or b.op == "name":
        return bool(a.op == b.op and a.attr == b.attr and a.dim == b.dim)
    if (a.attr.given if a.op == "array" else a.attr) is not (b.attr.given if b.op == "array" else b.attr):
        return False
    # A list may have been changed between the two.
    is_list = a is not b and a.op == b.op == "array" and a.attr.foreign
    return a.dim == b.dim and (not is_list or np.array_equal(a.attr.source, b.attr.source, equal_nan=True))


class PreparedCall(NamedTuple):
    """A checked call. There is an operand for each variable, then the ranges or a BVH, and then the numbers."""

    tape: Tape
    variables: list[Variable]
    operands: list[AnyArray]
    framework: Framework
    shape: tuple[int, ...]
    dtype: str
    request: Request
    overrides: Overrides

    def poisoned(self) -> tuple[list[AnyArray], Poison | None]:
        """The operands and, if the ranges are traced, what their errors affect. Derivatives are then NaN there."""
        ranges = self.tape.spec.ranges
        if ranges is None or ranges._errors is None:
            return self.operands, None
        poison = ranges._errors.poison(ranges._tables(*self.shape[-2:]))
        return [
            poison.operand(each, slot[0]) for each, slot in zip(self.operands, self.request[2], strict=True)
        ], poison
