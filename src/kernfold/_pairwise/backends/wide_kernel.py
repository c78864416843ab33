"""A problem with wide vectors on NVIDIA's tensor cores: pack the vectors, and run what `wide.plan` made of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.runtime.native import Launch, Program
from kernfold._core.sizes import Sizes, ceil_div
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems import wide
from kernfold._pairwise.problems.problem import Problem, swap_axes
from kernfold._pairwise.template import tensor_cores
from kernfold._pairwise.template.layout import PACK
from kernfold._pairwise.template.tensor_cores import Packing

# A pair takes as long as its components and so many more. With less work in all, a search for clusters does not pay.
_PAIR_WORK, _MIN_WORK = 48, 2**33
# With fewer pairs, tall blocks would be too few to fill the GPU, and the launch of a further main loop would show.
_MIN_TALL_PAIRS, _MIN_LONG_PAIRS = 2**25, 2**24


class Variant(NamedTuple):
    """What a call's sizes decide of the code."""

    anchors: bool = False  # whether there may be several
    is_long: bool = False
    is_tall: bool = False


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


def _is_tall(sizes: Sizes) -> bool:
    """Whether blocks of twice the rows would be nearly full, and still many."""
    return 8 * (-sizes.rows % 256 // 128 * 128) <= sizes.rows and sizes.pairs >= _MIN_TALL_PAIRS


def _launches(packs: Sequence[wide.Pack]) -> list[dict[int, int]]:
    """For each launch, the places of its packs by their axes. Rows and columns of one kind share a launch."""
    launches: list[tuple[Node | int, dict[int, int]]] = []
    for at, (vectors, difference) in enumerate(packs):
        kind, axis = difference or vectors.dim, J if vectors.axes == J else I
        if not (own := next((each for its, each in launches if its == kind and axis not in each), {})):
            launches.append((kind, own))
        own[axis] = at
    return [each for _, each in launches]


class WideKernel(FormulaKernel):
    def __init__(
        self,
        backend: FormulaBackend,
        job: Job,
        plan: wide.Plan,
        build_inner: Callable[[Variant], FormulaKernel],
        load: Callable[[str, tuple[str, ...]], Program],
    ) -> None:
        self._backend, self._job, self._plan, self._inner = backend, job, plan, functools.cache(build_inner)
        self._for_sums = bool(wide.sums(plan.problem))
        self._kernel = functools.cache(self._build)
        self._packer = functools.cache(lambda kind: load(*kind.kernels()))
        self._launches = _launches(plan.packs)

    @property
    def source(self) -> str:
        return self._inner(Variant()).source

    @property
    def computes_logits(self) -> bool:
        logits = [node for node in self._plan.problem.nodes if node.op == "pinned"]
        return any(node.op == "product" for node in graph.walk(logits))

    def _build(self, problem: Problem) -> FormulaKernel:
        job = self._job._replace(problem=problem)
        return self._backend.build(job, self._backend.configure(job))

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        shifts = self._kernel(self._plan.shifts).run(arrays, operands, sizes) if self._plan.shifts else ()
        wanted = dict.fromkeys(each.vectors for each in self._plan.packs)
        evaluated = {vectors: self._evaluated(arrays, operands, sizes, vectors) for vectors in wanted}
        anchors = [most_anchors(vectors.dim, sizes) if difference else 0 for vectors, difference in self._plan.packs]
        packs, has_tables = dict[int, AnyArray](), max(anchors) > 1
        for places in self._launches:
            vectors, difference = self._plan.packs[first := min(places.values())]
            # The cloud with the smaller batch gives the anchors, so that it need not be packed once for each entry.
            clouds = [evaluated[each] for each in difference.args[::-1]] if difference else []
            cloud = min(clouds, key=lambda cloud: math.prod(cloud.shape[:-2]), default=None)
            kind = Packing(vectors.dim, self._for_sums, bool(clouds), bool(clouds) and has_tables)
            sides = {axis: evaluated[self._plan.packs[at].vectors] for axis, at in places.items()}
            packed = self._packed(arrays, sides, cloud, kind, anchors[first])
            packs |= {at: packed[axis == J] for axis, at in places.items()}
        inner = self._inner(Variant(has_tables, sizes.pairs >= _MIN_LONG_PAIRS, _is_tall(sizes)))
        return inner.run(arrays, [*operands, *shifts, *(packs[at] for at in range(len(packs)))], sizes)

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

    def _packed(
        self, arrays: Arrays, sides: Mapping[int, AnyArray], cloud: AnyArray | None, kind: Packing, anchors: int
    ) -> Sequence[AnyArray]:
        """The packs of the rows and of the columns. Any array stands in for one that is not needed."""
        like = next(iter(sides.values()))
        x, y, is_shared = sides.get(I, like), sides.get(J, like), cloud is None or math.prod(cloud.shape[:-2]) == 1
        cloud = like if cloud is None else cloud
        if not is_shared and x.shape[:-2] != y.shape[:-2]:
            batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
            x, y, cloud = (arrays.namespace.broadcast_to(each, batch + each.shape[-2:]) for each in (x, y, cloud))
        shapes = (tuple(each.shape[:-1]) if axis in sides else None for axis, each in ((I, x), (J, y)))
        launch = _launch(kind, *shapes, cloud.shape[-2], is_shared, anchors)
        return arrays.call_native(self._packer(kind), launch, [x, y, cloud], like, self._job.target, 2)


@functools.lru_cache(maxsize=64)
def _launch(
    kind: Packing, x: tuple[int, ...] | None, y: tuple[int, ...] | None, cloud: int, is_shared: bool, anchors: int
) -> Launch:
    """`x` and `y` are the shapes without the width, and `cloud` is a length."""
    entries = [math.prod(shape[:-1]) if shape else 0 for shape in (x, y)]
    lengths = [shape[-1] if shape else 0 for shape in (x, y)]
    words = (math.prod(kind.shape(length)) for length in lengths)
    numbers = entries[0], *lengths, *words, cloud, 0 if is_shared else cloud * kind.width, anchors
    packs = sum(count * ceil_div(length, PACK) for count, length in zip(entries, lengths, strict=True))
    blocks = (sum(entries),) * kind.has_tables + (packs,)
    outputs = tuple(((*shape[:-1], *kind.shape(shape[-1])) if shape else (1,), "float32") for shape in (x, y))
    return Launch(blocks, tensor_cores.THREADS, numbers, (False,) * 3, outputs, (0,) * len(blocks))
