"""A pairwise problem: operands, and results that are expressions of folds over j."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import string
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from kernfold._core import threads
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import Sizes
from kernfold._pairwise.passes.coincidence import resolved
from kernfold._pairwise.problems.folds import FOLDS
from kernfold._pairwise.problems.histogram import scattered

# The layout of the vector that holds a formula's Python numbers. It has no batch axes.
NUMBERS = "#"
# The layouts of the tables (..., R, 2) that list intervals of columns for the rows, and of rows for the columns.
# They have a length of their own. The operand before each has the span of it that each row, or column, needs.
ROW_INTERVALS, COLUMN_INTERVALS = "I", "J"
# The layout of a table (..., R, 2 * dim) of boxes round the values of an operand of the columns. See `Bvh`.
BOXES = "B"
# The layout of the tables (..., R, dim) that a `PointIndex` keeps. A number may follow it. See `KeptBvh`.
KEPT = "K"
# The layout of a far field's tree (..., N, 3). The position of its points follows it. See `tree_problem`.
TREE = "T"
# An operand of float32 points that are at least so wide may be given in 16 bits, so that a search need not copy it.
MIN_UNCAST_WIDTH = 12
_SWAP = str.maketrans("ijIJ", "jiJI")


class Slot(NamedTuple):
    """An operand's place in the call, and its axes between the batch and the components."""

    position: int
    layout: str  # "", "i", "j", "ij", "ji", or one of the layouts above

    @property
    def axes(self) -> str:
        return self.layout.strip(NUMBERS + string.digits)

    def batch(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The batch axes of an array of this shape."""
        return tuple(shape[: len(shape) - len(self.axes) - 1])


def operand(position: int, layout: str, dim: int, dtype: str) -> Node:
    return graph.make("operand", (), Slot(position, layout), dim, dtype, I * ("i" in layout) | J * ("j" in layout))


class Bvh(NamedTuple):
    """What a pruned problem has besides its data. Its operands are these three, the data, and the boxes."""

    order: Node  # the rows, in the order in which to compute them
    homes: Node  # for each place in that order, a column near its row
    indices: Node  # the columns are sorted, and this is each one's own j
    boxes: Mapping[Node, Node]  # by the operand that they enclose


@dataclasses.dataclass(frozen=True)
class Problem:
    """Each result is `(*batch, rows, dim)`, or `(*batch, rows, columns, dim)` if `matrix` is set.

    Sizes are no part of a problem. They come from the operands, used or not.
    """

    operands: tuple[Node, ...]
    results: tuple[Node, ...]
    matrix: bool = False
    # The results that the caller adds up over the rows. A tolerance holds for their totals too.
    summed: tuple[int, ...] = ()

    @threads.cached_property
    def nodes(self) -> list[Node]:
        return graph.walk(self.results)

    @threads.cached_property
    def folds(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "fold"]

    @threads.cached_property
    def used(self) -> tuple[int, ...]:
        """The positions of the operands that the results read."""
        positions = {node.attr.position for node in self.nodes if node.op == "operand"}
        return tuple(sorted(positions.union(*(node.attr.packs for node in self.packed))))

    @threads.cached_property
    def uncast(self) -> tuple[int, ...]:
        """The positions of the operands whose arrays may be float16 or bfloat16, and not the float32 of their nodes."""
        wide = (node for node in self.operands if node.dtype == "float32" and node.dim >= MIN_UNCAST_WIDTH)
        return tuple(node.attr.position for node in wide if node.attr.layout in ("i", "j"))

    def widened(self, arrays: Arrays, operands: Sequence[AnyArray], kept: Container[int] = ()) -> list[AnyArray]:
        """The operands in their nodes' dtypes, apart from those at the positions `kept`."""
        operands = list(operands)
        for at in self.uncast:
            if at not in kept and operands[at].dtype.itemsize == 2:
                operands[at] = arrays.cast(operands[at], "float32")
        return operands

    @threads.cached_property
    def packed(self) -> list[Node]:
        """What the tensor cores compute. See `wide.py`."""
        return [node for node in self.nodes if node.op in ("product", "weighted")]

    @threads.cached_property
    def ranges(self) -> tuple[Node, ...]:
        """The spans and the intervals, if the folds take only some of each row's columns.

        A row's intervals ascend and are in bounds. Rows with the same span, if it is not empty, are neighbours.
        """
        found = [at for at, node in enumerate(self.operands) if node.attr.layout == ROW_INTERVALS]
        return self.operands[found[0] - 1 : found[0] + 1] if found and self.folds else ()

    @threads.cached_property
    def bvh(self) -> Bvh | None:
        boxes = [node for node in self.operands if node.attr.layout == BOXES]
        if not boxes:
            return None
        order, homes, indices, *rest = self.operands
        return Bvh(order, homes, indices, dict(zip((node for node in rest if node.axes == J), boxes, strict=True)))

    @threads.cached_property
    def trees(self) -> dict[int, int]:
        """The position of each tree that has been built beforehand, by that of its points."""
        slots = (node.attr for node in self.operands if node.attr.axes == TREE)
        return {int(slot.layout.removeprefix(TREE)): slot.position for slot in slots}

    @threads.cached_property
    def resolved(self) -> Problem:
        """What a backend computes: without what only further derivatives need."""
        results = tuple(scattered(resolved(self.results)))
        return self if results == self.results else self.with_results(results)

    @threads.cached_property
    def without_hints(self) -> Problem:
        """The problem with a plain comparison for each `chosen`, which only gathering tells apart."""
        return self.with_results(without_hints(self.results))

    def has_batched_ranges(self, operands: Sequence[Any]) -> bool:
        return any(node.attr.batch(operands[node.attr.position].shape) for node in self.ranges)

    def batch_entry(self, operands: Sequence[Any], index: Sequence[Any]) -> list[Any]:
        """The operands of one entry of the batch."""
        entries = []
        for node, array in zip(self.operands, operands, strict=True):
            own = zip(node.attr.batch(array.shape)[::-1], index[::-1], strict=False)
            entries.append(array[tuple(at if length > 1 else 0 for length, at in own)[::-1]])
        return entries

    @threads.cached_property
    def cost(self) -> int:
        """Roughly the scalar operations for one pair."""
        return graph.size(self.results) + 1

    @threads.cached_property
    def text(self) -> str:
        """The canonical form: JSON that is the same in every process."""
        order = graph.walk([*self.operands, *self.results])
        numbers = {node: number for number, node in enumerate(order)}
        lines = [
            [
                node.op,
                [numbers[arg] for arg in node.args],
                [type(node.attr).__name__, node.attr.slots] if node.op == "fold" else node.attr,
                node.dim,
                node.dtype,
                node.axes,
            ]
            for node in order
        ]
        results = [numbers[result] for result in self.results]
        return json.dumps([lines, len(self.operands), results, self.matrix, *self.summed])

    @threads.cached_property
    def key(self) -> str:
        """It names the kernel, on which `summed` has no bearing."""
        return hashlib.sha256((dataclasses.replace(self, summed=()) if self.summed else self).text.encode()).hexdigest()

    def __repr__(self) -> str:
        return f"{self.name}_{self.key[:8]}"

    @property
    def name(self) -> str:
        return "_".join(dict.fromkeys(type(fold.attr).__name__.lower() for fold in self.folds)) or "evaluate"

    def sizes(self, shapes: Sequence[Sequence[int]]) -> Sizes:
        """The sizes of a call whose operands have these shapes, which are known to fit together."""
        batch: tuple[int, ...] = ()
        lengths = {"i": 1, "j": 1}
        for node, shape in zip(self.operands, shapes, strict=True):
            own = node.attr.batch(shape)
            lengths.update(zip(node.attr.axes, shape[len(own) : -1], strict=True))
            if own != batch:
                rank = max(len(own), len(batch))
                aligned = zip((1,) * (rank - len(own)) + own, (1,) * (rank - len(batch)) + batch, strict=True)
                batch = tuple(b if a == 1 else a for a, b in aligned)
        return Sizes(batch, lengths["i"], lengths["j"])

    def result_types(self, sizes: Sizes) -> list[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each result."""
        leading = (*sizes.batch, sizes.rows, sizes.columns) if self.matrix else (*sizes.batch, sizes.rows)
        return [((*leading, result.dim), result.dtype) for result in self.results]

    def with_results(self, results: Sequence[Node]) -> Problem:
        return Problem(self.operands, tuple(results), self.matrix, self.summed)


def without_hints(nodes: Sequence[Node]) -> list[Node]:
    return graph.rewrite(nodes, lambda node: node.args[0].eq(node.args[1]) if node.op == "chosen" else node)


def decided(nodes: Sequence[Node], quick: bool) -> list[Node]:
    """Drop the hints, and take the quick or the safe form of each shortcut."""
    return graph.rewrite(without_hints(nodes), lambda node: node.args[2 - quick] if node.op == "shortcut" else node)


def swap_axes(nodes: Sequence[Node]) -> list[Node]:
    """The same expressions, which must hold no fold, with i and j exchanged."""
    swaps = {graph.index("i"): graph.index("j"), graph.index("j"): graph.index("i")}
    for node in graph.walk(nodes):
        if node.op == "operand":
            swaps[node] = operand(node.attr.position, node.attr.layout.translate(_SWAP), node.dim, node.dtype)
    return graph.substitute(nodes, swaps)


@functools.lru_cache(maxsize=512)
def parse(text: str) -> Problem:
    """The inverse of `Problem.text`."""
    lines, operand_count, results, matrix, *summed = json.loads(text)
    nodes: list[Node] = []
    for op, args, attr, dim, dtype, axes in lines:
        attr = Slot(*attr) if op == "operand" else FOLDS[attr[0]](attr[1]) if op == "fold" else attr
        node = graph.make(op, [nodes[arg] for arg in args], attr, dim, dtype, axes)
        # Earlier releases gave a condition a hint for pruning.
        nodes.append(node.args[0] if op == "implying" else node)
    return Problem(tuple(nodes[:operand_count]), tuple(nodes[result] for result in results), matrix, tuple(summed))
