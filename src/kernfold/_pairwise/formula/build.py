"""From a request in plain data to a problem."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from kernfold._core.errors import ValidationError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, cast, where
from kernfold._pairwise.formula import whole
from kernfold._pairwise.formula.reductions import DEFINITIONS, SELECTIONS
from kernfold._pairwise.formula.terms import check_operations
from kernfold._pairwise.formula.whole import INT32, INT64, Whole
from kernfold._pairwise.passes.coincidence import cotangent_of, tangents_of
from kernfold._pairwise.passes.enclosures import FALSE, TRUE, either
from kernfold._pairwise.passes.one_hot import flat, pick
from kernfold._pairwise.problems.folds import Sum
from kernfold._pairwise.problems.histogram import bin_of
from kernfold._pairwise.problems.problem import Problem, operand, swap_axes

# (op, the lines that are its arguments, attr, dim, kind)
Line = tuple[str, tuple[int, ...], Any, int, str]
# (lines, the lines of the formula, weight and condition or None, each operand's layout, dim and kind,
#  reduction, over, k, which of its results, float dtype, integer dtype)
Request = tuple[
    tuple[Line, ...], tuple[int | None, ...], tuple[tuple[str, int, str], ...], str, str, int, tuple[int, ...], str, str
]

# The positions of the two vectors of numbers, which are the last operands.
FLOATS, INTEGERS = -1, -2
# The base in which int32 operands hold larger integers.
DIGIT = 2**31
# Operations that would show it if an integer had been rounded to meet a float.
MIXING = ("add", "sub", "mod", "lt", "le", "eq", "ne")
# Operations that turn whole numbers into whole numbers.
_CLOSED = (
    *("add", "sub", "mul", "neg", "abs", "sign", "floor", "ceil", "minimum", "maximum", "mod"),
    *("cat", "slice", "reduce", "cast", "round"),
)

_Value = Node | Whole


def _float(value: _Value) -> Node:
    return value.floated if isinstance(value, Whole) else value


def _is_large(value: _Value) -> bool:
    return isinstance(value, Whole) and not value.is_small


def _either(conditions: Sequence[Node]) -> Node:
    return either(each.args[0] if each.op == "broadcast" else each for each in conditions)


class _Lines:
    """The value of each line, and the condition under which an integer on the way to it was lost."""

    def __init__(self, request: Request) -> None:
        lines, _, slots, _, over, _, _, self._dtype, _ = request
        operands = [
            operand(at, layout, dim, self._dtype if kind == "float" else kind)
            for at, (layout, dim, kind) in enumerate(slots)
        ]
        self.operands, self._axes = (swap_axes(operands), "ji") if over == "i" else (operands, "ij")
        self.values: list[_Value] = []
        self.lost: list[Node] = []
        # For some numbers of the call's dtype, the float64 that was written.
        self._precise: dict[Node, Node] = {}
        for line in lines:
            args, losses = [self.values[at] for at in line[1]], [self.lost[at] for at in line[1]]
            if line[0] == "where":
                losses[1:] = [where(_float(args[0]), *losses[1:])]
            is_integer = bool(args) and lines[line[1][-1]][4] != "float"
            self.values.append(self._operation(line, args, is_integer, losses) if args else self._leaf(line))
            self.lost.append(_either(losses))

    def _leaf(self, line: Line) -> _Value:
        """See `integers.py` for the forms in which a leaf arrives."""
        (op, _, attr, dim, kind), dtype = line, self._dtype
        match op:
            case "const" if kind == "bool":
                return graph.const(int(attr), kind)
            case "const" if str(attr).lstrip("-").isdigit() and math.isfinite(float(attr)):
                return whole.constant(int(attr), dtype)
            case "const":
                self._precise[node := graph.const(float(attr), dtype)] = graph.const(float(attr), "float64")
                return node
            case "index":
                return whole.of_node(graph.index(self._axes[attr[0] == "j"]), (0, attr[1] - 1), dtype)
            case "iota":
                return whole.of_node(graph.iota(dim), (0, dim - 1), dtype)
            case "operand":
                node = graph.take(self.operands[attr[0]], attr[1], dim)
                return node if node.is_float else whole.of_node(node, INT32, dtype)
            case "precise":
                parts = [graph.take(self.operands[FLOATS], place, 1) for place in attr]
                self._precise[parts[0]] = functools.reduce(operator.add, (cast(part, "float64") for part in parts))
                return parts[0]
        position, starts, bounds, place = attr
        first, *digits = (graph.take(self.operands[position], start, dim) for start in starts)
        value = whole.of_node(first, INT32 if digits else bounds, dtype)
        for digit in digits:
            shifted = whole.arithmetic("mul", value, whole.constant(DIGIT, dtype), [])
            value = whole.arithmetic("add", shifted, whole.of_node(digit, (0, DIGIT - 1), dtype), [])
        # Derivatives are taken in `floated`, so it must be a node of its own.
        floated = value.rounded if place is None else graph.take(self.operands[FLOATS], place, 1)
        return value._replace(bounds=bounds, floated=floated)

    def _operation(self, line: Line, args: Sequence[_Value], is_integer: bool, losses: list[Node]) -> _Value:
        """`is_integer` says that the arguments are indices or counts, and not data."""
        op, _, attr, dim, kind = line
        floats, wholes = [_float(arg) for arg in args], [arg for arg in args if isinstance(arg, Whole)]
        if op == "cast" and floats[0].dtype == "bool":
            return whole.of_node(floats[0], (0, 1), self._dtype)
        if op == "where" and len(wholes) == 2:
            return whole.rearranged(functools.partial(where, floats[0]), *wholes)
        if op == "first_best":
            place = whole.first_best(attr, wholes[0], losses) if wholes else graph.first_best(attr, floats[0])
            return whole.of_node(place, (0, floats[0].dim), self._dtype)
        if op in ("edges_of", "in_int64", "bin"):
            return self._binning(op, args, attr, losses)
        if op == "lookup":
            places, checks = zip(*(_place(*both, losses) for both in zip(args[1:], attr, strict=True)), strict=True)
            is_inside = functools.reduce(operator.and_, sorted(checks, key=lambda check: check.axes))
            return where(is_inside, pick(floats[0], flat(places, attr)), math.nan)
        if op == "round" and isinstance(args[0], Whole):
            return args[0]
        if op in _CLOSED and len(wholes) == len(args):
            return _of_wholes(line, wholes, losses)
        is_exact_in_floats = all(each.is_small for each in wholes)
        if op in graph.COMPARISONS and len(wholes) == 2 and (is_integer or not is_exact_in_floats):
            return whole.compare(op, wholes[0], wholes[1], losses)
        plain = _of_floats(op, floats, attr, dim)
        # Even a small integer has more digits than a quotient of floats keeps.
        if op not in MIXING or (is_exact_in_floats and not (op == "mod" and isinstance(args[0], Whole))):
            return plain
        wide = [
            arg.estimate if isinstance(arg, Whole) else self._precise.get(arg, cast(arg, "float64")) for arg in args
        ]
        if op == "mod":
            exact = _of_floats(op, wide, attr, dim)
        else:
            is_first = isinstance(args[0], Whole)
            exact = whole.beside_float(op, wholes[0], wide[is_first], is_first)
        return exact if kind == "bool" else apply("with_slope_of", cast(exact, self._dtype), plain)

    def _binning(self, op: str, args: Sequence[_Value], is_even: bool, losses: list[Node]) -> _Value:
        """A histogram's steps. Integers that floats would round take edges of int64, and stay within its range."""
        f, edges = args[0], args[-1]
        if op == "edges_of":
            return edges if _is_large(f) else args[1]
        if op == "in_int64":
            if not isinstance(f, Whole) or f.is_held:
                return f
            least, most = (whole.constant(end, self._dtype) for end in INT64)
            return whole.better("maximum", whole.better("minimum", f, most, losses), least, losses)
        if not (_is_large(f) or _is_large(edges)):
            found = bin_of(_float(f), _float(edges), is_even)
        elif isinstance(f, Whole) and isinstance(edges, Whole) and edges.is_held:
            found = bin_of(f.wide_bits, edges.wide_bits, is_even=False)
        else:
            value, table = (each.estimate if isinstance(each, Whole) else cast(each, "float64") for each in (f, edges))
            found = bin_of(value, table, is_even)
        return whole.of_node(found, (0, edges.dim - 2), self._dtype)


def _check_indices(lines: Sequence[Line]) -> None:
    """An index may come from an array of floats only through a function that makes it whole."""
    has_fractions: list[bool] = []
    for op, args, attr, _, kind in lines:
        if op == "lookup" and any(has_fractions[at] for at in args[1:]):
            raise ValidationError(
                "lookup got an index that is made from an array of floats. Expected integers, so convert the array, or "
                "write kf.floor(f) or kf.round(f)."
            )
        keeps_them = kind == "float" and op not in ("floor", "ceil", "round", "sign")
        has_fractions.append(attr[0] >= 0 if op == "operand" else keeps_them and any(has_fractions[at] for at in args))


def _place(index: _Value, length: int, losses: list[Node]) -> tuple[Node, Node]:
    """An index into an axis of this length, or else 0, and whether it is the index."""
    if isinstance(index, Whole) and whole.within(index.bounds, (0, length - 1)):
        return cast(index.bits, "int32"), TRUE
    if isinstance(index, Whole) and not index.is_small:
        first, end = (whole.constant(number, index.floated.dtype) for number in (0, length))
        is_inside = whole.compare("le", first, index, losses) & whole.compare("lt", index, end, losses)
        return where(is_inside, cast(index.bits, "int32"), 0), is_inside
    # Pruning can bound comparisons of floats. float32 may round a length down, to an index that exists.
    value = apply("frozen", _float(index))
    is_inside = (value >= 0) & (value < length if graph.const(length, value.dtype).attr >= length else value <= length)
    if not isinstance(index, Whole):
        is_inside = is_inside & ~(apply("floor", value) < value)
    return cast(where(is_inside, value, 0), "int32"), is_inside


def _of_wholes(line: Line, args: Sequence[Whole], losses: list[Node]) -> Whole:
    op, _, attr, dim, kind = line
    match op:
        case "add" | "sub" | "mul":
            return whole.arithmetic(op, args[0], args[1], losses)
        case "neg" | "abs" | "sign":
            return whole.unary(op, args[0])
        case "minimum" | "maximum":
            return whole.better(op, args[0], args[1], losses)
        case "cat" | "slice":
            return whole.rearranged(lambda *nodes: _of_floats(op, nodes, attr, dim), *args)
        case "reduce":
            a = args[0]
            return whole.sum_of_components(a, losses) if attr == "add" else whole.best_component(attr, a, losses)
        case "mod":
            return _mod(args[0], args[1], args[2], kind == "float", losses)
        case "floor" | "ceil":
            return args[0]._replace(floated=apply("frozen", args[0].floated))
    return args[0]


def _mod(f: Whole, modulus: Whole, offset: Whole, is_data: bool, losses: list[Node]) -> Whole:
    """Indices stay as they are under a modulus of 0."""
    rest = whole.remainder(whole.arithmetic("sub", f, offset, losses), modulus, losses)
    result = whole.arithmetic("add", rest, offset, losses)
    if modulus.bounds[0] <= 0 <= modulus.bounds[1] and is_data:
        losses.append(modulus.bits.eq(0))
    elif modulus.bounds[0] <= 0 <= modulus.bounds[1]:
        result = whole.rearranged(functools.partial(where, modulus.bits.eq(0)), f, result)
    slope = _of_floats("mod", [f.floated, modulus.floated, offset.floated], None, result.dim)
    return result._replace(floated=apply("with_slope_of", result.floated, slope))


def _of_floats(op: str, args: Sequence[Node], attr: Any, dim: int) -> Node:
    match op:
        case "cast" | "round":
            return args[-1]
        case "slice":
            return graph.take(args[0], attr, dim)
        case "cat":
            return graph.cat(args)
        case "reduce":
            return graph.reduce(attr, args[0])
        case "mod":
            f, modulus, offset = args
            if offset.equals(0):
                return apply("modulo", f, modulus)
            return f - modulus * apply("floor", (f - offset) / modulus)
        case "grad" | "diff":
            f, variable, direction = args
            # Each order may be several times the size of the last.
            check_operations(len(graph.walk([f])), "With its derivatives written out, this formula has")
            if op == "grad":
                found = cotangent_of(variable, f, graph.broadcast(direction, f.dim))
            else:
                (found,) = tangents_of([f], {variable: graph.broadcast(direction, variable.dim)})
            return found or graph.broadcast(graph.const(0, f.dtype), dim)
    return apply(op, *args)


def _reduced_exactly(
    f: Whole, keep: Node | None, reduction: str, k: int, losses: list[Node]
) -> tuple[Whole, Node | None]:
    """The values of an evaluation, a sum or a selection, and the indices of the last."""
    if reduction in ("evaluate", "sum"):
        return f if reduction == "evaluate" else whole.sum_of_pairs(f, keep, losses), None
    definition = DEFINITIONS[SELECTIONS[reduction]]
    keys = whole.unary("neg", f) if reduction.endswith("max") else f
    value, index = whole.least(lambda key: definition(key, None, keep, k), keys)
    return whole.unary("neg", value) if reduction.endswith("max") else value, index


def build(request: Request, index_dtype: str, knows_dtypes: bool = True) -> Problem:
    # torch.compile can pass a plain function as a constant, but not a cached one.
    return _build(request, index_dtype, knows_dtypes)


@functools.lru_cache(maxsize=512)
def _build(request: Request, index_dtype: str, knows_dtypes: bool) -> Problem:
    """If an integer may be lost, there is one more result: 1 where a value does not fit, 2 where it is unknown."""
    lines, roots, _, reduction, over, k, wanted, _, int_dtype = request
    if knows_dtypes:
        _check_indices(lines)
    is_mean, reduction = reduction == "mean", "sum" if reduction == "mean" else reduction
    built, root = _Lines(request), roots[0] or 0
    f, is_integer = built.values[root], lines[root][4].startswith("int")
    weight, keep = (None if at is None else _float(built.values[at]) for at in roots[1:])
    dim = max(_float(f).dim, keep.dim if keep else 1)

    lost = _either([built.lost[at] for at in roots[:2] if at is not None])
    if keep and roots[2] is not None:
        lost = _either([lost if lost is FALSE else lost & keep, built.lost[roots[2]]])
    losses = [lost if lost is FALSE or reduction == "evaluate" else Sum()(cast(lost, "int32"))[0] > 0]
    overflows = FALSE
    # A sum of floats is as accurate as its dtype if nothing cancels.
    if (
        isinstance(f, Whole)
        and reduction in ("evaluate", "sum", *SELECTIONS)
        and (is_integer or not f.is_small or (reduction == "sum" and f.is_signed))
    ):
        f = whole.rearranged(lambda node: graph.broadcast(node, dim), f)
        value, index = _reduced_exactly(f, keep, reduction, k, losses)
        result, most = value.rounded, (INT32 if int_dtype == "int32" else INT64)[1]
        if is_integer:
            result = cast(value.bits, int_dtype)
        if is_integer and whole.magnitude(value.bounds) > most and 0 in wanted:
            overflows = whole.compare("lt", whole.constant(most, f.floated.dtype), whole.unary("abs", value), [])
            overflows = overflows if index is None else overflows & (index >= 0)
        missing = (most if is_integer else math.inf) * (-1 if reduction.endswith("max") else 1)
        results = [result] if index is None else [where(index < 0, missing, result), index]
    elif reduction == "evaluate":
        results = [_float(f)]
    else:
        results = DEFINITIONS[reduction](graph.broadcast(_float(f), dim), weight, keep, k)
    if is_mean:
        (count,) = Sum()(graph.const(1, "int32"), keep=keep)
        results = [results[0] / cast(count, results[0].dtype)]

    results = [
        results[at] if results[at].is_float else cast(results[at], index_dtype if at else int_dtype) for at in wanted
    ]
    lost, overflows = _either(losses), _either([overflows])
    if (poisoned := _either([lost, overflows])) is not FALSE:
        results = [_poisoned(result, poisoned, is_index=at > 0) for at, result in zip(wanted, results, strict=True)]
        results.append(where(lost, 2, cast(overflows, "int32")))
    return Problem(tuple(built.operands), tuple(whole.without_slopes(results)), matrix=over == "")


def _poisoned(result: Node, is_lost: Node, is_index: bool) -> Node:
    if result.is_float:
        # A product, so that derivatives are NaN too.
        return result * where(is_lost, graph.const(math.nan, result.dtype), 1)
    return where(is_lost, -1 if is_index else (INT32 if result.dtype == "int32" else INT64)[0], result)


def greatest_magnitude(request: Request) -> int:
    """The greatest magnitude that a formula of integers can have for one pair."""
    f = _Lines(request).values[request[1][0] or 0]
    return whole.magnitude(f.bounds) if isinstance(f, Whole) else 1
