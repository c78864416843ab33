"""What the conformance suite does not show of the llvm backend: its choice, its blocks, and other processors."""

import functools

import jax
import numpy as np
import pytest
from attention_cases import coin, documents
from attention_support import assert_like_dense, dense, on, with_gradients
from paged_support import Requests
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf
from kernfold._core.runtime import cpu

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def test_it_is_the_default_and_says_what_it_leaves_to_xla():
    q, case = normal((9, 2, 8)), Requests([5], widths=(8, 8))
    attend = functools.partial(kf.attention, k=q, v=q)
    codes = kf.turboquant_pages(case.arguments[1].shape)

    def chosen(function, *arguments, **keywords):
        kernel = kf.explain(function, *arguments, **keywords).kernels[-1]
        return kernel.backend if kernel.backend == "llvm" else f"{kernel.backend}: {kernel.passed_over['llvm']}"

    assert chosen(jax.grad(lambda q: attend(q).sum()), q) == chosen(kf.paged_attention, *case.arguments) == "llvm"
    assert chosen(lambda q: jax.jvp(attend, [q], [q]), q) == "xla: it has first derivatives in reverse mode only"
    assert chosen(attend, q, score=lambda s, *_: jax.lax.lgamma(s)).startswith("xla: the graph cannot express")
    assert chosen(attend, q, config={"rows": 4}) == "xla: config is one for another backend"
    assert chosen(kf.paged_attention, case.q, codes, codes, case.table, case.lengths).endswith("TurboQuant's pages")
    with jax.enable_x64(True):
        assert chosen(kf.attention, *[q.astype("float64")] * 3) == "xla: it does not take float64"


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_new_length_compiles_no_kernel(framework, monkeypatch):
    sources, program_of = set(), cpu.program_of
    monkeypatch.setattr(cpu, "program_of", lambda source, names: sources.add(source) or program_of(source, names))
    for items, rows, columns in (2, 40, 40), (3, 129, 600), (2, 256, 64):
        arrays = normal((items, rows, 2, 12), *[(items, columns, 1, 12)] * 2)
        attend = functools.partial(kf.attention, window=(50, 3))
        right = exact(quick_jit(functools.partial(with_gradients, functools.partial(dense, window=(50, 3)))), *arrays)
        if framework == "jax":
            assert_close(quick_jit(functools.partial(with_gradients, attend))(*arrays), right)
            continue
        need("torch")
        import torch

        # These are views of PyTorch's usual layout, which the kernels read in place.
        views = [torch.tensor(each.swapaxes(1, 2).copy(), requires_grad=True).transpose(1, 2) for each in arrays]
        out = attend(*views)
        cotangent = torch.tensor(np.random.default_rng(1).integers(-16, 17, out.shape) / 8).float()
        assert_close(
            (out.detach().numpy(), tuple(x.numpy() for x in torch.autograd.grad(out, views, cotangent))), right
        )
    assert len(sources) == 2


def test_memory_is_linear_in_the_length():
    def temporary_bytes(length):
        def loss(q, k, v, ids):
            return kf.attention(q, k, v, causal=True, segment_ids=ids).sum()

        q, ids = jax.ShapeDtypeStruct((1, length, 1, 16), "float32"), jax.ShapeDtypeStruct((1, length), "int32")
        return jax.jit(jax.grad(loss, (0, 1, 2))).lower(q, q, q, ids).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**22) <= 17 * temporary_bytes(2**18)


@on("llvm")
def test_threads_change_no_bit_of_split_keys_split_rows_or_a_shared_table(setup, monkeypatch):
    def program(attention, q, k, v, table):
        def call(q, k, v, table):
            return attention(q, k, v, score=lambda s, b, h, i, j: s + table[(i - j) % 5])

        return with_gradients(call, q, k, v, table)

    arrays = normal((1, 150, 4, 8), *[(1, 800, 1, 8)] * 2, (5,))
    results = []
    for threads in "13":
        monkeypatch.setenv("KERNFOLD_NUM_THREADS", threads)
        results.append(setup.jit(functools.partial(program, kf.attention))(*arrays))
    jax.tree.map(np.testing.assert_array_equal, *results)
    assert_close(results[0], exact(quick_jit(functools.partial(program, dense)), *arrays), slack=4)


@on("llvm")
@pytest.mark.parametrize("rows", [2, 40])
def test_the_backward_pass_finds_the_very_logits_of_the_forward_pass(setup, rows):
    """At 10⁹ another last bit would be a factor of e⁶⁴. Each row sees one key, so dv adds up to the cotangent."""
    q, k, v = normal((1, rows, 1, 200), *[(1, 30, 1, 200)] * 2)
    d_v = setup.jit(jax.grad(lambda v: kf.attention(q * 1e9, k, v).sum()))(v)
    np.testing.assert_array_equal(np.asarray(d_v).sum(1), rows)


class Narrow(cpu.Processor):
    """This machine with the registers of NEON: 32 of 16 bytes."""

    vector_bytes, vector_registers = 16, 32


@pytest.mark.slow
@on("llvm")
@pytest.mark.parametrize(("kind", "name"), [(cpu.Processor, "haswell"), (Narrow, "broadwell")], ids=["AVX2", "narrow"])
def test_other_vectors(setup, kind, name, monkeypatch):
    host = cpu.host()
    if "+avx2" not in host.features:
        pytest.skip("It needs AVX2.")
    monkeypatch.setattr(cpu, "host", lambda: kind(host.triple, name, "+avx,+avx2,+f16c,+fma"))

    def program(attention, q, k, v, bias, mask, ids):
        def call(q, k, v, bias):
            return attention(q, k, v, causal=True, bias=bias, mask=mask, segment_ids=ids)

        return with_gradients(call, q, k, v, bias)

    arrays = normal((2, 150, 2, 21), (2, 150, 1, 21), (2, 150, 1, 36), (150, 150), dtype="bfloat16")
    assert_like_dense(setup, program, *arrays, coin(150, 150, chance=0.9), documents([9, 141], [130, 20]))
    case = Requests([700, 13, 0, 41], [1, 2, 1, 20], heads=(6, 2), widths=(21, 36))
    assert_close(setup.jit(kf.paged_attention)(*case.arguments, q_starts=case.starts), case.dense()[0])


@on("llvm")
@pytest.mark.parametrize("heads", [(3, 1), (20, 1)], ids=["keys in the lanes", "heads in the lanes"])
def test_a_decode_finds_its_own_lost_sequences(setup, heads):
    case = Requests([700, 0, 9, 600, 30, 8], heads=heads, pages=176)
    expected = case.losing(case.dense(window=(599, 0)), 2, 3, 5)
    case.table[0, :25] = case.table[2, 2] = case.table[3, 0] = -1
    case.lengths[[1, 5]] = -4, 705
    arguments = case.q, *(case.paged(each, np.int32([700, 0, 9, 600, 30, 8])) for each in (case.k, case.v))
    attend = setup.jit(lambda *arrays, left: kf.paged_attention(*arrays, window=(left, 0), return_lse=True))
    assert_close(attend(*arguments, case.table, case.lengths, left=599), expected)
    out, _ = attend(*arguments, case.table, case.lengths, left=-1)
    assert np.isnan(np.asarray(out)[case.lengths > 0]).all()
