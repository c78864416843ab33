"""`kmin` and `kmax` for a large k, which select and sort."""

import tracemalloc

import jax
import numpy as np
import pytest
from support import assert_close, host, normal, sqdist

import kernfold as kf
from kernfold._pairwise.backends import long_lists
from kernfold._pairwise.frameworks.base import NUMPY

INF, NAN = np.inf, np.nan


def least(values, k):
    """By the definition, along the last axis."""
    values = np.concatenate([values, np.full((*values.shape[:-1], k), INF)], -1)
    order = np.lexsort((values, np.isnan(values) + 2 * (values == INF)))[..., :k]
    values = np.take_along_axis(values, order, -1)
    return values, np.where(values == INF, -1, order)


def awkward(rows, columns, dtype):
    """Rows of ties, of close values, of wide magnitudes, and of few numbers."""
    values = normal((4, rows, columns), dtype="float64")
    values = np.concatenate(
        [values[0].round(1), 1 + values[1] * 1e-5, values[2] * np.exp(values[3] * 15), values[3]]
    ).astype(dtype)
    values[-rows:] = np.random.default_rng(0).choice([NAN, -NAN, -INF, 0.0, -0.0, *[INF] * 200], (rows, columns))
    return values


@pytest.mark.parametrize(("dtype", "k"), [("float32", 700), ("float32", 5100), ("float64", 700)])
def test_ties_nan_and_missing_entries(backend, dtype, k):
    values = awkward(1, 5000, dtype)
    found = kf.Vj(values[..., None]).kmin_argkmin(k)
    np.testing.assert_array_equal(np.array(found)[:, :, 0], least(values, k))


@pytest.mark.parametrize("k", [20, 700])
def test_the_least_values_lie_in_the_least_groups(k):
    values = awkward(2, 5001, "float32")
    found, columns = long_lists._by_groups(NUMPY, values, k)
    np.testing.assert_array_equal((found, np.where(found == INF, -1, columns)), least(values, k))


@pytest.mark.parametrize("k", [20, 700, 3000])
def test_pytorch_selects_as_a_stable_sort_would(k):
    torch = pytest.importorskip("torch")
    from kernfold._pairwise.frameworks.torch_tensors import TENSORS

    values = awkward(2, 5001, "float32")
    found, columns = map(host, long_lists._by_groups(TENSORS, torch.from_numpy(values), k))
    np.testing.assert_array_equal((found, np.where(found == INF, -1, columns)), least(values, k))


@pytest.mark.slow
def test_bands_batches_components_and_masks(anywhere, monkeypatch):
    monkeypatch.setattr(long_lists, "_BAND_ON_CPU", 5000)
    monkeypatch.setattr(long_lists, "_BAND_ELSEWHERE", 5000)
    x, y = (np.round(each * 64) for each in normal((3, 1000, 2), (2, 1, 5, 2)))
    f = kf.Vi(anywhere.array(x)) * kf.Vj(anywhere.array(y))
    dense = x[..., None, :, :] * y[..., None, :]
    dense = np.where((np.arange(1000) > 200 * np.arange(5)[:, None])[..., None], dense, -INF)
    values, indices = (each.swapaxes(-1, -2) for each in least(-dense.swapaxes(-1, -2), 300))
    found = f.kmax_argkmax(300, over="i", where=kf.index("i") > 200 * kf.index("j"))
    np.testing.assert_array_equal(host(found), (-values, indices))


def test_integers(backend):
    times = 2**60 + np.random.default_rng(0).integers(-(2**40), 2**40, 2000)
    np.testing.assert_array_equal(kf.Vj(times).argkmin(900)[0], times.argsort()[:900])
    assert (-kf.index("j")).kmin(900, where=kf.Vj(times) > 0).tolist() == [list(range(-1999, -1099))]


def test_ranges(backend):
    x, y = (np.round(each * 64) for each in normal((3,), (9000,)))
    rows, columns = np.array([0, 0, 1]), (np.arange(9000) >= 8000) * 1
    found = (kf.Vi(x) * kf.Vj(y)).kmin_argkmin(1500, ranges=kf.ranges_from_labels(rows, columns, np.eye(2) > 0))
    np.testing.assert_array_equal(found, least(np.where(rows[:, None] == columns, x[:, None] * y, INF), 1500))


@pytest.mark.slow
def test_columns_on_several_devices_and_a_gradient():
    x, y = normal((2,), (4000,))
    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    split = jax.device_put(y, jax.NamedSharding(mesh, jax.P("a")))
    _, indices = least(x[:, None] * y, 1000)
    np.testing.assert_array_equal((kf.Vi(list(x)) * kf.Vj(split)).argkmin(1000), indices)
    gradient = jax.jit(jax.grad(lambda y: (kf.Vi(x) * kf.Vj(y)).kmin(1000).sum()))(split)
    assert_close(gradient, np.bincount(indices.ravel(), x.repeat(1000), 4000))


def test_a_corpus_of_16_bits_is_widened_in_bands(anywhere, monkeypatch):
    monkeypatch.setattr(long_lists, "_BAND_ON_CPU", 100_000)
    monkeypatch.setattr(long_lists, "_BAND_ELSEWHERE", 100_000)
    x, y = (each.round().astype("float16") for each in normal((2, 3, 64), (1001, 64)))
    f = kf.sqdist(kf.Vi(anywhere.array(x)), kf.Vj(anywhere.array(y)))
    found = f.kmin_argkmin(700, where=kf.index("j") > kf.index("i"))
    values = np.where(np.arange(1001) > np.arange(3)[:, None], sqdist(x.astype("float64"), y)[..., 0], INF)
    np.testing.assert_array_equal([host(each) for each in found], least(values, 700))


def test_a_long_list_takes_no_copy_of_its_corpus():
    f = kf.sqdist(kf.Vi(np.ones((1, 256), "float16")), kf.Vj(y := np.zeros((2**16, 256), "float16")))
    f.kmin(5000, backend="llvm")
    tracemalloc.start()
    f.kmin(5000, backend="llvm")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < y.nbytes / 4
