"""`paged_attention`: its values, what it leaves alone, and JAX's transformations of it."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from paged_support import SMALL, Requests, attend, compiled, mixed, with_the_kernel
from support import assert_close, normal, quick_jit

import kernfold as kf


@with_the_kernel
@pytest.mark.jax_only
def test_any_mixture_takes_one_compilation(backend):
    rng, function = np.random.default_rng(0), compiled(kf.paged_attention, backend)
    cases = [mixed()]
    for counts in ([0] * 6, [50, 0, 0, 0, 0, 0], [7] * 6, [2] * 6, [13, 13, 13, 1, 1, 9], *rng.integers(0, 9, (6, 6))):
        lengths = np.minimum(counts + rng.integers(0, 30, 6), 36)
        cases.append(Requests(lengths, counts, tokens=50, pages=9))
    sizes = set()
    for case in cases:
        assert_close(attend(backend, *case.arguments, q_starts=case.starts), case.dense())
        sizes.add(function._cache_size())
    assert len(sizes) == 1


@pytest.mark.parametrize("backend", ["xla", "llvm", "reference"])
def test_score_mask_window_softcap_and_sinks(backend):
    case, (slopes, sinks, table), documents = mixed(), normal((6,), (6,), (6, 7)), np.arange(36) // 11

    def keywords(slopes, table, documents):
        return {
            "score": lambda s, b, h, i, j: s - 0.1 * slopes[h] * (i - j) + table[b, (i - 2 * j) % 7],
            "mask": lambda b, h, i, j: (documents[i] == documents[j]) | ((j + h + b) % 3 == 0),
            "causal": False,
            "softcap": 2.0,
        }

    @quick_jit
    def function(arguments, closed_over, **traced):
        static = {"backend": backend, "config": SMALL[backend], "return_lse": True}
        return kf.paged_attention(*arguments, **keywords(*closed_over), **static, **traced)

    for window in (9, 2), (0, 0), (2**31 - 1, 2**31 - 1):
        traced = {"window": window, "sinks": sinks, "scale": 0.7}
        actual = function(case.arguments, (slopes, table, documents), q_starts=case.starts, **traced)
        assert_close(actual, case.dense(**keywords(slopes, table, documents), **traced))


@pytest.mark.parametrize(("page_size", "heads"), [(1, (3, 3)), (256, (7, 1))])
def test_decode_with_any_page_size_and_head_ratio(page_size, heads):
    case = Requests([127, 0, 1, 128, 129, 700], page_size=page_size, heads=heads)
    assert_close(quick_jit(kf.paged_attention)(*case.arguments), case.dense()[0])


@with_the_kernel
def test_more_queries_than_keys(backend):
    case = Requests([2, 13, 0, 0, 0, 0], [4, 1, 3, 0, 0, 0], tokens=50, pages=9)
    out, lse = attend(backend, *case.arguments, q_starts=case.starts)
    assert not out[[0, 1, 5, 6, 7]].any() and not out[8:].any() and (lse[:2] == -np.inf).all()
    assert_close(out[2], np.repeat(case.v[0, 0], 3, 0))
    assert_close((out, lse), case.dense())


@with_the_kernel
def test_shared_pages(backend):
    case = mixed()
    case.table[[1, 5], :3] = case.table[0, :3]
    case.k[[1, 5], :12], case.v[[1, 5], :12] = case.k[0, :12], case.v[0, :12]
    assert_close(attend(backend, *case.arguments, q_starts=case.starts), case.dense())


@with_the_kernel
def test_a_sequence_keeps_its_nan_to_itself(backend):
    case = mixed()
    case.k[0, 3] = case.v[3, 0] = case.q[27] = np.nan
    actual = attend(backend, *case.arguments, q_starts=case.starts)
    with np.errstate(invalid="ignore"):
        assert_close([each[33:] for each in actual], [each[33:] for each in case.dense()])
    assert np.isnan(actual[0][[26, 27, 29]]).all()


@with_the_kernel
def test_logits_far_from_zero(backend):
    case = mixed()
    case.q[:47], case.k[:] = 2.0**40, -(2.0**40)
    out, _ = attend(backend, *case.arguments, q_starts=case.starts)
    assert_close(out, case.dense(scale=0)[0])


@with_the_kernel
def test_a_small_scale_keeps_the_products_of_large_keys_in_range(backend):
    case = Requests([13, 0, 7])
    q, k_pages, *rest = case.arguments
    actual = attend(backend, q * 2.0**40, k_pages * 2.0**100, *rest, k_scale=np.float32(2.0**-120), scale=2.0**-20)
    assert_close(actual, case.dense(scale=1))


def test_pages_outside_the_window_may_be_gone():
    case = Requests([30, 21, 3], page_size=3, heads=(10, 2))
    expected = case.dense(window=(5, 0))
    case.k[0, :24] = case.v[0, :24] = case.k[1, :15] = case.v[1, :15] = np.nan
    case.table[0, :3] = -1
    q, *rest = case.arguments
    function = quick_jit(lambda q: kf.paged_attention(q, *rest, window=(5, 0), return_lse=True))
    assert_close(function(q), expected)


@with_the_kernel
def test_later_tokens_reach_no_earlier_one(backend):
    case = mixed()
    case.v[0, 9, 0, 1], case.v[0, 11, 0, 2], case.v[0, 12, 0, 2:4] = np.nan, np.inf, -np.inf
    case.v[3, 17] = case.k[5, 30] = case.v[5, 30] = np.nan
    expected = case.dense()
    assert np.isfinite(expected[0][:9]).all() and (expected[0][11, :3, 2] == np.inf).all()
    assert_close(attend(backend, *case.arguments, q_starts=case.starts), expected)


@with_the_kernel
def test_a_traced_page_or_length_that_loses_keys_gives_nan(backend):
    case = mixed()
    q, k_pages, v_pages, table, lengths = case.arguments
    for page in -1, len(k_pages), 2**31 - 1, -(2**31):
        # Sequence 4 has no query, and so reads nothing.
        table[[0, 1, 4], [1, 3, 0]] = page
        actual = attend(backend, q, k_pages, v_pages, table, lengths, q_starts=case.starts)
        assert_close(actual, case.losing(case.dense(), 0, 1))
    case = Requests([36, 36, 0, 36, 9, 31], [1, 2, 1, 1, 1, 1], tokens=50, pages=9)
    actual = attend(backend, *case.arguments[:4], np.int32([2**31 - 1, 37, -5, 36, 9, 31]), q_starts=case.starts)
    assert_close(actual, case.losing(case.dense(), 0, 1))


@with_the_kernel
def test_traced_starts_that_lose_tokens_give_nan(backend):
    case = Requests([36, 13, 5, 18, 0, 0], [2, 2, 2, 2, 0, 0], tokens=50, pages=9)
    for starts, lost in (
        ([0, 2, 4, 6, 8, 0, -1], slice(0)),  # Idle sequences are padding.
        ([0, 2, 4, 3, 8, 8, 8], slice(2, 8)),
        ([0, 2, 4, 6, 51, 51, 51], slice(6, 50)),
        ([-4, 2, 4, 6, 8, 8, 8], slice(2)),
        ([1, 2, 4, 6, 8, 8, 8], slice(2)),
    ):
        out, lse = case.dense()
        out[lost] = lse[lost] = np.nan
        assert_close(attend(backend, *case.arguments, q_starts=np.int32(starts)), (out, lse))


def test_a_step_past_the_table_gives_nan():
    pages, new = normal((4, 4, 1, 8), (2, 1, 8))

    @quick_jit
    def step(table, lengths, window):
        cache = kf.append_pages(pages, pages, new, new, table, lengths)
        return kf.paged_attention(new, *cache, table, lengths, window=(window, 0))

    table = np.int32([[0, 1], [-1, 3]])
    assert_close(step(table, np.int32([9, 8]), np.uint32(0)), np.stack([np.nan * new[0], new[1]]))
    for window, is_lost in (3, False), (4, True), (2**32 - 1, True):
        assert np.isnan(step(table, np.int32([8, 8]), np.uint32(window))).any((1, 2)).tolist() == [False, is_lost]
    assert np.isnan(quick_jit(kf.paged_attention)(new, pages, pages, table[:, :0], np.int32([1, 0]))[0]).all()


@pytest.mark.parametrize(
    ("tokens", "items", "pages", "width"), [(0, 0, 3, 2), (2, 0, 3, 2), (2, 2, 0, 2), (2, 2, 3, 0)]
)
def test_nothing_to_do(tokens, items, pages, width):
    q, cache, sinks = np.ones((tokens, 2, 4), "float32"), np.ones((pages, 4, 1, 4), "float32"), np.float32([1, 2])
    batch = np.zeros((items, width), int), np.zeros(items, int)
    starts = np.arange(items + 1)
    out, lse = kf.paged_attention(q, cache, cache, *batch, q_starts=starts, sinks=sinks, return_lse=True)
    assert_close((out, lse), (0 * q, np.broadcast_to(sinks, (tokens, 2))))
    assert_close(kf.append_pages(cache, cache, q[:, :1], q[:, :1], *batch, q_starts=starts), (cache, cache))


@pytest.mark.jax_only
def test_work_follows_the_lengths_and_the_window():
    """`score` is evaluated once for each pair of a tile, so it can count them."""
    pairs = []

    def score(s, b, h, i, j):
        jax.debug.callback(lambda j: pairs.append(int(j)), j)
        return s

    case = Requests([61, 2], heads=(1, 1), pages=1000)
    call = functools.partial(kf.paged_attention, score=score, window=(7, 0), config={"columns": 4, "lanes": 1})
    jax.block_until_ready(quick_jit(call)(*case.arguments))
    jax.effects_barrier()
    assert sorted(pairs) == [0, 1, 2, 3, *range(53, 61)]


@pytest.mark.jax_only
def test_a_step_on_a_huge_cache_copies_none_of_it():
    """It is only compiled, since each of the two arrays has 2**32 elements."""

    def step(k_pages, v_pages, q, new, table, lengths):
        pages = kf.append_pages(k_pages, v_pages, new, new, table, lengths)
        return pages, kf.paged_attention(q, *pages, table, lengths, score=lambda s, b, h, i, j: s - h * (i - j))

    pages = [jax.ShapeDtypeStruct((2**18, 16, 8, 128), dtype) for dtype in ("bfloat16", "float8_e4m3fn")]
    shapes = ((4, 32, 128), "bfloat16"), ((4, 8, 128), "bfloat16"), ((4, 2**16), "int32"), ((4,), "int32")
    program = quick_jit(step, donate_argnums=(0, 1)).lower(*pages, *(jax.ShapeDtypeStruct(*s) for s in shapes))
    memory = program.compile().memory_analysis()
    assert memory.alias_size_in_bytes == 3 * 2**32
    assert memory.temp_size_in_bytes < 2**29


@pytest.mark.slow
def test_offsets_past_two_to_the_31():
    """The cache takes 2 GB, so only the last pages lie past that offset."""
    count, case = 2**17 + 4, Requests([40], [1], page_size=16, heads=(8, 8), widths=(128, 128), pages=3)
    case.k = np.round(case.k * 20)
    batch = {"page_table": np.int32([[count - 1, 3, count - 3]]), "kv_lengths": case.lengths}

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})  # To clear the cache quickly.
    def function(q, k, batch):
        pages, _ = kf.append_pages(
            jnp.zeros((count, 16, 8, 128), "int8"), None, k, None, **batch, q_starts=[0, 40], k_scale=1
        )
        return pages[-1], kf.paged_attention(q, pages, None, **batch, v_dim=16, k_scale=1 / 16)

    last, out = function(case.q, case.k[0, :40], batch)
    assert_close(last, case.k[0, :16])
    assert_close(out, case.dense(case.k / 16, case.k[..., :16] / 16)[0])


def test_vmap_scan_and_remat():
    cases = Requests([13, 0, 7], pages=4), Requests([2, 16, 9], pages=4)
    stacked = [np.stack(each) for each in zip(*(case.arguments for case in cases), strict=True)]
    call = functools.partial(kf.paged_attention, mask=lambda b, h, i, j: j != b)
    mapped, scanned = quick_jit(
        lambda *arrays: (jax.vmap(call)(*arrays), jax.lax.map(jax.checkpoint(lambda own: call(*own)), arrays))
    )(*stacked)
    expected = np.stack([case.dense(mask=lambda b, h, i, j: j != b)[0] for case in cases])
    assert_close((mapped, scanned), (expected, expected))


@pytest.mark.parametrize(
    "kind", ["manual", *(pytest.param(each, marks=pytest.mark.slow) for each in ("explicit", "auto"))]
)
@pytest.mark.jax_only
def test_heads_split_over_devices(kind):
    backend, case, slopes = "xla", Requests([13, 0, 7], pages=4), normal((6,))
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,)
    mesh = jax.make_mesh((2,), ("heads",), types, devices=jax.devices("cpu")[:2])

    def step(q, k_pages, v_pages, k, v, table, lengths, slopes):
        pages = kf.append_pages(k_pages, v_pages, k, v, table, lengths, backend=backend)
        keywords = {"score": lambda s, b, h, i, j: s + jnp.tanh(slopes[h] * (i - j)), "sinks": slopes}
        return kf.paged_attention(q, *pages, table, lengths, backend=backend, **keywords), *pages

    of_tokens, of_pages = P(None, "heads"), P(None, None, "heads")
    specs = of_tokens, of_pages, of_pages, of_tokens, of_tokens, P(), P(), P("heads")
    old, new = (
        [way(each) for each in (case.k, case.v)] for way in (lambda x: case.paged(x, case.old_lengths), case.new)
    )
    arrays = case.q, *old, *new, case.table, case.lengths, slopes
    with jax.set_mesh(mesh):
        function = jax.shard_map(step, in_specs=specs, out_specs=specs[:3]) if kind == "manual" else step
        arrays = jax.device_put(arrays, specs)
        program = quick_jit(function).lower(*arrays).compile()
        results = program(*arrays)
    expected = case.dense(score=lambda s, b, h, i, j: s + np.tanh(slopes[h] * (i - j)), sinks=slopes)[0]
    assert_close(results, (expected, *case.arguments[1:3]))
    for result, spec in zip(results, specs, strict=False):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)
    # Only the slopes may travel, and the one bit that chooses the careful path.
    sent = re.findall(r"(\S+?)(?:{\S*})? all-(?:gather|reduce|to-all)\(", program.as_text())
    assert set(sent) <= {"f32[6]", "f32[6,1]", "pred[]"}


def test_float64_and_strict_promotion():
    case = Requests([13, 0, 7], [3, 0, 2])
    arguments = [each.astype("float64") if each.dtype == "float32" else each.astype("int64") for each in case.arguments]
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        out, lse = attend("xla", *arguments, q_starts=case.starts.astype("uint8"))
    assert_close((out, lse), case.dense(), "float64")


@pytest.mark.jax_only
def test_score_leaks_no_tracer():
    arguments = Requests([13, 0, 7]).arguments
    with jax.checking_leaks():
        out = jax.eval_shape(lambda x: kf.paged_attention(*arguments, score=lambda s, b, h, i, j: s * x[h]), np.ones(6))
    assert out.shape == (3, 6, 5)


@pytest.mark.jax_only
def test_explain_and_no_derivative():
    q, *rest = Requests([13, 0, 7]).arguments
    (kernel,) = kf.explain(kf.paged_attention, q, *rest, config={"lanes": 5}).kernels
    assert (kernel.name, kernel.backend, kernel.config["lanes"]) == ("paged_attention", kf.Backend.XLA, 5)
    with pytest.raises(kf.UnsupportedError, match="forward only"):
        jax.eval_shape(jax.grad(lambda q: kf.paged_attention(q, *rest).sum()), q)
    with pytest.raises(kf.UnsupportedError, match="has no paged_attention"):
        kf.paged_attention(q, *rest, backend="cuda")


_Q, _PAGES = np.zeros((2, 4, 8), "float32"), np.zeros((5, 4, 2, 8), "float32")
_GOOD = {"q": _Q, "k_pages": _PAGES, "v_pages": _PAGES, "page_table": [[0, 1], [2, -1]], "kv_lengths": [7, 3]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lengths": [9, 3]}, "from 0 to 8, which is what 2 pages of 4 hold"),
        ({"kv_lengths": [-1, 3]}, "runs from -1"),
        ({"kv_lengths": np.array([2**32 + 1, 3])}, "to 4294967297"),
        ({"kv_lengths": [7, 5]}, r"page_table\[1, 1\] is -1"),
        ({"kv_lengths": [7.0, 3.0]}, "Expected integer"),
        ({"kv_lengths": [7]}, r"Expected \(B, max_pages\) and \(B,\)"),
        ({"page_table": [[0, 5], [2, 0]]}, "one of the 5 pages"),
        ({"page_table": np.array([[0, 2**32], [2, 0]])}, "is 4294967296"),
        ({"q_starts": [0, 2]}, r"Expected \(B \+ 1,\)"),
        ({"q_starts": [0, 2, 1]}, "running totals"),
        ({"q_starts": [0, 1, 3]}, "at most 2"),
        ({"q_starts": [1, 1, 2]}, "from 0"),
        ({"q": np.zeros((3, 4, 8), "float32")}, "3 tokens for 2 sequences"),
        ({"q": _Q[None]}, "end to end"),
        ({"q": _Q[:, :3]}, "G divides H"),
        ({"q": _Q[..., :7]}, "of dimension 8"),
        ({"q": _Q.astype(int)}, "Cast it"),
        ({"k_pages": _PAGES[0]}, r"Expected \(P, page_size, G, D\)"),
        ({"k_pages": _PAGES.astype("uint8")}, "dtype uint8"),
        ({"v_pages": _PAGES[:4]}, "and v_pages"),
        ({"v_pages": None}, "Pass v_dim"),
        ({"v_pages": None, "v_dim": 9}, "at most 8"),
        ({"v_dim": 4}, "None or 8"),
        ({"interleaved": True}, "v_pages is None"),
        ({"k_scale": [1.0] * 4}, r"\(G,\) = \(2,\)"),
        ({"v_scale": 0.0}, "positive"),
        ({"v_scale": 1e-50}, "range of float32"),
        ({"k_pages": _PAGES.astype("int8")}, "int8, but k_scale is None"),
        ({"v_pages": _PAGES.astype("int8"), "k_scale": 1}, "int8, but v_scale is None"),
        ({"window": 3}, r"\(left, right\)"),
        ({"softcap": 0}, "positive"),
        ({"sinks": [0.0]}, r"\(H,\)"),
        ({"mask": np.ones((2, 8), bool)}, "must be a function"),
        ({"mask": lambda b, h, i, j: i - j}, "Expected a boolean"),
        ({"score": lambda s, b, h, i, j: s if i else 0}, "could not be traced"),
        ({"config": {"lanes": 0}, "backend": "xla"}, "from 1 to"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.paged_attention(**_GOOD | change)
