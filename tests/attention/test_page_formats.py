"""`append_pages`, and each layout and format of a cache, written and then read."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from paged_support import Requests, compiled, mixed, on_backends
from support import assert_close, normal, quick_jit

import kernfold as kf


def append(backend, case, k_pages, v_pages, k, v, interleaved=False, **traced):
    batch = {"page_table": case.table, "kv_lengths": case.lengths, "q_starts": case.starts}
    return compiled(kf.append_pages, backend, interleaved=interleaved)(k_pages, v_pages, k, v, **batch | traced)


def old_and_new(case):
    return *(case.paged(each, case.old_lengths) for each in (case.k, case.v)), case.new(case.k), case.new(case.v)


def assert_equal(actual, expected):
    for each, other in zip(actual, expected, strict=True):
        assert each.dtype == other.dtype
        np.testing.assert_array_equal(np.asarray(each).astype("float32"), other.astype("float32"))


@on_backends
def test_append_writes_the_new_tokens_and_nothing_else(backend):
    case = mixed()
    *pages, k, v = old_and_new(case)
    assert_equal(append(backend, case, *pages, np.nan_to_num(k), np.nan_to_num(v)), case.arguments[1:3])


@on_backends
def test_traced_nonsense_writes_nothing(backend):
    case = mixed()
    arrays, table, lengths = old_and_new(case), case.table.copy(), case.lengths.copy()
    table[0], table[1], lengths[3] = -1, len(arrays[0]), 2**31 - 1
    written = np.where(np.arange(6) == 5, case.lengths, case.old_lengths)
    actual = append(backend, case, *arrays, page_table=table, kv_lengths=lengths)
    assert_equal(actual, [case.paged(each, written) for each in (case.k, case.v)])


@on_backends
def test_traced_writes_that_lose_a_token_leave_nan(backend):
    """The first sequence has more tokens than its length, and the next two share a slot."""
    pages, new = np.zeros((4, 2, 1, 4), "float32"), normal((6, 1, 4))
    batch = {"page_table": [[0], [1], [1], [2]], "kv_lengths": [2, 1, 1, 2], "q_starts": [0, 3, 4, 5, 6]}
    actual, _ = compiled(kf.append_pages, backend)(pages, None, new, None, **{k: np.int32(v) for k, v in batch.items()})
    pages[0], pages[1, 0], pages[2, 1] = np.nan, np.nan, new[5]
    assert_equal([actual], [pages])


def test_many_tokens_are_sorted_to_find_a_shared_slot():
    pages, new = np.zeros((2, 1024, 1, 1), "float32"), normal((1026, 1, 1))
    batch = np.int32([[1], [1], [0]]), np.int32([1024, 7, 7])
    starts = np.int32([0, 1024, 1025, 1026])
    actual, _ = compiled(kf.append_pages, "xla")(pages, None, new, None, *batch, q_starts=starts)
    pages[1], pages[0, 6], pages[1, 6] = new[:1024], new[-1], np.nan
    assert_equal([actual], [pages])


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn"])
def test_with_no_scale_what_does_not_fit_is_refused_or_nan(dtype):
    pages, new = np.zeros((1, 2, 1, 2), jnp.dtype(dtype)), np.float32([[[1, -1e5]], [[1e9, 0]]])
    call = functools.partial(kf.append_pages, pages, None, v=None, page_table=[[0]], kv_lengths=[1], q_starts=[0, 1])
    assert_equal([quick_jit(call)(new)[0].ravel()], [np.array([1, np.nan, 0, 0], pages.dtype)])
    for size in 1, 1e-15:
        with pytest.raises(kf.ValidationError, match=f"in k is {1e5 * size:g}, .* Pass k_scale"):
            call(new * np.float32(size))


@pytest.mark.jax_only
def test_codes_have_no_derivative():
    def loss(pages, k):
        pages, _ = kf.append_pages(pages, None, k, None, [[0]], [1], k_scale=0.1)
        return jax.tree.leaves(pages)[0].astype("float32").sum()

    for pages in np.zeros((1, 2, 1, 8), "int8"), kf.turboquant_pages((1, 2, 1, 8)):
        with pytest.raises(kf.UnsupportedError, match="no derivative through int8 or TurboQuant"):
            jax.grad(loss, 1)(pages, normal((1, 1, 8)))


@pytest.mark.jax_only
def test_donated_pages_are_written_in_place():
    case = Requests([5, 9])
    *pages, k, v = map(jnp.array, old_and_new(case))
    addresses = [each.unsafe_buffer_pointer() for each in pages]
    pages = quick_jit(kf.append_pages, donate_argnums=(0, 1))(*pages, k, v, case.table, case.lengths)
    assert [each.unsafe_buffer_pointer() for each in pages] == addresses
    assert_equal(pages, case.arguments[1:3])


def test_gradients_of_append():
    case = Requests([5, 0, 9])
    pages, _, k, _ = (np.nan_to_num(each).astype(jnp.bfloat16) for each in old_and_new(case))
    weights = case.paged(case.k, spare=1).astype(jnp.bfloat16)

    def loss(pages, k):
        return (kf.append_pages(pages, None, k, None, case.table, case.lengths)[0] * weights).sum()

    is_new = np.isnan(case.paged(case.k, case.old_lengths)) & ~np.isnan(case.paged(case.k))
    expected = np.where(is_new, 0, weights), np.nan_to_num(case.new(case.k))
    assert_equal(quick_jit(jax.grad(loss, (0, 1)))(pages, k), [each.astype(jnp.bfloat16) for each in expected])


def stored(vectors, dtype, scale):
    vectors = vectors.astype("float64") / np.reshape(scale, (-1, 1))
    if dtype == "int8":
        return np.clip(np.round(vectors), -128, 127).astype(dtype)
    most = float(ml_dtypes.finfo(dtype).max)
    return np.clip(vectors, -most, most).astype(dtype)


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "layout", "dtype", "q_dtype"),
    [
        ("xla", "separate", "float8_e4m3fn", "bfloat16"),
        ("xla", "interleaved", "int8", "float16"),
        ("xla", "latent", "bfloat16", "bfloat16"),
        ("reference", "latent", "float8_e4m3fn", "float32"),
        _slow("reference", "interleaved", "float16", "float16"),
    ],
)
def test_layouts_and_dtypes(backend, layout, dtype, q_dtype):
    sizes = {"heads": (4, 1), "widths": (576, 576)} if layout == "latent" else {"widths": (8, 8)}
    case, dtype = Requests([13, 0, 7], **sizes), jnp.dtype(dtype)
    case.q = case.q.astype(q_dtype)
    # Small enough that some components saturate.
    unit = {"int8": 2.0**-6, "float8_e4m3fn": 2.0**-8}.get(dtype.name)
    scales = {} if unit is None else {"k_scale": unit * np.float32([1, 2])[: case.k.shape[2]], "v_scale": unit}
    if layout == "latent":
        scales.pop("v_scale", None)
    k_scale, v_scale = (scales.get(name, 1) for name in ("k_scale", "v_scale"))
    k, v = stored(case.k, dtype, k_scale), stored(case.v, dtype, v_scale)

    def pages(lengths):
        parts = {
            "separate": [k, v],
            "latent": [k],
            "interleaved": [np.stack([k, v], 3).reshape(*k.shape[:2], -1, k.shape[3])],
        }
        return [case.paged(each, lengths, 77 if dtype == "int8" else np.nan) for each in parts[layout]]

    new, interleaved = (case.new(case.k), None if layout == "latent" else case.new(case.v)), layout == "interleaved"
    written = append(backend, case, *[*pages(case.old_lengths), None][:2], *new, interleaved, **scales)
    assert_equal(jax.tree.leaves(written), pages(case.lengths))
    assert (written[1] is None) == (layout != "separate")

    function = compiled(kf.paged_attention, backend, interleaved=interleaved, v_dim=512 if layout == "latent" else None)
    out, lse = function(case.q, *written, case.table, case.lengths, **scales)
    k, v = (each.astype("float64") * np.reshape(scale, (-1, 1)) for each, scale in ((k, k_scale), (v, v_scale)))
    expected = case.dense(k, k[..., :512] if layout == "latent" else v)
    assert (out.dtype, lse.dtype) == (q_dtype, "float32")
    assert_close(out, expected[0], q_dtype)
    assert_close(lse, expected[1])


@quick_jit
def round_trip(pages, vectors):
    """Through one page that holds them all."""
    batch = {"page_table": [[0]], "kv_lengths": [len(vectors)], "q_starts": [0, len(vectors)]}
    return kf.append_pages(pages, None, vectors[:, None], None, **batch)[0].decode()[0, :, 0]


@pytest.mark.parametrize(("bits", "error"), [_slow(1, 0.3634), (4, 0.009497)])
def test_turboquant_has_the_error_of_the_best_scalar_quantizer(bits, error):
    """These are Max's figures for a Gaussian. They hold for any vector, such as one with a single large component."""
    vectors = (normal((256, 128)) ** 5 * np.logspace(-25, 25, 256)[:, None]).astype("float32")
    decoded = np.asarray(round_trip(kf.turboquant_pages((1, 256, 1, 128), bits=bits), vectors), "float64")
    errors = ((decoded - vectors) ** 2).sum(1) / (vectors.astype("float64") ** 2).sum(1)
    assert errors.mean() == pytest.approx(error, rel=0.06)


def test_unbiased_turboquant_is_right_on_average():
    vectors = normal((4, 20)) * np.float32([[1], [3], [1], [0]])
    decoded = [
        round_trip(kf.turboquant_pages((1, 4, 1, 20), bits=2, unbiased=True, seed=seed), vectors) for seed in range(400)
    ]
    mean, deviation = np.mean(decoded, 0), np.std(decoded, 0) / 20
    assert (abs(mean - vectors) <= 4 * deviation).all()
    # The one bit of the codebook alone would shrink them to 2 / pi.
    assert (mean * vectors).sum() / (vectors**2).sum() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("backend", "layout"), [("xla", "separate"), _slow("reference", "latent")])
def test_attention_on_turboquant_pages_is_that_on_their_vectors(backend, layout):
    case = Requests([7, 0, 5], [7, 0, 5], widths=(12, 9), tokens=14)
    k_pages = kf.turboquant_pages((9, 4, 2, 12), bits=5, unbiased=True)
    k_pages = k_pages._replace(norms=np.full(k_pages.norms.shape, np.nan, "float32"))
    v_pages, v = (None, None) if layout == "latent" else (kf.turboquant_pages((9, 4, 2, 9), bits=8), case.new(case.v))

    @quick_jit
    def step(k_pages, v_pages):
        batch = {"page_table": case.table, "kv_lengths": case.lengths, "q_starts": case.starts, "backend": backend}
        pages = kf.append_pages(k_pages, v_pages, case.new(case.k), v, **batch)
        return kf.paged_attention(case.q, *pages, **batch, v_dim=9), [each.decode() for each in pages if each]

    out, decoded = step(k_pages, v_pages)
    k, *v = (np.asarray(each)[case.table.clip(0, 8)].reshape(3, 12, 2, -1) for each in decoded)
    assert_close(out, case.dense(k, v[0] if v else k[..., :9])[0])
    assert np.linalg.norm(case.new(k - case.k)[:12]) < 0.2 * np.linalg.norm(case.new(case.k)[:12])


_NEW, _PAGES = np.zeros((2, 2, 8), "float32"), np.zeros((5, 4, 2, 8), "float32")
_GOOD = {
    "k_pages": _PAGES,
    "v_pages": _PAGES,
    "k": _NEW,
    "v": _NEW,
    "page_table": [[0, 1], [2, -1]],
    "kv_lengths": [7, 3],
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv_lengths": [9, 3]}, "from 0 to 8"),
        ({"kv_lengths": [7, 5]}, r"page_table\[1, 1\] is -1"),
        ({"kv_lengths": [1, 3], "q_starts": [0, 2, 2]}, "counts the new tokens too"),
        ({"page_table": [[0, 1], [1, -1]]}, "slot 2 of page 1"),
        ({"k": _NEW[:, :1]}, r"k has shape \(2, 1, 8\)"),
        ({"v": _NEW[:1]}, r"v has shape \(1, 2, 8\)"),
        ({"v": None}, "only a latent cache"),
        ({"v_pages": None}, "v has no pages"),
        ({"k_scale": float("nan")}, "finite"),
        ({"k_pages": _PAGES.astype("int8")}, "int8, but k_scale is None"),
        ({"k_pages": kf.TurboQuantPages(*[_PAGES] * 4)}, "not what kf.turboquant_pages gave"),
    ],
)
def test_bad_input_to_append(change, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.append_pages(**_GOOD | change)


@pytest.mark.parametrize(
    "change", [{"shape": (4, 1, 8)}, {"shape": (1, 4, 1, 1)}, {"bits": 0}, {"bits": 9}, {"bits": 2.5}]
)
def test_bad_input_to_turboquant(change):
    with pytest.raises(kf.ValidationError, match="Expected"):
        kf.turboquant_pages(**{"shape": (1, 4, 1, 8)} | change)
