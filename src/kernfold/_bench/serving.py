"""`kernfold bench serving`: paged and selected attention, beside FlashInfer, cuDNN, a copy and our own `attention`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench.attention_cases import FP8, normal
from kernfold._bench.contest import (
    Case,
    Contest,
    Entrant,
    SideBySide,
    as_tensors,
    in_cuda_graph,
    in_jax,
    in_torch,
    seconds_a_call,
)
from kernfold._bench.serving_cases import TOLERANCES, Arrays, Paged, token_error
from kernfold._core.runtime import cuda

if TYPE_CHECKING:
    from torch import Tensor

SIDE_BY_SIDE = SideBySide(8e9, 2)
_TOLERANCE = TOLERANCES["bfloat16"]


def _planned(case: Paged, table: Tensor, lengths: Tensor) -> Callable[..., Tensor]:
    """Return FlashInfer's call of (q, k, v). Its plan is made beforehand, and not timed. The pages must be full."""
    import flashinfer
    import torch

    space, dtype = torch.zeros(2**28, device="cuda", dtype=torch.uint8), torch.bfloat16
    bounds, starts = torch.arange(len(table) + 1).to(table) * table.shape[1], torch.tensor(case.starts).to(table)
    if case.v_dim:
        latent = flashinfer.mla.BatchMLAPagedAttentionWrapper(space, backend="fa3")
        sizes = case.heads[0], case.v_dim, case.head_dim - case.v_dim, case.page_size
        latent.plan(starts, bounds, table.flatten(), lengths, *sizes, False, case.head_dim**-0.5, dtype, dtype)
        return latent.run
    layout = bounds, table.flatten(), torch.full_like(lengths, case.page_size), *case.heads, case.head_dim
    if case.new == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(space, "NHD", use_tensor_cores=True, backend="fa2")
        wrapper.plan(*layout, case.page_size, q_data_type=dtype, kv_data_type=dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(space, "NHD", backend="fa3")
        wrapper.plan(starts, *layout, case.page_size, causal=True, q_data_type=dtype, kv_data_type=dtype)
    return lambda q, k, v: wrapper.run(q, (k, v))


def _flashinfer(case: Paged, arrays: Arrays) -> Iterator[Entrant]:
    q, k, v, table, lengths, _ = as_tensors(arrays)
    operands = [q, k, v]
    if case.v_dim:  # It keeps the RoPE parts in arrays of their own.
        operands = [part.contiguous() for each in (q, k[:, :, 0]) for part in each.split(case.v_dim, -1)]
    call = functools.partial(_planned(case, table, lengths), *operands)
    yield in_torch(call)
    yield in_cuda_graph(call)


def _layers(case: Paged, count: int) -> Contest:
    """Each layer has a cache of its own, and its queries are the results of the one before."""
    caches = [case.arrays(layer)[1:3] for layer in range(count)]
    q, _, _, *batch = case.arrays()

    def chain(attend: Callable[..., Any], q: Any, caches: Sequence[Any], *batch: Any) -> list[Any]:
        return [q := attend(q, *cache, *batch) for cache in caches]

    def error(outs: Sequence[Any]) -> float:
        steps = zip([q, *outs], caches, outs, strict=False)
        return float(np.max([case.error((queries, *cache, *batch), out) for queries, cache, out in steps]))

    def peer() -> Entrant:
        return in_cuda_graph(functools.partial(chain, _planned(case, *as_tensors(batch[:2])), *as_tensors((q, caches))))

    ours = in_jax(functools.partial(chain, case.attend), q, caches, *batch)
    return Contest(ours, error, _TOLERANCE, {"FlashInfer": peer}, count * case.bytes / 1e12, "TB/s")


def _unpaged(case: Paged) -> list[Array]:
    sides = (case.new, case.heads[0]), *[(case.lengths[0], case.heads[1])] * 2
    return [normal(seed, (len(case.lengths), *side, case.head_dim)) for seed, side in enumerate(sides)]


def _cudnn(case: Paged, _: object = None) -> Entrant:
    return in_jax(functools.partial(jax.nn.dot_product_attention, implementation="cudnn"), *_unpaged(case))


def _attention(case: Paged, _: object = None) -> Entrant:
    return in_jax(functools.partial(kf.attention, causal=True), *_unpaged(case))


def _copy(case: Paged, _: object = None) -> Entrant:
    """It reads the bytes and writes them, and so moves twice as many."""
    return in_jax(lambda x: -x, normal(0, (case.bytes // 2,)), share=0.5)


def _unpaged_decode(case: Paged) -> Contest:
    (q, k, v), group = _unpaged(case), case.heads[0] // case.heads[1]

    def error(out: Array) -> float:
        return token_error(out[-1, 0, -group:], q[-1, 0, -group:], k[-1, :, -1], v[-1, :, -1])

    ours, peers = in_jax(functools.partial(kf.attention, causal=True), q, k, v), {"cuDNN": lambda: _cudnn(case)}
    return Contest(ours, error, _TOLERANCE, peers, case.bytes / 1e12, "TB/s")


def _selected(tokens: int, heads: int, kv_heads: int, count: int, size: int) -> Contest:
    """Each query lists its own block, and earlier ones at random: neighbours have little in common."""
    q, k, v = (normal(seed, (1, tokens, each, 128)) for seed, each in enumerate((heads, kv_heads, kv_heads)))
    block, own = jnp.arange(tokens // size), jnp.arange(tokens)[:, None, None] // size
    draws = jax.random.uniform(jax.random.key(3), (1, tokens, kv_heads, len(block)))
    best, blocks = jax.lax.top_k(jnp.where(block > own, -1, draws + (block == own)), count)
    blocks, group = jnp.where(best < 0, -1, blocks), heads // kv_heads

    def error(out: Array) -> float:
        errors = []
        for token, head in np.linspace((size // 2, 0), (tokens - 1, kv_heads - 1), 4).astype(int).tolist():
            keys = (np.asarray(blocks[0, token, head])[:, None] * size + np.arange(size)).ravel()
            keys, own = keys[(keys >= 0) & (keys <= token)], slice(head * group, (head + 1) * group)
            errors.append(token_error(out[0, token, own], q[0, token, own], k[0, keys, head], v[0, keys, head]))
        return float(np.max(errors))

    ours = in_jax(functools.partial(kf.selected_attention, block_size=size), q, k, v, blocks)
    peers = {"causal attention": lambda: in_jax(functools.partial(kf.attention, causal=True), q, k, v)}
    return Contest(ours, error, _TOLERANCE, peers)


def _many(case: Paged, _: object) -> Entrant:
    return _MANY.entrant(case.bytes / _MANY.bytes)


def _in_bfloat16(case: Paged, _: object) -> Entrant:
    return case._replace(dtype="bfloat16").entrant()


_PEERS: dict[str, Callable[[Paged, Arrays], Entrant | Iterator[Entrant]]] = {
    (_FLASHINFER := "FlashInfer"): _flashinfer,
    (_CUDNN := "cuDNN, unpaged"): _cudnn,
    (_ATTENTION := "attention"): _attention,
    (_COPY := "at the rate of a copy"): _copy,
    (_RATE := "at the rate of B 64 x 4096"): _many,
    (_BFLOAT16 := "bfloat16 pages"): _in_bfloat16,
}


def _case(name: str, case: Paged, required: dict[str, float]) -> Case:
    return Case(name, required, functools.partial(case.contest, {peer: _PEERS[peer] for peer in required}))


_MANY, _LONG = Paged([4096] * 64), Paged([65536])
_LATENT = _MANY._replace(heads=(16, 1), head_dim=576, v_dim=512)
# These are timed from PyTorch too.
TARGETS = (
    _case("decode, B 64 x 4096", _MANY, {_FLASHINFER: 0.98, _CUDNN: 0.9}),
    _case("paged prefill, 4 x 4096", Paged([4096] * 4, new=4096), {_FLASHINFER: 1.05, _ATTENTION: 0.7}),
    _case("decode, B 1 x 65536", _LONG, {_FLASHINFER: 0.98, _CUDNN: 0.85}),
    Case("decode, B 8 x 2048, eight layers", 0.95, functools.partial(_layers, Paged([2048] * 8), 8)),
    _case("latent decode, B 64 x 4096, 16 heads", _LATENT, {_FLASHINFER: 0.95, _COPY: 0.6}),
    _case("latent decode, B 64 x 4096, 128 heads", _LATENT._replace(heads=(128, 1)), {_FLASHINFER: 0.8}),
)
CASES = (
    *TARGETS,
    _case("decode, 63 x 512 and one of 65536", Paged([512] * 63 + [65536]), {_RATE: 0.7}),
    _case("decode, B 64 x 4096, fp8 pages", _MANY._replace(dtype=FP8), {_BFLOAT16: 1.5}),
    Case("selected, T 32768, 16 blocks of 64", 3, functools.partial(_selected, 32768, 64, 4, 16, 64)),
    Case("unpaged attention, 1 query, B 64 x 4096", 0.9, functools.partial(_unpaged_decode, _MANY)),
    Case("unpaged attention, 1 query, B 1 x 65536", 0.85, functools.partial(_unpaged_decode, _LONG)),
    _case("decode, B 256 x 777 on pages of 7", Paged([777] * 256, page_size=7), {_RATE: 0.85}),
    _case("decode, 7 heads on 1, B 40 x 50000", Paged([50000] * 40, heads=(7, 1)), {_RATE: 0.85}),
    *(_case(f"decode, heads of {size}", _MANY._replace(head_dim=size), {_RATE: 0.85}) for size in (64, 80, 192)),
    _case("decode, B 4096 x 50", Paged([50] * 4096), {_RATE: 0.7}),
    _case("paged prefill, 16 x 777", Paged([777] * 16, new=777), {_ATTENTION: 0.7}),
)


def _append_seconds(pages: int) -> float:
    new, table, lengths = normal(0, (64, 8, 128)), jnp.arange(64)[:, None] * (pages // 64), jnp.full(64, 7)
    cache = [jnp.zeros((pages, 16, 8, 128), "bfloat16") for _ in range(2)]
    append = jax.jit(kf.append_pages, donate_argnums=(0, 1))

    def call() -> list[Array]:
        cache[:] = append(*cache, new, new, table, lengths)
        return cache

    return seconds_a_call(call, jax.block_until_ready)


def overheads() -> dict[str, float]:
    """Appending 64 tokens to a donated cache takes the same time, whatever its size."""
    sizes = () if cuda.why_unavailable() else (64, 65536)
    return {f"append_pages, cache of {pages // 16} MB, s": _append_seconds(pages) for pages in sizes}
