"""From a request in plain data to a problem."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._formula.reductions import DEFINITIONS
from kernfold._ir import graph
from kernfold._ir.coincidence import cotangent_of, tangents_of
from kernfold._ir.graph import Node, where
from kernfold._problems.problem import Problem, operand, swap_axes

# (op, the lines that are its arguments, attr, dim, kind)
Line = tuple[str, tuple[int, ...], Any, int, str]
# (lines, the lines of the formula, weight and condition or None, each operand's layout, dim and kind,
#  reduction, over, k, which of its results, float dtype, integer dtype)
Request = tuple[
    tuple[Line, ...], tuple[int | None, ...], tuple[tuple[str, int, str], ...], str, str, int, tuple[int, ...], str, str
]


def _node(line: Line, args: Sequence[Node], operands: Sequence[Node], dtype: str) -> Node:
    op, _, attr, dim, _ = line
    match op:
        case "operand":
            return graph.take(operands[attr[0]], attr[1], dim)
        case "const":
            return graph.const(float(attr) if dtype.startswith("float") else int(attr), dtype)
        case "index":
            return graph.index(attr)
        case "cast":
            return graph.cast(args[0], dtype)
        case "slice":
            return graph.take(args[0], attr, dim)
        case "cat":
            return graph.cat(args)
        case "reduce":
            return graph.reduce(attr, args[0])
        case "first_best":
            return graph.first_best(attr, args[0])
        case "iota":
            return graph.iota(dim)
        case "grad":
            f, variable, cotangent = args
            found = cotangent_of(variable, f, graph.broadcast(cotangent, f.dim))
            return found or graph.broadcast(graph.const(0, dtype), dim)
        case "diff":
            f, variable, tangent = args
            (found,) = tangents_of([f], {variable: graph.broadcast(tangent, variable.dim)})
            return found or graph.broadcast(graph.const(0, dtype), dim)
        case "floor_divide":
            return _floor_divide(*args)
    return graph.apply(op, *args)


def _floor_divide(a: Node, b: Node) -> Node:
    """Of any two integers. It is 0 where b is, as in NumPy."""
    a, size = where(b < 0, -a, a), graph.apply("maximum", graph.apply("abs", b), 1)
    magnitude = where(a < 0, size - 1 - a, a) // size
    return where(b.eq(0), 0, where(a < 0, -magnitude, magnitude))


def _as_integers(node: Node, dtype: str) -> Node:
    """A value that does not fit stops at the end of the range."""
    if node.dtype == "int64" and dtype == "int32":
        most = int(np.iinfo(dtype).max)
        node = graph.apply("maximum", graph.apply("minimum", node, most), -most)
    return graph.cast(node, dtype)


def build(request: Request, index_dtype: str) -> Problem:
    # torch.compile can pass a plain function as a constant, but not a cached one.
    return _build(request, index_dtype)


@functools.lru_cache(maxsize=512)
def _build(request: Request, index_dtype: str) -> Problem:
    lines, roots, slots, reduction, over, k, wanted, float_dtype, int_dtype = request

    def dtype_of(kind: str) -> str:
        return float_dtype if kind == "float" else kind

    operands = [operand(at, layout, dim, dtype_of(kind)) for at, (layout, dim, kind) in enumerate(slots)]
    nodes: list[Node] = []
    for line in lines:
        nodes.append(_node(line, [nodes[arg] for arg in line[1]], operands, dtype_of(line[4])))
    given = [nodes[root] for root in roots if root is not None]
    if over == "i":
        operands, given = swap_axes(operands), swap_axes(given)
    f, weight, keep = (None if root is None else given.pop(0) for root in roots)
    assert f is not None

    if reduction == "evaluate":
        results = [f]
    else:
        results = DEFINITIONS[reduction](graph.broadcast(f, max(f.dim, keep.dim)) if keep else f, weight, keep, k)
    results = [
        results[at] if results[at].is_float else _as_integers(results[at], index_dtype if at else int_dtype)
        for at in wanted
    ]
    return Problem(tuple(operands), tuple(results), matrix=over == "")
