"""Launching a Triton kernel on PyTorch tensors: on the current stream, or for CPU tensors in the interpreter."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from kernfold._core.runtime import cuda, launch, triton
from kernfold._core.runtime.launch import InPlace, Kernel, Layout, Output, Strided


@dataclasses.dataclass(frozen=True)
class TorchLauncher:
    device: torch.device

    def __call__(self, kernel: Kernel, *arguments: Any) -> list[torch.Tensor]:
        arguments = launch.mapped(self._in_memory, arguments)
        signature = launch.parameters(arguments, _layout)
        if self.device.type == "cpu":
            from kernfold._core.runtime import triton_interpreter

            triton_interpreter.run(kernel, signature, [tensor.data_ptr() for tensor in launch.pointees(signature)])
        else:
            compiled = triton.compile_kernel(kernel, signature, cuda.gpu(self.device.index).architecture)
            signature += compiled.scratch(kernel)
            tensors = [self._new(each) if isinstance(each, Output) else each for each in launch.pointees(signature)]
            words, places = launch.packed(signature)
            words[places] = [tensor.data_ptr() for tensor in tensors]
            stream = torch.cuda.current_stream(self.device).cuda_stream
            compiled.program.run([kernel.programs], compiled.threads, words.tobytes(), self.device.index, stream)
        written: list[Any] = [each.array for _, each in launch.leaves(arguments) if isinstance(each, InPlace)]
        return written

    def _new(self, output: Output) -> torch.Tensor:
        return torch.empty(output.shape, dtype=getattr(torch, output.dtype), device=self.device)

    def _in_memory(self, argument: Any) -> Any:
        """A tensor is copied only if the kernel cannot read it where it is."""
        if isinstance(argument, Output):
            return InPlace(self._new(argument))
        if isinstance(argument, int):
            return argument
        tensor: Any = argument.array if isinstance(argument, InPlace | Strided) else argument
        if isinstance(argument, InPlace) and not tensor.is_contiguous():
            raise ValueError("A kernel can update only a contiguous tensor in place.")
        if isinstance(argument, Strided):
            offsets = tensor.data_ptr() // tensor.itemsize, *tensor.stride()[:-1]
            if tensor.stride(-1) == 1 and not any(each % argument.word for each in offsets):
                return argument
            return dataclasses.replace(argument, array=tensor.clone(memory_format=torch.contiguous_format))
        if isinstance(argument, InPlace) or (tensor.is_contiguous() and tensor.data_ptr() % launch.ALIGNMENT == 0):
            return argument
        return tensor.clone(memory_format=torch.contiguous_format)


def _layout(tensor: torch.Tensor) -> Layout:
    return Layout(launch.dtype_name(tensor), tensor.stride(), tensor.data_ptr())
