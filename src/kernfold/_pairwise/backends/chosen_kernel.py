"""The grid of `template/chosen_sums.py`."""

from __future__ import annotations

import math
from typing import Any

from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import cpu
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import Job
from kernfold._pairwise.backends.simd_kernel import SimdKernel
from kernfold._pairwise.template.chosen_sums import CHOSEN, ChosenSums
from kernfold._pairwise.template.panels import padded

# The sums that a block holds. Each block of a scatter reads all the chosen positions, so it has more, and they are few.
_GATHERED, _SCATTERED, _MAX_SCANS = 1 << 12, 1 << 20, 32


class ChosenKernel(SimdKernel):
    def __init__(self, job: Job, config: Config, slots: int, scatters: bool) -> None:
        super().__init__(job, config)
        self._slots, self._scatters = slots, scatters

        def add_up(writer: Any) -> None:
            ChosenSums(writer, self.layout, job.numerics).add_up(slots, scatters)

        self.stages = {"kernfold_chosen_sums": add_up}
        self.signature = self.signature._replace(inputs=(*self.signature.inputs, CHOSEN))

    def grid(self, sizes: Sizes) -> tuple[int, int]:
        return self.config["lanes"], 1

    def _plan(self, shapes: tuple[tuple[int, ...], ...], sizes: Sizes) -> Launch:
        launch, problem, entries = super()._plan(shapes, sizes), self.layout.problem, math.prod(sizes.batch)
        length = sizes.columns if self._scatters else sizes.rows
        sums = length * sum(padded(term.dim, launch.lanes) for term in problem.results)
        wanted = min(ceil_div(sums, _SCATTERED), _MAX_SCANS) if self._scatters else ceil_div(sums, _GATHERED)
        span = ceil_div(length, max(wanted, ceil_div(cpu.thread_count(), entries)))
        count = ceil_div(length, span)
        given = dict(zip(self.signature.sizes, launch.sizes, strict=True)) | {"row_blocks": count, "span": span}
        return launch._replace(
            blocks=(entries * count,),
            sizes=tuple(given.values()),
            inline=(*launch.inline, False),
            outputs=tuple(problem.result_types(sizes._replace(rows=length))),
            work=(ceil_div(sizes.rows * self._slots * (problem.cost + 100) + 8 * sums, count),),
        )
