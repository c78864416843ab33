"""Conformance: matrix functions, symbolic derivatives, and how formulas print."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.interpolate
from support import assert_close, exact, normal, quick_on

import kernfold as kf


def over_pairs(function):
    """A function of one x and one y, summed densely over j."""
    return lambda x, y: jax.vmap(lambda x: jax.vmap(lambda y: function(x, y))(y).sum(0))(x)


def flat(*arrays):
    return jnp.concatenate([jnp.ravel(array) for array in arrays])


@quick_on("jax-llvm")
def test_matrix_functions_and_their_derivatives(autodiff):
    def fused(x, y):
        x, y = kf.Vi(x), kf.Vj(y)
        v = x[:3] - y[:3]
        products = [y.matvecmult(v), v.vecmatmult(y), v.tensorprod(y[:2]), x.kron(y[:4], (2, 3), (2, 2))]
        products += [
            x.tensordot(y, (2, 3), (2, 3, 2), 1, 1, (2, 0, 1)),
            x.tensordot(y, (2, 3), (3, 2, 2), (0, 1), (2, 0)),
        ]
        return kf.cat(*products, *(x[:3].weightedsqdist(y[:3], y[-width:]) for width in (1, 3, 9))).sum(over="j")

    def dense(x, y):
        v, a = x[:3] - y[:3], x.reshape(2, 3)
        products = [y.reshape(4, 3) @ v, v @ y.reshape(3, 4), jnp.outer(v, y[:2]), jnp.kron(a, y[:4].reshape(2, 2))]
        products += [jnp.einsum("ak,bkc->bca", a, y.reshape(2, 3, 2)), jnp.einsum("pq,qbp->b", a, y.reshape(3, 2, 2))]
        return flat(*products, y[-1] * v @ v, v @ (y[-3:] * v), v @ y[-9:].reshape(3, 3) @ v)

    autodiff.check_derivatives(fused, over_pairs(dense), *normal((5, 6), (7, 12)))


@quick_on("jax-llvm")
def test_soft_time_warping_and_its_derivatives(autodiff):
    def dense(x, y):
        table = {(-1, -1): 0.0}
        for a in range(len(x)):
            for b in range(len(y)):
                paths = jnp.stack([table[at] for at in ((a - 1, b - 1), (a - 1, b), (a, b - 1)) if at in table])
                table[a, b] = (x[a] - y[b]) ** 2 - 0.3 * jax.nn.logsumexp(-paths / 0.3)
        return table[a, b][None]

    autodiff.check_derivatives(
        lambda x, y: kf.Vi(x).softdtw_sqdist(kf.Vj(y), 0.3).sum(over="j"), over_pairs(dense), *normal((4, 3), (5, 4))
    )


@pytest.mark.parametrize("degree", [0, 3])
def test_bsplines_and_their_slopes(backend, degree):
    knots, x = np.array([0, 0, 0, 0, 1, 2, 2, 4, 4, 4, 4.0]), np.linspace(0, 3.99, 50)
    basis = scipy.interpolate.BSpline(knots, np.eye(len(knots) - degree - 1), degree)
    position = kf.Vi(x)
    splines = kf.Param(knots).bspline(position, degree)
    assert_close(splines.evaluate(), basis(x), "float64")
    assert_close(splines.diff(position).evaluate(), basis(x, nu=1), "float64")


def test_one_hot(backend):
    assert kf.Vi([1.6, -0.4, 0.5, 3, -1]).one_hot(3).evaluate().tolist() == [
        [0, 0, 1],
        [1, 0, 0],
        [0, 1, 0],
        [0, 0, 0],
        [0, 0, 0],
    ]


@quick_on("jax-llvm")
def test_symbolic_derivatives_and_their_derivatives(autodiff):
    def fused(x, y):
        x, y = kf.Vi(x), kf.Vj(y)
        scalar = kf.exp(-kf.sqdist(x, y) / 4)
        field = scalar * kf.sin(x) * y
        linear = y * x.sum()
        derivatives = [field.grad(x, y), field.diff(y, x), field[:2].grad_matrix(x), field.divergence(y)]
        return kf.cat(*derivatives, scalar.laplacian(x), linear.trace_operator(x), kf.sin(y).grad(x)).sum(over="j")

    def dense(x, y):
        def scalar(x, y):
            return jnp.exp(-((x - y) ** 2).sum() / 4)

        in_x, in_y = jax.jacobian(lambda x, y: scalar(x, y) * jnp.sin(x) * y, (0, 1))(x, y)
        return flat(
            y @ in_x, in_y @ x, in_x[:2], in_y.trace(), jax.hessian(scalar)(x, y).trace(), y.sum(), jnp.zeros(3)
        )

    autodiff.check_derivatives(fused, over_pairs(dense), *normal((5, 3), (6, 3)))


def test_a_derivative_in_a_named_parameter_over_i(backend):
    x, y, s = kf.Vi("x"), kf.Vj("y"), kf.Param("s")
    points = normal((4, 1), (6, 1))
    found = kf.compile(kf.sin(s * x * y).grad(s).sum(over="i"))(x=points[0], y=points[1], s=0.5)
    assert_close(found, exact(lambda x, y: (x.T * y * jnp.cos(0.5 * x.T * y)).sum(1, keepdims=True), *points))


X, Y = kf.Vi("x", 3), kf.Vj("y", 4)
BAD_INPUT = {
    "Expected a multiple of 3": lambda: Y.matvecmult(X),
    "Expected 1, 3 or 9": lambda: X.weightedsqnorm(Y),
    "has 3 components. Expected 1": lambda: X.one_hot(2),
    "does not fit": lambda: X.kron(Y, [2], [4]),
    "do not match": lambda: X.tensordot(Y, [3], [4], [0], [0]),
    "Expected an order": lambda: X.tensordot(Y, [3], [4], [], [], [0, 0]),
    "Degree 3 needs at least 5": lambda: Y.bspline(1.0, 3),
    "with respect to a variable": lambda: X.grad(X + 1),
    "direction of 4 components": lambda: X.diff(X, Y),
    "Expected equal ones": lambda: Y.divergence(X),
    "laplacian got a formula of 3": lambda: X.laplacian(X),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(kf.ValidationError, match=message):
        BAD_INPUT[message]()


@pytest.mark.parametrize(
    "text",
    [
        "exp(-sqdist(x, y[0:3]) / (2 * s ** 2)) * (x - (x - 1.5))",
        "where((i != j) & ~(x[1] < 0), sigmoid(y).T, (-y) ** 3).argmax()",
        "clamp(grad(norm(x), x), -1, s)",
    ],
)
def test_a_formula_prints_as_it_was_written(text):
    names = {**vars(kf), "x": X, "y": Y, "s": kf.Param("s"), "i": kf.index("i"), "j": kf.index("j")}
    assert repr(eval(text, names)) == text


def test_a_huge_formula_prints_briefly():
    f = kf.Vi(np.zeros((5, 3)))
    assert repr(f) == "Vi[5, 3]"
    for _ in range(5000):
        f = f + f
    assert len(repr(f)) < 2000
