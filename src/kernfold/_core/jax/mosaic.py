"""A Mosaic GPU kernel in a program for tensors: the primitive that stands for it, and its module."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import arith, llvm, stablehlo

from kernfold._core.jax.internals import lowered_for_hopper

mosaic_p = Primitive("kernfold_mosaic")
mosaic_p.multiple_results = True
mosaic_p.def_abstract_eval(lambda *_, call: [jax.core.ShapedArray(each.shape, each.dtype) for each in call.results])


class Lowered(NamedTuple):
    """Buffers are numbered through the call's operands, and then its results."""

    module: bytes
    buffers: list[int]  # those that the kernel takes. The strides of the views follow their addresses
    zeroed: set[int]  # the results to which it adds


@dataclasses.dataclass(frozen=True, eq=False)
class MosaicCall:
    """A function of arrays that launches one kernel, and does nothing else but clear some results for it."""

    function: Callable[..., Any]
    operands: Sequence[jax.ShapeDtypeStruct]
    results: Sequence[jax.ShapeDtypeStruct]
    views: int  # The kernel reads this many leading operands only by TMA, so they may have any strides.

    def lowered(self) -> Lowered:
        program = lowered_for_hopper(self.function, self.operands)
        body = program.body.operations[0].regions[0].blocks[0]
        (call,) = (each for each in body if each.operation.name == "stablehlo.custom_call")
        numbers = {each: at for at, each in enumerate([*body.arguments, *list(body)[-1].operands])}
        zeroed = set()
        for alias in map(stablehlo.OutputOperandAlias, call.output_operand_aliases or ()):
            operand, result = call.operands[alias.operand_index], call.results[sum(alias.output_tuple_indices)]
            assert operand not in numbers, "The kernel writes to an operand."
            numbers[operand] = numbers[result]
            zeroed.add(numbers[result])
        buffers = [numbers[each] for each in (*call.operands, *call.results)]
        with program.context:
            module = self._with_strides(call.attributes["mhlo.backend_config"]["module"].value_bytes, buffers)
        return Lowered(module, buffers, zeroed)

    def _with_strides(self, serialized: bytes, buffers: list[int]) -> bytes:
        """The host builds TMA's descriptors at each launch. Make it read the views' strides, which were constants."""
        ir.Context.current.allow_unregistered_dialects = True
        module = ir.Module.parse(serialized)
        passmanager.PassManager.parse("builtin.module(mosaic_gpu-serde{serialize=false})").run(module.operation)
        host = next(each for each in module.body if each.operation.name == "func.func" and each.regions[0].blocks)
        host, i64 = host.regions[0].blocks[0], ir.IntegerType.get_signless(64)
        for metadata in [each for each in host if each.operation.name == "memref.extract_strided_metadata"]:
            source = metadata
            while "mosaic_gpu.from_kernel_arg_idx" not in source.attributes:
                source = source.operands[0].owner
            number = buffers[source.attributes["mosaic_gpu.from_kernel_arg_idx"].value]
            if number >= self.views:
                continue
            first = len(buffers) + sum(each.ndim for each in self.operands[:number])
            # Mosaic permutes and tiles the axes. Nothing steps along one of length 1, and TMA's last stride is 1.
            given, changed = _axes(source.results[0]), _axes(metadata.operands[0])
            for (length, step), stride in zip(changed, list(metadata.results)[-len(changed) :], strict=True):
                if 1 not in (length, step):
                    axis = next(at for at, (n, unit) in enumerate(given) if unit <= step < n * unit)
                    with ir.InsertionPoint(metadata), metadata.location:
                        words, factor = host.arguments[1], arith.constant(i64, step // given[axis][1])
                        word = llvm.getelementptr(words.type, words, [], [first + axis], i64, llvm.GEPNoWrapFlags.none)
                        actual = arith.muli(llvm.load(i64, word), factor)
                        stride.replace_all_uses_with(arith.index_cast(stride.type, actual))
        passmanager.PassManager.parse("builtin.module(mosaic_gpu-serde{serialize=true})").run(module.operation)
        module.operation.write_bytecode(written := io.BytesIO(), desired_version=0)
        return written.getvalue()


def _axes(reference: Any) -> list[tuple[int, int]]:
    """The length and the stride of each."""
    return list(zip(reference.type.shape, reference.type.get_strides_and_offset()[0], strict=True))


def replayed(function: Callable[..., Any], results: Any, views: int, *arrays: Any) -> Any:
    """`function(*arrays)`, given the types of its results. The kernel is not even traced until it is to run."""
    (operands, tree), (outputs, result_tree) = jax.tree.flatten(arrays), jax.tree.flatten(results)
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    call = MosaicCall(lambda *flat: function(*jax.tree.unflatten(tree, flat)), types, outputs, views)
    return jax.tree.unflatten(result_tree, mosaic_p.bind(*operands, call=call))
