"""SYCL devices: the template as SYCL free functions, compiled by the compiler in Intel's runtime."""

from __future__ import annotations

import functools

from kernfold._core.codegen import c
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import sycl
from kernfold._core.runtime.native import Hardware, Program
from kernfold._pairwise.backends import tiled_matmul
from kernfold._pairwise.backends.base import FormulaKernel, Job
from kernfold._pairwise.backends.gpu import GpuBackend, GpuKernel, for_cpu, safely_shared_bytes, why_beyond

# The whole of sycl.hpp would take three times as long to compile.
_PREAMBLE = """\
#include <sycl/khr/split_headers/builtins_math.hpp>
#include <sycl/group_barrier.hpp>
#include <sycl/ext/oneapi/free_function_kernel_properties.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/work_group_static.hpp>
#undef INFINITY
#undef NAN
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
namespace extension = sycl::ext::oneapi::experimental;
inline sycl::nd_item<1> item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }
"""

DIALECT = c.Dialect(
    preamble=_PREAMBLE,
    kernel='extern "C" SYCL_EXT_ONEAPI_FUNCTION_PROPERTY((extension::nd_range_kernel<1>)) void',
    outlined="__attribute__((noinline))",
    input="const {type}* {name}",
    output="{type}* {name}",
    shared="static extension::work_group_static<{type}[{count}]> {name}_all; {type}* const {name} = *&{name}_all;",
    barrier="sycl::group_barrier(item().get_group());",
    lane="item().get_local_id(0)",
    lanes="item().get_local_range(0)",
    block="item().get_group(0)",
    operations={
        ("fast_rsqrt", "float32"): "sycl::rsqrt({0})",
        ("fast_rsqrt", "float64"): "sycl::rsqrt({0})",
    },
    library="sycl::",
)


class SyclKernel(GpuKernel):
    dialect = DIALECT

    @property
    def hardware(self) -> Hardware:
        return sycl.hardware(self.job.target.ordinal)

    def load(self, source: str, names: tuple[str, ...]) -> Program:
        return _load(source, names, self.job.target.ordinal)


class Sycl(GpuBackend):
    def why_unavailable(self) -> str | None:
        return sycl.why_unavailable()

    def why_unsupported(self, job: Job) -> str | None:
        if job.target.platform != "cpu":
            return f"the arrays are on the {job.target.platform} platform, not on the CPU"
        return None if self.why_unavailable() else why_beyond(sycl.hardware(job.target.ordinal), job)

    def device_name(self, job: Job) -> str | None:
        return sycl.hardware(job.target.ordinal).name

    def has_run_here(self, job: Job) -> bool:
        return sycl.hardware(job.target.ordinal).is_cpu

    def configure(self, job: Job) -> Config:
        config, is_cpu = super().configure(job), sycl.hardware(job.target.ordinal).is_cpu
        return tiled_matmul.configured(job, for_cpu(config) if is_cpu else config, is_cpu)

    def build(self, job: Job, config: Config) -> FormulaKernel:
        shared_bytes = safely_shared_bytes(sycl.hardware(job.target.ordinal))
        return tiled_matmul.or_else(SyclKernel(job, config, shared_bytes=shared_bytes))


# Kernels are never unloaded, so each is compiled once.
_load = functools.cache(sycl.SyclProgram)
