"""The recurrences where numbers leave the range: what is excluded reaches nothing, and nothing else is lost.

What a NaN must not reach is compared with the definition on the same data without it.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrence_support import assert_same, definition, in_float64, inputs, is_token, ours, pooled_definition
from support import assert_close, need, normal, quick_jit

import kernfold as kf

MODELS = (
    *("linear_attention:none", "linear_attention:channel", "delta_rule:token", "delta_rule:channel"),
    *("rwkv4", "rwkv6", "rwkv7", "selective_scan", "ssd"),
)
DIAGONAL = ("rwkv4", "selective_scan")


class Setup:
    """A model on a backend, with sizes that give several chunks. On a GPU they also give several tiles."""

    def __init__(self, model, backend):
        self.model, self.backend, self.dtype = model, backend, "bfloat16" if backend == "gpu" else "float32"
        self.length, self.batch = {"gpu": (150, 2), "interpreter": (19, 1)}.get(backend, (21, 2))
        self.sizes = {"heads": (1, 1, 2)}
        if backend == "gpu":
            self.sizes = {"size": 16, "heads": (2, 2, 600)} if model == "selective_scan" else {"size": 60, "width": 100}
        self.keywords = {
            "xla": {"config": {"chunk": 8, "span": 16}},
            "steps": {"config": {"chunk": 1}},
            "reference": {"backend": "reference"},
            "interpreter": {"config": {"tokens": 4 if model in DIAGONAL else 16}},
            "gpu": {"backend": "triton"},
        }[backend]

    def inputs(self, **keywords):
        arguments = inputs(self.model, **{"batch": self.batch, "length": self.length, **self.sizes, **keywords})
        narrow = ("q", "r", "k", "v", "x", "a", "b", "B", "C")
        return {name: x.astype(jnp.dtype(self.dtype)) if name in narrow else x for name, x in arguments.items()}

    def ours(self, **keywords):
        return ours(self.model, **self.keywords, **keywords)

    def assert_same(self, found, right):
        found, right = dict(found), dict(right)
        if "scale" in right:
            # This gradient is one sum over all outputs with random signs, so its error goes by their norm.
            terms = np.linalg.norm(right["out"])
            assert_close(np.array([found.pop("scale"), terms]), np.array([right.pop("scale"), terms]), self.dtype, 2)
        assert_same(found, right, self.dtype)


@pytest.fixture
def case(request):
    setup = Setup(*request.param)
    with contextlib.ExitStack() as stack:
        if setup.backend in ("interpreter", "gpu"):
            need("triton")
        if setup.backend == "interpreter":
            stack.enter_context(kf.options(backend="triton", interpret=True))
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        yield setup


def on(models, *quick, backends=("xla", "steps", "reference", "interpreter", "gpu")):
    def case(model, backend):
        name = f"{model}-{backend}"
        mark = pytest.mark.gpu if backend == "gpu" else pytest.mark.slow
        return pytest.param((model, backend), id=name, marks=[mark] * (name not in quick))

    return pytest.mark.parametrize("case", [case(model, each) for model in models for each in backends], indirect=True)


def pulled_back(function):
    """The output, and the gradient for a cotangent of it alone."""

    def both(arguments):
        cotangent = arguments["cotangent"]
        out, pull = jax.vjp(lambda x: function(x)[0], {name: x for name, x in arguments.items() if x is not cotangent})
        return {"out": out, **pull(cotangent.astype(out.dtype))[0]}

    return both


def with_cotangent(case, arguments, is_excluded):
    shape = jax.eval_shape(case.ours(), arguments | {"initial_state": None})[0].shape
    return arguments | {"cotangent": replaced(normal(shape).astype(jnp.dtype(case.dtype)), is_excluded, 0)}


def replaced(array, tokens, value):
    array = np.array(array)
    array[0, tokens] = value
    return array


def assert_same_but(case, found, right, spoiled):
    """The outputs of the first row's `spoiled` tokens are not all finite, and nothing else has changed."""
    # `reference` works in float64, where a mean of values that fit cannot overflow.
    is_mean = (case.model, case.backend) == ("rwkv4", "reference")
    assert is_mean or not np.isfinite(np.asarray(found["out"], "float32")[0, spoiled]).all()
    case.assert_same(*(each | {"out": replaced(each["out"], spoiled, 0)} for each in (found, right)))


@on(MODELS, "delta_rule:token-xla", "rwkv4-steps")
def test_later_tokens_reach_no_earlier_output_and_no_gradient_of_one(case):
    first = case.length - 6
    arguments = with_cotangent(case, case.inputs(), later := slice(first, None))
    function, right = quick_jit(pulled_back(case.ours())), in_float64(pulled_back(definition), arguments)
    names = [name for name, array in arguments.items() if is_token(name, array) and name != "cotangent"]
    for name in names:
        faulty = {name: replaced(replaced(arguments[name], first, np.inf), -1, np.nan)}
        assert_same_but(case, function(arguments | faulty), right, later)

    # A loss that does read them has no finite gradient.
    faulty = {name: replaced(arguments[name], first, np.nan) for name in names}
    found = function(arguments | faulty | {"cotangent": np.ones_like(arguments["cotangent"])})
    assert np.isnan(found["initial_state"][0]).any()


def diverging(arguments, tokens):
    """Finite operands, with which the state overflows."""
    sizes = {"v": 3e38, "k": 20} if "time_first" in arguments else dict.fromkeys(("k", "v", "x", "B"), 1e30)
    return arguments | {name: replaced(arguments[name], tokens, sizes[name]) for name in sizes if name in arguments}


@on(MODELS, "rwkv6-steps")
def test_a_diverging_segment_or_a_nan_cotangent_spoils_no_other_segment(case):
    middle, ids = slice(3, case.length - 8), np.zeros((case.batch, case.length), int)
    ids[0, middle] = 1
    arguments = with_cotangent(case, case.inputs(), middle)
    function = quick_jit(pulled_back(case.ours(segment_ids=ids)))
    right = in_float64(pulled_back(functools.partial(definition, segment_ids=ids)), arguments)
    assert_same_but(case, function(diverging(arguments, middle)), right, middle)

    found = function(arguments | {"cotangent": replaced(arguments["cotangent"], middle, np.nan)})
    names = [name for name in right if name != "out" and is_token(name, right[name])]
    assert all(np.isnan(np.asarray(found[name], "float32")[0, middle]).any() for name in names)
    others = (
        {name: replaced(x[name], middle, 0) for name in names} | {"initial_state": x["initial_state"]}
        for x in (found, right)
    )
    case.assert_same(*others)


@on(["delta_rule:token", "selective_scan"], backends=("xla", "reference", "interpreter", "gpu"))
def test_a_diverging_sequence_of_a_pool_spoils_neither_its_own_past_nor_another(case):
    end = case.length - 5
    packing = {"q_starts": [0, 2, end, end, case.length], "state_indices": [2, 0, 1, -1]}
    arguments = with_cotangent(case, case.inputs(batch=1, states=3), late := slice(end - 4, end))
    right = in_float64(pulled_back(functools.partial(pooled_definition, **packing)), arguments)
    assert_same_but(case, quick_jit(pulled_back(case.ours(**packing)))(diverging(arguments, late)), right, late)


@on(["delta_rule:token", "rwkv4", "ssd"], backends=("xla", "reference", "gpu"))
@pytest.mark.jax_only
def test_forward_mode_carries_no_nan_to_earlier_tokens(case):
    arguments, later = case.inputs(), slice(case.length - 3, None)
    name = "x" if "x" in arguments else "v"

    def pushed(function):
        return lambda x: jax.jvp(lambda x: function(x)[0], (x,), (jax.tree.map(jnp.sin, x),))[1]

    @quick_jit
    def found(arguments, change):
        changes = jax.tree.map(jnp.sin, arguments) | {name: change}
        return {"out": jax.jvp(lambda x: case.ours()(x)[0], (arguments,), (changes,))[1]}

    right, change = {"out": in_float64(pushed(definition), arguments)}, np.asarray(jnp.sin(arguments[name]))
    assert_same_but(case, found(arguments, replaced(change, later, np.nan)), right, later)
    assert_same_but(case, found(arguments | {name: replaced(arguments[name], later, np.nan)}, change), right, later)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def test_a_delta_rule_that_grows_without_bound_leaves_the_next_segment_as_it_is_alone(dtype):
    q, k, v = normal(*[(1, 256, 1, 64)] * 3)
    k[:, 128:] /= np.linalg.norm(k[:, 128:], axis=-1, keepdims=True)
    whole = {name: x.astype(jnp.dtype(dtype)) for name, x in zip("qkv", (q, k, v), strict=True)}
    whole["beta"] = np.ones((1, 256, 1), "float32")
    out, state = quick_jit(ours("delta_rule", segment_ids=np.arange(256) // 128))(whole)
    zeros = {"initial_state": np.zeros((1, 1, 64, 64))}
    assert_close(
        (out[:, 128:], state), in_float64(definition, {name: x[:, 128:] for name, x in whole.items()} | zeros), dtype
    )
    # The first segment is finite until its state overflows.
    right = in_float64(definition, whole | zeros)[0][0, :128]
    out, sizes = np.asarray(out[0, :128], "float32"), abs(right).max((1, 2))
    assert np.isfinite(out[sizes < 1e30]).all()
    assert not np.isfinite(out[sizes > 1e40]).all((1, 2)).any()


@on(
    ["linear_attention:none", "linear_attention:channel", "rwkv6", "ssd"],
    "linear_attention:none-xla",
    backends=("xla", "interpreter", "gpu"),
)
def test_queries_times_keys_may_leave_the_range_if_the_state_does_not(case):
    arguments = with_cotangent(case, case.inputs(), [])
    arguments |= {name: 0 * arguments[name] for name in ("initial_state", "D") if name in arguments}
    function = quick_jit(pulled_back(case.ours()))
    for size, value_size in ((1e25, 1e-30), (1e-25, 1e30)):
        sizes = dict.fromkeys("qrkBC", size) | dict.fromkeys("vx", value_size)
        scaled = {name: (x * np.float32(sizes.get(name, 1))).astype(x.dtype) for name, x in arguments.items()}
        found, right = function(scaled), in_float64(pulled_back(definition), scaled)
        # The values' own gradient is out of range, and Mamba's step is a factor of its values.
        names = [name for name in right if name not in ("v", "x", "dt", "dt_bias")]
        case.assert_same(*({name: x[name] for name in names} for x in (found, right)))


@on(["rwkv4"], "rwkv4-steps", backends=("xla", "steps", "interpreter", "gpu"))
def test_rwkv4_with_keys_so_large_that_a_decay_does_not_change_them(case):
    k, v = np.zeros((1, 120, 4), "float32"), normal((1, 120, 4))
    k[0, 0], k[0, 1:, 3] = (1e10, 1e10, 1e35, -1e25), -1e30
    ids = np.arange(120) // 110
    out, _ = quick_jit(case.ours(segment_ids=ids))(
        {"k": k, "v": v, "time_decay": np.float32([0, 6, 0, 0]), "time_first": np.zeros(4, "float32")}
    )
    assert_close(out[0, :111], np.concatenate([np.repeat(v[0, :1], 110, 0), v[0, 110:111]]))


@on(["selective_scan", "ssd"], "ssd-steps", backends=("steps", "reference", "gpu"))
def test_a_huge_rate_with_a_tiny_step(case):
    arguments = case.inputs()
    arguments |= {"A": arguments["A"] * np.float32(1e36), "dt": arguments["dt"] - 81, "dt_bias": 0 * arguments["D"]}
    assert_close(quick_jit(case.ours())(arguments), in_float64(definition, arguments), case.dtype, slack=2)


@on(["delta_rule:token", "ssd"], backends=("xla", "steps", "gpu"))
@pytest.mark.jax_only
def test_second_derivatives_at_zero_weights_and_decays(case):
    arguments = case.inputs(harsh=True)
    name, zero = ("beta", 0) if "beta" in arguments else ("dt", -np.inf)
    arguments[name][:, ::3] = zero

    def curvature(function):
        # The loss is 0 at these outputs, so each of their cotangents is too.
        gradient = jax.grad(lambda x: ((function(x)[0] - jax.lax.stop_gradient(function(arguments)[0])) ** 2).sum())
        return lambda x: jax.jvp(gradient, (x,), (jax.tree.map(jnp.ones_like, x),))[1]

    def right(x):
        tangent = jax.jvp(lambda x: definition(x)[0], (x,), (jax.tree.map(jnp.ones_like, x),))[1]
        return jax.vjp(lambda x: definition(x)[0], x)[1](2 * tangent)[0]

    assert_same(quick_jit(curvature(case.ours()))(arguments), in_float64(right, arguments), case.dtype)


@on(["linear_attention:token", "delta_rule:channel"], "linear_attention:token-steps")
def test_a_log_decay_of_minus_infinity_drops_a_state_that_has_overflowed(case):
    arguments = with_cotangent(case, case.inputs(), early := slice(9))
    arguments["log_decay"][0, 9] = -np.inf
    right = in_float64(pulled_back(definition), arguments)
    assert_same_but(case, quick_jit(pulled_back(case.ours()))(diverging(arguments, early)), right, early)


@on(["linear_attention:token"], "linear_attention:token-xla", backends=("xla", "interpreter", "gpu"))
def test_decays_and_scales_near_the_ends_of_the_range(case):
    """Each output is a single product, so it is right by its own size."""
    ones, at = np.ones((1, case.length, 1, 1), jnp.dtype(case.dtype)), np.arange(case.length)
    function = quick_jit(lambda x: case.ours()(x)[0][0, :, 0, 0])
    for size, value, scale, decay in (
        (1, 2.0**110, 1, -20),
        (2.0**-70, 2.0**110, 2.0**100, 0),
        (1, 2.0**40, 2.0**-60, -5),
    ):
        v, log_decay = replaced(0 * ones, 0, value), np.where(at < 7, decay, 0).astype("float32")
        arguments = {"q": (ones * size).astype(v.dtype), "v": v, "scale": np.float32(scale)}
        found = function(arguments | {"k": arguments["q"], "log_decay": log_decay[None, :, None]})
        right = size**2 * value * scale * np.exp(np.cumsum(log_decay, dtype="float64") - decay)
        assert_close(np.asarray(found, "float64") / right, np.ones(case.length), case.dtype, slack=8)


@on(["rwkv4"], "rwkv4-steps")
def test_an_empty_rwkv4_state_has_a_gradient(case):
    arguments = with_cotangent(case, case.inputs(), [])
    arguments["initial_state"][:, :2] = 0
    case.assert_same(quick_jit(pulled_back(case.ours()))(arguments), in_float64(pulled_back(definition), arguments))


@pytest.mark.parametrize("step", [1, pytest.param(6, marks=pytest.mark.slow)], ids=["decoding", "prefill"])
@on(["linear_attention:token"], "linear_attention:token-steps")
def test_traced_bounds_and_slots_that_lose_data_give_nan(case, step):
    arguments = case.inputs(batch=1, length=6 * step, states=5)
    arguments["log_decay"][0, ::2] = -np.inf
    if step == 1 and case.backend == "interpreter":
        case.keywords = {}
    serve = quick_jit(lambda starts, slots: case.ours(q_starts=step * starts, state_indices=slots)(arguments))
    starts, slots = [0, 1, 3, 4, 6], [3, 0, 1, 2]
    right = in_float64(lambda x: pooled_definition(x, step * np.array(starts), slots), arguments)
    for given_starts, given_slots, tokens, spoiled, untouched in (
        (starts, [3, 5, 1, -2], [1, 2, 4, 5], [], [0, 2]),
        (starts, [3, 0, 1, 3], [0, 4, 5], [3], [2]),
        ([0, 1, 3, 4, 7], slots, [4, 5], [2], []),
        ([-1, 1, 3, 4, 6], slots, [0], [3], []),
        ([0, 1, 4, 3, 6], slots, [1, 2, 3, 4, 5], [0, 1, 2], []),
    ):
        out, pool = map(np.array, right)
        out.reshape(6, -1)[tokens], pool[spoiled], pool[untouched] = (
            np.nan,
            np.nan,
            arguments["initial_state"][untouched],
        )
        assert_close(serve(np.array(given_starts), np.array(given_slots)), (out, pool), case.dtype)

    # Bounds that are padded with 0 lose nothing.
    out, pool = map(np.array, right)
    out[0, 3 * step :], pool[1:3] = 0, arguments["initial_state"][1:3]
    assert_close(serve(np.array([0, 1, 3, 0, 0]), np.array(slots)), (out, pool), case.dtype)
