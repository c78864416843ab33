"""Users' usual calls of every model operation, for any batch, number of queries and number of keys."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import kernfold as kf

H, G, D = 4, 2, 16
_PAGE = 8


class Case(NamedTuple):
    function: Callable[..., Any]
    arrays: dict[str, Any]  # NumPy's, in float64 or int64
    has_gradient: bool = True


def _normal(*shape: int) -> Any:
    return np.random.default_rng(shape).standard_normal(shape)


def _decay(*shape: int) -> Any:
    return -abs(_normal(*shape)) / 4


def _qkv(b: int, t: int, s: int) -> dict[str, Any]:
    return {"q": _normal(b, t, H, D), "k": _normal(b, s, G, D), "v": _normal(b, s, G, D)[:, ::-1].copy()}


def _ids(b: int, t: int) -> Any:
    return (np.arange(t) + 3 * np.arange(b)[:, None]) // 23


def _starts(b: int, t: int) -> Any:
    return np.arange(b + 1) * t // b


def _cache(b: int, s: int) -> dict[str, Any]:
    pages = -(-s // _PAGE)
    return {
        "k_pages": _normal(512, _PAGE, G, D),
        "v_pages": _normal(512, _PAGE, G, D)[::-1].copy(),
        "page_table": np.random.default_rng(0).permutation(512)[: b * pages].reshape(b, pages),
        "kv_lengths": np.maximum(s - np.arange(b), 1),
    }


def _with(function: Callable[..., Any], **constants: Any) -> Callable[..., Any]:
    return lambda **arrays: function(**arrays, **constants)


def _tokens(b: int, t: int, names: str, *own: int) -> dict[str, Any]:
    return {name: _normal(b, t, *own, at + 1)[..., 0] / 4 for at, name in enumerate(names.split())}


def _mamba(b: int, t: int, x: tuple[int, ...], a: tuple[int, ...], state: tuple[int, ...]) -> dict[str, Any]:
    return {"x": _normal(b, t, *x), "dt": -_decay(b, t, x[0]), "A": _decay(*a), **_tokens(b, t, "B C", *state)}


def _blocks(b: int, t: int, s: int) -> Any:
    own = np.broadcast_to(np.maximum(np.arange(t) + s - t, 0)[:, None] // 8, (b, t, G))
    return np.stack([own, own - 1], -1)


def _quantized(x: Any, w: Any, **more: Any) -> Any:
    return kf.quantized_matmul(x, kf.quantize(w, "int8", 16), **more)


_HEAD = {"w": _normal(D, 50)}
CASES: dict[str, Callable[[int, int, int], Case]] = {
    "causal": lambda b, t, s: Case(_with(kf.attention, causal=True), _qkv(b, t, t)),
    "window": lambda b, t, s: Case(
        _with(kf.attention, causal=True, window=(20, 0), softcap=5.0, return_lse=True),
        _qkv(b, t, t + s) | {"sinks": _normal(H)},
    ),
    "bias": lambda b, t, s: Case(
        kf.attention, _qkv(b, t, s) | {"bias": _normal(1, H, t, s), "mask": _normal(b, 1, t, s) > -1}
    ),
    "padded": lambda b, t, s: Case(
        _with(kf.attention, causal=True),
        _qkv(b, t, s) | {"q_lengths": np.maximum(t - np.arange(b), 0), "kv_lengths": np.maximum(s - np.arange(b), 0)},
    ),
    "packed": lambda b, t, s: Case(_with(kf.attention, causal=True), _qkv(b, t, t) | {"segment_ids": _ids(b, t)}),
    "decode": lambda b, t, s: Case(_with(kf.attention, causal=True), _qkv(b, 1, 10 * s), False),
    "merge": lambda b, t, s: Case(
        lambda out, lse, backend=None: kf.merge_attention([out, out * out], [lse, -lse]),
        {"out": _normal(b, t, H, D), "lse": _normal(b, t, H)},
    ),
    "latent": lambda b, t, s: Case(
        _with(kf.latent_attention, causal=True),
        {"q": _normal(b, t, H, D), "latent": _normal(b, s, 24), "w_k": _normal(24, H, D) / 4, "w_v": _normal(24, H, 8)},
    ),
    "paged": lambda b, t, s: Case(kf.paged_attention, {"q": _normal(b, H, D), **_cache(b, s)}, False),
    "prefill": lambda b, t, s: Case(
        kf.paged_attention, {"q": _normal(t, H, D), **_cache(b, t + b), "q_starts": _starts(b, t)}, False
    ),
    "append": lambda b, t, s: Case(
        kf.append_pages,
        {"k": _normal(t, G, D), "v": -_normal(t, G, D), **_cache(b, t + b), "q_starts": _starts(b, t)},
        False,
    ),
    "selected": lambda b, t, s: Case(
        _with(kf.selected_attention, block_size=8), _qkv(b, t, t) | {"blocks": _blocks(b, t, t)}
    ),
    "indexed": lambda b, t, s: Case(
        _with(kf.indexed_attention, top_k=6),
        _qkv(b, t, t)
        | {"index_q": _normal(b, t, 6, 8), "index_k": _normal(b, t, 8), "index_weights": _normal(b, t, 6)},
    ),
    "native": lambda b, t, s: Case(
        _with(
            kf.native_sparse_attention, block_size=8, block_count=4, window_size=9, compress_size=8, compress_stride=4
        ),
        _qkv(b, t, t) | _tokens(b, t, "g_cmp g_slc g_swa", H),
    ),
    "mean_pool": lambda b, t, s: Case(_with(kf.mean_pool, size=8, stride=4), {"x": _normal(b, t, G, D)}),
    "linear": lambda b, t, s: Case(
        _with(kf.linear_attention, return_state=True),
        _tokens(b, t, "q k v", H, D) | {"log_decay": _decay(b, t, H, D), "initial_state": _normal(b, H, D, D)},
    ),
    "delta": lambda b, t, s: Case(
        kf.delta_rule,
        _tokens(b, t, "q k v", H, D)
        | {"beta": -_decay(b, t, H), "log_decay": _decay(b, t, H), "segment_ids": _ids(b, t)},
    ),
    "pool": lambda b, t, s: Case(
        _with(kf.delta_rule, return_state=True),
        _tokens(1, t, "q k v", H, D)
        | {"beta": -_decay(1, t, H), "initial_state": _normal(12, H, D, D)}
        | {"q_starts": _starts(b, t), "state_indices": 11 - np.arange(b)},
        False,
    ),
    "step": lambda b, t, s: Case(
        _with(kf.linear_attention, return_state=True),
        _tokens(1, b, "q k v", H, D) | {"initial_state": _normal(12, H, D, D), "state_indices": 11 - np.arange(b)},
        False,
    ),
    "rwkv4": lambda b, t, s: Case(
        kf.rwkv4, _tokens(b, t, "k v", D) | {"time_decay": _normal(D), "time_first": _decay(D)}
    ),
    "rwkv6": lambda b, t, s: Case(
        kf.rwkv6, _tokens(b, t, "r k v", H, D) | {"w": _decay(b, t, H, D), "u": _normal(H, D)}
    ),
    "rwkv7": lambda b, t, s: Case(kf.rwkv7, _tokens(b, t, "r k v a b", H, D) | {"w": _decay(b, t, H, D)}),
    "scan": lambda b, t, s: Case(kf.selective_scan, _mamba(b, t, (D,), (D, 8), (8,))),
    "ssd": lambda b, t, s: Case(kf.ssd, _mamba(b, t, (H, D), (H,), (G, D))),
    "convolution": lambda b, t, s: Case(
        _with(kf.causal_conv1d, activation="silu"),
        {"x": _normal(b, t, D), "w": _normal(4, D), "bias": _normal(D), "segment_ids": _ids(b, t)},
    ),
    "moe": lambda b, t, s: Case(
        kf.moe,
        {"x": _normal(b * t, D), "w_in": _normal(3, D, 16) / 4, "w_out": _normal(3, 8, D), "bias_out": _normal(3, D)}
        | {"experts": np.arange(2 * b * t).reshape(-1, 2) % 7 % 4 - 1, "weights": _normal(b * t, 2)},
    ),
    "grouped": lambda b, t, s: Case(
        kf.grouped_matmul,
        {"x": _normal(b * t, D), "w": _normal(3, D, 32), "group_sizes": np.array([t // 3, 0, t // 2])},
    ),
    "quantized": lambda b, t, s: Case(_quantized, {"x": _normal(b, t, 32), "w": _normal(32, D).round()}, False),
    "mean entropy": lambda b, t, s: Case(
        _with(kf.linear_cross_entropy, transpose_w=True, reduction="mean"),
        {"hidden": _normal(b, t, D), "w": _HEAD["w"].T, "bias": _HEAD["w"][0], "labels": _ids(b, t)},
    ),
    "entropy": lambda b, t, s: Case(
        _with(kf.linear_cross_entropy, z_loss=0.01),
        {"hidden": _normal(b, t, D), **_HEAD, "labels": np.where(_normal(b, t) > 1, -100, _ids(b, t))},
    ),
    "divergence": lambda b, t, s: Case(
        kf.linear_kl_divergence,
        {"hidden": _normal(b, t, D), **_HEAD, "teacher_hidden": _normal(b, t, 32), "teacher_w": _normal(32, 50)},
    ),
}
