"""A fold on many devices.

Batch axes and rows stay where they are. Split columns are folded where they are, and the states
merged. If one mesh axis splits both rows and columns, the columns travel round a ring.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.arrays import Array
from kernfold._pairwise.backends.arrays import States, as_state, finish
from kernfold._pairwise.frameworks.base import Runner
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.problem import ROW_INTERVALS, Problem, operand

Names = tuple[Any, ...]


class Split(NamedTuple):
    """The mesh axes that divide each axis of a problem."""

    mesh: Any
    batch: tuple[Names, ...]
    rows: Names
    columns: Names

    @property
    def names(self) -> frozenset[Any]:
        return frozenset().union(*self.batch, self.rows, self.columns)

    @property
    def is_split(self) -> bool:
        return bool(self.names)

    def count(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def operand_spec(self, node: Node, shape: Sequence[int]) -> PartitionSpec:
        own = node.attr.batch(shape)
        batch = (
            names if length > 1 else ()
            for names, length in zip(self.batch[len(self.batch) - len(own) :], own, strict=True)
        )
        return _spec(*batch, *(self.rows if axis == "i" else self.columns for axis in node.attr.axes))

    def result_sharding(self, problem: Problem) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(*self.batch, self.rows, *[self.columns] * problem.matrix))


def _spec(*axes: Names) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in axes), None)


def from_types(problem: Problem, types: Sequence[Any]) -> Split:
    """The split that the operands already have. The first operand that splits an axis decides."""
    sizes = problem.sizes([each.shape for each in types])
    rank = len(sizes.batch)
    named = [getattr(each.sharding, "mesh", None) for each in types]
    mesh = next((mesh for mesh in named if mesh is not None and not mesh.empty), jax.sharding.get_abstract_mesh())
    found: dict[int | str, Names] = {}
    for node, each in zip(problem.operands, types, strict=True):
        axes = [*range(rank - len(node.attr.batch(each.shape)), rank), *node.attr.axes]
        for axis, length, entry in zip(axes, each.shape, getattr(each.sharding, "spec", ()), strict=False):
            names = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
            # XLA pads an uneven split, and the padding would be folded too.
            if names and length and length % math.prod(mesh.shape[name] for name in names) == 0:
                found.setdefault(axis, names)

    taken: set[Any] = set()

    def claim(axis: int | str) -> Names:
        names = tuple(name for name in found.get(axis, ()) if name not in taken)
        taken.update(names)
        return names

    batch, rows = tuple(map(claim, range(rank))), claim("i")
    # An array of pairs has no place on a ring.
    if problem.folds and not any(len(node.attr.axes) == 2 for node in problem.operands):
        taken.difference_update(rows)
    # Ranges count columns from the start of the whole array, so each device gets all of them.
    ranged = any(node.attr.layout == ROW_INTERVALS for node in problem.operands)
    return Split(mesh, batch, rows, () if ranged else claim("j"))


BindSplit = Callable[[Split, Sequence[Array]], Sequence[Array]]


def on_explicit_mesh(bind: BindSplit, problem: Problem, split: Split, operands: Sequence[Array]) -> Sequence[Array]:
    specs = tuple(split.operand_spec(node, array.shape) for node, array in zip(problem.operands, operands, strict=True))
    with jax.sharding.use_abstract_mesh(split.mesh):
        mapped = jax.shard_map(
            lambda *shards: bind(split, shards),
            in_specs=specs,
            out_specs=split.result_sharding(problem).spec,
            axis_names=frozenset(split.mesh.explicit_axes),
            check_vma=False,
        )
        return mapped(*jax.sharding.reshard(tuple(operands), specs))  # type: ignore[no-untyped-call]


def on_auto_mesh(bind: BindSplit, problem: Problem, operands: Sequence[Array]) -> Sequence[Array]:
    """XLA tells us the operands' shardings once it has propagated them."""

    def partition(mesh: Any, types: Sequence[Any], results: Any) -> Any:
        split = from_types(problem, types)
        specs = [split.operand_spec(node, each.shape) for node, each in zip(problem.operands, types, strict=True)]
        if mesh.empty:
            whole = [each.sharding.replicate() for each in (*types, *results)]
            return (
                mesh,
                lambda *arrays: tuple(bind(split, arrays)),
                tuple(whole[len(types) :]),
                tuple(whole[: len(types)]),
            )
        split = split._replace(mesh=mesh)
        placed = tuple(NamedSharding(mesh, spec) for spec in specs)
        return (
            mesh,
            lambda *shards: tuple(bind(split, shards)),
            (split.result_sharding(problem),) * len(results),
            placed,
        )

    sizes = problem.sizes([array.shape for array in operands])
    function: Any = custom_partitioning(lambda *arrays: tuple(bind(Split(None, (), (), ()), arrays)))
    rank, words = len(sizes.batch), []
    for at, (node, array) in enumerate(zip(problem.operands, operands, strict=True)):
        own = node.attr.batch(array.shape)
        batch = [
            f"b{axis}" if length == sizes.batch[axis] else f"one{at}_{axis}"
            for axis, length in enumerate(own, rank - len(own))
        ]
        words.append(" ".join([*batch, *node.attr.axes, f"d{at}"]))
    leading = " ".join([*(f"b{axis}" for axis in range(rank)), *"ij"[: 1 + problem.matrix]])
    rule = f"{', '.join(words)} -> {', '.join(f'{leading} e{at}' for at in range(len(problem.results)))}"
    reduced = ("j",) * (not problem.matrix and any("j" in node.attr.axes for node in problem.operands))
    function.def_partition(partition, sharding_rule=rule, reduction_factors=reduced)
    return function(*operands)


@functools.lru_cache(maxsize=256)
def _with_origin(problem: Problem) -> Problem:
    """The problem on one block. Two more operands say where the block starts, so indices stay global."""
    origins = [operand(len(problem.operands) + at, "", 1, "int32") for at in range(2)]
    shifts = {graph.index(axis): graph.index(axis) + origin for axis, origin in zip("ij", origins, strict=True)}
    return Problem((*problem.operands, *origins), tuple(graph.substitute(problem.results, shifts)), problem.matrix)


def across_devices(run: Runner, problem: Problem, split: Split, shards: Sequence[Array]) -> Sequence[Array]:
    """One device's results, from its own shards."""
    if not (split.rows or split.columns):
        return run(problem, shards)
    problem, sizes = _with_origin(problem), problem.sizes([shard.shape for shard in shards])
    origins = [
        jnp.full((1,), lax.axis_index(names) * length if names else 0, "int32")
        for names, length in ((split.rows, sizes.rows), (split.columns, sizes.columns))
    ]
    shards = [*shards, *origins]
    if not (problem.folds and split.columns):
        return run(problem, shards)

    def states_of(arrays: Sequence[Array]) -> States:
        results = iter(run(problem.with_results([part for fold in problem.folds for part in parts(fold)]), arrays))
        return [as_state(fold, [next(results) for _ in fold.args]) for fold in problem.folds]

    states = states_of(shards)
    # ppermute requires the mesh's order.
    if ring := tuple(name for name in split.mesh.axis_names if name in split.columns and name in split.rows):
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
    if apart := tuple(name for name in split.columns if name not in split.rows):
        states = [
            _merged(fold, state, apart, split.count(apart)) for fold, state in zip(problem.folds, states, strict=True)
        ]
    return finish(problem, states, shards, sizes)


def _merged(fold: Node, state: Sequence[Array], names: Names, count: int) -> Sequence[Array]:
    if isinstance(fold.attr, Sum):
        return lax.psum(state, names)
    # Each device fills its own slot, so that one all-reduce shows every state to every device.
    slots = [jnp.zeros((count, *part.shape), part.dtype).at[lax.axis_index(names)].set(part) for part in state]
    return fold.attr.merge(jnp, *zip(*lax.psum(slots, names), strict=True))
