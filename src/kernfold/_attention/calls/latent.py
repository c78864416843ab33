"""`latent_attention`. JAX is imported by its first call."""

from __future__ import annotations

import functools
from typing import Any

from kernfold._attention.calls.dense import attention
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import Array


@operation
def latent_attention(
    q: Array,
    latent: Array,
    w_k: Array,
    w_v: Array,
    *,
    q_rope: Array | None = None,
    k_rope: Array | None = None,
    absorb: bool | None = None,
    scale: float | Array | None = None,
    **attention_arguments: Any,
) -> Any:
    """Multi-head latent attention (DeepSeek-V2): each head's keys and values are projections of one vector a token.

    q is (B, T, H, D), `latent` (B, S, C), `w_k` (C, H, D) and `w_v` (C, H, Dv). `q_rope` (B, T, H, R) and `k_rope`
    (B, S, R), which are already rotated, are appended to each query and key. `scale` defaults to (D + R) ** -0.5.
    Every other argument, `backend` and `config` too, and the results are those of `attention`.

    With `absorb`, the projections are applied to the queries and the result instead, so that no key is expanded.
    By default the way with fewer operations is taken, which is that one for few queries.
    """
    import jax.numpy as jnp

    from kernfold._attention.calls.sparse_steps import floats, for_each_token
    from kernfold._core.jax import arguments
    from kernfold._core.jax.dots import product
    from kernfold._core.jax.promotion import usual_promotion

    q, latent = arguments.array("q", q, "float"), arguments.array("latent", latent, "float")
    if q.ndim < 3 or latent.ndim != q.ndim - 1 or latent.shape[:-2] != q.shape[:-3]:
        raise ValidationError(f"Expected q (B, T, H, D) and latent (B, S, C); got {q.shape} and {latent.shape}.")
    (queries, heads, width), (keys, rank) = q.shape[-3:], latent.shape[-2:]
    w_k = floats("w_k", w_k, (rank, heads, width), "(C, H, D)")
    w_v = floats("w_v", w_v, (rank, heads, "Dv"), "(C, H, Dv)")
    if (q_rope is None) != (k_rope is None):
        raise ValidationError("Only one of q_rope and k_rope is given. Pass both, or neither.")
    if q_rope is not None:
        q_rope = floats("q_rope", q_rope, (*q.shape[:-1], "R"), "(B, T, H, R)")
        k_rope = floats("k_rope", k_rope, (*latent.shape[:-1], q_rope.shape[-1]), "(B, S, R)")[..., None, :]
    given = [each for each in (q, latent, q_rope, k_rope) if each is not None]
    if any(each.dtype != q.dtype for each in given):
        raise ValidationError(
            f"q, latent and the rotary parts have dtypes {', '.join(each.dtype.name for each in given)}. "
            "Cast them to one."
        )
    scale = max(width + (0 if q_rope is None else q_rope.shape[-1]), 1) ** -0.5 if scale is None else scale
    if absorb is None:
        expanded = width + w_v.shape[-1]
        absorb = queries * rank * (expanded + 2 * keys) < keys * expanded * (rank + queries)

    dtype = q.dtype

    def project(subscripts: str, x: Array, weights: Array) -> Array:
        return for_each_token(functools.partial(product, subscripts, dtype=dtype), x, weights)

    def joined(x: Array, rope: Array | None) -> Array:
        return x if rope is None else jnp.concatenate([x, jnp.broadcast_to(rope, (*x.shape[:-1], rope.shape[-1]))], -1)

    with usual_promotion():
        latent = latent[..., None, :]
        if not arguments.flag("absorb", absorb):
            k, v = (project("...jgc,chd->...jhd", latent, weights).astype(dtype) for weights in (w_k, w_v))
            return attention(joined(q, q_rope), joined(k, k_rope), v, scale=scale, **attention_arguments)
        q = joined(project("...ihd,chd->...ihc", q, w_k), q_rope)
        if dtype == "float16":
            q, scale = _within_float16(q, arguments.number("scale", scale, "float", "integer"))
        result = attention(q.astype(dtype), joined(latent, k_rope), latent, scale=scale, **attention_arguments)
        out, *lse = result if isinstance(result, tuple) else (result,)
        out = project("...ihc,chd->...ihd", out, w_v).astype(dtype)
    return (out, *lse) if lse else out


def _within_float16(q: Array, scale: float | Array) -> tuple[Array, Array]:
    """Projected queries may pass its range though no key does. A power of 2 then moves from them into the scale."""
    import jax.numpy as jnp
    from jax import lax

    largest = lax.stop_gradient(jnp.where(jnp.isfinite(q), abs(q), 0)).max(initial=0)
    unit = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(largest)[1] - 15, 0))
    return q / unit, scale * unit
