"""How the Hopper kernels hold tiles in registers, and matrices in shared memory.

A matrix in shared memory is cut into chunks of 128 bytes a row, as (chunks, rows, columns of a chunk). TMA fills
such a chunk from any number of rows and columns, so no operand is padded. Pallas's own wgmma cannot read it.

A `TILED` matrix is (rows, columns) instead, and keeps the chunks of each 8 rows together. One copy fills whole rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
TILE, SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WG_SPLAT(())
SWIZZLE = (plgpu.SwizzleTransform(128),)
TILED = (plgpu.TilingTransform((8, 64)), *SWIZZLE)
# The rows of one wgmma, and the 16-bit columns of a chunk.
ROWS = CHUNK = 64


class View(NamedTuple):
    """A block of a matrix in shared memory. `column` is at the start of a chunk."""

    matrix: Ref
    row: int | Array
    rows: int
    column: int | Array
    columns: int
    transposed: bool = False

    @property
    def T(self) -> View:  # noqa: N802
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def is_tiled(self) -> bool:
        return len(self.matrix.shape) == 2

    @property
    def kind(self) -> Any:
        return plgpu.RefType(TILED if self.is_tiled else SWIZZLE)

    @property
    def chunk_width(self) -> int:
        return CHUNK if self.is_tiled else self.matrix.shape[-1]

    @property
    def strides(self) -> tuple[int, int]:
        """The distances between groups of 8 rows and between chunks, in units of 16 bytes."""
        return (self.matrix.shape[1], 64) if self.is_tiled else (64, self.matrix.shape[1] * 8)

    def chunks(self) -> list[Ref]:
        width, rows = self.chunk_width, pl.ds(self.row, self.rows)
        column = self.column if isinstance(self.column, int) else pl.multiple_of(self.column, width)
        if self.is_tiled:
            return [self.matrix.at[rows, pl.ds(column + at, width)] for at in range(0, self.columns, width)]
        return [self.matrix.at[column // width + at, rows] for at in range(-(-self.columns // width))]


def read_view(view: View) -> Array:
    block = jnp.concatenate([chunk[...] for chunk in view.chunks()], 1)[:, : view.columns]
    return block.T if view.transposed else block


def as_tile(value: Array, shape: Sequence[int]) -> Array:
    return plgpu.layout_cast(jnp.broadcast_to(value, shape), TILE)


def for_rows(value: float | Array) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, "float32"), TILE.reduce(1))


def spread(vector: Array, axis: int, shape: Sequence[int]) -> Array:
    """Broadcast `vector` to a tile, in which it runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), TILE)


def in_fp8_order(array: Array) -> Array:
    """Permute the last axis. Of every 16 columns, the four that a thread holds of a result become neighbours."""
    return array.reshape(*array.shape[:-1], -1, 2, 4, 2).swapaxes(-2, -3).reshape(array.shape)
