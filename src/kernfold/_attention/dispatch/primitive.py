"""Attention in JAX. Each step is staged, and its derivatives are further steps.

On a mesh, batch items, heads and queries stay where they are. Split keys are visited where they are too, unless a mesh
axis splits the queries as well: then they travel round it, as in ring attention.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.core import ShapedArray
from jax.interpreters import ad

from kernfold._attention.dispatch import dense as dispatch
from kernfold._attention.problems.dense import COLUMN, FIRST_TABLE, FP8, OUT, ROWS, Attention, Ring, Shape, Step
from kernfold._core.dispatch.dry_run import NeedsTracingError, is_dry_run
from kernfold._core.errors import UnsupportedError
from kernfold._core.ir import graph
from kernfold._core.jax import internals, sharding
from kernfold._core.jax.mesh import placed_like, with_common_varying_axes
from kernfold._core.jax.primitive import Lowering, Recipe, Staged, with_zeros
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.options import Backend, Options
from kernfold._core.report import KernelReport
from kernfold._core.runtime.devices import jax_target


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
        rows, dtype = shape.shape_dtype(ROWS)
        sink = operands[FIRST_TABLE + problem.sink.attr][..., None] if problem.sink.op == "lookup" else -jnp.inf
        return jnp.zeros(*shape.shape_dtype(OUT)), jnp.zeros(rows, dtype), jnp.full(rows, problem.factor * sink, dtype)
    if not shape.value_width:
        out, *rest = attend(problem, options, name, [*operands[:2], operands[1], *operands[FIRST_TABLE:]])
        return out[..., :0], *rest
    return AttentionStep(problem, Step("forward", len(operands)), options, name)(*operands)


@dataclasses.dataclass(frozen=True)
class AttentionStep(Staged):
    problem: Attention
    step: Step
    options: Options
    name: str | None
    partitions = True

    def __call__(self, *operands: Array, **changes: Any) -> Sequence[Array]:
        return dataclasses.replace(self, **changes).bind(*with_common_varying_axes(operands))

    def eagerly(self, *operands: Array) -> Sequence[Array]:
        if is_dry_run():
            raise NeedsTracingError
        return super().eagerly(*operands)

    def _axes(self, rank: int) -> sharding.Axes:
        batch = tuple(f"b{axis}" for axis in range(rank))

        def labels(role: int) -> sharding.Labels:
            if role < FIRST_TABLE:
                return *batch, *(("h", "i") if role == ROWS else ("j" if role in (1, 2) else "i", "h"))
            tokens = {at: "ij"[index is COLUMN] for index, at in self.problem.token_axes(role - FIRST_TABLE).items()}
            return *batch, "h", *map(tokens.get, range(max(tokens, default=-1) + 1))

        operands, results = (tuple(map(labels, roles)) for roles in (self.step.operand_roles, self.step.result_roles))
        # A problem has one ring at most.
        splittable = *batch, "h", *"ij" * (self.problem.ring is None)
        return sharding.Axes(operands, results, splittable, grouped="h", merged="j", ring="i", deciding=2)

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        shape, roles = Shape.of(*types[: self.step.own]), self.step.result_roles
        likes = [shape.shape_dtype(role) if role < 0 else (types[role].shape, types[role].dtype) for role in roles]
        return sharding.result_types(self._axes(len(shape.batch)), types, likes)

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        problem, step = self.problem, self.step
        if operands[0].dtype == FP8:
            raise UnsupportedError(
                "Attention on FP8 operands is forward only. Cast q, k and v to bfloat16 to train, "
                "or put lax.stop_gradient round the arguments."
            )
        results = self(*operands)
        if self.name is not None and step.of is None:
            results = [checkpoint_name(result, self.name) for result in results]
        moving = _differentiable(problem)
        wrt = tuple(
            at
            for at, (tangent, role) in enumerate(zip(tangents, step.operand_roles, strict=True))
            if not isinstance(tangent, ad.Zero)
            and jnp.issubdtype(operands[at].dtype, jnp.floating)
            and (role < FIRST_TABLE or role - FIRST_TABLE in moving)
        )
        arguments = [*operands, *(results if step.of is None else ()), *(tangents[at] for at in wrt)]
        found = self(*arguments, step=Step("tangent", step.own, step, wrt)) if wrt else ()
        return results, with_zeros(dict(zip(step.varying, found, strict=False)), results)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Array | None]:
        step = self.step
        if step.of is None:
            return self._transpose_forward(cotangents, list(operands))
        count = len(step.wrt if step.kind == "tangent" else step.of.varying)
        other = step._replace(kind="backward" if step.kind == "tangent" else "tangent")
        found = self(*operands[:-count], *map(ad.instantiate_zeros, cotangents), step=other)
        pairs = zip(found, operands[-count:], strict=True)
        placed = [placed_like(each, x.aval) if ad.is_undefined_primal(x) else None for each, x in pairs]
        return [*[None] * (len(operands) - count), *placed]

    def _transpose_forward(self, cotangents: Sequence[Any], operands: list[Any]) -> Sequence[Array | None]:
        if [at for at, operand in enumerate(operands) if ad.is_undefined_primal(operand)] != [2]:
            raise UnsupportedError("Attention is linear in v alone, so it has no other transpose. Use jax.vjp.")
        v, operands[2] = operands[2], ad.instantiate_zeros(ad.Zero(operands[2].aval))
        tangent = dataclasses.replace(self, step=Step("tangent", self.step.own, self.step, (2,)))
        found = tangent.transpose(cotangents[::2], *operands, *self(*operands), v)
        return [found[-1] if at == 2 else None for at in range(len(operands))]

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
        """A new first batch axis. An unmapped table has length 1 there, unless each item needs its own gradient."""
        roles = self.step.operand_roles
        size = next(operand.shape[axis] for operand, axis in zip(operands, axes, strict=True) if axis is not None)
        whole = self.step.summed_roles.union(role for role, axis in zip(roles, axes, strict=True) if axis is not None)

        def leading(operand: Array, axis: int | None, role: int) -> Array:
            if axis is not None:
                return jnp.moveaxis(operand, axis, 0)
            return jnp.broadcast_to(operand, (size if role < FIRST_TABLE or role in whole else 1, *operand.shape))

        return self(*map(leading, operands, axes, roles))

    def needs_x64(self, lowering: Lowering, types: Sequence[ShapedArray]) -> bool:
        is_reference = self.options.backend == Backend.REFERENCE
        dtypes = *(node.dtype for node in self.problem.nodes), *(str(each.dtype) for each in types)
        return is_reference or any(dtype.endswith("64") for dtype in dtypes)

    @usual_promotion()
    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        """Only here is the platform known, so this is where the backend is chosen."""
        problem, target = self.problem, jax_target(lowering.platform, lowering.exported)

        @usual_promotion()
        def local(split: sharding.Split, *shards: Array) -> Sequence[Array]:
            ring = Ring.on(split.mesh, split("i"), split("j")) if split("i") or split("j") else problem.ring
            own, shape = localized(dataclasses.replace(problem, ring=ring)), Shape.of(*shards[: self.step.own])
            choice = dispatch.choose(own, shape, self.step, self.options, target)
            if not shape.items:
                return [jnp.zeros(x.shape, x.dtype) for x in self.result_types(*map(jax.typeof, shards))]
            try:
                return dispatch.run(choice, shards)
            except ValueError as error:
                if "Custom VJP" not in str(error) or "{V:" not in str(error):
                    raise
                raise UnsupportedError(
                    "score applies a custom_vjp function to values that vary between devices. Pass check_vma=False to "
                    "shard_map, or write the derivative with custom_jvp."
                ) from error

        return sharding.on_each_shard(local, self._axes(operands[0].ndim - 3), lowering, operands)

    def contents(self, platform: str, types: Sequence[ShapedArray], recipes: Sequence[Recipe]) -> KernelReport:
        own = self.step.own
        chosen = dispatch.choose(self.problem, Shape.of(*types[:own]), self.step, self.options, jax_target(platform))
        return dispatch.describe(chosen, recipes[FIRST_TABLE:own])


def _differentiable(problem: Attention) -> set[int]:
    """The tables that the logits or the sinks read."""
    nodes = graph.walk([problem.logit, problem.sink])
    whole = (at for node in nodes if node.op == "opaque" for at in node.attr.tables)
    return {node.attr for node in nodes if node.op == "lookup"}.union(whole)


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
