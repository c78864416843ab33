"""Attention over a latent cache (MLA), whose one KV head holds keys that begin with their values.

A row is one head of one token. The queries of 64 rows and their results would not fit one warpgroup's registers, so a
block has four, which pass each tile of keys along:

    the producer    loads the tile by TMA, a page at a time
    the scorer      holds the queries, takes the online softmax, and writes p over the keys' columns after the values
    two summers     each hold half of the result's columns, and add p v

The left summer works beside the next q kᵀ, and the right one beside the next softmax. So the right half of a tile stays
longer, and its circular buffer has one more stage.

The blocks of a team have different rows and read the same keys at the same time, so all but one find them in L2.
`backends/shares.py` says which keys a team has.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends import shares
from kernfold._attention.backends.pallas.hopper.pairs import LOG2E, Pairs, readable
from kernfold._attention.backends.pallas.hopper.softmax import LOWEST, MODERATE
from kernfold._attention.backends.storage import Operands
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, Shape, dot
from kernfold._attention.problems.paged import Paged
from kernfold._core.dispatch.backend import Site
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import CHUNK, ROWS, TILED, Ref, View, as_tile, for_rows, spread
from kernfold._core.hopper.pipeline import Stream, multiprocessors, persistent
from kernfold._core.ir import graph
from kernfold._core.jax.interpreter import interpreted
from kernfold._core.jax.mosaic import replayed
from kernfold._core.runtime.devices import traced_for
from kernfold._core.sizes import ceil_div

_KEYS, _LEFT_STAGES, _RIGHT_STAGES = 64, 2, 3
_SUMMER_REGISTERS, _SCORER_REGISTERS, _PRODUCER_REGISTERS = 160, 168, 24
# The scorer's registers hold this many columns of the queries, and shared memory holds the rest.
_HELD = 384
# TMA moves rows in groups of this many.
_GROUP = 8
_MOST_MEMBERS = 8
_RESCALE_THRESHOLD_BITS = 4
_INTERPRETED_TEAMS = 3
_Slice = slice | pl.Slice


def attend(
    site: Site, planner: Callable[..., shares.Shares], problem: Paged, operands: Operands, given: Sequence[Array]
) -> tuple[Array, Array]:
    q, cache, (table, _, _), reach, tables = operands
    (tokens, heads, width), sequences, page_size = q.shape, table.shape[0], cache.k_pages.shape[1]
    shape = problem.shape._replace(heads=ceil_div(heads, _GROUP) * _GROUP)
    q = jnp.pad(q, [(0, 0), (0, shape.heads - heads), (0, 0)]) if shape.heads > heads else q
    # A team is as large as a sequence's rows need, if all may have the same few tokens. With more, it goes round again.
    usual = tokens // sequences if tokens % sequences == 0 and tokens <= _MOST_MEMBERS * sequences else 1
    members = min(ceil_div(shape.heads * usual, ROWS), _MOST_MEMBERS)
    teams = _INTERPRETED_TEAMS if site.interpret else max(multiprocessors(site) // members, 1)
    steps = planner(problem, shape.heads, teams, members * ROWS, _KEYS)
    plan, lists = steps.plan(operands, given)

    pairs = _by_rows(problem.pairs.for_half_precision(), problem.shape, shape.heads, tokens)
    # Scaled down by this many bits, the weights add up to less than 1, so that no sum of values overflows.
    capacity, is_wide = table.shape[1] * page_size, shape.dtype == "bfloat16"
    spare_bits = capacity.bit_length() + _RESCALE_THRESHOLD_BITS if is_wide else 0
    kernel = _Kernel(pairs, shape, site, math.gcd(page_size, _KEYS), teams, members, tokens, spare_bits)
    flat = [readable(each).reshape(1, -1) for each in tables]
    out, lse, *parts = kernel(_Inputs(cache.k_pages, q.reshape(-1, width), table, plan, lists, reach, flat))
    out, lse = steps.merge(parts, plan, out, lse)
    return out.reshape(tokens, shape.heads, -1)[:, :heads], lse.reshape(tokens, -1)[:, :heads]


def _by_rows(pairs: Attention, shape: Shape, heads: int, tokens: int) -> Attention:
    """Let ROW count each position's heads, from position -tokens on. Tables become one row, as h varies in a tile."""

    def flattened(node: graph.Node) -> graph.Node:
        if node.op != "fetch":
            return node
        offset = node.args[0] * shape.matrix(node.attr)[1] + node.args[1]
        return graph.make("fetch", (graph.const(0, "int32"), offset), node.attr, 1, node.dtype)

    indices = {ROW: ROW // heads - tokens, H: graph.apply("minimum", ROW % heads, shape.heads - 1)}
    return pairs.with_roots(graph.rewrite(graph.substitute(pairs.roots, indices), flattened))


class _Inputs(NamedTuple):
    pages: Ref
    q: Ref
    table: Ref
    plan: Ref
    lists: Sequence[Ref] | None
    reach: Ref
    tables: Sequence[Ref]


class _Outputs(NamedTuple):
    out: Ref
    lse: Ref
    parts: Ref
    part_rows: Ref  # the shifts, and then the totals


class _Half(NamedTuple):
    """The circular buffer of the columns from `first` on. A step holds a share's queries, or else a tile of keys."""

    first: int
    columns: int
    loaded: Stream  # from the producer to the scorer
    scored: Stream  # from the scorer to this half's summer

    def view(self, step: Array, first: int, count: int) -> View:
        return View(self.loaded.buffer(step), 0, _KEYS, first - self.first, count)


class _Block(NamedTuple):
    hopper: Hopper
    inputs: _Inputs
    outputs: _Outputs
    left: _Half
    right: _Half
    last_queries: Ref
    weights: Callable[[Array], View]  # a step's p
    factors: Callable[[Array], Ref]  # each row's rescale, and at a share's last step its total

    def read_by(self, half: _Half) -> list[_Half]:
        return [self.left, self.right] if half is self.left else [self.right]


class _RowState(NamedTuple):
    shift: Array
    limit: Array  # A tile with no greater logit leaves the state as it is, and has p = 2^(rate · logit + offset).
    offset: Array
    totals: Array  # (ROWS, 8), which a thread adds to with no shuffle


class _Share(NamedTuple):
    """A block's rows of a unit, and the keys that its team has for them."""

    run: Ref
    pieces: Ref | None  # the run's list, if it has one
    row: Array  # in the run
    rows: Array
    keys: tuple[Array, Array]  # along that list
    full: tuple[Array, Array]  # Every row's band includes these keys.
    is_first: Array
    is_whole: Array
    slot: Array  # the first row among the parts

    @property
    def end(self) -> Array:
        """No key from this one on counts."""
        return self.keys[1] if self.pieces is None else jnp.where(self.keys[1] > 0, self.run[shares.LENGTH], 0)

    @property
    def tiles(self) -> tuple[Array, Array]:
        """There is always one."""
        first = _quotient(self.keys[0], _KEYS)
        return first, jnp.maximum(_quotient(self.keys[1] + _KEYS - 1, _KEYS), first + 1)


def _quotient(number: Array, divisor: int) -> Array:
    return lax.div(number, jnp.int32(divisor))


def _position(run: Ref) -> Array:
    return run[shares.LENGTH] - run[shares.TOKENS]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    pairs: Attention
    shape: Shape
    site: Site
    piece: int  # The keys of one copy, which lie in one page.
    teams: int
    members: int
    tokens: int
    spare_bits: int

    @property
    def _slots(self) -> int:
        return 2 * self.teams * self.members * ROWS

    def __call__(self, inputs: _Inputs) -> _Outputs:
        shape, (flat, tree) = self.shape, jax.tree.flatten(inputs)
        rows, slots = inputs.q.shape[0], self._slots
        means, numbers = (shape.value_width,), ()
        kinds = (rows, means), (rows, numbers), (slots, means), (2 * slots, numbers)
        results = [jax.ShapeDtypeStruct((n, *rest), shape.dtype if rest else "float32") for n, rest in kinds]
        half = shape.value_width // 2

        def matrix(*lengths: int) -> Any:
            return plgpu.SMEM(lengths, jnp.dtype(shape.dtype), transforms=TILED)

        def circular(stages: int, columns: int, readers: int) -> Any:
            barriers = [plgpu.Barrier(num_arrivals=n, num_barriers=stages) for n in (_KEYS // self.piece, 1, readers)]
            return matrix(stages, _KEYS, columns), barriers

        memory = {
            # Both summers read p, which is part of the right half's stage.
            "halves": [circular(_LEFT_STAGES, half, 1), circular(_RIGHT_STAGES, shape.width - half, 2)],
            "weights": [] if shape.width > shape.value_width else [matrix(_RIGHT_STAGES, ROWS, _KEYS)],
            "last_queries": matrix(ROWS, max(shape.width - _HELD, CHUNK)),
            "factors": plgpu.SMEM((_RIGHT_STAGES, 2, ROWS), jnp.float32),
        }

        def body(*arrays: Ref, halves: Any, weights: Sequence[Ref], last_queries: Ref, factors: Ref) -> None:
            own, outputs = jax.tree.unflatten(tree, arrays[: len(flat)]), _Outputs(*arrays[len(flat) :])
            spans = (0, half), (half, shape.width - half)
            left, right = (
                _Half(*span, Stream([tiles], loaded, free), Stream([factors, *weights], scored, free))
                for span, (tiles, (loaded, scored, free)) in zip(spans, halves, strict=True)
            )

            def p(step: Array) -> View:
                if weights:
                    return View(right.scored.buffer(step, 1), 0, ROWS, 0, _KEYS)
                return right.view(step, shape.value_width, _KEYS)

            block = _Block(Hopper(self.site.interpret), own, outputs, left, right, last_queries, p, right.scored.buffer)
            group = lax.axis_index("group")
            pl.when(group == 0)(lambda: self._summer(block, left))
            pl.when(group == 1)(lambda: self._summer(block, right))
            pl.when(group == 2)(lambda: self._scorer(block))
            pl.when(group == 3)(lambda: self._producer(block))

        call = persistent(body, "attention_latent", self.teams * self.members, 3, self.site, results, memory)
        if traced_for():
            return _Outputs(*replayed(call, results, 1, *flat))
        return _Outputs(*(interpreted(call, results, *flat) if self.site.interpret else call(*flat)))

    def _each_share(self, block: _Block, work: Callable[[_Share, Array], None]) -> None:
        """`work` gets the step of the share's queries, after which its tiles follow."""
        plan, lists, heads, piece = block.inputs.plan, block.inputs.lists, self.shape.heads, self.piece
        team = _quotient(lax.axis_index("block"), self.members)
        member = lax.axis_index("block") - team * self.members
        own, following = plan.at[team], plan.at[team + 1]

        def turn(unit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            entry = lax.while_loop(lambda at: plan[at, shares.UNIT_END] <= unit, lambda at: at + 1, state[0])
            run, step, (left, right) = plan.at[entry], state[1], (block.inputs.reach[at] for at in (0, 1))
            row = ((unit - run[shares.UNIT_END] + run[shares.UNITS]) * self.members + member) * ROWS
            rows, position = jnp.minimum(run[shares.TOKENS] * heads - row, ROWS), _position(run)
            start = jnp.where(unit == own[shares.UNIT], own[shares.TILE], 0)
            stop = jnp.where(unit == following[shares.UNIT], following[shares.TILE], run[shares.TILES])
            origin, pieces = _quotient(jnp.maximum(position - left, 0), _KEYS), None
            lowest, highest = (position + _quotient(at, heads) for at in (row, row + rows - 1))
            first, end = lowest - left, jnp.minimum(highest + right + 1, run[shares.LENGTH])
            if lists:
                (ranks, pieces), origin = (each.at[entry - self.teams - 1] for each in lists), jnp.int32(0)
                ends = (jnp.clip(at, 0, run[shares.LENGTH]) for at in (first, end))
                first, end = (
                    ranks[_quotient(at + up, piece)] * piece for at, up in zip(ends, (0, piece - 1), strict=True)
                )
            first, end = jnp.maximum(first, (origin + start) * _KEYS), jnp.minimum(end, (origin + stop) * _KEYS)
            keys = jnp.where(first < end, first, 0), jnp.where(first < end, end, 0)
            full = highest - left, jnp.minimum(lowest + right + 1, keys[1])
            slot = ((2 * team + (start == 0).astype("int32")) * self.members + member) * ROWS
            share = _Share(run, pieces, row, rows, keys, full, start == 0, stop - start == run[shares.TILES], slot)
            pl.when(rows > 0)(lambda: work(share, step))
            return entry, step + jnp.where(rows > 0, 1 + share.tiles[1] - share.tiles[0], 0)

        end = following[shares.UNIT] + (following[shares.TILE] > 0).astype("int32")
        lax.fori_loop(own[shares.UNIT], end, turn, (self.teams + 1 + own[shares.ENTRY], jnp.int32(0)))

    def _result_row(self, share: _Share) -> Array:
        return share.run[shares.FIRST_TOKEN] * self.shape.heads + share.row

    def _producer(self, block: _Block) -> None:
        (pages, q, table, *_), piece = block.inputs, self.piece
        page_size, places = pages.shape[1], range(0, _KEYS, piece)

        def load(step: Array, sources: Sequence[Callable[[_Slice], Ref]]) -> None:
            for half in block.right, block.left:
                half.loaded.acquire(step)
                for place, source in zip(places, sources, strict=True):
                    target = half.loaded.buffer(step).at[pl.ds(place, piece)]
                    half.loaded.copy(step, source(pl.ds(half.first, half.columns)), target)

        def rows_from(row: Array) -> _Slice:
            return pl.ds(pl.multiple_of(row, _GROUP), piece)

        def work(share: _Share, step: Array) -> None:
            row, entries = self._result_row(share), table.at[share.run[shares.SEQUENCE]]
            load(step, [lambda columns, at=at: q.at[rows_from(row + at), columns] for at in places])
            lowest, highest = (_quotient(jnp.maximum(at, 0), page_size) for at in (share.keys[0], share.keys[1] - 1))

            def source(key: Array) -> Callable[[_Slice], Ref]:
                if share.pieces is None:
                    # Where the table may name no page, the masked keys come from one that it does name.
                    page = entries[jnp.clip(_quotient(key, page_size), lowest, highest)]
                else:
                    page, key = (share.pieces[_quotient(key, piece), at] for at in range(2))
                page, slot = jnp.clip(page, 0, pages.shape[0] - 1), lax.rem(key, jnp.int32(page_size))
                return lambda columns: pages.at[page, rows_from(slot), 0, columns]

            def visit(tile: Array, step: Array) -> Array:
                load(step, [source(tile * _KEYS + at) for at in places])
                return step + 1

            lax.fori_loop(*share.tiles, visit, step + 1)

        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        self._each_share(block, work)
        # Every phase of a barrier must be awaited.
        for half in block.left, block.right:
            for slot in range(half.loaded.stages):
                half.loaded.acquire(slot)

    def _scorer(self, block: _Block) -> None:
        plgpu.set_max_registers(_SCORER_REGISTERS, action="increase")
        self._each_share(block, functools.partial(self._score, block))

    def _score(self, block: _Block, share: _Share, step: Array) -> None:
        hopper, pairs, shape, rate = block.hopper, self.pairs, self.shape, self.pairs.factor * LOG2E
        left, right, held, half = block.left, block.right, min(shape.width, _HELD), shape.value_width // 2
        first_row = (_position(share.run) + self.tokens) * shape.heads + share.row
        own = Pairs(block, pairs.roots[:2], _KEYS, ROW, first_row, share.run[shares.SEQUENCE], jnp.int32(0))
        sink = for_rows(-np.inf)
        if not pairs.sink.equals(-np.inf):
            sink = as_tile(jnp.where(share.is_first, own.uniform(pairs.sink), -jnp.inf), own.shape).max(1)
        shift = jnp.maximum(sink, LOWEST)
        total = jnp.exp2((sink - shift) * rate)
        total *= jnp.where(share.run[shares.IS_LOST] != 0, jnp.nan, 0.5**self.spare_bits)

        # These are the right half's first columns and their queries.
        right.loaded.wait(step)
        parts: list[tuple[int, View | Array]] = [(half, hopper.load(right.view(step, half, held - half)))]
        if rest := shape.width - held:
            parts.append((held, last_queries := View(block.last_queries, 0, ROWS, 0, rest)))
            hopper.store(hopper.load(right.view(step, held, rest)), last_queries)
        left.loaded.wait(step)
        left_queries = hopper.load(left.view(step, 0, half))
        plgpu.commit_smem()
        left.scored.publish(step)

        def shifted(logit: Array, old: _RowState) -> tuple[Array, Array, _RowState]:
            """Return the logits less any large shift, the factor that rescales the sums, and the new state."""
            row_max = logit.max(1)
            shift = jnp.where((row_max - old.shift) * rate > _RESCALE_THRESHOLD_BITS / 2, row_max, old.shift)
            rescale = jnp.exp2((old.shift - shift) * rate)
            large = jnp.where(abs(shift * rate) > MODERATE, shift, 0)
            limit = jnp.where(large == 0, shift + _RESCALE_THRESHOLD_BITS / rate, -jnp.inf)
            totals = old.totals * spread(rescale, 0, old.totals.shape)
            state = _RowState(shift, limit, (large - shift) * rate - self.spare_bits, totals)
            return logit - spread(large, 0, logit.shape), rescale, state

        def visit(tile: Array, carried: tuple[Array, _RowState]) -> tuple[Array, _RowState]:
            (step, state), qk, count = carried, None, _KEYS // self.piece
            # Loaded ahead of the matmul, the list's entries arrive during it.
            starts = [] if share.pieces is None else [share.pieces[tile * count + at, 1] for at in range(count)]
            right.loaded.wait(step)
            for first, queries in parts:
                qk = hopper.wgmma(queries, right.view(step, first, queries.shape[1]).T, qk)
            left.loaded.wait(step)
            qk = hopper.wgmma(left_queries, left.view(step, 0, half).T, qk)
            # Held back until now, the right half of the last p v keeps the tensor cores busy during the softmax.
            right.scored.publish(step - 1)
            qk = hopper.wait(qk)
            # A masked value would enter p v as 0 · NaN. It is part of a key, and so shows in every row's product.
            was_cleared = hopper.clear_unless_finite([each.view(step, each.first, half) for each in (left, right)], qk)
            logit = self._logit(own.in_pieces(starts) if starts else own, share, tile, qk, was_cleared)
            has_grown = hopper.any_above(logit, state.limit)
            logit, rescale, state = lax.cond(has_grown, shifted, lambda x, same: (x, for_rows(1.0), same), logit, state)
            block.factors(step)[0] = rescale
            p = own.exp2(logit * rate + spread(state.offset, 0, own.shape))
            hopper.store(p, block.weights(step))
            totals = state.totals + hopper.thread_sums(p)

            @pl.when(tile == share.tiles[1] - 1)
            def _() -> None:
                block.factors(step)[1] = totals.sum(1)

            hopper.fence()
            left.scored.publish(step)
            return step + 1, state._replace(totals=totals)

        start = _RowState(shift, for_rows(-np.inf), for_rows(0.0), spread(total / 8, 0, (ROWS, 8)))
        step, (shift, _, _, totals) = lax.fori_loop(*share.tiles, visit, (step + 1, start))
        right.scored.publish(step - 1)
        total, outputs = totals.sum(1) * 2.0**self.spare_bits, block.outputs
        lse = pairs.factor * shift + jnp.log(total)
        hopper.store_vector(outputs.lse, self._result_row(share), jnp.where(share.is_whole, share.rows, 0), lse)
        for first, values in (share.slot, shift), (self._slots + share.slot, total):
            hopper.store_vector(outputs.part_rows, first, jnp.where(share.is_whole, 0, share.rows), values)

    def _logit(self, own: Pairs, share: _Share, tile: Array, qk: Array, was_cleared: Array) -> Array:
        def scored(qk: Array) -> Array:
            return as_tile(own.at(tile, qk, self.pairs.logit)[0], own.shape)

        def spoiled(qk: Array) -> Array:
            """A score may make the product finite, and the row must still show the value that was cleared."""
            logit = scored(qk)
            return jnp.where((abs(qk) < jnp.inf) | (logit == -jnp.inf), logit, jnp.nan)

        logit = qk if self.pairs.logit is dot() else lax.cond(was_cleared, spoiled, scored, qk)

        def masked(logit: Array) -> Array:
            keep, column = own.at(tile, qk, self.pairs.keep, COLUMN)
            return jnp.where((column < share.end) & keep, logit, -jnp.inf)

        if share.pieces is not None:
            return masked(logit)
        is_full = (share.full[0] <= tile * _KEYS) & ((tile + 1) * _KEYS <= share.full[1])
        return lax.cond(is_full, lambda same: same, masked, logit)

    def _summer(self, block: _Block, half: _Half) -> None:
        plgpu.set_max_registers(_SUMMER_REGISTERS, action="increase")
        for each in block.read_by(half):
            for slot in range(each.scored.stages):
                each.scored.release(slot)
        self._each_share(block, functools.partial(self._sum, block, half))
        plgpu.wait_smem_to_gmem(0)

    def _sum(self, block: _Block, half: _Half, share: _Share, step: Array) -> None:
        hopper, columns = block.hopper, self.shape.value_width // 2
        # ptxas rejects a wider wgmma in a block of four warpgroups.
        width = math.gcd(columns, 128)
        firsts = range(half.first, half.first + columns, width)

        def release(step: Array) -> None:
            for each in block.read_by(half):
                each.scored.release(step)

        def visit(step: Array, sums: list[Array]) -> list[Array]:
            release(step - 1)
            half.scored.wait(step)
            rescale = hopper.load_vector(block.factors(step).at[0])
            p, sums = block.weights(step), [hopper.rarely("mul", x, rescale) for x in sums]
            sums = [hopper.wgmma(p, half.view(step, at, width), each) for at, each in zip(firsts, sums, strict=True)]
            return list(map(hopper.wait, sums))

        half.scored.wait(step)
        last = step + share.tiles[1] - share.tiles[0]
        sums = lax.fori_loop(step + 1, last + 1, visit, [as_tile(jnp.float32(0), (ROWS, width)) for _ in firsts])
        total = hopper.load_vector(block.factors(last).at[1])
        # The result leaves through the values that this warpgroup has just read, once all its warps have.
        hopper.sync_warps()
        for at, each in zip(firsts, sums, strict=True):
            hopper.store(each * spread(1 / jnp.where(total == 0, 1, total), 0, each.shape), half.view(last, at, width))
        plgpu.commit_smem()

        def send(target: Ref, row: Array) -> None:
            def one(group: Array, _: None) -> None:
                own, rows = (pl.ds(pl.multiple_of(at + group * _GROUP, _GROUP), _GROUP) for at in (0, row))
                source = half.loaded.buffer(last).at[own, pl.ds(0, columns)]
                plgpu.copy_smem_to_gmem(source, target.at[rows, pl.ds(half.first, columns)])

            lax.fori_loop(jnp.int32(0), _quotient(share.rows, _GROUP), one, None)

        pl.when(share.is_whole)(lambda: send(block.outputs.out, self._result_row(share)))
        pl.when(~share.is_whole)(lambda: send(block.outputs.parts, share.slot))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        release(last)
