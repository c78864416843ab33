"""The definition of paged attention: one token at a time, against its whole row of the page table, in float64."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends import storage
from kernfold._attention.backends.reference.dense import widened
from kernfold._attention.backends.storage import BothPages, Pages
from kernfold._attention.backends.tile import Tile
from kernfold._attention.problems.paged import Cache, Layout, Paged, Sequences
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import product


class Attend(Routine):
    def run(self, problem: Paged, config: Config, operands: storage.Operands) -> tuple[Array, Array]:
        q, cache, sequences, _, tables = operands
        shape, pairs = problem.shape, widened(problem.pairs)
        keys = jnp.arange(sequences.table.shape[1] * cache.k_pages.shape[1], dtype="int32")

        def vectors(stored: Array, pages: Pages, scale: Array | None) -> Array:
            stored, basis = stored.astype("float64"), storage.basis(pages)
            stored = stored if basis is None else product("jgf,fd->jgd", stored, basis, "float64")
            return jnp.repeat(stored if scale is None else stored * scale[:, None], shape.group, 1)

        def attend(arguments: tuple[Array, ...]) -> tuple[Array, Array]:
            query, sequence, position, is_token = arguments
            place, in_use = storage.locate(cache, sequences, sequence, keys, is_token)
            k, v = storage.read(cache, problem.layout, place)
            k = vectors(
                storage.with_nan(k.astype("float64"), storage.nan_mark(cache.k_pages)), cache.k_pages, cache.k_scale
            )
            v = vectors(v, cache.value_pages, cache.v_scale)[..., : shape.value_width]
            tile = Tile(pairs, shape, tables, (sequence, 0, position, 0), (1, shape.heads, 1, len(keys)))
            logits = tile.logits(product("hd,jhd->hj", query, k, "float64")[None, :, None])[0, :, 0]
            logits = jnp.where(in_use, logits, -jnp.inf)
            sink = jnp.broadcast_to(jnp.reshape(tile.sink, (-1, 1)), (shape.heads, 1))
            every = pairs.factor * jnp.concatenate([logits, sink], -1)
            counts = (logits != -jnp.inf).T[..., None]
            out = jnp.where(counts, jax.nn.softmax(every)[:, :-1].T[..., None] * v, 0).sum(0)
            return out.astype(q.dtype), jax.nn.logsumexp(every, -1).astype(shape.accumulator)

        return storage.nan_where_lost(sequences, *lax.map(attend, (q, *storage.owners(sequences, len(q)))))


class Append(Routine):
    def run(
        self, problem: Layout, config: Config, cache: Cache[Pages], sequences: Sequences, k: Array, v: Array | None
    ) -> BothPages:
        def append(pages: BothPages, token: tuple[storage.Place, Array, Array | None]) -> tuple[BothPages, None]:
            place, k, v = jax.tree.map(lambda each: each[None], token)
            return storage.write(Cache(*pages, *cache[2:]), problem, place, k, v, "float64"), None

        return lax.scan(append, cache[:2], storage.destinations(cache, sequences, k, v))[0]
