"""Buffered top-k selection, for a row's k least terms in scratch memory.

    queue += term, if term < the k-th least so far;    list = the k least of merge(list, sort(queue)), once it is full

Insertion takes k steps, and every lane would wait for it. So lanes only queue their candidates, and once one has a
batch, all run an odd-even transposition sort and a bitonic merge, without a branch. Entries are ordered by (value,
index). A NaN is held as the largest value, and so is a missing entry, with an index that follows every other.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from kernfold._core.codegen.vectors import Components, Registers, Stored, assign, long
from kernfold._core.codegen.writer import Local, Writer, in_some_lane, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, where
from kernfold._pairwise.problems.folds import FoldTerm
from kernfold._pairwise.template.layout import WARP, Layout

_MISSING = graph.largest("int32")
# No turn of a loop offers more terms.
_MOST_OFFERED = 32


def _in_order(a: FoldTerm, b: FoldTerm) -> list[FoldTerm]:
    swaps = (b[0] < a[0]) | (b[0].eq(a[0]) & (b[1] < a[1]))
    return [[where(swaps, *parts) for parts in zip(*pair, strict=True)] for pair in ((b, a), (a, b))]


def _neighbours_in_order(entries: Sequence[FoldTerm], first: int) -> list[FoldTerm]:
    ordered = list(entries)
    for at in range(first, len(ordered) - 1, 2):
        ordered[at : at + 2] = _in_order(*ordered[at : at + 2])
    return ordered


class TopKQueue:
    def __init__(self, writer: Writer, layout: Layout, fold: Node, memory: Sequence[Stored]) -> None:
        """`memory` has the values and the indices: those of the list, and then those of the queue."""
        self._writer, self._fold, self._shape, self._whole_warps = writer, fold, layout.lists[fold], layout.whole_warps
        self._memory = self._by_warp(memory)
        self._missing = graph.largest(fold.args[0].dtype), _MISSING
        self._worst, self._count = writer.local(fold.args[0].dtype), writer.local("int32")

    @property
    def registers(self) -> tuple[Local, Local]:
        """All of its state that is not in memory: the k-th least value, and the length of the queue."""
        return self._worst, self._count

    @property
    def _full(self) -> int:
        """The length at which the queue is merged."""
        return self._shape.batch

    def _by_warp(self, memory: Sequence[Stored]) -> Sequence[Stored]:
        """The same memory with a constant stride. Otherwise compilers keep every entry's address in registers."""
        if not self._whole_warps:
            return memory
        skipped = long(self._writer.lane // WARP) * (WARP * (self._shape.size - 1))
        return [part._replace(start=part.start + skipped, stride=long(WARP)) for part in memory]

    def reset(self) -> None:
        writer = self._writer
        with writer.count(self._shape.size) as at:
            for part, value in zip(self._memory, self._missing, strict=True):
                part.write(writer, at, value)
        writer.write(self._worst, self._missing[0])
        writer.write(self._count, int32(0))

    def bound(self) -> list[Node]:
        """A state that turns away the same terms as the list."""
        return [graph.broadcast(self._writer.read(self._worst), self._fold.attr.slots)]

    def offer(self, terms: Sequence[FoldTerm], are_last: bool) -> None:
        """Queue those of at most a batch of terms that may be among the k least. `absorb` merges the last ones."""
        writer, shape, bound = self._writer, self._shape, self.bound()
        tests = [self._scalar(self._fold.attr.may_change(bound, term)) for term in terms]
        with writer.when(in_some_lane(functools.reduce(operator.or_, tests))):
            count = writer.read(self._count)
            for term, test in zip(terms, tests, strict=True):
                passes = test if self._fold.attr.ascending else test & term[0].ne(self._missing[0])
                for part, value in zip(self._memory, term, strict=True):
                    queue = part.part(int32(shape.length), 1).start + long(writer.lane)
                    writer.store(part.buffer, queue + long(count) * part.stride, value, passes)
                count = where(passes, count + 1, count)
            writer.write(self._count, count)
            if not are_last:
                with writer.when(in_some_lane(count >= self._full)):
                    self._flush(shape.batch - 1 + len(terms))

    def _flush(self, most: int) -> None:
        writer, shape = self._writer, self._shape
        queue = self._load(self._memory, int32(shape.length), most)
        self._store(int32(shape.length), queue[shape.batch :] + [self._missing] * shape.batch)
        writer.write(self._count, graph.apply("maximum", writer.read(self._count) - shape.batch, 0))
        self._merge(queue[: shape.batch])
        writer.write(self._worst, self._last())

    def _last(self) -> Node:
        return self._load(self._memory[:1], int32(self._fold.attr.slots - 1), 1)[0][0]

    def absorb(self, memory: Sequence[Stored], is_own: Node) -> None:
        """Merge the list and the queue that a split has left. Of this list's own split, only the queue is left."""
        writer, shape = self._writer, self._shape
        with writer.loop(where(is_own, int32(shape.length), 0), int32(shape.size), int32(shape.batch)) as first:
            batch = self._load(self._by_warp(memory), first, shape.batch)
            # A list ascends, and a queue is filled from its start.
            matters = batch[0][1].ne(_MISSING) & ((first >= shape.length) | (batch[0][0] <= self._last()))
            with writer.when(in_some_lane(matters)):
                self._merge(batch)

    def state(self) -> list[Node]:
        """The list as the fold defines its state, with NaN and the index -1 restored."""
        values, indices = (part.part(int32(0), self._fold.attr.slots).read(self._writer) for part in self._memory)
        is_missing = indices.eq(_MISSING)
        if values.is_float:
            values = where(values.eq(math.inf) & ~is_missing, math.nan, values)
        return [values, where(is_missing, -1, indices)]

    def _merge(self, batch: Sequence[FoldTerm]) -> None:
        """Each batch of the list keeps the lesser half of itself and the new entries, and hands on the rest."""
        writer, shape, size = self._writer, self._shape, self._shape.batch
        held = [Registers([writer.local(arg.dtype) for arg in self._fold.args]) for _ in range(2 * size)]
        kept, carried = held[:size], held[size:]
        self._hold(carried, [(where(value.eq(value), value, self._missing[0]), index) for value, index in batch])
        # Both networks repeat one stage, which keeps the code short.
        with writer.loop(int32(0), int32(size), int32(2)):
            self._hold(carried, _neighbours_in_order(_neighbours_in_order(self._held(carried), 0), 1))
        with writer.loop(int32(0), int32(shape.length), int32(size)) as first:
            self._hold(kept, self._load(self._memory, first, size)[::-1])
            # A bitonic merge, whose stages are alike because each shuffles the two halves together.
            with writer.count(size.bit_length()):
                pairs = map(_in_order, self._held(kept), self._held(carried))
                self._hold(held, [entry for pair in pairs for entry in pair])
            self._store(first, self._held(kept))

    def _held(self, places: Sequence[Registers]) -> list[FoldTerm]:
        return [[self._writer.read(local) for local in place.locals] for place in places]

    def _hold(self, places: Sequence[Registers], entries: Sequence[FoldTerm]) -> None:
        for place, entry in zip(places, entries, strict=True):
            for at, value in enumerate(entry):
                place.write(self._writer, at, value)

    def _load(self, memory: Sequence[Stored], first: Node, count: int) -> list[FoldTerm]:
        parts = [part.part(first, count).read(self._writer) for part in memory]
        return list(zip(*map(Components(self._writer, count, parts).unrolled, parts), strict=True))

    def _store(self, first: Node, entries: Sequence[FoldTerm]) -> None:
        places = [part.part(first, len(entries)) for part in self._memory]
        assign(self._writer, len(entries), places, [graph.cat(part) for part in zip(*entries, strict=True)])

    def _scalar(self, node: Node) -> Node:
        return Components(self._writer, 1, [node]).at(node, 0)


class SortingQueue(TopKQueue):
    """A long list has a queue of its own length, and a bitonic sort in memory: log² k steps for each candidate."""

    @property
    def _full(self) -> int:
        return self._shape.length - _MOST_OFFERED

    def absorb(self, memory: Sequence[Stored], is_own: Node) -> None:
        writer, length = self._writer, int32(self._shape.length)
        with writer.loop(where(is_own, length, 0), length * 2, length) as first:
            with writer.count(length) as at:
                self._store(length + at, self._load(self._by_warp(memory), first + at, 1))
            self._flush(0)

    def _flush(self, most: int) -> None:
        writer, length, last = self._writer, self._shape.length, self._shape.length.bit_length() - 1
        with writer.loop(int32(length), int32(2 * length), int32(1)) as at:
            ((value, index),) = self._load(self._memory, at, 1)
            self._store(at, [(where(value.eq(value), value, self._missing[0]), index)])
        # Each round merges pairs of sorted runs. The last merges the list and the queue, and keeps one half.
        with writer.count(last + 1) as round_, writer.count(round_ + 1) as stage:
            gap, is_last = _power_of_two(round_ - stage), round_.eq(last)
            ends = where(is_last, 0, int32(length)), where(is_last & (stage > 0), length, int32(2 * length))
            with writer.loop(*ends, gap * 2) as first, writer.count(gap) as at:
                places = first + at, first + where(stage.eq(0), gap * 2 - 1 - at, gap + at)
                ordered = _in_order(*(self._load(self._memory, place, 1)[0] for place in places))
                for place, entry in zip(places, ordered, strict=True):
                    self._store(place, [entry])
        with writer.loop(int32(length), int32(2 * length), int32(1)) as at:
            self._store(at, [self._missing])
        writer.write(self._count, int32(0))
        writer.write(self._worst, self._last())


def _power_of_two(exponent: Node) -> Node:
    factors = (where((exponent // 2**bit % 2).eq(1), int32(2**2**bit), 1) for bit in range(5))
    return functools.reduce(operator.mul, factors)
