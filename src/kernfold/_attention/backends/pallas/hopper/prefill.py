"""Paged prefill by the forward pass of `forward.py`, whose producer then loads keys and values page by page.

A run is the new tokens of one sequence. This kernel takes the long runs, and leaves an alarm for each whose result is
not finite. Split-KV attention then does those again with care, together with the short runs.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends.base import Job
from kernfold._attention.backends.pallas.hopper import forward, register_cost
from kernfold._attention.backends.pallas.hopper.pairs import readable
from kernfold._attention.backends.pallas.hopper.pipeline import Block, PersistentKernel, Work, produce
from kernfold._attention.backends.storage import Operands
from kernfold._attention.problems.dense import COLUMN, ROW, N, Step, both
from kernfold._attention.problems.paged import Paged
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.hopper.layouts import ROWS, Ref, View, spread
from kernfold._core.ir import graph
from kernfold._core.jax.indexing import searchsorted
from kernfold._core.runtime.arrays import Target


class _Tile(NamedTuple):
    """A row of the plan: a tile of one run's tokens, and the tiles of keys that it visits."""

    sequence: Array
    token: Array
    tokens: Array  # from `token` to the end of the run
    position: Array
    first_key: Array
    last_key: Array
    first_full: Array
    full: Array
    visits: Array
    tiles: Array  # those of the plan that exist


def _plan(operands: Operands, is_taken: Array, slots: int, rows: int, columns: int) -> Array:
    """List the tiles, busiest first. As in `tiles.visits`, each has at least one partial visit."""
    (_, lengths, starts), (left, right) = operands.sequences, operands.reach
    counts, slot = jnp.diff(starts), jnp.arange(slots, dtype="int32")
    own = jnp.where(is_taken, (counts + rows - 1) // rows, 0)
    ends = own.cumsum(dtype="int32")
    sequence = searchsorted(ends[:-1], slot, "right", "compare_all")
    tokens, length = counts[sequence] - (slot - (ends - own)[sequence]) * rows, lengths[sequence]
    lowest = length - tokens
    highest = lowest + jnp.minimum(tokens, rows) - 1
    first, last = jnp.maximum(lowest - left, 0), highest + jnp.minimum(right, length - 1 - highest)
    visits = jnp.where(slot < ends[-1], last // columns - first // columns + 1, 0)
    first_full = (jnp.maximum(highest - left, 0) + columns - 1) // columns
    full = jnp.clip((lowest + jnp.minimum(right, tokens - 1) + 1) // columns - first_full, 0, visits - 1)
    token, count = starts[1:][sequence] - tokens, jnp.broadcast_to(ends[-1], slots)
    table = jnp.stack(_Tile(sequence, token, tokens, lowest, first, last, first_full, full, visits, count), 1)
    return table[jnp.argsort(-visits, stable=True)]


@dataclasses.dataclass(frozen=True)
class _Kernel(PersistentKernel):
    columns: int = 0

    def count(self, plan: Ref) -> Array:
        return plan[0, 0, 0, _Tile._fields.index("tiles")]

    def work(self, plan: Ref, unit: Array, rank: Array, number: Array, step: Array) -> Work:
        run = _Tile(*(plan[0, 0, rank, at] for at in range(len(_Tile._fields))))
        first, partial = lax.div(run.first_key, jnp.int32(self.columns)), run.visits - run.full

        def visited(at: int | Array) -> Array:
            edge = first + at + jnp.where(first + at < run.first_full, 0, run.full)
            return jnp.where(at < partial, edge, run.first_full + at - partial)

        return Work(run.sequence, unit, rank, partial, run.visits, visited, number, step, run)


class _Consumer(forward.Consumer):
    place_fields = 4

    def first_row(self, block: Block, work: Work) -> Array:
        return work.run.position + block.group * ROWS

    def place(self, block: Block, work: Work) -> forward.Place:
        start = block.group * ROWS
        return work.item, work.run.token + start, work.head, work.run.tokens - start

    def store(self, block: Block, place: forward.Place, staging: View, out: Array, shift: Array, total: Array) -> None:
        (sequence, token, head, tokens), (result, lses), hopper = place, block.outputs, block.hopper
        block.check(out, alarm=sequence)
        lse = shift * self.problem.factor + jnp.log(total)
        hopper.store_rows(spread(lse, 0, (ROWS, 8)), lses, token, head, tokens)
        lax.cond(
            tokens >= ROWS,
            lambda: block.send(out, staging, result, jnp.int32(0), token, head),
            lambda: hopper.store_rows(out, result, token, head, tokens),
        )


def _configured(paged: Paged) -> Config:
    width, cost = max(paged.shape.width, paged.shape.value_width), register_cost(paged.pairs)
    columns = 128 if width <= 128 and cost <= 10 else 96 if width <= 192 and cost <= 4 else 64
    return {"groups": 2, "columns": columns, "stages": 2 + (width <= 64), "turns": int(width > 64), "q_in_registers": 0}


def attend(site: Site, paged: Paged, operands: Operands, least: int) -> tuple[Array, Array, Array]:
    """Return out, lse, and the sequences for which they hold. Those have at least `least` new tokens."""
    config = _configured(paged)
    (q, cache, sequences, _, tables), (rows, columns) = operands, forward.tile(config)
    tokens, size, counts = len(q), cache.k_pages.shape[1], jnp.diff(sequences.starts)
    # The length of a lost sequence is negative here.
    is_taken = (counts >= least) & (sequences.marked_lengths >= counts)
    slots = max(tokens // rows + min(len(counts), tokens // least), 1)
    length = graph.make("fetch", (N, graph.const(0, "int32")), len(tables), 1, "int32")
    keep = paged.pairs.keep
    is_causal = (COLUMN <= ROW) in graph.frontier([keep], lambda node: node.op != "and")
    keep = keep if is_causal else both(keep, length > COLUMN)
    problem = dataclasses.replace(paged.pairs, keep=keep).for_half_precision()
    shape = paged.shape._replace(batch=(1,))
    job = Job(
        problem, shape, Step("forward", 0), Target("jax", site.platform), site.gpu, site.deterministic, site.interpret
    )
    # Each of the producer's four warps loads as many pieces of pages.
    piece = math.gcd(size, columns // 4)
    resident, streams = forward.buffers(shape, config, columns // piece)

    def load(block: Block, work: Work) -> None:
        (q, *sides, table, _), run = block.inputs, work.run
        head, pieces = lax.div(work.head, jnp.int32(shape.group)), jnp.int32(size // piece)
        first, last = (lax.div(key, jnp.int32(piece)) for key in (run.first_key, run.last_key))

        def load_visit(step: Array, tile: Array, _: Array) -> None:
            def place(number: Array) -> tuple[Array, Array]:
                # Other entries of the table may hold anything, and their keys are masked.
                at = jnp.clip(tile * (columns // piece) + number, first, last)
                return table[work.item, lax.div(at, pieces)], lax.rem(at, pieces) * piece

            for side, (stream, pages) in enumerate(zip(block.streams, sides, strict=True)):
                stream.load_pages(step, pages, 2 * head + side if paged.layout == "interleaved" else head, piece, place)

        produce(
            block,
            work,
            lambda: block.resident.load_from(work.number, [q], jnp.int32(0), run.token, work.head),
            load_visit,
        )

    own, plan = _Consumer(job, problem, config), _plan(operands, is_taken, slots, rows, columns)[None, None]
    kernel = _Kernel(
        "forward",
        job,
        config["groups"],
        shape.heads,
        plan,
        resident,
        streams,
        load,
        own.compute,
        own.nothing,
        own.finish,
        alarms=len(counts),
        columns=columns,
    )
    tables = [*map(readable, tables), sequences.marked_lengths[:, None]]
    results = (
        jax.ShapeDtypeStruct((1, tokens, shape.heads, shape.value_width), shape.dtype),
        jax.ShapeDtypeStruct((1, tokens, shape.heads, 1), "float32"),
    )
    (out, lse), _, alarms = kernel((q[None], cache.k_pages, cache.value_pages, sequences.table, tables), results)
    return out[0], lse[0, ..., 0], (is_taken & (alarms[1:] == 0)).astype("int32")
