"""grouped_matmul."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from products_support import (
    check,
    dense_grouped,
    grouped_by_definition,
    make_mesh,
    on_each_backend,
    on_each_mesh,
    placed,
    with_gradients,
)
from support import assert_close, exact, normal, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")

SIZES = np.array([9, 0, 1, 8], "int32")
X, W, D_OUT = normal((22, 5), (4, 5, 3), (22, 3))
dense = functools.partial(dense_grouped, sizes=SIZES)
by_definition = functools.partial(grouped_by_definition, X, W, D_OUT)


def grouped(x, w, **keywords):
    return kf.grouped_matmul(x, w, SIZES, **keywords)


@functools.cache
def compiled(name):
    def both(x, w, sizes, offset, d_out):
        config = {"rows": 4} if name == "xla" else None
        call = functools.partial(kf.grouped_matmul, group_sizes=sizes, group_offset=offset, backend=name, config=config)
        out, pull = jax.vjp(call, x, w)
        return out, *pull(d_out)

    return quick_jit(both)


@on_each_backend
@settings(max_examples=150)
@given(
    st.lists(st.integers(-1, 9) | st.sampled_from([0, 22, 2**31 - 1, -(2**31)]), min_size=6, max_size=6),
    st.integers(0, 2) | st.sampled_from([-1, 3, 7, 2**31 - 1, -(2**31)]),
)
def test_any_traced_sizes_and_offset(name, sizes, offset):
    found = compiled(name)(X, W, np.array(sizes, "int32"), np.int32(offset), D_OUT)
    assert_close(found, by_definition(sizes, offset))


@on_each_backend
def test_nan_in_unused_rows_and_experts_reaches_nothing(name):
    sizes, x, w, d_out = [2, 5, 0, 1, 4, 3], X.copy(), W.copy(), D_OUT.copy()
    for array in x, d_out:
        array[:2] = array[12:] = np.nan
    w[1] = np.nan
    out, d_x, d_w = found = compiled(name)(x, w, np.array(sizes, "int32"), np.int32(1), d_out)
    assert_close(found, by_definition(sizes, 1))
    assert not any(np.asarray(array)[at].any() for array, at in ((out, slice(12, 22)), (d_x, slice(12, 22)), (d_w, 1)))


@on_each_backend
def test_transposed_w_in_bfloat16(name):
    x, w = X.astype(jnp.bfloat16), W.mT.astype(jnp.bfloat16)
    call = functools.partial(grouped, transpose_w=True, out_dtype="float32", backend=name)
    out, d_x, d_w = check(call, lambda x, w: dense(x, w.mT), x, w, dtype="bfloat16")
    assert (out.dtype, d_x.dtype, d_w.dtype) == ("float32", "bfloat16", "bfloat16")
    assert_close(out, exact(quick_jit(lambda x, w: dense(x, w.mT)), x, w))


@on_each_backend
def test_a_float32_cotangent_need_not_fit_float16(name):
    x, w = (X / 1000).astype("float16"), (W / 1000).astype("float16")
    pull = quick_jit(
        lambda *arrays: jax.vjp(functools.partial(grouped, out_dtype="float32", backend=name), *arrays)[1](D_OUT * 1e6)
    )
    assert_close(pull(x, w), grouped_by_definition(x, w, D_OUT * 1e6, SIZES, 0)[1:], "float16")


def test_the_gradient_of_w_sums_many_tiles_in_float32():
    x, w = np.ones((2000, 1), jnp.bfloat16), np.ones((1, 1, 1), jnp.bfloat16)
    gradient = jax.grad(lambda w: kf.grouped_matmul(x, w, [2000], config={"rows": 1}).sum())
    assert quick_jit(gradient)(w).item() == 2000


@pytest.mark.jax_only
def test_work_follows_the_rows_and_not_the_groups():
    rows, groups, width = 4096, 64, 256
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((rows, width), (groups, width, width))]

    def gradients(x, w, sizes):
        return jax.grad(lambda x, w: (kf.grouped_matmul(x, w, sizes) ** 2).sum(), (0, 1))(x, w)

    sizes = jax.ShapeDtypeStruct((groups,), "int32")
    tile = kf.explain(kf.grouped_matmul, *shapes, sizes).kernels[0].config["rows"]
    assert (rows // tile + groups) * tile <= 2 * rows
    # XLA counts the body of a loop once: three products of one tile, and the square.
    program = quick_jit(gradients).lower(*shapes, sizes).compile()
    assert program.cost_analysis()["flops"] < 4 * (2 * tile * width**2)
    assert program.memory_analysis().temp_size_in_bytes < 3 * rows * width * 4


def test_vmap_of_sizes_with_shared_weights():
    sizes, xs = np.array([SIZES, [0, 0, 0, 0], [1, 2, 3, 16]], "int32"), normal((3, *X.shape))
    call = jax.vmap(functools.partial(kf.grouped_matmul, config={"rows": 4}), (0, None, 0))
    check(
        lambda xs, w: call(xs, w, sizes), lambda xs, w: jnp.stack(list(map(dense_grouped, xs, [w] * 3, sizes))), xs, W
    )


@pytest.mark.slow
@pytest.mark.jax_only
def test_forward_mode_and_second_derivatives():
    def derivatives(product, x, w):
        def gradient(x, w):
            return jax.grad(lambda x, w: jnp.sin(product(x, w)).sum(), (0, 1))(x, w)

        reverse = jax.grad(lambda x, w: sum((each**2).sum() for each in gradient(x, w)), (0, 1))(x, w)
        of_forward = jax.grad(lambda *arrays: jnp.sin(jax.jvp(product, arrays, arrays)[1]).sum(), (0, 1))(x, w)
        return jax.jacfwd(product)(x, w), jax.jvp(gradient, (x, w), (x, w))[1], reverse, of_forward

    found = quick_jit(functools.partial(derivatives, grouped))(X, W)
    assert_close(found, exact(quick_jit(functools.partial(derivatives, dense)), X, W))


@pytest.mark.slow
def test_scan_and_remat():
    def layers(product, x, ws):
        return jax.lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(product(x, w)), None)), x, ws)[0]

    check(functools.partial(layers, grouped), functools.partial(layers, dense), X, normal((2, 4, 5, 5)))


@on_each_backend
@pytest.mark.jax_only
def test_experts_split_by_shard_map(name):
    def local(x, w):
        return jax.lax.psum(grouped(x, w, group_offset=2 * jax.lax.axis_index("a"), backend=name), "a")

    mesh = make_mesh(jax.sharding.AxisType.Auto)
    check(jax.shard_map(local, mesh=mesh, in_specs=(P(), P("a")), out_specs=P()), dense, X, W)


@pytest.mark.slow
@on_each_mesh
def test_sharded_arrays(kind):
    mesh = make_mesh(kind)
    x, w = placed(mesh, X, P("a")), placed(mesh, W, P("a", None, "b"))
    right = exact(quick_jit(with_gradients(dense)), X, W)
    assert_close(grouped(x, w), right[0])
    with jax.set_mesh(mesh):
        assert_close(quick_jit(with_gradients(grouped))(x, w), right)


@pytest.mark.parametrize(("m", "g", "k", "n"), [(0, 2, 3, 4), (5, 0, 3, 4), (5, 2, 0, 4), (5, 2, 3, 0)])
def test_empty_axes(m, g, k, n):
    out = quick_jit(lambda x, w: kf.grouped_matmul(x, w, [0] * g))(*normal((m, k), (g, k, n)))
    assert_close(out, np.zeros((m, n)))


def test_arguments_as_people_type_them():
    x, w = np.asfortranarray(X.astype("float64")), np.repeat(W, 2, 0)[::2]
    out = kf.grouped_matmul(x, w, SIZES.tolist(), group_offset=np.array([0]), out_dtype=np.float32, backend="XLA")
    assert isinstance(out, jax.Array)
    assert_close(out, by_definition(SIZES, 0)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_sizes": [9, -1, 1, 8]}, "holds -1"),
        ({"group_sizes": jnp.array([9, 9, 1, 8])}, "sums to 27, but x has 22 rows"),
        ({"group_sizes": np.array([2**32, 0, 0, 0])}, "sums to 4294967296"),
        ({"group_sizes": [9, 1]}, "a size for each of w's 4 groups"),
        ({"group_sizes": [9.0, 0.5, 1, 8]}, "integer values"),
        ({"group_offset": 1}, "Expected 0 to 0"),
        ({"group_offset": [0, 0]}, "one number"),
        ({"w": W.mT}, "These fit transpose_w=True"),
        ({"w": W[0]}, r"w \(G, K, N\)"),
        ({"x": X.astype("int8")}, "dtype int8"),
        ({"out_dtype": "int32"}, "out_dtype"),
        ({"config": {"rows": 0}}, "from 1 to"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.grouped_matmul(**{"x": X, "w": W, "group_sizes": SIZES} | changes)


def test_a_backend_that_lacks_the_operation_raises():
    with pytest.raises(kf.UnsupportedError, match="no grouped_matmul"):
        grouped(X, W, backend="opencl")
