"""PyTorch's integers have 64 bits, and kernels need a trace with 32. There JAX would drop the others in silence."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.errors import ValidationError
from kernfold._core.jax.checks import Check, defer
from kernfold._core.jax.indexing import searchsorted
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.runtime.devices import traced_for


def is_wide(value: object) -> bool:
    """Whether it stands for a tensor of 64-bit integers, in a trace that has none."""
    is_tensor = traced_for() is not None and isinstance(value, jax.core.Tracer)
    return is_tensor and jax.typeof(value).dtype in ("int64", "uint64") and not jax.enable_x64.value


def with_all_bits(*values: object) -> contextlib.AbstractContextManager[Any]:
    """Inside it, one may compute with these values even if they are wide."""
    return jax.enable_x64(True) if any(map(is_wide, values)) else contextlib.nullcontext()


def narrowed(name: str, integers: Array) -> Array:
    """In 32 bits, which each call checks. On a GPU that is an assertion, as for PyTorch's own indices."""
    narrow, advice = integers.dtype.name.replace("64", "32"), "Subtract an origin from it."

    def require(values: NumpyArray) -> None:
        if (values.astype(narrow) != values).any():
            raise ValidationError(f"{name} runs from {values.min()} to {values.max()}. Expected 32 bits. {advice}")

    def fits(tensor: Any) -> Any:
        return (tensor.to(getattr(sys.modules["torch"], narrow)).to(tensor.dtype) == tensor).all()

    defer(Check(require, (integers,), {}, (fits, f"kernfold: {name} needs more than 32 bits. {advice}")))
    with with_all_bits(integers):
        return integers.astype(narrow)


def ranks(parts: Sequence[Array]) -> list[Array]:
    """Numbers of 32 bits that are equal just where these ids are."""
    with with_all_bits(*parts):
        distinct = {id(ids): jnp.asarray(ids).astype("int64") for ids in parts}
        ordered = jnp.sort(jnp.concatenate([ids.ravel() for ids in distinct.values()]))
        found = {key: searchsorted(ordered, ids, "left") for key, ids in distinct.items()}
    return [found[id(ids)] for ids in parts]
