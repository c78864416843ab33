"""Attention of a few rows, which takes as long as reading the keys and values does. They are read once, in place.

A block has one split of a sequence's keys, for all the heads, since those lie side by side. In the two products the
lanes hold a vector's components, and in the softmax they hold keys.
"""

from __future__ import annotations

import math

from kernfold._attention.backends.llvm.kernels.base import FALSE, FLOAT, ZERO, Kernel, Sequence, rounded_up
from kernfold._attention.backends.llvm.kernels.pairs import TRUE
from kernfold._attention.backends.llvm.kernels.softmax import LEFT_OUT, Softmax, skipping, weight
from kernfold._core.codegen import gemm
from kernfold._core.codegen.rows import least
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, int32
from kernfold._core.ir.graph import Node, apply, where
from kernfold._core.sizes import ceil_div

# The most rows that share a load.
_TOGETHER = 4


class Decode(Kernel):
    def _block(self) -> None:
        writer, spec, splits = self.writer, self.spec, self.size("splits")
        self._together = ceil_div(spec.few_rows, ceil_div(spec.few_rows, _TOGETHER))
        # The keys, or the registers of a value, that the products take at once.
        self._vectors = 4 if 4 * (self._together + 1) + 2 <= spec.processor.vector_registers else 2
        sequence = self.sequence(writer.block // splits)
        rows = sequence.tokens * spec.group
        with writer.when((rows > 0) & (rows <= spec.few_rows)):
            self._attend(sequence, rows, writer.block % splits)

    def _attend(self, sequence: Sequence, rows: Node, split: Node) -> None:
        writer, spec, together, key_heads = self.writer, self.spec, self._together, self.size("key_heads")
        height = rounded_up(rows, together)
        slots = long(height * key_heads)
        lengths = [slots * self.padded(spec.width), slots * self.padded(spec.value_width), *[slots] * 3]
        lengths += map(long, (together * spec.tile * self.lanes, together * spec.tile, together))
        *floats, self._keys, self._values = writer.workspaces(
            *((FLOAT, n) for n in lengths), *[("int64", 2 * spec.tile)] * 2
        )
        q, out, *self._state, self._products, self._weights, self._factors = floats

        with writer.count(key_heads) as key_head, writer.count(height) as number:
            slot = long(key_head * height + number)
            self.copy_row("q", sequence, key_head, number, q, slot * self.padded(spec.width))
            self._keep(slot, self.first_softmax(sequence, self.row(sequence, key_head, number), split))
            with self.chunks(spec.value_width) as first:
                writer.store(out, slot * self.padded(spec.value_width) + long(first), ZERO)

        first, end = self.own_keys(*self.reach(sequence, int32(0), rows), split)
        with writer.loop(first, end, int32(spec.tile)) as start:
            count = least(end - start, spec.tile)
            # The next tile's places are for prefetching.
            with writer.count(2 * spec.tile) as key:
                place = self.place(sequence, start + least(key, end - start - 1))
                writer.store_scalar(self._keys, key, self.offset("k", *place))
                writer.store_scalar(self._values, key, self.offset(self.value_name, *place))
            with writer.count(key_heads) as key_head, writer.loop(int32(0), rows, int32(together)) as top:
                slot, is_needed = long(key_head * height + top), TRUE
                if not self.pairs.keep.equals(True):
                    is_needed = self.has_pairs(
                        sequence, key_head, (top, least(top + together, rows)), (start, start + count)
                    )
                with writer.when(is_needed):
                    self._multiply(writer.moved(q, slot * self.padded(spec.width)), key_head, count)
                    has_gaps = self._softmax(sequence, key_head, top, slot, start, count)
                    self._add_values(writer.moved(out, slot * self.padded(spec.value_width)), key_head, count, has_gaps)

        with writer.count(key_heads) as key_head, writer.count(rows) as number:
            slot = long(key_head * height + number)
            sums = writer.moved(out, slot * self.padded(spec.value_width))
            self.finish(sequence, key_head, number, split, self._kept(slot), sums)

    def _keep(self, slot: Node, state: Softmax) -> None:
        for memory, value in zip(self._state, state, strict=True):
            self.writer.store_scalar(memory, slot, value)

    def _kept(self, slot: Node) -> Softmax:
        return Softmax(*(self.writer.scalar(memory, slot) for memory in self._state))

    def _multiply(self, q: Buffer, key_head: Node, count: Node) -> None:
        """Leave each pair's product as one partial sum in each lane. Meanwhile, prefetch the values."""
        writer, width, lanes = self.writer, self.spec.width, self.lanes
        k, v = self.arrays["k"], self.arrays[self.value_name]
        is_latent = self.spec.pages and self.spec.pages.layout == "latent"
        with writer.loop(int32(0), rounded_up(count, lanes), int32(self._vectors)) as first:
            keys, values = (
                [writer.scalar(places, first + u) + self.head_offset(key_head, is_value) for u in range(self._vectors)]
                for places, is_value in ((self._keys, False), (self._values, True))
            )

            def of_keys(chunk: Node, _: int, u: int) -> Node:
                if not is_latent:
                    writer.ask_for(v, values[u] + long(chunk) * lanes)
                return writer.row(k, keys[u] + long(chunk) * lanes, self.left(width, chunk * lanes))

            def of_rows(chunk: Node, _: int, r: int) -> Node:
                return writer.vector(q, long(chunk) * lanes + r * self.padded(width))

            block = gemm.Block(self._vectors, self._together, 1)
            for u, sums in enumerate(
                gemm.product(writer, block, FLOAT, int32(ceil_div(width, lanes)), of_keys, of_rows)
            ):
                for r, total in enumerate(sums):
                    writer.store(
                        self._products, (long(first) + (r * self.spec.tile + u)) * lanes, self.marked(total, keys[u])
                    )

    def _softmax(self, sequence: Sequence, key_head: Node, top: Node, slot: Node, start: Node, count: Node) -> Node:
        """Return whether a pair is left out."""
        writer, lanes, has_gaps = self.writer, self.lanes, self.writer.holding(FALSE)
        with writer.count(self._together) as r:
            row, old = self.row(sequence, key_head, top + r), self._kept(slot + long(r))
            weights = writer.moved(self._weights, r * self.spec.tile)
            running = writer.holding(old.shift)
            with writer.loop(int32(0), count, int32(lanes)) as first:
                parts = writer.moved(self._products, (r * self.spec.tile + first) * lanes)
                products = writer.sums_of_lanes([writer.vector(parts, u * lanes) for u in range(lanes)])
                logit = self.logit(row, key_head, start + least(first + writer.lane, count - 1), products, {})
                logit = where(first + writer.lane < count, logit, -math.inf)
                writer.store(weights, long(first), logit)
                writer.update(running, "fast_maximum", logit)
            shift = writer.across("fast_maximum", writer.read(running))
            state, factor = old.raised(shift, self.pairs.factor, self.spec.tile)
            writer.store_scalar(self._factors, r, factor)
            writer.write(running, ZERO)
            with writer.loop(int32(0), count, int32(lanes)) as first:
                logit = writer.vector(weights, first)
                p = weight(logit, state.shift, self.pairs.factor)
                counts = self.counts(row, start + least(first + writer.lane, count - 1), logit, {})
                writer.store(weights, long(first), where(counts, p * state.scale, LEFT_OUT))
                writer.update(running, "add", p)
                writer.update(has_gaps, "or", ~counts & (first + writer.lane < count))
            self._keep(slot + long(r), state._replace(total=state.total + writer.across("add", writer.read(running))))
        return writer.anywhere(writer.read(has_gaps))

    def _add_values(self, out: Buffer, key_head: Node, count: Node, has_gaps: Node) -> None:
        """Meanwhile, prefetch the keys that come next: the next head's, or the next tile's."""
        writer, width, lanes = self.writer, self.spec.value_width, self.lanes
        is_last = key_head + 1 >= self.size("key_heads")
        next_places = writer.moved(self._keys, where(is_last, int32(self.spec.tile), 0))
        next_keys = writer.moved(self.arrays["k"], self.head_offset(where(is_last, 0, key_head + 1), False))
        values = writer.moved(self.arrays[self.value_name], self.head_offset(key_head, True))

        def add(first: Node, vectors: int, step: gemm.Step) -> None:
            def of_values(key: Node, _: int, c: int) -> Node:
                component = long(first) + c * lanes
                writer.ask_for(next_keys, writer.scalar(next_places, key) + component)
                return writer.row(
                    values, writer.scalar(self._values, key) + component, self.left(width, first + c * lanes)
                )

            def of_rows(key: Node, _: int, r: int) -> Node:
                return writer.scalar(self._weights, long(key) + r * self.spec.tile)

            block = gemm.Block(vectors, self._together, 1)
            for c, sums in enumerate(gemm.product(writer, block, FLOAT, count, of_values, of_rows, step)):
                for r, total in enumerate(sums):
                    old = writer.vector(out, place := long(first) + (r * self.padded(width) + c * lanes))
                    writer.store(out, place, apply("fma", old, writer.scalar(self._factors, r), total))

        for is_taken, most, step in ((~has_gaps, self._vectors, gemm.multiply_add), (has_gaps, 2, skipping(False))):
            with writer.when(is_taken):
                for first, vectors in self.chunk_groups(width, most):
                    add(first, vectors, step)
