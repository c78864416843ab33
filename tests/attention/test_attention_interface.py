"""The forms that attention's arguments may take, merge_attention, and what bad input is told."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import KEY
from attention_support import dense, on, with_gradients
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf

Q, K, V = normal((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 3))


def call(q=Q, k=K, v=V, **arguments):
    return kf.attention(q, k, v, **arguments)


def test_numpy_arrays_give_jax_arrays_whatever_their_layout():
    out = call(np.asfortranarray(Q), np.repeat(K, 2, 1)[:, ::2], V[:, ::-1].copy()[:, ::-1])
    assert isinstance(out, jax.Array)
    assert_close(out, exact(quick_jit(dense), Q, K, V))


@on("reference")
def test_arguments_as_people_type_them(setup):
    ids = [[0, 0, 1, 1, 1], [0] * 5], [[0, 0, 0, 1, 1, 1, 1], [0] * 7]
    clean = dict(causal=True, window=(3, 0), scale=1.0, softcap=2.0, q_offset=1, kv_lengths=np.array([7, 4], "int32"))
    clean |= dict(segment_ids=tuple(map(np.array, ids)), sinks=np.arange(4.0), bias=np.arange(7.0), dropout=0.0)
    typed = dict(causal=np.True_, window=[np.int64(3), 0.0], scale=1, softcap=np.float16(2), q_offset=np.array([1, 1]))
    typed |= dict(kv_lengths=np.array([7, 4], "uint8"), segment_ids=list(ids), sinks=[0, 1, 2, 3], dropout=0)
    typed |= dict(bias=list(range(7)), backend="Reference", key=KEY)
    assert_close(*quick_jit(lambda: (call(**typed), call(**clean)))())


@on("xla")
def test_batch_axes_may_be_absent_several_or_broadcast(setup):
    q, k, v, bias = normal((2, 3, 5, 2, 4), (3, 7, 1, 4), (2, 1, 7, 1, 4), (2, 1, 1, 5, 7))
    arguments = dict(score=lambda s, b, h, i, j: s * (b + 1), kv_lengths=np.arange(6) + 2)

    def ours(q, k, v, bias):
        out = kf.attention(q, k, v, bias=bias, **arguments)
        return out, kf.attention(q[0, 0], k[0], v[0, 0], bias=bias[0, 0])

    def flattened(*arrays):
        q, k, v, bias = (
            jnp.broadcast_to(each, (2, 3, *each.shape[-3:])).reshape(6, *each.shape[-3:]) for each in arrays
        )
        return dense(q, k, v, bias=bias, **arguments).reshape(2, 3, 5, 2, 4), dense(q[:1], k[:1], v[:1], bias=bias[:1])[
            0
        ]

    right = exact(quick_jit(functools.partial(with_gradients, flattened)), q, k, v, bias)
    assert_close(quick_jit(functools.partial(with_gradients, ours))(q, k, v, bias), right)


@on("xla")
def test_merged_parts_equal_the_whole(setup):
    """The first three rows see nothing of the second part, and in the second item no row sees anything."""
    keep = np.tri(5, 7, dtype=bool) & np.array([True, False])[:, None, None, None]

    def merged(q, k, v):
        parts = [call(q, k[:, at], v[:, at], mask=keep[..., at], return_lse=True) for at in (slice(3), slice(3, 7))]
        return kf.merge_attention(*zip(*parts, strict=True))

    whole = functools.partial(dense, mask=keep, return_lse=True)
    right = exact(quick_jit(functools.partial(with_gradients, whole)), Q, K, V)
    assert_close(quick_jit(functools.partial(with_gradients, merged))(Q, K, V), right)


def test_merging_keeps_the_dtype_and_ignores_empty_parts():
    outs = np.array([[[1, 2], [1, 2]], [[np.nan, np.inf], [3, 4]]]).astype("bfloat16")
    out, lse = quick_jit(kf.merge_attention)(outs, np.array([[-1e30, 500], [-np.inf, 500]], "float32"))
    assert (out.dtype, lse.dtype) == ("bfloat16", "float32")
    assert out.tolist() == [[1, 2], [2, 3]]
    np.testing.assert_allclose(lse, [-1e30, 500 + np.log(2)], rtol=1e-6)


BAD_INPUT = {
    "at least 3 axes": dict(q=Q[0, 0]),
    "k has 3 heads, which does not divide q's 4": dict(k=K[:, :, [0, 1, 1]], v=V[:, :, [0, 1, 1]]),
    "swap axes 1 and 2": dict(q=Q.swapaxes(1, 2), k=K.swapaxes(1, 2), v=V.swapaxes(1, 2)),
    "k and v differ": dict(v=V[:, :6]),
    "must have one size": dict(k=K[..., :4]),
    "batch axes of q, k and v": dict(q=Q[[0, 1, 1]]),
    "float32, float16 and float32": dict(k=K.astype("float16")),
    "int32, int32 and int32": dict(q=Q.astype("int32"), k=K.astype("int32"), v=V.astype("int32")),
    "q is a str": dict(q="query"),
    "causal is 'yes'": dict(causal="yes"),
    "return_lse is None": dict(return_lse=None),
    "Expected (left, right)": dict(window=3),
    "neither side may be negative": dict(window=(-1, 0)),
    "window has dtype float32": dict(window=(1.5, 0)),
    "scale is nan": dict(scale=np.nan),
    "scale has shape (2,)": dict(scale=[1.0, 2.0]),
    "softcap is 0": dict(softcap=0),
    "could mean (B, T, S) or (H, T, S)": dict(bias=np.zeros((2, 5, 7))),
    "Pass mask[:, None]": dict(mask=np.ones((2, 5, 7), bool)),
    "does not broadcast to (B, H, T, S) = (2, 4, 5, 7)": dict(bias=np.zeros((7, 5))),
    "bias has dtype bool": dict(bias=np.ones((5, 7), bool)),
    "mask has dtype float32": dict(mask=np.ones((5, 7), "float32")),
    "mask returned int32": dict(mask=lambda b, h, i, j: i - j),
    "score returned bool": dict(score=lambda s, b, h, i, j: i > j),
    "score must be a function": dict(score=np.zeros((5, 7))),
    "must return one scalar": dict(score=lambda s, b, h, i, j: jnp.stack([s, s])),
    "mask(b, h, i, j) could not be traced": dict(mask=lambda i, j: i > j),
    "in place of and, or and if": dict(mask=lambda b, h, i, j: i > j and j > 0),
    "index JAX arrays, not NumPy's": dict(score=lambda s, b, h, i, j: s + np.ones(4)[h]),
    "must be a pair": dict(segment_ids=np.zeros((2, 5), int)),
    "Expected (B, S), with S = 7": dict(segment_ids=(np.zeros((2, 5), int),) * 2),
    "segment_ids has dtype float32": dict(segment_ids=(np.zeros((2, 5)), np.zeros((2, 7)))),
    "q_lengths runs from -1 to 5": dict(q_lengths=[-1, 5]),
    "kv_lengths runs from 7 to 8": dict(kv_lengths=[7, 8]),
    "kv_lengths has shape (3,)": dict(kv_lengths=[1, 2, 3]),
    "q_offset has dtype float32": dict(q_offset=0.5),
    "magnitude under 2**30": dict(q_offset=2**30),
    "sinks has shape (2,)": dict(sinks=[0.0, 1.0]),
    "dropout needs a key": dict(dropout=0.1),
    "dropout is 1.0": dict(dropout=1, key=KEY),
    "Expected one key": dict(dropout=0.1, key=0),
    "residual_name is 1": dict(residual_name=1),
    "backend is 'cudnn'": dict(backend="cudnn"),
    "keys of the xla backend": dict(backend="xla", config={"size": 1}),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(kf.ValidationError, match=re.escape(message)):
        jax.jit(lambda: call(**BAD_INPUT[message])).lower()


def test_other_bad_input():
    with pytest.raises(kf.ValidationError, match="static argument"):
        jax.jit(call)(causal=True)
    with pytest.raises(kf.ValidationError, match="an lse"):
        kf.merge_attention([V, V], [V[..., 0]])
    with pytest.raises(kf.ValidationError, match="one or more outs"):
        kf.merge_attention([], [])
    with pytest.raises(kf.UnsupportedError, match="opencl backend has no attention"):
        call(backend="opencl")


def test_frameworks_do_not_mix():
    need("torch")
    import torch

    with pytest.raises(kf.ValidationError, match=r"q is a (JAX|NumPy) array, but other arguments are PyTorch tensors"):
        call(k=torch.tensor(K))


@on("pallas-interpreted", "triton-interpreted")
def test_a_named_kernel_never_falls_back(setup):
    q, k, v = (each.astype("bfloat16") for each in (Q, K, V))
    with pytest.raises(kf.UnsupportedError, match="cannot express"):
        jax.jit(lambda: call(q, k, v, score=lambda s, b, h, i, j: jax.lax.lgamma(s))).lower()
    with pytest.raises(kf.UnsupportedError, match="reverse mode only"):
        jax.jit(lambda: jax.jvp(call, (q, k, v), (q, k, v))[1]).lower()


@on("reference")
def test_a_list_of_two_rows_of_64_bit_ids(setup):
    ids = np.array([[0, 0, 0, 0, 0, 1, 1], [0, 1, 1, 2, 2, 2, 2]])
    out = quick_jit(lambda: call(K, segment_ids=list(ids << 32), window=np.array([2, 1])))()
    assert_close(out, exact(quick_jit(functools.partial(dense, segment_ids=ids, window=(2, 1))), K, K, V))


@on("reference")
def test_a_traced_rate_in_float16(setup):
    assert_close(*quick_jit(lambda rate: [call(dropout=each, key=KEY) for each in (rate, 0.25)])(np.float16(0.25)))


@on("xla")
def test_a_mask_may_draw_from_a_key(setup):
    key = jax.random.key(0)

    def mask(b, h, i, j):
        return jax.random.bernoulli(jax.random.fold_in(key, 7 * i + j))

    def both():
        drawn = jax.vmap(functools.partial(mask, 0, 0, 0))(jnp.arange(35)).reshape(5, 7)
        return call(mask=mask), dense(Q, K, V, mask=drawn)

    assert_close(*quick_jit(both)())


def test_programs_that_forbid_implicit_promotion():
    def loss(q):
        k, v = K.astype(q.dtype), V.astype(q.dtype)
        part = call(q, k, v, score=lambda s, b, h, i, j: s + (i - j) // 2, kv_lengths=[7, 4], return_lse=True)
        return kf.merge_attention(*zip(part, strict=True))[0].sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jax.jit(jax.grad(loss)).lower(Q.astype("bfloat16"))


def test_symbolic_shapes_are_refused():
    q = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 4, 8"), "float32")
    with pytest.raises(kf.UnsupportedError, match="symbolic shape"):
        jax.eval_shape(kf.attention, q, q, q)


@on("xla")
def test_the_transpose_in_v(setup):
    def transposed(attention):
        return jax.linear_transpose(attention, V)(Q[..., :3])

    ours = quick_jit(lambda: transposed(lambda v: call(v=v, causal=True)))()
    assert_close(ours, quick_jit(lambda: jax.vjp(lambda v: dense(Q, K, v, causal=True), V)[1](Q[..., :3]))())
    with pytest.raises(kf.UnsupportedError, match="linear in v alone"):
        jax.eval_shape(lambda: transposed(lambda v: call(K[:, :5, [0, 0, 1, 1], :3], v, v)))
