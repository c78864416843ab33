"""CPUs: the template as LLVM IR, with one row in each element of a vector register."""

from __future__ import annotations

import math

from kernfold._core import threads
from kernfold._core.codegen import llvm
from kernfold._core.codegen.vector_math import EXPANSIONS, FUNCTIONS, PLAIN_FORMS
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.runtime import cpu
from kernfold._core.runtime.arrays import Target
from kernfold._core.runtime.native import Program
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends import chosen_kernel, panel_kernel
from kernfold._pairwise.backends.base import NOT_EXPORTED, TILING_CHOICES, FormulaBackend, GeneratedKernel, Job, lowered
from kernfold._pairwise.problems.folds import Softmax, Sum
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.template.layout import (
    MAX_K_IN_REGISTERS,
    MAX_UNROLL,
    columns_at_once,
    default_unroll,
    row_registers,
)

# Fixed, and not the number of threads, so that the threads do not change a result's bits.
_BLOCKS = 64
# Each of these is dozens of operations, whose values would not fit in the registers for many columns at once.
_LONG_FUNCTIONS = (FUNCTIONS.keys() | EXPANSIONS.keys() | PLAIN_FORMS.keys()) - {"fast_exp2", "modulo"}
# A joined vector is four registers, and so has at most so many lanes.
_MAX_LANES = 64
_MIN_SPAN, _MAX_SPAN = 4096, 1 << 20


class Llvm(FormulaBackend):
    has_devices = True
    choices = {**TILING_CHOICES, "lanes": (2, 4, 8, 16, 32, _MAX_LANES)}

    def why_unavailable(self) -> str | None:
        return cpu.why_unavailable()

    def why_unsupported(self, job: Job) -> str | None:
        if job.target.exported:
            return NOT_EXPORTED
        if job.target.platform != "cpu":
            return f"the arrays are on the {job.target.platform} platform, not on the CPU"
        return None

    def has_run_here(self, job: Job) -> bool:
        return cpu.is_tested()

    def min_pruned_pairs(self, target: Target) -> float:
        # JAX compiles the sort whether or not it then runs, which takes about a second.
        return math.inf if target.platform != "cpu" else 2**28 if target.framework == "JAX" else 2**26

    def sorting_pairs(self, target: Target) -> int:
        return 512 if target.framework == "JAX" else 256

    def min_far_pairs(self, target: Target) -> float:
        return 2**28

    def prefers_sort(self, k: int, cost: int, sizes: Sizes) -> bool:
        # Each split fills lists of its own, in lanes with no row too. Both sides are in nanoseconds for a row.
        blocks = math.prod(sizes.batch) * ceil_div(sizes.rows, 8)
        splits = max(1, min(_BLOCKS // blocks, sizes.columns // max(_MIN_SPAN, 8 * k)))
        candidates = splits * k * (1 + math.log(max(1, sizes.columns / (splits * k))))
        return candidates * min(80, k / 4) * max(1, 8 / sizes.rows) > sizes.columns * (4 + cost / 7)

    def configure(self, job: Job) -> Config:
        problem = lowered(job.problem, job.numerics)
        unroll = default_unroll(problem)
        double = any(node.dtype == "float64" for node in problem.operands)
        fixed = {"tile": 128, "lanes": cpu.host().vector_bytes // (8 if double else 4)}
        if blocked := _register_block(problem):
            return {**blocked, **fixed}
        # Softmax rescales its sums once for each group of columns, so it gains more from columns than from rows.
        rescales = any(isinstance(fold.attr, Softmax) for fold in problem.folds)
        held = row_registers(problem, unroll) // (2 if double else 1)
        spare = 20 if cpu.host().vector_bytes == 64 else 10
        rows = next((rows for rows in (4, 2) if rows * held <= spare and problem.cost < 200), 1)
        # The clusters that share a block take turns, so with ranges a block is short.
        rows = rows if problem.folds and not rescales and not problem.ranges else 1
        columns = columns_at_once(problem, unroll, rows, 400 if rescales else 150)
        if _joins_rows(job):
            rows, columns = 4, 1
        elif _has_long_function(problem):
            columns = min(columns, 4)
        return {"rows": rows, "columns": columns, "unroll": unroll, **fixed}

    def sums_of_chosen(self, job: Job, slots: int, scatters: bool) -> GeneratedKernel | None:
        # A table's gradient adds to one of many bins, and this kernel would add to all.
        has_bins = any(node.op == "spread" and node.dim > MAX_UNROLL for node in job.problem.nodes)
        if has_bins or job.numerics.sum_scheme == "kahan" or not all(term.is_float for term in job.problem.results):
            return None
        return chosen_kernel.ChosenKernel(job, self.configure(job), slots, scatters)

    def build(self, job: Job, config: Config) -> GeneratedKernel:
        if kernel := panel_kernel.build(job, config):
            return kernel
        if _joins_rows(job) and (lanes := config["lanes"] * config["rows"]) in self.choices["lanes"]:
            config = {**config, "lanes": lanes, "rows": 1}
        return LlvmKernel(job, config)


def _has_long_function(problem: Problem) -> bool:
    return any(node.op in _LONG_FUNCTIONS and node.axes == graph.I | graph.J for node in problem.nodes)


def _joins_rows(job: Job) -> bool:
    """Whether a block's rows are one long vector, whose parts take each step of a function in turn.

    A core looks too few instructions ahead to overlap one long function with the next.
    """
    problem = lowered(job.problem, job.numerics)
    if (job.rows_class or 0) < _MAX_LANES or problem.ranges or problem.cost >= 200:
        return False
    is_narrow = all(node.dim <= 4 for node in problem.nodes if node.axes)
    return is_narrow and {type(fold.attr) for fold in problem.folds} == {Sum} and _has_long_function(problem)


def _register_block(problem: Problem) -> Config | None:
    """Wide vectors as loops, each shared by a block of pairs whose sums stay in registers, as in a matrix product."""
    terms = [arg for fold in problem.folds for arg in fold.args]
    unroll = max([4, *(fold.attr.slots for fold in problem.folds if fold.attr.slots <= MAX_K_IN_REGISTERS)])
    wide = [node for node in graph.walk(terms) if node.axes & graph.J and node.dim > unroll]
    # One that fits in the registers with a few others is better unrolled, and a loop computes every part of a `cat`.
    fits = all(node.dim < cpu.host().vector_bytes // 4 for node in wide)
    if fits or any(node.op == "cat" for node in wide) or graph.size(terms, unroll) > 100:
        return None
    rows, columns = (1, 8) if problem.ranges else (2, 4)
    return {"rows": rows, "columns": columns, "unroll": unroll}


class LlvmKernel(GeneratedKernel):
    @threads.cached_property
    def source(self) -> str:
        return llvm.source(self.config["lanes"], self.layout.signature, self.stages, self.large)

    @threads.cached_property
    def program(self) -> Program:
        return cpu.CpuProgram(self.source, tuple(self.stages), self.large)

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        lanes = self.config["lanes"]
        blocks = math.prod(sizes.batch) * ceil_div(sizes.rows, lanes * self.config["rows"])
        enough = min(ceil_div(_BLOCKS, blocks), sizes.columns // _MIN_SPAN)
        return lanes, max(enough, ceil_div(sizes.columns, _MAX_SPAN))
