"""A problem's expressions as a CPU kernel computes them, with its lengths and tables as arguments."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernfold._attention.backends.printer import Printer
from kernfold._attention.problems.band import Band
from kernfold._attention.problems.dense import Attention, Shape, split_weight
from kernfold._core.codegen.rows import entry
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.lengths import Length
from kernfold._core.runtime.launch import Shaped, dtype_name

TRUE = graph.const(True, "bool")


class Tap(NamedTuple):
    """A place at which the logit reads a table whose cotangent is wanted."""

    table: int
    address: Node
    slope: Node


class Pairs(NamedTuple):
    logit: Node
    factor: float
    keep: Node  # It is true if the band is the whole mask.
    band: Band | None  # A paged call has its own.
    survives: Node
    weight: Node  # of the pairs that survive dropout
    sink: Node
    # Only the backward pass has these.
    slope: Node | None = None
    taps: tuple[Tap, ...] = ()


class Captured(Printer):
    """Makes arguments of the integers and the tables that expressions read, and collects them by name."""

    def __init__(self, shape: Shape, tables: Sequence[Shaped]) -> None:
        super().__init__((), shape)
        # A lookup that two expressions share stays one node.
        self._tables, self._rule = tables, functools.cache(self._with_arguments)
        self.arguments: dict[str, Shaped | int] = {}

    def variable(self, node: Node, is_stride: bool = False) -> Node:
        is_integer = node.op == "const" and node.dtype in ("int32", "int64")
        return graph.cast(self._argument(node.attr), node.dtype) if is_integer and not node.equals(0) else node

    def _argument(self, value: int) -> Node:
        self.arguments[name := f"captured{len(self.arguments)}"] = value
        return graph.make("symbol", (), name, 1, "int64", 0)

    def pairs(
        self, located: Attention, band: Band | None, is_banded: bool, summed: Sequence[int] | None = None
    ) -> Pairs:
        """With `summed`, the tables whose cotangents are wanted, they have derivatives too."""
        slope, by_fetch = (None, {}) if summed is None else located.slopes(summed)
        survives, weight = split_weight(located.weight)
        keep = TRUE if is_banded else located.keep

        def printed(root: Node) -> Node:
            return graph.rewrite(self.hoisted(root), self._rule)[0]

        def tap(fetch: Node, by_entry: Node) -> Tap:
            start, offset = printed(fetch).args
            return Tap(fetch.attr, start + long(offset), printed(by_entry))

        if band is not None:
            limits = (graph.cast(self._argument(x.attr), x.dtype) if x.op == "const" else printed(x) for x in band[:-1])
            band = Band._make([*limits, TRUE])
        return Pairs(
            printed(located.logit),
            located.factor,
            printed(keep),
            band,
            printed(survives),
            printed(weight),
            printed(located.sink),
            slope and printed(slope),
            tuple(tap(*each) for each in by_fetch.items()),
        )

    def _with_arguments(self, node: Node) -> Node:
        if node.op == "const" and isinstance(node.attr, Length):
            return self.variable(node)
        if node.op != "fetch":
            return node
        (row, offset), name = node.args, f"table{node.attr}"
        self.arguments[name] = table = self._tables[node.attr]
        start = long(0) if row.equals(0) else long(row) * self._argument(self._shape.matrix(node.attr)[1])
        return entry(Buffer(name, dtype_name(table)), start, offset, node.dtype)


def at(root: Node, given: Mapping[Node, Node]) -> Node:
    """An expression with values for its indices. A user's integers wrap."""
    (root,) = graph.substitute([root], given)
    return graph.rewrite(
        [root], lambda x: graph.apply("wrapping_add", *x.args) if x.op == "add" and not x.is_float else x
    )[0]


def reads(root: Node, leaf: Node) -> bool:
    return leaf in graph.walk([root])
