"""Finding where a `score` or `mask` of tensors has an index out of range, which is an error in PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core

from kernfold._attention.calls.hoisting import Hoisted, Reader, differences
from kernfold._attention.problems.dense import Shape
from kernfold._core.ir.graph import Node
from kernfold._core.jax.jaxprs import pruned


def strays(
    reader: Reader, name: str, function: Any, s: Node | None, offset: Array | int, lengths: Sequence[Array | None]
) -> tuple[Array | None, Node | None]:
    """Return the items, and then further pairs, for which the function has such an index.

    What can be hoisted is checked before the kernel, within the `lengths`.
    """
    shape, first = reader.shape, int(s is not None)
    if not hasattr(function, "strays") or (not reader.is_paged and 0 in (shape.items, shape.rows, shape.columns)):
        return None, None
    ends = {first: (0, shape.items - 1), first + 1: (0, shape.heads - 1)}
    if not reader.is_paged:
        ends[first + 3] = 0, shape.columns - 1
        if isinstance(offset, int):
            ends[first + 2] = offset, offset + shape.rows - 1
    # Only the kernel knows which of a paged cache's sequences are empty.
    is_tight = not reader.is_paged and all(each is None for each in lengths)
    conditions = functools.partial(function.strays, ends, is_tight)
    examples = [*([] if s is None else [jax.ShapeDtypeStruct((), s.dtype)]), *[jnp.int32(0)] * 4]
    traced = pruned(jax.make_jaxpr(conditions)(*examples))
    if not traced.out_avals:
        return None, None

    # Another reader keeps this one's tables clear of what only the check reads.
    hoisted = Reader(shape, reader.is_paged).hoisted(traced, s, offset)
    items = [_any_in_use(each, shape, lengths) for each in hoisted.values()]
    found = functools.reduce(jnp.logical_or, items) if items else None
    if len(hoisted) == len(traced.out_avals):
        return found, None

    def others(*args: Array) -> Array:
        return functools.reduce(jnp.logical_or, (x for at, x in enumerate(conditions(*args)) if at not in hoisted))

    rest = core.jaxpr_as_fun(pruned(jax.make_jaxpr(others)(*examples)))
    return found, reader.read(name, lambda *args: rest(*args)[0], s, offset)[0]


def _any_in_use(condition: Hoisted, shape: Shape, lengths: Sequence[Array | None]) -> Array:
    holds, axes = condition
    if any(each is not None for each in lengths):
        rows, columns = (
            jnp.broadcast_to(jnp.asarray(whole) if own is None else own, shape.batch).reshape(-1, 1, 1, 1, 1)
            for own, whole in zip(lengths, (shape.rows, shape.columns), strict=True)
        )
        holds &= (rows > 0) & (columns > 0)
        if "i" in axes:
            holds &= jnp.arange(shape.rows, dtype="int32")[:, None, None] < rows
        if "j" in axes:
            holds &= jnp.arange(shape.columns, dtype="int32")[:, None] < columns
        if "d" in axes:
            holds &= (differences(shape) < rows) & (differences(shape) > -columns)
    return jnp.broadcast_to(holds.any((1, 2, 3, 4)), (shape.items,)).reshape(shape.batch)
