"""For operations without kernels: leaving an Explicit mesh to XLA, since JAX cannot tell the sharding of a gather."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from kernfold._core.jax.mesh import mesh_of, with_common_varying_axes


def split_like(array: Array, whole: int | None = None) -> PartitionSpec:
    """How an array is split, as far as its type says, but for the axis that is to be `whole`."""
    spec = enumerate(jax.typeof(array).sharding.spec)
    return PartitionSpec(*(None if whole is not None and axis == whole % array.ndim else names for axis, names in spec))


def with_auto_axes(function: Callable[..., Any], arrays: Sequence[Any], specs: Any) -> Any:
    """`function(*arrays)`. On an Explicit mesh, its results are split as `specs` say."""
    leaves, tree = jax.tree.flatten(arrays)
    arrays, mesh = jax.tree.unflatten(tree, with_common_varying_axes(leaves)), mesh_of(list(map(jax.typeof, leaves)))
    if not mesh.explicit_axes:
        return function(*arrays)
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    # shard_map cannot hand what auto_axes saves to the backward pass, so nothing is saved.
    function = jax.checkpoint(function) if mesh.manual_axes else function
    # Only under jit can arrays be placed on a mesh that has not been set.
    function = jax.jit(function) if jax.sharding.get_abstract_mesh().empty else function
    with jax.sharding.use_abstract_mesh(mesh):
        return function(*arrays)
