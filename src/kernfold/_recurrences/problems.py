"""What is static in a call of a recurrence."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Recurrence:
    model: str  # the operation's name
    shape: tuple[int, ...]  # of the output
    dtype: str
    softplus: bool = False  # whether Mamba's step size goes through it
    # Whether the caller gave the first state, and takes the last. If not, a kernel need not read zeros, or write what
    # is dropped. Wisdom is stored by the repr, and holds either way.
    ends: tuple[bool, bool] = dataclasses.field(default=(True, True), repr=False)
    normalize_qk: bool = dataclasses.field(default=False, repr=False)
    silu: bool = dataclasses.field(default=False, repr=False)  # whether the convolution's result goes through it

    @property
    def accumulator(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def working_dtype(self) -> str:
        """What kernels leave for one another. A state, or a gradient, can be out of float16's range."""
        return "bfloat16" if self.dtype == "bfloat16" else "float32"
