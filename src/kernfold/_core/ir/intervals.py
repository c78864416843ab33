"""Interval arithmetic on the graph, with arrays of intervals. A bound may be loose, but never wrong.

False is less than true. A float interval with an end that is not finite may hold NaN, and decides nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.ir.primitives import PRIMITIVES
from kernfold._core.lengths import Length

_ARITHMETIC: Mapping[str, Any] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
# Kernels fuse multiply-adds, flush tiny numbers and may divide approximately.
_RELATIVE_SLACK, _ABSOLUTE_SLACK = 2.0**-20, 2.0**-120


class Interval(NamedTuple):
    low: Any
    high: Any


def anything(dtype: str) -> Interval:
    if dtype == "bool":
        return Interval(np.False_, np.True_)
    ends = (-np.inf, np.inf) if dtype.startswith("float") else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Interval(*np.array(ends, dtype))


def bound(xp: Any, root: Node, given: Mapping[Node, Interval]) -> Interval:
    """`root`'s interval, from those of some nodes. `xp` is NumPy or jax.numpy."""
    found = dict(given)
    with np.errstate(all="ignore"):
        for node in graph.walk([root], given.__contains__):
            if node not in found:
                found[node] = _rule(xp, node, [found[arg] for arg in node.args]) or anything(node.dtype)
    return found[root]


def _rule(xp: Any, node: Node, args: Sequence[Interval]) -> Interval | None:
    if node.op == "const" and isinstance(node.attr, Length) and xp is not np:
        return Interval(*[xp.asarray(node.attr).astype(node.dtype)] * 2)
    if node.op == "const":
        return Interval(*np.array([node.attr] * 2, node.dtype))
    if node.op == "where":
        condition, a, b = args
        either = Interval(xp.minimum(a.low, b.low), xp.maximum(a.high, b.high))
        return choose(xp, condition.low, a, choose(xp, condition.high, either, b))
    result = _of_numbers(xp, node, args) if args else None
    floats = [end for arg, ends in zip(node.args, args, strict=True) if arg.is_float for end in ends]
    if result is None or not floats:
        return result
    return choose(xp, functools.reduce(operator.and_, map(xp.isfinite, floats)), result, anything(node.dtype))


def choose(xp: Any, condition: Any, if_true: Interval, if_false: Interval) -> Interval:
    return Interval(*(xp.where(condition, a, b) for a, b in zip(if_true, if_false, strict=True)))


def _of_numbers(xp: Any, node: Node, args: Sequence[Interval]) -> Interval | None:
    a, b = args[0], args[-1]
    if node.op in graph.COMPARISONS and node.args[0].is_float:
        a, b = _widened(xp, a), _widened(xp, b)
    match node.op:
        case "lt":
            return Interval(a.high < b.low, a.low < b.high)
        case "le":
            return Interval(a.high <= b.low, a.low <= b.high)
        case "eq" | "ne":
            equal = Interval((a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (b.low <= a.high))
            return equal if node.op == "eq" else Interval(~equal.high, ~equal.low)
        case "not":
            return Interval(~a.high, ~a.low)
        case "and" | "or" | "minimum" | "maximum" | "frozen":
            return Interval(*map(getattr(xp, PRIMITIVES[node.op].meaning), *args))
        case "floor" | "ceil" | "sign":
            return Interval(*map(getattr(xp, node.op), _widened(xp, a) if node.is_float else a))
        case "abs":
            zero = xp.zeros_like(a.low)
            result = Interval(xp.maximum(xp.maximum(a.low, -a.high), zero), xp.maximum(-a.low, a.high))
            return result if node.is_float else _unless(xp, a.low == anything(node.dtype).low, node, result)
        case "cast":
            return _cast(xp, node, a)
        case "div":
            return _unless(xp, (b.low <= 0) & (b.high >= 0), node, _widened(xp, _corners(xp, operator.truediv, args)))
        case "sqrt" | "exp" | "log":
            return _widened(xp, Interval(*map(getattr(xp, node.op), a)))
        case "truncated_quotient" | "remainder":
            # JAX 0.10 crashes when it compiles a division of constants by 0.
            positive = Interval(*(xp.maximum(end, 1) for end in b))
            rule = _remainder if node.op == "remainder" else _quotient
            return _unless(xp, b.low <= 0, node, rule(xp, a, positive))
        case "shift_right":
            return _corners(xp, operator.rshift, args)
        case op if op in _ARITHMETIC:
            return _arithmetic(xp, node, args)
    return None


def _unless(xp: Any, condition: Any, node: Node, interval: Interval) -> Interval:
    return choose(xp, condition, anything(node.dtype), interval)


def _corners(xp: Any, function: Callable[..., Any], args: Sequence[Interval]) -> Interval:
    """Bound a function that is monotonic in each argument by its values at the corners."""
    values = [function(a, b) for a in args[0] for b in args[1]] if len(args) == 2 else list(map(function, args[0]))
    return Interval(functools.reduce(xp.minimum, values), functools.reduce(xp.maximum, values))


def _widened(xp: Any, interval: Interval) -> Interval:
    slack = xp.maximum(abs(interval.low), abs(interval.high)) * _RELATIVE_SLACK + _ABSOLUTE_SLACK
    return Interval(interval.low - slack, interval.high + slack)


def _as(xp: Any, interval: Interval, dtype: str) -> Interval:
    return Interval(*(xp.asarray(end).astype(dtype) for end in interval))


def _may_wrap(xp: Any, interval: Interval, dtype: str) -> Any:
    (low, high), limits = _as(xp, interval, "float32"), np.iinfo(dtype)
    return ~((low >= 0.999 * limits.min) & (high < 0.999 * limits.max))


def _arithmetic(xp: Any, node: Node, args: Sequence[Interval]) -> Interval | None:
    result = _corners(xp, _ARITHMETIC[node.op], args)
    if node.is_float:
        return _widened(xp, result)
    # In floats, a difference of unsigned integers could round up to zero.
    if node.dtype.startswith("u") and node.op in ("sub", "neg"):
        return None
    roughly = _corners(xp, _ARITHMETIC[node.op], [_as(xp, arg, "float32") for arg in args])
    return _unless(xp, _may_wrap(xp, roughly, node.dtype), node, result)


def _cast(xp: Any, node: Node, a: Interval) -> Interval:
    a = _widened(xp, a) if node.args[0].is_float else a
    result = _as(xp, a, node.dtype)
    return result if node.is_float else _unless(xp, _may_wrap(xp, a, node.dtype), node, result)


def _quotient(xp: Any, a: Interval, b: Interval) -> Interval:
    return _corners(xp, lambda x, y: (x - xp.fmod(x, y)) // y, [a, b])


def _remainder(xp: Any, a: Interval, b: Interval) -> Interval:
    zero, most = xp.zeros_like(b.high), b.high - 1
    loose = Interval(xp.where(a.low < 0, zero - most, zero), xp.where(a.high > 0, most, zero))
    one_period = (b.low == b.high) & (a.low >= 0) & (a.low // b.low == a.high // b.low)
    return choose(xp, one_period, Interval(a.low % b.low, a.high % b.low), loose)
