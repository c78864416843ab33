"""The table of `tiles.visits` for a GPU kernel, made by one chain of small Triton kernels, with lengths at run time.

Each condition of the mask gives the tiles' kinds in one of three ways. Those that read a matrix are evaluated for
every pair, and packed into bits. Those that read only vectors and scalars are bounded by a printed function. XLA bounds
the others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from kernfold._attention.backends import tiles
from kernfold._attention.backends.printer import Printer
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, Shape, both
from kernfold._core.codegen.triton import PRELUDE, constant_lines, kernel_file, padded
from kernfold._core.ir import graph, symbolic
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.ir.intervals import Interval, bound
from kernfold._core.ir.symbolic import Symbol
from kernfold._core.lengths import greater
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Shaped
from kernfold._core.sizes import ceil_div

# It stands for the conditions that were packed.
BITS = graph.make("bits", (), None, 1, "bool", I | J)
# A program bounds a square of this many tiles a side.
_SQUARE = 16
# A program lists this many tiles' visits, and looks at that many tiles of the other side at once.
_OWN_TILES, _OTHER_TILES = 8, 128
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
    bounded = [each for each in rest if all(node.args in ((), (ROW,), (COLUMN,)) for node in _lookups(each))]
    others = [each for each in rest if each not in bounded]
    known = [tiles.kinds(_all(others), shape, tables, tile)] if others else []
    visits, bits = _launched(launch, shape, tables, tile, by_keys, packed, known, bounded)
    return Plan(visits, _all([BITS, *rest]) if packed else keep, bits)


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


def _launched(
    launch: Launcher[Array],
    shape: Shape,
    tables: Sequence[Array],
    tile: tuple[int, int],
    by_keys: bool,
    packed: Sequence[Node],
    known: Sequence[tiles.Kinds],
    bounded: Sequence[Node],
) -> tuple[Array, Array | None]:
    """Return the visits and the bits. `known` has the kinds that the other conditions give."""
    grid, order = tiles.counts(shape, tile), -1 if by_keys else 1
    (own, other), (own_tiles, other_tiles) = tile[::order], grid[::order]
    keep, words = _located(_all(packed), shape, tile), ceil_div(other, 128)
    printer = Printer([keep, _located(_all(bounded), shape)], shape)
    functions = printer.function("keep(captured, n, h, i, j)", "{}", keep), _bounds(printer, _all(bounded), shape, tile)

    def kinds_of(conditions: Sequence[Node]) -> Output:
        indices = _varies_by(conditions, shape)
        return Output((shape.items if N in indices else 1, shape.heads if H in indices else 1, *grid), "int8")

    kinds: list[Shaped] = [*[kinds_of(packed)] * bool(packed), *known, *[kinds_of(bounded)] * bool(bounded)]
    items, heads = (functools.reduce(greater, (each.shape[axis] for each in kinds)) for axis in (0, 1))
    group = shape.group if by_keys and heads > 1 else 1
    heads //= group
    table = Output((items, heads, own_tiles, tiles.FIRST_VISIT + other_tiles), "int32")
    bits = [Output((*kinds[0].shape[:2], other_tiles, own_tiles * own, 4 * words), "int32")] * bool(packed)
    counts = [Output((items, heads, own_tiles, 2), "int32")] * (own_tiles > _OWN_TILES)

    constants = {name: getattr(tiles, name) for name in _NAMES} | {
        **{"ROWS": (tile[0], padded(tile[0])), "COLUMNS": (tile[1], padded(tile[1])), "BY_KEYS": by_keys},
        **{"WORDS": words, "STEP": math.gcd(own, 64), "ALL_BITS": -1 if other > 64 else 2 ** (padded(other) // 4) - 1},
        **{"SQUARE": _SQUARE, "OWN_TILES": _OWN_TILES, "OTHER_TILES": _OTHER_TILES, "GROUP": group},
    }
    source = "\n\n".join([PRELUDE, constant_lines(constants), *functions, kernel_file(__package__, "plan_kernel")])
    kernel = Kernel(source, "attention_list_visits", items * heads * ceil_div(own_tiles, _OWN_TILES), 8, 1)
    if counts:
        kernel = kernel._replace(name="attention_count_visits", then=kernel)
    if bounded:
        squares = math.prod([*kinds[-1].shape[:2], *(ceil_div(count, _SQUARE) for count in grid)])
        kernel = Kernel(source, "attention_bound_mask", squares, 8, 1, then=kernel)
    if packed:
        kernel = Kernel(source, "attention_pack_mask", math.prod(kinds[0].shape), 4, 1, then=kernel)
    captured = *(tables[at] for at in printer.tables), *printer.integers
    sources = tuple((each, *each.shape[:2]) for each in kinds)
    found = launch(kernel, captured, grid, sources, tuple(bits), (table, heads, *counts))
    *before, visits = found[: len(found) - len(counts)]
    return visits, before[-1] if packed else None


def _bounds(printer: Printer, keep: Node, shape: Shape, tile: tuple[int, int]) -> str:
    """Print whether `keep` holds always and ever in some tiles. i and j have a row of tokens for each tile."""
    function = printer.start("bounds(captured, n, h, i, j, row, column)")

    def printable(node: Node) -> Node:
        return printer.hoisted(_located(node, shape))[0]

    def extreme(name: str, values: Node, index: Node) -> Symbol:
        wide = graph.cast(values, "int32") if values.dtype == "bool" else values
        found = _code(f"tl.expand_dims(tl.{name}({function.value(wide)}, 1), {int(index is ROW)})", wide.dtype)
        return Symbol(found if wide is values else found.ne(0))

    root, sources = printable(keep), tiles.sources(keep)
    given = {node: Interval(Symbol(node), Symbol(node)) for node in graph.walk([root]) if node.op == "code"}
    for index, name, size in zip((ROW, COLUMN), ("row", "column"), tile, strict=True):
        start = Symbol(_code(name, "int32") * size)
        given[index] = Interval(start, start + (size - 1))
    for node in graph.frontier([keep], sources.__contains__):
        values, indices = printable(node), sources[node].args
        # A GPU's minimum ignores NaN.
        lows = graph.where(values.ne(values), -math.inf, values) if values.is_float else values
        ends = (extreme("min", lows, *indices), extreme("max", values, *indices)) if indices else [Symbol(values)] * 2
        given[values] = Interval(*ends)
    always, ever = (function.value(symbolic.node_of(end)) for end in bound(symbolic, root, given))
    function.add(f"return {always}, {ever}")
    return str(function)


def _code(text: str, dtype: str) -> Node:
    return graph.make("code", (), text, 1, dtype)
