"""Cutting groups of rows into tiles, on the device. Group g has the rows from bounds[g] to bounds[g + 1].

If it is not known which rows are whose, every bound is -1, and every product is NaN.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import lax

from kernfold._core.runtime.arrays import Array

# The rows of the table that `row_tiles` gives.
GROUP, TOP, END, TOTAL, LOST = range(5)


def blank(bounds: Array) -> Array:
    """What every sum starts from."""
    return jnp.where(bounds[0] < 0, jnp.float32("nan"), jnp.float32(0))


def row_tiles(bounds: Array, length: int, rows: int, on_grid: bool = False) -> Array:
    """For each tile its group, its first row, the row past its last, how many tiles are in use, and 1 if it is NaN.

    The rows before and after all groups have tiles too, whose group is -1. A tile that is not in use has no rows.
    A group's tiles start at its first row. With `on_grid`, they are cut at the multiples of `rows` instead, and an
    empty group has one too.
    """
    groups, is_lost, bounds = len(bounds) - 1, bounds[0] < 0, jnp.maximum(bounds, 0)
    # XLA would otherwise compute the bounds again in each term of the running sum.
    bounds = lax.optimization_barrier(bounds)
    starts, ends = jnp.pad(bounds, (1, 0)), jnp.pad(bounds, (0, 1), constant_values=length)
    origins = starts // rows * rows if on_grid else starts
    counts = jnp.maximum((ends - origins + (rows - 1)) // rows, int(on_grid))
    most = length // rows + groups + 2
    lasts, tile = jnp.cumsum(counts, dtype="int32"), jnp.arange(most if on_grid else min(most, length), dtype="int32")
    part = (lasts[:-1] <= tile[:, None]).sum(1, dtype="int32")
    top = origins[part] + jnp.minimum(tile - lasts[part] + counts[part], counts[part]) * rows
    group, total = jnp.where(part > groups, -1, part - 1), jnp.broadcast_to(lasts[-1], top.shape)
    lost = jnp.broadcast_to(is_lost.astype("int32"), top.shape)
    return jnp.stack([group, jnp.maximum(top, starts[part]), jnp.minimum(top + rows, ends[part]), total, lost])
