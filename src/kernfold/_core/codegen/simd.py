"""What a CPU kernel needs beyond the common `Writer`: scalars, a workspace, transposed loads and 16-bit arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from kernfold._core.codegen.llvm import TYPES, LlvmWriter
from kernfold._core.codegen.vectors import Component, Components, combined_with, long
from kernfold._core.codegen.writer import Buffer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply

# The adjacent components that each lane loads at once.
STEP = 4
_CACHE_LINE = 64
# A stream is prefetched this many vectors of lanes ahead. The processor's own prefetcher loses such short runs.
_AHEAD = 2


class SimdWriter(LlvmWriter):
    def __init__(self, lanes: int, helpers: dict[str, str], large: bool, halves: Mapping[str, str]) -> None:
        """`halves` has the true dtype of each float32 buffer that holds float16 or bfloat16, by its name."""
        super().__init__(lanes, helpers, large)
        self.width, self._halves = lanes, halves
        self._freeing: list[str] = []

    def _emit(self, instruction: str) -> str:
        return self._define(self._scopes[-1], instruction)

    def workspace(self, dtype: str, length: Node | int) -> Buffer:
        """Memory of the block's own, aligned to a cache line. It is too large for some threads' stacks."""
        size = self.value(long(length) * np.dtype(dtype).itemsize + _CACHE_LINE)
        memory = self._emit(f"call ptr {self._declared('@malloc', 'noalias ptr', ['i64'])}(i64 {size})")
        self._freeing.append(f"call void {self._declared('@free', 'void', ['ptr'])}(ptr {memory})")
        address = self.symbol(self._emit(f"ptrtoint ptr {memory} to i64"), "int64", varying=False)
        start = self._emit(f"getelementptr i8, ptr {memory}, i64 {self.value(_CACHE_LINE - address % _CACHE_LINE)}")
        return Buffer(start.removeprefix(self.sigil), dtype)

    def function(self, head: str, last: str) -> str:
        self.line(*self._freeing)
        return super().function(head, last)

    def vector(self, buffer: Buffer, offset: Component) -> Node:
        """buffer[offset + lane], as it is now."""
        return self.let(load(buffer, long(offset), self.mark(), lanewise=True))

    def scalar_mark(self) -> Node:
        """A `mark` for loads that are the same in every lane."""
        return self.symbol("", "bool", varying=False)

    def scalar(self, buffer: Buffer, offset: Component) -> Node:
        """buffer[offset], as it is now."""
        return self.let(load(buffer, long(offset), self.scalar_mark()))

    def store_scalar(self, buffer: Buffer, offset: Component, value: Node) -> None:
        kind, text = TYPES[value.dtype], self.value(value)
        if value.axes:
            text = self._emit(f"extractelement {self._type(value.dtype)} {text}, i32 0")
        address = self._address(buffer, long(offset), self.value(long(offset)), self._scopes[-1])
        self.line(f"store {kind} {text}, ptr {address}")

    def anywhere(self, condition: Node) -> Node:
        """Whether the condition holds in some lane, as a scalar."""
        name = self._declared(f"@llvm.vector.reduce.or.{self._suffix('bool')}", "i1", [self._type("bool")])
        return self.symbol(self._emit(f"call i1 {name}({self._vector(condition)})"), "bool", varying=False)

    def lanes_where(self, condition: Node) -> Node:
        """The number of lanes in which the condition holds, as a scalar."""
        name = self._declared(f"@llvm.vector.reduce.add.{self._suffix('int32')}", "i32", [self._type("int32")])
        ones = self._vector(graph.cast(condition, "int32"))
        return self.symbol(self._emit(f"call i32 {name}({ones})"), "int32", varying=False)

    @contextlib.contextmanager
    def each_true(self, conditions: Sequence[Node]) -> Iterator[Node]:
        """Loop over the places u · lanes + lane at which conditions[u] holds."""
        kind, bits, left = f"i{max(64, len(conditions) * self.width)}", "0", self.fresh("s")
        for u, condition in enumerate(conditions):
            own = self._emit(f"bitcast {self._vector(condition)} to i{self.width}")
            own = self._emit(f"shl {kind} {self._emit(f'zext i{self.width} {own} to {kind}')}, {u * self.width}")
            bits = self._emit(f"or {kind} {bits}, {own}")

        def ones(word: str) -> Node:
            count = self._emit(f"call {kind} {self._declared(f'@llvm.ctpop.{kind}', kind, [kind])}({kind} {word})")
            return self.symbol(self._emit(f"trunc {kind} {count} to i32"), "int32", varying=False)

        self._allocations.append(f"  {left} = alloca {kind}\n")
        self.line(f"store {kind} {bits}, ptr {left}")
        with self.count(ones(bits)):
            bits = self._emit(f"load {kind}, ptr {left}")
            less = self._emit(f"sub {kind} {bits}, 1")
            self.line(f"store {kind} {self._emit(f'and {kind} {bits}, {less}')}, ptr {left}")
            yield ones(self._emit(f"xor {kind} {bits}, {less}")) - 1

    def sum_of_lanes(self, value: Node) -> Node:
        kind, text, count = self._type(value.dtype), self.value(value), self.width
        while count := count // 2:
            other = self._shuffled(kind, text, text, [lane ^ count for lane in range(self.width)])
            text = self._emit(f"fadd {kind} {text}, {other}")
        return self.symbol(self._emit(f"extractelement {kind} {text}, i32 0"), value.dtype, varying=False)

    def paired(self, low: Node, high: Node) -> Node:
        """The last 16 bits of two integers, in one."""
        first = self._emit(f"and {self._vector(low)}, splat (i32 65535)")
        second = self._emit(f"shl {self._vector(high)}, splat (i32 16)")
        return self.symbol(self._emit(f"or {self._type('int32')} {first}, {second}"), "int32", varying=True)

    def dot_of_pairs(self, a: Node, b: Node) -> Node:
        """The dot product of two `paired` words, in the form that LLVM turns into x86's pmaddwd."""
        short, wide = (f"<{2 * self.width} x {kind}>" for kind in ("i16", "i32"))
        halves = [self._emit(f"bitcast {self._vector(each)} to {short}") for each in (a, b)]
        products = self._emit(
            f"mul {wide} {', '.join(self._emit(f'sext {short} {each} to {wide}') for each in halves)}"
        )
        even, odd = (self._shuffled(wide, products, products, range(at, 2 * self.width, 2)) for at in range(2))
        return self.symbol(self._emit(f"add {self._type('int32')} {even}, {odd}"), "int32", varying=True)

    def prefetch(self, buffer: Buffer, start: Node, offset: Node, length: int) -> None:
        """Ask the L2 cache for `length` entries from the first lane's start plus `offset`. They need not exist."""
        name = self._declared("@llvm.prefetch.p0", "void", ["ptr", "i32", "i32", "i32"])
        address = self._lane_address(buffer, start, 0, offset)
        for byte in range(0, length * self._itemsize(buffer), _CACHE_LINE):
            line = self._emit(f"getelementptr i8, ptr {address}, i64 {byte}")
            self.line(f"call void {name}(ptr {line}, i32 0, i32 2, i32 1)")

    def transposed(self, buffer: Buffer, start: Node, offset: Node) -> list[Node]:
        """buffer[start + offset + u] for u < STEP, where only `start` differs between lanes. It beats gathers."""
        side, values = self._side(buffer), []
        for first in range(0, STEP, side):
            rows = [self._joined(buffer, start, offset + first, range(at, self.width, side)) for at in range(side)]
            values += [self.symbol(row, buffer.dtype, varying=True) for row in self._flipped(buffer.dtype, rows)]
        return values

    def store_transposed(self, buffer: Buffer, start: Node, offset: Node, values: Sequence[Node]) -> None:
        """The inverse of `transposed`. Of lanes with one start, the first is stored last."""
        side, kind = self._side(buffer), self._type(buffer.dtype)
        for first in range(0, STEP, side):
            columns = [self._vector(value).removeprefix(kind) for value in values[first : first + side]]
            rows = self._flipped(buffer.dtype, columns)
            for lane in reversed(range(self.width)):
                row, at = rows[lane % side], lane - lane % side
                part = self._shuffled(kind, row, row, range(at, at + side))
                address = self._lane_address(buffer, start, lane, offset + first)
                self.line(f"store <{side} x {TYPES[buffer.dtype]}> {part}, ptr {address}, align 4")

    def _side(self, buffer: Buffer) -> int:
        """Shuffles are fast within 16 bytes, so each such part of the registers is a square that is flipped alone."""
        return min(self.width, 16 // np.dtype(buffer.dtype).itemsize)

    def _flipped(self, dtype: str, rows: list[str]) -> list[str]:
        side = len(rows)
        for _ in range(side.bit_length() - 1):
            pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
            rows = [self._zipped(dtype, a, b, side, half) for a, b in pairs for half in (0, side // 2)]
        return rows

    def _lane_address(self, buffer: Buffer, start: Node, lane: int, offset: Node) -> str:
        own, kind = self._emit(f"extractelement {self._vector(start)}, i32 {lane}"), self._stored(buffer)
        address = self._emit(f"getelementptr {kind}, ptr %{buffer.name}, i64 {own}")
        return self._emit(f"getelementptr {kind}, ptr {address}, i64 {self.value(offset)}")

    def _joined(self, buffer: Buffer, start: Node, offset: Node, lanes: Sequence[int]) -> str:
        """One register with a few adjacent entries of each of these lanes."""
        kind, length = self._stored(buffer), self.width // len(lanes)
        addresses = [self._lane_address(buffer, start, lane, offset) for lane in lanes]
        parts = [self._emit(f"load <{length} x {kind}>, ptr {address}, align 2") for address in addresses]
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self._shuffled(f"<{length} x {kind}>", a, b, range(2 * length)) for a, b in pairs]
            length *= 2
        return self._widened(buffer, parts[0], True, self._scopes[-1])

    def _zipped(self, dtype: str, a: str, b: str, side: int, half: int) -> str:
        order = [at - at % side + half + at % side // 2 + at % 2 * self.width for at in range(self.width)]
        return self._shuffled(self._type(dtype), a, b, order)

    def _shuffled(self, kind: str, a: str, b: str, order: Sequence[int]) -> str:
        mask = ", ".join(f"i32 {at}" for at in order)
        return self._emit(f"shufflevector {kind} {a}, {kind} {b}, <{len(order)} x i32> <{mask}>")

    def _stored(self, buffer: Buffer) -> str:
        return "i16" if buffer.name in self._halves else TYPES[buffer.dtype]

    def _itemsize(self, buffer: Buffer) -> int:
        return 2 if buffer.name in self._halves else np.dtype(buffer.dtype).itemsize

    def _widened(self, buffer: Buffer, bits: str, varying: bool, lines: list[str]) -> str:
        if buffer.name not in self._halves:
            return bits
        short, half, word, single = (
            f"<{self.width} x {kind}>" if varying else kind for kind in ("i16", "half", "i32", "float")
        )
        if self._halves[buffer.name] == "float16":
            value = self._define(lines, f"bitcast {short} {bits} to {half}")
            return self._define(lines, f"fpext {half} {value} to {single}")
        low = self._define(lines, f"zext {short} {bits} to {word}")
        high = self._define(lines, f"shl {word} {low}, {'splat (i32 16)' if varying else 16}")
        return self._define(lines, f"bitcast {word} {high} to {single}")

    def _load(self, node: Node, offset: str, lines: list[str]) -> str:
        buffer, varying = node.attr[0], bool(node.axes)
        if buffer.name not in self._halves:
            return super()._load(node, offset, lines)
        gathers, kind = bool(node.args[0].axes), f"<{self.width} x i16>" if varying else "i16"
        address = self._define(lines, f"getelementptr i16, ptr %{buffer.name}, {self._type('int64', gathers)} {offset}")
        instruction = f"load {kind}, ptr {address}, align 2"
        if gathers:
            pointers, mask = f"<{self.width} x ptr>", self._type("bool")
            name = f"@llvm.masked.gather.v{self.width}i16.v{self.width}p0"
            self._declared(name, kind, [pointers, "i32", mask, kind])
            instruction = f"call {kind} {name}({pointers} {address}, i32 2, {mask} splat (i1 true), {kind} poison)"
        return self._widened(buffer, self._define(lines, instruction), varying, lines)


class Transposing(Components):
    """Components for lanes that each read a vector of their own from memory, by transposed loads."""

    _writer: SimdWriter

    def __init__(self, writer: SimdWriter, unroll: int, roots: Sequence[Node], streams: bool = False) -> None:
        """With `streams`, the lanes hold consecutive vectors of a long array, and later ones are prefetched."""
        self._streams = streams
        self._step: tuple[Node, int] | None = None
        self._loaded: dict[tuple[Node, Node], list[Node]] = {}
        super().__init__(writer, unroll, roots)

    def each(self, dim: int, body: Callable[[Component, int], None]) -> None:
        """Write body(c, c % STEP) for every component c, in order."""
        whole = dim - dim % STEP
        with self._writer.loop(int32(0), int32(whole), int32(STEP)) as first:
            for u in range(STEP):
                self._step = first, u
                body(first + u, u)
        self._step = None
        for at in range(whole, dim):
            body(at, at - whole)

    def _reduce_in_a_loop(self, reductions: Sequence[Node], dim: int) -> None:
        if any(node.attr not in ("add", "fma") for node in reductions):
            return super()._reduce_in_a_loop(reductions, dim)
        writer, totals = self._writer, [self._writer.local(node.dtype) for node in reductions]
        for total in totals:
            writer.write(total, graph.const(-0.0, total.dtype))

        def add(at: Component, _: int) -> None:
            for node, total in zip(reductions, totals, strict=True):
                writer.write(total, apply(node.attr, *(self.at(a, at) for a in node.args), writer.read(total)))

        self.each(dim, add)
        for node, total in zip(reductions, totals, strict=True):
            self._known[node, 0] = writer.read(total)

    def _recipe(self, node: Node, at: Component) -> tuple[list[tuple[Node, Component]], Callable[[list[Node]], Node]]:
        root, shift = _without_shift(at)
        if node.op != "array" or not node.args[0].axes or not self._step or root is not self._step[0]:
            return super()._recipe(node, at)
        (first, u), buffer, start = self._step, node.attr[0], node.args[0]
        offset, writer = long(first) + (shift - u), self._writer
        if (node, offset) not in self._loaded:
            self._loaded[node, offset] = writer.transposed(buffer, start, offset)
            if self._streams:
                writer.prefetch(buffer, start, (offset + _AHEAD * node.dim) * writer.width, STEP * writer.width)
        return [], lambda _: self._loaded[node, offset][u]


class AlongVectors(Components):
    """Components for lanes that share the vectors, each with one of a few adjacent components."""

    _writer: SimdWriter

    def __init__(self, writer: SimdWriter, roots: Sequence[Node]) -> None:
        self._starts: dict[Component, Node] = {}
        super().__init__(writer, writer.width - 1, roots)

    @contextlib.contextmanager
    def each(self, dim: int) -> Iterator[tuple[Node, Node, Node]]:
        """Loop over a vector. Give the lanes' components, the first of them, and the turn's number times the lanes.

        The last turn overlaps the one before. If the vector is narrower than the lanes, they repeat its last component.
        """
        writer = self._writer
        if dim < writer.width:
            yield apply("minimum", writer.lane, dim - 1), long(0), long(0)
            return
        with writer.loop(int32(0), int32(dim), writer.lanes) as place:
            start = apply("minimum", place, dim - writer.width) if dim % writer.width else place
            self._starts[at := writer.let(start + writer.lane)] = long(start)
            yield at, long(start), long(place)

    def _reduce_in_a_loop(self, reductions: Sequence[Node], dim: int) -> None:
        if any(node.attr not in ("add", "fma") or not node.is_float for node in reductions):
            return super()._reduce_in_a_loop(reductions, dim)
        writer, totals = self._writer, [self._writer.local(node.dtype) for node in reductions]
        for total in totals:
            writer.write(total, graph.const(-0.0, total.dtype))
        with self.each(dim) as (at, _, place):
            for node, total in zip(reductions, totals, strict=True):
                new = combined_with(node, old := writer.read(total), [self.at(arg, at) for arg in node.args])
                writer.write(
                    total, graph.where(at >= graph.cast(place, "int32"), new, old) if dim % writer.width else new
                )
        for node, total in zip(reductions, totals, strict=True):
            self._known[node, 0] = writer.sum_of_lanes(writer.read(total))

    def _recipe(self, node: Node, at: Component) -> tuple[list[tuple[Node, Component]], Callable[[list[Node]], Node]]:
        root, shift = _without_shift(at)
        if node.op != "array" or root not in self._starts:
            return super()._recipe(node, at)
        return [], lambda _: self._writer.vector(node.attr[0], node.args[0] + self._starts[root] + shift)


def _without_shift(at: Component) -> tuple[Component, int]:
    shift = 0
    while isinstance(at, Node) and at.op == "add" and at.args[1].op == "const":
        at, shift = at.args[0], shift + at.args[1].attr
    return at, shift
