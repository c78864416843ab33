"""Loop fission, for a pair's work that reads more of its row's values than the registers hold.

    for j in group: t[j] = F1(x1[i], y[j]);    for j in group: state ⊕= F2(x2[i], t[j])

Each phase then loads its own share of those values once for a group of columns, and not once for each pair.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen.vectors import Stored, assign, long
from kernfold._core.codegen.writer import Writer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import J, Node, apply
from kernfold._pairwise.template.layout import LARGE, MAX_THREADS, Layout, scratch_dtype

_GROUP, _LONG_GROUP = 32, 64
# Up to so many row values are left to the register allocator. It keeps none across the pieces of a large kernel.
_MAX_HELD, _MAX_HELD_IN_PIECES = 192, 32
# A phase ends once it has read so many row values, or has so many operations.
_VALUES, _OPERATIONS = 96, 400
# What a phase leaves for the next goes through memory. So a cut pays only where that is little.
_MAX_CARRIED = 8


class _Slot(NamedTuple):
    """An array that holds a value for each column of a group."""

    position: int
    turn: int
    dtype: str
    dim: int


class Phases:
    def __init__(self, writer: Writer, layout: Layout, terms: Sequence[Node], shared_bytes: int) -> None:
        self._writer, self._unroll = writer, layout.tiling.unroll
        # Several rows or columns at once mean that the work is short.
        is_single = layout.tiling.rows == layout.tiling.columns == 1 and not layout.problem.packed
        self.cuts = _cuts(terms, layout.row_values, self._unroll) if is_single else []
        # A phase writes over what it has read. But a wide vector is still read while it is written, so it has two.
        slots = [
            {
                node: _Slot(position, phase % 2 * (node.dim > self._unroll), scratch_dtype(node), node.dim)
                for position, node in enumerate(cut)
            }
            for phase, cut in enumerate(self.cuts)
        ]
        distinct = dict.fromkeys(slot for own in slots for slot in own.values())
        # A GPU's private arrays are pushed out of its caches by the row's values, so shared memory is faster.
        column_bytes = MAX_THREADS * sum(slot.dim * np.dtype(slot.dtype).itemsize for slot in distinct)
        fitting = [group for group in (_GROUP, _LONG_GROUP) if group * column_bytes <= shared_bytes]
        self._group = max(fitting, default=_GROUP)
        arrays = {slot: self._array(slot.dtype, self._group * slot.dim, bool(fitting)) for slot in distinct}
        self._places = [{node: arrays[slot] for node, slot in own.items()} for own in slots]

    def _array(self, dtype: str, length: int, is_shared: bool) -> Stored:
        if is_shared:
            return Stored(self._writer.shared(dtype, length * MAX_THREADS), length, long(0), long(MAX_THREADS))
        buffer, stride = self._writer.private(dtype, length)
        return Stored(buffer, length, long(0), long(stride))

    @contextlib.contextmanager
    def last(
        self, begin: Node, end: Node, bind: Callable[[Node], dict[Node, Node]]
    ) -> Iterator[tuple[Node, dict[Node, Node]]]:
        """Loop over some columns, and give each with what the earlier phases have made of it."""
        writer = self._writer

        def places(phase: int, at: Node) -> dict[Node, Stored]:
            return {node: each.part((at - first) * node.dim, node.dim) for node, each in self._places[phase].items()}

        def carried(phase: int, at: Node) -> dict[Node, Node]:
            return {node: graph.cast(place.read(writer), node.dtype) for node, place in places(phase, at).items()}

        with writer.loop(begin, end, int32(self._group)) as first:
            stop = writer.let(first + apply("minimum", end - first, self._group))
            for phase, cut in enumerate(self.cuts):
                with writer.apart(), writer.loop(first, stop, int32(1)) as at:
                    values = graph.substitute(cut, bind(at) | (carried(phase - 1, at) if phase else {}))
                    stored = [graph.cast(value, scratch_dtype(value)) for value in values]
                    assign(writer, self._unroll, list(places(phase, at).values()), stored)
            with writer.loop(first, stop, int32(1)) as at:
                yield at, carried(-1, at)


def _cuts(terms: Sequence[Node], row_values: Sequence[Node], unroll: int) -> list[list[Node]]:
    """For each phase but the last, the nodes that the later ones need from it or from those before it."""
    held = {node for node in row_values if node.dim <= unroll}
    count = sum(node.dim for node in held)
    if count <= _MAX_HELD_IN_PIECES or (count <= _MAX_HELD and graph.size(terms, unroll) <= LARGE):
        return []
    order = [node for node in graph.walk(terms, lambda node: not node.axes & J) if node.axes & J and node.args]
    last_use: dict[Node, Node | None] = {arg: node for node in order for arg in node.args}
    last_use |= dict.fromkeys(terms)
    found: list[list[Node]] = []
    # Dictionaries keep their order, so the kernel's text is the same in every process.
    live: dict[Node, None] = {}
    read: set[Node] = set()
    operations = 0
    for node in order:
        is_full = sum(value.dim for value in read) >= _VALUES or operations >= _OPERATIONS
        if is_full and _is_little(live):
            found.append(list(live))
            read, operations = set(), 0
        for arg in node.args:
            if last_use.get(arg) is node:
                live.pop(arg, None)
        live[node], operations = None, operations + 1
        read.update(held.intersection(node.args))
    # The last phase folds the terms, so it cannot be compiled apart, and had better be short.
    return [*found, list(live)] if found and _is_little(live) else found


def _is_little(nodes: Collection[Node]) -> bool:
    return len(nodes) <= _MAX_CARRIED and sum(node.dim for node in nodes) <= _MAX_CARRIED
