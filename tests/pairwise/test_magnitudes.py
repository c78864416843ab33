"""No rewrite leaves the range that the formula as written stays in. The oracle is that formula, in Python's floats."""

import math

import jax
import numpy as np
import pytest
from support import host

import kernfold as kf

# A formula of a row x, a column y and a number s, and those values as powers of a number near the end of the range.
CASES = {
    "row factors overflow": (lambda m, x, y, s: x * y * x, 0.7, -0.8, 0),
    "row factors underflow": (lambda m, x, y, s: x * y * x, -0.7, 0.8, 0),
    "column factors overflow": (lambda m, x, y, s: x * y * y, -0.8, 0.7, 0),
    "column factors underflow": (lambda m, x, y, s: x * y * y, 0.8, -0.7, 0),
    "the total overflows": (lambda m, x, y, s: x * y, -0.8, 1, 0),
    "numbers overflow": (lambda m, x, y, s: (x - y) * s * s, -0.8, -0.9, 0.7),
    "divisors overflow": (lambda m, x, y, s: (x - y) / s / s, -0.8, -0.9, -0.7),
    "a later factor hides an underflow": (lambda m, x, y, s: x / y / y * y, 0.9, 0.6, 0),
    "divisors of one axis underflow": (lambda m, x, y, s: y / y / y * x, -0.1, -0.8, 0),
    "factors of both axes underflow": (lambda m, x, y, s: x * y * y * x, 0.2, -0.58, 0),
    "a reciprocal underflows": (lambda m, x, y, s: (x - y) / s, 0.9, 0.8, 1),
    "an exponent's factors underflow": (lambda m, x, y, s: m.exp(-(x * y) * s * s), 0.5, 0.5, -0.5),
    "a decaying term underflows": (lambda m, x, y, s: m.exp(-x * s) * x * y * y, 0.8, -0.6, -0.8),
}


def values(dtype, *powers):
    end = float(np.finfo(dtype).max) / 2
    x, y, s = (end**power for power in powers)
    return np.array([x, x / 2], dtype), np.array([y, y / 2, y, y], dtype), float(np.array(s, dtype))


def check(name, dtype):
    formula, *powers = CASES[name]
    x, y, s = values(dtype, *powers)
    right = [[sum(formula(math, a, b, s) for b in y.tolist())] for a in x.tolist()]
    np.testing.assert_allclose(formula(kf, kf.Vi(x), kf.Vj(y), s).sum(over="j"), right, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("name", CASES)
def test_a_sum_stays_in_range(backend, name):
    check(name, "float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_sum_stays_in_the_range_of_float64(backend, name):
    check(name, "float64")


def test_only_the_rows_in_doubt_change_with_a_batch_ranges_and_wide_vectors(backend):
    rng = np.random.default_rng(0)
    x, y = (1 + rng.random(shape, "float32") for shape in ((2, 70, 1), (300, 70)))
    x[1, ::9], y = 1e25, y * np.float32(1e-30)
    rows, columns = np.arange(70) // 30, np.arange(300) // 100
    found = (kf.Vi(x) * kf.Vj(y) * kf.Vi(x)).sum("j", ranges=kf.ranges_from_labels(rows, columns))
    right = x.astype("float64") ** 2 * ((rows[:, None] == columns) @ y.astype("float64"))
    np.testing.assert_allclose(found, right, rtol=2e-6)


def test_numbers_that_are_known_while_tracing_stay_apart(on_jax):
    x, y = np.array([3e-30], "float32"), np.array([1e-30, 2e-30], "float32")
    for number in (1e25, kf.constant(1e25)):
        found = jax.jit(lambda x, number=number: ((kf.Vi(x) - kf.Vj(y)) * number * number).sum(over="j"))(x)
        np.testing.assert_allclose(found, [[3e20]], rtol=1e-6)


@pytest.mark.parametrize("name", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_sum_of_a_softmax_s_weights_may_be_out_of_range(name):
    logits, weights = kf.Vj(np.full(4, -50, "float32")), kf.Vj(np.array([3e38, 1e38, 3e38, 1], "float32"))
    np.testing.assert_allclose(logits.sumsoftmaxweight(weights, backend=name), [[1.75e38]], rtol=3e-6)
    np.testing.assert_allclose(logits.logsumexp(weight=weights, backend=name), [[math.log(7e38) - 50]], rtol=1e-6)


def test_a_logit_whose_factors_overflow_has_its_gradient(autodiff):
    x, y = autodiff.arrays(np.array([3e-36], "float32"), np.array([1e-36, 2e-36], "float32"))

    def total(x):
        return ((kf.Vi(x) - kf.Vj(y)) * 1e25 * 1e25 * 1e-14).logsumexp().sum()

    np.testing.assert_allclose(host(total(x)), math.log(math.e + math.e**2), rtol=1e-6)
    np.testing.assert_allclose(host(autodiff.func.grad(total)(x)), [1e36], rtol=1e-6)


POWERS = {
    "a negative power": lambda s: s**-6,
    "the reciprocal of a power": lambda s: 1 / s**6,
    "the power of a reciprocal": lambda s: kf.inv(s) ** 6,
    "the reciprocal of a product": lambda s: 2 / (2 * s**2 * s.sqrt() ** 8),
    "the power of a root": lambda s: kf.rsqrt(s) ** 12,
    "a power that is not compiled in": lambda s: s ** kf.Param(-6.0),
}


@pytest.mark.parametrize("name", POWERS)
def test_the_slope_of_a_power_stays_in_range(backend, name):
    x = np.array([0.01, 100], "float32")
    f = POWERS[name](kf.sqdist(kf.Vi(x), kf.Vj(np.zeros(1, "float32"))))
    slopes = kf.cat(f.grad(kf.Vi(x)), f.diff(kf.Vi(x))).sum(over="j")
    np.testing.assert_allclose(slopes, np.outer(-12 * x.astype("float64") ** -13, [1, 1]), rtol=3e-6)


def test_the_gradient_of_a_negative_power_stays_in_range(autodiff):
    x, y = autodiff.arrays(np.array([0.01], "float32"), np.zeros(1, "float32"))
    found = autodiff.func.grad(lambda x: (kf.sqdist(kf.Vi(x), kf.Vj(y)) ** -6).sum(over="j").sum())(x)
    np.testing.assert_allclose(host(found), [-1.2e27], rtol=3e-6)


def test_the_slope_of_an_angle_stays_in_range(backend):
    x = np.array([[1e30, 2e30], [1e-30, 2e-30]], "float32")
    found = kf.atan2(*kf.Vi(x)).grad(kf.Vi(x)).evaluate()
    np.testing.assert_allclose(found, [[4e-31, -2e-31], [4e29, -2e29]], rtol=1e-6)
