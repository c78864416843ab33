"""The oracle: the definition in float64, with JAX's own collectives."""

from __future__ import annotations

from jax import Array, lax

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._matmul.backends.collective import Product, matmul, widened


class Reference(Routine):
    def run(self, problem: Product, config: Config, *arrays: Array) -> Array:
        x, w = (each.astype(widened(each.dtype, "float64")) for each in arrays)
        if problem.gathers:
            return matmul(lax.all_gather(x, problem.names, tiled=True), w).astype(arrays[0].dtype)
        return lax.psum_scatter(matmul(x, w), problem.names, tiled=True).astype(arrays[0].dtype)
