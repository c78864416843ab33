"""The drop-ins for PyTorch's attention functions, against the originals in float64."""

import inspect
import warnings

import pytest
from support import assert_close, host, need, normal

import kernfold as kf

torch = pytest.importorskip("torch")
from torch.nn.attention import flex_attention as flex  # noqa: E402

from kernfold.compat import torch_nn  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
sdpa = torch.nn.functional.scaled_dot_product_attention


def compare(ours, original, *shapes, device="cpu", dtype="float32"):
    """Compare the results, and the gradients of all the inputs."""
    inputs = [torch.tensor(each).to(getattr(torch, dtype)) for each in normal(*shapes)]

    def run(function, tensors):
        tensors = [each.detach().requires_grad_() for each in tensors]
        outs = function(*tensors)
        outs = outs if isinstance(outs, tuple) else (outs,)
        cotangents = [torch.tensor(normal(each.shape, seed=1)).bfloat16().to(each) for each in outs]
        return *outs, *torch.autograd.grad(outs, tensors, cotangents)

    right = run(original, [each.double() for each in inputs])
    assert_close(run(ours, [each.to(device) for each in inputs]), host(right), dtype, slack=2)


KEPT = torch.tensor(normal((2, 5, 7)) > 0) & (torch.arange(5) != 3)[:, None]
SDPA_CASES = {
    "causal, more keys": ([(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4)], {"is_causal": True, "scale": 0.7}),
    "causal, grouped": ([(2, 4, 7, 8), (2, 2, 5, 8), (2, 2, 5, 8)], {"is_causal": True, "enable_gqa": True}),
    "a mask of heads with an empty row": ([(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"attn_mask": KEPT}),
    "an added mask": ([(2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (5, 7)], {}),
    "matrices": ([(5, 8), (7, 8), (7, 3)], {"attn_mask": KEPT[0]}),
    "broadcast": ([(3, 1, 1, 5, 8), (2, 2, 7, 8), (1, 7, 8)], {}),
    "other heads of values": ([(6, 5, 8), (2, 7, 8), (3, 7, 8)], {"enable_gqa": True}),
    "all dropped": ([(5, 8), (7, 8), (7, 3)], {"dropout_p": 1.0}),
}


@pytest.mark.parametrize("case", SDPA_CASES)
def test_scaled_dot_product_attention(case):
    shapes, keywords = SDPA_CASES[case]
    compare(lambda *x: torch_nn.scaled_dot_product_attention(*x, **keywords), lambda *x: sdpa(*x, **keywords), *shapes)


def test_a_causal_bias_is_not_read_as_numbers():
    from torch.nn.attention.bias import causal_lower_right

    compare(
        lambda *x: torch_nn.scaled_dot_product_attention(*x, causal_lower_right(5, 7)),
        lambda *x: sdpa(*x, torch.ones(5, 7, dtype=torch.bool).tril(2)),
        *[(1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8)],
    )


def flexible(function, length, block=4):
    """Documents with a prefix, ALiBi with learned slopes, a learned relative bias and a softcap."""

    def call(q, k, v, slopes, relative):
        documents = (torch.arange(length, device=q.device) * 3 // length).expand(2, length)
        causal = flex.or_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: j < 2 + b)
        mask = flex.and_masks(causal, lambda b, h, i, j: documents[b, i] == documents[b, j])
        blocks = flex.create_block_mask(mask, 2, None, length, length, q.device, block)

        def score(s, b, h, i, j):
            return 5 * torch.tanh(s / 5) + slopes[h].to(s.dtype) * (j - i) / length + relative[(i - j) // 2 % 9]

        out, aux = function(q, k, v, score, blocks, 0.3, True, return_aux=flex.AuxRequest(lse=True))
        return out, aux.lse

    return call


def by_definition(q, k, v, score_mod, block_mask, scale, enable_gqa, return_aux):
    """PyTorch's own has no gradients on a CPU."""
    b, h, i, j = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    kept = flex.create_mask(block_mask.mask_mod, *b.shape, device="cpu")
    s = score_mod(q @ k.mT * scale, b, h, i, j).masked_fill(~kept, -torch.inf)
    return s.softmax(-1) @ v, flex.AuxOutput(lse=s.logsumexp(-1))


@pytest.mark.parametrize("device", DEVICES)
def test_flex_attention_with_gradients_of_what_it_closes_over(device):
    length, width, dtype = (11, 8, "float32") if device == "cpu" else (300, 64, "bfloat16")
    shapes = (2, 4, length, width), (2, 2, length, width), (2, 2, length, width), (4,), (9,)
    ours, right = flexible(torch_nn.flex_attention, length), flexible(by_definition, length)
    compare(ours, right, *shapes, device=device, dtype=dtype)


@pytest.mark.slow
def test_flex_attention_is_pytorchs_also_when_compiled():
    q, k, v, slopes = map(torch.tensor, normal((2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8), (4,)))
    blocks = flex.create_block_mask(lambda b, h, i, j: (j <= i) & (i != 2), None, None, 5, 9, "cpu")

    def call(function, q, k, v, slopes, cap):
        def score(s, b, h, i, j):
            return cap * torch.tanh(s / cap) + slopes[h] * (j - i)

        return function(q, k, v, score, blocks, enable_gqa=True)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for cap in (2.0, 3.0, 4.0):
        with warnings.catch_warnings(action="ignore"):
            right = call(flex.flex_attention, q.double(), k.double(), v.double(), slopes.double(), cap)
        assert_close(compiled(torch_nn.flex_attention, q, k, v, slopes.requires_grad_(), cap), host(right))
        slopes = slopes.detach() * 2
    slopes.requires_grad_()
    outs = [each(torch_nn.flex_attention, q, k, v, slopes, 5.0).square().sum() for each in (compiled, call)]
    assert_close(torch.autograd.grad(outs[0], slopes), host(torch.autograd.grad(outs[1], slopes)))


def test_blocks_without_a_function_are_kept():
    counts, indices = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    blocks = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=4)
    kept = (torch.arange(8) // 4)[:, None] != torch.arange(8) // 4
    compare(lambda *x: torch_nn.flex_attention(*x, block_mask=blocks), lambda *x: sdpa(*x, kept), *[(2, 2, 8, 8)] * 3)


SHIFT = 0


def test_what_a_function_reads_is_never_stale():
    q, table, settings = torch.tensor(normal((1, 2, 6, 8))), torch.zeros(6), {"slope": 1.0}

    def score(s, b, h, i, j):
        return s + table[j] + settings["slope"] * (j + SHIFT) % 2.5

    for step in range(3):
        added = table + settings["slope"] * (torch.arange(6) + SHIFT) % 2.5
        assert_close(torch_nn.flex_attention(q, q, q, score), host(sdpa(*[q.double()] * 3, added.double()[None])))
        table[step], settings["slope"], globals()["SHIFT"] = 3, step / 2, SHIFT + 1


@pytest.mark.interpreted
def test_a_mask_of_int64_ids_runs_in_the_kernel():
    need("triton")
    q, documents = torch.tensor(normal((1, 1, 64, 16))), torch.arange(64) // 32
    blocks = flex.create_block_mask(lambda b, h, i, j: documents[i] == documents[j], None, None, 64, 64, "cpu")
    with kf.options(backend="triton", interpret=True):
        out = torch_nn.flex_attention(q, q, q, block_mask=blocks)
    assert_close(out, host(sdpa(*[q.double()] * 3, documents[:, None] == documents)))


def test_the_signature_is_pytorchs():
    ours, theirs = (inspect.signature(each.flex_attention).parameters.values() for each in (torch_nn, flex))
    assert [(each.name, each.kind, each.default) for each in ours] == [(e.name, e.kind, e.default) for e in theirs]


def test_refusals():
    q, k = torch.ones(1, 4, 5, 8), torch.ones(1, 2, 5, 8)
    with pytest.raises(kf.ValidationError, match="enable_gqa"):
        torch_nn.scaled_dot_product_attention(q, k, k)
    with pytest.raises(kf.ValidationError, match=r"key is a numpy\.ndarray"):
        torch_nn.scaled_dot_product_attention(q, q.numpy(), q)
    with pytest.raises(kf.ValidationError, match="attn_mask has dtype"):
        torch_nn.scaled_dot_product_attention(q, q, q, torch.ones(5, 5).long())
    with pytest.raises(kf.ValidationError, match="made for the lengths"):
        torch_nn.flex_attention(q, q, q, block_mask=flex.create_block_mask(flex.noop_mask, 1, 1, 4, 4, "cpu"))
    with pytest.raises(kf.UnsupportedError, match="max_scores"):
        torch_nn.flex_attention(q, q, q, return_aux=flex.AuxRequest(max_scores=True))
