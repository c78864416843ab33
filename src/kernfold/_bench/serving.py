"""Paged and selected attention, in bfloat16, beside cuDNN, a copy and our own `attention`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

import kernfold as kf
from kernfold._bench.contest import Case, Contest, Entrant, in_float64, in_jax, relative_error, seconds_a_call
from kernfold._core.runtime import cuda

_PAGE_SIZE = 16
# The result is rounded to bfloat16, and so are the weights.
_TOLERANCE = 2**-7
# The arguments of `Paged.attend`.
_Arrays = tuple[Array, Array, Array | None, Array, Array, Array | None]


def _normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed), shape, "bfloat16")


def _error(out: Array, q: ArrayLike, k: ArrayLike, v: ArrayLike) -> float:
    """Return the error of one token's query heads (group, Dv), which share the keys (S, D)."""
    queries, keys, values = map(in_float64, (q, k, v))
    logits = queries @ keys.T * keys.shape[1] ** -0.5
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return relative_error(out, weights @ values / weights.sum(1, keepdims=True))


class Paged(NamedTuple):
    """Sequences on shuffled pages, each with `new` tokens."""

    lengths: Sequence[int]
    new: int = 1
    dtype: str = "bfloat16"
    heads: tuple[int, int] = (32, 8)  # query heads and KV heads
    head_dim: int = 128
    v_dim: int | None = None
    page_size: int = _PAGE_SIZE

    @property
    def bytes(self) -> int:
        each_token = self.heads[1] * self.head_dim * jnp.dtype(self.dtype).itemsize * (1 if self.v_dim else 2)
        return sum(self.lengths) * each_token

    def arrays(self) -> _Arrays:
        counts = -(-np.array(self.lengths) // self.page_size)
        table = np.full((len(counts), counts.max()), -1, "int32")
        table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
        shape = int(counts.sum()), self.page_size, self.heads[1], self.head_dim
        k, v = _normal(1, *shape).astype(self.dtype), None if self.v_dim else _normal(2, *shape).astype(self.dtype)
        starts = None if self.new == 1 else jnp.arange(len(counts) + 1) * self.new
        q = _normal(0, len(counts) * self.new, self.heads[0], self.head_dim)
        return q, k, v, jnp.array(table), jnp.array(self.lengths), starts

    def attend(self, q: Array, k: Array, v: Array | None, table: Array, lengths: Array, starts: Array | None) -> Array:
        return kf.paged_attention(q, k, v, table, lengths, q_starts=starts, v_dim=self.v_dim)

    def entrant(self, share: float = 1.0) -> Entrant:
        return in_jax(self.attend, *self.arrays(), share=share)

    def error(self, arrays: _Arrays, out: Array) -> float:
        """Return the worst error of a few tokens and KV heads, from the first to the last."""
        (q, k, v, table, *_), group, errors = arrays, self.heads[0] // self.heads[1], []
        for token, head in np.linspace(0, (len(q) - 1, self.heads[1] - 1), 4).astype(int).tolist():
            sequence, own = token // self.new, slice(head * group, (head + 1) * group)
            seen = self.lengths[sequence] - self.new + token % self.new + 1
            keys, values = (
                np.asarray(pages[table[sequence], :, head]).reshape(-1, self.head_dim)[:seen]
                for pages in (k, k if v is None else v)
            )
            errors.append(_error(out[token, own], q[token, own], keys, values[:, : self.v_dim]))
        return float(np.max(errors))

    def against(self, name: str, peer: Callable[[Paged], Entrant]) -> Contest:
        arrays = self.arrays()
        operations = 4 * self.heads[0] * self.head_dim * self.new * sum(n - (self.new - 1) / 2 for n in self.lengths)
        work = (self.bytes / 1e12, "TB/s") if self.new == 1 else (operations / 1e12, "TFLOP/s")
        error, peers = functools.partial(self.error, arrays), {name: functools.partial(peer, self)}
        return Contest(in_jax(self.attend, *arrays), error, _TOLERANCE, peers, *work)


def _unpaged(case: Paged) -> list[Array]:
    sides = (case.new, case.heads[0]), *[(case.lengths[0], case.heads[1])] * 2
    return [_normal(seed, len(case.lengths), *side, case.head_dim) for seed, side in enumerate(sides)]


def _cudnn(case: Paged) -> Entrant:
    return in_jax(functools.partial(jax.nn.dot_product_attention, implementation="cudnn"), *_unpaged(case))


def _attention(case: Paged) -> Entrant:
    return in_jax(functools.partial(kf.attention, causal=True), *_unpaged(case))


def _copy(case: Paged) -> Entrant:
    """It reads the bytes and writes them, and so moves twice as many."""
    return in_jax(lambda x: -x, _normal(0, case.bytes // 2), share=0.5)


def _unpaged_decode(case: Paged) -> Contest:
    (q, k, v), group = _unpaged(case), case.heads[0] // case.heads[1]

    def error(out: Array) -> float:
        return _error(out[-1, 0, -group:], q[-1, 0, -group:], k[-1, :, -1], v[-1, :, -1])

    ours, peers = in_jax(functools.partial(kf.attention, causal=True), q, k, v), {"cuDNN": lambda: _cudnn(case)}
    return Contest(ours, error, _TOLERANCE, peers, case.bytes / 1e12, "TB/s")


def _selected(tokens: int, heads: int, kv_heads: int, count: int, size: int) -> Contest:
    """Each query lists its own block, and earlier ones at random: neighbours have little in common."""
    q, k, v = (_normal(seed, 1, tokens, each, 128) for seed, each in enumerate((heads, kv_heads, kv_heads)))
    block, own = jnp.arange(tokens // size), jnp.arange(tokens)[:, None, None] // size
    draws = jax.random.uniform(jax.random.key(3), (1, tokens, kv_heads, len(block)))
    best, blocks = jax.lax.top_k(jnp.where(block > own, -1, draws + (block == own)), count)
    blocks, group = jnp.where(best < 0, -1, blocks), heads // kv_heads

    def error(out: Array) -> float:
        errors = []
        for token, head in np.linspace((size // 2, 0), (tokens - 1, kv_heads - 1), 4).astype(int).tolist():
            keys = (np.asarray(blocks[0, token, head])[:, None] * size + np.arange(size)).ravel()
            keys, own = keys[(keys >= 0) & (keys <= token)], slice(head * group, (head + 1) * group)
            errors.append(_error(out[0, token, own], q[0, token, own], k[0, keys, head], v[0, keys, head]))
        return float(np.max(errors))

    ours = in_jax(functools.partial(kf.selected_attention, block_size=size), q, k, v, blocks)
    peers = {"causal attention": lambda: in_jax(functools.partial(kf.attention, causal=True), q, k, v)}
    return Contest(ours, error, _TOLERANCE, peers)


def _beside_many(name: str, required: float, case: Paged) -> Case:
    def peer(case: Paged) -> Entrant:
        return _MANY.entrant(case.bytes / _MANY.bytes)

    return Case(f"decode, {name}", required, lambda: case.against("at the rate of B 64 x 4096", peer))


_MANY, _LONG = Paged([4096] * 64), Paged([65536])
CASES = [
    Case("decode, B 64 x 4096", 0.9, functools.partial(_MANY.against, "cuDNN, unpaged", _cudnn)),
    Case("decode, B 1 x 65536", 0.85, functools.partial(_LONG.against, "cuDNN, unpaged", _cudnn)),
    _beside_many("63 x 512 and one of 65536", 0.7, Paged([512] * 63 + [65536])),
    Case(
        "decode, B 64 x 4096, fp8 pages",
        1.5,
        lambda: _MANY._replace(dtype="float8_e4m3fn").against("bfloat16 pages", lambda _: _MANY.entrant()),
    ),
    Case(
        "paged prefill, 4 x 4096", 0.7, functools.partial(Paged([4096] * 4, new=4096).against, "attention", _attention)
    ),
    Case(
        "latent decode, B 64 x 4096, 512 + 64 wide",
        0.6,
        lambda: _MANY._replace(heads=(16, 1), head_dim=576, v_dim=512).against("at the rate of a copy", _copy),
    ),
    Case("selected, T 32768, 16 blocks of 64", 3, lambda: _selected(32768, 64, 4, 16, 64)),
    Case("unpaged attention, 1 query, B 64 x 4096", 0.9, lambda: _unpaged_decode(_MANY)),
    Case("unpaged attention, 1 query, B 1 x 65536", 0.85, lambda: _unpaged_decode(_LONG)),
    _beside_many("B 256 x 777 on pages of 7", 0.85, Paged([777] * 256, page_size=7)),
    _beside_many("7 heads on 1, B 40 x 50000", 0.85, Paged([50000] * 40, heads=(7, 1))),
    _beside_many("heads of 64", 0.85, _MANY._replace(head_dim=64)),
    _beside_many("heads of 80", 0.85, _MANY._replace(head_dim=80)),
    _beside_many("heads of 192", 0.85, _MANY._replace(head_dim=192)),
    _beside_many("B 4096 x 50", 0.7, Paged([50] * 4096)),
    Case("paged prefill, 16 x 777", 0.7, lambda: Paged([777] * 16, new=777).against("attention", _attention)),
]


def _append_seconds(pages: int) -> float:
    new, table, lengths = _normal(0, 64, 8, 128), jnp.arange(64)[:, None] * (pages // 64), jnp.full(64, 7)
    cache = [jnp.zeros((pages, _PAGE_SIZE, 8, 128), "bfloat16") for _ in range(2)]
    append = jax.jit(kf.append_pages, donate_argnums=(0, 1))

    def call() -> list[Array]:
        cache[:] = append(*cache, new, new, table, lengths)
        return cache

    return seconds_a_call(call, jax.block_until_ready)


def overheads() -> dict[str, float]:
    """Appending 64 tokens to a donated cache takes the same time, whatever its size."""
    sizes = () if cuda.why_unavailable() else (64, 65536)
    return {f"append_pages, cache of {pages // 16} MB, s": _append_seconds(pages) for pages in sizes}
