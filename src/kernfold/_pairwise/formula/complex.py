"""Complex formulas, as pairs of real ones. No backend knows them, and derivatives are the framework's own."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, Unpack

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.ir.graph import whole_power
from kernfold._core.options import overrides_of
from kernfold._pairwise.formula import calculus, functions, tensors, terms
from kernfold._pairwise.formula.call import complex_parts
from kernfold._pairwise.formula.compiled import run
from kernfold._pairwise.formula.formula import Formula, check_is_matrix, fixed
from kernfold._pairwise.formula.functions import as_formula
from kernfold._pairwise.formula.reductions import Keywords, with_keywords
from kernfold._pairwise.formula.tape import Spec, Variable
from kernfold._pairwise.formula.terms import COMPLEX_FORMS, Complex, Term, complex_form, is_complex, plain_number
from kernfold._pairwise.formula.variables import Vj

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ZERO, _ONE = fixed(0.0), fixed(1.0)


def _floats(value: Any) -> Formula:
    if is_complex(value):
        raise ValidationError(f"Expected a real formula or number, but got {value!r}. Take its real or imag part.")
    return Formula(terms.as_kind(as_formula(value)._term, "float"))


class ComplexFormula(Complex):
    """A vector of `dim` complex components for each pair (i, j). Its `real` and `imag` are formulas."""

    __array_ufunc__ = Formula.__array_ufunc__
    __rmatmul__ = Formula.__rmatmul__

    def __init__(self, real: Any, imag: Any) -> None:
        parts = [_floats(real), _floats(imag)]
        self.dim = terms.common_dim("A complex formula", [part._term for part in parts])
        self.real, self.imag = (part if part.dim == self.dim else functions.cat([part] * self.dim) for part in parts)

    def __repr__(self) -> str:
        return f"complex_formula({self.real!r}, {self.imag!r})"

    @property
    def T(self) -> ComplexFormula:  # noqa: N802
        """The formula with i and j exchanged, and not conjugated."""
        return ComplexFormula(self.real.T, self.imag.T)

    def __bool__(self) -> bool:
        return bool(self.real)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.real.__array__()

    def __getitem__(self, key: Any) -> ComplexFormula:
        return ComplexFormula(self.real[key], self.imag[key])

    def __iter__(self) -> Iterator[ComplexFormula]:
        return iter([self[at] for at in range(self.dim)])

    def __neg__(self) -> ComplexFormula:
        return ComplexFormula(-self.real, -self.imag)

    def __pos__(self) -> ComplexFormula:
        return self

    def __add__(self, other: Any) -> ComplexFormula:
        if not is_complex(other):
            return ComplexFormula(self.real + other, self.imag)
        other = as_complex(other)
        return ComplexFormula(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Any) -> ComplexFormula:
        return self + -(as_complex(other) if is_complex(other) else _floats(other))

    def __rsub__(self, other: Any) -> ComplexFormula:
        return -self + other

    def __mul__(self, other: Any) -> ComplexFormula:
        if not is_complex(other):
            return ComplexFormula(self.real * other, self.imag * other)
        a, b, other = self.real, self.imag, as_complex(other)
        return ComplexFormula(a * other.real - b * other.imag, a * other.imag + b * other.real)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Any) -> ComplexFormula:
        if not is_complex(other):
            return ComplexFormula(self.real / other, self.imag / other)
        # The divisor's inverse may overflow or lose digits where the quotient does not.
        scale, unit, squared = _scaled(as_complex(other))
        return self / scale * (conj(unit) / squared)

    def __rtruediv__(self, other: Any) -> ComplexFormula:
        return as_complex(other) / self

    def __pow__(self, exponent: Any) -> ComplexFormula:
        exponent = plain_number(exponent)
        if not isinstance(exponent, int | float) or not abs(exponent) < 2**31 or exponent != math.floor(exponent):
            vanishes = (self == _ZERO) & (real(exponent) > _ZERO)
            power = functions.exp(functions.log(self) * exponent)
            return where(vanishes, _ZERO, where(as_complex(exponent) == _ZERO, _ONE, power))
        if exponent == 0:
            return as_complex(self.real**0)
        return whole_power(self if exponent > 0 else inv(self), abs(int(exponent)))

    def __rpow__(self, base: Any) -> ComplexFormula:
        return as_complex(base) ** self

    def __mod__(self, other: Any) -> ComplexFormula:
        return complex_form("%")(self, other)

    __rmod__ = __mod__

    def __abs__(self) -> Formula:
        scale, squared = _scaled(self)[::2]
        return scale * functions.sqrt(squared)

    def __eq__(self, other: Any) -> Formula:  # type: ignore[override]
        other = as_complex(other)
        return (self.real == other.real) & (self.imag == other.imag)

    def __ne__(self, other: Any) -> Formula:  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __lt__(self, other: Any) -> Formula:
        raise ValidationError("Complex numbers have no order. Compare z.real, z.imag or abs(z).")

    __le__ = __gt__ = __ge__ = __lt__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Formula.__torch_function__(function, types, args, kwargs)

    def _joined(self) -> Formula:
        return functions.cat(self.real, self.imag)

    @with_keywords
    def sum(self, over: str | None = None, *, tolerance: float | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The sum, (..., M, dim). Without `over`, the formula that sums the components."""
        if over is None:
            return ComplexFormula(self.real.sum(tolerance=tolerance, **keywords), self.imag.sum(**keywords))
        return self._fold("sum", over, keywords, tolerance)

    @with_keywords
    def mean(self, over: str | None = None, *, tolerance: float | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The mean, (..., M, dim). Without `over`, the formula that averages the components."""
        if over is None:
            return ComplexFormula(self.real.mean(tolerance=tolerance, **keywords), self.imag.mean(**keywords))
        return self._fold("mean", over, keywords, tolerance)

    def _fold(self, reduction: str, over: str, keywords: Keywords, tolerance: float | None) -> Any:
        f = self
        if isinstance(keep := keywords.get("where"), Formula) and keep.dim > 1:
            # Each part takes the condition's width, and its own copy of the condition.
            f = ComplexFormula(keep.where(self.real, _ZERO), keep.where(self.imag, _ZERO))
            keywords["where"] = functions.cat(keep, keep)
        return run(f._joined()._spec(reduction, over, tolerance=tolerance, **keywords)._replace(is_complex=True))

    def sum_over(self, over: str, **arguments: Any) -> Any:
        """Another spelling of `sum(over=over)`."""
        return self.sum(str(over), **arguments)

    def __matmul__(self, b: Any) -> Any:
        """Σ_j f(i, j) · b[j]: (..., M, E) for b (..., N, E), and (..., M) for b (N,)."""
        return product(self, b)

    def evaluate(self, backend: Any = None, *, config: Any = None) -> Any:
        """The values, unreduced, in the shapes of `Formula.evaluate`."""
        return run(Spec(self._joined()._term, "evaluate", overrides=overrides_of(backend, config), is_complex=True))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """The methods of `Formula`. Those that have no complex form say so."""
        if name.startswith("_") or not hasattr(Formula, name):
            raise AttributeError(f"A complex formula has no {name!r}.")
        return lambda *args, **kwargs: complex_form(name)(self, *args, **kwargs)


def as_complex(value: Any) -> ComplexFormula:
    if isinstance(value, ComplexFormula):
        return value
    return ComplexFormula(*complex_parts(plain_number(value))) if is_complex(value) else ComplexFormula(value, _ZERO)


def product(f: Formula | ComplexFormula, b: Any) -> Any:
    """f @ b, where either is complex."""
    check_is_matrix(f.dim)
    if isinstance(b, Formula | ComplexFormula):
        return (f * b).sum(over="j")
    term = as_complex(f * Vj(b))._joined()._term
    is_vector = Variable(complex_parts(b)[0], "j").source.ndim == 1
    return run(Spec(term, "sum", "j", drop_last_axis=is_vector, is_complex=True))


def _scaled(z: ComplexFormula) -> tuple[Formula, ComplexFormula, Formula]:
    """A scale, z over it, and the squared magnitude of that, which neither overflows nor underflows."""
    larger = functions.maximum(abs(z.real), abs(z.imag))
    scale = functions.where((larger > _ZERO) & (larger < fixed(math.inf)), larger, _ONE)
    # No result depends on the scale.
    scale = Formula(Term("frozen", (scale._term,), None, z.dim, "float"))
    unit = z / scale
    return scale, unit, unit.real * unit.real + unit.imag * unit.imag


def _complex_form(function: _Function) -> _Function:
    """What the function of this name does when an argument is complex."""
    COMPLEX_FORMS[function.__name__] = function
    return function


def _method_of_both(function: _Function) -> _Function:
    setattr(Formula, function.__name__, function)
    setattr(ComplexFormula, function.__name__, function)
    return function


@_method_of_both
def complex_formula(real: Any, imag: Any) -> ComplexFormula:
    """real + 1j · imag, from two real formulas or numbers."""
    return ComplexFormula(real, imag)


@_method_of_both
def real2complex(f: Any) -> ComplexFormula:
    """The real formula f, as a complex one."""
    return ComplexFormula(f, _ZERO)


@_method_of_both
def imag2complex(f: Any) -> ComplexFormula:
    """1j · f, for a real f."""
    return ComplexFormula(_ZERO, f)


@_method_of_both
def exp1j(f: Any) -> ComplexFormula:
    """exp(1j · f), for a real f."""
    f = _floats(f)
    return ComplexFormula(functions.cos(f), functions.sin(f))


@_method_of_both
def conj(z: Any) -> Any:
    """The complex conjugate. A real formula stays as it is."""
    return ComplexFormula(real(z), -imag(z)) if is_complex(z) else as_formula(z)


@_method_of_both
def angle(z: Any) -> Formula:
    """The argument, from -π to π. At 0, it and its derivative are 0."""
    unit = _scaled(as_complex(z))[1]
    return functions.where(unit == _ZERO, _ZERO, functions.atan2(unit.imag, unit.real))


def real(z: Any) -> Formula:
    """The real part, which is also the attribute `z.real`."""
    return as_complex(z).real


def imag(z: Any) -> Formula:
    """The imaginary part, which is also the attribute `z.imag`."""
    return as_complex(z).imag


@_complex_form
def inv(z: Any) -> ComplexFormula:
    scale, unit, squared = _scaled(as_complex(z))
    return conj(unit) / squared / scale


@_complex_form
def where(condition: Any, a: Any, b: Any) -> ComplexFormula:
    if is_complex(condition):
        raise ValidationError("where needs a condition, such as abs(z) < 1, but got a complex formula.")
    return ComplexFormula(functions.where(condition, real(a), real(b)), functions.where(condition, imag(a), imag(b)))


@_complex_form
def cat(*formulas: Any) -> ComplexFormula:
    parts = formulas[0] if len(formulas) == 1 and isinstance(formulas[0], list | tuple) else formulas
    return ComplexFormula(functions.cat([real(z) for z in parts]), functions.cat([imag(z) for z in parts]))


@_complex_form
def weightedsqnorm(f: Any, weights: Any) -> Formula | ComplexFormula:
    """fᴴ W f, which is sure to be real if W is a real number or diagonal."""
    if not is_complex(f):
        return ComplexFormula(tensors.weightedsqnorm(f, real(weights)), tensors.weightedsqnorm(f, imag(weights)))
    z, width = as_complex(f), as_complex(weights).dim
    if width == z.dim**2 > 1:
        return functions.dot(conj(z), tensors.matvecmult(weights, z))
    return tensors.weightedsqnorm(z.real, weights) + tensors.weightedsqnorm(z.imag, weights)


@_complex_form
def sumsoftmaxweight(f: Any, weight: Any, over: str = "j", **arguments: Any) -> Any:
    if is_complex(f):
        raise UnsupportedError("A softmax takes real logits only. Apply it to z.real, z.imag or abs(z).")
    weight, keep = as_complex(weight), arguments.get("where")
    parts = [f, weight.real, weight.imag, *([keep] if isinstance(keep, Formula) else [])]
    dim = terms.common_dim("sumsoftmaxweight", [part._term for part in parts])

    def doubled(part: Any) -> Any:
        return functions.cat(part, part) if isinstance(part, Formula) and part.dim > 1 else part

    joined = functions.cat([part for part in parts[1:3] for _ in range(dim // weight.dim)])
    spec = doubled(f)._spec("sumsoftmaxweight", over, weight=joined, **{**arguments, "where": doubled(keep)})
    return run(spec._replace(is_complex=True))


def _extend_linearly(function: Callable[..., Any], *linear_in: str) -> None:
    """Give a function its complex form, which takes the parts of these arguments one at a time."""
    names = list(inspect.signature(function).parameters)

    def form(*args: Any, **keywords: Any) -> ComplexFormula:
        for name in linear_in:
            at = names.index(name)
            if is_complex(z := args[at] if at < len(args) else keywords.get(name)):
                first, second = [
                    function(*args[:at], part, *args[at + 1 :], **keywords)
                    if at < len(args)
                    else function(*args, **{**keywords, name: part})
                    for part in (real(z), imag(z))
                ]
                if is_complex(first):
                    return ComplexFormula(first.real - second.imag, first.imag + second.real)
                return ComplexFormula(first, second)
        raise UnsupportedError(
            f"Only {' and '.join(linear_in)} of {function.__name__} may be complex. "
            "For a complex variable z, take the derivatives in z.real and in z.imag."
        )

    COMPLEX_FORMS[function.__name__] = form


_function: Callable[..., Any]
for _function in (tensors.tensordot, tensors.tensorprod, tensors.kron, tensors.cross):
    _extend_linearly(_function, "f", "g")
for _function in (tensors.matvecmult, tensors.vecmatmult):
    _extend_linearly(_function, "matrix", "vector")
for _function in (calculus.grad_matrix, calculus.divergence, calculus.trace_operator, calculus.laplacian):
    _extend_linearly(_function, "f")
_extend_linearly(calculus.grad, "f", "cotangent")
_extend_linearly(calculus.diff, "f", "tangent")
COMPLEX_FORMS |= {
    "abs": lambda f: abs(as_complex(f)),
    "exp": lambda f: exp1j(imag(f)) * functions.exp(real(f)),
    "log": lambda f: ComplexFormula(functions.log(abs(as_complex(f))), angle(f)),
    "sqrt": lambda f: exp1j(angle(f) * fixed(0.5)) * functions.sqrt(abs(as_complex(f))),
    "square": lambda f: as_complex(f) ** 2,
    "elem": lambda f, at: ComplexFormula(real(f).elem(at), imag(f).elem(at)),
    "extract": lambda f, start, dim: ComplexFormula(real(f).extract(start, dim), imag(f).extract(start, dim)),
    "dot": lambda f, g: (as_complex(f) * g).sum(),
    "sqnorm": lambda f: functions.sqnorm(as_complex(f)._joined()),
    "sqdist": lambda f, g: functions.sqnorm(as_complex(f) - g),
    "norm": lambda f: functions.sqrt(functions.sqnorm(f)),
    "normalize": lambda f: as_complex(f) * functions.rsqrt(functions.sqnorm(f)),
    "weightedsqdist": lambda f, g, weights: weightedsqnorm(
        as_complex(f) - g if is_complex(f, g) else as_formula(f) - g, weights
    ),
    "ifelse": lambda f, a, b: where((as_complex(f) if is_complex(f) else as_formula(f)) >= _ZERO, a, b),
    "complex_formula": complex_formula,
    # The primitives behind the operators.
    "add": lambda a, b: as_complex(a) + b if is_complex(a) else as_complex(b) + a,
    "sub": lambda a, b: as_complex(a) - b if is_complex(a) else -as_complex(b) + a,
    "mul": lambda a, b: as_complex(a) * b if is_complex(a) else as_complex(b) * a,
    "div": lambda a, b: as_complex(a) / b,
    "pow": lambda a, b: as_complex(a) ** b,
    "eq": lambda f, g: as_complex(f) == g,
    "ne": lambda f, g: as_complex(f) != g,
    "matmul": product,
}
