"""The indices of a recorded function. JAX clamps one that is out of range, where PyTorch raises.

Most indices are in range by the shapes alone. Each of the others gets a condition that says when it is not.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.lengths import Length, greater, lesser


class _Span(NamedTuple):
    """The ends of an integer. It takes both if `reads` has its arguments, and otherwise they are only bounds."""

    least: Any
    most: Any
    reads: frozenset[int] | None


class Watch:
    """`ends` has the least and the greatest value of some arguments. If `is_tight`, pairs in use take them all."""

    def __init__(self, arguments: Sequence[Array], ends: Mapping[int, tuple[Any, Any]], is_tight: bool) -> None:
        self.strays: list[Array] = []
        # Each array is kept beside its span, so that no other gets its id.
        self._spans = {
            id(arguments[at]): (arguments[at], _Span(*each, frozenset({at}) if is_tight else None))
            for at, each in ends.items()
        }

    def _span(self, value: object) -> _Span | None:
        if isinstance(value, int):
            return _Span(value, value, frozenset())
        return self._spans[id(value)][1] if id(value) in self._spans else None

    def follow(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Array) -> None:
        if result.dtype in ("int32", "int64") and (span := self._result(name, args, kwargs)):
            self._spans.setdefault(id(result), (result, span))

    def _result(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Span | None:
        if name == "clamp":
            low, high = map((dict(zip(("min", "max"), args[1:], strict=False)) | dict(kwargs)).get, ("min", "max"))
            return _Span(min(low, high), high, None) if isinstance(low, int) and isinstance(high, int) else None
        match name, *map(self._span, args), *kwargs:
            case "to", _Span() as x, *_:
                return x
            case "add", _Span() as x, _Span() as y:
                return _Span(x.least + y.least, x.most + y.most, _apart(x, y))
            case "sub", _Span() as x, _Span() as y:
                return _Span(x.least - y.most, x.most - y.least, _apart(x, y))
            case "floor_divide", _Span() as x, _ if isinstance(size := args[1], int) and size > 0:
                return _Span(x.least // size, x.most // size, x.reads)
            case "remainder", _, _ if isinstance(size := args[1], int) and size > 0:
                return _Span(0, size - 1, None)
            case "abs", _Span() as x:
                return _Span(0, greater(x.most, -x.least), None)
        return None

    def check(self, index: Array, size: Length | int) -> None:
        span = self._span(index)
        if span and lesser(size - 1 - span.most, size + span.least) >= 0:
            return
        if span and span.reads is not None:
            raise IndexError(
                f"an index runs from {span.least} to {span.most}, on an axis of size {size}. As in PyTorch, it must be "
                "in range for masked pairs too, so clamp it or lengthen the tensor"
            )
        self.strays.append(((index < -size) | (index >= size)).any())


def _apart(x: _Span, y: _Span) -> frozenset[int] | None:
    return None if x.reads is None or y.reads is None or x.reads & y.reads else x.reads | y.reads


current: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("watch", default=None)


# By an array's id: that array, the table from which lookups have taken it, and an index for each axis of the table.
_origins: contextvars.ContextVar[dict[int, tuple[Array, Array, list[Any]]]] = contextvars.ContextVar("origins")
_WHOLE = slice(None)


@contextlib.contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    token, origins = current.set(watch), _origins.set({})
    try:
        yield
    finally:
        current.reset(token)
        _origins.reset(origins)


def reshaped(array: Array, result: Array) -> Array:
    """Return the result, which keeps the array's origin if only axes of length 1 have come or gone."""
    origins = _origins.get()
    if id(array) in origins and [n for n in array.shape if n != 1] == [n for n in result.shape if n != 1]:
        origins[id(result)] = result, *origins[id(array)][1:]
    return result


def item(array: Array, index: Any) -> Array:
    """`array[index]`, which every lookup goes through."""
    by_axis: list[Any] = []
    for part in (parts := index if isinstance(index, tuple) else (index,)):
        if part is Ellipsis:
            by_axis += [_WHOLE] * (array.ndim - sum(each is not None and each is not Ellipsis for each in parts))
        elif part is not None:
            if isinstance(part, Array | np.ndarray):
                if watch := current.get():
                    watch.check(jnp.asarray(part), array.shape[len(by_axis)])
                # Where there is no pair, nothing reads an empty axis, but JAX refuses to trace that.
                if array.shape[len(by_axis)] == 0:
                    array = array.sum(len(by_axis), array.dtype, keepdims=True)
            by_axis.append(part)
    return _in_one_step(array, by_axis + [_WHOLE] * (array.ndim - len(by_axis)), array[index])


def _in_one_step(array: Array, by_axis: Sequence[Any], result: Array) -> Array:
    """A chain of lookups as one in its first table. Otherwise a kernel would hold a whole row for each pair."""
    if not all(each == _WHOLE if isinstance(each, slice) else _is_one_place(each) for each in by_axis):
        return result
    origins = _origins.get()
    _, table, places = origins.get(id(array), (array, array, [_WHOLE] * array.ndim))
    new = (
        x if isinstance(x, slice | int) else x.reshape(()) for x, n in zip(by_axis, array.shape, strict=True) if n != 1
    )
    places = [next(new) if isinstance(x, slice) and n != 1 else x for x, n in zip(places, table.shape, strict=True)]
    if table is not array:
        result = table[tuple(places)].reshape(result.shape)
    origins[id(result)] = result, table, places
    return result


def _is_one_place(index: object) -> bool:
    return type(index) is int or (isinstance(index, Array | np.ndarray) and index.size == 1 and index.dtype.kind == "i")
