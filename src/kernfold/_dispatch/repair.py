"""A backend of kernels, followed by the repair of what masked values have spoiled.

In a kernel a pair that is left out enters the matrix products as 0 · value, which is NaN if the value is not finite.
Its sums may also overflow before they are normalized. Both always show, so a kernel only raises an alarm, and its
results are then computed again with more care.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from kernfold._backends.attention.base import Implementation, Inputs, Job, Rows
from kernfold._backends.attention.triton import Triton, repair
from kernfold._backends.attention.xla import Xla
from kernfold._backends.base import Config
from kernfold._problems.attention import FIRST_TABLE
from kernfold._runtime.arrays import Array

_TRITON, _XLA = Triton(), Xla()


class Repaired(Implementation):
    """`is_summed` says that gradients will be added to others, and so must not be rounded yet.

    A caller that wants only the gradients of tables turns `repairs` off, which saves compiling them.
    """

    def __init__(self, inner: Implementation, is_summed: bool, repairs: bool) -> None:
        self._inner, self._is_summed, self._repairs, self.choices = inner, is_summed, repairs, inner.choices

    def why_unsupported(self, job: Job) -> str | None:
        return self._inner.why_unsupported(job)

    def has_gradient(self, job: Job, table: int) -> bool:
        return self._inner.has_gradient(job, table)

    def configure(self, job: Job) -> Config:
        return self._inner.configure(job)

    def tile(self, job: Job, config: Config) -> tuple[int, int] | None:
        return self._inner.tile(job, config)

    def source(self, job: Job, config: Config) -> str:
        return self._inner.source(job, config)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        out, shift, log_sum, *alarms = self._inner.forward(job, config, inputs)
        if not alarms:
            return out, shift, log_sum
        if _has_kernel(job):
            return repair.forward(job, inputs, alarms, out), shift, log_sum
        (out,) = _unless_alarmed(alarms, [out], lambda: _XLA.forward(job, _XLA.configure(job), inputs)[:1])
        return out, shift, log_sum

    def backward(
        self, job: Job, config: Config, inputs: Inputs, rows: Rows, d_out: Array, tables: Sequence[int]
    ) -> Sequence[Array]:
        found = self._inner.backward(job, config, inputs, rows, d_out, tables)
        count = FIRST_TABLE + len(tables)
        if not self._repairs:
            return found[:count]
        gradients = [each if self._is_summed else each.astype(job.shape.dtype) for each in found[:FIRST_TABLE]]
        sums, alarms = found[FIRST_TABLE:count], found[count:]
        if _has_kernel(job):
            return *repair.backward(job, inputs, rows, d_out, alarms, gradients), *sums
        careful = _XLA.configure(job), inputs, rows, d_out, ()
        return *_unless_alarmed(alarms, gradients, lambda: _XLA.backward(job, *careful)), *sums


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
