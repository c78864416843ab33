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


@contextlib.contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    token = current.set(watch)
    try:
        yield
    finally:
        current.reset(token)


def item(array: Array, index: Any) -> Array:
    """`array[index]`, which every lookup goes through."""
    parts, axis = index if isinstance(index, tuple) else (index,), 0
    for part in parts:
        if part is Ellipsis:
            axis += array.ndim - sum(each is not None and each is not Ellipsis for each in parts)
        elif part is not None:
            if isinstance(part, Array | np.ndarray):
                if watch := current.get():
                    watch.check(jnp.asarray(part), array.shape[axis])
                # Where there is no pair, nothing reads an empty axis, but JAX refuses to trace that.
                if array.shape[axis] == 0:
                    array = array.sum(axis, array.dtype, keepdims=True)
            axis += 1
    return array[index]
