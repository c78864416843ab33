"""The small call by which a backend is checked on hardware where it has never run."""

from __future__ import annotations

import functools

import numpy as np

from kernfold._core.dispatch.backend import Site
from kernfold._core.dispatch.op import Op
from kernfold._core.ir import graph
from kernfold._core.runtime.arrays import AnyArray, Arrays, Target
from kernfold._pairwise.backends.base import FormulaBackend, Job
from kernfold._pairwise.backends.reference import Reference
from kernfold._pairwise.problems.folds import Minimum, Smallest, Softmax, Sum
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.problem import NUMBERS, Problem, operand

# Neither fills its last block or tile, and the columns are enough to be split.
_ROWS, _COLUMNS = 150, 700
_TOLERANCE = 1e-4


@functools.cache
def _case() -> tuple[Problem, list[AnyArray]]:
    """Four kinds of fold, with a batch, a number and a condition. Distances are exact, so many of them tie."""
    x, y, b, scale = (
        operand(at, layout, dim, "float32")
        for at, (layout, dim) in enumerate((("i", 3), ("j", 3), ("j", 2), (NUMBERS, 1)))
    )
    distance = graph.reduce("add", (x - y) * (x - y))
    _, mass, total = Softmax()(distance * scale, graph.const(1, "float32"), b)
    results = (
        *Sum()(graph.apply("exp", distance * scale) * b),
        total / mass,
        *Minimum()(distance, keep=graph.index("i").ne(graph.index("j"))),
        *Smallest(3)(distance),
    )
    shapes, rng = ((2, _ROWS, 3), (_COLUMNS, 3), (_COLUMNS, 2)), np.random.default_rng(0)
    arrays = [(rng.integers(1, 17, shape) / 8).astype("float32") for shape in shapes]
    return Problem((x, y, b, scale), results), [*arrays, np.array([-1.5], "float32")]


def job(ordinal: int) -> Job:
    """On NumPy arrays, which every backend takes, and which no framework traces."""
    return Job(_case()[0], 1, Numerics(), Target(Arrays.name, "cpu", ordinal))


class FormulaProbe:
    def discrepancy(self, op: Op[FormulaBackend], name: str, site: Site) -> str | None:
        (problem, operands), task = _case(), job(site.ordinal)
        sizes = problem.sizes([array.shape for array in operands])
        results, expected = (
            backend.build(task, backend.configure(task)).run(Arrays(), operands, sizes)
            for backend in (op.backends[name], Reference())
        )
        wrong = sum(
            int(np.count_nonzero(~np.isclose(np.asarray(result), np.asarray(right), _TOLERANCE, 0)))
            for result, right in zip(results, expected, strict=True)
        )
        total = sum(np.asarray(right).size for right in expected)
        return f"{wrong} of {total} results differ from the reference" if wrong else None
