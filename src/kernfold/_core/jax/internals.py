"""Everything that kernfold takes from JAX's private modules. A new JAX can break only this file."""

from __future__ import annotations

import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import config, core, dispatch, dtypes, linear_util, xla_bridge
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec, get_abstract_mesh, reshard, use_abstract_mesh

from kernfold._core.jax.mesh import mesh_of

_lowering = threading.Lock()


def lowers_with_devices(primitive: Any) -> None:
    """custom_partitioning needs the devices, and JAX cannot see that our lowering uses it."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


@functools.cache
def host_device() -> Any:
    """A CPU device of our own. Asking JAX for one would start all its backends, and so open every GPU."""
    return xla_bridge.make_cpu_client().local_devices()[0]


class _JaxOnHost:
    def __getattr__(self, name: str) -> Any:
        return (lambda: [host_device()]) if name == "local_devices" else getattr(jax, name)


def lowered_for_hopper(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """A function as StableHLO, with calls inlined. Mosaic asks for JAX's first device, and takes a CPU for an H100."""
    mosaic: Any = importlib.import_module("jax.experimental.mosaic.gpu.core")
    with _lowering, jax.default_device(host_device()):
        mosaic.jax = _JaxOnHost()
        try:
            lowered = jax.jit(function, keep_unused=True).trace(*types).lower(lowering_platforms=("cuda",))
        finally:
            mosaic.jax = jax
    module: Any = lowered.compiler_ir()
    mosaic.dialect.register_inliner_extensions(module.context)
    mosaic.passmanager.PassManager.parse("builtin.module(inline{default-pipeline=})", module.context).run(
        module.operation
    )
    return module


def register_dimension(kind: type, example: Callable[[Any], int]) -> None:
    """Make JAX take a class of symbolic dimensions for integers, as it does its own."""
    einsum: Any = importlib.import_module("jax._src.numpy.einsum")

    def contract_path(*operands: Any, **settings: Any) -> Any:
        """JAX's own would take each such dimension for 8, though another operand may have it as an integer."""
        likes = [x if isinstance(x, str) else jax.ShapeDtypeStruct(map(example, x.shape), x.dtype) for x in operands]
        found, steps = einsum.opt_einsum.contract_path(*likes, **settings)
        return [operands[list(map(id, likes)).index(id(each))] for each in found], steps

    einsum._poly_einsum_handlers[kind] = contract_path
    core.pytype_aval_mappings[kind] = lambda _: core.typeof(0)
    dtypes.register_weak_scalar_type(kind)
    dtypes.python_scalar_types.add(kind)
    dtypes.python_scalar_types_to_dtypes[kind] = dtypes.python_scalar_types_to_dtypes[int]
    # An operand must not stay in a jaxpr as a constant.
    dtypes.register_canonicalize_value_handler(kind, lambda length: length.dimension_as_value())


def is_partitioned(ctx: Any) -> bool:
    """Whether XLA will divide this program between several devices."""
    return bool(getattr(ctx.module_context.axis_context, "num_devices", 1) > 1)


def rebind(equation: Any, *arguments: Any) -> Sequence[Any]:
    """The results of an equation's operation on other arguments."""
    params = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    results = equation.primitive.bind(*functions, *arguments, **params)
    return results if equation.primitive.multiple_results else [results]


ShardingTypeError = core.ShardingTypeError


def is_split(array: object) -> bool:
    """Whether its type says so, as on an Explicit mesh."""
    return any(getattr(getattr(core.typeof(array), "sharding", None), "spec", ()))


def replicated(array: Any) -> Any:
    """Gathered, if its type says that it is split."""
    if not is_split(array):
        return array
    return reshard(array, core.typeof(array).sharding.update(spec=PartitionSpec()))  # type: ignore[no-untyped-call]


class _Replicating(core.Trace):  # type: ignore[type-arg]
    """Hands each operation to another trace, with its split operands gathered."""

    def __init__(self, parent: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.parent = parent
        for name in dir(core.Trace):
            if (name.startswith("process_") and name != "process_primitive") or name == "stage_value":
                setattr(self, name, getattr(parent, name))

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with core.set_current_trace(self.parent):
            return primitive.bind(*map(replicated, args), **params)


def with_replicated_arrays(function: Callable[..., Any], *args: Any) -> Any:
    """JAX refuses to index an axis that an Explicit mesh splits, and a closure's arrays are seen only in use."""
    with core.take_current_trace() as parent, core.set_current_trace(_Replicating(parent)):
        return function(*args)


def localized(value: Any, context: Any = None) -> Any:
    """A program that was traced on a mesh, retyped for one device's part of a lowering.

    Nothing in it varies between devices any more, so its derivative sums nothing across them.
    `context` is that of the equation of which `value` is a parameter.
    """
    if type(value) in (tuple, list):
        return type(value)(localized(each, context) for each in value)
    if isinstance(value, NamedSharding):
        return NamedSharding(get_abstract_mesh(), PartitionSpec(*[None] * len(value.spec)))
    if isinstance(value, linear_util.WrappedFun):  # A custom derivative, which is traced when it is needed.

        def trace(*args: Any) -> Any:
            with context.manager, config._check_vma(True):
                traced = value.call_wrapped(*args)
            return localized(traced)

        return linear_util.wrap_init(trace, debug_info=value.debug_info)
    if not isinstance(value, core.Jaxpr):
        is_closed = type(value).__name__ == "ClosedJaxpr"  # Newer versions have one class for both.
        return value.replace(jaxpr=localized(value.jaxpr)) if is_closed else value
    renamed: dict[Any, Any] = {}

    def plain(atom: Any) -> Any:
        if not isinstance(atom.aval, core.ShapedArray):
            return atom
        aval = atom.aval.update(sharding=localized(atom.aval.sharding), manual_axis_type=core.ManualAxisType())
        if isinstance(atom, core.Literal):
            return core.Literal(atom.val, aval)
        return renamed.setdefault(atom, type(atom)(aval))

    def variables(owner: Any, *fields: str) -> dict[str, Any]:
        return {field: list(map(plain, getattr(owner, field))) for field in fields}

    def retyped(equation: Any) -> Any:
        equation = equation.replace(primitive=lax.copy_p, params={}) if equation.primitive.name == "pvary" else equation
        params = {name: localized(param, equation.ctx) for name, param in equation.params.items()}
        return equation.replace(params=params, ctx=core.JaxprEqnContext(), **variables(equation, "invars", "outvars"))

    consts = {"consts": value.consts} if hasattr(value, "consts") else {}
    fields = variables(value, "constvars", "invars", "outvars")
    return value.replace(eqns=list(map(retyped, value.eqns)), **consts, **fields)


def without_consts(closed: Any) -> Any:
    """A program that a cache may keep. In newer versions even the open one holds its constants, tracers too."""
    jaxpr = closed.jaxpr
    return jaxpr.replace(consts=[each.aval for each in jaxpr.constvars]) if hasattr(jaxpr, "consts") else jaxpr


def is_mapping_a_mesh_axis() -> bool:
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def is_tracing() -> bool:
    return not core.trace_state_clean()


def jaxpr_without_varying_axes(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    plain = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding) for each in types]
    with config._check_vma(False):
        return jax.make_jaxpr(function)(*plain)


def jaxpr_off_mesh(function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """Traced on whole arrays, with no axis of the mesh Explicit."""
    mesh = mesh_of(types)
    # Inside shard_map, an Auto axis would rule out the kernels that each shard will run.
    kind = AxisType.Manual if mesh.manual_axes else AxisType.Auto
    mesh = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, kind)) if mesh.explicit_axes else mesh
    with use_abstract_mesh(mesh):
        return jaxpr_without_varying_axes(function, [x.update(sharding=NamedSharding(mesh, jax.P())) for x in types])


def types_without_varying_axes(function: Callable[..., Any], types: Sequence[Any]) -> list[Any]:
    """The types of the results of a function that is lowered as below. They vary as its operands do."""
    results = jaxpr_without_varying_axes(function, types).out_avals
    # The results of a callback or of a foreign call have no mesh.
    whole = NamedSharding(types[0].sharding.mesh, PartitionSpec())
    results = [each.update(sharding=whole) if each.sharding.mesh.empty else each for each in results]
    return [each.update(manual_axis_type=types[0].manual_axis_type) for each in results]


def lower_without_varying_axes(function: Callable[..., Any], ctx: Any, values: Sequence[Any]) -> Any:
    """The primitive's own types are already checked, so what it lowers to need not track varying axes."""
    plain = [each.update(manual_axis_type=core.ManualAxisType()) for each in ctx.avals_in]
    inner = ctx.replace(avals_in=plain)
    with config._check_vma(False):
        results = mlir.lower_fun(function)(inner, *values)
    if inner.tokens_out is not ctx.tokens_out:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def cudnn_with_dropout(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool, rate: float) -> jax.Array:
    """A peer of the benchmark. JAX's public attention has no dropout."""
    cudnn: Any = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo")
    mask = cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK
    return cudnn.dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask_type=mask, dropout_rate=rate)


def barrier_address(barriers: Any, number: jax.Array) -> jax.Array:
    """Where one of a Pallas kernel's barriers is in shared memory. Inline PTX cannot take the barrier itself."""
    return _barrier_address_primitive().bind(barriers, number)


@functools.cache
def _barrier_address_primitive() -> Any:
    from jax.experimental.mosaic import gpu as mgpu
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import llvm

    lowering: Any = importlib.import_module("jax._src.pallas.mosaic_gpu.lowering")
    primitive = core.Primitive("barrier_address")
    primitive.def_abstract_eval(lambda barriers, number: number)

    @lowering.register_lowering_rule(primitive, mgpu.LoweringSemantics.Lane)  # type: ignore[untyped-decorator]
    def _(_: Any, barriers: Any, number: Any) -> Any:
        address = llvm.ptrtoint(ir.IntegerType.get_signless(32), barriers[number.registers.item()].get_ptr())
        return mgpu.FragmentedArray.splat(address, (), is_signed=True)

    return primitive
