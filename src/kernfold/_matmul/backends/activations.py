"""8-bit activations in plain JAX: x is rounded and decoded again, and the product is then one of wide floats."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.jax.dots import accumulator
from kernfold._matmul.backends.packing import minifloat_codes, minifloat_values
from kernfold._matmul.problems.formats import E4M3, Storage
from kernfold._matmul.problems.products import Product

# A group's scale is at least that of this magnitude, so that nothing below is flushed to 0.
LEAST_MAGNITUDE = 2.0**-110


def on_floats(problem: Product, x: Array) -> tuple[Product, Array]:
    """The same product without `activations`. Neither factor is rounded to 16 bits, as neither is on tensor cores."""
    if not (problem.activations and problem.storage):
        return problem, x
    x = x.astype(accumulator(x.dtype))
    wide = problem.storage._replace(dtype=x.dtype.name)
    return problem._replace(storage=wide, activations=None), _rounded(problem.storage, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rounded(storage: Storage, x: Array) -> Array:
    """Each group of a row has its greatest magnitude at the largest code. If that is not finite, the group is NaN."""
    is_integer = storage.format.element is None
    largest, padding = 127 if is_integer else E4M3.largest, storage.groups * storage.group_size - storage.rows
    groups = jnp.pad(x, ((0, 0), (0, padding))).reshape(x.shape[0], storage.groups, storage.group_size)
    greatest = jnp.maximum(jnp.abs(groups).max(2, keepdims=True), LEAST_MAGNITUDE)
    # For 16-bit x the dividend is exact, and so are ties. XLA would multiply by the inverse of a plain broadcast.
    scaled = groups * (largest / 512) / jnp.where(groups == 0, 1, greatest / 512)
    codes = jnp.round(scaled) if is_integer else minifloat_values(minifloat_codes(scaled, E4M3), E4M3)
    scales = jnp.where(jnp.isfinite(groups).all(2, keepdims=True), greatest / largest, jnp.nan)
    return (codes * scales).reshape(x.shape[0], storage.groups * storage.group_size)[:, : storage.rows]


@_rounded.defjvp
def _straight_through(storage: Storage, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _rounded(storage, *primals), tangents[0]
