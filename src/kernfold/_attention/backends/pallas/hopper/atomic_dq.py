"""dq in the one-pass backward kernel. The warpgroups pool ds in shared memory, and each adds a square of dq by TMA.

A square needs the ds of both warpgroups, so it is computed one visit late. Neither then waits for the other, and they
drift apart until one's softmax overlaps the other's matmuls.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends.pallas.hopper.pipeline import Block, Work
from kernfold._attention.problems.dense import Shape
from kernfold._core.hopper.layouts import CHUNK, ROWS, Ref, View
from kernfold._core.hopper.pipeline import Buffer, chunk_of

GROUPS = 2


class Place(NamedTuple):
    """A tile of queries. Before the first visit, the tile is -1."""

    tile: Array
    head: Array


def allocate(shape: Shape, rows: int) -> tuple[list[Any], int]:
    """Return the scratch memory and its bytes. Between tiles of keys, dk and dv leave through it."""
    # ds has two stages, and the others have a buffer for each warpgroup.
    buffers = Buffer(rows, GROUPS * ROWS, shape.dtype), Buffer(ROWS, CHUNK, "float32")
    unions = [plgpu.RefUnion(each.allocate(2), Buffer(ROWS, 2 * CHUNK, shape.dtype).allocate(2)) for each in buffers]
    return [plgpu.Barrier(num_arrivals=GROUPS), *unions], 2 * sum(each.bytes for each in buffers)


class AtomicDq:
    """A warpgroup's part in one tile of keys. Each visit calls `meet`, `swap` and then `add`."""

    def __init__(self, block: Block, work: Work) -> None:
        self._block, self._hopper, self._work = block, block.hopper, work
        self._barrier, (self._ds, dk), (squares, dv) = block.scratch
        self._square, self._dk, self._dv = (_whole(each.at[block.group]) for each in (squares, dk, dv))
        # Two squares cover 128 queries of a narrow head, or else 64 queries.
        self._rows, start = self._ds.shape[2], block.group * ROWS
        self._top: int | Array = start if self._rows > ROWS else 0
        self._left: int | Array = 0 if self._rows > ROWS else start

    def meet(self, before: Place) -> None:
        """Wait for the other warpgroup's ds of the visit before, or until the results of the tile before have left."""

        @pl.when(before.tile < 0)
        def _() -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.barrier_arrive(self._barrier)

        plgpu.barrier_wait(self._barrier)

    def swap(self, step: Array, ds: Array) -> Array:
        """Store this step's ds, and start the square of the step before."""
        own = _whole(self._ds.at[step & 1])._replace(column=self._block.group * ROWS, columns=ROWS)
        self._hopper.store_transposed(ds, own)
        return self._start(step - 1)

    def _start(self, step: Array) -> Array:
        """The square is transposed, so that its stores meet no bank conflict."""
        keys = self._block.resident.view(self._work.number, CHUNK)._replace(column=self._left)
        return self._hopper.wgmma(keys.T, _whole(self._ds.at[step & 1])._replace(row=self._top, rows=ROWS).T)

    def add(self, square: Array, place: Place) -> None:
        """Hand over this step's ds, and start adding a square to dq. The first visit's is no tile's, and is dropped."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self._hopper.store_transposed(square, self._square)
        plgpu.commit_smem()
        plgpu.barrier_arrive(self._barrier)

        @pl.when(place.tile >= 0)
        def _() -> None:
            dq, tokens = self._block.totals[0], pl.ds(place.tile * self._rows + self._top, ROWS)
            for number, chunk in enumerate(self._square.chunks()):
                column = self._left + number * chunk.shape[1]
                self._hopper.tma_add(chunk, chunk_of(dq, self._work.item, tokens, place.head, column))
            # This finds a key that is not finite, which spoils dq without showing in dk.
            self._block.check(square, by_rows=True)

    def finish(self, step: Array, place: Place, send: Callable[[int, View], None]) -> None:
        """Add the square of this last step. `send(0, buffer)` writes dk, and `send(1, buffer)` writes dv."""
        plgpu.barrier_wait(self._barrier)
        square = self._hopper.wait(self._start(step))
        # The next tile's keys and values load while the results leave.
        self._block.resident.release(self._work.number)
        self.add(square, place)
        plgpu.barrier_wait(self._barrier)
        send(0, self._dk)
        # Only the copies of dk may still be under way.
        plgpu.wait_smem_to_gmem(1 if self._rows > ROWS else 2, wait_read_only=True)
        send(1, self._dv)


def _whole(matrix: Ref) -> View:
    return View(matrix, 0, matrix.shape[1], 0, matrix.shape[0] * matrix.shape[2])
