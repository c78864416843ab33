"""Sorting the pairs of a token and an expert into groups of rows, and summing each token's rows again."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from kernfold._core.codegen.triton import constant_lines, kernel_file, padded
from kernfold._core.lengths import lesser
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Strided
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.schedule import FIELDS
from kernfold._matmul.problems.experts import SKIPPED

# A program of the sort keeps a count for each expert in its registers.
MOST_EXPERTS = 4095
# It places this many pairs in a step. Up to `_FEW` pairs, each program counts them all, and so one launch will do.
_STEP, _FEW, _MOST_PROGRAMS = 128, 2048, 256


class Routing(NamedTuple):
    """Each pair has a row, in the order of the experts and then of the pairs. Those without an expert come last."""

    pairs: Array  # of each row
    tokens: Array  # of each row
    rows: Array  # (T, k): of each pair
    # As a grouped GEMM takes them.
    bounds: Array
    sizes: Array
    offset: Array
    table: Array  # as in `schedule.py`, but the rows without an expert have no tile


def _source(**constants: object) -> str:
    return kernel_file(__package__, "routing_kernels") + constant_lines({**constants, **FIELDS, "SKIPPED": SKIPPED})


def route(launch: Launcher[Array], experts: Array, count: int, tile_rows: int) -> Routing:
    """A counting sort, which is stable."""
    length, bins = experts.shape[0] * experts.shape[1], padded(count + 1, 32)
    programs, are_few = lesser(ceil_div(length, _STEP), _MOST_PROGRAMS), bool(length <= _FEW)
    span, tiles = ceil_div(length, programs * _STEP) * _STEP, lesser(length // tile_rows + count, length)
    source = _source(EXPERTS=count, BINS=bins, CHOICES=experts.shape[1], STEP=_STEP, ARE_FEW=are_few)
    kernel = Kernel(source, "place", programs, 4, 1)
    kernel = kernel if are_few else kernel._replace(name="count", then=kernel)
    shapes = (length,), (length,), experts.shape, (count + 1,), (count,), (), (len(FIELDS), tiles), (programs, bins)
    outputs = (Output(shape, "int32") for shape in shapes)
    return Routing(*launch(kernel, experts, length, span, programs, tile_rows, tiles, *outputs)[:-1])


def combine(
    launch: Launcher[Array],
    terms: Array,
    experts: Array,
    routing: Routing,
    dtype: str,
    weights: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Each token's Σ weight · (its row of `terms` + its expert's bias)."""
    (tokens, choices), width = experts.shape, terms.shape[1]
    columns = min(padded(width, 128), 1024)
    sizes = {"EXPERTS": routing.sizes.shape[0], "CHOICES": choices, "WIDTH": width, "COLUMNS": columns}
    source = _source(**sizes, TOGETHER=min(choices, 8), HAS_WEIGHTS=weights is not None, HAS_BIAS=bias is not None)
    kernel = Kernel(source, "combine", tokens * ceil_div(width, columns), max(columns // 256, 1), 1)
    optional = (0 if each is None else each for each in (weights, bias))
    return launch(kernel, Strided(terms), experts, routing.rows, *optional, Output((tokens, width), dtype))[0]
