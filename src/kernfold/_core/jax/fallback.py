"""Kernels that give way to plain JAX in a program that is exported, or lowered for another platform.

A call is traced once for all its lowerings, and only a lowering knows either fact.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from kernfold._core.jax.primitive import Flat, Lowering, Staged
from kernfold._core.jax.promotion import usual_promotion

# Whether the kernels stay in a lowering. None keeps them in every one.
Condition = Callable[[Lowering], bool] | None


def only_if(condition: Condition, kernels: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> Any:
    """`kernels(*arguments)` where the condition holds, and else `plain(*arguments)`.

    `plain` may leave out the last results, which are then 0. Neither closes over a tracer, and there is no derivative.
    """
    if condition is None:
        return kernels(*arguments)
    leaves, tree = jax.tree.flatten(arguments)

    def flat(*leaves: Array) -> Sequence[Array]:
        return jax.tree.leaves(usual_promotion()(plain)(*jax.tree.unflatten(tree, leaves)))

    program, like = jax.make_jaxpr(kernels, return_shape=True)(*arguments)
    return jax.tree.unflatten(jax.tree.structure(like), _Either(condition, program, flat).bind(*leaves))


@dataclasses.dataclass(frozen=True, eq=False)
class _Either(Staged):
    condition: Callable[[Lowering], bool]
    kernels: core.ClosedJaxpr
    plain: Flat
    hides_varying_axes = False

    def eagerly(self, *operands: Array) -> Sequence[Array]:
        return core.jaxpr_as_fun(self.kernels)(*operands)

    def result_types(self, *types: ShapedArray) -> Sequence[Any]:
        return self.kernels.out_avals

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        if self.condition(lowering):
            return self.eagerly(*operands)
        results = self.plain(*operands)
        return [*results, *(jnp.zeros(each.shape, each.dtype) for each in lowering.results[len(results) :])]

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
        return only_if(self.condition, *(jax.vmap(f, tuple(axes)) for f in (self.eagerly, self.plain)), *operands)

    def contents(self, *_: Any) -> Any:
        return self.kernels
