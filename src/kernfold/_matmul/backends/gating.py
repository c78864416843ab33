"""The step between an expert layer's two products, and its gradient: in kernels if it is a formula, else in JAX."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.codegen.triton import PRELUDE, Function, constant_lines, kernel_file, padded
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.launch import Kernel, Launcher, Output
from kernfold._core.sizes import ceil_div
from kernfold._matmul.problems.activation import Activation
from kernfold._matmul.problems.experts import SKIPPED, Operands


def gated(activation: Activation, both: Array, captured: Sequence[Array], used: Array) -> Array:
    """The activation of the first `used` rows. The others repeat the first, so that they add no NaN to a gradient."""
    is_used = jnp.arange(both.shape[0])[:, None] < used
    return activation(jnp.where(is_used, both, jnp.where(used > 0, both[:1], 1)), captured)


def mistakes(experts: Array, operands: Operands) -> Array:
    """NaN for a token that names an unknown expert, as are the gradients in it and in that weight. Otherwise 0."""
    is_wrong = (experts < SKIPPED) | (experts >= operands.groups)
    factor = jnp.where(is_wrong, operands.weights * jnp.where(is_wrong, jnp.nan, 0), 0).sum(1, keepdims=True)
    return jnp.where(is_wrong.any(1, keepdims=True), operands.x, 0) * factor


class Gating(NamedTuple):
    """An activation with its arrays. `both` is the first product's result, (rows, 2F), without the bias."""

    activation: Activation
    bias: Array | None
    captured: Sequence[Array]
    groups: int  # one for each expert

    @property
    def tables(self) -> tuple[Array | None, Array | None]:
        """The bias, and a row for each captured array."""
        width = self.activation.width
        rows = [jnp.broadcast_to(each.astype("float32").ravel(), width) for each in self.captured]
        return self.bias, jnp.stack(rows) if rows else None

    @property
    def arguments(self) -> tuple[Array | int, ...]:
        """The tables, for a Triton kernel. An absent array is never read, so 0 stands in for it."""
        return tuple(0 if each is None else each for each in self.tables)

    def source(self, with_slopes: bool = False) -> str:
        """The text of the Triton kernels, and of the functions that a product's epilogue calls."""
        formula, slopes = self.activation.formula, self.activation.with_slopes if with_slopes else None
        assert formula is not None
        text = PRELUDE + kernel_file(__package__, "gating_kernels") + _printed("activation(gate, up", [formula])
        text += _printed("with_slopes(cotangent, gate, up", slopes) if slopes else ""
        constants = {"HALF": self.activation.width, "BLOCK": self._block, "EXPERTS": self.groups, "SKIPPED": SKIPPED}
        return text + constant_lines(constants | {"HAS_BIAS": self.bias is not None, "CAPTURED": len(self.captured)})

    @property
    def _block(self) -> int:
        return min(padded(self.activation.width, 128), 1024)

    def _kernel(self, name: str, programs: int) -> Kernel:
        return Kernel(self.source(name == "pull_back"), name, programs, max(self._block // 256, 1), 1)

    def _in_jax(self, both: Array, captured: Sequence[Array], experts: Array, pairs: Array) -> Array:
        expert = experts.ravel()[pairs]
        both = both if self.bias is None else both + self.bias[expert.clip(0, self.groups - 1)]
        return gated(self.activation, both, captured, ((expert >= 0) & (expert < self.groups)).sum())

    def apply(self, launch: Launcher[Array], both: Array, experts: Array, pairs: Array) -> Array:
        if self.activation.formula is None:
            return self._in_jax(both.astype("float32"), self.captured, experts, pairs).astype(both.dtype)
        rows, width = both.shape[0], self.activation.width
        kernel = self._kernel("activate", rows * ceil_div(width, self._block))
        return launch(kernel, both, self.arguments, experts, pairs, Output((rows, width), both.dtype.name))[0]

    def pull_back(
        self, launch: Launcher[Array], both: Array, experts: Array, pairs: Array, weights: Array, d_hidden: Array
    ) -> tuple[Array, Array, Array, Sequence[Array]]:
        """Return the gradient in `both`, the result times its weights, and the gradients in those and in `captured`."""
        arrays = both, experts, pairs, weights, d_hidden
        if self.activation.with_slopes is None:
            return self._pull_back_in_jax(*arrays)
        outputs = Output.like(both), Output.like(d_hidden), Output(weights.shape, "float32")
        kernel = self._kernel("pull_back", both.shape[0])
        d_both, weighted, d_weights = launch(kernel, both, self.arguments, *arrays[1:], *outputs)
        # This second pass is dead code unless a captured array needs a gradient.
        return d_both, weighted, d_weights, self._pull_back_in_jax(*arrays)[3] if self.captured else []

    def _pull_back_in_jax(
        self, both: Array, experts: Array, pairs: Array, weights: Array, d_hidden: Array
    ) -> tuple[Array, Array, Array, Sequence[Array]]:
        is_used = (experts >= 0) & (experts < self.groups)
        weight = jnp.where(is_used, weights, 0).astype("float32").ravel()[pairs, None]
        change = jnp.where(is_used.ravel()[pairs, None], d_hidden, 0).astype("float32")
        function = functools.partial(self._in_jax, experts=experts, pairs=pairs)
        hidden, pull = jax.vjp(function, both.astype("float32"), self.captured)
        d_both, d_captured = pull(change * weight)
        d_weights = jnp.zeros_like(weight[:, 0]).at[pairs].set((change * hidden).sum(1), unique_indices=True)
        d_weights = jnp.where(is_used, d_weights.reshape(weights.shape), jnp.where(experts == SKIPPED, 0, jnp.nan))
        return d_both.astype(both.dtype), (hidden * weight).astype(both.dtype), d_weights, d_captured


def _printed(head: str, roots: Sequence[Node]) -> str:
    function = Function(f"{head}, captured)", {}, lambda *_: "")
    function.add(f"return {', '.join(map(function.value, roots))}")
    return str(function)
