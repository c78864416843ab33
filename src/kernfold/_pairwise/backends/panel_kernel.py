"""A problem with wide vectors on a CPU: which of the kernels of `tile_loop.py` runs it, and on what grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernfold._core.codegen import gemm
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.runtime import cpu
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import Job, forms_of
from kernfold._pairwise.backends.simd_kernel import SimdKernel
from kernfold._pairwise.problems import panels
from kernfold._pairwise.problems.numerics import Lowered
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.wide import MAX_WIDTH
from kernfold._pairwise.template.epilogue import WideEpilogue
from kernfold._pairwise.template.few_rows import FewRows
from kernfold._pairwise.template.layout import MAX_K_IN_REGISTERS
from kernfold._pairwise.template.panel_search import PanelSearch
from kernfold._pairwise.template.panel_sums import PanelSums
from kernfold._pairwise.template.rounded_search import RoundedSearch
from kernfold._pairwise.template.tile_loop import PANELS, TileLoop

# A packed tile of columns stays in the L2 cache. A block's packed rows are read once for each tile.
_TILE_BYTES, _BLOCK_BYTES = 512 << 10, 1 << 20
_MAX_TILE, _MAX_HEIGHT = 256, 512
# A sum's splits are fixed, so that the threads do not change its bits. Selections are exact with any splits.
_BLOCKS, _BLOCKS_FOR_A_THREAD = 64, 4
_MIN_SPAN, _MAX_SPAN = 2048, 1 << 18

MainLoop = Callable[..., TileLoop]


def build(job: Job, config: Config) -> PanelKernel | None:
    """None if the template's own main loop is the better one."""
    problem, numerics, lanes = job.problem, job.numerics, config["lanes"]
    if problem.ranges or problem.bvh or not problem.folds or not numerics.fp_contract:
        return None
    # Whether a logit comes from a GEMM depends only on this width, which is the same with i and j exchanged.
    with_sums = numerics.sum_scheme != "kahan" and numerics.acc_dtype != "float64"
    if job.min_panel_width and (planned := panels.for_sums(problem, job.min_panel_width, with_sums)):
        return PanelKernel(job, lanes, forms_of(job._replace(problem=planned, written=problem)), PanelSums, 3)
    if not job.rows_class:
        return None
    has_few_rows = job.rows_class <= min(lanes, panels.FEW_ROWS)
    if has_few_rows and (found := panels.for_few_rows(forms_of(job), 4 * job.rows_class <= lanes)):
        return PanelKernel(job, lanes, found, functools.partial(FewRows, height=job.rows_class), 1)
    if not (found := panels.for_search(forms_of(job))):
        return None
    vectors, packed = ceil_div(job.rows_class, lanes), [leaf.attr.sides[0].vectors for leaf in found.fast.packed]
    # Rounding a column pays only if many rows share it. A multiply-add of integers needs a register more.
    if cpu.host().is_x86 and vectors > 2 and all(each.dtype == "float32" and each.dim <= MAX_WIDTH for each in packed):
        return PanelKernel(job, lanes, found, RoundedSearch, 2)
    return PanelKernel(job, lanes, found, PanelSearch, vectors)


def _point_bytes(problem: Problem) -> int:
    """What is packed of one column, or read of it if nothing is."""
    packs = {node.attr.sides[-1] for node in problem.packed if node.attr.sides}
    return max(1, sum(pack.vectors.dim * np.dtype(pack.vectors.dtype).itemsize for pack in packs))


class PanelKernel(SimdKernel):
    def __init__(self, job: Job, lanes: int, forms: Lowered, main_loop: MainLoop, most_vectors: int) -> None:
        block = gemm.register_block(cpu.host().vector_registers, most_vectors)
        tile = min(max(_TILE_BYTES // _point_bytes(forms.fast) // 32, 1) * 32, _MAX_TILE)
        tiling = {"rows": block.vectors, "columns": block.columns, "tile": tile, "unroll": MAX_K_IN_REGISTERS}
        super().__init__(job, {**tiling, "lanes": lanes}, forms=forms)

        def fold(writer: Any) -> None:
            main_loop(writer, self.layout, job.numerics).fold()

        def finish(writer: Any) -> None:
            WideEpilogue(writer, self.layout, job.numerics).finish()

        self.stages = dict(zip(self.stages, (fold, finish), strict=True))
        self.signature = self.signature._replace(sizes=(*self.signature.sizes, PANELS))

    @property
    def computes_logits(self) -> bool:
        logits = graph.walk(node for node in self.layout.problem.nodes if node.op == "pinned")
        return any(node.op == "product" and node.attr.sides for node in logits)

    def _most_panels(self) -> int:
        height = min(_MAX_HEIGHT, _BLOCK_BYTES // _point_bytes(self.layout.problem))
        return max(1, height // (self.config["lanes"] * self.config["rows"]))

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        lanes, threads = self.config["lanes"], cpu.thread_count()
        blocks = math.prod(sizes.batch) * ceil_div(sizes.rows, lanes * self.config["rows"] * self._most_panels())
        selects = all(fold.attr.selects for fold in self.layout.problem.folds)
        # Each split of a selection starts with no bound, so it has few.
        wanted = (1 if threads == 1 else 2 * threads) if selects else _BLOCKS
        enough = min(ceil_div(wanted, blocks), sizes.columns // _MIN_SPAN)
        return lanes, max(enough, ceil_div(sizes.columns, _MAX_SPAN))

    def _plan(self, shapes: tuple[tuple[int, ...], ...], sizes: Sizes) -> Launch:
        """The layout has a block for each panel. Here a block takes as many as leave every thread enough blocks."""
        has_few_rows = not self.layout.problem.packed[0].attr.sides
        assert sizes.columns and not (has_few_rows and sizes.rows > (self.job.rows_class or 0)), "built for other sizes"
        launch = super()._plan(shapes, sizes)
        given = dict(zip(self.layout.signature.sizes, launch.sizes, strict=True))
        count, others = given["row_blocks"], launch.blocks[0] // given["row_blocks"]
        threads = cpu.thread_count()
        wanted = ceil_div(1 if threads == 1 else threads * _BLOCKS_FOR_A_THREAD, others)
        each = ceil_div(count, max(ceil_div(count, self._most_panels()), min(wanted, count)))
        work = each * launch.lanes * self.config["rows"] * given["span"] * self.job.problem.cost // 2
        return launch._replace(
            blocks=(others * ceil_div(count, each), *launch.blocks[1:]),
            sizes=(*launch.sizes, each),
            work=(work, *launch.work[1:]),
        )
