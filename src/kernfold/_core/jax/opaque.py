"""A function that JAX traces only while lowering, and whose derivatives and maps are other such functions.

There it may compute in float64 inside a program that has it turned off, or run on each shard of an Auto mesh. Neither
works round the call alone, since derivatives and lowering come later. Its gradient runs the forward pass again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from kernfold._core.jax import internals, sharding
from kernfold._core.jax.mesh import placed_like, with_common_varying_axes
from kernfold._core.jax.primitive import Lowering, Staged, with_zeros
from kernfold._core.jax.sharding import Axes, Local, Split


def opaque(function: Callable[..., Any], *arguments: Any, x64: bool) -> Any:
    """`function(*arguments)`, with or without 64-bit types inside. It casts its results back.

    It closes over no tracer. Inside shard_map it sees plain arrays, and its results vary as its operands do.
    """
    leaves, tree = jax.tree.flatten(arguments)
    trees = []

    def flat(_: Split, *leaves: Array) -> Sequence[Array]:
        results, result_tree = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
        trees.append(result_tree)
        return results

    results = Opaque(flat, x64)(*leaves)
    return jax.tree.unflatten(trees[0], results)


def opaque_if_mapped(function: Callable[..., Any], *arguments: Any) -> Any:
    """For what knows nothing of the axes along which arrays vary, such as a kernel or a jaxpr from elsewhere."""
    is_mapped = jax.sharding.get_abstract_mesh().manual_axes
    return opaque(function, *arguments, x64=bool(jax.enable_x64.value)) if is_mapped else function(*arguments)


def is_float(array: Array | ShapedArray) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


@dataclasses.dataclass(frozen=True, eq=False)
class Opaque(Staged):
    function: Local
    x64: bool
    # Given the axes, and the shapes and dtypes of the results, it runs on each shard.
    axes: Axes | None = None
    likes: Sequence[Any] = ()
    # Whether it stands beside another computation of the results, and gives 0 unless the program is partitioned.
    is_spare: bool = False

    @property
    def partitions(self) -> bool:
        return self.axes is not None

    def __call__(self, *operands: Array) -> Sequence[Array]:
        return self.bind(*with_common_varying_axes(operands))

    def _whole(self, *operands: Array) -> Sequence[Array]:
        return self.function(Split(), *operands)

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        if self.axes:
            return sharding.result_types(self.axes, types, self.likes)
        with jax.enable_x64(self.x64):
            return internals.types_without_varying_axes(self._whole, types)

    def needs_x64(self, lowering: Lowering, types: Sequence[ShapedArray]) -> bool:
        return self.x64

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        if self.axes is None:
            return self._whole(*operands)
        if self.is_spare and not lowering.is_partitioned:
            return [jnp.zeros(*like) for like in self.likes]
        return sharding.on_each_shard(self.function, self.axes, lowering, operands)

    def contents(self, platform: str, types: Sequence[ShapedArray], *_: Any) -> Any:
        with jax.enable_x64(self.x64):
            return None if self.is_spare else internals.jaxpr_off_mesh(self._whole, types)

    def _of_some(self, split: Split, operands: Sequence[Array], moving: Sequence[int]) -> Callable[..., list[Array]]:
        def partial(*values: Array) -> list[Array]:
            replaced = dict(zip(moving, values, strict=True))
            return list(filter(is_float, self.function(split, *(replaced.get(at, x) for at, x in enumerate(operands)))))

        return partial

    def _derived(self, function: Local, results: Sequence[Array], more: Sequence[int], like: Sequence[int]) -> Opaque:
        """Its further operands, and its results, are labelled like these among this one's operands and then results."""
        axes, likes = self.axes, [(each.shape, each.dtype) for each in results]
        if axes:
            labels = (*axes.operands, *axes.results).__getitem__
            axes = axes._replace(operands=(*axes.operands, *map(labels, more)), results=tuple(map(labels, like)))
        return dataclasses.replace(self, function=function, axes=axes, likes=likes)

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        count, results = len(operands), self(*operands)
        moving = [at for at, each in enumerate(tangents) if not isinstance(each, ad.Zero) and is_float(each)]
        floats = [at for at, each in enumerate(results) if is_float(each)]

        def tangent(split: Split, *both: Array) -> Sequence[Array]:
            function = self._of_some(split, both[:count], moving)
            return jax.jvp(function, [both[at] for at in moving], list(both[count:]))[1]

        derived = self._derived(tangent, [results[at] for at in floats], moving, [count + at for at in floats])
        changes = dict(zip(floats, derived(*operands, *(tangents[at] for at in moving)), strict=True))
        return results, with_zeros(changes, results)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Array | None]:
        count, linear = len(operands), [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

        def transposed(split: Split, *both: Array) -> Sequence[Array]:
            results, pull = jax.vjp(self._of_some(split, both[:count], linear), *(both[at] for at in linear))
            # A shard's term of a sum may be wider than the sum.
            return pull([each.astype(like.dtype) for each, like in zip(both[count:], results, strict=True)])

        of_results = range(count, count + len(cotangents))
        derived = self._derived(transposed, [operands[at].aval for at in linear], of_results, linear)
        zeros = [ad.Zero(operand.aval) if at in linear else operand for at, operand in enumerate(operands)]
        found = dict(zip(linear, derived(*map(ad.instantiate_zeros, (*zeros, *cotangents))), strict=True))
        return [placed_like(found[at], operand.aval) if at in found else None for at, operand in enumerate(operands)]

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
        def mapped(split: Split, *arrays: Array) -> Sequence[Array]:
            return jax.vmap(lambda *items: self.function(split, *items), tuple(axes))(*arrays)

        size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
        likes = [((size, *shape), dtype) for shape, dtype in self.likes]
        return dataclasses.replace(self, function=mapped, axes=self.axes and self.axes.mapped(axes), likes=likes)(
            *operands
        )
