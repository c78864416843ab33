"""The forward pass on the FP8 tensor cores. `forward.py` has the equations, and these things differ:

- The tensor cores cannot transpose bytes, so the values are copied first, with their keys along the rows.
- They add with 14 bits, which would lose the terms of a long row. So each tile's p v starts from 0, and is added to
  out in float32. That leaves no registers for a matmul beside the softmax, and only the warpgroups overlap.
- With those bits, a large q·k is further off than p is rounded. Its row gets NaN, so that it is repaired in bfloat16.
- p has 4 bits. The shift is the exact maximum, so that the largest p is not rounded, and p is scaled to fill the range.

The time goes into the softmax. So where no exact log_sum is wanted, the values gain 8 components of ⅛, and the tensor
cores add up p.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.pallas.hopper import forward as in_16_bits
from kernfold._attention.backends.pallas.hopper import pairs
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, over_visits
from kernfold._attention.backends.pallas.hopper.softmax import LOWEST, OnlineSoftmax, rescaled
from kernfold._attention.problems.band import Band
from kernfold._attention.problems.dense import FP8, ROW, Attention, dot, split_uniform, split_weight
from kernfold._core.codegen.triton import constant_lines, kernel_file, padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.hopper.instructions import ROWS, View, as_tile, for_rows, in_fp8_order
from kernfold._core.hopper.pipeline import Buffer, CircularBuffer, aligned, rounded
from kernfold._core.runtime.launch import Kernel, Output, Strided
from kernfold._core.sizes import ceil_div

# The keys of a tile, which make one chunk of the transposed values.
_KEYS = 128
_P_BITS = 8
# Beyond this, the part of a logit that comes from q·k is too coarse.
_MAX_LOGIT = 44
# A wgmma gives up to this many components of p v, besides the sums.
_SLAB = 128
# The slabs of out, the shift, the parts of the total unless they follow out, and the largest product under a score.
_State = tuple[list[Array], Array, Array | None, Array | None]


def tile(config: Config) -> tuple[int, int]:
    return ROWS * config["groups"], _KEYS


def forward(job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
    shape, rows, value_width = job.shape, tile(config)[0], rounded(job.shape.value_width)
    problem, visits, tables = pairs.tiled(job, inputs, tile(config))
    own = _Consumer(job, problem, rows)
    buffers = Buffer(_KEYS, shape.width, FP8), Buffer(value_width + own.sum_rows, _KEYS, FP8)
    streams = [CircularBuffer(config["stages"], [each]) for each in buffers]
    results = Buffer(rows, value_width, shape.dtype)
    taken = results.bytes + sum(each.bytes for each in streams)
    resident = in_16_bits.resident_queries(Buffer(rows, shape.width, FP8), taken)
    load, compute = in_16_bits.producer(shape), own.compute
    kernel = PersistentKernel("forward", job, config["groups"], shape.heads, visits, resident, streams, load, compute)
    kernel = dataclasses.replace(kernel, scratch=results.allocate(1), scratch_bytes=results.bytes)
    return in_16_bits.launch(
        kernel, aligned(inputs.q), aligned(inputs.k), _transposed(job, inputs.v, own.sum_rows), tables
    )


def _transposed(job: Job, v: Array, sum_rows: int) -> Array:
    """Return (N, tiles · (Dv + sum_rows), G, keys of a tile), with the keys `in_fp8_order` and zeros for padding."""
    items, keys, heads, width = v.shape
    tiles, rows = ceil_div(keys, _KEYS), rounded(width) + sum_rows
    shape = items, tiles * rows, heads, _KEYS
    if launch := pairs.triton_launcher(job):
        # XLA takes ten times as long.
        sizes = {"KEYS": _KEYS, "HEADS": heads, "WIDTH": width, "PADDED": padded(width), "ROWS": rows}
        sizes |= {"SUM_ROWS": sum_rows, "EIGHTH": np.array(1 / 8, FP8).view("uint8").item()}
        source = f"{kernel_file(__package__, 'fp8_kernel')}\n{constant_lines(sizes)}"
        kernel = Kernel(source, "transpose_values", items * tiles * heads, warps=4, stages=1)
        return launch(kernel, Strided(v, fixed_axes=2), keys, tiles, Output(shape, FP8))[0]
    v = jnp.pad(v, [(0, 0), (0, tiles * _KEYS - keys), (0, 0), (0, rounded(width) - width)])
    v = jnp.pad(v, [(0, 0)] * 3 + [(0, sum_rows)], constant_values=1 / 8)
    return in_fp8_order(v.reshape(items, tiles, _KEYS, heads, -1).transpose(0, 1, 4, 3, 2)).reshape(shape)


class _Consumer:
    def __init__(self, job: Job, problem: Attention, rows: int) -> None:
        self._problem, self._rows = problem, rows
        self._width, self._value_width = rounded(job.shape.width, 32), rounded(job.shape.value_width)
        self._logit, self._logit_scale = split_uniform(problem.logit)
        self._survives, self._out_scale = split_weight(problem.weight)
        needs_parts = problem.has_exact_sums or not self._survives.equals(True) or self._value_width > _SLAB
        self.sum_rows = 0 if needs_parts else 8
        self._products = split_uniform(dot() * problem.slopes(())[0] * problem.factor)
        sides = Band.of(job.problem.located(job.shape).keep, job.shape)[:2]
        self._left, self._right = (side.attr if side.op == "const" else 2**30 for side in sides)

    def compute(self, block: Block, work: Work, _: None) -> None:
        hopper, (keys, values), problem, start = block.hopper, block.streams, self._problem, block.group * ROWS
        row, is_scaled = work.tile * self._rows + start, not self._logit_scale.equals(1)
        # Without a score, the shift shows how large the products are.
        is_scored, of_pairs = self._logit is not dot(), (self._logit, self._products[0], self._survives, problem.keep)
        roots = *of_pairs, problem.sink, self._logit_scale, self._out_scale, self._products[1]
        own = Pairs(block, roots, _KEYS, ROW, row, work.item, work.head)
        q = block.resident.view(work.number, self._width)._replace(row=start, rows=ROWS)
        slabs = [(at, min(_SLAB, self._value_width - at) + self.sum_rows) for at in range(0, self._value_width, _SLAB)]
        block.resident.release(work.number - 1)

        # A moderate positive scale joins the rate, so it costs nothing for each pair. The shift counts in its units.
        sink, scale = (for_rows(own.uniform(each)) for each in (problem.sink, self._logit_scale))
        joins = (scale > 2.0**-30) & (scale < 2.0**30) & ((abs(sink) < 2.0**90) | (sink == -jnp.inf))
        unit = jnp.where(joins, scale, 1) if is_scaled else 1.0
        softmax = OnlineSoftmax(unit * (problem.factor * LOG2E), boost=_P_BITS)

        def attend(is_partial: bool, at: Array, state: _State) -> _State:
            (sums, shift, parts, largest), step, column = state, work.step + at, work.visited(at)
            visited = own.preloaded(column)
            keys.wait(step)
            qk = hopper.wait(hopper.wgmma(q, keys.view(step, self._width).T))
            keys.release(step)
            logit, products, survives, *keep = visited.at(column, qk, *of_pairs[: 3 + is_partial])
            if is_scored:
                products = as_tile(jnp.where(keep[0], products, 0) if is_partial else products, own.shape)
                largest = hopper.row_max(abs(products), largest)
            logit = as_tile(logit, own.shape)
            logit = hopper.rarely("mul", logit, jnp.where(joins, 1, scale)) if is_scaled else logit
            logit = jnp.where(keep[0], logit, -jnp.inf) if is_partial else logit
            p, shift, rescale = softmax.weights(hopper, logit, shift)
            parts = None if self.sum_rows else rescaled(parts, rescale) + hopper.thread_sums(p)
            p = hopper.to_fp8(p if self._survives.equals(True) else jnp.where(survives, p, 0))
            values.wait(step)
            terms = (hopper.wait(hopper.wgmma(p, View(values.buffer(step), *slab, 0, _KEYS).T)) for slab in slabs)
            sums = [rescaled(old, rescale) + term for old, term in zip(sums, terms, strict=True)]
            values.release(step)
            return sums, shift, parts, largest

        def skip(at: Array, state: _State) -> _State:
            for stream in block.streams:
                stream.wait(work.step + at)
                stream.release(work.step + at)
            return state

        def visit(is_partial: bool, at: Array, state: _State) -> _State:
            if not is_partial or self._rows <= _KEYS:
                return attend(is_partial, at, state)
            # Causality or a window often leaves one warpgroup of a tall tile no pair.
            ahead = work.visited(at) * _KEYS - row
            has_pairs = (ahead < ROWS + self._right) & (-ahead < _KEYS + self._left)
            return lax.cond(has_pairs, lambda: attend(True, at, state), lambda: skip(at, state))

        shift, parts = softmax.start(sink / unit)
        sums = [as_tile(jnp.float32(0), (ROWS, size)) for _, size in slabs]
        if self.sum_rows:
            sums[-1] = jnp.concatenate([sums[-1][:, : -self.sum_rows], parts], 1)
        first = sums, shift, None if self.sum_rows else parts, for_rows(0.0) if is_scored else None
        block.resident.wait(work.number)
        sums, shift, parts, largest = over_visits(work, not problem.keep.equals(True), visit, first)
        out, staging = jnp.concatenate(sums, 1), View(block.scratch.at[0], start, ROWS, 0, self._value_width)
        total = (out[:, self._value_width :] if parts is None else parts).sum(1)
        largest = abs(largest * own.uniform(self._products[1]) if is_scored else shift * unit * problem.factor)
        total = jnp.where((total > 0) & (largest > _MAX_LOGIT), jnp.nan, total)
        out = in_16_bits.normalized(out[:, : self._value_width], total, own.uniform(self._out_scale))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        shift = jnp.maximum(shift * unit, LOWEST)
        in_16_bits.store(block, (work.item, row, work.head), staging, out, shift, total * 2.0**-_P_BITS)
