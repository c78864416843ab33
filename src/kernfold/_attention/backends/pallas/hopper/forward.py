"""FlashAttention-3's forward pass (Shah et al., 2024). For each tile of keys, with rate = factor · log₂ e:

    s = score(q kᵀ)    p = 2^(rate · (s - m'))    r = 2^(rate · (m - m'))    ℓ' = r ℓ + Σ p    out' = r out + p v

and the result is out / ℓ. A warpgroup takes one tile's online softmax while its p v of the tile before is running, and
with `turns` the warpgroups ping-pong. Rescaling is conditional, as in FlashAttention-4: the shift m follows the row's
maximum only once that has grown by two bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.pallas.hopper import pairs
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, load_visits, over_visits
from kernfold._attention.problems.dense import ROW, Attention
from kernfold._core.dispatch.backend import Config
from kernfold._core.hopper.instructions import ROWS, View, as_tile, for_rows, spread
from kernfold._core.hopper.pipeline import SHARED_BYTES, Buffer, CircularBuffer, aligned, rounded

_RESCALE_THRESHOLD_BITS = 2
# Up to this exponent, rounding the shift times the rate costs far less than rounding p to 16 bits.
_MODERATE = 1024


def tile(config: Config) -> tuple[int, int]:
    return ROWS * config["groups"], config["columns"]


def forward(job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
    shape, (rows, columns) = job.shape, tile(config)
    problem, visits, tables = pairs.tiled(job, inputs, (rows, columns))
    streams = [
        CircularBuffer(config["stages"], [Buffer(columns, width, shape.dtype)])
        for width in (shape.width, shape.value_width)
    ]
    # The result leaves through the buffer of q.
    queries = Buffer(rows, max(shape.width, shape.value_width), shape.dtype)
    resident = CircularBuffer(1 + (2 * queries.bytes + sum(each.bytes for each in streams) <= SHARED_BYTES), [queries])

    def load(block: Block, work: Work) -> None:
        q, k, v, _ = block.inputs
        load_visits(block, work, [q], [[k], [v]], lax.div(work.head, jnp.int32(shape.group)))

    own = _Consumer(job, problem, config)
    groups = config["groups"]
    kernel = PersistentKernel(
        "forward", job, groups, shape.heads, visits, resident, streams, load, own.compute, own.nothing, own.finish
    )
    statistics = jax.ShapeDtypeStruct((shape.items, shape.heads, rounded(shape.rows, rows)), "float32")
    result = jax.ShapeDtypeStruct((*inputs.q.shape[:-1], rounded(shape.value_width, 8)), shape.dtype)
    (out, shift, total), _, alarms = kernel((*map(aligned, inputs[:3]), tables), (result, statistics, statistics))
    # In the kernel, the logarithm would hold up the next matmul.
    return out[..., : shape.value_width], shift[..., : shape.rows], jnp.log(total[..., : shape.rows]), alarms


class _RowState(NamedTuple):
    """The state of a warpgroup's rows. The last tile's p has yet to be multiplied by its values and added to `out`."""

    p: Array
    out: Array
    shift: Array
    total: Array


class _Unfinished(NamedTuple):
    state: _RowState
    place: tuple[Array, Array, Array]  # item, row and head


class _Consumer:
    def __init__(self, job: Job, problem: Attention, config: Config) -> None:
        self._problem, self._config, self._dtype = problem, config, job.shape.dtype
        self._width, self._value_width = rounded(job.shape.width), rounded(job.shape.value_width)
        self._rate = problem.factor * LOG2E

    def _zeros(self) -> Array:
        return as_tile(jnp.float32(0), (ROWS, self._value_width))

    def nothing(self) -> _Unfinished:
        p, zero = as_tile(jnp.zeros((), self._dtype), (ROWS, self._config["columns"])), jnp.int32(0)
        return _Unfinished(_RowState(p, self._zeros(), for_rows(0.0), for_rows(0.0)), (zero, zero, zero))

    def compute(self, block: Block, work: Work, left: _Unfinished) -> _Unfinished:
        """With two resident buffers, a tile's first step also finishes the tile before, so the matmuls never pause."""
        hopper, (keys, values), problem, config = block.hopper, block.streams, self._problem, self._config
        row, first = (work.tile * config["groups"] + block.group) * ROWS, work.step
        own = Pairs(block, problem.roots, config["columns"], ROW, row, work.item, work.head)
        q, masks = self._rows(block, work.number, self._width), not problem.keep.equals(True)
        overlaps, has_previous = block.resident.stages > 1, pl.when(work.number > 0)

        def step(
            is_partial: bool, at: int | Array, state: _RowState, when: Callable[..., object], with_values: bool = True
        ) -> tuple[_RowState, Array]:
            """Return the next state, whose `out` is still on the old shift, and the factor that rescales it."""
            column, out = work.visited(at), state.out
            visited = own.preloaded(column)
            if config["turns"]:
                hopper.await_turn(block.group)
            keys.wait(first + at)
            qk = hopper.wgmma(q, keys.view(first + at, self._width).T)
            if with_values:
                when(lambda: values.wait(first + at - 1))
                out = hopper.wgmma(state.p, values.view(first + at - 1, self._value_width), out)
            if config["turns"]:
                hopper.give_turn(jnp.where(block.group == config["groups"] - 1, 0, block.group + 1))
            qk = hopper.wait(qk, later=int(with_values))
            keys.release(first + at)
            p, shift, total, rescale = self._softmax(block, visited, is_partial, column, qk, state)
            if with_values:
                p = hopper.compute_now(p)
                out = hopper.wait(out)
                when(lambda: values.release(first + at - 1))
            return _RowState(p.astype(self._dtype), out, shift, total), rescale

        def visit(is_partial: bool, at: Array, state: _RowState) -> _RowState:
            state, rescale = step(is_partial, at, state, lambda action: action())
            if overlaps:
                pl.when(at == 1)(lambda: block.release_previous(work.number))
            return state._replace(out=hopper.rarely("mul", state.out, rescale))

        if not overlaps:
            has_previous(lambda: self.finish(block, work.number, first, left))
            block.release_previous(work.number)
        sink = for_rows(own.uniform(problem.sink))
        shift = jnp.maximum(sink, np.finfo("float32").min)
        block.resident.wait(work.number)
        start = left.state._replace(shift=shift, total=jnp.exp2((sink - shift) * self._rate))
        state, _ = step(masks, 0, start, has_previous, with_values=overlaps)
        if overlaps:
            has_previous(lambda: self._deliver(block, work.number - 1, left, state.out))
            pl.when(work.visits == 1)(lambda: block.release_previous(work.number))
        last = over_visits(work, masks, visit, state._replace(out=self._zeros()), first=1)
        return _Unfinished(last, (work.item, row, work.head))

    def _softmax(
        self, block: Block, own: Pairs, is_partial: bool, column: Array, qk: Array, state: _RowState
    ) -> tuple[Array, Array, Array, Array]:
        problem, rate = self._problem, self._rate
        logit, weight, *keep = own.at(column, qk, problem.logit, problem.weight, *[problem.keep] * is_partial)
        logit = as_tile(jnp.where(keep[0], logit, -jnp.inf) if is_partial else logit, own.shape)
        row_max = logit.max(1)
        shift = jnp.where((row_max - state.shift) * rate > _RESCALE_THRESHOLD_BITS, row_max, state.shift)
        rescale = jnp.exp2((state.shift - shift) * rate)
        # One multiply-add gives the exponent, except that a large shift is subtracted first.
        large = jnp.where(abs(shift * rate) > _MODERATE, shift, 0)
        p = own.exp2(block.hopper.rarely("sub", logit, large) * rate + spread((large - shift) * rate, 0, own.shape))
        return p if problem.weight.equals(1) else p * weight, shift, state.total * rescale + p.sum(1), rescale

    def finish(self, block: Block, number: Array, step: Array, left: _Unfinished) -> None:
        """Finish the tile before this number and step."""
        values = block.streams[1]
        values.wait(step - 1)
        out = block.hopper.wgmma(left.state.p, values.view(step - 1, self._value_width), left.state.out)
        out = block.hopper.wait(out)
        values.release(step - 1)
        self._deliver(block, number - 1, left, out)

    def _deliver(self, block: Block, number: Array, left: _Unfinished, out: Array) -> None:
        (item, row, head), total, (result, shifts, totals) = left.place, left.state.total, block.outputs
        block.check(out)
        out *= spread(1 / jnp.where(total == 0, 1, total), 0, out.shape)
        block.send(out, self._rows(block, number, self._value_width), result, item, row, head)
        shifts[item, head, pl.ds(row, ROWS)] = left.state.shift
        totals[item, head, pl.ds(row, ROWS)] = total

    def _rows(self, block: Block, number: Array, width: int) -> View:
        return block.resident.view(number, width)._replace(row=block.group * ROWS, rows=ROWS)
