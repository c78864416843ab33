"""Quantized matmuls and the cross-entropy on the CPU, in float32, from JAX and from PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import kernfold as kf
from kernfold._bench import passes
from kernfold._bench.contest import (
    Contest,
    Entrant,
    cpu_cases,
    in_float64,
    on_the_cpu,
    relative_error,
)
from kernfold._core.runtime.arrays import NumpyArray

_TOLERANCE = 2e-6
# Together the layers are larger than a laptop's cache. Their columns repeat, so that little has to be quantized.
_LAYERS, _DISTINCT = 4, 64


def _normal(*shape: int) -> NumpyArray:
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def _weights(format: str, *shape: int) -> tuple[kf.Quantized, NumpyArray]:
    with jax.default_device(jax.devices("cpu")[0]):
        few = kf.quantize(_normal(*shape[:-1], _DISTINCT), format, None if format[:2] in ("mx", "nv") else 128)
        decoded = np.asarray(kf.dequantize(few))
    return jax.tree.map(lambda array: np.tile(np.asarray(array), shape[-1] // _DISTINCT), few), decoded


def _layers(x: Any, weights: Sequence[Any], transposed: bool = False) -> Any:
    """Each waits for the one before, as in a model."""
    for w in weights:
        x = x @ (w.T if transposed else w)
    return x


def _quantized(framework: str, format: str, m: int, length: int) -> Contest:
    x, (qw, few) = _normal(m, length), _weights(format, length, length)
    w = np.tile(few, length // _DISTINCT)

    def error(found: Any) -> float:
        right = functools.reduce(lambda x, _: np.tile(x @ few, length // _DISTINCT), range(_LAYERS), in_float64(x))
        return relative_error(found, right)

    def dense() -> Iterator[Entrant]:
        yield on_the_cpu(framework, _layers, x, [w] * _LAYERS)
        yield on_the_cpu(framework, functools.partial(_layers, transposed=True), x, [w.T.copy()] * _LAYERS)

    return Contest(on_the_cpu(framework, _layers, x, [qw] * _LAYERS), error, _TOLERANCE, {"float32": dense})


def _cross_entropy(framework: str, tokens: int, width: int, classes: int) -> Contest:
    hidden, w = _normal(tokens, width), _normal(width, classes) / np.float32(width**0.5)
    labels = np.random.default_rng(0).integers(classes, size=tokens, dtype="int32")

    def entrant(loss: Callable[..., Any]) -> Entrant:
        def both(hidden: Any, w: Any, labels: Any) -> Any:
            if framework == "PyTorch":
                return passes.with_autograd(lambda *pair: loss(*pair, labels).mean(), None, hidden, w)
            return jax.value_and_grad(lambda *pair: loss(*pair, labels).mean(), (0, 1))(hidden, w)

        return on_the_cpu(framework, both, hidden, w, labels)

    def error(found: Any) -> float:
        logits, own = in_float64(hidden) @ w, (np.arange(tokens), labels)
        slopes = np.exp(logits)
        loss = np.mean(np.log(sums := slopes.sum(1)) - logits[own])
        slopes /= sums[:, None]
        slopes[own] -= 1
        right = loss, slopes @ w.T / tokens, hidden.T @ slopes / tokens
        return max(map(relative_error, jax.tree.leaves(found), right))

    def stored() -> Entrant:
        if framework == "PyTorch":
            from torch.nn.functional import cross_entropy

            return entrant(lambda hidden, w, labels: cross_entropy(hidden @ w, labels.long()))
        from optax import softmax_cross_entropy_with_integer_labels as on_logits

        return entrant(lambda hidden, w, labels: on_logits(jnp.matmul(hidden, w), labels))

    return Contest(entrant(kf.linear_cross_entropy), error, _TOLERANCE, {"stored logits": stored})


_PRODUCTS = {
    ("int4", 1): 2.5,
    **{(name, 1): 2 for name in ("nf4", "mxfp4", "nvfp4", "int8", "fp8", "mxfp8", "nvfp8")},
    **{("int4", m): 0.9 for m in (8, 32, 512)},
}
CASES = [
    *(
        case
        for (name, m), required in _PRODUCTS.items()
        for case in cpu_cases(f"four layers: {name}, M {m}, 4096 × 4096", required, _quantized, name, m, 4096)
    ),
    *cpu_cases("cross-entropy with gradients, 1024 × 256 × 32768", 0.9, _cross_entropy, 1024, 256, 32768),
    *cpu_cases("cross-entropy with gradients, 512 × 768 × 50257", 0.9, _cross_entropy, 512, 768, 50257),
]
