"""The score, mask and dropout of a problem on a warpgroup's tile, in registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.pallas.hopper.pipeline import Block
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, along_diagonals, dot
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.hopper.instructions import ROWS
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node

LOG2E = math.log2(math.e)
_NOT_IN_PALLAS = "floor ceil pow log1p expm1 tan asin acos atan atan2 sinh cosh erfc"


def tiled(job: Job, inputs: Inputs, tile: tuple[int, int], masks_rows: bool = True) -> tuple[Attention, tiles.Kinds]:
    """Return the problem as a tile evaluates it, and each tile's kind. Rows that are never stored need no mask."""
    problem = job.problem.within(job.shape, tile if masks_rows else (1, tile[1]))
    kinds = tiles.kinds(problem.keep, job.shape, inputs.tables, tile)
    return problem.for_half_precision().located(job.shape, tile), kinds


def tables(job: Job, inputs: Inputs) -> list[Array]:
    return [each.astype("int8") if each.dtype == bool else each for each in inputs.matrices(job.shape)]


class Pairs:
    """A warpgroup's pairs. The index `own` runs down its rows from `start`, and the other along `width` columns."""

    def __init__(
        self, block: Block, roots: Sequence[Node], width: int, own: Node, start: Array, item: Array, head: Array
    ) -> None:
        hopper = block.hopper
        self._hopper, self._tables, self.shape = hopper, block.inputs[-1], (ROWS, width)
        self._other = COLUMN if own is ROW else ROW
        self._rules: dict[str, Callable[..., Array]] = {
            **dict.fromkeys(_NOT_IN_PALLAS.split(), lambda node, *args: hopper.math(node.op, self.shape, *args)),
            "fast_tanh": lambda node, a: hopper.math("tanh", self.shape, a),
            "frozen": lambda node, a: a,
            "round_to_bfloat16": lambda node, a: jnp.asarray(a, "bfloat16").astype("float32"),
            "fetch": self._fetch,
        }
        # What is the same in every visited tile is computed once.
        given = {N: item, H: head, own: hopper.indices(0, start, self.shape)}
        kept = graph.frontier(roots, lambda node: not node.axes & self._other.axes and node.op != "const")
        self._given = given | dict(zip(kept, evaluate(kept, given, self._rules), strict=True))

    def _fetch(self, node: Node, batch_head: Array, offset: Array) -> Array:
        table, dtype = self._tables[node.attr], "int32" if node.dtype == "bool" else node.dtype
        at = batch_head, offset
        value = self._hopper.gather(table, *at, dtype) if jnp.ndim(offset) else table[at].astype(dtype)
        return value != 0 if node.dtype == "bool" else value

    def uniform(self, node: Node) -> Array:
        return evaluate([node], self._given, self._rules)[0]

    def at(self, tile: Array, qk: Array, *roots: Node) -> list[Array]:
        """Evaluate expressions on one visited tile. Those that are the same for every pair may be scalars."""
        given = self._given | {self._other: self._hopper.indices(1, tile * self.shape[1], self.shape), dot(): qk}
        repeating = along_diagonals(roots)
        nodes = graph.frontier(roots, lambda node: node in repeating and node.dtype.endswith("32"))
        given |= zip(nodes, map(self._hopper.repeat_diagonals, evaluate(nodes, given, self._rules)), strict=True)
        return evaluate(roots, given, self._rules)

    def exp2(self, exponent: Array) -> Array:
        return self._hopper.math("exp2", exponent.shape, exponent)
