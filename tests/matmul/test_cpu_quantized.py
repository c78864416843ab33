"""The CPU's kernel for quantized weights, on each of its paths."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from products_support import FORMATS, grouped_by_definition
from support import assert_close, need, normal, quick_jit

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.runtime import cpu
from kernfold._matmul.dispatch import ops
from kernfold._matmul.problems import formats

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def avx2(monkeypatch):
    """A processor with AVX-512 runs these kernels too."""
    if "+avx2" not in cpu.host().features:
        pytest.skip("It needs AVX2.")
    processor = cpu.Processor(cpu.host().triple, "haswell", "+avx,+avx2,+f16c,+fma")
    monkeypatch.setattr(cpu, "host", lambda: processor)
    # What JAX has traced holds the kernels of one processor.
    routines._jitted.cache_clear()
    yield
    routines._jitted.cache_clear()


def weights(name, size, *shape, dtype="float32", index=None, scale=1.0):
    """Random codes, and what they stand for in float64. NumPy packs them, so that this compiles nothing."""
    rng, kind, (*batch, k, n) = np.random.default_rng(0), formats.FORMATS[name], shape
    values = np.array(getattr(kind.element, "values", kind.element) or range(2**kind.bits), "float64")
    codes = rng.choice(np.flatnonzero(np.isfinite(values)), shape).astype("uint8")
    by_group, zeros, whole = (*batch, -(-k // size), n), None, None
    if kind.scale == "float":
        factors = scales = np.float32(rng.normal(size=by_group) * scale)
    elif kind.scale == "e8m0":
        factors = 2.0 ** ((scales := rng.integers(124, 130, by_group, "uint8")) - 127.0)
    else:
        scales, whole = rng.integers(40, 70, by_group, "uint8"), np.full((*batch, 1, n), 0.3, "float32")
        factors = scales.view(jnp.float8_e4m3fn).astype("float64") * whole
    if kind.element is None:
        zeros = np.float32(rng.uniform(0, 2**kind.bits, by_group))
    groups = np.arange(k) // size if index is None else index
    w = (values[codes] - (0 if zeros is None else zeros[..., groups, :])) * factors[..., groups, :]
    if index is not None:
        return kf.Quantized.from_codes(codes, scales, zeros, format=name, group_index=index), w
    padded = np.pad(codes, [(0, 0)] * len(batch) + [(0, -k % kind.unit[0]), (0, 0)])
    bits = padded[..., None, :] >> np.arange(kind.bits, dtype="uint8")[:, None] & 1
    packed = np.packbits(bits.reshape(*batch, -1, n), -2, "little")
    return kf.Quantized(formats.Storage(kind, k, size, dtype), formats.Packed(packed, scales, zeros, whole)), w


def product(x, qw, **keywords):
    return quick_jit(functools.partial(kf.quantized_matmul, backend="llvm", **keywords))(x, qw)


def size_of(name):
    return formats.FORMATS[name].block or 32


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    (qw, w), x = weights(name, size_of(name), 528, 150), normal((1, 528))
    assert_close(product(x, qw), x @ w)


@pytest.mark.parametrize(("name", "rows"), [("nf4", 1), ("mxfp4", 7), ("fp8", 20)])
def test_with_avx2(avx2, name, rows):
    (qw, w), x = weights(name, 32, 528, 150), normal((rows, 528))
    assert_close(product(x, qw), x @ w)


@pytest.mark.parametrize(
    ("name", "size", "rows", "k", "n", "config"),
    [
        ("int4", 32, 3, 160, 70, None),
        ("int4", 32, 7, 16, 300, None),
        ("int4", 32, 50, 400, 200, {"rows": 24, "columns": 64, "splits": 3}),
        ("int5", 7, 2, 131, 65, {"rows": 1, "splits": 2}),
        ("int6", 20, 9, 300, 3, None),
    ],
)
def test_ragged_shapes_and_the_gradient(name, size, rows, k, n, config):
    (qw, w), (x, d_out) = weights(name, size, k, n), normal((rows, k), (rows, n))

    def both(x, qw, d_out):
        out, pull = jax.vjp(lambda x: kf.quantized_matmul(x, qw, backend="llvm", config=config), x)
        return out, *pull(d_out)

    assert_close(quick_jit(both)(x, qw, d_out), (x @ w, d_out @ w.T))


@pytest.mark.parametrize(("rows", "transpose_w"), [(6, False), (90, True)])
def test_experts(rows, transpose_w):
    qw, w = weights("mxfp4", 32, 4, 96, 72)
    w = w.mT if transpose_w else w

    @quick_jit
    def both(x, qw, sizes, offset, d_out):
        call = functools.partial(kf.grouped_matmul, group_offset=offset, transpose_w=transpose_w, backend="llvm")
        out, pull = jax.vjp(lambda x: call(x, qw, sizes), x)
        return out, *pull(d_out)

    for sizes, offset in ([1, rows // 2, 0, 1, rows // 6, 0], 1), ([0, 0, 0, 999, 5, 0], 0), ([1] * 6, 3):
        x, d_out = normal((rows, w.shape[1]), (rows, w.shape[2]))
        right = grouped_by_definition(x, w, d_out, sizes, offset)[:2]
        x[~right[0].any(1)] = d_out[~right[0].any(1)] = np.nan
        assert_close(both(x, qw, np.int32(sizes), np.int32(offset), d_out), right)


@pytest.mark.parametrize("name", ["int3", "int4"])
def test_act_order(name):
    (qw, w), x = weights(name, 32, 96, 70, index=np.random.default_rng(0).permutation(96) // 32), normal((2, 96))
    assert_close(product(x, qw), x @ w)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_wider_result_has_the_rounded_weights(dtype):
    qw = weights("int4", 32, 32, 70, dtype=dtype)[0]
    np.testing.assert_array_equal(
        product(np.eye(32, dtype="float32"), qw, config={"rows": 1, "splits": 1}), kf.dequantize(qw)
    )


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4"])
def test_every_code_and_every_scale(name):
    kind = formats.FORMATS[name]
    codes, scales = (each.reshape(1, -1).astype("uint8") for each in np.indices((2**kind.bits, 256)))
    qw = weights(name, kind.block, 2, 1)[0]
    whole = np.ones(codes.shape, "float32") if name == "nvfp4" else None
    qw = kf.Quantized(qw._storage._replace(rows=1), formats.Packed(codes, scales, None, whole))
    np.testing.assert_array_equal(product(np.ones((1, 1), "float32"), qw), quick_jit(kf.dequantize)(qw))


def test_scales_on_the_sums_leave_the_range_no_sooner_than_the_weights():
    for of_x, of_w in (2.0**125, 2.0**-110), (2.0**-124, 2.0**110):
        (qw, w), x = weights("fp8", 32, 64, 70, scale=of_w), np.float32(np.sign(normal((1, 64))) * of_x)
        assert_close(product(x, qw), x @ w)


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    (qw, _), x, results = weights("int4", 32, 1024, 2000), normal((1, 1024)), []
    for threads in "1", "9":
        monkeypatch.setenv("KERNFOLD_NUM_THREADS", threads)
        results.append(product(x, qw))
    np.testing.assert_array_equal(*results)


def test_it_is_the_default_and_leaves_the_rest_to_xla():
    qw, x = weights("int4", 32, 2, 32, 8)[0], normal((4, 32))

    def backend(w, **keywords):
        return (
            kf.explain(lambda x, w: kf.grouped_matmul(x, w, [1, 2], **keywords), jnp.asarray(x), w).kernels[0].backend
        )

    assert [backend(qw), backend(qw, config={"rows": 8}), backend(normal((2, 32, 8)))] == ["llvm", "xla", "xla"]
    exported = jax.export.export(jax.jit(lambda x, qw: kf.grouped_matmul(x, qw, [1, 2])))(x, qw)
    assert "custom_call" not in exported.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("operation", ["grouped_matmul", "quantized_matmul", "moe", "linear_cross_entropy"])
def test_it_passes_the_check_on_first_use(operation):
    op = ops.OPS[operation]
    assert op.probe.discrepancy(op, "llvm", Site()) is None


def test_from_pytorch_new_lengths_compile_nothing(monkeypatch):
    need("torch")
    import torch

    (qw, w), sources, program_of = weights("int4", 32, 160, 70), set(), cpu.program_of
    monkeypatch.setattr(cpu, "program_of", lambda source, names: sources.add(source) or program_of(source, names))
    for rows in 9, 30, 200:
        x, d_out = normal((rows, 160), (rows, 70))
        given = torch.tensor(x, requires_grad=True)
        out = kf.quantized_matmul(given, qw.to("cpu"))
        out.backward(torch.tensor(d_out))
        assert_close((out.detach().numpy(), given.grad.numpy()), (x @ w, d_out @ w.T))
    assert len(sources) == 2  # One is for the gradient.
