"""The launches of FlashAttention-2, forward and backward, and of the careful pass that repairs their results."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Generic

from kernfold._attention.backends.triton.launches import dense_layouts, dense_tiling, source
from kernfold._attention.backends.triton.launches.dense_tiling import Tiling, is_in_parts, is_wide, number_bytes
from kernfold._attention.problems.dense import Attention, Shape
from kernfold._core.dispatch.backend import Config
from kernfold._core.lengths import greater, lesser
from kernfold._core.runtime import triton
from kernfold._core.runtime.launch import InPlace, Kernel, Launcher, Output, Shaped, Strided, Tensor
from kernfold._core.sizes import ceil_div

# From a tile, and whether a program owns keys, to the table of `tiles.visits`.
ListVisits = Callable[[tuple[int, int], bool], Shaped]


def _arithmetic(shape: Shape, config: Config) -> dict[str, object]:
    return {"IEEE": shape.dtype == "float32", "IN_PARTS": is_in_parts(shape, config)}


def module(
    problem: Attention, shape: Shape, tile: tuple[int, int], summed: Sequence[int], *files: str, **settings: object
) -> tuple[str, source.Expressions]:
    """`summed` lists the tables whose cotangents are wanted, and `files` has any further kernels."""
    located = problem.within(shape, tile).located(shape, tile)
    compensated = tuple(table for table in summed if source.is_compensated(problem, shape, table))
    expressions = source.expressions(located, shape, tuple(summed), compensated)
    constants = {
        **dense_layouts.of_tiles(shape, tile),
        "HEAD_PARTS": 1,
        **settings,
        **{"HEADS": shape.heads, "GROUP": shape.group, "ROWS": tile[0], "COLUMNS": tile[1]},
        "HAS_MASK": not located.keep.equals(True),
        "COMPENSATES": bool(compensated),
    }
    return source.module(constants, "parts", "dense", *files, functions=expressions.text), expressions


def main_module(
    problem: Attention, shape: Shape, config: Config, name: str, summed: Sequence[int], **settings: object
) -> tuple[str, source.Expressions]:
    """The module of the forward, dq or dk kernel."""
    tile, settings = Tiling.of(name, config).tile, settings | _arithmetic(shape, config)
    if is_wide(shape):
        return module(problem, shape, tile, summed, "wide", **settings, **dense_layouts.of_panels(shape, config, name))
    return module(problem, shape, tile, summed, **settings)


@dataclasses.dataclass(frozen=True)
class FlashAttention(Generic[Tensor]):
    """q is (N, T, H, D), k (N, S, G, D) and v (N, S, G, Dv). What each row has one of is (N, H, T), in float32."""

    launch: Launcher[Tensor]
    multiprocessors: int
    # Makes an int32 zero, from which persistent programs count their work.
    new_counter: Callable[[], Shaped]
    config: Config
    problem: Attention
    shape: Shape
    q: Shaped
    k: Shaped
    v: Shaped
    tables: Sequence[Shaped] = ()
    # A kernel finds the tiles of a `Band` by itself. Given a list, it also skips those that other conditions empty.
    list_visits: ListVisits | None = None

    def forward(self) -> list[Tensor]:
        """Return out, each row's shift and total, and the alarms."""
        shape = self.shape
        out = Output((*self.q.shape[:-1], shape.value_width), shape.dtype)
        each_row = Output((shape.items, shape.heads, shape.rows), "float32")
        given = self._inputs(splits=is_wide(shape))
        has_one_tile = not is_wide(shape) and shape.columns <= self.config["columns"]
        return self._main("forward", given, (out, each_row, each_row), has_one_tile=has_one_tile)

    def backward(self, d_out: Shaped, rows: Sequence[Shaped], sums: Mapping[int, Shaped] | None = None) -> list[Tensor]:
        """Return dq, dk, dv, `sums` and vectors of alarms. `rows` are the shifts, the log_sums and the deltas.

        `sums` has zeros for each table whose cotangent is wanted, twice over if `source.is_compensated`. dk and dv
        may have several adjacent heads for each KV head, which are still to be summed.
        """
        given, sums = self._inputs(d_out, *rows, splits=True), sums or {}
        shape, (dq, dk, dv) = self.shape, map(Output.like, (self.q, self.k, self.v))
        if (parts := dense_tiling.head_parts(shape, self.config, self.multiprocessors)) > 1:
            shape = shape._replace(key_heads=parts * shape.key_heads)
            dk, dv = (Output((*each.shape[:2], shape.key_heads, each.shape[3]), "float32") for each in (dk, dv))
        by_keys = functools.partial(dataclasses.replace(self, shape=shape)._main, "dk", given, HEAD_PARTS=parts)
        if not sums and dense_tiling.finds_dq_with_dk(shape, self.config):
            *gradients, alarms = by_keys([(dk, dv, dq)], has_one_tile=True)
            return [gradients[2], *gradients[:2], alarms]
        of_queries = self._main("dq", given, (dq, tuple(map(InPlace, sums.values()))), list(sums))
        of_keys = by_keys([(dk, dv)])
        return [of_queries[0], *of_keys[:2], *of_queries[1:], of_keys[2]]

    def repair(self, alarms: Sequence[Shaped], results: Sequence[Shaped], *gradient: Shaped) -> list[Tensor]:
        """Return out, repaired in place. Given d_out and the rows of `backward`, it repairs dq, dk and dv."""
        shape = self.shape
        # Small tiles among many warps compile quickly, and fit on every GPU.
        side = 32 if max(shape.width, shape.value_width) <= (256 if shape.dtype == "bfloat16" else 128) else 16
        settings = _arithmetic(shape, self.config) | dense_layouts.of_chunks(shape, (side, side))
        text, expressions = module(self.problem, shape, (side, side), (), "repair", **settings)
        tiles = shape.items * shape.heads * ceil_div(max(shape.rows, shape.columns), side)
        programs = lesser(tiles, self.multiprocessors)
        return self.launch(
            Kernel(text, f"attention_repair_{'backward' if gradient else 'forward'}", programs, warps=8, stages=1),
            *self._inputs(*gradient),
            shape.items,
            tuple((each, math.prod(each.shape)) for each in alarms),
            expressions.captured(self.tables),
            tuple(map(InPlace, results)),
        )

    def _inputs(self, *gradient: Shaped, splits: bool = False) -> list[object]:
        """Every kernel starts with these arguments. A gradient adds d_out and its rows."""
        shape, arrays = self.shape, (self.q, self.k, self.v, *gradient[:1])
        if splits and is_in_parts(shape, self.config) and dense_tiling.rereads_often(shape):
            arrays = tuple(self._in_parts(arrays))
        return [*_strided(arrays), shape.rows, shape.columns, *([gradient[1:]] if gradient else [])]

    def _in_parts(self, arrays: Sequence[Shaped]) -> list[Tensor]:
        shape = self.shape
        tokens, layouts = dense_layouts.of_parts(shape)
        constants = {**layouts, **_arithmetic(shape, self.config), "FACTOR": 1.0, "COMPENSATES": False}
        text = source.module(constants, "parts", "dense", "presplit")
        tiles = greater(shape.heads * ceil_div(shape.rows, tokens), shape.key_heads * ceil_div(shape.columns, tokens))
        parts = tuple(Output((*each.shape[:2], 3 * each.shape[2], each.shape[3]), "bfloat16") for each in arrays)
        kernel = Kernel(text, "attention_presplit", shape.items * tiles, warps=4, stages=1)
        return self.launch(kernel, _strided(arrays), shape.rows, shape.columns, shape.items, parts)

    def _main(
        self,
        name: str,
        given: Sequence[object],
        results: Sequence[object],
        summed: Sequence[int] = (),
        has_one_tile: bool = False,
        **settings: int,
    ) -> list[Tensor]:
        """Launch a kernel, and return its results and its alarms."""
        shape, tiling, by_keys = self.shape, Tiling.of(name, self.config), name == "dk"
        token_bytes, room = (shape.width + shape.value_width) * number_bytes(shape), self.config["l2_megabytes"] << 20
        if by_keys:
            heads, tiles = shape.key_heads, ceil_div(shape.columns, tiling.columns)
            section = greater(1, room // (token_bytes * shape.rows * shape.group))
        else:
            heads, tiles = shape.heads, ceil_div(shape.rows, tiling.rows)
            section = greater(1, room // (token_bytes * shape.columns)) * shape.group
        lists: tuple[Shaped | int, ...] = ()
        if self.list_visits and not has_one_tile:
            table = self.list_visits(tiling.tile, by_keys)
            items, listed_heads, _, length = table.shape
            lists = table, listed_heads * tiles * (items > 1), tiles * (listed_heads > 1), length
        settings |= {"IS_LISTED": bool(lists), "HAS_ONE_TILE": has_one_tile}
        text, expressions = main_module(self.problem, shape, self.config, name, summed, **settings)
        # A program with one tile has nothing to load ahead, so only other programs hide its waits.
        is_small = max(tiling.tile) <= 64 and token_bytes <= (256 if by_keys else 512)
        is_brief = has_one_tile and is_small and tiling.warps == 4
        programs, registers = shape.items * heads * tiles, triton.THIRD_OF_REGISTERS if is_brief else None
        panels: tuple[object, ...] = ()
        if is_wide(shape):
            programs = lesser(programs, self.multiprocessors * (2 if tiling.warps <= 4 else 1))
            slots, scratch = dense_layouts.scratch(shape, self.config, name, programs)
            name, panels = f"wide_{name}", (slots, InPlace(self.new_counter()), *scratch)
        schedule = shape.items, tiles, lesser(section, shape.items * heads), lists
        kernel = Kernel(text, f"attention_{name}", programs, tiling.warps, tiling.stages, registers)
        # Each program has its own alarm, so no launch has to clear them first.
        alarms = Output((programs,), "int8")
        work = schedule, expressions.captured(self.tables)
        found = self.launch(kernel, *given, *work, *results, alarms, *([panels] if panels else []))
        return found[: len(found) - len(panels[1:])]


def _strided(arrays: Sequence[Shaped]) -> tuple[Strided, ...]:
    return tuple(Strided(each, fixed_axes=2) for each in arrays)
