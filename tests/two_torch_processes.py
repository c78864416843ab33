"""One of two processes that compare split calls and split training with whole ones. Arguments: its rank and a file."""

import copy
import datetime
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import kernfold as kf
from kernfold.compat.torch_nn import scaled_dot_product_attention

RANK = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=200), 2, RANK)
MESH = dist.init_device_mesh("cpu", (2,))
torch.manual_seed(0)


def placed(tensor, axis):
    return distribute_tensor(tensor, MESH, [Replicate() if axis is None else Shard(axis)], src_data_rank=None)


def check(function, operands, result_axes, gathers=False, split_function=None):
    """Each operand is a shape or a tensor, and the axis that is split."""
    whole = [torch.randn(x, dtype=torch.float64, requires_grad=True) if type(x) is tuple else x for x, _ in operands]
    split = [placed(x.detach(), at).requires_grad_(x.requires_grad) for x, (_, at) in zip(whole, operands, strict=True)]
    with CommDebugMode() as messages:
        results = function(*split)
    assert gathers or not messages.get_total_counts()
    results = split_function(*split) if split_function else results
    results, right = (each if isinstance(each, tuple) else (each,) for each in (results, function(*whole)))
    assert [each.placements for each in results] == [(Replicate() if x is None else Shard(x),) for x in result_axes]
    results = [each.full_tensor() for each in results]
    torch.testing.assert_close(results, list(right))
    if results[0].requires_grad and torch.is_grad_enabled():
        for outs in (results, right):
            sum(each.sin().sum() for each in outs).backward()
        for part, other in zip(split, whole, strict=True):
            if other.grad is not None:
                torch.testing.assert_close(part.grad.full_tensor(), other.grad)


def attention(q, k, v, sinks, slopes):
    documents = torch.tensor([[0, 0, 1, 1, 1], [0, 0, 0, 0, 1]])
    return kf.attention(
        q,
        k,
        v,
        sinks=sinks,
        segment_ids=documents,
        score=lambda s, b, h, i, j: s + slopes[b, h] * (j - i),
        mask=lambda b, h, i, j: j <= i + b + h,
        return_lse=True,
    )


def split_calls():
    q, k, small = (2, 5, 4, 8), (2, 5, 2, 8), [((4,), None), ((2, 4), None)]
    check(attention, [(q, 0), (k, 0), (k, 0), *small], [0, 0])
    check(attention, [(q, 2), (k, 2), (k, 2), *small], [2, 2])
    check(attention, [(q, 2), *[((2, 5, 1, 8), None)] * 2, *small], [2, 2])
    check(attention, [(q, 1), (k, 1), (k, 2), *small], [None, None], gathers=True)
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    check(scaled_dot_product_attention, [((2, 4, 5, 8), 1)] * 3 + [((5, 5), None)], [1], split_function=compiled)

    def recurrence(q, k, v, decay, state):
        return kf.linear_attention(q, k, v, log_decay=-decay * decay, initial_state=state, return_state=True)

    check(recurrence, [(k, 2), (k, 2), (q, 2), ((4,), 0), ((2, 4, 8, 8), 1)], [2, 1])
    check(kf.linear_cross_entropy, [((2, 5, 8), 0), ((8, 11), None), (torch.randint(11, (2, 5)), 0)], [0])

    def mean_loss(hidden, w, labels, bias):
        return kf.linear_cross_entropy(hidden, w, labels, bias=bias, transpose_w=True, reduction="mean")

    # The processes ignore different numbers of tokens.
    labels = torch.tensor([[1, -100, -100], [0, 10, 4]])
    check(mean_loss, [((2, 3, 8), 0), ((11, 8), 0), (labels, 0), ((11,), None)], [None], gathers=True)

    table, lengths = torch.tensor([[2, 0], [1, 3]]), torch.tensor([5, 3])
    pages = [placed(torch.zeros(4, 4, 2, 8), 2) for _ in "kv"]
    new = torch.randn(2, 2, 8)
    kf.append_pages(*pages, placed(new, 1), placed(new, 1), table, lengths)
    torch.testing.assert_close(pages[1].full_tensor()[[0, 1], [0, 2]], new)
    with torch.no_grad():
        operands = [((2, 4, 8), 1), *[((4, 4, 2, 8), 2)] * 2]
        check(lambda *x: kf.paged_attention(*x, table, lengths), operands, [1])
    with pytest.raises(kf.UnsupportedError, match="written in place"):
        kf.append_pages(*[placed(torch.zeros(4, 4, 2, 8), 0)] * 2, new, new, table, lengths)

    twice = placed(torch.randn(1, 9, 2, 8).expand(2, -1, -1, -1), 0)
    first, second = kf.attention(twice, twice, twice, dropout=0.5).full_tensor()
    assert not torch.allclose(first, second), "The shards dropped the same pairs."


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = torch.nn.Embedding(11, 16), torch.nn.Linear(16, 48)
        self.slopes = torch.nn.Parameter(torch.rand(2))

    def forward(self, tokens):
        q, k, v = self.qkv(self.embedding(tokens)).unflatten(-1, (3, 2, 8)).unbind(-3)
        out = kf.attention(q, k, v, causal=True, score=lambda s, b, h, i, j: s + self.slopes[h] * (j - i))
        return kf.linear_cross_entropy(out.flatten(-2), self.embedding.weight.T, tokens.roll(-1, 1)).mean()


def trained(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for tokens in batches:
        optimizer.zero_grad()
        model(tokens).backward()
        optimizer.step()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]


def split_training():
    model, batches = Model(), torch.randint(11, (3, 4, 6))
    right = trained(copy.deepcopy(model), batches)
    for wrap in (torch.nn.parallel.DistributedDataParallel, lambda module: fully_shard(module, mesh=MESH)):
        torch.testing.assert_close(trained(wrap(copy.deepcopy(model)), batches.chunk(2, 1)[RANK]), right)


split_calls()
split_training()
dist.destroy_process_group()
