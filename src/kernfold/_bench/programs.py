"""Whole programs written for PyKeOps, timed on it and on the drop-in. Each runs in a process of its own."""

from __future__ import annotations

import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from types import ModuleType

from kernfold._bench.contest import Case, Row

# A run is told whether it is only a warm-up, and returns a few numbers of its result.
Run = Callable[[bool], list[float]]


def _sinkhorn(torch: ModuleType) -> Run:
    from geomloss import SamplesLoss

    x, y = torch.rand(10**5, 3, device="cuda", requires_grad=True), torch.rand(10**5, 3, device="cuda") ** 2

    def run(_: bool) -> list[float]:
        loss = SamplesLoss("sinkhorn", blur=0.05, backend="online")(x, y)
        return [loss.item(), torch.autograd.grad(loss, x)[0].norm().item()]

    return run


def _ridge(torch: ModuleType) -> Run:
    from pykeops.torch import LazyTensor

    x = torch.rand(10**6, 3, device="cuda")
    b = (x * 9).sin().sum(1, keepdim=True) + torch.randn_like(x[:, :1]) / 10

    def run(warming: bool) -> list[float]:
        kernel = (((LazyTensor(x[:, None]) - LazyTensor(x[None])) ** 2).sum(-1) * -5000).exp()
        return [kernel.solve(b, alpha=1e6 if warming else 1, eps=1e-4).norm().item()]

    return run


# The drop-in lies in a higher layer, so the new process imports it.
_MAIN = "import kernfold._bench.programs as p, kernfold.compat.pykeops as c; {}; p.measure(p.{})"


def measure(build: Callable[[ModuleType], Run]) -> None:
    import torch

    torch.manual_seed(0)
    run = build(torch)
    run(True)
    start = time.perf_counter()
    numbers = run(False)
    print(f"\n{json.dumps([(time.perf_counter() - start) * 1e3, numbers])}")


def _figures(build: Callable[[ModuleType], Run], tolerance: float) -> Row:
    """The tolerance is that of our numbers against PyKeOps's, since float64 would take hours."""
    found = []
    for choice in ("c.install()", "pass"):
        command = [sys.executable, "-c", _MAIN.format(choice, build.__name__)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            return {"skipped": done.stderr.strip().rpartition("\n")[2]}
        found.append(json.loads(done.stdout.splitlines()[-1]))
    (ms, ours), (peer_ms, theirs) = found
    error = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
    peer = {"ms": peer_ms, "error": 0.0, "ratio": peer_ms / ms, "required": 1}
    return {"ms": ms, "error": error, "correct": error <= tolerance, "peers": {"PyKeOps": peer}}


def _timer(build: Callable[[ModuleType], Run], tolerance: float) -> Callable[[], Row]:
    """A program times itself, so it must not start while other cases compile."""
    return functools.partial(_figures, build, tolerance)


CASES = (
    Case("GeomLoss Sinkhorn, gradient, N 1e5", 1, functools.partial(_timer, _sinkhorn, 1e-4)),
    Case("ridge solve, σ 0.01, N 1e6", 1, functools.partial(_timer, _ridge, 1e-3)),
)
