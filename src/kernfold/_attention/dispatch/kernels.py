"""What every backend of kernels has round it: the rule for when it runs, and the repair of what masked values spoil.

In a kernel a pair that is left out enters the matmuls as 0 · value, which is NaN if the value is not finite.
Its sums may also overflow before they are normalized. Both always show, so a kernel only raises an alarm, and its
results are then computed again with more care.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from kernfold._attention.backends.base import Inputs, Job, Pull, Wrapper
from kernfold._attention.backends.triton.dense import Triton, repaired
from kernfold._attention.backends.xla.dense import Xla
from kernfold._attention.problems.dense import FIRST_TABLE
from kernfold._core.dispatch.backend import Config
from kernfold._core.options import Options

_TRITON, _XLA = Triton(), Xla()


@dataclasses.dataclass(eq=False)
class WithRepair(Wrapper):
    # Why the next backend would be faster on a job.
    why_slower: Callable[[Job], str | None] = lambda job: None

    def why_not_by_default(self, options: Options, job: Job) -> str | None:
        platform = job.target.platform
        if reason := job.step.why_no_kernel:
            return reason
        if platform not in self.inner.platforms:
            return f"the arrays are on the {platform} platform, not on an NVIDIA GPU"
        if job.target.exported or (platform == "cuda" and job.gpu is None):
            return f"the {'TPU' if platform == 'tpu' else 'GPU'} that will run this program is not known"
        if platform == "tpu" and dict(options.config or ()).keys() & _XLA.choices.keys():
            return "config is one for the xla backend"
        return None if options.config else self.why_slower(job)

    def why_unsupported(self, job: Job) -> str | None:
        return job.step.why_no_kernel or self.inner.why_unsupported(job)

    def tile(self, job: Job, config: Config) -> tuple[int, int] | None:
        return self.inner.tile(job, config)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        out, shift, log_sum, *alarms = self.inner.forward(job, config, inputs)
        if job.shape.is_fp8 and job.problem.has_lse:
            return _repaired(job, config, inputs, alarms, [out, shift, log_sum])
        return *_repaired(job, config, inputs, alarms, [out]), shift, log_sum

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        found, count = self.inner.backward(job, config, inputs, pull), FIRST_TABLE + len(pull.tables)
        if not job.wants_repair:
            return found[:count]
        # In a ring they are added to others, and so must not be rounded yet.
        gradients = [each if job.is_in_a_ring else each.astype(job.shape.dtype) for each in found[:FIRST_TABLE]]
        return *_repaired(job, config, inputs, found[count:], gradients, pull), *found[FIRST_TABLE:count]


def _repaired(
    job: Job,
    config: Config,
    inputs: Inputs,
    alarms: Sequence[Array],
    results: Sequence[Array],
    pull: Pull | None = None,
) -> Sequence[Array]:
    """Repair any backend's out and any shift and log_sum, or given `pull`, its dq, dk and dv."""
    if not alarms:
        return results
    # With a kernel, the host need not wait for a GPU to learn whether there was an alarm.
    if not (job.is_for_tpu or _TRITON.why_unavailable() or _TRITON.why_unsupported(job)):
        gradient = (pull.d_out, *pull.rows) if pull else ()
        return repaired(job, config, inputs, alarms, results, *gradient)

    def mended(*old: Array) -> Sequence[Array]:
        q, k, v = (each.astype(job.shape.dtype) for each in inputs[:3])
        given = job, _XLA.configure(job), Inputs(q, k, v, inputs.tables)
        careful = _XLA.backward(*given, pull._replace(tables=())) if pull else _XLA.forward(*given)[: len(old)]
        if not pull and len(old) > 1:
            old = old[0], jnp.where(jnp.isnan(old[2]), jnp.nan, old[1]), old[2]
        pairs = zip(old, careful, strict=True)
        return tuple(jnp.where(jnp.isfinite(each), each, new.astype(each.dtype)) for each, new in pairs)

    return lax.cond(jnp.concatenate(alarms).min() < 0, mended, lambda *same: same, *results)
