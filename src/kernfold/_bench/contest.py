"""What the benchmarks of the JAX operations share: check our result, and time it beside its peers on the GPU."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernfold._bench.timing import seconds_a_call
from kernfold._core.runtime import cuda


class Entrant(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], Any]  # until a result is ready
    # Our work over its own, where it does another amount. The ratio is then one of rates.
    share: float = 1.0


class Contest(NamedTuple):
    ours: Entrant
    error: Callable[[Any], float]  # of our result, against float64
    tolerance: float
    peers: Mapping[str, Callable[[], Entrant]]  # A missing library raises ImportError.
    work: float = 0.0  # in 10¹² of `unit`
    unit: str = ""


class Case(NamedTuple):
    name: str
    required: float  # the least ratio to the fastest peer that the project accepts
    prepare: Callable[[], Contest]
    why_skipped: Callable[[], str | None] = cuda.why_unavailable


def in_jax(function: Callable[..., Any], *arrays: Any, share: float = 1.0) -> Entrant:
    import jax

    jitted = jax.jit(function)
    return Entrant(lambda: jitted(*arrays), jax.block_until_ready, share)


def _row(case: Case) -> dict[str, Any]:
    contest, start = case.prepare(), time.perf_counter()
    contest.ours.wait(result := contest.ours.call())
    first, error = time.perf_counter() - start, float(contest.error(result))
    peers: dict[str, dict[str, Any]] = {}
    for name, build in contest.peers.items():
        try:
            peer = build()
            peers[name] = {"ms": seconds_a_call(peer.call, peer.wait) * 1e3 * peer.share}
        except Exception as failure:  # A peer that is missing or broken does not stop the others.
            peers[name] = {"skipped": " ".join(f"{type(failure).__name__}: {failure}".split())[:200]}
    ms = seconds_a_call(contest.ours.call, contest.ours.wait) * 1e3
    row = {"case": case.name, "ms": ms, "first call, s": first, "error": error, "correct": error <= contest.tolerance}
    if contest.work:
        row |= {"rate": contest.work / ms * 1e3, "unit": contest.unit}
    if times := [peer["ms"] for peer in peers.values() if "ms" in peer]:
        row["ratio"] = min(times) / ms
    return row | {"peers": peers, "required": case.required}


def rows(cases: Sequence[Case], only: str) -> Iterator[dict[str, Any]]:
    """A result for each case whose name holds `only`."""
    # JAX would otherwise take most of the GPU's memory from PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for case in cases:
        if only.lower() in case.name.lower():
            missing = case.why_skipped()
            yield {"case": case.name, "skipped": missing} if missing else _row(case)


def describe(row: Mapping[str, Any]) -> str:
    if "skipped" in row:
        return f"{row['case']:46} skipped: {row['skipped']}"
    line = f"{row['case']:46} {row['ms']:8.3f} ms" + (f", {row['rate']:.3g} {row['unit']}" if "rate" in row else "")
    line += f", first call {row['first call, s']:.1f} s, error {row['error']:.1e}{'' if row['correct'] else ' WRONG'}"
    for name, peer in row["peers"].items():
        line += f" | {name} " + (f"skipped: {peer['skipped']}" if "skipped" in peer else f"{peer['ms']:.3f} ms")
    if "ratio" in row:
        met = row["correct"] and row["ratio"] >= row["required"]
        line += f" | ratio {row['ratio']:.2f}, {row['required']:g} {'met' if met else 'MISSED'}"
    return line
