"""Interval arithmetic with a case split, for values that jump within a box, as the minimum image does.

    w = d - L · round(d / L)  lies in  [L/2 - ε, L/2] ∪ [-L/2, -L/2 + ε],   so |w| >= L/2 - ε

One interval round both pieces would hold 0, and a row would visit every box that is half a period away. So each jump,
be it a rounding, a remainder or a comparison, splits its value in two cases. They stay apart up to an absolute value
or a square. Most boxes hold no jump at all, and within those the rounding is a constant of the row.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._pairwise.passes.enclosures import FALSE, Enclosure, either, enclose

# The functions whose values are whole numbers.
_STEPS = ("floor", "ceil", "nearest", "sign")
# A wider constant would crowd the registers.
_MAX_WIDTH = 8


class _Cases(NamedTuple):
    """Each component lies in one of the two, and where `is_split` is false in both."""

    first: Enclosure
    second: Enclosure
    is_split: Node


def enclose_piecewise(roots: Sequence[Node], boxes: Mapping[Node, Enclosure]) -> list[Enclosure]:
    """As `enclose`, but tighter. What no root reads is never computed, so a formula without jumps costs the same."""
    found, cases = dict(boxes), dict[Node, _Cases]()
    for node in graph.walk(roots, lambda node: node in boxes or not node.axes & J):
        if node in found or not node.axes & J:
            continue
        if _is_even(node) and node.args[0] in cases:
            (found[node],) = enclose([node], found | {node.args[0]: _magnitude(node.args[0], cases[node.args[0]])})
            continue
        (found[node],) = enclose([node], found)
        if split := _at_a_jump(node, found) or _carried(node, found, cases):
            cases[node] = split._replace(is_split=graph.broadcast(split.is_split, node.dim))
    return enclose(roots, found)


def jumps(roots: Sequence[Node]) -> list[Node]:
    """The outermost jumps between a difference of coordinates and its square."""

    def is_end(node: Node) -> bool:
        return node.axes != I | J or node.op == "reduce"

    def is_jump(node: Node) -> bool:
        has_jumps = node.op in (*_STEPS, *graph.COMPARISONS) or (node.op == "modulo" and not node.args[1].axes & J)
        reads_all = any(each.op == "reduce" and each.axes & J for each in graph.walk([node], is_end) if has_jumps)
        return has_jumps and node.axes == I | J and node.args[0].is_float and not reads_all

    squared = [node.args[0] for node in graph.walk(roots) if _is_even(node)]
    found = graph.frontier(squared, lambda node: is_end(node) or is_jump(node))
    return [node for node in found if not is_end(node) and node.dim <= _MAX_WIDTH]


def constants(found: Sequence[Node], boxes: Mapping[Node, Enclosure]) -> tuple[Node, list[Node]]:
    """Whether some of these `jumps` lies in a box, and otherwise the constant of each there. See `without_jumps`."""
    differences, values = [], []
    for node in found:
        if node.op == "modulo":
            # Taking away at most one period rounds just as the remainder does.
            (a,), period = enclose(node.args[:1], boxes), node.args[1]
            low, high = (where(end < 0, -period, where(end < period, 0, period)) for end in a[:2])
            unknown = either([a.unknown, ~((a.low > -period) & (a.high < 2 * period) & (period > 0))])
        else:
            ((low, high, unknown),) = enclose([node], boxes)
        differences += [unknown, high & ~low if node.dtype == "bool" else low.ne(high)]
        values.append(graph.broadcast(low, node.dim))
    return either(differences), values


def without_jumps(roots: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """The same values, to the bit, within a box where each jump has one of these `constants`."""
    forms = {node: node.args[0] - value if node.op == "modulo" else value for node, value in values.items()}
    return graph.substitute(roots, forms)


def _is_even(node: Node) -> bool:
    """Whether the sign of its first argument does not matter."""
    is_product = node.op in ("mul", "fma") or (node.op == "reduce" and node.attr == "fma")
    is_square = is_product and node.args[0] is node.args[1] and node.args[0] not in node.args[2:]
    return node.is_float and (is_square or node.op == "abs")


def _magnitude(node: Node, cases: _Cases) -> Enclosure:
    a, b = (enclose([apply("abs", node)], {node: each})[0] for each in cases[:2])
    low, high = where(b.low < a.low, b.low, a.low), where(b.high > a.high, b.high, a.high)
    return Enclosure(low, high, either([a.unknown, b.unknown]))


def _at_a_jump(node: Node, found: Mapping[Node, Enclosure]) -> _Cases | None:
    low, high, unknown = found[node]
    if node.op in graph.COMPARISONS:
        return _Cases(Enclosure(low, low), Enclosure(high, high), high & ~low)
    if node.op in _STEPS and node.is_float:
        is_split = low < high
        return _Cases(Enclosure(low, low, unknown), Enclosure(where(is_split, low + 1, low), high, unknown), is_split)
    if node.op == "modulo":
        a, b = enclose(node.args, found)
        before, after = apply("modulo", a.low, b.low), apply("modulo", a.high, b.low)
        wraps_once = b.low.eq(b.high) & (a.high - a.low < 0.99 * apply("abs", b.low)) & (after < before)
        first, second = (where(wraps_once, before, low), high), (low, where(wraps_once, after, high))
        return _Cases(Enclosure(*first, unknown), Enclosure(*second, unknown), wraps_once)
    return None


def _carried(node: Node, found: Mapping[Node, Enclosure], cases: Mapping[Node, _Cases]) -> _Cases | None:
    """The node in each case of its arguments. Where several of them are split, only the first stays so."""
    split = [arg for arg in dict.fromkeys(node.args) if arg in cases]
    is_moved = node.op in ("slice", "cat", "broadcast")
    if not split or not (is_moved or graph.is_elementwise(node)):
        return None
    sides, taken = [{arg: found[arg] for arg in node.args if arg in found} for _ in range(2)], FALSE
    for arg in split:
        for side, case in zip(sides, cases[arg][:2], strict=True):
            low, high = (where(taken, found[arg][end], case[end]) for end in range(2))
            side[arg] = case if taken is FALSE else Enclosure(low, high, either([found[arg].unknown, case.unknown]))
        taken = FALSE if is_moved else taken | cases[arg].is_split
    if is_moved:
        marks = [cases[arg].is_split if arg in cases else graph.broadcast(FALSE, arg.dim) for arg in node.args]
        taken = graph.make(node.op, marks, node.attr, node.dim, "bool")
    return _Cases(enclose([node], sides[0])[0], enclose([node], sides[1])[0], taken)
