"""Shared-memory tiling: a GPU block computes what depends on j alone once for a tile of columns, for all its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from kernfold._core.codegen.vectors import Components
from kernfold._core.codegen.writer import Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import J, Node, apply
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.template.layout import PACK


class SharedTile:
    def __init__(self, writer: Writer, terms: Sequence[Node], unroll: int, length: int, shared_bytes: int) -> None:
        self._writer, self._unroll = writer, unroll
        found = graph.frontier(terms, lambda n: n.axes == J and n.is_float and n.dim <= unroll and n.op != "broadcast")
        self._dtype = min((node.dtype for node in found), default="float32")
        itemsize = np.dtype(self._dtype).itemsize
        # What does not fit in the shortest tile is computed again for each pair.
        self._starts: dict[Node, int] = {}
        width = 0
        for node in found:
            if node.dtype == self._dtype and (width + node.dim + 4) * itemsize * min(length, PACK) <= shared_bytes:
                self._starts[node] = width
                width += node.dim
        # Padding lets the compiler use the widest loads.
        self._width = width if width <= 2 else ceil_div(width, 4) * 4
        while self._width * itemsize * length > shared_bytes:
            length //= 2
        self.length, self.bytes = length, self._width * itemsize * length
        self._buffer = writer.shared(self._dtype, self._width * length) if width else None

    def fill(self, count: Node, bind: Callable[[Node], dict[Node, Node]]) -> None:
        writer = self._writer
        if self._buffer is None:
            return
        with writer.loop(int32(0), count, writer.lanes) as first:
            at = first + writer.lane
            values = graph.substitute(list(self._starts), bind(apply("minimum", at, count - 1)))
            components = Components(writer, self._unroll, values)
            for start, value in zip(self._starts.values(), values, strict=True):
                for offset, scalar in enumerate(components.unrolled(value), start):
                    writer.store(self._buffer, at * self._width + offset, scalar, at < count)
        writer.barrier()

    def read(self, at: Node) -> dict[Node, Node]:
        if self._buffer is None:
            return {}
        return {
            node: graph.cat([load(self._buffer, at * self._width + (start + c)) for c in range(node.dim)])
            for node, start in self._starts.items()
        }

    def release(self) -> None:
        if self._buffer is not None:
            self._writer.barrier()
