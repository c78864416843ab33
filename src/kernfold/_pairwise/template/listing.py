"""The kernels that write a neighbour list. See `problems/listing.py`.

The main loop appends each column that passes to its row's part of the list. Pruning meets the columns in Hilbert order,
so a warp then sorts each row, by rank and with no barrier:

    place in its run = the columns in the run that are less,      place in the row = Σ over the runs of a binary search
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernfold._core.codegen.vectors import Components, Place, long
from kernfold._core.codegen.writer import Buffer, Local, Signature, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.problems.listing import Listing, listing
from kernfold._pairwise.problems.numerics import Lowered, Numerics
from kernfold._pairwise.template.emitter import Bindings, Emitter
from kernfold._pairwise.template.kernel import MainLoop
from kernfold._pairwise.template.layout import WARP, Layout, Tiling
from kernfold._pairwise.template.tensor_cores import PairValues

# A run has at least so many columns, and in a long row 8 times the root of their number. That takes 19 bits.
_MIN_RUN, _RUN_BITS = 256, 19
_RUNS = Buffer("runs", "int32")


class ListingLayout(Layout):
    def __init__(self, forms: Lowered, tiling: Tiling, rank: int, inline_numbers: bool, whole_warps: bool) -> None:
        super().__init__(forms, tiling, rank, inline_numbers, whole_warps)
        # The list's length comes at run time, so one program serves all.
        inputs, outputs, sizes = self.signature
        self.signature = Signature(inputs, (*outputs, _RUNS), (*sizes, "room"))

    def launch(self, shapes: Sequence[Sequence[int]], sizes: Sizes, lanes: int, splits: int) -> Launch:
        launch, batch, width = (
            super().launch(shapes, sizes, lanes, 1),
            math.prod(sizes.batch),
            self.problem.results[1].dim,
        )
        blocks, sorts = batch * ceil_div(sizes.rows, ceil_div(lanes, WARP)), bool(self.problem.bvh)
        return launch._replace(
            blocks=(launch.blocks[0], *[blocks] * (1 + sorts)),
            sizes=(*launch.sizes, sizes.rows * width),
            outputs=(*launch.outputs, ((batch * sizes.rows * width if sorts else 1,), _RUNS.dtype)),
            work=(launch.work[0], *[lanes * width * min(width, _MIN_RUN)] * (1 + sorts)),
        )


def listing_stages(layout: Layout, numerics: Numerics, shared_bytes: int) -> dict[str, Callable[[Writer], None]]:
    stages: dict[str, Callable[[Writer], None]] = {
        "kernfold_list": lambda writer: _Append(writer, layout, numerics).fold(shared_bytes),
        "kernfold_list_runs": lambda writer: _Sort(writer, layout, numerics).runs(),
        "kernfold_list_finish": lambda writer: _Sort(writer, layout, numerics).finish(),
    }
    return {name: stage for name, stage in stages.items() if layout.problem.bvh or not name.endswith("runs")}


class _Lister(Emitter):
    def __init__(self, writer: Writer, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        found = listing(layout.problem)
        assert found
        self.listing: Listing = found

    def _bounds(self, i: Node) -> list[Node]:
        """A row's start and stop. They are an operand, so they are kept within the list."""
        room = graph.cast(self.writer.size("room"), "int32")
        return [apply("minimum", apply("maximum", end, 0), room) for end in self._entry(self.listing.bounds, i)]

    def _offset(self, at: Node) -> Node:
        return long(self.batch) * self.writer.size("room") + long(at)


class _Append(_Lister, MainLoop):
    def __init__(self, writer: Writer, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        # For each of a lane's rows, its next place in the list and the place where it must stop.
        self._cursors: list[tuple[Local, Node]] = []

    def _hoist_row(self, row: Node, unit: Node) -> tuple[Node, Bindings]:
        i, hoisted = super()._hoist_row(row, unit)
        (start, stop), cursor = self._bounds(i), self.writer.local("int32")
        self.writer.write(cursor, start)
        self._cursors.append((cursor, stop))
        return i, hoisted

    def _fold_columns(
        self,
        rows: Sequence[tuple[Node, Bindings]],
        running: Sequence[Mapping[Node, Sequence[Place]]],
        members: Sequence[Node | None],
        columns: Sequence[tuple[Node, Bindings]],
        quick: bool,
        given: Sequence[PairValues],
    ) -> None:
        writer, found = self.writer, self.layout.results[2]
        (term,) = self._forms(self.listing.fold.args, quick)
        for (i, row), member, (cursor, stop) in zip(rows, members, self._cursors, strict=True):
            holds = term.ne(0) & member if member else term.ne(0)
            pairs = [graph.substitute([holds, self.listing.column], self._bind(i, j) | row | own) for j, own in columns]
            components = Components(writer, self.tiling.unroll, [node for pair in pairs for node in pair])
            tests = [components.unrolled(test)[0] for test, _ in pairs]
            with writer.when(functools.reduce(operator.or_, tests)):
                at = writer.read(cursor)
                for test, (_, j) in zip(tests, pairs, strict=True):
                    passes = test & (at < stop)
                    writer.store(found, self._offset(at), graph.cast(components.at(j, 0), found.dtype), passes)
                    at = where(passes, at + 1, at)
                writer.write(cursor, at)


class _Sort(_Lister):
    """Each warp has one row."""

    def __init__(self, writer: Writer, layout: Layout, numerics: Numerics) -> None:
        super().__init__(writer, layout, numerics)
        self._lanes, warps = apply("minimum", writer.lanes, WARP), (writer.lanes - 1) // WARP + 1
        blocks = (self.rows - 1) // warps + 1
        self.batch = writer.block // blocks
        row = writer.block % blocks * warps + (writer.lane // WARP if layout.whole_warps else 0)
        self._i = apply("minimum", row, self.rows - 1)
        self._start, stop = self._bounds(self._i)
        self._stop = where(row < self.rows, stop, self._start)
        root = graph.cast(apply("sqrt", graph.cast(stop - self._start, "float32")), "int32")
        self._run, self._length = apply("maximum", 8 * root, _MIN_RUN), stop - self._start

    @contextlib.contextmanager
    def _places(self, first: Node, last: Node) -> Iterator[tuple[Node, Node]]:
        """Give each lane a place, and say whether it is its own. The others repeat the last one."""
        with self.writer.loop(first, last, self._lanes) as at:
            place = at + self.writer.lane % WARP
            yield apply("minimum", place, last - 1), place < last

    @contextlib.contextmanager
    def _each_run(self) -> Iterator[tuple[Node, Node]]:
        with self.writer.loop(self._start, self._stop, self._run) as first:
            yield first, first + apply("minimum", self._stop - first, self._run)

    def runs(self) -> None:
        writer = self.writer

        def column(at: Node) -> Node:
            return graph.cast(load(self.layout.results[2], self._offset(at)), "int32")

        with self._each_run() as (first, last), self._places(first, last) as (at, is_own):
            place = writer.local("int32")
            writer.write(place, first)
            with writer.loop(first, last, int32(1)) as other:
                writer.write(place, writer.read(place) + graph.cast(column(other) < column(at), "int32"))
            writer.store(_RUNS, self._offset(writer.read(place)), column(at), is_own)

    def finish(self) -> None:
        writer, (lengths, rows, columns) = self.writer, self.layout.results
        # Only the first lane stores, at its own row.
        position = long(self.batch) * long(self.rows) + long(self._i + writer.lane % WARP)
        writer.store(lengths, position, self._length, (writer.lane % WARP).eq(0))
        with self._places(self._start, self._stop) as (at, is_own):
            writer.store(rows, self._offset(at), graph.cast(self._i, rows.dtype), is_own)
            if self.layout.problem.bvh:
                own = load(_RUNS, self._offset(at))
                writer.store(columns, self._offset(self._merged(at, own)), graph.cast(own, columns.dtype), is_own)

    def _merged(self, at: Node, own: Node) -> Node:
        """The place in its row of the column `own`, which lies at `at` among the sorted runs."""
        writer = self.writer
        place, low, high = (writer.local("int32") for _ in range(3))
        writer.write(place, where(self._length > self._run, self._start, at))
        # The test is the same in every lane.
        with writer.when(self._length > self._run), self._each_run() as (first, last):
            writer.write(low, first)
            writer.write(high, last)
            with writer.count(_RUN_BITS):
                below, above = writer.read(low), writer.read(high)
                middle = below + (above - below) // 2
                is_less = (middle < above) & (load(_RUNS, self._offset(apply("minimum", middle, last - 1))) < own)
                writer.write(low, where(is_less, middle + 1, below))
                writer.write(high, where(is_less, above, middle))
            writer.write(place, writer.read(place) + (writer.read(low) - first))
        return writer.read(place)
