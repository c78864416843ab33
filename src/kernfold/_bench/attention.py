"""`kernfold bench attention`: dense attention, beside FlashAttention-4, cuDNN, tokamax, FlexAttention and plain XLA."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._attention.calls.dense import attention
from kernfold._bench import attention_cpu, passes
from kernfold._bench.attention_cases import FP8, Data, Dense, Tables, plain_xla
from kernfold._bench.contest import Case, Entrant, Ratio, SideBySide, as_tensors
from kernfold._core.jax import internals

if TYPE_CHECKING:
    from torch import Tensor

# Compiling takes most of the time.
SIDE_BY_SIDE = SideBySide(5e9)


def _on_tensors(function: Callable[..., Tensor], data: Data) -> Entrant:
    *operands, cotangent = as_tensors(data)
    return passes.in_torch(function, cotangent, *operands)


def _like_jax(function: Callable[..., Array], case: Dense, data: Data) -> Entrant:
    """Time a function with the arguments of `jax.nn.dot_product_attention`."""

    def attend(q: Array, k: Array, v: Array, tables: Tables) -> Array:
        lengths = dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), tables.get("lengths"))
        window = (case.window - 1, 0) if case.window else None
        return function(q, k, v, mask=tables.get("mask"), is_causal=case.causal, local_window_size=window, **lengths)

    return case.entrant(attend, data)


def _cudnn(case: Dense, data: Data) -> Entrant:
    if case.dropout:
        return case.entrant(lambda q, k, v, _: internals.cudnn_with_dropout(q, k, v, case.causal, case.dropout), data)
    return _like_jax(functools.partial(jax.nn.dot_product_attention, implementation="cudnn"), case, data)


def _tokamax(case: Dense, data: Data) -> Entrant:
    import tokamax
    from absl import flags

    flags.FLAGS(["kernfold"])  # Otherwise it parses our command line.
    function = functools.partial(tokamax.dot_product_attention, implementation="mosaic", logits_soft_cap=case.softcap)
    return _like_jax(function, case, data)


def _fa4(case: Dense, data: Data) -> Entrant:
    from flash_attn.cute import flash_attn_func

    window = (case.window - 1, 0) if case.window else (None, None)
    return _on_tensors(lambda *qkv: flash_attn_func(*qkv, causal=case.causal, window_size=window)[0], data)


def _flex(case: Dense, data: Data, **options: str) -> Entrant:
    """Its block mask is built beforehand, and not timed."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    tables = {name: torch.tensor(each, device="cuda") for name, each in case.tables().items()}
    blocks = create_block_mask(lambda b, h, i, j: case.keep(tables, b, h, i, j), None, None, case.tokens, case.keys)
    torch.cuda.empty_cache()

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return case.score(tables, torch.tanh, s, b, h, i, j)

    compiled: Any = torch.compile(flex_attention, dynamic=False)
    arguments = {"score_mod": score if case.alibi or case.softcap else None, "block_mask": blocks}
    function = functools.partial(compiled, **arguments, kernel_options=options)
    return _on_tensors(lambda *qkv: function(*(each.transpose(1, 2) for each in qkv)).transpose(1, 2), data)


def _xla_without_tf32(case: Dense, data: Data) -> Entrant:
    return case.entrant(jax.default_matmul_precision("highest")(case.plain), data)


def _in_bfloat16(case: Dense, data: Data) -> Entrant:
    q, k, v = (each.astype(jnp.bfloat16) for each in data[:3])
    return case.entrant(case.attend, (q, k, v, None))


_PEERS: Mapping[str, Callable[[Dense, Data], Entrant]] = {
    "FA4": _fa4,
    "cuDNN": _cudnn,
    "tokamax": _tokamax,
    "Flex": _flex,
    "Flex_on_FA4": functools.partial(_flex, BACKEND="FLASH"),
    "XLA": plain_xla,
    "XLA_without_TF32": _xla_without_tf32,
    "bfloat16": _in_bfloat16,
}


def _case(name: str, case: Dense, backend: str | None = None, **required: Ratio | None) -> Case:
    """Each further keyword is a peer, with the least ratio to it that the project accepts."""
    peers = {peer.replace("_", " "): _PEERS[peer] for peer in required}
    return Case(name, dict(zip(peers, required.values(), strict=True)), functools.partial(case.contest, peers, backend))


def _level(forward: float = 0.95, both: float = 0.95) -> dict[str, Any]:
    return dict.fromkeys(("cuDNN", "tokamax"), (forward, both))


CAUSAL = Dense()
_ON_TRITON = {
    "causal": CAUSAL,
    "softcap 30": (_SOFTCAP := Dense(softcap=30.0)),
    "window 1024, B 1, T 16384": (_WINDOW := Dense(1, 16384, window=1024)),
    "ALiBi as score": (_ALIBI := Dense(alibi=True)),
    "8 documents as mask, B 1, T 16384": (_DOCUMENTS := Dense(1, 16384, masking="documents")),
}
_MASKED = Dense(8, 2048, 16, 16, 64, causal=False, masking="array")
# These are timed from PyTorch too.
TARGETS = (
    _case("causal", CAUSAL, FA4=(1, 0.97), **_level()),
    _case("not causal", Dense(causal=False), FA4=(0.97, 0.97), **_level()),
    _case("B 1, T 16384, 32 heads on 8", Dense(1, 16384, 32, 8), FA4=(1, 0.97), **_level()),
    _case("B 16, T 1024", Dense(16, 1024), FA4=(1, 1), **_level()),
    _case("32 heads of 64", Dense(4, 4096, 32, 32, 64), FA4=(1, 1), **_level(both=0.9)),
    _case("8 heads of 256", Dense(4, 4096, 8, 8, 256), **_level(0.9, 0.85)),
    _case("softcap 30", _SOFTCAP, tokamax=(0.95, 1)),
    _case("window 1024, B 1, T 16384", _WINDOW, FA4=(1, 1), **_level(1, 1)),
    _case("ALiBi as score", _ALIBI, Flex_on_FA4=(1.4, 1.3), Flex=(1.4, 1.2)),
    _case("8 documents as mask, B 1, T 16384", _DOCUMENTS, Flex=(1.4, 1.2)),
    _case("fp8", Dense(dtype=FP8, backward=False), bfloat16=1.3),
    _case("padded, B 128, T 512", Dense(128, 512, 12, 12, 64, causal=False, masking="padding"), cuDNN=(0, 1)),
    _case("a random mask, B 8, T 2048", _MASKED, cuDNN=(1, 1)),
    _case("dropout 0.1, B 16, T 1024", Dense(16, 1024, 12, 12, 64, dropout=0.1), cuDNN=(0, 1)),
    _case("B 256, T 197", Dense(256, 197, 12, 12, 64, causal=False, backward=False), cuDNN=1),
    _case("float32, T 2048, 8 heads of 64", Dense(4, 2048, 8, 8, 64, "float32"), XLA=(1.5, 1.5), XLA_without_TF32=None),
)
CASES = (
    *TARGETS,
    # What counts here is the time of the first call.
    _case("a random mask that is a constant", _MASKED._replace(masking="constant")),
    # Shapes that no heuristic was made for.
    _case("T 4001", Dense(tokens=4001), cuDNN=None),
    _case("B 16, T 777", Dense(16, 777), cuDNN=None),
    _case("B 1, T 50000, 4 heads", Dense(1, 50000, 4, 4), cuDNN=None),
    _case("heads of 80", Dense(head_dim=80), cuDNN=None),
    _case("heads of 192", Dense(head_dim=192), cuDNN=None),
    _case("7 heads on 1", Dense(heads=7, kv_heads=1), cuDNN=None),
    _case("B 512, T 64", Dense(512, 64), cuDNN=None),
    *(_case(f"{name}, triton", case, "triton", Flex=(1, 0.9)) for name, case in _ON_TRITON.items()),
    *attention_cpu.CASES,
)


def overheads() -> dict[str, float]:
    """Measure all the memory of a training step on a long sequence, operands and results included."""
    step = functools.partial(passes.with_gradients, functools.partial(attention, causal=True))
    operand = jax.ShapeDtypeStruct((1, 131072, 16, 128), "bfloat16")
    memory: Any = jax.jit(step).lower(*[operand] * 4).compile().memory_analysis()
    total = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {"memory of training at T 131072 with 16 heads, GB": total / 1e9}
