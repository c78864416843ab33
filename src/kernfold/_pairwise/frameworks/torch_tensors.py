"""PyTorch: what kernfold needs from its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import AnyArray, NumpyArray, Target
from kernfold._core.runtime.native import ShapeDtype
from kernfold._pairwise.frameworks import torch_solve
from kernfold._pairwise.frameworks.base import Framework


class Tensors(Framework):
    """`run` launches a kernel at once, whatever is tracing or differentiating."""

    name = "PyTorch"

    def default_float(self) -> str:
        return str(torch.get_default_dtype())[6:]

    def dtype(self, array: Tensor) -> str:
        return str(array.dtype)[6:]

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    @property
    def namespace(self) -> Any:
        return torch

    def dtype_object(self, name: str) -> Any:
        return getattr(torch, name)

    def is_differentiated(self, array: Tensor) -> bool:
        return (array.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(array).tangent is not None

    def is_readable(self, array: Tensor) -> bool:
        if type(array) not in PLAIN or array.is_meta:
            return False
        is_captured = array.is_cuda and torch.cuda.is_current_stream_capturing()
        return not (is_captured or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active())

    def extent(self, array: Tensor) -> tuple[int, int]:
        if not array.dtype.is_signed:  # PyTorch has few functions for these.
            return super().extent(array)
        low, high = torch.stack(torch.aminmax(array)).tolist()
        return low, high

    def sum_by_label(self, values: Tensor, labels: Tensor, count: int) -> Tensor:
        return values.new_zeros(count, values.shape[1]).index_add(0, labels, values)

    def arange(self, length: int, like: Tensor) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=like.device)

    def stable_argsort(self, array: Tensor) -> Tensor:
        return torch.argsort(array, dim=-1, stable=True)

    def least_places(self, matrix: Tensor, k: int) -> Tensor:
        if matrix.dtype != torch.float32 or 2 * k > matrix.shape[1]:
            return self.stable_argsort(matrix)[:, :k]
        # Selecting is quicker than sorting but not stable, so each key ends in its column. Adding 0 turns -0 into 0.
        bits, columns = (matrix + 0.0).view(torch.int32), torch.arange(matrix.shape[1], device=matrix.device)
        return columns.add(bits ^ (bits >> 31 & 2**31 - 1), alpha=2**32).topk(k, largest=False).indices

    def take(self, array: Tensor, positions: Tensor) -> Tensor:
        return array.index_select(0, positions.reshape(-1)).reshape(*positions.shape, array.shape[1])

    def sum_at(self, values: Tensor, positions: Tensor, length: int, platform: str) -> Tensor:
        totals = values.new_zeros(length, values.shape[1])
        # Each of these adds atomically on the other kind of device.
        if platform == "cpu":
            return totals.scatter_add_(0, positions.long()[:, None].expand_as(values), values)
        return totals.index_put_((positions,), values, accumulate=True)

    def detach(self, array: AnyArray) -> AnyArray:
        return array.detach() if isinstance(array, Tensor) else array

    def complex(self, real: Tensor, imag: Tensor) -> Tensor:
        return torch.complex(real, imag)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        # Neither autocast nor TF32 touches float64, in a backward pass either, and switching them off would reach
        # other threads.
        if a.dtype == torch.float32 and a.device.type in ("cpu", "cuda") and _rounds_products(a.device.type):
            return (a.double() @ b.double()).float()
        return a @ b

    def without_derivative(self, result: AnyArray, sources: Sequence[AnyArray], message: str) -> AnyArray:
        return torch_solve.NoDerivative.apply(message, result, *sources)  # type: ignore[no-untyped-call]

    def device(self, array: Tensor) -> Any:
        return array.device  # It prints as its name, which takes microseconds to make.

    def target(self, array: Tensor) -> Target:
        if array.is_cuda:
            return Target(self.name, "rocm" if torch.version.hip else "cuda", array.get_device())
        return Target(self.name, array.device.type)

    def adopt(self, array: AnyArray, like: Tensor) -> Tensor:
        return (array if isinstance(array, Tensor) else torch.as_tensor(array)).to(like.device)

    def to_numpy(self, array: Tensor) -> NumpyArray:
        return self.contiguous(array).numpy(force=True)

    def empty(self, shape_dtype: ShapeDtype, like: Tensor) -> Tensor:
        return torch.empty(shape_dtype[0], dtype=getattr(torch, shape_dtype[1]), device=like.device)

    def contiguous(self, array: Tensor) -> Tensor:
        # Forward mode makes zeros that have no memory, and a view can carry a sign that its memory lacks.
        if not array.data_ptr() and array.numel():
            if array._is_zerotensor():
                return torch.zeros_like(array)
            raise ValidationError(
                f"The memory of a tensor of shape {tuple(array.shape)} has been freed, as sharded training does "
                "between uses. Build and reduce the formula while its tensors are whole."
            )
        return array.resolve_neg().contiguous()

    def pointer(self, array: Tensor) -> int:
        return array.data_ptr()

    def stream(self, ordinal: int) -> int:
        return int(torch._C._cuda_getCurrentRawStream(ordinal))

    def numbers(self, values: Sequence[float], dtype: str) -> AnyArray:
        if not torch.compiler.is_compiling():
            return super().numbers(values, dtype)
        # Arithmetic with a tensor is the one use that keeps a changing number an input of the graph.
        one = torch.ones((), dtype=getattr(torch, dtype), device="cpu")
        return torch.stack([one * value for value in values])


TENSORS = Tensors()
PLAIN = (Tensor, torch.nn.Parameter, np.ndarray)


def _rounds_products(device_type: str) -> bool:
    return torch.is_autocast_enabled(device_type) or _allows_fewer_bits(device_type)


def _allows_fewer_bits(device_type: str) -> bool:
    library = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
    return library.matmul.fp32_precision not in ("ieee", "none")


# As torch.compiler.assume_constant_result does, which would import Dynamo.
_allows_fewer_bits._dynamo_marked_constant = True  # type: ignore[attr-defined]
