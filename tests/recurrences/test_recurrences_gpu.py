"""The recurrences' kernels on a GPU, with default options: values, states and every gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from recurrence_support import (
    assert_same,
    definition,
    in_float64,
    inputs,
    ours,
    pooled_definition,
    with_gradients,
    with_unit_vectors,
)
from support import assert_close, need

import kernfold as kf

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _triton():
    need("triton")


def rounded(arguments, dtype):
    """The operands that set the dtype, and those that a kernel rounds to it."""
    narrow = ("q", "r", "k", "v", "x", "a", "b", "B", "C")
    return {name: array.astype(jnp.dtype(dtype)) if name in narrow else array for name, array in arguments.items()}


def with_plain_sums(function):
    """RWKV-4's state as a mean and a logarithm. Its shift may drift by rounding, since the sums then make up for it."""

    def plain(arguments):
        out, state = function(arguments)
        return out, jnp.stack([state[:, 0] / state[:, 1], jnp.log(state[:, 1]) + state[:, 2]])

    return plain


def assert_right(function, right, arguments, dtype):
    (kernel,) = kf.explain(function, arguments).kernels
    assert kernel.backend == kf.Backend.TRITON
    if "time_first" in arguments:
        function, right = map(with_plain_sums, (function, right))
    found, expected = jax.jit(with_gradients(function))(arguments), in_float64(with_gradients(right), arguments)
    if "scale" in arguments:
        # This gradient is one sum over all outputs with random signs, so its error goes by their norm.
        terms = np.linalg.norm(expected["out"]) / arguments["scale"]
        assert_close(np.array([found.pop("scale"), terms]), np.array([expected.pop("scale"), terms]), dtype, slack=2)
    assert_same(found, expected, dtype)


@pytest.mark.parametrize(
    ("model", "dtype", "length", "sizes"),
    [
        ("delta_rule:token", "bfloat16", 200, {"size": 128, "width": 128}),
        ("linear_attention:token", "bfloat16", 192, {"size": 64, "width": 64, "heads": (4, 2, 1)}),
        ("delta_rule:channel", "bfloat16", 129, {"size": 128, "width": 128}),
        ("rwkv7", "bfloat16", 191, {"size": 64, "width": 64}),
        ("delta_rule:token", "float32", 100, {"size": 40, "width": 24}),
        ("rwkv6", "float16", 65, {"size": 33, "width": 70}),
        ("ssd", "bfloat16", 130, {"size": 16, "width": 64}),
        ("delta_rule:none", "bfloat16", 63, {"size": 256, "width": 20, "heads": (1, 1, 1)}),
        ("delta_rule:token", "bfloat16", 30, {"size": 128, "width": 136}),
        ("delta_rule:token", "bfloat16", 60, {"size": 128, "width": 128}),
        ("rwkv7", "bfloat16", 11, {"size": 128, "width": 128}),
        ("selective_scan", "float32", 70, {"size": 16, "heads": (2, 2, 100)}),
        ("rwkv4", "float32", 70, {"width": 35}),
    ],
)
def test_segments_and_decays_of_any_strength(model, dtype, length, sizes):
    arguments = rounded(inputs(model, 2, length, harsh=True, **sizes), dtype)
    ids = np.stack([np.searchsorted([8, 9, 64, 100], np.arange(length), "right"), np.zeros(length, int)])
    # A restart is a decay, so this model would never get the kernels that have none.
    ids = None if model.endswith("none") else ids
    assert_right(ours(model, segment_ids=ids), functools.partial(definition, segment_ids=ids), arguments, dtype)


@pytest.mark.parametrize(("is_given", "size", "width"), [(False, 80, 192), (True, 192, 80)])
def test_a_state_at_one_end_only(is_given, size, width):
    arguments = rounded(inputs("delta_rule:token", 2, 130, size=size, width=width, heads=(2, 2, 2)), "bfloat16")
    if is_given:
        functions = lambda x: (kf.delta_rule(**x),) * 2, lambda x: definition(x)[:1] * 2
    else:
        shape = arguments.pop("initial_state").shape
        functions = ours("delta_rule"), lambda x: definition(x | {"initial_state": jnp.zeros(shape)})
    assert_right(*functions, arguments, "bfloat16")


@pytest.mark.parametrize(
    ("model", "dtype", "length", "size", "width"),
    [
        ("delta_rule:token", "bfloat16", 1800, 128, 128),
        ("rwkv7", "bfloat16", 900, 64, 64),
        ("ssd", "float32", 830, 40, 24),
        ("linear_attention:channel", "bfloat16", 320, 200, 136),
    ],
)
def test_a_long_sequence_is_cut_into_parts(model, dtype, length, size, width):
    """One head forgets within a part, and the other keeps its state through all of them."""
    arguments = rounded(inputs(model, 1, length, size=size, width=width, heads=(1, 1, 2)), dtype)
    name = next(name for name in ("log_decay", "w", "A") if name in arguments)
    arguments[name] *= np.float32([10, 0.003]).reshape(2, *[1] * (arguments[name].ndim == 4))
    assert_right(ours(model, config={"parts": 3}), definition, arguments, dtype)


@pytest.mark.parametrize(("batch", "length", "is_cut"), [(1, 9000, True), (1, 900, False), (90, 9000, False)])
@pytest.mark.jax_only
def test_only_long_sequences_that_leave_the_gpu_idle_are_cut(batch, length, is_cut):
    q = jax.ShapeDtypeStruct((batch, length, 2, 64), "bfloat16")
    assert (kf.explain(kf.linear_attention, q, q, q).kernels[0].config["parts"] > 1) == is_cut


@pytest.mark.parametrize(
    ("model", "length"), [("delta_rule:token", 130), ("delta_rule:channel", 70), ("delta_rule:token", 2)]
)
def test_normalize_qk(model, length):
    arguments = inputs(model, 2, length, size=128, width=64)
    arguments["k"] *= np.random.default_rng(0).uniform(5, 20, (2, length, 2, 1)).astype("float32")
    assert_right(
        ours(model, normalize_qk=True), with_unit_vectors(definition), rounded(arguments, "bfloat16"), "bfloat16"
    )


def test_a_pool_with_prefill_and_decoding():
    packing = {"q_starts": [1, 2, 2, 131, 134, 198], "state_indices": [3, 0, 0, -1, 5]}
    arguments = rounded(inputs("delta_rule:token", 1, 200, states=6, size=64, width=128), "bfloat16")
    assert_right(ours("delta_rule", **packing), functools.partial(pooled_definition, **packing), arguments, "bfloat16")


@pytest.mark.parametrize(
    ("model", "q_starts"),
    [("delta_rule:token", None), ("rwkv7", [0, 1, 1, 4]), ("ssd", None), ("selective_scan", None), ("rwkv4", None)],
)
@pytest.mark.jax_only
def test_decoding_updates_a_donated_pool_in_place(model, q_starts):
    heads = (2, 2, 100 if model == "selective_scan" else 4)
    arguments, slots = inputs(model, 1, 5 if q_starts else 3, states=300, size=48, width=40, heads=heads), [7, -1, 299]
    right = in_float64(
        functools.partial(pooled_definition, q_starts=q_starts or range(4), state_indices=slots), arguments
    )
    pool = jnp.array(arguments.pop("initial_state"))
    rest = arguments | {"q_starts": q_starts and np.array(q_starts), "state_indices": np.array(slots)}
    step = jax.jit(lambda pool, rest: ours(model)(rest | {"initial_state": pool}), donate_argnums=0)
    compiled = step.lower(pool, rest).compile()
    assert "kernfold_cuda" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.nbytes / 10
    assert_close(compiled(pool, rest), right)


@pytest.mark.jax_only
def test_vmap_remat_shard_map_and_forward_mode():
    arguments = rounded(inputs("linear_attention:token", 2, 192, size=64, width=64, heads=(4, 2, 1)), "bfloat16")
    scale, mesh = {"scale": arguments.pop("scale")}, jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    rows = jax.vmap(jax.checkpoint(lambda row: ours("linear_attention")(row | scale)))
    function = jax.shard_map(rows, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    expected = in_float64(with_gradients(lambda x: definition(x | scale)), arguments)
    assert_same(jax.jit(with_gradients(function))(arguments), expected, "bfloat16")

    # The results are linear in these two.
    change = {name: array * (name in ("v", "initial_state")) for name, array in arguments.items()}
    found = jax.jit(lambda x, change: jax.jvp(rows, (x,), (change,))[1])(arguments, change)
    assert_close(found, (expected["out"], expected["state"]), "bfloat16")
