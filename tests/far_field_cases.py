"""Seeded kernels, clouds and weights for sums to a tolerance. `python tests/far_field_cases.py 0 99` tries them."""

import sys

import numpy as np

import kernfold as kf


def _off_diagonal(value):
    return kf.where(kf.index("i") != kf.index("j"), value, 0)


def _where_apart(r2, value):
    return kf.where(r2 > 0, value, 0)


# From the difference of two points, its squared length, and a length of about the cloud's size.
KERNELS = {
    "coulomb": lambda v, r2, s: _where_apart(r2, kf.rsqrt(r2)),
    "gaussian": lambda v, r2, s: kf.exp(-r2 / (s * s)),
    "gravity": lambda v, r2, s: v * (r2 + 1e-4 * s * s) ** -1.5,
    "wave": lambda v, r2, s: kf.cos(20 * kf.sqrt(r2) / s),
    "jump": lambda v, r2, s: kf.where(r2 < s * s, 1 + r2, 0.5),
    "kink": lambda v, r2, s: kf.maximum(1 - kf.sqrt(r2) / s, 0),
    "shell": lambda v, r2, s: kf.exp(-((300 * (kf.sqrt(r2) / s - 1)) ** 2)),
    "exponential": lambda v, r2, s: kf.exp(-abs(v).sum() / s),
    "logarithm": lambda v, r2, s: _off_diagonal(kf.log(r2 + 1e-12 * s * s)),
    "cauchy": lambda v, r2, s: 1 / (1 + 100 * r2 / (s * s)),
    "steep": lambda v, r2, s: _where_apart(r2, 1 / (r2 / (s * s) + 1e-3) ** 3),
    "periodic": lambda v, r2, s: kf.exp(-(kf.sin(3 * v / s) ** 2).sum()),
}


def _clusters(rng, n, dim):
    labels = rng.integers(0, 12, n)
    return rng.random((12, dim))[labels] + rng.normal(size=(n, dim)) * 10 ** rng.uniform(-4, -1, (12, 1))[labels]


def _sphere(rng, n, dim):
    points = rng.normal(size=(n, dim))
    return points / np.linalg.norm(points, axis=1, keepdims=True) if dim > 1 else points


def _outliers(rng, n, dim):
    points = rng.random((n, dim))
    points[rng.integers(0, n, 8)] *= 10 ** rng.uniform(1, 6, (8, 1))
    return points


CLOUDS = {
    "cube": lambda rng, n, dim: rng.random((n, dim)),
    "plummer": lambda rng, n, dim: _sphere(rng, n, dim) * (rng.random((n, 1)) ** (-2 / 3) - 1) ** -0.5 / 4,
    "sphere": _sphere,
    "clusters": _clusters,
    "outliers": _outliers,
    "lattice": lambda rng, n, dim: rng.integers(0, round(1500 ** (1 / dim)), (n, dim)) / 1500 ** (1 / dim),
    "line": lambda rng, n, dim: rng.random((n, 1)) * (np.arange(dim) == 0),
    "offset": lambda rng, n, dim: rng.random((n, dim)) + 300,
}


def _spiked(rng, points):
    weights = rng.normal(size=(len(points), 1))
    weights[rng.integers(0, len(points), 2)] *= 1e6
    return weights


WEIGHTS = {
    "signed": lambda rng, points: rng.normal(size=(len(points), 1)),
    "positive": lambda rng, points: rng.random((len(points), 1)),
    "waves": lambda rng, points: np.sin(60 * points[:, :1]),
    "spiked": _spiked,
}


def errors(found, exact):
    """The relative error of each component."""
    found, exact = (np.asarray(each, "float64").reshape(-1, np.shape(each)[-1]) for each in (found, exact))
    return np.linalg.norm(found - exact, axis=0) / np.maximum(np.linalg.norm(exact, axis=0), 1e-300)


def summed(kernel, x, y, row_weights, weights, length, tolerance=None):
    v = kf.Vi(x) - kf.Vj(y)
    terms = KERNELS[kernel](v, v.sqnorm(), length) * kf.Vj(weights) * kf.Vi(row_weights)
    return terms.sum(over="j", tolerance=tolerance)


def check(seed, kernel=None, dim=None, tolerance=None, size=6000, place=np.asarray, fetch=np.asarray):
    """Assert the promise for one draw. Return its description, and its error in tolerances, or None if it was exact."""
    rng = np.random.default_rng(seed)
    kernel, dim = kernel or rng.choice(list(KERNELS)), dim or rng.integers(1, 4)
    tolerance = tolerance or 10 ** rng.uniform(-5.5, -1.5)
    clouds, kinds = rng.choice(list(CLOUDS), 2), rng.choice(list(WEIGHTS), 2)
    x = CLOUDS[clouds[0]](rng, size, dim).astype("float32")
    y = x if rng.random() < 0.5 else CLOUDS[clouds[1]](rng, size + rng.integers(1000), dim).astype("float32")
    arrays = [x, y, *(WEIGHTS[kind](rng, points).astype("float32") for kind, points in zip(kinds, (x, y), strict=True))]
    length = float(np.float32(10 ** rng.uniform(-1.5, 0.5)))
    name = f"seed {seed}: {kernel} in {dim}-D, {clouds[: 1 + (y is not x)]}, {kinds}, {length=:.2g}, {tolerance=:.1g}"

    found = fetch(summed(kernel, *map(place, arrays), length, tolerance))
    # A sum that has run exactly has float32's own error, which may be more than the tolerance.
    if np.array_equal(found, fetch(summed(kernel, *map(place, arrays), length)), equal_nan=True):
        return name, None
    error = errors(found, fetch(summed(kernel, *(place(each.astype("float64")) for each in arrays), length))).max()
    assert error <= tolerance, f"{name}: {error:.2g}"
    return name, error / tolerance


if __name__ == "__main__":
    for each in range(int(sys.argv[1]), int(sys.argv[2])):
        print(*check(each, size=20_000), flush=True)
