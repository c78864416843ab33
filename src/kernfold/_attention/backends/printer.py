"""Expressions of one pair as Triton functions, which take their tables and integers at run time in `captured`."""

from __future__ import annotations

from collections.abc import Sequence

from kernfold._attention.problems.dense import COLUMN, ROW, H, N, Shape, dot
from kernfold._core.codegen.triton import Function
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.lengths import is_multiple

# These take lengths as operands, and are as quick with a variable. A user's divisors and shifts stay constants.
_WITH_LENGTHS = frozenset({"add", "sub", "mul", "quotient", "lt", "le", "minimum", "maximum", "where"})


class Printer:
    """Prints functions, and collects what they capture."""

    def __init__(self, roots: Sequence[Node], shape: Shape) -> None:
        self.tables = tuple(sorted({node.attr for node in graph.walk(roots) if node.op == "fetch"}))
        self.integers: list[int] = []
        self._shape = shape
        self._hoisted: dict[Node, Node] = {}

    def integer(self, value: int, is_stride: bool = False) -> str:
        """A stride shows how it is aligned, in three classes, so that a table's rows are still loaded as vectors."""
        factor = next((each for each in (16, 4) if is_multiple(value, each)), 1) if is_stride else 1
        self.integers.append(value // factor)
        name = f"captured[{len(self.tables) + len(self.integers) - 1}]"
        return f"({name}.to(tl.int64) * {factor})" if is_stride else name

    def variable(self, node: Node, is_stride: bool = False) -> Node:
        """Each use of a constant gets its own variable, so that the text does not show which lengths are equal."""
        if node.op != "const" or node.dtype not in ("int32", "int64") or node.equals(0):
            return node
        return graph.make("code", (), f"{self.integer(node.attr, is_stride)}.to(tl.{node.dtype})", 1, node.dtype)

    def hoisted(self, *roots: Node) -> list[Node]:
        for node in graph.walk(roots):
            if node not in self._hoisted:
                args = [self._hoisted[arg] for arg in node.args]
                args = [self.variable(arg, node.op == "mul") for arg in args] if node.op in _WITH_LENGTHS else args
                self._hoisted[node] = graph.rebuild(node, args)
        return [self._hoisted[root] for root in roots]

    def address(self, fetch: Node, row: str, offset: str, pointer: str | None = None) -> str:
        pointer = pointer or f"captured[{self.tables.index(fetch.attr)}]"
        if fetch.args[0].equals(0):
            return f"{pointer} + {offset}"
        return f"{pointer} + {row} * {self.integer(self._shape.matrix(fetch.attr)[1], is_stride=True)} + {offset}"

    def start(self, head: str) -> Function:
        return Function(head, {dot(): "s", N: "n", H: "h", ROW: "i", COLUMN: "j"}, self.address)

    def function(self, head: str, result: str, *roots: Node) -> str:
        function = self.start(head)
        function.add(f"return {result.format(*map(function.value, self.hoisted(*roots)))}")
        return str(function)
