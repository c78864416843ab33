"""Sums to a tolerance: when to try a far field, and falling back to the exact kernel where it fails or does not pay."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfold._core import threads
from kernfold._core.runtime.arrays import AnyArray, Arrays, NumpyArray, Target
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends import far_check
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.backends.far_sum import ATTEMPTS, FarSum, Method, Outcome, unfinished
from kernfold._pairwise.backends.far_tree import each_entry
from kernfold._pairwise.backends.pruned import PrunedKernel, Sample
from kernfold._pairwise.problems import pruning
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.separation import Separation, separate

# In units of the dtype's epsilon. Interpolation's own rounding would take most of a smaller tolerance.
_MIN_TOLERANCE = 16
_EXACT_BECAUSE = {
    Outcome.MISSED: f"a sample of exact rows showed too large an error in {ATTEMPTS} attempts",
    Outcome.ROUNDING: "its terms cancel so much that interpolation's rounding errors are too large",
    Outcome.TOO_LONG: "too few pairs are far apart, and smooth enough, for it to pay",
    Outcome.NOT_FINITE: "a point or a result is not finite",
    Outcome.PRUNED: "its kernel is so narrow that pruning is quicker",
}


def separated(problem: Problem, tolerance: float) -> Separation | str:
    """The problem's separated form, or why it is exact whatever its sizes and backend."""
    separation = separate(problem)
    if isinstance(separation, Separation) and tolerance < _MIN_TOLERANCE * np.finfo(separation.x.dtype).eps:
        return f"the tolerance is near the rounding error of {separation.x.dtype}"
    return separation


def is_too_small(sizes: Sizes, min_pairs: float) -> bool:
    # Each point has a cost of its own, which few points on the other side do not repay.
    least = max(8 * far_check.ROWS, math.sqrt(min_pairs) / 4)
    return min(sizes.rows, sizes.columns) < least or sizes.rows * sizes.columns < min_pairs


@functools.lru_cache(maxsize=512)
def build(backend: FormulaBackend, job: Job, exact: FormulaKernel, tolerance: float) -> FarFieldKernel | str:
    """The kernel, or why the sum is exact whatever its sizes."""
    if backend.min_far_pairs(job.target) == math.inf:
        return "only the backends cuda and llvm have one"
    found = separated(job.problem, tolerance)
    return found if isinstance(found, str) else FarFieldKernel(backend, job, exact, found, tolerance)


class FarFieldKernel(FormulaKernel):
    is_tuned = False

    def __init__(
        self, backend: FormulaBackend, job: Job, exact: FormulaKernel, separation: Separation, tolerance: float
    ) -> None:
        self._backend, self._job, self.exact = backend, job, exact
        self._method = Method(backend, job, separation, tolerance)

    @threads.cached_property
    def _sample(self) -> Sample:
        return Sample(self._backend, self._job, self._backend.configure(self._job.without_matmuls))

    @property
    def source(self) -> str:
        return self._method.kernel(self._method.problems.far).source

    def _why_not_at(self, sizes: Sizes) -> str | None:
        if is_too_small(sizes, self._backend.min_far_pairs(self._job.target)):
            return "the call is too small for it to pay"
        return None if self._method.fits(sizes) else "its tree would have more than 2^31 nodes"

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        # A CUDA graph could not act on the check.
        if self._why_not_at(sizes) or not arrays.can_branch(operands[0]):
            return self.exact.run(arrays, operands, sizes)
        outcome, *results = self._tried(arrays, operands, sizes)
        passed = outcome == int(Outcome.PASSED)
        return arrays.cond(passed, lambda: results, lambda: list(self.exact.run(arrays, operands, sizes)))

    def _tried(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> list[Any]:
        """The batch's worst outcome, and results that are right if it has passed."""
        method, exact = self._method, self.exact

        def of_entry(index: list[Any]) -> list[Any]:
            own = method.problem.batch_entry(operands, index) if index else operands
            return FarSum(method, arrays, own, sizes._replace(batch=())).refined()

        def approximated() -> list[Any]:
            with np.errstate(all="ignore"):
                outcomes, *results = each_entry(arrays, sizes.batch, of_entry)
            return [outcomes.max(), *results]

        if not (isinstance(exact, PrunedKernel) and exact.may_prune([each.shape for each in operands], sizes)):
            return approximated()
        cost = (method.cost(sizes) + self._backend.min_far_pairs(self._job.target)) * math.prod(sizes.batch)
        # Pruning must save at least what the far field would.
        saved = max(sizes.pairs - cost, sizes.pairs / 2)
        prunes = self._sample.pays(arrays, operands, sizes, pruning.MAX_SHARE * saved)
        return arrays.cond(prunes, lambda: unfinished(method, arrays, operands[0], sizes, Outcome.PRUNED), approximated)

    def explained(self, sizes: Sizes, values: Callable[[], Sequence[NumpyArray] | None]) -> tuple[str, bool]:
        """What `explain` says of one call, and whether it approximates. It tries the `values`, if they are known."""
        if reason := self._why_not_at(sizes):
            return f"none, since {reason}", False
        method = self._method
        nodes = " x ".join([str(method.grid.order)] * method.grid.dim)
        text = f"{nodes} Chebyshev nodes in each cell, and leaves of up to {method.leaf_sizes(sizes)[1]} points"
        if (operands := values()) is None:
            return f"{text}, if it pays and a sample of exact rows confirms it", True
        job = self._job._replace(target=Target("NumPy", "cpu", self._job.target.ordinal))
        from_host = FarFieldKernel(self._backend, job, self.exact, method.separation, method.tolerance)
        if reason := _EXACT_BECAUSE.get(Outcome(int(from_host._tried(Arrays(), operands, sizes)[0]))):
            return f"none, since {reason}", False
        return f"{text}, which a sample of exact rows confirms", True
