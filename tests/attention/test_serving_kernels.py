"""The kernels of paged, split and selected attention: on a GPU, and a few cases in the interpreters."""

import functools
import itertools

import attention_support
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import assert_as_accurate, assert_like_dense, exact_and_plain, on, with_gradients
from paged_support import Requests, mixed
from support import assert_close, exact, normal, quick_jit

import kernfold as kf
from kernfold._attention.backends import storage
from kernfold._attention.dispatch.ops import OPS
from kernfold._attention.problems.sparse import Selected
from kernfold._core.dispatch import first_use, routines
from kernfold._core.dispatch.backend import Site

GPU, INTERPRETED, SLOW = "triton-gpu", "triton-interpreted", "slow triton-interpreted"


def marks(setup):
    return attention_support.SETUPS[setup.removeprefix("slow ")].marks + [pytest.mark.slow] * (setup == SLOW)


def cases(names, *rows):
    """Each row starts with its setups."""
    found = [
        pytest.param(setup.removeprefix("slow "), *values, marks=marks(setup))
        for setups, *values in rows
        for setup in setups
    ]
    return pytest.mark.parametrize(("setup", *names.split()), found, indirect=["setup"])


def rounded(case, dtype):
    case.q, case.k, case.v = (each.astype(dtype) for each in (case.q, case.k, case.v))
    return case


def attend(setup, case, *arguments, **keywords):
    call = functools.partial(kf.paged_attention, return_lse=True, **keywords)
    return setup.jit(call)(*arguments or case.arguments, q_starts=case.starts)


def assert_right(actual, expected, dtype, slack=1):
    assert_close(actual[0], expected[0], dtype, slack)
    assert_close(actual[1], expected[1], slack=slack)


@on("llvm", GPU)
@pytest.mark.jax_only
def test_any_mixture_takes_one_compilation(setup):
    function, rng = setup.jit(functools.partial(kf.paged_attention, return_lse=True)), np.random.default_rng(0)
    sizes = {"page_size": 16, "heads": (8, 2), "widths": (128, 128), "tokens": 300, "pages": 130}
    for counts in ([0] * 5, [300, 0, 0, 0, 0], [1] * 5, [33, 1, 8, 9, 127], [0, 0, 40, 0, 0], [2, 4, 1, 200, 0]):
        case = rounded(Requests(counts + rng.integers(0, 1700, 5), counts, **sizes), "bfloat16")
        assert_right(function(*case.arguments, q_starts=case.starts), case.dense(), "bfloat16")
    for page in -1, 2**31 - 1:
        case.table[3, 1] = page
        expected = case.losing(case.dense(), 3)
        assert_right(function(*case.arguments, q_starts=case.starts), expected, "bfloat16")
    case.k[0, 0] = case.v[1, 0] = np.nan
    out, _ = function(*case.arguments[:4], case.lengths + np.int32([2**30, 0, -9999, 0, 0]), q_starts=case.starts)
    assert_close(out[7:], expected[0][7:], "bfloat16")
    assert np.isnan(np.float32(out[:6])).all() and not np.float32(out[6]).any() and function._cache_size() == 1


@cases("dtype", ([SLOW], "float32"), ([GPU], "float16"))
def test_score_mask_window_softcap_and_sinks(setup, dtype):
    case, (slopes, sinks, table), documents = mixed(), normal((6,), (6,), (6, 7)), np.arange(36) // 11

    def keywords(slopes, table, documents):
        return {
            "score": lambda s, b, h, i, j: s - 0.1 * slopes[h] * (i - j) + table[b, (i - 2 * j) % 7],
            "mask": lambda b, h, i, j: (documents[i] == documents[j]) | ((j + h + b) % 3 == 0),
            **{"causal": False, "softcap": 2.0, "window": (9, 2), "sinks": sinks},
        }

    config = {"rows": 64, "columns": 16, "decode_columns": 32}
    actual = attend(setup, rounded(case, dtype), **keywords(*map(jnp.array, (slopes, table, documents))), config=config)
    # With 16 bits, the quick tanh is good to 11.
    assert_close(actual, case.dense(**keywords(slopes, table, documents)), dtype)


@cases(
    "page_size heads widths dtype",
    ([INTERPRETED], 3, (3, 1), (40, 20), "bfloat16"),
    ([GPU], 1, (14, 2), (96, 80), "bfloat16"),
    ([GPU], 256, (71, 1), (128, 256), "float16"),
    ([GPU], 7, (3, 3), (33, 5), "float32"),
)
def test_long_sequences_in_splits_and_pages_outside_the_window(setup, page_size, heads, widths, dtype):
    case = rounded(Requests([800, 0, 790], [12, 1, 1], page_size=page_size, heads=heads, widths=widths), dtype)
    keywords = {"window": (520, 0), "sinks": normal((heads[0],))}
    expected = case.dense(**keywords)
    case.k[:, :268] = case.v[:, :268] = np.nan
    case.table[:, : 268 // page_size] = -1
    config = (
        {"programs": 4, "decode_programs": 4, "columns": 128, "decode_columns": 128} if setup.is_interpreted else {}
    )
    assert_right(attend(setup, case, **keywords, config=config), expected, dtype)


@cases(
    "counts width dtype hiding",
    (["llvm", INTERPRETED], [20, 1, 2], 8, "bfloat16", "window"),
    ([GPU], [200, 1, 3], 128, "bfloat16", "window"),
    (["xla", "llvm", SLOW, GPU], [1, 1, 1], 24, "float32", "mask"),
    (["xla", GPU], [1, 1, 1], 80, "float16", "score"),
)
def test_hidden_keys_reach_nothing(setup, counts, width, dtype, hiding):
    length = 600 if setup.platform == "cuda" else 30
    case = rounded(Requests([length, 0, 19], counts, page_size=16, heads=(4, 1), widths=(width, width)), dtype)
    keywords = {
        "window": {"window": (length // 4, 0)},
        "mask": {"mask": lambda b, h, i, j: (j != 18) & ((j != 3) | (h == 0))},
        "score": {"score": lambda s, b, h, i, j: s + jnp.where((j != 18) & ((j != 3) | (h == 0)), 0, -np.inf)},
    }[hiding]
    case.v[2, 3, 0, :2], case.v[2, 18] = (np.inf, np.nan), np.nan
    case.v[0, 18 if counts[0] == 1 else length - counts[0] - length // 4] = -np.inf
    expected = case.dense(**keywords)
    assert 0 < (~np.isfinite(expected[0])).mean() < 0.2
    call = functools.partial(kf.paged_attention, return_lse=True, **keywords, config={})
    assert_right(setup.jit(call)(*case.arguments, q_starts=case.starts), expected, dtype)


@cases(
    "counts dtype",
    (["xla", "llvm", INTERPRETED, GPU], None, "float32"),
    (["llvm", SLOW, GPU], [40, 1], "bfloat16"),
    ([GPU], None, "bfloat16"),
)
def test_values_at_both_ends_of_the_range(setup, counts, dtype):
    """The first sequence's sum would overflow, in each of its splits and where they are merged."""
    case = Requests([520, 9], counts, page_size=16, heads=(2, 1), widths=(16, 16))
    case.q, case.v = case.q / 4, np.stack([abs(case.v[0]).clip(0, 1) * 3e38, case.v[1] * 1e-33]).astype("float32")
    config = {"decode_columns": 128, "decode_programs": 2} if setup.is_interpreted else {}
    call = setup.jit(functools.partial(kf.paged_attention, config=config))
    out = call(*rounded(case, dtype).arguments, q_starts=case.starts if counts else None)
    expected = case.dense()[0]
    assert_close((out[:-1], out[-1]), (expected[:-1], expected[-1]), dtype)


@cases(
    "stored width",
    (["xla", "llvm", INTERPRETED, GPU], "int8", 24),
    (["llvm", GPU], "int8", 6),
    (["xla", "llvm", GPU], "float8_e4m3fn", 64),
)
def test_pages_of_8_bits_keep_nan_for_the_rows_that_see_it(setup, stored, width):
    case = Requests([3, 4, 2], [3, 4, 2], heads=(2, 2), widths=(width, width))
    case.q, case.k, case.v = (
        case.q.astype("bfloat16"),
        *(np.round(4 * each).clip(-15, 15) / 4 for each in (case.k, case.v)),
    )
    expected = case.dense()[0]
    case.k[0, 1, 0, 5], case.v[1, 3, 1] = np.inf, np.nan
    expected[1:3, 0] = expected[6, 1] = np.nan

    @setup.jit
    def step(pages, k, v):
        batch = {"page_table": case.table, "kv_lengths": case.lengths, "q_starts": case.starts}
        batch |= {"k_scale": 0.25, "v_scale": 0.25, "config": {}}
        return kf.paged_attention(case.q, *kf.append_pages(pages, pages, k, v, **batch, backend="xla"), **batch)

    assert_close(
        step(np.zeros((6, 4, 2, width), jnp.dtype(stored)), case.new(case.k), case.new(case.v)), expected, "bfloat16"
    )


@on("llvm", INTERPRETED, GPU)
def test_a_decode_of_short_sequences_with_an_idle_and_a_lost_one(setup):
    case = Requests([21, 0, 5, 9], heads=(2, 1))
    case.table[2, 1] = -1
    actual = setup.jit(functools.partial(kf.paged_attention, return_lse=True, window=(6, 0)))(*case.arguments)
    assert_right(actual, case.losing(case.dense(window=(6, 0)), 2), "float32")


@cases("width dtype", ([GPU], 128, "bfloat16"), ([GPU], 200, "float16"))
@pytest.mark.jax_only
def test_many_short_sequences_take_a_smaller_tile(setup, width, dtype):
    lengths = [230, *np.random.default_rng(0).integers(0, 40, 499)]
    case = rounded(Requests(lengths, np.minimum(lengths, 1), page_size=16, heads=(8, 4), widths=(width,) * 2), dtype)
    assert (
        kf.explain(kf.paged_attention, *case.arguments, q_starts=case.starts).kernels[0].config["decode_columns"] == 16
    )
    assert_right(attend(setup, case), case.dense(), dtype)


@cases(
    "layout stored dtype counts",
    ([INTERPRETED], "interleaved", "float8_e4m3fn", "bfloat16", [1, 1, 3]),
    (["llvm", GPU], "separate", "float8_e4m3fn", "bfloat16", [40, 1, 3]),
    (["llvm", GPU], "interleaved", "int8", "float16", [1, 1, 20]),
    ([GPU], "latent", "bfloat16", "bfloat16", [1, 1, 9]),
    (["llvm", GPU], "latent", "float8_e5m2", "bfloat16", [1, 1, 0]),
    ([GPU], "interleaved", "float8_e4m3fnuz", "float32", [1, 1, 1]),
    ([GPU], "separate", "float8_e5m2fnuz", "float16", [1, 1, 1]),
)
def test_layouts_and_formats(setup, layout, stored, dtype, counts):
    width = 576 if layout == "latent" else 128 if stored == "float8_e4m3fn" else 64
    sizes = {"heads": (16, 1) if layout == "latent" else (4, 2), "widths": (width, width)}
    case = Requests([600 if sum(counts) > 5 else 50, 0, 33], counts, page_size=16, **sizes)
    # Queries in bfloat16 may be far outside the range of float16.
    size = 2.0**40 if dtype == "bfloat16" else 1.0
    case.q, scale = (case.q * size).astype(dtype), np.float32([1, 2])[: case.k.shape[2]] / 24
    k, v = ((each * 24).clip(-128, 127).astype(jnp.dtype(stored)) for each in (case.k, case.v))
    both = np.stack([k, v], 3).reshape(*k.shape[:2], -1, k.shape[3])
    parts = {"separate": [k, v], "latent": [k], "interleaved": [both]}[layout]
    pages = [*(case.paged(each, spare=77 if stored == "int8" else np.nan) for each in parts), None][:2]
    keywords = {"interleaved": layout == "interleaved", "v_dim": 512 if layout == "latent" else None}
    actual = attend(setup, case, case.q, *pages, case.table, case.lengths, k_scale=scale / size, v_scale=2, **keywords)
    k, v = k.astype("float64"), (k[..., :512] if layout == "latent" else v).astype("float64")
    assert_right(actual, case.dense(k * scale[:, None] / size, 2 * v), dtype)


@cases("width dtype", ([SLOW], 12, "float32"), ([GPU], 128, "bfloat16"), ([GPU], 20, "float16"))
def test_turboquant(setup, width, dtype):
    case = Requests([8, 0, 5], [8, 0, 5], heads=(16 if width > 64 else 2, 2), widths=(width, width))
    case.q, shape = case.q.astype(dtype), (9, 4, 2, width)
    pages = (
        kf.turboquant_pages(shape, bits=3, unbiased=True),
        kf.turboquant_pages(shape, bits=4 if width > 64 else 7, unbiased=width < 64),
    )
    pages = [each._replace(norms=np.full(each.norms.shape, np.nan, "float32")) for each in pages]

    @setup.jit
    def step(pages):
        batch = {"page_table": case.table, "kv_lengths": case.lengths, "q_starts": case.starts}
        pages = kf.append_pages(*pages, case.new(case.k), case.new(case.v), **batch, backend="xla")
        return kf.paged_attention(case.q, *pages, **batch), [each.decode() for each in pages]

    out, decoded = step(pages)
    k, v = (np.asarray(each)[case.table.clip(0, 8)].reshape(3, 12, 2, -1) for each in decoded)
    assert_close(out, case.dense(k, v)[0], dtype)


@pytest.mark.gpu
@pytest.mark.jax_only
def test_a_step_on_a_huge_cache_is_in_place(triton_kernels):
    """The last pages lie past 2**32 elements."""
    count, case = 2**18 + 4, Requests([40], page_size=16, heads=(8, 4), widths=(256, 256), pages=3)
    case.q, case.k = case.q.astype("bfloat16"), np.round(case.k * 20)
    batch = {"page_table": np.int32([[count - 1, 2**17 + 1, count - 3]]), "kv_lengths": case.lengths}

    @functools.partial(jax.jit, donate_argnums=0)
    def step(pages, q, k, batch):
        pages, _ = kf.append_pages(pages, None, k, None, **batch, q_starts=[0, 40], k_scale=1)
        return pages, kf.paged_attention(q, pages, None, **batch, v_dim=16, k_scale=1 / 16)

    pages = jnp.zeros((count, 16, 4, 256), "int8")
    arguments, address = (pages, case.q, case.k[0, :40], batch), pages.unsafe_buffer_pointer()
    program = step.lower(*arguments).compile()
    assert "split_kv_attend" in triton_kernels and program.memory_analysis().temp_size_in_bytes < 2**24
    pages, out = program(*arguments)
    assert pages.unsafe_buffer_pointer() == address
    assert_close(out, case.dense(case.k / 16, case.k[..., :16] / 16)[0], "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("pages", [3, 130])
@pytest.mark.jax_only
def test_many_sequences_under_vmap_and_shard_map(pages):
    """With the narrow table no sequence can be split, so no plan is launched."""
    case = rounded(Requests(np.arange(1500) % 9, heads=(2, 1), widths=(16, 16), pages=pages), "bfloat16")
    mesh, spec = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,)), jax.sharding.PartitionSpec("x")
    mapped = jax.vmap(lambda q: kf.paged_attention(q, *map(jnp.array, case.arguments[1:])))
    out = jax.jit(jax.shard_map(mapped, mesh=mesh, in_specs=spec, out_specs=spec))(np.stack([0 * case.q, case.q]))
    assert_close(out, np.stack([case.dense(scale=0)[0], case.dense()[0]]), "bfloat16")


def _cached(attention, q, k, v, lengths, sinks, bias):
    in_use = (jnp.arange(k.shape[1])[None] < lengths[:, None])[..., None, None]
    k, v = (each if attention is attention_support.dense else jnp.where(in_use, each, jnp.nan) for each in (k, v))
    return attention(q, k, v, causal=True, window=(590, 0), kv_lengths=lengths, sinks=sinks, bias=bias, return_lse=True)


def _first_and_last(attention, q, k, v, lengths, sinks, bias):
    keywords = {"score": lambda s, b, h, i, j: s + sinks[h] * (i - j) / 512, "q_offset": lengths - q.shape[1]}
    return attention(q, k, v, mask=lambda b, h, i, j: (j < 4) | ((j <= i) & (j > i - 40 * h)), **keywords)


@cases(
    "program queries with_gradient",
    ([INTERPRETED], _cached, 2, False),
    ([SLOW], _first_and_last, 1, False),
    ([GPU], _cached, 1, True),
    ([GPU], _first_and_last, 20, False),
)
def test_attention_splits_the_keys_of_few_queries(setup, program, queries, with_gradient):
    q, k, v = (each.astype(jnp.bfloat16) for each in normal((2, queries, 4, 32), (2, 650, 2, 32), (2, 650, 2, 24)))
    lengths, (sinks, bias) = np.int32([613, 70]), normal((4,), (1, 4, queries, 650))

    def both(attention, q, k, v, sinks, bias):
        def call(q, k, v, sinks, bias):
            return program(attention, q, k, v, lengths, sinks, bias)

        return call(q, k, v, sinks, bias), (with_gradient and with_gradients(call, q, k, v, sinks, bias)) or ()

    assert_like_dense(setup, both, q, k, v, sinks, bias)
    assert kf.explain(kf.attention, q, k, v).kernels[0].config["split"]


@cases("queries causal", ([INTERPRETED, GPU], 1, False), ([SLOW, GPU], 3, True))
def test_split_attention_leaves_hidden_values_out(setup, queries, causal):
    keys = 650 if setup.platform == "cuda" else 70
    q, k, v = (each.astype(jnp.bfloat16) for each in normal((2, queries, 2, 16), (2, keys, 1, 16), (2, keys, 1, 16)))
    keywords = {"causal": True} if causal else {"mask": np.arange(keys) % 60 != 7}
    expected = exact(functools.partial(attention_support.dense, **keywords), q, k, v).copy()
    v[0, -1 if causal else 67] = v[1, 40, 0, 0] = np.nan
    expected[1, ..., 0] = expected[0, 2:] = np.nan
    assert_close(
        setup.jit(functools.partial(kf.attention, **keywords, config={"split": 1}))(q, k, v), expected, "bfloat16"
    )


def test_padding_that_the_split_path_would_skip_reaches_nothing_on_other_paths():
    (q, k), lengths = normal((2, 1, 2, 4), (2, 512, 1, 4)), np.int32([5, 2])
    mesh = jax.make_mesh((2,), ("keys",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])

    def both(attention, q, k):
        def call(q, k):
            return attention(q, k, k, kv_lengths=lengths)

        return call(q, k), jax.grad(lambda q: call(q, k).sum())(q)

    expected = exact(quick_jit(functools.partial(both, attention_support.dense)), q, k)
    k[:, 5:] = np.nan
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(quick_jit(functools.partial(both, kf.attention))(q, k), expected)
    spread = jax.device_put(k, jax.NamedSharding(mesh, jax.P(None, "keys")))
    assert_close(quick_jit(lambda k: kf.attention(q, k, k, kv_lengths=lengths))(spread), expected[0])


@pytest.mark.gpu
@pytest.mark.jax_only
def test_a_decode_takes_the_split_path_unasked_and_copies_nothing(triton_kernels):
    q, k = (jax.ShapeDtypeStruct((4, tokens, 8, 128), "bfloat16") for tokens in (1, 2**16))
    decode = jax.jit(lambda q, k, v, lengths: kf.attention(q, k, v, causal=True, kv_lengths=lengths))
    program = decode.lower(q, k, k, jax.ShapeDtypeStruct((4,), "int32")).compile()
    assert "split_kv_attend" in triton_kernels and program.memory_analysis().temp_size_in_bytes < 2**24


@on(GPU)
def test_split_attention_has_the_same_dropout(setup):
    q, k, v = normal((2, 3, 4, 16), (2, 600, 2, 16), (2, 600, 2, 16))
    key = jax.random.key(0)
    weights = attention_support.dropout_pattern(key, 0.25, (2, 4, 3, 600)) / np.float32(0.75)
    expected = exact_and_plain(functools.partial(attention_support.dense, weights=weights))(q, k, v)
    assert_as_accurate(setup.jit(functools.partial(kf.attention, dropout=0.25))(q, k, v, key=key), *expected)


@cases(
    "tokens heads widths size causal dtype config",
    ([SLOW], (5, 14), (6, 2), (8, 5), 4, True, "float32", {"by_block": 0, "backward_by_block": 0}),
    ([INTERPRETED], (9, 14), (6, 2), (8, 5), 4, True, "float32", {"by_block": 1, "backward_by_block": 1}),
    ([GPU], (70, 330), (16, 1), (128, 128), 64, True, "bfloat16", {"megabytes": 1}),
    ([GPU], (75, 500), (6, 2), (96, 40), 192, False, "float16", {"megabytes": 1}),
    ([GPU], (9, 150), (40, 1), (256, 256), 32, True, "bfloat16", {}),
    ([GPU], (40, 200), (7, 1), (192, 128), 64, True, "bfloat16", {}),
    ([GPU], (50, 40), (20, 1), (64, 64), 1, True, "bfloat16", {}),
    ([GPU], (130, 130), (2, 2), (32, 32), 24, True, "float32", {}),
)
def test_selected_attention_and_its_gradients(setup, tokens, heads, widths, size, causal, dtype, config):
    shapes = (2, tokens[0], heads[0], widths[0]), *((2, tokens[1], heads[1], width) for width in widths)
    q, k, v = (each.astype(dtype) for each in normal(*shapes))
    # No query lists block 1, and the first lists none.
    choices = np.r_[-1, -1, 0, 2 : -(-tokens[1] // size)].astype("int32")
    blocks = np.random.default_rng(0).permuted(np.tile(choices, (2, tokens[0], heads[1], 1)), axis=-1)[..., :4]
    blocks[:, 0] = -1
    mask = np.repeat((blocks[..., None] == np.arange(tokens[1]) // size).any(3), heads[0] // heads[1], 2)

    def dense(q, k, v, scale):
        scale = scale.reshape(1, 1, 1, 1)
        return attention_support.dense(q, k, v, True, mask=mask.swapaxes(1, 2), causal=causal, scale=scale)

    def ours(q, k, v, scale):
        keywords = {"block_size": size, "causal": causal, "return_lse": True, "config": config}
        return kf.selected_attention(q, k, v, blocks, scale=scale, **keywords)

    scale = np.float32(widths[0] ** -0.5)
    expected = exact_and_plain(functools.partial(with_gradients, dense))(q, k, v, scale)
    # The scale's gradient is Σ k · dk / scale, in which most cancels. Its error is measured against those terms.
    terms = np.linalg.norm(k.astype("float64") * expected[0][1][1]) / scale
    q[:, 0] = k[:, size : 2 * size] = v[:, size : 2 * size] = np.nan
    results, gradients = setup.jit(functools.partial(with_gradients, ours))(q, k, v, scale)
    assert_as_accurate((results, gradients[:3]), *((each[0], each[1][:3]) for each in expected))
    assert abs(gradients[3] - expected[0][1][3]) <= terms * jnp.finfo(dtype).eps * (16 if dtype == "float32" else 2)


@cases(
    "by_block size dtype",
    (["xla", "reference"], None, 4, "float32"),
    ([INTERPRETED], 1, 4, "float32"),
    ([SLOW], 0, 4, "float32"),
    ([GPU], 1, 64, "bfloat16"),
    ([GPU], 0, 64, "bfloat16"),
)
def test_selected_attention_keeps_nan_to_the_rows_that_see_it(setup, by_block, size, dtype):
    """Each query lists its own block. The last token of each of the first five has a fault, and one list is lost."""
    tokens, width = 6 * size, 2 * size
    q, k, v, d_out = (each.astype(dtype) for each in normal(*((1, tokens, heads, width) for heads in (2, 1, 1, 2))))
    blocks = np.stack([np.arange(tokens) // size, np.full(tokens, -1)], -1).astype("int32")[None, :, None]
    last, own = np.arange(1, 7) * size - 1, np.arange(tokens) // size
    # Nothing uses the rows that see a bad key or value.
    d_out[:, last[:3]] = 0

    def both(attention, q, k, v, d_out):
        out, pull = jax.vjp(attention, q, k, v)
        return out, *pull(d_out)

    dense = functools.partial(attention_support.dense, causal=True, mask=own[:, None] == own)
    out, dq, dk, dv = (np.array(each) for each in exact(quick_jit(functools.partial(both, dense)), q, k, v, d_out))
    k[:, last[0]], v[:, last[1]], v[:, last[2]] = np.nan, np.nan, np.inf
    out[:, last[:2]], out[:, last[2]] = np.nan, np.inf
    # These rows spoil the keys that they see, and not the later ones of their blocks.
    rows = last[3:] - size + 2
    q[:, rows[0]], d_out[:, rows[1]], blocks[:, rows[2], :, 1] = np.nan, np.nan, 6
    out[:, rows[[0, 2]]] = dq[:, rows] = dk[:, [*rows, *rows - 1]] = dv[:, [*rows, *rows - 1]] = np.nan
    config = None if by_block is None else {"by_block": by_block, "backward_by_block": by_block}

    @setup.jit
    def ours(blocks, *arrays):
        call = functools.partial(kf.selected_attention, blocks=blocks, block_size=size, config=config or {})
        return both(call, *arrays)

    assert_close(ours(blocks, q, k, v, d_out), (out, dq, dk, dv), dtype)


@cases("by_block", (["xla"], None), ([INTERPRETED, GPU], 0), ([SLOW, GPU], 1))
def test_selected_values_whose_sum_would_overflow(setup, by_block):
    q, k, v = normal((1, 2, 2, 16), (1, 64, 1, 16), (1, 64, 1, 16))
    q, v, blocks = q / 4, abs(v).clip(0, 1) * np.float32(3e38), np.arange(4).reshape(1, 1, 1, 4)
    config = {} if by_block is None else {"by_block": by_block}
    call = functools.partial(kf.selected_attention, blocks=blocks, block_size=16, config=config)
    assert_close(setup.jit(call)(q, k, v), exact(functools.partial(attention_support.dense, causal=True), q, k, v))


@pytest.mark.interpreted
@pytest.mark.parametrize("stored", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
def test_the_tpu_kernel_in_the_interpreter(stored):
    if stored == "float32":
        case, sinks = Requests([13, 0, 14, 5], [9, 1, 2, 0], heads=(4, 2), tokens=14), normal((4,))
        keywords = {"window": (6, 0), "sinks": sinks, "score": lambda s, b, h, i, j: s + 0.1 * (i - j) * (h - b)}
        case.v[0, 0, 0], case.v[0, 11, 1, 0], case.v[0, 12, 1] = np.nan, np.inf, np.nan
        case.lengths[1], case.table[1], case.k[2, :6], case.v[2, :6] = 3, -1, np.nan, np.nan
        expected = case.losing(case.dense(**keywords), 1)
        arguments, keywords = case.arguments, keywords | {"q_starts": case.starts, "config": {"tokens": 8, "pages": 2}}
    else:
        case, keywords = Requests([5, 2], widths=(8, 8)), {"interleaved": True, "k_scale": [0.1, 0.2], "v_scale": 3}
        both = (np.stack([case.k, case.v], 3) * 20).astype(stored)
        expected = case.dense(both[..., 0, :] * np.c_[[0.1, 0.2]], both[..., 1, :] * 3.0)
        both[1, 0, 0, 0] = storage.nan_mark(both)
        expected[0][1, :3] = expected[1][1, :3] = np.nan
        arguments = case.q, case.paged(both.reshape(2, -1, 4, 8), spare=77), None, case.table, case.lengths
    with kf.options(backend="pallas", interpret="tpu"), jax.default_device(jax.devices("cpu")[0]):
        actual = quick_jit(functools.partial(kf.paged_attention, return_lse=True, **keywords))(*arguments)
    assert_close(actual, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_selected_attention_has_valid_tiles_for_every_pair_of_widths(dtype):
    routine, widths = OPS["selected_attention"].backends["triton"], (1, 24, 64, 80, 128, 192, 256)
    for width, value_width, heads in itertools.product(widths, widths, (1, 7, 40)):
        shapes = (1, 99, heads, width), (1, 999, 1, width), (1, 999, 1, value_width), (1, 99, 1, 4), ()
        config = routine.configure(Selected(64, True), *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
        assert all(value in routine.choices[key] for key, value in config.items()), (shapes, config)


def traced_for(monkeypatch, site, stored, tokens, **keywords):
    """A call of real sizes with the automatic choice, as if that device were here."""
    monkeypatch.setattr(routines, "_site", lambda *_: site)
    monkeypatch.setattr(first_use, "checked", lambda *_: None)
    pages, q = jax.ShapeDtypeStruct((2**18, 16, 8, 128), stored), jax.ShapeDtypeStruct((tokens, 32, 128), "bfloat16")
    table, lengths, starts = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((64, 256), (64,), (65,)))
    keywords = {"softcap": 30, "window": (999, 0), "sinks": np.ones(32, "float32"), "k_scale": 2} | keywords
    call = functools.partial(kf.paged_attention, score=lambda s, b, h, i, j: s - 0.5**h * (i - j), **keywords)
    return jax.jit(call).trace(q, pages, pages, table, lengths, q_starts=None if tokens == 64 else starts)


@pytest.mark.slow
def test_the_tpu_kernel_lowers_and_declines_gathers(monkeypatch):
    def text(mask):
        chip = jax.sharding.AbstractDevice("TPU v5e", 1, "tpu")
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip)):
            traced = traced_for(monkeypatch, Site("tpu"), "float8_e4m3fn", 512, mask=mask)
            return traced.lower(lowering_platforms=("tpu",)).as_text()

    assert "tpu_custom_call" in text(lambda b, h, i, j: (j // 4 != 1) | (b > 2))
    with pytest.raises(kf.UnsupportedError, match="depends on i or j"), kf.options(backend="pallas"):
        text(lambda b, h, i, j: jnp.arange(9)[j] > 2)


@pytest.mark.slow
@pytest.mark.jax_only
def test_the_triton_kernels_compile_for_ampere(monkeypatch, triton_kernels):
    traced = traced_for(
        monkeypatch, Site("cuda", (86, 84)), "float8_e4m3fn", 64, config={"decode_columns": 16, "decode_stages": 1}
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("kernfold_cuda") == 1 and "mma.sync" in triton_kernels["split_kv_attend"].assembly
