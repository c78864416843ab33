"""Hopper's kernel for a latent cache: on a GPU, and one case in the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import on
from paged_support import Requests
from support import assert_close, need, normal

import kernfold as kf
from kernfold._attention.backends import shares
from kernfold._attention.backends.triton import paged
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site

GPU, INTERPRETED = "pallas-gpu", "pallas-interpreted"


def requests(lengths, counts=None, *, heads, widths=(576, 512), page_size=16, dtype="bfloat16", **sizes):
    case = Requests(lengths, counts, page_size=page_size, heads=(heads, 1), widths=(widths[0], 1), **sizes)
    case.q, case.k = case.q.astype(dtype), case.k.astype(dtype)
    case.v = case.k[..., : widths[1]]
    return case


def compiled(setup, case, **keywords):
    need("triton")
    return setup.jit(functools.partial(kf.paged_attention, v_dim=case.v.shape[-1], return_lse=True, **keywords))


def arguments(case):
    return case.q, case.paged(case.k), None, case.table, case.lengths


def assert_right(actual, expected, dtype="bfloat16"):
    assert_close(actual[0], expected[0], dtype)
    assert_close(actual[1], expected[1])


@on(GPU)
@pytest.mark.parametrize(("heads", "page_size", "dtype"), [(16, 64, "float16"), (128, 16, "bfloat16")])
def test_decode_at_any_lengths(setup, heads, page_size, dtype):
    sizes, function = {"heads": heads, "page_size": page_size, "dtype": dtype, "pages": 2560 // page_size}, None
    for lengths in [2500, 0, 1, 64, 65], [769] * 5, [0] * 5, [3, 2047, 9, 1300, 0]:
        case = requests(lengths, **sizes)
        function = function or compiled(setup, case)
        assert_right(function(*arguments(case)), case.dense(), dtype)


@on(GPU)
@pytest.mark.jax_only
@pytest.mark.parametrize("count", [300, 1100])
def test_more_sequences_than_teams_with_lost_ones(setup, count):
    rng = np.random.default_rng(0)
    case = requests(rng.integers(30, 200, count), rng.integers(1, 5, count), heads=8, widths=(320, 256), page_size=24)
    expected = case.losing(case.dense(), 7, 100, 299)
    case.table[7, 0], case.table[100, 1], case.lengths[299] = -1, 2**31 - 1, 2**30
    function = compiled(setup, case)
    assert_right(function(*arguments(case), q_starts=case.starts), expected)
    case.starts[[0, 50]] = 1, case.starts[53]
    plain = compiled(setup, case, backend="xla")(*arguments(case), q_starts=case.starts)
    assert (np.isnan(function(*arguments(case), q_starts=case.starts)[1]) == np.isnan(plain[1])).all()


@on(INTERPRETED, GPU)
def test_score_mask_window_and_sinks_with_hidden_nan(setup):
    heads, widths = (3, (128, 128)) if setup.is_interpreted else (44, (576, 512))
    case = requests([600, 0, 2, 70, 9], [2, 1, 4, 3, 1], heads=heads, widths=widths, page_size=8, tokens=12)
    slopes, sinks, table = normal((heads,), (heads,), (heads, 7))

    def keywords(slopes, table):
        return {
            "score": lambda s, b, h, i, j: s - 0.002 * slopes[h] * (i - j) + table[h, (i - 2 * j + b) % 7],
            "mask": lambda b, h, i, j: (j != 300) & ((j + h) % 5 != 0),
            **{"causal": False, "window": (450, 1), "sinks": sinks},
        }

    case.k[0, :148], case.k[0, 300, 0, 5], case.k[3, 69, 0, 100] = np.nan, np.inf, np.nan
    expected = case.dense(**keywords(slopes, table))
    assert 0 < np.isnan(expected[0]).mean() < 0.2
    case.table[0, :18], case.table[4, 1], expected = -1, -1, case.losing(expected, 4)
    function = compiled(setup, case, **keywords(*map(jnp.array, (slopes, table))))
    assert_right(function(*arguments(case), q_starts=case.starts), expected)


@on(INTERPRETED, GPU)
def test_a_mask_of_pages_with_a_score_along_the_diagonals(setup):
    heads, widths, longest = (2, (128, 128), 700) if setup.is_interpreted else (128, (576, 512), 20000)
    case = requests([longest, 300, 17, 64], [40, 1, 3, 2], heads=heads, widths=widths)
    chosen = np.random.default_rng(0).random((4, longest // 16 + 1)) < [[0.3], [0], [1], [0.5]]

    def keywords(chosen):
        return {
            "score": lambda s, b, h, i, j: s - 0.002 * (i - j),
            "mask": lambda b, h, i, j: chosen[b, j // 16] | ((j == i - 100) & (h == 1) & (b == 0)),
        }

    function = compiled(setup, case, **keywords(jnp.array(chosen)))
    assert_right(function(*arguments(case), q_starts=case.starts), case.dense(**keywords(chosen)))


@pytest.mark.jax_only
def test_the_plan_has_only_the_pages_that_a_mask_leaves(monkeypatch):
    need("triton")
    case, plans = requests([1000, 300, 0], heads=8, widths=(128, 128)), []

    def plan_only(routine, problem, config, operands, *given):
        found = routine.shares(problem, 8, 3, 64, 64).plan(operands, given)
        jax.debug.callback(plans.append, found)
        return routine.fallback.by_default(problem, operands)

    monkeypatch.setattr(paged.Attend, "run", plan_only)
    with kf.options(interpret=jax.default_backend() == "cpu", backend="triton"):
        kf.paged_attention(
            *map(jax.device_put, arguments(case)), v_dim=128, mask=lambda b, h, i, j: j % 160 == 19 + 999 * b
        )
    jax.effects_barrier()
    ((plan, lists),) = plans
    assert plan[4:, shares.TILES].tolist() == [2, 1, 1]
    assert lists.pieces[0, :7].tolist() == [[case.table[0, page], 16 * page] for page in range(1, 63, 10)]


@on(GPU)
def test_a_prompt_beside_single_tokens_and_a_capped_infinity(setup):
    case = requests([900, 300, 40], [150, 1, 2], heads=16, widths=(512, 512), page_size=128)
    expected = case.dense(softcap=3.0, window=(200, 0))[0]
    case.k[2, 39, 0, 3], expected[-1] = np.inf, np.nan
    function = compiled(setup, case, softcap=3.0, window=(200, 0))
    assert_close(function(*arguments(case), q_starts=case.starts)[0], expected, "bfloat16")


@on(GPU)
def test_values_at_both_ends_of_the_range_and_logits_far_from_zero(setup):
    case = requests([1500, 900, 1500], heads=16, widths=(192, 128))
    case.q[..., :128] = 0
    case.v[0], case.v[1] = abs(case.v[0]).clip(0, 1) * 3e38, case.v[1] * 1e-33
    case.q[2, :, 128:], case.k[2, ..., 128:] = np.round(case.q[2, :, 128:]), np.round(case.k[2, ..., 128:])
    case.q[2, :, -1], case.k[2, ..., -1] = 1024, -1024
    out, _ = compiled(setup, case)(*arguments(case))
    assert_close(list(out), list(case.dense()[0]), "bfloat16")


@pytest.mark.jax_only
@pytest.mark.parametrize(
    ("pages", "dtype", "keywords", "reason"),
    [
        ((9, 16, 2, 576), "bfloat16", {}, "one KV head"),
        ((9, 16, 1, 544), "bfloat16", {}, "0 or 64 more"),
        ((9, 7, 1, 576), "bfloat16", {}, "multiple of 8"),
        ((9, 16, 1, 576), "bfloat16", {"k_scale": 2}, "no scale"),
        ((9, 16, 1, 576), "float8_e4m3fn", {}, "all bfloat16"),
    ],
)
def test_other_calls_are_declined_with_a_reason(monkeypatch, pages, dtype, keywords, reason):
    need("pallas")
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    shapes = (2, 16, pages[3]), pages, (2, 4), (2,)
    q, pages, *batch = map(jax.ShapeDtypeStruct, shapes, ("bfloat16", dtype, "int32", "int32"))
    with pytest.raises(kf.UnsupportedError, match=reason):
        jax.eval_shape(
            functools.partial(kf.paged_attention, v_dim=512, backend="pallas", **keywords), q, pages, None, *batch
        )


@pytest.mark.gpu
@pytest.mark.jax_only
def test_it_is_the_default_unless_config_is_tritons():
    need("pallas")
    q, pages, _, *batch = arguments(requests([70], heads=16, widths=(128, 128)))

    def report(**keywords):
        call = functools.partial(kf.paged_attention, v_dim=128, **keywords)
        return kf.explain(lambda q, pages: call(q, pages, None, *batch), jnp.array(q), jnp.array(pages)).kernels[0]

    assert report().backend == "pallas" and "config" in report(config={"decode_stages": 3}).passed_over["pallas"]


@pytest.mark.gpu
@pytest.mark.jax_only
def test_a_layer_of_a_stacked_tensor_is_read_in_place():
    need("torch")
    need("pallas")
    import torch

    case = requests([700, 130], heads=128, dtype="float16", pages=800)
    q, pages, table, lengths = (torch.tensor(each, device="cuda") for each in arguments(case) if each is not None)
    layer = torch.stack([pages * torch.nan, pages], 1)[:, 1]
    for cache in pages, layer:
        torch.cuda.reset_peak_memory_stats()
        actual = kf.paged_attention(q, cache, None, table, lengths, v_dim=512, return_lse=True, backend="pallas")
        assert_right([each.cpu().numpy() for each in actual], case.dense(), "float16")
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < pages.nbytes
