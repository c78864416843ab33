"""Programs saved by torch.export. The sample holds what version 1 stores for each of `PROGRAMS`, and never changes."""

import json
from pathlib import Path

import pytest
from support import assert_close, dense_gaussian, exact, gaussian, need, normal, python

import kernfold as kf


@pytest.fixture
def torch():
    need("torch")
    import torch

    import kernfold.compat.torch_export  # noqa: F401

    return torch


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def dense_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


# Each program, and its definition on float64 tensors.
PROGRAMS = {
    "sum": (gaussian, lambda x, y, b: (-dense_distances(x, y)).exp() @ b),
    "logsumexp": (
        lambda x, y, b: (-distances(x, y) + kf.Vj(b)).logsumexp(over="j", config={"tile": 64}, backend="llvm"),
        lambda x, y, b: (b - dense_distances(x, y)[..., None]).logsumexp(1),
    ),
    "kmin": (
        lambda x, y, b: (distances(x, y) + kf.Vj(b).sum()).kmin(3, over="j"),
        lambda x, y, b: (dense_distances(x, y) + b.sum(1)).sort().values[:, :3],
    ),
}


def tensors(torch):
    return [torch.tensor(array) for array in normal((5, 3), (7, 3), (7, 2))]


def exported(torch, function):
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, x, y, b: function(x, y, b)})()
    return torch.export.export(module, tuple(tensors(torch)))


def stored(torch, function):
    nodes = exported(torch, function).graph.nodes
    (call,) = (node for node in nodes if node.target == torch.ops.kernfold.fold.default)
    return list(call.args[:2])


@pytest.mark.slow
def test_a_saved_program_loads_in_a_new_process(torch, tmp_path):
    torch.export.save(exported(torch, gaussian), tmp_path / "program.pt2")
    torch.save(tensors(torch), tmp_path / "inputs.pt")
    printed = python(f"""
        import torch, kernfold.compat.torch_export
        program = torch.export.load({str(tmp_path / "program.pt2")!r})
        print(program.module()(*torch.load({str(tmp_path / "inputs.pt")!r})).tolist())
    """)
    assert_close(torch.tensor(json.loads(printed)), exact(dense_gaussian, *tensors(torch)))


@pytest.mark.parametrize("name", PROGRAMS)
def test_version_1_opens_with_its_gradients(torch, name):
    texts = json.loads((Path(__file__).parents[1] / "samples/torch-export-v1.json").read_text())[name]
    given = [tensor.requires_grad_() for tensor in tensors(torch)]
    wide = [tensor.detach().double().requires_grad_() for tensor in given]
    found, right = torch.ops.kernfold.fold(*texts, given)[0], PROGRAMS[name][1](*wide)
    assert_close(found, right.detach().numpy())
    for ours, theirs in zip(*map(torch.autograd.grad, (found.sum(), right.sum()), (given, wide)), strict=True):
        assert_close(ours, theirs.numpy())


def test_another_version_or_none_is_refused(torch):
    text, header = stored(torch, gaussian)
    with pytest.raises(kf.UnsupportedError, match=r"version 2.*Upgrade"):
        torch.ops.kernfold.fold(text, json.dumps(json.loads(header) | {"version": 2}), tensors(torch))
    with pytest.raises(kf.ValidationError, match="Export it again"):
        torch.ops.kernfold.fold(text, "[null, null]", tensors(torch))


def test_forward_mode_is_refused_and_not_zero(torch):
    module, given = exported(torch, gaussian).module(), tuple(tensors(torch))
    with pytest.raises(kf.UnsupportedError, match="forward-mode"):
        torch.func.jvp(module, given, given)
