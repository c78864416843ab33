"""Paged attention on Hopper GPUs: which kernel takes a call. Pallas is imported on first use."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import Any

from jax import Array

from kernfold._attention.backends.pallas import paged as tpu
from kernfold._attention.backends.storage import Operands
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.paged import Paged
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.dispatch.kernel_routine import KernelRoutine
from kernfold._core.hopper.support import why_no_mosaic_gpu, why_not_hopper
from kernfold._core.jax.fallback import only_if
from kernfold._core.lengths import greater
from kernfold._core.options import Options
from kernfold._core.runtime import triton

# Fewer new tokens of a sequence would leave too much of the prefill kernel's tile idle.
_LONG_RUN = 96
_Results = tuple[Array, Array]


class Kernel(abc.ABC):
    """It is asked only about calls whose queries and pages have one dtype of 16 bits."""

    @abc.abstractmethod
    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None: ...

    def why_slower(self, site: Site, problem: Paged, operands: Operands) -> str | None:
        """Why Triton's kernel would be faster."""
        return None

    @abc.abstractmethod
    def attend(self, split_kv: Any, problem: Paged, operands: Operands, *given: Array) -> _Results:
        """Return out and lse. `split_kv` is at the call's site, and `given` has the caller's lengths and starts."""


class _Prefill(Kernel):
    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        shape, cache = problem.shape, operands.cache
        if problem.is_decode or not problem.is_banded:
            return "its prefill kernel takes q_starts, and no mask"
        if problem.layout == "latent" or any(width > 256 or width % 8 for width in (shape.width, shape.value_width)):
            return "its prefill kernel takes keys and values of a multiple of 8 components, up to 256"
        if cache.k_pages.shape[1] % 8 or cache.k_scale is not None or cache.v_scale is not None:
            return "its prefill kernel takes pages of a multiple of 8 tokens, with no scale"
        if greater(operands.q.shape[0], 64 * shape.value_width) * shape.heads >= 2**30:
            return "the indices of its prefill kernel would not fit in 32 bits"
        return "its prefill kernel leaves the short runs to one in Triton" if triton.why_unavailable() else None

    def why_slower(self, site: Site, problem: Paged, operands: Operands) -> str | None:
        # Nearly every sequence may be decoding, with one token.
        tokens = operands.q.shape[0] - operands.sequences.table.shape[0]
        if tokens < _LONG_RUN or tokens * problem.shape.heads < _LONG_RUN * (site.gpu or (90, 1))[1]:
            return "there are too few new tokens to fill the GPU, and triton splits their keys"
        return None

    def attend(self, split_kv: Any, problem: Paged, operands: Operands, *given: Array) -> _Results:
        from kernfold._attention.backends.pallas.hopper import prefill

        return split_kv.finish(problem, operands, *prefill.attend(split_kv.site, problem, operands, _LONG_RUN))


class _Latent(Kernel):
    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        shape, cache, (sequences, entries) = problem.shape, operands.cache, operands.sequences.table.shape
        if problem.layout != "latent" or shape.key_heads > 1:
            return "its latent kernel takes a latent cache with one KV head"
        if shape.value_width not in (128, 256, 384, 512) or shape.width - shape.value_width not in (0, 64):
            return "its latent kernel takes values of 128, 256, 384 or 512 components, and keys of 0 or 64 more"
        if cache.k_pages.shape[1] % 8 or cache.k_scale is not None or cache.v_scale is not None:
            return "its latent kernel takes pages of a multiple of 8 tokens, with no scale"
        tokens, keys, heads = operands.q.shape[0], entries * cache.k_pages.shape[1], shape.heads + 7
        if greater((keys + tokens + 64) * heads, (sequences + 2 + tokens * heads // 64) * (keys // 64 + 2)) >= 2**30:
            return "the indices of its latent kernel would not fit in 32 bits"
        return "its latent kernel is planned by one in Triton" if triton.why_unavailable() else None

    def why_slower(self, site: Site, problem: Paged, operands: Operands) -> str | None:
        rows, sequences = operands.q.shape[0] * problem.shape.heads, operands.sequences.table.shape[0]
        if not problem.is_banded and rows <= 32 * sequences:
            return "with so few heads triton is as fast, and needs no launch to list the pages that a mask leaves"
        return None

    def attend(self, split_kv: Any, problem: Paged, operands: Operands, *given: Array) -> _Results:
        from kernfold._attention.backends.pallas.hopper import latent

        return latent.attend(split_kv.site, split_kv.shares, problem, operands, given)


# A call goes to the first that supports it.
_KERNELS: tuple[Kernel, ...] = (_Latent(), _Prefill())


def _kernel_for(problem: Paged, operands: Operands) -> Kernel:
    return next(each for each in _KERNELS if not each.why_unsupported(problem, operands))


@dataclasses.dataclass(frozen=True)
class Attend(KernelRoutine):
    # Triton's routine, which plans for a kernel or finishes what it leaves.
    split_kv: Any = None
    # Wisdom is checked by the backend's name, whatever its device.
    choices = tpu.Attend.choices
    takes_raw = True

    def at(self, site: Site) -> Any:
        return tpu.Attend(self.fallback, site) if site.platform == "tpu" else super().at(site)

    def why_unavailable(self) -> str | None:
        return why_no_mosaic_gpu()

    def why_not_by_default(self, options: Options, problem: Paged, operands: Operands) -> str | None:
        if reason := super().why_not_by_default(options, problem, operands) or self.why_not_here():
            return reason
        if reason := _why_no_kernel(problem, operands):
            return reason
        if options.config:
            return "config is one for another backend"
        return _kernel_for(problem, operands).why_slower(self.site, problem, operands)

    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        return _why_no_kernel(problem, operands) or why_not_hopper(self.site)

    def run(self, problem: Paged, config: Config, operands: Operands, *given: Array) -> _Results:
        attend = functools.partial(_kernel_for(problem, operands).attend, self.split_kv.at(self.site), problem)
        # Even a named kernel is staged, since JAX cannot lower its counters from within a custom derivative.
        is_expected = self.site.expected or (lambda lowering: True)
        return only_if(is_expected, attend, lambda own, *_: self.fallback.by_default(problem, own), operands, *given)


def _why_no_kernel(problem: Paged, operands: Operands) -> str | None:
    dtype, sides = problem.shape.dtype, operands.cache.sides
    if dtype not in ("float16", "bfloat16") or any(isinstance(x, TurboQuantPages) or x.dtype != dtype for x in sides):
        return "on a GPU it takes queries and pages that are all float16 or all bfloat16"
    reasons = [each.why_unsupported(problem, operands) for each in _KERNELS]
    if all(reasons):
        return ", and ".join(filter(None, reasons))
    return problem.pairs.why_not_in_a_kernel()
