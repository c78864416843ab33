"""Formulas as plain records, which torch.compile can trace. They join the graph only in `build`."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of

MAX_DEPTH = 20_000
MAX_OPERATIONS = 50_000
# The length of an axis and the width of a vector are counted in 32 bits.
MAX_LENGTH = 2_000_000_000

# A term's kind is one of these. "float" stands for the dtype of the call.
_KINDS = ("bool", "int32", "int64", "float")
_COMPARISONS = ("lt", "le", "eq", "ne")
WRAPPERS = {"i": "Vi", "j": "Vj", "": "Param"}
_EXACT_ON_INTEGERS = ("add", "sub", "mul", "neg", "abs", "sign", "mod")
_PICKING = ("minimum", "maximum", "cat", *_COMPARISONS)


class Term:
    """An operation of the graph, or a leaf: "array", "name", "number", "scalar", "const" or "index"."""

    # The NumPy array that a "number" came from. Two numbers from one array are one variable.
    origin: Any = None

    def __init__(self, op: str, args: tuple[Term, ...], attr: Any, dim: int, kind: str, spelling: Any = None) -> None:
        self.op, self.args, self.attr, self.dim, self.kind = op, args, attr, dim, kind
        # The function and arguments that the user wrote, if they are not `op` and `args`.
        self.spelling = spelling
        self.depth: int = 0
        self.named: bool = op == "name"
        for arg in args:
            self.depth = max(self.depth, arg.depth + 1)
            self.named = self.named or arg.named
        if self.depth > MAX_DEPTH:
            raise ValidationError(
                f"This formula is more than {MAX_DEPTH} operations deep, which is the limit. "
                "Hold repeated terms as the components of one vector, or split the formula."
            )
        if dim > MAX_LENGTH:
            raise ValidationError(f"This formula has more than {MAX_LENGTH} components, which is the limit.")

    def __getstate__(self) -> dict[str, Any]:
        """Store terms in place of the formulas in the spelling, each of which would list its terms again."""
        return vars(self) | {"spelling": self.spelling and (self.spelling[0], _as_terms(self.spelling[1]))}


def _as_terms(value: Any) -> Any:
    return [_as_terms(each) for each in value] if isinstance(value, _SEQUENCES) else getattr(value, "_term", value)


def in_order(*roots: Term | None) -> list[Term]:
    """Every term after those that it refers to. pickle and deepcopy then never recurse far."""
    order: dict[Term, None] = {}
    stack: list[tuple[Any, bool]] = [(list(roots), False)]
    while stack:
        value, is_finished = stack.pop()
        if is_finished:
            order[value] = None
        elif isinstance(value, list):
            stack += [(each, False) for each in value]
        elif isinstance(value, Term) and value not in order:
            stack += [(value, True), (_as_terms([value.args, value.spelling]), False)]
    return list(order)


def rebuilt(ordered_terms: Sequence[Term], kind: Callable[..., Any], *arguments: Any) -> Any:
    """What a copy calls, once it has made the terms."""
    return kind(*arguments)


def check_operations(count: int, cause: str = "This formula has") -> None:
    """What goes through components one by one asks first, since building millions of terms would take minutes."""
    if count > MAX_OPERATIONS:
        raise ValidationError(
            f"{cause} more than {MAX_OPERATIONS} operations, which is the limit. "
            "Hold repeated terms as the components of one vector, or split the formula."
        )


class Real:
    """The base of `Formula`."""


class Complex:
    """The base of `ComplexFormula`, which is built on real formulas."""


_REAL, _COMPLEX, _SEQUENCES = (Real, float, int), (Complex, complex), (list, tuple)
# For each function or primitive that has one, what it does when an argument is complex.
COMPLEX_FORMS: dict[str, Callable[..., Any]] = {}


def is_complex(*values: Any) -> bool:
    """Whether any of these is complex, or is a list of such. Every operation asks, so real formulas come first."""
    for value in values:
        if isinstance(value, _REAL):
            continue
        if isinstance(value, _COMPLEX) or (isinstance(value, _SEQUENCES) and is_complex(*value)):
            return True
        dtype = getattr(value, "dtype", None)
        if dtype is not None and (getattr(dtype, "kind", "") == "c" or getattr(dtype, "is_complex", False)):
            return True
    return False


def complex_form(name: str) -> Callable[..., Any]:
    if name not in COMPLEX_FORMS:
        raise UnsupportedError(f"{name} takes real formulas only. Apply it to z.real, z.imag or abs(z).")
    return COMPLEX_FORMS[name]


def whole_number(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    is_whole = hasattr(type(value), "__index__") or (isinstance(value, numbers.Real) and float(value).is_integer())
    try:
        number = int(value) if is_whole and not isinstance(value, bool) else None
    except (TypeError, ValueError):
        number = None
    if number is None or (least is not None and number < least):
        expected = "a whole number" if least is None else f"a whole number of at least {least}"
        raise ValidationError(f"{name} is {value!r}. Expected {expected}, known when the formula is built.")
    if most is not None and number > most:
        raise ValidationError(f"{name} is {number}, and the limit is {most}.")
    return operator.index(number)


def plain_number(value: Any) -> Any:
    """NumPy's scalars as Python's, which go with any framework. Anything else is returned as it is."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= 1):
        return (value if type(value) is np.ndarray else plain("A number in this formula", value)).item()
    return float(value) if isinstance(value, numbers.Real) else value


def scalar(value: Any, beside_integers: bool) -> Term:
    """A number or 0-d array. It keeps an integer type only beside indices, which must stay exact."""
    if isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= 1 and not is_torch_compiling():
        term = scalar(plain("A number in this formula", value).item(), beside_integers)
        term.origin = value
        return term
    value = plain_number(value)
    if isinstance(value, bool):
        if is_torch_compiling():
            # Dynamo decides `formula == n` by itself once n varies. An error makes it run this code eagerly.
            raise ValidationError(
                "Under torch.compile, compare with a changing number n as kf.eq(f, n) or kf.ne(f, n)."
            )
        return Term("const", (), int(value), 1, "bool")
    if isinstance(value, int) and beside_integers and abs(value) < 2**63:
        return Term("number", (), value, 1, "int32") if abs(value) < 2**31 else Term("const", (), value, 1, "int64")
    if isinstance(value, int) and abs(value) >= 2**1023:
        raise ValidationError(
            "An integer in this formula is too large for any float. Write float('inf') if that is meant."
        )
    if isinstance(value, int | float):
        return Term("number", (), value, 1, "float")
    framework = framework_of(value)
    if framework is not None and framework is not NUMPY and tuple(value.shape) in ((), (1,)):
        dtype = framework.dtype(value)
        if dtype == "bool":
            return apply("ne", Term("scalar", (), value, 1, "int32"), Term("const", (), 0, 1, "int32"))
        exact = "int64" if dtype.endswith("int64") else "int32"
        return Term(
            "scalar", (), value, 1, exact if beside_integers and "int" in dtype and dtype != "uint32" else "float"
        )
    if isinstance(value, _COMPLEX):
        raise UnsupportedError("A weight or condition must be real. Use z.real, z.imag or abs(z).")
    what = f"An array of shape {tuple(value.shape)}" if framework else f"A {type(value).__name__}"
    raise ValidationError(
        f"{what} cannot appear in a formula as it is. Expected a formula, a real number or a 0-d array. "
        "Wrap an array in kf.Vi (one row for each i), kf.Vj (one for each j) or kf.Param (the same for all pairs)."
    )


def as_kind(term: Term, kind: str) -> Term:
    return term if term.kind == kind else Term("cast", (term,), None, term.dim, kind)


def common_dim(what: str, terms: Sequence[Term]) -> int:
    dim = max([term.dim for term in terms])
    for term in terms:
        if term.dim != 1 and term.dim != dim:
            widths = " and ".join([str(each.dim) for each in terms])
            raise ValidationError(
                f"{what} got formulas of widths {widths}. Expected equal widths, or width 1, which broadcasts. "
                "A variable's width is the last axis of its array."
            )
    return dim


def _common_kind(terms: Sequence[Term]) -> str:
    return _KINDS[max([_KINDS.index(term.kind) for term in terms])]


def condition(what: str, term: Term) -> Term:
    if term.kind == "bool":
        return term
    leaf = term.args[0] if term.op == "cast" else term
    while leaf.op in ("swap", "slice"):
        leaf = leaf.args[0]
    if leaf.op == "name":
        term = requiring(term, "booleans", what)
    elif leaf.kind != "bool" and (leaf.op != "array" or leaf.attr.dtype != "bool"):
        raise ValidationError(
            f"{what} needs a condition, such as x < y, or booleans, but got a formula of numbers. "
            "Write f != 0 to test one."
        )
    return apply("ne", term, Term("const", (), 0, 1, "int32"))


def requiring(term: Term, *requirement: Any) -> Term:
    """Mark a term, so that `intent.py` checks its arrays in each call."""
    return Term("requires", (term,), requirement, term.dim, term.kind)


def apply(op: str, *args: Term) -> Term:
    """A primitive, with its arguments brought to one kind."""
    dim = sum([arg.dim for arg in args]) if op == "cat" else common_dim(op, args)
    if op in ("and", "or", "not"):
        return Term(op, tuple([condition("Each of &, | and ~", arg) for arg in args]), None, dim, "bool")
    if op == "where":
        kind = _common_kind(args[1:])
        return Term(op, (condition("where", args[0]), as_kind(args[1], kind), as_kind(args[2], kind)), None, dim, kind)
    kind = _common_kind(args)
    if kind != "float":
        if op in ("floor", "ceil"):
            return args[0]
        if op in _PICKING:
            kind = "int32" if kind == "bool" and op != "cat" else kind
        else:
            # 64 bits, so that i * j cannot overflow.
            kind = "int64" if op in _EXACT_ON_INTEGERS else "float"
    return Term(op, tuple([as_kind(arg, kind) for arg in args]), None, dim, "bool" if op in _COMPARISONS else kind)


def countable(term: Term) -> Term:
    """A term that can be added up. Conditions become counts, and no sum of integers overflows."""
    return as_kind(term, {"bool": "int32", "int32": "int64"}.get(term.kind, term.kind))


def ordered(term: Term) -> Term:
    return as_kind(term, "int32") if term.kind == "bool" else term
