"""Packet traversal of a bounding volume hierarchy (BVH) over the columns, which lie in Morton order.

A node is the bounding box of a run of 32, 256, 2048 or 16384 columns. A warp enters it only if, for one of its rows i,
the interval F(x[i], box) may change the fold's state. Children are taken in the order nearest ^ 0, nearest ^ 1, ...,
so that near boxes tighten the state and rule out far ones, as in a k-d tree.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping

from kernfold._core.codegen.vectors import array, long
from kernfold._core.codegen.writer import Buffer, Writer, in_some_lane, int32
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.passes.enclosures import Enclosure, box
from kernfold._pairwise.problems.pruning import LEVELS


class BvhTraversal:
    def __init__(
        self,
        writer: Writer,
        boxes: Mapping[Node, tuple[Buffer, Node]],
        columns: Node,
        home: Node,
        matters: Callable[[Mapping[Node, Enclosure]], Node],
    ) -> None:
        """`boxes` has, for each operand of the columns, the buffer of its boxes and where they start in it."""
        self._writer, self._boxes, self._columns, self._home, self._matters = writer, boxes, columns, home, matters
        self._counts = [(columns - 1) // length + 1 for length in LEVELS]
        self._starts = list(itertools.accumulate(self._counts, initial=int32(0)))

    @contextlib.contextmanager
    def tiles(self) -> Iterator[tuple[Node, Node]]:
        """Loop over the boxes just above the leaves, as (first column, last)."""
        writer, top = self._writer, len(LEVELS) - 1
        with contextlib.ExitStack() as stack:
            step, count = stack.enter_context(writer.count(self._counts[top])), self._counts[top]
            at = stack.enter_context(self._if_needed(top, (self._home // LEVELS[top] + step) % count))
            for level in reversed(range(1, top)):
                at = stack.enter_context(self._children(level, at))
            first = at * LEVELS[1]
            yield first, first + apply("minimum", self._columns - first, LEVELS[1])

    @contextlib.contextmanager
    def leaves(self, first: Node, count: Node) -> Iterator[tuple[Node, Node]]:
        """Loop over the leaves of one tile, as offsets into it."""
        with self._children(0, first // LEVELS[1]) as at:
            begin = at * LEVELS[0] - first
            yield begin, apply("minimum", begin + LEVELS[0], count)

    @contextlib.contextmanager
    def _children(self, level: int, parent: Node) -> Iterator[Node]:
        fan = LEVELS[level + 1] // LEVELS[level]
        with self._writer.count(fan) as step:
            nearest = self._home // LEVELS[level] % fan
            exclusive_or = (nearest | step) - (nearest & step)
            with self._if_needed(level, parent * fan + exclusive_or) as at:
                yield at

    @contextlib.contextmanager
    def _if_needed(self, level: int, at: Node) -> Iterator[Node]:
        row = long(self._starts[level] + apply("minimum", at, self._counts[level] - 1))
        enclosures = {
            node: box(*(array(buffer, node.dim, start + (row * 2 + end) * node.dim, long(1)) for end in range(2)))
            for node, (buffer, start) in self._boxes.items()
        }
        with self._writer.when(in_some_lane((at < self._counts[level]) & self._matters(enclosures))):
            yield at
