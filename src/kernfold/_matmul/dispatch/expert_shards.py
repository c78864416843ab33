"""An expert layer on one device's shards, and expert parallelism. m labels the tokens and e the experts."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch import routines
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.mesh import varying
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.jax.sharding import Split
from kernfold._core.options import Options
from kernfold._core.runtime.arrays import Names
from kernfold._core.sizes import Sizes
from kernfold._matmul.dispatch.ops import OPS
from kernfold._matmul.problems.experts import SKIPPED, Layer, Operands


def layer(options: Options, problem: Layer, experts: Array, operands: Operands) -> Array:
    """If one mesh axis splits both the experts and the tokens, the tokens travel."""
    labels = "m", "m", "e", "e", "m", "e", "e", ""
    return sharded(_on_shard, options, problem, (experts, *operands), labels, ["m"], "e m")


def _on_shard(options: Options, problem: Layer, split: Split, experts: Array, *arrays: Array) -> Array:
    operands = Operands(*arrays)  # type: ignore[arg-type]
    if names := split("e"):
        experts = _held(experts, lax.axis_index(names), operands.groups, split.count(names))
        # A partial sum is not rounded.
        problem = problem._replace(dtype=accumulator(problem.dtype))
    if 0 in (*experts.shape, operands.x.shape[1]):
        return jnp.zeros_like(operands.x, problem.dtype)
    return routines.run(OPS["moe"], options, problem, Sizes((), *operands.x.shape), (experts, operands))


def _held(experts: Array, device: Array, count: int, devices: int) -> Array:
    """The numbers that these experts have on a device. It skips those of the others, and a mistake stays one."""
    own, exists = experts - device * count, (experts >= SKIPPED) & (experts < devices * count)
    return jnp.where(exists, jnp.where((own >= 0) & (own < count), own, SKIPPED), count)


@usual_promotion()
def exchanged(options: Options, problem: Layer, experts: Array, operands: Operands, names: Names) -> Array:
    """A token goes once to each device that holds any of its experts, and their weighted sum comes back.

    Shapes are static and no token is dropped, so each device has a place for every token of every other.
    """
    devices, x, wide = lax.axis_size(names), operands.x, accumulator(problem.dtype)
    own = _held(experts, jnp.arange(devices, dtype="int32")[:, None, None], operands.groups, devices)

    def exchange(parts: Array) -> Array:
        return lax.all_to_all(varying(parts, names), names, 0, 0)

    def received(parts: Array) -> Array:
        return lax.collapse(exchange(parts), 0, 2)

    is_held = own != SKIPPED
    # The devices' shares of the gradient are summed before they are rounded.
    tokens = received(jnp.where(is_held.any(2, keepdims=True), x.astype(wide), 0).astype(x.dtype))
    arrived = operands._replace(x=tokens, weights=received(jnp.where(is_held, operands.weights, 0)))
    parts = exchange(layer(options, problem, received(own), arrived).reshape(devices, *x.shape))
    return parts.sum(0, dtype=wide).astype(x.dtype)
