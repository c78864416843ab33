"""Paged attention on one device's shards: its pages, its heads and, in a decode step, its sequences."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends.storage import Operands, Pages
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.dispatch.ops import OPS
from kernfold._attention.dispatch.primitive import localized
from kernfold._attention.problems.dense import COLUMN, both, lookup
from kernfold._attention.problems.paged import Cache, Paged, Sequences
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.ir.graph import apply
from kernfold._core.jax.sharding import Split
from kernfold._core.jax.softmax import Softmax
from kernfold._core.options import Options
from kernfold._core.sizes import Sizes


def attend(options: Options, problem: Paged, operands: Operands, given: tuple[Array, ...]) -> tuple[Array, Array]:
    """out and lse. The problem's lookups are not located yet, since each device has its own part of the tables.

    `given` has the caller's lengths and any starts, for a kernel that checks them itself.
    """
    key_heads, tokens = problem.shape.key_heads, "b h" if problem.is_decode else "t h"
    pages = "p . h" if key_heads > 1 else "p"
    codes = TurboQuantPages._make([pages, pages, "", ""])
    k_pages, v_pages = (codes if isinstance(x, TurboQuantPages) else pages for x in operands.cache[:2])
    of_cache: Cache[Pages] = Cache._make([k_pages, v_pages, "h", "h"])
    labels = (
        Operands._make([tokens, of_cache, Sequences._make(["b", "b", ""]), "", "b h"]),
        "h",
        ("b", "")[: len(given)],
    )
    # An array as long as the KV heads keeps a split from parting an interleaved key and its value.
    arrays = operands, jnp.zeros(key_heads, bool), given
    # If one mesh axis splits the pages and the sequences, the queries travel, since they are far smaller.
    splittable = "p b h" if problem.is_decode else "p h"
    return sharded(_on_shard, options, problem, arrays, labels, [tokens] * 2, splittable, merged="p")


def _on_shard(
    options: Options, problem: Paged, split: Split, own: Operands, key_heads: Array, given: tuple[Array, ...]
) -> tuple[Array, Array]:
    q, cache, sequences, reach, tables = own
    if split("p"):
        problem, sequences, tables = _on_own_pages(problem, split, cache.k_pages.shape[:2], sequences, list(tables))
    count, shapes = sequences.table.shape[0], tuple(table.shape for table in tables)
    shape = problem.shape._replace(batch=(count,), heads=q.shape[1], key_heads=len(key_heads), tables=shapes)
    problem = problem._replace(pairs=localized(problem.pairs.located(shape)), shape=shape)
    sizes = Sizes((shape.heads,), q.shape[0], sequences.table.shape[1] * cache.k_pages.shape[1])
    matrices = [table.reshape(shape.matrix(at)) for at, table in enumerate(tables)]
    own = Operands(q, cache, sequences._replace(starts=sequences.starts[: count + 1]), reach, matrices)
    out, lse = routines.run(OPS["paged_attention"], options, problem, sizes, [own], () if split("p") else given)
    if not split("p"):
        return out, lse
    whole, out = Softmax.of(lse[..., None]).merged_across_devices(out, split("p"))
    return out, whole.lse[..., 0]


def _on_own_pages(
    problem: Paged, split: Split, pages: Sequence[int], sequences: Sequences, tables: list[Array]
) -> tuple[Paged, Sequences, list[Array]]:
    """Mask the keys on other devices' pages. The first device alone has the sinks."""
    (count, size), pairs = pages, problem.pairs
    first = split.start("p", count)
    local = sequences.table - first
    entry = apply("minimum", apply("maximum", COLUMN, 0) // size, local.shape[1] - 1)
    pairs = dataclasses.replace(pairs, keep=both(pairs.keep, lookup(len(tables), [entry], "bool")))
    if pairs.sink.op == "lookup":
        tables[pairs.sink.attr] = jnp.where(first == 0, tables[pairs.sink.attr], -jnp.inf)
    tables.append(((local >= 0) & (local < count))[:, None])
    return problem._replace(pairs=pairs, is_banded=False), sequences._replace(table=local.clip(0, count - 1)), tables
