"""`attention`, `ring_attention` and `merge_attention`. JAX is imported by their first call."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernfold._attention.problems.dense import Ring, Shape
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.torch.entry import jax_only, takes_tensors

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

# A DTensor may stay split along the batch b and the heads h.
LAYOUTS = {
    "q k v q_rope blocks": "b.h. .h.",
    "bias mask": "bh.. h.. .. .",
    "segment_ids": "b. .",
    "q_lengths kv_lengths q_offset": "b",
    "sinks": "h",
    "q_scale k_scale v_scale": "bh h",
    "key window": "*",
}
_NUMBERS = "scale softcap window q_offset dropout q_scale k_scale v_scale"


class _Arguments(NamedTuple):
    """The arguments of `attention`, as the caller passed them."""

    q: ArrayLike
    k: ArrayLike
    v: ArrayLike
    causal: bool
    window: tuple[ArrayLike | None, ArrayLike | None] | None
    scale: ArrayLike | None
    softcap: ArrayLike | None
    bias: ArrayLike | None
    score: Callable[..., Array] | None
    mask: Callable[..., Array] | ArrayLike | None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None
    q_lengths: ArrayLike | None
    kv_lengths: ArrayLike | None
    q_offset: ArrayLike | None
    sinks: ArrayLike | None
    dropout: ArrayLike
    key: ArrayLike | None
    q_scale: ArrayLike | None
    k_scale: ArrayLike | None
    v_scale: ArrayLike | None
    return_lse: bool
    residual_name: str | None
    backend: str | None
    config: Mapping[str, int] | None


@operation
@takes_tensors({"q": 2, "k": 2, "v": 2}, "sinks", "q k v", _NUMBERS, layouts=LAYOUTS)
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    window: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    score: Callable[..., Array] | None = None,
    mask: Callable[..., Array] | ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    q_lengths: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    q_offset: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: ArrayLike = 0.0,
    key: ArrayLike | None = None,
    q_scale: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    return_lse: bool = False,
    residual_name: str | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """FlashAttention with any score and mask: softmax(scale · q kᵀ) v, without storing the matrix.

    q is (B, T, H, D), k (B, S, G, D) and v (B, S, G, Dv). B may be absent or several axes. With fewer KV heads than
    query heads (GQA), head h reads KV head h // (H // G). The result is (B, T, H, Dv), and with `return_lse` also the
    logsumexp of each row's logits, (B, T, H).

    The logit is `scale * q·k`, then `softcap * tanh(s / softcap)`, then `s + bias`, then `score(s, b, h, i, j)`.
    `scale` defaults to D ** -0.5, and `bias` broadcasts to (B, H, T, S). `sinks` (H,) is one more logit in each row.

    A query sees a key if `causal`, the sliding `window=(left, right)`, `mask(b, h, i, j)` or a boolean array,
    `segment_ids` (B, T), `q_lengths` and `kv_lengths` (B,) all allow it. A query that sees none gives 0.

    `q_offset` is the first query's position among the keys, and by default the last query lines up with the last key.
    If `causal` or `window` would move the queries so, and `score` or `mask` reads i, it must be given. `dropout` is a
    rate, and needs a random `key`. `residual_name` names the result for `jax.checkpoint`'s policies.

    q, k and v may be `float8_e4m3fn`, for a result in bfloat16 and no gradient. `q_scale`, `k_scale` and `v_scale` are
    numbers or (B, heads), and multiply their operands.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> q, k = jnp.ones((4, 8, 16)), jnp.ones((4, 2, 16))  # 4 tokens, with 8 query and 2 KV heads
    >>> v = jnp.arange(4.0)[:, None, None] * k
    >>> out = kf.attention(q, k, v, causal=True)
    >>> [round(float(mean), 3) for mean in out[:, 0, 0]]
    [0.0, 0.5, 1.0, 1.5]
    """
    return _attention(_Arguments(**locals()))


@operation
@jax_only
def ring_attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, *, axis_name: Hashable, order: str = "contiguous", **arguments: Any
) -> Any:
    """Ring attention: `attention` inside `shard_map`, on sequences that the n devices along `axis_name` split.

    q (B, T / n, H, D), k (B, S / n, G, D), v and the result are this device's part, and so are `segment_ids` and the
    rows of `bias` and of an array `mask`. Positions, lengths and the columns of those two arrays count through the
    whole sequences. Every other argument is as in `attention`. Rank r holds the r-th part, or with `order="zigzag"`
    chunks r and 2n - 1 - r of 2n, which gives every rank the same work under a causal mask.

    >>> import functools, jax, jax.numpy as jnp, kernfold as kf
    >>> mesh, tokens = jax.sharding.Mesh(jax.devices()[:2], "ring"), jax.P(None, "ring")
    >>> attend = functools.partial(kf.ring_attention, axis_name="ring", causal=True)
    >>> x = jnp.ones((1, 64, 2, 16))
    >>> jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=tokens, out_specs=tokens))(x, x, x).shape
    (1, 64, 2, 16)
    """
    from kernfold._attention.calls.dense_arguments import ring_operands

    defaults = inspect.unwrap(attention).__kwdefaults__
    if unknown := arguments.keys() - defaults.keys():
        raise ValidationError(f"ring_attention has no argument {min(unknown)!r}. It takes: {', '.join(defaults)}.")
    ring, (q, k, v) = ring_operands((q, k, v), axis_name, order)
    return _attention(_Arguments(q, k, v, **defaults | arguments), ring)


def _attention(call: _Arguments, ring: Ring | None = None) -> Array | tuple[Array, Array]:
    from kernfold._attention.calls import dense_arguments
    from kernfold._attention.calls.terms import Terms
    from kernfold._attention.dispatch.primitive import attend
    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    options = call_options(call.backend, call.config)
    if not isinstance(call.residual_name, str | None):
        raise ValidationError(f"residual_name is {call.residual_name!r}. Expected a string or None.")
    q, k, v = dense_arguments.operands(call.q, call.k, call.v)
    causal, return_lse = arguments.flag("causal", call.causal), arguments.flag("return_lse", call.return_lse)
    with usual_promotion():
        terms = Terms(Shape.of(q, k, v), call.q_lengths, call.kv_lengths, call.q_offset, ring)
        terms.require_one_position(causal, call.window, call.score, call.mask)
        has_sinks, is_fp8 = call.sinks is not None, terms.shape.is_fp8
        of_qk, of_v = dense_arguments.scales(
            terms.shape, q_scale=call.q_scale, k_scale=call.k_scale, v_scale=call.v_scale
        )
        logit = terms.logit(call.scale, call.softcap, call.bias, call.score, options.deterministic, has_sinks, of_qk)
        keep = terms.keep(causal, call.window, call.mask, call.segment_ids)
        weight = terms.weight(call.dropout, call.key)
        # As a weight, v_scale costs no pass over the result, but it has no gradient.
        problem = terms.problem(logit, keep, weight * terms.of_heads(of_v) if is_fp8 else weight, call.sinks)
        problem = dataclasses.replace(problem, has_lse=return_lse or not is_fp8)
        out, shift, log_sum = attend(problem, options, call.residual_name, [q, k, v, *terms.tables])
        if call.v_scale is not None and not is_fp8:
            out = _scaled(out, log_sum, of_v)
        if not return_lse:
            return terms.out(out)
        return terms.out(out), terms.lse(problem, shift, log_sum)


def _scaled(out: Array, log_sum: Array, scale: float | Array) -> Array:
    """Multiply each head. A row with no pair stays 0, and its cotangent does not reach the scale."""
    import jax
    import jax.numpy as jnp

    scale = jnp.asarray(scale if isinstance(scale, float) else scale[..., None, :], log_sum.dtype)
    is_empty = (out == 0).all(-1) & (jnp.swapaxes(log_sum, -1, -2) <= 0)
    factors = jnp.where(is_empty, jax.lax.stop_gradient(jnp.nan_to_num(scale)), scale)
    return (out * factors[..., None]).astype(out.dtype)


@takes_tensors({"outs": 1}, layouts={"outs": "bth. th.", "lses": "bth th"})
def merge_attention(outs: Sequence[ArrayLike], lses: Sequence[ArrayLike]) -> tuple[Array, Array]:
    """Merge the results of attention over disjoint sets of keys into (out, lse), as split-K decoding does.

    Each of `outs` is (..., Dv), and each of `lses` is its logsumexp (...), as `return_lse` gives it.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> out, lse = kf.merge_attention([jnp.array([1.0]), jnp.array([3.0])], [0.0, 0.0])
    >>> out.tolist()
    [2.0]
    """
    import jax.numpy as jnp

    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion
    from kernfold._core.jax.softmax import Softmax

    if not all(np.iterable(parts) for parts in (outs, lses)):
        raise ValidationError("outs and lses must be sequences, with an array for each part.")
    parts = [arguments.array("outs", each, "float") for each in outs]
    logits = [arguments.array("lses", each, "float", "integer") for each in lses]
    shapes, lse_shapes = ([each.shape for each in arrays] for arrays in (parts, logits))
    if not shapes or any(shape != shapes[0] for shape in shapes) or lse_shapes != [shape[:-1] for shape in shapes]:
        raise ValidationError(
            "Expected one or more outs of one shape (..., Dv), and an lse (...) for each. "
            f"Got outs {shapes} and lses {lse_shapes}."
        )
    with usual_promotion():
        dtype = jnp.result_type(*parts)
        lse = jnp.stack(logits).astype(jnp.result_type(dtype, *logits, "float32"))
        # A part with no pair counts for nothing, whatever its out and its derivatives hold.
        has_pairs = lse != -jnp.inf
        softmax, p = Softmax.over(jnp.where(has_pairs, lse, -jnp.inf), 0)
        out = ((p / softmax.divisor)[..., None] * jnp.where(has_pairs[..., None], jnp.stack(parts), 0)).sum(0)
        return out.astype(dtype), softmax.lse[0]
