"""`jax.nn.dot_product_attention`, on kernfold's kernels."""

from __future__ import annotations

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.calls.dense import attention
from kernfold._attention.calls.dense_arguments import with_rank
from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """As `jax.nn.dot_product_attention`, except that a row with no key gives 0.

    `implementation` has no effect: kernfold chooses the backend, or `kf.options(backend=...)` does.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValidationError(f"implementation is {implementation!r}. Expected 'xla', 'cudnn' or None.")
    q, k, v = with_rank("query", query, 4), with_rank("key", key, 4), with_rank("value", value, 4)
    size = local_window_size
    window: Any = size if isinstance(size, tuple | list | None) else (size, size)
    out, lse = attention(
        q,
        k,
        v,
        causal=is_causal,
        window=window,
        scale=scale,
        bias=None if bias is None else with_rank("bias", bias, 4),
        mask=None if mask is None else with_rank("mask", mask, 4),
        q_lengths=_within("query_seq_lengths", query_seq_lengths, q.shape[-3]),
        kv_lengths=_within("key_value_seq_lengths", key_value_seq_lengths, k.shape[-3]),
        # JAX lines up the first query with the first key.
        q_offset=0,
        return_lse=True,
    )
    rows = jnp.shape(query)[:-1]
    out = out.reshape(*rows, v.shape[-1])
    return (out, lax.stop_gradient(lse).astype(out.dtype).reshape(rows)) if return_residual else out


def _within(name: str, lengths: Array | None, limit: int) -> Array | None:
    """JAX takes lengths that are out of range."""
    return None if lengths is None else arguments.clipped(name, lengths, 0, limit)
