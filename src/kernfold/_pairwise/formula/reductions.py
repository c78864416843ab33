"""The reductions over pairs. Each is a definition by folds, and the methods that ask for it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast

from kernfold._core.errors import OperandError, ValidationError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, where
from kernfold._pairwise.formula.ranges import Ranges
from kernfold._pairwise.formula.terms import Real, check_operations, complex_form, is_complex, whole_number
from kernfold._pairwise.problems.folds import Minimum, Smallest, Softmax, Sum
from kernfold._pairwise.problems.listing import Count
from kernfold._pairwise.problems.product import product

_Method = TypeVar("_Method", bound=Callable[..., Any])

_MAX_NEIGHBOURS = 1_000_000
# The k of `pairs` is its capacity, or this.
NO_CAPACITY = -1
# What NumPy's and PyTorch's reductions are given in place of over=.
_AXIS_KEYWORDS = ("axis", "dim", "keepdim", "keepdims", "out", "dtype")
_HOW_TO_REDUCE = (
    'Write over="j" for one result for each i, over="i" for one for each j, or no argument to reduce the components.'
)


class Keywords(TypedDict, total=False):
    """The keyword arguments of every reduction."""

    where: Any
    ranges: Ranges | None
    backend: str | None
    config: Mapping[str, int] | None


def _greatest(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    value, index = Minimum()(-f, keep=keep)
    return [-value, index]


def _smallest(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    def component(node: Node, at: int) -> Node:
        return graph.take(graph.broadcast(node, f.dim), at, 1)

    check_operations(f.dim, f"kmax or kmin of {f.dim} components needs")
    states = [Smallest(k)(component(f, at), keep=keep and component(keep, at)) for at in range(f.dim)]
    return [graph.cat(part) for part in zip(*states, strict=True)]


def _largest(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    value, index = _smallest(-f, weight, keep, k)
    return [-value, index]


def _logsumexp(f: Node, weight: Node | None, keep: Node | None, k: int, signed: bool = False) -> list[Node]:
    shift, total = Softmax()(f, weight or graph.const(1, f.dtype), keep=keep, weighs=weight and weight.ne(0))
    magnitude = graph.apply("abs", total) if signed else total
    return [where(total.ne(0), shift + graph.apply("log", magnitude), -math.inf), graph.apply("sign", total)]


def _softmax_average(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    assert weight is not None
    _, mass, total = Softmax()(f, graph.const(1, f.dtype), weight, keep=keep)
    return [where(mass.ne(0), total / mass, 0)]


# From the formula, the weight, the condition and k to the results. Any result but the first is a sign or indices.
DEFINITIONS: dict[str, Callable[[Node, Node | None, Node | None, int], list[Node]]] = {
    "pairs": lambda f, weight, keep, k: Count()(graph.const(1, "int32"), keep=keep),
    "sum": lambda f, weight, keep, k: Sum()(f, keep=keep),
    "prod": lambda f, weight, keep, k: [product(f, keep)],
    "min": lambda f, weight, keep, k: Minimum()(f, keep=keep),
    "max": _greatest,
    "kmin": _smallest,
    "kmax": _largest,
    "logsumexp": _logsumexp,
    "signed_logsumexp": functools.partial(_logsumexp, signed=True),
    "sumsoftmaxweight": _softmax_average,
}

# Each selection, with the one that takes the same pairs from the least up.
SELECTIONS = {"min": "min", "max": "min", "kmin": "kmin", "kmax": "kmin"}


def checked_axis(name: str, value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in ("i", "j"):
        advice = f" {_HOW_TO_REDUCE}" if name == "over" else ""
        raise ValidationError(f'{name} is {value!r}. Expected "i" or "j".{advice}')
    return value.lower()


def _checked_k(k: Any) -> int:
    return whole_number("k", k, 1, _MAX_NEIGHBOURS)


def with_keywords(method: _Method) -> _Method:
    """Spell out `Keywords` in a reduction's signature, and say what to write in place of others, such as axis=."""
    signature = inspect.signature(method)
    *own, _ = signature.parameters.values()
    own += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in Keywords.__annotations__]
    called, names = method.__name__, tuple(parameter.name for parameter in own)

    @functools.wraps(method)
    def checked(*args: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name in _AXIS_KEYWORDS and "over" in names:
                raise OperandError(f"A formula's reductions take no {name}=. {_HOW_TO_REDUCE}")
            if name not in names:
                expected = ", ".join([f"{each}=" for each in names[1:]])
                raise OperandError(f"{called} takes no {name}=. Expected any of {expected}.")
        return method(*args, **keywords)

    checked.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
    return cast("_Method", checked)


class Reductions(Real):
    """The methods of `Formula` that reduce it. `Formula` checks their arguments, and runs them."""

    if TYPE_CHECKING:

        @property
        def dim(self) -> int: ...

    _fold: Callable[..., Any]
    _components: Callable[..., Any]
    _as_condition: Callable[..., Any]
    _binned: Callable[..., Any]

    @with_keywords
    def sum(self, over: str | None = None, *, tolerance: float | None = None, **keywords: Unpack[Keywords]) -> Any:
        """Sum over the pairs of each row, without storing them. The result is (..., M, dim).

        Parameters
        ----------
        over : "j", "i" or None
            The axis to reduce. None sums the components instead, and gives a formula of width 1.
        tolerance : float, optional
            It allows a fast multipole method, for a kernel of points in 1 to 3 dimensions. Each component's error over
            all rows, in the 2-norm, is at most this share of its norm. That holds for derivatives too.
        where : Formula, optional
            A condition. Pairs where it is false reach neither the result nor its derivatives, even if they are NaN.
        ranges : Ranges, optional
            The blocks of pairs to compute. The others take no time.
        backend, config : str and dict, optional
            The backend and its tile sizes, in place of the automatic choice that `explain` shows.

        Examples
        --------
        >>> import kernfold as kf
        >>> distance = abs(kf.Vi([0.0, 1.0]) - kf.Vj([0.0, 2.0, 5.0]))
        >>> distance.sum(over="j", where=distance < 3).tolist()
        [[2.0], [2.0]]
        """
        if over is None:
            return self._components("reduce", "add", {**keywords, "tolerance": tolerance})
        return self._fold("sum", over, tolerance=tolerance, **keywords)

    def sum_over(self, over: str, **arguments: Any) -> Any:
        """Another spelling of `sum(over=over)`."""
        return self.sum(checked_axis("over", over), **arguments)

    @with_keywords
    def mean(self, over: str | None = None, *, tolerance: float | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The sum over the number of pairs that count, (..., M, dim), or NaN for none. Without `over`, of components.

        >>> import kernfold as kf
        >>> distance = abs(kf.Vi([0.0, 1.0]) - kf.Vj([0.0, 2.0, 5.0]))
        >>> distance.mean(over="j", where=distance < 3).tolist()
        [[1.0], [1.0]]
        """
        if over is None:
            return self.sum(tolerance=tolerance, **keywords) / self.dim
        return self._fold("mean", over, tolerance=tolerance, **keywords)

    @with_keywords
    def prod(self, over: str | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The product, (..., M, dim), or 1 if there is no pair. Without `over`, the product of the components.

        A product over pairs overflows only if its result does, and its gradient is right where factors are 0.

        >>> import kernfold as kf
        >>> (kf.Vi([1.0]) * kf.Vj([2.0**1000, 2.0**1000, 3.0, 2.0**-1000, 2.0**-1000])).prod(over="j").tolist()
        [[3.0]]
        """
        if over is None:
            return self._components("reduce", "mul", keywords)
        return self._fold("prod", over, **keywords)

    @with_keywords
    def min(self, over: str | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The least value, (..., M, dim), or inf if there is no pair. Without `over`, the least component."""
        if over is None:
            return self._components("reduce", "minimum", keywords)
        return self._fold("min", over, **keywords)

    @with_keywords
    def max(self, over: str | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The greatest value, (..., M, dim), or -inf if there is no pair. Without `over`, the greatest component."""
        if over is None:
            return self._components("reduce", "maximum", keywords)
        return self._fold("max", over, **keywords)

    @with_keywords
    def argmin(self, over: str | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The lowest index of the least value, (..., M, dim), or -1. Without `over`, among the components."""
        if over is None:
            return self._components("first_best", "minimum", keywords)
        return self._fold("min", over, wanted=(1,), **keywords)

    @with_keywords
    def argmax(self, over: str | None = None, **keywords: Unpack[Keywords]) -> Any:
        """The lowest index of the greatest value, (..., M, dim), or -1. Without `over`, among the components."""
        if over is None:
            return self._components("first_best", "maximum", keywords)
        return self._fold("max", over, wanted=(1,), **keywords)

    @with_keywords
    def min_argmin(self, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """Return (`min`, `argmin`), each (..., M, dim), from one pass."""
        return self._fold("min", over, wanted=(0, 1), **keywords)

    @with_keywords
    def max_argmax(self, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """Return (`max`, `argmax`), each (..., M, dim), from one pass."""
        return self._fold("max", over, wanted=(0, 1), **keywords)

    @with_keywords
    def kmin(self, k: int, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """The k least values in ascending order, padded with inf: (..., M, k), or (..., M, k, dim) if dim > 1."""
        return self._fold("kmin", over, k=_checked_k(k), **keywords)

    @with_keywords
    def argkmin(self, k: int, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """The indices of `kmin`, in its shape and padded with -1: for a distance, the k nearest neighbours.

        >>> import kernfold as kf
        >>> kf.sqdist(kf.Vi([0.0, 4.0]), kf.Vj([5.0, 1.0, 2.0])).argkmin(2).tolist()
        [[1, 2], [0, 2]]
        """
        return self._fold("kmin", over, wanted=(1,), k=_checked_k(k), **keywords)

    @with_keywords
    def kmin_argkmin(self, k: int, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """Return (`kmin`, `argkmin`), each (..., M, k) or (..., M, k, dim), from one pass."""
        return self._fold("kmin", over, wanted=(0, 1), k=_checked_k(k), **keywords)

    @with_keywords
    def kmax(self, k: int, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """The k greatest values in descending order, padded with -inf: (..., M, k), or (..., M, k, dim) if dim > 1."""
        return self._fold("kmax", over, k=_checked_k(k), **keywords)

    @with_keywords
    def argkmax(self, k: int, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """The indices of `kmax`, in its shape and padded with -1: for a similarity, the k best matches.

        >>> import kernfold as kf
        >>> kf.Vi([[1.0, 0.0]]).dot(kf.Vj([[0.0, 1.0], [3.0, 1.0], [2.0, 5.0]])).argkmax(2).tolist()
        [[1, 2]]
        """
        return self._fold("kmax", over, wanted=(1,), k=_checked_k(k), **keywords)

    @with_keywords
    def kmax_argkmax(self, k: int, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """Return (`kmax`, `argkmax`), each (..., M, k) or (..., M, k, dim), from one pass."""
        return self._fold("kmax", over, wanted=(0, 1), k=_checked_k(k), **keywords)

    @with_keywords
    def histogram(self, edges: Any, over: str = "j", weight: Any = None, **keywords: Unpack[Keywords]) -> Any:
        """Count each row's values between ascending `edges` (bins + 1,), for a formula of width 1: (..., M, bins).

        As in NumPy, a bin holds its left edge, the last one its right edge too, and other values are left out. Counts
        are integers. With `weight`, a formula or a number, the result is the weights' sums, which have a gradient.

        >>> import kernfold as kf
        >>> abs(kf.Vi([0.0, 1.0]) - kf.Vj([0.0, 2.0, 5.0])).histogram([0, 2, 4]).tolist()
        [[1, 1], [2, 1]]
        """
        f, keywords["where"] = self._binned(edges, weight, keywords.get("where"))
        return f._fold("sum", over, **keywords)

    @with_keywords
    def pairs(self, capacity: int | None = None, **keywords: Unpack[Keywords]) -> Any:
        """List the pairs where a condition of width 1 holds, as (i, j, count), sorted by i and then by j.

        With `capacity`, which tracing and batches need, i and j are (..., capacity): the first pairs, padded with -1.
        `count` (...) is always the true number, so a list is whole if it is at most the capacity.

        >>> import kernfold as kf
        >>> i, j, count = (abs(kf.Vi([0.0, 4.0]) - kf.Vj([5.0, 1.0, 3.0])) < 2).pairs()
        >>> i.tolist(), j.tolist(), int(count)
        ([0, 1, 1], [1, 0, 2], 3)
        """
        k = NO_CAPACITY if capacity is None else whole_number("capacity", capacity, 0)
        one, keywords["where"] = self._as_condition(keywords.get("where"))
        return one._fold("pairs", "j", k=k, **keywords)

    @with_keywords
    def logsumexp(
        self, over: str = "j", weight: Any = None, return_sign: bool = False, **keywords: Unpack[Keywords]
    ) -> Any:
        """log Σ weight · exp(f), without overflow: (..., M, dim).

        `weight` is a formula or a number, and a zero drops its pair. With `return_sign`, the result is a tuple of the
        log of the sum's magnitude and the sum's sign.

        >>> import kernfold as kf
        >>> (kf.Vi([0.0]) + kf.Vj([1000.0, 1000.0])).logsumexp().round(2).tolist()
        [[1000.69]]
        """
        reduction, wanted = ("signed_logsumexp", (0, 1)) if return_sign else ("logsumexp", (0,))
        return self._fold(reduction, over, wanted=wanted, weight=weight, **keywords)

    @with_keywords
    def sumsoftmaxweight(self, weight: Any, over: str = "j", **keywords: Unpack[Keywords]) -> Any:
        """Σ softmax(f) · weight, as in attention: (..., M, E) for a formula `weight` of width E. No pair gives 0."""
        if weight is None:
            raise ValidationError("sumsoftmaxweight got no weight. Expected a formula or a number to average.")
        if is_complex(weight):
            return complex_form("sumsoftmaxweight")(self, weight, over, **keywords)
        return self._fold("sumsoftmaxweight", over, weight=weight, **keywords)
