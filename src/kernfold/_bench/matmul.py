"""Grouped and quantized matmuls and the cross-entropy on the GPU, in bfloat16.

A float64 matmul of these sizes would take long, so errors are those of evenly spaced rows or columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench.contest import Case, Contest, Entrant, as_tensors, in_float64, in_jax, in_torch, relative_error
from kernfold._core.runtime.arrays import NumpyArray

# In the Euclidean norm, rounding a result to bfloat16 costs 1.7e-3.
_TOLERANCE = 4e-3
_SAMPLES = 64
_TOKENS, _WIDTH, _CLASSES = 8192, 4096, 131072


def _normal(*shapes: tuple[int, ...]) -> list[Array]:
    return [jax.random.normal(jax.random.key(at, impl="rbg"), shape, "bfloat16") for at, shape in enumerate(shapes)]


def _some(length: int) -> slice:
    """An odd step meets every place in a tile."""
    return slice(None, None, length // _SAMPLES | 1)


def _sizes(groups: int, rows: int) -> NumpyArray:
    """Draw uneven group sizes, like those of an MoE router."""
    shares = np.random.default_rng(1).dirichlet(np.full(groups, 2.0))
    return np.random.default_rng(0).multinomial(rows, shares).astype("int32")


def _by_group(array: Array, sizes: NumpyArray) -> list[NumpyArray]:
    return np.split(in_float64(array), np.cumsum(sizes)[:-1])


def _grouped_error(found: Array, x: Array, w: Array, sizes: NumpyArray) -> float:
    some = _some(w.shape[2])
    right = [rows @ matrix for rows, matrix in zip(_by_group(x, sizes), in_float64(w[..., some]), strict=True)]
    return relative_error(found[:, some], np.concatenate(right))


def _grouped(groups: int, m: int, k: int, n: int, transpose_w: bool = False) -> Contest:
    (x, w), sizes = _normal((m, k), (groups, k, n)), _sizes(groups, m)

    def peer() -> Entrant:
        import torch

        # Its kernel wants each matrix stored by columns.
        a, b = as_tensors((x, w.mT))
        ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=a.device)
        return in_torch(lambda: torch._grouped_mm(a, b.mT, ends))

    call = functools.partial(kf.grouped_matmul, transpose_w=transpose_w)
    ours = in_jax(call, x, w.mT if transpose_w else w, jnp.asarray(sizes))
    error = functools.partial(_grouped_error, x=x, w=w, sizes=sizes)
    return Contest(ours, error, _TOLERANCE, {"torch._grouped_mm": peer}, 2e-12 * m * k * n, "TFLOP/s")


def _gradients(groups: int, m: int, k: int, n: int) -> Contest:
    (x, w, d_out), sizes = _normal((m, k), (groups, k, n), (m, n)), _sizes(groups, m)
    arrays = x, w, jnp.asarray(sizes)

    def gradients(x: Array, w: Array, sizes: Array, d_out: Array) -> tuple[Array, Array]:
        return jax.vjp(lambda x, w: kf.grouped_matmul(x, w, sizes), x, w)[1](d_out)

    def error(found: tuple[Array, Array]) -> float:
        pairs = zip(_by_group(x[:, _some(k)], sizes), _by_group(d_out, sizes), strict=True)
        d_w = np.stack([a.T @ b for a, b in pairs])
        return np.max([_grouped_error(found[0], d_out, w.mT, sizes), relative_error(found[1][:, _some(k)], d_w)])

    peers = {"two forward products": lambda: in_jax(kf.grouped_matmul, *arrays, share=2)}
    return Contest(in_jax(gradients, *arrays, d_out), error, _TOLERANCE, peers, 4e-12 * m * k * n, "TFLOP/s")


def _int4(m: int, k: int, n: int) -> Contest:
    x, w = _normal((m, k), (k, n))
    qw = jax.jit(lambda w: kf.quantize(w, "int4", 128))(w)

    def error(found: Array) -> float:
        some = jax.tree.map(lambda array: array[:, _some(n)], qw)
        return relative_error(found[:, _some(n)], in_float64(x) @ in_float64(kf.dequantize(some, backend="reference")))

    def peer() -> Entrant:
        a, b = as_tensors((x, w.T))
        return in_torch(lambda: a @ b.T)

    peers = {"bfloat16 in XLA": lambda: in_jax(jnp.matmul, x, w), "in PyTorch": peer}
    return Contest(in_jax(kf.quantized_matmul, x, qw), error, _TOLERANCE, peers, 1e-12 * qw.nbytes, "TB/s")


def _unfused(hidden: Array, w: Array, labels: Array) -> Array:
    logits = (hidden @ w).astype("float32")
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


def _with_gradients(loss: Callable[..., Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), (0, 1))


@jax.jit
def _exact_loss(hidden: Array, w: Array, labels: Array) -> tuple[Array, Array, Array]:
    """Return the mean loss, the gradient in some columns of hidden, and that in some of w's."""
    w = w.astype("float64")

    def token(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        log_p = jax.nn.log_softmax(pair[0].astype("float64") @ w)
        slopes = (jnp.exp(log_p) - (jnp.arange(_CLASSES) == pair[1])) / _TOKENS
        return -log_p[pair[1]], w[_some(_WIDTH)] @ slopes, slopes[_some(_CLASSES)]

    losses, d_hidden, slopes = jax.lax.map(token, (hidden, labels), batch_size=256)
    return losses.mean(), d_hidden, hidden.astype("float64").T @ slopes


def _cross_entropy() -> Contest:
    hidden, w = _normal((_TOKENS, _WIDTH), (_WIDTH, _CLASSES))
    arrays = hidden, w / _WIDTH**0.5, jnp.asarray(np.random.default_rng(0).integers(_CLASSES, size=_TOKENS), "int32")

    def error(found: tuple[Array, tuple[Array, Array]]) -> float:
        loss, (d_hidden, d_w) = found
        with jax.enable_x64(True):
            right = list(map(in_float64, _exact_loss(*arrays)))
        return np.max(list(map(relative_error, (loss, d_hidden[:, _some(_WIDTH)], d_w[:, _some(_CLASSES)]), right)))

    ours = in_jax(_with_gradients(kf.linear_cross_entropy), *arrays)
    peers = {"unfused XLA": lambda: in_jax(_with_gradients(_unfused), *arrays)}
    work = 6e-12 * _TOKENS * _WIDTH * _CLASSES
    return Contest(ours, error, _TOLERANCE, peers, work, "TFLOP/s", more_figures=_scratch_megabytes)


def _scratch_megabytes() -> dict[str, float]:
    hidden, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((_TOKENS, _WIDTH), (_WIDTH, _CLASSES)))

    def measure(loss: Callable[..., Array]) -> float:
        program: Any = jax.jit(_with_gradients(loss)).lower(hidden, w, jax.ShapeDtypeStruct((_TOKENS,), "int32"))
        return program.compile().memory_analysis().temp_size_in_bytes / 1e6

    return {"extra MB": measure(kf.linear_cross_entropy), "unfused extra MB": measure(_unfused)}


_EXPERTS = (8, 16384, 4096, 4096), (128, 32768, 2048, 1536)
CASES = [
    *(
        Case(f"grouped, {sizes[0]} groups{suffix}", required, functools.partial(prepare, *sizes))
        for sizes, forward in zip(_EXPERTS, (0.9, 0.95), strict=True)
        for suffix, required, prepare in (("", forward, _grouped), (", both gradients", 0.8, _gradients))
    ),
    *(
        Case(f"int4, M {m}", required, functools.partial(_int4, m, 8192, 28672))
        for m, required in ((1, 2.4), (16, 2), (128, 0.9))
    ),
    Case(f"cross-entropy with gradients, {_CLASSES} classes", 0.8, _cross_entropy),
    Case("grouped, K 4000, N 4040", 0.9, functools.partial(_grouped, 8, 16384, 4000, 4040)),
    Case("grouped, K 4000, N 4040, w by columns", 0.9, functools.partial(_grouped, 8, 16384, 4000, 4040, True)),
    Case("int4, M 16, K 8160, N 28688", 2, functools.partial(_int4, 16, 8160, 28688)),
]
