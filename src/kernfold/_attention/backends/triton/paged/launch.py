"""The text of the kernels for one call, and their launches. `attention` uses them too, when it has few queries."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._attention.backends.runs import Runs
from kernfold._attention.backends.storage import nan_mark, value_pages
from kernfold._attention.backends.triton.paged import plan
from kernfold._attention.backends.triton.paged.tiling import (
    Tiling,
    has_pairs,
    operand_dtype,
    parts_of_keys,
    parts_of_values,
)
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, Shape, dot
from kernfold._attention.problems.paged import Cache, Layout
from kernfold._core.codegen.triton import PRELUDE, Function, constant_lines, kernel_file, padded
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import InPlace, Kernel, Output
from kernfold._core.sizes import ceil_div

_NAMES = {dot(): "s", N: "n", H: "h", ROW: "i", COLUMN: "j"}
_PAIR = "tables, n, h, i, j"
_SEARCH_WIDTH, _JOIN_WIDTH = 128, 128


class Call(NamedTuple):
    pairs: Attention  # located
    shape: Shape  # its widths are those of the coordinates, for TurboQuant
    layout: Layout
    q: Array  # (tokens, H, D)
    cache: Cache
    # The page table. An unpaged cache has none, or each item's list of the tiles to visit and the end of its keys.
    table: tuple[Array, ...]
    reach: Array
    tables: Sequence[Array]  # as matrices
    gpu: tuple[int, int]
    launch: Callable[..., Sequence[Array]]  # as `TritonRoutine.launch`
    has_full_tiles: bool = False  # whether every pair within the reach counts, so that a tile of them needs no mask

    @property
    def is_paged(self) -> bool:
        return len(self.table) == 1


def attend(
    call: Call, runs: Runs, tiling: Tiling, band: int, most_bands: int, results: Sequence[Any]
) -> Sequence[Array]:
    """out, shift and log_sum, with the tokens of `runs` written. `results` are those so far, or their types."""
    shape, cache, heads = call.shape, call.cache, min(call.shape.group, tiling.rows)
    lanes = shape.key_heads * ceil_div(shape.group, heads)
    capacity = cache.k_pages.shape[1] * (call.table[0].shape[1] if call.is_paged else 1)
    wave = max(min(call.gpu[1] * tiling.programs // lanes, most_bands * (capacity // plan.FEWEST_KEYS)), 1)
    # The pieces of a single band are equal, so one wave of them is best.
    waves = plan.most_waves(most_bands * capacity, wave, tiling.waves if most_bands > 1 else 1)
    work, shares = plan.plan(runs, band, most_bands, wave, waves), wave * waves
    joined = max(min(most_bands, shares // 2), 1)
    read = sorted({node.attr for node in call.pairs.nodes if node.op == "fetch"})
    sizes = {"TOKENS": band, "TILE_HEADS": heads, "LANES": lanes, "ENTRIES": work.shape[1]}
    sizes |= {"JOIN_PIECES": min(padded(shares // joined), 128)}
    # The compiler fails unless the result and the operands of a warpgroup's product fit.
    fewest = 128 if max(tiling.columns, shape.value_width) <= 128 or tiling.rows < 64 else 255
    registers = min(max(2**16 // (32 * tiling.warps * tiling.programs) // 8 * 8, fewest), 255, 2048 // tiling.warps)
    text = _module(call, tiling, sizes | {"IS_CROWDED": registers == 128 and tiling.rows >= 64}, read)

    k, v = _arrays(cache.k_pages), _arrays(value_pages(cache))
    scales = tuple(scale.astype("float32") for scale in cache[2:] if scale is not None)
    tables = tuple(call.tables[at] for at in read)
    results = [each if isinstance(each, Output) else InPlace(each) for each in results]
    rows = shares * lanes * band * heads
    blanks = [Output((rows, width), "float32") for width in (shape.value_width, 2)]
    kernel = Kernel(text, "fold_pieces", (most_bands + shares) * lanes, tiling.warps, tiling.stages, registers)
    inputs = [call.q, k, v, scales, call.table, call.reach, work, tables]
    parts, part_rows, *results = call.launch(kernel, *inputs, *blanks, *results)
    if shares == 1 or capacity < 2 * plan.FEWEST_KEYS:
        return results
    programs = joined * lanes * band * heads * ceil_div(shape.value_width, _JOIN_WIDTH)
    kernel = Kernel(text, "join_pieces", programs, sizes["JOIN_PIECES"] // 16, 1)
    return call.launch(kernel, parts, part_rows, scales, work, tables, *map(InPlace, results))


def _arrays(pages: Any) -> tuple[Array, ...]:
    return (pages.codes, pages.norms, pages.codebook) if isinstance(pages, TurboQuantPages) else (pages,)


def _side(pages: Any, layout: Layout, is_values: bool) -> tuple[Any, ...]:
    """As `formats.py` describes it."""
    heads = pages.shape[2], *((2, int(is_values)) if layout == "interleaved" else (1, 0))
    if isinstance(pages, TurboQuantPages):
        return "turboquant", *heads, pages.codes.shape[-1], pages.bits - pages.unbiased, int(pages.unbiased)
    return pages.dtype.name, *heads, pages.shape[3]


def _nan_mark(pages: Any) -> dict[str, Any]:
    """In words, which are as long as the keys' alignment allows."""
    size = math.gcd(pages.shape[3], 8)
    words = np.array(nan_mark(pages), "int8").view(f"<i{size}").tolist()
    return {"MARK": tuple(words), "MARK_WORDS": len(words), "WORD_BYTES": size}


def _module(call: Call, tiling: Tiling, sizes: dict[str, int], read: Sequence[int]) -> str:
    shape, cache, pairs = call.shape, call.cache, call.pairs
    operand, (main, rest) = operand_dtype(shape, cache), parts_of_keys(shape, call.layout)
    pairs = pairs if shape.dtype == "float32" else pairs.for_half_precision()
    value_main, value_rest = parts_of_values(shape, call.layout, cache)
    constants = {
        **sizes,
        **{name: at for at, name in enumerate(plan.FIELDS)},
        "SEARCH_WIDTH": _SEARCH_WIDTH,
        "SEARCH_LEVELS": ceil_div(sizes["ENTRIES"].bit_length(), _SEARCH_WIDTH.bit_length() - 1),
        "JOIN_WIDTH": _JOIN_WIDTH,
        "ROWS": tiling.rows,
        "COLUMNS": tiling.columns,
        "PAIRS": int(has_pairs(shape, call.layout, cache)),
        "HEADS": shape.heads,
        "GROUP": shape.group,
        "WIDTH": shape.width,
        "MAIN": main,
        "REST": rest,
        "VALUE_WIDTH": shape.value_width,
        "VALUE_MAIN": value_main,
        "VALUE_REST": value_rest,
        "VALUES_ARE_KEYS": call.layout == "latent",
        "K": _side(cache.k_pages, call.layout, False),
        "V": _side(value_pages(cache), call.layout, True),
        "TABLE": ("none", "pages", "tiles")[len(call.table)],
        "PAGES": cache.k_pages.shape[0 if call.is_paged else 1],
        "PAGE_SIZE": cache.k_pages.shape[1],
        "TABLE_WIDTH": call.table[0].shape[1] if call.table else 0,
        "HAS_K_SCALE": cache.k_scale is not None,
        "HAS_V_SCALE": cache.v_scale is not None,
        "HAS_FULL_TILES": call.has_full_tiles,
        **_nan_mark(cache.k_pages),
        "RESCALES_QUERIES": operand == "float16" != shape.dtype,
        "CONVERTS_FP8": call.gpu[0] >= 89,
        "FACTOR": pairs.factor,
    }

    def address(fetch: Node, slab: str, offset: str) -> str:
        return f"tables[{read.index(fetch.attr)}] + {slab}.to(tl.int64) * {shape.matrix(fetch.attr)[1]} + {offset}"

    def returning(head: str, root: Node) -> Function:
        function = Function(head, _NAMES, address)
        function.add(f"return {function.value(root)}")
        return function

    parts = [
        PRELUDE,
        constant_lines(constants),
        f"OPERAND = tl.constexpr(tl.{operand})\nWORD = tl.constexpr(tl.int{8 * constants['WORD_BYTES']})\n",
        returning(f"logit(s, {_PAIR})", pairs.logit),
        returning(f"keep({_PAIR})", pairs.keep),
        returning(f"weight({_PAIR})", pairs.weight),
        returning("sink(tables, n, h)", pairs.sink),
        kernel_file(__package__, "formats"),
        kernel_file(__package__, "kernels"),
    ]
    return "\n\n".join(map(str, parts))
