"""PyTorch: the derivatives of a linear solve."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from kernfold._core.errors import UnsupportedError, ValidationError


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    ctx.save_for_backward(*tensors)
    ctx.forms = _forms(tensors)


def saved(ctx: Any) -> Sequence[Any]:
    """Autograd notices a write to a saved tensor, but not that its `data` has been replaced."""
    tensors = ctx.saved_tensors
    if any(now and then and now != then for now, then in zip(_forms(tensors), ctx.forms, strict=True)):
        raise ValidationError(
            "A tensor has changed its dtype, shape or device since the forward pass, as by Module.half() or to(). "
            "Run the forward pass again."
        )
    return tensors


def _forms(tensors: Sequence[Tensor | None]) -> list[Any]:
    # A compiler's tensors cannot change, and their sizes may be symbols.
    return [
        each is not None and type(each) in (Tensor, Parameter) and (each.dtype, each.shape, each.device)
        for each in tensors
    ]


class Solve(torch.autograd.Function):
    """Its backward pass is made of itself and of products, so it can be differentiated again."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        equation, settings, transposed, x0, b, *parameters = inputs
        return equation.solution(parameters, b, x0, settings, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.equation, ctx.settings, ctx.transposed, _, _, *parameters = inputs
        ctx.others = {at: array for at, array in enumerate(parameters) if not isinstance(array, Tensor)}
        save(ctx, [output, *(None if at in ctx.others else array for at, array in enumerate(parameters))])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = saved(ctx)
        parameters = [ctx.others.get(at, array) for at, array in enumerate(kept)]
        fixed = ctx.equation, ctx.settings, not ctx.transposed, None
        adjoint = Solve.apply(*fixed, cotangents[0], *parameters)  # type: ignore[no-untyped-call]
        found: dict[int, Tensor] = {}
        if moving := {at: parameters[at] for at, needed in enumerate(ctx.needs_input_grad[5:]) if needed}:
            # u · Aᵀ x is x · A u, so no product with the transpose is differentiated.
            left, right = (x, adjoint) if ctx.transposed else (adjoint, x)

            def product(own: dict[int, Tensor]) -> Tensor:
                return ctx.equation.product([own.get(at, array) for at, array in enumerate(parameters)], right)

            (found,) = torch.func.vjp(product, moving)[1](-left)
        return None, None, None, None, adjoint, *map(found.get, range(len(parameters)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise UnsupportedError(
            "Under PyTorch, solve has no forward mode. Use backward, autograd.grad or torch.func.grad."
        )

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> Any:
        raise UnsupportedError(
            "Under PyTorch, solve cannot be mapped. Give its arrays batch axes, which it takes as they are."
        )


class NoDerivative(torch.autograd.Function):
    """A result that stays tied to its sources, so that a derivative through it raises instead of being 0."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return inputs[1].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[0]

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise UnsupportedError(ctx.message)

    jvp = backward
