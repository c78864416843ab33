"""The recurrences in bfloat16, with B 4, T 4096 and 16 heads of dimension 128, beside FLA or a plain scan."""

from __future__ import annotations

import functools
import importlib
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._bench.contest import Case, Contest, Entrant, in_float64, in_jax, in_torch, relative_error
from kernfold._recurrences.backends.reference import Definitions
from kernfold._recurrences.calls import recurrences
from kernfold._recurrences.problems import Recurrence

Named = Mapping[str, Array]

_TOKENS, _HEADS, _HEAD_DIM, _MAMBA_STATES = 4096, 16, 128, 16
# A plain scan's gradient keeps every state, 17 GB or more here. So it gets fewer tokens, and its time is scaled.
_SCANNED_TOKENS = 512
_TOLERANCE = 2e-2
_DIAGONAL = ("rwkv4", "selective_scan")


def _arguments(model: str, decay: str, rows: tuple[int, int]) -> tuple[Named, Named, Array]:
    """Draw the arrays that have tokens, those that do not, and a cotangent."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 16))
    each_head = *rows, _HEADS
    shape = (*rows, _HEADS * _HEAD_DIM) if model in _DIAGONAL else (*each_head, _HEAD_DIM)

    def normal(shape: tuple[int, ...] = shape, dtype: str = "bfloat16") -> Array:
        return jax.random.normal(next(keys), shape, dtype)

    def unit() -> Array:
        array = normal(dtype="float32")
        return (array / jnp.linalg.norm(array, axis=-1, keepdims=True)).astype("bfloat16")

    def weight(*shape: int) -> Array:
        return normal(shape, "float32")

    if model == "rwkv4":
        return (
            {"k": normal(), "v": normal()},
            {"time_decay": weight(shape[2]) - 2, "time_first": weight(shape[2])},
            normal(),
        )
    if model in ("selective_scan", "ssd"):
        into = shape if model == "ssd" else (*shape[:2], _MAMBA_STATES)
        rates = weight(_HEADS) if model == "ssd" else weight(shape[2], _MAMBA_STATES)
        tokens = {"x": normal(), "dt": jax.nn.softplus(normal(shape[:3]) - 3), "B": normal(into), "C": normal(into)}
        return tokens, {"A": -jnp.exp(rates), "D": weight(shape[2])}, normal()
    is_rwkv = model.startswith("rwkv")
    tokens = {"r" if is_rwkv else "q": unit(), "k": unit(), "v": normal()}
    if decay:
        gate = normal(shape if decay == "channel" else each_head, "float32")
        tokens["w" if is_rwkv else "log_decay"] = jax.nn.log_sigmoid(gate) / 16
    if model == "delta_rule":
        tokens["beta"] = jax.nn.sigmoid(normal(each_head))
    if model == "rwkv7":
        removed = unit()
        tokens |= {"a": -removed, "b": removed * jax.nn.sigmoid(normal())}
    return tokens, {"u": weight(_HEADS, _HEAD_DIM)} if model == "rwkv6" else {}, normal()


def _timed(function: Callable[[Named, Named], Array], backward: bool) -> Callable[..., Any]:
    """Wrap a function so that it returns its output, and with `backward` every gradient."""

    def results(tokens: Named, weights: Named, cotangent: Array) -> tuple[Named, Named]:
        if not backward:
            return {"out": function(tokens, weights)}, {}
        out, pull = jax.vjp(function, tokens, weights)
        d_tokens, d_weights = pull(cotangent.astype(out.dtype))
        return {"out": out, **d_tokens}, d_weights

    return results


def _error(model: str, backward: bool, arrays: tuple[Named, Named, Array], found: tuple[Named, Named]) -> float:
    """Return the worst relative error of an array. Heads are independent, so the last one stands for all.

    But `ssd` has weights of one number for each head. The gradient of one is a sum that may cancel, so all heads count.
    """
    # A few at a time, since the reference keeps every state.
    count, firsts = (4, range(0, _HEADS, 4)) if model == "ssd" else (1, [_HEADS - 1])

    def part(first: Array, tokens: Named, weights: Named) -> tuple[Named, Named]:
        def some(axis: int, array: Array) -> Array:
            heads = array if model in _DIAGONAL else jax.lax.dynamic_slice_in_dim(array, first, count, axis)
            return heads.astype("float32")

        return {name: some(2, x) for name, x in tokens.items()}, {name: some(0, x) for name, x in weights.items()}

    def row_by_row(tokens: Named, weights: Named) -> Array:
        operation = functools.partial(getattr(recurrences, model), **weights, backend="reference")
        return jax.lax.map(jax.checkpoint(lambda row: operation(**row)), tokens)

    @jax.jit
    def squares(first: Array, tokens: Named, weights: Named, cotangent: Array, found: tuple[Named, Named]) -> object:
        given = *part(first, tokens, weights), part(first, {"out": cotangent}, {})[0]["out"]
        pairs = zip(*map(jax.tree.leaves, (part(first, *found), _timed(row_by_row, backward)(*given))), strict=True)
        return [(((ours - right) ** 2).sum(), (right**2).sum()) for ours, right in pairs]

    wrong, whole = np.sum([squares(first, *arrays, found) for first in firsts], 0).T
    return float(np.max(wrong / whole) ** 0.5)


def _scan(model: str, tokens: Named, weights: Named, cotangent: Array) -> Entrant:
    """Scan the definition in float32, with JAX's own gradient."""
    definition = Definitions(Recurrence(model, cotangent.shape, "float32"), operator.call)
    state = jax.eval_shape(functools.partial(getattr(recurrences, model), return_state=True), **tokens, **weights)[1]

    def scanned(tokens: Named, weights: Named) -> Array:
        def step(state: Array, token: Named) -> tuple[Array, Array]:
            wide = {name: array.astype("float32") for name, array in token.items()}
            return definition.step(state, {"scale": _HEAD_DIM**-0.5, **wide, **weights})

        return jax.vmap(lambda *row: jax.lax.scan(step, *row)[1])(jnp.zeros(state.shape), tokens)

    tokens, cotangent = jax.tree.map(lambda array: array[:, :_SCANNED_TOKENS], (tokens, cotangent))
    return in_jax(_timed(scanned, True), tokens, weights, cotangent, share=_TOKENS / _SCANNED_TOKENS)


def _fla(name: str, order: str, backward: bool, tokens: Named, weights: Named, cotangent: Array) -> Entrant:
    """Its Kimi Delta Attention is told that the gates are bounded, which is its fastest way."""
    import torch
    from torch.utils.dlpack import from_dlpack

    operation = getattr(importlib.import_module(f"fla.ops.{name}"), f"chunk_{name}")
    operands = [from_dlpack(tokens[each]).requires_grad_(backward) for each in order.split()]
    d_out = from_dlpack(cotangent)

    def call() -> Any:
        out = operation(*operands, **{"safe_gate": True} if name == "kda" else {})[0]
        return torch.autograd.grad(out, operands, d_out) if backward else out

    return in_torch(call)


def _contest(model: str, decay: str, backward: bool, fla: Mapping[str, str], rows: tuple[int, int]) -> Contest:
    """`fla` has the names of the peer's kernels, with their arguments. With none, the peer is a scan."""
    arrays = jax.jit(lambda: _arguments(model, decay, rows))()
    ours = _timed(lambda tokens, weights: getattr(recurrences, model)(**tokens, **weights), backward)
    peers = {f"FLA {name}": functools.partial(_fla, name, order, backward, *arrays) for name, order in fla.items()}
    peers = peers or {"lax.scan": functools.partial(_scan, model, *arrays)}
    return Contest(in_jax(ours, *arrays), functools.partial(_error, model, backward, arrays), _TOLERANCE, peers)


def _case(
    name: str,
    model: str,
    decay: str = "",
    backward: bool = True,
    rows: tuple[int, int] = (4, _TOKENS),
    required: float = 0.9,
    **fla: str,
) -> Case:
    name += ", forward and backward" if backward else ", forward only"
    return Case(name, required if fla else 10, functools.partial(_contest, model, decay, backward, fla, rows))


def _convolution() -> Contest:
    """The peer negates x, which moves the same bytes as a copy. XLA would drop a copy."""
    rng = np.random.default_rng(0)
    x = jax.random.normal(jax.random.key(0, impl="rbg"), (4, _TOKENS, 8192), "bfloat16")
    w, bias = (jnp.asarray(rng.standard_normal(shape), "bfloat16") for shape in [(4, 8192), (8192,)])
    call = functools.partial(recurrences.causal_conv1d, activation="silu")

    def error(found: Array) -> float:
        right = call(x[-1].astype("float32"), w, bias, backend="reference")
        return relative_error(found[-1], in_float64(right))

    peers = {"a copy": functools.partial(in_jax, operator.neg, x)}
    return Contest(in_jax(call, x, w, bias), error, _TOLERANCE, peers, 2 * x.nbytes / 1e12, "TB/s")


_GATED = "q k v log_decay beta"
CASES = (
    _case("gated linear attention", "linear_attention", "head", False, simple_gla="q k v log_decay"),
    _case("Gated DeltaNet", "delta_rule", "head", False, gated_delta_rule=_GATED),
    _case("Gated DeltaNet", "delta_rule", "head", gated_delta_rule=_GATED),
    _case("plain linear attention", "linear_attention"),
    _case("plain DeltaNet", "delta_rule"),
    _case("GLA", "linear_attention", "channel"),
    _case("Kimi Delta Attention", "delta_rule", "channel"),
    _case("rwkv4", "rwkv4"),
    _case("rwkv6", "rwkv6", "channel"),
    _case("rwkv7", "rwkv7", "channel"),
    _case("selective_scan", "selective_scan"),
    _case("ssd", "ssd"),
    _case("Gated DeltaNet, B 20 x 777", "delta_rule", "head", rows=(20, 777), gated_delta_rule=_GATED),
    _case("Gated DeltaNet, B 512 x 30", "delta_rule", "head", rows=(512, 30), gated_delta_rule=_GATED),
    _case("Kimi Delta Attention", "delta_rule", "channel", False, required=1.1, kda=_GATED),
    _case("Gated DeltaNet, B 1 x 32768", "delta_rule", "head", False, (1, 32768), 1.6, gated_delta_rule=_GATED),
    Case("causal_conv1d, 8192 channels, 4 taps, forward only", 0.8, _convolution),
)
