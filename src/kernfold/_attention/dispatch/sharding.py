"""Attention on many devices. Batch items, heads and queries stay where they are.

Split keys are visited where they are too, unless a mesh axis splits the queries as well: then they travel round it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from kernfold._attention.problems.dense import COLUMN, FIRST_TABLE, ROW, ROWS, Attention, Ring, Step
from kernfold._core.runtime.arrays import Array, Names

# What an axis of an array may run along, besides the batch axes, which go by their numbers.
_HEADS, _QUERIES, _KEYS = "h", "i", "j"
_K_AND_V = (1, 2)


def _axes(problem: Attention, rank: int, role: int) -> dict[str, int]:
    """Where an array has each axis of the problem."""
    batch = {str(axis): axis for axis in range(rank)}
    if role == ROWS:
        return batch | {_HEADS: rank, _QUERIES: rank + 1}
    if role < FIRST_TABLE:
        return batch | {_HEADS: rank + 1, _KEYS if role in _K_AND_V else _QUERIES: rank}
    tokens = problem.token_axes(role - FIRST_TABLE)
    own = {label: rank + 1 + tokens[index] for label, index in ((_QUERIES, ROW), (_KEYS, COLUMN)) if index in tokens}
    return batch | {_HEADS: rank} | own


class Split(NamedTuple):
    problem: Attention
    mesh: Any = None
    # The mesh axes that divide the problem's.
    batch: tuple[Names, ...] = ()
    heads: Names = ()
    queries: Names = ()
    keys: Names = ()
    # The first of `heads`, as many as divide the key heads. The others cut the groups that share a key head.
    key_heads: Names = ()
    # For each result, the mesh axes over which each device holds a share of its sum.
    shares: tuple[Names, ...] = ()

    def _names(self, role: int, shape: Sequence[int]) -> dict[int, Names]:
        axes = _axes(self.problem, len(self.batch), role)
        names = {str(axis): each for axis, each in enumerate(self.batch)}
        names |= {_HEADS: self.key_heads if role in _K_AND_V else self.heads, _QUERIES: self.queries, _KEYS: self.keys}
        if _QUERIES in axes and set(self.queries) & set(self.keys):  # An array of pairs cannot travel.
            names[_KEYS] = ()
        return {axis: names[label] for label, axis in axes.items() if shape[axis] > 1}

    def spec(self, role: int, shape: Sequence[int]) -> PartitionSpec:
        names = self._names(role, shape)
        return PartitionSpec(*(names.get(axis) or None for axis in range(len(shape))))

    def sharding(self, role: int, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(role, shape))

    def with_shares(self, step: Step, results: Sequence[Any]) -> Split:
        def unused(role: int, shape: Sequence[int]) -> Names:
            used = sum(self._names(role, shape).values(), ())
            return tuple(name for name in sum(self.batch, self.heads + self.queries) if name not in used)

        return self._replace(shares=tuple(map(unused, step.result_roles, (result.shape for result in results))))


def from_types(problem: Attention, types: Sequence[Any]) -> Split:
    """The split that q has, and that of k where it does not conflict."""
    q, k = types[:2]
    named = (getattr(each.sharding, "mesh", None) for each in types)
    mesh = next((mesh for mesh in named if mesh is not None and not mesh.empty), jax.sharding.get_abstract_mesh())
    rank, found = len(q.shape) - 3, dict[str, Names]()

    def count(names: Names) -> int:
        return math.prod(mesh.shape[name] for name in names)

    for role, array in enumerate((q, k)):
        spec = dict(enumerate(getattr(array.sharding, "spec", ())))
        for label, axis in _axes(problem, rank, role).items():
            taken = [name for other in found if (other, label) != (_QUERIES, _KEYS) for name in found[other]]
            entry = spec.get(axis)
            names = tuple(name for name in (entry if isinstance(entry, tuple) else [entry]) if name is not None)
            names = tuple(name for name in names if name not in taken)
            # A problem has one ring at most. XLA pads an uneven split, and the padding would count as tokens.
            is_free = problem.ring is None or label not in (_QUERIES, _KEYS)
            if is_free and count(names) > 1 and array.shape[axis] % count(names) == 0:
                found.setdefault(label, names)
    heads, queries, keys = (found.get(label, ()) for label in (_HEADS, _QUERIES, _KEYS))
    batch = tuple(found.get(str(axis), ()) for axis in range(rank))
    key_heads = next(heads[:n] for n in range(len(heads), -1, -1) if k.shape[-2] % count(heads[:n]) == 0)
    return Split(problem, mesh, batch, heads, queries, keys, key_heads)


def on_one_device(
    run: Callable[[Attention, Sequence[Array]], Sequence[Array]], split: Split, step: Step, shards: Sequence[Array]
) -> Sequence[Array]:
    """This device's results, from its own shards."""
    problem = split.problem
    if split.queries or split.keys:
        problem = dataclasses.replace(problem, ring=Ring.on(split.mesh, split.queries, split.keys))
    cutting, heads, key_heads = split.heads[len(split.key_heads) :], shards[0].shape[-2], shards[1].shape[-2]
    if not cutting or key_heads == 1:
        results = run(problem, shards)
    else:
        # The key heads that this device's heads read, some repeated so that the groups are equal.
        group = heads * lax.axis_size(cutting) // key_heads
        own = (lax.axis_index(cutting) * heads + jnp.arange(0, heads, math.gcd(heads, group), "int32")) // group
        pairs = zip(step.operand_roles, shards, strict=True)
        results = run(problem, [shard[..., own, :] if role in _K_AND_V else shard for role, shard in pairs])
        results = [
            jnp.zeros(shards[role].shape, result.dtype).at[..., own, :].add(result) if role in _K_AND_V else result
            for role, result in zip(step.result_roles, results, strict=True)
        ]
    return [lax.psum(result, names) if names else result for result, names in zip(results, split.shares, strict=True)]


BindSplit = Callable[[Split, Sequence[Array]], Sequence[Array]]


def on_explicit_mesh(
    bind: BindSplit, split: Split, step: Step, operands: Sequence[Array], results: Sequence[Any]
) -> Sequence[Array]:
    specs = tuple(map(split.spec, step.operand_roles, (operand.shape for operand in operands)))
    with jax.sharding.use_abstract_mesh(split.mesh):
        mapped = jax.shard_map(
            lambda *shards: tuple(bind(split.with_shares(step, results), shards)),
            in_specs=specs,
            out_specs=tuple(map(split.spec, step.result_roles, (result.shape for result in results))),
            axis_names=frozenset(split.mesh.explicit_axes),
            check_vma=False,
        )
        return mapped(*jax.sharding.reshard(tuple(operands), specs))  # type: ignore[no-untyped-call]


def on_auto_mesh(
    bind: BindSplit, problem: Attention, step: Step, operands: Sequence[Array], results: Sequence[Any]
) -> Sequence[Array]:
    """XLA tells us the operands' shardings once it has propagated them."""
    rank, arrays, roles = operands[0].ndim - 3, (*operands, *results), (*step.operand_roles, *step.result_roles)
    whole = Split(problem, shares=((),) * len(results))

    def partition(mesh: Any, types: Sequence[Any], result_types: Sequence[Any]) -> Any:
        if mesh.empty:
            split, placed = whole, [each.sharding.replicate() for each in (*types, *result_types)]
        else:
            split = from_types(problem, types)._replace(mesh=mesh).with_shares(step, results)
            placed = list(map(split.sharding, roles, (array.shape for array in arrays)))
        return (
            mesh,
            lambda *shards: tuple(bind(split, shards)),
            tuple(placed[len(types) :]),
            tuple(placed[: len(types)]),
        )

    full = {label: operands[at].shape[axis] for at in (1, 0) for label, axis in _axes(problem, rank, at).items()}
    words = []
    for array, role in zip(arrays, roles, strict=True):
        # Fewer key heads than heads are a factor of their own: XLA would split them by a part of a mesh axis.
        factors = [f"own{role - ROWS}_{axis}_{length}" for axis, length in enumerate(array.shape)]
        axes = _axes(problem, rank, role)
        for label, axis in axes.items():
            # One mesh axis may split both sequences, and then an array of pairs is split as the queries are.
            if array.shape[axis] == full[label] and not (label == _KEYS and _QUERIES in axes):
                factors[axis] = f"shared_{label}"
        words.append(" ".join(factors))
    function: Any = custom_partitioning(lambda *arrays: tuple(bind(whole, arrays)))
    rule = f"{', '.join(words[: len(operands)])} -> {', '.join(words[len(operands) :])}"
    function.def_partition(partition, sharding_rule=rule)
    return function(*operands)
