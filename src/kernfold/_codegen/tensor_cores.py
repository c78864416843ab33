"""The part of the kernel template that hands a problem's matrix products to `tensor_cores.cuh`. It writes CUDA."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
from collections.abc import Iterator, Mapping

from kernfold._codegen.layout import PACK, ceil_div
from kernfold._codegen.vectors import Stored, long
from kernfold._codegen.writer import Buffer, Writer, load
from kernfold._ir import graph
from kernfold._ir.graph import Node
from kernfold._problems import wide
from kernfold._problems.problem import Problem

# These follow the header.
_GROUP_WORDS = 4 * 34
TILE_WORDS = 8 * _GROUP_WORDS
PACKING_THREADS = 128
# The rows' components that fit in registers.
_MOST_HELD = 128


@functools.cache
def header(threads: int) -> str:
    text = importlib.resources.files(__package__).joinpath("tensor_cores.cuh").read_text("utf-8")
    return f"constexpr int WARPS = {threads // PACK};\n{text}"


def pack_words(width: int, for_sums: bool) -> int:
    return PACK * (2 + ceil_div(width, 16) * 16 * (2 + for_sums))


def packing_source(width: int, for_sums: bool, is_distance: bool) -> str:
    """A kernel `kernfold_pack`. The cloud that gives the centre has one entry of the batch, or every one."""
    return f"""{header(PACKING_THREADS)}
extern "C" __global__ void kernfold_pack(
    const float* vectors, const float* cloud, float* out, long long length, long long cloud_length, long long stride) {{
  const long long entry = blockIdx.x / ((length + blockDim.x - 1) / blockDim.x);
  out += entry * ((length + {PACK - 1}) / {PACK}) * {pack_words(width, for_sums)};
  pack<{width}, {for_sums:d}, {is_distance:d}>(
      vectors + entry * length * {width}, cloud + entry * stride, out, length, cloud_length);
}}
"""


def tiles(problem: Problem) -> int:
    """For each warp. Weights take the place of the products from which they are computed."""
    return max(len(wide.products(problem)), len(wide.sums(problem)))


class TensorCores:
    def __init__(
        self,
        writer: Writer,
        problem: Problem,
        inputs: Mapping[int, tuple[Buffer, Node]],
        row: Node,
        totals: Mapping[Node, Stored],
    ) -> None:
        """`inputs` has each operand's start in this entry of the batch, and `row` is the warp's first."""
        self._writer, self._terms = writer, [fold.args[0] for fold in totals]
        self._products = {product: at for at, product in enumerate(wide.products(problem))}
        self._leaves = [node for node in problem.packed if node.op == "product"]
        self._tiles = Buffer("tiles", "float32")
        self._warp = writer.let(writer.lane // PACK)
        self._own = writer.let(self._warp * (tiles(problem) * TILE_WORDS // 4) + writer.lane % PACK)
        # A weight of -0 stands for a pair that is left out, and adding 0 leaves none among the others.
        self.weights = [graph.where(each.args[1], graph.apply("fma", each.args[0], 1, 0), -0.0) for each in self._terms]
        writer.line(f"__shared__ __align__(16) float tiles[WARPS * {tiles(problem) * TILE_WORDS}];")

        def address(buffer: Buffer, offset: Node) -> str:
            return f"{buffer.name} + {writer.value(offset)}"

        def arguments(packs: tuple[int, ...], tile: int) -> str:
            place = address(self._tiles, (self._warp * tiles(problem) + tile) * TILE_WORDS)
            return f"{address(*inputs[packs[0]])}, {address(*inputs[packs[-1]])}, {writer.value(row)}, {place}"

        widths = [each.width for each in self._products] + [2 * term.dim for term in self._terms]
        is_held = sum(ceil_div(width, 16) * 16 for width in widths) <= _MOST_HELD
        for product, at in self._products.items():
            flags = bool(totals), product.is_distance, product.rows_first, is_held
            kind = f"Product<{product.width}, {', '.join(str(int(flag)) for flag in flags)}>"
            writer.line(f"{kind} product{at}({arguments(product.packs, at)});")
        for at, (term, total) in enumerate(zip(self._terms, totals.values(), strict=True)):
            kind = f"Weighted<{term.dim}, {bool(term.attr.distance):d}>"
            scratch = address(total.buffer, total.start + long(self._warp * PACK))
            writer.line(f"{kind} weighted{at}({arguments(term.attr.packs, at)}, {scratch});")

    @contextlib.contextmanager
    def leaves(self, start: Node, count: Node) -> Iterator[tuple[Node, Node]]:
        """Loop over the packs in a tile of columns. Each gives its first and last column in that tile."""
        writer = self._writer
        with writer.loop(graph.const(0, "int32"), count, graph.const(PACK, "int32")) as first:
            last, column = graph.apply("minimum", first + PACK, count), writer.value(start + first)
            writer.line(*(f"product{at}.fill({column});" for at in self._products.values()))
            self._first = first
            yield first, last
            for at, term in enumerate(self._terms):
                near = f"product{self._products[term.attr.distance]}.direct" if term.attr.distance else "0"
                writer.line(f"weighted{at}.add({column}, {writer.value(last - first)}, {near});")

    def _offset(self, tile: int, at: Node, u: int, width: int) -> Node:
        """Of column at + u, where `at` is a multiple of `width`. The compiler must see which ones are adjacent."""
        group, within = (at - self._first) // 4, (at % 4 if width < 4 else 0) + u % 4
        fours = self._own + group * (_GROUP_WORDS // 4)
        return fours * 4 + (within + (tile * TILE_WORDS + u // 4 * _GROUP_WORDS))

    def read(self, at: Node, u: int, width: int) -> dict[Node, Node]:
        return {leaf: load(self._tiles, self._offset(self._products[leaf.attr], at, u, width)) for leaf in self._leaves}

    def stores(self, at: Node, u: int, width: int) -> list[tuple[Stored, Node]]:
        always = graph.const(True, "bool")
        return [
            (Stored(self._tiles, 1, long(self._offset(tile, at, u, width)), long(1), always), weight)
            for tile, weight in enumerate(self.weights)
        ]

    def finish(self) -> None:
        self._writer.line(*(f"weighted{at}.finish();" for at in range(len(self._terms))))
