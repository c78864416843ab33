"""OpenCL devices: the template as OpenCL C, compiled by the device's driver."""

from __future__ import annotations

import platform

from kernfold._core.codegen import c
from kernfold._core.codegen.vector_math import exponentials
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import opencl
from kernfold._core.runtime.native import Hardware, Program
from kernfold._pairwise.backends import tiled_matmul
from kernfold._pairwise.backends.base import FormulaKernel, Job
from kernfold._pairwise.backends.gpu import (
    GpuBackend,
    GpuKernel,
    for_cpu,
    is_pocl_on_a_cpu,
    safely_shared_bytes,
    why_beyond,
)

_PREAMBLE = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
"""

DIALECT = c.Dialect(
    preamble=_PREAMBLE,
    kernel="__kernel void",
    outlined="__attribute__((noinline, overloadable))",
    has_closures=False,
    types=c.TYPES | {"int64": "long"},
    input="__global const {type}* restrict {name}",
    output="__global {type}* restrict {name}",
    shared="__local {type} {name}[{count}] __attribute__((aligned(16)));",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    lane="get_local_id(0)",
    lanes="get_local_size(0)",
    block="get_group_id(0)",
    operations={
        ("fast_rsqrt", "float32"): "rsqrt({0})",
        ("fast_rsqrt", "float64"): "rsqrt({0})",
        **{("bitcast", dtype): "as_{type}({0})" for dtype in ("int32", "int64", "float32", "float64")},
    },
)
# PoCL vectorizes a lane's rows only if their arithmetic calls no function of its library.
CPU_DIALECT = DIALECT._replace(
    operations={
        **DIALECT.operations,
        ("fma", "float32"): "__builtin_fmaf({0}, {1}, {2})",
        ("fma", "float64"): "__builtin_fma({0}, {1}, {2})",
        ("fast_maximum", "float32"): "__builtin_fmaxf({0}, {1})",
        ("fast_maximum", "float64"): "__builtin_fmax({0}, {1})",
    },
    written_out={("fast_exp2", dtype): exponentials.fast_exp2 for dtype in ("float32", "float64")},
)

# NVIDIA's exp2 takes three more instructions, for results below the normal range, and OpenCL 1.2 has no vote.
_NVIDIA_INSTRUCTIONS = """\
float fast_exp2(float a) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a)); return a; }
bool in_every_lane(int a) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; vote.sync.all.pred p, p, -1; selp.s32 %0, 1, 0, p; }" : "+r"(a));
  return a;
}
"""
NVIDIA_DIALECT = DIALECT._replace(
    preamble=_PREAMBLE + _NVIDIA_INSTRUCTIONS,
    operations={
        **DIALECT.operations,
        ("fast_exp2", "float32"): "fast_exp2({0})",
        ("in_every_lane", "bool"): "in_every_lane({0})",
    },
)
_NVIDIA = "NVIDIA CUDA"


class OpenclKernel(GpuKernel):
    @property
    def dialect(self) -> c.Dialect:
        if self.hardware.architecture == _NVIDIA:
            return NVIDIA_DIALECT
        return CPU_DIALECT if is_pocl_on_a_cpu(self.hardware) else DIALECT

    @property
    def hardware(self) -> Hardware:
        return opencl.hardware(self.job.target.ordinal)

    def load(self, source: str, names: tuple[str, ...]) -> Program:
        return opencl.OpenclProgram(source, names)


class Opencl(GpuBackend):
    def why_unavailable(self) -> str | None:
        return opencl.why_unavailable()

    def why_unsupported(self, job: Job) -> str | None:
        if job.target.platform not in ("cpu", "opencl"):
            return f"the arrays are on the {job.target.platform} platform, not on an OpenCL device or the CPU"
        return None if self.why_unavailable() else why_beyond(opencl.hardware(job.target.ordinal), job)

    def device_name(self, job: Job) -> str | None:
        return opencl.hardware(job.target.ordinal).name

    def has_run_here(self, job: Job) -> bool:
        hardware = opencl.hardware(job.target.ordinal)
        if hardware.architecture == _NVIDIA:
            return "H100" in hardware.name
        return is_pocl_on_a_cpu(hardware) and platform.machine() == "x86_64"

    def configure(self, job: Job) -> Config:
        config, is_cpu = super().configure(job), opencl.hardware(job.target.ordinal).is_cpu
        return tiled_matmul.configured(job, for_cpu(config) if is_cpu else config, is_cpu)

    def build(self, job: Job, config: Config) -> FormulaKernel:
        shared_bytes = safely_shared_bytes(opencl.hardware(job.target.ordinal))
        return tiled_matmul.or_else(OpenclKernel(job, config, shared_bytes=shared_bytes))
