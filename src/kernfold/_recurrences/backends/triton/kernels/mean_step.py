"""One token of RWKV-4's WKV, and its gradient. The state has a and b divided by exp(shift), as in an online softmax.

o = (a + exp(u + k) v) / (b + exp(u + k))        a ← exp(w) a + exp(k) v        b ← exp(w) b + exp(k)
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_weights(weights, own):
    return load_weight(weights[0], own), load_weight(weights[1], own)


@jit
def weighed(state, log_decay, key):
    """The weights of the state and of a new token, their new shift, and the state's part in that shift.

    `_joined` of the `xla` core explains the order and the bounds.
    """
    shift = tl.where(state[1] == 0, LEAST_KEY, state[2])
    decayed = shift + log_decay
    top = tl.maximum(decayed, key)
    least = tl.where(decayed > key, tl.where(state[1] > 1 / MOST_DRIFT, -1.0, 0.0), float("-inf"))
    most = tl.where(state[1] < MOST_DRIFT, 1.0, 0.0)
    exponent = tl.clamp((shift - top) + log_decay, least, most, tl.PropagateNan.ALL)
    return exp(exponent), exp(key - top), top, tl.where(decayed > key, 1.0, tl.where(decayed == key, 0.5, 0.0))


@jit
def both_weights(state, token, weights):
    """Weigh the token for its own output, where nothing decays and so nothing is rounded, and for the next state."""
    k, _, count = token
    key, shift = at_least(k, LEAST_KEY), tl.where(state[1] == 0, LEAST_KEY, state[2])
    top = tl.maximum(shift, key + weights[0])
    now = exp(shift - top), exp((key + weights[0]) - top)
    return now, weighed(state, weights[1] * count, tl.where(count == 0, LEAST_KEY, key))


@jit
def step(state, token, weights):
    _, v, count = token
    now, later = both_weights(state, token, weights)
    after = later[0] * state[0] + later[1] * v, later[0] * state[1] + later[1] * count, later[2]
    return after, (now[0] * state[0] + now[1] * v) / (now[0] * state[1] + now[1])


@jit
def step_back(state, token, weights, d_state, d_out, d_weights):
    k, v, count = token
    now, later = both_weights(state, token, weights)
    share = 1 / (now[0] * state[1] + now[1])
    out, d_sum = (now[0] * state[0] + now[1] * v) * share, times(d_out, share)
    d_past, d_present = times(d_sum, now[0]), times(d_sum, now[1])
    d_own = times(d_present, v - out)

    is_last = (d_state[0] == 0) & (d_state[1] == 0) & (d_state[2] == 0)
    d_old = unless(is_last, later[0] * (state[0] * d_state[0] + state[1] * d_state[1]))
    d_new = unless(is_last, later[1] * (v * d_state[0] + count * d_state[1]))
    d_top = d_state[2] - d_old - d_new
    d_old, d_new = d_old + later[3] * d_top, d_new + (1 - later[3]) * d_top
    d_before = (
        times(d_state[0], later[0]) + d_past,
        times(d_state[1], later[0]) - times(d_past, out),
        tl.where(state[1] == 0, 0.0, d_old + times(d_past, state[0] - out * state[1])),
    )
    d_token = tl.where(k < LEAST_KEY, 0.0, d_own + d_new), d_present + times(d_state[0], later[1])
    return d_before, d_token, (d_weights[0] + d_own, d_weights[1] + d_old * count)
