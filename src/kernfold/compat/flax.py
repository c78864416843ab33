"""An `attention_fn` for Flax's attention modules, NNX and Linen. It does not import Flax."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kernfold._attention.calls import dense_arguments
from kernfold._attention.calls.dense import attention
from kernfold._attention.calls.hoisting import reads_query
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.jax import arguments

__all__ = ["attention_fn"]

# Arguments of kf.attention that may differ between items or heads.
_PER_HEAD = ("score", "segment_ids", "q_lengths", "kv_lengths", "sinks")


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: object = None,
    module: object = None,
    *,
    is_causal: bool = False,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
    **more: Any,
) -> Array:
    """As Flax's `dot_product_attention`, except that a row with no key gives 0 and dropout draws another pattern.

    `precision` has no effect: products and the softmax always accumulate in at least float32. Any further
    argument, bound with `functools.partial`, goes to `kf.attention`.
    """
    if module is not None:
        raise UnsupportedError("kernfold never stores the attention weights, so it cannot sow them. Drop sow_weights.")
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise UnsupportedError("kernfold's kernels make their own products, so they cannot call a custom einsum.")
    operands = list(map(arguments.array, ("query", "key", "value"), (query, key, value)))
    if dtype is None:
        dtype = jnp.result_type(*operands, float)
    q, k, v = dense_arguments.operands(*(operand.astype(dtype) for operand in operands))
    # Flax's masks may be floats, and broadcast from the right.
    bias = None if bias is None else dense_arguments.with_rank("bias", bias, q.ndim)
    mask = None if mask is None else dense_arguments.with_rank("mask", mask, q.ndim).astype(bool)
    rate = 0.0 if deterministic else arguments.number("dropout_rate", dropout_rate, "float", "integer")
    if mask is not None and q.shape[-3] == 1 < k.shape[-3] and more.get("q_offset") is None:
        _refuse_positions(is_causal, more)

    def attend(q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None) -> Array:
        # Flax lines up the first query with the first key.
        causal: dict[str, Any] = {"causal": True, "q_offset": 0} if is_causal else {}
        return attention(q, k, v, bias=bias, mask=mask, dropout=rate, key=dropout_rng, **causal | more)

    if not broadcast_dropout or (isinstance(rate, float) and not rate):
        return attend(q, k, v, bias, mask)
    if clashing := [name for name in _PER_HEAD if more.get(name) is not None]:
        raise UnsupportedError(f"{clashing[0]} cannot be used with broadcast dropout. Set broadcast_dropout=False.")
    return _as_first_head(attend, q, k, v, bias, mask)


def _refuse_positions(is_causal: bool, more: Mapping[str, Any]) -> None:
    """In decode mode Flax passes one query, the whole cache and a mask, but not where the query stands."""
    needs_position = {
        "is_causal": is_causal,
        "window": more.get("window") is not None,
        "score": reads_query("score", more.get("score"), "float32"),
    }
    if names := [name for name, needs in needs_position.items() if needs]:
        raise ValidationError(
            f"{names[0]} needs the query's position, which Flax does not pass in decode mode. Bind q_offset with "
            "functools.partial. Decode mode is causal already, and binding causal=True is right in both modes."
        )


def _as_first_head(attend: Callable[..., Array], q: Array, k: Array, v: Array, *matrices: Array | None) -> Array:
    """Dropout's pattern depends on b and h. Mapped by vmap, every item and head has b = h = 0, and so one pattern."""
    heads = q.shape[-2]
    operands = [jnp.moveaxis(jnp.repeat(each, heads // each.shape[-2], -2), -2, -3)[..., None, :] for each in (q, k, v)]

    def mapped(levels: int, *arrays: Array | None) -> Array:
        if not levels:
            return attend(*arrays)
        axes = [0 if at < 3 or (each is not None and len(each) != 1) else None for at, each in enumerate(arrays)]
        parts = (
            each[0] if axis is None and each is not None else each for each, axis in zip(arrays, axes, strict=True)
        )
        return jax.vmap(functools.partial(mapped, levels - 1), tuple(axes))(*parts)

    return jnp.moveaxis(mapped(q.ndim - 2, *operands, *matrices)[..., 0, :], -3, -2)
