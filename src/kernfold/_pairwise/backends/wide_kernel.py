"""A problem with wide vectors on NVIDIA's tensor cores: pack the vectors, and run what `wide.plan` made of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.ir.graph import J, Node
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.runtime.native import Launch, Program
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems import wide
from kernfold._pairwise.problems.problem import Problem, swap_axes
from kernfold._pairwise.template import tensor_cores
from kernfold._pairwise.template.tensor_cores import Packing

# A pair takes as long as its components and so many more. With less work in all, a search for clusters does not pay.
_PAIR_WORK, _MIN_WORK = 48, 2**33


def configure(config: Config, plan: wide.Plan) -> Config:
    """The default configuration, from the one that the planned problem would have without tensor cores."""
    selects = any(fold.attr.selects for fold in plan.problem.folds)
    terms = [arg for fold in plan.problem.folds for arg in fold.args]
    is_long = graph.size(terms) - sum(node.dim for node in plan.problem.packed) > 40
    columns = 4 if is_long or tensor_cores.uses_fragments(plan.problem) else 16 if config["queues"] else 8
    return {**config, "rows": 1, "columns": columns, "tile": 512, "warps": 12 if selects else 256, "shortcuts": 0}


def most_anchors(width: int, sizes: Sizes) -> int:
    """Each anchor takes a pass over the vectors. A pass with i and j exchanged must get the same number."""
    is_long = sizes.rows * sizes.columns * (width + _PAIR_WORK) >= _MIN_WORK
    return math.isqrt(min(sizes.rows, sizes.columns) // 2) if is_long else 1


class WideKernel(FormulaKernel):
    def __init__(
        self,
        backend: FormulaBackend,
        job: Job,
        plan: wide.Plan,
        build_inner: Callable[[bool], FormulaKernel],
        load: Callable[[str, tuple[str, ...]], Program],
    ) -> None:
        """`build_inner` takes whether there may be several anchors, for which it compiles a second main loop."""
        self._backend, self._job, self._plan, self._inner = backend, job, plan, functools.cache(build_inner)
        self._for_sums = bool(wide.sums(plan.problem))
        self._kernel = functools.cache(self._build)
        self._packer = functools.cache(lambda kind: load(*kind.kernels()))

    @property
    def source(self) -> str:
        return self._inner(False).source

    @property
    def computes_logits(self) -> bool:
        logits = [node for node in self._plan.problem.nodes if node.op == "pinned"]
        return any(node.op == "product" for node in graph.walk(logits))

    def _build(self, problem: Problem) -> FormulaKernel:
        job = self._job._replace(problem=problem)
        return self._backend.build(job, self._backend.configure(job))

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        evaluated = functools.cache(functools.partial(self._evaluated, arrays, operands, sizes))
        shifts = self._kernel(self._plan.shifts).run(arrays, operands, sizes) if self._plan.shifts else ()
        anchors = [most_anchors(vectors.dim, sizes) if difference else 0 for vectors, difference in self._plan.packs]
        packs, has_tables = [], max(anchors) > 1
        for (vectors, difference), most in zip(self._plan.packs, anchors, strict=True):
            # The cloud with the smaller batch gives the anchors, so that it need not be packed once for each entry.
            clouds = map(evaluated, difference.args[::-1] if difference else [vectors])
            cloud = min(clouds, key=lambda cloud: math.prod(cloud.shape[:-2]))
            is_distance = difference is not None
            kind = Packing(vectors.dim, self._for_sums, is_distance, is_distance and has_tables, vectors.axes != J)
            packs.append(self._packed(arrays, evaluated(vectors), cloud, kind, most))
        return self._inner(has_tables).run(arrays, [*operands, *shifts, *packs], sizes)

    def _evaluated(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes, vectors: Node) -> AnyArray:
        if vectors.op == "operand":
            return operands[vectors.attr.position]
        nodes = [vectors, *self._job.problem.operands]
        result, *own = swap_axes(nodes) if vectors.axes == J else nodes
        problem = Problem(tuple(own), (result,))
        batches = (own[at].attr.batch(operands[at].shape) for at in problem.used)
        batch = np.broadcast_shapes((1,) * len(sizes.batch), *batches)
        length = sizes.columns if vectors.axes == J else sizes.rows
        return self._kernel(problem).run(arrays, operands, Sizes(batch, length, 1))[0]

    def _packed(self, arrays: Arrays, vectors: AnyArray, cloud: AnyArray, kind: Packing, anchors: int) -> AnyArray:
        is_shared = math.prod(cloud.shape[:-2]) == 1
        if not is_shared:
            batch = np.broadcast_shapes(vectors.shape[:-2], cloud.shape[:-2])
            vectors, cloud = (arrays.namespace.broadcast_to(each, batch + each.shape[-2:]) for each in (vectors, cloud))
        *entries, length, width = vectors.shape
        threads, count, shape = tensor_cores.THREADS, math.prod(entries), kind.shape(length)
        numbers = length, math.prod(shape), cloud.shape[-2], 0 if is_shared else cloud.shape[-2] * width, anchors
        blocks = (count,) * kind.has_tables + (count * ceil_div(length, threads),)
        launch = Launch(blocks, threads, numbers, (False,) * 2, (((*entries, *shape), "float32"),), (0,) * len(blocks))
        return arrays.call_native(self._packer(kind), launch, [vectors, cloud], vectors, self._job.target, 1)[0]
