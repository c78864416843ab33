"""`kernfold bench pairwise`: check and time each case beside the peers that are installed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kernfold._bench import cases, contenders, programs, startup
from kernfold._bench.timing import seconds_a_call
from kernfold._core.runtime.arrays import Array
from kernfold._registry.diagnostics import diagnostics

CASES: Sequence[cases.Case | programs.Program] = (*cases.CASES, *cases.OTHER_SHAPES, *programs.PROGRAMS)
# A row counts only if its error is at most this, or PyKeOps's own.
_TOLERANCES = {"float32": 2e-6, "float64": 1e-13}


def _measure(case: cases.Case, arrays: Sequence[Array], variants: Iterable[contenders.Contender]) -> dict[str, Any]:
    measured = []
    for call, wait, to_numpy in variants:
        results = [to_numpy(result) for result in call()]
        measured.append({"ms": seconds_a_call(call, wait) * 1e3, "error": cases.error(case, arrays, results)})
    return min(measured, key=lambda entry: entry["ms"])


def _row(case: cases.Case) -> dict[str, Any]:
    arrays = cases.data(case)
    try:
        ours = _measure(case, arrays, [contenders.kernfold(case, arrays)])
    except ImportError as error:
        return {"case": case.name, "skipped": str(error)}
    peers: dict[str, dict[str, Any]] = {}
    for name, required in case.required.items():
        try:
            peer = _measure(case, arrays, contenders.PEERS[name](case, arrays))
            peers[name] = peer | {"ratio": peer["ms"] / ours["ms"], "required": required}
        except Exception as error:  # A peer that is missing or broken does not stop the others.
            peers[name] = {"skipped": f"{type(error).__name__}: {error}".splitlines()[0]}
    tolerance = np.fmax(_TOLERANCES[case.dtype], peers.get("PyKeOps", {}).get("error", 0))
    return {"case": case.name, **ours, "correct": bool(ours["error"] <= tolerance), "peers": peers}


def rows(only: str = "") -> Iterator[dict[str, Any]]:
    """A result for each case whose name holds `only`."""
    # JAX would otherwise take most of the GPU's memory from PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    missing = diagnostics()["backends"]["cuda"]["reason"]
    for case in CASES:
        if only.lower() not in case.name.lower():
            continue
        if missing and (isinstance(case, programs.Program) or case.platform == "gpu"):
            yield {"case": case.name, "skipped": missing}
        else:
            yield programs.row(case) if isinstance(case, programs.Program) else _row(case)


def overheads() -> dict[str, float]:
    figures = startup.first_calls("llvm")
    if diagnostics()["backends"]["cuda"]["available"]:
        figures |= startup.first_calls("cuda")
        largest = max(cases.CASES, key=lambda case: case.rows)
        with contextlib.suppress(ImportError):
            figures[f"extra memory of {largest.name}, MB"] = startup.extra_gpu_megabytes(largest)
    return figures


def describe(row: dict[str, Any]) -> str:
    if "skipped" in row:
        return f"{row['case']:42} skipped: {row['skipped']}"
    line = f"{row['case']:42} {row['ms']:9.3f} ms  error {row['error']:.1e}{'' if row['correct'] else ' WRONG'}"
    for name, peer in row["peers"].items():
        if "skipped" in peer:
            line += f" | {name} skipped: {peer['skipped']}"
        else:
            verdict = "met" if row["correct"] and peer["ratio"] >= peer["required"] else "MISSED"
            line += f" | {name} {peer['ms']:.3f} ms, error {peer['error']:.1e}"
            line += f": ratio {peer['ratio']:.2f}, {peer['required']} {verdict}"
    return line
