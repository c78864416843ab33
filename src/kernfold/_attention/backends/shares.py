"""The plan by which teams of blocks get equal shares of a paged call's keys, as in Stream-K (Osama et al., 2023).

A run is the new tokens of one sequence. A unit is as many of a run's rows as a team holds, with all its tiles of keys.
The units lie end to end, and a team works from its own cut among them to the next. A unit with cuts inside comes out in
parts, which are then merged. The first is in slot 2t + 1 of the team t that has it, and each further one in slot 2t.

A plan has a row for each team's cut, one for the end of the work, and then one for each run.

With a mask, each run has a list of the pieces of pages in which it keeps a pair, and its tiles lie along that list.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from jax import Array

from kernfold._attention.backends.storage import Operands

FIELDS = 8
# The fields of a run, and the first of a cut, after which come those for its merge.
UNIT_END, UNITS, TILES, SEQUENCE, FIRST_TOKEN, TOKENS, LENGTH, IS_LOST = range(FIELDS)
UNIT, TILE, ENTRY = range(3)


class Lists(NamedTuple):
    """Each has a row for each run. Pieces past the run's last key fill up a list's last tile."""

    ranks: Array  # For each piece of the run's keys and for their end, how many before it are listed.
    pieces: Array  # The page and the first key of each that is listed.


class Shares(Protocol):
    def plan(self, operands: Operands, given: Sequence[Array]) -> tuple[Array, Lists | None]:
        """`given` has the caller's lengths and starts, or nothing."""

    def merge(self, parts: Sequence[Array], plan: Array, out: Array, lse: Array) -> list[Array]:
        """`parts` are their means, and their shifts and totals. Return out and lse with the rows that were cut."""
