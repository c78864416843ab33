"""The launches before and after Hopper's kernel for a latent cache. `kernels/shares.py` has the terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from kernfold._attention.backends.triton.launches import source
from kernfold._attention.problems.paged import Paged
from kernfold._core.codegen.triton import padded
from kernfold._core.runtime.launch import InPlace, Kernel, Launcher, Output, Shaped, Tensor

# The fields of a run, and the first of a cut, after which come those for its merge.
UNIT_END, UNITS, TILES, SEQUENCE, FIRST_TOKEN, TOKENS, MARKED_LENGTH = range(7)
UNIT, TILE, ENTRY = range(3)
_FIELDS = 8
# A part of fewer tiles would not pay for its merge. Cutting the units anywhere costs as much as the second number.
_MIN_TILES, _CUT_TILES = 3, 4
# The GPU holds about this many of the merge's programs at once.
_MERGE_PROGRAMS = 2048


class Shares(NamedTuple):
    problem: Paged
    teams: int
    team_rows: int
    columns: int

    def plan(
        self, launch: Launcher[Tensor], tokens: int, lengths: Shaped, starts: Shaped, reach: Shaped
    ) -> list[Tensor]:
        """Return the runs and the cuts."""
        sequences, is_decode = lengths.shape[0], self.problem.is_decode
        runs = lengths, lengths if is_decode else starts, reach, sequences, tokens
        entries = sequences + 2 * (not is_decode)
        width = min(padded(entries, 64), 1024)
        text = self._module(PLAN_WIDTH=width, MIN_TILES=_MIN_TILES, CUT_TILES=_CUT_TILES)
        kernel = Kernel(text, "shares_plan", self.teams + 1, warps=max(width // 64, 1), stages=1)
        return launch(
            kernel, runs, entries, *(Output((count, _FIELDS), "int32") for count in (entries, self.teams + 1))
        )

    def merge(
        self, launch: Launcher[Tensor], parts: Sequence[Shaped], cuts: Shaped, out: Shaped, lse: Shaped
    ) -> list[Tensor]:
        """`parts` are their means, shifts and totals. Return out and lse, with the rows of the units that were cut."""
        programs = min(padded(_MERGE_PROGRAMS // self.teams), self.problem.shape.heads)
        kernel = Kernel(self._module(CUT_PROGRAMS=programs), "shares_merge", self.teams * programs, warps=1, stages=1)
        return launch(kernel, *parts, cuts, InPlace(out), InPlace(lse))

    def _module(self, **settings: int) -> str:
        shape = self.problem.shape
        constants = {
            **{"FACTOR": self.problem.pairs.factor, "IS_DECODE": self.problem.is_decode, "IEEE": True},
            **{"TEAMS": self.teams, "TEAM_ROWS": self.team_rows, "COLUMNS": self.columns},
            **{"HEADS": shape.heads, "VALUE_WIDTH": shape.value_width, "RUN_FIELDS": _FIELDS, "CUT_FIELDS": _FIELDS},
        }
        return source.module(constants | settings, "shares")
