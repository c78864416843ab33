"""The update step of k-means on the host, in float64 and in one pass over the points:

out[c] = Σ shares[n] · (points[n] - origins[c]),    over the points n whose label is c
"""

from __future__ import annotations

import functools
from typing import Any

from kernfold._core.codegen import llvm
from kernfold._core.codegen.simd import SimdWriter
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, Signature, int32
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.runtime import cpu
from kernfold._core.runtime.arrays import Arrays, NumpyArray, Target
from kernfold._core.runtime.native import Launch
from kernfold._core.sizes import ceil_div

# With fewer numbers, NumPy is done before the kernel is compiled.
MIN_SIZE = 1 << 16
# Each split of the points has totals of its own. They depend only on the sizes, so the threads change no bit.
_MAX_SPLITS, _POINTS_FOR_A_TOTAL = 16, 32
_NAME, _SIZES = "kernfold_label_sums", ("points", "span", "width", "clusters")


def label_sums(points: NumpyArray, origins: NumpyArray, shares: NumpyArray, labels: NumpyArray) -> NumpyArray:
    """`points` (M, D) are float32 or float64, `origins` (C, D) and `shares` (M, 1) float64, and labels lie below C."""
    (count, width), clusters = points.shape, len(origins)
    splits = max(1, min(_MAX_SPLITS, count // (clusters * _POINTS_FOR_A_TOTAL)))
    span, totals = ceil_div(count, splits), ((splits, clusters, width), "float64")
    # The work is that of waiting for memory.
    launch = Launch((splits,), 1, (count, span, width, clusters), (False,) * 4, (totals,), (16 * span * width,))
    inputs = [points, origins, shares, labels.astype("int64", copy=False)]
    (found,) = Arrays().call_native(_program(points.dtype.name), launch, inputs, points, Target(Arrays.name, "cpu"), 1)
    return found.sum(0)


@functools.cache
def _program(dtype: str) -> cpu.CpuProgram:
    dtypes = {"in_points": dtype, "origins": "float64", "shares": "float64", "labels": "int64"}
    signature = Signature(tuple(Buffer(*each) for each in dtypes.items()), (Buffer("totals", "float64"),), _SIZES)
    stages: dict[str, Any] = {_NAME: functools.partial(_write, signature)}
    new_writer = functools.partial(SimdWriter, halves={})
    return cpu.CpuProgram(llvm.source(cpu.host().vector_bytes // 8, signature, stages, False, new_writer), (_NAME,))


def _write(signature: Signature, writer: SimdWriter) -> None:
    (points, origins, shares, labels), (totals,) = signature.inputs, signature.outputs
    count, span, width, clusters = map(writer.size, _SIZES)
    first, own = long(writer.block) * span, long(writer.block) * clusters * width

    def short(size: Node) -> Node:
        return graph.cast(size, "int32")

    with writer.count(short(clusters)) as cluster, writer.count(short(width)) as at:
        writer.store_scalar(totals, own + long(cluster) * width + long(at), graph.const(0, "float64"))
    whole = short(width) // writer.width * writer.width
    with writer.count(short(graph.apply("minimum", count - first, span))) as at:
        point = first + long(at)
        share, start = writer.scalar(shares, point), writer.scalar(labels, point) * width
        for begin, end, step, load, store in (
            (int32(0), whole, writer.width, writer.vector, writer.store),
            (whole, short(width), 1, writer.scalar, writer.store_scalar),
        ):
            with writer.loop(begin, end, int32(step)) as c:
                gap = graph.cast(load(points, point * width + long(c)), "float64") - load(origins, start + long(c))
                store(totals, own + start + long(c), load(totals, own + start + long(c)) + share * gap)
