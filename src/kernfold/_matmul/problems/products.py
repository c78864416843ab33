"""What is static in a matrix product or a loss."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from kernfold._core.runtime.launch import Shaped
from kernfold._matmul.problems.formats import Packed, Storage

if TYPE_CHECKING:
    from jax import Array


class Routed(NamedTuple):
    """The rows of an expert layer, as an operand of a grouped GEMM. Its result is undefined past the last group."""

    source: Any
    tokens: Any = None  # With these, row r is source[tokens[r]].
    table: Any = None  # its tiles, if they are already planned

    @classmethod
    def of(cls, rows: Shaped) -> Routed:
        return rows if isinstance(rows, Routed) else cls(rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.source if self.tokens is None else self.tokens).shape[0], self.source.shape[1]

    @property
    def dtype(self) -> Any:
        return self.source.dtype


class Product(NamedTuple):
    dtype: str  # of the result
    storage: Storage | None = None  # if w is quantized
    transpose_w: bool = False
    activations: str | None = None  # the 8-bit format to which x is rounded

    def shape_of(self, w: Shaped | Packed) -> tuple[int, ...]:
        """The shape of the weights, or of those that they decode to."""
        if not isinstance(w, Packed):
            return w.shape
        assert self.storage is not None
        return *w.codes.shape[:-2], self.storage.rows, w.codes.shape[-1]

    def width(self, w: Shaped | Packed) -> int:
        """The columns of the result."""
        return self.shape_of(w)[-2 if self.transpose_w else -1]


class Head(NamedTuple):
    """The arrays of the logits softcap * tanh((hidden @ w + bias) / softcap) / temperature."""

    hidden: Array  # (T, D)
    w: Array  # (D, V)
    bias: Array | None = None  # (V,)
    softcap: Array | None = None
    temperature: Array | None = None

    @property
    def is_transposed(self) -> bool:
        return isinstance(self, TransposedHead)

    @property
    def class_axis(self) -> int:
        return -2 if self.is_transposed else -1

    @property
    def classes(self) -> int:
        return self.w.shape[self.class_axis]


class TransposedHead(Head):
    """Its w is (V, D). A pytree's type is static, where a field would be traced."""


class Total(NamedTuple):
    """What makes one number of the tokens' `Entropies`: the sum of their losses, each times `weight`."""

    ignored: Array  # (T,)
    weight: Array
    smoothing: Array
    z_loss: Array


class Normalizer(NamedTuple):
    """Each token's log Σ exp(logit), in two parts, since a large shift would round the other away.

    The shift counts as a constant, so log_sum has the whole derivative. If every logit is -inf, the shift is too, and
    log_sum is 0.
    """

    shift: Array
    log_sum: Array


# The losses against the label (0 for -1) and against the uniform distribution, and the normalizer.
Entropies = tuple["Array", "Array", Normalizer]
# KL(teacher ‖ student), and the normalizers of the student and the teacher.
Divergences = tuple["Array", Normalizer, Normalizer]
