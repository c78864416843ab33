"""The small calls by which kernels are checked on hardware where they have never run."""

from __future__ import annotations

import jax
from jax import Array

from kernfold._core.dispatch.probe import TOKENS, WIDTH, JaxProbe, unit

_KEYS = 1, TOKENS, 2, WIDTH


def _decay(values: Array) -> Array:
    return -0.1 * jax.nn.softplus(values.astype("float32"))


PROBES = {
    "linear_attention": JaxProbe(lambda call, g, *qkv: call(*qkv, log_decay=_decay(g)), (_KEYS[:3], *[_KEYS] * 3)),
    "delta_rule": JaxProbe(
        lambda call, g, beta, q, k, v: call(q, unit(k), v, jax.nn.sigmoid(beta), log_decay=_decay(g)),
        (*[_KEYS[:3]] * 2, *[_KEYS] * 3),
    ),
    "rwkv4": JaxProbe(lambda call, *arrays: call(*arrays), (*[(WIDTH,)] * 2, *[(1, TOKENS, WIDTH)] * 2)),
    "rwkv6": JaxProbe(lambda call, r, k, v, w, u: call(r, k, v, _decay(w), u), (*[(1, TOKENS, 2, 64)] * 4, (2, 64))),
    "rwkv7": JaxProbe(
        lambda call, r, w, k, v, a: call(r, _decay(w), k, v, -unit(a), unit(a)), [(1, TOKENS, 2, 64)] * 5
    ),
    "selective_scan": JaxProbe(
        lambda call, x, dt, a, b, c: call(x, dt, _decay(a), b, c, dt_softplus=True),
        (*[(1, TOKENS, WIDTH)] * 2, (WIDTH, 16), *[(1, TOKENS, 16)] * 2),
    ),
    "ssd": JaxProbe(
        lambda call, x, dt, a, b, c: call(x, dt, _decay(a), b, c, dt_softplus=True),
        ((1, TOKENS, 16, 64), (1, TOKENS, 16), (16,), *[(1, TOKENS, 1, 64)] * 2),
    ),
    "causal_conv1d": JaxProbe(
        lambda call, *arrays: call(*arrays, activation="silu"), ((1, TOKENS, WIDTH), (4, WIDTH), (WIDTH,))
    ),
}
