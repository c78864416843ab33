"""What decoding needs of a CPU beyond `RowWriter`: loads that are expressions, and tables in registers."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from kernfold._core.codegen.rows import STORED, RowWriter
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.cpu import Processor

TABLE_SIZE = 16


def looked_up(table: Sequence[float], index: Node) -> Node:
    """The entry that the last four bits of the index name."""
    return graph.make("looked_up", (index,), struct.pack(f"<{TABLE_SIZE}f", *table), 1, "float32")


class DecodingWriter(RowWriter):
    """Its vectors may be several registers long."""

    def __init__(self, lanes: int, helpers: dict[str, str], large: bool, processor: Processor) -> None:
        super().__init__(lanes, helpers, large)
        self._processor = processor

    def fixed_row(self, buffer: Buffer, offset: Node) -> Node:
        """buffer[offset + lane], of an array that does not change. All that need it share one load."""
        return graph.make("fixed_row", (offset, self.lane), buffer, 1, "int32" if "int" in buffer.dtype else "float32")

    def copy(self, target: Buffer, source: Buffer, count: Node) -> None:
        """Copy the first `count` entries of a buffer of float32."""
        name = self._declared("@llvm.memcpy.p0.p0.i64", "void", ["ptr", "ptr", "i64", "i1"])
        self.line(f"call void {name}(ptr %{target.name}, ptr %{source.name}, i64 {self.value(long(count) * 4)}, i1 0)")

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
            inner = DecodingWriter(self.width, self._helpers, self._large, self._processor)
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
