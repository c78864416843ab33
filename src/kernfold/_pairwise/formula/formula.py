"""`Formula`: its operators. `reductions` and `functions` have the rest of its methods."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kernfold._core import options
from kernfold._core.errors import OperandError, ValidationError
from kernfold._core.ir.graph import whole_power
from kernfold._core.options import overrides_of
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.compiled import run
from kernfold._pairwise.formula.edges import binned
from kernfold._pairwise.formula.printing import text
from kernfold._pairwise.formula.ranges import Ranges, checked_ranges
from kernfold._pairwise.formula.reductions import SELECTIONS, Reductions, checked_axis
from kernfold._pairwise.formula.tape import Spec, Variable
from kernfold._pairwise.formula.terms import Term, complex_form, is_complex, plain_number, whole_number
from kernfold._pairwise.passes.arithmetic import MAX_HALF_POWER

# From PyTorch's name for an operator to our primitive, and whether its arguments come in the other order.
_TENSOR_OPERATORS = {
    **{name: (name, False) for name in ("add", "sub", "mul", "div", "pow", "lt", "le", "eq", "ne", "and", "or")},
    **{f"r{name}": (name, True) for name in ("sub", "div", "pow")},
    **{f"bitwise_{name}": (name, False) for name in ("and", "or")},
    "truediv": ("div", False),
    **{"mod": ("%", False), "remainder": ("%", False), "rmod": ("%", True)},
    "gt": ("lt", True),
    "ge": ("le", True),
}
# The same for NumPy, whose scalars call these functions for their operators.
_UFUNC_OPERATORS = {
    **{"add": ("add", False), "bitwise_and": ("and", False), "bitwise_or": ("or", False)},
    **{"subtract": ("sub", False), "multiply": ("mul", False), "divide": ("div", False), "power": ("pow", False)},
    **{"less": ("lt", False), "less_equal": ("le", False), "greater": ("lt", True), "greater_equal": ("le", True)},
    **{"equal": ("eq", False), "not_equal": ("ne", False), "remainder": ("%", False)},
}
_OUR_NAMES = {"absolute": "abs", "ceil": "ceiling", "clip": "clamp"}


def _wrong_library(library: str, name: str) -> OperandError:
    if name in ("matmul", "rmatmul"):
        return OperandError("A formula must be on the left of @. For b @ f, write f.T @ b, with b's columns.")
    ours = _OUR_NAMES.get(name, name.replace("arc", "a"))
    advice = f"Write f.{ours}(...)" if hasattr(Reductions, ours) else f"Write kf.{ours}"
    advice = advice if hasattr(Formula, ours) else "Use kernfold's functions"
    return OperandError(f"{library}'s {name} takes arrays, and a formula is not one. {advice}, or evaluate() it first.")


def terms_of(*values: Any) -> list[Term]:
    """Formulas and numbers, as terms that will meet in one operation."""
    kinds = [value._term.kind for value in values if isinstance(value, Formula)]
    integers = len(kinds) > 0 and "float" not in kinds
    return [value._term if isinstance(value, Formula) else terms.scalar(value, integers) for value in values]


def primitive(op: str, *values: Any) -> Formula:
    if is_complex(*values):
        return complex_form(op)(*values)
    if op == "%":
        return primitive("mod", *values, fixed(0))
    return Formula(terms.apply(op, *terms_of(*values)))


def fixed(number: float) -> Formula:
    """A number that is compiled into the kernel."""
    kind = "float" if isinstance(number, float) or abs(number) >= 2**63 else "int32" if abs(number) < 2**31 else "int64"
    # As text, because NaN and the two zeros do not compare as cache keys must.
    return Formula(Term("const", (), repr(number), 1, kind))


def check_is_matrix(dim: int) -> None:
    if dim != 1:
        raise ValidationError(f"@ needs a formula of width 1, but this one has {dim}. Sum its components first.")


def _operator(op: str, reflected: bool = False) -> Callable[[Formula, Any], Formula]:
    return lambda self, other: primitive(op, other, self) if reflected else primitive(op, self, other)


class Formula(Reductions):
    """A vector of `dim` components for each pair (i, j). Nothing is computed until it is reduced or evaluated.

    Build one from `Vi`, `Vj` and `Param`, with Python's operators and kernfold's functions. A width of 1 broadcasts.
    `sum` describes the arguments that all reductions share. Shapes are given for over="j", and with over="i" a result
    has N rows in place of M. If the formula has named variables, a reduction returns a `ReductionExpr`.
    """

    def __init__(self, term: Term) -> None:
        self._term = term

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Formula]: ...

    @property
    def dim(self) -> int:
        """The number of components."""
        return self._term.dim

    @property
    def T(self) -> Formula:  # noqa: N802
        """The formula with i and j exchanged."""
        return Formula(Term("swap", (self._term,), None, self.dim, self._term.kind))

    @property
    def real(self) -> Formula:
        """The real part, which is the formula itself."""
        return self

    @property
    def imag(self) -> Formula:
        """The imaginary part, which is 0 in each of the `dim` components."""
        return primitive("cat", *[fixed(0.0)] * self.dim)

    def __reduce__(self) -> tuple[Any, ...]:
        return terms.rebuilt, (terms.in_order(self._term), Formula, self._term)

    def __repr__(self) -> str:
        return text(self._term)

    def _spelled(self, name: str, args: tuple[Any, ...]) -> Formula:
        """The same formula, which prints as name(*args)."""
        term = self._term
        if not term.args or any([isinstance(arg, Formula) and arg._term is term for arg in args]):
            return self
        return Formula(Term(term.op, term.args, term.attr, term.dim, term.kind, (name, args)))

    def __bool__(self) -> bool:
        raise ValidationError(
            "A formula has no truth value. Use &, | and ~ in place of and, or and not, and kf.where in place of if."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise ValidationError(
            "A formula is not an array. Use kernfold's functions on it, then reduce it or call evaluate()."
        )

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __and__, __rand__ = _operator("and"), _operator("and", reflected=True)
    __or__, __ror__ = _operator("or"), _operator("or", reflected=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __rpow__ = _operator("pow", reflected=True)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch.compile sends here each operator between a formula and a tensor, always with the tensor first."""
        if options.is_torch_compiling():
            from kernfold._pairwise.frameworks.torch_operator import has_swapped_operands, name_of

            name = name_of(function)
            if name == "matmul" and hasattr(args[0], "evaluate"):
                return args[0].__matmul__(args[1])
            if name == "matmul" and has_swapped_operands():
                return args[1].__matmul__(args[0])
        else:
            name = function.__name__.strip("_")
        if name not in _TENSOR_OPERATORS or len(args) != 2 or kwargs:
            raise _wrong_library("PyTorch", name)
        op, reflected = _TENSOR_OPERATORS[name]
        return primitive(op, args[1], args[0]) if reflected else primitive(op, *args)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if ufunc.__name__ not in _UFUNC_OPERATORS or method != "__call__" or kwargs:
            raise _wrong_library("NumPy", ufunc.__name__)
        op, reflected = _UFUNC_OPERATORS[ufunc.__name__]
        return primitive(op, *args[:: -1 if reflected else 1])

    def __rmatmul__(self, b: Any) -> Any:
        raise _wrong_library("Python", "matmul")

    def __neg__(self) -> Formula:
        return primitive("neg", self)

    def __pos__(self) -> Formula:
        return self

    def __abs__(self) -> Formula:
        return primitive("abs", self)

    def __invert__(self) -> Formula:
        return primitive("not", self)

    def __pow__(self, exponent: Any) -> Formula:
        if is_complex(exponent):
            return primitive("pow", self, exponent)
        return self._power(exponent)._spelled("pow", (self, exponent))

    def _power(self, exponent: Any) -> Formula:
        exponent = plain_number(exponent)
        if isinstance(exponent, Formula) and exponent._term.op == "const":
            exponent = float(exponent._term.attr)
        if not isinstance(exponent, int | float) or not abs(exponent) < 2**31:
            return primitive("pow", self, exponent)
        if abs(exponent) == 0.5:
            return self.sqrt() if exponent > 0 else self.rsqrt()
        if exponent != math.floor(exponent):
            is_half = abs(exponent) < MAX_HALF_POWER and 2 * exponent == math.floor(2 * exponent)
            # Dynamo fixes a changing number only if it passes through an integer.
            return primitive("pow", self, fixed(operator.index(int(2 * exponent)) / 2) if is_half else exponent)
        if exponent == 0 or -(2**24) < exponent < -1:
            return primitive("pow", self, fixed(float(exponent)))
        # A higher power of an index may not fit in 64 bits, so as a result it is a float.
        base = self if 0 < exponent <= 2 else Formula(terms.as_kind(self._term, "float"))
        power = whole_power(base, abs(operator.index(int(exponent))))
        return power if exponent > 0 else fixed(1.0) / power

    def __getitem__(self, key: Any) -> Formula:
        """One component, or a slice of them."""
        if isinstance(key, slice):
            ends = [
                end if end is None else whole_number("A slice's bound", end) for end in (key.start, key.stop, key.step)
            ]
            picked = range(self.dim)[ends[0] : ends[1] : ends[2]] if ends[2] != 0 else range(0)
            if len(picked) == 0:
                raise ValidationError(f"The slice {key} takes none of this formula's {self.dim} components.")
            if picked.step != 1:
                return primitive("cat", *self._each(picked))
            return Formula(Term("slice", (self._term,), picked.start, len(picked), self._term.kind))
        at = whole_number("A formula's index", key)
        if not -self.dim <= at < self.dim:
            raise ValidationError(
                f"There is no component {at} in a formula of {self.dim}. Expected 0 to {self.dim - 1}."
            )
        return Formula(Term("slice", (self._term,), at % self.dim, 1, self._term.kind))

    def __iter__(self) -> Iterator[Formula]:
        return iter(self._each(range(self.dim)))

    def _each(self, positions: range) -> list[Formula]:
        terms.check_operations(len(positions), f"Taking {len(positions)} components one by one needs")
        return [self[at] for at in positions]

    def __matmul__(self, b: Any) -> Any:
        """Σ_j f(i, j) · b[j], for a formula of width 1: (..., M, E) for b (..., N, E), and (..., M) for b (N,)."""
        if is_complex(b):
            return complex_form("matmul")(self, b)
        check_is_matrix(self.dim)
        if isinstance(b, Formula):
            return (self * b).sum(over="j")
        variable = Variable(b, "j")
        product = terms.apply("mul", self._term, Term("array", (), variable, variable.dim, "float"))
        return run(Spec(product, "sum", "j", drop_last_axis=variable.source.ndim == 1))

    def _fold(self, *arguments: Any, **keywords: Any) -> Any:
        return run(self._spec(*arguments, **keywords))

    def _spec(
        self,
        reduction: str,
        over: Any,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
        wanted: tuple[int, ...] = (0,),
        weight: Any = None,
        k: int = 0,
        tolerance: float | None = None,
    ) -> Spec:
        term = self._term
        if reduction in SELECTIONS:
            term = terms.ordered(term)
        else:
            term = terms.countable(term) if reduction == "sum" else terms.as_kind(term, "float")
        weight = None if weight is None else terms.as_kind(terms_of(weight)[0], "float")
        where = None if where is None else terms.condition("where=", terms_of(where)[0])
        terms.common_dim(reduction, [each for each in (term, weight, where) if each is not None])
        over, overrides = checked_axis("over", over), overrides_of(backend, config, tolerance)
        return Spec(term, reduction, over, weight, where, k, wanted, overrides, ranges=checked_ranges(ranges))

    def _binned(self, edges: Any, weight: Any, where: Any) -> tuple[Formula, Formula]:
        weight, where = [None if each is None else terms_of(each)[0] for each in (weight, where)]
        term, keep = binned(self._term, edges, weight, where)
        return Formula(term), Formula(keep)

    def _as_condition(self, where: Any) -> tuple[Formula, Formula]:
        """What `pairs` counts, and where."""
        keep = terms.condition("pairs", self._term)
        keep = keep if where is None else terms.apply("and", keep, terms.condition("where=", terms_of(where)[0]))
        if keep.dim != 1:
            raise ValidationError(
                f"pairs needs a condition of width 1, but got {keep.dim}. Join the components with & or |."
            )
        return fixed(1.0), Formula(keep)

    def _components(self, op: str, combine: str, keywords: Mapping[str, Any]) -> Formula:
        if any([value is not None for value in keywords.values()]):
            raise ValidationError(
                "where=, ranges=, tolerance=, backend= and config= apply to a reduction over pairs. "
                'Add over="i" or over="j".'
            )
        if combine == "mul":
            first, *rest = Formula(terms.as_kind(self._term, "float"))
            return math.prod(rest, start=first)
        term = terms.countable(self._term) if combine == "add" else terms.ordered(self._term)
        return Formula(Term(op, (term,), combine, 1, "int32" if op == "first_best" else term.kind))

    def evaluate(self, backend: str | None = None, *, config: Mapping[str, int] | None = None) -> Any:
        """Compute the values without reducing them. `backend` and `config` are as in `sum`.

        They are (..., M, dim) if they depend on i alone, (..., N, dim) if on j alone, and else (..., M, N, dim).
        """
        return run(Spec(self._term, "evaluate", overrides=overrides_of(backend, config)))
