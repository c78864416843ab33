"""`sinkhorn` and `sinkhorn_divergence`, against a dense solver in float64 and against GeomLoss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy.special import logsumexp
from support import exact, host, need, on_generated, sqdist

import kernfold as kf
from kernfold._pairwise.transport import iteration, sampling


def cloud(size, seed, batch=()):
    rng = np.random.default_rng(seed)
    return rng.random((*batch, size, 2)) ** (1 + seed), rng.dirichlet(np.full(size, 2), batch)


(X, A), (Y, B) = cloud(30, 0), cloud(23, 1)


def squares(x, y):
    return sqdist(x, y)[..., 0]


def dense(cost, a, b, epsilon):
    """The plan by matrix scaling, and its objective by the definition."""
    kernel, v = np.exp(-cost / epsilon), np.ones(len(b))
    for _ in range(3000):
        u = a / (kernel @ v)
        v = b / (kernel.T @ u)
    plan, product = u[:, None] * kernel * v, np.outer(a, b)
    np.testing.assert_allclose(plan.sum(1), a, rtol=1e-10)
    kept = plan > 0
    entropy = plan[kept] @ np.log(plan[kept] / product[kept]) - plan.sum() + product.sum()
    return plan, plan[kept] @ cost[kept] + epsilon * entropy


def dense_divergence(cost, x, y, a, b, epsilon):
    problems = (x, y, a, b), (x, x, a, a), (y, y, b, b)
    return np.array([1, -0.5, -0.5]) @ [dense(cost(u, v), p, q, epsilon)[1] for u, v, p, q in problems]


def unrolled(cost, a, b, epsilon):
    """The potentials, the plan and the value, for JAX to differentiate through the iterations."""

    def step(v, _):
        return 1 / (kernel.T @ (a / (kernel @ (b * v)))), None

    kernel = jnp.exp(-cost / epsilon)
    v = jax.lax.scan(step, jnp.ones_like(b), length=300)[0]
    f, g = -epsilon * jnp.log(kernel @ (b * v)), epsilon * jnp.log(v)
    shift = (a @ f - b @ g) / 2
    return f - shift, g + shift, jnp.outer(a * jnp.exp(f / epsilon), b * v) * kernel, a @ f + b @ g


def marginals_error(result, cost, a, b, epsilon):
    logits = (host(result.f).astype(float)[:, None] + host(result.g) - cost) / epsilon
    rows, columns = np.exp(logsumexp(logits, 1, b)), np.exp(logsumexp(logits, 0, a[:, None]))
    return a @ abs(rows - 1) + b @ abs(columns - 1)


def test_a_batch_with_zero_weights_has_the_dense_plans(anywhere):
    xs, weights = cloud(30, 2, (2,))
    weights[0, :7] = 0
    weights /= weights.sum(-1, keepdims=True)
    with anywhere.allowing("float64"):
        arrays = anywhere.arrays(xs, Y, weights, B)
        result = kf.sinkhorn(*arrays, epsilon=0.02, atol=1e-10)
        plans = host(result.plan.evaluate())[..., 0]
    assert type(result.value) is type(result.f) is type(arrays[0])
    assert (result.f.shape, result.g.shape, host(result.converged).tolist()) == ((2, 30), (2, 23), [True, True])
    for x, a, plan, value in zip(xs, weights, plans, host(result.value), strict=True):
        expected = dense(squares(x, Y), a, B, 0.02)
        np.testing.assert_allclose(plan, expected[0], atol=1e-9)
        np.testing.assert_allclose(value, expected[1], rtol=1e-12)


COSTS = {
    "default": (None, squares),
    "l1": (lambda x, y: abs(x - y).sum(), lambda x, y: abs(x[:, None] - y).sum(-1)),
    "not symmetric": (lambda x, y: kf.sqdist(x, 0.5 * y + 0.1), lambda x, y: squares(x, 0.5 * y + 0.1)),
    "infinite": (
        lambda x, y: kf.where(kf.sqdist(x, y) < 1, kf.sqdist(x, y), np.inf),
        lambda x, y: np.where(squares(x, y) < 1, squares(x, y), np.inf),
    ),
}


@pytest.mark.parametrize(("name", "mass"), [*((name, 1) for name in COSTS), ("default", 7), ("default", 1e-4)])
def test_any_cost_and_mass(name, mass):
    (cost, right), a, b = COSTS[name], A * mass, B * mass
    result, (plan, value) = kf.sinkhorn(X, Y, a, b, epsilon=0.1, cost=cost, atol=1e-8), dense(right(X, Y), a, b, 0.1)
    np.testing.assert_allclose(result.plan.evaluate()[..., 0], plan, atol=1e-8 * mass)
    np.testing.assert_allclose(result.value, value, rtol=1e-10)
    found = kf.sinkhorn_divergence(X, Y, a, b, epsilon=0.1, cost=cost, atol=1e-8)
    np.testing.assert_allclose(found, dense_divergence(right, X, Y, a, b, 0.1), rtol=1e-9)


def clusters():
    rng, labels = np.random.default_rng(0), np.arange(120) % 6
    centres, weights = 3 * rng.standard_normal((6, 2))[labels], 1 + rng.standard_normal(6)[labels] / 50
    return (
        centres + cloud(120, 0)[0] / 3,
        centres + cloud(120, 1)[0] / 3,
        np.full(120, 1 / 120),
        weights / weights.sum(),
    )


HARD = {
    "a tiny epsilon": lambda: (X, Y, A, B, 2e-4),
    "clusters that must exchange a little mass": lambda: (*clusters(), 0.03),
    "an outlier": lambda: (np.vstack([X[1:], [[30, 30]]]), Y, A, B, 0.02),
    "one point": lambda: (X[:1], Y, np.ones(1), B, 0.01),
    "tiny distances": lambda: (X * 1e-12, Y * 1e-12, A, B, 1e-26),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_cases_meet_atol_in_float32(name):
    *arrays, epsilon = HARD[name]()
    x, y, a, b = (each.astype("float32") for each in arrays)
    result = kf.sinkhorn(x, y, a, b, epsilon=epsilon)
    assert result.converged
    assert result.iterations < 400
    assert result.value.dtype == "float32"
    assert marginals_error(result, squares(x.astype(float), y), a, b, epsilon) <= 1e-3


def test_the_divergence_of_distant_clouds_in_float32():
    x = X.astype("float32")
    np.testing.assert_allclose(kf.sinkhorn_divergence(x, x + np.float32([300, 400]), epsilon=0.01), 500**2, rtol=1e-6)


def test_a_sample_saves_iterations_on_the_whole(monkeypatch):
    (x, a), (y, b) = cloud(600, 0), cloud(500, 1)
    whole = kf.sinkhorn(x, y, a, b, epsilon=0.01)
    monkeypatch.setattr(iteration, "_SAMPLED_PAIRS", 10**5)
    monkeypatch.setattr(sampling, "_LEAST", 200)
    sampled = kf.sinkhorn(x, y, a, b, epsilon=0.01)
    assert sampled.iterations < whole.iterations
    assert marginals_error(sampled, squares(x, y), a, b, 0.01) <= 1e-3


@on_generated("torch-llvm")
def test_gradients_of_the_divergence(autodiff):
    def fused(x, y, a, b, stretch, epsilon):
        def cost(x, y):
            return kf.sqdist(x * kf.Param(stretch), y * kf.Param(stretch))

        return kf.sinkhorn_divergence(x, y, a / a.sum(), b / b.sum(), epsilon=epsilon, cost=cost, atol=1e-11)

    def right(x, y, a, b, stretch, epsilon):
        x, y, a, b = x * stretch, y * stretch, a / a.sum(), b / b.sum()
        across, first, second = (
            unrolled(squares(u, v), p, q, epsilon)[3] for u, v, p, q in ((x, y, a, b), (x, x, a, a), (y, y, b, b))
        )
        return across - first / 2 - second / 2

    arrays = [X, Y, A * (np.arange(30) > 3), B * (np.arange(23) > 0), np.array([1.2, 0.7]), np.array(0.2)]
    with autodiff.allowing("float64"):
        found = autodiff.pullback(jax.jit(fused) if autodiff.framework == "jax" else fused, arrays, np.ones(()))
    expected = exact(jax.jit(jax.value_and_grad(right, range(6))), *arrays)
    for each, other in zip([found[0], *found[1]], [expected[0], *expected[1]], strict=True):
        np.testing.assert_allclose(host(each), other, atol=1e-9)


@on_generated("torch-llvm")
def test_derivatives_of_potentials_and_plan_and_second_ones_of_the_value(autodiff):
    def derivatives(solve, func):
        def loss(x, a):
            f, g, moved, _ = solve(x, a / a.sum())
            return (f**2).sum() + (g**3).sum() + 100 * (moved**2).sum()

        slope = func.grad(lambda x, a: solve(x, a / a.sum())[3])
        return func.grad(lambda x, a: loss(x, a) + 100 * (slope(x, a) ** 2).sum(), argnums=(0, 1))

    def fused(x, a):
        result = kf.sinkhorn(x, y, a, b, epsilon=0.2, atol=1e-12)
        return result.f, result.g, result.plan @ y, result.value

    def right(x, a):
        f, g, plan, value = unrolled(squares(x, Y), a, weights, 0.2)
        return f, g, plan @ Y, value

    weights = B * (np.arange(23) > 0) / B[1:].sum()
    arrays, function = (X, A * (np.arange(30) > 3)), derivatives(fused, autodiff.func)
    with autodiff.allowing("float64"):
        y, b = autodiff.arrays(Y, weights)
        found = (jax.jit(function) if autodiff.framework == "jax" else function)(*autodiff.arrays(*arrays))
    for each, expected in zip(found, exact(jax.jit(derivatives(right, jax)), *arrays), strict=True):
        np.testing.assert_allclose(host(each), expected, atol=1e-7 * abs(expected).max())


def test_geomloss_agrees():
    need("geomloss")
    import torch
    from geomloss import SamplesLoss

    a, x, b, y = (torch.tensor(each).float().requires_grad_() for each in (A, X, B, Y))
    # Its cost is half of ours, and its epsilon is the square of the blur.
    theirs = 2 * SamplesLoss("sinkhorn", blur=0.2, scaling=0.995, backend="tensorized")(a, x, b, y)
    ours = kf.sinkhorn_divergence(x, y, a, b, epsilon=2 * 0.2**2)
    np.testing.assert_allclose(host(ours), host(theirs), rtol=1e-3)
    for each, other in zip(*(host(torch.autograd.grad(loss, (x, y, a, b))) for loss in (ours, theirs)), strict=True):
        np.testing.assert_allclose(each, other, atol=0.02 * abs(other).max())


@pytest.mark.parametrize("padding", [[np.nan, np.inf], [1e200, 0], [1e9, -1e9]])
def test_padding_may_hold_anything(on_torch, padding):
    x, y, a = on_torch.arrays(np.vstack([X, [padding]]), Y, np.append(A, 0))
    found = kf.sinkhorn_divergence(x.requires_grad_(), y, a, epsilon=0.1, atol=1e-8)
    found.backward()
    np.testing.assert_allclose(host(found), dense_divergence(squares, X, Y, A, np.full(23, 1 / 23), 0.1))
    assert x.grad[:-1].isfinite().all()
    np.testing.assert_allclose(
        host(kf.sinkhorn_divergence(y.float(), x.float(), None, a.float(), epsilon=0.1)), host(found), rtol=1e-4
    )
    assert not x.grad[-1].any()


def test_under_jit_and_vmap_only_what_failed_is_nan(on_the_cpu):
    def divergence(x, a, epsilon):
        return kf.sinkhorn_divergence(x, Y, a, B, epsilon=epsilon)

    negative = A + np.append([-1, 1], np.zeros(28))
    cases = (X, A, 0.1), (X * np.nan, A, 0.1), (X, 2 * A, 0.1), (X, negative, 0.1), (X, A, -0.1), (X * 100, A, 0.001)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(divergence)))(*map(jnp.array, zip(*cases, strict=True)))
    np.testing.assert_allclose(values, [dense_divergence(squares, X, Y, A, B, 0.1), *[np.nan] * 5], rtol=1e-4)
    assert np.isnan(slopes).any((1, 2)).tolist() == [False, *[True] * 5]


@pytest.mark.slow
def test_numpy_arrays_are_constants_of_an_eager_gradient(on_the_cpu):
    def divergence(y):
        return kf.sinkhorn_divergence(X, y, epsilon=0.1, cost=lambda x, y: kf.sqdist(x, y) * kf.Param(np.ones(1)))

    # Moving a cloud changes the cost as it does between the two means.
    np.testing.assert_allclose(jax.grad(divergence)(Y).sum(0), 2 * (Y.mean(0) - X.mean(0)), atol=2e-3)


@pytest.mark.slow
def test_the_result_leaves_jit_on_an_explicit_mesh():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        x, y = jax.device_put((X, Y[:22]), PartitionSpec("d"))
        result = jax.jit(lambda x, y: kf.sinkhorn(x, y, epsilon=0.1, atol=1e-5))(x, y)
        found = result.plan @ y
    plan, _ = dense(squares(X, Y[:22]), np.full(30, 1 / 30), np.full(22, 1 / 22), 0.1)
    np.testing.assert_allclose(found, plan @ Y[:22], atol=1e-5)


FAILURES = {
    "2 of at most 2 iterations.*Raise max_iter": lambda: {"max_iter": 2},
    "must not be NaN": lambda: {"x": np.vstack([X, [[np.nan, 0]]])},
    "rounding in float32": lambda: {"x": X.astype("float32") * 100, "y": Y.astype("float32")},
}


@pytest.mark.parametrize("message", FAILURES)
def test_a_failure_is_reported_or_raised(message):
    arguments = {"x": X, "y": Y, "epsilon": 0.01} | FAILURES[message]()
    result = kf.sinkhorn(**arguments)
    assert not result.converged
    assert result.iterations < 500
    assert np.isnan(result.value) == ("NaN" in message)
    with pytest.raises(kf.ConvergenceError, match=f"did not converge.*{message}"):
        kf.sinkhorn_divergence(**arguments)


def test_explain_shows_the_backend_that_was_asked_for():
    report = kf.explain(kf.sinkhorn_divergence, X, Y, epsilon=0.1, backend="reference")
    assert {each.backend for each in report.kernels} == {"reference"}


BAD_INPUT = {
    "epsilon is 0": {"epsilon": 0},
    "epsilon is nan": {"epsilon": np.nan},
    "epsilon is -1": {"x": X.tolist(), "y": Y.tolist(), "epsilon": jnp.array(-1.0)},
    "epsilon is array": {"epsilon": A},
    "weights a have a least entry of -": {"a": A - 0.02},
    "weights b have a least entry of 0 and a sum of 0": {"b": 0 * B},
    "weights b have a least entry of nan": {"b": np.nan * B},
    "unbalanced: a sums to 1.01 and b to 1": {"a": 1.01 * A},
    r"weights a have shape \(23,\), and x has 30": {"a": B},
    "'x' has no points": {"x": X[:0]},
    "x has 1 coordinates and y has 2": {"x": A},
    "do not broadcast": {"x": np.stack([X] * 2), "b": np.stack([B] * 3)},
    "cost is 'l1'": {"cost": "l1"},
    "with one component": {"cost": lambda x, y: x - y},
    "of both points": {"cost": lambda x, y: x.sum()},
    "atol is 0": {"atol": 0},
    "max_iter is 0": {"max_iter": 0},
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    for call in kf.sinkhorn, kf.sinkhorn_divergence:
        with pytest.raises(kf.ValidationError, match=message):
            call(**{"x": X, "y": Y, "epsilon": 0.1} | BAD_INPUT[message])
