"""Weights that were quantized elsewhere, and the file of a Quantized."""

import copy
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from products_support import check
from support import full_disk, normal, python, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SAMPLES = Path(__file__).parents[1] / "samples"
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
    # Only at 3 bits is the 1 taken from each field on its own.
    stored = words((zeros - less) % 8, 3) if bits == 3 else words(zeros, bits) - words(np.full_like(zeros, less), bits)
    return codes, zeros, (words(codes.T, bits).T, stored, SCALES)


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


def test_a_gptq_zero_point_of_0_has_borrowed_from_its_neighbour():
    qweight, qzeros = np.zeros((1, 8), "int32"), np.uint32([[0x88888880 - 0x11111111]]).view("int32")
    qw = kf.Quantized.from_gptq(qweight, qzeros, np.ones((1, 8), "float16"))
    np.testing.assert_array_equal(decoded(qw)[0], [0] + [-8] * 7)


def test_a_group_size_is_inferred_only_where_there_is_no_doubt():
    def size(rows, groups, **keywords):
        codes, scales = np.zeros((rows, 1), "uint8"), np.ones((groups, 1), "float32")
        return jax.eval_shape(lambda: kf.Quantized.from_codes(codes, scales, format="nf4", **keywords)).group_size

    assert [size(192, 1), size(192, 3), size(192, 2, group_size=96)] == [192, 64, 96]
    assert size(192, 2, group_index=np.arange(192) // 128) == 128
    codes, zeros = np.zeros((192, 1), "int32"), np.zeros((2, 1), "int32")
    for call in (
        lambda: size(192, 2),
        lambda: size(255, 2),
        lambda: kf.Quantized.from_awq(codes, zeros, np.ones((2, 8), "float16")),
        lambda: kf.Quantized.from_gptq(codes.reshape(24, 8), zeros, np.ones((2, 8), "float16")),
    ):
        with pytest.raises(kf.ValidationError, match="Pass group_size"):
            call()


def test_traced_integers_out_of_range_give_nan():
    @quick_jit
    def weights(codes, index, exponents):
        indexed = kf.Quantized.from_codes(codes, np.ones((2, 3), "uint8"), 0, format="int4", group_index=index)
        return kf.dequantize(indexed), kf.dequantize(kf.Quantized.from_codes(codes, exponents, format="mxfp4"))

    for wrong in -1, 256 + 1:
        codes, index, exponents = np.full((4, 3), 2, "int32"), np.int32([1, 0, wrong, 0]), np.int32([[127, 127, wrong]])
        codes[1, 0] = wrong
        first, second = weights(codes, index, exponents)
        np.testing.assert_array_equal(first, np.outer([1, 1, np.nan, 1], [np.nan, 2, 2]))
        np.testing.assert_array_equal(second, [[np.nan, 1, np.nan]] * 4)


def test_scales_at_the_ends_of_their_ranges():
    from_codes, largest = kf.Quantized.from_codes, np.uint8([[0x7E]])
    assert decoded(from_codes(largest, np.uint8([[0]]), format="mxfp8")).item() == 448 * 2.0**-127
    qw = from_codes(largest, np.uint8([[1]]), format="nvfp8", tensor_scale=2.0**-120)
    assert decoded(qw).item() == 448 * 2.0**-129
    qw = from_codes(np.uint8([[15]]), np.float16([[2**15]]), 0, format="int4")
    assert quick_jit(kf.quantized_matmul)(np.float16([[2**-10]]), qw).item() == 15 * 2**5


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
@pytest.mark.jax_only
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
        r"past 2\*\*24": lambda: from_codes(codes, SCALES, 2**24 + 1, format="int4"),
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
@pytest.mark.jax_only
def test_files_of_version_1_load_and_save(name, tmp_path):
    qw = kf.Quantized.load(SAMPLES / f"quantized-v1-{name}.npz")
    qw.save(path := str(tmp_path / "größe 1.weights"))
    for each in qw, kf.Quantized.load(path), pickle.loads(pickle.dumps(qw)), copy.copy(qw), copy.deepcopy(qw):
        assert jax.tree.structure(each) == jax.tree.structure(qw)
        np.testing.assert_array_equal(np.asarray(decoded(each)).astype("float64"), STORED[name])


@pytest.mark.jax_only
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


@pytest.mark.jax_only
def test_a_failed_save_leaves_the_old_file(tmp_path):
    path, old = tmp_path / "weights", (SAMPLES / "quantized-v1-int3.npz").read_bytes()
    path.write_bytes(old)
    qw = kf.Quantized.load(SAMPLES / "quantized-v1-nvfp4.npz")
    with pytest.raises(OSError, match="too large"), full_disk():
        qw.save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == old


@pytest.mark.jax_only
def test_traced_weights_cannot_be_saved(tmp_path):
    qw = kf.Quantized.load(SAMPLES / "quantized-v1-int3.npz")
    with pytest.raises(kf.ValidationError, match="outside jit"):
        jax.eval_shape(lambda qw: qw.save(tmp_path / "weights"), qw)
    assert not list(tmp_path.iterdir())


@pytest.mark.jax_only
def test_the_class_needs_no_jax_until_it_is_used():
    assert python("import sys, kernfold; kernfold.Quantized; print('jax' in sys.modules)") == "False"
