"""A TPU kernel cannot gather, so XLA lays each lookup out along the queries, the keys or both beforehand."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kernfold._attention.problems.dense import COLUMN, ROW, Attention, Shape
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node

LANES = 128


def is_lookup(node: Node) -> bool:
    return node.op == "lookup"


def is_gather(node: Node) -> bool:
    """Whether laying it out would take a new value for each pair."""
    return is_lookup(node) and node.axes == I | J and node.args != (ROW, COLUMN)


def found(problem: Attention) -> list[Node]:
    """Return the lookups that a kernel reads, without those inside their indices."""
    return list(filter(is_lookup, graph.walk([problem.logit, problem.keep, problem.weight], is_lookup)))


def laid_out(node: Node, shape: Shape, tables: Sequence[Array]) -> Array:
    """Evaluate a lookup or a constant, as (items or 1, heads or 1, keys or 1, queries or 1)."""
    indices = {
        ROW: jnp.arange(shape.rows, dtype="int32").reshape(1, 1, 1, -1),
        COLUMN: jnp.arange(shape.columns, dtype="int32").reshape(1, 1, -1, 1),
    }

    def look_up(node: Node, *at: Array) -> Array:
        table, rank = tables[node.attr], len(shape.batch)
        batch = shape.batch if math.prod(table.shape[:rank]) > 1 else table.shape[:rank]
        table = jnp.broadcast_to(table, (*batch, *table.shape[rank:])).reshape(-1, *table.shape[rank:])
        if node.args in ((), (ROW,), (COLUMN,), (ROW, COLUMN)):
            absent = [axis for index, axis in ((ROW, 2), (COLUMN, 3)) if index not in node.args]
            values = jnp.expand_dims(table, absent).swapaxes(2, 3)
        else:
            batch_head = jnp.indices((*table.shape[:2], 1, 1), "int32", sparse=True)[:2]
            values = table.at[(*batch_head, *at)].get(mode="clip")
        return values.astype(node.dtype)

    return jnp.array(evaluate([node], indices, {"lookup": look_up})[0], ndmin=4)
