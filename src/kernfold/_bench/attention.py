"""`kernfold bench attention`: check and time each case beside the peers that are installed.

Compiling takes most of the time, so processes compile side by side. Then they take turns to time.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kernfold._attention.calls.dense import attention
from kernfold._bench import attention_cases as cases
from kernfold._bench.attention_cases import TRITON_REQUIRED, Case
from kernfold._bench.attention_contenders import CONTENDERS, Build, Contender
from kernfold._bench.contest import Row, seconds_a_call, skipped
from kernfold._core.runtime import cpu, cuda

CASES = cases.CASES
# Forward and backward together count as this many forward passes.
_BOTH = 3.5
_MOST_ERROR = 2
_BYTES_A_PROCESS = 5e9


def _prepared(case: Case, builds: Mapping[str, Build], figures: Mapping[str, Row]) -> Iterator[tuple[str, Contender]]:
    arrays = [] if "Flex" in builds else cases.data(case)
    check = cases.checker(case, arrays) if any(name.startswith("kernfold") for name in builds) else None
    for name, build in builds.items():
        try:
            contender, first, errors = build(case, arrays), [], []
            for call in contender[:2]:
                start = time.perf_counter()
                contender.wait(results := call())
                first.append(time.perf_counter() - start)
                errors += [check(results)] if check else []
        except Exception as error:  # A contender that is missing or broken does not stop the others.
            figures[name].update(skipped(error))
            continue
        figures[name].update({"first call, s": first} | ({"error over plain": errors} if check else {}))
        yield name, contender


def _work(case: Case, builds: Mapping[str, Build], everyone: Any, turn: Any) -> dict[str, Row]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    figures: dict[str, Row] = {name: {} for name in builds}
    ready = list(_prepared(case, builds, figures))
    everyone.wait()
    with turn:
        for name, (forward, both, wait) in ready:
            times = [seconds_a_call(call, wait) for call in (forward, both)]
            figures[name]["ms"] = [each * 1e3 for each in times]
            figures[name]["TFLOP/s"] = [case.flops / times[0] / 1e12, case.flops * _BOTH / times[1] / 1e12]
    # A process that ends would disturb those that are still timing.
    everyone.wait()
    return figures


def measure(jobs: Sequence[tuple[Case, Mapping[str, Build]]]) -> list[dict[str, Row]]:
    """Return, for each job, the figures of each contender."""
    context, found = multiprocessing.get_context("spawn"), []
    width = max(1, min(cpu.core_count(), int(cuda.gpu(0).memory / _BYTES_A_PROCESS)))
    for batch in (jobs[at : at + width] for at in range(0, len(jobs), width)):
        with concurrent.futures.ProcessPoolExecutor(len(batch), context) as pool, context.Manager() as manager:
            everyone, turn = manager.Barrier(len(batch)), manager.Lock()
            futures = [pool.submit(_work, *job, everyone, turn) for job in batch]
            for future in concurrent.futures.as_completed(futures):
                future.result()  # A failure ends the manager, and with it the others' wait.
            found += [future.result() for future in futures]
    return found


def _compared(case: Case, figures: Mapping[str, Row], name: str, peers: Sequence[str], required: Any) -> Row:
    ours, theirs = figures[name], {peer: figures[peer] for peer in peers}
    row = {"case": case.name + ", triton" * (name != "kernfold"), **ours, "peers": theirs, "required": required}
    if "skipped" not in ours:
        row["correct"] = all(error <= _MOST_ERROR for error in ours["error over plain"])
        if times := [peer["ms"] for peer in theirs.values() if "ms" in peer]:
            row["ratios"] = [min(each[at] for each in times) / ours["ms"][at] for at in range(2)]
    return row


def rows(chosen: Sequence[Case]) -> Iterator[Row]:
    if missing := cuda.why_unavailable():
        yield from ({"case": case.name, "skipped": missing} for case in chosen)
        return
    jobs = []
    for case in chosen:
        names = ["kernfold", *["kernfold triton"] * case.with_triton, *(peer for peer in case.peers if peer != "Flex")]
        jobs += [(case, {name: CONTENDERS[name] for name in each}) for each in [names, *[["Flex"]] * case.with_triton]]
    figures: dict[Case, dict[str, Row]] = {case: {} for case in chosen}
    for (case, _), found in zip(jobs, measure(jobs), strict=True):
        figures[case] |= found
    for case in chosen:
        yield _compared(case, figures[case], "kernfold", case.peers, case.required)
    for case in chosen:
        if case.with_triton:
            yield _compared(case, figures[case], "kernfold triton", ["Flex"], TRITON_REQUIRED)


def overheads() -> dict[str, float]:
    """Measure all the memory of a training step on a long sequence, operands and results included."""
    import jax

    def step(q: Any, k: Any, v: Any, cotangent: Any) -> Any:
        out, pull = jax.vjp(lambda *qkv: attention(*qkv, causal=True), q, k, v)
        return out, pull(cotangent)

    operand = jax.ShapeDtypeStruct((1, 131072, 16, 128), "bfloat16")
    memory: Any = jax.jit(step).lower(*[operand] * 4).compile().memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {"memory of training at T 131072 with 16 heads, GB": total / 1e9}
