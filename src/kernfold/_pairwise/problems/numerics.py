"""How the options about rounding change a problem."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import J, Node
from kernfold._core.options import Options
from kernfold._pairwise.passes.arithmetic import as_written, contract, is_partial, prescale, relax
from kernfold._pairwise.passes.enclosures import FALSE, either
from kernfold._pairwise.passes.factors import losses, scaled_sum, split_row_factors, unchecked
from kernfold._pairwise.passes.one_hot import spread
from kernfold._pairwise.problems.folds import CompensatedSum, Sum
from kernfold._pairwise.problems.histogram import Histogram
from kernfold._pairwise.problems.problem import Problem

# A leaf that the kernel template fills in.
HAS_COLUMNS = graph.make("has_columns", (), None, 1, "bool", graph.I)


class Numerics(NamedTuple):
    """The options that change a kernel's arithmetic."""

    fast_math: bool = False
    fp_contract: bool = True
    acc_dtype: str | None = None
    sum_scheme: str = "block"

    @classmethod
    def of(cls, options: Options) -> Numerics:
        return cls(*(getattr(options, name) for name in cls._fields))


def _is_float_sum(node: Node) -> bool:
    return node.op == "part" and node.is_float and type(node.args[0].attr) is Sum


def with_accumulators(problem: Problem, numerics: Numerics) -> Problem:
    """Give each sum of floats its scheme and its accumulator's type."""

    def accumulate(node: Node) -> Node:
        if node.op == "part" and node.is_float and isinstance(node.args[0].attr, Histogram) and numerics.acc_dtype:
            weight, at = node.args[0].args[0].args
            wider = graph.cast(weight, "float64" if numerics.acc_dtype == "float64" else node.dtype)
            return graph.cast(Histogram()(spread(wider, at, node.dim))[0], node.dtype)
        if not _is_float_sum(node):
            return node
        term = graph.cast(node.args[0].args[0], "float64" if numerics.acc_dtype == "float64" else node.dtype)
        if numerics.sum_scheme != "kahan":
            return graph.cast(Sum()(term)[0], node.dtype)
        value, correction = CompensatedSum()(term, graph.broadcast(graph.const(0, term.dtype), term.dim))
        # Once the sum is infinite its correction is NaN.
        return graph.cast(graph.where(correction.eq(correction), value + correction, value), node.dtype)

    return problem.with_results(graph.rewrite(problem.results, accumulate))


class Lowered(NamedTuple):
    """The forms of a problem that a generated kernel computes."""

    fast: Problem
    # A condition on a row's operands and final states: `fast` may have overflowed or underflowed needlessly.
    needs_fallback: Node = FALSE
    # The problem as written, for those rows.
    fallback: Problem | None = None


def with_fast_arithmetic(problem: Problem, written: Problem, numerics: Numerics, shortcuts: bool) -> Lowered:
    """`written` is the problem itself, or the one from which it was planned for tensor cores.

    Selections and plain evaluations keep IEEE rounding.
    """

    def fused(nodes: Sequence[Node]) -> list[Node]:
        return contract(nodes) if numerics.fp_contract else list(nodes)

    def exactly(problem: Problem) -> Problem:
        return problem.with_results(fused(unchecked(_with_terms(problem, as_written, numerics.fast_math))))

    if not problem.folds or any(fold.attr.selects for fold in problem.folds):
        return Lowered(exactly(problem))
    hoisted = _with_row_factors_outside(problem)
    marked = _with_terms(hoisted, relax, numerics.fast_math)
    # A column's loss makes the sums NaN, so it shows in the row's state.
    lost = [condition for condition in losses(marked) if not condition.axes & J]
    if _fast_form_may_fail(hoisted) or is_partial(marked) or len(lost) < len(losses(marked)):
        sums = [node for node in graph.walk(marked) if node.op == "part" and node.is_float]
        lost += [~(graph.apply("abs", node) < math.inf) for node in sums]
    needs_fallback = either(lost)
    both = unchecked([*marked, needs_fallback], poisoned=J)
    *results, needs_fallback = fused(prescale(both) if shortcuts and numerics.fp_contract else both)
    return Lowered(problem.with_results(results), needs_fallback, None if needs_fallback is FALSE else exactly(written))


def _fast_form_may_fail(problem: Problem) -> bool:
    """Whether a sum can be infinite or NaN in the fast form alone. Otherwise such a row is not worth a second pass."""
    is_guarded = any(tuple(fold.attr.guarded(fold.args)) != fold.args for fold in problem.folds)
    is_rewritten = problem.packed or any(node.op in ("times", "checked") for node in problem.nodes)
    return bool(is_guarded or is_rewritten)


def _with_terms(problem: Problem, form: Callable[[Sequence[Node], bool], list[Node]], everywhere: bool) -> list[Node]:
    """The results as written, of folds whose terms are in this form."""
    terms = iter(form([arg for fold in problem.folds for arg in fold.args], everywhere))
    folds = {fold: graph.rebuild(fold, [next(terms) for _ in fold.args]) for fold in problem.folds}
    return graph.substitute(as_written(problem.results), folds)


def _with_row_factors_outside(problem: Problem) -> Problem:
    uses = collections.Counter(arg for node in problem.nodes for arg in node.args)

    def hoist(node: Node) -> Node:
        if not _is_float_sum(node):
            return node
        outside, inside = split_row_factors(node.args[0].args[0], uses)
        # An empty sum is 0 even if its factor is not finite.
        return graph.where(HAS_COLUMNS, scaled_sum(outside, Sum()(inside)[0], inside), 0) if outside else node

    return problem.with_results(graph.rewrite(problem.results, hoist))
