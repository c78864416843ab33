"""Mistakes in traced ranges cannot raise. The rows and columns that they touch become NaN."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernfold._formula.rectangles import GOLDEN, Rectangles, corners, measure
from kernfold._frameworks.base import Builder
from kernfold._runtime.arrays import Array

if TYPE_CHECKING:
    from kernfold._formula.call import Prepared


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


def folded(call: Prepared, build: Builder) -> Sequence[Array]:
    """The results of a call's fold, with NaN in the rows that a mistake in its ranges touches."""
    if (touched := _touched(call)) is None:
        return call.framework.fold(build, call.request, call.overrides, call.operands)
    results = call.framework.fold(build, call.request, call.overrides, _guarded(call, touched))
    spec = call.program.spec
    rows = touched["i" if spec.over == "j" else "j"]
    spoiled = [_spoiled(result, rows, is_index=at > 0) for at, result in zip(spec.wanted, results, strict=False)]
    return [*spoiled, *results[len(spoiled) :]]


def for_a_solve(call: Prepared, unknown: int) -> Sequence[Array]:
    """The operands. Every entry of a solution depends on every pair, so a mistake makes the whole right side NaN."""
    if (touched := _touched(call)) is None:
        return call.operands
    operands = _guarded(call, touched)
    operands[unknown] = _spoiled(operands[unknown], _anywhere(touched)[None])
    return operands


def _touched(call: Prepared) -> dict[str, Array] | None:
    """For "i" and "j", the positions whose pairs a mistake has changed."""
    ranges = call.program.spec.ranges
    if ranges is None or ranges._evidence is None:
        return None
    return ranges._evidence.touched(ranges._tables(*call.shape[-2:]))


def _spoiled(result: Array, touched: Array, is_index: bool = False) -> Array:
    """(..., rows, dim) with NaN in these rows. An index becomes -1, and another integer the least that there is."""
    import jax.numpy as jnp

    if jnp.issubdtype(result.dtype, jnp.floating):
        # A product, so that the cotangent is NaN too.
        return _factor(touched, result.dtype)[..., None] * result
    return jnp.where(
        touched[..., None], jnp.asarray(-1 if is_index else np.iinfo(result.dtype).min, result.dtype), result
    )


def _guarded(call: Prepared, touched: Mapping[str, Array]) -> list[Array]:
    """The operands, with NaN derivatives where they are touched. No cotangent would reach them through a lost pair."""
    operands = list(call.operands)
    for at, (operand, (layout, *_)) in enumerate(zip(call.operands, call.request[2], strict=True)):
        if call.framework.is_traced(operand) and operand.dtype.kind == "f":
            own = touched[layout][:, None] if layout in touched else _anywhere(touched)
            operands[at] = _scaling_tangents()(*call.framework.aligned([operand, _factor(own, operand.dtype)]))
    return operands


def _anywhere(touched: Mapping[str, Array]) -> Array:
    return touched["i"].any() | touched["j"].any()


def _factor(touched: Array, dtype: Any) -> Array:
    import jax.numpy as jnp

    return jnp.where(touched, np.nan, 1).astype(dtype)


@functools.cache
def _scaling_tangents() -> Callable[[Array, Array], Array]:
    import jax

    same = jax.custom_jvp(lambda operand, factor: operand)
    same.defjvp(lambda primals, tangents: (same(*primals), tangents[0] * primals[1]))
    return same
