"""A recorded function of tensors as a function of JAX arrays, with PyTorch's meanings.

PyTorch gives each result's dtype. An operation with no rule here is decomposed by torch.fx into those that have one.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch.utils._python_dispatch import _disable_current_modes

from kernfold._core.errors import ValidationError
from kernfold._core.torch import lookups
from kernfold._core.torch.examples import example, example_result, first_line, operation_named


class _Number(NamedTuple):
    """A Python number that arrives as an array. It still promotes as a number does."""

    array: Array


def translated(
    text: str, arrays: Sequence[Array], arguments: Sequence[Array], watch: lookups.Watch | None = None
) -> Array:
    """Apply the function that was recorded as `text`, with these arrays for its tensors."""
    statements: Any = ast.parse(text).body
    names: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "Ellipsis": ...}
    for letter, values in (("v", arguments), ("t", arrays)):
        names |= {f"{letter}{at}": jnp.asarray(each) for at, each in enumerate(values)}
    # Under torch.compile, fake tensors and tracers are active here.
    with _disable_current_modes(), torch.autocast("cpu", enabled=False), lookups.watching(watch):
        for statement in statements[:-1]:
            names[statement.targets[0].id] = _evaluated(statement.value, names)
    return jnp.asarray(_evaluated(statements[-1].value, names))


def _evaluated(node: Any, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name():
            return names[node.id]
        case ast.Attribute():
            return getattr(torch, node.attr)
        case ast.UnaryOp():
            return -_evaluated(node.operand, names)
        case ast.Tuple() | ast.List():
            return (tuple if isinstance(node, ast.Tuple) else list)(_evaluated(each, names) for each in node.elts)
        case ast.Call(func=ast.Name(name)):
            args = [_evaluated(each, names) for each in node.args]
            if name in ("slice", "number"):
                return slice(*args) if name == "slice" else _Number(*args)
            kwargs = {str(each.arg): _evaluated(each.value, names) for each in node.keywords}
            try:
                result = _applied(name, args, kwargs)
            except (TypeError, ValueError, IndexError, RuntimeError, AssertionError) as error:
                message = f"A function could not be traced: it calls {name}: {first_line(error)}."
                raise ValidationError(message) from error
            if watch := lookups.current.get():
                watch.follow(_ALIASES.get(name, name), args, kwargs, result)
            return result
    return node.value


def _applied(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], overload: Any = None) -> Array:
    short = name.removeprefix("special_")
    short = _ALIASES.get(short, short)
    if short in ("max", "min"):
        is_binary = "other" in kwargs or (len(args) == 2 and isinstance(args[1], Array))
        short = f"{short}imum" if is_binary else f"a{short}" if len(args) + len(kwargs) == 1 else short
    if short in _REARRANGEMENTS:
        found = _REARRANGEMENTS[short](*args, **kwargs)
        return lookups.reshaped(args[0], found) if short in ("reshape", "squeeze", "unsqueeze") else found
    if not any(short in rules for rules in (_ELEMENTWISE, _COMPARISONS, _OTHERS)):
        if overload is not None:
            raise NotImplementedError(f"kernfold has no rule for {overload}")
        return _decomposed(name, args, kwargs)

    examples, keywords = _mapped(_example, (args, kwargs))
    result = overload(*examples, **keywords) if overload else example_result(name, examples, keywords)
    dtype = _jax_dtype(result.dtype)
    if short in _OTHERS:
        return _converted(_OTHERS[short](dtype, *args, **kwargs), dtype)
    if short in _COMPARISONS:
        common = _jax_dtype(torch.result_type(*examples, *keywords.values()))
        return _COMPARISONS[short](*(_converted(each, common) for each in (*args, *kwargs.values())))
    # PyTorch computes halves in float32, and does not round a Python number first.
    wide = np.dtype("float32") if dtype.name in ("float16", "bfloat16") else dtype

    def operand(value: Any) -> Any:
        if isinstance(value, Array):
            return _converted(_converted(value, dtype), wide)
        return _converted(value, wide) if isinstance(value, _Number | int | float) else value

    args, kwargs = _mapped(operand, (args, kwargs))
    args = [*args, kwargs.pop("other")] if "other" in kwargs else args
    return _converted(_ELEMENTWISE[short](*args, **kwargs), dtype)


def _decomposed(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array:
    from torch._decomp import decomposition_table
    from torch.fx.experimental.proxy_tensor import make_fx

    arrays = [each for each in jax.tree.leaves((list(args), dict(kwargs))) if isinstance(each, Array)]

    def call(*tensors: torch.Tensor) -> Any:
        rest = iter(tensors)
        given, keywords = _mapped(lambda each: next(rest) if isinstance(each, Array) else each, (args, kwargs))
        return operation_named(name)(*given, **keywords)

    known = {*_ELEMENTWISE, *_COMPARISONS, *_OTHERS, *_REARRANGEMENTS, *_ALIASES}
    overloads = {op: rule for op, rule in decomposition_table.items() if isinstance(op, torch._ops.OpOverload)}
    table = {op: rule for op, rule in overloads.items() if op.__name__.partition(".")[0] not in known}
    tensors = [torch.ones([int(n) for n in each.shape], dtype=_example(each).dtype, device="cpu") for each in arrays]
    # Some operations change their intermediate results in place, which shows only once they have been traced.
    pure = torch.func.functionalize(make_fx(call, tracing_mode="fake")(*tensors))
    *nodes, output = make_fx(pure, table, tracing_mode="fake")(*tensors).graph.nodes
    values: dict[torch.fx.Node, Any] = dict(zip(nodes, arrays, strict=False))
    for node in nodes[len(arrays) :]:
        given, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        # A primitive that shares its name with an operation of another meaning has a rule under its whole name.
        whole = str(node.target).rpartition(".")[0]
        values[node] = _applied(whole if whole in _OTHERS else whole.rpartition(".")[2], given, keywords, node.target)
    if not isinstance(output.args[0], torch.fx.Node):
        raise NotImplementedError("its result is not one tensor")
    return values[output.args[0]]


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mapped(function, value[key]) for key in sorted(value)}
    if isinstance(value, tuple | list) and not isinstance(value, _Number):
        return (tuple if isinstance(value, tuple) else list)(_mapped(function, each) for each in value)
    return function(value)


def _example(value: Any) -> Any:
    if isinstance(value, _Number):
        return 1.0 if value.array.dtype.kind == "f" else 1
    return example(getattr(torch, value.dtype.name), (1,) * value.ndim) if isinstance(value, Array) else value


def _jax_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(str(dtype).removeprefix("torch.")))


def _converted(value: Any, dtype: np.dtype[Any]) -> Any:
    """Constants stay NumPy's, so that rules can see their values."""
    value = value.array if isinstance(value, _Number) else value
    if isinstance(value, Array):
        return value if value.dtype == dtype and not value.weak_type else lax.convert_element_type(value, dtype)  # type: ignore[attr-defined]
    with np.errstate(over="ignore"):
        return np.asarray(value).astype(dtype)[()]


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(a, b)
    quotient = lax.div(*jnp.broadcast_arrays(a, b))
    return jnp.trunc(quotient) if rounding_mode else quotient


def _power(a: Array, exponent: Any) -> Array:
    if isinstance(exponent, np.generic) and exponent in range(9):
        return lax.integer_pow(a, int(exponent))
    if a.dtype.kind == "f":
        return jnp.power(a, exponent)
    # A negative power of an integer is 0, except for 1 and -1.
    return jnp.where((exponent < 0) & (abs(a) != 1), 0, jnp.power(a, abs(exponent)))


def _clamp(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    if x.dtype.kind != "f":
        return jnp.clip(x, min, max)
    # At a bound, the slope is 1.
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


def _where(dtype: np.dtype[Any], condition: Array, input: object, other: object) -> Array:
    return jnp.where(condition, _converted(input, dtype), _converted(other, dtype))


def _filled(dtype: np.dtype[Any], shape: Sequence[int], value: object) -> Array:
    return jnp.full(shape, _converted(value, dtype))


def _item(array: Array, index: Any) -> Array:
    return lookups.item(array, _mapped(lambda each: each.array if isinstance(each, _Number) else each, index))


def _along(x: Array, dim: int, index: Any) -> Array:
    return _item(x, (*[slice(None)] * (dim % x.ndim), index))


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    places = list(jnp.indices(index.shape, "int32", sparse=True))
    places[dim] = index
    return _item(x, tuple(places))


def _expand(x: Array, *sizes: Any) -> Array:
    shape = _sizes(sizes)
    return jnp.broadcast_to(x, [x.shape[at] if n == -1 else n for at, n in enumerate(shape, -len(shape))])


def _sizes(sizes: Sequence[Any]) -> Sequence[int]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(result: np.dtype[Any], x: Array, dim: Any = None, keepdim: bool = False, dtype: object = None) -> Array:
        axes = None if not x.ndim or dim in (None, [], ()) else dim
        return function(_converted(x, result), axes, keepdims=keepdim)

    return reduce


def _norm(x: Array, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: object = None) -> Array:
    """Its slope at 0 is 0, as in PyTorch, where that of a root would be infinite."""
    axes = None if not x.ndim or dim in (None, [], ()) else dim
    sizes = x if ord == 2 else _ELEMENTWISE["abs"](x)
    if ord in (math.inf, -math.inf):
        return (jnp.max if ord > 0 else jnp.min)(sizes, axes, keepdims=keepdim)
    if ord in (0, 1):
        return (sizes if ord else x != 0).sum(axes, x.dtype, keepdims=keepdim)
    total = _power(sizes, np.float32(ord)).sum(axes, keepdims=keepdim)
    safe = jnp.where(total == 0, 1, total)
    return jnp.where(total == 0, 0 if ord > 0 else math.inf, jnp.sqrt(safe) if ord == 2 else safe ** (1 / ord))


def _widened(x: Array, result: np.dtype[Any]) -> Array:
    return _converted(x, jnp.promote_types(result, "float32"))


def _variance(result: np.dtype[Any], x: Array, dims: Sequence[int], correction: float = 1) -> Array:
    deviations = (x := _widened(x, result)) - x.mean(dims, keepdims=True)
    return (deviations * deviations).sum(dims) / (math.prod(x.shape[axis] for axis in dims) - correction)


def _squeeze(x: Array, dim: int | Sequence[int] | None = None) -> Array:
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze([axis for axis in axes if x.ndim and x.shape[axis] == 1])


def _place(x: Array, bounds: Array, right: bool = False, side: str | None = None, out_int32: bool = False) -> Array:
    if bounds.ndim != 1:
        raise NotImplementedError("its boundaries must have one axis")
    # NaN comes after every bound.
    column = jnp.expand_dims(x, -1)
    return (~(bounds > column) if right or side == "right" else ~(bounds >= column)).sum(-1, "int32")


def _words(text: str) -> list[str]:
    return text.split()


_SAME = _words("exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh")
_SAME += _words("floor ceil trunc sign square reciprocal positive maximum minimum fmod remainder floor_divide atan2")
_SAME += _words("logaddexp hypot logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor")
_SAME += _words("bitwise_not bitwise_left_shift bitwise_right_shift matmul dot")
_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in _words("sin cos tan sinh cosh tanh tan2")},
    **dict.fromkeys(_words("float double half bfloat16 int long short char byte bool type type_as cpu cuda"), "to"),
    **dict.fromkeys(_words("clone contiguous alias tensor as_tensor _to_copy convert_element_type"), "to"),
    **{"absolute": "abs", "negative": "neg", "multiply": "mul", "subtract": "sub", "clip": "clamp", "view": "reshape"},
    **dict.fromkeys(_words("mm mv bmm"), "matmul"),
    **{"divide": "div", "true_divide": "div", "expit": "sigmoid", "not_equal": "ne"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"},
}
# These take their operands in the result's dtype.
_ELEMENTWISE: Mapping[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _SAME},
    **{name: getattr(lax, name) for name in _words("neg rsqrt erf erfc lgamma digamma")},
    "add": lambda a, other, alpha=None: jnp.add(a, other if alpha is None else alpha * other),
    "sub": lambda a, other, alpha=None: jnp.subtract(a, other if alpha is None else alpha * other),
    "mul": lambda a, other: jnp.multiply(a, other),
    "div": _divide,
    "pow": _power,
    # At 0, the slope is 0.
    "abs": lambda x: jnp.where(x == 0, 0, abs(x)) if x.dtype.kind == "f" else abs(x),
    "round": lambda x, decimals=0: jnp.round(x, int(decimals)),
    "sigmoid": lax.logistic,
    "erfinv": lax.erf_inv,
    "relu": lambda x, inplace=False: jax.nn.relu(x),
    "silu": lambda x, inplace=False: x * lax.logistic(x),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "softplus": lambda x, beta=1, threshold=20: jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta),
    "log_sigmoid": jax.nn.log_sigmoid,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
}
_COMPARISONS: Mapping[str, Callable[..., Array]] = {
    **{"lt": jnp.less, "le": jnp.less_equal, "gt": jnp.greater, "ge": jnp.greater_equal},
    **{"eq": jnp.equal, "ne": jnp.not_equal},
}
# These take the result's dtype first.
_OTHERS: Mapping[str, Callable[..., Array]] = {
    **{name: _reduction(getattr(jnp, name)) for name in _words("sum prod mean amax amin any all")},
    "to": lambda result, x, *_, **__: x,
    "linalg_vector_norm": lambda result, x, *args, **kwargs: _norm(_widened(x, result), *args, **kwargs),
    "_cdist_forward": lambda result, a, b, p, mode: _norm(
        _widened(a[..., None, :], result) - b[..., None, :, :], p, -1
    ),
    "prims.var": _variance,
    "prims.broadcast_in_dim": lambda result, x, shape, axes: lax.broadcast_in_dim(x, shape, axes),
    "prims.iota": lambda result, length, start, step, **_: start + step * jnp.arange(length, dtype=result),
    "argmax": lambda result, x, dim=None, keepdim=False: jnp.argmax(x, dim, keepdims=keepdim),
    "argmin": lambda result, x, dim=None, keepdim=False: jnp.argmin(x, dim, keepdims=keepdim),
    "where": _where,
    "bucketize": lambda result, x, boundaries, **kwargs: _place(x, boundaries, **kwargs),
    "searchsorted": lambda result, bounds, x, **kwargs: _place(x, bounds, **kwargs),
    "cumsum": lambda result, x, dim, dtype=None: jnp.cumsum(_converted(x, result), dim) if x.ndim else x,
    "signbit": lambda result, x: jnp.signbit(x),
    "masked_fill": lambda result, x, mask, value: _where(result, mask, value, x),
    "isnan": lambda result, x: x != x,  # noqa: PLR0124
    "isinf": lambda result, x: abs(x) == math.inf,
    "isfinite": lambda result, x: jnp.isfinite(x),
    "zeros_like": lambda result, x, **_: _filled(result, x.shape, 0),
    "ones_like": lambda result, x, **_: _filled(result, x.shape, 1),
    "full_like": lambda result, x, fill_value, **_: _filled(result, x.shape, fill_value),
    "new_zeros": lambda result, x, size, **_: _filled(result, _sizes([size]), 0),
    "new_ones": lambda result, x, size, **_: _filled(result, _sizes([size]), 1),
    "new_full": lambda result, x, size, fill_value, **_: _filled(result, size, fill_value),
    "new_tensor": lambda result, x, data, **_: jnp.asarray(_converted(data, result)),
    "scalar_tensor": lambda result, value, **_: _filled(result, (), value),
    "cat": lambda result, parts, dim=0: jnp.concatenate([_converted(each, result) for each in parts], dim),
    "stack": lambda result, parts, dim=0: jnp.stack([_converted(each, result) for each in parts], dim),
}
# These keep the dtype.
_REARRANGEMENTS: Mapping[str, Callable[..., Array]] = {
    "getitem": _item,
    "detach": lax.stop_gradient,
    "reshape": lambda x, *shape: x.reshape(_sizes(shape)),
    "index": lambda x, indices: _item(x, tuple(slice(None) if each is None else each for each in indices)),
    "index_select": lambda x, dim, index: _along(x, dim, jnp.atleast_1d(index)),
    "select": _along,
    "slice": lambda x, dim=0, start=None, end=None, step=1: _along(x, dim, slice(start, end, step)),
    "take": lambda x, index: _item(x.ravel(), index),
    "gather": _gather,
    "permute": lambda x, *dims: x.transpose(_sizes(dims)),
    "expand": _expand,
    "unsqueeze": lambda x, dim: jnp.expand_dims(x, dim),
    "squeeze": _squeeze,
    "flip": lambda x, *dims: jnp.flip(x, _sizes(dims)),
}
