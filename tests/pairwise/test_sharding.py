"""Sharded arrays and shard_map, on several CPU devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, dense_gaussian, exact, gaussian, normal, sqdist

import kernfold as kf

X, Y, B = normal((2, 12, 3), (2, 18, 3), (2, 18, 2))
# The specs of x, and of y and b, on a mesh of 2 by 3.
SPLITS = {
    "batch and rows": (P("a", "b"), P("a")),
    "columns": (P(), P(None, ("a", "b"))),
    "rows and columns": (P(None, "a"), P(None, "b")),
    "ring": (P("a", "b"), P("a", "b")),
    "ring and columns": (P(None, "b"), P(None, ("a", "b"))),
    "ring over two axes": (P(None, ("b", "a")), P(None, ("b", "a"))),
}


def make_mesh(kind):
    return jax.make_mesh((2, 3), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu")[:6])


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh(request.param)


def placed(mesh, split, arrays=(X, Y, B)):
    specs = (SPLITS[split][0], SPLITS[split][1], SPLITS[split][1])
    return [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=False)]


def collectives(function, *arrays):
    text = jax.jit(function).lower(*arrays).compile().as_text()
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", text))


def everything(x, y, b):
    f, apart = kf.sqdist(kf.Vi(x), kf.Vj(y)), kf.index("i") != kf.index("j")
    return kf.exp(-f) @ b, (-f).logsumexp(where=apart), *kf.floor(f).min_argmin(), *kf.floor(f).kmin_argkmin(7)


@pytest.mark.parametrize("split", SPLITS)
def test_reductions_of_sharded_arrays(mesh, split):
    dense = sqdist(X.astype("float64"), Y)
    floors, apart = np.floor(dense), ~np.eye(12, 18, dtype=bool)[..., None]
    expected = [
        exact(dense_gaussian, X, Y, B),
        np.log((np.exp(-dense) * apart).sum(-2)),
        floors.min(-2),
        floors.argmin(-2),
    ]
    expected += [np.sort(floors[..., 0])[..., :7], floors[..., 0].argsort(stable=True)[..., :7]]
    arrays = placed(mesh, split)
    results = jax.jit(everything)(*arrays)
    assert_close(results, expected)
    assert results[0].sharding.is_equivalent_to(arrays[0].sharding, 3)
    allowed = {"collective-permute"} if "ring" in split else set()
    assert collectives(everything, *arrays) == allowed | ({"all-reduce"} if "columns" in split else set())


@pytest.mark.parametrize("split", ["batch and rows", "columns", "ring"])
@pytest.mark.parametrize("backend", ["llvm", "xla"])
def test_gradients_of_sharded_arrays(mesh, split, backend):
    def fused(x, y, b, s):
        f = kf.sqdist(kf.Vi(x), kf.Vj(y)) * s
        return ((-f).sumsoftmaxweight(kf.Vj(b)) ** 2).sum() + f.min(over="i").sum()

    def dense(x, y, b, s):
        f = sqdist(x, y)[..., 0] * s
        return ((jax.nn.softmax(-f) @ b) ** 2).sum() + f.min(-2).sum()

    arrays, gradient = [*placed(mesh, split), 0.7], jax.grad(fused, (0, 1, 2, 3))
    with kf.options(backend=backend), jax.set_mesh(mesh):
        found = jax.jit(gradient)(*arrays)
        assert "all-gather" not in collectives(gradient, *arrays)
    assert_close(found, exact(jax.jit(jax.grad(dense, (0, 1, 2, 3))), X, Y, B, 0.7))


def test_one_cloud_on_both_axes(mesh):
    x = jax.device_put(X[0], NamedSharding(mesh, P(("a", "b"))))
    assert_close(gaussian(x, x, x), exact(dense_gaussian, X[0], X[0], X[0]))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.grad(lambda x: gaussian(x, x, x).sum()))(x)
    assert_close(found, exact(jax.jit(jax.grad(lambda x: dense_gaussian(x, x, x).sum())), X[0]))


@pytest.mark.parametrize("split", ["rows and columns", "ring"])
def test_a_sharded_matrix_and_its_gradient(mesh, split):
    def loss(x, y):
        return ((kf.sqdist(kf.Vi(x), kf.Vj(y)) * (kf.index("i") + kf.index("j"))).evaluate() ** 2).sum()

    def dense(x, y):
        return ((sqdist(x, y)[..., 0] * (jnp.arange(12)[:, None] + jnp.arange(18))) ** 2).sum()

    with jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(loss, (0, 1)))(*placed(mesh, split, (X, Y)))
    assert_close(found, exact(jax.jit(jax.value_and_grad(dense, (0, 1))), X, Y))


def test_the_reference_takes_sharded_arrays(mesh):
    with kf.options(backend="reference"):
        assert_close(jax.jit(gaussian)(*placed(mesh, "ring")), exact(dense_gaussian, X, Y, B))


def test_vmap_over_a_sharded_axis(mesh):
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.vmap(gaussian))(*placed(mesh, "ring")), exact(dense_gaussian, X, Y, B))


def test_lengths_that_the_mesh_does_not_divide():
    mesh = make_mesh(AxisType.Auto)

    def cut(x, y, b):
        y, b = (jax.lax.with_sharding_constraint(array[:, :17], NamedSharding(mesh, P(None, "b"))) for array in (y, b))
        return gaussian(x[:, :11], y, b)

    assert_close(jax.jit(cut)(*placed(mesh, "ring")), exact(dense_gaussian, X[:, :11], Y[:, :17], B[:, :17]))


@pytest.mark.parametrize("backend", ["llvm", "xla", "reference"])
def test_shard_map_with_a_replicated_operand(mesh, backend):
    mapped = jax.shard_map(gaussian, mesh=mesh, in_specs=(P("a", "b"), P("a"), P("a")), out_specs=P("a", "b"))
    with kf.options(backend=backend), jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(lambda *a: (mapped(*a) ** 2).sum(), (0, 1, 2)))(
            *placed(mesh, "batch and rows")
        )
    assert_close(
        found, exact(jax.jit(jax.value_and_grad(lambda *a: (dense_gaussian(*a) ** 2).sum(), (0, 1, 2))), X, Y, B)
    )


def test_shard_map_over_some_axes(mesh):
    mapped = jax.shard_map(gaussian, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    with jax.set_mesh(mesh):
        assert_close(jax.jit(mapped)(*placed(mesh, "ring")), exact(dense_gaussian, X, Y, B))


def test_arrays_on_different_devices_are_refused():
    x, y = (jax.device_put(X, device) for device in jax.devices("cpu")[:2])
    with pytest.raises(kf.ValidationError, match="different devices"):
        kf.sqdist(kf.Vi(x), kf.Vj(y)).sum(over="j")
