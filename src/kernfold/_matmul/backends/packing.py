"""Quantized formats on JAX arrays: rounding to codes, packing them, and the way back."""

from __future__ import annotations

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._matmul.problems.formats import E4M3, E8M0_BIAS, E8M0_NAN, Format, Minifloat, Packed, Storage

# XLA flushes what lies below 2⁻¹²⁶, and an e4m3 scale may round down.
_LEAST_SCALE = 2.0**-125


def _in_runs(array: Array, length: int) -> Array:
    """Reshape (..., K, N) to (..., runs, length, N). The last row pads the last run, which keeps its range."""
    *batch, rows, columns = array.shape
    if missing := -rows % length:
        array = jnp.concatenate([array, jnp.repeat(array[..., -1:, :], missing, -2)], -2)
    return array.reshape(*batch, (rows + missing) // length, length, columns)


def _joined(runs: Array) -> Array:
    return lax.collapse(runs, runs.ndim - 3, runs.ndim - 1)


def pack(codes: Array, format: Format) -> Array:
    count, size = format.unit
    units = _in_runs(codes.astype("uint8"), count)[..., None, :, :]
    # How far each code starts above the start of each byte. XLA gives 0 for a shift by 8 or more.
    above = (np.arange(count) * format.bits - np.arange(size)[:, None] * 8)[..., None]
    left, right = (np.clip(shift, 0, 8).astype("uint8") for shift in (above, -above))
    return _joined(((units << left) >> right).sum(-2, dtype="uint8"))


def unpack(packed: Array, format: Format, rows: int) -> Array:
    count, size = format.unit
    units = _in_runs(packed, size)
    first, shift = np.divmod(np.arange(count)[:, None] * format.bits, 8)
    low = high = units[..., :1, :]
    for at in range(1, size):  # Selections fuse with what follows, where gathers would not.
        byte = units[..., at : at + 1, :]
        low, high = jnp.where(first == at, byte, low), jnp.where(first == at - 1, byte, high)
    codes = low >> shift.astype("uint8")
    if size > 1:
        codes |= high << (8 - shift).astype("uint8")
    return _joined(codes & np.uint8(2**format.bits - 1))[..., :rows, :]


def rows_at(array: Array, index: Array) -> Array:
    """The rows of (..., K, N) that (..., K, 1) names."""
    return jnp.take_along_axis(array, index, -2, mode="clip")


def power_of_two(exponent: Array) -> Array:
    """This is exact, which `exp2` is not. -127 gives 0."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _floor_log2(positive: Array, least: int) -> Array:
    return jnp.frexp(jnp.maximum(positive, 2.0**least))[1] - 1


def minifloat_codes(values: Array, kind: Minifloat) -> Array:
    """Round to the nearest value, with ties to even and saturation."""
    size = jnp.minimum(jnp.abs(values), kind.largest)
    exponent = _floor_log2(size, kind.least_exponent)
    steps = jnp.round(size * power_of_two(kind.mantissa_bits - exponent)).astype("int32")
    sign = jnp.signbit(values).astype("int32") << (kind.exponent_bits + kind.mantissa_bits)
    return (sign + ((exponent - kind.least_exponent) << kind.mantissa_bits) + steps).astype("uint8")


def minifloat_values(codes: Array, kind: Minifloat) -> Array:
    width, mantissa = kind.exponent_bits + kind.mantissa_bits, kind.mantissa_bits
    bits = codes.astype("int32") & (2**width - 1)
    normal = lax.bitcast_convert_type((bits << (23 - mantissa)) + ((126 + kind.least_exponent) << 23), jnp.float32)
    size = jnp.where(bits < 2**mantissa, bits.astype("float32") * 2.0 ** (kind.least_exponent - mantissa), normal)
    size = jnp.where(size > kind.largest, jnp.nan, size)
    return jnp.where(codes >= 2**width, -size, size)


def _elements(codes: Array, format: Format) -> Array:
    if format.element is None:
        return codes
    if isinstance(format.element, Minifloat):
        return minifloat_values(codes, format.element)
    return jnp.asarray(format.element, "float32").at[codes].get(mode="promise_in_bounds")


def _scale_factors(scales: Array, tensor_scale: Array | None, format: Format, dtype: DTypeLike) -> list[Array]:
    """A scale is their product, which may underflow where the weights do not."""
    if format.scale == "e8m0":
        powers = power_of_two(jnp.maximum(scales, 1).astype("int32") - E8M0_BIAS)
        rest = jnp.where(scales == E8M0_NAN, jnp.nan, jnp.where(scales == 0, 0.5, 1))
        return [rest.astype(dtype), powers.astype(dtype)]
    if tensor_scale is not None:
        scales = minifloat_values(scales, E4M3).astype(dtype)
        return [scales, jnp.broadcast_to(tensor_scale.astype(dtype), scales.shape)]
    return [scales.astype(dtype)]


def _scales(scales: Array, tensor_scale: Array | None, format: Format, dtype: DTypeLike) -> Array:
    return functools.reduce(jnp.multiply, _scale_factors(scales, tensor_scale, format, dtype))


def decode(packed: Packed, storage: Storage, working: str = "float32") -> Array:
    """The weights are computed in `working`, and then rounded to their own dtype."""
    working = "float64" if storage.dtype == "float64" else working
    codes = unpack(packed.codes, storage.format, storage.rows)
    values = _elements(codes if packed.places is None else rows_at(codes, packed.places), storage.format)
    values = values.astype(working)

    def for_each_row(by_group: Array) -> Array:
        if packed.group_index is not None:
            return jnp.take_along_axis(by_group, packed.group_index, -2, fill_value=np.nan, wrap_negative_indices=False)
        *batch, groups, columns = by_group.shape
        runs = jnp.broadcast_to(by_group[..., None, :], (*batch, groups, storage.group_size, columns))
        return _joined(runs)[..., : storage.rows, :]

    if packed.zeros is not None:
        values -= for_each_row(packed.zeros.astype(working))
    for factor in _scale_factors(packed.scales, packed.tensor_scale, storage.format, working):
        values *= for_each_row(factor)
    return values.astype(storage.dtype)


def dense(w: Array | Packed, storage: Storage | None, working: str = "float32") -> Array:
    """The weights, decoded if they are quantized."""
    return decode(w, storage, working) if isinstance(w, Packed) and storage else jnp.asarray(w)


def reach(format: Format, scales: Array, zeros: Array | None, tensor_scale: Array | None = None) -> Array:
    """Return the greatest magnitude that a weight of each group can have."""
    scales, element = jnp.abs(_scales(scales, tensor_scale, format, "float32")), format.element
    if element is None:
        middle = (2**format.bits - 1) / 2
        return scales * (jnp.abs(jnp.asarray(zeros, "float32") - middle) + middle)
    return scales * (element.largest if isinstance(element, Minifloat) else max(map(abs, element)))


def half_exponent(magnitude: Array) -> Array:
    """The exponent of the power of two that takes a magnitude to between 2¹³ and 2¹⁴, near the top of float16."""
    return jnp.where(magnitude == 0, 0, 13 - _floor_log2(magnitude.astype("float32"), -113)).astype("int32")


def rescaled(packed: Packed, format: Format, exponent: Array) -> Packed:
    """Multiply the weights by 2 ** exponent, which broadcasts to (..., 1, N)."""
    if format.scale == "e8m0":
        moved = (packed.scales.astype("int32") + exponent).clip(0, E8M0_NAN - 1).astype("uint8")
        return packed._replace(scales=jnp.where(packed.scales == E8M0_NAN, packed.scales, moved))
    if packed.tensor_scale is not None:
        return packed._replace(tensor_scale=packed.tensor_scale * power_of_two(exponent))
    return packed._replace(scales=packed.scales * power_of_two(exponent))


def _or_one(scales: Array) -> Array:
    return jnp.where(scales == 0, 1, scales)


def _divided(groups: Array, scales: Array) -> Array:
    # XLA multiplies by the inverse of a divisor that is a plain broadcast. That moves ties, and can underflow.
    return groups / jnp.where(groups == 0, 1, _or_one(scales)[..., None, :])


def _normal(step: Array, greatest: Array) -> Array:
    """Return a float32 scale that is not flushed to 0, unless the greatest magnitude is 0 too."""
    return jnp.where(greatest == 0, 0, jnp.maximum(step, _LEAST_SCALE)).astype("float32")


def _short_of_overflow(scales: Array, greatest: Array) -> Array:
    """Lower a scale by a few bits where a decoded weight could round up to infinity."""
    return jnp.where(greatest > 0.999 * np.finfo("float32").max, scales * (1 - 2.0**-21), scales)


def _affine(groups: Array, is_finite: Array, format: Format) -> Packed:
    low, high, top = groups.min(-2), groups.max(-2), 2**format.bits - 1
    greatest = jnp.maximum(-low, high)
    # Halves keep the range from overflowing. Equal weights get a scale of their own size, which `reach` needs.
    scales = _normal(jnp.where(low == high, greatest, (high / 2 - low / 2) * (2 / top)), greatest)
    codes = jnp.round(_divided(groups / 2 - low[..., None, :] / 2, scales) * 2).clip(0, top)
    zeros, scales = (-low / _or_one(scales)).astype("float32"), _short_of_overflow(scales, greatest)
    return Packed(codes.astype("uint8"), jnp.where(is_finite, scales, jnp.nan), zeros)


def _symmetric(groups: Array, is_finite: Array, format: Format) -> Packed:
    element, greatest, tensor_scale = format.element, jnp.abs(groups).max(-2), None
    assert element is not None
    if not isinstance(element, Minifloat):
        scales = jnp.where(is_finite, greatest, jnp.nan).astype("float32")
    elif format.scale == "e8m0":
        exponent = jnp.maximum(_floor_log2(greatest, -126) - element.greatest_exponent, -126)
        scales = jnp.where(is_finite, exponent + E8M0_BIAS, E8M0_NAN).astype("uint8")
    else:
        # XLA multiplies by a constant's inverse in any case. Written so, PyTorch gives the same bits.
        scales = _short_of_overflow(_normal(greatest * (1 / element.largest), greatest), greatest)
        scales = jnp.where(is_finite, scales, jnp.nan)
    if format.scale == "e4m3":
        whole = jnp.where(is_finite, scales, 0).max((-2, -1), initial=0)[..., None]
        whole = _normal(whole * (1 / E4M3.largest), whole)
        scales = jnp.where(is_finite, minifloat_codes(_divided(scales, whole), E4M3), np.uint8(0x7F))
        tensor_scale = jnp.broadcast_to(whole[..., None], (*whole.shape, scales.shape[-1]))
    scaled = _divided(groups, _scales(scales, tensor_scale, format, groups.dtype))
    if isinstance(element, Minifloat):
        return Packed(minifloat_codes(scaled, element), scales, None, tensor_scale)
    midpoints = (np.add(element[:-1], element[1:]) / 2).tolist()
    return Packed(functools.reduce(jnp.add, ((scaled > midpoint).astype("uint8") for midpoint in midpoints)), scales)


def encode(w: Array, storage: Storage, working: str) -> Packed:
    """A group that holds a NaN or an infinity gets a NaN scale."""
    groups = _in_runs(w.astype(working), storage.group_size)
    is_finite = (jnp.abs(groups) <= np.finfo("float32").max).all(-2)
    packed = (_affine if storage.format.element is None else _symmetric)(groups, is_finite, storage.format)
    return packed._replace(codes=pack(_joined(packed.codes)[..., : storage.rows, :], storage.format))


@dataclasses.dataclass(frozen=True)
class Conversion(Routine):
    """`quantize` or `dequantize`. A format's description is its definition, so backends differ only in precision."""

    working: str

    def run(self, problem: Storage, config: Config, w: Array | Packed) -> Array | Packed:
        return decode(w, problem, self.working) if isinstance(w, Packed) else encode(w, problem, self.working)
