"""Choosing a backend for a step of attention, and running the step on it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import AttentionBackend, Inputs, Job, Pull, Rows
from kernfold._attention.dispatch.ops import DENSE, FALLBACK, RING
from kernfold._attention.dispatch.ring import Blocks
from kernfold._attention.problems.dense import FIRST_TABLE, ROW, ROWS, Attention, Shape, Step, lookup
from kernfold._core.dispatch import first_use, tuning, wisdom
from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.op import Op
from kernfold._core.dispatch.probe import on_device
from kernfold._core.ir import graph
from kernfold._core.jax.pullback import is_zero
from kernfold._core.options import Backend, Options
from kernfold._core.report import KernelReport, TileReport
from kernfold._core.runtime.arrays import Target
from kernfold._core.runtime.devices import jax_gpu_figures, traced_for


def _op(job: Job) -> Op[AttentionBackend]:
    return DENSE if job.problem.ring is None else RING


class Choice(NamedTuple):
    job: Job
    name: Backend
    backend: AttentionBackend
    config: Config
    config_source: str
    passed_over: Mapping[str, str]
    topic: wisdom.Topic
    wants_tuning: bool
    options: Options


def choose(problem: Attention, shape: Shape, step: Step, options: Options, target: Target) -> Choice:
    gpu = jax_gpu_figures() if target.platform == "cuda" else None
    is_for_tpu = target.platform == "tpu" or (target.platform, options.interpret) == ("cpu", "tpu")
    job = Job(problem, shape, step, target, gpu, options.deterministic, bool(options.interpret), is_for_tpu)
    name, backend, passed_over = _op(job).select(
        job.site, options, job, ruled_out=lambda name: first_use.verdict((name, job))
    )
    if problem.ring or not backend.reads_fp8:
        job = job._replace(shape=shape._replace(is_fp8=False))
    fixed = problem.key, str(step), shape.group, shape.width, shape.value_width, shape.stored, job.deterministic
    size_class = wisdom.size_class((shape.items, shape.heads, shape.rows, shape.columns))
    topic = wisdom.Topic("attention", name, tuning.device_name(target.platform), wisdom.digest(*fixed), size_class)
    config, source = tuning.configured(topic, backend.choices, backend.configure(job), options)
    # How many tiles a mask that reads an array leaves depends on its values, which a traced call lacks.
    wants_tuning = (
        tuning.is_wanted(options, backend.choices, source)
        and not (target.exported or options.interpret or problem.ring)
        and all(node.op != "lookup" for node in graph.walk([problem.keep]))
    )
    return Choice(job, Backend(name), backend, config, source, passed_over, topic, wants_tuning, options)


def _compiling(choice: Choice, operands: Sequence[Array]) -> Choice:
    """The choice, or the next one if a compiler that our tests have never met refuses this very step.

    The check on first use is of one score and mask, and the program would only fail when XLA compiles all of it.
    """
    job, name = choice.job, choice.name
    if choice.options.backend is not None or job.problem.ring or choice.backend.has_run_here(job):
        return choice
    if traced_for():  # XLA compiles nothing for tensors.
        return choice
    types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands]
    named = choice._replace(wants_tuning=False, options=choice.options._replace(backend=name))

    def compile_on(device: object) -> None:
        with jax.default_device(device):
            jax.jit(lambda *arrays: run(named, arrays)).lower(*types).compile()

    check = functools.partial(on_device, job.target.platform, compile_on)
    if first_use.checked((name, job), check, f"{name} for this attention", is_named=False) is None:
        return choice
    return _compiling(choose(job.problem, job.shape, job.step, choice.options, job.target), operands)


def _tuned(choice: Choice, operands: Sequence[Array]) -> Choice:
    def step(config: Config, *data: Array) -> list[Array]:
        return run(choice._replace(config=config), data)

    choice, types = choice._replace(wants_tuning=False), [(each.shape, each.dtype.name) for each in operands]
    trial = tuning.in_jax(step, lambda: tuning.samples(types), choice.job.target.platform)
    tuning.tune(choice.topic, choice.backend.choices, choice.config, trial)
    return choice._replace(config={**choice.config, **(wisdom.find(choice.topic) or {})})


def describe(choice: Choice, tables: Sequence[Callable[[], Array] | None]) -> KernelReport:
    """`tables` compute the tables whose values are known."""
    (problem, shape, step, *_), chosen = choice.job, choice.backend
    summary = None
    if size := chosen.tile(choice.job, choice.config):
        read = {node.attr for node in graph.walk([problem.keep]) if node.op == "lookup"}
        values = [table() if table and at in read else None for at, table in enumerate(tables)]
        kinds = np.asarray(tiles.kinds(problem.within(shape, size).keep, shape, values, size))
        empty, partial, full = (float(np.mean(kinds == kind)) for kind in (tiles.EMPTY, tiles.PARTIAL, tiles.FULL))
        marks = np.where(kinds == tiles.EMPTY, ".", np.where(kinds == tiles.FULL, "#", "+"))
        summary = TileReport(size, empty, partial, full, all(tables[at] for at in read), marks)
    return KernelReport(
        f"{'ring_attention' if problem.ring else 'attention'} {step}",
        problem.key,
        (*shape.batch, shape.heads),
        shape.rows,
        shape.columns,
        choice.name,
        dict(choice.passed_over),
        dict(choice.config),
        choice.config_source,
        chosen.source(choice.job, choice.config),
        summary,
    )


def run(choice: Choice, operands: Sequence[Array], step: Step | None = None) -> list[Array]:
    """The results of the choice's step, or of a step inside it."""
    choice = _compiling(choice, operands)
    choice = _tuned(choice, operands) if choice.wants_tuning else choice
    step, shape = step or choice.job.step, choice.job.shape
    operands = [*(each.astype(shape.stored) for each in operands[:FIRST_TABLE]), *operands[FIRST_TABLE:]]
    if step.of is not None and (step.order > 1 or choice.backend.is_plain):
        return _differentiated(choice, step, step.of, operands)

    def flat(array: Array, role: int) -> Array:
        return array if role >= FIRST_TABLE else array.reshape(shape.items, *array.shape[len(shape.batch) :])

    arrays = list(map(flat, operands, step.operand_roles))
    inputs, rest = Inputs(arrays[0], arrays[1], arrays[2], arrays[FIRST_TABLE : step.own]), arrays[step.own :]
    with jax.named_scope(f"kernfold_attention_{step.kind}"):
        if step.kind == "forward":
            results = choice.backend.forward(choice.job, choice.config, inputs)
        else:
            results = (_tangent if step.kind == "tangent" else _backward)(choice, step, inputs, *rest)
    types = [
        shape.shape_dtype(role) if role < 0 else (operands[role].shape, operands[role].dtype)
        for role in step.result_roles
    ]
    return [result.reshape(size).astype(dtype) for result, (size, dtype) in zip(results, types, strict=True)]


def _differentiated(choice: Choice, step: Step, inner: Step, operands: Sequence[Array]) -> list[Array]:
    def function(*moving: Array) -> list[Array]:
        replaced = dict(zip(step.wrt, moving, strict=True))
        arrays = [replaced.get(at, operands[at]) for at in range(len(inner.operand_roles))]
        if step.kind == "backward" and inner.of is None:
            narrowed, in_use = _without_idle_rows(choice, operands)
            results = run(narrowed, [*arrays, in_use], Step("forward", step.own + 1))
        else:
            results = run(choice, arrays, inner)
        return [results[at] for at in inner.varying]

    primals = [operands[at] for at in step.wrt]
    if step.kind == "tangent":
        return jax.jvp(function, primals, list(operands[-len(step.wrt) :]))[1]
    pull, cotangents = jax.vjp(function, *primals)[1], list(operands[-len(inner.varying) :])
    if choice.job.problem.ring is None:
        return list(pull(cotangents))
    # JAX takes each device's copy of an array for a variable of its own.
    blocks = Blocks(choice.job)
    shares = list(map(blocks.share, cotangents, step.operand_roles[-len(cotangents) :]))
    return list(map(blocks.summed, pull(shares), step.result_roles))


def _rows(shift: Array, log_sum: Array, delta: Array) -> Rows:
    return Rows(shift, jnp.where(log_sum == -jnp.inf, jnp.inf, log_sum), delta)


def _sink(job: Job, inputs: Inputs, rows: Rows) -> tuple[int, Array] | tuple[None, Any]:
    """The position of the sinks among the operands, and the slope of each row's log_sum by them."""
    problem, shape = job.problem, job.shape
    if problem.sink.op != "lookup":
        return None, None
    shift, log_sum = (each.reshape(shape.shape_dtype(ROWS)[0]) for each in rows[:2])
    sinks = inputs.tables[problem.sink.attr][..., None]
    exponent = jnp.where(log_sum == jnp.inf, -jnp.inf, problem.factor * (sinks - shift) - log_sum)
    return FIRST_TABLE + problem.sink.attr, problem.factor * jnp.exp(exponent)


def _tangent(
    choice: Choice, step: Step, inputs: Inputs, out: Array, shift: Array, log_sum: Array, *tangents: Array
) -> Sequence[Array]:
    rows, changes = _rows(shift, log_sum, log_sum), dict(zip(step.wrt, tangents, strict=True))
    d_out, d_log_sum = choice.backend.tangent(choice.job, choice.config, inputs, rows, changes)
    position, slope = _sink(choice.job, inputs, rows)
    if position in changes:
        d_log_sum += (slope * changes[position][..., None]).reshape(d_log_sum.shape)
    return d_out - out * jnp.swapaxes(d_log_sum, 1, 2)[..., None], d_log_sum


def _with_table(job: Job, table: Array, **terms: Any) -> Job:
    """The job with these terms in its problem, which read one more table."""
    shape = job.shape._replace(tables=(*job.shape.tables, table.shape))
    return job._replace(problem=dataclasses.replace(job.problem, **terms), shape=shape)


def _row_sums(choice: Choice, inputs: Inputs, rows: Rows, d_out: Array) -> Array:
    """The sum of the cotangents of each row's logits, as the gradient of a number that is added to them all."""
    job, chosen, config = choice.job, choice.backend, choice.config
    zeros, at = jnp.zeros(*job.shape.shape_dtype(ROWS)), len(inputs.tables)
    job = _with_table(job, zeros, logit=job.problem.logit + lookup(at, [ROW], "float32"))._replace(wants_repair=False)
    if not chosen.has_gradient(job, at):
        chosen = _op(job).backends[FALLBACK]
        config = chosen.configure(job)
    inputs = inputs._replace(tables=[*inputs.tables, zeros])
    *_, sums = chosen.backward(job, config, inputs, Pull(d_out, rows, [at]))
    return sums.reshape(rows.delta.shape) / job.problem.factor


def _is_idle(job: Job, out: Array, d_out: Array, d_log_sum: Array) -> Array:
    """The rows whose cotangents are 0, as (..., T, H). They add 0 to every gradient, whatever they have seen."""
    is_idle = is_zero(d_out).all(-1) & (d_log_sum == 0)
    # A further derivative may move the cotangent away from 0.
    return is_idle & ~jnp.isfinite(out).all(-1) if job.step.order > 1 else is_idle


def _without_idle_rows(choice: Choice, operands: Sequence[Array]) -> tuple[Choice, Array]:
    """For JAX's own gradient of the forward pass: a choice that masks them by one more table, and that table."""
    job, (out, _, _, d_out, d_log_sum) = choice.job, operands[-5:]
    in_use = ~jnp.swapaxes(_is_idle(job, out, d_out, jnp.swapaxes(d_log_sum, -1, -2)), -1, -2)
    keep = job.problem.keep & lookup(len(job.shape.tables), [ROW], "bool")
    return choice._replace(job=_with_table(job, in_use, keep=keep)), in_use


def _backward(
    choice: Choice, step: Step, inputs: Inputs, out: Array, shift: Array, log_sum: Array, d_out: Array, d_log_sum: Array
) -> Sequence[Array]:
    job, chosen = choice.job, choice.backend
    is_idle = jnp.swapaxes(_is_idle(job, out, d_out, jnp.swapaxes(d_log_sum, 1, 2)), 1, 2)
    if job.step.order > 1:
        out = jnp.where(jnp.swapaxes(is_idle, 1, 2)[..., None], 0, out)
    # In a row that has only its sink, out is 0 whatever the sink is.
    factors = jnp.where((out == 0) & ~jnp.isfinite(d_out), 0, d_out) if job.problem.sink.op == "lookup" else d_out
    delta = jnp.swapaxes((out.astype(shift.dtype) * factors).sum(-1), 1, 2) - d_log_sum
    # A row with no pair has no gradient, even if its cotangent is not finite, as that of an lse of -inf may be.
    is_idle |= log_sum == -jnp.inf
    rows = _rows(jnp.where(is_idle, 0, shift), jnp.where(is_idle, -jnp.inf, log_sum), jnp.where(is_idle, 0, delta))
    sinks, slope = _sink(job, inputs, rows)
    tables = [at - FIRST_TABLE for at in step.wrt if at >= FIRST_TABLE and at != sinks]
    if out.dtype != "float64" and any(map(job.problem.is_shared_by_pairs, tables)):
        # The rounding of out and log_sum shifts all the cotangents of a row one way, which adds up in a table that
        # many pairs share. They should sum to d_log_sum with the sink's, and what they miss that by corrects delta.
        of_sink = 0 if sinks is None else -slope.reshape(delta.shape) / job.problem.factor * rows.delta
        error = _row_sums(choice, inputs, rows, d_out) + of_sink - d_log_sum
        rows = rows._replace(delta=jnp.where(is_idle, 0, rows.delta + error))
    own = [at for at in tables if chosen.has_gradient(job, at)]
    others = [at for at in tables if at not in own]
    results = list(chosen.backward(job, choice.config, inputs, Pull(d_out, rows, own)))
    if others:
        plain = _op(job).backends[FALLBACK]
        results += plain.backward(job, plain.configure(job), inputs, Pull(d_out, rows, others))[FIRST_TABLE:]
    found = dict(zip((0, 1, 2, *(at + FIRST_TABLE for at in (*own, *others))), results, strict=True))
    if sinks in step.wrt:
        each_head = -(slope * rows.delta.reshape(slope.shape)).sum(-1)
        shared = [axis for axis, length in enumerate(job.shape.tables[sinks - FIRST_TABLE]) if length == 1]
        found[sinks] = each_head.sum(shared)
    return [found[at] for at in step.wrt]
