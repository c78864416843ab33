"""PyKeOps's configuration. `gpu_available`, `numpy_found` and `torch_found` are looked up when they are asked for."""

from __future__ import annotations

import importlib.util

from kernfold._core.runtime import cache, cuda


def get_build_folder() -> str:
    """kernfold's cache of compiled kernels."""
    return str(cache.folder())


def __getattr__(name: str) -> bool:
    if name == "gpu_available":
        return cuda.why_unavailable() is None
    if name in ("numpy_found", "torch_found"):
        return importlib.util.find_spec(name.removesuffix("_found")) is not None
    raise AttributeError(f"kernfold's pykeops.config has no {name!r}.")
