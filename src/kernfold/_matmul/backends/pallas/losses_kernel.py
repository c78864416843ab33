"""Two kernels that spare a copy of w, in Triton's language. This file is not imported: `losses.py` adds constants."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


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
