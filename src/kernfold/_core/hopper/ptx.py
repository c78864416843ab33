"""Inline PTX within a Pallas kernel, on the registers of one thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from kernfold._core.hopper.layouts import (
    ROWS,
    SCALAR,
    TILE,
)

TYPES = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}


def inline(function: Callable[..., Any], args: Sequence[tuple[Any, Any]], results: Sequence[Array] = ()) -> Any:
    """Call Mosaic itself on (value, layout or reference type) pairs. `results` are arrays to imitate."""
    types = [plgpu.ShapeDtypeStruct(each.shape, each.dtype, TILE) for each in results]
    call = plgpu.inline_mgpu(arg_types=[kind for _, kind in args], return_type=types)
    return call(lambda _, *values: function(*values) or [])(*(value for value, _ in args))


def words_of(array: Any) -> list[Any]:
    """List a thread's registers, in the order in which wgmma names them."""
    if utils.bitwidth(array.mlir_dtype) == 16:
        return [utils.bitcast(pair, ir.IntegerType.get_signless(32)) for pair in array.registers.flat]
    return [vector.extract(pair, [], [at]) for pair in array.registers.flat for at in range(2)]


def in_eights(array: Any) -> Any:
    """Of every eight columns, a thread has two neighbours in each of two rows."""
    return np.reshape(words_of(array), (-1, 2, 2))


def from_words(words: Sequence[Any], shape: Sequence[int], is_signed: bool | None = None) -> Any:
    pairs = np.reshape(words, (-1, 2)).tolist()
    vectors = [vector.from_elements(ir.VectorType.get((2,), pair[0].type), pair) for pair in pairs]
    return from_registers(vectors, shape, is_signed)


def from_registers(vectors: Sequence[Any], shape: Sequence[int], is_signed: bool | None = None) -> Any:
    registers, layout = np.empty(len(vectors), object), TILE.to_mgpu()
    registers[:] = vectors
    return mgpu.FragmentedArray(
        _registers=registers.reshape(layout.registers_shape(shape)), _layout=layout, _is_signed=is_signed
    )


def assembly(text: str, count: int, updated: Sequence[Any], inputs: Sequence[Any] = ()) -> list[Any]:
    """Emit PTX that writes `count` floats, which start from `updated` if it is given, and reads 32-bit integers."""
    f32 = ir.F32Type.get()
    constraints = ",".join(["=f"] * count + ["r"] * len(inputs) + list(map(str, range(len(updated)))))
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count), [*inputs, *updated], text, constraints, has_side_effects=True
    )
    return [llvm.extractvalue(f32, results, [at]) for at in range(count)]


def condition(text: str, operands: Callable[..., Any], args: Sequence[tuple[Any, Any]]) -> Array:
    """Run PTX that sets the predicate p alike in a whole warp. `operands` makes $1, $2, ... from `args`."""
    text = "{ .reg .pred p; " + text + " selp.u32 $0, 1, 0, p; }"

    def run(_: Any, *values: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        found = utils.inline_ptx(text, *operands(*values), result_types=i32, has_side_effects=True, convergent=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    flag = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), SCALAR)
    return plgpu.inline_mgpu(arg_types=[kind for _, kind in args], return_type=flag)(run)(*(x for x, _ in args)) != 0


def in_groups(chunk: Any) -> Any:
    """A warpgroup's rows of a chunk, in groups of 8."""
    shape = chunk.type.shape
    return chunk if len(shape) == 4 else mgpu.memref_reshape(chunk, (ROWS // 8, 1, 8, shape[1]))


def thread_number() -> Any:
    """A thread's number in its warpgroup."""
    return mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True) & 127


def shared_address(ref: Any) -> Any:
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(ref))
    return mgpu.FragmentedArray.splat(address, (), is_signed=True)


def opaque(number: Any) -> Any:
    """Hide a number's origin, so that the compiler keeps nothing that follows from it in registers across a loop."""
    word = number.registers.item()
    word = utils.inline_ptx("mov.b32 $0, $1;", word, result_types=word.type, has_side_effects=True)
    return mgpu.FragmentedArray.splat(word, (), is_signed=True)


def operand_list(operands: Sequence[int]) -> str:
    return "{" + ", ".join(f"${at}" for at in operands) + "}"


class Instructions:
    def __init__(self, interpreted: bool) -> None:
        self.interpreted = interpreted
