"""Matmuls from which masked pairs are absent. A plain one adds 0 · value for them, which may be NaN.

Each of attention's three matmuls is a derivative of Σ matrix[i, j] · (rows[i] · columns[j]) over the kept pairs. So
they are each other's transposes, and derivatives of every order stay masked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import with_pullback

# A matrix is (N, H, T, S), the rows' vectors are (N, H, T, D), and the columns' are (N, G, S, D).
PAIRS, ROWS, COLUMNS = "ngij", "ngid", "ngjd"


def times(share: Array, value: Array) -> Array:
    """Return share · value, which is 0 where the share is, whatever the value."""
    return jnp.where(share == 0, 0, share * value)


def unless_masked(plain: Array, matmul: Callable[[Array, Array], Array], keep: Array, p: Array, values: Array) -> Array:
    """Return `plain`, which is p @ values, with its entries that are not finite computed again over the kept pairs.

    p is 0 for the other pairs. Conditions are counted as floats, so that a TPU kernel can call this too.
    """
    is_finite = abs(plain) < jnp.inf

    def recomputed() -> Array:
        sides = (jnp.where(side, 0.0, 1.0) for side in (values < jnp.inf, values > -jnp.inf))
        rises, falls = (jnp.where(matmul(jnp.where(keep, 1.0, 0.0), side) > 0, jnp.inf, 0.0) for side in sides)
        return jnp.where(is_finite, plain, matmul(p, jnp.where(abs(values) < jnp.inf, values, 0.0)) + rises - falls)

    return lax.cond(jnp.where(is_finite, 0.0, 1.0).sum() > 0, recomputed, lambda: plain)


def plain_matmul(result: str, first: Array, second: Array, dtype: str, key_heads: int) -> Array:
    """Compute one of PAIRS, ROWS and COLUMNS from the other two, in that order, which are rounded to `dtype` first."""
    if result == COLUMNS and dtype == "float32" and first.shape[1] > key_heads:
        # One chain of additions through all the query heads of a KV head would lose more than plain attention does.
        each_head = plain_matmul(result, first, second, dtype, first.shape[1])
        return each_head.reshape(first.shape[0], key_heads, -1, *each_head.shape[2:]).sum(2)
    # For GQA, the query heads of a KV head become more rows.
    a, b = (x.astype(dtype).reshape(x.shape[0], key_heads, -1, x.shape[-1]) for x in (first, second))
    subscripts = f"{','.join(_operands_of(result))}->{result}"
    found = jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=accumulator(dtype))
    return found if result == COLUMNS else found.reshape(*first.shape[:3], -1)


def _operands_of(result: str) -> list[str]:
    return [each for each in (PAIRS, ROWS, COLUMNS) if each != result]


@functools.partial(jax.jit, static_argnames=("result", "dtype", "key_heads"))
def matmul(result: str, keep: Array, first: Array, second: Array, dtype: str, key_heads: int) -> Array:
    """Compute `plain_matmul` over the pairs that `keep` holds for."""
    again = functools.partial(matmul, dtype=dtype, key_heads=key_heads)
    plain, wide = functools.partial(plain_matmul, result, key_heads=key_heads), accumulator(dtype)

    @jax.custom_jvp
    def compute(keep: Array, first: Array, second: Array) -> Array:
        if result == PAIRS:
            return jnp.where(keep, plain(first, second, dtype), 0)
        matrix = jnp.where(keep, first, 0)
        # The second attempt rounds nothing, since a cotangent may be too large for float16.
        return unless_masked(plain(matrix, second, dtype), functools.partial(plain, dtype=wide), keep, matrix, second)

    compute.defjvps(
        None,
        lambda change, _, keep, first, second: again(result, keep, change, second),
        lambda change, _, keep, first, second: again(result, keep, first, change),
    )

    def pullback(keep: Array, operands: list[Array], _: Array, cotangent: Array) -> list[Array]:
        given = dict(zip(_operands_of(result), operands, strict=True)) | {result: cotangent}
        return [again(role, keep, *(given[each] for each in _operands_of(role))) for role in _operands_of(result)]

    operands = [first.astype(wide), second.astype(wide)]
    return with_pullback(lambda keep, operands: compute(keep, *operands), pullback, keep, operands)
