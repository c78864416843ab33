"""What traced ranges carry to show their mistakes, since they cannot raise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from kernfold._core.runtime.arrays import Array
from kernfold._pairwise.formula.rectangles import GOLDEN, Rectangles, corners, measure


class Marked(NamedTuple):
    """What is wrong with labels."""

    rows: Array
    columns: Array

    @staticmethod
    def of(xp: Any, labels: Sequence[Array], counts: Sequence[int | None]) -> Marked:
        unsorted = xp.stack([(each[1:] < each[:-1]).any() for each in labels]).any()
        rows, columns = (
            xp.zeros(len(each), bool) if count is None else (each < 0) | (each >= count)
            for each, count in zip(labels, counts, strict=True)
        )
        # A label outside `keep` might have met anything on the other axis.
        return Marked(unsorted | rows | columns.any(), unsorted | columns | rows.any())

    def transposed(self) -> Marked:
        return Marked(self.columns, self.rows)

    def touched(self, tables: Sequence[Array]) -> dict[str, Array]:
        return {"i": self.rows, "j": self.columns}


class Listed(NamedTuple):
    """The rectangles as each half of the six arrays lists them, by their rows and their columns."""

    halves: tuple[tuple[Array, ...], ...]
    unreadable: Array

    @staticmethod
    def of(xp: Any, halves: Sequence[Rectangles], slices: Sequence[Array]) -> Listed:
        # Intervals after the last slice are padding, and go to an empty block.
        padded = [half._replace(blocks=xp.pad(half.blocks, ((0, 1), (0, 0)))) for half in halves]
        steps = [xp.diff(own, prepend=0, append=len(half.intervals)) for own, half in zip(slices, halves, strict=True)]
        return Listed((corners(padded[0]), corners(padded[1])[::-1]), (xp.concatenate(steps) < 0).any())

    def transposed(self) -> Listed:
        return Listed(tuple(half[::-1] for half in self.halves), self.unreadable)

    def touched(self, tables: Sequence[Array]) -> dict[str, Array]:
        return {"i": self._differs(*tables[:2]), "j": self.transposed()._differs(*tables[2:])}

    def _differs(self, spans: Array, intervals: Array) -> Array:
        """Whether each row visits a column twice, or other columns than either half lists for it."""
        import jax.numpy as jnp

        def over_span(values: Array, skipped: int) -> Array:
            totals = jnp.pad(values.cumsum(dtype="uint32"), (1, 0))
            return totals[spans[:, 1]] - totals[jnp.minimum(spans[:, 0] + skipped, spans[:, 1])]

        length, visited = len(spans), over_span(measure(intervals, GOLDEN, 32), 0)
        found = self.unreadable | (over_span(intervals[:, 0] < jnp.roll(intervals[:, 1], 1), 1) > 0)
        for rows, columns in self.halves:
            # Rows that do not exist spoil the rest of their block.
            amounts = measure(columns, GOLDEN, 32) * (1 + (rows != rows.clip(0, length)).any(-1)).astype("uint32")
            starts, stops = rows.clip(0, length).T
            changes = jnp.zeros(length + 1, "uint32").at[starts].add(amounts).at[stops].add(-amounts)
            found = found | (changes.cumsum(dtype="uint32")[:length] != visited)
        return found
