"""Loads and stores of tiles, in shared and in global memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from kernfold._core.hopper import ptx
from kernfold._core.hopper.arithmetic import Arithmetic
from kernfold._core.hopper.layouts import (
    CHUNK,
    ROWS,
    SCALAR,
    SWIZZLE,
    TILE,
    Ref,
    View,
    as_tile,
    spread,
)
from kernfold._core.jax.internals import barrier_address

# From JAX 0.12 on, a kernel must say that it only reads an input.
_READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})


class Memory(Arithmetic):
    def store(self, value: Array, view: View) -> None:
        width = view.chunk_width
        if overhang := -value.shape[1] % width:
            value = jnp.concatenate([value, as_tile(jnp.zeros((), value.dtype), (ROWS, overhang))], 1)

        def write(part: Any, chunk: Any) -> None:
            part.store_tiled(ptx.in_groups(chunk), swizzle=128)

        for at, chunk in enumerate(view.chunks()):
            part = value[:, at * width : (at + 1) * width].astype(view.matrix.dtype)
            if self.interpreted:
                chunk[...] = part
            else:
                ptx.inline(write, [(part, TILE), (chunk, view.kind)])

    def store_transposed(self, value: Array, view: View) -> None:
        """The view has 64 columns, and a row for each column of the value."""
        value, width = value.astype(view.matrix.dtype), view.matrix.shape[-1]
        if self.interpreted:
            for at, chunk in enumerate(view.chunks()):
                chunk[...] = value[at * width : (at + 1) * width].T
            return

        def write_halves(array: Any, chunk: Any) -> None:
            # Each lane gives the address of one row of four matrices of 8 × 8.
            thread, words = ptx.thread_number(), ptx.words_of(array)
            unit = ((thread >> 5) * 2 + (thread >> 3 & 1)) ^ thread & 7
            start = ptx.shared_address(chunk) + ((thread >> 4 & 1) * 8 + (thread & 7)) * 128 + unit * 16
            for at in range(0, len(words), 4):
                text = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0 + {at * 512}], {{$1, $2, $3, $4}};"
                utils.inline_ptx(text, start.registers.item(), *words[at : at + 4])

        def write_floats(array: Any, chunk: Any, _: Any) -> None:
            # A chunk holds the rows of two warps. Its units of 16 bytes are swizzled by the row.
            thread = ptx.thread_number()
            unit = ((thread >> 5 & 1) * 4 + (thread >> 4 & 1)) ^ (thread & 3) * 2
            row = (thread >> 6) * view.matrix.shape[1] + (thread & 3) * 2
            start = ptx.opaque(ptx.shared_address(chunk) + row * 128 + unit * 16 + (thread >> 2 & 3) * 4)
            for (eight, half, second), word in np.ndenumerate(ptx.in_eights(array)):
                address = (start ^ (2 * half + second) * 16).registers.item()
                utils.inline_ptx(f"st.shared.f32 [$0 + {(eight * 8 + second) * 128}], $1;", address, word)

        chunks = [(chunk, plgpu.RefType(SWIZZLE)) for chunk in view.chunks()]
        ptx.inline(write_halves if width == CHUNK else write_floats, [(value, TILE), *chunks])

    def load_vector(self, source: Ref) -> Array:
        """Read a number for each row."""
        return source[...] if self.interpreted else plgpu.load(source, layout=TILE.reduce(1), optimized=False)

    def store_vector(self, target: Ref, first: Array, count: Array, of_rows: Array) -> None:
        """Write the numbers of the first `count` rows, a multiple of 8, to a vector in global memory."""
        if self.interpreted:
            for at in range(0, ROWS, 8):
                pl.when(at < count)(functools.partial(target.__setitem__, pl.ds(first + at, 8), of_rows[at : at + 8]))
            return

        def write(array: Any, end: Any, rows: Any, values: Any) -> None:
            text = "{ .reg .pred p; setp.lt.s32 p, $2, $3; @p st.f32 [$0], $1; }"
            for row, value in zip(ptx.words_of(rows)[::2], ptx.words_of(values)[::2], strict=True):
                pointer = utils.getelementptr(utils.memref_ptr(array), [row], value.type)
                utils.inline_ptx(text, pointer, value, row, end.registers.item())

        tiles = self.indices(0, first, (ROWS, 8)), spread(of_rows, 0, (ROWS, 8))
        ptx.inline(write, [(target, plgpu.RefType()), (first + count, SCALAR), *((x, TILE) for x in tiles)])

    def store_rows(self, tile: Array, target: Ref, row: Array, head: Array, count: Array) -> None:
        """Write up to `count` rows to (1, tokens, heads, width). TMA would write the others too."""
        width, tile = target.shape[3], tile.astype(target.dtype)
        if self.interpreted:

            def write_part(size: int) -> None:
                first = count & -2 * size
                target[0, pl.ds(row + first, size), head] = lax.dynamic_slice_in_dim(tile[:, :width], first, size)

            count = jnp.clip(count, 0, ROWS)
            for size in (2**power for power in range(ROWS.bit_length())):
                pl.when(count & size != 0)(functools.partial(write_part, size))
            return
        own, stride = self.indices(0, jnp.int32(0), (ROWS, 8)), target.shape[2] * width
        across = self.indices(1, jnp.int32(0), (ROWS, 8))
        text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.b32 [$0+%d], $2; }"

        def write(first: Any, array: Any, offsets: Any, wanted: Any) -> None:
            # A word is a pair of 16-bit columns, or the first column of 32 bits.
            words = np.reshape(ptx.words_of(array), (tile.shape[1] // 8, 2, -1))[: -(-width // 8), :, 0]
            for half in range(2):
                offset, is_wanted = (ptx.in_eights(each)[0, half, 0] for each in (offsets, wanted))
                pointer = utils.getelementptr(utils.memref_ptr(first), [offset], array.mlir_dtype)
                for at, word in enumerate(words[:, half]):
                    utils.inline_ptx(text % (16 * at), pointer, is_wanted, word, has_side_effects=True)

        wanted = ((own < count) & (across < width)).astype("int32")
        given = [(each, TILE) for each in (tile, own * stride + across, wanted)]
        ptx.inline(write, [(target.at[0, row, head], plgpu.RefType()), *given])

    def tma_add(self, source: Ref, target: Ref) -> None:
        """Start adding a chunk in shared memory to global memory, atomically."""
        if self.interpreted:
            source[...] += target[...]
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(source, target, reduction_op=None if self.interpreted else "add")

    def gather(self, table: Ref, batch_head: Array, offsets: Array, dtype: str) -> Array:
        """Load table[batch_head, offsets], widened to `dtype`."""
        if self.interpreted:
            return table[batch_head][offsets].astype(dtype)
        widen = {"f": arith.extf, "V": arith.extf, "i": arith.extsi, "u": arith.extui}[table.dtype.kind]

        def read(row: Any, places: Any) -> Any:
            def one(offset: Any, _: Any) -> Any:
                stored = row.type.element_type
                value = llvm.load(stored, utils.getelementptr(utils.memref_ptr(row), [offset], stored), invariant=True)
                return value if table.dtype.itemsize == 4 else widen(utils.dtype_to_ir_type(dtype), value)

            return [places.foreach(one, create_array=True, is_signed=utils.is_signed(jnp.dtype(dtype)))]

        return ptx.inline(read, [(table.at[batch_head], _READ_ONLY), (offsets, TILE)], [offsets.astype(dtype)])[0]

    def gather_rows(
        self, source: Ref, index: Ref, first: Array, end: Array, column: Array, target: Ref, barriers: Ref, slot: Array
    ) -> None:
        """Start copying source[index[first:end], column:] into chunks of 16-bit numbers, with zeros for the rest.

        It counts as one arrival at barriers[slot]. The source's rows must be multiples of 16 bytes.
        """
        (chunks, rows, _), width = target.shape, source.shape[1]
        if self.interpreted:
            row = first + jnp.arange(rows, dtype="int32")
            own = jnp.where((row < end)[:, None], source[...][index[...][row.clip(0, end - 1)]], 0)
            for at in range(chunks):
                columns = column + at * CHUNK + jnp.arange(CHUNK, dtype="int32")
                target[at] = jnp.where(columns < width, own[:, columns.clip(0, width - 1)], 0)
            plgpu.commit_smem()
            plgpu.barrier_arrive(barriers.at[slot])
            return
        # Eight threads copy a row of a chunk, so each has one of every 16 rows.
        turns = range(rows // 16)
        text = f"{{ .reg .pred p, absent<{len(turns)}>; .reg .b32 token<{len(turns)}>; .reg .b64 start, tokens, at; "
        text += "cvta.to.global.u64 start, $0; cvta.to.global.u64 tokens, $1; "
        for turn in turns:
            text += f"setp.le.s32 absent{turn}, $2, {16 * turn}; mov.b32 token{turn}, 0; "
            text += f"@!absent{turn} ld.global.nc.b32 token{turn}, [tokens + {64 * turn}]; "
        for turn in turns:
            text += f"mad.wide.u32 at, token{turn}, {2 * width}, start; "
            for at in range(chunks):
                text += f"setp.ge.or.s32 p, $3, {width - at * CHUNK}, absent{turn}; "
                place = (at * rows + 16 * turn) * 128
                text += f"cp.async.cg.shared.global.L2::256B [$4 + {place}], [at + {128 * at}], 16, p; "
        text += "cp.async.mbarrier.arrive.noinc.shared.b64 [$5]; }"

        def copy(matrix: Any, numbers: Any, first: Any, end: Any, column: Any, ready: Any, own: Any) -> None:
            thread = ptx.thread_number()
            row, column = first + (thread >> 3), column + (thread & 7) * 8
            address = ptx.shared_address(own) + (thread >> 3) * 128 + ((thread ^ thread >> 3) & 7) * 16
            pointers = (
                utils.getelementptr(utils.memref_ptr(array), [at.registers.item()], array.type.element_type)
                for array, at in ((matrix, column), (numbers, row))
            )
            words = (each.registers.item() for each in (end - row, column, address, ready))
            utils.inline_ptx(text, *pointers, *words)

        scalars = [(jnp.int32(each), SCALAR) for each in (first, end, column, barrier_address(barriers, slot))]
        ptx.inline(copy, [(source, _READ_ONLY), (index, _READ_ONLY), *scalars, (target, plgpu.RefType(SWIZZLE))])

    def load_bits(self, words: Ref, start: Array, shape: Sequence[int]) -> Array:
        """Load a tile of booleans from the rows of `words` that begin at `start`.

        A row has four words for every 128 columns, one for each thread that shares it. So column 8 g + 2 t + e is bit
        2 g + e of word t.
        """
        if self.interpreted:
            at = jnp.arange(shape[1], dtype="int32")
            own = words[pl.ds(start, ROWS)][:, at // 128 * 4 + at // 2 % 4]
            return own >> (at % 128 // 8 * 2 + at % 2) & 1 != 0
        length = words.shape[1]

        def read(rows: Any, first: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True)
            offset = ((first + (thread >> 5 & 3) * 16 + (thread >> 2 & 7)) * length + (thread & 3)).registers.item()
            base = utils.getelementptr(utils.memref_ptr(rows), [offset], i32)

            @functools.cache
            def word(half: int, number: int) -> Any:
                return llvm.load(i32, utils.getelementptr(base, [half * 8 * length + number * 4], i32), invariant=True)

            places = np.ndindex(shape[1] // 8, 2, 2)
            bits = [arith.andi(word(half, g // 16), mgpu.c(1 << g % 16 * 2 + e, i32)) for g, half, e in places]
            return [ptx.from_words(bits, shape, is_signed=True)]

        return ptx.inline(read, [(words, _READ_ONLY), (jnp.int32(start), SCALAR)], [jnp.zeros(shape, "int32")])[0] != 0

    def scatter_add(
        self, table: Ref, batch_head: Array, offsets: Array, values: Array, equal_along: int | None
    ) -> None:
        """Add to table[batch_head, offsets] atomically. Along an axis of equal offsets, values are summed first."""
        if self.interpreted:
            table[batch_head] = table[batch_head].at[offsets].add(values)
            return

        def add(row: Any, places: Any, amounts: Any) -> None:
            at, terms = (ptx.in_eights(each) for each in (places, amounts))
            if equal_along == 1:
                at, terms = at[0, :, 0], [functools.reduce(arith.addf, terms[:, half].flat) for half in range(2)]
            elif equal_along == 0:
                at, terms = at[:, 0], list(map(_sum_down_warp, terms[:, 0].flat, terms[:, 1].flat))
            text = "{ .reg .pred p; .reg .b64 at; setp.neu.f32 p, $1, 0.0; cvta.to.global.u64 at, $0; "
            for offset, amount in zip(at.flat, np.ravel(terms), strict=True):
                pointer = utils.getelementptr(utils.memref_ptr(row), [offset], amount.type)
                utils.inline_ptx(text + "@p red.global.add.f32 [at], $1; }", pointer, amount)

        ptx.inline(add, [(table.at[batch_head], plgpu.RefType()), (offsets, TILE), (values, TILE)])


def _sum_down_warp(upper: Any, lower: Any) -> Any:
    """Sum over a warp's 16 rows. The threads of its first row get the sum, and the others get 0."""
    total = arith.addf(upper, lower)
    for distance in (4, 8, 16):
        total = arith.addf(total, utils.shfl_bfly(total, distance))
    is_first = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True) & 31 < 4
    return arith.select(is_first.registers.item(), total, mgpu.c(0, total.type))
