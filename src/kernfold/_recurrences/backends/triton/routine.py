"""What the recurrences and the convolution share on `triton`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax

from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._recurrences.backends.base import Inputs, Pair, RecurrenceRoutine
from kernfold._recurrences.problems import Recurrence

_Run = Callable[[Inputs], Pair]


class InTriton(TritonRoutine, RecurrenceRoutine):
    def why_unsupported(self, problem: Recurrence, inputs: Inputs) -> str | None:
        if problem.dtype == "float64":
            return "it takes float16, bfloat16 and float32, not float64"
        return f"it takes no pool of {inputs.states.dtype.name}" if inputs.states.dtype.itemsize < 2 else None

    def unless_differentiated(self, problem: Recurrence, kernels: _Run, general: _Run, inputs: Inputs) -> Pair:
        """Run `kernels`, which have no derivative. A call that is differentiated runs `general`."""
        function = jax.custom_jvp(functools.partial(self.or_else, problem, kernels))
        function.defjvp(lambda primals, tangents: jax.jvp(general, primals, tangents))
        return function(inputs)
