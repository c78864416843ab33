"""The shape of a block of the Hopper kernel, and the configuration that should be fastest."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from kernfold._core.dispatch.backend import Config
from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime.launch import dtype_name
from kernfold._core.sizes import ceil_div
from kernfold._matmul.problems.formats import E4M3, Format, Packed
from kernfold._matmul.problems.products import Product

ROWS, COLUMNS, SPLITS = (8, 16, 32, 64, 128, 192, 256), (64, 128, 256), range(1, 9)
# The dtypes of scales and zero points, with their names in the kernel and their sizes.
TYPES = {"float32": ("float", 4), "float16": ("Half", 2), "uint8": ("Byte", 1)}
# A block takes all of it, so that no two share a multiprocessor while another is idle.
SHARED_BYTES = 227 << 10
_TABLE_BYTES = 32 << 10
# Numbers of rows are rounded up to these, so that few of them need a program of their own.
_CLASSES = (8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, *(4**power for power in range(6, 16)))


class Block(NamedTuple):
    """The kernel's constants of the same names."""

    warps: int  # that multiply
    copying_warps: int
    summing_warps: int  # They add up the rows of x, which zero points multiply.
    run: int  # So many neighbouring rows of a step surely share a scale.
    stages: int
    stage_bytes: int
    scales_sums: bool  # It multiplies plain codes and scales each run's sum, where others scale the weights.
    in_warp: bool  # It takes mma for wgmma.
    by_tma: bool
    is_large: bool  # Its warps need the registers that the copying warps give up.


def element_of(kind: Format) -> str:
    return "INTEGER" if kind.element is None else "E4M3" if kind.element == E4M3 else "TABLED"


def block_of(problem: Product, config: Config, w: Packed) -> Block:
    """It has fewer stages than `config` asks for if they do not fit, and as many warps as its columns allow."""
    storage, (rows, columns, depth) = problem.storage, (config[key] for key in ("rows", "columns", "depth"))
    assert storage is not None
    kind, is_rounded = storage.format, bool(problem.activations)
    warps = min(max(config["warps"], columns // 32), columns // 16)
    run = math.gcd(depth, 128, 0 if storage.groups == 1 else storage.group_size)
    scales_sums = is_rounded or (kind.scale == "float" and run >= 4 * rows)
    summing = rows // 8 if scales_sums and kind.element is None and not is_rounded else 0
    of_group = columns * sum(TYPES[dtype_name(each)][1] for each in (w.scales, w.zeros) if each is not None)
    of_x = rows * (depth * (2 - is_rounded) + depth // run * 4 * (scales_sums + is_rounded))
    stage = ceil_div(of_x + depth * kind.bits // 8 * columns + depth // run * of_group, 1024) * 1024
    # Barriers and the plan come after the stages.
    room = SHARED_BYTES - _TABLE_BYTES * (element_of(kind) == "TABLED") - 8 * math.prod(w.codes.shape[:-2]) - 640
    stages, sums = min(config["stages"], room // stage), (columns // 16 // warps + scales_sums) * rows // 2
    if stages < 2 or sums > (192 if is_rounded else 128) or (is_rounded and depth != 128):
        raise UnsupportedError(
            f"The cuda backend cannot run this call with config {dict(config)}. Pass a smaller tile"
            + ", and a depth of 128 with activations." * is_rounded
        )
    in_warp = rows <= 16 and not is_rounded
    copying = 2 if rows == 8 else 4
    is_large = warps == 8 and sums >= 96 and not summing
    return Block(warps, copying, summing, run, stages, stage, scales_sums, in_warp, rows > 32, is_large)


def _clocks(processors: int, kind: Format, tile: Config, m: int, matrices: int, k: int, n: int) -> float:
    """Estimate the time of the busiest multiprocessor, from figures that were measured on an H200."""
    rows, columns, splits = tile["rows"], tile["columns"], tile["splits"]
    down = most = ceil_div(m, rows)
    if matrices > 1:
        # Sizes are taken to have a geometric distribution, which is about as uneven as routers make them.
        more = m / (m + matrices)
        down, most = math.ceil(matrices * more / (1 - more**rows)), min(down + matrices, m)
    # A cluster lies within one of the card's sections, each of which may have a few multiprocessors left over.
    places, across = max(processors - 6 * (splits - 1) * (splits > 2), splits) // splits, ceil_div(n, columns)
    decoding = 150 if rows > 32 and kind.element is not None else 230
    # Fewer warps hide less latency, and narrow tiles read more of x.
    narrowness = {64: 1.6 if rows <= 32 else 1.3, 128: 1.12 if rows <= 128 else 1.03, 256: 1}[columns]
    steps = ceil_div(ceil_div(k, 128), splits) * (decoding + 3.5 * rows) * columns / 64 * narrowness
    ending = 300 + 0.08 * rows * columns if splits == 1 else 900 + 150 * splits + 0.2 * rows * columns
    # With splits, each tile that there could be starts a cluster of its own.
    starts = ceil_div(most * across, places) if splits > 1 else 1
    return 2500 * starts + ceil_div(down * across, places) * (steps + ending)


def default_config(processors: int, problem: Product, m: int, w: Packed) -> Config:
    (*matrices, k, n), storage = problem.shape_of(w), problem.storage
    assert storage is not None
    m = next((each for each in _CLASSES if m <= each), _CLASSES[-1])
    tiles = (
        {"rows": rows, "columns": columns, "splits": splits}
        for rows, columns, splits in itertools.product(ROWS, COLUMNS, SPLITS)
        if rows * columns <= 2**15 and (rows <= 128 or not problem.activations)
    )
    tile = min(tiles, key=lambda tile: _clocks(processors, storage.format, tile, m, math.prod(matrices), k, n))
    config = {**tile, "depth": 128, "warps": min(8, tile["columns"] // 16), "stages": 8}
    if problem.activations:
        return config
    if tile["rows"] <= 16 and tile["columns"] < 256 and ceil_div(k, 256) % tile["splits"] == 0:
        return config | {"depth": 256}
    # Deep steps have less overhead, but a pipeline needs three of them.
    shallow = config | {"depth": 64}
    return config if block_of(problem, shallow, w).stages >= 6 else shallow
