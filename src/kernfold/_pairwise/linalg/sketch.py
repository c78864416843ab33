"""A sparse sign sketch Ω (N, count): the rows are dealt at random into groups, and each has a random sign.

Ω Ωᵀ is I on average, so the columns also serve as probes for a trace. With a group for each row, it is I exactly.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Framework


class Sketch(NamedTuple):
    members: AnyArray  # (count, rows in a group)
    signs: AnyArray  # of the members, or 0 where a group is padded
    labels: AnyArray  # (N, 1): each row's group, counted from 1, times its sign

    def dense(self, framework: Framework, like: AnyArray) -> AnyArray:
        """Ω itself, with the batch axes of `like`."""
        xp, groups = framework.namespace, framework.arange(len(self.members), like) + 1
        entries = framework.cast(xp.sign(self.labels) * (abs(self.labels) == groups), framework.dtype(like))
        return xp.zeros_like(like[..., :1]) + entries

    def reduced(self, framework: Framework, rows: AnyArray) -> AnyArray:
        """The product of (..., R, N) with Ω."""
        return (rows[..., self.members] * self.signs).sum(axis=-1)


def draw(framework: Framework, like: AnyArray, count: int, seed: int, stream: int) -> Sketch:
    """A sketch for the columns `like`, which is the same in every framework. Each stream of a seed is independent."""
    length = like.shape[-2]
    drawn = _on_host(length, min(count, length), seed, stream, framework.dtype(like))
    return Sketch(*(framework.adopt(each, like) for each in drawn))


@functools.lru_cache(maxsize=4)
def _on_host(length: int, count: int, seed: int, stream: int, dtype: str) -> Sketch:
    rng, padding = np.random.default_rng([seed, stream]), -length % count
    order, signs = rng.permutation(length), rng.integers(0, 2, length) * 2 - 1
    labels = np.empty((length, 1), "int32")
    labels[order, 0] = (np.arange(length) % count + 1) * signs
    members, signs = (np.pad(each, (0, padding)).reshape(-1, count).T for each in (order, signs))
    return Sketch(np.ascontiguousarray(members, "int32"), np.ascontiguousarray(signs, dtype), labels)
