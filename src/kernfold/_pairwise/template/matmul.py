"""A register-blocked GEMM through shared memory, without tensor cores, in any C-like dialect.

    out[i, j] = Σ_k a[i, k] · b[j, k]

A block computes a tile of `out`. For each k, a thread adds an outer product to its own rows and columns of that tile.
"""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen.c import Dialect
from kernfold._core.ir.graph import Node
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.problems.problem import Problem

NAME = "kernfold_matmul"
LANES_ACROSS = 8


class BlockTile(NamedTuple):
    """A lane holds its rows and its columns in runs of four, each of which it reads from shared memory at once."""

    lanes: int
    rows: int  # for each lane
    columns: int
    depth: int  # the terms that are loaded together

    @property
    def height(self) -> int:
        return self.lanes // LANES_ACROSS * self.rows

    @property
    def width(self) -> int:
        return LANES_ACROSS * self.columns

    def shared_bytes(self, dtype: str) -> int:
        return self.depth * (self.height + self.width + 8) * np.dtype(dtype).itemsize

    def count(self, sizes: Sizes) -> int:
        return math.prod(sizes.batch) * ceil_div(sizes.rows, self.height) * ceil_div(sizes.columns, self.width)


def factors(problem: Problem) -> tuple[Node, Node] | None:
    """The operands of the rows and of the columns, if the problem is their product and nothing else."""
    result, *others = problem.results
    if not problem.matrix or others or (result.op, result.attr) != ("reduce", "add") or result.args[0].op != "mul":
        return None
    found = {arg.attr.layout: arg for arg in result.args[0].args if arg.op == "operand" and arg.is_float}
    return (found["i"], found["j"]) if found.keys() == {"i", "j"} and found["i"].dim == found["j"].dim else None


# The next terms travel from global memory into registers while the present ones are multiplied. In shared memory a
# term's values are neighbours, and four more between terms keep the stores in different banks.
_KERNEL = string.Template("""\
#define EACH(at, count) _Pragma("unroll") for (int at = 0; at < (count); at++)
#define PLACE(at, lanes) ((at) / 4 * 4 * (lanes) + (at) % 4)
#define FETCH(f, length, start) EACH(n, length / LINES) { \\
  const bool exists = PLACE(n, LINES) < f##_left && (TERMS % DEPTH == 0 || start + f##_term < TERMS); \\
  f##_next[n] = exists ? (f + start * f##_along)[PLACE(n, LINES) * f##_between] : 0; }
#define KEEP(f, length) EACH(n, length / LINES) \\
  f##_tile[f##_term * (length + 4) + f##_line + PLACE(n, LINES)] = f##_next[n];
enum { TERMS = $terms, DEPTH = $depth, ROWS = $rows, COLUMNS = $columns, HEIGHT = $height, WIDTH = $width };
enum { LANES = $lanes, ACROSS = $across, DOWN = LANES / ACROSS, LINES = LANES / DEPTH, TRANSPOSED = $transposed };

$kernel $name($parameters) {
  $a_tile
  $b_tile
  const int lane = $lane & (LANES - 1), block = $block;
  const int across = (columns + WIDTH - 1) / WIDTH, down = (rows + HEIGHT - 1) / HEIGHT;
  const int top = block / across % down * HEIGHT, left = block % across * WIDTH;
  const int row = lane / ACROSS * 4, column = lane % ACROSS * 4;
  const int a_term = lane % DEPTH, b_term = TRANSPOSED ? lane / LINES : a_term;
  const int a_line = lane / DEPTH * 4, b_line = TRANSPOSED ? lane % LINES * 4 : a_line;
  const int a_left = rows - top - a_line, b_left = columns - left - b_line;
  const $long a_between = TERMS, a_along = 1, b_between = TRANSPOSED ? 1 : TERMS, b_along = TRANSPOSED ? columns : 1;
  $long entry = block / across / down;
  out += (entry * rows + top + row) * columns + left + column;
  a += (top + a_line) * a_between + a_term * a_along;
  b += (left + b_line) * b_between + b_term * b_along;
$batch
  $type sum[ROWS][COLUMNS], a_next[HEIGHT / LINES], b_next[WIDTH / LINES];
  EACH(r, ROWS) EACH(c, COLUMNS) sum[r][c] = 0;
  FETCH(a, HEIGHT, 0)
  FETCH(b, WIDTH, 0)
  _Pragma("unroll 1") for (int start = DEPTH; start < TERMS + DEPTH; start += DEPTH) {
    KEEP(a, HEIGHT)
    KEEP(b, WIDTH)
    $barrier
    if (start < TERMS) {
      FETCH(a, HEIGHT, start)
      FETCH(b, WIDTH, start)
    }
    _Pragma("unroll $unroll") for (int k = 0; k < DEPTH; k++) {
      $type x[ROWS], y[COLUMNS];
      EACH(r, ROWS) x[r] = a_tile[k * (HEIGHT + 4) + row + PLACE(r, DOWN)];
      EACH(c, COLUMNS) y[c] = b_tile[k * (WIDTH + 4) + column + PLACE(c, ACROSS)];
      EACH(r, ROWS) EACH(c, COLUMNS) sum[r][c] = $step;
    }
    $barrier
  }
  EACH(r, ROWS) EACH(c, COLUMNS)
    if (top + row + PLACE(r, DOWN) < rows && left + column + PLACE(c, ACROSS) < columns)
      out[PLACE(r, DOWN) * columns + PLACE(c, ACROSS)] = sum[r][c];
}
""")


def source(
    dialect: Dialect, factor: Node, rank: int, block: BlockTile, *, transposed: bool, fused: bool, unrolled: bool
) -> str:
    """`factor` gives the dtype and the number of terms, and `rank` is the number of batch axes.

    As a formula's operands, both factors have the terms last. The second may instead be stored `transposed`.
    """
    kind, long = dialect.types[factor.dtype], dialect.types["int64"]
    by_axis = (f"{name}{axis}" for name in ("batch", "a_stride", "b_stride") for axis in range(rank))
    parameters = [
        *(dialect.input.format(type=kind, name=name) for name in "ab"),
        dialect.output.format(type=kind, name="out"),
        *(f"{long} {name}" for name in ("rows", "columns", *by_axis)),
    ]
    batch = "  a += entry % batch{0} * a_stride{0}, b += entry % batch{0} * b_stride{0}, entry /= batch{0};\n"
    fma = dialect.operations.get(("fma", factor.dtype), dialect.library + "fma({0}, {1}, {2})")
    return dialect.preamble + _KERNEL.substitute(
        dialect._asdict() | block._asdict(),
        name=NAME,
        parameters=", ".join(parameters),
        type=kind,
        long=long,
        terms=factor.dim,
        height=block.height,
        width=block.width,
        transposed=int(transposed),
        across=LANES_ACROSS,
        a_tile=dialect.shared.format(type=kind, name="a_tile", count="DEPTH * (HEIGHT + 4)"),
        b_tile=dialect.shared.format(type=kind, name="b_tile", count="DEPTH * (WIDTH + 4)"),
        batch="".join(map(batch.format, reversed(range(rank)))),
        unroll=block.depth if unrolled else 1,
        step=(fma if fused else "{0} * {1} + {2}").format("x[r]", "y[c]", "sum[r][c]"),
    )


def launch(problem: Problem, sizes: Sizes, strides: Sequence[int], block: BlockTile) -> Launch:
    """`strides` are those of the batch axes of one factor, and then of the other."""
    numbers = (sizes.rows, sizes.columns, *sizes.batch, *strides)
    work = block.height * block.width * problem.cost
    return Launch(
        (block.count(sizes),), block.lanes, numbers, (False, False), tuple(problem.result_types(sizes)), (work,)
    )
