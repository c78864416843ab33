"""The definition of attention: the whole matrix in float64, with JAX's own derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._attention.backends import masked
from kernfold._attention.backends.base import AttentionBackend, Inputs, Job
from kernfold._attention.backends.tile import Tile
from kernfold._attention.problems.dense import Attention, dot
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node


def why_too_large(pairs: int, most: int) -> str | None:
    return (
        f"it stores the matrix, so it takes at most {most} pairs, and this call has {pairs}" if pairs > most else None
    )


def softmax(logits: Array, lowest: float, factor: float = 1) -> tuple[Array, Array, Array]:
    """Return the probabilities, the shift and log_sum. It shares no code with the online softmax, which it checks."""
    shift = lax.stop_gradient(logits.max(-1, initial=lowest))
    weights = jnp.exp(factor * (logits - shift[..., None]))
    is_empty = weights.sum(-1) == 0
    total = jnp.where(is_empty, 1, weights.sum(-1))
    return weights / total[..., None], shift, jnp.where(is_empty, -jnp.inf, jnp.log(total))


class Reference(AttentionBackend):
    has_every_derivative = is_plain = True

    def why_unsupported(self, job: Job) -> str | None:
        return why_too_large(job.shape.items * job.shape.heads * job.shape.rows * job.shape.columns, 2**29)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        shape, factor = job.shape, job.problem.factor
        size = shape.items, shape.heads, shape.rows, shape.columns
        tile = Tile(widened(job.problem).located(shape), shape, inputs.matrices(shape), (0,) * 4, size, job.step.order)
        q, k, v = (jnp.swapaxes(each, 1, 2) for each in (inputs.q, inputs.k, inputs.v))
        settings = "float64", shape.key_heads
        tile.narrow(masked.plain_matmul(masked.PAIRS, q, k, *settings), is_differentiated=job.step.order > 0)
        logits = tile.guarded_logits(masked.matmul(masked.PAIRS, tile.keep, q, k, *settings))
        logits = jnp.concatenate([logits, jnp.broadcast_to(tile.sink, (*size[:3], 1))], -1)
        p, shift, log_sum = softmax(logits, float(np.finfo(shape.accumulator).min), factor)
        out = masked.matmul(masked.ROWS, tile.keep & (tile.weight != 0), p[..., :-1] * tile.weight, v, *settings)
        return jnp.swapaxes(out, 1, 2), shift, log_sum


def widened(problem: Attention) -> Attention:
    """Compute all that depends on q·k in float64. The rest keeps the meaning that it has in the user's dtypes."""

    def widen(node: Node) -> Node:
        if node.op == "dot":
            return dot("float64")
        if not graph.is_elementwise(node) or node.op == "cast" or all(arg.dtype != "float64" for arg in node.args):
            return node
        return graph.apply(node.op, *(graph.cast(arg, "float64") if arg.is_float else arg for arg in node.args))

    return problem.with_roots(graph.rewrite(problem.roots, widen))
