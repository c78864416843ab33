"""`pairs`, from the counts of the rows to the list. torch.compile traces this file."""

from __future__ import annotations

import math
from typing import Any

from kernfold._core.errors import ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.build import Request, build
from kernfold._pairwise.formula.reductions import NO_CAPACITY
from kernfold._pairwise.formula.tape import PreparedCall
from kernfold._pairwise.formula.terms import MAX_LENGTH
from kernfold._pairwise.frameworks.base import NUMPY, PYOPENCL, Framework
from kernfold._pairwise.problems.listing import listed
from kernfold._pairwise.problems.problem import Problem

_SURE_TO_FIT = 1 << 27
_ADVICE = "Pass capacity=, the most pairs to list. The count that comes back shows whether that was enough."


def _build(request: tuple[Request, int], index_dtype: str) -> Problem:
    return listed(build(request[0], index_dtype), request[1], index_dtype)


def pairs(call: PreparedCall, counts: Any) -> tuple[AnyArray, AnyArray, AnyArray]:
    """(i, j, count), from the counts (..., M, 1) of the same call."""
    framework, capacity, (*batch, rows, columns) = call.framework, call.tape.spec.k, call.shape
    # pyopencl's arrays have too few functions, so the host adds the counts up.
    host = NUMPY if framework is PYOPENCL else framework
    like, counts = counts, counts if host is framework else framework.to_numpy(counts)
    xp, counts = host.namespace, host.gathered(counts, len(batch))[..., 0]
    ends, count = _totals(host, counts)
    if is_exact := capacity == NO_CAPACITY:
        room = capacity = _true_count(host, count, batch)
    else:
        # The row that the capacity cuts is listed whole, since pruning finds its columns in any order.
        room = capacity + columns
    width = _rounded_up(-(-room // max(rows, 1)))
    _check_fits(call, like, capacity, math.prod(batch) * rows * width, rows * width, is_exact)

    starts = xp.clip(ends - counts, 0, capacity)
    stops = xp.where((starts < capacity) & (count[..., None] > 0), starts + counts, starts)
    bounds = framework.adopt(host.cast(xp.stack([starts, stops], -1), "int32"), like)
    operands = [framework.detach(each) for each in call.operands]
    _, *lists = framework.fold(_build, (call.request, width), call.overrides, [*operands, bounds])
    results = []
    for each in lists:
        each = each if host is framework else framework.to_numpy(each)
        flat = host.gathered(each, len(batch)).reshape(*batch, rows * width)[..., :capacity]
        if not rows:
            flat = host.cast(host.zeros(((*batch, capacity), "int32"), counts), host.dtype(each))
        results.append(flat if is_exact else xp.where(host.arange(capacity, counts) < count[..., None], flat, -1))
    i, j, count = [each if host is framework else framework.adopt(each, like) for each in (*results, count)]
    return i, j, count


def _totals(framework: Framework, counts: Any) -> tuple[Any, Any]:
    """The running totals and the last of them, which stop at the greatest integer. A spoiled count spoils the last."""
    xp, dtype = framework.namespace, framework.dtype(counts)
    ends, count, most = xp.cumsum(counts, -1), counts.sum(-1), 2 ** (int(dtype[3:]) - 1) - 1
    if dtype == "int32":
        # No count is as large as 2³¹, so the first total that wraps is negative.
        has_wrapped = xp.cumsum(framework.cast(ends < 0, dtype), -1) > 0
        ends, count = xp.where(has_wrapped, most, ends), xp.where(has_wrapped.any(-1), most, count)
    return ends, xp.where((counts < 0).any(-1), -most - 1, count)


def _true_count(framework: Framework, count: Any, batch: list[int]) -> int:
    if is_torch_compiling() or not framework.is_readable(count):
        raise ValidationError(f"pairs is being traced, so the length of its list cannot depend on the data. {_ADVICE}")
    if batch:
        raise ValidationError(f"pairs got the batch shape {tuple(batch)}, whose lists may differ in length. {_ADVICE}")
    return int(count)


def _rounded_up(width: int) -> int:
    """One of eight widths between powers of 2, so that lists of about one length share a problem."""
    step = 1
    if is_torch_compiling():
        # The width may be symbolic, and a problem's may not. Each new one is a new graph, so powers of 2 must do.
        while step < width:
            step *= 2
        return step
    while 16 * step < width:
        step *= 2
    return max(-(-width // step), 1) * step


def _check_fits(call: PreparedCall, counts: AnyArray, capacity: int, places: int, longest: int, is_exact: bool) -> None:
    # There are two lists, and the sort needs a third of int32.
    needed = places * (2 * int(call.framework.index_dtype[3:]) // 8 + 4)
    is_known = needed > _SURE_TO_FIT and not is_torch_compiling() and call.framework.is_readable(counts)
    memory = call.framework.memory(counts) if is_known else 0
    if longest <= MAX_LENGTH and not 0 < memory < needed:
        return
    count = f"at least {capacity}" if capacity == 2**31 - 1 else capacity  # A count of 32 bits stops there.
    cause = f"The condition holds for {count} pairs" if is_exact else f"capacity is {capacity}"
    limit = f"the device has {memory / 2**30:.1f} GiB" if 0 < memory < needed else f"a list holds at most {MAX_LENGTH}"
    raise ValidationError(
        f"{cause}, which cannot fit in memory: the list needs {needed / 2**30:.1f} GiB, and {limit}. "
        "Tighten the condition, list some of the rows at a time, or pass a smaller capacity=."
    )
