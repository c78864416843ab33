"""Grouped GEMM on Hopper, as in a mixture of experts (MoE): which tiles there are, and what each one sums over.

out[rows of g] = x[rows of g] w[g]        d_w[g] = x[rows of g]ᵀ d_out[rows of g]
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.hopper.layouts import Ref
from kernfold._core.hopper.pipeline import aligned, rounded
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime import triton
from kernfold._matmul.backends.pallas.pipeline import TILE_ROWS, Gemm, Tile, in_bands, quotient, tile_columns
from kernfold._matmul.backends.schedule import END, GROUP, LOST, TOP, TOTAL, plan, row_tiles
from kernfold._matmul.problems.products import Product

# If each entry is multiplied this often, a copy takes less time than it saves.
_WORTH_A_COPY = 1536


def _readable(operand: Array, uses: int) -> Array:
    """TMA is slow on rows that do not start at multiples of 32 bytes, and fastest with 128."""
    return aligned(operand, 128 if operand.shape[-1] % 16 and uses >= _WORTH_A_COPY else 16)


def matmul(
    site: Site, config: Config, problem: Product, x: Array, w: Array, bounds: Array, sizes: Array, offset: Array
) -> Array:
    (length, depth), width = x.shape, problem.width(w)
    if triton.why_unavailable():
        table = row_tiles(bounds, length, TILE_ROWS)
    else:
        launch = JaxLauncher(None if site.interpret else site.architecture)
        table = plan(launch, sizes, offset, len(w), length, TILE_ROWS)
    columns = tile_columns(config, width)
    across = pl.cdiv(width, columns)

    def locate(table: Ref, number: Array) -> Tile:
        row, column = in_bands(number, table[TOTAL, 0], across, config["band"])
        group, top, end, lost = (table[field, row] for field in (GROUP, TOP, END, LOST))
        return Tile(group, top, end - top, column * columns, jnp.int32(0), jnp.where(group < 0, 0, depth), lost != 0)

    kernel = Gemm(
        "grouped_matmul",
        site,
        config["stages"],
        columns,
        table.shape[1] * across,
        locate,
        count=lambda table: table[TOTAL, 0] * across,
        is_ragged=True,
        transpose_right=problem.transpose_w,
    )
    out = jax.ShapeDtypeStruct((length, rounded(width, 8)), problem.dtype)
    return kernel(_readable(x, width), _readable(w, length // len(w)), table, out)[0][:, :width]


def weight_gradient(site: Site, config: Config, a: Array, b: Array, bounds: Array, dtype: str) -> Array:
    groups, height, width = len(bounds) - 1, a.shape[1], b.shape[1]
    columns = tile_columns(config, width)
    down, across = pl.cdiv(height, TILE_ROWS), pl.cdiv(width, columns)

    def locate(bounds: Ref, number: Array) -> Tile:
        group = quotient(number, down * across)
        row, column = in_bands(number - group * (down * across), down, across, config["band"])
        start, top = bounds[group], row * TILE_ROWS
        return Tile(group, top, height - top, column * columns, start, bounds[group + 1] - start, start < 0)

    tiles = groups * down * across
    kernel = Gemm("weight_gradient", site, config["stages"], columns, tiles, locate, transpose_left=True)
    out = jax.ShapeDtypeStruct((groups, height, rounded(width, 8)), dtype)
    return kernel(_readable(a, width), _readable(b, height), bounds, out)[0][..., :width]
