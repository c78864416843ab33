"""Attention's three matrix products in XLA, over the pairs that count and no others.

A plain product takes a pair that is left out as 0 · value, which is NaN if the value is not finite. Each of the three
is a derivative of Σ matrix · (row's vector · column's vector), so they are also each other's transposes.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import ad, mlir

from kernfold._core.runtime.arrays import Array

# A matrix is (N, H, T, S), the rows' vectors are (N, H, T, width), and the columns' are (N, G, S, width).
PAIRS, ROWS, COLUMNS = "ngij", "ngid", "ngjd"
_primitive = core.Primitive("kernfold_masked_product")


def product(result: str, counts: Array, first: Array, second: Array, dtype: str, key_heads: int) -> Array:
    """One of PAIRS, ROWS and COLUMNS from the other two, in that order, which are rounded to `dtype` first."""
    wide = jnp.promote_types(dtype, "float32")
    operands = counts, first.astype(wide), second.astype(wide)
    return _primitive.bind(*operands, result=result, dtype=dtype, key_heads=key_heads)


def plain_product(result: str, first: Array, second: Array, dtype: str, key_heads: int) -> Array:
    # The query heads of a key head become more rows.
    a, b = (x.astype(dtype).reshape(len(x), key_heads, -1, x.shape[-1]) for x in (first, second))
    subscripts, wide = f"{','.join(_operands_of(result))}->{result}", jnp.promote_types(dtype, "float32")
    found = jnp.einsum(subscripts, a, b, precision="highest", preferred_element_type=wide)
    return found if result == COLUMNS else found.reshape(*first.shape[:3], -1)


def _operands_of(result: str) -> list[str]:
    return [each for each in (PAIRS, ROWS, COLUMNS) if each != result]


def _compute(counts: Array, first: Array, second: Array, *, result: str, dtype: str, key_heads: int) -> Array:
    plain = functools.partial(plain_product, result, key_heads=key_heads)
    if result == PAIRS:
        return jnp.where(counts, plain(first, second, dtype), 0)
    matrix = jnp.where(counts, first, 0)
    quick = plain(matrix, second, dtype)

    def careful() -> Array:
        # The matrix is not rounded here, since a cotangent may be too large for float16.
        total = plain(matrix, jnp.where(jnp.isfinite(second), second, 0), matrix.dtype.name)
        ends = jnp.concatenate([~(second < jnp.inf), ~(second > -jnp.inf)], -1)
        above, below = jnp.split(jnp.where(plain(counts, ends, "float32") > 0, jnp.inf, 0), 2, -1)
        return jnp.where(jnp.isfinite(quick), quick, total + (above - below))

    return lax.cond(jnp.isfinite(quick).all(), lambda: quick, careful)


@_primitive.def_abstract_eval
def _result_type(counts: Any, first: Any, second: Any, *, result: str, dtype: str, key_heads: int) -> Any:
    items, heads, rows, columns = counts.shape
    shapes = {ROWS: (items, heads, rows, second.shape[3]), COLUMNS: (items, key_heads, columns, second.shape[3])}
    return first.update(shape=shapes.get(result, counts.shape))


def _transpose(cotangent: Array, counts: Array, *operands: Any, result: str, **params: Any) -> list[Any]:
    given = dict(zip(_operands_of(result), operands, strict=True)) | {result: ad.instantiate_zeros(cotangent)}

    def of(role: str) -> Array:
        return _primitive.bind(counts, *(given[each] for each in _operands_of(role)), result=role, **params)

    return [None, *(of(role) if ad.is_undefined_primal(given[role]) else None for role in _operands_of(result))]


ad.defjvp(
    _primitive,
    None,
    lambda change, counts, _, second, **params: _primitive.bind(counts, change, second, **params),
    lambda change, counts, first, _, **params: _primitive.bind(counts, first, change, **params),
)
ad.primitive_transposes[_primitive] = _transpose
mlir.register_lowering(_primitive, mlir.lower_fun(_compute, multiple_results=False))
