"""The public operations, each of which a kernel from outside can stand in for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from kernfold import _options, _outside, _threads
from kernfold._runtime.devices import jax_platform

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        name = _options.named_backend(kwargs.get("backend"))
        if name is None or not (kernel := _outside.kernel(function.__name__, name, _platform())):
            return function(*args, **kwargs)
        kwargs.pop("backend", None)
        # So that the kernel can call operations without coming back here.
        with _options.options(backend=_outside.base(name)):
            return kernel(*args, **kwargs)

    OPERATIONS[function.__name__] = call
    return call


def _platform() -> str:
    """JAX's default. Asking would claim the GPU's memory, so it is asked only if there is a kernel to choose."""
    return jax_platform() if _outside.KERNELS and _threads.imported("jax") else "cpu"
