"""Each scalar function over its whole range, in units of the last place: evaluated, and as the term of a sum."""

import functools

import numpy as np
import pytest
import scipy.special

import kernfold as kf

LONG = np.longdouble
# The greatest error of each. GPUs and OpenCL take some from their libraries and instructions, as in LIBRARY.
ULPS = {"sin": 2.5, "cos": 2.5, "tan": 3.5, "asin": 2.5, "acos": 2, "atan": 2, "sinh": 2, "cosh": 2, "tanh": 3.5}
ULPS |= {"expm1": 3.5, "log": 1.5, "log1p": 3, "asinh": 3, "acosh": 3.5, "atanh": 3.5, "erf": 1.5, "erfc": 4.5}
LIBRARY = {"cuda": 7, "hip": 6, "opencl": 16, "sycl": 16}

pytestmark = pytest.mark.parametrize("dtype", ["float32", "float64"])


@pytest.fixture
def generated(backend, dtype):
    if backend.backend in ("xla", "reference"):
        pytest.skip("Its functions are not kernfold's.")
    if dtype == "float64" and np.finfo(LONG).nmant < 63:
        pytest.skip("This machine has no wider float to compare with.")
    return backend.backend


@functools.cache
def arguments(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    near_1 = np.geomspace(limits.eps, 1, 100)
    spread = [rng.uniform(0, end, 300) for end in (1, 4, 30, np.log(limits.max) + 20)]
    spread += [np.geomspace(limits.smallest_subnormal, limits.max / 1.01, 600), np.geomspace(100, 1e15, 300)]
    sizes = np.concatenate([*spread, 1 + near_1, 1 - near_1, np.arange(1, 400) * np.pi / 2, [1, 2, np.inf, np.nan]])
    return np.concatenate([sizes, -sizes]).astype(dtype)


def by_mpmath(name, x):
    """SciPy's values, with more digits where float64 needs them."""
    values = getattr(scipy.special, name.replace("lgamma", "gammaln"))(x.astype("float64")).astype(LONG)
    if x.dtype == "float64":
        mp = pytest.importorskip("mpmath")
        with mp.workdps(25):
            for at in np.flatnonzero((abs(x) < 30) & ((x > 0) | (name != "lgamma"))):
                values[at] = LONG(str(getattr(mp, name.replace("lgamma", "loggamma"))(float(x[at]))))
    return values


def evaluated_and_summed(function, *arrays):
    f, nothing = [kf.Vi(array) for array in arrays], kf.Vj(np.zeros(1, arrays[0].dtype))
    return function(*f).evaluate(), function(f[0] + nothing, *f[1:]).sum(over="j")


def ulps(found, expected):
    with np.errstate(all="ignore"):
        rounded = expected.astype(found.dtype)
        errors = np.nan_to_num(abs(found - expected) / np.spacing(abs(rounded)), nan=np.inf)
    return np.where((found == rounded) | (np.isnan(found) & np.isnan(rounded)), 0, errors)


@pytest.mark.slow
def test_functions_of_one_argument(generated, dtype):
    x = arguments(dtype)
    # One rare argument sends its whole row down the careful path, so the other functions get an ordinary one there.
    ordinary = np.array([2 if name == "acosh" else 0.5 for name in ULPS], dtype)
    rows = np.where(np.eye(len(ULPS), dtype=bool)[:, None], x[:, None], ordinary).reshape(-1, len(ULPS))
    found = evaluated_and_summed(lambda f: kf.cat([getattr(kf, name)(f[at]) for at, name in enumerate(ULPS)]), rows)
    for at, name in enumerate(ULPS):
        with np.errstate(all="ignore"):
            expected = by_mpmath(name, x) if "erf" in name else getattr(np, name)(x.astype(LONG))
        for is_sum, table in enumerate(found):
            values = table[at * len(x) : (at + 1) * len(x), at]
            errors = ulps(values, expected)
            if is_sum and (generated, dtype) == ("cuda", "float32") and name in ("sin", "cos"):
                # Right beside a zero, this absolute error holds where the relative one does not.
                errors[abs(values - expected) <= np.minimum(abs(x), 1e6) * 2.0**-48] = 0
            assert errors.max() <= LIBRARY.get(generated, ULPS[name]), (name, x[errors.argmax()])


def test_atan2(generated, dtype):
    special = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan], dtype)
    y = np.concatenate([arguments(dtype), np.repeat(special, 7)])
    x = np.concatenate([np.random.default_rng(0).permutation(arguments(dtype)), np.tile(special, 7)])
    evaluated, summed = evaluated_and_summed(kf.atan2, y, x)
    for values, heights in ((evaluated, y), (summed, y + 0)):
        assert ulps(values[:, 0], np.atan2(heights.astype(LONG), x)).max() <= LIBRARY.get(generated, 2.5)


def test_powers(generated, dtype):
    special = np.array([0, 0.5, 1, 2, 3, np.inf, np.nan], dtype)
    special, exponents = np.concatenate([special, -special[1:]]), np.array([0.3, -1.7, 5.2, 3, -40.3, 600.1], dtype)
    x = np.concatenate([np.repeat(arguments(dtype), 6), np.repeat(special, 13)])
    p = np.concatenate([np.tile(exponents, len(arguments(dtype))), np.tile(special, 13)])
    evaluated, summed = evaluated_and_summed(lambda f, g: f**g, x, p)
    with np.errstate(all="ignore"):
        expected = x.astype(LONG) ** p
    assert ulps(evaluated[:, 0], expected).max() <= LIBRARY.get(generated, 1)
    # In a sum, a small power is as if its base had been rounded again, and tiny results may be flushed to 0.
    is_normal = ~(abs(expected) < 2 * np.finfo(dtype).tiny)
    bound = np.where(abs(p) <= 8, 6 + abs(p) * (3 if generated == "cuda" else 1.5), 1)
    assert (ulps(summed[:, 0], expected) <= np.maximum(bound, LIBRARY.get(generated, 0)))[is_normal].all()
    assert (abs(summed[~is_normal]) <= 2 * np.finfo(dtype).tiny).all()


def test_half_powers(generated, dtype):
    x, exponents = np.append(arguments(dtype)[arguments(dtype) != -np.inf], np.zeros(1, dtype)), (1.5, -1.5, 2.5, -3.5)
    _, summed = evaluated_and_summed(lambda f: kf.cat([f**p for p in exponents]), x)
    for values, p in zip(summed.T, exponents, strict=True):
        with np.errstate(all="ignore"):
            assert ulps(values, x.astype(LONG) ** p).max() <= 4 * abs(p)
    _, at_zeros = evaluated_and_summed(lambda f: f**-1.5, np.array([0.0, -0.0], dtype))
    np.testing.assert_array_equal(at_zeros, np.inf)


@pytest.mark.slow
def test_lgamma_and_its_derivatives(backend, dtype):
    if (backend.backend, dtype) == ("reference", "float64"):
        pytest.skip("It takes SciPy's functions, which have fewer digits than this asks for.")
    limits, x = np.finfo(dtype), arguments(dtype)
    # XLA takes subnormal numbers for 0.
    x = x[~(abs(x) < limits.tiny)]
    found, expected = kf.lgamma(kf.Vi(x)).evaluate()[:, 0], by_mpmath("lgamma", x)
    assert ulps(found, expected)[~(x < 0)].max() <= 8
    # Beside the zeros among negative numbers, only the absolute error is small.
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(found, expected.astype(dtype), rtol=8 * limits.eps, atol=16 * limits.eps)

    mp = pytest.importorskip("mpmath")
    x = np.concatenate([np.geomspace(1e-3, 1e6, 30), -np.geomspace(1e-3, 30.3, 15)]).astype(dtype)
    derivatives = [kf.lgamma(variable := kf.Vi(x))]
    for _ in range(5):
        derivatives.append(derivatives[-1].grad(variable))
    for order, values in enumerate(kf.cat(derivatives[1:]).evaluate().T):
        expected = [float(mp.polygamma(order, float(each))) for each in x]
        np.testing.assert_allclose(values, expected, rtol=32 * limits.eps, atol=8 * limits.eps * (order == 0))


def test_a_rare_argument_is_never_hidden(generated, dtype):
    """The fast forms give NaN for it, which a comparison, a logit or its derivative must not swallow."""
    x, y = np.array([0.5, 3e20, 7], dtype), np.array([1, 2, 0, 0.25], dtype)
    f, dense = kf.cos(kf.Vi(x) * kf.Vj(y)), np.cos((x[:, None] * y).astype("float64"))
    found = kf.cat(kf.where(f > 0, 1.0, 2.0), kf.floor(3 * f)).sum(over="j")
    np.testing.assert_array_equal(found.T, [np.where(dense > 0, 1, 2).sum(1), np.floor(3 * dense).sum(1)])
    np.testing.assert_allclose(f.logsumexp()[:, 0], scipy.special.logsumexp(dense, 1), rtol=1e-6)
    assert kf.cos(kf.Vi(x) * kf.Vj(y[2:3])).sum(over="j").tolist() == [[1]] * 3
