"""Quantized formats, as plain descriptions. A weight is (element - zero) * scale * tensor_scale."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from kernfold._core.errors import ValidationError

if TYPE_CHECKING:
    from jax import Array


class Minifloat(NamedTuple):
    """A sign, an exponent and a mantissa, with subnormal values and no infinity. A code past `largest` is NaN."""

    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def least_exponent(self) -> int:
        return 2 - 2 ** (self.exponent_bits - 1)

    @property
    def greatest_exponent(self) -> int:
        return math.floor(math.log2(self.largest))

    @property
    def values(self) -> tuple[float, ...]:
        """What each code stands for."""
        steps = 2**self.mantissa_bits
        sizes = [
            (mantissa / steps + (exponent > 0)) * 2.0 ** (self.least_exponent + max(exponent - 1, 0))
            for exponent in range(2**self.exponent_bits)
            for mantissa in range(steps)
        ]
        return tuple(sign * size if size <= self.largest else math.nan for sign in (1, -1) for size in sizes)


E2M1 = Minifloat(2, 1, 6.0)
E4M3 = Minifloat(4, 3, 448.0)
E8M0_BIAS, E8M0_NAN = 127, 255

# QLoRA's NormalFloat: quantiles of the normal distribution, scaled to [-1, 1].
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class Format(NamedTuple):
    name: str
    bits: int
    # What a code stands for: a small float, an entry of an ascending table, or with None itself less a zero point.
    element: Minifloat | tuple[float, ...] | None
    # e8m0 and e4m3 scales are bytes. The second kind comes with a float scale for the whole matrix.
    scale: Literal["float", "e8m0", "e4m3"] = "float"
    block: int | None = None

    @property
    def unit(self) -> tuple[int, int]:
        """The fewest codes that fill whole bytes, and those bytes."""
        common = math.gcd(self.bits, 8)
        return 8 // common, self.bits // common

    def bytes_for(self, codes: int) -> int:
        return -(-codes // self.unit[0]) * self.unit[1]


FORMATS = {
    each.name: each
    for each in (
        *(Format(f"int{bits}", bits, None) for bits in range(2, 9)),
        Format("nf4", 4, NF4),
        Format("fp8", 8, E4M3),
        Format("mxfp4", 4, E2M1, "e8m0", 32),
        Format("mxfp8", 8, E4M3, "e8m0", 32),
        Format("nvfp4", 4, E2M1, "e4m3", 16),
        Format("nvfp8", 8, E4M3, "e4m3", 16),
    )
}


def format_named(name: object) -> Format:
    if not isinstance(name, str) or name.strip().lower() not in FORMATS:
        raise ValidationError(f"format is {name!r}. Expected one of: {', '.join(FORMATS)}.")
    return FORMATS[name.strip().lower()]


class Storage(NamedTuple):
    """What is static about quantized weights (..., K, N)."""

    format: Format
    rows: int  # K
    group_size: int
    dtype: str  # of the decoded weights

    @property
    def groups(self) -> int:
        return -(-self.rows // self.group_size)

    def shapes(self, batch: Sequence[int], columns: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array of `Packed`."""
        return {
            "codes": (*batch, self.format.bytes_for(self.rows), columns),
            "scales": (*batch, self.groups, columns),
            "zeros": (*batch, self.groups, columns),
            "tensor_scale": (*batch, 1, columns),
            "group_index": (*batch, self.rows, 1),
            "places": (*batch, self.rows, 1),
        }

    def held_by(self, packed: Packed) -> Storage:
        """Describe what the arrays at hand hold, since shard_map may have given this device only some of the rows."""
        shapes = {name: array.shape for name, array in packed._asdict().items() if array is not None}
        if len(shapes["codes"]) >= 2:
            *batch, length, columns = shapes["codes"]
            (count, size), storage = self.format.unit, self
            if length != self.format.bytes_for(self.rows) and self.rows % count == length % size == 0:
                rows = length // size * count
                if self.groups == 1:
                    storage = self._replace(rows=rows, group_size=max(rows, 1))
                elif self.rows % self.group_size == rows % self.group_size == 0 and packed.group_index is None:
                    storage = self._replace(rows=rows)
            if shapes.items() <= storage.shapes(batch, columns).items():
                return storage
        raise ValidationError(
            f"The arrays of these {self.format.name} weights, with K = {self.rows} in groups of {self.group_size}, do "
            f"not fit together: {shapes}. Split or index all of them alike. Inside shard_map, K can be split only into "
            "whole groups of neighbouring rows: otherwise split N, or quantize each shard on its own."
        )


class Packed(NamedTuple):
    """The arrays of quantized weights. All have the weights' rank, so that one index or one sharding suits them all."""

    codes: Array  # uint8 (..., bytes, N): each column is a little-endian stream of bits
    scales: Array  # (..., groups, N)
    zeros: Array | None = None  # (..., groups, N)
    tensor_scale: Array | None = None  # (..., 1, N)
    group_index: Array | None = None  # int32 (..., K, 1), where a group's rows are not neighbours
    places: Array | None = None  # int32 (..., K, 1): with these, the codes of row k are row places[k] of `codes`
