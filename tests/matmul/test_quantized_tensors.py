"""`Quantized` in PyTorch's tensors. Its values are checked by the conformance suites."""

import copy
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from products_support import FORMATS
from support import assert_close, normal, python, quick_jit

import kernfold as kf

torch = pytest.importorskip("torch")

from torch_support import array_of, tensor_of  # noqa: E402

pytestmark = pytest.mark.usefixtures("on_the_cpu")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
W, X = normal((2, 96, 40), (3, 96))
SAMPLE = Path(__file__).parents[1] / "samples" / "quantized-v1-int3.npz"


def saved(qw, folder):
    qw.save(folder / "weights")
    return (folder / "weights").read_bytes()


@on_each_device
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in ("int3", "nvfp4"))) for name in FORMATS]
)
def test_either_framework_writes_the_same_file(name, device, tmp_path):
    ours, theirs = kf.quantize(tensor_of(W, device), name, 16), kf.quantize(W, name, 16)
    assert (ours.shape, ours.nbytes, ours.dtype, str(ours.device)) == (W.shape, theirs.nbytes, torch.float32, device)
    assert saved(ours, tmp_path) == saved(theirs, tmp_path) == saved(theirs.to(device), tmp_path)
    loaded = kf.Quantized.load(tmp_path / "weights")
    np.testing.assert_array_equal(array_of(kf.dequantize(loaded.to(device))), kf.dequantize(loaded))


@on_each_device
@pytest.mark.parametrize(("g_idx", "scale"), [(np.arange(64) // 32, 1), (np.arange(64) % 2, 2**14)])
def test_a_loader_makes_the_same_choices(g_idx, scale, device, tmp_path):
    rng = np.random.default_rng(0)
    qweight, qzeros = (rng.integers(-(2**31), 2**31, shape, "int32") for shape in ((8, 16), (2, 2)))
    arrays = qweight, qzeros, (scale * rng.random((2, 16))).astype("float16"), g_idx
    ours = kf.Quantized.from_gptq(*(tensor_of(each, device) for each in arrays), dtype=torch.float16)
    assert saved(ours, tmp_path) == saved(kf.Quantized.from_gptq(*arrays, dtype="float16"), tmp_path)
    ours.save(tmp_path / "ours")
    loaded = kf.Quantized.load(tmp_path / "ours").to(device)
    assert [each is None or each.tolist() for each in loaded._arrays] == [
        each is None or each.tolist() for each in ours._arrays
    ]


@on_each_device
def test_gradients_reach_the_scales_and_zeros(device):
    codes, (scales, zeros) = np.random.default_rng(0).integers(0, 16, (96, 5)), normal((3, 5), (3, 5))

    def gradients(product, dtype):
        leaves = [tensor_of(each.astype(dtype), device).requires_grad_() for each in (X, scales, zeros)]
        return list(map(array_of, torch.autograd.grad(product(tensor_of(codes, device), *leaves).sin().sum(), leaves)))

    def dense(codes, x, scales, zeros):
        return x @ ((codes - zeros.repeat_interleave(32, 0)) * scales.repeat_interleave(32, 0)) / 100

    def ours(codes, x, *parts):
        return x @ kf.Quantized.from_codes(codes, *parts, format="int4", group_size=32).to(device) / 100

    assert_close(gradients(ours, "float32"), gradients(dense, "float64"))


def test_a_gradient_through_quantize_is_refused_when_it_is_asked_for():
    out = kf.dequantize(kf.quantize(tensor_of(W).requires_grad_(), "int4"))
    with pytest.raises(kf.UnsupportedError, match="detach"):
        out.sum().backward()


def test_weights_can_be_copied_and_pickled():
    x, qw = tensor_of(X), kf.quantize(tensor_of(W[0]), "nf4", 32)
    for same in (copy.deepcopy(qw), pickle.loads(pickle.dumps(qw))):
        assert torch.equal(x @ same, x @ qw)


def test_loaded_weights_become_jax_arrays_even_under_jit():
    qw = kf.Quantized.load(SAMPLE)
    first = quick_jit(lambda: kf.dequantize(qw))()
    assert all(isinstance(each, jax.Array) for each in jax.tree.leaves(qw))
    np.testing.assert_array_equal(first, kf.dequantize(qw))


@pytest.mark.slow
def test_loading_for_pytorch_starts_no_backend_of_jax():
    program = "import jax, kernfold as kf; jax.config.update('jax_platforms', 'none'); "
    program += f"print(kf.Quantized.load({str(SAMPLE)!r}).to('cpu').device)"
    assert python(program).strip() == "cpu"


def test_bad_input():
    qw, codes = kf.quantize(tensor_of(W[0]), "int4"), torch.full((4, 2), 16)
    for message, call in {
        "Expected one of PyTorch's": lambda: qw.to(torch.float16),
        "qw is a NumPy array": lambda: tensor_of(X) @ kf.Quantized.load(SAMPLE),
        "x is a NumPy array": lambda: X @ qw,
        "from 0 to 15": lambda: kf.Quantized.from_codes(codes, torch.ones(1, 2), 8, format="int4"),
        "scales holds NaN": lambda: kf.Quantized.from_codes(codes - 1, torch.ones(1, 2) / 0, 8, format="int4"),
    }.items():
        with pytest.raises(kf.ValidationError, match=message):
            call()
