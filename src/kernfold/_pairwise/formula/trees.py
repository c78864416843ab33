"""Building a far field's trees once, for a sum that runs many times on the same points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kernfold._core.dispatch.dry_run import is_dry_run
from kernfold._core.options import Overrides, resolve
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.dispatch.choice import tree_points
from kernfold._pairwise.formula.build import Request, build
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.problems.far_field import tree_problem, tree_slot
from kernfold._pairwise.problems.problem import NUMBERS


def with_trees(
    framework: Framework,
    request: Request,
    overrides: Overrides,
    operands: Sequence[AnyArray],
    known: dict[int, AnyArray] | None = None,
) -> tuple[Request, list[AnyArray]]:
    """The same sum, with a further operand for each tree that it would build.

    `known` keeps trees by their points' position. One whose points have since moved is slower, but still right.
    """
    if (tolerance := resolve(overrides).tolerance) is None:
        return request, list(operands)
    known = {} if known is None else known
    problem, _ = framework.prepare(build, request, overrides)
    trees: dict[int, AnyArray] = {}
    for at in tree_points(problem, tolerance, [each.shape for each in operands]):
        points, same = operands[at], [trees[other] for other in trees if operands[other] is operands[at]]
        if same or at in known:
            trees[at] = same[0] if same else known[at]
            continue
        kind = points.shape[-1], framework.dtype(points)
        (trees[at],) = framework.fold(tree_problem, kind, overrides, [framework.detach(points)])
        if framework.is_readable(trees[at]) and not is_dry_run():
            known[at] = trees[at]
    lines, roots, slots, *rest = request
    # The numbers stay last.
    end = len([slot for slot in slots if slot[0] != NUMBERS])
    longer: Any = (lines, roots, (*slots[:end], *map(tree_slot, trees), *slots[end:]), *rest)
    return longer, [*operands[:end], *trees.values(), *operands[end:]]
