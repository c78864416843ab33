"""FlashAttention-2's backward pass, with five products for each tile and no atomic addition.

A unit of work is a KV head of one item, and one part of its rows. It has those rows' dq, and a dk and dv of its own.
A block takes some units in turn, and adds to its own copy of each table's cotangent. So every sum has a fixed order.
"""

from __future__ import annotations

import math

from kernfold._attention.backends.llvm.kernels.base import FALSE, FLOAT, ZERO, narrow
from kernfold._attention.backends.llvm.kernels.pairs import TRUE, at, reads
from kernfold._attention.backends.llvm.kernels.panels import Panels, Rows, Visit
from kernfold._attention.backends.llvm.kernels.softmax import LEFT_OUT, is_wild, skipping
from kernfold._attention.backends.llvm.kernels.sums import TableSums
from kernfold._attention.problems.dense import COLUMN, dot
from kernfold._core.codegen import gemm
from kernfold._core.codegen.rows import least
from kernfold._core.codegen.vector_math.exponentials import decay
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where

_STATISTICS = "shift", "log_sum", "delta"


class Backward(Panels):
    def _block(self) -> None:
        writer, spec, parts = self.writer, self.spec, self.size("parts")
        self._widths = {"q": spec.width, "d_out": spec.value_width}
        self._gradients = {"dk": spec.width, "dv": spec.value_width} if "dq" in self.arrays else {}
        self._memory = self.allocate(
            **{name: self.height * self.stride(width) for name, width in self._widths.items()},
            **{f"{name}.T": self.height * self.padded(width) for name, width in self._widths.items()},
            **{name: self.slots * self.stride(width) for name, width in self._gradients.items()},
            **dict.fromkeys((*_STATISTICS, "is_wild"), self.height),
            dq=self.height * self.padded(spec.width),
            d_logits=self.slots * self.panel,
        )
        self._tables = TableSums(self)
        units = self.size("items") * self.size("key_heads") * parts
        with writer.loop(writer.block, units, self.size("workers")) as unit:
            part, key_head = unit % parts, unit // parts % self.size("key_heads")
            sequence = self.sequence(unit // parts // self.size("key_heads"))
            self._targets = {name: self.own_copy(name, part) for name in self._gradients}
            self._first_key = long(sequence.item) * self.sizes["keys"] * self.sizes["key_heads"] + long(key_head)
            with writer.count(self.size("keys")) as key:
                for name, width in self._gradients.items():
                    with self.chunks(width) as first:
                        self.store_part(self._targets[name], width, self._key(key), first, ZERO)
            count, height = sequence.tokens * spec.group, narrow(self.height)
            with writer.loop(part, (count - 1) // height + 1, parts) as number:
                start = number * height
                self._pull(Rows(sequence, key_head, start, start + least(count - start, height)))
        self._tables.store()

    def _key(self, key: Node) -> Node:
        return self._first_key + long(key) * self.sizes["key_heads"]

    def _plain(self, name: str, top: Node) -> Buffer:
        return self.writer.moved(self._memory[name], long(top) * self.stride(self._widths[name]))

    def _pull(self, rows: Rows) -> None:
        writer, memory, width = self.writer, self._memory, self.spec.width
        self._rows = rows
        with self.panels(rows) as top:
            self._load(top)
        for name, own in self._gradients.items():
            self.clear(memory[name], int32(self.slots * self.stride(own)))
        keys = self.reach(rows.sequence, rows.start, rows.stop)
        for first, count in self.sweep(rows, keys, memory, "k", self._visit):
            with writer.count(count) as key:
                for name, own in self._gradients.items():
                    with self.chunks(own) as component:
                        place = long(key) * self.stride(own) + long(component)
                        target = self._targets[name], own, self._key(first + key), component
                        self.store_part(*target, self.load_part(*target) + writer.vector(memory[name], place))
                        writer.store(memory[name], place, ZERO)
        if not self._gradients:
            return
        with self.panels(rows) as top:
            self.transpose(memory["q"], self.of_panel(memory["dq"], width, top), width, back=True)
            with writer.count(least(rows.stop - rows.start - top, self.panel)) as number, self.chunks(width) as first:
                row = self.row(rows.sequence, rows.key_head, rows.start + top + number)
                values = writer.vector(memory["q"], long(number) * self.stride(width) + long(first))
                self.store_part(self.arrays["dq"], width, self.result_row(rows.sequence, row, int32(0)), first, values)

    def _load(self, top: Node) -> None:
        """Load a panel. Its rows past the end get a log_sum of inf, like all that have no gradient."""
        writer, memory, rows, probe = self.writer, self._memory, self._rows, self.writer.holding(FALSE)
        for name, width in self._widths.items():
            self.load_panel(name, width, rows, top, plain := self._plain(name, top), memory[f"{name}.T"])
            with writer.count(self.panel) as number, self.chunks(width) as first:
                values = writer.vector(plain, long(number) * self.stride(width) + long(first))
                writer.update(probe, "or", is_wild(values))
        writer.store_scalar(memory["is_wild"], top, graph.cast(writer.anywhere(writer.read(probe)), FLOAT))
        self.clear(self.of_panel(memory["dq"], self.spec.width, top), int32(self.panel * self.padded(self.spec.width)))
        with writer.count(self.panel) as number:
            row = self.row(rows.sequence, rows.key_head, own := rows.start + top + number)
            place = (long(rows.sequence.item) * self.heads + long(row.head)) * self.sizes["tokens"] + long(row.token)
            for name in _STATISTICS:
                is_real = own < rows.stop if name == "log_sum" else TRUE
                writer.store_scalar(memory[name], top + number, where(is_real, self.read(name, place), math.inf))

    def _visit(self, visit: Visit) -> None:
        writer, memory, spec = self.writer, self._memory, self.spec
        weights, d_logits = memory["logits"], memory["d_logits"]
        if spec.few_rows:
            self._multiply_as_in_decoding(visit)
        else:
            self.multiply_by_keys(memory["q.T"], memory["k"], spec.width, visit, weights)
        self.multiply_by_keys(memory["d_out.T"], memory["v"], spec.value_width, visit, d_logits)
        self.stage_lookups(self._rows, visit, memory)
        with writer.loop(int32(0), int32(self.panel), int32(self.lanes)) as first:
            self._differentiate(visit, first)
        if not self._gradients:
            return
        for each in (weights, d_logits):
            with writer.loop(int32(0), int32(self.block.columns * self.panel), int32(self.lanes)) as first:
                writer.store(each, self.pair(visit.length) + long(first), graph.const(LEFT_OUT, FLOAT))
        self._add_to_keys("dv", weights, "d_out", visit)
        self._add_to_keys("dk", d_logits, "q", visit)
        self.add_weighted(d_logits, memory["k"], spec.width, visit, memory["dq"])

    def _multiply_as_in_decoding(self, visit: Visit) -> None:
        """Sum in the order of the forward pass. Otherwise a large logit would stray from the shift that it saved."""
        writer, width, stride = self.writer, self.spec.width, self.stride(self.spec.width)
        q, k = self._plain("q", visit.top), self.in_tile(self._memory["k"], width, visit)
        count = least(self._rows.stop - self._rows.start - visit.top, self.panel)
        self.clear(self._memory["logits"], visit.length * self.panel)
        with writer.count(visit.length) as key, writer.count(count) as row:
            total = writer.holding(ZERO)
            with writer.loop(int32(0), int32(width), int32(self.lanes)) as first:
                factors = (writer.vector(x, long(own) * stride + long(first)) for x, own in ((k, key), (q, row)))
                writer.write(total, apply("fma", *factors, writer.read(total)))
            product = writer.across("add", writer.read(total))
            writer.store_scalar(self._memory["logits"], self.pair(key) + long(row), product)

    def _differentiate(self, visit: Visit, first: Node) -> None:
        """Turn the two products of a vector of rows into the weights, and the cotangents of q·k."""
        writer, memory, pairs, rows = self.writer, self._memory, self.pairs, self._rows
        assert pairs.slope is not None
        row = self.row(rows.sequence, rows.key_head, rows.start + visit.top + first + writer.lane)
        shift, log_sum, delta = (writer.vector(memory[name], visit.top + first) for name in _STATISTICS)
        # What all the keys add to one entry is summed first.
        of_rows = [tap for tap in pairs.taps if not (reads(tap.address, COLUMN) or reads(tap.address, dot()))]
        sums = {tap: writer.holding(graph.const(0, "float64")) for tap in of_rows}
        with writer.count(visit.length) as number:
            place, key = self.pair(number) + long(first), visit.first + number
            product, known = writer.vector(memory["logits"], place), self.lookups(memory, place)
            given = row.indices | known | {COLUMN: key, dot(): product}
            logit = where(log_sum.eq(math.inf), -math.inf, self.logit(row, rows.key_head, key, product, known))
            p = where(logit.eq(-math.inf), 0, decay(apply("fma", logit - shift, pairs.factor, -log_sum)))
            survives, weight = at(pairs.survives, given), at(pairs.weight, given)
            d_p = where(survives, writer.vector(memory["d_logits"], place) * weight, 0)
            d_logit = p * pairs.factor * (d_p - delta)

            def times(slope: Node) -> Node:
                """A pair with no weight has no gradient, even if its slope is infinite."""
                is_zero = p.eq(0) if slope.op == "const" else p.eq(0) | d_logit.eq(0)
                return where(is_zero, LEFT_OUT, d_logit * at(slope, given))

            writer.store(memory["logits"], place, where(self.counts(row, key, logit, known), p * weight, LEFT_OUT))
            writer.store(memory["d_logits"], place, times(pairs.slope))
            for tap in pairs.taps:
                part = graph.cast(times(tap.slope), "float64")
                if tap in sums:
                    writer.update(sums[tap], "add", part)
                else:
                    self._tables.add(tap.table, at(tap.address, given), part)
        for tap, local in sums.items():
            self._tables.add(tap.table, at(tap.address, row.indices), writer.read(local))

    def _add_to_keys(self, name: str, weights: Buffer, side: str, visit: Visit) -> None:
        """name[key][component] += Σ weights[key][row] · side[row][component]."""
        writer, width = self.writer, self._widths[side]
        stride, vectors = self.stride(width), self._plain(side, visit.top)
        target = self.in_tile(self._memory[name], width, visit)
        has_wild = writer.scalar(self._memory["is_wild"], visit.top) > 0

        def add(key: Node, first: Node, block: gemm.Block, step: gemm.Step) -> None:
            own, part = writer.moved(weights, self.pair(key)), writer.moved(vectors, first)
            sums = gemm.product(
                writer, block, FLOAT, int32(self.panel),
                lambda k, _, c: writer.vector(part, long(k) * stride + c * self.lanes),
                lambda k, _, u: writer.scalar(own, long(k) + u * self.panel),
                step,
            )  # fmt: skip
            corner = writer.moved(target, long(key) * stride + long(first))
            for c, each in enumerate(sums):
                for u, total in enumerate(each):
                    place = long(u * stride + c * self.lanes)
                    writer.store(corner, place, writer.vector(corner, place) + total)

        ways = (~has_wild, self.block, gemm.multiply_add), (has_wild, gemm.Block(1, 2, 1), skipping(False))
        for is_taken, block, step in ways:
            with writer.loop(int32(0), where(is_taken, visit.length, 0), int32(block.columns)) as key:
                for first, count in self.chunk_groups(width, block.vectors):
                    add(key, first, block._replace(vectors=count), step)
