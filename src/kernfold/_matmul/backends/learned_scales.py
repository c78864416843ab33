"""The derivative of a product in the scales and zero points of its quantized weights."""

from __future__ import annotations

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from kernfold._core.dispatch.backend import Routine
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.promotion import usual_promotion
from kernfold._matmul.backends.activations import on_floats
from kernfold._matmul.backends.packing import decode
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product


def without_empty_groups(w: Packed, bounds: Array) -> Packed:
    """Their scales may be NaN, which a cotangent of 0 would not clear. Bounds of -1 say nothing of which are empty."""
    is_empty = ((jnp.diff(bounds) == 0) & (bounds[0] >= 0))[:, None, None]
    return Packed(w.codes, *jax.tree.map(lambda array: jnp.where(is_empty, 0, array), w[1:]))


class PlainProduct(Routine):
    """A matmul in plain JAX, whose weights may be quantized."""

    @abc.abstractmethod
    def of_decoded(self, problem: Product, x: Array, w: Array, *bounds: Array) -> Array:
        """The product with weights that are already decoded, in the dtype of x."""

    def with_scales(self, problem: Product, out: Array, x: Array, w: Array | Packed, *bounds: Array) -> Array:
        """`out`, which took any quantized w for a constant, with a derivative in its scales and zero points too.

        That decodes all the weights, so it is traced only if JAX asks for it.
        """
        if (storage := problem.storage) is None:
            return out

        @jax.custom_jvp
        def same(out: Array, *_: Any) -> Array:
            return out

        @usual_promotion()
        def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
            (out, x, w, *bounds), (d_out, _, d_w, *_) = primals, tangents
            if isinstance(d_out, SymbolicZero):
                d_out = jnp.zeros_like(out)
            wide, x = accumulator(x.dtype), on_floats(problem, x)[1]

            def product(arrays: dict[str, Array]) -> Array:
                packed = without_empty_groups(w._replace(**arrays), *bounds) if bounds else w._replace(**arrays)
                return self.of_decoded(problem, x.astype(wide), decode(packed, storage._replace(dtype=wide)), *bounds)

            moving = {
                name: change
                for name, change in d_w._asdict().items()
                if change is not None and not isinstance(change, SymbolicZero) and change.dtype != jax.dtypes.float0
            }
            if moving:
                arrays = {name: getattr(w, name) for name in moving}
                d_out += jax.jvp(product, (arrays,), (moving,))[1].astype(out.dtype)
            return same(*primals), d_out

        same.defjvp(rule, symbolic_zeros=True)
        return same(out, x, w, *bounds)
