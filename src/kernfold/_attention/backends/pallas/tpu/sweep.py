"""What the TPU kernels share: a grid over the tiles that the mask leaves, and the score and mask on a tile.

As in Splash attention, the list of tiles is prefetched into scalar memory, and the block specs follow it. A tile has
the keys down its sublanes and the queries along its lanes. So a number for each query is one dense row, and no matmul
needs its left operand transposed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import Job
from kernfold._attention.backends.pallas.tpu import lookups
from kernfold._attention.problems.dense import COLUMN, ROW, dot
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.ir.graph import J, Node
from kernfold._core.jax.interpreter import interpreted

Ref = Any
RULES: Mapping[str, Callable[..., Array]] = {
    "frozen": lambda node, a: a,
    "round_to_bfloat16": lambda node, a: jnp.asarray(a, "bfloat16").astype("float32"),
}


def matmul(a: Array, b: Array, dtype: str, axis: int = 0) -> Array:
    """Contract a's last axis with `axis` of b, on the MXU."""
    precision = lax.Precision.HIGHEST if dtype == "float32" else lax.Precision.DEFAULT
    return lax.dot_general(a.astype(dtype), b.astype(dtype), (((1,), (axis,)), ((), ())), precision, jnp.float32)


class Blocked(NamedTuple):
    """An array, or its shape and dtype, as (items or 1, heads or 1, ., .)."""

    array: Array | jax.ShapeDtypeStruct
    # For each of the last two axes: "i" for queries, "j" for keys, and "." for one that a block holds whole.
    axes: str


class Place(NamedTuple):
    item: Array
    head: Array
    tile: Mapping[str, Array]  # by "i" and "j"
    visit: Array
    partial: Array  # how many visits need the mask
    visits: Array


class Pairs:
    """The values of expressions on one tile. Every leaf is a whole tile, since Mosaic cannot broadcast conditions."""

    def __init__(self, sweep: Sweep, place: Place, refs: Sequence[Ref], is_partial: bool) -> None:
        self._keep, self.shape = sweep.problem.keep if is_partial else None, (sweep.size["j"], sweep.size["i"])
        self._given: dict[Node, Array] = {
            index: place.tile[name] * self.shape[axis] + lax.broadcasted_iota("int32", self.shape, axis)
            for index, name, axis in ((COLUMN, "j", 0), (ROW, "i", 1))
        }
        for node, ref in zip(sweep.lookups, refs, strict=True):
            values = jnp.broadcast_to(ref[...], self.shape)
            self._given[node] = values != 0 if node.dtype == "bool" else values

    def at(self, qk: Array, *roots: Node) -> list[Array]:
        return [jnp.broadcast_to(each, self.shape) for each in evaluate(roots, self._given | {dot(): qk}, RULES)]

    @functools.cached_property
    def _kept(self) -> Array:
        assert self._keep is not None
        return jnp.broadcast_to(evaluate([self._keep], self._given, RULES)[0], self.shape)

    def masked(self, values: Array, otherwise: float) -> Array:
        return values if self._keep is None else jnp.where(self._kept, values, np.float32(otherwise))


class Sweep:
    def __init__(self, job: Job, tile: tuple[int, int], tables: Sequence[Array]) -> None:
        self.job, self.size = job, dict(zip("ij", tile, strict=True))
        self.problem = job.problem.within(job.shape, tile)
        self.lookups = lookups.found(self.problem)
        self._kinds = tiles.kinds(self.problem.keep, job.shape, tables, tile)
        self._values = [self.along_tiles(node, tables) for node in self.lookups]

    def along_tiles(self, node: Node, tables: Sequence[Array]) -> Blocked:
        """Lay out a lookup as an input. What all the pairs of a head share is repeated for each query."""
        values = lookups.laid_out(node, self.job.shape, tables)
        values = values.astype("int32") if node.dtype == "bool" else values
        if node.axes & J:
            return self.padded(values, "ji" if node.args == (ROW, COLUMN) else "j.")
        return self.padded(jnp.broadcast_to(values, (*values.shape[:3], self.job.shape.rows)), ".i")

    def padded(self, array: Array, axes: str) -> Blocked:
        ends = [-length % self.size.get(axis, 1) for length, axis in zip(array.shape[2:], axes, strict=True)]
        return Blocked(jnp.pad(array, [(0, 0), (0, 0), *((0, end) for end in ends)]), axes)

    def call(
        self,
        name: str,
        own: str,
        inputs: Sequence[Blocked],
        outputs: Sequence[Blocked],
        scratch: Sequence[tuple[int, int]],
        start: Callable[..., None],
        visit: Callable[..., None],
        finish: Callable[..., None],
    ) -> Sequence[Array]:
        """For each tile along `own`: start, visit each tile along the other axis that is not empty, and finish.

        Along the keys, the query heads that share them take turns, and each starts and finishes. The three functions
        take the refs of the inputs, outputs and scratch, after the tile's pairs or else after the number of the turn.
        """
        shape, by_keys = self.job.shape, own == "j"
        visits = tiles.visits(tiles.for_key_heads(self._kinds, shape) if by_keys else self._kinds)
        turns, (items, heads, own_tiles, width) = shape.group if by_keys else 1, visits.shape
        is_known = isinstance(visits, np.ndarray)

        def place(item: Array, head: Array, number: Array, turn: Array, step: Array, table: Ref) -> Place:
            row = ((item * (items > 1) * heads + head * (heads > 1)) * own_tiles + number) * width
            count = table[row + tiles.COUNT]
            # Past its last visit a row stays on that tile, so nothing more is loaded.
            found = table[row + tiles.TILE], table[row + tiles.FIRST_VISIT + jnp.minimum(step, count - 1)]
            tile = dict(zip("ji" if by_keys else "ij", found, strict=True))
            return Place(item, head * turns + turn, tile, step, table[row + tiles.PARTIAL_COUNT], count)

        def spec(blocked: Blocked) -> pl.BlockSpec:
            array_items, array_heads, *lengths = blocked.array.shape

            def index(*grid: Any) -> tuple[Array | int, ...]:
                here = place(*grid)
                head = lax.div(here.head, shape.heads // array_heads)
                return here.item * (array_items > 1), head, *(here.tile.get(axis, 0) for axis in blocked.axes)

            return pl.BlockSpec((None, None, *map(self.size.get, blocked.axes, lengths)), index)

        def kernel(table: Ref, *refs: Ref) -> None:
            grid: Any = (*map(pl.program_id, range(5)), table)
            here, read, rest = place(*grid), refs[: len(self.lookups)], refs[len(self.lookups) :]
            pl.when(here.visit == 0)(lambda: start(grid[3], *rest))
            pl.when(here.visit < here.partial)(
                lambda: visit(Pairs(self, here, read, not self.problem.keep.equals(True)), *rest)
            )
            is_full = (here.visit >= here.partial) & (here.visit < here.visits)
            pl.when(is_full)(lambda: visit(Pairs(self, here, read, False), *rest))
            pl.when(here.visit == here.visits - 1)(lambda: finish(grid[3], *rest))

        out_types = [jax.ShapeDtypeStruct(each.array.shape, each.array.dtype) for each in outputs]
        in_specs, out_specs = list(map(spec, (*self._values, *inputs))), list(map(spec, outputs))
        is_interpreted = self.job.target.platform == "cpu"

        def launch(table: Array, *arrays: Array) -> Sequence[Array]:
            most = int(visits[..., tiles.COUNT].max()) if is_known else table[..., tiles.COUNT].max()
            grid = shape.items, shape.heads // turns, own_tiles, turns, most
            memory = [pltpu.VMEM(size, jnp.float32) for size in scratch]
            return pl.pallas_call(
                kernel,
                out_types,
                grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, in_specs, out_specs, memory),
                compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2),
                interpret=is_interpreted and pltpu.InterpretParams(),
                name=f"kernfold_attention_{name}",
            )(table.ravel(), *arrays)

        arrays = jnp.asarray(visits, "int32"), *(each.array for each in (*self._values, *inputs))
        return interpreted(launch, out_types, *arrays) if is_interpreted else launch(*arrays)  # type: ignore[arg-type]
