"""What is static in a matrix product or a loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from kernfold._matmul.problems.formats import Storage

if TYPE_CHECKING:
    from jax import Array


class Product(NamedTuple):
    dtype: str  # of the result
    storage: Storage | None = None  # if w is quantized
    transpose_w: bool = False


class Head(NamedTuple):
    """The arrays of the logits softcap * tanh(hidden @ w / softcap) / temperature."""

    hidden: Array  # (T, D)
    w: Array  # (D, V)
    softcap: Array | None = None
    temperature: Array | None = None


class Normalizer(NamedTuple):
    """Each token's log Σ exp(logit), in two parts, since a large shift would round the other away.

    The shift counts as a constant, so log_sum has the whole derivative. If every logit is -inf, the shift is too, and
    log_sum is 0.
    """

    shift: Array
    log_sum: Array
