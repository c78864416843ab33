"""Checking the arguments of a recurrence against layouts such as "B T H D", and running it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._core.dispatch import routines
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments, internals
from kernfold._core.jax.mesh import placed_like
from kernfold._core.jax.sharding import Split, parsed
from kernfold._core.options import FLOAT_DTYPES, Options, call_options
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.sizes import Sizes
from kernfold._recurrences.backends.base import Inputs, Packing, Pair
from kernfold._recurrences.dispatch.ops import OPS
from kernfold._recurrences.problems import Recurrence

# Heads and channels are independent of one another, and so are the columns of the values.
_LABELS = {"B": "b", "T": "t", "slots": "s", "Dv": "v", "P": "v"} | dict.fromkeys(
    ["H", "Hq", "Hk", "Hv", "G", "E", "C"], "h"
)


def _labels(layout: str) -> str:
    return " ".join(_LABELS.get(axis, ".") for axis in layout.split())


def _on_shard(options: Options, problem: Recurrence, split: Split, inputs: Inputs) -> Pair:
    shape = split.shard_shape(parsed("b t h v")[: len(problem.shape)], problem.shape)
    sizes = Sizes((shape[0], shape[2]), shape[1], shape[1])
    return routines.run(OPS[problem.model], options, dataclasses.replace(problem, shape=shape), sizes, [inputs])


def _written(axes: Sequence[object]) -> str:
    return f"({', '.join(map(str, axes))}{',' * (len(axes) == 1)})"


class Call:
    """The operands set the dtype and the batch. Each axis takes its size from the first array that has it."""

    def __init__(self, model: str, **operands: tuple[object, str]) -> None:
        self.model = model
        self.sizes: dict[str, int] = {}
        self._labels: dict[str, str] = {}
        self.tokens: dict[str, Array] = {}
        self.weights: dict[str, Array] = {}
        arrays = {name: arguments.array(name, value) for name, (value, _) in operands.items()}
        self._given = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        self.dtype, *others = dict.fromkeys(array.dtype.name for array in arrays.values())
        if others or self.dtype not in FLOAT_DTYPES:
            found = ", ".join(f"{name} has dtype {array.dtype}" for name, array in arrays.items())
            raise ValidationError(f"{found}. Cast to one of {', '.join(FLOAT_DTYPES)}, the same for each.")
        self.accumulator = "float64" if self.dtype == "float64" else "float32"
        # The convolution's state is a copy of its input, and its kernels convert what they load.
        self._keeps_dtypes = model == "causal_conv1d"
        batches = [array.shape[0] for name, array in arrays.items() if array.ndim == len(operands[name][1].split())]
        self.is_batched = bool(batches)
        self.sizes["B"] = next((batch for batch in batches if batch != 1), 1)
        for name, array in arrays.items():
            self.tokens[name] = self._fitted(name, array, operands[name][1])

    def _fitted(self, name: str, array: Array, *layouts: str) -> Array:
        """In the first layout of its rank, or else of its rank without B. B alone may be absent, or be 1."""
        whole = [layout.split() for layout in layouts]
        short = [axes[1:] for axes in whole if axes[0] == "B"]
        forms = [*whole, *short] if self.is_batched else [*short, *whole]
        axes = next((axes for axes in forms if len(axes) == array.ndim), None)
        found = dict(zip(axes or (), array.shape, strict=False))
        if axes is None or any(self.sizes.get(axis, n) != n and (axis, n) != ("B", 1) for axis, n in found.items()):
            shown = [axes[1:] if axes[0] == "B" and not self.is_batched else axes for axes in whole]
            expected = " or ".join(
                f"{_written(axes)} = {_written([self.sizes.get(axis, axis) for axis in axes])}" for axes in shown
            )
            raise ValidationError(f"{name} has shape {array.shape}. Expected {expected}, given {self._given}.")
        self.sizes, self._labels[name] = found | self.sizes, _labels(" ".join(["B"] * (axes in short) + axes))
        if axes in short:
            return jnp.broadcast_to(array, (self.sizes["B"], *array.shape))
        return jnp.broadcast_to(array, (self.sizes["B"], *array.shape[1:])) if axes[0] == "B" else array

    def _cast(self, array: Array) -> Array:
        return array if self._keeps_dtypes and array.dtype.name in FLOAT_DTYPES else array.astype(self.accumulator)

    def add(self, name: str, value: object, *layouts: str, optional: bool = False) -> None:
        """A further argument, of any real dtype. It is a token's if its last layout has T, and else a weight."""
        if value is None and optional:
            return
        array = self._fitted(name, self._cast(arguments.array(name, value, "float", "integer", "boolean")), *layouts)
        if "T" not in layouts[-1].split():
            self.weights[name] = array
        elif array.ndim == 1:
            self.tokens[name] = jnp.broadcast_to(array, (self.sizes["B"], self.sizes["T"], array.shape[0]))
            self._labels[name] = f"b t {self._labels[name]}"
        else:
            self.tokens[name] = array

    def scale(self, value: object) -> None:
        """An operand, so that a new one compiles nothing."""
        scale = arguments.number("scale", value, "float", "integer")
        limits = np.finfo(self.accumulator)
        if isinstance(scale, float) and scale and not float(limits.tiny) <= abs(scale) <= float(limits.max):
            raise ValidationError(
                f"scale is {scale}, which the sums' {self.accumulator} cannot hold. Expected 0, or a size from "
                f"{limits.tiny:.2g} to {limits.max:.2g}. Move a part of it into the values."
            )
        self.weights["scale"] = (np if isinstance(scale, float) else jnp).asarray(scale, self.accumulator)

    def flag(self, name: str, value: object) -> bool:
        return arguments.flag(name, value)

    def require_divides(self, part: str, whole: str) -> None:
        if not self.sizes[part] or self.sizes[whole] % self.sizes[part]:
            raise ValidationError(
                f"{part} is {self.sizes[part]}, which does not divide {whole} = {self.sizes[whole]}. Expected heads "
                f"that share evenly, with tokens on the axis before them; got {self._given}."
            )

    def require_some(self, axis: str) -> None:
        if not self.sizes[axis]:
            raise ValidationError(f"{axis} is 0. Expected a size of at least 1; got {self._given}.")

    def run(
        self,
        out_layout: str,
        state_layout: str,
        segment_ids: Array | None,
        initial_state: Array | None,
        return_state: bool,
        q_starts: Array | None,
        state_indices: Array | None,
        backend: str | None,
        config: Mapping[str, int] | None,
        **flags: bool,
    ) -> Array | Pair:
        """The layouts leave out B, and T too. `flags` are fields of the problem."""
        options, return_state = call_options(backend, config), arguments.flag("return_state", return_state)
        batch, length = self.sizes["B"], self.sizes["T"]
        shape = (batch, length, *(self.sizes[axis] for axis in out_layout.split()))
        is_packed = q_starts is not None or state_indices is not None
        if is_packed and (batch != 1 or segment_ids is not None):
            raise ValidationError(
                "q_starts and state_indices describe sequences packed into one row. Expected B = 1 and no "
                f"segment_ids; got {self._given}{' and segment_ids' * (segment_ids is not None)}."
            )
        if segment_ids is not None:
            ids = arguments.array("segment_ids", *arguments.renumbered([segment_ids]), "integer", "boolean")
            segment_ids = self._fitted("segment_ids", ids, "B T")
        state = None if initial_state is None else arguments.array("initial_state", initial_state, "float")
        own = [self.sizes[axis] for axis in state_layout.split()]
        packing = None
        if is_packed:
            state = None if state is None else self._fitted("initial_state", state, f"slots {state_layout}")
            packing = _packing(q_starts, state_indices, length, None if state is None else state.shape[0])
        elif state is not None:
            state = self._fitted("initial_state", self._cast(state), f"B {state_layout}")
        if state is None:
            count = packing.slots.shape[0] if packing else batch
            state = jnp.zeros((count, *own), self.dtype if self._keeps_dtypes else self.accumulator)

        problem = Recurrence(self.model, shape, self.dtype, ends=(initial_state is not None, return_state), **flags)
        of_state = _labels(f"{'slots' if is_packed else 'B'} {state_layout}")
        named = ({name: self._labels.get(name, "") for name in arrays} for arrays in (self.tokens, self.weights))
        arrays = [Inputs(self.tokens, self.weights, state, segment_ids, packing)]
        labels = [Inputs._make([*named, of_state, "b t", ""])]
        results = _labels(f"B T {out_layout}"), of_state
        out, last = sharded(_on_shard, options, problem, arrays, labels, results, "b h v", grouped="h")
        state = placed_like(last, jax.typeof(state)) if is_packed and initial_state is not None else last
        if not self.is_batched:
            out, state = out[0], state if is_packed else state[0]
        return (out, state) if return_state else out


def _vector(name: str, value: object, meaning: str) -> tuple[Array, NumpyArray | None]:
    """As int32, in which what is out of range stays so, and as NumPy's if it is not traced."""
    is_empty = isinstance(value, list | tuple) and not value
    array = arguments.clipped(name, np.zeros(0, "int32") if is_empty else value, -2, 2**31 - 1)
    if array.ndim != 1:
        raise ValidationError(f"{name} has shape {array.shape}. Expected {meaning} for n sequences.")
    # Its entries are compared with one another, which an Explicit mesh refuses if they are split.
    return internals.replicated(array), arguments.known(value)


def _packing(q_starts: object, state_indices: object, length: int, slots: int | None) -> Packing:
    """What is known is checked here. Where traced values fail the same checks, their sequences are lost."""
    starts, count, is_lost = None, length, None
    is_used: Array | NumpyArray = (np if isinstance(length, int) else jnp).ones(length, bool)
    if q_starts is not None:
        starts, known = _vector("q_starts", q_starts, "(n + 1,)")
        if (count := starts.shape[0] - 1) < 0:
            _require_starts(np.zeros(0), length)
        arguments.when_known(_require_starts, q_starts, length=length)
        if known is None:
            starts, is_lost = _in_order(starts, length)
            is_used = (jnp.diff(starts) > 0) | is_lost
        else:
            is_used = np.diff(known) > 0
    xp: Any = np if isinstance(is_used, np.ndarray) else jnp
    if state_indices is None:
        if slots not in (None, count):
            raise ValidationError(
                f"initial_state has {slots} states for {count} sequences. Pass one for each, or state_indices."
            )
        return Packing(starts, xp.where(is_used, xp.arange(count, dtype="int32"), -1), is_lost)
    indices, known = _vector("state_indices", state_indices, "(n,)")
    if not slots:
        raise ValidationError("state_indices needs a pool. Pass it as initial_state, with at least one slot.")
    if indices.shape[0] != count:
        source = "q_starts has" if q_starts is not None else "without q_starts each token is a sequence, so there are"
        raise ValidationError(f"state_indices has {len(indices)} entries, but {source} {count} sequences.")
    arguments.when_known(_require_slots, state_indices, q_starts, slots=slots, has_starts=q_starts is not None)
    if known is not None and is_lost is None:
        return Packing(starts, xp.where(is_used, known.astype("int32"), -1))
    is_outside = (indices < -1) | (indices >= slots)
    taken = jnp.where(is_used & ~is_outside, indices, -1)
    is_shared = (taken >= 0) & ((taken[:, None] == taken[None]).sum(1) > 1)
    return Packing(starts, taken, is_outside | is_shared | (False if is_lost is None else is_lost))


def _require_starts(starts: NumpyArray, length: int) -> None:
    if not len(starts) or (np.diff(starts.astype("int64"), 1, 0, 0, length) < 0).any():
        raise ValidationError(f"q_starts is {starts}. Expected n + 1 offsets that ascend within 0 to {length}.")


def _require_slots(indices: NumpyArray | None, starts: NumpyArray | None, slots: int, has_starts: bool) -> None:
    if indices is None:
        return
    if ((indices < -1) | (indices >= slots)).any():
        raise ValidationError(f"state_indices is {indices}. Expected slots from 0 to {slots - 1}, or -1 for none.")
    if starts is not None or not has_starts:
        taken = indices[(indices >= 0) & (True if starts is None else np.diff(starts) > 0)]
        if len(np.unique(taken)) < len(taken):
            raise ValidationError(f"state_indices is {indices}, so two sequences write one slot. Give each its own.")


def _in_order(starts: Array, length: int) -> tuple[Array, Array]:
    """Bounds that ascend within the row and span the same tokens, and the sequences that had a bound out of place."""
    highest = lax.cummax(starts)
    # Zeros or -1 at the end are padding, which loses no token.
    starts = jnp.where(lax.cummax(starts, reverse=True) <= 0, highest, starts)
    lowest = lax.cummin(starts, reverse=True)
    is_misplaced = (highest != lowest) | (starts < 0) | (starts > length)
    return jnp.concatenate([lowest[:1], highest[1:]]).clip(0, length), is_misplaced[:-1] | is_misplaced[1:]
