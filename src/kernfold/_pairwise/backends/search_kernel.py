"""A search of wide points on NVIDIA's tensor cores: choose its tiles and splits, and launch it on arrays in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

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

# From so many rows on, the columns are packed, a pass at a time. A pass of fewer tiles would not pay.
_MIN_PACKED_ROWS, _MIN_PACKED_TILES = 257, 8
_MAX_SPLITS = 512
# From a source, its kernels' names and their shared memory.
Loader = Callable[[str, tuple[str, ...], int], Program]
_Pass = tuple[Program, Launch]


def configure(job: Job, search: Search, config: Config) -> Config:
    """`rows` is a block's warpgroups, `tile` the columns that it multiplies at once, and `columns` the most chunks."""
    if job.row_warps is not None and job.row_warps <= 2:
        return {**config, "rows": 1, "tile": 128, "columns": 4, "warps": 8}
    # Short rows with one result each need so few registers that twice the warps fit, and hide each other's filtering.
    if job.row_warps is None and search.x.dim <= 128 and job.problem.folds[0].attr.slots == 1:
        return {**config, "rows": 4, "tile": 128, "columns": 2, "warps": 16}
    return {**config, "rows": 2, "tile": 256, "columns": 2, "warps": 8}


def fits(search: Search, k: int, most_shared_bytes: int) -> bool:
    return _smallest(search, k).shared_bytes <= most_shared_bytes


def _smallest(search: Search, k: int) -> Variant:
    return Variant(search, k, ("float32", "float32"), warps=4, blocks=1, columns=128, chunks=1, stages=2)


def _aligned(arrays: Arrays, points: AnyArray) -> AnyArray:
    """The kernel loads as many bytes at once as divide a point's, up to 16. A view may start between those."""
    points = arrays.contiguous(points)
    return points * 1 if arrays.pointer(points) % math.gcd(16, points.shape[-1] * points.dtype.itemsize) else points


def _packed_bytes(x: int, y: int, are_copied: bool) -> int:
    """The most that a pass packs, given the points' own bytes. Each pass would copy host arrays again."""
    return max(32 << 20, x, 2 * y if are_copied else y // 8)


class SearchKernel(FormulaKernel):
    def __init__(self, plain: GpuKernel, search: Search, load: Loader, most_shared_bytes: int) -> None:
        """`plain` is the template's kernel for the same job. It gives the operands, and the term as it computes it."""
        job, self._plain, self._load, self._room = plain.job, plain, load, most_shared_bytes
        (fold,) = job.problem.folds
        outer = lowered(job.problem.with_results(fold.attr(search.outer)), job.numerics).folds[0].args[0]
        self._search, self._k = search._replace(outer=outer), fold.attr.slots
        self.takes_halves = search.x.attr.position, search.y.attr.position
        self._plan = functools.lru_cache(maxsize=32)(self._planned)
        self._source = functools.cache(functools.partial(template.source, plain.dialect, plain.layout, job.numerics))

    @property
    def source(self) -> str:
        return self._source(self._variant(("float32", "float32"), Sizes((), 1, 256), False))

    def _variant(self, dtypes: tuple[str, str], sizes: Sizes, is_packed: bool) -> Variant:
        config = self._plain.config
        warps = 4 * min(config["rows"], 4 if is_packed else 2)
        is_long = config["tile"] >= 256 and -sizes.columns % 256 < 128 + sizes.columns // 8
        tile = 256 if is_long and warps in ((4, 8) if is_packed else (8,)) else 128
        blocks = max(1, min(config["warps"], 16 if is_packed and tile == 128 else 8) // warps)
        # A lane has so many registers for the columns on their way.
        spare = 64 if tile == 128 else 32
        most = 4 if is_packed else 2 * spare * warps // tile // (2 if "float32" in dtypes else 1)
        chunks = max(1, min(config["columns"], most, ceil_div(self._search.x.dim, 32)))
        variant = Variant(self._search, self._k, dtypes, warps, blocks, tile, chunks, 2, is_packed)
        # What is not shared memory is the cache through which the rows come.
        deeper = (variant._replace(stages=stages) for stages in (4, 3) if is_packed)
        variant = next((each for each in deeper if (each.shared_bytes + 1024) * blocks <= self._room), variant)
        if variant.shared_bytes > self._room:
            variant = _smallest(self._search, self._k)._replace(dtypes=dtypes, is_packed=is_packed)
        return variant._replace(blocks=max(1, min(blocks, self._room // (variant.shared_bytes + 1024))))

    def _splits(self, variant: Variant, sizes: Sizes, blocks: int) -> int:
        """As many as end soonest. Each starts with no threshold, and refines its own candidates."""
        tiles, at_once = ceil_div(sizes.columns, variant.columns), self._plain.hardware.multiprocessors * variant.blocks
        most = min(_MAX_SPLITS, tiles, SPLIT_BYTES // (8 * self._k * math.prod(sizes.batch) * sizes.rows))

        def time(splits: int) -> int:
            return ceil_div(blocks * splits, at_once) * (ceil_div(tiles, splits) + 2 + self._k // 2)

        return min(range(1, max(most, 1) + 1), key=time)

    def _planned(self, shapes: tuple[tuple[int, ...], ...], dtypes: tuple[str, str], sizes: Sizes) -> list[_Pass]:
        variant, batch = self._variant(dtypes, sizes, True), math.prod(sizes.batch)
        x, y = (
            math.prod(shapes[at]) * (4 if dtype == "float32" else 2)
            for at, dtype in zip(self.takes_halves, dtypes, strict=True)
        )
        room = _packed_bytes(x, y, self._plain.job.target.platform == "cpu") // (batch * variant.tile_bytes)
        tiles = ceil_div(sizes.columns, variant.columns)
        if sizes.rows >= _MIN_PACKED_ROWS and room >= min(tiles, _MIN_PACKED_TILES):
            length = ceil_div(tiles, ceil_div(tiles, room)) * variant.columns
        else:
            variant, length = self._variant(dtypes, sizes, False), sizes.columns
        return [
            self._pass(variant, shapes, sizes, start, min(start + length, sizes.columns))
            for start in range(0, sizes.columns, length)
        ]

    def _pass(self, variant: Variant, shapes: Sequence[Sequence[int]], sizes: Sizes, start: int, stop: int) -> _Pass:
        """The launch that searches some of the columns, and merges what it finds with the passes before it."""
        layout, batch, own = self._plain.layout, math.prod(sizes.batch), sizes._replace(columns=stop - start)
        row_blocks, tiles = ceil_div(sizes.rows, 16 * variant.warps), ceil_div(own.columns, variant.columns)
        span = ceil_div(tiles, self._splits(variant, own, batch * row_blocks)) * variant.columns
        splits, goes_on = ceil_div(own.columns, span), stop < sizes.columns
        merges = splits > 1 or own != sizes
        ranks = batch * sizes.rows * self._k * (splits > 1)
        preparers = batch * tiles if variant.is_packed else ceil_div(ranks, 4096)
        blocks = {
            template.PREPARE: preparers,
            template.SEARCH: batch * row_blocks * splits,
            template.MERGE: 16 * batch * row_blocks * merges,
        }
        stages = {name: count for name, count in blocks.items() if count}
        if (most := max(stages.values())) > MAX_BLOCKS:
            raise UnsupportedError(
                f"This call needs {most} blocks, and one launch has at most {MAX_BLOCKS}. Split the batch."
            )
        numbers = [sizes.rows, sizes.columns, row_blocks, splits, min(span, own.columns), *sizes.batch]
        for node in layout.inputs:
            numbers += layout.batch_strides(node, shapes[node.attr.position])
        entries, packed = 8 * batch * sizes.rows * self._k, batch * (variant.frame_bytes + tiles * variant.tile_bytes)
        scratch = entries * goes_on, entries * splits * merges, 4 * ranks, packed * variant.is_packed
        outputs = *layout.problem.result_types(sizes), *(((size // 4 or 1,), "int32") for size in scratch)
        inline = *(bool(buffer.inline) for buffer in layout.inputs.values()), False
        launch = Launch(
            tuple(stages.values()),
            WARP * variant.warps,
            (*numbers, start, stop, merges, goes_on, ranks, preparers),
            inline,
            outputs,
            (0,) * len(stages),
        )
        return self._load(self._source(variant), tuple(stages), variant.shared_bytes), launch

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        operands, layout, target = list(operands), self._plain.layout, self._plain.job.target
        for at in self.takes_halves if target.framework != "JAX" else ():
            operands[at] = _aligned(arrays, operands[at])
        x, y = (operands[at] for at in self.takes_halves)
        passes = self._plan(tuple([operand.shape for operand in operands]), (arrays.dtype(x), arrays.dtype(y)), sizes)
        inputs = [operands[node.attr.position] for node in layout.inputs]
        # The first pass reads no earlier results, so any array stands in for them.
        before = min(x, y, key=lambda points: points.shape[-2])
        for program, launch in passes:
            *results, before = arrays.call_native(
                program, launch, [*inputs, before], x, target, len(layout.results) + 1
            )
        return results
