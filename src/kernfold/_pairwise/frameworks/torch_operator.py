"""PyTorch: a custom operator, for torch.compile and other tracers. Importing this file imports Dynamo."""

from __future__ import annotations

import functools
import hashlib
import inspect
import itertools
import json
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import Options, Overrides
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.frameworks.base import Builder, with_new_batch_axis
from kernfold._pairwise.frameworks.torch_derivatives import (
    StaticArguments,
    gradients,
    save,
    with_host_numbers,
    with_states,
)
from kernfold._pairwise.frameworks.torch_tensors import TENSORS
from kernfold._pairwise.problems import problem as problems
from kernfold._pairwise.problems.problem import Problem

# Of what an exported program stores. Raise it when `Problem.text` gains something that an earlier release cannot read.
VERSION = 1


def run(problem: Problem, options: Options, operands: Sequence[AnyArray]) -> Sequence[Tensor]:
    tensors = [array if isinstance(array, Tensor) else torch.tensor(array, device="cpu") for array in operands]
    return torch.ops.kernfold.fold(*_texts(problem, options), tensors)


def _texts(problem: Problem, options: Options) -> tuple[str, str]:
    """An exported program keeps these in its file, and they decide what memory a kernel reads. Hence the checksum."""
    # Options go by name, and only those that are set, so that a release can add more.
    chosen = {name: value for name, value in options._asdict().items() if value != Options._field_defaults[name]}
    header = {"version": VERSION, "options": chosen, "checksum": _checksum(problem.text, json.dumps(chosen))}
    return problem.text, json.dumps(header)


def _checksum(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=512)
def _from_text(text: str, header: str) -> StaticArguments:
    try:
        stored = json.loads(header)
        if stored["version"] > VERSION:
            raise UnsupportedError(
                f"A kernfold operator in this program has format version {stored['version']}, "
                f"and this kernfold reads up to {VERSION}. Upgrade kernfold."
            )
        chosen = stored["options"]
        if stored["checksum"] != _checksum(text, json.dumps(chosen)):
            raise ValueError("its checksum differs")
        config = tuple(map(tuple, chosen.pop("config", ())))
        return StaticArguments(problems.parse(text), Options(**chosen, config=config))
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValidationError(
            f"A kernfold operator in this program is damaged, or has no format version ({error}). Export it again."
        ) from error


def _check_operands(problem: Problem, operands: Sequence[Tensor]) -> None:
    """A traced program can be called with any tensors, and PyTorch does not always notice."""
    fits, lengths, batches = len(operands) == len(problem.operands), dict[str, int](), []
    for node, tensor in zip(problem.operands, operands, strict=False):
        axes, shape = node.attr.axes, tensor.shape
        dtypes = ("float32", "float16", "bfloat16") if node.attr.position in problem.uncast else (node.dtype,)
        fits &= TENSORS.dtype(tensor) in dtypes and len(shape) > len(axes) and shape[-1] == node.dim
        fits &= node.attr.layout == problems.NUMBERS or tensor.device == operands[0].device
        fits &= all(lengths.setdefault(axis, n) == n for axis, n in zip(axes[::-1], list(shape)[-2::-1], strict=False))
        batches.append(node.attr.batch(shape)[::-1])
    if not fits or any(len(set(each) - {1}) > 1 for each in itertools.zip_longest(*batches, fillvalue=1)):
        given = ", ".join(f"{TENSORS.dtype(tensor)} {tuple(tensor.shape)} on {tensor.device}" for tensor in operands)
        traced = ", ".join(f"{node.dtype} of width {node.dim}" for node in problem.operands)
        raise ValidationError(
            f"A traced kernfold operator got {given}. Expected {traced}, on one device and with lengths that agree. "
            "Trace it again with these tensors."
        )


@torch.compiler.assume_constant_result
def describe(build: Builder, request: Hashable, overrides: Overrides) -> tuple[str, str, int]:
    """Dynamo runs this as ordinary Python, and keeps the strings."""
    problem, options = TENSORS.prepare(build, request, overrides)
    return *_texts(with_states(problem), options), len(problem.results)


@torch.compiler.assume_constant_result
def is_differentiating() -> bool:
    """Whether forward mode or torch.func.grad is active. The operator would give zeros for the first."""
    transforms = torch._C._functorch.get_interpreter_stack() or ()
    return forward_ad._current_level >= 0 or any(each.key().name in ("Grad", "Jvp") for each in transforms)


@torch.compiler.assume_constant_result
def name_of(function: Callable[..., Any]) -> str:
    return function.__name__.strip("_")


@torch.compiler.assume_constant_result
def has_swapped_operands() -> bool:
    """Whether the operator that Dynamo is tracing had its tensor on the right.

    Dynamo presents `formula @ tensor` just as `tensor @ formula`, and only its own frame knows the difference.
    If that frame is not found, both are refused.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_handle_insert_op_in_graph":
        frame = frame.f_back
    return frame is not None and "tmp" in frame.f_locals


def _as_operator(problem: Problem, options: Options, operands: Sequence[AnyArray]) -> Sequence[Tensor]:
    return run(with_states(problem), options, operands)[: len(problem.results)]


@torch.library.custom_op(
    "kernfold::fold", mutates_args=(), schema="(str text, str options, Tensor[] operands) -> Tensor[]"
)
def _operator(text: str, options: str, operands: list[Tensor]) -> list[Tensor]:
    static = _from_text(text, options)
    _check_operands(static.problem, operands)
    # PyTorch would drop the tangents, and so give derivatives of 0. Inside our autograd function there are none.
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise UnsupportedError(
            "A traced or exported kernfold operator has no forward-mode derivative. "
            "Use reverse mode, or differentiate the original function."
        )
    return list(TENSORS.run(static.problem, static.options, with_host_numbers(static.problem, operands)))


@_operator.register_fake
def _fake_results(text: str, options: str, operands: list[Tensor]) -> list[Tensor]:
    problem = _from_text(text, options).problem
    return [
        TENSORS.empty(shape_dtype, operands[0])
        for shape_dtype in problem.result_types(problem.sizes([tensor.shape for tensor in operands]))
    ]


def _operator_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    save(ctx, _from_text(*inputs[:2]), inputs[2], output)


def _operator_backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[None, None, list[Tensor | None]]:
    return None, None, gradients(_as_operator, ctx, ctx.needs_input_grad[2], cotangents)


def _operator_vmap(
    info: Any, axes: Any, text: str, options: str, operands: list[Tensor]
) -> tuple[list[Tensor], list[int]]:
    problem = _from_text(text, options).problem
    results = _operator(text, options, with_new_batch_axis(problem, operands, axes[2], torch.movedim))
    return results, [0] * len(results)


_operator.register_autograd(_operator_backward, setup_context=_operator_context)
_operator.register_vmap(_operator_vmap)
