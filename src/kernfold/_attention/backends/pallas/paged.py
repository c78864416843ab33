"""PagedAttention for TPUs: which calls the kernel takes, and its tile. Pallas is imported on first use."""

from __future__ import annotations

import functools
import math

import jax
from jax import Array

from kernfold._attention.backends.pallas.tpu import NOT_IN_MOSAIC
from kernfold._attention.backends.storage import Operands, Pages
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.paged import Cache, Paged
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import KernelRoutine

_PAGE_DTYPES = "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2", "int8"
# The page table and the list of visits are kept in scalar memory, of which they may fill half.
_MOST_SCALARS = 1 << 17
# The most vector memory for a tile of keys and values in float32, and for the outputs of a tile of queries.
_KV_TILE_BYTES, _QUERY_TILE_BYTES = 1 << 21, 1 << 20


class Attend(KernelRoutine):
    platforms = ("tpu",)
    choices = {"tokens": range(1, 1025), "pages": range(1, 1025)}

    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        q, cache, sequences, *_ = operands
        if q.dtype.name not in _PAGE_DTYPES[:2]:
            return f"on a TPU it takes queries in bfloat16 and float32, not {q.dtype}"
        if any(isinstance(each, TurboQuantPages) or each.dtype.name not in _PAGE_DTYPES for each in cache.sides):
            return f"on a TPU it takes pages of {', '.join(_PAGE_DTYPES)}"
        if jax.dtypes.canonicalize_dtype(int) == "int64":
            return "its indices have 32 bits, so jax_enable_x64 must be off"
        if _page_bytes(cache) > _KV_TILE_BYTES or 4 * q.size // len(q) > _QUERY_TILE_BYTES:
            return "a page or a token would not fit in vector memory"
        visits = len(q) // self.configure(problem, operands)["tokens"] + len(sequences.lengths)
        if sequences.table.size + 8 * visits > _MOST_SCALARS:
            return "the page table would not fit in scalar memory"
        for node in problem.pairs.nodes:
            if node.op in NOT_IN_MOSAIC:
                return f"Mosaic has no {node.op} for TPUs"
            if node.op == "fetch" and node.axes:
                return "the score or mask reads an array at an index that depends on i or j, which a TPU cannot"
        return problem.pairs.why_not_in_a_kernel()

    def configure(self, problem: Paged, operands: Operands) -> Config:
        q, cache, sequences, *_ = operands
        pages = min(512 // cache.k_pages.shape[1], _KV_TILE_BYTES // _page_bytes(cache), sequences.table.shape[1])
        tokens = min(128 // problem.shape.group, _QUERY_TILE_BYTES // (4 * q.size // len(q)), len(q))
        return {"tokens": 1 if problem.is_decode else max(tokens, 1), "pages": max(pages, 1)}

    def run(self, problem: Paged, config: Config, operands: Operands) -> tuple[Array, Array]:
        from kernfold._attention.backends.pallas import paged_kernel

        return self.or_else(problem, functools.partial(paged_kernel.attend, problem, config, self.site), operands)


def _page_bytes(cache: Cache[Pages]) -> int:
    return sum(4 * math.prod(each.shape[1:]) for each in cache.sides)
