"""Running an operation on ones, so that PyTorch itself checks it and gives its result's dtype and shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def example(dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    return torch.ones((), dtype=dtype, device="cpu").expand([size or 1 for size in shape])


def example_result(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name == "getitem":
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        return _as_example(args[0])[tuple([_example_index(each) for each in indices])]
    args = ["cpu" if name == "to" and isinstance(each, str) else _as_example(each) for each in args]
    kwargs = {key: "cpu" if key == "device" else _as_example(each) for key, each in kwargs.items()}
    if name in ("index_select", "gather", "take", "embedding"):
        # An axis may have only the index 0.
        args = [each * 0 if isinstance(each, Tensor) and each.dtype != torch.bool else each for each in args]
    if name in ("bucketize", "searchsorted"):
        # They warn of other strides.
        args = [each.contiguous() if isinstance(each, Tensor) else each for each in args]
    return operation_named(name)(*args, **kwargs)


def _as_example(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_as_example(each) for each in value]
    if isinstance(value, Tensor):
        return example(value.dtype, value.shape)
    return "cpu" if isinstance(value, torch.device) else value


def _example_index(index: Any) -> Any:
    if not isinstance(index, Tensor):
        return index
    if index.dtype not in (torch.int32, torch.int64):
        raise IndexError(f"an index is {index.dtype}, and must be int32 or int64")
    return torch.zeros(index.shape, dtype=index.dtype, device="cpu") if index.ndim else 0


def operation_named(name: str) -> Any:
    if name in ("permute", "flip"):
        return getattr(Tensor, name)
    for place in (torch.nn.functional, torch, Tensor, torch.ops.aten):
        if callable(found := getattr(place, name, None)):
            return found
    raise NotImplementedError("it is none of PyTorch's own operations")


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
