"""A search of wide points on NVIDIA's tensor cores: choose its tiles and splits, and launch it on arrays in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from kernfold._core.dispatch.backend import Config
from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.runtime.native import Launch, Program
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import FormulaKernel, Job, lowered
from kernfold._pairwise.backends.gpu import GpuKernel
from kernfold._pairwise.problems.search import Search
from kernfold._pairwise.template import search as template
from kernfold._pairwise.template.layout import MAX_BLOCKS, SPLIT_BYTES, WARP
from kernfold._pairwise.template.search import Variant

# From here on, sorting the rows takes under a tenth of the time.
_MIN_ORDERED_COLUMNS, _MIN_ORDERED_WORK = 4096, 2**38
# From a source, its kernels' names and their shared memory.
Loader = Callable[[str, tuple[str, ...], int], Program]


def configure(job: Job, config: Config) -> Config:
    """`rows` is a block's warpgroups, `tile` the columns that it multiplies at once, and `columns` the most chunks."""
    is_few = job.row_warps is not None and job.row_warps <= 2
    return {
        **config,
        "rows": 1 if is_few else 2,
        "tile": 128 if is_few else 256,
        "columns": 2,
        "warps": 12 if is_few else 8,
    }


def _aligned(arrays: Arrays, points: AnyArray) -> AnyArray:
    """The kernel loads as many bytes at once as divide a point's, up to 16. A view may start between those."""
    points = arrays.contiguous(points)
    return points * 1 if arrays.pointer(points) % math.gcd(16, points.shape[-1] * points.dtype.itemsize) else points


def _order(arrays: Arrays, points: AnyArray) -> AnyArray:
    """Sort the rows along one direction. A tight cluster then fills its own blocks, each of which has its own centre."""
    with np.errstate(all="ignore"):
        return arrays.cast(arrays.stable_argsort(points[..., ::2].sum(-1)), "int32")


class SearchKernel(FormulaKernel):
    def __init__(self, plain: GpuKernel, search: Search, load: Loader) -> None:
        """`plain` is the template's kernel for the same job. It gives the operands, and the term as it computes it."""
        job, self._plain, self._load = plain.job, plain, load
        (fold,) = job.problem.folds
        outer = lowered(job.problem.with_results(fold.attr(search.outer)), job.numerics).folds[0].args[0]
        self._search, self._k = search._replace(outer=outer), fold.attr.slots
        self.takes_halves = search.x.attr.position, search.y.attr.position
        self._plan = functools.lru_cache(maxsize=32)(self._planned)
        self._source = functools.cache(self._written)

    def _variant(self, dtypes: tuple[str, str], sizes: Sizes) -> Variant:
        config, columns, width = self._plain.config, sizes.columns, self._search.x.dim
        warps = 4 * min(config["rows"], 2)
        tile = 256 if config["tile"] >= 256 and warps == 8 and -columns % 256 < 128 + columns // 8 else 128
        # A lane has 32 registers for the columns on their way.
        most = 64 * warps // tile // (2 if "float32" in dtypes else 1)
        variant = Variant(dtypes, warps, tile, max(1, min(config["columns"], most, ceil_div(width, 32))), False)
        is_long = (
            sizes.rows > 16 * warps and columns >= _MIN_ORDERED_COLUMNS and sizes.pairs * width >= _MIN_ORDERED_WORK
        )
        return variant._replace(is_ordered=is_long and variant.is_rounded and self._search.is_distance)

    def _blocks(self, variant: Variant) -> int:
        """That share a multiprocessor."""
        return 1 if variant.columns == 256 else max(1, min(self._plain.config["warps"], 16) // variant.warps)

    def _written(self, variant: Variant) -> str:
        plain = self._plain
        return template.source(
            plain.dialect, plain.layout, plain.job.numerics, self._search, variant, self._blocks(variant)
        )

    @property
    def source(self) -> str:
        return self._source(self._variant(("float32", "float32"), Sizes((), 1, 256)))

    def _splits(self, variant: Variant, sizes: Sizes, blocks: int) -> int:
        """As many as end soonest. Each starts with no threshold, and refines its own candidates."""
        tiles, at_once = (
            ceil_div(sizes.columns, variant.columns),
            self._plain.hardware.multiprocessors * self._blocks(variant),
        )
        most = min(template.MAX_SPLITS, tiles, SPLIT_BYTES // (8 * self._k * math.prod(sizes.batch) * sizes.rows))

        def time(splits: int) -> int:
            return ceil_div(blocks * splits, at_once) * (ceil_div(tiles, splits) + 2 + self._k)

        return min(range(1, max(most, 1) + 1), key=time)

    def _planned(
        self, shapes: tuple[tuple[int, ...], ...], dtypes: tuple[str, str], sizes: Sizes
    ) -> tuple[Program, Launch]:
        layout, variant = self._plain.layout, self._variant(dtypes, sizes)
        row_blocks = ceil_div(sizes.rows, 16 * variant.warps)
        blocks = math.prod(sizes.batch) * row_blocks
        span = ceil_div(sizes.columns, self._splits(variant, sizes, blocks) * variant.columns) * variant.columns
        splits = ceil_div(sizes.columns, span)
        stages = (blocks * splits, 16 * blocks)[: 1 + (splits > 1)]
        if max(stages) > MAX_BLOCKS:
            raise UnsupportedError(
                f"This call needs {max(stages)} blocks, and one launch has at most {MAX_BLOCKS}. Split the batch."
            )
        numbers = [sizes.rows, sizes.columns, row_blocks, splits, min(span, sizes.columns), *sizes.batch]
        numbers += [
            stride for node in layout.inputs for stride in layout.batch_strides(node, shapes[node.attr.position])
        ]
        entries = math.prod(sizes.batch) * sizes.rows * splits * self._k if splits > 1 else 1
        outputs = (*layout.problem.result_types(sizes), ((2 * entries,), "int32"))
        inline = tuple(bool(buffer.inline) for buffer in layout.inputs.values()) + (False,) * variant.is_ordered
        program = self._load(self._source(variant), template.NAMES[: len(stages)], variant.shared_bytes(self._search))
        return program, Launch(stages, WARP * variant.warps, tuple(numbers), inline, outputs, (0,) * len(stages))

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        operands, layout = list(operands), self._plain.layout
        for at in self.takes_halves if self._plain.job.target.framework != "JAX" else ():
            operands[at] = _aligned(arrays, operands[at])
        x, y = (arrays.dtype(operands[at]) for at in self.takes_halves)
        program, launch = self._plan(tuple([operand.shape for operand in operands]), (x, y), sizes)
        inputs = [operands[node.attr.position] for node in layout.inputs]
        if len(launch.inline) > len(inputs):
            inputs.append(_order(arrays, operands[self._search.x.attr.position]))
        return arrays.call_native(program, launch, inputs, operands[0], self._plain.job.target, len(layout.results))
