"""The cores of Mamba-1 and RWKV-4. Each entry of their state has its own decay, so no matrix product can help.

Both are associative, so a chunk is a parallel scan.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from kernfold._backends.recurrences.base import FORGET, LEAST_KEY, Named
from kernfold._backends.recurrences.chunks import Core
from kernfold._runtime.arrays import Array

Parts = tuple[Array, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Selective(Core):
    """Channels are split into groups that share B and C, and come last, where they fill the vector registers.

    Tokens have dt, dt * x as v, B, C, and g, a further log decay for the whole state.
    """

    rates: Array  # (groups, N, channels in a group)

    def load(self, state: Array) -> Array:
        groups, size, channels = self.rates.shape
        return state.reshape(len(state), groups, channels, size).mT

    def store(self, state: Array) -> Array:
        return state.mT.reshape(len(state), -1, self.rates.shape[1])

    def advance(self, state: Array, prepared: Named) -> tuple[Array, Array]:
        def join(early: Parts, late: Parts) -> Parts:
            return early[0] * late[0], early[1] * late[0] + late[1]

        x = prepared
        log_decay = x["dt"][..., None, :] * self.rates[:, None]
        if "g" in x:
            log_decay += x["g"][..., None]
        added = x["B"][..., None] * x["v"][..., None, :]
        decays, sums = lax.associative_scan(join, (jnp.exp(log_decay), added), axis=2)
        states = decays * state[:, :, None] + sums
        return states[:, :, -1], jnp.einsum("bgtn,bgtne->bgte", x["C"], states, precision="highest")


def _joined(early: Parts, late: Parts) -> Parts:
    """Two runs of tokens as one. A run is its log decay, and a numerator and denominator divided by exp(shift)."""
    shift = jnp.maximum(early[3] + late[0], late[3])
    # In this order the rounding of the shift cancels, instead of adding up from token to token. The bound is for
    # shifts near FORGET, whose rounding alone would overflow.
    old, new = jnp.exp(jnp.minimum((early[3] - shift) + late[0], 1)), jnp.exp(late[3] - shift)
    return early[0] + late[0], old * early[1] + new * late[1], old * early[2] + new * late[2], shift


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WeightedMean(Core):
    """RWKV-4. Tokens have k, v, `count`, which is 1, and `forget`, a log decay before the reading."""

    bonus: Array
    log_decay: Array

    def advance(self, state: Array, prepared: Named) -> tuple[Array, Array]:
        x = prepared
        numerator, denominator, shift = (state[:, None, None, at] for at in range(3))
        start = jnp.zeros_like(shift), numerator, denominator, jnp.where(denominator == 0, FORGET, shift)
        key, count = x["k"].clip(LEAST_KEY), jnp.broadcast_to(x["count"], x["k"].shape)
        runs = self.log_decay * count + x["forget"], x["v"], count, jnp.where(count == 0, FORGET, key)
        after = _joined(start, lax.associative_scan(_joined, runs, axis=2))
        before = tuple(jnp.concatenate([first, rest[:, :, :-1]], 2) for first, rest in zip(start, after, strict=True))
        now = _joined(before, (x["forget"], x["v"], 1, key + self.bonus))
        return jnp.concatenate([part[:, :, -1] for part in after[1:]], 1), now[1] / now[2]
