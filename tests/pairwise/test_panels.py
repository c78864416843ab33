"""Wide vectors on the CPU: the blocked GEMM, its filter for selections, and the kernel for few rows."""

import functools
import re
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from support import Setup, assert_close, dense_gaussian, exact, gaussian, host, need, normal, sqdist

import kernfold as kf
from kernfold._core.runtime import cpu
from kernfold._pairwise.backends import panel_kernel
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems import panels

# No multiple of a vector, a run or a tile.
WIDTH, COLUMNS = 70, 701
LEVELS = 3800.45, 3799.55
slow = pytest.mark.slow


def forget_kernels():
    choice._choose.cache_clear()
    choice._build.cache_clear()


@pytest.fixture(autouse=True, scope="module")
def _even_for_small_calls():
    with pytest.MonkeyPatch.context() as patch, Setup("jax", "llvm").entered():
        for name in ("_MIN_WORK", "_MIN_PAIRS", "_COLUMNS_FOR_A_SLOT"):
            patch.setattr(panels, name, 1)
        yield
    forget_kernels()


def directly(function, cases):
    """What the template's own main loop gives."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(panel_kernel, "build", lambda *_: None)
        forget_kernels()
        found = [function(*arrays) for arrays in cases]
    forget_kernels()
    return found


def uses_panels(function, *arrays):
    return all("%panels" in kernel.source for kernel in kf.explain(function, *arrays).kernels)


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def clouds(rows, columns=COLUMNS, width=WIDTH, clusters=1, radius=1.0):
    x, y, centres = (each / np.float32(width**0.5) for each in normal((rows, width), (columns, width), (99, width)))
    return [each * np.float32(radius) + centres[np.arange(len(each)) % clusters] * (clusters > 1) for each in (x, y)]


def hard_clouds(rows):
    x, y = clouds(rows)
    yield x, y
    yield x, y[:5]
    yield x + 1000, y + 1000
    for clusters, radius in ((2, 1e-3), (3, 0.04), (99, 1e-3)):
        yield clouds(rows, clusters=clusters, radius=radius)
    # Duplicates, whole numbers, and neighbours that differ in their last bits.
    yield x, np.tile(y[:50], (9, 1))
    yield np.round(x * 9), np.round(y * 9)
    yield x, np.concatenate([y[:100], y[0] * (1 + normal((300, WIDTH), seed=4) * np.float32(1e-7)), y[100:]])
    # In 16 bits, each component of the best column rounds down, and each of a slightly worse one rounds up.
    best, worse = (np.append([level] * (WIDTH - 1), (32000**2 - (WIDTH - 1) * level**2) ** 0.5) for level in LEVELS)
    rivals = np.stack([worse * (LEVELS[0] - 0.05) / LEVELS[1], best]).astype("float32")
    yield np.ones_like(x) * (np.arange(WIDTH) < WIDTH - 1), np.concatenate([y, rivals])
    for scale in (1e-25, 1e-19, 1e19):
        yield x * np.float32(scale), y * np.float32(scale)
    yield x * np.float32(1e-24), y * np.exp(10 * normal((COLUMNS, 1), seed=5))
    x, y = x.copy(), y.copy()
    x[-1, 3], y[300, 1], y[9], y[400, 2], y[500] = np.inf, np.nan, 0, -np.inf, 1e30
    yield x, y


SEARCHES = {
    "nearest": lambda x, y: distances(x, y).kmin_argkmin(3, over="j"),
    "assignment": lambda x, y: distances(x, y).min_argmin(over="j"),
    "dot": lambda x, y: kf.Vi(x).dot(kf.Vj(y)).max_argmax(over="j"),
    "cosine": lambda x, y: kf.normalize(kf.Vi(x)).dot(kf.normalize(kf.Vj(y))).kmax_argkmax(20, over="j"),
    "quotient": lambda x, y: (1 - kf.Vi(x).dot(kf.Vj(y)) / (kf.Vi(x).norm() * kf.Vj(y).norm())).min_argmin(over="j"),
    "masked": lambda x, y: (kf.sqrt(distances(x, y)) * kf.Vj(y)[0]).kmin_argkmin(
        2, over="j", where=kf.index("j") > 3 * kf.index("i")
    ),
    "farthest": lambda x, y: distances(y, x).max_argmax(over="i"),
    "two products": lambda x, y: (
        kf.sqdist(kf.Vj(y)[1:34], kf.Vi(x)[1:34]) - kf.Vi(x)[34:].dot(kf.Vj(y)[34:])
    ).min_argmin(over="j"),
    "manhattan": lambda x, y: abs(kf.Vi(x) - kf.Vj(y)).sum().kmin_argkmin(20, over="j"),
}
QUICK = [("nearest", 1), ("nearest", 12), ("nearest", 45), ("assignment", 45), ("dot", 45), ("cosine", 45)]
CASES = [(name, rows) for name in SEARCHES for rows in (1, 3, 12, 45) if name != "manhattan" or rows < 4]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), [pytest.param(*case, marks=[slow] * (case not in QUICK)) for case in CASES])
def test_a_search_has_the_bits_of_the_direct_path(name, rows):
    search, cases = SEARCHES[name], list(hard_clouds(rows))
    assert uses_panels(search, *cases[0])
    for arrays, right in zip(cases, directly(search, cases), strict=True):
        np.testing.assert_equal(search(*arrays), right)


@pytest.mark.parametrize("columns", [1, 17, 200])
def test_labels_that_need_no_refining_are_those_of_the_direct_path(columns):
    def labels(x, y):
        return distances(x, y).argmin(over="j")

    cases = [(x, y[part]) for x, y in hard_clouds(45) for part in (slice(columns), slice(-columns, None))]
    for arrays, right in zip(cases, directly(labels, cases), strict=True):
        np.testing.assert_equal(labels(*arrays), right)


@pytest.mark.parametrize("rows", [1, 12, 45])
def test_neighbours_are_those_of_the_definition_in_every_split_and_entry_of_a_batch(rows, monkeypatch):
    monkeypatch.setenv("KERNFOLD_NUM_THREADS", "3")
    x, y = clouds(2 * rows, 7001, clusters=50, radius=0.3)
    right = np.stack([((y - row.astype("float64")) ** 2).sum(1) for row in x]).reshape(2, rows, -1)
    values, indices = SEARCHES["nearest"](x.reshape(2, rows, -1), y)
    np.testing.assert_array_equal(indices, right.argsort()[..., :3])
    np.testing.assert_allclose(values, np.sort(right)[..., :3], rtol=1e-6)


@slow
@pytest.mark.parametrize(("dtype", "lanes"), [("float32", 4), ("float32", 16), ("float64", 2), ("float64", 8)])
@pytest.mark.parametrize("rows", [2, 70])
def test_other_vector_lengths_and_float64(dtype, lanes, rows):
    cases = [[each.astype(dtype) for each in arrays] for arrays in hard_clouds(rows)]
    for arrays, right in zip(cases, directly(SEARCHES["nearest"], cases), strict=True):
        np.testing.assert_equal(distances(*arrays).kmin_argkmin(3, over="j", config={"lanes": lanes}), right)


@pytest.mark.parametrize(
    ("framework", "dtype", "rows"),
    [
        ("numpy", np.float16, 1),
        ("jax", ml_dtypes.bfloat16, 45),
        pytest.param("jax", np.float16, 12, marks=slow),
        pytest.param("torch", ml_dtypes.bfloat16, 2, marks=slow),
    ],
)
def test_points_of_16_bits(framework, dtype, rows):
    need(framework)
    x, y = (each.astype(dtype) for each in clouds(rows))
    found = distances(*Setup(framework, "llvm").arrays(x, y)).argkmin(3, over="j")
    np.testing.assert_array_equal(
        host(found), sqdist(x.astype("float64"), y.astype("float64"))[..., 0].argsort()[:, :3]
    )


@pytest.mark.parametrize(("dtype", "rows"), [("float16", 1), ("float32", 45)])
def test_a_search_takes_no_copy_of_its_corpus(dtype, rows):
    x, y = (each.astype(dtype) for each in clouds(rows, 20_000))
    SEARCHES["nearest"](x, y)
    tracemalloc.start()
    SEARCHES["nearest"](x, y)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < y.nbytes / 8


def check_gradients(function, dense, *arrays):
    cotangent = normal(jax.eval_shape(dense, *arrays).shape, seed=1)

    def both(function, cotangent, *arrays):
        value, pull = jax.vjp(function, *arrays)
        return value, pull(cotangent)

    assert_close(both(function, cotangent, *arrays), exact(lambda *each: both(dense, *each), cotangent, *arrays))


@pytest.mark.slow
@pytest.mark.parametrize(("clusters", "radius"), [(1, 1), (2, 0.01), (99, 0.01)])
def test_gaussians_and_their_gradients(clusters, radius):
    x, y = (each + 100 for each in clouds(67, 301, clusters=clusters, radius=radius))
    b = normal((301, 1), seed=2)
    assert uses_panels(gaussian, x, y, b)
    check_gradients(gaussian, dense_gaussian, x, y, b)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cosines_and_their_gradients_with_vectors_of_any_length(dtype):
    def cosines(x, y):
        return (kf.Vi(x).normalize().dot(kf.Vj(y).normalize()) * 3).logsumexp("j")

    def unit(x):
        square = (x**2).sum(-1, keepdims=True)
        return jnp.where(square > 0, x / jnp.sqrt(jnp.where(square > 0, square, 1)), 0)

    def gradients(function, x, y):
        found = jax.grad(lambda *both: function(*both).sum(), (0, 1))(x, y)
        return [
            each * jnp.linalg.norm(at, axis=1, keepdims=True) + each * (at == 0)
            for each, at in zip(found, (x, y), strict=True)
        ]

    x, y = ((each * np.logspace(-6, 6, len(each))[:, None]).astype(dtype) for each in clouds(67, 301))
    x[5] = y[7] = 0
    with jax.enable_x64(dtype == "float64"):
        assert uses_panels(functools.partial(gradients, cosines), x, y)
        dense = functools.partial(gradients, lambda x, y: jax.nn.logsumexp(3 * unit(x) @ unit(y).T, 1))
        assert_close(gradients(cosines, x, y), exact(dense, x, y), dtype)


def test_a_dot_product_that_is_tested_beside_a_cosine():
    x, y = clouds(67, 301)
    x[5] *= np.float32(1e-25)
    xi, yj = kf.Vi(x), kf.Vj(y)
    x64, y64 = x.astype("float64"), y.astype("float64")
    right = np.where(
        x64 @ y64.T > 0, 1 + x64 / np.linalg.norm(x64, axis=1)[:, None] @ y64.T * (np.arange(67) != 5)[:, None], 0
    )
    assert_close(kf.where(xi.dot(yj) > 0, 1 + xi.normalize().dot(yj), 0).sum("j"), right.sum(1, keepdims=True))


def test_near_duplicates_keep_their_accuracy():
    x, y = clouds(67, 301)
    y[:50] = x[:50] + normal((50, WIDTH), seed=3) * np.logspace(-5, -1, 50, dtype="float32")[:, None]
    x, y = x + 10, y + 10
    gaps = x.astype("float64")[:, None] - y
    right = (gaps / (gaps**2).sum(-1, keepdims=True)).sum(1)
    found = ((kf.Vi(x) - kf.Vj(y)) / distances(x, y)).sum("j")
    assert (np.linalg.norm(found - right, axis=1) < 2e-6 * np.linalg.norm(right, axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("clusters", "radius"), [(1, 1), (2, 0.1), (30, 0.3), (99, 0.1)])
@pytest.mark.parametrize("scale", [-1e9, 1e9])
def test_huge_logits_round_alike_in_every_pass(clusters, radius, scale):
    check_gradients(
        lambda x, y: (distances(x, y) * scale).logsumexp("j"),
        lambda x, y: jax.nn.logsumexp(sqdist(x, y) * scale, 1),
        *clouds(67, 301, clusters=clusters, radius=radius),
    )


@slow
def test_attention_with_a_batch_and_what_is_left_out_reaches_no_gradient():
    x, y = clouds(2 * 67, 303)
    b = normal((303, 37), seed=2)
    y[301], b[302] = np.nan, np.nan

    def attend(x, y, b):
        return kf.normalize(kf.Vi(x)).dot(kf.Vj(y) * 9).sumsoftmaxweight(kf.Vj(b), where=kf.index("j") < 301)

    def dense(x, y, b):
        return jax.nn.softmax(x / jnp.linalg.norm(x, axis=-1, keepdims=True) @ y[:301].T * 9) @ b[:301]

    assert uses_panels(attend, x, y, b)
    check_gradients(attend, dense, x.reshape(2, 67, -1), y, b)


def test_what_is_not_finite_propagates_unless_it_is_left_out():
    (x, y), b = clouds(67, 301), normal((301, 37), seed=2)
    x[3, 5], x[4], y[7, 0], y[40], b[8, 2], b[50, 1], b[99] = np.nan, 1e30, np.nan, np.inf, np.nan, np.inf, 1e30
    keep = np.abs(np.arange(67)[:, None] * 1.5 - np.arange(301)) < 4
    near = abs(kf.index("i") * 1.5 - kf.index("j")) < 4
    with np.errstate(all="ignore"):
        right = np.where(keep[..., None], np.exp(-sqdist(x.astype("float64"), y)) * b, 0).sum(1)
    np.testing.assert_allclose((kf.exp(-distances(x, y)) * kf.Vj(b)).sum("j", where=near), right, rtol=1e-5, atol=1e-6)


@slow
def test_other_uses_of_wide_vectors_beside_a_logit_and_forward_mode():
    def mixed(x, y):
        return (abs(kf.Vi(x) - kf.Vj(y)).sum() / 9 - distances(x, y)).logsumexp("j")

    def dense(x, y):
        return jax.nn.logsumexp(jnp.abs(x[:, None] - y).sum(-1, keepdims=True) / 9 - sqdist(x, y), 1)

    Setup("jax", "llvm").check_derivatives(mixed, dense, *clouds(67, 101))


def test_few_rows_keep_the_logits_of_a_gradient_that_has_many():
    x, y = clouds(2)
    assert uses_panels(lambda: distances(x, y).logsumexp("j"))
    check_gradients(
        lambda x, y: (kf.sqdist(kf.Vi(x) * 3, kf.Vj(y)) * -1e9).logsumexp("j"),
        lambda x, y: jax.nn.logsumexp(sqdist(x * 3, y) * -1e9, 1),
        x,
        y,
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2])
def test_long_functions_of_few_narrow_rows(rows):
    def potential(x, y, b):
        r = kf.sqrt(distances(x, y) + 0.01)
        return (r.erfc() / r * kf.Vj(b)).sum("j", where=kf.index("j") > kf.index("i")) + kf.cos(r).logsumexp("j")

    def dense(x, y, b):
        r, keep = jnp.sqrt(sqdist(x, y) + 0.01), jnp.arange(COLUMNS)[:, None] > jnp.arange(rows)[:, None, None]
        return (jax.lax.erfc(r) / r * b * keep).sum(1) + jax.nn.logsumexp(jnp.cos(r), 1)

    arrays = normal((rows, 3), (COLUMNS, 3), (COLUMNS, 2))
    assert uses_panels(potential, *arrays)
    check_gradients(potential, dense, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_long_functions_of_rows_that_are_joined_into_one_vector(dtype):
    x, y = (each.astype(dtype) for each in normal((2, 37, 3), (2000, 3)))
    # This row's angles are so large that it is computed again.
    x[1, 35] = 2.0**50, 0, 0
    found = kf.cos(kf.Vi(x)[0] * kf.Vj(y)[:2]).sum("j")
    right = np.cos((x[..., None, :1] * y[:, :2]).astype("float64")).sum(-2)
    np.testing.assert_allclose(found, right, atol=2000 * np.finfo(dtype).eps)


def test_the_lanes_change_no_bit_of_a_doubtful_logit():
    x, y = clouds(67, 301, clusters=99, radius=0.1)
    first, second = ((distances(x, y) * -1e9).logsumexp("j", config={"lanes": lanes}) for lanes in (4, 16))
    np.testing.assert_array_equal(second, first)


def test_threads_change_no_bit_of_a_sum(monkeypatch):
    x, y = clouds(67, 7001)
    found = []
    for threads in ("1", "5"):
        monkeypatch.setenv("KERNFOLD_NUM_THREADS", threads)
        forget_kernels()
        found.append(distances(x, y).logsumexp("j"))
    np.testing.assert_array_equal(*found)
    assert_close(found[0], np.log(np.exp(sqdist(x.astype("float64"), y)).sum(1)))


@slow
@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (cpu.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s"),
        (cpu.Processor("x86_64-unknown-linux-gnu", "x86-64", "+sse2"), r"pmaddwd\s.*%xmm"),
        (cpu.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx"), r"vpmaddwd\s.*%ymm"),
        (cpu.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), r"vpmaddwd\s.*%zmm"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_search_is_vector_code_on_every_processor(processor, instruction, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "host", lambda: processor)
        forget_kernels()
        source = kf.explain(SEARCHES["assignment"], *clouds(70)).kernels[0].source
    forget_kernels()
    assert re.search(instruction, cpu.compile_ir(source, processor, assembly=True))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_centroids_of_many_points(dtype):
    points, weights = normal((3001, 23), (3001,), dtype=dtype)
    points, weights, labels = points + 1000, abs(weights), np.arange(3001) % 7 * 2
    points[5, 1] = np.nan
    right = np.full((13, 23), np.nan)
    right[::2] = [
        np.average(points[labels == at].astype("float64"), 0, weights[labels == at]) for at in range(0, 13, 2)
    ]
    found = kf.cluster_centroids(points, labels, weights)
    assert found.dtype == dtype
    assert_close(found, right, dtype)
