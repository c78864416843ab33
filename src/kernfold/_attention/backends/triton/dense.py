"""Dense attention on NVIDIA GPUs from Ampere on: FlashAttention-2, or split-KV attention for few queries."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import AttentionBackend, Inputs, Job, Pull
from kernfold._attention.backends.plan import plan
from kernfold._attention.backends.triton.launches import dense, dense_tiling, source
from kernfold._attention.backends.triton.launches.dense_tiling import Tiling
from kernfold._attention.backends.triton.launches.split_kv import FewQueries
from kernfold._attention.problems.band import needs_lists
from kernfold._attention.problems.dense import FIRST_TABLE
from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.launcher import BackgroundLauncher, JaxLauncher
from kernfold._core.runtime import triton
from kernfold._core.runtime.launch import Shaped
from kernfold._core.sizes import ceil_div

# Offsets within a tile are 32-bit.
_MAX_HEADS = 2**15
# The Hopper kernels' tiles have this many queries, and a sequence of half as many is short.
_TRAINING_ROWS = 128
_FEW_QUERIES, _MANY_KEYS = 32, 512


class Triton(AttentionBackend):
    choices = dense_tiling.CHOICES
    reads_fp8 = True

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
        if not 0 < shape.width <= 512 or shape.value_width > 512:
            return f"a head has {'more than 512' if shape.width else 'no'} components"
        if shape.heads > _MAX_HEADS:
            return f"there are more than {_MAX_HEADS} heads"
        return job.problem.why_not_in_a_kernel()

    def configure(self, job: Job) -> Config:
        # Where the GPU is not known, the smallest tiles will do.
        config = dense_tiling.default(job.problem, job.shape, _architecture(job) if job.gpu else "sm_86")
        return {**config, "split": int(_suits_split_kv(job))}

    def tile(self, job: Job, config: Config) -> tuple[int, int]:
        if config["split"] and job.step.kind == "forward":
            return _few_queries(job).tile
        return Tiling.of("forward" if job.step.kind == "forward" else "dq", config).tile

    def source(self, job: Job, config: Config) -> str:
        if config["split"] and job.step.kind == "forward":
            return _few_queries(job).source
        summed = [at - FIRST_TABLE for at in job.step.wrt if at >= FIRST_TABLE]
        kernel = "forward" if job.step.kind == "forward" else "dq"
        return dense.main_module(job.problem, job.shape, config, kernel, summed)[0]

    def forward(self, job: Job, config: Config, inputs: Inputs) -> Sequence[Array]:
        # With few queries the time goes into reading k and v, so only those stay in FP8.
        widened = {name: getattr(inputs, name).astype(job.shape.dtype) for name in ("q" if config["split"] else "qkv")}
        inputs = inputs._replace(**widened)
        if config["split"]:
            few = _few_queries(job)
            lists = _listed_keys(job, inputs, few.tile[1]) if needs_lists(job.problem, job.shape) else ()
            out, *rows = few.forward(_launcher(job), *inputs, lists)
            return out, *(jnp.swapaxes(each, 1, 2) for each in rows)
        out, shift, total, alarms = _flash_attention(job, config, inputs).forward()
        return out, shift, jnp.log(total), alarms

    def backward(self, job: Job, config: Config, inputs: Inputs, pull: Pull) -> Sequence[Array]:
        d_out, rows, tables = pull
        sizes = {at: (1 + source.is_compensated(job.problem, job.shape, at), *job.shape.matrix(at)) for at in tables}
        zeros = {at: jnp.zeros(size, "float32") for at, size in sizes.items()}
        dq, dk, dv, *rest = _flash_attention(job, config, inputs).backward(d_out, rows, zeros)
        if dk.shape != inputs.k.shape:
            dk, dv = (each.reshape(*inputs.k.shape[:3], -1, each.shape[3]).sum(3) for each in (dk, dv))
        return dq, dk, dv, *(each.sum(0) for each in rest[: len(tables)]), *rest[len(tables) :]


def why_faster(job: Job) -> str | None:
    """Why these kernels would beat the Hopper ones on this job."""
    if job.target.platform != "cuda" or job.problem.ring or triton.why_unavailable():
        return None
    if _suits_split_kv(job):
        return "there are few queries, and triton splits their keys"
    if max(job.shape.rows, job.shape.columns) <= _TRAINING_ROWS // 2 and job.shape.heads <= _MAX_HEADS:
        return "the sequences are short, and triton has smaller tiles"
    return None


def _is_interpreted(job: Job) -> bool:
    return job.interpret and job.target.platform == "cpu"


def _architecture(job: Job) -> str:
    return f"sm_{job.gpu[0] if job.gpu else 80}"


def _launcher(job: Job, kind: type[JaxLauncher] = JaxLauncher) -> JaxLauncher:
    return kind(None if _is_interpreted(job) else _architecture(job))


def _flash_attention(job: Job, config: Config, inputs: Inputs) -> dense.FlashAttention[Array]:
    problem, shape = job.problem, job.shape

    def list_visits(tile: tuple[int, int], by_keys: bool) -> Shaped:
        return plan(_launcher(job), problem.within(shape, tile).keep, shape, inputs.tables, tile, by_keys).visits

    lists = list_visits if needs_lists(problem, shape) else None
    multiprocessors, new_counter = job.gpu[1] if job.gpu else 2, lambda: jnp.zeros(1, "int32")
    return dense.FlashAttention(_launcher(job), multiprocessors, new_counter, config, problem, shape, *inputs, lists)


def repaired(
    job: Job, config: Config, inputs: Inputs, alarms: Sequence[Array], results: Sequence[Array], *gradient: Array
) -> Sequence[Array]:
    kernels = dataclasses.replace(_flash_attention(job, config, inputs), launch=_launcher(job, BackgroundLauncher))
    return kernels.repair(alarms, results, *gradient)


def _suits_split_kv(job: Job) -> bool:
    """Whether FlashAttention-2 would leave most of a tile, or most of the GPU, idle."""
    shape = job.shape
    if shape.dtype == "float32" and max(shape.width, shape.value_width) > 256:
        return False  # Its tiles would not fit.
    programs = shape.items * shape.heads * ceil_div(shape.rows, _TRAINING_ROWS)
    leaves_gpu_idle = 3 * programs <= (job.gpu or (0, 0))[1] and shape.columns >= 16 * max(shape.rows, _TRAINING_ROWS)
    is_decode = shape.rows <= _FEW_QUERIES and shape.columns >= _MANY_KEYS
    return (is_decode or leaves_gpu_idle) and max(shape.items * shape.rows, shape.columns) <= 2**30


def _few_queries(job: Job) -> FewQueries:
    return FewQueries(job.problem, job.shape, job.gpu or (86, 1), needs_lists(job.problem, job.shape))


def _listed_keys(job: Job, inputs: Inputs, columns: int) -> Sequence[Array]:
    """List the tiles of keys that the mask leaves, as `FewQueries.forward` takes them."""
    shape = job.shape
    kinds = tiles.kinds(job.problem.keep, shape, inputs.tables, (shape.rows, 1))
    is_seen = jnp.asarray(kinds != tiles.EMPTY).any((1, 2))
    key, zeros = jnp.arange(shape.columns, dtype="int32")[None], jnp.zeros(shape.items, "int32")
    end = zeros + jnp.where(is_seen, key + 1, 0).max(1)
    is_seen = jnp.pad(is_seen, [(0, 0), (0, -shape.columns % columns)]).reshape(is_seen.shape[0], -1, columns).any(2)
    starts = jnp.sort(jnp.where(is_seen, key[:, ::columns], shape.columns))
    return zeros[:, None] + starts, end, zeros + is_seen.sum(1, dtype="int32") * columns
