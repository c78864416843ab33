"""Block sparsity, as in FlexAttention's block mask: which tiles are empty, partial or full, and their order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kernfold._attention.problems.dense import COLUMN, ROW, Shape
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.ir.intervals import Interval, anything, bound, choose
from kernfold._core.jax.indexing import sparse_indices
from kernfold._core.lengths import Length
from kernfold._core.sizes import ceil_div

# A mask that reads no table gives constants, which NumPy computes.
Kinds = Array | NDArray[np.int32]
# A row's tiles are visited in this order.
PARTIAL, FULL, EMPTY = 0, 1, 2
# The columns of a row of `visits`. The tiles to visit follow them.
TILE, PARTIAL_COUNT, COUNT, FIRST_VISIT = range(4)
# A mask that reads no data is bounded while tracing, unless that would put a large constant in the program.
_MAX_CONSTANT_TILES = 1 << 20
_MAX_BOX_AXES = 4


def counts(shape: Shape, tile: tuple[int, int]) -> tuple[int, int]:
    """The tiles along the rows, and along the columns."""
    return ceil_div(shape.rows, tile[0]), ceil_div(shape.columns, tile[1])


def is_constant(keep: Node, shape: Shape, tile: tuple[int, int]) -> bool:
    """Whether NumPy computes the kinds."""
    is_fixed = Length not in map(type, (*shape.batch, shape.rows, shape.columns))
    return is_fixed and not sources(keep) and math.prod(counts(shape, tile)) <= _MAX_CONSTANT_TILES


def kinds(keep: Node, shape: Shape, tables: Sequence[Array | None], tile: tuple[int, int]) -> Kinds:
    """Each tile's kind, as (items or 1, heads or 1, row tiles, column tiles). A table that is None is unknown."""
    xp, grid = np if is_constant(keep, shape, tile) else jnp, counts(shape, tile)
    given = {}
    for index, count, size, other in zip((ROW, COLUMN), grid, tile, (1, 0), strict=True):
        starts = xp.expand_dims(xp.arange(count, dtype="int32") * size, other)
        given[index] = Interval(starts, starts + (size - 1))
    for node, lookup in sources(keep).items():
        table = tables[lookup.attr]
        if table is None:
            given[node] = anything(node.dtype)
        elif lookup.args in ((), (ROW,), (COLUMN,), (ROW, COLUMN)):
            given[node] = _over_tiles(_entries(node, lookup, table), lookup.args, tile)
        else:
            box = [bound(xp, index, given) for index in lookup.args]
            given[node] = _over_boxes(_entries(node, lookup, table), box)

    always, ever = bound(xp, keep, given)
    found = xp.where(always, FULL, xp.where(ever, PARTIAL, EMPTY)).astype("int32")
    *batch, heads = (1,) * (len(shape.batch) + 3 - found.ndim) + found.shape[:-2]
    batch = shape.batch if math.prod(batch) > 1 else batch
    return xp.broadcast_to(found, (*batch, heads, *grid)).reshape(-1, heads, *grid)


def sources(keep: Node) -> dict[Node, Node]:
    """The nodes to bound from tables, each with its lookup: lookups, and conditions on one lookup alone."""
    origins: dict[Node, Node | None] = {}
    for node in graph.walk([keep]):
        found = {origins[arg] for arg in node.args if arg.op != "const"}
        # A kernel may round float arithmetic otherwise than XLA does.
        is_exact = node.attr is None and not node.is_float
        origins[node] = node if node.op == "lookup" else found.pop() if len(found) == 1 and is_exact else None
    return {node: lookup for node, lookup in origins.items() if lookup and (node is lookup or node.dtype == "bool")}


def _entries(node: Node, lookup: Node, table: Array) -> Array:
    return evaluate([node], {lookup: jnp.asarray(table, lookup.dtype)})[0]


def _over_tiles(table: Array, indices: Sequence[Node], tile: tuple[int, int]) -> Interval:
    table = jnp.expand_dims(table, [axis for index, axis in ((ROW, -2), (COLUMN, -1)) if index not in indices])
    rows, columns = (min(size, length) for size, length in zip(tile, table.shape[-2:], strict=True))
    overhang = [(0, 0)] * (table.ndim - 2) + [(0, -table.shape[-2] % rows), (0, -table.shape[-1] % columns)]
    table = jnp.pad(table, overhang, "edge")
    blocks = table.reshape(*table.shape[:-2], table.shape[-2] // rows, rows, table.shape[-1] // columns, columns)
    return Interval(blocks.min((-3, -1)), blocks.max((-3, -1)))


def _over_boxes(table: Array, box: Sequence[Interval]) -> Interval:
    """The bounds are exact for conditions and for single entries. Otherwise they are those of the whole table."""
    axes = tuple(range(table.ndim - len(box), table.ndim))
    leading = [at[..., None, None] for at in sparse_indices(table.shape[: axes[0]])]
    box = [
        Interval(*(jnp.clip(end, 0, table.shape[axis] - 1) for end in ends))
        for ends, axis in zip(box, axes, strict=True)
    ]
    size = math.prod(high - low + 1 for low, high in box)
    if table.dtype != bool or len(box) > _MAX_BOX_AXES:
        single = table[(*leading, *(low for low, _ in box))]
        whole = Interval(table.min(axes)[..., None, None], table.max(axes)[..., None, None])
        return choose(jnp, size == 1, Interval(single, single), whole)
    # With running sums along every axis, the corners of a box give its count.
    sums = jnp.pad(table.astype("int32"), [(int(axis in axes), 0) for axis in range(table.ndim)])
    for axis in axes:
        sums = sums.cumsum(axis, "int32")
    count = sum(
        math.prod(sign for sign, _ in corner) * sums[(*leading, *(at for _, at in corner))]
        for corner in itertools.product(*(((-1, low), (1, high + 1)) for low, high in box))
    )
    return Interval(count == size, count != 0)


def visits(kinds: Kinds) -> Kinds:
    """For each row of tiles, busiest first: which it is, two counts, and its columns, the partial ones first.

    The first visit always counts as partial, so that a kernel needs no case for a row with none.
    """
    xp = np if isinstance(kinds, np.ndarray) else jnp
    *_, rows, columns = kinds.shape
    order = xp.sort(kinds * columns + xp.arange(columns, dtype="int32"), axis=-1) % columns
    partial, count = (xp.maximum(each.sum(-1, dtype="int32"), 1) for each in (kinds == PARTIAL, kinds != EMPTY))
    tiles = xp.broadcast_to(xp.arange(rows, dtype="int32"), count.shape)
    table = xp.concatenate([xp.stack([tiles, partial, count], -1), order], -1)
    return xp.take_along_axis(table, xp.argsort(-count, axis=-1, stable=True)[..., None], -2)


def for_key_heads(kinds: Kinds, shape: Shape) -> Kinds:
    """The kinds with keys along the rows, and the same for all the query heads that share a key head."""
    xp = np if isinstance(kinds, np.ndarray) else jnp
    if kinds.shape[1] > shape.key_heads:
        grouped = kinds.reshape(kinds.shape[0], shape.key_heads, shape.group, *kinds.shape[2:])
        kinds = xp.where(grouped.min(2) == grouped.max(2), grouped.min(2), PARTIAL)
    return xp.swapaxes(kinds, -1, -2)
