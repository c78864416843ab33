"""Derivatives of a formula with respect to one of its variables, as formulas for each pair."""

from __future__ import annotations

from typing import Any

from kernfold._core.errors import ValidationError
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.formula import Formula, fixed
from kernfold._pairwise.formula.functions import as_formula, cat, method
from kernfold._pairwise.formula.terms import Term


def _variable(value: Any) -> Formula:
    term = value._term if isinstance(value, Formula) else None
    while term is not None and term.op == "swap":
        term = term.args[0]
    if term is None or term.op not in ("array", "name", "number", "scalar"):
        raise ValidationError(
            f"A derivative is with respect to a variable, but got {value!r}. Use what Vi, Vj or Param gave."
        )
    return value


def _derivative(op: str, f: Any, variable: Any, direction: Any) -> Formula:
    f, variable, direction = as_formula(f), _variable(variable), as_formula(direction)
    given, wanted = (f, variable) if op == "grad" else (variable, f)
    if direction.dim not in (1, given.dim):
        raise ValidationError(f"{op} got a direction of {direction.dim} components. Expected {given.dim}, or 1.")
    args = tuple([terms.as_kind(each._term, "float") for each in (f, variable, direction)])
    return Formula(Term(op, args, None, wanted.dim, "float"))


def _same_dims(what: str, f: Any, variable: Any) -> Formula:
    f = as_formula(f)
    if f.dim != _variable(variable).dim:
        raise ValidationError(
            f"{what} got a formula of {f.dim} components and a variable of {variable.dim}. Expected equal ones."
        )
    return f


@method
def grad(f: Any, variable: Formula, cotangent: Any = 1) -> Formula:
    """The VJP of f in a `Vi`, `Vj` or `Param`. `cotangent` has width f.dim or 1, and the result the variable's."""
    return _derivative("grad", f, variable, cotangent)


@method
def diff(f: Any, variable: Formula, tangent: Any = 1) -> Formula:
    """The JVP of f in a `Vi`, `Vj` or `Param`. `tangent` has width variable.dim or 1, and the result that of f."""
    return _derivative("diff", f, variable, tangent)


@method
def grad_matrix(f: Any, variable: Formula) -> Formula:
    """The Jacobian of f in `variable`, as a row-major (f.dim, variable.dim) matrix."""
    return cat([grad(component, variable, fixed(1)) for component in as_formula(f)])


@method
def divergence(f: Any, variable: Formula) -> Formula:
    """The trace of the Jacobian, of width 1. f and `variable` have the same width."""
    f = _same_dims("divergence", f, variable)
    return cat([grad(component, variable, fixed(1))[at] for at, component in enumerate(f)]).sum()


@method
def trace_operator(f: Any, variable: Formula) -> Formula:
    """The trace, of width 1, of f as a linear map of `variable`. The two have the same width."""
    return divergence(_same_dims("trace_operator", f, variable), variable)


@method
def laplacian(f: Any, variable: Formula) -> Formula:
    """The sum of the second derivatives of f in the components of `variable`. f and the result have width 1."""
    if as_formula(f).dim != 1:
        raise ValidationError(f"laplacian got a formula of {f.dim} components. Expected 1: take them one by one.")
    return divergence(grad(f, variable, fixed(1)), variable)
