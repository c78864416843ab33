"""The kernels of the fused cross-entropy. Each block is one tile of a GEMM, and an epilogue.

    zᵀ = wᵀ hiddenᵀ        d_hiddenᵀ = w d_zᵀ        d_wᵀ = d_zᵀ hidden

The lanes hold tokens in the first two, so the softmax needs no sum across lanes. Each right factor is stored in panels,
(columns / lanes, rows, lanes), and a block packs the left one as it goes, so w is read in place in either layout.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen import gemm, llvm
from kernfold._core.codegen.rows import least
from kernfold._core.codegen.simd import STEP
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, Signature, int32, load
from kernfold._core.ir.graph import Node, apply, cast, const, where
from kernfold._core.runtime.cpu import Processor
from kernfold._matmul.backends.llvm.writer import TILE_ROWS, PanelBlock, ProductWriter

# A tile's statistics, for each token: the greatest logit, the sum of exponentials, the label's logit and the mean.
STATISTICS = 4
FORWARD, BACKWARD = ("softmax",), ("slopes", "hidden_gradient", "weight_gradient")
# The tokens are counted in panels, and a block has up to `panels` of them. `span` and `kept` are numbers of classes.
_SIZES = "token_panels", "width", "classes", "panels", "span", "kept"
_FLOAT32 = np.finfo("float32")
_BY_TOKEN, _ROWS, _SOFTCAP, _BIAS, _STATISTICS, _KEPT, _PULL, _SLOPES, _D_HIDDEN = (
    Buffer(name, "float32")
    for name in ("by_token", "rows", "softcap", "bias", "statistics", "products", "pull", "slopes", "d_hidden")
)
_LABELS, _START = Buffer("labels", "int32"), Buffer("start_at", "int32")

# From a row and a place on the inner axis, and the lanes that exist if not all do, to a vector of the left factor.
Read = Callable[[Node, Node, Node | None], Node]


class Layout(NamedTuple):
    """All that is constant in a kernel."""

    processor: Processor
    block: PanelBlock
    dtype: str  # of w
    is_transposed: bool
    has_bias: bool
    has_softcap: bool


@functools.lru_cache(maxsize=64)
def source(layout: Layout, stages: tuple[str, ...]) -> str:
    """Both passes take hiddenᵀ in panels, w, the labels, and any bias and softcap."""
    given = _BY_TOKEN, Buffer("w", layout.dtype), _LABELS, *[_BIAS] * layout.has_bias, *[_SOFTCAP] * layout.has_softcap
    signature = Signature(given, (_STATISTICS, _KEPT), _SIZES)
    if stages == BACKWARD:
        results = _SLOPES, _D_HIDDEN, Buffer("d_w", layout.dtype)
        signature = Signature((*given, _ROWS, _PULL, _KEPT, _START), results, (*_SIZES, "features"))

    def write(stage: str, writer: ProductWriter) -> None:
        with writer.flushing_subnormals() if layout.processor.is_x86 else contextlib.nullcontext():
            getattr(_Block(writer, layout), stage)()

    writers = {stage: functools.partial(write, stage) for stage in stages}
    writer = functools.partial(ProductWriter, processor=layout.processor)
    return llvm.source(layout.block.lanes, signature, writers, False, writer)


class _Block:
    def __init__(self, writer: ProductWriter, layout: Layout) -> None:
        self._writer, self._layout, self._w = writer, layout, Buffer("w", layout.dtype)
        self._lanes, self._rows, self._depth = layout.block
        self._token_panels, self._width, self._classes, self._panels, self._span, self._kept = map(self._size, _SIZES)
        sizes = long(self._panels) * (TILE_ROWS * self._lanes), TILE_ROWS * self._depth
        self._totals, self._packed = writer.workspaces(*(("float32", size) for size in sizes))

    def _size(self, name: str) -> Node:
        return cast(self._writer.size(name), "int32")

    def softmax(self) -> None:
        """A block takes a span of the classes, one tile after another."""
        writer, (span, left, panels) = self._writer, self._share(self._token_panels)
        start = span * self._span
        stop = start + least(self._classes - start, self._span)

        def place(field: int, panel: Node) -> Node:
            return (long(span * STATISTICS + field) * long(self._token_panels) + long(left + panel)) * self._lanes

        with writer.count(panels) as panel:
            for field in range(STATISTICS):
                writer.store(_STATISTICS, place(field, panel), const(0 if field else float(_FLOAT32.min), "float32"))
        with writer.loop(start, stop, int32(TILE_ROWS)) as top:
            self._project(top, count := least(stop - top, TILE_ROWS), left, panels)
            self._move_kept(top, left, panels, is_saving=True)
            with writer.count(panels) as panel:
                old = [writer.vector(_STATISTICS, place(field, panel)) for field in range(STATISTICS)]
                for field, value in enumerate(self._step(top, count, left, panel, *old)):
                    writer.store(_STATISTICS, place(field, panel), value)

    def _step(self, top: Node, count: Node, left: Node, panel: Node, *old: Node) -> tuple[Node, ...]:
        """The online softmax, in two passes over a tile. A NaN is left out of the maximum, and spoils the sum."""
        writer, labels = self._writer, self._writer.vector(_LABELS, long(left + panel) * self._lanes)
        zero = const(0, "float32")
        greatest, total, picked, mean = map(writer.holding, (old[0], zero, old[2], zero))
        with writer.count(count) as row:
            logit = self._logit(top, panel, row)[0]
            writer.store(self._totals, self._place(panel, row), logit)
            writer.update(greatest, "fast_maximum", logit)
            writer.write(picked, where(labels.eq(top + row), logit, writer.read(picked)))
            # Each is divided first, since classes that are masked by the least float would overflow their sum.
            writer.write(mean, apply("fma", logit, 1 / cast(self._classes, "float32"), writer.read(mean)))
        shift = writer.read(greatest)
        with writer.count(count) as row:
            term = apply("exp", writer.vector(self._totals, self._place(panel, row)) - shift)
            writer.update(total, "add", term)
        rescaled = old[1] * apply("exp", old[0] - shift)
        return shift, rescaled + writer.read(total), writer.read(picked), old[3] + writer.read(mean)

    def slopes(self) -> None:
        """The gradient in the logits of a chunk of `span` classes. They have the bits that the forward pass saw."""
        writer, (tile, left, panels) = self._writer, self._share(self._token_panels)
        start, length = self._chunk()
        top, count = start + tile * TILE_ROWS, least(length - tile * TILE_ROWS, TILE_ROWS)
        with writer.when(count > 0):
            self._move_kept(top, left, panels, is_saving=False)
            with writer.when(top >= self._kept):
                self._project(top, count, left, panels)
            with writer.count(panels) as panel:
                token, all_tokens = long(left + panel) * self._lanes, long(self._token_panels) * self._lanes
                labels = writer.vector(_LABELS, token)
                shift, factor, d_own, d_each = (writer.vector(_PULL, all_tokens * at + token) for at in range(4))
                with writer.count(count) as row:
                    logit, of_cap = self._logit(top, panel, row)
                    share = where(factor.eq(0), 0, factor * apply("exp", logit - shift))
                    slope = share - where(labels.eq(top + row), d_own, d_each)
                    slope = slope if of_cap is None else where(slope.eq(0), 0, slope * of_cap)
                    writer.store(_SLOPES, self._in_slopes(left + panel, tile * TILE_ROWS + row), slope)

    def hidden_gradient(self) -> None:
        """A block adds the chunk's term for so many `features`. A class that an infinite weight masks has no slope."""
        writer, (tile, left, panels) = self._writer, self._share(self._token_panels)
        (start, length), top = self._chunk(), tile * self._size("features")
        count = least(self._width - top, self._size("features"))

        def read(row: Node, k: Node, present: Node | None) -> Node:
            weights = self._weights(top + row, start + k, present)
            return where(apply("abs", weights) < math.inf, weights, 0)

        right = writer.moved(_SLOPES, self._in_slopes(left, int32(0)))
        self._multiply(count, panels, length, read, not self._layout.is_transposed, right, self._span)
        with writer.count(panels) as panel, writer.count(count) as row:
            at = (long(left + panel) * long(self._width) + long(top + row)) * self._lanes
            writer.store(
                _D_HIDDEN, at, writer.vector(_D_HIDDEN, at) + writer.vector(self._totals, self._place(panel, row))
            )

    def weight_gradient(self) -> None:
        """Here the lanes hold features."""
        writer, lanes, d_w = self._writer, self._lanes, Buffer("d_w", self._layout.dtype)
        (tile, left, panels), (start, length) = self._share((self._width + (lanes - 1)) // lanes), self._chunk()
        top, tokens = tile * TILE_ROWS, self._token_panels * lanes
        count = least(length - top, TILE_ROWS)

        def read(row: Node, k: Node, present: Node | None) -> Node:
            return writer.row(_SLOPES, self._in_slopes(k // lanes, top + row), present)

        with writer.when(count > 0):
            right = writer.moved(_ROWS, long(left) * long(tokens) * lanes)
            self._multiply(count, panels, tokens, read, True, right, tokens)
            with writer.count(panels) as panel:
                first = (left + panel) * lanes
                if self._layout.is_transposed:
                    with writer.count(count) as row:
                        total = writer.vector(self._totals, self._place(panel, row))
                        writer.store_narrow(d_w, self._in_w(first, start + top + row), total, self._width - first)
                    return
                features = least(self._width - first, lanes)
                with (
                    writer.loop(int32(0), features, int32(STEP)) as at,
                    writer.loop(int32(0), count, writer.lanes) as row,
                ):
                    offset = self._place(panel, row) + long(at)
                    for u, total in enumerate(writer.transposed(self._totals, long(writer.lane) * lanes, offset)):
                        with writer.when(at + u < features):
                            writer.store_narrow(d_w, self._in_w(first + at + u, start + top + row), total, count - row)

    def _share(self, panels: Node) -> tuple[Node, Node, Node]:
        """The block's tile, its first panel of so many, and how many it has."""
        across = (panels + self._panels - 1) // self._panels
        left = self._writer.block % across * self._panels
        return self._writer.block // across, left, least(panels - left, self._panels)

    def _chunk(self) -> tuple[Node, Node]:
        start = load(_START, long(0))
        return start, least(self._classes - start, self._span)

    def _place(self, panel: Node, row: Node) -> Node:
        return long(panel * TILE_ROWS + row) * self._lanes

    def _in_slopes(self, panel: Node, row: Node) -> Node:
        return (long(panel) * long(self._span) + long(row)) * self._lanes

    def _in_w(self, feature: Node, of_class: Node) -> Node:
        if self._layout.is_transposed:
            return long(of_class) * long(self._width) + long(feature)
        return long(feature) * long(self._classes) + long(of_class)

    def _weights(self, feature: Node, of_class: Node, present: Node | None) -> Node:
        return self._writer.row(self._w, self._in_w(feature, of_class), present)

    def _project(self, top: Node, count: Node, left: Node, panels: Node) -> None:
        def read(row: Node, k: Node, present: Node | None) -> Node:
            return self._weights(k, top + row, present)

        right = self._writer.moved(_BY_TOKEN, long(left) * long(self._width) * self._lanes)
        self._multiply(count, panels, self._width, read, self._layout.is_transposed, right, self._width)

    def _move_kept(self, top: Node, left: Node, panels: Node, is_saving: bool) -> None:
        """Copy the totals to memory, or back, if the tile is one of those that are kept."""
        writer = self._writer
        with writer.when(top < self._kept), writer.count(panels) as panel:
            kept = writer.moved(_KEPT, (long(left + panel) * long(self._kept) + long(top)) * self._lanes)
            ends = kept, writer.moved(self._totals, self._place(panel, int32(0)))
            writer.copy(*(ends if is_saving else ends[::-1]), int32(4 * TILE_ROWS * self._lanes))

    def _logit(self, top: Node, panel: Node, row: Node) -> tuple[Node, Node | None]:
        """One class's logits, and the slope of any softcap."""
        value = self._writer.vector(self._totals, self._place(panel, row))
        if self._layout.has_bias:
            value += load(_BIAS, long(top + row))
        if not self._layout.has_softcap:
            return value, None
        softcap = load(_SOFTCAP, long(0))
        tanh = apply("tanh", ratio := value / softcap)
        # A small ratio is its own tanh, and may have underflowed.
        return where(ratio * ratio < float(_FLOAT32.eps), value, softcap * tanh), (1 - tanh) * (1 + tanh)

    @contextlib.contextmanager
    def _each_row(self, count: Node, step: int = 1) -> Iterator[Node]:
        """Over the rows, which are padded to whole register blocks."""
        with self._writer.loop(int32(0), (count + (self._rows - 1)) // self._rows * self._rows, int32(step)) as row:
            yield row

    def _multiply(
        self, count: Node, panels: Node, inner: Node, read: Read, reads_along_k: bool, right: Buffer, height: Node
    ) -> None:
        """Put a product in the totals. The panels of `right` have so many rows, of which it takes the first `inner`."""
        writer, lanes, depth = self._writer, self._lanes, self._depth
        row_step, k_step = (depth, 1) if reads_along_k else (1, TILE_ROWS)

        def pack(row: Node, k: Node, present: Node | None) -> None:
            value = read(least(row, count - 1), first + k, present)
            writer.store(self._packed, long(row * row_step + k * k_step), value)

        def vector(k: Node, *_: int) -> Node:
            return writer.vector(right, (long(panel) * long(height) + long(first)) * lanes + long(k) * lanes)

        def entry(k: Node, _: int, u: int) -> Node:
            return writer.scalar(self._packed, long(row) * row_step + long(k) * k_step + u * row_step)

        with writer.count(panels) as panel, self._each_row(count) as row:
            writer.store(self._totals, self._place(panel, row), const(0, "float32"))
        with writer.loop(int32(0), inner, int32(depth)) as first:
            length = least(inner - first, depth)
            if reads_along_k:
                with self._each_row(count) as row:
                    writer.by_vectors(length, functools.partial(pack, row))
            else:
                with writer.count(length) as k:
                    writer.by_vectors(count, lambda row, present: pack(row, k, present))
            with writer.count(panels) as panel, self._each_row(count, self._rows) as row:
                (sums,) = gemm.product(writer, gemm.Block(1, self._rows, 1), "float32", length, vector, entry)
                for u, total in enumerate(sums):
                    place = self._place(panel, row) + u * lanes
                    writer.store(self._totals, place, writer.vector(self._totals, place) + total)
