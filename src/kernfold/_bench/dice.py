"""The random choices that the sweep's families make."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

_Choice = TypeVar("_Choice")


class Dice(NamedTuple):
    rng: np.random.Generator

    def pick(self, odds: Mapping[_Choice, int]) -> _Choice:
        return list(odds)[self.rng.choice(len(odds), p=np.divide(list(odds.values()), sum(odds.values())))]

    def between(self, low: float, high: float) -> float:
        """Every order of magnitude is as likely as the next. If the bounds cross, the upper one holds."""
        return math.exp(self.rng.uniform(math.log(min(low, high)), math.log(high)))

    def length(self, low: float, high: float) -> int:
        """Half of all lengths are powers of 2."""
        length = max(1, int(self.between(low, high)))
        return 1 << length.bit_length() - 1 if self.chance(0.5) else length

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability
