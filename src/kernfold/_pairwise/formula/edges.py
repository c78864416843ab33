"""The edges of a histogram, and the formula that bins by them. torch.compile traces this file."""

from __future__ import annotations

import contextlib
import math
import sys
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.arrays import AnyArray, NumpyArray
from kernfold._pairwise.formula import terms
from kernfold._pairwise.formula.tape import SHORT, Variable
from kernfold._pairwise.formula.terms import Term
from kernfold._pairwise.formula.whole import INT64
from kernfold._pairwise.frameworks.base import NUMPY, Framework

_EXPECTED = "Expected at least two real numbers along one axis, such as np.linspace(low, high, bins + 1)."


class Edges(Variable):
    """They follow the formula's arrays in dtype and device. Those that can be read are checked, and copied."""

    def __init__(self, edges: Any) -> None:
        if is_torch_compiling() and isinstance(edges, list | tuple | range | np.ndarray):
            torch = sys.modules["torch"]  # Dynamo cannot follow a list into NumPy.
            edges = list(edges) if isinstance(edges, range) else edges
            plain = torch.as_tensor(edges)
            edges = torch.as_tensor(edges, dtype=torch.float64) if plain.is_floating_point() else plain
        if isinstance(edges, int | float | terms.Real) or terms.is_complex(edges):
            raise ValidationError(f"histogram got a value of type {type(edges).__name__} for its edges. {_EXPECTED}")
        super().__init__(edges, "", "edges", weak=True)
        if self.source.ndim != 1 or self.dim < 2:
            raise ValidationError(f"histogram got edges of shape {tuple(self.source.shape)}. {_EXPECTED}")
        self._is_checked, self.is_even = not is_torch_compiling() and self.framework.is_readable(self.source), False
        self.for_integers: list[int] | None = None
        if self._is_checked:
            source = self.framework.cast(self.source, "float32") if self.dtype == "bfloat16" else self.source
            _check_order(values := np.array(self.framework.to_numpy(source)))
            super().__init__(floats := values.astype("float64"), "", "edges", weak=True)
            self.foreign = True
            self.is_even, self.for_integers = _is_even(floats), _for_integers(values, floats)

    def as_it_is_now(self) -> Variable:
        return self

    def cast(self, dtype: str) -> AnyArray:
        """Round so that each value stays in its bin: the last edge down, and the others up."""
        xp, rounded = self.framework.namespace, super().cast(dtype)
        if self.dtype != "float64":
            return rounded
        given, rounded = self.framework.detach(self.source), self.framework.detach(rounded)
        infinity = xp.full_like(rounded, math.inf)
        with np.errstate(all="ignore") if self.framework is NUMPY else contextlib.nullcontext():
            up = xp.where(rounded < given, xp.nextafter(rounded, infinity), rounded)
            down = xp.where(rounded > given, xp.nextafter(rounded, -infinity), rounded)
        return xp.concatenate([up[:-1], down[-1:]])

    def marked(self, result: Any, framework: Framework) -> AnyArray:
        """Unsorted edges that are traced cannot raise. The sums become NaN, and counts the least integer."""
        if self._is_checked:
            return result
        xp, dtype, edges = framework.namespace, framework.dtype(result), framework.adopt(self.source, result)
        is_sorted = (edges[:-1] <= edges[1:]).all()
        if dtype.startswith("int"):
            return xp.where(is_sorted, result, -(2 ** (int(dtype[3:]) - 1)))
        # A product, so that derivatives are NaN too.
        return result * framework.cast(xp.where(is_sorted, 1.0, math.nan), dtype)


def _check_order(edges: NumpyArray) -> None:
    for at in np.flatnonzero(~(edges[:-1] <= edges[1:]))[:1]:
        raise ValidationError(
            f"histogram's edges are not sorted: edges[{at}] is {edges[at]} and edges[{at + 1}] is {edges[at + 1]}. "
            "Expected numbers that never decrease, so sort them."
        )


def _is_even(edges: NumpyArray) -> bool:
    """Whether they lie within a quarter of a bin of equal steps, even with the rounding errors of float32."""
    if not (largest := np.abs(edges).max()) < 1e30:
        return False
    steps, width = np.linspace(edges[0], edges[-1], len(edges), retstep=True)
    return bool(np.abs(edges - steps).max() + largest * 2.0**-20 + 1e-30 < width / 4)


def _for_integers(edges: NumpyArray, floats: NumpyArray) -> list[int] | None:
    """Edges of int64 that bin integers alike. None if float32 does that too, or if a finite edge is out of range."""
    if not SHORT <= np.abs(floats).max(initial=0, where=np.isfinite(floats)) < 2.0**63:
        return None
    *lefts, last = (min(max(edge, INT64[0]), INT64[1]) for edge in edges.tolist())
    return [*map(math.ceil, lefts), math.floor(last)]


def binned(f: Term, edges: Any, weight: Term | None, keep: Term | None) -> tuple[Term, Term]:
    """The formula whose sum is the histogram of f, and the condition on its pairs."""
    for name, term in (("a formula", f), ("a weight", weight), ("where=", keep)):
        if term is not None and term.dim != 1:
            raise ValidationError(f"histogram needs {name} of width 1, but got {term.dim}. Take one component.")
    variable, f = Edges(edges), terms.as_kind(f, "float")
    table, bins = Term("array", (), variable, variable.dim, "float"), variable.dim - 1
    if variable.for_integers is not None:
        integers = Term("array", (), Variable(variable.for_integers, "", "edges", weak=True), variable.dim, "float")
        table, f = (
            Term("edges_of", (f, table, integers), None, table.dim, "float"),
            Term("in_int64", (f,), None, 1, "float"),
        )
    first, last = [Term("slice", (table,), at, 1, "float") for at in (0, bins)]
    inside = terms.apply("and", terms.apply("le", first, f), terms.apply("le", f, last))
    hit = terms.apply(
        "eq", Term("iota", (), None, bins, "int32"), Term("bin", (f, table), variable.is_even, 1, "int32")
    )
    if weight is not None:
        hit = terms.apply("where", hit, terms.as_kind(weight, "float"), Term("const", (), "0.0", 1, "float"))
    return hit, inside if keep is None else terms.apply("and", inside, terms.condition("where=", keep))
