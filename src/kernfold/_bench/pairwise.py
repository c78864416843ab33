"""`kernfold bench pairwise`: check and time each case beside the peers that are installed."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from kernfold._bench import cases, contenders, contest, programs
from kernfold._registry.diagnostics import diagnostics

CASES: Sequence[cases.Case | programs.Program] = (*cases.CASES, *cases.OTHER_SHAPES, *programs.PROGRAMS)
# One small call loads the framework and the compiler. The timed one is a formula that this process has not seen.
_FIRST_CALL = """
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


def _row(case: cases.Case | programs.Program, why_no_gpu: str | None) -> contest.Row:
    if why_no_gpu and (isinstance(case, programs.Program) or case.platform == "gpu"):
        return {"case": case.name, "skipped": why_no_gpu}
    if isinstance(case, programs.Program):
        return programs.row(case)
    return contest.measure(contest.Case(case.name, case.required, lambda: contenders.contest(case), lambda: None))


def rows(chosen: Sequence[cases.Case | programs.Program]) -> Iterator[contest.Row]:
    why_no_gpu = diagnostics()["backends"]["cuda"]["reason"]
    return (_row(case, why_no_gpu) for case in chosen)


def _first_calls(backend: str) -> dict[str, float]:
    """Time the import and the first call, in two processes that share one new cache."""
    with tempfile.TemporaryDirectory() as folder:
        # Installed packages have their bytecode. In a checkout, the first process writes it for the second.
        environment = os.environ | {"KERNFOLD_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _FIRST_CALL, backend]
        (_, cold), (imported, warm) = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
    return {
        "import, s": imported,
        f"first call on {backend}, s": cold,
        f"first call on {backend} from the disk cache, s": warm,
    }


def _extra_gpu_megabytes(case: cases.Case) -> float:
    """Measure the most memory that one call holds beyond its inputs and results."""
    import torch

    contender = contenders.kernfold(case, cases.data(case))
    torch.cuda.reset_peak_memory_stats()
    results = contender.call()
    contender.wait(results)
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6


def overheads() -> dict[str, float]:
    figures = _first_calls("llvm")
    if diagnostics()["backends"]["cuda"]["available"]:
        figures |= _first_calls("cuda")
        largest = max(cases.CASES, key=lambda case: case.rows)
        with contextlib.suppress(ImportError):
            figures[f"extra memory of {largest.name}, MB"] = _extra_gpu_megabytes(largest)
    return figures
