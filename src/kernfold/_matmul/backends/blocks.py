"""What the `xla` matmuls share: their dot, and a walk over the columns of a matrix that may be sharded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.dots import product
from kernfold._core.jax.mesh import varying, varying_axes
from kernfold._core.runtime.devices import jax_platform, traced_for

COLUMN_CHOICES: Mapping[str, Sequence[int]] = {"columns": range(1, 2**20 + 1), "stripes": range(1, 2**12 + 1)}
_MOST_STRIPES = 64


def dot(subscripts: str, a: Array, b: Array) -> Array:
    return product(subscripts, a, b, jnp.result_type(a, b))


def varying_as(like: Array, array: Array) -> Array:
    """Inside shard_map it varies between devices as `like` does, which the start of a loop's state must."""
    return varying(array, varying_axes(like))


def filled(like: Array, shape: Sequence[int], dtype: DTypeLike, value: float | Array = 0) -> Array:
    return varying_as(like, jnp.full(shape, value, dtype))


def _moved(move: Callable[..., Array], start: Array, *arrays: Array) -> Array:
    """On a CPU, JAX 0.10 turns a whole bfloat16 array into float32 and back to move one slice. Integers it leaves."""
    if arrays[0].dtype != jnp.bfloat16 or jax.__version_info__ >= (0, 12) or jax_platform() != "cpu":
        return move(start, *arrays)

    @jax.custom_jvp
    def as_bits(start: Array, *arrays: Array) -> Array:
        # Otherwise the view would be lifted out of a loop, as a copy.
        start, arrays = lax.optimization_barrier((start, arrays))
        return move(start, *(array.view("uint16") for array in arrays)).view(jnp.bfloat16)

    as_bits.defjvp(lambda primals, tangents: (as_bits(*primals), move(primals[0], *tangents[1:])))
    return as_bits(start, *arrays)


def read(array: Array, start: Array, length: int, axis: int = 0) -> Array:
    return _moved(lambda at, array: lax.dynamic_slice_in_dim(array, at, length, axis), start, array)


def write(array: Array, block: Array, start: Array, axis: int = 0) -> Array:
    block = block.astype(array.dtype)
    return _moved(lambda at, whole, part: lax.dynamic_update_slice_in_dim(whole, part, at, axis), start, array, block)


def stripes_of(w: Array, axis: int = -1) -> int:
    """Return a multiple of the number of parts into which XLA may have split the columns."""
    if traced_for():
        return 1
    mesh = jax.typeof(w).sharding.mesh
    devices = jax.device_count() if mesh.empty else math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return max(count for count in range(1, _MOST_STRIPES + 1) if math.gcd(devices, w.shape[axis]) % count == 0)


class Columns:
    """The columns in equal stripes, and in each step the same few columns of every stripe.

    A slice of a split axis would be gathered. Here it is the stripes that are split, so every device works in every
    step. The last step moves back to stay in bounds, and so repeats some columns. With an `axis` of -2, the matrix is
    held transposed. It stays so, and only its blocks are turned.
    """

    def __init__(self, length: int, config: Config, axis: int = -1) -> None:
        self.axis, self.stripes = axis, math.gcd(length, config["stripes"])
        self.span = length // self.stripes
        self.width = min(max(config["columns"] // self.stripes, 1), self.span)
        self.steps = jnp.arange(-(-self.span // self.width), dtype="int32")

    def _start(self, step: Array) -> Array:
        return jnp.minimum(step * self.width, self.span - self.width)

    def striped(self, array: Array) -> Array:
        axis = array.ndim + self.axis
        return array.reshape(*array.shape[:axis], self.stripes, self.span, *array.shape[axis + 1 :])

    def joined(self, striped: Array) -> Array:
        return lax.collapse(striped, striped.ndim + self.axis - 1, striped.ndim + self.axis + 1)

    def read(self, striped: Array, step: Array) -> Array:
        block = read(striped, self._start(step), self.width, self.axis)
        return block if self.axis == -1 else jnp.moveaxis(block, -1, 0)

    def write(self, striped: Array, block: Array, step: Array) -> Array:
        return write(striped, block if self.axis == -1 else jnp.moveaxis(block, 0, -1), self._start(step), self.axis)

    def indices(self, step: Array) -> Array:
        within = self._start(step) + jnp.arange(self.width, dtype="int32")
        return jnp.arange(self.stripes, dtype="int32")[:, None] * self.span + within

    def is_new(self, step: Array) -> Array:
        """It is false for the columns that the step before has had."""
        return self._start(step) + jnp.arange(self.width, dtype="int32") >= step * self.width
