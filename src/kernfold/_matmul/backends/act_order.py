"""Act-order: weights whose groups are scattered along K are held with their rows sorted, and x is permuted to match."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._matmul.backends.packing import pack, unpack
from kernfold._matmul.problems.formats import Storage


def _taken(array: Array, index: Array, axis: int) -> Array:
    return jnp.take_along_axis(array, index, axis, mode="clip")


def _argsort(index: Array) -> Array:
    return jnp.argsort(index, -2).astype("int32")


def _with_rows(codes: Array, rows: Array, storage: Storage) -> Array:
    return pack(_taken(unpack(codes, storage.format, storage.rows), rows, -2), storage.format)


@functools.partial(jax.jit, static_argnums=2)
def sorted_rows(codes: Array, group_index: Array, storage: Storage) -> tuple[Array, Array]:
    """Return the codes and their order. Each group must have as many rows as it would without an index."""
    order = _argsort(group_index)
    return _with_rows(codes, order, storage), order


@functools.partial(jax.jit, static_argnums=2)
def unsorted_rows(codes: Array, order: Array, storage: Storage) -> tuple[Array, Array]:
    """The inverse of `sorted_rows`."""
    places = _argsort(order)
    return _with_rows(codes, places, storage), places // storage.group_size


def permuted(rows: Array, order: Array, bounds: Array | None = None, inverse: bool = False) -> Array:
    """Put each row of (M, K) into the order of its matrix, or take it back. Without `bounds` there is one matrix."""
    order = (_argsort(order) if inverse else order)[..., 0]
    if bounds is None:
        return jnp.take(rows, order, 1, mode="clip")
    return _taken(rows, order[(bounds[1:-1] <= jnp.arange(rows.shape[0])[:, None]).sum(1)], 1)
