"""One token of Mamba-1's selective scan, and its gradient. Rows are the state's entries, and columns are channels.

h ← exp(Δ A) ∘ h + B vᵀ with v = Δ x        y = hᵀ C
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_weights(weights, own):
    return load_weight(weights[0], own)


@jit
def advanced(before, token, rates):
    dt, v, into, _ = token
    decay = tl.exp2(dt * (rates * LOG2_E))
    return decay, tl.fma(decay, before, into * v)


@jit
def step(state, token, rates):
    after = advanced(state[0], token, rates)[1]
    return (after,), tl.sum(after * token[3], 0, keep_dims=True)


@jit
def step_back(state, token, rates, d_state, d_out, d_weights):
    dt, v, into, out_of = token
    decay, after = advanced(state[0], token, rates)
    d_after = d_state[0] + times(d_out, out_of)
    d_before = times(d_after, decay)
    d_exponent = times(d_before, state[0])
    d_dt, d_v = tl.sum(times(d_exponent, rates), 0, keep_dims=True), tl.sum(times(d_after, into), 0, keep_dims=True)
    d_into, d_out_of = tl.sum(times(d_after, v), 1, keep_dims=True), tl.sum(times(d_out, after), 1, keep_dims=True)
    return (d_before,), (d_dt, d_v, d_into, d_out_of), (d_weights[0] + times(d_exponent, dt),)
