"""What a backend of formulas is, and the kernel that the code-generating ones share."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernfold._core.dispatch.backend import Config, Implementation
from kernfold._core.ir import graph
from kernfold._core.runtime.arrays import AnyArray, Arrays, Target
from kernfold._core.runtime.native import Launch, Program
from kernfold._core.sizes import Sizes
from kernfold._pairwise.problems.listing import listing
from kernfold._pairwise.problems.numerics import Lowered, Numerics, with_accumulators, with_fast_arithmetic
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.template import kernel
from kernfold._pairwise.template.layout import LARGE, MAX_UNROLL, Layout, Tiling
from kernfold._pairwise.template.listing import ListingLayout, listing_stages

NOT_EXPORTED = "an exported program cannot call kernels that live in this process"


class Job(NamedTuple):
    """Everything that a kernel depends on. Sizes enter only by a few classes."""

    problem: Problem
    rank: int  # the number of batch axes
    numerics: Numerics
    target: Target
    # The least width at which vectors are worth packing for tensor cores. None if the call is too small.
    min_width: int | None = None
    # The same for the CPU's panels, and the rows, rounded up to a power of 2 and capped.
    min_panel_width: int | None = None
    rows_class: int | None = None
    # Whether it is a search of wide points, at sizes where a filter pays. See `problems/search.py`.
    is_search: bool = False
    # For `configure` alone: the rows in 32s, if they are so few that idle lanes would slow a long call.
    row_warps: int | None = None
    # If the problem has been planned for tensor cores, the one that was asked for.
    written: Problem | None = None

    @property
    def without_matmuls(self) -> Job:
        return self._replace(min_width=None, min_panel_width=None, rows_class=None)


class FormulaKernel(abc.ABC):
    # The positions of the operands that it takes in 16 bits too, or does not read. See `Problem.uncast`.
    takes_halves: tuple[int, ...] = ()
    # Whether it has the backend's configuration, so that autotuning can speed it up.
    is_tuned = True

    @property
    def computes_logits(self) -> bool:
        """Whether a matmul gives its logits. Another kernel would round them differently, so none may replace it."""
        return False

    @property
    @abc.abstractmethod
    def source(self) -> str:
        """What `explain` shows. Asking for it compiles nothing."""

    @abc.abstractmethod
    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        """The problem's results, none of which is empty."""


class FormulaBackend(Implementation[Job]):
    # Whether it runs on devices of its own, which kf.devices() lists, and whether those are apart from the host.
    has_devices = copies_host_arrays = False
    # Whether it takes arrays on the CPU, of any framework, but only when it is asked for.
    is_on_request = False
    # Whether XLA reaches it through Python. It then cannot live in a partitioned call, so XLA gathers its operands.
    calls_back = False
    # Whether it computes even a derivative of a selection as that is defined.
    visits_every_pair = False

    def device_name(self, job: Job) -> str | None:
        """The device that runs the job, if the backend chooses it. Otherwise it is the one that holds the arrays."""
        return None

    def filters(self, job: Job) -> bool:
        """Whether it has a kernel for this search, which beats sorting however long the lists are."""
        return False

    def min_pruned_pairs(self, target: Target) -> float:
        """The fewest pairs beside which it costs little to test whether pruning pays. Infinite if not known."""
        return math.inf

    def min_sampled_pairs(self, target: Target) -> float:
        """The same for terms that decay but are never cut off, and so most often have nothing to skip."""
        return self.min_pruned_pairs(target)

    def sorting_pairs(self, target: Target) -> int:
        """The pairs that a dense kernel computes in the time that it takes to sort one point into a BVH."""
        return 256

    def min_far_pairs(self, target: Target) -> float:
        """The fewest pairs for which a far field may pay. Infinite if it has none."""
        return math.inf

    def configure_far_field(self, job: Job) -> Config:
        """The configuration of a far field's problem with ranges, whose results are checked."""
        return self.configure(job)

    def cost(self, job: Job) -> int:
        """The time of one pair of a pass over all, in scalar operations."""
        return job.problem.cost

    def prefers_sort(self, k: int, cost: int, sizes: Sizes) -> bool:
        """Whether sorting each row's values is quicker than the backend's own lists, for terms of this cost."""
        return False

    def sums_of_chosen(self, job: Job, slots: int, scatters: bool) -> FormulaKernel | None:
        """A kernel that sums a `Gathering`'s terms, if it has one. The chosen positions are its last operand."""
        return None

    @abc.abstractmethod
    def build(self, job: Job, config: Config) -> FormulaKernel: ...


TILING_CHOICES: Mapping[str, Sequence[int]] = {
    "rows": range(1, 17),
    "columns": (1, 2, 4, 8, 16),
    "tile": (16, 32, 64, 128, 256, 512, 1024),
    "unroll": range(1, MAX_UNROLL + 1),
}


def lowered(problem: Problem, numerics: Numerics) -> Problem:
    """The problem as generated code computes it."""
    return _forms(problem, None, numerics, False).fast


def forms_of(job: Job, shortcuts: bool = False) -> Lowered:
    return _forms(job.problem, job.written, job.numerics, shortcuts)


@functools.lru_cache(maxsize=64)
def _forms(problem: Problem, written: Problem | None, numerics: Numerics, shortcuts: bool) -> Lowered:
    written = with_accumulators((written or problem).without_hints, numerics)
    return with_fast_arithmetic(with_accumulators(problem.without_hints, numerics), written, numerics, shortcuts)


class GeneratedKernel(FormulaKernel):
    """The template, in some language. Subclasses print it, load it and choose the grid."""

    # Whether the lanes of a block are always a multiple of `WARP`.
    whole_warps = False

    def __init__(
        self,
        job: Job,
        config: Config,
        inline_numbers: bool = False,
        shared_bytes: int = 0,
        forms: Lowered | None = None,
    ) -> None:
        self.job, self.config = job, config
        forms = forms or forms_of(job, bool(config.get("shortcuts")))
        problem = forms.fast
        tiling = Tiling(**{name: config[name] for name in Tiling._fields if name in config})
        self.layout = (ListingLayout if listing(problem) else Layout)(
            forms, tiling, job.rank, inline_numbers, self.whole_warps
        )
        # The warps of a pruned kernel go their own ways, so they cannot wait for each other at a shared tile.
        write = listing_stages if listing(problem) else kernel.stages
        self.stages = write(self.layout, job.numerics, 0 if problem.bvh else shared_bytes)
        self.large = graph.size(problem.results, tiling.unroll) > LARGE
        self._positions = [node.attr.position for node in self.layout.inputs]
        self.takes_halves = tuple(at for at in problem.uncast if at not in self._positions)
        self._launch = functools.lru_cache(maxsize=32)(self._plan)

    @property
    @abc.abstractmethod
    def program(self) -> Program: ...

    @abc.abstractmethod
    def grid(self, sizes: Sizes) -> tuple[int, int]:
        """The lanes in a block, and the number of splits of the columns (split-K)."""

    def _plan(self, shapes: tuple[tuple[int, ...], ...], sizes: Sizes) -> Launch:
        return self.layout.launch(shapes, sizes, *self.grid(sizes))

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        launch = self._launch(tuple([operand.shape for operand in operands]), sizes)
        inputs = [operands[position] for position in self._positions]
        return arrays.call_native(self.program, launch, inputs, operands[0], self.job.target, len(self.layout.results))
