"""A `PointIndex` means its points, and is sorted only once."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BACKENDS, Setup, assert_close, host, need, sqdist

import kernfold as kf
from kernfold._pairwise.backends.sorting import Sorter

N = 5000


def lattice(*shapes):
    """Points whose squared distances are exact, with many ties."""
    rng = np.random.default_rng(0)
    return [(rng.integers(0, 32, shape) / 32).astype("float32") for shape in shapes]


def dense(x, y):
    return sqdist(x.astype("float64"), y.astype("float64"))[..., 0]


def nearest(x, index):
    return kf.sqdist(kf.Vi(x), kf.Vj(index)).argkmin(5)


def right(x, y):
    return np.argsort(dense(x, y), axis=-1, kind="stable")[..., :5]


@pytest.fixture
def sorted_lengths(monkeypatch):
    """Prune every call, and record how many points each sort has."""
    found, sort = [], Sorter._sorted
    monkeypatch.setattr(Sorter, "_sorted", lambda *given: found.append(given[3][0][0].shape[-2]) or sort(*given))
    with kf.options(prune=True):
        yield found


@pytest.mark.slow
@pytest.mark.parametrize("backend", [pytest.param(b, marks=[pytest.mark.gpu] * (b == "cuda")) for b in BACKENDS])
def test_other_arrays_and_indices_keep_their_order(backend, sorted_lengths):
    x, y, b = lattice((30, 3), (N, 3), (N, 2))
    y[7] = np.nan
    index = kf.PointIndex(y)
    with kf.options(backend=backend):
        np.testing.assert_array_equal(nearest(x, index), right(x, y))
        d = kf.sqdist(kf.Vi(x), kf.Vj(index))
        assert_close(kf.Vj(b).sum(over="j", where=d < 0.05), (dense(x, y) < 0.05) @ b.astype("float64"))
        np.testing.assert_array_equal((d < 0.01).pairs()[:2], np.nonzero(dense(x, y) < 0.01))
    assert sorted_lengths.count(N) == 1


@pytest.mark.slow
def test_it_serves_either_axis_a_batch_ranges_and_part_of_its_width(sorted_lengths):
    x, y = lattice((30, 3), (2, N, 3))
    index = kf.PointIndex(y)
    np.testing.assert_array_equal(nearest(x, index), right(x, y))
    np.testing.assert_array_equal(kf.sqdist(kf.Vi(index), kf.Vj(x)).argkmin(5, over="i"), right(x, y))
    assert sorted_lengths.count(N) == 1
    np.testing.assert_array_equal(kf.sqdist(kf.Vi(x), kf.Vj(index)).argkmin(5, over="i"), right(y, x))
    flat = kf.sqdist(kf.Vi(x[:, 1:]), kf.Vj(index)[1:])
    np.testing.assert_array_equal(flat.argkmin(5), right(x[:, 1:], y[..., 1:]))
    ranges = kf.Ranges([[0, 30]], [1], [[0, 999]])
    np.testing.assert_array_equal(kf.sqdist(kf.Vi(x), kf.Vj(index)).argkmin(5, ranges=ranges), right(x, y[:, :999]))


@pytest.mark.parametrize(("kept", "asked"), [("float16", "float16"), ("float32", "float64"), ("int32", "float32")])
def test_other_dtypes(kept, asked, sorted_lengths):
    x, y = (32 * each for each in lattice((30, 3), (N, 3)))
    np.testing.assert_array_equal(nearest(x.astype(asked), kf.PointIndex(y.astype(kept))), right(x, y))


def test_it_is_a_snapshot_that_can_be_copied_and_named(sorted_lengths):
    x, y = lattice((30, 3), (N, 3))
    index, expected = kf.PointIndex(y), right(x, y)
    y[:] = 0
    for each in (index, pickle.loads(pickle.dumps(index)), copy.deepcopy(index), kf.PointIndex(index)):
        np.testing.assert_array_equal(nearest(x, each), expected)
    np.testing.assert_array_equal(
        kf.compile(kf.sqdist(kf.Vi("x", 3), kf.Vj("y", 3)).argkmin(5))(x=x, y=index), expected
    )


def test_a_few_queries_are_pruned_unasked():
    x, y = lattice((32, 3), (150_000, 3))
    with kf.options(backend="llvm"):
        assert kf.explain(nearest, x, kf.PointIndex(y)).kernels[0].pruning.startswith("pruned")
        assert kf.explain(nearest, x, y).kernels[0].pruning.startswith("none")


@pytest.mark.parametrize("backend", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_jax_it_is_a_pytree_and_a_constant(backend, sorted_lengths):
    x, y = lattice((2, 30, 3), (N, 3))

    def total(x, index):
        return kf.exp(-64 * kf.sqdist(kf.Vi(x), kf.Vj(index))).sum(over="j").sum()

    with Setup("jax", backend).entered():
        index = kf.PointIndex(jnp.asarray(y))
        np.testing.assert_array_equal(jax.jit(jax.vmap(nearest, (0, None)))(x, index), right(x, y))
        by_x, by_index = jax.jit(jax.grad(total, (0, 1), allow_int=True))(x[0], index)
        assert_close(by_x, (-128 * np.exp(-64 * dense(x[0], y))[..., None] * (x[0][:, None] - y)).sum(1), slack=4)
        assert not jax.tree.leaves(by_index)[0].any()
        assert sorted_lengths.count(N) == 1
        np.testing.assert_array_equal(jax.jit(lambda y: nearest(x[0], kf.PointIndex(y)))(y), right(x[0], y))


def test_on_a_mesh(sorted_lengths):
    x, y = lattice((30, 3), (N, 3))
    mesh = jax.make_mesh((2,), ("points",), devices=jax.devices("cpu")[:2], axis_types=(jax.sharding.AxisType.Auto,))
    queries, points = jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("points")))
    np.testing.assert_array_equal(jax.jit(nearest)(queries, kf.PointIndex(points)), right(x, y))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torch(is_compiled, sorted_lengths):
    need("torch")
    import torch

    x, y = lattice((30, 3), (N, 3))
    queries, points = (torch.tensor(each, requires_grad=True) for each in (x, y))

    def least(x, index):
        return kf.sqdist(kf.Vi(x), kf.Vj(index)).min(over="j")

    run = torch.compile(least, backend="aot_eager", fullgraph=True) if is_compiled else least
    run(queries, kf.PointIndex(points)).sum().backward()
    np.testing.assert_array_equal(host(queries.grad), 2 * (x - y[dense(x, y).argmin(1)]))
    assert points.grad is None
    assert sorted_lengths.count(N) == 1


@pytest.mark.slow
def test_it_is_an_input_of_an_exported_program():
    torch, (x, y) = pytest.importorskip("torch"), lattice((30, 3), (N, 3))

    class Search(torch.nn.Module):
        def forward(self, x, index):
            return nearest(x, index)

    queries = torch.tensor(x)
    program = torch.export.export(Search(), (queries, kf.PointIndex(torch.tensor(y)))).module()
    np.testing.assert_array_equal(program(queries, kf.PointIndex(torch.tensor(1 - y))), right(x, 1 - y))


def test_bad_uses_say_what_is_wrong():
    x, y = lattice((30, 3), (N, 3))
    index, (first, second) = kf.PointIndex(y), jax.devices("cpu")[:2]
    for call, message in (
        (lambda: nearest(x[:, :2], index), "widths 2 and 3"),
        (lambda: kf.Vj(index, 2), "The PointIndex given to Vj has width 3, but dim is 2"),
        (lambda: nearest(jax.device_put(x, first), kf.PointIndex(jax.device_put(y, second))), "different devices"),
        (lambda: nearest(jnp.asarray(x), index), "mixes JAX and NumPy"),
        (lambda: nearest(x, jax.tree.map(lambda array: array[:100], index)), "Build it again"),
        (lambda: kf.Param(index), "not a parameter"),
        (lambda: kf.PointIndex(np.float32(1)), "single number"),
        (lambda: kf.PointIndex(kf.Vj(y)), "Expected an array"),
    ):
        with pytest.raises(kf.ValidationError, match=message):
            call()
