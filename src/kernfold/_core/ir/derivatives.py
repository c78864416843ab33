"""Forward and reverse differentiation of the graph."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, Operand
from kernfold._core.ir.primitives import PRIMITIVES, Only, Partial

# How a derivative is multiplied by a factor of a partial one.
Multiply = Callable[[Node, Operand], Node]
# One reads a vector's component, and the other writes it among zeros. They are linear, and each other's transposes.
_INDEXED = {"pick": "spread", "spread": "pick"}


def total(nodes: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, nodes)


def _edges(node: Node) -> list[tuple[Node, Partial]]:
    """The nodes to which a node's derivative passes, each with its partial. It is no slice or concatenation."""
    edges = list(zip(node.args, _partials(node), strict=True))
    if node.op == "div":
        # The slope in a divisor such as x⁶ leaves the range long before the slope in x does.
        edges[1:] = [(factor, [-count, node, 1 / factor]) for factor, count in _factors(node.args[1]).items()]
    return [edge for edge in edges if edge[1] is not None]


def _factors(product: Node) -> Mapping[Node, int]:
    """The factors of a product, with their exponents."""
    counts = collections.Counter([product])
    for node in reversed(graph.walk([product], lambda node: node.op != "mul")):
        if node.op == "mul":
            count = counts.pop(node)
            for arg in node.args:
                counts[arg] += count
    return counts


def _partials(node: Node) -> Sequence[Partial]:
    if node.op == "broadcast" or (node.op == "reduce" and node.attr == "add"):
        return (1,)
    if node.op == "reduce":
        (arg,) = node.args
        return (Only(graph.iota(arg.dim).eq(graph.first_best(node.attr, arg))),)
    rule = PRIMITIVES[node.op].partials
    return rule(node, *node.args) if rule else (None,) * len(node.args)


class _Flow(NamedTuple):
    """A derivative on its way through the graph. Where `live` is false it is zero, whatever `value` holds."""

    value: Node
    live: Node | None = None

    def masked(self) -> Node:
        return self.value if self.live is None else graph.where(self.live, self.value, 0)

    def part(self, start: int, dim: int) -> _Flow:
        live = self.live if self.live is None or self.live.dim == 1 else graph.take(self.live, start, dim)
        return _Flow(graph.take(self.value, start, dim), live)

    def through(self, partial: Partial, product: Multiply, backward: bool = False) -> _Flow:
        assert partial is not None
        live = self.live
        if isinstance(partial, Only):
            if not partial.condition.equals(True):
                live = partial.condition if live is None else live & partial.condition
            partial = partial.factor
        factors = partial if isinstance(partial, list) else [partial]
        return _Flow(functools.reduce(product, factors[::-1] if backward else factors, self.value), live)

    def fitted(self, like: Node, dim: int) -> _Flow:
        """Broadcast or sum a flow of `dim` components, so that it is a derivative of `like`."""
        value, live = graph.broadcast(self.value, max(dim, like.dim)), self.live
        if live is not None and live.op == "broadcast":
            live = live.args[0]
        if value.dim > like.dim:
            if live is not None and live.dim > 1:
                value, live = graph.where(live, value, 0), graph.reduce("or", live)
            value = graph.reduce("add", value)
        return _Flow(graph.cast(value, like.dtype), live)


def _joined(flows: Sequence[_Flow]) -> _Flow:
    lives = [flow.live for flow in flows]
    if all(live is lives[0] for live in lives):
        return _Flow(total(flow.value for flow in flows), lives[0])
    anywhere = None if None in lives else functools.reduce(operator.or_, lives)
    return _Flow(total(flow.masked() for flow in flows), anywhere)


def forward(roots: Sequence[Node], seeds: Mapping[Node, Node], product: Multiply = graph.times) -> list[Node | None]:
    """The tangent of each root, given those that start at some nodes. None stands for zero."""
    tangents = dict(seeds)
    for node in graph.walk(roots, lambda node: not node.is_float):
        if not node.is_float or not any(arg in tangents for arg in node.args):
            continue
        if node.op in ("slice", "cat", "settled"):
            parts = [tangents.get(arg) or graph.zeros(arg) for arg in node.args]
            tangents[node] = graph.rebuild(node, parts)
            continue
        if node.op in _INDEXED:
            tangents[node] = graph.rebuild(node, [tangents[node.args[0]], node.args[1]])
            continue
        flows = [
            _Flow(tangents[arg]).through(partial, product).fitted(node, max(arg.dim, node.dim))
            for arg, partial in _edges(node)
            if arg in tangents
        ]
        if flows:
            passed_on = _joined(flows).masked()
            tangents[node] = passed_on + seeds[node] if node in seeds else passed_on
    return [tangents.get(root) for root in roots]


def reverse(
    seeds: Sequence[tuple[Node, Node]],
    leaves: Iterable[Node],
    stop: Callable[[Node], bool] = lambda node: False,
    product: Multiply = operator.mul,
) -> dict[Node, Node]:
    """The cotangent of each leaf that is reached, given (root, cotangent) pairs.

    A condition travels with each cotangent and is applied at the leaves,
    so that the NaN of a branch that was not taken never meets a zero.
    """
    wanted = set(leaves)
    order = graph.walk([root for root, _ in seeds], stop)
    active = set(wanted)
    for node in order:
        if node.is_float and not stop(node) and any(arg in active for arg in node.args):
            active.add(node)

    arriving: dict[Node, list[tuple[int, _Flow]]] = {}  # each with the component at which it starts
    for root, cotangent in seeds:
        if root in active:
            arriving.setdefault(root, []).append((0, _Flow(cotangent)))
    cotangents = {}
    for node in reversed(order):
        if node not in arriving:
            continue
        flow = _assembled(node, arriving.pop(node))
        if node in wanted:
            cotangents[node] = flow.masked()
            continue
        for arg, onward in _onward(node, flow, active, product):
            if arg in active:
                arriving.setdefault(arg, []).append((node.attr if node.op == "slice" else 0, onward))
    return cotangents


def _assembled(node: Node, pieces: Sequence[tuple[int, _Flow]]) -> _Flow:
    """One flow for all of `node`, from flows for parts of it. What none of them covers is dead."""
    cuts = sorted({0, node.dim, *(start + end for start, flow in pieces for end in (0, flow.value.dim))})
    covering: list[list[_Flow]] = [[] for _ in cuts[1:]]
    for start, flow in pieces:
        for at in range(bisect.bisect_left(cuts, start), bisect.bisect_left(cuts, start + flow.value.dim)):
            covering[at].append(flow.part(cuts[at] - start, cuts[at + 1] - cuts[at]))
    segments = [
        _joined(flows)
        if flows
        else _Flow(graph.take(graph.zeros(node), start, end - start), graph.const(False, "bool"))
        for flows, (start, end) in zip(covering, itertools.pairwise(cuts), strict=True)
    ]
    value, lives = graph.cat([segment.value for segment in segments]), [segment.live for segment in segments]
    if len(lives) == 1 or all(live is lives[0] and (live is None or live.dim == 1) for live in lives):
        return _Flow(value, lives[0])
    everywhere = graph.const(True, "bool")
    return _Flow(value, graph.cat([graph.broadcast(each.live or everywhere, each.value.dim) for each in segments]))


def _onward(node: Node, flow: _Flow, active: set[Node], product: Multiply) -> list[tuple[Node, _Flow]]:
    if node.op == "slice":
        return [(node.args[0], flow)]
    if node.op == "cat":
        starts = itertools.accumulate((arg.dim for arg in node.args), initial=0)
        return [(arg, flow.part(start, arg.dim)) for start, arg in zip(starts, node.args, strict=False)]
    if node.op in _INDEXED:
        arg, at = node.args
        transposed = graph.make(_INDEXED[node.op], (flow.masked(), at), node.attr, arg.dim, arg.dtype)
        return [(arg, _Flow(transposed))]
    edges = ((arg, partial) for arg, partial in _edges(node) if arg in active)
    return [(arg, flow.through(partial, product, backward=True).fitted(arg, node.dim)) for arg, partial in edges]
