"""The axes of a mesh: which are manual, and along which an array varies or is split."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax

from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import Names


def mesh_of(types: Sequence[Any]) -> Any:
    """The mesh of the first type that has one, or else the one that is set, which may be empty."""
    meshes = (getattr(each.sharding, "mesh", None) for each in types)
    return next((mesh for mesh in meshes if mesh is not None and not mesh.empty), jax.sharding.get_abstract_mesh())


def manual_axes(axis_name: Any) -> Names:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not names or any(name not in manual or names.count(name) > 1 for name in names):
        found = f"The axes mapped here are {manual}." if manual else "Make this call inside jax.shard_map."
        raise ValidationError(
            f"axis_name is {axis_name!r}. Expected a mesh axis that shard_map maps, or a tuple of distinct ones. "
            + found
        )
    return names


def varying(array: Array, names: Iterable[Hashable]) -> Array:
    """Typed as differing between the devices, as any result that depends on their rank does."""
    missing = tuple(name for name in names if name not in varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array


def varying_axes(array: Array) -> frozenset[Hashable]:
    return jax.typeof(array).manual_axis_type.varying


def with_common_varying_axes(operands: Sequence[Array]) -> Sequence[Array]:
    """Inside shard_map, an operand that varies less than the others would get one device's share of its gradient."""
    union = frozenset().union(*map(varying_axes, operands))
    return [varying(operand, union) for operand in operands]


def placed_like(array: Array, like: jax.core.ShapedArray) -> Array:
    """On an explicit mesh, a cotangent must be split as its operand is."""
    if like.sharding.mesh.explicit_axes and jax.typeof(array).sharding.spec != like.sharding.spec:
        return jax.sharding.reshard(array, like.sharding)
    return array
