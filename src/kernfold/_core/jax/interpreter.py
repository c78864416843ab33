"""Running a Pallas kernel in its interpreter."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import jax

# The interpreters keep their state in globals, so one kernel runs at a time.
_lock = threading.Lock()


def interpreted(launch: Callable[..., Any], result_types: Any, *arrays: Any) -> Any:
    """Call `launch` in a host callback, since the lowering of a primitive cannot declare the interpreter's effects."""

    def alone(*arrays: Any) -> Any:
        with _lock:
            return jax.device_get(jax.jit(launch)(*arrays))

    return jax.pure_callback(alone, result_types, *arrays, vmap_method="sequential")
