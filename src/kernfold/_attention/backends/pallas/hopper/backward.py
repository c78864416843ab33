"""FlashAttention-3's backward pass (Shah et al., 2024). With w dropout's weight and Δ = d_out · out, a tile has

    p = exp(factor · (s - m)) / ℓ      dp = d_out vᵀ      ds = factor · p ∘ (w ∘ dp - Δ) ∘ ∂s/∂(q·k)
    dv += (w ∘ p)ᵀ d_out               dk += dsᵀ q        dq += ds k

One kernel holds a tile of keys, visits the queries, and gives dk and dv. In one pass, with five matmuls in all, it
also adds to dq in global memory, as `atomic_dq.py` says. Otherwise a second kernel holds a tile of queries and gives
dq. That way is deterministic, and a head dimension over 128 leaves no room for the other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends.base import Inputs, Job, Pull, Rows
from kernfold._attention.backends.masked import times
from kernfold._attention.backends.pallas.hopper import atomic_dq, pairs
from kernfold._attention.backends.pallas.hopper.atomic_dq import GROUPS, AtomicDq, Place
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, load_visits, over_visits
from kernfold._attention.backends.pallas.hopper.softmax import MODERATE
from kernfold._attention.problems.dense import COLUMN, ROW, Attention
from kernfold._core.dispatch.backend import Config
from kernfold._core.hopper.layouts import CHUNK, ROWS, TILE, Ref, View, as_tile, spread
from kernfold._core.hopper.pipeline import SHARED_BYTES, Buffer, CircularBuffer, aligned, rounded
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node


def _is_wide(job: Job) -> bool:
    """Whether a warpgroup's registers hold only one of dk and dv. The two warpgroups then share 64 keys."""
    return max(job.shape.width, job.shape.value_width) > 2 * CHUNK


def tile(job: Job) -> tuple[int, int]:
    is_narrow = max(job.shape.width, job.shape.value_width) <= CHUNK
    return 2 * ROWS if is_narrow else ROWS, ROWS if _is_wide(job) else 2 * ROWS


def backward(job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
    shape, (d_out, rows, tables) = job.shape, pull
    operands = _Operands._make([*map(aligned, (*inputs[:3], d_out)), _statistics(job, rows), ()])
    # In one pass, each warpgroup takes a square of 64 from a tile's dq.
    squares = tile(job)[0] // ROWS * -(-shape.width // CHUNK)
    one_pass = bool(config["one_pass"]) and squares == GROUPS and not job.deterministic and not _is_wide(job)
    dq, dk, dv, sums, *alarms = _over_keys(job, config, inputs, operands, tables, one_pass)
    if dq is None:
        dq, _, of_queries = _over_queries(job, inputs, operands)
        alarms.append(of_queries)
    return [dq[..., : shape.width], dk[..., : shape.width], dv[..., : shape.value_width], *sums, *alarms]


def _statistics(job: Job, rows: Rows) -> Array:
    """Return large, offset and Δ as (N, H, 3, whole tiles), where p = 2^(rate · (s - large) - offset).

    As in the forward pass, `large` is 0 unless the shift is large, and then one multiply-add gives the exponent.
    """
    rate = job.problem.factor * LOG2E
    is_large = abs(rows.shift * rate) > MODERATE
    offset = jnp.where(is_large, 0, rows.shift) * rate + rows.log_sum * LOG2E
    # Fused into the concatenation, the sums behind delta would lose their coalesced reads.
    vectors = jnp.stack([jnp.where(is_large, rows.shift, 0), offset, lax.optimization_barrier(rows.delta)], 2)
    return jnp.pad(vectors, [(0, 0)] * 3 + [(0, -job.shape.rows % (GROUPS * ROWS))])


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
        self.has_constant_slope = self._slope.op == "const"
        # Constant factors wait until the sums are done.
        self.scale = problem.factor * (self._slope.attr if self.has_constant_slope else 1)
        places = (arg for fetch in self._fetches for arg in fetch.args)
        self.roots = [problem.logit, problem.weight, problem.keep, self._slope, *self._fetches.values(), *places]

    def evaluate(self, own: Pairs, is_partial: bool, at: Array, qk: Array) -> tuple[Array, dict[Node, Array]]:
        """Return the logits, and the values of all the expressions. In a full tile, `keep` is not among them."""
        values = dict(zip(self.roots, own.at(at, qk, *self.roots), strict=True))
        if not is_partial:
            values.pop(self.problem.keep)
        return as_tile(values[self.problem.logit], own.shape), values

    def probabilities(self, own: Pairs, values: Mapping[Node, Array], moderate: Array, offset: Array) -> Array:
        """`moderate` is s - large."""
        return self._masked(values, own.exp2(moderate * (self.problem.factor * LOG2E) - offset))

    def _masked(self, values: Mapping[Node, Array], array: Array) -> Array:
        return jnp.where(values[self.problem.keep], array, 0) if self.problem.keep in values else array

    def weights(self, own: Pairs, at: Array, qk: Array) -> dict[Node, Array]:
        """Draw dropout's weights once dp is there. Drawn with p and kept until then, they would spill."""
        return {self.problem.weight: own.at(at, qk, self.problem.weight)[0]}

    def weighted(self, values: Mapping[Node, Array], array: Array) -> Array:
        return array if self.problem.weight.equals(1) else array * values[self.problem.weight]

    def sloped(self, values: Mapping[Node, Array], p: Array) -> Array:
        return p if self.has_constant_slope else self._masked(values, p * values[self._slope])

    def add_to_tables(
        self, block: Block, values: Mapping[Node, Array], p: Array, dp: Array, offset: Array, delta: Array
    ) -> None:
        """Add a tile's part of the tables' gradients. They cannot be repaired, so no masked NaN may enter them."""
        sums, logit, weight = block.totals[1], values[self.problem.logit], values[self.problem.weight]
        share = jnp.where((as_tile(logit, p.shape) == -jnp.inf) | (offset == jnp.inf), 0, p)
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
    scratch, size = atomic_dq.allocate(shape, rows) if one_pass else ([plgpu.Barrier(num_arrivals=GROUPS)], 0)

    def load(block: Block, work: Work) -> None:
        q, k, v, d_out, statistics, _ = block.inputs
        of_keys = work._replace(head=lax.div(work.head, jnp.int32(parts)))
        load_visits(block, of_keys, [k, v], [[q, statistics], [d_out]], work.head * shape.group, shape.group)

    def compute(block: Block, work: Work, _: None) -> None:
        sweep = functools.partial(_sweep_queries, job, gradient, block, work)
        if _is_wide(job):
            lax.cond(block.group == 0, lambda: sweep(True, False), lambda: sweep(False, True))
        else:
            sweep(True, True)

    kernel = PersistentKernel(
        "keys",
        job,
        GROUPS,
        shape.key_heads,
        visits,
        resident,
        streams,
        load,
        compute,
        repeats=shape.group,
        scratch=scratch,
        scratch_bytes=size,
        frees_resident=one_pass,
    )
    totals = (
        jax.ShapeDtypeStruct(operands.q.shape, "float32") if one_pass else None,
        # The interpreter has no atomic addition, so there each warpgroup has a sum of its own.
        {at: jax.ShapeDtypeStruct((GROUPS if job.interpret else 1, *shape.matrix(at)), "float32") for at in tables},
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
    (rows, columns), (total, sums) = tile(job), block.totals
    widths = width, value_width = rounded(shape.width), rounded(shape.value_width)
    start = block.group * ROWS if gives_dk and gives_dv else 0
    k, v = (block.resident.view(work.number, widths[at], at)._replace(row=start, rows=ROWS) for at in range(2))
    column, dq = work.tile * columns + start, None if total is None else AtomicDq(block, work)
    # Where the logits are needed again, a subtraction in place would need a copy of them.
    subtracts_rarely = gradient.has_constant_slope and not sums
    drops = not gradient.problem.weight.equals(1)
    # A statistic that is loaded ahead of a wait arrives during it, but it takes a register for every four queries.
    loads_early = subtracts_rarely and rows == ROWS and not drops

    def visit(own: Pairs, head: Array, first: Array, is_partial: bool, at: Array, state: Any) -> Any:
        (dk, dv, before), step, row = state, first + at, work.visited(at)
        q, d_out, own = queries.view(step, width), cotangents.view(step, value_width), own.preloaded(row)
        large, offsets, deltas = (queries.buffer(step, 1).at[number] for number in range(3))

        def across(vector: Ref) -> Array:
            return spread(plgpu.load(vector, layout=TILE.reduce(0), optimized=False), 1, own.shape)

        def ahead(vector: Ref) -> Callable[[], Array]:
            loaded = across(vector) if loads_early else None
            return lambda: across(vector) if loaded is None else loaded

        queries.wait(step)
        qk = hopper.wgmma(k, q.T)
        peeked = hopper.peek(large) if subtracts_rarely else None
        cotangents.wait(step)
        if gives_dk:
            dp = hopper.wgmma(v, d_out.T)
        offset = ahead(offsets)
        logit, values = gradient.evaluate(own, is_partial, row, hopper.wait(qk, later=int(gives_dk)))
        moderate = logit - across(large) if peeked is None else hopper.rarely_subtract(logit, large, peeked)
        p = gradient.probabilities(own, values, moderate, offset())
        kept = gradient.weighted(values, p).astype(shape.dtype)
        if gives_dk:
            # Ahead of `meet` it is quicker to leave the compiler some freedom, but with dropout that would spill.
            sloped = (hopper.pin if dq and not drops else hopper.compute_now)(gradient.sloped(values, p))
            delta = ahead(deltas)
            if dq:
                dq.meet(before)
            dp = hopper.wait(dp)
            if gradient.has_constant_slope:
                # `sloped` is then p, which stays in registers anyway, so dropout and rounding can wait.
                values |= gradient.weights(own, row, logit)
                kept = gradient.weighted(values, sloped).astype(shape.dtype)
            if sums:
                gradient.add_to_tables(block, values, p, dp, offset(), delta())
            ds = (sloped * (gradient.weighted(values, dp) - delta())).astype(shape.dtype)
        if dq:
            square = dq.swap(step, ds)
        if gives_dv:
            dv = hopper.wgmma(kept, d_out, dv)
        if gives_dk:
            dk = hopper.wgmma(ds, q, dk)
        if dq:
            dq.add(hopper.wait(square, later=2), before)
        if gives_dv:
            dv = hopper.wait(dv, later=int(gives_dk))
        cotangents.release(step)
        if gives_dk:
            dk = hopper.wait(dk)
        queries.release(step)
        return dk, dv, Place(row, head) if dq else None

    def each_head(repeat: Array, state: Any) -> Any:
        head = work.head * shape.group + repeat
        own = Pairs(block, gradient.roots, rows, COLUMN, column, work.item, head)
        of_head = functools.partial(visit, own, head, work.step + repeat * work.visits)
        return over_visits(work, gradient.masks, of_head, state)

    zeros = tuple(
        as_tile(jnp.float32(0), (ROWS, n)) if gives else None
        for n, gives in zip(widths, (gives_dk, gives_dv), strict=True)
    )
    if not dq:
        block.release_previous(work.number)
    block.resident.wait(work.number)
    nowhere = Place(jnp.int32(-1), jnp.int32(0)) if dq else None
    dk, dv, last = lax.fori_loop(jnp.int32(0), jnp.int32(shape.group), each_head, (*zeros, nowhere))

    def send(number: int, staging: View) -> None:
        result = dv if number else dk * gradient.scale
        block.check(result)
        staging = staging._replace(columns=widths[number])
        block.send(result, staging, block.outputs[number], work.item, column, work.head)

    if dq:
        return dq.finish(work.step + shape.group * work.visits - 1, last, send)
    # The other warpgroup may still be reading the buffers through which the results leave.
    hopper.sync_warpgroups(block.scratch[0])
    if gives_dk:
        send(0, k)
    if gives_dv:
        send(1, v)


def _over_queries(job: Job, inputs: Inputs, operands: _Operands) -> tuple[Array, tuple[()], Array]:
    shape = job.shape
    rows, columns = GROUPS * ROWS, ROWS if _is_wide(job) else 2 * ROWS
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
        large, offset, delta = (
            spread(plgpu.load(ref, layout=TILE.reduce(1), optimized=False), 0, own.shape) for ref in vectors
        )

        def visit(is_partial: bool, at: Array, dq: Array) -> Array:
            step, column = work.step + at, work.visited(at)
            k = keys.view(step, width)
            keys.wait(step)
            qk = hopper.wgmma(q, k.T)
            values.wait(step)
            dp = hopper.wgmma(d_out, values.view(step, value_width).T)
            logit, found = gradient.evaluate(own, is_partial, column, hopper.wait(qk, later=1))
            p = gradient.probabilities(own, found, logit - large, offset)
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

    kernel = PersistentKernel("queries", job, GROUPS, shape.heads, visits, resident, streams, load, compute)
    return kernel(operands, jax.ShapeDtypeStruct(operands.q.shape, shape.dtype))
