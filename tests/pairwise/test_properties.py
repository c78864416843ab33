"""Random formulas, shapes and reductions, against dense float64 code that shares nothing with kernfold."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from support import assert_close, columns, exact, normal, quick_jit, quick_on, rows

import kernfold as kf


def total(f):
    return f.sum(-1, keepdims=True)


def greatest(f):
    """The derivative of jnp.max compares f with a copy of itself, which XLA may round differently."""
    return jnp.take_along_axis(f, f.argmax(-2, keepdims=True), -2)[..., 0, :]


def joined(f, g):
    shape = jnp.broadcast_shapes(f.shape[:-1], g.shape[:-1])
    return jnp.concatenate([jnp.broadcast_to(part, (*shape, part.shape[-1])) for part in (f, g)], -1)


# (fused, dense), of two formulas. Each keeps values of order 1 near 1, so errors do not grow.
OPERATIONS = {
    "add": (lambda f, g: f + g / 3,) * 2,
    "product": (lambda f, g: -f * g * 0.5,) * 2,
    "quotient": (lambda f, g: f / (1 + g**2),) * 2,
    "gaussian": (lambda f, g: kf.exp(-((f - g) ** 2) / 2), lambda f, g: jnp.exp(-((f - g) ** 2) / 2)),
    "log": (lambda f, g: kf.log(2 + kf.tanh(f)) * g, lambda f, g: jnp.log(2 + jnp.tanh(f)) * g),
    "root": (lambda f, g: g * kf.rsqrt(1 + kf.sqnorm(f)), lambda f, g: g / jnp.sqrt(1 + total(f**2))),
    "dot": (lambda f, g: kf.sin(f.dot(g) / max(f.dim, g.dim)), lambda f, g: jnp.sin((f * g).mean(-1, keepdims=True))),
    "branch": (
        lambda f, g: kf.where(f > 0.1, kf.sqrt(f), g),
        lambda f, g: jnp.where(f > 0.1, jnp.sqrt(jnp.where(f > 0.1, f, 1)), g),
    ),
    "rotate": (lambda f, g: kf.cat(g[-1], f)[: f.dim], lambda f, g: joined(g[..., -1:], f)[..., : f.shape[-1]]),
    "share": (lambda f, g: f[0] * kf.sigmoid(f) + g[-1], lambda f, g: f[..., :1] * jax.nn.sigmoid(f) + g[..., -1:]),
}
# (fused, dense), with the reduced axis of the dense formula at -2.
REDUCTIONS = {
    "sum": (lambda f, w, **a: f.sum(**a), lambda f, w, keep: jnp.where(keep, f, 0).sum(-2)),
    "logsumexp": (
        lambda f, w, **a: f.logsumexp(weight=1 + w**2, **a),
        lambda f, w, keep: jnp.log((jnp.exp(f) * (1 + w**2) * keep).sum(-2)),
    ),
    "softmax": (
        lambda f, w, **a: f.sumsoftmaxweight(w, **a),
        lambda f, w, keep: (jnp.exp(f) * w * keep).sum(-2) / (jnp.exp(f) * keep).sum(-2),
    ),
    "max": (lambda f, w, **a: (f + w).max(**a), lambda f, w, keep: greatest(jnp.where(keep, f + w, -jnp.inf))),
}
BATCHES = st.sampled_from([(), (), (1,), (3,), (2, 1)])


@st.composite
def programs(draw):
    """Each step combines two earlier values, of which the first three are x, y and p."""
    names = draw(st.lists(st.sampled_from(sorted(OPERATIONS)), min_size=2, max_size=6))
    return [(name, draw(st.integers(0, at + 2)), draw(st.integers(0, at + 2))) for at, name in enumerate(names)]


@quick_on("jax-llvm")
@settings(
    max_examples=8,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors],
    phases=[Phase.generate],
)
@given(
    program=programs(),
    reduction=st.sampled_from(sorted(REDUCTIONS)),
    over=st.sampled_from("ij"),
    lengths=st.tuples(st.integers(2, 70), st.integers(2, 300)),
    width=st.sampled_from([1, 2, 3, 5, 67]),
    batches=st.tuples(BATCHES, BATCHES, BATCHES),
    masked=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_random_reductions_and_their_derivatives(
    autodiff, dtype, program, reduction, over, lengths, width, batches, masked
):
    def run(side, values):
        for name, f, g in program:
            values.append(OPERATIONS[name][side](values[f], values[g]))
        x, y, p = values[:3]
        return values[-1] + values[-2] * x + p * y / 4

    def fused(x, y, p):
        x, y = kf.Vi(x), kf.Vj(y)
        keep = kf.index("i") != kf.index("j") if masked else None
        return REDUCTIONS[reduction][0](kf.tanh(run(0, [x, y, kf.Param(p)])), x * y, over=over, where=keep)

    def pairs(x, y, p):
        x, y, p = rows(x), columns(y), p[..., None, None, :]
        keep = ~jnp.eye(*lengths, dtype=bool)[..., None] | (not masked)
        arrays = jnp.broadcast_arrays(jnp.tanh(run(1, [x, y, p])), x * y, keep)
        return [array if over == "j" else array.swapaxes(-2, -3) for array in arrays]

    def dense(*arrays):
        return REDUCTIONS[reduction][1](*pairs(*arrays))

    shapes = [(*batches[0], lengths[0], width), (*batches[1], lengths[1], width), (*batches[2], width)]
    arrays = normal(*shapes, seed=sum(lengths), dtype=dtype)
    if (reduction, dtype) == ("max", "float32"):
        # Where the two greatest terms tie within their rounding, the derivative of either is right.
        f, w, keep = exact(quick_jit(pairs), *arrays)
        ordered = np.sort(np.where(keep, f + w, -np.inf), -2)
        assume((ordered[..., -1, :] - ordered[..., -2, :] > 2.0**-22 * (1 + np.abs(ordered[..., -1, :]))).all())
    # A gradient can be a long sum of terms that cancel.
    autodiff.check_derivatives(fused, dense, *arrays, slack=8)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors])
@given(
    values=st.lists(st.sampled_from([-np.inf, -1.0, -0.0, 0.0, 1.0, 2.0, np.inf, np.nan]), min_size=1, max_size=40),
    repeats=st.sampled_from([1, 300]),
    k=st.sampled_from([1, 6]),
)
def test_selections_among_ties_and_special_values(backend, values, repeats, k):
    y = np.repeat(np.array(values, "float32"), repeats)
    candidates = [*(at for at in y.argsort(stable=True) if y[at] != np.inf), *[-1] * k][:k]
    found, indices = kf.Vj(y).kmin_argkmin(k)
    assert indices[0].tolist() == candidates
    np.testing.assert_array_equal(found[0], np.append(y, np.inf)[candidates])
    assert kf.Vj(y).argmin(over="j").item() == (-1 if y.min() == np.inf else y.argmin())
    assert_close(kf.Vj(y).max(over="j")[0, 0], exact(jnp.max, y))
