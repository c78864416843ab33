"""The conformance suite: every backend of attention against the dense definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import CASES, KEY, coin, documents
from attention_support import (
    INTERPRETED,
    KERNELS,
    PLAIN,
    SETUPS,
    assert_as_accurate,
    assert_like_dense,
    dense,
    dense_with_pairs,
    dropout_pattern,
    exact_and_plain,
    is_float,
    on,
    quick_jit,
    to_fp8,
    with_gradients,
)
from support import assert_close, exact, normal

import kernfold as kf


def draws(case):
    """Operands and cotangents. The error of a few numbers is a matter of luck, so those are drawn several times."""
    (rows, columns), (heads, key_heads), (width, value_width) = case.tokens, case.heads, case.widths
    shapes = [(rows, heads, width), (columns, key_heads, width), (columns, key_heads, value_width)]
    shapes += [(rows, heads, value_width), (rows, heads)]
    has_few = any(is_float(array) and array.size < 16 for array in jax.tree.leaves(case.arrays))
    for seed in range(4 if has_few else 1):
        q, k, v, d_out, d_lse = normal(*((case.items, *shape) for shape in shapes), seed=seed, dtype=case.dtype)
        case.prepare(q, k, v)
        yield case.arrays | dict(q=q, k=k, v=v), (d_out, d_lse.astype("float32"))


def with_nan_padding(arrays, cotangents):
    def padded(array, name, axis=1):
        if name not in arrays:
            return array
        in_use = np.arange(array.shape[axis]) < arrays[name][:, None]
        return np.where(np.expand_dims(in_use, [at for at in (1, 2, 3) if at != axis]), array, array.dtype.type("nan"))

    changed = {name: padded(arrays[name], "q_lengths" if name == "q" else "kv_lengths") for name in "qkv"}
    if "bias" in arrays:
        changed["bias"] = padded(padded(arrays["bias"], "q_lengths", 2), "kv_lengths", 3)
    return arrays | changed, (padded(cotangents[0], "q_lengths"), cotangents[1])


def both_passes(attention, case, arrays, cotangents):
    """`attention` gives (out, lse) and something more, which is returned last."""

    def call(floats):
        rest = arrays | floats
        q, k, v = map(rest.pop, "qkv")
        return attention(q, k, v, **case.arguments(**rest))

    floats = {name: array for name, array in arrays.items() if not isinstance(array, tuple) and is_float(array)}
    (out, lse), pull, more = jax.vjp(call, floats, has_aux=True)
    gradients = {f"d_{name}": gradient for name, gradient in pull(cotangents)[0].items()}
    return {"out": out, "lse": lse, **gradients}, more


def stacked(results):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *results)


def dropout_weights(name):
    case = CASES[name]
    if "key" not in case.arrays:
        return 1
    arguments = case.arguments(**case.arrays)
    rate, size = arguments["dropout"], (case.items, case.heads[0], *case.tokens)
    return dropout_pattern(KEY, rate, size, q_offset=arguments.get("q_offset")) / (1 - rate)


@functools.lru_cache(maxsize=1)
def expected(name):
    """The results in float64, those of the plain implementation, and which queries and keys are in no pair."""
    case, weights = CASES[name], dropout_weights(name)

    def attention(q, k, v, dropout=0, key=None, **arguments):
        return dense_with_pairs(q, k, v, weights=weights, **arguments)

    run = exact_and_plain(functools.partial(both_passes, attention, case))
    (right, pairs), (plain, _) = stacked([run(*draw) for draw in draws(case)])
    seen = pairs[0].reshape(case.items, case.heads[1], -1, case.tokens[1]).any(2)
    return right, plain, ~pairs[0].any(3).swapaxes(1, 2), ~seen.swapaxes(1, 2)


# The reference has no tiles, so a few cases reach all of its code.
QUICK_ON_REFERENCE = {"causal", "everything", "a score that the graph cannot express"}
# These are there for the kernels' tiles. On xla, other cases take the same paths.
SLOW_ON_XLA = {"no arguments", "unmasked patches of an image", "neighbourhood", "block table", "129 tokens"}
SLOW_ON_XLA |= {"192 tokens", "everything in float32", "wide heads in float32"}


# These have shapes that are there for a GPU's tiles, or numbers that other cases reach on a CPU.
NOT_ON_LLVM = {"no arguments", "127 tokens", "192 tokens", "heads of 512", "everything with heads of over 256"}
NOT_ON_LLVM |= {"everything", "everything, deterministic", "short sequences with dropout", "bias for 2 of 2 items"}
QUICK_ON_LLVM = {"causal", "one query", "documents", "learned relative bias", "dense mask with an empty last row"}


def setups(name):
    return *CASES[name].setups, *["llvm"] * ("triton-gpu" in CASES[name].setups and name not in NOT_ON_LLVM)


def marks(name, setup):
    quick = {"reference": QUICK_ON_REFERENCE, "llvm": QUICK_ON_LLVM}.get(setup)
    is_slow = name not in quick if quick else setup == "xla" and name in SLOW_ON_XLA
    return SETUPS[setup].marks + [pytest.mark.slow] * is_slow


@pytest.mark.parametrize(
    ("name", "setup"),
    [pytest.param(name, each, marks=marks(name, each)) for name in CASES for each in setups(name)],
    indirect=["setup"],
)
def test_results_and_gradients(name, setup):
    case = CASES[name]

    def attention(*operands, **arguments):
        with kf.options(deterministic=case.deterministic):
            return kf.attention(*operands, **arguments, return_lse=True), None

    run = setup.jit(functools.partial(both_passes, attention, case))
    inputs = [with_nan_padding(*draw) for draw in draws(case)]
    results = stacked([run(*each)[0] for each in inputs])
    right, plain, idle_queries, idle_keys = expected(name)
    assert_as_accurate(results, right, plain)
    if case.arrays.keys() & {"q_lengths", "kv_lengths"}:
        # NaN in the padding has a kernel's results repaired, which would hide its faults.
        assert_as_accurate(stacked([run(*each)[0] for each in draws(case)]), right, plain)
    for result, idle in dict(out=idle_queries, d_q=idle_queries, d_k=idle_keys, d_v=idle_keys).items():
        assert not results[result][:, idle].any(), f"{result} is not exactly 0 where there is no pair"
    for _ in range(3 * case.deterministic):
        for result, again in run(*inputs[0])[0].items():
            assert np.asarray(again).tobytes() == results[result][0].tobytes(), f"{result} changed"


_IN_FP8 = [(name, "pallas-gpu") for name, case in CASES.items() if "pallas-gpu" in case.setups]
_IN_FP8 += [("everything", each) for each in ("xla", "llvm", "triton-gpu")]
_IN_FP8 += [("most things, small", each) for each in INTERPRETED]


@pytest.mark.parametrize(
    ("name", "setup"), [pytest.param(name, each, marks=marks(name, each)) for name, each in _IN_FP8], indirect=["setup"]
)
def test_fp8(name, setup):
    case, weights = CASES[name], dropout_weights(name)
    arrays, cotangents = next(draws(case))
    arrays |= {name: arrays[name].astype("float8_e4m3fn") for name in "qkv"}
    # Powers of 2 keep the scaled operands exact in every dtype.
    powers, heads = np.random.default_rng(0).choice, (*case.heads, case.heads[1])
    scales = [powers(np.float32([1, 1, -1, 0.5, 2]), (case.items, count)) for count in heads]

    def plain(q, k, v, **arrays):
        wide = "float64" if q.dtype == "float64" else "float32"
        q, k, v = (x.astype(wide) * scale[:, None, :, None] for x, scale in zip((q, k, v), scales, strict=True))
        arguments = {name: value for name, value in case.arguments(**arrays).items() if name not in ("dropout", "key")}
        (out, lse), _ = dense_with_pairs(q, k, v, weights=weights, rounded=to_fp8, **arguments)
        return out if wide == "float64" else out.astype("bfloat16"), lse

    def ours(arrays, scales):
        q, k, v = map((rest := dict(arrays)).pop, "qkv")
        given = dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))
        return kf.attention(q, k, v, **case.arguments(**rest), **given, return_lse=True)

    (right, right_lse), (rough, _) = exact_and_plain(lambda arrays: plain(**arrays))(arrays)
    out, lse = setup.jit(ours)(with_nan_padding(arrays, cotangents)[0], scales)
    assert_as_accurate(out, right, rough)
    # The tensor cores add FP8 products with 14 bits, which is far finer than the operands.
    assert_close(lse, right_lse, "float16")


@on("pallas-gpu")
@pytest.mark.parametrize(("width", "config"), [(64, {"groups": 2, "columns": 176, "stages": 2}), (256, None)])
def test_a_packed_mask_in_tiles_of_any_width(setup, width, config):
    def program(attention, q, k, v, mask):
        # The lengths vary by item, so they stay outside the bits.
        keywords = dict(mask=mask, causal=True, kv_lengths=np.int32([391, 200]), q_offset=100)
        keywords |= {"config": config} if attention is kf.attention else {}
        return with_gradients(functools.partial(attention, **keywords), q, k, v)

    arrays = normal((2, 301, 2, width), *[(2, 391, 1, width)] * 2, dtype="bfloat16")
    assert_like_dense(setup, program, *arrays, coin(1, 2, 301, 391))


@on(*PLAIN, "llvm", *KERNELS)
def test_four_queries_on_two_cached_keys(setup):
    q, k, v = normal((4, 1, 16), (2, 1, 16), (2, 1, 16), dtype="bfloat16")
    out, lse = jax.device_get(setup.jit(functools.partial(kf.attention, causal=True, return_lse=True))(q, k, v))
    assert not out[:2].any()
    assert lse[:2, 0].tolist() == [-np.inf, -np.inf]
    np.testing.assert_array_equal(out[2], v[0])


@on(*PLAIN, "llvm", *KERNELS)
@pytest.mark.parametrize(
    ("arguments", "means"),
    [(dict(kv_lengths=[3, 8]), [[1] * 8, [3.5] * 8]), (dict(window=(0, 1)), [[*np.arange(7) + 0.5, 7]] * 2)],
    ids=["kv_lengths", "window"],
)
def test_equal_logits_average_the_visible_values(setup, arguments, means):
    zeros, v = np.zeros((2, 8, 1, 1), "bfloat16"), np.arange(8).astype("bfloat16").reshape(8, 1, 1)
    out = setup.jit(functools.partial(kf.attention, **arguments))(zeros, zeros, v)
    assert np.asarray(out, "float32")[..., 0, 0].tolist() == means


@on("xla", "llvm", *KERNELS)
@pytest.mark.jax_only
def test_new_layouts_compile_nothing_and_empty_tiles_are_never_read(setup):
    q, k, v = normal(*[(1, 768, 1, 64)] * 3, dtype="bfloat16")
    run = setup.jit(lambda v, ids: kf.attention(q, k, v, segment_ids=ids))
    right = exact_and_plain(lambda q, k, v, ids: dense(q, k, v, segment_ids=ids))
    for layout in ([768], [5, 251, 512], [100, 28, 300, 340]):
        assert_as_accurate(run(v, documents(layout)), *right(q, k, v, documents(layout)))
    # In a tile that is visited, a masked NaN would still meet a weight of 0.
    v[:, 512:] = np.nan
    assert np.isfinite(np.asarray(run(v, documents([256, 512])), "float32")[:, :256]).all()
    assert run._cache_size() == 1


@on("xla", "llvm", *KERNELS)
def test_one_array_as_every_operand_of_two_layers(setup):
    def layers(attention, x):
        return attention(x, x, x, causal=True), attention(x, x, x, window=(0, 70))

    assert_like_dense(setup, layers, normal((1, 200, 2, 64), dtype="bfloat16") / np.array(4, "bfloat16"))


@on("pallas-gpu")
@pytest.mark.parametrize(("head_parts", "widths"), [(1, (64, 64)), (4, (64, 64)), (2, (96, 40))])
def test_more_tiles_than_a_gpu_has_blocks_with_heads_in_parts(setup, head_parts, widths):
    def program(attention, *operands):
        config = {} if attention is dense else {"config": {"head_parts": head_parts}}
        return with_gradients(functools.partial(attention, causal=True, **config), *operands)

    shapes = [(71, 130, 18, widths[0]), (71, 130, 3, widths[0]), (71, 130, 3, widths[1])]
    assert_like_dense(setup, program, *normal(*shapes, dtype="bfloat16"))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_and_no_structure(rate):
    pattern, of_another_key = (dropout_pattern(key, rate, (2, 2, 256, 256)) for key in (KEY, jax.random.key(1)))
    z, other = ((each - (1 - rate)) / np.sqrt(rate * (1 - rate)) for each in (pattern, of_another_key))
    # If pairs are independent, each of these has mean 0 and variance 1.
    products = [z, z * other, *((z * np.roll(z, 1, axis)).take([0], axis) for axis in (0, 1))]
    for step in (1, 2, 8, 77):
        down, right = np.roll(z, step, 2), np.roll(z, step, 3)
        corner = np.roll(down, step, 3)
        products += [z * down, z * right, z * corner, z * down * right, z * down * right * corner]
    products.append((z * z.swapaxes(2, 3))[..., *np.triu_indices(256, 1)])
    assert max(abs(each.sum()) / np.sqrt(each.size) for each in products) < 4
    # The second moment of the correlations of rows, or of columns, is the sum over all rectangles.
    for lines in (z, z.swapaxes(2, 3)):
        correlations = (lines @ lines.swapaxes(2, 3))[..., *np.triu_indices(256, 1)] / 16
        assert abs(correlations.var() - 1) < 0.05 and abs(correlations).max() < 8
        assert abs(lines.sum(-1).var() / 256 - 1) < 0.2
    # Neither the sizes nor the form of the key matter, and decoding continues the pattern of training.
    later = dropout_pattern(jax.random.wrap_key_data(KEY), rate, (1, 1, 5, 90), q_offset=40)
    np.testing.assert_array_equal(later, pattern[:1, :1, 40:45, :90])


@pytest.mark.parametrize(
    ("items", "rows", "columns", "value_width"), [(2, 0, 5, 3), (2, 4, 0, 3), (0, 4, 5, 3), (2, 4, 5, 0)]
)
def test_axes_of_length_zero(items, rows, columns, value_width):
    q, k, v, sinks = normal((items, rows, 2, 8), (items, columns, 1, 8), (items, columns, 1, value_width), (2,))

    def results(attention, *arrays):
        def call(q, k, v, sinks):
            arguments = dict(causal=True, q_offset=1, score=lambda s, b, h, i, j: s + sinks[i - j], return_lse=True)
            return *attention(q, k, v, sinks=sinks, **arguments), attention(q, k, v, return_lse=True)[1]

        values, pull = jax.vjp(call, *arrays)
        return values, pull(jax.tree.map(jnp.ones_like, values))

    right = exact(quick_jit(functools.partial(results, dense)), q, k, v, sinks)
    assert_close(quick_jit(functools.partial(results, kf.attention))(q, k, v, sinks), right)
