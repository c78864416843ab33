"""JAX: every step of attention is one primitive, with rules for derivatives, batching, sharding and lowering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from kernfold._attention.backends.decoding import cleared, without_padding
from kernfold._attention.dispatch import dense as dispatch
from kernfold._attention.dispatch import sharding
from kernfold._attention.problems.dense import FIRST_TABLE, OUT, ROWS, Attention, Shape, Step
from kernfold._core.dispatch.dry_run import NeedsTracingError, is_dry_run
from kernfold._core.dispatch.report import KernelReport
from kernfold._core.dispatch.traced import DESCRIBERS, Recipe
from kernfold._core.errors import UnsupportedError
from kernfold._core.ir import graph
from kernfold._core.jax import internals
from kernfold._core.jax.mesh import placed_like, with_common_varying_axes
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.options import Options
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.devices import jax_target

primitive = core.Primitive("kernfold_attention")
primitive.multiple_results = True


def attend(problem: Attention, options: Options, name: str | None, operands: Sequence[Array]) -> Sequence[Array]:
    """out, shift and log_sum. `name` tags them for a policy of `remat`."""
    shape = Shape.of(*operands)
    for at, table in enumerate(shape.tables):
        if shape.matrix(at)[1] >= 2**31:
            raise UnsupportedError(
                f"An array of the bias, score or mask has shape {table}, but one head reads fewer than 2**31 "
                "entries of an array. Compute it from the indices in score or mask."
            )
    if shape.items * shape.rows * shape.heads * shape.columns == 0:
        rows, dtype = shape.blank(ROWS)
        sink = operands[FIRST_TABLE + problem.sink.attr][..., None] if problem.sink.op == "lookup" else -jnp.inf
        return jnp.zeros(*shape.blank(OUT)), jnp.zeros(rows, dtype), jnp.full(rows, problem.factor * sink, dtype)
    if not shape.value_width:
        out, *rest = attend(problem, options, name, [*operands[:2], operands[1], *operands[FIRST_TABLE:]])
        return out[..., :0], *rest
    return _bind(operands, problem=problem, step=Step("forward", len(operands)), options=options, name=name)


def _bind(operands: Sequence[Array], **params: Any) -> Sequence[Array]:
    return primitive.bind(*with_common_varying_axes(operands), **params | {"split": None})


@functools.lru_cache(maxsize=256)
def _jitted(**params: Any) -> Callable[..., Sequence[Array]]:
    def kernfold_attention(*operands: Array) -> Sequence[Array]:
        return primitive.bind(*operands, **params)

    return jax.jit(kernfold_attention)


@primitive.def_impl
def _eagerly(*operands: Array, **params: Any) -> Sequence[Array]:
    if is_dry_run():
        raise NeedsTracingError
    with jax.disable_jit(False):
        return _jitted(**params)(*operands)


@primitive.def_abstract_eval
def _result_types(*types: Any, problem: Attention, step: Step, **_: Any) -> list[Any]:
    shape, split = Shape.of(*types[: step.own]), sharding.from_types(problem, types)
    blanks = [shape.blank(role) if role < 0 else (types[role].shape, types[role].dtype) for role in step.result_roles]
    return [
        jax.core.ShapedArray(
            size, jnp.dtype(dtype), sharding=split.sharding(role, size), manual_axis_type=types[0].manual_axis_type
        )
        for role, (size, dtype) in zip(step.result_roles, blanks, strict=True)
    ]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, step: Step, **params: Any) -> Any:
    if (at := params["problem"].key_lengths) is not None:
        params["problem"], operands = without_padding(params["problem"], operands)
        moves = (
            each if isinstance(each, ad.Zero) else cleared(each, operands[FIRST_TABLE + at]) for each in tangents[1:3]
        )
        tangents = [tangents[0], *moves, *tangents[FIRST_TABLE:]]
    results = _bind(operands, step=step, **params)
    if params["name"] is not None and step.of is None:
        results = [checkpoint_name(result, params["name"]) for result in results]
    moving = _differentiable(params["problem"])
    wrt = tuple(
        at
        for at, (tangent, role) in enumerate(zip(tangents, step.operand_roles, strict=True))
        if not isinstance(tangent, ad.Zero)
        and jnp.issubdtype(operands[at].dtype, jnp.floating)
        and (role < FIRST_TABLE or role - FIRST_TABLE in moving)
    )
    changes = {}
    if wrt:
        arguments = [*operands, *(results if step.of is None else ()), *(tangents[at] for at in wrt)]
        found = _bind(arguments, step=Step("tangent", step.own, step, wrt), **params)
        changes = dict(zip(step.varying, found, strict=True))
    return results, [
        changes[at] if at in changes else ad.Zero(jax.typeof(result).to_tangent_aval())
        for at, result in enumerate(results)
    ]


def _differentiable(problem: Attention) -> set[int]:
    """The tables that the logits or the sinks read."""
    nodes = graph.walk([problem.logit, problem.sink])
    whole = (at for node in nodes if node.op == "opaque" for at in node.attr.tables)
    return {node.attr for node in nodes if node.op == "lookup"}.union(whole)


def _transpose(cotangents: Sequence[Any], *operands: Any, step: Step, **params: Any) -> list[Any]:
    if step.of is None:
        return _transpose_forward(cotangents, list(operands), step=step, **params)
    count = len(step.wrt if step.kind == "tangent" else step.of.varying)
    other = step._replace(kind="backward" if step.kind == "tangent" else "tangent")
    found = _bind([*operands[:-count], *map(ad.instantiate_zeros, cotangents)], step=other, **params)
    return [None] * (len(operands) - count) + [
        placed_like(cotangent, operand.aval) if ad.is_undefined_primal(operand) else None
        for cotangent, operand in zip(found, operands[-count:], strict=True)
    ]


def _transpose_forward(cotangents: Sequence[Any], operands: list[Any], *, step: Step, **params: Any) -> list[Any]:
    if [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)] != [2]:
        raise UnsupportedError("Attention is linear in v alone, so it has no other transpose. Use jax.vjp.")
    v, operands[2] = operands[2], ad.instantiate_zeros(ad.Zero(operands[2].aval))
    if params["problem"].key_lengths is not None:
        params["problem"], operands = without_padding(params["problem"], operands)
    arguments = [*operands, *_bind(operands, step=step, **params), v]
    found = _transpose(cotangents[::2], *arguments, step=Step("tangent", step.own, step, (2,)), **params)
    return [found[-1] if at == 2 else None for at in range(len(operands))]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, step: Step, **params: Any) -> Any:
    """A new first batch axis. An unmapped table has length 1 there, unless each item needs its own gradient."""
    roles = step.operand_roles
    size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
    whole = step.summed_roles.union(role for role, axis in zip(roles, axes, strict=True) if axis is not None)

    def leading(operand: Array, axis: int | None, role: int) -> Array:
        if axis is not None:
            return jnp.moveaxis(operand, axis, 0)
        return jnp.broadcast_to(operand, (size if role < FIRST_TABLE or role in whole else 1, *operand.shape))

    results = _bind(list(map(leading, operands, axes, roles)), step=step, **params)
    return results, [0] * len(results)


def localized(problem: Attention) -> Attention:
    """With `score` and `mask` retyped for where they run: one device's part of a shard_map, or Auto axes."""

    def rule(node: graph.Node) -> graph.Node:
        if node.op != "opaque":
            return node
        whole = node.attr._replace(jaxpr=internals.localized(node.attr.jaxpr))
        return graph.make("opaque", node.args, whole, 1, node.dtype, node.axes)

    if not jax.sharding.get_abstract_mesh().empty and any(node.op == "opaque" for node in problem.nodes):
        return problem.with_roots(graph.rewrite(problem.roots, rule))
    return problem


@usual_promotion()
def _lower(platform: str, ctx: Any, *values: Any, split: sharding.Split | None, **params: Any) -> Any:
    """Only here is the platform known, so this is where the backend is chosen."""
    problem, step, options = params["problem"], params["step"], params["options"]
    target = jax_target(platform, ctx.module_context.lowering_parameters.for_export)

    def local(problem: Attention, operands: Sequence[Array]) -> Sequence[Array]:
        choice = dispatch.choose(localized(problem), Shape.of(*operands[: step.own]), step, options, target)
        if not choice.job.shape.items:
            return [jnp.zeros(each.shape, each.dtype) for each in ctx.avals_out]
        try:
            return dispatch.run(choice, operands)
        except ValueError as error:
            if "Custom VJP" not in str(error) or "{V:" not in str(error):
                raise
            raise UnsupportedError(
                "score applies a custom_vjp function to values that vary between devices. Pass check_vma=False to "
                "shard_map, or write the derivative with custom_jvp."
            ) from error

    def bind_split(split: sharding.Split, operands: Sequence[Array]) -> Sequence[Array]:
        return primitive.bind(*operands, **params, split=split)

    def compute(*operands: Array) -> Sequence[Array]:
        if split is not None:
            return sharding.on_one_device(local, split, step, operands)
        explicit = sharding.from_types(problem, ctx.avals_in)
        if problem.key_lengths is not None and (explicit.mesh.explicit_axes or internals.is_partitioned(ctx)):
            plain, arrays = without_padding(problem, operands)
            return primitive.bind(*arrays, **params | {"problem": plain}, split=None)
        if explicit.mesh.explicit_axes:
            return sharding.on_explicit_mesh(bind_split, explicit, step, operands, ctx.avals_out)
        if internals.is_partitioned(ctx) and not target.exported:
            return sharding.on_auto_mesh(bind_split, problem, step, operands, ctx.avals_out)
        return local(problem, operands)

    types = (*problem.nodes, *ctx.avals_in)
    with jax.enable_x64(options.backend == "reference" or any(str(each.dtype).endswith("64") for each in types)):
        return internals.lower_without_varying_axes(compute, ctx, values)


def _describe(
    platform: str,
    types: Sequence[Any],
    recipes: Sequence[Recipe],
    *,
    problem: Attention,
    step: Step,
    options: Options,
    **_: Any,
) -> KernelReport:
    chosen = dispatch.choose(problem, Shape.of(*types[: step.own]), step, options, jax_target(platform))
    return dispatch.describe(chosen, recipes[FIRST_TABLE : step.own])


DESCRIBERS[primitive] = _describe
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.primitive_batchers[primitive] = _batch
internals.lowers_with_devices(primitive)
mlir.register_lowering(primitive, functools.partial(_lower, "unknown"))
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(primitive, functools.partial(_lower, _platform), platform=_platform)
