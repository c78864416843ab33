"""Where a warpgroup sums the matmuls of a stream's steps: in registers by wgmma, or in tensor memory by tcgen05.

Both read the same shared memory and give the same tile in registers, so a kernel's loads and epilogue serve either.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import tcgen05, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from kernfold._core.hopper import ptx
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import CHUNK, ROWS, SCALAR, TILE, Ref, View, as_tile
from kernfold._core.hopper.pipeline import Stream

# It waits for a step, which is counted from the first of the sum, and returns the two operands.
Operands = Callable[[Array], tuple[View, View]]


class Registers(NamedTuple):
    hopper: Hopper
    columns: int

    def held(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def sum(self, stream: Stream, first: Array, steps: Array, operands: Operands) -> Array:
        """Multiply so many steps from `first` on, and release each."""
        hopper = self.hopper

        def add(at: Array, total: Array) -> Array:
            total = hopper.wgmma(*operands(at), total)
            if not hopper.interpreted:
                # Unlike `Hopper.wait`, this leaves the registers of the matmul that is still running alone.
                ptx.inline(lambda: utils.inline_ptx("wgmma.wait_group.sync.aligned 1;"), [])
            pl.when(at > 0)(lambda: stream.release(first + at - 1))
            return total

        total = hopper.wait(lax.fori_loop(jnp.int32(0), steps, add, as_tile(jnp.float32(0), (ROWS, self.columns))))
        pl.when(steps > 0)(lambda: stream.release(first + steps - 1))
        return total


class TensorMemory(NamedTuple):
    """Blackwell's accumulator, of 128 or 256 columns. The tensor cores release each step themselves.

    Pallas's own matmul cannot read chunks, so on a GPU `place` is a word of shared memory that gets the address.
    """

    hopper: Hopper
    columns: int
    place: Ref
    done: Ref  # a barrier

    @staticmethod
    def allocate(columns: int, interpreted: bool) -> tuple[Any, Any]:
        place = plgpu.TMEM((ROWS, columns), jnp.float32) if interpreted else plgpu.SMEM((1,), jnp.int32)
        return place, plgpu.Barrier(orders_tensor_core=True)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        # The two halves of 64 rows lie in different lanes, and so share their columns.
        self._by_one_warp(lambda place: tcgen05.tmem_alloc(place, self.columns // 2))
        yield
        self._by_one_warp(lambda place: tcgen05.tmem_dealloc(self._memory(place).address, self.columns // 2))

    def sum(self, stream: Stream, first: Array, steps: Array, operands: Operands) -> Array:
        def add(at: Array, _: None) -> None:
            self._mma(*operands(at), at > 0)
            stream.release_after_matmuls(first + at)

        def total() -> Array:
            lax.fori_loop(jnp.int32(0), steps, add, None)
            plgpu.tcgen05_commit_arrive(self.done)
            plgpu.barrier_wait(self.done)
            return self._load()

        return lax.cond(steps > 0, total, lambda: as_tile(jnp.float32(0), (ROWS, self.columns)))

    def _memory(self, place: Any) -> Any:
        return tcgen05.TMEMRef.from_alloc(place, (ROWS, self.columns), ir.F32Type.get(), collective=False)

    def _by_one_warp(self, action: Callable[[Any], object]) -> None:
        def run(place: Any) -> None:
            _meet()
            with mgpu.when(((ptx.thread_number() >> 5) == 0).registers.item()):
                action(place)
            _meet()

        if not self.hopper.interpreted:
            ptx.inline(run, [(self.place, plgpu.RefType())])

    def _mma(self, a: View, b: View, accumulates: Array) -> None:
        if self.hopper.interpreted:
            ((left,), chunks) = a.chunks(), b.chunks()
            width = self.columns // len(chunks)
            for at, right in enumerate(chunks):
                pair = (x.transpose((1, 0)) if view.transposed else x for x, view in ((left, a), (right, b)))
                plgpu.tcgen05_mma(self.place.at[:, pl.ds(at * width, width)], *pair, accumulate=accumulates)
            return

        def issue(place: Any, left: Any, right: Any, accumulates: Any) -> None:
            operands = _in_atoms(left, a.transposed), _in_atoms(right, b.transposed)
            with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
                tcgen05.mma(self._memory(place), *operands, accumulate=(accumulates != 0).registers.item())

        blocks = (
            (each.matrix.at[pl.ds(each.column // CHUNK, each.columns // CHUNK), pl.ds(each.row, each.rows)], each.kind)
            for each in (a, b)
        )
        ptx.inline(issue, [(self.place, plgpu.RefType()), *blocks, (jnp.int32(accumulates), SCALAR)])

    def _load(self) -> Array:
        if self.hopper.interpreted:
            total = plgpu.async_load_tmem(self.place, layout=TILE)
            plgpu.wait_load_tmem()
            return total

        def load(place: Any) -> Any:
            total = self._memory(place).load(TILE.to_mgpu())
            utils.inline_ptx("tcgen05.wait::ld.sync.aligned;")
            _meet()
            return [total]

        return ptx.inline(load, [(self.place, plgpu.RefType())], [jnp.zeros((ROWS, self.columns), "float32")])[0]


Accumulator = Registers | TensorMemory


def _meet() -> None:
    """Order all that the warpgroup's threads have done to tensor memory before all that they do next."""
    utils.inline_ptx("tcgen05.fence::before_thread_sync;")
    utils.warpgroup_barrier()
    utils.inline_ptx("tcgen05.fence::after_thread_sync;")


def _in_atoms(chunks: Any, is_transposed: bool) -> Any:
    """View (chunks, rows, 64) as Mosaic's tiled matrix, whose tiles are 8 rows of a chunk."""
    atoms = mgpu.memref_unfold(chunks, 1, (None, 8))
    return mgpu.memref_transpose(atoms, (0, 1, 3, 2) if is_transposed else (1, 0, 2, 3))
