"""Quantized matmuls on a CPU, dense and grouped. The weights are decoded in registers, and all sums are in float32."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.codegen.rows import STORED
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import LlvmRoutine
from kernfold._core.jax.launcher import launch_on_cpu
from kernfold._core.lengths import greater, lesser
from kernfold._core.runtime import cpu
from kernfold._core.runtime.launch import CpuKernel, Output, Stage
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends import schedule
from kernfold._matmul.backends.act_order import in_order_of_codes
from kernfold._matmul.backends.activations import on_floats
from kernfold._matmul.backends.launched import Launched
from kernfold._matmul.backends.llvm import kernel
from kernfold._matmul.backends.llvm.decoding import Decoding, buffers_of
from kernfold._matmul.backends.llvm.kernel import Method
from kernfold._matmul.backends.llvm.writer import MOST_LANES, TILE_COLUMNS, TILE_ROWS, panel_block
from kernfold._matmul.problems.formats import Packed, Storage
from kernfold._matmul.problems.products import Product

# Up to so many rows are quicker with the weights in registers than in a panel.
_FEW_ROWS = 8
# With few rows the totals stay in the L1 cache too. Memory is fastest in long runs, so blocks then split K and not N.
_FEW_TOTALS, _LEAST_SPAN = 4096, 256
# Fixed, and not the number of threads, so that the threads do not change a result's bits.
FIXED_BLOCKS = 32
BLOCKS_FOR_A_THREAD = 4


class SimdRoutine(LlvmRoutine):
    def why_not_here(self) -> str | None:
        processor = cpu.host()
        if not processor.converts_float16 or (processor.is_x86 and "+avx2" not in processor.features.split(",")):
            return "its kernels are for x86-64 with AVX2, and for 64-bit Arm"
        return super().why_not_here()


class Llvm(Launched, SimdRoutine):
    choices = {
        "rows": (1, 2, 4, 8, 24, 48, 96, 192, 384),
        "columns": tuple(MOST_LANES << n for n in range(7)),
        "splits": range(1, FIXED_BLOCKS + 1),
    }

    def why_unsupported(self, problem: Product, x: Array, w: Array | Packed, *bounds: Array) -> str | None:
        if not (problem.storage and isinstance(w, Packed)):
            return "it takes quantized weights"
        dtypes = {x.dtype.name, problem.dtype, problem.storage.dtype, *(each.dtype.name for each in jax.tree.leaves(w))}
        if others := dtypes - (STORED.keys() - {"float64"}):
            return f"it takes float16, bfloat16 and float32, not {min(others)}"
        return None

    def configure(self, problem: Product, x: Array, w: Packed, *bounds: Array) -> Config:
        m, width, inner = x.shape[0], problem.width(w), x.shape[1]
        groups = lesser(w.codes.shape[0], m) if bounds else 1
        rows = next((each for each in (1, 2, 4, _FEW_ROWS) if m <= each * groups), TILE_ROWS)
        columns = _FEW_TOTALS // min(rows, 4) if rows <= _FEW_ROWS else TILE_COLUMNS
        splits = min(ceil_div(FIXED_BLOCKS, ceil_div(width, columns)), max(inner // _LEAST_SPAN, 1))
        splits = 1 if bounds or rows > _FEW_ROWS else splits
        blocks = greater(ceil_div(m, rows), groups) * splits
        while columns > 2 * MOST_LANES and blocks * ceil_div(width, columns) < BLOCKS_FOR_A_THREAD * cpu.thread_count():
            columns //= 2
        return {"rows": rows, "columns": columns, "splits": splits}

    def run(self, problem: Product, config: Config, x: Array, w: Array | Packed, *groups: Array) -> Array:
        problem, x = on_floats(problem, x)
        return super().run(problem, config, x, w, *groups)

    def matmul(self, problem: Product, config: Config, x: Array, w: Array | Packed, *groups: Array) -> Array:
        assert isinstance(w, Packed)

        def multiply(x: Array, w: Packed) -> Array:
            return _matmul(problem, config, x, w, *groups[:1])

        if w.places is not None:
            return in_order_of_codes(multiply, problem.transpose_w, x, w, *groups[:1])
        return multiply(x, w)

    def weight_gradient(self, config: Config, a: Array, b: Array, bounds: Array, dtype: str) -> Array:
        raise AssertionError("Quantized weights are constants of the kernels.")


def _decoding(problem: Product, storage: Storage, x: Array, w: Packed) -> Decoding:
    # More than 8 rows of bytes at a time would evict each other from the L1 cache.
    run = math.gcd(16 if storage.format.bits <= 4 else 8, storage.rows, storage.group_size)
    run = 1 if w.group_index is not None or run % storage.format.unit[0] else run
    # As on a GPU, a weight keeps its last bits if the result is to lose as many.
    lost = jnp.finfo(problem.dtype).eps
    roundings = [dtype for dtype in (storage.dtype, x.dtype.name) if jnp.finfo(dtype).eps > lost]
    return Decoding(storage.format, buffers_of(w, storage.format), run, tuple(dict.fromkeys(roundings)))


def _layout(decoding: Decoding, rows: int, is_transposed: bool, is_grouped: bool) -> kernel.Layout:
    processor = cpu.host()
    if rows > _FEW_ROWS or is_transposed:
        method, block = Method.TRANSPOSED_PANEL if is_transposed else Method.PANEL, panel_block(processor)
        return kernel.Layout(processor, decoding, method, block.lanes, min(rows, block.rows), block.depth, is_grouped)
    # The sums leave half the registers to the decoder.
    lanes = min(processor.vector_registers // 2 // rows, 4) * processor.vector_bytes // 4
    scales_sums = decoding.run >= 8 and not decoding.roundings
    method, depth = (Method.SCALED_SUMS, decoding.run) if scales_sums else (Method.SCALED_WEIGHTS, 16)
    return kernel.Layout(processor, decoding, method, lanes, rows, depth, is_grouped)


def _matmul(problem: Product, config: Config, x: Array, w: Packed, *bounds: Array) -> Array:
    storage, (m, inner), width = problem.storage, x.shape, problem.width(w)
    assert storage is not None
    layout = _layout(_decoding(problem, storage, x, w), config["rows"], problem.transpose_w, bool(bounds))
    # The kernel reads and writes whole vectors.
    if (missing := layout.lanes - w.codes.shape[-1]) > 0:
        padding = [(0, 0)] * (w.codes.ndim - 1) + [(0, missing)]
        wider = jax.tree.map(lambda array: jnp.pad(array, padding), w._replace(group_index=None))
        w = wider._replace(group_index=w.group_index)
    padded, rows = max(width, layout.lanes), config["rows"]
    table = [schedule.row_tiles(each, m, rows) for each in bounds]
    tiles = table[0].shape[1] if table else ceil_div(m, rows)
    span = ceil_div(inner, config["splits"] * layout.depth) * layout.depth
    splits, across = ceil_div(inner, span), ceil_div(padded, config["columns"])
    columns = ceil_div(padded, across * layout.lanes) * layout.lanes
    work = greater(lesser(m, rows), 4) * columns * span // 4
    stage = Stage(kernel.NAME, tiles * ceil_div(padded, columns) * splits, work)
    *_, code_rows, stride = w.codes.shape
    sizes = m, inner, padded, tiles, rows, columns, span, storage.rows, stride, code_rows, storage.groups
    operands = x.astype("float32"), *jax.tree.leaves(w), *table, Output((splits, m, padded), "float32")
    (sums,) = launch_on_cpu(CpuKernel(kernel.source(layout), (stage,)), *operands, *sizes, storage.group_size)
    return (sums.sum(0) if splits > 1 else sums[0])[:, :width].astype(problem.dtype)
