"""The launches of FlashAttention-2, forward and backward, and of the careful pass that repairs their results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from kernfold._attention.backends.triton.launches import source
from kernfold._attention.backends.triton.launches.dense_tiling import Tiling, number_bytes
from kernfold._attention.problems.dense import Attention, Shape
from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.lengths import greater, is_multiple, lesser
from kernfold._core.runtime import triton
from kernfold._core.runtime.launch import InPlace, Kernel, Launcher, Output, Shaped, Strided, Tensor
from kernfold._core.sizes import ceil_div

# From a tile, and whether a program owns keys, to the table of `tiles.visits`.
ListVisits = Callable[[tuple[int, int], bool], Shaped]


def module(
    problem: Attention, shape: Shape, tile: tuple[int, int], summed: Sequence[int], *files: str, **settings: int
) -> tuple[str, source.Expressions]:
    """`summed` lists the tables whose cotangents are wanted, and `files` has any further kernels."""
    located = problem.within(shape, tile).located(shape, tile)
    compensated = tuple(table for table in summed if source.is_compensated(problem, shape, table))
    expressions = source.expressions(located, shape, tuple(summed), compensated)
    sides = {("Q", "OUT"): (shape.rows, shape.heads, tile[0]), ("K", "V"): (shape.columns, shape.key_heads, tile[1])}
    layouts = {
        name: (is_multiple(tokens, size), heads, width, size, padded(width))
        for names, (tokens, heads, size) in sides.items()
        for name, width in zip(names, (shape.width, shape.value_width), strict=True)
    }
    constants = {
        **layouts,
        **settings,
        **{"HEADS": shape.heads, "GROUP": shape.group, "ROWS": tile[0], "COLUMNS": tile[1]},
        "HAS_MASK": not located.keep.equals(True),
        "COMPENSATES": bool(compensated),
    }
    return source.module(constants, "dense", *files, functions=expressions.text), expressions


@dataclasses.dataclass(frozen=True)
class FlashAttention(Generic[Tensor]):
    """q is (N, T, H, D), k (N, S, G, D) and v (N, S, G, Dv). What each row has one of is (N, H, T), in float32."""

    launch: Launcher[Tensor]
    problem: Attention
    shape: Shape
    q: Shaped
    k: Shaped
    v: Shaped
    tables: Sequence[Shaped] = ()
    # A kernel finds the tiles of a `Band` by itself. Given a list, it also skips those that other conditions empty.
    list_visits: ListVisits | None = None

    def forward(self, config: Config) -> list[Tensor]:
        """Return out, each row's shift and total, and the alarms."""
        shape = self.shape
        out = Output((*self.q.shape[:-1], shape.value_width), shape.dtype)
        each_row = Output((shape.items, shape.heads, shape.rows), "float32")
        kernel, work, alarms = self._main("forward", config)
        return self.launch(kernel, *self._inputs(), *work, out, each_row, each_row, alarms)

    def backward(
        self, config: Config, d_out: Shaped, rows: Sequence[Shaped], sums: Mapping[int, Shaped] | None = None
    ) -> list[Tensor]:
        """Return dq, dk, dv, `sums` and two vectors of alarms. `rows` are the shifts, the log_sums and the deltas.

        `sums` has zeros for each table whose cotangent is wanted, twice over if `source.is_compensated`.
        """
        given, sums = self._inputs(d_out, *rows), sums or {}
        dq, dk, dv = map(Output.like, (self.q, self.k, self.v))
        kernel, work, alarms = self._main("dq", config, list(sums))
        of_queries = self.launch(kernel, *given, *work, dq, tuple(map(InPlace, sums.values())), alarms)
        kernel, work, alarms = self._main("dk", config)
        of_keys = self.launch(kernel, *given, *work, dk, dv, alarms)
        return [of_queries[0], *of_keys[:2], *of_queries[1:], of_keys[2]]

    def repair(
        self, multiprocessors: int, alarms: Sequence[Shaped], results: Sequence[Shaped], *gradient: Shaped
    ) -> list[Tensor]:
        """Return out, repaired in place. Given d_out and the rows of `backward`, it repairs dq, dk and dv."""
        shape = self.shape
        # Small tiles among many warps compile quickly, and fit on every GPU.
        side = 32 if shape.dtype == "bfloat16" or padded(max(shape.width, shape.value_width)) <= 128 else 16
        text, expressions = module(self.problem, shape, (side, side), (), "repair", IEEE=number_bytes(shape) == 4)
        programs = lesser(shape.items * shape.heads * ceil_div(max(shape.rows, shape.columns), side), multiprocessors)
        return self.launch(
            Kernel(text, f"attention_repair_{'backward' if gradient else 'forward'}", programs, warps=8, stages=1),
            *self._inputs(*gradient),
            shape.items,
            tuple((each, math.prod(each.shape)) for each in alarms),
            expressions.captured(self.tables),
            *map(InPlace, results),
        )

    def _inputs(self, *gradient: Shaped) -> list[object]:
        """Every kernel starts with these arguments. A gradient adds d_out and its rows."""
        arrays = (Strided(each, fixed_axes=2) for each in (self.q, self.k, self.v, *gradient[:1]))
        return [*arrays, self.shape.rows, self.shape.columns, *([gradient[1:]] if gradient else [])]

    def _main(self, name: str, config: Config, summed: Sequence[int] = ()) -> tuple[Kernel, tuple[object, ...], Output]:
        """A kernel, its schedule with what it captures, and its alarms."""
        shape, tiling, by_keys = self.shape, Tiling.of(name, config), name == "dk"
        token_bytes, room = (shape.width + shape.value_width) * number_bytes(shape), config["l2_megabytes"] << 20
        if by_keys:
            heads, tiles = shape.key_heads, ceil_div(shape.columns, tiling.columns)
            section = greater(1, room // (token_bytes * shape.rows * shape.group))
        else:
            heads, tiles = shape.heads, ceil_div(shape.rows, tiling.rows)
            section = greater(1, room // (token_bytes * shape.columns)) * shape.group
        has_one_tile = name == "forward" and shape.columns <= tiling.columns
        lists: tuple[Shaped | int, ...] = ()
        if self.list_visits and not has_one_tile:
            table = self.list_visits(tiling.tile, by_keys)
            items, listed_heads, _, length = table.shape
            lists = table, listed_heads * tiles * (items > 1), tiles * (listed_heads > 1), length
        settings = {"IEEE": config["ieee"], "IS_LISTED": bool(lists), "HAS_ONE_TILE": has_one_tile}
        text, expressions = module(self.problem, shape, tiling.tile, summed, **settings)
        # A program with one tile has nothing to load ahead, so only other programs hide its waits.
        is_brief = has_one_tile and max(tiling.tile) <= 64 and token_bytes <= 512 and tiling.warps == 4
        programs, registers = shape.items * heads * tiles, triton.THIRD_OF_REGISTERS if is_brief else None
        kernel = Kernel(text, f"attention_{name}", programs, tiling.warps, tiling.stages, registers)
        schedule = shape.items, tiles, lesser(section, shape.items * heads), lists
        # Each program has its own alarm, so no launch has to clear them first.
        return kernel, (schedule, expressions.captured(self.tables)), Output((programs,), "int8")
