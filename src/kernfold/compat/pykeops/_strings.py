"""PyKeOps's formula strings. Python's parser reads them, and nothing in them is evaluated."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import kernfold as kf
from kernfold._core.errors import ValidationError
from kernfold.compat.pykeops._calls import floats, symbol

_CATEGORIES = {"Vi": 0, "Vj": 1, "Pm": 2}
_ALIAS = re.compile(r"(?:(?P<name>\w+)=)?(?P<kind>Vi|Vj|Pm|Var)\((?P<numbers>[0-9]{1,18}(?:,[0-9]{1,18}){0,2})\)")


class Alias(NamedTuple):
    position: int
    dim: int
    category: int


def parse_alias(text: str, place: int) -> tuple[str | None, Alias]:
    """Without a position of its own, an alias takes its place in the list."""
    if found := _ALIAS.fullmatch("".join(str(text).split())):
        numbers = [int(number) for number in found["numbers"].split(",")]
        if found["kind"] == "Var" and len(numbers) == 3:
            return found["name"], Alias(*numbers)
        if found["kind"] != "Var" and len(numbers) < 3:
            return found["name"], Alias([place, *numbers][-2], numbers[-1], _CATEGORIES[found["kind"]])
    raise ValidationError(
        f'The alias {text!r} is malformed. Expected one like "x = Vi(3)", "y = Vj(1, 3)" or "s = Pm(1)".'
    )


def _as_formula(value: Any) -> kf.Formula:
    # Even two numbers meet as formulas, so Python never computes 9 ** 9 ** 9.
    return value if isinstance(value, kf.Formula) else floats(kf.constant(value))


def _zeros(dim: int) -> kf.Formula:
    return kf.one_hot(kf.constant(-1.0), dim)


def _placed(f: kf.Formula, start: int, dim: int) -> kf.Formula:
    """f from component `start` on, among zeros."""
    after = dim - start - f.dim
    return kf.cat([*([_zeros(start)] if start else []), f, *([_zeros(after)] if after else [])])


def from_pairs(f: kf.Formula) -> kf.ComplexFormula:
    """In strings, a complex vector is a real one whose components alternate between real and imaginary parts."""
    if f.dim % 2:
        raise ValidationError("A complex formula has an even number of components.")
    return kf.complex_formula(f[0::2], f[1::2])


def _on_pairs(function: Callable[..., Any]) -> Callable[..., kf.Formula]:
    return lambda *formulas: _alternating(function(*map(from_pairs, formulas)))


def _alternating(z: Any) -> kf.Formula:
    return kf.cat([part for each in z for part in (each.real, each.imag)]) if isinstance(z, kf.ComplexFormula) else z


_SAME_NAME = """
Abs Acos Asin Atan Atan2 BSpline Clamp ClampInt Cos Diff Divergence Elem Exp Extract Floor Grad IfElse Inv Kron
Laplacian Log Mod Normalize ReLU Round Rsqrt Sign Sin SinXDivX SoftDTW_SqDist SqDist Sqrt Square Step
TensorDot TensorProd XLogX
"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(kf, name.lower()) for name in _SAME_NAME.split()},
    **{name: operator.methodcaller(name.lower()) for name in ("Sum", "Min", "Max", "ArgMin", "ArgMax")},
    "Add": operator.add,
    "Subtract": operator.sub,
    "Mult": operator.mul,
    "Divide": operator.truediv,
    "Minus": operator.neg,
    "Pow": operator.pow,
    "Powf": operator.pow,
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "LessThan": operator.lt,
    "LessOrEqual": operator.le,
    "Scalprod": kf.dot,
    "SqNorm2": kf.sqnorm,
    "Norm2": kf.norm,
    "Concat": kf.cat,
    "OneHot": kf.one_hot,
    "GradMatrix": kf.grad_matrix,
    "TraceOperator": kf.trace_operator,
    "AdjointOperator": kf.grad,
    "DiffClampInt": lambda f, low, high: (f >= low) & (f <= high),
    "DifferenceMatrix": lambda f, g: kf.cat([component - g for component in f]),
    # An alias declares a matrix's width, so the slice says that leading axes are a batch.
    "MatVecMult": lambda matrix, vector: kf.matvecmult(matrix[:], vector),
    "VecMatMult": lambda vector, matrix: kf.vecmatmult(vector, _as_formula(matrix)[:]),
    **dict.fromkeys(
        ("WeightedSqNorm", "SqNormIso", "SqNormDiag", "SymSqNorm"), lambda weights, f: kf.weightedsqnorm(f, weights[:])
    ),
    "WeightedSqDist": lambda weights, f, g: kf.weightedsqdist(f, g, weights[:]),
    "IntCst": kf.constant,
    "IntInv": lambda n: kf.constant(1 / n),
    "RatCst": lambda p, q: kf.constant(p / q),
    "Zero": _zeros,
    "SumT": lambda f, dim: f + _zeros(dim),
    "ElemT": lambda f, dim, at: _placed(f, at, dim),
    "ExtractT": _placed,
    "Factorize": lambda f, *shared: f,
    "AutoFactorize": lambda f: f,
    "Real2Complex": lambda f: _alternating(kf.real2complex(f)),
    "Imag2Complex": lambda f: _alternating(kf.imag2complex(f)),
    "ComplexExp1j": lambda f: _alternating(kf.exp1j(f)),
    "ComplexRealScal": operator.mul,
    "ComplexReal": _on_pairs(kf.real),
    "ComplexImag": _on_pairs(kf.imag),
    "ComplexAbs": _on_pairs(abs),
    "ComplexSquareAbs": _on_pairs(lambda z: z.real**2 + z.imag**2),
    "ComplexAngle": _on_pairs(kf.angle),
    "ComplexExp": _on_pairs(kf.exp),
    "ComplexSum": _on_pairs(operator.methodcaller("sum")),
    "ComplexSumT": lambda f, dim: _alternating(from_pairs(f) + _zeros(dim // 2)),
    "ComplexAdd": _on_pairs(operator.add),
    "ComplexSubtract": _on_pairs(operator.sub),
    "ComplexMult": _on_pairs(operator.mul),
    "ComplexDivide": _on_pairs(operator.truediv),
    "Conj": _on_pairs(kf.conj),
}
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.BitOr: kf.dot,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


class Parser:
    """Reads formulas that share aliases, and notes the variables that they use. A name may stand for a formula too."""

    def __init__(self, names: Mapping[str, Alias], formulas: Mapping[str, Any] | None = None) -> None:
        self._names, self._formulas, self._text = names, formulas or {}, ""
        self.used: set[Alias] = set()

    def parse(self, text: str) -> kf.Formula:
        if not isinstance(text, str):
            raise ValidationError(f"The formula is a {type(text).__name__}. Expected a string.")
        # One line with the same positions, so that a formula may be indented or broken anywhere.
        self._text = re.sub(r"\s", " ", text)
        if odd := re.search(r"[^ -~]|#", self._text):
            raise self._error(odd.start(), f"{odd[0]!r} has no meaning here")
        self._indent = len(self._text) - len(self._text.lstrip())
        try:
            return _as_formula(self._value(ast.parse(self._text.lstrip(), mode="eval").body))
        except SyntaxError as error:
            at = self._indent + error.offset - 1 if error.offset else len(self._text)
            raise self._error(at, error.msg) from None
        except (RecursionError, MemoryError):
            raise self._error(0, "it is nested too deeply") from None

    def _error(self, at: int, fault: str) -> ValidationError:
        start = max(0, at - 60)
        excerpt = f"  {self._text[start : at + 40]}\n  {' ' * (at - start)}^"
        return ValidationError(f"The formula is malformed at position {at}: {fault.rstrip('.')}.\n{excerpt}")

    def _variable(self, *numbers: int) -> kf.Formula:
        self.used.add(Alias(*numbers))
        return symbol(*numbers)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)):
                return -number
            case ast.Name(name) if name in self._formulas:
                return _alternating(self._formulas[name])
            case ast.Name(name) if name in self._names:
                return self._applied(node, self._variable, *self._names[name])
            case ast.Name(name):
                fault = f"{name!r} is not among the aliases ({', '.join(self._names) or 'there are none'})"
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._operator(node, op, operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return self._operator(node, op, left, right)
            case ast.Subscript(value, ast.Constant(value=int() as at)):
                return self._applied(node, kf.elem, self._value(value), at)
            case ast.Call(ast.Name(name), args, []) if name == "Var" or name in _CATEGORIES:
                category = [_CATEGORIES[name]] if name in _CATEGORIES else []
                return self._applied(node, self._variable, *map(self._value, args), *category)
            case ast.Call(ast.Name(name), args, []) if name in _FUNCTIONS:
                values = [self._value(arg) for arg in args]
                if values and name not in ("IntCst", "IntInv", "RatCst", "Zero"):
                    values[0] = self._applied(node, _as_formula, values[0])
                return self._applied(node, _FUNCTIONS[name], *values)
            case ast.Call(ast.Name(name), _, []):
                fault = f"there is no function {name!r}"
            case _:
                fault = "only aliases, numbers, operators and calls of PyKeOps's functions may appear"
        raise self._error(self._indent + node.col_offset, fault)

    def _operator(self, node: ast.expr, op: ast.AST, *operands: ast.expr) -> kf.Formula:
        formulas = [self._applied(each, _as_formula, self._value(each)) for each in operands]
        return self._applied(node, _OPERATORS[type(op)], *formulas)

    def _applied(self, node: ast.expr, function: Callable[..., Any], *args: Any) -> kf.Formula:
        try:
            return floats(function(*args))
        except (kf.KernfoldError, TypeError, AttributeError, ArithmeticError) as error:
            raise self._error(self._indent + node.col_offset, str(error)) from None
