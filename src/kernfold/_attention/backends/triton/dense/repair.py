"""Launching the kernels that repair the results of any GPU backend in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernfold._attention.backends.base import Inputs, Job, Rows
from kernfold._attention.backends.triton import dense as backend
from kernfold._attention.backends.triton.dense import source, tiling
from kernfold._attention.problems.dense import FIRST_TABLE
from kernfold._core.codegen.triton import padded
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import InPlace, Kernel
from kernfold._core.sizes import ceil_div

_MOST_ALARMS_AT_ONCE = 8192


def forward(job: Job, inputs: Inputs, alarms: Sequence[Array], out: Array) -> Array:
    return _launch("forward", job, inputs, [], alarms, InPlace(out))[0]


def backward(
    job: Job, inputs: Inputs, rows: Rows, d_out: Array, alarms: Sequence[Array], gradients: Sequence[Array]
) -> Sequence[Array]:
    """dq, dk and dv."""
    return _launch("backward", job, inputs, [d_out, *rows], alarms, tuple(map(InPlace, gradients)))


def _launch(
    name: str, job: Job, inputs: Inputs, more: Sequence[Array], alarms: Sequence[Array], results: Any
) -> Sequence[Array]:
    shape = job.shape
    # Small tiles among many warps compile quickly, and fit on every GPU.
    side = 32 if shape.dtype == "bfloat16" or padded(max(shape.width, shape.value_width)) <= 128 else 16
    row_tiles, column_tiles = ceil_div(shape.rows, side), ceil_div(shape.columns, side)
    settings = {
        "ROW_TILES": row_tiles,
        "COLUMN_TILES": column_tiles,
        "ALARM_COUNTS": tuple(each.size for each in alarms),
        "ALARMS_AT_ONCE": min(padded(max(each.size for each in alarms)), _MOST_ALARMS_AT_ONCE),
        "SHARE": 1 / padded(4 * shape.columns),
        "IEEE": tiling.number_bytes(shape) == 4,
    }
    text = source.module(job.problem, shape, (side, side), settings, (), "repair_kernels")
    programs = min(shape.items * shape.heads * max(row_tiles, column_tiles), job.gpu[1] if job.gpu else 2)
    kernel = Kernel(text, f"attention_repair_{name}", programs, warps=8, stages=1)
    given = [*inputs[:FIRST_TABLE], *more, tuple(alarms), backend.tables_of(job, inputs), results]
    return backend.launcher(job)(kernel, *given)
