"""`kernfold bench sweep`: seeded draws from the ranges of real work, each beside the plain program that a user writes.

A family is a function in `FAMILIES`. Given random numbers and a device, it draws a call's shapes and options, and
returns them in words, with a function that can be pickled and makes the contest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kernfold._bench import sweep_pairwise
from kernfold._bench.contest import Case, Contest, Row, SideBySide
from kernfold._core.errors import ValidationError
from kernfold._core.runtime import cuda

Family = Callable[[np.random.Generator, str], tuple[str, Callable[[], Contest]]]
FAMILIES: tuple[Family, ...] = (sweep_pairwise.draw,)
SIDE_BY_SIDE = SideBySide(7e9, 4, ("torch",))
DRAWS = 40
# Nine draws in ten must be at least as fast as the plain program, and none may be under this ratio.
_LEAST = 0.7


def cases(seed: int = 0, draws: int = DRAWS) -> list[Case]:
    """Draw from each family in turn. A draw depends on the seed and its own number, and not on how many there are."""
    if seed < 0 or draws < 1:
        raise ValidationError(f"The sweep needs --seed of 0 or more and --draws of 1 or more. Got {seed} and {draws}.")
    device = "cpu" if cuda.why_unavailable() else "cuda"
    drawn = (FAMILIES[at % len(FAMILIES)](np.random.default_rng([seed, at]), device) for at in range(draws))
    return [Case(f"#{at}: {name}", _LEAST, prepare, str) for at, (name, prepare) in enumerate(drawn)]


def worst_first(rows: Iterable[Row]) -> list[Row]:
    """Put wrong results first, and draws that have no ratio last."""
    return sorted(rows, key=lambda row: (row.get("correct", True), row.get("ratio", math.inf)))


def verdict(rows: Sequence[Row]) -> str:
    """A draw that is wrong, or that could not be timed, counts against the requirement."""
    ratios = [row["ratio"] for row in rows if row.get("correct") and "ratio" in row]
    fast, slow = sum(ratio >= 1 for ratio in ratios), sum(ratio < _LEAST for ratio in ratios)
    wrong = sum(not row.get("correct", True) for row in rows)
    is_met = 10 * fast >= 9 * len(rows) and not slow and len(ratios) == len(rows)
    return (
        f"Of {len(rows)} draws, {fast} are at least as fast as the plain program, {slow} are under {_LEAST}, "
        f"{wrong} are wrong and {len(rows) - len(ratios) - wrong} were not compared. "
        f"Nine in ten at least as fast, and none under {_LEAST}: {'met' if is_met else 'MISSED'}"
    )
