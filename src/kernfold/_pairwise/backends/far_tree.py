"""Launching the far field's own kernels, and building its tree with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, GeneratedKernel, Job
from kernfold._pairwise.backends.sorting import Side, Sorter
from kernfold._pairwise.problems.far_field import TREE_WIDTH
from kernfold._pairwise.problems.separation import MAX_COORDINATES
from kernfold._pairwise.template import chebyshev, radix_tree, tables
from kernfold._pairwise.template.chebyshev import Grid

# The length, width and dtype of a table that does not exist yet.
NewTable = tuple[int, int, str]
# Roughly the scalar operations for one item.
_WORK = 2000
# The tables have room for so many times the leaves of a tree that is full, and for a few long chains.
_ROOM, _SPARE_LEAVES = 2, 128
# If that is too little, leaves may hold so many times more points. No tree is deep enough to overflow with the last.
_LARGER_LEAVES = 2, 48


class Launcher(NamedTuple):
    arrays: Arrays
    sorter: Sorter

    def __call__(
        self,
        stages: dict[tables.Stage, int],
        static: tuple[Hashable, ...],
        inputs: Sequence[AnyArray],
        outputs: Sequence[NewTable],
        **numbers: int,
    ) -> list[Any]:
        """Run each stage with a lane for each of so many items."""
        shapes = [*((each.shape[0], each.shape[1], self.arrays.dtype(each)) for each in inputs), *outputs]
        kinds, lanes = tuple(shape[1:] for shape in shapes), self.sorter.least_lanes
        program = self.sorter.program(tables.kernels, (tuple(stages), static, kinds, len(inputs), tuple(numbers)))
        launch = Launch(
            tuple(ceil_div(items, lanes) for items in stages.values()),
            lanes,
            (*stages.values(), *(shape[0] for shape in shapes), *numbers.values()),
            (False,) * len(inputs),
            tuple(((length, width), dtype) for length, width, dtype in outputs),
            (lanes * _WORK,) * len(stages),
        )
        return list(self.arrays.call_native(program, launch, inputs, inputs[0], self.sorter.target, len(outputs)))

    def moved(self, stage: tables.Stage, order: AnyArray, given: Sequence[AnyArray]) -> list[Any]:
        """`stage` is `gather` or `scatter`."""
        outputs = [(len(order), each.shape[1], self.arrays.dtype(each)) for each in given]
        return self({stage: len(order)}, (), [order, *given], outputs) if given else []


class Tree(NamedTuple):
    """The arrays of `radix_tree.py` and `chebyshev.py`."""

    order: Any  # (N, 1): the own index of each sorted point
    points: Any  # (N, D), sorted
    leaves: Any  # (N, 1): the leaf of each
    cells: Any  # (3 L, 6)
    boxes: Any  # (3 L, 2 D)
    axes: Any  # (2 L, Grid.width)
    nodes: Any  # (2 L · Grid.stride, D)


def leaf_capacity(length: int, leaf_size: int) -> int:
    return _ROOM * length // leaf_size + _SPARE_LEAVES


def each_entry(arrays: Arrays, batch: tuple[int, ...], function: Callable[[list[Any]], Sequence[Any]]) -> list[Any]:
    """The results of a function of an index into the batch, for one entry after another."""
    if not batch:
        return list(function([]))

    def step(state: None, turn: Any) -> tuple[None, Sequence[Any]]:
        return state, function([turn // math.prod(batch[at + 1 :]) % length for at, length in enumerate(batch)])

    return [each.reshape((*batch, *each.shape[1:])) for each in arrays.scan(step, None, math.prod(batch))[1]]


def _splits(launch: Launcher, side: Side) -> Any:
    """The result of `tree_problem`. It holds the trees for all sizes of leaf."""

    def of_entry(index: list[Any]) -> list[Any]:
        order, keys = side.order[tuple(index)], side.keys[tuple(index)]
        inputs, length = [order, *launch.moved(radix_tree.gather, order, [keys])], len(order)
        return launch(
            {radix_tree.splits: length}, (), inputs, [(length, TREE_WIDTH, "int32")], steps=length.bit_length()
        )

    return each_entry(launch.arrays, side.batch, of_entry)[0]


def kept_tables(points: AnyArray) -> list[AnyArray]:
    """What a `PointIndex` keeps of NumPy's points (..., N, D). One sort serves its BVH and its tree."""
    arrays, sorter = Arrays(), Sorter()
    side, has_tree = sorter.along_curve(arrays, points), points.shape[-1] <= MAX_COORDINATES
    return [*sorter.kept(arrays, points, side), *([_splits(Launcher(arrays, sorter), side)] if has_tree else [])]


class TreeKernel(FormulaKernel):
    """Runs `tree_problem`. Only a backend that has a far field reads a tree, so another gives zeros."""

    source, is_tuned = "", False

    def __init__(self, backend: FormulaBackend, job: Job) -> None:
        self._sorter = None
        if backend.min_far_pairs(job.target) < math.inf:
            job = job.without_matmuls._replace(problem=job.problem.with_results(job.problem.operands))
            kernel = backend.build(job, backend.configure(job))
            assert isinstance(kernel, GeneratedKernel)
            self._sorter = Sorter(kernel)

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        if self._sorter is None:
            return [arrays.zeros(((*sizes.batch, sizes.rows, TREE_WIDTH), "int32"), operands[0])]
        return [_splits(Launcher(arrays, self._sorter), self._sorter.along_curve(arrays, operands[0]))]


def build_tree(launch: Launcher, points: AnyArray, known: Any, grid: Grid, leaf_size: int) -> Tree:
    """`known` is the result of `tree_problem`, or None. That of other points is slower, but still right."""
    arrays, xp, (length, dim) = launch.arrays, launch.arrays.namespace, points.shape
    dtype, capacity = arrays.dtype(points), leaf_capacity(length, leaf_size)
    if known is None or len(known) != length:
        known = _splits(launch, launch.sorter.along_curve(arrays, points))
    # Each kernel would otherwise copy these views.
    order, extents = known[:, :1] + 0, known[:, 1:] + 0
    points, runs = launch.sorter.arranged(arrays, points, order)

    sizes = extents[:, 1] - extents[:, 0]
    is_split = sizes > leaf_size
    for factor in _LARGER_LEAVES:
        is_split = xp.where(is_split.sum() < capacity, is_split, sizes > factor * leaf_size)
    # Only a kept tree that has been spoiled can have too many.
    leaves = arrays.cast(xp.cumsum(is_split, 0), "int32")[:, None] % capacity

    count = 3 * capacity
    stages: dict[Any, int] = {
        radix_tree.clear: count,
        radix_tree.bound: length,
        radix_tree.link: count,
        radix_tree.thread: count,
    }
    (cells,) = launch(stages, (), [extents, leaves], [(count, radix_tree.CELL_WIDTH, "int32")])
    # Neighbouring nodes are about 1 / order² of a cell apart, which must be a few floats.
    limits = np.finfo(dtype)
    margin = float(limits.eps) * grid.order**2 / 2, float(limits.tiny) ** 0.75
    (boxes,) = launch({radix_tree.enclose: count}, (margin,), [cells, points, runs], [(count, 2 * dim, dtype)])
    stages = {chebyshev.place_nodes: 2 * capacity, chebyshev.list_nodes: 2 * capacity * grid.stride}
    outputs = [(2 * capacity, grid.width, dtype), (2 * capacity * grid.stride, dim, dtype)]
    return Tree(order, points, leaves, cells, boxes, *launch(stages, (grid,), [boxes], outputs))
