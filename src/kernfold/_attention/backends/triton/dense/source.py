"""The text of a kernel's module: a problem's sizes as constants, its expressions as functions, and `kernels.py`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from kernfold._attention.backends import tiles
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, Shape, dot, split_factor
from kernfold._core.codegen.triton import PRELUDE, Function, constant_lines, kernel_file, padded
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node

_NAMES = {dot(): "s", N: "n", H: "h", ROW: "i", COLUMN: "j"}
_PAIR = "tables, n, h, i, j"
# The sum of a tile over the axes on which an address does not depend.
_SUMS = {I | J: "{}", I: "tl.sum({}, 1, keep_dims=True)", J: "tl.sum({}, 0, keep_dims=True)", 0: "tl.sum({})"}


def tables_read(problem: Attention) -> list[int]:
    """The tables that a kernel is given, in order."""
    return sorted({node.attr for node in problem.nodes if node.op == "lookup"})


def is_compensated(problem: Attention, shape: Shape, table: int) -> bool:
    """Whether a table's sums are followed by what their additions lost, which in float32 would be their main error."""
    return shape.dtype == "float32" and problem.is_shared_by_pairs(table)


def module(
    problem: Attention,
    shape: Shape,
    tile: tuple[int, int],
    settings: Mapping[str, object],
    summed: Sequence[int],
    *files: str,
) -> str:
    """`summed` lists the tables whose cotangents are wanted, and `files` has any further kernels."""
    read, located = tables_read(problem), _located(problem, shape, tile)
    slope, by_fetch = located.slopes(summed)
    slope, slope_factor = _without_factor(slope)

    def address(fetch: Node, slab: str, offset: str, name: str = "tables", order: Sequence[int] = read) -> str:
        return f"{name}[{order.index(fetch.attr)}] + {slab}.to(tl.int64) * {shape.matrix(fetch.attr)[1]} + {offset}"

    def returning(head: str, root: Node) -> Function:
        function = Function(head, _NAMES, address)
        function.add(f"return {function.value(root)}")
        return function

    adding = Function(f"add_to_tables(sums, d_logit, s, {_PAIR})", _NAMES, address)
    for fetch, by_entry in by_fetch.items():
        slab, offset, scale = map(adding.value, (*fetch.args, by_entry * problem.factor))
        adding.add("part = " + _SUMS[fetch.axes].format(f"times(d_logit, {scale})"))
        lost_at = math.prod(shape.matrix(fetch.attr)) * is_compensated(problem, shape, fetch.attr)
        adding.add(f"add_atomically({address(fetch, slab, offset, 'sums', summed)}, part, {lost_at})")

    constants = {
        **_sizes(shape, tile),
        **settings,
        **{name: getattr(tiles, name) for name in ("TILE", "PARTIAL_COUNT", "COUNT", "FIRST_VISIT")},
        "HAS_MASK": not located.keep.equals(True),
        "COMPENSATES": any(is_compensated(problem, shape, table) for table in summed),
        "FACTOR": problem.factor,
        "SLOPE_FACTOR": problem.factor * slope_factor,
    }
    parts = [
        PRELUDE,
        constant_lines(constants),
        returning(f"logit(s, {_PAIR})", located.logit),
        returning(f"slope(s, {_PAIR})", slope),
        returning(f"keep({_PAIR})", located.keep),
        returning(f"weight({_PAIR})", located.weight),
        returning("sink(tables, n, h)", located.sink),
        adding,
        *(kernel_file(__package__, name) for name in ("kernels", *files)),
    ]
    return "\n\n".join(map(str, parts))


def _sizes(shape: Shape, tile: tuple[int, int]) -> dict[str, object]:
    sides = (shape.rows, shape.heads, tile[0]), (shape.columns, shape.key_heads, tile[1])
    # An array's tokens, heads and width, and then its tile's tokens and width.
    layouts = {
        name: (tokens, heads, width, size, padded(width))
        for names, (tokens, heads, size) in zip((("Q", "OUT"), ("K", "V")), sides, strict=True)
        for name, width in zip(names, (shape.width, shape.value_width), strict=True)
    }
    counts = {"ITEMS": shape.items, "HEADS": shape.heads, "GROUP": shape.group, "QUERIES": shape.rows}
    return {**counts, "ROWS": tile[0], "COLUMNS": tile[1], **layouts}


def _located(problem: Attention, shape: Shape, tile: tuple[int, int]) -> Attention:
    located = problem.within(shape, tile).located(shape, tile)
    return located if shape.dtype == "float32" else located.for_half_precision()


def _without_factor(slope: Node) -> tuple[Node, float]:
    """A constant factor is applied once, to the sum. That also keeps small slopes from underflowing in float16."""
    if slope.op == "const" and 0 < abs(slope.attr) < 1:
        return graph.const(1, slope.dtype), slope.attr
    return split_factor(slope)
