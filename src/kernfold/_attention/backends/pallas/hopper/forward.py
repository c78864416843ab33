"""FlashAttention-3's forward pass (Shah et al., 2024). For each tile of keys, with rate = factor · log₂ e:

    s = score(q kᵀ)    p = 2^(rate · (s - m'))    r = 2^(rate · (m - m'))    ℓ' = r ℓ + Σ p    out' = r out + p v

and the result is out / ℓ. A warpgroup takes one tile's online softmax while its p v of the tile before is running, and
with `turns` the warpgroups ping-pong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.pallas.hopper import pairs
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, load_visits, over_visits
from kernfold._attention.backends.pallas.hopper.softmax import OnlineSoftmax, Totals, rescaled
from kernfold._attention.problems.dense import ROW, Attention, Shape, split_weight
from kernfold._core.dispatch.backend import Config
from kernfold._core.hopper.layouts import ROWS, View, as_tile, for_rows
from kernfold._core.hopper.pipeline import SHARED_BYTES, Buffer, CircularBuffer, aligned, rounded

# With few keys, the queries of later tiles must be on their way while the results of earlier ones leave.
_MOST_QUERY_STAGES = 4
# Where a warpgroup's rows go.
Place = tuple[Array, ...]


def tile(config: Config) -> tuple[int, int]:
    return ROWS * config["groups"], config["columns"]


def resident_queries(queries: Buffer, taken: int) -> CircularBuffer:
    return CircularBuffer(min(max((SHARED_BYTES - taken) // queries.bytes, 1), _MOST_QUERY_STAGES), [queries])


def buffers(shape: Shape, config: Config, pieces: int = 1) -> tuple[CircularBuffer, list[CircularBuffer]]:
    """Return the buffer of q, through which the result leaves too, and those of k and v."""
    (rows, columns), widths = tile(config), (shape.width, shape.value_width)
    streams = [CircularBuffer(config["stages"], [Buffer(columns, width, shape.dtype)], pieces) for width in widths]
    return resident_queries(Buffer(rows, max(widths), shape.dtype), sum(each.bytes for each in streams)), streams


def forward(job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
    shape, groups = job.shape, config["groups"]
    problem, visits, tables = pairs.tiled(job, inputs, tile(config))
    own, load = Consumer(job, problem, config), producer(shape)
    kernel = PersistentKernel(
        "forward", job, groups, shape.heads, visits, *buffers(shape, config), load, own.compute, own.nothing, own.finish
    )
    return launch(kernel, *map(aligned, inputs[:3]), tables)


def producer(shape: Shape) -> Callable[[Block, Work], None]:
    def load(block: Block, work: Work) -> None:
        q, k, v, _ = block.inputs
        load_visits(block, work, [q], [[k], [v]], lax.div(work.head, jnp.int32(shape.group)))

    return load


def launch(kernel: PersistentKernel, *operands: object) -> Sequence[Array]:
    shape, rows = kernel.job.shape, ROWS * kernel.groups
    statistics = jax.ShapeDtypeStruct((shape.items, shape.heads, rounded(shape.rows, rows)), "float32")
    result = jax.ShapeDtypeStruct((shape.items, shape.rows, shape.heads, rounded(shape.value_width, 8)), shape.dtype)
    (out, shift, total), _, alarms = kernel(operands, (result, statistics, statistics))
    # In the kernel, the logarithm would hold up the next matmul.
    return out[..., : shape.value_width], shift[..., : shape.rows], jnp.log(total[..., : shape.rows]), alarms


def store(block: Block, place: Place, staging: View, out: Array, shift: Array, total: Array) -> None:
    (item, row, head), (result, shifts, totals) = place, block.outputs
    block.check(out)
    block.send(out, staging, result, item, row, head)
    shifts[item, head, pl.ds(row, ROWS)] = shift
    totals[item, head, pl.ds(row, ROWS)] = total


def normalized(out: Array, total: Array, scale: Array) -> Array:
    return rescaled(out, scale / jnp.where(total == 0, 1, total))


class _RowState(NamedTuple):
    """The state of a warpgroup's rows. The last tile's p has yet to be multiplied by its values and added to `out`."""

    p: Array
    out: Array
    totals: Totals


class _Unfinished(NamedTuple):
    state: _RowState
    place: Place
    scale: Array


class Consumer:
    """Paged prefill replaces the methods that say where the rows are."""

    place_fields = 3

    def __init__(self, job: Job, problem: Attention, config: Config) -> None:
        self.problem, self._config, self._dtype = problem, config, job.shape.dtype
        self._width, self._value_width = rounded(job.shape.width), rounded(job.shape.value_width)
        self._softmax = OnlineSoftmax(problem.factor * LOG2E, slack=2)
        self._survives, self._scale = split_weight(problem.weight)

    def first_row(self, block: Block, work: Work) -> Array:
        return (work.tile * self._config["groups"] + block.group) * ROWS

    def place(self, block: Block, work: Work) -> Place:
        return work.item, self.first_row(block, work), work.head

    def store(self, block: Block, place: Place, staging: View, out: Array, shift: Array, total: Array) -> None:
        store(block, place, staging, out, shift, total)

    def _zeros(self) -> Array:
        return as_tile(jnp.float32(0), (ROWS, self._value_width))

    def nothing(self) -> _Unfinished:
        p = as_tile(jnp.zeros((), self._dtype), (ROWS, self._config["columns"]))
        state = _RowState(p, self._zeros(), self._softmax.start(for_rows(0.0)))
        return _Unfinished(state, (jnp.int32(0),) * self.place_fields, jnp.float32(1))

    def compute(self, block: Block, work: Work, left: _Unfinished) -> _Unfinished:
        """With several resident buffers, a tile's first step finishes the tile before, so the matmuls never pause."""
        hopper, (keys, values), problem, config = block.hopper, block.streams, self.problem, self._config
        roots = problem.logit, problem.keep, self._survives, problem.sink, self._scale
        own = Pairs(block, roots, config["columns"], ROW, self.first_row(block, work), work.item, work.head)
        first, masks = work.step, not problem.keep.equals(True)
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
            logit, *keep = visited.at(column, qk, *roots[: 1 + is_partial])
            logit = as_tile(jnp.where(keep[0], logit, -jnp.inf) if is_partial else logit, own.shape)
            p, totals, rescale = self._softmax.step(hopper, logit, state.totals)
            if not self._survives.equals(True):
                # Drawn before the softmax's branches, dropout's conditions would be packed into registers and back.
                p = jnp.where(visited.at(column, qk, self._survives)[0], p, 0)
            if with_values:
                totals, p = totals._replace(parts=hopper.pin(totals.parts)), hopper.compute_now(p)
                out = hopper.wait(out)
                when(lambda: values.release(first + at - 1))
            return _RowState(p.astype(self._dtype), out, totals), rescale

        def visit(is_partial: bool, at: Array, state: _RowState) -> _RowState:
            state, rescale = step(is_partial, at, state, lambda action: action())
            if overlaps:
                pl.when(at == 1)(lambda: block.release_previous(work.number))
            return state._replace(out=hopper.rarely("mul", state.out, rescale))

        if not overlaps:
            has_previous(lambda: self.finish(block, work.number, first, left))
            block.release_previous(work.number)
        start = left.state._replace(totals=self._softmax.start(for_rows(own.uniform(problem.sink))))
        block.resident.wait(work.number)
        rows = self._rows(block, work.number, self._width)
        q = hopper.load(rows) if config["q_in_registers"] else rows
        state, _ = step(masks, 0, start, has_previous, with_values=overlaps)
        if overlaps:
            has_previous(lambda: self._deliver(block, work.number - 1, left, state.out))
            pl.when(work.visits == 1)(lambda: block.release_previous(work.number))
        last = over_visits(work, masks, visit, state._replace(out=self._zeros()), first=1)
        return _Unfinished(last, self.place(block, work), jnp.float32(own.uniform(self._scale)))

    def finish(self, block: Block, number: Array, step: Array, left: _Unfinished) -> None:
        """Finish the tile before this number and step."""
        values = block.streams[1]
        values.wait(step - 1)
        out = block.hopper.wgmma(left.state.p, values.view(step - 1, self._value_width), left.state.out)
        out = block.hopper.wait(out)
        values.release(step - 1)
        self._deliver(block, number - 1, left, out)

    def _deliver(self, block: Block, number: Array, left: _Unfinished, out: Array) -> None:
        shift, total = left.state.totals.shift, left.state.totals.total
        scale = self._scale.attr if self._scale.op == "const" else left.scale
        staging = self._rows(block, number, self._value_width)
        self.store(block, left.place, staging, normalized(out, total, scale), shift, total)

    def _rows(self, block: Block, number: Array, width: int) -> View:
        return block.resident.view(number, width)._replace(row=block.group * ROWS, rows=ROWS)
