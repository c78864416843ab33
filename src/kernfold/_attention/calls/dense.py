"""`attention`, `ring_attention` and `merge_attention`. JAX is imported by their first call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from kernfold._attention.problems.dense import Ring
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.runtime.arrays import Array


@operation
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | Array | None = None,
    softcap: float | Array | None = None,
    bias: Array | None = None,
    score: Callable[..., Array] | None = None,
    mask: Callable[..., Array] | Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    q_lengths: Array | None = None,
    kv_lengths: Array | None = None,
    q_offset: int | Array | None = None,
    sinks: Array | None = None,
    dropout: float | Array = 0.0,
    key: Array | None = None,
    return_lse: bool = False,
    residual_name: str | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Softmax attention with any score and mask, without storing the matrix.

    q is (B, T, H, D), k (B, S, G, D) and v (B, S, G, Dv). B may be absent or several axes, and head h reads key
    head h // (H // G). The result is (B, T, H, Dv), and with `return_lse` also the log normalizer (B, T, H).

    The logit is `scale * q·k`, then `softcap * tanh(s / softcap)`, then `s + bias`, then `score(s, b, h, i, j)`.
    `scale` defaults to D ** -0.5, and `bias` broadcasts to (B, H, T, S). `sinks` (H,) is one more logit in each row.

    A pair counts if `causal`, `window=(left, right)`, `mask(b, h, i, j)` or a boolean array, `segment_ids` (B, T) and
    the lengths (B,) all allow it. A row with no pair gives 0. `q_offset` is the first query's position among the keys,
    and by default the last query lines up with the last key. If `causal` or `window` would move the queries so, and
    `score` or `mask` reads i, it must be given. `dropout` is a rate, and needs a random `key`. `residual_name` names
    the result for `jax.checkpoint`'s policies.
    """
    return _attention(SimpleNamespace(**locals()))


@operation
def ring_attention(q: Array, k: Array, v: Array, *, axis_name: Any, order: str = "contiguous", **arguments: Any) -> Any:
    """`attention` inside `shard_map`, on sequences that the mesh axis `axis_name` splits. It takes all its arguments.

    q, k, v, `segment_ids` and the rows of `bias` and of an array `mask` are this device's part. Positions, lengths
    and the columns of those two arrays count through the whole sequences. Rank r of n holds the r-th part, or with
    `order="zigzag"` chunks r and 2n - 1 - r of 2n, which gives every rank the same work under a causal mask.
    """
    from kernfold._attention.calls.dense_arguments import ring_operands

    defaults = inspect.unwrap(attention).__kwdefaults__
    if unknown := arguments.keys() - defaults.keys():
        raise ValidationError(f"ring_attention has no argument {min(unknown)!r}. It takes: {', '.join(defaults)}.")
    ring, (q, k, v) = ring_operands(q, k, v, axis_name, order)
    return _attention(SimpleNamespace(q=q, k=k, v=v, **defaults | arguments), ring)


def _attention(call: SimpleNamespace, ring: Ring | None = None) -> Any:
    from kernfold._attention.calls import dense_arguments
    from kernfold._attention.calls.terms import Terms
    from kernfold._attention.dispatch.primitive import attend
    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    options = call_options(call.backend, call.config)
    if not isinstance(call.residual_name, str | None):
        raise ValidationError(f"residual_name is {call.residual_name!r}. Expected a string or None.")
    q, k, v = dense_arguments.operands(call.q, call.k, call.v)
    call.causal = arguments.flag("causal", call.causal)
    with usual_promotion():
        terms = Terms(q, k, v, call.q_lengths, call.kv_lengths, call.q_offset, ring)
        terms.require_one_position(call)
        problem = terms.problem(
            logit=terms.logit(
                call.scale, call.softcap, call.bias, call.score, options.deterministic, call.sinks is not None
            ),
            keep=terms.keep(call.causal, call.window, call.mask, call.segment_ids),
            weight=terms.weight(call.dropout, call.key),
            sinks=call.sinks,
        )
        out, shift, log_sum = attend(problem, options, call.residual_name, terms.operands(q, k, v))
        if not arguments.flag("return_lse", call.return_lse):
            return terms.out(out)
        return terms.out(out), terms.lse(problem, shift, log_sum)


def merge_attention(outs: Sequence[Array], lses: Sequence[Array]) -> tuple[Array, Array]:
    """Join results over disjoint sets of keys into (out, lse). Each out is (..., Dv), and its lse is (...)."""
    import jax.numpy as jnp
    from jax import lax

    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    if not all(np.iterable(parts) for parts in (outs, lses)):
        raise ValidationError("outs and lses must be sequences, with an array for each part.")
    outs = [arguments.array("outs", each, "float") for each in outs]
    lses = [arguments.array("lses", each, "float", "integer") for each in lses]
    shapes = {out.shape for out in outs}
    if len(outs) != len(lses) or len(shapes) != 1 or any(lse.shape != outs[0].shape[:-1] for lse in lses):
        raise ValidationError(
            "Expected one or more outs of one shape (..., Dv), and an lse (...) for each. "
            f"Got outs {[out.shape for out in outs]} and lses {[lse.shape for lse in lses]}."
        )
    with usual_promotion():
        dtype = jnp.result_type(*outs)
        lse = jnp.stack(lses).astype(jnp.result_type(dtype, *lses, "float32"))
        # A part with no pair counts for nothing, whatever its out and its derivatives hold.
        has_pairs = lse != -jnp.inf
        lse, parts = jnp.where(has_pairs, lse, -jnp.inf), jnp.where(has_pairs[..., None], jnp.stack(outs), 0)
        shift = lax.stop_gradient(jnp.maximum(lse.max(0), np.finfo(lse.dtype).min))
        weights = jnp.exp(lse - shift)
        is_empty = weights.sum(0) == 0
        total = jnp.where(is_empty, 1, weights.sum(0))
        out = ((weights / total)[..., None] * parts).sum(0)
        return out.astype(dtype), jnp.where(is_empty, -jnp.inf, shift + jnp.log(total))
