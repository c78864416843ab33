"""An expert layer on `xla`: sort the pairs by expert, multiply in groups, and sum each token's rows in order."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import with_pullback
from kernfold._matmul.backends.gating import gated, mistakes
from kernfold._matmul.backends.scaling import in_range
from kernfold._matmul.backends.xla.grouped import Grouped
from kernfold._matmul.problems.experts import Layer, Operands
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product


def _permuted(array: Array, order: Array) -> Array:
    return array.at[order].get(unique_indices=True, mode="promise_in_bounds")


def _sorted_tokens(x: Array, pairs: Array, rows: Array) -> Array:
    """JAX's own gradient would add a token's rows in 16 bits, and on a GPU in no fixed order."""

    def gather(orders: tuple[Array, Array], x: Array) -> Array:
        return x.at[orders[0] // orders[1].shape[1]].get(mode="promise_in_bounds")

    def pullback(orders: tuple[Array, Array], x: Array, _: Array, d_rows: Array) -> Array:
        return _permuted(d_rows, orders[1]).sum(1, dtype=accumulator(x.dtype)).astype(x.dtype)

    return with_pullback(gather, pullback, (pairs, rows), x)


class Experts(Routine):
    choices = Grouped.choices

    def configure(self, problem: Layer, experts: Array, operands: Operands) -> Config:
        return Grouped.tiles(experts.shape[0] * experts.shape[1], operands.groups)

    def run(
        self, problem: Layer, config: Config, experts: Array, operands: Operands, kernels: Routine | None = None
    ) -> Array:
        """Any `kernels` take the products with quantized matrices."""
        x, count, wide = operands.x, operands.groups, accumulator(operands.x.dtype)
        is_used = (experts >= 0) & (experts < count)
        keys = jnp.where(is_used, experts, count).ravel()
        places = lax.iota("int32", keys.shape[0])
        keys, pairs = lax.sort_key_val(keys, places)
        rows = lax.sort_key_val(pairs, places)[1].reshape(experts.shape)
        bounds = jnp.pad(jnp.cumsum(jnp.zeros_like(keys, shape=count + 1).at[keys].add(1)[:-1], dtype="int32"), (1, 0))

        def multiply(product: Product, *arrays: Any) -> Array:
            if kernels and product.storage:
                return kernels.by_default(product, *arrays)
            return Grouped().run(product, config, *arrays)

        def affine(product: Product, left: Array, w: Array | Packed, bias: Array | None) -> Array:
            out = in_range(multiply, product, left, w, bounds).astype(wide)
            if bias is None:
                return out
            # As a product, it has a gradient that is summed in a fixed order.
            ones = jnp.ones_like(left, wide, (left.shape[0], 1))
            return out + multiply(Product(wide), ones, bias.astype(wide)[:, None], bounds)

        first, second = problem.products(x.dtype.name)
        both = affine(first, _sorted_tokens(x, pairs, rows), operands.w_in, operands.bias_in)
        hidden = gated(problem.activation, both, operands.captured, bounds[-1]).astype(x.dtype)
        terms = _permuted(affine(second, hidden, operands.w_out, operands.bias_out), rows)
        total = (jnp.where(is_used, operands.weights, 0).astype(wide)[..., None] * terms).sum(1)
        return (total + mistakes(experts, operands)).astype(problem.dtype)
