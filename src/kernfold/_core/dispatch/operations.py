"""The public operations, each of which a kernel from outside can stand in for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kernfold._core import options, plugins, threads
from kernfold._core.runtime.devices import jax_platform

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        name = options.named_backend(kwargs.get("backend"))
        if name is None or not (kernel := plugins.kernel(function.__name__, name, _platform())):
            return function(*args, **kwargs)
        kwargs.pop("backend", None)
        # So that the kernel can call operations without coming back here.
        with options.options(backend=plugins.base(name)):
            return kernel(*args, **kwargs)

    OPERATIONS[function.__name__] = call
    return call


def _platform() -> str:
    """JAX's default. Asking would claim the GPU's memory, so it is asked only if there is a kernel to choose."""
    return jax_platform() if plugins.KERNELS and threads.imported("jax") else "cpu"
