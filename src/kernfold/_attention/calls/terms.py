"""The arguments of attention as expressions of one pair, so that no kernel knows any of them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from kernfold._attention.calls import dense_arguments
from kernfold._attention.calls.dense_arguments import MOST_TOKENS, unfolded
from kernfold._attention.calls.hoisting import Reader, reads_query
from kernfold._attention.calls.strays import strays
from kernfold._attention.dispatch.ring import own_starts
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, Ring, Shape, both, dot, split_factor
from kernfold._core.errors import ValidationError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._core.jax import arguments, wide_integers
from kernfold._core.lengths import Length
from kernfold._core.runtime.arrays import NumpyArray

# Between these, a softcap and its reciprocal join the other factors of a logit with no risk.
_MODERATE_CAPS = 1e-6, 1e6


class Terms:
    """Checks each argument, turns it into nodes, and collects the tables that they read."""

    def __init__(
        self,
        own: Shape,
        q_lengths: ArrayLike | None = None,
        kv_lengths: ArrayLike | None = None,
        q_offset: ArrayLike | None = None,
        ring: Ring | None = None,
        is_paged: bool = False,
    ) -> None:
        # On a ring, `own` describes one device's part of the sequences, and `shape` the whole.
        self._ring, self._own, devices = ring, own, lax.axis_size(ring.rows) if ring else 1
        self.shape = shape = own._replace(rows=own.rows * devices, columns=own.columns * devices)
        self._given = q_lengths, kv_lengths, q_offset
        self._reader = Reader(shape, is_paged)
        self.tables = self._reader.tables
        # Outside jit, a number that changes from call to call must not become part of the kernel.
        self._is_eager = not isinstance(jnp.zeros(()), jax.core.Tracer)
        self.q_lengths, self.kv_lengths = (
            None if value is None else dense_arguments.lengths(name, value, shape.batch, limit)
            for name, value, limit in (("q_lengths", q_lengths, shape.rows), ("kv_lengths", kv_lengths, shape.columns))
        )
        # Conditions, each for all the items or for each, under which a traced argument would have been refused.
        self._mistakes: list[Array] = []
        # The pairs for which a function of tensors has an index out of range.
        self._strays: list[Node] = []
        # What has been taken from all the logits of a row, and the sinks as they were given.
        self._centre: Array | None = None
        self._sinks: Array | None = None
        self._traced_rate: Array | None = None
        # Where the first query stands among the keys, and what `score` and `mask` see of that.
        self._offset: int | Array = 0
        self._users_offset: int | Array = 0
        if q_offset is not None:
            self._offset = self._users_offset = self._given_offset(q_offset)
            if not isinstance(self._offset, int):
                self._users_offset = jnp.broadcast_to(self._offset, shape.batch).reshape(-1)
        elif shape.rows != shape.columns or (q_lengths is None) == (kv_lengths is None):
            keys = shape.columns if kv_lengths is None else self.kv_lengths
            self._offset = keys - (shape.rows if q_lengths is None else self.q_lengths)  # type: ignore[operator]

    def _given_offset(self, value: ArrayLike) -> int | Array:
        is_number = isinstance(value, int | np.integer) and not isinstance(value, bool)
        given, most = value if is_number else arguments.unconverted("q_offset", value, "integer"), MOST_TOKENS
        arguments.when_known(_require_offset, given)
        concrete = arguments.known(given)
        if is_number and not (self._is_eager and value):
            return int(concrete)
        offset = arguments.clipped("q_offset", value, -most, most) if concrete is None else concrete.astype("int32")
        offset = arguments.fitted("q_offset", jnp.asarray(offset), self.shape.batch, (), "(B,)")
        if concrete is None:
            self._mistakes.append(abs(offset) == most)
        return offset

    def require_one_position(self, causal: bool, window: object, score: object, mask: object) -> None:
        """Without `q_offset`, `causal` and `window` may move the queries, while `score` and `mask` count from 0."""
        q_lengths, kv_lengths, q_offset = self._given
        sides = dense_arguments.window(window)
        if q_offset is not None or not (causal or any(side is not None for side in sides)):
            return
        shape, is_unclear = self.shape, self.shape.rows != self.shape.columns
        if not is_unclear and (q_lengths is None or kv_lengths is None or q_lengths is kv_lengths):
            return
        names = [
            name for name, each in (("score", score), ("mask", mask)) if reads_query(name, each, shape.accumulator)
        ]
        if not names:
            return

        def refuse(cause: str, offset: object) -> NoReturn:
            raise ValidationError(
                f"{cause}, so {'causal' if causal else 'window'} would line up the last query with the last key, "
                f"while {names[0]} would count i from 0. Pass q_offset, which all of them then see: {offset} for the "
                "last tokens, as in decoding, or 0 for the first."
            )

        def require_equal(first: NumpyArray | None, second: NumpyArray | None) -> None:
            if first is not None and second is not None and (first.ravel() != second.ravel()).any():
                refuse("The lengths differ", "kv_lengths - q_lengths")

        if is_unclear:
            has_lengths = q_lengths is not None or kv_lengths is not None
            offset = "kv_lengths - q_lengths" if has_lengths else shape.columns - shape.rows
            refuse(f"There are {shape.rows} queries and {shape.columns} keys", offset)
        arguments.when_known(require_equal, q_lengths, kv_lengths)
        if any(arguments.known(each) is None for each in (q_lengths, kv_lengths)):
            self._mistakes.append(jnp.not_equal(self._offset, 0))

    def _scalar(self, value: float | Array, dtype: str) -> Node:
        """Make a node of a number, a traced scalar, or a value for each batch item."""
        if isinstance(value, int | float | Length):
            return graph.const(value, dtype)
        return self._reader.add(value.astype(dtype).reshape(*(value.shape or (1,) * len(self.shape.batch)), 1))

    def of_heads(self, value: float | Array) -> Node:
        """Make a node of a number, or of a value for each batch item and head."""
        dtype = self.shape.accumulator
        return graph.const(value, dtype) if isinstance(value, float) else self._reader.add(value.astype(dtype))

    def _matrix(self, name: str, value: object, *kinds: str) -> Node:
        shape, matrix = self.shape, unfolded(arguments.array(name, value, *kinds))
        if shape.batch and matrix.ndim == 3:
            raise ValidationError(
                f"{name} has shape {matrix.shape}, which could mean (B, T, S) or (H, T, S). "
                f"Pass {name}[:, None] for the first, or {name}[None] for the second."
            )
        meaning = "(B, H, this device's T, the whole S)" if self._ring else "(B, H, T, S)"
        matrix = arguments.fitted(name, matrix, shape.batch, (shape.heads, self._own.rows, shape.columns), meaning)
        if matrix.dtype.itemsize == 1 and matrix.dtype != bool:
            matrix = matrix.astype("float32")
        indices = {axis: index for axis, index in ((-2, ROW), (-1, COLUMN)) if matrix.shape[axis] != 1}
        return self._reader.add(matrix.squeeze([axis for axis in (-2, -1) if axis not in indices]), *indices.values())

    def logit(
        self,
        scale: object,
        softcap: object,
        bias: object,
        score: object,
        deterministic: bool,
        has_sinks: bool = False,
        of_operands: float | Array = 1.0,
    ) -> Node:
        dtype = self.shape.accumulator
        scale = self.shape.width**-0.5 if scale is None else arguments.number("scale", scale, "float", "integer")
        is_number = isinstance(of_operands, float)
        scale = scale * of_operands if is_number else scale
        if isinstance(scale, float) and abs(scale) > float(np.finfo(dtype).max):
            raise ValidationError(f"scale is {scale}, which {dtype} cannot hold. Multiply q and k by a part of it.")
        s = (dot(dtype) if is_number else dot(dtype) * self.of_heads(of_operands)) * self._scalar(scale, dtype)
        if softcap is not None:
            s = self._capped(s, softcap)
        if bias is not None:
            bias = self._centred(bias, has_sinks) if score is None else bias
            added = graph.cast(self._matrix("bias", bias, "float", "integer"), dtype)
            # A bias of -inf masks its pair, even if q·k is NaN.
            s = graph.where(added.eq(-math.inf), -math.inf, s + added)
        if score is None:
            return s
        if not callable(score):
            raise ValidationError("score must be a function score(s, b, h, i, j). To add an array, pass it as bias.")
        self._check_indices("score", score, s)
        # JAX adds up the gradient of a lookup in no fixed order.
        s, result = self._reader.read("score", score, s, self._users_offset, hoist_lookups=not deterministic)
        if not jnp.issubdtype(result, jnp.floating) and not jnp.issubdtype(result, jnp.integer):
            raise ValidationError(f"score returned {result}. Expected a real number. A condition belongs in mask.")
        return graph.cast(s, dtype)

    def _check_indices(self, name: str, function: object, s: Node | None) -> list[Node]:
        items, pairs = strays(self._reader, name, function, s, self._users_offset, (self.q_lengths, self.kv_lengths))
        found = [] if pairs is None else [pairs]
        self._mistakes += [] if items is None else [items]
        self._strays += found
        return found

    def _capped(self, s: Node, softcap: object) -> Node:
        cap, limits = arguments.number("softcap", softcap, "float", "integer"), np.finfo(s.dtype)
        # Within these ends, both a cap and its reciprocal are normal numbers.
        least, most = float(limits.tiny), 1 / float(limits.tiny)
        if not isinstance(cap, float):
            self._mistakes.append(~(cap > 0))
            cap = jnp.clip(cap.astype(s.dtype), least, most)
            # The slope of 1 / cap would square it.
            nearly = lax.stop_gradient(1 / cap)
            inverse = nearly / lax.optimization_barrier(cap * nearly)
        elif cap <= 0:
            raise ValidationError(f"softcap is {softcap}. Expected a positive number, or None for no cap.")
        elif _MODERATE_CAPS[0] < cap < _MODERATE_CAPS[1]:
            return apply("tanh", s * (1 / cap)) * cap
        elif cap * math.sqrt(limits.eps) > float(limits.max):
            return s
        else:
            cap = min(max(cap, least), most)
            inverse = 1 / cap
        size, inverse = self._scalar(cap, s.dtype), self._scalar(inverse, s.dtype)
        # The quotient may vanish or overflow, but only where tanh is its own argument, or 1.
        ratio = apply("abs", s * inverse)
        is_small, is_large = ratio < math.sqrt(limits.eps), ratio > 32
        curved = apply("tanh", graph.where(is_small | is_large, 0, s) * inverse) * size
        return graph.where(is_small, s, graph.where(is_large, graph.where(s < 0, -size, size), curved))

    def _centred(self, bias: object, has_sinks: bool) -> Array:
        """Large integers keep their differences, which are all that a softmax sees, if each row's are moved to 0."""
        values = arguments.unconverted("bias", bias, "float", "integer")
        if values.dtype.kind not in "iu" or values.dtype.itemsize < 4 or not values.size:
            return values
        xp = np if isinstance(values, np.ndarray) else jnp
        # A sink moves with its logits, and a head has only one.
        axes, is_wide = (-2, -1) if has_sinks else -1, wide_integers.is_wide(values)
        with wide_integers.with_all_bits(values):
            values = xp.atleast_2d(values if xp is np else unfolded(values))
            ends = values.min(axes, keepdims=True), values.max(axes, keepdims=True)
            centre = xp.clip(xp.zeros((), values.dtype), *ends)
            self._centre = jnp.asarray(centre.astype(self.shape.accumulator))
            return (values - centre).astype(self.shape.accumulator) if is_wide else values - centre

    def keep(self, causal: bool, window: object, mask: object, segment_ids: object) -> Node:
        conditions = []
        left, right = dense_arguments.window(window)
        if causal or window is not None:
            position = ROW + self._scalar(self._offset, "int32")
            conditions += [COLUMN <= position] * causal  # noqa: SIM300
            for reach, distance in ((left, position - COLUMN), (right, COLUMN - position)):
                if not isinstance(reach, int | None):
                    reach = arguments.clipped("window", reach, -1, 2**31 - 1)
                    self._mistakes.append(reach < 0)
                if reach is not None:
                    conditions.append(distance <= self._scalar(reach, "int32"))
        if callable(mask):
            condition, result = self._reader.read("mask", mask, None, self._users_offset)
            if result != "bool":
                raise ValidationError(f"mask returned {result}. Expected a boolean. To change logits, use score.")
            # A pair that the mask cannot judge stays, so that its NaN shows.
            conditions.append(functools.reduce(operator.or_, self._check_indices("mask", mask, None), condition))
        elif mask is not None:
            conditions.append(self._matrix("mask", mask, "boolean"))
        if segment_ids is not None:
            conditions.append(self._same_segment(segment_ids))
        for index, lengths in ((ROW, self.q_lengths), (COLUMN, self.kv_lengths)):
            if lengths is not None:
                conditions.append(index < self._scalar(lengths, "int32"))
        return functools.reduce(both, conditions, graph.const(True, "bool"))

    def _same_segment(self, segment_ids: Any) -> Node:
        shape = self._own
        is_pair = isinstance(segment_ids, tuple | list) and len(segment_ids) == 2
        # A list of two rows is one array, if that can be (B, T).
        if is_pair and isinstance(segment_ids, list) and shape.rows == shape.columns:
            first = arguments.unconverted("segment_ids", segment_ids[0])
            is_pair = (*shape.batch, shape.rows)[0] != 2 or first.ndim != len(shape.batch)
        if not is_pair and shape.rows != shape.columns:
            raise ValidationError(
                f"There are {shape.rows} queries and {shape.columns} keys, "
                "so segment_ids must be a pair (q_ids, kv_ids)."
            )
        nodes = []
        pair = arguments.renumbered(segment_ids if is_pair else [segment_ids] * 2)
        for ids, index, letter, length in zip(pair, (ROW, COLUMN), "TS", shape[1:3], strict=True):
            ids = arguments.array("segment_ids", ids, "integer", "boolean")
            if ids.shape[-1:] != (length,):
                raise ValidationError(
                    f"segment_ids has shape {ids.shape}. Expected (B, {letter}), with {letter} = {length}."
                )
            ids = arguments.fitted("segment_ids", ids, shape.batch, (length,), f"(B, {letter})")
            nodes.append(self._reader.add(ids[..., None, :], index))
        dtype = "int64" if any(node.dtype.endswith("64") for node in nodes) else "int32"
        of_query, of_key = (graph.cast(node, dtype) for node in nodes)
        # The cast wraps the greatest unsigned ids, which no signed one equals.
        is_mixed = [node.dtype for node in nodes].count(f"u{dtype}") == 1
        return of_query.eq(of_key) & (of_query >= 0) if is_mixed else of_query.eq(of_key)

    def weight(self, dropout: object, key: object) -> Node:
        dtype, rate = self.shape.accumulator, arguments.number("dropout", dropout, "float", "integer")
        if isinstance(rate, float) and not 0 <= rate < 1:
            raise ValidationError(f"dropout is {rate}. Expected a rate of at least 0 and less than 1.")
        if isinstance(rate, float) and not rate:
            return graph.const(1, dtype)
        if not isinstance(rate, float):
            self._mistakes.append(~((rate >= 0) & (rate < 1)))
            self._traced_rate = rate = rate.astype(dtype)
        function = _random_bits(dense_arguments.key_words(key))
        own = [_positions(self._ring, length) for length in (self._own.rows, self._own.columns) if self._ring]
        bits, _ = self._reader.read("dropout", function, None, self._users_offset, positions=own)
        kept = bits >= self._scalar(rate * 2**24, "uint32") * 2**8
        return graph.where(kept, self._scalar(1 / (1 - rate), dtype), 0)

    def problem(self, logit: Node, keep: Node, weight: Node, sinks: object) -> Attention:
        for stray in self._strays:
            logit = graph.where(stray, math.nan, logit)
        shape, (logit, factor) = self.shape, split_factor(logit)
        dtype, each_head = shape.accumulator, None
        if sinks is not None:
            sinks = arguments.array("sinks", sinks, "float", "integer")
            if sinks.shape != (shape.heads,):
                raise ValidationError(f"sinks has shape {sinks.shape}. Expected (H,) = ({shape.heads},).")
            self._sinks = sinks.astype(dtype)
            each_head = (self._sinks if self._centre is None else self._sinks - self._centres()[..., 0]) / factor
            each_head = jnp.where(each_head == jnp.inf, np.finfo(dtype).max, each_head)
        if self._mistakes:
            # A sink of NaN makes all the results of its item NaN, and costs no pass over any of them.
            is_wrong = functools.reduce(jnp.logical_or, self._mistakes)[..., None]
            each_head = jnp.where(is_wrong, jnp.nan, -jnp.inf if each_head is None else each_head).astype(dtype)
        sink = graph.const(-math.inf, dtype)
        if each_head is not None:
            sink = self._reader.add(jnp.expand_dims(each_head, range(len(shape.batch) + 1 - each_head.ndim)))
        return Attention(logit, factor, keep, weight, sink, self._ring)

    def _centres(self) -> Array:
        """Return what was taken from each row's bias, in a shape that broadcasts to (*batch, H, T)."""
        own = self.shape.heads, self._own.rows, 1
        return arguments.fitted("bias", jnp.asarray(self._centre), self.shape.batch, own, "")[..., 0]

    def out(self, out: Array) -> Array:
        if self._traced_rate is not None:
            # This is 1, but it gives the rate the derivative that it has through 1 / (1 - rate).
            change = self._traced_rate - lax.stop_gradient(self._traced_rate)
            out = (out / (1 - change / lax.stop_gradient(1 - self._traced_rate))).astype(out.dtype)
        return out

    def lse(self, problem: Attention, shift: Array, log_sum: Array) -> Array:
        lse = problem.factor * shift + log_sum
        lse = lse if self._centre is None else lse + self._centres()
        if self._sinks is not None:
            # A sink near the end of the range passes it, once it is divided by the factor.
            sinks = self._sinks[:, None]
            lse = jnp.where(jnp.isinf(sinks / problem.factor) & (lse < sinks), sinks, lse)
        return jnp.swapaxes(lse, -1, -2)


def _positions(ring: Ring, length: int) -> Array:
    """Return the positions of this device's tokens in their whole sequence."""
    return (own_starts(ring, ring.rows, length)[:, None] + jnp.arange(length // ring.chunks, dtype="int32")).ravel()


def _require_offset(offset: NumpyArray) -> None:
    if (abs(offset.astype("float64")) >= MOST_TOKENS).any():
        raise ValidationError(f"q_offset is {offset}. Expected a magnitude under 2**30.")


def _mix(word: Array) -> Array:
    """Apply MurmurHash3's finalizer, a bijection in which each bit affects all the others."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


@jax.jit
def _hash(seed: Array, *words: Array) -> Array:
    return functools.reduce(lambda state, word: _mix(state + _mix(word.astype("uint32"))), words, seed)


def _random_bits(key: Array) -> Callable[..., Array]:
    """Give each pair a uniform odd word, by multiply-shift hashing (Dietzfelbinger et al., 1997).

    A row's and a column's hashes are hoisted, so a pair costs one multiplication. Only the high bits are independent.
    """
    return lambda b, h, i, j: (_hash(np.uint32(1), *key, b, h, i) | 1) * (_hash(np.uint32(2), *key, b, h, j) | 1)
