"""Operations whose backends are plain JAX functions, which JAX itself differentiates, maps and shards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from kernfold._core.dispatch.backend import Routine, Site
from kernfold._core.dispatch.dry_run import NeedsTracingError, is_dry_run
from kernfold._core.dispatch.op import Op
from kernfold._core.dispatch.routine_tuner import Tuner
from kernfold._core.errors import BackendUnavailableError, UnsupportedError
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
    site, unfit = _site(options, jax.tree.leaves(arrays)), dict[str, str]()

    def launch(moving: tuple[int, ...], arrays: Sequence[Any], raw: tuple[jax.Array, ...]) -> Any:
        own, (config, source) = tuner.fastest(rivals, moving)
        name, passed_over = own.topic.backend, chosen.passed_over
        if own is not tuner:
            passed_over = {other: f"tuning found {name} faster" for other in op.backends if other != name}
        key = hashlib.sha256(repr((op.name, name, sizes, passed_over, config, source)).encode()).hexdigest()
        report = KernelReport(op.name, key, *sizes, Backend(name), passed_over, config, source, "")
        jitted = _jitted(_Launched(key, report), own.routine, problem, tuple(config.items()))
        return jitted(*arrays, *raw * own.routine.takes_raw)

    while True:
        chosen = op.select(site, options, problem, *arrays, ruled_out=unfit.get)
        if is_dry_run() and not internals.is_tracing():
            raise NeedsTracingError
        tuner = Tuner.of(op.name, chosen.name, chosen.backend, options, problem, arrays)
        rivals = list(_untimed(op, site, tuner, arrays))
        try:
            return _by_derivative(launch, list(arrays), raw) if tuner.may_differ() else launch((), arrays, raw)
        except UnsupportedError as error:
            # Only compiling shows whether the tiles fit a GPU that the tests have never met.
            if options.backend or options.config or chosen.backend.has_run_here(problem, *arrays):
                raise
            unfit[chosen.name] = f"its kernels do not compile for this device ({error})"


def _untimed(op: Op[Routine], site: Site, chosen: Tuner, arrays: Sequence[Any]) -> Iterator[Tuner]:
    """The backends that only tuning may prefer to the chosen one. Each has passed its check on first use."""
    options = chosen.options
    if options.backend or options.config or not chosen.may_have_wisdom():
        return
    for name in (name for name, each in op.backends.items() if each.at(site).is_untimed()):
        with contextlib.suppress(UnsupportedError, BackendUnavailableError):
            op.select(site, options._replace(backend=Backend(name)), chosen.problem, *arrays)
            yield chosen.rival(name, op.backends[name].at(site._replace(is_named=False)), arrays)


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
