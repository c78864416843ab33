"""Tokens a second of a model with Llama 3 8B's shape and random weights, decoding over a paged cache.

Its layers have int4 weights, and the peer's have the same weights in bfloat16. Both tie the head to the embedding,
which stays in bfloat16.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import kernfold as kf
from kernfold._bench.contest import Contest, Entrant, in_float64, relative_error

# Each layer rounds its results to bfloat16 about ten times, and the errors of all layers add up.
_TOLERANCE = 4e-2
_PAGE_SIZE = 16

Pages = tuple[Array, Array]


class Model(NamedTuple):
    layers: int = 32
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    hidden: int = 14336
    vocabulary: int = 128256


def _normed(x: Array) -> Array:
    wide = x.astype("float32")
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def _rotated(x: Array, positions: Array) -> Array:
    first, second = jnp.split(x, 2, -1)
    angles = positions[:, None, None] * 5e5 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


@jax.jit
def _layer(x: Array, weights: list[Any], pages: Pages, table: Array, lengths: Array) -> tuple[Array, Pages]:
    """`x @ w` is `kf.quantized_matmul` for a quantized w."""
    (w_qkv, w_attended, w_in, w_out), (kv_heads, size) = weights, pages[0].shape[2:]
    heads = x.shape[1] // size
    q, k, v = jnp.split((_normed(x) @ w_qkv).reshape(len(x), -1, size), [heads, heads + kv_heads], 1)
    pages = kf.append_pages(*pages, _rotated(k, lengths - 1), v, table, lengths)
    x += kf.paged_attention(_rotated(q, lengths - 1), *pages, table, lengths).reshape(x.shape) @ w_attended
    gate, up = jnp.split(_normed(x) @ w_in, 2, -1)
    return x + (jax.nn.silu(gate) * up) @ w_out, pages


@functools.partial(jax.jit, donate_argnums=0)
def _step(cache: list[Pages], layers: list[Any], embedding: Array, tokens: Array, *batch: Array) -> Any:
    """Return the cache, the greedy next tokens and the last hidden state."""
    x, updated = embedding[tokens], []
    for weights, pages in zip(layers, cache, strict=True):
        x, pages = _layer(x, weights, pages, *batch)
        updated.append(pages)
    return updated, (_normed(x) @ embedding.T).argmax(-1), x


def _copies(tree: Any, count: int) -> list[Any]:
    return [jax.tree.map(jnp.copy, tree) for _ in range(count)]


def contest(model: Model, sequences: int, length: int) -> Contest:
    """Each step gives the last token of sequences of this length. The layers are copies of one."""
    width, count = model.heads * model.head_size, sequences * length // _PAGE_SIZE
    qkv = width + 2 * model.kv_heads * model.head_size
    shapes = (width, qkv), (width, width), (width, 2 * model.hidden), (model.hidden, width)

    @jax.jit
    def drawn(key: Array) -> tuple[Any, ...]:
        keys = iter(jax.random.split(key, 7))

        def normal(*shape: int) -> Array:
            return jax.random.normal(next(keys), shape, "bfloat16")

        weights = [kf.quantize(normal(k, n) * k**-0.5, "int4", 128) for k, n in shapes]
        pages = tuple(normal(count, _PAGE_SIZE, model.kv_heads, model.head_size) for _ in "kv")
        batch = jnp.arange(count).reshape(-1, sequences).T, jnp.full(sequences, length)
        return weights, pages, normal(model.vocabulary, width), jnp.arange(sequences), batch

    weights, pages, embedding, tokens, batch = drawn(jax.random.key(0, impl="rbg"))
    cache = _copies(pages, model.layers)

    def decoded(dtype: str) -> list[Array]:
        return jax.jit(lambda weights: [kf.dequantize(qw, dtype) for qw in weights])(weights)

    def entrant(layer: list[Any]) -> Entrant:
        layers = _copies(layer, model.layers)

        def step() -> list[Array]:
            cache[:], *found = _step(cache, layers, embedding, tokens, *batch)
            return found

        return Entrant(step, jax.block_until_ready)

    def error(found: list[Array]) -> float:
        """Against the dequantized model in float32."""
        x, wide = embedding[tokens].astype("float32"), decoded("float32")
        with jax.default_matmul_precision("highest"):
            for _ in range(model.layers):
                x = _layer(x, wide, jax.tree.map(lambda array: array.astype("float32"), pages), *batch)[0]
        return relative_error(found[1], in_float64(x))

    peers = {"bfloat16": lambda: entrant(decoded("bfloat16"))}
    return Contest(entrant(weights), error, _TOLERANCE, peers, sequences, "tokens/s", peer_figures=("ms", "tokens/s"))
