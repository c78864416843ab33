"""The leaves of a formula. A complex array, or `complex=True` with a name, gives a `ComplexFormula`."""

from __future__ import annotations

from typing import Any

from kernfold._core import options
from kernfold._core.errors import ConstantConversionError, UnsupportedError, ValidationError
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.call import COMPLEX_PARTS, complex_parts
from kernfold._pairwise.formula.formula import Formula, fixed, primitive
from kernfold._pairwise.formula.reductions import checked_axis
from kernfold._pairwise.formula.tape import Variable
from kernfold._pairwise.formula.terms import Term, complex_form, is_complex, plain_number, whole_number
from kernfold._pairwise.frameworks.detect import framework_of


def _complex_variable(value: Any, dim: Any, axis: str) -> Formula:
    parts = [value + part for part in COMPLEX_PARTS] if isinstance(value, str) else complex_parts(value)
    return complex_form("complex_formula")(*[_variable(part, dim, axis) for part in parts])


def _variable(value: Any, dim: Any, axis: str, as_complex: bool = False) -> Formula:
    if as_complex or (type(value) is not list and is_complex(value)):
        return _complex_variable(value, dim, axis)
    if isinstance(value, str):
        return Formula(Term("name", (), (value, axis), 1 if dim is None else whole_number("dim", dim, 1), "float"))
    if not axis and dim in (None, 1) and getattr(value, "ndim", 0) == 0 and not isinstance(value, list | tuple):
        return Formula(terms.as_kind(terms.scalar(value, beside_integers=False), "float"))
    if not axis and isinstance(value, list | tuple) and options.is_torch_compiling():
        return primitive("cat", *value)  # Dynamo cannot follow a list into NumPy.
    try:
        variable = Variable(value, axis)
    except UnsupportedError:  # A list or table shows that it is complex only once it is converted.
        return _complex_variable(value, dim, axis)
    if dim is not None and dim != variable.dim:
        raise ValidationError(
            f"{variable.label} has width {variable.dim}, but dim is {dim}. Leave dim out for an array."
        )
    return Formula(Term("array", (), variable, variable.dim, "float"))


def Vi(value: Any, dim: int | None = None, *, complex: bool = False) -> Formula:  # noqa: N802
    """Make a variable with one vector for each row i.

    Parameters
    ----------
    value : array (..., M, D) or (M,), or str
        An array of NumPy, JAX, PyTorch, CuPy or PyOpenCL, whose leading axes are a batch. A name stands for an
        array that is given later, to the function that `compile` returns.
    dim : int, optional
        The width D of a named variable, by default 1.
    complex : bool
        Whether a named variable is complex. A complex array always gives a `ComplexFormula`.

    Examples
    --------
    >>> import kernfold as kf
    >>> (kf.Vi([1.0, 2.0]) * kf.Vj([10.0, 20.0, 30.0])).sum(over="j").tolist()
    [[60.0], [120.0]]
    """
    return _variable(value, dim, "i", complex)


def Vj(value: Any, dim: int | None = None, *, complex: bool = False) -> Formula:  # noqa: N802
    """Make a variable with one vector for each column j, from an array (..., N, D) or (N,), or a name. See `Vi`."""
    return _variable(value, dim, "j", complex)


def Param(value: Any, dim: int | None = None, *, complex: bool = False) -> Formula:  # noqa: N802
    """Make a variable that all pairs share, from an array (..., D), a number or a name. See `Vi`."""
    return _variable(value, dim, "", complex)


def index(axis: str) -> Formula:
    """The pair's index along `axis`, which is "i" or "j". It is an integer, so it is exact in every dtype."""
    return Formula(Term("index", (), checked_axis("The axis", axis), 1, "int32"))


def constant(value: Any) -> Formula:
    """A number that is compiled into the kernel. Another value means another kernel.

    Raises `ConstantConversionError` for an array, and for a number that is traced or needs a gradient.
    """
    number, framework = plain_number(value), framework_of(value)
    if framework is not None and value.ndim == 0 and not framework.is_traced(value):
        number = value if getattr(value, "requires_grad", False) else value.item()
    if isinstance(number, complex):
        return complex_form("complex_formula")(fixed(number.real), fixed(number.imag))
    if not isinstance(number, int | float):
        raise ConstantConversionError(
            f"constant got a {type(value).__name__} that is not a concrete number. "
            "Write a traced or differentiable number straight into the formula, and wrap a vector in kf.Param."
        )
    return fixed(float(number) if isinstance(number, float) else int(number))
