"""The arguments of a transport, checked, and the problems between its two clouds."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import ConvergenceError, ValidationError
from kernfold._core.options import FLOAT_DTYPES, Overrides, overrides_of
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.call import prepare
from kernfold._pairwise.formula.formula import Formula, primitive
from kernfold._pairwise.formula.functions import sqdist
from kernfold._pairwise.formula.tape import PreparedCall, Spec, Tape, Variable
from kernfold._pairwise.formula.terms import plain_number, whole_number
from kernfold._pairwise.formula.variables import Param, Vi, Vj
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold._pairwise.linalg.columns import dot
from kernfold._pairwise.linalg.equation import MAX_ITER
from kernfold._pairwise.transport import derivatives, iteration
from kernfold._pairwise.transport.problem import Operands, mass_of, transport, whole
from kernfold._pairwise.transport.sampling import MAX_COORDINATES

Cost = Callable[[Formula, Formula], Formula]

_DEFAULT_MAX_ITER = 10_000
_FAR = 1e12
# The share by which the two masses may differ, for weights of 32 bits or more, and of 16.
_IMBALANCE, _IMBALANCE_OF_HALVES = 1e-4, 1e-2


class Clouds:
    """The arguments, checked. Weights and epsilon are columns with the whole batch, in float32 or float64."""

    def __init__(
        self,
        x: Any,
        y: Any,
        a: Any,
        b: Any,
        epsilon: Any,
        cost: Any,
        atol: Any,
        max_iter: Any,
        backend: Any,
        config: Any,
    ) -> None:
        if cost is not None and not callable(cost):
            raise ValidationError(f"cost is {cost!r}. Expected a function of two formulas, such as kf.sqdist.")
        if not isinstance(atol, numbers.Real) or not 0 < float(atol) < math.inf:
            raise ValidationError(f"atol is {atol!r}. Expected a positive number.")
        self.cost, self._atol = cost or sqdist, float(atol)
        self._max_iter = _DEFAULT_MAX_ITER if max_iter is None else min(whole_number("max_iter", max_iter, 1), MAX_ITER)
        clouds = Variable(x, "i", "x"), Variable(y, "j", "y")
        self.points, self._has_floats = [x, y], all(each.dtype in FLOAT_DTYPES for each in clouds)
        given = {"x": x, "y": y, "epsilon": _checked_epsilon(epsilon)}
        for name, weights, cloud in zip("ab", (a, b), clouds, strict=True):
            if cloud.shape[-2] == 0:
                raise ValidationError(f"{cloud.label} has no points, so there is nothing to transport.")
            given |= {} if weights is None else {name: _column(name, weights, cloud)}
        if cost is None and clouds[0].dim != clouds[1].dim:
            raise ValidationError(f"x has {clouds[0].dim} coordinates and y has {clouds[1].dim}. Expected the same.")
        self._call = call = self._together(given, clouds, overrides_of(backend, config))
        self.framework, self._dtype, xp = call.framework, call.dtype, call.framework.namespace
        arrays = {each.name: operand for each, operand in zip(call.variables, call.operands, strict=False)}

        self.weights, self._places = [], []
        for side, (name, own) in enumerate(zip("ab", "xy", strict=True)):
            points, length = arrays[own], call.shape[side - 2]
            if name in arrays:
                # A point without weight may be padding, and its costs must stay finite whatever it holds.
                points = xp.where((arrays[name] == 0) & ~(abs(points) < _FAR), 0, points)
            weights = arrays[name] if name in arrays else xp.zeros_like(points[..., :1]) + 1 / length
            self.weights.append(xp.broadcast_to(whole(self.framework, weights), (*call.shape[:-2], length, 1)))
            if clouds[side].dtype in FLOAT_DTYPES:
                self.points[side] = points
            # Those of one entry of the batch serve to stratify a sample.
            first = self.framework.gathered(self.framework.detach(points)).reshape(-1, points.shape[-1])
            self._places.append(first[:length, :MAX_COORDINATES])
        self.weights = list(self.framework.aligned([*self.weights, *arrays.values()])[:2])
        self.epsilon = xp.zeros_like(mass_of(self.weights[0])) + arrays["epsilon"][..., None]
        self.mass = self._checked_mass()
        # A small mass would make any plan pass.
        self.tolerance = self._atol / self.mass.clip(1, None)

    def _formula(self, rows: int, columns: int) -> Formula:
        formula = self.cost(Vi(self.points[rows]), Vj(self.points[columns]))
        if not isinstance(formula, Formula) or formula.dim != 1 or formula._term.named:
            raise ValidationError(f"cost gave {formula!r}. Expected a real formula of arrays, with one component.")
        if Tape(Spec(formula._term, "evaluate"), {}).axes != "ij":
            raise ValidationError(f"cost gave {formula!r}. Expected a formula of both points.")
        return formula

    def _together(self, given: Mapping[str, Any], clouds: Sequence[Variable], overrides: Overrides) -> PreparedCall:
        """A call that is never run. It finds the framework, dtype and batch of all the arrays, as for any formula."""
        named = {"x": Vi("x", clouds[0].dim), "y": Vj("y", clouds[1].dim), "a": Vi("a"), "b": Vj("b")}
        formula = primitive("cat", self._formula(0, 1), *(named.get(name, Param(name)) for name in given))
        return prepare(Spec(formula._term, "sum", "j"), given, overrides=overrides, as_floats=list(given))

    def _checked_mass(self) -> AnyArray:
        """The weights' sum. It is NaN where a trace hides a mistake, and so is all that follows from it."""
        framework, xp = self.framework, self.framework.namespace
        a, b, epsilon = map(framework.detach, (*self.weights, self.epsilon))
        masses, least = [mass_of(a), mass_of(b)], [xp.amin(each, axis=-2, keepdims=True) for each in (a, b)]
        are_valid = [(low >= 0) & (mass > 0) & (mass < np.inf) for low, mass in zip(least, masses, strict=True)]
        has_halves = any(each.dtype.endswith("float16") for each in self._call.variables if each.name in ("a", "b"))
        is_balanced = abs(masses[0] - masses[1]) <= (_IMBALANCE_OF_HALVES if has_halves else _IMBALANCE) * masses[0]
        is_positive = (epsilon > 0) & (epsilon < np.inf)
        is_right = are_valid[0] & are_valid[1] & is_balanced & is_positive
        if not framework.has_failed(is_right):
            return xp.where(is_right, masses[0], np.nan)
        for name, is_valid, low, mass in zip("ab", are_valid, least, masses, strict=True):
            if not is_valid.all():
                raise ValidationError(
                    f"The weights {name} have a least entry of {float(low[~is_valid][0]):g} and a sum of "
                    f"{float(mass[~is_valid][0]):g}. Expected finite weights, none negative and not all 0."
                )
        if not is_positive.all():
            raise ValidationError(f"epsilon is {float(epsilon.max()):g}. Expected a positive number.")
        first, second = (float(mass[~is_balanced][0]) for mass in masses)
        raise ValidationError(
            f"The weights are unbalanced: a sums to {first:g} and b to {second:g}. Expected equal sums, so divide each "
            "by its own. Weights that are left out sum to 1."
        )

    def superimpose(self) -> Any:
        """Move y onto the mean of x, if that changes no plan, and return what the value loses by it.

        The potentials between distant clouds would be too large for their last bits to settle the marginals.
        """
        if self.cost is not sqdist or not self._has_floats:
            return 0
        (x, y), (a, b) = self.points, self.weights
        centre, end = (self.framework.detach(dot(*each) / self.mass) for each in ((a, x), (b, y)))
        shift, self.points[1] = end - centre, y - end + centre
        first, second = dot(a, x - centre), dot(b, y - end)
        return (shift * (2 * (second - first) + shift * (mass_of(a) + mass_of(b)) / 2)).sum(axis=-1, keepdims=True)

    def solve(self, rows: int, columns: int) -> tuple[AnyArray, iteration.Solution, Callable[[], Any]]:
        """The value between two of the clouds, what the iteration found, and a function that gives the potentials."""
        framework, xp, mass = self.framework, self.framework.namespace, self.mass
        a, b = self.weights[rows], self.weights[columns]
        problem, operands = transport(self._formula(rows, columns), a, b, self.epsilon, self._call)
        a, b, epsilon = map(framework.detach, (a, b, self.epsilon))
        constant = [list(map(framework.detach, each)) for each in operands.of_softmins]
        is_launch_bound = framework.name != "JAX" and not framework.is_on_host(a)
        with np.errstate(all="ignore"):
            found = framework.compiled(iteration.solve)(
                iteration.Setting(problem, rows == columns, self.cost is sqdist, is_launch_bound),
                Operands((a / (mass_of(a) + 0 * mass), b / mass_of(b)), epsilon, constant, ()),
                [self._places[rows], self._places[columns]],
                self.tolerance,
                self._max_iter,
            )
        # That was the plan for a mass of 1.
        shift = epsilon * xp.log(mass)
        f, g, value = found.f - shift / 2, found.g - shift / 2, mass * (found.value - shift + epsilon * (mass - 1))
        potentials = functools.partial(derivatives.potentials, problem, operands, f, g)
        return derivatives.value(problem, operands, value, f, g), found, potentials

    def restored(self, array: AnyArray) -> AnyArray:
        return self.framework.cast(array, self._dtype)

    def failure(self, sides: tuple[int, int], found: iteration.Solution) -> ConvergenceError:
        error = float((found.error * self.mass).max())
        if not math.isfinite(float(found.value.max())):
            advice = "The points and costs must not be NaN, and some plan must have a finite cost."
        elif found.iterations >= self._max_iter:
            advice = "Raise max_iter, epsilon or atol. kf.sinkhorn gives the last iterate without raising."
        else:
            advice = f"Costs so much larger than epsilon lose the rest to rounding in {self.framework.dtype(found.f)}. "
            advice += "Raise epsilon or atol, or use float64."
        return ConvergenceError(
            f"The transport from {'xy'[sides[0]]} to {'xy'[sides[1]]} did not converge: after {int(found.iterations)} "
            f"of at most {self._max_iter} iterations, the marginals miss by {error:.2g} and atol is {self._atol:g}. "
            f"{advice}"
        )


def _checked_epsilon(epsilon: Any) -> Any:
    """A list follows the arrays in framework and dtype."""
    epsilon = plain_number(epsilon)
    if framework_of(epsilon) is not None and epsilon.ndim == 0:
        return epsilon
    if not isinstance(epsilon, int | float) or not 0 < epsilon < math.inf:
        raise ValidationError(f"epsilon is {epsilon!r}. Expected a positive number.")
    return [float(epsilon)]


def _column(name: str, weights: Any, cloud: Variable) -> Any:
    given, length = Variable(weights, cloud.axis, name), cloud.shape[-2]
    if given.source.shape[-1] != length:
        raise ValidationError(
            f"The weights {name} have shape {tuple(given.source.shape)}, and {cloud.name} has {length} points. "
            f"Expected (..., {length})."
        )
    return given.source[..., None].tolist() if given.foreign else given.source[..., None]
