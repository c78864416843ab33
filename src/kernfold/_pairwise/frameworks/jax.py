"""JAX: a fold is one primitive, with rules for derivatives, batching, sharding and lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from kernfold._core.dispatch.report import KernelReport
from kernfold._core.dispatch.traced import DESCRIBERS
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.jax import internals
from kernfold._core.jax.mesh import placed_like, with_common_varying_axes
from kernfold._core.options import Options
from kernfold._core.runtime import xla_ffi
from kernfold._core.runtime.arrays import Array, Function, Target
from kernfold._core.runtime.devices import jax_target
from kernfold._core.runtime.native import Launch, Program, ShapeDtype
from kernfold._pairwise.backends import pruned
from kernfold._pairwise.backends.arrays import needs_64_bits
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.dispatch.ops import BACKENDS
from kernfold._pairwise.frameworks import jax_solve, sharding
from kernfold._pairwise.frameworks.base import NUMPY, Framework, Solvable, pull_back, with_new_batch_axis
from kernfold._pairwise.problems.derivatives import linearize
from kernfold._pairwise.problems.problem import Problem

fold_primitive = core.Primitive("kernfold")
fold_primitive.multiple_results = True
# The backends that XLA reaches through Python.
_CALLED_BACK = ("reference", "opencl", "hip", "sycl")


class Jax(Framework):
    name = "JAX"
    index_dtype = "int32"

    def default_float(self) -> str:
        return self.dtype(jax.ShapeDtypeStruct((), jnp.result_type(float)))

    def widest_int(self) -> str:
        return self.dtype(jax.ShapeDtypeStruct((), jnp.result_type(int)))

    def cast(self, array: Array, dtype: str) -> Array:
        return jnp.asarray(array, dtype)

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def is_readable(self, array: Array) -> bool:
        return not self.is_traced(array) and array.is_fully_addressable

    def is_on_host(self, array: Array) -> bool:
        return all(device.platform == "cpu" for device in array.devices())

    @property
    def namespace(self) -> Any:
        return jnp

    def sum_by_label(self, values: Array, labels: Array, count: int) -> Array:
        return jax.ops.segment_sum(values, labels, count)

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def complex(self, real: Array, imag: Array) -> Array:
        return jax.lax.complex(real, imag)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision="highest")

    def cond(self, condition: Array, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return jax.lax.cond(condition, if_true, if_false)

    def while_loop(self, condition: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
        # An eager loop would be compiled anew at each call.
        while not self.is_traced(goes_on := condition(state)):
            if not goes_on:
                return state
            state = step(state)
        return jax.lax.while_loop(condition, step, state)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _with_static_first(function)

    def aligned(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return with_common_varying_axes(arrays)

    def gathered(self, array: Array) -> Array:
        placed = jax.typeof(array).sharding
        return jax.sharding.reshard(array, placed.update(spec=jax.P())) if any(placed.spec) else array

    def opened(self, function: Callable[[Array], Array], like: Array) -> tuple[Callable[..., Array], Sequence[Array]]:
        closed = jax.make_jaxpr(function)(like)
        return lambda arrays, x: jax.core.eval_jaxpr(closed.jaxpr, arrays, x)[0], self.detach(closed.consts)

    def solve(
        self, equation: Solvable, parameters: Sequence[Array], b: Array, x0: Array | None, settings: Any
    ) -> Array:
        return jax_solve.solve(equation, parameters, b, x0, settings)

    def without_derivative(self, result: Array, sources: Sequence[Array], message: str) -> Array:
        def refuse(primals: Any, tangents: Any) -> Any:
            raise UnsupportedError(message)

        passed = jax.custom_jvp(lambda result, *sources: result)
        passed.defjvp(refuse)
        return passed(result, *sources)

    def device(self, array: Array) -> str:
        # JAX moves the arrays that the user has not placed.
        if self.is_traced(array) or not getattr(array, "committed", False):
            return ""
        return ", ".join(sorted(map(str, array.devices())))

    def zeros(self, shape_dtype: ShapeDtype, like: Array) -> Array:
        return jnp.zeros(*shape_dtype)

    def call_numpy(
        self, function: Function, operands: Sequence[Array], results: Sequence[ShapeDtype]
    ) -> Sequence[Array]:
        # Arrays cross as 32-bit words, because the callback's thread may not allow 64-bit types.
        def on_host(*words: Array) -> list[Array]:
            arrays = (
                jax.device_get(word).reshape(-1).view(dtype).reshape(shape)
                for word, (shape, dtype) in zip(words, inputs, strict=True)
            )
            return [
                result.view("int32").reshape(shape_dtype.shape)
                for result, shape_dtype in zip(function(*arrays), outputs, strict=True)
            ]

        def as_words(array: Array) -> Array:
            return jax.lax.bitcast_convert_type(array, "int32")

        inputs = [(operand.shape, operand.dtype) for operand in operands]
        outputs = [jax.eval_shape(as_words, jax.ShapeDtypeStruct(*shape_dtype)) for shape_dtype in results]
        words = jax.pure_callback(on_host, outputs, *map(as_words, operands))
        return [jax.lax.bitcast_convert_type(word, dtype) for word, (_, dtype) in zip(words, results, strict=True)]

    def call_jax(self, function: Function, operands: Sequence[Array], results: Sequence[ShapeDtype]) -> Sequence[Array]:
        return function(*operands)

    def call_native(
        self, program: Program, launch: Launch, inputs: Sequence[Array], like: Array, target: Target, count: int
    ) -> Sequence[Array]:
        if program.platform != target.platform:

            def on_host(*arrays: Array) -> Sequence[Array]:
                return NUMPY.call_native(program, launch, arrays, None, target, count)

            return self.call_numpy(on_host, inputs, launch.outputs[:count])
        return xla_ffi.call(program, launch, inputs)[:count]

    def run(self, problem: Problem, options: Options, operands: Sequence[Array]) -> Sequence[Array]:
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


def _bind(problem: Problem, operands: Sequence[Array], options: Options) -> Sequence[Array]:
    return fold_primitive.bind(*with_common_varying_axes(operands), problem=problem, options=options, split=None)


@functools.lru_cache(maxsize=512)
def _jitted(**params: Any) -> Callable[..., Sequence[Array]]:
    def kernfold(*operands: Array) -> Sequence[Array]:
        return fold_primitive.bind(*operands, **params)

    return jax.jit(kernfold)


@fold_primitive.def_impl
def _eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _jitted(**params)(*operands)


@fold_primitive.def_abstract_eval
def _result_types(*types: Any, problem: Problem, options: Options, split: sharding.Split | None) -> list[Any]:
    placement = sharding.from_types(problem, types).result_sharding(problem)
    return [
        jax.core.ShapedArray(shape, jnp.dtype(dtype), sharding=placement, manual_axis_type=types[0].manual_axis_type)
        for shape, dtype in problem.result_types(problem.sizes([each.shape for each in types]))
    ]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, problem: Problem, options: Options, split: None) -> Any:
    wrt = tuple(at for at in problem.used if problem.operands[at].is_float and not isinstance(tangents[at], ad.Zero))
    primal, linear, saved, moved = linearize(problem, wrt)
    results = _bind(primal, operands, options)
    arguments = [*operands, *(results[at] for at in saved), *(tangents[at] for at in wrt)]
    changes = dict(zip(moved, _bind(linear, arguments, options) if moved else (), strict=True))
    results = results[: len(problem.results)]
    return results, [
        changes[at] if at in changes else ad.Zero(jax.typeof(result).to_tangent_aval())
        for at, result in enumerate(results)
    ]


def _transpose(cotangents: Sequence[Any], *operands: Any, problem: Problem, options: Options, split: None) -> list[Any]:
    wrt = [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    # Only the shapes of these zeros are read, so XLA never makes them.
    known = [ad.zeros_like_aval(operand.aval) if at in wrt else operand for at, operand in enumerate(operands)]
    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    found = pull_back(functools.partial(_bind, options=options), problem, known, wrt, given)
    return [placed_like(found[at], operand.aval) if at in found else None for at, operand in enumerate(operands)]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, problem: Problem, options: Options, split: None
) -> Any:
    results = _bind(problem, with_new_batch_axis(problem, operands, axes, jnp.moveaxis), options)
    return results, [0] * len(results)


def _lower(
    platform: str, ctx: Any, *values: Any, problem: Problem, options: Options, split: sharding.Split | None
) -> Any:
    """Only here is the platform known, so this is where the backend is chosen."""
    target = jax_target(platform, ctx.module_context.lowering_parameters.for_export)

    def local(problem: Problem, operands: Sequence[Array]) -> Sequence[Array]:
        with jax.named_scope(f"kernfold_{problem.name}"):
            return choice.run(problem, options, JAX, operands, target)

    def bind_split(split: sharding.Split, operands: Sequence[Array]) -> Sequence[Array]:
        return fold_primitive.bind(*operands, problem=problem, options=options, split=split)

    def compute(*operands: Array) -> Sequence[Array]:
        if split is not None:
            return sharding.across_devices(local, problem.resolved, split, operands)
        if (explicit := sharding.from_types(problem, ctx.avals_in)).is_split:
            return sharding.on_explicit_mesh(bind_split, problem, explicit, operands)
        # A callback cannot live inside a partitioned call, so XLA gathers its operands.
        if internals.is_partitioned(ctx) and not target.exported and options.backend not in _CALLED_BACK:
            return sharding.on_auto_mesh(bind_split, problem, operands)
        return local(problem, operands)

    # Exact integers and float64 accumulators work inside a kernel even where JAX has 64 bits switched off.
    wide = needs_64_bits(problem) or options.acc_dtype == "float64" or JAX.widest_int() == "int64"
    # So do the keys by which pruning sorts.
    sizes = problem.sizes([each.shape for each in ctx.avals_in])
    with jax.enable_x64(wide or pruned.may_sort(problem.resolved, sizes, options.prune, BACKENDS.values(), target)):
        return internals.lower_without_varying_axes(compute, ctx, values)


def _describe(
    platform: str, types: Sequence[Any], _: Any, *, problem: Problem, options: Options, split: None
) -> KernelReport:
    sizes = problem.sizes([each.shape for each in types])
    chosen = choice.choose(problem.resolved, sizes, options, jax_target(platform))
    return choice.Call(problem.resolved, sizes, chosen).report()


DESCRIBERS[fold_primitive] = _describe
ad.primitive_jvps[fold_primitive] = _jvp
ad.primitive_transposes[fold_primitive] = _transpose
batching.primitive_batchers[fold_primitive] = _batch
internals.lowers_with_devices(fold_primitive)
mlir.register_lowering(fold_primitive, functools.partial(_lower, "unknown"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(fold_primitive, functools.partial(_lower, _platform), platform=_platform)
