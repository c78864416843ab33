"""The shape of a block of the Hopper kernel, and the configuration that should be fastest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from kernfold._core.dispatch.backend import Config
from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime.launch import dtype_name
from kernfold._core.sizes import ceil_div
from kernfold._matmul.problems.formats import E4M3, Format, Packed
from kernfold._matmul.problems.products import Product

ROWS, COLUMNS, SPLITS = (8, 16, 32, 64, 128, 192, 256), (64, 96, 128, 192, 256), range(1, 9)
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
    teams: int  # They share out the depth of a step.
    copying_warps: int
    summing_warps: int  # They add up the rows of x, which zero points multiply.
    columns: int  # wgmma takes only powers of two.
    span: int  # The columns for which a stage has room, a power of two.
    run: int  # So many neighbouring rows of a step surely share a scale.
    stages: int
    stage_bytes: int
    scales_sums: bool  # It multiplies plain codes and scales each run's sum, where others scale the weights.
    in_warp: bool  # It takes mma for wgmma.
    by_tma: bool
    has_room: bool  # for the sums of teams and splits, beside the stages
    is_large: bool  # Its warps need the registers that the copying warps give up.


def element_of(kind: Format) -> str:
    return "INTEGER" if kind.element is None else "E4M3" if kind.element == E4M3 else "TABLED"


def block_of(problem: Product, config: Config, w: Packed) -> Block:
    """It has fewer stages, teams and warps than `config` asks for if they do not fit."""
    storage, (rows, columns, teams) = problem.storage, (config[key] for key in ("rows", "columns", "teams"))
    assert storage is not None
    kind, is_rounded, depth = storage.format, bool(problem.activations), config["depth"] * teams
    in_warp, span = rows <= 16 and not is_rounded, 1 << (columns - 1).bit_length()
    columns = columns if in_warp else span
    # A team's warps have equally many slices of 16 columns.
    warps = teams * math.gcd(max(config["warps"] // teams, span // 32, 2 if in_warp else 4), columns // 16)
    run = math.gcd(config["depth"], 128, 0 if storage.groups == 1 else storage.group_size)
    scales_sums = is_rounded or run >= rows * (2 if in_warp and kind.element is not None else 4)
    sums = (columns // 16 * teams // warps + scales_sums) * rows // 2
    # Three slices need the registers that more helping warps would take.
    most = 4 if span == columns else 2
    copying, sums_x = 2 if rows == 8 else most, scales_sums and kind.element is None and not is_rounded
    summing = min(rows // 8 * depth // run, most) * sums_x
    of_group = columns * sum(TYPES[dtype_name(each)][1] for each in (w.scales, w.zeros) if each is not None)
    of_x = rows * (depth * (2 - is_rounded) + depth // run * 4 * (scales_sums + is_rounded))
    stage = ceil_div(of_x + depth * kind.bits // 8 * span + depth // run * of_group, 1024) * 1024
    # The sums of teams and splits, the barriers and the plan come after the stages.
    has_room, splits = rows <= 32 or teams > 1, config["splits"]
    partials = teams * (4 * rows * columns + 512 * (splits - 1)) if has_room and teams * splits > 1 else 0
    room = SHARED_BYTES - _TABLE_BYTES * (element_of(kind) == "TABLED") - 8 * math.prod(w.codes.shape[:-2]) - 640
    stages = min(config["stages"], (room - partials) // stage)
    # More warps have fewer registers each, and TMA copies at most 256 rows at once.
    is_crowded = warps > 16 or (warps > 8 and sums > 32) or (rows > 32 and depth * kind.bits // 8 > 256)
    if teams > 1 and (stages < 2 or is_crowded or is_rounded or rows > 64):
        return block_of(problem, {**config, "teams": teams // 2}, w)
    if is_crowded and config["warps"] > 8:
        return block_of(problem, {**config, "warps": 8}, w)
    if stages < 2 or sums > (192 if is_rounded else 128) or (is_rounded and depth != 128):
        raise UnsupportedError(
            f"The cuda backend cannot run this call with config {dict(config)}. Pass a smaller tile"
            + ", and a depth of 128 with activations." * is_rounded
        )
    is_large = warps == 8 and sums >= 96 and not summing
    roles, sizes = (warps, teams, copying, summing), (columns, span, run, stages, stage)
    return Block(*roles, *sizes, scales_sums, in_warp, rows > 32, has_room, is_large)


def _tiles(is_rounded: bool) -> Iterator[Config]:
    """The configurations that can be the default. Narrow tiles have as many teams as make eight warps."""
    for rows, columns, splits in itertools.product(ROWS, COLUMNS, SPLITS):
        in_warp = rows <= 16 and not is_rounded
        if rows * columns <= 2**15 and (rows <= 128 or not is_rounded) and (in_warp or columns.bit_count() == 1):
            teams = 1 if rows > 64 or columns == 256 or is_rounded else 4 if in_warp and columns < 128 else 2
            warps = 16 if rows == 32 and columns == 256 and not is_rounded else 8
            yield {"rows": rows, "columns": columns, "splits": splits, "teams": teams, "warps": warps}


def _clocks(processors: int, kind: Format, tile: Config, m: int, matrices: int, k: int, n: int) -> float:
    """Estimate the time of the busiest multiprocessor, from figures that were measured on an H200."""
    rows, columns, splits, teams = (tile[key] for key in ("rows", "columns", "splits", "teams"))
    down = most = ceil_div(m, rows)
    if matrices > 1:
        # Sizes are taken to have a geometric distribution, which is about as uneven as routers make them.
        more = m / (m + matrices)
        down, most = math.ceil(matrices * more / (1 - more**rows)), min(down + matrices, m)
    # A cluster lies within one of the card's sections, each of which may have a few multiprocessors left over.
    places, across = max(processors - 6 * (splits - 1) * (splits > 2), splits) // splits, ceil_div(n, columns)
    # The work is that of 64 columns and a depth of 128. Narrow tiles read more of x for each weight.
    work = 130 + 7.5 * rows if rows <= 16 else (150 if rows > 32 and kind.element is not None else 230) + 3.5 * rows
    of_x = 22 if rows <= 16 else 36 if rows == 32 else 4 if rows == 64 else 26 if rows == 128 or columns == 64 else 8
    narrowness = 1 + of_x * (1 / columns - 1 / 256)
    steps = ceil_div(k, 128 * teams * splits) * teams * work * columns / 64 * narrowness
    ending = 300 + 0.08 * rows * columns * teams
    if splits > 1:
        ending = 500 + 80 * splits + (0.22 if rows <= 32 else 0.3) * rows * columns * teams
    # With splits, each tile that there could be starts a cluster of its own.
    starts = ceil_div(most * across, places) if splits > 1 else 1
    return 4000 * starts + ceil_div(down * across, places) * (steps + ending)


def default_config(processors: int, problem: Product, m: int, w: Packed) -> Config:
    (*matrices, k, n), storage = problem.shape_of(w), problem.storage
    assert storage is not None
    m = next((each for each in _CLASSES if m <= each), _CLASSES[-1])
    tiles = _tiles(bool(problem.activations))
    tile = min(tiles, key=lambda tile: _clocks(processors, storage.format, tile, m, math.prod(matrices), k, n))
    config = {**tile, "depth": 128, "stages": 8}
    shallow = config | {"depth": 64}
    if problem.activations or tile["teams"] > 1:
        # A smaller first step arrives sooner, and short groups are scaled as often either way.
        return shallow if tile["columns"] * tile["teams"] > 256 and storage.group_size <= 64 else config
    # Deep steps have less overhead, but a pipeline needs three of them.
    return config if block_of(problem, shallow, w).stages >= 6 else shallow
