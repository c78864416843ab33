"""The mode in which `explain` runs a function, so that it launches nothing."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Protocol

from kernfold._core.report import KernelReport

_thread = threading.local()


class Recorded(Protocol):
    def report(self) -> KernelReport: ...


class NeedsTracingError(BaseException):
    """Ends a dry run that has met an operation which only a trace can show."""


@contextlib.contextmanager
def dry_run() -> Iterator[list[Recorded]]:
    """Record this thread's launches, and give zeros in place of their results."""
    outer = getattr(_thread, "launches", None)
    _thread.launches = launches = list[Recorded]()
    try:
        yield launches
    finally:
        _thread.launches = outer


def is_dry_run() -> bool:
    return getattr(_thread, "launches", None) is not None


def record(launch: Recorded) -> None:
    _thread.launches.append(launch)
