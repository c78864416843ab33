"""A whole expert layer on the GPU, in bfloat16, beside the same layer on `torch._grouped_mm`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench import contest, passes
from kernfold._bench.contest import Case, Contest, Entrant, as_tensors, in_float64, relative_error

# Rounding to bfloat16 costs 1.7e-3 in the Euclidean norm, and five results are rounded on the way to a gradient.
_TOLERANCE = 6e-3


def ours(experts: Any, x: Any, w_in: Any, w_out: Any, weights: Any) -> Any:
    return kf.moe(x, w_in, w_out, experts, weights)


def on_grouped_mm(experts: Any, x: Any, w_in: Any, w_out: Any, weights: Any) -> Any:
    """It never waits for the device. The weights multiply the narrower rows, and no atomic addition sums them."""
    import torch

    keys, pairs = experts.ravel().sort()
    ends = torch.searchsorted(keys, torch.arange(len(w_in), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[pairs // experts.shape[1]], w_in, ends).chunk(2, 1)
    hidden = torch.nn.functional.silu(gate) * up * weights.ravel()[pairs, None].to(x.dtype)
    return torch._grouped_mm(hidden, w_out, ends)[pairs.argsort()].view(*experts.shape, -1).sum(1)


def in_torch(function: Callable[..., Any], cotangent: Any, experts: Any, *floats: Any) -> Entrant:
    """Without a cotangent, it is replayed as a server would."""
    layer = functools.partial(function, experts)
    if cotangent is None:
        return contest.in_cuda_graph(lambda: layer(*floats))
    both = functools.partial(passes.with_autograd, layer, cotangent, *floats)
    return contest.in_torch(lambda: layer(*floats))._replace(both=both)


@functools.partial(jax.jit, static_argnums=range(5))
def operands(tokens: int, features: int, width: int, count: int, k: int) -> Sequence[Array]:
    """The cotangent, the experts, and the floats. Some experts are several times as popular as others."""
    shapes = (
        *[(tokens, features)] * 2,
        (count, features, 2 * width),
        (count, width, features),
        (tokens, count),
        (count,),
    )
    keys = jax.random.split(jax.random.key(0, impl="rbg"), len(shapes))
    d_out, x, w_in, w_out, noise, bias = map(functools.partial(jax.random.normal, dtype="bfloat16"), keys, shapes)
    logits, experts = jax.lax.top_k(noise.astype("float32") + bias / 4, k)
    return d_out, experts, x, w_in * features**-0.5, w_out * width**-0.5, jax.nn.softmax(logits)


@jax.jit
def _of_expert(is_chosen: Array, d_out: Array, *floats: Array) -> Sequence[Array]:
    def term(x: Array, w_in: Array, w_out: Array, weights: Array) -> Array:
        gate, up = jnp.split(x @ w_in, 2, 1)
        return (weights * is_chosen).sum(1, keepdims=True) * ((jax.nn.silu(gate) * up) @ w_out)

    out, pull = jax.vjp(term, *(each.astype("float64") for each in floats))
    return out, *pull(d_out.astype("float64"))


def _error(d_out: Array, experts: Array, x: Array, w_in: Array, w_out: Array, weights: Array) -> Callable[[Any], float]:
    """That of the first token's first expert, and of all its tokens."""
    first = int(experts[0, 0])
    some = np.flatnonzero((np.asarray(experts) == first).any(1))
    chosen, *own = (each[some] for each in (experts, d_out, x, weights))
    with jax.enable_x64(True):
        right = list(_of_expert(chosen == first, *own[:2], w_in[first], w_out[first], own[2]))
        for expert in np.setdiff1d(chosen, first).tolist():
            found = _of_expert(chosen == expert, *own[:2], w_in[expert], w_out[expert], own[2])
            right = [each if at in (2, 3) else each + found[at] for at, each in enumerate(right)]

    def error(found: Any) -> float:
        parts = zip(jax.tree.leaves(found), (some, some, first, first, some), right, strict=False)
        return np.max([relative_error(each[part], in_float64(exact)) for each, part, exact in parts])

    return error


def layer(tokens: int, features: int, width: int, count: int, k: int, is_training: bool = True) -> Contest:
    d_out, *arrays = operands(tokens, features, width, count, k)
    cotangent, work = d_out if is_training else None, 6e-12 * tokens * k * features * width

    def with_gradients(d_out: Array, experts: Array, *floats: Array) -> Sequence[Array]:
        out, pull = jax.vjp(functools.partial(ours, experts), *floats)
        return out, *pull(d_out)

    entrant = contest.in_jax(ours, *arrays)
    if is_training:
        entrant = entrant._replace(both=contest.in_jax(with_gradients, d_out, *arrays).call, cotangent=d_out)
    peers = {"torch._grouped_mm": lambda: in_torch(on_grouped_mm, *as_tensors((cotangent, *arrays)))}
    rate = [work, 3 * work] if is_training else work
    return Contest(entrant, _error(d_out, *arrays), _TOLERANCE, peers, rate, "TFLOP/s")


CASES = [
    Case("moe, 16384 tokens", (1.3, 1.2), functools.partial(layer, 16384, 2048, 768, 128, 8)),
    Case("moe, 16 tokens", None, functools.partial(layer, 16, 2048, 768, 128, 8, is_training=False)),
]
