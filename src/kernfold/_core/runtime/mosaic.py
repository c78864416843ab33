"""Mosaic GPU kernels without XLA: JAX's CUDA plugin compiles a module into a function that launches it."""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata

import jax
import jaxlib.version

from kernfold._core.errors import BackendUnavailableError
from kernfold._core.runtime import cuda, cuda_packages

# The plugin's calling convention changes between releases, and a wrong guess would crash.
_UNKNOWN_JAX = (0, 13)
_TAKES_ORDINAL = (0, 12)

_failures: list[str] = []


@functools.cache
def _plugin() -> str | None:
    for major in range(cuda_packages.major(), 11, -1):
        for found in importlib.metadata.distributions(name=f"jax-cuda{major}-pjrt"):
            if found.version == jaxlib.version.__version__:
                return str(found.locate_file(f"jax_plugins/xla_cuda{major}/xla_cuda_plugin.so"))
    return None


def why_unavailable() -> str | None:
    if jax.__version_info__ >= _UNKNOWN_JAX:
        return f"From PyTorch it needs a JAX before {'.'.join(map(str, _UNKNOWN_JAX))}, but JAX is {jax.__version__}."
    if _plugin() is None:
        plugin = f"jax[cuda{cuda_packages.major()}]=={jax.__version__}"
        return f'From PyTorch it compiles with the CUDA plugin of JAX: pip install "{plugin}".'
    return next(iter(_failures), None)


class MosaicProgram:
    """A module, compiled and loaded on one GPU."""

    def __init__(self, module: bytes, ordinal: int) -> None:
        build = ctypes.CDLL(_plugin()).MosaicGpuCompile
        build.argtypes, build.restype = (ctypes.c_char_p, ctypes.c_int), ctypes.POINTER(ctypes.c_void_p)
        with cuda.on_device(ordinal):
            handles = build(module, len(module))
        if not handles:
            _failures.append("The CUDA plugin of JAX has failed to compile a kernel. It needs ptxas and libdevice.")
            raise BackendUnavailableError(_failures[0])
        is_new = jaxlib.version.__version_info__ >= _TAKES_ORDINAL
        self._before, self._after = ([handles[2], handles[0]], [ordinal]) if is_new else ([handles[0]], [])
        types = [ctypes.c_void_p] * (len(self._before) + 2) + [ctypes.c_int] * len(self._after)
        self._launch = ctypes.CFUNCTYPE(None, *types)(handles[1])

    def __call__(self, stream: int, words: bytes) -> None:
        """The thread must be on the device. `words` has the buffers' addresses, and whatever else the module reads."""
        self._launch(*self._before, stream, words, *self._after)


# A module is never unloaded, since a captured graph may still launch it.
load = functools.cache(MosaicProgram)
