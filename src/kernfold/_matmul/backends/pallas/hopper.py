"""Grouped GEMM on Hopper, as in a mixture of experts (MoE): which tiles there are, and what each one sums over.

out[rows of g] = x[rows of g] w[g]        d_w[g] = x[rows of g]ᵀ d_out[rows of g]
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from kernfold._core.codegen.scalars import Rules, evaluate
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import CHUNK, ROWS, Ref, as_tile
from kernfold._core.hopper.pipeline import aligned, rounded
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime import triton
from kernfold._matmul.backends.gating import Gating
from kernfold._matmul.backends.pallas.pipeline import TILE_ROWS, Gemm, Stored, Tile, in_bands, quotient, tile_columns
from kernfold._matmul.backends.schedule import END, GROUP, LOST, TOP, TOTAL, plan, row_tiles
from kernfold._matmul.problems.activation import GATE, UP, captured_leaves
from kernfold._matmul.problems.products import Product, Routed

# If each entry is multiplied this often, a copy takes less time than it saves.
_WORTH_A_COPY = 1536


def _readable(operand: Array | Routed, uses: int) -> Routed:
    """TMA is slow on rows that do not start at multiples of 32 bytes, and fastest with 128."""
    source, tokens, _ = Routed.of(operand)
    return Routed(aligned(source, 128 if source.shape[-1] % 16 and uses >= _WORTH_A_COPY else 16), tokens)


def _over_rows(name: str, site: Site, config: Config, problem: Product, x: Routed, width: int, parts: int = 1) -> Gemm:
    """The first of its tables is that of x. Each tile has as many columns of each of the `parts`, which are so wide."""
    assert x.table is not None
    columns = tile_columns(site, max(config["columns"] // parts, CHUNK), width, parts)
    across = pl.cdiv(width, columns)

    def locate(tables: Sequence[Ref], number: Array) -> Tile:
        row, column = in_bands(number, tables[0][TOTAL, 0], across, config["band"])
        group, top, end, lost = (tables[0][field, row] for field in (GROUP, TOP, END, LOST))
        depth = jnp.where(group < 0, 0, x.shape[1])
        return Tile(group, top, end - top, column * columns, jnp.int32(0), depth, lost != 0)

    return Gemm(
        name,
        site,
        config["stages"],
        parts * columns,
        x.table.shape[1] * across,
        locate,
        count=lambda tables: tables[0][TOTAL, 0] * across,
        is_ragged=True,
        transpose_right=problem.transpose_w,
        parts=tuple(range(0, parts * width, width)),
    )


def matmul(
    site: Site,
    config: Config,
    problem: Product,
    x: Array | Routed,
    w: Array,
    bounds: Array,
    sizes: Array,
    offset: Array,
) -> Array:
    x, length, width = Routed.of(x), x.shape[0], problem.width(w)
    if x.table is None and triton.why_unavailable():
        x = x._replace(table=row_tiles(bounds, length, TILE_ROWS))
    elif x.table is None:
        launch = JaxLauncher(None if site.interpret else site.architecture)
        x = x._replace(table=plan(launch, sizes, offset, len(w), length, TILE_ROWS))
    kernel = _over_rows("grouped_matmul", site, config, problem, x, width)
    out = jax.ShapeDtypeStruct((length, rounded(width, 8)), problem.dtype)
    return kernel(_readable(x, width), _readable(w, length // len(w)), [x.table], out)[0][:, :width]


def gated_matmul(
    site: Site, config: Config, problem: Product, x: Routed, w: Array, gating: Gating, saving: bool
) -> tuple[Array, Array | None]:
    """A tile has the same columns of gate and of up. If it overhangs gate, it saves some of up a second time."""
    length, width, formula = x.shape[0], gating.activation.width, gating.activation.formula
    assert formula is not None
    if config["columns"] < 2 * CHUNK:  # The tiles are then wider, and so fewer of them fit.
        config = {**config, "stages": min(config["stages"], 6)}
    kernel = _over_rows("gated_matmul", site, config, problem, x, width, parts=2)
    shape = ROWS, kernel.columns // 2

    def epilogue(hopper: Hopper, tables: Sequence[Ref], others: Sequence[Ref], tile: Tile) -> Callable[[Array], Any]:
        def finish(total: Array) -> Iterator[Stored]:
            (_, bias, captured), gate, up = tables, total[:, : shape[1]], total[:, shape[1] :]
            if saving:
                yield from (Stored(gate, others[1], tile.column), Stored(up, others[1], tile.column + width))
            column = hopper.indices(1, tile.column, shape)
            assert tile.matrix is not None
            column = jnp.minimum(column, width - 1) if width % shape[1] else column
            if bias is not None:
                gate += hopper.gather(bias, tile.matrix, column, "float32")
                up += hopper.gather(bias, tile.matrix, column + width, "float32")
            given = {GATE: gate, UP: up}
            for at, leaf in enumerate(captured_leaves(len(gating.captured))):
                given[leaf] = hopper.gather(captured, jnp.int32(at), column, "float32")
            hidden = evaluate([formula], given, _rules(hopper, shape))[0]
            yield Stored(as_tile(hidden, shape), others[0], tile.column)

        return finish

    results = [jax.ShapeDtypeStruct((length, each * width), problem.dtype) for each in range(1, 2 + saving)]
    operands = _readable(x, 2 * width), _readable(w, length // len(w)), [x.table, *gating.tables]
    _, hidden, *both = dataclasses.replace(kernel, epilogue=epilogue)(*operands, None, *results)
    return hidden, both[0] if saving else None


def _rules(hopper: Hopper, shape: tuple[int, int]) -> Rules:
    """The result has 16 bits, so the hardware's approximations are exact enough."""
    return {
        **hopper.rules(shape),
        "exp": lambda node, a: hopper.math("exp2", shape, a * math.log2(math.e)),
        "div": lambda node, a, b: hopper.math("reciprocal", shape, b) if node.args[0].equals(1) else a / b,
    }


def weight_gradient(
    site: Site, config: Config, a: Array | Routed, b: Array | Routed, bounds: Array, dtype: str
) -> Array:
    groups, height, width = len(bounds) - 1, a.shape[1], b.shape[1]
    columns = tile_columns(site, config["columns"], width)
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
