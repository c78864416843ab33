"""`kernfold bench pairwise`: check and time each case beside the peers that are installed."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import kernfold as kf
from kernfold._bench import (
    keops,
    pairwise_far,
    pairwise_functions,
    pairwise_solvers,
    pairwise_spatial,
    pairwise_wide,
    programs,
)
from kernfold._bench.contest import Case, Contest, Entrant, SideBySide, in_jax, in_torch
from kernfold._bench.pairwise_cases import OTHER_SHAPES, SHAPES, Data, Pairs, data, error
from kernfold._bench.pairwise_tensors import SECONDS
from kernfold._core.runtime import cpu, cuda
from kernfold._core.runtime.arrays import AnyArray, NumpyArray

SIDE_BY_SIDE = SideBySide(4.5e9, 8, ("torch",))
_TOLERANCES = {"float32": 2e-6, "float64": 1e-13}
# One small call loads the framework and the compiler. The timed one is a formula that this process has not seen.
_FIRST_CALL = """
import json, sys, time
start = time.perf_counter()
import kernfold as kf
imported = time.perf_counter() - start
import numpy as np
x = np.ones((1000, 3), "float32")
with kf.options(backend=sys.argv[1]):
    kf.Vi(x).evaluate()
    start = time.perf_counter()
    kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)) / 0.5) @ x[:, 0]
print(json.dumps([imported, time.perf_counter() - start]))
"""


def _sharpened(case: Pairs, distances: Any) -> Any:
    return distances if case.sharpness == 1 else distances * case.sharpness


def formula(case: Pairs, x: AnyArray, y: AnyArray, b: AnyArray) -> AnyArray:
    distances = _sharpened(case, kf.sqdist(kf.Vi(x), kf.Vj(y)))
    if case.job == "nearest":
        return distances.argkmin(case.neighbours, over="j")
    return (kf.Vj(b) - distances).logsumexp(over="j") if case.job == "logsumexp" else kf.exp(-distances) @ b


def _in_numpy(case: Pairs, arrays: Data, function: Callable[..., Any]) -> Entrant:
    return Entrant(kf.options(device=0)(lambda: function(*arrays[:-1])))


def _in_torch(case: Pairs, arrays: Data, function: Callable[..., Any]) -> Entrant:
    import torch

    on_gpu = case.platform == "gpu"
    if on_gpu and not torch.cuda.is_available():
        raise ImportError("PyTorch has no CUDA support")
    *inputs, cotangent = (torch.tensor(array, device="cuda" if on_gpu else "cpu") for array in arrays)
    inputs = [tensor.requires_grad_(case.job == "gradients") for tensor in inputs]

    def call() -> Any:
        result = function(*inputs)
        return (result, *torch.autograd.grad(result, inputs, cotangent)) if case.job == "gradients" else result

    return in_torch(call) if on_gpu else Entrant(call)


def _in_jax(case: Pairs, arrays: Data, function: Callable[..., Any]) -> Entrant:
    try:
        *inputs, _ = jax.device_put(arrays, jax.devices(case.platform)[0])
    except RuntimeError as failure:
        raise ImportError("JAX has no GPU support") from failure
    return in_jax(function, *inputs)


def kernfold(case: Pairs, arrays: Data) -> Entrant:
    run = {"numpy": _in_numpy, "jax": _in_jax, "torch": _in_torch}[case.framework]
    return run(case, arrays, functools.partial(formula, case))


def pykeops(case: Pairs, arrays: Data) -> Iterator[Entrant]:
    lazy = keops.lazy_tensor()
    backend = "CPU" if case.platform == "cpu" else "auto"
    axis = len(case.batch) + 1

    def by_column(array: AnyArray) -> Any:
        return lazy(array[..., None, :, :])

    def function(x: AnyArray, y: AnyArray, b: AnyArray) -> AnyArray:
        distances = _sharpened(case, ((lazy(x[..., None, :]) - by_column(y)) ** 2).sum(-1))
        if case.job == "nearest":
            return distances.argKmin(case.neighbours, dim=axis, backend=backend)
        if case.job == "logsumexp":
            return (by_column(b) - distances).logsumexp(axis, backend=backend)
        return ((-distances).exp() * by_column(b)).sum(axis, backend=backend)

    yield _in_torch(case, arrays, function)


def xla(case: Pairs, arrays: Data) -> Iterator[Entrant]:
    """Blockwise programs in plain jax.numpy. The fastest of them counts."""

    def function(rows: int, product: bool, x: Array, y: Array, b: Array) -> Array:
        def block(x: Array) -> Array:
            distances = sum((x[:, None, axis] - y[None, :, axis]) ** 2 for axis in range(x.shape[1]))
            if case.job == "logsumexp":
                return jax.nn.logsumexp(b.T - distances, 1, keepdims=True)
            return jnp.exp(-distances) @ b if product else (jnp.exp(-distances) * b.T).sum(1, keepdims=True)

        return jax.lax.map(block, x.reshape(-1, rows, x.shape[1])).reshape(len(x), -1)

    for rows in (8, 40, 200, 1000):
        for product in (False, True) if case.job == "gaussian" else (False,):
            yield _in_jax(case, arrays, functools.partial(function, rows, product))


def scipy(case: Pairs, arrays: Data) -> Iterator[Entrant]:
    """A k-d tree, built and queried, on as many threads as we use."""
    from scipy.spatial import KDTree

    def function(balanced: bool, x: NumpyArray, y: NumpyArray, b: NumpyArray) -> NumpyArray:
        return KDTree(y, balanced_tree=balanced).query(x, case.neighbours, workers=cpu.thread_count())[1]

    return (_in_numpy(case, arrays, functools.partial(function, balanced)) for balanced in (False, True))


PEERS = {"PyKeOps": pykeops, "XLA": xla, "SciPy": scipy}


def contest(case: Pairs) -> Contest:
    arrays = data(case)
    peers = {name: functools.partial(PEERS[name], case, arrays) for name in case.required}
    check = functools.partial(error, case, arrays)
    return Contest(
        kernfold(case, arrays),
        check,
        _TOLERANCES[case.dtype],
        peers,
        peer_figures=("ms", "error"),
        seconds=SECONDS,
        accurate_peer="PyKeOps",
    )


def case_of(case: Pairs) -> Case:
    why_skipped = cuda.why_unavailable if case.platform == "gpu" else str
    set_up = keops.build_launchers if "PyKeOps" in case.required else None
    return Case(case.name, case.required, functools.partial(contest, case), why_skipped, set_up)


def _why_not_avx2() -> str | None:
    is_widest = "+avx2" in cpu.host().features.split(",") and cpu.host().vector_bytes == 32
    return None if is_widest else "AVX2 is not this processor's widest kind of vector."


_WITH_AVX2 = Pairs("CPU logsumexp with AVX2, N 2e4", "logsumexp", 20_000, 20_000, {"XLA": 2.5}, "cpu", "jax")
CASES = (
    *pairwise_wide.CASES,
    *pairwise_spatial.CASES,
    *pairwise_far.CASES,
    *pairwise_functions.CASES,
    case_of(_WITH_AVX2)._replace(why_skipped=_why_not_avx2),
    *map(case_of, SHAPES + OTHER_SHAPES),
    *pairwise_solvers.CASES,
    *programs.CASES,
)


def _first_calls(backend: str) -> dict[str, float]:
    """Time the import and the first call, in two processes that share one new cache."""
    with tempfile.TemporaryDirectory() as folder:
        # Installed packages have their bytecode. In a checkout, the first process writes it for the second.
        environment = os.environ | {"KERNFOLD_CACHE_DIR": folder, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _FIRST_CALL, backend]
        (_, cold), (imported, warm) = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
    return {
        "import, s": imported,
        f"first call on {backend}, s": cold,
        f"first call on {backend} from the disk cache, s": warm,
    }


def _extra_gpu_megabytes(case: Pairs) -> float:
    """Measure the most memory that one call holds beyond its inputs and results."""
    import torch

    contender = kernfold(case, data(case))
    torch.cuda.reset_peak_memory_stats()
    results = contender.call()
    contender.wait(results)
    return (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6


def overheads() -> dict[str, float]:
    figures = _first_calls("llvm")
    if not cuda.why_unavailable():
        figures |= _first_calls("cuda")
        largest = max(SHAPES, key=lambda case: case.rows)
        with contextlib.suppress(ImportError):
            figures[f"extra memory of {largest.name}, MB"] = _extra_gpu_megabytes(largest)
    return figures
