"""The harness of `kernfold bench`: check our result, time it beside its peers, and print a row.

A suite is a module with `CASES`. It may have `overheads()` for figures that are no row, and `BYTES_A_PROCESS`, the GPU
memory of one case, if its cases are to compile side by side.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernfold._core.errors import BackendUnavailableError
from kernfold._core.runtime import cpu, cuda

# A row of the report, or a peer's part of one, as it is written in JSON.
Row = dict[str, Any]
# The text and the number format of each figure that a row may have.
_FIGURES = {
    "ms": ("{} ms", ".3f"),
    "TFLOP/s": ("{} TFLOP/s", ".3g"),
    "TB/s": ("{} TB/s", ".3g"),
    "first call, s": ("first call {} s", ".1f"),
    "error": ("error {}", ".1e"),
    "error over plain": ("error {} of plain's", ".2f"),
}
_WINDOW_SECONDS, _SLOW_SECONDS = 0.05, 0.3
_MOST_MEMORY = 0.25  # of the unfused formula's


class Entrant(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], object] = lambda _: None  # until a result is ready
    # Our work over its own, where it does another amount. The ratio is then one of rates.
    share: float = 1.0
    # The forward and backward passes together. With it, each figure is a pair.
    both: Callable[[], Any] | None = None


class Contest(NamedTuple):
    ours: Entrant
    error: Callable[[Any], float]  # of a result, against float64
    tolerance: float
    # Each builds a peer, or several variants of which the fastest counts. A missing library raises ImportError.
    peers: Mapping[str, Callable[[], Entrant | Iterator[Entrant]]]
    work: ArrayLike = 0.0  # in 10¹² of `unit`
    unit: str = ""
    error_name: str = "error"
    peer_figures: tuple[str, ...] = ("ms",)
    more_figures: Callable[[], Row] = dict


class Case(NamedTuple):
    name: str
    # The least ratio that the project accepts, to the fastest peer or to each one.
    required: float | tuple[float, float] | Mapping[str, float] | None
    # What has to time itself gives its figures in place of a contest.
    prepare: Callable[[], Contest | Row]
    why_skipped: Callable[[], str | None] = cuda.why_unavailable


def in_jax(function: Callable[..., Any], *arrays: object, share: float = 1.0) -> Entrant:
    import jax

    jitted = jax.jit(function)
    return Entrant(lambda: jitted(*arrays), jax.block_until_ready, share)


def in_torch(call: Callable[[], Any]) -> Entrant:
    import torch

    return Entrant(call, lambda _: torch.cuda.synchronize())


def in_float64(array: ArrayLike) -> NDArray[np.float64]:
    return np.asarray(array).astype("float64")


def relative_error(found: ArrayLike, right: NDArray[Any]) -> float:
    return float(np.linalg.norm(in_float64(found) - right) / np.linalg.norm(right))


def _skipped(failure: Exception, **figures: bool) -> Callable[[], Row]:
    reason = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
    return lambda: {"skipped": reason, **figures}


def seconds_a_call(call: Callable[[], Any], wait: Callable[[Any], object]) -> float:
    """Return the median wall time of back-to-back calls. `wait` blocks until a result is ready."""

    def window(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    # Even a call that has run may compile again: importing a library that adds to jit's key empties its cache.
    window(1)
    once = window(1)
    if once > _SLOW_SECONDS:
        return statistics.median([once, window(1)])
    calls = max(1, min(300, int(_WINDOW_SECONDS / once)))
    return statistics.median(window(calls) for _ in range(7))


def _compiled(contest: Contest, entrant: Entrant, names: Sequence[str]) -> Callable[[], Row]:
    """Make the first calls. Return a function that times further ones, and gives the figures with these names."""
    calls, first, errors = list(filter(None, (entrant.call, entrant.both))), [], []
    for call in calls:
        start = time.perf_counter()
        entrant.wait(result := call())
        first.append(time.perf_counter() - start)
        if contest.error_name in names:
            errors.append(float(contest.error(result)))

    def timed() -> Row:
        seconds = np.array([seconds_a_call(call, entrant.wait) for call in calls]) * entrant.share
        rate = np.divide(contest.work, seconds)
        figures: Row = {"ms": seconds * 1e3, contest.unit: rate, "first call, s": first, contest.error_name: errors}
        return {name: np.squeeze(figures[name]).tolist() for name in names if name}

    return timed


def _prepared(case: Case) -> Callable[[], Row]:
    """Compile and check all that a case runs. Return a function that times it."""
    if missing := case.why_skipped():
        return lambda: {"skipped": missing}
    try:
        if not isinstance(contest := case.prepare(), Contest):
            return lambda: contest
        ours = _compiled(contest, contest.ours, ("ms", contest.unit, "first call, s", contest.error_name))
    except (ImportError, BackendUnavailableError) as failure:
        return _skipped(failure)
    except Exception as failure:  # A broken case fails the run, but does not stop it.
        return _skipped(failure, correct=False)
    peers: dict[str, list[Callable[[], Row]]] = {}
    for name, build in contest.peers.items():
        try:
            variants = [built] if isinstance(built := build(), Entrant) else built
            peers[name] = [_compiled(contest, each, contest.peer_figures) for each in variants]
        except Exception as failure:  # A peer that is missing or broken does not stop the others.
            peers[name] = [_skipped(failure)]
    return lambda: _row(case, contest, ours(), {name: _fastest(each) for name, each in peers.items()})


def _fastest(variants: Sequence[Callable[[], Row]]) -> Row:
    return min((timed() for timed in variants), key=lambda figures: figures.get("ms", 0))


def _row(case: Case, contest: Contest, ours: Row, peers: dict[str, Row]) -> Row:
    # An error that is no larger than PyKeOps's own is accepted too.
    tolerance = np.fmax(contest.tolerance, peers.get("PyKeOps", {}).get("error", 0))
    row = ours | {"correct": bool(np.all(ours[contest.error_name] <= tolerance))}
    ratios = {name: np.divide(peer["ms"], ours["ms"]).tolist() for name, peer in peers.items() if "ms" in peer}
    if isinstance(case.required, Mapping):
        for name, ratio in ratios.items():
            peers[name] |= {"ratio": ratio, "required": case.required[name]}
    else:
        row["required"] = case.required
        if ratios:
            row["ratios" if contest.ours.both else "ratio"] = np.min(list(ratios.values()), 0).tolist()
    return row | {"peers": peers} | contest.more_figures()


def measure(case: Case) -> Row:
    return {"case": case.name} | _prepared(case)()


def _measure_in_turn(case: Case, everyone: threading.Barrier, turn: threading.Lock) -> Row:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    timed = _prepared(case)
    everyone.wait()
    with turn:
        row = {"case": case.name} | timed()
    # A process that ends would disturb those that are still timing.
    everyone.wait()
    return row


def rows(cases: Sequence[Case], bytes_a_process: float | None = None) -> Iterator[Row]:
    """Measure each case. Given the GPU memory of one, processes compile side by side, and then take turns to time."""
    if bytes_a_process is None or cuda.why_unavailable():
        yield from map(measure, cases)
        return
    context = multiprocessing.get_context("spawn")
    width = max(1, min(cpu.core_count(), int(cuda.gpu(0).memory / bytes_a_process)))
    for batch in (cases[at : at + width] for at in range(0, len(cases), width)):
        with concurrent.futures.ProcessPoolExecutor(len(batch), context) as pool, context.Manager() as manager:
            everyone, turn = manager.Barrier(len(batch)), manager.Lock()
            futures = [pool.submit(_measure_in_turn, case, everyone, turn) for case in batch]
            for future in concurrent.futures.as_completed(futures):
                future.result()  # A failure ends the manager, and with it the others' wait.
        yield from (future.result() for future in futures)


def describe(row: Row) -> str:
    """Format a row as one line. A figure may be a pair: the forward pass, and both passes."""

    def listed(values: ArrayLike, form: str) -> str:
        return " / ".join(format(value, form) for value in np.ravel(values))

    def summary(of: Row) -> str:
        parts = (text.format(listed(of[key], form)) for key, (text, form) in _FIGURES.items() if key in of)
        return f"skipped: {of['skipped']}" if "skipped" in of else ", ".join(parts)

    def verdict(separator: str, of: Row) -> str:
        if (ratio := of.get("ratio", of.get("ratios"))) is None:
            return ""
        text = f"{separator}ratio {listed(ratio, '.2f')}"
        if required := of["required"]:
            is_met = row["correct"] and np.greater_equal(ratio, required).all()
            text += f", {listed(required, 'g')} {'met' if is_met else 'MISSED'}"
        return text

    line = f"{row['case']:46} {summary(row)}{'' if row.get('correct', True) else ' WRONG'}"
    if "skipped" not in row:
        line += "".join(f" | {name} {summary(peer)}{verdict(': ', peer)}" for name, peer in row["peers"].items())
        line += verdict(" | ", row)
    if "extra MB" in row:
        share = row["extra MB"] / row["unfused extra MB"]
        line += f" | extra memory {row['extra MB']:.0f} MB, {share:.2f} of unfused, at most {_MOST_MEMORY} "
        line += "met" if share <= _MOST_MEMORY else "MISSED"
    return line
