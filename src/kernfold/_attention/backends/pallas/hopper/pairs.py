"""The score, mask and dropout of a problem on a warpgroup's tile, in registers."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import Inputs, Job
from kernfold._attention.backends.plan import BITS, plan
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, along_diagonals, dot
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import ROWS
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.jax.launcher import BackgroundLauncher
from kernfold._core.runtime import triton

LOG2E = math.log2(math.e)


def triton_launcher(job: Job) -> BackgroundLauncher | None:
    """The small steps round a kernel are quicker in Triton, where it can run, than in XLA."""
    has_triton = not (triton.why_unavailable() or job.target.exported)
    return BackgroundLauncher(None if job.interpret else "sm_90") if has_triton else None


def tiled(
    job: Job, inputs: Inputs, tile: tuple[int, int], by_keys: bool = False
) -> tuple[Attention, tiles.Kinds, list[Array | None]]:
    """Return the problem as a tile evaluates it, the visits, and the tables that it reads with the mask's bits last."""
    # Rows that are never stored need no mask.
    problem = job.problem.within(job.shape, tile if by_keys else (1, tile[1]))
    visits, keep, bits = plan(triton_launcher(job), problem.keep, job.shape, inputs.tables, tile, by_keys)
    problem = dataclasses.replace(problem, keep=keep).for_half_precision().located(job.shape, tile)
    read = {node.attr for node in problem.nodes if node.op == "fetch"}
    tables = (readable(each) if at in read else None for at, each in enumerate(inputs.matrices(job.shape)))
    return problem, visits, [*tables, bits]


def readable(table: Array) -> Array:
    return table.astype("int8") if table.dtype == bool else table


class _Reader(Protocol):
    """A thread block, whose last inputs are the tables."""

    @property
    def hopper(self) -> Hopper: ...
    @property
    def inputs(self) -> Any: ...


class Pairs:
    """A warpgroup's pairs. The index `own` runs down its rows from `start`, and the other along `width` columns."""

    def __init__(
        self, block: _Reader, roots: Sequence[Node], width: int, own: Node, start: Array, item: Array, head: Array
    ) -> None:
        hopper = block.hopper
        self._hopper, self._tables, self.shape = hopper, block.inputs[-1], (ROWS, width)
        self._other = COLUMN if own is ROW else ROW
        self._start, self._is_packed = start, BITS in graph.walk(roots)
        self._rules = hopper.rules(self.shape) | {"fetch": self._fetch}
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

    def preloaded(self, tile: Array) -> Pairs:
        """Start loading a visited tile's bits of the mask, if it has any. Before a matmul, that hides the wait."""
        if not self._is_packed:
            return self
        bits, visit = self._tables[-1], copy.copy(self)
        item, head = (self._given[at] if count > 1 else 0 for at, count in zip((N, H), bits.shape, strict=False))
        visit._given = self._given | {BITS: self._hopper.load_bits(bits.at[item, head, tile], self._start, self.shape)}
        return visit

    def in_pieces(self, starts: Sequence[Array]) -> Pairs:
        """For a visited tile whose columns are equal pieces, from each of these indices on."""
        visit, piece = copy.copy(self), (ROWS, self.shape[1] // len(starts))
        visit._given = self._given | {
            self._other: jnp.concatenate([self._hopper.indices(1, at, piece) for at in starts], 1)
        }
        return visit

    def at(self, tile: Array, qk: Array, *roots: Node) -> list[Array]:
        """Evaluate expressions on one visited tile. Those that are the same for every pair may be scalars."""
        given = (self if BITS in self._given else self.preloaded(tile))._given
        if self._other in given:
            return evaluate(roots, given | {dot(): qk}, self._rules)
        given = given | {self._other: self._hopper.indices(1, tile * self.shape[1], self.shape), dot(): qk}
        repeating = along_diagonals(roots)
        nodes = graph.frontier(roots, lambda node: node in repeating and node.dtype.endswith("32"))
        given |= zip(nodes, map(self._hopper.repeat_diagonals, evaluate(nodes, given, self._rules)), strict=True)
        return evaluate(roots, given, self._rules)

    def exp2(self, exponent: Array) -> Array:
        return self._hopper.math("exp2", exponent.shape, exponent)
