"""The functions of formulas. Each is also a method, and takes numbers too. A formula of width 1 broadcasts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

from kernfold._core.errors import ValidationError
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.formula import Formula, fixed, primitive, terms_of
from kernfold._pairwise.formula.terms import complex_form, is_complex, whole_number

_Function = TypeVar("_Function", bound=Callable[..., Formula])

_ZERO, _ONE = fixed(0), fixed(1)


def method(function: _Function) -> _Function:
    """Make a function of formulas a method too, and let its results print as a call of it."""
    name = function.__name__

    @functools.wraps(function)
    def spelled(*args: Any, **kwargs: Any) -> Formula:
        if is_complex(*args, *kwargs.values()):
            return complex_form(name)(*args, **kwargs)
        return function(*args, **kwargs)._spelled(name, (*args, *kwargs.values()))

    setattr(Formula, name, spelled)
    return cast("_Function", spelled)


def _unary(name: str, meaning: str, op: str | None = None) -> Callable[[Any], Formula]:
    def function(f: Any) -> Formula:
        return primitive(op or name, f)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{meaning}, for each component."
    return method(function)


def as_formula(value: Any) -> Formula:
    return value if isinstance(value, Formula) else Formula(terms_of(value)[0])


exp = _unary("exp", "e to the power f")
expm1 = _unary("expm1", "exp(f) - 1, accurate near 0")
log = _unary("log", "The natural logarithm")
log1p = _unary("log1p", "log(1 + f), accurate near 0")
sqrt = _unary("sqrt", "The square root, whose derivative at 0 is 0")
sin = _unary("sin", "The sine")
cos = _unary("cos", "The cosine")
tan = _unary("tan", "The tangent")
asin = _unary("asin", "The inverse sine")
acos = _unary("acos", "The inverse cosine")
atan = _unary("atan", "The inverse tangent")
sinh = _unary("sinh", "The hyperbolic sine")
cosh = _unary("cosh", "The hyperbolic cosine")
tanh = _unary("tanh", "The hyperbolic tangent")
asinh = _unary("asinh", "The inverse hyperbolic sine")
acosh = _unary("acosh", "The inverse hyperbolic cosine")
atanh = _unary("atanh", "The inverse hyperbolic tangent")
lgamma = _unary("lgamma", "The logarithm of the gamma function's absolute value")
erf = _unary("erf", "The error function")
erfc = _unary("erfc", "1 - erf(f), accurate for large f")
abs = _unary("abs", "The absolute value")  # noqa: A001
sign = _unary("sign", "-1, 0 or 1")
floor = _unary("floor", "The greatest whole number not above f")
ceiling = _unary("ceiling", "The least whole number not below f", "ceil")


@method
def atan2(y: Any, x: Any) -> Formula:
    """The angle of the point (x, y) from -π to π, for each component."""
    return primitive("atan2", y, x)


@method
def minimum(f: Any, g: Any) -> Formula:
    """The lesser of each two components. Where they tie, each gets half the derivative."""
    return primitive("minimum", f, g)


@method
def maximum(f: Any, g: Any) -> Formula:
    """The greater of each two components. Where they tie, each gets half the derivative."""
    return primitive("maximum", f, g)


@method
def eq(f: Any, g: Any) -> Formula:
    """The condition f == g, for each component."""
    return primitive("eq", f, g)


@method
def ne(f: Any, g: Any) -> Formula:
    """The condition f != g, for each component."""
    return primitive("ne", f, g)


@method
def where(condition: Any, a: Any, b: Any) -> Formula:
    """a where the condition holds, else b. The other branch reaches neither value nor gradient, even if it is NaN."""
    return Formula(terms.apply("where", terms_of(condition)[0], *terms_of(a, b)))


@method
def ifelse(f: Any, a: Any, b: Any) -> Formula:
    """a where f >= 0, else b."""
    return where(as_formula(f) >= _ZERO, a, b)


@method
def square(f: Any) -> Formula:
    """f², for each component."""
    return as_formula(f) ** 2


@method
def inv(f: Any) -> Formula:
    """1 / f, for each component."""
    return _ONE / f


@method
def rsqrt(f: Any) -> Formula:
    """1 / sqrt(f), and 0 at 0."""
    f = as_formula(f)
    return where(f != _ZERO, _ONE / sqrt(f), _ZERO)


@method
def sigmoid(f: Any) -> Formula:
    """1 / (1 + exp(-f))."""
    f = as_formula(f)
    # The exponent is never positive, so neither the value nor a derivative overflows.
    decay = exp(where(f < _ZERO, f, -f))
    return where(f < _ZERO, decay, _ONE) / (_ONE + decay)


@method
def relu(f: Any) -> Formula:
    """max(f, 0), whose derivative at 0 is 0."""
    f = as_formula(f)
    return where(f <= _ZERO, _ZERO, f)


@method
def step(f: Any) -> Formula:
    """0 where f < 0, else 1."""
    return minimum(sign(f) + _ONE, _ONE)


@method
def clamp(f: Any, low: Any, high: Any) -> Formula:
    """low where f < low, high where f > high, else f."""
    f, low, high = (Formula(term) for term in terms_of(f, low, high))
    return where((f < low) | (low != low), low, where((f > high) | (high != high), high, f))  # noqa: PLR0124


@method
def clampint(f: Any, low: int, high: int) -> Formula:
    """`clamp` between two whole numbers."""
    return clamp(f, whole_number("low", low), whole_number("high", high))


@method
def sinxdivx(f: Any) -> Formula:
    """sin(f) / f, and 1 at 0."""
    f = as_formula(f)
    # Near 0 the quotient's derivatives cancel, and those of Taylor's series do not. Its value is never computed.
    series, squared = fixed(0.0), square(f)
    for power in range(8, -1, -1):
        series = series * squared + fixed((-1) ** power / math.factorial(2 * power + 1))
    quotient = sin(f) / f
    value, slopes = where(f != _ZERO, quotient, _ONE), where(abs(f) < _ONE, series, quotient)
    return primitive("frozen", value) + primitive("vanishing", slopes)


@method
def sinc(f: Any) -> Formula:
    """sin(πf) / (πf), and 1 at 0."""
    return sinxdivx(fixed(math.pi) * f)


@method
def xlogx(f: Any) -> Formula:
    """f · log(f), and 0 at 0."""
    f = as_formula(f)
    return where(f != _ZERO, f * log(f), _ZERO)


@method
def round(f: Any, decimals: int = 0) -> Formula:  # noqa: A001
    """f, rounded to `decimals` places. Halves round away from zero."""
    decimals = whole_number("decimals", decimals)
    if decimals == 0:
        return primitive("round", f, primitive("nearest", f))
    scale = fixed(10.0 ** (min(decimals, 308) if decimals >= 0 else min(-decimals, 38)))
    scaled = as_formula(f) * scale if decimals >= 0 else as_formula(f) / scale
    rounded = primitive("nearest", scaled)
    # Past 2⁵² there is nothing to round, and the scaling may have overflowed.
    result = where(abs(scaled) < fixed(2.0**52), rounded / scale if decimals >= 0 else rounded * scale, f)
    # The primitive is its first argument if that is whole, and otherwise its second.
    return primitive("round", f, result) if decimals >= 0 else result


@method
def mod(f: Any, modulus: Any, offset: Any = 0) -> Formula:
    """f - modulus · floor((f - offset) / modulus): up to rounding, in [offset, offset + modulus).

    With no offset it is `f % modulus`, which is NumPy's remainder to the bit.
    """
    return primitive("mod", f, modulus, _ZERO if type(offset) is int and offset == 0 else offset)


@method
def cat(*formulas: Any) -> Formula:
    """The components of all the formulas, one after another. The widths add up. They may also come as one list."""
    parts = formulas[0] if len(formulas) == 1 and isinstance(formulas[0], list | tuple) else formulas
    if len(parts) == 0:
        raise ValidationError("cat got no formula. Expected at least one.")
    return primitive("cat", *parts)


@method
def elem(f: Formula, at: int) -> Formula:
    """Component `at` of f, as a formula of width 1. It is `f[at]`."""
    return as_formula(f)[whole_number("at", at)]


@method
def extract(f: Formula, start: int, dim: int) -> Formula:
    """The `dim` components of f from `start` on. It is `f[start : start + dim]`."""
    f, start, dim = as_formula(f), whole_number("start", start, 0), whole_number("dim", dim, 1)
    if start + dim > f.dim:
        raise ValidationError(f"extract asks for components {start} to {start + dim - 1}, but the formula has {f.dim}.")
    return f[start : start + dim]


@method
def dot(f: Any, g: Any) -> Formula:
    """The dot product Σ f · g of two formulas of width D. It has width 1."""
    return primitive("mul", f, g).sum()


@method
def sqnorm(f: Any) -> Formula:
    """The squared Euclidean norm Σ f² over the components. It has width 1."""
    f = as_formula(f)
    return dot(f, f)


@method
def sqdist(f: Any, g: Any) -> Formula:
    """The squared Euclidean distance Σ (f - g)² between two formulas of width D. It has width 1."""
    # Not through `sqnorm` and `dot`, whose checks and printed forms would slow a small eager call by 4%.
    difference = primitive("sub", f, g)
    return primitive("mul", difference, difference).sum()


@method
def norm(f: Any) -> Formula:
    """The Euclidean norm over the components. It has width 1, and its derivative at 0 is 0."""
    return sqrt(sqnorm(f))


@method
def normalize(f: Any) -> Formula:
    """The unit vector f / norm(f), and 0 at 0. It has the width of f."""
    return rsqrt(sqnorm(f)) * f


@method
def matern(x: Any, y: Any, nu: float) -> Formula:
    """The Matérn kernel of length 1 between two formulas of width D, for `nu` 0.5, 1.5 or 2.5. It has width 1.

    With r = sqrt(2 nu) · norm(x - y), it is exp(-r), (1 + r) exp(-r) or (1 + r + r² / 3) exp(-r). For other lengths,
    divide x and y by them. The derivatives that exist where x = y are right there, and the slope of a cusp is 0.

    Examples
    --------
    >>> import kernfold as kf
    >>> kf.matern(kf.Vi([0.0, 1.0]), kf.Vj([0.0]), 1.5).sum(over="j").round(3).tolist()
    [[1.0], [0.483]]
    """
    nu = terms.plain_number(nu)
    if not isinstance(nu, float) or nu not in (0.5, 1.5, 2.5):
        raise ValidationError(f"nu is {nu!r}. Expected the number 0.5, 1.5 or 2.5.")
    squared = sqdist(x, y)
    if nu == 0.5:
        return exp(-sqrt(squared))
    r = sqrt(squared) * fixed(math.sqrt(3.0 if nu == 1.5 else 5.0))
    factor = _ONE + r if nu == 1.5 else _ONE + r * (_ONE + r * fixed(1 / 3))
    # Far enough away, the polynomial would overflow and meet an exponential of 0.
    return where(squared > fixed(1e6), _ZERO, factor * exp(-r))
