"""On hardware where kernfold's tests have never run a backend, it is checked once before its first use."""

from __future__ import annotations

import concurrent.futures
import threading
import warnings
from collections.abc import Callable, Hashable

from kernfold._core.dispatch.dry_run import is_dry_run

# Gives what went wrong, or None.
Check = Callable[[], str | None]

_UNCHECKED = "it has never run on this kind of device and has no check there, so it is used only when it is named"
# None after a check that was passed, and otherwise the reason to pass the backend over.
_verdicts: dict[Hashable, str | None] = {}
_thread = threading.local()


class NoCheckError(Exception):
    """The backend cannot be checked here."""


def verdict(key: Hashable) -> str | None:
    """It runs nothing, so what has not been checked yet has none."""
    return _verdicts.get(key)


def checked(key: Hashable, check: Check, what: str, is_named: bool) -> str | None:
    """The verdict, after running the check if it is due. A caller who named the backend gets no warning."""
    if key not in _verdicts and not is_dry_run() and not hasattr(_thread, "is_checking"):
        _verdicts[key] = reason = _verdict_of(check)
        if not is_named and reason not in (None, _UNCHECKED):
            warnings.warn(f"kernfold passes over {what}: {reason}.", RuntimeWarning, stacklevel=2)
    return None if is_named and verdict(key) == _UNCHECKED else verdict(key)


def _verdict_of(check: Check) -> str | None:
    try:
        cause = check()
    except NoCheckError:
        return _UNCHECKED
    except Exception as error:  # Compilers raise errors of every kind.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    return cause and f"it failed its check on this device ({cause})"


def on_own_thread(check: Check) -> str | None:
    """For a check that calls operations: there it is outside every trace, mesh and option, and starts no other."""

    def run() -> str | None:
        _thread.is_checking = True
        return check()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
