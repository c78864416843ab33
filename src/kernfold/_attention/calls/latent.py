"""`latent_attention`. JAX is imported by its first call."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from kernfold._attention.calls.dense import LAYOUTS, attention
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.torch.entry import takes_tensors

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike


@operation
@takes_tensors(
    {"q": 2, "latent": 1},
    "w_k w_v sinks",
    "q latent w_k w_v q_rope k_rope",
    "scale softcap window q_offset dropout",
    layouts=LAYOUTS | {"w_k w_v": ".h.", "latent k_rope": "b.. .."},
)
def latent_attention(
    q: ArrayLike,
    latent: ArrayLike,
    w_k: ArrayLike,
    w_v: ArrayLike,
    *,
    q_rope: ArrayLike | None = None,
    k_rope: ArrayLike | None = None,
    absorb: bool | None = None,
    scale: ArrayLike | None = None,
    **attention_arguments: Any,
) -> Any:
    """Multi-head latent attention (MLA, DeepSeek-V2): every head's keys and values are projections of one latent.

    q is (B, T, H, D), `latent` (B, S, C), `w_k` (C, H, D) and `w_v` (C, H, Dv). `q_rope` (B, T, H, R) and `k_rope`
    (B, S, R), with RoPE already applied, are appended to each query and key. `scale` defaults to (D + R) ** -0.5.
    The result is (B, T, H, Dv). Every other argument, `backend` and `config` too, is as in `attention`.

    With `absorb`, the weights are absorbed into the queries and the result, so that no key is expanded. The default is
    the way with fewer operations, which is to absorb when there are few queries.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> q, latent, w = jnp.ones((2, 1, 4, 16)), jnp.ones((2, 50, 32)), jnp.ones((32, 4, 16))
    >>> kf.latent_attention(q, latent, w, w, causal=True).shape
    (2, 1, 4, 16)
    """
    import jax.numpy as jnp

    from kernfold._attention.calls.sparse_steps import floats, for_each_token
    from kernfold._core.jax import arguments
    from kernfold._core.jax.dots import product
    from kernfold._core.jax.promotion import usual_promotion

    q, latent = arguments.array("q", q, "float"), arguments.array("latent", latent, "float")
    if q.ndim < 3 or latent.ndim != q.ndim - 1 or latent.shape[:-2] != q.shape[:-3]:
        raise ValidationError(f"Expected q (B, T, H, D) and latent (B, S, C); got {q.shape} and {latent.shape}.")
    (queries, heads, head_dim), (keys, rank) = q.shape[-3:], latent.shape[-2:]
    w_k = floats("w_k", w_k, (rank, heads, head_dim), "(C, H, D)")
    w_v = floats("w_v", w_v, (rank, heads, "Dv"), "(C, H, Dv)")
    if (q_rope is None) != (k_rope is None):
        raise ValidationError("Only one of q_rope and k_rope is given. Pass both, or neither.")
    rope_q = rope_k = None
    if q_rope is not None:
        rope_q = floats("q_rope", q_rope, (*q.shape[:-1], "R"), "(B, T, H, R)")
        rope_k = floats("k_rope", k_rope, (*latent.shape[:-1], rope_q.shape[-1]), "(B, S, R)")[..., None, :]
    given = [each for each in (q, latent, rope_q, rope_k) if each is not None]
    if any(each.dtype != q.dtype for each in given):
        raise ValidationError(
            f"q, latent and the rotary parts have dtypes {', '.join(each.dtype.name for each in given)}. "
            "Cast them to one."
        )
    scale = max(head_dim + (0 if rope_q is None else rope_q.shape[-1]), 1) ** -0.5 if scale is None else scale
    if absorb is None:
        expanded = head_dim + w_v.shape[-1]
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
            return attention(joined(q, rope_q), joined(k, rope_k), v, scale=scale, **attention_arguments)
        q = joined(project("...ihd,chd->...ihc", q, w_k), rope_q)
        if dtype == "float16":
            q, scale = _within_float16(q, arguments.number("scale", scale, "float", "integer"))
        result = attention(q.astype(dtype), joined(latent, rope_k), latent, scale=scale, **attention_arguments)
        out, *lse = result if isinstance(result, tuple) else (result,)
        out = project("...ihc,chd->...ihd", out, w_v).astype(dtype)
    return (out, *lse) if lse else out


def _within_float16(q: Array, scale: float | Array) -> tuple[Array, Array]:
    """Projected queries may overflow float16 though no key does. A power of 2 then moves from them into the scale."""
    import jax.numpy as jnp
    from jax import lax

    largest = lax.stop_gradient(jnp.where(jnp.isfinite(q), abs(q), 0)).max(initial=0)
    unit = jnp.ldexp(jnp.float32(1), jnp.maximum(jnp.frexp(largest)[1] - 15, 0))
    return q / unit, scale * unit
