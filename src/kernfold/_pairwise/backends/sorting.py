"""Building a linear BVH: sort the points along the Hilbert curve, and bound each run of them by a box.

The sort is the framework's own, so the arrays stay on their device. `template/bvh.py` has the kernels round it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from kernfold._core.codegen import c, llvm
from kernfold._core.runtime import cpu
from kernfold._core.runtime.arrays import AnyArray, Arrays, Target
from kernfold._core.runtime.native import Launch, Program, ShapeDtype
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import GeneratedKernel
from kernfold._pairwise.backends.gpu import GpuKernel
from kernfold._pairwise.problems import pruning
from kernfold._pairwise.problems.problem import Problem
from kernfold._pairwise.problems.pruning import KeptBvh
from kernfold._pairwise.template import bvh
from kernfold._pairwise.template.layout import WARP

_CPU_LANES = 8
# Roughly the scalar operations for one point, in any of the kernels.
_WORK = 200


@functools.lru_cache(maxsize=128)
def _for_cpu(write: Callable[..., bvh.Kernels], arguments: tuple[Hashable, ...]) -> Program:
    kernels = write(*arguments)
    return cpu.CpuProgram(llvm.source(_CPU_LANES, *kernels, large=False), tuple(kernels.stages))


class Side(NamedTuple):
    """The rows or the columns, once they are sorted."""

    batch: tuple[int, ...]
    keys: AnyArray
    order: AnyArray
    frame: AnyArray


class Sorter:
    """Builds the BVHs that `kernel` traverses. The host's arrays are sorted on the host, wherever `kernel` runs."""

    def __init__(self, kernel: GeneratedKernel | None = None, copies: bool = False) -> None:
        """With `copies`, they too travel to that device for all but the sort itself."""
        self.target = kernel.job.target if kernel else Target("NumPy", "cpu")
        self._gpu = kernel if isinstance(kernel, GpuKernel) and (copies or self.target.platform != "cpu") else None
        self.program = functools.cache(self._for_gpu) if self._gpu else _for_cpu
        self.least_lanes = WARP if self._gpu else _CPU_LANES

    def _for_gpu(self, write: Callable[..., bvh.Kernels], arguments: tuple[Hashable, ...]) -> Program:
        assert self._gpu
        kernels = write(*arguments)
        return self._gpu.load(c.source(self._gpu.dialect, *kernels, large=False), tuple(kernels.stages))

    def _run(
        self,
        arrays: Arrays,
        program: Program,
        batch: tuple[int, ...],
        inputs: Sequence[AnyArray],
        items: Sequence[int],
        sizes: Sequence[int],
        outputs: Sequence[ShapeDtype],
    ) -> Sequence[AnyArray]:
        """Each array is (*batch, length, width). Each stage has a lane for each of its `items` in each entry."""
        lanes = self._gpu.threads(max(items)) if self._gpu else _CPU_LANES
        entries, placed, strides = math.prod(batch), [], []
        for array in inputs:
            own = math.prod(array.shape[:-2])
            is_partial = own not in (1, entries)
            placed.append(arrays.namespace.broadcast_to(array, (*batch, *array.shape[-2:])) if is_partial else array)
            strides.append(0 if own == 1 else array.shape[-2] * array.shape[-1])
        launch = Launch(
            tuple(entries * ceil_div(count, lanes) for count in items),
            lanes,
            (*sizes, *strides),
            (False,) * len(inputs),
            tuple(((*batch, *shape), dtype) for shape, dtype in outputs),
            (lanes * _WORK,) * len(items),
        )
        return arrays.call_native(program, launch, placed, inputs[0], self.target, len(outputs))

    def _sorted(
        self,
        arrays: Arrays,
        batch: tuple[int, ...],
        axes: Sequence[tuple[AnyArray, int]],
        bits: int,
        frame: AnyArray | None = None,
        segments: AnyArray | None = None,
    ) -> Side:
        """Sort points whose `axes` are components of arrays by their segment, and then by a key of so many bits."""
        sources = list({id(array): array for array, _ in axes}.values())
        places = tuple(([id(each) for each in sources].index(id(array)), at) for array, at in axes)
        dtype, length = arrays.dtype(sources[0]), sources[0].shape[-2]
        program = self.program(bvh.keys, (tuple(each.shape[-1] for each in sources), places, dtype, frame is not None))
        axis_bits = min(bits // len(axes), bvh.MAX_AXIS_BITS)
        sizes, outputs = (length, axis_bits, 2**axis_bits), [((length, 1), "int64")]
        if frame is None:
            measured = [*outputs, ((1, 2 * len(axes) + 1), dtype)]
            keys, frame = self._run(arrays, program, batch, sources, (1, length), sizes, measured)
        else:
            (keys,) = self._run(arrays, program, batch, [*sources, frame], (length,), sizes, outputs)
        keys = keys if segments is None else keys + segments * 2**bits
        return Side(batch, keys, arrays.namespace.argsort(keys[..., 0])[..., None], frame)

    def _boxes(
        self, arrays: Arrays, batch: tuple[int, ...], columns: Sequence[AnyArray], order: AnyArray, keys: Any, bits: int
    ) -> Sequence[AnyArray]:
        """The outputs of `bvh.boxes`. A kept order has no `keys`."""
        length, is_new = order.shape[-2], keys is not None
        kinds, counts = tuple((each.shape[-1], arrays.dtype(each)) for each in columns), pruning.box_counts(length)
        outputs = [((length, dim), dtype) for dim, dtype in kinds]
        outputs += [((sum(counts), 2 * dim), dtype) for dim, dtype in kinds]
        outputs += [((length, 1), "int32"), ((sum(counts), 2), "int32")] * is_new
        program, inputs = self.program(bvh.boxes, (kinds, is_new)), [order, *columns, *[keys] * is_new]
        return self._run(arrays, program, batch, inputs, (length, *counts), (length, 2**bits - 1), outputs)

    def along_curve(self, arrays: Arrays, points: AnyArray) -> Side:
        axes = [(points, at) for at in range(points.shape[-1])]
        return self._sorted(arrays, tuple(points.shape[:-2]), axes, bvh.KEY_BITS)

    def kept(self, arrays: Arrays, points: AnyArray, side: Side) -> KeptBvh:
        moved, boxes, indices, firsts = self._boxes(arrays, side.batch, [points], side.order, side.keys, bvh.KEY_BITS)
        return KeptBvh(indices, moved, side.frame[..., 0, :], firsts, boxes)

    def arranged(self, arrays: Arrays, points: AnyArray, order: AnyArray) -> Sequence[AnyArray]:
        """The points in an order that has been kept, and the boxes round their runs."""
        return self._boxes(arrays, (), [points], order, None, bvh.KEY_BITS)

    def operands(self, arrays: Arrays, problem: Problem, given: Sequence[AnyArray], sizes: Sizes) -> list[AnyArray]:
        """The operands of `pruning.with_bvh(problem)`."""
        space, data = pruning.coordinates(problem), [node.attr for node in pruning.data(problem)]
        ranges = [given[node.attr.position] for node in problem.ranges]
        columns = {slot.position: given[slot.position] for slot in data if slot.layout == "j"}
        # Columns that the whole batch shares are sorted once.
        batch = sizes.batch if any(math.prod(each.shape[:-2]) > 1 for each in (*columns.values(), *ranges)) else ()
        row_axes = [(given[axis.row], axis.row_component) for axis in space]
        bits, rows, row_segments, column_segments = bvh.KEY_BITS, None, None, None
        if ranges:
            bits -= max(sizes.rows, 2 * math.prod(ranges[1].shape[:-1])).bit_length()
            row_segments, column_segments = _segments(arrays, ranges[0], ranges[1], sizes.columns)

        if positions := pruning.kept_bvh(problem):
            indices, points, frame, firsts, box = (given[at] for at in positions)
            others = {at: array for at, array in columns.items() if at != space[0].column}
            found = self._boxes(arrays, batch, list(others.values()), indices, None, bits) if others else []
            moved = {space[0].column: points, **dict(zip(others, found, strict=False))}
            boxes = {space[0].column: box, **dict(zip(others, found[len(others) :], strict=True))}
            frame = frame[..., None, :]
        else:
            column_axes = [(given[axis.column], axis.column_component) for axis in space]
            side = self._sorted(arrays, batch, column_axes, bits, None, column_segments)
            *found, indices, firsts = self._boxes(arrays, batch, list(columns.values()), side.order, side.keys, bits)
            moved, boxes = (dict(zip(columns, found[at:], strict=False)) for at in (0, len(columns)))
            are_same = all(a is b and at == bt for (a, at), (b, bt) in zip(row_axes, column_axes, strict=True))
            rows, frame = side if are_same and not ranges else None, side.frame

        rows = rows or self._sorted(arrays, sizes.batch, row_axes, bits, frame, row_segments)
        order, homes = self._run(
            arrays,
            self.program(bvh.homes, (bool(ranges),)),
            sizes.batch,
            [rows.order, rows.keys, firsts, *ranges],
            (sizes.rows,),
            (sizes.rows, 2**bits - 1, sizes.columns, pruning.box_counts(sizes.columns)[0].bit_length()),
            [((sizes.rows, 1), "int32")] * 2,
        )
        placed = [moved.get(slot.position, given[slot.position]) for slot in data]
        return [order, homes, indices, *placed, *(boxes[at] for at in columns)]


def _segments(arrays: Arrays, spans: Any, intervals: Any, columns: int) -> tuple[AnyArray, AnyArray]:
    """Number the runs of rows that have one span, and those of columns that no interval cuts.

    Points are sorted within their run, so the ranges hold for the sorted ones as they stand.
    """
    xp, batch = arrays.namespace, tuple(intervals.shape[:-2])
    changes = arrays.cast((spans != xp.roll(spans, 1, -2)).any(-1), "int64")
    # One sort serves the whole batch, if each entry's columns follow those of the last.
    places = arrays.arange(math.prod(batch) * columns, spans).reshape(*batch, columns, 1)
    cuts = (intervals + places[..., :1, :]).reshape(-1)
    passed = xp.searchsorted(cuts[xp.argsort(cuts)], places, side="right")
    return xp.cumsum(changes, -1)[..., None], arrays.cast(passed, "int64")
