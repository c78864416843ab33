"""Paged attention on Hopper GPUs: which kernel takes a call. Pallas is imported on first use."""

from __future__ import annotations

import abc
import functools
from typing import Any

from jax import Array

from kernfold._attention.backends.pallas import paged as tpu
from kernfold._attention.backends.storage import Operands
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.paged import Paged
from kernfold._core.dispatch.backend import Choices, Config, Site
from kernfold._core.dispatch.kernel_routine import KernelRoutine
from kernfold._core.hopper.support import why_no_mosaic_gpu, why_not_hopper
from kernfold._core.jax.fallback import only_if
from kernfold._core.options import Options


class Kernel(abc.ABC):
    """It is asked only about calls whose queries and pages have one dtype of 16 bits."""

    choices: Choices = {}

    @abc.abstractmethod
    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None: ...

    def why_slower(self, problem: Paged, operands: Operands) -> str | None:
        """Why Triton's kernel would be faster."""
        return None

    def configure(self, problem: Paged, operands: Operands) -> Config:
        return {}

    @abc.abstractmethod
    def attend(self, site: Site, problem: Paged, config: Config, operands: Operands) -> tuple[Array, Array]:
        """Return out and lse."""


# A call goes to the first that supports it.
_KERNELS: tuple[Kernel, ...] = ()


def _kernel_for(problem: Paged, operands: Operands) -> Kernel:
    return next(each for each in _KERNELS if not each.why_unsupported(problem, operands))


class Attend(KernelRoutine):
    # Wisdom is checked by the backend's name, whatever its device.
    choices = {key: values for each in (*_KERNELS, tpu.Attend) for key, values in each.choices.items()}

    def at(self, site: Site) -> Any:
        return tpu.Attend(self.fallback, site) if site.platform == "tpu" else super().at(site)

    def why_unavailable(self) -> str | None:
        return why_no_mosaic_gpu()

    def why_not_by_default(self, options: Options, problem: Paged, operands: Operands) -> str | None:
        if reason := super().why_not_by_default(options, problem, operands) or self.why_not_here():
            return reason
        if reason := _why_no_kernel(problem, operands):
            return reason
        kernel = _kernel_for(problem, operands)
        if any(value not in kernel.choices.get(key, ()) for key, value in options.config or ()):
            return "config is one for another backend"
        return None if options.config else kernel.why_slower(problem, operands)

    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        return _why_no_kernel(problem, operands) or why_not_hopper(self.site)

    def configure(self, problem: Paged, operands: Operands) -> Config:
        return _kernel_for(problem, operands).configure(problem, operands)

    def run(self, problem: Paged, config: Config, operands: Operands) -> tuple[Array, Array]:
        attend = functools.partial(_kernel_for(problem, operands).attend, self.site, problem, config)
        # Even a named kernel is staged, since JAX cannot lower its counters from within a custom derivative.
        is_expected = self.site.expected or (lambda lowering: True)
        return only_if(is_expected, attend, functools.partial(self.fallback.by_default, problem), operands)


def _why_no_kernel(problem: Paged, operands: Operands) -> str | None:
    dtype, sides = problem.shape.dtype, operands.cache.sides
    if dtype not in ("float16", "bfloat16") or any(isinstance(x, TurboQuantPages) or x.dtype != dtype for x in sides):
        return "on a GPU it takes queries and pages that are all float16 or all bfloat16"
    reasons = [each.why_unsupported(problem, operands) for each in _KERNELS]
    if all(reasons):
        return ", and ".join(filter(None, reasons)) or "it has no kernel for a GPU"
    return problem.pairs.why_not_in_a_kernel()
