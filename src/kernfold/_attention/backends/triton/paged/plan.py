"""Cutting the keys of a call's sequences into pieces of about equal work. It runs on the device, in a few steps."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernfold._attention.backends.runs import Runs
from kernfold._core.runtime.arrays import Array

# Fewer keys would not pay for joining the pieces.
FEWEST_KEYS = 256
# A program's start and end take about as long as this many keys.
_OVERHEAD = 128
_MOST_SUMMED_AT_ONCE = 1024

# The rows of a plan. Each run has a range of programs. If it has several pieces, it also has a range of slots for their
# results, and one of bands to join.
FIELDS = (
    *("PROGRAM_END", "SLOT_END", "JOIN_END", "PIECES"),
    *("SEQUENCE", "TOKEN", "RUN_TOKENS", "POSITION", "FIRST_KEY", "END_KEY", "IS_LOST"),
)


def most_waves(most_keys: int, wave: int, limit: int) -> int:
    return min(max(most_keys // (wave * 2 * FEWEST_KEYS), 1), limit)


def plan(runs: Runs, band: int, most_bands: int, wave: int, waves: int) -> Array:
    """For bands of `band` tokens. There are at most `wave * waves` slots, and as many programs more than bands."""
    bands, keys = -(-runs.tokens // band), runs.end_key - runs.first_key
    # With nothing to balance, the plan takes a single launch.
    pieces = jnp.clip(keys // FEWEST_KEYS, 1, wave) if most_bands == 1 else _pieces(bands, keys, wave, waves)
    joined = jnp.where(pieces > 1, bands, 0)
    ends = map(_totals, (bands * pieces, joined * pieces, joined))
    return jnp.stack([*ends, pieces, *(each.astype("int32") for each in runs)])


def _pieces(bands: Array, keys: Array, wave: int, waves: int) -> Array:
    """Into how many each run's bands are cut, for the number of waves that should end first."""
    keys = keys.astype("float32")
    work = jnp.maximum((bands.astype("float32") * keys).sum(), 1)
    # A row for each number of waves. The margin covers the rounding of the sum.
    shares = np.arange(1, waves + 1, dtype="float32")[:, None] * np.float32(wave * (1 + 2**-20))
    options = jnp.maximum(jnp.floor(keys[None] * jnp.minimum(shares / work, 1 / FEWEST_KEYS)), 1)
    programs = jnp.maximum((options * bands.astype("float32")[None]).sum(1), 1)
    longest = (jnp.where(bands > 0, keys, 0)[None] / options).max(1)
    times = jnp.maximum(jnp.ceil(programs / wave) * (work / programs + _OVERHEAD), longest + _OVERHEAD)
    # If XLA computed this again for each use, it might round otherwise each time.
    return lax.optimization_barrier(options[times.argmin() if waves > 1 else 0].astype("int32"))


def _totals(counts: Array) -> Array:
    """XLA's own running sum takes several launches."""
    if len(counts) > _MOST_SUMMED_AT_ONCE:
        return jnp.cumsum(counts, dtype="int32")
    return jnp.where(jnp.tri(len(counts), dtype=bool), counts[None], 0).sum(1, dtype="int32")
