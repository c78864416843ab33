"""A derivative of a selection, for any backend: gather the chosen pairs, and run what `chosen.gathering` made of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.bands import in_bands, kernel_for
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems.chosen import Gathering, gathering

# The numbers that are gathered at once.
_BAND_ON_CPU, _BAND_ELSEWHERE = 1 << 22, 1 << 26
# Moving a number takes about as long as so many operations.
_MOVE = 8
# If more rows than this may choose one column, their terms are added in float64.
_MAX_PLAIN_SUM = 1024


def build(backend: FormulaBackend, job: Job, sizes: Sizes) -> FormulaKernel | None:
    """The kernel, unless a pass over all pairs is quicker, as when each of many components chooses among a few."""
    if backend.visits_every_pair or not ((plan := gathering(job.problem)) and sizes.rows and sizes.columns):
        return None
    slots = sum(job.problem.operands[at].dim for at, _ in plan.choices)
    dense = backend.cost(job) * (sizes.rows if plan.scatters else sizes.columns)
    fused = backend.sums_of_chosen(job._replace(problem=plan.terms), slots, plan.scatters)
    moved = min(_width(plan), _MOVE) if fused else _width(plan)
    return _Gathered(backend, job, plan, fused) if slots * (_MOVE * moved + plan.pairs.cost) <= dense else None


def _width(plan: Gathering) -> int:
    """The numbers that are stored for each chosen pair."""
    gathered = [
        node for node, (_, is_gathered) in zip(plan.pairs.operands[3:], plan.sources, strict=True) if is_gathered
    ]
    return 1 + sum(node.dim for node in (*gathered, *plan.pairs.results * plan.scatters))


def _flat(arrays: Arrays, chosen: Any, batch: Sequence[int], length: int) -> AnyArray:
    """The positions in a flattened array (*batch, length). A slot that chose nothing gets the first of its entry."""
    if (entries := math.prod(batch)) == 1:
        return chosen.clip(min=0)
    entry = arrays.arange(entries, chosen).reshape(*batch, 1, 1)
    return (entry if entries * length < 2**31 else arrays.cast(entry, "int64")) * length + chosen.clip(min=0)


class _Gathered(FormulaKernel):
    is_tuned = False

    def __init__(self, backend: FormulaBackend, job: Job, plan: Gathering, fused: FormulaKernel | None) -> None:
        self._job, self._plan, self.takes_halves = job, plan, job.problem.uncast
        self._is_fused = fused is not None
        self._pairs = fused or kernel_for(backend, job, plan.pairs, added_axes=plan.scatters)
        are_sums = plan.results.results == plan.results.operands[len(job.problem.operands) :]
        is_plain = are_sums or not (plan.scatters or fused)
        self._results = None if is_plain else kernel_for(backend, job, plan.results)

    @property
    def source(self) -> str:
        return self._pairs.source

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        plan, xp, like = self._plan, arrays.namespace, operands[0]
        rows, columns = (sizes.columns, sizes.rows) if plan.scatters else sizes[1:]
        choices = [operands[at] if origin is None else operands[at] - operands[origin] for at, origin in plan.choices]
        chosen = xp.concatenate([xp.broadcast_to(each, (*sizes.batch, *each.shape[-2:])) for each in choices], axis=-1)
        if self._is_fused:
            sources = plan.terms.widened(arrays, [operands[at] for at, _ in plan.sources], self._pairs.takes_halves)
            sums = self._pairs.run(arrays, [*sources, arrays.cast(chosen, "int32")], Sizes(sizes.batch, rows, columns))
            return self._finished(arrays, operands, sums, sizes)
        chosen = xp.where(chosen < columns, chosen, -1)
        # A band's scatter fills an array of all the columns, so it is worth as many pairs.
        budget = _BAND_ON_CPU if self._job.target.platform == "cpu" else _BAND_ELSEWHERE
        height = max(budget // _width(plan) // math.prod(sizes.batch), columns * plan.scatters) // chosen.shape[-1] + 1

        def band(at: Any) -> Sequence[AnyArray]:
            return self._band(arrays, operands, chosen[..., at, :], at, rows)

        if not plan.scatters:
            return band(slice(None)) if height >= rows else in_bands(arrays, band, rows, height, -2, like)
        return self._finished(arrays, operands, self._scattered(arrays, operands, chosen, columns, height), sizes)

    def _finished(
        self, arrays: Arrays, operands: Sequence[AnyArray], sums: Sequence[AnyArray], sizes: Sizes
    ) -> Sequence[AnyArray]:
        if self._results is None:
            return sums
        given = self._plan.results.widened(arrays, [*operands, *sums], self._results.takes_halves)
        return self._results.run(arrays, given, sizes)

    def _band(
        self, arrays: Arrays, operands: Sequence[AnyArray], chosen: Any, at: Any, rows: int
    ) -> Sequence[AnyArray]:
        """The results of `pairs` for the rows `at`, which have `chosen` these columns."""
        plan, (*batch, height, slots) = self._plan, chosen.shape
        chosen = chosen.swapaxes(-1, -2) if plan.scatters else chosen
        given = [
            chosen[..., None],
            arrays.arange(slots if plan.scatters else 1, chosen),
            arrays.arange(rows, chosen)[at],
        ]
        given[1:] = given[1][:, None] if plan.scatters else given[1], given[2][:, None]
        for node, (position, is_gathered) in zip(plan.pairs.operands[3:], plan.sources, strict=True):
            array, layout = operands[position], node.attr.layout
            if is_gathered:
                places = _flat(arrays, chosen, array.shape[:-2], array.shape[-2])
                array = arrays.take(array.reshape(-1, node.dim), places)
            elif layout == "i":
                array = array[..., None, at, :] if plan.scatters else array[..., at, :]
            elif plan.scatters and node.attr.batch(array.shape):
                array = array[..., None, :]
            # Points of 16 bits are widened only now.
            given.append(arrays.cast(array, node.dtype) if position in self.takes_halves else array)
        sizes = Sizes((*batch, slots), height, 1) if plan.scatters else Sizes(tuple(batch), height, slots)
        return self._pairs.run(arrays, given, sizes)

    def _scattered(
        self, arrays: Arrays, operands: Sequence[AnyArray], chosen: Any, columns: int, height: int
    ) -> list[AnyArray]:
        """For each fold, the sums of its terms by the column that was chosen."""
        (*batch, rows, _), xp, terms = chosen.shape, arrays.namespace, self._plan.pairs.results
        entries, count, platform = math.prod(batch), ceil_div(rows, height), self._job.target.platform
        numerics, height = self._job.numerics, ceil_div(rows, count)
        is_long = rows > _MAX_PLAIN_SUM or numerics.acc_dtype == "float64" or numerics.sum_scheme == "kahan"
        # JAX's other platforms add in a tree, which needs no more digits.
        has_doubles = platform == "cpu" or (platform in ("cuda", "rocm") and self._job.target.framework != "JAX")
        dtypes = ["float64" if is_long and has_doubles else term.dtype for term in terms]

        def sums(own: Any, at: Any) -> list[AnyArray]:
            places = _flat(arrays, own.swapaxes(-1, -2), batch, columns).reshape(-1)
            return [
                arrays.sum_at(arrays.cast(each, dtype).reshape(len(places), -1), places, entries * columns, platform)
                for each, dtype in zip(self._band(arrays, operands, own, at, rows), dtypes, strict=True)
            ]

        def step(totals: Sequence[AnyArray], band: Any) -> tuple[Sequence[AnyArray], Sequence[AnyArray]]:
            at: Any = arrays.arange(height, chosen) + band * height
            own = xp.where(at[:, None] < rows, chosen[..., at.clip(max=rows - 1), :], -1)
            return [total + new for total, new in zip(totals, sums(own, at.clip(max=rows - 1)), strict=True)], ()

        if count == 1:
            totals = sums(chosen, slice(None))
        else:
            zero = arrays.arange(1, chosen)
            totals = [
                xp.broadcast_to(arrays.cast(zero, dtype), (entries * columns, term.dim))
                for term, dtype in zip(terms, dtypes, strict=True)
            ]
            totals, _ = arrays.scan(step, totals, count)
        return [
            arrays.cast(total, term.dtype).reshape(*batch, columns, -1)
            for total, term in zip(totals, terms, strict=True)
        ]
