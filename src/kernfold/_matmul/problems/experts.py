"""An expert layer: what is static in it, and its arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kernfold._matmul.problems.formats import Packed, Storage
from kernfold._matmul.problems.products import Product

if TYPE_CHECKING:
    from jax import Array

    from kernfold._matmul.problems.activation import Activation

# A pair with this expert is skipped. Any other number that names no expert makes its token NaN.
SKIPPED = -1


class Layer(NamedTuple):
    dtype: str  # of the result
    activation: Activation
    storage_in: Storage | None
    storage_out: Storage | None
    transpose_w: bool

    def products(self, dtype: str) -> tuple[Product, Product]:
        """Those with w_in and with w_out, for x of this dtype."""
        return Product(dtype, self.storage_in, self.transpose_w), Product(dtype, self.storage_out, self.transpose_w)


class Operands(NamedTuple):
    """All the arrays but the experts' numbers. Those matrices that are not quantized have the dtype of x."""

    x: Array  # (T, D)
    w_in: Array | Packed  # (E, D, 2F)
    w_out: Array | Packed  # (E, F, D)
    weights: Array  # (T, k)
    bias_in: Array | None  # (E, 2F)
    bias_out: Array | None  # (E, D)
    captured: Sequence[Array]  # by the activation

    @property
    def groups(self) -> int:
        """The number of experts."""
        return (self.w_in.codes if isinstance(self.w_in, Packed) else self.w_in).shape[0]
