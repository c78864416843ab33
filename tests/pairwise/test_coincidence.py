"""Derivatives where points coincide, and where a weight or a share is 0. The right values come from Taylor series."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, exact, host, normal

import kernfold as kf


def matern(r):
    return (1 + r + r**2 / 3) * kf.exp(-r)


def lengths(x, y):
    return kf.norm(x - y)


# Each kernel is f(0) + a r² + b r⁴ + ..., with its a, and its b unless it has a term in r³.
KERNELS = {
    "Matérn 5/2": (lambda x, y: matern(kf.sqrt(5 * kf.sqdist(x, y))), -5 / 6, 25 / 24),
    "Matérn 5/2, with two roots": (
        lambda x, y: (1 + 5**0.5 * lengths(x, y) + 5 / 3 * kf.sqdist(x, y)) * kf.exp(-kf.sqrt(5 * kf.sqdist(x, y))),
        -5 / 6,
        25 / 24,
    ),
    "Matérn 3/2": (lambda x, y: (1 + 3**0.5 * lengths(x, y)) * kf.exp(-(3**0.5) * lengths(x, y)), -3 / 2, None),
    "Matérn of scaled points": (lambda x, y: matern(lengths(x / 0.5, y / 0.5)), -2 / 3, 2 / 3),
    "Matérn of a dot product": (lambda x, y: matern(kf.sqrt(x.sqnorm() + y.sqnorm() - 2 * x.dot(y))), -1 / 6, 1 / 24),
    "Gaussian of a norm": (lambda x, y: kf.exp(-(lengths(x, y) ** 2)), -1, 1 / 2),
    "Gaussian of magnitudes": (lambda x, y: kf.exp(-(abs(x - y) ** 2).sum()), -1, 1 / 2),
    "cosine": (lambda x, y: kf.cos(lengths(x, y)), -1 / 2, 1 / 24),
    "sinc": (lambda x, y: kf.sinxdivx(lengths(x, y)), -1 / 6, 1 / 120),
    "Wendland": (lambda x, y: kf.relu(1 - lengths(x, y)) ** 4 * (4 * lengths(x, y) + 1), -10, None),
    "a power that is not compiled in": (lambda x, y: lengths(x, y) ** kf.Param(2.0), 1, 0),
    "a root that is not compiled in": (lambda x, y: matern(kf.sqdist(x, y) ** kf.Param(0.5)), -1 / 6, 1 / 24),
    "weighted distances": (lambda x, y: matern(kf.sqrt(kf.weightedsqdist(x, y, kf.Param([4.0, 4.0])))), -2 / 3, 2 / 3),
    "a cube": (lambda x, y: kf.sqdist(x, y) ** 1.5, 0, None),
}
POINT = np.array([[0.5, -0.25]], "float32")


def near(found, right):
    np.testing.assert_allclose(host(found), right, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_the_laplacian_of_a_smooth_kernel_at_its_centre(name):
    kernel, a, _ = KERNELS[name]
    x, y = kf.Vi(POINT), kf.Vj(POINT)
    near(kernel(x, y).laplacian(x).sum(over="j", backend="reference"), [[4 * a]])
    near(kernel(x, y).grad(x).divergence(y).sum(over="j", backend="reference"), [[-4 * a]])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, _, b) in KERNELS.items() if b is not None])
def test_the_fourth_derivative_of_a_smooth_kernel_at_its_centre(name):
    kernel, _, b = KERNELS[name]
    x, y, along = kf.Vi(POINT), kf.Vj(POINT), kf.cat(kf.constant(0.6), kf.constant(0.8))
    derivative = kernel(x, y).diff(x, along).diff(y, along).diff(x, along).diff(y, along)
    near(derivative.sum(over="j", backend="reference"), [[24 * b]])


def test_the_curvature_of_a_matern_kernel_by_autograd_and_by_laplacian(autodiff):
    points = np.array([[0.5], [0.75]], "float32")
    r = 5**0.5 / 4
    right = -5 / 3 * (1 + (1 + r - r * r) * math.exp(-r))
    x, y = autodiff.arrays(points, points)

    def kernel(x):
        return KERNELS["Matérn 5/2"][0](kf.Vi(x), kf.Vj(y))

    slope = autodiff.func.grad(lambda x: kernel(x).sum(over="j").sum())
    near(autodiff.func.grad(lambda x: slope(x).sum())(x), [[right]] * 2)
    near(kernel(x).laplacian(kf.Vi(x)).sum(over="j"), [[right]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_hessians_at_the_centre(on_jax, name):
    kernel, a, _ = KERNELS[name]
    hessian = jax.hessian(lambda x: kernel(kf.Vi(x[None]), kf.Vj(POINT)).sum(over="j").sum())
    near(jax.jit(hessian)(POINT[0]), 2 * a * np.eye(2))


@pytest.mark.slow
def test_curvature_passes_through_a_softmax_and_a_selection(on_jax):
    def logit(x):
        return KERNELS["Matérn 5/2"][0](kf.Vi(x[None]), kf.Vj(POINT))

    def total(x):
        return (logit(x).logsumexp() + 2 * logit(x).max(over="j") + 4 * logit(x).evaluate()[0]).sum()

    near(jax.jit(jax.hessian(total))(POINT[0]), -35 / 3 * np.eye(2))


def test_the_slope_of_a_curvature_in_the_length_scale():
    x, y, scale = kf.Vi(POINT), kf.Vj(POINT), kf.Param(2.0)
    # The Laplacian is -2 / (3 scale²).
    near(matern(lengths(x, y) / scale).laplacian(x).grad(scale).sum(over="j", backend="reference"), [[1 / 6]])


def test_a_root_of_something_that_is_no_square_has_its_limit():
    zero, one = kf.Vi(np.zeros(1)), kf.Vi(np.ones(1))
    near(matern(kf.sqrt(zero)).grad(zero).evaluate("reference"), [[-1 / 6]])
    near((kf.acos(one) ** 2).grad(one).evaluate("reference"), [[-2]])
    near((kf.acos(one) ** 2).laplacian(one).evaluate("reference"), [[2 / 3]])


@pytest.mark.slow
def test_a_derivative_past_the_fifth_at_the_centre_is_nan_and_not_0():
    x, y = kf.Vi(np.array([0.0, 1.0])), kf.Vj(np.zeros(1))
    derivatives = [kf.cos(lengths(x, y))]
    for _ in range(6):
        derivatives.append(derivatives[-1].grad(x))
    sine, cosine = math.sin(1), math.cos(1)
    near(kf.cat(derivatives[4:]).sum(over="j", backend="reference"), [[1, 0, np.nan], [cosine, -sine, -cosine]])


def test_a_cusp_has_the_slope_0(backend):
    x, y = kf.Vi(POINT), kf.Vj(POINT)
    gap = x - y
    cusps = [kf.exp(-gap.norm()), gap.sqnorm() ** 0.3, kf.normalize(gap)[0], kf.atan2(gap[0], gap[1])]
    cusps += [(abs(gap) ** p).sum() ** (1 / p) for p in (0.5, 1.5, 4)]
    assert kf.cat(cusps).grad(x).sum(over="j").tolist() == [[0, 0]]


def gradients(setup, function, *lists):
    arrays = setup.arrays(*(np.array(values, "float32") for values in lists))
    return host(setup.func.grad(lambda *a: function(*a).sum(), argnums=tuple(range(len(lists))))(*arrays))


def test_the_gradient_of_a_3_norm_leaves_out_the_point_itself(autodiff):
    y = autodiff.array(np.array([[1, 5], [1, 2], [0, 0]], "float32"))
    (found,) = gradients(autodiff, lambda x: ((abs(kf.Vi(x) - kf.Vj(y)) ** 3).sum() ** (1 / 3)).sum("j"), [[1, 2]])
    near(found, [[9 ** (-2 / 3), 4 * 9 ** (-2 / 3) - 1]])


def test_a_weight_of_0_has_its_own_slope_and_hides_its_logit(autodiff):
    logits, weights = [0, 1, 2, np.nan, np.inf], [2, 0, 1, 0, 0]
    found = gradients(autodiff, lambda f, w: kf.Vj(f).logsumexp(weight=kf.Vj(w)), logits, weights)
    near(found, np.array([[2, 0, math.e**2, 0, 0], [1, math.e, math.e**2, 0, 0]]) / (2 + math.e**2))


@pytest.mark.slow
def test_second_derivatives_at_a_weight_of_0(on_jax):
    both = np.array([[0, 1, 2], [2, 0, 1]], "float32")
    found = jax.jit(jax.hessian(lambda a: kf.Vj(a[0]).logsumexp(weight=kf.Vj(a[1])).sum()))(both)
    assert_close(found, exact(jax.hessian(lambda a: jnp.log(jnp.exp(a[0]) @ a[1])), both))


# Of a row x and columns y. The first column has no share in the result, and a slope that is not finite.
WITHOUT_A_SHARE = {
    "a weight of 0": lambda x, y: (kf.asin(x - y) * (y != 0)).sum("j"),
    "a logit of -inf": lambda x, y: kf.log(1 - x + y).logsumexp(),
    "a term that underflows": lambda x, y: kf.exp(-1 / (1 - x + y)).sum("j"),
    "a weight behind -inf": lambda x, y: kf.log(y).sumsoftmaxweight(x / y),
}


@pytest.mark.parametrize(
    ("name", "right"),
    list(zip(WITHOUT_A_SHARE, [2 / 3**0.5, -2, -4 * math.exp(-2), 2], strict=True)),
)
def test_a_pair_without_a_share_adds_nothing_to_the_gradient(on_jax, name, right):
    y = np.array([0, 0.5], "float32")
    near(gradients(on_jax, lambda x: WITHOUT_A_SHARE[name](kf.Vi(x), kf.Vj(y)), [1]), [[right]])


def test_nan_behind_a_logit_of_minus_infinity_reaches_no_result(backend):
    logits, weights = normal((300,), (300, 2))
    logits[::7], weights[::7] = -np.inf, [np.nan, np.inf]
    kept = np.isfinite(logits)
    shares = np.exp(logits[kept].astype("float64"))
    assert_close(kf.Vj(logits).sumsoftmaxweight(kf.Vj(weights)), [shares @ weights[kept] / shares.sum()] * np.ones(1))
    assert_close(kf.Vj(logits).logsumexp(weight=kf.Vj(weights) ** 2), np.log([shares @ weights[kept] ** 2]))
