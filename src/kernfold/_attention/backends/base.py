"""What a backend of attention is. It sees one batch axis, and no axis of length 0."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from jax import Array

from kernfold._attention.problems.dense import Attention, Shape, Step
from kernfold._core.dispatch.backend import Config, Implementation, Site
from kernfold._core.ir import graph
from kernfold._core.options import Options
from kernfold._core.runtime.arrays import Target

# Arrays by their role: q, k, v and the tables, or their tangents or cotangents.
ByRole = Mapping[int, Array]


class Job(NamedTuple):
    problem: Attention
    shape: Shape
    step: Step
    target: Target
    # The GPU's compute capability, as 90 for Hopper, and its multiprocessors. None where there is no GPU to ask.
    gpu: tuple[int, int] | None
    deterministic: bool
    interpret: bool
    is_for_tpu: bool = False  # or for the interpreter of one
    is_in_a_ring: bool = False  # whether this is one block of keys among several
    wants_repair: bool = True  # The gradients of tables need none, and leaving it out saves compiling it.

    @property
    def site(self) -> Site:
        return Site("tpu" if self.is_for_tpu else self.target.platform, self.gpu, self.interpret, self.deterministic)


class Inputs(NamedTuple):
    q: Array  # (N, T, H, D)
    k: Array  # (N, S, G, D)
    v: Array  # (N, S, G, Dv)
    tables: Sequence[Array]  # with the shapes of `Shape.tables`

    def matrices(self, shape: Shape) -> list[Array]:
        """The tables as (rows, entries), which is how a `fetch` reads them."""
        return [table.reshape(shape.matrix(at)) for at, table in enumerate(self.tables)]


class Rows(NamedTuple):
    """What a derivative needs of each row, as (N, H, T).

    p = exp(factor · (logit - shift) - log_sum), and the logit's cotangent is factor · p · (weight · d_out·v - delta).
    """

    shift: Array
    log_sum: Array  # +inf in a row that has no gradient, which makes its p 0
    delta: Array


class Pull(NamedTuple):
    """What the backward pass takes besides the inputs."""

    d_out: Array  # (N, T, H, Dv)
    rows: Rows
    tables: Sequence[int] = ()  # those whose cotangents are wanted


class AttentionBackend(Implementation[Job]):
    """Kernels may let a masked value that is not finite spoil out, dq, dk and dv, though no other result.

    After their results they then give alarms: vectors of integers, with a negative one if that may have happened.
    One configuration serves every step.
    """

    # Where its kernels run, if it has any, without an interpreter.
    platforms = ("cuda",)
    # Whether it has `tangent`, and JAX can differentiate its steps.
    has_every_derivative = False
    # Whether even its first derivatives come from JAX's differentiation of `forward`.
    is_plain = False
    # Whether `forward` takes q, k and v in FP8. Other backends get copies in bfloat16.
    reads_fp8 = False

    def has_run_here(self, job: Job) -> bool:
        return self.has_every_derivative or job.target.platform == "cpu" or (job.gpu or (0,))[0] == 90

    def has_gradient(self, job: Job, table: int) -> bool:
        """Whether `backward` may be asked for this table. Most kernels add into one in no fixed order."""
        return self.has_every_derivative or not job.deterministic

    def tile(self, job: Job, config: Config) -> tuple[int, int] | None:
        """The queries and keys in a tile of this step. None if no tile is skipped."""
        return None

    def source(self, job: Job, config: Config) -> str:
        return graph.listing(job.problem.roots)

    @abc.abstractmethod
    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        """out (N, T, H, Dv), and shift and log_sum (N, H, T). A row with no pair has 0, a finite shift and -inf."""

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        """The cotangents of q, k, v and then of the wanted tables, as matrices. Each may have any float dtype."""
        raise NotImplementedError

    def tangent(self, job: Job, config: Config, inputs: Inputs, rows: Rows, changes: ByRole) -> Sequence[Array]:
        """With c the tangent of factor · logit: Σ weight · p · (c · v + v's tangent), and Σ p · c."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class Wrapper(AttentionBackend):
    """A backend that is made of another, which answers the questions about `inner_job`."""

    inner: AttentionBackend

    def __post_init__(self) -> None:
        self.choices, self.is_plain = self.inner.choices, self.inner.is_plain
        self.has_every_derivative, self.reads_fp8 = self.inner.has_every_derivative, self.inner.reads_fp8

    def inner_job(self, job: Job) -> Job:
        return job

    def at(self, site: Site) -> Self:
        return dataclasses.replace(self, inner=self.inner.at(site))

    def why_unavailable(self) -> str | None:
        return self.inner.why_unavailable()

    def why_not_by_default(self, options: Options, job: Job) -> str | None:
        return self.inner.why_not_by_default(options, job)

    def has_run_here(self, job: Job) -> bool:
        return self.inner.has_run_here(job)

    def why_unsupported(self, job: Job) -> str | None:
        return self.inner.why_unsupported(self.inner_job(job))

    def has_gradient(self, job: Job, table: int) -> bool:
        return self.inner.has_gradient(self.inner_job(job), table)

    def configure(self, job: Job) -> Config:
        return self.inner.configure(self.inner_job(job))

    def source(self, job: Job, config: Config) -> str:
        return self.inner.source(self.inner_job(job), config)
