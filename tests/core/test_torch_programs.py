"""A jaxpr that is printed as PyTorch's operations means what it means to JAX."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import kernfold as kf

torch = pytest.importorskip("torch")

from torch_support import Calls, array_of, tensor_of  # noqa: E402

from kernfold._core.torch.printer import Printer  # noqa: E402
from kernfold._core.torch.program import printed  # noqa: E402

CPU = torch.device("cpu")
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 447.0, 465.0, 7e4, -3e9, 1e20, np.inf, -np.inf, np.nan]
RNG = np.random.default_rng(0)


@pytest.fixture(params=["cpu", "as if on a GPU", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "as if on a GPU":
        monkeypatch.setattr(Printer, "is_on_host", False)
    return torch.device("cuda:0" if request.param == "cuda" else "cpu")


@pytest.fixture(autouse=True)
def _wide_on_the_cpu(on_the_cpu):
    with jax.enable_x64():
        yield


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def pairs(values, dtype):
    with np.errstate(all="ignore"):
        return np.meshgrid(*[np.array(values).astype(dtype)] * 2)


def integers(dtype):
    limits = np.iinfo(dtype)
    return pairs([0, 1, 2, 7, -1, -7, limits.bits - 1, limits.bits, 100, limits.min, limits.max >> 1], dtype)


def program_of(function, *arrays, device=CPU, **options):
    return printed(jax.make_jaxpr(function)(*arrays), device, **options)


@functools.cache
def _compiled(function):
    return jax.jit(function)


def agrees(device, function, *arrays, rtol=0.0):
    """The results are also contiguous and apart, and the operands are as they were."""
    tensors = [tensor_of(each, device) for each in arrays]
    found = program_of(function, *arrays, device=device)(*tensors)
    for at, (ours, right) in enumerate(zip(found, jax.tree.leaves(_compiled(function)(*arrays)), strict=True)):
        assert (ours.is_contiguous() and not ours._is_view()) or "uint" in str(ours.dtype) or ours.itemsize == 1, at
        ours, right = array_of(ours), np.asarray(right)
        assert (ours.dtype, ours.shape) == (right.dtype, right.shape), at
        if right.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, right, f"result {at}")
        else:
            np.testing.assert_allclose(ours.astype(float), right.astype(float), rtol, rtol / 8, err_msg=f"result {at}")
    addresses = [each.untyped_storage().data_ptr() for each in (*tensors, *found) if each.numel()]
    assert len(set(addresses)) == len(addresses)
    for tensor, array in zip(tensors, arrays, strict=True):
        assert array_of(tensor).tobytes() == np.asarray(array).tobytes()


def on_integers(a, b):
    two = lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.lt, lax.ge, lax.ne, lax.bitwise_and, lax.bitwise_xor
    two += lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    two += (lax.div, lax.rem, jnp.floor_divide, jnp.remainder) * (a.dtype != "uint64")
    three = a.dtype.type(3)
    kinds = "bool", "int8", "uint8", "int32", "uint32", "int64", "float32"
    found = [f(*each) for f in two for each in ((a, b), (a, three), (three, b))]
    return found, ~a, lax.sign(a), lax.clamp(b, a, three), [a.astype(kind) for kind in kinds]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "uint64"])
def test_integers_wrap_divide_and_shift(device, dtype):
    agrees(device, on_integers, *integers(dtype))


def test_the_host_computes_with_scalars_as_the_device_does():
    a, b = (each.ravel() for each in integers("int32"))
    agrees(CPU, lambda a, b: lax.map(lambda pair: on_integers(*pair), (a, b)), a, b)


def on_floats(a, b):
    two = lax.max, lax.min, lax.lt, lax.eq, lax.rem, lax.sub, lambda a, b: jnp.where(a > 0, a, b)
    two_and_a_half = a.dtype.type(2.5)
    found = [f(*each) for f in two for each in ((a, b), (a, two_and_a_half), (two_and_a_half, b))]
    one = lax.sign, lax.round, jnp.round, lax.floor, lax.is_finite, jnp.isnan, lax.neg, lax.abs
    kinds = "bool", "int8", "uint8", "int32", "uint32", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"
    return found, [f(a) for f in one], [a.astype(kind) for kind in kinds], lax.clamp(b, a, two_and_a_half)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_floats_at_their_edges(device, dtype):
    agrees(device, on_floats, *pairs(SPECIAL, dtype))


def functions(x):
    names = "acos acosh asin asinh atan atanh cbrt cos cosh erf erfc erf_inv exp exp2 expm1 lgamma digamma log log1p"
    one = [getattr(lax, name)(x) for name in f"{names} logistic rsqrt sin sinh sqrt square tan tanh".split()]
    return one, x**3, x**-2, x ** x[::-1], 1 / x, jnp.arctan2(x, 2.0), jnp.frexp(x), jax.nn.gelu(x), jax.nn.softplus(x)


def test_functions(device):
    agrees(device, functions, 2 * normal(50, dtype="float64"), rtol=1e-12)


def moves(x, empty):
    rows, same = jnp.broadcast_to(x[0, 0], (2, 3, 4)), jnp.full((2, 3, 4), x[1, 1, 1])
    found = [x, x, jnp.zeros((2, 3)), jnp.arange(5), x[1], x.reshape(6, 4), x.astype("float32"), empty.sum(0)]
    for each in (x, rows, same, rows + x[:, :1, :1]):
        found += [each.transpose(2, 0, 1), each.reshape(4, 6), each[:, 1:, ::2], each[::-1, :, ::-1], each[:, None]]
        found += [lax.pad(each, x[0, 0, 0], [(1, 0, 0), (-1, 2, 1), (0, -1, 2)]), jnp.pad(each, 1), jnp.tile(each, 2)]
        found += [jnp.split(each, [1], 2), jnp.unstack(each), jnp.stack([each, x], 1), jnp.concatenate([each, x], 1)]
        found += [lax.bitcast_convert_type(each, kind) for kind in ("uint32", "uint8")] + [jnp.tril(each)]
    found += [
        lax.bitcast_convert_type(x[..., 1:3], "int64"),
        jnp.pad(empty, 1),
        empty.max(0, initial=-1),
        empty.T @ empty,
    ]
    return found, (empty > 0).all(0), jnp.concatenate([empty, x[0, :, :3]]), empty + 1


def test_moves_and_broadcasts(device):
    agrees(device, moves, normal(2, 3, 4), normal(0, 3))


def reductions(x):
    found = [f(x, axis=axis) for f in (jnp.max, jnp.min, jnp.any, jnp.all) for axis in (0, 1, None)]
    found += [f(x, axis) for f in (jnp.argmax, jnp.argmin, jnp.sort, jnp.argsort, lax.cummax) for axis in (0, 1)]
    found += [lax.top_k(x, 5), lax.cummin(x, 1, reverse=True), lax.sort((x.T, x, x[::-1]), num_keys=2)]
    return found, jnp.searchsorted(jnp.sort(x[0]), x[1]), jnp.searchsorted(jnp.sort(x[2]), x[1], "right")


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint32"])
def test_extremes_and_sorts_break_ties_and_keep_nan(device, dtype):
    values = pairs(SPECIAL, dtype)[0] if dtype != "uint32" else integers(dtype)[0]
    agrees(device, reductions, np.random.default_rng(1).choice(values[0], (9, 9)))


def sums(x, n):
    def windows(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 2), (1, 2, 1), ((0, 0), (1, 2), (0, 0)))

    running = [f(x, 1, reverse=way) for f in (lax.cumsum, lax.cumprod, lax.cumlogsumexp) for way in (False, True)]
    whole = n.sum(0, dtype=n.dtype), lax.cumsum(n), n.prod(dtype=n.dtype), n @ n.T
    products = jnp.einsum("abc,dbc->bda", x, x), jnp.einsum("abc,abc", x, x), jnp.outer(x[0, 0], x[0, 1])
    return x.sum((0, 2)), x.prod((0, 1)), running, whole, products, jax.grad(lambda x: (windows(x) ** 2).sum())(x)


def test_sums_and_products(device):
    agrees(device, sums, normal(2, 7, 3, dtype="float64"), integers("int8")[0][:3], rtol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_product_keeps_its_precision_whatever_the_settings(on_torch, coarse_products, dtype):
    a, device = normal(64, 256, dtype=dtype), torch.device("cuda:0" if on_torch.on_gpu else "cpu")
    program = program_of(lambda a: jnp.dot(a, a.T, preferred_element_type="float32"), a, device=device)
    was = torch.is_autocast_enabled(device.type)
    (found,) = program(tensor_of(a, device))
    assert found.dtype == torch.float32 and torch.is_autocast_enabled(device.type) == was
    np.testing.assert_allclose(array_of(found), a.astype(float) @ a.astype(float).T, rtol=2e-6, atol=3e-5)


def indexing(x, i, j):
    found = [x[i], x[:, i], x[i, :, j], x[i[0]], x[i[0], j[0]], jnp.take_along_axis(x, j[None, :, None], 1)]
    found += [x.at[i, j].get(mode=mode) for mode in ("fill", "clip")] + [x[np.array([3, 1]), 1:3], x[np.array([9])]]
    for mode in ("drop", "clip"):
        place = x.at[i, :, j]
        found += [getattr(place, name)(x[0, :, :1].T, mode=mode) for name in ("add", "subtract", "mul", "min", "max")]
    found += [x.at[i[:4], j[:4]].set(x[0, :4]), x.at[i + 100].set(1.0), x.at[:, 1:3, j[0]].set(2.0), x.at[::2].add(1.0)]

    def window(x, a, b):
        part = lax.dynamic_slice(x, (a, b, a), (2, 3, 4))
        one = lax.dynamic_update_slice_in_dim(x, -x[:, :2], b, 1)
        return part, lax.dynamic_update_slice(x, -part, (b, a, a)), one

    found += [window(x, i[at], j[at]) for at in range(3)]
    found += [jax.vmap(window, (None, 0, 0))(x, i, j), jax.vmap(window)(jnp.stack([x, -x]), i[:2], j[:2])]
    return found, jax.grad(lambda x: (jax.vmap(window, (None, 0, 0))(x, i, j)[0] ** 2).sum() + (x[i] ** 2).sum())(x)


def test_indices_out_of_range_are_clamped_filled_or_dropped(device):
    i, j = np.array([[1, -9, 7, -1, 1, 0], [2, 1, 0, 3, 2, 40]], "int32")
    agrees(device, indexing, normal(5, 6, 4, dtype="float64"), i, j, rtol=1e-14)


def control(x, count):
    def step(state, row):
        a, b, at = state
        a = lax.cond(row[0] > 0, lambda a: a.at[at].add(row), lambda a: a, a)
        return (b, a, at + 1), (a[at], at, b)

    def turn(at, state):
        old = state[0][at]
        return state[0].at[at].set(x[at] * 2), state[1] + old, state[0], jnp.ones(4)

    scans = [lax.scan(step, (x, x, 0), x, reverse=way) for way in (False, True)]
    chosen = [lax.switch(count - at, [jnp.sin, lambda x: x, lambda x: jnp.zeros_like(x)], x) for at in (0, 2, 9)]
    nested = lax.fori_loop(0, count, lambda _, y: lax.fori_loop(0, 2, lambda at, z: z.at[at].add(y[at + 1]), y), x)
    listed = lax.scan(lambda y, at: (y.at[at].mul(x[at]), None), x, np.array([3, 0, 3]))
    ends = [lax.fori_loop(0, n, turn, (x + 1, x[0], x, x[1])) for n in (count, count - 3)]
    return (
        scans,
        chosen,
        nested,
        listed,
        ends,
        lax.scan(step, (x, x, 0), x[:0]),
        lax.while_loop(jnp.any, jnp.zeros_like, x),
    )


def test_loops_and_branches(device):
    agrees(device, control, normal(5, 4, dtype="float64"), np.int32(3), rtol=1e-14)


def test_a_temporary_is_overwritten_only_by_its_last_reader(device):
    def function(x):
        y = x + 1
        part, again = y[1:], x + 1
        z = lax.fori_loop(0, 2, lambda _, z: z * (x + 1) + jnp.exp(x + 1), -y)
        chosen = [jnp.where(x > at, *pair) for at in (-9, 0, 9) for pair in ((x * at, 1), (x[0], x - at))]
        return jnp.exp(y) + y.T, part, again * 2, z, chosen

    agrees(device, function, normal(128, 128, dtype="float64"), rtol=1e-12)


def test_dead_code_constants_and_reshapes_cost_no_call():
    def function(x, unused):
        table = jnp.cumsum(jnp.arange(4.0, dtype="float32") ** 2)
        return (x[None].reshape(2, 2, 4).reshape(4, 4) * 1 + jnp.broadcast_to(table, (4, 4)), jnp.exp(unused))[0]

    x = normal(4, 4)
    program, tensor = program_of(function, x, x), tensor_of(x)
    with Calls() as calls:
        program(tensor, None)
    assert calls.names == ["add"]


def test_views_are_read_in_place_and_temporaries_are_freed():
    x = normal(64, 64)
    program, tensor = program_of(lambda x: jnp.sin(x.T[1:, ::2]).sum(0).max(), x), tensor_of(x).T
    with Calls() as calls:
        program(tensor)
    assert calls.bytes == 4 * (63 * 32 + 32 + 1)
    assigned, deleted = (set(re.findall(form, program.source)) for form in (r"(_t\d+) =", r"del (_t\d+)"))
    assert len(assigned - deleted) == 1


def test_a_loop_and_a_pool_are_updated_in_place(device):
    def function(pool, rows, places):
        def step(at, state):
            old = lax.dynamic_slice_in_dim(state[0], at, 1)
            pool = lax.cond(at > 0, lambda x: lax.dynamic_update_slice_in_dim(x, old + 1, at, 0), lambda x: x, state[0])
            return pool, state[1] + old

        return lax.fori_loop(0, 8, step, (pool.at[places].set(rows, mode="drop"), rows[:1]))

    arrays = normal(4096, 8), normal(3, 8), np.array([5, 9999, 2])
    tensors = [tensor_of(each, device) for each in arrays]
    tensors[0] = tensors[0].T.contiguous().T
    program = program_of(function, *arrays, device=device, written={0: 0})
    with Calls() as calls:
        found = program(*tensors)
    assert found[0] is tensors[0] and calls.bytes < 4096
    for ours, right in zip(found, function(*map(jnp.asarray, arrays)), strict=True):
        np.testing.assert_allclose(array_of(ours), right, 1e-6)


def test_other_results_keep_what_a_pool_held():
    pool = normal(200, 100)
    tensor = tensor_of(pool)
    found = program_of(lambda x: (x[::-1], x, x[0], x * 2), pool, written={0: 0}, views=[1])(tensor)
    for ours, right in zip((tensor, *found[1:]), (pool[::-1], pool, pool[0], pool * 2), strict=True):
        np.testing.assert_array_equal(array_of(ours), right)


def test_indices_and_counted_loops_never_wait_for_the_device():
    def function(x, i, j):
        return indexing(x, i, j), lax.fori_loop(0, 3, lambda at, x: lax.cond(at > 0, jnp.sin, jnp.cos, x), x)

    arrays, meta = (normal(5, 6, 4), *np.zeros((2, 6), "int32")), torch.device("meta")
    program_of(function, *arrays, device=meta)(*(tensor_of(each, meta) for each in arrays))


def test_an_operation_with_no_rule_is_named():
    with pytest.raises(kf.UnsupportedError, match="cannot run the operation 'fft'"):
        program_of(lambda x: lax.fft(x, "RFFT", (4,)), normal(4))


def test_a_donated_operand_is_updated_in_place_unless_it_is_read_again():
    def both(a, b):
        return jax.lax.dynamic_update_slice(a, b[:1], [0]), jax.lax.dynamic_update_slice(b, -b[:1], [1]), b

    a, b = torch.zeros(3), torch.ones(3)
    program = printed(jax.make_jaxpr(both)(a.numpy(), b.numpy()), a.device, donated=[0, 1])
    found = program(a, b)
    assert [each.tolist() for each in (*found, b)] == [[1, 0, 0], [1, -1, 1], [1, 1, 1], [1, 1, 1]]
    assert program.spent == [0] and found[0].data_ptr() == a.data_ptr() and program.unshared == {0, 1}
