"""NSA's selected attention and its gradient on NVIDIA GPUs from Ampere on, by query or by block.

By query, every query reads all of its keys, at the rate of the L2 cache. By block, the visits are sorted, so a block is
read once for all of them. Each visit then writes its own part of the result, a chunk of tokens at a time.

A block's later keys still enter its matmuls, as 0 · value, and its sums may overflow before they are normalized. So a
list that may have met either goes by query.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends import lists
from kernfold._attention.backends.lists import Floats, Pair
from kernfold._attention.backends.triton.launches import source
from kernfold._attention.problems.sparse import Selected
from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._core.jax.indexing import sparse_indices
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.runtime.launch import InPlace, Kernel, Output, Strided
from kernfold._core.sizes import ceil_div

_PREFIXES = "", "backward_"
_CHOICES = {"by_block": (0, 1), "tile": (16, 32, 64, 128), "warps": (1, 2, 4, 8), "stages": range(1, 10)}
_MERGED_ROWS = 16
# One program looks at this many lists, where few are to go by query.
_SPAN = 64


class Attend(TritonRoutine):
    choices = {
        **{prefix + key: values for prefix in _PREFIXES for key, values in _CHOICES.items()},
        "run": tuple(2**power for power in range(2, 11)),
        "megabytes": tuple(2**power for power in range(13)),
    }

    def why_unsupported(self, problem: Selected, q: Array, k: Array, v: Array, blocks: Array, _: Array) -> str | None:
        if q.dtype == "float64":
            return "it does not take float64"
        if not v.shape[3] or max(k.shape[3], v.shape[3]) > 256:
            return f"a head has {'more than 256' if v.shape[3] else 'no'} components"
        if q.dtype == "float32" and max(k.shape[3], v.shape[3]) > 128:
            return "its float32 kernels take minutes to compile for heads of more than 128 components"
        pieces = _size(problem, k) // _held(_size(problem, k), _max_keys(k, v))
        counts = math.prod(q.shape[:3]), math.prod(k.shape[:3]), blocks.size * pieces
        if max(*counts, blocks.shape[3] * _size(problem, k)) >= 2**30:
            return "there are 2**30 or more queries, keys or listed blocks"
        return None

    def configure(self, problem: Selected, q: Array, k: Array, v: Array, blocks: Array, scale: Array) -> Config:
        group, held = q.shape[2] // k.shape[2], _held(_size(problem, k), _max_keys(k, v))
        visitors = q.shape[1] * blocks.shape[3] * group // ceil_div(k.shape[1], problem.block_size)
        by_block, tile = held >= 16 and visitors >= 64, min(_max_keys(k, v), 64)
        # A part goes to memory and back, while keys come from the L2 cache.
        by_query = (0, 32, 2, 3) if group <= 16 and tile == 64 else (0, tile, 4, 3)
        forward = (1, tile, 4, 5) if by_block and 8 * group <= held else by_query
        backward = by_block, tile // 2, 4, 3
        config = {
            prefix + key: int(value)
            for prefix, values in zip(_PREFIXES, (forward, backward), strict=True)
            for key, value in zip(_CHOICES, values, strict=True)
        }
        return config | {"run": max(min(1024 // padded(group, 1), 256), 4), "megabytes": 512}

    def run(self, problem: Selected, config: Config, q: Array, k: Array, v: Array, blocks: Array, scale: Array) -> Pair:

        def plain(blocks: Array, floats: Floats) -> Pair:
            return self.fallback.by_default(problem, *floats[:3], blocks, floats[3])

        def forward(blocks: Array, floats: Floats, _saving: bool) -> tuple[Pair, Pair]:
            losses, main = lists.losses(blocks), _Pass(self, problem, config, "", blocks, floats)
            out, shift, total = results = main.forward(losses)
            if config["by_block"]:
                careful = _Pass(self, problem, _by_query(config, ""), "", blocks, floats)
                is_spoiled = jnp.isnan(total).reshape(*blocks.shape[:3], -1).any(-1)
                out, shift, total = careful.of_some("forward_of_some", [blocks, losses], is_spoiled, results)
            return (out, shift + jnp.log(total)), (shift, 1 / total)

        def backward(blocks: Array, floats: Floats, saved: Pair, results: Pair, cotangents: Pair) -> Floats:
            if self.site.deterministic:  # The kernels add to dk and dv in no fixed order.
                return jax.vjp(functools.partial(plain, blocks), floats)[1](cotangents)[0]
            (_, k, v, scale), (d_out, d_lse) = floats, cotangents
            delta = (results[0].astype("float32") * d_out).sum(-1) - d_lse
            blocks = lists.without_unused(blocks, ~jnp.isfinite(delta), cotangents)
            dq, dk, dv = self._backward(problem, config, blocks, floats, d_out, (*saved, delta))
            # A key that no query sees may hold NaN.
            return dq, (dk * scale).astype(k.dtype), dv.astype(v.dtype), jnp.where(dk == 0, 0, dk * k).sum()

        return with_kernels(plain, forward, backward, blocks, (q, k, v, scale), self.site.expected)

    def _backward(
        self, problem: Selected, config: Config, blocks: Array, floats: Floats, d_out: Array, rows: tuple[Array, ...]
    ) -> Sequence[Array]:
        main = _Pass(self, problem, config, "backward_", blocks, floats)
        if not main.has_later_keys:
            return main.backward(d_out, rows)
        is_spoiled = ~(jnp.isfinite(rows[1]) & jnp.isfinite(rows[2])).reshape(*blocks.shape[:3], -1).all(-1)
        chosen = (is_spoiled | main.is_beside_nan(floats[1])) & (blocks >= 0).any(-1)
        main = _Pass(self, problem, config, "backward_", jnp.where(chosen[..., None], -1, blocks), floats)
        careful = _Pass(self, problem, _by_query(config, "backward_"), "backward_", blocks, floats)
        inputs = Strided(d_out, 2), rows, blocks
        return careful.of_some("backward_of_some", inputs, chosen, main.backward(d_out, rows))


def _by_query(config: Config, prefix: str) -> Config:
    """A configuration that goes by query, with a tile that compiles quickly."""
    return {**config, **{prefix + key: value for key, value in zip(_CHOICES, (0, 32, 4, 1), strict=True)}}


def _size(problem: Selected, k: Array) -> int:
    return min(problem.block_size, padded(min(k.shape[1], problem.block_size)))


def _max_keys(k: Array, v: Array) -> int:
    """A tile of this many keys and values takes at most 32 KB."""
    return 64 if (padded(k.shape[3]) + padded(v.shape[3])) * k.dtype.itemsize <= 512 else 32


def _held(size: int, most: int) -> int:
    """A block is held in equal pieces of this many keys."""
    return max(count for count in range(1, most + 1) if size % count == 0)


class _Pass:
    def __init__(
        self, routine: Attend, problem: Selected, config: Config, prefix: str, blocks: Array, floats: Floats
    ) -> None:
        self._launch, self._floats, (q, k, v, scale) = routine.launch, floats, floats
        self._by_block, tile, self._warps, self._stages = (config[prefix + key] for key in _CHOICES)
        (items, queries, heads, _), (keys, key_heads) = q.shape, k.shape[1:3]
        group, size, self._tokens = heads // key_heads, _size(problem, k), items * queries
        rows, columns = min(padded(group), _max_keys(k, v)), tile
        if self._by_block:
            held = _held(size, _max_keys(k, v))
            pieces = jnp.arange(size // held, dtype="int32")
            blocks = (blocks[..., None] * len(pieces) + pieces).reshape(*blocks.shape[:3], -1)
            last = jnp.arange(keys - queries, keys, dtype="int32")[:, None, None] if problem.causal else keys - 1
            blocks, size = jnp.where((blocks >= 0) & (blocks <= last // held), blocks, -1), held
            rows, columns = tile, padded(held)
        self.has_later_keys, self._size = bool(self._by_block) and problem.causal and size > 1, size
        self._blocks, self._block_count, listed = blocks, ceil_div(keys, size), blocks.shape[3]
        self._targets = items * key_heads * self._block_count
        token_bytes = heads * listed * (max(k.shape[3], v.shape[3]) * q.dtype.itemsize + 8)
        chunks = min(ceil_div(self._tokens * token_bytes, config["megabytes"] << 20), 2**31 // (self._targets + 1))
        self._chunk = ceil_div(self._tokens, max(chunks, 1))
        self._lists = self._tokens * key_heads * ceil_div(group, rows)
        self._runs = ceil_div(self._chunk * key_heads * listed, config["run"])
        self._parts = self._chunk * heads * listed
        self._inputs = *(Strided(each, fixed_axes=2) for each in (q, k, v)), scale, (queries, keys)
        constants = {
            **{"KEY_HEADS": key_heads, "GROUP": group, "CAUSAL": problem.causal, "SIZE": size, "LISTED": listed},
            **{"ROWS": rows, "COLUMNS": columns, "RUN": config["run"], "MERGED_ROWS": _MERGED_ROWS, "SPAN": _SPAN},
            **{name: (each.shape[3], padded(each.shape[3])) for name, each in (("K", k), ("V", v))},
            **{"FACTOR": 1.0, "IEEE": True},
        }
        self._text = source.module(constants, "selected")

    def _run(self, name: str, programs: int, *arguments: object) -> list[Array]:
        """Launch a kernel that reads q, k and v."""
        return self._launch(Kernel(self._text, name, programs, self._warps, self._stages), *self._inputs, *arguments)

    def _merge(self, name: str, *arguments: object) -> list[Array]:
        programs = ceil_div(self._chunk * self._floats[0].shape[2], _MERGED_ROWS)
        return self._launch(Kernel(self._text, name, programs, warps=4, stages=1), *arguments)

    def _in_chunks(self, step: Callable[..., list[Array]], results: list[Array]) -> list[Array]:
        """Repeat `step(order, chunk, results)`. Visits are sorted by chunk and block, and padding comes last."""
        item, query, head, _ = sparse_indices(self._blocks.shape)
        target = (item * head.size + head) * self._block_count + self._blocks
        chunk = (item * query.size + query) // self._chunk
        targets = (chunk * (self._targets + 1) + jnp.where(self._blocks < 0, self._targets, target)).ravel()
        order = *lax.sort_key_val(targets, jnp.arange(targets.size, dtype="int32")), self._targets
        chunks = jnp.arange(ceil_div(self._tokens, self._chunk), dtype="int32")
        sizes = self._chunk, self._tokens
        return lax.scan(lambda results, chunk: (step(order, (chunk, *sizes), results), None), results, chunks)[0]

    def is_beside_nan(self, array: Array) -> Array:
        """For each list, whether k or v has a number that is not finite in the block of the list's own token."""
        queries, keys, size = self._blocks.shape[1], array.shape[1], self._size
        first = max(keys - queries, 0) // size * size
        is_bad = jnp.pad(~jnp.isfinite(array[:, first:]).all(-1), [(0, 0), (0, -keys % size), (0, 0)])
        own = jnp.maximum(jnp.arange(keys - queries, keys, dtype="int32") - first, 0) // size
        return is_bad.reshape(array.shape[0], -1, size, array.shape[2]).any(2)[:, own]

    def of_some(self, name: str, inputs: Sequence[object], chosen: Array, results: Sequence[Array]) -> list[Array]:
        """Run a kernel by query on the chosen lists alone, in place in `results`."""
        programs = jnp.repeat(jnp.swapaxes(chosen, 1, 2).ravel(), self._lists // chosen.size).astype("int8")
        return self._run(
            name, ceil_div(self._lists, _SPAN), *inputs, programs, self._lists, tuple(map(InPlace, results))
        )

    def forward(self, losses: Array) -> list[Array]:
        """Return out, and each row's shift and total."""
        q, _, v, _ = self._floats
        each_row = Output(q.shape[:3], "float32")
        outputs = Output((*q.shape[:3], v.shape[3]), q.dtype.name), each_row, each_row
        if not self._by_block:
            return self._run("forward_by_query", self._lists, self._blocks, losses, outputs)
        scratch = Output((self._parts, v.shape[3]), q.dtype.name), Output((self._parts, 2), "float32")

        def step(order: object, chunk: object, results: list[Array]) -> list[Array]:
            parts = self._run("forward_by_block", self._runs, order, chunk, *scratch)
            return self._merge("merge_parts", *parts, self._blocks, losses, chunk, tuple(map(InPlace, results)))

        return self._in_chunks(step, [lax.empty(each.shape, each.dtype) for each in outputs])

    def backward(self, d_out: Array, rows: tuple[Array, ...]) -> list[Array]:
        """Return dq, and in float32 dk without the scale and dv."""
        q, k, v, _ = self._floats
        given, sums = (Strided(d_out, 2), rows), [jnp.zeros(each.shape, "float32") for each in (k, v)]
        if not self._by_block:
            return self._run(
                "backward_by_query", self._lists, *given, self._blocks, (Output.like(q), *map(InPlace, sums))
            )
        scratch = Output((self._parts, q.shape[3]), q.dtype.name)

        def step(order: object, chunk: object, results: list[Array]) -> list[Array]:
            dq, *sums = map(InPlace, results)
            parts, dk, dv = self._run("backward_by_block", self._runs, *given, order, chunk, scratch, *sums)
            return [*self._merge("add_parts", parts, self._blocks, chunk, dq), dk, dv]

        return self._in_chunks(step, [lax.empty(q.shape, q.dtype), *sums])
