"""The kernels that build a linear BVH, on either side of one sort along the Hilbert curve.

    u = sign(t) · log(1 + |t|),  t = (x - centre) / scale       nearly linear within the cloud, and short beyond it
    key(x) = the place on the curve of the cell that holds u

The centre and the scale come from the middle of a sample, so that outliers do not squeeze the cloud into one cell.
Unlike the Morton curve, this one never jumps, so a run of points has a small box.
Keys decide how much is skipped, and never what is right.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kernfold._core.codegen.vectors import Registers, Stored, array, assign, long
from kernfold._core.codegen.writer import Buffer, Signature, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where
from kernfold._pairwise.problems.pruning import LEVELS

KEY_BITS = 62
# A float32 tells no more cells apart.
MAX_AXIS_BITS = 22
# A kept key is two int32, since JAX may have no wider integers.
_WORD = 2**31
# The middle of the cloud is what all these groups of the sample span.
_GROUPS, _GROUP = 8, 16
# The logarithms of how far beyond the middle, and then beyond the sample, points still get cells of their own.
_MAX_REACH, _MARGIN = 13, 2
_UNROLL = 8

# The width and dtype of an array (entries, length, width).
Vectors = tuple[int, str]


class Kernels(NamedTuple):
    """After the signature's own sizes come the inputs' strides from one entry of the batch to the next."""

    signature: Signature
    stages: Mapping[str, Callable[[Writer], None]]


def _kernels(
    inputs: Sequence[Buffer], outputs: Sequence[Buffer], sizes: Sequence[str], stages: Mapping[str, Callable[..., None]]
) -> Kernels:
    signature = Signature(tuple(inputs), tuple(outputs), (*sizes, *(f"{each.name}_stride" for each in inputs)))
    return Kernels(signature, {f"kernfold_{name}": stage for name, stage in stages.items()})


def _size(writer: Writer, name: str) -> Node:
    return graph.cast(writer.size(name), "int32")


class _Item:
    """A lane's place among `count` items of an entry of the batch. Lanes past the last one repeat it."""

    def __init__(self, writer: Writer, count: Node) -> None:
        blocks = (count - 1) // writer.lanes + 1
        at = writer.block % blocks * writer.lanes + writer.lane
        self._writer, self.entry = writer, long(writer.block // blocks)
        self.at, self.exists = apply("minimum", at, count - 1), at < count

    def start(self, given: Buffer) -> Node:
        return self.entry * self._writer.size(f"{given.name}_stride")

    def read(self, given: Buffer, offset: Node) -> Node:
        return load(given, self.start(given) + long(offset))

    def write(self, output: Buffer, length: Node, value: Node) -> None:
        start = (self.entry * long(length) + long(self.at)) * value.dim
        assign(self._writer, _UNROLL, [Stored(output, value.dim, start, long(1), self.exists)], [value])


def _bits_in(writer: Writer, value: Node, mask: Node) -> Node:
    # The graph would take a constant mask for a truth value.
    return value & writer.symbol(writer.value(mask), "int64", varying=False, depth=0)


def keys(widths: tuple[int, ...], axes: tuple[tuple[int, int], ...], dtype: str, is_framed: bool) -> Kernels:
    """From arrays of these widths to the keys of points, each of whose `axes` is a component of one array.

    The frame is the centre, 1 / scale for each axis, and the factor from u to the unit cube. It is the last input if
    `is_framed`. Otherwise it is measured, and is the last output.
    """
    points = [Buffer(f"points{at}", dtype) for at in range(len(widths))]
    found, frame, dim = Buffer("keys", "int64"), Buffer("frame", dtype), len(axes)

    def point(item: _Item, at: Node) -> list[Node]:
        return [item.read(points[source], long(at) * widths[source] + component) for source, component in axes]

    def widest(sides: Node) -> Node:
        """The axes of one array share a scale, so that cells are cubes. Those of another may have other units."""
        shared = ([at for at, other in enumerate(axes) if other[0] == source] for source, _ in axes)
        return graph.cat(
            [graph.reduce("maximum", graph.cat([graph.take(sides, at, 1) for at in own])) for own in shared]
        )

    def measure(writer: Writer) -> None:
        item = _Item(writer, int32(1))
        inner, outer = (_Extent(writer, dim, dtype, sign) for sign in (-1, 1))
        with writer.count(_GROUPS) as group:
            own = _Extent(writer, dim, dtype, 1)
            with writer.count(_GROUP) as member:
                at = long(member * _GROUPS + group) * writer.size("length") // (_GROUPS * _GROUP)
                own.add(*[graph.cat(point(item, at))] * 2)
            inner.add(*own.ends())
            outer.add(*own.ends())
        (low, high), (least, greatest) = inner.ends(), outer.ends()
        middle, whole = widest(high - low), widest(greatest - least)
        inverse = 0.5 / where(middle > 0, middle, where(whole > 0, whole, 1))
        reach = (
            apply("minimum", apply("log1p", graph.reduce("maximum", apply("abs", whole * inverse))), _MAX_REACH)
            + _MARGIN
        )
        item.write(frame, int32(1), graph.cat([low / 2 + high / 2, inverse, 0.5 / reach]))

    def encode(writer: Writer) -> None:
        item, cells = _Item(writer, _size(writer, "length")), _size(writer, "cells")
        start = item.start(frame) if is_framed else item.entry * (2 * dim + 1)
        place, factor, most = [], load(frame, start + 2 * dim), graph.cast(cells - 1, dtype)
        for axis, x in enumerate(point(item, item.at)):
            middle, inverse = load(frame, start + axis), load(frame, start + dim + axis)
            u = apply("log1p", apply("abs", (x - middle) * inverse)) * factor
            cell = (where(x < middle, -u, u) + 0.5) * most
            place.append(graph.cast(where(cell > 0, where(cell < most, cell, most), 0), "int32"))
        digits = reversed(_hilbert(writer, place, cells, _size(writer, "bits")))
        key = sum((_spread(writer, long(each), dim) * 2**at for at, each in enumerate(digits)), start=long(0))
        item.write(found, writer.size("length"), key)

    if is_framed:
        return _kernels([*points, frame], [found], ("length", "bits", "cells"), {"keys": encode})
    return _kernels(points, [found, frame], ("length", "bits", "cells"), {"frame": measure, "keys": encode})


class _Extent:
    """The union of some boxes, or with the sign -1 their intersection. Ends that are not finite are left out."""

    def __init__(self, writer: Writer, dim: int, dtype: str, sign: int) -> None:
        self._writer, self._signs = writer, (sign, -sign)
        self._ends = [Registers([writer.local(dtype) for _ in range(dim)]) for _ in range(2)]
        self._set([graph.broadcast(graph.const(math.inf * each, dtype), dim) for each in self._signs])

    def _set(self, ends: Sequence[Node]) -> None:
        assign(self._writer, ends[0].dim, self._ends, ends)

    def ends(self) -> list[Node]:
        return [end.read(self._writer) for end in self._ends]

    def add(self, *ends: Node) -> None:
        both = zip(ends, self.ends(), self._signs, strict=True)
        self._set([where((new * s < old * s) & (apply("abs", new) < math.inf), new, old) for new, old, s in both])


def exclusive_or(a: Node, b: Node) -> Node:
    return (a | b) - (a & b)


def _hilbert(writer: Writer, cell: Sequence[Node], cells: Node, bits: Node) -> list[Node]:
    """Skilling's transform: numbers whose bits, interleaved, are the cell's place on the curve."""
    held, bit, flips = [writer.local("int32") for _ in cell], writer.local("int32"), writer.local("int32")
    for local, value in zip((*held, bit, flips), (*cell, cells // 2, int32(0)), strict=True):
        writer.write(local, value)
    # From the coarsest level down, each octant reflects or exchanges the axes of the finer ones.
    with writer.count(bits - 1):
        x, level = [writer.read(local) for local in held], writer.read(bit)
        for at in range(len(x)):
            is_set = (x[at] & level).ne(0)
            swap = exclusive_or(x[0], x[at]) & (level - 1)
            x[at] = where(is_set, x[at], exclusive_or(x[at], swap))
            x[0] = exclusive_or(x[0], where(is_set, level - 1, swap))
        is_odd = (functools.reduce(exclusive_or, x) & level).ne(0)
        values = *x, level // 2, exclusive_or(writer.read(flips), where(is_odd, level - 1, 0))
        for local, value in zip((*held, bit, flips), values, strict=True):
            writer.write(local, value)
    gray = itertools.accumulate([writer.read(local) for local in held], exclusive_or)
    return [exclusive_or(each, writer.read(flips)) for each in gray]


def _spread(writer: Writer, cell: Node, axes: int) -> Node:
    """Move bit b to b · axes."""
    bits = min(KEY_BITS // axes, MAX_AXIS_BITS)
    for run in (16, 8, 4, 2, 1):
        if run < bits and axes > 1:
            mask = sum(1 << (bit // run * run * axes + bit % run) for bit in range(bits))
            cell = _bits_in(writer, cell | apply("wrapping_mul", cell, 1 << run * (axes - 1)), long(mask))
    return cell


def boxes(columns: tuple[Vectors, ...], is_new: bool) -> Kernels:
    """From an order and arrays of the columns to each array in that order, and then each one's boxes.

    A box is the least and then the greatest value of each component, or NaN if it holds one. An order that `is_new`
    is what a sort gave, and the keys are the last input. The last outputs are then the order as int32, and a table as
    long as the boxes that starts with each leaf's first key.
    """
    order = Buffer("order", "int64" if is_new else "int32")
    given, moved, bounds = (
        [Buffer(f"{name}{at}", dtype) for at, (_, dtype) in enumerate(columns)] for name in ("given", "moved", "boxes")
    )
    found, indices, firsts = Buffer("keys", "int64"), Buffer("indices", "int32"), Buffer("firsts", "int32")

    def gather(writer: Writer) -> None:
        length = _size(writer, "length")
        item = _Item(writer, length)
        # A kept order is the user's array, and may hold anything.
        j = apply("minimum", apply("maximum", graph.cast(item.read(order, item.at), "int32"), 0), length - 1)
        for (dim, _), source, target in zip(columns, given, moved, strict=True):
            item.write(target, length, array(source, dim, item.start(source) + long(j) * dim, long(1)))
        if is_new:
            item.write(indices, length, j)

    def enclose(level: int, writer: Writer) -> None:
        length = _size(writer, "length")
        counts = [length, *((length - 1) // each + 1 for each in LEVELS)]
        *starts, total = itertools.accumulate(counts[1:], initial=int32(0))
        item, fan = _Item(writer, counts[level + 1]), LEVELS[level] // (1, *LEVELS)[level]
        row = item.entry * long(total) + long(starts[level] + item.at)
        for (dim, dtype), points, table in zip(columns, moved, bounds, strict=True):
            with writer.count(dim) as component:

                def child(at: Node, end: int) -> Node:
                    at = long(apply("minimum", item.at * fan + at, counts[level] - 1))
                    if not level:
                        return load(points, (item.entry * long(length) + at) * dim + long(component))  # noqa: B023
                    below = item.entry * long(total) + long(starts[level - 1]) + at
                    return load(table, (below * 2 + end) * dim + long(component))  # noqa: B023

                ends = [writer.local(dtype) for _ in range(2)]
                for end, local in enumerate(ends):
                    writer.write(local, child(int32(0), end))
                with writer.count(fan) as at:
                    for end, (local, op) in enumerate(zip(ends, ("minimum", "maximum"), strict=True)):
                        writer.write(local, apply(op, writer.read(local), child(at, end)))
                for end, local in enumerate(ends):
                    writer.store(table, (row * 2 + end) * dim + long(component), writer.read(local), item.exists)
        if is_new:
            key = item.read(found, item.read(order, item.at * LEVELS[level]))
            key = _bits_in(writer, key, writer.size("mask"))
            for word, value in enumerate((key // _WORD, key % _WORD)):
                writer.store(firsts, row * 2 + word, graph.cast(value, "int32"), item.exists)

    stages: dict[str, Callable[[Writer], None]] = {"gather": gather}
    stages |= {f"boxes{level}": functools.partial(enclose, level) for level in range(len(LEVELS))}
    inputs, outputs = [order, *given, *[found] * is_new], [*moved, *bounds, *[indices, firsts] * is_new]
    return _kernels(inputs, outputs, ("length", "mask"), stages)


def homes(is_ranged: bool) -> Kernels:
    """From the rows' order and keys and the leaves' first keys to that order as int32, and a column near each row.

    With ranges, the last inputs are the spans and the intervals, and the column is in the row's first interval.
    """
    given, found = Buffer("given", "int64"), Buffer("keys", "int64")
    firsts, spans, intervals, order, near = (
        Buffer(name, "int32") for name in ("firsts", "spans", "intervals", "order", "homes")
    )

    def search(writer: Writer) -> None:
        length = _size(writer, "length")
        item = _Item(writer, length)
        i = item.read(given, item.at)
        key = _bits_in(writer, item.read(found, i), writer.size("mask"))
        first, last = int32(0), _size(writer, "columns")
        if is_ranged:
            interval = long(item.read(spans, i * 2))
            first, last = (item.read(intervals, interval * 2 + end) for end in range(2))
        leaf, count = writer.local("int32"), writer.local("int32")
        writer.write(leaf, first // LEVELS[0])
        writer.write(count, apply("maximum", last - 1, first) // LEVELS[0] - first // LEVELS[0] + 1)
        with writer.count(_size(writer, "steps")):
            start, left = writer.read(leaf), writer.read(count)
            middle = start + left // 2
            high, low = (long(item.read(firsts, middle * 2 + word)) for word in range(2))
            writer.write(leaf, where(high * _WORD + low <= key, middle, start))
            writer.write(count, left - left // 2)
        item.write(order, length, graph.cast(i, "int32"))
        item.write(near, length, writer.read(leaf) * LEVELS[0])

    inputs = [given, found, firsts, *[spans, intervals] * is_ranged]
    return _kernels(inputs, [order, near], ("length", "mask", "columns", "steps"), {"homes": search})
