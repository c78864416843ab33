"""PyKeOps as a peer, in processes that compile side by side. Its cache has no lock, so each of them gets a copy."""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernfold._core.runtime import cache

# The launchers do not need PyTorch, whose import takes as long as compiling them.
_IMPORT = "import sys; sys.modules['torch'] = None; import pykeops"


def _launchers() -> Path:
    return cache.folder() / "pykeops"


@functools.cache
def build_launchers() -> None:
    """Compile, once for all processes, the C++ that PyKeOps builds on its first import."""
    environment = os.environ | {"KEOPS_CACHE_FOLDER": str(_launchers())}
    subprocess.run([sys.executable, "-c", _IMPORT], env=environment, capture_output=True, check=False)


@functools.cache
def _use_a_copy() -> None:
    os.environ["KEOPS_CACHE_FOLDER"] = own = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, own, ignore_errors=True)
    with contextlib.suppress(FileNotFoundError):
        shutil.copytree(_launchers(), own, dirs_exist_ok=True)


def lazy_tensor() -> Any:
    """Return PyKeOps's `LazyTensor` for PyTorch."""
    if multiprocessing.parent_process():
        _use_a_copy()
    with contextlib.redirect_stdout(sys.stderr):
        import pykeops
        from pykeops.torch import LazyTensor

    pykeops.set_verbose(False)
    return LazyTensor
