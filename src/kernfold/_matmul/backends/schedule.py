"""The tile schedule of a grouped GEMM, made on the device. Group g has the rows from bounds[g] to bounds[g + 1].

It is a table with a column for each tile: its group, its first row, the row past its last, the number of tiles in
use, and 1 if it is NaN. The rows before and after all groups have tiles too, whose group is -1. A tile that is not in
use has no rows. If it is not known which rows are whose, every bound is -1, and every result is NaN.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.codegen.triton import constant_lines, kernel_file
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Tensor

GROUP, TOP, END, TOTAL, LOST = range(5)
FIELDS = {"GROUP": GROUP, "TOP": TOP, "END": END, "TOTAL": TOTAL, "LOST": LOST}


def initial_sum(bounds: Array) -> Array:
    return jnp.where(bounds[0] < 0, jnp.float32("nan"), jnp.float32(0))


def plan(launch: Launcher[Tensor], sizes: Tensor, offset: Tensor, groups: int, length: int, rows: int) -> Tensor:
    """Make the table in one launch, for so many groups from `offset` on. A group's tiles start at its first row."""
    tiles = min(length // rows + groups + 2, length)
    kernel = Kernel(kernel_file(__package__, "schedule_kernel") + constant_lines(FIELDS), "plan", groups + 2, 4, 1)
    table = Output((len(FIELDS), tiles), "int32")
    return launch(kernel, sizes, offset, sizes.shape[0], groups, length, rows, tiles, table)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def bounds_of(sizes: Array, offset: Array, groups: int, length: int) -> Array:
    """Where each group starts, and where the last ends. They ascend within [0, length], whatever the sizes."""
    # The sum passes the length before it can wrap round, and the running maximum then holds it there.
    ends = lax.cummax(jnp.minimum(jnp.cumsum(sizes.clip(0, length), dtype="uint32"), length)).astype("int32")
    wanted = offset.clip(-groups, len(sizes)) + jnp.arange(groups + 1, dtype="int32")
    is_known = (offset >= 0) & (offset <= len(sizes) - groups)
    return jnp.where(is_known, jnp.pad(ends, (1, 0))[wanted.clip(0, len(sizes))], -1)


def sizes_of(bounds: Array) -> tuple[Array, Array]:
    """Sizes and an offset that have these bounds."""
    return jnp.diff(bounds, prepend=0), jnp.where(bounds[0] < 0, -1, 1).astype("int32")


def row_tiles(bounds: Array, length: int, rows: int, on_grid: bool = False) -> Array:
    """Make the table without Triton. `on_grid` cuts groups at multiples of `rows`, and gives an empty one a tile."""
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
