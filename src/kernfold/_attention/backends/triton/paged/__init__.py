"""NVIDIA GPUs from Ampere on. Sequences with few new tokens take a short tile, and the others a tall one."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kernfold._attention.backends import storage
from kernfold._attention.backends.runs import Runs
from kernfold._attention.backends.triton.paged import launch, tiling
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.dense import Shape
from kernfold._attention.problems.paged import Cache, Paged
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._core.jax.dots import product
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import Output
from kernfold._core.sizes import ceil_div

# The keys of a short sequence, and the programs for each multiprocessor that are many.
_SHORT, _MANY = 256, 12


class Attend(TritonRoutine):
    choices = tiling.CHOICES

    def why_unsupported(self, problem: Paged, *arrays: Any) -> str | None:
        q, cache, *_ = arrays
        if any(each.dtype == "float64" for each in jax.tree.leaves((q, cache[:2]))):
            return "it does not take float64"
        shape = _in_coordinates(problem, cache)
        return tiling.why_too_wide(shape, problem.layout, cache) or problem.pairs.why_not_in_a_kernel()

    def configure(self, problem: Paged, *arrays: Any) -> Config:
        _, cache, sequences, *_ = arrays
        shape, architecture = _in_coordinates(problem, cache), self.site.architecture
        (count, length), (pages, size) = sequences.table.shape, cache.k_pages.shape[:2]
        # The lengths are traced. But the table bounds each, and unless pages are shared the cache bounds their mean.
        are_short = min(length, pages / max(count, 1)) * size <= _SHORT
        are_many = count * shape.key_heads >= _MANY * (self.site.gpu or (80, 1))[1]
        is_plain = problem.is_banded and not any(node.op == "fetch" and node.axes for node in problem.pairs.nodes)
        tilings = tiling.defaults(shape, problem.layout, cache, architecture, is_plain, are_many and are_short)
        return tiling.as_config(*tilings)

    def run(self, problem: Paged, config: Config, *arrays: Any) -> tuple[Array, Array]:
        return self.or_else(problem, functools.partial(self._attend, problem, config), *arrays)

    def _attend(self, problem: Paged, config: Config, *arrays: Any) -> tuple[Array, Array]:
        q, cache, sequences, reach, tables = arrays
        shape, tokens, dtype = _in_coordinates(problem, cache), len(q), q.dtype
        k_basis, v_basis = _basis(cache.k_pages), _basis(storage.value_pages(cache))
        if k_basis is not None:
            q = product("thd,fd->thf", q, k_basis, "float32")
        gpu = self.site.gpu or (80, 1)
        given = q, cache, (sequences.table,), reach, tables, gpu, self.launch
        call = launch.Call(problem.pairs, shape, problem.layout, *given)
        runs = Runs.of(sequences, tokens, reach, problem.is_decode)
        each_row = Output(q.shape[:2], "float32")
        out = Output((*q.shape[:2], shape.value_width), dtype.name if v_basis is None else "float32")
        results: Any = out, each_row, each_row

        short, tall = tiling.from_config(config)
        band, entries = 1 if problem.is_decode else tiling.band(shape, short), len(runs.tokens)
        most = tiling.most_short_tokens(shape, short)
        if not problem.is_decode and tokens > most:
            is_tall, height = runs.tokens > most, tiling.band(shape, tall)
            own = runs._replace(tokens=jnp.where(is_tall, runs.tokens, 0))
            bands = tokens // height + min(entries, tokens // (most + 1))
            results = launch.attend(call._replace(has_full_tiles=problem.is_banded), own, tall, height, bands, results)
            runs = runs._replace(tokens=runs.tokens - own.tokens)
        bands = min(tokens, entries * ceil_div(most, band), ceil_div(tokens, band) + entries)
        out, shift, log_sum = launch.attend(call, runs, short, band, bands, results)
        if v_basis is not None:
            out = product("thf,fd->thd", out, v_basis[:, : problem.shape.value_width], "float32").astype(dtype)
        return out, problem.pairs.factor * shift + log_sum


def _basis(pages: Any) -> Array | None:
    """With a row for each bit of the codes' bytes."""
    if not isinstance(pages, TurboQuantPages):
        return None
    width = pages.shape[-1]
    return jnp.pad(pages.basis.reshape(-1, width, width), [(0, 0), (0, -width % 8), (0, 0)]).reshape(-1, width)


def _in_coordinates(problem: Paged, cache: Cache) -> Shape:
    def width(pages: Any, plain: int) -> int:
        return 8 * pages.codes.shape[-1] * (1 + pages.unbiased) if isinstance(pages, TurboQuantPages) else plain

    shape = problem.shape
    return shape._replace(
        width=width(cache.k_pages, shape.width), value_width=width(storage.value_pages(cache), shape.value_width)
    )
