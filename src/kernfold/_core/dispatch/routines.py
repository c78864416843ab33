"""Operations whose backends are plain JAX functions, which JAX itself differentiates, maps and shards."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero

from kernfold._core.dispatch import tuning, wisdom
from kernfold._core.dispatch.backend import Config, Routine, Site
from kernfold._core.dispatch.dry_run import NeedsTracingError, is_dry_run
from kernfold._core.dispatch.op import Op
from kernfold._core.jax import internals
from kernfold._core.jax.mesh import mesh_of
from kernfold._core.jax.opaque import is_float, opaque
from kernfold._core.jax.primitive import Identity
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.options import Backend, Options
from kernfold._core.report import KernelReport
from kernfold._core.runtime.devices import jax_gpu_figures, jax_platform
from kernfold._core.sizes import Sizes


def run(
    op: Op[Routine],
    options: Options,
    problem: Hashable,
    sizes: Sizes,
    arrays: Sequence[Any],
    raw: tuple[jax.Array, ...] = (),
) -> Any:
    """Choose a backend, and run it. `sizes` are the pairs that `explain` shows.

    `problem` holds what is static, and each of `arrays` is an array, a pytree of them or None. A routine may
    also take the `raw` arrays from which some of those were made, so that a kernel can take that work from XLA.
    """
    name, routine, passed_over = op.select(_site(options, jax.tree.leaves(arrays)), options, problem, *arrays)
    if is_dry_run() and not internals.is_tracing():
        raise NeedsTracingError
    tuner = _Tuner.of(op.name, name, routine, options, problem, arrays)

    def launch(moving: tuple[int, ...], arrays: Sequence[Any], raw: tuple[jax.Array, ...]) -> Any:
        config, source = tuner.configured(moving)
        key = hashlib.sha256(repr((op.name, name, sizes, passed_over, config, source)).encode()).hexdigest()
        report = KernelReport(op.name, key, *sizes, Backend(name), passed_over, config, source, "")
        return _jitted(_Launched(key, report), routine, problem, tuple(config.items()))(*arrays, *raw)

    raw *= routine.takes_raw
    return _by_derivative(launch, list(arrays), raw) if tuner.may_differ() else launch((), arrays, raw)


def _by_derivative(launch: Callable[..., Any], *operands: Any) -> Any:
    """`launch(moving, *operands)`, where `moving` numbers the leaves in which a derivative is being taken.

    Only a rule for derivatives can tell, since a function under `jit` or `scan` is traced before it is differentiated.
    """
    leaves, tree = jax.tree.flatten(operands)
    traced = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
    known = [None if at in traced else leaf for at, leaf in enumerate(leaves)]

    def call(moving: tuple[int, ...], traced: dict[int, Any]) -> Any:
        return launch(moving, *jax.tree.unflatten(tree, [traced.get(at, leaf) for at, leaf in enumerate(known)]))

    def rule(primals: Any, tangents: Any) -> Any:
        (values,), (changes,) = primals, tangents
        changes = {at: x for at, x in changes.items() if not isinstance(x, SymbolicZero) and is_float(values[at])}
        moved = {at: values[at] for at in changes}
        return jax.jvp(lambda moved: call(tuple(changes), values | moved), (moved,), (changes,))

    wrapped = jax.custom_jvp(lambda traced: call((), traced))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(traced)


@dataclasses.dataclass(frozen=True)
class _Launched(Identity):
    """It marks a routine's first result with the report that `explain` shows."""

    key: str
    report: KernelReport = dataclasses.field(compare=False)

    def contents(self, *_: Any) -> KernelReport:
        return self.report


def _site(options: Options, leaves: Sequence[jax.Array]) -> Site:
    placed = [leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "committed", False)]
    devices = {device for leaf in placed for device in leaf.devices()}
    platform = next(iter(devices)).platform if devices else jax_platform()
    gpu = jax_gpu_figures() if platform in ("gpu", "cuda") else None
    mesh = mesh_of(list(map(jax.typeof, leaves)))
    is_split = bool(mesh.manual_axes) and any(n > 1 for name, n in mesh.shape.items() if name not in mesh.manual_axes)
    interpret = bool(options.interpret) and platform == "cpu"
    platform = "tpu" if interpret and options.interpret == "tpu" else platform
    return Site("cuda" if gpu else platform, gpu, interpret, options.deterministic, is_split)


@dataclasses.dataclass(frozen=True)
class _Tuner:
    """A call's configurations: one for the forward pass alone, and one for both passes of each gradient."""

    routine: Routine
    options: Options
    problem: Hashable
    default: Config
    topic: wisdom.Topic
    arrays: Sequence[Any]  # with a type in place of each tracer, since a rule for derivatives outlives the trace
    can_time: bool

    @classmethod
    def of(
        cls, operation: str, name: str, routine: Routine, options: Options, problem: Hashable, arrays: Sequence[Any]
    ) -> _Tuner:
        leaves, tree = jax.tree.flatten(arrays)
        types = list(map(jax.typeof, leaves))
        key = wisdom.digest(problem, [each.dtype.name for each in types])
        size_class = wisdom.size_class(length for each in types for length in each.shape)
        topic = wisdom.Topic(operation, name, tuning.device_name(jax_platform()), key, size_class)
        held = [each if isinstance(leaf, jax.core.Tracer) else leaf for leaf, each in zip(leaves, types, strict=True)]
        is_known = not routine.has_lengths or all(is_float(each) for each in held if isinstance(each, ShapedArray))
        # A trial runs alone on one device.
        can_time = is_known and jax.sharding.get_abstract_mesh().empty
        default = routine.configure(problem, *arrays)
        return cls(routine, options, problem, default, topic, jax.tree.unflatten(tree, held), can_time)

    def may_differ(self) -> bool:
        """Whether a gradient may be taken, and get another configuration."""
        if self.options.config or not self.routine.choices:
            return False
        is_tuned = self.options.tune or self.topic.operation in wisdom.operations() or wisdom.find(self.topic)
        return bool(is_tuned) and any(isinstance(x, ShapedArray) and is_float(x) for x in jax.tree.leaves(self.arrays))

    def configured(self, moving: tuple[int, ...]) -> tuple[Config, str]:
        """For the gradient in these leaves, or with none for the forward pass. It is tuned first, if that is wanted."""
        topic, choices = self.topic, self.routine.choices
        if moving:
            topic = topic._replace(problem=wisdom.digest(topic.problem, "gradient", moving))
        config, source = tuning.configured(topic, choices, self.default, self.options)
        if not tuning.is_wanted(self.options, choices, source) or not self.can_time or is_dry_run():
            return config, source
        data = functools.partial(self._data, bool(moving))
        tuning.tune(topic, choices, self.default, tuning.in_jax(self._passes(moving), data, jax_platform()))
        return tuning.configured(topic, choices, self.default, self.options)

    def _data(self, with_cotangents: bool) -> tuple[Sequence[Any], Sequence[Any]]:
        def filled(likes: Sequence[Any]) -> list[Any]:
            made = iter(tuning.samples([(x.shape, x.dtype.name) for x in likes if isinstance(x, ShapedArray)]))
            return [next(made) if isinstance(each, ShapedArray) else each for each in likes]

        leaves, tree = jax.tree.flatten(self.arrays)
        arrays = self.routine.tamed(self.problem, *jax.tree.unflatten(tree, filled(leaves)))
        results = (
            jax.eval_shape(functools.partial(self._passes(()), self.default), arrays, ()) if with_cotangents else ()
        )
        return arrays, tuning.samples([(each.shape, each.dtype.name) for each in filter(is_float, results)])

    def _passes(self, moving: tuple[int, ...]) -> Callable[..., list[jax.Array]]:
        @usual_promotion()
        def passes(config: Config, arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
            leaves, tree = jax.tree.flatten(arrays)

            def forward(moved: dict[int, Any]) -> tuple[list[jax.Array], list[jax.Array]]:
                operands = jax.tree.unflatten(tree, [moved.get(at, leaf) for at, leaf in enumerate(leaves)])
                results = jax.tree.leaves(self.routine.run(self.problem, config, *operands))
                return list(filter(is_float, results)), results

            if not moving:
                return forward({})[1]
            _, pull, results = jax.vjp(forward, {at: x for at, x in enumerate(leaves) if at in moving}, has_aux=True)
            return [*results, *pull(list(cotangents))[0].values()]

        return passes


@functools.lru_cache(maxsize=256)
def _jitted(
    mark: _Launched, routine: Routine, problem: Hashable, config: tuple[tuple[str, int], ...]
) -> Callable[..., Any]:
    is_reference = mark.report.backend == Backend.REFERENCE

    def function(*arrays: Any) -> Any:
        plain = usual_promotion()(functools.partial(routine.run, problem, dict(config)))
        if is_reference or (not routine.tracks_varying_axes and jax.sharding.get_abstract_mesh().manual_axes):
            plain = functools.partial(opaque, plain, x64=is_reference or bool(jax.enable_x64.value))
        (first, *rest), tree = jax.tree.flatten(plain(*arrays))
        return jax.tree.unflatten(tree, [*mark.bind(first), *rest])

    function.__name__ = function.__qualname__ = f"kernfold_{mark.report.name}_{mark.report.backend}"
    return jax.jit(function)
