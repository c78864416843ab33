"""A function of tensors means the same once it is recorded and translated for JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import need, quick_jit

import kernfold as kf

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402, N812
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks  # noqa: E402
from torch_support import array_of  # noqa: E402

from kernfold._core.torch.functions import Recorded, record  # noqa: E402

LIKE = torch.zeros(1)
TABLE = torch.linspace(-2, 3, 15).reshape(3, 5)
HALVES = TABLE.bfloat16()
TIMES = torch.tensor([0, 3, 4, 9, 20]) * 2**31 + 7
EDGES = torch.tensor([1, 3, 4])
SMALL = torch.tensor([100, 120, -100, 7, 0], dtype=torch.int8)
# Points (s, b, h, i, j), with ties, zeros and differences of both signs.
POINTS = [(0.0, 0, 0, 0, 0), (1.0, 1, 2, 1, 4), (-2.5, 2, 1, 4, 0), (0.3, 0, 2, 2, 3), (25.0, 1, 0, 3, 1)]


def in_place(s, b, h, i, j):
    total = torch.zeros(())
    total += s
    total.mul_(i)
    s -= total
    return s


SCORES = {
    "division": lambda s, b, h, i, j: s + (i - j) // 3 + (i - j) % 3 * 10 + (i - j) / 3 + 7 // (h + 1) + 7 % (h - 3),
    "rounding": lambda s, b, h, i, j: (
        torch.div(i - j, 3, rounding_mode="trunc") + torch.fmod(i - j, 3) * 10 + s.round() + s.int() + s // 0.4
    ),
    "reflected": lambda s, b, h, i, j: (1 - s) * 2**-h + 3 / (s + 7) + 2.0**-h + (2 > i) + (TABLE[0, 1] - s),  # noqa: SIM300
    "indices": lambda s, b, h, i, j: TABLE[h, i - j] * s + TABLE[b][-1 - j] + TABLE[:, j][-1] + TABLE[..., 1:][0, h],
    "lookups": lambda s, b, h, i, j: (
        s * TABLE.index_select(1, j).permute(1, 0).narrow(1, 1, 2).sum()
        + TABLE[b].gather(0, i.long().expand(2))[1] * TABLE.take(i.long() + j)
        + F.embedding(h, TABLE)[j]
        + torch.cat([s[None], TABLE[b]]).flatten()[j]
    ),
    "halves": lambda s, b, h, i, j: HALVES[h, i] * 1.01 + (j + 299) + s.half(),
    "small integers": lambda s, b, h, i, j: s + (SMALL[i] + SMALL[j]) + SMALL[i] * j,
    "large integers": lambda s, b, h, i, j: s + (TIMES[i] - TIMES[j]) % 1001 + i.long() * 2654435761 % 11,
    "bits": lambda s, b, h, i, j: s + (i ^ j) + (~i & 6 | h) + (i << 2) + (-j >> 1) + (1 << h),
    "kinks": lambda s, b, h, i, j: s.abs() + s.clamp(0, 1) + F.relu(s) + torch.max(s, s * s) + (i - j).clamp(min=-1),
    "magnitudes": lambda s, b, h, i, j: abs(s * abs(i - j) - abs(j - 3) * abs(h - 1)),
    "choices": lambda s, b, h, i, j: (
        torch.where(i > j, s, -1) + s.where(i < j, 2.0) + s.masked_fill(h == 1, torch.finfo(s.dtype).eps)
    ),
    "functions": lambda s, b, h, i, j: (
        20 * torch.tanh(s / 20) + torch.exp2(-(h + 1) * 8.0 / 3) + torch.log1p(i) + torch.special.erf(s) + s**2
    ),
    "activations": lambda s, b, h, i, j: F.gelu(s) + F.silu(s) + F.softplus(s, 2) + F.logsigmoid(s) + s.sigmoid(),
    "decomposed": lambda s, b, h, i, j: F.leaky_relu(s, 0.2) + F.elu(s) + torch.lerp(s, s * s, 0.3) + F.mish(s),
    "vectors": lambda s, b, h, i, j: (
        s * (TABLE.T[i] - TABLE.T[j]).square().sum(-1) + TABLE[b] @ TABLE[h] + TABLE[h].norm() + TABLE[b].max()
    ),
    "made anew": lambda s, b, h, i, j: (
        s * torch.tensor([1, 2, 3], device=h.device)[h].to(s.dtype) + torch.full_like(s, 2) + s.detach() * s
    ),
    "in place": in_place,
    "other spellings": lambda s, b, h, i, j: (
        torch.div(input=s, other=2) + torch.ops.aten.tanh.default(s) + (F.relu(t := s * 2, inplace=True), t)[1]
    ),
    "searches": lambda s, b, h, i, j: (
        s.copysign(j - i) * torch.bucketize(i, EDGES) + torch.searchsorted(EDGES, j, right=True) + TABLE[b].cumsum(0)[j]
    ),
    "similarities": lambda s, b, h, i, j: (
        F.cosine_similarity(TABLE.T[i] + s, TABLE.T[j], 0)
        + torch.cdist(TABLE[None, b] * s, TABLE[None, h], 3)[0, 0]
        + torch.dist(TABLE[b] * s, TABLE[h] * s)
        + (TABLE[b] - s).norm(math.inf)
    ),
    "statistics": lambda s, b, h, i, j: (
        F.layer_norm(TABLE[b] + s * TABLE[h] ** 2, (5,)).flip(0).roll(1)[j]
        + (TABLE[b] * s).logsumexp(0)
        + (TABLE[h] - s).abs().argmin()
    ),
    "chained lookups": lambda s, b, h, i, j: (
        s * TABLE.index_select(1, i - j + 4 & 3).index_select(0, h).view(()) + TABLE[None, :, -1 - i][0][b]
    ),
    "unbound": lambda s, b, h, i, j: s * TABLE[:, j].unbind()[2],
}


def assert_same(name, function, found):
    def call(tensors, *point):
        return Recorded(found.text, found.needs_x64, tensors)(*point)

    def with_slope(tensors, s, *indices):
        return jax.jvp(lambda s: call(tensors, s, *indices), (s,), (jnp.float32(1),))

    with jax.enable_x64(found.needs_x64):
        arrays = [jnp.asarray(array_of(each)) for each in found.tensors]
        run = quick_jit(with_slope if name == "score" else lambda tensors, s, *indices: (call(tensors, *indices), 0))
        for s, *indices in POINTS:
            value, slope = run(arrays, np.float32(s), *map(np.int32, indices))
            logit = torch.tensor(s, requires_grad=True)
            right = function(*[logit * 1] * (name == "score"), *(torch.tensor(each).int() for each in indices))
            assert f"torch.{value.dtype}" == str(right.dtype)
            np.testing.assert_allclose(np.float64(value), right.item(), rtol=2e-6, atol=1e-6)
            if name == "score" and "floor_divide(v0" not in found.text:
                np.testing.assert_allclose(slope, torch.autograd.grad(right, logit)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", SCORES)
def test_values_dtypes_and_slopes_are_pytorchs(name):
    assert_same("score", SCORES[name], record("score", SCORES[name], LIKE))


def test_int64_keeps_its_width_only_where_that_may_matter():
    ids = torch.arange(5)
    assert not record("mask", lambda b, h, i, j: (ids[i] // 2 == ids[j] - ids[0]) & (j < i + ids[b]), LIKE).needs_x64
    assert record("mask", lambda b, h, i, j: ids[i] * 99999 > j, LIKE).needs_x64
    assert record("mask", lambda b, h, i, j: ids[i] > 2**32, LIKE).needs_x64
    assert record("mask", lambda b, h, i, j: TIMES[i] == TIMES[j], LIKE).needs_x64


@pytest.mark.parametrize(
    "lookup",
    [
        lambda t, h, i, j: t.index_select(2, j).index_select(1, i).index_select(0, h).squeeze(),
        lambda t, h, i, j: t[h].index_select(0, i + j).squeeze(0)[j],
        lambda t, h, i, j: F.embedding(i + j, t[0])[h],
    ],
)
def test_a_chain_of_lookups_in_a_wide_table_stays_in_the_kernel(lookup):
    need("triton")
    table, q = torch.randn(2, 80, 80), torch.randn(1, 20, 2, 16)
    bias = torch.stack([lookup(table, *map(torch.tensor, at)) for at in np.ndindex(2, 20, 20)]).view(2, 20, 20)
    with kf.options(interpret=True):
        found = kf.attention(q, q, q, score=lambda s, b, h, i, j: s + lookup(table, h, i, j), backend="triton")
    right = F.scaled_dot_product_attention(*[q.transpose(1, 2).double()] * 3, bias.double()).transpose(1, 2)
    torch.testing.assert_close(found, right.float())


def window(size):
    near = and_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: i - j < size, noop_mask)
    return or_masks(near, lambda b, h, i, j: size + 2 == j)


def test_a_number_that_changes_becomes_an_operand():
    masks = [window(size) for size in (1, 2, 3, 1)]
    found = [record("mask", mask, LIKE) for mask in masks]
    assert found[1].text == found[2].text
    assert found[0].text == found[3].text
    for mask, each in zip(masks[:3], found, strict=False):
        assert_same("mask", mask, each)


def test_a_changed_number_promotes_as_a_number():
    for factor in (1.5, 1.01):

        def score(s, b, h, i, j, factor=factor):
            return s + HALVES[h, i] * factor + SMALL[i] * int(factor * 50)

        assert_same("score", score, found := record("score", score, LIKE))
    assert found.text.count("number") == 2


@pytest.mark.slow
def test_dynamo_records_the_same_functions():
    @torch.compile(fullgraph=True, backend="eager")
    def recording(like, size):
        found = [record("score", score, like) for score in SCORES.values()] + [record("mask", window(size), like)]
        return [(each.text, each.needs_x64, each.tensors) for each in found]

    *scores, _ = recording(LIKE, 1)
    for score, found in zip(SCORES.values(), scores, strict=True):
        assert_same("score", score, Recorded(*found))
    recording(LIKE, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same("mask", window(3), Recorded(*recording(LIKE, 3)[-1]))


def test_what_dynamo_computes_behind_the_recorders_back_is_no_constant():
    def score(s, b, h, i, j):
        return s + (TABLE * s).T[0, 0]

    with pytest.raises(Exception, match=r"ValidationError|an attribute"):
        torch.compile(lambda like: record("score", score, like).tensors, fullgraph=True, backend="eager")(LIKE)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, g: -g)


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, r"bool\(\)"),
        (lambda s, b, h, i, j: s * h.item(), "item"),
        (lambda s, b, h, i, j: math.exp(s), r"float\(\)"),
        (lambda s, b, h, i, j: s * [1, 2][h], "indexes something that is no tensor"),
        (lambda s, b, h, i, j: s * np.ones(3)[h], "NumPy"),
        (lambda s, b, h, i, j: s + TABLE[0, i:j].sum(), "slice"),
        (lambda s, b, h, i, j: s + TABLE[s], "an index is torch.float32"),
        (lambda s, b, h, i, j: s + TABLE[7, h], "out of bounds"),
        (lambda s, b, h, i, j: s + torch.rand_like(s), "rand_like"),
        (lambda s, b, h, i, j: torch.special.bessel_j0(s), "bessel_j0"),
        (lambda s, b, h, i, j: s + TABLE[h].sort()[0][0], "sort"),
        (lambda s, b, h, i, j: Reversed.apply(s), "autograd.Function"),
        (lambda s, b, h, i, j: torch.ops.prims.tanh(s), "prims.tanh"),
        (lambda s, b, h, i, j: s.float().add_(1) * s, "in place through a view"),
        (lambda s, b, h, i, j: s + jnp.ones(()), "could not be traced"),
        (lambda s, b, h, i, j: jnp.tanh(s), "could not be traced"),
        (lambda s, b, h, i: s, r"score\(s, b, h, i, j\).*positional"),
        (lambda s, b, h, i, j: None, "must return a tensor"),
    ],
)
def test_the_operation_at_fault_is_named(score, message):
    with pytest.raises(kf.ValidationError, match=message):
        jax.eval_shape(record("score", score, LIKE), jnp.float32(0), *[jnp.int32(0)] * 4)


Q = torch.linspace(-1, 1, 96).reshape(2, 6, 1, 8).sin()
PLACES, ROW = torch.arange(6), TABLE[0, :4]


@pytest.mark.slow
def test_a_compiled_score_never_loses_the_backward_of_an_autograd_function():
    def attend(q):
        return kf.attention(q, q, q, score=lambda s, b, h, i, j: Reversed.apply(s))

    with pytest.raises(Exception, match=r"Reversed, an autograd\.Function"):
        torch.compile(attend, fullgraph=True, backend="eager")(Q)
    with pytest.raises(kf.ValidationError, match=r"autograd\.Function"):
        torch.compile(attend, backend="eager")(Q)


@pytest.mark.slow
@pytest.mark.parametrize("has_break", [False, True])
def test_a_compiled_score_may_be_checkpointed_or_break_the_graph(has_break):
    def score(s, b, h, i, j):
        s = s * TABLE[0, b]
        if has_break:
            torch._dynamo.graph_break()
        return s - abs(i - j)

    def attend(q):
        return kf.attention(q, q, q, score=score)

    def layer(q):
        return attend(q) if has_break else torch.utils.checkpoint.checkpoint(attend, q, use_reentrant=False)

    q, compiled = Q.clone().requires_grad_(), torch.compile(layer, fullgraph=not has_break, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(q).square().sum(), q) for each in (compiled, attend)))


@pytest.mark.slow
def test_the_matmul_operator_compiles_with_quantized_weights():
    qw = kf.quantize(TABLE.T, "int8")
    torch.testing.assert_close(torch.compile(lambda x: x @ qw, fullgraph=True, backend="eager")(TABLE), TABLE @ qw)


@pytest.mark.parametrize(
    "terms",
    [
        {"mask": lambda b, h, i, j: ROW[j] < 0},
        {"score": lambda s, b, h, i, j: s + ROW[i - j + 1], "causal": True},
        {"score": lambda s, b, h, i, j: s + TABLE[..., h, i.long()]},
    ],
)
def test_an_index_that_the_shapes_put_out_of_range_is_refused(terms):
    with pytest.raises(kf.ValidationError, match=r"an index runs from .* on an axis of size"):
        kf.attention(Q, Q, Q, **terms)


LENGTHS = dict.fromkeys(("q_lengths", "kv_lengths"), torch.tensor([4, 6]))


@pytest.mark.parametrize(
    ("terms", "lost"),
    [
        ({"mask": lambda b, h, i, j: ROW[i] == ROW[j], **LENGTHS}, [0, 6]),
        ({"score": lambda s, b, h, i, j: s + ROW[i - j], **LENGTHS}, [0, 6]),
        ({"score": lambda s, b, h, i, j: s + ROW[PLACES[j] * b]}, [0, 6]),
        ({"mask": lambda b, h, i, j: ROW[PLACES[i] - PLACES[j]] > 9, "causal": True}, [2, 2]),
    ],
)
def test_any_other_index_out_of_range_gives_nan(terms, lost):
    assert kf.attention(Q, Q, Q, **terms)[..., 0, 0].isnan().sum(1).tolist() == lost


def test_a_paged_sequence_that_outgrows_a_table_is_nan():
    out = kf.paged_attention(Q[:, 0], Q, Q, PLACES[:2, None], torch.tensor([4, 5]), mask=lambda b, h, i, j: ROW[j] < 9)
    assert out[:, 0, 0].isnan().tolist() == [False, True]


def test_usual_indices_need_no_check_at_run_time():
    def mask(b, h, i, j):
        return TABLE[b, (i - j + 4) // 2] + TABLE[h][abs(i - j)] < ROW[(i - j).clamp(0, 3)] + ROW[PLACES[j] % 4]

    found, ends = record("mask", mask, LIKE), {0: (0, 2), 1: (0, 2), 2: (0, 4), 3: (0, 4)}
    function = Recorded(found.text, False, [array_of(each) for each in found.tensors])
    assert not jax.eval_shape(lambda *given: function.strays(ends, True, *given), *[jnp.int32(0)] * 4)


def test_a_table_of_no_tokens_can_be_indexed():
    q, ids = Q[:, :0], PLACES[:0]
    assert kf.attention(q, q, q, mask=lambda b, h, i, j: ids[i] == ids[j]).shape == q.shape


def test_the_default_dtype_of_an_earlier_call_does_not_stay():
    def attend():
        return kf.attention(Q, Q, Q, score=lambda s, b, h, i, j: s + j / 7)

    torch.set_default_dtype(torch.bfloat16)
    try:
        attend()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(attend(), kf.attention(Q, Q, Q, bias=PLACES / 7))


def test_an_expanded_pool_and_batched_cotangents_are_refused():
    with pytest.raises(kf.ValidationError, match=r"v_pages .* is expanded"):
        kf.append_pages(Q.clone(), Q[:1].expand_as(Q), Q[0, :1], Q[0, :1], PLACES[None, :1], PLACES[1:2])
    q = Q.clone().requires_grad_()
    with pytest.raises(kf.UnsupportedError, match="one cotangent at a time"):
        torch.autograd.grad(kf.attention(q, q, q), q, torch.stack([Q, Q]), is_grads_batched=True)
