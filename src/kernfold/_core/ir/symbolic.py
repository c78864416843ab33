"""The part of NumPy that `intervals.py` uses, on nodes. With this module as `xp`, a bound is a graph for a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.lengths import Length

_OF_BOOLEANS = {"minimum": "and", "maximum": "or"}


def node_of(value: Any, dtype: str | None = None) -> Node:
    """`dtype` is that of a Python number."""
    if isinstance(value, Symbol):
        return value.node
    return graph.const(value.item(), value.dtype.name) if hasattr(value, "dtype") else graph.const(value, str(dtype))


def _nodes(*values: Any) -> list[Node]:
    dtype = next(str(each.dtype) for each in values if hasattr(each, "dtype"))
    return [node_of(each, dtype) for each in values]


def _apply(op: str, *values: Any) -> Symbol:
    args = _nodes(*values)
    if args[0].dtype == "bool":
        op, args = _OF_BOOLEANS.get(op, op), [graph.cast(x, "int32") if op in graph.COMPARISONS else x for x in args]
    return Symbol(graph.apply(op, *args))


def _method(op: str, step: int = 1) -> Callable[..., Any]:
    return lambda *values: _apply(op, *values[::step])


class Symbol:
    """A node that behaves as an array does. Its divisors are positive."""

    __array_ufunc__ = None  # So NumPy leaves arithmetic to this class.

    def __init__(self, node: Node) -> None:
        self.node, self.dtype = node, node.dtype

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __and__ = __rand__ = _method("and")
    __or__ = __ror__ = _method("or")
    __sub__, __rsub__ = _method("sub"), _method("sub", -1)
    __truediv__, __rtruediv__ = _method("div"), _method("div", -1)
    __rshift__, __rrshift__ = _method("shift_right"), _method("shift_right", -1)
    __lt__, __gt__, __le__, __ge__ = _method("lt"), _method("lt", -1), _method("le"), _method("le", -1)
    __eq__, __neg__, __abs__, __invert__ = _method("eq"), _method("neg"), _method("abs"), _method("not")

    def __floordiv__(self, divisor: Any) -> Symbol:
        return _apply("truncated_quotient", self, divisor) - (fmod(self, divisor) < 0).astype(self.dtype)

    def __rfloordiv__(self, dividend: Any) -> Symbol:
        return Symbol(node_of(dividend, self.dtype)) // self

    def __mod__(self, divisor: Any) -> Symbol:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: Any) -> Symbol:
        return Symbol(node_of(dividend, self.dtype)) % self

    def astype(self, dtype: str) -> Symbol:
        return self if dtype == self.dtype else Symbol(graph.apply("cast", self.node, dtype=dtype))


minimum, maximum, logical_and, logical_or, fmod, positive = (
    functools.partial(_apply, op) for op in ("minimum", "maximum", "and", "or", "remainder", "frozen")
)
floor, ceil, sign, sqrt, exp, log = (
    functools.partial(_apply, op) for op in ["floor", "ceil", "sign", "sqrt", "exp", "log"]
)


def asarray(value: Any) -> Any:
    return Symbol(node_of(value, "int32")) if isinstance(value, Length) else value


def zeros_like(value: Any) -> Any:
    return np.zeros((), value.dtype)


def isfinite(value: Any) -> Any:
    return abs(value) < math.inf


def where(condition: Any, if_true: Any, if_false: Any) -> Symbol:
    return Symbol(graph.where(node_of(condition), *_nodes(if_true, if_false)))
