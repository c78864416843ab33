"""Matrix products for the `xla` routines."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.runtime.devices import jax_platform


def accumulator(dtype: Any) -> str:
    return "float64" if dtype == "float64" else "float32"


def product(subscripts: str, a: Array, b: Array, dtype: Any) -> Array:
    """Summed in at least float32. An accelerator rounds the factors to `dtype`, which would only slow a CPU down."""
    wide = accumulator(dtype)

    def multiply(factors: Any, a: Array, b: Array) -> Array:
        a, b = a.astype(factors), b.astype(factors)
        return jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=wide)

    if dtype == wide:
        return multiply(wide, a, b)
    return lax.platform_dependent(
        a, b, cpu=functools.partial(multiply, wide), default=functools.partial(multiply, dtype)
    )


def stackable(array: Array) -> Array:
    """For what a loop writes slice by slice, if only as a gradient. On a CPU, each bfloat16 slice converts them all."""
    return array.astype("float32") if array.dtype == jnp.bfloat16 and jax_platform() == "cpu" else array
