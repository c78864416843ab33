"""Weights that were quantized elsewhere, and the file of a Quantized."""

import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from products_support import check
from support import normal, python, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SAMPLES = Path(__file__).parent / "samples"
K, N = 96, 32
SCALES = (np.abs(normal((3, N))) / 100).astype("float16")
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
decoded = quick_jit(kf.dequantize)


def integers(bits, *shape):
    return np.random.default_rng(len(shape) + shape[0]).integers(2**bits, size=shape)


def words(codes, bits):
    """Each row's codes in int32, lowest bits first."""
    numbers = [sum(int(code) << (bits * at) for at, code in enumerate(row)) for row in codes]
    return np.array([np.frombuffer(each.to_bytes(codes.shape[1] * bits // 8, "little"), "<i4") for each in numbers])


def gptq(bits, less=1):
    codes, zeros = integers(bits, K, N), integers(bits, 3, N)
    zeros[0, :2] = 0, 2**bits - 1
    return codes, zeros, (words(codes.T, bits).T, words((zeros - less) % 2**bits, bits), SCALES)


@pytest.mark.parametrize(
    "bits", [pytest.param(2, marks=pytest.mark.slow), 3, 4, pytest.param(8, marks=pytest.mark.slow)]
)
def test_gptq_with_act_order(bits):
    (codes, zeros, tensors), g_idx = gptq(bits), np.random.default_rng(0).permutation(K).astype("int32") // 32
    qw = kf.Quantized.from_gptq(*tensors, g_idx, bits=bits)
    right = (codes - zeros[g_idx]) * SCALES[g_idx].astype("float64")
    np.testing.assert_array_equal(decoded(qw), right)
    if bits == 4:
        check(lambda x: kf.quantized_matmul(x, qw, config={"columns": 12}), lambda x: x @ right, normal((2, K)))


def test_gptq_v2_with_a_partial_last_group():
    (codes, zeros, tensors), g_idx = gptq(4, less=0), np.arange(K) // 40
    for known in {"g_idx": g_idx}, {"group_size": 40}:
        qw = kf.Quantized.from_gptq(*tensors, checkpoint_format="gptq_v2", **known)
        np.testing.assert_array_equal(decoded(qw), (codes - zeros[g_idx]) * SCALES[g_idx].astype("float64"))


def test_awq():
    codes, zeros = integers(4, K, N), integers(4, 3, N)
    order = (np.arange(0, N, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    qw = kf.Quantized.from_awq(words(codes[:, order], 4), words(zeros[:, order], 4), SCALES)
    np.testing.assert_array_equal(decoded(qw), (codes - zeros.repeat(32, 0)) * SCALES.repeat(32, 0).astype("float64"))


BLOCKS, EXPONENTS = integers(8, 2, 5, 3, 16).astype("uint8"), (integers(5, 2, 5, 3) + 110).astype("uint8")


def test_mxfp4():
    values = E2M1[np.stack([BLOCKS % 16, BLOCKS // 16], -1)] * 2.0 ** (EXPONENTS[..., None, None] - 127.0)
    np.testing.assert_array_equal(decoded(kf.Quantized.from_mxfp4(BLOCKS, EXPONENTS)), values.reshape(2, 5, 96).mT)


@pytest.mark.parametrize("convert", [np.asarray, pytest.param(jnp.asarray, marks=pytest.mark.slow)])
def test_codes_and_scales_as_small_floats(convert):
    values = E2M1[integers(4, 20, 3)]
    scales = np.abs(normal((2, 3))).astype(ml_dtypes.float8_e4m3fn)
    codes = convert(values.astype(ml_dtypes.float4_e2m1fn))
    qw = kf.Quantized.from_codes(codes, convert(scales), format="nvfp4", tensor_scale=0.25)
    np.testing.assert_array_equal(decoded(qw), values * scales.astype("float64").repeat(16, 0)[:20] / 4)


def test_bad_tensors():
    codes, zeros, tensors = gptq(4)
    from_codes, from_gptq = kf.Quantized.from_codes, kf.Quantized.from_gptq
    for message, call in {
        "unsigned codes from 0 to 15": lambda: from_codes(codes - 8, SCALES, 0, format="int4"),
        "unsigned codes from 0 to 7": lambda: from_codes(codes, SCALES, 0, format="int3"),
        "int4 needs zeros": lambda: from_codes(codes, SCALES, format="int4"),
        "nf4 has no zero points": lambda: from_codes(codes, SCALES, zeros, format="nf4"),
        "no tensor_scale": lambda: from_codes(codes, SCALES, format="nf4", tensor_scale=2),
        "Pass group_size": lambda: from_codes(codes[1:], SCALES, format="nf4"),
        r"Expected \(6, 32\)": lambda: from_codes(codes, SCALES, format="nf4", group_size=16),
        "does not broadcast": lambda: from_codes(codes, SCALES, zeros[:2], format="int4"),
        "scales holds NaN": lambda: from_codes(codes, SCALES * np.nan, format="nf4"),
        "codes holds the code of NaN": lambda: from_codes(codes + 112, SCALES, format="fp8"),
        "scales holds the code of NaN": lambda: kf.Quantized.from_mxfp4(BLOCKS, EXPONENTS | 255),
        "Expected uint8 blocks": lambda: kf.Quantized.from_mxfp4(BLOCKS[0], EXPONENTS),
        "Check bits": lambda: from_gptq(*tensors, bits=8),
        "GPTQ has 2, 3, 4 or 8": lambda: from_gptq(*tensors, bits=5),
        "checkpoint_format": lambda: from_gptq(*tensors, checkpoint_format="marlin"),
        "groups from 0 to 2": lambda: from_gptq(*tensors, np.arange(K) // 16),
        "each of 96 rows": lambda: from_gptq(*tensors, np.arange(K - 1) // 32),
        "matrix of int32": lambda: from_gptq(tensors[0].astype("int16"), *tensors[1:]),
        "GEMM layout": lambda: kf.Quantized.from_awq(*tensors),
    }.items():
        with pytest.raises(kf.ValidationError, match=message):
            call()


# What the files in samples/ hold. They must stay readable, so they are never written again.
ROWS = np.arange(21)[:, None]
STORED = {
    "int3": (ROWS * [1, 3] % 8 - np.array([[1, 2], [3, 4], [5, 6]])[ROWS[:, 0] % 3]) * 0.5 ** (ROWS % 3),
    "nvfp4": E2M1[ROWS * [1, 3] % 16] * np.where(ROWS < 16, 1, 1.5) / 4,
    "mxfp8": (ROWS * [1, 3]).astype("uint8").view(ml_dtypes.float8_e4m3fn).astype("float64") * [2, 0.5],
}


@pytest.mark.parametrize("name", STORED)
def test_files_of_version_1_load_and_save(name, tmp_path):
    qw = kf.Quantized.load(SAMPLES / f"quantized-v1-{name}.npz")
    qw.save(path := str(tmp_path / "größe 1.weights"))
    for each in qw, kf.Quantized.load(path), pickle.loads(pickle.dumps(qw)):
        assert jax.tree.structure(each) == jax.tree.structure(qw)
        np.testing.assert_array_equal(np.asarray(decoded(each)).astype("float64"), STORED[name])


def test_damaged_and_foreign_files(tmp_path):
    sample, path = SAMPLES / "quantized-v1-int3.npz", tmp_path / "weights.npz"
    with np.load(sample) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["kernfold_quantized"].item())
    for message, changes in {
        "version 2, but this kernfold reads version 1": {"kernfold_quantized": json.dumps(header | {"version": 2})},
        "Expected one of: int2": {"kernfold_quantized": json.dumps(header | {"format": "int1"})},
        "not written by Quantized.save": {"kernfold_quantized": None},
        "must be": {"zeros": None},
        "do not fit together": {"codes": arrays["codes"][:3]},
    }.items():
        np.savez(path, **{name: array for name, array in (arrays | changes).items() if array is not None})
        with pytest.raises(kf.ValidationError, match=message):
            kf.Quantized.load(path)
    whole = sample.read_bytes()
    at = whole.index(arrays["codes"].tobytes())
    for content in b"", b"text", whole[:-30], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
        path.write_bytes(content)
        with pytest.raises(kf.ValidationError, match="is damaged"):
            kf.Quantized.load(path)


def test_traced_weights_cannot_be_saved(tmp_path):
    qw = kf.Quantized.load(SAMPLES / "quantized-v1-int3.npz")
    with pytest.raises(kf.ValidationError, match="outside jit"):
        jax.eval_shape(lambda qw: qw.save(tmp_path / "weights"), qw)
    assert not list(tmp_path.iterdir())


def test_the_class_needs_no_jax_until_it_is_used():
    assert python("import sys, kernfold; kernfold.Quantized; print('jax' in sys.modules)") == "False"
