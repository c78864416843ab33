"""Inputs for each recurrence, and its definition."""

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, exact, normal, quick_jit

import kernfold as kf

_WEIGHTS = ("scale", "u", "A", "D", "dt_bias", "time_decay", "time_first")


def operation(model):
    """A model is an operation, and after a colon the form of its decay: none, head, token or channel."""
    return getattr(kf, model.partition(":")[0])


def is_token(name, array):
    """The convolution's w has two axes, and RWKV's more."""
    return name not in (*_WEIGHTS, "initial_state") and array.ndim > (2 if name == "w" else 1)


def on_tokens(function, arguments):
    return {name: function(array) if is_token(name, array) else array for name, array in arguments.items()}


def inputs(model, batch=2, length=37, *, states=None, heads=(2, 2, 4), size=5, width=3, harsh=False, seed=0):
    """Every argument by name. With `harsh`, decays of 0, -inf and all between are mixed."""
    name, _, form = model.partition(":")
    rng, count, states = np.random.default_rng(seed), max(heads), states or batch

    def draw(*shape):
        return rng.standard_normal(shape, "float32")

    def tokens(*shape):
        return draw(batch, length, *shape)

    def unit(array):
        return array / np.linalg.norm(array, axis=-1, keepdims=True)

    def decay(*shape):
        strengths = [0, 1e-6, 0.01, 0.1, 1, 30, 1e4, 1e30, np.inf] if harsh else [0.01, 0.1, 0.3]
        shares = [0.2, 0.2, 0.2, 0.2, 0.04, 0.04, 0.04, 0.04, 0.04] if harsh else None
        return -rng.choice(strengths, shape, p=shares).astype("float32")

    if name == "causal_conv1d":
        state = draw(states, size - 1, width)
        return {"x": tokens(width), "w": draw(size, width), "bias": draw(width), "initial_state": state}
    if name == "rwkv4":
        width *= 2
        rates = np.resize(np.float32([-np.inf, -9, -1, 3, 50, np.inf]), width) if harsh else draw(width) - 1
        state = np.stack([draw(states, width), 1 + draw(states, width) ** 2, draw(states, width)], 1)
        keys = tokens(width) * (40 if harsh else 1)
        return {"time_decay": rates, "time_first": draw(width), "k": keys, "v": tokens(width), "initial_state": state}
    if name in ("selective_scan", "ssd"):
        own = (count, width) if name == "ssd" else (count,)
        rates = decay(count) if name == "ssd" else decay(count, size)
        if harsh:
            rates.flat[:3] = 0, -1e4, -np.inf
        return {
            **{"x": tokens(*own), "dt": tokens(count), "A": rates, "D": draw(count), "dt_bias": draw(count)},
            **{"B": tokens(heads[0], size), "C": tokens(heads[0], size), "z": tokens(*own)},
            "initial_state": draw(states, *own, size),
        }
    query, channels = "r" if name.startswith("rwkv") else "q", (batch, length, count, size)
    arguments = {query: tokens(heads[0], size), "k": unit(tokens(heads[1], size)), "v": tokens(heads[2], width)}
    arguments |= {"scale": np.float32(0.7), "initial_state": draw(states, count, size, width)}
    if shape := {"head": (count,), "token": channels[:3], "channel": channels}.get(form):
        arguments["log_decay"] = decay(*shape)
    if name == "delta_rule":
        arguments["beta"] = rng.uniform(0, 2, channels[:3]).astype("float32")
    if name == "rwkv6":
        arguments |= {"w": decay(*channels), "u": draw(count, size)}
    if name == "rwkv7":
        removed = unit(draw(*channels))
        arguments |= {"w": decay(*channels), "a": -removed, "b": removed * rng.random(channels, "float32")}
    return arguments


def ours(model, **keywords):
    """A function of the arguments that gives the output and the state."""
    if model in ("selective_scan", "ssd"):
        keywords["dt_softplus"] = True
    if model == "causal_conv1d":
        keywords["activation"] = "silu"
    return lambda arguments: operation(model)(**arguments, **keywords, return_state=True)


def _shared(array, count):
    return array[np.arange(count) * len(array) // count]


def _matrix_step(state, x):
    """S_t = transition @ S_{t-1} + k vᵀ, with the transition as a dense matrix."""
    heads, size, _ = state.shape
    q, k, v = (_shared(array, heads) for array in (x.get("q", x.get("r")), x["k"], x["v"]))
    log_decay = x.get("log_decay", x.get("w", jnp.zeros(heads)))
    transition = jnp.exp(log_decay).reshape(heads, -1, 1) * jnp.eye(size)
    written = jnp.einsum("hd,he->hde", k, v)
    if "beta" in x:
        transition = (jnp.eye(size) - jnp.einsum("h,hd,hc->hdc", x["beta"], k, k)) @ transition
        written *= x["beta"][:, None, None]
    if "a" in x:
        transition += jnp.einsum("hd,hc->hdc", x["b"], x["a"])
    new = transition @ state + written
    seen = state + x["u"][..., None] * written if "u" in x else new
    return new, x.get("scale", size**-0.5) * jnp.einsum("hd,hde->he", q, seen)


def _mamba_step(state, x):
    step, rates = jnp.logaddexp(0, x["dt"] + x["dt_bias"]), jnp.maximum(x["A"], -1e300)
    into, out_of = _shared(x["B"], len(state)), _shared(x["C"], len(state))
    if state.ndim == 2:
        state = jnp.exp(step[:, None] * rates) * state + jnp.einsum("e,e,en->en", step, x["x"], into)
        out = jnp.einsum("en,en->e", state, out_of) + x["D"] * x["x"]
    else:
        state = jnp.exp(step * rates)[:, None, None] * state + jnp.einsum("h,hp,hn->hpn", step, x["x"], into)
        out = jnp.einsum("hpn,hn->hp", state, out_of) + x["D"][:, None] * x["x"]
    return state, out * x["z"] / (1 + jnp.exp(-x["z"]))


def _rwkv4_step(state, x):
    """The sums as they are, which float64 can hold. They are returned in the form that has the greatest exponent."""
    numerator, denominator = state[:2] * jnp.exp(state[2])
    own, new = jnp.exp(x["time_first"] + x["k"]), jnp.exp(x["k"])
    log_decay = -jnp.exp(jnp.minimum(x["time_decay"], 100))
    sums = jnp.exp(log_decay) * jnp.stack([numerator, denominator]) + jnp.stack([new * x["v"], new])
    shift = jnp.where(denominator == 0, x["k"], jnp.maximum(state[2] + log_decay, x["k"]))
    return jnp.concatenate([sums * jnp.exp(-shift), shift[None]]), (numerator + own * x["v"]) / (denominator + own)


def _convolution_step(state, x):
    total = x["bias"] + jnp.einsum("wc,wc->c", state, x["w"][:-1]) + x["x"] * x["w"][-1]
    return jnp.vstack([state, x["x"]])[1:], total / (1 + jnp.exp(-total))


def with_unit_vectors(function):
    """The definition of `normalize_qk`."""
    return lambda x: function(
        x | {name: x[name] / jnp.sqrt((x[name] ** 2).sum(-1, keepdims=True) + 1e-6) for name in "qk"}
    )


def definition(arguments, segment_ids=None, is_used=None):
    """The output and the state. Tokens at which `is_used` is false are passed over."""
    steps = {"time_first": _rwkv4_step, "dt": _mamba_step, "bias": _convolution_step}
    step = next((step for name, step in steps.items() if name in arguments), _matrix_step)
    tokens = {name: array for name, array in arguments.items() if is_token(name, array)}
    shape = next(iter(tokens.values())).shape[:2]
    restarts = np.zeros(shape, bool) if segment_ids is None else np.diff(segment_ids, prepend=segment_ids[:, :1]) != 0

    def advance(state, each):
        token, restart, used = each
        new, out = step(jnp.where(restart, 0, state), arguments | token)
        return jnp.where(used, new, state), out

    rows = tokens, restarts, np.ones(shape, bool) if is_used is None else is_used
    return jax.vmap(lambda *row: jax.lax.scan(advance, *row))(arguments["initial_state"], rows)[::-1]


def pooled_definition(arguments, q_starts, state_indices):
    """The output and the pool, from a row for each sequence."""
    starts, slots, pool = np.array(q_starts), np.array(state_indices), arguments["initial_state"]
    lengths = np.diff(starts)
    is_used = np.arange(lengths.max()) < lengths[:, None]
    at = np.where(is_used, starts[:-1, None] + np.arange(lengths.max()), starts[0])
    states = jnp.stack([pool[slot] if slot >= 0 else 0 * pool[0] for slot in slots])
    rows, last = definition(on_tokens(lambda row: row[0][at], arguments) | {"initial_state": states}, None, is_used)
    length = arguments["k" if "k" in arguments else "x"].shape[1]
    out = jnp.zeros((1, length, *rows.shape[2:])).at[0, at[is_used]].set(rows[is_used])
    writes = (slots >= 0) & (lengths > 0)
    return out, pool.at[slots[writes]].set(last[writes])


def in_float64(function, arguments):
    return exact(lambda *arrays: quick_jit(function)(dict(zip(arguments, arrays, strict=True))), *arguments.values())


def with_gradients(function):
    """The function's results, and the gradient in every argument of a fixed random combination of them."""

    def both(arguments):
        results, pull = jax.vjp(function, arguments)
        weights = [normal(each.shape, seed=at).astype(each.dtype) for at, each in enumerate(results)]
        return {"out": results[0], "state": results[1], **pull(tuple(weights))[0]}

    return both


def assert_same(actual, expected, dtype="float32"):
    """Each array is finite, and right to a few roundings of its largest entry."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert np.isfinite(array).all(), name
        try:
            assert_close(actual[name], array, dtype, slack=2)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def check(function, right, arguments):
    actual = quick_jit(with_gradients(function))(arguments)
    assert_same(actual, in_float64(with_gradients(right), arguments))
    return actual
