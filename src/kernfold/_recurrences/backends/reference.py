"""Each recurrence as it is defined: token by token, in float64."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config
from kernfold._recurrences.backends import base
from kernfold._recurrences.backends.base import FORGET, Inputs, Named, Pair, RecurrenceRoutine, repeated
from kernfold._recurrences.backends.pointwise import pointwise
from kernfold._recurrences.problems import Recurrence


@dataclasses.dataclass(frozen=True)
class Definitions:
    """A step takes a state, and one token's arguments with the weights. It returns the new state and the output."""

    problem: Recurrence
    # How an elementwise function is applied to its arguments.
    apply: Callable[..., Any] = pointwise

    def step(self, state: Array, x: Named) -> Pair:
        name = "mamba" if self.problem.model in ("selective_scan", "ssd") else self.problem.model
        step: Callable[[Array, Named], Pair] = getattr(self, f"_{name}")
        if self.problem.normalize_qk:
            x = {**x, **{name: self._normalized(x[name]) for name in "qk"}}
        return step(state, x)

    def _normalized(self, vectors: Array) -> Array:
        squares = self._times(vectors, vectors).sum(-1, keepdims=True)
        return self.apply(operator.truediv, vectors, self.apply(jnp.sqrt, squares + base.NORM_EPSILON))

    def _times(self, a: Array, b: Array) -> Array:
        return self.apply(operator.mul, a, b)

    def _read(self, state: Array, query: Array) -> Array:
        return self._times(repeated(query, len(state), 0)[:, :, None], state).sum(1)

    def _outer(self, state: Array, key: Array, value: Array) -> Array:
        return self._times(repeated(key, len(state), 0)[:, :, None], repeated(value, len(state), 0)[:, None, :])

    def _decayed(self, state: Array, log_decay: Array | None) -> Array:
        if log_decay is None:
            return state
        log_decay = log_decay.reshape(len(state), -1, 1)
        return jnp.where(log_decay <= FORGET, 0, self._times(self.apply(jnp.exp, log_decay), state))

    def _linear_attention(self, state: Array, x: Named) -> Pair:
        state = self._decayed(state, x.get("log_decay")) + self._outer(state, x["k"], x["v"])
        return state, self._times(x["scale"], self._read(state, x["q"]))

    def _delta_rule(self, state: Array, x: Named) -> Pair:
        state = self._decayed(state, x.get("log_decay"))
        error = repeated(x["v"], len(state), 0) - self._read(state, x["k"])
        state = state + self._outer(state, x["k"], self._times(x["beta"][:, None], error))
        return state, self._times(x["scale"], self._read(state, x["q"]))

    def _rwkv6(self, state: Array, x: Named) -> Pair:
        new = self._outer(state, x["k"], x["v"])
        seen = state + self._times(x["u"][:, :, None], new)
        return self._decayed(state, x["w"]) + new, self._times(x["scale"], self._read(seen, x["r"]))

    def _rwkv7(self, state: Array, x: Named) -> Pair:
        fed = self._outer(state, x["b"], self._read(state, x["a"]))
        state = self._decayed(state, x["w"]) + fed + self._outer(state, x["k"], x["v"])
        return state, self._times(x["scale"], self._read(state, x["r"]))

    def _rwkv4(self, state: Array, x: Named) -> Pair:
        least = base.least_key(self.problem.accumulator)

        def advanced(*arrays: Array) -> tuple[tuple[Array, ...], Array]:
            numerator, denominator, shift, k, v, *weights = arrays
            shift, key = jnp.where(denominator == 0, least, shift), jnp.where(k < least, least, k)

            def added(old: Array, new: Array) -> tuple[Array, ...]:
                top = jnp.maximum(old, new)
                old, new = jnp.exp(old - top), jnp.exp(new - top)
                return old * numerator + new * v, old * denominator + new, top

            now = added(shift, key + weights[0])
            return added(shift + base.mean_log_decay(weights[1]), key), now[0] / now[1]

        after, out = self.apply(advanced, *state, x["k"], x["v"], x["time_first"], x["time_decay"])
        return jnp.stack(after), out

    def _causal_conv1d(self, state: Array, x: Named) -> Pair:
        window = jnp.concatenate([state, x["x"][None]])
        out = self._times(window, x["w"]).sum(0) + x.get("bias", 0)
        return window[1:], self.apply(jax.nn.silu, out) if self.problem.silu else out

    def _mamba(self, state: Array, x: Named) -> Pair:
        """Mamba-1 is Mamba-2 with heads of size 1, and a rate for each entry of the state."""
        heads, size, times = len(state), state.shape[-1], self._times
        step = x["dt"] + x.get("dt_bias", 0)
        step = (self.apply(jax.nn.softplus, step) if self.problem.softplus else step)[:, None, None]
        rate, value = base.finite_rates(x["A"]).reshape(heads, 1, -1), x["x"].reshape(heads, -1)
        into, out_of = (repeated(x[name].reshape(-1, 1, size), heads, 0) for name in "BC")
        decay = self.apply(jnp.exp, times(step, rate))
        new = times(decay, state.reshape(heads, -1, size)) + times(times(step, value[:, :, None]), into)
        out = times(new, out_of).sum(-1) + (times(x["D"].reshape(heads, -1), value) if "D" in x else 0)
        out = out.reshape(x["x"].shape)
        return new.reshape(state.shape), times(out, self.apply(jax.nn.silu, x["z"])) if "z" in x else out


class Reference(RecurrenceRoutine):
    def scan(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        tokens, weights, states = jax.tree.map(lambda array: array.astype("float64"), inputs[:3])
        definitions, packing, length = Definitions(problem), inputs.packing, problem.shape[1]

        def in_a_row(state: Array, each: tuple[Named, Array | None]) -> Pair:
            token, restart = each
            return definitions.step(state if restart is None else jnp.where(restart, 0, state), {**token, **weights})

        def packed(states: Array, each: tuple[Named, Array, Array]) -> Pair:
            token, owner, is_used = each
            state, out = definitions.step(states[owner], {**token, **weights})
            return states.at[owner].set(jnp.where(is_used, state, states[owner])), out

        if packing is None:
            last, out = jax.vmap(lambda *row: lax.scan(in_a_row, *row))(states, (tokens, inputs.restarts))
            return out, last
        row = {name: array[0] for name, array in tokens.items()}
        is_used = packing.without_unused(jnp.ones((1, length), "int32"))[0] == 1
        last, out = lax.scan(packed, states, (row, packing.owners(length), is_used))
        return out[None], last
