"""The score, mask and dropout of an attention problem on one tile of (items, heads, rows, columns), in XLA."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._attention.problems.dense import COLUMN, ROW, Attention, H, N, Shape
from kernfold._core.codegen.scalars import evaluate
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.jax.indexing import sparse_indices

# A place at which the logits read a table: a fetch, or the position of a table that an opaque function reads whole.
Tap = Node | int


class Tile:
    """A tile at `starts`. `order` is that of the derivative which is being computed, and `dot` is always q kᵀ."""

    def __init__(
        self,
        located: Attention,
        shape: Shape,
        matrices: Sequence[Array],
        starts: Sequence[int | Array],
        size: Sequence[int],
        order: int = 0,
    ) -> None:
        self._problem, self._shape, self._matrices, self.size = located, shape, matrices, tuple(size)
        ranges = sparse_indices(size)
        self._indices = {
            index: at + start for index, at, start in zip((N, H, ROW, COLUMN), ranges, starts, strict=True)
        }
        self._order, self._guards_arrays = order, False
        self.keep, self.weight, self.sink = self._evaluate(located.roots[1:])

    def _evaluate(
        self, roots: Sequence[Node], dot: Array | None = None, given: Mapping[Any, Array] = {}
    ) -> list[Array]:
        rules: dict[str, Callable[..., Array | None]] = {
            "dot": lambda node: dot,
            "fetch": lambda node, *at: self._matrices[node.attr].at[at].get(mode="clip").astype(node.dtype),
            "opaque": lambda node, *args: self._opaque(node, args, given),
        }
        # A further derivative may have a limit other than 0 there, so it is left to JAX, which gives NaN.
        rules |= dict.fromkeys(("sqrt", "pow"), _flat_at_zero) if self._order == 1 else {}
        return evaluate(roots, self._indices | dict(given), rules)

    def _opaque(self, node: Node, args: Sequence[Array], given: Mapping[Tap, Array]) -> Array:
        jaxpr, positions, _ = node.attr
        if node.is_float:
            # A NaN bias of a masked pair must not reach the gradient of an array that is read whole.
            args = [jnp.where(self.keep, args[0], 0), *args[1:]]
        guards = node.is_float and self._guards_arrays
        args = list(map(self._borrowed, args)) if guards else args
        operands = [jnp.asarray(arg, own.aval.dtype) for arg, own in zip(args, jaxpr.invars, strict=True)]
        operands = [arg.reshape(arg.shape or (1,) * 4) for arg in operands]
        for at in positions:
            table = given.get(at, self._matrices[at]).reshape(-1, 1, 1, 1, *self._shape.entries(at))
            table = table[self._evaluate([self._shape.table_row(at)])[0].ravel()] if table.shape[0] > 1 else table
            if guards and jnp.issubdtype(table.dtype, jnp.floating):
                has_pairs = self.keep.any((1, 2, 3)).reshape(-1, *[1] * (table.ndim - 1))
                table = jnp.where(has_pairs, table, 0)
            operands.append(table)

        def function(*values: Array) -> Array:
            arrays = map(_as_typed, values[len(args) :], (each.aval.dtype for each in jaxpr.constvars))
            return jax.core.eval_jaxpr(jaxpr, list(arrays), *values[: len(args)])[0]

        mapped: Callable[..., Array] = function
        for axis in reversed(range(4)):
            axes = tuple(0 if operand.shape[axis] > 1 else None for operand in operands)
            mapped = jax.vmap(mapped, axes, axis_size=max(operand.shape[axis] for operand in operands))
        squeezed = (operand.squeeze([axis for axis in range(4) if operand.shape[axis] == 1]) for operand in operands)
        return mapped(*squeezed).astype(node.dtype)

    def _borrowed(self, values: Array) -> Array:
        """Give each masked pair the value of a kept one, so that it reads no entry that only it would."""
        keep, values = (jnp.broadcast_to(each, self.size).reshape(self.size[0], -1) for each in (self.keep, values))
        lent = jnp.take_along_axis(jax.lax.stop_gradient(values), keep.argmax(1)[:, None], 1)
        return jnp.where(keep, values, lent).reshape(self.size)

    def narrow(self, dot: Array, rows: Array | bool = True, is_differentiated: bool = False) -> None:
        """Also mask the pairs whose logit is -inf, and all that are not in these rows."""
        self.keep = (jax.lax.stop_gradient(self.logits(dot)) != -jnp.inf) & rows
        self._guards_arrays = is_differentiated

    def guarded(self, values: Array) -> Array:
        """Put 0 in the masked pairs. No cotangent of theirs gets through either, not even NaN."""
        return jnp.where(self.keep, values, 0)

    def logits(self, dot: Array, given: Mapping[Tap, Array] = {}) -> Array:
        """Compute the logits, which are -inf for masked pairs."""
        (logits,) = self._evaluate([self._problem.logit], dot, given)
        return jnp.where(self.keep, jnp.broadcast_to(logits, self.size), -jnp.inf).astype(dot.dtype)

    def _taps(self, dot: Array, tables: Collection[int]) -> tuple[list[Tap], list[Array], Callable[..., Array]]:
        """Return the taps on these tables, their values, and the logits as a function of `dot` and those values."""
        nodes = graph.walk([self._problem.logit])
        fetches = [node for node in nodes if node.op == "fetch" and node.attr in tables]
        whole = [at for node in nodes if node.op == "opaque" for at in node.attr.tables if at in tables]
        # Each pair has its own value, so that the NaN of a masked pair can be dropped before any sum.
        values = list(map(self.guarded, self._evaluate(fetches, dot)))
        taps = [*fetches, *whole]
        return (
            taps,
            [*values, *(self._matrices[at] for at in whole)],
            lambda dot, values: self.logits(dot, dict(zip(taps, values, strict=True))),
        )

    def guarded_logits(self, dot: Array) -> Array:
        """Compute logits that JAX can differentiate. Nothing flows through a masked pair, not even NaN."""
        fetches = [node for node in graph.walk([self._problem.logit]) if node.op == "fetch" and node.is_float]
        values = map(self.guarded, self._evaluate(fetches, dot))
        return self.logits(self.guarded(dot), dict(zip(fetches, values, strict=True)))

    def push(self, dot: Array, d_dot: Array, changes: Mapping[int, Array]) -> tuple[Array, Array]:
        """Return the logits and their tangent, given the tangents of `dot` and of some tables."""
        taps, values, logits = self._taps(dot, changes)
        moves = [
            self.guarded(changes[tap.attr].at[self._place(tap, dot)].get(mode="clip").astype(tap.dtype))
            if isinstance(tap, Node)
            else changes[tap]
            for tap in taps
        ]
        return jax.jvp(logits, (dot, values), (d_dot, moves))

    def pull(
        self, dot: Array, cotangent: Callable[[Array], Array], totals: Mapping[int, Array], add_at: Callable[..., Array]
    ) -> tuple[Array, Array, dict[int, Array]]:
        """Return the logits, the cotangent of `dot`, and `totals` with the cotangents of its tables added."""
        taps, values, function = self._taps(dot, totals)
        logits, back = jax.vjp(function, dot, values)
        d_logits = cotangent(logits)
        d_dot, d_values = back(d_logits)
        totals, count = dict(totals), sum(isinstance(tap, Node) for tap in taps)

        def cleared(values: Array) -> Array:
            """A pair whose probability is 0 has no gradient, even if its slope is infinite."""
            return jnp.where(self.keep & ~(jnp.isnan(values) & (d_logits == 0)), values, 0)

        def recomputed() -> list[Array]:
            guarded = copy.copy(self)
            guarded._guards_arrays = True
            return jax.vjp(guarded._taps(dot, totals)[2], dot, values)[1](d_logits)[1][count:]

        if (whole := d_values[count:]) and not self._guards_arrays:
            is_finite = jnp.stack([jnp.isfinite(each).all() for each in whole]).all()
            d_values[count:] = jax.lax.cond(is_finite, lambda: whole, recomputed)
        for tap, value in zip(taps, d_values, strict=True):
            if isinstance(tap, Node):
                place = jnp.broadcast_arrays(*self._place(tap, dot), jnp.zeros((1,) * 4, "int32"))[:2]
                shared = [axis for axis in range(4) if place[0].shape[axis] == 1]
                value = cleared(value).sum(shared, keepdims=True)
                totals[tap.attr] = add_at(totals[tap.attr], *place, value.astype(totals[tap.attr].dtype))
            else:
                totals[tap] += value.astype(totals[tap].dtype)
        return logits, cleared(d_dot), totals

    def _place(self, fetch: Node, dot: Array) -> tuple[Array, ...]:
        return tuple(self._evaluate(fetch.args, dot))


def _flat_at_zero(node: Node, base: Array, *exponent: Array) -> Array:
    """As in the kernels, a root has the slope 0 at 0, where two points coincide."""
    is_flat = (base == 0) & ((exponent[0] > 0) & (exponent[0] < 1) if exponent else True)
    return jnp.where(is_flat, 0, getattr(jnp, node.op)(jnp.where(is_flat, 1, base), *exponent))


def _as_typed(table: Array, dtype: Any) -> Array:
    """A table holds a random key as its words."""
    return jax.random.wrap_key_data(table, dtype=dtype) if jnp.issubdtype(dtype, jax.dtypes.prng_key) else table


def add_at(total: Array, batch_heads: Array, offsets: Array, values: Array) -> Array:
    return total.at[batch_heads, offsets].add(values, mode="drop")


def add_in_order(total: Array, batch_heads: Array, offsets: Array, values: Array) -> Array:
    """Scatter-add deterministically: what goes to one place is summed first, so that no two additions race."""
    batch_heads, offsets, values = jax.lax.sort([each.ravel() for each in (batch_heads, offsets, values)], num_keys=2)
    differs = (jnp.diff(batch_heads) != 0) | (jnp.diff(offsets) != 0)
    pad = functools.partial(jnp.pad, differs, constant_values=True)

    def join(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1] + right[1])

    _, sums = jax.lax.associative_scan(join, (pad((1, 0)), values))
    return add_at(total, jnp.where(pad((0, 1)), batch_heads, total.shape[0]), offsets, sums)
