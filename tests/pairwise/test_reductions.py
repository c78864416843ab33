"""Conformance: the values of every reduction, on every backend."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from support import assert_close, columns, dense_gaussian, exact, gaussian, host, normal, rows, sqdist

import kernfold as kf

INF, NAN = np.inf, np.nan


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def dense_distances(x, y):
    return sqdist(x.astype("float64"), y.astype("float64"))


def by_column(values):
    """A formula whose one row holds these values."""
    return kf.Vi(np.zeros(1, "float32")) + kf.Vj(np.array(values, "float32"))


@pytest.mark.parametrize("over", ["i", "j"])
def test_every_reduction(backend, over):
    x, y, b, a = normal((37, 3), (53, 3), (53, 3), (37, 3))
    f, dense = kf.Vi(x) * kf.Vj(y), rows(x.astype("float64")) * columns(y)
    weight, dense_weight, axis = (kf.Vj(b), columns(b), 1) if over == "j" else (kf.Vi(a), rows(a), 0)
    assert_close(f.sum(over=over), dense.sum(axis))
    assert_close(f.min_argmin(over=over), (dense.min(axis), dense.argmin(axis)))
    assert_close(f.max_argmax(over=over), (dense.max(axis), dense.argmax(axis)))
    assert_close(f.logsumexp(over=over), scipy.special.logsumexp(dense, axis))
    average = (scipy.special.softmax(dense[..., :1], axis) * dense_weight).sum(axis)
    assert_close(f[0].sumsoftmaxweight(weight, over=over), average)
    ordered = np.moveaxis(dense, axis, 1)
    assert_close(f.kmin_argkmin(4, over=over), (np.sort(ordered, 1)[:, :4], ordered.argsort(1)[:, :4]))
    assert_close(f.kmax_argkmax(4, over=over), (-np.sort(-ordered, 1)[:, :4], (-ordered).argsort(1)[:, :4]))


@pytest.mark.slow
def test_kmax_with_ties_nan_padding_and_integers(backend):
    values, indices = by_column([1, NAN, 3, -INF, 3, INF]).kmax_argkmax(6)
    np.testing.assert_array_equal(values, [[INF, 3, 3, 1, NAN, -INF]])
    assert indices.tolist() == [[5, 2, 4, 0, 1, -1]]
    times = kf.Vj(2**60 + np.array([1, 3, 2]))
    assert times.argkmax(4).tolist() == [[1, 2, 0, -1]]
    assert kf.index("j").kmax(2, where=times > 0).tolist() == [[2, 1]]


def test_single_results_equal_the_paired_ones(backend):
    x, y = normal((20, 2), (30, 2))
    f, dense = distances(x, y), dense_distances(x, y)
    assert_close([f.min("j"), f.argmin("j")], [dense.min(1), dense.argmin(1)])
    assert_close([f.max("j"), f.argmax("j")], [dense.max(1), dense.argmax(1)])
    assert_close([f.kmin(3), f.argkmin(3)], [np.sort(dense[..., 0])[:, :3], dense[..., 0].argsort()[:, :3]])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_results_keep_their_kind_dtype_and_device(anywhere, dtype):
    arrays = normal((33, 3), (70, 3), (70, 2), dtype=getattr(ml_dtypes, dtype, dtype))
    with anywhere.allowing(dtype):
        x, y, b = anywhere.arrays(*arrays)
        out, nearest = gaussian(x, y, b), distances(x, y).argmin(over="j")
    assert (type(out), out.dtype, out.device) == (type(x), x.dtype, x.device)
    assert_close(out, exact(dense_gaussian, *arrays), dtype)
    assert host(nearest).dtype == ("int32" if anywhere.framework == "jax" else "int64")
    np.testing.assert_array_equal(host(nearest), dense_distances(*arrays[:2]).argmin(1))


def test_mixed_floats_promote_and_integers_follow(anywhere):
    x, y = normal((5, 2), (6, 2))
    half, single, whole = anywhere.arrays(x.astype("float16"), y, np.arange(12, dtype="int32").reshape(6, 2))
    assert distances(half, single).sum(over="j").dtype == single.dtype
    assert distances(half, whole).min(over="j").dtype == half.dtype
    alone = host(distances(whole, whole).sum(over="j"))
    assert alone.dtype == ("float32" if anywhere.framework in ("jax", "torch") else "float64")
    assert_close(alone, dense_distances(host(whole), host(whole)).sum(1))


def test_lengths_around_the_tile_edges(backend):
    lengths = [(1, 1), (2, 7), (15, 8), (16, 9), (33, 127), (129, 129), (513, 257), (3, 9001)]
    for m, n in lengths[:: 3 if backend.backend == "xla" else 1]:
        x, y, b = normal((m, 3), (n, 3), (n, 1), seed=m)
        dense = dense_distances(x, y)[..., 0]
        assert_close(gaussian(x, y, abs(b)), np.exp(-dense) @ abs(b))
        assert_close((-distances(x, y)).logsumexp()[:, 0], scipy.special.logsumexp(-dense, 1))
        np.testing.assert_array_equal(distances(x, y).argkmin(3)[:, :n], dense.argsort()[:, :3])


def test_other_tilings_give_the_same_results(backend):
    x, y, b = normal((70, 5), (301, 5), (301, 6))
    config = {"reference": {}, "xla": {"elements": 2000}}.get(
        backend.backend, {"rows": 3, "columns": 2, "tile": 16, "unroll": 2}
    )
    f, dense = distances(x, y), dense_distances(x, y)
    with kf.options(config=config):
        assert_close(kf.exp(-f) @ b, np.exp(-dense[..., 0]) @ b)
        assert_close((-f).sumsoftmaxweight(kf.Vj(b)), scipy.special.softmax(-dense[..., 0], 1) @ b)
        assert_close((f * kf.Vj(b)).min_argmin(), ((dense * b).min(1), (dense * b).argmin(1)))
        np.testing.assert_array_equal(f.argkmin(7), dense[..., 0].argsort()[:, :7])


def test_empty_sums_and_results(anywhere):
    x, none = anywhere.arrays(normal((4, 3)), np.zeros((0, 3), "float32"))
    f = distances(x, none)
    assert_close(f.sum(over="j"), np.zeros((4, 1)))
    assert_close((f * INF).sum(over="j"), np.zeros((4, 1)))
    assert_close(f.logsumexp(), np.full((4, 1), -INF))
    assert_close(f.max_argmax(), (np.full((4, 1), -INF), np.full((4, 1), -1)))
    assert_close(f.kmin_argkmin(2), (np.full((4, 2), INF), np.full((4, 2), -1)))
    assert f.sum(over="i").shape == (0, 1)
    assert f.evaluate().shape == (4, 0, 1)
    assert distances(anywhere.array(np.zeros((0, 4, 3), "float32")), x).min(over="j").shape == (0, 4, 1)


@pytest.mark.parametrize("width", [63, 64, 65, 129, 24705, 24706])
def test_nearest_of_wide_points(backend, width):
    x, y = normal((4, width), (5, width))
    dense = dense_distances(x, y)
    values, indices = distances(x, y).min_argmin()
    np.testing.assert_array_equal(indices, dense.argmin(1))
    # One running sum over the components loses about the square root of their number in rounding errors.
    assert_close(values, dense.min(1), slack=max(1, width**0.5 / 16))


def test_wide_results_and_long_lists(backend):
    x, y, b = normal((9, 3), (300, 3), (300, 150))
    dense = dense_distances(x, y)
    assert_close(gaussian(x, y, b), exact(dense_gaussian, x, y, b))
    assert_close((kf.Vj(b) - distances(x, y)).logsumexp(), scipy.special.logsumexp(b - dense, 1))
    np.testing.assert_array_equal(distances(x, y).argkmin(100), dense[..., 0].argsort()[:, :100])


@pytest.mark.parametrize(("k", "n"), [(7, 9001), (37, 9001), (37, 30)])
def test_long_lists_keep_the_order_of_ties_nan_and_missing_results(backend, k, n):
    x, y = (np.round(each * 3) for each in normal((40, 3), (n, 3)))
    x[0], y[5], y[7] = NAN, NAN, INF
    dense = np.pad(dense_distances(x, y)[..., 0], [(0, 0), (0, k)], constant_values=INF)
    order = np.where(np.isnan(dense), 1e30, dense).argsort(stable=True)[:, :k]
    least = np.take_along_axis(dense, order, 1)
    values, indices = distances(x, y).kmin_argkmin(k)
    np.testing.assert_array_equal(values, least)
    np.testing.assert_array_equal(indices, np.where(least == INF, -1, order))


def test_wide_slices_and_concatenations(backend):
    x, y = normal((9, 100), (11, 100))
    f = kf.cat(kf.Vi(x)[:3], kf.normalize(kf.Vi(x))[10:] * kf.Vj(y)[:90], kf.Vj(y).max(), 2.0)
    unit = x / np.linalg.norm(x.astype("float64"), axis=1, keepdims=True)
    parts = [rows(x)[..., :3], rows(unit)[..., 10:] * y[:, :90], y.max(1, keepdims=True), np.full(1, 2.0)]
    dense = np.concatenate([np.broadcast_to(part, (9, 11, part.shape[-1])) for part in parts], -1)
    assert_close(f.evaluate(), dense)
    assert_close((f * f[::-1]).sum(over="j"), (dense * dense[..., ::-1]).sum(1))


def test_the_smallest_negative_distances_are_the_farthest_points(backend):
    x, y = normal((4, 300), (9, 300))
    np.testing.assert_array_equal((-distances(x, y)).argkmin(2), (-dense_distances(x, y)[..., 0]).argsort()[:, :2])


@pytest.mark.parametrize(
    ("x_batch", "y_batch", "s_batch"), [((2,), (), ()), ((), (), (3,)), ((2, 1), (3,), (2, 3)), ((1, 1), (2, 3), (1,))]
)
def test_batches_broadcast(backend, x_batch, y_batch, s_batch):
    x, y, s = normal((*x_batch, 5, 3), (*y_batch, 7, 3), (*s_batch, 3))
    f = kf.sqnorm((kf.Vi(x) - kf.Vj(y)) * kf.Param(s))
    dense = (((rows(x.astype("float64")) - columns(y)) * s[..., None, None, :]) ** 2).sum(-1, keepdims=True)
    assert_close(f.sum(over="i"), dense.sum(-3))
    assert_close(f.argmin(over="j"), dense.argmin(-2))
    assert_close(f.evaluate(), dense)


def test_more_batches_than_a_grid_axis_holds(backend):
    x, y = normal((70000, 2, 1), (70000, 3, 1))
    assert_close(distances(x, y).sum(over="j"), dense_distances(x, y).sum(-2))


def test_layouts_of_memory(backend):
    x, y, b = normal((20, 3), (60, 3), (30, 2))
    b.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), "float32", offset=1).reshape(x.shape)
    for points in (np.asfortranarray(x), x[::-1, ::-1], unaligned, x.astype(">f4"), np.broadcast_to(x[0], x.shape)):
        assert_close(gaussian(points, y[::2], b), exact(dense_gaussian, points.astype("float32"), y[::2], b))


def test_products_and_transposes(backend):
    x, y, b, a = normal((6,), (8,), (8,), (6, 2))
    f, dense = kf.Vi(x) - 2 * kf.Vj(y) + kf.index("i"), x[:, None] - 2 * y.astype("float64") + np.arange(6)[:, None]
    assert_close(f @ b, dense @ b)
    assert_close(f @ b.tolist(), dense @ b)
    assert_close(f.T @ a, dense.T @ a)
    square = kf.Vi(x) - 2 * kf.Vj(x)
    assert_close((square * square.T).evaluate()[..., 0], (x[:, None] - 2 * x) * (x - 2 * x[:, None]))


def test_evaluate_follows_what_the_formula_depends_on(backend):
    x, y, s = normal((5, 2), (7, 2), (2,))
    assert_close((kf.Vi(x) * kf.Param(s)).evaluate(), x * s)
    assert_close((kf.Vj(y) + kf.index("j")).evaluate(), y + np.arange(7)[:, None])
    assert_close(kf.exp(kf.Param(s)).evaluate(), np.exp(s))
    condition = (kf.Vi(x) < kf.Vj(y)).evaluate()
    assert condition.dtype == bool
    np.testing.assert_array_equal(condition, rows(x) < columns(y))


def test_a_formula_of_one_axis_is_still_summed_over_the_other(backend):
    x, y = normal((5, 2), (7, 2))
    assert_close(kf.Vi(x).sum(over="j", where=kf.Vj(y)[0] > 0), x * (y[:, 0] > 0).sum())
    assert_close(kf.Vj(y).sum(over="j"), y.sum(0, keepdims=True))


def test_ties_go_to_the_lowest_index(backend):
    values = np.tile([3, 1, 2, 1], 5000)
    assert by_column(values).argmin("j").tolist() == [[1]]
    assert by_column(values).argmax("j").tolist() == [[0]]
    assert by_column(values).argkmin(4).tolist() == [[1, 3, 5, 7]]
    assert kf.Vj(np.array([0.0, -0.0, 0.0], "float32")).argkmin(3).tolist() == [[0, 1, 2]]


def test_missing_results(backend):
    assert_close(
        by_column([2, INF, 1]).kmin_argkmin(5), (np.array([[1, 2, INF, INF, INF]]), np.array([[2, 0, -1, -1, -1]]))
    )
    assert [part.tolist() for part in by_column([INF, INF]).min_argmin()] == [[[INF]], [[-1]]]
    assert [part.tolist() for part in by_column([-INF, -INF]).max_argmax()] == [[[-INF]], [[-1]]]
    assert [part.tolist() for part in by_column([1, -INF]).min_argmin()] == [[[-INF]], [[1]]]


def test_nan_propagates_as_in_numpy(backend):
    values = np.arange(9000.0)
    values[[5, 8000]] = NAN
    f = by_column(values)
    for result in (f.sum("j"), f.min("j"), f.max("j"), f.logsumexp(), f.sumsoftmaxweight(1.0)):
        assert np.isnan(result).all()
    assert f.argmin("j").item() == f.argmax("j").item() == 5
    ordered, indices = by_column([NAN, 2, INF, -NAN, 1]).kmin_argkmin(5)
    np.testing.assert_array_equal(ordered, [[1, 2, NAN, NAN, INF]])
    assert indices.tolist() == [[4, 1, 0, 3, -1]]


def test_pairs_that_are_left_out_reach_no_value(backend):
    x, y = normal((6, 1), (9, 1))
    y[2] = NAN
    keep = (kf.index("j") != 2) & (kf.index("i") != 0)
    f, dense = distances(x, y), np.delete(dense_distances(x, y), 2, 1)

    def check(result, empty, others):
        assert_close(result, np.concatenate([np.full((1, others.shape[1]), empty), others[1:]]))

    check(f.sum("j", where=keep), 0, dense.sum(1))
    check(f.max("j", where=keep), -INF, dense.max(1))
    check(f.kmin(2, where=keep), INF, np.sort(dense[..., 0])[:, :2])
    check(f.logsumexp(where=keep), -INF, scipy.special.logsumexp(dense, 1))
    check(f.sumsoftmaxweight(f, where=keep), 0, (scipy.special.softmax(dense, 1) * dense).sum(1))


def test_logsumexp_at_the_edges(backend):
    x, y = np.array([[0, 1]], "float32"), np.zeros((2, 2), "float32")
    assert_close((kf.Vi(x) + kf.Vj(y)).logsumexp(), np.log(2) + x)
    lowest = np.finfo("float32").min
    for values in ([-INF, 0, 1], [-INF, -INF], [-1e30, -1e30], [lowest, lowest], [1e4, 1e4 - 1], [INF, 1, INF]):
        assert_close(
            by_column(values).logsumexp()[0, 0], scipy.special.logsumexp(np.array(values, "float32").astype("d"))
        )


def test_weighted_logsumexp(backend):
    def weighted(values, weights, **arguments):
        return by_column(values).logsumexp(weight=kf.Vj(np.array(weights, "float32")), **arguments)

    assert_close(weighted([0, -500, NAN], [[0, 1], [2, 0], [0, 0]]), np.array([[np.log(2) - 500, 0]]))
    assert_close(weighted([0, 1], [1, -1], return_sign=True), (np.log([[np.e - 1]]), np.array([[-1]])))
    assert_close(weighted([1, 1], [1, -1], return_sign=True), (np.array([[-INF]]), np.array([[0]])))
    assert np.isnan(weighted([0, 1], [1, -1])).all()


def test_indices_and_counts_are_exact_in_half_precision(anywhere):
    x, y = anywhere.arrays(np.zeros(3, "float16"), np.zeros(5001, "float16"))
    i, j, near = kf.index("i"), kf.index("j"), distances(x, y) < 1
    assert host((near & (i != j)).sum(over="j")).tolist() == [[5000]] * 3
    assert host(kf.where(near, j, 0).max(over="j")).tolist() == [[5000]] * 3
    large = (i + 100_000) * (j + 100_000) == 100_001 * 104_999
    assert host((near & large).sum(over="j")).tolist() == [[0], [1], [0]]


def test_indices_are_exact_past_the_integers_of_float32(backend):
    last = 2**24 + 1
    y = np.ones(last + 1, "float32")
    y[last] = 0
    assert kf.Vj(y).argmin(over="j", where=kf.index("j") >= last).item() == last


def test_clouds_far_from_the_origin(backend):
    x, y, b = normal((50, 3), (300, 3), (300, 1))
    x, y = x + 1e4, y + 1e4
    assert_close(gaussian(x, y, b), exact(dense_gaussian, x, y, b))


def test_long_sums_stay_accurate(backend):
    y = np.full(1_000_000, 0.1, "float32")
    assert_close(by_column(y).sum(over="j"), np.array([[1e6 * float(y[0])]]))


@pytest.mark.parametrize("choice", [{"sum_scheme": "kahan"}, {"acc_dtype": "float64"}])
def test_careful_sums_survive_cancellation(backend, choice):
    values = np.concatenate([[1e8], np.ones(1001), [-1e8]])
    with kf.options(**choice):
        assert by_column(values).sum(over="j").item() == 1001
        assert by_column([1, INF]).sum(over="j").item() == INF


@pytest.mark.parametrize("scheme", ["direct", "kahan"])
def test_the_scheme_of_sums_leaves_logsumexp_as_accurate(backend, scheme):
    logits = np.concatenate([[0], np.full(4000, -19.0)])
    with kf.options(sum_scheme=scheme):
        found = by_column(logits).logsumexp(over="j").item()
    assert abs(found - np.log1p(4000 * np.exp(-19.0))) < 2e-6


@pytest.mark.parametrize("choice", [{"sum_scheme": "direct"}, {"fast_math": True}, {"fp_contract": False}])
def test_other_arithmetic_agrees(backend, choice):
    x, y, b = normal((20, 3), (200, 3), (200, 2))
    with kf.options(**choice):
        result = (1 / (1 + kf.norm(kf.Vi(x) - kf.Vj(y)) / 3)) @ b
    assert_close(result, (1 / (1 + dense_distances(x, y)[..., 0] ** 0.5 / 3)) @ b)


@pytest.mark.slow
def test_a_chain_of_5000_operations(backend):
    x, y = normal((3,), (4,))
    f, dense = kf.Vi(x) - kf.Vj(y), x[:, None] - y.astype("float64")
    for step in range(1250):
        f, dense = kf.sin((f + step / 1250) * 0.9) * 0.5, np.sin((dense + step / 1250) * 0.9) * 0.5
    assert_close(f.sum(over="j")[:, 0], dense.sum(1))


@pytest.mark.slow
def test_a_long_chain_with_many_factors_for_each_row(backend):
    x, y = normal((37,), (150,))
    f, dense = kf.Vj(y), y.astype("float64")
    for step in range(700):
        f, dense = f * kf.Vi(x) / (9 + step) + kf.Vj(y), dense * x[:, None] / (9 + step) + y
    assert_close(f.sum(over="j")[:, 0], dense.sum(1))


@pytest.mark.slow
def test_a_phase_reads_its_values_before_it_writes_over_them(backend):
    """A recurrence of three terms hands on two values, and forgets neither."""
    x, y = normal((37,), (150,))

    def term(a, b):
        before, f = a * b, a - b
        for step in range(250):
            before, f = f, f * (0.3 + step / 999) - before
        return f

    dense = term(x[:, None].astype("float64"), y.astype("float64"))
    assert_close((term(kf.Vi(x), kf.Vj(y)) ** 2).sum(over="j")[:, 0], (dense**2).sum(1))


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "kmin", "ranges"])
def test_phases_hand_on_vectors_conditions_and_indices(backend, reduction):
    """Hundreds of numbers have the pair's work cut into phases, over several groups of columns and part of one."""
    x, y = normal((37, 2), (150, 2))

    def term(a, b, i, j, where):
        difference, offset = a - b, i - j
        is_near, f = offset < 9, difference
        for step in range(70):
            f = where(is_near, f * (0.5 + step / 700), f * (0.6 - step / 700)) + difference * (step / 70)
            f = f + offset * (1e-3 / (1 + step)) + b * (1 / (2 + step))
        return f

    f = term(kf.Vi(x), kf.Vj(y), kf.index("i"), kf.index("j"), kf.where).sum()
    i, j = np.ogrid[:37, :150, :1][:2]
    dense = term(rows(x.astype("float64")), columns(y.astype("float64")), i, j, np.where).sum(-1, keepdims=True)
    found, right = {
        "sum": (lambda: f.sum(over="j"), dense.sum(1)),
        "logsumexp": (lambda: f.logsumexp(over="j"), np.log(np.exp(dense).sum(1))),
        "kmin": (lambda: f.kmin(7), np.sort(dense[..., 0])[:, :7]),
        "ranges": (lambda: f.sum(over="j", ranges=kf.Ranges([[0, 37]], [1], [[5, 140]])), dense[:, 5:140].sum(1)),
    }[reduction]
    assert_close(found(), right)


@pytest.mark.parametrize("factor", [-1e-3, -3, -400, 0, 0.1])
def test_gaussians_of_any_width_and_sign(backend, factor):
    x, y, b = normal((700, 3), (300, 3), (300, 1))
    x[0], y[:100] = NAN, x[1:101] + np.float32(0.01)
    f = kf.exp(distances(x, y) * factor)
    expected = np.exp(dense_distances(x, y)[..., 0] * factor) @ abs(b)
    assert_close(f @ abs(b), expected)


def test_a_constant_plus_a_weighted_dot_product(backend):
    x, y, w = normal((5, 3), (7, 3), (3,))
    d = kf.Vi(x) - kf.Vj(y)
    dense = ((rows(x.astype("float64")) - columns(y)) ** 2 * w).sum((1, 2))
    assert_close((1 + (d * kf.Param(w)).dot(d)).sum(over="j")[:, 0], 7 + dense)
    assert_close((1 - (-d * d).sum()).sum(over="j"), 7 + dense_distances(x, y).sum(1))


def test_products_that_cancel_are_exactly_zero_where_it_matters(backend):
    if backend.backend == "xla":
        pytest.skip("XLA places fused multiply-adds by itself")
    points = normal((40, 3))
    x, z, same = kf.Vi(points), kf.Vj(points), kf.index("i") == kf.index("j")
    f = kf.cat(kf.sign(x[0] * z[1] - x[1] * z[0]), kf.sqrt(x.sqnorm() * z.sqnorm() - x.dot(z) ** 2))
    assert not f.sum(over="j", where=same).any()
    assert not f.evaluate().diagonal().any()
