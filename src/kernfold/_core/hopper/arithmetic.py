"""Arithmetic on a tile in registers, where Pallas lacks it or would spend more instructions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from kernfold._core.hopper import ptx
from kernfold._core.hopper.layouts import (
    ROWS,
    SCALAR,
    TILE,
    Ref,
    as_tile,
    spread,
)

_NO_WRAP = arith.IntegerOverflowFlags.nsw
_NOT_IN_PALLAS = "floor ceil pow log1p expm1 tan asin acos atan atan2 sinh cosh erfc"


class Arithmetic(ptx.Instructions):
    def rarely(self, name: str, tile: Array, of_rows: Array) -> Array:
        """Apply `mul` or `sub` with a number for each row. A warp skips it if its numbers would change nothing."""
        operand = plgpu.layout_cast(lax.broadcast_in_dim(of_rows, (ROWS, 8), [0]), TILE)
        if self.interpreted:
            return getattr(lax, name)(tile, operand[:, :1])
        count, neutral = tile.shape[1] // 2, float(name == "mul")
        text = (
            f"{{ .reg .pred p; setp.neu.f32 p, ${count}, {neutral}; setp.neu.or.f32 p, ${count + 1}, {neutral}, p; "
            "vote.sync.any.pred p, p, 0xffffffff; @!p bra.uni done; "
            + " ".join(f"{name}.rn.f32 ${at}, ${at}, ${count + at // 2 % 2};" for at in range(count))
            + " done: }"
        )

        def update(array: Any, numbers: Any) -> Any:
            inputs = [arith.bitcast(ir.IntegerType.get_signless(32), word) for word in ptx.words_of(numbers)[::2]]
            return [ptx.from_words(ptx.assembly(text, count, ptx.words_of(array), inputs), tile.shape)]

        return ptx.inline(update, [(tile, TILE), (operand, TILE)], [tile])[0]

    def peek(self, numbers: Ref) -> Array:
        """Start reading up to 128 floats of shared memory for `rarely_subtract`. Each lane joins the bits of four."""
        if self.interpreted:
            return jnp.int32(0)
        text = "{ .reg .b32 a, b, c, d; ld.shared.v4.b32 {a, b, c, d}, [$1]; "
        text += "lop3.b32 a, a, b, c, 254; or.b32 $0, a, d; }"

        @plgpu.inline_mgpu(arg_types=[plgpu.RefType()], return_type=plgpu.ShapeDtypeStruct((), "int32", SCALAR))
        def read(_: Any, source: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            start = (
                ptx.shared_address(source) + (ptx.thread_number() & 31).min(mgpu.c(numbers.shape[0] // 4 - 1, i32)) * 16
            )
            bits = utils.inline_ptx(text, start.registers.item(), result_types=i32, has_side_effects=True)
            return mgpu.FragmentedArray.splat(bits, (), is_signed=True)

        return read(numbers)

    def rarely_subtract(self, tile: Array, numbers: Ref, peeked: Array) -> Array:
        """Subtract a number in shared memory from each column, unless they are all 0."""
        if self.interpreted:
            return tile - numbers[...]
        count = tile.shape[1] // 2
        text = f"{{ .reg .pred p; .reg .f32 n0, n1; setp.ne.s32 p, ${count}, 0; vote.sync.any.pred p, p, 0xffffffff; "
        text += "@!p bra.uni done; "
        for at in range(count):
            text += f"ld.shared.v2.f32 {{n0, n1}}, [${count + 1} + {8 * at}]; " * (at % 4 == 0)
            text += f"sub.rn.f32 ${at}, ${at}, n{at % 2}; "

        def update(array: Any, source: Any, bits: Any) -> Any:
            inputs = [
                each.registers.item() for each in (bits, ptx.shared_address(source) + (ptx.thread_number() & 3) * 8)
            ]
            return [ptx.from_words(ptx.assembly(text + "done: }", count, ptx.words_of(array), inputs), tile.shape)]

        return ptx.inline(update, [(tile, TILE), (numbers, plgpu.RefType()), (peeked, SCALAR)], [tile])[0]

    def row_max(self, tile: Array, floor: Array) -> Array:
        """Return each row's greatest entry, or its floor. NaN may be passed over."""
        if self.interpreted:
            return jnp.maximum(tile.max(1), floor)

        def chains(operation: str) -> str:
            """Each of a thread's two rows has two chains."""
            owners = (at // 2 % 2 * 2 + at // 4 % 2 for at in range(tile.shape[1] // 2))
            return " ".join(f"{operation} ${own}, ${own}, ${4 + at};" for at, own in enumerate(owners))

        # Floats that are not negative compare as integers do, and one instruction takes three of those.
        text = (
            "{ .reg .pred p; .reg .b32 signs; or.b32 signs, $0, $2; setp.lt.s32 p, signs, 0; "
            f"vote.sync.any.pred p, p, 0xffffffff; @p bra.uni floats; {chains('max.s32')} bra.uni done; "
            f"floats: {chains('max.f32')} done: }}"
        )

        def reduce(array: Any, floors: Any) -> Any:
            i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
            given = [arith.bitcast(i32, word) for word in (*ptx.words_of(array), *ptx.words_of(floors))]
            constraints = ",".join(["=&r"] * 4 + ["r"] * (len(given) - 4) + list("0123"))
            found = llvm.inline_asm(
                llvm.StructType.get_literal([i32] * 4), given, text, constraints, has_side_effects=True
            )
            return [
                ptx.from_words([arith.bitcast(f32, llvm.extractvalue(i32, found, [at])) for at in range(4)], (ROWS, 8))
            ]

        floors = spread(floor, 0, (ROWS, 8))
        return ptx.inline(reduce, [(tile, TILE), (floors, TILE)], [floors])[0].max(1)

    def thread_sums(self, tile: Array) -> Array:
        """Add up a tile's groups of 8 columns, which needs no shuffle."""
        if self.interpreted:
            return tile.reshape(ROWS, -1, 8).sum(1)

        def add(array: Any) -> Any:
            chains = ptx.in_eights(array).reshape(-1, 4).T
            return [ptx.from_words([functools.reduce(arith.addf, chain) for chain in chains], (ROWS, 8))]

        return ptx.inline(add, [(tile, TILE)], [jnp.zeros((ROWS, 8), "float32")])[0]

    def any_above(self, tile: Array, of_rows: Array) -> Array:
        """Whether an entry is NaN or above its row's number. Each warp answers for its own rows."""
        limits = spread(of_rows, 0, (ROWS, 8))
        if self.interpreted:
            return ~(tile <= limits[:, :1]).all()

        def operands(array: Any, numbers: Any) -> list[Any]:
            chains = [functools.reduce(arith.maximumf, chain) for chain in ptx.in_eights(array).reshape(-1, 4).T]
            return [arith.maximumf(*chains[:2]), arith.maximumf(*chains[2:]), *ptx.words_of(numbers)[::2]]

        text = "setp.gtu.f32 p, $1, $3; setp.gtu.or.f32 p, $2, $4, p; vote.sync.any.pred p, p, 0xffffffff;"
        return ptx.condition(text, operands, [(tile, TILE), (limits, TILE)])

    def indices(self, axis: int, start: Array, shape: Sequence[int]) -> Array:
        """Count start, start + 1, ... along one axis of a tile."""
        if self.interpreted:
            return lax.broadcasted_iota("int32", shape, axis) + start

        def count(first: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True)
            own = (thread & 3) * 2 if axis else (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
            # If the compiler saw the thread's part, it would keep each of its sums in a register throughout.
            base = utils.inline_ptx(
                "mov.b32 $0, $1;", (own + first).registers.item(), result_types=i32, has_side_effects=True
            )
            steps = (at // 4 * 8 + at % 2 if axis else at % 4 // 2 * 8 for at in range(shape[1] // 2))
            # Without wrapping, a step becomes the constant part of an address.
            words = [arith.addi(base, mgpu.c(step, i32), overflow_flags=_NO_WRAP) for step in steps]
            return [ptx.from_words(words, shape, is_signed=True)]

        return ptx.inline(count, [(jnp.int32(start), SCALAR)], [jnp.zeros(shape, "int32")])[0]

    def repeat_diagonals(self, value: Array) -> Array:
        """Rebuild a tile that is constant along its diagonals from half of its entries, so the rest are dead code."""
        if self.interpreted:
            return value.at[8:, 8:].set(value[:-8, :-8])

        def repeat(array: Any) -> Any:
            words = ptx.in_eights(array)
            words[1:, 1] = words[:-1, 0]
            return [ptx.from_words(words.ravel().tolist(), value.shape, array.is_signed)]

        return ptx.inline(repeat, [(value, TILE)], [value])[0]

    def math(self, name: str, shape: Sequence[int], *args: Array) -> Array:
        """Apply a function of jax.lax to each element. exp2, tanh and reciprocal are the hardware's approximations."""
        args = tuple(as_tile(arg, shape) for arg in args)
        if self.interpreted:
            return getattr(lax, name)(*args)

        def compute(first: Any, *rest: Any) -> Any:
            if name in ("exp2", "tanh"):
                return [getattr(first, name)(approx=True)]
            if name == "reciprocal":
                text, f32 = "rcp.approx.ftz.f32 $0, $1;", ir.F32Type.get()
                return [ptx.from_words([llvm.inline_asm(f32, [x], text, "=f,f") for x in ptx.words_of(first)], shape)]
            return [first._pointwise(getattr(math, "powf" if name == "pow" else name), *rest)]

        return ptx.inline(compute, [(arg, TILE) for arg in args], args[:1])[0]

    def rules(self, shape: Sequence[int]) -> dict[str, Callable[..., Array]]:
        """What `evaluate` needs for a graph on tiles of this shape."""
        return {
            **dict.fromkeys(_NOT_IN_PALLAS.split(), lambda node, *args: self.math(node.op, shape, *args)),
            "fast_tanh": lambda node, a: self.math("tanh", shape, a),
            "frozen": lambda node, a: a,
            "round_to_bfloat16": lambda node, a: jnp.asarray(a, "bfloat16").astype("float32"),
        }
