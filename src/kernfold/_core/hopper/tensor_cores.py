"""wgmma, its operands in registers, and the waits for it."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from kernfold._core.hopper import ptx
from kernfold._core.hopper.layouts import (
    CHUNK,
    ROWS,
    SCALAR,
    TILE,
    View,
    in_fp8_order,
    read_view,
)

# In a descriptor's upper word, this says that rows are swizzled in 128 bytes.
_SWIZZLED = 1 << 30


class TensorCores(ptx.Instructions):
    def wgmma(self, a: View | Array, b: View, total: Array | None = None) -> Array:
        """Start total + a @ b on the tensor cores. Nothing may read the result before `wait` has returned it."""
        zeros = jnp.zeros((ROWS, b.shape[1]), "float32")
        if self.interpreted:
            left, right = (read_view(each) if isinstance(each, View) else each for each in (a, b))
            return jnp.dot(left.astype("float32"), right.astype("float32")) + (zeros if total is None else total)
        views = [each for each in (b, a) if isinstance(each, View)]
        count, kind, size = b.shape[1] // 2, ptx.TYPES[b.matrix.dtype.name], b.matrix.dtype.itemsize
        # B's depth runs along its rows and A's along its columns, unless they are transposed.
        along_rows = [not b.transposed, *(view.transposed for view in views[1:])]
        assert size == 2 or not any(along_rows), "The tensor cores transpose only 16-bit operands."
        transposes = along_rows[::-1] if size == 2 else []

        def step(depth: int) -> str:
            """`depth` counts 16-bit words."""
            moves = []
            for at, view in enumerate(views):
                group, chunk = view.strides
                ahead = depth // 8 * group if along_rows[at] else depth // CHUNK * chunk + depth % CHUNK // 8
                moves.append(f"add.s32 low, ${count + at}, {ahead}; mov.b64 d{at}, {{low, {group | _SWIZZLED}}};")
            left = "d1" if len(views) == 2 else ptx.operand_list(range(count + 1 + depth // 4, count + 5 + depth // 4))
            flags = ", ".join(str(int(flag)) for flag in (depth > 0 or total is not None, 1, 1, *transposes))
            shape = f"m64n{b.shape[1]}k{32 // size}.f32.{kind}.{kind}"
            results = ptx.operand_list(range(count))
            return f"{' '.join(moves)} wgmma.mma_async.sync.aligned.{shape} {results}, {left}, d0, {flags};"

        steps = "\n".join(map(step, range(0, b.shape[0] * size // 2, 16)))
        text = "{ .reg .b32 low; .reg .b64 d0, d1; wgmma.fence.sync.aligned;\n"
        text += steps + "\nwgmma.commit_group.sync.aligned; }"

        def issue(*values: Any) -> Any:
            inputs = [_address(view, *values[3 * at : 3 * at + 3]) for at, view in enumerate(views)]
            inputs += ptx.words_of(values[3]) if len(views) == 1 else []
            updated = [] if total is None else ptx.words_of(values[-1])
            return [ptx.from_words(ptx.assembly(text, count, updated, inputs), zeros.shape)]

        args: list[tuple[Any, Any]] = []
        for view in views:
            args += [(view.matrix, view.kind)] + [(jnp.int32(at), SCALAR) for at in (view.row, view.column)]
        args += [(each, TILE) for each in (a, total) if each is not None and not isinstance(each, View)]
        return ptx.inline(issue, args, [zeros])[0]

    def wait(self, result: Array, later: int = 0) -> Array:
        """Wait for a wgmma, after which `later` more have been started."""
        return self._pass_through(f"wgmma.wait_group.sync.aligned {later};", result)

    def compute_now(self, value: Array) -> Array:
        """Keep the work behind `value` ahead of the next wait, where it overlaps a wgmma."""
        # ptxas moves a wait up as far as the last branch, so here is one that is never taken.
        test = "mov.u32 id, %smid; setp.eq.s32 never, id, -1;"
        return self._pass_through(f"{{ .reg .pred never; .reg .b32 id; again: {test} @never bra.uni again; }}", value)

    def pin(self, value: Array) -> Array:
        """Keep the work behind `value` ahead of a following `compute_now`."""
        return self._pass_through("", value)

    def _pass_through(self, text: str, value: Array) -> Array:
        def through(array: Any) -> Any:
            return [ptx.from_words(ptx.assembly(text, value.shape[1] // 2, ptx.words_of(array)), value.shape)]

        return value if self.interpreted else ptx.inline(through, [(value, TILE)], [value])[0]

    def load(self, view: View) -> Array:
        """Read a warpgroup's rows into registers, from where a wgmma takes them without using shared memory again."""
        if self.interpreted:
            return read_view(view)

        def read(chunk: Any) -> Any:
            return [mgpu.FragmentedArray.load_tiled(ptx.in_groups(chunk), swizzle=128, layout=TILE.to_mgpu())]

        like = jnp.zeros((ROWS, view.chunk_width), view.matrix.dtype)
        parts = [ptx.inline(read, [(chunk, view.kind)], [like])[0] for chunk in view.chunks()]
        return jnp.concatenate(parts, 1)[:, : view.columns]

    def to_fp8(self, tile: Array) -> Array:
        """Round the left operand of a wgmma. Its columns come `in_fp8_order`, and on a GPU two to a 16-bit word."""
        if self.interpreted:
            return in_fp8_order(tile).astype("float8_e4m3fn")
        text = "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; "
        like = jnp.zeros((ROWS, tile.shape[1] // 2), "bfloat16")

        def pack(array: Any) -> Any:
            i32, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())
            fours = ptx.in_eights(array).reshape(-1, 2, 2, 2).swapaxes(1, 2).reshape(-1, 4)
            words = (llvm.inline_asm(i32, list(four), text + "mov.b32 $0, {a, b}; }", "=r,f,f,f,f") for four in fours)
            return [ptx.from_registers([utils.bitcast(word, pair) for word in words], like.shape)]

        return ptx.inline(pack, [(tile, TILE)], [like])[0]


def _address(view: View, matrix: Any, row: Any, column: Any) -> Any:
    """Compute a descriptor's lower word: the block's address and the distance between chunks, in units of 16 bytes."""
    i32, (group, chunk) = ir.IntegerType.get_signless(32), view.strides
    start = mgpu.FragmentedArray.splat(llvm.ptrtoint(i32, utils.memref_ptr(matrix)), (), is_signed=True)
    ahead = row * (group // 8) + (column >> view.chunk_width.bit_length() - 1) * chunk
    return (((start & 0x3FFFF) >> 4) + ahead + (chunk << 16)).registers.item()
