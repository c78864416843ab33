"""Linear attention and the other recurrences. JAX is imported by their first call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, Unpack

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.torch.entry import takes_tensors
from kernfold._core.torch.traits import Given

if TYPE_CHECKING:
    from jax import Array

    from kernfold._recurrences.calls.recurrence_call import Call

# Mamba's matrices keep the capitals of its papers.
# ruff: noqa: N803

_Arguments = ParamSpec("_Arguments")
# A DTensor may stay split along the batch b, and the heads or the channels h.
_PACKING = {"segment_ids": "b. .", "q_starts state_indices": "*"}
_HEADS = {
    "q r x k v a b z B C": "b.h.",
    "beta dt log_decay w": "b.h. b.h h",
    "A D u dt_bias": "h h.",
    "initial_state states": "bh..",
} | _PACKING
_CHANNELS = {"x k v dt z": "b.h", "B C": "b.. b.h.", "A D dt_bias time_decay time_first": "h h."} | _PACKING


class Keywords(TypedDict, total=False):
    """Every recurrence takes these, and `linear_attention` describes them."""

    segment_ids: Array | None
    initial_state: Array | None
    return_state: bool
    q_starts: Array | None
    state_indices: Array | None
    backend: str | None
    config: Mapping[str, int] | None


def _pool(given: Given) -> tuple[str, ...]:
    """A call on tensors writes the pool of states that it returns."""
    return ("initial_state",) if given.get("state_indices") is not None and given.get("return_state") else ()


def _recurrence(
    function: Callable[_Arguments, Any], layouts: Mapping[str, str], weights: str, **operands: int
) -> Callable[_Arguments, Any]:
    """It shows the `Keywords` in the signature. `operands` have one dtype, and so many axes after B and T."""
    defaults: dict[str, Any] = dict.fromkeys(Keywords.__annotations__) | {"return_state": False}
    *own, _ = inspect.signature(function).parameters.values()
    own += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    signature = inspect.signature(function).replace(parameters=own)

    @functools.wraps(function)
    def checked(*args: Any, **keywords: Any) -> Any:
        signature.bind(*args, **keywords)
        return function(*args, **defaults | keywords)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    lengths = {**operands, "q_starts": 0, "state_indices": 0}
    return operation(takes_tensors(lengths, weights, " ".join(operands), "scale", _pool, layouts=layouts)(checked))


def _with_operands(
    layouts: Mapping[str, str] = _HEADS, weights: str = "A D u dt_bias time_decay time_first", /, **operands: int
) -> Callable[[Callable[_Arguments, Any]], Callable[_Arguments, Any]]:
    return lambda function: _recurrence(function, layouts, weights, **operands)


def _call(model: str, **operands: tuple[Array, str]) -> Call:
    from kernfold._recurrences.calls.recurrence_call import Call

    return Call(model, **operands)


def _with_heads(model: str, query_name: str, q: Array, k: Array, v: Array, scale: float | Array | None) -> Call:
    call = _call(model, **{query_name: (q, "B T Hq D")}, k=(k, "B T Hk D"), v=(v, "B T Hv Dv"))
    counts = ("Hq", "Hk", "Hv")
    call.sizes["H"] = max(call.sizes[count] for count in counts)
    for count in counts:
        call.require_divides(count, "H")
    call.require_some("D")
    call.scale(call.sizes["D"] ** -0.5 if scale is None else scale)
    return call


@_with_operands(q=2, k=2, v=2)
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    log_decay: Array | None = None,
    scale: float | Array | None = None,
    normalize_qk: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Gated linear attention (GLA, RetNet): S_t = diag(exp g_t) S_{t-1} + k_t v_tᵀ, and o_t = scale · S_tᵀ q_t.

    q and k are (B, T, heads, D), and v is (B, T, heads, Dv). H is the largest of the head counts, and the others
    divide it. `log_decay` g is (H,), (B, T, H) or (B, T, H, D), and `scale` defaults to D ** -0.5. The result is
    (B, T, H, Dv), and with `return_state` also the last state, float32 (B, H, D, Dv). With `normalize_qk`, each q
    and k is first divided by sqrt(Σ x² + 10⁻⁶).

    The state starts as `initial_state`, and restarts from 0 wherever `segment_ids` (B, T) changes.

    For serving, B is 1 and `q_starts` (n + 1,) bounds n sequences. `initial_state` is then a pool (slots, H, D, Dv),
    in which `state_indices` (n,) gives each sequence's slot, or -1 for none. `return_state` returns the new pool.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> ones = jnp.ones((1, 3, 1, 1))
    >>> kf.linear_attention(ones, ones, ones).ravel().tolist()
    [1.0, 2.0, 3.0]
    """
    call = _with_heads("linear_attention", "q", q, k, v, scale)
    call.add("log_decay", log_decay, "H", "B T H", "B T H D", optional=True)
    return call.run("H Dv", "H D Dv", normalize_qk=call.flag("normalize_qk", normalize_qk), **keywords)


@_with_operands(q=2, k=2, v=2)
def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    *,
    log_decay: Array | None = None,
    scale: float | Array | None = None,
    normalize_qk: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Gated DeltaNet: S_t = S' + beta_t k_t (v_t - S'ᵀ k_t)ᵀ with S' = diag(exp g_t) S_{t-1}; o_t = scale · S_tᵀ q_t.

    q and k are (B, T, heads, D), v is (B, T, heads, Dv), and `beta` is (B, T, H). The rest is as in `linear_attention`.
    The state can grow without bound unless beta · |k|² lies between 0 and 2, so most models set `normalize_qk`.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> ones = jnp.ones((1, 3, 1, 1))
    >>> kf.delta_rule(ones, ones, ones, jnp.full((1, 3, 1), 0.5)).ravel().tolist()
    [0.5, 0.75, 0.875]
    """
    call = _with_heads("delta_rule", "q", q, k, v, scale)
    call.add("beta", beta, "B T H")
    call.add("log_decay", log_decay, "H", "B T H", "B T H D", optional=True)
    return call.run("H Dv", "H D Dv", normalize_qk=call.flag("normalize_qk", normalize_qk), **keywords)


@_with_operands(_CHANNELS | {"initial_state states": "b.h"}, k=1, v=1)
def rwkv4(time_decay: Array, time_first: Array, k: Array, v: Array, **keywords: Unpack[Keywords]) -> Any:
    """RWKV-4's WKV: for each channel, the mean of v so far with weights exp(k), which decay by exp(-exp(time_decay)).

    k, v and the result are (B, T, C). `time_decay` and `time_first` are (C,), and the latter is added to a token's
    own key. The state (B, 3, C) is a numerator, a denominator, and the log of the factor taken out of both. One
    whose denominator is 0 is empty. States and packing are as in `linear_attention`.
    """
    call = _call("rwkv4", k=(k, "B T C"), v=(v, "B T C"))
    call.add("time_decay", time_decay, "C")
    call.add("time_first", time_first, "C")
    call.sizes["3"] = 3
    return call.run("C", "3 C", **keywords)


@_with_operands(r=2, k=2, v=2)
def rwkv6(
    r: Array, k: Array, v: Array, w: Array, u: Array, *, scale: float | Array = 1.0, **keywords: Unpack[Keywords]
) -> Any:
    """RWKV-6: o_t = scale · (S_{t-1} + diag(u) k_t v_tᵀ)ᵀ r_t, and S_t = diag(exp w_t) S_{t-1} + k_t v_tᵀ.

    r and k are (B, T, heads, D), and v is (B, T, heads, Dv). The log decay w is (B, T, H, D), or (H,) or (B, T, H),
    and u is (H, D). The rest is as in `linear_attention`.
    """
    call = _with_heads("rwkv6", "r", r, k, v, scale)
    call.add("w", w, "H", "B T H", "B T H D")
    call.add("u", u, "H D")
    return call.run("H Dv", "H D Dv", **keywords)


@_with_operands(r=2, k=2, v=2)
def rwkv7(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    *,
    scale: float | Array = 1.0,
    **keywords: Unpack[Keywords],
) -> Any:
    """RWKV-7: S_t = (diag(exp w_t) + b_t a_tᵀ) S_{t-1} + k_t v_tᵀ, and o_t = scale · S_tᵀ r_t.

    r, k, v and the log decay w are as in `rwkv6`, and a and b are (B, T, H, D). The model passes minus its unit removal
    key as a, and that key times the learning rate as b. The rest is as in `linear_attention`.
    """
    call = _with_heads("rwkv7", "r", r, k, v, scale)
    call.add("w", w, "H", "B T H", "B T H D")
    call.add("a", a, "B T H D")
    call.add("b", b, "B T H D")
    return call.run("H Dv", "H D Dv", **keywords)


@_with_operands(_CHANNELS | {"initial_state states": "bh."}, x=1)
def selective_scan(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Mamba-1's selective scan: h_t = exp(Δ_t A) h_{t-1} + Δ_t x_t B_tᵀ, and y_t = (h_t C_t + D x_t) · silu(z_t).

    Δ is `dt + dt_bias`, through a softplus if `dt_softplus`. x, dt, z and the result are (B, T, E), A is (E, N), and
    D and `dt_bias` are (E,). B and C are (B, T, N), or (B, T, G, N) for G groups of channels. The state is
    (B, E, N). States and packing are as in `linear_attention`.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> x, B = jnp.ones((1, 5, 8)), jnp.ones((1, 5, 4))
    >>> y, state = kf.selective_scan(x, 0.1 * x, -jnp.ones((8, 4)), B, B, return_state=True)
    >>> y.shape, state.shape
    ((1, 5, 8), (1, 8, 4))
    """
    call = _call("selective_scan", x=(x, "B T E"))
    call.add("dt", dt, "B T E")
    call.add("A", A, "E N")
    call.add("B", B, "B T N", "B T G N")
    call.sizes.setdefault("G", 1)
    call.add("C", C, "B T G N" if call.tokens["B"].ndim == 4 else "B T N")
    call.require_divides("G", "E")
    call.require_some("N")
    call.add("D", D, "E", optional=True)
    call.add("z", z, "B T E", optional=True)
    call.add("dt_bias", dt_bias, "E", optional=True)
    return call.run("E", "E N", softplus=call.flag("dt_softplus", dt_softplus), **keywords)


@_with_operands(x=2)
def ssd(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    *,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    **keywords: Unpack[Keywords],
) -> Any:
    """Mamba-2's state space duality: the recurrence of `selective_scan`, with one step and one rate for each head.

    x, z and the result are (B, T, H, P), and dt is (B, T, H). A and `dt_bias` are (H,), and D is (H,) or (H, P).
    B and C are (B, T, G, N), where G divides H. The state is (B, H, P, N). The rest is as in `selective_scan`.
    """
    call = _call("ssd", x=(x, "B T H P"))
    call.add("dt", dt, "B T H")
    call.add("A", A, "H")
    call.add("B", B, "B T G N")
    call.add("C", C, "B T G N")
    call.require_divides("G", "H")
    call.require_some("N")
    call.add("D", D, "H", "H P", optional=True)
    call.add("z", z, "B T H P", optional=True)
    call.add("dt_bias", dt_bias, "H", optional=True)
    return call.run("H P", "H P N", softplus=call.flag("dt_softplus", dt_softplus), **keywords)


@_with_operands({"x initial_state states": "b.h", "w": ".h", "bias": "h"} | _PACKING, "w bias", x=1)
def causal_conv1d(
    x: Array, w: Array, bias: Array | None = None, *, activation: str | None = None, **keywords: Unpack[Keywords]
) -> Any:
    """The short depthwise convolution before a recurrence: y_t = bias + w[0] x_{t-W+1} + … + w[W-1] x_t.

    x and the result are (B, T, C), w is (W, C), and `bias` is (C,). `activation` is None or "silu". The state is the
    last W - 1 inputs, (B, W - 1, C), oldest first, in the dtype of `initial_state` or else of x. Inputs before a
    segment's first token count as 0. States and packing are otherwise as in `linear_attention`.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> x, w = jnp.array([[[1.0], [2.0], [3.0]]]), jnp.array([[10.0], [1.0]])
    >>> y, state = kf.causal_conv1d(x, w, return_state=True)
    >>> y.ravel().tolist(), state.ravel().tolist()
    ([1.0, 12.0, 23.0], [3.0])
    """
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise ValidationError(f'activation is {activation!r}. Expected None or "silu". Apply any other to the result.')
    call = _call("causal_conv1d", x=(x, "B T C"))
    call.add("w", w, "W C")
    call.require_some("W")
    call.add("bias", bias, "C", optional=True)
    call.sizes["W-1"] = call.sizes["W"] - 1
    return call.run("C", "W-1 C", silu=activation is not None, **keywords)
