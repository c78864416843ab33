"""The online softmax over blocks of a vocabulary."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from kernfold._core.jax.dots import accumulator
from kernfold._core.runtime.arrays import Array
from kernfold._matmul.backends.blocks import filled
from kernfold._matmul.problems.products import Head, Normalizer

BLOCK = (1, 2)  # the axes of the vocabulary in a block of logits


def over_block(by_token: Array) -> Array:
    return by_token[:, None, None]


def floored(shift: Array) -> Array:
    """What is subtracted from the logits. If all of them are -inf, it must leave them so."""
    return jnp.maximum(shift, jnp.finfo(shift.dtype).min)


def per_token(head: Head, value: float = 0) -> Array:
    return filled(head.hidden, (len(head.hidden),), accumulator(head.hidden.dtype), value)


class Softmax(NamedTuple):
    """Σ exp(logit - shift) so far, where shift is the greatest logit."""

    shift: Array
    total: Array

    @classmethod
    def empty(cls, head: Head) -> Softmax:
        return cls(per_token(head, -jnp.inf), per_token(head))

    def with_block(self, logits: Array, is_new: Array) -> tuple[Softmax, Array, Array]:
        """The next state, the factor by which earlier terms shrink, and the block's terms."""
        shift = lax.stop_gradient(jnp.maximum(self.shift, logits.max(BLOCK)))
        factor = jnp.exp(self.shift - floored(shift))
        terms = jnp.where(is_new, jnp.exp(logits - over_block(floored(shift))), 0)
        return Softmax(shift, factor * self.total + terms.sum(BLOCK)), factor, terms

    @property
    def divisor(self) -> Array:
        return jnp.where(self.total == 0, 1, self.total)

    def finished(self) -> Normalizer:
        return Normalizer(self.shift, jnp.log(self.divisor))

    def entropies(self, labels: Array, picked: Array, mean: Array) -> tuple[Array, Array, Normalizer]:
        """The results of `CrossEntropy`, from the label's logit and the mean of all."""
        normalizer, shift = self.finished(), floored(self.shift)
        of_label, uniform = (shift - logit + normalizer.log_sum for logit in (picked, mean))
        return jnp.where(labels < 0, 0, of_label), uniform, normalizer
