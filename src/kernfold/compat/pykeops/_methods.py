"""The methods of `LazyTensor` that are one function or one reduction of kernfold."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kernfold as kf
from kernfold._core.errors import ValidationError
from kernfold.compat.pykeops._lazy import LazyTensor, applied, as_lazy


def _in_order(names: str, args: Sequence[Any], keywords: Mapping[str, Any]) -> Sequence[Any]:
    """The arguments by position. `names` are PyKeOps's for those after the tensor itself."""
    expected = names.split()[len(args) - 1 :][: len(keywords)]
    if set(keywords) != set(expected):
        raise ValidationError(f"Got the keywords {', '.join(keywords)}. The arguments are: {names or 'none'}.")
    return [*args, *(keywords[name] for name in expected)]


def _method(function: Callable[..., Any], names: str = "", reflected: bool = False) -> Callable[..., LazyTensor]:
    def method(*args: Any, **keywords: Any) -> LazyTensor:
        given = _in_order(names, args, keywords) if keywords else args
        return applied(function, *(given[::-1] if reflected else given))

    return method


def _with_shapes(function: Callable[..., Any], names: str) -> Callable[..., LazyTensor]:
    def method(self: LazyTensor, other: Any, *shapes: Any, **keywords: Any) -> LazyTensor:
        given = _in_order(names, (self, other, *shapes), keywords)[2:]
        return applied(lambda f, g: function(f, g, *given), self, other)

    return method


def _with_matrix(function: Callable[..., Any], names: str, at: int) -> Callable[..., LazyTensor]:
    """Where the tensors show that they are batches, a slice of the matrix keeps its shape from being questioned."""

    def method(*args: Any, **keywords: Any) -> LazyTensor:
        given = [as_lazy(arg) for arg in _in_order(names, args, keywords)]
        if not given[at]._may_be_matrix or any(each.batchdims for each in given if each is not given[at]):
            given[at] = given[at][:]
        return applied(function, *given)

    return method


def _arithmetic(function: Callable[[Any, Any], Any]) -> Callable[..., LazyTensor]:
    return lambda self, other, rversion=False: applied(function, *((other, self) if rversion else (self, other)))


def _grad(f: Any, variable: Any, cotangent: Any = 1) -> Any:
    """PyKeOps differentiates a complex tensor as pairs of real numbers."""
    if isinstance(variable, kf.ComplexFormula):
        return kf.complex_formula(_grad(f, variable.real, cotangent), _grad(f, variable.imag, cotangent))
    if isinstance(f, kf.ComplexFormula):
        return kf.grad(f.real, variable, kf.real(cotangent)) + kf.grad(f.imag, variable, kf.imag(cotangent))
    return kf.grad(f, variable, cotangent)


def _diff(f: Any, variable: Any, tangent: Any = 1) -> Any:
    if isinstance(variable, kf.ComplexFormula):
        return kf.diff(f, variable.real, kf.real(tangent)) + kf.diff(f, variable.imag, kf.imag(tangent))
    return kf.diff(f, variable, tangent)


def _reduction(reduction_op: str, or_components: bool = False) -> Callable[..., Any]:
    def method(self: LazyTensor, axis: int | None = None, dim: int | None = None, **keywords: Any) -> Any:
        axis = axis if dim is None else dim
        if or_components and (axis is None or self._is_last(axis)):
            return applied(operator.methodcaller(reduction_op.lower()), self)
        return self.reduction(reduction_op, axis=axis, **keywords)

    return method


def _k_reduction(reduction_op: str) -> Callable[..., Any]:
    def method(self: LazyTensor, K: int, axis: int | None = None, dim: int | None = None, **keywords: Any) -> Any:  # noqa: N803
        return self.reduction(reduction_op, opt_arg=K, axis=axis, dim=dim, **keywords)

    return method


_UNARY = """
abs acos angle asin atan conj cos exp exp1j imag2complex log normalize real2complex relu rsqrt sign sin sinc sinxdivx
sqrt square step xlogx
"""
# The other functions that have the same name here, with PyKeOps's names for their arguments.
_ARGUMENTS = {
    **dict.fromkeys(("atan2", "grad_matrix", "round", "sqdist", "tensorprod"), "other"),
    **dict.fromkeys(("clamp", "ifelse"), "other1 other2"),
    **dict.fromkeys(("divergence", "laplacian"), "var"),
    "bspline": "x k",
    "elem": "i",
    "extract": "i d",
    "mod": "modulus offset",
    "one_hot": "D",
    "softdtw_sqdist": "other gamma",
}
_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")} | {"or": kf.dot}
_OVER_PAIRS = ("Sum", "Min", "Max", "ArgMin", "ArgMax", "Min_ArgMin", "Max_ArgMax")
_K_LEAST = {"Kmin": "KMin", "argKmin": "ArgKMin", "Kmin_argKmin": "KMin_ArgKMin"}
_METHODS = {
    **{name: _method(getattr(kf, name)) for name in _UNARY.split()},
    **{name: _method(getattr(kf, name), names) for name, names in _ARGUMENTS.items()},
    **{f"__{name}__": _method(getattr(operator, name)) for name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__{r}{name}__": _method(op, "", bool(r)) for name, op in _ARITHMETIC.items() for r in ("", "r")},
    **{f"{name[-3:]}op": _arithmetic(_ARITHMETIC[name]) for name in ("add", "sub", "mul", "truediv")},
    **{name.lower(): _reduction(name, or_components="_" not in name) for name in _OVER_PAIRS},
    **{f"{name.lower()}_reduction": _reduction(name) for name in _OVER_PAIRS},
    **{name + suffix: _k_reduction(op) for name, op in _K_LEAST.items() for suffix in ("", "_reduction")},
    "power": _method(operator.pow, "other"),
    "sqnorm2": _method(kf.sqnorm),
    "norm2": _method(kf.norm),
    "concat": _method(kf.cat, "other"),
    "difference_matrix": _method(lambda f, g: kf.cat([component - g for component in f]), "other"),
    "keops_tensordot": _with_shapes(kf.tensordot, "other dimfa dimfb contfa contfb"),
    "keops_kron": _with_shapes(kf.kron, "other dimfself dimfother"),
    "matvecmult": _with_matrix(kf.matvecmult, "other", 0),
    "vecmatmult": _with_matrix(kf.vecmatmult, "other", 1),
    "weightedsqnorm": _with_matrix(kf.weightedsqnorm, "other", 1),
    "weightedsqdist": _with_matrix(kf.weightedsqdist, "g s", 2),
    "grad": _method(_grad, "other gradin"),
    "diff": _method(_diff, "other diffin"),
    # Shared terms are always computed once.
    "factorize": _method(lambda f, shared: f, "other"),
    "auto_factorize": _method(lambda f: f),
}


def attach() -> None:
    for name, function in _METHODS.items():
        setattr(LazyTensor, name, function)
