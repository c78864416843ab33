"""What the suites of `kernfold bench` share: check our result, time it beside its peers, and print a row.

A suite is a module with `CASES`. It may have its own `rows(cases)`, and `overheads()` for figures that are no row.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernfold._core.runtime import cuda

# A row of the report, or a peer's part of one, as it is written in JSON.
Row = dict[str, Any]
# The text and the number format of each figure that a row may have.
_FIGURES = {
    "ms": ("{} ms", ".3f"),
    "TFLOP/s": ("{} TFLOP/s", ".0f"),
    "rate": ("{} {unit}", ".3g"),
    "first call, s": ("first call {} s", ".1f"),
    "error": ("error {}", ".1e"),
    "error over plain": ("error {} of plain's", ".2f"),
}
_WINDOW_SECONDS, _SLOW_SECONDS = 0.05, 0.3
_MOST_MEMORY = 0.25  # of the unfused formula's


class Entrant(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any]  # until a result is ready
    # Our work over its own, where it does another amount. The ratio is then one of rates.
    share: float = 1.0


class Contest(NamedTuple):
    ours: Entrant
    error: Callable[[Any], float]  # of a result, against float64
    tolerance: float
    # Each builds a peer, or several variants of which the fastest counts. A missing library raises ImportError.
    peers: Mapping[str, Callable[[], Entrant | Iterator[Entrant]]]
    work: float = 0.0  # in 10¹² of `unit`
    unit: str = ""
    checks_peers: bool = False
    more_figures: Callable[[], Row] = dict


class Case(NamedTuple):
    name: str
    # The least ratio that the project accepts, to the fastest peer or to each one.
    required: float | Mapping[str, float]
    prepare: Callable[[], Contest]
    why_skipped: Callable[[], str | None] = cuda.why_unavailable


def in_jax(function: Callable[..., Any], *arrays: Any, share: float = 1.0) -> Entrant:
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


def skipped(failure: Exception) -> Row:
    return {"skipped": " ".join(f"{type(failure).__name__}: {failure}".split())[:200]}


def seconds_a_call(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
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


def _timed(entrant: Entrant, error: Callable[[Any], float] | None = None) -> Row:
    checked = {"error": error(entrant.call())} if error else {}
    return {"ms": seconds_a_call(entrant.call, entrant.wait) * 1e3 * entrant.share} | checked


def measure(case: Case) -> Row:
    if missing := case.why_skipped():
        return {"case": case.name, "skipped": missing}
    try:
        contest, start = case.prepare(), time.perf_counter()
    except ImportError as failure:
        return {"case": case.name, **skipped(failure)}
    contest.ours.wait(result := contest.ours.call())
    first, error = time.perf_counter() - start, float(contest.error(result))
    ms, peers = _timed(contest.ours)["ms"], {}
    for name, build in contest.peers.items():
        try:
            variants = [built] if isinstance(built := build(), Entrant) else built
            timed = (_timed(each, contest.error if contest.checks_peers else None) for each in variants)
            peers[name] = peer = min(timed, key=lambda figures: figures["ms"])
            if isinstance(case.required, Mapping):
                peer |= {"ratio": peer["ms"] / ms, "required": case.required[name]}
        except Exception as failure:  # A peer that is missing or broken does not stop the others.
            peers[name] = skipped(failure)
    # An error that is no larger than PyKeOps's own is accepted too.
    is_correct = bool(error <= np.fmax(contest.tolerance, peers.get("PyKeOps", {}).get("error", 0)))
    row: Row = {"case": case.name, "ms": ms, "first call, s": first, "error": error, "correct": is_correct}
    if contest.work:
        row |= {"rate": contest.work / ms * 1e3, "unit": contest.unit}
    if not isinstance(case.required, Mapping):
        times = [peer["ms"] for peer in peers.values() if "ms" in peer]
        row |= {"required": case.required} | ({"ratio": min(times) / ms} if times else {})
    return row | {"peers": peers} | contest.more_figures()


def describe(row: Row) -> str:
    """Format a row as one line. A figure may be a pair: the forward pass, and both passes."""

    def listed(values: ArrayLike, form: str) -> str:
        return " / ".join(format(value, form) for value in np.ravel(values))

    def summary(of: Row) -> str:
        parts = (text.format(listed(of[key], form), **of) for key, (text, form) in _FIGURES.items() if key in of)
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
