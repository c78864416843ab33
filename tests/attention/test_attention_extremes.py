"""Attention on large integers, on numbers near the ends of their range, and on calls that are mistaken or unclear."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import KEY
from attention_support import KERNELS, dense, dropout_pattern, on, with_gradients
from support import assert_close, exact, normal, quick_jit

import kernfold as kf
from kernfold.compat.flax import attention_fn

Q, K, V = normal(*[(2, 8, 2, 16)] * 3)
STEPS = np.arange(8)


def recent(b, h, i, j):
    return i - j < 3


def lowered(q=Q, **arguments):
    return jax.eval_shape(lambda: kf.attention(q, K, V, **arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        dict(q=Q[:, -1:], causal=True, mask=recent),
        dict(q=Q[:, -2:], window=(4, None), score=lambda s, b, h, i, j: s * jnp.cos(i)),
        dict(causal=True, mask=recent, q_lengths=[8, 2], kv_lengths=[8, 5]),
    ],
)
def test_a_position_that_could_mean_two_things_is_refused(arguments):
    with pytest.raises(kf.ValidationError, match="Pass q_offset"):
        lowered(**arguments)
    assert lowered(**arguments, q_offset=0).shape == arguments.get("q", Q).shape


def test_a_position_that_means_one_thing_needs_no_offset():
    for q, arguments in [
        (Q, dict(causal=True, mask=recent, kv_lengths=[8, 5])),
        (Q[:, -1:], dict(mask=recent, window=(None, None))),
        (Q[:, -1:], dict(causal=True, mask=lambda b, h, i, j: j > h, score=lambda s, b, h, i, j: s + j)),
    ]:
        assert lowered(q, **arguments).shape == q.shape


@pytest.mark.parametrize("bound", [dict(is_causal=True), dict(window=(2, 0)), dict(score=lambda s, b, h, i, j: s * i)])
def test_flax_decoding_that_needs_a_position_is_refused(bound):
    with pytest.raises(kf.ValidationError, match="Bind q_offset"):
        attention_fn(Q[:, :1], K, V, mask=STEPS < 3, **bound)


@on("xla", "llvm", *KERNELS)
def test_traced_mistakes_make_their_item_nan(setup):
    def attend(kv_lengths=(8, 8), softcap=2.0, left=3, dropout=0.1, offsets=(0, 0)):
        q, k, v = (each.astype("bfloat16") for each in (Q, K, V))
        unclear = kf.attention(q, k, v, causal=True, mask=recent, q_lengths=[8, 8], kv_lengths=kv_lengths)
        traced = dict(softcap=softcap, window=(left, 0), dropout=dropout, key=KEY, q_offset=offsets)
        return unclear + kf.attention(q, k, v, **traced)

    run = setup.jit(attend)
    good = dict(kv_lengths=np.int32([8, 8]), softcap=2.0, left=3, dropout=0.1, offsets=np.uint32([0, 0]))
    assert np.isfinite(run(**good)).all()
    for mistake in (dict(softcap=0.0), dict(left=-1), dict(dropout=1.5)):
        assert np.isnan(run(**good | mistake)).all()
    for mistake in (dict(kv_lengths=np.int32([8, 5])), dict(offsets=np.uint32([0, 2**32 - 1]))):
        out = np.asarray(run(**good | mistake), "float32")
        assert np.isfinite(out[0]).all() and np.isnan(out[1]).all()


@on("xla")
def test_large_integers_keep_their_differences(setup):
    times, rows = jnp.asarray(1_700_000_000 + STEPS, "int32"), 2**40 * STEPS[:, None]

    def both_ways(traced):
        wide = dict(
            score=lambda s, b, h, i, j: s - abs(times[i] - times[j]), mask=lambda b, h, i, j: times[i] >= times[j]
        )
        pairs = [
            (wide, dict(score=lambda s, b, h, i, j: s - abs(i - j), causal=True)),
            (dict(bias=rows + STEPS), dict(bias=STEPS)),
            (dict(bias=-traced), dict(bias=-STEPS)),
            (dict(window=(traced[0].astype("uint32") * 2, 0)), dict(causal=True)),
            (dict(segment_ids=(np.full((1, 8), 2**32 - 1, "uint32"), np.full((1, 8), -1, "int32"))), dict(mask=False)),
        ]
        return [kf.attention(Q, K, V, **each) for each, _ in pairs], [dense(Q, K, V, **each) for _, each in pairs]

    assert_close(*quick_jit(both_ways)(times))


@pytest.mark.jax_only
def test_integers_that_jax_cannot_hold_are_refused():
    ids = STEPS // 4 << 32
    for message, arguments in [
        ("lowest 32 bits", dict(bias=ids)),
        ("mask reads ids", dict(mask=lambda b, h, i, j: jnp.asarray(ids)[i] == jnp.asarray(ids)[j])),
        ("subtract an origin", dict(score=lambda s, b, h, i, j: s * (i < 2**33))),
        *(("magnitude under", dict(q_offset=each)) for each in (2**70, [2**32, 0], np.int32([-(2**31), 0]))),
        ("cannot hold", dict(scale=1e40)),
    ]:
        with pytest.raises(kf.ValidationError, match=message):
            lowered(**arguments)


@on("xla", "llvm", *KERNELS)
def test_a_traced_softcap_and_scale_near_the_ends_of_the_range(setup):
    dtype = "bfloat16" if setup.backend == "pallas" else "float32"

    def results(attention, q, k, v, scale, softcap):
        out, (dq, dk, dv, d_scale, d_softcap) = with_gradients(
            lambda q, k, v, scale, cap: attention(q, k, v, scale=scale, softcap=cap), q, k, v, scale, softcap
        )
        return out, dq, dk, dv, jnp.stack([d_scale * scale, d_softcap]).astype(q.dtype)

    ours, right = setup.jit(functools.partial(results, kf.attention)), quick_jit(functools.partial(results, dense))
    for size, softcap in [(1, 3e38), (1, 1e20), (1, 1e-20), (1e-15, 2), (1e15, 2)]:
        arrays = [each.astype(dtype) for each in (size * Q, size * K, V)] + list(np.float32([size**-2 / 4, softcap]))
        for found, wanted in zip(ours(*arrays), exact(right, *arrays), strict=True):
            error = np.abs(np.asarray(found, "float64") - wanted).max()
            assert error <= (3e-2 if dtype == "bfloat16" else 1e-5) * np.abs(wanted).max() + 1e-30


@on("xla")
@pytest.mark.parametrize("softcap", [1e-45, 3e38, pytest.param(1e300, marks=pytest.mark.slow)])
def test_a_fixed_softcap_near_the_ends_of_the_range(setup, softcap):
    def results(attention, *arrays):
        out, gradients = with_gradients(functools.partial(attention, softcap=softcap), *arrays)
        return out, *gradients

    found = quick_jit(functools.partial(results, kf.attention))(Q, K, V)
    np.testing.assert_allclose(found, exact(quick_jit(functools.partial(results, dense)), Q, K, V), atol=1e-5)


@on("xla")
def test_a_traced_rate_of_dropout_has_the_gradient_of_its_scaling(setup):
    pattern = dropout_pattern(KEY, 0.25, (2, 2, 8, 8))
    ours = quick_jit(jax.grad(lambda rate: kf.attention(Q, K, V, dropout=rate, key=KEY).sum()))(0.25)
    assert_close(ours, quick_jit(jax.grad(lambda rate: dense(Q, K, V, weights=pattern / (1 - rate)).sum()))(0.25))


@on("xla", "llvm", "triton-gpu")
@pytest.mark.parametrize("power", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_distance_has_the_slope_zero_between_a_point_and_itself(setup, power):
    def gradient(attention, distance, points):
        def call(points):
            return attention(Q, K, V, score=lambda s, b, h, i, j: s - distance(points[i] - points[j], i == j))

        return with_gradients(call, points)

    def ours(gap, _):
        return jnp.linalg.norm(gap, power)

    def right(gap, is_same):
        return jnp.where(is_same, 0, jnp.linalg.norm(jnp.where(is_same, 1, gap), power))

    points = normal((8, 3))
    found = setup.jit(functools.partial(gradient, kf.attention, ours))(points)
    assert_close(found, exact(quick_jit(functools.partial(gradient, dense, right)), points))


@pytest.mark.jax_only
def test_the_precision_of_products_does_not_follow_the_settings_around_a_call():
    features = jnp.ones((8, 80))

    def attend(q):
        return kf.attention(q, K, V, score=lambda s, b, h, i, j: s + features[i] @ features[j], backend="xla").sum()

    with jax.default_matmul_precision("bfloat16"):
        lines = jax.jit(jax.grad(attend)).lower(Q).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products and all("[HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.jax_only
def test_a_custom_vjp_of_values_that_vary_between_devices_is_refused():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, cotangent: (2 * cotangent,))
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    @jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    def attend(q):
        return kf.attention(q, q, q, score=lambda s, b, h, i, j: double(s * q[0, i, 0, 0]))

    with pytest.raises(kf.UnsupportedError, match="check_vma=False"):
        jax.jit(jax.grad(lambda q: attend(q).sum())).lower(Q)
