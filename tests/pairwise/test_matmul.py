import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Setup, assert_close, need, normal, python

import kernfold as kf

A, B = normal((37, 70), (70, 21))
SHAPES = [((2, 1, 5, 3), (4, 3, 6)), ((3,), (2, 3, 6)), ((2, 5, 3), (3,)), ((3,), (3,)), ((0, 3), (3, 6))]


def test_the_product_on_every_backend(anywhere):
    a, b = anywhere.arrays(A, B)
    assert kf.explain(kf.matmul, a, b).kernels[0].backend == anywhere.backend
    product = kf.matmul(a, b)
    assert (type(product), product.dtype) == (type(a), a.dtype)
    assert_close(product, A.astype("float64") @ B)


@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        (((2, 1, 137, 33), (3, 33, 210)), "float32", {}),
        pytest.param(((150, 64), (64, 40)), "float64", {"config": {"rows": 11, "tile": 1024}}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tiles_keep_to_their_own_rows_and_columns(name, shapes, dtype, options):
    need(name)
    a, b = normal(*shapes, dtype=dtype)
    a[..., 1, 0], b[..., 0, 2] = np.nan, np.inf
    b = np.asfortranarray(b) if options else b
    with kf.options(backend=name, **options):
        assert "kernfold_matmul" in kf.explain(kf.matmul, a, b).kernels[0].source
        assert_close(kf.matmul(a, b), a.astype("float64") @ b, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["opencl", "cuda"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_that_fills_the_gpu(name, dtype):
    need(name)
    a, b = normal((2049, 131), (131, 2303), dtype=dtype)
    assert_close(kf.matmul(a, b, backend=name), a.astype("float64") @ b, dtype)


def test_derivatives(autodiff):
    autodiff.check_derivatives(kf.matmul, jnp.matmul, A, B)


@pytest.mark.parametrize("name", [None, "llvm"])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_vectors_and_batches_are_numpys(shapes, name):
    a, b = normal(*shapes)
    assert_close(kf.matmul(a, b, backend=name), a.astype("float64") @ b)


@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
def test_the_default_keeps_the_kind_and_dtype(framework):
    need(framework)
    halves = A.astype("float16"), B.astype("float16")
    a, b = Setup(framework, None).arrays(*halves)
    product = kf.matmul(a, b)
    assert (type(product), product.dtype) == (type(a), a.dtype)
    assert_close(product, halves[0].astype("float64") @ halves[1], "float16")


@pytest.mark.parametrize("name", [None, "llvm"])
@pytest.mark.parametrize("framework", ["numpy", "jax", "torch"])
@pytest.mark.parametrize(("large", "dtype"), [(100, "int8"), (2**15 - 2, "int16"), (2**30, "int32"), (2**60, "int64")])
def test_integers_are_rounded_only_as_a_result(large, dtype, framework, name, on_the_cpu):
    need(framework)
    a, b = np.array([[large + 1, -large]], dtype), np.array([[min(large, 2**15 - 2) - 1, 1]] * 2, dtype)
    with jax.enable_x64(dtype == "int64"):
        product = kf.matmul(*Setup(framework, None).arrays(a, b), backend=name)
    assert "float" in str(product.dtype)
    assert product.tolist() == b[:1].tolist()


def test_a_long_product_of_traced_bytes_is_exact():
    a, b = np.repeat(np.int8([127, -127]), 4001), np.int8([127] * 8001 + [126])
    assert jax.jit(kf.matmul)(a, b) == 127


@pytest.mark.parametrize("name", [None, "llvm"])
def test_torch_compiles_it(name):
    need("torch")
    import torch

    product = torch.compile(lambda a, b: kf.matmul(a, b, backend=name), fullgraph=True, backend="eager")
    assert_close(product(torch.tensor(A), torch.tensor(B)), A.astype("float64") @ B)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_and_tf32_cost_no_accuracy(on_torch, coarse_products, compiled):
    import torch

    a, b = (array.requires_grad_() for array in on_torch.arrays(A, B))
    with kf.options(backend=None):
        product = (torch.compile(kf.matmul, fullgraph=True, backend="aot_eager") if compiled else kf.matmul)(a, b)
    cotangent = normal(product.shape, seed=1)
    product.backward(on_torch.array(cotangent))
    wide = A.astype("float64"), B.astype("float64")
    assert product.dtype == torch.float32
    assert_close([product, a.grad, b.grad], [wide[0] @ wide[1], cotangent @ wide[1].T, wide[0].T @ cotangent])


def test_the_default_precision_of_jax_costs_no_accuracy(on_jax):
    with kf.options(backend=None), jax.default_matmul_precision("bfloat16"):
        found = on_jax.pullback(kf.matmul, (A, B), A @ B)
    a, b, cotangent = (array.astype("float64") for array in (A, B, A @ B))
    assert_close(found, (a @ b, (cotangent @ b.T, a.T @ cotangent)))


@pytest.mark.gpu
def test_the_tf32_of_cupy_costs_no_accuracy():
    need("cupy")
    program = """
        import cupy, numpy as np, kernfold as kf
        a = np.random.default_rng(0).standard_normal((256, 256)).astype("float32")
        x, right = cupy.asarray(a), a.astype("float64") @ a
        print(abs(kf.matmul(x, x).get() - right).max() / abs(right).max())
    """
    assert float(python(program, CUPY_TF32="1")) < 2e-6


def test_bad_input_is_named():
    with pytest.raises(kf.ValidationError, match=r"a has shape \(37, 70\) and b has \(21, 70\)"):
        kf.matmul(A, B.T)
    with pytest.raises(kf.ValidationError, match="do not broadcast"):
        kf.matmul(np.stack([A] * 2), np.stack([B] * 3))
    with pytest.raises(kf.ValidationError, match="mixes"):
        kf.matmul(jnp.asarray(A), B)
    with pytest.raises(kf.UnsupportedError, match="real arrays"):
        kf.matmul(A * 1j, B)
