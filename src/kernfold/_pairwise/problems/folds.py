"""Folds, as monoids.

A fold takes one term for each pair: a tuple of nodes. Its state is a list of `slots` values of
the same form, so partial results merge by being folded again, in the order of their columns.
Each fold states its step twice: on the graph for generated kernels, and on JAX arrays, whose
last axis holds the candidates.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import total
from kernfold._core.ir.graph import I, J, Node, apply, times, where
from kernfold._pairwise.passes.arithmetic import fast_exp
from kernfold._pairwise.passes.enclosures import Enclosure, either

FoldTerm = Sequence[Node]

# The logarithm of more columns than there can be.
_HEADROOM = 22

# The classes by name, for problems that are stored as text. So the names are part of that format.
FOLDS: dict[str, type[Fold]] = {}


@dataclasses.dataclass(frozen=True)
class Fold(abc.ABC):
    slots: int = 1
    # A selection keeps some of its terms as they are. The other folds add them up.
    selects = False

    def __init_subclass__(cls) -> None:
        FOLDS[cls.__name__] = cls

    def __call__(self, *term: Node, keep: Node | None = None) -> list[Node]:
        """The parts of the final state. Pairs where `keep` is false are left out."""
        if keep is not None:
            term = self.masked(term, keep)
        node = graph.make("fold", term, self, 0, "bool", I)
        return parts(node)

    def masked(self, term: FoldTerm, keep: Node) -> tuple[Node, ...]:
        return tuple(where(keep, part, neutral) for part, neutral in zip(term, self.neutral(term), strict=True))

    def guarded(self, term: FoldTerm) -> FoldTerm:
        """An equivalent term, for a row whose sums were not finite. So only such rows pay for it."""
        return term

    @abc.abstractmethod
    def neutral(self, term: FoldTerm) -> FoldTerm:
        """The term that changes nothing, as one constant for each part."""

    def initial(self, term: FoldTerm) -> FoldTerm:
        return self.neutral(term)

    @abc.abstractmethod
    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        """The state after some more terms."""

    def may_change(self, state: FoldTerm, term: FoldTerm) -> Node:
        """For a selection, a cheap test that is true at least where `step` has an effect."""
        raise NotImplementedError

    @abc.abstractmethod
    def may_need(self, state: FoldTerm, term: Sequence[Enclosure], columns: Node) -> Node:
        """False only if no term within these bounds can change a selection, or a sum by more than its rounding.

        That holds even if all the row's `columns` were such terms.
        """

    @abc.abstractmethod
    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        """The state after the terms along the last axis, which ends up with length `slots`."""

    def merge(self, xp: Any, *states: Sequence[Any]) -> Sequence[Any]:
        """Join states over disjoint columns, given in any order."""
        terms = [xp.concatenate(part, axis=-1) for part in zip(*states, strict=True)]
        if self.selects:
            order = xp.argsort(terms[1], axis=-1)
            terms = [xp.take_along_axis(part, order, axis=-1) for part in terms]
        return self.reduce(xp, *terms)

    def carried(self, total: FoldTerm, recent: FoldTerm) -> tuple[FoldTerm, FoldTerm]:
        """`total` with a state of later terms merged in, and a state that holds what rounding lost in that."""
        cleared = [graph.broadcast(value, part.dim) for value, part in zip(self.initial(recent), recent, strict=True)]
        return self.step(total, [recent]), cleared

    def may_cancel(self, term: FoldTerm) -> bool:
        """Whether a term's sign may depend on which side of the row its column lies."""
        return False

    def varying(self, term: FoldTerm, state: FoldTerm) -> FoldTerm:
        """The expressions whose changes `tangents` takes."""
        return term

    @abc.abstractmethod
    def tangents(self, term: FoldTerm, changes: Sequence[Node | None], state: FoldTerm) -> Sequence[Node | None]:
        """For each part of the state, what to sum over j to get its tangent. None stands for zero."""


def parts(fold: Node) -> list[Node]:
    slots = fold.attr.slots
    return [graph.make("part", (fold,), at, arg.dim * slots, arg.dtype) for at, arg in enumerate(fold.args)]


def _may_show(magnitude: Node, columns: Node, total: Node) -> Node:
    """Whether `columns` terms of this magnitude could exceed the rounding error of a sum that has reached `total`."""
    rounding = float(np.finfo(total.dtype).eps) / 2
    return ~(magnitude * (graph.cast(columns, total.dtype) / rounding) <= apply("abs", total))


def _has_signs(term: Node) -> bool:
    """Whether some factor that depends on the pair is not known to be positive."""

    def is_plain(node: Node) -> bool:
        is_square = node.op == "mul" and node.args[0] is node.args[1]
        return node.axes != I | J or not node.is_float or node.op == "fast_exp2" or is_square

    return any(not is_plain(node) and node.op not in ("mul", "where") for node in graph.walk([term], is_plain))


class Sum(Fold):
    def neutral(self, term: FoldTerm) -> FoldTerm:
        return [graph.const(0, part.dtype) for part in term]

    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        (running,) = state
        for (value,) in terms:
            # With the condition outside, a masked term costs one predicated instruction.
            masked = value.op == "where" and value.args[2].equals(0)
            running = where(value.args[0], running + value.args[1], running) if masked else running + value
        return [running]

    def carried(self, total: FoldTerm, recent: FoldTerm) -> tuple[FoldTerm, FoldTerm]:
        if len(total) > 1 or not total[0].is_float:
            return super().carried(total, recent)
        rounded = total[0] + recent[0]
        return [rounded], [where(apply("abs", rounded) < math.inf, recent[0] - (rounded - total[0]), 0)]

    def may_cancel(self, term: FoldTerm) -> bool:
        return _has_signs(term[0])

    def may_need(self, state: FoldTerm, term: Sequence[Enclosure], columns: Node) -> Node:
        value = term[0]
        if not state[0].is_float:
            return either([value.unknown, value.low.ne(0), value.high.ne(0)])
        return either([value.is_unbounded, _may_show(value.magnitude, columns, state[0])])

    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        return [part.sum(axis=-1, keepdims=True, dtype=part.dtype) for part in terms]

    def tangents(self, term: FoldTerm, changes: Sequence[Node | None], state: FoldTerm) -> Sequence[Node | None]:
        return changes


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """a + b, and exactly what its rounding lost."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


class CompensatedSum(Sum):
    """Kahan summation, by Knuth's TwoSum. Terms and state are (value, correction)."""

    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        running, correction = state
        for value, its_correction in terms:
            running, lost = _two_sum(running, graph.pinned(value))
            correction = correction + lost + its_correction
        return [running, correction]

    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        values, correction = terms[0], terms[1].sum(axis=-1, keepdims=True)
        while (half := values.shape[-1] // 2) > 0:
            paired, lost = _two_sum(values[..., :half], values[..., half : 2 * half])
            values = xp.concatenate([paired, values[..., 2 * half :]], axis=-1)
            correction = correction + lost.sum(axis=-1, keepdims=True)
        return [values, correction]


class Softmax(Fold):
    """The online softmax, or log-sum-exp. Terms are (logit, *weights), and the state is (shift, *sums).

        new shift = max(shift, logit),   sum ← sum · exp(shift - new shift) + weight · exp(logit - new shift)

    The shift stays finite, so that no logit gives inf - inf. Results must not depend on it, so it has no derivative.
    """

    def __call__(self, *term: Node, keep: Node | None = None, weighs: Node | None = None) -> list[Node]:
        """Pairs where `weighs` is false have weights of 0. Those still have a derivative."""
        logit, *weights = term
        if keep is not None:
            logit = where(keep, logit, -math.inf)
            # The pair's exponential is now zero, which silences a constant weight.
            weights = [weight if weight.op == "const" else where(keep, weight, 0) for weight in weights]
        # Derivatives compute the logit again and subtract the shift, so the two must agree to the bit.
        weights = [graph.broadcast(weight, max(weight.dim, logit.dim)) for weight in weights]
        logit = graph.pinned(logit)
        return super().__call__(logit if weighs is None else where(weighs, logit, -math.inf), *weights)

    def guarded(self, term: FoldTerm) -> FoldTerm:
        logit, *weights = term
        if all(node.op in ("const", "broadcast") for node in graph.walk(weights)):
            return term
        weights = [where(logit.ne(-math.inf), weight, 0) for weight in weights]
        # A huge weight gives some of its size to its logit, so that their sum overflows only if the result does.
        limit = float(np.finfo(logit.dtype).max) * math.exp(-_HEADROOM)
        is_huge = either(apply("abs", weight) > limit for weight in weights) & (logit < math.inf)
        shrink = where(is_huge, apply("exp", logit - (logit + _HEADROOM)), 1)
        return [where(is_huge, logit + _HEADROOM, logit), *(weight * shrink for weight in weights)]

    def neutral(self, term: FoldTerm) -> FoldTerm:
        return [graph.const(-math.inf, term[0].dtype), *(graph.const(0, weight.dtype) for weight in term[1:])]

    def initial(self, term: FoldTerm) -> FoldTerm:
        return [graph.const(float(np.finfo(term[0].dtype).min), term[0].dtype), *self.neutral(term)[1:]]

    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        everything = [state, *terms]
        greatest = functools.reduce(functools.partial(apply, "fast_maximum"), (term[0] for term in everything))
        shift = -apply("fast_maximum", -greatest, self.initial(state)[0])
        scales = [fast_exp(term[0] - shift) for term in everything]
        sums = [
            total(scale * term[at] for scale, term in zip(scales, everything, strict=True))
            for at in range(1, len(state))
        ]
        return [shift, *sums]

    def carried(self, total: FoldTerm, recent: FoldTerm) -> tuple[FoldTerm, FoldTerm]:
        shift, scale = recent[0], fast_exp(total[0] - recent[0])
        both = [Sum().carried([old * scale], [new]) for old, new in zip(total[1:], recent[1:], strict=True)]
        return [shift, *(each[0][0] for each in both)], [shift, *(each[1][0] for each in both)]

    def may_cancel(self, term: FoldTerm) -> bool:
        return any(map(_has_signs, term[1:]))

    def may_need(self, state: FoldTerm, term: Sequence[Enclosure], columns: Node) -> Node:
        (shift, *sums), (logit, *weights) = state, term
        scale = fast_exp(logit.high - shift)
        shows = (
            _may_show(scale * weight.magnitude, columns, total) for weight, total in zip(weights, sums, strict=True)
        )
        return either([logit.unknown, logit.high > shift, *(weight.is_unbounded for weight in weights), *shows])

    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        logit, *weights = terms
        limit = xp.finfo(logit.dtype).max
        shift = xp.clip(logit.max(axis=-1, keepdims=True), -limit, limit)
        scale = xp.exp(logit - shift)
        shares = (xp.where(logit == -math.inf, 0, scale * weight) for weight in weights)
        return [shift, *(share.sum(axis=-1, keepdims=True) for share in shares)]

    def varying(self, term: FoldTerm, state: FoldTerm) -> FoldTerm:
        logit, shift = term[0].args[0] if term[0].op == "broadcast" else term[0], state[0]
        if logit.op != "where":
            return [shift, *(times(apply("exp", logit - shift), weight) for weight in term[1:])]
        weighs, logit, _ = logit.args
        scale = apply("exp", logit - shift)
        # A weight of 0 has a slope, unless it hides a logit that is NaN or infinite.
        slope = where(~weighs & (logit < math.inf), scale, 0)
        return [shift, *(times(where(weighs, scale, 0), w) + times(slope, apply("vanishing", w)) for w in term[1:])]

    def tangents(self, term: FoldTerm, changes: Sequence[Node | None], state: FoldTerm) -> Sequence[Node | None]:
        return changes


@dataclasses.dataclass(frozen=True)
class _Selection(Fold):
    """Terms are (value, index). The lower index wins a tie, and the largest value is no candidate."""

    # Whether the terms come in the order of their indices, so that a tie changes nothing.
    ascending: bool = True
    selects = True

    def __call__(self, *term: Node, keep: Node | None = None) -> list[Node]:
        (value,) = term
        if keep is not None:
            value = where(keep, value, graph.largest(value.dtype))
        return super().__call__(value, graph.broadcast(graph.index("j"), value.dim))

    def neutral(self, term: FoldTerm) -> FoldTerm:
        return [graph.largest(term[0].dtype), graph.const(-1, "int32")]

    def _worst(self, state: FoldTerm) -> Node:
        dim = state[0].dim // self.slots
        return graph.take(state[0], state[0].dim - dim, dim)

    def may_change(self, state: FoldTerm, term: FoldTerm) -> Node:
        worst = self._worst(state)
        return graph.reduce("or", ~(term[0] >= worst if self.ascending else term[0] > worst))

    def may_need(self, state: FoldTerm, term: Sequence[Enclosure], columns: Node) -> Node:
        low = term[0].low
        return either([term[0].unknown, ~(low > self._worst(state)) & (low < graph.largest(low.dtype))])

    def _or_by_index(self, wins: Node, state: FoldTerm, term: FoldTerm) -> Node:
        if self.ascending:
            return wins
        value, held = term[0], state[0]
        return wins | ((value.eq(held) | (value.ne(value) & held.ne(held))) & (term[1] < state[1]))

    def tangents(self, term: FoldTerm, changes: Sequence[Node | None], state: FoldTerm) -> Sequence[Node | None]:
        if changes[0] is None:
            return [None, None]
        return [where(apply("chosen", term[1], state[1], dtype="bool"), changes[0], 0), None]

    @staticmethod
    def _chosen(xp: Any, values: Any, indices: Any, positions: Any) -> Sequence[Any]:
        values, indices = (xp.take_along_axis(part, positions, axis=-1) for part in (values, indices))
        return [values, xp.where(values == graph.largest(values.dtype.name).attr, -1, indices)]


class Minimum(_Selection):
    """The least value of each component. As in NumPy, the first NaN wins."""

    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        for term in terms:
            wins = self._or_by_index(~(term[0] >= state[0]) & state[0].eq(state[0]), state, term)
            state = [where(wins, new, old) for new, old in zip(term, state, strict=True)]
        return state

    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        values, indices = terms
        return self._chosen(xp, values, indices, values.argmin(axis=-1, keepdims=True))


class Smallest(_Selection):
    """Top-k: the `slots` least values of a term of width 1. As in NumPy's sort, NaN follows the numbers."""

    def step(self, state: FoldTerm, terms: Sequence[FoldTerm]) -> FoldTerm:
        for term in terms:
            value, held, empty = term[0], state[0], graph.largest(term[0].dtype)
            precedes = (~(value >= held) & (value < empty)) | (value.ne(value) & held.eq(empty))
            precedes = self._or_by_index(precedes, state, term)
            displaced = self._shifted(graph.const(False, "bool"), precedes)
            state = [
                where(precedes, where(displaced, self._shifted(new, old), new), old)
                for new, old in zip(term, state, strict=True)
            ]
        return state

    def _shifted(self, first: Node, rest: Node) -> Node:
        return graph.cat([first, graph.take(rest, 0, self.slots - 1)]) if self.slots > 1 else first

    def reduce(self, xp: Any, *terms: Any) -> Sequence[Any]:
        from jax import lax

        values, indices = terms
        if (missing := self.slots - values.shape[-1]) > 0:
            widths = [(0, 0)] * (values.ndim - 1) + [(0, missing)]
            values = xp.pad(values, widths, constant_values=graph.largest(values.dtype.name).attr)
            indices = xp.pad(indices, widths)
        # top_k is stable, but it tells the two zeros apart and ranks NaN by its sign.
        if values.dtype.kind == "f":
            rank = xp.where(xp.isnan(values), xp.finfo(values.dtype).min, xp.where(values == 0, 0, -values))
        else:
            rank = ~values  # The least integer has no negative.
        return self._chosen(xp, values, indices, lax.top_k(rank, self.slots)[1])
