"""Launching a Mosaic GPU kernel on PyTorch tensors, on the current stream."""

from __future__ import annotations

import math

import torch
from jax.extend.core import JaxprEqn

from kernfold._core.jax.mosaic import MosaicCall, mosaic_p
from kernfold._core.runtime import mosaic
from kernfold._core.runtime.launch import ALIGNMENT
from kernfold._core.torch.launcher import current_stream
from kernfold._core.torch.printer import Printer, Value, rule


@rule(mosaic_p.name)
def _mosaic(p: Printer, eqn: JaxprEqn, *operands: Value) -> list[Value]:
    call = eqn.params["call"]
    run, tensors = MosaicLaunch(call, p.device), [*map(p.tensor, operands[: call.views])]
    tensors += map(p.dense, operands[call.views :])
    results = list(map(p.empty, call.results))
    for at in sorted(run.zeroed):
        p.line(f"{results[at - len(operands)].name}.zero_()")
    p.line(f"{p.bind(run)}({', '.join([*tensors, *(each.name for each in results)])})  # Mosaic GPU")
    return results


class MosaicLaunch:
    def __init__(self, call: MosaicCall, device: torch.device) -> None:
        module, self._buffers, self.zeroed = call.lowered()
        self._program, self._ordinal, self._views = mosaic.load(module, device.index), device.index, call.views

    def __call__(self, *tensors: torch.Tensor) -> None:
        """The operands and then the results. All but the views are contiguous."""
        addresses, strides = [each.data_ptr() for each in tensors], list[int]()
        is_readable = math.gcd(ALIGNMENT, *addresses) == ALIGNMENT
        for view in tensors[: self._views]:
            strides += (own := view.stride())
            is_readable &= _suits_tma(own, view.itemsize)
        if not is_readable:
            return self(*(self._readable(at, each) for at, each in enumerate(tensors)))
        return self._program(current_stream(self._ordinal), [addresses[at] for at in self._buffers] + strides)

    def _readable(self, at: int, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.data_ptr() % ALIGNMENT == 0 and (at >= self._views or _suits_tma(tensor.stride(), tensor.itemsize)):
            return tensor
        return tensor.new_empty(tensor.shape).copy_(tensor)


def _suits_tma(strides: tuple[int, ...], itemsize: int) -> bool:
    return strides[-1] == 1 and 0 not in strides and math.gcd(*strides[:-1]) * itemsize % ALIGNMENT == 0
