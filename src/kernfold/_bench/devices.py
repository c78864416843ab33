"""`kernfold bench devices`: the portable backends beside their peers, and the heuristics beside tuning."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernfold._bench import attention_cases, attention_contenders, cases, contenders, contest
from kernfold._bench.contest import Case, Contest, Entrant
from kernfold._core.options import options
from kernfold._core.runtime import cuda, devices, opencl
from kernfold._core.runtime.arrays import Array
from kernfold._pairwise.dispatch.ops import BACKENDS
from kernfold._pairwise.linalg.matmul import matmul

_TOLERANCE = 2e-6
_NEARLY = 0.91  # An untuned call may take 10% longer.
_PAIRWISE = {case.name: case for case in cases.CASES}
_ONE_ITEM_AN_OUTPUT = """\
__kernel void product(__global const float* a, __global const float* b, __global float* out, int n) {
  const int column = get_global_id(0), row = get_global_id(1);
  if (row >= n || column >= n) return;
  float sum = 0;
  for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
  out[row * n + column] = sum;
}
"""


def _device(backend: str, platform: str) -> devices.Device | None:
    return next((each for each in devices.devices() if (each.backend, each.platform) == (backend, platform)), None)


def _lack(backend: str, platform: str) -> str | None:
    missing = None if _device(backend, platform) else f"{backend} has no {platform.upper()} here."
    return BACKENDS[backend].why_unavailable() or missing


def _on_opencl_gpu(arrays: Sequence[Array]) -> list[Array]:
    """The first OpenCL device is a GPU if there is one."""
    return [importlib.import_module("pyopencl.array").to_device(opencl.own_queue(0), array) for array in arrays]


def _finish(_: Any) -> None:
    opencl.own_queue(0).finish()


def _gaussian_beside_cuda() -> Contest:
    case = _PAIRWISE["Gaussian sum, N 1e5"]
    arrays = cases.data(case)
    return Contest(
        Entrant(functools.partial(contenders.formula, case, *_on_opencl_gpu(arrays[:-1])), _finish),
        lambda result: cases.error(case, arrays, [result.get()]),
        _TOLERANCE,
        {"cuda": lambda: Entrant(*contenders.kernfold(case, arrays)[:2])},
    )


def _product(size: int) -> Contest:
    left, right = np.random.default_rng(0).standard_normal((2, size, size), "float32")
    a, b = _on_opencl_gpu([left, right])
    rows = np.linspace(0, size - 1, 64).astype(int)
    expected = left[rows].astype("float64") @ right

    def plain() -> Entrant:
        kernel, out = opencl.bindings().Program(a.context, _ONE_ITEM_AN_OUTPUT).build().product, a.copy()
        grid = (-(-size // 32) * 32,) * 2, (32, 8)
        return Entrant(lambda: kernel(a.queue, *grid, a.data, b.data, out.data, np.int32(size)), _finish)

    return Contest(
        Entrant(lambda: matmul(a, b), _finish),
        lambda result: float(np.linalg.norm(result.get()[rows] - expected) / np.linalg.norm(expected)),
        _TOLERANCE,
        {"one work-item for each output": plain},
        2 * size**3 / 1e12,
        "TFLOP/s",
    )


def _gaussian_on_the_cpu(backend: str) -> Contest:
    case = _PAIRWISE["CPU Gaussian sum, N 2e4"]
    arrays, placed = cases.data(case), options(device=_device(backend, "cpu"))
    return Contest(
        Entrant(placed(lambda: contenders.formula(case, *arrays[:-1])), lambda _: None),
        lambda result: cases.error(case, arrays, [result]),
        _TOLERANCE,
        {"PyKeOps": lambda: Entrant(*next(contenders.pykeops(case, arrays))[:2])},
    )


@contextlib.contextmanager
def _caching_in(folder: str) -> Iterator[None]:
    outer = os.environ.get("KERNFOLD_CACHE_DIR", "")
    os.environ["KERNFOLD_CACHE_DIR"] = folder
    try:
        yield
    finally:
        os.environ["KERNFOLD_CACHE_DIR"] = outer


def _with_own_wisdom(contender: Entrant, tune: bool) -> Entrant:
    """The user's wisdom is neither read nor changed."""
    folder = tempfile.TemporaryDirectory()

    def call() -> Any:
        with _caching_in(folder.name), options(tune=tune):
            return contender.call()

    contender.wait(call())
    return Entrant(call, contender.wait)


def _beside_tuning(name: str) -> Contest:
    case = _PAIRWISE[name]
    arrays = cases.data(case)
    ours = contenders.kernfold(case, arrays)
    return Contest(
        _with_own_wisdom(Entrant(*ours[:2]), False),
        lambda results: cases.error(case, arrays, [ours.to_numpy(result) for result in results]),
        _TOLERANCE,
        {"tuned": lambda: _with_own_wisdom(Entrant(*contenders.kernfold(case, arrays)[:2]), True)},
    )


def _opencl_beside_tuning() -> Contest:
    plain = _gaussian_beside_cuda()
    tuned = functools.partial(_with_own_wisdom, plain.ours, True)
    return plain._replace(ours=_with_own_wisdom(plain.ours, False), peers={"tuned": tuned})


def _attention_beside_tuning(case: attention_cases.Case) -> Contest:
    arrays = attention_cases.data(case)

    def forward(tune: bool) -> Entrant:
        contender = attention_contenders.kernfold(case, arrays)
        return _with_own_wisdom(Entrant(contender.forward, contender.wait), tune)

    # The error is in units of plain attention's.
    return Contest(forward(False), attention_cases.checker(case, arrays), 2, {"tuned": lambda: forward(True)})


def _needs(backend: str, platform: str) -> Callable[[], str | None]:
    return functools.partial(_lack, backend, platform)


CASES = (
    Case("OpenCL Gaussian sum, N 1e5", 0.6, _gaussian_beside_cuda, _needs("opencl", "gpu")),
    Case("OpenCL matmul, 4096³", 5, functools.partial(_product, 4096), _needs("opencl", "gpu")),
    Case("OpenCL matmul, 4001³", 5, functools.partial(_product, 4001), _needs("opencl", "gpu")),
    *(
        Case(f"CPU Gaussian sum, N 2e4, {name}", 3, functools.partial(_gaussian_on_the_cpu, name), _needs(name, "cpu"))
        for name in ("opencl", "sycl")
    ),
    *(
        Case(
            f"untuned {case.name}",
            _NEARLY,
            functools.partial(_beside_tuning, case.name),
            cuda.why_unavailable if case.platform == "gpu" else lambda: None,
        )
        for case in cases.CASES
    ),
    Case("untuned OpenCL Gaussian sum, N 1e5", _NEARLY, _opencl_beside_tuning, _needs("opencl", "gpu")),
    *(
        Case(f"untuned attention, {case.name}", _NEARLY, functools.partial(_attention_beside_tuning, case))
        for case in attention_cases.CASES
        if case.required and case.variant != "documents"  # A mask that reads an array is never tuned.
    ),
)

describe = contest.describe


def rows(only: str = "") -> Iterator[dict[str, Any]]:
    return contest.rows(CASES, only)


def overheads() -> dict[str, float]:
    return {}
