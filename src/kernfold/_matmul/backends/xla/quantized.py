"""Weight-only quantized matmul on `xla`: x @ decode(w), which decodes a few columns at a time."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import with_pullback
from kernfold._core.runtime.devices import jax_platform
from kernfold._matmul.backends.activations import on_floats
from kernfold._matmul.backends.blocks import COLUMN_CHOICES, Columns, dot, filled, stripes_of
from kernfold._matmul.backends.learned_scales import PlainProduct
from kernfold._matmul.backends.packing import decode
from kernfold._matmul.backends.scaling import narrowed_dot
from kernfold._matmul.problems.formats import Packed, Storage
from kernfold._matmul.problems.products import Product


def _block(storage: Storage, columns: Columns, w: Packed, step: Array) -> Array:
    """Decode a step's columns, (K, stripes, width). Each stripe is decoded as a matrix of its own."""
    of_columns = w._replace(group_index=None, places=None)
    parts = jax.tree.map(lambda array: columns.read(columns.striped(array), step), of_columns)
    return jax.vmap(lambda part: decode(part._replace(group_index=w.group_index, places=w.places), storage), 1, 1)(
        parts
    )


class QuantizedMatmul(PlainProduct):
    choices = COLUMN_CHOICES

    def configure(self, problem: Product, x: Array, w: Packed) -> Config:
        # A block should stay in a CPU's cache, unless many rows share it. An accelerator wants few, large steps.
        weights = 2**25 if jax_platform() != "cpu" else 2**18 if x.shape[0] < 32 else 2**21
        return {"columns": min(max(weights // x.shape[1] // 64, 1) * 64, 2**20), "stripes": stripes_of(w.codes)}

    def run(self, problem: Product, config: Config, x: Array, w: Packed) -> Array:
        problem, x = on_floats(problem, x)
        length, storage = w.codes.shape[1], problem.storage
        assert storage is not None

        def matmul(w: Packed, x: Array) -> Array:
            columns = Columns(length, config)

            def visit(out: Array, step: Array) -> tuple[Array, None]:
                block = _block(storage, columns, w, step).astype(x.dtype)
                return columns.write(out, dot("mk,ksn->msn", x, block), step), None

            out = columns.striped(filled(x, (x.shape[0], length), problem.dtype))
            return columns.joined(lax.scan(visit, out, columns.steps)[0])

        def pullback(w: Packed, x: Array, _: Array, d_out: Array) -> Array:
            columns = Columns(length, config)

            def visit(total: Array, step: Array) -> tuple[Array, None]:
                part = jnp.where(columns.is_new(step), columns.read(columns.striped(d_out), step), 0)
                block = _block(storage, columns, w, step).astype(x.dtype)
                return total + narrowed_dot("msn,ksn->mk", part, block, (1, 2)), None

            return lax.scan(visit, filled(x, x.shape, accumulator(x.dtype)), columns.steps)[0].astype(x.dtype)

        return self.with_scales(problem, with_pullback(matmul, pullback, w, x), x, w)

    def of_decoded(self, problem: Product, x: Array, w: Array, *bounds: Array) -> Array:
        return dot("mk,kn->mn", x, w)
