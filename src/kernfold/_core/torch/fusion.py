"""Loop fusion on a GPU: which equations become one generated kernel, as XLA would have made them.

A root is a value that must be in memory. Its kernel computes all that leads to it again, back to other roots and to
the results of what cannot be fused. Roots of one shape that are due at the same time share a kernel.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jax.extend.core import JaxprEqn, Var

from kernfold._core.runtime import triton
from kernfold._core.torch.flat import Atom, Flat, variables
from kernfold._core.torch.fused_kernel import (
    REDUCTIONS,
    UPDATES,
    VIEWS,
    Fusion,
    fusion_p,
    is_elementwise,
    is_printable,
    operands,
)
from kernfold._core.torch.printer import MOST_FOLDED, Shape, dims

# A program sums a row by itself, which is too slow if rows are both long and few. A length counts as the last number.
_LONG_ROW, _MANY_ROWS, _USUAL_LENGTH = 1 << 14, 1 << 13, 1 << 10
# A chain of operations is stored after this many if several kernels would repeat it, and always after that many.
_MOST_REPEATED, _LONGEST_CHAIN = 16, 48


class _Kernel(NamedTuple):
    due: int  # the position of the first equation that needs it, of those that are not fused
    depth: int  # the kernels between it and that equation
    shape: Shape


class _Use(NamedTuple):
    kernel: _Kernel
    is_aligned: bool  # whether each entry of the kernel reads the entry at its own index
    is_once: bool  # whether the kernel reads no entry twice, and none in a loop


def can_fuse(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and not triton.why_unavailable()


def fused(flat: Flat, on_host: Collection[Var]) -> Flat:
    """`on_host` has the operands that are Python numbers."""
    producers = {var: eqn for eqn in flat.eqns for var in eqn.outvars}
    costs = _costs(flat, on_host)
    kernels = _kernels(flat, costs)
    repeated = set(costs).difference(*kernels.values())
    for roots in kernels.values():
        inner = _leading_to(roots, producers, repeated.union(roots), operands)
        # One operation is as quick in PyTorch, and needs no compiler.
        names = [eqn.primitive.name for eqn in inner.values() if eqn.primitive.name not in VIEWS]
        if len(names) > 1 or {"gather", "scatter"}.intersection(names):
            leaves = [var for eqn in inner.values() for var in variables(operands(eqn)) if var not in inner]
            call = Fusion(inner, list(dict.fromkeys(leaves)), roots)
            eqn = inner[roots[0]]
            given = [*call.leaves, *eqn.invars[: eqn.primitive.name in UPDATES]]
            eqn = eqn.replace(primitive=fusion_p, invars=given, outvars=roots, params={"call": call})
            producers |= dict.fromkeys(roots, eqn)
    # Unfused equations keep their order, on which updates in place depend. All else is computed when it is needed.
    wanted = [eqn.outvars[0] for eqn in flat.eqns if eqn.outvars[0] not in costs]
    needed = _leading_to([*wanted, *variables(flat.outvars)], producers, producers)
    return flat._replace(eqns=list({id(eqn): eqn for eqn in needed.values()}.values()))


def _shape(var: Any) -> Shape:
    return dims(var.aval.shape)


def _usual_size(var: Any) -> int:
    return math.prod(n if isinstance(n, int) else _USUAL_LENGTH for n in _shape(var))


def _costs(flat: Flat, on_host: Collection[Var]) -> dict[Var, int]:
    """For each value that a kernel may compute, the longest chain of operations that leads to it."""
    costs: dict[Var, int] = {}
    constants, known = set(flat.constants), {*flat.constants, *on_host}
    for eqn in flat.eqns:
        name, result, inputs = eqn.primitive.name, eqn.outvars[0], variables(eqn.invars)
        is_small = all(isinstance(n, int) for n in _shape(result)) and _usual_size(result) <= MOST_FOLDED
        if is_small and constants.issuperset(inputs) and name != "length":
            constants.update(eqn.outvars)
        if known.issuperset(inputs) and (result in constants or not _shape(result)):
            known.update(eqn.outvars)
        # The printer folds constants, and the host computes the scalars that it knows.
        if not is_printable(eqn) or name in UPDATES or (result in known and not (name in VIEWS and _shape(result))):
            continue
        if name in REDUCTIONS:
            rows = _usual_size(result)
            if rows >= _MANY_ROWS or _usual_size(eqn.invars[0]) <= rows * _LONG_ROW:
                costs[result] = 1
        else:
            costs[result] = (name not in VIEWS) + max((costs.get(each, 0) for each in inputs), default=0)
    return costs


def _kernels(flat: Flat, costs: Mapping[Var, int]) -> dict[_Kernel, list[Var]]:
    """The roots of each kernel."""
    kernels: dict[_Kernel, list[Var]] = collections.defaultdict(list)
    uses: dict[Var, set[_Use]] = collections.defaultdict(set)
    # The soonest moment, as `due` and `depth`, at which something reads a value from memory.
    read = dict.fromkeys(variables(flat.outvars), (len(flat.eqns), 0))

    def soonest(moments: Iterable[tuple[int, int]]) -> tuple[int, int]:
        return min(moments, key=lambda moment: (moment[0], -moment[1]))

    def needs(atoms: Sequence[Atom], moment: tuple[int, int]) -> None:
        read.update({var: soonest([read.get(var, moment), moment]) for var in variables(atoms)})

    for position, eqn in reversed(list(enumerate(flat.eqns))):
        name, var = eqn.primitive.name, eqn.outvars[0]
        own = uses[var]
        if name in UPDATES and is_printable(eqn):
            # It has a kernel of its own, which writes into its first operand.
            needs(eqn.invars[:1], (position, 0))
            kernels[kernel := _Kernel(position, -1, ())].append(var)
            own = {_Use(kernel, False, False)}
        elif var not in costs:
            needs(eqn.invars, (position, 0))
            continue
        elif name in VIEWS:
            if var in read:
                needs(eqn.invars, read[var])
        elif var in read or _is_worth_storing(eqn, own, costs[var]):
            moments = [(use.kernel.due, use.kernel.depth + (not use.is_aligned)) for use in own]
            kernel = _Kernel(*soonest([*moments, *([read[var]] if var in read else [])]), _shape(var))
            kernels[kernel].append(var)
            own = {_Use(kernel, True, True)}
        for operand in variables(operands(eqn)):
            is_same = is_elementwise(eqn) and _shape(operand) == _shape(var)
            is_once = name not in {*REDUCTIONS, "gather"} and _usual_size(operand) >= _usual_size(var)
            uses[operand] |= {_Use(use.kernel, use.is_aligned and is_same, use.is_once and is_once) for use in own}
    return kernels


def _is_worth_storing(eqn: JaxprEqn, uses: Collection[_Use], cost: int) -> bool:
    kernels = {use.kernel for use in uses}
    if eqn.primitive.name in REDUCTIONS:
        return len(kernels) > 1 or not all(use.is_once for use in uses)
    return cost % _LONGEST_CHAIN == 0 or (len(kernels) > 1 and cost > _MOST_REPEATED)


def _leading_to(
    results: Iterable[Var],
    producers: Mapping[Var, JaxprEqn],
    followed: Collection[Var],
    read: Callable[[JaxprEqn], Sequence[Atom]] = lambda eqn: eqn.invars,
) -> dict[Var, JaxprEqn]:
    """The values that lead to some results, each after those that it reads, with their equations."""
    found: dict[Var, JaxprEqn] = {}
    stack: list[tuple[Var | None, Iterator[Var]]] = [(None, iter(results))]
    while stack:
        if (var := next(stack[-1][1], None)) is None:
            if (done := stack.pop()[0]) is not None:
                found[done] = producers[done]
        elif var not in found and var in followed:
            stack.append((var, iter(variables(read(producers[var])))))
    return found
