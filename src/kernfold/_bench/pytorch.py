"""`kernfold bench pytorch`: model operations on tensors, beside the same calls from JAX and PyTorch's own attention."""

from __future__ import annotations

import functools
import importlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernfold
from kernfold._bench import attention, experts, linear, matmul, passes, serving
from kernfold._bench.contest import Case, Contest, Entrant, Row, SideBySide, as_tensors, in_cuda_graph, in_torch

# The public annotations name JAX's arrays.
kf: Any = kernfold
sdpa: Any = torch.nn.functional.scaled_dot_product_attention
SIDE_BY_SIDE = SideBySide(10e9, imports=("torch",))
_OF_JAX, _TOLERANCE, _STEPS = 0.95, 2**-7, 200


def _beside_jax(contest: Contest, ours: Entrant) -> Contest:
    """Another suite's row, whose check takes arrays."""

    def error(found: Any) -> float:
        return contest.error(jax.tree.map(lambda x: jax.dlpack.from_dlpack(x.detach().contiguous()), found))

    return contest._replace(ours=ours, error=error, peers={"from JAX": lambda: contest.ours}, peer_figures=("ms",))


def on_tensors(entrant: Entrant, replayed: bool = False) -> Entrant:
    """Repeat an entrant whose function takes the arrays of either framework."""
    ours = passes.in_torch(entrant.function, as_tensors(entrant.cotangent), *as_tensors(entrant.arrays))
    return in_cuda_graph(ours.call) if replayed else ours


def _twin(prepare: Callable[[], Any], function: Callable[..., Any] | None, replayed: bool) -> Contest:
    entrant = (contest := prepare()).ours
    return _beside_jax(contest, on_tensors(entrant._replace(function=function or entrant.function), replayed))


def _grouped_gradients(prepare: Callable[[], Any]) -> Contest:
    """JAX drops the forward pass, so here it is not timed."""
    x, w, sizes, d_out = as_tensors((contest := prepare()).ours.arrays)
    out = kf.grouped_matmul(x.requires_grad_(), w.requires_grad_(), sizes)
    return _beside_jax(contest, in_torch(lambda: torch.autograd.grad(out, (x, w), d_out, retain_graph=True)))


def _experts(prepare: Callable[[], Any]) -> Contest:
    entrant = (contest := prepare()).ours
    return _beside_jax(contest, experts.in_torch(experts.ours, *as_tensors((entrant.cotangent, *entrant.arrays))))


def _cross_entropy(hidden: Tensor, w: Tensor, labels: Tensor, **keywords: Any) -> Any:
    loss, *gradients = passes.with_autograd(
        lambda *pair: kf.linear_cross_entropy(*pair, labels, **keywords).mean(), None, hidden, w
    )
    return loss, gradients


def _recurrence(model: str, backward: bool, tokens: Any, weights: Any, cotangent: Tensor) -> Any:
    if not backward:
        return {"out": getattr(kf, model)(**tokens, **weights)}, {}
    named = tokens | weights

    def function(*operands: Tensor) -> Tensor:
        return getattr(kf, model)(**dict(zip(named, operands, strict=True)))

    found = dict(zip(("out", *named), passes.with_autograd(function, cotangent, *named.values()), strict=True))
    return {name: found[name] for name in ("out", *tokens)}, {name: found[name] for name in weights}


def _ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention on (B, H, T, D)."""
    return kf.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=True).transpose(1, 2)


def _theirs(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return sdpa(q, k, v, is_causal=True)


def _views() -> Contest:
    contest = attention.CAUSAL.contest({})
    tensors = [each.transpose(1, 2).contiguous() for each in as_tensors(attention.CAUSAL.data())]

    def entrant(function: Callable[..., Tensor]) -> Entrant:
        return passes.in_torch(function, tensors[3], *tensors[:3])

    def error(found: Any) -> float:
        return contest.error(jax.tree.map(lambda x: x.transpose(1, 2), found))

    backends = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
    peers = {each.name: functools.partial(entrant, functools.partial(_theirs, each)) for each in backends}
    return contest._replace(ours=entrant(_ours), error=error, peers=peers)


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _error(found: Tensor, right: Tensor) -> float:
    return float((found.detach() - right).norm() / right.norm())


def _host_time(kind: str) -> Contest:
    """The call is so small that the GPU waits for the host."""
    rows = 256 if kind == "attention" else 1
    q, k, v = _normal(2, rows, 8, 128), _normal(2, 256 if rows > 1 else 1024, 8, 128), _normal(2, 1024, 8, 128)
    views = [each.transpose(1, 2) for each in (q, k, v[:, : k.shape[1]])]
    call = functools.partial(kf.attention, q, k, v[:, : k.shape[1]], causal=True)
    if kind == "paged decode":
        table, lengths = torch.arange(128).view(2, 64).int().cuda(), torch.full((2,), 1024).int().cuda()
        call = functools.partial(kf.paged_attention, q[:, 0], *(x.view(-1, 16, 8, 128) for x in (k, v)), table, lengths)
    right = sdpa(*(each.double() for each in views), is_causal=rows > 1).transpose(1, 2)
    peers = {"PyTorch": lambda: in_torch(lambda: sdpa(*views, is_causal=rows > 1))}
    return Contest(in_torch(call), lambda out: _error(out.view_as(right), right), _TOLERANCE, peers)


def _new_lengths() -> Callable[[], Row]:
    """Each step is both passes of four layers of attention with their projections, on 4 sequences of 16 heads."""
    lengths = np.random.default_rng(0).permutation(np.arange(512, 4096))[: _STEPS + 1].tolist()
    weights = [(_normal(2048, 3 * 2048) / 2048**0.5).requires_grad_() for _ in range(4)]

    def step(attend: Callable[..., Tensor], tokens: int) -> None:
        x = _normal(4, tokens, 2048)
        for w in weights:
            x = x + attend(*(x @ w).view(4, tokens, 3, 16, 128).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
        torch.autograd.grad(x.sum(), weights)

    def milliseconds(attend: Callable[..., Tensor]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for tokens in lengths[1:]:
            step(attend, tokens)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    def timed() -> Row:
        ms, peer = milliseconds(_ours), milliseconds(theirs)
        tensors = _normal(4, lengths[-1], 3, 16, 128).permute(2, 0, 3, 1, 4)
        error = _error(_ours(*tensors)[:1, :2], sdpa(*tensors[:, :1, :2].double(), is_causal=True))
        row = {"ms": ms, "error": error, "correct": error <= _TOLERANCE, "ratio": peer / ms, "required": 0.8}
        return row | {"peers": {"PyTorch": {"ms": peer}}}

    # cuDNN builds a plan for each new length.
    theirs = functools.partial(_theirs, SDPBackend.FLASH_ATTENTION)
    step(_ours, lengths[0])
    step(theirs, lengths[0])
    return timed


def _model_step() -> Contest:
    """Two layers of Gemma 2 2B, one with a window. PyTorch's fused attention would leave out their softcap."""
    transformers = importlib.import_module("transformers")
    # The drop-in lies in a higher layer.
    importlib.import_module("kernfold.compat.transformers").register()
    tokens = torch.randint(1000, (1, 8192), device="cuda")

    def model(implementation: str) -> Any:
        torch.manual_seed(0)
        config = transformers.Gemma2Config(num_hidden_layers=2, vocab_size=1000, attn_implementation=implementation)
        with torch.device("cuda"):
            return transformers.Gemma2Model(config).bfloat16()

    def entrant(implementation: str) -> Entrant:
        def step() -> Tensor:
            out = own(tokens, use_cache=False).last_hidden_state
            torch.autograd.grad(out.sum(), list(own.parameters()))
            return out

        own = model(implementation)
        return in_torch(step)

    with torch.no_grad():
        right = model("eager").double()(tokens, use_cache=False).last_hidden_state
    peers = {name: functools.partial(entrant, name) for name in ("eager", "flex_attention")}
    return Contest(entrant("kernfold"), lambda out: _error(out, right), 2e-2, peers)


def _named(suite: Any, *names: str) -> list[Any]:
    return [case for case in suite.CASES if case.name.startswith(names)]


def _twins(cases: Sequence[Case], function: Callable[..., Any] | None = None, replayed: bool = False) -> list[Case]:
    """Repeat rows from PyTorch. A row whose own function needs JAX is given another."""
    suffix = ", in a CUDA graph" * replayed
    return [Case(x.name + suffix, _OF_JAX, functools.partial(_twin, x.prepare, function, replayed)) for x in cases]


CASES = [
    Case("causal, on (B, H, T, D)", (0, 1), _views),
    *(
        Case(f"host's time, {x}", 0.3, functools.partial(_host_time, x))
        for x in ("attention", "decode", "paged decode")
    ),
    Case(f"{_STEPS} steps, each with a new length", 0.8, _new_lengths),
    Case("a training step of Gemma 2, T 8192", 1.1, _model_step),
    *_twins([case._replace(name=f"attention, {case.name}") for case in attention.TARGETS]),
    *_twins([*serving.TARGETS[:2], *_named(matmul, "grouped, 8 groups", "grouped, 128 groups")[::2]]),
    # These kernels are over sooner than an eager call.
    *_twins([*serving.TARGETS[2:], *_named(matmul, "int4")], replayed=True),
    *(
        Case(case.name, _OF_JAX, functools.partial(_grouped_gradients, case.prepare))
        for case in _named(matmul, "grouped, 8 groups,", "grouped, 128 groups,")
    ),
    *(Case(case.name, _OF_JAX, functools.partial(_experts, case.prepare)) for case in experts.CASES[:1]),
    *_twins(_named(matmul, "cross-entropy"), _cross_entropy),
    *(
        twin
        for case in _named(matmul, "mean cross-entropy")
        for twin in _twins([case], functools.partial(_cross_entropy, **case.prepare.keywords))
    ),
    *(
        twin
        for case in _named(linear, "Gated DeltaNet, forward", "Gated DeltaNet, B 1 ", "Kimi", "selective_scan", "ssd")
        for twin in _twins([case], functools.partial(_recurrence, *case.prepare.args[:3:2]))
    ),
]
