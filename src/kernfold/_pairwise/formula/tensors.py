"""Functions that read a formula's components as a matrix, a tensor or a sequence. Tensors are row-major."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._pairwise.formula.formula import Formula, fixed
from kernfold._pairwise.formula.functions import as_formula, cat, dot, exp, floor, log, method, sqnorm, square, where
from kernfold._pairwise.formula.terms import Term, check_operations, requiring, whole_number

# A contraction lists the positions of one pair's products while the formula is built, so their number is limited.
_MAX_PRODUCTS = 10_000_000


def _total(formulas: Sequence[Formula]) -> Formula:
    return sum(formulas[1:], formulas[0])


def _rows(what: str, matrix: Formula, count: int | None = None, length: int | None = None) -> list[Formula]:
    """The rows of a matrix, of which either the count or the length is given."""
    given = count or length or 1
    if matrix.dim % given:
        raise ValidationError(
            f"{what} got a matrix of {matrix.dim} components and a vector of {given}. Expected a multiple of {given}."
        )
    length = length or matrix.dim // given
    check_operations(matrix.dim // length, f"{what} of {matrix.dim // length} rows needs")
    return [matrix[start : start + length] for start in range(0, matrix.dim, length)]


def _flat(what: str, matrix: Any, rows: int | None, columns: int | None) -> Formula:
    """A `Param` with the shape of such a matrix would be read as a batch, so it is refused."""
    return Formula(requiring(as_formula(matrix)._term, "flat", what, rows, columns))


def _single(what: str, value: Any) -> Formula:
    formula = as_formula(value)
    if formula.dim != 1:
        raise ValidationError(f"{what} has {formula.dim} components. Expected 1.")
    return formula


@method
def matvecmult(matrix: Any, vector: Any) -> Formula:
    """A row-major `matrix` of width n · p times a `vector` of width p. The result has width n."""
    vector = as_formula(vector)
    matrix = _flat("matvecmult", matrix, None, vector.dim)
    return cat([dot(row, vector) for row in _rows("matvecmult", matrix, length=vector.dim)])


@method
def vecmatmult(vector: Any, matrix: Any) -> Formula:
    """A `vector` of width n times a row-major `matrix` of width n · p. The result has width p."""
    vector = as_formula(vector)
    matrix = _flat("vecmatmult", matrix, vector.dim, None)
    return _total([vector[at] * row for at, row in enumerate(_rows("vecmatmult", matrix, vector.dim))])


@method
def tensorprod(f: Any, g: Any) -> Formula:
    """The outer product, of width f.dim · g.dim: component a · g.dim + b is f[a] · g[b]."""
    g = as_formula(g)
    return cat([component * g for component in as_formula(f)])


@method
def cross(f: Any, g: Any) -> Formula:
    """The cross product of two formulas of width 3. It has width 3."""
    f, g = as_formula(f), as_formula(g)
    if f.dim != 3 or g.dim != 3:
        raise ValidationError(
            f"cross got formulas of widths {f.dim} and {g.dim}. Expected 3 and 3. "
            "In a plane, write f[0] * g[1] - f[1] * g[0]."
        )
    return cat([f[a] * g[b] - f[b] * g[a] for a, b in ((1, 2), (2, 0), (0, 1))])


@method
def weightedsqnorm(f: Any, weights: Any) -> Formula:
    """fᵀ W f, of width 1, for f of width D. `weights` is W: a number, a diagonal of width D or a matrix of width D²."""
    f, weights = as_formula(f), as_formula(weights)
    if weights.dim not in (1, f.dim, f.dim**2):
        raise ValidationError(
            f"The weights have {weights.dim} components for a vector of {f.dim}. Expected 1, {f.dim} or {f.dim**2}."
        )
    if weights.dim == 1:
        return weights * sqnorm(f)
    if weights.dim == f.dim:
        return dot(f, _flat("A weighted norm", weights, f.dim, f.dim) * f)
    return dot(f, matvecmult(weights, f))


@method
def weightedsqdist(f: Any, g: Any, weights: Any) -> Formula:
    """The squared Mahalanobis distance (f - g)ᵀ W (f - g), of width 1. `weights` is W, as in `weightedsqnorm`."""
    return weightedsqnorm(as_formula(f) - g, weights)


@method
def one_hot(f: Any, dim: int) -> Formula:
    """A formula of width `dim` that is 1 at the position nearest to f, which has width 1, and 0 elsewhere."""
    positions = Formula(Term("iota", (), None, whole_number("dim", dim, 1), "int32"))
    return (floor(_single("one_hot's argument", f) + fixed(0.5)) == positions) * fixed(1.0)


def _numbers(name: str, values: Any, least: int) -> list[int]:
    return [whole_number(name, value, least) for value in (values if hasattr(values, "__len__") else [values])]


def _positions(f: Formula, shape: Any) -> Any:
    shape = _numbers("A tensor's length", shape, 1)
    if math.prod(shape) != f.dim:
        raise ValidationError(f"The shape {tuple(shape)} does not fit a formula of {f.dim} components.")
    _check_products(f.dim)
    return np.arange(f.dim).reshape(shape)


def _check_products(count: int) -> None:
    if count > _MAX_PRODUCTS:
        raise ValidationError(f"This contraction has {count} products for each pair. The limit is {_MAX_PRODUCTS}.")


def _picked(f: Formula, positions: Sequence[int]) -> Formula:
    """The components at these positions, as few slices as possible."""
    if len(set(positions)) == 1:
        return f[positions[0]]
    starts = [at for at, position in enumerate(positions) if at == 0 or position != positions[at - 1] + 1]
    return cat(
        [f[positions[a] : positions[b - 1] + 1] for a, b in zip(starts, [*starts[1:], len(positions)], strict=True)]
    )


@method
def tensordot(f: Any, g: Any, f_shape: Any, g_shape: Any, f_axes: Any, g_axes: Any, permutation: Any = None) -> Formula:
    """NumPy's tensordot of f and g, read as row-major tensors of `f_shape` and `g_shape`, over `f_axes` and `g_axes`.

    Axis a of that result moves to place permutation[a], and the result is flattened into components again.
    """
    f, g = as_formula(f), as_formula(g)
    left, right = _positions(f, f_shape), _positions(g, g_shape)
    f_axes, g_axes = _numbers("An axis", f_axes, 0), _numbers("An axis", g_axes, 0)
    lengths = [
        [side.shape[axis] for axis in set_ if axis < side.ndim] for side, set_ in ((left, f_axes), (right, g_axes))
    ]
    count = len(f_axes)
    if lengths[0] != lengths[1] or {len(lengths[0]), len(set(f_axes)), len(g_axes), len(set(g_axes))} != {count}:
        raise ValidationError(
            f"The axes {f_axes} of {left.shape} and {g_axes} of {right.shape} do not match. "
            "Expected distinct axes of equal lengths."
        )
    # Both become (summed axes, f's other axes, g's other axes), and hold positions of components.
    left, right = np.moveaxis(left, f_axes, range(count)), np.moveaxis(right, g_axes, range(count))
    left, right = np.broadcast_arrays(
        left.reshape(left.shape + (1,) * (right.ndim - count)),
        right.reshape(right.shape[:count] + (1,) * (left.ndim - count) + right.shape[count:]),
    )
    _check_products(left.size)
    kept = list(range(left.ndim - count))
    places = kept if permutation is None else _numbers("An axis", permutation, 0)
    if sorted(places) != kept:
        raise ValidationError(f"permutation is {places}. Expected an order of the result's axes, {kept}.")
    moved = [count + axis for axis in kept], [count + place for place in places]
    left, right = (np.moveaxis(side, *moved).reshape(math.prod(lengths[0]), -1) for side in (left, right))
    slices = sum(np.count_nonzero(np.diff(side[np.ptp(side, axis=1) > 0]) != 1) for side in (left, right))
    check_operations(len(left) + int(slices), "This contraction needs")
    pairs = zip(left.tolist(), right.tolist(), strict=True)
    return _total([_picked(f, ours) * _picked(g, theirs) for ours, theirs in pairs])


@method
def kron(f: Any, g: Any, f_shape: Any, g_shape: Any) -> Formula:
    """NumPy's kron of f and g, read as tensors of `f_shape` and `g_shape` of one rank. Its width is f.dim · g.dim."""
    rank, other = np.size(f_shape), np.size(g_shape)
    if rank != other:
        raise ValidationError(f"kron got shapes of {rank} and {other} axes. Put lengths of 1 in front of the shorter.")
    return tensordot(f, g, f_shape, g_shape, (), (), [*range(0, 2 * rank, 2), *range(1, 2 * rank, 2)])


@method
def bspline(knots: Any, x: Any, k: int = 0) -> Formula:
    """The knots.dim - k - 1 B-splines of degree k on ascending knots, at x. Each is 0 from its last knot on."""
    knots, x, k = as_formula(knots), _single("bspline's x", x), whole_number("k", k, 0)
    if knots.dim < k + 2:
        raise ValidationError(f"bspline got {knots.dim} knots. Degree {k} needs at least {k + 2}.")
    splines = where(x == x, (knots[:-1] <= x) & (x < knots[1:]), x)  # noqa: PLR0124 - NaN stays NaN
    for degree in range(1, k + 1):
        first, last = knots[:-degree], knots[degree:]
        rise = where(first < last, (x - first) / (last - first), fixed(0))
        splines = rise[:-1] * splines[:-1] + (fixed(1) - rise[1:]) * splines[1:]
    return splines


@method
def softdtw_sqdist(f: Any, g: Any, gamma: Any) -> Formula:
    """The soft-DTW distance, of width 1, between the components of f and of g: squared costs, smoothed by `gamma`."""
    f, g, gamma = as_formula(f), as_formula(g), _single("gamma", gamma)
    check_operations(3 * f.dim * g.dim, f"softdtw_sqdist of {f.dim} and {g.dim} components needs")
    others, above = list(g), list[Formula]()
    for value in f:
        row: list[Formula] = []
        for at, other in enumerate(others):
            paths = above[max(at - 1, 0) : at + 1] + row[-1:]
            cost = square(value - other)
            row.append(cost + _soft_minimum(paths, gamma) if paths else cost)
        above = row
    return above[-1]


def _soft_minimum(values: Sequence[Formula], gamma: Formula) -> Formula:
    if len(values) == 1:
        return values[0]
    joined = cat(values)
    least = Formula(Term("frozen", (joined.min()._term,), None, 1, joined._term.kind))
    return least - gamma * log(exp((least - joined) / gamma).sum())
