"""Triton kernels on the CPU, in Triton's interpreter. Everything that we take from its private parts is here.

Its own launcher needs PyTorch, and TRITON_INTERPRET set before Triton is imported, so this file has another.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import JITFunction, interpreter

from kernfold._core.ir.primitives import PRIMITIVES
from kernfold._core.runtime import launch
from kernfold._core.runtime.triton import load, lock


def run(kernel: launch.Kernel, signature: tuple[Any, ...], addresses: Sequence[int]) -> None:
    """`addresses` are those of the signature's pointers, in the host's memory."""
    remaining = iter(addresses)

    def argument(parameter: launch.Parameter) -> Any:
        if parameter.constant is not None:
            return parameter.constant
        kind = tl.str_to_ty(parameter.type, None)
        value, dtype = (next(remaining), "uint64") if parameter.is_pointer else (parameter.value, kind.name)
        return tl.tensor(interpreter.TensorHandle(np.array([value], dtype), kind), kind)

    with lock, np.errstate(all="ignore"):
        function = _load(kernel.source)[kernel.name]
        with _interpreting(function) as builder:
            arguments = launch.mapped(argument, signature)
            builder.set_grid_dim(kernel.programs, 1, 1)
            for program in range(kernel.programs):
                builder.set_grid_idx(program, 0, 0)
                function(*arguments)
    if kernel.then:
        run(kernel.then, signature, addresses)


@functools.lru_cache(maxsize=16)
def _load(source: str) -> dict[str, Any]:
    module = load(source, on_nvidia=False)
    for name, value in list(module.items()):
        if isinstance(value, JITFunction | interpreter.InterpretedFunction):
            module[name] = interpreter.InterpretedFunction(value.fn).rewriter.rewrite_ast()
        elif isinstance(value, tl.constexpr):
            # Or its sum with a tensor would pass for a constant.
            module[name] = value.value
    module.update(libdevice=_Library(), range=_range)
    return module


def _range(*ends: Any, **_hints: Any) -> Iterator[Any]:
    """A loop's counter is a tensor, as it is when compiled."""
    tensor = interpreter.interpreter_semantic.to_tensor
    return map(tensor, range(*(tensor(end).handle.data.item() for end in ends)))


def _tensor(values: Any, shape: Sequence[int], kind: Any = tl.float32) -> Any:
    handle = interpreter.TensorHandle(np.asarray(values, kind.name.replace("fp", "float")).reshape(shape or 1), kind)
    return tl.tensor(handle, tl.block_type(kind, list(shape)) if shape else kind)


class _Library:
    """libdevice, which the interpreter lacks."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(np, PRIMITIVES[name].meaning, None) or np.vectorize(getattr(math, name))

        def apply(*tensors: Any) -> Any:
            values = function(*(tensor.handle.data for tensor in tensors))
            return _tensor(values, values.shape if any(tensor.type.is_block() for tensor in tensors) else ())

        return apply


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(tensor: Any, axis: int | None = None, keep_dims: bool = False) -> Any:
        values = function(tensor.handle.data, axis, keepdims=keep_dims)
        kind = tensor.dtype if tensor.dtype in (tl.float64, tl.int32, tl.uint32, tl.int64) else tl.float32
        return _tensor(values, values.shape, kind)

    return reduce


def _cumsum(tensor: Any, axis: int = 0) -> Any:
    return _tensor(tensor.handle.data.cumsum(axis), tensor.handle.data.shape, tensor.dtype)


def _scan(vector: Any, axis: int, combine: Callable[..., Any]) -> Any:
    found = itertools.accumulate((_tensor(each, (), vector.dtype) for each in vector.handle.data), combine)
    return _tensor([each.handle.data for each in found], vector.handle.data.shape, vector.dtype)


def _widened(handle: Any) -> Any:
    """The interpreter holds bfloat16 as its bits, and would compute with those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle(handle.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)


class _Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    def cast_impl(self, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return super().cast_impl(_widened(source), target)

    def binary_op(self, a: Any, b: Any, function: Any) -> Any:
        # A comparison would keep the type of its operands, and so become a float when it is broadcast.
        values = function(a.data, b.data)
        return interpreter.TensorHandle(values, tl.int1) if values.dtype == bool else super().binary_op(a, b, function)

    def create_dot(self, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        a, b = _widened(a), _widened(b)
        if precision.name == "TF32" and a.dtype.scalar == tl.float32:
            # Tensor cores ignore the last 13 bits.
            a, b = (interpreter.TensorHandle((x.data.view("int32") & -8192).view("float32"), x.dtype) for x in (a, b))
        return super().create_dot(a, b, total, precision, *rest)


@contextlib.contextmanager
def _interpreting(function: Callable[..., Any]) -> Iterator[Any]:
    builder, scope = interpreter.interpreter_builder, interpreter._patch_lang(function)
    try:
        scope.set_attr(builder, "__class__", _Builder)
        scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        # These are written in Triton, and were wrapped for the compiler on import. A GPU's max ignores NaN.
        scope.set_attr(tl, "max", _reduction(np.fmax.reduce))
        scope.set_attr(tl, "min", _reduction(np.fmin.reduce))
        scope.set_attr(tl, "sum", _reduction(np.add.reduce))
        scope.set_attr(tl, "cumsum", _cumsum)
        scope.set_attr(tl, "associative_scan", _scan)
        scope.set_attr(tl, "range", _range)
        yield builder
    finally:
        scope.restore()
