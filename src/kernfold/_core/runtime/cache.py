"""The disk cache of compiled kernels.

It needs no lock. An entry appears by an atomic rename and starts with the hash of its contents,
so a reader sees a whole entry or rebuilds it. A cache that cannot be written only costs time.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from kernfold._core.files import replacing
from kernfold._core.options import amount

_DEFAULT_MEGABYTES = 512
_DIGEST = hashlib.sha256().digest_size
# Only files with our own names are ever deleted, wherever the user points the cache.
_ENTRY = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+\.partial)?")
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    if chosen := os.environ.get("KERNFOLD_CACHE_DIR", "").strip():
        return Path(chosen).expanduser()

    return platformdirs.user_cache_path("kernfold")


def limit() -> int:
    """The most bytes that the cache keeps."""
    return int(amount("KERNFOLD_CACHE_MB", _DEFAULT_MEGABYTES, "megabytes") * 2**20)


def get_or_build(identity: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """The bytes stored for `identity`, which must name everything that `build` depends on."""
    key, most = hashlib.sha256(repr(tuple(identity)).encode()).hexdigest(), limit()
    path = folder() / f"{key}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST] == _digest(key, stored[_DIGEST:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[_DIGEST:]
    payload = build()
    with contextlib.suppress(OSError):
        write(path, _digest(key, payload) + payload)
    trim(most)
    return payload


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def write(path: Path, contents: bytes) -> None:
    """Write a file atomically, and make its folder if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(contents)


def entries() -> list[tuple[Path, os.stat_result]]:
    """The cache's files, most recently used first."""
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            if _ENTRY.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def trim(most: int) -> None:
    """Delete the least recently used entries past `most` bytes, and what killed writers left."""
    size = 0
    for path, status in entries():
        size += status.st_size
        if size > most or (path.suffix == ".partial" and time.time() - status.st_mtime > _ABANDONED_SECONDS):
            with contextlib.suppress(OSError):
                path.unlink()
