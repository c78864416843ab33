"""Sums to a tolerance: a kernel-independent fast multipole method, checked against a sample of exact rows.

An attempt lists the pairs of cells whose interpolation error is within what is allowed, and sums over those lists. If
the check fails, the next attempt allows less. That changes only the lists, so every shape is static, and the lists tend
to those of the exact sum. The exact kernel runs if the lists would be too long to pay, or if no attempt passes.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core import threads
from kernfold._core.runtime.arrays import AnyArray, Arrays, NumpyArray, Target
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends import far_check
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, GeneratedKernel, Job
from kernfold._pairwise.backends.far_tree import Launcher, Tree, build_tree, each_entry, leaf_capacity
from kernfold._pairwise.backends.sorting import Sorter
from kernfold._pairwise.problems.far_field import FarProblems, far_problems, is_entire
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.separation import Separation, separate
from kernfold._pairwise.template import chebyshev, interactions, radix_tree
from kernfold._pairwise.template.chebyshev import Grid

_ATTEMPTS = 3
# In units of the dtype's epsilon. Interpolation's own rounding would take most of a smaller tolerance.
_MIN_TOLERANCE = 16
# The first attempt allows a probe so many times the tolerance. Probes find the worst pair, and most are far better.
_FIRST_ALLOWANCE = 0.6
# A further attempt allows less by the factor by which the last one missed, times this.
_REFINEMENT, _MAX_MISS = 3, 1e4
# The most nodes along an axis, for 1, 2 and 3 coordinates.
_MAX_ORDERS = 20, 16, 10
# Lists pay if they hold less than this share of all pairs.
_MAX_SHARE = 0.5
# The room for intervals, on average over all the lists that a tree could have.
_INTERVALS = 96
# M2M takes the cells in classes of size, each so many times the last.
_FAN = 16
_LEAF = 2
MIN_LENGTH = 8 * far_check.ROWS
_TYPICAL_ROWS, _TYPICAL_COLUMNS = 256, 1024


class Outcome(enum.IntEnum):
    PASSED, MISSED, ROUNDING, TOO_LONG, NOT_FINITE = range(5)


_EXACT_BECAUSE = {
    Outcome.MISSED: f"a sample of exact rows showed too large an error in {_ATTEMPTS} attempts",
    Outcome.ROUNDING: "its terms cancel so much that interpolation's rounding errors are too large",
    Outcome.TOO_LONG: "too few pairs are far apart, and smooth enough, for it to pay",
    Outcome.NOT_FINITE: "a point or a result is not finite",
}


class Plan(NamedTuple):
    grid: Grid
    leaf_size: int


def _plan(separation: Separation, tolerance: float, rows_in_a_block: int) -> Plan:
    dim, digits = separation.x.dim, math.ceil(-math.log10(tolerance) - 0.1)
    # Further nodes cost little in few dimensions, and where they let whole clouds interact as a few cells.
    order = min(max(digits, 2) + 1 + (3 - dim) + 2 * is_entire(separation), _MAX_ORDERS[dim - 1])
    grid = Grid(order, dim, ceil_div(order**dim, rows_in_a_block) * rows_in_a_block)
    # The near field and M2L then take about equally long.
    return Plan(grid, max(int(_LEAF * grid.nodes), 4 * rows_in_a_block))


def _why_not(problem: Problem, tolerance: float) -> str | None:
    if isinstance(separation := separate(problem), str):
        return separation
    if tolerance < _MIN_TOLERANCE * np.finfo(separation.x.dtype).eps:
        return f"the tolerance is near the rounding error of {separation.x.dtype}"
    return None


def may_approximate(problem: Problem, tolerance: float | None) -> bool:
    return tolerance is not None and not _why_not(problem, tolerance)


def is_too_small(sizes: Sizes, min_pairs: float) -> bool:
    return min(sizes.rows, sizes.columns) < MIN_LENGTH or sizes.rows * sizes.columns < min_pairs


@functools.lru_cache(maxsize=512)
def build(backend: FormulaBackend, job: Job, exact: FormulaKernel, tolerance: float) -> FormulaKernel | str:
    """The kernel, or why the sum is exact whatever its sizes."""
    if backend.min_far_pairs(job.target) == math.inf:
        return "only the backends cuda and llvm have one"
    return _why_not(job.problem, tolerance) or FarFieldKernel(backend, job, exact, tolerance)


class FarFieldKernel(FormulaKernel):
    is_tuned = False

    def __init__(self, backend: FormulaBackend, job: Job, exact: FormulaKernel, tolerance: float) -> None:
        separation = separate(job.problem)
        assert isinstance(separation, Separation)
        self._backend, self._job, self.exact, self.tolerance = backend, job, exact, tolerance
        self.separation, self.problems = separation, far_problems(job.problem, separation)
        self.problem = job.problem
        self.kernel = functools.cache(self._build)

    def _build(self, problem: Problem) -> GeneratedKernel:
        job = Job(problem, 0, self._job.numerics, self._job.target)
        kernel = self._backend.build(job, self._backend.configure_far_field(job))
        assert isinstance(kernel, GeneratedKernel)
        return kernel

    @threads.cached_property
    def sorter(self) -> Sorter:
        return Sorter(self.kernel(self.problems.near), copies=True)

    @threads.cached_property
    def plan(self) -> Plan:
        far = self.kernel(self.problems.far).config
        lanes = far.get("threads") or far["lanes"]
        return _plan(
            self.separation,
            self.tolerance / (10 if self.problem.summed else 1),
            math.lcm(lanes * far["rows"], self.sorter.least_lanes),
        )

    @property
    def source(self) -> str:
        return self.kernel(self.problems.far).source

    def _why_not_at(self, sizes: Sizes) -> str | None:
        if is_too_small(sizes, self._backend.min_far_pairs(self._job.target)):
            return "the call is too small for it to pay"
        cells = 4 * leaf_capacity(max(sizes.rows, sizes.columns), self.plan.leaf_size)
        if cells * max(self.plan.grid.stride, _INTERVALS) + sizes.columns >= 2**31:
            return "its tree would have more than 2^31 nodes"
        return None

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        # A CUDA graph could not act on the check.
        if self._why_not_at(sizes) or not arrays.can_branch(operands[0]):
            return self.exact.run(arrays, operands, sizes)
        outcomes, results = self._tried(arrays, operands, sizes)
        passed = (outcomes == int(Outcome.PASSED)).all()
        return arrays.cond(passed, lambda: results, lambda: list(self.exact.run(arrays, operands, sizes)))

    @np.errstate(all="ignore")
    def _tried(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> tuple[Any, list[Any]]:
        """The outcome for each entry of the batch, and the results, which are right if all have passed."""

        def of_entry(index: list[Any]) -> list[Any]:
            own = self.problem.batch_entry(operands, index) if index else operands
            return _Sum(self, arrays, own, sizes._replace(batch=())).refined()

        outcomes, *results = each_entry(arrays, sizes.batch, of_entry)
        return outcomes, results

    def explained(self, sizes: Sizes, values: Callable[[], Sequence[NumpyArray] | None]) -> tuple[str, bool]:
        """What `explain` says of one call, and whether it approximates. It tries the `values`, if they are known."""
        if reason := self._why_not_at(sizes):
            return f"none, since {reason}", False
        grid, leaf_size = self.plan
        method = f"{grid.order} Chebyshev nodes along each of {grid.dim} axes, and leaves of up to {leaf_size} points"
        if (operands := values()) is None:
            return f"{method}, if it pays and a sample of exact rows confirms it", True
        job = self._job._replace(target=Target("NumPy", "cpu", self._job.target.ordinal))
        outcomes, _ = FarFieldKernel(self._backend, job, self.exact, self.tolerance)._tried(Arrays(), operands, sizes)
        if reason := _EXACT_BECAUSE.get(Outcome(int(outcomes.max()))):
            return f"none, since {reason}", False
        return f"{method}, which a sample of exact rows confirms", True


class _Sum:
    """One entry of a batch, with all that its attempts share. Rows and columns are in the order of their trees."""

    def __init__(self, owner: FarFieldKernel, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> None:
        self._owner, self._arrays, self._xp, self._sizes = owner, arrays, arrays.namespace, sizes
        self._problems: FarProblems = owner.problems
        self._launch, self._grid, separation = Launcher(arrays, owner.sorter), owner.plan.grid, owner.separation
        wholes, trees = separation.whole_points(owner.problem), owner.problem.trees
        x, y = (
            self._side_by_side([operands[at][:, c : c + 1] for at, c in own]) if whole is None else operands[whole]
            for whole, own in zip(wholes, separation.coordinates, strict=True)
        )
        known = [operands[trees[whole]] if whole in trees else None for whole in wholes]
        self._dtype = arrays.dtype(x)
        self._rows = build_tree(self._launch, x, known[0], *owner.plan)
        self._columns = self._rows if x is y else build_tree(self._launch, y, known[1], *owner.plan)
        self._operands = self._sorted(operands)
        self._parameters = [
            arrays.adopt(operands[node.attr.position], x)[None] for node in interactions.parameters(separation)
        ]
        self._nearest = self._filled(0, (1, 1))
        if separation.diagonals:
            inputs, outputs = [x, y, *self._parameters], [(len(x), 1, self._dtype)]
            self._nearest = self._launch({interactions.diagonal: len(x)}, (separation,), inputs, outputs)[0].max()
        self._typical = self._typical_sizes()
        self._errors = [self._probed(self._rows, self._columns, True), self._probed(self._columns, self._rows, False)]
        self._sources = self._upward()

    def _filled(self, value: float, shape: tuple[int, ...], dtype: str | None = None) -> Any:
        """A constant that takes no memory, and no copy from the host."""
        number = self._xp.full_like(self._rows.points[0, :1], value)
        return self._xp.broadcast_to(self._arrays.cast(number, dtype or self._dtype).reshape(()), shape)

    def _side_by_side(self, tables: Sequence[AnyArray]) -> Any:
        return tables[0] if len(tables) == 1 else self._xp.concatenate(tables, 1)

    def _read(self, axis: str) -> list[int]:
        """The positions of the sum's own operands that it reads along an axis."""
        problem = self._owner.problems.exact
        own = (at for at in problem.used if at < self._owner.separation.x.attr.position)
        return [at for at in own if problem.operands[at].attr.layout == axis]

    def _sorted(self, operands: Sequence[AnyArray]) -> list[AnyArray]:
        moved = list(operands)
        for axis, tree in zip("ij", (self._rows, self._columns), strict=True):
            given = [operands[at] for at in self._read(axis)]
            for at, array in zip(
                self._read(axis), self._launch.moved(radix_tree.gather, tree.order, given), strict=True
            ):
                moved[at] = array
        return moved

    def _run(self, problem: Problem, x: Any, y: Any, *own: Any, operands: Sequence[AnyArray] = ()) -> list[Any]:
        given = [*(operands or self._operands), x, y, *own]
        rows, columns = (y, x) if problem is self._problems.weights else (x, y)
        return list(self._owner.kernel(problem).run(self._arrays, given, Sizes((), len(rows), len(columns))))

    def _run_on_points(self, problem: Problem, *own: Any) -> list[Any]:
        rows, columns = self._rows, self._columns
        return self._run(problem, rows.points, columns.points, rows.order, columns.order, *own)

    def _typical_sizes(self) -> Any:
        """The mean magnitude of each kernel. Rows are even and columns odd, so that no point meets itself."""
        x = self._rows.points[:: self._sizes.rows // _TYPICAL_ROWS // 2 * 2]
        step = self._sizes.columns // _TYPICAL_COLUMNS // 2 * 2
        y = self._columns.points[step // 2 | 1 :: step]
        return self._run(self._problems.magnitudes, x, y)[0].sum(0)[None] / (len(x) * len(y))

    def _probed(self, tree: Tree, other: Tree, is_rows: bool) -> Any:
        inputs = [tree.cells, tree.boxes, tree.axes, other.cells, other.boxes, self._typical, *self._parameters]
        stages, static = {interactions.probe: len(tree.axes) * interactions.RUNGS}, (self._owner.separation, self._grid)
        return self._launch(stages, (*static, is_rows), inputs, [(len(tree.axes), interactions.RUNGS, self._dtype)])[0]

    def _upward(self) -> tuple[Any, Any]:
        """The columns of the far field and their weights: the nodes of all cells, and then the points."""
        tree, static = self._columns, (self._grid,)
        weights = self._side_by_side(self._run_on_points(self._problems.weights))
        items, new = (
            len(tree.nodes) * chebyshev.groups(weights.shape[1]),
            (len(tree.nodes), weights.shape[1], self._dtype),
        )
        (moments,) = self._launch({chebyshev.p2m: items}, static, [tree.cells, tree.axes, tree.points, weights], [new])
        size = self._owner.plan.leaf_size
        while size < len(weights):
            inputs, bounds = [tree.cells, tree.axes, moments], {"below": size, "above": min(size * _FAN, len(weights))}
            (moments,), size = self._launch({chebyshev.m2m: items}, static, inputs, [new], **bounds), size * _FAN
        return self._xp.concatenate([tree.nodes, tree.points], 0), self._xp.concatenate([moments, weights], 0)

    def refined(self) -> list[Any]:
        """The outcome, and the last attempt's results in the rows' own order."""
        xp, tolerance, epsilon = self._xp, self._owner.tolerance, float(np.finfo(self._dtype).eps)
        types = self._problems.exact.result_types(self._sizes)

        def attempt(allowed: Any, *unchanged: Any) -> list[Any]:
            spans, pays, listed = self._lists(allowed)

            def checked() -> list[Any]:
                *results, row_factors = self._results(spans, listed())
                summed = self._owner.problem.summed
                miss = (
                    far_check.miss(self._arrays, results, summed, row_factors, self._rows, self._exact_rows) / tolerance
                )
                less = allowed / self._arrays.cast(
                    xp.where(miss < _MAX_MISS, 1 + miss * _REFINEMENT, _MAX_MISS), self._dtype
                )
                failure = xp.where(miss < math.inf, self._outcome(Outcome.MISSED), self._outcome(Outcome.NOT_FINITE))
                # Refining gains nothing once the probes see only rounding.
                failure = xp.where(allowed[0, 0] < epsilon / _REFINEMENT, self._outcome(Outcome.ROUNDING), failure)
                return [xp.where(miss <= 1, self._outcome(Outcome.PASSED), failure), less, *results]

            return self._arrays.cond(pays, checked, lambda: [self._outcome(Outcome.TOO_LONG), allowed, *unchanged])

        def turn(state: list[Any], _: Any) -> tuple[list[Any], tuple[()]]:
            return self._arrays.cond(state[0] == int(Outcome.MISSED), lambda: attempt(*state[1:]), lambda: state), ()

        is_finite = xp.isfinite(self._rows.boxes).all() & xp.isfinite(self._columns.boxes).all()
        outcome = xp.where(is_finite, self._outcome(Outcome.MISSED), self._outcome(Outcome.NOT_FINITE))
        state = [
            outcome,
            self._filled(_FIRST_ALLOWANCE * tolerance, (1, 1)),
            *(self._filled(0, *each) for each in types),
        ]
        (outcome, _, *results), _ = self._arrays.scan(turn, state, _ATTEMPTS)
        return [outcome, *self._launch.moved(radix_tree.scatter, self._rows.order, results)]

    def _outcome(self, outcome: Outcome) -> Any:
        return self._filled(int(outcome), (), "int32")

    def _lists(self, allowed: Any) -> tuple[Any, Any, Callable[[], Any]]:
        """Each list's span, whether they pay, and a function that gives their intervals."""
        xp, launch, inputs, count = self._xp, self._launch, [], len(self._rows.cells)
        for tree, errors in zip((self._rows, self._columns), self._errors, strict=True):
            stages = {interactions.measure: len(errors), interactions.inherit: len(tree.cells)}
            outputs = [(len(tree.cells), 2, self._dtype), (len(errors), 1, self._dtype)]
            inputs += [
                tree.cells,
                tree.boxes,
                launch(stages, (), [tree.cells, tree.boxes, errors, allowed], outputs)[0],
            ]
        inputs += [self._typical, allowed, self._nearest.reshape(1, 1), *self._parameters]

        def traverse(given: Sequence[Any], outputs: Sequence[tuple[int, int, str]]) -> list[Any]:
            static = self._owner.separation, self._grid, bool(given)
            return launch({interactions.traverse: count}, static, [*inputs, *given], outputs)

        counts, pairs = traverse([], [(count // 3 * 4, 1, "int32"), (count, 1, "float32")])
        ends = xp.cumsum(self._arrays.cast(counts, "int64")[:, 0], 0)[:, None]
        room = _INTERVALS * (len(counts) + len(self._columns.cells))
        pays = (ends[-1, 0] <= room) & (pairs.sum() < _MAX_SHARE * self._sizes.pairs)
        spans = self._arrays.cast(xp.concatenate([ends - counts, ends], 1), "int32")
        self.debug = pairs, ends[-1, 0] / room
        return spans, pays, lambda: traverse([spans], [(room, 2, "int32")])[0]

    def _results(self, spans: Any, intervals: Any) -> list[Any]:
        tree, static, (sources, weights) = self._rows, (self._grid,), self._sources
        lengths = len(tree.nodes), len(tree.points), len(tree.points)
        outputs = [(length, 2, "int32") for length in lengths]
        *far_spans, near_spans = self._launch(
            {interactions.spread: max(lengths)}, static, [spans, tree.leaves], outputs
        )
        fields = [
            self._side_by_side(self._run(self._problems.far, targets, sources, weights, own, intervals))
            for targets, own in zip((tree.nodes, tree.points), far_spans, strict=True)
        ]
        inputs, (length, width) = [tree.cells, tree.axes, spans, tree.leaves, tree.points, *fields], fields[1].shape
        far = self._launch(
            {chebyshev.l2p: length * chebyshev.groups(width)}, static, inputs, [(length, width, self._dtype)]
        )
        near = self._run_on_points(self._problems.near, near_spans, intervals)
        return self._run_on_points(self._problems.finish, *far, *near)

    def _exact_rows(self, places: Any) -> list[Any]:
        operands, rows, columns = list(self._operands), self._rows, self._columns
        given = [rows.order, *(operands[at] for at in self._read("i"))]
        indices, *sampled = self._launch.moved(radix_tree.gather, places, given)
        for at, array in zip(self._read("i"), sampled, strict=True):
            operands[at] = array
        return self._run(self._problems.exact, indices, columns.points, indices, columns.order, operands=operands)
