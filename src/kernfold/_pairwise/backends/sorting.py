"""Building a linear BVH: sort the points along the Morton (Z-order) curve, and bound each run of them by a box.

    key(x) = the bits of floor((2^b - 1) · x[0]), floor((2^b - 1) · x[1]), ..., interleaved, for x in the unit cube

It uses only the functions that NumPy, JAX, PyTorch and CuPy share, so the arrays stay on their device.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import Sizes
from kernfold._pairwise.problems import pruning
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.pruning import LEVELS

_KEY_BITS = 62


def bvh_operands(arrays: Arrays, problem: Problem, operands: Sequence[AnyArray], sizes: Sizes) -> list[AnyArray]:
    """The operands of `pruning.with_bvh(problem)`."""
    xp, batch, entries = arrays.namespace, sizes.batch, math.prod(sizes.batch)

    def listed(array: AnyArray) -> AnyArray:
        """Flatten the batch into the points, so that one sort serves all its entries."""
        return xp.broadcast_to(array, (*batch, *array.shape[-2:])).reshape(-1, array.shape[-1])

    def batched(array: AnyArray, length: int) -> AnyArray:
        return array.reshape(*batch, length, -1)

    def within_entry(positions: Any, length: int) -> AnyArray:
        return arrays.cast(positions % length if entries > 1 else positions, "int32")

    def both(each: pruning.Coordinates) -> AnyArray:
        sides = (each.row, each.row_start), (each.column, each.column_start)
        return xp.concatenate([listed(operands[at][..., start : start + each.dim]) for at, start in sides])

    clouds = [_in_unit_cube(xp, both(each)) for each in pruning.coordinates(problem)]
    keys = _keys(arrays, xp.concatenate(clouds, axis=-1), _KEY_BITS - entries.bit_length())
    row_keys, column_keys = (
        _by_entry(xp, side, entries) for side in (keys[: entries * sizes.rows], keys[entries * sizes.rows :])
    )
    row_order, column_order = xp.argsort(row_keys), xp.argsort(column_keys)
    # A place past the last column of an entry comes round to its first, which costs a few rows some time.
    homes = xp.searchsorted(column_keys[column_order], row_keys[row_order]) % sizes.columns

    data, boxes = [], []
    for at in problem.used:
        node = problem.operands[at]
        is_column = node.attr.layout == "j"
        data.append(batched(listed(operands[at])[column_order], sizes.columns) if is_column else operands[at])
        boxes += [_boxes(xp, data[-1], node.is_float)] if is_column else []
    return [
        batched(within_entry(row_order, sizes.rows), sizes.rows),
        batched(arrays.cast(homes, "int32"), sizes.rows),
        batched(within_entry(column_order, sizes.columns), sizes.columns),
        *data,
        *boxes,
    ]


def _in_unit_cube(xp: Any, points: AnyArray) -> AnyArray:
    """Shift the points, and scale every axis alike. What is not finite goes anywhere."""
    points = xp.where(xp.isfinite(points), points / 2, 0)
    points = points - xp.amin(points, 0)
    extent = points.max()
    return points / xp.where(extent > 0, extent, 1)


def _keys(arrays: Arrays, points: AnyArray, most_bits: int) -> Any:
    """The Morton codes of points in the unit cube."""
    axes = points.shape[1]
    bits = min(most_bits // axes, 22)
    spread: Any = arrays.cast(points * (2**bits - 1), "int64")
    for run in (16, 8, 4, 2, 1):
        if run < bits and axes > 1:
            mask = sum(1 << (bit // run * run * axes + bit % run) for bit in range(bits))
            spread = (spread | (spread << run * (axes - 1))) & mask
    return sum(spread[:, at] << at for at in range(axes))


def _by_entry(xp: Any, keys: AnyArray, entries: int) -> AnyArray:
    """Put the number of each key's batch entry in its highest bits."""
    if entries == 1:
        return keys
    entry = (xp.ones_like(keys).cumsum(0) - 1) // (len(keys) // entries)
    return keys | (entry << _KEY_BITS - entries.bit_length())


def _boxes(xp: Any, columns: AnyArray, is_float: bool) -> AnyArray:
    """The least and then the greatest value of each component, in each box of each level.

    A box that holds NaN is NaN. Not every framework's least value is, so NaN travels as a box without ends.
    """
    ends = [xp.where(xp.isnan(columns), end, columns) if is_float else columns for end in (-math.inf, math.inf)]
    levels = []
    for smaller, larger in itertools.pairwise((1, *LEVELS)):
        ends = [
            choose(_grouped(xp, each, larger // smaller), -2)
            for each, choose in zip(ends, (xp.amin, xp.amax), strict=True)
        ]
        levels.append(ends)
    low, high = (xp.concatenate(each, axis=-2) for each in zip(*levels, strict=True))
    return xp.concatenate(
        [xp.where((low == -math.inf) & (high == math.inf), math.nan, low) if is_float else low, high], axis=-1
    )


def _grouped(xp: Any, columns: AnyArray, size: int) -> AnyArray:
    """Split the columns into groups of `size`. The last column pads the last group."""
    *batch, length, dim = columns.shape
    filling = xp.broadcast_to(columns[..., -1:, :], (*batch, -length % size, dim))
    return xp.concatenate([columns, filling], axis=-2).reshape(*batch, -1, size, dim)
