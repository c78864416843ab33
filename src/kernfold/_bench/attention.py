"""`kernfold bench attention`: both passes of dense attention, beside cuDNN, tokamax and FlexAttention."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._attention.calls.dense import attention
from kernfold._bench.attention_cases import SHAPES, SOFTCAP, WINDOW, Dense, checker, data
from kernfold._bench.contest import Case, Contest, Entrant, SideBySide, in_jax, in_torch

# Compiling takes most of the time.
SIDE_BY_SIDE = SideBySide(5e9)
# Forward and backward together count as this many forward passes.
_BOTH = 3.5
_MOST_ERROR = 2  # in units of plain attention's


def _with_gradients(
    function: Callable[..., Array], q: Array, k: Array, v: Array, cotangent: Array, *extra: Array
) -> Sequence[Array]:
    out, pull = jax.vjp(lambda *qkv: function(*qkv, *extra), q, k, v)
    return out, *pull(cotangent)


def _in_jax(function: Callable[..., Array], arrays: Sequence[Array], *extra: Array) -> Entrant:
    both = in_jax(functools.partial(_with_gradients, function), *arrays, *extra)
    return in_jax(lambda *operands: [function(*operands)], *arrays[:3], *extra)._replace(both=both.call)


def _kernfold(case: Dense, arrays: Sequence[Array], backend: str | None) -> Entrant:
    """The slopes and the documents are traced, so the tiles are bounded anew in each call."""

    def function(q: Array, k: Array, v: Array, slopes: Array, documents: Array) -> Array:
        arguments: dict[str, Any] = {
            "full": {},
            "causal": {"causal": True},
            "softcap": {"causal": True, "softcap": SOFTCAP},
            "window": {"window": (WINDOW - 1, 0)},
            "alibi": {"causal": True, "score": case.score(slopes, jnp.tanh)},
            "documents": {"mask": case.mask(documents)},
        }
        return attention(q, k, v, **arguments[case.variant], backend=backend)

    return _in_jax(function, arrays, jnp.asarray(case.slopes), jnp.asarray(case.documents))


def _fixed_arguments(case: Dense) -> dict[str, Any]:
    return {
        "is_causal": case.variant != "full",
        "local_window_size": (WINDOW - 1, 0) if case.variant == "window" else None,
    }


def _cudnn(case: Dense, arrays: Sequence[Array]) -> Entrant:
    function = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **_fixed_arguments(case))
    return _in_jax(function, arrays)


def _tokamax(case: Dense, arrays: Sequence[Array]) -> Entrant:
    import tokamax
    from absl import flags

    flags.FLAGS(["kernfold"])  # Otherwise it parses our command line.
    arguments = _fixed_arguments(case) | {"logits_soft_cap": SOFTCAP if case.variant == "softcap" else None}
    return _in_jax(functools.partial(tokamax.dot_product_attention, implementation="mosaic", **arguments), arrays)


def _flex(case: Dense, arrays: Sequence[Array]) -> Entrant:
    """Its block mask is built beforehand, and not timed."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    size = (case.items, case.tokens, case.heads, case.head_dim)
    *inputs, cotangent = (torch.randn(size, device="cuda", dtype=torch.bfloat16).transpose(1, 2) for _ in range(4))
    slopes, documents = (torch.tensor(each, device="cuda") for each in (case.slopes, case.documents))
    blocks = create_block_mask(case.mask(documents), None, None, case.tokens, case.tokens)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    function = functools.partial(compiled, score_mod=case.score(slopes, torch.tanh), block_mask=blocks)
    leaves = [each.detach().requires_grad_() for each in inputs]
    torch.cuda.empty_cache()
    forward = in_torch(lambda: [function(*inputs)])
    return forward._replace(both=lambda: torch.autograd.grad(function(*leaves), leaves, cotangent))


def contest(case: Dense, backend: str | None = None) -> Contest:
    arrays, builds = data(case), {"cuDNN": _cudnn, "tokamax": _tokamax, "Flex": _flex}
    peers = {name: functools.partial(builds[name], case, arrays) for name in case.peers}
    ours, work = _kernfold(case, arrays, backend), (case.flops / 1e12, _BOTH * case.flops / 1e12)
    # The reference is computed by the first check.
    check = functools.cache(lambda: checker(case, arrays))
    shown = "ms", "TFLOP/s", "first call, s"
    return Contest(ours, lambda out: check()(out), _MOST_ERROR, peers, work, "TFLOP/s", "error over plain", shown)


CASES = (
    *(Case(case.name, case.required, functools.partial(contest, case)) for case in SHAPES),
    *(
        Case(f"{case.name}, triton", (1.0, 0.9), functools.partial(contest, case._replace(peers=("Flex",)), "triton"))
        for case in SHAPES
        if case.with_triton
    ),
)


def overheads() -> dict[str, float]:
    """Measure all the memory of a training step on a long sequence, operands and results included."""
    step = functools.partial(_with_gradients, functools.partial(attention, causal=True))
    operand = jax.ShapeDtypeStruct((1, 131072, 16, 128), "bfloat16")
    memory: Any = jax.jit(step).lower(*[operand] * 4).compile().memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {"memory of training at T 131072 with 16 heads, GB": total / 1e9}
