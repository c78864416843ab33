"""What the split-KV kernels do by themselves: the plan, the check of a traced batch, and skipping masked pages."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import assert_like_dense, on
from paged_support import Requests
from support import assert_close, need, normal, quick_jit
from test_serving_kernels import GPU, INTERPRETED, SLOW, assert_right, attend, cases, rounded

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.runtime import triton


@pytest.mark.jax_only
@pytest.mark.parametrize(
    ("sequences", "tokens", "pages", "expected"),
    [
        (64, None, 256, "attend merge"),
        (1, None, 4096, "attend merge"),
        (4096, None, 4, "attend"),
        (1000, None, 256, "plan attend merge"),
        (8, 8, 128, "attend merge"),
        (64, 320, 128, "attend merge"),
    ],
)
def test_a_step_of_decoding_is_only_these_launches(monkeypatch, sequences, tokens, pages, expected):
    need("triton")
    names = []

    def record(kernel, *_):
        names.append(kernel.name.removeprefix("split_kv_"))
        return triton.Compiled(kernel.name, "sm_0", b"", "", 32, 0, 0, 0)

    monkeypatch.setattr(triton, "compile_kernel", record)
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    q, cache = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((tokens or sequences, 32, 128), (2**16, 16, 8, 128)))
    table, lengths, starts = (
        jax.ShapeDtypeStruct(x, "int32") for x in ((sequences, pages), (sequences,), (sequences + 1,))
    )
    call = jax.jit(functools.partial(kf.paged_attention, return_lse=True, backend="triton"))
    call.trace(q, cache, cache, table, lengths, q_starts=tokens and starts)
    assert names == expected.split()


@on(GPU)
@pytest.mark.jax_only
def test_xla_adds_no_launch_to_a_decode_and_its_bits_repeat(setup):
    case = rounded(Requests([3000, 70, 900], page_size=16, heads=(4, 2), widths=(64, 64)), "bfloat16")
    arguments = jax.device_put(case.arguments)
    program = jax.jit(functools.partial(kf.paged_attention, return_lse=True)).lower(*arguments).compile()
    assert " fusion(" not in program.as_text() and program.as_text().count(" custom-call(") == 1
    first, *others = jax.device_get([program(*arguments) for _ in range(50)])
    assert_right(first, case.dense(), "bfloat16")
    assert all(np.array_equal(*both) for each in others for both in zip(first, each, strict=True))


@cases(
    "sequences is_decode draws",
    ([INTERPRETED], 4, False, 10),
    ([SLOW], 4, True, 3),
    ([GPU], 6, False, 200),
    ([GPU], 100, False, 30),
    ([GPU], 40, True, 30),
    ([GPU], 300, True, 10),
)
@pytest.mark.jax_only
def test_the_kernels_find_the_mistakes_that_xla_finds(setup, sequences, is_decode, draws):
    rng, longest = np.random.default_rng(0), 20 if setup.is_interpreted else 1200
    counts = None if is_decode else [2, 0, *[1] * (sequences - 2)]
    case = Requests(rng.integers(2, longest, sequences), counts, heads=(2, 1), page_size=8)
    q, k, v = case.q, *(np.nan_to_num(each) for each in case.arguments[1:3])

    def call(backend, table, lengths, starts, left):
        keywords = {"q_starts": None if is_decode else starts, "window": (left, 0), "backend": backend}
        return kf.paged_attention(q, k, v, table, lengths, return_lse=True, config={}, **keywords)

    ours, theirs = (quick_jit(functools.partial(call, backend)) for backend in ("triton", "xla"))
    lost = []
    for _ in range(draws):
        table, lengths, starts = case.table.copy(), case.lengths.copy(), case.starts.copy()
        table[rng.integers(sequences), rng.integers(table.shape[1])] = rng.choice([-1, len(k), 2**31 - 1])
        lengths[rng.integers(sequences)] = rng.choice([0, -3, 8 * table.shape[1] + 1, 2**31 - 1, 1])
        starts[rng.integers(len(starts), size=rng.integers(3))] = rng.choice([-2, 0, 1, 3, len(q), len(q) + 1])
        given = table, lengths, starts, np.int32(rng.choice([-1, 2, longest // 2, 2**30], p=[0.1, 0.3, 0.3, 0.3]))
        out, lse = theirs(*given)
        # With a negative window, xla leaves 0 beside a padding token's lse of NaN.
        assert_close(ours(*given), (np.where(np.isnan(lse)[..., None], np.nan, out), lse))
        lost.append(np.isnan(lse).mean())
    assert 0 < np.mean(lost) < 1


@cases("lengths heads", ([INTERPRETED], [1100, 30, 0, 600, 800], 1), ([GPU], [*range(0, 1500, 20), 3000, 900], 8))
def test_more_sequences_than_a_wave_holds(setup, lengths, heads):
    """The later ones are cut into more splits."""
    case = rounded(Requests(lengths, page_size=16, heads=(heads, heads), widths=(16, 16)), "bfloat16")
    config = {"decode_programs": 3, "decode_columns": 128}
    call = setup.jit(functools.partial(kf.paged_attention, return_lse=True, config=config))
    assert_right(call(*case.arguments), case.dense(), "bfloat16")


def _sinks_and_window(xp):
    return lambda b, h, i, j: (j < 3) | (i - j < 20)


def _chosen_pages(xp):
    chosen = xp.asarray(np.random.default_rng(0).random((3, 4, 600)) < 0.1)
    return lambda b, h, i, j: chosen[b, h, j // 16] | (i == j)


def _tree(xp):
    """Each token sees its own branch, of eight that take turns in runs of 16."""
    branch = xp.asarray(np.arange(9600) // 16 % 8)
    return lambda b, h, i, j: branch[i] == branch[j]


def _poisoned(case, mask):
    """Put NaN in the pages that the mask empties, and count the others."""
    live = 0
    for b, length in enumerate(case.lengths):
        h, i, j = np.indices((case.q.shape[1], np.diff(case.starts)[b], case.k.shape[1]), sparse=True)
        i = i + length - i.size
        seen = np.broadcast_to(mask(b, h, i, j) & (j <= i), (len(h), i.size, j.size))
        seen = seen.reshape(case.k.shape[2], -1, j.size // case.page_size, case.page_size).any((1, 3))
        is_empty = ~np.repeat(seen, case.page_size, 1).T
        case.k[b, is_empty] = case.v[b, is_empty] = np.nan
        live += seen.sum()
    return live


@cases(
    "make counts page_size",
    ([INTERPRETED, GPU], _chosen_pages, None, 16),
    ([SLOW, GPU], _sinks_and_window, [3, 1, 2], 7),
    ([SLOW, GPU], _tree, [40, 1, 2], 1),
    ([GPU], _tree, None, 256),
)
def test_a_mask_that_empties_pages(setup, make, counts, page_size):
    lengths = [140, 0, 530] if setup.is_interpreted else [9000, 0, 530]
    case = rounded(Requests(lengths, counts, page_size=page_size, heads=(4, 2), widths=(64, 64)), "bfloat16")
    expected = case.dense(mask=make(np))
    _poisoned(case, make(np))
    call = functools.partial(
        kf.paged_attention,
        return_lse=True,
        mask=make(jnp),
        config={"decode_programs": 4} if setup.is_interpreted else {},
    )
    assert_right(setup.jit(call)(*case.arguments, q_starts=counts and case.starts), expected, "bfloat16")


@cases(
    "make counts", ([INTERPRETED], _sinks_and_window, None), ([INTERPRETED], _tree, [14]), ([SLOW], _chosen_pages, [2])
)
@pytest.mark.jax_only
def test_emptied_pages_are_neither_read_nor_multiplied(setup, monkeypatch, make, counts):
    from kernfold._core.runtime.triton_interpreter import _Builder

    counted, load, dot = collections.Counter(), _Builder.create_masked_load, _Builder.create_dot

    def counting_load(builder, pointers, mask, *rest):
        counted[pointers.get_element_ty().name] += mask.data.sum()
        return load(builder, pointers, mask, *rest)

    monkeypatch.setattr(_Builder, "create_masked_load", counting_load)
    monkeypatch.setattr(_Builder, "create_dot", lambda *given: counted.update(["dot"]) or dot(*given))
    # The pages alone are float16, and a tile is one page. With 14 tokens it is the prefill tile.
    case = Requests([480], counts, page_size=16, heads=(4, 1), widths=(16, 16))
    case.k, case.v = case.k.astype("float16"), case.v.astype("float16")
    expected, live = case.dense(mask=make(np)), _poisoned(case, make(np))
    config = {"rows": 64, "columns": 16, "decode_columns": 16}
    assert_right(attend(setup, case, mask=make(jnp), config=config), expected, "float32")
    assert live <= 15 and (counted["fp16"], counted["dot"]) == (live * 2 * 16 * 16, live * 2)


@cases("counts dtype", ([SLOW, GPU], None, "bfloat16"), ([GPU], [70, 1, 2], "float16"))
def test_paged_heads_of_512(setup, counts, dtype):
    case = rounded(Requests([600, 0, 33], counts, page_size=16, heads=(8, 2), widths=(512, 512)), dtype)
    call = setup.jit(functools.partial(kf.paged_attention, return_lse=True))
    assert_right(call(*case.arguments, q_starts=counts and case.starts), case.dense(), dtype)


@on(GPU)
@pytest.mark.parametrize("queries", [1, 20])
def test_few_queries_with_heads_of_512(setup, queries):
    q, k, v = (x.astype(jnp.bfloat16) for x in normal((2, queries, 8, 512), (2, 700, 2, 512), (2, 700, 2, 512)))
    lengths = np.int32([613, 70])
    assert_like_dense(setup, lambda attention, *arrays: attention(*arrays, causal=True, kv_lengths=lengths), q, k, v)
    assert kf.explain(kf.attention, q, k, v).kernels[0].config["split"]
