"""The arguments of attention as expressions of one pair, so that no kernel knows any of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from kernfold._backends.attention.triton import split
from kernfold._dispatch.ring import own_starts
from kernfold._errors import ValidationError
from kernfold._frameworks.hoisting import Reader
from kernfold._ir import graph
from kernfold._ir.graph import Node, apply
from kernfold._ops import arguments
from kernfold._problems.attention import COLUMN, ROW, Attention, Ring, Shape, both, dot, split_factor
from kernfold._runtime.arrays import Array


class Terms:
    def __init__(
        self, q: Array, k: Array, v: Array, q_lengths: Any, kv_lengths: Any, q_offset: Any, ring: Ring | None = None
    ) -> None:
        # On a ring, q, k and v are one device's part of the sequences that `shape` describes.
        self._ring, self._own, devices = ring, Shape.of(q, k, v), lax.axis_size(ring.rows) if ring else 1
        self.shape = shape = self._own._replace(rows=self._own.rows * devices, columns=self._own.columns * devices)
        self._reader = Reader(shape)
        # Outside jit, a number that changes from call to call must not become part of the kernel.
        self._is_eager = not isinstance(jnp.zeros(()), jax.core.Tracer)
        self.q_lengths, self.kv_lengths = (
            None if value is None else arguments.lengths(name, value, shape.batch, limit)
            for name, value, limit in (("q_lengths", q_lengths, shape.rows), ("kv_lengths", kv_lengths, shape.columns))
        )
        self._key_lengths: int | None = None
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

    def _given_offset(self, value: Any) -> int | Array:
        concrete = arguments.known(value)
        if concrete is not None and concrete.dtype.kind in "iu" and (abs(concrete) >= arguments.MOST_TOKENS).any():
            raise ValidationError(f"q_offset is {value}. Expected a magnitude under 2**30.")
        offset = arguments.array("q_offset", value, "integer")
        if isinstance(value, int | np.integer) and not (self._is_eager and value):
            return int(value)
        return arguments.fitted("q_offset", offset, self.shape.batch, (), "(B,)").astype("int32")

    def _scalar(self, value: float | Array, dtype: str) -> Node:
        """From a number, a scalar, or a value for each batch item."""
        if isinstance(value, int | float):
            return graph.const(value, dtype)
        return self._reader.add(value.astype(dtype).reshape(*(value.shape or (1,) * len(self.shape.batch)), 1))

    def _matrix(self, name: str, value: Any, *kinds: str) -> Node:
        shape, matrix = self.shape, arguments.array(name, value, *kinds)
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

    def logit(self, scale: Any, softcap: Any, bias: Any, score: Any, deterministic: bool) -> Node:
        dtype = self.shape.accumulator
        scale = self.shape.width**-0.5 if scale is None else arguments.number("scale", scale, "float", "integer")
        s = dot(dtype) * self._scalar(scale, dtype)
        if softcap is not None:
            cap = arguments.number("softcap", softcap, "float", "integer")
            if isinstance(cap, float) and cap <= 0:
                raise ValidationError(f"softcap is {softcap}. Expected a positive number, or None for no cap.")
            s = apply("tanh", s * self._scalar(1 / cap, dtype)) * self._scalar(cap, dtype)
        if bias is not None:
            s = s + graph.cast(self._matrix("bias", bias, "float", "integer"), dtype)
        if score is None:
            return s
        if not callable(score):
            raise ValidationError("score must be a function score(s, b, h, i, j). To add an array, pass it as bias.")
        # JAX adds up the gradient of a lookup in no fixed order.
        s, result = self._reader.read("score", score, s, self._users_offset, hoist_lookups=not deterministic)
        if not jnp.issubdtype(result, jnp.floating) and not jnp.issubdtype(result, jnp.integer):
            raise ValidationError(f"score returned {result}. Expected a real number. A condition belongs in mask.")
        return graph.cast(s, dtype)

    def keep(self, causal: bool, window: Any, mask: Any, segment_ids: Any) -> Node:
        conditions = []
        left, right = (None, None) if window is None else arguments.window(window)
        if causal or window is not None:
            position = ROW + self._scalar(self._offset, "int32")
            conditions += [COLUMN <= position] * causal  # noqa: SIM300
            for reach, distance in ((left, position - COLUMN), (right, COLUMN - position)):
                if reach is not None:
                    conditions.append(distance <= self._scalar(reach, "int32"))
        if callable(mask):
            condition, result = self._reader.read("mask", mask, None, self._users_offset)
            if result != "bool":
                raise ValidationError(f"mask returned {result}. Expected a boolean. To change logits, use score.")
            conditions.append(condition)
        elif mask is not None:
            conditions.append(self._matrix("mask", mask, "boolean"))
        if segment_ids is not None:
            conditions.append(self._same_segment(segment_ids))
        for index, lengths in ((ROW, self.q_lengths), (COLUMN, self.kv_lengths)):
            if lengths is not None:
                conditions.append(index < (length := self._scalar(lengths, "int32")))
                # With few queries, clearing the padding of k and v would take longer than reading them.
                if index is COLUMN and self._ring is None and split.is_decode(self.shape):
                    self._key_lengths = length.attr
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
        return graph.cast(nodes[0], dtype).eq(graph.cast(nodes[1], dtype))

    def weight(self, dropout: Any, key: Any) -> Node:
        dtype, rate = self.shape.accumulator, arguments.number("dropout", dropout, "float", "integer")
        if isinstance(rate, float) and not 0 <= rate < 1:
            raise ValidationError(f"dropout is {rate}. Expected a rate of at least 0 and less than 1.")
        if isinstance(rate, float) and not rate:
            return graph.const(1, dtype)
        function = _random_bits(arguments.key_words(key))
        own = [self._positions(length) for length in (self._own.rows, self._own.columns) if self._ring]
        bits, _ = self._reader.read("dropout", function, None, self._users_offset, positions=own)
        kept = apply("shift_right", bits, 8) >= self._scalar(rate * 2**24, "uint32")
        return graph.where(kept, self._scalar(1 / (1 - rate), dtype), 0)

    def problem(self, logit: Node, keep: Node, weight: Node, sinks: Any) -> Attention:
        shape, (logit, factor) = self.shape, split_factor(logit)
        sink = graph.const(-math.inf, shape.accumulator)
        if sinks is not None:
            sinks = arguments.array("sinks", sinks, "float", "integer")
            if sinks.shape != (shape.heads,):
                raise ValidationError(f"sinks has shape {sinks.shape}. Expected (H,) = ({shape.heads},).")
            sink = self._reader.add((sinks.astype(sink.dtype) / factor).reshape(*(1,) * len(shape.batch), -1))
        return Attention(logit, factor, keep, weight, sink, self._ring, self._key_lengths)

    def operands(self, q: Array, k: Array, v: Array) -> list[Array]:
        lengths = (self.q_lengths, *[self.kv_lengths if self._key_lengths is None else None] * 2)
        return [*map(self.without_padding, (q, k, v), lengths), *self._reader.tables]

    def without_padding(self, array: Array, lengths: Array | None) -> Array:
        """A masked pair still enters the matrix products, as 0 · value, so padding must not hold NaN."""
        if lengths is None:
            return array
        in_use = self._positions(array.shape[-3]) < lengths[..., None]
        return jnp.where(in_use[..., None, None], array, 0)

    def _positions(self, length: int) -> Array:
        """Where this device's tokens stand in their sequence."""
        ring = self._ring
        if ring is None:
            return jnp.arange(length, dtype="int32")
        return (own_starts(ring, ring.rows, length)[:, None] + jnp.arange(length // ring.chunks, dtype="int32")).ravel()


def _mix(word: Array) -> Array:
    """A bijection in which each bit affects all the others. The constants are those of MurmurHash3's finalizer."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


@jax.jit
def _hash(seed: Array, *words: Array) -> Array:
    return functools.reduce(lambda state, word: _mix(state + _mix(word.astype("uint32"))), words, seed)


def _random_bits(key: Array) -> Callable[..., Array]:
    """32 bits for each pair. A row's and a column's hashes are hoisted, so a pair costs one mix."""
    return lambda b, h, i, j: _mix(_hash(np.uint32(1), *key, b, h, i) ^ _hash(np.uint32(2), *key, b, h, j))
