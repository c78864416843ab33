"""Loop fusion on a GPU: which equations become one generated kernel, as XLA would have made them.

A root is a value that must be in memory. Its kernel computes all that leads to it again, back to other roots and to
the results of what cannot be fused. Roots that are due at the same time share a launch if they can, whatever their
shapes.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jax import lax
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
from kernfold._core.torch.printer import MOST_FOLDED, Shape, dims, size

# A program sums a row by itself, which is too slow if rows are both long and few. Down a column its steps are shorter.
_LONG_ROW, _LONG_COLUMN, _MANY_ROWS = 1 << 14, 1 << 10, 1 << 13
# The terms that one stage of a longer sum takes.
_STAGE = 128
# What a length counts as.
_USUAL_LENGTH = 1 << 10
# A chain of operations is stored after this many if several kernels would repeat it, and always after that many.
_MOST_REPEATED, _LONGEST_CHAIN = 16, 48


class _Kernel(NamedTuple):
    due: int  # the position of the first equation that needs it, of those that are not fused
    depth: int  # the kernels between it and that equation
    shape: Shape | None  # None for the reductions that are left to PyTorch


class _Use(NamedTuple):
    kernel: _Kernel
    is_aligned: bool  # whether each entry of the kernel reads the entry at its own index
    is_once: bool  # whether the kernel reads no entry twice, and none in a loop


def can_fuse(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0) and not triton.why_unavailable()


def fused(flat: Flat, on_host: Collection[Var]) -> Flat:
    """`on_host` has the operands that are Python numbers."""
    flat = flat._replace(eqns=[part for eqn in flat.eqns for part in _in_stages(eqn)])
    producers = {var: eqn for eqn in flat.eqns for var in eqn.outvars}
    costs = _costs(flat, on_host)
    for roots, inner in _launches(_kernels(flat, costs), producers, costs):
        # One operation is as quick in PyTorch, and needs no compiler.
        names = [eqn.primitive.name for eqn in inner.values() if eqn.primitive.name not in VIEWS]
        if len(names) > 1 or {"gather", "scatter"}.intersection(names):
            call = Fusion(inner, _leaves(inner), roots)
            eqn = inner[roots[0]]
            given = [*call.leaves, *eqn.invars[: eqn.primitive.name in UPDATES]]
            eqn = eqn.replace(primitive=fusion_p, invars=given, outvars=roots, params={"call": call})
            producers |= dict.fromkeys(roots, eqn)
    # Unfused equations keep their order, on which updates in place depend. Reductions and kernels run when needed.
    wanted = [x.outvars[0] for x in flat.eqns if x.outvars[0] not in costs and x.primitive.name not in REDUCTIONS]
    needed = _leading_to([*wanted, *variables(flat.outvars)], producers, producers)
    return flat._replace(eqns=list({id(eqn): eqn for eqn in needed.values()}.values()))


def _launches(
    kernels: Mapping[_Kernel, list[Var]], producers: Mapping[Var, JaxprEqn], costs: Collection[Var]
) -> list[tuple[list[Var], dict[Var, JaxprEqn]]]:
    """Join the kernels that are due at once, each as soon as it can run. Return each launch's roots and equations."""
    launches: dict[tuple[int, int], tuple[list[Var], dict[Var, JaxprEqn]]] = collections.defaultdict(lambda: ([], {}))
    repeated = set(costs).difference(*kernels.values())
    for due, own in itertools.groupby(sorted(kernels, key=lambda x: (x.due, -x.depth)), lambda x: x.due):
        # The launches that each root waits for, and the roots that are quicker to compute again than to wait for.
        turns: dict[Var, int] = {}
        slight: set[Var] = set()
        for kernel in own:
            roots = kernels[kernel]
            inner = _leading_to(roots, producers, repeated.union(roots, slight), operands)
            before = max((turns.get(each, 0) for each in _leaves(inner)), default=0)
            if kernel.shape is None:
                turns |= dict.fromkeys(roots, before)
                continue
            turn = -1 if kernel.depth < 0 else before + 1
            turns |= dict.fromkeys(roots, turn)
            slight.update(roots if _is_slight(inner) else ())
            launches[due, turn][0].extend(roots)
            launches[due, turn][1].update(inner)
    return list(launches.values())


def _is_slight(inner: Mapping[Var, JaxprEqn]) -> bool:
    is_short = len(inner) <= _MOST_REPEATED and not any(eqn.primitive.name in REDUCTIONS for eqn in inner.values())
    return is_short and all(_usual_size(each) <= _USUAL_LENGTH for each in (*inner, *_leaves(inner)))


def _leaves(inner: Mapping[Var, JaxprEqn]) -> list[Var]:
    return list(dict.fromkeys(var for eqn in inner.values() for var in variables(operands(eqn)) if var not in inner))


def _shape(var: Any) -> Shape:
    return dims(var.aval.shape)


def _usual_size(var: Any) -> int:
    return math.prod(n if isinstance(n, int) else _USUAL_LENGTH for n in _shape(var))


def _is_parallel(eqn: JaxprEqn) -> bool:
    """Whether a reduction is quick in a generated kernel."""
    (operand,), rows = eqn.invars, _usual_size(eqn.outvars[0])
    longest = _LONG_ROW if len(_shape(operand)) - 1 in eqn.params["axes"] else _LONG_COLUMN
    return rows >= _MANY_ROWS or _usual_size(operand) <= rows * longest


def _in_stages(eqn: JaxprEqn) -> list[JaxprEqn]:
    """Split a reduction of few long rows into parallel ones, so that its terms are never stored."""
    if eqn.primitive.name not in REDUCTIONS or not is_printable(eqn):
        return [eqn]
    aval: Any = eqn.invars[0].aval
    axes, shape = sorted(eqn.params["axes"]), _shape(eqn.invars[0])
    reshape = eqn.replace(primitive=lax.reshape_p, params={"dimensions": None})
    if all(shape[axis] == 1 for axis in axes):
        return [reshape]
    # A sum in 16 bits would be rounded twice.
    if _is_parallel(eqn) or aval.dtype.itemsize == 2:
        return [eqn]

    def staged(operand: Any, axis: int, rest: Sequence[int]) -> list[JaxprEqn]:
        part = Var(aval.update(shape=operand.aval.shape[:axis] + operand.aval.shape[axis + 1 :]))
        first = eqn.replace(invars=[operand], outvars=[part], params={**eqn.params, "axes": (axis,)})
        return [first, *_in_stages(eqn.replace(invars=[part], params={**eqn.params, "axes": tuple(rest)}))]

    if len(axes) > 1 and axes[-1] == len(shape) - 1 and shape[-1] != 1:
        return stages if _is_parallel((stages := staged(eqn.invars[0], axes[-1], axes[:-1]))[0]) else [eqn]
    count = size(shape[: len(axes)])
    if axes == list(range(len(axes))) and isinstance(count, int) and count % _STAGE == 0:
        runs = Var(aval.update(shape=(count // _STAGE, _STAGE, *aval.shape[len(axes) :])))
        return [reshape.replace(outvars=[runs]), *staged(runs, 1, [0])]
    return [eqn]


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
            if _is_parallel(eqn):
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

    def moment_of(var: Var, in_kernels: Iterable[tuple[int, int]]) -> tuple[int, int]:
        return soonest([*in_kernels, *([read[var]] if var in read else [])])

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
        elif var not in costs and name in REDUCTIONS:
            due, depth = moment_of(var, [(use.kernel.due, use.kernel.depth + 1) for use in own])
            kernels[_Kernel(due, depth + 1, None)].append(var)
            needs(eqn.invars, (due, depth + 2))
            continue
        elif var not in costs:
            needs(eqn.invars, (position, 0))
            continue
        elif name in VIEWS:
            if var in read:
                needs(eqn.invars, read[var])
        elif var in read or _is_worth_storing(eqn, own, costs[var]):
            moments = [(use.kernel.due, use.kernel.depth + (not use.is_aligned)) for use in own]
            kernel = _Kernel(*moment_of(var, moments), _shape(var))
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
