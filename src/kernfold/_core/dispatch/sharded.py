"""A model operation on arrays that may be split between devices. It keeps its kernel on each shard."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.dispatch import wisdom
from kernfold._core.dispatch.dry_run import NeedsTracingError, is_dry_run
from kernfold._core.jax import internals, sharding
from kernfold._core.jax.mesh import mesh_of, with_common_varying_axes
from kernfold._core.jax.opaque import Opaque, is_float
from kernfold._core.jax.primitive import Identity, Lowering
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.jax.sharding import Axes, Split
from kernfold._core.options import Options
from kernfold._core.runtime.devices import jax_platform, traced_for


def sharded(
    local: Callable[..., Any],
    options: Options,
    static: Hashable,
    arrays: Sequence[Any],
    labels: Sequence[Any],
    results: Sequence[str],
    splittable: str,
    grouped: str | None = None,
    merged: str | None = None,
) -> Any:
    """`local(options, static, split, *arrays)`, which gives one array or a tuple of them, on each device's shards.

    Labels are words, as in "batch . heads", where a dot is an axis without one. `labels` has them for each of `arrays`,
    which may be pytrees: one string for all the leaves, or the same tree of strings. See `Axes` for the rest.
    """
    leaves, tree = jax.tree.flatten(tuple(arrays))
    mesh = mesh_of(list(map(jax.typeof, leaves)))
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    if mesh.empty:
        # The shardings that jit is given show in no type. Without kernels, XLA can divide the work itself.
        has_kernels = is_traced and (jax_platform() != "cpu" or bool(options.interpret))
        may_be_split = has_kernels and not traced_for() and jax.device_count(jax_platform()) > 1
    else:
        # XLA cannot call back inside shard_map, nor on a mesh that has no devices.
        may_be_split = bool(mesh.explicit_axes or (mesh.size > 1 and mesh.abstract_device and not mesh.manual_axes))
    if not may_be_split:
        return _applied(local, options, static, tree, Split(), *leaves)
    if is_dry_run() and not internals.is_tracing():
        raise NeedsTracingError
    spread = jax.tree.map(lambda words, part: [words] * len(jax.tree.leaves(part)), tuple(labels), tuple(arrays))
    operands, results_labels = (tuple(map(sharding.parsed, side)) for side in (jax.tree.leaves(spread), results))
    axes = Axes(operands, results_labels, tuple(splittable.split()), grouped, merged)
    # Choices are made while tracing, so whatever they depend on is in the key.
    found = _on_mesh(local, options, static, tree, axes, (wisdom.state(), is_dry_run()), *leaves)
    return tuple(found) if len(results) > 1 else found[0]


def _applied(local: Callable[..., Any], options: Options, static: Any, tree: Any, split: Split, *leaves: Array) -> Any:
    with usual_promotion():
        return local(options, static, split, *jax.tree.unflatten(tree, with_common_varying_axes(leaves)))


@functools.partial(jax.jit, static_argnums=range(6))
def _on_mesh(
    local: Callable[..., Any], options: Options, static: Any, tree: Any, axes: Axes, _key: Any, *leaves: Array
) -> Sequence[Array]:
    def flat(split: Split, *leaves: Array) -> list[Array]:
        return jax.tree.leaves(_applied(local, options, static, tree, split, *leaves))

    types, whole = list(map(jax.typeof, leaves)), functools.partial(flat, Split())
    mesh, x64 = mesh_of(types), bool(jax.enable_x64.value)
    if mesh.empty:
        # Both ways are traced, and the lowering keeps one. So on one device a gradient repeats no forward pass.
        alone = whole(*(_OnOneDevice(is_input=True).bind(x)[0] if is_float(x) else x for x in leaves))
        spare = Opaque(flat, x64, axes, [(each.shape, each.dtype) for each in alone], is_spare=True)(*leaves)
        return [
            _OnOneDevice(is_input=False).bind(first)[0] + second for first, second in zip(alone, spare, strict=True)
        ]
    results = internals.jaxpr_off_mesh(whole, types).out_avals
    # Here JAX differentiates the shards itself. But shard_map cannot take a mesh axis over which vmap maps, and inside
    # another shard_map it cannot hand what it saves to the backward pass.
    if sharding.has_explicit_split(types) and not (internals.is_mapping_a_mesh_axis() or mesh.manual_axes):
        return sharding.on_explicit_mesh(flat, axes, leaves, results, check_vma=True)
    return Opaque(flat, x64, axes, [(each.shape, each.dtype) for each in results])(*leaves)


@dataclasses.dataclass(frozen=True)
class _OnOneDevice(Identity):
    """It gives 0 in a partitioned program, so that XLA drops what has computed its operand."""

    is_input: bool

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        return [jnp.zeros_like(operands[0])] if lowering.is_partitioned else operands

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        """A gradient must see that it keeps the input itself, or a scan would store a copy."""
        return operands if self.is_input else self.bind(*operands), self.transpose(tangents)
