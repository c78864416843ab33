"""`kernfold bench sweep`: seeded draws from the ranges of real work, each beside the plain program that a user writes.

A family is a function. Given random numbers and a device, it draws a call's shapes and options, and
returns them in words, with a function that can be pickled and makes the contest.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from kernfold._bench.contest import Case, Row, SideBySide
from kernfold._core.errors import ValidationError
from kernfold._core.runtime import cuda

SIDE_BY_SIDE = SideBySide(7e9, 4, ("torch",))
DRAWS = 90
# Nine draws in ten must be at least as fast as the plain program, and none may be under this ratio.
_LEAST = 0.7


def cases(seed: int = 0, draws: int = DRAWS) -> list[Case]:
    """Draw from each family in turn. A draw depends on the seed and its own number, and not on how many there are."""
    # The command line imports this module, and must start without JAX.
    from kernfold._bench import sweep_attention, sweep_matmul, sweep_pairwise, sweep_recurrences

    if seed < 0 or draws < 1:
        raise ValidationError(f"The sweep needs --seed of 0 or more and --draws of 1 or more. Got {seed} and {draws}.")
    device = "cpu" if cuda.why_unavailable() else "cuda"
    families = (
        ("pairwise", sweep_pairwise.draw),
        ("dense", sweep_attention.dense),
        ("paged", sweep_attention.paged),
        ("grouped", sweep_matmul.grouped),
        ("quantized", sweep_matmul.quantized),
        ("moe", sweep_matmul.experts),
        ("losses", sweep_matmul.losses),
        ("recurrence", sweep_recurrences.recurrences),
        ("conv1d", sweep_recurrences.convolutions),
    )

    def case(at: int) -> Case:
        family, draw = families[at % len(families)]
        name, prepare = draw(np.random.default_rng([seed, at // len(families)]), device)
        return Case(f"#{at}: {family}, {name}", _LEAST, prepare, str)

    return list(map(case, range(draws)))


def _ratio(row: Row) -> float:
    """Of a draw with gradients, the worse of its passes counts."""
    return float(np.min(row["ratios"]) if "ratios" in row else row.get("ratio", math.inf))


def worst_first(rows: Iterable[Row]) -> list[Row]:
    """Put wrong results first, and draws that have no ratio last."""
    return sorted(rows, key=lambda row: (row.get("correct", True), _ratio(row)))


def verdict(rows: Sequence[Row]) -> str:
    """A draw that is wrong, or that could not be timed, counts against the requirement."""
    ratios = [ratio for row in rows if row.get("correct") and (ratio := _ratio(row)) < math.inf]
    fast, slow = sum(ratio >= 1 for ratio in ratios), sum(ratio < _LEAST for ratio in ratios)
    wrong = sum(not row.get("correct", True) for row in rows)
    is_met = 10 * fast >= 9 * len(rows) and not slow and len(ratios) == len(rows)
    return (
        f"Of {len(rows)} draws, {fast} are at least as fast as the plain program, {slow} are under {_LEAST}, "
        f"{wrong} are wrong and {len(rows) - len(ratios) - wrong} were not compared. "
        f"Nine in ten at least as fast, and none under {_LEAST}: {'met' if is_met else 'MISSED'}"
    )
