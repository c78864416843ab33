"""The online softmax of a warpgroup's rows, in registers. `forward.py` has the equations."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import ROWS, spread

LOWEST = np.finfo("float32").min
# Up to this exponent, rounding the shift times the rate costs far less than rounding p to 16 bits.
MODERATE = 1024


class Totals(NamedTuple):
    shift: Array
    parts: Array  # Each row's total is in 8 parts, which threads keep to themselves until the end.

    @property
    def total(self) -> Array:
        return self.parts.sum(1)


class OnlineSoftmax(NamedTuple):
    rate: float | Array
    # As in FlashAttention-4, the shift follows a row's maximum only once that has grown by this many bits.
    slack: int = 0
    # p and the totals are larger by this many bits.
    boost: int = 0

    def start(self, sink: Array) -> Totals:
        shift = jnp.maximum(sink, LOWEST)
        return Totals(shift, spread(jnp.exp2((sink - shift) * self.rate) * (2.0**self.boost / 8), 0, (ROWS, 8)))

    def step(self, hopper: Hopper, logit: Array, totals: Totals) -> tuple[Array, Totals, Array]:
        """Return p, the new totals, and the factor that rescales the earlier sums."""
        old, parts = totals
        rate, shape, most = self.rate, logit.shape, hopper.row_max(logit, old)
        shift = jnp.where((most - old) * rate > self.slack, most, old) if self.slack else most
        rescale = jnp.exp2((old - shift) * rate)
        # One multiply-add gives the exponent, except that a large shift is subtracted first.
        large = jnp.where(abs(shift * rate) > MODERATE, shift, 0)
        offset = (large - shift) * rate + self.boost if self.boost else (large - shift) * rate
        exponent = hopper.rarely("sub", logit, large) * (rate if isinstance(rate, float) else spread(rate, 0, shape))
        p = hopper.math("exp2", shape, exponent + spread(offset, 0, shape))
        return p, Totals(shift, rescaled(parts, rescale) + hopper.thread_sums(p)), rescale


def rescaled(tile: Array, factors: Array) -> Array:
    return tile * spread(factors, 0, tile.shape)
