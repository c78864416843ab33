"""The rules for reductions, running sums, sorts and matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jax.extend.core import JaxprEqn
from torch import Tensor

from kernfold._core.torch.constants import held_dtype, is_float8
from kernfold._core.torch.printer import Printer, Type, Value, dims, rule, size, unsupported
from kernfold._core.torch.rules.elementwise import converted, is_float, mapped, ordered, totally_ordered, unordered
from kernfold._core.torch.rules.shapes import padded, reshaped, result_of, spread, transposed

# With so many entries, a product has more tiles than a GPU has multiprocessors.
_UNSPLIT_ENTRIES = 1 << 23
# A CPU's BLAS adds up to a few hundred terms in one chain, with twice XLA's error. Short runs mend that at little cost.
_RUN, _LONGEST_CHAIN = 32, 384


def _widened(p: Printer, x: Value) -> Value:
    return converted(p, x, "float32") if is_float8(x.dtype) else x


def _identity(name: str, dtype: np.dtype[Any]) -> float:
    if name in ("sum", "or") or (name == "max" and dtype == "bool"):
        return 0
    if name == "prod" or dtype == "bool":
        return 1
    low, high = (-math.inf, math.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if name == "max" else high


@rule("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
def _reduce(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    name, like = eqn.primitive.name.removeprefix("reduce_"), result_of(eqn)
    axes = [axis for axis in eqn.params["axes"] if x.shape[axis] != 1]
    if not axes:
        return reshaped(p, x, like.shape)
    if name in ("and", "or") and x.dtype != "bool":
        raise unsupported(eqn, " over integers")
    if 0 in x.shape:
        return spread(p, p.constant(_identity(name, x.dtype), x.dtype), like.shape)
    is_arithmetic = name in ("sum", "prod")
    x = _widened(p, x) if is_arithmetic else ordered(p, x)
    # PyTorch would widen integers.
    dtype = f", dtype={held_dtype(x.dtype)}" if is_arithmetic and not is_float(x.dtype) else ""
    method = {"max": "amax", "min": "amin", "and": "all", "or": "any"}.get(name, name)
    steps = sorted(axes, reverse=True) if name == "prod" else [p.shape(axes)]
    own = Type([n for axis, n in enumerate(x.shape) if axis not in axes], x.dtype)
    result = p.emit(p.tensor(x) + "".join(f".{method}({step}{dtype})" for step in steps), own)
    return reshaped(p, (converted if is_arithmetic else unordered)(p, result, like.dtype), like.shape)


@rule("argmax", "argmin")
def _position(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    like, x = result_of(eqn), converted(p, x, "uint8") if x.dtype == "bool" else ordered(p, x)
    found = p.emit(f"{p.tensor(x)}.{eqn.primitive.name}({eqn.params['axes'][0]})", Type(like.shape, "int64"))
    return converted(p, found, like.dtype)


@rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _running(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    name, axis, dtype = eqn.primitive.name, eqn.params["axis"], x.dtype
    if x.shape[axis] == 1:
        return x
    is_extreme = name in ("cummax", "cummin")
    x = ordered(p, x) if is_extreme else _widened(p, x)
    step = f"{name}({axis})[0]" if is_extreme else f"{name}({axis}, dtype={held_dtype(x.dtype)})"
    step = f"logcumsumexp({axis})" if name == "cumlogsumexp" else step
    flip = f".flip({axis})" if eqn.params["reverse"] else ""
    return (unordered if is_extreme else converted)(p, p.emit(f"{p.tensor(x)}{flip}.{step}{flip}", x), dtype)


@rule("reduce_window_sum")
def _window_sums(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    sizes, strides, gaps = (dims(eqn.params[f"window_{name}"]) for name in ("dimensions", "strides", "dilation"))
    config = [
        (*edges, step - 1) for edges, step in zip(eqn.params["padding"], eqn.params["base_dilation"], strict=True)
    ]
    lengths = [
        f"({n} + ({n} - 1) * {gap} + {a} + {b})" for n, (a, b, gap) in zip(x.shape, map(dims, config), strict=True)
    ]
    text = p.tensor(padded(p, x, p.full(0, Type((), x.dtype)), config, Type(lengths, x.dtype)))
    for axis, (count, stride, gap) in enumerate(zip(sizes, strides, gaps, strict=True)):
        if (count, stride) != (1, 1):
            text += f".unfold({axis}, ({count} - 1) * {gap} + 1, {stride})[..., ::{gap}]"
            text += f".sum(-1, dtype={held_dtype(x.dtype)})"
    return p.view(text, result_of(eqn), x)


@rule("sort")
def _sort(p: Printer, eqn: JaxprEqn, *operands: Value) -> list[Value]:
    axis, like = eqn.params["dimension"], Type(operands[0].shape, "int64")
    keys = ", ".join(p.tensor(ordered(p, key)) for key in operands[: eqn.params["num_keys"]])
    order = p.emit(f"{p.bind(_order, True)}({axis}, {keys})", like)
    return [p.emit(f"{p.tensor(x)}.gather({axis}, {p.tensor(order)})", x) for x in operands]


def _order(axis: int, *keys: Tensor) -> Tensor:
    order = None
    for key in reversed(keys):
        if key.is_floating_point():  # A GPU sorts by bits, which would tell the signs of 0 and of NaN apart.
            key = (key + 0.0).masked_fill(key.isnan(), math.nan)
        step = (key if order is None else key.gather(axis, order)).argsort(dim=axis, stable=True)
        order = step if order is None else order.gather(axis, step)
    assert order is not None
    return order


@rule("top_k")
def _top_k(p: Printer, eqn: JaxprEqn, x: Value) -> list[Value]:
    axis, like = eqn.params["axis"], result_of(eqn)
    arguments = f"{p.tensor(totally_ordered(p, x))}, {like.shape[axis]}, {axis}"
    order = p.emit(f"{p.bind(_greatest, True)}({arguments})", Type(like.shape, "int64"))
    return [p.emit(f"{p.tensor(x)}.gather({axis}, {p.tensor(order)})", like), converted(p, order, "int32")]


def _greatest(keys: Tensor, count: int, axis: int) -> Tensor:
    """Of equal keys the first wins, which `torch.topk` does not promise."""
    if keys.itemsize == 8:
        return keys.argsort(dim=axis, descending=True, stable=True).narrow(axis, 0, count)
    keys = keys.movedim(axis, -1)
    distinct = (keys.long() << 32) + torch.arange(keys.shape[-1], 0, -1, device=keys.device)
    return distinct.topk(count).indices.movedim(-1, axis)


@rule("dot_general")
def _dot(p: Printer, eqn: JaxprEqn, a: Value, b: Value, total: Value | None = None) -> Value:
    """Products are exact and sums have at least float32, which is all that any precision asks.

    `flat.accumulated` gives it a `total`, to which the product is added.
    """
    like, (summed, batch) = result_of(eqn), eqn.params["dimension_numbers"]
    if 0 in a.shape:
        return total or p.full(0, like)
    wide: Any = like.dtype
    if is_float(wide):
        wide = "float64" if "float64" in (a.dtype, b.dtype, like.dtype) else "float32"
    is_narrow = p.device.type == "cuda" and wide == "float32" and a.dtype == b.dtype and a.dtype.itemsize == 2
    if not (is_narrow and is_float(a.dtype)):
        a, b = converted(p, a, wide), converted(p, b, wide)
    free = [[at for at in range(len(x.shape)) if at not in (*summed[n], *batch[n])] for n, x in enumerate((a, b))]
    a, b = _matrices(p, a, batch[0], free[0], summed[0]), _matrices(p, b, batch[1], summed[1], free[1])
    product, factors = Type((*a.shape[:2], b.shape[2]), wide), f"{p.tensor(a)}, {p.tensor(b)}"
    if total and p.is_spare(total):
        total = p.owned(total)
        p.line(f"{p.bind(_add_product)}({total.name}.view({p.shape(product.shape)}), {factors})", changes=total)
        return total
    if is_narrow and like.dtype == a.dtype:
        result = p.emit(f"{p.bind(_narrow_product, True)}({factors})", Type(product.shape, a.dtype), is_dense=True)
    else:
        result = p.emit(f"{p.bind(_product, True)}({factors})", product, is_dense=True)
    result = reshaped(p, converted(p, result, like.dtype), like.shape)
    return mapped(p, "{} + {}", like.dtype, total, result) if total else result


def _matrices(p: Printer, x: Value, *groups: Sequence[int]) -> Value:
    shape = [size(tuple(x.shape[axis] for axis in group)) for group in groups]
    return reshaped(p, transposed(p, x, [axis for group in groups for axis in group]), shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    if not a.is_floating_point():
        return (a.unsqueeze(-1) * b.unsqueeze(1)).sum(2, dtype=a.dtype)
    if a.itemsize == 2:
        return torch.bmm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float().bmm(b.float())
    # TF32 leaves float64 alone, and switching it off would reach other threads.
    if a.itemsize == 4 and allows_fewer_bits(a.device.type):
        return a.double().bmm(b.double()).float()
    if a.itemsize == 4 and a.is_cpu and _RUN < a.shape[2] <= _LONGEST_CHAIN:
        total = a[..., :_RUN].bmm(b[:, :_RUN])
        for start in range(_RUN, a.shape[2], _RUN):
            total.baddbmm_(a[..., start : start + _RUN], b[:, start : start + _RUN])
        return total
    return a.bmm(b)


def _narrow_product(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS rounds as it stores, which saves a pass. But it may split a small result's sum into rounded parts."""
    return a.bmm(b) if _rounds_once(a, b) else _product(a, b).to(a.dtype)


def _rounds_once(a: Tensor, b: Tensor) -> bool:
    is_large = a.shape[1] * b.shape[2] >= _UNSPLIT_ENTRIES
    return a.is_cuda and is_large and not torch.backends.cuda.matmul.allow_fp16_accumulation


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.itemsize == 2 and a.is_cuda and total.dtype == torch.float32:
        torch.baddbmm(total, a, b, out_dtype=torch.float32, out=total)
    elif a.dtype == total.dtype == torch.bfloat16 and _rounds_once(a, b):
        total.baddbmm_(a, b)
    else:
        total.add_(_product(a, b))


def allows_fewer_bits(device_type: str) -> bool:
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")
