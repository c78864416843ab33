"""An attention problem: expressions of one pair, and the tables that they read.

Every table is an operand `(*batch, heads, *entries)`, whose batch and head axes have length 1 where it does not vary.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import reverse, total
from kernfold._core.ir.graph import I, J, Node, apply
from kernfold._core.ir.intervals import Interval, bound
from kernfold._core.lengths import Length, is_multiple
from kernfold._core.runtime.arrays import Names
from kernfold._core.runtime.launch import Shaped, dtype_name

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr
    from jax.sharding import AbstractMesh, Mesh

# These index the flattened batch, the query head, the query and the key.
N, H, ROW, COLUMN = map(graph.index, "nhij")
# Operands are q, k, v and then the tables.
FIRST_TABLE = 3
FP8 = "float8_e4m3fn"


def dot(dtype: str = "float32") -> Node:
    """A query's product with a key, before any scale."""
    return graph.make("dot", (), None, 1, dtype, I | J)


def lookup(table: int, indices: Sequence[Node], dtype: str) -> Node:
    """An entry of a table. An index is ROW, COLUMN, or an expression that is always in range."""
    return graph.make("lookup", indices, table, 1, dtype)


class Opaque(NamedTuple):
    """The attribute of a node that stands for a whole function of (s, b, h, i, j), which only JAX can evaluate."""

    jaxpr: ClosedJaxpr
    tables: tuple[int, ...]  # It closes over these arrays.
    reason: str

    def __str__(self) -> str:
        return f"({self.reason})"


class Shape(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    columns: int
    heads: int
    key_heads: int
    width: int
    value_width: int
    dtype: str
    tables: tuple[tuple[int, ...], ...]
    # Whether q, k and v are stored as FP8. `dtype` is then bfloat16, which holds all their values.
    is_fp8: bool = False

    @classmethod
    def of(cls, q: Shaped, k: Shaped, v: Shaped, *tables: Shaped) -> Shape:
        *batch, rows, heads, width = q.shape
        shapes = tuple(tuple(table.shape) for table in tables)
        is_fp8 = dtype_name(q) == FP8
        dtype = "bfloat16" if is_fp8 else dtype_name(q)
        return cls(tuple(batch), rows, k.shape[-3], heads, k.shape[-2], width, v.shape[-1], dtype, shapes, is_fp8)

    @property
    def stored(self) -> str:
        return FP8 if self.is_fp8 else self.dtype

    @property
    def items(self) -> int:
        return math.prod(self.batch)

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head under GQA."""
        return self.heads // self.key_heads

    @property
    def accumulator(self) -> str:
        return "float64" if self.dtype == "float64" else "float32"

    def entries(self, table: int) -> tuple[int, ...]:
        return self.tables[table][len(self.batch) + 1 :]

    def matrix(self, table: int) -> tuple[int, int]:
        """A table's shape as (rows, entries), with a row for each batch item and head that it varies over."""
        return math.prod(self.tables[table][: len(self.batch) + 1]), math.prod(self.entries(table))

    def shape_dtype(self, role: int) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of OUT or ROWS."""
        if role == OUT:
            return (*self.batch, self.rows, self.heads, self.value_width), self.dtype
        return (*self.batch, self.heads, self.rows), self.accumulator

    def table_row(self, table: int) -> Node:
        """The row of a table's matrix that a pair reads."""
        *batch, heads = self.tables[table][: len(self.batch) + 1]
        row = H if heads > 1 else graph.const(0, "int32")
        for axis, length in enumerate(batch):
            if length > 1:
                at = N // math.prod(self.batch[axis + 1 :])
                row = row + (at % length if axis else at) * (math.prod(batch[axis + 1 :]) * heads)
        return row


class Ring(NamedTuple):
    """The mesh axes that split the queries and the keys of a problem, whose operands are then one device's."""

    rows: Names
    columns: Names
    round: Names  # The keys travel round the axes that are in both, in the mesh's order as ppermute requires.
    chunks: int  # It is 2 in zigzag order, where rank r of n holds chunks r and 2n - 1 - r.

    @classmethod
    def on(cls, mesh: AbstractMesh | Mesh, rows: Names, columns: Names, chunks: int = 1) -> Ring:
        return cls(rows, columns, tuple(name for name in mesh.axis_names if name in rows and name in columns), chunks)

    @property
    def apart(self) -> Names:
        """The axes along which devices have the same queries and other keys."""
        return tuple(name for name in self.columns if name not in self.rows)


@dataclasses.dataclass(frozen=True)
class Attention:
    """out = Σ weight · p · v over the pairs that `keep` holds for, where p is the softmax of factor · logit.

    A forward pass also gives each row's `shift`, its greatest logit, and `log_sum`, the log of
    Σ exp(factor · (logit - shift)). Kept apart, they give p exactly however large the logits are.
    """

    logit: Node
    factor: float  # It is positive, and kept apart so that it joins the change of base in the exponential.
    keep: Node
    weight: Node  # Dropout makes it 0 or 1 / (1 - rate).
    sink: Node  # An attention sink is one more logit of each row, and -inf stands for none.
    ring: Ring | None = None
    # If nothing reads shift and log_sum, they need no repair.
    has_lse: bool = True

    @property
    def roots(self) -> tuple[Node, Node, Node, Node]:
        return self.logit, self.keep, self.weight, self.sink

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return graph.walk(self.roots)

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{self.factor!r}{self.ring or ''}\n{graph.listing(self.roots)}".encode()).hexdigest()

    def __repr__(self) -> str:
        return f"attention_{self.key[:8]}"

    def with_roots(self, roots: Sequence[Node]) -> Attention:
        logit, keep, weight, sink = roots
        return dataclasses.replace(self, logit=logit, keep=keep, weight=weight, sink=sink)

    def why_not_in_a_kernel(self) -> str | None:
        for node in self.nodes:
            if node.op == "opaque":
                return f"the graph cannot express this call: {node.attr.reason}"
            if node.dtype.endswith("64"):
                return f"the score or mask computes in {node.dtype}"
        return None

    def _reads(self, table: int) -> set[tuple[Node, ...]]:
        return {node.args for node in self.nodes if node.op == "lookup" and node.attr == table}

    def is_shared_by_pairs(self, table: int) -> bool:
        """Whether several pairs of one head may read the same entry."""
        return self._reads(table) != {(ROW, COLUMN)}

    def token_axes(self, table: int) -> dict[Node, int]:
        """For ROW and COLUMN, an axis of a table's entries that every lookup indexes by it, if there is one."""
        indices = (set(along) for along in zip(*self._reads(table), strict=True))
        return {index: axis for axis, found in enumerate(indices) for index in (ROW, COLUMN) if found == {index}}

    def within(self, shape: Shape, tile: tuple[int, int]) -> Attention:
        """Mask the pairs by which the last tiles overhang."""
        keep = self.keep
        for index, length, size in zip((ROW, COLUMN), (shape.rows, shape.columns), tile, strict=True):
            if not is_multiple(length, size):
                keep = both(keep, index < length)
        return dataclasses.replace(self, keep=keep)

    def located(self, shape: Shape, tile: tuple[int, int] | None = None) -> Attention:
        """Turn each lookup into a `fetch` of (row, offset) from its table, seen as a matrix.

        Given a tile, the clamps that no tile needs are left out, so that a compiler sees which entries are adjacent.
        """
        is_fixed = Length not in map(type, (shape.rows, shape.columns, *itertools.chain(*shape.tables)))
        sides = zip((ROW, COLUMN), (shape.rows, shape.columns), tile if tile and is_fixed else (), strict=False)
        reach = {at: Interval(np.int32(0), np.int32(-(-length // size) * size - 1)) for at, length, size in sides}

        def unclamped(node: Node) -> Node:
            if not reach or node.op not in ("minimum", "maximum") or node.dtype != "int32":
                return node
            value, limit = (bound(np, arg, reach) for arg in node.args)
            is_idle = value.high <= limit.low if node.op == "minimum" else value.low >= limit.high
            return node.args[0] if is_idle else node

        def rule(node: Node) -> Node:
            if node.op != "lookup":
                return unclamped(node)
            entries = shape.entries(node.attr)
            # A tile's own indices may overhang.
            indices = (
                unclamped(apply("minimum", at, n - 1)) if at.op == "index" else at
                for at, n in zip(node.args, entries, strict=True)
            )
            steps = (at * math.prod(entries[axis + 1 :]) for axis, at in enumerate(indices))
            offset = total([graph.const(0, "int32"), *steps])
            return graph.make("fetch", (shape.table_row(node.attr), offset), node.attr, 1, node.dtype)

        return self.with_roots(graph.rewrite(self.roots, rule))

    def for_half_precision(self) -> Attention:
        """Use a quicker tanh. Its error is far below that of rounding p to 16 bits."""
        (logit,) = graph.rewrite(
            [self.logit], lambda node: apply("fast_tanh", *node.args) if node.op == "tanh" and _has_dot(node) else node
        )
        return dataclasses.replace(self, logit=logit)

    def slopes(self, tables: Collection[int]) -> tuple[Node, dict[Node, Node]]:
        """A located problem's derivatives of the logit: by the product, and by each fetch from these tables."""
        fetches = [node for node in graph.walk([self.logit]) if node.op == "fetch" and node.attr in tables]
        found = reverse([(self.logit, graph.const(1, "float32"))], [dot(), *fetches], lambda node: node.op == "fetch")
        return found.pop(dot(), graph.const(0, "float32")), found


def both(first: Node, second: Node) -> Node:
    return second if first.equals(True) else first & second


def along_diagonals(roots: Sequence[Node]) -> set[Node]:
    """The nodes that depend on i and j only through i - j."""
    # How much a node grows when i and j both grow by 1, where that is known.
    drifts = {ROW: 1, COLUMN: 1}
    for node in graph.walk(roots):
        if (node.axes and not node.args) or any(arg not in drifts for arg in node.args):
            continue
        found = [drifts[arg] for arg in node.args]
        if node.op in ("add", "sub") and node.dtype == "int32":
            drifts[node] = found[0] + (found[1] if node.op == "add" else -found[1])
        elif not any(found):
            drifts[node] = 0
    return {node for node, drift in drifts.items() if drift == 0 and node.axes == I | J}


def _has_dot(node: Node) -> bool:
    return any(each.op == "dot" for each in graph.walk([node]))


def split_factor(logit: Node) -> tuple[Node, float]:
    """A logit as a node and a positive number, with the constant factors of the product joined."""

    def scaled(node: Node) -> tuple[Node, float]:
        if node.op == "mul" and (numbers := [arg for arg in node.args if _is_moderate(arg)]):
            return node.args[node.args[0] is numbers[0]], numbers[0].attr
        if node.op == "div" and _is_moderate(node.args[1]):
            return node.args[0], 1 / node.args[1].attr
        return node, 1.0

    def join(node: Node) -> Node:
        inner, outer = scaled(node)
        if inner is node or not node.is_float or not _has_dot(inner):
            return node
        inner, factor = scaled(inner)
        return inner * (outer * factor)

    (logit,) = graph.rewrite([logit], join)
    inner, factor = scaled(logit)
    return (inner, factor) if factor > 0 else (logit, 1.0)


def split_uniform(node: Node) -> tuple[Node, Node]:
    """A node as two factors, of which the second is the same for all the pairs of a head."""
    one = graph.const(1, node.dtype)
    if not node.axes:
        return one, node
    if node.op == "mul":
        (first, a), (second, b) = map(split_uniform, node.args)
        return first * second, a * b
    return node, one


def split_weight(weight: Node) -> tuple[Node, Node]:
    """Return the condition that a pair is not dropped, and the weight of all the pairs for which it holds."""
    varying, scale = split_uniform(weight)
    if varying.equals(1):
        return graph.const(True, "bool"), scale
    survives, kept, dropped = varying.args
    assert varying.op == "where" and dropped.equals(0) and not kept.axes
    return survives, kept * scale


def _is_moderate(node: Node) -> bool:
    return node.op == "const" and 1e-6 < abs(node.attr) < 1e6


# The roles of arrays that are shaped like no operand: the result, and one number for each row as (*batch, H, T).
OUT, ROWS = -1, -2


class Step(NamedTuple):
    """The forward pass, or the tangent or cotangent of another step with respect to some of its operands.

    The forward pass gives out, shift and log_sum. A first derivative takes those three as further operands, and
    treats the shift as a constant. An array's role says what it is shaped like: OUT, ROWS, or the operand of the
    forward pass at that position.
    """

    kind: str  # "forward", "tangent" or "backward"
    own: int  # The forward pass has this many operands.
    of: Step | None = None
    wrt: tuple[int, ...] = ()

    @property
    def order(self) -> int:
        return 0 if self.of is None else self.of.order + 1

    @property
    def why_no_kernel(self) -> str | None:
        return "it has first derivatives in reverse mode only" if self.kind == "tangent" or self.order > 1 else None

    @property
    def varying(self) -> tuple[int, ...]:
        """The results that have a derivative."""
        return (0, 2) if self.of is None else tuple(range(len(self.result_roles)))

    @property
    def operand_roles(self) -> tuple[int, ...]:
        if self.of is None:
            return tuple(range(self.own))
        roles, results = self.of.operand_roles, self.of.result_roles
        linear = [roles[at] for at in self.wrt] if self.kind == "tangent" else [results[at] for at in self.of.varying]
        return (*roles, *results * (self.order == 1), *linear)

    @property
    def result_roles(self) -> tuple[int, ...]:
        if self.of is None:
            return OUT, ROWS, ROWS
        if self.kind == "tangent":
            return tuple(self.of.result_roles[at] for at in self.of.varying)
        return tuple(self.of.operand_roles[at] for at in self.wrt)

    @property
    def summed_roles(self) -> frozenset[int]:
        """The roles whose cotangents this step, or one inside it, sums over their axes of length 1."""
        own = self.result_roles if self.kind == "backward" else ()
        return frozenset(own).union(self.of.summed_roles if self.of else ())

    def __repr__(self) -> str:
        return self.kind if self.of is None or self.order == 1 else f"{self.kind} of {self.of}"
