"""The pairwise benchmark's rows for each scalar function f, in Σ f(t) · b, where t is a function of two points."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import kernfold as kf
from kernfold._bench import keops
from kernfold._bench import pairwise_tensors as tensors
from kernfold._bench.contest import Case, Contest, Entrant
from kernfold._bench.pairwise_tensors import SECONDS, TOLERANCE, Shape, Source, case, entrant

if TYPE_CHECKING:
    from torch import Tensor

# It takes a formula of ours or of PyKeOps, or a tensor. They have most methods in common.
Expression = Callable[[Any], Any]
_SOFTENING = 1 / 64


class Function(NamedTuple):
    """What is not given is the method with the function's name."""

    domain: str = "real"  # t is x · y, which "unit" keeps within ±1, or for "positive" it is |x - y|² + 1/64
    ours: Expression | None = None
    definition: Expression | None = None  # on tensors, if it differs from ours
    composed: Expression | None = None  # in PyKeOps, which lacks the function


def _rounded(t: Tensor) -> Tensor:
    return t.sign() * (t.abs() + 0.5).floor()


_FUNCTIONS = {
    **dict.fromkeys(("exp", "cos", "sin", "atan", "sinc", "square", "abs", "sign", "relu"), Function()),
    **dict.fromkeys(("log", "sqrt", "rsqrt"), Function("positive")),
    **dict.fromkeys(("asin", "acos"), Function("unit")),
    "inv": Function("positive", lambda t: 1 / t),
    "t ** 5": Function("real", lambda t: t**5),
    "t ** -1.5": Function("positive", lambda t: t**-1.5),
    "t ** 1.3": Function("positive", lambda t: t**1.3),
    "xlogx": Function("positive", definition=lambda t: t * t.log()),
    "sinxdivx": Function(definition=lambda t: (t / math.pi).sinc()),
    "atan2": Function("real", lambda t: t.atan2(1 - t)),
    "step": Function(definition=lambda t: (t >= 0).double()),
    "clamp": Function("real", lambda t: t.clamp(-0.5, 0.25)),
    "ifelse": Function("real", lambda t: t.ifelse(t, t * t), lambda t: t.where(t >= 0, t * t)),
    "mod": Function("real", lambda t: t.mod(0.75), lambda t: t % 0.75),
    "round": Function(definition=_rounded),
    "floor": Function(composed=lambda t: t - t.mod(1)),
    "tan": Function(composed=lambda t: t.sin() / t.cos()),
    "expm1": Function(composed=lambda t: t.exp() - 1),
    "log1p": Function("positive", composed=lambda t: (1 + t).log()),
    "sigmoid": Function(composed=lambda t: 1 / (1 + (-t).exp())),
    "sinh": Function(composed=lambda t: (t.exp() - (-t).exp()) * 0.5),
    "cosh": Function(composed=lambda t: (t.exp() + (-t).exp()) * 0.5),
    "tanh": Function(composed=lambda t: 1 - 2 / ((2 * t).exp() + 1)),
    "asinh": Function(composed=lambda t: (t + (t * t + 1).sqrt()).log()),
    "acosh": Function("positive", lambda t: (t + 1).acosh(), composed=lambda t: (t + 1 + (t * (t + 2)).sqrt()).log()),
    "atanh": Function("unit", composed=lambda t: ((1 + t) / (1 - t)).log() * 0.5),
    "erf": Function(),
    "erfc": Function(),
    "lgamma": Function("positive"),
}
# PyKeOps cannot express these, so their rows only show what they cost beside `exp`.
_ONLY_OURS = ("erf", "erfc", "lgamma")


def _sum(device: str, shape: Shape, name: str, beside_pykeops: bool) -> Contest:
    function, source = _FUNCTIONS[name], Source(device)
    ours = function.ours or operator.methodcaller(name)
    is_positive, weights = function.domain == "positive", source.normal(shape.columns, 1)

    def points(count: int) -> Tensor:
        made = (source.cube(count, 3) - 0.5) * 1.125 if function.domain == "unit" else source.spread(count, 3)
        return tensors.snapped(made, 2**-9)

    x, y = points(shape.rows), points(shape.columns)

    def our_total(f: Expression) -> Tensor:
        xi, yj = kf.Vi(x), kf.Vj(y)
        return f(xi.sqdist(yj) + _SOFTENING if is_positive else xi.dot(yj)) @ weights

    def terms(rows: Tensor) -> Tensor:
        t = tensors.exact_distances(rows, y) + _SOFTENING if is_positive else rows.double() @ y.double().T
        return (function.definition or ours)(t)

    def pykeops() -> Entrant:
        lazy, f = keops.lazy_tensor(), function.composed or ours

        def call() -> Tensor:
            xi, yj = lazy(x[:, None]), lazy(y[None])
            return (f(xi.sqdist(yj) + _SOFTENING if is_positive else xi | yj) * lazy(weights[None])).sum(1)

        return entrant(device, call)

    call, error = functools.partial(our_total, ours), functools.partial(tensors.sum_error, terms, x, weights)
    if not beside_pykeops:
        return tensors.contest(device, call, error, "our sum of exp", lambda: our_total(lambda t: kf.exp(-t)))
    peers = {"PyKeOps, composed" if function.composed else "PyKeOps": pykeops}
    return Contest(entrant(device, call), error, TOLERANCE, peers, peer_figures=("ms", "error"), seconds=SECONDS / 3)


def _on_the_gpu(name: str) -> Case:
    title, shape = f"functions: sum of {name}, N 1e5", Shape(10**5, 10**5)
    if name in _ONLY_OURS:
        return case(title, None, _sum, shape, name, False)
    return case(title, 0.7, _sum, shape, name, True)._replace(set_up=keops.build_launchers)


_SMALL = Shape(10**4, 10**4)
CASES = (
    *map(_on_the_gpu, _FUNCTIONS),
    *(case(f"CPU sum of {name}, N 1e4", 0.4, _sum, _SMALL, name, False) for name in ("cos", "erfc", "t ** 1.3")),
)
