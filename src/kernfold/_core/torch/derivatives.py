"""A program's two passes under autograd."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from kernfold._core.errors import UnsupportedError
from kernfold._core.torch.cache import Found


def refuse_forward_mode() -> NoReturn:
    raise UnsupportedError(
        "On tensors, kernfold's model operations have no forward-mode derivative. Use reverse mode, or JAX arrays."
    )


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "On tensors, kernfold's model operations have no second derivative. Detach the gradient, or use JAX arrays."
    )


def _is_mapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


class Differentiable(torch.autograd.Function):
    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]

    @staticmethod
    def forward(ctx: Any, found: Found, *tensors: Tensor) -> tuple[Tensor, ...]:
        program, ctx.found = found.program, found
        made = program.forward(*found.scalars, *tensors)
        known = tensors + made
        ctx.save_for_backward(*[known[at] for at in program.saved])
        return made[: program.count]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        program, scalars, needs_gradient = ctx.found
        if any(map(_is_mapped, cotangents)):
            raise UnsupportedError(
                "On tensors, kernfold's model operations take one cotangent at a time. Loop over them, in place of "
                "is_grads_batched, vectorize or vmap."
            )
        given = *ctx.saved_tensors, *[cotangents[at].resolve_neg() for at in program.pulled]
        if torch.is_grad_enabled():
            gradients = iter(_Gradient.apply(lambda *given: program.backward(*scalars, *given), *given))
        elif program.last_backward and not torch._C._autograd._get_current_graph_task_keep_graph():
            gradients = iter(program.last_backward(*scalars, *given))
        else:
            gradients = iter(program.backward(*scalars, *given))
        return None, *[next(gradients) if is_needed else None for is_needed in needs_gradient]


class _Gradient(torch.autograd.Function):
    """`once_differentiable` would give 0 for a second derivative, unless a cotangent needed a gradient too."""

    apply: ClassVar[Callable[..., tuple[Tensor, ...]]]

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(each.detach() for each in function(*tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> NoReturn:
        refuse_second_derivative()
