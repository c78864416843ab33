"""What the backends of a collective product share."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from kernfold._core.runtime.arrays import Array, Names


class Product(NamedTuple):
    gathers: bool  # x before the product. Otherwise the products are summed and scattered.
    names: Names
    wants_kernel: bool
    interpret: bool


def matmul(a: Array, b: Array, dtype: Any = None) -> Array:
    """By default, an accelerator would round float32 factors to fewer bits."""
    return jnp.matmul(a, b, precision="highest", preferred_element_type=dtype)


def widened(dtype: Any, wide: str) -> Any:
    """The dtype in which to add. Integers wrap as they do in `@`."""
    return wide if jnp.issubdtype(dtype, jnp.floating) and dtype != "float64" else dtype
