"""Dynamo puts Python's `abs` into its graph without telling a torch function mode. This finds it there."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime

# What `_search` has found. Dynamo compiles one frame at a time.
_place = [-1]


def operand_of_abs(tensor: Tensor, candidates: Sequence[Tensor]) -> Tensor | None:
    """Return the candidate of which `tensor` is the magnitude, if there is one."""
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
