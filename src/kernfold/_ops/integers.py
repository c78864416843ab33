"""Checking sizes, and arrays of indices."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from kernfold._errors import ValidationError
from kernfold._ops import arguments
from kernfold._runtime.arrays import Array


def size(name: str, value: Any, least: int = 1) -> int:
    """A whole number that decides shapes, and so cannot be traced."""
    number = arguments.number(name, value, "integer")
    if not isinstance(number, int):
        raise ValidationError(f"{name} is traced. Expected a whole number, and under jit a static argument.")
    if number < least:
        raise ValidationError(f"{name} is {number}. Expected at least {least}.")
    return number


def clipped(name: str, value: Any, low: int, high: int) -> Array:
    """As int32. What is out of range becomes the nearer end, where a cast would wrap it into the range."""
    result = arguments.unconverted(name, value, "integer")
    if isinstance(result, np.ndarray):
        return jnp.asarray(np.clip(result.astype("float64"), low, high).astype("int32"))
    limits = np.iinfo(result.dtype)
    return jnp.clip(result, max(low, limits.min), min(high, limits.max)).astype("int32")
