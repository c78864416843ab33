"""Entrants that time attention's forward pass, and both passes, from either framework."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from kernfold._bench import contest
from kernfold._bench.contest import Entrant

if TYPE_CHECKING:
    from torch import Tensor


def with_gradients(
    function: Callable[..., Array], cotangent: Array, q: Array, k: Array, v: Array, *rest: object
) -> Sequence[Array]:
    out, pull = jax.vjp(lambda *qkv: function(*qkv, *rest), q, k, v)
    return out, *pull(cotangent)


def with_autograd(function: Callable[..., Tensor], cotangent: Tensor | None, *operands: Tensor) -> Sequence[Tensor]:
    import torch

    out = function(*(leaves := [each.detach().requires_grad_() for each in operands]))
    return out, *torch.autograd.grad(out, leaves, cotangent)


def in_jax(function: Callable[..., Array], cotangent: Array | None, *arrays: object) -> Entrant:
    """The first three arrays are q, k and v. Without a cotangent there is only the forward pass."""
    forward = contest.in_jax(function, *arrays)
    if cotangent is None:
        return forward
    both = contest.in_jax(functools.partial(with_gradients, function), cotangent, *arrays)
    return forward._replace(both=both.call, cotangent=cotangent)


def in_torch(function: Callable[..., Tensor], cotangent: Tensor | None, *tensors: Any) -> Entrant:
    forward = contest.in_torch(lambda: function(*tensors))
    if cotangent is None:
        return forward
    both = functools.partial(with_autograd, lambda *qkv: function(*qkv, *tensors[3:]), cotangent, *tensors[:3])
    return forward._replace(both=both)
