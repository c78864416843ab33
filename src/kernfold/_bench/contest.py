"""The harness of `kernfold bench`: check our result, time it beside its peers, and print a row.

A suite is a module with `CASES`. It may have `overheads()` for figures that are no row, and `SIDE_BY_SIDE` if its cases
are to compile in several processes.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kernfold._core.errors import BackendUnavailableError
from kernfold._core.runtime import cpu, cuda

# A row of the report, or a peer's part of one, as it is written in JSON.
Row = dict[str, Any]
# One figure, or a pair: for the forward pass, and for both passes. 0 asks nothing of a pass.
Ratio = float | tuple[float, float]
# The text and the number format of each figure that a row may have.
_FIGURES = {
    "ms": ("{} ms", ".3f"),
    "TFLOP/s": ("{} TFLOP/s", ".3g"),
    "TB/s": ("{} TB/s", ".3g"),
    "tokens/s": ("{} tokens/s", ".0f"),
    "first call, s": ("first call {} s", ".1f"),
    "error": ("error {}", ".1e"),
    "bytes a point": ("{} bytes a point", ".0f"),
    "error over tolerance": ("error {} of the tolerance", ".2f"),
    "error over plain": ("error {} of plain's", ".2f"),
}
_WINDOWS, _SECONDS, _SLOW_SECONDS = 7, 0.35, 0.3
_MOST_MEMORY = 0.25  # of the unfused formula's
# In a worker, the cases that are compiled and wait for their turn to be timed.
_waiting: dict[int, Callable[[], Row]] = {}


class Entrant(NamedTuple):
    call: Callable[[], Any]
    wait: Callable[[Any], object] = lambda _: None  # until a result is ready
    # Our work over its own, where it does another amount. The ratio is then one of rates.
    share: float = 1.0
    # The forward and backward passes together. With it, each figure is a pair.
    both: Callable[[], Any] | None = None
    # What a row needs to repeat it from PyTorch. `call` is `function(*arrays)`, and `both` also takes the gradients of
    # its first three arguments with this cotangent.
    function: Any = None
    arrays: Sequence[Any] = ()
    cotangent: Any = None


class Contest(NamedTuple):
    ours: Entrant
    error: Callable[[Any], float]  # of a result, against float64
    tolerance: float
    # Each builds a peer, or several variants of which the fastest counts. A missing library raises ImportError.
    peers: Mapping[str, Callable[[], Entrant | Iterator[Entrant]]]
    work: ArrayLike = 0.0  # Over the seconds, it is the figure in `unit`.
    unit: str = ""
    error_name: str = "error"
    peer_figures: tuple[str, ...] = ("ms",)
    more_figures: Callable[[], Row] = dict
    seconds: float = _SECONDS  # about how long each entrant is timed for
    accurate_peer: str = ""  # An error that is no larger than this peer's is accepted too.


class Case(NamedTuple):
    name: str
    # The least ratio that the project accepts, to the fastest peer or to each one.
    required: Ratio | Mapping[str, Ratio | None] | None
    # What has to time itself gives a function for that in place of a contest.
    prepare: Callable[[], Contest | Callable[[], Row]]
    why_skipped: Callable[[], str | None] = cuda.why_unavailable
    # What processes that work side by side must not each do. It runs once, before any case that names it is prepared.
    set_up: Callable[[], object] | None = None


class SideBySide(NamedTuple):
    """How a suite's cases compile in several processes, on a machine with a GPU."""

    bytes_a_process: float  # of the GPU's memory
    cases_a_process: int = 1  # that are held at once
    imports: tuple[str, ...] = ()  # which each process makes as it starts


def in_jax(function: Callable[..., Any], *arrays: object, share: float = 1.0) -> Entrant:
    import jax

    jitted = jax.jit(function)
    return Entrant(lambda: jitted(*arrays), jax.block_until_ready, share, function=function, arrays=arrays)


def in_torch(call: Callable[[], Any]) -> Entrant:
    import torch

    return Entrant(call, lambda _: torch.cuda.synchronize())


def on_the_cpu(framework: str, function: Callable[..., Any], *arrays: Any) -> Entrant:
    """`function` takes either framework's arrays, and each entrant gets a copy of its own."""
    import jax

    placed = jax.device_put(arrays, device := jax.devices("cpu")[0], may_alias=False)

    def traced(*given: Any) -> Any:
        with jax.default_device(device):
            return function(*given)

    if framework == "JAX":
        return in_jax(traced, *placed)
    import torch

    torch.set_num_threads(cpu.thread_count())
    return Entrant(functools.partial(function, *as_tensors(placed)))


def cpu_cases(name: str, required: Ratio | None, prepare: Callable[..., Contest], *arguments: Any) -> list[Case]:
    """The rows of `prepare(framework, *arguments)`, from JAX and from PyTorch."""
    return [
        Case(f"CPU {name}, from {framework}", required, functools.partial(prepare, framework, *arguments), str)
        for framework in ("JAX", "PyTorch")
    ]


def in_cuda_graph(call: Callable[[], Any]) -> Entrant:
    """Time PyTorch's kernels as a server runs them, without the host's work between them."""
    import torch

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed"):
        result = call()

    # The graph reads the tensors that `call` holds, so that must live as long.
    def replay(_: object = call) -> Any:
        graph.replay()
        return result

    return in_torch(replay)


def as_tensors(arrays: Any) -> Any:
    """View a tree of JAX's arrays as tensors."""
    import jax
    from torch.utils.dlpack import from_dlpack

    return jax.tree.map(lambda array: from_dlpack(array.block_until_ready()), arrays)


def in_float64(array: Any) -> NDArray[np.float64]:
    return np.asarray(array.detach().double().cpu() if hasattr(array, "detach") else array).astype("float64")


def relative_error(found: Any, right: NDArray[Any]) -> float:
    return float(np.linalg.norm(in_float64(found) - right) / np.linalg.norm(right))


def _skipped(failure: Exception, **figures: bool) -> Callable[[], Row]:
    reason = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
    return lambda: {"skipped": reason, **figures}


def seconds_a_call(call: Callable[[], Any], wait: Callable[[Any], object], seconds: float = _SECONDS) -> float:
    """Return the median wall time of back-to-back calls. `wait` blocks until a result is ready."""

    def window(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    # Even a call that has run may compile again: importing a library that adds to jit's key empties its cache.
    first, once = window(1), window(1)
    if once > _SLOW_SECONDS:
        return min(first, once)
    calls = max(1, min(300, int(seconds / _WINDOWS / once)))
    return statistics.median(window(calls) for _ in range(max(3, min(_WINDOWS, int(seconds / once)))))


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
        seconds = np.array([seconds_a_call(call, entrant.wait, contest.seconds) for call in calls]) * entrant.share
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
            return contest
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

    def timed() -> Row:
        if not cuda.why_unavailable():
            # After a rest a GPU passes its power limit for a moment, which would favour whoever is timed first.
            seconds_a_call(contest.ours.call, contest.ours.wait)
        return _row(case, contest, ours(), {name: _fastest(each) for name, each in peers.items()})

    return timed


def _fastest(variants: Sequence[Callable[[], Row]]) -> Row:
    return min((timed() for timed in variants), key=lambda figures: figures.get("ms", 0))


def _row(case: Case, contest: Contest, ours: Row, peers: dict[str, Row]) -> Row:
    tolerance = np.fmax(contest.tolerance, peers.get(contest.accurate_peer, {}).get("error", 0))
    row = ours | {"correct": bool(np.all(ours[contest.error_name] <= tolerance))}
    ratios = {name: np.divide(peer["ms"], ours["ms"]).tolist() for name, peer in peers.items() if "ms" in peer}
    if isinstance(case.required, Mapping):
        for name, ratio in ratios.items():
            peers[name] |= {"ratio": ratio, "required": case.required.get(name)}
    else:
        row["required"] = case.required
        if ratios:
            row["ratios" if contest.ours.both else "ratio"] = np.min(list(ratios.values()), 0).tolist()
    return row | {"peers": peers} | contest.more_figures()


def _timed(timer: Callable[[], Row]) -> Row:
    try:
        return timer()
    except Exception as failure:
        return _skipped(failure, correct=False)()


def measure(case: Case) -> Row:
    return {"case": case.name} | _timed(_prepared(case))


def _start(imports: Sequence[str]) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for name in imports:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def _release_memory() -> None:
    """PyTorch keeps what it has freed, and the other processes need it."""
    if torch := sys.modules.get("torch"):
        with contextlib.suppress(RuntimeError):  # A kernel that has failed makes every later call of CUDA fail.
            torch.cuda.empty_cache()


def _prepare(at: int, case: Case) -> None:
    _waiting[at] = _prepared(case)
    _release_memory()


def _time(at: int) -> Row:
    row = _timed(_waiting.pop(at))
    _release_memory()
    return row


def _ask(worker: ProcessPoolExecutor, function: Callable[..., Any], *arguments: object) -> Future[Any]:
    """A worker that has died fails its own cases, and no others."""
    try:
        return worker.submit(function, *arguments)
    except BrokenExecutor as failure:
        failed: Future[Any] = Future()
        failed.set_exception(failure)
        return failed


def _side_by_side(cases: Sequence[Case], workers: Sequence[ProcessPoolExecutor]) -> Iterator[Row]:
    prepared = {}
    # The cases that need no setting up compile while it runs.
    for set_up in dict.fromkeys([None, *(case.set_up for case in cases)]):
        if set_up:
            set_up()
        for at, case in enumerate(cases):
            if case.set_up is set_up:
                prepared[at] = _ask(workers[at % len(workers)], _prepare, at, case)
    concurrent.futures.wait(prepared.values())
    for at, case in enumerate(cases):
        try:
            prepared[at].result()
            row = _ask(workers[at % len(workers)], _time, at).result()
        except BrokenExecutor as failure:
            row = _skipped(failure, correct=False)()
        yield {"case": case.name} | row


def rows(cases: Sequence[Case], sharing: SideBySide | None = None) -> Iterator[Row]:
    """Measure each case. With `sharing`, processes compile side by side, and then take turns to time."""
    if sharing is None or cuda.why_unavailable():
        yield from map(measure, cases)
        return
    width = max(1, min(len(cases), cpu.core_count(), int(cuda.gpu(0).memory / sharing.bytes_a_process)))
    workers = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(width)]
    try:
        for worker in workers:
            worker.submit(_start, sharing.imports)
        for at in range(0, len(cases), held := width * sharing.cases_a_process):
            yield from _side_by_side(cases[at : at + held], workers)
    finally:
        for worker in workers:
            worker.shutdown(wait=False, cancel_futures=True)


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

    line = f"{row['case']:62} {summary(row)}{'' if row.get('correct', True) else ' WRONG'}"
    if "skipped" not in row:
        line += "".join(f" | {name} {summary(peer)}{verdict(': ', peer)}" for name, peer in row["peers"].items())
        line += verdict(" | ", row)
    if "extra MB" in row:
        share = row["extra MB"] / row["unfused extra MB"]
        line += f" | extra memory {row['extra MB']:.0f} MB, {share:.2f} of unfused, at most {_MOST_MEMORY} "
        line += "met" if share <= _MOST_MEMORY else "MISSED"
    return line
