"""A neighbour list in `jax.numpy`: rounds of top-k, each of which takes the next few columns of every row."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.ir import graph
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends.base import FormulaKernel, Job
from kernfold._pairwise.backends.xla.kernel import XlaKernel
from kernfold._pairwise.problems.folds import Smallest
from kernfold._pairwise.problems.listing import Listing
from kernfold._pairwise.problems.problem import Problem, operand

_MIN_ROUND, _MAX_ROUND = 16, 1024


class XlaListing(FormulaKernel):
    def __init__(self, job: Job, listing: Listing, elements: int) -> None:
        self._problem = problem = job.problem
        self._round = min(max(2 * problem.results[1].dim, _MIN_ROUND), _MAX_ROUND)
        last = operand(len(problem.operands), "i", 1, "int32")
        is_next = listing.fold.args[0].ne(0) & (listing.column > last)
        # All the values tie, so the lowest columns win. XLA's top-k is quick only for floats.
        _, columns = Smallest(self._round)(graph.const(0, "float32"), keep=is_next)
        self._next = XlaKernel(job._replace(problem=Problem((*problem.operands, last), (columns,))), elements)
        self._jitted = jax.jit(self._compute)

    @property
    def source(self) -> str:
        return self._next.source

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        return arrays.call_jax(self._jitted, operands, self._problem.result_types(sizes))

    def _compute(self, *operands: Array) -> Sequence[Array]:
        sizes = self._problem.sizes([each.shape for each in operands])
        (shape, _), (listed, dtype), _ = self._problem.result_types(sizes)
        starts, stops = (jnp.broadcast_to(each, shape) for each in jnp.split(operands[-1], 2, axis=-1))
        entries, room = math.prod(sizes.batch), sizes.rows * listed[-1]
        entry, row = jnp.indices((entries, sizes.rows, 1), "int32")[:2]

        def take(carried: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            starts, last, lists = carried
            (columns,) = self._next.compute(*operands, last)
            places = starts + jnp.arange(self._round, dtype="int32")
            places = jnp.where(places < stops, places, room).reshape(entries, sizes.rows, -1)
            pairs = jnp.stack(jnp.broadcast_arrays(row, columns.reshape(places.shape))).astype(dtype)
            lists = lists.at[:, entry, places].set(pairs, mode="drop")
            return jnp.minimum(starts + self._round, stops), columns[..., -1:], lists

        start = starts, jnp.full(shape, -1, "int32"), jnp.full((2, entries, room), -1, dtype)
        *_, lists = lax.while_loop(lambda carried: (carried[0] < stops).any(), take, start)
        return [stops - starts, *lists.reshape(2, *listed)]
