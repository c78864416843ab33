"""Each pairwise case as kernfold and its peers compute it. A missing library raises ImportError."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kernfold._bench.cases import Case, Data, data, error
from kernfold._bench.contest import Contest, Entrant, in_jax, in_torch
from kernfold._core.options import options
from kernfold._core.runtime.cpu import thread_count
from kernfold._pairwise.formula.functions import exp, sqdist
from kernfold._pairwise.formula.variables import Vi, Vj

_TOLERANCES = {"float32": 2e-6, "float64": 1e-13}


def _sharpened(case: Case, distances: Any) -> Any:
    return distances if case.sharpness == 1 else distances * case.sharpness


def formula(case: Case, x: Any, y: Any, b: Any) -> Any:
    distances = _sharpened(case, sqdist(Vi(x), Vj(y)))
    if case.job == "nearest":
        return distances.argkmin(case.neighbours, over="j")
    return (Vj(b) - distances).logsumexp(over="j") if case.job == "logsumexp" else exp(-distances) @ b


def _in_numpy(case: Case, arrays: Data, function: Callable[..., Any]) -> Entrant:
    return Entrant(options(device=0)(lambda: function(*arrays[:-1])), lambda _: None)


def _in_torch(case: Case, arrays: Data, function: Callable[..., Any]) -> Entrant:
    import torch

    on_gpu = case.platform == "gpu"
    if on_gpu and not torch.cuda.is_available():
        raise ImportError("PyTorch has no CUDA support")
    *inputs, cotangent = (torch.tensor(array, device="cuda" if on_gpu else "cpu") for array in arrays)
    inputs = [tensor.requires_grad_(case.job == "gradients") for tensor in inputs]

    def call() -> Any:
        result = function(*inputs)
        return (result, *torch.autograd.grad(result, inputs, cotangent)) if case.job == "gradients" else result

    return in_torch(call) if on_gpu else Entrant(call, lambda _: None)


def _in_jax(case: Case, arrays: Data, function: Callable[..., Any]) -> Entrant:
    import jax

    try:
        *inputs, _ = jax.device_put(arrays, jax.devices(case.platform)[0])
    except RuntimeError as failure:
        raise ImportError("JAX has no GPU support") from failure
    return in_jax(function, *inputs)


def kernfold(case: Case, arrays: Data) -> Entrant:
    run = {"numpy": _in_numpy, "jax": _in_jax, "torch": _in_torch}[case.framework]
    return run(case, arrays, functools.partial(formula, case))


def pykeops(case: Case, arrays: Data) -> Iterator[Entrant]:
    with contextlib.redirect_stdout(sys.stderr):
        import pykeops
        from pykeops.torch import LazyTensor

    pykeops.set_verbose(False)
    backend = "CPU" if case.platform == "cpu" else "auto"
    axis = len(case.batch) + 1

    def by_column(array: Any) -> Any:
        return LazyTensor(array[..., None, :, :])

    def function(x: Any, y: Any, b: Any) -> Any:
        distances = _sharpened(case, ((LazyTensor(x[..., None, :]) - by_column(y)) ** 2).sum(-1))
        if case.job == "nearest":
            return distances.argKmin(case.neighbours, dim=axis, backend=backend)
        if case.job == "logsumexp":
            return (by_column(b) - distances).logsumexp(axis, backend=backend)
        return ((-distances).exp() * by_column(b)).sum(axis, backend=backend)

    yield _in_torch(case, arrays, function)


def xla(case: Case, arrays: Data) -> Iterator[Entrant]:
    """Blockwise programs in plain jax.numpy. The fastest of them counts."""
    import jax
    import jax.numpy as jnp

    def function(rows: int, product: bool, x: Any, y: Any, b: Any) -> Any:
        def block(x: Any) -> Any:
            distances = sum((x[:, None, axis] - y[None, :, axis]) ** 2 for axis in range(x.shape[1]))
            if case.job == "logsumexp":
                return jax.nn.logsumexp(b.T - distances, 1, keepdims=True)
            return jnp.exp(-distances) @ b if product else (jnp.exp(-distances) * b.T).sum(1, keepdims=True)

        return jax.lax.map(block, x.reshape(-1, rows, x.shape[1])).reshape(len(x), -1)

    for rows in (8, 40, 200, 1000):
        for product in (False, True) if case.job == "gaussian" else (False,):
            yield _in_jax(case, arrays, functools.partial(function, rows, product))


def scipy(case: Case, arrays: Data) -> Iterator[Entrant]:
    """A k-d tree, built and queried, on as many threads as we use."""
    from scipy.spatial import KDTree

    for balanced in (False, True):

        def function(x: Any, y: Any, b: Any, balanced: bool = balanced) -> Any:
            return KDTree(y, balanced_tree=balanced).query(x, case.neighbours, workers=thread_count())[1]

        yield _in_numpy(case, arrays, function)


PEERS = {"PyKeOps": pykeops, "XLA": xla, "SciPy": scipy}


def contest(case: Case) -> Contest:
    arrays = data(case)
    peers = {name: functools.partial(PEERS[name], case, arrays) for name in case.required}
    check = functools.partial(error, case, arrays)
    return Contest(kernfold(case, arrays), check, _TOLERANCES[case.dtype], peers, checks_peers=True)
