"""FlashAttention-3 for Hopper GPUs, in Mosaic GPU: which calls the kernels take, and their configuration."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import Array

from kernfold._attention.backends.base import AttentionBackend, Inputs, Job, Pull
from kernfold._attention.backends.pallas.tpu import Tpu
from kernfold._attention.problems.dense import Attention, along_diagonals
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.hopper.support import why_no_mosaic_gpu, why_not_hopper
from kernfold._core.ir import graph
from kernfold._core.sizes import ceil_div

# What the backward pass may read again and again, and still find in the L2 cache.
_CACHED_BYTES = 16 << 20


def _head_parts(job: Job) -> int:
    """Choose how many blocks share a KV head's query heads: one, unless they overflow L2 or the GPU would be idle."""
    shape, multiprocessors = job.shape, job.gpu[1] if job.gpu else 1
    # A head takes q, d_out, and dq in float32.
    head_bytes = shape.rows * (6 * shape.width + 2 * shape.value_width)
    tiles = shape.items * shape.key_heads * ceil_div(shape.columns, 128)
    wanted = max(shape.group * head_bytes / _CACHED_BYTES, 2 * multiprocessors / max(tiles, 1), 1)
    enough = (count for count in range(1, shape.group) if count >= wanted and shape.group % count == 0)
    return min(next(enough, shape.group), 256)


def register_cost(problem: Attention) -> float:
    """Estimate the register pressure of the score and dropout, from their operations and loads for each column."""
    roots = problem.logit, problem.weight
    halved = along_diagonals(roots)
    nodes = (node for node in graph.walk(roots) if node.axes & graph.J)
    return sum(
        (4 if node.op in ("lookup", "fetch") else node.axes != graph.J) / (1 + (node in halved)) for node in nodes
    )


class Pallas(AttentionBackend):
    choices = {
        "groups": (2, 3),
        "columns": range(32, 257, 16),
        "stages": range(1, 5),
        "turns": (0, 1),
        "q_in_registers": (0, 1),
        "one_pass": (0, 1),
        "head_parts": range(1, 257),
        # Wisdom is checked by the backend's name, whatever its device.
        **Tpu.choices,
    }
    reads_fp8 = True

    def at(self, site: Site) -> Any:
        return Tpu() if site.platform == "tpu" else self

    def why_unavailable(self) -> str | None:
        return why_no_mosaic_gpu()

    def why_unsupported(self, job: Job) -> str | None:
        shape, platform = job.shape, job.target.platform
        if platform != ("cpu" if job.interpret else "cuda"):
            return f"it needs a Hopper GPU, a TPU, or the CPU with interpret=True, and the platform is {platform}"
        if shape.dtype not in ("float16", "bfloat16"):
            return f"it takes float16 and bfloat16, not {shape.dtype}"
        if max(shape.width, shape.value_width) > 256:
            return "a head has more than 256 components"
        return job.problem.why_not_in_a_kernel() or why_not_hopper(job.site)

    def configure(self, job: Job) -> Config:
        problem, width = job.problem, max(job.shape.width, job.shape.value_width)
        columns = 128 if width <= 128 else 96 if width <= 192 else 80
        # Narrow the tiles as far as their number allows. Under a mask they stay square, which leaves fewer partial.
        count, is_unmasked = ceil_div(job.shape.columns, columns), problem.keep.equals(True)
        if count == 1 or (count and is_unmasked):
            columns = max(ceil_div(job.shape.columns, 16 * count) * 16, 64)
        cost = register_cost(problem)
        # With a small head dimension the softmax takes as long as the matmuls, and a third warpgroup fills the gaps.
        # Its taller tile meets more masked pairs, though.
        is_narrow, is_long = width <= 64, job.shape.rows >= (257 if is_unmasked else 2048)
        groups = 3 if is_narrow and cost <= 2 and is_long else 2
        stages = 3 if is_narrow else 2
        if job.shape.is_fp8:
            groups, stages, is_narrow = 2, 3 if width <= 128 else 2, False
        elif is_narrow and groups == 2 and cost <= 2 and is_unmasked and count == 2 and job.shape.columns <= 208:
            # The registers hold all the keys at once.
            columns, stages = ceil_div(job.shape.columns, 16) * 16, 2
        # Loading q once pays in long rows, if nothing else needs its registers.
        is_plain = cost <= 1 and all(node.op != "lookup" for node in problem.nodes)
        return {
            "groups": groups,
            "columns": columns if cost <= (10 if width <= 128 else 4) else 64,
            "stages": stages,
            "turns": int(groups == 3 or not is_narrow),
            "q_in_registers": int(is_plain and 64 < width <= 128 and job.shape.columns >= 4096),
            "one_pass": 1,
            "head_parts": _head_parts(job),
        }

    def tile(self, job: Job, config: Config) -> tuple[int, int]:
        from kernfold._attention.backends.pallas.hopper import backward, forward, fp8

        if job.step.kind == "forward":
            return (fp8 if job.shape.is_fp8 else forward).tile(config)
        return backward.tile(job)

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        from kernfold._attention.backends.pallas.hopper import forward, fp8

        return (fp8 if job.shape.is_fp8 else forward).forward(job, config, inputs)

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        from kernfold._attention.backends.pallas.hopper.backward import backward

        return backward(job, config, inputs, pull)
