"""Wide vectors as matrix products: on a GPU, and with its instructions emulated on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, host, normal, sqdist

import kernfold as kf
from kernfold._pairwise.backends import wide_kernel


@pytest.fixture
def anchors(monkeypatch):
    """Clusters get their own anchors even if the points are few."""
    monkeypatch.setattr(wide_kernel, "most_anchors", lambda width, sizes: 32)


@pytest.fixture
def long_call(monkeypatch):
    """Few points get the tall blocks and the main loops of a long call."""
    monkeypatch.setattr(wide_kernel, "_MIN_LONG_PAIRS", 0)
    monkeypatch.setattr(wide_kernel, "_is_tall", lambda sizes: True)


def clouds(width, columns=1, rows=70):
    x, y, b = normal((rows, width), (101, width), (101, columns))
    return x / np.float32(width**0.5), y / np.float32(width**0.5), b


def clustered(width, shares, rows=70, columns=101):
    """Clusters of radius 1 that lie about 50 apart, in no order."""
    rng = np.random.default_rng(0)
    centres = normal((len(shares), width), seed=2) * 35
    points = (each + rng.choice(centres, len(each), p=shares) for each in normal((rows, width), (columns, width)))
    return [each / np.float32(width**0.5) for each in points]


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def dots(x, y):
    return kf.Vi(x).dot(kf.Vj(y))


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


@pytest.mark.parametrize(
    ("cores", "width", "columns"),
    [("emulated", 150, 161), on_card("torch", 150, 161), on_card("torch", 512, 1031), on_card("jax", 784, 2051)],
    indirect=["cores"],
)
def test_rows_too_long_for_registers_meet_several_packs_of_columns_at_once(cores, width, columns):
    x, y = (each / np.float32(width**0.5) for each in normal((33, width), (columns, width)))
    y[-9:] = x[:9] * 1.01
    found = (-9 * distances(*cores.arrays(x, y))).logsumexp("j")
    assert_close(found, exact(lambda x, y: jax.nn.logsumexp(-9 * sqdist(x, y), 1), x, y))


@pytest.mark.parametrize(
    ("kernel", "has_slack"),
    [
        (lambda d, scale: kf.exp(2 - d / 9).sum("j"), True),
        (lambda d, scale: kf.rsqrt(3 + d * scale).sum("j"), True),
        (lambda d, scale: (kf.index("j") - d / 9).logsumexp("j"), True),
        (lambda d, scale: (d * scale).logsumexp("j"), False),
        (lambda d, scale: (d * kf.exp(-d)).sum("j"), False),
        (lambda d, scale: kf.exp(-kf.sqrt(d)).sum("j"), False),
        (lambda d, scale: kf.exp(-d).sum("j", where=d < 1), False),
        (lambda d, scale: kf.exp(-d).max("j"), False),
    ],
)
@pytest.mark.parametrize("cores", ["emulated"], indirect=True)
def test_a_distance_has_slack_only_if_all_its_uses_give_some(cores, kernel, has_slack):
    arrays = cores.arrays(*clouds(21)[:2], np.ones(1, "float32"))
    source = kf.explain(lambda x, y, scale: kernel(distances(x, y), kf.Param(scale)), *arrays).kernels[0].source
    (line,) = (line for line in source.splitlines() if "> product0(" in line)
    assert line.rstrip(");").endswith(" 0.0f") != has_slack


@pytest.mark.slow
def test_terms_of_close_pairs_stay_accurate_at_any_bandwidth(cores):
    x, y, _ = clouds(70)
    centres = normal((12, 70), seed=2) / np.float32(2)
    x, y = (each + centres[np.arange(len(each)) % 12] for each in (x, y))
    y[:9] = x[:9] * 1.001
    right, found = sqdist(x.astype("float64"), y)[..., 0], distances(*cores.arrays(x, y))
    for bandwidth in 0.5, 30.0, 1e4:
        np.testing.assert_allclose(
            host(kf.exp(-found / bandwidth).sum("j"))[:, 0], np.exp(-right / bandwidth).sum(1), 3e-6
        )
    for softening in -1e-6, 1e-3, 30.0:
        np.testing.assert_allclose(
            host((1 / (softening + found)).sum("j"))[:, 0], (1 / (softening + right)).sum(1), 2e-6
        )


@pytest.mark.slow
@pytest.mark.parametrize("width", [100, 200])
def test_points_of_16_bits_get_the_same_bits_from_one_product_as_from_three(cores, long_call, width):
    x, y = (each.astype("float16").astype("float32") for each in normal((33, width), (270, width)))
    # One row of more bits takes its whole block back to three products, and so does one column.
    mixed = [np.concatenate([each[:-1], normal((1, width), seed=1)]) for each in (x, y)]
    for formula, right in (distances, lambda x, y: sqdist(x, y)[..., 0]), (dots, lambda x, y: x @ y.T):
        given = (x, y), (mixed[0], y), (x, mixed[1])
        found = [host(formula(*cores.arrays(*each)).sum("j", where=kf.index("j") % 64 == 13)) for each in given]
        np.testing.assert_array_equal(found[0][:-1], found[1][:-1])
        for own, (rows, columns) in zip(found, given, strict=True):
            terms = right(rows.astype("float64"), columns)[:, 13::64]
            assert (abs(own[:, 0] - terms.sum(1)) < 1e-6 * abs(terms).sum(1)).all()


@pytest.mark.slow
@pytest.mark.parametrize("has_anchors", [False, True])
@pytest.mark.parametrize(
    ("cores", "width", "columns"),
    [("emulated", 200, 300), on_card("torch", 200, 2500), on_card("jax", 512, 5003)],
    indirect=["cores"],
)
def test_sharp_logits_of_many_clusters_stay_accurate_in_tall_blocks(
    cores, long_call, request, width, columns, has_anchors
):
    if has_anchors:
        request.getfixturevalue("anchors")
    centres, (x, y) = normal((20, width), seed=2), normal((270, width), (columns, width))
    x, y = ((each * 0.3 + centres[np.arange(len(each)) % 20]) / np.float32(width**0.5) for each in (x, y))
    y[-9:] = x[:9] * 1.01

    def dense(x, y):
        return jax.nn.logsumexp(-20 * ((x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * x @ y.T), 1, keepdims=True)

    check_gradients(cores, lambda x, y: (-20 * distances(x, y)).logsumexp("j"), dense, x, y)


@pytest.mark.slow
def test_few_rows_meet_many_splits_of_wide_weights(cores):
    x, y, b = normal((9, 21), (1200, 21), (1200, 35))
    x, y = x / np.float32(5), y / np.float32(5)
    assert "kernfold_sum_merge" in kf.explain(gaussian, *cores.arrays(x, y, b)).kernels[0].source
    assert_close(gaussian(*cores.arrays(x, y, b)), exact(dense_gaussian, x, y, b))


@pytest.mark.slow
def test_the_gradient_of_a_selection_among_few_columns_is_a_matmul(cores):
    x, y, cotangent = normal((150, 40), (70, 40), (150, 5))

    def ours(x, y):
        return dots(x, y).kmax(5)

    check_gradients(cores, ours, lambda x, y: jax.lax.top_k(x @ y.T, 5)[0], x, y)
    kernels = kf.explain(lambda: cores.pullback(ours, (x, y), cotangent)).kernels
    assert all("Weighted<" in kernel.source for kernel in kernels[-2:])


def count_anchors(setup, cloud):
    """What the search finds in a cloud. The count follows the room for 32 anchors."""
    found = []
    with pytest.MonkeyPatch.context() as patch:
        packed = wide_kernel.WideKernel._packed
        patch.setattr(wide_kernel.WideKernel, "_packed", lambda *args: found.append(packed(*args)) or found[-1])
        distances(*setup.arrays(cloud[:1], cloud)).sum("j")
    return host(found[0][0]).view("int32")[0, 32 * cloud.shape[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("cores", ["emulated", on_card("torch")], indirect=True)
def test_each_cluster_gets_an_anchor_and_outliers_get_none(cores, anchors):
    spread = normal((400, 21))
    outliers = spread * np.where(np.arange(400) % 9, 1, 1e4)[:, None].astype("float32")
    outliers[::50], outliers[7] = np.nan, np.inf
    assert count_anchors(cores, spread + 100) == count_anchors(cores, outliers) == 1
    centres = normal((8, 21), seed=2) * 35
    assert count_anchors(cores, spread + centres[np.arange(400) % 8]) == 9
    # The median of the whole cloud serves the largest cluster.
    assert count_anchors(cores, spread + np.repeat(centres[:3], (320, 50, 30), axis=0)) == 3


@pytest.mark.parametrize(
    ("cores", "width", "shares"),
    [
        ("emulated", 21, [0.1] * 10),
        on_card("jax", 21, [0.1] * 10),
        on_card("torch", 128, [0.5, 0.5]),
        on_card("torch", 200, [0.6, 0.3, 0.1]),
    ],
    indirect=["cores"],
)
def test_sums_of_differences_stay_accurate_within_clusters_and_between_them(cores, anchors, width, shares):
    x, y = clustered(width, shares)
    y[:9] = x[:9] + np.float32(1e-3)
    gaps = x.astype("float64")[:, None] - y
    row, column = kf.Vi(cores.array(x)), kf.Vj(cores.array(y))
    for power in 0, 2:
        # As an array, the power needs no kernel of its own.
        weights = kf.exp(kf.Vi(cores.array(np.full((70, 1), -power, "float32"))) * kf.log(kf.sqdist(row, column)))
        terms = gaps / (gaps**2).sum(-1, keepdims=True) ** power
        errors = np.linalg.norm(host((weights * (row - column)).sum("j")) - terms.sum(1), axis=1)
        assert (errors < (5e-6 if power else 5e-7) * np.linalg.norm(terms, axis=2).sum(1)).all()


@pytest.mark.slow
def test_distances_around_several_anchors_stay_accurate_in_each_entry_of_a_batch(cores, anchors):
    x, y = (np.stack(each) for each in zip(clustered(21, [0.7, 0.2, 0.1]), clouds(21), strict=False))
    x[0, 3], y[0, 5], y[0, 6] = y[0, 9], 1e30, np.inf
    right = np.sort(sqdist(x.astype("float64"), y)[..., 0])[..., :99]
    np.testing.assert_allclose(host(distances(*cores.arrays(x, y)).kmin(99, over="j")), right, rtol=1e-6)
    x, y = (np.round(each[:, 10:] * 20) for each in (x, y))
    right = np.sort(sqdist(x.astype("float64"), y)[..., 0])
    np.testing.assert_array_equal(host(distances(*cores.arrays(x, y)).kmin(91, over="j")), right)


def test_whole_numbers_tie_exactly(cores):
    x, y = (np.round(each * 5) + 50 for each in clouds(70)[:2])
    right = sqdist(x.astype("float64"), y)[..., 0]
    values, indices = host(distances(*cores.arrays(x, y)).kmin_argkmin(3, over="j"))
    np.testing.assert_array_equal(values, np.sort(right)[:, :3])
    np.testing.assert_array_equal(indices, right.argsort(1, stable=True)[:, :3])


@pytest.mark.slow
@pytest.mark.parametrize(("width", "shares"), [(21, None), (150, [0.4, 0.3, 0.3])])
def test_huge_logits_round_alike_in_every_pass(cores, request, width, shares):
    x, y = clustered(width, shares) if shares else clouds(width)[:2]
    if shares:
        request.getfixturevalue("anchors")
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


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "shares"), [(16, [0.5, 0.5]), (128, [0.05] * 20), (200, [0.8, 0.15, 0.05])])
def test_long_calls_on_clusters_stay_accurate(width, shares):
    x, y = clustered(width, shares, 9001, 20011)
    with kf.options(backend="cuda"):
        kernel = kf.exp(-distances(x, y))
        found = kernel.sum("j")[::300], (kernel * (kf.Vi(x) - kf.Vj(y))).sum("j")[::300]
    for row, total, pull in zip(x[::300].astype("float64"), *found, strict=True):
        weights = np.exp(-((row - y) ** 2).sum(1))
        np.testing.assert_allclose(total, weights.sum(), rtol=3e-6)
        assert np.linalg.norm(pull - weights @ (row - y)) < 3e-6 * weights.sum()


@pytest.mark.slow
def test_one_distance_has_several_anchors_beside_one_that_has_a_single_centre(cores, anchors):
    (x, y), (u, v, _) = clustered(21, [0.5, 0.5]), clouds(13)
    found = kf.exp(-distances(*cores.arrays(x, y)) - distances(*cores.arrays(u, v))).sum("j")
    assert_close(found, exact(lambda x, y, u, v: jnp.exp(-sqdist(x, y) - sqdist(u, v)).sum(1), x, y, u, v))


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
