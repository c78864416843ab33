"""What attention leaves out reaches no result and no derivative, whatever it holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import INTERPRETED, KERNELS, PLAIN, dense, dropout_pattern, on
from mesh_support import mesh_of, on_ring
from support import exact, normal, quick_jit

import kernfold as kf
from kernfold._attention.dispatch import kernels

EVERYWHERE = (*PLAIN, "llvm", *INTERPRETED, *KERNELS, "xla-gpu", "tpu-interpreted")
TOKENS, SPLIT = 40, 27
IS_LATE = np.arange(TOKENS) >= SPLIT


def operands(setup, width=16, tokens=TOKENS, dtype=None):
    """q, k, v and a cotangent, with two heads on one."""
    dtype = dtype or ("bfloat16" if setup.backend == "pallas" else "float32")
    return normal(*[(1, tokens, heads, width) for heads in (2, 1, 1, 2)], dtype=dtype)


def spoiled(array, tokens, value):
    """Only some components change, so that neither a row nor a column shows it all."""
    array = array.copy()
    array[:, tokens, :, 3::5] = value
    return array


def both_passes(attend, cotangent, *arrays):
    out, pull = jax.vjp(attend, *arrays)
    return out, *pull(cotangent)


def assert_near(actual, right, tokens=slice(None)):
    """Arrays with an axis of tokens are compared on these."""
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(right), strict=True):
        tolerance = 8 * float(jnp.finfo(found.dtype).eps) if found.dtype.itemsize == 2 else 2e-5
        at = (slice(None), tokens) if found.ndim == 4 else ()
        found, wanted = np.asarray(found, "float64")[at], np.asarray(wanted)[at]
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def right_values(arguments, cotangent, *arrays):
    return exact(quick_jit(functools.partial(both_passes, functools.partial(dense, **arguments))), cotangent, *arrays)


def program(setup, arguments):
    return setup.jit(functools.partial(both_passes, functools.partial(kf.attention, **arguments)))


def check_a_diverging_request(setup, width=16, tokens=TOKENS, values=(np.nan, -np.inf, 3e38), dtype=None):
    *arrays, cotangent = operands(setup, width, tokens, dtype)
    is_late = np.arange(tokens) >= tokens - (TOKENS - SPLIT)
    arguments = dict(segment_ids=is_late[None].astype("int32"), causal=True)
    right, run = right_values(arguments, cotangent, *arrays), program(setup, arguments)
    for value in values:
        for at in range(4):
            given = [cotangent, *arrays]
            given[at] = spoiled(given[at], -2, value)
            results = run(*given)
            assert_near(results, right, ~is_late)
            if np.isnan(value):
                out, dq, dk, _ = (np.asarray(each, "float32") for each in results)
                assert np.isnan(dq[:, -2]).all() and np.isnan(dk[:, -2]).all()
                assert at == 0 or np.isnan(out[:, -2, :, 3]).all()
                assert_near(results[:2], right[:2], slice(-2))


@on(*EVERYWHERE)
def test_a_diverging_request_spoils_no_other(setup):
    check_a_diverging_request(setup, values=(np.nan, 3e38) if setup.is_interpreted else (np.nan, -np.inf, 3e38))


@on(*KERNELS)
@pytest.mark.parametrize(
    ("width", "dtype", "deterministic"),
    [(64, "float16", False), (128, "bfloat16", False), (128, "bfloat16", True), (250, None, False)],
)
def test_a_diverging_request_among_many_tiles(setup, width, dtype, deterministic):
    with kf.options(deterministic=deterministic):
        check_a_diverging_request(setup, width, 700, (np.nan, -np.inf, 6e4 if dtype == "float16" else 3e38), dtype)


@on("pallas-interpreted", "pallas-gpu")
def test_xla_repairs_the_hopper_kernels_where_triton_is_missing(setup, monkeypatch):
    monkeypatch.setattr(kernels._TRITON, "why_unavailable", lambda: "Triton is not installed.")
    check_a_diverging_request(setup, 64, values=(np.nan,))


HIDING = {
    "mask array": dict(mask=~IS_LATE),
    "mask function": dict(mask=lambda b, h, i, j: j < SPLIT),
    "window": dict(window=(None, 0), q_offset=SPLIT - TOKENS),
    "bias of -inf": dict(bias=np.where(IS_LATE, -np.inf, 0).astype("float32")),
    "score of -inf": dict(score=lambda s, b, h, i, j: jnp.where(j < SPLIT, s, -jnp.inf)),
}


@on("xla", "llvm", "triton-interpreted", *KERNELS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("mask array", "window"))) for name in HIDING]
)
def test_hidden_keys_reach_nothing(setup, name):
    q, k, v, cotangent = operands(setup)
    k_and_v = spoiled(k, -1, np.nan), spoiled(spoiled(v, -2, np.inf), -3, np.nan)
    assert_near(program(setup, HIDING[name])(cotangent, q, *k_and_v), right_values(HIDING[name], cotangent, q, k, v))


@on("xla", "llvm", "triton-interpreted", *KERNELS)
def test_padding_reaches_nothing(setup):
    *arrays, cotangent = operands(setup)
    arguments = dict(q_lengths=np.array([SPLIT]), kv_lengths=np.array([SPLIT]), sinks=np.arange(2.0))
    results = program(setup, arguments)(*(spoiled(each, IS_LATE, np.nan) for each in (cotangent, *arrays)))
    assert_near(results, right_values(arguments, cotangent, *arrays))
    assert not any(np.asarray(each)[:, IS_LATE].any() for each in results)


@on(*EVERYWHERE)
def test_rows_that_the_loss_ignores_add_nothing_to_any_gradient(setup):
    """Under a causal mask, that is the only thing that hides a late token from the gradients of the early ones."""
    *arrays, cotangent = operands(setup)
    cotangent[:, IS_LATE] = 0
    gate, sinks = normal((TOKENS,), (2,))

    def results(attention, q, k, v, gate, sinks):
        def attend(q, k, v, gate, sinks):
            return attention(q, k, v, causal=True, sinks=sinks, score=lambda s, b, h, i, j: s * gate[j])

        out, *gradients = both_passes(attend, cotangent.astype(q.dtype), q, k, v, gate, sinks)
        return out[:, :SPLIT], *(each.astype(q.dtype) for each in gradients)

    right = exact(quick_jit(functools.partial(results, dense)), *arrays, gate, sinks)
    arrays = [spoiled(each, IS_LATE, np.nan) for each in arrays]
    gate[-1] = np.nan
    assert_near(setup.jit(functools.partial(results, kf.attention))(*arrays, gate, sinks), right)


@on(*PLAIN, "llvm", "triton-interpreted", *KERNELS)
def test_a_value_reaches_just_the_rows_that_dropout_leaves_it(setup):
    q, k, v, _ = operands(setup)
    key = jax.random.key(0)
    v[0, 5, 0, :3] = np.nan, np.inf, -np.inf
    out = np.asarray(setup.jit(functools.partial(kf.attention, dropout=0.5, key=key))(q, k, v), "float32")
    sees = dropout_pattern(key, 0.5, (1, 2, TOKENS, TOKENS))[..., 5].swapaxes(1, 2)
    assert np.isfinite(out[~sees]).all() and np.isfinite(out[..., 3:]).all()
    np.testing.assert_array_equal(out[sees][:, :3], [[np.nan, np.inf, -np.inf]] * sees.sum())


@pytest.mark.slow
@on(*PLAIN)
@pytest.mark.parametrize("outer", ["forward", "reverse"])
@pytest.mark.jax_only
def test_further_derivatives_keep_requests_apart(setup, outer):
    q, k, v, cotangent = operands(setup)
    ids = IS_LATE[None].astype("int32")

    def results(attention, cotangent, *arrays):
        def first(*arrays):
            attend = functools.partial(attention, segment_ids=ids, softcap=5.0)
            return *both_passes(attend, cotangent, *arrays)[1:], jax.jvp(attend, arrays, arrays)[1]

        if outer == "forward":
            return jax.jvp(first, arrays, arrays)
        values, pull = jax.vjp(first, *arrays)
        return pull(values)

    right = exact(quick_jit(functools.partial(results, dense)), cotangent, q, k, v)
    arrays = [spoiled(each, -2, np.nan) for each in (cotangent, q, k, v)]
    assert_near(setup.jit(functools.partial(results, kf.attention))(*arrays), right, ~IS_LATE)


@on("xla")
def test_what_a_score_computes_from_hidden_keys_reaches_no_gradient(setup):
    q, k, v, cotangent = operands(setup)
    features, weights = normal((TOKENS, 4), (4,))

    def gradients(attention, cotangent, *arrays):
        def attend(q, k, v, features, weights):
            return attention(q, k, v, mask=~IS_LATE, score=lambda s, b, h, i, j: s + jnp.tanh(features[j] @ weights))

        return both_passes(attend, cotangent, *arrays)

    right = exact(quick_jit(functools.partial(gradients, dense)), cotangent, q, k, v, features, weights)
    features[-1] = np.nan
    assert_near(setup.jit(functools.partial(gradients, kf.attention))(cotangent, q, k, v, features, weights), right)


@pytest.mark.slow
@on("xla", "triton-interpreted")
@pytest.mark.jax_only
def test_requests_stay_apart_on_a_ring(setup):
    *arrays, cotangent = operands(setup)
    arguments = dict(segment_ids=IS_LATE[None].astype("int32"), causal=True)
    attend = functools.partial(on_ring(mesh_of(ring=2), "zigzag"), **arguments)
    results = setup.jit(functools.partial(both_passes, attend))(*(spoiled(x, -2, np.nan) for x in (cotangent, *arrays)))
    assert_near(results, right_values(arguments, cotangent, *arrays), ~IS_LATE)


@pytest.mark.slow
@on("llvm", "triton-interpreted", "triton-gpu")
def test_hidden_keys_reach_none_of_a_few_queries(setup):
    q, k, v, cotangent = operands(setup, tokens=600)
    q, cotangent, arguments = q[:, :2], cotangent[:, :2], dict(mask=np.arange(600) % 7 != 3)
    k_and_v = spoiled(k, 3, np.nan), spoiled(spoiled(v, 10, np.inf), 591, np.nan)
    assert_near(program(setup, arguments)(cotangent, q, *k_and_v), right_values(arguments, cotangent, q, k, v))
