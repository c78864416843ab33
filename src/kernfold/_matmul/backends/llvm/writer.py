"""What the products need of a CPU: the shape of their micro-kernel, and a few things that `RowWriter` lacks."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.codegen.rows import STORED, RowWriter
from kernfold._core.codegen.vector_math.floats import bits_of, round_to_bfloat16
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.cpu import Processor

TABLE_SIZE = 16
# A tile's totals stay in the L2 cache. Its rows are whole register blocks, and whole vectors too.
TILE_ROWS, TILE_COLUMNS = 192, 512
MOST_LANES = 64
_PANEL_BYTES = 16 << 10


class PanelBlock(NamedTuple):
    """A panel of `depth` vectors stays in the L1 cache, and meets so many rows at a time."""

    lanes: int
    rows: int
    depth: int


def panel_block(processor: Processor, most_lanes: int = MOST_LANES) -> PanelBlock:
    """Its sums take three quarters of the registers."""
    widest = processor.vector_registers // 8 * processor.vector_bytes // 4
    lanes = min(widest, most_lanes)
    return PanelBlock(lanes, 6 * widest // lanes, _PANEL_BYTES // 4 // widest)


def looked_up(table: Sequence[float], index: Node) -> Node:
    """The entry that the last four bits of the index name."""
    return graph.make("looked_up", (index,), struct.pack(f"<{TABLE_SIZE}f", *table), 1, "float32")


class ProductWriter(RowWriter):
    """Its vectors may be several registers long."""

    def __init__(self, lanes: int, helpers: dict[str, str], large: bool, processor: Processor) -> None:
        super().__init__(lanes, helpers, large)
        self._processor = processor

    def fixed_row(self, buffer: Buffer, offset: Node) -> Node:
        """buffer[offset + lane], of an array that does not change. All that need it share one load."""
        return graph.make("fixed_row", (offset, self.lane), buffer, 1, "int32" if "int" in buffer.dtype else "float32")

    def copy(self, target: Buffer, source: Buffer, size: Node) -> None:
        """Copy so many bytes."""
        name = self._declared("@llvm.memcpy.p0.p0.i64", "void", ["ptr", "ptr", "i64", "i1"])
        self.line(f"call void {name}(ptr %{target.name}, ptr %{source.name}, i64 {self.value(long(size))}, i1 0)")

    def by_vectors(self, length: Node, body: Callable[[Node, Node | None], None]) -> None:
        """Write body(start, None) for each whole vector of a length, and body(start, count) for what is left."""
        whole = length // self.width * self.width
        with self.loop(int32(0), whole, self.lanes) as start:
            body(start, None)
        with self.when(whole < length):
            body(whole, length - whole)

    def store_narrow(self, buffer: Buffer, offset: Node, value: Node, count: Node) -> None:
        """Round a float32 to the buffer's dtype, and write the lanes before `count`. Few processors mask 16 bits."""
        kind, size = f"<{self.width} x {STORED[buffer.dtype]}>", 4 if buffer.dtype == "float32" else 2
        stored = self._vector(value)
        if buffer.dtype == "bfloat16":
            bits = self._vector(graph.apply("shift_right", bits_of(round_to_bfloat16(value)), 16))
            stored = f"{kind} {self._emit(f'trunc {bits} to {kind}')}"
        elif buffer.dtype == "float16":
            half = f"<{self.width} x half>"
            stored = f"{half} {self._emit(f'fptrunc {stored} to {half}')}"
        target, spare = self.moved(buffer, offset), self.private("float32", 1)[0]
        with self.when(count >= self.width):
            self.line(f"store {stored}, ptr %{target.name}, align 1")
        with self.when(count < self.width):
            self.line(f"store {stored}, ptr %{spare.name}, align 1")
            self.copy(target, spare, count * size)

    def _operation(self, node: Node, args: Sequence[str], lines: list[str]) -> str | None:
        words, floats = self._type("int32"), self._type("float32")
        if node.op == "fixed_row":
            kind = STORED[node.attr.dtype]
            address = self._define(lines, f"getelementptr {kind}, ptr %{node.attr.name}, i64 {args[0]}")
            bits = self._define(lines, f"load <{self.width} x {kind}>, ptr {address}, align 1")
            return self._decoded(node.attr.dtype, bits, True, lines)[0]
        if node.op == "looked_up":
            found = self._define(lines, f"call {words} {self._look_up(node.attr)}({words} {args[0]})")
            return self._define(lines, f"bitcast {words} {found} to {floats}")
        return super()._operation(node, args, lines)

    def _look_up(self, table: bytes) -> str:
        """A helper that permutes the table's bits, one register of indices at a time."""
        name, lanes, words = f"@table.{table.hex()}", self._processor.vector_bytes // 4, self._type("int32")
        if name not in self._helpers:
            inner = ProductWriter(self.width, self._helpers, self._large, self._processor)
            starts = range(0, self.width, lanes)
            parts = [inner._permuted(table, inner._shuffled(words, "%a0", "%a0", range(a, a + lanes))) for a in starts]
            while len(parts) > 1:
                pairs = zip(parts[::2], parts[1::2], strict=True)
                parts = [inner._shuffled(f"<{lanes} x i32>", a, b, range(2 * lanes)) for a, b in pairs]
                lanes *= 2
            inner._become(name, words, 1, "alwaysinline", parts[0])
        return name

    def _permuted(self, table: bytes, index: str) -> str:
        lanes = self._processor.vector_bytes // 4
        kind = f"<{lanes} x i32>"

        def call(name: str, kind: str, *operands: str) -> str:
            callee = self._declared(f"@llvm.{name}", kind, [kind] * len(operands))
            return self._emit(f"call {kind} {callee}({', '.join(f'{kind} {each}' for each in operands)})")

        def registers(element: str, entries: Sequence[int], count: int) -> list[str]:
            runs = (entries[at : at + count] for at in range(0, len(entries), count))
            return [f"<{', '.join(f'{element} {entry}' for entry in run)}>" for run in runs]

        if not self._processor.is_x86:
            # NEON looks up bytes, so each lane asks for four neighbours.
            code = self._emit(f"and {kind} {index}, splat (i32 15)")
            first = self._emit(f"mul {kind} {code}, splat (i32 {0x04040404})")
            places = self._emit(f"or {kind} {first}, splat (i32 {0x03020100})")
            places = self._emit(f"bitcast {kind} {places} to <16 x i8>")
            found = call(
                "aarch64.neon.tbl4.v16i8", "<16 x i8>", *registers("i8", struct.unpack("64b", table), 16), places
            )
            return self._emit(f"bitcast <16 x i8> {found} to {kind}")
        parts = registers("i32", struct.unpack(f"<{TABLE_SIZE}i", table), lanes)
        if len(parts) == 1:
            return call("x86.avx512.permvar.si.512", kind, parts[0], index)
        low, high = (call("x86.avx2.permd", kind, part, index) for part in parts)
        is_high = self._emit(f"icmp slt {kind} {self._emit(f'shl {kind} {index}, splat (i32 28)')}, zeroinitializer")
        return self._emit(f"select <{lanes} x i1> {is_high}, {kind} {high}, {kind} {low}")
