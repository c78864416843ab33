"""One token of gated linear attention, the delta rule or RWKV-7, and its gradient.

S' = diag(exp g) S        S ← S' + k vᵀ + b (Sᵀ a)ᵀ, or with DELTA S' + β k (v - S'ᵀ k)ᵀ        o = scale · Sᵀ q
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_weights(weights, own):
    return tl.load(weights[0])


@jit
def read(state, reader):
    return tl.sum(state * reader, 0, keep_dims=True)


@jit
def after_decay(state, g):
    """A log decay of -inf drops even a state that has overflowed."""
    return tl.where(g <= FORGET, 0.0, state * exp(g)) if HAS_G else state


@jit
def normalized(vector):
    """Return it with its factor. A huge one is scaled down first, lest its squares overflow."""
    if NORMALIZE:
        shrink = tl.where(tl.max(tl.abs(vector), 0, keep_dims=True) > MOST_RESULT, 2.0**-72, 1.0)
        vector *= shrink
        factor = tl.rsqrt(read(vector, vector) + NORM_EPSILON * shrink * shrink)
        return vector * factor, factor * shrink
    else:
        return vector, 1.0


@jit
def normalized_back(change, unit):
    return times(change - times(along_columns(change, unit[0]), unit[0]), unit[1]) if NORMALIZE else change


@jit
def step(state, token, scale):
    q, k, v, g, beta, a, b = token
    q, k = normalized(q)[0], normalized(k)[0]
    before = state[0]
    after = after_decay(before, g)
    if DELTA:
        v = beta * (v - read(after, k))
    elif FEEDS:
        after += times(b, read(before, a))
    # The rows that pad the state must stay 0, since no decay drops what they hold.
    after += times(k, v)
    return (after,), scale * read(before if LAG else after, q)


@jit
def along_rows(d_values, values):
    return tl.sum(times(d_values, values), 1, keep_dims=True)


@jit
def along_columns(d_state, vector):
    return tl.sum(times(d_state, vector), 0, keep_dims=True)


@jit
def step_back(state, token, scale, d_state, d_out, d_weights):
    """The scale's cotangent comes after the token's, since `gradients` gives it for each token too."""
    q, k, v, g, beta, a, b = token
    unit_q, unit_k = normalized(q), normalized(k)
    q, k = unit_q[0], unit_k[0]
    before = state[0]
    decayed = after_decay(before, g)
    seen = before if LAG else step(state, token, scale)[0][0]
    d_read = times(d_out, scale)
    d_after = d_state[0] if LAG else d_state[0] + times(d_read, q)
    d_v, d_beta, d_a, d_b, d_g = along_columns(d_after, k), 0.0, 0.0, 0.0, 0.0
    if DELTA:
        error = v - read(decayed, k)
        d_beta, d_v = tl.sum(times(d_v, error)), times(d_v, beta)
        d_k = along_rows(d_after, beta * error) - along_rows(d_v, decayed)
        d_before = d_after - times(d_v, k)
    else:
        d_k, d_before = along_rows(d_after, v), d_after
    if HAS_G:
        d_before = unless(g <= FORGET, times(d_before, exp(g)))
        d_g = along_rows(d_before, before) if TOKENS[3][1] == ROWS else tl.sum(times(d_before, before))
    if FEEDS and not DELTA:
        d_fed = along_columns(d_after, b)
        d_a, d_b = along_rows(d_fed, before), along_rows(d_after, read(before, a))
        d_before += times(d_fed, a)
    if LAG:
        d_before += times(d_read, q)
    d_q, d_scale = along_rows(d_read, seen), tl.sum(times(d_out, read(seen, q)))
    d_q, d_k = normalized_back(d_q, unit_q), normalized_back(d_k, unit_k)
    return (d_before,), (d_q, d_k, d_v, d_g, d_beta, d_a, d_b, d_scale), d_weights
