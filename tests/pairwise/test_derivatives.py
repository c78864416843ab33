"""Conformance: derivatives of the reductions, against JAX's autodiff of dense formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, columns, dense_gaussian, exact, gaussian, host, normal, quick_on, rows, sqdist

import kernfold as kf


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


# Of points x and y, weights b on the columns, and a parameter s.
CASES = {
    "sum": (
        lambda x, y, b, s: kf.exp(-distances(x, y) / kf.Param(s) ** 2) @ b,
        lambda x, y, b, s: jnp.exp(-sqdist(x, y) / s**2)[..., 0] @ b,
    ),
    "sum over i": (
        lambda x, y, b, s: (kf.Vj(b) / (kf.Param(s) ** 2 + distances(x, y))).sum(over="i"),
        lambda x, y, b, s: (b / (s**2 + sqdist(x, y))).sum(0),
    ),
    "logsumexp": (
        lambda x, y, b, s: (-distances(x, y) * kf.Param(s)).logsumexp(weight=kf.Vj(b) ** 2),
        lambda x, y, b, s: jnp.log((jnp.exp(-sqdist(x, y) * s) * b**2).sum(1)),
    ),
    "signed logsumexp": (
        lambda x, y, b, s: (-distances(x, y) * kf.Param(s)).logsumexp(weight=-abs(kf.Vj(b)), return_sign=True)[0],
        lambda x, y, b, s: jnp.log((jnp.exp(-sqdist(x, y) * s) * abs(b)).sum(1)),
    ),
    "softmax": (
        lambda x, y, b, s: (-distances(x, y) * kf.Param(s)).sumsoftmaxweight(kf.Vj(b)),
        lambda x, y, b, s: jax.nn.softmax(-sqdist(x, y)[..., 0] * s) @ b,
    ),
    "max": (
        lambda x, y, b, s: (distances(x, y) * kf.Vj(b) * kf.Param(s)).max_argmax(over="i")[0],
        lambda x, y, b, s: (sqdist(x, y) * b * s).max(0),
    ),
    "kmin": (
        lambda x, y, b, s: (distances(x, y) * kf.Vj(b) * kf.Param(s)).kmin(3),
        lambda x, y, b, s: jnp.sort(sqdist(x, y) * b * s, 1)[:, :3],
    ),
    "evaluate": (
        lambda x, y, b, s: kf.sin(distances(x, y) * kf.Vj(b) * kf.Param(s)).evaluate(),
        lambda x, y, b, s: jnp.sin(sqdist(x, y) * b * s),
    ),
    "evaluate columns": (
        lambda x, y, b, s: kf.exp(kf.Vj(y)[:2] * kf.Vj(b) * kf.Param(s)).evaluate() + x.sum(),
        lambda x, y, b, s: jnp.exp(y[:, :2] * b * s) + x.sum(),
    ),
}


def data(dtype="float32"):
    x, y, b = normal((7, 3), (10, 3), (10, 2), dtype=dtype)
    return x / 2, y / 2, b, np.array([0.9], dtype)


@pytest.mark.parametrize("name", CASES)
@quick_on("jax-reference", "jax-llvm", "jax-xla", "torch-llvm")
def test_first_derivatives(autodiff, name):
    autodiff.check_derivatives(*CASES[name], *data())


@pytest.mark.parametrize("name", ["sum", "softmax", "kmin", "evaluate"])
@quick_on("jax-llvm", "torch-llvm")
def test_second_derivatives(autodiff, name):
    def gradient(function, func):
        def in_y(*arrays):
            return func.grad(lambda y: (function(arrays[0], y, *arrays[2:]) ** 2).sum())(arrays[1])

        return in_y

    fused, dense = CASES[name]
    autodiff.check_derivatives(gradient(fused, autodiff.func), gradient(dense, jax), *data("float64"))


@quick_on("jax-llvm", "torch-llvm")
def test_third_derivatives_in_forward_mode(autodiff):
    def third(function, func):
        for _ in range(3):
            function = lambda x, inner=function: func.jvp(inner, (x,), (x * 0 + 1,))[1]  # noqa: E731
        return function

    x, y, _, _ = data("float64")
    expected = exact(jax.jit(lambda x, y: third(lambda x: jax.nn.logsumexp(jnp.sin(sqdist(x, y)), 1), jax)(x)), x, y)
    with autodiff.allowing("float64"):
        x, y = autodiff.arrays(x, y)
        assert_close(third(lambda x: kf.sin(distances(x, y)).logsumexp(), autodiff.func)(x), expected, "float64")


def test_gradients_sum_over_broadcast_batches(autodiff):
    autodiff.check_derivatives(
        lambda x, y, b, s: kf.exp(-distances(x, y) * kf.Param(s)) @ b,
        lambda x, y, b, s: jnp.exp(-sqdist(x, y) * s[..., None, None, :])[..., 0] @ b,
        *normal((2, 1, 5, 3), (6, 3), (3, 6, 2)),
        np.array([[[0.2]], [[0.3]]], "float32"),
    )


def test_one_array_on_both_axes(autodiff):
    different = kf.index("i") != kf.index("j")

    def dense(x):
        off = ~jnp.eye(len(x), dtype=bool)[..., None]
        return jnp.where(off, 1 / jnp.sqrt(jnp.where(off, sqdist(x, x), 1)), 0).sum(1)

    autodiff.check_derivatives(
        lambda x: (1 / kf.norm(kf.Vi(x) - kf.Vj(x))).sum(over="j", where=different), dense, normal((9, 3))
    )


def test_gradients_in_half_precision(autodiff):
    autodiff.check_derivatives(gaussian, dense_gaussian, *data("float16")[:3])


def gradients(setup, function, *lists):
    arrays = setup.arrays(*(np.array(values, "float32") for values in lists))
    return host(setup.func.grad(lambda *a: function(*a).sum(), argnums=tuple(range(len(lists))))(*arrays))


def test_coincident_points_have_a_finite_gradient(autodiff):
    points = [[0, 0], [3, 4]]
    found = gradients(autodiff, lambda x, y: kf.norm(kf.Vi(x) - kf.Vj(y)).sum(over="j"), points, points)
    assert_close(found[0], np.array([[-0.6, -0.8], [0.6, 0.8]]))


def test_the_gradient_of_a_minimum_goes_to_the_first_winner(autodiff):
    found = gradients(autodiff, lambda x, y: distances(x, y).min(over="j"), [[0]], [[1], [3], [1]])
    assert [each.tolist() for each in found] == [[[-2]], [[2], [0], [0]]]


@quick_on("jax-llvm", "torch-llvm")
def test_nan_that_is_left_out_reaches_no_gradient(autodiff):
    keep = kf.index("j") != 1
    reductions = [
        lambda f: f.sum(over="j", where=keep),
        lambda f: kf.where(keep, f, 0).sum(over="j"),
        lambda f: f.logsumexp(where=keep),
        lambda f: f.logsumexp(weight=keep),
        lambda f: f.sumsoftmaxweight(f, where=keep),
        lambda f: f.kmin(1, where=keep),
    ]
    for reduce in reductions:
        found = gradients(autodiff, lambda x, y, reduce=reduce: reduce(kf.Vi(x) * kf.sqrt(kf.Vj(y))), [3], [4, np.nan])
        assert_close(found, [np.array([2]), np.array([0.75, 0])])


def test_an_empty_row_has_a_zero_gradient(autodiff):
    keep = kf.index("i") != 0
    for reduce in (
        lambda f: f.logsumexp(where=keep),
        lambda f: f.sumsoftmaxweight(f, where=keep),
        lambda f: f.min(over="j", where=keep),
    ):
        found = gradients(autodiff, lambda x, y, reduce=reduce: reduce(kf.Vi(x) * kf.Vj(y)), [1, 2], [3])
        assert_close(found, [np.array([0, 3]), np.array([2])])


@pytest.mark.parametrize("width", [1e-3, 1e-12])
def test_the_gradient_of_a_very_sharp_logsumexp_is_that_of_the_maximum(autodiff, width):
    x, y = normal((5, 3), (4, 3))
    x, y = x * 3, y * 3
    found = gradients(autodiff, lambda x, y: (-distances(x, y) / width).logsumexp() * width, x, y)
    assert_close(found, exact(jax.jit(jax.grad(lambda x, y: -sqdist(x, y).min(1).sum(), (0, 1))), x, y))


def test_saturated_functions_have_finite_gradients(autodiff):
    def function(x):
        return kf.cat(kf.sigmoid(kf.Vi(x)), kf.tanh(kf.Vi(x)), kf.sinxdivx(kf.Vi(x) * (abs(kf.Vi(x)) < 1))).evaluate()

    assert gradients(autodiff, function, [-1000, 0, 1000])[0].tolist() == [0, 1.25, 0]


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 0), (2, 0, 1)])
def test_vmap_equals_a_loop(autodiff, axes):
    shapes = [(5, 3), (2, 6, 3), (6, 2)]
    arrays = normal(*(s if axis is None else (*s[:axis], 4, *s[axis:]) for s, axis in zip(shapes, axes, strict=True)))
    autodiff.check_derivatives(autodiff.func.vmap(gaussian, axes), jax.vmap(dense_gaussian, axes), *arrays)


@pytest.mark.slow
def test_jacobians_and_hessians(autodiff):
    x, y, b, _ = data()

    def loss(function):
        return lambda x, y, b: (function(x, y, b) ** 2).sum()

    assert_close(
        autodiff.func.hessian(loss(gaussian))(*autodiff.arrays(x, y, b)),
        exact(jax.jit(jax.hessian(loss(dense_gaussian))), x, y, b),
    )


def test_a_traced_number_has_a_gradient(autodiff):
    x, y, _, s = data()
    autodiff.check_derivatives(
        lambda x, y, s: (s * kf.exp(-(kf.Vi(x) * kf.Vj(y)) / (2 * s**2))).sum(over="j"),
        lambda x, y, s: (s * jnp.exp(-(rows(x) * columns(y)) / (2 * s**2))).sum(1),
        x,
        y,
        s.reshape(()),
    )
