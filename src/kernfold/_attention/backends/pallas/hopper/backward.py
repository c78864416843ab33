"""FlashAttention-3's backward pass (Shah et al., 2024). With w dropout's weight and Δ = d_out · out, a tile has

    p = exp(factor · (s - m)) / ℓ      dp = d_out vᵀ      ds = factor · p ∘ (w ∘ dp - Δ) ∘ ∂s/∂(q·k)
    dv += (w ∘ p)ᵀ d_out               dk += dsᵀ q        dq += ds k

One kernel holds a tile of keys, visits the queries, and gives dk and dv. In one pass, with five matmuls in all, it
also adds to dq in global memory by TMA. Otherwise a second kernel holds a tile of queries and gives dq. That way is
deterministic, and a head dimension over 128 leaves no room for the other.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends.base import Inputs, Job, Pull
from kernfold._attention.backends.masked import times
from kernfold._attention.backends.pallas.hopper import pairs
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, load_visits, over_visits
from kernfold._attention.problems.dense import COLUMN, ROW, Attention
from kernfold._core.dispatch.backend import Config
from kernfold._core.hopper.instructions import CHUNK, ROWS, TILE, View, as_tile, spread
from kernfold._core.hopper.pipeline import SHARED_BYTES, Buffer, CircularBuffer, aligned, chunk_of, rounded
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node

_GROUPS = 2


def _is_wide(job: Job) -> bool:
    """Whether a warpgroup's registers hold only one of dk and dv. The two warpgroups then share 64 keys."""
    return max(job.shape.width, job.shape.value_width) > 2 * CHUNK


def tile(job: Job) -> tuple[int, int]:
    is_narrow = max(job.shape.width, job.shape.value_width) <= CHUNK
    return 2 * ROWS if is_narrow else ROWS, ROWS if _is_wide(job) else 2 * ROWS


def backward(job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
    shape, (d_out, rows, tables) = job.shape, pull
    # Fused into the concatenation, the sums behind delta would lose their coalesced reads.
    statistics = jnp.stack([rows.shift, rows.log_sum * LOG2E, lax.optimization_barrier(rows.delta)], 2)
    statistics = jnp.pad(statistics, [(0, 0)] * 3 + [(0, -shape.rows % (_GROUPS * ROWS))])
    operands = _Operands._make([*map(aligned, (*inputs[:3], d_out)), statistics, ()])
    # In one pass, each warpgroup takes a square of 64 from a tile's dq.
    squares = tile(job)[0] // ROWS * -(-shape.width // CHUNK)
    one_pass = bool(config["one_pass"]) and squares == _GROUPS and not job.deterministic and not _is_wide(job)
    dq, dk, dv, sums, *alarms = _over_keys(job, config, inputs, operands, tables, one_pass)
    if dq is None:
        dq, _, of_queries = _over_queries(job, inputs, operands)
        alarms.append(of_queries)
    return [dq[..., : shape.width], dk[..., : shape.width], dv[..., : shape.value_width], *sums, *alarms]


class _Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    d_out: Array
    statistics: Array
    tables: Sequence[Array | None]


class _Gradient:
    """A tile's probabilities and cotangents, as both kernels compute them."""

    def __init__(self, problem: Attention, tables: Sequence[int] = ()) -> None:
        self.problem = problem
        self.masks = not problem.keep.equals(True)
        self._slope, self._fetches = problem.slopes(tables)
        # Constant factors wait until the sums are done.
        self.scale = problem.factor * (self._slope.attr if self._slope.op == "const" else 1)
        self.drops_late = self._slope.op == "const" and not problem.weight.equals(1)
        places = (arg for fetch in self._fetches for arg in fetch.args)
        self.roots = [problem.logit, problem.weight, problem.keep, self._slope, *self._fetches.values(), *places]

    def probabilities(
        self, own: Pairs, is_partial: bool, at: Array, qk: Array, shift: Array, log_sum: Array
    ) -> tuple[Array, dict[Node, Array]]:
        """Return p, and the values of the other expressions. In a full tile, `keep` is not among them."""
        values = dict(zip(self.roots, own.at(at, qk, *self.roots), strict=True))
        p = own.exp2((values[self.problem.logit] - shift) * (self.problem.factor * LOG2E) - log_sum)
        if not is_partial:
            values.pop(self.problem.keep)
        return self._masked(values, p), values

    def _masked(self, values: Mapping[Node, Array], array: Array) -> Array:
        return jnp.where(values[self.problem.keep], array, 0) if self.problem.keep in values else array

    def weights(self, own: Pairs, at: Array, qk: Array) -> dict[Node, Array]:
        """Draw dropout's weights once dp is there. Drawn with p and kept until then, they would spill."""
        return {self.problem.weight: own.at(at, qk, self.problem.weight)[0]}

    def weighted(self, values: Mapping[Node, Array], array: Array) -> Array:
        return array if self.problem.weight.equals(1) else array * values[self.problem.weight]

    def sloped(self, values: Mapping[Node, Array], p: Array) -> Array:
        return p if self._slope.op == "const" else self._masked(values, p * values[self._slope])

    def add_to_tables(
        self, block: Block, values: Mapping[Node, Array], p: Array, dp: Array, log_sum: Array, delta: Array
    ) -> None:
        """Add a tile's part of the tables' gradients. They cannot be repaired, so no masked NaN may enter them."""
        sums, logit, weight = block.totals[1], values[self.problem.logit], values[self.problem.weight]
        share = jnp.where((as_tile(logit, p.shape) == -jnp.inf) | (log_sum == jnp.inf), 0, p)
        cotangent = times(share, (dp if self.problem.weight.equals(1) else times(weight, dp)) - delta)
        for fetch, slope in self._fetches.items():
            batch_head, offsets = (values[arg] for arg in fetch.args)
            amounts = times(cotangent, values[slope]) * self.problem.factor
            equal_along = 1 if not fetch.axes & graph.I else 0 if not fetch.axes & graph.J else None
            table = sums[fetch.attr].at[block.group if block.hopper.interpreted else 0]
            block.hopper.scatter_add(table, batch_head, as_tile(offsets, amounts.shape), amounts, equal_along)


def _over_keys(
    job: Job, config: Config, inputs: Inputs, operands: _Operands, tables: Sequence[int], one_pass: bool
) -> tuple[Array | None, Array, Array, list[Array], Array]:
    """Launch the dk and dv kernel. Each part of a GQA group counts as a KV head, and their results are added last."""
    parts = max(count for count in range(1, config["head_parts"] + 1) if job.shape.group % count == 0)
    job = job._replace(shape=job.shape._replace(key_heads=job.shape.key_heads * parts))
    shape, (rows, columns) = job.shape, tile(job)
    problem, visits, read = pairs.tiled(job, inputs, (rows, columns), by_keys=True)
    operands = operands._replace(tables=read)
    gradient = _Gradient(problem, tables)
    resident = CircularBuffer(1, [Buffer(columns, width, shape.dtype) for width in (shape.width, shape.value_width)])
    streams = [
        CircularBuffer(2, [Buffer(rows, shape.width, shape.dtype), Buffer(3, rows, "float32", is_matrix=False)]),
        CircularBuffer(2, [Buffer(rows, shape.value_width, shape.dtype)]),
    ]
    # One pass stages two tiles of ds, and a square of dq for each warpgroup.
    staging = [Buffer(columns, rows, shape.dtype), Buffer(ROWS, CHUNK, "float32")] * one_pass

    def load(block: Block, work: Work) -> None:
        q, k, v, d_out, statistics, _ = block.inputs
        of_keys = work._replace(head=lax.div(work.head, jnp.int32(parts)))
        load_visits(block, of_keys, [k, v], [[q, statistics], [d_out]], work.head * shape.group, shape.group)

    def compute(block: Block, work: Work, _: None) -> None:
        sweep = functools.partial(_sweep_queries, job, gradient, block, work)
        block.release_previous(work.number)
        if _is_wide(job):
            lax.cond(block.group == 0, lambda: sweep(True, False), lambda: sweep(False, True))
        else:
            sweep(True, True)

    kernel = PersistentKernel(
        "keys",
        job,
        _GROUPS,
        shape.key_heads,
        visits,
        resident,
        streams,
        load,
        compute,
        repeats=shape.group,
        scratch=(plgpu.Barrier(num_arrivals=_GROUPS), *(buffer.allocate(2) for buffer in staging)),
        scratch_bytes=sum(2 * buffer.bytes for buffer in staging),
    )
    totals = (
        jax.ShapeDtypeStruct(operands.q.shape, "float32") if one_pass else None,
        # The interpreter has no atomic addition, so there each warpgroup has a sum of its own.
        {at: jax.ShapeDtypeStruct((_GROUPS if job.interpret else 1, *shape.matrix(at)), "float32") for at in tables},
    )
    lead = shape.items, shape.columns, shape.key_heads
    results, (dq, sums), alarms = kernel(
        operands, [jax.ShapeDtypeStruct((*lead, each.shape[-1]), each.dtype) for each in operands[1:3]], totals
    )
    dk, dv = (
        each.reshape(*lead[:2], -1, parts, each.shape[-1]).sum(3, "float32") if parts > 1 else each for each in results
    )
    return dq * gradient.scale if one_pass else None, dk, dv, [sums[at].sum(0) for at in tables], alarms


def _sweep_queries(job: Job, gradient: _Gradient, block: Block, work: Work, gives_dk: bool, gives_dv: bool) -> None:
    """The tile is transposed, with keys down its rows, so that p and ds enter the wgmmas from registers."""
    hopper, (queries, cotangents), shape = block.hopper, block.streams, job.shape
    (rows, columns), (barrier, *staging), (dq, sums) = tile(job), block.scratch, block.totals
    widths = width, value_width = rounded(shape.width), rounded(shape.value_width)
    start = block.group * ROWS if gives_dk and gives_dv else 0
    k, v = (block.resident.view(work.number, widths[at], at)._replace(row=start, rows=ROWS) for at in range(2))
    column = work.tile * columns + start

    def visit(own: Pairs, head: Array, first: Array, is_partial: bool, at: Array, state: Any) -> Any:
        (dk, dv), step, row = state, first + at, work.visited(at)
        q, d_out, own = queries.view(step, width), cotangents.view(step, value_width), own.preloaded(row)

        def statistic(number: int) -> Array:
            vector = plgpu.load(queries.buffer(step, 1).at[number], layout=TILE.reduce(0), optimized=False)
            return spread(vector, 1, own.shape)

        queries.wait(step)
        qk = hopper.wgmma(k, q.T)
        cotangents.wait(step)
        if gives_dk:
            dp = hopper.wgmma(v, d_out.T)
        qk = hopper.wait(qk, later=int(gives_dk))
        if dq is not None:
            # This finds a key that is not finite, which spoils dq without showing in dk.
            block.check(qk, by_rows=True)
        p, values = gradient.probabilities(own, is_partial, row, qk, statistic(0), statistic(1))
        drops_late = gives_dk and gradient.drops_late
        kept = None if drops_late else gradient.weighted(values, p).astype(shape.dtype)
        if gives_dk:
            sloped = hopper.compute_now(gradient.sloped(values, p))
            dp = hopper.wait(dp)
            if drops_late:
                values |= gradient.weights(own, row, qk)
                kept = gradient.weighted(values, sloped).astype(shape.dtype)
            excess = gradient.weighted(values, dp) - statistic(2)
            if sums:
                gradient.add_to_tables(block, values, p, dp, statistic(1), statistic(2))
            ds = (sloped * excess).astype(shape.dtype)
        if dq is not None:
            shared = View(staging[0].at[step & 1], 0, columns, 0, rows)
            hopper.store(ds, shared._replace(row=start, rows=ROWS))
        if gives_dv:
            dv = hopper.wgmma(kept, d_out, dv)
        if dq is not None:
            hopper.sync_warpgroups(barrier)
            top, left = (start, 0) if rows > ROWS else (0, start)
            square = hopper.wgmma(shared._replace(column=top, columns=ROWS).T, View(k.matrix, 0, columns, left, CHUNK))
        if gives_dk:
            dk = hopper.wgmma(ds, q, dk)
        if gives_dv:
            dv = hopper.wait(dv, later=gives_dk + (dq is not None))
        cotangents.release(step)
        if dq is not None:
            outgoing = View(staging[1].at[block.group], 0, ROWS, 0, CHUNK)
            hopper.store(hopper.wait(square, later=1), outgoing)
            plgpu.commit_smem()
            for number, chunk in enumerate(outgoing.chunks()):
                tokens = pl.ds(row * rows + top, ROWS)
                hopper.tma_add(chunk, chunk_of(dq, work.item, tokens, head, left + number * chunk.shape[1]))
        if gives_dk:
            dk = hopper.wait(dk)
        queries.release(step)
        return dk, dv

    def each_head(repeat: Array, state: Any) -> Any:
        head = work.head * shape.group + repeat
        own = Pairs(block, gradient.roots, rows, COLUMN, column, work.item, head)
        of_head = functools.partial(visit, own, head, work.step + repeat * work.visits)
        return over_visits(work, gradient.masks, of_head, state)

    zeros = tuple(
        as_tile(jnp.float32(0), (ROWS, n)) if gives else None
        for n, gives in zip(widths, (gives_dk, gives_dv), strict=True)
    )
    block.resident.wait(work.number)
    dk, dv = lax.fori_loop(jnp.int32(0), jnp.int32(shape.group), each_head, zeros)
    # The other warpgroup may still be reading the buffers through which the results leave.
    hopper.sync_warpgroups(barrier)
    if gives_dk:
        block.check(dk)
        block.send(dk * gradient.scale, k, block.outputs[0], work.item, column, work.head)
    if gives_dv:
        block.check(dv)
        block.send(dv, v, block.outputs[1], work.item, column, work.head)


def _over_queries(job: Job, inputs: Inputs, operands: _Operands) -> tuple[Array, tuple[()], Array]:
    shape = job.shape
    rows, columns = _GROUPS * ROWS, ROWS if _is_wide(job) else 2 * ROWS
    widths = width, value_width = rounded(shape.width), rounded(shape.value_width)
    problem, visits, read = pairs.tiled(job, inputs, (rows, columns))
    operands = operands._replace(tables=read)
    gradient = _Gradient(problem)
    resident = CircularBuffer(1, [Buffer(rows, each, shape.dtype) for each in widths])
    streams = [CircularBuffer(2, [Buffer(columns, each, shape.dtype)]) for each in widths]
    # Values are done with first, so they miss a stage least.
    if sum(each.bytes for each in (resident, *streams)) > SHARED_BYTES:
        streams[1] = streams[1]._replace(stages=1)

    def load(block: Block, work: Work) -> None:
        q, k, v, d_out, *_ = block.inputs
        load_visits(block, work, [q, d_out], [[k], [v]], lax.div(work.head, jnp.int32(shape.group)))

    def compute(block: Block, work: Work, _: None) -> None:
        hopper, (keys, values), start = block.hopper, block.streams, block.group * ROWS
        row = work.tile * rows + start
        own = Pairs(block, gradient.roots, columns, ROW, row, work.item, work.head)
        q, d_out = (block.resident.view(work.number, widths[at], at)._replace(row=start, rows=ROWS) for at in range(2))
        block.release_previous(work.number)
        vectors = (block.inputs.statistics.at[work.item, work.head, number, pl.ds(row, ROWS)] for number in range(3))
        shift, log_sum, delta = (
            spread(plgpu.load(ref, layout=TILE.reduce(1), optimized=False), 0, own.shape) for ref in vectors
        )

        def visit(is_partial: bool, at: Array, dq: Array) -> Array:
            step, column = work.step + at, work.visited(at)
            k = keys.view(step, width)
            keys.wait(step)
            qk = hopper.wgmma(q, k.T)
            values.wait(step)
            dp = hopper.wgmma(d_out, values.view(step, value_width).T)
            p, found = gradient.probabilities(own, is_partial, column, hopper.wait(qk, later=1), shift, log_sum)
            sloped = hopper.compute_now(gradient.sloped(found, p))
            dp = hopper.wait(dp)
            excess = gradient.weighted(gradient.weights(own, column, qk), dp) - delta
            values.release(step)
            dq = hopper.wait(hopper.wgmma((sloped * excess).astype(shape.dtype), k, dq))
            keys.release(step)
            return dq

        block.resident.wait(work.number)
        dq = over_visits(work, gradient.masks, visit, as_tile(jnp.float32(0), (ROWS, width)))
        block.check(dq)
        block.send(dq * gradient.scale, q, block.outputs, work.item, row, work.head)

    kernel = PersistentKernel("queries", job, _GROUPS, shape.heads, visits, resident, streams, load, compute)
    return kernel(operands, jax.ShapeDtypeStruct(operands.q.shape, shape.dtype))
