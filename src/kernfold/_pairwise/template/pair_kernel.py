"""The kernels of a separated sum, inside the far field's own programs: their values, and their bounds over boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.passes.enclosures import CUTTING, FALSE, Enclosure, either, enclose
from kernfold._pairwise.passes.smoothness import is_smooth
from kernfold._pairwise.problems.problem import operand
from kernfold._pairwise.problems.separation import Separation
from kernfold._pairwise.template.tables import Table


class Box(NamedTuple):
    low: Node
    high: Node

    @classmethod
    def of(cls, boxes: Table, cell: Node) -> Box:
        ends = boxes.parts(cell)
        return cls(graph.cat(ends[: len(ends) // 2]), graph.cat(ends[len(ends) // 2 :]))

    @property
    def size(self) -> Node:
        return graph.reduce("maximum", self.high - self.low)

    @property
    def middle(self) -> Node:
        return self.low / 2 + self.high / 2

    def gap(self, other: Box) -> Node:
        apart = apply("maximum", apply("maximum", self.low - other.high, other.low - self.high), 0)
        return apply("sqrt", graph.reduce("add", apart * apart))


def parameters(separation: Separation) -> list[Node]:
    """The operands that these kernels take after their other inputs, each as a table of one row."""
    nodes = graph.walk([*separation.kernels, *separation.diagonals])
    return [node for node in nodes if node.op == "operand" and not node.axes]


class PairKernel:
    """All of a sum's kernels as one vector, at points or over boxes."""

    def __init__(self, separation: Separation, tables: Sequence[Table]) -> None:
        self._values = graph.cat(separation.kernels)
        self._x, self._y = separation.x, separation.y
        self.known = {node: table.row(0) for node, table in zip(parameters(separation), tables, strict=True)}
        # Intervals are taken over what depends on j.
        self._boxed_x = operand(self._x.attr.position, "j", self._x.dim, self._x.dtype)
        (self._boxed,) = graph.substitute([self._values], {self._x: self._boxed_x})

    def at(self, x: Node, y: Node) -> Node:
        return graph.substitute([self._values], {self._x: x, self._y: y, **self.known})[0]

    def _boxes(self, x: Box, y: Box) -> Mapping[Node, Enclosure]:
        return {self._boxed_x: Enclosure(*x), self._y: Enclosure(*y)}

    def is_smooth(self, x: Box, y: Box) -> Node:
        return graph.substitute([is_smooth([self._boxed], self._boxes(x, y))], self.known)[0]

    def is_below(self, x: Box, y: Box, limits: Node) -> Node:
        if not any(node.op in CUTTING and node.axes for node in graph.walk([self._values])):
            return FALSE
        (bounds,) = enclose([self._boxed], self._boxes(x, y))
        return graph.substitute([~either([bounds.unknown, ~(bounds.magnitude <= limits)])], self.known)[0]
