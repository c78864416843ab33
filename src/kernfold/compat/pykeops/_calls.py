"""PyKeOps's reductions and keywords, in kernfold's terms. Positional arguments are variables named by position."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import kernfold as kf
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula import terms
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of

LEAVES: tuple[Callable[..., Any], ...] = (kf.Vi, kf.Vj, kf.Param)
_SCHEMES = {"auto": None, "direct_sum": "direct", "block_sum": "block", "kahan_scheme": "kahan"}
_REDUCTIONS = {
    **{name: name.lower() for name in ("Sum", "Min", "Max", "ArgMin", "ArgMax", "KMin", "ArgKMin", "LogSumExp")},
    **{f"{name}{gap}Arg{name}": f"{name}_arg{name}".lower() for name in ("Min", "Max", "KMin") for gap in ("", "_")},
    "LogSumExpWeight": "logsumexp",
    "SumSoftMaxWeight": "sumsoftmaxweight",
    "SoftMax": "sumsoftmaxweight",
}
SHIFTED_SUMS = ("Max_SumShiftExp", "Max_SumShiftExpWeight")
# The keywords that Genred also takes by position, and then the others.
POSITIONAL = "cuda_type dtype_acc use_double_acc sum_scheme enable_chunks rec_multVar_highdim use_fast_math"
_KEYWORDS = {*POSITIONAL.split(), "backend", "device_id", "dtype", "optional_flags"}


def symbol(position: int, dim: int, category: int) -> kf.Formula:
    if category not in (0, 1, 2) or terms.whole_number("A variable's position", position, 0) != position:
        raise ValidationError(f"A variable's category is {category!r}. Expected 0 for i, 1 for j or 2 for a parameter.")
    return LEAVES[category](f"arg{position}", dim)


def floats(f: Any) -> Any:
    """In PyKeOps, conditions and the places of components are numbers like any other."""
    return kf.Formula(terms.as_kind(f._term, "float")) if isinstance(f, kf.Formula) else f


def spanning(f: Any, variable: kf.Formula) -> Any:
    """f, on an axis that only `variable` gives a length. The branch is never compiled."""
    return kf.where(True, f, variable[0])


def substituted(f: Any, symbol: kf.Formula, replacement: kf.Formula) -> Any:
    if isinstance(f, kf.ComplexFormula):
        return kf.complex_formula(*(substituted(part, symbol, replacement) for part in (f.real, f.imag)))
    done: dict[terms.Term, terms.Term] = {}
    for term in terms.in_order(f._term):
        if term.named and term.args:
            new = done[term] = copy.copy(term)
            new.args, new.spelling = tuple(done[arg] for arg in term.args), None
            new.named = any(arg.named for arg in new.args)
        else:
            done[term] = replacement._term if term.named and term.attr == symbol._term.attr else term
    return kf.Formula(done[f._term])


def unit_axis(axis: int) -> kf.Formula:
    return LEAVES[axis]([[0.0]])


def options_of(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords that steer PyKeOps's compiler or choose its device are ignored. A call runs where its arrays are."""
    if not keywords:
        return {}
    if unknown := set(keywords) - _KEYWORDS:
        raise ValidationError(f"Unknown keyword: {', '.join(sorted(unknown))}.")
    scheme = keywords.get("sum_scheme", "auto")
    if scheme not in _SCHEMES:
        raise ValidationError(f"sum_scheme is {scheme!r}. Expected one of {', '.join(_SCHEMES)}.")
    double = keywords.get("use_double_acc") or "float64" in str(keywords.get("dtype_acc"))
    options = {"sum_scheme": _SCHEMES[scheme], "acc_dtype": "float64" if double else None}
    return {name: value for name, value in options.items() if value}


def under(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Most calls have no option, and entering none would slow a small one."""
    return kf.options(**options) if options else contextlib.nullcontext()


def ranges_of(ranges: Any) -> kf.Ranges | None:
    if ranges is None or isinstance(ranges, kf.Ranges):
        return ranges
    if len(ranges) not in (0, 6):
        raise ValidationError(f"ranges has {len(ranges)} entries. Expected six arrays, as from_matrix gives.")
    return kf.Ranges(*ranges) if len(ranges) else None


def reduced(f: Any, reduction_op: str, axis: int, weight: Any = None, k: Any = None, ranges: Any = None) -> Any:
    """The result, or a `ReductionExpr` if the formula has symbols."""
    if reduction_op not in _REDUCTIONS:
        known = ", ".join((*_REDUCTIONS, *SHIFTED_SUMS))
        raise UnsupportedError(f"reduction_op is {reduction_op!r}. Expected one of {known}.")
    if axis not in (0, 1):
        raise ValidationError(f"axis is {axis!r} after any batch axes. Expected 0 to reduce over i, or 1 over j.")
    method, arguments = _REDUCTIONS[reduction_op], {"over": "ij"[axis], "ranges": ranges_of(ranges)}
    if weight is None and reduction_op.endswith(("Weight", "SoftMax")):
        raise ValidationError(f"{reduction_op} needs a weight, which Genred calls formula2.")
    if method in ("logsumexp", "sumsoftmaxweight"):
        arguments["weight"] = weight
    return getattr(f, method)(*[k] * ("kmin" in method), **arguments)


def shifted_sums(f: Any, axis: int, weight: Any, ranges: Any, arrays: Sequence[AnyArray]) -> AnyArray:
    """Each row's greatest f, which has no derivative, and then Σ exp(f - greatest) · weight."""
    if f.dim != 1:
        raise ValidationError(f"Max_SumShiftExp got a formula of {f.dim} components. Expected 1.")
    greatest = finished(reduced(f, "Max", axis, ranges=ranges), arrays, None)
    framework = framework_of(greatest) or NUMPY
    greatest = framework.detach(greatest)
    shifted = kf.where(f == -math.inf, 0.0, kf.exp(f - LEAVES[1 - axis](greatest))) * (1 if weight is None else weight)
    sums = finished(reduced(shifted, "Sum", axis, ranges=ranges), arrays, None)
    return framework.namespace.concatenate([framework.namespace.broadcast_to(greatest, sums[..., :1].shape), sums], -1)


def bound(run: kf.Reduction, arrays: Sequence[AnyArray], without: str | None = None) -> dict[str, AnyArray]:
    positions = {name: int(name.removeprefix("arg")) for name in run.names if name != without}
    if (needed := max(positions.values(), default=-1) + 1) > len(arrays):
        raise ValidationError(f"This reduction needs {needed} arrays, but got {len(arrays)}.")
    return {name: arrays[position] for name, position in positions.items()}


def _holds(dtype: str, result: Any) -> bool:
    """Floats may be rounded to other floats, and integers not at all."""
    framework = framework_of(result) or NUMPY
    if "int" in (own := framework.dtype(result)):
        return bool((framework.cast(framework.cast(result, dtype), own) == result).all())
    return "complex" in dtype or ("float" in dtype and "float" in own)


def finished(result: Any, arrays: Sequence[AnyArray], out: Any) -> Any:
    if isinstance(result, kf.ReductionExpr):
        run = kf.compile(result)
        result = run(**bound(run, arrays))
    if out is None:
        return result
    if isinstance(result, tuple) or tuple(out.shape) not in (tuple(result.shape), tuple(result.shape[:-1])):
        raise ValidationError(f"out has shape {tuple(out.shape)}. Expected that of the reduction's one result.")
    framework = framework_of(result) or NUMPY
    if framework_of(out) is not framework:
        raise ValidationError(f"out is a {type(out).__name__}. Expected a {framework.name} array, as the others are.")
    if (own := framework.dtype(out)) != (dtype := framework.dtype(result)) and not _holds(own, result):
        raise ValidationError(f"out is {own}, which cannot hold this result. Expected {dtype}.")
    out[...] = result.reshape(out.shape)
    return out
