"""Attention's Triton kernels on PyTorch tensors, through the host code that JAX runs too."""

import math

import numpy as np
import pytest
from paged_support import Requests
from support import assert_close, need, python

from kernfold._attention.backends.triton.launches import dense_tiling, split_kv
from kernfold._attention.backends.triton.launches.dense import FlashAttention
from kernfold._attention.problems.dense import COLUMN, ROW, Attention, Shape, dot
from kernfold._attention.problems.paged import Cache, Paged
from kernfold._core.ir import graph
from kernfold._core.runtime import cuda

GPU = pytest.mark.gpu
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "unaligned": lambda x: torch.nn.functional.pad(x, (1, 0))[..., 1:],
}


@pytest.fixture(autouse=True)
def _frameworks():
    """PyTorch is imported only if these tests run."""
    global torch
    need("triton")
    need("torch")
    import torch


def launcher(tensor):
    """The launcher, and the GPU's compute capability and multiprocessors."""
    from kernfold._core.torch.launcher import TorchLauncher

    if not tensor.is_cuda:
        return TorchLauncher(tensor.device), (90, 2)
    gpu = cuda.gpu(tensor.device.index)
    return TorchLauncher(tensor.device), (int(gpu.architecture[3:]), gpu.multiprocessors)


def causal(width, offset=0):
    one, no_sink = graph.const(1, "float32"), graph.const(-math.inf, "float32")
    return Attention(dot(), width**-0.5, COLUMN <= ROW + offset, one, no_sink)  # noqa: SIM300


def attention(q, k, v, d_out=None):
    """out, and given its cotangent also dq, dk and dv."""
    shape, (launch, gpu) = Shape.of(q, k, v), launcher(q)
    problem = causal(shape.width, shape.columns - shape.rows)
    call, config = FlashAttention(launch, problem, shape, q, k, v), dense_tiling.default(problem, shape, f"sm_{gpu[0]}")
    out, shift, total, alarms = call.forward(config)
    (out,) = call.repair(gpu[1], [alarms], [out])
    if d_out is None:
        return [out]
    rows = shift, total.log(), (out.float() * d_out).sum(-1).transpose(1, 2)
    *gradients, of_queries, of_keys = call.backward(config, d_out, rows)
    return [out, *call.repair(gpu[1], [of_queries, of_keys], gradients, d_out, *rows)]


def definition(q, k, v, d_out=None):
    q, k, v = inputs = [each.cpu().double().requires_grad_() for each in (q, k, v)]
    k, v = (each.repeat_interleave(q.shape[2] // each.shape[2], 2) for each in (k, v))
    logits = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5
    keep = torch.ones(logits.shape[2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    out = torch.einsum("bhij,bjhd->bihd", logits.where(keep, -math.inf).softmax(-1), v)
    return [out.detach(), *(() if d_out is None else torch.autograd.grad(out, inputs, d_out.cpu().double()))]


def operands(device, items, queries, keys, width):
    """q, k, v and d_out, with 4 query and 2 KV heads."""
    generator, sides = torch.Generator().manual_seed(0), ((queries, 4), (keys, 2), (keys, 2), (queries, 4))
    return [torch.randn(items, *side, width, generator=generator).to(device, torch.float16) for side in sides]


def assert_right(actual, expected):
    assert_close([each.cpu().double().numpy() for each in actual], [np.asarray(each) for each in expected], "float16")


@pytest.mark.parametrize(
    ("device", "view"), [("cpu", "transposed"), *(pytest.param("cuda", view, marks=GPU) for view in VIEWS)]
)
def test_causal_attention_and_its_gradients(device, view):
    arrays = operands(device, *((1, 20, 75, 8) if device == "cpu" else (2, 300, 450, 64)))
    assert_right(attention(*map(VIEWS[view], arrays)), definition(*arrays))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
def test_a_masked_nan_reaches_no_earlier_query(device):
    q, k, v, _ = operands(device, 1, 20, 20, 16)
    (expected,) = definition(q, k, v)
    v[:, -1] = expected[:, -1] = math.nan
    assert_right(attention(q, k, VIEWS["transposed"](v)), [expected])


@GPU
def test_new_lengths_on_a_side_stream_compile_nothing(triton_kernels):
    compiled, stream = [], torch.cuda.Stream()
    for sizes in (1, 200, 333), (3, 777, 1001), (2, 130, 131):
        arrays = operands("cuda", *sizes, 64)[:3]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # A kernel on any other stream would run before its operands exist.
            torch.cuda._sleep(10**8)
            results = attention(*(VIEWS["transposed"](each.clone()) for each in arrays))
        stream.synchronize()
        assert_right(results, definition(*arrays))
        compiled.append(dict(triton_kernels))
    assert compiled[0] == compiled[1] == compiled[2]


def requests(lengths, width, **sizes):
    case = Requests(lengths, page_size=16, heads=(4, 2), widths=(width, width), **sizes)
    case.q, case.k, case.v = (each.astype("float16") for each in (case.q, case.k, case.v))
    return case


def tensors(case, device):
    """The arguments of `decode`. A query reaches all the keys to its left, and none to its right."""
    return [torch.tensor(each, device=device) for each in (*case.arguments, case.starts, np.int32([2**30, 0]))]


def decode(q, k_pages, v_pages, table, lengths, starts, reach):
    """out and lse."""
    shape, (launch, gpu) = Shape.of(q[:, None], k_pages, v_pages)._replace(columns=1), launcher(q)
    problem, cache = Paged(causal(shape.width), shape, "separate", True, True), Cache(k_pages, v_pages, None, None)
    config = split_kv.configure(problem, cache, table, gpu)
    out, shift, log_sum = split_kv.paged_attention(
        launch, gpu, problem, config, q, cache, (table, lengths, starts), reach
    )
    return out, problem.pairs.factor * shift + log_sum


@pytest.mark.parametrize(
    ("device", "view"), [("cpu", "transposed"), *(pytest.param("cuda", view, marks=GPU) for view in VIEWS)]
)
def test_paged_decode(device, view):
    case = requests([530, 0, 7], 16) if device == "cpu" else requests([5000, 0, 7, 1234], 128)
    q, k_pages, v_pages, *rest = tensors(case, device)
    q = q.transpose(0, 1).contiguous().transpose(0, 1) if view == "transposed" else VIEWS[view](q)
    assert_right(decode(q, VIEWS[view](k_pages), VIEWS[view](v_pages), *rest), case.dense())


@GPU
def test_decode_with_new_batches_and_caches_compiles_nothing(triton_kernels):
    compiled = []
    for lengths in [900, 40], [1, 700, 333, 0, 600], [1500] * 3:
        case = requests(lengths, 128)
        assert_right(decode(*tensors(case, "cuda")), case.dense())
        compiled.append(dict(triton_kernels))
    assert compiled[0] == compiled[1] == compiled[2]


@GPU
def test_a_captured_decode_follows_the_lengths():
    arguments, captured = tensors(requests([9, 9, 9], 128, pages=200), "cuda"), torch.cuda.CUDAGraph()
    decode(*arguments)
    with torch.cuda.graph(captured):
        results = decode(*arguments)
    for lengths in [3000, 1, 0], [600, 2222, 17]:
        case = requests(lengths, 128, pages=200)
        for target, new in zip(arguments, tensors(case, "cuda"), strict=True):
            target.copy_(new)
        captured.replay()
        assert_right(results, case.dense())


def test_the_host_code_imports_no_framework():
    program = """
        import sys
        from kernfold._attention.backends.triton.launches import dense, split_kv
        print({"jax", "torch", "triton"} & sys.modules.keys())
    """
    assert python(program) == "set()"
