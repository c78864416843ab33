"""What is static in the steps of sparse attention (NSA and DSA). In each, the last query lines up with the last key."""

from __future__ import annotations

from typing import NamedTuple

# This stands in a list where a traced mistake has lost a block. The list's rows are NaN.
LOST = -2


class Selected(NamedTuple):
    """Attention of q (B, T, H, D) over the blocks (B, T, G, n) of k and v. Blocks are distinct, -1 or LOST."""

    block_size: int
    causal: bool


class BestKeys(NamedTuple):
    """The `kept` keys with the greatest Σ weight · relu(q·k), summed over the heads of q.

    This choice and the next also say for each list whether a score that it rests on is NaN.
    """

    kept: int
    causal: bool


class BestBlocks(NamedTuple):
    """The `kept` blocks on which a KV head's queries spend most of their attention to compressed keys."""

    kept: int
    block_size: int
    compress_size: int
    compress_stride: int
    keys: int  # They are counted before compression.


class Pool(NamedTuple):
    """Means of (before, tokens, after) over windows of tokens. The last may be partial."""

    size: int
    stride: int

    def windows(self, tokens: int) -> int:
        return min(tokens, 1 - min(self.size - tokens, 0) // self.stride)


# Each query selects the first block and the last two that it can see, whatever their importance.
INITIAL_BLOCKS, LOCAL_BLOCKS = 1, 2
