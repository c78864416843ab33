"""Pruning skips work and changes no result: neighbours are exact, and each row of a sum keeps its own precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ON_REQUEST, Setup, assert_close, exact, host, need, normal, sqdist

import kernfold as kf
from kernfold._core.runtime.arrays import Arrays
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends import pruned
from kernfold._pairwise.backends.reference import ReferenceKernel
from kernfold._pairwise.backends.sorting import Sorter
from kernfold._pairwise.dispatch.ops import BACKENDS
from kernfold._pairwise.formula.build import build
from kernfold._pairwise.formula.call import prepare
from kernfold._pairwise.passes.enclosures import box
from kernfold._pairwise.passes.piecewise import enclose_piecewise
from kernfold._pairwise.problems.problem import Problem

M, N = 300, 2500


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=pytest.mark.gpu), *ON_REQUEST])
def pruning(request):
    with kf.options(backend=request.param, prune=True):
        yield request.param


def cube(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.random(shape, "float32") for shape in shapes]


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def dense(x, y):
    return sqdist(x.astype("float64"), y.astype("float64"))[..., 0]


def how(function, *arrays):
    return [kernel.pruning for kernel in kf.explain(function, *arrays).kernels]


def test_neighbours_on_a_lattice_break_ties_by_the_lowest_index(pruning):
    x, y = (np.floor(points * 12) for points in cube((M, 3), (N, 3)))
    expected = dense(x, y)
    for k in (10, 21):  # in registers, and in memory
        order = np.argsort(expected, axis=1, kind="stable")[:, :k]
        values, indices = distances(x, y).kmin_argkmin(k, over="j")
        np.testing.assert_array_equal(indices, order)
        np.testing.assert_array_equal(values, np.take_along_axis(expected, order, 1))
    np.testing.assert_array_equal(distances(x, y).argmin(over="j")[:, 0], expected.argmin(1))
    np.testing.assert_array_equal(distances(x, y).argmax(over="i")[:, 0], expected.argmax(0))


@pytest.mark.parametrize("columns", [1, 7, 31, 33, 257, 2049, 16385, 40000])
def test_every_column_is_found_whatever_their_number(pruning, columns):
    (y,) = cube((columns, 3))
    x = y[-500:] + np.float32(1e-3)
    values, indices = distances(x, y).kmin_argkmin(10, over="j")
    with kf.options(prune=False):
        expected = distances(x, y).kmin_argkmin(10, over="j")
    np.testing.assert_array_equal(indices, expected[1])
    np.testing.assert_array_equal(values, expected[0])
    np.testing.assert_array_equal(indices[:20, 0], dense(x[:20], y).argmin(1))


@pytest.mark.parametrize(("dtype", "width"), [("float16", 3), ("float64", 1), ("float32", 8)])
def test_other_types_and_widths(pruning, dtype, width):
    x, y = (np.floor(points * 16).astype(dtype) for points in cube((M, width), (N, width)))
    np.testing.assert_array_equal(distances(x, y).argmin(over="j")[:, 0], dense(x, y).argmin(1))


def test_a_condition_sees_the_callers_indices(pruning):
    (x,) = cube((N, 2))
    nearest = distances(x, x).argmin(over="j", where=kf.index("i") != kf.index("j"))
    np.testing.assert_array_equal(nearest[:, 0], (dense(x, x) + np.diag(np.full(N, np.inf))).argmin(1))


SUMS = {
    "gaussian": lambda m, d: m.exp(-d * 256),
    "laplacian": lambda m, d: m.exp(-m.sqrt(d) * 64),
    "compact": lambda m, d: m.maximum(1 - d * 64, 0) ** 2,
    "cut off": lambda m, d: m.where(d < 1 / 64, 1 / (d + 0.25), 0),
}


@pytest.mark.parametrize("name", SUMS)
def test_each_row_of_a_sum_is_right_to_its_own_size(pruning, name):
    # Multiples of 1/256, so that the distances are exact and the error is that of the sum.
    x, y, b = (np.floor(points * 256) / 256 for points in cube((M, 3), (N, 3), (N, 2)))
    x[:4] = [[1.25, 0.5, 0.5], [-0.375, 0, 0], [1.25, 1.25, 1.125], [9, 9, 9]]
    b[y[:, 0] > 0.5, 1] *= 2.0**-40
    assert how(lambda x: SUMS[name](kf, distances(x, y)) @ b, x) == ["always"]
    expected = SUMS[name](np, dense(x, y)) @ b
    np.testing.assert_allclose(SUMS[name](kf, distances(x, y)) @ b, expected, rtol=1e-5, atol=1e-37)


def test_a_far_column_of_great_weight_counts(pruning):
    x, y, b = cube((M, 3), (N, 3), (N, 2))
    b[17] = 1e30
    expected = np.exp(-dense(x, y) * 64) @ b
    np.testing.assert_allclose(kf.exp(-distances(x, y) * 64) @ b, expected, rtol=3e-5)


def test_logsumexp_and_softmax(pruning):
    x, y, b = cube((M, 3), (N, 3), (N, 2))
    x[0] = 50
    logits = -dense(x, y) * 500 + 100 * b[:, 0]
    formula = -distances(x, y) * 500 + 100 * kf.Vj(b[:, :1])
    np.testing.assert_allclose(formula.logsumexp(over="j")[:, 0], np.logaddexp.reduce(logits, 1), 1e-6, 3e-5)
    weights = np.exp(logits - logits.max(1, keepdims=True))
    expected = weights @ b / weights.sum(1, keepdims=True)
    assert_close(formula.sumsoftmaxweight(kf.Vj(b), over="j")[1:], expected[1:], slack=8)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("spoiled", range(3))
def test_values_that_are_not_finite_act_as_without_pruning(pruning, value, spoiled):
    arrays = x, y, b = cube((M, 3), (N, 3), (N, 2))
    arrays[spoiled][[5, 290], 1] = value

    def results():
        d = distances(x, y)
        return d.kmin_argkmin(10, over="j"), d.argmin(over="j"), kf.exp(-d * 256) @ b

    neighbours, nearest, total = results()
    with kf.options(prune=False):
        expected = results()
    np.testing.assert_array_equal(neighbours, expected[0])
    np.testing.assert_array_equal(nearest, expected[1])
    np.testing.assert_allclose(total, expected[2], rtol=1e-5, atol=1e-37)


DIFFERENTIATED = {
    "gaussian": (lambda d, b: kf.exp(-d * 100) @ b, lambda d, b: jnp.exp(-d * 100) @ b),
    "logsumexp": (
        lambda d, b: (kf.Vj(b) - d * 100).logsumexp(over="j"),
        lambda d, b: jax.nn.logsumexp(b.T - d * 100, axis=1, keepdims=True),
    ),
    "neighbours": (lambda d, b: d.kmin(3, over="j") + b[0], lambda d, b: -jax.lax.top_k(-d, 3)[0] + b[0]),
}


@pytest.mark.parametrize(("framework", "name"), [*(("jax", name) for name in DIFFERENTIATED), ("torch", "gaussian")])
def test_derivatives(pruning, framework, name):
    need(framework)
    ours, plain = DIFFERENTIATED[name]
    with Setup(framework, pruning).entered() as setup:
        setup.check_derivatives(
            lambda x, y, b: ours(distances(x, y), b),
            lambda x, y, b: plain(sqdist(x, y)[..., 0], b),
            *cube((M, 2), (600, 2), (600, 1)),
            slack=4,
        )


@pytest.mark.parametrize("name", ["sum", *(pytest.param(each, marks=pytest.mark.slow) for each in ("@", "logsumexp"))])
def test_a_gradient_whose_two_sides_cancel_is_as_accurate_as_without_pruning(pruning, name):
    # PoCL, unoptimized, would take minutes over so many pairs.
    x, y = cube((1024, 1), (20_000, 1)) if pruning == "opencl" else cube((4096, 1), (200_000, 1))
    b = normal((len(y),)) if name == "@" else np.ones(len(y), "float32")
    gaps = x[::64].astype("float64") - y.T
    kernel = np.exp(-5000 * gaps**2)
    right = -1e4 * (kernel * gaps) @ b / (kernel.sum(1) if name == "logsumexp" else 1)

    def total(x):
        logit = -5000 * distances(x, y)
        return (logit.logsumexp() if name == "logsumexp" else kf.exp(logit) @ b).sum()

    def error(prune):
        with Setup("jax", pruning).entered(), kf.options(prune=prune):
            return np.linalg.norm(jax.jit(jax.grad(total))(x)[::64, 0] - right)

    assert error(prune=True) <= 2 * error(prune=False)


def test_neighbours_are_pruned_under_a_gradient(pruning):
    gradient = jax.grad(lambda x, y: distances(x, y).kmin(3, over="j").sum(), (0, 1))
    with Setup("jax", pruning).entered():
        assert how(gradient, *map(jnp.asarray, cube((M, 2), (N, 2))))[0] == "always"


def test_a_far_column_keeps_its_small_gradient(pruning):
    x, y, b = cube((600, 2), (M, 2), (M, 1))
    y[0] = 1.5
    gradient = jax.jit(jax.grad(lambda b: (kf.exp(-distances(x, y) * 64) @ b).sum()))
    with Setup("jax", pruning).entered():
        np.testing.assert_allclose(gradient(jnp.asarray(b))[:, 0], np.exp(-dense(x, y) * 64).sum(0), rtol=2e-5)


def test_batches_broadcast_and_map(pruning):
    x, y = cube((2, 1, 70, 2), (3, 600, 2))
    expected = dense(x, y).argmin(-1)[..., None]
    np.testing.assert_array_equal(distances(x, y).argmin(over="j"), expected)
    with Setup("jax", pruning).entered():
        mapped = jax.jit(jax.vmap(lambda x: distances(x, y).argmin(over="j")))(x)
    np.testing.assert_array_equal(mapped, expected)


@pytest.fixture
def small_calls_pay(monkeypatch):
    monkeypatch.setattr(type(BACKENDS["llvm"]), "min_pruned_pairs", lambda *_: 2**26)


@pytest.fixture
def sorts(monkeypatch):
    """The problems whose points have been sorted, or are sorted in a program that has been traced."""
    found, operands = [], Sorter.operands
    monkeypatch.setattr(Sorter, "operands", lambda *given: found.append(given[2]) or operands(*given))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["numpy", "jax"])
@pytest.mark.parametrize("outlier", [0.5, 1e9])
def test_a_sample_decides_in_a_large_call_and_explain_tells(framework, outlier, monkeypatch, small_calls_pay):
    x, y = cube((16384, 3), (16384, 3))
    y[0] = x[0] = outlier
    x, y = Setup(framework, "llvm").arrays(x, y)
    decisions, pays = [], pruned.Sample.pays

    def recorded(*arguments):
        decision = pays(*arguments)
        jax.debug.callback(lambda value: decisions.append(bool(value)), decision)
        return decision

    def total(x, y, sharpness):
        return kf.exp(-distances(x, y) * sharpness).sum(over="j", backend="llvm")

    with Setup(framework, "llvm").entered():
        assert [how(total, x, y, each)[0].split(",")[0] for each in (1.0, 2000.0)] == ["none", "pruned"]
        monkeypatch.setattr(pruned.Sample, "pays", recorded)
        run = jax.jit(total) if framework == "jax" else total
        for sharpness in (1.0, 2000.0):
            expected = exact(lambda x, y, s=sharpness: jnp.exp(-sqdist(x, y) * s).sum(1), x[:50], y)
            assert_close(host(run(x, y, sharpness))[:50], expected)
    jax.effects_barrier()
    assert decisions == [False, True]


def test_a_search_is_pruned_without_a_sample_unless_it_reads_more_than_distances(sorts, small_calls_pay):
    x, b = cube((9000, 3), (9000, 1))
    with kf.options(backend="llvm"):
        assert "without a sample" in how(lambda x: distances(x, x).argkmin(4), x)[0]
        assert "too little" in how(lambda x: kf.sin(1e3 * distances(x, x)).argmin(over="j"), x)[0]
        assert "sample of the pairs" in how(lambda x: (distances(x, x) + kf.Vj(b)).argmin(over="j"), x)[0]
        assert "too small" in how(lambda x: distances(x[:100], np.tile(x, (30, 1))).argmin(over="j"), x)[0]
        np.testing.assert_array_equal(distances(x, x).argkmin(4)[:50], np.argsort(dense(x[:50], x))[:, :4])
    assert len(sorts) == 1


@pytest.mark.parametrize("value", [1e9, -3e38, np.inf, np.nan])
@pytest.mark.parametrize("places", [[0], [77], slice(None, None, 50)])
def test_outliers_leave_the_boxes_small(value, places, monkeypatch):
    (y,) = cube((8192, 2))
    y[places] = value
    found, operands = [], Sorter.operands
    monkeypatch.setattr(Sorter, "operands", lambda *given: found.extend(operands(*given)) or found)
    with kf.options(backend="llvm", prune=True):
        distances(y[1:9], y).argmin(over="j")
    with np.errstate(invalid="ignore"):
        sides = (found[-1][:256, 2:] - found[-1][:256, :2]).max(1)
    assert (sides < 0.25).mean() > 0.85


IMAGES = {
    "round": lambda d, side: d - side * kf.round(d / side),
    "floor": lambda d, side: d - side * kf.floor(d / side + 0.5),
    "remainder": lambda d, side: (d + side / 2) % side - side / 2,
    "lesser": lambda d, side: kf.minimum(abs(d), side - abs(d)),
    "where": lambda d, side: kf.where(d > side / 2, d - side, kf.where(d < -side / 2, d + side, d)),
    "by parts": lambda d, side: kf.cat([e - s * kf.ceiling(e / s - 0.5) for e, s in zip(d, side, strict=True)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGES)
def test_a_periodic_box(pruning, name):
    sides = np.float32([2, 1])
    x, y = (np.floor(points * 128) / 128 * sides for points in cube((M, 2), (N, 2)))
    gaps = abs(x[:, None].astype("float64") - y)
    expected = (np.minimum(gaps, sides - gaps) ** 2).sum(-1)
    if name not in ("lesser", "where"):
        y[::50] += 3 * sides
    squares = kf.sqnorm(IMAGES[name](kf.Vi(x) - kf.Vj(y), kf.Param(sides)))
    np.testing.assert_array_equal(squares.argkmin(6), np.argsort(expected, axis=1, kind="stable")[:, :6])
    np.testing.assert_array_equal((squares <= 1 / 64).sum(over="j")[:, 0], (expected <= 1 / 64).sum(1))


@pytest.mark.parametrize("name", IMAGES)
def test_a_box_half_a_period_away_is_known_to_be_far(name):
    x, y, side = kf.Vi([[0.0, 0.0]]), kf.Vj([[0.0, 0.0]]), kf.Param([1.0, 1.0])
    call = prepare(kf.sqnorm(IMAGES[name](x - y, side))._spec("min", "j"), {})
    problem = build(call.request, "int32")
    (points,) = (node for node in problem.operands if node.attr.layout == "j")
    (bounds,) = enclose_piecewise(problem.folds[0].args[:1], {points: box(points + 0.375, points + 0.625)})
    least = ReferenceKernel(Problem(problem.operands, (bounds.low,))).run(Arrays(), call.operands, Sizes((), 1, 1))
    assert least[0].item() == 2 * 0.375**2


def test_a_histogram_and_a_cutoff_from_a_table(pruning, small_calls_pay):
    x, y = (np.floor(points * 64) / 64 for points in cube((9000, 3), (9000, 3)))
    species, cutoffs, edges = np.arange(9000) % 2, np.float32([[1, 2], [2, 3]]) / 256, np.linspace(0, 1 / 64, 33)

    def shells(x):
        return distances(x, y).histogram(edges)

    def contacts(x):
        return (distances(x, y) < kf.lookup(cutoffs, kf.Vi(species[: len(x)]), kf.Vj(species))).sum(over="j")

    expected = dense(x[:M], y)
    np.testing.assert_array_equal(shells(x[:M]), [np.histogram(row, edges)[0] for row in expected])
    np.testing.assert_array_equal(contacts(x[:M])[:, 0], (expected < cutoffs[species[:M]][:, species]).sum(1))
    with kf.options(backend="llvm", prune=None):
        assert [how(each, x)[0].split(",")[0] for each in (shells, contacts)] == ["pruned"] * 2


def clusters(*counts):
    return np.repeat(np.arange(len(counts)), counts)


@pytest.mark.parametrize("has_keep", [False, True])
def test_ranges(pruning, has_keep):
    rows, columns = clusters(3, 0, 150, 40, 1, 106), clusters(1300, 45, 0, 900, 3, 252)
    keep = np.random.default_rng(1).random((6, 6)) < 0.5 if has_keep else np.eye(6, dtype=bool)
    ranges = kf.ranges_from_labels(rows, columns, keep if has_keep else None)
    x, y, b = (np.floor(points * 32) / 32 for points in cube((M, 3), (N, 3), (N, 2)))
    expected = np.where(keep[rows][:, columns], dense(x, y), np.inf)
    assert how(lambda x: distances(x, y).argkmin(5, ranges=ranges), x) == ["always"]
    order = np.argsort(expected, axis=1, kind="stable")[:, :5]
    order[np.take_along_axis(expected, order, 1) == np.inf] = -1
    np.testing.assert_array_equal(distances(x, y).argkmin(5, ranges=ranges), order)
    terms = kf.exp(-distances(x, y) * 64) * kf.Vj(b)
    np.testing.assert_allclose(terms.sum(over="j", ranges=ranges), np.exp(-expected * 64) @ b, 1e-5, 1e-37)
    nearest = np.where(expected.min(0) < np.inf, expected.argmin(0), -1)
    np.testing.assert_array_equal(distances(x, y).argmin(over="i", ranges=ranges)[:, 0], nearest)


@pytest.mark.parametrize(
    ("framework", "backend"),
    [("torch", "llvm"), *(pytest.param(each, "cuda", marks=pytest.mark.gpu) for each in ("jax", "torch", "cupy"))],
)
def test_ragged_clouds_are_sampled_and_sorted_on_their_own_device(framework, backend, sorts):
    need(framework)
    count = 200_000 if backend == "cuda" else 16_000
    (x,), labels = cube((count, 3)), clusters(count // 4, count - count // 4)
    x = np.floor(x * 1024)
    with Setup(framework, backend).entered() as setup:
        placed = setup.array(x)
        found = distances(placed, placed).argkmin(3, ranges=kf.ranges_from_labels(labels, labels))
    some = slice(None, None, count // 20)
    expected = np.where(labels[some, None] == labels, dense(x[some], x), np.inf)
    np.testing.assert_array_equal(host(found)[some], np.argsort(expected, axis=1, kind="stable")[:, :3])
    assert len(sorts) == 1


def test_a_batch_of_traced_ranges(pruning):
    labels = np.stack([clusters(100, 500, 0), clusters(333, 1, 266)])
    (x,) = cube((600, 2))

    def nearest(labels):
        return distances(x + np.float32(0.01), x).argmin(over="j", ranges=kf.ranges_from_labels(labels, labels))[:, 0]

    expected = np.where(labels[:, :, None] == labels[:, None], dense(x + np.float32(0.01), x), np.inf).argmin(-1)
    with Setup("jax", pruning).entered():
        np.testing.assert_array_equal(jax.jit(jax.vmap(nearest))(labels), expected)


def test_ragged_clouds_are_pruned_unasked_if_they_are_large(small_calls_pay):
    (x,) = cube((24000, 3))

    def how_for(labels):
        return how(lambda x: distances(x, x).argkmin(4, ranges=kf.ranges_from_labels(labels, labels)), x)[0]

    with kf.options(backend="llvm"):
        assert how_for(clusters(15000, 9000)).startswith("pruned")
        assert "too small" in how_for(clusters(*[24] * 1000))


def test_explain_says_why_nothing_is_pruned():
    x, wide = normal((20000, 3), (20000, 20))

    def nearest(x):
        return distances(x, x).min(over="j", backend="llvm")

    assert "sample" in how(nearest, x)[0]
    assert "too small" in how(nearest, x[:100])[0]
    assert "20 coordinates" in how(nearest, wide)[0]
    assert "no difference" in how(lambda x: kf.Vi(x).dot(kf.Vj(x)).sum(over="j", backend="llvm"), x)[0]
    with kf.options(prune=False):
        assert "prune is False" in how(nearest, x)[0]


UNARY = [kf.exp, kf.abs, kf.square, kf.tanh, kf.sqrt, kf.log, kf.floor, kf.sin, kf.relu, kf.erfc, kf.inv, kf.rsqrt]
BINARY = [
    lambda f, g: f + g,
    lambda f, g: f - g,
    lambda f, g: f * g,
    lambda f, g: f / g,
    kf.minimum,
    kf.maximum,
    lambda f, g: kf.where(f < g, f, 0),
    lambda f, g: kf.where(f >= 1, g, f),
]
LEAVES = [
    lambda x, y, b: kf.sqdist(x, y) * 30,
    lambda x, y, b: -kf.sqdist(x, y) * 200,
    lambda x, y, b: (x - y)[0] * 4,
    lambda x, y, b: abs(x - y).max(),
    lambda x, y, b: x.dot(y),
    lambda x, y, b: b,
]
FORMULAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.builds(lambda op, f: lambda *a: op(f(*a)), st.sampled_from(UNARY), inner),
        st.builds(lambda op, f, g: lambda *a: op(f(*a), g(*a)), st.sampled_from(BINARY), inner, inner),
    ),
    max_leaves=4,
)


@pytest.mark.slow
@settings(max_examples=20)
@given(FORMULAS)
def test_bounds_never_hide_the_least_value_of_a_random_formula(formula):
    x, y, b = cube((40, 2), (1000, 2), (1000, 1))
    x, y, b = kf.Vi(x), kf.Vj(y), kf.Vj(b - 0.5)
    value = formula(x, y, b) + kf.sqdist(x, y)
    results = []
    for prune in (False, True):
        with kf.options(backend="llvm", prune=prune):
            results.append(kf.cat([value, -value]).min_argmin(over="j"))
    np.testing.assert_array_equal(*results)


@pytest.mark.slow
def test_torch_compile(pruning):
    need("torch")
    import torch

    x, y = cube((M, 3), (N, 3))
    compiled = torch.compile(lambda x, y: distances(x, y).argmin(over="j"), backend="aot_eager", fullgraph=True)
    np.testing.assert_array_equal(host(compiled(*Setup("torch", pruning).arrays(x, y)))[:, 0], dense(x, y).argmin(1))


def test_on_a_mesh():
    x, y = cube((M, 3), (M, 3))
    mesh = jax.make_mesh((2,), ("points",), devices=jax.devices("cpu")[:2], axis_types=(jax.sharding.AxisType.Auto,))
    split = jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("points")))
    with kf.options(backend="llvm", prune=True):
        nearest = jax.jit(lambda x, y: distances(x, y).argmin(over="j"))(*split)
    np.testing.assert_array_equal(nearest[:, 0], dense(x, y).argmin(1))
