"""Packet traversal of a bounding volume hierarchy (BVH) over the columns, which lie in Hilbert order.

A node is the bounding box of a run of 32, 256, 2048 or 16384 columns. A warp enters it only if, for one of its rows i,
the interval F(x[i], box) may change the fold's state. Children are taken in the order nearest ^ 0, nearest ^ 1, ...,
so that near boxes tighten the state and rule out far ones, as in a k-d tree. With ranges, each interval of
columns is sorted apart, and is traversed by itself.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernfold._core.codegen.vectors import Components, Registers, array, assign, long
from kernfold._core.codegen.writer import Buffer, Writer, in_some_lane, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._pairwise.passes import piecewise
from kernfold._pairwise.passes.enclosures import FALSE, TRUE, Enclosure, box
from kernfold._pairwise.problems import pruning
from kernfold._pairwise.problems.pruning import LEVELS
from kernfold._pairwise.template.bvh import exclusive_or
from kernfold._pairwise.template.layout import MAX_UNROLL


class BvhTraversal:
    def __init__(
        self,
        writer: Writer,
        unroll: int,
        boxes: Mapping[Node, tuple[Buffer, Node]],
        columns: Node,
        terms: Sequence[Node],
        row: Mapping[Node, Node],
        states: Callable[[], Mapping[Node, Sequence[Node]]],
    ) -> None:
        """`boxes` has, for each operand of the columns, the buffer of its boxes and where they start in it. `row` binds
        what depends on a lane's row, and `states` reads the folds' states as they are."""
        self._writer, self._boxes, self._columns, self._row, self._states = writer, boxes, columns, row, states
        self._unroll = unroll
        self._jumps = {
            node: Registers([writer.local(node.dtype) for _ in range(node.dim)]) for node in piecewise.jumps(terms)
        }
        # If the terms have jumps, whether the box that was last entered holds none for any lane.
        self.is_steady: Node | None = None
        counts = ((columns - 1) // length + 1 for length in LEVELS)
        self._starts = list(itertools.accumulate(counts, initial=int32(0)))

    @contextlib.contextmanager
    def tiles(self, first: Node, last: Node, home: Node, member: Node | None) -> Iterator[tuple[Node, Node]]:
        """Loop over the boxes just above the leaves, from the column `home` outward, and give their columns from
        `first` to `last`. Only the lanes where `member` holds have a say."""
        writer, top, final = self._writer, len(LEVELS) - 1, apply("maximum", last - 1, 0)
        self._member, self._home = member, apply("minimum", apply("maximum", home, first), final)
        self._ends = [(first // length, final // length) for length in LEVELS]
        with contextlib.ExitStack() as stack:
            least, greatest = self._ends[top]
            count = where(first < last, greatest - least + 1, 0)
            step = stack.enter_context(writer.count(count))
            at = stack.enter_context(self._if_needed(top, least + (self._home // LEVELS[top] - least + step) % count))
            for level in reversed(range(1, top)):
                at = stack.enter_context(self._children(level, at))
            start = at * LEVELS[1]
            yield apply("maximum", start, first), start + apply("minimum", last - start, LEVELS[1])

    @contextlib.contextmanager
    def leaves(self, first: Node, count: Node) -> Iterator[tuple[Node, Node]]:
        """Loop over the leaves of one tile, as offsets into it."""
        with self._children(0, first // LEVELS[1]) as at:
            begin = at * LEVELS[0] - first
            yield apply("maximum", begin, 0), apply("minimum", begin + LEVELS[0], count)

    @contextlib.contextmanager
    def _children(self, level: int, parent: Node) -> Iterator[Node]:
        fan = LEVELS[level + 1] // LEVELS[level]
        with self._writer.count(fan) as step:
            nearest = self._home // LEVELS[level] % fan
            with self._if_needed(level, parent * fan + exclusive_or(nearest, step)) as at:
                yield at

    def steady(self) -> dict[Node, Node]:
        """The constant of each jump, where `is_steady` holds."""
        return {node: place.read(self._writer) for node, place in self._jumps.items()}

    @contextlib.contextmanager
    def _if_needed(self, level: int, at: Node) -> Iterator[Node]:
        writer, (least, greatest), inherited = self._writer, self._ends[level], self.is_steady
        if inherited is None:
            matters = self._matters(level, at, {})
        else:
            answer = writer.local("bool")
            with writer.when(inherited):
                writer.write(answer, self._matters(level, at, self.steady()))
            with writer.when(~inherited):
                writer.write(answer, self._matters(level, at, {}))
            matters = writer.read(answer)
        is_needed = (at >= least) & (at <= greatest) & matters
        with writer.when(in_some_lane(is_needed & self._member if self._member else is_needed)):
            if self._jumps:
                self.is_steady = self._settle(level, at)
            yield at

    def _settle(self, level: int, at: Node) -> Node:
        """Keep the jumps' constants in a box, unless those of the box round it stand, and say whether they hold."""
        writer, is_steady = self._writer, self._writer.local("bool")
        writer.write(is_steady, TRUE)
        with contextlib.nullcontext() if self.is_steady is None else writer.when(~self.is_steady):
            varies, values = piecewise.constants(list(self._jumps), self._enclosures(level, at))
            assign(writer, MAX_UNROLL, list(self._jumps.values()), graph.substitute(values, self._row))
            with writer.when(in_some_lane(self._in_row(varies))):
                writer.write(is_steady, FALSE)
        return writer.read(is_steady)

    def _matters(self, level: int, at: Node, steady: Mapping[Node, Node]) -> Node:
        return self._in_row(pruning.matters(self._states(), self._enclosures(level, at), self._columns, steady))

    def _in_row(self, condition: Node) -> Node:
        (bound,) = graph.substitute([condition], self._row)
        return Components(self._writer, self._unroll, [bound]).at(bound, 0)

    def _enclosures(self, level: int, at: Node) -> dict[Node, Enclosure]:
        # Named anew, so that nothing which depends on it is computed before the branch that needs it.
        at = self._writer.symbol(self._writer.value(at), at.dtype, bool(at.axes))
        row = long(self._starts[level] + apply("minimum", at, self._ends[level][1]))
        return {
            node: box(*(array(buffer, node.dim, start + (row * 2 + end) * node.dim, long(1)) for end in range(2)))
            for node, (buffer, start) in self._boxes.items()
        }
