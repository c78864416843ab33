"""Attention on sharded arrays and inside shard_map, on several CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import KEY
from attention_support import dense, dropout_pattern, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_support import collectives, mesh_of
from support import assert_close, exact, normal, quick_jit

import kernfold as kf

LENGTHS = np.array([12, 7], "int32")
# The key heads, and the specs of q and of k and v, on a mesh of 2 by 3.
SPLITS = {
    "batch and heads": (3, P("a", None, "b"), P("a", None, "b")),
    "one key head": (1, P("a", None, "b"), P("a")),
    "sequences, and heads that cut a group": (2, P(None, "a", "b"), P(None, "a")),
}


def make_mesh(kind):
    return mesh_of(kind, a=2, b=3)


def operands(key_heads):
    return normal((2, 12, 6, 4), (2, 12, key_heads, 4), (2, 12, key_heads, 5), (1, 1, 12, 12), (2, 6), (6,))


def learned(attention, q, k, v, bias, gains, sinks):
    def score(s, b, h, i, j):
        return s * gains[b, h] + 0.1 * h * (i - j)

    return attention(q, k, v, causal=True, bias=bias, score=score, sinks=sinks, kv_lengths=LENGTHS, return_lse=True)


@functools.cache
def expected(key_heads):
    call = functools.partial(learned, functools.partial(dense, weights=dropout_pattern(KEY, 0.5, (2, 6, 12, 12)) * 2))
    return exact(quick_jit(functools.partial(with_gradients, call)), *operands(key_heads))


@pytest.mark.parametrize(
    ("kind", "split"),
    # The last split has every kind of index, so it runs on both kinds of mesh.
    [
        *((AxisType.Auto, split) for split in list(SPLITS)[::2]),
        *((AxisType.Explicit, split) for split in list(SPLITS)[1:]),
    ],
)
def test_sharded_arrays_keep_their_global_indices(kind, split):
    mesh, (key_heads, of_q, of_k) = make_mesh(kind), SPLITS[split]
    specs = of_q, of_k, of_k, P(), P(), P()
    arrays = jax.device_put(operands(key_heads), [NamedSharding(mesh, spec) for spec in specs])
    call = functools.partial(learned, functools.partial(kf.attention, dropout=0.5, key=KEY))
    with jax.set_mesh(mesh):
        results = quick_jit(functools.partial(with_gradients, call))(*arrays)
    assert_close(results, expected(key_heads))
    assert results[0][0].sharding.is_equivalent_to(arrays[0].sharding, 4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_batch_and_head_sharding_need_no_collective(kind):
    mesh = make_mesh(kind)
    q, k, v = jax.device_put(operands(3)[:3], NamedSharding(mesh, P("a", None, "b")))
    ids, lengths = jax.device_put((np.arange(24).reshape(2, 12) // 5, LENGTHS), NamedSharding(mesh, P("a")))

    def program(q, k, v, ids, lengths):
        def call(q, k, v):
            alibi = lambda s, b, h, i, j: s + jnp.exp2(-1.0 - h) * (j - i)  # noqa: E731
            return kf.attention(q, k, v, causal=True, score=alibi, segment_ids=ids, kv_lengths=lengths)

        out, pull = jax.vjp(call, q, k, v)
        return out, pull(out)

    assert not collectives(quick_jit(program).lower(q, k, v, ids, lengths).compile())


# The mesh, the specs of q and of k and v, and the collectives of a forward pass.
MOVES = {
    "queries": ({"a": 2}, P(None, "a"), P(), set()),
    "keys": ({"a": 3}, P(), P(None, "a"), {"all-reduce"}),
    "both": ({"a": 8}, P(None, "a"), P(None, "a"), {"collective-permute"}),
    "more devices than key heads": ({"a": 4}, P(None, None, "a"), P(), set()),
}


@pytest.mark.parametrize(
    ("kind", "split"),
    [
        *((AxisType.Auto, split) for split in MOVES),
        *(pytest.param(AxisType.Explicit, split, marks=pytest.mark.slow) for split in ("queries", "keys", "both")),
    ],
)
def test_nothing_that_is_split_is_gathered(kind, split):
    sizes, of_q, of_k, moves = MOVES[split]
    mesh, arrays = mesh_of(kind, **sizes), normal((1, 24, 4, 4), *[(1, 24, 2, 4)] * 2)
    ids = (np.arange(24)[None] // 10,) * 2
    specs = [of_q, of_k, of_k], (P(*of_q[:2]), P(*of_k[:2]))
    placed = jax.device_put((arrays, ids), jax.tree.map(functools.partial(NamedSharding, mesh), specs))

    def forward(attention, arrays, ids):
        return attention(*arrays, causal=True, segment_ids=ids)

    def both_ways(attention, arrays, ids):
        out, pull = jax.vjp(lambda arrays: forward(attention, arrays, ids), arrays)
        return out, *pull(out)[0]

    assert collectives(quick_jit(functools.partial(forward, kf.attention)).lower(*placed).compile()) == moves
    compiled = quick_jit(functools.partial(both_ways, kf.attention)).lower(*placed).compile()
    assert collectives(compiled) <= moves | {"all-reduce"}
    results = compiled(*placed)
    assert_close(results, exact(quick_jit(lambda *arrays: both_ways(dense, arrays, ids)), *arrays))
    for result, spec in zip(results, (of_q, *specs[0]), strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)


@pytest.mark.slow
@jax.enable_x64(True)
def test_second_derivatives_with_keys_split_further_than_queries():
    def second(attention, *arrays):
        def gradients(*arrays):
            return with_gradients(lambda q, k, v, sinks: attention(q, k, v, sinks=sinks), *arrays)[1]

        return with_gradients(gradients, *arrays)

    mesh, arrays = make_mesh(AxisType.Auto), normal(*[(1, 12, 4, 4)] * 3, (4,), dtype="float64")
    specs = P(None, "a"), P(None, ("b", "a")), P(None, ("b", "a")), P()
    placed = jax.device_put(arrays, [NamedSharding(mesh, spec) for spec in specs])
    right = exact(quick_jit(functools.partial(second, dense)), *arrays)
    assert_close(quick_jit(functools.partial(second, kf.attention))(*placed), right, "float64")


def test_shard_map_sums_the_gradients_of_what_is_replicated():
    def call(attention, q, k, v, bias, gains, sinks):
        return attention(
            q, k, v, bias=bias, sinks=sinks, score=lambda s, b, h, i, j: s * gains[i % 2, j % 6] + gains[0, i * j % 6]
        )

    mapped = jax.shard_map(
        functools.partial(call, kf.attention),
        mesh=make_mesh(AxisType.Auto),
        in_specs=(P("a", None, "b"), P("a"), P("a"), P(), P(), P("b")),
        out_specs=P("a", None, "b"),
    )
    right = exact(quick_jit(functools.partial(with_gradients, functools.partial(call, dense))), *operands(1))
    assert_close(quick_jit(functools.partial(with_gradients, mapped))(*operands(1)), right)


def test_shard_map_with_closed_over_values_that_vary():
    q, k, v = operands(1)[:3]
    ids = np.arange(24).reshape(2, 12) // 5

    def local(q, k, v, ids):
        start = jax.lax.axis_index("b") * 4

        def mask(b, h, i, j):
            return (ids[b, i] == ids[b, j]) | (i + j == start + 3)

        return kf.attention(q, k, v, causal=True, q_offset=start, mask=mask, score=lambda s, b, h, i, j: s * ids[b, j])

    def whole(q, k, v):
        def mask(b, h, i, j):
            return (jnp.asarray(ids)[b, i] == jnp.asarray(ids)[b, j]) | (i + j == i // 4 * 4 + 3)

        return dense(q, k, v, causal=True, mask=mask, score=lambda s, b, h, i, j: s * jnp.asarray(ids)[b, j])

    specs = P("a", "b"), P("a"), P("a"), P("a")
    mapped = jax.shard_map(local, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=specs[0])
    actual = quick_jit(functools.partial(with_gradients, lambda *arrays: mapped(*arrays, ids)))(q, k, v)
    assert_close(actual, exact(quick_jit(functools.partial(with_gradients, whole)), q, k, v))


def test_shard_map_with_a_score_that_only_xla_takes():
    q, k, v = operands(1)[:3]

    def layer(attention, q, k, v, shared, own):
        def score(s, b, h, i, j):
            return jax.lax.cond(i > j, lambda: s * shared * own, lambda: jax.nn.softplus(s * own))

        return attention(q, k, v, score=score)

    def local(q, k, v, shared):
        return layer(kf.attention, q, k, v, shared, shared + jax.lax.axis_index("a"))

    def whole(q, k, v, shared):
        return jnp.concatenate([layer(dense, q[b, None], k[b, None], v[b, None], shared, shared + b) for b in (0, 1)])

    mapped = jax.shard_map(local, mesh=make_mesh(AxisType.Auto), in_specs=(*[P("a")] * 3, P()), out_specs=P("a"))
    arrays = q, k, v, np.array(0.5, "float32")
    actual = quick_jit(functools.partial(with_gradients, mapped))(*arrays)
    assert_close(actual, exact(quick_jit(functools.partial(with_gradients, whole)), *arrays))


def test_functions_may_index_arrays_that_an_explicit_mesh_splits():
    def layer(attention, q, k, v, gain):
        def score(s, b, h, i, j):
            return jax.lax.cond(i > j, lambda x: x, jnp.sin, s * gain[b, j])

        return attention(q, k, v, score=score, mask=lambda b, h, i, j: gain[b, i] <= gain[b, j])

    arrays, mesh = (*operands(1)[:3], *normal((2, 12), (1,))[:1]), make_mesh(AxisType.Explicit)
    right = exact(quick_jit(functools.partial(with_gradients, functools.partial(layer, dense))), *arrays)
    with jax.set_mesh(mesh):
        ours = quick_jit(functools.partial(with_gradients, functools.partial(layer, kf.attention)))
        assert_close(ours(*jax.device_put(arrays, NamedSharding(mesh, P("a")))), right)
