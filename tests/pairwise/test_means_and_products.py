"""Conformance: `mean` and `prod`, and their derivatives."""

import itertools

import jax
import numpy as np
import pytest
from support import assert_close, columns, host, normal, rows

import kernfold as kf

INF, NAN = np.inf, np.nan


def factors(y):
    return kf.Vj(y).prod(over="j").sum()


def by_definition(values, order):
    """The derivative in distinct factors is the product of the others."""
    found = np.zeros((len(values),) * order)
    for chosen in itertools.permutations(range(len(values)), order):
        found[chosen] = np.delete(np.asarray(values, "float64"), chosen).prod()
    return found


@pytest.mark.slow
def test_means_and_products(backend):
    x, y = normal((2, 9, 3), (301, 3))
    f, dense = 1 + kf.Vi(x) * kf.Vj(y) / 8, 1 + rows(x.astype("float64")) * columns(y) / 8
    assert_close([f.mean("j"), f.prod("j")], [dense.mean(-2), dense.prod(-2)])
    keep, kept = kf.Vi(x)[0] > kf.Vj(y)[0] - 9 * (kf.index("i") == 0), rows(x[..., :1]) > columns(y[:, :1])
    kept[:, 0] = True
    assert_close(f.mean("i", where=keep), dense.mean(-3, where=kept))
    assert_close(f.prod("i", where=keep), dense.prod(-3, where=kept))


def test_means_and_products_of_components_conditions_and_complex_numbers():
    x, y = normal((4, 3), (5, 3), dtype="float64")
    f, dense = kf.Vi(x) - kf.Vj(y), rows(x) - columns(y)
    assert_close(kf.cat(f.mean(), f.prod()).evaluate(), np.stack([dense.mean(-1), dense.prod(-1)], -1))
    assert_close([(f > 0).mean("j"), (f > 0).prod("j")], [(dense > 0).mean(1), (dense > 0).prod(1) * 1.0])
    np.testing.assert_allclose(kf.exp(1j * f).mean("j"), np.exp(1j * dense).mean(1))
    assert kf.Vj(np.array([2**60, 3, -(2**60)])).mean("j").tolist() == [[1.0]]
    assert kf.Vj(np.full(100, 1000, "float16")).mean("j").tolist() == [[1000.0]]


@pytest.mark.slow
def test_rows_with_no_pair(anywhere):
    x, y, none = anywhere.arrays(np.ones(2, "float32"), np.array([2, 4, NAN], "float32"), np.ones(0, "float32"))
    empty, f = kf.Vi(x) * kf.Vj(none), kf.Vi(x) * kf.Vj(y)
    assert_close([empty.mean("j"), empty.prod("j")], [np.full((2, 1), NAN), np.ones((2, 1))])
    ranges = kf.ranges_from_labels(np.array([0, 1]), np.array([0, 0, 2]), np.eye(3, dtype=bool))
    assert_close(
        [f.mean("j", ranges=ranges), f.prod("j", ranges=ranges)], [np.array([[3], [NAN]]), np.array([[8], [1]])]
    )


@pytest.mark.parametrize(("dtype", "large"), [("float32", 2.0**120), ("float64", 2.0**1000)])
def test_a_product_leaves_the_range_only_if_its_result_does(backend, dtype, large):
    up, down = [large] * 200, [1 / large] * 200
    cases = [
        ([*up, 3, *down], 3),
        ([*down, -large, *up], -large),
        ([*up, 1 / large, *down], 1 / large),
        ([*up, 2, *up], INF),
        ([*down, 2, *down], 0),
        ([*up, 0, *up], 0),
        ([*up, INF, *down], INF),
        ([*up[1:], 0, INF, *down], NAN),
        ([*up[1:], 0, NAN, *down], NAN),
    ]
    values, expected = zip(*cases, strict=True)
    np.testing.assert_array_equal(kf.Vj(np.array(values, dtype)[..., None]).prod("j").ravel(), expected)


def test_gradients_where_factors_are_zero_or_the_product_is_out_of_range(autodiff):
    cases = [[2, 3, -4, 5], [2, 0, -4, 5], [0, 3, 0, 5], [1e-30, 1e-30, 2, 1], [1e30, 1e30, 0, 1e-30]]
    values = np.array(cases, "float32")
    found = autodiff.func.grad(factors)(autodiff.array(values[..., None]))
    with np.errstate(over="ignore"):
        expected = np.array([by_definition(each, 1) for each in values]).astype("float32")
    np.testing.assert_allclose(host(found)[..., 0], expected, 1e-6)


@pytest.mark.slow
def test_higher_derivatives_where_factors_are_zero():
    second = jax.jit(jax.hessian(factors))
    third = jax.jit(jax.jacfwd(second))
    for values in [2, 3, -4, 5], [2, 0, -4, 5], [0, 3, 0, 5], [0, 0, 0, 5], [0, 0, 0, 0]:
        y = np.array(values, "float32")
        assert_close([second(y), third(y)], [by_definition(y, 2), by_definition(y, 3)])


@pytest.mark.slow
def test_a_product_skips_factors_of_one():
    x, y = normal((70, 2), (3000, 2))
    dense = ((rows(x.astype("float64")) - columns(y)) ** 2).sum(-1, keepdims=True)
    with kf.options(prune=True):
        found = (1 - (kf.Param([0.05, 0.1]) - kf.sqdist(kf.Vi(x), kf.Vj(y))).relu()).prod("j")
    assert_close(found, (1 - (np.array([0.05, 0.1]) - dense).clip(0)).prod(1))
