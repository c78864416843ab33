"""Where the Hopper kernels can run. Asking does not import Pallas."""

from __future__ import annotations

import jax

from kernfold._core.dispatch.backend import Site
from kernfold._core.lengths import faster_if_steady
from kernfold._core.runtime import cpu, mosaic
from kernfold._core.runtime.devices import traced_for

# Pallas changes between releases.
_OLDEST_JAX = (0, 11, 2)
# In the interpreter, each warpgroup may block a thread while it waits at a barrier.
_INTERPRETER_THREADS = 6
_NOT_STEADY = (
    "its kernels are compiled for exact lengths, and these are not steady. They become so when calls repeat them, "
    "unless deterministic is set"
)


def has_tensor_memory(site: Site) -> bool:
    return site.gpu is not None and site.gpu[0] == 100


def why_not_hopper(site: Site, or_blackwell: bool = False) -> str | None:
    """A backend asks this last, when nothing else rules its kernels out."""
    if (tensors := traced_for()) and site.interpret:
        return "its interpreter takes only JAX arrays"
    if site.interpret and max(cpu.core_count(), jax.device_count("cpu")) < _INTERPRETER_THREADS:
        return (
            f"the interpreter can hang with fewer than {_INTERPRETER_THREADS} threads in XLA's pool. "
            f"Set JAX_NUM_CPU_DEVICES={_INTERPRETER_THREADS} before JAX starts"
        )
    if site.gpu and site.gpu[0] != 90 and not (or_blackwell and has_tensor_memory(site)):
        return f"its kernels are for Hopper{' and sm_100' * or_blackwell}, and this GPU is sm_{site.gpu[0]}"
    if tensors and not tensors.steady:
        if reason := why_no_mosaic_gpu():
            return reason
        faster_if_steady()
        return _NOT_STEADY
    return None


def why_no_mosaic_gpu() -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"It needs JAX {'.'.join(map(str, _OLDEST_JAX))} and Python 3.12, but JAX is {jax.__version__}."
    return mosaic.why_unavailable() if traced_for() else None
