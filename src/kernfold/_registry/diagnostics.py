"""`diagnostics`: what works on this machine."""

from __future__ import annotations

import dataclasses
import os
import platform
from typing import Any

from kernfold._core import options
from kernfold._core.runtime import cache, cuda
from kernfold._core.runtime.cuda_packages import version_of, why_jax_lacks_the_gpu
from kernfold._core.runtime.devices import devices
from kernfold._pairwise.dispatch.ops import BACKENDS

_PACKAGES = ("kernfold", "numpy", "jax", "llvmlite", "triton", "torch", "cuda-bindings")


def diagnostics() -> dict[str, Any]:
    """Report the versions, devices, backends, options and cache as JSON data, with how to enable a missing backend."""
    reasons = {name: backend.why_unavailable() for name, backend in BACKENDS.items()} | _attention_only()
    entries, folder = cache.entries(), cache.folder().absolute()
    existing = next(filter(os.path.exists, (folder, *folder.parents)))
    chosen = options.call_options(None, None)._asdict()
    return {
        "versions": {"python": platform.python_version(), **{name: version_of(name) for name in _PACKAGES}},
        "devices": [dataclasses.asdict(device) for device in devices()],
        "backends": {name: {"available": reason is None, "reason": reason} for name, reason in reasons.items()},
        "why_jax_lacks_the_gpu": why_jax_lacks_the_gpu(),
        "options": {name: value for name, value in chosen.items() if name != "config"},
        "cache": {
            "folder": str(cache.folder()),
            "writable": existing.is_dir() and os.access(existing, os.W_OK),
            "entries": len(entries),
            "bytes": sum(status.st_size for _, status in entries),
            "limit": cache.limit(),
        },
    }


def _attention_only() -> dict[str, str | None]:
    """The GPU is asked through the driver, because JAX would reserve most of its memory."""
    if missing := cuda.why_unavailable():
        return {
            "pallas": None if version_of("libtpu") else f'{missing} For a TPU: pip install ".[tpu]".',
            "triton": missing,
        }
    from kernfold._attention.dispatch.ops import DENSE

    backends = DENSE.backends
    gpu = cuda.gpu(0).architecture
    other_gpu = None if gpu == "sm_90" else f"Its kernels are for Hopper, and this GPU is {gpu}."
    return {"pallas": other_gpu or backends["pallas"].why_unavailable(), "triton": backends["triton"].why_unavailable()}
