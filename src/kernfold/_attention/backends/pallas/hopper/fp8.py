"""The forward pass on the FP8 tensor cores. `forward.py` has the equations, and these things differ:

- The tensor cores cannot transpose bytes, so the values are copied first, with their keys along the rows.
- They add with 14 bits, which would lose the terms of a long row. So each tile's p v starts from 0, and is added to
  out in float32.
- With those bits, a large q·k is further off than p is rounded. Its row gets NaN, so that it is repaired in bfloat16.
- p has 4 bits. The shift is the exact maximum, so that the largest p is not rounded, and p is scaled to fill the range.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.pallas.hopper import forward as in_16_bits
from kernfold._attention.backends.pallas.hopper import pairs
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, over_visits
from kernfold._attention.backends.pallas.hopper.softmax import LOWEST, OnlineSoftmax, Totals, rescaled
from kernfold._attention.problems.dense import FP8, ROW, Attention, Shape, dot, split_uniform, split_weight
from kernfold._core.codegen.triton import constant_lines, kernel_file, padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.hopper.layouts import ROWS, View, as_tile, for_rows, in_fp8_order
from kernfold._core.hopper.pipeline import Buffer, CircularBuffer, aligned, rounded
from kernfold._core.runtime.launch import Kernel, Output, Strided
from kernfold._core.sizes import ceil_div

# The keys of a tile, which make one chunk of the transposed values.
_KEYS = 128
_P_BITS = 8
# Beyond this, the part of a logit that comes from q·k is too coarse.
_MAX_LOGIT = 44
# A wgmma gives up to this many components of p v.
_SLAB = 128


class _State(NamedTuple):
    sums: list[Array]  # the slabs of out
    totals: Totals
    largest: Any  # of the products, under a score
    # A tile's weights that have yet to meet its values, and the factor that then rescales the sums.
    p: Any = None
    rescale: Any = None


def tile(config: Config) -> tuple[int, int]:
    return ROWS * config["groups"], _KEYS


def forward(job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
    shape, rows, value_width = job.shape, tile(config)[0], rounded(job.shape.value_width)
    problem, visits, tables = pairs.tiled(job, inputs, tile(config))
    buffers = Buffer(_KEYS, shape.width, FP8), Buffer(value_width, _KEYS, FP8)
    streams = [CircularBuffer(config["stages"], [each]) for each in buffers]
    results = Buffer(rows, value_width, shape.dtype)
    taken = results.bytes + sum(each.bytes for each in streams)
    resident = in_16_bits.resident_queries(Buffer(rows, shape.width, FP8), taken)
    load, compute = in_16_bits.producer(shape), _Consumer(shape, problem, config).compute
    kernel = PersistentKernel("forward", job, config["groups"], shape.heads, visits, resident, streams, load, compute)
    kernel = dataclasses.replace(kernel, scratch=results.allocate(1), scratch_bytes=results.bytes)
    return in_16_bits.launch(kernel, aligned(inputs.q), aligned(inputs.k), _transposed(job, inputs.v), tables)


def _transposed(job: Job, v: Array) -> Array:
    """Return (N, tiles · Dv, G, keys of a tile), with the keys `in_fp8_order` and zeros for padding."""
    items, keys, heads, width = v.shape
    tiles, rows = ceil_div(keys, _KEYS), rounded(width)
    shape = items, tiles * rows, heads, _KEYS
    if launch := pairs.triton_launcher(job):
        # XLA takes ten times as long.
        sizes = {"KEYS": _KEYS, "HEADS": heads, "WIDTH": width, "PADDED": padded(width), "ROWS": rows}
        source = f"{kernel_file(__package__, 'fp8_kernel')}\n{constant_lines(sizes)}"
        kernel = Kernel(source, "transpose_values", items * tiles * heads, warps=4, stages=1)
        return launch(kernel, Strided(v, fixed_axes=2), keys, tiles, Output(shape, FP8))[0]
    v = jnp.pad(v, [(0, 0), (0, tiles * _KEYS - keys), (0, 0), (0, rounded(width) - width)])
    return in_fp8_order(v.reshape(items, tiles, _KEYS, heads, -1).transpose(0, 1, 4, 3, 2)).reshape(shape)


class _Consumer:
    def __init__(self, shape: Shape, problem: Attention, config: Config) -> None:
        self._problem, self._groups, self._turns = problem, config["groups"], config["turns"]
        self._width, self._value_width = rounded(shape.width, 32), rounded(shape.value_width)
        self._slabs = [(at, min(_SLAB, self._value_width - at)) for at in range(0, self._value_width, _SLAB)]
        self._logit, self._logit_scale = split_uniform(problem.logit)
        self._survives, self._out_scale = split_weight(problem.weight)
        self._products, self._products_scale = split_uniform(dot() * problem.slopes(())[0] * problem.factor)
        # Without a score, the shift shows how large the products are.
        self._is_scored, self._is_scaled = self._logit is not dot(), not self._logit_scale.equals(1)
        # Only these leave the registers for a tile's p v beside the next tile's softmax.
        is_plain = not self._is_scored and self._survives.equals(True)
        self._overlaps = is_plain and self._groups == 2 and len(self._slabs) == 1

    def compute(self, block: Block, work: Work, _: None) -> None:
        hopper, (keys, values), problem, start = block.hopper, block.streams, self._problem, block.group * ROWS
        row, masks = work.tile * self._groups * ROWS + start, not problem.keep.equals(True)
        of_pairs = self._logit, self._products, self._survives, problem.keep
        roots = *of_pairs, problem.sink, self._logit_scale, self._out_scale, self._products_scale
        own = Pairs(block, roots, _KEYS, ROW, row, work.item, work.head)
        q = block.resident.view(work.number, self._width)._replace(row=start, rows=ROWS)
        block.resident.release(work.number - 1)

        # A moderate positive scale joins the rate, so it costs nothing for each pair. The shift counts in its units.
        sink, scale = (for_rows(own.uniform(each)) for each in (problem.sink, self._logit_scale))
        joins = (scale > 2.0**-30) & (scale < 2.0**30) & ((abs(sink) < 2.0**90) | (sink == -jnp.inf))
        unit = jnp.where(joins, scale, 1) if self._is_scaled else 1.0
        softmax = OnlineSoftmax(unit * (problem.factor * LOG2E), boost=_P_BITS)

        def start_values(step: Array, p: Array, slab: tuple[int, int]) -> Array:
            return hopper.wgmma(p, View(values.buffer(step), *slab, 0, _KEYS).T)

        def weigh(is_partial: bool, at: int | Array, state: _State) -> _State:
            """Take a tile's softmax. If the tile before has left its p, that p v runs meanwhile."""
            step, column, has_pending = work.step + at, work.visited(at), state.p is not None
            visited, sums, largest = own.preloaded(column), state.sums, state.largest
            if self._turns:
                hopper.await_turn(block.group)
            keys.wait(step)
            qk = hopper.wgmma(q, keys.view(step, self._width).T)
            if has_pending:
                values.wait(step - 1)
                pv = start_values(step - 1, state.p, self._slabs[0])
            if self._turns:
                hopper.give_turn(jnp.where(block.group == self._groups - 1, 0, block.group + 1))
            qk = hopper.wait(qk, later=int(has_pending))
            keys.release(step)
            logit, products, survives, *keep = visited.at(column, qk, *of_pairs[: 3 + is_partial])
            if self._is_scored:
                products = as_tile(jnp.where(keep[0], products, 0) if is_partial else products, own.shape)
                largest = hopper.row_max(abs(products), largest)
            logit = as_tile(logit, own.shape)
            logit = hopper.rarely("mul", logit, jnp.where(joins, 1, scale)) if self._is_scaled else logit
            logit = jnp.where(keep[0], logit, -jnp.inf) if is_partial else logit
            p, totals, rescale = softmax.step(hopper, logit, state.totals)
            p = p if self._survives.equals(True) else jnp.where(survives, p, 0)
            if has_pending:
                totals, p = totals._replace(parts=hopper.pin(totals.parts)), hopper.compute_now(p)
                sums = [rescaled(sums[0], state.rescale) + hopper.wait(pv)]
                values.release(step - 1)
            return _State(sums, totals, largest, hopper.to_fp8(p), rescale)

        def add_values(at: Array, state: _State) -> _State:
            values.wait(work.step + at)
            terms = (hopper.wait(start_values(work.step + at, state.p, slab)) for slab in self._slabs)
            sums = [rescaled(old, state.rescale) + term for old, term in zip(state.sums, terms, strict=True)]
            values.release(work.step + at)
            return _State(sums, state.totals, state.largest)

        def attend(is_partial: bool, at: Array, state: _State) -> _State:
            return add_values(at, weigh(is_partial, at, state))

        zeros = [as_tile(jnp.float32(0), (ROWS, size)) for _, size in self._slabs]
        state = _State(zeros, softmax.start(sink / unit), for_rows(0.0) if self._is_scored else None)
        block.resident.wait(work.number)
        if self._overlaps:
            state = add_values(work.visits - 1, over_visits(work, masks, weigh, weigh(masks, 0, state), first=1))
        else:
            state = over_visits(work, masks, attend, state)

        shift, total = jnp.maximum(state.totals.shift * unit, LOWEST), state.totals.total
        largest = state.largest * own.uniform(self._products_scale) if self._is_scored else shift * problem.factor
        total = jnp.where((total > 0) & (abs(largest) > _MAX_LOGIT), jnp.nan, total)
        out = in_16_bits.normalized(jnp.concatenate(state.sums, 1), total, own.uniform(self._out_scale))
        staging = View(block.scratch.at[0], start, ROWS, 0, self._value_width)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        in_16_bits.store(block, (work.item, row, work.head), staging, out, shift, total * 2.0**-_P_BITS)
