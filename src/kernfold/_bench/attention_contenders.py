"""Each case of the attention benchmark as kernfold and its peers compute it. A missing library raises ImportError."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kernfold._attention.calls.dense import attention
from kernfold._bench.attention_cases import SOFTCAP, WINDOW, Case

if TYPE_CHECKING:
    from jax import Array


class Contender(NamedTuple):
    forward: Callable[[], Sequence[Any]]
    both: Callable[[], Sequence[Any]]  # out, dq, dk and dv
    wait: Callable[[Any], Any]


def _in_jax(function: Callable[..., Array], arrays: Sequence[Array], *extra: Array) -> Contender:
    import jax

    @jax.jit
    def both(q: Array, k: Array, v: Array, cotangent: Array, *extra: Array) -> Sequence[Array]:
        out, pull = jax.vjp(lambda *qkv: function(*qkv, *extra), q, k, v)
        return out, *pull(cotangent)

    forward, operands = jax.jit(function), (*arrays[:3], *extra)
    return Contender(lambda: [forward(*operands)], lambda: both(*arrays, *extra), jax.block_until_ready)


def kernfold(case: Case, arrays: Sequence[Array], **options: Any) -> Contender:
    """The slopes and the documents are traced, so the tiles are bounded anew in each call."""
    import jax.numpy as jnp

    def function(q: Array, k: Array, v: Array, slopes: Array, documents: Array) -> Array:
        arguments: dict[str, Any] = {
            "full": {},
            "causal": {"causal": True},
            "softcap": {"causal": True, "softcap": SOFTCAP},
            "window": {"window": (WINDOW - 1, 0)},
            "alibi": {"causal": True, "score": case.score(slopes, jnp.tanh)},
            "documents": {"mask": case.mask(documents)},
        }
        return attention(q, k, v, **arguments[case.variant], **options)

    return _in_jax(function, arrays, jnp.asarray(case.slopes), jnp.asarray(case.documents))


def _fixed_arguments(case: Case) -> dict[str, Any]:
    return {
        "is_causal": case.variant != "full",
        "local_window_size": (WINDOW - 1, 0) if case.variant == "window" else None,
    }


def cudnn(case: Case, arrays: Sequence[Array]) -> Contender:
    import jax

    return _in_jax(
        functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **_fixed_arguments(case)), arrays
    )


def tokamax(case: Case, arrays: Sequence[Array]) -> Contender:
    import tokamax
    from absl import flags

    flags.FLAGS(["kernfold"])  # Otherwise it parses our command line.
    arguments = _fixed_arguments(case) | {"logits_soft_cap": SOFTCAP if case.variant == "softcap" else None}
    return _in_jax(functools.partial(tokamax.dot_product_attention, implementation="mosaic", **arguments), arrays)


def flex(case: Case, arrays: Sequence[Array]) -> Contender:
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
    return Contender(
        lambda: [function(*inputs)],
        lambda: torch.autograd.grad(function(*leaves), leaves, cotangent),
        lambda _: torch.cuda.synchronize(),
    )


Build = Callable[[Case, Sequence["Array"]], Contender]
CONTENDERS: dict[str, Build] = {
    "kernfold": kernfold,
    "kernfold triton": functools.partial(kernfold, backend="triton"),
    "cuDNN": cudnn,
    "tokamax": tokamax,
    "Flex": flex,
}
