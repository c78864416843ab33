"""Pruning, for any backend that generates the template: build a BVH, and run the problem that traverses it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from kernfold._core import threads
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir.graph import I, J
from kernfold._core.runtime.arrays import AnyArray, Arrays, NumpyArray, Target
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, GeneratedKernel, Job
from kernfold._pairwise.backends.sorting import Sorter
from kernfold._pairwise.backends.wide_kernel import WideKernel
from kernfold._pairwise.problems import pruning
from kernfold._pairwise.problems.listing import is_counted
from kernfold._pairwise.problems.problem import Problem

# In units of `sorting_pairs`, the rows that pay for sorting a column, and the columns that pay for a row's traversal.
_MIN_ROWS, _MIN_COLUMNS = 4, 16
# A search needs no sample, and with a `PointIndex` no sort either. So they pay at these shares of the usual size.
_SEARCH_SHARE, _INDEX_SHARE = 1 / 4, 1 / 64
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 1024
_TOO_SMALL = "none, since the call is too small for it to pay"


def magnitude(sizes: Sizes) -> int:
    """The pairs, rounded down to a power of two. 0 if there are too few columns to sort."""
    return (1 << sizes.pairs.bit_length()) >> 1 if sizes.columns >= pruning.MIN_COLUMNS else 0


def _min_sampled_pairs(problem: Problem, backend: FormulaBackend, target: Target) -> float:
    is_cut_off = any(
        (node.op in ("lt", "le") and node.axes == I | J) or (node.op == "fold" and node.attr.selects)
        for node in problem.nodes
    )
    return backend.min_pruned_pairs(target) if is_cut_off else backend.min_sampled_pairs(target)


def _min_pairs(problem: Problem, backend: FormulaBackend, target: Target) -> float:
    """Smaller calls are not pruned unasked."""
    least = backend.min_pruned_pairs(target)
    if pruning.why_not(problem) or pruning.search_columns(problem) == math.inf:
        return _min_sampled_pairs(problem, backend, target)
    return least * (_INDEX_SHARE if pruning.kept_bvh(problem) else _SEARCH_SHARE)


def may_sort(
    problem: Problem, sizes: Sizes, prune: bool | None, backends: Iterable[FormulaBackend], target: Target
) -> bool:
    """True at least where `build` prunes this call, or a device's part of it."""
    unasked = prune is None and any(magnitude(sizes) >= _min_pairs(problem, each, target) for each in backends)
    return bool(prune or unasked) and not pruning.why_not(problem)


def build(
    backend: FormulaBackend, job: Job, config: Config, prune: bool | None, pairs: int
) -> tuple[FormulaKernel, str]:
    """The kernel for the option `prune`, and what `explain` says of its pruning. A `PrunedKernel` may say more."""
    if is_counted(job.problem):
        # A count and its list must round alike, pruned or not, so no matmul computes either.
        job = job.without_matmuls
    dense = backend.build(job, config)
    if prune is False:
        return dense, "none, since the option prune is False"
    if not isinstance(dense, GeneratedKernel | WideKernel):
        return dense, "none, since this backend has none"
    if prune is None and backend.min_pruned_pairs(job.target) == math.inf:
        return dense, "none, since this backend prunes only with the option prune=True"
    if prune is None and (not pairs or pairs < _min_pairs(job.problem, backend, job.target)):
        return dense, _TOO_SMALL
    if dense.computes_logits:
        return dense, "none, since a matmul computes its logits, which must round alike in every pass"
    if reason := pruning.why_not(job.problem):
        return dense, f"none, since {reason}"
    kernel = PrunedKernel(backend, job, config, dense, bool(prune))
    return kernel, "always" if prune else "if a sample of the pairs shows that it pays"


class PrunedKernel(FormulaKernel):
    def __init__(self, backend: FormulaBackend, job: Job, config: Config, dense: FormulaKernel, always: bool) -> None:
        """Unless `always`, each call's sizes or a sample of its pairs may choose the dense kernel in its place."""
        self._backend, self._job, self._dense, self._always = backend, job, dense, always
        # A block computes what any of its rows needs, so it is short.
        shorter = {"rows": 1, "columns": min(config["rows"] * config["columns"], 4), "tile": pruning.LEVELS[1]}
        self._config = {**config, **shorter, "shortcuts": 0}
        self._sample = Sample(backend, job, config)

    @threads.cached_property
    def _pruned(self) -> GeneratedKernel:
        kernel = self._backend.build(self._job._replace(problem=pruning.with_bvh(self._job.problem)), self._config)
        assert isinstance(kernel, GeneratedKernel)
        return kernel

    @threads.cached_property
    def sorter(self) -> Sorter:
        return Sorter(self._pruned)

    @property
    def source(self) -> str:
        return self._pruned.source

    def _by_sizes(self, shapes: Sequence[Sequence[int]], sizes: Sizes) -> bool | None:
        """Whether to prune, or None if only a sample can tell."""
        problem, backend, target = self._job.problem, self._backend, self._job.target
        if self._always or not sizes.columns:
            return bool(sizes.columns)
        unit, intervals = backend.sorting_pairs(target), _intervals(problem, shapes, sizes)
        if sizes.rows < _MIN_ROWS * unit * intervals and not pruning.kept_bvh(problem):
            return False
        if sizes.columns < _MIN_COLUMNS * unit * intervals:
            return False
        if sizes.columns >= pruning.search_columns(problem):
            return True
        return None if sizes.pairs >= _min_sampled_pairs(problem, backend, target) * intervals else False

    def may_prune(self, shapes: Sequence[Sequence[int]], sizes: Sizes) -> bool:
        return self._by_sizes(shapes, sizes) is not False

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        def dense() -> Sequence[AnyArray]:
            return self._dense.run(arrays, operands, sizes)

        def pruned() -> Sequence[AnyArray]:
            return self._pruned.run(arrays, self.sorter.operands(arrays, self._job.problem, operands, sizes), sizes)

        if (pays := self._by_sizes([operand.shape for operand in operands], sizes)) is not None:
            return pruned() if pays else dense()
        return arrays.cond(self._sample.pays(arrays, operands, sizes, self._overhead(sizes)), pruned, dense)

    def _overhead(self, sizes: Sizes) -> float:
        """What pruning takes before it saves anything, in pairs."""
        points = sizes.rows + (0 if pruning.kept_bvh(self._job.problem) else sizes.columns)
        launches = self._backend.min_pruned_pairs(self._job.target) * _INDEX_SHARE
        return launches + self._backend.sorting_pairs(self._job.target) * math.prod(sizes.batch) * points

    def explained(
        self, shapes: Sequence[Sequence[int]], values: Callable[[], Sequence[NumpyArray] | None], host: FormulaBackend
    ) -> tuple[str | None, FormulaKernel]:
        """What `explain` says of one call, if that is more than `build` said, and the kernel that it shows.

        `values` gives the operands, if they are known. Their sample runs on the `host`.
        """
        sizes = self._job.problem.sizes(shapes)
        if (pays := self._by_sizes(shapes, sizes)) is False:
            return _TOO_SMALL, self._dense
        if pays:
            return None if self._always else "pruned, since a search of this size gains without a sample", self
        if (operands := values()) is None:
            return None, self
        job, arrays = self._job._replace(target=Target("NumPy", "cpu")), Arrays()
        sample = Sample(host, job, host.configure(job))
        if sample.pays(arrays, job.problem.widened(arrays, operands), sizes, self._overhead(sizes)):
            return "pruned, since a sample of the pairs shows that it pays", self
        return "none, since a sample of the pairs shows too little to skip", self._dense


def _intervals(problem: Problem, shapes: Sequence[Sequence[int]], sizes: Sizes) -> int:
    """A guess at the pairs for each one that the ranges keep. Traced labels hide it, with an interval for each row."""
    count = shapes[problem.ranges[1].attr.position][-2] - 1 if problem.ranges else 1
    return count if 0 < count < sizes.rows else 1


class Sample:
    """Runs `pruning.cost_model`. Its kernels have little to do, so they are made to compile quickly."""

    def __init__(self, backend: FormulaBackend, job: Job, config: Config) -> None:
        self._backend, self._job = backend, job.without_matmuls
        self._config = {**config, "rows": 1, "columns": 1, "queues": 0, "shortcuts": 0}

    @threads.cached_property
    def _kernels(self) -> list[FormulaKernel]:
        jobs = (self._job._replace(problem=each) for each in pruning.cost_model(self._job.problem))
        return [self._backend.build(job, self._config) for job in jobs]

    def pays(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes, overhead: float) -> AnyArray:
        problem = self._job.problem
        columns = _SAMPLED_COLUMNS * (operands[problem.ranges[1].attr.position].shape[-2] if problem.ranges else 1)
        # Odd steps do not fall into the rows of a picture or a grid.
        steps = {"i": sizes.rows // _SAMPLED_ROWS | 1, "j": sizes.columns // columns | 1}
        sample = [
            array[..., :: steps[node.attr.layout], :] if node.attr.layout in steps else array
            for node, array in zip(problem.operands, operands, strict=True)
        ]
        for node in problem.ranges[1:]:
            sample[node.attr.position] = -(-operands[node.attr.position] // steps["j"])
        few = problem.sizes([array.shape for array in sample])
        dtype = problem.operands[pruning.coordinates(problem)[0].column].dtype
        sample.append(np.array([steps["j"], overhead / (math.prod(sizes.batch) * sizes.rows)], dtype))
        (gain,) = self._kernels[1].run(arrays, [*sample, *self._kernels[0].run(arrays, sample, few)], few)
        return gain.sum() > 0
