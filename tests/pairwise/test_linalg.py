"""Operators and solves, against dense linear algebra in float64."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
from jax.sharding import PartitionSpec
from support import Setup, assert_close, exact, host, need, normal, on_generated, quick_on, sqdist

import kernfold as kf
from kernfold._pairwise.linalg import cg

X, B = normal((60, 2), (60, 3), dtype="float64")


def kernel(x, width=1.0):
    return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)) / width)


def dense_kernel(x, width=1.0):
    return jnp.exp(-sqdist(x, x)[..., 0] / width)


K = exact(dense_kernel, X)


def assert_solves(found, expected, tolerance=1e-8):
    assert host(found).shape == expected.shape
    np.testing.assert_allclose(host(found), expected, rtol=0, atol=tolerance * abs(expected).max())


def test_an_operator_is_its_matrix(backend):
    op = kf.LinearOperator(kf.Vi(X[:, 0]) * kf.Vj(X[:40, 1]) + kf.index("j"))
    matrix = np.outer(X[:, 0], X[:40, 1]) + np.arange(40)
    assert (op.shape, op.T.shape, op.dtype) == ((60, 40), (40, 60), np.float64)
    assert_close(
        [op @ B[:40], op.matvec(B[:40, 0]), op.rmatvec(B[:, 0])],
        [matrix @ B[:40], matrix @ B[:40, 0], B[:, 0] @ matrix],
        "float64",
    )
    square = kf.LinearOperator((kf.Vi(X[:, 0]) - 2 * kf.Vj(X[:, 1]) + kf.index("j")).T)
    assert_close(square.diagonal(), X[:, 0] - 2 * X[:, 1] + np.arange(60), "float64")


def test_scipy_takes_the_operator():
    op = kf.LinearOperator(kernel(X) + (kf.index("i") == kf.index("j")))
    assert_solves(scipy.sparse.linalg.eigsh(op, 3)[0], np.linalg.eigvalsh(K)[-3:] + 1)
    assert_solves(scipy.sparse.linalg.cg(op, B[:, 0], rtol=1e-12)[0], np.linalg.solve(K + np.eye(60), B[:, 0]))


@pytest.mark.parametrize("preconditioner", [None, "nystrom"])
def test_solves_with_batches_columns_and_a_diagonal(anywhere, preconditioner):
    points, alpha = np.stack([X, X * 2]), np.linspace(0.1, 1, 60)
    expected = np.linalg.solve(exact(dense_kernel, points) + np.diag(alpha), B[None])
    with anywhere.allowing("float64"):
        x, b, alpha = anywhere.arrays(points, B, alpha)
        found = kernel(x).solve(b, alpha, rtol=1e-11, preconditioner=preconditioner)
    assert type(found) is type(x)
    assert_solves(found, expected)


def test_the_default_tolerance_is_reached_in_float32(backend):
    found = kernel(X.astype("float32")).solve(B[:, 0].astype("float32") * 1e-25, 0.01)
    assert found.dtype == "float32"
    assert_solves(found, np.linalg.solve(K + 0.01 * np.eye(60), B[:, 0] * 1e-25), 1e-3)


def test_a_solve_whose_right_side_is_in_the_formula():
    assert_solves(kernel(X).solve(X, 1, rtol=1e-11), np.linalg.solve(K + np.eye(60), X))


@quick_on("jax-llvm", "torch-llvm")
def test_first_and_second_derivatives_of_a_solve(autodiff):
    def derivatives(solve, func):
        def loss(x, b, width, alpha):
            return (solve(x, b, width, alpha) ** 2).sum()

        second = func.grad(lambda *a: (func.grad(loss)(*a) ** 2).sum(), argnums=(0, 2))
        return lambda *a: (*func.grad(loss, argnums=(0, 1, 2, 3))(*a), *second(*a))

    def dense(x, b, width, alpha):
        return jnp.linalg.solve(dense_kernel(x, width) + alpha * jnp.eye(len(x)), b)

    arrays = (X[:12], B[:12], np.array(0.8), np.array(0.5))
    fused = derivatives(lambda x, b, width, alpha: kernel(x, width).solve(b, alpha, rtol=1e-12), autodiff.func)
    with autodiff.allowing("float64"):
        found = (jax.jit(fused) if autodiff.framework == "jax" else fused)(*autodiff.arrays(*arrays))
    for each, expected in zip(found, exact(jax.jit(derivatives(dense, jax)), *arrays), strict=True):
        assert_solves(each, expected)


def test_forward_mode_and_vmap_under_jax(on_jax):
    def change(solve):
        return jax.jit(jax.vmap(lambda width: jax.jvp(solve, (width,), (jnp.ones_like(width),))[1]))

    expected = exact(change(lambda width: jnp.linalg.solve(dense_kernel(X, width) + np.eye(60), B)), [1, 2])
    with on_jax.allowing("float64"):
        assert_solves(change(lambda width: kernel(X, width).solve(B, 1, rtol=1e-12))(jnp.array([1.0, 2.0])), expected)


def test_nystrom_saves_most_iterations():
    x, b = normal((1500, 2), (1500,))
    plain, helped = (kf.conjugate_gradient(kernel(x, 4), b, alpha=0.05, preconditioner=p) for p in (None, "nystrom"))
    assert plain.converged
    assert helped.converged
    assert helped.iterations * 4 < plain.iterations
    assert_solves(helped.x, np.linalg.solve(exact(lambda x: dense_kernel(x, 4), x) + 0.05 * np.eye(1500), b), 1e-3)


def test_conjugate_gradient_takes_callables_and_a_first_guess():
    matrix, b = K + np.eye(60), B[:, 0]
    expected = np.linalg.solve(matrix, b)
    for preconditioner in (None, "nystrom", lambda r: r / matrix.diagonal()):
        found = kf.conjugate_gradient(lambda v: matrix @ v, b, rtol=1e-11, preconditioner=preconditioner)
        assert_solves(found.x, expected)
        assert found.residual == pytest.approx(np.linalg.norm(matrix @ found.x - b) / np.linalg.norm(b), abs=1e-14)
    assert kf.conjugate_gradient(kernel(X), b, alpha=1, x0=expected).iterations == 0
    stopped = kf.conjugate_gradient(kernel(X), np.stack([b, 0 * b], 1), alpha=1, max_iter=2)
    assert (stopped.iterations, stopped.converged.tolist()) == (2, [False, True])


def test_a_right_side_that_is_the_very_array_of_the_formula(on_jax):
    with on_jax.allowing("float64"):
        x = jnp.asarray(X)
        assert_solves(kernel(x).solve(x, 0.5, rtol=1e-11), np.linalg.solve(K + 0.5 * np.eye(60), X))


def test_a_matrix_that_is_not_definite(anywhere):
    points, b = np.array([0.0, 1, 2, 4]), np.array([[1.0, 0, 1], [-1, 0, 1], [2, 0, 1], [0, 0, 1]])
    with anywhere.allowing("float64"):
        x = anywhere.array(points)
        found = (abs(kf.Vi(x) - kf.Vj(x)) ** 3).solve(anywhere.array(b))
    assert_solves(found, np.linalg.solve(abs(points[:, None] - points) ** 3, b), 1e-5)


@pytest.mark.parametrize("preconditioner", [None, "nystrom", lambda residual: -residual])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-5)])
def test_distances_negative_matrices_and_a_curvature_of_zero(dtype, tolerance, preconditioner):
    x, b = X.astype(dtype), np.column_stack([B, np.eye(60)[0]]).astype(dtype)
    distances = kf.norm(kf.Vi(x) - kf.Vj(x)).solve(b, preconditioner=preconditioner)
    assert_solves(distances, np.linalg.solve(np.sqrt(sqdist(X, X)[..., 0]), b), tolerance)
    negative = (-kernel(x)).solve(b, -0.5, preconditioner=preconditioner)
    assert_solves(negative, np.linalg.solve(-K - 0.5 * np.eye(60), b), tolerance)


@pytest.mark.parametrize("preconditioner", [None, "nystrom"])
@pytest.mark.parametrize(("matrix", "right"), [(1e-33, 1e-33), (1e37, 1e37), (1e-30, 1e5), (1e30, 1e-5), (1, 1e37)])
def test_matrices_near_the_ends_of_the_dtype(matrix, right, preconditioner):
    x, b = X.astype("float32"), (B * right).astype("float32")
    found = (kernel(x) * matrix).solve(b, matrix, preconditioner=preconditioner)
    assert_solves(found, np.linalg.solve(K + np.eye(60), B) * right / matrix, 1e-4)


def test_a_small_residual_does_not_excuse_an_x_without_a_right_digit():
    """The eigenvalues run from 1 to 1e-8, so rounding the matrix to float32 changes x entirely."""
    basis, values = np.linalg.qr(normal((12, 12), dtype="float64")).Q, np.repeat([1, 1e-3, 1e-8], 4)
    matrix = (basis * values @ basis.T + 1e-7 * np.eye(12)).astype("float32")
    found = kf.conjugate_gradient(lambda v: matrix @ v, (basis @ (values + 1e-4)).astype("float32"))
    assert found.residual < 0.01
    assert not found.converged


NAMED = kf.compile((kf.exp(-kf.sqdist(kf.Vi("x", 2), kf.Vj("y", 2))) * kf.Vj("w") * kf.Vj("b")).sum_over("j"))
LOPSIDED = {
    "formula": lambda x, w, b: (kernel(x) * kf.Vj(w)).solve(b, 10.0, rtol=1e-12),
    "named": lambda x, w, b: NAMED.solve("b", b, x=x, y=x, w=w, alpha=10.0, eps=1e-12),
}


GENERATED = on_generated("jax-llvm", "torch-llvm")


@GENERATED
@pytest.mark.parametrize("name", LOPSIDED)
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_derivatives_of_a_matrix_that_is_not_symmetric(autodiff, name, order):
    def derivatives(solve, func):
        first = func.grad(lambda *arrays: (solve(*arrays) ** 3).sum(), argnums=(0, 1, 2))
        return first if order == 1 else func.grad(lambda *a: sum((g**2).sum() for g in first(*a)), argnums=(0, 1, 2))

    def dense(x, w, b):
        return jnp.linalg.solve(dense_kernel(x) * w + 10 * jnp.eye(len(x)), b)

    arrays = (X[:9], np.linspace(0.2, 2, 9), B[:9, 0])
    fused = derivatives(LOPSIDED[name], autodiff.func)
    with autodiff.allowing("float64"):
        found = (jax.jit(fused) if autodiff.framework == "jax" else fused)(*autodiff.arrays(*arrays))
    for each, expected in zip(found, exact(jax.jit(derivatives(dense, jax)), *arrays), strict=True):
        assert_solves(each, expected)


@pytest.mark.parametrize("skew", [0, 0.05])
def test_the_gradient_of_a_quadratic_form_reuses_the_solution(on_torch, skew, monkeypatch):
    def spy(*arguments):
        found = iterate(*arguments)
        iterations.append(found.iterations)
        return found

    iterate, iterations = cg.iterate, []
    monkeypatch.setattr(cg, "iterate", spy)
    x, b, y = on_torch.arrays(X, B, B)
    matrix = kernel(x) * (1 + skew * (kf.index("i") < kf.index("j")))
    (3 * y * matrix.solve(b.requires_grad_(), 1.0, rtol=1e-10)).sum().backward()
    assert_solves(b.grad, np.linalg.solve((K * (1 + skew * np.triu(np.ones_like(K), 1))).T + np.eye(60), 3 * B))
    assert (iterations[1] == 0) == (skew == 0)


def test_a_preconditioner_and_a_first_guess_may_depend_on_what_is_differentiated(on_the_cpu):
    def loss(alpha):
        diagonal = kf.LinearOperator(kernel(X[:9])).diagonal() + alpha
        x = jnp.asarray(X[:9])
        return kernel(x).solve(B[:9, 0].tolist(), alpha, x0=B[:9, 0] / diagonal, preconditioner=lambda r: r / diagonal)[
            0
        ]

    inverse = np.linalg.inv(K[:9, :9] + 2 * np.eye(9))
    assert_solves(jax.grad(jax.jit(loss))(2.0), -(inverse @ inverse @ B[:9, 0])[0], 1e-4)


@pytest.mark.parametrize("framework", ["jax", "torch"])
@pytest.mark.parametrize("op", [lambda s, x: kernel(x, s), lambda s, x: lambda v: s * v], ids=["formula", "callable"])
def test_conjugate_gradient_refuses_derivatives(framework, op, on_the_cpu):
    need(framework)
    setup = Setup(framework, "llvm")
    x, b, s = setup.arrays(*(array.astype("float32") for array in (X[:9], B[:9, 0], np.array(2))))
    with pytest.raises(kf.UnsupportedError, match="has no derivative"):
        setup.func.grad(lambda s: kf.conjugate_gradient(op(s, x), b, alpha=1).x.sum() + s)(s)


def test_the_diagonal_has_derivatives(autodiff):
    def diagonal(x):
        return kf.LinearOperator(kf.Vi(x).dot(kf.Vj(x)) ** 2).diagonal()

    autodiff.check_derivatives(diagonal, lambda x: (x * x).sum(-1) ** 2, X[:9].astype("float32"))


def test_inside_shard_map_with_a_replicated_right_side(on_the_cpu):
    def local(x, b):
        own = kf.conjugate_gradient(lambda v: kernel(x[0]) @ v + v, b).x if with_callable else 0
        return kernel(x[0]).solve(b, 1.0)[None] + own

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=(PartitionSpec("d"), PartitionSpec()), out_specs=PartitionSpec("d")
    )
    x, b, with_callable = X[:18].reshape(2, 9, 2), B[:9, 0], True
    inverses = np.linalg.inv(exact(dense_kernel, x) + np.eye(9))
    assert_solves(jax.jit(sharded)(x, b), 2 * inverses @ b, 1e-4)
    with_callable = False
    assert_solves(jax.jit(jax.grad(lambda b: sharded(x, b).sum()))(b), inverses.sum((0, 1)), 1e-4)


def test_on_an_explicit_mesh_with_nystrom_and_traced_labels():
    @jax.jit
    def solve(x, b, alpha, labels):
        return kernel(x).solve(b, alpha, preconditioner="nystrom", ranges=kf.ranges_from_labels(labels, labels))

    labels = np.arange(60) // 25
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        found = solve(*jax.device_put((X, B, np.ones(60), labels), PartitionSpec("d")))
    assert_solves(found, np.linalg.solve(K * (labels[:, None] == labels) + np.eye(60), B), 1e-4)


@GENERATED
def test_a_solve_on_large_integers(autodiff):
    def solve(b):
        t = autodiff.array((1_700_000_000 + steps).astype("int32"))
        return kf.exp(-abs(kf.Vi(t) - kf.Vj(t)) / 5).solve(b, 0.5, preconditioner="nystrom")

    steps, b = np.arange(9) ** 2, B[:9].astype("float32")
    found, (slope,) = autodiff.pullback(solve, [b], b)
    expected = np.linalg.solve(np.exp(-abs(steps[:, None] - steps) / 5) + 0.5 * np.eye(9), b)
    assert_solves(found, expected, 1e-5)
    assert_solves(slope, expected, 1e-5)


def test_eager_solves_under_jax_are_compiled_once(on_the_cpu):
    def solves(width):
        jax.grad(lambda width: kernel(x, width).solve(b, width, rtol=1e-5 * int(width)).sum())(width)
        kernel(x).solve(b, width, preconditioner=lambda residual: residual / width)
        kf.conjugate_gradient(lambda v: width * v, b)

    def count(event, duration, **details):
        compilations.append(event.endswith("backend_compile_duration"))

    x, b, compilations = jnp.asarray(X[:9], "float32"), jnp.asarray(B[:9, 0], "float32"), []
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        solves(1.0)
        assert any(compilations)
        compilations.clear()
        solves(2.0)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert not any(compilations)


def test_nystrom_under_autocast_and_tf32(on_torch, coarse_products):
    x, b = on_torch.arrays(X.astype("float32"), B.astype("float32"))
    found = kernel(x).solve(b.requires_grad_(), 0.1, preconditioner="nystrom")
    found.sum().backward()
    inverse = np.linalg.inv(K + 0.1 * np.eye(60))
    assert found.dtype == b.dtype
    assert_solves(found, inverse @ B, 1e-4)
    assert_solves(b.grad, inverse @ np.ones_like(B), 1e-4)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_operators_can_be_copied(clone):
    labels, named = np.arange(60) // 20, NAMED.linear_operator("b", x=X, y=X, w=B[:, 0])
    op = kf.LinearOperator(kernel(X), ranges=kf.ranges_from_labels(labels, labels))
    assert_close(
        [clone(op) @ B, clone(named.T) @ B], [K * (labels[:, None] == labels) @ B, B[:, :1] * K @ B], "float64"
    )


FAILURES = {
    "singular": lambda: (kernel(np.zeros((2, 1))), np.array([1.0, -1.0])),
    "NaN in b": lambda: (kernel(np.zeros((2, 1))), np.array([1.0, np.nan])),
    "NaN in the matrix": lambda: (kernel(X * np.nan), B),
    "singular and negative": lambda: (-kernel(np.repeat(X[:5], 2, 0)), B[:10]),
    "not symmetric": lambda: ((kf.index("i") <= kf.index("j")) + 0 * kernel(X), B),
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("preconditioner", [None, "nystrom"])
def test_a_solve_that_fails_says_so(name, preconditioner):
    formula, b = FAILURES[name]()
    with pytest.raises(kf.ConvergenceError, match="did not converge"):
        formula.solve(b, preconditioner=preconditioner, max_iter=600)


def test_too_few_iterations_are_named_as_the_cause():
    with pytest.raises(kf.ConvergenceError, match=r"3 of at most 3 .* Raise max_iter"):
        kernel(X).solve(B, 0.1, max_iter=3)


def test_under_jit_only_the_failed_columns_are_nan(on_jax):
    def solve(b):
        return kernel(jnp.zeros((2, 1))).solve(b)

    b = jnp.array([[1.0, 1.0], [-1.0, 1.0]])
    np.testing.assert_array_equal(jax.jit(solve)(b), [[np.nan, 0.5], [np.nan, 0.5]])
    with pytest.raises(kf.ConvergenceError):
        solve(b)


BAD_INPUT = {
    "needs a square matrix": lambda: (kf.Vi(X[:5, 0]) * kf.Vj(X[:, 0])).solve(B),
    "with one component": lambda: kf.LinearOperator(kf.Vi(X) * kf.Vj(X)),
    "have 60 and 5 rows": lambda: kernel(X).solve(B[:5]),
    "alpha has shape": lambda: kernel(X).solve(B, B),
    "x0 has shape": lambda: kernel(X).solve(B, x0=X),
    "rtol is -1": lambda: kernel(X).solve(B, rtol=-1),
    "preconditioner is 'jacobi'": lambda: kernel(X).solve(B, preconditioner="jacobi"),
    "op is a ndarray": lambda: kf.conjugate_gradient(K, B),
    "turned shape": lambda: kf.conjugate_gradient(lambda v: v[:5], B),
    'no option rank=. Write preconditioner="nystrom"': lambda: kernel(X).solve(B, rank=200),
    "no option maxiter=. Write max_iter=": lambda: kernel(X).solve(B, maxiter=3),
    "no option rank=": lambda: NAMED.solve("b", B[:, :1], x=X, y=X, w=B[:, 0], rank=200),
    "'alpha' has masked entries": lambda: kernel(X).solve(B, np.ma.masked_less(B[:, 0], 0)),
    "operand has masked": lambda: NAMED.linear_operator("b", x=X, y=X, w=X[:, 0]) @ np.ma.masked_less(B, 0),
    "write op.T @ b": lambda: B[:, 0] @ kf.LinearOperator(kernel(X)),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(kf.ValidationError, match=message):
        BAD_INPUT[message]()
