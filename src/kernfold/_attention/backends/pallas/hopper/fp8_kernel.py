"""The copy of the values that `fp8.py` reads, in Triton. A program takes one tile of one head."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def transpose_values(v, keys, tiles, out):
    pointer, item_stride, token_stride, head_stride = v
    tile, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    place, component = tl.arange(0, KEYS), tl.arange(0, PADDED)
    # This is `in_fp8_order`.
    key = (tile % tiles * KEYS + (place & ~15 | (place & 2) << 2 | (place & 12) >> 1 | place & 1))[:, None]
    rows = pointer + tile // tiles * item_stride + key * token_stride + head * head_stride
    values = tl.load(rows + component[None, :], (key < keys) & (component[None, :] < WIDTH), 0)
    rows = out + ((tile * ROWS + component[:, None]) * HEADS + head) * KEYS
    tl.store(rows + place[None, :], tl.trans(values), component[:, None] < ROWS)
