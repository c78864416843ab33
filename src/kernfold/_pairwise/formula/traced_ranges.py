"""Errors in ranges that JAX traces. They cannot raise, so the rows and columns that they affect become NaN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kernfold._core.jax.mesh import with_common_varying_axes
from kernfold._pairwise.formula.rectangles import GOLDEN, corners, measure


class Poison(NamedTuple):
    """Boolean masks, (M,) and (N,), of the rows and the columns whose pairs an error has changed."""

    i: jax.Array
    j: jax.Array

    @staticmethod
    def of_labels(labels: Sequence[Any], counts: Sequence[int | None]) -> Poison:
        unsorted = jnp.stack([(each[1:] < each[:-1]).any() for each in labels]).any()
        rows, columns = (
            jnp.zeros(len(each), bool) if count is None else (each < 0) | (each >= count)
            for each, count in zip(labels, counts, strict=True)
        )
        # A label outside `keep` might have met anything on the other axis.
        return Poison(unsorted | rows | columns.any(), unsorted | columns | rows.any())

    def transposed(self) -> Poison:
        return Poison(self.j, self.i)

    def poison(self, tables: Sequence[Any]) -> Poison:
        return self

    def _along(self, axis: str) -> jax.Array:
        """The mask of "i" or "j" as a column. For anything else, whether there is any error."""
        return getattr(self, axis)[:, None] if axis in self._fields else self.i.any() | self.j.any()

    def result(self, array: Any, axis: str, is_index: bool = False) -> jax.Array:
        """Poison the rows of `array`. An index becomes -1, and another integer the least of its dtype."""
        mask = self._along(axis)
        if jnp.issubdtype(array.dtype, jnp.floating):
            # A product, so that the cotangent is NaN too.
            return _nan_where(mask, array.dtype) * array
        return jnp.where(mask, jnp.asarray(-1 if is_index else np.iinfo(array.dtype).min, array.dtype), array)

    def operand(self, array: Any, axis: str) -> Any:
        """Poison the derivative alone, since no cotangent would reach `array` through a pair that was lost."""
        if not isinstance(array, jax.core.Tracer) or array.dtype.kind != "f":
            return array
        return _scale_tangent(*with_common_varying_axes([array, _nan_where(self._along(axis), array.dtype)]))


def _nan_where(mask: jax.Array, dtype: Any) -> jax.Array:
    return jnp.where(mask, np.nan, 1).astype(dtype)


_scale_tangent = jax.custom_jvp(lambda operand, factor: operand)
_scale_tangent.defjvp(lambda primals, tangents: (_scale_tangent(*primals), tangents[0] * primals[1]))


class Unchecked(NamedTuple):
    """The rectangles as each half of the six arrays lists them. They are checked once a call gives M and N."""

    halves: tuple[tuple[Any, ...], ...]
    has_bad_slices: jax.Array

    @staticmethod
    def of(halves: Sequence[Any], slices: Sequence[Any]) -> Unchecked:
        # Intervals after the last slice are padding, and go to an empty block.
        padded = [half._replace(blocks=jnp.pad(half.blocks, ((0, 1), (0, 0)))) for half in halves]
        steps = [jnp.diff(own, prepend=0, append=len(half.intervals)) for own, half in zip(slices, halves, strict=True)]
        return Unchecked((corners(padded[0]), corners(padded[1])[::-1]), (jnp.concatenate(steps) < 0).any())

    def transposed(self) -> Unchecked:
        return Unchecked(tuple(half[::-1] for half in self.halves), self.has_bad_slices)

    def poison(self, tables: Sequence[Any]) -> Poison:
        return Poison(self._differs(*tables[:2]), self.transposed()._differs(*tables[2:]))

    def _differs(self, spans: Any, intervals: Any) -> jax.Array:
        """Whether each row meets a column twice, or other columns than either half lists for it."""

        def over_span(values: Any, skipped: int) -> jax.Array:
            totals = jnp.pad(values.cumsum(dtype="uint32"), (1, 0))
            return totals[spans[:, 1]] - totals[jnp.minimum(spans[:, 0] + skipped, spans[:, 1])]

        length, checksum = len(spans), over_span(measure(intervals, GOLDEN, 32), 0)
        found = self.has_bad_slices | (over_span(intervals[:, 0] < jnp.roll(intervals[:, 1], 1), 1) > 0)
        for rows, columns in self.halves:
            # Rows that do not exist poison the rest of their block.
            amounts = measure(columns, GOLDEN, 32) * (1 + (rows != rows.clip(0, length)).any(-1)).astype("uint32")
            starts, stops = rows.clip(0, length).T
            changes = jnp.zeros(length + 1, "uint32").at[starts].add(amounts).at[stops].add(-amounts)
            found = found | (changes.cumsum(dtype="uint32")[:length] != checksum)
        return found
