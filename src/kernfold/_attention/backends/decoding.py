"""Dense attention with few queries, over a KV cache whose unused slots may hold anything."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kernfold._attention.problems.dense import Attention, Shape

_FEW_QUERIES, _MANY_KEYS = 32, 512


def is_decode(shape: Shape) -> bool:
    return shape.rows <= _FEW_QUERIES and shape.columns >= _MANY_KEYS


def cleared(array: Array, lengths: Array) -> Array:
    """Put 0 in k or v past the lengths, which are a table."""
    in_use = jnp.arange(array.shape[-3], dtype="int32").reshape(*[1] * (lengths.ndim - 1), -1) < lengths
    return jnp.where(in_use[..., None, None], array, jnp.zeros((), array.dtype))


def without_padding(problem: Attention, operands: Sequence[Array]) -> tuple[Attention, list[Array]]:
    """Clear the padding of a problem with `key_lengths`. Only the split-KV forward pass can leave it unread."""
    assert problem.key_lengths is not None
    q, k, v, *tables = operands
    k, v = (cleared(each, tables[problem.key_lengths]) for each in (k, v))
    return dataclasses.replace(problem, key_lengths=None), [q, k, v, *tables]
