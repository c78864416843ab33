"""The matmuls and losses from their definitions, densely and in float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import with_pullback
from kernfold._matmul.backends import logits
from kernfold._matmul.backends.activations import on_floats
from kernfold._matmul.backends.collective import Collective, matmul, widened
from kernfold._matmul.backends.gating import mistakes
from kernfold._matmul.backends.learned_scales import without_empty_groups
from kernfold._matmul.backends.packing import dense
from kernfold._matmul.backends.schedule import initial_sum
from kernfold._matmul.backends.vocabulary import reduced
from kernfold._matmul.problems.experts import Layer, Operands
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Divergences, Entropies, Head, Normalizer, Product, Total


def _weights(problem: Product, w: Array | Packed) -> Array:
    exact = dense(w, problem.storage, "float64").astype("float64")
    return exact.mT if problem.transpose_w else exact


class Grouped(Routine):
    def run(self, problem: Product, config: Config, x: Array, w: Array | Packed, bounds: Array) -> Array:
        problem, x = on_floats(problem, x)
        row = jnp.arange(len(x))[:, None]

        def add_group(out: Array, group: tuple[Array, Array, Array]) -> tuple[Array, None]:
            matrix, start, end = group
            inside = (start <= row) & (row < end)
            return out + jnp.where(inside, matmul(jnp.where(inside, x, 0), matrix), 0), None

        w = without_empty_groups(w, bounds) if isinstance(w, Packed) else w
        # A factor of NaN reaches the gradients too.
        one = 1 + initial_sum(bounds)
        x, w = x.astype("float64") * one, _weights(problem, w) * one
        out = lax.scan(add_group, jnp.zeros((len(x), w.shape[2]), "float64"), (w, bounds[:-1], bounds[1:]))[0]
        return (out * one).astype(problem.dtype)


class Experts(Routine):
    def run(self, problem: Layer, config: Config, experts: Array, operands: Operands) -> Array:
        x, weights = operands.x.astype("float64"), operands.weights.astype("float64")
        first, second = problem.products("float64")

        def add_expert(out: Array, own: tuple[Any, ...]) -> tuple[Array, None]:
            # Nothing of an expert that no token has, or of another's token, reaches a gradient.
            is_chosen = experts == own[0]
            w_in, w_out, bias_in, bias_out = jax.tree.map(lambda each: jnp.where(is_chosen.any(), each, 0), own[1:])
            inside = is_chosen.any(1, keepdims=True)
            both = matmul(jnp.where(inside, x, 0), _weights(first, w_in)) + (0 if bias_in is None else bias_in)
            stand_in = jnp.where(inside.any(), both[inside.argmax()], 1)
            hidden = problem.activation(jnp.where(inside, both, stand_in), operands.captured)
            term = matmul(jnp.where(inside, hidden, 0), _weights(second, w_out)) + (0 if bias_out is None else bias_out)
            return out + jnp.where(inside, jnp.where(is_chosen, weights, 0).sum(1, keepdims=True) * term, 0), None

        each = jnp.arange(operands.groups), operands.w_in, operands.w_out, operands.bias_in, operands.bias_out
        return (lax.scan(add_expert, jnp.zeros_like(x), each)[0] + mistakes(experts, operands)).astype(problem.dtype)


class QuantizedMatmul(Routine):
    def run(self, problem: Product, config: Config, x: Array, w: Packed) -> Array:
        problem, x = on_floats(problem, x)
        return matmul(x.astype("float64"), _weights(problem, w)).astype(problem.dtype)


class CollectiveMatmul(Routine):
    def run(self, problem: Collective, config: Config, x: Array, w: Array) -> Array:
        a, b = (each.astype(widened(each.dtype, "float64")) for each in (x, w))
        if problem.gathers:
            return matmul(lax.all_gather(a, problem.names, tiled=True), b).astype(x.dtype)
        return lax.psum_scatter(matmul(a, b), problem.names, tiled=True).astype(x.dtype)


def _log_softmax(head: Head, muted: Array | NDArray[np.bool_]) -> tuple[Array, Normalizer]:
    hidden, w, bias, *numbers = jax.tree.map(lambda array: array.astype("float64"), head)
    found = logits.projected(hidden, (w.T if head.is_transposed else w)[:, None])[:, 0]
    found = logits.shaped(jnp.where(muted[:, None], 0, found if bias is None else found + bias), *numbers)
    top = lax.stop_gradient(found.max(1))
    is_empty, shift = top == -jnp.inf, top.astype(jnp.promote_types(head.hidden.dtype, "float32"))
    found -= jnp.where(is_empty, 0, top)[:, None]
    log_sum = jnp.log(jnp.where(is_empty, 1, jnp.exp(found).sum(1)))
    return found - log_sum[:, None], Normalizer(shift, jnp.where(jnp.isinf(shift), 0, top - shift) + log_sum)


def _loss(definition: Callable[..., Any], labels: Array | None, heads: Sequence[Head]) -> Any:
    """`definition(labels, *each head's log_softmax)`. Its gradient is JAX's own, without the muted tokens."""

    def in_float64(labels: Array | None, heads: Sequence[Head], muted: Array | NDArray[np.bool_]) -> Any:
        results = definition(labels, *(_log_softmax(head, muted) for head in heads))
        return jax.tree.map(lambda array: array.astype(accumulator(heads[0].hidden.dtype)), results)

    def pullback(labels: Array | None, heads: Sequence[Head], out: Any, cotangents: Any) -> Any:
        muted = logits.is_muted([each.log_sum for each in out if isinstance(each, Normalizer)], cotangents)
        return jax.vjp(lambda heads: in_float64(labels, heads, muted), heads)[1](cotangents)[0]

    forward = functools.partial(in_float64, muted=np.zeros(len(heads[0].hidden), bool))
    return with_pullback(forward, pullback, labels, heads)


class CrossEntropy(Routine):
    def run(self, problem: None, config: Config, head: Head, labels: Array, total: Total | None) -> Any:
        def definition(labels: Array, model: tuple[Array, Normalizer]) -> Entropies:
            log_p, normalizer = model
            is_label = labels[:, None] == jnp.arange(log_p.shape[1])
            return jnp.where(is_label, -log_p, 0).sum(1), -log_p.mean(1), normalizer

        return reduced(_loss(definition, labels, [head]), labels, total)


class Divergence(Routine):
    def run(self, problem: None, config: Config, *heads: Head) -> Divergences:
        def definition(_: None, *models: tuple[Array, Normalizer]) -> Divergences:
            (log_q, student), (log_p, teacher) = models
            p = jnp.exp(log_p)
            return logits.weighted(p, jnp.where(p == 0, 0, log_p - log_q)).sum(1), student, teacher

        return _loss(definition, None, heads)
