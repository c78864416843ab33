"""Imports, locks and caches that stay sound among threads, and when one of them forks, as a data loader does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


def imported(name: str) -> Any:
    """A library, if anyone has imported it. Unlike sys.modules, this waits for a thread that is still doing so."""
    return importlib.import_module(name) if name in sys.modules else None


def after_fork(function: Callable[[], object]) -> None:
    """Call it in each forked child, which has no thread but the one that forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def lock() -> threading.RLock:
    """A fork waits for it, so that no child inherits it locked. Make one for each module, not for each object."""
    made = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=made.acquire, after_in_parent=made.release, after_in_child=made.release)
    return made


def once(function: Callable[[], Result]) -> Callable[[], Result]:
    """Like functools.cache, which may call a function again from a second thread."""
    cached, guard = functools.cache(function), lock()

    @functools.wraps(function)
    def call() -> Result:
        with guard:
            return cached()

    return call


class cached_property(functools.cached_property[Result]):  # noqa: N801
    """It lacks the lock that Python 3.11 shares between all objects of a class, and holds while one compiles."""

    def __init__(self, function: Callable[[Any], Result]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()
