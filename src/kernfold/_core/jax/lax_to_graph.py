"""JAX's operations as graph nodes with the same meaning. A small array is a NumPy array of nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from jax.core import ShapedArray
from numpy.typing import NDArray

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, const, where
from kernfold._core.ir.primitives import PRIMITIVES

Nodes = NDArray[np.object_]
Typed = ShapedArray | ShapeDtypeStruct


class InexpressibleError(Exception):
    """The graph has no such operation. The message says which."""


_WIDENED = {"float16": "float32", "bfloat16": "float32"} | dict.fromkeys(("int8", "int16", "uint8", "uint16"), "int32")
_KEPT = ("bool", "int32", "uint32", "int64", "uint64", "float32", "float64")


def node_dtype(dtype: np.dtype[Any]) -> str:
    if (name := _WIDENED.get(dtype.name, dtype.name)) not in _KEPT:
        raise InexpressibleError(f"it computes in {dtype.name}")
    return name


def narrowed(node: Node, dtype: np.dtype[Any]) -> Node:
    """Round or wrap a node as a value of `dtype`, which may be narrower than any node."""
    if dtype.name not in _WIDENED:
        return node
    if node.is_float and node.op == "const":
        return const(float(dtype.type(node.attr)), node.dtype)
    if node.is_float:
        return apply(f"round_to_{dtype.name}", node)
    least, count = np.iinfo(dtype).min, 2 ** np.iinfo(dtype).bits
    return _folded(apply("bitwise_and", node - least, count - 1)) + least


def _folded(node: Node) -> Node:
    """Fold constants, and the test for a negative index, which never holds."""
    if node.op == "lt" and node.args[0].op == "index" and node.args[1].equals(0):
        return const(False, "bool")
    function = getattr(np, PRIMITIVES[node.op].meaning, None) if node.op in PRIMITIVES else None
    if function is None or any(arg.op != "const" for arg in node.args):
        return node
    with np.errstate(all="ignore"):
        return const(function(*(np.array(arg.attr, arg.dtype) for arg in node.args)).item(), node.dtype)


def _op(name: str, for_conditions: str = "") -> Callable[..., Node]:
    return lambda *args: _folded(apply(for_conditions if for_conditions and args[0].dtype == "bool" else name, *args))


def _ordering(name: str, swap: bool = False) -> Callable[[Node, Node], Node]:
    def compare(*args: Node) -> Node:
        args = tuple(graph.cast(arg, "int32") if arg.dtype == "bool" else arg for arg in args)
        return _op(name)(*(args[::-1] if swap else args))

    return compare


def _division(name: str) -> Callable[[Node, Node], Node]:
    """XLA defines what machines leave open: x / 0 has every bit set, x % 0 is x, and x / -1 wraps."""

    def divide(a: Node, b: Node) -> Node:
        if a.is_float:
            if name == "remainder":
                raise InexpressibleError("it takes the remainder of floats")
            return _op("div")(a, b)
        by_zero, by_minus_one = _op("eq")(b, 0), _op("eq")(b, -1) if b.dtype.startswith("i") else const(False, "bool")
        result = apply(name, a, where(_op("or")(by_zero, by_minus_one), 1, b))
        if name == "remainder":
            return where(by_zero, a, result)
        return where(by_zero, -1, where(by_minus_one, -a, result))

    return divide


def _shift(name: str, dtype: np.dtype[Any], a: Node, amount: Node) -> Node:
    bits = np.iinfo(dtype).bits
    in_range = _op("and")(_op("le")(const(0, amount.dtype), amount), _op("lt")(amount, bits))
    amount, signed = where(in_range, amount, bits - 1), dtype.kind == "i"
    if name == "shift_left":
        return where(in_range, apply(name, a, amount), 0)
    if signed == (name == "shift_right_arithmetic"):
        shifted = apply("shift_right", a, amount)
        return shifted if signed else where(in_range, shifted, 0)
    if dtype.name != "int32":
        raise InexpressibleError(f"it applies {name} to {dtype.name}")
    unsigned = (graph.cast(each, "uint32") for each in (a, amount))
    return where(in_range, graph.cast(apply("shift_right", *unsigned), "int32"), 0)


def _convert(a: Node, dtype: np.dtype[Any]) -> Node:
    target = node_dtype(dtype)
    if target == "bool":
        return a if a.dtype == "bool" else _op("ne")(a, 0)
    if not a.is_float or target.startswith("float"):
        return graph.cast(a, target)
    # XLA saturates, and turns NaN into 0.
    limits = np.iinfo(dtype)
    too_high, too_low = _op("le")(const(limits.max, a.dtype), a), _op("le")(a, limits.min)
    safe = where(_op("or")(_op("or")(too_high, too_low), _op("ne")(a, a)), 0, a)
    return where(too_high, limits.max, where(too_low, limits.min, graph.cast(safe, target)))


def _integer_power(a: Node, exponent: int) -> Node:
    if exponent < 0:
        return 1 / _integer_power(a, -exponent)
    if exponent < 2:
        return a if exponent else const(1, a.dtype)
    half = _integer_power(a, exponent // 2)
    return half * half * a if exponent % 2 else half * half


def _logistic(a: Node) -> Node:
    decay = apply("exp", where(a < 0, a, -a))
    return where(a < 0, decay, 1) / (1 + decay)


def _log_add_exp(a: Node, b: Node) -> Node:
    """It uses `where` in place of maximum and abs, whose slopes at a tie do not add up to a half each."""
    greater, gap = where(a < b, b, a), where(a < b, a - b, b - a)
    return where(gap.ne(gap), a + b, greater + apply("log1p", apply("exp", gap)))


def _round(a: Node, to_even: bool) -> Node:
    below = apply("floor", a)
    tie_goes_up = (apply("floor", below * 0.5) * 2).ne(below) if to_even else a > 0
    return where((a - below > 0.5) | ((a - below).eq(0.5) & tie_goes_up), below + 1, below)


def _select(which: Node, *cases: Node) -> Node:
    if which.dtype == "bool":
        return where(which, cases[-1], cases[0])
    return functools.reduce(lambda rest, at: where(which >= at, cases[at], rest), range(1, len(cases)), cases[0])


_SAME_NAME = (
    "add sub mul neg sign floor ceil sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc"
)
_ELEMENTWISE: Mapping[str, Callable[..., Node]] = {
    **{name: _op(name) for name in _SAME_NAME.split()},
    **dict.fromkeys(("copy", "copy_p", "pvary", "name", "reshard", "sharding_constraint"), lambda a: a),
    "eq": _op("eq"),
    "ne": _op("ne"),
    "lt": _ordering("lt"),
    "le": _ordering("le"),
    "gt": _ordering("lt", swap=True),
    "ge": _ordering("le", swap=True),
    "min": _op("minimum", "and"),
    "max": _op("maximum", "or"),
    "and": _op("bitwise_and", "and"),
    "or": _op("bitwise_or", "or"),
    "xor": _op("bitwise_xor", "ne"),
    "not": lambda a: _op("not")(a) if a.dtype == "bool" else apply("bitwise_xor", a, -1),
    # As a choice, a float's magnitude has JAX's slope at 0.
    "abs": lambda a: where(a < 0, -a, a) if a.is_float else a if a.dtype.startswith("u") else apply("abs", a),
    "div": _division("truncated_quotient"),
    "rem": _division("remainder"),
    "pow": lambda a, b: apply("pow", a, graph.cast(b, a.dtype)),
    "square": lambda a: a * a,
    "rsqrt": lambda a: 1 / apply("sqrt", a),
    "exp2": lambda a: apply("exp", a * math.log(2)),
    "log2": lambda a: apply("log", a) * (1 / math.log(2)),
    "logistic": _logistic,
    "relu": lambda a: where(a <= 0, 0, a),
    "relu6": lambda a: where(a <= 0, 0, where(a >= 6, 6, a)),
    "logaddexp": _log_add_exp,
    "is_finite": lambda a: apply("abs", a) < math.inf,
    "clamp": lambda low, a, high: _op("minimum")(_op("maximum")(a, low), high),
    "select_n": _select,
    "stop_gradient": lambda a: apply("frozen", a) if a.is_float else a,
}
_REDUCTIONS = {f"reduce_{name}": name for name in ("min", "max", "and", "or")} | {
    "reduce_sum": "add",
    "reduce_prod": "mul",
}
_REARRANGEMENTS: Mapping[str, Any] = {
    "reshape": lambda p, shape, a: (a if p["dimensions"] is None else a.transpose(p["dimensions"])).reshape(shape),
    "squeeze": lambda p, shape, a: a.reshape(shape),
    "transpose": lambda p, shape, a: a.transpose(p["permutation"]),
    "concatenate": lambda p, shape, *parts: np.concatenate(parts, p["dimension"]),
    "stack": lambda p, shape, *parts: np.stack(parts, p["axis"]),
    "slice": lambda p, shape, a: a[
        tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * a.ndim))
    ],
    "broadcast_in_dim": lambda p, shape, a: np.broadcast_to(
        np.expand_dims(a, [axis for axis in range(len(shape)) if axis not in p["broadcast_dimensions"]]), shape
    ),
}


def is_elementwise(name: str) -> bool:
    return name in _ELEMENTWISE or name in ("convert_element_type", "integer_pow", "round") or name.startswith("shift_")


def each(function: Callable[..., Node], *arrays: Nodes) -> Nodes:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def translate(name: str, params: Mapping[str, Any], result: Typed, args: Sequence[Nodes]) -> Nodes:
    """Return the nodes of one operation, whose result has the type `result`."""
    if name in _REARRANGEMENTS:
        return _REARRANGEMENTS[name](params, result.shape, *args)
    if name == "dot_general" and args[0].ndim == 1 and not result.shape:
        terms = each(lambda a, b: _convert(a, result.dtype) * _convert(b, result.dtype), *args)
        return translate("reduce_sum", {"axes": (0,)}, result, [terms])
    if name in _REDUCTIONS and args[0].size:
        combine = np.frompyfunc(_ELEMENTWISE[_REDUCTIONS[name]], 2, 1)
        nodes = functools.reduce(combine.reduce, sorted(params["axes"], reverse=True), args[0])
    elif name == "convert_element_type":
        nodes = each(lambda a: _convert(a, result.dtype), *args)
    elif name == "integer_pow":
        nodes = each(lambda a: _integer_power(a, params["y"]), *args)
    elif name == "round":
        nodes = each(lambda a: _round(a, "EVEN" in params["rounding_method"].name), *args)
    elif name.startswith("shift_"):
        nodes = each(functools.partial(_shift, name, result.dtype), *args)
    elif name in _ELEMENTWISE:
        nodes = each(_ELEMENTWISE[name], *args)
    else:
        raise InexpressibleError(f"it applies {name} to a value that differs for each pair")
    dtype = node_dtype(result.dtype)
    return each(lambda node: narrowed(graph.cast(node, dtype), result.dtype), nodes)
