"""Choosing the careful path in JAX.

A chunk's matmuls mask by multiplying by 0, which spreads a NaN or an infinity. They also group the factors anew,
which can leave the range where tokens taken one by one stay in it. Both show in their results.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.jax.pullback import with_pullback
from kernfold._recurrences.backends.base import MOST_RESULT

Function = Callable[..., Any]


def with_fallback(fast: Function, careful: Function, floats: Any) -> Any:
    """`fast(floats)`, or `careful(floats)` if that is huge or NaN. Tangents and gradients are each chosen likewise.

    A gradient keeps nothing but `floats`. Neither function closes over a tracer.
    """

    def pushed(function: Function) -> Function:
        return lambda primals, tangents: jax.jvp(function, primals, tangents)

    def pulled(function: Function) -> Function:
        return lambda floats, cotangent: jax.vjp(function, floats)[1](cotangent)[0]

    def pullback(_constants: None, floats: Any, _out: Any, cotangent: Any) -> Any:
        return _first_moderate(pulled(fast), pulled(careful), floats, cotangent)

    value = jax.custom_jvp(lambda floats: _first_moderate(fast, careful, floats))
    value.defjvp(lambda primals, tangents: _first_moderate(pushed(fast), pushed(careful), primals, tangents))
    return with_pullback(lambda _, floats: value(floats), pullback, None, floats)


def _first_moderate(fast: Function, careful: Function, *arguments: Any) -> Any:
    @jax.custom_jvp
    def chosen(*arguments: Any) -> Any:
        found = fast(*arguments)
        return lax.cond(_is_moderate(found), lambda: found, lambda: careful(*arguments))

    @chosen.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        # A higher derivative must not pass through a result that was dropped.
        return jax.jvp(functools.partial(lax.cond, _is_moderate(fast(*primals)), fast, careful), primals, tangents)

    return chosen(*arguments)


def _is_moderate(tree: Any) -> Array:
    leaves = jax.tree.leaves(lax.stop_gradient(tree))
    return _everywhere(jnp.stack([(abs(each.astype("float32")) < MOST_RESULT).all() for each in leaves]))


@jax.custom_batching.custom_vmap
def _everywhere(conditions: Array) -> Array:
    """This reduces over the axes of `vmap` too, which would otherwise run both branches."""
    return conditions.all()


_everywhere.def_vmap(lambda _size, _is_mapped, conditions: (_everywhere(conditions), False))
