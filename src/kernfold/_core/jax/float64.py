"""A function that computes in float64 inside a program that has it turned off.

`jax.enable_x64` round a call is not enough, since derivatives and lowering come after the block has ended. So the
function is hidden in a primitive, whose derivatives and maps are the same primitive of other functions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from kernfold._core.jax import internals
from kernfold._core.jax.fallback import Flat
from kernfold._core.jax.mesh import with_common_varying_axes
from kernfold._core.runtime.arrays import Array

_primitive = core.Primitive("kernfold_float64")
_primitive.multiple_results = True


def in_float64(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)` with 64-bit types inside. It casts its results back, and closes over no tracer."""
    leaves, tree = jax.tree.flatten(arguments)
    trees = []

    def flat(*leaves: Array) -> Sequence[Array]:
        results, result_tree = jax.tree.flatten(function(*jax.tree.unflatten(tree, leaves)))
        trees.append(result_tree)
        return results

    results = _bind(flat, leaves)
    return jax.tree.unflatten(trees[0], results)


def _bind(function: Flat, operands: Sequence[Array]) -> Sequence[Array]:
    return _primitive.bind(*with_common_varying_axes(operands), function=function)


@_primitive.def_impl
def _eagerly(*operands: Array, function: Flat) -> Sequence[Array]:
    with jax.disable_jit(False):
        return jax.jit(lambda *operands: _primitive.bind(*operands, function=function))(*operands)


@_primitive.def_abstract_eval
def _result_types(*types: Any, function: Flat) -> list[Any]:
    with jax.enable_x64(True):
        return internals.types_without_varying_axes(function, types)


def _lower(ctx: Any, *values: Any, function: Flat) -> Any:
    with jax.enable_x64(True):
        return internals.lower_without_varying_axes(function, ctx, values)


def _of_some(function: Flat, operands: Sequence[Array], moving: Sequence[int]) -> Flat:
    def partial(*values: Array) -> Sequence[Array]:
        replaced = dict(zip(moving, values, strict=True))
        results = function(*(replaced.get(at, operand) for at, operand in enumerate(operands)))
        return [result for result in results if jnp.issubdtype(result.dtype, jnp.floating)]

    return partial


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, function: Flat) -> Any:
    count = len(operands)
    moving = [
        at for at, each in enumerate(tangents) if not isinstance(each, ad.Zero) and each.dtype != jax.dtypes.float0
    ]

    def tangent(*both: Array) -> Sequence[Array]:
        return jax.jvp(_of_some(function, both[:count], moving), [both[at] for at in moving], list(both[count:]))[1]

    results = _bind(function, operands)
    changes = iter(_bind(tangent, [*operands, *(tangents[at] for at in moving)]))
    return results, [
        next(changes) if jnp.issubdtype(result.dtype, jnp.floating) else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result in results
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, function: Flat) -> list[Any]:
    count = len(operands)
    linear = [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)]

    def transposed(*both: Array) -> Sequence[Array]:
        return jax.vjp(_of_some(function, both[:count], linear), *(both[at] for at in linear))[1](list(both[count:]))

    zeros = [ad.Zero(operand.aval) if at in linear else operand for at, operand in enumerate(operands)]
    found = iter(_bind(transposed, list(map(ad.instantiate_zeros, (*zeros, *cotangents)))))
    return [next(found) if at in linear else None for at in range(count)]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, function: Flat) -> Any:
    results = _bind(jax.vmap(function, tuple(axes)), operands)
    return results, [0] * len(results)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
