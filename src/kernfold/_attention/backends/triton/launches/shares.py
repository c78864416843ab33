"""The launches before and after Hopper's kernel for a latent cache. `backends/shares.py` has the terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from kernfold._attention.backends.shares import FIELDS
from kernfold._attention.backends.storage import Operands
from kernfold._attention.backends.triton.launches import source
from kernfold._attention.problems.paged import Paged
from kernfold._core.codegen.triton import padded
from kernfold._core.runtime.launch import InPlace, Kernel, Launcher, Output

# A part of fewer tiles would not pay for its merge. Cutting the units anywhere costs as much as the second number.
_MIN_TILES, _CUT_TILES = 3, 4
# The GPU holds about this many of the merge's programs at once.
_MERGE_PROGRAMS = 2048
_CHECKED_AT_ONCE = 1024


class Shares(NamedTuple):
    launch: Launcher[Array]
    problem: Paged
    teams: int
    team_rows: int
    columns: int

    def plan(self, operands: Operands, given: Sequence[Array]) -> Array:
        (table, lengths, starts), (pages, page_size) = operands.sequences, operands.cache.k_pages.shape[:2]
        (sequences, length), is_decode = table.shape, self.problem.is_decode
        entries = sequences + 2 * (not is_decode)
        width = min(padded(entries, 64), 1024)
        # One program checks a sequence's pages, which would take too long for a few very long ones.
        is_marked = not given or entries > width or length > _CHECKED_AT_ONCE * 4 * sequences
        bounds = (lengths, lengths if is_decode else starts) if is_marked else (given[0], given[-1])
        runs = *bounds, operands.reach, sequences, operands.q.shape[0], length * page_size, ()
        text = self._module(PLAN_WIDTH=width, IS_MARKED=is_marked, PAGE_SIZE=page_size)
        programs, plan = (
            self.teams + 1 + entries * (not is_marked),
            Output((self.teams + 1 + entries, FIELDS), "int32"),
        )
        kernel = Kernel(text, "shares_plan", programs, warps=min(width // 64, 4), stages=1)
        return self.launch(kernel, runs, entries, (table, length, pages), plan)[0]

    def merge(self, parts: Sequence[Array], plan: Array, out: Array, lse: Array) -> list[Array]:
        programs = min(padded(_MERGE_PROGRAMS // self.teams), self.problem.shape.heads)
        kernel = Kernel(self._module(CUT_PROGRAMS=programs), "shares_merge", self.teams * programs, warps=1, stages=1)
        return self.launch(kernel, *parts, plan, InPlace(out), InPlace(lse))

    def _module(self, **settings: int) -> str:
        shape = self.problem.shape
        constants = {
            **{"FACTOR": self.problem.pairs.factor, "IS_DECODE": self.problem.is_decode, "IEEE": True},
            **{"TEAMS": self.teams, "TEAM_ROWS": self.team_rows, "COLUMNS": self.columns},
            **{"HEADS": shape.heads, "VALUE_WIDTH": shape.value_width, "FIELDS": FIELDS, "OVERLAPS_LAUNCHES": True},
            **{"MIN_TILES": _MIN_TILES, "CUT_TILES": _CUT_TILES, "CHECKED_AT_ONCE": _CHECKED_AT_ONCE},
        }
        return source.module(constants | settings, "plan", "shares")
