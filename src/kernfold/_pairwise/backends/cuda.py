"""NVIDIA GPUs: the template as CUDA C, compiled by NVRTC."""

from __future__ import annotations

import functools
import re

from kernfold._core.codegen import c
from kernfold._core.codegen.vector_math import FUNCTIONS, special_units
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import cuda
from kernfold._core.runtime.arrays import Target
from kernfold._core.runtime.native import Hardware, Program
from kernfold._pairwise.backends import search_kernel, tiled_matmul, wide_kernel
from kernfold._pairwise.backends.base import NOT_EXPORTED, FormulaKernel, Job
from kernfold._pairwise.backends.gpu import CUDA_LIKE, SHARED_BYTES, GpuBackend, GpuKernel
from kernfold._pairwise.problems import search, wide
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.template import tensor_cores
from kernfold._pairwise.template.layout import MAX_THREADS, WARP

# This much shared memory is left for the columns' own values, beside the tensor cores' tiles.
_STAGED_BYTES = 8 << 10
# Tensor cores do about so many operations in the time that it takes to gather one number.
_MATMUL_GAIN = 32
_FAR_TILE_NUMBERS = 1536
_PREAMBLE = """\
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fffffff)
#define APPROXIMATE(name, instruction) \\
  __device__ inline float name(float a) { asm(instruction " %0, %0;" : "+f"(a)); return a; }
APPROXIMATE(fast_exp2, "ex2.approx.ftz.f32")
APPROXIMATE(fast_log2, "lg2.approx.f32")
APPROXIMATE(fast_sqrt, "sqrt.approx.f32")
APPROXIMATE(fast_rsqrt, "rsqrt.approx.f32")
APPROXIMATE(flushing_log2, "lg2.approx.ftz.f32")
APPROXIMATE(flushing_rsqrt, "rsqrt.approx.ftz.f32")
APPROXIMATE(flushing_inverse, "rcp.approx.ftz.f32")
__device__ inline float fast_div(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
"""

DIALECT = CUDA_LIKE._replace(
    preamble=CUDA_LIKE.preamble + _PREAMBLE,
    operations={
        ("in_every_lane", "bool"): "__all_sync(0xffffffff, {0})",
        **{(op, "float32"): op + "({0})" for op in re.findall(r"\nAPPROXIMATE\((\w+)", _PREAMBLE)},
        ("log2_near_1", "float32"): "flushing_log2({0})",
        ("upward_fma", "float32"): "__fmaf_ru({0}, {1}, {2})",
        ("fast_rsqrt", "float64"): "rsqrt({0})",
        ("fast_div", "float32"): "fast_div({0}, {1})",
    },
    written_out={
        # The library's forms of these have long branches for rare arguments, which unrolled loops repeat.
        **{(op, "float32"): FUNCTIONS[op] for op in ("sin", "cos", "tan", "atan2")},
        **{(op, "float32"): form for op, form in special_units.FORMS.items()},
    },
)
# The inverse root of a subnormal number is infinite here, so it serves only where results are checked.
_FLUSHING = DIALECT._replace(operations={**DIALECT.operations, ("fast_rsqrt", "float32"): "flushing_rsqrt({0})"})


class CudaKernel(GpuKernel):
    @property
    def dialect(self) -> c.Dialect:
        return _FLUSHING if self.config.get("flushes") else DIALECT

    @property
    def hardware(self) -> Hardware:
        return cuda.gpu(self.job.target.ordinal)

    def load(self, source: str, names: tuple[str, ...]) -> Program:
        return _load(source, names, self.hardware.architecture)


class _OnTensorCores(CudaKernel):
    """The template for a problem that `wide.plan` has made. Its blocks have one size, and a row for each lane."""

    def __init__(self, job: Job, config: Config, inline_numbers: bool, variant: wide_kernel.Variant) -> None:
        most = cuda.most_shared_bytes(job.target.ordinal)
        fixed = tensor_cores.tiling(job.problem, config["tile"], most, _STAGED_BYTES, variant.is_tall)
        loops = {
            "anchors": int(variant.anchors),
            "halves": int(variant.is_long and tensor_cores.may_halve(job.problem)),
        }
        super().__init__(job, {**config, **fixed, **loops}, inline_numbers, _STAGED_BYTES)

    @property
    def dialect(self) -> c.Dialect:
        threads = self.config["threads"]
        preamble = f"{DIALECT.preamble}#define BLOCK_THREADS {threads}\n{tensor_cores.header()}"
        return DIALECT._replace(preamble=preamble, kernel=DIALECT.kernel.replace(f"({MAX_THREADS})", f"({threads})"))

    def threads(self, length: int) -> int:
        return self.config["threads"]

    def load(self, source: str, names: tuple[str, ...]) -> Program:
        words = tensor_cores.shared_words(self.job.problem, self.config["packs"], self.config["threads"])[-1]
        return _load_with_wgmma(self.job.target.ordinal, source, names, 4 * words)


class Cuda(GpuBackend):
    is_on_request = calls_back = False
    votes = True

    def why_unavailable(self) -> str | None:
        return cuda.why_unavailable()

    def why_unsupported(self, job: Job) -> str | None:
        if job.target.exported:
            return NOT_EXPORTED
        copies = job.target.platform == "cpu" and job.target.framework != "JAX"
        if job.target.platform != "cuda" and not copies:
            return f"the arrays are on the {job.target.platform} platform, not on an NVIDIA GPU"
        return None

    def device_name(self, job: Job) -> str | None:
        return cuda.gpu(job.target.ordinal).name

    def has_run_here(self, job: Job) -> bool:
        return cuda.gpu(job.target.ordinal).architecture == "sm_90"

    def filters(self, job: Job) -> bool:
        return _search(job) is not None

    def cost(self, job: Job) -> int:
        return job.problem.cost // (_MATMUL_GAIN if _plan(job) else 1)

    def min_pruned_pairs(self, target: Target) -> float:
        # Arrays are sorted where they are, and the host is slow at that.
        return 2**33 if target.platform == "cuda" else 2**41

    def min_sampled_pairs(self, target: Target) -> float:
        # The host must wait for a sample, which a call of a few milliseconds would feel.
        return max(2**35, self.min_pruned_pairs(target))

    def sorting_pairs(self, target: Target) -> int:
        return 1024 if target.platform == "cuda" else 2**16

    def min_far_pairs(self, target: Target) -> float:
        # The host's arrays travel to the GPU and back for each of its kernels.
        return 2**34 if target.platform == "cuda" else 2**40

    def configure_far_field(self, job: Job) -> Config:
        problem = job.problem
        width = sum(problem.operands[at].dim for at in problem.used if problem.operands[at].attr.layout == "j")
        # A block is one warp, since the leaves in it take turns. Its tile must leave room for many other blocks.
        tile = next((tile for tile in (256, 128, 64) if tile * width <= _FAR_TILE_NUMBERS), WARP)
        return {**self.configure(job), "threads": WARP, "tile": tile, "flushes": 1}

    def configure(self, job: Job) -> Config:
        if found := _search(job):
            return search_kernel.configure(job, found, super().configure(job))
        if not (plan := _plan(job)):
            return tiled_matmul.configured(job, super().configure(job))
        return wide_kernel.configure(super().configure(job._replace(problem=plan.problem)), plan)

    def build(self, job: Job, config: Config) -> FormulaKernel:
        inline_numbers = job.target.framework != "JAX"
        if found := _search(job):
            load = functools.partial(_load_with_wgmma, job.target.ordinal)
            return search_kernel.SearchKernel(
                CudaKernel(job, config, inline_numbers), found, load, cuda.most_shared_bytes(job.target.ordinal)
            )
        if not (plan := _plan(job)):
            return tiled_matmul.or_else(CudaKernel(job, config, inline_numbers, SHARED_BYTES))
        planned = job._replace(problem=plan.problem, written=job.problem)
        inner = functools.partial(_OnTensorCores, planned, config, inline_numbers)
        return wide_kernel.WideKernel(self, job, plan, inner, functools.partial(_load_for, job.target.ordinal))


def _has_tensor_cores(job: Job) -> bool:
    return int(cuda.gpu(job.target.ordinal).architecture[3:]) >= 80


def _search(job: Job) -> search.Search | None:
    if not (job.is_search and _has_tensor_cores(job) and (found := search.find(job.problem))):
        return None
    k = job.problem.folds[0].attr.slots
    return found if search_kernel.fits(found, k, cuda.most_shared_bytes(job.target.ordinal)) else None


def _plan(job: Job) -> wide.Plan | None:
    """Tensor cores sum in their own way, so they stay out of what the options ask to be summed in another."""
    numerics = job.numerics
    if not (job.min_width and numerics.fp_contract and _has_tensor_cores(job)):
        return None
    with_sums = numerics.sum_scheme != "kahan" and numerics.acc_dtype != "float64"
    return _planned(job.problem, job.min_width, with_sums, cuda.most_shared_bytes(job.target.ordinal) - _STAGED_BYTES)


@functools.lru_cache(maxsize=512)
def _planned(problem: Problem, min_width: int, with_sums: bool, room: int) -> wide.Plan | None:
    def fits(planned: Problem) -> bool:
        return 4 * tensor_cores.shared_words(planned)[-1] <= room

    return wide.plan(problem, min_width, with_sums, fits, with_slack=True)


def _load_with_wgmma(ordinal: int, source: str, names: tuple[str, ...], shared_bytes: int) -> Program:
    """Only a cubin for exactly this GPU may have wgmma."""
    architecture = cuda.gpu(ordinal).architecture
    return _load(source, names, {"sm_90": "sm_90a"}.get(architecture, architecture), shared_bytes)


def _load_for(ordinal: int, source: str, names: tuple[str, ...]) -> Program:
    return _load(DIALECT.preamble + source, names, cuda.gpu(ordinal).architecture)


# A launch may still be queued when its kernel leaves our other caches, so nothing is unloaded.
@functools.cache
def _load(source: str, names: tuple[str, ...], architecture: str, shared_bytes: int = 0) -> cuda.CudaProgram:
    return cuda.load(cuda.compile_source(source, architecture), names, architecture, shared_bytes)
