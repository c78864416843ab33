"""On a GPU, the operations round a launch are fused into generated kernels. Here the interpreter runs them too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import need, normal

torch = pytest.importorskip("torch")

from torch_support import array_of, tensor_of  # noqa: E402

from kernfold._core.torch import program  # noqa: E402

SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 7e4, -3e9, np.inf, -np.inf, np.nan]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def agrees(request, monkeypatch, on_the_cpu):
    """Compare with JAX's own operations, one at a time, and return the number of kernels."""
    need("triton")
    monkeypatch.setattr(program, "can_fuse", lambda device: True)

    def compare(function, *arrays, rtol=0.0, view=lambda x: x):
        run = program.printed(jax.make_jaxpr(function)(*arrays), torch.device(request.param))
        found = run(*(view(tensor_of(each, request.param)) for each in arrays))
        expected = jax.tree.leaves(function(*map(jnp.asarray, arrays)))
        for at, (ours, right) in enumerate(zip(map(array_of, found), expected, strict=True)):
            assert (ours.dtype, ours.shape) == (right.dtype, right.shape), at
            np.testing.assert_allclose(ours.astype(float), np.float64(right), rtol, rtol, err_msg=f"result {at}")
        return run.source.count("# fused")

    return compare


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_floats_at_their_edges(agrees, dtype):
    def function(a, b):
        two = lax.max, lax.min, lax.lt, lax.ne, lax.sub, lax.div, lambda a, b: jnp.where(a > 0, a * b + 3, -b)
        one = lax.is_finite, lax.abs, lax.floor, lax.exp, lax.log1p, lax.rsqrt, lax.logistic, lambda a: a.astype(bool)
        return [f(a, b) for f in two], [f(a) for f in one], (a > b).astype("float16")

    assert agrees(function, *np.meshgrid(*[np.array(SPECIAL).astype(dtype)] * 2), rtol=1e-6) == 1


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_integers_wrap(agrees, dtype):
    def function(a, b):
        found = [f(a, b) for f in (lax.add, lax.mul, lax.max, lax.ge, lax.bitwise_xor)], ~a, lax.sign(a)
        divided = (a // (b | 2), a % (b | 2), lax.div(a, b) + 1, lax.rem(a, b) + 1) if dtype == "int32" else ()
        shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        return (
            found,
            divided,
            [f(a, b) + 1 for f in shifts],
            [a.astype(kind) for kind in ("uint32", "int8", "float32") if kind != dtype],
        )

    limits = np.iinfo(dtype)
    agrees(function, *np.meshgrid(*[np.array([0, 1, 7, -1, -7, limits.min + 1, limits.max]).astype(dtype)] * 2))


def test_a_float8_that_a_kernel_has_moved_is_still_a_float(agrees):
    def function(x, n):
        chosen = jnp.where(n + 1 > 0, x, x.T)
        return chosen, chosen.astype("float32")

    assert agrees(function, normal((4, 4)).astype(jnp.float8_e4m3fn), normal((4, 4))) == 1


@pytest.mark.parametrize("view", [lambda x: x, lambda x: torch.stack([x, x], -2)[..., 1, :], lambda x: x.mT.clone().mT])
def test_views_pads_and_joins_only_change_the_index(agrees, view):
    def function(x, y):
        moved = (x.transpose(2, 0, 1).reshape(6, 4, 5)[1::2, :, 1:] + y[:, None, :4]).reshape(3, 16)
        joined = jnp.concatenate([moved * 2, lax.pad(y, 7.0, [(0, 0, 0), (2, -1, 0)])], 1)
        return jnp.stack([joined, joined + jnp.arange(22)], 1)

    assert agrees(function, *normal((4, 5, 6), (3, 5), dtype="float32"), view=view) == 1


def test_reductions_take_in_what_comes_before_and_after(agrees):
    def function(x, y):
        is_idle = (y == 0).all(-1)
        return jnp.where(is_idle, 0, (x * y).sum(-1)).T, (x.max(-1) - x.min(-1)).T, (~is_idle & (x > 2).any(-1)).T

    x, y = normal((3, 5, 40), (3, 5, 40), dtype="float32")
    x[0, 0, 3], x[1, 1], y[0, :2] = np.nan, -np.inf, 0
    agrees(function, x, y, rtol=1e-5)


def test_long_rows_columns_and_sums_that_are_read_again(agrees):
    def function(x, n):
        shifted = jnp.exp(x - x.max(1, keepdims=True))
        return shifted / shifted.sum(1, keepdims=True), (x * x).sum(0), (n + 1).min(), (n * 3).astype("uint32").max(0)

    agrees(function, normal((3, 1100), dtype="float32"), np.arange(-20, 20, dtype="int32").reshape(5, 8), rtol=1e-5)


def test_results_of_several_shapes_share_a_launch(agrees):
    def function(x, w):
        rates = jnp.where(w > 0, -w, w)
        return rates, x * rates + 1, (x * x).sum(-1), (x[0] + 1) * 2

    assert agrees(function, *normal((70, 3, 20), (20,), dtype="float32"), rtol=1e-5) == 1


@pytest.mark.parametrize(("shape", "axes"), [((150, 2, 128), (0, 2)), ((3, 384, 5), (0, 1))])
def test_few_long_sums_are_taken_in_stages_and_store_no_terms(agrees, shape, axes):
    def function(x, y):
        return (x * y + 1).sum(axes) * 2

    x, y = np.random.default_rng(0).integers(-4, 5, (2, *shape)).astype("float32")
    assert agrees(function, x, y) == 2
    assert f"empty({shape}" not in program.printed(jax.make_jaxpr(function)(x, y), torch.device("cpu")).source


@pytest.mark.parametrize("rows", [5, pytest.param(4096, marks=pytest.mark.gpu)])
def test_products_are_added_in_place_and_rounded_as_they_are_stored(agrees, rows):
    def function(a, b):
        def step(total, a):
            return total + jnp.matmul(a, b.T, preferred_element_type="float32"), a @ b.T

        return lax.scan(step, jnp.ones((rows, len(b))), a)

    a, b = (np.random.default_rng(0).integers(-4, 5, x).astype("bfloat16") for x in ((2, rows, 16), (rows // 2, 16)))
    agrees(function, a, b)


def test_a_loop_gives_its_counter_and_its_slices_to_kernels(agrees):
    def function(xs):
        def step(total, at):
            return jnp.where(jnp.arange(5) < at, total * 2 + xs[at], total) @ jnp.eye(5), None

        return lax.scan(step, jnp.ones(5), jnp.arange(4))[0]

    assert agrees(function, np.arange(20, dtype="float32").reshape(4, 5)) == 1


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_gathers_and_scatters_mind_their_bounds(agrees, mode):
    def function(x, rows):
        taken = x.at[rows + 1, 1:].get(mode=mode) * 2, jnp.take_along_axis(x[:3], rows[:, None, None] % 4, 1, mode=mode)
        put = x.at[rows * 2, rows].set(x[:3, 0] + 1, mode=mode), x.astype("float8_e5m2").at[rows].get(mode="clip")
        return taken, put, lax.dynamic_update_slice(x, x[:2, :2] * x[0, 0, 0], (rows[0] + rows[1], rows[2], 0))

    agrees(function, normal((5, 4, 3), dtype="float32"), np.int32([2, -9, 1]))
