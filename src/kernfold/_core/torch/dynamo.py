"""What Dynamo does without telling a torch function mode, or refuses to do with one."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer, get_traced_code
from torch.overrides import TorchFunctionMode

# What `_search` has found. Dynamo compiles one frame at a time.
_place = [-1]


def operand_of_abs(tensor: Tensor, candidates: Sequence[Tensor]) -> Tensor | None:
    """Return the candidate of which `tensor` is the magnitude, if any. Python's `abs` shows only in the graph."""
    comptime(_search)
    at = _found()
    return None if at < 0 else candidates[at]


def _search(context: ComptimeContext) -> None:
    node, candidates = context.get_local("tensor").as_proxy(), context.get_local("candidates").as_proxy()
    nodes = [each.node for each in candidates]  # type: ignore[union-attr]
    source = node.node.args[0] if node.node.target is operator.abs else None  # type: ignore[union-attr]
    _place[0] = nodes.index(source) if source in nodes else -1


@torch.compiler.assume_constant_result
def _found() -> int:
    return _place[0]


def show_device(tensor: Tensor, device: torch.device) -> None:
    """Dynamo answers `tensor.device` by itself, and in PyTorch 2.11 a mode does not see what is made there."""
    comptime(_show_device)


def _show_device(context: ComptimeContext) -> None:
    variable: Any = context.get_local("tensor")._i_will_not_complain_if_bc_breaks_VariableTracker()
    variable.device = context.get_local("device").as_python_constant()


@torch.compiler.assume_constant_result
def functions_traced() -> int:
    return len(get_traced_code() or ())


@torch.compiler.assume_constant_result
def autograd_function_since(start: int) -> str:
    """Name one whose `forward` Dynamo has traced. If no operand needs a gradient, it leaves no other mark."""
    traced, kinds = set((get_traced_code() or [])[start:]), torch.autograd.Function.__subclasses__()
    for kind in kinds:
        if getattr(kind.forward, "__code__", None) in traced:
            return kind.__name__
        kinds += kind.__subclasses__()
    return ""


def allow_mode(mode: TorchFunctionMode) -> None:
    """In a checkpointed function, Dynamo takes the first entry into a mode for a side effect, although it is undone."""
    _disable_side_effect_safety_checks_for_current_subtracer(_enter_and_leave, mode)


def _enter_and_leave(mode: TorchFunctionMode) -> None:
    with mode:
        pass
