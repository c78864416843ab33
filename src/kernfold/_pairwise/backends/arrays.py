"""The graph, evaluated on JAX arrays. Components lie along the first axis, where they cost no shuffles."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kernfold._core.codegen.vector_math import EXPANSIONS
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.ir.primitives import PRIMITIVES
from kernfold._core.sizes import Sizes
from kernfold._pairwise.problems.folds import parts
from kernfold._pairwise.problems.problem import Problem

_REDUCERS = {"add": jnp.sum, "minimum": jnp.min, "maximum": jnp.max, "or": jnp.any}
_PRODUCTS = ("mul", "div")
# XLA fuses a short chain of additions into its neighbours, but not a reduction.
_UNROLL = 16
# XLA takes very long to compile a deep fusion.
_MAX_FUSION_DEPTH = 48

# For each fold, the parts of its state, shaped (dim, *batch, rows, slots).
States = Sequence[Sequence[jax.Array]]


def arrange(node: Node, array: jax.Array, rank: int) -> jax.Array:
    """An operand as (dim, *batch, rows, columns), with length 1 along the axes that it lacks."""
    axes = node.attr.axes
    if axes == "ji":
        array = jnp.swapaxes(array, -2, -3)
    array = jnp.expand_dims(array, [position for axis, position in (("i", -3), ("j", -2)) if axis not in axes])
    return jnp.moveaxis(jnp.expand_dims(array, range(rank + 3 - array.ndim)), -1, 0)


def indices(axis: str, start: Any, length: int, rank: int) -> jax.Array:
    shape = (1,) * (rank + 1) + ((length, 1) if axis == "i" else (1, length))
    return jnp.arange(length, dtype="int32").reshape(shape) + start


def evaluate(roots: Sequence[Node], leaves: Mapping[Node, jax.Array], rank: int) -> list[jax.Array]:
    values = dict(leaves)
    ones = (1,) * (rank + 2)
    depths = dict.fromkeys(leaves, 0)
    order = graph.walk(roots, leaves.__contains__)
    pinned = set(graph.walk([node for node in order if node.op == "pinned"], leaves.__contains__))
    # XLA would multiply two divisors together first, or two factors that it knows.
    chained = (arg for node in order if node.op in _PRODUCTS for arg in node.args if arg.op in _PRODUCTS)
    apart = pinned | {node for node in chained if node.op == "div" or not all(arg.axes for arg in node.args)}
    for node in order:
        if node not in leaves:
            values[node] = _operation(node, [values[arg] for arg in node.args], ones)
            if node in apart and node.is_float and node.op in _PRODUCTS:
                values[node] = _kept_apart(values[node])
            depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
            if depths[node] > _MAX_FUSION_DEPTH:
                values[node], depths[node] = lax.optimization_barrier(values[node]), 0
    return [values[root] for root in roots]


def _kept_apart(product: jax.Array) -> jax.Array:
    """The same numbers, behind two selections that keep the compiler from regrouping them with what follows."""
    # Known factors would still be multiplied together across a selection of a constant.
    product = jnp.where(jnp.isnan(product), abs(product), product)
    # Each fusion would place its own multiply-adds, but none reaches through this one.
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def _operation(node: Node, args: Sequence[jax.Array], ones: tuple[int, ...]) -> jax.Array:
    match node.op:
        case "const":
            return jnp.full((1, *ones), node.attr, node.dtype)
        case "iota":
            return jnp.arange(node.dim, dtype="int32").reshape(-1, *ones)
        case "broadcast":
            return jnp.broadcast_to(args[0], (node.dim, *args[0].shape[1:]))
        case "slice":
            return lax.slice_in_dim(args[0], node.attr, node.attr + node.dim)
        case "cat":
            shape = jnp.broadcast_shapes(*(arg.shape[1:] for arg in args))
            return jnp.concatenate([jnp.broadcast_to(arg, (len(arg), *shape)) for arg in args])
        case "reduce" if len(args[0]) <= _UNROLL:
            components = (lax.slice_in_dim(args[0], at, at + 1) for at in range(len(args[0])))
            return functools.reduce(getattr(jnp, PRIMITIVES[node.attr].meaning), components)
        case "reduce":
            return _REDUCERS[node.attr](args[0], axis=0, keepdims=True).astype(node.dtype)  # type: ignore[operator]
        case "pick":
            return jnp.take_along_axis(args[0], args[1], axis=0, mode="clip")
        case "spread":
            return jnp.where(jnp.arange(node.dim, dtype="int32").reshape(-1, *ones) == args[1], args[0], 0)
        case "cast":
            return args[0].astype(node.dtype)
        case "div" if args[1].size < args[0].size:
            # XLA multiplies by the reciprocal of a divisor that is broadcast, and would flush a subnormal one to 0.
            shrink = jnp.where(abs(args[1]) > 2.0**100, 0.25, 1).astype(node.dtype)
            return args[0] * shrink / (args[1] * shrink)
        case "nearest":
            return lax.round(args[0], lax.RoundingMethod.AWAY_FROM_ZERO)
        case "times":
            return jnp.where((args[0] == 0) | (args[1] == 0), 0, args[0] * args[1])
        case "lgamma" | "polygamma":
            # XLA's own lose their digits near the zeros, and for negative arguments.
            given = dict(zip(node.args, args, strict=True))
            return evaluate([EXPANSIONS[node.op](*node.args)], given, len(ones) - 2)[0]
        case "fma":
            return args[0] * args[1] + args[2]
        case "pinned":
            return lax.optimization_barrier(args[0])
    meaning = PRIMITIVES[node.op].meaning
    return (getattr(jnp, meaning, None) or getattr(lax, meaning))(*args)


def finish(problem: Problem, states: States, operands: Sequence[jax.Array], sizes: Sizes) -> list[jax.Array]:
    """The results, from the final states of the folds."""
    rank = len(sizes.batch)
    leaves = {problem.operands[at]: arrange(problem.operands[at], operands[at], rank) for at in problem.used}
    leaves |= {graph.index(axis): indices(axis, 0, length, rank) for axis, length in zip("ij", sizes[1:], strict=True)}
    for fold, state in zip(problem.folds, states, strict=True):
        for part, array in zip(parts(fold), state, strict=True):
            leaves[part] = jnp.swapaxes(array, 0, -1) if fold.attr.slots > 1 else array
    results = (jnp.moveaxis(value, 0, -1) for value in evaluate(problem.results, leaves, rank))
    return [
        jnp.broadcast_to(result if problem.matrix else result[..., 0, :], shape)
        for result, (shape, _) in zip(results, problem.result_types(sizes), strict=True)
    ]


def as_state(fold: Node, results: Sequence[jax.Array]) -> list[jax.Array]:
    """A fold's state, from its parts as a problem returns them."""
    return [result[None] if fold.attr.slots > 1 else jnp.moveaxis(result, -1, 0)[..., None] for result in results]


def sum_at(values: jax.Array, positions: jax.Array, length: int, platform: str) -> jax.Array:
    """Add the rows of values (n, D) into (length, D), in an order that is the same in every run."""
    if platform == "cpu" or values.dtype.kind == "i":
        return jax.ops.segment_sum(values, positions, length)

    def add(earlier: Sequence[jax.Array], later: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        return later[0], jnp.where((earlier[0] == later[0])[:, None], earlier[1] + later[1], later[1])

    # A GPU's scatter adds atomically. So sort, and take the last of each run from a segmented scan.
    order = jnp.argsort(positions, stable=True)
    positions, sums = lax.associative_scan(add, (positions[order], values[order]))
    last = jnp.full(length, -1, "int32").at[positions].max(jnp.arange(len(positions), dtype="int32"))
    return jnp.where(last[:, None] < 0, 0, sums[last])


def needs_64_bits(problem: Problem) -> bool:
    return any(node.dtype.endswith("64") for node in (*problem.operands, *problem.nodes))
