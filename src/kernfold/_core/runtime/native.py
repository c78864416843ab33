"""Compiled programs, the hardware that runs them, and what it takes to launch one."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

# The shape and dtype of an array that does not exist yet.
ShapeDtype = tuple[tuple[int, ...], str]


class Hardware(NamedTuple):
    """A device, as its driver describes it. Memory is in bytes."""

    name: str
    architecture: str
    multiprocessors: int
    max_threads: int
    memory: int
    shared_memory: int
    clock_mhz: int
    warp: int = 32  # the lanes that run in step
    is_cpu: bool = False
    has_float64: bool = True
    argument_bytes: int = 4096  # the most that a kernel's arguments may fill


class Launch(NamedTuple):
    blocks: tuple[int, ...]  # for each stage
    lanes: int
    sizes: tuple[int, ...]
    inline: tuple[bool, ...]  # for each input, whether it travels by value
    outputs: tuple[ShapeDtype, ...]  # the results, then the scratch buffers
    work: tuple[int, ...]  # for each stage, roughly the scalar operations in one block


class Staging(NamedTuple):
    """Device memory for host arrays. A copy takes its target, its source and its number of bytes."""

    buffers: Sequence[int]  # the word by which a kernel finds each
    upload: Callable[[int, int, int], object]
    download: Callable[[int, int, int], object]  # It waits for the kernels that were launched on stream 0.


def host_memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def in_one_piece(sizes: Sequence[int]) -> tuple[list[int], int]:
    """The starts of aligned parts, and the size of them all. Each allocation takes as long as a small kernel."""
    *starts, total = itertools.accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
    return starts, max(total, 1)


class Program(abc.ABC):
    """Loaded code with one entry for each stage. Its arguments are packed in words of 8 bytes."""

    platform: str
    shared_bytes = 0  # that a block gets at its launch

    def __init__(self, code: bytes, entries: tuple[int, ...]) -> None:
        self.entries = entries
        # The same in every process, so that JAX's own compilation cache can refer to it.
        self.id = int.from_bytes(hashlib.sha256(code).digest()[:7])

    @abc.abstractmethod
    def launch(self, launch: Launch, words: bytes, device: int, stream: int) -> None: ...

    def staging(self, ordinal: int, sizes: Sequence[int]) -> contextlib.AbstractContextManager[Staging]:
        """Buffers that last until the block ends. Programs that run on the host's own memory have none."""
        raise NotImplementedError


class Driver:
    """Starts a driver once. Its threads and handles do not survive a fork."""

    def __init__(self, name: str, start: Callable[[], str | None]) -> None:
        """`start` gives None, or else what the machine lacks and how to get it."""
        self._name, self._start = name, start
        self._started: tuple[int, str | None] | None = None

    def why_unavailable(self) -> str | None:
        if self._started is None:
            self._started = os.getpid(), self._start()
        process, reason = self._started
        if reason is None and process != os.getpid():
            return (
                f"{self._name} cannot be used in a process that was forked after its parent used it. "
                "Start workers with 'spawn'."
            )
        return reason


def loaded_library(name: str) -> Path | None:
    """The file of the shared library, such as "libsycl.so", that this process has already loaded."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            path = Path(line.split(maxsplit=5)[-1])
            if path.name.startswith(name):
                return path
    return None
