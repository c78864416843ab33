"""PyTorch: an autograd function for eager calls and torch.func."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from kernfold._core.errors import UnsupportedError
from kernfold._core.options import Options, Overrides
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks import torch_solve
from kernfold._pairwise.frameworks.base import Builder, Solvable, Surrogate, with_new_batch_axis
from kernfold._pairwise.frameworks.torch_derivatives import (
    StaticArguments,
    gradients,
    linearized,
    save,
    untraced,
    with_host_numbers,
    with_states,
)
from kernfold._pairwise.frameworks.torch_tensors import PLAIN, Tensors
from kernfold._pairwise.problems.problem import Problem


class Torch(Tensors):
    def solve(
        self, equation: Solvable, parameters: Sequence[AnyArray], b: AnyArray, x0: AnyArray | None, settings: Any
    ) -> AnyArray:
        return _solved(equation, settings, False, x0, b, *parameters)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Dynamo would cut a loop into many small graphs."""
        return untraced(function)

    def with_derivative(self, surrogate: Surrogate, value: AnyArray, parameters: Any, constants: Any) -> AnyArray:
        return _with_derivative(surrogate, value, parameters, constants)

    def fold(
        self, build: Builder, request: Hashable, overrides: Overrides, operands: Sequence[AnyArray]
    ) -> Sequence[AnyArray]:
        if torch.compiler.is_compiling():
            from kernfold._pairwise.frameworks import torch_operator

            if not torch_operator.is_differentiating():
                text, options, count = torch_operator.describe(build, request, overrides)
                return torch.ops.kernfold.fold(text, options, list(operands))[:count]
        elif torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise UnsupportedError(
                "torch.jit.trace cannot record kernfold's kernels. Use torch.compile or torch.export."
            )
        return _outside_any_graph(build, request, overrides, operands)

    def run(self, problem: Problem, options: Options, operands: Sequence[Any]) -> Sequence[Tensor]:
        # A tracer would miss a write through a pointer, and a fake tensor has no memory at all.
        if torch._C._len_torch_dispatch_stack() or any(type(a) not in PLAIN for a in operands) or operands[0].is_meta:
            from kernfold._pairwise.frameworks import torch_operator

            return torch_operator.run(problem, options, operands)
        return super().run(problem, options, operands)


TORCH = Torch()


_solved = untraced(torch_solve.Solve.apply)


@untraced
def _with_derivative(surrogate: Surrogate, value: Tensor, parameters: Any, constants: Any) -> Tensor:
    leaves, tree = _pytree.tree_flatten((parameters, constants))

    def flat(moved: Sequence[Any], leaves: Sequence[Any], value: Tensor) -> AnyArray:
        parameters, constants = _pytree.tree_unflatten(leaves, tree)
        return surrogate(_pytree.tree_unflatten(moved, tree)[0], parameters, value, constants)

    return torch_solve.WithDerivative.apply(flat, value.detach(), *leaves)  # type: ignore[no-untyped-call]


@untraced
def _outside_any_graph(build: Builder, request: Hashable, overrides: Overrides, operands: Sequence[AnyArray]) -> Any:
    problem, options = TORCH.prepare(build, request, overrides)
    return _eagerly(problem, options, with_host_numbers(problem, operands))


def _eagerly(problem: Problem, options: Options, operands: Sequence[AnyArray]) -> Sequence[Tensor]:
    # The autograd function alone takes longer than a small kernel.
    watched = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if watched or (torch.is_grad_enabled() and any(getattr(operand, "requires_grad", False) for operand in operands)):
        results = _Fold.apply(StaticArguments(with_states(problem), options), *operands)  # type: ignore[no-untyped-call]
        return results[: len(problem.results)]
    return TORCH.run(problem, options, operands)


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        static, *operands = inputs
        return tuple(TORCH.run(static.problem, static.options, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_forward(*save(ctx, inputs[0], inputs[1:], output))
        ctx.set_materialize_grads(False)
        ctx.result_types = [(result.shape, result.dtype) for result in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients(_eagerly, ctx, ctx.needs_input_grad[1:], cotangents)

    @staticmethod
    def jvp(ctx: Any, *inputs: Any) -> tuple[Tensor | None, ...]:
        tangents = inputs[1:]
        linear, operands, wrt, moved = linearized(ctx, [tangent is not None for tangent in tangents])
        # No arithmetic may surround this one call: nested forward mode would see zeros.
        results = _eagerly(linear, ctx.static.options, [*operands, *(tangents[at] for at in wrt)]) if moved else ()
        found = dict(zip(moved, results, strict=True))
        return tuple(
            found[at]
            if at in found
            else torch.zeros(shape, dtype=dtype, device=operands[0].device)
            if dtype.is_floating_point
            else None
            for at, (shape, dtype) in enumerate(ctx.result_types)
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        static, *operands = inputs
        results = _eagerly(
            static.problem, static.options, with_new_batch_axis(static.problem, operands, axes[1:], torch.movedim)
        )
        return tuple(results), (0,) * len(results)
