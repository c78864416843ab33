"""The launches before and after Hopper's kernel for a latent cache. `backends/shares.py` has the terms."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends.shares import FIELDS, Lists
from kernfold._attention.backends.storage import Operands
from kernfold._attention.backends.triton.launches import source
from kernfold._attention.problems.dense import H
from kernfold._attention.problems.paged import Paged
from kernfold._core.codegen.triton import padded
from kernfold._core.ir import graph
from kernfold._core.lengths import greater, lesser
from kernfold._core.runtime.launch import InPlace, Kernel, Launcher, Output
from kernfold._core.sizes import ceil_div

# A part of fewer tiles would not pay for its merge. Cutting the units anywhere costs as much as the second number.
_MIN_TILES, _CUT_TILES = 3, 4
# The GPU holds about this many programs of a warp or two at once.
_SMALL_PROGRAMS = 2048
_CHECKED_AT_ONCE = 1024
# A program tests the mask on this many keys and tokens at a time.
_TESTED_KEYS, _TESTED_TOKENS = 256, 16


class Shares(NamedTuple):
    launch: Launcher[Array]
    problem: Paged
    token_rows: int  # The heads, with their padding.
    teams: int
    team_rows: int
    columns: int

    def plan(self, operands: Operands, given: Sequence[Array]) -> tuple[Array, Lists | None]:
        (table, lengths, starts), (pages, page_size) = operands.sequences, operands.cache.k_pages.shape[:2]
        (sequences, length), is_decode = table.shape, self.problem.is_decode
        entries = sequences + 2 * (not is_decode)
        width = min(padded(entries, 64), 1024)
        # One program checks a sequence's pages, which would take too long for a few very long ones.
        is_marked = not given or entries > width or length > _CHECKED_AT_ONCE * 4 * sequences
        bounds = (lengths, lengths if is_decode else starts) if is_marked else (given[0], given[-1])
        runs = *bounds, operands.reach, sequences, operands.q.shape[0], length * page_size, ()
        piece = math.gcd(page_size, self.columns)
        settings = {"PLAN_WIDTH": width, "IS_MARKED": is_marked, "PAGE_SIZE": page_size, "UNIT": piece}
        lists = None if self.problem.is_banded else self._lists(operands, runs, entries, settings)
        programs = self.teams + 1 + entries * (not is_marked)
        kernel = Kernel(self._module(settings), "shares_plan", programs, warps=min(width // 64, 4), stages=1)
        ranks = (lists.ranks, lists.ranks.shape[1]) if lists else ()
        plan = Output((self.teams + 1 + entries, FIELDS), "int32")
        return self.launch(kernel, runs, entries, (table, length, pages), ranks, plan)[0], lists

    def _lists(self, operands: Operands, runs: tuple[object, ...], entries: int, settings: dict[str, int]) -> Lists:
        problem, table, piece = self.problem, operands.sequences.table, settings["UNIT"]
        keys, expressions = table.shape[1] * settings["PAGE_SIZE"], source.expressions(problem.pairs, problem.shape)
        constants = {"PADDED_UNIT": piece, "MASK_READS_HEAD": H in graph.walk([problem.pairs.keep])}
        constants |= {"QUERY_HEADS": problem.shape.heads, "TESTED_KEYS": _TESTED_KEYS, "TESTED_TOKENS": _TESTED_TOKENS}
        text = self._module(settings | constants, "kept_pieces", functions=expressions.text)
        tasks = ceil_div(keys, _TESTED_KEYS) * ceil_div(operands.q.shape[0], _TESTED_TOKENS)
        programs = entries * greater(lesser(tasks, ceil_div(_SMALL_PROGRAMS, entries)), 1)
        listing = Kernel(text, "list_kept_pieces", entries, warps=8, stages=1)
        kernel = Kernel(text, "flag_kept_pieces", programs, warps=2, stages=1, then=listing)
        flags = jnp.zeros((entries, keys // piece + 1), "int32")
        pieces = Output((entries, ceil_div(keys + 1, self.columns) * (self.columns // piece), 2), "int32")
        arrays = InPlace(flags), flags.shape[1], pieces, pieces.shape[1]
        captured = expressions.captured(operands.tables)
        return Lists(*self.launch(kernel, runs, entries, (table, table.shape[1]), captured, *arrays))

    def merge(self, parts: Sequence[Array], plan: Array, out: Array, lse: Array) -> list[Array]:
        programs = min(padded(_SMALL_PROGRAMS // self.teams), self.token_rows)
        kernel = Kernel(
            self._module({"CUT_PROGRAMS": programs}), "shares_merge", self.teams * programs, warps=1, stages=1
        )
        return self.launch(kernel, *parts, plan, InPlace(out), InPlace(lse))

    def _module(self, settings: Mapping[str, int], *files: str, functions: str = "") -> str:
        shape = self.problem.shape
        constants = {
            **{"FACTOR": self.problem.pairs.factor, "IS_DECODE": self.problem.is_decode, "IEEE": True},
            **{"TEAMS": self.teams, "TEAM_ROWS": self.team_rows, "COLUMNS": self.columns},
            **{"HEADS": self.token_rows, "VALUE_WIDTH": shape.value_width, "FIELDS": FIELDS, "OVERLAPS_LAUNCHES": True},
            **{"MIN_TILES": _MIN_TILES, "CUT_TILES": _CUT_TILES, "CHECKED_AT_ONCE": _CHECKED_AT_ONCE},
        }
        return source.module({**constants, **settings}, "plan", "shares", *files, functions=functions)
