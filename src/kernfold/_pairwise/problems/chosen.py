"""The derivatives of a selection, on the chosen pairs alone.

    Σ_j where(j == chosen[i, s], F(x[i], y[j]), 0) = F(x[i], y[chosen[i, s]])                 a gather
    Σ_i where(j == chosen[i, s], F(x[i], y[j]), 0) = Σ of that over the (i, s) that chose j    a gather and a scatter

Every derivative of a selection is a problem of one of these two forms. Its conditions are `chosen` nodes, and its terms
are sums over the slots s, so each slot can be visited by itself.
"""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J
from kernfold._pairwise.passes.one_hot import KEEPING_ZEROS, zero_without
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.problem import Problem, operand, swap_axes

# A leaf that a kernel fills in: the number of the slot that it visits.
SLOT = graph.make("slot", (), None, 1, "int32", I | J)


class Gathering(NamedTuple):
    # Whether the columns have chosen rows, to which the terms must then be scattered.
    scatters: bool
    # The operands that hold the chosen indices. On a mesh, each comes with the one that says where this block starts.
    choices: tuple[tuple[int, int | None], ...]
    # Its rows are the axis that has chosen, and its columns the slots. To be scattered, its results are the folds'
    # terms, and the slots are its last batch axis. Its operands are the chosen positions or -1, the slots' numbers, the
    # rows' own indices, and the `sources`.
    pairs: Problem
    # The original's operands that `pairs` reads, each with whether it comes gathered.
    sources: tuple[tuple[int, bool], ...]
    # For a kernel that gathers by itself: the folds' terms in one `SLOT`, from the `sources`. The rows have chosen.
    terms: Problem
    # The original's results, from further operands that are the sums of those terms.
    results: Problem


@functools.lru_cache(maxsize=512)
def gathering(problem: Problem) -> Gathering | None:
    """None unless the problem is a derivative of a selection."""
    marks = [node for node in problem.nodes if node.op == "chosen"]
    if not (marks and problem.folds and all(isinstance(fold.attr, Sum) for fold in problem.folds)):
        return None
    terms, states = [fold.args[0] for fold in problem.folds], [parts(fold)[0] for fold in problem.folds]
    keeping = KEEPING_ZEROS | {"slice", "cat", "broadcast", "reduce"}
    if not zero_without(terms, marks.__contains__, keeping).issuperset(terms):
        return None
    sums = [operand(at, "i", part.dim, part.dtype) for at, part in enumerate(states, len(problem.operands))]
    results = graph.substitute(problem.results, dict(zip(states, sums, strict=True)))
    scatters = marks[0].args[1].axes == J
    roots, marks = (swap_axes(terms), swap_axes(marks)) if scatters else (list(problem.results), marks)

    j, layout = graph.index("j"), "i" if scatters else "ij"
    position, slot, row = (operand(at, each, 1, "int32") for at, each in enumerate((layout, "", "i")))
    read = [node for node in graph.walk(roots, marks.__contains__) if node.op == "operand"]
    own = {
        node: operand(at, layout if node.axes == J else node.attr.layout, node.dim, node.dtype)
        for at, node in enumerate(read, 3)
    }
    new = {j: position, graph.index("i"): row, **own}
    whole = {node: operand(at, node.attr.layout, node.dim, node.dtype) for at, node in enumerate(read)}
    in_slot = dict(whole)
    for mark, start in zip(marks, itertools.accumulate((mark.dim for mark in marks), initial=0), strict=False):
        in_slot[mark] = graph.iota(mark.dim).eq(SLOT - start)
        new[mark] = graph.iota(mark.dim).eq((slot if scatters else j) - start) & (position >= 0)
    return Gathering(
        scatters,
        tuple(
            (held.attr.position, None if at is j else at.args[1].attr.position) for at, held in (m.args for m in marks)
        ),
        Problem((position, slot, row, *own.values()), tuple(graph.substitute(roots, new))).resolved,
        tuple((node.attr.position, node.axes == J) for node in read),
        Problem(tuple(whole.values()), tuple(graph.substitute(roots if scatters else terms, in_slot))).resolved,
        Problem((*problem.operands, *sums), tuple(results)),
    )
