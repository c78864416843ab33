"""Rewriting a problem with wide vectors for a CPU, whose kernels compute their products a tile at a time.

As in `wide.py`, leaves "product" and terms "weighted" take the place of the wide work. Nothing is packed beforehand, so
here they carry the expressions that the kernel packs.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.codegen.vector_math import EXPANSIONS, FUNCTIONS, PLAIN_FORMS
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.sizes import Sizes
from kernfold._pairwise.passes.arithmetic import as_written, contract
from kernfold._pairwise.passes.enclosures import TRUE, Enclosure, box, enclose
from kernfold._pairwise.passes.factors import unchecked
from kernfold._pairwise.problems import wide
from kernfold._pairwise.problems.folds import CompensatedSum, Minimum, Smallest, Softmax, Sum
from kernfold._pairwise.problems.numerics import Lowered
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.wide import Pack

# Narrower vectors are as fast in the template. Both are more than the longest top-k list that registers hold.
MIN_WIDTH, _MIN_GEMM_WIDTH = 20, 32
# A call with fewer operations is not worth a kernel that takes longer to compile.
_MIN_WORK = 1 << 22
FEW_ROWS, _MANY_ROWS = 8, 64
# With fewer points on either side, packing the other takes longer than a GEMM saves.
_MIN_POINTS = 16
# A filter pays only with this many pairs in each entry of the batch, and with so many columns for each slot of a list.
_MIN_PAIRS, _COLUMNS_FOR_A_SLOT = 1024, 32
# Each product has micro-kernels of its own, so more would take too long to compile.
_MAX_PRODUCTS = 6
_SUMS, _SELECTIONS = (Sum, CompensatedSum, Softmax), (Minimum, Smallest)
_KEEPING_NANS = {"add", "sub", "neg", "mul", "times", "where", "broadcast", "reduce", "product"}
# In the template, the lanes that a few rows leave idle cost about so many operations for each pair.
_IDLE_COST = 100
_FUNCTION_COST = 30
_FUNCTIONS = FUNCTIONS.keys() | EXPANSIONS.keys() | PLAIN_FORMS.keys()

# The vectors of the rows and of the columns, or of the columns alone.
Sides = tuple[Pack, ...]


class Leaf(NamedTuple):
    packs: tuple[int, ...]  # the positions of the operands that it reads, for `Problem.used`
    written: Node  # what it stands for: a reduction over the components, or the vector that is weighted
    sides: Sides = ()


@functools.lru_cache(maxsize=512)
def _cost(problem: Problem) -> int:
    """The operations of a pair, with those inside its long functions."""
    calls = sum(node.op in _FUNCTIONS and node.op != "exp" and node.axes == I | J for node in problem.nodes)
    return problem.cost + _FUNCTION_COST * calls


def rows_class(problem: Problem, sizes: Sizes) -> int | None:
    """The value of `Job.rows_class`."""
    cost = _cost(problem) + _IDLE_COST * (2 * sizes.rows <= FEW_ROWS and sizes.columns >= _MIN_PAIRS)
    if cost < MIN_WIDTH or sizes.pairs * cost < _MIN_WORK:
        return None
    slots = max((fold.attr.slots for fold in problem.folds), default=1)
    is_short = sizes.rows * sizes.columns < _MIN_PAIRS or (slots > 1 and sizes.columns < slots * _COLUMNS_FOR_A_SLOT)
    if is_short and sizes.rows > FEW_ROWS:
        return None
    return min(1 << (sizes.rows - 1).bit_length(), _MANY_ROWS)


def min_width(problem: Problem, sizes: Sizes) -> int | None:
    """The least width at which a GEMM pays. It is the same in a gradient's passes, as `wide.min_width` is."""
    least = max(_MIN_GEMM_WIDTH, _MIN_WORK >> (sizes.rows * sizes.columns).bit_length())
    return least if min(sizes.rows, sizes.columns) >= _MIN_POINTS and least <= problem.cost else None


def is_wide_reduction(node: Node) -> bool:
    return node.op == "reduce" and node.args[0].dim >= MIN_WIDTH


def written_product(sides: Sides) -> Node:
    row, column = sides
    factors = (row.difference,) * 2 if row.difference else (row.vectors, column.vectors)
    return graph.make("reduce", factors, "fma", 1, row.vectors.dtype)


@functools.lru_cache(maxsize=512)
def for_few_rows(forms: Lowered, is_mostly_idle: bool) -> Lowered | None:
    """Make a leaf of each wide reduction that depends on the column, or else of each number of a pair."""
    if any(type(fold.attr) not in (*_SUMS, *_SELECTIONS) for fold in forms.fast.folds):
        return None
    if any(map(is_wide_reduction, forms.fast.nodes)):
        return _with_leaves(forms, lambda node: _leaf(node) if node.axes & J and node.is_float else None)
    # Gathering narrow columns into the lanes takes longer than plain arithmetic does.
    has_function = any(node.op in _FUNCTIONS and node.axes == I | J for node in forms.fast.nodes)
    if not (is_mostly_idle and has_function) or any(fold.attr.selects for fold in forms.fast.folds):
        return None
    return _with_leaves(forms, _leaf, lambda node: node.axes == I | J and node.dim == 1 and node.is_float)


@functools.lru_cache(maxsize=512)
def for_search(forms: Lowered) -> Lowered | None:
    """Make a leaf of each distance and dot product in a selection, if bounds on them also bound its term."""
    (fold, *others) = forms.fast.folds
    if others or type(fold.attr) not in _SELECTIONS or fold.args[0].dim > 1 or not fold.args[0].is_float:
        return None
    if not (found := _with_leaves(forms, _as_product)):
        return None
    intervals = {leaf: box(leaf, -leaf) for leaf in found.fast.packed}
    low, _, unknown = bounds(found.fast.folds[0].args[0], intervals)
    return None if unknown is TRUE or intervals.keys().isdisjoint(graph.walk([low])) else found


@functools.lru_cache(maxsize=512)
def for_sums(problem: Problem, min_width: int, with_sums: bool) -> Problem | None:
    if any(type(fold.attr) not in _SUMS for fold in problem.folds):
        return None
    # `wide.plan` would give a softmax a pass of its own for the shift. Here each tile finds it, as in FlashAttention.
    has_softmax = any(isinstance(fold.attr, Softmax) for fold in problem.folds)
    if not (plan := wide.plan(problem, min_width, with_sums and not has_softmax, _fits, ("float32", "float64"))):
        return None
    packs = [Pack(_lowered(pack.vectors), pack.difference and _lowered(pack.difference)) for pack in plan.packs]

    def with_expressions(node: Node) -> Node:
        if node.op == "fold" and isinstance(node.attr, Softmax) and node.args[0].dim == 1:
            return graph.rebuild(node, [node.args[0], *map(_as_weighted, node.args[1:])])
        if node.op not in ("product", "weighted"):
            return node
        sides = tuple(packs[at - len(problem.operands)] for at in node.attr.packs)
        weighted = sides[0].vectors - sides[1].vectors if len(sides) > 1 else sides[0].vectors
        leaf = _leaf(written_product(sides) if node.op == "product" else weighted, sides)
        return graph.make(node.op, node.args, leaf, node.dim, node.dtype, node.axes)

    return _with_cosines_shared(problem.with_results(graph.rewrite(plan.problem.results, with_expressions)))


def _with_cosines_shared(problem: Problem) -> Problem:
    """A cosine's gradient has both x · y and (s x) · y, with s = 1 / |x|. One GEMM gives both.

    Where s is 0 the quotient is NaN. That must reach a sum, so that the row is computed again as it was written.
    """
    leaves = [node for node in problem.packed if node.op == "product" and not node.attr.sides[0].difference]
    tested = set(graph.walk(node for node in graph.walk(_terms(problem)) if node.op not in _KEEPING_NANS))
    shared = {}
    for leaf, other in itertools.permutations(leaves, 2):
        (row, column), (unit, own) = leaf.attr.sides, other.attr.sides
        square = graph.reduce("add", row.vectors * row.vectors)
        scale = graph.where(square.ne(0), 1 / graph.apply("sqrt", square), 0)
        if column == own and unit.vectors is _lowered(scale * row.vectors) and leaf not in tested:
            shared[leaf] = other * (1 / scale)
    return problem.with_results(graph.substitute(problem.results, shared))


def bounds(term: Node, intervals: dict[Node, Enclosure]) -> Enclosure:
    """Enclose a term, of which all is known exactly but the leaves that have `intervals`."""
    inexact = set(intervals)
    for node in (order := graph.walk([term])):
        if not inexact.isdisjoint(node.args):
            inexact.add(node)
    exact = {node: box(node, node) for node in order if node not in inexact and node.axes & J}
    return enclose([term], exact | intervals)[0]


def _lowered(node: Node) -> Node:
    """The planned problem's passes do not look into a leaf, so its vectors round alike in all of them."""
    return contract(unchecked(as_written([node])))[0]


def _leaf(written: Node, sides: Sides = ()) -> Leaf:
    read = sorted(node.attr.position for node in graph.walk([written]) if node.op == "operand")
    return Leaf(tuple(read), written, sides)


def _fits(planned: Problem) -> bool:
    return len(planned.packed) <= _MAX_PRODUCTS


def _as_weighted(weight: Node) -> Node:
    """A softmax's weight as a term "weighted", if it is a wide vector of the column."""
    is_masked = weight.op == "where" and weight.args[0].dim == 1 and weight.args[2].equals(0)
    keep, vector = weight.args[:2] if is_masked else (TRUE, weight)
    if (vector.axes, vector.dtype) != (J, "float32") or vector.dim < MIN_WIDTH:
        return weight
    args = graph.const(1, vector.dtype), keep, graph.index("i"), graph.index("j")
    vector = _lowered(vector)
    return graph.make("weighted", args, _leaf(vector, (Pack(vector, None),)), vector.dim, vector.dtype)


def _as_product(reduction: Node) -> Leaf | None:
    """Describe Σ x · y or Σ (x - y)², if it is written just so. The bounds on the error hold for no other form."""
    if reduction.attr != "fma" or reduction.args[0].dim < _MIN_GEMM_WIDTH:
        return None
    a, b = reduction.args
    difference = a if a is b and a.op == "sub" else None
    row, column = sorted((difference or reduction).args, key=lambda side: side.axes)
    if (row.axes, column.axes) != (I, J) or row.dim != column.dim:
        return None
    return _leaf(reduction, (Pack(row, difference), Pack(column, difference)))


def _with_leaves(
    forms: Lowered, describe: Callable[[Node], Leaf | None], is_candidate: Callable[[Node], bool] = is_wide_reduction
) -> Lowered | None:
    """None unless the leaves take all of a pair's wide work."""
    described = {node: describe(node) for node in graph.frontier(_terms(forms.fast), is_candidate)}
    leaves = {node: graph.make("product", (), leaf, 1, node.dtype, I | J) for node, leaf in described.items() if leaf}
    *results, needs_fallback = graph.substitute([*forms.fast.results, forms.needs_fallback], leaves)
    fast = forms.fast.with_results(results)
    is_whole = all(node.dim < MIN_WIDTH for node in graph.walk(_terms(fast)) if node.axes == I | J)
    return Lowered(fast, needs_fallback, forms.fallback) if leaves and is_whole and _fits(fast) else None


def _terms(problem: Problem) -> Sequence[Node]:
    return [arg for fold in problem.folds for arg in fold.args]
