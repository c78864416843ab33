"""The recurrences against the plain PyTorch code of transformers and of flash-linear-attention, as installed."""

import copy
import importlib
import importlib.metadata
import inspect
import runpy

import numpy as np
import pytest
from recurrence_support import inputs, ours
from support import assert_close, need, quick_jit, unavailable

import kernfold as kf


def compare(model, arguments, theirs):
    """`theirs` takes tensors by name, and gives the output and the state."""
    need("torch")
    import torch

    right = theirs(**{name: torch.tensor(array) for name, array in arguments.items()})
    assert_close(quick_jit(ours(model))(arguments), [each.numpy() for each in right], slack=2)


def without(arguments, *names):
    return {name: array for name, array in arguments.items() if name not in names}


def from_transformers(model, name):
    """Unwrapped, since the wrapper would hand the call to a kernel package if one is installed."""
    need("torch")
    need("transformers")
    return inspect.unwrap(getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name))


def from_fla(path, name):
    """The file alone, since importing the package loads all of its Triton kernels."""
    need("torch")
    try:
        file = importlib.metadata.distribution("fla-core").locate_file(f"fla/ops/{path}.py")
    except importlib.metadata.PackageNotFoundError:
        unavailable("fla", "fla-core is not installed")
    return runpy.run_path(str(file))[name]


@pytest.mark.slow
def test_mamba_of_transformers():
    scan = from_transformers("mamba", "mamba_selective_scan")

    def theirs(**x):
        out, state = scan(
            x["x"].mT, x["dt"].mT, x["A"], x["B"].mT, x["C"].mT, x["D"], x["z"].mT, x["dt_bias"], True, True
        )
        return out.mT, state

    arguments = without(inputs("selective_scan"), "initial_state")
    compare("selective_scan", arguments | {name: arguments[name][:, :, 0] for name in "BC"}, theirs)


@pytest.mark.slow
def test_mamba2_of_transformers():
    scan = from_transformers("mamba2", "mamba2_chunk_scan")

    def theirs(x, initial_state, **rest):
        return scan(x, **rest, chunk_size=8, initial_states=initial_state, dt_softplus=True, return_final_states=True)

    compare("ssd", without(inputs("ssd"), "z"), theirs)


@pytest.mark.slow
def test_rwkv_of_transformers():
    wkv = from_transformers("rwkv", "rwkv_linear_attention_cpu")
    import torch

    def theirs(time_decay, time_first, k, v, initial_state):
        out, state = wkv(time_decay, time_first, k, v, initial_state.unbind(1))
        return out, torch.stack(state, 1)

    compare("rwkv4", inputs("rwkv4"), theirs)


@pytest.mark.slow
def test_qwen3_next_of_transformers():
    rule = from_transformers("qwen3_next", "torch_chunk_gated_delta_rule")

    def theirs(q, k, v, log_decay, beta, initial_state):
        q, k = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2)
        return rule(q, k, v, log_decay, beta, 8, initial_state, output_final_state=True)

    compare("delta_rule", without(inputs("delta_rule:token"), "scale"), theirs)


def gated_delta_net(layer, hidden, states):
    """Qwen3-Next's layer on kernfold, with the weights, the projections and the norm of transformers' own."""
    import torch

    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    mixed, w = torch.cat([each.flatten(2) for each in qkv], -1), layer.conv1d.weight[:, 0].T
    mixed, inputs = kf.causal_conv1d(mixed, w, activation="silu", initial_state=states[0], return_state=True)
    parts = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    q, k, v = (part.reshape(like.shape) for part, like in zip(parts, qkv, strict=True))
    g = -layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)
    out, state = kf.delta_rule(
        q, k, v, b.sigmoid(), log_decay=g, normalize_qk=True, initial_state=states[1], return_state=True
    )
    return layer.out_proj(layer.norm(out, z).flatten(2)), (inputs, state)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gated_delta_net_layer_of_qwen3_next_in_prefill_and_decoding(device, monkeypatch):
    make_layer = from_transformers("qwen3_next", "Qwen3NextGatedDeltaNet")
    rules = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    for name in (*rules, "causal_conv1d_fn", "causal_conv1d_update"):
        monkeypatch.setattr(f"{make_layer.__module__}.{name}", from_transformers("qwen3_next", name))
    import torch
    import transformers

    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes = {"hidden_size": 24, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
    config = transformers.Qwen3NextConfig(num_hidden_layers=4, **heads, **sizes)
    layer, hidden = make_layer(config, 0), torch.randn(2, 73, 24)
    # Its own rates would forget within a few tokens.
    layer.A_log.data -= 4

    def with_gradients(layer, out):
        return [each.detach().cpu().numpy() for each in (out, *torch.autograd.grad((out**2).sum(), layer.parameters()))]

    own, cache = copy.deepcopy(layer).to(device), transformers.DynamicCache(config=config)
    out, states = gated_delta_net(own, hidden[:, :70].to(device), (None, None))
    assert_close(with_gradients(own, out), with_gradients(layer, layer(hidden[:, :70])), slack=4)
    with torch.no_grad():
        layer(hidden[:, :70], cache)
        for token in hidden[:, 70:].split(1, 1):
            out, states = gated_delta_net(own, token.to(device), states)
            assert_close(out.cpu().numpy(), layer(token, cache).numpy(), slack=4)


@pytest.mark.parametrize(
    ("model", "package", "decay"),
    [
        pytest.param("linear_attention:token", "simple_gla", "g", marks=pytest.mark.slow),
        ("linear_attention:channel", "gla", "gk"),
        ("delta_rule:token", "gated_delta_rule", "g"),
        pytest.param("delta_rule:channel", "kda", "g", marks=pytest.mark.slow),
    ],
)
def test_gated_models_of_fla(model, package, decay):
    naive = from_fla(f"{package}/naive", f"naive_recurrent_{package}")
    arguments = without(inputs(model, length=16, heads=(2, 2, 4) if package == "kda" else (2, 2, 2)), "scale")
    compare(model, arguments, lambda log_decay, **rest: naive(**rest, **{decay: log_decay}, output_final_state=True))


@pytest.mark.parametrize(
    ("model", "path", "name", "order"),
    [
        ("rwkv6", "rwkv6/recurrent_naive", "naive_recurrent_rwkv6", "rkvwu"),
        ("rwkv7", "generalized_delta_rule/dplr/naive", "dplr_recurrence", "rkvabw"),
    ],
)
def test_rwkv_of_fla(model, path, name, order):
    naive = from_fla(path, name)

    def theirs(initial_state, **x):
        heads_first = [x[each] if each == "u" else x[each].transpose(1, 2) for each in order]
        out, state = naive(*heads_first, initial_state=initial_state, output_final_state=True)
        return out.transpose(1, 2), state

    compare(model, inputs(model, length=16, heads=(2, 2, 2)) | {"scale": np.float32(5**-0.5)}, theirs)
