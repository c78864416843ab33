"""The kernels of a search: the constants and the functions of the formula that `search.cuh` needs, and its launch."""

from __future__ import annotations

import contextlib
import functools
import importlib.resources
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernfold._core.codegen import c
from kernfold._core.codegen.vectors import Component, Components, combined_with, long
from kernfold._core.codegen.writer import Buffer, Local, Signature, Writer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import J, Node, apply, where
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.passes.factors import Factor
from kernfold._pairwise.problems.folds import Minimum, parts
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.search import KEY, SQUARED_NORM, Search
from kernfold._pairwise.template import tensor_cores
from kernfold._pairwise.template.emitter import Bindings, Emitter
from kernfold._pairwise.template.layout import WARP, Layout

NAMES = "kernfold_search", "kernfold_search_merge"
MAX_SPLITS = 512
_TYPES = {"float32": "float", "float16": "Narrow<false>", "bfloat16": "Narrow<true>"}
# Factors that together reach this far from 1 may overflow or underflow in the formula as written.
_MAX_GROWTH = 2.0**30
# A lane loads so many bytes of each vector before it needs the first.
_BYTES_AT_ONCE = 128


class Variant(NamedTuple):
    dtypes: tuple[str, str]  # of the rows' points and the columns', as they are stored
    warps: int
    columns: int  # in a tile
    chunks: int  # of 32 components in a step
    is_ordered: bool  # whether one more input gives the order in which to take the rows

    @property
    def is_rounded(self) -> bool:
        return self.dtypes[0] != self.dtypes[1] or "float32" in self.dtypes

    def shared_bytes(self, search: Search) -> int:
        """At least the size of `Shared`."""
        centre = ceil_div(search.x.dim, 32 * self.chunks) * 32 * self.chunks * (self.is_rounded and search.is_distance)
        of_rows = 16 * self.warps * (2 + len(_row_values(search)))
        return 4 * (self.columns * (32 * self.chunks + 4) + centre + of_rows + 64)


def _row_values(search: Search) -> list[Node]:
    return graph.frontier([search.outer], lambda node: not node.axes & J and node.op != "const")


@functools.cache
def _header() -> str:
    return importlib.resources.files(__package__).joinpath("search.cuh").read_text("utf-8")


def source(
    dialect: c.Dialect, layout: Layout, numerics: Numerics, search: Search, variant: Variant, blocks: int
) -> str:
    """`blocks` should fit on a multiprocessor together. With several splits, both kernels run."""
    (fold,) = layout.problem.folds
    constants = {
        "WIDTH": search.x.dim,
        "K": fold.attr.slots,
        "WARPS": variant.warps,
        "COLUMNS": variant.columns,
        "CHUNKS": variant.chunks,
        "ROW_VALUES": 2 + len(_row_values(search)),
        "SHARED_BYTES": variant.shared_bytes(search),
        "MAX_SPLITS": MAX_SPLITS,
        "IS_DISTANCE": search.is_distance,
        "IS_ROUNDED": variant.is_rounded,
        "IS_ORDERED": variant.is_ordered,
        "IS_BRAIN": variant.dtypes == ("bfloat16", "bfloat16"),
        "HAS_FACTORS": bool(search.row_factors or search.column_factors),
        "HAS_CONDITION": search.keep.op != "const",
        "NAN_WINS": isinstance(fold.attr, Minimum),
        "NEEDS_TERMS": parts(fold)[0] in layout.problem.nodes,
    }
    preamble = [
        dialect.preamble,
        tensor_cores.header(),
        "namespace search {",
        *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
        "template <bool IsBrain> struct Narrow;",
        *(f"using {name} = {_TYPES[dtype]};" for name, dtype in zip("XY", variant.dtypes, strict=True)),
        "}",
        _header(),
    ]
    kernel = f'extern "C" __global__ void __launch_bounds__({WARP * variant.warps}, {blocks})'
    inputs = layout.signature.inputs + (Buffer("order", "int32"),) * variant.is_ordered
    signature = Signature(inputs, (*layout.results, Buffer("lists", "int32")), layout.signature.sizes)
    stages: dict[str, Callable[[Writer], None]] = {
        NAMES[0]: lambda writer: _Functions(writer, layout, numerics, search, variant).filter_and_refine(),
        NAMES[1]: lambda writer: _Functions(writer, layout, numerics, search, variant).merge(),
    }
    return c.source(dialect._replace(preamble="\n".join(preamble), kernel=kernel), signature, stages, False)


def _product(factors: Sequence[Factor]) -> Node:
    """The factors' product, or NaN if some order of multiplying them might leave the range."""
    product = growth = graph.const(1, "float32")
    for value, divides in factors:
        product, size = product / value if divides else product * value, apply("abs", value)
        growth = growth * where(size.eq(0) & graph.const(not divides, "bool"), 1, where(size < 1, 1 / size, size))
    return where(growth <= _MAX_GROWTH, product, math.nan) if factors else product


class _Points(Components):
    """Reduces in the order of `Components`, and so to the same bits, but loads the points 16 bytes at a time."""

    def __init__(
        self, writer: Writer, roots: Sequence[Node], vectors: Mapping[Node, tuple[str, str]], at_once: int
    ) -> None:
        """`vectors` has the type and the address of each point, by its leaf."""
        self._vectors, self._at_once = vectors, at_once
        super().__init__(writer, 1, roots)

    def _reduce_in_a_loop(self, reductions: Sequence[Node], dim: int) -> None:
        writer, inside = (
            self._writer,
            graph.walk([arg for node in reductions for arg in node.args], lambda node: node.dim == 1),
        )
        if not (read := [node for node in self._vectors if node in inside]):
            return super()._reduce_in_a_loop(reductions, dim)
        totals = [writer.local(node.dtype) for node in reductions]

        def take(first: Component, count: int, starts: bool) -> None:
            start = writer.value(first) if isinstance(first, Node) else first
            for vector in read:
                (kind, address), name = self._vectors[vector], writer.fresh("eights")
                writer.line(f"search::Eight<search::{kind}> {name}[{ceil_div(count, 8)}];")
                writer.line(
                    f"UNROLLED(at, {ceil_div(count, 8)}) {name}[at].load({address}, {start} + 8 * at, {count % 8});"
                )
                for u in range(count):
                    self._known[vector, first + u] = writer.read(Local(f"{name}[{u // 8}][{u % 8}]", "float32"))
            for node, total in zip(reductions, totals, strict=True):
                running = None if starts else writer.read(total)
                for u in range(count):
                    running = combined_with(node, running, [self.at(arg, first + u) for arg in node.args])
                assert running is not None
                writer.write(total, running)

        take(0, 8, starts=True)
        whole = 8 + (dim - 8) // self._at_once * self._at_once
        if whole > 8:
            with writer.loop(int32(8), int32(whole), int32(self._at_once)) as first:
                take(first, self._at_once, starts=False)
        if dim > whole:
            take(whole, dim - whole, starts=False)
        for node, total in zip(reductions, totals, strict=True):
            self._known[node, 0] = writer.read(total)
        return None


class _Functions(Emitter):
    def __init__(self, writer: Writer, layout: Layout, numerics: Numerics, search: Search, variant: Variant) -> None:
        super().__init__(writer, layout, numerics)
        self._search, self._variant = search, variant

    @contextlib.contextmanager
    def _function(self, name: str, pointer: str = "", **parameters: str) -> Iterator[list[Node]]:
        """Write a C++ lambda, and give its parameters."""
        listed = ", ".join(
            [pointer] * bool(pointer) + [f"{c.TYPES[dtype]} {each}" for each, dtype in parameters.items()]
        )
        with self.writer._scope([f"const auto {name} = [&]({listed}) {{"], ["};"]):
            yield [self.writer.symbol(each, dtype, varying=True) for each, dtype in parameters.items()]

    def _values(self, nodes: Sequence[Node], bindings: Bindings, i: str = "", j: str = "") -> list[str]:
        """Compute nodes of one component, which may read the points `i` and `j`."""
        search, vectors = self._search, {}
        for point, kind, at in ((search.x, "X", i), (search.y, "Y", j)):
            vectors[point] = kind, f"{kind.lower()} + (long long){at} * {point.dim}"
            bindings = bindings | {point: point}
        roots = graph.substitute(nodes, bindings)
        at_once = _BYTES_AT_ONCE // (4 if "float32" in self._variant.dtypes else 2)
        components = _Points(self.writer, roots, vectors, at_once)
        return [self.writer.value(components.at(root, 0)) for root in roots]

    def _store(self) -> None:
        writer, (fold,) = self.writer, self.layout.problem.folds
        with self._function("store", i="int32", slot="int32", term="float32", j="int32") as (i, slot, *entry):
            position = (long(self.batch) * long(self.rows) + long(i)) * fold.attr.slots + long(slot)
            state = {part: graph.broadcast(each, part.dim) for part, each in zip(parts(fold), entry, strict=True)}
            for buffer, value in zip(
                self.layout.results, self._values(self.layout.problem.results, state), strict=True
            ):
                writer.line(f"{buffer.name}[{writer.value(position)}] = {value};")

    def _lists(self, row: Node, split: Node) -> str:
        first = (long(self.batch) * long(self.rows) + long(row)) * long(self.splits) + long(split)
        return f"(search::Entry*)lists + {self.writer.value(first)} * search::K"

    def filter_and_refine(self) -> None:
        writer, search = self.writer, self._search
        row_block, split = writer.block // self.splits, writer.block % self.splits
        self.batch = row_block // self.row_blocks
        for name, point in (("x", search.x), ("y", search.y)):
            buffer, kind = self.layout.inputs[point], f"const search::{name.upper()}*"
            writer.line(f"{kind} const {name} = ({kind}){buffer.name} + {writer.value(self._batch_start(buffer))};")

        # The first of a row's values is the kernel's own.
        scale, kept = _product(search.row_factors), _row_values(search)
        with self._function("describe", "float* values", i="int32") as (i,):
            slope, *values = self._values([search.direction * apply("sign", scale), scale, *kept], self._bind(i=i), "i")
            writer.line(*(f"values[{at}] = {value};" for at, value in enumerate(values, 1)), f"return {slope};")
        with self._function("bound", "const float* values", key="float32") as (key,):
            stored = [writer.read(Local(f"values[{at + 1}]", "float32")) for at in range(1 + len(kept))]
            known = {KEY: key * stored[0] if search.row_factors else key, **dict(zip(kept, stored[1:], strict=True))}
            writer.line(f"return {self._values([search.outer], known)[0]};")
        with self._function("factor", j="int32", squares="float32") as (j, squares):
            known = self._bind(j=j) | {SQUARED_NORM: squares}
            writer.line(f"return {self._values([_product(search.column_factors)], known)[0]};")
        with self._function("keep", i="int32", j="int32") as (i, j):
            writer.line(f"return {self._values([search.keep], self._bind(i, j))[0]};")
        with self._function("term", i="int32", j="int32") as (i, j):
            writer.line("search::prefetch_vector(y + (long long)j * search::WIDTH);")
            writer.line(f"return {self._values(self.layout.problem.folds[0].args[:1], self._bind(i, j), 'i', 'j')[0]};")
        self._store()

        top, first = row_block % self.row_blocks * (16 * self._variant.warps), split * self.span
        last = apply("minimum", self.columns - first, self.span) + first
        sizes = ", ".join(map(writer.value, (self.rows, self.columns, top, first, last)))
        lists = f"{self._lists(int32(0), split)}, {writer.value(self.splits)}"
        entry = writer.value(self._batch_start(self.layout.inputs[search.x]) // search.x.dim)
        order = f"order + {entry}" if self._variant.is_ordered else "nullptr"
        writer.line(
            f"search::filter_and_refine(x, y, {order}, {sizes}, {lists}, describe, bound, factor, keep, term, store);"
        )

    def merge(self) -> None:
        """A warp takes a row, so there are 16 blocks for each block of rows."""
        writer = self.writer
        self.batch = writer.block // (16 * self.row_blocks)
        i = writer.block % (16 * self.row_blocks) * self._variant.warps + writer.lane // WARP
        self._store()
        with writer.when(i < self.rows):
            writer.line(
                f"search::merge({self._lists(i, int32(0))}, {writer.value(self.splits)}, {writer.value(i)}, store);"
            )
