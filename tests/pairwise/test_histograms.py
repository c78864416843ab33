"""Conformance: `histogram`, against NumPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, columns, host, normal, quick_on, sqdist

import kernfold as kf

INF, NAN = np.inf, np.nan


def by_rows(values, edges, weights=None):
    """A pair that is left out is NaN."""
    weights = np.ones(values.shape) if weights is None else np.broadcast_to(weights, values.shape).astype("float64")
    found = [
        np.histogram(row[~np.isnan(row)], np.asarray(edges, "float64"), weights=each[~np.isnan(row)])[0]
        for row, each in zip(*(a.reshape(-1, a.shape[-1]) for a in (values.astype("float64"), weights)), strict=True)
    ]
    return np.reshape(found, (*values.shape[:-1], -1))


@pytest.mark.slow
@pytest.mark.parametrize("bins", [1, 5, 21, 300])
def test_counts_and_weights(backend, bins):
    x, y, w, edges = normal((2, 19), (403,), (403,), (bins + 1,))
    f, dense, edges = kf.Vi(x[..., None]) - kf.Vj(y), x[..., None] - y, np.sort(edges)
    if backend.backend == "reference":
        dense = x[..., None].astype("float64") - y
    counts = f.histogram(edges)
    assert counts.dtype == "int64"
    np.testing.assert_array_equal(counts, by_rows(dense, edges))
    weighted = f.T.histogram(edges, over="i", weight=kf.Vi(w), where=kf.Vi(w) < 1)
    assert_close(weighted, by_rows(np.where(w < 1, dense, NAN), edges, w))


def test_values_on_the_edges(anywhere):
    """The edges are float64, so a value that rounding has moved off one belongs to the bin on its own side."""
    edges = [-INF, *np.arange(11) / 10, 1.0, 1.0, 1.1]
    values = np.array([*edges, NAN, INF, -0.0, 1.0999999], "float32")
    f = kf.Vj(anywhere.array(values))
    assert host(f.histogram(edges)).tolist() == by_rows(values[None], edges).tolist()
    own = np.array(edges, "float32")
    assert host(f.histogram(anywhere.array(own))).tolist() == by_rows(values[None], own).tolist()


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (1000, 1000.3), (1000, 1000.003), (0, 1e-35)])
@pytest.mark.slow
def test_values_beside_even_edges(backend, low, high):
    edges = np.linspace(low, high, 101)
    near = edges.astype("float32")
    values = np.concatenate([near, np.nextafter(near[1:], -INF), np.nextafter(near[1:], INF), [NAN, INF]], dtype="f")
    assert kf.Vj(values).histogram(edges).tolist() == by_rows(values[None], edges).tolist()


def test_integers_names_ranges_and_empty_axes(backend):
    x, y = np.arange(5), np.arange(90)
    f, edges = kf.Vi(x) + kf.Vj(y), np.arange(81)
    ranges = kf.ranges_from_labels(x // 3, y // 45, np.eye(2, dtype=bool))
    kept = np.where(x[:, None] // 3 == y // 45, x[:, None] + y, NAN)
    np.testing.assert_array_equal(f.histogram(edges, ranges=ranges), by_rows(kept, edges))
    named = kf.compile((kf.Vi("x") + kf.Vj("y")).histogram([0, 50, 60]))
    np.testing.assert_array_equal(named(x=x, y=y), by_rows(x[:, None] + y, [0, 50, 60]))
    assert named(x=x, y=y[:0]).tolist() == [[0, 0]] * 5


@pytest.mark.parametrize("start", [2**24 - 40, 1_700_000_000_123_456_789])
def test_large_integers_are_not_rounded(backend, start):
    x, y, edges = start + np.arange(3), np.arange(50), start + np.arange(1, 41, 2)
    f = kf.Vi(x) + kf.Vj(y)
    for each in edges, start + np.array([-INF, 2.5, 40.5]) if start < 2**53 else edges[::9]:
        np.testing.assert_array_equal(f.histogram(each), [np.histogram(row, each)[0] for row in x[:, None] + y])


def test_integers_beyond_int64_reach_an_infinite_edge(backend):
    f = kf.Vi(np.array([2**40, -(2**40), 1])) * kf.Vj(np.array([2**40, 2**40 - 1]))
    assert f.histogram([-INF, 0, 2**40, INF]).tolist() == [[0, 0, 2], [2, 0, 0], [0, 1, 1]]


def test_a_long_sum_of_weights_loses_no_digits():
    found = kf.Vj(np.zeros(10**6, "float32")).histogram(np.arange(100), weight=0.1)
    assert_close(found, 1e5 * np.eye(1, 99))


@pytest.mark.slow
@quick_on("jax-llvm", "torch-llvm")
@pytest.mark.parametrize("bins", [3, 100])
def test_weights_have_derivatives(autodiff, bins):
    edges = np.linspace(0, 6, bins + 1)

    def fused(x, y, w):
        squares = kf.sqdist(kf.Vi(x), kf.Vj(y))
        return squares.histogram(edges, weight=kf.exp(-squares) * kf.Vj(w))

    def dense(x, y, w):
        squares = sqdist(x, y)
        return (((edges[:-1] <= squares) & (squares < edges[1:])) * jnp.exp(-squares) * columns(w)).sum(-2)

    autodiff.check_derivatives(fused, dense, *normal((9, 2), (40, 2), (40, 1)))


def test_many_bins_add_few_operations():
    """Only a formula of few operations for each pair is pruned."""
    x, w = normal((5000, 3), (5000,))
    f, edges = kf.sqdist(kf.Vi(x), kf.Vj(x)), np.arange(10_000) ** 2
    gradient = jax.value_and_grad(lambda w: (f.histogram(edges, weight=kf.Vj(w)) ** 2).sum())
    with kf.options(prune=True):
        assert [each.pruning for each in kf.explain(gradient, w).kernels] == ["always"] * 2


@pytest.mark.parametrize("bins", [4, 100])
def test_pruning_changes_no_count(bins):
    x, y, w = normal((70, 2), (3000, 2), (3000,))
    x, y = (np.round(each * 64) / 64 for each in (x, y))
    f, dense, edges = kf.sqdist(kf.Vi(x), kf.Vj(y)), sqdist(x, y)[..., 0], np.linspace(0, 0.25, bins + 1)
    with kf.options(prune=True):
        np.testing.assert_array_equal(f.histogram(edges), by_rows(dense, edges))
        assert_close(f.histogram(edges, weight=kf.Vj(w)), by_rows(dense, edges, w))


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([0, 2, 1], r"not sorted: edges\[1\] is 2 and edges\[2\] is 1\."),
        (jnp.array([0, NAN]), "not sorted"),
        (10, "np.linspace"),
        ([1.0], "at least two"),
        (np.zeros((2, 3)), "along one axis"),
        (kf.Param([0.0, 1.0]), "Formula for its edges"),
    ],
)
def test_bad_edges(edges, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.Vj(jnp.zeros(3)).histogram(edges)


def test_wide_formulas_are_refused():
    wide = kf.Vj(np.zeros((3, 2)))
    for call in lambda: wide.histogram([0, 1, 2]), lambda: wide[0].histogram([0, 1, 2], weight=wide):
        with pytest.raises(kf.ValidationError, match="of width 1"):
            call()


def test_traced_edges_that_are_not_sorted_spoil_the_result():
    def both(edges):
        return kf.Vj(jnp.arange(3.0)).histogram(edges), kf.Vj(jnp.arange(3.0)).histogram(edges, weight=2)

    counts, sums = jax.jit(jax.vmap(both))(jnp.array([[0.0, 1, 2], [0, 2, 1]]))
    assert counts.tolist() == [[[1, 2]], [[-(2**31)] * 2]]
    np.testing.assert_array_equal(sums, [[[2, 4]], [[NAN, NAN]]])


@pytest.mark.parametrize("kind", [list, np.array])
@pytest.mark.slow
def test_under_torch_compile(kind):
    torch, edges = pytest.importorskip("torch"), kind([0.0, 0.7, 2.0])
    compiled = torch.compile(lambda y: kf.Vj(y).histogram(edges), backend="aot_eager", fullgraph=True)
    assert compiled(torch.tensor([0.7, 1.0, 2.0, 3.0])).tolist() == [[1, 2]]
    stamps = torch.compile(lambda y: kf.Vj(y).histogram(kind([2**40, 2**40 + 1, 2**40 + 2])), backend="eager")
    assert stamps(2**40 + torch.arange(4)).tolist() == [[1, 2]]
