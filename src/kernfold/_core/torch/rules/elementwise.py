"""The rules for operations on each entry, with JAX's meaning wherever PyTorch's differs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax.extend.core import JaxprEqn
from torch import Tensor

from kernfold._core.torch.constants import held_dtype, is_float8, is_wide_unsigned, torch_dtype
from kernfold._core.torch.printer import Printer, Type, Value, rule, size, unsupported
from kernfold._core.torch.rules.shapes import bitcast, result_of, spread

_SAME = "acos acosh asin asinh atan atanh ceil cos cosh digamma erf erfc exp exp2 expm1 floor lgamma log log1p log2"
_METHODS = {name: name for name in f"{_SAME} abs neg rsqrt sin sinh sqrt square tan tanh atan2 nextafter pow".split()}
_METHODS |= {"logistic": "sigmoid", "erf_inv": "erfinv", "not": "bitwise_not"}
# The operator, its method, and the number that leaves the other operand as it is.
_OPERATORS = {
    "add": ("+", "add", 0),
    "add_any": ("+", "add", 0),
    "sub": ("-", "sub", 0),
    "mul": ("*", "mul", 1),
    "and": ("&", "bitwise_and", -1),
    "or": ("|", "bitwise_or", 0),
    "xor": ("^", "bitwise_xor", 0),
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# The operations on integers that the host can do itself.
_ON_HOST = {name: f"{{0}} {each[0]} {{1}}" for name, each in _OPERATORS.items()}
_ON_HOST |= {name: f"{{0}} {operator} {{1}}" for name, operator in _COMPARISONS.items()}
_ON_HOST |= {
    "neg": "-{0}",
    "abs": "abs({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "not": "-1 - {0}",
    "max": "{0} if {0} > {1} else {1}",
    "min": "{0} if {0} < {1} else {1}",
    "clamp": "min(max({1}, {0}), {2})",
    "div": "({0} // {1} if ({0} < 0) == ({1} < 0) else -(-{0} // {1})) if {1} else -1",
    "rem": "({0} % abs({1}) if {0} >= 0 else -(-{0} % abs({1}))) if {1} else {0}",
    "convert_element_type": "{0}",
}
_NEVER_WRAP = {"and", "or", "xor", "not", "sign", "max", "min", "clamp", "rem"}
# Below this, a new tensor costs no more than a second call.
_FEWEST_IN_PLACE = 1 << 14


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def mapped(
    p: Printer, template: str, dtype: Any, *operands: Value, numbers: Collection[int] = (), in_place: str = ""
) -> Value:
    """Apply an expression to operands that PyTorch broadcasts. Those at `numbers` may be Python numbers.

    `in_place` is a form that overwrites the first operand, which must then be an equation's own.
    """
    rank = max(len(x.shape) for x in operands)
    ranked = [x for x in operands if len(x.shape) == rank]
    shape = tuple(_longest([x.shape[axis] for x in ranked]) for axis in range(rank))
    compact = tuple(_longest([x.compact[axis] for x in ranked]) for axis in range(rank))
    has_tensor = any(x.held is not None or at not in numbers for at, x in enumerate(operands))
    parts = [
        (x.name, 0) if x.held is None and at in numbers and (has_tensor or at) else p.broadcastable(x)
        for at, x in enumerate(operands)
    ]
    texts, first, count = [text for text, _ in parts], operands[0], size(compact)
    is_large = isinstance(count, str) or count >= _FEWEST_IN_PLACE
    if in_place and is_large and first.shape == shape and first.dtype == dtype and _is_temporary(p, first):
        result = p.owned(first, dense=False)
        p.line(in_place.format(result.name, *texts[1:]), changes=result)
        return result
    held = compact[rank - max(own for _, own in parts) :]
    is_dense = all(x.held is None or x.is_dense for x in operands)
    result = p.emit(template.format(*texts), Type(held, dtype), is_dense)
    return dataclasses.replace(result, shape=shape, compact=compact if result.held is not None else (1,) * rank)


def _longest(lengths: list[Any]) -> Any:
    return next((n for n in lengths if n != 1), 1)


def _is_temporary(p: Printer, x: Value) -> bool:
    return p.is_spare(x) and not any(memory.is_pool for memory in x.memory)


def called(p: Printer, function: Callable[..., Tensor], dtype: Any, *operands: Value, rest: str = "") -> Value:
    places = ", ".join(f"{{{at}}}" for at in range(len(operands)))
    return mapped(p, f"{p.bind(function, True)}({places}{rest})", dtype, *operands)


def converted(p: Printer, x: Value, dtype: Any) -> Value:
    old, new = x.dtype, np.dtype(dtype)
    if old == new:
        return x
    if is_float8(old):
        wide = new if is_float(new) and not is_float8(new) else "float32"
        return converted(p, mapped(p, f"{{}}.view({torch_dtype(old)}).to({torch_dtype(wide)})", wide, x), new)
    if is_float8(new):
        return called(p, _to_float8, new, converted(p, x, "float32"), rest=f", {torch_dtype(new)}")
    if is_float(old) and new.kind in "iu":
        return called(p, _saturated, new, x, rest=f", {torch_dtype(new)}, {held_dtype(new)}")
    if is_wide_unsigned(old) and (is_float(new) or new.itemsize > old.itemsize):
        return mapped(p, f"{{}}.view({torch_dtype(old)}).to({held_dtype(new)})", new, x)
    if held_dtype(old) == held_dtype(new):
        return dataclasses.replace(x, dtype=new)
    return mapped(p, f"{{}}.to({held_dtype(new)})", new, x)


def _to_float8(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e4m3fn:  # Some releases saturate, where JAX gives NaN.
        x = x.masked_fill(x.abs() > 464, math.nan)
    elif dtype == torch.float8_e8m0fnu:
        x = x.masked_fill(x <= 0, math.nan)
    return x.to(dtype).view(torch.uint8)


def _saturated(x: Tensor, dtype: torch.dtype, held: torch.dtype) -> Tensor:
    """Floats that are out of range become the nearest integer, and NaN becomes 0."""
    limits = torch.iinfo(dtype)
    x = x.float() if max(dtype.itemsize, x.itemsize // 2) < 4 else x.double()
    x = x.nan_to_num(0).clamp(float(limits.min), float(limits.max))
    if dtype.itemsize < 8:
        return (x if dtype == held else x.long()).to(held)
    return x.to(dtype).view(held).masked_fill(x >= float(limits.max), limits.max if dtype == held else -1)


def ordered(p: Printer, x: Value) -> Value:
    """Return numbers that PyTorch orders as JAX orders `x`."""
    if is_float8(x.dtype):
        return converted(p, x, "float32")
    return _flipped(p, x) if is_wide_unsigned(x.dtype) else x


def unordered(p: Printer, x: Value, dtype: Any) -> Value:
    """The inverse of `ordered`."""
    return _flipped(p, x) if is_wide_unsigned(dtype) else converted(p, x, dtype)


def _flipped(p: Printer, x: Value) -> Value:
    return mapped(p, f"{{}} ^ {-(1 << 8 * x.dtype.itemsize - 1)}", x.dtype, x)


def elementwise(*primitives: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Register a rule that sees neither float8 nor integers that the host has."""

    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        @rule(*primitives)
        def general(p: Printer, eqn: JaxprEqn, *operands: Value) -> Value:
            like = result_of(eqn)
            if (result := _on_host(p, eqn, operands)) is not None:
                return result
            widened = (converted(p, x, "float32") if is_float8(x.dtype) else x for x in operands)
            return converted(p, function(p, eqn, *(spread(p, x, like.shape) for x in widened)), like.dtype)

        return function

    return register


def _on_host(p: Printer, eqn: JaxprEqn, operands: tuple[Value, ...]) -> Value | None:
    name, like = eqn.primitive.name, result_of(eqn)
    if name not in _ON_HOST or any(dtype.kind not in "ib" for dtype in (like.dtype, *(x.dtype for x in operands))):
        return None
    numbers = list(map(p.number, operands))
    if None in numbers:
        return None
    expression = _ON_HOST[name].format(*numbers)
    if like.dtype == "bool":
        special = {"not": f"not {numbers[0]}", "convert_element_type": f"{expression} != 0"}
        return p.host(special.get(name, expression), like)
    if name in _NEVER_WRAP or (name == "convert_element_type" and like.dtype.itemsize >= operands[0].dtype.itemsize):
        return p.host(f"int({expression})" if operands[0].dtype == "bool" else expression, like)
    half = 1 << 8 * like.dtype.itemsize - 1
    return p.host(f"(({expression}) + {half}) % {2 * half} - {half}", like)


@rule("convert_element_type")
def _convert(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    like = result_of(eqn)
    if x.dtype == like.dtype:
        return x
    return _on_host(p, eqn, (x,)) or converted(p, x, like.dtype)


@elementwise(*_METHODS)
def _method(p: Printer, eqn: JaxprEqn, x: Value, *other: Value) -> Value:
    method, place = _METHODS[eqn.primitive.name], "{1}" * len(other)
    return mapped(p, f"{{0}}.{method}({place})", x.dtype, x, *other, in_place=f"{{0}}.{method}_({place})")


@elementwise(*_OPERATORS)
def _operator(p: Printer, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    operator, method, neutral = _OPERATORS[eqn.primitive.name]
    if eqn.params.get("out_dtype") is not None:
        a, b = (converted(p, x, "float32" if is_float8(result_of(eqn).dtype) else result_of(eqn).dtype) for x in (a, b))
        return mapped(p, "{0} * {1}", a.dtype, a, b)
    if operator != "-" and (a.held is None or (_is_temporary(p, b) and not _is_temporary(p, a))):
        a, b = b, a
    # Adding 0 to a float changes -0.
    if b.literal == (bool(neutral) if a.dtype == "bool" else neutral) and not (is_float(a.dtype) and operator in "+-"):
        return a
    if a.dtype == "bool" and operator in "&|" and b.literal is not None:
        return b
    return mapped(p, f"{{0}} {operator} {{1}}", a.dtype, a, b, numbers=[1], in_place=f"{{0}}.{method}_({{1}})")


@elementwise(*_COMPARISONS)
def _compare(p: Printer, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    if eqn.primitive.name not in ("eq", "ne"):
        a, b = ordered(p, a), ordered(p, b)
    return mapped(p, f"{{0}} {_COMPARISONS[eqn.primitive.name]} {{1}}", "bool", a, b, numbers=[0, 1])


@elementwise("eq_to", "lt_to", "le_to")
def _compare_totally(p: Printer, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    operator = _COMPARISONS[eqn.primitive.name[:2]]
    return mapped(p, f"{{0}} {operator} {{1}}", "bool", totally_ordered(p, a), totally_ordered(p, b), numbers=[0, 1])


def totally_ordered(p: Printer, x: Value) -> Value:
    """Return integers in the order -NaN < -inf < -0 < 0 < inf < NaN."""
    x = ordered(p, x)
    if not is_float(x.dtype):
        return x
    width = 8 * x.dtype.itemsize
    bits = bitcast(p, x, f"int{width}")
    return mapped(p, f"{{0}} ^ (({{0}} >> {width - 1}) & {(1 << width - 1) - 1})", bits.dtype, bits)


def extreme(p: Printer, name: str, a: Value, b: Value) -> Value:
    """`name` is max or min. Both keep NaN."""
    if a.held is None:
        a, b = b, a
    x, y = ordered(p, a), ordered(p, b)
    if y.held is None and y.dtype != "bool" and not math.isnan(y.literal or 0):
        result = mapped(p, f"{{0}}.clamp_{'min' if name == 'max' else 'max'}({{1}})", x.dtype, x, y, numbers=[1])
    else:
        result = mapped(p, f"{{0}}.{name}imum({{1}})", x.dtype, x, y)
    return unordered(p, result, a.dtype)


@elementwise("max", "min")
def _extreme(p: Printer, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    return extreme(p, eqn.primitive.name, a, b)


@elementwise("clamp")
def _clamp(p: Printer, eqn: JaxprEqn, low: Value, x: Value, high: Value) -> Value:
    if x.dtype.kind == "i" and low.held is None and high.held is None:
        return mapped(p, "{0}.clamp({1}, {2})", x.dtype, x, low, high, numbers=[1, 2])
    return extreme(p, "min", extreme(p, "max", x, low), high)


@rule("select_n")
def _select(p: Printer, eqn: JaxprEqn, which: Value, *cases: Value) -> Value:
    like = result_of(eqn)
    if which.literal is not None or len(cases) == 1:
        return cases[min(max(int(which.literal or 0), 0), len(cases) - 1)]
    if which.dtype == "bool" and (condition := p.number(which)):
        no, yes = (p.number(x) if x.held is None or x.dtype.kind in "ib" else None for x in cases)
        if no and yes:
            return p.host(f"{yes} if {condition} else {no}", like)
    which, result, *rest = (spread(p, x, like.shape) for x in (which, *cases))
    for at, case in enumerate(rest, 1):
        is_chosen = which if which.dtype == "bool" else mapped(p, f"{{}} >= {at}", "bool", which)
        result = mapped(p, "torch.where({}, {}, {})", like.dtype, is_chosen, case, result)
    return result


@elementwise("div", "rem")
def _divide(p: Printer, eqn: JaxprEqn, a: Value, b: Value) -> Value:
    is_quotient = eqn.primitive.name == "div"
    if is_quotient and b.literal == 1:
        return a
    if is_float(a.dtype):
        # On a GPU, PyTorch would multiply by the reciprocal of a Python number.
        method = "div" if is_quotient else "fmod"
        return mapped(p, f"{{0}}.{method}({{1}})", a.dtype, a, b, in_place=f"{{0}}.{method}_({{1}})")
    if a.dtype == "uint64":
        raise unsupported(eqn, " in uint64")
    if a.dtype.kind == "u":
        a, b = (converted(p, x, "int64") for x in (a, b))
    if b.literal is None or b.literal in (0, -1):
        return called(p, _quotient if is_quotient else _remainder, a.dtype, a, b)
    template = "{0}.div({1}, rounding_mode='trunc')" if is_quotient else "{0}.fmod({1})"
    return mapped(p, template, a.dtype, a, b, numbers=[1])


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    """Dividing by 0 gives -1, and by -1 it wraps. PyTorch would stop."""
    is_zero, is_minus_one = b == 0, b == -1
    plain = a.div(b.masked_fill(is_zero | is_minus_one, 1), rounding_mode="trunc")
    return torch.where(is_minus_one, -a, plain).masked_fill(is_zero, -1)


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, a, a.fmod(b.masked_fill((b == 0) | (b == -1), 1)))


@elementwise("shift_left", "shift_right_arithmetic", "shift_right_logical")
def _shift(p: Printer, eqn: JaxprEqn, x: Value, count: Value) -> Value:
    """PyTorch too shifts everything out if the count is out of range. Its right shift follows the tensor's sign."""
    name, width = eqn.primitive.name, 8 * x.dtype.itemsize
    if count.literal == 0:
        return x
    if name == "shift_right_arithmetic" and x.dtype == "uint8":
        x, count = bitcast(p, x, "int8"), bitcast(p, count, "int8")
    template = "{0} << {1}" if name == "shift_left" else "{0} >> {1}"
    if name == "shift_right_logical" and x.dtype != "uint8":
        if count.literal is None:
            template = f"torch.where({{1}} == 0, {{0}}, (({{0}} >> 1) & {(1 << width - 1) - 1}) >> ({{1}} - 1))"
            return mapped(p, template, x.dtype, x, count)
        template = f"({template}) & {(1 << width - int(count.literal)) - 1 if 0 < count.literal < width else 0}"
    return mapped(p, template, x.dtype, x, count, numbers=[1])


@elementwise("integer_pow")
def _integer_pow(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    return x if eqn.params["y"] == 1 else mapped(p, f"{{}}.pow({eqn.params['y']})", x.dtype, x)


@elementwise("sign")
def _sign(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    if x.dtype.kind == "u":
        return mapped(p, "{} != 0", "bool", x)
    return mapped(p, "torch.where({0}.abs() > 0, {0}.sign(), {0})" if is_float(x.dtype) else "{}.sign()", x.dtype, x)


@elementwise("round")
def _round(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    away = "torch.where({0}.frac().abs() == 0.5, {0}.trunc() + {0}.sign(), {0}.round())"
    return mapped(p, "{}.round()" if eqn.params["rounding_method"].name == "TO_NEAREST_EVEN" else away, x.dtype, x)


@elementwise("is_finite")
def _is_finite(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    return mapped(p, "{}.abs() < _inf", "bool", x)


@elementwise("cbrt")
def _cbrt(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    return mapped(p, "{0}.double().abs().pow(1 / 3).copysign({0})", "float64", x)


@elementwise("one_minus_square")
def _one_minus_square(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    return mapped(p, "(1 + {0}) * (1 - {0})", x.dtype, x)


@rule("reduce_precision")
def _reduce_precision(p: Printer, eqn: JaxprEqn, x: Value) -> Value:
    """Checkpointing asks for the precision that an array has, to keep XLA from giving it more."""
    own = jnp.finfo(x.dtype)
    if eqn.params["exponent_bits"] < own.nexp or eqn.params["mantissa_bits"] < own.nmant:
        raise unsupported(eqn)
    return x
