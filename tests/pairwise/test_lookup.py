"""Tables that pairs read at their own indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, columns, need, normal, quick_on, rows

import kernfold as kf


def labels(*pairs):
    rng = np.random.default_rng(0)
    return [rng.integers(count, size=length, dtype="int32") for count, length in pairs]


@pytest.mark.slow
def test_values(anywhere):
    (table, x, y), (a, b) = normal((3, 70, 2), (20, 3), (33, 3)), labels((3, 20), (70, 33))
    own = anywhere.arrays(table, x, y, a, b)
    f = kf.lookup(own[0], kf.Vi(own[3]), kf.Vj(own[4])) * kf.sqdist(kf.Vi(own[1]), kf.Vj(own[2]))
    dense = table[a[:, None], b] * ((x[:, None].astype("float64") - y) ** 2).sum(-1, keepdims=True)
    assert_close(f.sum(over="j"), dense.sum(1))
    assert_close(f.T.min(over="j"), dense.min(0))


def test_every_kind_of_index(backend):
    table, x = np.arange(12.0).reshape(3, 4), np.array([0.5, 2.9, 3.0, -0.5, np.nan, np.inf, 1e30])
    large = np.array([0, 2, 3, -1, 2**32, 2**32 + 1, -(2**63)])
    f, i = kf.Vi(x), kf.index("i")
    found = kf.cat(
        kf.lookup(table, kf.floor(f), 1),
        kf.lookup(table, kf.Vi(large), 1),
        kf.lookup(table, i % 3, f > 1),
        kf.lookup(table.T, 3, i - 4),
        kf.lookup([7, 8], kf.lookup([1, 0, 2], i)),
        kf.lookup(kf.cat(f, 2 * f), i),
    ).evaluate()
    nan = np.nan
    expected = [[1, 9, *[nan] * 5]] * 2 + [[0, 5, 9, 0, 4, 9, 1], [*[nan] * 4, 3, 7, 11], [8, 7, *[nan] * 5]]
    np.testing.assert_array_equal(found.T, [*expected, [0.5, 5.8, *[nan] * 5]])


def test_a_table_is_read_at_each_reduction():
    table, (a,) = np.ones((2, 3)).T, labels((2, 5))
    f = kf.lookup(table, kf.Vi(a), kf.Vj(a))
    table *= 2
    assert f.sum(over="j").tolist() == [[10]] * 5
    assert kf.lookup(table * 1j, kf.Vi(a), kf.Vj(a)).sum(over="j").tolist() == [[10j]] * 5
    assert str(f) == "lookup(Param[6], Vi[5, 1], Vj[5, 1])"
    named = kf.compile(kf.lookup(kf.Param("t", 2), kf.Vj("a")).sum(over="j"))
    assert named(t=np.array([1.0, 10]), a=a).item() == 5 + 9 * a.sum()
    assert len(named.key) == 64


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 3), (5, 6), (20, 30)])
@quick_on("jax-llvm")
def test_derivatives(autodiff, shape):
    a, b = labels((shape[0], 7), (shape[1], 9))

    def fused(table, x, y):
        i, j, r = kf.Vi(a.tolist()), kf.Vj(b.tolist()), kf.norm(kf.Vi(x) - kf.Vj(y))
        f = kf.exp(-r * kf.lookup(table, i, j) ** 2) * kf.lookup(table, j % 2, i % 3) + kf.lookup(table, 1, j)
        return f.sum(over="j", where=j > 0)

    def dense(table, x, y):
        i, j, r = a[:, None], b, jnp.linalg.norm(rows(x) - columns(y), axis=-1)
        f = jnp.exp(-r * table[i, j] ** 2) * table[j % 2, i % 3] + table[1, j]
        return jnp.where(j > 0, f, 0).sum(1, keepdims=True)

    autodiff.check_derivatives(fused, dense, *normal(shape, (7, 2), (9, 2)))


@pytest.mark.slow
def test_gradients_of_other_reductions_in_batches():
    (tables, x), (a, b) = normal((2, 9, 20, 2), (7, 1)), labels((9, 7), (20, 11))

    def fused(table):
        f = kf.lookup(table, kf.Vi(a), kf.Vj(b)) * kf.Vi(x)
        by_row = kf.lookup(table, kf.Vi(a), 3).evaluate()
        return f.logsumexp(over="i").sum() + f.min(over="j").sum() + (f.evaluate() ** 2).sum() + (by_row**2).sum()

    def dense(table):
        f = table[a[:, None], b] * x[:, None]
        return jax.nn.logsumexp(f, 0).sum() + f.min(1).sum() + (f**2).sum() + (table[a, 3] ** 2).sum()

    assert_close(*(jax.jit(jax.grad(lambda t, g=g: jax.vmap(g)(t).sum()))(tables) for g in (fused, dense)))


def test_an_index_out_of_range_adds_nothing_to_the_gradient():
    def loss(table):
        return kf.lookup(table, kf.Vi(np.array([1, -1, 3])), kf.Vj(np.array([0, 0, 2]))).sum(over="j").sum()

    assert jax.grad(loss)(jnp.ones((2, 2))).tolist() == [[0, 0], [2, 0]]


def test_no_row_holds_a_copy_of_a_large_table():
    a, b = labels((3000, 2000), (100, 50))
    gradient = jax.jit(jax.grad(lambda table: kf.lookup(table, kf.Vi(a), kf.Vj(b)).sum(over="j").sum()))
    compiled = gradient.lower(table := jnp.ones((3000, 100))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * table.nbytes
    np.testing.assert_array_equal(compiled(table), np.outer(np.bincount(a, None, 3000), np.bincount(b, None, 100)))


@pytest.mark.slow
def test_pruning():
    rng, (a, b) = np.random.default_rng(0), labels((2, 300), (2, 3000))
    x, y, b[5] = rng.random((300, 2)), rng.random((3000, 2)), 2
    squared = kf.sqdist(kf.Vi(x), kf.Vj(y))
    cutoff = kf.lookup([[0.001, 0.002], [0.003, 0.004]], kf.Vi(a), kf.Vj(b))
    with kf.options(backend="llvm", prune=True):
        counts, sums = (squared < cutoff).sum(over="j"), kf.exp(-squared / cutoff).sum(over="j")
    dense = ((x[:, None] - y) ** 2).sum(-1) < np.array([[0.001, 0.002, 0], [0.003, 0.004, 0]])[a[:, None], b]
    np.testing.assert_array_equal(counts[:, 0], dense.sum(1))
    assert np.isnan(sums).all()


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 30])
def test_torch_compile(count):
    need("torch")
    import torch

    table, a = torch.rand(count, count, requires_grad=True), torch.tensor(labels((count, 9))[0])
    function = torch.compile(
        lambda table, a: kf.lookup(table, kf.Vi(a), kf.Vj(a)).square().sum(over="j"),
        backend="aot_eager",
        fullgraph=True,
    )
    found, expected = function(table, a), table[a[:, None], a].square().sum(1, keepdim=True)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), table) for each in (found, expected)))


def test_one_list_can_be_a_table_and_a_batch_of_parameters():
    rows = [[1.0, 2.0], [3.0, 4.0]]
    found = (kf.Param(rows) * kf.lookup(rows, kf.Vj([0, 1]), 1)).sum(over="j")
    assert found.tolist() == [[[6, 12]], [[18, 24]]]


@pytest.mark.slow
def test_a_list_is_a_table_under_torch_compile():
    torch = pytest.importorskip("torch")
    run = torch.compile(lambda a: kf.lookup([1.5, 2], kf.Vj(a)).sum(over="j"), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(torch.tensor([0, 1, 1])), torch.tensor([[5.5]]))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    table, (a, b) = jnp.asarray(normal((20, 30))), labels((20, 8), (30, 6))
    mesh = jax.make_mesh((2,), ("points",), devices=jax.devices("cpu")[:2], axis_types=(kind,))
    expected = jax.grad(lambda table: (table[a[:, None], b] ** 2).sum())(table)
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda table, a: (kf.lookup(table, kf.Vi(a), kf.Vj(b)) ** 2).sum(over="j").sum())
        found = jax.jit(gradient)(np.asarray(table), jax.device_put(a, jax.P("points")))
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((2, 2)),), "0 indices"),
        ((np.ones(2), 0, 0), "2 indices"),
        ((np.ones((2, 2, 2)), 0), r"shape \(2, 2, 2\)"),
        ((np.ones((0, 2)), 0, 0), "with entries"),
        ((np.ones(2), 0.5), "Expected an integer"),
        ((np.ones(2), np.arange(2)), "Wrap an array"),
        ((np.ones(2), kf.Vi(np.ones((3, 2), int))), "width 2"),
        ((np.ones(2), kf.Vi(np.ones(3)) + 1), "array of floats"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.lookup(*arguments).evaluate()
