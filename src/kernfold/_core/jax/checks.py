"""Checks of the values in arrays. For tensors, a trace only collects them, and they run at each call."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_thread = threading.local()


class Check(NamedTuple):
    """`function(*values, **sizes)` raises if they are wrong. It closes over no length, since those vary."""

    function: Callable[..., None]
    values: tuple[Any, ...]
    sizes: dict[str, Any]
    # For one value on a GPU: whether it is right, as a tensor, and what to say if not.
    on_device: tuple[Callable[[Any], Any], str] | None = None


@contextlib.contextmanager
def collected() -> Iterator[list[Check]]:
    outer = getattr(_thread, "checks", None)
    _thread.checks = checks = list[Check]()
    try:
        yield checks
    finally:
        _thread.checks = outer


def defer(check: Check) -> None:
    if (checks := getattr(_thread, "checks", None)) is not None:
        checks.append(check)
