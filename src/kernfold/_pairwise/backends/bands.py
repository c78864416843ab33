"""What the kernels that store pairs share. They take a band of rows at a time, so that their memory is bounded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.sizes import ceil_div
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems.problem import Problem


def kernel_for(backend: FormulaBackend, job: Job, problem: Problem, added_axes: int = 0) -> FormulaKernel:
    """The kernel of one step of a job, with its default configuration."""
    job = job.without_matmuls._replace(problem=problem, rank=job.rank + added_axes)
    return backend.build(job, backend.configure(job))


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """An index into one axis, which is counted from the end."""
    return ..., index, *[slice(None)] * (-1 - axis)


def in_bands(
    arrays: Arrays, compute: Callable[[Any], Sequence[AnyArray]], length: int, height: int, axis: int, like: AnyArray
) -> list[AnyArray]:
    """Join along `axis` what `compute` gives for each band's positions. Every band has at most `height` of them."""
    count = ceil_div(length, height)
    height = ceil_div(length, count)

    def step(_: None, band: Any) -> tuple[None, Sequence[AnyArray]]:
        positions: Any = arrays.arange(height, like) + band * height
        return None, compute(positions.clip(max=length - 1))

    joined = []
    for bands in arrays.scan(step, None, count)[1]:
        bands = arrays.namespace.moveaxis(bands, 0, axis - 1)
        whole = bands.reshape(*bands.shape[: axis - 1], count * height, *bands.shape[bands.ndim + axis + 1 :])
        joined.append(whole[along(axis, slice(length))])
    return joined
