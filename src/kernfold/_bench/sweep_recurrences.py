"""The sweep's families of recurrences, beside a scan over the tokens, and of their short convolution."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench.dice import Dice
from kernfold._bench.sweep_programs import DTYPES, MOST_NUMBERS, Drawn, Normal, Program, described
from kernfold._core.jax.dots import accumulator
from kernfold._recurrences.backends.reference import Definitions
from kernfold._recurrences.problems import Recurrence

# The odds of each choice. A model comes with what has a decay of its own, and sizes are those of a key and a value.
_MODELS = {
    ("linear_attention", ""): 1,
    ("linear_attention", "head"): 2,
    ("linear_attention", "channel"): 2,
    ("delta_rule", ""): 1,
    ("delta_rule", "head"): 4,
    ("delta_rule", "channel"): 2,
    ("rwkv4", ""): 1,
    ("rwkv6", "channel"): 1,
    ("rwkv7", "channel"): 1,
    ("selective_scan", ""): 2,
    ("ssd", ""): 3,
}
_HEADS = {4: 1, 8: 2, 12: 1, 16: 3, 24: 1, 32: 3}
_SIZES = {(64, 64): 3, (128, 64): 2, (128, 128): 5, (96, 192): 1, (128, 256): 1}
_CHANNELS = {1536: 1, 1792: 1, 2048: 2, 4096: 2, 5120: 1, 5376: 1, 8192: 3, 10240: 1}
_TAPS = {2: 1, 3: 2, 4: 7}
# The plain scan's gradient keeps the states of so many tokens, and computes the others again.
_SPAN, _MAMBA_STATES = 64, 16


class Rows(NamedTuple):
    items: int
    tokens: int  # One token is a decode step, which reads a state and returns the next.
    dtype: str
    backward: bool

    @classmethod
    def drawn(cls, dice: Dice, device: str, most_tokens: float, most_decodes: float) -> Rows:
        dtype = dice.pick(DTYPES[device])
        if dice.chance(0.25):
            return cls(dice.length(1, min(most_decodes, 256)), 1, dtype, False)
        tokens = max(dice.length(64, min(most_tokens, 4096)), 2)
        return cls(dice.length(1, min(most_tokens / tokens, 32)), tokens, dtype, dice.chance(0.5))

    def __str__(self) -> str:
        return f"{'gradient, ' * self.backward}B {self.items}, T {self.tokens}"


def _arguments(model: str, decay: str, rows: Rows, sizes: tuple[int, ...], normal: Normal) -> tuple[Any, Any]:
    """The arrays that have tokens, and those that do not."""
    (heads, key, value), dtype = sizes, rows.dtype

    def by_token(*shape: int, dtype: str = dtype) -> Array:
        return normal((*rows[:2], *shape), dtype)

    def unit() -> Array:
        array = by_token(heads, key, dtype="float32")
        return (array / jnp.linalg.norm(array, axis=-1, keepdims=True)).astype(dtype)

    def weight(*shape: int) -> Array:
        return normal(shape, "float32")

    if model == "rwkv4":
        k, v = by_token(heads * value), by_token(heads * value)
        return {"k": k, "v": v}, {"time_decay": weight(heads * value) - 2, "time_first": weight(heads * value)}
    if model in ("selective_scan", "ssd"):
        x, into = (by_token(heads, value), (1, key)) if model == "ssd" else (by_token(heads * value), (_MAMBA_STATES,))
        tokens = {"x": x, "dt": jax.nn.softplus(by_token(x.shape[2]) - 3), "B": by_token(*into), "C": by_token(*into)}
        return tokens, {"A": -jnp.exp(weight(x.shape[2], *into * (model != "ssd"))), "D": weight(x.shape[2])}
    is_rwkv = model.startswith("rwkv")
    tokens = {"r" if is_rwkv else "q": unit(), "k": unit(), "v": by_token(heads, value)}
    if decay:
        gate = by_token(heads, *[key] * (decay == "channel"), dtype="float32")
        tokens["w" if is_rwkv else "log_decay"] = jax.nn.log_sigmoid(gate) / 16
    if model == "delta_rule":
        tokens["beta"] = jax.nn.sigmoid(by_token(heads))
    if model == "rwkv7":
        tokens |= {"a": -(removed := unit()), "b": removed * jax.nn.sigmoid(by_token(heads, key))}
    return tokens, {"u": weight(heads, key)} if model == "rwkv6" else {}


def _recurrence(model: str, decay: str, rows: Rows, sizes: tuple[int, ...]) -> Program:
    call, is_decode = getattr(kf, model), rows.tokens == 1
    scale: Any = 1.0 if model.startswith("rwkv") else sizes[1] ** -0.5

    def state_of(learned: Any) -> Any:
        return jax.eval_shape(functools.partial(call, return_state=True, backend="xla"), **learned[0], **learned[1])[1]

    def operands(normal: Normal) -> tuple[Any, Any]:
        learned = _arguments(model, decay, rows, sizes, normal)
        return learned, abs(normal(state_of(learned).shape, "float32")) if is_decode else None

    def ours(learned: Any, state: Array | None) -> Any:
        return call(**learned[0], **learned[1], initial_state=state, return_state=is_decode)

    def plain(learned: Any, state: Array | None) -> Any:
        tokens, weights = learned
        dtype = tokens["v" if "v" in tokens else "x"].dtype
        definitions = Definitions(Recurrence(model, (), accumulator(dtype), softplus=False), operator.call)

        def step(state: Array, token: Any) -> tuple[Array, Array]:
            wide = {name: array.astype(state.dtype) for name, array in token.items()}
            state, out = definitions.step(state, {"scale": scale, **wide, **weights})
            return state, out.astype(dtype)

        def row(state: Array, tokens: Any) -> tuple[Array, Array]:
            def in_spans(array: Array) -> Array:
                padded = jnp.pad(array, [(0, -rows.tokens % _SPAN), *[(0, 0)] * (array.ndim - 1)])
                return padded.reshape(-1, _SPAN, *array.shape[1:])

            if not rows.backward:
                return jax.lax.scan(step, state, tokens)
            span = jax.checkpoint(functools.partial(jax.lax.scan, step))
            state, out = jax.lax.scan(span, state, jax.tree.map(in_spans, tokens))
            return state, jax.lax.collapse(out, 0, 2)[: rows.tokens]

        start = jnp.zeros(state_of(learned).shape, accumulator(dtype)) if state is None else state
        state, out = jax.vmap(row)(start, tokens)
        return (out, state) if is_decode else out

    return Program(ours, plain, operands, rows.dtype, rows.backward, roundings=2.5)


def recurrences(rng: np.random.Generator, device: str) -> Drawn:
    dice, most = Dice(rng), MOST_NUMBERS[device]
    (model, decay), heads, (key, value) = dice.pick(_MODELS), dice.pick(_HEADS), dice.pick(_SIZES)
    states = heads * value * {"rwkv4": 3, "selective_scan": _MAMBA_STATES}.get(model, key)
    rows = Rows.drawn(dice, device, most / 8 / heads / max(key, value), most / 4 / states)
    rows = rows._replace(items=max(min(rows.items, most // 2 // (_SPAN * states)), 1)) if rows.backward else rows
    is_diagonal = model in ("rwkv4", "selective_scan")
    sizes = f"{heads * value} channels" if is_diagonal else f"{heads} heads of {key} × {value}"
    program = functools.partial(_recurrence, model, decay, rows, (heads, key, value))
    return described(program, model, rows, sizes, decay and f"a decay for each {decay}", rows.dtype)


def _convolution(rows: Rows, channels: int, taps: int, has_bias: bool, activation: str | None) -> Program:
    is_decode = rows.tokens == 1

    def operands(normal: Normal) -> tuple[Any, Any]:
        x, w = normal((*rows[:2], channels), rows.dtype), normal((taps, channels), rows.dtype, 0.5)
        state = normal((rows.items, taps - 1, channels), rows.dtype) if is_decode else None
        return (x, w, normal((channels,), rows.dtype) if has_bias else None), state

    def ours(learned: Any, state: Array | None) -> Any:
        return kf.causal_conv1d(*learned, activation=activation, initial_state=state, return_state=is_decode)

    def plain(learned: Any, state: Array | None) -> Any:
        (x, w, bias), wide = learned, accumulator(learned[0].dtype)
        padded = jnp.pad(x, [(0, 0), (taps - 1, 0), (0, 0)]) if state is None else jnp.concatenate([state, x], 1)
        terms = [padded[:, at : at + rows.tokens].astype(wide) * w[at] for at in range(taps)]
        out = functools.reduce(jnp.add, terms) + (0 if bias is None else bias)
        out = (jax.nn.silu(out) if activation else out).astype(x.dtype)
        return (out, padded[:, 1:]) if is_decode else out

    return Program(ours, plain, operands, rows.dtype, rows.backward)


def convolutions(rng: np.random.Generator, device: str) -> Drawn:
    dice, most = Dice(rng), MOST_NUMBERS[device]
    channels, taps = dice.pick(_CHANNELS), dice.pick(_TAPS)
    rows = Rows.drawn(dice, device, most / 2 / channels, most / channels / taps)
    has_bias, activation = dice.chance(0.5), dice.pick({"silu": 4, None: 1})
    program = functools.partial(_convolution, rows, channels, taps, has_bias, activation)
    return described(program, rows, f"C {channels}, W {taps}", has_bias and "bias", activation, rows.dtype)
