"""The derivatives of selections, which gather the chosen pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, columns, exact, normal, quick_on, rows, sqdist

import kernfold as kf
from kernfold._pairwise.backends import gathered
from kernfold._pairwise.frameworks.jax import JAX


def nearest(x, y, k=12):
    return (kf.sqdist(kf.Vi(x), kf.Vj(y)) + kf.index("i") * kf.Vj(y)[0] / 64).tanh().kmin(k)


def dense_nearest(x, y, k=12):
    i = jnp.arange(x.shape[-2])[:, None]
    return jnp.sort(jnp.tanh(sqdist(x, y)[..., 0] + i * columns(y)[..., 0] / 64))[..., :k]


def second(function):
    """Reverse mode over forward mode over reverse mode."""

    def changes(x, y):
        gradient = jax.grad(lambda x, y: (function(x, y) ** 2).sum(), (0, 1))
        return sum((each**2).sum() for each in jax.jvp(gradient, (x, y), (x + 1, y * y))[1])

    return jax.grad(changes, (0, 1))


@pytest.mark.parametrize("select", [nearest, lambda x, y: kf.norm(kf.Vi(x) - kf.Vj(y)).max(over="i")])
def test_no_derivative_visits_all_pairs(select):
    x, y = normal((100, 3), (200, 3))
    kernels = kf.explain(second(select), x, y).kernels
    assert len(kernels) > 4
    assert all(each.pruning.endswith("chosen pairs") for each in kernels if each.name == "sum")


@pytest.mark.slow
@quick_on("jax-xla", "torch-llvm")
@pytest.mark.parametrize("band", [100, 2**22])
def test_derivatives_with_batches_in_bands(autodiff, band, monkeypatch):
    monkeypatch.setattr(gathered, "_BAND_ON_CPU", band)
    monkeypatch.setattr(gathered, "_BAND_ELSEWHERE", band)
    x, y = normal((2, 1, 23 + band % 3, 3), (3, 70, 3))
    autodiff.check_derivatives(nearest, dense_nearest, x / 2, y / 2)


@quick_on("torch-llvm")
@pytest.mark.parametrize("width", [8, 37])
def test_wide_points_with_slices_and_norms(autodiff, width):
    def fused(x, y):
        xi, yj = kf.Vi(x), kf.Vj(y)
        return (xi.normalize().dot(yj.normalize()) + kf.norm(xi[1:] - yj[:-1]) + abs(xi - yj).max()).kmin(3)

    def dense(x, y):
        xi, yj = rows(x), columns(y)
        cosine = (xi * yj).sum(-1) / jnp.sqrt((xi**2).sum(-1) * (yj**2).sum(-1))
        return jnp.sort(cosine + jnp.linalg.norm(xi[..., 1:] - yj[..., :-1], axis=-1) + abs(xi - yj).max(-1))[..., :3]

    autodiff.check_derivatives(fused, dense, *normal((2, 150, width), (90, width)))


@pytest.mark.slow
def test_third_derivatives():
    x, y = normal((5, 2), (70, 2), dtype="float64")
    with jax.enable_x64(True):
        assert_close(jax.jit(second(nearest))(x, y), exact(jax.jit(second(dense_nearest)), x, y), "float64")


@quick_on("jax-xla")
@pytest.mark.slow
def test_components_that_choose_apart_and_missing_entries(autodiff):
    def fused(x, y):
        values = (kf.Vi(x) * kf.Vj(y)).kmax(3, over="i", where=kf.index("i") < kf.index("j"))
        return autodiff_where(values > -np.inf, values)

    def dense(x, y):
        products = jnp.where((jnp.arange(90)[:, None] < jnp.arange(7))[..., None], rows(x) * columns(y), -jnp.inf)
        values = -jnp.sort(-products.swapaxes(0, 1), 1)[:, :3]
        return jnp.where(values > -np.inf, values, 0)

    def autodiff_where(condition, values):
        return jnp.where(condition, values, 0) if autodiff.framework == "jax" else values.where(condition, 0)

    autodiff.check_derivatives(fused, dense, *normal((90, 2), (7, 2)))


@quick_on("jax-llvm")
@pytest.mark.parametrize("species", [3, 20])
@pytest.mark.slow
def test_a_table_that_the_chosen_pairs_look_up(autodiff, species):
    a, b = np.arange(6) % species, np.arange(900) % species

    def fused(x, y, table):
        scale = kf.lookup(table, kf.Vi(list(a)), kf.Vj(list(b)))
        return (kf.sqdist(kf.Vi(x), kf.Vj(y)) + scale).kmin(2)

    def dense(x, y, table):
        return jnp.sort(sqdist(x, y)[..., 0] + table[jnp.arange(6)[:, None] % species, jnp.arange(900) % species])[
            :, :2
        ]

    autodiff.check_derivatives(fused, dense, *normal((6, 2), (900, 2), (species, species)))


def test_many_rows_that_choose_one_column(autodiff):
    x, y = np.full((100_000, 1), 0.1, "float32"), np.arange(64, dtype="float32")[:, None]
    gradient = autodiff.func.grad(lambda y: kf.sqdist(kf.Vi(autodiff.array(x)), kf.Vj(y)).min(over="j").sum())
    assert_close(gradient(autodiff.array(y)), (y == 0) * -2e4)


def test_the_scatter_without_atomics():
    values, positions = normal((300, 2)), np.random.default_rng(0).integers(3, 9, 300) * 2
    values[0] = np.nan
    expected = np.zeros((20, 2))
    np.add.at(expected, positions, values)
    assert_close(jax.jit(lambda *both: JAX.sum_at(*both, 20, "cuda"))(values, positions), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("autodiff", [("jax", "cuda"), ("torch", "cuda")], indirect=True)
def test_gradients_have_the_same_bits_each_time(autodiff):
    x, y = autodiff.arrays(*normal((200_000, 3), (300, 3)))
    gradient = autodiff.func.grad(lambda y: nearest(x / 4, y / 4).sum())
    assert all((gradient(y) == gradient(y)).all() for _ in range(3))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.slow
def test_rows_and_columns_on_one_mesh_axis(kind):
    x, y = normal((8, 2), (160, 2))
    mesh = jax.make_mesh((2,), ("a",), (kind,), devices=jax.devices("cpu")[:2])
    expected = exact(jax.grad(lambda x, y: dense_nearest(x, y, 3).sum(), (0, 1)), x, y)
    with jax.set_mesh(mesh):
        split = jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("a")))
        assert_close(jax.jit(jax.grad(lambda x, y: nearest(x, y, 3).sum(), (0, 1)))(*split), expected)


@quick_on("torch-llvm")
@pytest.mark.slow
def test_wide_points_of_16_bits(autodiff):
    x, y = normal((5, 16), (300, 16), dtype="float16")
    expected = exact(jax.grad(lambda x, y: jnp.sort(sqdist(x, y)[..., 0])[:, :2].sum(), (0, 1)), x, y)
    gradient = autodiff.func.grad(lambda x, y: kf.sqdist(kf.Vi(x), kf.Vj(y)).kmin(2).sum(), (0, 1))
    assert_close(gradient(*autodiff.arrays(x, y)), expected, "float16")
