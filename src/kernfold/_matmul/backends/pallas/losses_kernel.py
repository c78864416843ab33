"""The cross-entropy's small kernels, in Triton's language. This file is not imported: `losses.py` adds constants."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def slope(gap, top, shift, factor, target, inverse_cap):
    """A token with no cotangent gets 0, whatever its logits are."""
    d_z = tl.where(factor == 0, 0, factor * tl.exp(gap + (top - shift))) - target
    if IS_CAPPED:
        tanh = (gap + top) * inverse_cap
        d_z *= tl.where(tl.abs(tanh) < 1, 1 - tanh * tanh, 0)
    return d_z


@jit
def recall(arrays, greatest, picked, pull, softcap, first_tile, tokens, kept_eights, eights):
    """The gradient in some tiles of hidden @ w, into the first of `arrays`, from the gaps in the last.

    Widths come in eights, which shows that rows are aligned.
    """
    across = (eights * 8 + TILES * COLUMNS - 1) // (TILES * COLUMNS)
    token, tile = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * TILES + tl.arange(0, TILES)
    own, within = tl.load(first_tile) + tile[:, None], tl.arange(0, COLUMNS)[None, :]
    is_inside = tile[:, None] * COLUMNS + within < eights * 8
    gaps = tl.load(arrays[len(arrays) - 1] + token * kept_eights * 8 + (own * COLUMNS + within), is_inside, 0)
    gaps = gaps.to(tl.float16, bitcast=True).to(tl.float32)
    top = tl.load(greatest + own * tokens + token, tile[:, None] * COLUMNS < eights * 8, 0)
    shift, factor, picked = tl.load(pull[1] + token), tl.load(pull[2] + token), tl.load(picked + token)
    unit, inverse = 1.0, 0.0
    if IS_CAPPED:
        unit, inverse = tl.minimum(tl.load(softcap), 1), 1 / tl.load(softcap)
    d_z = slope(gaps * unit, top, shift, factor, tl.load(pull[4] + token), inverse)
    # The label's slope is the greatest, so it comes from a logit that was not rounded.
    of_label = slope(0.0, picked, shift, factor, tl.load(pull[3] + token), inverse)
    d_z = tl.where(within == tl.load(pull[0] + token) - own * COLUMNS, of_label, d_z)
    out = arrays[0] + token * eights * 8 + (tile[:, None] * COLUMNS + within)
    tl.store(out, d_z.to(out.dtype.element_ty), is_inside)


@jit
def repair(out, slopes, w, tokens, width, classes):
    """A class that an infinite weight masks has slopes of 0, so out = slopes @ wᵀ holds NaN.

    A program leaves at once if its tile is finite, and otherwise computes it again without such weights.
    """
    across, side = (width + SIDE - 1) // SIDE, tl.arange(0, SIDE).to(tl.int64)
    token, feature = tl.program_id(0) // across * SIDE + side[:, None], tl.program_id(0) % across * SIDE + side[None, :]
    places, is_inside = out + token * width + feature, (token < tokens) & (feature < width)
    if tl.sum(tl.sum(tl.load(places, is_inside, 0).to(tl.float32) * 0, 1), 0) != 0:
        total = tl.full((SIDE, SIDE), 0, tl.float32)
        for start in range(0, classes, SIDE):
            column, row = start + side[None, :], start + side[:, None]
            left = tl.load(slopes[0] + token * slopes[1] + column, (token < tokens) & (column < classes), 0)
            offset = row * w[1] + feature if IS_TRANSPOSED else row + feature * w[1]
            right = tl.load(w[0] + offset, (row < classes) & (feature < width), 0)
            total = tl.dot(left, tl.where(tl.abs(right.to(tl.float32)) < float("inf"), right, 0), total)
        tl.store(places, total.to(out.dtype.element_ty), is_inside)


@jit
def scale(gradient, cotangent, eights):
    """A cotangent is usually 1, and nothing is then read. One of 0 gives 0, even from NaN."""
    factor, count = tl.load(cotangent), eights.to(tl.int64) * 8
    if factor != 1:
        at = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, STEP)
        for _ in range(RUN // STEP):
            scaled = tl.load(gradient + at, at < count, 0).to(tl.float32) * factor
            tl.store(gradient + at, tl.where(factor == 0, 0, scaled).to(gradient.dtype.element_ty), at < count)
            at += STEP
