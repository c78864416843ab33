"""Kernels that give way to plain JAX in a program that is exported, or lowered for another platform.

A call is traced once for all its lowerings, and only a lowering knows either fact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir

from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.runtime.arrays import Array

Flat = Callable[..., Sequence[Array]]

_primitive = core.Primitive("kernfold_kernels")
_primitive.multiple_results = True


def only_on(platform: str | None, kernels: Callable[..., Any], plain: Callable[..., Any], *arguments: Any) -> Any:
    """`kernels(*arguments)` on this platform, or on any if it is None, and else `plain(*arguments)`.

    `plain` may leave out the last results, which are then 0. Neither closes over a tracer, and there is no derivative.
    """
    if platform is None:
        return kernels(*arguments)
    leaves, tree = jax.tree.flatten(arguments)

    def flat(*leaves: Array) -> Sequence[Array]:
        return jax.tree.leaves(usual_promotion()(plain)(*jax.tree.unflatten(tree, leaves)))

    program, like = jax.make_jaxpr(kernels, return_shape=True)(*arguments)
    results = _primitive.bind(*leaves, program=program, plain=flat, platform=platform)
    return jax.tree.unflatten(jax.tree.structure(like), results)


def _kernels(*operands: Array, program: Any, **_: Any) -> Sequence[Array]:
    return core.jaxpr_as_fun(program)(*operands)


def _plain(*operands: Array, program: Any, plain: Flat, **_: Any) -> Sequence[Array]:
    results = plain(*operands)
    return [*results, *(jnp.zeros(each.shape, each.dtype) for each in program.out_avals[len(results) :])]


def _lower(ctx: Any, *values: Any, **params: Any) -> Any:
    """One rule for all platforms. With one for each, JAX 0.11 can leave a GPU's cumsum in the CPU's branch."""
    module = ctx.module_context
    is_there = tuple(module.platforms) == (params["platform"],) and not module.lowering_parameters.for_export
    return mlir.lower_fun(functools.partial(_kernels if is_there else _plain, **params))(ctx, *values)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, program: Any, plain: Flat, platform: str) -> Any:
    results = only_on(platform, *(jax.vmap(f, tuple(axes)) for f in (core.jaxpr_as_fun(program), plain)), *operands)
    return results, [0] * len(results)


_primitive.def_impl(_kernels)
_primitive.def_abstract_eval(lambda *_, program, **params: program.out_avals)
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
