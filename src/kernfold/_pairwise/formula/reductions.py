"""The reductions over pairs. Each is a definition by folds, and the methods that ask for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from kernfold._core.errors import OperandError, ValidationError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, where
from kernfold._pairwise.formula.ranges import Ranges
from kernfold._pairwise.formula.terms import Real, check_operations, complex_form, is_complex, whole_number
from kernfold._pairwise.problems.folds import Minimum, Smallest, Softmax, Sum

_Method = TypeVar("_Method", bound=Callable[..., Any])

_MOST_NEIGHBOURS = 1_000_000
_HOW_TO_REDUCE = (
    'Write over="j" for one result for each i, over="i" for one for each j, or no argument to reduce the components.'
)
# What the reductions of arrays take.
_KEYWORDS_OF_ARRAYS = ("axis", "dim", "keepdims", "keepdim", "dtype", "out")


def _sum(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    return Sum()(f, keep=keep)


def _least(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    return Minimum()(f, keep=keep)


def _greatest(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    value, index = Minimum()(-f, keep=keep)
    return [-value, index]


def _smallest(f: Node, weight: Node | None, keep: Node | None, k: int) -> list[Node]:
    def component(node: Node, at: int) -> Node:
        return graph.take(graph.broadcast(node, f.dim), at, 1)

    check_operations(f.dim, f"kmin of {f.dim} components needs")
    states = [Smallest(k)(component(f, at), keep=keep and component(keep, at)) for at in range(f.dim)]
    return [graph.cat(part) for part in zip(*states, strict=True)]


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
    "sum": _sum,
    "min": _least,
    "max": _greatest,
    "kmin": _smallest,
    "logsumexp": _logsumexp,
    "signed_logsumexp": functools.partial(_logsumexp, signed=True),
    "sumsoftmaxweight": _softmax_average,
}


def checked_axis(name: str, value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in ("i", "j"):
        advice = f" {_HOW_TO_REDUCE}" if name == "over" else ""
        raise ValidationError(f'{name} is {value!r}. Expected "i" or "j".{advice}')
    return value.lower()


def without_axis_numbers(method: _Method) -> _Method:
    """A reduction that says what to write in place of the keywords of arrays."""

    @functools.wraps(method)
    def checked(*args: Any, **keywords: Any) -> Any:
        for name in keywords:
            if name in _KEYWORDS_OF_ARRAYS:
                raise OperandError(f"A formula's reductions take no {name}=. {_HOW_TO_REDUCE}")
        return method(*args, **keywords)

    return cast("_Method", checked)


class Reductions(Real):
    """The methods of `Formula` that reduce it. `Formula` checks their arguments, and runs them."""

    _fold: Callable[..., Any]
    _components: Callable[..., Any]

    @without_axis_numbers
    def sum(
        self,
        over: str | None = None,
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The sum, (..., M, dim). Without `over`, the formula that sums the components."""
        if over is None:
            return self._components("reduce", "add", where, ranges, backend, config)
        return self._fold("sum", over, where, ranges, backend, config)

    def sum_over(self, over: str, **arguments: Any) -> Any:
        """Another spelling of `sum(over=over)`."""
        return self.sum(checked_axis("over", over), **arguments)

    @without_axis_numbers
    def min(
        self,
        over: str | None = None,
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The least value, (..., M, dim), or inf if there is no pair. Without `over`, the least component."""
        if over is None:
            return self._components("reduce", "minimum", where, ranges, backend, config)
        return self._fold("min", over, where, ranges, backend, config)

    @without_axis_numbers
    def max(
        self,
        over: str | None = None,
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The greatest value, (..., M, dim), or -inf if there is no pair. Without `over`, the greatest component."""
        if over is None:
            return self._components("reduce", "maximum", where, ranges, backend, config)
        return self._fold("max", over, where, ranges, backend, config)

    @without_axis_numbers
    def argmin(
        self,
        over: str | None = None,
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The lowest index of the least value, (..., M, dim), or -1. Without `over`, among the components."""
        if over is None:
            return self._components("first_best", "minimum", where, ranges, backend, config)
        return self._fold("min", over, where, ranges, backend, config, (1,))

    @without_axis_numbers
    def argmax(
        self,
        over: str | None = None,
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The lowest index of the greatest value, (..., M, dim), or -1. Without `over`, among the components."""
        if over is None:
            return self._components("first_best", "maximum", where, ranges, backend, config)
        return self._fold("max", over, where, ranges, backend, config, (1,))

    @without_axis_numbers
    def min_argmin(
        self,
        over: str = "j",
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """(min, argmin), from one pass."""
        return self._fold("min", over, where, ranges, backend, config, (0, 1))

    @without_axis_numbers
    def max_argmax(
        self,
        over: str = "j",
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """(max, argmax), from one pass."""
        return self._fold("max", over, where, ranges, backend, config, (0, 1))

    @without_axis_numbers
    def kmin(
        self,
        k: int,
        over: str = "j",
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The k least values in ascending order, padded with inf: (..., M, k), or (..., M, k, dim) if dim > 1."""
        return self._fold("kmin", over, where, ranges, backend, config, k=whole_number("k", k, 1, _MOST_NEIGHBOURS))

    @without_axis_numbers
    def argkmin(
        self,
        k: int,
        over: str = "j",
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """The indices of `kmin`, padded with -1."""
        return self._fold(
            "kmin", over, where, ranges, backend, config, (1,), k=whole_number("k", k, 1, _MOST_NEIGHBOURS)
        )

    @without_axis_numbers
    def kmin_argkmin(
        self,
        k: int,
        over: str = "j",
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """(kmin, argkmin), from one pass."""
        return self._fold(
            "kmin", over, where, ranges, backend, config, (0, 1), k=whole_number("k", k, 1, _MOST_NEIGHBOURS)
        )

    @without_axis_numbers
    def logsumexp(
        self,
        over: str = "j",
        weight: Any = None,
        return_sign: bool = False,
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """log Σ weight · exp(f), without overflow: (..., M, dim). A zero weight drops its pair.

        With `return_sign`, the log of the sum's magnitude, and its sign.
        """
        reduction, wanted = ("signed_logsumexp", (0, 1)) if return_sign else ("logsumexp", (0,))
        return self._fold(reduction, over, where, ranges, backend, config, wanted, weight)

    @without_axis_numbers
    def sumsoftmaxweight(
        self,
        weight: Any,
        over: str = "j",
        *,
        where: Any = None,
        ranges: Ranges | None = None,
        backend: str | None = None,
        config: Mapping[str, int] | None = None,
    ) -> Any:
        """Σ softmax(f) · weight: (..., M, dim of weight). A row without any pair gives 0."""
        if weight is None:
            raise ValidationError("sumsoftmaxweight got no weight. Expected a formula or a number to average.")
        if is_complex(weight):
            keywords = {"where": where, "ranges": ranges, "backend": backend, "config": config}
            return complex_form("sumsoftmaxweight")(self, weight, over, **keywords)
        return self._fold("sumsoftmaxweight", over, where, ranges, backend, config, weight=weight)
