"""The micro-kernel of a GEMM on a CPU, as in GotoBLAS: a block of the product that stays in vector registers.

    C[r, u] = Σ_k A[r, k] · B[k, u],    for a few vectors r of rows and a few columns u

Each step loads the vectors of A, broadcasts the scalars of B, and makes one multiply-add for each register of C. The
caller says how to get A and B, so they may be packed panels, arrays in place, or weights that are decoded on the way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from kernfold._core.codegen.writer import Writer, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node

# A product's depth is a multiple of this.
UNROLL = 4

# From the first k of a turn, the step within that turn, and r or u, to an entry of A or of B.
Factor = Callable[[Node, int, int], Node]
# From those two entries, the sum so far, r and u to the next sum.
Step = Callable[[Node, Node, Node, int, int], Node]


class Block(NamedTuple):
    vectors: int
    columns: int
    unroll: int = UNROLL  # the steps in one turn of the loop


def register_block(registers: int, most_vectors: int) -> Block:
    """A block that leaves a register for each vector of A and one for B. Its columns are a power of 2."""
    vectors = min(most_vectors, 3)
    return Block(vectors, 8 if vectors * 9 < registers else 4)


def multiply_add(a: Node, b: Node, total: Node, r: int, u: int) -> Node:
    return graph.apply("fma", a, b, total)


def product(
    writer: Writer, block: Block, dtype: str, depth: Node, a: Factor, b: Factor, add: Step = multiply_add
) -> list[list[Node]]:
    """C[r][u]. Each entry is summed in the order of k, so its bits do not depend on the block or on the lanes."""
    sums = [[writer.local(dtype) for _ in range(block.columns)] for _ in range(block.vectors)]
    for local in (local for row in sums for local in row):
        writer.write(local, graph.const(0, dtype))
    with writer.loop(int32(0), depth, int32(block.unroll)) as k:
        for step in range(block.unroll):
            vectors = [writer.let(a(k, step, r)) for r in range(block.vectors)]
            for u in range(block.columns):
                scalar = writer.let(b(k, step, u))
                for r, (vector, row) in enumerate(zip(vectors, sums, strict=True)):
                    writer.write(row[u], add(vector, scalar, writer.read(row[u]), r, u))
    return [[writer.read(local) for local in row] for row in sums]
