"""A call of a model operation on tensors. torch.compile traces this file as far as `run`'s operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernfold._core import options
from kernfold._core.dispatch.dry_run import is_dry_run
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.runtime.containers import plain
from kernfold._core.torch import cache, functions, steady, structure
from kernfold._core.torch.derivatives import Differentiable, refuse_forward_mode
from kernfold._core.torch.signatures import Call
from kernfold._core.torch.structure import ARRAY, Arguments, Structure, flattened, unflattened
from kernfold._core.torch.traits import Given, Traits, only_for_jax

_PLAIN = frozenset({Tensor, torch.nn.Parameter})


def run(traits: Traits, given: Given) -> Any:
    for name in ("axis_name", "residual_name"):
        if given.get(name) is not None:
            raise only_for_jax(name)
    functions.recorded(given)
    if "dropout" in given:
        _draw_key(given)
    if torch._C._is_any_autocast_enabled():
        given = {name: _autocast(value) if name in traits.casts else value for name, value in given.items()}
    writes = () if traits.writes is None else tuple(traits.writes(given))
    tensors: list[Tensor] = []
    arguments = tuple([(name, flattened(name, value, tensors)) for name, value in given.items()])
    if any([type(each) not in _PLAIN and hasattr(each, "device_mesh") for each in tensors]):
        from kernfold._core.torch.distributed import on_shards

        return on_shards(lambda local: run(traits, local), traits.layouts, given, writes)
    for name in writes:
        _require_own_entries(name, given.get(name))
    overrides = options.active()
    if torch.are_deterministic_algorithms_enabled():
        overrides = (*overrides, ("deterministic", True))
    if writes and torch.is_grad_enabled() and any([each.requires_grad for each in tensors]):
        result, results = _written_by_autograd(traits, arguments, tensors, writes, overrides)
    else:
        result, results = _run(traits, arguments, tensors, writes, overrides)
    return results[0] if result == ARRAY else unflattened(result, iter(results))


def _require_own_entries(name: str, pool: object) -> None:
    if not isinstance(pool, Tensor) or pool.layout is not torch.strided or pool.is_nested or 0 not in pool.stride():
        return
    if pool.numel() and any([step == 0 and size > 1 for size, step in zip(pool.shape, pool.stride(), strict=True)]):
        raise ValidationError(f"{name} is written in place, but it is expanded, so its entries share memory. Clone it.")


def _written_by_autograd(
    traits: Traits, arguments: Arguments, tensors: list[Tensor], writes: tuple[str, ...], overrides: options.Overrides
) -> tuple[Structure, Sequence[Tensor]]:
    """The backward pass may need what the pools held, so the call reads copies of them."""
    names = structure.names(arguments)
    pools = [each for write in writes for name, each in zip(names, tensors, strict=True) if name == write]
    copies = [each.clone() if name in writes else each for name, each in zip(names, tensors, strict=True)]
    result, results = _run(traits, arguments, copies, (), overrides)
    count = len(results) - len(pools)
    return result, [*results[:count], *[pool.copy_(each) for pool, each in zip(pools, results[count:], strict=True)]]


def _draw_key(given: Given) -> None:
    """The generator advances on the device, so checkpointing and CUDA graphs see to it as to PyTorch's own dropout."""
    key, rate, q = given.get("key"), given["dropout"], given.get("q")
    is_wanted = isinstance(rate, Tensor) or (isinstance(rate, int | float) and rate != 0)
    if is_wanted and isinstance(q, Tensor) and (key is None or isinstance(key, torch.Generator)):
        source: dict[str, Any] = {} if key is None else {"generator": key}
        given["key"] = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=q.device, **source)
    elif isinstance(key, torch.Generator):
        given["key"] = None


def _autocast(value: Any) -> Any:
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return type(value)(_autocast(each) for each in value)
    if not isinstance(value, Tensor) or value.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return value
    kind = value.device.type
    return value.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else value


def _is_usual(tensors: Sequence[Tensor]) -> bool:
    """Whether these are dense tensors with data, and nothing is transforming or watching the call."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_nested or tensor.layout is not torch.strided or tensor.is_meta:
            return False
        # A kernel would miss a lazy negation, which PyTorch resolves before it calls an operator.
        if tensor.is_neg():
            return False
    return not (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def _check(arguments: Arguments, tensors: Sequence[Tensor]) -> None:
    for name, tensor in zip(structure.names(arguments), tensors, strict=True):
        plain(name, tensor)
    if torch._C._are_functorch_transforms_active():
        raise UnsupportedError(
            "On tensors, kernfold's model operations do not run under torch.func's transforms, forward mode among "
            "them. Use torch.autograd.grad and a batch axis, or JAX arrays."
        )
    if forward_ad._current_level >= 0 and any([forward_ad.unpack_dual(each).tangent is not None for each in tensors]):
        refuse_forward_mode()


def _run(
    traits: Traits, arguments: Arguments, tensors: list[Tensor], writes: tuple[str, ...], overrides: options.Overrides
) -> tuple[Structure, Sequence[Tensor]]:
    if torch.compiler.is_compiling() or not _is_usual(tensors):
        from kernfold._core.torch import operators

        _check(arguments, tensors)
        return operators.run(traits, arguments, tensors, writes, overrides)
    if forward_ad._current_level >= 0:
        _check(arguments, tensors)
    is_recording = torch.is_grad_enabled()
    types = tuple([(x.shape, x.dtype, x.device, is_recording and x.requires_grad) for x in tensors])
    call = traits, arguments, types, writes, overrides, cache.state(overrides)
    chosen = None if is_dry_run() else steady.choice(call)
    watch = chosen.recorded(tensors) if chosen and chosen.may_change else None
    found = chosen.found if chosen else cache.dry(Call(*call), steady.is_steady(Call(*call)))
    program = found.checked(tensors)
    if program.saved:
        results = Differentiable.apply(found, *tensors)
        if watch:
            watch(results)
        return program.result, results
    results = program.forward(*found.scalars, *tensors)
    if writes:
        # A kernel's writes do not count by themselves, and autograd must see that what it has saved is gone.
        torch.autograd.graph.increment_version([tensors[at] for at in program.written])
    return program.result, results
