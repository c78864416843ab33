"""The public operations, each of which a kernel from outside can stand in for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from kernfold._core import options, plugins, threads
from kernfold._core.runtime.containers import is_instance
from kernfold._core.runtime.devices import jax_platform

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        name = options.named_backend(kwargs.get("backend"))
        if name is None or not (kernel := plugins.kernel(function.__name__, name, _platform(args))):
            return function(*args, **kwargs)
        kwargs.pop("backend", None)
        # So that the kernel can call operations without coming back here.
        with options.options(backend=plugins.base(name)):
            return kernel(*args, **kwargs)

    OPERATIONS[function.__name__] = call
    return call


def _platform(args: Sequence[Any]) -> str:
    """The tensors', or JAX's default. Asking JAX would claim the GPU's memory, so it waits for a kernel to choose."""
    if tensors := [each for each in args if is_instance(each, "torch", "Tensor")]:
        return "gpu" if tensors[0].is_cuda else "cpu"
    return jax_platform() if plugins.KERNELS and threads.imported("jax") else "cpu"
