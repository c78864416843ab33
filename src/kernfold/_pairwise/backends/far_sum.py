"""One sum by a kernel-independent fast multipole method, checked against a sample of exact rows.

An attempt lists the pairs of cells whose interpolation error is within what is allowed, and sums over those lists. If
the check fails, the next attempt allows less. That changes only the lists, so every shape is static.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfold._core import threads
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends import far_check
from kernfold._pairwise.backends.base import FormulaBackend, GeneratedKernel, Job
from kernfold._pairwise.backends.far_tree import Launcher, NewTable, Tree, build_tree, leaf_capacity
from kernfold._pairwise.backends.sorting import Sorter
from kernfold._pairwise.problems.far_field import far_problems, is_entire
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.separation import Separation
from kernfold._pairwise.template import chebyshev, clearances, interactions, pair_kernel, radix_tree
from kernfold._pairwise.template.chebyshev import Grid

ATTEMPTS = 3
# The first attempt allows each cell this share of the tolerance. With that, most sums pass at once.
_FIRST_ALLOWANCE = 0.7
# A further attempt allows less by the factor by which the last one missed times this, but by no more than that.
_REFINEMENT, _MAX_REFINEMENT = 3, 1e4
# The most nodes along an axis, for 1, 2 and 3 coordinates.
_MAX_ORDERS = 20, 16, 10
# Lists pay if they hold less than this share of all pairs.
_MAX_SHARE = 0.5
# The room for intervals, on average over all the lists that a tree could have.
_INTERVALS = 64
# M2M takes the cells in classes of size, each so many times the last.
_FAN = 16
_TYPICAL_ROWS, _TYPICAL_COLUMNS = 256, 1024


class Outcome(enum.IntEnum):
    PASSED, MISSED, ROUNDING, TOO_LONG, NOT_FINITE, PRUNED = range(6)


class Method:
    """What is static in a sum to a tolerance: its problems, their kernels, and the grid of nodes."""

    def __init__(self, backend: FormulaBackend, job: Job, separation: Separation, tolerance: float) -> None:
        self._backend, self._job, self.separation, self.tolerance = backend, job, separation, tolerance
        self.problem, self.problems = job.problem, far_problems(job.problem, separation)
        self.kernel = functools.cache(self._build)

    def _build(self, problem: Problem) -> GeneratedKernel:
        job, backend = Job(problem, 0, self._job.numerics, self._job.target), self._backend
        kernel = backend.build(job, backend.configure_far_field(job) if problem.ranges else backend.configure(job))
        assert isinstance(kernel, GeneratedKernel)
        return kernel

    @threads.cached_property
    def sorter(self) -> Sorter:
        return Sorter(self.kernel(self.problems.near), copies=True)

    @threads.cached_property
    def grid(self) -> Grid:
        dim, config = self.separation.x.dim, self.kernel(self.problems.far).config
        # A total over the rows most often needs a further digit.
        digits = max(2, math.ceil(-math.log10(self.tolerance) - 0.1)) + bool(self.problem.summed)
        # Further nodes cost little in few dimensions, and where they let whole clouds interact as a few cells.
        order = min(digits + 2 + (3 - dim) + is_entire(self.separation), _MAX_ORDERS[dim - 1])
        block = math.lcm((config.get("threads") or config["lanes"]) * config["rows"], self.sorter.least_lanes)
        return Grid(order, dim, ceil_div(order**dim, block) * block)

    def leaf_sizes(self, sizes: Sizes) -> tuple[int, int]:
        """The most rows, and the most columns, in a leaf. The near field and M2L then take about equally long."""
        lanes = self.sorter.least_lanes
        most = max(2 * self.grid.nodes, 8 * lanes)
        # A leaf of sparse rows would be near to very many columns.
        return max(most * min(sizes.rows, sizes.columns) // sizes.columns, lanes), most

    def cost(self, sizes: Sizes) -> int:
        """A guess at the pairs that the exact kernel computes in the same time."""
        return 2 * 3**self.grid.dim * self.leaf_sizes(sizes)[1] * (sizes.rows + sizes.columns)

    def fits(self, sizes: Sizes) -> bool:
        """Whether 32 bits can number the intervals, and a lane for each node and group of components."""
        leaves = max(map(leaf_capacity, sizes[1:], self.leaf_sizes(sizes)))
        weights, fields = (
            sum(node.dim for node in each.results) for each in (self.problems.weights, self.problems.far)
        )
        lanes = 3 * self.grid.stride * chebyshev.groups(max(weights, fields))
        return leaves * max(lanes, 7 * _INTERVALS) < 2**31


def side_by_side(arrays: Arrays, tables: Sequence[AnyArray]) -> Any:
    return tables[0] if len(tables) == 1 else arrays.namespace.concatenate(tables, 1)


def unfinished(method: Method, arrays: Arrays, like: AnyArray, sizes: Sizes, outcome: Outcome) -> list[Any]:
    """An outcome, and results that take no memory and no copy from the host."""
    numbers = arrays.arange(len(Outcome), like)
    zeros = ((arrays.cast(numbers[0], dtype), shape) for shape, dtype in method.problem.result_types(sizes))
    return [numbers[int(outcome)], *(arrays.namespace.broadcast_to(*each) for each in zeros)]


def _evenness(xp: Any, weights: Any) -> Any:
    """The weights' geometric mean over the greatest. A huge one may matter to a few rows that a sample misses."""
    sizes = abs(weights)
    logs = xp.log(xp.where(sizes > 0, sizes / sizes.max(), 1))
    return xp.exp(logs.sum() / (1 + (sizes > 0).sum(dtype=sizes.dtype))).reshape(1, 1)


class FarSum:
    """One entry of a batch, with all that its attempts share. Rows and columns are in the order of their trees."""

    def __init__(self, method: Method, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> None:
        self._method, self._arrays, self._sizes = method, arrays, sizes
        self._problems, self._grid, self._separation = method.problems, method.grid, method.separation
        self._launch = Launcher(arrays, method.sorter)
        (x, x_tree), (y, y_tree) = self._clouds(operands)
        self._dtype, (x_leaf, y_leaf) = arrays.dtype(x), method.leaf_sizes(sizes)
        self._rows = build_tree(self._launch, x, x_tree, self._grid, x_leaf)
        self._columns = self._rows if x is y else build_tree(self._launch, y, y_tree, self._grid, y_leaf)
        self._operands = self._moved(self._moved(operands, "i", self._rows.order), "j", self._columns.order)
        given = pair_kernel.parameters(self._separation)
        self._parameters = [arrays.adopt(operands[node.attr.position], x)[None] for node in given]
        self._typical = self._typical_sizes()
        self._diagonal = self._diagonal_distance(x, y)
        self._errors = [self._probed(self._rows, self._columns, True), self._probed(self._columns, self._rows, False)]
        weights = side_by_side(arrays, self._run_on_points(self._problems.weights))
        self._sources, self._evenness = self._upward(weights, y_leaf), _evenness(arrays.namespace, weights)

    def _clouds(self, operands: Sequence[AnyArray]) -> list[tuple[Any, Any]]:
        """The coordinates of the rows and of the columns, each with its tree if that has been built."""
        problem, clouds = self._method.problem, []
        for whole, own in zip(self._separation.whole_points(problem), self._separation.coordinates, strict=True):
            parts = [operands[at][:, c : c + 1] for at, c in own] if whole is None else [operands[whole]]
            tree = operands[problem.trees[whole]] if whole in problem.trees else None
            clouds.append((side_by_side(self._arrays, parts), tree))
        return clouds

    def _moved(self, operands: Sequence[AnyArray], axis: str, places: AnyArray) -> list[AnyArray]:
        """The operands, with these rows of those along an axis."""
        problem = self._method.problem
        read = [at for at in problem.used if problem.operands[at].attr.layout == axis]
        moved = dict(
            zip(read, self._launch.moved(radix_tree.gather, places, [operands[at] for at in read]), strict=True)
        )
        return [moved.get(at, operand) for at, operand in enumerate(operands)]

    def _run(self, problem: Problem, x: Any, y: Any, *own: Any, operands: Sequence[AnyArray] = ()) -> list[Any]:
        given = [*(operands or self._operands), x, y, *own]
        rows, columns = (y, x) if problem is self._problems.weights else (x, y)
        return list(self._method.kernel(problem).run(self._arrays, given, Sizes((), len(rows), len(columns))))

    def _run_on_points(self, problem: Problem, *own: Any) -> list[Any]:
        rows, columns = self._rows, self._columns
        return self._run(problem, rows.points, columns.points, rows.order, columns.order, *own)

    def _typical_sizes(self) -> Any:
        """The mean magnitude of each kernel. Rows are even and columns odd, so that no point meets itself."""
        x = self._rows.points[:: self._sizes.rows // _TYPICAL_ROWS // 2 * 2]
        step = self._sizes.columns // _TYPICAL_COLUMNS // 2 * 2
        y = self._columns.points[step // 2 | 1 :: step]
        return self._run(self._problems.magnitudes, x, y)[0].sum(0)[None] / (len(x) * len(y))

    def _diagonal_distance(self, x: AnyArray, y: AnyArray) -> Any:
        """Up to this distance, two points may be a pair that the formula tells by its indices."""
        if not self._separation.diagonals:
            return self._arrays.namespace.zeros_like(self._typical[:, :1])
        inputs, outputs = [x, y, *self._parameters], [(len(x), 1, self._dtype)]
        (distances,) = self._launch({interactions.diagonal: len(x)}, (self._separation,), inputs, outputs)
        return distances.max().reshape(1, 1)

    def _probed(self, tree: Tree, other: Tree, is_rows: bool) -> Any:
        inputs = [tree.cells, tree.boxes, tree.axes, other.cells, other.boxes, self._typical, *self._parameters]
        static, shape = (self._separation, self._grid, is_rows), (len(tree.axes), clearances.RUNGS)
        return self._launch({clearances.probe: math.prod(shape)}, static, inputs, [(*shape, self._dtype)])[0]

    def _upward(self, weights: Any, size: int) -> tuple[Any, Any]:
        """The columns of the far field and their weights: the nodes of all cells, and then the points."""
        tree, static, xp = self._columns, (self._grid,), self._arrays.namespace
        length, width = weights.shape
        items, outputs = len(tree.nodes) * chebyshev.groups(width), [(len(tree.nodes), width, self._dtype)]
        moments = self._launch({chebyshev.p2m: items}, static, [tree.cells, tree.axes, tree.points, weights], outputs)
        while size < length:
            inputs, bounds = [tree.cells, tree.axes, *moments], {"below": size, "above": min(size * _FAN, length)}
            moments, size = self._launch({chebyshev.m2m: items}, static, inputs, outputs, **bounds), size * _FAN
        return xp.concatenate([tree.nodes, tree.points], 0), xp.concatenate([*moments, weights], 0)

    def refined(self) -> list[Any]:
        """The outcome, and the last attempt's results in the rows' own order."""
        arrays, xp = self._arrays, self._arrays.namespace
        outcomes = arrays.arange(len(Outcome), self._typical)

        def outcome(which: Outcome) -> Any:
            return outcomes[int(which)]

        def attempt(allowed: Any, *unchanged: Any) -> list[Any]:
            spans, pays, listed = self._lists(allowed)

            def checked() -> list[Any]:
                *results, factors = self._results(spans, listed())
                error = far_check.error(arrays, results, self._method.problem.summed, factors, self._rows, self._exact)
                miss = arrays.cast(error / self._method.tolerance, self._dtype)
                # Refining gains nothing once the probes see only rounding.
                is_finest = allowed[0, 0] < float(np.finfo(self._dtype).eps) / _REFINEMENT
                found = xp.where(is_finest, outcome(Outcome.ROUNDING), outcome(Outcome.MISSED))
                found = xp.where(error < math.inf, found, outcome(Outcome.NOT_FINITE))
                less = allowed / xp.where(miss < _MAX_REFINEMENT, 1 + miss * _REFINEMENT, _MAX_REFINEMENT)
                return [xp.where(miss <= 1, outcome(Outcome.PASSED), found), less, *results]

            return arrays.cond(pays, checked, lambda: [outcome(Outcome.TOO_LONG), allowed, *unchanged])

        def turn(state: list[Any], _: Any) -> tuple[list[Any], tuple[()]]:
            return arrays.cond(state[0] == int(Outcome.MISSED), lambda: attempt(*state[1:]), lambda: state), ()

        first, *zeros = unfinished(self._method, arrays, self._typical, self._sizes, Outcome.MISSED)
        is_finite = xp.isfinite(self._rows.boxes).all() & xp.isfinite(self._columns.boxes).all()
        allowed = xp.full_like(self._diagonal, _FIRST_ALLOWANCE * self._method.tolerance)
        state = [xp.where(is_finite, first, outcome(Outcome.NOT_FINITE)), allowed, *zeros]
        (last, _, *results), _ = arrays.scan(turn, state, ATTEMPTS)
        return [last, *self._launch.moved(radix_tree.scatter, self._rows.order, results)]

    def _clearances(self, tree: Tree, errors: Any, allowed: Any) -> list[Any]:
        """A tree as the traversal takes it."""
        stages = {clearances.measure: len(errors), clearances.inherit: len(tree.cells)}
        outputs = [(len(tree.cells), 2, self._dtype), (len(errors), 1, self._dtype)]
        return [tree.cells, tree.boxes, self._launch(stages, (), [tree.cells, tree.boxes, errors, allowed], outputs)[0]]

    def _lists(self, allowed: Any) -> tuple[Any, Any, Callable[[], Any]]:
        """Each list's span, whether they pay, and a function that gives their intervals."""
        arrays, xp, count = self._arrays, self._arrays.namespace, len(self._rows.cells)
        inputs = self._clearances(self._rows, self._errors[0], allowed)
        inputs += self._clearances(self._columns, self._errors[1], allowed)
        inputs += [self._typical, allowed, self._diagonal, self._evenness, *self._parameters]

        def traverse(spans: Sequence[Any], outputs: Sequence[NewTable]) -> list[Any]:
            static = self._separation, self._grid, bool(spans)
            return self._launch({interactions.traverse: count}, static, [*inputs, *spans], outputs)

        counts, pairs = traverse([], [(count // 3 * 4, 1, "int32"), (count, 1, "float32")])
        ends = xp.cumsum(arrays.cast(counts, "int64")[:, 0], 0)[:, None]
        room = _INTERVALS * (len(counts) + len(self._columns.cells))
        pays = (ends[-1, 0] <= room) & (pairs.sum() < _MAX_SHARE * self._sizes.pairs)
        spans = arrays.cast(xp.concatenate([ends - counts, ends], 1), "int32")
        return spans, pays, lambda: traverse([spans], [(room, 2, "int32")])[0]

    def _results(self, spans: Any, intervals: Any) -> list[Any]:
        tree, static, launch = self._rows, (self._grid,), self._launch
        lengths = len(tree.nodes), len(tree.points), len(tree.points)
        outputs = [(length, 2, "int32") for length in lengths]
        *far_spans, near_spans = launch({interactions.spread: max(lengths)}, static, [spans, tree.leaves], outputs)
        fields = [
            side_by_side(self._arrays, self._run(self._problems.far, targets, *self._sources, own, intervals))
            for targets, own in zip((tree.nodes, tree.points), far_spans, strict=True)
        ]
        inputs, (length, width) = [tree.cells, tree.axes, spans, tree.leaves, tree.points, *fields], fields[1].shape
        far = launch({chebyshev.l2p: length * chebyshev.groups(width)}, static, inputs, [(length, width, self._dtype)])
        near = self._run_on_points(self._problems.near, near_spans, intervals)
        return self._run_on_points(self._problems.finish, *far, *near)

    def _exact(self, places: Any) -> list[Any]:
        """The results of the rows at these places (S, 1)."""
        x, indices = self._launch.moved(radix_tree.gather, places, [self._rows.points, self._rows.order])
        operands, columns = self._moved(self._operands, "i", places), self._columns
        return self._run(self._problems.exact, x, columns.points, indices, columns.order, operands=operands)
