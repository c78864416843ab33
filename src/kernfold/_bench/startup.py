"""Costs that show only in a new process, and the memory of a large call."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile

from kernfold._bench import cases, contenders

# One small call loads the framework and the compiler. The timed one is a formula that this process has not seen.
_PROGRAM = """
import json, sys, time
start = time.perf_counter()
import kernfold as kf
imported = time.perf_counter() - start
import numpy as np
x = np.ones((1000, 3), "float32")
with kf.options(backend=sys.argv[1]):
    kf.Vi(x).evaluate()
    start = time.perf_counter()
    kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)) / 0.5) @ x[:, 0]
print(json.dumps([imported, time.perf_counter() - start]))
"""


def first_calls(backend: str) -> dict[str, float]:
    """Time the import and the first call, in two processes that share one new cache."""
    with tempfile.TemporaryDirectory() as folder:
        # Installed packages have their bytecode. In a checkout, the first process writes it for the second.
        environment = os.environ | {"KERNFOLD_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _PROGRAM, backend]
        (_, cold), (imported, warm) = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
    return {
        "import, s": imported,
        f"first call on {backend}, s": cold,
        f"first call on {backend} from the disk cache, s": warm,
    }


def extra_gpu_megabytes(case: cases.Case) -> float:
    """Measure the most memory that one call holds beyond its inputs and results."""
    import torch

    contender = contenders.kernfold(case, cases.data(case))
    torch.cuda.reset_peak_memory_stats()
    results = contender.call()
    contender.wait(results)
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6
