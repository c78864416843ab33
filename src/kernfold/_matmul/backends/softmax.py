"""The losses' results, from the online softmax over blocks of a vocabulary."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.softmax import Softmax, along, floored
from kernfold._matmul.backends.blocks import filled
from kernfold._matmul.problems.products import Head, Normalizer

BLOCK = (1, 2)  # the axes of the vocabulary in a block of logits


def over_block(by_token: Array) -> Array:
    return by_token[:, None, None]


def per_token(head: Head, value: float = 0) -> Array:
    return filled(head.hidden, (len(head.hidden),), accumulator(head.hidden.dtype), value)


def empty_softmax(head: Head) -> Softmax:
    return Softmax.of(over_block(per_token(head, -jnp.inf)))


def with_block(softmax: Softmax, logits: Array, is_new: Array) -> tuple[Softmax, Array, Array]:
    return softmax.step(jnp.where(is_new, logits, -jnp.inf), along(BLOCK))


def normalizer_of(softmax: Softmax) -> Normalizer:
    return Normalizer(jnp.where(softmax.total == 0, -jnp.inf, softmax.shift).ravel(), jnp.log(softmax.divisor).ravel())


def entropies(softmax: Softmax, labels: Array, picked: Array, mean: Array) -> tuple[Array, Array, Normalizer]:
    """Return the results of `CrossEntropy`, from the label's logit and the mean of all logits."""
    normalizer = normalizer_of(softmax)
    of_label, uniform = (floored(normalizer.shift) - logit + normalizer.log_sum for logit in (picked, mean))
    return jnp.where(labels < 0, 0, of_label), uniform, normalizer
