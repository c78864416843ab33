"""Reductions over some blocks of pairs, and operators made from compiled sums."""

import time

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
        assert abs(traced(*wild)).max() < 78 * 7 * abs(X).max() * abs(Y).max()


def test_empty_ranges_and_axes(backend):
    assert not product(X, Y, B, kf.Ranges([], [], [])).any()
    assert not product(X, Y[:0], B[:0], kf.ranges_from_labels(LABELS_I, [])).any()


@pytest.mark.parametrize("name", ["reference", "xla", "llvm"])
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
