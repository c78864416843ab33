"""Leaving the axes of an Explicit mesh to the compiler, since JAX cannot tell the sharding of a gather."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from kernfold._core.jax.mesh import with_common_varying_axes
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.runtime.arrays import Array


def leading(array: Array, count: int | None = None) -> PartitionSpec:
    """How the first axes of an array are split, as far as its type says."""
    return PartitionSpec(*tuple(jax.typeof(array).sharding.spec)[:count])


def with_auto_axes(function: Callable[..., Any], arrays: Sequence[Any], specs: Any) -> Any:
    """`function(*arrays)`. On an Explicit mesh, its results are split as `specs` say."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(each).sharding.mesh for each in jax.tree.leaves(arrays))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arrays)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    # shard_map cannot hand what auto_axes saves to the backward pass, so nothing is saved.
    function = jax.checkpoint(function) if mesh.manual_axes else function
    # Only under jit can arrays be placed on a mesh that has not been set.
    function = jax.jit(function) if meshes[0].empty else function
    with jax.sharding.use_abstract_mesh(mesh):
        return function(*arrays)


def split_of(array: Array) -> tuple[Any, ...]:
    """For each axis, the Explicit mesh axes that split it."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def on_any_mesh(function: Callable[..., Any], split: Sequence[Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which XLA partitions. On an Explicit mesh, each result is then placed by `split`."""
    leaves, tree = jax.tree.flatten(arguments)
    used: set[str] = set()
    spec = []
    for entry in split:  # A mesh axis can split only one axis of an array, and the first keeps it.
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        spec.append(tuple(name for name in names if name not in used) or None)
        used.update(names)
    with usual_promotion():
        arrays = jax.tree.unflatten(tree, with_common_varying_axes(leaves))
        return with_auto_axes(function, arrays, PartitionSpec(*spec))
