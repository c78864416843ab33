"""ring_attention, on several CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import KEY, coin, documents, integers
from attention_support import dense, dropout_pattern, on, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_support import collectives, mesh_of, on_ring
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf
from kernfold._attention.backends.llvm.dense import Llvm

slow = pytest.mark.slow
TOKENS = P(None, "ring")
# Tiles that overhang a block, and that straddle the chunks of the zigzag order.
SMALL_TILES = {"backend": "xla", "config": {"rows": 3, "columns": 5}}


def check(attention, layer, *arrays, transform=with_gradients, definition=dense, **options):
    right = exact(quick_jit(functools.partial(transform, functools.partial(layer, definition))), *arrays)
    with kf.options(**options):
        results = quick_jit(functools.partial(transform, functools.partial(layer, attention)))(*arrays)
    assert_close(results, right, arrays[0].dtype.name, slack=2)


def plainly(attention, q, k, v):
    return attention(q, k, v)


def causally(attention, q, k, v):
    return attention(q, k, v, causal=True, return_lse=True)


def learned(attention, q, k, v, bias, table, sinks):
    """Reads tables by i, by j, by i - j, and by both."""

    def score(s, b, h, i, j):
        return s * table[h, j] + table[0, i] * table[1, abs(i - j)] + bias[0, 1, i, j]

    ids = documents([7, 17], [12, 12]), documents([20, 16], [9, 27])
    lengths = {"q_lengths": integers(20, 24), "kv_lengths": integers(33, 15)}
    return attention(
        q,
        k,
        v,
        causal=True,
        q_offset=integers(13, -9),
        softcap=3,
        bias=bias,
        score=score,
        segment_ids=ids,
        sinks=sinks,
        return_lse=True,
        **lengths,
    )


def operands():
    return normal((2, 24, 4, 4), (2, 36, 2, 4), (2, 36, 2, 5), (1, 4, 24, 36), (4, 36), (4,))


def test_two_devices_with_no_mask():
    check(on_ring(mesh_of(ring=2)), plainly, *normal(*[(1, 256, 1, 64)] * 3))


def test_eight_devices_with_a_causal_mask():
    check(on_ring(mesh_of(ring=8), "zigzag"), causally, *normal(*[(1, 32, 2, 4)] * 3))


@pytest.mark.slow
def test_three_devices_with_learned_arrays():
    check(on_ring(mesh_of(ring=3), "zigzag"), learned, *operands(), **SMALL_TILES)


@slow
def test_the_reference_backend_in_bfloat16():
    def layer(attention, q, k, v, sinks):
        return attention(q, k, v, causal=True, sinks=sinks)

    arrays = normal(*[(1, 8, 4, 4)] * 3, (4,), dtype=jnp.bfloat16)
    check(on_ring(mesh_of(ring=2)), layer, *arrays, backend="reference")


def test_dropout_a_window_and_an_array_mask_have_global_positions():
    offsets, kept = integers(3, 9), coin(2, 1, 24, 36, chance=0.8)
    weights = 2 * dropout_pattern(KEY, 0.5, (2, 4, 24, 36), q_offset=offsets)
    ring = functools.partial(on_ring(mesh_of(a=2, b=3), "zigzag", ("b", "a")), dropout=0.5, key=KEY)

    def layer(attention, q, k, v):
        return attention(q, k, v, window=(5, 2), q_offset=offsets, mask=kept, scale=0.3)

    check(ring, layer, *operands()[:3], definition=functools.partial(dense, weights=weights), **SMALL_TILES)


def test_padding_may_hold_nan_and_empty_rows_give_zero():
    q, k, v = normal(*[(2, 8, 1, 4)] * 3)
    arguments = {"q_lengths": integers(5, 8), "kv_lengths": integers(3, 0), "return_lse": True}
    right = exact(quick_jit(functools.partial(with_gradients, functools.partial(dense, **arguments))), q, k, v)
    q[0, 5:] = k[0, 3:] = v[0, 3:] = k[1] = v[1] = np.nan
    ring = functools.partial(on_ring(mesh_of(ring=2), "zigzag"), **arguments)
    assert_close(quick_jit(functools.partial(with_gradients, ring))(q, k, v), right)


@slow
def test_a_score_that_only_xla_takes_under_vmap_and_remat():
    def layer(attention, q, k, v, gains):
        def score(s, b, h, i, j):
            return jax.lax.cond(i > j, lambda: s * gains[h, j], lambda: jnp.sin(s))

        return attention(q, k, v, score=score)

    def transform(function, *arrays):
        return with_gradients(jax.vmap(jax.checkpoint(function), (0, None, None, 0)), *arrays)

    arrays = normal((2, 1, 4, 2, 4), (1, 8, 2, 4), (1, 8, 2, 4), (2, 2, 8))
    check(on_ring(mesh_of(ring=2)), layer, *arrays, transform=transform)


@slow
def test_forward_mode_over_reverse_mode():
    def transform(function, *arrays):
        return jax.jvp(functools.partial(with_gradients, function), arrays, tuple(map(jnp.cos, arrays)))

    check(on_ring(mesh_of(ring=3), check_vma=False), causally, *normal(*[(1, 6, 1, 4)] * 3), transform=transform)


@slow
@on("triton-interpreted")
def test_a_gpu_kernel_computes_the_blocks(setup):
    check(on_ring(mesh_of(ring=2), "zigzag"), causally, *normal(*[(1, 48, 1, 16)] * 3))


def local_call(mesh, **arguments):
    local = functools.partial(kf.ring_attention, **{"axis_name": "ring"} | arguments)
    return jax.shard_map(local, mesh=mesh, in_specs=TOKENS, out_specs=TOKENS, axis_names={"ring"})


@slow
def test_an_explicit_axis_splits_the_heads_of_a_ring():
    mesh, arrays = mesh_of(AxisType.Explicit, ring=2, heads=2), normal(*[(1, 8, 2, 4)] * 3)
    right = exact(quick_jit(functools.partial(with_gradients, functools.partial(dense, causal=True))), *arrays)
    with jax.set_mesh(mesh):
        function = quick_jit(functools.partial(with_gradients, local_call(mesh, causal=True)))
        assert_close(function(*jax.device_put(arrays, P(None, "ring", "heads"))), right)


@pytest.mark.parametrize(("order", "visits"), [("contiguous", [1, 2, 3]), ("zigzag", [3, 3, 3])])
def test_blocks_that_the_mask_empties_are_skipped(order, visits, monkeypatch):
    ranks, forward = [], Llvm.forward

    def counted(*arguments):
        jax.debug.callback(lambda rank: ranks.append(int(rank)), jax.lax.axis_index("ring"))
        return forward(*arguments)

    monkeypatch.setattr(Llvm, "forward", counted)
    quick_jit(local_call(mesh_of(ring=3), causal=True, order=order))(*normal(*[(1, 12, 1, 2)] * 3)).block_until_ready()
    jax.effects_barrier()
    assert np.bincount(ranks).tolist() == visits


def test_no_device_holds_a_whole_sequence():
    mesh, tokens = mesh_of(ring=8), 8 * 1009
    operand = jax.ShapeDtypeStruct((1, tokens, 1, 4), "float32", sharding=NamedSharding(mesh, TOKENS))

    def program(q, k, v):
        out, pull = jax.vjp(local_call(mesh, causal=True, kv_lengths=integers(5000), dropout=0.1, key=KEY), q, k, v)
        return pull(out)

    compiled = quick_jit(program).lower(operand, operand, operand).compile()
    assert collectives(compiled) == {"collective-permute"}
    assert not [shape for shape in ("[{},", ",{},", ",{}]", "[{}]") if shape.format(tokens) in compiled.as_text()]


def test_one_device_outside_jit():
    arrays = normal(*[(1, 4, 1, 2)] * 3)
    assert_close(local_call(mesh_of(ring=1), order="zigzag")(*arrays), exact(quick_jit(dense), *arrays))


@slow
def test_the_hopper_kernels_lower_on_a_ring():
    need("pallas")
    mesh = mesh_of(ring=8)
    operand = jax.ShapeDtypeStruct((1, 8192, 4, 128), "bfloat16", sharding=NamedSharding(mesh, TOKENS))
    call = local_call(mesh, causal=True, order="zigzag", backend="pallas")
    gradients = jax.jit(jax.grad(lambda *arrays: call(*arrays).sum(dtype="float32"), (0, 1, 2)))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = jax.export.export(gradients, platforms=["cuda"], disabled_checks=unchecked)(*[operand] * 3)
    assert "mosaic_gpu" in exported.mlir_module()


@pytest.mark.usefixtures("on_the_cpu")
def test_explain_shows_a_block():
    (kernel,) = kf.explain(local_call(mesh_of(ring=2), causal=True), *normal(*[(1, 8, 1, 2)] * 3)).kernels
    assert (kernel.name, kernel.backend, kernel.rows) == ("ring_attention forward", kf.Backend.LLVM, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"order": "zigzag"}, "multiple of 4"),
        ({"order": "striped"}, "'contiguous' or 'zigzag'"),
        ({"axis_name": "other"}, "axes mapped here"),
        ({"is_causal": True}, "no argument 'is_causal'"),
        ({"bias": np.zeros((3, 3))}, "the whole S"),
        ({"segment_ids": np.zeros((1, 6), "int32")}, "T = 3"),
        ({"kv_lengths": [7]}, "from 0 to 6"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(kf.ValidationError, match=message):
        jax.eval_shape(local_call(mesh_of(ring=2), **arguments), *normal(*[(1, 6, 1, 2)] * 3))


def test_an_axis_of_vmap_is_refused():
    with pytest.raises(kf.ValidationError, match=r"inside jax\.shard_map"):
        jax.vmap(functools.partial(kf.ring_attention, axis_name="ring"), axis_name="ring")(*normal(*[(2, 2, 1, 2)] * 3))


def test_blocks_that_a_rank_skips_leave_its_result_as_it_is():
    """The first rank sees only its own keys, however many devices follow."""
    arrays = normal(*[(1, 24, 4, 4)] * 3)
    firsts = []
    for devices in 2, 8:
        ring = functools.partial(on_ring(mesh_of(ring=devices)), causal=True)
        firsts.append(np.asarray(jax.jit(ring)(*(each[:, : 3 * devices] for each in arrays)))[:, :3])
    np.testing.assert_array_equal(*firsts)
