"""The launches of split-KV attention: the main kernel, its merge and any plan. `kernels/plan.py` has the terms.

Paged attention runs them, and so does dense attention when it has few queries.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernfold._attention.backends.triton.launches import paged_tiling, source
from kernfold._attention.backends.triton.launches.paged_tiling import Batch, Pages, Tiling
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.band import Band
from kernfold._attention.problems.dense import Attention, H, N, Shape
from kernfold._attention.problems.paged import MIN_MARK, NAN_MARK, Cache, Layout, Paged
from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.lengths import greater, lesser
from kernfold._core.runtime.launch import InPlace, Kernel, Launcher, Output, Shaped, Strided, Tensor, dtype_name
from kernfold._core.sizes import ceil_div

# The compute capability, as 90 for Hopper, and the number of multiprocessors.
Gpu = tuple[int, int]

# A split of fewer keys would not pay for its merge.
_MIN_KEYS = 256
# A program's start and end take about as long as this many keys.
_OVERHEAD = 128
_FIELDS, _BLOCK = 13, 128
# A program of the merge loads this many numbers at once.
_MERGED = 2048
_MOST_SCALARS = 8
# A sequence of up to this many keys is short, and this many programs for each multiprocessor are many.
_SHORT, _MANY = 256, 12
# A call with at most this many tokens for each sequence is worth only one tile.
_FEW = 8
_ANY_COUNT = 2**31 - 1
# Each program makes its own plan if the entries fit in one of these widths. More would cost it more than a launch.
_OWN_PLANS = 32, 128
# A list of the pages that a mask leaves holds about this many keys, in units of at most `_MAX_UNIT`.
_LISTED_KEYS, _MAX_UNIT = 4096, 64


class _Tile(NamedTuple):
    """A query tile, and the runs that take it."""

    tiling: Tiling
    tokens: int
    max_count: int  # No call has more tiles of tokens.
    run_tokens: tuple[int, int] = 0, _ANY_COUNT
    has_full_tiles: bool = False  # Every pair within the reach counts, so a tile of them needs no mask.


def configure(problem: Paged, cache: Cache[Pages], tokens: int, page_table: Shaped, gpu: Gpu) -> Config:
    (sequences, length), (pages, size) = page_table.shape, cache.k_pages.shape[:2]
    # The lengths are not known here. The table bounds each, and unless pages are shared the cache bounds their mean.
    are_many = sequences * problem.shape.key_heads >= _MANY * gpu[1]
    are_many_and_short = are_many and min(length * sequences, pages) * size <= _SHORT * sequences
    is_plain = problem.is_banded and not any(node.op == "fetch" and node.axes for node in problem.pairs.nodes)
    few_tokens = tokens if not problem.is_decode and tokens <= _FEW * sequences else 1
    batch = Batch(sequences * problem.shape.key_heads <= gpu[1], are_many_and_short, few_tokens)
    given = problem.shape, problem.layout, cache, f"sm_{gpu[0]}", is_plain, batch
    return paged_tiling.as_config(*paged_tiling.defaults(*given))


def paged_attention(
    launch: Launcher[Tensor],
    gpu: Gpu,
    problem: Paged,
    config: Config,
    q: Shaped,
    cache: Cache[Pages],
    sequences: tuple[Shaped, Shaped, Shaped],
    reach: Shaped,
    tables: Sequence[Shaped] = (),
    given: Sequence[Shaped] = (),
    begun: Sequence[Shaped] = (),
) -> list[Tensor]:
    """Return out (tokens, H, Dv) and lse. `sequences` has the arrays of `Sequences`.

    `given` has the caller's lengths and starts. Where the kernels can check those, nothing has to mark them.
    `begun` has another kernel's out and lse, and a flag for each sequence that it has done.
    """
    (page_table, lengths, starts), shape, tokens = sequences, problem.shape, q.shape[0]
    count, width = page_table.shape
    decode, prefill = paged_tiling.from_config(config)
    entries, most = count + 2 * (not problem.is_decode), paged_tiling.max_decode_tokens(shape, decode)
    if not problem.is_decode and decode.rows >= 64 and tokens <= _FEW * count:
        most = tokens
    size = 1 if problem.is_decode else paged_tiling.tile_tokens(shape, decode)
    max_count = lesser(lesser(tokens, entries * ceil_div(most, size)), ceil_div(tokens, size) + entries)
    tiles = [_Tile(decode, size, max_count, (0, most))]
    if not problem.is_decode and tokens > most:
        size = paged_tiling.tile_tokens(shape, prefill)
        max_count = tokens // size + lesser(entries, tokens // (most + 1))
        tiles.insert(0, _Tile(prefill, size, max_count, (most + 1, _ANY_COUNT), problem.is_banded))
    max_keys = width * cache.k_pages.shape[1]
    plan = "even" if problem.is_decode and not (entries > 1 and _may_split(max_keys)) else _plan(entries, len(tiles))
    is_marked = not (given and (problem.is_decode or plan == "own"))
    lengths, starts = (lengths, starts) if is_marked else (given[0], given[-1])
    # A decode reads no starts, and with a stand-in nothing has to compute them.
    runs = lengths, lengths if problem.is_decode else starts, reach, count, tokens, max_keys, tuple(begun[2:])
    call = _Call(problem.pairs, shape, problem.layout, cache, gpu, "pages", entries, plan, _may_split(max_keys))
    call = dataclasses.replace(call, is_decode=problem.is_decode, is_marked=is_marked, skips=not problem.is_banded)
    dtype = "float32" if isinstance(cache.value_pages, TurboQuantPages) else shape.dtype
    outputs = Output((*q.shape[:2], shape.value_width), dtype), Output(q.shape[:2], "float32")
    results = tuple(map(InPlace, begun[:2])) or outputs
    return call.run(launch, tiles, q, (page_table, width, cache.k_pages.shape[0]), runs, tables, max_keys, results)


class FewQueries:
    """Dense attention's forward pass. It reads no key after the last that the mask may keep."""

    def __init__(self, problem: Attention, shape: Shape, gpu: Gpu, is_listed: bool) -> None:
        located, pages = problem.located(shape), Output((1, 1, shape.key_heads, shape.width), shape.stored)
        cache = Cache(pages, Output((*pages.shape[:3], shape.value_width), shape.stored), None, None)
        batch = Batch(are_few=shape.items * shape.key_heads <= gpu[1])
        decode, prefill = paged_tiling.defaults(shape, "separate", cache, f"sm_{gpu[0]}", is_plain=False, batch=batch)
        tiling = decode if shape.rows <= paged_tiling.max_decode_tokens(shape, decode) else prefill
        tokens = min(paged_tiling.tile_tokens(shape, tiling), padded(min(shape.rows, tiling.rows), 1))
        self._tile = _Tile(tiling, tokens, shape.items * ceil_div(shape.rows, tokens))
        self.tile = tokens, tiling.columns
        is_planned = shape.items > 1 and (is_listed or N in graph.walk(Band.of(located.keep, shape)))
        table, plan = "tiles" if is_listed else "none", _plan(shape.items, 1) if is_planned else "even"
        self._call = _Call(located, shape, "separate", cache, gpu, table, shape.items, plan)

    @property
    def source(self) -> str:
        return self._call.module(self._tile)

    def forward(
        self,
        launch: Launcher[Tensor],
        q: Shaped,
        k: Shaped,
        v: Shaped,
        tables: Sequence[Shaped] = (),
        lists: Sequence[Shaped] = (),
    ) -> list[Tensor]:
        """Return out (N, T, H, Dv), and shift and log_sum (N, T, H).

        If the tiles are listed, `lists` has each item's first key of each, its end of the keys, and the keys listed.
        """
        call, shape = dataclasses.replace(self._call, cache=Cache(k, v, None, None)), self._call.shape
        table = (lists[0], lists[0].shape[1], lists[1]) if lists else ()
        max_keys = lists[0].shape[1] * self.tile[1] if lists else shape.columns
        results = Output((*q.shape[:-1], shape.value_width), shape.dtype), *[Output(q.shape[:-1], "float32")] * 2
        return call.run(launch, [self._tile], q, table, (shape.rows, *lists[2:]), tables, max_keys, results)


@dataclasses.dataclass(frozen=True)
class _Call:
    problem: Attention  # It is located.
    shape: Shape  # For TurboQuant, its widths are those of the coordinates.
    layout: Layout
    cache: Cache[Pages]
    gpu: Gpu
    table: str  # This is the kernels' TABLE.
    entries: int
    plan: str  # And this is their PLAN.
    may_split: bool = True
    is_decode: bool = False
    is_marked: bool = True
    skips: bool = False

    def run(
        self,
        launch: Launcher[Tensor],
        tiles: Sequence[_Tile],
        q: Shaped,
        table: tuple[Shaped | int, ...],
        runs: tuple[object, ...],
        tables: Sequence[Shaped],
        max_keys: int,
        outputs: tuple[Output | InPlace, ...],
    ) -> list[Tensor]:
        shape, cache, captured = self.shape, self.cache, source.expressions(self.problem, self.shape).captured(tables)
        all_waves = [self._waves(tile, max_keys) for tile in tiles]
        plans: Sequence[Shaped] = []
        settings = tuple(zip(((tile.tokens, *tile.run_tokens) for tile in tiles), all_waves, strict=True))
        if self.plan == "stored":
            width, waves = 128 if self.entries < _BLOCK else 1024, padded(max(tile.tiling.waves for tile in tiles), 2)
            text = self.module(tiles[-1], PLAN_WIDTH=width, WAVES=waves)
            plan = Output((ceil_div(self.entries, _BLOCK), _FIELDS, _BLOCK), "int32")
            kernel = Kernel(text, "split_kv_plan", len(tiles), warps=4 if width == 128 else 16, stages=1)
            plans = launch(kernel, runs, captured, self.entries, settings, (plan,) * len(tiles))

        inputs = Strided(q, fixed_axes=2), self._arrays(cache.k_pages), self._arrays(cache.value_pages)
        scales = tuple(each for each in cache[2:] if each is not None)
        targets = outputs
        for at, (tile, (wave, waves)) in enumerate(zip(tiles, all_waves, strict=True)):
            if self.plan == "even":
                splits = _even_splits(tile.max_count, max_keys, wave, waves)
                work: tuple[object, ...] = self.entries, runs, splits
                programs = tile.max_count * splits
                slots = programs if splits > 1 else 1
            else:
                work = (self.entries, plans[at]) if plans else (self.entries, runs, settings[at])
                slots, programs = wave * waves, tile.max_count + wave * waves
            head_tiles, tiling = self._head_tiles(tile), tile.tiling
            rows = head_tiles * tile.tokens * min(shape.group, tiling.rows)
            parts = [Output((slots * rows, width), "float32") for width in (shape.value_width, 2)]
            merge = self._merge(tile, slots, math.prod(q.shape[:-2])) if slots > 1 and _may_split(max_keys) else None
            given = programs * head_tiles, tiling.warps, self._stages(tile), self._registers(tiling), merge
            kernel, lists = Kernel(self.module(tile), "split_kv_attend", *given), self._lists(given[0], max_keys)
            found = launch(kernel, *inputs, table + lists, scales, work, captured, *parts, targets)
            results = found[-len(outputs) :]
            targets = tuple(map(InPlace, results))
        return results

    def _merge(self, tile: _Tile, slots: int, tokens: int) -> Kernel:
        merged = lesser(tile.max_count, slots // 2)
        # A program is one warp, which needs no barrier, and takes all the splits at once if it can.
        at_once = padded(min(greater(slots // merged, 16), 128))
        width = _MERGED // at_once
        text = self.module(tile, MERGED_SPLITS=at_once, MERGE_WIDTH=width)
        rows = lesser(merged * tile.tokens, tokens) * self.shape.heads
        return Kernel(text, "split_kv_merge", ceil_div(self.shape.value_width, width) * rows, warps=1, stages=1)

    def _stages(self, tile: _Tile) -> int:
        """Triton shares the stages between a table that it loads as vectors and the pages, so 5 run two tiles ahead."""
        has_vectors = self.table == "pages" and not self._scalar_entries(tile)
        return tile.tiling.stages if has_vectors else (tile.tiling.stages + 1) // 2

    def _scalar_entries(self, tile: _Tile) -> int:
        """The entries of the table that a tile of keys loads one by one. It loads more as a vector."""
        unit, columns = self._unit, tile.tiling.columns
        is_aligned = self.table == "pages" and not (unit % columns and columns % unit)
        count = ceil_div(columns, unit)
        return count if is_aligned and count <= _MOST_SCALARS and tile.tiling.rows <= 64 else 0

    @property
    def _page_size(self) -> int:
        return self.cache.k_pages.shape[1] if self.table == "pages" else 1

    @property
    def _unit(self) -> int:
        """The keys that a mask skips together."""
        size = self._page_size
        return max(n for n in range(1, _MAX_UNIT + 1) if size % n == 0) if self.skips else size

    @property
    def _listed(self) -> int:
        return min(max(_LISTED_KEYS // padded(self._unit, 1), 64), 1024)

    def _lists(self, programs: int, max_keys: int) -> tuple[Shaped | int, ...]:
        """Memory for each program's list, and its length."""
        length = 2 * lesser(self._listed, max_keys // self._unit)
        return (Output((programs, length), "int32"), length) if self.skips else ()

    def _head_tiles(self, tile: _Tile) -> int:
        return self.shape.key_heads * ceil_div(self.shape.group, tile.tiling.rows)

    def _waves(self, tile: _Tile, max_keys: int) -> tuple[int, int]:
        """The splits in a wave, and the most waves."""
        held = self.gpu[1] * tile.tiling.programs // self._head_tiles(tile)
        wave = greater(lesser(held, tile.max_count * (max_keys // _MIN_KEYS)), 1)
        # The splits of a single tile are equal, so one wave of them is best. Short sequences have no splits at all.
        limit = tile.tiling.waves if tile.max_count > 1 and _may_split(max_keys) else 1
        return wave, lesser(greater(tile.max_count * max_keys // (wave * 2 * _MIN_KEYS), 1), limit)

    def _registers(self, tiling: Tiling) -> int:
        # The compiler fails unless the result and the operands of a warpgroup's matmul fit.
        fewest = 128 if max(tiling.columns, self.shape.value_width) <= 128 or tiling.rows < 64 else 255
        return min(max(2**16 // (32 * tiling.warps * tiling.programs) // 8 * 8, fewest), 255, 2048 // tiling.warps)

    def _arrays(self, pages: Pages) -> tuple[Strided | Shaped, ...]:
        if isinstance(pages, TurboQuantPages):
            return Strided(pages.codes, fixed_axes=4), Strided(pages.norms, fixed_axes=3), pages.codebook
        word_bytes = _word_bytes(pages) if paged_tiling.stored_as(pages) == "bytes" else 1
        return (Strided(pages, 3 if self.table == "pages" else 2, word_bytes),)

    def _side(self, pages: Pages, is_values: bool) -> tuple[str | int, ...]:
        """Describe the keys or the values to `kernels/pages.py`."""
        heads = (2, int(is_values)) if self.layout == "interleaved" else (1, 0)
        if isinstance(pages, TurboQuantPages):
            return "turboquant", *heads, pages.codes.shape[-1], pages.bits - pages.unbiased, int(pages.unbiased)
        return dtype_name(pages), *heads, pages.shape[3]

    def module(self, tile: _Tile, **settings: int) -> str:
        shape, layout, cache, tiling = self.shape, self.layout, self.cache, tile.tiling
        operand, (main, rest) = paged_tiling.operand_dtype(shape, cache), paged_tiling.parts_of_keys(shape, layout)
        value_main, value_rest = paged_tiling.parts_of_values(shape, layout, cache)
        keys, word_bytes = self._side(cache.k_pages, False), _word_bytes(cache.k_pages)
        mark = NAN_MARK[: shape.width] if keys[0] == "int8" and shape.width >= MIN_MARK else ()
        words = tuple(np.array(mark, "int8").view(f"<i{word_bytes}").tolist())
        constants = {
            **{"FIELDS": _FIELDS, "BLOCK": _BLOCK, "MIN_KEYS": _MIN_KEYS},
            **{"TABLE": self.table, "PLAN": self.plan, "IS_DECODE": self.is_decode, "IS_MARKED": self.is_marked},
            **{"OVERHEAD": _OVERHEAD, "WAVES": padded(tiling.waves, 2), "MAY_SPLIT": self.may_split},
            "PLAN_WIDTH": next(n for n in _OWN_PLANS if self.entries <= n) if self.plan == "own" else 0,
            "SEARCH_LEVELS": _search_levels(self.entries) if self.plan == "stored" else 0,
            **{"ROWS": tiling.rows, "COLUMNS": tiling.columns, "HEADS": shape.heads, "GROUP": shape.group},
            **{"TOKENS": tile.tokens, "TILE_HEADS": min(shape.group, tiling.rows)},
            "HEAD_TILES": self._head_tiles(tile),
            **{"K": keys, "WIDTH": shape.width, "MAIN": main, "REST": rest, "MARK": words, "MARK_WORDS": len(words)},
            **{"V": self._side(cache.value_pages, True), "VALUE_WIDTH": shape.value_width},
            **{"VALUE_MAIN": value_main, "VALUE_REST": value_rest, "VALUES_ARE_KEYS": layout == "latent"},
            **{"HAS_K_SCALE": cache.k_scale is not None, "HAS_V_SCALE": cache.v_scale is not None},
            "PAIRS": int(paged_tiling.has_pairs(shape, layout, cache)),
            **{"PAGE_SIZE": self._page_size, "CHECKED_AT_ONCE": padded(min(2048 // self._page_size, 1024), 32)},
            **{"SKIPS": self.skips, "UNIT": self._unit, "PADDED_UNIT": padded(self._unit, 1)},
            **{"LISTED": self._listed, "LISTED_AT_ONCE": self._listed // 4},
            "SCALAR_ENTRIES": self._scalar_entries(tile),
            "WARPS_SHARE_KEYS": tiling.rows == 16 and tiling.warps > 1 and not tile.has_full_tiles,
            "MASK_READS_HEAD": H in graph.walk([self.problem.keep]),
            "HAS_FULL_TILES": tile.has_full_tiles,
            "IS_CROWDED": self._registers(tiling) == 128 and tiling.rows >= 64,
            "RESCALES_QUERIES": operand == "float16" != shape.dtype,
            "CONVERTS_FP8": self.gpu[0] >= 89,
            "OVERLAPS_LAUNCHES": self.gpu[0] >= 90,
            "IEEE": True,
            **settings,
        }
        types = f"OPERAND = tl.constexpr(tl.{operand})\nWORD = tl.constexpr(tl.int{8 * word_bytes})\n"
        functions = types + source.expressions(self.problem, shape).text
        return source.module(constants, "pages", "plan", "split_kv", functions=functions)


def _plan(entries: int, tiles: int) -> str:
    """With two tiles, one launch makes both plans, and the prefill tile has no registers to hold an entry."""
    return "own" if tiles == 1 and entries <= _OWN_PLANS[-1] else "stored"


def _search_levels(entries: int) -> int:
    return next(levels for levels in itertools.count(1) if entries < _BLOCK**levels)


def _may_split(keys: int) -> bool:
    return keys >= 2 * _MIN_KEYS


def _word_bytes(pages: Pages) -> int:
    """Bytes are read in words, which are as long as the vectors' alignment allows."""
    return math.gcd(pages.shape[3], 8)


def _even_splits(tiles: int, keys: int, wave: int, max_waves: int) -> int:
    """The splits that a plan would choose for tiles that all see this many keys."""
    options = (greater(lesser(n * wave // tiles, keys // _MIN_KEYS), 1) for n in range(1, int(max_waves) + 1))
    # Each cost carries its splits in its low bits, so that lengths that vary are never compared.
    costs = (ceil_div(tiles * n, wave) * (keys + n * _OVERHEAD) * 2**10 // n * 2**30 + n for n in options)
    return functools.reduce(lesser, costs) % 2**30
