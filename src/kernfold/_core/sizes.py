"""Counting pairs and tiles."""

from __future__ import annotations

import math
from typing import NamedTuple


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    columns: int

    @property
    def pairs(self) -> int:
        return math.prod(self.batch) * self.rows * self.columns


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
