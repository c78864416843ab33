"""The oracle: the whole matrix in float64, with no tiles, no bounds, and JAX's own derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from kernfold._attention.backends import masked
from kernfold._attention.backends.base import AttentionBackend, Inputs, Job
from kernfold._attention.backends.tile import Tile
from kernfold._attention.problems.dense import Attention, dot
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.arrays import Array

_MOST_PAIRS = 2**29


class Reference(AttentionBackend):
    has_every_derivative = is_plain = True

    def why_unsupported(self, job: Job) -> str | None:
        shape = job.shape
        if (pairs := shape.items * shape.heads * shape.rows * shape.columns) > _MOST_PAIRS:
            return f"it stores the matrix, so it takes at most {_MOST_PAIRS} pairs, and this call has {pairs}"
        return None

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        shape, factor = job.shape, job.problem.factor
        size = shape.items, shape.heads, shape.rows, shape.columns
        tile = Tile(widened(job.problem).located(shape), shape, inputs.matrices(shape), (0,) * 4, size, job.step.order)
        q, k, v = (jnp.swapaxes(each, 1, 2) for each in (inputs.q, inputs.k, inputs.v))
        settings = "float64", shape.key_heads
        tile.narrow(masked.plain_product(masked.PAIRS, q, k, *settings), is_differentiated=job.step.order > 0)
        logits = tile.guarded_logits(masked.product(masked.PAIRS, tile.keep, q, k, *settings))
        logits = jnp.concatenate([logits, jnp.broadcast_to(tile.sink, (*size[:3], 1))], -1)
        greatest = lax.stop_gradient(jnp.maximum(logits.max(-1), np.finfo(shape.accumulator).min))
        weights = jnp.exp(factor * (logits - greatest[..., None]))
        is_empty = weights.sum(-1) == 0
        total = jnp.where(is_empty, 1, weights.sum(-1))
        p, counts = weights[..., :-1] / total[..., None] * tile.weight, tile.keep & (tile.weight != 0)
        out = jnp.swapaxes(masked.product(masked.ROWS, counts, p, v, *settings), 1, 2)
        return out, greatest, jnp.where(is_empty, -jnp.inf, jnp.log(total))


def widened(problem: Attention) -> Attention:
    """What the product passes through is widened. The rest keeps the meaning that it has in the user's dtypes."""

    def widen(node: Node) -> Node:
        if node.op == "dot":
            return dot("float64")
        if not graph.is_elementwise(node) or node.op == "cast" or all(arg.dtype != "float64" for arg in node.args):
            return node
        return graph.apply(node.op, *(graph.cast(arg, "float64") if arg.is_float else arg for arg in node.args))

    return problem.with_roots(graph.rewrite(problem.roots, widen))
