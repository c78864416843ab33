"""The oracle: the definition in float64, with JAX's own collectives."""

from __future__ import annotations

from jax import lax

from kernfold._backends.base import Config, Routine
from kernfold._backends.collective_matmul.base import Product, matmul, widened
from kernfold._runtime.arrays import Array


class Reference(Routine):
    def run(self, problem: Product, config: Config, *arrays: Array) -> Array:
        x, w = (each.astype(widened(each.dtype, "float64")) for each in arrays)
        if problem.gathers:
            return matmul(lax.all_gather(x, problem.names, tiled=True), w).astype(arrays[0].dtype)
        return lax.psum_scatter(matmul(x, w), problem.names, tiled=True).astype(arrays[0].dtype)
