"""A tiled map-reduce with split-K, written once for every language that has a `Writer`.

    partial[i, s] = ⊕ F(x[i], y[j]) over the columns j of split s      the main loop, here
    out[i] = G(x[i], partial[i, 0] ⊕ partial[i, 1] ⊕ ...)              `epilogue.py`

⊕ is the step of a fold: a sum, an online log-sum-exp, a minimum or a top-k. A block takes some rows and one split of
the columns. It keeps the rows' values in registers and streams the columns past them in tiles, so the M by N matrix is
never stored. Nothing is atomic, so equal calls give equal bits.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernfold._core.codegen.vectors import Components, Place, assign, long
from kernfold._core.codegen.writer import Writer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.passes.piecewise import without_jumps
from kernfold._pairwise.problems import wide
from kernfold._pairwise.problems.folds import FoldTerm, Softmax, Sum, parts
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.problem import decided
from kernfold._pairwise.template import two_passes
from kernfold._pairwise.template.bins import Bins
from kernfold._pairwise.template.emitter import Bindings, Emitter
from kernfold._pairwise.template.epilogue import Epilogue
from kernfold._pairwise.template.layout import PACK, Layout
from kernfold._pairwise.template.merge import MergingEpilogue
from kernfold._pairwise.template.phases import Phases
from kernfold._pairwise.template.shared_tile import SharedTile
from kernfold._pairwise.template.tensor_cores import Loop, PairValues, TensorCores
from kernfold._pairwise.template.top_k import TopKQueue
from kernfold._pairwise.template.traversal import BvhTraversal


def stages(layout: Layout, numerics: Numerics, shared_bytes: int = 0) -> dict[str, Callable[[Writer], None]]:
    """The functions to write, by name, in the order in which they run."""
    name = f"kernfold_{layout.problem.name}"
    if layout.problem.matrix:
        return {name: lambda writer: Epilogue(writer, layout, numerics).fill_matrix()}
    fold = {name: lambda writer: MainLoop(writer, layout, numerics).fold(shared_bytes)} if layout.problem.folds else {}
    if layout.tiling.anchors:
        # As a branch of the first loop, this would take registers from it.
        fold[f"{name}_clusters"] = lambda writer: MainLoop(writer, layout, numerics).fold(shared_bytes, "clusters")
    if layout.tiling.halves:
        fold[f"{name}_halves"] = lambda writer: MainLoop(writer, layout, numerics).fold(shared_bytes, "halves")
    if layout.merged:
        fold[f"{name}_merge"] = lambda writer: MergingEpilogue(writer, layout, numerics).merge()
    return fold | {f"{name}_finish": lambda writer: MergingEpilogue(writer, layout, numerics).finish()}


class MainLoop(Emitter):
    def fold(self, shared_bytes: int, loop: Loop = "usual") -> None:
        writer, tiling = self.writer, self.tiling
        row_block, split = writer.block // self.splits, writer.block % self.splits
        self.batch = row_block // self.row_blocks
        units = [long(writer.block) * tiling.rows + r for r in range(tiling.rows)]
        rows = [self._hoist_row(self._row(row_block, int32(r)), unit) for r, unit in enumerate(units)]
        cores = self._tensor_cores(row_block, split, units[0], loop)
        running = [{fold: self._running(fold, unit) for fold in self.folds} for unit in units]
        # Summing each tile apart keeps the rounding error from growing with the number of columns.
        sums = [fold for fold in self.folds if not fold.attr.selects and fold not in self.layout.bins]
        tiled = [fold for fold in sums if self.numerics.sum_scheme == "block" or isinstance(fold.attr, Softmax)]
        # Sorted columns bring long runs of one sign, so a pruned sum carries its rounding errors along instead:
        # after each leaf, and after every few columns if the two sides of a point may cancel.
        carrying, tiled = (tiled, []) if self.layout.problem.bvh else ([], tiled)
        cancelling = [fold for fold in carrying if fold.attr.may_cancel(fold.args)]
        reached = [
            {fold: self._totals(fold, unit) if fold in tiled else states[fold] for fold in self.folds}
            | {fold: self._running(fold, unit, "total") for fold in carrying}
            for unit, states in zip(units, running, strict=True)
        ]
        for places, states in zip(reached, running, strict=True):
            for fold in self.folds:
                self._reset(fold, places[fold])
            for fold in carrying:
                self._reset(fold, states[fold])

        def carry(folds: Sequence[Node]) -> None:
            for (places, states), fold in itertools.product(zip(reached, running, strict=True), folds):
                total, recent = fold.attr.carried(self._read(places[fold]), self._read(states[fold]))
                self._assign([*places[fold], *states[fold]], [*total, *recent])

        self.lists = [{fold: self._list(fold, unit) for fold in self.layout.lists} for unit in units]
        for lists, fold in itertools.product(self.lists, self.layout.lists):
            lists[fold].reset()

        # Until the end, a histogram's totals hold what rounding has lost.
        self.bins = [
            {
                fold: Bins(self._scratch("running", parts(fold)[0], unit), *self._totals(fold, unit))
                for fold in self.layout.bins
            }
            for unit in units
        ]
        for bins, fold in itertools.product(self.bins, self.layout.bins):
            self._reset(fold, [bins[fold].lost])

        terms = self._terms() + (cores.weights if cores else [])
        shared = SharedTile(writer, terms, tiling.unroll, tiling.tile, shared_bytes)
        # `shared_bytes` is at most half of what a block may have.
        phases = Phases(writer, self.layout, decided(terms, quick=False), shared_bytes * 3 // 2 - shared.bytes)
        may_be_quick = None if phases.cuts else self._may_be_quick([row for _, row in rows])
        softmax = None if phases.cuts else two_passes.if_it_pays(writer, self.layout, self.numerics.fp_contract)
        top = row_block % self.row_blocks * writer.lanes
        fragment_rows = [self._hoist_row(top + at, units[0]) for at in (cores.fragment_rows() if cores else ())]
        self.traversal = traversal = self._traversal(rows, reached)
        with (
            self._intervals(row_block, [i for i, _ in rows], self._span(split), traversal) as (first, last, members),
            writer.loop(first, last, int32(shared.length)) as start,
        ):
            count = apply("minimum", last - start, shared.length)
            shared.fill(count, lambda at: self._bind(j=start + at))
            for states in running:
                for fold in tiled:
                    self._reset(fold, states[fold])

            def sweep(begin: Node, end: Node, width: int, quick: bool = False) -> None:
                with writer.loop(begin, end, int32(width)) as at:
                    columns = [(start + (at + u), shared.read(at + u)) for u in range(width)]
                    given = [cores.in_tile(at, u, width) for u in range(width)] if cores else ()
                    self._fold_columns(rows, running, members, columns, quick, given)
                    carry(cancelling)

            def in_pair(at: Node) -> Bindings:
                return self._bind(rows[0][0], start + at) | rows[0][1] | shared.read(at)

            cut: contextlib.AbstractContextManager[tuple[Node, Node]] = contextlib.nullcontext((int32(0), count))
            if traversal:
                cut = traversal.leaves(start, count)
            elif cores:
                cut = self._packs(cores, fragment_rows, running[0], shared, start, count)
            with cut as (done, end):
                whole = end - (end - done) % tiling.columns
                if may_be_quick is not None:
                    begin, done = done, graph.where(may_be_quick, whole, done)
                    sweep(begin, done, tiling.columns, quick=True)
                is_steady = traversal.is_steady if traversal and not phases.cuts else None
                if is_steady is not None:
                    is_quick = is_steady & whole.eq(end)
                    with writer.when(is_quick):
                        sweep(done, end, tiling.columns, quick=True)
                    with writer.when(~is_quick):
                        sweep(done, end, 1)
                elif phases.cuts:
                    with phases.last(done, end, in_pair) as (at, carried):
                        self._fold_columns(rows, running, members, [(start + at, shared.read(at) | carried)], False, ())
                        carry(cancelling)
                elif softmax:
                    softmax.fold(running[0], members[0], count, in_pair)
                else:
                    sweep(done, whole, tiling.columns)
                if tiling.columns > 1 and is_steady is None and not softmax:
                    sweep(whole, end, 1)
                carry([fold for fold in carrying if fold not in cancelling])
            for unit, states, member in zip(units, running, members, strict=True):
                for fold in tiled:
                    term = self._read(states[fold])
                    is_masked = member is not None and self._is_masked_by_tile(fold)
                    self._step(fold, self._totals(fold, unit), [fold.attr.masked(term, member) if is_masked else term])
            shared.release()

        for unit, places in zip(units, reached, strict=True):
            for fold in self.folds:
                if fold not in tiled:
                    self._assign(self._totals(fold, unit), self._read(places[fold]))
        if cores:
            cores.finish()

    def _fold_columns(
        self,
        rows: Sequence[tuple[Node, Bindings]],
        running: Sequence[Mapping[Node, Sequence[Place]]],
        members: Sequence[Node | None],
        columns: Sequence[tuple[Node, Bindings]],
        quick: bool,
        given: Sequence[PairValues],
    ) -> None:
        """Fold a few columns into each of the lane's rows. Tensor cores have one row, whose pairs are `given`."""
        writer, unroll = self.writer, self.tiling.unroll
        args = [*self._terms(), *(weight for pair in given[:1] for _, weight in pair.weights)]
        forms = self._forms(args, quick)
        if given:
            columns = [(j, {**column, **pair.products}) for (j, column), pair in zip(columns, given, strict=True)]
        places: list[Place] = []
        values: list[Node] = []
        selections: list[tuple[Node, Sequence[Place] | TopKQueue | Bins, Sequence[FoldTerm]]] = []
        for (i, row), states, lists, bins, member in zip(rows, running, self.lists, self.bins, members, strict=True):
            pairs = [
                dict(zip(args, graph.substitute(forms, self._bind(i, j) | row | column), strict=True))
                for j, column in columns
            ]
            for own, pair in zip(given, pairs, strict=False):
                places += [place for place, _ in own.weights]
                values += [pair[weight] for _, weight in own.weights]
            for fold in (*self.folds, *lists):
                terms: Sequence[FoldTerm] = [[pair[arg] for arg in fold.args] for pair in pairs]
                if member is not None and not self._is_masked_by_tile(fold):
                    terms = [fold.attr.masked(term, member) for term in terms]
                if fold.attr.selects:
                    selections.append((fold, lists.get(fold) or states[fold], terms))
                elif fold in bins:
                    selections.append((fold, bins[fold], [term[0].args for term in terms]))
                else:
                    places += states[fold]
                    values += self._stepped(fold, states[fold], terms)
        candidates = [part for _, _, terms in selections for term in terms for part in term]
        components = Components(writer, unroll, [*values, *candidates])
        assign(writer, unroll, places, values, components)
        for fold, state, terms in selections:
            known = [[graph.cat(components.unrolled(p)) if p.dim <= unroll else p for p in term] for term in terms]
            if isinstance(state, Bins):
                state.add(writer, known)
                continue
            if isinstance(state, TopKQueue):
                # Columns are left over only at the end, unless the loops jump about.
                jumps = self.layout.problem.ranges or self.layout.problem.bvh
                state.offer(known, are_last=len(columns) < self.tiling.columns and not jumps)
                continue
            # Few terms change a selection, so one test covers several.
            with writer.when(self._may_change(fold, state, known)):
                for term in known:
                    self._select(fold, state, term)

    def _is_masked_by_tile(self, fold: Node) -> bool:
        """Whether rows outside a range drop the sum of each whole tile, which saves a selection for each pair."""
        problem = self.layout.problem
        return type(fold.attr) is Sum and self.numerics.sum_scheme == "block" and not (problem.bvh or problem.packed)

    def _forms(self, terms: Sequence[Node], quick: bool) -> list[Node]:
        return decided(without_jumps(terms, self.traversal.steady()) if quick and self.traversal else terms, quick)

    def _terms(self) -> list[Node]:
        return [arg for fold in (*self.folds, *self.layout.lists) for arg in fold.args]

    def _span(self, split: Node) -> tuple[Node, Node]:
        first = split * self.span
        return first, apply("minimum", self.columns - first, self.span) + first

    def _hoist_row(self, row: Node, unit: Node) -> tuple[Node, Bindings]:
        """Compute what does not depend on j."""
        i = self._row_at(row)
        nodes, unroll = self.layout.row_values, self.tiling.unroll
        values = graph.substitute(nodes, self._bind(i=i))
        components = Components(self.writer, unroll, values)
        hoisted = {}
        for node, value in zip(nodes, values, strict=True):
            if node.dim <= unroll:
                hoisted[node] = graph.cat(components.unrolled(value))
            else:
                copy = self._scratch("row", node, unit)
                assign(self.writer, unroll, [copy], [graph.cast(value, copy.buffer.dtype)], components)
                hoisted[node] = graph.cast(copy.read(self.writer), node.dtype)
        return i, hoisted

    def _may_be_quick(self, rows: Sequence[Bindings]) -> Node | None:
        """Whether to take the shortcuts. Lanes decide together, or they would wait for each other's loops."""
        allowed = [row[node.args[0]] for node in self.layout.problem.nodes if node.op == "shortcut" for row in rows]
        return self.writer.let(apply("in_every_lane", functools.reduce(operator.and_, allowed))) if allowed else None

    def _traversal(
        self, rows: Sequence[tuple[Node, Bindings]], reached: Sequence[Mapping[Node, Sequence[Place]]]
    ) -> BvhTraversal | None:
        if not (bvh := self.layout.problem.bvh):
            return None

        # A lane of a pruned kernel has one row.
        ((i, row),), (places,), (lists,) = rows, reached, self.lists

        def states() -> dict[Node, list[Node]]:
            return {fold: self._read(places[fold]) for fold in self.folds} | {f: lists[f].bound() for f in lists}

        buffers = {node: self.layout.inputs[boxes] for node, boxes in bvh.boxes.items()}
        located = {node: (buffer, self._batch_start(buffer)) for node, buffer in buffers.items()}
        return BvhTraversal(
            self.writer, self.tiling.unroll, located, self.columns, self._terms(), self._bind(i) | row, states
        )

    def _tensor_cores(self, row_block: Node, split: Node, unit: Node, loop: Loop) -> TensorCores | None:
        """Set up the tensor cores, if the problem uses them. They take over the wide sums from `self.folds`."""
        problem = self.layout.problem
        if not problem.packed:
            return None
        totals = {fold: self._totals(fold, unit)[0] for fold in wide.sums(problem)}
        self.folds = [fold for fold in self.folds if fold not in totals]
        packs = {node.attr.position: (each, self._batch_start(each)) for node, each in self.layout.inputs.items()}
        row = apply("minimum", self._row(row_block, int32(0)) // PACK * PACK, self.rows - 1)
        place = row, *self._span(split)
        cores = TensorCores(self.writer, problem, packs, *place, totals, self.tiling, loop, self._bind())
        # A block that leaves its work to another main loop has returned by now.
        for fold, total in totals.items():
            self._reset(fold, [total])
        return cores

    @contextlib.contextmanager
    def _packs(
        self,
        cores: TensorCores,
        rows: Sequence[tuple[Node, Bindings]],
        running: Mapping[Node, Sequence[Place]],
        shared: SharedTile,
        start: Node,
        count: Node,
    ) -> Iterator[tuple[Node, Node]]:
        """Loop over a tile's packs, and give the columns of each that were not folded in the fragments' `rows`."""
        writer = self.writer
        states = [{fold: self._running(fold, long(0)) for fold in self.folds} for _ in rows]
        for state, fold in itertools.product(states, self.folds):
            self._reset(fold, state[fold])
        with cores.packs(start, count) as (first, last, in_fragments):
            # It is computed in any case, and kept only if it is right, so that no branch parts it from the products.
            last_column = self.columns - 1
            columns = [(apply("minimum", start + at, last_column), shared.read(at)) for at in cores.fragment_columns()]
            for r, (row, state) in enumerate(zip(rows, states, strict=True)):
                places = [place for fold in self.folds for place in state[fold]]
                before, given = self._read(places), [cores.in_fragment(r, u) for u in range(len(columns))]
                self._fold_columns([row], [state], [None], columns, False, given)
                kept = [graph.where(in_fragments, *pair) for pair in zip(self._read(places), before, strict=True)]
                self._assign(places, kept)
            with writer.when(~in_fragments):
                cores.share()
                yield first, last
        for fold, quarter in itertools.product(self.folds if rows else (), range(4)):
            term = [
                graph.cat(
                    [cores.of_own_row(quarter, by_row) for by_row in zip(*map(self._unrolled, part), strict=True)]
                )
                for part in zip(*(self._read(state[fold]) for state in states), strict=True)
            ]
            self._step(fold, running[fold], [term])
