"""Attention on the CPU, in float32, from JAX and from PyTorch, beside `scaled_dot_product_attention`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kernfold._bench import passes
from kernfold._bench.attention_cases import Data, Dense
from kernfold._bench.contest import Contest, Entrant, cpu_cases, on_the_cpu
from kernfold._bench.serving_cases import Paged

_PEER = "scaled_dot_product_attention"


def _both_passes(framework: str, function: Callable[..., Any], q: Any, k: Any, v: Any, cotangent: Any) -> Entrant:
    forward = on_the_cpu(framework, function, q, k, v)
    if cotangent is None:
        return forward
    both = functools.partial(passes.with_gradients if framework == "JAX" else passes.with_autograd, function)
    return forward._replace(both=on_the_cpu(framework, both, cotangent, q, k, v).call)


def _in_pytorch(case: Dense, data: Data) -> Entrant:
    """It gets its own layout, (B, H, T, D)."""
    from torch.nn.functional import scaled_dot_product_attention

    function = functools.partial(
        scaled_dot_product_attention, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads
    )
    return _both_passes("PyTorch", function, *(x if x is None else np.asarray(x).swapaxes(1, 2).copy() for x in data))


def _dense(framework: str, case: Dense) -> Contest:
    ours = _both_passes(framework, functools.partial(case.attend, tables={}), *case.data())
    return case.contest({_PEER: _in_pytorch})._replace(ours=ours, peer_figures=("ms",))


def _paged(framework: str, dense: Dense) -> Contest:
    heads = dense.heads, dense.kv_heads
    case = Paged([dense.keys] * dense.items, dtype=dense.dtype, heads=heads, head_dim=dense.head_dim)
    contest = case.contest({_PEER: lambda *_: _in_pytorch(dense, dense.data())})
    return contest._replace(ours=on_the_cpu(framework, case.attend, *case.arrays()))


_TRAINING = {
    "T 2048, 8 heads of 64": Dense(1, 2048, 8, 8, 64, "float32", causal=False),
    "causal, T 2048, 8 heads of 64": Dense(1, 2048, 8, 8, 64, "float32"),
    "causal, T 2048, 8 heads on 2 of 128": Dense(1, 2048, 8, 2, 128, "float32"),
}
_DECODING = {
    f"B 8 x 1024, {heads} heads on 8 of {width}": Dense(
        8, 1, heads, 8, width, "float32", causal=False, other_keys=1024, backward=False
    )
    for heads, width in ((8, 64), (32, 128))
}
CASES = [
    *(row for name, case in _TRAINING.items() for row in cpu_cases(name, (1, 1), _dense, case)),
    *(row for name, case in _DECODING.items() for row in cpu_cases(f"one query, {name}", 1, _dense, case)),
    *(row for name, case in _DECODING.items() for row in cpu_cases(f"paged decode, {name}", 0.9, _paged, case)),
]
