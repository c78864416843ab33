"""Concolic lengths: integers that record what is asked of them, so that one trace serves many calls.

A length has this call's value, and the name of a variable. Arithmetic defines further variables. A comparison is
answered from the values, and recorded as a guard. The trace is right for any lengths that pass all its guards.
"""

from __future__ import annotations

import contextlib
import contextvars
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "{} + {}": operator.add,
    "{} - {}": operator.sub,
    "{} * {}": operator.mul,
    "{} // {}": operator.floordiv,
    "{} % {}": operator.mod,
    "min({}, {})": min,
    "max({}, {})": max,
}


class PinnedError(BaseException):
    """Ends a trace that is right for only one value of a given length. The next takes that as a plain integer."""

    def __init__(self, value: int) -> None:
        self.value = value


class Lengths:
    """The variables and guards of one trace. `as_array` turns a length into a scalar of that trace."""

    def __init__(self, values: Sequence[int], as_array: Callable[[Length], Any]) -> None:
        self.given = [Length(self, f"n{at}", value) for at, value in enumerate(values)]
        self.names = [each.name for each in self.given]
        self.as_array = as_array
        self._thread: int | None = threading.get_ident()
        # Each definition with its length, and each guard with None, in the order in which they were met.
        self._lines: dict[str, Length | None] = {}

    @property
    def is_open(self) -> bool:
        """Whether this thread is in its trace. JAX's caches show lengths to other threads and to later traces."""
        return self._thread == threading.get_ident()

    def defined(self, form: str, operands: tuple[Any, Any], value: int) -> Length | int:
        self._require_open()
        if (found := self._lines.get(expression := form.format(*operands))) is None:
            self.names.append(f"n{len(self.names)}")
            found = self._lines[expression] = Length(self, self.names[-1], value, form, operands)
        return _settled(found)

    def guard(self, condition: str, holds: bool) -> bool:
        self._require_open()
        self._lines[f"not {condition}" if holds else condition] = None
        return holds

    def _require_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("A length was used after its trace had ended.")

    def close(self) -> Callable[..., tuple[int, ...] | None]:
        """End the trace. The result gives all its variables from the given lengths, or None if a guard fails."""
        self._thread = None
        lines = [
            f"{length.variable} = {line}" if length is not None else f"if {line}: return None"
            for line, length in self._lines.items()
        ]
        head = f"def variables({', '.join(self.names[: len(self.given)])}):"
        source = "\n    ".join([head, *lines, f"return ({''.join(f'{x}, ' for x in self.names)})"])
        scope: dict[str, Any] = {}
        exec(source, scope)
        scope["variables"].source = source
        return scope["variables"]


def _settled(number: Any) -> Any:
    """A plain integer, if guards leave a length only one value."""
    if isinstance(number, Length):
        return number if number.name[0] == "n" else number.value
    return int(number) if isinstance(number, int | np.integer) else number


def value_of(number: Length | int) -> int:
    """This call's value, with no guard. It may decide how fast a program is, but never what it computes."""
    return number.value if isinstance(number, Length) else number


def lesser(first: Any, second: Any) -> Any:
    """`min`, with no guard on which it is."""
    first, second = (second, first) if isinstance(second, Length) else (first, second)
    return first.min(second) if isinstance(first, Length) else min(first, second)


def greater(first: Any, second: Any) -> Any:
    return -lesser(-first, -second)


def is_multiple(length: Length | int, size: Length | int) -> bool:
    """False for a length that varies, so that one kernel serves all its values."""
    return length is size or (isinstance(length, int) and isinstance(size, int) and length % size == 0)


# It takes the variables of a call.
Gain = Callable[[Sequence[Any]], bool]
_gains: contextvars.ContextVar[list[Gain]] = contextvars.ContextVar("gains")


def faster_if_steady(where: Gain = lambda variables: True) -> None:
    """Note that a program for exact lengths would get faster kernels than the one that is being traced."""
    _gains.get([]).append(where)


@contextlib.contextmanager
def noting_gains() -> Iterator[list[Gain]]:
    token = _gains.set(found := list[Gain]())
    try:
        yield found
    finally:
        _gains.reset(token)


def evaluated(
    length: Length | int, given: Sequence[Any], minimum: Callable[..., Any], maximum: Callable[..., Any]
) -> Any:
    """Its definition, applied to other integers than Python's, which have a `minimum` and a `maximum` of their own."""
    if not isinstance(length, Length):
        return length
    if not length.form:
        return length.among(given)
    own = _ARITHMETIC[length.form]
    function = minimum if own is min else maximum if own is max else own
    return function(*(evaluated(each, given, minimum, maximum) for each in length.operands))


def is_linear(length: Length | int) -> bool:
    return not isinstance(length, Length) or (
        length.form in ("", "{} + {}", "{} - {}") and all(map(is_linear, length.operands))
    )


def _arithmetic(form: str, is_swapped: bool = False) -> Callable[[Length, Any], Any]:
    def method(length: Length, other: Any) -> Any:
        a, b = map(_settled, (other, length) if is_swapped else (length, other))
        if hasattr(other, "shape") and not isinstance(other, np.generic):
            array = length.dimension_as_value()
            return _ARITHMETIC[form](*((other, array) if is_swapped else (array, other)))
        if not isinstance(other, Length | int | np.integer):
            return _ARITHMETIC[form](*((other, int(length)) if is_swapped else (int(length), other)))
        if form in ("{} // {}", "{} % {}") and b == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        value = _ARITHMETIC[form](value_of(a), value_of(b))
        if isinstance(a, int) and isinstance(b, int):
            return value
        match form, str(a), str(b):
            case ("{} + {}" | "{} - {}", _, "0") | ("{} * {}" | "{} // {}", _, "1"):
                return a
            case ("{} + {}", "0", _) | ("{} * {}", "1", _):
                return b
            case ("{} * {}" | "{} // {}" | "{} % {}", "0", _) | ("{} * {}", _, "0") | ("{} % {}", _, "1"):
                return 0
            case _, first, second if first == second and form not in ("{} + {}", "{} * {}"):
                return a if form[0] == "m" else value
        return (a if isinstance(a, Length) else b).scope.defined(form, (a, b), value)

    return method


def _comparison(sign: str, function: Callable[[int, int], bool]) -> Callable[[Length, Any], Any]:
    def method(length: Length, other: Any) -> Any:
        if hasattr(other, "shape") and not isinstance(other, np.generic):
            return function(length.dimension_as_value(), other)
        if not isinstance(other, Length | int | float | np.number):
            return NotImplemented
        a, b = _settled(length), _settled(other)
        holds = bool(function(value_of(a), value_of(b)))
        scopes = {each.scope for each in (a, b) if isinstance(each, Length)}
        if len(scopes) > 1:
            raise RuntimeError("The lengths of two traces have met.")
        if not scopes or str(a) == str(b) or abs(value_of(b)) == np.inf:
            return holds
        return scopes.pop().guard(f"{a} {sign} {b}", holds)

    return method


class Length:
    """JAX takes it for a symbolic dimension, since it has `dimension_as_value` and no `__index__`."""

    __slots__ = ("form", "name", "operands", "scope", "value", "variable")
    __array_ufunc__ = None  # So NumPy leaves arithmetic to this class.

    def __init__(self, scope: Lengths, name: str, value: int, form: str = "", operands: tuple[Any, ...] = ()) -> None:
        self.form, self.operands = form, operands
        # Once a guard has made it equal to an earlier length or to a number, it goes by that one's name.
        self.scope, self.variable, self.name, self.value = scope, name, name, value

    __add__, __radd__ = _arithmetic("{} + {}"), _arithmetic("{} + {}", True)
    __sub__, __rsub__ = _arithmetic("{} - {}"), _arithmetic("{} - {}", True)
    __mul__, __rmul__ = _arithmetic("{} * {}"), _arithmetic("{} * {}", True)
    __floordiv__, __rfloordiv__ = _arithmetic("{} // {}"), _arithmetic("{} // {}", True)
    __mod__, __rmod__ = _arithmetic("{} % {}"), _arithmetic("{} % {}", True)
    min = rmin = _arithmetic("min({}, {})")
    max = rmax = _arithmetic("max({}, {})")
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    _equals = _comparison("==", operator.eq)

    def __eq__(self, other: object) -> Any:
        # JAX 0.10 interns types even if only some bits of their hashes agree, and no integer's may hold a length.
        if sys._getframe(1).f_code.co_qualname == "ShapedArray.__new__" and hash(self) != hash(other):
            return False
        # A hit in one of JAX's caches would skip the guards that another trace has recorded.
        if any(isinstance(each, Length) and not each.scope.is_open for each in map(_settled, (self, other))):
            return self is other
        if (holds := self._equals(other)) is True and isinstance(other, Length | int | np.integer):
            # Numbers come first, and then variables in the order of their definitions.
            first, last = sorted((self, other), key=lambda x: int(str(x)[1:]) if str(x)[0] == "n" else -1)
            if isinstance(last, Length) and str(last) != str(first):
                if isinstance(_settled(first), int) and int(last.name[1:]) < len(last.scope.given):
                    raise PinnedError(self.value)
                last.name = str(_settled(first))
        return holds

    def __ne__(self, other: object) -> Any:
        found = self.__eq__(other)
        return found if found is NotImplemented else found ^ True

    def __hash__(self) -> int:
        # Not an integer's hash, or a length would be compared with each number in a cache that it happens to equal.
        return hash((Length, self.value))

    def __int__(self) -> int:
        self._require(self == self.value)
        return self.value

    def _require(self, holds: bool) -> None:
        if not holds:
            raise RuntimeError("A length was used after its trace had ended.")

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return self.max(-self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / (self.dimension_as_value() if hasattr(other, "aval") else int(self))

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def bit_length(self) -> int:
        bits = self.value.bit_length()
        self._require(1 << bits >> 1 <= (self if self >= 0 else -self) < 1 << bits)
        return bits

    def among(self, variables: Sequence[Any]) -> int:
        """Its value in another call."""
        return variables[int(self.variable[1:])]

    def __repr__(self) -> str:
        return self.name

    def dimension_as_value(self) -> Any:
        return self.scope.as_array(self)

    __jax_array__ = dimension_as_value
