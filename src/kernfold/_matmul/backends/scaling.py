"""Factors that are rounded to float16 first move into its narrow range, by a power of two that is undone later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.jax.dots import accumulator
from kernfold._core.runtime.launch import Shaped
from kernfold._matmul.backends.blocks import dot
from kernfold._matmul.backends.packing import half_exponent, power_of_two, reach, rescaled
from kernfold._matmul.problems.formats import Format, Packed
from kernfold._matmul.problems.products import Product

Pair = tuple[Array, Array]


def needs_scaling(wide: Array, dtype: object) -> bool:
    return bool(dtype == "float16" and wide.dtype != dtype)


def greatest(array: Array, axis: int | Sequence[int] | None = None) -> Array:
    """Entries that are not finite do not count."""
    return jnp.abs(lax.stop_gradient(array)).max(axis, keepdims=True, initial=0, where=jnp.isfinite(array))


def factors(magnitude: Array) -> tuple[Array, Array]:
    """Return the factor that takes this magnitude near the top of float16's range, and its inverse."""
    exponent = half_exponent(magnitude)
    return power_of_two(exponent), power_of_two(-exponent)


def in_range(multiply: Callable[..., Array], problem: Product, x: Shaped, w: Array | Packed, *bounds: Array) -> Array:
    """`multiply(problem, x, w, *bounds)`, which rounds quantized weights to x's dtype."""
    storage = None if problem.activations else problem.storage
    # Scales are held in float16 only if their weights fit it.
    if not (storage and isinstance(w, Packed)) or x.dtype != "float16" or "float16" in (storage.dtype, w.scales.dtype):
        return multiply(problem, x, w, *bounds)
    w, inverse = _in_range(w, storage.format, problem.transpose_w)
    wide = problem._replace(dtype=accumulator(problem.dtype))
    return _restored(multiply(wide, x, w, *bounds), inverse, problem.dtype, *bounds)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _in_range(w: Packed, format: Format, sums_columns: bool) -> tuple[Packed, Array]:
    bound = jnp.minimum(reach(format, w.scales, w.zeros, w.tensor_scale), jnp.finfo("float32").max)
    exponent = half_exponent(greatest(bound, (-2, -1) if sums_columns else -2))
    return rescaled(w, format, exponent), power_of_two(-exponent)


@functools.partial(jax.jit, static_argnums=2)
def _restored(out: Array, inverse: Array, dtype: str, bounds: Array | None = None) -> Array:
    if bounds is not None:
        inverse = inverse[(bounds[1:-1] <= jnp.arange(out.shape[0])[:, None]).sum(1), 0]
    return (out * inverse).astype(dtype)


def narrowed_dot(subscripts: str, slopes: Array, other: Array, contracted: tuple[int, ...]) -> Array:
    """`dot`, with the slopes rounded to the other's dtype. Their `contracted` axes are the first, or all the others."""
    if needs_scaling(slopes, other.dtype):
        return _scaled_dot(subscripts, contracted, slopes.astype("float32"), other)
    return dot(subscripts, slopes.astype(other.dtype), other)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _scaled_dot(subscripts: str, contracted: tuple[int, ...], slopes: Array, other: Array) -> Array:
    factor, inverse = factors(greatest(slopes, contracted))
    total = dot(subscripts, (slopes * factor).astype(other.dtype), other)
    return total * (inverse if contracted == (0,) else inverse.reshape(-1, 1))


@_scaled_dot.defjvp
def _scaled_dot_jvp(subscripts: str, contracted: tuple[int, ...], primals: Pair, tangents: Pair) -> Pair:
    """The factor does not suit the tangents, so they stay in float32."""
    change = jax.jvp(functools.partial(dot, subscripts), primals, tangents)[1]
    return _scaled_dot(subscripts, contracted, *primals), change
