"""Weights that were quantized elsewhere: from plain codes, and from the tensors of GPTQ, AWQ, MXFP4 and block fp8."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.runtime.launch import dtype_name
from kernfold._core.torch.entry import takes_tensors
from kernfold._matmul.backends import act_order, packing
from kernfold._matmul.calls import quantized_arguments as checked
from kernfold._matmul.problems.formats import E2M1, E4M3, E8M0_NAN, FORMATS, Format, Packed, Storage, format_named

# The codes, scales and zero points that `from_codes` takes.
Plain = tuple[Array, Array, Array | None]

_pack = jax.jit(packing.pack, static_argnums=1)
_unpack = jax.jit(packing.unpack, static_argnums=(1, 2))
_reach = jax.jit(packing.reach, static_argnums=0)
# ml_dtypes' types, whose bits are the codes.
_SMALL_FLOATS: dict[Any, Any] = {
    E2M1: ml_dtypes.float4_e2m1fn,
    E4M3: ml_dtypes.float8_e4m3fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
_EXACT = 2**24  # float32 holds every integer up to this
# Where the eight columns of an AWQ word lie, counted in nibbles from its low end.
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


def _within(name: str, value: ArrayLike, count: int, meaning: str) -> tuple[Array, Array | None]:
    """Require integers from 0 to count - 1. If they are traced, also return which of them are not."""

    def require(known: NumpyArray) -> None:
        if known.size and (known.min() < 0 or int(known.max()) >= count):
            raise ValidationError(
                f"{name} runs from {known.min()} to {known.max()}. Expected {meaning} from 0 to {count - 1}."
            )

    result = arguments.array(name, value, "integer")
    arguments.when_known(require, value)
    limits = np.iinfo(result.dtype)
    if arguments.known(value) is not None or (limits.min == 0 and limits.max < count):
        return result, None
    return result, (result < 0) | (result > np.asarray(min(count - 1, limits.max), result.dtype))


def _bit_patterns(name: str, value: ArrayLike, bits: int, kind: Any) -> tuple[Array, Array | None]:
    """Return uint8 codes, given as such or as the small floats that they stand for, and which traced ones are wrong."""

    def refuse_nan(known: NumpyArray) -> None:
        codes = known.view("uint8") if known.itemsize == 1 else known
        if any((codes == nan).any() for nan in ((E8M0_NAN,) if kind == "e8m0" else (0x7F, 0xFF))):
            raise ValidationError(f"{name} holds the code of NaN. Expected finite values.")

    codes = value
    if kind in _SMALL_FLOATS and getattr(value, "dtype", None) == np.dtype(_SMALL_FLOATS[kind]):
        if isinstance(value, np.ndarray):
            codes = value.view("uint8")
        else:
            codes = lax.bitcast_convert_type(value, jnp.dtype(f"uint{bits}")).astype("uint8")
    result, is_wrong = _within(name, codes, 2**bits, "unsigned codes")
    if kind in (E4M3, "e4m3", "e8m0"):
        arguments.when_known(refuse_nan, value)
    return result.astype("uint8") & np.uint8(2**bits - 1), is_wrong


def _spoiled(scales: Array, format: Format, is_wrong: Array | None) -> Array:
    """Put NaN where something is wrong. 255 is NaN in both kinds of byte."""
    if is_wrong is None:
        return scales
    return jnp.where(is_wrong, jnp.nan if format.scale == "float" else np.uint8(E8M0_NAN), scales)


def _scale_bytes(value: ArrayLike, format: Format) -> Array:
    scales, is_wrong = _bit_patterns("scales", value, 8, format.scale)
    return _spoiled(scales, format, is_wrong)


def _numbers(name: str, value: ArrayLike) -> Array:
    """Return float32, or a smaller type that NumPy too can store."""

    def require_exact(known: NumpyArray) -> None:
        if (np.abs(known.astype("float64")) > _EXACT).any():
            raise ValidationError(
                f"{name} holds integers past 2**24, which float32 would round. Unpack them, or pass them as floats."
            )

    result = arguments.array(name, value, "float", "integer")
    checked.require_finite(name, result)
    if result.dtype.name in ("uint8", "float16"):
        return result
    if result.dtype.itemsize < 4 or not jnp.issubdtype(result.dtype, jnp.integer):
        return result.astype("float32")
    arguments.when_known(require_exact, value)
    return jnp.where((result <= _EXACT) & (result.astype("float32") >= -_EXACT), result.astype("float32"), jnp.nan)


def settled(storage: Storage, packed: Packed) -> Packed:
    """Make the choices that depend on values, unless those are traced. On a GPU they wait, once for each layer."""

    def are_known(*arrays: Array | None) -> bool:
        return not any(isinstance(array, jax.core.Tracer) for array in arrays)

    index, scales, zeros = packed.group_index, packed.scales, packed.zeros
    if index is not None and are_known(index) and _is_in_runs(index, storage.group_size):
        packed = packed._replace(group_index=None, places=None)  # Sorting has moved no row.
    if dtype_name(scales) == "float16" and are_known(scales, zeros) and _lacks_room(storage.format.name, scales, zeros):
        packed = packed._replace(scales=_in_float32(scales))
    return packed


@takes_tensors()
def _is_in_runs(index: Array, group_size: int) -> Array:
    with jax.ensure_compile_time_eval():
        return (index[..., 0] == np.arange(index.shape[-2], dtype="int32") // group_size).all()


@takes_tensors()
def _lacks_room(format: str, scales: Array, zeros: Array | None) -> Array:
    """A matmul with float16 x takes float16 scales to mean that the weights fit float16 too."""
    with jax.ensure_compile_time_eval():
        return (_reach(FORMATS[format], scales, zeros) > float(np.finfo("float16").max)).any()


@takes_tensors()
def _in_float32(scales: Array) -> Array:
    return scales.astype("float32")


def _spread(name: str, value: Array, shape: tuple[int, ...], meaning: str) -> Array:
    return jnp.broadcast_to(arguments.fitted(name, value, (), shape, meaning), shape)


def _require_fitting_parts(format: Format, zeros: ArrayLike | None, tensor_scale: ArrayLike | None) -> None:
    if format.element is None and zeros is None:
        raise ValidationError(
            f"{format.name} needs zeros, since a weight is (code - zero) * scale with unsigned codes. "
            f"For signed codes, add {2 ** (format.bits - 1)} to them and pass that number as zeros."
        )
    if format.element is not None and zeros is not None:
        raise ValidationError(f"{format.name} has no zero points. Leave out zeros.")
    if format.scale != "e4m3" and tensor_scale is not None:
        raise ValidationError(f"{format.name} has no tensor_scale. Leave it out, or multiply it into the scales.")


def _group_size(given: int | None, format: Format, rows: int, groups: int, has_index: bool) -> int:
    """If it is not given, the scales must leave no doubt. With an index it decides no weight."""
    if given is None and format.block is None and 1 < groups <= rows:
        even = -(-rows // groups)
        usual = 1 << (even - 1).bit_length()
        if not has_index and usual * groups != rows:
            raise ValidationError(
                f"K = {rows} with {groups} rows of scales does not show how long a group is, since the last may be "
                "shorter. Pass group_size, as the checkpoint's configuration gives it."
            )
        given = usual if -(-rows // usual) == groups else even
    return checked.group_size(given, format, rows)


@usual_promotion()
def from_codes(
    codes: ArrayLike,
    scales: ArrayLike,
    zeros: ArrayLike | None,
    name: str,
    group_size: int | None,
    tensor_scale: ArrayLike | None,
    group_index: ArrayLike | None,
    dtype: DTypeLike,
) -> tuple[Storage, Packed]:
    kind = format_named(name)
    _require_fitting_parts(kind, zeros, tensor_scale)
    codes, is_no_code = _bit_patterns("codes", codes, kind.bits, kind.element)
    scales = _numbers("scales", scales) if kind.scale == "float" else _scale_bytes(scales, kind)
    if codes.ndim < 2 or scales.ndim != codes.ndim:
        raise ValidationError(
            f"Expected codes (..., K, N) and scales (..., groups, N); got {codes.shape} and {scales.shape}."
        )
    *batch, rows, columns = codes.shape
    size = _group_size(group_size, kind, rows, scales.shape[-2], group_index is not None)
    storage = Storage(kind, rows, size, arguments.result_dtype(dtype, "float32", "dtype"))
    shapes = storage.shapes(batch, columns)
    if scales.shape != shapes["scales"]:
        raise ValidationError(
            f"scales has shape {scales.shape}. Expected {shapes['scales']} for {codes.shape} in groups of {size} rows."
        )
    packed = Packed(_pack(codes, kind), scales)
    if zeros is not None:
        packed = packed._replace(zeros=_spread("zeros", _numbers("zeros", zeros), scales.shape, "(..., groups, N)"))
    if kind.scale == "e4m3":
        whole = _numbers("tensor_scale", 1.0 if tensor_scale is None else tensor_scale).astype("float32")
        whole = _spread("tensor_scale", whole, tuple(batch), "the leading axes")
        packed = packed._replace(tensor_scale=jnp.broadcast_to(whole[..., None, None], shapes["tensor_scale"]))
    if group_index is not None:
        known = arguments.known(group_index)
        index, is_no_group = _within("group_index", group_index, storage.groups, "groups")
        # A row in no group is NaN.
        index = index.astype("int32") if is_no_group is None else jnp.where(is_no_group, -1, index.astype("int32"))
        if index.shape[-1:] != (rows,):
            raise ValidationError(f"group_index has shape {index.shape}. Expected a group for each of {rows} rows.")
        index = _spread("group_index", index, (*batch, rows), "(..., K)")[..., None]
        if known is None or (known != np.arange(rows) // size).any():
            packed = act_order.with_sorted_codes(packed._replace(group_index=index), kind)
    if is_no_code is not None:
        scales = packed.scales.astype("float32") if kind.scale == "float" and scales.dtype == "uint8" else packed.scales
        packed = packed._replace(scales=_spoiled(scales, kind, is_no_code.any(-2, keepdims=True)))
    return storage, packed


def _words(name: str, value: ArrayLike) -> Array:
    result = arguments.array(name, value, "integer")
    if result.dtype.itemsize != 4 or result.ndim < 2:
        raise ValidationError(f"{name} is {result.dtype}{list(result.shape)}. Expected a matrix of int32, as stored.")
    return result


@functools.partial(jax.jit, static_argnums=1)
def _down_columns(words: Array, format: Format) -> Array:
    """Unpack the codes that the words of each column hold, lowest bits first."""
    octets = (words[..., None, :] >> np.arange(0, 32, 8, dtype=words.dtype)[:, None]).astype("uint8")
    stream = lax.collapse(octets, words.ndim - 2, words.ndim)
    return packing.unpack(stream, format, words.shape[-2] * 32 // format.bits)


@usual_promotion()
def gptq_codes(qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike, bits: int, checkpoint_format: str) -> Plain:
    if not isinstance(width := arguments.number("bits", bits, "integer"), int) or width not in (2, 3, 4, 8):
        raise ValidationError(f"bits is {width}. GPTQ has 2, 3, 4 or 8.")
    bits = width
    if (version := str(checkpoint_format).lower()) not in ("gptq", "gptq_v2"):
        raise ValidationError(f"checkpoint_format is {checkpoint_format!r}. Expected 'gptq' or 'gptq_v2'.")
    kind, scales = FORMATS[f"int{bits}"], arguments.array("scales", scales, "float")
    qweight, qzeros = _words("qweight", qweight), _words("qzeros", qzeros)
    if qzeros.shape[:-1] != scales.shape[:-1] or not (
        qweight.shape[-1] * bits == scales.shape[-1] * bits == qzeros.shape[-1] * 32
    ):
        raise ValidationError(
            f"Expected qweight (K * bits / 32, N), qzeros (groups, N * bits / 32) and scales (groups, N), with bits = "
            f"{bits}; got {qweight.shape}, {qzeros.shape} and {scales.shape}. Check bits, and that this is not AWQ."
        )
    if version == "gptq" and bits != 3:
        # A 1 for each field was subtracted from the whole word, so a zero point of 0 has borrowed from the next.
        qzeros += np.asarray((2**32 - 1) // (2**bits - 1), qzeros.dtype)
    zeros = _down_columns(qzeros.mT, kind).mT
    if version == "gptq" and bits == 3:
        zeros = (zeros + 1) & np.uint8(7)
    return _down_columns(qweight, kind), scales, zeros


def without_minus_one(group_size: int | None) -> int | None:
    """Checkpoints write -1 for one group."""
    return 2**31 if isinstance(group_size, int | np.integer) and group_size == -1 else group_size


@jax.jit
def _nibbles(words: Array) -> Array:
    nibbles = (words[..., None] >> (4 * _AWQ_NIBBLES).astype(words.dtype)) & 15
    return lax.collapse(nibbles.astype("uint8"), words.ndim - 1)


@usual_promotion()
def awq_codes(qweight: ArrayLike, qzeros: ArrayLike, scales: ArrayLike) -> Plain:
    qweight, qzeros = _words("qweight", qweight), _words("qzeros", qzeros)
    scales = arguments.array("scales", scales, "float")
    if scales.shape != (*qzeros.shape[:-1], qzeros.shape[-1] * 8) or qweight.shape[-1] != qzeros.shape[-1]:
        raise ValidationError(
            "Expected the GEMM layout: qweight (K, N / 8), qzeros (groups, N / 8) and scales (groups, N); "
            f"got {qweight.shape}, {qzeros.shape} and {scales.shape}."
        )
    return _nibbles(qweight), scales, _nibbles(qzeros)


@usual_promotion()
def mxfp4_codes(blocks: ArrayLike, scales: ArrayLike) -> Plain:
    blocks, scales = arguments.array("blocks", blocks), _scale_bytes(scales, FORMATS["mxfp4"])
    if blocks.dtype != "uint8" or scales.ndim < 2 or blocks.shape != (*scales.shape, 16):
        raise ValidationError(
            "Expected uint8 blocks (..., N, K / 32, 16) and scales (..., N, K / 32); "
            f"got {blocks.dtype}{list(blocks.shape)} and {scales.shape}."
        )
    stream = lax.collapse(blocks, blocks.ndim - 2).mT
    return _unpack(stream, FORMATS["mxfp4"], 2 * stream.shape[-2]), scales.mT, None


@usual_promotion()
def block_fp8_codes(weight: ArrayLike, scale_inv: ArrayLike, block: object) -> tuple[Array, Array, int]:
    """Return the codes, the scales and the group size."""
    sides = list(block) if isinstance(block, tuple | list) else []
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        raise ValidationError(f"block is {block!r}. Expected two positive integers: its extent along N and along K.")
    if (dtype := str(getattr(weight, "dtype", "uint8"))) not in ("float8_e4m3fn", "uint8"):
        raise ValidationError(f"weight has dtype {dtype}. Expected float8_e4m3fn as stored, or its bits as uint8.")
    codes, scales = _bit_patterns("weight", weight, 8, E4M3)[0], arguments.array("scale_inv", scale_inv, "float")
    if codes.ndim < 2:
        raise ValidationError(f"weight has shape {codes.shape}. Expected (..., N, K).")
    (*batch, columns, rows), (across, down) = codes.shape, map(int, sides)
    if scales.shape != (expected := (*batch, -(-columns // across), -(-rows // down))):
        raise ValidationError(
            f"scale_inv has shape {scales.shape}. Expected {expected}, which is one for each block of {across} by "
            f"{down} in weight {codes.shape}. Pass the checkpoint's weight_block_size as block."
        )
    checked.require_finite("scale_inv", scales)
    return codes.mT, scales.astype("float32").mT[..., np.arange(columns) // across], down
