"""A small call of an operation on JAX arrays, whose results and gradients are compared with the reference's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.dispatch import first_use
from kernfold._core.dispatch.backend import Site
from kernfold._core.dispatch.op import Op, Probe
from kernfold._core.dispatch.operations import OPERATIONS
from kernfold._core.errors import UnsupportedError
from kernfold._core.options import options
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.runtime.devices import TensorDevice, jax_device, traced_for

# This length fills no tile, and every kernel takes this width.
TOKENS, WIDTH = 300, 128
# In the Euclidean norm. Kernels in bfloat16 stay under a third of it.
_TOLERANCE = 0.03


class JaxProbe(NamedTuple):
    # Takes the operation, and then an array of normal values in bfloat16 for each shape.
    call: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    has_gradient: bool = True
    otherwise: Probe | None = None  # for a backend that refuses this call

    def discrepancy(self, op: Op[Any], name: str, site: Site) -> str | None:
        def compare(device: Any) -> str | None:
            try:
                found = self._results(op.name, name, device, site.interpret)
            except UnsupportedError:
                raise first_use.NoCheckError from None
            # A TPU has no float64, and JAX may have been told to leave the CPU out.
            host = TensorDevice("cpu", runner=device.runner) if isinstance(device, TensorDevice) else jax_device("cpu")
            pairs = zip(found, self._results(op.name, "reference" if host else "xla", host or device), strict=True)
            wrong = sum(not np.linalg.norm(each - right) <= _TOLERANCE * np.linalg.norm(right) for each, right in pairs)
            return f"{wrong} of {len(found)} arrays differ from the reference" if wrong else None

        try:
            return on_device(site.platform, compare)
        except first_use.NoCheckError:
            if self.otherwise is None:
                raise
        return self.otherwise.discrepancy(op, name, site)

    def _results(self, operation: str, name: str, device: Any, interpret: bool = False) -> list[NumpyArray]:
        rng = np.random.default_rng(0)

        def call(*arrays: Array) -> Any:
            return self.call(OPERATIONS[operation], *arrays)

        def with_gradients(*arrays: Array) -> Any:
            out, pull = jax.vjp(call, *arrays)
            return out, pull(jax.tree.map(lambda each: rng.standard_normal(each.shape).astype(each.dtype), out))

        arrays = [rng.standard_normal(shape).astype(jnp.bfloat16) for shape in self.shapes]
        usual = options(backend=name, interpret=interpret, tune=False)
        function = with_gradients if self.has_gradient else call
        if isinstance(device, TensorDevice):
            with usual:
                return [np.asarray(each, "float64") for each in device.runner(device, function, arrays, False)()]
        with usual, jax.default_device(device), jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
            found = jax.jit(function)(*arrays)
        return [np.asarray(each, "float64") for each in jax.tree.leaves(found)]


def unit(vectors: Array) -> Array:
    """Normal vectors of a probe's width, scaled to a length of about 1."""
    return vectors / WIDTH**0.5


def on_device(platform: str, check: Callable[[Any], str | None]) -> str | None:
    """The cause that `check(device)` gives. A program may be lowered for a platform that is not here to be checked."""
    device = traced_for() or jax_device(platform)
    return first_use.on_own_thread(lambda: check(device)) if device else None
