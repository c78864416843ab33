"""Grouped and quantized products and the cross-entropy on the GPU, in bfloat16.

A float64 product of these sizes would take long, so errors are those of evenly spaced rows or columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kernfold as kf
from kernfold._bench import contest
from kernfold._bench.contest import Case, Contest, Entrant, in_jax
from kernfold._core.runtime.arrays import Array

# In the Euclidean norm, rounding a result to bfloat16 costs 1.7e-3.
_TOLERANCE = 4e-3
_SAMPLES = 64
_TOKENS, _WIDTH, _CLASSES = 8192, 4096, 131072
_LOSS = f"cross-entropy with gradients, {_CLASSES} classes"
_MOST_MEMORY = 0.25  # of the unfused formula's


def _normal(*shapes: tuple[int, ...]) -> list[Array]:
    return [jax.random.normal(jax.random.key(at, impl="rbg"), shape, "bfloat16") for at, shape in enumerate(shapes)]


def _some(length: int) -> slice:
    """An odd step meets every place in a tile."""
    return slice(None, None, length // _SAMPLES | 1)


def _wide(array: Array) -> Any:
    return np.asarray(array).astype("float64")


def _error(found: Array, right: Any) -> float:
    return float(np.linalg.norm(_wide(found) - right) / np.linalg.norm(right))


def _tensors(*arrays: Array) -> list[Any]:
    from torch.utils.dlpack import from_dlpack

    return [from_dlpack(array.block_until_ready()) for array in arrays]


def _in_torch(call: Callable[[], Any]) -> Entrant:
    import torch

    return Entrant(call, lambda _: torch.cuda.synchronize())


def _sizes(groups: int, rows: int) -> Any:
    """Uneven, as a router's are."""
    shares = np.random.default_rng(1).dirichlet(np.full(groups, 2.0))
    return np.random.default_rng(0).multinomial(rows, shares).astype("int32")


def _by_group(array: Array, sizes: Any) -> list[Any]:
    return np.split(_wide(array), np.cumsum(sizes)[:-1])


def _grouped_error(found: Array, x: Array, w: Array, sizes: Any) -> float:
    some = _some(w.shape[2])
    right = [rows @ matrix for rows, matrix in zip(_by_group(x, sizes), _wide(w[..., some]), strict=True)]
    return _error(found[:, some], np.concatenate(right))


def _grouped(groups: int, m: int, k: int, n: int, transpose_w: bool = False) -> Contest:
    (x, w), sizes = _normal((m, k), (groups, k, n)), _sizes(groups, m)

    def in_torch() -> Entrant:
        import torch

        # Its kernel wants each matrix stored by columns.
        a, b = _tensors(x, w.mT)
        ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=a.device)
        return _in_torch(lambda: torch._grouped_mm(a, b.mT, ends))

    call = functools.partial(kf.grouped_matmul, transpose_w=transpose_w)
    ours = in_jax(call, x, w.mT if transpose_w else w, jnp.asarray(sizes))
    error = functools.partial(_grouped_error, x=x, w=w, sizes=sizes)
    return Contest(ours, error, _TOLERANCE, {"torch._grouped_mm": in_torch}, 2e-12 * m * k * n, "TFLOP/s")


def _gradients(groups: int, m: int, k: int, n: int) -> Contest:
    (x, w, d_out), sizes = _normal((m, k), (groups, k, n), (m, n)), _sizes(groups, m)
    arrays = x, w, jnp.asarray(sizes)

    def gradients(x: Array, w: Array, sizes: Array, d_out: Array) -> Any:
        return jax.vjp(lambda x, w: kf.grouped_matmul(x, w, sizes), x, w)[1](d_out)

    def error(found: tuple[Array, Array]) -> float:
        pairs = zip(_by_group(x[:, _some(k)], sizes), _by_group(d_out, sizes), strict=True)
        d_w = np.stack([a.T @ b for a, b in pairs])
        return np.max([_grouped_error(found[0], d_out, w.mT, sizes), _error(found[1][:, _some(k)], d_w)])

    peers = {"two forward products": lambda: in_jax(kf.grouped_matmul, *arrays, share=2)}
    return Contest(in_jax(gradients, *arrays, d_out), error, _TOLERANCE, peers, 4e-12 * m * k * n, "TFLOP/s")


def _int4(m: int, k: int, n: int) -> Contest:
    x, w = _normal((m, k), (k, n))
    qw = jax.jit(lambda w: kf.quantize(w, "int4", 128))(w)

    def error(found: Array) -> float:
        some = jax.tree.map(lambda array: array[:, _some(n)], qw)
        return _error(found[:, _some(n)], _wide(x) @ _wide(kf.dequantize(some, backend="reference")))

    def in_torch() -> Entrant:
        a, b = _tensors(x, w.T)
        return _in_torch(lambda: a @ b.T)

    peers = {"bfloat16 in XLA": lambda: in_jax(jnp.matmul, x, w), "in PyTorch": in_torch}
    return Contest(in_jax(kf.quantized_matmul, x, qw), error, _TOLERANCE, peers, 1e-12 * qw.nbytes, "TB/s")


def _unfused(hidden: Array, w: Array, labels: Array) -> Array:
    logits = (hidden @ w).astype("float32")
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


def _with_gradients(loss: Callable[..., Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), (0, 1))


@jax.jit
def _exact_loss(hidden: Array, w: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The mean loss, the gradient in some columns of hidden, and that in some of w's."""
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

    def error(found: Any) -> float:
        loss, (d_hidden, d_w) = found
        with jax.enable_x64(True):
            right = list(map(_wide, _exact_loss(*arrays)))
        return np.max(list(map(_error, (loss, d_hidden[:, _some(_WIDTH)], d_w[:, _some(_CLASSES)]), right)))

    ours = in_jax(_with_gradients(kf.linear_cross_entropy), *arrays)
    peers = {"unfused XLA": lambda: in_jax(_with_gradients(_unfused), *arrays)}
    return Contest(ours, error, _TOLERANCE, peers, 6e-12 * _TOKENS * _WIDTH * _CLASSES, "TFLOP/s")


def _scratch_megabytes(loss: Callable[..., Array]) -> float:
    hidden, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((_TOKENS, _WIDTH), (_WIDTH, _CLASSES)))
    program: Any = jax.jit(_with_gradients(loss)).lower(hidden, w, jax.ShapeDtypeStruct((_TOKENS,), "int32")).compile()
    return program.memory_analysis().temp_size_in_bytes / 1e6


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
    Case(_LOSS, 0.8, _cross_entropy),
    Case("grouped, K 4000, N 4040", 0.9, functools.partial(_grouped, 8, 16384, 4000, 4040)),
    Case("grouped, K 4000, N 4040, w by columns", 0.9, functools.partial(_grouped, 8, 16384, 4000, 4040, True)),
    Case("int4, M 16, K 8160, N 28688", 2, functools.partial(_int4, 16, 8160, 28688)),
]


def rows(only: str) -> Iterator[dict[str, Any]]:
    for row in contest.rows(CASES, only):
        if row["case"] == _LOSS and "skipped" not in row:
            ours, unfused = map(_scratch_megabytes, (kf.linear_cross_entropy, _unfused))
            row |= {"extra MB": ours, "unfused extra MB": unfused}
        yield row


def describe(row: Mapping[str, Any]) -> str:
    line = contest.describe(row)
    if "extra MB" in row:
        share = row["extra MB"] / row["unfused extra MB"]
        line += f" | extra memory {row['extra MB']:.0f} MB, {share:.2f} of unfused, at most {_MOST_MEMORY} "
        line += "met" if share <= _MOST_MEMORY else "MISSED"
    return line


def overheads() -> dict[str, float]:
    return {}
