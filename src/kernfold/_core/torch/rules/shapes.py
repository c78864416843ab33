"""The rules for operations that only move entries. All that can be views are."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.core import JaxprEqn
from torch import Tensor

from kernfold._core.torch.constants import held_dtype
from kernfold._core.torch.printer import Dim, Printer, Type, Typed, Value, dims, rule, size, type_of


def result_of(eqn: JaxprEqn) -> Type:
    return type_of(eqn.outvars[0])


def minus(a: Dim, b: Dim) -> Dim:
    return 0 if a == b else a - b if isinstance(a, int) and isinstance(b, int) else f"({a} - {b})" if b else a


def compacted(x: Value) -> Value:
    """Return the value before it is broadcast."""
    return dataclasses.replace(x, shape=x.compact)


def broadcast(x: Value, shape: Sequence[Any]) -> Value:
    """`x` has the same rank, and each of its lengths is the shape's or the integer 1."""
    compact = tuple(1 if own == 1 else to for own, to in zip(x.compact, dims(shape), strict=True))
    return dataclasses.replace(x, shape=dims(shape), compact=compact, held=compact if x.held == x.compact else x.held)


def reshaped(p: Printer, x: Value, shape: Sequence[Any]) -> Value:
    new = dims(shape)
    if x.compact == x.shape and x.held is not None:
        return dataclasses.replace(x, shape=new, compact=new)
    if size(x.compact) == 1:
        return dataclasses.replace(x, shape=new, compact=(1,) * len(new))
    if [n for n in x.shape if n != 1] == [n for n in new if n != 1]:
        lengths = (own for own, n in zip(x.compact, x.shape, strict=True) if n != 1)
        return dataclasses.replace(x, shape=new, compact=tuple(1 if n == 1 else next(lengths) for n in new))
    return p.view(f"{p.tensor(x)}.reshape({p.shape(new)})", Type(new, x.dtype), x)


def transposed(p: Printer, x: Value, order: Sequence[int]) -> Value:
    shape, compact = (tuple(lengths[axis] for axis in order) for lengths in (x.shape, x.compact))
    if (moved := [axis for axis in order if x.compact[axis] != 1]) == sorted(moved):
        return dataclasses.replace(x, shape=shape, compact=compact)
    x = compacted(x)
    return broadcast(p.view(f"{p.tensor(x)}.permute({p.shape(order)})", Type(compact, x.dtype), x), shape)


def sliced(p: Printer, x: Value, ranges: Mapping[int, tuple[Dim, Dim, int]]) -> Value:
    """Take (start, count, step) along some axes."""
    ranges = {axis: each for axis, each in ranges.items() if each[1] != x.shape[axis]}
    shape = [ranges[axis][1] if axis in ranges else n for axis, n in enumerate(x.shape)]
    ranges = {axis: each for axis, each in ranges.items() if x.compact[axis] != 1}
    if ranges:
        x = compacted(x)
        like = Type([ranges[axis][1] if axis in ranges else n for axis, n in enumerate(x.shape)], x.dtype)
        x = p.view(f"{p.tensor(x)}[{subscript(ranges)}]", like, x)
    return broadcast(x, shape)


def subscript(ranges: Mapping[int, tuple[Dim, Dim, int]]) -> str:
    def text(start: Dim, count: Dim, step: int) -> str:
        return f"{start}:{start} + {count} * {step}:{step}" if step != 1 else f"{start}:{start} + {count}"

    return ", ".join(text(*ranges[axis]) if axis in ranges else ":" for axis in range(max(ranges) + 1))


def iota(p: Printer, shape: Sequence[Any], axis: int, dtype: Any) -> Value:
    lengths = dims(shape)
    if held_dtype(dtype).itemsize < 4:
        expression = f"torch.arange({lengths[axis]}, device=_device).to({held_dtype(dtype)})"
    else:
        expression = f"torch.arange({lengths[axis]}, {p.options(dtype)})"
    line = p.emit(expression, Type([lengths[axis]], dtype), is_dense=True)
    return broadcast(reshaped(p, line, [n if at == axis else 1 for at, n in enumerate(lengths)]), lengths)


def spread(p: Printer, x: Value, shape: Sequence[Any]) -> Value:
    """Broadcast a scalar, or an array of the same rank. A length that is spelled otherwise may be 1 in a call."""
    if x.shape == dims(shape):
        return x
    x = x if x.shape else reshaped(p, x, [1] * len(shape))
    if all(own in (1, to) for own, to in zip(x.compact, dims(shape), strict=True)):
        return broadcast(x, shape)
    like = Type(shape, x.dtype)
    return p.view(f"{p.broadcastable(x)[0]}.expand({p.shape(shape)})", like, x, p.full(0, like))


@rule("broadcast_in_dim")
def _broadcast_in_dim(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    shape, axes = result_of(eqn).shape, eqn.params["broadcast_dimensions"]
    x = transposed(p, x, sorted(range(len(axes)), key=axes.__getitem__))
    lengths = iter(x.shape)
    return spread(p, reshaped(p, x, [next(lengths) if axis in axes else 1 for axis in range(len(shape))]), shape)


@rule("reshape", "squeeze")
def _reshape(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"]:
        x = transposed(p, x, eqn.params["dimensions"])
    return reshaped(p, x, result_of(eqn).shape)


@rule("transpose")
def _transpose(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    return transposed(p, x, eqn.params["permutation"])


@rule("slice")
def _slice(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    steps = eqn.params["strides"] or [1] * len(x.shape)
    ranges = zip(dims(eqn.params["start_indices"]), result_of(eqn).shape, steps, strict=True)
    return sliced(p, x, dict(enumerate(ranges)))


@rule("split")
def _split(p: Printer, eqn: JaxprEqn, x: Value) -> list[Value]:
    sizes = dims(eqn.params["sizes"])
    starts: list[Dim] = [0, *itertools.accumulate(sizes[:-1], lambda a, b: f"({a} + {b})")]
    return [sliced(p, x, {eqn.params["axis"]: (start, n, 1)}) for start, n in zip(starts, sizes, strict=True)]


@rule("unstack")
def _unstack(p: Printer, eqn: JaxprEqn, x: Value) -> list[Value]:
    parts = (sliced(p, x, {eqn.params["axis"]: (at, 1, 1)}) for at in range(len(eqn.outvars)))
    return [reshaped(p, part, result_of(eqn).shape) for part in parts]


@rule("concatenate", "stack")
def _concatenate(p: Printer, eqn: JaxprEqn, *parts: Value) -> Value:
    like, tensors = result_of(eqn), [each for each in parts if 0 not in each.shape]
    if len(tensors) == 1:
        return reshaped(p, tensors[0], like.shape)
    function, axis = ("stack", "axis") if eqn.primitive.name == "stack" else ("cat", "dimension")
    return p.emit(f"torch.{function}(({', '.join(map(p.tensor, tensors))}), {eqn.params[axis]})", like)


@rule("tile")
def _tile(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    return p.emit(f"{p.tensor(x)}.repeat({p.shape(eqn.params['reps'])})", result_of(eqn)) if x.shape else x


@rule("rev")
def _rev(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    axes = [axis for axis in eqn.params["dimensions"] if x.compact[axis] != 1]
    own = compacted(x)
    return broadcast(p.emit(f"{p.tensor(own)}.flip({p.shape(axes)})", own), x.shape) if axes else x


@rule("iota")
def _iota(p: Printer, eqn: JaxprEqn) -> Value:
    like = result_of(eqn)
    return iota(p, like.shape, eqn.params["dimension"], like.dtype)


@rule("empty", "empty2")
def _empty(p: Printer, eqn: JaxprEqn) -> Value:
    return p.empty(result_of(eqn))


@rule("pad")
def _pad(p: Printer, eqn: JaxprEqn, x: Value, fill: Value) -> Value:
    return padded(p, x, fill, eqn.params["padding_config"], result_of(eqn))


def padded(p: Printer, x: Value, fill: Value, config: Sequence[Sequence[Any]], like: Typed) -> Value:
    """`config` has the padding before, after and between the entries of each axis."""
    config = list(map(dims, config))
    if 0 in x.shape:
        return broadcast(reshaped(p, fill, [1] * len(x.shape)), like.shape)
    if not any(n for each in config for n in each):
        return x
    number = p.number(fill)
    if number is None or any(between for *_, between in config):
        arguments = f"{p.tensor(x)}, {p.tensor(fill)}, ({''.join(f'{p.shape(each)}, ' for each in config)})"
        return p.emit(f"{p.bind(_dilated, True)}({arguments})", like)
    edges = [n for each in reversed(config) for n in each[:2]]
    expression = f"torch.constant_pad_nd({p.tensor(x)}, {p.shape(edges)}, {number})"
    if any(n and isinstance(n, int) for n in edges):
        return p.emit(expression, like)
    return p.view(f"{expression} if {' or '.join(str(n) for n in edges if n)} else {p.tensor(x)}", like, x)


def _dilated(x: Tensor, fill: Tensor, config: Sequence[tuple[int, int, int]]) -> Tensor:
    spans = [max((n - 1) * (between + 1) + 1, 0) for n, (*_, between) in zip(x.shape, config, strict=True)]
    axes = [(max(low, 0), span, max(high, 0), gap + 1) for span, (low, high, gap) in zip(spans, config, strict=True)]
    whole = fill.expand([sum(axis[:3]) for axis in axes]).clone(memory_format=torch.contiguous_format)
    whole[tuple(slice(low, low + span, step) for low, span, _, step in axes)] = x
    return whole[tuple(slice(max(-low, 0), high if high < 0 else None) for low, high, _ in config)]


@rule("bitcast_convert_type")
def _bitcast(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    like = result_of(eqn)
    if like.dtype.itemsize == x.dtype.itemsize:
        return bitcast(p, x, like.dtype)
    return p.view(f"{p.bind(_regrouped, True)}({p.tensor(x)}, {held_dtype(like.dtype)})", like, x)


def bitcast(p: Printer, x: Value, dtype: Any) -> Value:
    """Return the same bits as another dtype of the same width."""
    dtype = np.dtype(dtype)
    if held_dtype(dtype) == held_dtype(x.dtype):
        return dataclasses.replace(x, dtype=dtype)
    own = compacted(x)
    return broadcast(p.view(f"{p.tensor(own)}.view({held_dtype(dtype)})", Type(own.shape, dtype), own), x.shape)


def _regrouped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A wider dtype takes away the last axis, and a narrower one adds an axis."""
    if dtype.itemsize < x.itemsize:
        return x.unsqueeze(-1).view(dtype)
    if x.stride(-1) != 1 or any(n % x.shape[-1] for n in (x.storage_offset(), *x.stride()[:-1])):
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(dtype).squeeze(-1)


@rule("random_wrap", "random_unwrap")
def _key(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    """A key is held as its data."""
    return x
