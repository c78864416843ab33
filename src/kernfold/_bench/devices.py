"""`kernfold bench devices`: the portable backends beside their peers, and the heuristics beside tuning."""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from kernfold._bench import attention, pairwise, pairwise_cases
from kernfold._bench.contest import Case, Contest, Entrant, relative_error
from kernfold._core.options import options
from kernfold._core.runtime import devices, opencl
from kernfold._pairwise.dispatch.ops import BACKENDS
from kernfold._pairwise.linalg.matmul import matmul

_TOLERANCE = 2e-6
_NEARLY = 0.91  # An untuned call may take 10% longer.
_PAIRWISE = {case.name: case for case in pairwise_cases.SHAPES}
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


def _needs(backend: str, platform: str) -> Callable[[], str | None]:
    missing = f"{backend} has no {platform.upper()} here."
    return lambda: BACKENDS[backend].why_unavailable() or (None if _device(backend, platform) else missing)


def _on_opencl_gpu(arrays: pairwise_cases.Data) -> list[Any]:
    """Copy arrays to the first OpenCL device, which is a GPU if there is one."""
    return [importlib.import_module("pyopencl.array").to_device(opencl.own_queue(0), array) for array in arrays]


def _finish(_: object) -> None:
    opencl.own_queue(0).finish()


def _gaussian_beside_cuda() -> Contest:
    case = _PAIRWISE["Gaussian sum, N 1e5"]
    arrays = pairwise_cases.data(case)
    return Contest(
        Entrant(functools.partial(pairwise.formula, case, *_on_opencl_gpu(arrays[:-1])), _finish),
        lambda result: pairwise_cases.error(case, arrays, result.get()),
        _TOLERANCE,
        {"cuda": lambda: pairwise.kernfold(case, arrays)},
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
        lambda result: relative_error(result.get()[rows], expected),
        _TOLERANCE,
        {"one work-item for each output": plain},
        2 * size**3 / 1e12,
        "TFLOP/s",
    )


def _gaussian_on_the_cpu(backend: str) -> Contest:
    case = _PAIRWISE["CPU Gaussian sum, N 2e4"]
    arrays, placed = pairwise_cases.data(case), options(device=_device(backend, "cpu"))
    return Contest(
        Entrant(placed(lambda: pairwise.formula(case, *arrays[:-1]))),
        functools.partial(pairwise_cases.error, case, arrays),
        _TOLERANCE,
        {"PyKeOps": lambda: pairwise.pykeops(case, arrays)},
    )


def _with_own_wisdom(contender: Entrant, tune: bool) -> Entrant:
    """Give a call a cache of its own, so that the user's wisdom is neither read nor changed."""
    folder = tempfile.TemporaryDirectory()

    def call() -> object:
        outer, os.environ["KERNFOLD_CACHE_DIR"] = os.environ.get("KERNFOLD_CACHE_DIR", ""), folder.name
        try:
            with options(tune=tune):
                return contender.call()
        finally:
            os.environ["KERNFOLD_CACHE_DIR"] = outer

    contender.wait(call())
    return Entrant(call, contender.wait)


def _untuned(case: Case) -> Case:
    """Each side is prepared apart, since a jitted function keeps the configuration of its first call."""
    prepare = cast(Callable[[], Contest], case.prepare)

    def beside_tuning() -> Contest:
        plain, peers = prepare(), {"tuned": lambda: _with_own_wisdom(prepare().ours, True)}
        return Contest(_with_own_wisdom(plain.ours, False), plain.error, max(plain.tolerance, _TOLERANCE), peers)

    return Case(f"untuned {case.name}", _NEARLY, beside_tuning, case.why_skipped)


_ON_OPENCL = Case("OpenCL Gaussian sum, N 1e5", 0.6, _gaussian_beside_cuda, _needs("opencl", "gpu"))
CASES = (
    _ON_OPENCL,
    Case("OpenCL matmul, 4096³", 5, functools.partial(_product, 4096), _needs("opencl", "gpu")),
    Case("OpenCL matmul, 4001³", 5, functools.partial(_product, 4001), _needs("opencl", "gpu")),
    *(
        Case(f"CPU Gaussian sum, N 2e4, {name}", 3, functools.partial(_gaussian_on_the_cpu, name), _needs(name, "cpu"))
        for name in ("opencl", "sycl")
    ),
    *(_untuned(pairwise.case_of(case)) for case in pairwise_cases.SHAPES),
    _untuned(_ON_OPENCL),
    # A call that reads traced integers or booleans is never tuned.
    *(
        _untuned(case._replace(name=f"attention, {case.name}"))
        for case in attention.TARGETS
        if not any(word in case.name for word in ("mask", "padded", "dropout"))
    ),
)
