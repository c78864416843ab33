"""The ordinary problems of which a fast multipole method is made.

Each has the operands of the sum that it serves, then the coordinates x and y, and then operands of its own. It reads
only some of them. Rows and columns are sorted, so their own indices are operands too.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import total
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._pairwise.passes.smoothness import where_smooth
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.problem import ROW_INTERVALS, TREE, Problem, operand, swap_axes
from kernfold._pairwise.problems.separation import Separation

TREE_WIDTH = 3


class FarProblems(NamedTuple):
    """The comments name each problem's own operands."""

    # The indices of the rows and of the columns. It is the sum itself, for a sample of the rows.
    exact: Problem
    # Those indices, and ranges. It gives the folds' sums over the near field.
    near: Problem
    # The indices of the rows and of the columns. Its rows are the columns, and its results their weights.
    weights: Problem
    # The weights, and ranges. Either side may be points or interpolation nodes.
    far: Problem
    # None. It gives the sum of each kernel's finite magnitudes.
    magnitudes: Problem
    # The indices, the far field and the results of `near`. It gives the results, and then the rows' factors.
    finish: Problem


def _laid_out(vector: Node, pieces: Sequence[Node]) -> dict[Node, Node]:
    """Each piece's part of a vector that holds them all."""
    starts = itertools.accumulate((piece.dim for piece in pieces), initial=0)
    return {piece: graph.take(vector, start, piece.dim) for piece, start in zip(pieces, starts, strict=False)}


@functools.lru_cache(maxsize=512)
def far_problems(problem: Problem, separation: Separation) -> FarProblems:
    common, dtype = (*problem.operands, separation.x, separation.y), separation.x.dtype

    def operands(*own: tuple[str, int, str]) -> tuple[Node, ...]:
        return *common, *(operand(at, *each) for at, each in enumerate(own, len(common)))

    indices, ranges = (("i", 1, "int32"), ("j", 1, "int32")), (("i", 2, "int32"), (ROW_INTERVALS, 2, "int32"))
    indexed = operands(*indices)
    own_indices = dict(zip(map(graph.index, "ij"), indexed[-2:], strict=True))

    def of(given: Sequence[Node], results: Sequence[Node]) -> Problem:
        return Problem(tuple(given), tuple(graph.substitute(results, own_indices)))

    sums = [parts(fold)[0] for fold in problem.folds]
    columns = list(dict.fromkeys(each.column for each in itertools.chain(*separation.products)))
    weighted = operands(("j", sum(each.dim for each in columns), dtype), *ranges)
    weights = _laid_out(weighted[len(common)], columns)

    # Products with the same row factor share a sum.
    by_row: list[dict[Node, Node]] = []
    for products in separation.products:
        terms: dict[Node, list[Node]] = {}
        for row, kernel, column in products:
            terms.setdefault(row, []).append(where_smooth([kernel])[0] * weights[column])
        by_row.append({row: Sum()(total(own))[0] for row, own in terms.items()})
    fields = list(dict.fromkeys(field for own in by_row for field in own.values()))

    held = operands(*indices, ("i", sum(each.dim for each in fields), dtype), *(("i", s.dim, dtype) for s in sums))
    far, near = _laid_out(held[len(indexed)], fields), held[len(indexed) + 1 :]
    joined = [
        total([own, *(row * far[field] for row, field in of_fold.items())])
        for own, of_fold in zip(near, by_row, strict=True)
    ]
    row_factors = graph.cat(list(dict.fromkeys(itertools.chain(*by_row))))

    sizes = apply("abs", graph.cat(separation.kernels))
    return FarProblems(
        of(indexed, problem.results),
        of(operands(*indices, *ranges), sums),
        Problem(tuple(swap_axes(indexed)), tuple(swap_axes(graph.substitute(columns, own_indices)))),
        Problem(weighted, tuple(fields)),
        Problem(common, tuple(Sum()(where(sizes < math.inf, sizes, 0)))),
        of(held, [*graph.substitute(problem.results, dict(zip(sums, joined, strict=True))), row_factors]),
    )


def tree_problem(kind: tuple[int, str], index_dtype: str) -> Problem:
    """The tree of points of this width and dtype, as a problem, so that every framework can stage it.

    For each place in the sorted order, it has the point's own index, and the ends of the cell that splits before it.
    """
    points = operand(0, "i", *kind)
    return Problem((points,), (graph.make("tree", (points,), (), TREE_WIDTH, "int32"),))


def is_tree(problem: Problem) -> bool:
    return any(result.op == "tree" for result in problem.results)


def tree_slot(position: int) -> tuple[str, int, str]:
    """The layout, width and kind of an operand that is the tree of the one at this position."""
    return f"{TREE}{position}", TREE_WIDTH, "int32"


def is_entire(separation: Separation) -> bool:
    """Whether the kernels have no pole, root or logarithm, so that even boxes which overlap can be interpolated."""
    nodes = [node for node in graph.walk(separation.kernels) if node.axes == I | J]
    has_pole = any(node.op == "div" and node.args[1].axes for node in nodes)
    return not (has_pole or separation.diagonals or any(node.op in ("sqrt", "log", "pow", "abs") for node in nodes))
