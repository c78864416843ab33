"""Mistakes in traced ranges cannot raise. The rows and columns that they touch become NaN."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernfold._core.runtime.arrays import Array
from kernfold._pairwise.formula.program import Prepared
from kernfold._pairwise.frameworks.base import Builder


def folded(call: Prepared, build: Builder) -> Sequence[Array]:
    """The results of a call's fold, with NaN in the rows that a mistake in its ranges touches."""
    if (touched := _touched(call)) is None:
        return call.framework.fold(build, call.request, call.overrides, call.operands)
    results = call.framework.fold(build, call.request, call.overrides, _guarded(call, touched))
    spec = call.program.spec
    rows = touched["i" if spec.over == "j" else "j"]
    spoiled = [_spoiled(result, rows, is_index=at > 0) for at, result in zip(spec.wanted, results, strict=False)]
    return [*spoiled, *results[len(spoiled) :]]


def for_a_solve(call: Prepared, unknown: int) -> Sequence[Array]:
    """The operands. Every entry of a solution depends on every pair, so a mistake makes the whole right side NaN."""
    if (touched := _touched(call)) is None:
        return call.operands
    operands = _guarded(call, touched)
    operands[unknown] = _spoiled(operands[unknown], _anywhere(touched)[None])
    return operands


def _touched(call: Prepared) -> dict[str, Array] | None:
    """For "i" and "j", the positions whose pairs a mistake has changed."""
    ranges = call.program.spec.ranges
    if ranges is None or ranges._evidence is None:
        return None
    return ranges._evidence.touched(ranges._tables(*call.shape[-2:]))


def _spoiled(result: Array, touched: Array, is_index: bool = False) -> Array:
    """(..., rows, dim) with NaN in these rows. An index becomes -1, and another integer the least that there is."""
    import jax.numpy as jnp

    if jnp.issubdtype(result.dtype, jnp.floating):
        # A product, so that the cotangent is NaN too.
        return _factor(touched, result.dtype)[..., None] * result
    return jnp.where(
        touched[..., None], jnp.asarray(-1 if is_index else np.iinfo(result.dtype).min, result.dtype), result
    )


def _guarded(call: Prepared, touched: Mapping[str, Array]) -> list[Array]:
    """The operands, with NaN derivatives where they are touched. No cotangent would reach them through a lost pair."""
    operands = list(call.operands)
    for at, (operand, (layout, *_)) in enumerate(zip(call.operands, call.request[2], strict=True)):
        if call.framework.is_traced(operand) and operand.dtype.kind == "f":
            own = touched[layout][:, None] if layout in touched else _anywhere(touched)
            operands[at] = _scaling_tangents()(*call.framework.aligned([operand, _factor(own, operand.dtype)]))
    return operands


def _anywhere(touched: Mapping[str, Array]) -> Array:
    return touched["i"].any() | touched["j"].any()


def _factor(touched: Array, dtype: Any) -> Array:
    import jax.numpy as jnp

    return jnp.where(touched, np.nan, 1).astype(dtype)


@functools.cache
def _scaling_tangents() -> Callable[[Array, Array], Array]:
    import jax

    same = jax.custom_jvp(lambda operand, factor: operand)
    same.defjvp(lambda primals, tangents: (same(*primals), tangents[0] * primals[1]))
    return same
