"""PyTorch: the derivatives of a fold, which its autograd function and its custom operator share."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernfold._core.options import Options
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks import torch_solve
from kernfold._pairwise.frameworks.base import pull_back
from kernfold._pairwise.problems.derivatives import linearize
from kernfold._pairwise.problems.problem import NUMBERS, Problem

Apply = Callable[[Problem, Options, Sequence[AnyArray]], Sequence[Tensor]]


@functools.lru_cache(maxsize=512)
def with_states(problem: Problem) -> Problem:
    """The problem with further results: whatever any derivative of it needs."""
    wrt = tuple(
        at for at in problem.used if problem.operands[at].is_float and problem.operands[at].attr.layout != NUMBERS
    )
    return linearize(problem, wrt).primal


def with_host_numbers(problem: Problem, operands: Sequence[AnyArray]) -> list[AnyArray]:
    return [
        np.array(tensor.tolist(), node.dtype) if node.attr.layout == NUMBERS and isinstance(tensor, Tensor) else tensor
        for node, tensor in zip(problem.operands, operands, strict=True)
    ]


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break Dynamo would trace our own code. Importing it takes seconds, so that is left to the user."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))
    return lambda *args: (disabled() if "torch._dynamo" in sys.modules else function)(*args)


class StaticArguments:
    """What a fold takes besides its tensors. It is not a tuple, which torch.func would take apart."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options = problem, options


def save(ctx: Any, static: StaticArguments, operands: Sequence[Any], results: Sequence[Tensor]) -> list[Tensor | None]:
    """Keep the operands, and those results that derivatives read. The user may overwrite the others."""
    problem = static.problem
    wrt = tuple(at for at in problem.used if problem.operands[at].is_float)
    needed = linearize(problem, wrt).saved
    ctx.static, ctx.numbers = static, {at: array for at, array in enumerate(operands) if isinstance(array, np.ndarray)}
    tensors = [None if at in ctx.numbers else array for at, array in enumerate(operands)]
    tensors += [result if at in needed else None for at, result in enumerate(results)]
    torch_solve.save(ctx, tensors)
    return tensors


def linearized(ctx: Any, moving: Sequence[bool]) -> tuple[Problem, list[Any], tuple[int, ...], tuple[int, ...]]:
    """The linear problem, its operands up to the tangents, and the operands and results that move."""
    problem, saved = ctx.static.problem, torch_solve.saved(ctx)
    wrt, count = tuple(at for at in problem.used if moving[at]), len(problem.operands)
    _, linear, states, moved = linearize(problem, wrt)
    operands = [*(ctx.numbers.get(at, saved[at]) for at in range(count)), *(saved[count + at] for at in states)]
    return linear, operands, wrt, moved


@untraced
def gradients(
    apply: Apply, ctx: Any, moving: Sequence[bool], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    linear, operands, wrt, moved = linearized(ctx, moving)
    tangents = range(len(operands), len(operands) + len(wrt))
    # Each operand stands in for its tangent, of which only the shape is read.
    found = pull_back(
        lambda problem, arrays: apply(problem, ctx.static.options, arrays),
        linear,
        [*operands, *(operands[at] for at in wrt)],
        tangents,
        [cotangents[at] for at in moved],
    )
    by_operand = dict(zip(wrt, map(found.get, tangents), strict=True))
    return [by_operand.get(at) for at in range(len(moving))]
