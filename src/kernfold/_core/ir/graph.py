"""The expression graph: typed, hash-consed nodes, each a vector of `dim` components.

Equal expressions are the same object, so passes compare and memoize by identity.
Every traversal is iterative, because formulas may be thousands of operations deep.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kernfold._core import threads
from kernfold._core.lengths import Length

# The bits of `Node.axes`.
I, J = 1, 2  # noqa: E741

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
_STRUCTURAL = frozenset({"slice", "cat", "broadcast", "reduce"})
_FOLDABLE = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}


class Node:
    """One operation. `axes` says on which of i and j its value depends."""

    __slots__ = ("__weakref__", "args", "attr", "axes", "dim", "dtype", "op")
    op: str
    args: tuple[Node, ...]
    attr: Any
    dim: int
    dtype: str
    axes: int

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def equals(self, number: float) -> bool:
        return self.op == "const" and self.attr == number

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}[{self.dim}]>"

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Node:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Node:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply("div", other, self)

    def __floordiv__(self, other: Operand) -> Node:
        """Divide integers that are not negative."""
        return apply("quotient", self, other)

    def __mod__(self, other: Operand) -> Node:
        return self - self // other * other

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Node:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Node:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Node:
        return apply("or", self, other)

    def __invert__(self) -> Node:
        return apply("not", self)

    def eq(self, other: Operand) -> Node:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Node:
        return apply("ne", self, other)


Operand = Node | float

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_lock = threads.lock()


def make(op: str, args: Sequence[Node], attr: Any, dim: int, dtype: str, axes: int | None = None) -> Node:
    """The one node with these fields, unsimplified. `axes` defaults to those of the arguments."""
    if axes is None:
        axes = 0
        for arg in args:
            axes |= arg.axes
    # repr tells -0.0 from 0.0, and finds NaN equal to itself.
    name = attr if op != "const" else id(attr) if isinstance(attr, Length) else repr(attr)
    key = (op, *map(id, args), name, dim, dtype, axes)
    with _lock:
        node = _interned.get(key)
        if node is None:
            node = _interned[key] = Node()
            node.op, node.args, node.attr, node.dim, node.dtype, node.axes = op, tuple(args), attr, dim, dtype, axes
    return node


def const(value: float, dtype: str) -> Node:
    if isinstance(value, Length):
        if dtype == "int64" or (dtype == "int32" and abs(value) < 2**31):
            return make("const", (), value, 1, dtype)
        value = int(value)
    if dtype == "float32":
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    if dtype in ("int32", "uint32"):
        least = -(2**31) * (dtype == "int32")
        value = (int(value) - least) % 2**32 + least
    convert = float if dtype.startswith("float") else bool if dtype == "bool" else int
    return make("const", (), convert(value), 1, dtype)


def largest(dtype: str) -> Node:
    """The value that no other exceeds: infinity, or the greatest integer."""
    return const(math.inf if dtype.startswith("float") else np.iinfo(dtype).max, dtype)


def index(axis: str) -> Node:
    return make("index", (), axis, 1, "int32", {"i": I, "j": J}.get(axis, 0))


def iota(dim: int) -> Node:
    """The vector 0, 1, ..., dim - 1."""
    return make("iota", (), None, dim, "int32") if dim > 1 else const(0, "int32")


def apply(op: str, *operands: Operand, dtype: str | None = None) -> Node:
    """A primitive on each component. Python numbers take the type of the nodes beside them."""
    typed = operands[1:] if op in ("where", "shortcut") else operands
    like = next(operand.dtype for operand in typed if isinstance(operand, Node))
    args = [operand if isinstance(operand, Node) else const(operand, like) for operand in operands]
    dim = max(arg.dim for arg in args)
    # Broadcasts move outward, so that work on one number is done once.
    args = [arg.args[0] if arg.op == "broadcast" else arg for arg in args]
    dtype = dtype or ("bool" if op in COMPARISONS else like)
    node = _simplified(op, args, dtype) or make(op, args, None, max(arg.dim for arg in args), dtype)
    return broadcast(node, dim)


def _simplified(op: str, args: Sequence[Node], dtype: str) -> Node | None:
    """Rewrites that hold for NaN and infinity too, which x * 0 and x - x do not."""
    first, last = args[0], args[-1]
    if all(arg.op == "const" for arg in args) and op in _FOLDABLE:
        return const(_FOLDABLE[op](*(arg.attr for arg in args)), dtype)  # type: ignore[operator]
    if op == "times" and (known := [arg for arg in args if arg.op == "const" and math.isfinite(arg.attr)]):
        return const(0, dtype) if any(arg.equals(0) for arg in known) else first * last
    if op in ("and", "or") and (known := [arg for arg in args if arg.op == "const"]):
        return known[0] if known[0].equals(op == "or") else last if known[0] is first else first
    if op == "not" and first.op == "const":
        return const(not first.attr, dtype)
    if op in ("add", "mul"):
        for constant, other in ((first, last), (last, first)):
            if constant.equals(op == "mul"):
                return other
            if op == "mul" and constant.equals(-1):
                return -other
    if (op == "sub" and last.equals(0)) or (op in ("div", "quotient") and last.equals(1)):
        return first
    if op in ("neg", "not") and first.op == op:
        return first.args[0]
    if op in ("and", "or", "minimum", "maximum") and first is last:
        return first
    if op == "where" and (first.op == "const" or args[1] is last):
        return args[1] if first.equals(True) else last
    if op == "where" and args[1].op == "where" and args[1].args[0] is first:
        return where(first, args[1].args[1], last)
    return None


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return apply("where", condition, if_true, if_false)


def times(a: Node, b: Operand) -> Node:
    """The product of the chain rule, which is 0 where either factor is, even if the other is not finite."""
    return apply("times", a, b)


def whole_power(base: Any, count: int) -> Any:
    """base ** count by repeated squaring, for a count of at least 1. `base` is a node, or anything else with `*`."""
    power = base
    for bit in range(count.bit_length() - 2, -1, -1):
        power = power * power * base if count >> bit & 1 else power * power
    return power


def zeros(like: Node) -> Node:
    return broadcast(const(0, like.dtype), like.dim)


def cast(node: Node, dtype: str) -> Node:
    if node.dtype == dtype:
        return node
    return const(node.attr, dtype) if node.op == "const" else apply("cast", node, dtype=dtype)


def pinned(node: Node) -> Node:
    """`node`, computed to the same bits by every kernel: no pass looks through this mark."""
    return apply("pinned", node)


def broadcast(node: Node, dim: int) -> Node:
    return node if node.dim == dim else make("broadcast", (node,), None, dim, node.dtype)


def take(node: Node, start: int, dim: int) -> Node:
    """Components start, ..., start + dim - 1."""
    if node.op == "slice":
        node, start = node.args[0], start + node.attr
    if node.op == "broadcast":
        return broadcast(node.args[0], dim)
    return node if dim == node.dim else make("slice", (node,), start, dim, node.dtype)


def cat(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else make("cat", parts, None, sum(part.dim for part in parts), parts[0].dtype)


def reduce(op: str, node: Node) -> Node:
    """Combine the components with the binary primitive `op`."""
    return node if node.dim == 1 else make("reduce", (node,), op, 1, node.dtype)


def first_best(op: str, node: Node) -> Node:
    """The first component that attains the minimum or maximum. NaN beats every number."""
    attains = node.eq(reduce(op, node)) | node.ne(node)
    return reduce("minimum", where(attains, iota(node.dim), node.dim))


def is_elementwise(node: Node) -> bool:
    return bool(node.args) and node.attr is None and node.op not in _STRUCTURAL


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """`node`'s operation on other arguments of the same dims."""
    if tuple(args) == node.args:
        return node
    if is_elementwise(node):
        return apply(node.op, *args, dtype=node.dtype)
    if node.op == "slice":
        return take(args[0], node.attr, node.dim)
    return make(node.op, args, node.attr, node.dim, node.dtype, I if node.op == "fold" else None)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every distinct node, arguments first. A node that `stop` accepts is listed but not entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Apply `rule` to every node, after its arguments have been rewritten."""
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = rule(rebuild(node, [new[arg] for arg in node.args]))
    return [new[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Make all the replacements at once."""
    new: dict[Node, Node] = {}
    for node in walk(roots, replacements.__contains__):
        new[node] = replacements.get(node) or rebuild(node, [new[arg] for arg in node.args])
    return [new[root] for root in roots]


def frontier(roots: Sequence[Node], accept: Callable[[Node], bool]) -> list[Node]:
    """The outermost nodes that `accept` takes. This is what can be hoisted out of a loop."""
    return [node for node in walk(roots, accept) if accept(node)]


def size(roots: Sequence[Node], unroll: float = math.inf) -> int:
    """Roughly the scalar operations of one evaluation. A vector wider than `unroll` counts as one."""
    widths = (
        node.args[0].dim if node.op == "reduce" else node.dim
        for node in walk(roots)
        if node.args and node.op != "spread"
    )
    return sum(width if width <= unroll else 1 for width in widths)


def listing(roots: Sequence[Node]) -> str:
    """One line for each node."""
    names = {node: f"%{number}" for number, node in enumerate(walk(roots))}
    lines = [
        " ".join(
            [
                f"{name}: {node.dtype}[{node.dim}] = {node.op}",
                *[str(node.attr)] * (node.attr is not None),
                *map(names.__getitem__, node.args),
            ]
        )
        for node, name in names.items()
    ]
    return "\n".join([*lines, f"return {' '.join(names[root] for root in roots)}"])
