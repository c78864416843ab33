"""Splash-style attention for TPUs: which calls the kernels take, and their tiles. Pallas is imported on first use."""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
from jax import Array

from kernfold._attention.backends.base import AttentionBackend, Inputs, Job, Pull
from kernfold._attention.backends.pallas.tpu import lookups
from kernfold._attention.backends.pallas.tpu.lookups import LANES
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir import graph
from kernfold._core.sizes import ceil_div

NOT_IN_MOSAIC = frozenset({"expm1", "asin", "acos", "atan", "atan2", "sinh", "cosh", "erfc", "round_to_float16"})
# The list of tiles to visit is kept in scalar memory, of which it may fill half.
_MOST_TILES = 1 << 17


class Tpu(AttentionBackend):
    platforms = ("tpu",)
    choices = dict.fromkeys(("queries", "keys"), (128, 256, 512, 1024, 2048))

    def why_unsupported(self, job: Job) -> str | None:
        shape, problem = job.shape, job.problem
        if shape.dtype not in ("bfloat16", "float32"):
            return f"on a TPU it takes bfloat16 and float32, not {shape.dtype}"
        if not 0 < shape.width <= 256 or shape.value_width > 256:
            return f"a head has {'more than 256' if shape.width else 'no'} components"
        mesh = jax.sharding.get_abstract_mesh()
        if 0 < len(mesh.manual_axes) < len(mesh.axis_names):
            return "a TPU kernel cannot run in a shard_map that leaves out some axes of the mesh"
        if reason := problem.why_not_in_a_kernel():
            return reason
        for node in graph.walk(problem.roots, lookups.is_lookup):
            if node.op in NOT_IN_MOSAIC:
                return f"Mosaic has no {node.op} for TPUs"
            if lookups.is_gather(node):
                return "the score or mask reads an array at an index that depends on both i and j, which a TPU cannot"
        rows, columns = self.tile(job, self.configure(job))
        read = [shape.tables[node.attr] for node in graph.walk([problem.keep]) if lookups.is_lookup(node)]
        items = shape.items if any(math.prod(each[: len(shape.batch)]) > 1 for each in read) else 1
        heads = max((each[len(shape.batch)] for each in read), default=1)
        if items * heads * (ceil_div(shape.rows, rows) + 3) * (ceil_div(shape.columns, columns) + 3) > _MOST_TILES:
            return "the list of its tiles would not fit in scalar memory"
        return None

    def has_run_here(self, job: Job) -> bool:
        return job.target.platform == "cpu"

    def has_gradient(self, job: Job, table: int) -> bool:
        return all(node.axes != graph.I | graph.J for node in lookups.found(job.problem) if node.attr == table)

    def configure(self, job: Job) -> Config:
        # Each array of pairs has two tiles in vector memory.
        is_crowded = sum(node.axes == graph.I | graph.J for node in lookups.found(job.problem)) > 1
        return {"queries": 512, "keys": 256 if is_crowded else 512}

    def tile(self, job: Job, config: Config) -> tuple[int, int]:
        rows, columns = (ceil_div(length, LANES) * LANES for length in (job.shape.rows, job.shape.columns))
        return min(config["queries"], rows), min(config["keys"], columns)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        from kernfold._attention.backends.pallas.tpu.kernels import forward

        return forward(job, self.tile(job, config), inputs)

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        from kernfold._attention.backends.pallas.tpu.kernels import backward

        return backward(job, self.tile(job, config), inputs, pull)
