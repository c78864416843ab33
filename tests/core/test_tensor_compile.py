"""The model operations under torch.compile and PyTorch's other tracers."""

import functools

import pytest
from tensor_calls import CASES

import kernfold as kf

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from test_tensor_calls import DEVICES, assert_near, plain_attention, qkv, tensors, with_gradients  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

# They take different programs, which save different tensors.
SIZES = [(9, 90, 101), (2, 300, 270), (7, 13, 11)]


@pytest.fixture(autouse=True)
def _one_graph():
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def _on_host(results):
    return [each.cpu() for each in results]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["window", "delta", "pool"])
def test_one_graph_serves_all_lengths(name):
    compiled = torch.compile(CASES[name](*SIZES[0]).function, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in SIZES:
        case = CASES[name](*sizes)
        given, others = tensors(case), tensors(case)
        assert_near(with_gradients(compiled, given), with_gradients(case.function, others), 1e-6)
        assert_near(given.values(), others.values(), 0)


@pytest.mark.slow
def test_results_whose_shapes_depend_on_a_choice_make_pytorch_guard():
    pool = torch.compile(lambda x: kf.mean_pool(x, 8), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=False):
        assert [len(pool(torch.ones(n, 2, 3))) for n in (5, 9, 41, 50)] == [1, 2, 6, 7]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_inductor_takes_views_checkpoints_and_an_offset_that_varies(device):
    def attend(q, k, v, offset):
        out, lse = kf.attention(2 * q, k[:, 1:], v[:, 1:], causal=True, q_offset=offset, return_lse=True)
        return out + 0 * lse[..., None]

    compiled = torch.compile(lambda **x: checkpoint(attend, use_reentrant=False, **x), fullgraph=True, dynamic=True)
    for rows, offset in ((9, 5), (12, 6), (21, 7), (19, 8)):
        given = dict(zip("qkv", qkv(rows, rows + 20, device, batch=3), strict=True))
        keep = torch.arange(rows + 19) <= torch.arange(rows)[:, None] + offset
        right = with_gradients(lambda q, k, v, keep=keep: plain_attention(2 * q, k[:, 1:], v[:, 1:], keep), given)
        assert_near(with_gradients(functools.partial(compiled, offset=offset), given), _on_host(right), 1e-5)


def test_compiled_code_keeps_options_autocast_and_the_generator():
    def attend(q, k, v):
        with kf.options(backend="reference"), torch.autocast("cpu", torch.bfloat16):
            return kf.attention(q, k, v, dropout=0.5)

    given, found = dict(zip("qkv", qkv(), strict=True)), []
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        found.append(with_gradients(function, given))
    assert found[1][0].dtype == torch.bfloat16
    assert_near(*found, 0)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "kernfold":
            self.seen[function] = args
        return function(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_each_operator_passes_opcheck(device):
    with _Calls() as calls:
        for name in ("window", "pool"):
            with_gradients((case := CASES[name](3, 9, 11)).function, tensors(case, device=device))
    assert len(calls.seen) == 3
    for operator, args in calls.seen.items():
        if operator is torch.ops.kernfold.backward.default:
            args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, args)
        with torch._dynamo.config.patch(error_on_recompile=False):
            torch.library.opcheck(operator, args)


def test_meta_tensors_give_shapes():
    q, k, v = qkv(device="meta")
    assert kf.attention(q, k, v).shape == q.shape
    with pytest.raises(kf.ValidationError, match="q is on cpu, but k is on meta"):
        kf.attention(qkv()[0], k, v)
