"""The Hopper kernel of paged prefill, which leaves short runs and repairs to split-KV attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import on
from paged_support import Requests
from support import assert_close, normal

import kernfold as kf
from kernfold._attention.backends.triton import paged as split_kv
from kernfold._core.runtime import triton


def requests(*arguments, dtype="bfloat16", **sizes):
    case = Requests(*arguments, **sizes)
    case.q, case.k, case.v = (each.astype(dtype) for each in (case.q, case.k, case.v))
    return case


def finite_cache(case):
    return np.nan_to_num(case.q), case.paged(case.k, spare=9), case.paged(case.v, spare=9), case.table, case.lengths


def attend(setup, case, *arguments, **keywords):
    return setup.jit(functools.partial(kf.paged_attention, return_lse=True, **keywords))(
        *arguments, q_starts=case.starts
    )


def assert_right(actual, expected, dtype="bfloat16", rows=slice(None)):
    assert_close(actual[0][rows], expected[0][rows], dtype)
    assert_close(actual[1][rows], expected[1][rows])


@pytest.fixture
def alone(monkeypatch):
    """Nothing mends the kernel's results. The tokens of the sequences that it has not done get 0."""

    def finish(self, problem, operands, out, lse, done):
        is_done = jnp.repeat(done, jnp.diff(operands.sequences.starts), total_repeat_length=len(out))[:, None] != 0
        return jnp.where(is_done[..., None], out, 0), jnp.where(is_done, lse, 0)

    monkeypatch.setattr(split_kv.Attend, "finish", finish)
    monkeypatch.setattr(triton, "why_unavailable", lambda: None)
    yield
    jax.clear_caches()


@on("pallas-interpreted")
def test_ragged_tiles_and_a_window(setup, alone):
    case, window = requests([300, 5], [150, 2], page_size=64, heads=(1, 1), widths=(16, 8)), (140, 0)
    out, lse = attend(setup, case, *finite_cache(case), window=window)
    assert_right((out, lse), case.dense(window=window), rows=slice(150))
    assert not np.asarray(lse)[150:].any()


@on("pallas-gpu")
@pytest.mark.jax_only
@pytest.mark.parametrize(
    ("page_size", "heads", "widths", "dtype", "keywords"),
    [
        (16, (8, 2), (128, 128), "bfloat16", {}),
        (8, (7, 1), (64, 64), "float16", {"window": (300, 0), "sinks": normal((7,))}),
        (256, (2, 2), (256, 256), "bfloat16", {"causal": False}),
        (48, (4, 2), (192, 128), "bfloat16", {"causal": False, "window": (129, 70)}),
        (24, (3, 3), (40, 72), "float16", {"score": lambda s, b, h, i, j: s - 0.01 * (b + h) * (i - j)}),
    ],
)
def test_long_runs(setup, alone, page_size, heads, widths, dtype, keywords):
    counts = [96, 1000, 129, 256, 191]
    case = requests([96, 1000, 1500, 640, 777], counts, page_size=page_size, heads=heads, widths=widths, dtype=dtype)
    assert_right(attend(setup, case, *finite_cache(case), **keywords), case.dense(**keywords), dtype)


@on("pallas-gpu")
def test_any_mixture_with_nan_wherever_it_may_be(setup):
    sizes = {"page_size": 16, "heads": (8, 2), "widths": (128, 128), "tokens": 700, "pages": 130}
    function, rng = setup.jit(functools.partial(kf.paged_attention, return_lse=True)), np.random.default_rng(0)
    for counts in ([0] * 5, [700, 0, 0, 0, 0], [1] * 5, [95, 1, 96, 9, 400], [2, 300, 1, 200, 0]):
        case = requests(counts + rng.integers(0, 1300, 5), counts, **sizes)
        for arguments in case.arguments, finite_cache(case):
            assert_right(function(*arguments, q_starts=case.starts), case.dense())
    case.v[1, case.lengths[1] - 7], case.k[3, case.lengths[3] - 90] = np.nan, np.nan
    assert_right(function(*finite_cache(case), q_starts=case.starts), case.dense())
    expected = case.losing(case.dense(), 3)
    case.table[3, 1] = 2**31 - 1
    assert_right(function(*finite_cache(case), q_starts=case.starts), expected)


@on("pallas-gpu")
def test_interleaved_pages(setup):
    case = requests([400, 30], [260, 1], page_size=32, heads=(4, 2), widths=(64, 64))
    q, k, v, *rest = finite_cache(case)
    pages = np.stack([k, v], 3).reshape(*k.shape[:2], 4, 64)
    assert_right(attend(setup, case, q, pages, None, *rest, interleaved=True), case.dense())
