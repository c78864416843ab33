"""Each model as a few lines on a core. The backends differ only in how they run the three cores."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config
from kernfold._recurrences.backends import base, faults
from kernfold._recurrences.backends.base import FORGET, Inputs, Named, Packing, Pair, RecurrenceRoutine, only, repeated
from kernfold._recurrences.backends.chunks import Core
from kernfold._recurrences.backends.diagonal import Selective, WeightedMean
from kernfold._recurrences.backends.matrix import Matrix
from kernfold._recurrences.backends.pointwise import pointwise, times
from kernfold._recurrences.problems import Recurrence

DIAGONAL = ("rwkv4", "selective_scan")

# Shorter calls go token by token.
LEAST_CHUNK = 8


class Model(NamedTuple):
    core: Core
    tokens: Named  # the core's, each (B, T, heads, size)
    finish: Callable[[Array], Array] = lambda out: out  # from the core's output to the model's


def _matrix(problem: Recurrence, restarts: Array | None, scale: Array, lag: int = 0, **given: Array | None) -> Model:
    """In a chunk, a new segment is a decay of -inf, and a token that sees nothing if it reads before its own decay."""
    tokens = {name: each if each.ndim == 4 else each[..., None] for name, each in given.items() if each is not None}
    if restarts is not None:
        decay = tokens.get("g", jnp.zeros((*problem.shape[:3], 1), problem.accumulator))
        early = {name: only(~restarts, tokens[name]) for name in tokens if name == "a" or (name == "q" and lag)}
        tokens |= {"g": only(~restarts, decay, FORGET), **early}
    # "high" is TensorFloat-32 on a GPU, which is as exact as 16-bit operands are.
    precision = "highest" if problem.dtype == problem.accumulator else "high"
    return Model(Matrix(scale, problem.shape[2], precision, lag, problem.model == "ssd", problem.normalize_qk), tokens)


def _linear_attention(problem: Recurrence, x: Named, restarts: Array | None) -> Model:
    """With beta, this is the delta rule."""
    operands = {name: x.get(name) for name in ("q", "k", "v", "beta")}
    return _matrix(problem, restarts, x["scale"], lag=0, g=x.get("log_decay"), **operands)


def _rwkv6(problem: Recurrence, x: Named, restarts: Array | None) -> Model:
    r, k, v = (repeated(x[name], problem.shape[2], 2) for name in "rkv")
    # The definition multiplies k by v first. So a key's size moves to v, lest r · k alone leave the range.
    size = abs(lax.stop_gradient(k)).max(-1, keepdims=True).astype(problem.accumulator)
    size = jnp.where((size > 2.0**24) | ((size > 0) & (size < 2.0**-24)), size.clip(2.0**-126, 2.0**126), 1)
    score = pointwise(lambda r, u, k, inverse: r * (u * (k * inverse)), r, x["u"], k, 1 / size).sum(-1, keepdims=True)
    own = pointwise(lambda scale, score, v, size: scale * (score * (v * size)), x["scale"], score, v, size)
    model = _matrix(problem, restarts, x["scale"], lag=1, q=x["r"], k=x["k"], v=x["v"], g=x["w"])
    return model._replace(finish=lambda out: out + own)


def _rwkv7(problem: Recurrence, x: Named, restarts: Array | None) -> Model:
    return _matrix(problem, restarts, x["scale"], q=x["r"], k=x["k"], v=x["v"], g=x["w"], a=x["a"], b=x["b"])


def _step_size(problem: Recurrence, x: Named) -> Array:
    step = x["dt"] + x["dt_bias"] if "dt_bias" in x else x["dt"]
    return pointwise(jax.nn.softplus, step) if problem.softplus else step


def _gated(out: Array, x: Named) -> Array:
    if "D" in x:
        out += times(x["D"][:, None] if x["D"].ndim < out.ndim - 2 else x["D"], x["x"])
    return pointwise(lambda out, z: out * jax.nn.silu(z), out, x["z"]) if "z" in x else out


def _ssd(problem: Recurrence, x: Named, restarts: Array | None) -> Model:
    step = _step_size(problem, x)
    v, g = times(step[..., None], x["x"]), times(step, base.finite_rates(x["A"]))
    model = _matrix(problem, restarts, jnp.ones((), problem.accumulator), q=x["C"], k=x["B"], v=v, g=g)
    return model._replace(finish=lambda out: _gated(out, x))


def _selective_scan(problem: Recurrence, x: Named, restarts: Array | None) -> Model:
    step, size = _step_size(problem, x), x["A"].shape[1]
    tokens = {name: x[name].reshape(*problem.shape[:2], -1, size) for name in "BC"}
    grouped = (*tokens["B"].shape[:3], -1)
    tokens |= {"dt": step.reshape(grouped), "v": times(step, x["x"]).reshape(grouped)}
    core = Selective(base.finite_rates(x["A"]).reshape(grouped[2], -1, size).mT)
    return Model(core, tokens, lambda out: _gated(out.reshape(problem.shape), x))


def _rwkv4(problem: Recurrence, x: Named, restarts: Array | None) -> Model:
    count = jnp.ones((*problem.shape[:2], 1), problem.accumulator)
    tokens = {"k": x["k"], "v": x["v"], "count": count}
    core = WeightedMean(x["time_first"], base.mean_log_decay(x["time_decay"]))
    one_head = {name: array[:, :, None] for name, array in tokens.items()}
    return Model(core, one_head, lambda out: out[:, :, 0])


MODELS: dict[str, Callable[[Recurrence, Named, Array | None], Model]] = {
    "linear_attention": _linear_attention,
    "delta_rule": _linear_attention,
    "rwkv4": _rwkv4,
    "rwkv6": _rwkv6,
    "rwkv7": _rwkv7,
    "selective_scan": _selective_scan,
    "ssd": _ssd,
}


class CoreRoutine(RecurrenceRoutine):
    @abc.abstractmethod
    def over_core(
        self, problem: Recurrence, config: Config, model: Model, states: Array, packing: Packing | None
    ) -> Pair:
        """Return the core's output, and the last state of each row or sequence."""

    def scan(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        (tokens, weights, states, _, packing), restarts = inputs, inputs.restarts

        def run(tokens: Named, states: Array) -> Pair:
            model = MODELS[problem.model](problem, {**tokens, **weights}, restarts)
            if restarts is not None:
                marks = restarts[..., None, None].astype(problem.accumulator)
                model = model._replace(tokens={**model.tokens, "restart": marks})
            out, states = self.over_core(problem, config, model, states, packing)
            return model.finish(packing.without_unused(out) if packing else out), states

        return run(tokens, states) if restarts is None else faults.contained(run, problem, tokens, states, restarts)
