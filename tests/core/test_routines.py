"""What every operation on JAX arrays shares: the choice of a backend, its report, and the float64 of `reference`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_close, need, normal

import kernfold as kf
from kernfold._core.dispatch import first_use, routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.jax.opaque import opaque
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.runtime import triton


def cancelling(x, y):
    """Both are 0 in float32."""

    def wide(x, y):
        product = (x.astype("float64") ** 2 * y + 1e9) - 1e9
        return product.astype(x.dtype), (product > 0).astype("int32")

    return opaque(wide, x, y, x64=True)[0]


def test_float64_holds_under_every_transformation():
    x, y = normal((6, 3), (3,))
    assert_close(cancelling(x, y), x**2 * y)
    assert_close(jax.jit(jax.vmap(cancelling, (0, None)))(x, y), x**2 * y)
    assert_close(jax.grad(lambda y: cancelling(x, y).sum())(y), (x**2).sum(0))
    assert_close(jax.hessian(lambda x: cancelling(x, y).sum())(x[0]), np.diag(2 * y))


def test_float64_on_a_mesh():
    x, y = normal((6, 3), (3,))
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        split = jax.device_put(x, P("rows"))
        for function in cancelling, jax.shard_map(cancelling, in_specs=(P("rows"), P()), out_specs=P("rows")):
            gradient = jax.jit(jax.grad(lambda y, x, f=function: f(x, y).sum()))
            assert_close(gradient(jnp.asarray(y), split), (x**2).sum(0))


def test_kernels_give_the_gradient_and_the_plain_twin_every_other_derivative():
    def plain(power, x):
        return jnp.sin(x) ** power

    def on_host(function, *arrays):
        like = jax.ShapeDtypeStruct(arrays[-1].shape, "float32")
        return jax.pure_callback(lambda *a: function(*map(np.asarray, a)), like, *arrays, vmap_method="sequential")

    def forward(power, x, saving):
        return on_host(lambda n, x: np.sin(x) ** int(n), power, x), on_host(np.cos, x) if saving else None

    def backward(power, x, cosine, out, cotangent):
        return on_host(lambda n, x, c, g: int(n) * np.sin(x) ** int(n - 1) * c * g, power, x, cosine, cotangent)

    def fast(x):
        return with_kernels(plain, forward, backward, jnp.int32(3), x).sum()

    x = normal((2, 4))
    assert "cos " not in str(jax.make_jaxpr(jax.grad(fast))(x))
    # Inside shard_map, kernels are wrapped in this.
    assert "cosine(" not in jax.jit(jax.grad(lambda x: opaque(fast, x, x64=False))).lower(x).compile().as_text()
    for transform in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))):
        assert_close(jax.vmap(transform(fast))(x), jax.vmap(transform(lambda x: plain(3, x).sum()))(x))


def _with_gradient(function):
    return jax.value_and_grad(lambda x: jnp.sin(function(x).astype("float32")).sum())


def _on_a_pool(x):
    return kf.linear_attention(x, x, x, initial_state=jnp.ones((2, 1, 16, 16)), state_indices=[1, 0], return_state=True)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (jax.vmap(_with_gradient(lambda x: kf.linear_attention(x, x, x))), (2, 20, 1, 16)),
        (_on_a_pool, (2, 1, 16)),
        (lambda x: kf.paged_attention(x[0], x, x, [[1], [0]], [2, 1]), (2, 2, 1, 16)),
        (_with_gradient(lambda x: kf.grouped_matmul(x[0], x, [9, 7])), (2, 16, 16)),
    ],
    ids=["gradient under vmap", "pool", "serving", "product"],
)
def test_kernels_give_way_in_an_export_and_on_another_platform(function, shape, monkeypatch):
    need("triton")
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    monkeypatch.setattr(triton, "compile_kernel", lambda *_: triton.Compiled("unrun", "sm_0", b"", "", 128, 0, 0, 0))
    x, jitted = jax.device_put(normal(shape) / 4, jax.devices("cpu")[0]), jax.jit(function)
    assert "kernfold_cuda" in jitted.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    exported = jax.export.export(jitted, platforms=["cuda", "cpu"])(x)
    assert "kernfold_cuda" not in exported.mlir_module() + jitted.lower(x).as_text()
    with kf.options(backend="reference"):
        expected = jitted(x)
    assert_close(exported.call(x), expected)
    with kf.options(backend="triton"), pytest.raises(ValueError, match="kernfold_cuda"):
        jax.export.export(jitted, platforms=["cuda"])(x)


def test_tiles_that_do_not_fit_an_untested_gpu_give_way_with_the_reason(monkeypatch, on_the_cpu):
    need("triton")
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (86, 82)))
    monkeypatch.setattr(first_use, "checked", lambda *_: None)
    monkeypatch.setattr(triton, "_compile", lambda *_: triton.Compiled("unrun", "sm_86", b"", "", 128, 100 << 10, 0, 0))
    x, w = map(jax.device_put, normal((15, 8), (1, 8, 8)))
    (report,) = kf.explain(kf.grouped_matmul, x, w, [15]).kernels
    assert report.backend == "xla" and "102400 bytes of shared memory" in report.passed_over["triton"]
    assert_close(kf.grouped_matmul(x, w, [15]), np.float64(x) @ np.float64(w[0]))
    with pytest.raises(kf.UnsupportedError, match="shared memory"):
        kf.grouped_matmul(x, w, [15], backend="triton")
