"""AMD GPUs: the template as HIP C++, compiled by hiprtc. It is the same for wavefronts of 32 and 64 lanes."""

from __future__ import annotations

import functools

import numpy as np

from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import hip
from kernfold._core.runtime.native import Hardware, Program
from kernfold._pairwise.backends import tiled_matmul
from kernfold._pairwise.backends.base import FormulaKernel, Job
from kernfold._pairwise.backends.gpu import CUDA_LIKE, SHARED_BYTES, GpuBackend, GpuKernel, why_beyond
from kernfold._pairwise.problems.problem import NUMBERS

_PREAMBLE = """\
#undef INFINITY
#undef NAN
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
"""
# So many bytes of a kernel's arguments are set aside for a formula's numbers.
_INLINE_BYTES = 512

DIALECT = CUDA_LIKE._replace(
    preamble=CUDA_LIKE.preamble + _PREAMBLE,
    outlined="__device__ __attribute__((noinline))",
    shared="__shared__ __attribute__((aligned(16))) {type} {name}[{count}];",
    operations={
        ("in_every_lane", "bool"): "__all({0})",
        ("fast_exp2", "float32"): "__builtin_amdgcn_exp2f({0})",
        ("fast_rsqrt", "float32"): "rsqrtf({0})",
        ("fast_rsqrt", "float64"): "rsqrt({0})",
    },
)


class HipKernel(GpuKernel):
    dialect = DIALECT

    @property
    def hardware(self) -> Hardware:
        return hip.hardware(self.job.target.ordinal)

    def load(self, source: str, names: tuple[str, ...]) -> Program:
        return _load(source, names, self.job.target.ordinal)


class Hip(GpuBackend):
    choices = {**GpuBackend.choices, "threads": (64, 128)}

    def why_unavailable(self) -> str | None:
        return hip.why_unavailable()

    def why_unsupported(self, job: Job) -> str | None:
        if job.target.platform not in ("cpu", "rocm"):
            return f"the arrays are on the {job.target.platform} platform, not on an AMD GPU or the CPU"
        if job.target.platform == "rocm" and job.target.framework == "JAX":
            return "it cannot launch on JAX's stream"
        if self.why_unavailable():
            return None
        hardware = hip.hardware(job.target.ordinal)
        return why_beyond(hardware._replace(argument_bytes=hardware.argument_bytes - _INLINE_BYTES), job)

    def device_name(self, job: Job) -> str | None:
        return hip.hardware(job.target.ordinal).name

    def has_run_here(self, job: Job) -> bool:
        return False

    def configure(self, job: Job) -> Config:
        return tiled_matmul.configured(job, super().configure(job))

    def build(self, job: Job, config: Config) -> FormulaKernel:
        numbers = [node for node in job.problem.operands if node.attr.layout == NUMBERS]
        fit = sum(node.dim * np.dtype(node.dtype).itemsize for node in numbers) <= _INLINE_BYTES
        return tiled_matmul.or_else(HipKernel(job, config, fit and job.target.framework != "JAX", SHARED_BYTES))


# A launch may still be queued when its kernel leaves our other caches, so nothing is unloaded.
_load = functools.cache(hip.HipProgram)
