"""Sums to a tolerance keep their promise, or else run exactly."""

import jax
import numpy as np
import pytest
from far_field_cases import CLOUDS, KERNELS, WEIGHTS, check, errors, summed
from scipy.spatial.distance import cdist
from support import Setup, host, need, normal

import kernfold as kf
from kernfold._pairwise.backends import far_sum
from kernfold._pairwise.backends.cuda import Cuda
from kernfold._pairwise.backends.llvm import Llvm
from kernfold._pairwise.backends.sorting import Sorter

N, TOLERANCE = 5000, 1e-4
ON_GPU = [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("numpy", "torch", "jax", "cupy")]


@pytest.fixture(autouse=True)
def _small_sums_approximate(monkeypatch):
    for backend in (Llvm, Cuda):
        monkeypatch.setattr(backend, "min_far_pairs", lambda self, target: 0)
    monkeypatch.setattr(far_sum, "_MAX_SHARE", 0.9)


def cloud(kind="cube", n=N, dim=2, seed=0):
    return CLOUDS[kind](np.random.default_rng(seed), n, dim).astype("float32")


def weighted(kernel, x, y, weights, length=0.3, tolerance=None, row_weights=None):
    return summed(kernel, x, y, x[..., :1] * 0 + 1 if row_weights is None else row_weights, weights, length, tolerance)


def in_float64(function, *arrays):
    return function(*(each.astype("float64") for each in arrays))


def assert_approximates(found, exact, tolerance=TOLERANCE):
    """Within the tolerance, and further off than an exact sum in float32 would be."""
    assert 4e-7 < errors(host(found), exact).max() <= tolerance


def reason(function, *arguments, **keywords):
    return kf.explain(lambda: function(*arguments, **keywords)).kernels[0].far_field


@pytest.fixture(scope="module")
def coulomb():
    x, y, weights = cloud("plummer"), cloud("clusters", N + 77), normal((N + 77, 1))
    return x, y, weights, 1 / cdist(x, y) @ weights


@pytest.mark.parametrize(
    ("framework", "backend"),
    [("numpy", "llvm"), ("torch", "llvm"), pytest.param("jax", "llvm", marks=pytest.mark.slow), *ON_GPU],
)
def test_coulomb_against_its_definition(framework, backend, coulomb):
    x, y, weights, exact = coulomb
    need(framework)
    with Setup(framework, backend).entered() as setup:
        found = weighted("coulomb", *setup.arrays(x, y, weights), tolerance=TOLERANCE)
        assert type(found) is type(setup.array(x))
        assert host(found).dtype == x.dtype
        assert_approximates(found, exact)


@pytest.mark.parametrize("kernel", ["coulomb", "gaussian", "jump"])
def test_random_clouds_and_weights(kernel):
    found = [check(seed, kernel, 2, TOLERANCE, N)[1] for seed in range(8)]
    assert sum(each is not None for each in found) >= 5


@pytest.mark.slow
def test_random_kernels():
    found = [check(seed, kernel, size=N)[1] for seed, kernel in enumerate(list(KERNELS)[2:])]
    assert sum(each is not None for each in found) >= 4


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["gravity", "kink", "logarithm", "gaussian"])
def test_random_clouds_on_a_gpu(kernel):
    need("torch")
    with Setup("torch", "cuda").entered() as setup:
        found = [check(seed, kernel, 3, TOLERANCE, 200_000, setup.array, host)[1] for seed in range(8)]
    assert sum(each is not None for each in found) >= 3


@pytest.mark.slow
def test_an_error_that_few_rows_hold_is_noticed():
    # Two huge weights put most of the first attempt's error on one site of a lattice, which the sample misses.
    rng = np.random.default_rng(5)
    rng.choice(list(CLOUDS), 2), rng.choice(list(WEIGHTS), 2)
    x, _ = CLOUDS["lattice"](rng, 200_000, 3).astype("float32"), rng.random()
    factors, weights = (WEIGHTS[kind](rng, x).astype("float32") for kind in ("signed", "spiked"))
    scale = float(np.float32(10 ** rng.uniform(-1.5, 0.5)))
    sites, site_of = np.unique(x, axis=0, return_inverse=True)
    at_sites = np.log(cdist(sites, sites) ** 2 + 1e-12 * scale**2) @ np.bincount(site_of, weights[:, 0])
    exact = (at_sites[site_of, None] - np.log(1e-12 * scale**2) * weights) * factors
    assert_approximates(summed("logarithm", x, x, factors, weights, scale, TOLERANCE), exact)


def test_weights_that_cancel_make_it_refine_and_then_run_exactly(monkeypatch):
    x, weights = cloud(), normal((N, 1))
    attempts, lists = [], far_sum.FarSum._lists
    monkeypatch.setattr(far_sum.FarSum, "_lists", lambda *given: attempts.append(1) or lists(*given))
    y, dipoles = np.concatenate([x, x + np.float32(3e-3)]), np.concatenate([weights, -weights])
    found = weighted("gaussian", x, y, dipoles, 0.5, TOLERANCE)
    assert len(attempts) > 1
    assert errors(found, in_float64(lambda *arrays: weighted("gaussian", *arrays, 0.5), x, y, dipoles)) <= TOLERANCE

    y = np.concatenate([x, x + np.float32(1e-6)])
    np.testing.assert_array_equal(
        weighted("gaussian", x, y, dipoles, 0.5, TOLERANCE), weighted("gaussian", x, y, dipoles, 0.5)
    )
    assert reason(weighted, "gaussian", x, y, dipoles, 0.5, TOLERANCE).startswith("none")


def test_the_check_finds_a_few_bad_rows(monkeypatch):
    """With no clearances, interpolation fails. Only one row has a weight, and a uniform sample would miss it."""
    monkeypatch.setattr(far_sum, "_FIRST_ALLOWANCE", 1e12)
    x, weights, row_weights = cloud(), normal((N, 1)), np.zeros((N, 1), "float32")
    for row in (0, 1234, N - 1):
        row_weights[:], row_weights[row] = 1e-9, 1
        found = weighted("gaussian", x, x, weights, 0.2, TOLERANCE, row_weights)
        assert errors(found, weighted("gaussian", x, x, weights, 0.2, None, row_weights)) <= TOLERANCE


def test_a_huge_weight_in_the_tail_of_the_kernel_reaches_its_few_rows():
    x, weights = cloud(), normal((N, 1))
    y, x[0], weights[0] = x.copy(), (3, 0.5), 1e20
    y[0] = 3.7, 0.5
    with kf.options(prune=False):
        found = weighted("gaussian", x, y, weights, 0.11, TOLERANCE)
    assert errors(found, in_float64(lambda *arrays: weighted("gaussian", *arrays, 0.11), x, y, weights)) <= TOLERANCE


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_propagates_as_in_the_exact_sum(spoiled, value):
    arrays = [cloud(), cloud(seed=1), normal((N, 1))]
    arrays[spoiled][17, 0] = value
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(weighted("gaussian", *arrays, 0.3, TOLERANCE), weighted("gaussian", *arrays))
        assert "not finite" in reason(weighted, "gaussian", *arrays, 0.3, TOLERANCE)


def test_equal_points_zero_weights_and_long_chains():
    same, weights = np.ones((N, 2), "float32"), normal((N, 1))
    # Every halving of a cell parts with one point, so the tree would have too many leaves.
    chains = (
        (cloud(n=50)[:, None] + 0.7 ** np.minimum(np.arange(100), 30)[:, None] / 50).reshape(N, 2).astype("float32")
    )
    for x in (same, 0 * same, chains):
        exact = in_float64(lambda *arrays: weighted("gaussian", *arrays), x, x, weights)
        assert errors(weighted("gaussian", x, x, weights, 0.3, TOLERANCE), exact) <= TOLERANCE
    assert not weighted("gaussian", chains, chains, 0 * weights, 0.3, TOLERANCE).any()


def matern(x, y, weights, lengths, tolerance=None):
    kernel = kf.matern(kf.Vi(x) / kf.Param(lengths), kf.Vj(y) / kf.Param(lengths), 1.5)
    return (kernel * kf.Vj(weights)).sum(over="j", tolerance=tolerance)


@pytest.mark.parametrize(
    ("framework", "backend"),
    [("torch", "llvm"), pytest.param("jax", "llvm", marks=pytest.mark.slow), *ON_GPU[1:3]],
)
def test_gradients_in_points_weights_and_parameters(framework, backend):
    need(framework)
    arrays = cloud(), cloud("plummer", N + 5), 1 + normal((N + 5, 2)), np.array([0.5, 0.8], "float32")
    cotangent = 1 + normal((N, 2), seed=1)
    with Setup(framework, backend).entered() as setup:

        def gradients(tolerance, dtype):
            def pulled(*given):
                return setup.func.vjp(lambda *own: matern(*own, tolerance), *given[1:])[1](given[0])

            with setup.allowing(dtype):
                given = setup.arrays(*(each.astype(dtype) for each in (cotangent, *arrays)))
                return [host(each) for each in (jax.jit(pulled) if framework == "jax" else pulled)(*given)]

        *found, by_lengths = gradients(1e-3, "float32")
        *exact, exactly_by_lengths = gradients(None, "float64")
    for each in zip(found, exact, strict=True):
        assert_approximates(*each, 1e-3)
    assert errors(by_lengths, exactly_by_lengths).max() <= 1e-3


@pytest.mark.slow
def test_a_total_that_cancels_over_the_rows_keeps_the_promise():
    """Shifting one cloud against itself barely changes the energy, though it changes every row's."""
    need("torch")
    import torch

    def by_shift(dtype, tolerance):
        x, shift = torch.tensor(cloud(), dtype=dtype), torch.tensor([1e-3, 2e-3], dtype=dtype, requires_grad=True)
        kernel = kf.exp(-20 * kf.sqdist(kf.Vi(x) + kf.Param(shift), kf.Vj(x)))
        return torch.autograd.grad(kernel.sum(over="j", tolerance=tolerance).sum(), shift)[0]

    assert errors(by_shift(torch.float32, 1e-3), by_shift(torch.float64, None)).max() <= 1e-3


@pytest.mark.slow
def test_a_flat_cloud_has_no_force_out_of_its_plane():
    x, weights = cloud("line") + np.float32(0.3), normal((N, 1))
    found = weighted("gravity", x, x, weights, 30, TOLERANCE)
    assert_approximates(found, in_float64(lambda *arrays: weighted("gravity", *arrays, 30), x, x, weights))
    assert not found[:, 1].any()


def test_a_batch_and_the_option():
    x, weights = np.stack([cloud(), cloud("lattice")]), normal((3, 1, N, 1))
    with kf.options(tolerance=TOLERANCE):
        found = weighted("coulomb", x, x, weights)
    exact = in_float64(lambda *arrays: weighted("coulomb", *arrays), x, x, weights)
    for entry in np.ndindex(3, 2):
        assert_approximates(found[entry], exact[entry])


@pytest.mark.slow
def test_slices_masks_many_columns_and_a_sum_over_i():
    data, weights = np.concatenate([normal((N, 1)), cloud(dim=1), normal((N, 1), seed=1)], 1), normal((N, 6))

    def function(data, weights, tolerance=None):
        a, b = kf.Vi(data), kf.Vj(data)
        keep = (kf.index("i") != kf.index("j")) & (a[0] > 0)
        terms = kf.cat(kf.Vi(weights) * b[2], a[2]) * kf.log(abs(a[1] - b[1]) + 1e-9)
        return terms.sum(over="i", where=keep, tolerance=tolerance)

    assert_approximates(function(data, weights, 1e-2), in_float64(function, data, weights), 1e-2)


@pytest.mark.slow
def test_a_complex_kernel_in_float64():
    x, weights = cloud().astype("float64"), normal((N, 1), dtype="float64") * (1 + 2j)
    r = kf.sqrt(kf.sqdist(kf.Vi(x), kf.Vj(x)))
    terms = kf.exp(3j * r) / (r + 0.01) * kf.Vj(weights)
    found, exact = terms.sum(over="j", tolerance=1e-8), terms.sum(over="j")
    assert 1e-14 < errors(found.view("float64"), exact.view("float64")).max() <= 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_check_holds_where_squares_leave_the_range(scale, monkeypatch):
    monkeypatch.setattr(far_sum, "_FIRST_ALLOWANCE", 1e3)
    x, weights = cloud().astype("float64"), normal((N, 1), dtype="float64")
    found = weighted("gaussian", x, x, weights * scale, 0.2, TOLERANCE) / scale
    assert_approximates(found, weighted("gaussian", x, x, weights, 0.2))


@pytest.mark.slow
def test_on_a_mesh_each_device_leaves_out_its_own_diagonal():
    x, weights = cloud(n=2 * N), normal((2 * N, 1))
    with Setup("jax", "llvm").entered(), jax.set_mesh(jax.make_mesh((2,), ("points",), devices=jax.devices("cpu")[:2])):
        shards = jax.device_put((x, weights), jax.P("points"))
        found = jax.jit(lambda x, weights: weighted("logarithm", x, x, weights, 1, TOLERANCE))(*shards)
    assert found.sharding.spec[0] == "points"
    assert_approximates(found, in_float64(lambda x, weights: weighted("logarithm", x, x, weights, 1), x, weights))


@pytest.mark.gpu
def test_a_cuda_graph_has_the_exact_sum():
    need("torch")
    import torch

    x, weights = Setup("torch", "cuda").arrays(cloud(), normal((N, 1)))
    exact = weighted("coulomb", x, x, weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = weighted("coulomb", x, x, weights, tolerance=TOLERANCE)
    graph.replay()
    assert torch.equal(found, exact)


@pytest.fixture
def sorts(monkeypatch):
    found, sort = [], Sorter.along_curve
    monkeypatch.setattr(Sorter, "along_curve", lambda *given: found.append(1) or sort(*given))
    return found


def gaussian(x, y):
    return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(y)) / 0.02)


@pytest.mark.parametrize(("framework", "backend"), [("numpy", "llvm"), *ON_GPU[1:]])
def test_an_index_and_an_operator_build_their_trees_once(framework, backend, sorts):
    x, y, weights = cloud(), cloud("plummer", N + 1), normal((N + 1, 1))
    exact, transposed = in_float64(lambda x, y, b: (gaussian(x, y) @ b, gaussian(y, x) @ b[1:]), x, y, weights)
    with Setup(framework, backend).entered() as setup:
        x, y, weights = setup.arrays(x, y, weights)
        indexed = gaussian(kf.PointIndex(x), kf.PointIndex(y)) * kf.Vj(weights)
        operator = kf.LinearOperator(gaussian(x, y), tolerance=TOLERANCE)
        for _ in range(2):
            assert_approximates(indexed.sum(over="j", tolerance=TOLERANCE), exact)
            assert_approximates(operator @ weights, exact)
        assert_approximates(operator.T @ weights[1:], transposed)
    assert len(sorts) == 4


def test_a_kept_tree_stays_right_if_its_points_move_or_it_is_spoiled():
    x, weights = cloud(), normal((N, 1))
    operator, index = kf.LinearOperator(gaussian(x, x), tolerance=TOLERANCE), kf.PointIndex(x)
    index._bvh[-1][:, 1:] = np.random.default_rng(0).integers(-N, 2 * N, (N, 2))
    found = (gaussian(index, index) * kf.Vj(weights)).sum(over="j", tolerance=TOLERANCE)
    assert errors(found, operator @ weights) <= 2 * TOLERANCE
    x[:] = cloud("sphere")
    assert errors(operator @ weights, in_float64(lambda x, b: gaussian(x, x) @ b, x, weights)) <= TOLERANCE


@pytest.mark.parametrize(
    ("framework", "backend"), [("numpy", "llvm"), pytest.param("jax", "llvm", marks=pytest.mark.slow), *ON_GPU[1:3]]
)
def test_a_solve_builds_its_tree_once(framework, backend, sorts):
    x = cloud()
    b = np.sin(9 * x[:, :1])
    with Setup(framework, backend).entered() as setup:
        points = setup.array(x)
        found = host(kf.solve(gaussian(points, points), setup.array(b), 30.0, tolerance=TOLERANCE))
    assert_approximates(in_float64(lambda x, a: gaussian(x, x) @ a + 30 * a, x, found), b, 2 * TOLERANCE)
    # Under jit, the rows and the columns are not known to be the same.
    assert len(sorts) <= 2


def test_a_narrow_kernel_is_pruned_instead():
    x, weights = cloud(n=20_000), normal((20_000, 1))
    report = kf.explain(weighted, "gaussian", x, x, weights, 0.002, TOLERANCE).kernels[0]
    assert "pruning is quicker" in report.far_field
    assert report.pruning.startswith("pruned")
    assert reason(weighted, "gaussian", x, x, weights, 0.2, TOLERANCE).endswith("confirms")


def test_explain_says_why_a_sum_is_exact():
    x, wide, weights = cloud(), cloud(dim=4), normal((N, 1))
    d = kf.sqdist(kf.Vi(x), kf.Vj(x))
    assert reason(weighted, "coulomb", x, x, weights) is None
    assert reason(weighted, "coulomb", x, x, weights, 1, TOLERANCE).endswith("a sample of exact rows confirms")
    assert "if it pays" in str(
        kf.explain(lambda x: weighted("coulomb", x, x, weights, 1, 0.1), jax.ShapeDtypeStruct(x.shape, x.dtype))
    )
    with kf.options(tolerance=TOLERANCE):
        for words, call in {
            "too small": lambda: weighted("coulomb", x[:100], x, weights),
            "more than 3 coordinates": lambda: weighted("coulomb", wide, wide, weights),
            "rounding error of float32": lambda: weighted("coulomb", x, x, weights, 1, 1e-7),
            "not a plain sum": lambda: d.logsumexp(over="j"),
            "has ranges": lambda: kf.exp(d).sum(over="j", ranges=kf.Ranges([[0, N]], [1], [[0, N]])),
            "reads integers": lambda: kf.exp(d).sum(over="j", where=kf.index("i") < kf.index("j")),
            "polynomial": lambda: d.sum(over="j"),
            "2 numbers of a row, but 3": lambda: kf.exp(d * kf.Vj(weights)).sum(over="j"),
            "cuda and llvm": lambda: kf.exp(d).sum(over="j", backend="xla"),
            "too few pairs are far apart": lambda: weighted("coulomb", x + 1e6, x + 1e6, weights),
        }.items():
            assert words in reason(call)


@pytest.mark.parametrize("tolerance", [0, 1, -1e-3, 2.5, float("nan"), float("inf"), True, "tight", [1e-3], 1e-3j])
def test_a_tolerance_is_between_0_and_1(tolerance):
    with pytest.raises(kf.ValidationError, match="between 0 and 1"):
        (kf.Vi([1.0]) - kf.Vj([2.0])).sum(over="j", tolerance=tolerance)
    with pytest.raises(kf.ValidationError, match="between 0 and 1"):
        kf.options(tolerance=tolerance)


def test_a_tolerance_needs_a_sum_over_pairs():
    with pytest.raises(kf.ValidationError, match='Add over="i" or over="j"'):
        kf.Vi([[1.0, 2.0]]).sum(tolerance=1e-3)
    with pytest.raises(TypeError, match="takes no tolerance="):
        (kf.Vi([1.0]) - kf.Vj([2.0])).min(over="j", tolerance=1e-3)
