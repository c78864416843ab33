"""On hardware where they have never run, the kernels of a JAX operation first check themselves against the reference.

A backend only says where it has run. The calls are those of `probes.py`.
"""

from __future__ import annotations

import concurrent.futures
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from kernfold import _options
from kernfold._dispatch import probes
from kernfold._dispatch.choice import is_dry_run
from kernfold._errors import UnsupportedError
from kernfold._options import Options
from kernfold._runtime.arrays import Array

# In the Euclidean norm. Kernels in bfloat16 stay under a third of it.
_TOLERANCE = 0.03
_UNCHECKED = "it has never run on this kind of device and has no check there, so it is used only when it is named"
# None after a check that was passed, and otherwise the objection.
_verdicts: dict[Hashable, str | None] = {}
_thread = threading.local()


def objection(operation: str, name: str, platform: str, options: Options) -> str | None:
    """Run the check if it is due."""

    def check(device: Any) -> str | None:
        if operation not in probes.PROBES:
            return _UNCHECKED
        try:
            found = _results(operation, name, device, options.interpret)
        except UnsupportedError:
            return _UNCHECKED
        # A TPU has no float64, and JAX may have been told to leave the CPU out.
        host = _device("cpu")
        pairs = zip(found, _results(operation, "reference" if host else "xla", host or device), strict=True)
        wrong = sum(not np.linalg.norm(each - right) <= _TOLERANCE * np.linalg.norm(right) for each, right in pairs)
        return f"it failed its check against the reference ({wrong} of {len(found)} arrays differ)" if wrong else None

    reason = once((operation, name, platform), check, f"{name} for {operation}", platform, options.backend is None)
    return None if reason == _UNCHECKED and options.backend else reason


def verdict(key: Hashable) -> str | None:
    return _verdicts.get(key)


def once(key: Hashable, check: Callable[[Any], str | None], what: str, platform: str, warn: bool) -> str | None:
    """The verdict of `check(device)`, which runs on a thread of its own, outside every trace, mesh and option."""

    def attempt(device: Any) -> str | None:
        _thread.is_checking = True
        try:
            return check(device)
        except Exception as error:  # Compilers raise errors of every kind.
            return f"it failed its check on this device ({' '.join(f'{type(error).__name__}: {error}'.split())[:300]})"

    is_due = key not in _verdicts and not is_dry_run() and not hasattr(_thread, "is_checking")
    if is_due and (device := _device(platform)):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            _verdicts[key] = pool.submit(attempt, device).result()
        if warn and verdict(key) not in (None, _UNCHECKED):
            warnings.warn(f"kernfold passes over {what}: {verdict(key)}.", RuntimeWarning, stacklevel=2)
    return verdict(key)


def _device(platform: str) -> Any:
    """None if a program is being lowered for a platform that is not here."""
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None


def _results(operation: str, name: str, device: Any, interpret: bool | str = False) -> list[Array]:
    usual = _options.options(backend=name, interpret=interpret, tune=False)
    with usual, jax.default_device(device), jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        return probes.results(operation)
