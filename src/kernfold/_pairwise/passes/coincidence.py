"""Derivatives of formulas that stay right where points coincide.

A radius is a `sqrt` or an `abs`, and its slope at 0 is taken to be 0. That loses the curvature of a smooth function of
it, such as r² or a Matérn kernel. So before a formula is differentiated, it gains the even terms of its Taylor series
in the radii that are 0. These are polynomials in r², which have the value 0 and the missing derivatives, up to the
fifth. Those past it are NaN. Three marks keep them out of the kernels that do not need them:

- `settled(x)` is x. A radius of it has had its terms added.
- `vanishing(x)` has the derivatives of x, and stands only where x is 0.
- `dormant` is a condition that is false until the formula has been differentiated so many more times.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import forward, reverse, total
from kernfold._core.ir.graph import Node, Operand, apply, times, where
from kernfold._core.ir.primitives import is_inverse_power

# A slope in the radii counts as 0 if its terms cancel to this share of their sizes, since each of them is rounded.
_FLAT = 1e-3
# Past so many operations on the radii, the fourth derivative in them would take seconds to build.
_MAX_FOR_QUARTIC = 100
_MAX_GROUPS = 8
# The search for squares under a root is recursive, so its depth is limited.
_MAX_DEPTH = 100


def tangents_of(roots: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """The tangent of each root, given those of some leaves. None stands for zero."""
    return forward(_smoothed(roots, seeds), seeds)


def cotangent_of(leaf: Node, root: Node, cotangent: Node) -> Node | None:
    (root,), (cotangent,) = _smoothed([root], [leaf]), _woken([cotangent])
    return reverse([(root, cotangent)], [leaf], product=times).get(leaf)


def resolved(roots: Sequence[Node]) -> list[Node]:
    """The same values without the marks, and with inverse powers as products."""

    def rule(node: Node) -> Node:
        if node.op == "broadcast":
            # An argument that has become a broadcast leaves its operation inside one.
            return graph.broadcast(rule(node.args[0]), node.dim)
        if node.op == "settled":
            return node.args[0]
        if is_inverse_power(node):
            return 1 / graph.whole_power(node.args[0], -int(node.args[1].attr))
        return graph.zeros(node) if node.op in ("vanishing", "dormant") else _without_zeros(node)

    return graph.rewrite(roots, rule)


def _without_zeros(node: Node) -> Node:
    parts = (arg.args[0] if arg.op == "broadcast" else arg for arg in node.args)
    return graph.zeros(node) if node.op in ("reduce", "cat") and all(part.equals(0) for part in parts) else node


def _dormant(count: int) -> Node:
    return graph.make("dormant", (), count, 1, "bool") if count else graph.const(True, "bool")


def _woken(roots: Sequence[Node]) -> list[Node]:
    return graph.rewrite(roots, lambda node: _dormant(node.attr - 1) if node.op == "dormant" else _without_zeros(node))


def _is_radius(node: Node) -> bool:
    return node.op in ("sqrt", "abs") and node.is_float


def _dependents(roots: Sequence[Node], sources: Collection[Node]) -> list[Node]:
    """The nodes through which a derivative can pass from the sources to the roots, arguments first."""
    found: dict[Node, None] = {}
    for node in graph.walk(roots, lambda node: not node.is_float or node.op == "frozen"):
        if node in sources or (node.is_float and node.op != "frozen" and any(arg in found for arg in node.args)):
            found[node] = None
    return list(found)


def _smoothed(roots: Sequence[Node], moving: Collection[Node]) -> list[Node]:
    """The same values, to be differentiated once in the `moving` leaves."""
    roots = _woken(roots)
    hiding = {node for node in _dependents(roots, moving) if node.op in _HIDING and node.args[0].op != "settled"}
    roots = _replaced(roots, hiding, lambda node: _HIDING[node.op](*node.args)) if hiding else roots
    radii = [node for node in _dependents(roots, moving) if _is_radius(node) and node.args[0].op != "settled"]
    if not radii:
        return roots

    def settled(node: Node) -> Node:
        return _radius(node.op, *node.args) if _is_radius(node) else apply("settled", node)

    # With leaves of its own, the dormant form shares no derivative with the plain one, which so stays as short.
    plain, marked = _replaced(roots, set(radii), settled), _replaced([*roots, *radii], {*radii, *moving}, settled)
    marked, series = marked[: len(roots)], _Series(marked[len(roots) :])
    is_needed = bool(_dependents(series.linear, moving) and series.linear)
    return [
        where(_dormant(0 if is_needed else 1), root + terms, otherwise) if terms else otherwise
        for root, terms, otherwise in zip(marked, series.terms(marked), plain, strict=True)
    ]


def _replaced(roots: Sequence[Node], chosen: Collection[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """As `graph.rewrite`, for the chosen nodes alone."""
    new: dict[Node, Node] = {}
    for node in graph.walk(roots):
        rebuilt = graph.rebuild(node, [new[arg] for arg in node.args])
        new[node] = rule(rebuilt) if node in chosen else rebuilt
    return [new[root] for root in roots]


def _angle(op: str, cosine: Node) -> Node:
    """Where it is 0, an angle is a radius: the root of the series of its square. So is a hyperbolic one."""
    gap = 1 - cosine
    radius = apply("sqrt", (gap if op == "acos" else -gap) * (2 + gap * (1 / 3 + gap * (4 / 45))))
    return where(cosine.eq(1), radius, apply(op, apply("settled", cosine)))


def _power(base: Node, exponent: Node) -> Node:
    """An exponent that is not compiled in may be a half."""
    if exponent.op == "const":
        return apply("pow", base, exponent)
    is_radius = _dormant(1) & exponent.eq(0.5) & base.eq(0)
    return where(is_radius, apply("sqrt", base), apply("pow", apply("settled", base), exponent))


# The functions that are a radius in places, each with a form that shows it.
_HIDING: Mapping[str, Callable[..., Node]] = {
    "acos": functools.partial(_angle, "acos"),
    "acosh": functools.partial(_angle, "acosh"),
    "pow": _power,
}


def _radius(op: str, argument: Node) -> Node:
    return apply(op, apply("settled", argument))


def _inner(radius: Node) -> Node:
    (argument,) = radius.args
    return argument.args[0] if argument.op == "settled" else argument


class _Square(NamedTuple):
    """The square of a radius that is 0."""

    value: Node
    linear: tuple[Node, ...] = ()  # its terms that are no squares, and so may have a slope


def _squared(node: Node, depth: int = 0) -> _Square:
    if _is_radius(node) and depth < _MAX_DEPTH:
        return (_squared if node.op == "abs" else _as_squares)(_inner(node), depth + 1)
    if node.op in ("mul", "div") and any(map(_is_radius, node.args[: 1 if node.op == "div" else 2])):
        radius, other = node.args if _is_radius(node.args[0]) else node.args[::-1]
        factor, inner = other if node.op == "mul" else 1 / other, _squared(radius, depth + 1)
        return inner._replace(value=times(times(inner.value, factor), factor))
    return _Square(times(apply("vanishing", node), apply("vanishing", node)))


def _as_squares(root: Node, depth: int = 0) -> _Square:
    """Write what stands under a square root as a sum of squares, as far as its form shows one."""

    @functools.cache
    def search(node: Node, depth: int) -> _Square:
        plain = _Square(apply("vanishing", node), (node,))
        if depth > _MAX_DEPTH or node.op not in ("mul", "div", "add", "reduce", "maximum"):
            return plain
        if node.op == "mul" and node.args[0] is node.args[1]:
            return _squared(node.args[0], depth + 1)
        a, b = (search(arg, depth + 1) for arg in (node.args[0], node.args[-1]))
        if node.op == "reduce" and node.attr == "add":
            return a._replace(value=graph.reduce("add", a.value))
        if node.op == "add":
            return _Square(a.value + b.value, tuple(dict.fromkeys(a.linear + b.linear)))
        if node.op == "div" and a.linear != (node.args[0],):
            return a._replace(value=times(a.value, 1 / node.args[1]))
        for squares, other in ((a, node.args[-1]), (b, node.args[0])) if node.op != "div" else ():
            if node.op == "mul" and not squares.linear:
                return _Square(times(squares.value, other))
            if node.op == "maximum" and not squares.linear and not other.axes:
                # A floor at 0 changes nothing, so it takes no half of the derivative.
                return squares
        return plain

    return search(root, depth)


def _data(radius: Node) -> tuple[Node, ...]:
    """The operands that it reads, and which of their components. Radii of the same data vanish together."""
    nodes = [node for node in graph.walk([radius]) if node.is_float and node.axes == radius.axes & node.axes]
    return tuple(node for node in nodes if node.op in ("operand", "slice") and (node.axes or not radius.axes))


class _Series:
    """The terms of second and fourth order in some radii.

    Radii that vanish together may be multiples of each other, as if one had been written twice. So derivatives are
    taken along a ray from the coincident point, on which each radius has its own speed.
    """

    def __init__(self, radii: Sequence[Node]) -> None:
        radii = [radius.args[0] if radius.op == "broadcast" else radius for radius in radii]
        groups: dict[frozenset[Node], list[Node]] = {}
        for radius in radii:
            groups.setdefault(frozenset(_data(radius) if len(radii) <= _MAX_GROUPS else ()), []).append(radius)
        self._groups = list(groups.values())
        squares = {radius: _squared(radius) for radius in radii}
        self.linear = [term for square in squares.values() for term in square.linear]
        self._is_zero = {radius: radius.args[0].eq(0) for radius in radii}
        speeds = {radius: speed for group in self._groups for radius, speed in zip(group, _speeds(group), strict=True)}
        self._speeds = self._where_zero(speeds)
        steps = {radius: times(squares[radius].value, 1 / speeds[radius]) for radius in radii}
        self._steps = self._where_zero(steps)
        self._second_steps = self._where_zero({r: times(times(steps[r], steps[r]), 1 / speeds[r]) for r in radii})

    def _where_zero(self, seeds: Mapping[Node, Node]) -> dict[Node, Node]:
        """A lone radius needs no condition of its own, since its terms have one."""
        return {r: seed if _is_lone(seeds) else where(self._is_zero[r], seed, 0) for r, seed in seeds.items()}

    def terms(self, roots: Sequence[Node]) -> list[Node | None]:
        found: list[list[Node]] = [[] for _ in roots]
        smooth: list[list[Node]] = [[] for _ in roots]
        for group in self._groups:
            speeds, steps = ({radius: seeds[radius] for radius in group} for seeds in (self._speeds, self._steps))
            slopes, sizes = _along(roots, speeds), forward(roots, speeds, _times_size)
            coincide = functools.reduce(operator.or_, (graph.reduce("or", self._is_zero[each]) for each in group))
            for at, (slope, size, curvature) in enumerate(zip(slopes, sizes, _along(slopes, steps), strict=True)):
                if slope and size and curvature:
                    # A cusp has no second derivative, and keeps the value 0 for it.
                    is_flat, curvature = _at_zero([apply("abs", slope) <= _FLAT * size, curvature], group)
                    smooth[at].append(coincide & is_flat)
                    found[at].append(where(smooth[at][-1], curvature * 0.5, 0))
        is_short = any(found) and len(_dependents(roots, self._speeds)) <= _MAX_FOR_QUARTIC
        quartics = self._quartic(roots) if is_short else [None] * len(roots)
        for own, conditions, quartic in zip(found, smooth, quartics, strict=True):
            if conditions:
                is_smooth = functools.reduce(operator.or_, conditions)
                if quartic:
                    own.append(where(self._shows(2) & is_smooth, _at_zero([quartic], list(self._speeds))[0], 0))
                # The first term that is left out makes the derivatives that need it NaN.
                power, square = 2 + is_short, total(graph.reduce("add", step) for step in self._steps.values())
                unknown = times(functools.reduce(times, [square] * power), math.nan)
                own.append(where(self._shows(power) & is_smooth, unknown, 0))
        return [total(own) if own else None for own in found]

    def _shows(self, power: int) -> Node:
        """Whether the derivative is of such an order that this power of the squares can count."""
        return _dormant((power if self.linear else 2 * power) - 1)

    def _quartic(self, roots: Sequence[Node]) -> list[Node | None]:
        """This combination is right both for multiples of one radius and for products of independent ones."""
        second = _along(roots, self._speeds, self._speeds)
        pure = _along(second, self._speeds, self._second_steps)
        if _is_lone(self._speeds):
            return [each and each * (1 / 24) for each in pure]
        mixed = _along(second, self._steps, self._steps)
        return [a and b and a * (3 / 48) - b * (1 / 48) for a, b in zip(mixed, pure, strict=True)]


def _is_lone(radii: Collection[Node]) -> bool:
    return [radius.dim for radius in radii] == [1]


def _at_zero(roots: Sequence[Node], radii: Sequence[Node]) -> Sequence[Node]:
    """A lone radius is 0 wherever its terms count, and most of their work then leaves the loop."""
    return graph.substitute(roots, {radii[0]: graph.zeros(radii[0])}) if _is_lone(radii) else roots


def _along(roots: Sequence[Node | None], *directions: Mapping[Node, Node]) -> list[Node | None]:
    for seeds in directions:
        tangents = iter(forward([root for root in roots if root], seeds))
        roots = [root and next(tangents) for root in roots]
    return list(roots)


def _times_size(size: Node, factor: Operand) -> Node:
    return times(size, apply("abs", factor) if isinstance(factor, Node) else abs(factor))


def _speeds(radii: Sequence[Node]) -> list[Node]:
    """How fast each grows as the first operand moves. Only their ratios matter."""
    ones = [graph.zeros(radius) + 1 for radius in radii]
    leaves = [node for node in _data(radii[0]) if node.op == "operand"]
    if len(radii) == 1 or not leaves:
        return ones
    ray = {leaves[0]: graph.zeros(leaves[0]) + 1}
    slopes = _along([_inner(radius) for radius in radii], ray)
    speeds = []
    for radius, one, slope, curvature in zip(radii, ones, slopes, _along(slopes, ray), strict=True):
        speed = _radius("abs", slope or one)
        if radius.op == "sqrt":
            speed = _radius("sqrt", speed + _radius("abs", curvature) * 0.5 if curvature else speed)
        speeds.append(where(speed > 0, speed, 1))
    return speeds
