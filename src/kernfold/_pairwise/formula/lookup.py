"""`lookup`, which reads a table at the indices of a pair. torch.compile traces this file."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any, cast

from kernfold._core.errors import ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.call import complex_parts
from kernfold._pairwise.formula.complex import ComplexFormula
from kernfold._pairwise.formula.formula import Formula, fixed, primitive
from kernfold._pairwise.formula.tape import Variable
from kernfold._pairwise.formula.terms import Term, is_complex


class _Table(Variable):
    """A parameter whose components are all the entries of an array. It has no batch axes."""

    def __init__(self, table: Any) -> None:
        if is_listed := is_torch_compiling() and isinstance(table, list | tuple):
            torch = sys.modules["torch"]  # Dynamo cannot follow a list into NumPy.
            table = torch.as_tensor(table, dtype=torch.float64)
        super().__init__(table, "", "table", weak=is_listed)
        self.lengths = tuple([operator.index(length) for length in self.source.shape])
        self.dim = math.prod(self.lengths)
        self.shape = (self.dim,)

    @property
    def array(self) -> AnyArray:
        return self.source.reshape(-1)

    def as_it_is_now(self) -> Variable:
        now = self if self.foreign or self.weak else _Table(self.given)
        if now.lengths != self.lengths:
            raise ValidationError(
                f"A table had shape {self.lengths} when the formula was built, and now has {now.lengths}. "
                "Build the formula again."
            )
        return now


def lookup(table: Any, *indices: Any) -> Formula:
    """`table[a, b, ...]`, for formulas of integers. A pair takes the same time whatever the table's size.

    Parameters
    ----------
    table : array (A, B, ...) or (A, B, ..., D), or formula
        It has an axis for each index, and may have one more, which gives the result's D components. It has a gradient.
        A formula, such as a named `Param`, is a table of one axis. Integers and booleans are read as floats.
    *indices : formulas of width 1, or integers
        They are made from integer arrays, `index`, conditions, or `floor` and its like. Where one is negative or past
        the end of its axis, the result is NaN.

    Examples
    --------
    >>> import kernfold as kf
    >>> strengths, species = [[1.0, 1.5], [1.5, 0.5]], [0, 1, 1]
    >>> kf.lookup(strengths, kf.Vi(species), kf.Vj(species)).sum(over="j").tolist()
    [[4.0], [2.5], [2.5]]
    """
    if is_complex(*indices):
        raise ValidationError("lookup got a complex index. Expected formulas of integers.")
    if is_complex(table):
        parts = (table.real, table.imag) if isinstance(table, ComplexFormula) else complex_parts(table)
        return cast("Formula", ComplexFormula(*[lookup(part, *indices) for part in parts]))
    shape: tuple[int, ...]
    if isinstance(table, Formula):
        entries, shape = terms.as_kind(table._term, "float"), (table.dim,)
    else:
        variable = _Table(table)
        entries, shape = Term("array", (), variable, variable.dim, "float"), variable.lengths
    if not indices or len(shape) - len(indices) not in (0, 1) or 0 in shape:
        raise ValidationError(
            f"lookup got {len(indices)} indices for a table of shape {shape}. "
            "Expected a table with entries, and an index for each axis or for all but the last."
        )
    places = [_index(each) for each in indices]
    if len(shape) == len(places):
        return Formula(Term("lookup", (entries, *places), shape, 1, "float"))
    terms.check_operations(2 * shape[-1], f"A lookup of {shape[-1]} components needs")
    components = [Term("lookup", (entries, *places, fixed(at)._term), shape, 1, "float") for at in range(shape[-1])]
    return primitive("cat", *[Formula(each) for each in components])._spelled("lookup", (table, *indices))


def _index(value: Any) -> Term:
    if isinstance(terms.plain_number(value), float):
        raise ValidationError(f"lookup got the index {value!r}. Expected an integer, or a formula of integers.")
    term = terms.ordered(value._term if isinstance(value, Formula) else terms.scalar(value, beside_integers=True))
    if term.dim != 1:
        raise ValidationError(f"lookup got an index of width {term.dim}. Expected width 1, so pass each component.")
    return term
