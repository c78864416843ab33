"""Paged attention on NVIDIA GPUs from Ampere on, for any mixture of decode and prefill in one call."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends.storage import Operands, Pages
from kernfold._attention.backends.triton.launches import paged_tiling, split_kv
from kernfold._attention.backends.triton.launches.shares import Shares
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.paged import Cache, Paged
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._core.jax.dots import product


class Attend(TritonRoutine):
    choices = paged_tiling.CHOICES
    takes_raw = True

    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        q, cache = operands.q, operands.cache
        if any(each.dtype == "float64" for each in jax.tree.leaves((q, cache[:2]))):
            return "it does not take float64"
        shape = _in_coordinates(problem, cache).shape
        return paged_tiling.why_too_wide(shape, problem.layout, cache) or problem.pairs.why_not_in_a_kernel()

    def configure(self, problem: Paged, operands: Operands) -> Config:
        cache, sequences = operands.cache, operands.sequences
        return split_kv.configure(
            _in_coordinates(problem, cache), cache, operands.q.shape[0], sequences.table, self.site.gpu or (80, 1)
        )

    def run(self, problem: Paged, config: Config, operands: Operands, *given: Array) -> tuple[Array, Array]:
        return self.or_else(problem, functools.partial(self._attend, problem, config), operands, raw=given)

    def finish(self, problem: Paged, operands: Operands, *begun: Array) -> tuple[Array, Array]:
        """Complete another kernel's out and lse, given a flag for each sequence that it has done."""
        config, gpu = self.configure(problem, operands), self.site.gpu or (80, 1)
        out, lse = split_kv.paged_attention(self.launch, gpu, problem, config, *operands, begun=begun)
        return out, lse

    def shares(self, problem: Paged, token_rows: int, teams: int, team_rows: int, columns: int) -> Shares:
        """The launches round another kernel, whose teams take this many rows and keys at a time."""
        return Shares(self.launch, problem, token_rows, teams, team_rows, columns)

    def _attend(self, problem: Paged, config: Config, operands: Operands, *given: Array) -> tuple[Array, Array]:
        q, cache, sequences, reach, tables = operands
        dtype, gpu = q.dtype, self.site.gpu or (80, 1)
        if isinstance(cache.k_pages, TurboQuantPages):
            q = product("thd,fd->thf", q, _basis(cache.k_pages), "float32")
        own, arrays = _in_coordinates(problem, cache), (q, cache, sequences, reach, tables, given)
        out, lse = split_kv.paged_attention(self.launch, gpu, own, config, *arrays)
        if isinstance(cache.value_pages, TurboQuantPages):
            basis = _basis(cache.value_pages)[:, : problem.shape.value_width]
            out = product("thf,fd->thd", out, basis, "float32").astype(dtype)
        return out, lse


def _basis(pages: TurboQuantPages) -> Array:
    """The basis, with a row for each bit of the codes' bytes."""
    width = pages.shape[-1]
    return jnp.pad(pages.basis.reshape(-1, width, width), [(0, 0), (0, -width % 8), (0, 0)]).reshape(-1, width)


def _in_coordinates(problem: Paged, cache: Cache[Pages]) -> Paged:
    """The kernels attend to TurboQuant's coordinates, which have a width of their own."""

    def width(pages: Pages, plain: int) -> int:
        return 8 * pages.codes.shape[-1] * (1 + pages.unbiased) if isinstance(pages, TurboQuantPages) else plain

    shape = problem.shape
    keys, values = width(cache.k_pages, shape.width), width(cache.value_pages, shape.value_width)
    return problem._replace(shape=shape._replace(width=keys, value_width=values))
