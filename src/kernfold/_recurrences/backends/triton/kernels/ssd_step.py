"""One token of Mamba-2 from the caller's own arrays, so that decoding is one launch. It has no gradient.

Δ = softplus(dt + dt_bias)        S ← exp(Δ A) S + B (Δ x)ᵀ        y = (Sᵀ C + D x) · silu(z)
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_weights(weights, own):
    """D has SKIPS numbers for each head: 0, 1 or DV."""
    _, head, _, columns = own
    rate = tl.load(weights[0] + head)
    rate = tl.where(rate == float("-inf"), FORGET, rate)
    skip = tl.load(weights[2] + head * SKIPS + columns % SKIPS) if SKIPS else 0.0
    return rate, tl.load(weights[1] + head) if HAS_BIAS else 0.0, skip


@jit
def softplus(x):
    """The quotient makes up for the rounding of 1 + e, which would lose a small step altogether."""
    e = exp(-tl.abs(x))
    rounded = 1 + e
    return at_least(x, 0.0) + tl.where(rounded == 1, e, tl.log(rounded) * e / (rounded - 1))


@jit
def step(state, token, weights):
    out_of, into, x, dt, z, count = token
    rate, bias, skip = weights
    size = tl.where(count == 0, 0.0, softplus(dt + bias) if SOFTPLUS else dt + bias)
    after = tl.where(size * rate <= FORGET, 0.0, state[0] * exp(size * rate)) + times(into, size * x)
    out = tl.sum(after * out_of, 0, keep_dims=True)
    if SKIPS:
        out += skip * x
    return (after,), out * (z / (1 + exp(-z))) if HAS_Z else out
