"""The kernels of a search: the constants and the functions of the formula that `filter.cuh` needs."""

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

PREPARE, SEARCH, MERGE = "kernfold_search_prepare", "kernfold_search", "kernfold_search_merge"
# After the template's own sizes: the columns of this pass, whether there is a merge and a pass after it,
# and the length of `ranks` and the blocks that clear it.
_SIZES = "start", "stop", "merges", "goes_on", "rank_count", "preparers"
_FILES = "points.cuh", "feed.cuh", "entries.cuh", "filter.cuh"
_TYPES = {"float32": "float", "float16": "Narrow<false>", "bfloat16": "Narrow<true>"}
# Factors that together reach this far from 1 may overflow or underflow in the formula as written.
_MAX_GROWTH = 2.0**30
# A lane loads so many bytes of each vector before it needs the first.
_BYTES_AT_ONCE = 128


class Variant(NamedTuple):
    search: Search
    k: int
    dtypes: tuple[str, str]  # of the rows' points and the columns', as they are stored
    warps: int
    blocks: int  # that share a multiprocessor
    columns: int  # in a tile
    chunks: int  # of 32 components in a step
    stages: int  # the steps in shared memory
    is_packed: bool = False

    @property
    def is_rounded(self) -> bool:
        return self.dtypes[0] != self.dtypes[1] or "float32" in self.dtypes

    @property
    def _padded(self) -> int:
        return ceil_div(self.search.x.dim, 32 * self.chunks) * 32 * self.chunks

    @property
    def frame_bytes(self) -> int:
        return 16 + (4 * self._padded if self.is_rounded and self.search.is_distance else 16)

    @property
    def tile_bytes(self) -> int:
        return self.columns * (2 * self._padded + 10)

    @property
    def shared_bytes(self) -> int:
        stages = self.stages * (self.columns * (64 * self.chunks + 10) + 16)
        of_a_row = 8 * self.k + 4 * (2 + len(_row_values(self.search)))
        return stages + self.frame_bytes + self.warps * (256 + 16 * of_a_row + 4)


def _row_values(search: Search) -> list[Node]:
    return graph.frontier([search.outer], lambda node: not node.axes & J and node.op != "const")


@functools.cache
def _header() -> str:
    return "\n".join(importlib.resources.files(__package__).joinpath(name).read_text("utf-8") for name in _FILES)


def source(dialect: c.Dialect, layout: Layout, numerics: Numerics, variant: Variant) -> str:
    (fold,), search = layout.problem.folds, variant.search
    constants = {
        "WIDTH": search.x.dim,
        "K": variant.k,
        "WARPS": variant.warps,
        "COLUMNS": variant.columns,
        "CHUNKS": variant.chunks,
        "STAGES": variant.stages,
        "ROW_VALUES": 2 + len(_row_values(search)),
        "FRAME_BYTES": variant.frame_bytes,
        "TILE_BYTES": variant.tile_bytes,
        "SHARED_BYTES": variant.shared_bytes,
        "IS_DISTANCE": search.is_distance,
        "IS_ROUNDED": variant.is_rounded,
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
        f"#define IS_PACKED {variant.is_packed:d}",
        *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
        "template <bool IsBrain> struct Narrow;",
        *(f"using {name} = {_TYPES[dtype]};" for name, dtype in zip("XY", variant.dtypes, strict=True)),
        _header(),
        "}",
    ]
    kernel = f'extern "C" __global__ void __launch_bounds__({WARP * variant.warps}, {variant.blocks})'
    before, *scratch = (Buffer(name, "int32") for name in ("before", "after", "lists", "ranks", "packs"))
    inputs, outputs, sizes = layout.signature.inputs, layout.results, layout.signature.sizes
    signature = Signature((*inputs, before), (*outputs, *scratch), sizes + _SIZES)
    functions = functools.partial(_Functions, layout=layout, numerics=numerics, variant=variant)
    stages: dict[str, Callable[[Writer], None]] = {
        PREPARE: lambda writer: functions(writer).prepare(),
        SEARCH: lambda writer: functions(writer).filter_and_refine(),
        MERGE: lambda writer: functions(writer).merge(),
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
        writer, terms = self._writer, [arg for node in reductions for arg in node.args]
        inside = graph.walk(terms, lambda node: node.dim == 1)
        if not (read := [node for node in self._vectors if node in inside]):
            return super()._reduce_in_a_loop(reductions, dim)
        totals = [writer.local(node.dtype) for node in reductions]

        def take(first: Component, count: int) -> None:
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
                running = writer.read(total)
                for u in range(count):
                    running = combined_with(node, running, [self.at(arg, first + u) for arg in node.args])
                writer.write(total, running)

        # Adding to -0 changes nothing.
        for total in totals:
            writer.write(total, graph.const(-0.0, total.dtype))
        if whole := dim - dim % self._at_once:
            with writer.loop(int32(0), int32(whole), int32(self._at_once)) as first:
                take(first, self._at_once)
        if dim > whole:
            take(whole, dim - whole)
        for node, total in zip(reductions, totals, strict=True):
            self._known[node, 0] = writer.read(total)
        return None


class _Functions(Emitter):
    def __init__(self, writer: Writer, layout: Layout, numerics: Numerics, variant: Variant) -> None:
        super().__init__(writer, layout, numerics)
        self._search, self._variant = variant.search, variant
        self._start, self._stop = (graph.cast(writer.size(name), "int32") for name in _SIZES[:2])
        self._tile_count = (self._stop - self._start - 1) // variant.columns + 1

    @contextlib.contextmanager
    def _function(self, name: str, pointer: str = "", **parameters: str) -> Iterator[list[Node]]:
        """Write a C++ lambda, and give its parameters."""
        listed = ", ".join(
            [pointer] * bool(pointer) + [f"{c.TYPES[dtype]} {each}" for each, dtype in parameters.items()]
        )
        with self.writer.scope([f"const auto {name} = [&]({listed}) {{"], ["};"]):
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

    def _entries(self, name: str, exists: str, row: Node, lists: Node | int = 1, at: Node | int = 0) -> str:
        """The address of one of a row's lists, or a null pointer."""
        first = (long(self.batch) * long(self.rows) + long(row)) * long(lists) + long(at)
        return f"{exists} ? (search::Entry*){name} + {self.writer.value(first)} * search::K : nullptr"

    def _points(self) -> str:
        """Declare x, y and `factor`, and return the address of the packed columns."""
        writer, search, variant = self.writer, self._search, self._variant
        for name, point in (("x", search.x), ("y", search.y)):
            buffer, kind = self.layout.inputs[point], f"const search::{name.upper()}*"
            writer.line(f"{kind} const {name} = ({kind}){buffer.name} + {writer.value(self._batch_start(buffer))};")
        with self._function("factor", j="int32", squares="float32") as (j, squares):
            known = self._bind(j=j) | {SQUARED_NORM: squares}
            writer.line(f"return {self._values([_product(search.column_factors)], known)[0]};")
        offset = long(self.batch) * (long(self._tile_count) * variant.tile_bytes + variant.frame_bytes)
        return f"(search::Packed*)((char*)packs + {writer.value(offset)})"

    def prepare(self) -> None:
        writer = self.writer
        writer.line("for (long long at = 1ll * block * lanes + lane; at < rank_count; at += preparers * lanes)")
        writer.line("  ranks[at] = -1;")
        if not self._variant.is_packed:
            return
        self.batch = writer.block // self._tile_count
        packed, number = self._points(), writer.value(writer.block % self._tile_count)
        writer.line(f"search::pack(x, rows, y, start, stop, {number}, *{packed}, factor);")

    def filter_and_refine(self) -> None:
        writer, search = self.writer, self._search
        row_block, split = writer.block // self.splits, writer.block % self.splits
        self.batch = row_block // self.row_blocks
        packed = self._points()
        # The first of a row's values is the kernel's own.
        scale, kept = _product(search.row_factors), _row_values(search)
        with self._function("describe", "float* values", i="int32") as (i,):
            slope, *values = self._values([search.direction * apply("sign", scale), scale, *kept], self._bind(i=i), "i")
            writer.line(*(f"values[{at}] = {value};" for at, value in enumerate(values, 1)), f"return {slope};")
        with self._function("bound", "const float* values", key="float32") as (key,):
            stored = [writer.read(Local(f"values[{at + 1}]", "float32")) for at in range(1 + len(kept))]
            known = {KEY: key * stored[0] if search.row_factors else key, **dict(zip(kept, stored[1:], strict=True))}
            writer.line(f"return {self._values([search.outer], known)[0]};")
        with self._function("keep", i="int32", j="int32") as (i, j):
            writer.line(f"return {self._values([search.keep], self._bind(i, j))[0]};")
        with self._function("term", i="int32", j="int32") as (i, j):
            writer.line("search::prefetch_vector(y + (long long)j * search::WIDTH);")
            writer.line(f"return {self._values(self.layout.problem.folds[0].args[:1], self._bind(i, j), 'i', 'j')[0]};")
        self._store()

        top, first = row_block % self.row_blocks * (16 * self._variant.warps), self._start + split * self.span
        last = apply("minimum", self._stop - first, self.span) + first
        work = [
            f"x, y, {packed}",
            *map(writer.value, (self.rows, top, self._start, first, last)),
            self._entries("before", "start", int32(0)),
            self._entries("lists", "merges", int32(0), self.splits, split),
            writer.value(self.splits),
            f"(unsigned*)ranks + {writer.value(long(self.batch) * long(self.rows))} * search::K",
            writer.value(split),
        ]
        writer.line(f"search::filter_and_refine({{{', '.join(work)}}}, describe, bound, factor, keep, term, store);")

    def merge(self) -> None:
        """A warp takes a row, so there are 16 blocks for each block of rows."""
        writer = self.writer
        self.batch = writer.block // (16 * self.row_blocks)
        i = writer.block % (16 * self.row_blocks) * self._variant.warps + writer.lane // WARP
        self._store()
        with writer.when(i < self.rows):
            lists, splits = self._entries("lists", "merges", i, self.splits), writer.value(self.splits)
            passes = f"{self._entries('before', 'start', i)}, {self._entries('after', 'goes_on', i)}"
            writer.line(f"search::merge({lists}, {splits}, {passes}, {writer.value(i)}, store);")
