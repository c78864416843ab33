"""What every backend of kernels has round it: the rule for when it runs, and the repair of what masked values spoil.

In a kernel a pair that is left out enters the matmuls as 0 · value, which is NaN if the value is not finite.
Its sums may also overflow before they are normalized. Both always show, so a kernel only raises an alarm, and its
results are then computed again with more care.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends.base import Inputs, Job, Rows, Wrapper
from kernfold._attention.backends.triton.dense import Triton, repair
from kernfold._attention.backends.xla.dense import Xla
from kernfold._attention.problems.dense import FIRST_TABLE
from kernfold._core.dispatch.backend import Config
from kernfold._core.options import Options

_TRITON, _XLA = Triton(), Xla()


@dataclasses.dataclass(eq=False)
class WithRepair(Wrapper):
    # Why the next backend would be faster on a job.
    why_slower: Callable[[Job], str | None] = lambda job: None
    repairs: bool = True

    def without_repair(self) -> Self:
        return dataclasses.replace(self, repairs=False)

    def why_not_by_default(self, options: Options, job: Job) -> str | None:
        platform = job.target.platform
        if reason := _why_no_derivative(job):
            return reason
        if platform not in self.inner.platforms:
            return f"the arrays are on the {platform} platform, not on an NVIDIA GPU"
        if job.target.exported or (platform == "cuda" and job.gpu is None):
            return f"the {'TPU' if platform == 'tpu' else 'GPU'} that will run this program is not known"
        if platform == "tpu" and dict(options.config or ()).keys() & _XLA.choices.keys():
            return "config is one for the xla backend"
        return None if options.config else self.why_slower(job)

    def why_unsupported(self, job: Job) -> str | None:
        return _why_no_derivative(job) or self.inner.why_unsupported(job)

    def tile(self, job: Job, config: Config) -> tuple[int, int] | None:
        return self.inner.tile(job, config)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        out, shift, log_sum, *alarms = self.inner.forward(job, config, inputs)
        if not alarms:
            return out, shift, log_sum
        if _has_kernel(job):
            return *repair(job, inputs, alarms, [out]), shift, log_sum
        (out,) = _unless_alarmed(alarms, [out], lambda: _XLA.forward(job, _XLA.configure(job), inputs)[:1])
        return out, shift, log_sum

    def backward(
        self, job: Job, config: Config, inputs: Inputs, rows: Rows, d_out: Array, tables: Sequence[int]
    ) -> Sequence[Array]:
        found = self.inner.backward(job, config, inputs, rows, d_out, tables)
        count = FIRST_TABLE + len(tables)
        if not self.repairs:
            return found[:count]
        # In a ring they are added to others, and so must not be rounded yet.
        gradients = [each if job.is_in_a_ring else each.astype(job.shape.dtype) for each in found[:FIRST_TABLE]]
        sums, alarms = found[FIRST_TABLE:count], found[count:]
        if _has_kernel(job):
            return *repair(job, inputs, alarms, gradients, d_out, *rows), *sums
        careful = _XLA.configure(job), inputs, rows, d_out, ()
        return *_unless_alarmed(alarms, gradients, lambda: _XLA.backward(job, *careful)), *sums


def _why_no_derivative(job: Job) -> str | None:
    return "it has first derivatives in reverse mode only" if job.step.kind == "tangent" or job.step.order > 1 else None


def _has_kernel(job: Job) -> bool:
    """With one, the host need not wait for a GPU to learn whether there was an alarm."""
    return not (job.is_for_tpu or _TRITON.why_unavailable() or _TRITON.why_unsupported(job))


def _unless_alarmed(
    alarms: Sequence[Array], results: Sequence[Array], careful: Callable[[], Sequence[Array]]
) -> Sequence[Array]:
    def mended(*old: Array) -> Sequence[Array]:
        pairs = zip(old, careful(), strict=True)
        return tuple(jnp.where(jnp.isfinite(each), each, new.astype(each.dtype)) for each, new in pairs)

    return lax.cond(jnp.concatenate(alarms).min() < 0, mended, lambda *same: same, *results)
