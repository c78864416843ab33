"""What the sweep's families of layers share: a call, and a plain program in JAX that in float64 also checks it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench.contest import Contest, in_jax

# The odds of each dtype.
DTYPES = {"cuda": {"bfloat16": 6, "float16": 2, "float32": 2}, "cpu": {"bfloat16": 1, "float32": 3}}
SECONDS = 0.1
# The most numbers in one operand.
MOST_NUMBERS = {"cuda": 2**27, "cpu": 2**22}

Drawn = tuple[str, Callable[[], Contest]]
# It takes the shape, the dtype and the deviation.
Normal = Callable[..., Array]


class Program(NamedTuple):
    """Both functions take the two trees that `operands` makes. A gradient is taken in the first."""

    ours: Callable[[Any, Any], Any]
    plain: Callable[[Any, Any], Any]
    operands: Callable[[Normal], tuple[Any, Any]]
    dtype: str
    backward: bool
    roundings: float = 1  # the error that is allowed, in units of a 16-bit dtype's epsilon
    exact: Callable[[Any, Any], Any] | None = None  # if the plain program would take too much memory in float64


def described(program: Callable[[], Program], *parts: object) -> Drawn:
    return ", ".join(str(part) for part in parts if part), functools.partial(contest, program)


def _normal(seed: int) -> Normal:
    keys = (jax.random.key(at, impl="rbg") for at in range(seed, seed + 1000))
    return lambda shape, dtype, deviation=1.0: (jax.random.normal(next(keys), shape) * deviation).astype(dtype)


def _timed(function: Callable[..., Any], backward: bool, learned: Any, fixed: Any, cotangent: Any) -> Any:
    if not backward:
        return function(learned, fixed)
    out, pull = jax.vjp(lambda learned: function(learned, fixed), learned)
    return out, pull(jnp.ones_like(out) if cotangent is None else cotangent.astype(out.dtype))


def contest(make: Callable[[], Program]) -> Contest:
    program = make()

    @jax.jit
    def operands() -> tuple[Any, Any, Array | None]:
        trees = program.operands(_normal(0))
        shape = jax.eval_shape(program.plain, *trees).shape if program.backward else ()
        return *trees, _normal(1000)(shape, program.dtype) if shape else None

    def wide(leaf: Any) -> Any:
        is_float = not isinstance(leaf, kf.Quantized) and jnp.issubdtype(leaf.dtype, jnp.floating)
        return leaf.astype("float64") if is_float else leaf

    @jax.jit
    def errors(found: Any, arrays: Any) -> list[Array]:
        arrays = jax.tree.map(wide, arrays, is_leaf=lambda each: isinstance(each, kf.Quantized))
        right = _timed(program.exact or program.plain, program.backward, *arrays)
        pairs = zip(jax.tree.leaves(found), jax.tree.leaves(right), strict=True)
        return [jnp.linalg.norm((wide(a) - b).ravel()) / jnp.linalg.norm(b.ravel()) for a, b in pairs]

    def error(found: Any) -> float:
        with jax.enable_x64(True):
            return float(np.max(errors(found, arrays)))

    arrays = operands()
    # Our float32 is never rounded to fewer bits.
    plain = jax.default_matmul_precision("highest" if program.dtype == "float32" else None)(program.plain)
    ours, theirs = (
        in_jax(functools.partial(_timed, each, program.backward), *arrays) for each in (program.ours, plain)
    )
    tolerance = program.roundings * (2e-5 if program.dtype == "float32" else float(jnp.finfo(program.dtype).eps))
    return Contest(ours, error, tolerance, {"plain XLA": lambda: theirs}, seconds=SECONDS)
