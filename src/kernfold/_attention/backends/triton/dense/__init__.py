"""NVIDIA GPUs from Ampere on: three Triton kernels, with the score and the mask printed into them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import AttentionBackend, Inputs, Job, Rows
from kernfold._attention.backends.triton.dense import source, split, tiling
from kernfold._attention.backends.triton.dense.tiling import Tiling
from kernfold._attention.problems.dense import FIRST_TABLE
from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime import triton
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import InPlace, Kernel, Output

# Offsets within a tile are 32-bit.
_MOST_HEADS = 2**15
# Half a tile of the Hopper kernels.
_SHORT = 64


class Triton(AttentionBackend):
    choices = tiling.CHOICES

    def why_unavailable(self) -> str | None:
        return triton.why_unavailable()

    def why_unsupported(self, job: Job) -> str | None:
        shape, platform = job.shape, job.target.platform
        if platform != "cuda" and not _is_interpreted(job):
            return f"it needs an NVIDIA GPU, or the CPU with interpret=True, and the platform is {platform}"
        if job.target.exported:
            return "an exported program cannot hold its kernels"
        if job.gpu and job.gpu[0] < 80:
            return f"its kernels are for Ampere and later, and this GPU is sm_{job.gpu[0]}"
        if shape.dtype not in ("float16", "bfloat16", "float32"):
            return f"it takes float16, bfloat16 and float32, not {shape.dtype}"
        if not 0 < shape.width <= 256 or shape.value_width > 256:
            return f"a head has {'more than 256' if shape.width else 'no'} components"
        if shape.heads > _MOST_HEADS:
            return f"there are more than {_MOST_HEADS} heads"
        return job.problem.why_not_in_a_kernel()

    def configure(self, job: Job) -> Config:
        # Where the GPU is not known, the smallest tiles will do.
        config = tiling.default(job.problem, job.shape, _architecture(job) if job.gpu else "sm_86")
        return {**config, "split": int(split.suits(job))}

    def tile(self, job: Job, config: Config) -> tuple[int, int]:
        if config["split"] and job.step.kind == "forward":
            return split.tile(job)
        return Tiling.of(_main_kernel(job), config).tile

    def source(self, job: Job, config: Config) -> str:
        if config["split"] and job.step.kind == "forward":
            return split.source(job)
        summed = [at - FIRST_TABLE for at in job.step.wrt if at >= FIRST_TABLE]
        return _plan(_main_kernel(job), job, config, [None] * len(job.shape.tables), summed)[0].source

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        if config["split"]:
            return split.forward(job, inputs, launcher(job))
        shape = job.shape
        like_out = Output((*inputs.q.shape[:-1], shape.value_width), shape.dtype)
        each_row = Output((shape.items, shape.heads, shape.rows), "float32")
        kernel, visits = _plan("forward", job, config, inputs.tables)
        given = [*inputs[:FIRST_TABLE], visits, tables_of(job, inputs)]
        out, shift, total, alarms = launcher(job)(kernel, *given, like_out, each_row, each_row, _alarms(kernel))
        return out, shift, jnp.log(total), alarms

    def backward(
        self, job: Job, config: Config, inputs: Inputs, rows: Rows, d_out: Array, tables: Sequence[int]
    ) -> Sequence[Array]:
        given, read = [*inputs[:FIRST_TABLE], d_out, *rows], tables_of(job, inputs)
        zeroed = tuple(
            InPlace(jnp.zeros((1 + source.is_compensated(job.problem, job.shape, at), *job.shape.matrix(at)), "f4"))
            for at in tables
        )
        kernel, visits = _plan("dq", job, config, inputs.tables, tables)
        launch, (like_q, *like_kv) = launcher(job), map(Output.like, inputs[:FIRST_TABLE])
        dq, of_queries, *sums = launch(kernel, *given, visits, read, like_q, _alarms(kernel), zeroed)
        kernel, visits = _plan("dk", job, config, inputs.tables)
        dk, dv, of_keys = launch(kernel, *given, visits, read, *like_kv, _alarms(kernel))
        return [dq, dk, dv, *(each.sum(0) for each in sums), of_queries, of_keys]


def why_faster(job: Job) -> str | None:
    """Why these kernels would beat the Hopper ones on this job."""
    if job.target.platform != "cuda" or job.problem.ring or triton.why_unavailable():
        return None
    if split.suits(job):
        return "there are few queries, and triton splits their keys"
    if max(job.shape.rows, job.shape.columns) <= _SHORT and job.shape.heads <= _MOST_HEADS:
        return "the sequences are short, and triton has smaller tiles"
    return None


def _is_interpreted(job: Job) -> bool:
    return job.interpret and job.target.platform == "cpu"


def _architecture(job: Job) -> str:
    return f"sm_{job.gpu[0] if job.gpu else 80}"


def _main_kernel(job: Job) -> str:
    return "forward" if job.step.kind == "forward" else "dq"


def _alarms(kernel: Kernel) -> Any:
    """Each program has its own, so nothing has to clear them first."""
    return Output((kernel.programs,), "int8")


def tables_of(job: Job, inputs: Inputs) -> tuple[Array, ...]:
    return tuple(inputs.tables[at].reshape(job.shape.matrix(at)) for at in source.tables_read(job.problem))


def _plan(
    name: str, job: Job, config: Config, tables: Sequence[Array | None], summed: Sequence[int] = ()
) -> tuple[Kernel, Array]:
    """A kernel, and the visits of its programs."""
    shape, chosen = job.shape, Tiling.of(name, config)
    kinds = tiles.kinds(job.problem.within(shape, chosen.tile).keep, shape, tables, chosen.tile)
    token_bytes, room = (shape.width + shape.value_width) * tiling.number_bytes(shape), config["l2_megabytes"] << 20
    if name == "dk":
        kinds, heads = tiles.for_key_heads(kinds, shape), shape.key_heads
        section = max(1, room // (token_bytes * shape.rows * shape.group))
    else:
        heads, section = shape.heads, max(1, room // (token_bytes * shape.columns)) * shape.group
    listed_items, listed_heads, own_tiles, other_tiles = kinds.shape
    settings = {
        "OWN_TILES": own_tiles,
        "OTHER_TILES": other_tiles,
        "SECTION": min(section, shape.items * heads),
        "VISITS_OF_ITEM": listed_heads * own_tiles * (listed_items > 1),
        "VISITS_OF_HEAD": own_tiles * (listed_heads > 1),
        "IEEE": config["ieee"],
    }
    text = source.module(job.problem, shape, chosen.tile, settings, summed)
    programs = shape.items * heads * own_tiles
    # A program with a single visit has nothing to load ahead, so only other programs hide its waits.
    is_brief = name == "forward" and other_tiles == 1 and max(chosen.tile) <= 64 and token_bytes <= 512
    registers = triton.THIRD_OF_REGISTERS if is_brief and chosen.warps == 4 else None
    kernel = Kernel(text, f"attention_{name}", programs, chosen.warps, chosen.stages, registers)
    return kernel, tiles.visits(kinds)


def launcher(job: Job) -> JaxLauncher:
    return JaxLauncher(None if _is_interpreted(job) else _architecture(job))
