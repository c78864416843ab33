"""JAX: the derivatives of a linear solve, and of other values that an iteration finds."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from kernfold._pairwise.frameworks.base import Solvable, Solved, Surrogate


def solve(equation: Solvable, parameters: Sequence[Array], b: Array, x0: Array | None, settings: Any) -> Array:
    # Outside the linear solve, values that are concrete stay so, and a failure can raise.
    x = equation.solution(*jax.lax.stop_gradient((list(parameters), b)), x0, settings)
    return _known(equation, x, list(parameters), b, settings)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _known(equation: Solvable, x: Array, parameters: Sequence[Array], b: Array, settings: Any) -> Array:
    return x


@functools.partial(_known.defjvp, symbolic_zeros=True)
def _change(equation: Solvable, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, parameters, b, settings), (_, moves, moved_b, _), x = primals, tangents, _known(equation, *primals)
    rhs = jax.numpy.zeros_like(x) if isinstance(moved_b, SymbolicZero) else moved_b
    if moving := {at: move for at, move in enumerate(moves) if not isinstance(move, SymbolicZero)}:

        def product(own: dict[int, Array]) -> Array:
            return equation.product([own.get(at, array) for at, array in enumerate(parameters)], x)

        rhs = rhs - jax.jvp(product, ({at: parameters[at] for at in moving},), (moving,))[1]
    solved = jax.lax.stop_gradient(Solved(b, x))
    return x, (_compiled_inverse if equation.is_reusable else _inverse)(equation, parameters, rhs, solved, settings)


def _inverse(equation: Solvable, parameters: Sequence[Array], rhs: Array, solved: Solved, settings: Any) -> Array:
    return jax.lax.custom_linear_solve(
        functools.partial(equation.product, parameters),
        rhs,
        lambda _, rhs: equation.solution(parameters, rhs, None, settings),
        lambda _, rhs: equation.solution(parameters, rhs, solved, settings, transposed=True),
    )


_compiled_inverse = jax.jit(_inverse, static_argnums=0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative(surrogate: Surrogate, value: Array, parameters: Any, constants: Any) -> Array:
    return value


@functools.partial(with_derivative.defjvp, symbolic_zeros=True)
def _surrogate_change(surrogate: Surrogate, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (_, parameters, constants), value = primals, with_derivative(surrogate, *primals)
    leaves, tree = jax.tree.flatten(parameters)
    moving = {at: move for at, move in enumerate(jax.tree.leaves(tangents[1])) if not isinstance(move, SymbolicZero)}

    def moved(own: dict[int, Array]) -> Any:
        changed = jax.tree.unflatten(tree, [own.get(*each) for each in enumerate(leaves)])
        return surrogate(changed, parameters, value, constants)

    return value, jax.jvp(moved, ({at: leaves[at] for at in moving},), (moving,))[1]
