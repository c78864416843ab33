"""Writes float32 operands as the bfloat16 parts of `parts.py`, so that no kernel splits a tile at each visit."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def write_parts(array, parts, items, layout: tl.constexpr):
    n, head, tile = place(tl.program_id(0), layout[1] // 3, ceil_div(array[1], layout[3]))
    if n < items:
        store_operand((parts, array[1]), n, head, tile, layout, load(array, n, head, tile, layout, True))


@jit
def attention_presplit(arrays, t, s, items, parts):
    """`arrays` are q, k, v and perhaps d_out."""
    write_parts((arrays[0], t), parts[0], items, Q)
    write_parts((arrays[1], s), parts[1], items, K)
    write_parts((arrays[2], s), parts[2], items, V)
    if len(arrays) > 3:
        write_parts((arrays[3], t), parts[3], items, OUT)
