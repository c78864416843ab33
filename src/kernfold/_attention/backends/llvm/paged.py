"""Paged attention on CPUs, for any mixture of decode and prefill in one call."""

from __future__ import annotations

import functools
from typing import Any

from jax import Array

from kernfold._attention.backends import storage
from kernfold._attention.backends.llvm import launches
from kernfold._attention.backends.llvm.kernels.pairs import Captured
from kernfold._attention.backends.llvm.kernels.spec import Pages, Spec
from kernfold._attention.backends.storage import Operands
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.paged import Paged
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import LlvmRoutine
from kernfold._core.runtime import cpu
from kernfold._core.runtime.launch import Strided, dtype_name


class Attend(LlvmRoutine):
    choices = launches.CHOICES
    takes_raw = True

    def why_unsupported(self, problem: Paged, operands: Operands) -> str | None:
        q, cache = operands.q, operands.cache
        if any(isinstance(each, TurboQuantPages) for each in cache.sides):
            return "it does not decode TurboQuant's pages"
        arrays: list[Any] = [q, *(each for each in cache if each is not None)]
        rows = q.shape[0] * q.shape[1]
        return launches.why_unsupported(problem.pairs, problem.shape, rows, list(map(dtype_name, arrays)))

    def configure(self, problem: Paged, operands: Operands) -> Config:
        return launches.configure(problem.shape)

    def run(self, problem: Paged, config: Config, operands: Operands, *given: Array) -> tuple[Array, Array]:
        return self.or_else(problem, functools.partial(_attend, problem, config), operands, raw=given)


def _attend(problem: Paged, config: Config, operands: Operands, *given: Array) -> tuple[Array, Array]:
    q, cache, (table, lengths, starts), reach, tables = operands
    shape, captured, (count, size) = problem.shape, Captured(problem.shape, tables), cache.k_pages.shape[:2]
    spec = Spec(
        cpu.host(),
        captured.pairs(problem.pairs, None, problem.is_banded),
        int(shape.group),
        int(shape.width),
        int(shape.value_width),
        config["keys"],
        launches.few_rows(shape, 1 if problem.is_decode else 2),
        Pages(int(size), problem.layout, storage.nan_mark(cache.k_pages), problem.is_decode),
    )
    views: dict[str, Any] = {"q": q, "k": cache.k_pages, "v": cache.v_pages}
    arguments = {name: Strided(each) for name, each in views.items() if each is not None} | captured.arguments
    others = {"k_scale": cache.k_scale, "v_scale": cache.v_scale, "starts": None if problem.is_decode else starts}
    arguments |= {name: each for name, each in others.items() if each is not None}
    arguments |= {"page_table": table, "reach": reach, "pages": count, "most_pages": table.shape[1]}
    arguments |= {"given_lengths": given[0]} if given and problem.is_decode else {"lengths": lengths}
    sized = shape._replace(rows=q.shape[0], columns=table.shape[1] * size)
    out, shift, log_sum = launches.forward(spec, config, sized, arguments)
    return out.astype(q.dtype), problem.pairs.factor * shift + log_sum
