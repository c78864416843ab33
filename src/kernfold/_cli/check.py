"""`kernfold diagnostics --check`: a small call on each available backend, against its definition in float64."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernfold._attention.calls.dense import attention
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._pairwise.dispatch.ops import FORMULA
from kernfold._pairwise.formula.functions import exp, sqdist
from kernfold._pairwise.formula.variables import Vi, Vj
from kernfold._registry.diagnostics import diagnostics


def _formula(backend: str) -> tuple[NumpyArray, NumpyArray, float]:
    x, y = np.random.default_rng(0).random((2, 300, 3), "float32")
    expected = np.exp(-((x[:, None] - y.astype("float64")) ** 2).sum(-1)).sum(1, keepdims=True)
    return exp(-sqdist(Vi(x), Vj(y))).sum(over="j", backend=backend), expected, 1e-5


def _attention(backend: str) -> tuple[NumpyArray, NumpyArray, float]:
    q, k, v = np.random.default_rng(0).standard_normal((3, 256, 64)).astype("float16")
    weights = np.tril(np.exp(q.astype("float64") @ k.T / 8))
    out = attention(q[:, None], k[:, None], v[:, None], causal=True, backend=backend)
    return out[:, 0], weights @ v / weights.sum(1, keepdims=True), 2e-3


def check_backends() -> Iterator[dict[str, Any]]:
    """For each check, its operation, its backend, and an error that is None if it passed."""
    # JAX would otherwise take most of the GPU's memory from the other backends.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from kernfold._attention.dispatch.ops import DENSE

    known = diagnostics()["backends"]
    for operation, op, call in (("a formula", FORMULA, _formula), ("attention", DENSE, _attention)):
        for name in (name for name in op.backends if known[name]["available"]):
            try:
                found, expected, tolerance = call(name)
                off = np.abs(np.asarray(found) - expected).max() / np.abs(expected).max()
                error = None if off <= tolerance else f"wrong, by {off:.1e} of the largest value"
            except Exception as failure:  # One broken backend does not hide the others.
                error = f"failed with {type(failure).__name__}: {failure}"
            yield {"operation": operation, "backend": name, "error": error}
