"""Grouped and quantized matmuls and the cross-entropy on the GPU, in bfloat16.

A float64 matmul of these sizes would take long, so errors are those of evenly spaced rows or columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench import decoder, experts, matmul_cpu
from kernfold._bench.contest import (
    Case,
    Contest,
    Entrant,
    as_tensors,
    in_cuda_graph,
    in_float64,
    in_jax,
    in_torch,
    relative_error,
)
from kernfold._bench.passes import with_autograd
from kernfold._core.runtime.arrays import NumpyArray

# In the Euclidean norm, rounding a result to bfloat16 costs 1.7e-3.
_TOLERANCE = 4e-3
_SAMPLES, _LAYERS = 64, 8
_TOKENS, _WIDTH, _CLASSES = 8192, 4096, 131072
_TIED_MEAN = {"transpose_w": True, "reduction": "mean"}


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


def _grouped_mm(x: Array, w: Array, sizes: NumpyArray) -> Entrant:
    import torch

    # Its kernel wants each matrix stored by columns.
    a, b = as_tensors((x, w.mT))
    ends = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=a.device)
    return in_torch(lambda: torch._grouped_mm(a, b.mT, ends))


def _grouped(groups: int, m: int, k: int, n: int, transpose_w: bool = False) -> Contest:
    (x, w), sizes = _normal((m, k), (groups, k, n)), _sizes(groups, m)

    call = functools.partial(kf.grouped_matmul, transpose_w=transpose_w)
    ours = in_jax(call, x, w.mT if transpose_w else w, jnp.asarray(sizes))
    error = functools.partial(_grouped_error, x=x, w=w, sizes=sizes)
    peers = {"torch._grouped_mm": lambda: _grouped_mm(x, w, sizes)}
    return Contest(ours, error, _TOLERANCE, peers, 2e-12 * m * k * n, "TFLOP/s")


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


def _random_weights(format: str, group_size: int | None, *shape: int) -> kf.Quantized:
    def made(key: Array) -> kf.Quantized:
        return kf.quantize(jax.random.normal(key, shape, "bfloat16"), format, group_size)

    return jax.jit(made)(jax.random.key(100, impl="rbg"))


def _decoded_columns(qw: kf.Quantized) -> Array:
    some = jax.tree.map(lambda array: array[..., _some(qw.shape[-1])], qw)
    return jax.jit(functools.partial(kf.dequantize, dtype="float32"))(some)


def _layers(product: Callable[..., Any], xs: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    return [product(x, w) for x, w in zip(xs, weights, strict=True)]


def _quantized_layers(format: str, group_size: int | None, m: int, k: int, n: int) -> Contest:
    """A launch would hide one small product, and the L2 cache its weights. So this runs eight, as a model does."""
    xs, first = _normal(*[(m, k)] * _LAYERS), _random_weights(format, group_size, k, n)
    qws = [jax.tree.map(jnp.copy, first) for _ in range(_LAYERS)]
    dense = functools.cache(lambda: list(map(jax.jit(kf.dequantize), qws)))

    def error(found: list[Array]) -> float:
        return relative_error(found[-1][:, _some(n)], in_float64(xs[-1]) @ in_float64(_decoded_columns(qws[-1])))

    def in_pytorch() -> Entrant:
        rows, weights = as_tensors((xs, [w.T for w in dense()]))
        return in_cuda_graph(lambda: _layers(lambda x, w: x @ w.T, rows, weights))

    in_xla = functools.partial(_layers, jnp.matmul)
    peers = {"bfloat16 in XLA": lambda: in_jax(in_xla, xs, dense()), "in PyTorch": in_pytorch}
    ours = in_jax(functools.partial(_layers, kf.quantized_matmul), xs, qws)
    return Contest(ours, error, _TOLERANCE, peers, 1e-12 * _LAYERS * first.nbytes, "TB/s")


def _int4(m: int, k: int, n: int) -> Contest:
    """Eight products with one symmetric matrix, which is far larger than the L2 cache."""
    keys, xs = jax.random.split(jax.random.key(0, impl="rbg")), _normal(*[(m, k)] * _LAYERS)
    codes = jax.random.bits(keys[0], (k, n), "uint8") & 15
    scales = (jax.random.uniform(keys[1], (-(-k // 128), n), minval=0.5, maxval=1.5) / 400).astype("bfloat16")
    qw = kf.Quantized.from_codes(codes, scales, 8.0, format="int4", group_size=128, dtype="bfloat16")

    def error(found: list[Array]) -> float:
        return relative_error(found[-1][:, _some(n)], in_float64(xs[-1]) @ in_float64(_decoded_columns(qw)))

    def humming() -> Entrant:
        import torch
        from humming import ops
        from humming.layer import HummingLayer

        rows, their_codes, their_scales = as_tensors((xs, codes.T.astype("int32"), scales.T))
        kind = {"dtype": "uint4", "group_size": 128}
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=kind, torch_dtype=torch.bfloat16).cuda()
        layer.load_from_tensors({"weight": ops.pack_weight(their_codes, 4), "weight_scale": their_scales})
        layer.transform()
        return in_cuda_graph(lambda: list(map(layer, rows)))

    def in_bfloat16() -> Entrant:
        rows, w = as_tensors((xs, jax.jit(lambda qw: kf.dequantize(qw).T)(qw)))
        return in_cuda_graph(lambda: [x @ w.T for x in rows])

    ours = in_jax(lambda xs, qw: [kf.quantized_matmul(x, qw) for x in xs], xs, qw)
    peers = {"Humming": humming, "bfloat16": in_bfloat16}
    return Contest(ours, error, _TOLERANCE, peers, 1e-12 * _LAYERS * qw.nbytes, "TB/s")


def _fp8(group_size: int | None, length: int) -> Contest:
    """Our time includes rounding x, and the peer's does not."""
    (x,), qw = _normal((length, length)), _random_weights("fp8", group_size, length, length)

    def error(found: Array) -> float:
        groups = in_float64(x).reshape(length, -1, qw.group_size)
        greatest = np.abs(groups).max(2, keepdims=True)
        rounded = in_float64((groups * 448 / greatest).astype(jnp.float8_e4m3fn)) * greatest / 448
        return relative_error(found[:, _some(length)], rounded.reshape(x.shape) @ in_float64(_decoded_columns(qw)))

    def peer() -> Entrant:
        import torch

        a, b = (each.to(torch.float8_e4m3fn) for each in as_tensors(_normal(x.shape, x.shape)))
        ones = torch.ones(length, 1, device=a.device)
        return in_cuda_graph(lambda: torch._scaled_mm(a, b.T, ones, ones.T, out_dtype=torch.bfloat16))

    ours = in_jax(functools.partial(kf.quantized_matmul, activations="fp8"), x, qw)
    return Contest(ours, error, _TOLERANCE, {"torch._scaled_mm": peer}, 2e-12 * length**3, "TFLOP/s")


def _mxfp4_experts(groups: int, m: int, k: int, n: int) -> Contest:
    (x,), qw, sizes = _normal((m, k)), _random_weights("mxfp4", None, groups, k, n), _sizes(groups, m)

    def error(found: Array) -> float:
        pairs = zip(_by_group(x, sizes), in_float64(_decoded_columns(qw)), strict=True)
        return relative_error(found[:, _some(n)], np.concatenate([rows @ matrix for rows, matrix in pairs]))

    peers = {"torch._grouped_mm in bfloat16": lambda: _grouped_mm(x, jax.jit(kf.dequantize)(qw), sizes)}
    ours = in_jax(kf.grouped_matmul, x, qw, jnp.asarray(sizes))
    return Contest(ours, error, _TOLERANCE, peers, 2e-12 * m * k * n, "TFLOP/s")


def _unfused(hidden: Array, w: Array, labels: Array) -> Array:
    logits = (hidden @ w).astype("float32")
    return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]


def _with_gradients(loss: Callable[..., Array]) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), (0, 1))


@functools.partial(jax.jit, static_argnums=3)
def _exact_loss(hidden: Array, w: Array, labels: Array, softcap: float | None) -> tuple[Array, Array, Array]:
    """Return the mean loss, the gradient in some columns of hidden, and that in some of w's."""
    w = w.astype("float64")

    def loss(logits: Array, label: Array) -> Array:
        return -jax.nn.log_softmax(softcap * jnp.tanh(logits / softcap) if softcap else logits)[label] / _TOKENS

    def token(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        own, slopes = jax.value_and_grad(loss)(pair[0].astype("float64") @ w, pair[1])
        return own, w[_some(_WIDTH)] @ slopes, slopes[_some(_CLASSES)]

    losses, d_hidden, slopes = jax.lax.map(token, (hidden, labels), batch_size=256)
    return losses.sum(), d_hidden, hidden.astype("float64").T @ slopes


def _liger(hidden: Array, w: Array, labels: Array, softcap: float | None) -> Entrant:
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction as Function

    *leaves, classes = as_tensors((hidden, w, labels))
    # The last argument makes chunks of 2,048 rows. Liger's default of 256 is far slower.
    rest = classes.long(), None, None, -100, 0.0, 0.0, "mean", softcap, False, None, False, False, False, None, None, 8
    return in_torch(lambda: with_autograd(lambda *pair: Function.apply(*pair, *rest)[0], None, *leaves))


def _cross_entropy(**keywords: Any) -> Contest:
    """With keywords, it is the mean loss of tied embeddings beside Liger."""
    hidden, w = _normal((_TOKENS, _WIDTH), (_CLASSES, _WIDTH) if keywords else (_WIDTH, _CLASSES))
    w, labels = w / _WIDTH**0.5, jnp.asarray(np.random.default_rng(0).integers(_CLASSES, size=_TOKENS), "int32")
    call, softcap = functools.partial(kf.linear_cross_entropy, **keywords), keywords.get("softcap")

    def error(found: tuple[Array, tuple[Array, Array]]) -> float:
        loss, (d_hidden, d_w) = found
        with jax.enable_x64(True):
            right = list(map(in_float64, _exact_loss(hidden, w.T if keywords else w, labels, softcap)))
        d_w = d_w[_some(_CLASSES)].T if keywords else d_w[:, _some(_CLASSES)]
        return np.max(list(map(relative_error, (loss, d_hidden[:, _some(_WIDTH)], d_w), right)))

    peers = {"unfused XLA": lambda: in_jax(_with_gradients(_unfused), hidden, w, labels)}
    peers = {"Liger": lambda: _liger(hidden, w, labels, softcap)} if keywords else peers
    ours, work = in_jax(_with_gradients(call), hidden, w, labels), 6e-12 * _TOKENS * _WIDTH * _CLASSES
    return Contest(ours, error, _TOLERANCE, peers, work, "TFLOP/s", more_figures=lambda: _scratch_megabytes(call, w))


def _scratch_megabytes(call: Callable[..., Array], w: Array) -> dict[str, float]:
    def measure(loss: Callable[..., Array], shape: tuple[int, ...]) -> float:
        types = map(jax.ShapeDtypeStruct, ((_TOKENS, _WIDTH), shape, (_TOKENS,)), ("bfloat16", "bfloat16", "int32"))
        program: Any = jax.jit(_with_gradients(loss)).lower(*types)
        return program.compile().memory_analysis().temp_size_in_bytes / 1e6

    return {"extra MB": measure(call, w.shape), "unfused extra MB": measure(_unfused, (_WIDTH, _CLASSES))}


_EXPERTS = (8, 16384, 4096, 4096), (128, 32768, 2048, 1536)
_QUANTIZED_LAYERS = {
    ("int4", 128, 1, 4096, 4096): 1.7,
    ("int4", 128, 32, 4096, 14336): 2,
    ("int4", 128, 512, 4096, 14336): 0.9,
    ("mxfp4", None, 8, 2880, 5760): 1.7,
    ("nf4", 64, 1, 4096, 14336): 2,
}
CASES = [
    *experts.CASES,
    *(
        Case(f"grouped, {sizes[0]} groups{suffix}", required, functools.partial(prepare, *sizes))
        for sizes, forward in zip(_EXPERTS, (0.9, 0.95), strict=True)
        for suffix, required, prepare in (("", forward, _grouped), (", both gradients", 0.8, _gradients))
    ),
    *(
        Case(
            f"eight products: int4, M {m}",
            {"Humming": 0.9, "bfloat16": ratio},
            functools.partial(_int4, m, 8192, 28672),
        )
        for m, ratio in ((1, 2.4), (16, 2), (128, 0.9), (1024, None))
    ),
    *(
        Case(
            "eight layers: {0}, M {2}, K {3}, N {4}".format(*layer),
            required,
            functools.partial(_quantized_layers, *layer),
        )
        for layer, required in _QUANTIZED_LAYERS.items()
    ),
    *(
        Case(f"8B model in int4, B {b}", None, functools.partial(decoder.contest, decoder.Model(), b, 512))
        for b in (1, 16)
    ),
    Case("fp8 weights and activations", 0.8, functools.partial(_fp8, None, 4096)),
    Case("fp8 weights and activations, groups of 128", None, functools.partial(_fp8, 128, 4096)),
    *(
        Case(f"mxfp4 experts, {m} rows", required, functools.partial(_mxfp4_experts, 32, m, 2880, 5760))
        for m, required in ((128, 2.8), (16384, 0.8))
    ),
    Case(f"cross-entropy with gradients, {_CLASSES} classes", 0.8, _cross_entropy),
    *(
        Case(f"mean cross-entropy with gradients{suffix}", 1, functools.partial(_cross_entropy, **_TIED_MEAN, **more))
        for suffix, more in (("", {}), (", softcap", {"softcap": 30.0}))
    ),
    Case("grouped, K 4000, N 4040", 0.9, functools.partial(_grouped, 8, 16384, 4000, 4040)),
    Case("grouped, K 4000, N 4040, w by columns", 0.9, functools.partial(_grouped, 8, 16384, 4000, 4040, True)),
    Case("eight products: int4, M 16, K 8160, N 28688", {"bfloat16": 2}, functools.partial(_int4, 16, 8160, 28688)),
    *matmul_cpu.CASES,
]
