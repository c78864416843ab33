"""Formulas in JAX. A fold is staged, and its derivatives are folds too."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.jax import sharding
from kernfold._core.jax.mesh import placed_like, with_common_varying_axes
from kernfold._core.jax.primitive import Lowering, Recipe, Staged, with_zeros
from kernfold._core.options import Options
from kernfold._core.report import KernelReport
from kernfold._core.runtime import xla_ffi
from kernfold._core.runtime.arrays import AnyArray, Function, NumpyArray, Target
from kernfold._core.runtime.devices import jax_target
from kernfold._core.runtime.native import Launch, Program, ShapeDtype
from kernfold._pairwise.backends import far_field, pruned
from kernfold._pairwise.backends.arrays import needs_64_bits, sum_at
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.dispatch.ops import BACKENDS
from kernfold._pairwise.frameworks import jax_solve
from kernfold._pairwise.frameworks.base import NUMPY, Framework, Solvable, Surrogate, pull_back, with_new_batch_axis
from kernfold._pairwise.frameworks.sharding import across_devices, axes_of
from kernfold._pairwise.problems.chosen import gathering
from kernfold._pairwise.problems.derivatives import linearize
from kernfold._pairwise.problems.far_field import is_tree
from kernfold._pairwise.problems.problem import Problem


class Jax(Framework):
    name = "JAX"
    index_dtype = "int32"

    def default_float(self) -> str:
        return self.dtype(jax.ShapeDtypeStruct((), jnp.result_type(float)))

    def widest_int(self) -> str:
        return self.dtype(jax.ShapeDtypeStruct((), jnp.result_type(int)))

    def cast(self, array: Any, dtype: str) -> AnyArray:
        return jnp.asarray(array, dtype)

    def is_traced(self, array: Any) -> bool:
        return isinstance(array, jax.core.Tracer)

    def is_readable(self, array: Any) -> bool:
        return not self.is_traced(array) and array.is_fully_addressable

    def is_on_host(self, array: Any) -> bool:
        return all(device.platform == "cpu" for device in array.devices())

    def memory(self, array: Any) -> int:
        figures = next(iter(array.devices())).memory_stats() or {}
        return super().memory(array) if self.is_on_host(array) else int(figures.get("bytes_limit", 0))

    def placed(self, array: Any, like: Any) -> AnyArray:
        if isinstance(like.sharding, jax.NamedSharding):
            return jax.device_put(array, like.sharding.update(spec=jax.P()))
        return jax.device_put(array, next(iter(like.devices())) if like.committed else None)

    @property
    def namespace(self) -> Any:
        return jnp

    def sum_by_label(self, values: Any, labels: Any, count: int) -> AnyArray:
        return jax.ops.segment_sum(values, labels, count)

    def detach(self, array: Any) -> AnyArray:
        return jax.lax.stop_gradient(array)

    def complex(self, real: Any, imag: Any) -> AnyArray:
        return jax.lax.complex(real, imag)

    def matmul(self, a: Any, b: Any) -> AnyArray:
        return jnp.matmul(a, b, precision="highest")

    def can_branch(self, like: Any) -> bool:
        return True

    def cond(self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return jax.lax.cond(condition, if_true, if_false)

    def scan(self, step: Callable[[Any, Any], tuple[Any, Sequence[AnyArray]]], state: Any, count: int) -> Any:
        return jax.lax.scan(step, state, jnp.arange(count, dtype="int32"))

    def stable_argsort(self, array: Any) -> AnyArray:
        return jnp.argsort(array, axis=-1, stable=True)

    def sum_at(self, values: Any, positions: Any, length: int, platform: str) -> AnyArray:
        return sum_at(values, positions, length, platform)

    def while_loop(self, condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
        # An eager loop would be compiled anew at each call.
        while not self.is_traced(goes_on := condition(state)):
            if not goes_on:
                return state
            state = step(state)
        return jax.lax.while_loop(condition, step, state)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _with_static_first(function)

    def aligned(self, arrays: Sequence[Any]) -> Sequence[AnyArray]:
        return with_common_varying_axes(arrays)

    def gathered(self, array: Any, batch: int = 0) -> AnyArray:
        placed = jax.typeof(array).sharding
        spec = tuple(placed.spec)
        return jax.sharding.reshard(array, placed.update(spec=jax.P(*spec[:batch]))) if any(spec[batch:]) else array

    def opened(
        self, function: Callable[[AnyArray], AnyArray], like: Any
    ) -> tuple[Callable[..., AnyArray], Sequence[AnyArray]]:
        closed = jax.make_jaxpr(function)(like)
        return lambda arrays, x: jax.core.eval_jaxpr(closed.jaxpr, arrays, x)[0], list(map(self.detach, closed.consts))

    def solve(self, equation: Solvable, parameters: Sequence[Any], b: Any, x0: Any, settings: Any) -> AnyArray:
        return jax_solve.solve(equation, parameters, b, x0, settings)

    def with_derivative(self, surrogate: Surrogate, value: Any, parameters: Any, constants: Any) -> AnyArray:
        return jax_solve.with_derivative(surrogate, value, parameters, constants)

    def without_derivative(self, result: AnyArray, sources: Sequence[AnyArray], message: str) -> AnyArray:
        def refuse(primals: Any, tangents: Any) -> Any:
            raise UnsupportedError(message)

        passed = jax.custom_jvp(lambda result, *sources: result)
        passed.defjvp(refuse)
        return passed(result, *sources)

    def device(self, array: Any) -> str:
        # JAX moves the arrays that the user has not placed.
        if self.is_traced(array) or not getattr(array, "committed", False):
            return ""
        return ", ".join(sorted(map(str, array.devices())))

    def zeros(self, shape_dtype: ShapeDtype, like: Any) -> AnyArray:
        return jnp.zeros(*shape_dtype)

    def call_numpy(
        self, function: Function, operands: Sequence[Any], results: Sequence[ShapeDtype]
    ) -> Sequence[AnyArray]:
        # Arrays cross as 32-bit words, because the callback's thread may not allow 64-bit types.
        def on_host(*words: Any) -> list[AnyArray]:
            arrays = (
                jax.device_get(word).reshape(-1).view(dtype).reshape(shape)
                for word, (shape, dtype) in zip(words, inputs, strict=True)
            )
            return [
                result.view("int32").reshape(shape_dtype.shape)
                for result, shape_dtype in zip(function(*arrays), outputs, strict=True)
            ]

        def as_words(array: Any) -> AnyArray:
            return jax.lax.bitcast_convert_type(array, "int32")

        inputs = [(operand.shape, operand.dtype) for operand in operands]
        outputs = [jax.eval_shape(as_words, jax.ShapeDtypeStruct(*shape_dtype)) for shape_dtype in results]
        words = jax.pure_callback(on_host, outputs, *map(as_words, operands))
        return [jax.lax.bitcast_convert_type(word, dtype) for word, (_, dtype) in zip(words, results, strict=True)]

    def call_jax(
        self, function: Function, operands: Sequence[Any], results: Sequence[ShapeDtype]
    ) -> Sequence[AnyArray]:
        return function(*operands)

    def call_native(
        self, program: Program, launch: Launch, inputs: Sequence[Any], like: Any, target: Target, count: int
    ) -> Sequence[AnyArray]:
        if program.platform != target.platform:

            def on_host(*arrays: Any) -> Sequence[AnyArray]:
                return NUMPY.call_native(program, launch, arrays, None, target, count)

            return self.call_numpy(on_host, inputs, launch.outputs[:count])
        return xla_ffi.call(program, launch, inputs)[:count]

    def run(self, problem: Problem, options: Options, operands: Sequence[Any]) -> Sequence[AnyArray]:
        if self.widest_int() == "int32" and any(
            node.dtype.endswith("64") for node in (*problem.operands, *problem.results)
        ):
            raise ValidationError(
                "This call asks for 64-bit arrays, which JAX has switched off. Set jax_enable_x64, or ask for 32 bits."
            )
        return _bind(problem, operands, options=options)


JAX = Jax()


@functools.cache
def _with_static_first(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=0)


def _bind(problem: Problem, operands: Sequence[Any], options: Options) -> Sequence[Array]:
    return Fold(problem, options).bind(*with_common_varying_axes(operands))


@dataclasses.dataclass(frozen=True)
class Fold(Staged):
    problem: Problem
    options: Options
    partitions = True

    @property
    def _may_approximate(self) -> bool:
        tolerance = self.options.tolerance
        return tolerance is not None and not isinstance(far_field.separated(self.problem.resolved, tolerance), str)

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        problem, shapes = self.problem, [each.shape for each in types]
        axes = axes_of(problem, shapes, self._may_approximate)
        return sharding.result_types(axes, types, problem.result_types(problem.sizes(shapes)))

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        problem, options = self.problem, self.options
        wrt = tuple(
            at for at in problem.used if problem.operands[at].is_float and not isinstance(tangents[at], ad.Zero)
        )
        primal, linear, saved, moved = linearize(problem, wrt)
        results = _bind(primal, operands, options)
        arguments = [*operands, *(results[at] for at in saved), *(tangents[at] for at in wrt)]
        changes = dict(zip(moved, _bind(linear, arguments, options) if moved else (), strict=True))
        results = results[: len(problem.results)]
        return results, with_zeros(changes, results)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Array | None]:
        wrt = [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
        # Only the shapes of these zeros are read, so XLA never makes them.
        known = [ad.zeros_like_aval(operand.aval) if at in wrt else operand for at, operand in enumerate(operands)]
        given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
        found = pull_back(functools.partial(_bind, options=self.options), self.problem, known, wrt, given)
        return [
            placed_like(found[at].astype(operand.aval.dtype), operand.aval) if at in found else None
            for at, operand in enumerate(operands)
        ]

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
        return _bind(self.problem, with_new_batch_axis(self.problem, operands, axes, jnp.moveaxis), self.options)

    def needs_x64(self, lowering: Lowering, types: Sequence[ShapedArray]) -> bool:
        """Exact integers, float64 accumulators and pruning's sort keys work where JAX has 64 bits switched off."""
        problem, options, target = self.problem, self.options, jax_target(lowering.platform, lowering.exported)
        if needs_64_bits(problem) or options.acc_dtype == "float64" or JAX.widest_int() == "int64":
            return True
        if self._may_approximate or is_tree(problem) or (target.platform == "cpu" and gathering(problem.resolved)):
            return True
        sizes = problem.sizes([each.shape for each in types])
        return pruned.may_sort(problem.resolved, sizes, options.prune, BACKENDS.values(), target)

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        """Only here is the platform known, so this is where the backend is chosen."""

        def run(problem: Problem, shards: Sequence[Array]) -> Sequence[Any]:
            with jax.named_scope(f"kernfold_{problem.name}"):
                return choice.run(problem, self.options, JAX, shards, jax_target(lowering.platform, lowering.exported))

        if (name := self.options.backend) in BACKENDS and BACKENDS[name].calls_back:
            lowering = lowering._replace(is_partitioned=False)
        local = functools.partial(across_devices, run, self.problem.resolved)
        axes = axes_of(self.problem, [x.shape for x in operands], self._may_approximate)
        return sharding.on_each_shard(local, axes, lowering, operands)

    def contents(self, platform: str, types: Sequence[ShapedArray], recipes: Sequence[Recipe]) -> KernelReport:
        def values() -> list[NumpyArray] | None:
            known = [recipe for recipe in recipes if recipe]
            arrays = [recipe() for recipe in known] if len(known) == len(recipes) else []
            is_readable = arrays and all(JAX.is_readable(each) for each in arrays if isinstance(each, Array))
            return [np.asarray(each) for each in arrays] if is_readable else None

        shapes = [each.shape for each in types]
        sizes = self.problem.sizes(shapes)
        chosen = choice.choose(self.problem.resolved, sizes, self.options, jax_target(platform))
        return choice.FormulaLaunch(self.problem.resolved, sizes, chosen, shapes, values).report()
