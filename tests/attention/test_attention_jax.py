"""Attention under JAX's transformations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import KEY, documents
from attention_support import KERNELS, PLAIN, assert_like_dense, dense, on, with_gradients
from jax.extend.core import jaxprs_in_params
from jax.sharding import PartitionSpec as P
from support import assert_close, exact, in_float64, normal, quick_jit

import kernfold as kf
from kernfold._attention.dispatch.primitive import AttentionStep

Q, K, V, TABLE, SINKS = normal((2, 70, 4, 8), (2, 60, 2, 8), (2, 60, 2, 5), (130, 4), (4,))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def learned(attention, q, k, v, table, sinks):
    def score(s, b, h, i, j):
        return s * (1 + 0.1 * table[j + b, h]) + table[i - j, h]

    return attention(q, k, v, causal=True, q_offset=-10, softcap=4.0, score=score, sinks=sinks, return_lse=True)


def attention_steps(jaxpr):
    for equation in jaxpr.eqns:
        if isinstance(equation.params.get("staged"), AttentionStep):
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from attention_steps(inner)


def assert_equal_in_float64(program, *arrays):
    with in_float64():
        arrays = [array.astype("float64") if array.dtype == "float32" else array for array in arrays]
        actual, right = (quick_jit(functools.partial(program, each))(*arrays) for each in (kf.attention, dense))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(actual)} == {"float64"}
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(right), "float64")


@pytest.mark.parametrize("name", ["mask", "bias", "score"])
def test_a_large_constant_is_hidden_from_constant_folding(name):
    q, table = jnp.zeros((256, 1, 8)), jnp.ones((256, 256), {"mask": "bool", "bias": "int32"}.get(name, "float32"))
    argument = (lambda s, b, h, i, j: s + table[i, j]) if name == "score" else table
    jaxpr = jax.make_jaxpr(lambda q: kf.attention(q, q, q, **{name: argument}))(q).jaxpr
    readers = (
        eqn for eqn in jaxpr.eqns if any(x is y for x in eqn.invars for y in jaxpr.constvars if y.aval.size > 256)
    )
    assert {eqn.primitive.name for eqn in readers} == {"optimization_barrier"}


@on("xla", "llvm", *KERNELS)
def test_vmap_with_shared_keys_and_tables(setup):
    q, k, v = normal((2, 3, 150, 2, 64), (2, 260, 1, 64), (3, 2, 260, 1, 64), dtype="bfloat16")
    lengths = np.array([[260, 10], [129, 200], [0, 64]], "int32")

    def program(attention, *arrays):
        def one(q, k, v, gains, lengths):
            return attention(q, k, v, score=lambda s, b, h, i, j: s * gains[b, j], causal=True, kv_lengths=lengths)

        return with_gradients(lambda *arrays: jax.vmap(one, (1, None, 0, None, 0))(*arrays, lengths), *arrays)

    assert_like_dense(setup, program, q, k, v, normal((2, 260)))


def biased(attention, q, k, v, bias, table, sinks):
    return attention(q, k, v, bias=bias, sinks=sinks, score=lambda s, b, h, i, j: s * table[i * j % 7, b])


SHAPES = dict(q=(2, 5, 2, 3), k=(2, 6, 1, 3), v=(2, 6, 1, 4), bias=(1, 2, 5, 6), table=(7, 2), sinks=(2,))


@on("xla")
@pytest.mark.parametrize("mapped", [slow("q"), "k v", slow("bias"), "table sinks"])
def test_vmap_of_gradients_and_gradients_of_vmap(setup, mapped):
    axes = tuple(0 if name in mapped.split() else None for name in SHAPES)
    arrays = normal(*((3,) * (axis == 0) + shape for axis, shape in zip(axes, SHAPES.values(), strict=True)))

    def program(attention, *arrays):
        call = functools.partial(biased, attention)
        return jax.vmap(functools.partial(with_gradients, call), axes)(*arrays), with_gradients(
            jax.vmap(call, axes), *arrays
        )

    assert_equal_in_float64(program, *arrays)


def test_vmap_of_any_subset_expands_no_bias():
    shapes = {name: SHAPES[name] for name in ("q", "k", "v", "bias")}
    for axes in itertools.islice(itertools.product((0, None), repeat=4), 15):
        arrays = [
            np.zeros((3,) * (axis == 0) + shape, "float32") for axis, shape in zip(axes, shapes.values(), strict=True)
        ]
        call = jax.vmap(lambda q, k, v, bias: kf.attention(q, k, v, bias=bias), axes)
        forward, backward = attention_steps(jax.make_jaxpr(functools.partial(with_gradients, call))(*arrays).jaxpr)
        assert forward.outvars[0].aval.shape == (3, 2, 5, 2, 4)
        assert {forward.invars[3].aval.size, backward.outvars[3].aval.size} == {arrays[3].size}


@on("xla")
def test_vmap_over_keys_of_dropout_and_layouts(setup):
    keys, ids = np.stack([KEY, KEY + 1]), np.stack([documents([30, 40], [70, 0]), documents([1, 69], [64, 6])])

    def call(key, ids):
        return kf.attention(Q, Q, Q, dropout=0.5, key=key, segment_ids=ids)

    mapped, looped = quick_jit(lambda *a: (jax.vmap(call)(*a), jax.lax.map(lambda each: call(*each), a)))(keys, ids)
    assert_close(mapped, looped)


def layers(attention, x, weights, policy=None):
    def layer(x, weight):
        return x + attention(x * weight, x, x, causal=True), None

    return jax.lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0]


SAVE = jax.checkpoint_policies.save_only_these_names("context")


@on("xla", "llvm", *KERNELS)
def test_scan_and_remat(setup):
    def program(attention, *arrays):
        named = functools.partial(attention, residual_name="context") if attention is kf.attention else attention
        return with_gradients(functools.partial(layers, named, policy=SAVE), *arrays)

    assert_like_dense(setup, program, *normal((1, 200, 2, 64), (2, 2, 64), dtype="bfloat16"))


@pytest.mark.slow
@on(*KERNELS)
def test_a_scan_that_slices_the_operands_and_stacks_their_gradients(setup):
    """XLA would fuse the slices into a kernel's call, and forget that its counters and sums start as zeros."""

    def program(attention, *arrays):
        def layers(*arrays):
            return jax.lax.map(lambda each: attention(*each[:3], bias=each[3], causal=True), arrays)

        return with_gradients(layers, *arrays)

    assert_like_dense(setup, program, *normal(*[(2, 1, 128, 2, 64)] * 3, dtype="bfloat16"), normal((2, 1, 2, 128, 128)))


@pytest.mark.parametrize(("name", "forward_passes"), [("context", 1), ("other", 2), (None, 2)])
def test_a_named_residual_saves_the_second_forward_pass(name, forward_passes):
    call = functools.partial(layers, functools.partial(kf.attention, residual_name=name), policy=SAVE)
    jaxpr = jax.make_jaxpr(functools.partial(with_gradients, call))(Q, np.ones(3, "float32")).jaxpr
    kinds = [equation.params["staged"].step.kind for equation in attention_steps(jaxpr)]
    assert kinds == ["forward"] * forward_passes + ["backward"]


@on(*KERNELS)
def test_shard_map_round_a_kernel(setup):
    def program(attention, *arrays):
        call = functools.partial(attention, causal=True)
        if attention is kf.attention:
            mesh = jax.sharding.Mesh(jax.devices(setup.platform)[:1], "x")
            call = jax.shard_map(call, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        return with_gradients(call, *arrays)

    assert_like_dense(setup, program, *normal(*[(2, 200, 2, 64)] * 3, dtype="bfloat16"))


def change(function, *arrays):
    tangents = [normal(array.shape, seed=2 + at).astype(array.dtype) for at, array in enumerate(arrays)]
    return jax.jvp(function, arrays, tuple(tangents))[1]


def gradients(function, *arrays):
    return with_gradients(function, *arrays)[1]


@on("xla")
@pytest.mark.parametrize(
    "modes",
    [(change,), (gradients, change), slow((change, gradients)), (gradients, gradients), slow((change, change))],
    ids=lambda modes: " then ".join(mode.__name__ for mode in modes),
)
def test_forward_mode_and_second_derivatives(setup, modes):
    def program(attention, *arrays):
        function = functools.partial(learned, attention)
        for mode in modes:
            function = functools.partial(mode, function)
        return function(*arrays)

    assert_equal_in_float64(program, Q, K, V, TABLE, SINKS)


@on(*PLAIN)
def test_a_hessian_with_empty_rows(setup):
    def program(attention, q, k):
        return jax.hessian(lambda q: (attention(q, k, k, causal=True) ** 2).sum())(q)

    assert_equal_in_float64(program, *normal((1, 4, 1, 2), (1, 2, 1, 2)))


@on("xla")
def test_float32_stays_float32_under_x64(setup):
    def program(attention, *arrays):
        def call(q, k, v, table):
            score = lambda s, b, h, i, j: s * jnp.cos(0.01 * i * j) + table[i - j, h]  # noqa: E731
            lengths = np.array([60, 9])
            return attention(q, k, v, score=score, kv_lengths=lengths, q_offset=-10, window=(50, 3), return_lse=True)

        return with_gradients(call, *arrays)

    with in_float64():
        actual = jax.tree.leaves(quick_jit(functools.partial(program, kf.attention))(Q, K, V, TABLE))
    assert {leaf.dtype.name for leaf in actual} == {"float32"}
    assert_close(actual, jax.tree.leaves(exact(quick_jit(functools.partial(program, dense)), Q, K, V, TABLE)))


@on("xla")
def test_memory_is_linear_in_both_directions(setup):
    def scratch_bytes(length):
        def call(q, table, ids):
            return kf.attention(q, q, q, score=lambda s, b, h, i, j: s + table[i - j], segment_ids=ids, config=config)

        config, q = {"rows": 256, "columns": 256}, jax.ShapeDtypeStruct((1, length, 2, 32), "float32")
        vectors = (jax.ShapeDtypeStruct((length,), dtype) for dtype in ("float32", "int32"))
        gradient = quick_jit(jax.grad(lambda *arrays: call(*arrays).sum(), (0, 1)))
        return gradient.lower(q, *vectors).compile().memory_analysis().temp_size_in_bytes

    # One byte for each pair would be 256 times q.
    assert scratch_bytes(2**16) < 16 * (2**16 * 2 * 32 * 4)


def test_eager_calls_with_new_data_compile_nothing(caplog):
    def call(lengths, offset):
        ids = jnp.asarray(documents(lengths)[0])
        return kf.attention(Q[0], Q[0], Q[0], q_offset=offset, mask=lambda b, h, i, j: ids[i - 2] == ids[j])

    call([30, 40], 1)
    with jax.log_compiles():
        out = call([5, 60, 5], 2)
    assert not [record for record in caplog.records if "ompil" in record.message]
    assert_close(out, exact(quick_jit(lambda q: dense(q, q, q, segment_ids=documents([5, 60, 5]))[0]), Q[:1]))
