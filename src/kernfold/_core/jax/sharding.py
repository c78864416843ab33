"""Running a function on each device's shards. Every family labels the axes of its arrays, and this does the rest.

On an Explicit mesh the types say how arrays are split, and `shard_map` serves. On an Auto mesh only XLA knows, once it
has propagated the shardings, and it then calls back through `custom_partitioning`.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from kernfold._core.jax.mesh import mesh_of
from kernfold._core.jax.primitive import Flat, Lowering, Staged
from kernfold._core.runtime.arrays import Names

# One for each of an array's first axes, and None for an axis that has nothing to do with any other.
Labels = tuple[str | None, ...]


class Axes(NamedTuple):
    """Axes with one label are split alike, unless their length is 1.

    A result that lacks a label is a sum over it, of which each device computes its own term.
    """

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    # The labels that may stay split. If one mesh axis splits two, the first keeps it.
    splittable: tuple[str, ...]
    # A label of heads, of which an array may have fewer, as in grouped-query attention. If there are too few for the
    # devices, each takes those that its own heads read. With any other label, the shortest axis limits the split.
    grouped: str | None = None
    # A label over which the function merges its results itself, and one with which it may share mesh axes as a ring.
    merged: str | None = None
    ring: str | None = None
    # Only so many operands have a say in the split, so that a small table cannot move a large array.
    deciding: int | None = None

    def mapped(self, positions: Sequence[int | None]) -> Axes:
        """Under `vmap`, which puts a new axis at these positions of the operands, and first in each result."""
        new = f"mapped{len(self.splittable)}"

        def inserted(labels: Labels, at: int | None) -> Labels:
            return labels if at is None else (*(labels + (None,) * at)[:at], new, *labels[at:])

        operands, results = tuple(map(inserted, self.operands, positions)), tuple((new, *x) for x in self.results)
        return self._replace(operands=operands, results=results, splittable=(new, *self.splittable))


def numbered(label: str, count: int) -> str:
    """Words for several axes, such as those of a batch."""
    return " ".join(f"{label}{axis}" for axis in range(count))


def parsed(words: str) -> Labels:
    return tuple(None if word == "." else word for word in words.split())


class Split(NamedTuple):
    """The mesh axes that divide each label. The default is that of one device."""

    mesh: Any = None
    names: Mapping[str | None, Names] = {}

    def __call__(self, label: str | None) -> Names:
        return self.names.get(label, ())

    def count(self, names: Names) -> int:
        return math.prod(self.mesh.shape[name] for name in names)

    def start(self, label: str, length: int) -> Array:
        """The global index at which this device's `length` entries start."""
        return lax.axis_index(self(label)) * length if self(label) else jnp.zeros((), "int32")

    def dividing(self, names: Names, length: int) -> Names:
        """The most of the first names that split this length evenly. XLA would pad, and padding would count as data."""
        prefixes = (names[:n] for n in range(len(names), 0, -1))
        return next((prefix for prefix in prefixes if length and length % self.count(prefix) == 0), ())

    def along(self, labels: Labels, shape: Sequence[int]) -> list[Names]:
        """For each axis of an array. A mesh axis splits only one of them."""
        found: list[Names] = []
        for length, label in itertools.zip_longest(shape, labels):
            names = self.dividing(self(label), length)
            found.append(() if set(names) & set(itertools.chain(*found)) else names)
        return found

    def shard_shape(self, labels: Labels, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(n // self.count(names) for n, names in zip(shape, self.along(labels, shape), strict=True))

    def spec(self, labels: Labels, shape: Sequence[int]) -> PartitionSpec:
        return PartitionSpec(*(names or None for names in self.along(labels, shape)))

    def sharding(self, labels: Labels, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(labels, shape))


# Gives one device's results from its shards.
Local = Callable[..., Sequence[Array]]


def as_given(axes: Axes, types: Sequence[Any]) -> Split:
    """The split that the operands have. For each label, the first of the longest axes that are split decides."""
    split, found = Split(mesh_of(types)), dict[str | None, Names]()
    longest: dict[str, int] = {}
    for labels, each in zip(axes.operands[: axes.deciding], types, strict=False):
        for label, length, entry in zip(labels, each.shape, getattr(each.sharding, "spec", ()), strict=False):
            names = entry if isinstance(entry, tuple) else (entry,) * (entry is not None)
            if label and split.dividing(names, length) and length > longest.get(label, 0):
                found[label], longest[label] = names, length
    return split._replace(names=found)


def result_types(axes: Axes, types: Sequence[ShapedArray], likes: Sequence[tuple[Any, Any]]) -> list[ShapedArray]:
    """Of results with these shapes and dtypes, which are split as the operands are."""
    given, varies = as_given(axes, types), types[0].manual_axis_type
    return [
        ShapedArray(tuple(shape), jnp.dtype(dtype), sharding=given.sharding(labels, shape), manual_axis_type=varies)
        for labels, (shape, dtype) in zip(axes.results, likes, strict=True)
    ]


def _lengths(axes: Axes, arrays: Sequence[Any], label: str | None) -> list[int]:
    pairs = (zip(labels, each.shape, strict=False) for labels, each in zip(axes.operands, arrays, strict=True))
    return [length for own, length in itertools.chain(*pairs) if own == label and length != 1]


def _chosen(axes: Axes, given: Split, operands: Sequence[Any]) -> Split:
    """What the function can keep of the given split."""
    found: dict[str | None, Names] = {}
    for label in axes.splittable:
        taken = {name for other in found if (other, label) != (axes.ring, axes.merged) for name in found[other]}
        names = tuple(name for name in given(label) if name not in taken and given.count((name,)) > 1)
        lengths = _lengths(axes, operands, label)
        found[label] = given.dividing(names, max(lengths, default=1) if label == axes.grouped else math.gcd(*lengths))
    return given._replace(names=found)


def _on_one_device(local: Local, axes: Axes, split: Split, operands: Sequence[Any], results: Sequence[Any]) -> Flat:
    """`local`, between taking the grouped heads that it reads and adding up the devices' terms."""
    whole, label = split(axes.grouped), axes.grouped
    heads = max(_lengths(axes, operands, label), default=1) // split.count(whole)

    def own_heads(labels: Labels, like: Any) -> tuple[Any, ...] | None:
        """An index of the heads that this device reads, some repeated so that the groups are equal."""
        if not whole or label not in labels:
            return None
        axis = labels.index(label)
        held = split.along(labels, like.shape)[axis]
        cutting, count = whole[len(held) :], like.shape[axis] // split.count(held)
        if not cutting or count == 1:
            return None
        group = heads * split.count(cutting) // count
        firsts = lax.axis_index(cutting) * heads + jnp.arange(0, heads, math.gcd(heads, group), "int32")
        return *[slice(None)] * axis, firsts // group

    def finished(result: Array, labels: Labels, like: Any) -> Array:
        if index := own_heads(labels, like):
            result = jnp.zeros_like(result, shape=split.shard_shape(labels, like.shape)).at[index].add(result)
        used = set(itertools.chain(*split.along(labels, like.shape)))
        summed = [name for each in axes.splittable if each != axes.merged for name in split(each) if name not in used]
        return (lax.psum(result, tuple(summed)) if summed else result).astype(like.dtype)

    def run(*shards: Array) -> Sequence[Array]:
        indices = map(own_heads, axes.operands, operands)
        found = local(split, *(shard[index] if index else shard for shard, index in zip(shards, indices, strict=True)))
        return tuple(map(finished, found, axes.results, results))

    return run


def has_explicit_split(types: Sequence[Any]) -> bool:
    mesh = mesh_of(types)
    return bool(mesh.explicit_axes) and (not mesh.auto_axes or any(any(each.sharding.spec) for each in types))


def on_each_shard(local: Local, axes: Axes, lowering: Lowering, operands: Sequence[Array]) -> Sequence[Array]:
    """For `Staged.lowered`. `local(split, *shards)` gives one device's results, which may have wider dtypes."""
    if has_explicit_split(list(map(jax.typeof, operands))):
        return on_explicit_mesh(local, axes, operands, lowering.results, check_vma=False)
    if lowering.is_partitioned:
        return _on_auto_mesh(local, axes, operands, lowering.results)
    return local(Split(), *operands)


def on_explicit_mesh(
    local: Local, axes: Axes, operands: Sequence[Array], results: Sequence[Any], check_vma: bool
) -> Sequence[Array]:
    types = list(map(jax.typeof, operands))
    given = as_given(axes, types)
    split, shapes = _chosen(axes, given, types), [each.shape for each in results]
    specs = tuple(map(split.spec, axes.operands, (each.shape for each in types)))
    reshard: Any = jax.sharding.reshard
    with jax.sharding.use_abstract_mesh(split.mesh):
        mapped = jax.shard_map(
            _on_one_device(local, axes, split, types, results),
            in_specs=specs,
            out_specs=tuple(map(split.spec, axes.results, shapes)),
            axis_names=frozenset(split.mesh.explicit_axes),
            check_vma=check_vma,
        )
        return reshard(mapped(*reshard(tuple(operands), specs)), tuple(map(given.spec, axes.results, shapes)))


def _on_auto_mesh(local: Local, axes: Axes, operands: Sequence[Array], results: Sequence[Any]) -> Sequence[Array]:
    likes, labelled = [*map(jax.typeof, operands), *results], (*axes.operands, *axes.results)
    count, x64 = len(operands), bool(jax.enable_x64.value)

    def on(split: Split) -> Flat:
        shards = [(split.shard_shape(own, x.shape), x.dtype) for own, x in zip(axes.results, results, strict=True)]
        deferred = _Deferred(_on_one_device(local, axes, split, likes[:count], results), shards, x64)
        return lambda *arrays: tuple(deferred.bind(*arrays))

    def partition(mesh: Any, types: Sequence[Any], result_types: Sequence[Any]) -> Any:
        if mesh.empty:  # Shardings without a mesh have no names to sum over.
            split, placed = Split(), [each.sharding.replicate() for each in (*types, *result_types)]
        else:
            split = _chosen(axes, as_given(axes, types), types)._replace(mesh=mesh)
            placed = list(map(split.sharding, labelled, (each.shape for each in likes)))
        return mesh, on(split), tuple(placed[count:]), tuple(placed[:count])

    def factors(at: int) -> str:
        """For XLA's propagation. Fewer heads get a factor of their own, or it would split by a part of a mesh axis."""
        words = []
        for axis, (length, label) in enumerate(itertools.zip_longest(likes[at].shape, labelled[at])):
            # One mesh axis may split both sides of a ring, and an array of pairs is then split as the first is.
            is_second = label == axes.merged and axes.ring in labelled[at] and axes.ring is not None
            words.append(f"{label}_{length}" if label and length > 1 and not is_second else f"own{at}_{axis}")
        return " ".join(words)

    function: Any = custom_partitioning(on(Split()))
    sides = (", ".join(map(factors, side)) for side in (range(count), range(count, len(likes))))
    function.def_partition(partition, sharding_rule=" -> ".join(sides))
    return function(*operands)


@dataclasses.dataclass(frozen=True, eq=False)
class _Deferred(Staged):
    """XLA calls back after the call's own settings have ended, and a function that is never lowered is never traced."""

    function: Flat
    likes: Sequence[tuple[Sequence[int], Any]]
    x64: bool

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        return result_types(Axes((), ((),) * len(self.likes), ()), types, self.likes)

    def needs_x64(self, lowering: Lowering, types: Sequence[ShapedArray]) -> bool:
        return self.x64

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        return self.function(*operands)
