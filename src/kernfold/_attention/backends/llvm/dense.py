"""Dense attention on CPUs: FlashAttention-2, or split-KV attention for few queries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends.base import AttentionBackend, Inputs, Job, Pull
from kernfold._attention.backends.llvm import launches
from kernfold._attention.backends.llvm.kernels.pairs import Captured
from kernfold._attention.backends.llvm.kernels.spec import FEW_ROWS, Spec
from kernfold._attention.problems.band import Band
from kernfold._core.dispatch.backend import Config
from kernfold._core.options import Options
from kernfold._core.runtime import cpu
from kernfold._core.runtime.launch import Strided

# The rows of a tile in a report. Those of a panel depend on the processor.
_REPORTED_ROWS = 32


class Llvm(AttentionBackend):
    choices = launches.CHOICES
    platforms = ("cpu",)
    reads_fp8 = True

    def why_unavailable(self) -> str | None:
        return cpu.why_unavailable()

    def why_not_by_default(self, options: Options, job: Job) -> str | None:
        return "config is one for another backend" if dict(options.config or ()).keys() - self.choices.keys() else None

    def why_unsupported(self, job: Job) -> str | None:
        shape = job.shape
        if job.site.platform != "cpu":
            return f"it needs the CPU, and the platform is {job.site.platform}"
        if job.target.exported:
            return "an exported program cannot hold its kernels"
        rows = shape.items * shape.rows * shape.heads
        return job.step.why_no_kernel or launches.why_unsupported(job.problem, shape, rows, [shape.stored])

    def has_run_here(self, job: Job) -> bool:
        return cpu.is_tested()

    def has_gradient(self, job: Job, table: int) -> bool:
        # The float64 sums of a shared table are counted with 32 bits.
        return math.prod(job.shape.matrix(table)) < 2**31 or not job.problem.is_shared_by_pairs(table)

    def configure(self, job: Job) -> Config:
        return launches.configure(job.shape)

    def tile(self, job: Job, config: Config) -> tuple[int, int]:
        return min(max(_REPORTED_ROWS // job.shape.group, 1), job.shape.rows), min(config["keys"], job.shape.columns)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        shape, (spec, arguments) = job.shape, _described(job, config, inputs)
        out, *rows = launches.forward(spec, config, shape, arguments)
        size = shape.items, shape.rows, shape.heads
        return out.reshape(*size, shape.value_width), *(jnp.swapaxes(each.reshape(size), 1, 2) for each in rows)

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        spec, arguments = _described(job, config, inputs, pull.tables)
        arguments |= {"d_out": Strided(pull.d_out), **pull.rows._asdict()}
        return launches.backward(spec, config, job.shape, arguments, not job.wants_repair and not job.is_in_a_ring)


def _described(
    job: Job, config: Config, inputs: Inputs, summed: Sequence[int] | None = None
) -> tuple[Spec, dict[str, Any]]:
    shape, located = job.shape, job.problem.located(job.shape)
    band, captured = Band.of(located.keep, shape), Captured(shape, inputs.tables)
    spec = Spec(
        cpu.host(),
        captured.pairs(located, band, band.is_exact.equals(True), summed),
        int(shape.group),
        int(shape.width),
        int(shape.value_width),
        config["keys"],
        launches.few_rows(shape, shape.rows) if shape.rows * shape.group <= FEW_ROWS else 0,
        summed=tuple((table, job.problem.is_shared_by_pairs(table)) for table in summed or ()),
    )
    return spec, {name: Strided(getattr(inputs, name)) for name in "qkv"} | captured.arguments
