"""Choosing a backend and a configuration, and running the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kernfold._core import threads
from kernfold._core.dispatch import tuning, wisdom
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.dispatch.dry_run import is_dry_run, record
from kernfold._core.dispatch.op import require_available
from kernfold._core.errors import BackendUnavailableError
from kernfold._core.options import Backend, Options
from kernfold._core.report import KernelReport
from kernfold._core.runtime import cpu
from kernfold._core.runtime.arrays import AnyArray, Arrays, NumpyArray, Target
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends import far_field, far_tree, gathered, gpu, long_lists, pruned
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.dispatch.ops import BACKENDS, FORMULA, HOST
from kernfold._pairwise.dispatch.placement import place
from kernfold._pairwise.problems import panels, search, wide
from kernfold._pairwise.problems.far_field import is_tree
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.problems.problem import KEPT, NUMBERS, ROW_INTERVALS, TREE, Problem

# Rough rates, to judge whether NumPy arrays should travel to a GPU.
_CORE_OPERATIONS_A_SECOND = 3e10
_COPIED_NUMBERS_A_SECOND = 1e9
_VISIT_SECONDS = 2e-3
# Tuning times a smaller call in place of one with more operations than this.
_TIMED_ON_CPU, _TIMED_ELSEWHERE = 1 << 32, 1 << 38


class Choice(NamedTuple):
    backend: Backend | str  # a string for one from outside
    kernel: FormulaKernel
    config: Config
    config_source: str
    passed_over: Mapping[str, str]
    pruning: str
    job: Job
    topic: wisdom.Topic
    # With a tolerance, why the sum is exact all the same.
    exact_because: str | None = None


def add(name: str, backend: FormulaBackend) -> None:
    """After the reference, which takes everything, so that it runs only where it is named."""
    BACKENDS[name] = backend
    _choose.cache_clear()
    _build.cache_clear()
    _on_stored_pairs.cache_clear()


def require(name: str) -> None:
    """Refuse a name that is no backend of formulas, or one that this machine cannot run."""
    if name not in BACKENDS:
        raise BackendUnavailableError(
            f"This version of kernfold has no {name} backend for formulas. Use None, or one of {', '.join(BACKENDS)}."
        )
    require_available(name, BACKENDS[name])


def choose(problem: Problem, sizes: Sizes, options: Options, target: Target) -> Choice:
    travels = (
        target.framework == "NumPy" and (options.backend, options.device) == (None, None) and _pays(problem, sizes)
    )
    # A dry run leaves out the check on first use, which may yet change the choice.
    chooser = _choose.__wrapped__ if is_dry_run() else _choose
    classes = _SizeClasses(
        wide.min_width(problem, sizes),
        panels.min_width(problem, sizes),
        panels.rows_class(problem, sizes),
        bool(problem.uncast) and search.pays(problem, sizes),
    )
    return chooser(problem, options, target, travels, classes, _scale(sizes), wisdom.state())


def tree_points(problem: Problem, tolerance: float, shapes: Sequence[Sequence[int]]) -> list[int]:
    """The positions of the operands whose trees a call may build. The host is the first to build one."""
    separation, least = far_field.separated(problem.resolved, tolerance), HOST.min_far_pairs(Target("NumPy", "cpu"))
    if isinstance(separation, str) or far_field.is_too_small(problem.sizes(shapes), least):
        return []
    return [at for at in separation.whole_points(problem) if at is not None and at not in problem.trees]


class _SizeClasses(NamedTuple):
    """The fields of a `Job` that depend on both the problem and its sizes."""

    min_width: int | None
    min_panel_width: int | None
    rows_class: int | None
    is_search: bool


class _Scale(NamedTuple):
    """What a choice knows of a call's sizes."""

    rank: int
    size_class: tuple[int, ...]
    pairs: int
    row_warps: int | None


@functools.lru_cache(maxsize=64)
def _scale(sizes: Sizes) -> _Scale:
    size_class = wisdom.size_class((math.prod(sizes.batch), sizes.rows, sizes.columns))
    return _Scale(len(sizes.batch), size_class, pruned.magnitude(sizes), gpu.row_warps(sizes))


def _pays(problem: Problem, sizes: Sizes) -> bool:
    if any(node.attr.layout in (ROW_INTERVALS, KEPT) for node in problem.operands):
        return False  # Sizes do not say how many pairs are computed.
    lengths = {"i": sizes.rows, "j": sizes.columns, TREE: 0}
    numbers = sum(node.dim * math.prod(lengths[axis] for axis in node.attr.axes) for node in problem.operands)
    numbers += sum(result.dim for result in problem.results) * sizes.rows * (sizes.columns if problem.matrix else 1)
    pairs = sizes.pairs if problem.folds or problem.matrix else math.prod(sizes.batch) * sizes.rows
    on_cpu = pairs * problem.cost / (_CORE_OPERATIONS_A_SECOND * cpu.thread_count())
    return on_cpu > _VISIT_SECONDS + math.prod(sizes.batch) * numbers / _COPIED_NUMBERS_A_SECOND


@functools.lru_cache(maxsize=512)
def _choose(
    problem: Problem,
    options: Options,
    target: Target,
    travels: bool,
    classes: _SizeClasses,
    scale: _Scale,
    _wisdom: Hashable,
) -> Choice:
    placement = place(options, target)
    job = Job(problem, scale.rank, Numerics.of(options), placement.target, *classes)

    if options.backend is not None:
        require(options.backend)
    site = Site(target.platform, ordinal=job.target.ordinal)
    name, backend, passed_over = FORMULA.select(
        site, options._replace(backend=placement.backend), job, ruled_out=lambda name: placement.why_not(name, travels)
    )
    platform = target.platform if target.framework == "JAX" else "cpu"
    device_name = backend.device_name(job) or tuning.device_name(platform)
    topic = wisdom.Topic("formula", name, device_name, wisdom.digest(problem.key, *job.numerics), scale.size_class)
    default = backend.configure(job._replace(row_warps=scale.row_warps))
    config, source = tuning.configured(topic, backend.choices, default, options)
    batch, *lengths = scale.size_class
    stored = _on_stored_pairs(name, job, Sizes((batch,), *lengths), options.prune)
    kernel, pruning = stored or _build(name, job, tuple(config.items()), options.prune, scale.pairs)
    named = Backend(name) if name in tuple(Backend) else name
    choice = Choice(named, kernel, config, source, passed_over, pruning, job, topic)
    if options.tolerance is None:
        return choice
    found = far_field.build(backend, job, kernel, options.tolerance)
    return choice._replace(exact_because=found) if isinstance(found, str) else choice._replace(kernel=found)


# A forked child cannot use the drivers that its parent has started, so it chooses again.
threads.after_fork(_choose.cache_clear)


@functools.lru_cache(maxsize=512)
def _build(
    name: str, job: Job, config: tuple[tuple[str, int], ...], prune: bool | None, pairs: int
) -> tuple[FormulaKernel, str]:
    return pruned.build(BACKENDS[name], job, dict(config), prune, pairs)


@functools.lru_cache(maxsize=512)
def _on_stored_pairs(name: str, job: Job, sizes: Sizes, prune: bool | None) -> tuple[FormulaKernel, str] | None:
    """A kernel that gathers or sorts pairs, if that beats the backend's own at about these sizes."""
    if is_tree(job.problem):
        return far_tree.TreeKernel(BACKENDS[name], job), "none, since it builds a tree"
    if kernel := gathered.build(BACKENDS[name], job, sizes):
        return kernel, "none, since it visits only a selection's chosen pairs"
    if not BACKENDS[name].filters(job) and (kernel := long_lists.build(BACKENDS[name], job, sizes, prune)):
        return kernel, "none, since its lists are so long that it sorts"
    return None


def _tune(choice: Choice, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> None:
    job, backend = choice.job, BACKENDS[choice.backend]
    problem, on_cpu = job.problem, choice.topic.device == tuning.device_name("cpu")
    while sizes.pairs * problem.cost > (_TIMED_ON_CPU if on_cpu else _TIMED_ELSEWHERE) and max(sizes[1:]) > 1:
        longer = "rows" if sizes.rows >= sizes.columns else "columns"
        sizes = sizes._replace(**{longer: getattr(sizes, longer) // 2})
    lengths = {"i": sizes.rows, "j": sizes.columns}
    data = tuning.samples(
        [
            ((*node.attr.batch(array.shape), *map(lengths.__getitem__, node.attr.axes), node.dim), node.dtype)
            for node, array in zip(problem.operands, operands, strict=True)
        ]
    )

    def traced(config: Config, *data: AnyArray) -> Sequence[AnyArray]:
        return backend.build(job, config).run(arrays, data, sizes)

    def eager(config: Config) -> Callable[[], Sequence[AnyArray]]:
        kernel = backend.build(job, config)
        placed = [
            array if node.attr.layout == NUMBERS else arrays.adopt(array, operands[0])
            for node, array in zip(problem.operands, data, strict=True)
        ]
        return lambda: [arrays.to_numpy(result) for result in kernel.run(arrays, placed, sizes)]

    trial = tuning.in_jax(traced, lambda: data, job.target.platform) if job.target.framework == "JAX" else eager
    tuning.tune(choice.topic, backend.choices, choice.config, trial)


class FormulaLaunch(NamedTuple):
    problem: Problem
    sizes: Sizes
    choice: Choice
    shapes: Sequence[Sequence[int]]
    # The operands, if they are known.
    values: Callable[[], Sequence[NumpyArray] | None]

    def report(self) -> KernelReport:
        problem, sizes, choice, shapes, values = self
        pruning, kernel = None, choice.kernel
        far = choice.exact_because and f"none, since {choice.exact_because}"
        if isinstance(kernel, far_field.FarFieldKernel):
            far, approximates = kernel.explained(sizes, values)
            pruning, kernel = ("none, since it has a far field", kernel) if approximates else (None, kernel.exact)
        if isinstance(kernel, pruned.PrunedKernel):
            pruning, kernel = kernel.explained(shapes, values, HOST)
        return KernelReport(
            problem.name,
            problem.key,
            *sizes,
            choice.backend,
            dict(choice.passed_over),
            dict(choice.config),
            choice.config_source,
            kernel.source,
            pruning=pruning or choice.pruning,
            far_field=far,
        )


def _on_host(problem: Problem, arrays: Arrays, operands: Sequence[AnyArray]) -> list[NumpyArray]:
    widened = problem.widened(arrays, operands)
    return [each if isinstance(each, np.ndarray) else arrays.to_numpy(each) for each in widened]


# An eager call's time is that of its Python.
_sizes = functools.lru_cache(maxsize=64)(Problem.sizes)


def run(
    problem: Problem, options: Options, arrays: Arrays, operands: Sequence[AnyArray], target: Target
) -> Sequence[AnyArray]:
    problem = problem.resolved
    sizes = _sizes(problem, tuple([operand.shape for operand in operands]))
    choice = choose(problem, sizes, options, target)
    if is_dry := is_dry_run():
        shapes = [operand.shape for operand in operands]
        record(FormulaLaunch(problem, sizes, choice, shapes, functools.partial(_on_host, problem, arrays, operands)))
    if is_dry or 0 in sizes.batch or not sizes.rows or (problem.matrix and not sizes.columns):
        return [arrays.zeros(shape_dtype, operands[0]) for shape_dtype in problem.result_types(sizes)]
    if problem.uncast:
        operands = problem.widened(arrays, operands, choice.kernel.takes_halves)
    # How long a call with ranges or an index takes depends on their values, which a traced one lacks.
    wanted = tuning.is_wanted(options, BACKENDS[choice.backend].choices, choice.config_source)
    wanted = wanted and choice.kernel.is_tuned and not problem.trees
    if wanted and not (problem.ranges or target.exported or any(node.attr.axes == KEPT for node in problem.operands)):
        _tune(choice, arrays, operands, sizes)
        choice = choose(problem, sizes, options, target)
    return choice.kernel.run(arrays, operands, sizes)
