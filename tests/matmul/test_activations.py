"""8-bit activations on the plain path, act-order, and checkpoints against the decoders of transformers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from products_support import rounded_rows
from support import assert_close, need, normal, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")
X, W, D_OUT = normal((5, 77), (2, 77, 6), (5, 6))
X[0, :32] = 0


@functools.cache
def weights(name, size):
    qw, w = quick_jit(lambda w: (qw := kf.quantize(w, name, size), kf.dequantize(qw)))(W)
    return qw, np.float64(w)


def first(qw):
    return jax.tree.map(lambda array: array[0], qw)


@pytest.mark.parametrize(
    ("name", "size", "backend_name"),
    [
        ("fp8", 32, "xla"),
        ("int8", None, "xla"),
        pytest.param("int8", 32, "reference", marks=pytest.mark.slow),
        pytest.param("fp8", 32, "triton", marks=[pytest.mark.slow, pytest.mark.interpreted]),
    ],
)
def test_rows_are_rounded_for_each_group_and_the_gradient_passes_through(name, size, backend_name):
    (qw, w), keywords = weights(name, size), {"activations": name, "backend": backend_name}

    def both(x, qw):
        dense, pull = jax.vjp(lambda x: kf.quantized_matmul(x, first(qw), **keywords), x)
        return dense, *pull(D_OUT), kf.grouped_matmul(x, qw, [1, 3], **keywords)

    x = X.copy()
    x[4, 40] = np.inf  # It spoils its own row, unless that is padding.
    rows = rounded_rows(x, qw)
    with kf.options(interpret=backend_name == "triton"):
        found = quick_jit(both)(x, qw)
    assert_close(found, (rows @ w[0], D_OUT @ w[0].T, np.r_[rows[:1] @ w[0], rows[1:4] @ w[1], np.zeros((1, 6))]))


def test_activations_that_do_not_fit_the_weights():
    qw = weights("fp8", 32)[0]
    uneven = kf.Quantized.from_codes(np.ones((4, 1), int), np.ones((2, 1)), 0, format="int8", group_index=[1, 0, 0, 0])
    for message, call in {
        'Expected None, "fp8" or "int8"': lambda: kf.quantized_matmul(X, first(qw), activations="int4"),
        "but the weights are fp8": lambda: kf.quantized_matmul(X, first(qw), activations="int8"),
        "but the weights are not quantized": lambda: kf.grouped_matmul(X, W, [1, 2], activations="fp8"),
        "With transpose_w": lambda: kf.grouped_matmul(D_OUT, qw, [1, 2], transpose_w=True, activations="fp8"),
        "have a group_index": lambda: kf.quantized_matmul(X[:, :4], uneven, activations="int8"),
    }.items():
        with pytest.raises(kf.ValidationError, match=message):
            call()


def test_act_order_weights_are_one_pytree_whether_traced_even_or_loaded(tmp_path):
    rng = np.random.default_rng(0)
    codes, scales, index = rng.integers(16, size=(77, 6)), normal((3, 6)), rng.permutation(77) // 32
    make = functools.partial(kf.Quantized.from_codes, codes, scales, 8, format="int4", group_index=index)
    make().save(tmp_path / "w")
    with np.load(tmp_path / "w") as file:  # Version 1 has the codes in the order of their rows.
        assert "places" not in file and (file["codes"] & 15 == codes[::2]).all()
    uneven = quick_jit(make)(group_index=np.int32(index % 2))
    for qw, groups in (make(), index), (kf.Quantized.load(tmp_path / "w"), index), (uneven, index % 2):
        restored = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(make)), jax.tree.leaves(qw))
        assert_close(kf.dequantize(restored), (codes - 8) * np.float64(scales)[groups])


def block_fp8(*shape, block):
    weight = (normal(shape) * 99).clip(-448, 448).astype(jnp.float8_e4m3fn)
    return weight, normal((*shape[:-2], *(-(-side // each) for side, each in zip(shape[-2:], block, strict=True))))


def test_block_fp8_has_partial_blocks_at_its_edges():
    weight, scales = block_fp8(2, 5, 7, block=(2, 4))
    qw = kf.Quantized.from_block_fp8(weight, scales, block=(2, 4))
    assert (qw.shape, qw.format, qw.group_size) == ((2, 7, 5), "fp8", 4)
    assert_close(kf.dequantize(qw), (np.float64(weight) * scales.repeat(2, 1).repeat(4, 2)[:, :5, :7]).mT)
    for message, given in {
        r"scale_inv has shape \(2, 2, 3\). Expected \(2, 3, 2\)": (weight, scales.mT, (2, 4)),
        "Expected two positive integers": (weight, scales, 2),
        "weight has dtype float32": (np.float32(weight), scales, (2, 4)),
        "scale_inv holds NaN": (weight, scales * np.nan, (2, 4)),
        r"Expected \(..., N, K\)": (weight[0, 0], scales, (2, 4)),
    }.items():
        with pytest.raises(kf.ValidationError, match=message):
            kf.Quantized.from_block_fp8(*given[:2], block=given[2])


@pytest.mark.slow
def test_block_fp8_is_decoded_as_in_transformers():
    need("torch")
    need("transformers")
    from torch_support import array_of, tensor_of
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    arrays = block_fp8(256, 384, block=(128, 128))
    weight, scales = map(tensor_of, arrays)
    given = {"weight": [weight], "weight_scale_inv": [scales]}
    right = array_of(Fp8Dequantize(None).convert(given, full_layer_name="weight")["weight"]).T
    np.testing.assert_array_equal(array_of(kf.dequantize(kf.Quantized.from_block_fp8(weight, scales))), right)
    x, qw = normal((3, 384)), kf.Quantized.from_block_fp8(*arrays)
    assert_close(kf.quantized_matmul(x, qw, activations="fp8"), rounded_rows(x, qw) @ right)


@pytest.mark.slow
def test_mxfp4_is_decoded_as_in_transformers():
    need("torch")
    need("transformers")
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    arrays = rng.integers(256, size=(2, 6, 3, 16), dtype="uint8"), rng.integers(100, 140, (2, 6, 3), "uint8")
    right = convert_moe_packed_tensors(*map(torch.from_numpy, arrays), dtype=torch.float32)
    np.testing.assert_array_equal(kf.dequantize(kf.Quantized.from_mxfp4(*arrays)), right.numpy())
