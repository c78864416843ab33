"""JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, normal, sqdist

import kernfold as kf

DATA = normal((20, 3), (30, 3), (30, 2))


def test_kernels_are_custom_calls_and_not_callbacks(on_jax):
    text = jax.jit(gaussian).lower(*on_jax.arrays(*DATA)).as_text()
    assert "callback" not in text
    assert ("@kernfold_c" in text) == (on_jax.backend != "xla")


def test_scan_remat_and_cond(on_jax):
    def loss(product):
        def body(x, y, b):
            def step(x, weight):
                moved = jax.lax.cond(
                    weight > 0, jax.checkpoint(lambda x: product(x, y, b * weight)), lambda x: x[:, :2], x
                )
                return x + 0.1 * moved[:, :1], None

            return jax.lax.scan(step, x, jnp.array([1, -1, 2], x.dtype))[0].sum()

        return jax.jit(jax.grad(body, (0, 1, 2)))

    assert_close(loss(gaussian)(*on_jax.arrays(*DATA)), exact(loss(dense_gaussian), *DATA))


def test_a_product_can_be_transposed(on_jax):
    x, y, b = on_jax.arrays(*DATA)
    cotangent = normal((20, 2))
    (found,) = jax.linear_transpose(lambda b: gaussian(x, y, b), b)(jnp.asarray(cotangent))
    assert_close(found, exact(dense_gaussian, DATA[1], DATA[0], cotangent))


def test_options_are_part_of_the_jit_cache_key():
    function, arrays = jax.jit(gaussian), jax.device_put(DATA, jax.devices("cpu")[0])
    texts = []
    for backend in ("llvm", "xla", "llvm"):
        with kf.options(backend=backend):
            texts.append(function.lower(*arrays).as_text())
    assert ["kernfold_cpu" in text for text in texts] == [True, False, True]


def test_a_profile_can_tell_a_reduction_by_its_scope():
    with kf.options(backend="xla"):
        assert "/kernfold_sum/" in jax.jit(gaussian).lower(*DATA).compile().as_text()


def test_options_hold_for_a_backward_pass_that_runs_after_their_block():
    def loss(x):
        with kf.options(backend="xla"):
            return gaussian(x, *DATA[1:]).sum()

    assert {kernel.backend for kernel in kf.explain(jax.grad(loss), jnp.asarray(DATA[0])).kernels} == {kf.Backend.XLA}


def test_numpy_arrays_are_constants_under_a_transformation(on_jax):
    assert_close(jax.jit(lambda x: gaussian(x, *DATA[1:]))(DATA[0]), exact(dense_gaussian, *DATA))


def test_a_traced_integer_stays_exact_beside_an_index(on_jax):
    count = jax.jit(lambda y, n: ((kf.index("j") + 2**24 < n) & (kf.Vj(y) == 0)).sum(over="j"))
    assert count(jnp.zeros(9), 2**24 + 5).item() == 5


def test_a_weak_number_does_not_promote(on_jax):
    x = jnp.ones((3, 2), "bfloat16")
    assert jax.jit(lambda s: (kf.sqdist(kf.Vi(x), kf.Vj(x)) / s).sum(over="j"))(0.5).dtype == "bfloat16"


def test_with_jit_disabled(on_jax):
    with jax.disable_jit():
        assert_close(gaussian(*on_jax.arrays(*DATA)), exact(dense_gaussian, *DATA))


def test_large_calls_use_the_threads_of_xla(on_jax):
    x, y = normal((3000, 3), (9000, 3))
    function = jax.jit(lambda x, y: kf.sqdist(kf.Vi(x), kf.Vj(y)).min(over="j"))
    results = [function(x, y) for _ in range(4)]
    assert_close(results[0][::50], sqdist(x[::50].astype("float64"), y).min(1))
    assert all((result == results[0]).all() for result in results)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_an_exported_program_stands_alone(platform):
    exported = jax.export.export(jax.jit(gaussian), platforms=[platform])(*DATA)
    assert "custom_call" not in exported.mlir_module()
    if platform == "cpu":
        assert_close(exported.call(*jax.device_put(DATA, jax.devices("cpu")[0])), exact(dense_gaussian, *DATA))


def test_xla_needs_memory_linear_in_the_sizes():
    def temporary_bytes(n):
        points = jax.ShapeDtypeStruct(
            (n, 3), "float32", sharding=jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
        )
        with kf.options(backend="xla"):
            gradient = jax.jit(jax.grad(lambda x, y, b: gaussian(x, y, b).sum(), (0, 1)))
            return gradient.lower(points, points, points).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10**6) < 200e6


def test_64_bits_that_jax_has_switched_off_are_refused():
    with kf.options(index_dtype="int64"), pytest.raises(kf.ValidationError, match="jax_enable_x64"):
        kf.Vj(jnp.zeros(3)).argmin(over="j")


def test_a_traced_number_is_no_constant():
    with pytest.raises(kf.ConstantConversionError):
        jax.jit(kf.constant)(1.0)
    assert (kf.Vi(np.ones(1)) * kf.constant(jnp.float32(3))).evaluate().item() == 3
