"""PyTorch: its tensors, and an autograd function for eager calls and torch.func."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernfold._errors import UnsupportedError, ValidationError
from kernfold._frameworks import torch_solve
from kernfold._frameworks.base import Builder, Framework, Solvable, pull_back, with_new_batch_axis
from kernfold._options import Options, Overrides
from kernfold._problems.derivatives import linearize
from kernfold._problems.problem import NUMBERS, Problem
from kernfold._runtime.arrays import Array, Target
from kernfold._runtime.native import Blank

Apply = Callable[[Problem, Options, Sequence[Array]], Sequence[Tensor]]


class Torch(Framework):
    name = "PyTorch"

    def default_float(self) -> str:
        return str(torch.get_default_dtype())[6:]

    def dtype(self, array: Tensor) -> str:
        return str(array.dtype)[6:]

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    @property
    def namespace(self) -> Any:
        return torch

    def dtype_object(self, name: str) -> Any:
        return getattr(torch, name)

    def is_differentiated(self, array: Tensor) -> bool:
        return (array.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(array).tangent is not None

    def is_readable(self, array: Tensor) -> bool:
        if type(array) not in _PLAIN or array.is_meta:
            return False
        is_captured = array.is_cuda and torch.cuda.is_current_stream_capturing()
        return not (is_captured or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())

    def extent(self, array: Tensor) -> tuple[int, int]:
        if not array.dtype.is_signed:  # PyTorch has few functions for these.
            return super().extent(array)
        low, high = torch.stack(torch.aminmax(array)).tolist()
        return low, high

    def sum_by_label(self, values: Tensor, labels: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, values.shape[1]).index_add(0, labels, values)

    def detach(self, array: Array) -> Array:
        return array.detach() if isinstance(array, Tensor) else array

    def complex(self, real: Tensor, imag: Tensor) -> Tensor:
        return torch.complex(real, imag)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        # Neither autocast nor TF32 touches float64, in a backward pass either, and switching them off would reach
        # other threads.
        if a.dtype == torch.float32 and a.device.type in ("cpu", "cuda") and _rounds_products(a.device.type):
            return (a.double() @ b.double()).float()
        return a @ b

    def solve(
        self, equation: Solvable, parameters: Sequence[Array], b: Array, x0: Array | None, settings: Any
    ) -> Array:
        return _solved(equation, settings, False, x0, b, *parameters)

    def without_derivative(self, result: Array, sources: Sequence[Array], message: str) -> Array:
        return torch_solve.NoDerivative.apply(message, result, *sources)  # type: ignore[no-untyped-call]

    def device(self, array: Tensor) -> Any:
        return array.device  # It prints as its name, which takes microseconds to make.

    def target(self, array: Tensor) -> Target:
        if array.is_cuda:
            return Target(self.name, "rocm" if torch.version.hip else "cuda", array.get_device())
        return Target(self.name, array.device.type)

    def adopt(self, array: Array, like: Tensor) -> Tensor:
        return (array if isinstance(array, Tensor) else torch.as_tensor(array)).to(like.device)

    def to_numpy(self, array: Tensor) -> Array:
        return self.contiguous(array).numpy(force=True)

    def empty(self, blank: Blank, like: Tensor) -> Tensor:
        return torch.empty(blank[0], dtype=getattr(torch, blank[1]), device=like.device)

    def contiguous(self, array: Tensor) -> Tensor:
        # Forward mode makes zeros that have no memory, and a view can carry a sign that its memory lacks.
        if not array.data_ptr() and array.numel():
            if array._is_zerotensor():
                return torch.zeros_like(array)
            raise ValidationError(
                f"The memory of a tensor of shape {tuple(array.shape)} has been freed, as sharded training does "
                "between uses. Build and reduce the formula while its tensors are whole."
            )
        return array.resolve_neg().contiguous()

    def pointer(self, array: Tensor) -> int:
        return array.data_ptr()

    def stream(self, ordinal: int) -> int:
        return int(torch._C._cuda_getCurrentRawStream(ordinal))

    def numbers(self, values: Sequence[float], dtype: str) -> Array:
        if not torch.compiler.is_compiling():
            return super().numbers(values, dtype)
        # Arithmetic with a tensor is the one use that keeps a changing number an input of the graph.
        one = torch.ones((), dtype=getattr(torch, dtype), device="cpu")
        return torch.stack([one * value for value in values])

    def fold(
        self, build: Builder, request: Hashable, overrides: Overrides, operands: Sequence[Array]
    ) -> Sequence[Array]:
        if torch.compiler.is_compiling():
            from kernfold._frameworks import torch_operator

            if not torch_operator.is_differentiating():
                text, options, count = torch_operator.describe(build, request, overrides)
                return torch.ops.kernfold.fold(text, options, list(operands))[:count]
        elif torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            raise UnsupportedError(
                "torch.jit.trace cannot record kernfold's kernels. Use torch.compile or torch.export."
            )
        return _outside_any_graph(build, request, overrides, operands)

    def run(self, problem: Problem, options: Options, operands: Sequence[Array]) -> Sequence[Array]:
        # A tracer would miss a write through a pointer, and a fake tensor has no memory at all.
        if torch._C._len_torch_dispatch_stack() or any(type(a) not in _PLAIN for a in operands) or operands[0].is_meta:
            from kernfold._frameworks import torch_operator

            return torch_operator.run(problem, options, operands)
        return super().run(problem, options, operands)


TORCH = Torch()
_PLAIN = (Tensor, torch.nn.Parameter, np.ndarray)


@functools.lru_cache(maxsize=512)
def with_states(problem: Problem) -> Problem:
    """The problem with further results: whatever any derivative of it needs."""
    wrt = tuple(
        at for at in problem.used if problem.operands[at].is_float and problem.operands[at].attr.layout != NUMBERS
    )
    return linearize(problem, wrt).primal


def with_host_numbers(problem: Problem, operands: Sequence[Array]) -> list[Array]:
    return [
        np.array(tensor.tolist(), node.dtype) if node.attr.layout == NUMBERS and isinstance(tensor, Tensor) else tensor
        for node, tensor in zip(problem.operands, operands, strict=True)
    ]


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break Dynamo would trace our own code. Importing it takes seconds, so that is left to the user."""
    disabled = functools.cache(lambda: torch.compiler.disable(function))
    return lambda *args: (disabled() if "torch._dynamo" in sys.modules else function)(*args)


_solved = _untraced(torch_solve.Solve.apply)


def _rounds_products(device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) or _allows_fewer_bits(device_type)


def _allows_fewer_bits(device_type: str) -> bool:
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")


# As torch.compiler.assume_constant_result does, which would import Dynamo.
_allows_fewer_bits._dynamo_marked_constant = True  # type: ignore[attr-defined]


@_untraced
def _outside_any_graph(build: Builder, request: Hashable, overrides: Overrides, operands: Sequence[Array]) -> Any:
    problem, options = TORCH.prepare(build, request, overrides)
    return _eagerly(problem, options, with_host_numbers(problem, operands))


def _eagerly(problem: Problem, options: Options, operands: Sequence[Array]) -> Sequence[Tensor]:
    # The autograd function alone takes longer than a small kernel.
    watched = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if watched or (torch.is_grad_enabled() and any(getattr(operand, "requires_grad", False) for operand in operands)):
        results = _Fold.apply(Call(with_states(problem), options), *operands)  # type: ignore[no-untyped-call]
        return results[: len(problem.results)]
    return TORCH.run(problem, options, operands)


class Call:
    """Not a tuple, which torch.func would take apart."""

    def __init__(self, problem: Problem, options: Options) -> None:
        self.problem, self.options = problem, options


def save(ctx: Any, call: Call, operands: Sequence[Array], results: Sequence[Tensor]) -> list[Tensor | None]:
    """Keep the operands, and those results that derivatives read. The user may overwrite the others."""
    problem = call.problem
    wrt = tuple(at for at in problem.used if problem.operands[at].is_float)
    needed = linearize(problem, wrt).saved
    ctx.call, ctx.numbers = call, {at: array for at, array in enumerate(operands) if isinstance(array, np.ndarray)}
    tensors = [None if at in ctx.numbers else array for at, array in enumerate(operands)]
    tensors += [result if at in needed else None for at, result in enumerate(results)]
    torch_solve.save(ctx, tensors)
    return tensors


def _linearized(ctx: Any, moving: Sequence[bool]) -> tuple[Problem, list[Array], tuple[int, ...], tuple[int, ...]]:
    """The linear problem, its operands up to the tangents, and the operands and results that move."""
    problem, saved = ctx.call.problem, torch_solve.saved(ctx)
    wrt, count = tuple(at for at in problem.used if moving[at]), len(problem.operands)
    _, linear, states, moved = linearize(problem, wrt)
    operands = [*(ctx.numbers.get(at, saved[at]) for at in range(count)), *(saved[count + at] for at in states)]
    return linear, operands, wrt, moved


@_untraced
def gradients(
    apply: Apply, ctx: Any, moving: Sequence[bool], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    linear, operands, wrt, moved = _linearized(ctx, moving)
    tangents = range(len(operands), len(operands) + len(wrt))
    # Each operand stands in for its tangent, of which only the shape is read.
    found = pull_back(
        lambda problem, arrays: apply(problem, ctx.call.options, arrays),
        linear,
        [*operands, *(operands[at] for at in wrt)],
        tangents,
        [cotangents[at] for at in moved],
    )
    by_operand = dict(zip(wrt, map(found.get, tangents), strict=True))
    return [by_operand.get(at) for at in range(len(moving))]


class _Fold(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        call, *operands = inputs
        return tuple(TORCH.run(call.problem, call.options, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_forward(*save(ctx, inputs[0], inputs[1:], output))
        ctx.set_materialize_grads(False)
        ctx.blanks = [(result.shape, result.dtype) for result in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *gradients(_eagerly, ctx, ctx.needs_input_grad[1:], cotangents)

    @staticmethod
    def jvp(ctx: Any, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        tangents = inputs[1:]
        linear, operands, wrt, moved = _linearized(ctx, [tangent is not None for tangent in tangents])
        # No arithmetic may surround this one call: nested forward mode would see zeros.
        results = _eagerly(linear, ctx.call.options, [*operands, *(tangents[at] for at in wrt)]) if moved else ()
        found = dict(zip(moved, results, strict=True))
        return tuple(
            found[at]
            if at in found
            else torch.zeros(shape, dtype=dtype, device=operands[0].device)
            if dtype.is_floating_point
            else None
            for at, (shape, dtype) in enumerate(ctx.blanks)
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        call, *operands = inputs
        results = _eagerly(
            call.problem, call.options, with_new_batch_axis(call.problem, operands, axes[1:], torch.movedim)
        )
        return tuple(results), (0,) * len(results)
