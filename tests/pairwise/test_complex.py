"""Complex formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, host, in_float64, need, normal

import kernfold as kf


def complex_normal(*shapes, dtype="float32"):
    return [a + 1j * b for a, b in zip(normal(*shapes, dtype=dtype), normal(*shapes, seed=1, dtype=dtype), strict=True)]


def assert_complex(actual, expected, dtype="float32"):
    actual, expected = host(actual), np.asarray(expected)
    assert actual.dtype == np.result_type(dtype, "complex64")
    assert_close(np.stack([actual.real, actual.imag]), np.stack([expected.real, expected.imag]), dtype)


Z, W, B = complex_normal((5, 2), (7, 2), (7,))
WIDE = [array.astype("complex128") for array in (Z, W, B)]


def transform(z, w, b):
    z, w = kf.Vi(z), kf.Vj(w)
    return (kf.exp(-0.5j * z.dot(w.conj())) / (3 + abs(z[0] - w[1]))) @ b


def dense_transform(xp, z, w, b):
    return (xp.exp(-0.5j * z @ w.conj().T) / (3 + abs(z[:, :1] - w[:, 1]))) @ b


def test_complex_arrays_in_and_out(backend):
    assert_complex(transform(Z, W, B), dense_transform(np, *WIDE))


FUNCTIONS = {
    "operators": (lambda z, w, x: (x - z) * (2 - w) / (x + 1j) + 1 / -z + x / w - np.complex64(1j),) * 2,
    "powers": (lambda z, w, x: z**3 + w**-2 + z**0 + z**0.5 + 2**w + z**w + (x * x) ** 1j,) * 2,
    "parts": (
        lambda z, w, x: kf.complex_formula(kf.angle(z) + kf.real(w), kf.imag(z)[0] + kf.abs(w)) + kf.conj(x),
        lambda z, w, x: np.angle(z) + w.real + 1j * (z.imag[..., :1] + abs(w)) + x,
    ),
    "from reals": (
        lambda z, w, x: x.exp1j() + kf.real2complex(x) * w + kf.imag2complex(x) * kf.constant(2j),
        lambda z, w, x: np.exp(1j * x) + x * w - 2 * x,
    ),
    "functions": (
        lambda z, w, x: kf.where((x > 0) & (z != w), kf.log(z), w.sqrt()) + kf.cat(z.sum(), kf.sqdist(z, w)),
        lambda z, w, x: (
            np.where(x > 0, np.log(z), np.sqrt(w))
            + np.stack(np.broadcast_arrays(z.sum(-1), (abs(z - w) ** 2).sum(-1)), -1)
        ),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    (ours, dense), (z, w, _), x = FUNCTIONS[name], WIDE, normal((5, 2), dtype="float64")
    found = ours(kf.Vi(z), kf.Vj(w), kf.Vi(x)).evaluate("reference")
    assert_complex(found, dense(z[:, None], w, x[:, None]), "float64")


def linear_functions():
    (m, _, _), x = WIDE, normal((5, 2), dtype="float64")
    w, c = np.concatenate([WIDE[1], WIDE[1][::-1]], 1), 1 - 2j
    z, a, v, matrices = kf.Vi(m), kf.Vj(w), kf.Vi(x), w.reshape(7, 2, 2)
    wave, waves = kf.exp(c * v), np.exp(c * x)
    return {
        "matvecmult": (a.matvecmult(z), np.einsum("jab,ib->ija", matrices, m)),
        "vecmatmult": (kf.vecmatmult(matrix=a, vector=v), np.einsum("jab,ia->ijb", matrices, x)),
        "tensorprod": (kf.tensorprod(z, a.real), np.einsum("ia,jb->ijab", m, w.real).reshape(5, 7, 8)),
        "tensordot": (a.tensordot(z, (2, 2), (2,), (0,), (0,)), np.einsum("jab,ia->ijb", matrices, m)),
        "kron": (kf.kron(z, a, (1, 2), (2, 2)), [[np.kron(p[None], q).ravel() for q in matrices] for p in m]),
        "weights": (kf.weightedsqnorm(v, a), np.einsum("ia,jab,ib->ij", x, matrices, x)[..., None]),
        "magnitudes": (kf.weightedsqdist(z, 0, a), np.einsum("ia,jab,ib->ij", m.conj(), matrices, m)[..., None]),
        "a diagonal": (z.weightedsqnorm(v) + 0j, (abs(m) ** 2 * x).sum(1, keepdims=True)),
        "normalize": (z.normalize(), m / np.linalg.norm(m, axis=1, keepdims=True)),
        "ifelse": (v.ifelse(z, 1), np.where(x >= 0, m, 1)),
        "grad": (wave.grad(v, z), c * waves * m),
        "diff": (kf.diff(v * v, v, tangent=z), 2 * x * m),
        "grad_matrix": (wave.grad_matrix(v), (c * waves[..., None] * np.eye(2)).reshape(5, 4)),
        "divergence": (wave.divergence(v), c * waves.sum(1, keepdims=True)),
        "trace_operator": ((z * v).trace_operator(v), m.sum(1, keepdims=True)),
        "laplacian": (wave.sum().laplacian(v), c * c * waves.sum(1, keepdims=True)),
    }


@pytest.mark.parametrize("name", linear_functions())
def test_linear_functions(name):
    formula, dense = linear_functions()[name]
    assert_complex(formula.evaluate("reference"), dense, "float64")


def test_a_softmax_with_complex_weights():
    (_, w, _), x = WIDE, normal((5, 2), dtype="float64")
    logits = kf.Vi(x) * kf.Vj(w.real)
    shares = np.exp(x[:, None] * w.real) * (w.imag > 0)
    found = logits.sumsoftmaxweight(kf.Vj(w[:, 0]), where=kf.Vj(w.imag) > 0)
    assert_complex(found, (shares * w[:, :1]).sum(1) / shares.sum(1), "float64")
    shares = np.exp(x[:, None, :1] * w.real[:, :1])
    assert_complex(logits[0].sumsoftmaxweight(kf.Vj(w)), (shares * w).sum(1) / shares.sum(1), "float64")


def test_quotients_and_negative_powers_near_the_ends_of_the_dtype():
    z = np.array([3e38 + 1e38j, 3e7 + 4e7j, 3 + 4j], "complex64")
    found = kf.cat(kf.Vi(z * np.float32(0.5)) / kf.Vi(z), kf.Vi(z) ** -6).evaluate()
    np.testing.assert_allclose(found, np.stack([[0.5] * 3, z.astype(complex) ** -6], 1), 1e-6, 1e-38)


def test_magnitudes_whose_squares_do_not_fit():
    z = kf.Vi(np.array([3e30 + 4e30j, 3e-30 + 4e-30j], "complex64"))
    np.testing.assert_allclose(
        kf.cat(abs(z), 1 / z).evaluate(), [[5e30, 1.2e-31 - 1.6e-31j], [5e-30, 1.2e29 - 1.6e29j]], 1e-6
    )


def test_gradients_follow_jax():
    def gradients(function):
        return jax.jit(jax.grad(lambda *arrays: (function(*arrays) ** 2).imag.sum(), (0, 1, 2)))

    with in_float64():
        right = gradients(lambda *arrays: dense_transform(jnp, *arrays))(*WIDE)
    for found, expected in zip(gradients(transform)(Z, W, B), right, strict=True):
        assert_complex(found, expected)


def test_gradients_follow_torch_compiled_or_not():
    need("torch")
    import torch

    def gradients(function, arrays):
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
        return host(torch.autograd.grad((function(*tensors) ** 2).imag.sum(), tensors))

    right = gradients(lambda *arrays: dense_transform(torch, *arrays), WIDE)
    for found, expected in zip(gradients(transform, (Z, W, B)), right, strict=True):
        assert_complex(found, expected)
    compiled = torch.compile(lambda z, b: (b[0] * kf.Vi(z)[0]) @ b, fullgraph=True, backend="eager")
    assert_complex(compiled(torch.tensor(Z), torch.tensor(B)), B[0] * Z[:, 0] * B.sum())


def test_names_conditions_and_ranges():
    z, w, s = kf.Vi("z", 2, complex=True), kf.Vj("w", 2, complex=True), kf.Param("s", complex=True)
    run = kf.compile((s * z * w).sum_over("i", where=w.real > 0), backend="reference")
    ranges = kf.ranges_from_labels([0, 0, 1, 1, 1], [0] * 7)
    assert_complex(kf.Vj(W.tolist()).evaluate("reference"), W, "float64")
    assert sorted(run.names) == ["s", "w", "z"]
    assert_complex(run.with_ranges(ranges)(z=Z, w=W, s=2j), 2j * Z[:2].sum(0) * W * (W.real > 0))
    assert_complex(run(z=Z.real, w=W.tolist(), s=1), Z.real.sum(0) * W * (W.real > 0))


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z.min("j"),
        kf.sin,
        lambda z: z < 1,
        lambda z: z.real < z,
        lambda z: z.real.logsumexp(weight=z),
        kf.exp1j,
        lambda z: z.real.grad(z),
        lambda z: z.ifelse(1, 2),
        lambda z: z.sumsoftmaxweight(z),
        kf.LinearOperator,
    ],
)
def test_what_has_no_complex_meaning_says_so(use):
    with pytest.raises(kf.KernfoldError, match="real"):
        use(kf.Vi(Z[:, 0]) * kf.Vj(B))
