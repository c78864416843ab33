"""How a printed function holds JAX's dtypes and constants in tensors."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from jax.typing import DTypeLike
from torch import Tensor

from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime import cuda

_MOST_KEPT_BYTES = 1 << 20


def is_float8(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith("float8")


def is_wide_unsigned(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "u" and dtype.itemsize > 1


@functools.cache
def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    name = np.dtype(dtype).name
    if name.endswith("int4") or not isinstance(found := getattr(torch, name, None), torch.dtype):
        raise UnsupportedError(f"PyTorch has no {name}. Convert the array to a wider dtype, or call from JAX.")
    return found


@functools.cache
def held_dtype(dtype: DTypeLike) -> torch.dtype:
    """PyTorch has few operations on float8 and on wide unsigned integers, so their bits are held in another type."""
    dtype = np.dtype(dtype)
    if is_wide_unsigned(dtype):
        return torch_dtype(dtype.name.removeprefix("u"))
    return torch.uint8 if is_float8(dtype) else torch_dtype(dtype)


def from_bytes(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape).clone()


def on_device(constant: Tensor, device: torch.device) -> Tensor:
    """Programs share a small constant, and it is never freed, since a CUDA graph may outlive its program."""
    constant = constant.clone(memory_format=torch.contiguous_format)
    if device.type == "cpu":
        return constant
    if constant.nbytes > _MOST_KEPT_BYTES:
        return _uploaded(constant, device)
    return _kept(constant.view(-1).view(torch.uint8).numpy().tobytes(), constant.dtype, tuple(constant.shape), device)


@functools.cache
def _kept(data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return _uploaded(from_bytes(data, dtype, shape), device)


def _uploaded(constant: Tensor, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return constant.to(device)
    # The host waits only for this copy, and afterwards any stream may read it.
    relaxed = contextlib.nullcontext() if cuda.why_unavailable() else cuda.beside_capture()
    with relaxed, torch.cuda.stream(stream := _side_stream(device)):
        copy = constant.to(device, non_blocking=True)
        stream.record_event().synchronize()
    return copy


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
