"""The arguments, scratch memory and grid of a generated kernel. Sizes enter only in `Layout.launch`."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen.writer import Buffer, Signature
from kernfold._core.errors import UnsupportedError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.histogram import Histogram
from kernfold._pairwise.problems.numerics import Lowered
from kernfold._pairwise.problems.problem import NUMBERS, Problem

MAX_UNROLL = 64
# Past this many scalar operations for one pair, a kernel is written for short compile times.
LARGE = 2000
# The vectors in a pack for the tensor cores, and so the rows and columns of their tiles.
PACK = 32
# A GPU's blocks are multiples of so many lanes, and have at most so many.
WARP, MAX_THREADS = 32, 128
# A longer list of the least terms is never kept in registers.
MAX_K_IN_REGISTERS = 16
# A longer one takes in its candidates by sorting as many as it holds.
MAX_K_IN_BATCHES = 512
# A row that falls back to the formula as written has two states: that of all its columns, and that of a tile.
FALLBACK_ROLES = "fallback total", "fallback running"
# On a GPU, the splits of a sum from this width on are added by a kernel of their own, a block for so many components.
_MIN_MERGED, MERGED_AT_ONCE = 32, 4
_MAX_INLINE = 512
MAX_BLOCKS = 2**31 - 1
SPLIT_BYTES = 128 << 20
_FALLBACK_SHARE = 256
# A guess at the columns that a row of a pruned problem needs.
_PRUNED_SPAN = 8192
# The rows that traverse a BVH together should lie among about so many columns.
_PACKET_COLUMNS = 256


class Tiling(NamedTuple):
    rows: int  # for each lane
    columns: int  # in one turn of the inner loop
    tile: int  # columns that are summed apart, and on a GPU loaded together
    unroll: int  # the widest vector that is kept in registers
    queues: int = 0  # whether even short lists are kept in memory, behind a queue
    packs: int = 1  # of columns, that tensor cores multiply for each load of the rows
    warpgroups: int = 1  # of 128 lanes in a block, which share those packs
    anchors: int = 0  # whether tensor cores have a second main loop, for clouds with several anchors
    halves: int = 0  # whether they have a further one, for vectors that need only their leading halves


class TopKShape(NamedTuple):
    """The entries of a list in memory. See `top_k.py`."""

    batch: int  # that are merged at once
    length: int  # of the list, in whole batches
    size: int  # with the queue


def top_k_shapes(problem: Problem, tiling: Tiling) -> dict[Node, TopKShape]:
    """The shape of each top-k list that is kept in memory, by its fold."""
    shapes = {}
    for fold in problem.folds:
        slots = fold.attr.slots
        if slots > MAX_K_IN_BATCHES:
            length = 1 << (slots - 1).bit_length()
            shapes[fold] = TopKShape(length, length, 2 * length)
        elif slots > (1 if tiling.queues else min(tiling.unroll, MAX_K_IN_REGISTERS)):
            batch = max(tiling.columns, 8 if slots <= 32 else 16 if slots <= 128 else 32)
            length = ceil_div(slots, batch) * batch
            shapes[fold] = TopKShape(batch, length, length + 2 * batch)
    return shapes


def default_unroll(problem: Problem) -> int:
    """The greatest width at which unrolling leaves the kernel small."""
    return next((limit for limit in (MAX_UNROLL, 16, 4) if graph.size(problem.results, limit) <= LARGE), 1)


def row_values(problem: Problem, unroll: int) -> list[Node]:
    """The parts of the terms that are the same in every column, and worth keeping."""

    # Registers cannot be indexed, so a table stays where it is.
    tables = {node.args[0] for node in problem.nodes if node.op == "pick"}

    def is_kept(node: Node) -> bool:
        if node in tables:
            return False
        return not node.axes & J and node.op not in ("const", "broadcast") and (node.dim <= unroll or node.axes == I)

    return graph.frontier([arg for fold in problem.folds for arg in fold.args], is_kept)


def row_registers(problem: Problem, unroll: int) -> int:
    """How many 32-bit registers each row holds throughout the inner loop."""
    states = [part for fold in problem.folds if fold.attr.slots <= MAX_K_IN_REGISTERS for part in parts(fold)]
    held = [*(node for node in row_values(problem, unroll) if node.axes), *states]
    return sum(node.dim * max(1, np.dtype(node.dtype).itemsize // 4) for node in held if node.dim <= unroll)


def columns_at_once(problem: Problem, unroll: int, rows: int, operations: int) -> int:
    """As many columns as keep one turn of the inner loop within about so many operations."""
    each = rows * graph.size([arg for fold in problem.folds for arg in fold.args], unroll)
    return next((columns for columns in (16, 8, 4, 2) if columns * each <= operations), 1)


class Layout:
    """Each lane owns some columns of scratch memory for each of its rows.

    They hold the folds' totals, and the vectors that are too wide for registers.
    """

    def __init__(self, forms: Lowered, tiling: Tiling, rank: int, inline_numbers: bool, whole_warps: bool) -> None:
        problem, self.needs_fallback, self.fallback = forms
        self.problem, self.tiling, self.rank, self.whole_warps = problem, tiling, rank, whole_warps
        self.row_values = row_values(problem, tiling.unroll)
        self.widths: collections.Counter[str] = collections.Counter()
        self.first_column: dict[Hashable, int] = {}
        self.lists = top_k_shapes(problem, tiling)
        histograms = [fold for fold in problem.folds if isinstance(fold.attr, Histogram)]
        self.bins = [fold for fold in histograms if fold.args[0].dim > tiling.unroll]
        sums = [fold for fold in problem.folds if type(fold.attr) is Sum and whole_warps and not problem.bvh]
        self.merged = [fold for fold in sums if fold.args[0].dim >= _MIN_MERGED]
        self.merged_parts = max((ceil_div(fold.args[0].dim, MERGED_AT_ONCE) for fold in self.merged), default=0)
        self._most_bins = max((fold.args[0].dim for fold in histograms), default=0)
        self._longest = max((shape.size for shape in self.lists.values() if shape.length > MAX_K_IN_BATCHES), default=0)
        states = [part for fold in problem.folds if fold not in self.lists for part in parts(fold)]
        kept = [("total", part, shape.size) for fold, shape in self.lists.items() for part in parts(fold)]
        for role, nodes in (("total", states), ("running", states), ("row", self.row_values)):
            kept += [(role, node, node.dim) for node in nodes if role == "total" or node.dim > tiling.unroll]
        for role, node, width in kept:
            self.first_column[role, node] = self.widths[scratch_dtype(node)]
            self.widths[scratch_dtype(node)] += width
        # A row is computed again only when its results are out, so the fallback states overwrite the others.
        taken: collections.Counter[str] = collections.Counter()
        again = [part for fold in (self.fallback.folds if self.fallback else ()) for part in parts(fold)]
        for role, node in itertools.product(FALLBACK_ROLES, (part for part in again if part.dim > tiling.unroll)):
            self.first_column[role, node] = taken[scratch_dtype(node)]
            taken[scratch_dtype(node)] += node.dim
        self.widths |= taken

        self.inputs: dict[Node, Buffer] = {}
        bvh = (problem.bvh.order, problem.bvh.homes, *problem.bvh.boxes.values()) if problem.bvh else ()
        used = sorted({*problem.used, *(self.fallback.used if self.fallback else ())})
        for node in (*(problem.operands[position] for position in used), *problem.ranges, *bvh):
            inline = inline_numbers and node.attr.layout == NUMBERS and node.dim <= _MAX_INLINE
            self.inputs[node] = Buffer(f"in{len(self.inputs)}", node.dtype, node.dim if inline else 0)
        self.results = [Buffer(f"out{at}", result.dtype) for at, result in enumerate(problem.results)]
        self.scratch = {dtype: Buffer(f"scratch_{dtype}", dtype) for dtype in self.widths}
        sizes = ["rows", "columns", "row_blocks", "splits", "span", *(f"batch{axis}" for axis in range(rank))]
        sizes += ["copies"] * bool(problem.bvh)
        sizes += [f"{buffer.name}_stride{axis}" for buffer in self.inputs.values() for axis in range(rank)]
        self.signature = Signature(tuple(self.inputs.values()), (*self.results, *self.scratch.values()), tuple(sizes))

    def launch(self, shapes: Sequence[Sequence[int]], sizes: Sizes, lanes: int, splits: int) -> Launch:
        """The launch that cuts the columns into about `splits` equal spans, for split-K."""
        batch, rows = math.prod(sizes.batch), self.tiling.rows
        row_bytes = sum(width * np.dtype(dtype).itemsize for dtype, width in self.widths.items())
        copies = _copies(sizes, lanes, row_bytes) if self.problem.bvh else 1
        height = lanes * rows // copies
        row_blocks = ceil_div(sizes.columns, lanes) if self.problem.matrix else ceil_div(sizes.rows, height)
        owners = batch * row_blocks * rows * lanes
        split_bytes = owners * row_bytes
        splits = 1 if self.problem.bvh else max(1, min(splits, SPLIT_BYTES // max(split_bytes, 1)))
        # Each split clears all the bins, and one lane sorts in the long lists of all splits, one after another.
        if self._most_bins:
            splits = max(1, min(splits, sizes.columns // (4 * self._most_bins)))
        if self._longest:
            splits = max(1, min(splits, math.isqrt(sizes.columns // self._longest)))
        step = PACK * self.tiling.packs if self.problem.packed else self.tiling.columns
        span = max(1, ceil_div(sizes.columns, splits * step)) * step
        splits = max(1, ceil_div(sizes.columns, span))

        finishing = batch * row_blocks * (sizes.rows if self.problem.matrix else rows)
        loops = 1 + self.tiling.anchors + self.tiling.halves if self.problem.folds else 0
        # One split is its own sum, but a launch needs a block.
        merging = (finishing * self.merged_parts if splits > 1 else 1,) * bool(self.merged)
        blocks = (batch * row_blocks * splits,) * loops + merging + (finishing,)
        if max(blocks) > MAX_BLOCKS:
            raise UnsupportedError(
                f"This call needs {max(blocks)} blocks, and one launch has at most {MAX_BLOCKS}. Split the batch."
            )
        numbers = [sizes.rows, sizes.columns, row_blocks, splits, span, *sizes.batch]
        numbers += [copies] * bool(self.problem.bvh)
        for node in self.inputs:
            numbers += self.batch_strides(node, shapes[node.attr.position])
        outputs = self.problem.result_types(sizes)
        outputs += [((owners * splits * width,), dtype) for dtype, width in self.widths.items()]
        inline = tuple(bool(buffer.inline) for buffer in self.inputs.values())
        needed = min(span, _PRUNED_SPAN) if self.problem.bvh else span
        work = (lanes * rows * needed * self.problem.cost,) * loops + (lanes * splits,) * len(merging)
        finish_work = lanes * (self.problem.cost + splits * self.widths.total())
        if self.fallback:
            # Any row may be computed again, so a long call shares these blocks out too.
            finish_work += lanes * sizes.columns * self.problem.cost // _FALLBACK_SHARE
        return Launch(blocks, lanes, tuple(numbers), inline, tuple(outputs), (*work, finish_work))

    def batch_strides(self, node: Node, shape: Sequence[int]) -> list[int]:
        own = node.attr.batch(shape)
        strides = [0 if length == 1 else math.prod(shape[axis + 1 :]) for axis, length in enumerate(own)]
        return [0] * (self.rank - len(own)) + strides


def _copies(sizes: Sizes, lanes: int, row_bytes: int) -> int:
    """The lanes that compute each row of a pruned problem. Rows that lie far apart would only wait for each other."""
    packet = min(lanes, WARP)
    fitting = SPLIT_BYTES // max(math.prod(sizes.batch) * sizes.rows * row_bytes, 1)
    wanted = min(packet * sizes.columns // (_PACKET_COLUMNS * sizes.rows), fitting)
    return min(1 << max(wanted.bit_length() - 1, 0), packet)


def scratch_dtype(node: Node) -> str:
    return "int32" if node.dtype == "bool" else node.dtype
