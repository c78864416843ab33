"""all_gather_matmul and reduce_scatter_matmul, on several CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import with_gradients
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from mesh_support import collectives, mesh_of
from products_support import assert_highest_precision
from support import assert_close, exact, normal, quick_jit

import kernfold as kf

both = pytest.mark.parametrize("operation", [kf.all_gather_matmul, kf.reduce_scatter_matmul])


def on_mesh(operation, mesh, axis_name="ring", rank=2, check_vma=True, **keywords):
    """A function of whole arrays, which equals x @ w."""
    rows, last = P(axis_name), P(*[None] * (rank - 1), axis_name)
    specs = ((rows, P(None, axis_name)), last) if operation is kf.all_gather_matmul else ((last, rows), rows)
    local = functools.partial(operation, axis_name=axis_name, **keywords)
    return jax.shard_map(local, mesh=mesh, in_specs=specs[0], out_specs=specs[1], check_vma=check_vma)


def check(function, x, w, transform=with_gradients, dense=jnp.matmul, slack=1):
    results = quick_jit(functools.partial(transform, function))(x, w)
    assert {each.dtype for each in jax.tree.leaves(results)} == {x.dtype}
    assert_close(results, exact(quick_jit(functools.partial(transform, dense)), x, w), x.dtype.name, slack)


@both
@pytest.mark.parametrize(("devices", "backend"), [(2, None), (3, None), (8, None), (3, "reference")])
def test_values_and_gradients(operation, devices, backend):
    check(on_mesh(operation, mesh_of(ring=devices), rank=3, backend=backend), *normal((24, 2, 48), (48, 24)))


@both
def test_two_axes_in_another_order_than_the_mesh_has_them(operation):
    check(on_mesh(operation, mesh_of(a=2, b=3), ("b", "a")), *normal((12, 6), (6, 18)))


@both
@pytest.mark.parametrize("backend", ["xla", "reference"])
def test_no_default_precision_rounds_the_factors(operation, backend):
    function = on_mesh(operation, mesh_of(ring=2), backend=backend)
    assert_highest_precision(functools.partial(with_gradients, function), *normal((4, 4), (4, 4)))


def test_bfloat16():
    check(on_mesh(kf.all_gather_matmul, mesh_of(ring=8)), *normal((64, 64), (64, 64), dtype=jnp.bfloat16), slack=2)


def test_an_explicit_axis_may_split_the_columns_of_w():
    mesh, (x, w) = mesh_of(AxisType.Explicit, ring=2, other=2), normal((4, 4), (4, 6))
    local = functools.partial(kf.all_gather_matmul, axis_name="ring")
    function = jax.shard_map(local, mesh=mesh, in_specs=(P("ring"), P()), out_specs=P("ring"), axis_names={"ring"})
    with jax.set_mesh(mesh):
        out = quick_jit(function)(jax.device_put(x, P("ring")), jax.device_put(w, P(None, "other")))
    assert_close(out, np.tile(x.astype("float64") @ w, (2, 1)))


def test_partial_sums_are_not_rounded_on_their_way():
    x = jnp.tile(jnp.array([256, 1, 1, 1, 1, 1, 1, -256], "bfloat16"), (8, 1))
    out = quick_jit(on_mesh(kf.reduce_scatter_matmul, mesh_of(ring=8)))(x, jnp.ones((8, 1), "bfloat16"))
    np.testing.assert_array_equal(out, np.full((8, 1), 6))


@both
def test_under_vmap_scan_remat_and_forward_mode(operation):
    def transformed(function, x, w):
        def layers(x, w):
            return jax.lax.scan(lambda x, _: (jnp.tanh(jax.checkpoint(function)(x, w)), None), x, length=2)[0]

        return with_gradients(jax.vmap(layers, (0, None)), x, w), jax.jvp(function, (x[0], w), (x[1], w.T))

    check(on_mesh(operation, mesh_of(ring=2)), *normal((2, 4, 6), (6, 6)), transformed)


def test_a_replicated_operand_gets_the_sum_of_its_gradients():
    def local(x, w):
        return kf.all_gather_matmul(x, w, axis_name="ring") + kf.reduce_scatter_matmul(x, w, axis_name="ring").sum()

    def dense(x, w):
        return jnp.concatenate([jnp.tile(x @ w, (3, 1)) + 3 * (row @ w).sum() for row in x])

    check(
        jax.shard_map(local, mesh=mesh_of(ring=3), in_specs=P(), out_specs=P("ring")),
        *normal((3, 4), (4, 5)),
        dense=dense,
    )


@both
def test_only_neighbours_exchange_blocks(operation):
    function = functools.partial(with_gradients, on_mesh(operation, mesh_of(ring=3)))
    assert collectives(quick_jit(function).lower(*normal((6, 6), (6, 6))).compile()) == {"collective-permute"}


@both
def test_integers_and_empty_arrays_outside_jit(operation):
    function, x = on_mesh(operation, mesh_of(ring=1)), np.arange(16, dtype="int32").reshape(4, 4)
    np.testing.assert_array_equal(function(x, x), x @ x, strict=True)
    np.testing.assert_array_equal(jax.jit(function)(x[:, :0], x[:0] / 2), np.zeros((4, 4), "float32"), strict=True)


@both
def test_explain(operation):
    (kernel,) = kf.explain(on_mesh(operation, mesh_of(ring=2)), *normal((4, 4), (4, 4))).kernels
    assert kernel.backend == kf.Backend.XLA and "named" in kernel.passed_over["pallas"]


@pytest.mark.parametrize(
    ("x", "w", "keywords", "error", "message"),
    [
        ((4, 5), (5, 2), {}, kf.ValidationError, "4 rows, which 3 devices cannot share"),
        ((3, 5), (4, 2), {}, kf.ValidationError, r"x is \(3, 5\) and w is \(4, 2\)"),
        ((3,), (3, 2), {}, kf.ValidationError, "Expected"),
        ((3, 5), (5, 2), {"axis_name": "other"}, kf.ValidationError, "axes mapped here are"),
        ((3, 5), (5, 2), {"axis_name": ("ring", "ring")}, kf.ValidationError, "distinct"),
        ((3, 5), (5, 2), {"backend": "triton"}, kf.UnsupportedError, "has no reduce_scatter_matmul"),
        ((3, 5), (5, 2), {"backend": "pallas"}, kf.UnsupportedError, "needs a TPU"),
    ],
)
def test_refusals(x, w, keywords, error, message):
    local = functools.partial(kf.reduce_scatter_matmul, **{"axis_name": "ring"} | keywords)
    with pytest.raises(error, match=message):
        jax.eval_shape(jax.shard_map(local, mesh=mesh_of(ring=3), in_specs=P(), out_specs=P("ring")), *normal(x, w))


def test_a_call_outside_shard_map_is_refused():
    with pytest.raises(kf.ValidationError, match=r"inside jax\.shard_map"):
        kf.all_gather_matmul(*normal((2, 2), (2, 2)), axis_name="ring")


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("operation", "sizes", "dtype"),
    [(kf.all_gather_matmul, {"ring": 3}, "float32"), (kf.reduce_scatter_matmul, {"other": 2, "ring": 2}, "bfloat16")],
)
def test_the_tpu_kernels_in_the_interpreter(operation, sizes, dtype):
    """The gradient of each runs the other's kernel."""
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call

    tiles = {"rows": 16, "columns": 128, "depth": 128}
    with kf.options(interpret=True):
        function = on_mesh(operation, mesh_of(**sizes), check_vma=False, backend="pallas", config=tiles)
        check(function, *normal((54, 264), (264, 132), dtype=jnp.dtype(dtype)))
    assert not interpret_pallas_call.races.races_found


def test_a_mesh_on_which_the_interpreter_could_hang_is_refused():
    function = on_mesh(kf.all_gather_matmul, mesh_of(ring=jax.device_count("cpu")), check_vma=False, backend="pallas")
    with kf.options(interpret=True), pytest.raises(kf.UnsupportedError, match="JAX_NUM_CPU_DEVICES"):
        jax.eval_shape(function, *normal((8, 8), (8, 8)))


def test_the_tpu_kernels_lower(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    chip = jax.sharding.AbstractDevice("TPU v5e", 1, "tpu")
    mesh = jax.sharding.AbstractMesh((8,), ("ring",), (AxisType.Auto,), abstract_device=chip)
    function = functools.partial(with_gradients, on_mesh(kf.all_gather_matmul, mesh, backend="pallas"))
    operand = jax.ShapeDtypeStruct((1024, 1024), "bfloat16", sharding=jax.sharding.NamedSharding(mesh, P()))
    exported = jax.export.export(jax.jit(function), platforms=["tpu"])(operand, operand)
    assert exported.mlir_module().count("tpu_custom_call") == 2
