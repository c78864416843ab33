"""Checking the arguments of attention, and bringing each into one form."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.problems.dense import FP8, Ring, Shape
from kernfold._core.errors import ValidationError
from kernfold._core.jax.arguments import array, clipped, fitted, number, unconverted, when_known
from kernfold._core.jax.mesh import manual_axes, varying
from kernfold._core.options import FLOAT_DTYPES
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.runtime.devices import traced_for

# Differences of positions must fit in 32 bits.
MOST_TOKENS = 2**30
_MANY_ENTRIES = 2**16
# How many chunks of a sequence each device holds.
_CHUNKS = {"contiguous": 1, "zigzag": 2}


def operands(*qkv: object) -> list[Array]:
    """Check q, k and v, and broadcast their batch axes."""
    q, k, v = arrays = [array(name, value) for name, value in zip("qkv", qkv, strict=True)]
    expected = f"Expected q (B, T, H, D), k (B, S, G, D) and v (B, S, G, Dv); got {q.shape}, {k.shape} and {v.shape}."
    if not q.dtype == k.dtype == v.dtype or q.dtype.name not in (*FLOAT_DTYPES, FP8):
        raise ValidationError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}. "
            f"Cast all three to one of {', '.join(FLOAT_DTYPES)}, or for attention without gradients to {FP8}."
        )
    if min(each.ndim for each in arrays) < 3:
        raise ValidationError(f"q, k and v need at least 3 axes, since only B may be absent. {expected}")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValidationError(f"k and v differ in their tokens or heads. {expected}")
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise ValidationError(f"The heads of q and k must have one size, of at least 1. {expected}")
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        hint = " If the layout is (B, H, T, D), swap axes 1 and 2." * (q.shape[-3] % max(k.shape[-3], 1) == 0)
        raise ValidationError(f"k has {k.shape[-2]} heads, which does not divide q's {q.shape[-2]}. {expected}{hint}")
    if max(q.shape[-3], k.shape[-3]) > MOST_TOKENS:
        raise ValidationError(f"A sequence has at most 2**30 tokens. {expected}")
    try:
        batch = jnp.broadcast_shapes(*(each.shape[:-3] for each in arrays))
    except ValueError:
        raise ValidationError(f"The batch axes of q, k and v do not broadcast. {expected}") from None
    return [jnp.broadcast_to(each, (*batch, *each.shape[-3:])) for each in arrays]


def unfolded(value: Array) -> Array:
    """Keep XLA from computing with a large constant while it compiles, which takes a microsecond for each entry."""
    if traced_for() or value.size < _MANY_ENTRIES or not isinstance(jnp.zeros(()), jax.core.Tracer):
        return value
    return lax.optimization_barrier(value)


def scales(shape: Shape, **given: object) -> list[float | Array]:
    """Return the factors of q·k and of the result. Each is a number, or broadcasts to (*batch, H)."""

    def checked(name: str, heads: int) -> float | Array:
        value: Any = 1.0 if given[name] is None else given[name]
        if isinstance(value, numbers.Real) or not (value := unconverted(name, value, "float", "integer")).shape:
            found = number(name, value, "float", "integer")
            return found if isinstance(found, float) else with_rank(name, found, len(shape.batch) + 1)
        meaning = "(B, H)" if name == "q_scale" else "(B, G)"
        if value.ndim <= len(shape.batch):
            raise ValidationError(
                f"{name} has shape {value.shape}. Expected a number, or {meaning} = {(*shape.batch, heads)}. "
                f"Pass {name}[None] for a scale of each head, or {name}[:, None] for one of each batch item."
            )
        found = fitted(name, array(name, value).astype(shape.accumulator), shape.batch, (heads,), meaning)
        if found.shape[-1] in (1, shape.heads):
            return found
        # An Explicit mesh that splits the heads refuses `jnp.repeat`.
        return jnp.stack([found] * shape.group, -1).reshape(*found.shape[:-1], shape.heads)

    q, k, v = map(checked, given, (shape.heads, shape.key_heads, shape.key_heads))
    return [q * k, v]


def floats(name: str, value: object) -> Array:
    result = array(name, value)
    if result.dtype.name not in FLOAT_DTYPES:
        raise ValidationError(f"{name} has dtype {result.dtype}. Cast it to one of {', '.join(FLOAT_DTYPES)}.")
    return result


def with_rank(name: str, value: object, rank: int) -> Array:
    """Add leading axes, as broadcasting from the right would."""
    result = array(name, value)
    return jnp.expand_dims(result, range(rank - result.ndim))


def lengths(name: str, value: object, batch: Sequence[int], limit: int) -> Array:
    """Return int32 lengths with the rank of the batch. Traced ones that are out of range are clamped."""

    def require(concrete: NumpyArray, limit: int) -> None:
        if ((concrete < 0) | (concrete > limit)).any():
            raise ValidationError(
                f"{name} runs from {concrete.min()} to {concrete.max()}. "
                f"Expected lengths from 0 to {limit}, the padded length."
            )

    when_known(require, unconverted(name, value, "integer"), limit=limit)
    return fitted(name, clipped(name, value, 0, limit), batch, (), "(B,)")


def window(value: Any) -> list[int | Array | None]:
    """Return the window's left and right side, each None, a number or a traced scalar."""
    if value is None:
        return [None, None]
    if getattr(value, "shape", None) != (2,) and (not isinstance(value, tuple | list) or len(value) != 2):
        raise ValidationError(
            f"window is {value!r}. Expected (left, right), the keys seen on each side besides the query's own, "
            "with None for an open side. A causal window of n keys is (n - 1, 0)."
        )
    sides: list[Any] = [None if side is None else number("window", side, "integer") for side in value]
    if any(isinstance(side, int) and side < 0 for side in sides):
        raise ValidationError(f"window is {value!r}, but neither side may be negative. Use None for an open side.")
    return [min(side, 2**31 - 1) if isinstance(side, int) else side for side in sides]


def key_words(value: object) -> Array:
    if value is None:
        raise ValidationError("dropout needs a key. Pass key=jax.random.key(seed), or dropout=0.")
    key = array("key", value)
    if traced_for():
        if not jnp.issubdtype(key.dtype, jnp.integer) or key.shape not in ((2,), (4,)):
            raise ValidationError(f"key is {key.dtype}{list(key.shape)}. Expected None, a generator or two integers.")
        return key.astype("uint32")
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.shape:
        return jax.random.key_data(key)
    if key.dtype != "uint32" or key.shape not in ((2,), (4,)):
        raise ValidationError(f"key is {key.dtype}{list(key.shape)}. Expected one key, as jax.random.key(seed) gives.")
    return key


def ring_operands(qkv: Sequence[object], axis_name: object, order: object) -> tuple[Ring | None, list[Array]]:
    """Check the operands of ring attention. The ring is None if the axis has only one device."""
    names, (q, k, v) = manual_axes(axis_name), operands(*qkv)
    if not isinstance(order, str) or order not in _CHUNKS:
        raise ValidationError(f"order is {order!r}. Expected {' or '.join(map(repr, _CHUNKS))}.")
    devices, lengths = lax.axis_size(names), (q.shape[-3], k.shape[-3])
    if any(length % _CHUNKS[order] for length in lengths):
        raise ValidationError(
            f"In zigzag order a device holds two equal chunks, but it has {lengths[0]} queries and {lengths[1]} keys. "
            f"Pad the sequences to a multiple of {2 * devices}, and pass q_lengths and kv_lengths."
        )
    if max(lengths) * devices > MOST_TOKENS:
        raise ValidationError(f"A sequence has at most 2**30 tokens, but {devices} devices have {max(lengths)} each.")
    ring = Ring.on(jax.sharding.get_abstract_mesh(), names, names, _CHUNKS[order])
    return ring if devices > 1 else None, [varying(q, names), k, v]
