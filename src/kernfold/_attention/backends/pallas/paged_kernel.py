"""Ragged PagedAttention for TPUs: out = softmax(factor · s) v over a sequence's pages, by the online softmax.

A step of the grid takes one tile of tokens, one of the sequences in it, and all the heads. It copies that sequence's
pages into vector memory a few at a time, double-buffered.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernfold._attention.backends import masked, storage
from kernfold._attention.backends.pallas.tpu.sweep import RULES, Ref, matmul
from kernfold._attention.problems.dense import COLUMN, ROW, H, N, dot
from kernfold._attention.problems.paged import Paged, Sequences
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.jax.interpreter import interpreted
from kernfold._core.jax.softmax import Softmax, along
from kernfold._core.sizes import ceil_div


class _Visit(NamedTuple):
    tile: Array
    sequence: Array
    first_token: Array  # this and the next count from the tile's start
    end_token: Array
    position: Array  # that the tile's first token would have in the sequence
    first_key: Array
    end_key: Array
    is_lost: Array


def _visits(sequences: Sequences, tokens: int, reach: Array, height: int, is_decode: bool) -> _Visit:
    """List the visits in the order of the tiles. Spare ones stay on the last tile, and have no tokens and no keys."""
    lengths, starts, is_lost = sequences.lengths, sequences.starts, sequences.is_lost
    sequence, tiles = jnp.arange(len(lengths), dtype="int32"), ceil_div(tokens, height)
    if is_decode:
        token, count = sequence, jnp.ones_like(sequence)
    else:
        # The tokens before the first sequence and after the last are runs with no keys. The latter are padding.
        sequence, lengths, token = jnp.pad(sequence, 1), jnp.pad(lengths, 1), jnp.pad(starts, (1, 0))
        count, is_lost = jnp.diff(token, append=tokens), jnp.pad(is_lost, 1, constant_values=(True, False))
    visits = jnp.where(count > 0, (token + count - 1) // height + 1 - token // height, 0)
    ends, number = jnp.cumsum(visits), jnp.arange(tiles + (len(count) - 1) * (height > 1))
    at, is_spare = jnp.minimum(jnp.searchsorted(ends, number, side="right"), len(ends) - 1), number >= ends[-1]
    token, count, length = token[at], count[at], lengths[at]
    tile = jnp.where(is_spare, tiles - 1, token // height + number - (ends - visits)[at])
    start = token - tile * height
    first_token, end_token = jnp.maximum(start, 0), jnp.where(is_spare, 0, jnp.minimum(start + count, height))
    position = length - count - start
    first = jnp.clip(position + first_token - reach[0], 0, length)
    end = jnp.minimum(position + end_token - 1 + reach[1], length - 1) + 1
    first, end = (jnp.where(is_spare | (end <= first), 0, each) for each in (first, end))
    return _Visit(tile, sequence[at], first_token, end_token, position, first, end, is_lost[at].astype("int32"))


def _fetches(problem: Paged) -> list[Node]:
    """Return the reads of tables, each of which has one value for a sequence and a head."""
    found = graph.walk(problem.pairs.roots, lambda node: node.op == "fetch")
    return [node for node in found if node.op == "fetch"]


def attend(problem: Paged, config: Config, site: Site, operands: storage.Operands) -> tuple[Array, Array]:
    q, cache, sequences, reach, tables = operands
    shape, tokens, height = problem.shape, len(q), config["tokens"]
    balanced, k_scale = storage.balanced(q, cache.k_scale)
    q, cache = balanced.astype(q.dtype), cache._replace(k_scale=k_scale)
    tiles, rows = ceil_div(tokens, height), height * shape.group
    visits = jnp.stack(_visits(sequences, tokens, reach, height, problem.is_decode), 1)
    room, scalars = len(visits), (visits.ravel(), sequences.table.ravel())

    def by_key_head(array: Array) -> Array:
        """Pack GQA's query heads into rows: from (tiles * height, H, D) to (tiles, G, rows, D)."""
        array = array.reshape(-1, height, shape.key_heads, shape.group, array.shape[-1]).swapaxes(1, 2)
        return array.reshape(len(array), shape.key_heads, rows, -1)

    def by_token(array: Array) -> Array:
        array = array.reshape(tiles, shape.key_heads, height, shape.group, -1).swapaxes(1, 2)
        return array.reshape(tiles * height, shape.heads, -1)[:tokens]

    def fetch(node: Node, *at: Array) -> Array:
        return tables[node.attr].at[at].get(mode="clip").astype(node.dtype)

    # What a row needs to know of its token, its head and the sequence.
    n, token, h, _ = jnp.indices((shape.items, height, shape.heads, 1), "int32", sparse=True)
    scales = (jnp.float32(1) if each is None else each.astype("float32")[h // shape.group] for each in cache[2:])
    row_data = [token, *scales, *evaluate(_fetches(problem), {N: n, H: h}, {"fetch": fetch})]
    row_data = [each.astype("int32") if each.dtype == bool else each for each in row_data]
    row_data = [
        by_key_head(jnp.broadcast_to(each, np.broadcast_shapes(each.shape, (1, height, *h.shape[2:]))))
        for each in row_data
    ]

    def spec(width: int, field: int, moves: bool = True) -> pl.BlockSpec:
        def index(step: Array, visits: Ref, _: Ref) -> tuple[Array | int, ...]:
            return visits[step * len(_Visit._fields) + field] if moves else 0, 0, 0, 0

        return pl.BlockSpec((None, shape.key_heads, rows, width), index)

    sides = jax.tree.leaves(cache.sides)
    in_specs = spec(shape.width, 0), [spec(1, 1, len(each) > 1) for each in row_data]
    widths = shape.value_width, 1
    memory = (
        [pltpu.VMEM((2, config["pages"], *each.shape[1:]), each.dtype) for each in sides],
        pltpu.SemaphoreType.DMA((2,)),
        [pltpu.VMEM((shape.key_heads, rows, width), jnp.float32) for width in (*widths, 1)],
    )
    out_types = [
        jax.ShapeDtypeStruct((tiles, shape.key_heads, rows, width), dtype)
        for width, dtype in zip(widths, (q.dtype, "float32"), strict=True)
    ]
    in_hbm = [pl.BlockSpec(memory_space=pl.ANY)] * len(sides)
    launch = pl.pallas_call(
        functools.partial(_kernel, problem, sequences.table.shape[1]),
        out_types,
        grid_spec=pltpu.PrefetchScalarGridSpec(2, (room,), (*in_specs, in_hbm), [spec(n, 0) for n in widths], memory),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=site.interpret and pltpu.InterpretParams(),
        name="kernfold_paged_attention",
    )
    arrays = *scalars, by_key_head(jnp.pad(q, [(0, tiles * height - tokens), (0, 0), (0, 0)])), row_data, sides
    out, lse = interpreted(launch, out_types, *arrays) if site.interpret else launch(*arrays)
    return by_token(out), by_token(lse)[..., 0]


def _kernel(
    problem: Paged, table_width: int, visits: Ref, table: Ref, q: Ref, row_data: Sequence[Ref], *refs: Any
) -> None:
    sides, out, lse, buffers, arrived, (means, shifts, totals) = refs
    pairs, shape, step, fields = problem.pairs, problem.shape, pl.program_id(0), len(_Visit._fields)
    visit = _Visit(*(visits[step * fields + at] for at in range(fields)))
    page_size, tile_pages = sides[0].shape[1], buffers[0].shape[1]
    size = q.shape[1], tile_pages * page_size
    first_page, end_page = lax.div(visit.first_key, page_size), lax.div(visit.end_key + page_size - 1, page_size)

    def given(head: int, size: tuple[int, int]) -> dict[Node, Array]:
        values = (jnp.broadcast_to(ref[head], size) for ref in row_data[3:])
        fetched = zip(_fetches(problem), values, strict=True)
        return {node: value != 0 if node.dtype == "bool" else value for node, value in fetched}

    @pl.when((step == 0) | (visit.tile != visits[jnp.maximum(step - 1, 0) * fields]))
    def _() -> None:
        means[...] = jnp.zeros(means.shape, "float32")
        for head in range(shape.key_heads):
            sink = jnp.broadcast_to(evaluate([pairs.sink], given(head, (size[0], 1)))[0], (size[0], 1))
            softmax = Softmax.of(sink, pairs.factor)
            shifts[head], totals[head] = softmax.shift, softmax.total

    def keep_own(ref: Ref, head: int, new: Array) -> None:
        """The tile's other tokens keep what they have, even if this sequence holds NaN."""
        token = jnp.broadcast_to(row_data[0][head], new.shape)
        ref[head] = jnp.where((visit.first_token <= token) & (token < visit.end_token), new, ref[head])

    @pl.when(visit.is_lost != 0)
    def _() -> None:
        for head in range(shape.key_heads):
            for ref in means, totals:
                keep_own(ref, head, jnp.full(ref.shape[1:], jnp.nan, "float32"))

    def over_pages(number: Array, act: Callable[[Any], None]) -> None:
        """Start or await the copies of the pages in one tile of keys."""
        start, half = first_page + number * tile_pages, number & 1

        def one(at: Array, _: None) -> None:
            page = table[visit.sequence * table_width + start + at]
            for pages, buffer in zip(sides, buffers, strict=True):
                act(pltpu.make_async_copy(pages.at[page], buffer.at[half, at], arrived.at[half]))

        lax.fori_loop(0, jnp.clip(end_page - start, 0, tile_pages), one, None)

    def fold(number: Array, _: None) -> None:
        over_pages(number + 1, lambda copy: copy.start())
        over_pages(number, lambda copy: copy.wait())
        start = (first_page + number * tile_pages) * page_size
        # Only numbers of 32 bits can be taken apart along the heads.
        stored = [each[number & 1].astype("float32").reshape(size[1], *each.shape[3:]) for each in buffers]
        j = start + lax.broadcasted_iota("int32", size, 1)
        down = start + lax.broadcasted_iota("int32", (size[1], shape.value_width), 0)
        in_use = (visit.first_key <= j) & (j < visit.end_key)
        for head in range(shape.key_heads):
            of_keys, of_values = (2 * head, 2 * head + 1) if problem.layout == "interleaved" else (head, head)
            values = stored[-1][:, of_values, : shape.value_width]
            values = jnp.where((visit.first_key <= down) & (down < visit.end_key), values, 0.0)
            dtype = q.dtype.name if all(each.dtype != "float32" for each in buffers) else "float32"
            keys = storage.with_nan(stored[0][:, of_keys, :], storage.nan_mark(buffers[0]))
            s = matmul(q[head], keys, dtype, 1) * row_data[1][head]
            leaves = {dot(): s, ROW: jnp.broadcast_to(visit.position + row_data[0][head], size), COLUMN: j}
            logits, keep = evaluate([pairs.logit, pairs.keep], given(head, size) | leaves, RULES)
            logits = jnp.where(in_use & keep, logits, -jnp.inf)
            is_masked = size[0] > shape.group or problem.hides_keys
            weighted_sum = functools.partial(_weighted_sum, values, logits != -jnp.inf if is_masked else None, dtype)
            softmax = Softmax(shifts[head], totals[head], pairs.factor)
            softmax, mean = softmax.attend(means[head], logits, along(1), weighted_sum, dtype)
            for ref, new in (means, mean), (shifts, softmax.shift), (totals, softmax.total):
                keep_own(ref, head, new)

    over_pages(jnp.int32(0), lambda copy: copy.start())
    lax.fori_loop(0, lax.div(end_page - first_page + tile_pages - 1, tile_pages), fold, None)
    out[...] = (means[...] * row_data[2][...]).astype(out.dtype)
    lse[...] = Softmax(shifts[...], totals[...], pairs.factor).lse


def _weighted_sum(values: Array, keep: Array | None, dtype: str, p: Array) -> Array:
    out = matmul(p, values, dtype)
    return out if keep is None else masked.unless_masked(out, functools.partial(matmul, dtype=dtype), keep, p, values)
