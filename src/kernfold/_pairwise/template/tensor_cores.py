"""The template's calls of the error-compensated tensor-core matmuls in `tensor_cores.cuh`, which has the equations."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernfold._core.codegen.vectors import Place, Registers, Stored, long
from kernfold._core.codegen.writer import Buffer, Local, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.problems import wide
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.template.layout import PACK, row_values

# These constants must agree with tensor_cores.cuh.
THREADS = 128
_GROUP_WORDS = 4 * 34
_TILE_WORDS = 8 * _GROUP_WORDS
_STEP_WORDS, _MAX_STEPS, _FACTS_WORDS = 512, 4, 64
# So many components of the rows fit in registers.
_MAX_HELD = 128
# In fragments, a lane has 32 copies of the formula and 4 of its state.
_MAX_OPERATIONS, _MAX_STATE = 48, 4


class PairValues(NamedTuple):
    products: Mapping[Node, Node]  # the value of each leaf
    weights: Sequence[tuple[Place, Node]]  # where each goes, and its expression


@functools.cache
def header() -> str:
    return importlib.resources.files(__package__).joinpath("tensor_cores.cuh").read_text("utf-8")


def pack_words(width: int, for_sums: bool) -> int:
    return PACK * (2 + ceil_div(width, 16) * 16 * (4 if for_sums else 2))


def packing_source(width: int, for_sums: bool, is_distance: bool, is_rows: bool) -> str:
    """A kernel `kernfold_pack`. The cloud that gives the centre has one entry of the batch, or every one."""
    return f"""{header()}
extern "C" __global__ void kernfold_pack(
    const float* vectors, const float* cloud, float* out, long long length, long long cloud_length, long long stride) {{
  const long long entry = blockIdx.x / ((length + blockDim.x - 1) / blockDim.x);
  out += entry * ((length + {PACK - 1}) / {PACK}) * {pack_words(width, for_sums)};
  pack<{width}, {for_sums:d}, {is_distance:d}, {is_rows:d}>(
      vectors + entry * length * {width}, cloud + entry * stride, out, length, cloud_length);
}}
"""


def _tiles(problem: Problem) -> int:
    """The tiles that each warp needs. Weights take the place of the products from which they are computed."""
    return max(len(wide.products(problem)), len(wide.sums(problem)))


def shared_words(problem: Problem) -> list[int]:
    """Where the two buffers of each product and each sum start, after the tiles, and where the last ends."""

    def run(width: int) -> int:
        return min(ceil_div(width, 16), _MAX_STEPS) * _STEP_WORDS

    buffers = [2 * (run(each.width) + _FACTS_WORDS) for each in wide.products(problem)]
    buffers += [4 * run(fold.args[0].dim) for fold in wide.sums(problem)]
    return list(itertools.accumulate(buffers, initial=THREADS // PACK * _tiles(problem) * _TILE_WORDS))


def uses_fragments(problem: Problem) -> bool:
    """Whether to fold in the accumulators' own layout. A selection cannot, since it needs its columns in order."""
    folds = [fold for fold in problem.folds if fold not in wide.sums(problem)]
    terms = [*(arg for fold in folds for arg in fold.args), *(fold.args[0].args[0] for fold in wide.sums(problem))]
    by_pair = [node for node in graph.walk(terms, lambda node: node.axes != I | J) if node.axes == I | J]
    is_small = sum(node.dim for node in by_pair) <= _MAX_OPERATIONS
    state = sum(arg.dim for fold in folds for arg in fold.args)
    return is_small and state <= _MAX_STATE and not any(fold.attr.selects for fold in folds)


def _without_minus_zero(weight: Node) -> Node:
    return weight if weight.op == "fast_exp2" else graph.apply("fma", weight, 1, 0)


class TensorCores:
    def __init__(
        self,
        writer: Writer,
        problem: Problem,
        inputs: Mapping[int, tuple[Buffer, Node]],
        row: Node,
        column: Node,
        totals: Mapping[Node, Stored],
        unroll: int,
    ) -> None:
        """`inputs` has each operand's start in this entry of the batch, and the warp begins at `row` and `column`."""
        self._writer, self._terms = writer, [fold.args[0] for fold in totals]
        self._products = {product: at for at, product in enumerate(wide.products(problem))}
        self._leaves = [node for node in problem.packed if node.op == "product"]
        # What is wider than `unroll` would live in scratch memory, which has room for a lane's own row only.
        kept = [
            *row_values(problem, unroll),
            *(arg for fold in problem.folds if fold not in totals for arg in fold.args),
        ]
        self._uses_fragments = uses_fragments(problem) and all(node.dim <= unroll for node in kept)
        self._tiles = Buffer("tiles", "float32")
        self._warp = writer.let(writer.lane // PACK)
        self._own = writer.let(self._warp * (_tiles(problem) * _TILE_WORDS // 4) + writer.lane % PACK)
        # A weight of -0 stands for a pair that is left out.
        self.weights = [graph.where(each.args[1], _without_minus_zero(each.args[0]), -0.0) for each in self._terms]

        buffers = iter(shared_words(problem))

        def address(buffer: Buffer, offset: Node) -> str:
            return f"{buffer.name} + {writer.value(offset)}"

        def arguments(packs: tuple[int, ...], tile: int) -> str:
            place = address(self._tiles, (self._warp * _tiles(problem) + tile) * _TILE_WORDS)
            sides = ", ".join(address(*inputs[packs[at]]) for at in (0, -1))
            return f"{sides}, {writer.value(row)}, {place}, tiles + {next(buffers)}, {writer.value(column)}"

        widths = [each.width for each in self._products] + [2 * term.dim for term in self._terms]
        is_held = sum(ceil_div(width, 16) * 16 for width in widths) <= _MAX_HELD
        # A lone product keeps at least its first run. Its loop is then unrolled, which a long one could not afford.
        partly_held = _MAX_STEPS if len(widths) == 1 and widths[0] <= 2 * _MAX_HELD else 0
        for product, at in self._products.items():
            held = ceil_div(product.width, 16) if is_held else partly_held
            flags = bool(totals), product.is_distance, product.rows_first, held
            kind = f"Product<{product.width}, {', '.join(str(int(flag)) for flag in flags)}>"
            writer.line(f"{kind} product{at}({arguments(product.packs, at)});")
        for at, (term, total) in enumerate(zip(self._terms, totals.values(), strict=True)):
            kind = f"Weighted<{term.dim}, {bool(term.attr.distance):d}>"
            scratch = address(total.buffer, total.start + long(self._warp * PACK))
            writer.line(f"{kind}::Sums sums{at} = {{}};")
            writer.line(f"{kind} weighted{at}({arguments(term.attr.packs, at)}, {scratch}, sums{at});")

    @contextlib.contextmanager
    def packs(self, start: Node, count: Node, columns: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Loop over a tile's packs: the first and last column of each, and whether it stays in fragments."""
        writer, products = self._writer, [f"product{at}" for at in self._products.values()]
        with writer.loop(int32(0), count, int32(PACK)) as first:
            last, column = graph.apply("minimum", first + PACK, count), writer.value(start + first)
            soon = writer.value(graph.apply("minimum", start + first + PACK, columns - 1))
            writer.line(*(f"{each}.fill({column}, {soon});" for each in products))
            in_fragments = graph.const(False, "bool")
            if self._uses_fragments:
                sure = [writer.read(Local(f"{each}.is_sure", "bool")) for each in products]
                in_fragments = writer.let(functools.reduce(operator.and_, sure, (last - first).eq(PACK)))
            self._first, self._column = first, column
            yield first, last, in_fragments
            for at, term in enumerate(self._terms):
                near = f"product{self._products[term.attr.distance]}.direct" if term.attr.distance else "0"
                given = ", ".join(map(writer.value, (in_fragments, last - first)))
                writer.line(f"weighted{at}.add({column}, {soon}, {given}, {near});")

    def share(self) -> None:
        """Turn the fragments into tiles."""
        self._writer.line(*(f"product{at}.share({self._column});" for at in self._products.values()))

    def _offset(self, tile: int, at: Node, u: int, width: int) -> Node:
        """Locate column at + u, where `at` is a multiple of `width`, so that the compiler sees adjacent ones."""
        group, within = (at - self._first) // 4, (at % 4 if width < 4 else 0) + u % 4
        fours = self._own + group * (_GROUP_WORDS // 4)
        return fours * 4 + (within + (tile * _TILE_WORDS + u // 4 * _GROUP_WORDS))

    def in_tile(self, at: Node, u: int, width: int) -> PairValues:
        """The products and weights of column at + u in the lane's own row, in shared memory."""

        def place(tile: int) -> Stored:
            return Stored(self._tiles, 1, long(self._offset(tile, at, u, width)), long(1), graph.const(True, "bool"))

        values = {
            leaf: load(self._tiles, self._offset(self._products[leaf.attr], at, u, width)) for leaf in self._leaves
        }
        return PairValues(values, [(place(tile), weight) for tile, weight in enumerate(self.weights)])

    def fragment_rows(self) -> list[Node]:
        """The rows of a lane's fragment within the block. There are none unless the formula is folded in fragments."""
        return [self._warp * PACK + self._writer.lane % PACK // 4 + 8 * r for r in range(4 * self._uses_fragments)]

    def fragment_columns(self) -> list[Node]:
        """The columns of a lane's fragment within the tile."""
        return [(self._first // 4 + self._writer.lane % 4) * 4 + (u // 4 * 16 + u % 4) for u in range(8)]

    def in_fragment(self, r: int, u: int) -> PairValues:
        def member(owner: str) -> Local:
            return Local(f"{owner}.at[{r}][{u // 4}].{'xyzw'[u % 4]}", "float32")

        values = {
            leaf: self._writer.read(member(f"product{self._products[leaf.attr]}.values")) for leaf in self._leaves
        }
        return PairValues(
            values, [(Registers([member(f"weighted{at}.weights")]), each) for at, each in enumerate(self.weights)]
        )

    def of_own_row(self, quarter: int, by_row: Sequence[Node]) -> Node:
        """From a number for each row of a fragment, what one of the four lanes that share the lane's row has for it."""
        call = f"of_own_row({quarter}, {', '.join(map(self._writer.value, by_row))})"
        return self._writer.read(Local(call, by_row[0].dtype))

    def finish(self) -> None:
        self._writer.line(*(f"product{at}.finish();" for at in self._products.values()))
        self._writer.line(*(f"weighted{at}.finish();" for at in range(len(self._terms))))
