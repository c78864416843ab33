"""What a backend is."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVarTuple

from kernfold._core.options import Options

Config = Mapping[str, int]
Choices = Mapping[str, Sequence[int]]
# What a family tells its backends about a call.
Job = TypeVarTuple("Job")


class Site(NamedTuple):
    """Where a call is expected to run."""

    platform: str = "cpu"
    # The GPU's compute capability, as 90 for Hopper, and its multiprocessors.
    gpu: tuple[int, int] | None = None
    interpret: bool = False  # only ever on the CPU
    deterministic: bool = False
    is_split: bool = False  # Inside shard_map, whether a mesh axis that it leaves to XLA may split the operands.
    is_named: bool = True  # whether the caller asked for the backend
    ordinal: int = 0  # among the backend's devices

    @property
    def expected(self) -> Callable[[Any], bool] | None:
        """The lowerings in which kernels stay, if plain JAX is to take their place elsewhere and in exports."""
        return None if self.is_named else lambda lowering: lowering.platform == self.platform and not lowering.exported

    @property
    def architecture(self) -> str:
        """A program that is lowered where there is no GPU gets the oldest."""
        return f"sm_{self.gpu[0] if self.gpu else 80}"


class Implementation(abc.ABC, Generic[*Job]):
    """One backend of an operation. These are the questions by which it is chosen, and each family adds how it runs."""

    # For each key of a configuration, the values that it may take.
    choices: Choices = {}

    def at(self, site: Site) -> Self:
        """The one that answers the other questions for this site."""
        return self

    def why_unavailable(self) -> str | None:
        """What this machine lacks, and how to get it."""
        return None

    def why_not_by_default(self, options: Options, *job: *Job) -> str | None:
        """Why it should run this call only if the caller names it."""
        return None

    def is_untimed(self) -> bool:
        """Whether nobody knows its speed on this device. It then runs only when it is named, or has won in tuning."""
        return False

    def why_not_here(self) -> str | None:
        """What the site lacks, whatever the call."""
        return None

    def why_unsupported(self, *job: *Job) -> str | None:
        return None

    def has_run_here(self, *job: *Job) -> bool:
        """Whether its tests have passed on this kind of device. If not, its first use there is checked."""
        return True

    def configure(self, *job: *Job) -> Config:
        """The default configuration."""
        return {}


class Routine(Implementation[Any, *tuple[Any, ...]]):
    """A backend that is a function of JAX arrays. Its job is what is static in a call, and then the arrays.

    Those are pytrees that differ between operations, so each routine names and types its own in place of `*arrays`.
    """

    # If not, then inside shard_map it sees plain arrays, and its results vary as its operands do. It may then loop
    # from a constant, or evaluate a jaxpr that was traced elsewhere, but it may have no `custom_vjp`.
    tracks_varying_axes = True
    # Whether `run` gets the raw arrays of `routines.run` after the others.
    takes_raw = False
    # Whether its integers say how much work there is. It then cannot be timed while they are traced.
    has_lengths = True

    @abc.abstractmethod
    def run(self, problem: Any, config: Config, *arrays: Any) -> Any:
        """A `reference` routine may use float64 inside, whatever JAX's setting, and casts its results back."""

    def tamed(self, problem: Any, *arrays: Any) -> Sequence[Any]:
        """Operands to time it with, from some whose floats are from 0 to 1. They must take its usual path."""
        return arrays

    def by_default(self, problem: Any, *arrays: Any) -> Any:
        """`run`, with the default configuration."""
        return self.run(problem, self.configure(problem, *arrays), *arrays)
