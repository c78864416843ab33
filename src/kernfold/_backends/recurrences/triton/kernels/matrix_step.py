"""One token of the models with a matrix state."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_weights(weights):
    return tl.load(weights[0])


@jit
def read(state, reader):
    return tl.sum(state * reader, 0, keep_dims=True)


@jit
def step(state, token, scale):
    q, k, v, g, beta, a, b = token
    before = state[0]
    after = before * exp(g) if HAS_G else before
    if DELTA:
        v = beta * (v - read(after, k))
    elif FEEDS:
        after += b * read(before, a)
    after += k * v
    return (after,), scale * read(before if LAG else after, q)
