"""The model operations on PyTorch's tensors: one program for many lengths, gradients, and what is refused."""

import concurrent.futures
import functools

import jax
import numpy as np
import pytest
from support import need
from tensor_calls import CASES, D, G, H

import kernfold as kf

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.autograd import forward_ad  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from kernfold._core import options  # noqa: E402
from kernfold._core.torch import cache, passes, steady  # noqa: E402
from kernfold._core.torch.signatures import Call  # noqa: E402
from kernfold._core.torch.traits import TRAITS  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# The batch, the queries and the keys. The first ones differ in nothing that a program depends on.
ALIKE = [(3, 70, 91), (3, 75, 83), (3, 79, 99)]
OTHERS = [(5, 70, 91), (2, 2, 2), (4, 16, 16), (1, 1, 9), (2, 64, 128), (3, 128, 64), (2, 257, 300), (7, 33, 17)]
QUICK = ("causal", "paged", "entropy", "linear", "grouped")


@pytest.fixture
def traces(monkeypatch):
    """The lengths of each program that the test makes."""
    made, program = [], passes.program
    for forget in options._forgetters:
        forget()
    monkeypatch.setattr(passes, "program", lambda *given, **more: made.append(given[1]) or program(*given, **more))
    return made


def tensors(case, dtype=torch.float32, device="cpu"):
    return {
        name: torch.tensor(array, dtype=dtype, device=device).requires_grad_(case.has_gradient)
        if array.dtype.kind == "f"
        else torch.tensor(array, device=device)
        for name, array in case.arrays.items()
    }


def with_gradients(function, given):
    results = found if isinstance(found := function(**given), tuple) else (found,)
    moving = [each for each in given.values() if each.requires_grad]
    loss = sum(each.nan_to_num(neginf=0).sin().sum() for each in results)
    return [*results, *(torch.autograd.grad(loss, moving) if moving else ())]


def assert_near(found, right, tolerance):
    for each, expected in zip(found, right, strict=True):
        size = float(expected.detach().double().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
        torch.testing.assert_close(each.cpu().double(), expected.double(), rtol=0, atol=tolerance * max(size, 1))


def reference(case):
    """The definition in float64, by JAX."""
    floats = {name: array for name, array in case.arrays.items() if array.dtype.kind == "f"}

    def loss(floats):
        results = jax.tree.leaves(case.function(**case.arrays | floats, backend="reference"))
        return sum(jax.numpy.sin(jax.numpy.nan_to_num(each, neginf=0)).sum() for each in results), results

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        gradients, results = jax.jit(jax.grad(loss, has_aux=True) if case.has_gradient else lambda x: ({}, loss(x)[1]))(
            floats
        )
        return [torch.tensor(np.array(each)) for each in (*results, *(gradients[x] for x in floats if gradients))]


def _cases(*marks):
    return [pytest.param(name, marks=[*marks] if name in QUICK else [*marks, pytest.mark.slow]) for name in CASES]


@pytest.mark.parametrize("name", _cases())
def test_a_program_serves_other_lengths(name, traces):
    for sizes in ALIKE:
        found = with_gradients((case := CASES[name](*sizes)).function, tensors(case))
    # A first trace may rest on a coincidence, and the lists of the sparse operations grow with the keys.
    assert len(traces) <= (2 if name in ("native", "rwkv4", "scan") else 1 + (name == "quantized"))
    assert_near(found, reference(case), 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_every_operation_on_a_gpu(name):
    for sizes in (3, 70, 91), (5, 257, 300):
        case = CASES[name](*sizes)
        assert_near(with_gradients(case.function, tensors(case, device="cuda")), reference(case), 1e-4)


def qkv(rows=9, columns=9, device="cpu", dtype=torch.float32, batch=2):
    generator = torch.Generator().manual_seed(rows)
    shapes = (batch, rows, H, D), (batch, columns, G, D), (batch, columns, G, D)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def plain_attention(q, k, v, keep=True, scale=D**-0.5):
    q, k, v = (each.cpu().double() for each in (q, k.repeat_interleave(H // G, 2), v.repeat_interleave(H // G, 2)))
    logits = torch.einsum("bihd,bjhd->bhij", q, k) * scale
    return torch.einsum("bhij,bjhd->bihd", logits.masked_fill(~torch.as_tensor(keep), -torch.inf).softmax(-1), v)


@torch.no_grad()
def test_numbers_that_vary_become_operands_and_are_still_checked(traces):
    (q, k, v), key = qkv(3, 20), torch.arange(20)
    for step in range(1, 9):
        found = kf.attention(q, k, v, causal=True, q_offset=step + 1, scale=step / 10)
        assert_near([found], [plain_attention(q, k, v, key <= key[:3, None] + step + 1, step / 10)], 1e-5)
    assert len(traces) == 3
    with pytest.raises(kf.ValidationError, match="q_offset is 1073741824"):
        kf.attention(q, k, v, causal=True, q_offset=2**30, scale=0.35)
    with pytest.raises(kf.ValidationError, match="scale is inf"):
        kf.attention(q, k, v, causal=True, q_offset=4, scale=float("inf"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("x64", [False, True])
@torch.no_grad()
def test_no_bit_of_an_int64_is_lost(device, x64):
    (q, k, v), ids = qkv(device=device), (torch.arange(9) // 4 << 32).expand(2, 9)
    with jax.enable_x64(x64):
        found = kf.attention(q, k, v, segment_ids=ids.to(device))
        losses = kf.linear_cross_entropy(q[0, 0], k[0, :, 0].T, ids[0, 2:6].to(device), ignore_index=2**32)
    assert_near([found], [plain_attention(q, k, v, ids[0, :, None] == ids[0])], 1e-5)
    assert (losses == 0).tolist() == [False, False, True, True]


def test_float64_keeps_its_digits():
    q, k, v = qkv(dtype=torch.float64)
    found, right = (with_gradients(f, {"q": q, "k": k, "v": v}) for f in (kf.attention, plain_attention))
    assert_near(found, right, 1e-13)


@pytest.mark.parametrize(
    ("name", "argument", "place", "value"),
    [
        ("padded", "kv_lengths", 0, 2**32 + 1),
        ("paged", "page_table", (0, 0), 2**32),
        ("append", "kv_lengths", 1, 1),
        ("selected", "blocks", (0, 0, 0, 1), 0),
        ("pool", "state_indices", 0, 10),
        ("pool", "q_starts", 1, 99),
        ("grouped", "group_sizes", 0, 28),
        ("entropy", "labels", (0, 0), 50),
    ],
)
@torch.no_grad()
def test_values_on_the_cpu_get_the_errors_of_arrays(name, argument, place, value):
    case = CASES[name](3, 9, 11)
    case.arrays[argument][place] = value
    with pytest.raises(kf.ValidationError) as of_arrays:
        case.function(**case.arrays)
    given = tensors(case)
    with pytest.raises(kf.ValidationError) as of_tensors:
        case.function(**given)
    assert str(of_tensors.value) == str(of_arrays.value)
    assert_near(given.values(), tensors(case).values(), 0)


def test_bad_calls_get_clear_errors():
    q, k, v = qkv()
    for error, match, call in [
        (
            kf.ValidationError,
            r"got \(2, 9, 4, 16\), \(2, 9, 2, 16\) and \(2, 8, 2, 16\)",
            lambda: kf.attention(q, k, v[:, 1:]),
        ),
        (kf.ValidationError, "k is a JAX array", lambda: kf.attention(q, jax.numpy.ones(k.shape), v)),
        (kf.UnsupportedError, "k is a sparse array", lambda: kf.attention(q, k.detach().to_sparse(), v)),
        (kf.UnsupportedError, "residual_name is for JAX", lambda: kf.attention(q, k, v, residual_name="out")),
        (kf.UnsupportedError, "ring_attention is for JAX", lambda: kf.ring_attention(q, k, v, axis_name="x")),
        (kf.UnsupportedError, "all_gather_matmul is for JAX", lambda: kf.all_gather_matmul(q, k, axis_name="x")),
        (kf.UnsupportedError, "axis_name is for JAX", lambda: kf.linear_cross_entropy(q, k, v, axis_name="x")),
        (kf.UnsupportedError, "torch.func", lambda: torch.func.jvp(kf.attention, (q, k, v), (q, k, v))),
        (TypeError, "multiple values", lambda: kf.attention(q, k, v, q=q)),
    ]:
        with pytest.raises(error, match=match):
            call()


def test_other_derivatives_than_the_gradient_are_refused():
    q, k, v = qkv()
    (gradient,) = torch.autograd.grad(kf.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(kf.UnsupportedError, match="no second derivative"):
        torch.autograd.grad((gradient + q).sum(), q)
    with forward_ad.dual_level(), pytest.raises(kf.UnsupportedError, match="no forward-mode"):
        kf.attention(forward_ad.make_dual(q.detach(), q.detach()), k, v)
    given = tensors(CASES["paged"](3, 1, 20))
    out = kf.paged_attention(**given | {"q": given["q"].requires_grad_()})
    with pytest.raises(kf.UnsupportedError, match="forward only"):
        out.sum().backward()


def test_autograd_sees_what_is_changed_in_place():
    q, k, v = qkv()
    out = kf.attention(q, k, v).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    given = tensors(CASES["append"](3, 9, 1))
    loss = (given["k_pages"] * q.sum()).sum()
    assert kf.append_pages(**given)[0] is given["k_pages"]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.interpreted
@kf.options(backend="triton", interpret=True)
def test_no_widened_copy_of_an_operand_is_saved():
    need("triton")
    given, saved = tensors(case := CASES["ssd"](1, 9, 9), torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        case.function(**given)
    assert not [each for each in saved if each.dtype == torch.float32 and each.shape == given["x"].shape]


def test_a_pool_that_is_written_has_a_gradient():
    case = CASES["step"](3, 1, 1)._replace(has_gradient=True)

    def step(initial_state, **others):
        pool = initial_state.clone()
        out, written = case.function(initial_state=pool, **others)
        assert written is pool
        return out, pool

    assert_near(with_gradients(step, tensors(case)), reference(case), 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_and_inference_mode(device):
    q, k, v = qkv(device=device)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        first = kf.attention(q * 1, k, v)
    with torch.autocast(device, torch.bfloat16):
        found = with_gradients(kf.attention, {"q": q, "k": k, "v": v})
    assert [each.dtype for each in (first, *found)] == [torch.bfloat16] * 2 + [torch.float32] * 3
    right = with_gradients(plain_attention, {"q": q, "k": k, "v": v})
    assert_near([first, *found], [each.cpu() for each in (right[0], *right)], 0.03)


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_draws_from_pytorchs_generator(device):
    given, attend = dict(zip("qkv", qkv(device=device), strict=True)), functools.partial(kf.attention, dropout=0.5)

    def seeded(function):
        torch.manual_seed(0)
        return [each.cpu() for each in with_gradients(function, given)]

    right = seeded(attend)
    assert not torch.equal(attend(**given).cpu(), right[0])
    assert_near(seeded(lambda q, k, v: checkpoint(attend, q, k, v, use_reentrant=False)), right, 1e-6)
    generators = (torch.Generator(device).manual_seed(1) for _ in range(2))
    assert torch.equal(*(attend(**given, key=each) for each in generators))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_values_and_new_dropout():
    q, k, v = (each.detach() for each in qkv(200, 200, "cuda", torch.bfloat16))
    lengths = torch.tensor([200, 200], device="cuda")

    def step():
        return kf.attention(q, k, v, kv_lengths=lengths), kf.attention(q, k, v, dropout=0.5)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, dropped = step()
    lengths.fill_(77)
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert_near([out], [plain_attention(q, k, v, torch.arange(200) < 77)], 0.02)
    assert not torch.equal(first, dropped)


@pytest.mark.parametrize(("backend", "is_steady"), [("pallas", True), ("triton", False)])
def test_a_backend_that_a_call_names_decides_whether_its_lengths_are_steady(backend, is_steady):
    arguments, types = (
        (("x", ()), ("backend", (str, backend))),
        (((5, 4), torch.float16, torch.device("cuda:0"), False),),
    )
    assert steady.is_steady(Call(TRAITS["grouped_matmul"], arguments, types, (), (), None)) == is_steady


def test_explain_shows_both_passes_and_obeys_options():
    q, k, v = qkv(300, 300)
    with kf.options(config={"rows": 100, "columns": 100}):
        report = kf.explain(lambda: kf.attention(q, k, v, mask=torch.ones(300, 300).tril().bool()).sum().backward())
    assert [(each.name, each.rows, each.config_source) for each in report.kernels] == [
        ("attention forward", 300, "the caller"),
        ("attention backward", 300, "the caller"),
    ]
    assert report.kernels[0].tiles.draw() == "+..\n#+.\n##+"


def test_tuning_runs_on_tensors_and_its_wisdom_is_used(monkeypatch, tmp_path):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "0")
    q, k, v = (each.detach() for each in qkv())
    with kf.options(tune=True):
        assert_near([kf.attention(q, k, v)], [plain_attention(q, k, v)], 1e-5)
    assert kf.explain(kf.attention, q, k, v).kernels[0].config_source == "wisdom"


def test_an_outside_kernel_gets_the_tensors(monkeypatch):
    from kernfold._core import plugins

    monkeypatch.setitem(plugins.KERNELS, ("attention", "doubled"), {"cpu": lambda q, k, v: 2 * kf.attention(q, k, v)})
    q, k, v = qkv()
    assert_near([kf.attention(q, k, v, backend="doubled")], [2 * plain_attention(q, k, v)], 1e-5)


def test_threads_share_a_bounded_cache(monkeypatch, traces):
    monkeypatch.setattr(cache, "_MOST_PROGRAMS", 2)

    def pooled(length):
        x = torch.arange(float(length)).reshape(length, 1, 1)
        assert kf.mean_pool(x, 4).ravel().tolist() == [each.mean().item() for each in x.split(4)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(pooled, [*range(2, 30)] * 2))
    assert len(traces) < 40
