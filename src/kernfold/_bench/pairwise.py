"""`kernfold bench pairwise`: check and time each case beside the peers that are installed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from kernfold._bench import cases, contenders, contest, programs, startup
from kernfold._registry.diagnostics import diagnostics

CASES: Sequence[cases.Case | programs.Program] = (*cases.CASES, *cases.OTHER_SHAPES, *programs.PROGRAMS)


def _row(case: cases.Case | programs.Program, why_no_gpu: str | None) -> contest.Row:
    if why_no_gpu and (isinstance(case, programs.Program) or case.platform == "gpu"):
        return {"case": case.name, "skipped": why_no_gpu}
    if isinstance(case, programs.Program):
        return programs.row(case)
    return contest.measure(contest.Case(case.name, case.required, lambda: contenders.contest(case), lambda: None))


def rows(chosen: Sequence[cases.Case | programs.Program]) -> Iterator[contest.Row]:
    why_no_gpu = diagnostics()["backends"]["cuda"]["reason"]
    return (_row(case, why_no_gpu) for case in chosen)


def overheads() -> dict[str, float]:
    figures = startup.first_calls("llvm")
    if diagnostics()["backends"]["cuda"]["available"]:
        figures |= startup.first_calls("cuda")
        largest = max(cases.CASES, key=lambda case: case.rows)
        with contextlib.suppress(ImportError):
            figures[f"extra memory of {largest.name}, MB"] = startup.extra_gpu_megabytes(largest)
    return figures
