"""One token of RWKV-4, and its gradient. The state is a numerator and a denominator, divided by exp(shift)."""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_weights(weights):
    return load_weight(weights[0]), load_weight(weights[1])


@jit
def weighed(state, log_decay, key):
    """The weights of the state and of a new token, their new shift, and the state's part in that shift."""
    shift = tl.where(state[1] == 0, FORGET, state[2])
    top = tl.maximum(shift + log_decay, key)
    # In this order the rounding of the shift cancels. The bound is for shifts near FORGET.
    old = exp(-at_least((top - shift) - log_decay, -1.0))
    return (
        old,
        exp(key - top),
        top,
        tl.where(shift + log_decay > key, 1.0, tl.where(shift + log_decay == key, 0.5, 0.0)),
    )


@jit
def both_weights(state, token, weights):
    """For the token's output, and for the next state."""
    k, _, count, forget = token
    key = at_least(k, LEAST_KEY)
    now = weighed(state, forget, key + weights[0])
    return now, weighed(state, weights[1] * count + forget, tl.where(count == 0, FORGET, key))


@jit
def step(state, token, weights):
    _, v, count, _ = token
    now, later = both_weights(state, token, weights)
    after = later[0] * state[0] + later[1] * v, later[0] * state[1] + later[1] * count, later[2]
    return after, (now[0] * state[0] + now[1] * v) / (now[0] * state[1] + now[1])


@jit
def step_back(state, token, weights, d_state, d_out, d_weights):
    k, v, count, _ = token
    now, later = both_weights(state, token, weights)
    share = 1 / (now[0] * state[1] + now[1])
    out, d_sum = (now[0] * state[0] + now[1] * v) * share, d_out * share
    d_own = d_sum * now[1] * (v - out)

    d_old = later[0] * (state[0] * d_state[0] + state[1] * d_state[1])
    d_new = later[1] * (v * d_state[0] + count * d_state[1])
    d_top = d_state[2] - d_old - d_new
    d_old, d_new = d_old + later[3] * d_top, d_new + (1 - later[3]) * d_top
    d_before = (
        later[0] * d_state[0] + now[0] * d_sum,
        later[0] * d_state[1] - now[0] * d_sum * out,
        tl.where(state[1] == 0, 0.0, d_old + now[0] * d_sum * (state[0] - out * state[1])),
    )
    d_token = tl.where(k < LEAST_KEY, 0.0, d_own + d_new), now[1] * d_sum + later[1] * d_state[0]
    return d_before, d_token, (d_weights[0] + d_own, d_weights[1] + d_old * count)
