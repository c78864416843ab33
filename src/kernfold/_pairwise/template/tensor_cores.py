"""The template's calls of the error-compensated tensor-core matmuls in `tensor_cores.cuh`, which has the equations."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from kernfold._core.codegen.vectors import Components, Place, Registers, Stored, long
from kernfold._core.codegen.writer import Buffer, Local, Writer, int32, load
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.problems import wide
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.template.layout import PACK, Tiling, row_values

# These constants must agree with tensor_cores.cuh.
THREADS = 128
_GROUP_WORDS = 4 * 34
_TILE_WORDS = 8 * _GROUP_WORDS
_STEP_WORDS, _MAX_STEPS, _FACTS_WORDS, _RING_WORDS = 512, 4, 96, 32
_STAGES, _TALL_STAGES = 2, 4
# Each tile ends at a barrier, at which the two warpgroups of a tall block cannot take turns.
_TALL_TILE = 1024
# So many components of the rows fit in registers.
_MAX_HELD = 128
# From this width on, it pays to multiply several packs of columns for each load of the rows.
_MIN_RELOADED = 177
# In fragments, a lane has 32 copies of the formula and 4 of its state.
_MAX_OPERATIONS, _MAX_STATE = 48, 4
# From this width on, a long call has a main loop with one product instead of three, for points of 16 bits.
_MIN_HALVED = 96

# Each main loop is a kernel, and each block works in the one that suits its data.
Loop = Literal["usual", "clusters", "halves"]


class PairValues(NamedTuple):
    products: Mapping[Node, Node]  # the value of each leaf
    weights: Sequence[tuple[Place, Node]]  # where each goes, and its expression


@functools.cache
def header(name: str = "tensor_cores.cuh") -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text("utf-8")


def _listed(*numbers: int) -> str:
    return ", ".join(str(int(each)) for each in numbers)


class Packing(NamedTuple):
    """The template arguments of `pack`."""

    width: int
    for_sums: bool
    is_distance: bool
    has_tables: bool

    def shape(self, length: int) -> tuple[int, int]:
        """The packs of so many vectors, and the words in each. The tables' anchors take the room of one more pack."""
        table = (32 if self.width > 16 else 16) * self.has_tables
        words = 4 + ceil_div(self.width, 16) * 16 * (4 if self.for_sums else 2) + table
        return ceil_div(length, PACK) + self.has_tables, PACK * words

    def kernels(self) -> tuple[str, tuple[str, ...]]:
        """Their source and their names. A launch packs rows and columns, either of which may have no entries.

        The cloud that gives the anchors has one entry of the batch, or every one.
        """
        sizes = "entries", "rows", "columns", "row_words", "column_words", "cloud_length", "stride", "most"
        arrays = "const float* x, const float* y, const float* cloud, float* of_x, float* of_y"
        parameters = ", ".join([arrays, *(f"long long {name}" for name in sizes)])
        anchoring = f"""{header("anchors.cuh")}
extern "C" __global__ void kernfold_anchors({parameters}) {{
  const long long entry = blockIdx.x < entries ? blockIdx.x : blockIdx.x - entries;
  float* const out = blockIdx.x < entries ? of_x + entry * row_words : of_y + entry * column_words;
  find_anchors(cloud + entry * stride, *(Anchors<{self.width}>*)out, cloud_length, most);
}}"""
        source = f"""{header()}{header("packing.cuh")}{anchoring * self.has_tables}
extern "C" __global__ void kernfold_pack({parameters}) {{
  const unsigned of_rows = entries * ((rows + 31) / 32);
  const bool is_rows = blockIdx.x < of_rows;
  const unsigned length = is_rows ? rows : columns, block = blockIdx.x - !is_rows * of_rows, packs = (length + 31) / 32;
  const long long entry = block / packs;
  float* const out = is_rows ? of_x + entry * row_words : of_y + entry * column_words;
  const float* vectors = (is_rows ? x : y) + entry * length * {self.width};
  pack<{_listed(*self)}>(vectors, cloud + entry * stride, out, block % packs * 32, length, cloud_length, is_rows);
}}
"""
        return source, ("kernfold_anchors",) * self.has_tables + ("kernfold_pack",)


def _tiles(problem: Problem) -> int:
    """The tiles that each warp needs. Weights take the place of the products from which they are computed."""
    return max(len(wide.products(problem)), len(wide.sums(problem)))


def shared_words(problem: Problem, packs: int = 1, threads: int = THREADS) -> list[int]:
    """Where the buffers of each product and each sum start, after the tiles, and where the last ends."""

    def run(width: int) -> int:
        return min(ceil_div(width, 16), _MAX_STEPS) * _STEP_WORDS

    stages, rest = _TALL_STAGES if threads > THREADS else _STAGES, 2 * packs * _FACTS_WORDS + _RING_WORDS
    buffers = [stages * packs * run(each.width) + rest for each in wide.products(problem)]
    buffers += [4 * run(fold.args[0].dim) for fold in wide.sums(problem)]
    return list(itertools.accumulate(buffers, initial=threads // PACK * _tiles(problem) * _TILE_WORDS))


def _packs_at_once(problem: Problem, shared_bytes: int) -> int:
    """For how many packs of columns the rows are loaded once, if a block may have so much shared memory."""
    products = wide.products(problem)
    if not products or min(each.width for each in products) < _MIN_RELOADED:
        return 1
    # Each pack takes 32 registers for each product.
    most = (2 if wide.sums(problem) else 4) // len(products)
    return next((n for n in (4, 2) if n <= most and 4 * shared_words(problem, n)[-1] <= shared_bytes), 1)


def tiling(problem: Problem, tile: int, most_shared_bytes: int, staged_bytes: int, is_tall: bool) -> dict[str, int]:
    """What the tensor cores decide of a kernel's configuration. `staged_bytes` of shared memory are not theirs."""
    # While one warpgroup waits for its products, a second must keep the tensor cores busy.
    packs = _packs_at_once(problem, most_shared_bytes // 2 - staged_bytes)
    # Long vectors are bound by the bandwidth of the cache, of which two warpgroups in one block need a quarter less.
    fits = 4 * shared_words(problem, packs, 2 * THREADS)[-1] <= most_shared_bytes - staged_bytes
    warpgroups, tile = (2, _TALL_TILE) if is_tall and packs == 4 and fits and uses_fragments(problem) else (1, tile)
    return {
        "rows": 1,
        "tile": max(tile, PACK),
        "packs": packs,
        "warpgroups": warpgroups,
        "threads": warpgroups * THREADS,
    }


def may_halve(problem: Problem) -> bool:
    """Whether the products take so much of the time that a main loop for points of 16 bits is worth compiling."""
    return not wide.sums(problem) and any(each.width >= _MIN_HALVED for each in wide.products(problem))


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
        end: Node,
        totals: Mapping[Node, Stored],
        tiling: Tiling,
        loop: Loop,
        parameters: Mapping[Node, Node],
    ) -> None:
        """`inputs` has each operand's start in this entry of the batch, and the warp begins at `row` and `column`."""
        self._writer, self._terms = writer, [fold.args[0] for fold in totals]
        self._products = {product: at for at, product in enumerate(wide.products(problem))}
        self._leaves = [node for node in problem.packed if node.op == "product"]
        unroll = tiling.unroll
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

        buffers = iter(shared_words(problem, tiling.packs, THREADS * tiling.warpgroups))

        def address(buffer: Buffer, offset: Node) -> str:
            return f"{buffer.name} + {writer.value(offset)}"

        def arguments(packs: tuple[int, ...], tile: int) -> str:
            place = address(self._tiles, (self._warp * _tiles(problem) + tile) * _TILE_WORDS)
            sides = ", ".join(address(*inputs[packs[at]]) for at in (0, -1))
            span = f"{writer.value(column)}, {writer.value(end)}"
            return f"{sides}, {writer.value(row)}, {place}, tiles + {next(buffers)}, {span}"

        def tables(is_distance: bool) -> tuple[bool, bool]:
            """Whether the packs have tables, and whether this loop reads them."""
            return is_distance and bool(tiling.anchors), is_distance and loop == "clusters"

        if tiling.anchors:
            starts = [(each.width, address(*inputs[each.packs[1]])) for each in self._products if each.is_distance]
            several = " || ".join(f"((const Anchors<{width}>*)({start}))->count > 1" for width, start in starts)
            writer.line(f"if (({several}) != {loop == 'clusters':d}) return;")

        def has_lows(product: wide.Product) -> str:
            side = f"Packs<{_listed(product.width, bool(totals), tables(product.is_distance)[0])}>"
            sides = (f"{side}{{{address(*inputs[at])}}}" for at in product.packs)
            return f"has_lows({', '.join([*sides, *map(writer.value, (row, column, end))])})"

        if tiling.halves and loop != "clusters":
            writer.line(f"if (({' || '.join(map(has_lows, self._products))}) != {loop == 'usual':d}) return;")
        widths = [each.width for each in self._products] + [2 * term.dim for term in self._terms]
        is_held = sum(ceil_div(width, 16) * 16 for width in widths) <= _MAX_HELD
        # A lone product keeps at least its first run. Its loop is then unrolled, which a long one could not afford.
        partly_held = _MAX_STEPS if len(widths) == tiling.packs == 1 and widths[0] <= 2 * _MAX_HELD else 0
        for product, at in self._products.items():
            held = ceil_div(product.width, 16) if is_held else partly_held
            flags = bool(totals), product.is_distance, *tables(product.is_distance), product.rows_first
            kind = f"Product<{_listed(product.width, *flags, held, tiling.packs, loop != 'halves')}>"
            (slack,) = graph.substitute([product.slack or graph.const(0, "float32")], parameters)
            number = writer.value(Components(writer, unroll, [slack]).at(slack, 0))
            writer.line(f"{kind} product{at}({arguments(product.packs, at)}, {number});")
        for at, (term, total) in enumerate(zip(self._terms, totals.values(), strict=True)):
            is_difference = bool(term.attr.distance)
            kind = f"Weighted<{term.dim}, {_listed(is_difference, *tables(is_difference))}>"
            scratch = address(total.buffer, total.start + long(self._warp * PACK))
            writer.line(f"{kind}::Sums sums{at} = {{}};", f"{kind}::Homed homed{at} = {{}};")
            writer.line(f"{kind} weighted{at}({arguments(term.attr.packs, at)}, {scratch}, sums{at}, homed{at});")

    @contextlib.contextmanager
    def packs(self, start: Node, count: Node) -> Iterator[tuple[Node, Node, Node]]:
        """Loop over a tile's packs: the first and last column of each, and whether it stays in fragments."""
        writer, products = self._writer, [f"product{at}" for at in self._products.values()]
        with writer.loop(int32(0), count, int32(PACK)) as first:
            last, column = graph.apply("minimum", first + PACK, count), writer.value(start + first)
            writer.line(*(f"{each}.fill({column});" for each in products))
            in_fragments = graph.const(False, "bool")
            if self._uses_fragments:
                sure = [writer.read(Local(f"{each}.is_sure", "bool")) for each in products]
                in_fragments = writer.let(functools.reduce(operator.and_, sure, (last - first).eq(PACK)))
            self._first, self._column = first, column
            yield first, last, in_fragments
            for at, term in enumerate(self._terms):
                near = f"product{self._products[term.attr.distance]}.direct" if term.attr.distance else "0"
                given = ", ".join(map(writer.value, (in_fragments, last - first)))
                writer.line(f"weighted{at}.add({column}, {given}, {near});")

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
