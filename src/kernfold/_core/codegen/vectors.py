"""Vectors inside a kernel: narrow ones are unrolled into registers, wide ones stay loops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kernfold._core.codegen.writer import Buffer, Local, Writer, int32, load
from kernfold._core.errors import UnsupportedError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node

Component = int | Node
MAX_SCALARS = 400_000


def long(value: Component) -> Node:
    return graph.cast(value, "int64") if isinstance(value, Node) else graph.const(value, "int64")


def array(buffer: Buffer, dim: int, start: Node, stride: Node, *after: Node, lanewise: bool = False) -> Node:
    """A vector in memory, whose components are loaded as they are needed."""
    return graph.make("array", (start, stride, *after), (buffer, lanewise), dim, buffer.dtype)


class Components:
    """Gives single components of `roots`. It must not outlive the scope in which it was made."""

    def __init__(self, writer: Writer, unroll: int, roots: Sequence[Node]) -> None:
        self._writer, self._unroll = writer, unroll
        self._known: dict[tuple[Node, Component], Node] = {}
        # Wide reductions that do not feed each other share a loop, and so share its loads.
        depths: dict[Node, int] = {}
        loops: dict[tuple[int, int], list[Node]] = {}
        for node in graph.walk(roots):
            depths[node] = max((depths[arg] for arg in node.args), default=0)
            if node.op == "reduce" and node.args[0].dim > unroll:
                depths[node] += 1
                loops.setdefault((depths[node], node.args[0].dim), []).append(node)
        for (_, dim), reductions in sorted(loops.items(), key=lambda item: item[0]):
            self._reduce_in_a_loop(reductions, dim)

    def _reduce_in_a_loop(self, reductions: Sequence[Node], dim: int) -> None:
        writer = self._writer
        totals = [writer.local(node.dtype) for node in reductions]
        for node, total in zip(reductions, totals, strict=True):
            writer.write(total, combined_with(node, None, [self.at(arg, 0) for arg in node.args]))
        with writer.count(dim - 1) as before:
            for node, total in zip(reductions, totals, strict=True):
                writer.write(
                    total, combined_with(node, writer.read(total), [self.at(arg, before + 1) for arg in node.args])
                )
        for node, total in zip(reductions, totals, strict=True):
            self._known[node, 0] = writer.read(total)

    def unrolled(self, node: Node) -> list[Node]:
        """Every component, computed now."""
        return [self._writer.let(self.at(node, component)) for component in range(node.dim)]

    def at(self, root: Node, component: Component) -> Node:
        goal = (root, component if root.dim > 1 else 0)
        stack = [goal]
        while stack:
            if stack[-1] in self._known:
                stack.pop()
                continue
            needs, build = self._recipe(*stack[-1])
            needs = [(arg, at if arg.dim > 1 else 0) for arg, at in needs]
            if missing := [need for need in needs if need not in self._known]:
                stack.extend(missing)
            else:
                self._known[stack.pop()] = build([self._known[need] for need in needs])
            if len(self._known) > MAX_SCALARS:
                raise UnsupportedError(
                    f"This formula needs more than {MAX_SCALARS} scalar operations in one kernel. "
                    "Split it into several reductions."
                )
        return self._known[goal]

    def _recipe(self, node: Node, at: Component) -> tuple[list[tuple[Node, Component]], Callable[[list[Node]], Node]]:
        """The components that this one is made from, and how."""
        if node.op in ("const", "symbol", "load"):
            return [], lambda _: node
        if node.op == "iota":
            return [], lambda _: at if isinstance(at, Node) else int32(at)
        if node.op == "array":
            (start, stride, *after), (buffer, lanewise) = node.args, node.attr
            if lanewise and isinstance(at, Node) and at.axes:
                start, lanewise = start + long(self._writer.lane), False
            return [], lambda _: load(buffer, start + long(at) * stride, *after, lanewise=lanewise)
        if node.op == "pick":
            if (place := self._known.get((node.args[1], 0))) is None:
                return [(node.args[1], 0)], lambda _: self.at(node, 0)
            return [(node.args[0], place)], lambda parts: parts[0]
        if node.op == "spread":
            return [(arg, 0) for arg in node.args], lambda parts: graph.where(parts[1].eq(at), parts[0], 0)
        if node.op in ("pinned", "frozen", "broadcast", "slice"):
            return [(node.args[0], at + (node.attr or 0))], lambda parts: parts[0]
        if node.op == "cat":
            return _from_parts(node.args, at)
        if node.op == "reduce":
            count = len(node.args)

            def combined(parts: list[Node]) -> Node:
                rest = (parts[start : start + count] for start in range(count, len(parts), count))
                return functools.reduce(
                    functools.partial(combined_with, node), rest, combined_with(node, None, parts[:count])
                )

            return [(arg, component) for component in range(node.args[0].dim) for arg in node.args], combined
        return [(arg, at) for arg in node.args], lambda parts: graph.apply(node.op, *parts, dtype=node.dtype)


def combined_with(reduction: Node, total: Node | None, parts: Sequence[Node]) -> Node:
    if reduction.attr == "fma":
        return parts[0] * parts[1] if total is None else graph.apply("fma", *parts, total)
    return parts[0] if total is None else graph.apply(reduction.attr, total, parts[0])


def _from_parts(
    parts: Sequence[Node], at: Component
) -> tuple[list[tuple[Node, Component]], Callable[[list[Node]], Node]]:
    """A component of a concatenation. If its place is not known yet, every part offers one."""
    offers: list[tuple[Node, Component]] = []
    starts = [0]
    for part in parts:
        inside = at - starts[-1]
        if isinstance(inside, Node):
            offers.append((part, graph.apply("minimum", graph.apply("maximum", inside, 0), part.dim - 1)))
        elif inside < part.dim:
            return [(part, inside)], lambda values: values[0]
        starts.append(starts[-1] + part.dim)

    def chosen(values: list[Node]) -> Node:
        assert isinstance(at, Node)
        result = values[0]
        for start, value in zip(starts[1:], values[1:], strict=False):
            result = graph.where(at >= start, value, result)
        return result

    return offers, chosen


class Registers(NamedTuple):
    """A narrow vector that can be overwritten."""

    locals: Sequence[Local]

    def read(self, writer: Writer) -> Node:
        return graph.cat([writer.read(local) for local in self.locals])

    def write(self, writer: Writer, at: Component, value: Node) -> None:
        assert isinstance(at, int)
        writer.write(self.locals[at], value)


class Stored(NamedTuple):
    """A vector in memory. Without `only`, neighbouring lanes hold neighbouring addresses."""

    buffer: Buffer
    dim: int
    start: Node
    stride: Node
    only: Node | None = None

    def part(self, first: Node, dim: int) -> Stored:
        return self._replace(dim=dim, start=self.start + long(first) * self.stride)

    def read(self, writer: Writer) -> Node:
        return array(self.buffer, self.dim, self.start, self.stride, writer.mark(), lanewise=True)

    def write(self, writer: Writer, at: Component, value: Node) -> None:
        writer.store(self.buffer, self.start + long(at) * self.stride, value, self.only)


Place = Registers | Stored


def assign(
    writer: Writer, unroll: int, places: Sequence[Place], values: Sequence[Node], components: Components | None = None
) -> None:
    """Write all the values at once. Component c may read its own place at c and below."""
    components = components or Components(writer, unroll, values)
    pairs = list(zip(places, values, strict=True))
    narrow = [(place, components.unrolled(value)) for place, value in pairs if value.dim <= unroll]
    for dim in sorted({value.dim for value in values if value.dim > unroll}):
        with writer.count(dim) as step:
            at = dim - 1 - step
            wide = [(place, writer.let(components.at(value, at))) for place, value in pairs if value.dim == dim]
            for place, scalar in wide:
                place.write(writer, at, scalar)
    for place, scalars in narrow:
        for component, scalar in enumerate(scalars):
            place.write(writer, component, scalar)
