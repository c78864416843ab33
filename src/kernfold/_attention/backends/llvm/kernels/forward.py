"""FlashAttention-2's forward pass. A block has some rows of one KV head, and one split of their keys."""

from __future__ import annotations

from kernfold._attention.backends.llvm.kernels.base import ZERO, Sequence, narrow
from kernfold._attention.backends.llvm.kernels.panels import Panels, Rows, Visit
from kernfold._attention.backends.llvm.kernels.softmax import LEFT_OUT, Softmax, weight
from kernfold._core.codegen.rows import least
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir.graph import Node, apply, where


class Forward(Panels):
    def _block(self) -> None:
        writer, count, splits = self.writer, self.size("row_blocks"), self.size("splits")
        split, rest, key_heads = writer.block % splits, writer.block // splits, self.size("key_heads")
        # Under a causal mask the last rows have the most work, so they come first.
        sequence, start = self._find(count - 1 - rest // key_heads)
        rows = sequence.tokens * self.spec.group
        with writer.when((start < rows) & (rows > self.spec.few_rows)):
            self._attend(
                Rows(sequence, rest % key_heads, start, start + least(rows - start, narrow(self.height))), split
            )

    def _find(self, row_block: Node) -> tuple[Sequence, Node]:
        """The sequence of a block of rows, and the first of them."""
        writer, height = self.writer, narrow(self.height)
        if not self.spec.pages or self.spec.pages.is_decode:
            each = self.size("row_blocks") // self.size("items")
            return self.sequence(row_block // each), row_block % each * height

        def first_block(number: Node) -> Node:
            """Each sequence has one spare block, for its ragged end."""
            return self.start_of(number) * self.spec.group // height + number

        found, last = writer.holding(int32(0)), self.size("items") + 1
        with writer.count(31) as bit:
            old = writer.first_lane(writer.read(found))
            new = least(old + least(apply("shift_left", int32(1), 30 - bit), last), last)
            writer.write(found, where(first_block(new) <= row_block, new, old))
        number = writer.first_lane(writer.read(found))
        return self.sequence(number), (row_block - first_block(number)) * height

    def _attend(self, rows: Rows, split: Node) -> None:
        writer, (width, value_width) = self.writer, (self.spec.width, self.spec.value_width)
        self._memory = memory = self.allocate(
            plain=self.panel * self.stride(max(width, value_width)),
            q=self.height * self.padded(width),
            out=self.height * self.padded(value_width),
            factors=self.panel,
            **dict.fromkeys(Softmax._fields, self.height),
        )
        self._rows, self._state = rows, [memory[name] for name in Softmax._fields]
        with self.panels(rows) as top:
            self.load_panel("q", width, rows, top, memory["plain"], memory["q"])
            self.clear(self.of_panel(memory["out"], value_width, top), int32(self.panel * self.padded(value_width)))
            for r, row in enumerate(self.vectors(rows, top)):
                self._keep(top + r * self.lanes, self.first_softmax(rows.sequence, row, split))
        keys = self.own_keys(*self.reach(rows.sequence, rows.start, rows.stop), split)
        for _ in self.sweep(rows, keys, memory, "v", self._visit):
            pass
        with self.panels(rows) as top:
            self.transpose(memory["plain"], self.of_panel(memory["out"], value_width, top), value_width, back=True)
            with writer.count(least(rows.stop - rows.start - top, self.panel)) as number:
                state = Softmax(*(writer.scalar(each, top + number) for each in self._state))
                sums = writer.moved(memory["plain"], long(number) * self.stride(value_width))
                self.finish(rows.sequence, rows.key_head, rows.start + top + number, split, state, sums)

    def _keep(self, first: Node, state: Softmax) -> None:
        for memory, value in zip(self._state, state, strict=True):
            self.writer.store(memory, long(first), value)

    def _visit(self, visit: Visit) -> None:
        writer, memory, block = self.writer, self._memory, self._rows
        logits, rows = memory["logits"], self.vectors(block, visit.top)
        self.multiply_by_keys(memory["q"], memory["k"], self.spec.width, visit, logits)
        self.stage_lookups(block, visit, memory)
        firsts = [visit.top + r * self.lanes for r in range(len(rows))]
        old = [Softmax(*(writer.vector(each, first) for each in self._state)) for first in firsts]

        running = [writer.holding(state.shift) for state in old]
        with writer.count(visit.length) as key:
            for r, (row, local) in enumerate(zip(rows, running, strict=True)):
                place = self.pair(key, r)
                logit = self.logit(
                    row, block.key_head, visit.first + key, writer.vector(logits, place), self.lookups(memory, place)
                )
                writer.store(logits, place, logit)
                writer.update(local, "fast_maximum", logit)

        new = []
        for r, (local, state) in enumerate(zip(running, old, strict=True)):
            raised, factor = state.raised(writer.read(local), self.pairs.factor, self.spec.tile)
            writer.store(memory["factors"], long(r * self.lanes), factor)
            writer.write(local, ZERO)
            new.append(raised)
        with writer.count(visit.length) as key:
            for r, (row, local, state) in enumerate(zip(rows, running, new, strict=True)):
                logit = writer.vector(logits, place := self.pair(key, r))
                p = weight(logit, state.shift, self.pairs.factor)
                counts = self.counts(row, visit.first + key, logit, self.lookups(memory, place))
                writer.store(logits, place, where(counts, p * state.scale, LEFT_OUT))
                writer.update(local, "add", p)
        for first, local, state in zip(firsts, running, new, strict=True):
            self._keep(first, state._replace(total=state.total + writer.read(local)))
        self.add_weighted(logits, memory["v"], self.spec.value_width, visit, memory["out"], memory["factors"])
