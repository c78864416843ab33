"""What a kernel template needs from a language: values, loops, branches and memory.

A kernel is a set of blocks, and a block is a set of lanes that run the same statements: threads
on a GPU, the elements of a vector register on a CPU. Expressions are graph nodes of one
component, whose `axes` now say whether they differ between lanes.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernfold._core.codegen.vector_math import EXPANSIONS, PLAIN_FORMS
from kernfold._core.codegen.vector_math.floats import round_to_bfloat16
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, Node, where


class Buffer(NamedTuple):
    name: str
    dtype: str
    # If not zero, this many values travel in the launch itself, in place of a pointer.
    inline: int = 0
    is_private: bool = False  # See `Writer.private`.


class Signature(NamedTuple):
    """A kernel's arguments, in order. The sizes are 64-bit integers."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: tuple[str, ...]


class Local(NamedTuple):
    """A variable that each lane can overwrite."""

    name: str
    dtype: str


def int32(value: int) -> Node:
    return graph.const(value, "int32")


def load(buffer: Buffer, offset: Node, *after: Node, lanewise: bool = False) -> Node:
    """buffer[offset], plus the lane's number if `lanewise`. It is not read before the marks `after`."""
    return graph.make("load", (offset, *after), (buffer, lanewise), 1, buffer.dtype)


def in_some_lane(condition: Node) -> Node:
    """A warp vote, for a branch that neighbouring lanes had better take together. All of them must reach it."""
    return ~graph.apply("in_every_lane", ~condition)


def _nearest(a: Node) -> Node:
    # Adding a whole half would round the float just below it up to 1.
    almost_half = 0.5 - 2.0 ** (-25 if a.dtype == "float32" else -54)
    return graph.apply("copysign", graph.apply("floor", graph.apply("abs", a) + almost_half), a)


# What a language lacks is defined by what it has.
FALLBACKS: dict[str, Callable[..., Node]] = {
    # Without a vote, each lane decides for itself.
    "in_every_lane": lambda a: a,
    "times": lambda a, b: where(a.eq(0) | b.eq(0), 0, a * b),
    "sign": lambda a: where(a > 0, 1, where(a < 0, -1, a)),
    "abs": lambda a: where(a < 0, -a, a),
    "minimum": lambda a, b: where((b < a) | b.ne(b), b, a),
    "maximum": lambda a, b: where((b > a) | b.ne(b), b, a),
    "fast_maximum": lambda a, b: where(b > a, b, a),
    "fast_minimum": lambda a, b: where(b < a, b, a),
    **{short: functools.partial(graph.apply, op) for short, op in PLAIN_FORMS.items()},
    # a · b + c, rounded up. `step` is the distance between the floats near c, and a · b is far smaller than c.
    "upward_fma": lambda a, b, c, step: graph.apply("fma", a, b, step * 0.5) + c,
    "exact_fma": lambda a, b, c: graph.apply("fma", a, b, c),
    "nearest": _nearest,
    "round_to_bfloat16": round_to_bfloat16,
    "fast_div": lambda a, b: a / b,
    "fast_sqrt": lambda a: graph.apply("sqrt", a),
    "fast_rsqrt": lambda a: 1 / graph.apply("sqrt", a),
    **EXPANSIONS,
}


class Writer(abc.ABC):
    """Writes one function. Each expression is placed in the outermost scope that can compute it."""

    sigil = ""  # what precedes a name
    lane: Node
    lanes: Node
    block: Node

    def __init__(self) -> None:
        self._scopes: list[list[str]] = [[]]
        self._placed: dict[Node, tuple[str, int]] = {}
        self._counter = itertools.count()

    def fresh(self, prefix: str = "v") -> str:
        return f"{self.sigil}{prefix}{next(self._counter)}"

    def symbol(self, text: str, dtype: str, varying: bool, depth: int | None = None) -> Node:
        """An opaque node for something that the program already names."""
        node = graph.make("symbol", (), self.fresh(), 1, dtype, I if varying else 0)
        self._placed[node] = text, len(self._scopes) - 1 if depth is None else depth
        return node

    def size(self, name: str) -> Node:
        """One of the signature's sizes."""
        node = graph.make("symbol", (), name, 1, "int64", 0)
        self._placed[node] = self.sigil + name, 0
        return node

    def mark(self) -> Node:
        """A point in the program, for loads of memory that changes."""
        return self.symbol("", "bool", varying=True)

    def let(self, node: Node) -> Node:
        """Compute `node` now, and hide how."""
        text = self.value(node)
        return node if node.op == "const" else self.symbol(text, node.dtype, bool(node.axes), self._placed[node][1])

    def value(self, root: Node) -> str:
        for node in graph.walk([root], self._placed.__contains__):
            if node in self._placed:
                continue
            if node.op == "const":
                self._placed[node] = self._literal(node), 0
                continue
            args = [self._placed[arg] for arg in node.args]
            depth = max(depth for _, depth in args)
            text = self._operation(node, [text for text, _ in args], self._scopes[depth])
            if text is None:
                equivalent = FALLBACKS[node.op](*node.args)
                text = self.value(equivalent)
            self._placed[node] = text, depth
        return self._placed[root][0]

    def line(self, *lines: str) -> None:
        self._scopes[-1].extend(lines)

    @contextlib.contextmanager
    def scope(self, opening: Sequence[str], closing: Sequence[str]) -> Iterator[None]:
        """A block between these lines. What does not depend on its symbols is placed before it."""
        self._scopes.append([])
        yield
        body = self._scopes.pop()
        self.line(*opening, *(f"  {line}" for line in body), *closing)

    @property
    def body(self) -> str:
        return "".join(f"  {line}\n" for line in self._scopes[0])

    @abc.abstractmethod
    def _literal(self, node: Node) -> str: ...

    @abc.abstractmethod
    def _operation(self, node: Node, args: Sequence[str], lines: list[str]) -> str | None:
        """Append the statements for `node` to `lines` and name the result. None asks for the fallback."""

    @abc.abstractmethod
    def loop(self, start: Node, stop: Node, step: Node) -> contextlib.AbstractContextManager[Node]:
        """Count upward, alike in all lanes."""

    @abc.abstractmethod
    def repeat(self) -> contextlib.AbstractContextManager[Callable[[Node], None]]:
        """Loop until a condition that the body passes to the given function fails. Such lanes may go on with others."""

    @abc.abstractmethod
    def when(self, condition: Node) -> contextlib.AbstractContextManager[None]:
        """Run the body where `condition` holds. Other lanes may run it too."""

    @abc.abstractmethod
    def local(self, dtype: str) -> Local: ...

    @abc.abstractmethod
    def read(self, local: Local) -> Node: ...

    @abc.abstractmethod
    def write(self, local: Local, value: Node) -> None: ...

    @abc.abstractmethod
    def store(self, buffer: Buffer, offset: Node, value: Node, only: Node | None = None) -> None:
        """Write buffer[offset] in the lanes where `only` holds, or without it buffer[offset + lane]."""

    @abc.abstractmethod
    def private(self, dtype: str, length: int) -> tuple[Buffer, Node]:
        """An array for each lane, which is read and written lanewise, and the step between its entries."""

    def shared(self, dtype: str, length: int) -> Buffer:
        """Memory that a block's lanes share. Only GPUs have it."""
        raise NotImplementedError

    def barrier(self) -> None:
        raise NotImplementedError

    def apart(self) -> contextlib.AbstractContextManager[None]:
        """Statements that stay together if a large kernel is compiled in pieces. They write no outer `Local`."""
        return contextlib.nullcontext()

    def count(self, stop: Node | int) -> contextlib.AbstractContextManager[Node]:
        limit = stop if isinstance(stop, Node) else int32(stop)
        return self.loop(int32(0), limit, int32(1))
