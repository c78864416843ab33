"""Reductions over some blocks of pairs, and operators made from compiled sums."""

import copy
import itertools
import pickle
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import Setup, assert_close, exact, host, need, normal, sqdist

import kernfold as kf

# Cluster 2 of the rows and cluster 1 of the columns are empty. Row cluster 3 and column cluster 4 meet nothing.
LABELS_I, LABELS_J = np.repeat([0, 1, 3, 4, 5], [1, 40, 3, 2, 32]), np.repeat([0, 2, 3, 4, 5], [3, 131, 1, 4, 17])
KEEP = np.array([[int(c) for c in row] for row in ["100001", "001100", "111111", "010000", "101001", "000101"]], bool)
MASK = KEEP[LABELS_I][:, LABELS_J]
RANGES = kf.ranges_from_labels(LABELS_I, LABELS_J, KEEP)
X, Y, B = normal((78, 2), (156, 2), (156, 2))
SIX = [[[5, 9], [0, 3]], [2, 3], [[20, 30], [2, 4], [3, 25]]]
SIX += [[[2, 3], [3, 4], [4, 20], [20, 25], [25, 30]], [1, 3, 4, 6, 7], [SIX[0][at] for at in (0, 0, 1, 1, 1, 0, 0)]]


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def product(x, y, b, ranges=RANGES):
    return (kf.exp(-distances(x, y)) * kf.Vj(b)).sum("j", ranges=ranges)


@jax.jit
def dense_product(x, y, b, mask=MASK):
    return (jnp.exp(-sqdist(x, y))[..., 0] * mask) @ b


def test_sums_with_batches_along_both_axes(backend):
    x = normal((2, 78, 2))
    assert_close(product(x, Y, B), exact(dense_product, x, Y, B))
    over_i = (kf.exp(-distances(x, Y).T) * kf.Vi(B)).sum_over("i", ranges=RANGES.T)
    assert_close(over_i, exact(dense_product, x, Y, B))


def test_selections_have_global_indices_and_ties_go_to_the_lowest(backend):
    x, y = np.round(X), np.round(Y)
    dense = np.where(MASK & (np.arange(156) != 0), sqdist(x, y)[..., 0], np.inf)
    values, indices = distances(x, y).kmin_argkmin(4, ranges=RANGES, where=kf.index("j") != 0)
    assert_close(values, np.sort(dense)[:, :4])
    np.testing.assert_array_equal(indices, np.where(np.isinf(values), -1, dense.argsort(stable=True)[:, :4]))


def test_the_template_with_several_rows_and_spans():
    config = {"rows": 3, "tile": 16, "unroll": 1}
    labels, y = np.repeat(np.arange(6), 1500), normal((9000, 2))
    dense = np.where(KEEP[LABELS_I][:, labels], sqdist(X, y)[..., 0], np.inf)
    ranges = kf.ranges_from_labels(LABELS_I, labels, KEEP)
    nearest = distances(X, y).argmin("j", ranges=ranges, backend="llvm", config=config)
    np.testing.assert_array_equal(nearest[:, 0], dense.argmin(1))


def test_derivatives_and_what_is_left_out_may_be_nan(autodiff):
    def ours(x, y):
        return (-distances(x, y)).logsumexp(ranges=RANGES)

    def dense(x, y):
        return jax.nn.logsumexp(-sqdist(x, y)[kept], 1, where=MASK[kept, :, None])

    kept, x, y = MASK.any(1), X.copy(), Y.copy()
    x[~kept], y[~MASK.any(0)] = np.nan, np.nan
    value, gradients = autodiff.pullback(ours, (x, y), np.ones((78, 1), "float32"))
    right, slopes = exact(jax.jit(lambda *a: (dense(*a), jax.grad(lambda *a: dense(*a).sum(), (0, 1))(*a))), X, Y)
    assert_close(host(value)[kept], right)
    assert np.isneginf(host(value)[~kept]).all()
    assert_close(gradients, slopes)


def test_second_derivatives():
    def curvature(function):
        gradient = jax.grad(lambda x, y: (function(x, y, B) ** 2).sum())
        return jax.jit(jax.grad(lambda x, y: (gradient(x, y) * X).sum(), 1))

    assert_close(curvature(product)(X, Y), exact(curvature(dense_product), X, Y))


@pytest.mark.parametrize("name", ["reference", "xla", "llvm"])
def test_traced_labels_under_vmap(name):
    labels = np.stack([LABELS_I, np.sort(5 - LABELS_I)])

    def ours(labels, keep):
        return [product(X, Y, B, kf.ranges_from_labels(labels, LABELS_J, each)) for each in (keep, None)[:cases]]

    cases = 2 if name == "llvm" else 1
    with Setup("jax", name).entered():
        found = jax.jit(jax.vmap(ours, (0, None)))(labels, KEEP)
    masks = [KEEP[labels][..., LABELS_J], labels[..., None] == LABELS_J]
    assert_close(found, [exact(dense_product, X, Y, B, mask) for mask in masks[:cases]])


def test_ranges_are_a_pytree_and_arrays_may_be_split():
    split = NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:2], "d"), PartitionSpec("d"))
    assert_close(jax.jit(product)(*jax.device_put((X, Y, B), split), RANGES), exact(dense_product, X, Y, B))
    with pytest.raises(kf.ValidationError, match="out of bounds"):
        jax.jit(product)(X, Y[:9], B[:9], kf.Ranges(*SIX))


def test_six_arrays_three_and_traced_ones():
    mask = np.zeros((78, 156))
    mask[5:9, 20:30] = mask[5:9, 2:4] = mask[:3, 3:25] = 1
    run = kf.compile((kf.Vi("x", 2) * kf.Vj("y", 2)).sum_over("i"))
    traced = jax.jit(lambda *six: run.with_ranges(kf.Ranges(*six))(x=X, y=Y))
    for found in (*(run.with_ranges(kf.Ranges(*six))(x=X, y=Y) for six in (SIX, SIX[:3])), traced(*map(np.array, SIX))):
        assert_close(found, mask.T @ X * Y)
    rng = np.random.default_rng(0)
    for bound in (300, 2**31):
        wild = [rng.integers(-bound, bound, np.shape(array)) for array in SIX]
        wild[1], wild[4] = np.array(SIX[1]), np.array(SIX[4])
        assert not np.nan_to_num(traced(*wild)).any()


def listed_pairs(blocks, slices, intervals, shape):
    """How often each pair is listed."""
    counts = np.zeros(shape)
    for (start, stop), first, last in zip(blocks, [0, *slices], slices, strict=False):
        for left, right in intervals[first:last]:
            counts[start:stop, left:right] += 1
    return counts


def test_any_one_wrong_entry_of_six_traced_arrays_gives_nan_in_the_rows_that_it_changes(on_jax):
    @jax.jit
    def visited(*six):
        f, ranges = kf.Vi(np.ones(12, "float32")) * kf.Vj(np.eye(32, dtype="float32")), kf.Ranges(*six)
        return f.sum("j", ranges=ranges)

    right, spared = listed_pairs(*SIX[:3], (12, 32)), 0
    np.testing.assert_array_equal(visited(*map(np.array, SIX)), right)
    for which, array in enumerate(SIX):
        for at, change in itertools.product(np.ndindex(np.shape(array)), (-40, -2, -1, 1, 2, 40)):
            six = [np.array(each) for each in SIX]
            six[which][at] += change
            found = np.asarray(visited(*six))
            clean = ~np.isnan(found).any(1)
            np.testing.assert_array_equal(found[clean], right[clean], str(six))
            spared += clean[right.any(1)].any()
    assert spared > 100


@pytest.mark.parametrize(
    ("labels", "keep"),
    [([1, 0] * 4, None), ([1, 0] * 4, np.eye(2, dtype=bool)), ([0] * 4 + [2] * 4, np.eye(2, dtype=bool))],
    ids=["unsorted", "unsorted, with keep", "outside keep"],
)
def test_traced_labels_that_are_wrong_give_nan(on_jax, labels, keep):
    def uses(labels, x):
        ranges = kf.ranges_from_labels(labels, labels, keep)
        kernel = kf.exp(-distances(x, x))
        slope = jax.grad(lambda y: product(x, y, x, ranges)[0, 0])(x)
        return kernel.sum("i", ranges=ranges), slope, distances(x, x).argmin("j", ranges=ranges)

    x, good = X[:8], np.repeat([0, 1], 4)
    sums, slopes, nearest = host(jax.jit(jax.vmap(uses, (0, None)))(np.stack([labels, good]), x))
    assert np.isnan(sums[0]).all()
    assert np.isnan(slopes[0]).all()
    assert nearest[..., 0].tolist() == [[-1] * 8, list(range(8))]
    mask = good[:, None] == good
    assert_close(sums[1], exact(dense_product, x, x, np.ones((8, 1)), mask))
    assert_close(slopes[1], exact(jax.grad(lambda y: dense_product(x, y, x, mask)[0, 0]), x))


def test_a_solve_with_wrong_traced_labels_is_nan(on_the_cpu):
    @jax.jit
    def solve(labels):
        return kf.exp(-distances(X[:8], X[:8])).solve(B[:8], 1.0, ranges=kf.ranges_from_labels(labels, labels))

    good = np.repeat([0, 1], 4)
    matrix = np.exp(-sqdist(X[:8], X[:8]))[..., 0] * (good[:, None] == good) + np.eye(8)
    assert_close(solve(good), np.linalg.solve(matrix, B[:8]))
    assert np.isnan(solve(good[::-1])).all()


@pytest.mark.parametrize("gap", [0, 1])
def test_triangular_blocks_take_memory_in_proportion_to_their_arrays(gap):
    starts = np.arange(2000) * 3
    three = np.stack([starts, starts + 3 - gap], 1), np.arange(1, 2001), np.stack([0 * starts, starts + 3], 1)
    tracemalloc.start()
    ranges = kf.Ranges(*three)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * sum(array.nbytes for array in three)
    ones, rows = np.ones(6000), np.arange(6000)
    counts = (kf.Vi(rows % 3 < 3 - gap) * kf.Vj(ones)).sum("i", ranges=ranges)
    np.testing.assert_array_equal(counts[:, 0], (2000 - rows // 3) * (3 - gap))


def test_the_derived_half_lists_the_same_pairs():
    rng, pairs = np.random.default_rng(0), kf.Vi(np.eye(90)) * kf.Vj(np.ones(90))
    for case in range(40):
        blocks = rng.permutation(np.sort(rng.choice(91, 80, replace=case % 2 == 0)).reshape(-1, 2))
        lists = [np.sort(rng.integers(0, 91, 2 * rng.integers(4))).reshape(-1, 2) for _ in blocks]
        if case % 4 == 3:
            lists = [np.array([[start // 3, stop]]) for start, stop in blocks]
        three = blocks, np.cumsum([len(each) for each in lists]), np.concatenate(lists)
        found = pairs.sum("i", ranges=kf.Ranges(*three), backend="llvm")
        np.testing.assert_array_equal(found.T, listed_pairs(*three, (90, 90)))


@pytest.mark.parametrize("first", [2**24, 2**31 - 2, 2**53, 2**63 - 2, -(2**63)])
def test_labels_keep_all_their_bits(first):
    labels, ones = np.array([first, first, first + 1, first + 2], "int64" if first < 0 else "uint64"), np.ones(4)
    found = (kf.Vi(ones) * kf.Vj(ones)).sum("j", ranges=kf.ranges_from_labels(labels, labels))
    assert found[:, 0].tolist() == [2, 2, 1, 1]
    assert kf.sort_clusters(np.arange(4), labels[::-1])[0].tolist() == [2, 3, 1, 0]
    assert kf.grid_cluster(np.append(labels, labels.dtype.type(0)), 1)[:4].tolist() == [
        label + (first > 0) for label in (0, 0, 1, 2)
    ]
    if abs(first + 2) >= 2**31:
        with pytest.raises(kf.ValidationError, match="jax_enable_x64"):
            jax.jit(lambda traced: kf.ranges_from_labels(traced, labels))(np.arange(4))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_ranges_can_be_copied(clone):
    assert_close(jax.jit(product)(X, Y, B, clone(RANGES.T).T), exact(dense_product, X, Y, B))
    assert_close(product(X, Y, B, clone(RANGES)), exact(dense_product, X, Y, B))


def test_empty_ranges_and_axes(backend):
    assert not product(X, Y, B, kf.Ranges([], [], [])).any()
    assert not product(X, Y[:0], B[:0], kf.ranges_from_labels(LABELS_I, [])).any()


@pytest.mark.parametrize("name", ["reference", pytest.param("xla", marks=pytest.mark.slow), "llvm"])
def test_time_follows_the_pairs_kept(name):
    labels, began = np.arange(400_000) // 200, time.process_time()
    found = (kf.Vi(np.ones(len(labels))) - kf.Vj(labels)).max(
        "j", ranges=kf.ranges_from_labels(labels, labels), backend=name
    )
    np.testing.assert_array_equal(found[:, 0], 1 - labels)
    # All the pairs would take a minute.
    assert time.process_time() - began < 15


def test_torch_compile():
    need("torch")
    import torch

    x = torch.tensor(X, requires_grad=True)
    compiled = torch.compile(product, fullgraph=True, backend="aot_eager")(x, torch.tensor(Y), torch.tensor(B), RANGES)
    assert_close(compiled, exact(dense_product, X, Y, B))
    assert_close(
        torch.autograd.grad(compiled.sum(), x)[0], exact(jax.jit(jax.grad(lambda x: dense_product(x, Y, B).sum())), X)
    )


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: kf.ranges_from_labels([0, 2, 1], [0]), "labels_i is not sorted: 1 at position 2"),
        (lambda: kf.ranges_from_labels([0], [0.5]), "Expected integers"),
        (lambda: kf.ranges_from_labels([0], [6], KEEP), "labels from 0 to 5"),
        (lambda: kf.ranges_from_labels([0], [0], KEEP * 1.0), "boolean matrix"),
        (lambda: kf.ranges_from_labels([0], [0]), "one label for each i"),
        (lambda: kf.Ranges([[0, 4], [3, 5]], [1, 1], [[0, 1]]), r"ranges_i\[0\] .* overlap"),
        (lambda: kf.Ranges([[0, 4]], [2], [[3, 9], [0, 4]]), r"redranges_j\[1\] .* overlap"),
        (lambda: kf.Ranges([[0, 4]], [1], [[-1, 9]]), "out of bounds"),
        (lambda: kf.Ranges([[0, 4]], [1], [[0, 157]]), "out of bounds"),
        (lambda: kf.Ranges([[0, 79]], [1], [[0, 1]]), "out of bounds"),
        (lambda: kf.Ranges([[0, 4]], [2], [[0, 1]]), "slices_i must ascend"),
        (lambda: kf.Ranges([0, 4], [1], [[0, 1]]), r"Expected \(C, 2\)"),
        (lambda: kf.Ranges(*SIX[:3], *SIX[:3]), "list other pairs"),
        (lambda: kf.Ranges(*SIX[:4]), "slices_j is missing"),
        (lambda: tuple(SIX), "ranges is a tuple"),
    ],
)
def test_bad_ranges(make, words):
    with pytest.raises(kf.ValidationError, match=words):
        product(X, Y, B, make())


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_clustering(convert):
    points = convert(np.array([[0.0, 2.5], [3.0, 0.0], [0.5, 2.0], [0.5, 0.5]], "float32"))
    labels = kf.grid_cluster(points, 1.0)
    assert labels.tolist() == [1, 2, 1, 0]
    (ordered, numbers), ascending = kf.sort_clusters((points, convert(np.arange(4))), labels)
    assert (numbers.tolist(), ascending.tolist()) == ([3, 0, 2, 1], [0, 1, 1, 2])
    assert_close(jax.jit(kf.sort_clusters)(points, labels)[0], ordered)
    centroids = kf.cluster_centroids(points, labels, [3, 1, 1, 1])
    assert {type(labels), type(ordered), type(centroids)} == {type(points)}
    assert_close(centroids, [[0.5, 0.5], [0.125, 2.375], [3, 0]])
    with pytest.raises(kf.ValidationError, match="positive"):
        kf.grid_cluster(points, 0)


@pytest.mark.parametrize("autodiff", [("jax", "llvm"), ("torch", "llvm")], indirect=True, ids=str)
def test_centroids_have_derivatives(autodiff):
    labels = np.array([1, 0, 1, 1, 0])

    def dense(points, weights):
        shares = (labels == np.arange(2)[:, None]) * weights
        return shares @ points / shares.sum(1, keepdims=True)

    autodiff.check_derivatives(lambda x, w: kf.cluster_centroids(x, labels, w), dense, X[:5], abs(Y[:5, 0]))


def test_an_operator_with_ranges():
    x, b = normal((78, 2), (78,), dtype="float64")
    matrix = np.exp(-sqdist(x, x))[..., 0] * (LABELS_I[:, None] == LABELS_I)
    op = kf.LinearOperator(kf.exp(-distances(x, x)), ranges=kf.ranges_from_labels(LABELS_I, LABELS_I))
    assert_close(op.solve(b, 1.0, rtol=1e-15), np.linalg.solve(matrix + np.eye(78), b), "float64")
    assert_close([op.T @ b, op.diagonal()], [matrix.T @ b, np.ones(78)], "float64")


def test_a_compiled_sum_as_an_operator_that_mixes_components():
    x, y, b = kf.Vi("x", 2), kf.Vj("y", 2), kf.Vj("b", 2)
    run = kf.compile((kf.exp(-kf.sqdist(x, y) / kf.Param("s")) * (b + b.sum())).sum_over("j"))

    def matrix(x, y, mask=1):
        return jnp.kron(jnp.exp(-sqdist(x, y)[..., 0] / 2) * mask, jnp.eye(2) + 1)

    op, dense = run.with_ranges(RANGES).linear_operator("b", x=X, y=Y, s=2), exact(matrix, X, Y, MASK)
    assert op.shape == dense.shape
    assert_close(op @ B, (dense @ B.ravel()).reshape(78, 2))
    assert_close([op.rmatvec(X.ravel()), op.matmat(dense.T[:, :3])], [X.ravel() @ dense, dense @ dense.T[:, :3]])

    def ours(x):
        return (run.solve("b", B[:9], alpha=5.0, eps=1e-7, x0=B[:9], x=x, y=x, s=2) * Y[:9]).sum()

    def right(x):
        return jnp.linalg.solve(matrix(x, x) + 5 * jnp.eye(18), B[:9].ravel()) @ Y[:9].ravel()

    assert_close(jax.jit(jax.grad(ours))(X[:9]), exact(jax.jit(jax.grad(right)), X[:9]))
    for formula in (x * b * b, x + b, kf.exp(b) * x, x / b):
        with pytest.raises(kf.ValidationError, match="linear in 'b'"):
            kf.compile(formula.sum_over("j")).linear_operator("b", x=X)
