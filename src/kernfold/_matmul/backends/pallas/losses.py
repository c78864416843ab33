"""Fused linear cross-entropy on Hopper. A tile of logits z = hidden @ w stays in registers, in a GEMM's epilogue.

    loss = logsumexp(z) - z[label]        d_z = softmax(z) - onehot(label)

Only a tile's online-softmax statistics or its gradient are written. For a gradient, the exponentials of the first
`kept` classes are saved in 16 bits, and the others are computed again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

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
from kernfold._matmul.backends.blocks import Columns, dot, filled, read, varying_as
from kernfold._matmul.backends.logits import entropies, finite, times
from kernfold._matmul.backends.pallas.pipeline import TILE_ROWS, Gemm, Tile, in_bands, quotient
from kernfold._matmul.backends.scaling import factors, greatest
from kernfold._matmul.problems.products import Entropies, Head

_COLUMNS, _STAGES = 256, 4
_SHAPE = ROWS, _COLUMNS
# The exponentials are at most 1. In float16 they are kept times this, so that small ones do not underflow.
_KEPT_SCALE = 2.0**15

Finish = Callable[..., Array]
# The exponentials that are kept, and the share of each of their tiles.
Kept = tuple[Array, Array] | None


def _over_logits(
    name: str, site: Site, config: Config, head: Head, by_token: Sequence[Array], finish: Finish, *results: Any
) -> Sequence[Array]:
    """`finish` takes (hopper, the later results, a tile, its logits), and the tile's part of each of `by_token`."""
    (tokens, width), across = head.hidden.shape, pl.cdiv(head.w.shape[1], _COLUMNS)
    down = pl.cdiv(tokens, TILE_ROWS)

    def locate(_: Ref, number: Array) -> Tile:
        row, column = in_bands(number, down, across, config["band"])
        return Tile(None, row * TILE_ROWS, tokens - row * TILE_ROWS, column * _COLUMNS, jnp.int32(0), jnp.int32(width))

    def epilogue(hopper: Hopper, refs: Sequence[Ref], others: Sequence[Ref], tile: Tile) -> Callable[[Array], Array]:
        own = [plgpu.load(ref.at[pl.ds(tile.top, ROWS)], layout=TILE.reduce(1), optimized=False) for ref in refs]
        return lambda logits: finish(hopper, others, tile, logits, *own)

    kernel = Gemm(name, site, _STAGES, _COLUMNS, down * across, locate, epilogue=epilogue)
    padded = [jnp.pad(each, (0, -tokens % ROWS)) for each in by_token]
    found = kernel(aligned(head.hidden), aligned(head.w), padded, *results)
    return jax.tree.map(functools.partial(varying_as, head.w), found)


def _wide(by_token: Array) -> Array:
    return spread(by_token, 0, _SHAPE)


def _exp(hopper: Hopper, tile: Array) -> Array:
    return hopper.math("exp2", _SHAPE, tile * math.log2(math.e))


def forward(site: Site, config: Config, labels: Array, head: Head, saving: bool) -> tuple[Entropies, Kept]:
    tokens, classes = len(labels), head.w.shape[1]
    kept = min(config["kept"], classes) // config["columns"] * config["columns"] * saving
    is_scaled = head.w.dtype == "float16"

    def finish(hopper: Hopper, others: Sequence[Ref], tile: Tile, logits: Array, label: Array) -> Array:
        def store(field: int, value: Array) -> Array:
            others[0][field, quotient(tile.column, _COLUMNS), pl.ds(tile.top, ROWS)] = value
            return value

        store(0, (logits * (1 / classes)).sum(1))
        store(1, jnp.where(hopper.indices(1, tile.column, _SHAPE) == _wide(label), logits, 0).sum(1))
        if classes % _COLUMNS:
            logits = jnp.where(hopper.indices(1, tile.column, _SHAPE) < classes, logits, -jnp.inf)
        terms = _exp(hopper, logits - _wide(floored(store(2, logits.max(1)))))
        store(3, terms.sum(1))
        return terms * _KEPT_SCALE if is_scaled else terms

    by_tile = jax.ShapeDtypeStruct((4, pl.cdiv(classes, _COLUMNS), rounded(tokens, ROWS)), "float32")
    like = jax.ShapeDtypeStruct((tokens, kept), head.w.dtype) if kept else None
    terms, found = _over_logits("softmax", site, config, head, [labels], finish, like, by_tile)
    means, picked, shifts, totals = found[..., :tokens]
    softmax, shares = Softmax(shifts, totals).merged(along(0))
    out = entropies(softmax, labels, picked.sum(0), means.sum(0))
    return out, (terms, shares[: kept // _COLUMNS] / (_KEPT_SCALE if is_scaled else 1)) if kept else None


def backward(
    site: Site, config: Config, labels: Array, head: Head, saved: Kept, out: Entropies, cotangents: Entropies
) -> Head:
    (hidden, w, *_), (shift, log_sum), inverse = head, out[2], None
    if w.dtype == "float16":
        scale, inverse = factors(greatest(functools.reduce(jnp.add, map(jnp.abs, jax.tree.leaves(cotangents)))))
        cotangents = jax.tree.map(lambda by_token: by_token * scale, cotangents)
    d_label, d_uniform, d_normalizer = cotangents
    columns, d_label = Columns(w.shape[1], {**config, "stripes": 1}), jnp.where(labels < 0, 0, d_label)
    factor, d_each = times(d_label + d_uniform + d_normalizer.log_sum, jnp.exp(-log_sum)), d_uniform / w.shape[1]
    # A token that holds NaN still gives NaN through its factor, unless that is 0.
    hidden = finite(hidden)

    def finish(hopper: Hopper, _: Sequence[Ref], tile: Tile, logits: Array, *by_token: Array) -> Array:
        label, shift, factor, d_own, d_each = map(_wide, by_token)
        target = jnp.where(hopper.indices(1, tile.column, _SHAPE) == label, d_own, d_each)
        return jnp.where(factor == 0, 0, factor * _exp(hopper, logits - shift)) - target

    def computed(step: Array, block: Array) -> Array:
        by_token = labels - columns.indices(step)[0, 0], floored(shift), factor, d_label + d_each, d_each
        like = jax.ShapeDtypeStruct((len(hidden), rounded(columns.width, 8)), w.dtype)
        slopes = _over_logits("softmax_slopes", site, config, Head(hidden, block), by_token, finish, like)[0]
        return slopes[:, : columns.width]

    def recalled(step: Array, _: Array) -> Array:
        assert saved is not None
        terms, count = read(saved[0], step * columns.width, columns.width, 1), columns.width // _COLUMNS
        shares = jnp.repeat(times(factor, read(saved[1], step * count, count)).T, _COLUMNS, 1)
        target = jnp.where(columns.indices(step) == labels[:, None], d_label[:, None], 0) + d_each[:, None]
        return (jnp.where(shares == 0, 0, shares * terms) - target).astype(w.dtype)

    def visit(slopes_of: Callable[[Array, Array], Array], totals: Head, step: Array) -> tuple[Head, None]:
        slopes = slopes_of(step, block := columns.read(w, step))
        # A class that an infinite weight masks has slopes of 0.
        is_used = jnp.isfinite(block) & (columns.is_new(step) if columns.span % columns.width else True)
        if inverse is None:
            d_w = jnp.matmul(hidden.T, slopes, precision="highest")
        else:
            d_w = dot("td,tv->dv", hidden, slopes) * inverse[0]
        d_hidden = totals.hidden + dot("tv,dv->td", slopes, jnp.where(is_used, block, 0))
        return Head(d_hidden, columns.write(totals.w, d_w, step)), None

    totals = Head(filled(w, hidden.shape, "float32"), varying_as(w, lax.empty(w.shape, w.dtype)))
    known = saved[0].shape[1] // columns.width if saved else 0
    for slopes_of, steps in (recalled, columns.steps[:known]), (computed, columns.steps[known:]):
        if len(steps):
            totals = lax.scan(functools.partial(visit, slopes_of), totals, steps)[0]
    d_hidden = totals.hidden if inverse is None else totals.hidden * inverse[0]
    return totals._replace(hidden=d_hidden.astype(hidden.dtype))
