"""Warp specialization: persistent blocks whose producer warpgroup fills circular buffers by TMA for the consumers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._core.dispatch.backend import Site
from kernfold._core.hopper.layouts import CHUNK, SWIZZLE, Ref, View

# The shared memory that a block may have, less the barriers and tickets. Each buffer starts at a multiple of 1024.
SHARED_BYTES = 225 << 10


def rounded(width: int, multiple: int = 16) -> int:
    return -(-width // multiple) * multiple


def aligned(array: Array, multiple: int = 16) -> Array:
    """Pad the last axis, since TMA needs rows that start at multiples of 16 bytes."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % (multiple // array.dtype.itemsize))])


def multiprocessors(site: Site) -> int:
    return 1 if site.interpret else site.gpu[1] if site.gpu else 132


def persistent(
    body: Callable[..., None], name: str, blocks: int, groups: int, site: Site, results: Any, memory: Any
) -> Callable[..., Any]:
    """Build a kernel with `groups` consumer warpgroups and then a producer, which place every barrier themselves."""
    return plgpu.kernel(
        body,
        out_type=results,
        scratch_types=memory,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=groups + 1,
        thread_name="group",
        kernel_name=f"kernfold_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
        interpret=plgpu.InterpretGPUParams(out_of_bounds_reads="uninitialized") if site.interpret else None,
    )


class Buffer(NamedTuple):
    rows: int
    columns: int
    dtype: str
    is_matrix: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        width = CHUNK * 2 // jnp.dtype(self.dtype).itemsize
        return (-(-self.columns // width), self.rows, width) if self.is_matrix else (self.rows, self.columns)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    def allocate(self, count: int) -> Any:
        return plgpu.SMEM((count, *self.shape), jnp.dtype(self.dtype), transforms=SWIZZLE * self.is_matrix)


class CircularBuffer(NamedTuple):
    """The shared memory of a `Stream`: buffers that are filled together, each with this many stages."""

    stages: int
    buffers: Sequence[Buffer]
    pieces: int = 1  # in which the rows of a buffer arrive

    @property
    def bytes(self) -> int:
        return sum(rounded(self.stages * buffer.bytes, 1024) for buffer in self.buffers)

    def allocate(self, groups: int, copies: int = 0, for_tcgen05: bool = False) -> Any:
        """By default, a copy fills one piece of a chunk."""
        copies = copies or self.pieces * sum(buffer.shape[0] if buffer.is_matrix else 1 for buffer in self.buffers)
        ready = plgpu.Barrier(num_arrivals=copies, num_barriers=self.stages)
        free = plgpu.Barrier(num_arrivals=groups, num_barriers=self.stages, orders_tensor_core=for_tcgen05)
        return [buffer.allocate(self.stages) for buffer in self.buffers], ready, free


class Stream:
    """A circular buffer in use. Steps count through all of a block's tiles, so that loads run ahead into the next."""

    def __init__(self, buffers: Sequence[Ref], ready: Ref, free: Ref) -> None:
        self._buffers, self._ready, self._free, self.stages = buffers, ready, free, ready.shape[0]

    def _slot(self, step: int | Array) -> int | Array:
        is_power_of_two = self.stages & (self.stages - 1) == 0
        return (
            step & (self.stages - 1)
            if is_power_of_two
            else lax.rem(jnp.int32(step + self.stages), jnp.int32(self.stages))
        )

    def buffer(self, step: int | Array, number: int = 0) -> Ref:
        return self._buffers[number].at[self._slot(step)]

    def view(self, step: int | Array, columns: int, number: int = 0) -> View:
        matrix = self.buffer(step, number)
        return View(matrix, 0, matrix.shape[1], 0, columns)

    def acquire(self, step: int | Array) -> None:
        plgpu.barrier_wait(self._free.at[self._slot(step)])

    def load(self, step: int | Array, sources: Sequence[Ref], item: Array, tile: Array, head: Array) -> None:
        """Load a tile of each source: a matrix of (N, tokens, heads, D), or vectors of (N, heads, count, tokens)."""
        self.load_from(step, sources, item, tile * self._buffers[0].shape[2], head)

    def load_from(self, step: int | Array, sources: Sequence[Ref], item: Array, token: Array, head: Array) -> None:
        self.acquire(step)
        ready = self._ready.at[self._slot(step)]
        for number, source in enumerate(sources):
            target = self.buffer(step, number)
            tokens = pl.ds(token, target.shape[1])
            if len(target.shape) == 2:
                plgpu.copy_gmem_to_smem(source.at[item, head, :, tokens], target, ready)
                continue
            for chunk in range(target.shape[0]):
                part = chunk_of(source, item, tokens, head, chunk * target.shape[2])
                plgpu.copy_gmem_to_smem(part, target.at[chunk], ready)

    def load_pages(
        self, step: Array, pages: Ref, head: Array, rows: int, place: Callable[[Array], tuple[Array, Array]]
    ) -> None:
        """Load a tile of (P, page_size, heads, D) in pieces of `rows`. `place` gives the page and the slot of each."""
        self.acquire(step)
        ready, target = self._ready.at[self._slot(step)], self.buffer(step)

        # One warp could not start so many copies in the time of a step.
        @plgpu.warp_map
        def _(warp: Array) -> None:
            numbers = [warp + first for first in range(0, target.shape[1] // rows, 4)]
            for number, (page, slot) in zip(numbers, list(map(place, numbers)), strict=True):
                for chunk in range(target.shape[0]):
                    part = chunk_of(pages, page, pl.ds(slot, rows), head, chunk * target.shape[2])
                    plgpu.copy_gmem_to_smem(part, target.at[chunk, pl.ds(number * rows, rows)], ready)

    def copy(self, step: int | Array, source: Ref, target: Ref) -> None:
        """Start one of the copies that fill a step's buffers."""
        plgpu.copy_gmem_to_smem(source, target, self._ready.at[self._slot(step)])

    def barrier(self, step: Array) -> tuple[Ref, Array]:
        """The barriers at which copies arrive, and the number of this step's."""
        return self._ready, jnp.int32(self._slot(step))

    def publish(self, step: int | Array) -> None:
        plgpu.barrier_arrive(self._ready.at[self._slot(step)])

    def wait(self, step: int | Array) -> None:
        plgpu.barrier_wait(self._ready.at[self._slot(step)])

    def release(self, step: int | Array) -> None:
        plgpu.barrier_arrive(self._free.at[self._slot(step)])

    def release_after_matmuls(self, step: Array) -> None:
        """Have Blackwell's tensor cores release a step, once they have done all that was issued."""
        plgpu.tcgen05_commit_arrive(self._free.at[self._slot(step)])


def chunk_of(array: Ref, item: Array, tokens: slice | pl.Slice, head: Array, column: int | Array) -> Ref:
    # It may overhang, which Pallas allows only for a start that is traced.
    return array.at[item, tokens, head, pl.ds(item * 0 + column, CHUNK * 2 // array.dtype.itemsize)]
