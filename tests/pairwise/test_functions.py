"""Conformance: each function's values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import assert_close, columns, exact, normal, quick_on, rows

import kernfold as kf

# On arguments between 0.1 and 0.9. `g` is a second argument from the same range.
SMOOTH = {
    **{name: getattr(jnp, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tan")},
    **{name: getattr(jnp, name) for name in ("asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh")},
    "lgamma": jax.scipy.special.gammaln,
    "square": jnp.square,
    "sinc": jnp.sinc,
    "erf": jax.scipy.special.erf,
    "erfc": jax.scipy.special.erfc,
    "sigmoid": jax.nn.sigmoid,
    "rsqrt": jax.lax.rsqrt,
    "inv": jnp.reciprocal,
    "xlogx": lambda f: f * jnp.log(f),
    "sinxdivx": lambda f: jnp.sin(f) / f,
}
OTHERS = {
    "atan2": (kf.atan2, jnp.arctan2),
    "acosh": (lambda f, g: kf.acosh(f + g + 1), lambda f, g: jnp.acosh(f + g + 1)),
    "minimum": (kf.minimum, jnp.minimum),
    "maximum": (kf.maximum, jnp.maximum),
    "pow": (lambda f, g: f**g + 2**f + f**1.5 + f**-2.5 + f**0.3,) * 2,
    "whole powers": (lambda f, g: (-f) ** 3 + g**-2 + f**0 + g**0.5 + g**-0.5,) * 2,
    "abs": (lambda f, g: abs(f - g),) * 2,
    "relu": (lambda f, g: kf.relu(f - g), lambda f, g: jax.nn.relu(f - g)),
    "clamp": (lambda f, g: kf.clamp(f, 0.3, g + 0.3), lambda f, g: jnp.clip(f, 0.3, g + 0.3)),
    "ifelse": (lambda f, g: kf.ifelse(f - g, f, 2 * g), lambda f, g: jnp.where(f >= g, f, 2 * g)),
    "mod": (lambda f, g: kf.mod(f * 7, g + 1, -0.5), lambda f, g: (f * 7 + 0.5) % (g + 1) - 0.5),
    "%": (lambda f, g: (f * 7 - 3) % (g + 1) + 2 % -g,) * 2,
    "steps": (
        lambda f, g: f * (kf.floor(9 * g) + kf.ceiling(9 * f) + kf.sign(f - g) + kf.step(g - f) + kf.round(g, 1)),
        lambda f, g: f * (jnp.floor(9 * g) + jnp.ceil(9 * f) + jnp.sign(f - g) + (g >= f) + jnp.round(g, 1)),
    ),
}


@pytest.mark.slow
@quick_on("jax-llvm", "jax-xla")
def test_scalar_functions_and_their_derivatives(autodiff):
    for dtype in ("float32", "float64"):
        rng = np.random.default_rng(0)
        x, y = (rng.uniform(0.05, 0.45, (length, len(SMOOTH) + len(OTHERS))).astype(dtype) for length in (9, 11))

        def table(f, g, side, module):
            unary = [getattr(kf, name) if side == 0 else dense for name, dense in SMOOTH.items()]
            values = [function(f(at)) for at, function in enumerate(unary)]
            values += [pair[side](f(at), g(at)) for at, pair in enumerate(OTHERS.values(), len(unary))]
            return module(values)

        def fused(x, y):
            x, y = kf.Vi(x), kf.Vj(y)
            return table(lambda at: x[at] + y[at], lambda at: 2 * y[at], 0, kf.cat).sum(over="j")

        def dense(x, y):
            x, y = jnp.broadcast_arrays(rows(x), columns(y))
            return table(lambda at: (x + y)[..., at], lambda at: 2 * y[..., at], 1, lambda v: jnp.stack(v, -1)).sum(1)

        autodiff.check_derivatives(fused, dense, x, y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_over_their_whole_range(backend, dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate([np.geomspace(limits.tiny * 8, limits.max / 8, 2000), np.linspace(0, 4, 2000)])
    sizes = np.concatenate([sizes, np.linspace(0, np.log(limits.max) * 0.999, 2000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    definitions = {"exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "sqrt": np.sqrt}
    definitions |= {
        "sigmoid": scipy.special.expit,
        "sign": np.sign,
        "abs": np.abs,
        "step": lambda x: np.heaviside(x, 1),
    }
    results = kf.cat([getattr(kf, name)(kf.Vi(x)) for name in definitions]).evaluate()
    for result, (name, definition) in zip(results.T, definitions.items(), strict=True):
        with np.errstate(all="ignore"):
            expected = definition(x.astype("float64")).astype(dtype)
        # XLA's own log1p is a hundred roundings off in float64.
        roundings = 256 if (backend.backend, name) == ("xla", "log1p") else 8
        np.testing.assert_allclose(result, expected, rtol=roundings * limits.eps, atol=2 * limits.tiny, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_exponential_of_a_sum_over_its_whole_range(backend, dtype):
    limits = np.finfo(dtype)
    x = np.concatenate([np.linspace(-0.98, 0.999, 999) * np.log(limits.max), [-1e30, 1e30, -np.inf, np.inf, np.nan, 0]])
    x = x.astype(dtype)
    result = kf.exp(kf.Vi(x) + kf.Vj(np.zeros(1, dtype))).sum(over="j")[:, 0]
    with np.errstate(all="ignore"):
        expected = np.exp(x.astype("float64"))
    # As accurate as if the argument had been rounded once more.
    assert (abs(result[:999] / expected[:999] - 1) <= (abs(x[:999]) + 4) * limits.eps).all()
    np.testing.assert_array_equal(result[999:], expected[999:])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_remainder_is_numpys_to_the_bit(backend, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 41), np.arange(40) * 0.05, [2.0**19, 3e6, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal((kf.Vi(x) % kf.Vj(x)).evaluate()[..., 0], x[:, None] % x)
    assert (kf.index("i") % -3 + (kf.Vi(x) > np.inf)).evaluate()[:4, 0].tolist() == [0, -2, -1, 0]
    assert str(np.float32(2) % (kf.Vi(x) % 3)) == "2.0 % (Vi[170, 1] % 3)"


def test_values_that_are_defined_by_convention(backend):
    zero, halves = (
        kf.Vi(np.zeros((1, 1), "float32")),
        kf.Vi(np.array([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5], "float32")),
    )
    functions = [kf.rsqrt, kf.normalize, kf.xlogx, kf.sinxdivx, kf.sinc, kf.step, kf.sign, kf.relu]
    assert kf.cat([function(zero) for function in functions]).evaluate().tolist() == [[0, 0, 0, 1, 1, 1, 0, 0]]
    assert kf.round(halves).evaluate()[:, 0].tolist() == [-3, -1, 0, 1, 2, 3]
    assert kf.clampint(halves, -1, 2).evaluate()[[0, -1], 0].tolist() == [-1, 2]


def test_nan_passes_through_functions_that_pick(backend):
    nan, one = kf.Vi(np.array([np.nan], "float32")), kf.Vi(np.ones(1, "float32"))
    picks = [kf.minimum(one, nan), kf.maximum(nan, one), kf.relu(nan), kf.clamp(nan, 0, 1), kf.clamp(one, nan, 2)]
    assert np.isnan(kf.cat(*picks, kf.cat(one, nan).max(), kf.round(nan)).evaluate()).all()


def test_integer_arithmetic(backend):
    j, y = kf.index("j") - 5, kf.Vj(np.zeros(11, "float32"))
    exact_values = kf.cat(
        kf.mod(j, 3), kf.mod(j, -3), abs(j), j**2, kf.maximum(j, -1), kf.clamp(j, -2, 2), y > 0
    ).evaluate()
    n = np.arange(11) - 5
    assert exact_values.dtype == "int64"
    np.testing.assert_array_equal(
        exact_values.T, [n % 3, n % -3, abs(n), n**2, np.maximum(n, -1), n.clip(-2, 2), 0 * n]
    )
    assert_close((j / 2 + y).evaluate()[:, 0], n / 2)


@pytest.mark.parametrize("width", [3, 70])
@quick_on("jax-llvm", "jax-xla")
def test_vector_functions_and_their_derivatives(autodiff, width):
    def fused(x, y):
        x, y = kf.Vi(x), kf.Vj(y)
        d = x - y
        parts = [
            x.dot(y),
            kf.sqnorm(d),
            kf.norm(d),
            kf.normalize(d)[1:],
            d[-1] * d.max(),
            d.min(),
            d.sum() * d.argmax(),
        ]
        return kf.cat(*parts).sum(over="j")

    def dense(x, y):
        d = rows(x) - columns(y)
        length = jnp.linalg.norm(d, axis=-1)
        first = jnp.stack([x @ y.T, length**2, length], -1)
        last = jnp.stack([d[..., -1] * d.max(-1), d.min(-1), d.sum(-1) * d.argmax(-1)], -1)
        return jnp.concatenate([first, d[..., 1:] / length[..., None], last], -1).sum(1)

    autodiff.check_derivatives(fused, dense, *normal((6, width), (7, width)))


def test_cross(backend):
    x, y = normal((5, 3), (7, 3))
    assert_close(kf.cross(kf.Vi(x), kf.Vj(y)).evaluate(), np.cross(x[:, None].astype("float64"), y))
    assert_close(kf.cross(kf.Vi(x), kf.Vj(1j * y)).evaluate().imag, np.cross(x[:, None].astype("float64"), y))
    with pytest.raises(kf.ValidationError, match="widths 2 and 3"):
        kf.cross(kf.Vi(x[:, :2]), kf.Vj(y))


@pytest.mark.slow
@pytest.mark.parametrize(("nu", "curvature"), [(0.5, 0), (1.5, -3), (2.5, -5 / 3)])
def test_matern(nu, curvature):
    points = np.concatenate([normal((6, 3)), [[1e25, 0, 0]]]).astype("float32")
    x, y = kf.Vi(points[:6]), kf.Vj(points)
    r = np.sqrt(2 * nu) * np.linalg.norm(points[:6, None].astype("float64") - points, axis=-1)
    with np.errstate(invalid="ignore"):
        expected = np.where(r == 0, 1, 2 ** (1 - nu) / scipy.special.gamma(nu) * r**nu * scipy.special.kv(nu, r))
    expected[:, -1] = 0
    assert_close(kf.matern(x, y, nu).sum(over="j")[:, 0], expected.sum(1))

    def alone(x):
        return kf.matern(kf.Vi(x[None]), kf.Vj(points[:1]), nu).sum(over="j")[0, 0]

    assert not jax.grad(alone)(points[0]).any()
    np.testing.assert_allclose(jax.hessian(alone)(points[0]), curvature * np.eye(3), atol=1e-6)
    with pytest.raises(kf.ValidationError, match=r"Expected the number 0\.5"):
        kf.matern(x, y, 1)


@pytest.mark.slow
def test_a_squared_hyperbolic_distance_has_its_curvature_at_0():
    def squared(t):
        return (kf.acosh(kf.cosh(kf.Vi(t[None]) - kf.Vj(np.zeros(1, "float32")))) ** 2).sum(over="j")[0, 0]

    assert jax.grad(jax.grad(squared))(jnp.float32(0)) == pytest.approx(2)


@pytest.mark.slow
def test_the_bounds_of_the_functions_hide_no_extreme():
    x, y = (np.random.default_rng(0).random((length, 2), "float32") for length in (40, 2000))
    f = (kf.Vi(x) - kf.Vj(y))[0]
    values = [kf.asinh(f), kf.acosh(f + 1.9), kf.atanh(f), kf.asin(f * 1.1), kf.acos(f), kf.cosh(f), f % 0.3]
    for value in (kf.cat(values), kf.lgamma(f + 1.2)):
        results = []
        for prune in (False, True):
            with kf.options(backend="llvm", prune=prune):
                results.append(kf.cat(value, -value).min_argmin(over="j"))
        np.testing.assert_array_equal(*results)


def test_every_function_is_a_method():
    x = normal((4, 3))
    assert_close(
        kf.Vi(x).sqdist(1).sqrt().tanh().evaluate(),
        exact(lambda x: jnp.tanh(jnp.linalg.norm(x - 1, axis=1)), x)[:, None],
    )
    modules = {f"kernfold._pairwise.formula.{name}" for name in ("calculus", "complex", "functions", "tensors")}
    names = [name for name in kf.__all__ if name.islower() and getattr(getattr(kf, name), "__module__", "") in modules]
    assert len(names) > 70
    assert [name for name in names if getattr(kf.Formula, name, None) is not getattr(kf, name)] == [
        "imag",  # These two are properties, as in NumPy.
        "real",
    ]


@pytest.mark.parametrize("exponent", [1.5, -1.5])
def test_half_powers_of_special_values_in_a_sum(backend, exponent):
    x = np.array([-np.inf, np.inf, -0.0, -4, 4], "float32")
    found = ((kf.Vi(x) * kf.Vj(np.ones(1, "float32"))) ** exponent).sum(over="j")
    with np.errstate(all="ignore"):
        assert_close(found[:, 0], np.power(x.astype("float64"), exponent))
