"""Every family of model operations from PyTorch on a GPU: its values, streams, graphs and choice of kernels."""

import contextlib
import functools

import numpy as np
import pytest
from support import assert_close, need, python

import kernfold as kf
from kernfold._core import options

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def _first_calls():
    """No lengths are steady yet."""
    need("triton")
    options.forget_programs()
    torch.manual_seed(0)


def normal(*shape, scale=1.0, dtype=torch.bfloat16):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def integers(values):
    return torch.tensor(np.asarray(values), dtype=torch.int32, device=DEVICE)


def by_heads(tokens, heads, width=64):
    """A (B, H, T, D) tensor as attention takes it."""
    return normal(2, heads, tokens, width).transpose(1, 2)


def causal(tokens):
    return functools.partial(kf.attention, causal=True), [by_heads(tokens, heads) for heads in (4, 2, 2)]


def packed(tokens):
    def call(q, k, v, sinks, ids, **how):
        return kf.attention(q, k, v, causal=True, softcap=20.0, sinks=sinks, segment_ids=ids, **how)

    ids = integers([np.arange(tokens) // 150, np.arange(tokens) // 70])
    return call, [*normal(2, tokens, 3, 2, 128).unbind(2), normal(2, dtype=torch.float32), ids]


def cache(tokens):
    table = np.random.default_rng(0).permutation(3 * 80).reshape(3, 80)
    return *normal(240, 2, 16, 2, 64).unbind(1), integers(table), integers([3 * tokens, 7, tokens])


def decode(tokens):
    return kf.paged_attention, [normal(3, 8, 64), *cache(tokens)]


def prefill(tokens):
    def call(q, k_pages, v_pages, k, v, table, lengths, starts, **how):
        pages = kf.append_pages(k_pages, v_pages, k, v, table, lengths, q_starts=starts, **how)
        return kf.paged_attention(q, *pages, table, lengths, q_starts=starts, **how)

    k_pages, v_pages, *rest = cache(tokens)
    new = normal(tokens + 2, 12, 64).split([8, 2, 2], 1)
    return call, [new[0], k_pages, v_pages, *new[1:], *rest, integers([0, 1, 2, tokens + 2])]


def selected(tokens):
    own = np.arange(tokens)[:, None] // 32 - np.array([0, 2])
    blocks = integers(np.broadcast_to(own.clip(-1)[None, :, None], (2, tokens, 1, 2)))
    return functools.partial(kf.selected_attention, block_size=32), [*(by_heads(tokens, n) for n in (4, 1, 1)), blocks]


def grouped(tokens):
    return kf.grouped_matmul, [normal(tokens, 256)[:, :128], normal(3, 128, 192), integers([100, 0, tokens - 100])]


def quantized(tokens):
    w = kf.quantize(normal(256, 192), "int4", 128)
    return lambda x, **how: kf.quantized_matmul(x, w.to(x.device), **how), [normal(tokens, 256)]


def cross_entropy(tokens):
    labels = torch.randint(5000, (tokens,), device=DEVICE)
    labels[::7] = -100
    return kf.linear_cross_entropy, [normal(tokens, 256), normal(256, 5000, scale=0.1), labels]


def mean_loss(tokens):
    def call(hidden, w, labels, **how):
        return kf.linear_cross_entropy(hidden, w, labels, transpose_w=True, reduction="mean", **how)

    hidden, w, labels = cross_entropy(tokens)[1]
    return call, [hidden, w.T.contiguous(), labels]


def delta_rule(tokens):
    def call(q, k, v, beta, g, **how):
        return kf.delta_rule(q, k, v, beta, log_decay=g, **how)

    gates = normal(2, tokens, 2).sigmoid(), -normal(2, tokens, 2, scale=0.1, dtype=torch.float32).abs()
    return call, [by_heads(tokens, 2), by_heads(tokens, 2) / 8, by_heads(tokens, 2), *gates]


def selective_scan(tokens):
    x, dt, a = normal(2, tokens, 64), normal(2, tokens, 64, scale=0.1).abs(), -normal(64, 16, dtype=torch.float32).exp()
    return kf.selective_scan, [x, dt, a, normal(2, tokens, 16), normal(2, tokens, 16)]


FAMILIES = causal, packed, decode, prefill, selected, grouped, quantized, cross_entropy, delta_rule, selective_scan
FAMILIES += (mean_loss,)


def passes(family, call, tensors, **how):
    """The result and every gradient, for a cotangent that is made on the tensors' device."""
    is_trained = family not in (decode, prefill)
    tensors = [each.detach().requires_grad_(is_trained and each.is_floating_point()) for each in tensors]
    out = call(*tensors, **how)
    cotangent = (torch.arange(out.numel(), device=out.device) * 37 % 17 / 8 - 1).view(out.shape).to(out.dtype)
    leaves = [each for each in tensors if each.requires_grad]
    return [out.detach(), *(torch.autograd.grad(out, leaves, cotangent) if leaves else ())]


def assert_right(found, family, call, tensors):
    wide = [each.cpu().double() if each.is_floating_point() else each.cpu() for each in tensors]
    expected = [each.numpy() for each in passes(family, call, wide, backend="reference")]
    assert_close([each.cpu().double().numpy() for each in found], expected, "bfloat16", slack=2)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("family", FAMILIES)
def test_first_and_later_lengths_on_a_side_stream_and_in_a_graph(family, triton_kernels):
    stream, compiled = torch.cuda.Stream(), []
    for tokens in (300, 333, 384):
        call, tensors = family(tokens)
        kept = [each.clone() for each in tensors]
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), never_waiting():
            # A kernel on any other stream would find zeros.
            torch._foreach_zero_(tensors)
            torch.cuda._sleep(10**8)
            torch._foreach_copy_(tensors, kept)
            found = passes(family, call, tensors)
        stream.synchronize()
        assert_right(found, family, call, tensors)
        compiled.append(triton_kernels.copy())
        triton_kernels.clear()
    assert compiled[1:] == [{}, {}]

    call, tensors = family(300)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = passes(family, call, tensors)
    tensors[0].copy_(tensors[0].flip(0))
    graph.replay()
    assert_right(found, family, call, tensors)


@pytest.mark.parametrize("family", [causal, prefill, grouped, cross_entropy])
def test_compiled_code_with_static_and_then_dynamic_lengths(family):
    call = family(300)[0]
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for tokens in (300, 333):
        tensors = family(tokens)[1]
        assert_right(passes(family, compiled, tensors), family, call, tensors)


def test_whole_chunks_of_a_recurrence_get_their_own_kernels_once_they_are_steady(triton_kernels):
    def compiles(tokens, steps=1):
        call, tensors = delta_rule(tokens)
        triton_kernels.clear()
        for _ in range(steps):
            found = passes(delta_rule, call, tensors)
        assert_right(found, delta_rule, call, tensors)
        return "gradients" in triton_kernels

    assert [compiles(100), compiles(128), compiles(110, 4), compiles(128, 4)] == [True, False, False, True]


def test_lengths_become_steady_over_steps_and_not_over_layers():
    need("pallas")
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("Only Hopper has kernels for steady lengths.")

    def step(tokens):
        call, (q, k, v) = causal(tokens)
        q.requires_grad_()
        for _ in range(6):
            q = torch.utils.checkpoint.checkpoint(call, q, k, v, use_reentrant=False)
        q.sum().backward()
        return kf.explain(call, q, k, v).kernels[0]

    assert [step(tokens).backend for tokens in (300, 333, 333, 333, 300)] == [
        "pallas",
        "triton",
        "triton",
        *["pallas"] * 2,
    ]
    assert "not steady" in step(400).passed_over["pallas"]
    with kf.options(deterministic=True):
        assert kf.explain(causal(300)[0], *causal(300)[1]).kernels[0].backend == "triton"


def test_a_step_of_attention_takes_no_more_memory_than_pytorchs():
    def theirs(*tensors):
        heads_first = (each.transpose(1, 2) for each in tensors)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def peak(call):
        *tensors, cotangent = (by_heads(2048, 4).requires_grad_() for _ in range(4))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(call(*tensors), tensors, cotangent)
        return torch.cuda.max_memory_allocated() - before

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        assert peak(functools.partial(kf.attention, causal=True)) <= peak(theirs)


def test_jax_never_opens_the_gpu_and_a_first_call_may_be_captured():
    program = """
        import concurrent.futures, torch, kernfold as kf
        from jax._src import xla_bridge

        x = torch.ones(1, 256, 2, 64, dtype=torch.bfloat16, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = kf.attention(x, x, x, causal=True)
        graph.replay()
        again = concurrent.futures.ThreadPoolExecutor().submit(kf.attention, x, x, x, causal=True).result()
        print(bool((out == 1).all()), bool((again == 1).all()), xla_bridge.backends_are_initialized())
    """
    assert python(program) == "True True False"


def test_a_mean_loss_holds_one_gradient_of_tied_embeddings_and_no_copy():
    hidden, w = normal(256, 1024).requires_grad_(), normal(32768, 1024, scale=0.03).requires_grad_()

    def loss():
        return kf.linear_cross_entropy(hidden, w, torch.arange(256, device=DEVICE), transpose_w=True, reduction="mean")

    # A graph that is kept must still have its saved gradient after each pass.
    kept = loss()
    first, second = (torch.autograd.grad(2 * kept, w, retain_graph=True)[0] for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (2 * loss()).backward()
    assert torch.cuda.max_memory_allocated() - before < 1.75 * w.nbytes
    assert torch.equal(first, second) and torch.equal(first, w.grad)
