"""Neighbour lists: count each row's pairs, add the counts up, and write each row's columns into its part of one list.

start[i] = Σ count[:i],      (I, J)[start[i] : start[i] + count[i]] = (i, the columns where the condition holds)
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, Node
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.problem import Problem, operand


class Count(Sum):
    """The pairs where a condition holds. They will be listed, so no matmul may round the condition in its own way."""


class Listing(NamedTuple):
    fold: Node
    bounds: Node  # the operand with each row's start and stop in the list
    column: Node  # a column's own j


@functools.lru_cache(maxsize=512)
def listed(counted: Problem, width: int, dtype: str) -> Problem:
    """The problem that lists what `counted` counts. Its last operand has the bounds.

    The results are the rows' lengths, and then I and J. Those two have the usual shape (..., M, width), but each is one
    flat list for an entry of the batch. A row with no room is left out, and what no row writes may be anything.
    """
    (fold,) = (fold for fold in counted.folds if isinstance(fold.attr, Count))
    bounds = operand(len(counted.operands), "i", 2, "int32")
    lengths = graph.make("listing", (parts(fold)[0], bounds, graph.index("j")), "", 1, "int32", I)
    lists = (graph.make("list", (), axis, width, dtype, I) for axis in "ij")
    return Problem((*counted.operands, bounds), (lengths, *lists))


def listing(problem: Problem) -> Listing | None:
    if not problem.results or problem.results[0].op != "listing":
        return None
    count, bounds, column = problem.results[0].args
    return Listing(count.args[0], bounds, column)


def is_counted(problem: Problem) -> bool:
    return any(isinstance(fold.attr, Count) for fold in problem.folds)
