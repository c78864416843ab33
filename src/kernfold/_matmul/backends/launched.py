"""What the matmul kernels share. A backend gives two kernels, and the gradients are made of them."""

from __future__ import annotations

import abc
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import KernelRoutine
from kernfold._core.jax.pullback import with_kernels
from kernfold._matmul.backends.gating import Gating
from kernfold._matmul.backends.learned_scales import PlainProduct
from kernfold._matmul.backends.scaling import factors, greatest, needs_scaling
from kernfold._matmul.backends.schedule import sizes_of
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product, Routed


class Launched(KernelRoutine):
    """The arrays are x, w and `groups`: their bounds, sizes and offset. Without groups, w is one quantized matrix."""

    fallback: PlainProduct
    takes_raw = True

    @abc.abstractmethod
    def matmul(self, problem: Product, config: Config, x: Any, w: Array | Packed, *groups: Array) -> Array:
        """Each group's rows times its matrix. In an expert layer x is `Routed`, and so are a and b below."""

    @abc.abstractmethod
    def weight_gradient(self, config: Config, a: Any, b: Any, bounds: Array, dtype: str) -> Array:
        """Each group's aᵀ b."""

    def tile_rows(self, config: Config) -> int:
        """The rows of a tile in the table that `Routed` may bring."""
        return config["rows"]

    def gated_matmul(
        self, problem: Product, config: Config, x: Routed, w: Any, gating: Gating, saving: bool
    ) -> tuple[Array, Array | None]:
        """The activation of `matmul`'s result, and if `saving` that result too. w is not quantized."""
        raise AssertionError("Its weights are always quantized.")

    def _joining_items(self, problem: Product, config: Config, x: Array, w: Array | Packed, *groups: Array) -> Array:
        """`matmul`. Under vmap, items that share one quantized matrix are its rows, so that it is read only once."""
        if groups:
            return self.matmul(problem, config, x, w, *groups)

        def alone(x: Array, w: Array | Packed) -> Array:
            return self.matmul(problem, config, x, w)

        def mapped(size: int, is_mapped: Any, x: Array, w: Array | Packed) -> tuple[Array, bool]:
            if any(jax.tree.leaves(is_mapped[1])) or not size:
                return jax.vmap(alone, jax.tree.map(lambda flag: 0 if flag else None, is_mapped))(x, w), True
            rows = x.reshape(-1, x.shape[2])
            out = self._joining_items(problem, self.configure(problem, rows, w), rows, w)
            return out.reshape(*x.shape[:2], -1), True

        product = jax.custom_batching.custom_vmap(alone)
        product.def_vmap(mapped)
        return product(x, w)

    def input_gradient(
        self, problem: Product, config: Config, x: Array, w: Array | Packed, d_out: Array, *groups: Array
    ) -> Array:
        """The gradient of x, which passes straight through any rounding of x."""
        transposed = Product(x.dtype.name, problem.storage, not problem.transpose_w)
        if not needs_scaling(d_out, x.dtype):
            return self._joining_items(transposed, config, d_out.astype(x.dtype), w, *groups)
        factor, inverse = factors(greatest(d_out, 1))
        scaled = (d_out * factor).astype(x.dtype)
        found = self._joining_items(transposed._replace(dtype="float32"), config, scaled, w, *groups)
        return (found * inverse).astype(x.dtype)

    def _d_w(self, problem: Product, config: Config, x: Array, d_out: Array, bounds: Array) -> Array:
        def outer(d_out: Array, dtype: str) -> Array:
            a, b = (d_out.astype(x.dtype), x) if problem.transpose_w else (x, d_out.astype(x.dtype))
            return self.weight_gradient(config, a, b, bounds, dtype)

        if not needs_scaling(d_out, x.dtype):
            return outer(d_out, x.dtype.name)
        row = jnp.arange(x.shape[0])[:, None]
        is_own = (bounds[:-1] <= row) & (row < bounds[1:])
        factor, inverse = factors(greatest(jnp.where(is_own, greatest(d_out, 1), 0), 0))
        found = outer(d_out * jnp.where(is_own, factor, 0).sum(1, keepdims=True), "float32")
        return (found * inverse.reshape(-1, 1, 1)).astype(x.dtype)

    def run(self, problem: Product, config: Config, x: Array, w: Array | Packed, *groups: Array) -> Array:
        if len(groups) == 1:  # A trial of the autotuner has only the bounds.
            groups += sizes_of(groups[0])

        def plain(constants: Any, floats: Any) -> Array:
            return self.fallback.by_default(problem, *(floats + constants)[:3])

        def forward(constants: Any, floats: Any, _saving: bool) -> tuple[Array, None]:
            return self._joining_items(problem, config, *floats, *constants), None

        def backward(constants: Any, floats: Any, _saved: None, _out: Array, d_out: Array) -> tuple[Array, ...]:
            x, w, *groups = floats + constants
            d_x = self.input_gradient(problem, config, x, w, d_out, *groups)
            return (d_x,) if problem.storage else (d_x, self._d_w(problem, config, x, d_out, groups[0]))

        # The kernels take quantized weights for constants.
        constants, floats = ((w, *groups), (x,)) if problem.storage else (groups, (x, w))
        out = with_kernels(plain, forward, backward, constants, floats, self.site.expected)
        return self.fallback.with_scales(problem, out, x, w, *groups[:1])
