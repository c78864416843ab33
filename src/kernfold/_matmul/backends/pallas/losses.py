"""Fused linear cross-entropy on Hopper: the loops that turn the gradient in the logits into those of hidden and w.

d_hidden = d_z @ wᵀ        d_w = hiddenᵀ @ d_z        d_bias = Σ_tokens d_z
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.codegen.triton import constant_lines, kernel_file
from kernfold._core.dispatch.backend import Config, Routine, Site
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.runtime import triton
from kernfold._core.runtime.launch import InPlace, Kernel, Output, Strided
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.blocks import Columns, dot, filled, varying_as
from kernfold._matmul.backends.logits import Pull, finite
from kernfold._matmul.backends.pallas import NARROW_SUMS
from kernfold._matmul.backends.pallas.logit_tiles import COLUMNS, Kept, computed_slopes, softmax
from kernfold._matmul.backends.scaling import factors, greatest
from kernfold._matmul.backends.vocabulary import reduced, with_d_softcap
from kernfold._matmul.problems.products import Entropies, Head, Total

Constants = tuple[Array, Array, Array]  # the labels, which tokens are ignored, and the weight of a loss
Floats = tuple[Head, Array, Array]  # the head, the label smoothing and the z-loss

# What a program of Triton's takes: tiles to recall, the side of one to repair, and numbers to scale in all and at once.
_SIZES = {"COLUMNS": COLUMNS, "TILES": 16, "SIDE": 64, "RUN": 2**16, "STEP": 2**12}


@dataclasses.dataclass(frozen=True)
class _Passes:
    site: Site
    config: Config
    fallback: Routine

    def _launch(self, name: str, programs: int, head: Head, *arguments: Any) -> Array:
        constants = {**_SIZES, "IS_TRANSPOSED": head.is_transposed, "IS_CAPPED": head.softcap is not None}
        kernel = Kernel(kernel_file(__package__, "losses_kernel") + constant_lines(constants), name, programs, 4, 2)
        launch = JaxLauncher(None if self.site.interpret else self.site.architecture)
        return varying_as(head.w, launch(kernel, *arguments)[0])

    def _recalled(self, head: Head, kept: Kept, pull: Pull, start: Array | int, count: int) -> Array:
        """The gradient in so many of the kept logits from `start` on. That in all of them takes their place."""
        (tokens, width), first = kept.gaps.shape, jnp.full(1, start // COLUMNS, "int32")
        arrays = (InPlace(kept.gaps),) if count == width else (Output((tokens, count), head.w.dtype.name), kept.gaps)
        softcap = kept.picked if head.softcap is None else head.softcap[None]
        arguments = arrays, *kept[1:], tuple(pull), softcap, first, tokens, width // 8, count // 8
        return self._launch("recall", tokens * ceil_div(count, COLUMNS * _SIZES["TILES"]), head, *arguments)


class ByClasses(_Passes):
    """The backward pass takes a block of classes at a time. It computes their logits again, unless they were kept."""

    def __call__(self, head: Head, labels: Array, total: Total | None) -> Any:
        def plain(labels: Array, head: Head) -> Entropies:
            return self.fallback.by_default(None, head, labels, None)

        found = with_kernels(plain, self._forward, self._backward, labels, head, self.site.expected)
        return reduced(found, labels, total)

    def _forward(self, labels: Array, head: Head, saving: bool) -> tuple[Entropies, Kept | None]:
        kept = min(self.config["kept"], head.classes) // self.config["columns"] * self.config["columns"]
        return softmax(self.site, self.config, head, labels, kept * (saving and not triton.why_unavailable()))

    def _backward(self, labels: Array, head: Head, kept: Kept | None, out: Entropies, cotangents: Entropies) -> Head:
        w, scaled, inverse = head.w, cotangents, None
        if w.dtype == "float16":
            scale, inverse = factors(greatest(functools.reduce(jnp.add, map(jnp.abs, jax.tree.leaves(cotangents)))))
            scaled = jax.tree.map(lambda by_token: by_token * scale, cotangents)
        columns, of_w = (Columns(head.classes, {**self.config, "stripes": 1}, axis) for axis in (-1, head.class_axis))
        # A token that holds NaN still gives NaN through its factor, unless that is 0.
        pull, hidden = Pull.of(labels, head.classes, out, scaled), finite(head.hidden)

        def restored(total: Array) -> Array:
            return total if inverse is None else total * inverse[0]

        def computed(step: Array, block: Array) -> Array:
            bias = None if head.bias is None else columns.read(head.bias, step)
            part = head._replace(hidden=hidden, w=block.T if head.is_transposed else block, bias=bias)
            own = pull._replace(label=labels - columns.indices(step)[0, 0])
            return computed_slopes(self.site, self.config, part, own)

        def recalled(step: Array, _: Array) -> Array:
            assert kept is not None
            return self._recalled(head, kept, pull, step * columns.width, columns.width)

        def visit(slopes_of: Callable[[Array, Array], Array], totals: Head, step: Array) -> tuple[Head, None]:
            slopes = slopes_of(step, block := of_w.read(w, step))
            # A class that an infinite weight masks has slopes of 0.
            is_used = jnp.isfinite(block) & (columns.is_new(step) if columns.span % columns.width else True)
            d_hidden = totals.hidden + dot("tv,dv->td", slopes, jnp.where(is_used, block, 0))
            d_w = restored(_weight_gradient(head, hidden, slopes, w.dtype if inverse is None else "float32"))
            d_w = of_w.write(totals.w, d_w.T if head.is_transposed else d_w, step)
            d_bias = jax.tree.map(lambda d_bias: columns.write(d_bias, slopes.sum(0, "float32"), step), totals.bias)
            return type(head)(d_hidden, d_w, d_bias), None

        d_w, d_bias = jax.tree.map(lambda each: varying_as(w, lax.empty(each.shape, each.dtype)), head[1:3])
        totals = type(head)(filled(w, hidden.shape, "float32"), d_w, d_bias)
        known = kept.gaps.shape[1] // columns.width if kept else 0
        for slopes_of, steps in (recalled, columns.steps[:known]), (computed, columns.steps[known:]):
            if len(steps):
                totals = lax.scan(functools.partial(visit, slopes_of), totals, steps)[0]
        d_hidden, d_bias = restored(totals.hidden).astype(hidden.dtype), jax.tree.map(restored, totals.bias)
        return with_d_softcap(
            self.fallback, totals._replace(hidden=d_hidden, bias=d_bias), head, labels, None, cotangents
        )


class ByTokens(_Passes):
    """The gradient of a sum is known but for a factor, so the forward pass forms it, a chunk of tokens at a time.

    It keeps all of a chunk's logits. That makes three matmuls, as with stored logits.
    """

    def __call__(self, head: Head, labels: Array, total: Total | None) -> Array:
        def plain(constants: Constants, floats: Floats) -> Array:
            return self.fallback.by_default(None, floats[0], constants[0], Total(*constants[1:], *floats[1:]))

        assert total is not None
        operands = (labels, *total[:2]), (head, *total[2:])
        return with_kernels(plain, self._forward, self._backward, *operands, self.site.expected)

    def _forward(self, constants: Constants, floats: Floats, saving: bool) -> tuple[Array, Floats | None]:
        (labels, ignored, weight), (head, *numbers) = constants, floats
        if not saving:
            found = softmax(self.site, self.config, head, labels, 0)[0]
            return reduced(found, labels, Total(ignored, weight, *numbers)), None
        tokens, rows = len(labels), min(self.config["rows"], len(labels))

        def in_chunks(array: Array, value: int = 0) -> Array:
            padding = [(0, -tokens % rows), *[(0, 0)] * (array.ndim - 1)]
            return jnp.pad(array, padding, constant_values=value).reshape(-1, rows, *array.shape[1:])

        def visit(sums: Any, chunk: tuple[Array, Array, Array]) -> tuple[Any, Array]:
            hidden, labels, ignored = chunk
            found, kept = softmax(self.site, self.config, head._replace(hidden=hidden), labels, head.classes)
            loss, pulled = jax.vjp(lambda x, *y: reduced(x, labels, Total(ignored, weight, *y)), found, *numbers)
            d_found, *d_numbers = pulled(jnp.ones_like(loss))
            assert kept is not None
            pull = Pull.of(labels, head.classes, found, d_found)
            slopes = self._recalled(head, kept, pull, 0, head.classes)
            d_w = _weight_gradient(head, finite(hidden), slopes, sums[1].dtype)
            terms = loss, d_w, None if head.bias is None else slopes.sum(0, "float32"), *d_numbers
            return jax.tree.map(jnp.add, sums, terms), self._hidden_gradient(head, slopes)

        starts = jax.tree.map(
            lambda each: filled(head.w, each.shape, each.dtype), (weight, head.w, head.bias, *numbers)
        )
        if tokens > NARROW_SUMS * rows:
            starts = starts[0], starts[1].astype("float32"), *starts[2:]
        chunks = in_chunks(head.hidden), in_chunks(labels), in_chunks(ignored, True)
        (loss, d_w, d_bias, d_smoothing, d_z_loss), d_hidden = lax.scan(visit, starts, chunks)
        d_head = type(head)(lax.collapse(d_hidden, 0, 2)[:tokens], d_w.astype(head.w.dtype), d_bias)
        return loss, (d_head, d_smoothing, d_z_loss)

    def _hidden_gradient(self, head: Head, slopes: Array) -> Array:
        """A weight that is not finite counts as 0. Clearing w would copy it, so a kernel mends what it has spoiled."""
        found = jnp.matmul(slopes, head.w if head.is_transposed else head.w.T, precision="highest")
        programs = math.prod(ceil_div(length, _SIZES["SIDE"]) for length in found.shape)
        operands = Strided(slopes, 0), Strided(head.w, 0), *found.shape, head.classes
        return self._launch("repair", programs, head, InPlace(found), *operands)

    def _backward(self, constants: Constants, floats: Floats, saved: Floats, _: Array, cotangent: Array) -> Floats:
        d_head, d_smoothing, d_z_loss = jax.tree.map(
            lambda x: jnp.where(cotangent == 0, 0, x * cotangent).astype(x.dtype), saved
        )
        d_w, programs = saved[0].w, ceil_div(saved[0].w.size, _SIZES["RUN"])
        d_w = self._launch("scale", programs, floats[0], InPlace(d_w), cotangent[None], d_w.size // 8)
        total = Total(*constants[1:], *floats[1:])
        d_head = with_d_softcap(self.fallback, d_head._replace(w=d_w), floats[0], constants[0], total, cotangent)
        return d_head, d_smoothing, d_z_loss


def _weight_gradient(head: Head, hidden: Array, slopes: Array, dtype: Any) -> Array:
    """It is laid out as w is."""
    a, b = (slopes, hidden) if head.is_transposed else (hidden, slopes)
    return jnp.matmul(a.T, b, precision="highest") if dtype == hidden.dtype else dot("ta,tb->ab", a, b)
