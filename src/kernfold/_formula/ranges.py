"""`Ranges`: the blocks of pairs that a reduction visits.

Concrete arrays are checked and tidied on the host, once. Traced ones take the same steps in `jax.numpy`
without the checks, and every position that a kernel reads from them is in bounds by construction.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold import _threads
from kernfold._errors import ValidationError
from kernfold._frameworks.base import NUMPY, Framework
from kernfold._frameworks.detect import framework_of
from kernfold._options import is_torch_compiling
from kernfold._runtime.arrays import Array

_PAST_THE_END = 2**31 - 1
_NAMES = {"i": ("ranges_i", "slices_i", "redranges_j"), "j": ("ranges_j", "slices_j", "redranges_i")}


class _Rectangles(NamedTuple):
    """Each interval of the other axis belongs to the block that `owners` names. Both are (start, stop)."""

    blocks: Array
    owners: Array
    intervals: Array


class _Side(NamedTuple):
    """For one axis: the position that follows n of the `edges` visits intervals[slice(*spans[n])]."""

    edges: Array
    spans: Array
    intervals: Array


class Ranges:
    """The blocks of (i, j) that a reduction visits. `ranges_from_labels` is the easy way to make them.

    The rows `ranges_i[c]` meet the columns in `redranges_j[slices_i[c - 1] : slices_i[c]]`, and each
    entry of either is (start, stop). The other three arrays list the same pairs by columns; they may
    be left out unless the arrays are traced.
    """

    def __init__(
        self,
        ranges_i: Array,
        slices_i: Array,
        redranges_j: Array,
        ranges_j: Array | None = None,
        slices_j: Array | None = None,
        redranges_i: Array | None = None,
    ) -> None:
        given = [ranges_i, slices_i, redranges_j]
        if any(array is not None for array in (ranges_j, slices_j, redranges_i)):
            given += [ranges_j, slices_j, redranges_i]
        arrays = [integers(*both) for both in zip(_NAMES["i"] + _NAMES["j"], given, strict=False)]
        xp = _namespace(arrays)
        if xp is not np and len(arrays) == 3:
            raise ValidationError("Traced ranges need all six arrays. Add ranges_j, slices_j and redranges_i.")
        by_rows = _listed(xp, "i", *arrays[:3])
        by_columns = _listed(xp, "j", *arrays[3:]) if arrays[3:] else _transposed(by_rows)
        if xp is np and _fingerprint(*_corners(by_rows)) != _fingerprint(*_corners(by_columns)[::-1]):
            raise ValidationError(
                "ranges_j, slices_j and redranges_i list other pairs than ranges_i, slices_i and redranges_j. "
                "Leave them out, and they are derived."
            )
        reach = (0, 0)
        if xp is np:
            reach = _furthest(by_rows.blocks, by_columns.intervals), _furthest(by_columns.blocks, by_rows.intervals)
        self._hold((_side(xp, by_rows), _side(xp, by_columns)), (), reach)

    def _hold(self, sides: Sequence[_Side], lengths: tuple[int, ...], reach: tuple[int, ...]) -> Ranges:
        self._sides = tuple(sides)
        # M and N if labels fix them, and otherwise the least that they can be.
        self._lengths, self._reach = lengths, reach
        self._last_tables: tuple[tuple[int, int], list[Array]] = ((-1, -1), [])
        if "jax" in sys.modules:
            _register_pytree()
        return self

    @property
    def T(self) -> Ranges:  # noqa: N802
        """The same blocks, with i and j exchanged."""
        return _from_sides(self._sides[::-1], self._lengths[::-1], self._reach[::-1])

    def __repr__(self) -> str:
        return f"<Ranges of {' by '.join(map(str, self._lengths))} points>" if self._lengths else "<Ranges>"

    def _tables(self, rows: int, columns: int) -> list[Array]:
        """The four operands of a problem: for i and then j, each position's span, and the intervals."""
        if self._lengths and self._lengths != (rows, columns):
            raise ValidationError(
                f"The ranges come from {self._lengths[0]} and {self._lengths[1]} labels, but the formula has "
                f"M = {rows} and N = {columns}. Expected one label for each i, and one for each j."
            )
        if self._reach[0] > rows or self._reach[1] > columns:
            raise ValidationError(
                f"The ranges are out of bounds: they stop at i = {self._reach[0]} and j = {self._reach[1]}, "
                f"but the formula has M = {rows} and N = {columns}."
            )
        xp = (framework_of(self._sides[0].edges) or NUMPY).namespace
        remembers = xp is np and not is_torch_compiling()
        if remembers and (last := self._last_tables)[0] == (rows, columns):
            return last[1]
        tables = []
        for side, length, other in ((self._sides[0], rows, columns), (self._sides[1], columns, rows)):
            passed = xp.searchsorted(side.edges, xp.arange(length, dtype="int32"), side="right")
            tables += [side.spans[passed], xp.clip(side.intervals, 0, other)]
        if remembers:
            self._last_tables = (rows, columns), tables
        return tables


def _from_sides(sides: Sequence[_Side], lengths: tuple[int, ...], reach: tuple[int, ...] = (0, 0)) -> Ranges:
    return Ranges.__new__(Ranges)._hold(sides, lengths, reach)


@_threads.once
def _register_pytree() -> None:
    import jax

    jax.tree_util.register_pytree_node(
        Ranges,
        lambda ranges: (ranges._sides, (ranges._lengths, ranges._reach)),
        lambda sizes, sides: _from_sides(sides, *sizes),
    )


def checked_ranges(ranges: Any) -> Ranges | None:
    if ranges is None or isinstance(ranges, Ranges):
        return ranges
    raise ValidationError(
        f"ranges is a {type(ranges).__name__}. Expected what kf.ranges_from_labels or kf.Ranges(*arrays) gives."
    )


def on_host(value: Any) -> Array:
    """A NumPy array, unless the value is traced."""
    framework = framework_of(value) or NUMPY
    if framework.is_traced(value):
        return value
    if framework is not NUMPY and framework.dtype(value) == "bfloat16":
        value = framework.cast(value, "float32")
    return np.asarray(framework.to_numpy(value))


def integers(name: str, value: Any) -> Array:
    array = on_host(value)
    if array.dtype.kind not in "iu" and (array.size or value is None):
        raise ValidationError(f"{name} is {'missing' if value is None else array.dtype}. Expected integers.")
    return array.astype("int64") if isinstance(array, np.ndarray) else array.astype(int)


def _namespace(arrays: Sequence[Array]) -> Any:
    frameworks: list[Framework] = [framework_of(array) or NUMPY for array in arrays]
    return next((framework for framework in frameworks if framework is not NUMPY), NUMPY).namespace


def ranges_from_labels(labels_i: Array, labels_j: Array, keep: Array | None = None) -> Ranges:
    """The pairs whose clusters interact, from labels (M,) and (N,) that are sorted and may be traced.

    Clusters a and b interact where the boolean `keep[a, b]` holds, or without it where a equals b.
    """
    keep = None if keep is None else on_host(keep)
    if keep is not None and (keep.ndim != 2 or keep.dtype != bool):
        raise ValidationError(f"keep is {keep.dtype} of shape {keep.shape}. Expected a boolean matrix.")
    counts = (None, None) if keep is None else keep.shape
    first, second = _labels("labels_i", labels_i, counts[0]), _labels("labels_j", labels_j, counts[1])
    xp = _namespace([first, second, keep])
    if keep is None:
        both = _equal_labels(xp, first, second), _equal_labels(xp, second, first)
    else:
        rows, columns = (_bounds(xp, each, xp.arange(n)) for each, n in zip((first, second), counts, strict=True))
        both = _kept(xp, rows, columns, keep), _kept(xp, columns, rows, keep.T)
    return _from_sides([_side(xp, each) for each in both], (len(first), len(second)))


def _labels(name: str, value: Any, count: int | None) -> Array:
    labels = integers(name, value)
    if labels.ndim != 1:
        raise ValidationError(f"{name} has shape {labels.shape}. Expected one axis. For a batch of labels, use vmap.")
    if isinstance(labels, np.ndarray) and labels.size:
        for at in np.flatnonzero(labels[1:] < labels[:-1])[:1]:
            raise ValidationError(
                f"{name} is not sorted: {labels[at + 1]} at position {at + 1} follows {labels[at]}. "
                "Sort the points by label first, with kf.sort_clusters."
            )
        if count is not None and not 0 <= labels[0] <= labels[-1] < count:
            raise ValidationError(
                f"{name} runs from {labels[0]} to {labels[-1]}, but keep has {count} clusters on that axis. "
                f"Expected labels from 0 to {count - 1}."
            )
    return labels


def _bounds(xp: Any, labels: Array, values: Array) -> Array:
    return xp.stack([xp.searchsorted(labels, values, side=side) for side in ("left", "right")], axis=-1)


def _equal_labels(xp: Any, own: Array, other: Array) -> _Rectangles:
    values = np.unique(own) if xp is np else own
    blocks, numbers = _bounds(xp, own, values), xp.arange(len(values))
    if xp is not np:
        # Nothing says how many clusters there are, so each point has a block, which is empty unless it comes first.
        blocks = xp.where((blocks[:, 0] == numbers)[:, None], blocks, 0)
    return _Rectangles(blocks, numbers, _bounds(xp, other, values))


def _kept(xp: Any, blocks: Array, others: Array, keep: Array) -> _Rectangles:
    if xp is np:
        owners, chosen = np.nonzero(keep)
        return _Rectangles(blocks, owners, others[chosen])
    owners = xp.repeat(xp.arange(len(blocks)), len(others))
    return _Rectangles(blocks, owners, xp.where(keep[..., None], others, 0).reshape(-1, 2))


def _listed(xp: Any, axis: str, blocks: Array, slices: Array, intervals: Array) -> _Rectangles:
    names = _NAMES[axis]
    blocks, intervals = (array.reshape(0, 2) if array.size == 0 else array for array in (blocks, intervals))
    if blocks.shape[1:] != (2,) or slices.shape != blocks.shape[:1] or intervals.shape[1:] != (2,):
        raise ValidationError(
            f"{', '.join(names)} have shapes {blocks.shape}, {slices.shape} and {intervals.shape}. "
            "Expected (C, 2), (C,) and (R, 2)."
        )
    owners = xp.searchsorted(slices, xp.arange(len(intervals)), side="right")
    if xp is np:
        if (np.diff(slices, prepend=0) < 0).any() or slices.max(initial=0) != len(intervals):
            raise ValidationError(f"{names[1]} must ascend from 0 to {len(intervals)}, the length of {names[2]}.")
        _check_disjoint(names[0], np.zeros(len(blocks), int), blocks)
        _check_disjoint(names[2], owners, intervals)
    return _Rectangles(blocks, owners, intervals)


def _check_disjoint(name: str, owners: Array, intervals: Array) -> None:
    starts, stops = intervals.T
    for at in np.flatnonzero((starts < 0) | (stops < starts) | (stops >= _PAST_THE_END))[:1]:
        raise ValidationError(
            f"{name}[{at}] is {intervals[at].tolist()}, which is out of bounds. Expected 0 <= start <= stop <= length."
        )
    order = np.lexsort((starts, owners))
    order = order[stops[order] > starts[order]]
    before, after = order[:-1], order[1:]
    for at in np.flatnonzero((owners[before] == owners[after]) & (starts[after] < stops[before]))[:1]:
        a, b = before[at], after[at]
        raise ValidationError(
            f"{name}[{a}] = {intervals[a].tolist()} and {name}[{b}] = {intervals[b].tolist()} overlap, "
            "so some pairs would count twice. Expected disjoint ranges."
        )


def _transposed(given: _Rectangles) -> _Rectangles:
    """The other axis is cut wherever an interval starts or stops."""
    cuts = np.unique(given.intervals)
    first, last = np.searchsorted(cuts, given.intervals.T)
    counts = last - first
    pieces = np.arange(counts.sum()) + np.repeat(last - counts.cumsum(), counts)
    return _Rectangles(np.stack([cuts[:-1], cuts[1:]], -1), pieces, given.blocks[np.repeat(given.owners, counts)])


def _corners(given: _Rectangles) -> tuple[Array, Array]:
    return given.blocks[given.owners], given.intervals


def _fingerprint(rows: Array, columns: Array) -> int:
    """A hash of a set of pairs that does not depend on how the set is cut into rectangles."""

    def measure(intervals: Array, odd: int) -> Array:
        mixed = intervals.astype("uint64") * np.uint64(odd)
        return np.diff((mixed ^ (mixed >> np.uint64(29))) * np.uint64(odd))

    return int((measure(rows, 0x9E3779B97F4A7C15) * measure(columns, 0xBF58476D1CE4E5B9)).sum())


def _furthest(*intervals: Array) -> int:
    return max(int(each.max(initial=0)) for each in intervals)


def _side(xp: Any, given: _Rectangles) -> _Side:
    blocks, owners, intervals = given
    count = len(blocks)
    # Empty intervals go to no block, so a row with a span has a column. The others ascend, as ties need.
    owners = xp.where(intervals[:, 1] > intervals[:, 0], owners, count)
    order = xp.lexsort((intervals[:, 0], owners))
    owners, intervals = owners[order], intervals[order]
    if xp is np and len(owners):
        # Longer intervals make fuller tiles.
        apart = (owners[1:] != owners[:-1]) | (intervals[1:, 0] != intervals[:-1, 1])
        opens, closes = np.append(True, apart), np.append(apart, True)
        owners, intervals = owners[opens], np.stack([intervals[opens, 0], intervals[closes, 1]], -1)
    spans = _bounds(xp, owners, xp.arange(count))

    blocks = xp.where(blocks[:, 1:] > blocks[:, :1], blocks, _PAST_THE_END)
    order = xp.argsort(blocks[:, 0])
    # What lies before, between and after the blocks has an empty span. No table is empty.
    nothing = xp.zeros((1, 2), spans.dtype)
    spans = xp.concatenate([nothing, xp.stack([spans[order], xp.zeros_like(spans)], axis=1).reshape(-1, 2)])
    tables = blocks[order].reshape(-1), spans, xp.concatenate([intervals, nothing])
    return _Side(*(table.astype("int32") for table in tables))
