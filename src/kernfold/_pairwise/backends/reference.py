"""The oracle: NumPy in float64, straight from the definitions. It shares no pass with the other backends."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.ir.primitives import PRIMITIVES
from kernfold._core.runtime.arrays import AnyArray, Arrays, NumpyArray
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems.folds import Fold, Minimum, Smallest, Softmax, Sum
from kernfold._pairwise.problems.listing import listing
from kernfold._pairwise.problems.problem import Problem

# Rows are taken in bands, so that all the arrays of a band hold about this many numbers.
_BAND_NUMBERS = 1 << 24


class Reference(FormulaBackend):
    calls_back = visits_every_pair = True

    def build(self, job: Job, config: Config) -> FormulaKernel:
        return ReferenceKernel(job.problem.without_hints)


class ReferenceKernel(FormulaKernel):
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @property
    def source(self) -> str:
        return graph.listing(self._problem.results)

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        return arrays.call_numpy(self._compute, operands, self._problem.result_types(sizes))

    def _compute(self, *operands: NumpyArray) -> list[NumpyArray]:
        problem = self._problem
        sizes = problem.sizes([operand.shape for operand in operands])
        results = [np.empty(*shape_dtype) for shape_dtype in problem.result_types(sizes)]
        if problem.has_batched_ranges(operands):
            for index in np.ndindex(sizes.batch):
                for result, entry in zip(results, self._compute(*problem.batch_entry(operands, index)), strict=True):
                    result[index] = entry
            return results
        with np.errstate(all="ignore"):
            for rows, columns in self._bands(operands, sizes):
                # Every value is (..., rows, columns, dim), with length 1 where it does not vary.
                values: dict[Node, NumpyArray] = {}
                found = listing(problem)
                for node in graph.walk([*found.fold.args, found.bounds, found.column]) if found else problem.nodes:
                    values[node] = _value(node, [values[arg] for arg in node.args], operands, rows, columns)
                if found:
                    _list(results, rows, *(values[node] for node in (*found.fold.args, found.bounds, found.column)))
                    continue
                for result, node in zip(results, problem.results, strict=True):
                    (result if problem.matrix else result[..., None, :])[..., rows, :, :] = values[node]
        return results

    def _bands(self, operands: Sequence[NumpyArray], sizes: Sizes) -> Iterator[tuple[slice, NumpyArray]]:
        """Some rows, and the columns that all of them meet."""
        spans, intervals = np.tile([0, 1], (sizes.rows, 1)), np.array([[0, sizes.columns]])
        if self._problem.ranges:
            spans, intervals = (np.asarray(operands[node.attr.position]) for node in self._problem.ranges)
        changes = np.flatnonzero(np.diff(spans, axis=0).any(axis=1)) + 1
        for first, last in itertools.pairwise([0, *changes, sizes.rows]):
            columns = np.concatenate([np.arange(0), *(np.arange(*each) for each in intervals[slice(*spans[first])])])
            band = max(1, _BAND_NUMBERS // (math.prod(sizes.batch) * max(len(columns), 1) * self._problem.cost))
            for top in range(first, last, band):
                yield slice(top, min(top + band, last)), columns


def _list(results: Sequence[NumpyArray], rows: slice, *values: NumpyArray) -> None:
    """Write the pairs of some rows, from the condition, the rows' bounds and the columns' own indices."""
    lengths, *lists = results
    for *entry, row in np.ndindex(*lengths.shape[:-2], rows.stop - rows.start):
        holds, bounds, columns = (
            np.broadcast_to(each, (*lengths.shape[:-2], rows.stop - rows.start, *each.shape[-2:]))[*entry, row]
            for each in values
        )
        (start, stop), i = bounds[0], rows.start + row
        lengths[*entry, i] = stop - start
        for each, found in zip(lists, (i, columns[np.broadcast_to(holds, columns.shape) != 0]), strict=True):
            each[*entry].reshape(-1)[start:stop] = found if stop > start else -1


def _value(node: Node, args: list[NumpyArray], operands: Sequence[NumpyArray], rows: slice, columns: NumpyArray) -> Any:
    dtype = "float64" if node.is_float else node.dtype
    match node.op:
        case "operand":
            array = np.asarray(operands[node.attr.position])
            array = array.swapaxes(-2, -3) if node.attr.axes == "ji" else array
            array = array if "j" in node.attr.axes else array[..., None, :]
            array = array[..., rows, :, :] if "i" in node.attr.axes else array[..., None, :, :]
            return (array[..., columns, :] if "j" in node.attr.axes else array).astype(dtype)
        case "const":
            return np.full((1, 1, 1), node.attr, dtype)
        case "index":
            i, j = np.arange(rows.start, rows.stop, dtype=dtype), columns.astype(dtype)
            return i[:, None, None] if node.attr == "i" else j[None, :, None]
        case "iota":
            return np.arange(node.dim, dtype=dtype)[None, None]
        case "broadcast":
            return np.repeat(args[0], node.dim, axis=-1)
        case "slice":
            return args[0][..., node.attr : node.attr + node.dim]
        case "cat":
            shape = np.broadcast_shapes(*(arg.shape[:-1] for arg in args))
            return np.concatenate([np.broadcast_to(arg, (*shape, arg.shape[-1])) for arg in args], axis=-1)
        case "reduce":
            return getattr(np, PRIMITIVES[node.attr].meaning).reduce(args[0], axis=-1, keepdims=True)
        case "pick":
            vector, at = (arg[(None,) * (max(each.ndim for each in args) - arg.ndim)] for arg in args)
            return np.take_along_axis(vector, at, axis=-1)
        case "spread":
            return np.where(np.arange(node.dim) == args[1], args[0], 0)
        case "cast":
            return args[0].astype(dtype)
        case "nearest":
            return np.trunc(args[0] + np.copysign(np.nextafter(0.5, 0), args[0]))
        case "times":
            return np.where((args[0] == 0) | (args[1] == 0), 0, args[0] * args[1])
        case "polygamma":
            return _special().polygamma(int(node.args[1].attr), args[0])
        case "pinned":
            # A shift that is saved in float32 must stay close to the logit that it came from.
            return np.where(abs(args[0]) > 2**28, args[0].astype(node.dtype), args[0])
        case "fold":
            shape = np.broadcast_shapes((1, len(columns)), *(arg.shape[:-1] for arg in args))
            terms = (np.broadcast_to(arg, (*shape, arg.shape[-1])) for arg in args)
            return _FOLDS.get(type(node.attr), _as_it_reduces)(node, *terms)
        case "part":
            return args[0][node.attr]
    meaning = PRIMITIVES[node.op].meaning
    return (getattr(np, meaning, None) or getattr(_special(), meaning))(*args)


def _special() -> Any:
    """SciPy comes with JAX, but is slow to import."""
    import scipy.special

    return scipy.special


def _as_it_reduces(fold: Node, *terms: NumpyArray) -> list[NumpyArray]:
    """A fold with no plainer definition than its own, on all the columns at once."""
    return [part.swapaxes(-1, -2) for part in fold.attr.reduce(np, *(term.swapaxes(-1, -2) for term in terms))]


def _sum(fold: Node, values: NumpyArray) -> list[NumpyArray]:
    return [values.sum(axis=-2, keepdims=True)]


def _softmax(fold: Node, logits: NumpyArray, *weights: NumpyArray) -> list[NumpyArray]:
    limit = np.finfo(fold.args[0].dtype).max
    greatest = np.fmax.reduce(logits, axis=-2, keepdims=True, initial=-limit)
    shift = np.minimum(greatest, limit).astype(fold.args[0].dtype).astype("float64")
    shares = (np.where(logits == -np.inf, 0, np.exp(logits - shift) * weight) for weight in weights)
    return [shift, *(share.sum(axis=-2, keepdims=True) for share in shares)]


def _select(fold: Node, values: NumpyArray, indices: NumpyArray, nan_rank: int) -> list[NumpyArray]:
    """The first `slots` candidates: by value, with NaN before or after the numbers."""
    nothing, padding = (
        graph.largest(fold.args[0].dtype).attr,
        [(0, 0)] * (values.ndim - 2) + [(0, fold.attr.slots), (0, 0)],
    )
    values, indices = np.pad(values, padding, constant_values=nothing), np.pad(indices, padding)
    rank = np.where(values == nothing, 2, np.where(np.isnan(values), nan_rank, 0))
    order = np.lexsort((values, rank), axis=-2)[..., : fold.attr.slots, :]
    values, indices = (np.take_along_axis(part, order, axis=-2) for part in (values, indices))
    return [part.reshape(*part.shape[:-2], 1, -1) for part in (values, np.where(values == nothing, -1, indices))]


_FOLDS: dict[type[Fold], Callable[..., list[NumpyArray]]] = {
    Sum: _sum,
    Softmax: _softmax,
    Minimum: lambda fold, values, indices: _select(fold, values, indices, nan_rank=-1),
    Smallest: lambda fold, values, indices: _select(fold, values, indices, nan_rank=1),
}
