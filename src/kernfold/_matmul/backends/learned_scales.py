"""The derivative of a product in the scales and zero points of its quantized weights."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from kernfold._core.dispatch.backend import Routine
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.promotion import usual_promotion
from kernfold._matmul.backends.packing import decode
from kernfold._matmul.problems.formats import Packed, Storage
from kernfold._matmul.problems.products import Product


def without_empty_groups(w: Packed, bounds: Array) -> Packed:
    """Their scales may be NaN, which a cotangent of 0 would not clear. Bounds of -1 say nothing of which are empty."""
    is_empty = ((jnp.diff(bounds) == 0) & (bounds[0] >= 0))[:, None, None]
    cleared = jax.tree.map(lambda array: jnp.where(is_empty, 0, array), w._replace(codes=None))
    return cleared._replace(codes=w.codes)


def with_learned_scales(
    out: Array, dense: Callable[..., Array], storage: Storage, x: Array, w: Packed, *bounds: Array
) -> Array:
    """`out`, which took w for a constant, with the derivative in w of `dense(x, decoded weights, *bounds)`.

    That decodes all the weights, so it is traced only if JAX asks for it.
    """

    @jax.custom_jvp
    def same(out: Array, *_: Any) -> Array:
        return out

    @usual_promotion()
    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        (out, x, w, *bounds), (d_out, _, d_w, *_) = primals, tangents
        if isinstance(d_out, SymbolicZero):
            d_out = jnp.zeros_like(out)
        wide = accumulator(x.dtype)

        def product(arrays: dict[str, Array]) -> Array:
            packed = without_empty_groups(w._replace(**arrays), *bounds) if bounds else w._replace(**arrays)
            return dense(x.astype(wide), decode(packed, storage._replace(dtype=wide)), *bounds)

        moving = {
            name: change
            for name, change in d_w._asdict().items()
            if change is not None and not isinstance(change, SymbolicZero) and change.dtype != jax.dtypes.float0
        }
        if moving:
            d_out += jax.jvp(product, ({name: getattr(w, name) for name in moving},), (moving,))[1].astype(out.dtype)
        return same(*primals), d_out

    same.defjvp(rule, symbolic_zeros=True)
    return same(out, x, w, *bounds)


class PlainProduct(Routine):
    @abc.abstractmethod
    def with_scales(self, problem: Product, out: Array, *arrays: Any) -> Array:
        """The product `out`, with a derivative in the scales and zero points too."""
