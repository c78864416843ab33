"""Variants of attention, in a few lines each. q, k and v are (B, T, H, D)."""

import jax.numpy as jnp
import numpy as np

import kernfold as kf


def alibi(q, k, v):
    """ALiBi penalizes distance linearly, with a slope for each head."""
    slopes = 2 ** (-8 * jnp.arange(1, q.shape[2] + 1) / q.shape[2])
    return kf.attention(q, k, v, causal=True, score=lambda s, b, h, i, j: s - slopes[h] * (i - j))


def prefix_lm(q, k, v, prefix_lengths):
    """Every token sees the whole prompt, and the rest is causal."""
    return kf.attention(q, k, v, mask=lambda b, h, i, j: (j < prefix_lengths[b]) | (j <= i))


def neighbourhood(q, k, v, height, width, radius):
    """Tokens are an image's pixels, row by row. Each sees a square, which slides inward at the borders."""

    def is_near(query, key, length):
        return abs(jnp.clip(query, radius, length - 1 - radius) - key) <= radius

    def mask(b, h, i, j):
        return is_near(i // width, j // width, height) & is_near(i % width, j % width, width)

    return kf.attention(q, k, v, mask=mask)


def window_with_sinks(q, k, v, sinks, size):
    """Sliding-window attention has an attention sink here: one learned logit in each head's denominator."""
    return kf.attention(q, k, v, window=(size - 1, 0), sinks=sinks)


def packed_documents(q, k, v, document):
    """Several documents share a row, and none sees another. `document` is (B, T), and may change with every step."""
    return kf.attention(q, k, v, causal=True, mask=lambda b, h, i, j: document[b, i] == document[b, j])


def weights(length=24, heads=2):
    """Each variant's (H, T, S) weights when all q·k are equal. One-hot values make them the result."""
    zeros = jnp.zeros((1, length, heads, 1))
    qkv = zeros, zeros, jnp.eye(length)[:, None].repeat(heads, 1)
    results = {
        "ALiBi": alibi(*qkv),
        "prefix-LM": prefix_lm(*qkv, jnp.array([8])),
        "neighbourhood": neighbourhood(*qkv, height=4, width=length // 4, radius=1),
        "window with sinks": window_with_sinks(*qkv, jnp.zeros(heads), size=6),
        "packed documents": packed_documents(*qkv, jnp.arange(length)[None] // 10),
    }
    return {name: out[0].swapaxes(0, 1) for name, out in results.items()}


if __name__ == "__main__":
    for name, matrices in weights().items():
        shades = np.ceil(4 * matrices[0] / matrices[0].max(1, keepdims=True)).astype(int)
        print(name, *("".join(2 * "·░▒▓█"[shade] for shade in row) for row in shades.tolist()), "", sep="\n")
