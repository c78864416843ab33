"""What a backend is, and the kernel that the code-generating ones share."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kernfold._codegen import template
from kernfold._codegen.layout import LARGE, MAX_UNROLL, Layout, Tiling
from kernfold._ir import graph
from kernfold._problems.numerics import Lowered, Numerics, with_accumulators, with_fast_arithmetic
from kernfold._problems.problem import Problem, Sizes
from kernfold._runtime.arrays import Array, Arrays, Target
from kernfold._runtime.native import Launch, Program

Config = Mapping[str, int]
NOT_EXPORTED = "an exported program cannot call kernels that live in this process"


class Job(NamedTuple):
    """Everything that a kernel depends on. Sizes enter only by a few classes."""

    problem: Problem
    rank: int  # the number of batch axes
    numerics: Numerics
    target: Target
    # From which width on vectors are worth packing for tensor cores. None if the call is too small.
    least_width: int | None = None
    # For `configure` alone: the rows in 32s, if they are so few that idle lanes would slow a long call.
    row_warps: int | None = None
    # If the problem has been planned for tensor cores, the one that was asked for.
    written: Problem | None = None


class Kernel(abc.ABC):
    @property
    @abc.abstractmethod
    def source(self) -> str:
        """What `explain` shows. Asking for it compiles nothing."""

    @abc.abstractmethod
    def run(self, arrays: Arrays, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        """The problem's results, none of which is empty."""


class Implementation(abc.ABC):
    # For each key of a configuration, the values that it may take.
    choices: Mapping[str, Sequence[int]] = {}

    def why_unavailable(self) -> str | None:
        """What this machine lacks, and how to get it."""
        return None

    def why_unsupported(self, job: Job) -> str | None:
        return None

    def device_name(self, job: Job) -> str | None:
        """The device that runs the job, if the backend chooses it. Otherwise it is the one that holds the arrays."""
        return None

    def has_run_on(self, ordinal: int) -> bool:
        """Whether the conformance suite has passed on this kind of device. If not, its first use there is checked."""
        return True

    def least_pruned_pairs(self, target: Target) -> float:
        """From how many pairs on it costs under 3% to look whether pruning pays. Infinite where it is not measured."""
        return math.inf

    def configure(self, job: Job) -> Config:
        """The default configuration."""
        return {}

    @abc.abstractmethod
    def build(self, job: Job, config: Config) -> Kernel: ...


class Site(NamedTuple):
    """Where a routine is expected to run."""

    platform: str = "cpu"
    # The GPU's compute capability, as 90 for Hopper, and its multiprocessors.
    gpu: tuple[int, int] | None = None
    interpret: bool = False  # only ever on the CPU
    deterministic: bool = False
    is_split: bool = False  # whether the operands may be spread over several devices
    is_named: bool = True  # whether the caller asked for the backend

    @property
    def expected(self) -> str | None:
        """The platform on which kernels may stay, if plain JAX is to take their place elsewhere and in exports."""
        return None if self.is_named else self.platform

    @property
    def architecture(self) -> str:
        """Every later GPU runs the PTX of sm_80."""
        return f"sm_{self.gpu[0] if self.gpu else 80}"


class Routine(abc.ABC):
    """A backend of an operation, as a function of JAX arrays. `problem` holds what is static in a call."""

    # For each key of a configuration, the values that it may take.
    choices: Mapping[str, Sequence[int]] = {}
    # If not, then inside shard_map it sees plain arrays, and its results vary as its operands do. It may then loop
    # from a constant, or evaluate a jaxpr that was traced elsewhere, but it may have no `custom_vjp`.
    tracks_varying_axes = True
    # The platforms that it is written for. None stands for all.
    platforms: Sequence[str] | None = None

    def at(self, site: Site) -> Routine:
        """The routine that answers the other questions for this site."""
        return self

    def why_not_here(self) -> str | None:
        """What the site lacks, whatever the call."""
        return None

    def has_run_here(self) -> bool:
        """Whether its tests have passed on the site's kind of device. If not, its first use there is checked."""
        return True

    def why_unavailable(self) -> str | None:
        """What this machine lacks, and how to get it."""
        return None

    def why_unsupported(self, problem: Any, *arrays: Any) -> str | None:
        return None

    def configure(self, problem: Any, *arrays: Any) -> Config:
        """The default configuration."""
        return {}

    @abc.abstractmethod
    def run(self, problem: Any, config: Config, *arrays: Any) -> Any:
        """A `reference` routine may use float64 inside, whatever JAX's setting, and casts its results back."""

    def by_default(self, problem: Any, *arrays: Any) -> Any:
        """`run`, with the default configuration."""
        return self.run(problem, self.configure(problem, *arrays), *arrays)


TILING_CHOICES: Mapping[str, Sequence[int]] = {
    "rows": range(1, 17),
    "columns": (1, 2, 4, 8, 16),
    "tile": (16, 32, 64, 128, 256, 512, 1024),
    "unroll": range(1, MAX_UNROLL + 1),
}


def lowered(problem: Problem, numerics: Numerics) -> Problem:
    """The problem as generated code computes it."""
    return _forms(problem, None, numerics, False).fast


@functools.lru_cache(maxsize=64)
def _forms(problem: Problem, written: Problem | None, numerics: Numerics, shortcuts: bool) -> Lowered:
    written = with_accumulators((written or problem).without_hints, numerics)
    # With fast_math, a hint and the pass before it may round a value differently.
    problem = problem if problem.tree and not numerics.fast_math else problem.without_hints
    return with_fast_arithmetic(with_accumulators(problem, numerics), written, numerics, shortcuts)


class GeneratedKernel(Kernel):
    """The template, in some language. Subclasses print it, load it and choose the grid."""

    # Whether the lanes of a block are always a multiple of `WARP`.
    whole_warps = False

    def __init__(self, job: Job, config: Config, inline_numbers: bool = False, shared_bytes: int = 0) -> None:
        self.job, self.config = job, config
        forms = _forms(job.problem, job.written, job.numerics, bool(config.get("shortcuts")))
        problem = forms.fast
        tiling = Tiling(**{name: config[name] for name in Tiling._fields if name in config})
        self.layout = Layout(forms, tiling, job.rank, inline_numbers, self.whole_warps)
        # The warps of a pruned kernel go their own ways, so they cannot wait for each other at a shared tile.
        self.stages = template.stages(self.layout, job.numerics, 0 if problem.tree else shared_bytes)
        self.large = graph.size(problem.results, tiling.unroll) > LARGE
        self._positions = [node.attr.position for node in self.layout.inputs]
        self._launch = functools.lru_cache(maxsize=32)(self._plan)

    @property
    @abc.abstractmethod
    def program(self) -> Program: ...

    @abc.abstractmethod
    def grid(self, sizes: Sizes) -> tuple[int, int]:
        """The lanes in a block, and into how many spans to cut the columns."""

    def _plan(self, shapes: tuple[tuple[int, ...], ...], sizes: Sizes) -> Launch:
        return self.layout.launch(shapes, sizes, *self.grid(sizes))

    def run(self, arrays: Arrays, operands: Sequence[Array], sizes: Sizes) -> Sequence[Array]:
        launch = self._launch(tuple([operand.shape for operand in operands]), sizes)
        inputs = [operands[position] for position in self._positions]
        return arrays.call_native(self.program, launch, inputs, operands[0], self.job.target, len(self.layout.results))
