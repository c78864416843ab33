"""Each recurrence as it is defined: token by token, in float64.

A step takes a state, and one token's arguments with the weights. It returns the new state and the output.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from kernfold._backends.base import Config
from kernfold._backends.recurrences.base import (
    FORGET,
    LEAST_KEY,
    MOST_TIME_DECAY,
    Named,
    Packing,
    Recurrence,
    RecurrenceRoutine,
    repeated,
)
from kernfold._runtime.arrays import Array

Pair = tuple[Array, Array]


def _read(state: Array, query: Array) -> Array:
    return (repeated(query, len(state), 0)[:, :, None] * state).sum(1)


def _outer(state: Array, key: Array, value: Array) -> Array:
    return repeated(key, len(state), 0)[:, :, None] * repeated(value, len(state), 0)[:, None, :]


def _decayed(state: Array, log_decay: Array | None) -> Array:
    return state if log_decay is None else jnp.exp(log_decay).reshape(len(state), -1, 1) * state


def _linear_attention(problem: Recurrence, state: Array, x: Named) -> Pair:
    state = _decayed(state, x.get("log_decay")) + _outer(state, x["k"], x["v"])
    return state, x["scale"] * _read(state, x["q"])


def _delta_rule(problem: Recurrence, state: Array, x: Named) -> Pair:
    state = _decayed(state, x.get("log_decay"))
    error = repeated(x["v"], len(state), 0) - _read(state, x["k"])
    state = state + _outer(state, x["k"], x["beta"][:, None] * error)
    return state, x["scale"] * _read(state, x["q"])


def _rwkv6(problem: Recurrence, state: Array, x: Named) -> Pair:
    new = _outer(state, x["k"], x["v"])
    return _decayed(state, x["w"]) + new, x["scale"] * _read(state + x["u"][:, :, None] * new, x["r"])


def _rwkv7(problem: Recurrence, state: Array, x: Named) -> Pair:
    state = _decayed(state, x["w"]) + _outer(state, x["b"], _read(state, x["a"])) + _outer(state, x["k"], x["v"])
    return state, x["scale"] * _read(state, x["r"])


def _rwkv4(problem: Recurrence, state: Array, x: Named) -> Pair:
    numerator, denominator, shift = state
    shift, key = jnp.where(denominator == 0, FORGET, shift), jnp.maximum(x["k"], LEAST_KEY)

    def added(old: Array, new: Array) -> Array:
        top = jnp.maximum(old, new)
        old, new = jnp.exp(old - top), jnp.exp(new - top)
        return jnp.stack([old * numerator + new * x["v"], old * denominator + new, top])

    now = added(shift, key + x["time_first"])
    return added(shift - jnp.exp(jnp.minimum(x["time_decay"], MOST_TIME_DECAY)), key), now[0] / now[1]


def _mamba(problem: Recurrence, state: Array, x: Named) -> Pair:
    """Mamba-1 is Mamba-2 with heads of size 1, and a rate for each entry of the state."""
    heads, size = len(state), state.shape[-1]
    step = x["dt"] + x.get("dt_bias", 0)
    step = (jax.nn.softplus(step) if problem.softplus else step)[:, None, None]
    rate, value = jnp.maximum(x["A"], FORGET).reshape(heads, 1, -1), x["x"].reshape(heads, -1)
    into, out_of = (repeated(x[name].reshape(-1, 1, size), heads, 0) for name in "BC")
    new = jnp.exp(step * rate) * state.reshape(heads, -1, size) + step * value[:, :, None] * into
    out = (new * out_of).sum(-1) + (x["D"].reshape(heads, -1) * value if "D" in x else 0)
    return new.reshape(state.shape), out.reshape(x["x"].shape) * (jax.nn.silu(x["z"]) if "z" in x else 1)


STEPS: dict[str, Callable[[Recurrence, Array, Named], Pair]] = {
    "linear_attention": _linear_attention,
    "delta_rule": _delta_rule,
    "rwkv4": _rwkv4,
    "rwkv6": _rwkv6,
    "rwkv7": _rwkv7,
    "selective_scan": _mamba,
    "ssd": _mamba,
}


def _wide(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.astype("float64"), tree)


class Reference(RecurrenceRoutine):
    def rows(
        self, problem: Recurrence, config: Config, tokens: Named, weights: Named, states: Array, restarts: Array | None
    ) -> Pair:
        def step(state: Array, inputs: tuple[Named, Array | None]) -> Pair:
            token, restart = inputs
            state = state if restart is None else jnp.where(restart, 0, state)
            return STEPS[problem.model](problem, state, {**token, **wide_weights})

        wide_weights = _wide(weights)
        last, out = jax.vmap(lambda *row: lax.scan(step, *row))(_wide(states), (_wide(tokens), restarts))
        return out, last

    def packed(
        self, problem: Recurrence, config: Config, tokens: Named, weights: Named, states: Array, packing: Packing
    ) -> Pair:
        def step(states: Array, inputs: tuple[Named, Array, Array]) -> Pair:
            token, owner, is_used = inputs
            state, out = STEPS[problem.model](problem, states[owner], {**token, **wide_weights})
            return states.at[owner].set(jnp.where(is_used, state, states[owner])), out

        wide_weights, length = _wide(weights), problem.shape[1]
        row = {name: array[0] for name, array in _wide(tokens).items()}
        is_used = packing.without_unused(jnp.ones((1, length), "int32"))[0] == 1
        last, out = lax.scan(step, _wide(states), (row, packing.owners(length), is_used))
        return out[None], last
