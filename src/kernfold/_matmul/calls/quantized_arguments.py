"""Checking what quantized weights are made from."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments
from kernfold._matmul.problems.formats import Format


def require_finite(name: str, value: Array) -> None:
    """Traced values pass, but not those of a tensor on the CPU."""
    if isinstance(value, jax.core.Tracer):
        arguments.when_known(lambda known: _refuse(name, known, (~np.isfinite(known.astype("float32"))).sum()), value)
    else:
        with jax.ensure_compile_time_eval():
            _refuse(name, value, int(_count_not_finite(value)))


def _refuse(name: str, value: Array, count: int) -> None:
    if count:
        raise ValidationError(
            f"{name} holds NaN, an infinity or a value past float32's range, in {count} of its {value.size} entries. "
            "Expected finite values: repair them first, for example with jnp.nan_to_num."
        )


@jax.jit
def _count_not_finite(value: Array) -> Array:
    return (~jnp.isfinite(value.astype("float32"))).astype("float32").sum()


def group_size(value: Any, format: Format, rows: int) -> int:
    """A group that is longer than the matrix is the same as one that is as long."""
    if value is not None:
        value = arguments.number("group_size", value, "integer")
        if not isinstance(value, int) or value < 1:
            raise ValidationError(f"group_size is {value}. Expected None or at least 1, and static under jit.")
    return max(min(value or format.block or rows, rows), 1)
