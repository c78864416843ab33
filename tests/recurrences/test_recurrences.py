"""The recurrences against their definitions: values, states and every gradient."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from recurrence_support import (
    assert_same,
    check,
    definition,
    in_float64,
    inputs,
    is_token,
    on_tokens,
    ours,
    pooled_definition,
    with_gradients,
    with_unit_vectors,
)
from support import assert_close, need, normal, quick_jit

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site

slow = pytest.mark.slow
# Several chunks to a span, several spans, and a ragged end.
SMALL = {"chunk": 8, "span": 16}
# Segments that start on and off the chunks' edges, one of a single token, and an id that comes back.
SEGMENTS = np.array([[0] * 8 + [1] + [0] * 20 + [3] * 8, [5] * 37])
ONE_OF_EACH = ("linear_attention:head", "delta_rule:channel", "rwkv4", "rwkv6", "rwkv7", "selective_scan", "ssd")
INTERPRETED = ("delta_rule:token", "delta_rule:channel", "rwkv4", "rwkv7", "selective_scan")
# One token, none, several pieces, no slot, and unused tokens at both ends.
POOLED = {"q_starts": [1, 2, 2, 22, 25, 42], "state_indices": [3, 0, 0, -1, 5]}


def slow_except(models, *quick):
    return [pytest.param(model, marks=[slow] * (model not in quick)) for model in models]


@functools.cache
def harsh_case(model):
    arguments = inputs(model, harsh=True)
    return arguments, in_float64(with_gradients(functools.partial(definition, segment_ids=SEGMENTS)), arguments)


def interpreted(function, *arguments):
    need("triton")
    with kf.options(backend="triton", interpret=True), jax.default_device(jax.devices("cpu")[0]):
        return quick_jit(function)(*arguments)


@pytest.mark.parametrize("model", slow_except(ONE_OF_EACH, "delta_rule:channel", "rwkv4", "selective_scan"))
def test_chunks_with_segments_and_decays_of_any_strength_and_faults(model):
    arguments, right = harsh_case(model)
    function = quick_jit(with_gradients(ours(model, segment_ids=SEGMENTS, config=SMALL)))
    assert_same(clean := function(arguments), right)

    # A fault shows in its own token's output. It reaches no earlier output, and nothing of another segment.
    is_apart = np.ones(SEGMENTS.shape, bool)
    is_apart[0, 8:29] = False
    for name in (name for name in arguments if is_token(name, arguments[name])):
        faulty = arguments[name].copy()
        faulty[0, 8], faulty[0, 20] = np.inf, np.nan
        found = jax.tree.map(np.asarray, function(arguments | {name: faulty}))
        assert np.isnan(found["out"][0, [8, 20]]).all(), name
        np.testing.assert_array_equal(found["out"][0, 9:20], np.asarray(clean["out"])[0, 9:20])
        for key, array in found.items():
            if array.shape[:2] == SEGMENTS.shape:
                assert_close(array[is_apart], np.asarray(clean[key])[is_apart])
            assert key == "out" or np.isfinite(array).all(), (name, key)


@pytest.mark.parametrize("model", slow_except(INTERPRETED, "delta_rule:token"))
def test_the_kernels_in_the_interpreter(model):
    """Two chunks, of which the second is ragged."""
    chunk = 4 if model in ("rwkv4", "selective_scan") else 16
    arguments = inputs(model, 1, chunk + 3, harsh=True, heads=(1, 1, 4 if model == "selective_scan" else 2))
    found = interpreted(with_gradients(ours(model, config={"tokens": chunk})), arguments)
    assert_same(found, in_float64(with_gradients(definition), arguments))


@pytest.mark.parametrize("model", slow_except(["delta_rule:token", "rwkv7", "ssd"], "delta_rule:token"))
def test_a_sequence_in_parts(model):
    """Two chunks, a ragged one and none. The decays are mild, so that each part's transition shows."""
    arguments = inputs(model, 1, 70, heads=(1, 1, 1), size=20)
    arguments |= {name: arguments[name] / 8 for name in ("log_decay", "w", "A") if name in arguments}
    found = interpreted(with_gradients(ours(model, config={"tokens": 16, "parts": 4, "warps": 1})), arguments)
    assert_same(found, in_float64(with_gradients(definition), arguments))


@slow
def test_packed_sequences_in_parts_beside_one_that_diverges():
    packing = {"q_starts": [0, 1, 1, 36, 70], "state_indices": [2, 0, 0, 1]}
    arguments = inputs("delta_rule:token", 1, 70, states=3, heads=(1, 1, 1))
    right = [np.array(each) for each in in_float64(functools.partial(pooled_definition, **packing), arguments)]
    arguments["v"][0, 40] = right[0][0, 40:] = right[1][1] = np.nan
    assert_close(interpreted(ours("delta_rule", **packing, config={"tokens": 16, "parts": 2}), arguments), right)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_bare", [False, pytest.param(True, marks=slow)])
def test_the_step_that_does_all_of_ssd(is_bare, on_gpu):
    """One token of the four that are unrolled is padding. Steps of e⁻³⁰ meet a rate of -inf."""
    arguments = inputs("ssd", 2, 3, harsh=True)
    arguments["dt"][:, 1] -= 30
    run = (lambda function, x: jax.jit(function)(x)) if on_gpu else interpreted
    right = in_float64(definition, arguments)
    if is_bare:
        z, bias = arguments.pop("z"), arguments.pop("dt_bias")
        arguments |= {"dt": np.logaddexp(0, arguments["dt"] + bias), "D": np.repeat(arguments["D"][:, None], 3, 1)}
        right = right[0] / z * (1 + np.exp(-z)), right[1]
    config = {"tokens": 4}
    assert_close(
        run(lambda x: kf.ssd(**x, dt_softplus=not is_bare, return_state=True, config=config), arguments), right
    )


@pytest.mark.parametrize("strength", [pytest.param(0.3, marks=slow), 2, pytest.param(5, marks=slow)])
def test_channels_whose_decay_is_mild_in_blocks_of_any_size(strength):
    model = "rwkv6" if strength == 2 else "rwkv7" if strength == 5 else "delta_rule:channel"
    arguments = inputs(model, 1, 19, heads=(1, 1, 1))
    arguments |= {name: arguments[name] * strength for name in ("log_decay", "w") if name in arguments}
    assert_close(interpreted(ours(model, config={"tokens": 16}), arguments), in_float64(definition, arguments))


@pytest.mark.parametrize(
    ("model", "way", "is_huge"),
    [
        ("delta_rule:token", {"config": SMALL}, True),
        ("delta_rule:token", {"config": {"tokens": 16}}, False),
        pytest.param("linear_attention:channel", {"config": {"tokens": 16}}, False, marks=slow),
        pytest.param("delta_rule:channel", {"config": {"tokens": 16}}, True, marks=slow),
        pytest.param("delta_rule:token", {"config": {"tokens": 1}}, True, marks=slow),
        pytest.param("linear_attention:none", {"backend": "reference"}, True, marks=slow),
    ],
)
def test_normalize_qk(model, way, is_huge):
    """Beside a vector of zeros, the epsilon shows in a short one. A huge one's squares overflow."""
    arguments = inputs(model, 1, 19, heads=(1, 1, 2))
    del arguments["scale"]
    for name in "qk":
        arguments[name][0, 3:7] *= np.float32([0, 1e-3, 300, 1e30 if is_huge else 1])[:, None, None]
    function = with_gradients(ours(model, normalize_qk=True, **way))
    found = interpreted(function, arguments) if "tokens" in way.get("config", ()) else quick_jit(function)(arguments)
    right = in_float64(with_gradients(with_unit_vectors(definition)), arguments)
    # A vector's gradient goes by the inverse of its norm, and the shortest would hide all the others.
    for name in "qk":
        norms = np.sqrt((arguments[name].astype("float64") ** 2).sum(-1, keepdims=True) + 1e-6)
        found[name], right[name] = np.asarray(found[name]) * norms, right[name] * norms
    assert_same(found, right)


@pytest.mark.slow
def test_float16_kernels_lose_nothing_to_tensor_cores_that_truncate():
    arguments = inputs("delta_rule:token")
    arguments |= {name: arguments[name].astype("float16") for name in "qkv"}
    assert_close(interpreted(ours("delta_rule"), arguments), in_float64(definition, arguments), "float16")


@pytest.mark.parametrize("keywords", [{"backend": "reference"}, {"config": {"chunk": 1}}], ids=["reference", "steps"])
@pytest.mark.parametrize("model", ONE_OF_EACH)
def test_token_by_token(model, keywords):
    arguments, right = harsh_case(model)
    out, state = quick_jit(ours(model, segment_ids=SEGMENTS, **keywords))(arguments)
    assert_close((out, state), (right["out"], right["state"]))


@pytest.mark.parametrize(
    ("model", "keywords"),
    [
        pytest.param("delta_rule:channel", {"backend": "reference"}, id="reference"),
        *(pytest.param(model, {"config": {"chunk": 1}}, marks=slow, id=model) for model in ("rwkv4", "selective_scan")),
    ],
)
def test_gradients_token_by_token(model, keywords):
    arguments, right = harsh_case(model)
    assert_same(quick_jit(with_gradients(ours(model, segment_ids=SEGMENTS, **keywords)))(arguments), right)


@pytest.mark.parametrize("length", slow_except([63, 65, 100], 65))
def test_lengths_beside_the_edge_of_a_chunk(length):
    q, k, v = normal(*[(1, length, 2, 64)] * 3)
    decay, state = np.full((1, length, 2), -0.1, "float32"), np.zeros((1, 2, 64, 64), "float32")
    check(ours("linear_attention"), definition, {"q": q, "k": k, "v": v, "log_decay": decay, "initial_state": state})


@pytest.mark.parametrize(("model", "heads"), [("delta_rule:token", (6, 3, 2)), ("linear_attention:token", (2, 3, 6))])
def test_any_operand_may_have_fewer_heads(model, heads):
    """In the chunks that an accelerator uses."""
    arguments = inputs(model, 1, 130, heads=heads)
    actual = quick_jit(ours(model, config={"chunk": 64, "span": 1024}))(arguments)
    assert_close(actual, in_float64(definition, arguments))


def test_one_key_repeated():
    """The powers of the chunk's triangular matrix reach 10¹⁷ here, though its inverse is small."""
    arguments = inputs("delta_rule:none", 1, 64)
    arguments |= {"k": np.broadcast_to(arguments["k"][:, :1], arguments["k"].shape), "beta": np.ones((1, 64, 4), "f4")}
    assert_close(quick_jit(ours("delta_rule", config={"chunk": 64}))(arguments), in_float64(definition, arguments))


def test_rwkv4_with_keys_that_overflow_float32_and_a_state_of_zeros():
    arguments = inputs("rwkv4", 1, 600)
    arguments["k"] = arguments["k"] + np.float32([300, -300, 90, -90, 0, 0])
    arguments["k"][0, 5::7] = -np.inf
    arguments |= {"time_decay": np.full(6, -7, "float32"), "initial_state": 0 * arguments["initial_state"]}
    # float32 holds k + time_first to 1.5e-5 only, unless the second is 0.
    arguments["time_first"][:4] = 0
    assert_close(quick_jit(ours("rwkv4"))(arguments)[0], in_float64(definition, arguments)[0])


@pytest.mark.parametrize("model", slow_except(["delta_rule:token", "rwkv4", "rwkv6"], "delta_rule:token"))
def test_a_sequence_that_is_cut_and_resumed_equals_one_pass(model):
    arguments = inputs(model, length=12)

    def in_parts(arguments):
        outs, state = [], arguments["initial_state"]
        for part in (slice(0), slice(1), slice(1, 11), slice(11, 12)):
            out, state = ours(model)(on_tokens(lambda x, at=part: x[:, at], arguments) | {"initial_state": state})
            outs.append(out)
        return jnp.concatenate(outs, 1), state

    assert_close(quick_jit(in_parts)(arguments), in_float64(definition, arguments))


def test_packed_lengths_with_no_state_and_with_zeros():
    lengths = [4096, 1, 1, 3, 65]
    arguments, ids = inputs("delta_rule:token", 1, sum(lengths)), np.repeat(np.arange(5), lengths)[None]
    arguments["initial_state"] *= 0
    function = ours("delta_rule", segment_ids=ids)
    with_zeros, without = quick_jit(lambda x: (function(x), function(x | {"initial_state": None})))(arguments)
    assert_close(without, in_float64(functools.partial(definition, segment_ids=ids), arguments))
    for each, other in zip(with_zeros, without, strict=True):
        np.testing.assert_array_equal(each, other)


def pooled_inputs(model):
    arguments = inputs(model, 1, 45, states=6)
    is_used = (np.arange(45) >= 1) & (np.arange(45) < 42)
    poisoned = on_tokens(lambda x: np.where(is_used.reshape(-1, *[1] * (x.ndim - 2)), x, np.nan), arguments)
    return arguments, poisoned, is_used


def test_gradients_through_a_pool_whose_unused_tokens_are_nan():
    model = "delta_rule:token"
    arguments, poisoned, is_used = pooled_inputs(model)
    traced = quick_jit(lambda x, packing: with_gradients(ours(model, **packing, config={"chunk": 4, "span": 8}))(x))
    actual = traced(poisoned, {name: np.array(each) for name, each in POOLED.items()})
    assert_same(actual, in_float64(with_gradients(functools.partial(pooled_definition, **POOLED)), arguments))
    for name, array in actual.items():
        if array.shape[:2] == (1, 45):
            assert not np.asarray(array)[0, ~is_used].any(), name
    np.testing.assert_array_equal(np.asarray(actual["state"])[[1, 2, 4]], arguments["initial_state"][[1, 2, 4]])


@pytest.mark.parametrize(
    ("model", "backend"),
    [
        ("ssd", "reference"),
        ("ssd", "xla"),
        *(pytest.param(name, "xla", marks=slow) for name in ("rwkv4", "selective_scan")),
    ],
)
def test_other_models_on_a_pool(model, backend):
    arguments, poisoned, _ = pooled_inputs(model)
    right = in_float64(functools.partial(pooled_definition, **POOLED), arguments)
    assert_close(quick_jit(ours(model, **POOLED, backend=backend))(poisoned), right)


@slow
@pytest.mark.parametrize("chunk", [1, 16])
def test_the_kernels_on_a_pool(chunk):
    starts, slots = [1, 2, 2, 3, 21 if chunk > 1 else 5], [3, 0, -1, 0]
    arguments = inputs("linear_attention:token", 1, starts[-1] + 1, states=4, heads=(1, 1, 1))

    def serve(slots):
        return ours("linear_attention", q_starts=starts, state_indices=slots, config={"tokens": chunk})(arguments)

    right = in_float64(functools.partial(pooled_definition, q_starts=starts, state_indices=slots), arguments)
    assert_close(interpreted(serve, np.array(slots)), right)


@slow
@pytest.mark.parametrize(
    ("model", "is_packed", "names"),
    [
        ("linear_attention:none", False, {"prepare", "carry", "gradients", "steps_again", "steps_back_again"}),
        ("rwkv4", True, {"steps", "steps_back", "steps_back_again"}),
    ],
)
@pytest.mark.jax_only
def test_new_lengths_and_batches_compile_no_kernel(model, is_packed, names, triton_kernels, monkeypatch):
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    compiled = set()
    for count, length in (1, 70), (3, 131), (2, 1001):
        arguments = inputs(model, 1 if is_packed else count, length, states=count)
        packing = {"q_starts": [*range(count), length]} if is_packed else {}
        jax.eval_shape(with_gradients(ours(model, **packing)), arguments)
        assert triton_kernels.keys() == names
        compiled |= {triton_kernels.pop(name) for name in names}
    assert len(compiled) == len(names)


def test_one_compiled_call_serves_any_packing():
    arguments = inputs("linear_attention:none", 1, 24, states=5)
    function = ours("linear_attention", config={"chunk": 2, "span": 2})
    serve = quick_jit(lambda starts, slots: function(arguments | {"q_starts": starts, "state_indices": slots}))
    k, q = (np.repeat(arguments[name][0].astype("float64"), 2, 1) for name in "kq")
    written, rng = np.einsum("thd,the->thde", k, arguments["v"][0]), np.random.default_rng(0)
    packings = [[0, 1, 2, 3, 4], [0] * 5, [0, 0, 0, 0, 24], [0, 6, 12, 18, 24]]
    for starts in [*packings, *np.sort(rng.integers(0, 25, (40, 5)))]:
        slots = rng.permutation(6)[:4] - 1
        out, pool = np.zeros((1, 24, 4, 3)), arguments["initial_state"].astype("float64")
        for start, end, slot in zip(starts, starts[1:], slots, strict=False):
            states = written[start:end].cumsum(0) + (pool[slot] if slot >= 0 else 0)
            out[0, start:end] = 0.7 * np.einsum("thd,thde->the", q[start:end], states)
            if slot >= 0 and end > start:
                pool[slot] = states[-1]
        assert_close(serve(np.array(starts), slots), (out, pool))

    # A sequence's NaN stays in its own slot, and a slot that does not exist shows as NaN.
    arguments["initial_state"][0] = np.nan
    serve = quick_jit(lambda starts, slots: function(arguments | {"q_starts": starts, "state_indices": slots}))
    out, pool = serve(np.array([0, 6, 12, 18, 24]), np.array([0, -1, 9, 2]))
    assert np.isnan(out).any((0, 2, 3)).tolist() == ([True] * 6 + [False] * 6) * 2
    assert np.isfinite(np.asarray(pool)[1:]).all()


@pytest.mark.parametrize("q_starts", [None, [0, 1, 2, 3]])
@pytest.mark.jax_only
def test_decoding_updates_a_donated_pool_in_place(q_starts):
    arguments, slots = inputs("delta_rule:token", 1, 3, states=4000), [7, -1, 3999]
    right = in_float64(functools.partial(pooled_definition, q_starts=range(4), state_indices=slots), arguments)
    pool = jnp.array(arguments.pop("initial_state"))

    def step(pool, rest):
        return ours("delta_rule")(rest | {"initial_state": pool})

    rest = arguments | {"q_starts": q_starts and np.array(q_starts), "state_indices": np.array(slots)}
    compiled = quick_jit(step, donate_argnums=0).lower(pool, rest).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 10
    assert_close(compiled(pool, rest), right)


@pytest.mark.parametrize("dtype", slow_except(["bfloat16", "float16", "float64"], "bfloat16"))
def test_other_dtypes(dtype):
    arguments = inputs("delta_rule:token")
    arguments |= {name: arguments[name].astype(jnp.dtype(dtype)) for name in "qkv"}
    right = in_float64(definition, arguments)
    with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        out, state = quick_jit(ours("delta_rule"))(arguments)
    assert (out.dtype, state.dtype) == (jnp.dtype(dtype), "float64" if dtype == "float64" else "float32")
    assert_close((out, state), right, dtype)


@pytest.mark.parametrize("model", slow_except(["delta_rule", "selective_scan"], "selective_scan"))
def test_a_gradient_keeps_no_state_for_each_token(model):
    wide, narrow = (1, 4096, 1, 128), (1, 4096, 128)
    shapes = {"q": wide, "k": wide, "v": wide, "beta": wide[:3], "log_decay": wide}
    if model == "selective_scan":
        shapes = {"x": narrow, "dt": narrow, "A": (128, 128), "B": narrow, "C": narrow}
    types = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    compiled = quick_jit(jax.grad(lambda x: (ours(model)(x)[0] ** 2).sum())).lower(types).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 128 * 128 * 4 / 4


@pytest.mark.gpu
@pytest.mark.jax_only
def test_offsets_past_32_bits():
    @jax.jit
    def last_row(row):
        q = jnp.zeros((16, *row.shape), row.dtype).at[-1].set(row)
        return kf.delta_rule(q, q, q, jnp.ones(q.shape[:3]))[-1]

    row = jax.random.normal(jax.random.key(0), (17477, 64, 128), "bfloat16") / 16
    assert_close(
        last_row(row)[:, -2:], kf.delta_rule(*[row[:, -2:]] * 3, jnp.ones((17477, 2)), backend="xla"), "bfloat16"
    )


@slow
def test_the_example_learns_associative_recall():
    need("optax")
    history = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "associative_recall.py"))["train"]()
    assert history[0] < 0.3
    assert history[-20:] == [1] * 20
