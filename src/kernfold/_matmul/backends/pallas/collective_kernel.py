"""Collective matmuls on TPUs: all_gather(x) @ w and reduce_scatter(x @ w), each as one kernel over the whole ring.

Remote DMA copies a block to the next device while the kernel multiplies. Every block has a place of its own in the
receiver's memory and a semaphore of its own, so no device waits for room.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import get_abstract_mesh

from kernfold._matmul.backends.collective import matmul

Ref = Any
# A sum goes round in halves, so that one half travels while the other is computed.
_HALVES = 2


class Tiling(NamedTuple):
    name: Any  # of the mesh axis
    rows: int
    columns: int
    depth: int
    interpret: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def gathering(tiling: Tiling, x: Array, w: Array) -> Array:
    return _gather(tiling, x, w)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scattering(tiling: Tiling, x: Array, w: Array) -> Array:
    return _scatter(tiling, x, w)


def _gathering_forward(tiling: Tiling, x: Array, w: Array) -> tuple[Array, tuple[Array, Array]]:
    out, whole = _gather(tiling, x, w)
    return out, (whole, w)


def _gathering_backward(tiling: Tiling, saved: Sequence[Array], d_out: Array) -> tuple[Array, Array]:
    whole, w = saved
    return _scatter(tiling, d_out, w.T), matmul(whole.T, d_out)


def _scattering_backward(tiling: Tiling, saved: Sequence[Array], d_out: Array) -> tuple[Array, Array]:
    x, w = saved
    dx, whole = _gather(tiling, d_out, w.T)
    return dx, matmul(x.T, whole)


gathering.defvjp(_gathering_forward, _gathering_backward)
scattering.defvjp(lambda tiling, x, w: (_scatter(tiling, x, w), (x, w)), _scattering_backward)


def _gather(tiling: Tiling, x: Array, w: Array) -> tuple[Array, Array]:
    """Return the result, and all of x."""
    devices, (rows, depth), columns = lax.axis_size(tiling.name), x.shape, w.shape[1]

    def kernel(device: _Device, x: Ref, w: Ref, out: Ref, whole: Ref) -> None:
        pltpu.sync_copy(x, whole.at[device.rank_behind(0)])

        @pl.loop(0, devices)
        def _(turn: Array) -> None:
            source = device.rank_behind(turn)
            pl.when(turn < devices - 1)(lambda: device.copy(whole.at[source], whole.at[source], turn).start())
            device.multiply(whole.at[source], w, out.at[source])
            arriving = whole.at[device.rank_behind(turn + 1)]
            pl.when(turn < devices - 1)(lambda: device.copy(whole.at[source], arriving, turn).wait())

    x, w = _padded(x, tiling.rows, tiling.depth), _padded(w, tiling.depth, tiling.columns)
    out, whole = _call(tiling, kernel, x, w, x.dtype, (devices, len(x), w.shape[1]), (devices, *x.shape))
    return out[:, :rows, :columns].reshape(-1, columns), whole[:, :rows, :depth].reshape(-1, depth)


def _scatter(tiling: Tiling, x: Array, w: Array) -> Array:
    devices, columns = lax.axis_size(tiling.name), w.shape[1]
    rows, steps = len(x) // devices, _HALVES * devices

    def kernel(device: _Device, x: Ref, w: Ref, sums: Ref, received: Ref) -> None:
        def copy(step: Array) -> Any:
            return device.copy(sums.at[step], received.at[step + _HALVES], step)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            turn, half = lax.div(step, _HALVES), lax.rem(step, _HALVES)
            pl.when(turn > 0)(lambda: copy(step - _HALVES).wait())
            device.multiply(x.at[device.rank_behind(turn + 1), half], w, sums.at[step], (turn > 0, received.at[step]))
            pl.when(turn < devices - 1)(lambda: copy(step).start())

    x = _padded(x.reshape(devices, rows, -1), _HALVES * tiling.rows, tiling.depth)
    w = _padded(w, tiling.depth, tiling.columns)
    x = x.reshape(devices, _HALVES, -1, len(w))
    sums, _ = _call(tiling, kernel, x, w, "float32", *[(steps, x.shape[2], w.shape[1])] * 2)
    return sums[-_HALVES:].reshape(-1, w.shape[1])[:rows, :columns].astype(x.dtype)


def _padded(array: Array, *tile: int) -> Array:
    ends = [-length % size for length, size in zip(array.shape[-2:], tile, strict=True)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, end) for end in ends])


def _call(tiling: Tiling, kernel: Callable[..., None], x: Array, w: Array, dtype: Any, *shapes: Sequence[int]) -> Any:
    def body(x: Ref, w: Ref, first: Ref, second: Ref, scratch: _Scratch) -> None:
        device = _Device(tiling, scratch)
        device.await_next()
        kernel(device, x, w, first, second)

    scratch = _Scratch(
        pltpu.VMEM((2, tiling.rows, tiling.depth), x.dtype),
        pltpu.VMEM((2, tiling.depth, tiling.columns), x.dtype),
        pltpu.VMEM((tiling.rows, tiling.columns), jnp.float32),
        pltpu.VMEM((tiling.rows, tiling.columns), jnp.dtype(dtype)),
        pltpu.SemaphoreType.DMA((2, 2)),
        pltpu.SemaphoreType.DMA((2, _HALVES * lax.axis_size(tiling.name))),
    )
    varying, in_memory = jax.typeof(x).manual_axis_type, [pl.BlockSpec(memory_space=pl.ANY)] * 2
    call = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying) for shape in shapes],
        in_specs=in_memory,
        out_specs=in_memory,
        scratch_shapes=[scratch],
        # Rings along other axes have other neighbours, whose signals must not count.
        compiler_params=pltpu.CompilerParams(collective_id=get_abstract_mesh().axis_names.index(tiling.name)),
        interpret=tiling.interpret and pltpu.InterpretParams(detect_races=True),
    )
    return jax.custom_batching.sequential_vmap(call)(x, w)


class _Scratch(NamedTuple):
    x: Ref
    w: Ref
    total: Ref
    result: Ref
    loads: Ref
    transfers: Ref


class _Device:
    def __init__(self, tiling: Tiling, scratch: _Scratch) -> None:
        self._tiling, self._scratch = tiling, scratch
        self._rank, self._count = lax.axis_index(tiling.name), lax.axis_size(tiling.name)

    def rank_behind(self, steps: int | Array) -> Array:
        return lax.rem(self._rank + self._count - steps, self._count)

    def await_next(self) -> None:
        """Its buffers may be written only once it has entered the kernel."""
        barrier = pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id={self._tiling.name: self.rank_behind(1)})
        pl.semaphore_wait(barrier, 1)

    def copy(self, source: Ref, target: Ref, number: Array) -> Any:
        """Copy to the next device. Waiting for that also waits for the copy of that number from the one before."""
        sent, arrived = (self._scratch.transfers.at[side, number] for side in range(2))
        return pltpu.make_async_remote_copy(source, target, sent, arrived, {self._tiling.name: self.rank_behind(-1)})

    def multiply(self, x: Ref, w: Ref, out: Ref, addend: tuple[Array, Ref] | None = None) -> None:
        """out = x @ w, plus the addend if its condition holds."""
        (rows, columns, depth), scratch = self._tiling[1:4], self._scratch
        across, steps = w.shape[1] // columns, w.shape[0] // depth

        @pl.loop(0, x.shape[0] // rows * across)
        def _(tile: Array) -> None:
            down, along = _span(lax.div(tile, across), rows), _span(lax.rem(tile, across), columns)

            def loads(step: Array, action: str) -> None:
                slot, inner = lax.rem(step, 2), _span(step, depth)
                pairs = (x.at[down, inner], scratch.x), (w.at[inner, along], scratch.w)
                for at, (source, target) in enumerate(pairs):
                    getattr(pltpu.make_async_copy(source, target.at[slot], scratch.loads.at[at, slot]), action)()

            loads(jnp.int32(0), "start")
            scratch.total[...] = jnp.zeros((rows, columns), "float32")
            if addend is not None:
                pl.when(addend[0])(lambda: pltpu.sync_copy(addend[1].at[down, along], scratch.total))

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                pl.when(step + 1 < steps)(lambda: loads(step + 1, "start"))
                loads(step, "wait")
                slot = lax.rem(step, 2)
                a, b, precision = scratch.x[slot], scratch.w[slot], "highest" if x.dtype == "float32" else "default"
                scratch.total[...] += jnp.dot(a, b, precision=precision, preferred_element_type="float32")

            scratch.result[...] = scratch.total[...].astype(out.dtype)
            pltpu.sync_copy(scratch.result, out.at[down, along])


def _span(number: Array, size: int) -> Any:
    return pl.ds(pl.multiple_of(number * size, size), size)
