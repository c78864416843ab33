"""A jaxpr as a Python function of PyTorch's operations. Its text has only our own names, and numbers."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import torch
from jax.extend.core import ClosedJaxpr
from torch import Tensor

from kernfold._core.runtime import cuda
from kernfold._core.torch import launcher, mosaic, rules  # noqa: F401
from kernfold._core.torch.constants import held_dtype, on_device, torch_dtype
from kernfold._core.torch.fusion import can_fuse, fused
from kernfold._core.torch.printer import Memory, Printer, Value
from kernfold._core.torch.statements import indented, names, text_of


class Program(Protocol):
    source: str
    unshared: set[int]  # the results whose memory is theirs alone
    spent: list[int]  # the operands that it overwrites, of those donated

    def __call__(self, *lengths_and_tensors: Any) -> tuple[Tensor, ...]: ...


def printed(
    closed: ClosedJaxpr,
    device: torch.device,
    lengths: Sequence[str] = (),
    written: Mapping[int, int] = {},
    views: Collection[int] = (),
    donated: Collection[int] = (),
) -> Program:
    """Return a function of the variables in `lengths`, and then of the operands. Autograd must not be recording it.

    `written` gives the operand that a result is written into. The results in `views` may be any view. All others are
    contiguous, and share memory with no operand and with no other.
    """
    p = Printer(device, fused) if can_fuse(device) else Printer(device)
    # Constants outlive this call, and so must not take on its modes.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        parameters = [p.new_name() for _ in closed.in_avals]
        memories = [
            Memory(0, is_pool=True) if at in written.values() else Memory(None, is_donated=at in donated)
            for at in range(len(parameters))
        ]
        values = p.run(closed, [_operand(p, *each) for each in zip(parameters, closed.in_avals, memories, strict=True)])
        results = _results(p, values, {at: parameters[to] for at, to in written.items()}, views)
        ending = f"return ({''.join(f'{each}, ' for each in results)})"
        lines, _ = text_of(p.block, names(ending))
        used = names(" ".join([*lines, ending])) & p.known.keys()
        namespace: dict[str, Any] = p.globals | {name: on_device(p.known[name], device) for name in used}
    arguments = ", ".join([*lengths, *parameters])
    if device.type in ("cpu", "cuda"):
        tests, stream = [f"torch.is_autocast_enabled({device.type!r})"], "None"
        if device.type == "cuda":
            tests.append(f"torch._C._cuda_getDevice() != {device.index}")
        if needs_context := device.type == "cuda" and p.has_launches:
            tests.append("not _has_context()")
            # The public call builds a `Stream`, which takes longer than a launch.
            stream = f"torch._C._cuda_getCurrentRawStream({device.index})"
            namespace["_has_context"] = cuda.context_test(device.index)
        namespace["_in_own_modes"] = functools.partial(_in_own_modes, device, needs_context)
        again = f"    return _in_own_modes(_program, {arguments})"
        lines = [f"if {' or '.join(tests)}:", again, *[f"_stream = {stream}"] * p.has_launches, *lines]
    source = "\n".join([f"def _program({arguments}):", *indented([*lines, ending])])
    exec(compile(source, "<kernfold program>", "exec"), namespace)
    namespace["_program"].source = source
    namespace["_program"].unshared = _unshared(values)
    namespace["_program"].spent = [at for at, memory in enumerate(memories) if memory.is_spent]
    return namespace["_program"]


def _operand(p: Printer, name: str, aval: Any, memory: Memory) -> Value:
    value = p.variable(name, aval, [memory])
    if held_dtype(aval.dtype) == torch_dtype(aval.dtype):
        return value
    return p.view(f"{name}.view({held_dtype(aval.dtype)})", aval, value)


def _unshared(values: Sequence[Value]) -> set[int]:
    counts = collections.Counter(memory for value in values for memory in value.memory)
    return {
        at
        for at, value in enumerate(values)
        if value.memory and value.compact == value.shape
        if all(each.depth is not None and not each.is_pool and counts[each] == 1 for each in value.memory)
    }


def _results(p: Printer, values: Sequence[Value], pools: Mapping[int, str], views: Collection[int]) -> list[str]:
    taken: set[Memory] = set()
    results = []
    for at, value in enumerate(values):
        is_in_pool = any(memory.is_pool for memory in value.memory)
        is_ours = value.memory and all(memory.depth is not None and memory not in taken for memory in value.memory)
        if at in pools or (at in views and not is_in_pool):
            text = p.tensor(value)
        elif is_ours and not is_in_pool and value.compact == value.shape:
            taken |= value.memory
            text = p.tensor(value)
            text = text if value.is_dense and text == value.name else f"{p.bind(_standalone, True)}({text})"
        else:
            text = p.copy(value).name
        if held_dtype(value.dtype) != torch_dtype(value.dtype):
            text += f".view({torch_dtype(value.dtype)})"
        results.append(f"{p.bind(_written, True)}({pools[at]}, {text})" if at in pools else text)
    return results


def _standalone(tensor: Tensor) -> Tensor:
    """Autograd forbids changing a view that a Function returns, and compiled code takes results for aligned."""
    if tensor.is_contiguous() and not tensor.storage_offset():
        return tensor if tensor._base is None else tensor.detach()
    return tensor.clone(memory_format=torch.contiguous_format)


def _written(pool: Tensor, result: Tensor) -> Tensor:
    """The result is usually the pool itself, or a view of all of it."""
    if result is not pool:
        is_same = all(n == 1 or a == b for n, a, b in zip(pool.shape, pool.stride(), result.stride(), strict=True))
        if not is_same or result.data_ptr() != pool.data_ptr():
            is_view = result.untyped_storage().data_ptr() == pool.untyped_storage().data_ptr()
            pool.copy_(result.clone() if is_view else result)
    return pool


def _in_own_modes(device: torch.device, needs_context: bool, program: Program, *arguments: Any) -> tuple[Tensor, ...]:
    """Run it without autocast, and with its GPU as the current one, for PyTorch and for the driver."""
    was_casting = torch.is_autocast_enabled(device.type)
    torch.set_autocast_enabled(device.type, False)
    try:
        with (
            torch.cuda.device(device.index if device.type == "cuda" else -1),
            cuda.on_device(device.index) if needs_context else contextlib.nullcontext(),
        ):
            return program(*arguments)
    finally:
        torch.set_autocast_enabled(device.type, was_casting)
