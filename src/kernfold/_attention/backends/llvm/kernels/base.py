"""What the kernels share: where a sequence's queries and keys lie, and which of them meet.

A kernel works for one KV head at a time. Its rows are a sequence's tokens times the query heads that share that head.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernfold._attention.backends.llvm.kernels.pairs import TRUE, at
from kernfold._attention.backends.llvm.kernels.softmax import Softmax
from kernfold._attention.backends.llvm.kernels.spec import Spec
from kernfold._attention.problems.band import Band
from kernfold._attention.problems.dense import COLUMN, ROW, H, N, dot
from kernfold._core.codegen.rows import RowWriter, entry, least
from kernfold._core.codegen.vector_math.floats import bits_of, from_bits, pattern
from kernfold._core.codegen.vectors import Component, long
from kernfold._core.codegen.writer import Buffer, Signature, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, Operand, apply, where
from kernfold._core.sizes import ceil_div

FLOAT = "float32"
# Vectors that are copied one by one are prefetched so many ahead.
AHEAD = 8
ZERO, ONE, FALSE = graph.const(0, FLOAT), graph.const(1, FLOAT), ~TRUE


class Sequence(NamedTuple):
    item: Node
    first_token: Node  # among all the call's, with 64 bits
    tokens: Node
    first_position: Node
    band: Band
    is_lost: Node


class Row(NamedTuple):
    """One row, or one in each lane. It sees no key outside `first` to `end`."""

    token: Node
    head: Node
    indices: dict[Node, Node]
    first: Node
    end: Node


def greatest(a: Operand, b: Operand) -> Node:
    return apply("maximum", a, b)


def narrow(value: Node) -> Node:
    return graph.cast(value, "int32")


def rounded_up(length: Node, step: int) -> Node:
    return (length + (step - 1)) // step * step


class Kernel:
    def __init__(self, writer: RowWriter, spec: Spec, signature: Signature) -> None:
        self.writer, self.spec, self.pairs, self.lanes = writer, spec, spec.pairs, spec.lanes
        self.arrays = {each.name: each for each in signature.inputs}
        self.sizes = {name: writer.size(name) for name in signature.sizes}
        self.heads = self.sizes["key_heads"] * spec.group
        # A latent or interleaved cache has no second array.
        self.value_name = "v" if "v" in self.arrays else "k"

    def write(self) -> None:
        with self.writer.flushing_subnormals() if self.spec.processor.is_x86 else contextlib.nullcontext():
            self._block()

    def _block(self) -> None:
        raise NotImplementedError

    def size(self, name: str) -> Node:
        return narrow(self.sizes[name])

    def read(self, name: str, index: Component) -> Node:
        return entry(self.arrays[name], long(0), long(index), self.arrays[name].dtype)

    def offset(self, name: str, *indices: Component) -> Node:
        """That of a vector in a strided array."""
        return sum((long(index) * self.sizes[f"{name}_stride{axis}"] for axis, index in enumerate(indices)), long(0))

    def padded(self, width: int) -> int:
        """The length of a vector in a workspace."""
        step = max(self.lanes, self.spec.block.columns)
        return ceil_div(width, step) * step

    def left(self, width: int, first: Component) -> Node | None:
        """How many of a vector's components there are from `first` on, unless they always fill the lanes."""
        return None if width == self.padded(width) else int32(width) - first

    def chunks(self, width: int) -> contextlib.AbstractContextManager[Node]:
        return self.writer.loop(int32(0), int32(self.padded(width)), int32(self.lanes))

    def chunk_groups(self, width: int, most: int) -> Iterator[tuple[Node, int]]:
        """Cover a vector in groups of up to `most` registers. Yield the first component and the registers of each."""
        whole, rest = divmod(ceil_div(width, self.lanes), most)
        if whole:
            with self.writer.loop(int32(0), int32(whole * most * self.lanes), int32(most * self.lanes)) as first:
                yield first, most
        if rest:
            yield int32(whole * most * self.lanes), rest

    def start_of(self, number: Node) -> Node:
        """A paged sequence's first token. The tokens before and after all those of the caller count as two more."""
        count = self.size("items")
        given = self.read("starts", greatest(least(number - 1, count), 0))
        return where(number < 1, 0, where(number > count + 1, self.size("tokens"), given))

    def sequence(self, number: Node) -> Sequence:
        if self.pairs.band is not None:
            band = Band(*(at(limit, {N: number}) for limit in self.pairs.band))
            return Sequence(number, long(number) * self.sizes["tokens"], self.size("tokens"), int32(0), band, FALSE)
        if self.spec.pages and self.spec.pages.is_decode:
            item, start, tokens, marked = number, number, int32(1), self._marked_length(number)
        else:
            item, start = greatest(least(number, self.size("items")) - 1, 0), self.start_of(number)
            tokens = self.start_of(number + 1) - start
            marked = where(number < 1, -1, where(number > self.size("items"), 0, self.read("lengths", item)))
        length, far = greatest(marked, 0), 2**31 - 1
        limits = self.read("reach", 0), self.read("reach", 1), int32(-far), int32(far), int32(0), length - 1
        return Sequence(item, long(start), tokens, length - tokens, Band(*limits, TRUE), marked < 0)

    def _marked_length(self, item: Node) -> Node:
        """Given the caller's own lengths, a decode marks the lost ones as `paged_mistakes.marked` does."""
        if "lengths" in self.arrays:
            return self.read("lengths", item)
        assert self.spec.pages
        writer, size, length = self.writer, self.spec.pages.size, greatest(self.read("given_lengths", item), 0)
        left, capacity = self.read("reach", 0), self.size("most_pages") * size
        is_wrong = writer.holding(length > capacity)
        first = greatest(length - 1 - greatest(left, 0), 0) // size
        end = (least(length, capacity) + (size - 1)) // size
        with writer.loop(first, end, int32(self.lanes)) as start:
            page = self._page(item, least(start + writer.lane, end - 1))
            writer.update(is_wrong, "or", (page < 0) | (page >= self.size("pages")))
        return where(writer.anywhere(writer.read(is_wrong)) & (length > 0), -1, length)

    def _page(self, item: Node, number: Node) -> Node:
        return entry(self.arrays["page_table"], long(item) * self.sizes["most_pages"], number, "int32")

    def row(self, sequence: Sequence, key_head: Node, number: Node) -> Row:
        """The last row stands in for those past the end."""
        let, band, group = self.writer.let, sequence.band, self.spec.group
        number = least(number, sequence.tokens * group - 1)
        token, head = let(number // group), let(key_head if group == 1 else key_head * group + number % group)
        position = sequence.first_position + token
        # In this form the sum cannot overflow.
        end = position + least(band.right, band.last_key - position) + 1
        end = where((position >= band.first_query) & (position <= band.last_query), end, 0)
        first = greatest(position - band.left, band.first_key)
        return Row(token, head, {N: sequence.item, H: head, ROW: position}, let(first), let(end))

    def reach(self, sequence: Sequence, start: Node, stop: Node) -> tuple[Node, Node]:
        """The first key that one of these rows sees, and the end of them."""
        writer = self.writer
        first, end = writer.holding(graph.largest("int32")), writer.holding(int32(0))
        with writer.loop(start, stop, int32(self.lanes)) as number:
            rows = self.row(sequence, int32(0), number + writer.lane)
            writer.update(first, "minimum", where(rows.first < rows.end, rows.first, graph.largest("int32")))
            writer.update(end, "maximum", where(rows.first < rows.end, rows.end, 0))
        last = writer.across("maximum", writer.read(end))
        return least(writer.across("minimum", writer.read(first)), last), last

    def own_keys(self, first: Node, end: Node, split: Node) -> tuple[Node, Node]:
        """A split's share of some keys, in whole tiles."""
        share = rounded_up((end - first + self.size("splits") - 1) // self.size("splits"), self.spec.tile)
        start = narrow(least(long(first) + long(share) * long(split), long(end)))
        return start, start + least(share, end - start)

    def has_pairs(self, sequence: Sequence, key_head: Node, rows: tuple[Node, Node], keys: tuple[Node, Node]) -> Node:
        """Whether the mask keeps a pair of these rows and keys. The search ends with the first row that has one."""
        writer, (first, end) = self.writer, keys

        def sees(number: Node) -> Node:
            row, found = self.row(sequence, key_head, number), writer.holding(FALSE)
            with writer.loop(first, end, int32(self.lanes)) as start:
                keep = at(self.pairs.keep, row.indices | {COLUMN: least(start + writer.lane, end - 1)})
                writer.update(found, "or", keep)
            return writer.anywhere(writer.read(found))

        return writer.first_where(*rows, sees) < rows[1]

    def place(self, sequence: Sequence, key: Node) -> tuple[Node, Node]:
        """A key's indices along the first two axes of k and v."""
        if not (pages := self.spec.pages):
            return sequence.item, key
        page = self._page(sequence.item, key // pages.size)
        return greatest(least(page, self.size("pages") - 1), 0), key % pages.size

    def head_offset(self, key_head: Node, is_value: bool) -> Node:
        is_interleaved = self.spec.pages and self.spec.pages.layout == "interleaved"
        return self.offset(
            self.value_name if is_value else "k", 0, 0, key_head * 2 + is_value if is_interleaved else key_head
        )

    def marked(self, values: Node, key: Node) -> Node:
        """NaN if the key at this offset starts with the mark that stands for it, and otherwise the values."""
        if not (mark := self.spec.pages.nan_mark if self.spec.pages else ()):
            return values
        words, marked = self.writer.moved(self.arrays["k"], key), TRUE
        for first in (0, len(mark) - 4):
            word = self.writer.scalar(self.writer.moved(words, first)._replace(dtype="int32"), 0)
            marked &= word.eq(int(np.array(mark[first : first + 4], "int8").view("int32")[0]))
        return where(marked, math.nan, values)

    def _k_scale(self, key_head: Node) -> tuple[Node, Node]:
        """The scale as factors of q and of the product. A small one goes with large keys, which could overflow."""
        if "k_scale" not in self.arrays:
            return ONE, ONE
        scale = self.read("k_scale", key_head)
        root = apply("sqrt", where(apply("abs", scale) < 1, greatest(apply("abs", scale), 2.0**-126), 1))
        power = from_bits(apply("bitwise_and", bits_of(root), pattern(math.inf, FLOAT)))
        return power, scale / power

    def copy_row(
        self, name: str, sequence: Sequence, key_head: Node, number: Node, target: Buffer, start: Component
    ) -> None:
        """Copy a row of q or of d_out, and pad it with zeros."""
        writer, row = self.writer, self.row(sequence, key_head, number)
        width, factor = (self.spec.width, self._k_scale(key_head)[0]) if name == "q" else (self.spec.value_width, 1)
        token = (sequence.first_token + long(row.token),) if self.spec.pages else (sequence.item, row.token)
        source = self.offset(name, *token, row.head)
        ahead = source + self.offset(name, *(0,) * (len(token) - 1), ceil_div(AHEAD, self.spec.group))
        with self.chunks(width) as first:
            values = writer.row(self.arrays[name], source + long(first), self.left(width, first))
            writer.ask_for(self.arrays[name], ahead + long(first))
            writer.store(target, long(start) + long(first), values * factor)

    def logit(self, row: Row, key_head: Node, key: Node, product: Node, known: dict[Node, Node]) -> Node:
        """It is -inf for a pair that is left out. `known` has the values of some lookups."""
        given = row.indices | known | {COLUMN: key, dot(): product * self._k_scale(key_head)[1]}
        keep = (key >= row.first) & (key < row.end) & at(self.pairs.keep, given)
        return where(keep, at(self.pairs.logit, given), -math.inf)

    def counts(self, row: Row, key: Node, logit: Node, known: dict[Node, Node]) -> Node:
        """Whether neither the mask, a logit of -inf nor dropout leaves a pair out."""
        return logit.ne(-math.inf) & at(self.pairs.survives, row.indices | known | {COLUMN: key})

    def first_softmax(self, sequence: Sequence, row: Row, split: Node) -> Softmax:
        """The first split has the sink. NaN in its place spoils all that a lost sequence gives."""
        sink = where(sequence.is_lost, math.nan, where(split > 0, -math.inf, at(self.pairs.sink, row.indices)))
        return Softmax.of(sink)

    def result_row(self, sequence: Sequence, row: Row, split: Node) -> Node:
        """A row's place in the results, which are (splits, tokens, H)."""
        token = long(split) * self.sizes["all_tokens"] + sequence.first_token + long(row.token)
        return token * self.heads + long(row.head)

    def load_part(self, array: Buffer, width: int, vector: Node, first: Node) -> Node:
        """A register's worth of one of an array's vectors."""
        return self.writer.row(array, vector * width + long(first), self.left(width, first))

    def store_part(self, array: Buffer, width: int, vector: Node, first: Node, values: Node) -> None:
        self.writer.store_row(array, vector * width + long(first), values, self.left(width, first))

    def own_copy(self, name: str, number: Node) -> Buffer:
        """Blocks that add to one result each have a copy of it. The result itself is the first."""
        further = self.writer.moved(self.arrays[f"{name}_copies"], long(number - 1) * self.sizes[f"{name}_size"])
        return self.writer.either((number < 1) | (self.sizes[f"{name}_count"] < 2), self.arrays[name], further)

    def finish(
        self, sequence: Sequence, key_head: Node, number: Node, split: Node, state: Softmax, sums: Buffer
    ) -> None:
        """Store one row's results."""
        writer, row, width = self.writer, self.row(sequence, key_head, number), self.spec.value_width
        place, factor = self.result_row(sequence, row, split), at(self.pairs.weight, row.indices)
        if "v_scale" in self.arrays:
            factor *= self.read("v_scale", key_head)
        for name, value in (("shift", state.shift), ("total", state.total)):
            writer.store_scalar(self.arrays[name], place, value)
        factor = where(state.total.eq(0), 0, factor)
        inverse = where(state.total.eq(0), 0, 1 / (state.total * state.scale))
        with self.chunks(width) as first:
            self.store_part(self.arrays["out"], width, place, first, writer.vector(sums, first) * inverse * factor)
