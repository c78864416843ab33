"""A fold on many devices.

Batch axes and rows stay where they are. Split columns are folded where they are, and the states
merged. If one mesh axis splits both rows and columns, the columns travel round a ring.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.jax.sharding import Axes, Split
from kernfold._core.runtime.arrays import Names
from kernfold._pairwise.backends.arrays import States, as_state, finish
from kernfold._pairwise.frameworks.base import Runner
from kernfold._pairwise.problems.far_field import is_tree
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.listing import listing
from kernfold._pairwise.problems.problem import KEPT, ROW_INTERVALS, Problem, operand


def axes_of(problem: Problem, shapes: Sequence[tuple[int, ...]], keeps_columns: bool) -> Axes:
    """A sum to a tolerance `keeps_columns` whole, since parts that each meet it may cancel."""
    batch = tuple(f"b{axis}" for axis in range(len(problem.sizes(shapes).batch)))
    operands = tuple(
        (*batch[len(batch) - len(node.attr.batch(shape)) :], *node.attr.axes)
        for node, shape in zip(problem.operands, shapes, strict=True)
    )
    results = ((*batch, *"ij"[: 1 + problem.matrix]),) * len(problem.results)
    # Ranges and a BVH count columns from the start of the whole array, so each device gets all of them.
    is_whole = keeps_columns or any(node.attr.layout in (ROW_INTERVALS, KEPT) for node in problem.operands)
    # One list holds the pairs of all the rows, and one tree all the points.
    split = "" if listing(problem) or is_tree(problem) else "ij"[: 2 - is_whole]
    # An array of pairs has no place on a ring.
    has_ring = problem.folds and not any(len(node.attr.axes) == 2 for node in problem.operands)
    return Axes(operands, results, (*batch, *split), merged="j", ring="i" if has_ring else None)


@functools.lru_cache(maxsize=256)
def _with_origin(problem: Problem) -> Problem:
    """The problem on one block. Two more operands say where the block starts, so indices stay global."""
    origins = [operand(len(problem.operands) + at, "", 1, "int32") for at in range(2)]
    shifts = {graph.index(axis): graph.index(axis) + origin for axis, origin in zip("ij", origins, strict=True)}
    results = tuple(graph.substitute(problem.results, shifts))
    return dataclasses.replace(problem, operands=(*problem.operands, *origins), results=results)


def across_devices(run: Runner, problem: Problem, split: Split, *given: Array) -> Sequence[Array]:
    """One device's results, from its own shards."""
    rows, columns = split("i"), split("j")
    if not (rows or columns):
        return run(problem, given)
    problem, sizes = _with_origin(problem), problem.sizes([shard.shape for shard in given])
    shards = [*given, split.start("i", sizes.rows)[None], split.start("j", sizes.columns)[None]]
    if not (problem.folds and columns):
        return run(problem, shards)

    def states_of(arrays: Sequence[Array]) -> States:
        results = iter(run(problem.with_results([part for fold in problem.folds for part in parts(fold)]), arrays))
        return [as_state(fold, [next(results) for _ in fold.args]) for fold in problem.folds]

    states = states_of(shards)
    # ppermute requires the mesh's order.
    if ring := tuple(name for name in split.mesh.axis_names if name in columns and name in rows):
        count = split.count(ring)
        moving = [node.attr.axes == "j" for node in problem.operands[:-1]] + [True]

        def turn(_: Any, carried: tuple[Sequence[Array], States]) -> tuple[Sequence[Array], States]:
            onward = [(rank, (rank + 1) % count) for rank in range(count)]
            arrays = [
                lax.ppermute(array, ring, onward) if moves else array
                for array, moves in zip(carried[0], moving, strict=True)
            ]
            both = zip(problem.folds, carried[1], states_of(arrays), strict=True)
            return arrays, [list(fold.attr.merge(jnp, held, new)) for fold, held, new in both]

        _, states = lax.fori_loop(0, count - 1, turn, (shards, states))
    if apart := tuple(name for name in columns if name not in rows):
        states = [
            _merged(fold, state, apart, split.count(apart)) for fold, state in zip(problem.folds, states, strict=True)
        ]
    # Points may have come in 16 bits. XLA drops each cast that no result reads.
    return finish(
        problem, states, [x.astype(node.dtype) for node, x in zip(problem.operands, shards, strict=True)], sizes
    )


def _merged(fold: Node, state: Sequence[Array], names: Names, count: int) -> Sequence[Array]:
    if isinstance(fold.attr, Sum):
        return lax.psum(state, names)
    # Each device fills its own slot, so that one all-reduce shows every state to every device.
    slots = [jnp.zeros((count, *part.shape), part.dtype).at[lax.axis_index(names)].set(part) for part in state]
    return fold.attr.merge(jnp, *zip(*lax.psum(slots, names), strict=True))
