"""`nystrom` and `logdet`, against dense linear algebra in float64."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import exact, host, normal, on_generated, sqdist

import kernfold as kf

X, Y = normal((400, 2), (400,), dtype="float64")
FEW = X[:24]


def kernel(x, width=1.0):
    return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)) / width)


def dense(x, width=1.0):
    return np.exp(-sqdist(x, x)[..., 0] / width)


def logdet(matrix, alpha):
    return np.linalg.slogdet(matrix + alpha * np.eye(matrix.shape[-1]))[1]


def test_a_probe_for_each_row_is_exact_with_batches_and_a_diagonal(anywhere):
    points, alpha = np.stack([FEW, FEW * 2]), np.linspace(0.1, 1, 24)
    with anywhere.allowing("float64"):
        x, ridge = anywhere.arrays(points, alpha)
        found = kernel(x).logdet(ridge, rtol=1e-8)
    assert type(found) is type(x)
    np.testing.assert_allclose(host(found), logdet(dense(points), alpha), rtol=1e-11)


@pytest.mark.parametrize("preconditioner", [None, "nystrom", "stale"])
def test_the_estimate_has_no_bias_and_at_most_the_variance_of_random_signs(preconditioner):
    values, vectors = np.linalg.eigh(dense(X, 0.1) + 0.1 * np.eye(400))
    logarithm = vectors * np.log(values) @ vectors.T
    deviation = (2 * ((logarithm**2).sum() - (logarithm.diagonal() ** 2).sum()) / 32) ** 0.5
    x = X.astype("float32")
    given = kf.nystrom(kernel(x, 0.12), 100) if preconditioner == "stale" else preconditioner
    found = np.array([kernel(x, 0.1).logdet(0.1, seed=seed, preconditioner=given) for seed in range(12)])
    assert found.dtype == "float32"
    assert abs(found.mean() - logarithm.trace()) < 3 * deviation / 12**0.5
    assert 0 < found.std() < (1.5 if preconditioner is None else 1) * deviation


@pytest.mark.parametrize("scale", [1e-25, 1e25])
@pytest.mark.parametrize("preconditioner", [None, "nystrom"])
def test_matrices_near_the_ends_of_the_dtype(scale, preconditioner):
    found = (kernel(FEW.astype("float32")) * scale).logdet(scale / 10, preconditioner=preconditioner)
    np.testing.assert_allclose(found, logdet(dense(FEW), 0.1) + 24 * np.log(scale), rtol=1e-6)


def test_float32_serves_up_to_a_condition_of_a_million():
    found = kernel(X.astype("float32"), 30).logdet(3e-4)
    np.testing.assert_allclose(found, logdet(dense(X, 30), 3e-4), rtol=1e-3)


def test_indices_ranges_and_operators_of_named_sums():
    x, labels = X[:150], np.arange(150) // 40
    exactly = {"probes": 300, "rtol": 1e-8}
    with_index = kernel(x) + (kf.index("i") == kf.index("j")) * (kf.index("i") + 1)
    np.testing.assert_allclose(with_index.logdet(**exactly), logdet(dense(x), np.arange(1, 151)))
    op = kf.LinearOperator(kernel(x), ranges=kf.ranges_from_labels(labels, labels))
    np.testing.assert_allclose(op.logdet(0.5, **exactly), logdet(dense(x) * (labels[:, None] == labels), 0.5))
    run = kf.compile((kf.exp(-kf.sqdist(kf.Vi("x", 2), kf.Vj("y", 2))) * kf.Vj("b", 2)).sum_over("j"))
    named = run.linear_operator("b", x=X[:9], y=X[:9])
    found = named.logdet(0.5, preconditioner=kf.nystrom(named, 5), **exactly)
    np.testing.assert_allclose(found, 2 * logdet(dense(X[:9]), 0.5))


@on_generated("torch-llvm")
def test_first_and_second_derivatives(autodiff):
    def derivatives(function, func):
        second = func.grad(lambda *a: (func.grad(function)(*a) ** 2).sum(), argnums=(0, 2))
        return lambda *a: (*func.grad(function, argnums=(0, 1, 2))(*a), *second(*a))

    def right(x, width, alpha):
        return jnp.linalg.slogdet(jnp.exp(-sqdist(x, x)[..., 0] / width) + alpha * jnp.eye(len(x)))[1]

    arrays = (X[:12], np.array(0.8), np.array(0.5))
    fused = derivatives(lambda x, width, alpha: kernel(x, width).logdet(alpha, rtol=1e-11), autodiff.func)
    with autodiff.allowing("float64"):
        found = (jax.jit(fused) if autodiff.framework == "jax" else fused)(*autodiff.arrays(*arrays))
    for each, expected in zip(found, exact(jax.jit(derivatives(right, jax)), *arrays), strict=True):
        np.testing.assert_allclose(host(each), expected, atol=1e-8 * abs(expected).max())


@on_generated("torch-llvm")
def test_a_marginal_likelihood_and_its_gradient(autodiff):
    def fused(theta):
        matrix = kernel(x, theta[0]) * theta[1]
        built = kf.nystrom(matrix, 150)
        return y @ matrix.solve(y, theta[2], preconditioner=built) + matrix.logdet(theta[2], preconditioner=built)

    def right(theta):
        matrix = jnp.exp(-sqdist(X, X)[..., 0] / theta[0]) * theta[1] + theta[2] * jnp.eye(400)
        return Y @ jnp.linalg.solve(matrix, Y) + jnp.linalg.slogdet(matrix)[1]

    theta = np.array([1.5, 2.0, 0.3], "float32")
    x, y = autodiff.arrays(X.astype("float32"), Y.astype("float32"))
    function = jax.jit(fused) if autodiff.framework == "jax" else fused
    value, (slope,) = autodiff.pullback(function, [theta], np.ones((), "float32"))
    expected, gradient = exact(jax.jit(jax.value_and_grad(right)), theta)
    np.testing.assert_allclose(host(value), expected, rtol=1e-4)
    # The standard deviations of 32 probes are below 1, 0.5 and 2.
    assert (abs(host(slope) - gradient) < [3, 1.5, 6]).all()


def test_one_preconditioner_serves_any_alpha_and_finds_the_eigenvalues():
    built = pickle.loads(pickle.dumps(kf.nystrom(kf.LinearOperator(kernel(X, 2)), 120)))
    np.testing.assert_allclose(np.sort(built.eigenvalues)[-10:], np.linalg.eigvalsh(dense(X, 2))[-10:], rtol=1e-4)
    for alpha in 1e-3, 1.0, np.logspace(-3, 1, 400):
        plain, helped = (kf.conjugate_gradient(kernel(X, 2), Y, alpha=alpha, preconditioner=p) for p in (None, built))
        assert helped.converged
        assert helped.iterations * 5 < plain.iterations
    assert not np.array_equal(built.eigenvalues, kf.nystrom(kernel(X, 2), 120, seed=1).eigenvalues)
    assert kf.nystrom(kernel(FEW), 1000).eigenvectors.shape == (24, 24)


NOT_DEFINITE = {
    "negative": lambda: (-kernel(X), 0.1),
    "one negative eigenvalue": lambda: (kernel(X, 0.1) - 1000 * kf.Vi(Y) * kf.Vj(Y) / 400**2, 1.0),
    "two negative eigenvalues": lambda: (-kf.Vi(X).dot(kf.Vj(X)), 1.0),
    "singular": lambda: (kernel(np.zeros((2, 1))), 0.0),
    "zero": lambda: (0 * kernel(FEW), 0.0),
    "NaN in alpha": lambda: (kernel(FEW), np.append(np.nan, np.ones(23))),
    "NaN": lambda: (kernel(FEW * np.nan), 1.0),
}


@pytest.mark.parametrize("name", NOT_DEFINITE)
@pytest.mark.parametrize("preconditioner", [None, "nystrom"])
def test_a_matrix_that_is_not_positive_definite_fails(name, preconditioner):
    formula, alpha = NOT_DEFINITE[name]()
    with pytest.raises(kf.ConvergenceError, match=r"did not converge.*positive definite"):
        formula.logdet(alpha, preconditioner=preconditioner)


def test_under_jit_and_vmap_only_what_failed_is_nan(on_the_cpu):
    x = FEW.astype("float32")
    both = jax.vmap(jax.value_and_grad(lambda alpha, built: kernel(x).logdet(alpha, preconditioner=built)), (0, None))
    value, slope = jax.jit(both)(jnp.array([0.5, -0.5]), kf.nystrom(kernel(x), 8))
    np.testing.assert_allclose(value, [logdet(dense(FEW), 0.5), np.nan], atol=1e-4)
    np.testing.assert_allclose(slope, [np.linalg.inv(dense(FEW) + np.eye(24) / 2).trace(), np.nan], rtol=1e-4)


def test_explain_shows_the_backend_that_was_asked_for():
    for call in lambda: kernel(X).logdet(1, backend="reference"), lambda: kf.nystrom(kernel(X), 9, backend="reference"):
        assert {each.backend for each in kf.explain(call).kernels} == {"reference"}


BAD_INPUT = {
    "logdet needs a square": lambda: (kf.Vi(Y[:5]) * kf.Vj(Y)).logdet(),
    "nystrom needs a square": lambda: kf.nystrom(kf.Vi(Y[:5]) * kf.Vj(Y), 3),
    "probes is 0": lambda: kernel(X).logdet(probes=0),
    "seed is -1": lambda: kernel(X).logdet(seed=-1),
    "rank is 2.5": lambda: kf.nystrom(kernel(X), 2.5),
    "op is a ndarray": lambda: kf.nystrom(dense(FEW), 3),
    "alpha has shape": lambda: kernel(X).logdet(X),
    "takes no operator or callable": lambda: kernel(X).logdet(preconditioner=lambda r: r),
    "no option x0=": lambda: kernel(X).logdet(x0=Y[:, None]),
    "no option maxiter=": lambda: kernel(X).logdet(maxiter=3),
    r"built for shape \(24, 24\)": lambda: kernel(X).solve(Y, 1, preconditioner=kf.nystrom(kernel(FEW), 3)),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(kf.ValidationError, match=message):
        BAD_INPUT[message]()
