"""A small call of each JAX operation that may have kernels, by which they check themselves on new hardware."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernfold._dispatch.operations import OPERATIONS
from kernfold._runtime.arrays import Array


class Probe(NamedTuple):
    # Takes the operation, and then an array of normal values in bfloat16 for each shape.
    call: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    has_gradient: bool = True


# Lengths fill no tile, and widths are those that every kernel takes.
_TOKENS, _WIDTH = 300, 128
_QUERIES, _KEYS = ((1, _TOKENS, heads, _WIDTH) for heads in (4, 2))
_PAGES = (12, 16, 2, _WIDTH)
_TABLE, _LENGTHS = np.array([[7, 2, 9, 0, 4], [1, 11, 5, 3, 8]], "int32"), np.array([70, 37], "int32")
_HEAD = (_TOKENS, 2 * _WIDTH), (2 * _WIDTH, 5 * _WIDTH)


def _decay(values: Array) -> Array:
    return -0.1 * jax.nn.softplus(values.astype("float32"))


def _unit(keys: Array) -> Array:
    return keys / _WIDTH**0.5


def _attention(operation: Any, q: Array, k: Array, v: Array, slopes: Array) -> Array:
    def score(s: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        return s + jax.lax.stop_gradient(slopes)[h] * jnp.float32(0.01) * (j - i)

    return operation(q, k, v, causal=True, softcap=8.0, score=score, segment_ids=np.arange(_TOKENS) // 170)


def _paged_attention(operation: Any, q: Array, k: Array, v: Array) -> Any:
    """A step of decoding, and a prompt beside one."""
    return operation(q[:2], k, v, _TABLE, _LENGTHS), operation(q, k, v, _TABLE, _LENGTHS, q_starts=[0, 1, len(q)])


def _selected_attention(operation: Any, q: Array, k: Array, v: Array) -> Array:
    own = np.arange(_TOKENS, dtype="int32")[None, :, None, None] // 64
    return operation(q, k, v, np.maximum(own - np.array([[0, 2], [0, 1]], "int32"), -1), block_size=64)


def _quantized_matmul(operation: Any, x: Array, w: Array) -> Any:
    packed = OPERATIONS["quantize"](jax.lax.stop_gradient(w), "int4", 128, backend="xla")
    return operation(x, packed), operation(x[:3], packed)


PROBES = {
    "attention": Probe(_attention, (_QUERIES, _KEYS, _KEYS, (4,))),
    "paged_attention": Probe(_paged_attention, ((30, 8, _WIDTH), _PAGES, _PAGES), False),
    "append_pages": Probe(
        lambda call, *arrays: call(*arrays, _TABLE, _LENGTHS), (_PAGES, _PAGES, *[(2, 2, _WIDTH)] * 2), False
    ),
    "selected_attention": Probe(_selected_attention, ((1, _TOKENS, 32, _WIDTH), _KEYS, _KEYS)),
    "grouped_matmul": Probe(
        lambda call, x, w: call(x, w, np.array([150, 0, 131], "int32")), (_HEAD[0], (3, *_HEAD[1]))
    ),
    "quantized_matmul": Probe(_quantized_matmul, _HEAD),
    "linear_cross_entropy": Probe(lambda call, hidden, w: call(hidden, _unit(w), 2 * np.arange(_TOKENS)), _HEAD),
    "linear_kl_divergence": Probe(lambda call, a, w, b, u: call(a, _unit(w), b, _unit(u)), _HEAD * 2),
    "linear_attention": Probe(lambda call, g, *qkv: call(*qkv, log_decay=_decay(g)), (_KEYS[:3], *[_KEYS] * 3)),
    "delta_rule": Probe(
        lambda call, g, beta, q, k, v: call(q, _unit(k), v, jax.nn.sigmoid(beta), log_decay=_decay(g)),
        (*[_KEYS[:3]] * 2, *[_KEYS] * 3),
    ),
    "rwkv4": Probe(lambda call, *arrays: call(*arrays), (*[(_WIDTH,)] * 2, *[(1, _TOKENS, _WIDTH)] * 2)),
    "rwkv6": Probe(lambda call, r, k, v, w, u: call(r, k, v, _decay(w), u), (*[(1, _TOKENS, 2, 64)] * 4, (2, 64))),
    "rwkv7": Probe(
        lambda call, r, w, k, v, a: call(r, _decay(w), k, v, -_unit(a), _unit(a)), [(1, _TOKENS, 2, 64)] * 5
    ),
    "selective_scan": Probe(
        lambda call, x, dt, a, b, c: call(x, dt, _decay(a), b, c, dt_softplus=True),
        (*[(1, _TOKENS, _WIDTH)] * 2, (_WIDTH, 16), *[(1, _TOKENS, 16)] * 2),
    ),
    "ssd": Probe(
        lambda call, x, dt, a, b, c: call(x, dt, _decay(a), b, c, dt_softplus=True),
        ((1, _TOKENS, 16, 64), (1, _TOKENS, 16), (16,), *[(1, _TOKENS, 1, 64)] * 2),
    ),
}


def results(operation: str) -> list[Array]:
    """The probe's results and gradients, under the current options."""
    probe, rng = PROBES[operation], np.random.default_rng(0)

    def call(*arrays: Array) -> Any:
        return probe.call(OPERATIONS[operation], *arrays)

    def with_gradients(*arrays: Array) -> Any:
        out, pull = jax.vjp(call, *arrays)
        return out, pull(jax.tree.map(lambda each: rng.standard_normal(each.shape).astype(each.dtype), out))

    arrays = [rng.standard_normal(shape).astype(jnp.bfloat16) for shape in probe.shapes]
    found = jax.jit(with_gradients if probe.has_gradient else call)(*arrays)
    return [np.asarray(each, "float64") for each in jax.tree.leaves(found)]
