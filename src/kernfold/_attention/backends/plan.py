"""The table of `tiles.visits` for a GPU kernel, made on the device in one or two launches, with lengths at run time.

Each condition of the mask goes one of three ways. Those that read a matrix are evaluated for every pair by one more
launch, which packs them into bits. Those that read only vectors and scalars are bounded in the plan's own kernels.
XLA bounds the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from kernfold._attention.backends import tiles
from kernfold._attention.backends.printer import Printer
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, Shape, both, lookup
from kernfold._core.codegen.triton import PRELUDE, constant_lines, kernel_file, padded
from kernfold._core.ir import graph, symbolic
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.ir.intervals import Interval, bound
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Shaped
from kernfold._core.sizes import ceil_div

# It stands for the conditions that were packed.
BITS = graph.make("bits", (), None, 1, "bool", I | J)
# A program lists this many tiles' visits, and looks at that many tiles of the other side at once.
_OWN_TILES, _OTHER_TILES = 16, 64
_NAMES = "PARTIAL", "FULL", "EMPTY", "TILE", "PARTIAL_COUNT", "COUNT", "FIRST_VISIT"


class Plan(NamedTuple):
    visits: tiles.Kinds
    keep: Node  # The mask, with BITS in it if there are bits.
    bits: Array | None = None  # (items or 1, heads or 1, other tiles, own tokens, words)


def plan(
    launch: Launcher[Array] | None,
    keep: Node,
    shape: Shape,
    tables: Sequence[Array],
    tile: tuple[int, int],
    by_keys: bool = False,
) -> Plan:
    """With `by_keys`, a row of visits is for a tile of keys. With no `launch`, XLA does it all."""
    if launch is None or tiles.is_constant(keep, shape, tile):
        kinds = tiles.kinds(keep, shape, tables, tile)
        return Plan(tiles.visits(tiles.for_key_heads(kinds, shape) if by_keys else kinds), keep)
    conditions = graph.frontier([keep], lambda node: node.op != "and")
    packed = _worth_packing(conditions, shape)
    rest = [each for each in conditions if each not in packed]
    simple = [each for each in rest if all(node.args in ((), (ROW,), (COLUMN,)) for node in _lookups(each))]
    launches, known, bits = _Launches(launch, shape, tables, tile, by_keys), [], None
    if others := [each for each in rest if each not in simple]:
        known.append(tiles.kinds(_all(others), shape, tables, tile))
    if packed:
        kinds, bits = launches.pack(_all(packed))
        known, keep = [*known, kinds], _all([BITS, *rest])
    return Plan(launches.list_visits(_all(simple), known), keep, bits)


def _all(conditions: Sequence[Node]) -> Node:
    return functools.reduce(both, conditions, graph.const(True, "bool"))


def _lookups(root: Node) -> list[Node]:
    return [node for node in graph.walk([root]) if node.op == "lookup"]


def _located(node: Node, shape: Shape, tile: tuple[int, int] | None = None) -> Node:
    return Attention(node, 1.0, node, node, node).located(shape, tile).keep


def _varies_by(roots: Sequence[Node], shape: Shape) -> set[Node]:
    """Those of N and H on which the roots depend."""
    return {N, H}.intersection(graph.walk(_located(root, shape) for root in roots))


def _worth_packing(conditions: Sequence[Node], shape: Shape) -> list[Node]:
    """If one reads a matrix, those that vary by no more than it does. So the bits take less room than the matrix."""
    matrices = [
        node
        for node in _lookups(_all(conditions))
        if node.args in ((ROW, COLUMN), (COLUMN, ROW))
        and shape.tables[node.attr][: len(shape.batch)] in (shape.batch, (1,) * len(shape.batch))
    ]
    if not matrices:
        return []
    matrix = max(matrices, key=lambda node: len(_varies_by([node], shape)))
    packed = [each for each in conditions if _varies_by([each], shape) <= _varies_by([matrix], shape)]
    return packed if matrix in _lookups(_all(packed)) else []


def _code(text: str, dtype: str = "int32") -> Node:
    return graph.make("code", (), text, 1, dtype)


class _Launches(NamedTuple):
    launch: Launcher[Array]
    shape: Shape
    tables: Sequence[Array]
    tile: tuple[int, int]
    by_keys: bool

    def pack(self, keep: Node) -> list[Array]:
        """Return each tile's kind, as `tiles.kinds` would, and the bits."""
        shape, (own, other), (own_tiles, other_tiles) = self.shape, self._sizes, self._counts
        located, (items, heads) = _located(keep, shape, self.tile), self._units([keep], shape, shape.heads)
        printer, words = Printer([located], shape), ceil_div(other, 128)
        function = printer.function("keep(captured, n, h, i, j)", "{}", located)
        all_bits = -1 if padded(other) >= 128 else 2 ** (padded(other) // 4) - 1
        source = self._module(function, WORDS=words, STEP=math.gcd(own, 64), ALL_BITS=all_bits)
        return self.launch(
            Kernel(source, "attention_pack_mask", items * heads * own_tiles * other_tiles, 4, 1),
            _captured(printer, self.tables),
            (heads, own_tiles, other_tiles),
            Output((items, heads, *self._counts[:: -1 if self.by_keys else 1]), "int8"),
            Output((items, heads, other_tiles, own_tiles * own, 4 * words), "int32"),
        )

    def list_visits(self, keep: Node, known: Sequence[tiles.Kinds]) -> Array:
        """`known` has the kinds that the mask's other conditions give."""
        shape, (own_tiles, other_tiles) = self.shape, self._counts
        sizes = ((*(shape.batch if x.shape[0] > 1 else (1,) * len(shape.batch)), *x.shape[1:]) for x in known)
        indices = _code("row"), _code("column")
        kinds = [lookup(len(shape.tables) + at, indices, "int32") for at in range(len(known))]
        shape = shape._replace(tables=(*shape.tables, *sizes))
        items, heads = self._units([keep, *kinds], shape, shape.key_heads if self.by_keys else shape.heads)
        printer = Printer([_located(root, shape) for root in (keep, *kinds)], shape)
        group = shape.group if self.by_keys and H in _varies_by([keep, *kinds], shape) else 1
        source = self._module(self._bounds(printer, shape, keep, kinds), GROUP=group)
        arguments = _captured(printer, [*self.tables, *known]), (heads, own_tiles, other_tiles)
        programs, totals = items * heads * ceil_div(own_tiles, _OWN_TILES), []
        if own_tiles > _OWN_TILES:
            counting = Kernel(source, "attention_count_visits", programs, 8, 1)
            totals = self.launch(counting, *arguments, Output((items, heads, own_tiles, 2), "int32"))
        table = Output((items, heads, own_tiles, tiles.FIRST_VISIT + other_tiles), "int32")
        return self.launch(Kernel(source, "attention_list_visits", programs, 8, 1), *arguments, tuple(totals), table)[0]

    def _bounds(self, printer: Printer, shape: Shape, keep: Node, kinds: Sequence[Node]) -> str:
        """Print whether the mask holds always and ever in some tiles. i and j have a row of tokens for each tile."""
        sides = ["i, row", "j, column"][:: -1 if self.by_keys else 1]
        function = printer.start(f"bounds(captured, n, h, {', '.join(sides)})")

        def printable(node: Node) -> Node:
            return printer.hoisted(_located(node, shape))[0]

        def extreme(name: str, values: Node, index: Node) -> symbolic.Symbol:
            is_own = (index is COLUMN) == self.by_keys
            wide = graph.cast(values, "int32") if values.dtype == "bool" else values
            found = _code(f"tl.expand_dims(tl.{name}({function.value(wide)}, 1), {int(is_own)})", wide.dtype)
            return symbolic.Symbol(found if wide is values else found.ne(0))

        root, given = printable(keep), {}
        for node in graph.walk([root]):
            if node.op == "code":
                given[node] = Interval(*[symbolic.Symbol(node)] * 2)
        for index, name, size in zip((ROW, COLUMN), ("row", "column"), self.tile, strict=True):
            start = symbolic.Symbol(_code(name) * size)
            given[index] = Interval(start, start + (size - 1))
        sources = tiles.sources(keep)
        for node in graph.frontier([keep], sources.__contains__):
            values, indices = printable(node), sources[node].args
            # A GPU's minimum ignores NaN.
            lows = graph.where(values.ne(values), -math.inf, values) if values.is_float else values
            ends = (extreme("min", lows, *indices), extreme("max", values, *indices)) if indices else ()
            given[values] = Interval(*ends or [symbolic.Symbol(values)] * 2)
        always, ever = map(symbolic.node_of, bound(symbolic, root, given))
        for kind in map(printable, kinds):
            always, ever = always & kind.eq(tiles.FULL), ever & kind.ne(tiles.EMPTY)
        function.add(f"return {function.value(always)}, {function.value(ever)}")
        return str(function)

    @property
    def _sizes(self) -> tuple[int, ...]:
        """The tokens of an own tile, and of one of the other side."""
        return self.tile[::-1] if self.by_keys else self.tile

    @property
    def _counts(self) -> tuple[int, ...]:
        counts = tiles.counts(self.shape, self.tile)
        return counts[::-1] if self.by_keys else counts

    def _units(self, roots: Sequence[Node], shape: Shape, heads: int) -> tuple[int, int]:
        indices = _varies_by(roots, shape)
        return shape.items if N in indices else 1, heads if H in indices else 1

    def _module(self, function: str, **settings: int) -> str:
        own, other = ((size, padded(size)) for size in self._sizes)
        constants = {name: getattr(tiles, name) for name in _NAMES} | settings | {"BY_KEYS": self.by_keys}
        constants |= {"OWN": own, "OTHER": other, "OWN_TILES": _OWN_TILES, "OTHER_TILES": _OTHER_TILES}
        return "\n\n".join([PRELUDE, constant_lines(constants), function, kernel_file(__package__, "plan_kernel")])


def _captured(printer: Printer, tables: Sequence[Shaped]) -> tuple[Shaped | int, ...]:
    return *(tables[at] for at in printer.tables), *printer.integers
