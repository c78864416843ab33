"""The recurrences under JAX's transformations, their defaults, and their errors."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from recurrence_support import (
    assert_same,
    check,
    definition,
    in_float64,
    inputs,
    is_token,
    on_tokens,
    operation,
    ours,
    with_gradients,
)
from support import assert_close, need, quick_jit

import kernfold as kf

SMALL = {"chunk": 4, "span": 4}


def test_defaults_and_arguments_as_people_type_them():
    arguments = inputs("linear_attention:none", 1, 3)
    q, k, v = (arguments[name][0] for name in "qkv")
    typed = kf.linear_attention(q, np.asfortranarray(k), v.tolist(), log_decay=[0, -1, -2, -3], backend="XLA")
    assert isinstance(typed, jax.Array)
    clean = {name: arguments[name] for name in "qkv"}
    clean |= {"log_decay": -np.arange(4.0), "initial_state": 0 * arguments["initial_state"]}
    assert_close(typed, in_float64(definition, clean)[0][0])


def test_operands_without_a_batch_axis_or_with_one_of_1():
    arguments = inputs("linear_attention:token", length=3)
    arguments |= {"q": arguments["q"][0], "k": arguments["k"][:1], "initial_state": arguments["initial_state"][0]}

    def right(x):
        expanded = {"q": x["q"][None], "k": x["k"], "initial_state": x["initial_state"][None]}
        return definition(x | {name: jnp.concatenate([array] * 2) for name, array in expanded.items()})

    check(ours("linear_attention"), right, arguments)


@pytest.mark.parametrize("model", ["delta_rule:token", "rwkv4", "selective_scan", "ssd"])
def test_an_empty_batch(model):
    arguments = inputs(model, 0, 3)
    out, state = quick_jit(ours(model))(arguments)
    assert out.shape[:2] == (0, 3)
    assert state.shape == arguments["initial_state"].shape


@pytest.mark.slow
def test_vmap_scan_and_remat():
    arguments = inputs("linear_attention:token", length=16)
    shared = {name: arguments.pop(name) for name in ("scale", "q")}

    def row(own):
        def step(state, tokens):
            given = tokens | {"initial_state": state, "scale": shared["scale"]}
            return ours("linear_attention", config=SMALL)(given)[::-1]

        tokens = {
            name: array.reshape(2, 8, *array.shape[1:])
            for name, array in (own | {"q": shared["q"][0]}).items()
            if name != "initial_state"
        }
        state, out = jax.lax.scan(jax.checkpoint(step), own["initial_state"], tokens)
        return out.reshape(16, *out.shape[2:]), state

    check(jax.vmap(row), lambda x: definition(x | shared | {"q": shared["q"][[0, 0]]}), arguments)


@pytest.mark.slow
def test_forward_mode_over_reverse_mode():
    arguments = inputs("delta_rule:token", 1, 8)

    def curvature(function):
        gradient = jax.grad(lambda x: (function(x)[0] ** 2).sum())
        return lambda x: jax.jvp(gradient, (x,), (jax.tree.map(jnp.cos, x),))[1]

    actual = quick_jit(curvature(ours("delta_rule", config=SMALL)))(arguments)
    assert_same(actual, in_float64(curvature(definition), arguments))


@pytest.mark.parametrize(
    "mode", ["shard_map", *(pytest.param(m, marks=pytest.mark.slow) for m in ("Auto", "Explicit"))]
)
def test_batch_and_heads_split_between_devices(mode):
    model = "linear_attention:token" if mode == "Auto" else "delta_rule:token"
    arguments = inputs(model, length=8)
    kinds = (AxisType.Auto if mode == "Auto" else AxisType.Explicit,) * 2
    mesh = jax.make_mesh((2, 2), ("b", "h"), kinds, devices=jax.devices("cpu")[:4])
    specs = {name: P("b", None, "h") if is_token(name, array) else P() for name, array in arguments.items()}
    specs["initial_state"] = P("b", "h")
    function = ours(model, config=SMALL)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=(specs["v"], P("b", "h")))

    def loss(function):
        def with_results(x):
            out, state = function(x)
            return (out**2).sum() + (state**2).sum(), {"out": out, "state": state}

        def both(x):
            gradients, results = jax.grad(with_results, has_aux=True)(x)
            return gradients | results

        return both

    right = in_float64(loss(definition), arguments)
    with jax.set_mesh(mesh):
        placed = {name: jax.device_put(array, specs[name]) for name, array in arguments.items()}
        compiled = quick_jit(loss(function)).lower(placed).compile()
        actual = compiled(placed)
    assert_same(actual, right)
    assert actual["out"].sharding.is_equivalent_to(NamedSharding(mesh, specs["v"]), 4)
    assert not re.search("all-gather|all-to-all", compiled.as_text())


@pytest.mark.usefixtures("on_the_cpu")
def test_explain_shows_the_step_for_few_tokens_and_chunks_for_many():
    def kernel(length, **keywords):
        (found,) = kf.explain(ours("delta_rule", **keywords), inputs("delta_rule:token", length=length)).kernels
        return found

    assert (kernel(1).name, kernel(1).backend) == ("delta_rule", kf.Backend.XLA)
    assert kernel(7).config["chunk"] == 1
    assert kernel(8).config["chunk"] == 8
    assert kernel(1, backend="reference").backend == kf.Backend.REFERENCE


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("model", ["delta_rule:channel", "selective_scan"])
def test_no_product_takes_its_precision_from_the_program(model):
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(with_gradients(ours(model, config=SMALL))).lower(inputs(model, 1, 8)).as_text()
    products = re.findall("dot_general.*", text)
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


def test_segment_ids_that_differ_only_past_32_bits():
    ones = np.ones((4, 1, 1), "float32")
    out = kf.linear_attention(ones, ones, ones, segment_ids=np.array([0, 0, 1, 1]) << 32)
    assert out.ravel().tolist() == [1, 2, 1, 2]


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


POOL = {"initial_state": zeros(3, 4, 5, 3)}


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("delta_rule", {"initial_state": zeros(1, 4, 3, 5)}, "Expected (B, H, D, Dv) = (1, 4, 5, 3)"),
        ("delta_rule", POOL, "initial_state has shape (3, 4, 5, 3)"),
        ("delta_rule", {"log_decay": zeros(2)}, "Expected (H,) = (4,) or (B, T, H) = (1, 6, 4) or"),
        ("delta_rule", {"log_decay": zeros(1, 6, 4, 3)}, "log_decay has shape (1, 6, 4, 3)"),
        ("delta_rule", {"beta": zeros(1, 4, 6)}, "beta has shape (1, 4, 6)"),
        ("delta_rule", {"beta": None}, "beta is a NoneType"),
        ("delta_rule", {"k": zeros(1, 6, 3, 5)}, "Hk is 3, which does not divide H = 4"),
        ("delta_rule", {"k": zeros(1, 7, 2, 5)}, "k has shape (1, 7, 2, 5)"),
        ("delta_rule", {"k": zeros(1, 6, 2, 5, dtype="float16")}, "k has dtype float16"),
        ("delta_rule", {"scale": np.inf}, "Expected a finite number"),
        ("delta_rule", {"scale": 1e-50}, "float32 cannot hold"),
        ("delta_rule", {"scale": -1e50}, "float32 cannot hold"),
        ("delta_rule", {"q_starts": np.array([0, 2**32 + 6])}, "ascend within 0 to 6"),
        ("delta_rule", {"q_starts": [0, 6], "state_indices": np.array([2**32]), **POOL}, "slots from 0 to 2"),
        ("delta_rule", {"segment_ids": zeros(1, 6)}, "Expected integer or boolean"),
        ("delta_rule", {"segment_ids": [[0] * 5]}, "segment_ids has shape (1, 5)"),
        ("delta_rule", {"config": {"chunk": 48}, "backend": "xla"}, "config['chunk'] is 48"),
        ("delta_rule", {"q_starts": [0, 6], "segment_ids": [[0] * 6]}, "no segment_ids"),
        ("delta_rule", {"q_starts": [0, 6], "v": zeros(2, 6, 4, 3)}, "Expected B = 1"),
        ("delta_rule", {"q_starts": [0, 7]}, "ascend within 0 to 6"),
        ("delta_rule", {"q_starts": [0, 4, 3]}, "ascend within 0 to 6"),
        ("delta_rule", {"q_starts": [0, 3, 6]}, "1 states for 2 sequences"),
        ("delta_rule", {"q_starts": [0, 6], "state_indices": [0], "initial_state": None}, "needs a pool"),
        ("delta_rule", {"q_starts": [0, 6], "state_indices": [3], **POOL}, "slots from 0 to 2"),
        ("delta_rule", {"q_starts": [0, 6], "state_indices": [0, 1], **POOL}, "q_starts has 1 sequences"),
        ("delta_rule", {"q_starts": [0, 3, 6], "state_indices": [1, 1], **POOL}, "two sequences write one slot"),
        ("rwkv4", {"initial_state": zeros(1, 2, 6)}, "Expected (B, 3, C) = (1, 3, 6)"),
        ("rwkv6", {"u": zeros(5)}, "Expected (H, D) = (4, 5)"),
        ("rwkv7", {"a": zeros(1, 6, 4)}, "a has shape (1, 6, 4)"),
        ("selective_scan", {"A": zeros(5, 4)}, "A has shape (5, 4)"),
        ("selective_scan", {"C": zeros(1, 6, 5)}, "C has shape (1, 6, 5)"),
        ("ssd", {"B": zeros(1, 6, 3, 5), "C": zeros(1, 6, 3, 5)}, "G is 3, which does not divide H = 4"),
        ("ssd", {"initial_state": zeros(1, 4, 5, 3)}, "Expected (B, H, P, N) = (1, 4, 3, 5)"),
    ],
)
def test_bad_arguments(model, changes, message):
    with pytest.raises(kf.ValidationError, match=re.escape(message)):
        jax.eval_shape(lambda: operation(model)(**inputs(model, 1, 6) | changes))


def test_a_backend_that_has_no_recurrences_is_refused():
    with pytest.raises(kf.UnsupportedError, match="The llvm backend has no rwkv4"):
        kf.rwkv4(**inputs("rwkv4"), backend="llvm")


def test_frameworks_do_not_mix():
    need("torch")
    import torch

    with pytest.raises(kf.ValidationError, match="A is a NumPy array, but other arguments are PyTorch"):
        kf.ssd(**on_tokens(torch.tensor, inputs("ssd")))
