"""The setting in which JAX traces for tensors. There it holds no data and opens no device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from kernfold._core.errors import ValidationError
from kernfold._core.jax import internals, jaxprs
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.runtime.arrays import NumpyArray, numpy_dtype
from kernfold._core.runtime.devices import TensorDevice, tracing_for
from kernfold._core.torch.constants import torch_dtype
from kernfold._core.torch.program import printed


def described(device: torch.device, steady: bool) -> TensorDevice:
    if device.type != "cuda":
        return TensorDevice(device.type, steady=steady, runner=_runner)
    gpu = torch.cuda.get_device_properties(device)
    figures = None if torch.version.hip else (10 * gpu.major + gpu.minor, gpu.multi_processor_count)
    return TensorDevice("cuda" if figures else "rocm", device.index, figures, gpu.name, steady, _runner)


@contextlib.contextmanager
def context(place: TensorDevice) -> Iterator[None]:
    """In it, kernels are chosen for this device, and none of JAX's settings shows."""
    with (
        tracing_for(place),
        jax.core.eval_context(),
        jax.default_device(internals.host_device()),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.disable_jit(False),
        jax.default_matmul_precision(None),
        usual_promotion(),
    ):
        yield


def _runner(place: TensorDevice, function: Callable[..., Any], arrays: Any, x64: bool) -> Callable[[], Sequence[Any]]:
    """For autotuning and the check on first use: `function(*arrays)` on tensors, as a call that waits for them."""
    leaves, tree = jax.tree.flatten(arrays)
    device = torch.device("cpu") if place.platform == "cpu" else torch.device("cuda", place.ordinal)
    with context(place):
        whole = jaxprs.traced(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)), leaves, x64)
        program = printed(jaxprs.expanded(whole, place.platform, x64), device)
    tensors = [as_tensor(np.asarray(each)).to(device) for each in leaves]

    def run() -> Sequence[Any]:
        results = program(*tensors)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return list(map(_OnDevice, results))

    return run


class _OnDevice:
    """It is copied to the host only when NumPy asks, so that a timing leaves the copy out."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __array__(self, *_: Any, **__: Any) -> NumpyArray:
        return as_numpy(self._tensor)


def device_named(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except (TypeError, RuntimeError) as error:
        raise ValidationError(f"device is {device!r}. Expected one of PyTorch's, such as 'cpu' or 'cuda'.") from error


def jax_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    try:
        return np.dtype(numpy_dtype(str(dtype).removeprefix("torch.")))
    except TypeError:
        raise ValidationError(f"A tensor has dtype {dtype}, which no operation takes. Cast it.") from None


def as_numpy(tensor: torch.Tensor) -> NumpyArray:
    """The two libraries share the narrow floats only through their bits."""
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(jax_dtype(tensor.dtype))


def as_tensor(array: NumpyArray) -> torch.Tensor:
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}").copy()).view(torch_dtype(array.dtype))
