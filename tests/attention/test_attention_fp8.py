"""FP8 operands and the scales of operands. The conformance suite has their values under every score and mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import KERNELS, assert_like_dense, dense, on, with_gradients
from support import assert_close, in_float64, normal

import kernfold as kf

FP8 = "float8_e4m3fn"


@on(*KERNELS)
def test_a_long_row_loses_no_term(setup):
    """In one chain of the tensor cores' additions, the later values would vanish beside the sum."""
    q, k = np.zeros((1, 256, 1, 128), FP8), np.zeros((1, 65536, 1, 128), FP8)
    out = setup.jit(kf.attention)(q, k, np.full(k.shape, 1.875, FP8))
    assert_close(out, np.full(q.shape, 1.875), "bfloat16")


@on("pallas-gpu")
@pytest.mark.parametrize("has_score", [False, True])
def test_a_large_common_part_hides_no_other(setup, has_score):
    """The tensor cores would drop the small terms of q·k. A score may hide that the products are large."""
    q, k, v = normal(*[(1, 70, 1, 32)] * 3, dtype=FP8)
    q[..., 0] = k[..., 0] = 64
    arguments = {"scale": 1.0, "score": (lambda s, b, h, i, j: s - 4096) if has_score else None, "return_lse": True}
    with in_float64():
        expected = jax.device_get(dense(*(each.astype("float64") for each in (q, k, v)), **arguments))
    assert_close(setup.jit(functools.partial(kf.attention, **arguments))(q, k, v), expected, "bfloat16")


@on("triton-gpu", "triton-interpreted")
def test_few_queries_read_the_keys_in_place(setup):
    q, k, v = normal((2, 2, 4, 64), *[(2, 700, 1, 64)] * 2, dtype=FP8)
    lengths, scales = np.int32([700, 333]), np.float32([[0.5], [-3]])
    with in_float64():
        wide = (x.astype("float64") * scale for x, scale in ((q, 1), (k, scales[..., None, None]), (v, 1e6)))
        expected = jax.device_get(dense(*wide, kv_lengths=lengths))
    call = functools.partial(kf.attention, kv_lengths=lengths, k_scale=scales, v_scale=1e6)
    assert_close(setup.jit(call)(q, k, v), expected, "bfloat16")


@on("xla", "llvm", *KERNELS)
def test_masked_nan_stays_out(setup):
    q, k, v = normal(*[(2, 200, 2, 64)] * 3, dtype=FP8)
    expected = dense(*(each[:, :150].astype("float32") for each in (q, k, v)), causal=True, scale=0.05)
    k[0, 150:] = v[:, 150] = np.nan
    out = np.float32(setup.jit(functools.partial(kf.attention, causal=True, q_scale=0.4, v_scale=3))(q, k, v))
    assert np.isnan(out[:, 150:]).all()
    # FP8 weights are rounded by up to a sixteenth.
    assert abs(out[:, :150] - 3 * expected).max() < 3 * abs(np.float32(v[:, :150])).max() / 16


@on("xla", "pallas-gpu")
def test_scales_of_wider_operands_have_gradients(setup):
    def program(attention, *arrays):
        def call(q, k, v, q_scale, k_scale, v_scale):
            if attention is kf.attention:
                return attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)
            factors = q_scale * jnp.repeat(k_scale, 2, 1)
            out = attention(q, k, v, score=lambda s, b, h, i, j: s * factors[b, h])
            return (out * v_scale).astype(out.dtype)

        return with_gradients(call, *arrays)

    operands = normal((3, 40, 4, 16), *[(3, 40, 2, 16)] * 2, dtype="bfloat16")
    assert_like_dense(setup, program, *operands, *normal((3, 4), (1, 2)), np.float32(0.75))


@pytest.mark.parametrize(("value", "scale"), [(2.0**-10, 1e5), (8192, 1e-8)])
def test_a_scale_need_not_fit_the_dtype(value, scale):
    x = np.ones((1, 2, 1, 8), "float16")
    assert_close(kf.attention(x, x, x * np.float16(value), v_scale=scale), np.full(x.shape, value * scale), "float16")


@pytest.mark.jax_only
def test_padding_reaches_no_scale():
    x = jnp.ones((2, 2, 1, 8))
    out, pull = jax.vjp(lambda s: kf.attention(x, x, x, q_lengths=[1, 0], v_scale=s), jnp.array([[3], [jnp.nan]]))
    assert out[..., 0, 0].tolist() == [[3, 0], [0, 0]]
    assert pull(x.at[:, 1].set(jnp.nan))[0].tolist() == [[8], [0]]


@pytest.mark.jax_only
def test_scales_that_an_explicit_mesh_splits_by_heads():
    (q, k), scale = normal((2, 8, 4, 16), (2, 8, 2, 16), dtype=FP8), normal((2, 2))

    def call(q, k, scale):
        return kf.attention(q, k, k, k_scale=scale, v_scale=scale)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.float64(call(q, k, scale))
    with jax.set_mesh(jax.make_mesh((2,), ("h",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])):
        split = *jax.device_put((q, k), jax.P(None, None, "h")), jax.device_put(scale, jax.P(None, "h"))
        assert_close(jax.jit(call)(*split), expected, "bfloat16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": np.zeros((2, 8, 2, 16), "bfloat16")}, "Cast all three"),
        (dict.fromkeys("qkv", np.zeros((2, 8, 2, 16), "float8_e5m2")), FP8),
        ({"k_scale": np.ones(2, "float32")}, r"k_scale\[None\]"),
        ({"v_scale": np.ones((2, 4), "float32")}, r"\(B, G\) = \(2, 2\)"),
        ({"q_scale": np.ones((2, 8, 4), "float32")}, r"\(B, H\) = \(2, 4\)"),
        ({"q_scale": float("inf")}, "finite"),
    ],
)
def test_bad_input(changes, message):
    given = dict(zip("qkv", (np.zeros((2, 8, heads, 16), FP8) for heads in (4, 2, 2)), strict=True))
    with pytest.raises(kf.ValidationError, match=message):
        kf.attention(**given | changes)


@pytest.mark.jax_only
@pytest.mark.parametrize("name", ["q", "v_scale", "sinks"])
def test_a_gradient_is_refused(name):
    given = dict.fromkeys("qkv", jnp.zeros((8, 2, 16), FP8)) | {"v_scale": jnp.ones(2), "sinks": jnp.ones(2)}
    with pytest.raises(kf.UnsupportedError, match="forward only"):
        jax.grad(lambda x: kf.attention(**given | {name: x}).sum())(given[name])
