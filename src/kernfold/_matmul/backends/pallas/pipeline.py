"""A persistent, warp-specialized GEMM: out = epilogue(left @ right), in tiles of 128 rows.

One block on each multiprocessor walks over the tiles. A producer warpgroup loads by TMA into a circular buffer, and
runs ahead into the next tile. Two consumer warpgroups each multiply 64 of a tile's rows: by wgmma on Hopper,
and by tcgen05 on Blackwell. TMA cannot gather, so the producer's threads copy the rows of a `Routed`
operand that has tokens.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from kernfold._core.dispatch.backend import Site
from kernfold._core.errors import UnsupportedError
from kernfold._core.hopper.accumulators import Accumulator, Registers, TensorMemory
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import CHUNK, ROWS, SCALAR, SWIZZLE, Ref, View, for_rows
from kernfold._core.hopper.pipeline import (
    SHARED_BYTES,
    Buffer,
    CircularBuffer,
    Stream,
    multiprocessors,
    persistent,
    rounded,
)
from kernfold._core.hopper.support import has_tensor_memory
from kernfold._core.jax.interpreter import interpreted
from kernfold._core.jax.mosaic import replayed
from kernfold._core.runtime.devices import traced_for
from kernfold._matmul.problems.products import Routed

_GROUPS = 2
TILE_ROWS, _DEPTH = _GROUPS * ROWS, CHUNK
_ROW_BYTES = 128  # of a chunk
_MAX_COLUMNS = 256


class Tile(NamedTuple):
    """A block of the result, and the stretch of the contracted axis that it sums over."""

    matrix: Array | None  # of the operand or the result that has one for each group
    top: Array
    rows: Array
    column: Array
    start: Array
    depth: Array
    is_lost: Array | None = None  # A lost tile is NaN.

    @property
    def steps(self) -> Array:
        return quotient(self.depth + (_DEPTH - 1), _DEPTH)


class Stored(NamedTuple):
    """A warpgroup's rows of one of the results, from this column on."""

    value: Array
    target: Ref
    column: Array


def tile_columns(site: Site, most: int, width: int, parts: int = 1) -> int:
    """Narrow the tiles as far as that adds no tile. In tensor memory, each half of a tile has whole chunks."""
    multiple = 2 * CHUNK // parts if has_tensor_memory(site) else CHUNK
    return rounded(pl.cdiv(width, pl.cdiv(width, min(most, _MAX_COLUMNS // parts))), multiple)


def quotient(number: Array, divisor: int | Array) -> Array:
    return lax.div(number, jnp.int32(divisor))


def in_bands(number: Array, down: int | Array, across: int, band: int) -> tuple[Array, Array]:
    """A tile's row and column. Tiles that run together lie in a few rows, and so share operands in the L2 cache."""
    first = quotient(number, band * across) * band
    within, height = number - first * across, jnp.minimum(down - first, band)
    column = quotient(within, height)
    return first + within - column * height, column


@dataclasses.dataclass(frozen=True)
class Gemm:
    """Its operands are two matrices, and a table that only these functions read."""

    name: str
    site: Site
    stages: int
    columns: int
    max_tiles: int
    locate: Callable[[Ref, Array], Tile]  # from the table and a tile's number
    count: Callable[[Ref], Array] | None = None  # the tiles in use, if they are not all
    is_ragged: bool = False  # whether a tile's rows may end before the result's do
    transpose_left: bool = False  # The sum is then over a group's rows, as in the weights' gradient.
    transpose_right: bool = False
    parts: tuple[int, ...] = (0,)  # A tile's columns are equal runs, which start this far from its own column.
    # Called with (hopper, table, the other results, a warpgroup's part of a tile) before the tile's matmul. It gives
    # a function of their sum. Its value is stored in the sum's place, or else it yields what is `Stored`.
    epilogue: Callable[..., Callable[[Array], Any]] = lambda *_: lambda total: total

    def __call__(
        self, left: Array | Routed, right: Array | Routed, table: Any, out: Any, *others: Any
    ) -> Sequence[Array]:
        """The results are given as their types. `out` gets the tiles that it has room for, and may be None."""
        left, right = operands = Routed.of(left), Routed.of(right)
        shapes = (
            (_DEPTH, TILE_ROWS) if self.transpose_left else (TILE_ROWS, _DEPTH),
            (self.columns, _DEPTH) if self.transpose_right else (_DEPTH, self.columns),
        )
        buffer = CircularBuffer(self.stages, [Buffer(*shape, left.dtype.name) for shape in shapes])
        slots = min((SHARED_BYTES - buffer.bytes) // (TILE_ROWS * _ROW_BYTES), 4)
        if slots < 1:
            raise UnsupportedError(f"{self.stages} stages of these tiles do not fit in shared memory. Pass fewer.")
        dtype = (out or left).dtype
        staging, results = Buffer(ROWS, slots * _ROW_BYTES // dtype.itemsize, dtype.name), [out, *others]

        @jax.enable_x64(False)
        def call(*arrays: Array) -> Sequence[Array]:
            # A copy by TMA counts as an arrival, and so does a whole gather.
            copies = sum(
                each.shape[0] if x.tokens is None else 1 for each, x in zip(buffer.buffers, operands, strict=True)
            )
            copies += (len(self.parts) - 1) * self.transpose_right
            stages = buffer.allocate(_GROUPS, copies, has_tensor_memory(self.site))
            sums = [TensorMemory.allocate(self.columns, self.site.interpret) for _ in range(_GROUPS)]
            memory = {
                "stages": stages,
                "staging": staging.allocate(_GROUPS),
                "sums": sums * has_tensor_memory(self.site),
            }
            return persistent(self._body, self.name, self._blocks, _GROUPS, self.site, results, memory)(*arrays)

        if traced_for():
            views = 2 if left.tokens is None and right.tokens is None else 0
            return replayed(call, results, views, left, right, table)
        if self.site.interpret:
            return interpreted(call, results, left, right, table)
        return jax.custom_batching.sequential_vmap(call)(left, right, table)

    @property
    def _blocks(self) -> int:
        return min(self.max_tiles, multiprocessors(self.site))

    def _body(
        self, left: Routed, right: Routed, table: Ref, out: Ref, *others: Ref, stages: Any, staging: Ref, sums: Any
    ) -> None:
        stream, group, hopper = Stream(*stages), lax.axis_index("group"), Hopper(self.site.interpret)
        tiles = self.count(table) if self.count else self.max_tiles

        def each_tile(function: Callable[[Tile, Array], None]) -> None:
            def turn(state: tuple[Array, Array]) -> tuple[Array, Array]:
                number, step = state
                function(tile := self.locate(table, number), step)
                return number + self._blocks, step + tile.steps

            lax.while_loop(lambda state: state[0] < tiles, turn, (lax.axis_index("block"), jnp.int32(0)))

        def producer() -> None:
            plgpu.set_max_registers(40, action="decrease")
            each_tile(functools.partial(self._load, hopper, stream, (left, right)))
            # Every phase of a barrier must be awaited.
            for slot in range(self.stages):
                stream.acquire(slot)

        def compute(accumulator: Accumulator, tile: Tile, first: Array) -> None:
            own = tile._replace(top=tile.top + group * ROWS, rows=tile.rows - group * ROWS)

            def work() -> None:
                finish = self.epilogue(hopper, table, others, own)
                result = finish(self._multiply(accumulator, stream, group, tile, first))
                store = functools.partial(self._store, hopper, staging.at[group], own)
                if isinstance(result, Iterator):
                    for each in result:
                        store(*each)
                elif out is not None:
                    pl.when(own.column < out.shape[-1])(lambda: store(result, out, own.column))

            def skip(step: Array, _: None) -> None:
                stream.wait(step)
                stream.release(step)

            lax.cond(own.rows > 0, work, lambda: lax.fori_loop(first, first + tile.steps, skip, None))

        def consumer(accumulator: Accumulator) -> None:
            plgpu.set_max_registers(232, action="increase")
            for slot in range(self.stages):
                stream.release(slot)
            with accumulator.held():
                each_tile(functools.partial(compute, accumulator))
            plgpu.wait_smem_to_gmem(0)

        if not sums:
            return lax.cond(group == _GROUPS, producer, lambda: consumer(Registers(hopper, self.columns)))
        # A reference to tensor memory cannot be chosen at run time, so each consumer has its own code.
        consumers = (functools.partial(consumer, TensorMemory(hopper, self.columns, *each)) for each in sums)
        return lax.switch(group, [*consumers, producer])

    def _load(self, hopper: Hopper, stream: Stream, operands: Sequence[Routed], tile: Tile, first: Array) -> None:
        end = tile.start + tile.depth if self.transpose_left else tile.top + tile.rows
        run = self.columns // len(self.parts)

        def load(at: Array, _: None) -> None:
            step, start = first + at, tile.start + at * _DEPTH
            stream.acquire(step)
            corners = (
                (start, tile.top) if self.transpose_left else (tile.top, start),
                (tile.column, start) if self.transpose_right else (start, tile.column),
            )
            # The gather waits for its tokens, so TMA goes first.
            for number in sorted(range(2), key=lambda number: operands[number].tokens is not None):
                (source, tokens, _), (row, column) = operands[number], corners[number]
                target = stream.buffer(step, number)
                if tokens is not None:
                    hopper.gather_rows(source, tokens, row, end, column, target, *stream.barrier(step))
                elif number and self.transpose_right:
                    for part, offset in enumerate(self.parts):
                        block = _block(source, tile, row + offset, run, column)
                        stream.copy(step, block, target.at[0, pl.ds(part * run, run)])
                else:
                    offsets = [x + y for x in self.parts for y in range(0, run, CHUNK)] if number else (0, CHUNK)
                    for chunk, offset in enumerate(offsets[: target.shape[0]]):
                        stream.copy(step, _block(source, tile, row, target.shape[1], column + offset), target.at[chunk])

        lax.fori_loop(jnp.int32(0), tile.steps, load, None)

    def _multiply(self, accumulator: Accumulator, stream: Stream, group: Array, tile: Tile, first: Array) -> Array:
        hopper = accumulator.hopper

        def operands(at: Array) -> tuple[View, View]:
            step, left = first + at, stream.buffer(first + at)
            top = group * ROWS
            a = View(left, 0, _DEPTH, top, ROWS).T if self.transpose_left else View(left, top, ROWS, 0, _DEPTH)
            b = stream.view(step, _DEPTH, 1).T if self.transpose_right else stream.view(step, self.columns, 1)
            stream.wait(step)
            if self.transpose_left:
                kept = tile.depth - at * _DEPTH
                pl.when(kept < _DEPTH)(lambda: _clear_rows(hopper, [*a.chunks(), *b.chunks()], kept))
            return a, b

        total = accumulator.sum(stream, first, tile.steps, operands)
        if tile.is_lost is None:
            return total
        return hopper.rarely("mul", total, for_rows(jnp.where(tile.is_lost, jnp.float32("nan"), jnp.float32(1))))

    def _store(self, hopper: Hopper, staging: Ref, own: Tile, total: Array, out: Ref, start: Array) -> None:
        slots, _, width = staging.shape

        def send(columns: Sequence[int], row: int | Array = 0, rows: int = ROWS) -> None:
            for slot, column in enumerate(columns):
                target = _block(out, own, own.top + row, rows, start + column)
                plgpu.copy_smem_to_gmem(staging.at[slot, pl.ds(row, rows)], target)

        def send_some(columns: Sequence[int]) -> None:
            # A copy has a fixed size, so there is one for each bit of the number of rows.
            for size in (32, 16, 8, 4, 2, 1):
                pl.when(own.rows & size != 0)(functools.partial(send, columns, own.rows & -2 * size, size))

        for first in range(0, total.shape[1], slots * width):
            columns = range(first, min(first + slots * width, total.shape[1]), width)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            hopper.store(total[:, first : columns.stop], View(staging, 0, ROWS, 0, columns.stop - first))
            plgpu.commit_smem()
            if self.is_ragged:
                lax.cond(own.rows >= ROWS, functools.partial(send, columns), functools.partial(send_some, columns))
            else:
                send(columns)


def _block(array: Ref, tile: Tile, row: Array, rows: int, column: Array) -> Ref:
    """TMA reads zeros where it overhangs, and writes nothing there."""
    width = _ROW_BYTES // array.dtype.itemsize
    return array.at[*[tile.matrix] * (array.ndim - 2), pl.ds(row, rows), pl.ds(column, width)]


def _clear_rows(hopper: Hopper, chunks: list[Ref], kept: Array) -> None:
    """Zero the rows from `kept` on, which are another group's. Both operands need it, since they may hold NaN."""

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType(SWIZZLE), SCALAR])
    def clear(_: Any, chunk: Any, kept: Any) -> None:
        # The swizzle moves nothing between rows, so eight threads clear a row.
        text = "{ .reg .pred p; .reg .b32 at, low; shl.b32 at, $1, 4; shl.b32 low, $2, 7; add.s32 low, low, $0; "
        text += "add.s32 at, at, $0; "
        text += "setp.ge.u32 p, at, low; @p st.shared.v4.b32 [at], {0, 0, 0, 0}; add.s32 at, at, 2048; " * 4 + "}"
        thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True) & 127
        start = llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(chunk))
        utils.inline_ptx(text, start, thread.registers.item(), kept.registers.item())

    for chunk in chunks:
        if hopper.interpreted:
            chunk[...] = jnp.where(lax.broadcasted_iota("int32", chunk.shape, 0) < kept, chunk[...], 0)
        else:
            clear(chunk, kept)
    plgpu.commit_smem()
