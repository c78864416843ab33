"""The loop over tiles with a row in each lane, which the forward and the backward pass share.

A block's rows are cut into panels, each as high as the GEMM's block of registers. They are transposed once, to
[panel][component][row]. So a softmax never crosses lanes, and keys and values are broadcast as they lie. A tile of
them is still copied, which widens them, gathers their pages, and keeps long strides from sharing a set of the cache.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kernfold._attention.backends.llvm.kernels.base import AHEAD, FALSE, FLOAT, Kernel, Row, Sequence, greatest
from kernfold._attention.backends.llvm.kernels.pairs import at, reads
from kernfold._attention.backends.llvm.kernels.softmax import is_wild, skipping
from kernfold._attention.backends.llvm.kernels.spec import Spec
from kernfold._attention.problems.dense import COLUMN, H, dot
from kernfold._core.codegen import gemm
from kernfold._core.codegen.rows import RowWriter, least
from kernfold._core.codegen.simd import STEP
from kernfold._core.codegen.vectors import Component, long
from kernfold._core.codegen.writer import Buffer, Signature, int32
from kernfold._core.ir import graph, symbolic
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._core.ir.intervals import Interval, anything, bound
from kernfold._core.ir.symbolic import Symbol
from kernfold._core.sizes import ceil_div

# Long vectors are summed in runs of so many components, which keeps a panel's part in the L1 cache and errors small.
_RUN = 64


class Rows(NamedTuple):
    """A block's rows."""

    sequence: Sequence
    key_head: Node
    start: Node
    stop: Node


class Visit(NamedTuple):
    """A panel, and the keys of a tile that it may see."""

    top: Node  # its first row within the block
    first: Node
    length: Node
    slot: Node  # of the first key in the tile
    is_wild: Node  # whether a vector that the tile's weights will multiply is not finite


class Panels(Kernel):
    def __init__(self, writer: RowWriter, spec: Spec, signature: Signature) -> None:
        super().__init__(writer, spec, signature)
        self.block, self.panel, self.height = spec.block, spec.panel, self.sizes["height"]
        # A block of registers may overhang the last key.
        self.slots = spec.tile + self.block.columns
        pairs = self.pairs
        roots = [pairs.logit, pairs.keep, pairs.survives]
        self._staged = graph.frontier(roots, self._is_staged)

    def allocate(self, **lengths: Component) -> dict[str, Buffer]:
        """The workspace, with more arrays of floats."""
        spec, pairs = self.spec, self.slots * self.panel
        lengths |= {"k": self.slots * self.stride(spec.width), "v": self.slots * self.stride(spec.value_width)}
        parts = {name: (FLOAT, length) for name, length in (lengths | {"logits": pairs}).items()}
        parts |= {"ranges": ("int32", self.height), "lookups": (FLOAT, self.lanes * self.stride(spec.tile))}
        parts |= {f"lookup{number}": (FLOAT, pairs) for number in range(len(self._staged))}
        return dict(zip(parts, self.writer.workspaces(*parts.values()), strict=True))

    def stride(self, width: int) -> int:
        """An odd number of cache lines, so that one component of many vectors is spread over all the sets."""
        return (ceil_div(self.padded(width), 16) | 1) * 16

    def panels(self, rows: Rows) -> contextlib.AbstractContextManager[Node]:
        return self.writer.loop(int32(0), rows.stop - rows.start, int32(self.panel))

    def vectors(self, rows: Rows, top: Node) -> list[Row]:
        firsts = (rows.start + top + r * self.lanes for r in range(self.block.vectors))
        return [self.row(rows.sequence, rows.key_head, first + self.writer.lane) for first in firsts]

    def of_panel(self, memory: Buffer, width: int, top: Node) -> Buffer:
        return self.writer.moved(memory, long(top) * self.padded(width))

    def transpose(self, plain: Buffer, transposed: Buffer, width: int, back: bool = False) -> None:
        """Copy a panel from [row][component] to [component][row], or back."""
        writer, starts = self.writer, long(self.writer.lane) * self.stride(width)
        with writer.loop(int32(0), int32(self.panel), int32(self.lanes)) as row:
            part = writer.moved(plain, long(row) * self.stride(width))
            with writer.loop(int32(0), int32(width), int32(STEP)) as first:
                places = [long(first) * self.panel + long(row) + u * self.panel for u in range(STEP)]
                if back:
                    writer.store_transposed(part, starts, long(first), [writer.vector(transposed, x) for x in places])
                else:
                    for place, values in zip(places, writer.transposed(part, starts, long(first)), strict=True):
                        writer.store(transposed, place, values)

    def load_panel(self, name: str, width: int, rows: Rows, top: Node, plain: Buffer, transposed: Buffer) -> None:
        with self.writer.count(self.panel) as number:
            start = long(number) * self.stride(width)
            self.copy_row(name, rows.sequence, rows.key_head, rows.start + top + number, plain, start)
        self.transpose(plain, self.of_panel(transposed, width, top), width)

    def clear(self, memory: Buffer, length: Node, start: Component = 0) -> None:
        with self.writer.loop(int32(0), length, int32(self.lanes)) as first:
            self.writer.store(memory, long(start) + long(first), graph.const(0, memory.dtype))

    def _range(self, rows: Rows, top: Node, start: Node, stop: Node) -> tuple[Node, Node]:
        """Those of a tile's keys that a panel may see. If there are none, the end is not after the first."""
        writer, keep, row = self.writer, self.pairs.keep, rows.start + top
        first, end = self.reach(rows.sequence, row, row + self.panel)
        first, end = writer.let(greatest(first, start)), writer.let(least(end, stop))
        if keep.equals(True):
            return first, end
        is_possible = writer.holding(FALSE)
        with writer.loop(row, where(first < end, row + self.panel, row), int32(self.lanes)) as number:
            own = self.row(rows.sequence, rows.key_head, number + writer.lane)
            writer.update(is_possible, "or", self._may_keep(own, first, end))
        last = where(writer.anywhere(writer.read(is_possible)), least(row + self.panel, rows.stop), row)
        return first, where(self.has_pairs(rows.sequence, rows.key_head, (row, last), (first, end)), end, 0)

    def _may_keep(self, row: Row, first: Node, end: Node) -> Node:
        """Bound the mask over some keys, by interval arithmetic. So most empty tiles cost a few operations."""
        writer, keep = self.writer, self.pairs.keep
        given = {COLUMN: Interval(Symbol(first), Symbol(end - 1))}
        for node in graph.walk([keep], lambda node: not node.axes & J):
            if not node.axes & J and node.op != "const":
                given[node] = Interval(Symbol(node), Symbol(node))
            elif node.op == "entry" and node.axes == J and not node.is_float and not reads(node, H):
                given[node] = self._extremes(node, row, first, end)
            elif node.op == "shift_right" and node.args[1].op != "const":
                given[node] = anything(node.dtype)
        return writer.let(at(symbolic.node_of(bound(symbolic, keep, given).high), row.indices))

    def _extremes(self, lookup: Node, row: Row, first: Node, end: Node) -> Interval:
        writer, ops = self.writer, ("and", "or") if lookup.dtype == "bool" else ("minimum", "maximum")
        ends = [writer.holding(at(lookup, row.indices | {COLUMN: first})) for _ in ops]
        with writer.loop(first, end, int32(self.lanes)) as start:
            values = at(lookup, row.indices | {COLUMN: least(start + writer.lane, end - 1)})
            for op, local in zip(ops, ends, strict=True):
                writer.update(local, op, values)
        return Interval(*(Symbol(writer.across(op, writer.read(x))) for op, x in zip(ops, ends, strict=True)))

    def sweep(
        self, rows: Rows, keys: tuple[Node, Node], memory: dict[str, Buffer], wild: str, visit: Callable[[Visit], None]
    ) -> Iterator[tuple[Node, Node]]:
        """Visit the tiles that the mask leaves, panel by panel. After a tile, yield its first key and its length."""
        writer, ranges = self.writer, memory["ranges"]
        with writer.loop(*keys, int32(self.spec.tile)) as start:
            stop = start + least(keys[1] - start, self.spec.tile)
            ends = writer.holding(stop), writer.holding(start)
            with self.panels(rows) as top:
                found = self._range(rows, top, start, stop)
                for side, (op, local) in enumerate(zip((least, greatest), ends, strict=True)):
                    writer.store_scalar(ranges, top + side, found[side])
                    old = writer.read(local)
                    writer.write(local, where(found[0] < found[1], op(old, found[side]), old))
            first, end = (writer.first_lane(writer.read(local)) for local in ends)
            with writer.when(first < end):
                has_wild = self._pack(rows, first, end, memory, wild)
                with self.panels(rows) as top:
                    own, own_end = (writer.scalar(ranges, top + side) for side in range(2))
                    with writer.when(own < own_end):
                        visit(Visit(top, own, own_end - own, own - first, has_wild))
                yield first, end - first

    def _pack(self, rows: Rows, first: Node, end: Node, memory: dict[str, Buffer], wild: str) -> Node:
        """Copy keys and values. Return whether one of the `wild` side is not finite."""
        writer, spec, probe = self.writer, self.spec, self.writer.holding(FALSE)
        with writer.loop(first, end, int32(1)) as key:
            for side, name, width in (("k", "k", spec.width), ("v", self.value_name, spec.value_width)):
                head = self.head_offset(rows.key_head, side == "v")
                source = self.offset(name, *self.place(rows.sequence, key)) + head
                ahead = self.offset(name, *self.place(rows.sequence, least(key + AHEAD, end - 1))) + head
                with self.chunks(width) as component:
                    values = writer.row(self.arrays[name], source + long(component), self.left(width, component))
                    writer.ask_for(self.arrays[name], ahead + long(component))
                    values = self.marked(values, source) if side == "k" else values
                    writer.store(memory[side], long(key - first) * self.stride(width) + long(component), values)
                    if side == wild:
                        writer.update(probe, "or", is_wild(values))
        return writer.anywhere(writer.read(probe))

    def in_tile(self, memory: Buffer, width: int, visit: Visit) -> Buffer:
        return self.writer.moved(memory, long(visit.slot) * self.stride(width))

    def pair(self, key: Component, r: int = 0) -> Node:
        """The place of a vector of pairs, in [key][row]."""
        return long(key) * self.panel + r * self.lanes

    def multiply_by_keys(self, transposed: Buffer, vectors: Buffer, width: int, visit: Visit, target: Buffer) -> None:
        """target[key][row] = Σ transposed[component][row] · vectors[key][component]."""
        writer, stride, block = self.writer, self.stride(width), self.block._replace(unroll=2)
        run = width if width <= _RUN * 3 // 2 else _RUN
        with writer.loop(int32(0), int32(width), int32(run)) as begin:
            panel = writer.moved(self.of_panel(transposed, width, visit.top), self.pair(begin))
            depth = least(width - begin, run) if width % run else int32(run)
            with writer.loop(int32(0), visit.length, int32(block.columns)) as first:
                own = writer.moved(vectors, long(visit.slot + first) * stride + long(begin))
                sums = gemm.product(
                    writer, block, FLOAT, depth,
                    lambda k, step, r: writer.vector(panel, self.pair(k) + (step * self.panel + r * self.lanes)),
                    lambda k, step, u: writer.scalar(own, long(k) + (u * stride + step)),
                )  # fmt: skip
                for r, each in enumerate(sums):
                    for u, total in enumerate(each):
                        place = self.pair(first) + (u * self.panel + r * self.lanes)
                        earlier = where(begin > 0, writer.vector(target, place), 0) if run < width else 0
                        writer.store(target, place, total + earlier)

    def add_weighted(
        self,
        weights: Buffer,
        vectors: Buffer,
        width: int,
        visit: Visit,
        transposed: Buffer,
        factors: Buffer | None = None,
    ) -> None:
        """transposed[component][row] = factors[row] · itself + Σ weights[key][row] · vectors[key][component]."""
        writer, stride = self.writer, self.stride(width)
        panel, vectors = self.of_panel(transposed, width, visit.top), self.in_tile(vectors, width, visit)
        ways = (
            (~visit.is_wild, self.block, gemm.multiply_add),
            (visit.is_wild, self.block._replace(columns=1), skipping(True)),
        )
        for is_taken, block, step in ways:
            with writer.loop(int32(0), where(is_taken, int32(width), 0), int32(block.columns)) as first:
                own = writer.moved(vectors, first)
                sums = gemm.product(
                    writer, block, FLOAT, visit.length,
                    lambda k, _, r: writer.vector(weights, self.pair(k, r)),
                    lambda k, _, u, own=own: writer.scalar(own, long(k) * stride + u),  # type: ignore[misc]
                    step,
                )  # fmt: skip
                for r, each in enumerate(sums):
                    factor = writer.vector(factors, r * self.lanes) if factors else None
                    for u, total in enumerate(each):
                        old = writer.vector(panel, place := self.pair(first) + (u * self.panel + r * self.lanes))
                        writer.store(panel, place, apply("fma", old, factor, total) if factor else old + total)

    def _is_staged(self, node: Node) -> bool:
        """Whether a lookup differs from key to key and from lane to lane, so that it would be a gather."""
        if node.op != "entry" or not node.axes & J or reads(node, dot()):
            return False
        return bool(node.axes & I) or (self.spec.group > 1 and reads(node, H))

    def stage_lookups(self, rows: Rows, visit: Visit, memory: dict[str, Buffer]) -> None:
        """Read such lookups along the keys, where their entries are mostly adjacent, and transpose them."""
        writer, plain, stride = self.writer, memory["lookups"], self.stride(self.spec.tile)
        starts, last = long(writer.lane) * stride, visit.first + visit.length - 1
        for number, lookup in enumerate(self._staged):
            with writer.loop(int32(0), int32(self.panel), int32(self.lanes)) as top:
                with writer.count(self.lanes) as lane:
                    row = self.row(rows.sequence, rows.key_head, rows.start + visit.top + top + lane)
                    with writer.loop(int32(0), visit.length, int32(self.lanes)) as first:
                        values = at(lookup, row.indices | {COLUMN: least(visit.first + first + writer.lane, last)})
                        values = (
                            values if values.is_float else apply("bitcast", graph.cast(values, "int32"), dtype=FLOAT)
                        )
                        writer.store(plain, long(lane) * stride + long(first), values)
                with writer.loop(int32(0), visit.length, int32(STEP)) as first:
                    for u, values in enumerate(writer.transposed(plain, starts, long(first))):
                        writer.store(memory[f"lookup{number}"], self.pair(first + u) + long(top), values)

    def lookups(self, memory: dict[str, Buffer], place: Node) -> dict[Node, Node]:
        """Their values for a vector of pairs."""
        found = {}
        for number, lookup in enumerate(self._staged):
            values = self.writer.vector(memory[f"lookup{number}"], place)
            found[lookup] = (
                values if lookup.is_float else graph.cast(apply("bitcast", values, dtype="int32"), lookup.dtype)
            )
        return found
