"""Selected, native sparse, indexed and latent attention, and `mean_pool`, against their definitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sparse_support import NATIVE, best, dense, listed, native_sparse, visible
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf

on_backends = pytest.mark.parametrize("backend", ["xla", "reference"])
mostly_on_xla = pytest.mark.parametrize("backend", ["xla", pytest.param("reference", marks=pytest.mark.slow)])


def small(backend, **sizes):
    return {"backend": backend, "config": {"rows": 4, **sizes} if backend == "xla" else None}


def with_gradients(function):
    """Its results, and the gradients of a fixed mixture of them."""

    def both(*arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(jax.tree.map(lambda each: jnp.asarray(normal(each.shape, seed=5), each.dtype), results))

    return quick_jit(both)


def selection(items=2, queries=11, keys=14):
    """Blocks of 4. The first query of each item has none, and key head 1 never lists block 0."""
    rng = np.random.default_rng(0)
    blocks = rng.permuted(np.broadcast_to([-1, -1, 0, 1, 2, 3], (items, queries, 2, 6)), axis=-1)[..., :3]
    blocks[:, 0] = -1
    blocks[:, :, 1][blocks[:, :, 1] == 0] = -1
    return *normal((items, queries, 6, 8), (items, keys, 2, 8), (items, keys, 2, 5)), blocks.astype("int32")


@pytest.mark.parametrize(("backend", "causal"), [("xla", True), ("reference", False)])
def test_selected_attention_and_its_gradients(backend, causal):
    q, k, v, blocks = selection()
    keep, scale = listed(blocks, 4, 14) & (visible(11, 14) | (not causal)), np.float32(0.4)
    expected = exact(with_gradients(lambda q, k, v, scale: dense(q, k, v, keep, scale)[:2]), q, k, v, scale)
    q[:, 0] = k[:, :4, 1] = v[:, :4, 1] = np.nan
    call = functools.partial(kf.selected_attention, block_size=4, causal=causal, return_lse=True, **small(backend))
    actual = with_gradients(lambda q, k, v, scale: call(q, k, v, blocks, scale=scale))(q, k, v, scale)
    assert_close(actual, expected)
    assert not np.asarray(actual[0][0])[:, 0].any() and not np.asarray(actual[1][1])[:, :4, 1].any()


@pytest.mark.slow
@pytest.mark.jax_only
def test_forward_mode_and_second_derivatives():
    q, k, v, blocks = selection()
    keep = listed(blocks, 4, 14) & visible(11, 14)

    def curvature(attend):
        return quick_jit(lambda q, k, v: jax.jvp(jax.grad(lambda k: (attend(q, k, v) ** 2).sum()), (k,), (k,)))

    ours = functools.partial(kf.selected_attention, blocks=blocks, block_size=4, **small("xla"))
    assert_close(curvature(ours)(q, k, v), exact(curvature(lambda *qkv: dense(*qkv, keep)[0]), q, k, v))


def test_a_key_that_every_query_reads_gets_its_gradient_in_full_precision():
    q, v = np.zeros((1000, 1, 2), jnp.bfloat16), np.ones((1, 1, 2), jnp.bfloat16)
    call = functools.partial(kf.selected_attention, blocks=np.zeros((1000, 1, 1), int), block_size=64, **small("xla"))
    gradient = quick_jit(jax.grad(lambda v: call(q, 0 * v, v, causal=False).astype("float32").sum()))(v)
    assert gradient.dtype == "bfloat16" and gradient.tolist() == [[[1000, 1000]]]


@mostly_on_xla
@pytest.mark.parametrize("spare", [1, 32])
def test_traced_blocks_past_the_last_give_nan_and_repeats_are_padding(backend, spare):
    q, k, v, blocks = selection(queries=17)
    expected = dense(q.astype("float64"), k, v, listed(blocks, 4, 14) & visible(17, 14), xp=np)[0]
    blocks = np.pad(np.concatenate([blocks, blocks], -1), [(0, 0)] * 3 + [(0, spare)], constant_values=-2)
    blocks[0, [0, 5, 9], 1, -1] = 4, 4, 2**31 - 1
    expected[0, [0, 5, 9], 3:] = np.nan
    function = quick_jit(jax.vmap(functools.partial(kf.selected_attention, block_size=4, backend=backend)))
    assert_close(function(q, k, v, blocks), expected)


@pytest.mark.parametrize(("queries", "keys", "count"), [(0, 5, 1), (3, 0, 1), (3, 5, 0)])
def test_nothing_to_select(queries, keys, count):
    q, k = np.ones((queries, 2, 4), "float32"), np.ones((keys, 1, 4), "float32")
    out, lse = kf.selected_attention(q, k, k, np.full((queries, 1, count), -1), block_size=2, return_lse=True)
    assert_close((out, lse), (0 * q, np.full((queries, 2), -np.inf)))


def test_a_few_queries_copy_none_of_the_keys():
    q, k = (jax.ShapeDtypeStruct((2, tokens, 2, 128), "bfloat16") for tokens in (8, 2**22))
    function = quick_jit(functools.partial(kf.selected_attention, block_size=64, **small("xla")))
    program = function.lower(q, k, k, jax.ShapeDtypeStruct((2, 8, 2, 16), "int32")).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**26


@pytest.mark.parametrize(
    ("backend", "causal"),
    [("xla", True), ("reference", True), pytest.param("xla", False, marks=pytest.mark.slow)],
)
def test_indexed_attention(backend, causal):
    q, k, v, _ = selection()
    # Whole numbers, so that there are exact ties, and zeros of both signs.
    index = [np.round(each) for each in normal((2, 11, 2, 3), (2, 14, 3), (2, 11, 2), seed=1)]
    scores = np.einsum("bih,bihj->bij", index[2], np.einsum("bihd,bjd->bihj", *index[:2]).clip(0))
    indices = best(np.where(visible(11, 14)[:, 0] | (not causal), scores, -np.inf), 6)
    call = functools.partial(kf.indexed_attention, top_k=6, causal=causal, **small(backend, columns=4))
    out, lse, chosen = quick_jit(functools.partial(call, return_lse=True, return_indices=True))(q, k, v, *index)
    np.testing.assert_array_equal(chosen, indices)
    assert_close((out, lse), dense(q.astype("float64"), k, v, listed(indices, 1, 14)[:, :, None], xp=np)[:2])


@mostly_on_xla
def test_a_choice_among_scores_of_nan_gives_nan(backend):
    q, k, v, _ = selection(items=1, queries=14)
    index_k = k[:, :, 0].copy()
    call = quick_jit(functools.partial(kf.indexed_attention, top_k=6, **small(backend, columns=4)))
    expected = np.array(call(q, k, v, q, index_k, q[..., 0]))
    # Up to token 5, a query takes every key that it sees.
    index_k[:, 4], expected[:, 6:] = np.nan, np.nan
    assert_close(call(q, k, v, q, index_k, q[..., 0]), expected)


def test_the_indexer_and_the_backward_pass_hold_no_matrix():
    """It is only compiled. One boolean for each pair would take 4 GB."""
    q = jax.ShapeDtypeStruct((1, 2**16, 2, 8), "float32")

    def loss(q, k):
        return kf.indexed_attention(q, k, k, q, k[:, :, 0], q[..., 0], top_k=16).sum()

    # Folding constants of this length would take most of the time.
    program = quick_jit(jax.grad(loss, (0, 1))).lower(q, q).compile({"xla_disable_hlo_passes": "constant_folding"})
    assert program.memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize(
    ("backend", "queries", "keys"),
    [("xla", 39, 39), *(pytest.param(*each, marks=pytest.mark.slow) for each in (("reference", 9, 39), ("xla", 3, 3)))],
)
def test_native_sparse_attention(backend, queries, keys):
    q, k, v, gates = normal((2, queries, 4, 8), (2, keys, 2, 8), (2, keys, 2, 5), (3, 2, queries, 4))
    call = functools.partial(kf.native_sparse_attention, **NATIVE, return_blocks=True, **small(backend))
    out, blocks = quick_jit(call)(q, k, v, *gates)
    expected, right_blocks = native_sparse(q.astype("float64"), k, v, gates, xp=np)
    np.testing.assert_array_equal(blocks, right_blocks)
    assert_close(out, expected)


@pytest.mark.slow
def test_gradients_of_native_sparse_attention_with_keys_for_each_branch():
    q, gates, *arrays = normal((1, 5, 2, 8), (3, 1, 5, 2), *((1, n, 1, 8) for n in (30, 30, 14, 14, 30, 30)))
    _, blocks = native_sparse(q.astype("float64"), *arrays[:2], gates, arrays[2:], xp=np)

    def ours(q, gates, k, v, *own):
        return kf.native_sparse_attention(q, k, v, *gates, compressed_kv=own[:2], window_kv=own[2:], **NATIVE)

    right = with_gradients(lambda q, gates, k, v, *own: native_sparse(q, k, v, gates, own, blocks)[0])
    assert_close(with_gradients(ours)(q, gates, *arrays), exact(right, q, gates, *arrays))


@pytest.mark.slow
def test_later_tokens_reach_no_gradient_of_native_sparse_attention():
    q, k, v, gates = arrays = normal((1, 30, 2, 8), (1, 30, 1, 8), (1, 30, 1, 8), (3, 1, 30, 2))
    _, blocks = native_sparse(q.astype("float64"), k, v, gates, xp=np)
    right = with_gradients(lambda *arrays: native_sparse(*arrays, blocks=blocks)[0][:, :25])
    expected = exact(right, *arrays)
    q[:, 28] = k[:, 26] = v[:, 25] = gates[:, :, 27] = np.nan
    ours = with_gradients(lambda q, k, v, gates: kf.native_sparse_attention(q, k, v, *gates, **NATIVE)[:, :25])
    assert_close(ours(*arrays), expected)


@pytest.mark.slow
def test_sizes_past_32_bits_mean_all_the_keys():
    (q, k), huge = normal((1, 5, 1, 4), (1, 5, 1, 4)), 2**40
    expected, gate = dense(q.astype("float64"), k, k, visible(5, 5), xp=np)[0], np.ones((1, 5, 1), "float32")
    sizes = dict.fromkeys(NATIVE, huge)
    assert_close(kf.native_sparse_attention(q, k, k, gate, gate, gate, **sizes), 2 * expected)
    for backend in "xla", "reference":
        assert_close(kf.selected_attention(q, k, k, [[[[0]]]], block_size=huge, backend=backend), expected)
        assert_close(kf.mean_pool(k, huge, backend=backend), k.mean(1, keepdims=True))


@on_backends
def test_mean_pool(backend):
    x, sizes = normal((2, 11, 2, 3)), [(4, 4, 3), (6, 4, 3), (3, 1, 9), (64, 64, 1)]
    actual = with_gradients(lambda x: [kf.mean_pool(x, n, stride=step, backend=backend) for n, step, _ in sizes])(x)
    gradient = 0
    for out, (size, stride, count) in zip(actual[0], sizes, strict=True):
        offsets = np.arange(11) - stride * np.arange(count)[:, None]
        means = (offsets >= 0) & (offsets < size)
        means = means / means.sum(1, keepdims=True)
        assert_close(out, np.einsum("wt,bthd->bwhd", means, x))
        gradient += np.einsum("wt,bwhd->bthd", means, normal(out.shape, seed=5))
    assert_close(actual[1][0], gradient)
    assert kf.mean_pool(x[:, :0], 4, backend=backend).shape == (2, 0, 2, 3)


@functools.cache
def latent_case():
    arrays = normal((2, 5, 3, 4), (2, 9, 6), (6, 3, 4), (6, 3, 7), (2, 5, 3, 2), (2, 9, 2))
    keep = np.stack([visible(5, 9), np.pad(visible(5, 7), [(0, 0), (0, 0), (0, 2)])])

    def definition(q, latent, w_k, w_v, q_rope, k_rope):
        k, v = (jnp.einsum("bjc,chd->bjhd", latent, weights) for weights in (w_k, w_v))
        k = jnp.concatenate([k, jnp.repeat(k_rope[:, :, None], 3, 2)], -1)
        return dense(jnp.concatenate([q, q_rope], -1), k, v, keep)[:2]

    expected = exact(with_gradients(definition), *arrays)
    arrays[1][1, 7:] = arrays[5][1, 7:] = np.nan
    return arrays, expected


@pytest.mark.parametrize("absorb", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_latent_attention_and_its_gradients(absorb):
    def ours(*arrays):
        keywords = {"causal": True, "kv_lengths": [9, 7], "return_lse": True, "absorb": absorb}
        return kf.latent_attention(*arrays[:4], q_rope=arrays[4], k_rope=arrays[5], **keywords)

    arrays, expected = latent_case()
    assert_close(with_gradients(ours)(*arrays), expected)


@pytest.mark.parametrize("absorb", [pytest.param(False, marks=pytest.mark.slow), True])
def test_masked_tokens_reach_no_gradient_of_the_projections(absorb):
    q, latent, *_ = arrays = normal((1, 5, 2, 4), (1, 9, 6), (6, 2, 4), (6, 2, 3))
    # The first query sees nothing, and nothing uses the last, which alone sees key 7.
    keep = np.tri(5, 9, 3, dtype=bool) & (np.arange(5) > 0)[:, None]

    def definition(q, latent, *weights):
        return dense(q, *(jnp.einsum("bjc,chd->bjhd", latent, each) for each in weights), keep[:, None])[0][:, :4]

    expected = exact(with_gradients(definition), *arrays)
    q[:, 0], latent[:, 7, 1], latent[:, 8] = np.nan, np.nan, np.inf
    ours = with_gradients(lambda *arrays: kf.latent_attention(*arrays, mask=keep, absorb=absorb)[:, :4])
    assert_close(ours(*arrays), expected)


def test_absorbed_queries_may_pass_the_range_of_float16():
    arrays = zip(normal((1, 1, 2, 4), (1, 9, 6), (6, 2, 4), (6, 2, 3)), (2**9, 2**-12, 2**9, 2**9), strict=True)
    q, latent, *weights = ((each * size).astype("float16") for each, size in arrays)
    k, v = (np.einsum("bjc,chd->bjhd", latent.astype("float64"), each) for each in weights)
    out = quick_jit(functools.partial(kf.latent_attention, scale=2**-8, absorb=True))(q, latent, *weights)
    assert_close(out, dense(q, k, v, True, 2**-8, xp=np)[0], "float16", slack=2)


@pytest.mark.parametrize(("queries", "expands"), [(1, False), (4096, True)])
def test_latent_attention_expands_the_keys_only_for_many_queries(queries, expands):
    shapes = (queries, 16, 128), (4096, 512), (512, 16, 128), (512, 16, 128)
    program = jax.make_jaxpr(kf.latent_attention)(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    assert ("f32[4096,16,128]" in str(program)) == expands


@pytest.mark.slow
@pytest.mark.jax_only
def test_items_split_over_devices():
    q, k, v, _ = selection()
    mesh = jax.make_mesh((2,), ("items",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    def layer(q, k, v):
        out = kf.indexed_attention(q, k, v, q, k[:, :, 0], q[..., 0], top_k=3, **small("xla"))
        return kf.mean_pool(out, 2)

    expected = quick_jit(layer)(q, k, v)
    with jax.set_mesh(mesh):
        both = quick_jit(lambda *qkv: (layer(*qkv), jax.shard_map(layer, out_specs=P("items"))(*qkv)))
        results = both(*jax.device_put((q, k, v), P("items")))
    assert_close(results, (expected, expected))
    assert results[0].sharding.spec[0] == "items"


def test_explain_shows_each_step():
    q, gate = np.ones((1, 70, 2, 4), "float32"), np.ones((1, 70, 2), "float32")
    names = [kernel.name for kernel in kf.explain(kf.native_sparse_attention, q, q, q, gate, gate, gate).kernels]
    assert len(names) == 6 and {"mean_pool", "choose_blocks", "selected_attention"} < set(names)


@pytest.mark.parametrize("name", ["indexed_attention", "native_sparse_attention"])
def test_triton_attends_to_the_keys_that_xla_chooses(name):
    need("triton")
    operation = getattr(kf, name)
    with kf.options(interpret=True):
        report = kf.explain(operation, **_GOOD[operation], backend="triton")
    for kernel in report.kernels:
        assert kernel.backend == ("xla" if kernel.name.startswith(("choose", "mean")) else "triton")
    assert "selected_attention" in [kernel.name for kernel in report.kernels]


_X, _GATE, _BLOCKS = np.zeros((1, 8, 2, 4), "float32"), np.zeros((1, 8, 2), "float32"), np.zeros((1, 8, 2, 1), int)
_W = np.zeros((4, 2, 4), "float32")
_GOOD = {
    kf.selected_attention: {"q": _X, "k": _X, "v": _X, "blocks": _BLOCKS, "block_size": 4},
    kf.indexed_attention: {"q": _X, "k": _X, "v": _X, "index_q": _X, "index_k": _X[:, :, 0], "index_weights": _GATE},
    kf.native_sparse_attention: {"q": _X, "k": _X, "v": _X, "g_cmp": _GATE, "g_slc": _GATE, "g_swa": _GATE},
    kf.latent_attention: {"q": _X, "latent": _X[:, :, 0], "w_k": _W, "w_v": _W},
    kf.mean_pool: {"x": _X, "size": 4},
}


@pytest.mark.parametrize(
    ("operation", "change", "message"),
    [
        (kf.selected_attention, {"blocks": _BLOCKS + 2}, "8 keys make 2 blocks"),
        (kf.selected_attention, {"blocks": _BLOCKS - 2}, "-1 for padding"),
        (kf.selected_attention, {"blocks": _BLOCKS.repeat(2, -1)}, r"blocks\[0, 0, 0\] lists block 0 twice"),
        (kf.selected_attention, {"blocks": _BLOCKS[0]}, r"Expected \(B, T, G, n\)"),
        (kf.selected_attention, {"blocks": _X}, "Expected integer"),
        (kf.selected_attention, {"block_size": 0}, "at least 1"),
        (kf.indexed_attention, {"index_k": _X}, r"\(B, S, Di\) = \(1, 8, 4\)"),
        (kf.indexed_attention, {"top_k": 0}, "at least 1"),
        (kf.native_sparse_attention, {"g_slc": _X}, r"\(B, T, H\)"),
        (kf.native_sparse_attention, {"block_count": 2}, "at least 3"),
        (kf.native_sparse_attention, {"compress_stride": 5}, "a divisor"),
        (kf.native_sparse_attention, {"compressed_kv": (_X, _X)}, r"\(1, 0, 2, 4\)"),
        (kf.latent_attention, {"latent": _X}, r"latent \(B, S, C\)"),
        (kf.latent_attention, {"w_k": _W[:3]}, r"\(C, H, D\)"),
        (kf.latent_attention, {"q_rope": _X}, "both, or neither"),
        (kf.mean_pool, {"stride": 5}, "skip tokens"),
        (kf.mean_pool, {"x": _X[0, 0]}, "no axis -3"),
    ],
)
def test_bad_input(operation, change, message):
    with pytest.raises(kf.ValidationError, match=message):
        operation(**_GOOD[operation] | change)
