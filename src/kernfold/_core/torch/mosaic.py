"""Launching a Mosaic GPU kernel on PyTorch tensors, on the current stream."""

from __future__ import annotations

import array
import ctypes
import itertools
import math
import struct

import torch
from jax.extend.core import JaxprEqn

from kernfold._core.errors import KernfoldError
from kernfold._core.jax.mosaic import MosaicCall, mosaic_p
from kernfold._core.runtime import cuda, mosaic
from kernfold._core.runtime.launch import ALIGNMENT
from kernfold._core.torch.launcher import addresses_of
from kernfold._core.torch.printer import Printer, Value, rule


@rule(mosaic_p.name)
def _mosaic(p: Printer, eqn: JaxprEqn, *operands: Value) -> list[Value]:
    call = eqn.params["call"]
    tensors = [*map(p.tensor, operands[: call.views]), *map(p.buffer, operands[call.views :])]
    results = list(map(p.empty, call.results))
    p.launch(MosaicLaunch(call, p.device), [*tensors, *(each.name for each in results)], "Mosaic GPU")
    return results


class MosaicLaunch:
    def __init__(self, call: MosaicCall, device: torch.device) -> None:
        module, self._buffers, self._zeroed = call.lowered()
        self._program, self._views = mosaic.load(module, device.index), call.views
        self._pack = struct.Struct(f"{len(self._buffers)}q").pack
        self._clear = cuda.native("cuMemsetD8Async", ctypes.c_void_p, ctypes.c_ubyte, ctypes.c_size_t, ctypes.c_void_p)
        # The strides of the latest call's views, and their words.
        self._latest: tuple[object, bytes] = None, b""

    def __call__(self, stream: int, *tensors: torch.Tensor) -> None:
        """The operands and then the results. All but the views are contiguous."""
        (addresses, is_aligned), (latest, words) = addresses_of(tensors), self._latest
        strides = list(map(torch.Tensor.stride, views := tensors[: self._views]))
        if not is_aligned or strides != latest:
            if not is_aligned or not all(_suits_tma(each.stride(), each.itemsize) for each in views):
                return self(stream, *(self._readable(at, each) for at, each in enumerate(tensors)))
            words = array.array("q", itertools.chain(*strides)).tobytes()
            self._latest = strides, words
        for at in self._zeroed:
            if status := self._clear(addresses[at], 0, tensors[at].nbytes, stream):
                raise KernfoldError(f"Clearing a kernel's result failed with CUDA's error {status}.")
        return self._program(stream, self._pack(*map(addresses.__getitem__, self._buffers)) + words)

    def _readable(self, at: int, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.data_ptr() % ALIGNMENT == 0 and (at >= self._views or _suits_tma(tensor.stride(), tensor.itemsize)):
            return tensor
        return tensor.new_empty(tensor.shape).copy_(tensor)


def _suits_tma(strides: tuple[int, ...], itemsize: int) -> bool:
    return strides[-1] == 1 and 0 not in strides and math.gcd(*strides[:-1]) * itemsize % ALIGNMENT == 0
