"""What a kernel is compiled for."""

from __future__ import annotations

from typing import NamedTuple

from kernfold._attention.backends.llvm.kernels.pairs import Pairs
from kernfold._attention.problems.paged import Layout
from kernfold._core.codegen import gemm
from kernfold._core.runtime.cpu import Processor

# A sequence with no more rows than this has its keys in the lanes, and any other has its rows there.
FEW_ROWS = 16


class Pages(NamedTuple):
    size: int
    layout: Layout
    nan_mark: tuple[int, ...]
    is_decode: bool


class Spec(NamedTuple):
    """All that a kernel's text depends on, besides the dtypes of its arguments."""

    processor: Processor
    pairs: Pairs
    group: int
    width: int
    value_width: int
    tile: int  # of keys
    few_rows: int  # The most that a sequence with few rows has, or 0 if there is no such sequence.
    pages: Pages | None = None
    # For each table whose cotangent is wanted, whether pairs share its entries.
    summed: tuple[tuple[int, bool], ...] = ()

    @property
    def lanes(self) -> int:
        return self.processor.vector_bytes // 4

    @property
    def block(self) -> gemm.Block:
        # Two long vectors fill the units as well as three do, and leave fewer rows idle.
        return gemm.register_block(self.processor.vector_registers, 2 if self.lanes > 8 else 3)._replace(unroll=1)

    @property
    def panel(self) -> int:
        """The rows in a block of registers."""
        return self.block.vectors * self.lanes
