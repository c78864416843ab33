"""`Ranges`: the block-sparse pattern of the pairs that a reduction computes.

Concrete arrays are checked and tidied on the host, once. Traced ones stand in for NumPy's, take the same steps in
`jax.numpy`, and keep what shows their errors. Every position that a kernel reads is in bounds by construction.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernfold._core import threads
from kernfold._core.errors import ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.arrays import ArrayLike, NumpyArray
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.formula.rectangles import (
    PAST_THE_END,
    Rectangles,
    Side,
    bounds,
    corners,
    fingerprint,
    other_side,
    side,
)
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of

if TYPE_CHECKING:
    from kernfold._pairwise.formula.traced_ranges import Poison, Unchecked

    # What shows the errors of traced ranges. Concrete ones have been checked, and have None.
    _Errors = Poison | Unchecked | None

_Lengths = tuple[int, ...]

_NAMES = {"i": ("ranges_i", "slices_i", "redranges_j"), "j": ("ranges_j", "slices_j", "redranges_i")}


class Ranges:
    """A block-sparse pattern of pairs (i, j), in PyKeOps's format. `ranges_from_labels` is the easy way to make one.

    Parameters
    ----------
    ranges_i, slices_i, redranges_j : integer arrays (C, 2), (C,) and (R, 2)
        The rows `ranges_i[c]` meet the columns in `redranges_j[slices_i[c - 1] : slices_i[c]]`. Each entry of
        either is (start, stop).
    ranges_j, slices_j, redranges_i : integer arrays, optional
        The same pairs, by blocks of columns. They are derived if left out, unless the arrays are traced.
    """

    def __init__(
        self,
        ranges_i: ArrayLike,
        slices_i: ArrayLike,
        redranges_j: ArrayLike,
        ranges_j: ArrayLike | None = None,
        slices_j: ArrayLike | None = None,
        redranges_i: ArrayLike | None = None,
    ) -> None:
        given: list[ArrayLike | None] = [ranges_i, slices_i, redranges_j]
        if any(array is not None for array in (ranges_j, slices_j, redranges_i)):
            given += [ranges_j, slices_j, redranges_i]
        arrays = [integers(*both) for both in zip(_NAMES["i"] + _NAMES["j"], given, strict=False)]
        xp = _namespace(arrays)
        if xp is not np and len(arrays) == 3:
            raise ValidationError("Traced ranges need all six arrays. Add ranges_j, slices_j and redranges_i.")
        if xp is not np:
            arrays = [xp.asarray(array.clip(-(array.dtype.kind == "i"), PAST_THE_END), "int32") for array in arrays]
        by_rows = _listed(xp, "i", *arrays[:3])
        if len(arrays) == 3:
            reach = _furthest(by_rows.blocks), _furthest(by_rows.intervals)
            self._hold((side(np, by_rows), other_side(by_rows)), (), reach)
            return
        by_columns = _listed(xp, "j", *arrays[3:])
        sides = side(xp, by_rows), side(xp, by_columns)
        if xp is not np:
            from kernfold._pairwise.formula.traced_ranges import Unchecked

            self._hold(sides, (), (0, 0), Unchecked.of((by_rows, by_columns), (arrays[1], arrays[4])))
        elif fingerprint(*corners(by_rows)) == fingerprint(*corners(by_columns)[::-1]):
            reach = _furthest(by_rows.blocks, by_columns.intervals), _furthest(by_columns.blocks, by_rows.intervals)
            self._hold(sides, (), reach)
        else:
            raise ValidationError(
                "ranges_j, slices_j and redranges_i list other pairs than ranges_i, slices_i and redranges_j. "
                "Leave them out, and they are derived."
            )

    def _hold(self, sides: Sequence[Side], lengths: _Lengths, reach: _Lengths, errors: _Errors = None) -> Ranges:
        self._sides, self._errors = tuple(sides), errors
        # M and N if labels fix them, and otherwise the least that they can be.
        self._lengths, self._reach = lengths, reach
        self._last_tables: tuple[tuple[int, int], list[NumpyArray]] = ((-1, -1), [])
        if "jax" in sys.modules:
            _register_pytree()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_sides, (self._sides, self._lengths, self._reach, self._errors)

    @property
    def T(self) -> Ranges:  # noqa: N802
        """The same blocks, with i and j exchanged."""
        errors = self._errors and self._errors.transposed()
        return _from_sides(self._sides[::-1], self._lengths[::-1], self._reach[::-1], errors)

    def __repr__(self) -> str:
        return f"<Ranges of {' by '.join(map(str, self._lengths))} points>" if self._lengths else "<Ranges>"

    def _tables(self, rows: int, columns: int) -> list[NumpyArray]:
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
        for own, length, other in ((self._sides[0], rows, columns), (self._sides[1], columns, rows)):
            passed = xp.searchsorted(own.edges, xp.arange(length, dtype="int32"), side="right")
            tables += [own.spans[passed], xp.clip(own.intervals, 0, other)]
        if remembers:
            self._last_tables = (rows, columns), tables
        return tables


def _from_sides(sides: Sequence[Side], lengths: _Lengths, reach: _Lengths, errors: _Errors) -> Ranges:
    return Ranges.__new__(Ranges)._hold(sides, lengths, reach, errors)


@threads.once
def _register_pytree() -> None:
    import jax

    jax.tree_util.register_pytree_node(
        Ranges,
        lambda ranges: ((ranges._sides, ranges._errors), (ranges._lengths, ranges._reach)),
        lambda sizes, held: _from_sides(held[0], sizes[0], sizes[1], held[1]),
    )


def checked_ranges(ranges: Any) -> Ranges | None:
    if ranges is None or isinstance(ranges, Ranges):
        return ranges
    raise ValidationError(
        f"ranges is a {type(ranges).__name__}. Expected what kf.ranges_from_labels or kf.Ranges(*arrays) gives."
    )


def on_host(name: str, value: Any) -> NumpyArray:
    """A NumPy array, unless the value is traced."""
    value = plain(name, value)
    framework = framework_of(value) or NUMPY
    if framework.is_traced(value):
        return framework.gathered(value)
    if framework is not NUMPY and framework.dtype(value) == "bfloat16":
        value = framework.cast(value, "float32")
    try:
        return np.asarray(framework.to_numpy(value))
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValidationError(
            f"{name} cannot be read on the host: {error}. Expected an array with values. Under PyTorch, make ranges "
            "and labels outside vmap and the other transformations."
        ) from error


def integers(name: str, value: Any) -> NumpyArray:
    """The widest signed integers, or else the widest unsigned ones where those would wrap."""
    array = on_host(name, value)
    if array.dtype.kind not in "iu" and (array.size or value is None):
        raise ValidationError(f"{name} is {'missing' if value is None else array.dtype}. Expected integers.")
    if isinstance(array, np.ndarray):
        return array.astype("uint64" if array.max(initial=0) >= 2**63 else "int64")
    return array if array.dtype == f"u{(framework_of(array) or NUMPY).widest_int()}" else array.astype(int)


def held_by(dtype: Any, name: str, array: NumpyArray) -> NumpyArray:
    """A NumPy array of integers as `dtype`, to meet traced arrays."""
    limits = np.iinfo(dtype)
    if array.size and not limits.min <= int(array.min()) <= int(array.max()) <= limits.max:
        raise ValidationError(
            f"{name} runs from {array.min()} to {array.max()}, but the traced arrays beside it make it {dtype}. "
            "Set jax_enable_x64, or number the labels from 0."
        )
    return array.astype(dtype)


def _namespace(arrays: Sequence[object]) -> Any:
    return next((each for each in map(framework_of, arrays) if each and each is not NUMPY), NUMPY).namespace


def ranges_from_labels(labels_i: ArrayLike, labels_j: ArrayLike, keep: ArrayLike | None = None) -> Ranges:
    """Make the `Ranges` of the pairs whose clusters interact, from sorted integer labels (M,) and (N,).

    Clusters a and b interact where the boolean matrix `keep[a, b]` holds, or without it where a equals b. JAX may trace
    all three arrays.

    >>> import kernfold as kf
    >>> ranges = kf.ranges_from_labels([0, 1], [0, 0, 1])
    >>> (kf.Vi([1.0, 1.0]) * kf.Vj([1.0, 2.0, 4.0])).sum(over="j", ranges=ranges).tolist()
    [[3.0], [4.0]]
    """
    keep = None if keep is None else on_host("keep", keep)
    if keep is not None and (keep.ndim != 2 or keep.dtype != bool):
        raise ValidationError(f"keep is {keep.dtype} of shape {keep.shape}. Expected a boolean matrix.")
    counts = (None, None) if keep is None else keep.shape
    first, second = _labels("labels_i", labels_i, counts[0]), _labels("labels_j", labels_j, counts[1])
    xp = _namespace([first, second, keep])
    errors = None
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        from kernfold._pairwise.formula.traced_ranges import Poison

        errors = Poison.of_labels((first, second), counts)
    if keep is None:
        first, second = _comparable(first, second)
        both = _equal_labels(xp, first, second), _equal_labels(xp, second, first)
    else:
        rows, columns = (bounds(xp, each, xp.arange(n)) for each, n in zip((first, second), counts, strict=True))
        both = _kept(xp, rows, columns, keep), _kept(xp, columns, rows, keep.T)
    return _from_sides([side(xp, each) for each in both], (len(first), len(second)), (0, 0), errors)


def _comparable(first: NumpyArray, second: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """Bring labels to one dtype, since signed and unsigned integers would meet as floats."""
    traced = [labels.dtype for labels in (first, second) if not isinstance(labels, np.ndarray)]
    if not traced:
        return (first, second) if first.dtype == second.dtype else (first.astype(object), second.astype(object))
    if traced[0] != traced[-1]:
        raise ValidationError(f"The traced labels are {traced[0]} and {traced[1]}. Convert them to one dtype.")
    first, second = (
        held_by(traced[0], name, labels) if isinstance(labels, np.ndarray) else labels
        for name, labels in (("labels_i", first), ("labels_j", second))
    )
    return first, second


def _labels(name: str, value: Any, count: int | None) -> NumpyArray:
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


def _equal_labels(xp: Any, own: NumpyArray, other: NumpyArray) -> Rectangles:
    values = np.unique(own) if xp is np else own
    blocks, numbers = bounds(xp, own, values), xp.arange(len(values))
    if xp is not np:
        # Nothing says how many clusters there are, so each point has a block, which is empty unless it comes first.
        blocks = xp.where((blocks[:, 0] == numbers)[:, None], blocks, 0)
    return Rectangles(blocks, numbers, bounds(xp, other, values))


def _kept(xp: Any, blocks: NumpyArray, others: NumpyArray, keep: NumpyArray) -> Rectangles:
    if xp is np:
        owners, chosen = np.nonzero(keep)
        return Rectangles(blocks, owners, others[chosen])
    owners = xp.repeat(xp.arange(len(blocks)), len(others))
    return Rectangles(blocks, owners, xp.where(keep[..., None], others, 0).reshape(-1, 2))


def _listed(xp: Any, axis: str, blocks: NumpyArray, slices: NumpyArray, intervals: NumpyArray) -> Rectangles:
    names = _NAMES[axis]
    blocks, intervals = (array.reshape(0, 2) if array.size == 0 else array for array in (blocks, intervals))
    if blocks.shape[1:] != (2,) or slices.shape != blocks.shape[:1] or intervals.shape[1:] != (2,):
        raise ValidationError(
            f"{', '.join(names)} have shapes {blocks.shape}, {slices.shape} and {intervals.shape}. "
            "Expected (C, 2), (C,) and (R, 2)."
        )
    owners = xp.searchsorted(slices, xp.arange(len(intervals)), side="right")
    if xp is np:
        if (slices[1:] < slices[:-1]).any() or slices.min(initial=0) < 0 or slices.max(initial=0) != len(intervals):
            raise ValidationError(f"{names[1]} must ascend from 0 to {len(intervals)}, the length of {names[2]}.")
        _check_disjoint(names[0], np.zeros(len(blocks), int), blocks)
        _check_disjoint(names[2], owners, intervals)
    return Rectangles(blocks, owners, intervals)


def _check_disjoint(name: str, owners: NumpyArray, intervals: NumpyArray) -> None:
    starts, stops = intervals.T
    for at in np.flatnonzero((starts < 0) | (stops < starts) | (stops >= PAST_THE_END))[:1]:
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


def _furthest(*intervals: NumpyArray) -> int:
    return max(int(each.max(initial=0)) for each in intervals)
