"""What the backends of the C-like GPU languages share: the tiling, the grid and the limits of a device."""

from __future__ import annotations

import abc
import math

from kernfold._core.codegen import c
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime.native import Hardware, Program
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._core.threads import cached_property
from kernfold._pairwise.backends.base import NOT_EXPORTED, TILING_CHOICES, FormulaBackend, GeneratedKernel, Job, lowered
from kernfold._pairwise.problems.folds import Softmax
from kernfold._pairwise.template import layout
from kernfold._pairwise.template.layout import MAX_K_IN_REGISTERS, MAX_THREADS, WARP, columns_at_once

SHARED_BYTES = 24 << 10
# A span shorter than this costs more to merge than to fold.
_MIN_SPAN = 32
# With so many warps for each multiprocessor, further spans only even out the load, for which they must be long.
_BUSY_WARPS, _LONG_SPAN = 32, 512
# A shorter list changes so seldom that a queue gains nothing.
_MIN_QUEUED = 6
# So many lists keep a large GPU busy.
_BUSY_ROWS = 16384
# Measured costs, in steps of a list. A sort takes so many for each column, besides those of the formula.
_SORT_STEPS = 4
# A list that takes its candidates in batches costs k² over this, and one that takes them singly costs k times that.
_BATCH_GAIN, _SINGLE_STEPS = 4, 5000
# A list of the second kind is never chosen for rows that fill less than one part in so many of the GPU.
_MOST_IDLE = 4

_INLINE = """\
template <typename T, int N> struct alignas(8) Inline {
  T values[N];
  __device__ T operator[](long long at) const { return values[at]; }
};
"""
# What the dialects of CUDA and HIP start from.
CUDA_LIKE = c.Dialect(
    preamble=_INLINE,
    kernel=f'extern "C" __global__ void __launch_bounds__({MAX_THREADS})',
    outlined="__device__ __noinline__",
    input="const {type}* __restrict__ {name}",
    output="{type}* __restrict__ {name}",
    inline="const Inline<{type}, {count}> {name}",
    shared="__shared__ __align__(16) {type} {name}[{count}];",
    barrier="__syncthreads();",
    lane="threadIdx.x",
    lanes="blockDim.x",
    block="blockIdx.x",
    operations={},
)


def row_warps(sizes: Sizes) -> int | None:
    """The value of `Job.row_warps`. It is None for a short call, which is not worth a kernel of its own."""
    warps = ceil_div(sizes.rows, WARP)
    return warps if warps <= 64 and math.prod(sizes.batch) * sizes.columns * max(warps, 8) >= 2**21 else None


class GpuBackend(FormulaBackend):
    has_devices = copies_host_arrays = is_on_request = calls_back = True
    choices = {
        **TILING_CHOICES,
        "queues": (0, 1),
        "threads": (32, 64, 128),
        "warps": range(1, 4097),
        "shortcuts": (0, 1),
    }
    # Whether a warp's lanes are sure to empty their queues together.
    votes = False

    def prefers_sort(self, k: int, cost: int, sizes: Sizes) -> bool:
        # A list takes one thread, so few rows leave the device idle.
        idle = max(1, _BUSY_ROWS / (math.prod(sizes.batch) * sizes.rows))
        sorting = sizes.columns * (_SORT_STEPS + cost / 8)
        # Beyond the batches, each candidate is inserted by itself.
        if k > layout.MAX_K_IN_BATCHES:
            return idle > _MOST_IDLE or _SINGLE_STEPS * k * idle > sorting
        return k * k * idle > _BATCH_GAIN * sorting

    def configure(self, job: Job) -> Config:
        problem = lowered(job.problem, job.numerics)
        unroll = layout.default_unroll(problem)
        selects = any(fold.attr.selects for fold in problem.folds)
        rescales = any(isinstance(fold.attr, Softmax) for fold in problem.folds)
        double = any(node.dtype == "float64" for node in problem.operands)
        # More rows share each load of a column, until their registers crowd out other warps.
        registers = layout.row_registers(problem, unroll)
        fitting = (rows for rows in (8, 4, 2) if rows * registers <= (40 if rows == 8 else 80))
        rows = min(next(fitting, 1), 2 if selects or double else 4 if rescales else 8) if problem.cost <= 250 else 1
        operations = 100 if double else 200 if selects else 1000 if rescales else 800
        columns = columns_at_once(problem, unroll, rows, operations)
        slots = max((fold.attr.slots for fold in problem.folds), default=1)
        queues = self.votes and slots >= _MIN_QUEUED and not problem.ranges
        # The clusters that share a block take turns, so with ranges a block is short. And each row has its own copy of
        # a list's code, which for a long list gains nothing, and without a queue overflows the instruction cache.
        if problem.ranges or slots > 1:
            rows = rows if queues and slots <= MAX_K_IN_REGISTERS else 1
            columns = min(columns_at_once(problem, unroll, 1, operations * (1 + queues)), 8)
        if warps := job.row_warps:
            # Loading a column takes about half as long as one row's work on it.
            rows = min(range(rows, 0, -1), key=lambda each: ceil_div(warps, each) * (each + 0.5))
        return {
            "rows": rows if problem.folds else 1,
            "columns": columns,
            "tile": 512 if queues and len(problem.folds) == 1 else 128,
            "unroll": unroll,
            "queues": int(queues),
            "threads": 64 if problem.ranges else MAX_THREADS,
            # Many warps for each multiprocessor even out the load, but each split of a selection starts from nothing.
            "warps": 12 if selects else 64 if problem.ranges else 320,
            "shortcuts": 1,
        }


class GpuKernel(GeneratedKernel):
    whole_warps = True

    @property
    @abc.abstractmethod
    def dialect(self) -> c.Dialect: ...

    @property
    @abc.abstractmethod
    def hardware(self) -> Hardware: ...

    @abc.abstractmethod
    def load(self, source: str, names: tuple[str, ...]) -> Program: ...

    @cached_property
    def program(self) -> Program:
        return self.load(self.source, tuple(self.stages))

    @cached_property
    def source(self) -> str:
        return c.source(self.dialect, self.layout.signature, self.stages, self.large)

    def threads(self, length: int) -> int:
        """The largest block that leaves few lanes without one of so many rows."""
        hardware = self.hardware
        warp, widest = min(hardware.warp, hardware.max_threads), min(self.config["threads"], hardware.max_threads)
        return next((n for n in (128, 64) if n <= widest and ceil_div(length, n) * n <= 1.1 * length + warp), warp)

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        hardware = self.hardware
        length = sizes.columns if self.job.problem.matrix else ceil_div(sizes.rows, self.config["rows"])
        warp, threads = min(hardware.warp, hardware.max_threads), self.threads(length)
        warps = math.prod(sizes.batch) * ceil_div(length, threads) * threads // warp
        wanted = self.config["warps"] * hardware.multiprocessors
        # One thread merges a row's spans, so there are never many more spans than columns in one.
        most = min(sizes.columns // _MIN_SPAN, math.isqrt(sizes.columns))
        useful = max(ceil_div(_BUSY_WARPS * hardware.multiprocessors, warps), sizes.columns // _LONG_SPAN)
        return threads, min(round(wanted / warps), most, useful)


def why_beyond(hardware: Hardware, job: Job) -> str | None:
    """What a job needs that the device lacks."""
    if job.target.exported:
        return NOT_EXPORTED
    problem = lowered(job.problem, job.numerics)
    if not hardware.has_float64 and any(node.dtype == "float64" for node in problem.nodes):
        return f"{hardware.name} has no float64, so cast the arrays to float32 and leave acc_dtype unset"
    if hardware.max_threads < WARP and any(fold.attr.slots > 1 for fold in problem.folds):
        return f"lists of the least values need work groups of {WARP}, and {hardware.name} has {hardware.max_threads}"
    inputs = len(problem.used) + len(problem.ranges)
    # Besides the arrays and their strides, there are up to four scratch buffers, five sizes and the batch's shape.
    needed = 8 * (inputs * (1 + job.rank) + len(problem.results) + 9 + job.rank)
    if needed > hardware.argument_bytes:
        return (
            f"its {inputs} arrays need {needed} bytes of arguments and {hardware.name} takes "
            f"{hardware.argument_bytes}, so join some into wider ones"
        )
    return None


def safely_shared_bytes(hardware: Hardware) -> int:
    """No shared memory on Intel's CPU driver, which after a barrier can give each lane the last lane's -x."""
    is_trusted = not hardware.is_cpu or is_pocl_on_a_cpu(hardware)
    return min(SHARED_BYTES, hardware.shared_memory // 2) if is_trusted else 0


def is_pocl_on_a_cpu(hardware: Hardware) -> bool:
    return hardware.is_cpu and hardware.architecture == "Portable Computing Language"


def for_cpu(config: Config) -> Config:
    """A GPU's configuration, for a driver that runs each block as a loop on one core."""
    # Further columns would only lengthen the compilation, and so would a second size of block.
    return {**config, "columns": 1, "threads": 32, "warps": min(config["warps"], 128), "shortcuts": 0}
