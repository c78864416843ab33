"""The rules for slices at computed places, gathers and scatters. No index is ever out of range for PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode
from torch import Tensor

from kernfold._core.torch.constants import is_float8, is_wide_unsigned
from kernfold._core.torch.printer import Dim, Printer, Shape, Type, Value, dims, rule, size, unsupported
from kernfold._core.torch.rules.elementwise import converted, mapped
from kernfold._core.torch.rules.shapes import broadcast, iota, minus, reshaped, result_of, sliced, subscript, transposed


def _clamped(p: Printer, index: Value, last: Dim) -> Value:
    index = index if index.dtype in ("int32", "int64") else converted(p, index, "int64")
    if index.literal is not None and index.literal <= 0:
        return p.full(0, index)
    if number := p.number(index):
        return p.host(f"0 if {number} < 0 else {number} if {number} < {last} else {last}", index)
    return mapped(p, f"{{}}.clamp(0, {last})", index.dtype, index)


def _run(p: Printer, start: Value, shape: Sequence[Dim], axis: int) -> Value:
    """Return start, start + 1 and so on, along an axis."""
    if shape[axis] == 1:
        return start
    return mapped(p, "{} + {}", start.dtype, start, iota(p, shape, axis, start.dtype))


def _window(
    p: Printer, x: Value, starts: Sequence[Value], sizes: Shape
) -> tuple[dict[int, tuple[Dim, Dim, int]], dict[int, Value]]:
    """Return the ranges that the host knows, and the indices along the axes whose start only the device knows."""
    ranges, indices = {}, {}
    for axis, (start, count) in enumerate(zip(starts, sizes, strict=True)):
        if count != x.shape[axis]:
            start = _clamped(p, start, minus(x.shape[axis], count))
            if start.held is None:
                ranges[axis] = start.name, count, 1
            else:
                indices[axis] = _run(p, reshaped(p, start, [1]), [count], 0)
    return ranges, indices  # type: ignore[return-value]


@rule("dynamic_slice")
def _dynamic_slice(p: Printer, eqn: JaxprEqn, x: Value, *starts: Value) -> Value:
    ranges, indices = _window(p, x, starts, dims(eqn.params["slice_sizes"]))
    part = sliced(p, x, ranges)
    for axis, index in indices.items():
        shape = (*part.shape[:axis], *index.shape, *part.shape[axis + 1 :])
        part = p.emit(f"{p.tensor(part)}.index_select({axis}, {p.tensor(index)})", Type(shape, x.dtype))
    # While a view lived, the whole array would have to be copied for an update.
    is_updated = any((each.is_carried or each.is_pool) and each.depth == p.depth for each in part.memory)
    return p.copy(part) if ranges and is_updated else part


@rule("dynamic_update_slice")
def _dynamic_update_slice(p: Printer, eqn: JaxprEqn, x: Value, update: Value, *starts: Value) -> Value:
    if 0 in update.shape:
        return x
    ranges, indices = _window(p, x, starts, update.shape)
    if not ranges and not indices:
        return update
    result = p.owned(x, dense=False)
    target = f"{result.name}[{subscript(ranges)}]" if ranges else result.name
    if not indices:
        p.line(f"{target}.copy_({p.broadcastable(update)[0]})", changes=result)
    elif len(indices) == 1:
        ((axis, index),) = indices.items()
        p.line(f"{target}.index_copy_({axis}, {p.tensor(converted(p, index, 'int64'))}, {p.tensor(update)})", result)
    else:
        order = [*indices, *(axis for axis in range(len(x.shape)) if axis not in indices)]
        grid = [reshaped(p, index, [*index.shape, *[1] * at]) for at, index in enumerate(reversed(indices.values()))]
        places, values = ", ".join(map(p.tensor, reversed(grid))), p.tensor(transposed(p, update, order))
        p.line(f"{target}.permute({p.shape(order)}).index_put_(({places}), {values})", changes=result)
    return result


class _Places(NamedTuple):
    """The windows of a gather or a scatter. With the operand's axes in `order`, the first of them take `indices`.

    That gives the indices' batch axes, and then the axes `window` of the operand.
    """

    order: list[int]
    indices: list[Value]
    window: list[int]
    inside: Value | None  # Whether each window lies in the operand.


def _places(
    p: Printer, x: Value, starts: Value, sizes: Shape, indexed: Sequence[int], numbers: Any, is_checked: bool
) -> _Places:
    batch, wide = starts.shape[:-1], [axis for axis in indexed if sizes[axis] != 1]
    shape = (*batch, *(sizes[axis] for axis in wide))
    indices, inside = {}, None
    for at, axis in enumerate(indexed):
        start = reshaped(p, sliced(p, starts, {len(batch): (at, 1, 1)}), (*batch, *[1] * len(wide)))
        indices[axis] = _clamped(p, start, minus(x.shape[axis], sizes[axis]))
        if is_checked:
            is_same = mapped(p, "{} == {}", "bool", indices[axis], converted(p, start, indices[axis].dtype))
            inside = is_same if inside is None else mapped(p, "{} & {}", "bool", inside, is_same)
        if axis in wide:
            own = [n if k == len(batch) + wide.index(axis) else 1 for k, n in enumerate(shape)]
            indices[axis] = _run(p, indices[axis], own, len(batch) + wide.index(axis))
    for axis, along in zip(*numbers[-2:], strict=True):
        indices[axis] = iota(p, shape, along, "int64")
    rest = [axis for axis in range(len(x.shape)) if axis not in indices]
    inside = None if inside is None or inside.literal else broadcast(inside, shape)
    return _Places([*indices, *rest], [broadcast(each, shape) for each in indices.values()], wide + rest, inside)


def _layout(places: _Places, window_axes: Sequence[int], operand_axes: Sequence[int], rank: int) -> list[int]:
    """Return the axes of a gather's result, or of a scatter's updates, in the order of the places."""
    own = dict(zip(operand_axes, window_axes, strict=True))
    batch = [axis for axis in range(rank) if axis not in window_axes]
    return [*batch, *(own.pop(axis) for axis in places.window if axis in own), *own.values()]


@rule("gather")
def _gather(p: Printer, eqn: JaxprEqn, x: Value, starts: Value) -> Value:
    like, numbers, sizes = result_of(eqn), eqn.params["dimension_numbers"], dims(eqn.params["slice_sizes"])
    is_filled = eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP
    places = _places(p, x, starts, sizes, numbers.start_index_map, numbers, is_filled)
    rest = places.order[len(places.indices) :]
    x = transposed(p, sliced(p, x, {axis: (0, sizes[axis], 1) for axis in rest}), places.order)
    batch = places.indices[0].shape if places.indices else starts.shape[:-1]
    found = Type((*batch, *(sizes[axis] for axis in rest)), x.dtype)
    if not places.indices:
        part = broadcast(reshaped(p, x, (*[1] * len(batch), *x.shape)), found.shape)
    elif all(index.held is None for index in places.indices):
        part = sliced(p, x, {axis: (index.name, 1, 1) for axis, index in enumerate(places.indices)})
        part = broadcast(reshaped(p, part, (*[1] * len(batch), *found.shape[len(batch) :])), found.shape)
    elif len(places.indices) == 1:
        index = reshaped(p, places.indices[0], [size(batch)])
        rows = p.emit(f"{p.tensor(x)}.index_select(0, {p.tensor(index)})", Type(index.shape + x.shape[1:], x.dtype))
        part = reshaped(p, rows, found.shape)
    else:
        indices = (reshaped(p, index, batch or [1]) for index in places.indices)
        rows = p.emit(
            f"{p.tensor(x)}[{', '.join(map(p.tensor, indices))}]", Type((*[1] * (not batch), *found.shape), x.dtype)
        )
        part = reshaped(p, rows, found.shape)
    if places.inside is not None:
        fill = p.constant(np.asarray(eqn.params["fill_value"]), x.dtype)
        inside = reshaped(p, places.inside, (*batch, *[1] * len(rest)))
        part = mapped(p, "torch.where({}, {}, {})", x.dtype, inside, part, fill)
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    layout = _layout(places, numbers.offset_dims, [at for at in range(len(sizes)) if at not in gone], len(like.shape))
    part = reshaped(p, part, [like.shape[axis] for axis in layout])
    return transposed(p, part, [layout.index(axis) for axis in range(len(layout))])


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(p: Printer, eqn: JaxprEqn, x: Value, starts: Value, updates: Value) -> Value:
    kind, numbers = eqn.primitive.name.partition("-")[2], eqn.params["dimension_numbers"]
    is_in_bits = is_float8(x.dtype) or (is_wide_unsigned(x.dtype) and kind in ("min", "max"))
    if (kind and is_in_bits) or (not kind and eqn.params["update_jaxpr"] is not None):
        raise unsupported(eqn, f" in {x.dtype}" if kind else " with a function")
    if 0 in updates.shape:
        return x
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(x.shape)) if axis not in gone]
    lengths = {axis: updates.shape[at] for axis, at in zip(kept, numbers.update_window_dims, strict=True)}
    sizes = tuple(lengths.get(axis, 1) for axis in range(len(x.shape)))
    is_dropped = eqn.params["mode"] != GatherScatterMode.CLIP
    places = _places(p, x, starts, sizes, numbers.scatter_dims_to_operand_dims, numbers, is_dropped)
    rest = places.order[len(places.indices) :]
    count = size(places.indices[0].shape if places.indices else starts.shape[:-1])
    updates = transposed(p, updates, _layout(places, numbers.update_window_dims, kept, len(updates.shape)))
    rows = p.tensor(reshaped(p, updates, (count, *(sizes[axis] for axis in rest))))
    indices = [p.tensor(reshaped(p, index, [count])) for index in places.indices]
    inside = None if places.inside is None else p.tensor(reshaped(p, places.inside, [count]))
    result = p.owned(x, dense=False)
    ranges = {axis: (0, sizes[axis], 1) for axis in rest if sizes[axis] != x.shape[axis]}
    target = f"{result.name}[{subscript(ranges)}]" if ranges else result.name
    if places.order != sorted(places.order):
        target += f".permute({p.shape(places.order)})"
    if not indices:
        target, indices = f"{target}[None]", [p.tensor(p.full(0, Type([count], "int64")))]
    arguments = f"{target}, ({', '.join(indices)},), {rows}, {inside}"
    p.line(f"{p.bind(_combine, True)}({arguments}, {kind!r})" if kind else f"{p.bind(_put, True)}({arguments})", result)
    return result


def _put(target: Tensor, indices: tuple[Tensor, ...], rows: Tensor, inside: Tensor | None) -> None:
    if inside is not None and not (inside.is_cpu and inside.all()):
        # Leaving rows out would wait for the device. So they repeat a row that is kept, or else what is there.
        is_any, kept = inside.max(0, keepdim=True)
        chosen = torch.where(inside, torch.arange(len(inside), device=inside.device), kept)
        indices = tuple(index.index_select(0, chosen) for index in indices)
        rows = torch.where(is_any[0], rows.index_select(0, chosen), target[tuple(index[:1] for index in indices)])
    target.index_put_(indices, rows)


def _combine(target: Tensor, indices: tuple[Tensor, ...], rows: Tensor, inside: Tensor | None, kind: str) -> None:
    flat, index = target.flatten(0, len(indices) - 1), indices[0]
    for length, following in zip(target.shape[1:], indices[1:], strict=False):
        index = index.long() * length + following
    column = (-1, *[1] * (rows.ndim - 1))
    if inside is not None:
        neutral = flat.index_select(0, index) if kind in ("min", "max") else rows.new_full((), kind == "mul")
        rows = torch.where(inside.reshape(column), rows, neutral)
    if kind in ("add", "sub"):
        flat.index_add_(0, index, rows if kind == "add" else -rows)
    else:
        reduction = {"mul": "prod", "min": "amin", "max": "amax"}[kind]
        flat.scatter_reduce_(0, index.long().reshape(column).expand_as(rows), rows, reduction)
    if flat.data_ptr() != target.data_ptr():
        target.copy_(flat.view_as(target))


@rule("searchsorted")
def _searchsorted(p: Printer, eqn: JaxprEqn, ordered: Value, values: Value) -> Value:
    settings = f"out_int32=True, side={eqn.params['side']!r}"
    return p.emit(f"torch.searchsorted({p.dense(ordered)}, {p.dense(values)}, {settings})", result_of(eqn))


@rule("length")
def _length(p: Printer, eqn: JaxprEqn) -> Value:
    return p.host(eqn.params["dim"], result_of(eqn))
