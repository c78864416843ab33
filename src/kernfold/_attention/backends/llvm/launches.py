"""The kernels' launches. How a call is cut into blocks depends on its shapes alone, so threads change no bit."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends.llvm.kernels.backward import Backward
from kernfold._attention.backends.llvm.kernels.base import Kernel
from kernfold._attention.backends.llvm.kernels.decode import Decode
from kernfold._attention.backends.llvm.kernels.forward import Forward
from kernfold._attention.backends.llvm.kernels.spec import FEW_ROWS, Spec
from kernfold._attention.backends.llvm.kernels.sums import SHARE, AddCopies, Merge
from kernfold._attention.problems.dense import Attention, Shape
from kernfold._core.codegen import llvm
from kernfold._core.codegen.rows import STORED, RowWriter
from kernfold._core.codegen.writer import Buffer, Signature
from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.launcher import launch_on_cpu
from kernfold._core.lengths import Length, greater, lesser
from kernfold._core.runtime import cpu
from kernfold._core.runtime.launch import CpuKernel, InPlace, Output, Stage, Strided, array_of, dtype_name
from kernfold._core.sizes import ceil_div

# `queries` is the most rows in a block, and `keys` the keys in a tile.
CHOICES = {"queries": (32, 64, 128, 256, 512), "keys": (16, 32, 64, 128, 256)}
# A call is cut into about so many blocks, unless they would have fewer rows or keys than these.
_BLOCKS, _MIN_HEIGHT, _MIN_SPLIT = 16, 128, 256
# The floats of q and out that a block keeps in the L2 cache.
_BLOCK_FLOATS = 1 << 16
# The blocks' copies of the tables' cotangents have so many entries in all, unless there are only two.
_COPIED_ENTRIES = 1 << 24
# A decode prefetches one head's tile ahead.
_DECODE_TILE = 64
_KERNELS: dict[str, type[Kernel]] = {
    "attention_forward": Forward,
    "attention_decode": Decode,
    "attention_merge": Merge,
    "attention_backward": Backward,
    "attention_add": AddCopies,
}


def why_unsupported(problem: Attention, shape: Shape, rows: int, dtypes: Sequence[str]) -> str | None:
    """`rows` counts the call's tokens times its heads, and `dtypes` are those of q, k and v."""
    if odd := [dtype for dtype in dtypes if dtype not in STORED or dtype == "float64"]:
        return f"it does not take {odd[0]}"
    if not shape.width:
        return "a head has no components"
    if rows >= 2**30:
        return "there are 2**30 or more queries in all the heads"
    if not (cpu.why_unavailable() or cpu.host().converts_float16):
        return "this processor has neither F16C nor NEON"
    return problem.why_not_in_a_kernel()


def configure(shape: Shape) -> Config:
    widths = int(shape.width + shape.value_width)
    queries = max(each for each in CHOICES["queries"] if each <= max(_BLOCK_FLOATS // widths, _MIN_HEIGHT))
    return {"queries": queries, "keys": 128 if widths <= 512 else 64}


def few_rows(shape: Shape, most_tokens: int) -> int:
    """The rows for which the kernel for few rows is built, or 0 if no sequence can have so few."""
    return 0 if shape.group > FEW_ROWS else int(shape.group) if most_tokens < 2 else FEW_ROWS


@functools.lru_cache(maxsize=256)
def _source(spec: Spec, signature: Signature, names: tuple[str, ...]) -> str:
    def stage(name: str) -> Any:
        own = spec._replace(tile=min(spec.tile, _DECODE_TILE)) if _KERNELS[name] is Decode else spec
        return lambda writer: _KERNELS[name](writer, own, signature).write()

    return llvm.source(spec.lanes, signature, {name: stage(name) for name in names}, False, RowWriter)


def _launch(spec: Spec, stages: Sequence[Stage], arguments: Mapping[str, Any]) -> dict[str, Array]:
    integers = [name for name, each in arguments.items() if isinstance(each, int | Length)]
    arrays = {name: each for name, each in arguments.items() if name not in integers}
    views = {name: each.array for name, each in arrays.items() if isinstance(each, Strided)}
    strides = [f"{name}_stride{axis}" for name, view in views.items() for axis in range(len(view.shape) - 1)]
    buffers = tuple(Buffer(name, dtype_name(array_of(each))) for name, each in arrays.items())
    source = _source(spec, Signature(buffers, (), (*integers, *strides)), tuple(each.name for each in stages))
    results = launch_on_cpu(CpuKernel(source, tuple(stages)), *arguments.values())
    written = (name for name, each in arrays.items() if isinstance(each, Output | InPlace))
    return dict(zip(written, results, strict=True))


def _height(spec: Spec, most: int, rows: int, sequences: int) -> int:
    """The rows in a block, for so many sequences of so many rows. The blocks of a sequence are about equally high."""
    wanted = lesser(greater(rows * sequences // _BLOCKS, _MIN_HEIGHT), most)
    return ceil_div(ceil_div(rows, ceil_div(rows, wanted)), spec.panel) * spec.panel


def forward(spec: Spec, config: Config, shape: Shape, arguments: Mapping[str, Any]) -> tuple[Array, Array, Array]:
    """out as (tokens, H, Dv), and shift and log_sum as (tokens, H), for all the sequences' tokens end to end.

    A paged call's `shape` has all its tokens as rows, and the most keys of a sequence as columns.
    """
    items, group, key_heads = shape.items, spec.group, shape.key_heads
    is_ragged = spec.pages is not None and not spec.pages.is_decode
    tokens = shape.rows if spec.pages else items * shape.rows
    rows = group if spec.pages and not is_ragged else shape.rows * group
    if is_ragged:
        height = _height(spec, config["queries"], rows, key_heads)
        sequences = items + 2
        row_blocks, busy = rows // height + sequences, greater(items, rows // 64)
    else:
        height = _height(spec, config["queries"], rows, items * key_heads)
        sequences, row_blocks = items, items * ceil_div(rows, height)
        busy = items if spec.few_rows else row_blocks * key_heads
    splits = greater(lesser(_BLOCKS // busy, shape.columns // _MIN_SPLIT), 1)
    each_row = shape.columns // splits * (spec.width + spec.value_width)

    stages = []
    if is_ragged or not spec.few_rows:
        stages.append(Stage("attention_forward", row_blocks * key_heads * splits, height * each_row // 4))
    if spec.few_rows:
        stages.append(Stage("attention_decode", sequences * splits, key_heads * each_row * 4))
    stages.append(Stage("attention_merge", tokens * lesser(splits - 1, 1), splits * shape.heads * spec.value_width))
    sizes = {"items": items, "tokens": shape.rows, "all_tokens": tokens, "key_heads": key_heads, "splits": splits}
    size = splits, tokens, shape.heads
    outputs = {"out": Output((*size, spec.value_width), "float32")}
    outputs |= dict.fromkeys(("shift", "total"), Output(size, "float32"))
    found = _launch(spec, stages, {**arguments, **sizes, "height": height, "row_blocks": row_blocks, **outputs})
    return found["out"][0], found["shift"][0], jnp.log(found["total"][0])


def backward(
    spec: Spec, config: Config, shape: Shape, arguments: Mapping[str, Any], of_tables_only: bool
) -> list[Array]:
    """The cotangents of q, k, v and the summed tables. With `of_tables_only`, the first three are placeholders."""
    rows, units = shape.rows * spec.group, shape.items * shape.key_heads
    height = _height(spec, config["queries"], rows, units)
    # Each part has a dk and a dv, which together are at most a few times as large as dq.
    parts = greater(lesser(lesser(_BLOCKS // units, 4 * spec.group), ceil_div(rows, height) // 2), 1)
    # No two units add to one entry of a matrix that has a row for each item and head.
    sizes = {table: shape.matrix(table) for table, _ in spec.summed}
    copied = [table for table, is_shared in spec.summed if is_shared or sizes[table][0] < shape.items * shape.heads]
    workers = units * parts
    if copied:
        entries = sum(sizes[table][0] * sizes[table][1] for table in copied)
        workers = lesser(workers, lesser(greater(_COPIED_ENTRIES // entries, 2), _BLOCKS))
    given = {**arguments, "items": shape.items, "tokens": shape.rows, "all_tokens": 0, "keys": shape.columns}
    given |= {"key_heads": shape.key_heads, "height": height, "parts": parts, "workers": workers}
    copies = {}
    for table, size in sizes.items():
        given[name := f"sums{table}"] = InPlace(jnp.zeros(size, "float32"))
        copies[name] = workers if table in copied else 1
    if not of_tables_only:
        given["dq"] = Output((shape.items, shape.rows, shape.heads, spec.width), "float32")
        for name, width in (("dk", spec.width), ("dv", spec.value_width)):
            given[name], copies[name] = Output((shape.items, shape.columns, shape.key_heads, width), "float32"), parts
    shares = 0
    for name, count in copies.items():
        entries = math.prod(array_of(given[name]).shape)
        further = (count - 1, entries), "float32"
        given[f"{name}_copies"] = InPlace(jnp.zeros(*further)) if isinstance(given[name], InPlace) else Output(*further)
        given |= {f"{name}_count": count, f"{name}_size": entries}
        shares = greater(shares, ceil_div(entries, SHARE) * lesser(count - 1, 1))
    work = rows * shape.columns * (spec.width + spec.value_width) // parts
    stages = Stage("attention_backward", workers, work), Stage("attention_add", shares, 8 * SHARE)
    found = _launch(spec, stages, given)
    return [found.get(name, jnp.zeros(())) for name in ("dq", "dk", "dv", *(f"sums{table}" for table in sizes))]
