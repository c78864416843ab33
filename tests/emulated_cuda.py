"""The fixture `cores`: the cuda backend on a GPU, and with its instructions emulated on the CPU."""

import ctypes
import re
import shutil

import pytest
from on_host import build_for_host
from support import Setup, need, unavailable

from kernfold._core.runtime import cuda
from kernfold._core.runtime.native import Hardware, Program
from kernfold._pairwise.backends import cuda as backend
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems import wide


class HostProgram(Program):
    platform = "cpu"

    def __init__(self, folder, source, names):
        library = ctypes.CDLL(
            build_for_host(folder, re.sub(r".*(APPROXIMATE|asm\(instr|asm\(\"div).*\n", "", source), "cuda_on_host.h")
        )
        self._entries = [getattr(library, f"launch_{name}") for name in names]

    def launch(self, launch, words, device, stream):
        for entry, blocks in zip(self._entries, launch.blocks, strict=True):
            assert entry(blocks, launch.lanes, 32, words, ctypes.c_size_t(len(words))) & 0xFF


@pytest.fixture(params=["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "jax"))])
def cores(request, monkeypatch, tmp_path_factory):
    """The cuda backend, taking tensor cores even for few points."""
    monkeypatch.setattr(wide, "min_width", lambda problem, sizes: wide.MIN_WIDTH)
    setup = Setup("jax" if request.param == "jax" else "torch", "cuda")
    need(setup.framework)
    if request.param == "emulated":
        if not shutil.which("c++"):
            unavailable("hip", "the emulation needs a C++ compiler")
        setup.on_gpu, folder = False, tmp_path_factory.getbasetemp()
        monkeypatch.setattr(cuda, "why_unavailable", lambda: None)
        monkeypatch.setattr(cuda, "gpu", lambda ordinal: Hardware("emulated", "sm_90", 1, 1024, 2**30, 48 << 10, 1))
        monkeypatch.setattr(cuda, "most_shared_bytes", lambda ordinal: 227 << 10)
        monkeypatch.setattr(backend, "_load", lambda source, names, *_: HostProgram(folder, source, names))
    with setup.entered():
        yield setup
    choice._choose.cache_clear()
    choice._build.cache_clear()
    choice._on_stored_pairs.cache_clear()
