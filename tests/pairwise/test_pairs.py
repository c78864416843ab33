"""`pairs` lists the pairs where a condition holds, in order, whether or not it is pruned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ON_REQUEST, Setup, host, need, sqdist

import kernfold as kf
from kernfold._pairwise.formula.pairs import _totals
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.jax import JAX

GENERATED = ("llvm", pytest.param("cuda", marks=pytest.mark.gpu), *ON_REQUEST)


def lattice(*shapes):
    """Points whose squared distances are exact."""
    rng = np.random.default_rng(0)
    return [(rng.integers(0, 64, shape) / 64).astype("float32") for shape in shapes]


def near(x, y, reach=1 / 64):
    return kf.sqdist(kf.Vi(x), kf.Vj(y)) <= reach


def holds(x, y, reach=1 / 64):
    return sqdist(x.astype("float64"), y.astype("float64"))[..., 0] <= reach


def check(found, matrix, capacity=None):
    i, j, count = host(found)
    assert count.shape == matrix.shape[:-2]
    for entry in np.ndindex(count.shape):
        expected = np.stack(np.nonzero(matrix[entry]))
        assert count[entry] == expected.shape[1]
        if capacity is not None:
            expected = np.pad(expected, ((0, 0), (0, capacity)), constant_values=-1)[:, :capacity]
        np.testing.assert_array_equal([i[entry], j[entry]], expected)


@pytest.fixture(
    params=["reference", "xla", *GENERATED, "llvm pruned", pytest.param("cuda pruned", marks=pytest.mark.gpu)]
)
def path(request):
    backend, *pruned = request.param.split()
    with kf.options(backend=backend, prune=bool(pruned) or backend in ON_REQUEST):
        yield


@pytest.mark.slow
def test_the_list_is_sorted_and_a_capacity_cuts_or_pads_it(path):
    x, y = lattice((70, 2), (900, 2))
    x[3], y[5] = 9, np.nan
    expected = holds(x, y)
    check(near(x, y).pairs(), expected)
    for capacity in (0, 1001, int(expected.sum()) + 5):
        check(near(x, y).pairs(capacity), expected, capacity)


def test_rows_of_every_length(path):
    x, y = lattice((9, 2), (3000, 2))
    reach = np.float32([[0], [1e-3], [0.03], [0.1], [0.3], [2], [-1], [0.02], [0.6]])
    check(near(x, y, kf.Vi(reach)).pairs(), holds(x, y, reach))


@pytest.mark.slow
def test_ranges_a_second_condition_and_a_batch(path):
    x, y = lattice((2, 60, 2), (400, 2))
    rows, columns = np.arange(60) // 25, np.arange(400) // 150
    found = near(x, y).pairs(500, ranges=kf.ranges_from_labels(rows, columns), where=kf.index("i") < kf.index("j"))
    check(found, holds(x, y) & (rows[:, None] == columns) & (np.arange(60)[:, None] < np.arange(400)), 500)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (5, 0), (5, 5)])
def test_no_pair(path, rows, columns):
    x, y = lattice((rows, 2), (columns, 2))
    for capacity in (None, 3):
        check(near(x, y + 5).pairs(capacity), np.zeros((rows, columns), bool), capacity)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_periodic_box_is_pruned_unasked(backend):
    (x,) = lattice((17000 if backend == "llvm" else 100_000, 3))

    def neighbours(x):
        d = kf.Vi(x) - kf.Vj(x)
        return (kf.sqnorm(d - kf.round(d)) <= 1 / 256).pairs(backend=backend)

    placed = Setup("cupy" if backend == "cuda" else "numpy", backend).array(x)
    assert [kernel.pruning.split(",")[0] for kernel in kf.explain(neighbours, placed).kernels] == ["pruned"] * 2
    i, j, _ = host(neighbours(placed))
    gaps = abs(x[:60, None] - x)
    np.testing.assert_array_equal(
        [i[i < 60], j[i < 60]], np.nonzero((np.minimum(gaps, 1 - gaps) ** 2).sum(-1) <= 1 / 256)
    )


@pytest.mark.parametrize("backend", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_jax(backend):
    x, y = lattice((2, 40, 2), (300, 2))

    def energy(x):
        i, j, _ = near(x, y).pairs(900)
        return jnp.where(i >= 0, ((x[i] - jnp.asarray(y)[j]) ** 2).sum(-1), 0).sum()

    with Setup("jax", backend).entered(), kf.options(prune=True):
        check(near(jnp.asarray(x[0]), jnp.asarray(y)).pairs(), holds(x[0], y))
        check(jax.jit(jax.vmap(lambda x: near(x, y).pairs(200)))(x), holds(x, y), 200)
        expected = (2 * holds(x[0], y)[..., None] * (x[0][:, None] - y)).sum(1)
        np.testing.assert_allclose(jax.jit(jax.grad(energy))(x[0]), expected, atol=1e-5)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(kind):
    (x,) = lattice((64, 2))
    mesh = jax.make_mesh((2,), ("points",), devices=jax.devices("cpu")[:2], axis_types=(kind,))
    split = jax.device_put(x, jax.NamedSharding(mesh, jax.P("points")))
    check(jax.jit(lambda x: near(x, x).pairs(300))(split), holds(x, x), 300)
    with jax.set_mesh(mesh):
        check(near(split, split).pairs(), holds(x, x))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torch(is_compiled):
    need("torch")
    import torch

    x, y = lattice((40, 2), (300, 2))
    tensors, capacity = (torch.tensor(x, requires_grad=True), torch.tensor(y)), 700 if is_compiled else None

    def neighbours(x, y):
        return near(x, y).pairs(capacity)

    found = (torch.compile(neighbours, backend="aot_eager", fullgraph=True) if is_compiled else neighbours)(*tensors)
    assert [each.dtype for each in found] == [torch.int64] * 3
    check(found, holds(x, y), capacity)


@pytest.mark.slow
def test_torch_compile_takes_new_lengths():
    torch, (x, y) = pytest.importorskip("torch"), lattice((40, 2), (300, 2))
    run = torch.compile(lambda x, y: near(x, y, 1 / 64).pairs(700), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows, columns in ((40, 300), (39, 290), (7, 50)):
        check(run(torch.tensor(x[:rows]), torch.tensor(y[:columns])), holds(x[:rows], y[:columns]), 700)


def test_named_variables():
    less = kf.Vi("x") < kf.Vj("y")
    assert "pairs where x < y" in repr(less.pairs())
    reductions = less.pairs(), less.pairs(5), (less * 1.0).sum(over="j"), (less * 1.0).mean(over="j")
    assert len({kf.compile(each).key for each in reductions}) == 4
    x, y = lattice((40, 2), (300, 2))
    check(kf.compile((kf.sqdist(kf.Vi("x", 2), kf.Vj("y", 2)) <= 1 / 64).pairs())(x=x, y=y), holds(x, y))


def test_a_count_past_32_bits_stops_at_the_greatest_integer():
    ends, count = _totals(JAX, jnp.full(5, 2**30, "int32"))
    assert (ends.tolist(), int(count)) == ([2**30, *[2**31 - 1] * 4], 2**31 - 1)


def test_bad_calls_say_what_to_do(monkeypatch):
    x, wide = lattice((20, 2), (4000, 2))
    for call, message in (
        (lambda: jax.jit(lambda x: near(x, x).pairs())(x), "traced.*Pass capacity="),
        (lambda: near(x.reshape(2, 10, 2), x).pairs(), "batch shape.*Pass capacity="),
        (lambda: kf.sqdist(kf.Vi(x), kf.Vj(x)).pairs(), "pairs needs a condition"),
        (lambda: (kf.Vi(x) < kf.Vj(x)).pairs(), "width 1, but got 2"),
        (lambda: near(x, x).pairs(-1), "capacity is -1"),
        (lambda: near(x, x).pairs(2**40), "capacity is 1099511627776, which cannot fit in memory"),
    ):
        with pytest.raises(kf.ValidationError, match=message):
            call()
    with pytest.raises(kf.KernfoldError, match=r"pairs takes no over=\. Expected any of capacity=, where="):
        near(x, x).pairs(over="j")
    monkeypatch.setattr(NUMPY, "memory", lambda array: 1 << 28, raising=False)
    with pytest.raises(kf.ValidationError, match="holds for 16000000 pairs, which cannot fit in memory"):
        near(wide, wide, 9).pairs(backend="llvm")
    many = jnp.zeros((50_000, 1), "float32", device=jax.devices("cpu")[0])
    with jax.enable_x64(False), pytest.raises(kf.ValidationError, match="holds for at least 2147483647 pairs"):
        (kf.Vi(many) <= kf.Vj(many)).pairs(backend="llvm")
