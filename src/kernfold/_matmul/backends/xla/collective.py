"""Collective matmuls on any platform: a ring whose transfers overlap its matmuls. Its transpose is such a ring too."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._matmul.backends.collective import Collective, matmul, widened


class Xla(Routine):
    def run(self, problem: Collective, config: Config, x: Array, w: Array) -> Array:
        # It is narrowed again for each matmul, so that the parts of its gradient add up in float32.
        w = w.astype(widened(w.dtype, "float32"))
        return (_gathering if problem.gathers else _scattering)(_Ring(problem.names), x, w)


def _gathering(ring: _Ring, x: Array, w: Array) -> Array:
    # It is made from a matmul, whose sharding along any Explicit axes it must have.
    out = jnp.concatenate([jnp.zeros_like(matmul(x, w.astype(x.dtype)))] * ring.size)
    for turn in range(ring.size):
        x = ring.passed_on(x) if turn else x
        out = lax.dynamic_update_slice_in_dim(out, matmul(x, w.astype(x.dtype)), ring.rank_behind(turn) * len(x), 0)
    return out


def _scattering(ring: _Ring, x: Array, w: Array) -> Array:
    """The sum for each device starts at the one after it, and so ends at home."""
    rows = len(x) // ring.size

    def part(turn: int) -> Array:
        block = lax.dynamic_slice_in_dim(x, ring.rank_behind(turn + 1) * rows, rows)
        return matmul(block, w.astype(x.dtype), w.dtype)

    total = part(0)
    for turn in range(1, ring.size):
        # Without the barrier XLA may fuse the sum into the matmul, which would then wait for the transfer.
        total = jnp.add(*lax.optimization_barrier((ring.passed_on(total), part(turn))))
    return total.astype(x.dtype)


class _Ring:
    def __init__(self, names: Sequence[Hashable]) -> None:
        # ppermute counts devices in the mesh's order of the axes, and the other collectives in the caller's.
        mesh = jax.sharding.get_abstract_mesh()
        self.size, self._names = lax.axis_size(names), tuple(name for name in mesh.axis_names if name in names)
        ranks = np.arange(self.size, dtype="int32").reshape([mesh.shape[name] for name in names])
        self._ranks = jnp.asarray(ranks.transpose([names.index(name) for name in self._names]).ravel())

    def rank_behind(self, steps: int) -> Array:
        return self._ranks[(lax.axis_index(self._names) - steps) % self.size]

    def passed_on(self, array: Array) -> Array:
        return lax.ppermute(array, self._names, [(rank, (rank + 1) % self.size) for rank in range(self.size)])
