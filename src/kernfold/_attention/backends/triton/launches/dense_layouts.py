"""How the dense kernels cut q, k, v and out into tiles, and the scratch of those for wide heads.

A layout holds whether tiles divide the tokens, the array's heads and width, and then a tile's tokens and width.
"""

from __future__ import annotations

from kernfold._attention.backends.triton.launches.dense_tiling import Tiling, is_in_parts, is_wide, number_bytes
from kernfold._attention.problems.dense import Shape
from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.lengths import is_multiple, lesser
from kernfold._core.runtime.launch import Output
from kernfold._core.sizes import ceil_div

Layouts = dict[str, tuple[bool, int, int, int, int]]

# By the bytes of a number: how much a step of a wide head's matmuls sums over, and the width of a chunk of results.
_DEPTH = {2: 64, 4: 32}
_RESULT_WIDTH = {2: 256, 4: 128}
# A longer panel is a little quicker, but takes more scratch.
_PANEL_TOKENS = 2048
_PRESPLIT_ENTRIES = 2048


def of_tiles(shape: Shape, tile: tuple[int, int], widest: int | None = None, suffix: str = "") -> Layouts:
    sides = {("Q", "OUT"): (shape.rows, shape.heads, tile[0]), ("K", "V"): (shape.columns, shape.key_heads, tile[1])}
    return {
        name + suffix: (is_multiple(tokens, size), heads, width, size, padded(min(width, widest or width)))
        for names, (tokens, heads, size) in sides.items()
        for name, width in zip(names, (shape.width, shape.value_width), strict=True)
    }


def of_chunks(shape: Shape, tile: tuple[int, int]) -> Layouts:
    """The chunks do not depend on the tile, so that every kernel sums a logit in the same order."""
    return of_tiles(shape, tile, _DEPTH[number_bytes(shape)] if is_wide(shape) else None, "_CHUNK")


def of_parts(shape: Shape) -> tuple[int, Layouts]:
    """The tokens in a tile of the kernel that splits float32, and the layouts of its results."""
    tokens = _PRESPLIT_ENTRIES // padded(max(shape.width, shape.value_width))
    whole = of_tiles(shape, (tokens, tokens))
    return tokens, {name: (each[0], 3 * each[1], *each[2:]) for name, each in whole.items()}


def of_panels(shape: Shape, config: Config, kernel: str) -> Layouts:
    tile, (own, other) = Tiling.of(kernel, config).tile, _sides(config, kernel)
    step, parts = min(_DEPTH[number_bytes(shape)], other), 3 if is_in_parts(shape, config) else 1
    results = of_tiles(shape, tile, _RESULT_WIDTH[number_bytes(shape)])
    steps = {f"{name}_STEP": (*each[:3], step, each[4]) for name, each in results.items()}
    panels = {"PANEL": (True, parts, other, own, other), "PANEL_STEP": (True, parts, other, own, step)}
    return {**results, **steps, **panels, **of_chunks(shape, tile)}


def scratch(shape: Shape, config: Config, kernel: str, programs: int) -> tuple[int, list[Output]]:
    """The tiles in a panel, and a panel and the waiting sums for each result. The forward pass adds its rescales."""
    layouts, (own, other) = of_panels(shape, config, kernel), _sides(config, kernel)
    visits = ceil_div(shape.rows, other) * shape.group if kernel == "dk" else ceil_div(shape.columns, other)
    slots, parts = lesser(visits, _PANEL_TOKENS // other), layouts["PANEL"][1]
    arrays = []
    for result in {"forward": ["OUT"], "dq": ["Q"], "dk": ["K", "V"]}[kernel]:
        *_, width, _, chunk = layouts[result]
        arrays.append(Output((programs, slots * own, parts, other), "bfloat16" if parts > 1 else shape.dtype))
        arrays.append(Output((programs, ceil_div(width, chunk), own, chunk), "float32"))
    return slots, arrays + [Output((programs, slots, own), "float32")] * (kernel == "forward")


def _sides(config: Config, kernel: str) -> tuple[int, int]:
    """The tokens in a program's own tile, and in one that it visits."""
    rows, columns = Tiling.of(kernel, config).tile
    return (columns, rows) if kernel == "dk" else (rows, columns)
