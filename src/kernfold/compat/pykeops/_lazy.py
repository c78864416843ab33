"""`LazyTensor`: a formula that knows its shape, and is reduced by the number of an axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import kernfold as kf
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.runtime.arrays import AnyArray
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.formula.terms import plain_number
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold.compat.pykeops import _calls
from kernfold.compat.pykeops._generic import Genred, KernelSolve
from kernfold.compat.pykeops._strings import Parser, from_pairs
from kernfold.compat.pykeops.cluster import swap_axes


def _axis_of(x: AnyArray, axis: int | None) -> tuple[AnyArray, int]:
    """The array without its placeholder axes, and whether it is indexed by i (0), j (1) or neither (2)."""
    if axis is not None or x.ndim < 2:
        if axis not in (None, 0, 1, 2):
            raise ValidationError(f"axis is {axis!r}. Expected 0 for i, 1 for j or 2 for a parameter.")
        return x[0] if axis == 2 and x.shape[:-1] == (1,) else x, 2 if axis is None else axis
    if x.ndim == 2 or 1 not in x.shape[-3:-1]:
        raise ValidationError(
            f"A LazyTensor got shape {tuple(x.shape)}. Expected (..., M, 1, D), (..., 1, N, D) or (D,), "
            "or else (M, D) with axis=0 or (N, D) with axis=1."
        )
    if x.shape[-3] != 1:
        return x[..., 0, :], 0
    return (x[..., 0, 0, :], 2) if x.shape[-2] == 1 else (x[..., 0, :, :], 1)


class LazyTensor:
    """A symbolic (..., M, N, dim) array. It is made from an array, a number, a list, or (position, dim, category)."""

    __array_ufunc__ = None
    __hash__ = object.__hash__

    batchdims: tuple[int, ...] | None = None
    ni: int | None = None
    nj: int | None = None
    axis: int | None = None
    ranges: Any = None
    backend: str | None = None
    dtype: str | None = None
    variables: tuple[AnyArray, ...] = ()
    # The (position, dim, category) of each array that comes only with the call of a reduction.
    symbolic_variables: tuple[tuple[int, int, int], ...] = ()
    Genred, KernelSolve = Genred, KernelSolve
    # A reduction that waits for its call. It takes the tensor, the call's arrays and its keywords.
    _pending: Callable[..., Any] | None = None
    _weight: Any = None
    # A parameter whose shape does not say whether its leading axis is a batch.
    _may_be_matrix = False

    def __init__(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> None:
        if isinstance(x, tuple):
            if len(x) != 3 or axis is not None:
                raise ValidationError(f"A LazyTensor got {x!r}. Expected (position, dim, category), without an axis.")
            self._hold(_calls.symbol(*x))
            self.symbolic_variables, self.ind, self.axis, self._may_be_matrix = (x,), x[0], x[2], x[2] == 2
        elif (framework := framework_of(x := plain("A LazyTensor's array", x))) is None:
            if axis not in (None, 2):
                raise ValidationError(f"A {type(x).__name__} can only be a parameter. Give an array for axis {axis}.")
            self._hold(kf.Param(x))
            self.axis, self._may_be_matrix = 2, True
        else:
            self._may_be_matrix = axis == 2
            x, self.axis = _axis_of(x, axis)
            self._hold(_calls.LEAVES[self.axis](x, complex=is_complex))
            self.variables, self.dtype = (x,), framework.dtype(x) if x.ndim else None
            self.batchdims = tuple(x.shape[: -1 if self.axis == 2 else -2]) or None
            if self.axis != 2:
                setattr(self, ("ni", "nj")[self.axis], x.shape[-2] if x.ndim > 1 else len(x))

    def _hold(self, formula: Any) -> None:
        self._formula: Any = _calls.floats(formula)
        self.is_complex = isinstance(formula, kf.ComplexFormula)
        if self.is_complex:
            self.__class__ = ComplexLazyTensor

    @staticmethod
    def _of(formula: Any, parts: Sequence[LazyTensor]) -> LazyTensor:
        """A formula of these tensors, which inherits what they know."""
        result = LazyTensor.__new__(LazyTensor)
        result._hold(formula)
        for part in parts:
            if part._pending is not None:
                raise ValidationError("This LazyTensor is already reduced. Call it, and work on the result.")
            for name in ("ni", "nj", "ranges", "backend", "dtype"):
                if (other := getattr(part, name)) is None:
                    continue
                if (own := getattr(result, name)) is None:
                    setattr(result, name, other)
                elif _conflict(name, own, other):
                    raise ValidationError(f"LazyTensors with different {name} cannot meet: {own} and {other}.")
            if part.symbolic_variables:
                result.symbolic_variables = tuple(dict.fromkeys(result.symbolic_variables + part.symbolic_variables))
            if result.variables:
                result.variables = tuple({id(each): each for each in result.variables + part.variables}.values())
            else:
                result.variables = part.variables
            if part.batchdims not in (None, result.batchdims):
                try:
                    result.batchdims = np.broadcast_shapes(result.batchdims or (), part.batchdims or ())
                except ValueError:
                    shapes = f"{result.batchdims} and {part.batchdims}"
                    raise ValidationError(f"The batch shapes {shapes} do not broadcast.") from None
        if result.dtype is not None:
            double = result.dtype in ("float64", "complex128")
            if result.is_complex or "complex" in result.dtype:
                result.dtype = (("float32", "float64"), ("complex64", "complex128"))[result.is_complex][double]
        return result

    @property
    def ndim(self) -> int:
        """The number of components, as in PyKeOps, where a complex one counts twice."""
        return int(self._formula.dim) * (1 + self.is_complex)

    @property
    def nbatchdims(self) -> int:
        return len(self.batchdims or ())

    @property
    def _shape(self) -> tuple[int, ...]:
        return (*(self.batchdims or ()), *(1 if n is None else n for n in (self.ni, self.nj)), self._formula.dim)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape[:-1] if self._formula.dim == 1 else self._shape

    def dim(self) -> int:
        return len(self._shape)

    def __repr__(self) -> str:
        return f"LazyTensor({self._formula!r}, shape={self.shape})"

    @property
    def formula(self) -> str:
        """The formula as text, in kernfold's notation."""
        return repr(self._formula)

    @formula.setter
    def formula(self, text: str) -> None:
        raise UnsupportedError("A LazyTensor's formula cannot be edited as text. Use unary, binary, ternary or Genred.")

    @property
    def formula2(self) -> str | None:
        """The weight of a reduction that waits for its call, as text."""
        return None if self._weight is None else repr(self._weight)

    def lt_constructor(self, x: Any = None, axis: int | None = None, is_complex: bool = False) -> LazyTensor:
        return LazyTensor(x, axis, is_complex)

    def new_variable_index(self) -> int:
        """The position after those of the symbolic variables."""
        return 1 + max([-1, *(position for position, _, _ in self.symbolic_variables)])

    def unary(
        self,
        operation: str,
        dimres: int | None = None,
        opt_arg: Any = None,
        opt_arg2: Any = None,
        is_complex: bool | None = None,
    ) -> LazyTensor:
        """A function of the formula strings, by its name. The result's width follows from it, whatever `dimres` is."""
        return _by_name(operation, [self, opt_arg, opt_arg2], is_complex)

    def binary(
        self,
        other: Any,
        operation: str,
        is_operator: bool = False,
        dimres: int | None = None,
        dimcheck: str | None = "sameor1",
        opt_arg: Any = None,
        opt_pos: str = "last",
        rversion: bool = False,
        is_complex: bool | None = None,
    ) -> LazyTensor:
        """As `unary`, or an operator such as "+". `rversion` exchanges the two tensors."""
        if opt_pos not in ("last", "middle"):
            raise ValidationError(f'opt_pos is {opt_pos!r}. Expected "last" or "middle".')
        left, right = _with_widths(dimcheck, operation, self, other)[:: -1 if rversion else 1]
        args = [left, right, opt_arg] if opt_pos == "last" else [left, opt_arg, right]
        return _by_name(operation, [left, right] if is_operator else args, is_complex, is_operator)

    def ternary(
        self,
        other1: Any,
        other2: Any,
        operation: str,
        dimres: int | None = None,
        dimcheck: str | None = "sameor1",
        opt_arg: Any = None,
    ) -> LazyTensor:
        """As `unary`, for three tensors."""
        return _by_name(operation, [*_with_widths(dimcheck, operation, self, other1, other2), opt_arg], False)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def real(self) -> LazyTensor:
        return applied(kf.real, self)

    @property
    def imag(self) -> LazyTensor:
        return applied(kf.imag, self)

    def t(self) -> LazyTensor:
        result = self._of(self._formula.T, [self])
        result.ni, result.nj = self.nj, self.ni
        result.axis = 1 - self.axis if self.axis in (0, 1) and not self.symbolic_variables else None
        result.symbolic_variables = tuple((at, dim, (1, 0, 2)[kind]) for at, dim, kind in self.symbolic_variables)
        result.ranges = self.ranges.T if isinstance(self.ranges, kf.Ranges) else swap_axes(self.ranges)
        return result

    T = property(t)

    def _is_last(self, axis: int | None) -> bool:
        return axis in (-1, self.dim() - 1)

    def __getitem__(self, key: Any) -> LazyTensor:
        if isinstance(key, tuple):
            if key[:-1] not in ((Ellipsis,), (slice(None),) * (self.dim() - 1)):
                raise ValidationError("A LazyTensor can only be indexed along its last axis.")
            key = key[-1]
        return self._of(self._formula[key], [self])

    def norm(self, dim: int) -> LazyTensor:
        if not self._is_last(dim):
            raise ValidationError(f"norm got dim={dim}. Expected the last axis, -1.")
        return applied(kf.norm, self)

    def trace_operator(self, var: LazyTensor) -> LazyTensor:
        """The trace does not depend on the variable's value, so a symbolic one needs no array."""
        if not var.symbolic_variables:
            return applied(kf.trace_operator, self, var)
        zeros = kf.Param([0.0] * var._formula.dim)
        result = self._of(kf.trace_operator(_calls.substituted(self._formula, var._formula, zeros), zeros), [self])
        result.symbolic_variables = tuple(each for each in self.symbolic_variables if each[0] != var.ind)
        return result

    @staticmethod
    def concatenate(tuple_of_lt: Sequence[LazyTensor], axis: int = -1) -> LazyTensor:
        result = applied(kf.cat, *tuple_of_lt)
        if not result._is_last(axis):
            raise ValidationError(f"concatenate got axis={axis}. Expected the last axis, -1.")
        return result

    @staticmethod
    def cat(tuple_of_lt: Sequence[LazyTensor], dim: int) -> LazyTensor:
        return LazyTensor.concatenate(tuple_of_lt, dim)

    def _on_both_axes(self) -> Any:
        """The formula. An axis on which it does not depend has length 1."""
        formula, symbolic = self._formula, {category for _, _, category in self.symbolic_variables}
        for axis, length in enumerate((self.ni, self.nj)):
            if length is None and not symbolic - {2}:
                formula = _calls.spanning(formula, _calls.unit_axis(axis))
        return formula

    def reduction(
        self,
        reduction_op: str,
        other: Any = None,
        opt_arg: int | None = None,
        axis: int | None = None,
        dim: int | None = None,
        call: bool = True,
        is_complex: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """The result. With symbolic variables or `call=False`, a tensor to call with their arrays."""
        weight = None if other is None else as_lazy(other)
        whole = self._of(self._formula, [self] if weight is None else [self, weight])
        whole._weight = None if weight is None else weight._formula
        axis = dim if axis is None else axis
        if axis is None:
            raise ValidationError("A reduction needs axis= or dim=.")
        over = axis + 3 if axis < 0 else axis - whole.nbatchdims
        if call and not whole.symbolic_variables:
            return _reduce(reduction_op, over, opt_arg, whole, (), keywords)
        return whole._waiting(reduction_op, over, keywords, functools.partial(_reduce, reduction_op, over, opt_arg))

    def _waiting(self, name: str, axis: int, keywords: dict[str, Any], pending: Callable[..., Any]) -> LazyTensor:
        self.reduction_op, self.axis, self.kwargs, self._pending = name, axis, keywords, pending
        return self

    def __call__(self, *args: AnyArray, **kwargs: Any) -> Any:
        """The result of a reduction or solve that waits, for these arrays in the places of its symbolic variables."""
        if self._pending is None:
            raise ValidationError("Only a reduced LazyTensor can be called. Reduce it first, as in K.sum(dim=1).")
        return self._pending(self, args, self.kwargs | kwargs)

    def logsumexp(self, axis: int | None = None, dim: int | None = None, weight: Any = None, **keywords: Any) -> Any:
        return self.reduction("LogSumExp", keywords.pop("other", weight), axis=axis, dim=dim, **keywords)

    def sumsoftmaxweight(self, weight: Any, axis: int | None = None, dim: int | None = None, **keywords: Any) -> Any:
        return self.reduction("SumSoftMaxWeight", weight, axis=axis, dim=dim, **keywords)

    logsumexp_reduction, sumsoftmaxweight_reduction = logsumexp, sumsoftmaxweight

    def __matmul__(self, v: AnyArray, **keywords: Any) -> Any:
        if self._formula.dim != 1:
            raise ValidationError(f"@ needs a LazyTensor of one component, but this one has shape {self.shape}.")
        product = applied(operator.mul, self, LazyTensor(v, axis=1))
        result = product.reduction("Sum", axis=-2, **keywords)
        return result[..., 0] if v.ndim == 1 and keywords.get("out") is None else result

    def __rmatmul__(self, v: AnyArray) -> Any:
        raise ValidationError("A LazyTensor must be on the left of @. For v @ K, write K.T @ v, with v's columns.")

    def matvec(self, v: AnyArray) -> Any:
        return self @ v

    def rmatvec(self, v: AnyArray) -> Any:
        return self.t() @ v

    def solve(self, other: Any, var: LazyTensor | None = None, call: bool = True, **keywords: Any) -> Any:
        """a with (alpha · I + K) a = other. K is this matrix, or with `var` its sum as a function of that symbol."""
        rhs = other if isinstance(other, LazyTensor) else LazyTensor(other, axis=0)
        is_symbol = var is None or hasattr(var, "ind")
        if rhs.axis not in (0, 1) or rhs._pending or not is_symbol:
            raise ValidationError("solve needs a variable indexed by i or j, and as var a symbolic one.")
        if rhs.is_complex or self.is_complex:
            raise UnsupportedError("A solve takes real LazyTensors only. Give real and imaginary parts as components.")
        position = max(self.new_variable_index(), rhs.new_variable_index())
        unknown = LazyTensor((position, rhs.ndim, 1 - rhs.axis)) if var is None else var
        whole = self._of(self._formula if var is not None else self._formula * unknown._formula, [self])
        whole._waiting("Solve", unknown.axis or 0, keywords, functools.partial(_solve, f"arg{unknown.ind}", rhs))
        return whole() if call and not rhs.symbolic_variables else whole


class ComplexLazyTensor(LazyTensor):
    """What a `LazyTensor` of complex values becomes."""

    def __init__(self, x: Any = None, axis: int | None = None) -> None:
        super().__init__(x, axis, is_complex=True)


def _reduce(
    reduction_op: str,
    axis: int,
    k: int | None,
    tensor: LazyTensor,
    arrays: Sequence[AnyArray],
    keywords: dict[str, Any],
) -> Any:
    ranges, out = keywords.pop("ranges", tensor.ranges), keywords.pop("out", None)
    with _calls.under(_calls.options_of(keywords)):
        if reduction_op in _calls.SHIFTED_SUMS:
            result = _calls.shifted_sums(tensor._on_both_axes(), axis, tensor._weight, ranges, arrays)
        else:
            result = _calls.reduced(tensor._on_both_axes(), reduction_op, axis, tensor._weight, k, ranges)
        return _calls.finished(result, arrays, out)


def _solve(name: str, rhs: LazyTensor, tensor: LazyTensor, arrays: Sequence[AnyArray], keywords: dict[str, Any]) -> Any:
    cg = {key: keywords.pop(key) for key in ("alpha", "eps") if key in keywords}
    total = _calls.reduced(tensor._formula, "Sum", tensor.axis or 0, ranges=keywords.pop("ranges", tensor.ranges))
    compiled = kf.compile(total, **_calls.options_of(keywords))
    if rhs.symbolic_variables and rhs.ind >= len(arrays):
        raise ValidationError(f"This solve takes its right side at position {rhs.ind}, but got {len(arrays)} arrays.")
    b = arrays[rhs.ind] if rhs.symbolic_variables else rhs.variables[0]
    return compiled.solve(name, b, **cg, **_calls.bound(compiled, arrays, name))


def _with_widths(dimcheck: str | None, operation: str, *values: Any) -> list[LazyTensor]:
    tensors = [as_lazy(value) for value in values]
    widths = [tensor.ndim for tensor in tensors]
    fits = {None: True, "same": len(set(widths)) == 1, "sameor1": len({1, *widths}) < 3, "vecand1": widths[1] == 1}
    if dimcheck not in fits:
        raise ValidationError(f"dimcheck is {dimcheck!r}. Expected one of {', '.join(map(repr, fits))}.")
    if not fits[dimcheck]:
        raise ValidationError(f"{operation} got the widths {widths}, which dimcheck={dimcheck!r} does not allow.")
    return tensors


def _by_name(operation: str, args: Sequence[Any], is_complex: bool | None, is_operator: bool = False) -> LazyTensor:
    """An argument that is no tensor is read as its text, and None is left out."""
    tensors = {f"f{at}": arg for at, arg in enumerate(args) if isinstance(arg, LazyTensor)}
    texts = [f"f{at}" if f"f{at}" in tensors else str(arg) for at, arg in enumerate(args) if arg is not None]
    text = f" {operation} ".join(texts) if is_operator else f"{operation}({', '.join(texts)})"
    formula = Parser({}, {name: tensor._formula for name, tensor in tensors.items()}).parse(text)
    if is_complex is None:
        is_complex = any(tensor.is_complex for tensor in tensors.values())
    return LazyTensor._of(from_pairs(formula) if is_complex else formula, list(tensors.values()))


def _listed(arrays: Sequence[AnyArray]) -> list[Any]:
    return [array.tolist() if hasattr(array, "tolist") else array for array in arrays]


def _conflict(name: str, own: Any, other: Any) -> bool:
    if name == "ranges" and own is not other:
        return isinstance(own, kf.Ranges) or isinstance(other, kf.Ranges) or _listed(own) != _listed(other)
    return name in ("ni", "nj") and own != other


def as_lazy(value: Any) -> LazyTensor:
    return value if isinstance(value, LazyTensor) else LazyTensor(value)


def applied(function: Callable[..., Any], *args: Any) -> LazyTensor:
    """Numbers stay numbers, since some functions need a whole one."""
    given = [arg if isinstance(arg, LazyTensor) else plain_number(arg) for arg in args]
    given = [arg if isinstance(arg, int | float | complex) else as_lazy(arg) for arg in given]
    formula = function(*(arg._formula if isinstance(arg, LazyTensor) else arg for arg in given))
    return LazyTensor._of(formula, [arg for arg in given if isinstance(arg, LazyTensor)])


def Var(x_or_ind: Any, dim: int | None = None, cat: int | None = None) -> LazyTensor:  # noqa: N802
    """`Vi`, `Vj` or `Pm`, for a `cat` of 0, 1 or 2."""
    return LazyTensor(x_or_ind, cat) if dim is None else LazyTensor((x_or_ind, dim, cat))


def Vi(x_or_ind: Any, dim: int | None = None) -> LazyTensor:  # noqa: N802
    """An array (M, D) indexed by i, or the position and width of one that comes later."""
    return Var(x_or_ind, dim, 0)


def Vj(x_or_ind: Any, dim: int | None = None) -> LazyTensor:  # noqa: N802
    """An array (N, D) indexed by j, or the position and width of one that comes later."""
    return Var(x_or_ind, dim, 1)


def Pm(x_or_ind: Any, dim: int | None = None) -> LazyTensor:  # noqa: N802
    """A vector or number that all pairs share, or the position and width of one that comes later."""
    return Var(x_or_ind, dim, 2)
