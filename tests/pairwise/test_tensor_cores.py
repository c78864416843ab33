"""Wide vectors as matrix products: on a GPU, and with its instructions emulated on the CPU."""

import ctypes
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from on_host import build_for_host
from support import Setup, assert_close, dense_gaussian, exact, gaussian, host, need, normal, sqdist, unavailable

import kernfold as kf
from kernfold._core.runtime import cuda
from kernfold._core.runtime.native import Hardware, Program
from kernfold._pairwise.backends import cuda as backend
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems import wide


class HostProgram(Program):
    platform = "cpu"

    def __init__(self, folder, source, names):
        library = ctypes.CDLL(
            build_for_host(folder, re.sub(r".*(APPROXIMATE|asm\(instr|asm\(\"div).*\n", "", source), "cuda_on_host.h")
        )
        self._entries = [getattr(library, f"launch_{name}") for name in names]

    def launch(self, launch, words, device, stream):
        for entry, blocks in zip(self._entries, launch.blocks, strict=True):
            assert entry(blocks, launch.lanes, 32, words, ctypes.c_size_t(len(words))) & 0xFF


@pytest.fixture(params=["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "jax"))])
def cores(request, monkeypatch, tmp_path_factory):
    """The cuda backend, taking tensor cores even for few points."""
    monkeypatch.setattr(wide, "min_width", lambda problem, sizes: wide.MIN_WIDTH)
    setup = Setup("jax" if request.param == "jax" else "torch", "cuda")
    need(setup.framework)
    if request.param == "emulated":
        if not shutil.which("c++"):
            unavailable("hip", "the emulation needs a C++ compiler")
        setup.on_gpu, folder = False, tmp_path_factory.getbasetemp()
        monkeypatch.setattr(cuda, "why_unavailable", lambda: None)
        monkeypatch.setattr(cuda, "gpu", lambda ordinal: Hardware("emulated", "sm_90", 1, 1024, 2**30, 48 << 10, 1))
        monkeypatch.setattr(cuda, "most_shared_bytes", lambda ordinal: 99 << 10)
        monkeypatch.setattr(backend, "_load", lambda source, names, *_: HostProgram(folder, source, names))
    with setup.entered():
        yield setup
    choice._choose.cache_clear()
    choice._build.cache_clear()


def clouds(width, columns=1, rows=70):
    x, y, b = normal((rows, width), (101, width), (101, columns))
    return x / np.float32(width**0.5), y / np.float32(width**0.5), b


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def check_gradients(setup, function, dense, *arrays, slack=1):
    cotangent = normal(jax.eval_shape(dense, *arrays).shape, seed=1)

    def expected(cotangent, *arrays):
        value, pull = jax.vjp(dense, *arrays)
        return value, pull(cotangent)

    assert_close(setup.pullback(function, arrays, cotangent), exact(jax.jit(expected), cotangent, *arrays), slack=slack)


def on_card(framework, *values):
    return pytest.param(framework, *values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("cores", "width", "columns"),
    [
        ("emulated", 21, 13),
        on_card("jax", 21, 13),
        on_card("torch", 128, 1),
        on_card("torch", 3, 40),
        on_card("torch", 200, 150),
    ],
    indirect=["cores"],
)
def test_gaussians_and_their_gradients(cores, width, columns):
    x, y, b = clouds(width, columns)
    source = kf.explain(gaussian, *cores.arrays(x, y, b)).kernels[0].source
    assert ("> product0(" in source) == (width > 3)
    assert ("> weighted0(" in source) == (columns > 1)
    check_gradients(cores, gaussian, dense_gaussian, x, y, b)


@pytest.mark.slow
def test_near_duplicates_far_from_the_origin_keep_their_accuracy(cores):
    x, y, _ = clouds(21)
    y[:50] = x[:50] + normal((50, 21), seed=3) * np.logspace(-4, 0, 50, dtype="float32")[:, None] / 5
    x, y = x + 100, y + 100
    right = sqdist(x.astype("float64"), y)[..., 0]
    values, indices = host(distances(*cores.arrays(x, y)).kmin_argkmin(3, over="j"))
    np.testing.assert_array_equal(indices, right.argsort(1)[:, :3])
    np.testing.assert_allclose(values, np.sort(right)[:, :3], rtol=1e-6)

    def potential(x, y):
        return kf.rsqrt(distances(x, y)).sum("j")

    (dx, _), (right, _) = (
        cores.pullback(potential, (x, y), np.ones((70, 1), "float32"))[1],
        exact(jax.jit(jax.grad(lambda x, y: jax.lax.rsqrt(sqdist(x, y)).sum(), (0, 1))), x, y),
    )
    assert (np.linalg.norm(host(dx) - right, axis=1) < 2e-6 * np.linalg.norm(right, axis=1)).all()


def test_dot_products_of_components_of_any_size(cores):
    x, y = np.exp(10 * normal((70, 70)) - 30), np.eye(70, dtype="float32")
    found = kf.log(kf.Vi(cores.array(x)).dot(kf.Vj(cores.array(y)))).kmin(70, over="j")
    np.testing.assert_allclose(host(found), np.sort(np.log(x.astype("float64"))), rtol=3e-7, atol=5e-7)


@pytest.mark.slow
def test_tight_clusters_are_mended_whether_few_pairs_are_close_or_many(cores):
    x, y, _ = clouds(70)
    centres = normal((12, 70), seed=2) * 3
    # The first 32 rows and columns lie in two clusters, and the others in twelve.
    x, y = (each + centres[[at % (2 if at < 32 else 12) for at in range(len(each))]] for each in (x, y))
    found = distances(*cores.arrays(x, y)).kmin(70, over="j")
    np.testing.assert_allclose(host(found), np.sort(sqdist(x.astype("float64"), y)[..., 0])[:, :70], rtol=2e-6)


def test_whole_numbers_tie_exactly(cores):
    x, y = (np.round(each * 5) + 50 for each in clouds(70)[:2])
    right = sqdist(x.astype("float64"), y)[..., 0]
    values, indices = host(distances(*cores.arrays(x, y)).kmin_argkmin(3, over="j"))
    np.testing.assert_array_equal(values, np.sort(right)[:, :3])
    np.testing.assert_array_equal(indices, right.argsort(1, stable=True)[:, :3])


@pytest.mark.slow
def test_huge_logits_round_alike_in_every_pass(cores):
    x, y, _ = clouds(21)
    y[:9] = x[:9] * 1.2
    check_gradients(
        cores,
        lambda x, y: (distances(x, y) * -1e9).logsumexp("j"),
        lambda x, y: jax.nn.logsumexp(sqdist(x, y) * -1e9, 1),
        x,
        y,
    )


@pytest.mark.slow
def test_dot_products_of_expressions_with_a_batch_and_wide_softmax_weights(cores):
    x, y, b = clouds(21, 13, rows=2 * 35)

    def attend(x, y, b):
        return kf.normalize(kf.Vi(x)).dot(kf.Vj(y) * 3).sumsoftmaxweight(kf.Vj(b))

    def dense(x, y, b):
        return jax.nn.softmax(x / jnp.linalg.norm(x, axis=-1, keepdims=True) @ y.T * 3) @ b

    x = x.reshape(2, 35, 21)
    assert "> weighted0(" in kf.explain(attend, *cores.arrays(x, y, b)).kernels[0].source
    assert_close(attend(*cores.arrays(x, y, b)), exact(dense, x, y, b))
    if cores.on_gpu:
        check_gradients(cores, attend, dense, x, y, b)
        batched = x[:, None], np.stack([y, -y, y + 9]), b
        check_gradients(cores, gaussian, dense_gaussian, *batched)


def test_what_is_not_finite_propagates_unless_it_is_left_out(cores):
    x, y, b = clouds(21, 13)
    x[3, 5], x[4], y[7, 0], y[40], b[8, 2], b[50, 1], b[99] = np.nan, 1e30, np.nan, np.inf, np.nan, np.inf, 1e30
    keep = np.abs(np.arange(70)[:, None] * 1.5 - np.arange(101)) < 4
    near = abs(kf.index("i") * 1.5 - kf.index("j")) < 4
    found = (kf.exp(-distances(*cores.arrays(x, y))) * kf.Vj(cores.array(b))).sum("j", where=near)
    with np.errstate(all="ignore"):
        right = np.where(keep[..., None], np.exp(-sqdist(x.astype("float64"), y)) * b, 0).sum(1)
    np.testing.assert_allclose(host(found), right, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_what_is_left_out_or_behind_a_logit_of_minus_infinity_reaches_no_gradient(cores):
    x, y, b = clouds(21, 13)
    spoiled = x, np.concatenate([y, y[:2] * [[np.nan], [1]]], dtype="float32"), np.concatenate([b, b[:2] * np.nan])

    def attend(x, y, b):
        logit = kf.where(kf.index("j") == 102, -np.inf, -distances(x, y))
        return logit.sumsoftmaxweight(kf.Vj(b), where=kf.index("j") != 101)

    def dense(x, y, b):
        return jax.nn.softmax(-sqdist(x, y[:101])[..., 0]) @ b[:101]

    check_gradients(cores, attend, dense, *spoiled)


@pytest.mark.slow
def test_factors_of_wide_vectors_stay_in_range(cores):
    x, y, b = (np.abs(each) + np.float32(1) for each in clouds(21, 21))
    x, y, b = x * np.float32(1e25), y * np.float32(1e-30), b * np.float32(1e-20)
    row, column, weights = kf.Vi(cores.array(x)), kf.Vj(cores.array(y)), kf.Vj(cores.array(b))
    x, y, b = (each.astype("float64") for each in (x, y, b))
    for formula, right in [
        ((row * column * row).sum(), x**2 @ y.sum(0)[:, None]),
        (row.dot(column) * row * weights, x * (x @ y.T @ b)),
        (row * column * weights, x * (y * b).sum(0)),
    ]:
        np.testing.assert_allclose(host(formula.sum(over="j")), right, rtol=3e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [12, 64, 784])
def test_large_calls_take_tensor_cores_unasked_and_stay_accurate(width):
    x, y, b = normal((1500, width), (3001, width), (3001, 1))
    # Clusters, so that many pairs are close for their norms.
    centres = normal((5, width), seed=2) * np.linspace(0, 4, 5, dtype="float32")[:, None]
    x, y = ((each + centres[np.arange(len(each)) % 5]) / np.float32(width**0.5) for each in (x, y))
    with kf.options(backend="cuda"):
        assert "> product0(" in kf.explain(gaussian, x, y, b).kernels[0].source
        found = distances(x, y).kmin(5, over="j")[:100], gaussian(x, y, np.abs(b))[:100]
    right = sqdist(x[:100].astype("float64"), y)[..., 0]
    np.testing.assert_allclose(found[0], np.sort(right)[:, :5], rtol=3e-6)
    np.testing.assert_allclose(found[1], np.exp(-right) @ np.abs(b), rtol=3e-6)


@pytest.mark.parametrize("cores", [on_card("torch")], indirect=True)
def test_several_products_other_uses_of_wide_vectors_and_forward_mode(cores):
    x, y, b = clouds(40, 30)

    def mixed(x, y, b):
        first, second, gaps = distances(x[:, :20], y[:, :20]), kf.Vi(x).dot(kf.Vj(y)), abs(kf.Vi(x) - kf.Vj(y)).sum()
        return (kf.exp(-first) * second**2) @ b + (gaps / 9 - distances(x, y)).logsumexp("j")

    def dense(x, y, b):
        gaps = jnp.abs(x[:, None] - y).sum(-1, keepdims=True)
        products = jnp.exp(-sqdist(x[:, :20], y[:, :20]))[..., 0] * (x @ y.T) ** 2
        return products @ b + jax.nn.logsumexp(gaps / 9 - sqdist(x, y), 1)

    cores.check_derivatives(mixed, dense, x, y, b)
