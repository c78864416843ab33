"""Functions of `jax.numpy` that need true integers for lengths, in forms that also take those of a call on tensors."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from kernfold._core.runtime.devices import traced_for

# Only programs for tensors hold it, and PyTorch's function of that name runs it.
_SEARCH = core.Primitive("searchsorted")
_SEARCH.def_abstract_eval(lambda _, values, side: values.update(dtype=jnp.dtype("int32"), weak_type=False))


def sparse_indices(shape: Sequence[int]) -> list[Array]:
    """The int32 index along each axis. The others have length 1."""
    shapes = ([length if other == axis else 1 for other in range(len(shape))] for axis, length in enumerate(shape))
    return [lax.broadcasted_iota("int32", own, axis) for axis, own in enumerate(shapes)]


def searchsorted(ordered: Array, values: Array, side: str, method: str = "compare_all") -> Array:
    """As int32. Both arrays have one dtype."""
    if traced_for():
        return _SEARCH.bind(ordered, values, side=side)
    return jnp.searchsorted(ordered, values, side=side, method=method).astype("int32")
