"""The cross-entropy's two kernels on Hopper. A tile of logits stays in registers, in a GEMM's epilogue.

    z = softcap · tanh((hidden @ w + bias) / softcap)        d_z = softmax(z) - onehot(label)

One writes a tile's online-softmax statistics, and can keep its logits in 16 bits. The other writes their gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import ROWS, TILE, Ref, spread
from kernfold._core.hopper.pipeline import aligned, rounded
from kernfold._core.jax.softmax import Softmax, along, floored
from kernfold._matmul.backends.blocks import varying_as
from kernfold._matmul.backends.logits import Pull, entropies
from kernfold._matmul.backends.pallas.pipeline import TILE_ROWS, Gemm, Tile, in_bands, quotient
from kernfold._matmul.problems.products import Entropies, Head

COLUMNS, _STAGES = 256, 4
_SHAPE = ROWS, COLUMNS


class Kept(NamedTuple):
    """The logits of the first classes. float16 is most precise for those near their tile's greatest, which matter."""

    # (T, classes), each logit less that greatest, times `_stretch`. The bits have w's dtype, as their gradient will.
    gaps: Array
    greatest: Array  # (tiles, T)
    picked: Array  # (T,), the label's logit


def _stretch(softcap: Array) -> Array:
    """Under a small softcap, the gaps would underflow."""
    return jnp.maximum(1 / softcap, 1)


def _wide(by_token: Array) -> Array:
    return spread(by_token, 0, _SHAPE)


def _exp(hopper: Hopper, tile: Array) -> Array:
    return hopper.math("exp2", _SHAPE, tile * math.log2(math.e))


def _over_logits(
    name: str, site: Site, config: Config, head: Head, by_token: Any, finish: Callable[..., Array], *results: Any
) -> Sequence[Array]:
    """`finish` takes hopper, the later results, a tile, its logits, their tanh or None, and its part of `by_token`."""
    (tokens, width), across = head.hidden.shape, pl.cdiv(head.classes, COLUMNS)
    down = pl.cdiv(tokens, TILE_ROWS)

    def locate(_: Any, number: Array) -> Tile:
        row, column = in_bands(number, down, across, config["band"])
        return Tile(None, row * TILE_ROWS, tokens - row * TILE_ROWS, column * COLUMNS, jnp.int32(0), jnp.int32(width))

    def epilogue(hopper: Hopper, table: Any, others: Sequence[Ref], tile: Tile) -> Callable[[Array], Array]:
        def of_rows(ref: Ref) -> Array:
            return plgpu.load(ref.at[pl.ds(tile.top, ROWS)], layout=TILE.reduce(1), optimized=False)

        (own, cap), bias = jax.tree.map(of_rows, table[:2]), table[2]

        def finished(logits: Array) -> Array:
            if bias is not None:
                part = plgpu.load(bias.at[pl.ds(tile.column, COLUMNS)], layout=TILE.reduce(0), optimized=False)
                logits += spread(part, 1, _SHAPE)
            # The hardware's own tanh has only 11 bits.
            tanh = None if cap is None else jnp.tanh(logits * _wide(cap[1]))
            return finish(hopper, others, tile, logits if tanh is None else tanh * _wide(cap[0]), tanh, own)

        return finished

    kernel = Gemm(
        name, site, _STAGES, COLUMNS, down * across, locate, transpose_right=head.is_transposed, epilogue=epilogue
    )
    cap = None if head.softcap is None else (head.softcap, 1 / head.softcap)
    rows = jax.tree.map(lambda each: jnp.pad(jnp.broadcast_to(each, tokens), (0, -tokens % ROWS)), [by_token, cap])
    bias = None if head.bias is None else jnp.pad(head.bias, (0, -head.classes % COLUMNS))
    found = kernel(aligned(head.hidden), aligned(head.w), [*rows, bias], *results)
    return jax.tree.map(functools.partial(varying_as, head.w), found)


def softmax(site: Site, config: Config, head: Head, labels: Array, kept: int) -> tuple[Entropies, Kept | None]:
    """It keeps the logits of so many classes, a multiple of 8."""
    tokens, classes = len(labels), head.classes

    def finish(hopper: Hopper, others: Sequence[Ref], tile: Tile, logits: Array, _: Any, own: Any) -> Array:
        def store(field: int, value: Array) -> Array:
            others[0][field, quotient(tile.column, COLUMNS), pl.ds(tile.top, ROWS)] = value
            return value

        label, stretch = jax.tree.map(_wide, own)
        store(0, hopper.thread_sums(logits * (1 / classes)).sum(1))
        store(1, hopper.thread_sums(jnp.where(hopper.indices(1, tile.column, _SHAPE) == label, logits, 0)).sum(1))
        if classes % COLUMNS:
            logits = jnp.where(hopper.indices(1, tile.column, _SHAPE) < classes, logits, -jnp.inf)
        gaps = logits - _wide(floored(store(2, logits.max(1))))
        store(3, hopper.thread_sums(_exp(hopper, gaps)).sum(1))
        return lax.bitcast_convert_type((gaps if stretch is None else gaps * stretch).astype("float16"), head.w.dtype)

    by_tile = jax.ShapeDtypeStruct((4, pl.cdiv(classes, COLUMNS), rounded(tokens, ROWS)), "float32")
    like = jax.ShapeDtypeStruct((tokens, kept), head.w.dtype) if kept else None
    by_token = labels, jax.tree.map(_stretch, head.softcap)
    gaps, found = _over_logits("softmax", site, config, head, by_token, finish, like, by_tile)
    means, picked, shifts, totals = found[..., :tokens]
    out = entropies(Softmax(shifts, totals).merged(along(0))[0], labels, picked.sum(0), means.sum(0))
    return out, Kept(gaps, floored(shifts[: pl.cdiv(kept, COLUMNS)]), picked.sum(0)) if kept else None


def computed_slopes(site: Site, config: Config, head: Head, pull: Pull) -> Array:
    """The gradient in hidden @ w, for which that is computed again."""

    def finish(hopper: Hopper, _: Any, tile: Tile, logits: Array, tanh: Array | None, own: Pull) -> Array:
        own = jax.tree.map(_wide, own)
        target = jnp.where(hopper.indices(1, tile.column, _SHAPE) == own.label, own.d_own, own.d_each)
        # A token with no cotangent gets 0, whatever its logits are.
        d_z = jnp.where(own.factor == 0, 0, own.factor * _exp(hopper, logits - own.shift)) - target
        return d_z if tanh is None else jnp.where(d_z == 0, 0, d_z * ((1 - tanh) * (1 + tanh)))

    like = jax.ShapeDtypeStruct((len(head.hidden), rounded(head.classes, 8)), head.w.dtype)
    return _over_logits("softmax_slopes", site, config, head, pull, finish, like)[0][:, : head.classes]
