"""The second pass of split-K: merge each row's partial states in order, and compute the results from them.

    out[i] = G(x[i], partial[i, 0] ⊕ partial[i, 1] ⊕ ...)

If the fast arithmetic may have overflowed or underflowed in a row, that row falls back to the formula as written. A
problem without a fold has this pass alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kernfold._core.codegen.simd import STEP, SimdWriter, Transposing
from kernfold._core.codegen.vectors import Component, Place, Stored, assign, long
from kernfold._core.codegen.writer import int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.problems.folds import parts
from kernfold._pairwise.problems.numerics import HAS_COLUMNS
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.template.emitter import Bindings, Emitter
from kernfold._pairwise.template.layout import FALLBACK_ROLES

_SPLITS_IN_A_GROUP = 32


class Epilogue(Emitter):
    def finish(self) -> None:
        writer, rows = self.writer, self.tiling.rows
        row_block, r = writer.block // rows, writer.block % rows
        self.batch = row_block // self.row_blocks
        row = self._row(row_block, r)

        def unit(split: Node) -> Node:
            return long(row_block * self.splits + split) * rows + long(r)

        merged = {fold: self._read(self._merged(fold, unit)) for fold in self.folds}
        for fold in self.layout.lists:
            whole = self._list(fold, unit(int32(0)))
            with writer.count(self.splits) as split:
                whole.absorb(self._totals(fold, unit(split)), split.eq(0))
            merged[fold] = whole.state()
        i, ranges = self._row_at(row), self.layout.problem.ranges
        has_columns = apply("lt", *self._entry(ranges[0], i)) if ranges else self.columns > 0
        bindings = self._bind(i=i) | {HAS_COLUMNS: has_columns}
        for fold, state in merged.items():
            bindings.update(zip(parts(fold), state, strict=True))
        position = long(self.batch) * long(self.rows) + long(i if self.layout.problem.bvh else row)
        self._store_rows(bindings, position, row)
        if fallback := self.layout.fallback:
            (needs_fallback,) = self._unrolled(graph.substitute([self.layout.needs_fallback], bindings)[0])
            with writer.when(needs_fallback := needs_fallback & (row < self.rows)):
                # Named anew, so that nothing which depends on it is computed before the branch.
                i = writer.symbol(writer.value(i), i.dtype, bool(i.axes))
                states = self._fallback_states(fallback, row_block, i, unit(int32(0)))
                self._store_results(fallback, self._bind(i=i) | states, position, needs_fallback)

    def _fallback_states(self, fallback: Problem, row_block: Node, i: Node, unit: Node) -> Bindings:
        """Fold a row again with the formula as written, one column after another, and return its final states."""
        writer, tile = self.writer, self.tiling.tile
        totals, running = (
            {fold: self._running(fold, unit, role) for fold in fallback.folds} for role in FALLBACK_ROLES
        )
        for fold, state in totals.items():
            self._reset(fold, state)
        with (
            self._intervals(row_block, [i], (int32(0), self.columns), None) as (first, last, (member,)),
            writer.loop(first, last, int32(tile)) as start,
        ):
            for fold, state in running.items():
                self._reset(fold, state)
            with writer.loop(start, start + apply("minimum", last - start, tile), int32(1)) as j:
                values: list[Node] = []
                args = iter(graph.substitute([arg for fold in running for arg in fold.args], self._bind(i, j)))
                for fold, state in running.items():
                    term = fold.attr.guarded([next(args) for _ in fold.args])
                    values += self._stepped(fold, state, [fold.attr.masked(term, member) if member else term])
                self._assign([place for state in running.values() for place in state], values)
            for fold, state in running.items():
                self._step(fold, totals[fold], [self._read(state)])
        return {
            part: value for fold in totals for part, value in zip(parts(fold), self._read(totals[fold]), strict=True)
        }

    def _merged(self, fold: Node, unit: Callable[[Node], Node]) -> list[Place]:
        """The state after folding the totals of every split."""
        writer = self.writer

        def merge(state: Sequence[Place], first: Node, last: Node) -> None:
            self._reset(fold, state)
            with writer.loop(first, last, int32(1)) as split, writer.count(fold.attr.slots) as slot:
                totals = zip(self._totals(fold, unit(split)), fold.args, strict=True)
                term = self._read([total.part(slot * arg.dim, arg.dim) for total, arg in totals])
                if fold.attr.selects:
                    self._select(fold, state, term)
                else:
                    self._step(fold, state, [term])

        state = self._running(fold, unit(int32(0)))
        if fold.attr.selects or any(isinstance(place, Stored) for place in state):
            merge(state, int32(0), self.splits)
            return state
        # There may be thousands of splits, so they too are summed in groups.
        self._reset(fold, state)
        group = self._running(fold, unit(int32(0)))
        with writer.loop(int32(0), self.splits, int32(_SPLITS_IN_A_GROUP)) as first:
            merge(group, first, apply("minimum", first + _SPLITS_IN_A_GROUP, self.splits))
            self._step(fold, state, [self._read(group)])
        return state

    def fill_matrix(self) -> None:
        """Evaluate a formula for every pair. The lanes of a block lie along one row, so that stores coalesce."""
        writer = self.writer
        line = writer.block // self.row_blocks
        self.batch = line // self.rows
        column = writer.block % self.row_blocks * writer.lanes + writer.lane
        bindings = self._bind(line % self.rows, apply("minimum", column, self.columns - 1))
        position = long(line) * long(self.columns) + long(column)
        self._store_results(self.layout.problem, bindings, position, column < self.columns)

    def _store_rows(self, bindings: Bindings, position: Node, row: Node) -> None:
        self._store_results(self.layout.problem, bindings, position, row < self.rows)

    def _store_results(self, problem: Problem, bindings: Bindings, position: Node, exists: Node) -> None:
        results = problem.results
        places = [
            Stored(buffer, result.dim, position * result.dim, long(1), exists)
            for buffer, result in zip(self.layout.results, results, strict=True)
        ]
        self._assign(places, graph.substitute(results, bindings))


class WideEpilogue(Epilogue):
    """For wide rows on a CPU, where transposing is several times faster than gathering and scattering."""

    writer: SimdWriter

    def _store_rows(self, bindings: Bindings, position: Node, row: Node) -> None:
        results = graph.substitute(self.layout.problem.results, bindings)
        # The lanes past the last row store in its place, before it does.
        position = position - long(row - self._row_at(row))
        with self.writer.when(exists := row < self.rows):
            components = Transposing(self.writer, self.tiling.unroll, results)
            for buffer, result in zip(self.layout.results, results, strict=True):
                self._store_one(Stored(buffer, result.dim, position * result.dim, long(1), exists), result, components)

    def _store_one(self, place: Stored, result: Node, components: Transposing) -> None:
        if result.dim <= self.tiling.unroll or not result.is_float:
            return assign(self.writer, self.tiling.unroll, [place], [result], components)
        values: list[Node] = []

        def store(at: Component, u: int) -> None:
            values.append(components.at(result, at))
            if isinstance(at, int):
                place.write(self.writer, at, values[-1])
            elif u == STEP - 1:
                self.writer.store_transposed(place.buffer, place.start, long(at) - u, values)

        return components.each(result.dim, store)
