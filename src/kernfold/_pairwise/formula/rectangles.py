"""Sets of pairs as lists of rectangles, and the tables from which a kernel reads them.

`xp` is NumPy, or `jax.numpy` for traced arrays, whose lists keep their length whatever they hold.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import NumpyArray

PAST_THE_END = 2**31 - 1
GOLDEN = 0x9E3779B97F4A7C15
# A derived table with more edges than this for each given rectangle is built with shared lists instead.
_MAX_GROWTH = 16


class Rectangles(NamedTuple):
    """Each interval of the other axis belongs to the block that `owners` names. Both are (start, stop)."""

    blocks: NumpyArray
    owners: NumpyArray
    intervals: NumpyArray


class Side(NamedTuple):
    """For one axis: the position that follows n of the `edges` meets intervals[slice(*spans[n])]."""

    edges: NumpyArray
    spans: NumpyArray
    intervals: NumpyArray


def bounds(xp: Any, labels: NumpyArray, values: NumpyArray) -> NumpyArray:
    return xp.stack([xp.searchsorted(labels, values, side=side) for side in ("left", "right")], axis=-1)


def corners(given: Rectangles) -> tuple[NumpyArray, NumpyArray]:
    return given.blocks[given.owners], given.intervals


def measure(intervals: NumpyArray, odd: int, bits: int) -> NumpyArray:
    """A hash of each (start, stop). Those of neighbours add up to that of their union."""
    word = np.dtype(f"uint{bits}").type
    mixed = intervals.astype(word) * word(odd >> 64 - bits | 1)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> word(bits // 2 - 3))) * word(odd >> 64 - bits | 1)
    return mixed[..., 1] - mixed[..., 0]


def fingerprint(rows: NumpyArray, columns: NumpyArray) -> int:
    """A hash of a set of pairs that does not depend on how the set is cut into rectangles."""
    return int((measure(rows, GOLDEN, 64) * measure(columns, 0xBF58476D1CE4E5B9, 64)).sum())


def side(xp: Any, given: Rectangles) -> Side:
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
    return _tabled(xp, blocks, bounds(xp, owners, xp.arange(count)), intervals)


def _tabled(xp: Any, blocks: NumpyArray, spans: NumpyArray, intervals: NumpyArray) -> Side:
    blocks = xp.where(blocks[:, 1:] > blocks[:, :1], blocks, PAST_THE_END)
    order = xp.argsort(blocks[:, 0])
    # What lies before, between and after the blocks has an empty span. No table is empty.
    nothing = xp.zeros((1, 2), spans.dtype)
    spans = xp.concatenate([nothing, xp.stack([spans[order], xp.zeros_like(spans)], axis=1).reshape(-1, 2)])
    tables = blocks[order].reshape(-1), spans, xp.concatenate([intervals, nothing])
    return Side(*(table.astype("int32") for table in tables))


def other_side(given: Rectangles) -> Side:
    """The table of the other axis, which is cut into pieces wherever an interval starts or stops."""
    rows, columns = corners(given)
    holds_pairs = (rows[:, 1] > rows[:, 0]) & (columns[:, 1] > columns[:, 0])
    rows, columns = rows[holds_pairs], columns[holds_pairs]
    cuts = np.unique(columns)
    pieces, covered = np.stack([cuts[:-1], cuts[1:]], -1), np.searchsorted(cuts, columns)
    edges = _edges(rows, covered)
    if edges[2].sum() > _MAX_GROWTH * len(rows):
        # Blocks with gaps between them do not merge, but pieces that meet consecutive ones can share one list.
        blocks, ranks = np.unique(rows, axis=0, return_inverse=True)
        owners, spans = _runs(*_edges(ranks.reshape(-1, 1) + np.arange(2), covered))
        if len(np.unique(owners)) == len(owners) == len(np.unique(spans, axis=0)):
            return _tabled(np, pieces[owners], spans, blocks)
    return side(np, Rectangles(pieces, *_runs(*edges)))


def _edges(rows: NumpyArray, covered: NumpyArray) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Where the union of the rectangles starts or stops along the rows: a row, the first piece, and how many.

    An edge that two rectangles share cancels.
    """
    row, piece = np.repeat(rows, 2), np.tile(covered, 2).ravel()
    order = np.lexsort((piece, row))
    level = np.tile([1, -1, -1, 1], len(rows))[order].cumsum()
    return row[order], piece[order], np.diff(piece[order], append=0) * (level != 0)


def _runs(row: NumpyArray, first: NumpyArray, counts: NumpyArray) -> tuple[NumpyArray, NumpyArray]:
    """The pieces, each once for each of the longest intervals of rows that meet it, and those intervals."""
    pieces = np.arange(counts.sum()) + np.repeat(first + counts - counts.cumsum(), counts)
    order = pieces.argsort(stable=True)
    return pieces[order[::2]], np.repeat(row, counts)[order].reshape(-1, 2)
