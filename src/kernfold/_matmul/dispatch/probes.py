"""The small calls by which kernels are checked on hardware where they have never run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.dispatch.operations import OPERATIONS
from kernfold._core.dispatch.probe import TOKENS, WIDTH, JaxProbe, unit

_HEAD = (TOKENS, 2 * WIDTH), (2 * WIDTH, 5 * WIDTH)
_LAYER = (TOKENS, WIDTH), (3, WIDTH, 2 * WIDTH), (3, WIDTH, WIDTH), (TOKENS, 2)
_EXPERTS = _HEAD[0], (3, *_HEAD[1])


def _int4(w: Array) -> Any:
    return OPERATIONS["quantize"](jax.lax.stop_gradient(w), "int4", 128, backend="xla")


def _grouped_matmul(operation: Callable[..., Array], x: Array, w: Any) -> Array:
    return operation(x, w, np.array([150, 0, 131], "int32"))


def _quantized_matmul(operation: Callable[..., Array], x: Array, w: Array) -> tuple[Array, Array]:
    return operation(x, packed := _int4(w)), operation(x[:3], packed)


def _moe(
    stored: Callable[[Array], Any], operation: Callable[..., Array], x: Array, w_in: Array, w_out: Array, weights: Array
) -> Array:
    return operation(x, stored(unit(w_in)), unit(w_out), np.arange(2 * TOKENS).reshape(-1, 2) % 7 % 4 - 1, weights)


PROBES = {
    "grouped_matmul": JaxProbe(
        _grouped_matmul, _EXPERTS, otherwise=JaxProbe(lambda call, x, w: _grouped_matmul(call, x, _int4(w)), _EXPERTS)
    ),
    "moe": JaxProbe(
        functools.partial(_moe, jnp.asarray), _LAYER, otherwise=JaxProbe(functools.partial(_moe, _int4), _LAYER)
    ),
    "quantized_matmul": JaxProbe(_quantized_matmul, _HEAD),
    "linear_cross_entropy": JaxProbe(lambda call, hidden, w: call(hidden, unit(w), 2 * np.arange(TOKENS)), _HEAD),
    "linear_kl_divergence": JaxProbe(lambda call, a, w, b, u: call(a, unit(w), b, unit(u)), _HEAD * 2),
}
