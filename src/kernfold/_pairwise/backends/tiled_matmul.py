"""On the C-like backends, a formula that is a plain product of matrices has a tiled kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kernfold._core import threads
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime.arrays import AnyArray, Arrays, transposed_view
from kernfold._core.runtime.native import Launch, Program
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import FormulaKernel, Job
from kernfold._pairwise.backends.gpu import GpuKernel
from kernfold._pairwise.template import matmul
from kernfold._pairwise.template.matmul import BlockTile

# With fewer rows, columns or terms than this, most of a tile would be padding.
_MIN_SIZE = 16
_SHARED_BYTES = 32 << 10


def _is_tiled(job: Job) -> bool:
    found = matmul.factors(job.problem)
    return found is not None and found[0].dim >= _MIN_SIZE


def configured(job: Job, config: Config, is_cpu: bool = False) -> Config:
    """`rows` and `columns` are a lane's results, and `tile` is the terms that are loaded together."""
    if not _is_tiled(job):
        return config
    is_wide = job.problem.results[0].dtype == "float32" and not is_cpu
    return {**config, "rows": 8, "columns": 16 if is_wide else 8, "tile": 16}


def or_else(plain: GpuKernel) -> FormulaKernel:
    """The GEMM kernel if the job is a plain matmul, and otherwise `plain`."""
    return _Tiled(plain) if _is_tiled(plain.job) else plain


def _halved(block: BlockTile) -> BlockTile:
    if block.columns >= block.rows:
        return block._replace(columns=4 * ceil_div(block.columns, 8))
    return block._replace(rows=4 * ceil_div(block.rows, 8))


def _untransposed(array: AnyArray) -> AnyArray | None:
    """The contiguous array of which this is a transposed view, as `kf.matmul` makes one. It needs no copy."""
    if not hasattr(array, "flags") or array.flags.c_contiguous:
        return None
    stored = transposed_view(array)
    return stored if stored.flags.c_contiguous else None


class _Tiled(FormulaKernel):
    def __init__(self, plain: GpuKernel) -> None:
        found = matmul.factors(plain.job.problem)
        assert found is not None
        self._plain, self._job, self._factors = plain, plain.job, found
        self._plan = functools.lru_cache(maxsize=32)(self._planned)

    @threads.cached_property
    def _largest(self) -> BlockTile:
        """What the configuration asks for, as far as shared memory allows."""
        config, dtype = self._plain.config, self._factors[0].dtype
        rows, columns = (4 * ceil_div(config[key], 4) for key in ("rows", "columns"))
        block = BlockTile(config["threads"], rows, columns, min(config["tile"], 32))
        while block.shared_bytes(dtype) > _SHARED_BYTES:
            block = block._replace(depth=16) if block.depth > 16 else _halved(block)
        return block

    def _source(self, block: BlockTile, transposed: bool = False, unrolled: bool = True) -> str:
        form = {"transposed": transposed, "fused": self._job.numerics.fp_contract, "unrolled": unrolled}
        return matmul.source(self._plain.dialect, self._factors[0], self._job.rank, block, **form)

    @property
    def source(self) -> str:
        return self._source(self._largest)

    def _planned(
        self, shapes: tuple[tuple[int, ...], ...], sizes: Sizes, transposed: bool
    ) -> tuple[Program, Launch] | None:
        block, hardware = self._largest, self._plain.hardware
        fits = (
            block.lanes <= hardware.max_threads and block.shared_bytes(self._factors[0].dtype) <= hardware.shared_memory
        )
        if not fits or min(sizes.rows, sizes.columns) < _MIN_SIZE:
            return None
        # A smaller block loads more for each product, but it leaves fewer multiprocessors idle and pads less.
        while _halved(block) != block and (
            block.count(sizes) < hardware.multiprocessors or _halved(block).count(sizes) == block.count(sizes)
        ):
            block = _halved(block)
        layout = self._plain.layout
        strides = [each for pair in zip(self._factors, shapes, strict=True) for each in layout.batch_strides(*pair)]
        program = self._plain.load(self._source(block, transposed, not hardware.is_cpu), (matmul.NAME,))
        return program, matmul.launch(self._job.problem, sizes, strides, block)

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        a, b = (operands[node.attr.position] for node in self._factors)
        stored = _untransposed(b)
        plan = self._plan((tuple(a.shape), tuple(b.shape)), sizes, stored is not None)
        if plan is None:
            return self._plain.run(arrays, operands, sizes)
        return arrays.call_native(*plan, [a, b if stored is None else stored], operands[0], self._job.target, 1)
