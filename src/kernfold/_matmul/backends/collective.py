"""What the backends of a collective matmul share."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class Collective(NamedTuple):
    gathers: bool  # whether x is gathered first, or else the results are summed and scattered
    names: tuple[Hashable, ...]  # of mesh axes
    wants_kernel: bool
    interpret: bool


def matmul(a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """By default, an accelerator would round float32 factors to fewer bits."""
    return jnp.matmul(a, b, precision="highest", preferred_element_type=dtype)


def widened(dtype: DTypeLike, wide: str) -> DTypeLike:
    """The dtype in which to add. Integers wrap as they do in `@`."""
    return wide if jnp.issubdtype(dtype, jnp.floating) and dtype != "float64" else dtype
