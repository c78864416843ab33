"""Small kernels over two-dimensional arrays, with a lane for each item. The far field's are written this way."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

from kernfold._core.codegen.vectors import Components, Stored, array, assign, long
from kernfold._core.codegen.writer import Buffer, Local, Signature, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._pairwise.template.bvh import Kernels, Vectors
from kernfold._pairwise.template.layout import MAX_UNROLL

Index = Node | int
# It takes an `Item`, what is static, and a `Table` for each input and output.
Stage = Callable[..., None]


@dataclasses.dataclass(frozen=True)
class Table:
    """An array (length, width). A load may be hoisted out of its branch, so every row is clamped into bounds."""

    writer: Writer
    buffer: Buffer
    width: int
    length: Node

    def _start(self, row: Index) -> Node:
        inside = apply("minimum", apply("maximum", row, 0), self.length - 1) if isinstance(row, Node) else row
        return long(inside) * self.width

    def __getitem__(self, place: tuple[Index, Index]) -> Node:
        return load(self.buffer, self._start(place[0]) + long(place[1]))

    def row(self, row: Index) -> Node:
        return array(self.buffer, self.width, self._start(row), long(1))

    def parts(self, row: Index) -> list[Node]:
        return [self[row, column] for column in range(self.width)]

    def put(self, row: Index, value: Node, only: Node, column: Index = 0) -> None:
        """Write a vector from this column on, in the lanes where `only` holds."""
        # The lane's number makes the address differ between lanes, as a scatter needs.
        start = self._start(row) + long(column) + long(apply("minimum", self.writer.lane, 0))
        assign(self.writer, MAX_UNROLL, [Stored(self.buffer, value.dim, start, long(1), only)], [value])


class Variable:
    """A number that each lane can overwrite."""

    def __init__(self, writer: Writer, value: Node) -> None:
        self._writer = writer
        self._local: Local = writer.local(value.dtype)
        self.set(value)

    def get(self) -> Node:
        return self._writer.read(self._local)

    def set(self, value: Node) -> None:
        self._writer.write(self._local, value)


class Item:
    """A lane's item. Lanes past the last one repeat it."""

    def __init__(self, writer: Writer, count: Node) -> None:
        at = writer.block * writer.lanes + writer.lane
        self.writer, self.at, self.exists = writer, apply("minimum", at, count - 1), at < count

    def number(self, name: str) -> Node:
        """One of the launch's whole numbers."""
        return graph.cast(self.writer.size(name), "int32")

    def group(self, size: Index) -> Node:
        """`at // size`, for a size that is a multiple of the lanes. It is the same in all of them."""
        return self.writer.block * self.writer.lanes // size

    def variable(self, value: Index) -> Variable:
        return Variable(self.writer, value if isinstance(value, Node) else int32(value))

    def scalars(self, vector: Node) -> list[Node]:
        return Components(self.writer, MAX_UNROLL, [vector]).unrolled(vector)

    @contextlib.contextmanager
    def when(self, condition: Node, value: Node) -> Iterator[Node]:
        """A branch that gives the value a new name, so that nothing which depends on it is computed before."""
        with self.writer.when(condition):
            yield self.writer.symbol(self.writer.value(value), value.dtype, bool(value.axes))

    @contextlib.contextmanager
    def walk(self, start: Node, end: Index, table: Table) -> Iterator[tuple[Node, Node, Variable]]:
        """Loop until a cursor has reached its end. Gives its value, whether the lane still walks, and the cursor.

        The body moves the cursor among the rows of a table. Lanes that have ended may run it too, and then stay.
        """
        # A kept tree is the user's array, and may hold anything.
        cursor, left = self.variable(start), self.variable(table.length)
        with self.writer.repeat() as go_on_while:
            at = cursor.get()
            left.set(steps := left.get() - 1)
            go_on_while(walks := at.ne(end) & (steps >= 0))
            yield at, walks, cursor
            cursor.set(graph.where(walks, cursor.get(), at))


def kernels(
    stages: Sequence[Stage], static: Sequence[Hashable], kinds: Sequence[Vectors], inputs: int, numbers: Sequence[str]
) -> Kernels:
    """The sizes are each stage's items, each table's length, and the `numbers`. The first tables are the `inputs`."""
    buffers = [Buffer(f"table{at}", dtype) for at, (_, dtype) in enumerate(kinds)]
    counts, lengths = [f"items{at}" for at in range(len(stages))], [f"{each.name}_length" for each in buffers]

    def write(stage: Stage, count: str, writer: Writer) -> None:
        sizes = (graph.cast(writer.size(name), "int32") for name in (count, *lengths))
        item = Item(writer, next(sizes))
        stage(
            item, *static, *(Table(writer, b, width, n) for b, (width, _), n in zip(buffers, kinds, sizes, strict=True))
        )

    signature = Signature(tuple(buffers[:inputs]), tuple(buffers[inputs:]), (*counts, *lengths, *numbers))
    named = zip(stages, counts, strict=True)
    return Kernels(signature, {f"kernfold_{s.__name__}": functools.partial(write, s, count) for s, count in named})
