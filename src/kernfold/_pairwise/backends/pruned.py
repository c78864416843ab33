"""Pruning, for any backend that generates the template: build a BVH, and run the problem that traverses it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from kernfold._core import threads
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime.arrays import AnyArray, Arrays, Target
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, GeneratedKernel, Job
from kernfold._pairwise.backends.sorting import bvh_operands
from kernfold._pairwise.backends.wide_kernel import WideKernel
from kernfold._pairwise.problems import pruning
from kernfold._pairwise.problems.problem import Problem

# With fewer rows or columns, sorting would cost more than a dense run.
_MIN_POINTS = 4096
_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 1024
# A pruned kernel is slower for each pair that it computes, and a row also computes what its neighbours need.
_MAX_SHARE = 0.3


def magnitude(sizes: Sizes) -> int:
    """The pairs, rounded down to a power of two. 0 if there are too few points to sort."""
    return (1 << sizes.pairs.bit_length()) >> 1 if min(sizes.rows, sizes.columns) >= _MIN_POINTS else 0


def may_sort(
    problem: Problem, sizes: Sizes, prune: bool | None, backends: Iterable[FormulaBackend], target: Target
) -> bool:
    """True at least where `build` prunes this call, or a device's part of it."""
    unasked = prune is None and any(magnitude(sizes) >= each.min_pruned_pairs(target) for each in backends)
    return bool(prune or unasked) and not pruning.why_not(problem)


def build(
    backend: FormulaBackend, job: Job, config: Config, prune: bool | None, pairs: int
) -> tuple[FormulaKernel, str]:
    """The kernel for the option `prune`, and what `explain` says of its pruning."""
    dense = backend.build(job, config)
    if prune is False:
        return dense, "none, since the option prune is False"
    if not isinstance(dense, GeneratedKernel | WideKernel):
        return dense, "none, since this backend has none"
    if prune is None and backend.min_pruned_pairs(job.target) == math.inf:
        return dense, "none, since this backend prunes only with the option prune=True"
    if prune is None and pairs < backend.min_pruned_pairs(job.target):
        return dense, "none, since the call is too small for it to pay"
    if isinstance(dense, WideKernel) and dense.computes_logits:
        return dense, "none, since tensor cores compute its logits, which must round alike in every pass"
    if reason := pruning.why_not(job.problem):
        return dense, f"none, since {reason}"
    return _Pruned(
        backend, job, config, dense, bool(prune)
    ), "always" if prune else "if a sample of the pairs shows that it pays"


class _Pruned(FormulaKernel):
    def __init__(self, backend: FormulaBackend, job: Job, config: Config, dense: FormulaKernel, always: bool) -> None:
        """Unless `always`, a sample of the pairs decides at each call whether to run the dense kernel in its place."""
        self._backend, self._job, self._config, self._dense, self._always = backend, job, config, dense, always
        # A block computes what any of its rows needs, so it is short.
        shorter = {"rows": 1, "columns": min(config["rows"] * config["columns"], 4), "tile": pruning.LEVELS[1]}
        self._pruned = self._kernel(pruning.with_bvh(job.problem), shorter)

    def _kernel(self, problem: Problem, changes: Config) -> FormulaKernel:
        return self._backend.build(self._job._replace(problem=problem), {**self._config, **changes, "shortcuts": 0})

    @threads.cached_property
    def _cost_model(self) -> list[FormulaKernel]:
        """The kernels that run on the sample. They have little to do, so they are made to compile quickly."""
        return [
            self._kernel(problem, {"rows": 1, "columns": 1, "queues": 0})
            for problem in pruning.cost_model(self._job.problem)
        ]

    @property
    def source(self) -> str:
        return self._pruned.source

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        def dense() -> Sequence[AnyArray]:
            return self._dense.run(arrays, operands, sizes)

        def pruned() -> Sequence[AnyArray]:
            return self._pruned.run(arrays, bvh_operands(arrays, self._job.problem, operands, sizes), sizes)

        with np.errstate(all="ignore"):
            if not sizes.columns:
                return dense()
            return pruned() if self._always else arrays.cond(self._pays(arrays, operands, sizes), pruned, dense)

    def _pays(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> AnyArray:
        problem, xp, like = self._job.problem, arrays.namespace, operands[0]
        # Odd steps do not fall into the rows of a picture or a grid.
        steps = {"i": sizes.rows // _SAMPLED_ROWS | 1, "j": sizes.columns // _SAMPLED_COLUMNS | 1}
        sample = [
            array[..., :: steps[node.attr.layout], :] if node.attr.layout in steps else array
            for node, array in zip(problem.operands, operands, strict=True)
        ]
        few = problem.sizes([array.shape for array in sample])
        space = pruning.coordinates(problem)
        # The side of a leaf's box, if the points fill a cube evenly, is this many of their mean deviations.
        side = 4 * (pruning.LEVELS[0] / sizes.columns) ** (1 / sum(each.dim for each in space))
        clouds = [sample[each.column][..., each.column_start : each.column_start + each.dim] for each in space]
        reaches = [side * xp.abs(cloud - cloud.mean(-2)[..., None, :]).mean().reshape(1) for cloud in clouds]
        states = self._cost_model[0].run(arrays, sample, few)
        columns = arrays.adopt(np.array([sizes.columns], "int32"), like)
        (needed,) = self._cost_model[1].run(arrays, [*sample, *states, columns, *reaches], few)
        return arrays.cast(needed, "float32").sum() < _MAX_SHARE * few.pairs
