"""The backends and kernels that other code has added."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

ENTRY_POINTS = "kernfold.backends"

BACKENDS: dict[str, Any] = {}
# By operation and backend, and then by platform. None stands for every platform.
KERNELS: dict[tuple[str, str], dict[str | None, Callable[..., Any]]] = {}


def installed() -> dict[str, Any]:
    """The entry points of other packages, by name. None is loaded."""
    import importlib.metadata

    return {point.name.lower(): point for point in importlib.metadata.entry_points(group=ENTRY_POINTS)}


def knows(name: str) -> bool:
    """Whether a plugin has this name. An entry point is loaded when its name is first used."""
    if name not in BACKENDS and (point := installed().get(name)):
        BACKENDS[name] = point.load()
    return name in BACKENDS or any(backend == name for _, backend in KERNELS)


def kernel(operation: str, backend: str, platform: str | None) -> Callable[..., Any] | None:
    """A plugin's kernel for an operation. Without a platform, the kernel of any platform will do."""
    found = KERNELS.get((operation, backend), {})
    chosen = found.get(platform) or found.get(None) or (next(iter(found.values()), None) if platform is None else None)
    return chosen or getattr(BACKENDS.get(backend), operation, None)


def base(backend: str) -> str | None:
    """The built-in backend that runs what this one has no kernel for."""
    return getattr(BACKENDS.get(backend), "base", None)
