"""Operations whose backends are plain JAX functions, which JAX itself differentiates, maps and shards."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from kernfold._core.dispatch import tuning, wisdom
from kernfold._core.dispatch.backend import Config, Routine, Site
from kernfold._core.dispatch.dry_run import NeedsTracingError, is_dry_run
from kernfold._core.dispatch.op import Op
from kernfold._core.jax import internals
from kernfold._core.jax.mesh import mesh_of
from kernfold._core.jax.opaque import opaque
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
    config, source = _configured(op.name, name, routine, options, problem, arrays)
    key = hashlib.sha256(repr((op.name, name, sizes, passed_over, config, source)).encode()).hexdigest()
    report = KernelReport(op.name, key, *sizes, Backend(name), passed_over, config, source, "")
    return _jitted(_Launched(key, report), routine, problem, tuple(config.items()))(*arrays, *raw * routine.takes_raw)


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


def _configured(
    operation: str, name: str, routine: Routine, options: Options, problem: Hashable, arrays: Sequence[Any]
) -> tuple[Config, str]:
    leaves, tree = jax.tree.flatten(arrays)
    default, types, platform = routine.configure(problem, *arrays), list(map(jax.typeof, leaves)), jax_platform()
    key = wisdom.digest(problem, [each.dtype.name for each in types])
    size_class = wisdom.size_class(length for each in types for length in each.shape)
    topic = wisdom.Topic(operation, name, tuning.device_name(platform), key, size_class)
    config, source = tuning.configured(topic, routine.choices, default, options)
    traced = [each for leaf, each in zip(leaves, types, strict=True) if isinstance(leaf, jax.core.Tracer)]
    # Integers, such as lengths, say how much work there is. And a trial runs alone on one device.
    is_known = all("float" in each.dtype.name for each in traced) and jax.sharding.get_abstract_mesh().empty
    if not tuning.is_wanted(options, routine.choices, source) or not is_known or is_dry_run():
        return config, source

    def data() -> Sequence[Any]:
        made = iter(tuning.samples([(each.shape, each.dtype.name) for each in traced]))
        return jax.tree.unflatten(tree, [next(made) if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves])

    trial = tuning.in_jax(usual_promotion()(functools.partial(routine.run, problem)), data, platform)
    tuning.tune(topic, routine.choices, default, trial)
    return tuning.configured(topic, routine.choices, default, options)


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
