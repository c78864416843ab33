"""Random recurrences. Their definition goes token by token, and is shaken through its operands."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import torch
from recurrence_support import inputs, is_token, ours

from random_cases import oracle
from random_cases.draws import Backends, on_gpu, scaled

MODELS = (
    *(f"{name}:{form}" for name in ("linear_attention", "delta_rule") for form in ("none", "head", "token", "channel")),
    *("delta_rule:token", "rwkv6", "rwkv7", "ssd", "ssd", "selective_scan", "rwkv4", "causal_conv1d"),
)
# The operands that set the dtype, and those that a kernel rounds to it.
_NARROW = ("q", "r", "k", "v", "x", "a", "b", "B", "C")


def _shared(tensor, count):
    """A token's (B, heads, ...), with a head for each of `count`."""
    return tensor if tensor.shape[1] == count else tensor.repeat_interleave(count // tensor.shape[1], 1)


def _read(vector, state):
    return (vector[..., None] * state).sum(-2)


def _matrix_step(state, *, k, v, scale, q=None, r=None, log_decay=None, w=None, beta=None, u=None, a=None, b=None):
    q, k, v = (_shared(each, state.shape[1]) for each in (r if q is None else q, k, v))
    decay = w if log_decay is None else log_decay
    new = state if decay is None else state * decay.exp().reshape(len(decay), state.shape[1], -1, 1)
    new = new if a is None else new + b[..., None] * _read(a, state)[..., None, :]
    written = k[..., None] * (v if beta is None else beta[..., None] * (v - _read(k, new)))[..., None, :]
    new = new + written
    return new, scale * _read(q, new if u is None else state + u[..., None] * written)


def _mamba_step(state, *, x, dt, A, B, C, D, z, dt_bias):  # noqa: N803
    """Mamba-1's channels are heads of one component."""
    size, shape = (dt + dt_bias).exp().log1p()[..., None, None], (*state.shape[:2], -1, state.shape[-1])
    into, out_of = (_shared(each, shape[1])[:, :, None] for each in (B, C))
    decay, own = (size * A.clamp(min=-1e300).reshape(len(A), 1, -1)).exp(), x.reshape(shape[:3])
    new = decay * state.reshape(shape) + size * own[..., None] * into
    return new.reshape(state.shape), ((new * out_of).sum(-1) + D[:, None] * own).reshape(x.shape) * z * z.sigmoid()


def _rwkv4_step(sums, *, k, v, time_decay, time_first):
    """The numerator and the denominator as they are, which float64 can hold."""
    terms = torch.stack([v, torch.ones_like(v)], 1)
    seen = sums + (time_first + k).exp()[:, None] * terms
    return (-time_decay.clamp(max=100).exp()).exp() * sums + k.exp()[:, None] * terms, seen[:, 0] / seen[:, 1]


def _convolution_step(state, *, x, w, bias):
    window = torch.cat([state, x[:, None]], 1)
    return window[:, 1:], torch.nn.functional.silu((window * w).sum(1) + bias)


def _scan(state, arguments, positions, segment_ids=None):
    """The last state, and the output of each of these tokens."""
    steps = {"time_first": _rwkv4_step, "dt": _mamba_step, "bias": _convolution_step}
    step = next((step for name, step in steps.items() if name in arguments), _matrix_step)
    tokens = {name: each.unbind(1) for name, each in arguments.items() if is_token(name, each)}
    fixed = {name: each[None] if name == "log_decay" else each for name, each in arguments.items()}
    outs = {}
    for at in positions:
        if at and segment_ids is not None:
            state = state * (segment_ids[:, at] == segment_ids[:, at - 1]).reshape(-1, *[1] * (state.ndim - 1))
        state, outs[at] = step(state, **fixed | {name: each[at] for name, each in tokens.items()})
    return state, outs


def _definition(normalize_qk, initial_state, segment_ids=None, q_starts=None, state_indices=None, **arguments):
    for name in "qk" if normalize_qk else ():
        arguments[name] = arguments[name] / ((arguments[name] ** 2).sum(-1, keepdim=True) + 1e-6).sqrt()
    is_rwkv4, length = "time_first" in arguments, arguments["k" if "k" in arguments else "x"].shape[1]
    state = initial_state[:, :2] * initial_state[:, 2:].exp() if is_rwkv4 else initial_state
    if q_starts is None:
        state, outs = _scan(state, arguments, range(length), segment_ids)
    else:
        pool, outs = list(state.split(1)), dict.fromkeys(range(length), 0 * _scan(state[:1], arguments, [0])[1][0])
        for span, slot in zip(itertools.pairwise(q_starts.tolist()), state_indices.tolist(), strict=True):
            last, own = _scan(pool[slot] * (slot >= 0), arguments, range(*span))
            pool[slot], outs = last if slot >= 0 else pool[slot], outs | own
        state = torch.cat(pool)
    state = torch.stack([state[:, 0] / state[:, 1], state[:, 1].log()]) if is_rwkv4 else state
    return {"out": torch.stack(list(outs.values()), 1), "state": state}


def _fused(model, keywords, **arrays):
    out, state = ours(model, **keywords)(arrays)
    if model == "rwkv4":
        # The shift of its state may drift by rounding, since the sums then make up for it.
        state = jnp.stack([state[:, 0] / state[:, 1], jnp.log(state[:, 1]) + state[:, 2]])
    return {"out": out, "state": state}


def _diverge(draw, arrays):
    """The arrays with a NaN in one token, and which entries of each result may depend on it."""
    tokens = [name for name, each in arrays.items() if oracle.is_float(each) and is_token(name, each)]
    name = draw.one("diverged", *tokens)
    (items, length), states = arrays[name].shape[:2], np.arange(len(arrays["initial_state"]))
    item, token = draw.note("at", draw.rng.integers([items, length]).tolist())
    given = arrays | {name: arrays[name].copy()}
    given[name][item, token] = np.nan
    ids, first, last = arrays.get("segment_ids", np.zeros((items, length))), states == item, states == item
    if "q_starts" in arrays:
        ids = np.searchsorted(arrays["q_starts"][1:], np.arange(length), "right")[None]
        first = last = states == np.append(arrays["state_indices"], -1)[ids[0, token]]
    own = (ids == ids[item, token]) & (np.arange(items) == item)[:, None]
    if "segment_ids" in arrays:
        first, last = first & own[item, 0], last & own[item, -1]
    reached = {"out": own & (np.arange(length) >= token), "state": last, "d_initial_state": first}
    return given, reached | {f"d_{name}": own for name in tokens}


def recurrences(draw):
    model, dtype = draw.one("model", *MODELS), draw.one("dtype", "bfloat16", "bfloat16", "float16", "float32")
    packing = draw.one("packing", None, None, "segments", "pool")
    length = draw.note("length", draw.one(None, 0, 0, 32, 64, 128) + draw.length(None, 70))
    items, sequences = 1 if packing == "pool" else draw.one("items", 1, 2), draw.one("sequences", 1, 2, 4)
    heads = draw.one(None, (1, 1, 1), (2, 2, 2), (1, 1, 3), (2, 1, 2))
    sizes = {
        "heads": draw.note("heads", (heads[0], 1, draw.one(None, 6, 70, 128)) if model == "selective_scan" else heads),
        "size": draw.one("size", 4, 16, 16, 33)
        if model == "selective_scan"
        else draw.one("size", 5, 16, 40, 64, 64, 128),
        "width": draw.one("width", 3, 16, 24, 64, 64, 70, 128),
        "states": sequences + 2 if packing == "pool" else None,
    }
    if model == "causal_conv1d":
        sizes["size"] = draw.one("taps", 2, 4, 4, 8)
    normalize_qk = ":" in model and draw.chance("normalize_qk", 0.3)
    keywords = {"normalize_qk": True} if normalize_qk else {}
    # These sequences are too short to be cut by default.
    if model != "causal_conv1d" and draw.chance("in parts", 0.3) and on_gpu():
        keywords["config"] = {"parts": 3}
    fused = oracle.with_gradients(functools.partial(_fused, model, keywords))
    backends = Backends(draw, None, "triton", "triton")

    def check(draw):
        drawn = inputs(model, items, length, **sizes, harsh=draw.chance("harsh", 0.3), seed=draw.rng.integers(2**30))
        arrays = {name: array.astype(dtype) if name in _NARROW else array for name, array in drawn.items()}
        if model not in ("rwkv4", "causal_conv1d"):
            # The others are linear in their values and their state together.
            size = draw.magnitude(dtype)
            arrays |= {name: scaled(arrays[name], size) for name in ("v", "x", "initial_state") if name in arrays}
        if packing == "segments":
            labels = np.stack([draw.labels(draw.one(None, 1, 3, 9), length) for _ in range(items)])
            arrays["segment_ids"] = draw.ids(labels)
        if packing == "pool":
            arrays["q_starts"] = np.int32(draw.note("q_starts", draw.bounds(sequences, length).tolist()))
            slots = draw.rng.permutation(sequences + 3)[:sequences] - 1
            arrays["state_indices"] = np.int32(draw.note("slots", slots.tolist()))

        given, reached = _diverge(draw, arrays) if draw.chance(None, 0.4) else (arrays, {})
        found, spoiled = backends.run(draw, fused, given), {}
        for name, each in found.items() if reached else ():
            # All tokens share the other operands. The state of RWKV-4 is compared with its two parts first.
            mask = reached.get(name, np.True_)
            mask = mask[None] if (name, model) == ("state", "rwkv4") else mask
            spoiled[name] = np.expand_dims(mask, tuple(range(mask.ndim, each.ndim)))

        def evaluate(seed=None):
            rng, size = np.random.default_rng(seed), 0 if seed is None else oracle.epsilon(dtype)
            floats = {name: array.astype("float64") for name, array in arrays.items() if oracle.is_float(array)}
            shaken = {name: array * (1 + size * rng.uniform(-1, 1, array.shape)) for name, array in floats.items()}
            return oracle.evaluate(functools.partial(_definition, normalize_qk), arrays | shaken, found)

        return oracle.compare(found, evaluate(), evaluate, dtype, spoiled=spoiled)

    return check
