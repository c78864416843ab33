"""Quantized weights as expressions, from their format's description. The lanes hold neighbouring columns.

The arithmetic is that of `packing.decode`, so the weights have the same bits.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from kernfold._core.codegen.vector_math.floats import from_bits
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, int32, load
from kernfold._core.ir.graph import Node, apply, cast, const, where
from kernfold._matmul.backends.llvm.writer import TABLE_SIZE, ProductWriter, looked_up
from kernfold._matmul.problems.formats import E4M3, E8M0_NAN, Format, Minifloat, Packed

SIZES = "length", "stride", "code_rows", "groups", "group_size"


class Decoding(NamedTuple):
    """All that a kernel knows of the weights when it is compiled."""

    format: Format
    buffers: tuple[Buffer, ...]  # the arrays of `Packed` that are there
    run: int  # So many rows at a time share a scale and fill whole bytes. With 1, nothing is known of a row.
    roundings: tuple[str, ...]  # the dtypes to which each weight is rounded, in turn


def buffers_of(w: Packed, format: Format) -> tuple[Buffer, ...]:
    """The writer itself decodes bytes that are floats."""
    as_floats = {"codes": format.element == E4M3, "scales": format.scale == "e4m3"}
    arrays = {name: array for name, array in w._asdict().items() if array is not None}
    return tuple(Buffer(name, "float8_e4m3fn" if as_floats.get(name) else x.dtype.name) for name, x in arrays.items())


def _shifted(bits: Node, left: int) -> Node:
    return bits if not left else apply("shift_left" if left > 0 else "shift_right", bits, abs(left))


class Weights:
    """One matrix (K, N) of a kernel's arrays."""

    def __init__(self, writer: ProductWriter, decoding: Decoding, matrix: Node) -> None:
        self._writer, self._decoding, self._buffers = writer, decoding, {each.name: each for each in decoding.buffers}
        self._matrix = long(matrix)
        self._length, self._stride, self._code_rows, self._groups, self._group_size = map(writer.size, SIZES)

    def at(self, first: Node, step: int, column: Node) -> Node:
        """The weights of row `first + step`, from this column on. `first` starts a run."""
        value = functools.reduce(operator.mul, self.factors(first, step, column))
        for dtype in self._decoding.roundings:
            value = apply(f"round_to_{dtype}", value)
        return value

    def factors(self, first: Node, step: int, column: Node) -> list[Node]:
        """The elements less their zero points, and then the factors of their scale, which the whole run shares."""
        value = self._element(first, step, long(column))
        group, is_lost = self._group(first)
        offset = (self._matrix * self._groups + long(group)) * self._stride + long(column)
        if "zeros" in self._buffers:
            value -= self._floats("zeros", offset)
        first_factor, last_factor = self._scale(offset, long(column))
        return [value, first_factor, where(is_lost, math.nan, last_factor)]

    def prefetch(self, first: Node, column: Node) -> None:
        """Ask for the codes of the run that starts at this row."""
        for byte in range(max(1, self._decoding.run * self._decoding.format.bits // 8)):
            offset = self._code_offset(self._first_byte(first), byte, long(column))
            self._writer.ask_for(self._buffers["codes"], offset)

    def _first_byte(self, row: Node) -> Node:
        return _shifted(long(row) * self._decoding.format.bits, -3)

    def _code_offset(self, first: Node, byte: int, column: Node) -> Node:
        return (self._matrix * self._code_rows + first) * self._stride + column + self._stride * byte

    def _code(self, first: Node, step: int, column: Node) -> Node:
        """It is in the lowest bits, under those of later codes."""
        bits, start = self._decoding.format.bits, self._first_byte(first)

        def byte(row: Node, after: int = 0) -> Node:
            return self._row("codes", self._code_offset(row, after, column))

        if self._decoding.run > 1 or bits == 8:
            at, shift = divmod(step * bits, 8)
            code = _shifted(byte(start, at), -shift)
            return code + _shifted(byte(start, at + 1), 8 - shift) if shift + bits > 8 else code
        pair = byte(start)
        if 8 % bits:
            pair += _shifted(byte(apply("minimum", start + 1, self._code_rows - 1)), 8)
        return apply("shift_right", pair, apply("bitwise_and", apply("bitwise_and", first, 7) * bits, 7))

    def _element(self, first: Node, step: int, column: Node) -> Node:
        bits, element, code = self._decoding.format.bits, self._decoding.format.element, self._code(first, step, column)
        if element is None:
            return cast(apply("bitwise_and", code, 2**bits - 1), "float32")
        if code.is_float:
            return code
        return looked_up((element.values if isinstance(element, Minifloat) else element) * (TABLE_SIZE >> bits), code)

    def _group(self, row: Node) -> tuple[Node, Node]:
        """The row of the scales, and whether `group_index` names none."""
        if "group_index" not in self._buffers:
            return row // cast(self._group_size, "int32"), const(False, "bool")
        group = load(self._buffers["group_index"], self._matrix * self._length + long(row))
        is_lost = (group < 0) | (long(group) >= self._groups)
        return where(is_lost, int32(0), group), is_lost

    def _row(self, name: str, offset: Node) -> Node:
        return self._writer.fixed_row(self._buffers[name], offset)

    def _scale(self, offset: Node, column: Node) -> tuple[Node, Node]:
        """Two factors, whose product may underflow where the weights do not."""
        kind, one = self._decoding.format.scale, const(1, "float32")
        if kind == "e8m0":
            code = self._row("scales", offset)
            rest = where(code.eq(E8M0_NAN), math.nan, where(code.eq(0), 0.5, one))
            return rest, from_bits(_shifted(apply("maximum", code, 1), 23))
        if kind == "e4m3":
            return self._floats("scales", offset), self._floats("tensor_scale", self._matrix * self._stride + column)
        return one, self._floats("scales", offset)

    def _floats(self, name: str, offset: Node) -> Node:
        return cast(self._row(name, offset), "float32")
