"""Top-k for a large k, by selecting and sorting. Insertion into a list would take k steps for each candidate.

    values[i, j] = F(x[i], y[j]) for a band of rows;    list[i] = sort(the values up to a threshold)[:k]

A CPU finds the threshold by `radix_select.py`. Elsewhere the columns are cut into groups: the k least values lie in the
k groups with the least minima, so the array's own library selects among about 2 · sqrt(k · N) values.
"""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.codegen import llvm
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime import cpu
from kernfold._core.runtime.arrays import AnyArray, Arrays, Target
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.bands import along, in_bands, kernel_for
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems.folds import Smallest, parts
from kernfold._pairwise.problems.problem import KEPT, Problem, operand
from kernfold._pairwise.template import radix_select
from kernfold._pairwise.template.layout import MAX_UNROLL

# The pairs in a band.
_BAND_ON_CPU, _BAND_ELSEWHERE = 1 << 23, 1 << 26
# A band of 16-bit columns has so many times fewer numbers.
_WIDENED_SHARE = 8
# A pruned list is quicker if it skips more than so many columns for each that it keeps.
_MAX_SKIPPED = 64
# Smaller groups save less than their three sorts cost.
_MIN_GROUP = 4


class _Steps(NamedTuple):
    k: int
    # Each fold's term for every pair. After the problem's operands come the rows' and columns' own indices.
    values: Problem
    # The results, with a column for each slot. After the problem's operands come each fold's values and their columns.
    results: Problem


@functools.lru_cache(maxsize=512)
def _steps(problem: Problem) -> _Steps | None:
    """None unless the problem is long lists of one length, and its results treat every slot alike."""
    k = problem.folds[0].attr.slots if problem.folds else 0
    if k <= MAX_UNROLL or problem.ranges or any(fold.attr != Smallest(k) for fold in problem.folds):
        return None
    operands, slots = list(problem.operands), dict[Node, Node]()
    for fold in problem.folds:
        value, column = (operand(at, "ij", 1, arg.dtype) for at, arg in enumerate(fold.args, len(operands)))
        (index,) = graph.substitute(fold.args[1:], {graph.index("j"): column})
        slots.update(
            zip(parts(fold), (value, graph.where(value.eq(graph.largest(value.dtype)), -1, index)), strict=True)
        )
        operands += [value, column]
    for node in graph.walk(problem.results, slots.__contains__):
        if node.op in ("part", "const"):
            slots.setdefault(node, node)
        elif node.op in ("cat", "broadcast") and node.dim % k == 0:
            slots[node] = graph.broadcast(graph.cat([slots[arg] for arg in node.args]), node.dim // k)
        elif graph.is_elementwise(node):
            slots[node] = graph.rebuild(node, [slots[arg] for arg in node.args])
        else:
            return None
    own = {graph.index(axis): operand(at, axis, 1, "int32") for at, axis in enumerate("ij", len(problem.operands))}
    values = graph.substitute([fold.args[0] for fold in problem.folds], own)
    return _Steps(
        k,
        Problem((*problem.operands, *own.values()), tuple(values), matrix=True),
        Problem(tuple(operands), tuple(slots[result] for result in problem.results), matrix=True),
    )


def build(backend: FormulaBackend, job: Job, sizes: Sizes, prune: bool | None) -> FormulaKernel | None:
    """The kernel, if it beats the backend's own lists at about these sizes."""
    steps = _steps(job.problem)
    # pyopencl's arrays cannot be sorted.
    if not (steps and sizes.pairs) or job.target.platform == "opencl":
        return None
    is_pruned = prune or (prune is None and any(node.attr.axes == KEPT for node in job.problem.operands))
    if is_pruned and steps.k * _MAX_SKIPPED < sizes.columns:
        return None
    cost = steps.values.cost // len(steps.values.results)
    return _Sorted(backend, job, steps) if backend.prefers_sort(steps.k, cost, sizes) else None


class _Sorted(FormulaKernel):
    is_tuned = False

    def __init__(self, backend: FormulaBackend, job: Job, steps: _Steps) -> None:
        self._steps, self._target = steps, job.target
        self._values, self._results = (kernel_for(backend, job, each) for each in (steps.values, steps.results))
        self._is_on_cpu = job.target.platform == "cpu" and bool(importlib.util.find_spec("llvmlite"))
        self._budget = _BAND_ON_CPU if self._is_on_cpu else _BAND_ELSEWHERE
        self.takes_halves = self._results.takes_halves

    @property
    def source(self) -> str:
        return self._values.source

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        k, own = self._steps.k, [arrays.arange(length, operands[0])[:, None] for length in (sizes.rows, sizes.columns)]
        lists = [_padded(arrays, each, k)[..., None] for each in self._lists(arrays, [*operands, *own])]
        results = self._results.run(arrays, [*operands, *lists], sizes._replace(columns=k))
        return [arrays.namespace.swapaxes(each, -1, -2).reshape(*each.shape[:-2], -1) for each in results]

    def _lists(self, arrays: Arrays, operands: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """The least values of each fold and their columns, each (*batch, rows, at most k)."""
        problem = self._steps.values
        sizes = problem.sizes([array.shape for array in operands])
        lengths, budget = (*sizes.batch, sizes.rows), self._budget
        if (stored := sizes.pairs * len(problem.results)) <= budget or max(lengths) == 1:
            matrices, k = self._matrices(arrays, operands, sizes), min(self._steps.k, sizes.columns)
            least = functools.partial(_by_radix, target=self._target) if self._is_on_cpu else _by_groups
            lists = (least(arrays, matrix.reshape(-1, sizes.columns), k) for matrix in matrices)
            return [part.reshape(*lengths, k) for both in lists for part in both]
        # The longest axis is cut. It is -1 for the rows, and less for the batch.
        length, axis = max(zip(lengths, range(-len(lengths), 0), strict=True))

        def band(positions: AnyArray) -> Sequence[AnyArray]:
            cut = []
            for node, array in zip(problem.operands, operands, strict=True):
                own = (*node.attr.batch(array.shape), sizes.rows if node.attr.layout == "i" else 1)
                is_cut = len(own) >= -axis and own[axis] > 1
                cut.append(array[along(axis - len(node.attr.axes), positions)] if is_cut else array)
            return self._lists(arrays, cut)

        return in_bands(arrays, band, length, max(1, length * budget // stored), axis - 1, operands[0])

    def _matrices(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        """Columns of 16 bits are widened a band at a time, so that no copy of them is made."""
        problem = self._steps.values
        is_cut = [node.attr.layout == "j" for node in problem.operands]
        halves = [operands[at] for at in problem.uncast if is_cut[at] and operands[at].dtype.itemsize == 2]
        numbers = sum(math.prod(array.shape) for array in halves)
        if numbers <= self._budget // _WIDENED_SHARE:
            return self._values.run(arrays, problem.widened(arrays, operands), sizes)

        def band(at: AnyArray) -> Sequence[AnyArray]:
            cut = [array[along(-2, at)] if own else array for array, own in zip(operands, is_cut, strict=True)]
            return self._values.run(arrays, problem.widened(arrays, cut), sizes._replace(columns=len(at)))

        height = ceil_div(sizes.columns * self._budget, numbers * _WIDENED_SHARE)
        return in_bands(arrays, band, sizes.columns, height, -2, operands[0])


def _padded(arrays: Arrays, array: AnyArray, length: int) -> AnyArray:
    """Lengthen the last axis with the largest value."""
    if array.shape[-1] == length:
        return array
    xp, shape = arrays.namespace, (*array.shape[:-1], length - array.shape[-1])
    largest = xp.full_like(array[..., :1], graph.largest(arrays.dtype(array)).attr)
    return xp.concatenate([array, xp.broadcast_to(largest, shape)], axis=-1)


@functools.cache
def _radix_program(dtype: str) -> cpu.CpuProgram:
    stages = {"kernfold_radix_select": functools.partial(radix_select.write, dtype)}
    return cpu.CpuProgram(llvm.source(1, radix_select.signature(dtype), stages, False), tuple(stages))


def _by_radix(arrays: Arrays, values: AnyArray, k: int, target: Target) -> Sequence[AnyArray]:
    dtype, (rows, columns) = arrays.dtype(values), values.shape
    launch = radix_select.launch(dtype, rows, columns, k)
    return arrays.call_native(_radix_program(dtype), launch, [values], values, target, 2)


def _by_groups(arrays: Arrays, values: AnyArray, k: int) -> Sequence[AnyArray]:
    xp, dtype, (count, columns) = arrays.namespace, arrays.dtype(values), values.shape
    rows, size = arrays.arange(count, values)[:, None], math.isqrt(columns // k)
    # NaN follows the numbers, and precedes the missing entries.
    ranks = xp.where(xp.isnan(values), float(np.finfo(dtype).max), values) if dtype.startswith("float") else values
    if size < _MIN_GROUP:
        chosen = arrays.least_places(ranks, k)
    else:
        groups = _padded(arrays, ranks, ceil_div(columns, size) * size).reshape(count, -1, size)
        best = arrays.least_places(xp.amin(groups, -1), k)
        # In the order of their columns, so that a tie goes to the lowest.
        best = best[rows, arrays.stable_argsort(best)]
        places: Any = arrays.least_places(groups[rows, best].reshape(count, -1), k)
        chosen = best[rows, places // size] * size + places % size
    return values[rows, chosen], arrays.cast(chosen, "int32")
