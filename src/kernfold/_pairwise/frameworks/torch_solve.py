"""PyTorch: the derivatives of a linear solve, and of other values that an iteration finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._pairwise.frameworks.base import Solved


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


class _Iterated(torch.autograd.Function):
    """Its result comes from an iteration, and has derivatives in reverse mode only."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise UnsupportedError(
            "Under PyTorch, a solver has no forward mode. Use backward, autograd.grad or torch.func.grad."
        )

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> Any:
        raise UnsupportedError(
            "Under PyTorch, a solver cannot be mapped. Give its arrays batch axes, which it takes as they are."
        )


def _keep(ctx: Any, output: Tensor, parameters: Sequence[Any]) -> None:
    ctx.others = {at: array for at, array in enumerate(parameters) if not isinstance(array, Tensor)}
    save(ctx, [output, *(None if at in ctx.others else array for at, array in enumerate(parameters))])


def _kept(ctx: Any) -> tuple[Tensor, list[Any]]:
    output, *tensors = saved(ctx)
    return output, [ctx.others.get(at, array) for at, array in enumerate(tensors)]


def _pulled(
    function: Callable[[list[Any]], Tensor], parameters: Sequence[Any], needed: Sequence[bool], cotangent: Tensor
) -> list[Tensor | None]:
    """The parameters' cotangents through `function` alone, though its other arrays may depend on them too."""
    found: dict[int, Tensor] = {}
    if moving := {at: parameters[at] for at, is_needed in enumerate(needed) if is_needed}:
        pull = torch.func.vjp(lambda own: function([own.get(*each) for each in enumerate(parameters)]), moving)[1]
        (found,) = pull(cotangent)
    return list(map(found.get, range(len(parameters))))


class Solve(_Iterated):
    """Its backward pass is made of itself and of products, so it can be differentiated again."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        equation, settings, transposed, x0, b, *parameters = inputs
        return equation.solution(parameters, b, x0, settings, transposed)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.equation, ctx.settings, ctx.transposed, _, b, *parameters = inputs
        # The user may overwrite b.
        _keep(ctx, output, [b.detach().clone(), *parameters])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        x, (b, *parameters) = _kept(ctx)
        fixed = ctx.equation, ctx.settings, not ctx.transposed, Solved(b, x.detach())
        adjoint = Solve.apply(*fixed, cotangents[0], *parameters)  # type: ignore[no-untyped-call]
        # u · Aᵀ x is x · A u, so no product with the transpose is differentiated.
        left, right = (x, adjoint) if ctx.transposed else (adjoint, x)
        found = _pulled(lambda moved: ctx.equation.product(moved, right), parameters, ctx.needs_input_grad[5:], -left)
        return None, None, None, None, adjoint, *found


class WithDerivative(_Iterated):
    """A value with the derivative of a surrogate, which takes the moved parameters, the parameters and the value."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return inputs[1].clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.surrogate, _, *parameters = inputs
        _keep(ctx, output, parameters)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        (value, parameters), needed = _kept(ctx), ctx.needs_input_grad[2:]
        found = _pulled(lambda moved: ctx.surrogate(moved, parameters, value), parameters, needed, cotangents[0])
        return None, None, *found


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
