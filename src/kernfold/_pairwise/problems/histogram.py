"""Histograms: a binary search for each pair's bin, and a sum to which a pair adds in that bin alone.

bin(f) = the number of inner edges that are at most f,      out[i, c] = Σ_j where(bin(f[i, j]) == c, weight, 0)
"""

from __future__ import annotations

from collections.abc import Sequence

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import total
from kernfold._core.ir.graph import J, Node, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.passes.enclosures import Enclosure, either
from kernfold._pairwise.passes.one_hot import as_spreads, only_component, pick, placed, spread
from kernfold._pairwise.problems.folds import FoldTerm, Sum

# Up to this width, working on every component takes less time than finding the one that counts.
_MAX_DENSE = 8
# A search starts by comparing with so many edges, since that is quicker than loading the few that it needs.
_FAN = 16


def bin_of(value: Node, edges: Node, is_even: bool) -> Node:
    """The bin of a value that lies between the first and the last edge. Any other value gets some bin.

    Edges that are even lie within a quarter of a bin of equal steps, so the nearest one can be computed.
    """
    bins, first = edges.dim - 1, graph.take(edges, 0, 1)
    if is_even and bins > _FAN:
        place = (value - first) * (bins / (graph.take(edges, bins, 1) - first)) + 0.5
        nearest = graph.cast(where(place > 1, where(place < bins - 1, place, bins - 1), 1), "int32")
        return nearest - graph.cast(value < pick(edges, nearest), "int32")
    count = ceil_div(bins, _FAN)
    passed = (graph.cast(graph.take(edges, at, 1) <= value, "int32") for at in range(count, bins, count))
    low = sum(passed, start=graph.const(0, "int32")) * count
    while count > 1:
        middle = graph.apply("minimum", low + count // 2, bins - 1)
        low, count = where(pick(edges, middle) <= value, middle, low), count - count // 2
    return low


class Histogram(Sum):
    """A sum whose term is a `spread`."""

    def masked(self, term: FoldTerm, keep: Node) -> tuple[Node, ...]:
        value, at = term[0].args
        return (spread(where(keep, value, 0), at, term[0].dim),)

    def may_cancel(self, term: FoldTerm) -> bool:
        return False

    def may_need(self, state: FoldTerm, term: Sequence[Enclosure], columns: Node) -> Node:
        """A `spread` is enclosed as its value is. The bin is not known, so only zeros are skipped."""
        return either([term[0].unknown, term[0].low.ne(0), term[0].high.ne(0)])


def scattered(roots: Sequence[Node]) -> list[Node]:
    """The same values, with sums that read or write one component where the others are known to be 0."""

    def summed(value: Node, at: Node, dim: int) -> Node:
        return Histogram()(spread(value, at, dim))[0] if at.axes & J else spread(Sum()(value)[0], at, dim)

    def rule(node: Node) -> Node:
        if node.op == "flat":
            return placed(node)
        if node.op == "reduce" and node.attr in ("add", "or") and node.args[0].dim > _MAX_DENSE:
            return found[0] if (found := only_component(node.args[0])) else node
        if node.op == "part" and type(node.args[0].attr) is Sum and node.dim > _MAX_DENSE:
            if terms := as_spreads(node.args[0].args[0]):
                return total(summed(value, at, node.dim) for at, value in terms.items())
            found = only_component(node.args[0].args[0])
            return Histogram()(spread(*found, node.dim))[0] if found and found[1].axes & J else node
        return node

    may_scatter = any(node.op in ("iota", "flat", "spread") for node in graph.walk(roots))
    return graph.rewrite(roots, rule) if may_scatter else list(roots)
