"""Mamba-1's selective scan and RWKV-4's WKV. Each entry of their state has its own decay, so no matmul can help.

    h_t = a_t ∘ h_{t-1} + b_t        (a, b) then (a', b') = (a a', a' b + b')

That is associative, so a chunk is a parallel scan.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._recurrences.backends.base import MOST_DRIFT, Named, Pair, least_key
from kernfold._recurrences.backends.chunks import Core
from kernfold._recurrences.backends.pointwise import pointwise, reading

Parts = tuple[Array, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Selective(Core):
    """Channels are split into groups that share B and C, and come last, where they fill the vector registers.

    Tokens have dt, dt * x as v, B and C.
    """

    rates: Array  # (groups, N, channels in a group)

    def load(self, state: Array) -> Array:
        groups, size, channels = self.rates.shape
        return state.reshape(state.shape[0], groups, channels, size).mT

    def store(self, state: Array) -> Array:
        return state.mT.reshape(state.shape[0], -1, self.rates.shape[1])

    def advance(self, state: Array, prepared: Named) -> Pair:
        def join(early: Parts, late: Parts) -> Parts:
            return early[0] * late[0], early[1] * late[0] + late[1]

        x = prepared
        log_decay = x["dt"][..., None, :] * self.rates[:, None]
        if "restart" in x:
            log_decay = jnp.where(x["restart"][..., None] == 0, log_decay, -jnp.inf)
        added = x["B"][..., None] * x["v"][..., None, :]
        decays, sums = lax.associative_scan(join, (jnp.exp(log_decay), added), axis=2)
        states = decays * state[:, :, None] + sums
        return states[:, :, -1], jnp.einsum("bgtn,bgtne->bgte", x["C"], states, precision="highest")

    def step(self, state: Array, token: Named) -> Pair:
        def advanced(state: Array, dt: Array, rates: Array, into: Array, v: Array) -> Array:
            return jnp.exp(dt * rates) * state + into * v

        state = pointwise(advanced, state, token["dt"], self.rates, token["B"].mT, token["v"])
        return state, reading(token["C"], state)


def _joined(early: Parts, late: Parts) -> Parts:
    """Join two runs of tokens. A run is its log decay, and a numerator and denominator divided by exp(shift)."""
    decayed = early[3] + late[0]
    shift = jnp.maximum(decayed, late[3])
    # In this order the rounding of the shift moves into the sums, instead of adding up from token to token. The bounds
    # are for shifts so large that their rounding would take the sums out of range.
    least = jnp.where(decayed > late[3], jnp.where(early[2] > 1 / MOST_DRIFT, -1.0, 0.0), -jnp.inf)
    most, exponent = jnp.where(early[2] < MOST_DRIFT, 1.0, 0.0), (early[3] - shift) + late[0]
    old = jnp.exp(jnp.where(exponent < least, least, jnp.where(exponent > most, most, exponent)))
    new = jnp.exp(late[3] - shift)
    return early[0] + late[0], old * early[1] + new * late[1], old * early[2] + new * late[2], shift


def _opening(numerator: Array, denominator: Array, shift: Array) -> Parts:
    """Write a state as a run."""
    return jnp.zeros_like(shift), numerator, denominator, jnp.where(denominator == 0, least_key(shift.dtype), shift)


def _runs(k: Array, v: Array, count: Array, bonus: Array, log_decay: Array) -> tuple[Parts, Parts]:
    """Write a token as two runs: one for the state, and one for its own output."""
    least, count = least_key(k.dtype), jnp.broadcast_to(count, k.shape)
    key = jnp.where(k < least, least, k)
    own = jnp.zeros_like(k), v, jnp.ones_like(k), key + bonus
    return (log_decay * count, v, count, jnp.where(count == 0, least, key)), own


def _mean(before: Parts, own: Parts) -> Array:
    """Return a token's output. Its log decay is 0 or -inf, so no shift is rounded."""
    decayed = before[3] + own[0]
    shift = jnp.maximum(decayed, own[3])
    old, new = jnp.exp(decayed - shift), jnp.exp(own[3] - shift)
    return (old * before[1] + new * own[1]) / (old * before[2] + new * own[2])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class WeightedMean(Core):
    """RWKV-4. Tokens have k, v, and `count`, which is 1."""

    bonus: Array
    log_decay: Array

    def advance(self, state: Array, prepared: Named) -> Pair:
        x = prepared
        start = _opening(*(state[:, None, None, at] for at in range(3)))
        runs, own = _runs(x["k"], x["v"], x["count"], self.bonus, self.log_decay)
        if "restart" in x:
            runs, own = ((jnp.where(x["restart"] == 0, run[0], -jnp.inf), *run[1:]) for run in (runs, own))
        after = _joined(start, lax.associative_scan(_joined, runs, axis=2))
        before = tuple(jnp.concatenate([first, rest[:, :, :-1]], 2) for first, rest in zip(start, after, strict=True))
        return jnp.concatenate([part[:, :, -1] for part in after[1:]], 1), _mean(before, own)

    def step(self, state: Array, token: Named) -> Pair:
        def advanced(*arrays: Array) -> Parts:
            start, (run, own) = _opening(*arrays[:3]), _runs(*arrays[3:])
            return *_joined(start, run)[1:], _mean(start, own)

        parts = (state[:, None, None, at] for at in range(3))
        *after, out = pointwise(advanced, *parts, token["k"], token["v"], token["count"], self.bonus, self.log_decay)
        return jnp.concatenate([part[:, :, 0] for part in after], 1), out
