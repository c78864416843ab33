"""The small calls by which kernels are checked on hardware where they have never run."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.dispatch.probe import TOKENS, WIDTH, JaxProbe

_QUERIES, _KEYS = ((1, TOKENS, heads, WIDTH) for heads in (4, 2))
_PAGES = (12, 16, 2, WIDTH)
_TABLE, _LENGTHS = np.array([[7, 2, 9, 0, 4], [1, 11, 5, 3, 8]], "int32"), np.array([70, 37], "int32")


def _attention(operation: Callable[..., Array], q: Array, k: Array, v: Array, slopes: Array) -> Array:
    def score(s: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        return s + jax.lax.stop_gradient(slopes)[h] * jnp.float32(0.01) * (j - i)

    return operation(q, k, v, causal=True, softcap=8.0, score=score, segment_ids=np.arange(TOKENS) // 170)


def _paged_attention(operation: Callable[..., Array], q: Array, k: Array, v: Array) -> tuple[Array, Array]:
    """A step of decoding, and a prompt beside one."""
    return operation(q[:2], k, v, _TABLE, _LENGTHS), operation(q, k, v, _TABLE, _LENGTHS, q_starts=[0, 1, len(q)])


def _selected_attention(operation: Callable[..., Array], q: Array, k: Array, v: Array) -> Array:
    own = np.arange(TOKENS, dtype="int32")[None, :, None, None] // 64
    return operation(q, k, v, np.maximum(own - np.array([[0, 2], [0, 1]], "int32"), -1), block_size=64)


PROBES = {
    "attention": JaxProbe(_attention, (_QUERIES, _KEYS, _KEYS, (4,))),
    "paged_attention": JaxProbe(_paged_attention, ((30, 8, WIDTH), _PAGES, _PAGES), False),
    "append_pages": JaxProbe(
        lambda call, *arrays: call(*arrays, _TABLE, _LENGTHS), (_PAGES, _PAGES, *[(2, 2, WIDTH)] * 2), False
    ),
    "selected_attention": JaxProbe(_selected_attention, ((1, TOKENS, 32, WIDTH), _KEYS, _KEYS)),
}
