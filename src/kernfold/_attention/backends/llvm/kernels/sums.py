"""Sums over several blocks, in a fixed order: of the splits of a softmax, and of the copies of a cotangent."""

from __future__ import annotations

from kernfold._attention.backends.llvm.kernels.base import FLOAT, ZERO, Kernel, greatest, narrow
from kernfold._attention.backends.llvm.kernels.softmax import weight
from kernfold._core.codegen.rows import least
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where

# The entries that a block of `AddCopies` takes of each result.
SHARE = 1 << 14


class Merge(Kernel):
    """A block merges the splits of one token into the first."""

    def _block(self) -> None:
        with self.writer.count(narrow(self.heads)) as head:
            self._merge(long(self.writer.block) * self.heads + long(head))

    def _merge(self, place: Node) -> None:
        writer, width, splits = self.writer, self.spec.value_width, self.size("splits")
        shifts, totals, out = (self.arrays[name] for name in ("shift", "total", "out"))

        def own(split: Node) -> Node:
            return place + long(split) * self.sizes["all_tokens"] * self.heads

        def mass(split: Node) -> Node:
            return weight(writer.scalar(shifts, own(split)), shift, self.pairs.factor) * writer.scalar(
                totals, own(split)
            )

        running = writer.holding(writer.scalar(shifts, place))
        with writer.count(splits) as split:
            writer.update(running, "maximum", writer.scalar(shifts, own(split)))
        shift = writer.first_lane(writer.read(running))
        writer.write(running, ZERO)
        with writer.count(splits) as split:
            writer.update(running, "add", mass(split))
        total = writer.first_lane(writer.read(running))
        with writer.count(splits) as split:
            share = where(total.eq(0), 0, mass(split) / total)
            with self.chunks(width) as first:
                part, so_far = (self.load_part(out, width, each, first) for each in (own(split), place))
                self.store_part(out, width, place, first, apply("fma", part, share, where(split > 0, so_far, 0)))
        writer.store_scalar(shifts, place, shift)
        writer.store_scalar(totals, place, total)


class AddCopies(Kernel):
    def _block(self) -> None:
        writer, start = self.writer, long(self.writer.block) * SHARE
        for name in (each.removesuffix("_copies") for each in self.arrays if each.endswith("_copies")):
            count = narrow(least(greatest(self.sizes[f"{name}_size"] - start, 0), SHARE))
            with writer.loop(int32(1), self.size(f"{name}_count"), int32(1)) as number:
                result, copy = (writer.moved(each, start) for each in (self.arrays[name], self.own_copy(name, number)))
                with writer.loop(int32(0), count, int32(self.lanes)) as first:
                    total = writer.row(result, first, count - first) + writer.row(copy, first, count - first)
                    writer.store_row(result, first, total, count - first)


class TableSums:
    """A block's cotangents of the tables. Where pairs share an entry they mostly cancel, and so are float64."""

    def __init__(self, kernel: Kernel) -> None:
        self._writer, summed = kernel.writer, kernel.spec.summed
        self._copies = {table: kernel.own_copy(f"sums{table}", kernel.writer.block) for table, _ in summed}
        self._shared = {table: kernel.size(f"sums{table}_size") for table, is_shared in summed if is_shared}
        if not summed:
            return
        writer, parts = self._writer, [("float64", size) for size in self._shared.values()]
        of_lanes = ("int64", kernel.lanes), ("float64", kernel.lanes)
        *wide, self._addresses, self._parts = writer.workspaces(*parts, *of_lanes)
        self._totals = self._copies | dict(zip(self._shared, wide, strict=True))
        for table, size in self._shared.items():
            with writer.count(size) as index:
                writer.store_scalar(self._totals[table], index, graph.const(0, "float64"))

    def add(self, table: int, addresses: Node, parts: Node) -> None:
        writer, totals = self._writer, self._totals[table]

        def add(address: Node, part: Node) -> None:
            writer.store_scalar(totals, address, writer.scalar(totals, address) + graph.cast(part, totals.dtype))

        if not addresses.axes:
            return add(addresses, writer.across("add", parts))
        writer.store(self._addresses, long(0), addresses)
        writer.store(self._parts, long(0), parts)
        with writer.count(writer.lanes) as lane:
            return add(writer.scalar(self._addresses, lane), writer.scalar(self._parts, lane))

    def store(self) -> None:
        for table, size in self._shared.items():
            with self._writer.count(size) as index:
                total = self._writer.scalar(self._totals[table], index)
                self._writer.store_scalar(self._copies[table], index, graph.cast(total, FLOAT))
