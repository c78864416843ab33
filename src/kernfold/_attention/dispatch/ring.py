"""Ring attention (Liu, Zaharia and Abbeel, 2023), as a backend made of any other.

A device keeps its queries and runs the other backend on one block of keys at a time, while the blocks travel round
the ring. The online softmax merges the blocks' results: out = Σ_b ℓ_b · out_b / Σ_b ℓ_b, with each ℓ_b on one shift.

The problem's indices count through the whole sequences. Along its axis for i or j, a table holds either the device's
own part or the whole, and its length tells which. A device's own columns travel with its keys.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import ByRole, Inputs, Job, Pull, Rows, Wrapper
from kernfold._attention.problems.dense import COLUMN, FIRST_TABLE, ROW, Attention, Ring, lookup
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._core.jax.softmax import Softmax, along
from kernfold._core.runtime.arrays import Names

# For i and for j, where each chunk of a block starts in the whole sequence.
Starts = tuple[Array, Array]
_Tree = TypeVar("_Tree")


def own_starts(ring: Ring, names: Names, length: int) -> Array:
    """Return the global position of each chunk of the `length` tokens that this device holds."""
    if not names:
        return jnp.zeros(1, "int32")
    rank = lax.axis_index(names)
    return jnp.stack([rank, 2 * lax.axis_size(names) - 1 - rank][: ring.chunks]) * (length // ring.chunks)


# The online softmax over some of the keys as (N, T, H, 1), and their output as (N, T, H, Dv).
_Partial = tuple[Softmax, Array]


def _merged(first: _Partial, second: _Partial) -> _Partial:
    stacked = jax.tree.map(lambda *each: jnp.stack(each), first[0], second[0])
    whole, rescale = stacked.merged(along(0))
    whole = jax.tree.map(lambda each: each[0], whole)
    # XLA turns a broadcast divisor into a reciprocal, and each empty block would then add the same rounding error.
    weights = [total / whole.divisor for total in rescale * stacked.total]
    return whole, weights[0] * first[1] + weights[1] * second[1]


class InBlocks(Wrapper):
    """Results are complete along `ring.apart`. Along `ring.rows`, what devices share gets each one's share."""

    def inner_job(self, job: Job) -> Job:
        return Blocks(job).job

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        blocks, problem, shape = Blocks(job), job.problem, job.shape
        each_row = jnp.zeros((*inputs.q.shape[:3], 1), "float64" if self.is_plain else shape.accumulator)
        zeros = jnp.zeros((*inputs.q.shape[:3], shape.value_width), each_row.dtype)
        empty = Softmax(each_row, each_row, problem.factor), zeros

        def visit(block: Inputs, _: ByRole) -> _Partial:
            out, *rest = self.inner.forward(blocks.job, config, block)
            shift, log_sum = (jnp.swapaxes(each, 1, 2)[..., None] for each in rest)
            return Softmax(shift, jnp.exp(log_sum), problem.factor), out

        softmax, out = blocks.fold(inputs, {}, visit, empty, lambda a, b, _: _merged(a, b), empty)
        if apart := blocks.ring.apart:
            softmax, out = softmax.merged_across_devices(out, apart)
        if problem.sink.op == "lookup":
            sink = jnp.broadcast_to(inputs.tables[problem.sink.attr], (*shape.batch, shape.heads))
            sink = each_row + sink.reshape(shape.items, 1, shape.heads, 1).astype(each_row.dtype)
            softmax, out = _merged((softmax, out), (Softmax.of(sink, problem.factor), zeros))
        rows = jnp.where(softmax.total == 0, 0, softmax.shift), softmax.log_sum
        return out, *(jnp.swapaxes(each[..., 0], 1, 2) for each in rows)

    def tangent(self, job: Job, config: Config, inputs: Inputs, rows: Rows, changes: ByRole) -> Sequence[Array]:
        blocks = Blocks(job)
        zeros = [jnp.zeros((*inputs.q.shape[:3], job.shape.value_width), rows.shift.dtype), jnp.zeros_like(rows.shift)]

        def visit(block: Inputs, changes: ByRole) -> list[Array]:
            return list(self.inner.tangent(blocks.job, config, block, rows, changes))

        sums = blocks.fold(inputs, changes, visit, zeros, lambda a, b, _: jax.tree.map(jnp.add, a, b), zeros)
        return lax.psum(sums, blocks.ring.apart) if blocks.ring.apart else sums

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        blocks, roles = Blocks(job), [*range(FIRST_TABLE), *(FIRST_TABLE + at for at in pull.tables)]

        def zeros(of: Job) -> ByRole:
            sizes = [inputs.q.shape, inputs.k.shape, inputs.v.shape, *of.shape.tables]
            return {role: jnp.zeros(sizes[role], job.shape.accumulator) for role in roles}

        def visit(block: Inputs, _: ByRole) -> ByRole:
            return dict(zip(roles, self.inner.backward(blocks.job, config, block, pull), strict=True))

        # The keys' totals follow them one turn behind, so they too are sent during a visit.
        def join(totals: ByRole, parts: ByRole, starts: Starts) -> ByRole:
            return {role: blocks.added(role, total, parts[role], starts) for role, total in blocks.sent(totals).items()}

        totals = blocks.sent(blocks.fold(inputs, {}, visit, zeros(blocks.job), join, zeros(job)))
        return [blocks.summed(totals[role], role) for role in roles]


class Blocks:
    """The blocks that one device computes. `job` is that of a block, with more tables that say where it lies."""

    def __init__(self, job: Job) -> None:
        problem, shape = job.problem, job.shape
        assert problem.ring is not None
        self.ring, self._lengths = problem.ring, {ROW: shape.rows, COLUMN: shape.columns}
        self._names = {ROW: self.ring.rows, COLUMN: self.ring.columns}
        # The roles that hold this device's own columns, and the axes along which others hold a whole sequence.
        self._with_keys, self._whole = {1, 2}, dict[int, dict[Node, int]]()
        sizes, rank = list(map(list, shape.tables)), len(shape.batch) + 1
        for at, size in enumerate(sizes):
            for index, axis in problem.token_axes(at).items():
                if size[rank + axis] != self._lengths[index]:
                    size[rank + axis] = self._lengths[index]
                    self._whole.setdefault(FIRST_TABLE + at, {})[index] = rank + axis
                elif index is COLUMN:
                    self._with_keys.add(FIRST_TABLE + at)
        tables = (*map(tuple, sizes), *[(1,) * rank] * (2 * self.ring.chunks))
        self.job = job._replace(
            problem=self._block_problem(job), shape=shape._replace(tables=tables), is_in_a_ring=True
        )

    def _block_problem(self, job: Job) -> Attention:
        """Make the indices count within the block, and drop the sink, which belongs to no block."""
        problem, shape, chunks = job.problem, job.shape, self.ring.chunks
        new: dict[Node, Node] = {}
        for number, (index, length) in enumerate(self._lengths.items()):
            first, last = (lookup(len(shape.tables) + number * chunks + at, (), "int32") for at in (0, chunks - 1))
            origin = first if chunks == 1 else graph.where(index < length // 2, first, last - length // 2)
            new[index] = index + origin if self._names[index] else index
        for node in problem.nodes:
            args = [new[arg] for arg in node.args]
            if node.op == "lookup":
                for axis, (arg, length) in enumerate(zip(node.args, shape.entries(node.attr), strict=True)):
                    if problem.token_axes(node.attr).get(arg) == axis:
                        args[axis] = arg
                    elif arg in self._lengths:  # A tile may overhang.
                        args[axis] = apply("minimum", args[axis], length - 1)
            new.setdefault(node, graph.rebuild(node, args))
        no_sink = graph.const(-np.inf, problem.sink.dtype)
        return Attention(new[problem.logit], problem.factor, new[problem.keep], new[problem.weight], no_sink)

    def fold(
        self,
        inputs: Inputs,
        changes: ByRole,
        visit: Callable[[Inputs, ByRole], _Tree],
        nothing: _Tree,
        join: Callable[[_Tree, _Tree, Starts], _Tree],
        state: _Tree,
    ) -> _Tree:
        """Join `state` with what `visit` gives for each block, or with `nothing` if the mask empties the block."""
        rows, columns = (own_starts(self.ring, self._names[index], n) for index, n in self._lengths.items())
        own = dict(enumerate([*inputs[:FIRST_TABLE], *inputs.tables])), changes

        def turn(carried: Any, _: None) -> Any:
            columns, held, state = carried
            # Nothing in this turn waits for these, so the transfer can overlap the visit.
            onward = self._passed_on((columns, held))
            starts = rows, columns
            arrays, tangents = (
                {role: self._cut(role, moved.get(role, array), starts) for role, array in kept.items()}
                for kept, moved in zip(own, held, strict=True)
            )
            q, k, v, *tables = arrays.values()
            tables += [start.reshape(self.job.shape.tables[-1]) for start in jnp.concatenate(starts)]

            def compute() -> _Tree:
                part = visit(Inputs(q, k, v, tables), tangents)
                return jax.tree.map(lambda each, like: each.astype(like.dtype).reshape(like.shape), part, nothing)

            is_dense = self.job.problem.keep.equals(True)
            part = compute() if is_dense else lax.cond(self._has_pairs(tables), compute, lambda: nothing)
            return (*onward, join(state, part, starts)), None

        start = columns, [{role: each[role] for role in each if role in self._with_keys} for each in own], state
        if not self.ring.round:
            return turn(start, None)[0][-1]
        return lax.scan(turn, start, length=lax.axis_size(self.ring.round))[0][-1]

    def _has_pairs(self, tables: Sequence[Array]) -> Array:
        shape, chunks = self.job.shape, self.ring.chunks
        tile = shape.rows // chunks, shape.columns // chunks
        kinds = tiles.kinds(self.job.problem.keep, shape, list(map(lax.stop_gradient, tables)), tile)
        return (kinds != tiles.EMPTY).any()

    def _passed_on(self, arrays: _Tree) -> _Tree:
        if not self.ring.round:
            return arrays
        count = lax.axis_size(self.ring.round)
        pairs = [(rank, (rank + 1) % count) for rank in range(count)]
        return jax.tree.map(functools.partial(lax.ppermute, axis_name=self.ring.round, perm=pairs), arrays)

    def sent(self, arrays: ByRole) -> ByRole:
        """Move the arrays that belong to the keys one device on."""
        return {role: self._passed_on(each) if role in self._with_keys else each for role, each in arrays.items()}

    def summed(self, share: Array, role: int) -> Array:
        """Sum over the devices that have the same queries and other keys."""
        return lax.psum(share, self.ring.apart) if self.ring.apart and role not in self._with_keys else share

    def share(self, total: Array, role: int) -> Array:
        """Split `total` into the equal shares that `summed` adds up again."""
        return total / lax.axis_size(self.ring.apart) if self.ring.apart and role not in self._with_keys else total

    def _pieces(self, role: int, starts: Starts) -> Iterator[tuple[list[Array], list[Array], list[int]]]:
        """Yield each contiguous piece of a table's block: its corners in the table and in the block, and its size."""
        axes, size = self._whole[role], list(self.job.shape.tables[role - FIRST_TABLE])
        for axis in axes.values():
            size[axis] //= self.ring.chunks
        for chunks in itertools.product(range(self.ring.chunks), repeat=len(axes)):
            in_table, in_block = ([jnp.int32(0)] * len(size) for _ in range(2))
            for (index, axis), chunk in zip(axes.items(), chunks, strict=True):
                in_table[axis], in_block[axis] = starts[index is COLUMN][chunk], jnp.int32(chunk * size[axis])
            yield in_table, in_block, size

    def _cut(self, role: int, array: Array, starts: Starts) -> Array:
        if role not in self._whole:
            return array
        block = jnp.zeros(self.job.shape.tables[role - FIRST_TABLE], array.dtype)
        for in_table, in_block, size in self._pieces(role, starts):
            block = lax.dynamic_update_slice(block, lax.dynamic_slice(array, in_table, size), in_block)
        return block

    def added(self, role: int, total: Array, block: Array, starts: Starts) -> Array:
        if role not in self._whole:
            return total + block
        for in_table, in_block, size in self._pieces(role, starts):
            piece = lax.dynamic_slice(total, in_table, size) + lax.dynamic_slice(block, in_block, size)
            total = lax.dynamic_update_slice(total, piece, in_table)
        return total
