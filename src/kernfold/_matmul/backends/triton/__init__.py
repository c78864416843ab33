"""NVIDIA GPUs from Ampere on: grouped GEMMs, and matmuls whose quantized weights are decoded in registers.

The functions that take `launch` read only shapes and the names of dtypes, so they run on either framework's arrays.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from jax import Array

from kernfold._core.codegen.triton import constant_lines, kernel_file, padded
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._core.lengths import is_multiple
from kernfold._core.options import Options
from kernfold._core.runtime import triton
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Shaped, Strided, Tensor, dtype_name
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends import schedule
from kernfold._matmul.backends.act_order import in_order_of_codes
from kernfold._matmul.backends.activations import on_floats
from kernfold._matmul.backends.gating import Gating
from kernfold._matmul.backends.launched import Launched
from kernfold._matmul.problems.formats import E4M3, Minifloat, Packed, Storage
from kernfold._matmul.problems.products import Product, Routed

# A kernel decodes the weights again for each tile of rows, and `xla` only once. On an H100 they are even about here.
_MANY_ROWS = 1024
# Each program of the small kernels before and after a matmul has this many elements.
_ELEMENTS = 512

Weights = Array | Packed


class Triton(Launched, TritonRoutine):
    choices = {
        "rows": (8, 16, 32, 64, 128, 256),
        "columns": (32, 64, 128, 256, 512),
        "depth": (16, 32, 64, 128, 256),
        "splits": range(1, 33),
        "warps": (1, 2, 4, 8),
        "stages": range(1, 9),
    }

    def why_not_by_default(
        self, options: Options, problem: Product, x: Array, w: Weights, *bounds: Array
    ) -> str | None:
        if isinstance(w, Packed) and not bounds and (x.shape[0] > _MANY_ROWS or w.group_index is not None):
            return "xla is faster"
        return super().why_not_by_default(options, problem, x, w, *bounds)

    def why_unsupported(self, problem: Product, x: Array, w: Weights, *bounds: Array) -> str | None:
        if "float64" in (x.dtype.name, problem.dtype, problem.storage and problem.storage.dtype):
            return "it takes float16, bfloat16 and float32, not float64"
        if isinstance(w, Packed) and w.codes.dtype != "uint8":
            return f"the codes have been cast to {w.codes.dtype}"
        return None

    def configure(self, problem: Product, x: Array, w: Weights, *bounds: Array) -> Config:
        return default_config(self.site, problem, x, w, *bounds)

    def run(self, problem: Product, config: Config, x: Array, w: Weights, *groups: Array) -> Array:
        problem, x = on_floats(problem, x)
        return super().run(problem, config, x, w, *groups)

    def matmul(self, problem: Product, config: Config, x: Array | Routed, w: Weights, *groups: Array) -> Array:
        def multiply(x: Array | Routed, w: Weights) -> Array:
            return matmul(self.launch, problem, config, x, w, *groups[1:])

        if isinstance(w, Packed) and w.places is not None:
            assert not isinstance(x, Routed)
            return in_order_of_codes(multiply, problem.transpose_w, x, w, *groups[:1])
        return multiply(x, w)

    def gated_matmul(
        self, problem: Product, config: Config, x: Routed, w: Array, gating: Gating, saving: bool
    ) -> tuple[Array, Array | None]:
        assert x.table is not None
        (m, inner), half, tiles = x.shape, gating.activation.width, x.table.shape[1]
        config = {**config, "columns": config["columns"] // 2}
        constants = {"LENGTH": inner, "TRANSPOSED": problem.transpose_w, "IS_SAVING": saving, **schedule.FIELDS}
        kernel = _kernel("gated_matmul", config, constants, tiles * ceil_div(half, config["columns"]))
        outputs = Output((m, half), problem.dtype), Output((m, 2 * half), problem.dtype) if saving else 0
        arguments = Strided(x.source), x.tokens, w, gating.arguments, x.table, tiles, *outputs
        hidden, *both = self.launch(kernel._replace(source=gating.source() + kernel.source), *arguments)
        return hidden, both[0] if saving else None

    def weight_gradient(self, config: Config, a: Array | Routed, b: Array | Routed, bounds: Array, dtype: str) -> Array:
        return weight_gradient(self.launch, config, a, b, bounds, str(dtype))


def default_config(site: Site, problem: Product, x: Shaped, w: Shaped | Packed, bounds: Shaped | None = None) -> Config:
    (m, inner), storage, is_float32 = x.shape, problem.storage, dtype_name(x) == "float32" or bool(problem.activations)
    groups = 1 if bounds is None else min(bounds.shape[0] - 1, m)
    # Most groups should fit one tile, though they are uneven.
    usual = m if bounds is None else ceil_div(2 * m, groups)
    is_large = triton.shared_bytes(site.architecture) > 100 << 10 and not is_float32
    rows = padded(min(usual, 128 if is_large else 64), 8)
    if not (storage and isinstance(w, Packed)):
        columns, depth = 256 if rows == 128 else 128, 32 if is_float32 else 64
        return {"rows": rows, "columns": columns, "depth": depth, "splits": 1, "warps": columns // 32, "stages": 3}
    depth = 128 if storage.format.bits < 8 else 64
    columns, warps = (128, 2) if rows <= 16 else (256, 4) if rows == 32 else (256, 8) if is_large else (128, 4)
    if site.architecture.startswith("sm_8"):
        rows = min(rows, 64)  # Before Hopper both operands pass through registers, and a taller tile would spill.
    # Wider operands, or a scale for each weight, leave less shared memory.
    if is_float32 or _run(storage, w, depth) < 16:
        columns, depth, warps = 64, 32, 4
    programs = max(ceil_div(m, rows), groups) * ceil_div(problem.width(w), columns)
    # With few tiles, split-K gives every multiprocessor work for many warps.
    wanted = (site.gpu[1] if site.gpu else 1) * (28 if rows <= 16 else 14 if rows == 32 else 8) // warps
    splits = max(min(wanted // programs, inner // (2 * depth), 32), 1)
    return {"rows": rows, "columns": columns, "depth": depth, "splits": splits, "warps": warps, "stages": 3}


def matmul(
    launch: Launcher[Tensor],
    problem: Product,
    config: Config,
    left: Tensor | Routed,
    w: Tensor | Packed,
    *groups: Tensor,
) -> Tensor:
    """Multiply each group's rows of x by its matrix. `groups` are the sizes and the offset, unless w is one matrix."""
    storage, flipped = problem.storage, problem.transpose_w
    *matrices, k, n = problem.shape_of(w)
    (m, inner), width, rows, splits = left.shape, k if flipped else n, config["rows"], config["splits"]
    x, tokens, table = Routed.of(left)
    if groups and table is None:
        table = schedule.plan(launch, groups[0], groups[1], matrices[0], m, rows)
    tiles = ceil_div(m, rows) if table is None else table.shape[1]
    constants: dict[str, Any] = {"ELEMENT": "plain", "COLUMN_PLANES": 1, "DEPTH_PLANES": 1}
    if storage and isinstance(w, Packed):
        assert w.places is None
        config = _for_planes(config, storage, flipped)
        constants = _decoding(storage, w, config, flipped)
    planes = constants["DEPTH_PLANES"]
    # For a few rows, a launch of its own would cost more than parting the planes in the kernel.
    in_pairs = planes == 2 and dtype_name(x) != "float32" and rows <= 16 and inner % 32 == 0
    if storage and not in_pairs and (planes > 1 or inner % 16):
        x = _in_planes(launch, x, planes)
    constants |= {"K": k, "N": n, "LENGTH": inner, "X_LENGTH": x.shape[1], "WIDTH": width, "IN_PAIRS": in_pairs}
    constants |= {"TRANSPOSED": flipped, "IS_GROUPED": table is not None, "IS_GATHERED": tokens is not None}
    constants |= schedule.FIELDS
    constants["OFFSET"] = _Type("int32" if k * n < 2**30 else "int64")
    # Beside the configuration, this is all that a kernel knows of m when it is compiled.
    constants |= {"ONE_TILE": tiles == 1, "ALL_FULL": table is None and is_multiple(m, rows)}
    kernel = _kernel("matmul", config, constants, splits * tiles * ceil_div(width, config["columns"]))
    # An absent array is never read, so 0 stands in for it. Pairs are read as words, which a view might not align.
    arrays = tokens, table, *(w[:5] if isinstance(w, Packed) else [w])
    tokens, plan, *parts = (0 if each is None else each for each in arrays)
    arguments = x if in_pairs else Strided(x), tokens, tuple(parts), plan, m, tiles
    out = Output((m, width), problem.dtype)
    if splits == 1:
        return launch(kernel, *arguments, out)[0]
    (sums,) = launch(kernel, *arguments, Output((splits, m, width), "float32"))
    merge = _small_kernel("add_splits", {"WIDTH": width, "SPLITS": splits}, ceil_div(m * width, _ELEMENTS))
    return launch(merge, sums, m, out)[0]


def weight_gradient(
    launch: Launcher[Tensor], config: Config, a: Tensor | Routed, b: Tensor | Routed, bounds: Tensor, dtype: str
) -> Tensor:
    """Return aᵀ b over each group's rows."""
    groups, k, n = shape = bounds.shape[0] - 1, a.shape[1], b.shape[1]
    config = {**config, "rows": max(config["rows"], 64)}
    programs = groups * ceil_div(k, config["rows"]) * ceil_div(n, config["columns"])
    (left, own, _), (right, other, _) = map(Routed.of, (a, b))
    constants = {"K": k, "N": n, "GATHERS_A": own is not None, "GATHERS_B": other is not None}
    tokens = next((each for each in (own, other) if each is not None), 0)
    kernel = _kernel("weight_gradient", config, constants, programs)
    return launch(kernel, Strided(left), Strided(right), tokens, bounds, Output(shape, dtype))[0]


def _for_planes(config: Config, storage: Storage, flipped: bool) -> Config:
    """Each place in a unit of codes makes a matmul of its own, which must be at least 16 long."""
    least = 16 * storage.format.unit[0]
    if flipped:  # Every column of a step then has its own scale, in every thread.
        return {**config, "columns": max(config["columns"], least), "depth": min(config["depth"], 32)}
    return {**config, "depth": max(config["depth"], least)}


def _in_planes(launch: Launcher[Tensor], x: Tensor, planes: int) -> Tensor:
    m, inner = x.shape
    length = inner + -inner % (16 * planes)
    constants = {"LENGTH": inner, "X_LENGTH": length, "DEPTH_PLANES": planes}
    kernel = _small_kernel("deinterleave", constants, m * ceil_div(length, _ELEMENTS))
    return launch(kernel, Strided(x), Output((m, length), dtype_name(x)))[0]


class _Type(str):
    """A dtype, as Triton's language names it."""

    def __repr__(self) -> str:
        return f"tl.{self}"


def _minifloat(kind: Minifloat) -> tuple[int, int, int]:
    """Return its bits of exponent and of mantissa, and how many of its positive codes are numbers."""
    steps = round(kind.largest * 2.0 ** (kind.mantissa_bits - kind.greatest_exponent))
    return *kind[:2], (kind.greatest_exponent - kind.least_exponent << kind.mantissa_bits) + steps + 1


def _element(element: Minifloat | tuple[float, ...] | None) -> dict[str, Any]:
    if element is None:
        return {"ELEMENT": "integer"}
    if isinstance(element, Minifloat):
        return {"ELEMENT": "minifloat", "MINIFLOAT": _minifloat(element)}
    # Each thread picks one entry, which the assembler does only once, and reads the others' by a shuffle.
    cases = " ".join(f"setp.eq.u32 p, at, {at}; selp.f32 own, {entry!r}, own, p;" for at, entry in enumerate(element))
    own = f"mov.u32 at, %laneid; and.b32 at, at, {len(element) - 1}; mov.f32 own, 0.0; {cases}"
    text = f"{{ .reg .pred p; .reg .b32 at; .reg .f32 own; {own} shfl.sync.idx.b32 $0, own, $1, 31, -1; }}"
    return {"ELEMENT": "table", "TABLE": element, "LOOK_UP": text}


def _run(storage: Storage, w: Packed, rows: int) -> int:
    """Count the neighbouring rows of a tile that surely share a scale."""
    return 1 if w.group_index is not None else rows if storage.groups == 1 else math.gcd(storage.group_size, rows)


def _decoding(storage: Storage, w: Packed, config: Config, flipped: bool) -> dict[str, Any]:
    kind, (count, size) = storage.format, storage.format.unit
    tile_k, tile_n = (config["columns"], config["depth"]) if flipped else (config["depth"], config["columns"])
    # A warp takes 16 columns at a time.
    lanes = 1 if flipped else math.gcd(w.codes.shape[-1], 4, max(tile_n // (16 * config["warps"]), 1))
    constants = _element(kind.element) | {"BITS": kind.bits, "COUNT": count, "SIZE": size}
    constants |= {"SCALE": kind.scale, "E4M3": _minifloat(E4M3), "STORED": _Type(storage.dtype)}
    constants |= {"GROUP_SIZE": storage.group_size, "SCALE_ROWS": storage.groups, "RUN": _run(storage, w, tile_k)}
    constants |= {"TILE_K": tile_k, "TILE_N": tile_n, "UNITS": tile_k // count}
    constants |= {"ALL_UNITS": ceil_div(storage.rows, count)}
    constants |= {"LANES": lanes, "WORD": _Type(f"uint{8 * lanes}"), "HAS_INDEX": w.group_index is not None}
    return constants | {"COLUMN_PLANES": count if flipped else lanes, "DEPTH_PLANES": 1 if flipped else count}


def _source(constants: Mapping[str, object]) -> str:
    return kernel_file(__package__, "kernels") + constant_lines(constants)


def _kernel(name: str, config: Config, constants: Mapping[str, object], programs: int) -> Kernel:
    sizes = {key.upper(): config[key] for key in ("rows", "columns", "depth", "splits")}
    return Kernel(_source({**sizes, **constants}), name, programs, config["warps"], config["stages"])


def _small_kernel(name: str, constants: Mapping[str, int], programs: int) -> Kernel:
    return Kernel(_source({**constants, "ELEMENTS": _ELEMENTS}), name, programs, warps=4, stages=1)
