"""Integers in formulas are exact. The oracle is Python's own arithmetic, on arrays of objects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, host, need

import kernfold as kf

DTYPES = ("uint8", "int16", "int32", "uint32", "int64", "uint64")


def ends(dtype):
    """Neighbours at both ends of a dtype's range, and near its middle."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    middle = (low + high) // 2
    return np.array([high - 1, low + 1, middle + 2, high, middle + 1, low, middle, high - 3], dtype)


def pairs(x, y):
    return host(x).astype(object)[:, None], host(y).astype(object)[None, :]


def assert_rounded_once(actual, expected):
    actual = host(actual)
    np.testing.assert_array_equal(actual, np.array(expected, object).astype(actual.dtype).reshape(actual.shape))


def table(x, y):
    x, y = kf.Vi(x), kf.Vj(y)
    d = x - y
    values = kf.cat(d, abs(d), x < y, x == y, kf.mod(d, 7), kf.mod(x, -1000), kf.maximum(x, y) - x, kf.round(x) - y)
    return values.evaluate(), abs(d).kmin_argkmin(3), y.argmax("j"), y.argmin("j"), d.sum("j")


def check_table(results, x, y):
    values, (least, nearest), last, first, total = results
    a, b = np.broadcast_arrays(*pairs(x, y))
    d = a - b
    assert_rounded_once(values, np.stack([d, abs(d), a < b, a == b, d % 7, a % -1000, np.maximum(a, b) - a, d], -1))
    assert_rounded_once(least, np.sort(abs(d))[:, :3])
    assert host(nearest).tolist() == np.argsort(abs(d), kind="stable")[:, :3].tolist()
    assert (last.item(), first.item()) == (b[0].argmax(), b[0].argmin())
    assert_rounded_once(total, d.sum(1))


def test_times_and_ids(anywhere):
    ids = 20_000_000 + np.arange(8, dtype="int32")
    t, ids, x = anywhere.arrays(1_700_000_000 + 10 * np.arange(4, dtype="int32"), ids, np.ones((8, 2), "float32"))
    assert host(abs(kf.Vi(t) - kf.Vj(t)).argmin(over="j")).ravel().tolist() == [0, 1, 2, 3]
    alike = kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x))).sum(over="j", where=kf.Vi(ids) == kf.Vj(ids))
    assert (host(alike).ravel().tolist(), alike.dtype) == ([1] * 8, x.dtype)


@pytest.mark.parametrize("dtype", [pytest.param(d, marks=[pytest.mark.slow] * (d != "uint64")) for d in DTYPES])
def test_the_ends_of_each_dtype(backend, dtype):
    check_table(table(ends(dtype), ends(dtype)[::-1]), ends(dtype), ends(dtype)[::-1])


@pytest.mark.parametrize("dtypes", [("int64", "uint64"), pytest.param(("uint32", "int32"), marks=pytest.mark.slow)])
def test_tensors_of_two_dtypes(on_torch, dtypes):
    x, y = map(ends, dtypes)
    values = (kf.Vi(on_torch.array(x)) - kf.Vj(on_torch.array(y))).evaluate()
    assert_rounded_once(values, np.subtract(*pairs(x, y)))
    assert host(values).dtype == "float32"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_traced_data_and_wide_constants_without_64_bits(on_jax, dtype):
    x, y = ends(dtype), ends(dtype)[::-1]

    def with_a_traced_zero(zero):
        return (kf.Vi(x) - kf.Vj(y) + zero).evaluate()

    if dtype.endswith("32"):
        check_table(jax.jit(table)(x, y), x, y)
    assert_rounded_once(jax.jit(with_a_traced_zero)(0), np.subtract(*pairs(x, y)))


def test_nanoseconds_beside_a_traced_bandwidth(on_jax):
    t = 1_700_000_000 * 10**9 + np.array([0, 1, 3, 10**12])
    found = jax.jit(lambda s: kf.exp(-kf.sqdist(kf.Vi(t), kf.Vj(t)) / s).sum(over="j"))(2.0)
    assert_close(found[:, 0], np.exp(-(np.subtract(*pairs(t, t)).astype(float) ** 2) / 2).sum(1))


@pytest.mark.slow
def test_compiled_tensors_and_changing_numbers(on_torch):
    import torch

    @torch.compile(fullgraph=True, backend="aot_eager")
    def function(t, now):
        return kf.sqdist(kf.Vi(t), kf.Vj(t) + 1).argmin(over="j"), (kf.Vi(t) - now).evaluate()

    t = 1_700_000_000 * 10**9 + np.array([0, 3, 2, 10**12, 1])
    for now in range(int(t[0]), int(t[0]) + 10):
        nearest, since = function(on_torch.array(t), now)
        assert host(nearest).ravel().tolist() == [0, 2, 4, 3, 0]
        assert_rounded_once(since, t - now)


@pytest.mark.parametrize("start", [1_700_000_000, 1_700_000_000 * 10**9])
def test_python_numbers_meet_the_data_before_rounding(start):
    t, one = start + np.arange(4), kf.Vi(np.ones(4, "float32"))
    x, exact = kf.Vi(t), t.astype(object)
    found = kf.cat(
        x - (start + 1),
        kf.Param(start + 2) - x,
        x - kf.constant(start + 1),
        x == start + 1,
        x - float(start),
        x > float(start),
        kf.mod(x, 60.0, 1),
        x * 2**32 < (start + 1) * 2**32 + 1,
        kf.clamp(x, start + 1, start + 2) - start,
        one,
    ).evaluate()
    n = exact - start
    expected = [n - 1, 2 - n, n - 1, n == 1, n, n > 0, (exact - 1) % 60 + 1, n < 2, np.clip(n, 1, 2), n**0]
    assert found.dtype == "float32"
    assert_rounded_once(found, np.stack(expected, -1))


def test_floats_beside_large_integers():
    t, near = 1_700_000_000 + np.arange(4), np.full(4, 1_700_000_000, "float32")
    x, y = kf.Vi(t), kf.Vi(near)
    found = kf.cat(x - y, x <= y, x - 1_700_000_001.25, kf.mod(x, np.pi)).evaluate()
    assert_close(found, np.stack([t - t[0], t <= t[0], t - 1_700_000_001.25, t % np.pi], -1))


def test_every_container():
    values = [2**63 + 1, 2**63 + 4, 5]
    run = kf.compile((kf.Vi("t") - kf.Param("now")).evaluate())
    for given in (values, tuple(values), np.array(values, ">u8")):
        assert_rounded_once(run(t=given, now=2**63), [1, 4, 5 - 2**63])
    assert_rounded_once(run(t=values, now=np.array(2**63, "uint64")), [1, 4, 5 - 2**63])
    with pytest.raises(kf.ValidationError, match="neither int64 nor uint64"):
        kf.Vi([-1, 2**63])
    need("pandas")
    import pandas as pd

    frame = pd.DataFrame({"a": pd.array([2**60 + 1, 2**60], "Int64"), "b": np.array([2**60, 2**60 + 3], "uint64")})
    assert_rounded_once((kf.Vi(frame[::-1]) - 2**60).evaluate(), [[0, 3], [1, 0]])


def test_products_past_64_bits(backend):
    x, y = np.array([2**45 + 1, -(2**44) - 7, 3]), np.array([2**46 + 5, 2**45 - 1, -9])
    (a, b), u, v = pairs(x, y), kf.Vi(x), kf.Vj(y)
    found = kf.cat(kf.mod(u * v, 2**61 - 1), (u + 1) * v - u * v, u * v < u * v + 1).evaluate()
    assert_rounded_once(found, np.stack([a * b % (2**61 - 1), b + 0 * a, a == a + 0 * b], -1))


def test_distances_that_float32_would_tie(backend):
    x, y = np.zeros((1, 2), "int16"), np.array([[20_000, 1], [20_000, 0]], "int16")
    run = kf.compile(kf.sqdist(kf.Vi("x", 2), kf.Vj("y", 2)).argmin(over="j"), dtype="float32")
    assert run(x=x, y=y).item() == 1


def test_symbolic_derivatives_in_integer_data():
    t = 1_700_000_000 * 10**9 + np.arange(3)
    x, d = kf.Vi(t), np.subtract(*pairs(t, t)).astype(float)
    assert_close(kf.exp(-kf.sqdist(x, kf.Vj(t))).grad(x).sum(over="j")[:, 0], (-2 * d * np.exp(-(d**2))).sum(1))


def test_gradients_beside_integer_data(autodiff):
    t = autodiff.array(1_700_000_000 + np.arange(5, dtype="int32"))

    def fused(shift):
        return (-((kf.Vi(t) - kf.Vj(t) + kf.Vi(shift)) ** 2)).logsumexp(over="j")

    def dense(shift):
        d = jnp.arange(5)[:, None] - jnp.arange(5)
        return jax.nn.logsumexp(-((d + shift) ** 2), 1, keepdims=True)

    autodiff.check_derivatives(fused, dense, np.linspace(0, 1, 5, dtype="float32")[:, None])


def test_small_integers_share_the_kernel_of_floats():
    def source(x):
        return kf.explain(lambda: kf.sqdist(kf.Vi(x), kf.Vj(x)).argkmin(2)).kernels[0].source

    x = np.arange(30).reshape(10, 3)
    assert source(x) == source(x.astype(float))


def test_what_is_too_large_is_refused_or_nan():
    x = np.array([3, 2**30 + 1], "int32")

    def function(x, modulus=7):
        return kf.mod(kf.Vi(x) ** 4, modulus).evaluate()[:, 0]

    with pytest.raises(kf.ValidationError, match="no exact result"):
        function(x)
    with pytest.raises(kf.ValidationError, match="modulus is 0"):
        function(x[:1], 0)
    np.testing.assert_array_equal(jax.jit(function)(x), [4, np.nan])
    m = kf.Vi(np.array([0, 4]))
    assert kf.where(m != 0, kf.mod(7, m), -1).evaluate().tolist() == [[-1], [3]]


def test_integer_results_that_do_not_fit_are_refused():
    def total(y, factor):
        return kf.where(kf.Vj(y) == 0, kf.index("j") * factor, 0).sum(over="j")

    y = jnp.zeros(100)
    assert total(y, 1000).item() == jax.jit(total, static_argnums=1)(y, 1000).item() == 4_950_000
    for function in (total, jax.jit(total, static_argnums=1)):
        with pytest.raises(kf.ValidationError, match="jax_enable_x64"):
            function(y, 10**6)
    with pytest.raises(kf.ValidationError, match="int64, which does not hold"):
        total(np.zeros(100), 2**60)
    with pytest.raises(kf.ValidationError, match="int64, which does not hold"):
        kf.where(kf.Vj(np.zeros(3)) == 0, kf.index("j") * 2**62, 0).max(over="j")


def test_an_integer_right_side_of_a_solve():
    x, b = np.arange(4.0), np.array([2**55, 1, 2, 3])
    found = kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x))).solve(b, 1.0, rtol=1e-12)
    assert_close(found, np.linalg.solve(np.exp(-(np.subtract.outer(x, x) ** 2)) + np.eye(4), b))


@pytest.mark.gpu
def test_a_cuda_graph_reads_no_data_on_the_host():
    need("torch")
    import torch

    t, period = torch.arange(20_000, device="cuda"), torch.tensor(7, device="cuda")

    def nearest():
        return kf.mod(kf.Vi(t) - kf.Vj(t), period).argmin(over="j")

    nearest()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = nearest()
    t += 2**60
    graph.replay()
    np.testing.assert_array_equal(host(found)[:, 0], np.arange(20_000) % 7)


def test_sharded_columns():
    t = np.int32([2**31 - 1, -(2**31), 2**31 - 3, 2**31 - 2, 7, 6, 5, -(2**31) + 1])
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:4]), ("points",))
    split = jax.device_put(t, jax.NamedSharding(mesh, jax.P("points")))
    found = jax.jit(lambda y: kf.sqdist(kf.Vi(t), kf.Vj(y)).argkmin(2))(split)
    assert found.tolist() == np.argsort(abs(np.subtract(*pairs(t, t))), kind="stable")[:, :2].tolist()
