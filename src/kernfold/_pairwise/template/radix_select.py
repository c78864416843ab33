"""Radix select and a radix sort, for the k least values of each row of a matrix on a CPU.

    threshold = the leading digits of the k-th least key, each found by counting
    result = the first k of sort(the keys up to the threshold), by stable passes from the lowest digit up

A key is an integer in the order of its value. A block takes one row and has one lane, so all its code is scalar.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, Signature, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._core.runtime.native import Launch

# Each pass of each row goes through a count for every digit, so the digits are short.
_BITS = 8
_DIGITS = 1 << _BITS
_ORIGIN = long(0)


def _key_dtype(dtype: str) -> str:
    return f"int{dtype[-2:]}"


def signature(dtype: str) -> Signature:
    results = Buffer("least", dtype), Buffer("indices", "int32")
    scratch = Buffer("keys", _key_dtype(dtype)), Buffer("places", "int32")
    return Signature((Buffer("values", dtype),), (*results, *scratch), ("columns", "k"))


def launch(dtype: str, rows: int, columns: int, k: int) -> Launch:
    """For a matrix (rows, columns), and a k of at most `columns`."""
    scratch = (rows, 2 * columns)
    outputs = ((rows, k), dtype), ((rows, k), "int32"), (scratch, _key_dtype(dtype)), (scratch, "int32")
    return Launch((rows,), 1, (columns, k), (False,), outputs, (64 * (columns + k + _DIGITS),))


@dataclasses.dataclass
class _Row:
    """Some memory, from which scalars are read at once."""

    writer: Writer
    buffer: Buffer
    start: Node = _ORIGIN

    def __getitem__(self, at: Node) -> Node:
        now = self.writer.symbol("", "bool", varying=False)
        return self.writer.let(load(self.buffer, self.start + long(at), now))

    def __setitem__(self, at: Node, value: Node) -> None:
        self.writer.store(self.buffer, self.start + long(at), value)


def _lowest(number: Node, bits: int) -> Node:
    return apply("bitwise_and", number, 2**bits - 1)


def _key(value: Node) -> Node:
    """NaN follows the numbers, and infinity, which stands for a missing entry, follows NaN."""
    if not value.is_float:
        return value
    dtype = _key_dtype(value.dtype)
    bits, infinity = apply("bitcast", value, dtype=dtype), int(np.array(np.inf, value.dtype).view(dtype))
    magnitude = _lowest(bits, int(dtype[3:]) - 1)
    return where(magnitude > infinity, infinity, where(bits < 0, -magnitude, where(bits.eq(infinity), bits + 1, bits)))


def _digit(key: Node, shift: int) -> Node:
    """The highest digit has the sign, so it is moved up to start at 0."""
    shifted, bits = apply("shift_right", key, shift), int(key.dtype[3:]) - shift
    return graph.cast(shifted + (1 << bits - 1) if bits <= _BITS else _lowest(shifted, _BITS), "int32")


def write(dtype: str, writer: Writer) -> None:
    columns, k = (graph.cast(writer.size(name), "int32") for name in ("columns", "k"))
    (given,), (least, indices, keys, places), _ = signature(dtype)

    def row(buffer: Buffer, length: Node, parts: int = 1, part: int = 0) -> _Row:
        return _Row(writer, buffer, (long(writer.block) * parts + part) * long(length))

    values, counts = row(given, columns), _Row(writer, writer.private("int32", _DIGITS + 1)[0])
    threshold = _threshold(writer, values, counts, columns, k)
    source, target = ((row(keys, columns, 2, half), row(places, columns, 2, half)) for half in range(2))
    first = int32(0)
    counts[first] = first
    with writer.count(columns) as j:
        # Every key is written, and the next overwrites one that is not kept. A branch would be mispredicted.
        key, at = _key(values[j]), counts[first]
        source[0][at], source[1][at] = key, j
        counts[first] = at + graph.cast(key <= threshold, "int32")
    kept = counts[first]
    for shift in range(0, int(dtype[-2:]), _BITS):
        _clear(writer, counts)
        with writer.count(kept) as at:
            digit = _digit(source[0][at], shift) + 1
            counts[digit] = counts[digit] + 1
        with writer.count(_DIGITS) as digit:
            counts[digit + 1] = counts[digit + 1] + counts[digit]
        with writer.count(kept) as at:
            key = source[0][at]
            place = counts[_digit(key, shift)]
            counts[_digit(key, shift)], target[0][place], target[1][place] = place + 1, key, source[1][at]
        source, target = target, source
    with writer.count(k) as at:
        j = source[1][at]
        row(least, k)[at], row(indices, k)[at] = values[j], j


def _clear(writer: Writer, counts: _Row) -> None:
    with writer.count(_DIGITS + 1) as digit:
        counts[digit] = int32(0)


def _threshold(writer: Writer, values: _Row, counts: _Row, columns: Node, k: Node) -> Node:
    """A key that at least k others do not exceed. It gains digits until sorting the surplus costs less than a pass."""
    dtype, only = _key_dtype(values.buffer.dtype), int32(0)
    # The threshold, and the number of keys up to it.
    high, through = (_Row(writer, writer.private(each, 1)[0]) for each in (dtype, "int32"))
    high[only], through[only] = graph.largest(dtype), columns
    shifts = range(int(dtype[3:]) - _BITS, 0, -_BITS)
    for shift in shifts:
        with writer.when(through[only] - k > columns // 8):
            _clear(writer, counts)
            top = high[only]
            with writer.count(columns) as j:
                key, share = _key(values[j]), int32(1)
                if shift != shifts[0]:
                    share = graph.cast(
                        apply("shift_right", key, shift + _BITS).eq(apply("shift_right", top, shift + _BITS)), "int32"
                    )
                counts[_digit(key, shift)] = counts[_digit(key, shift)] + share
            # The digit comes down from its greatest value while enough keys are left.
            with writer.count(_DIGITS) as step:
                rest = through[only] - counts[_DIGITS - 1 - step]
                is_above = (rest >= k) & _digit(high[only], shift).eq(_DIGITS - 1 - step)
                through[only] = where(is_above, rest, through[only])
                high[only] = where(is_above, high[only] - (1 << shift), high[only])
    return high[only]
