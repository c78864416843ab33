"""Few queries: the kernels of paged attention, with each item as one page.

They put a key head's query heads in one tile and split the keys, so that each key is read once and the GPU is full.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.decoding import is_decode
from kernfold._attention.backends.runs import Runs
from kernfold._attention.backends.triton.paged import launch, tiling
from kernfold._attention.problems.paged import Cache
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import InPlace, Kernel, Output
from kernfold._core.sizes import ceil_div

# The queries in a tile of the training kernels.
_TRAINING_ROWS = 128
_ANY_DISTANCE = 2**30


def suits(job: Job) -> bool:
    """Whether the training kernels would leave most of a tile, or most of the GPU, idle."""
    shape = job.shape
    programs = shape.items * shape.heads * ceil_div(shape.rows, _TRAINING_ROWS)
    leaves_gpu_idle = 3 * programs <= (job.gpu or (0, 0))[1] and shape.columns >= 16 * max(shape.rows, _TRAINING_ROWS)
    return (is_decode(shape) or leaves_gpu_idle) and max(shape.items * shape.rows, shape.columns) <= _ANY_DISTANCE


def _may_have_gaps(keep: Node) -> bool:
    """Causality, a window and lengths leave each query one run of keys."""
    ops = {"index", "const", "add", "sub", "lt", "le", "and"}
    return not all(node.op in ops or (node.op == "lookup" and not node.args) for node in graph.walk([keep]))


def _keys_to_visit(job: Job, inputs: Inputs, columns: int) -> tuple[tuple[Array, ...], Array, Array]:
    """The kernel's table, and each item's first key and end. With a table, those two count through its tiles."""
    shape, keep = job.shape, job.problem.keep
    is_seen = jnp.asarray(tiles.kinds(keep, shape, inputs.tables, (shape.rows, 1)) != tiles.EMPTY).any((1, 2))
    key, zeros = jnp.arange(shape.columns, dtype="int32")[None], jnp.zeros(shape.items, "int32")
    end = zeros + jnp.where(is_seen, key + 1, 0).max(1)
    if not _may_have_gaps(keep):
        return (), jnp.minimum(jnp.where(is_seen, key, shape.columns).min(1), end), end
    is_seen = jnp.pad(is_seen, [(0, 0), (0, -shape.columns % columns)]).reshape(len(is_seen), -1, columns).any(2)
    starts = jnp.sort(jnp.where(is_seen, key[:, ::columns], shape.columns))
    return (zeros[:, None] + starts, end), zeros, zeros + is_seen.sum(1, dtype="int32") * columns


def _tiling(job: Job) -> tuple[Any, int]:
    """And the tokens in a tile."""
    shape, pages = job.shape, jax.ShapeDtypeStruct((), job.shape.dtype)
    architecture = f"sm_{job.gpu[0] if job.gpu else 86}"
    short, tall = tiling.defaults(shape, "separate", Cache(pages, pages, None, None), architecture, is_plain=False)
    chosen = short if shape.rows <= tiling.most_short_tokens(shape, short) else tall
    # With no page table to load first, fewer stages run as far ahead.
    return chosen._replace(stages=(chosen.stages + 1) // 2), min(tiling.band(shape, chosen), shape.rows)


def tile(job: Job) -> tuple[int, int]:
    chosen, band = _tiling(job)
    return band, chosen.columns


def source(job: Job) -> str:
    shape, texts = job.shape, []

    def record(kernel: Kernel, *arguments: Any) -> list[Array]:
        texts.append(kernel.source)
        written: Any = (getattr(each, "array", each) for each in arguments if isinstance(each, Output | InPlace))
        return [jnp.zeros(each.shape, each.dtype) for each in written]

    sides = (
        (shape.rows, shape.heads, shape.width),
        *((shape.columns, shape.key_heads, n) for n in (shape.width, shape.value_width)),
    )
    q, k, v = (jax.ShapeDtypeStruct((shape.items, *side), shape.dtype) for side in sides)
    tables = [jax.ShapeDtypeStruct(each, "float32") for each in shape.tables]
    jax.eval_shape(lambda inputs: forward(job, inputs, record), Inputs(q, k, v, tables))
    return texts[0]


def forward(job: Job, inputs: Inputs, run: Callable[..., Sequence[Array]]) -> Sequence[Array]:
    """It skips the tiles that the mask leaves empty, and reads no key after the last that the mask may keep."""
    shape, cache, gpu = job.shape, Cache(inputs.k, inputs.v, None, None), job.gpu or (80, 1)
    chosen, band = _tiling(job)
    table, first, end = _keys_to_visit(job, inputs, chosen.columns)
    item, zeros = jnp.arange(shape.items, dtype="int32"), jnp.zeros_like(end)
    runs = Runs(item, item * shape.rows, zeros + shape.rows, zeros, first, end, zeros > 0)

    q, reach = inputs.q.reshape(-1, shape.heads, shape.width), jnp.full(2, _ANY_DISTANCE, "int32")
    given = q, cache, table, reach, inputs.matrices(shape), gpu, run
    call = launch.Call(job.problem.located(shape), shape, "separate", *given)
    each_row = Output(q.shape[:2], "float32")
    blanks = Output((*q.shape[:2], shape.value_width), shape.dtype), each_row, each_row
    out, *rows = launch.attend(call, runs, chosen, band, shape.items * ceil_div(shape.rows, band), blanks)
    sides = inputs.q.shape[:3]
    return out.reshape(*sides, -1), *(jnp.swapaxes(each.reshape(sides), 1, 2) for each in rows)
