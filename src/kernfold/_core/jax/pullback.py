"""A gradient written by hand, which unlike `jax.custom_vjp` keeps forward mode.

JAX's own gradient of a loop over slices of w would add an array as large as all of w in every step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from kernfold._core.jax.fallback import Condition, only_if
from kernfold._core.jax.mesh import with_common_varying_axes
from kernfold._core.jax.primitive import Flat, Lowering, Staged
from kernfold._core.jax.promotion import usual_promotion


def is_zero(cotangent: Array) -> Array:
    """The cotangent of a sum is a constant, and XLA would take many seconds to fold a reduction of this over it."""
    return cotangent == jax.lax.optimization_barrier(jax.numpy.zeros((), cotangent.dtype))


def with_pullback(function: Callable[..., Any], pullback: Callable[..., Any], constants: Any, floats: Any) -> Any:
    """`function(constants, floats)`, whose gradient in `floats` is `pullback(constants, floats, out, cotangent)`.

    All of these are pytrees of arrays, and `out` holds only floats. Neither function closes over a tracer.
    """
    # Derivatives are traced after the call has returned.
    function, pullback = map(usual_promotion(), (function, pullback))
    wrapped = jax.custom_jvp(function)

    @wrapped.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        out = wrapped(*primals)
        return out, _tangent(function, pullback, (*primals, out), tangents[1])

    leaves, tree = jax.tree.flatten(floats)
    return wrapped(constants, jax.tree.unflatten(tree, with_common_varying_axes(leaves)))


def with_kernels(
    plain: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    constants: Any,
    floats: Any,
    condition: Condition = None,
) -> Any:
    """`plain(constants, floats)` and its gradient by kernels. Every other derivative is JAX's own of `plain`.

    `forward(constants, floats, saving)` gives `(out, saved)`, where `saved` may be None unless `saving`.
    `backward(constants, floats, saved, out, cotangent)` gives the cotangents of `floats`.
    `plain` takes the kernels' place in a lowering for which the `condition` fails.
    """
    plain, forward, backward = map(usual_promotion(), (plain, forward, backward))

    def plain_backward(constants: Any, floats: Any, _saved: Any, _out: Any, cotangent: Any) -> Any:
        return jax.vjp(functools.partial(plain, constants), floats)[1](cotangent)[0]

    def run(is_saving: bool, *primals: Any) -> Any:
        return only_if(condition, lambda *primals: forward(*primals, is_saving), plain, *primals)

    pullback = jax.custom_jvp(lambda *known: only_if(condition, backward, plain_backward, *known))
    pullback.defjvp(lambda primals, tangents: jax.jvp(plain_backward, primals, tangents))
    saving = jax.custom_jvp(lambda *primals: run(True, *primals))

    @saving.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        out, saved = saving(*primals)
        change = _tangent(plain, pullback, (*primals, saved, out), tangents[1])
        return (out, saved), (change, jax.tree.map(jax.custom_derivatives.zero_from_primal, saved))

    wrapped = jax.custom_jvp(lambda *primals: run(False, *primals)[0])

    @wrapped.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        out, saved = saving(*primals)
        return out, _tangent(plain, pullback, (*primals, saved, out), tangents[1])

    return wrapped(constants, floats)


def _tangent(function: Callable[..., Any], pullback: Callable[..., Any], known: Sequence[Any], change: Any) -> Any:
    """`known` starts with the function's two arguments, and ends with its result."""
    fixed, fixed_tree = jax.tree.flatten(known)
    moving, moving_tree = jax.tree.flatten(change)
    count, out_tree = len(fixed), jax.tree.structure(known[-1])

    def apply(*leaves: Array) -> Sequence[Array]:
        constants, floats, *_ = jax.tree.unflatten(fixed_tree, leaves[:count])
        change = jax.tree.unflatten(moving_tree, leaves[count:])
        return jax.tree.leaves(jax.jvp(lambda floats: function(constants, floats), (floats,), (change,))[1])

    def transposed(*leaves: Array) -> Sequence[Array]:
        cotangent = jax.tree.unflatten(out_tree, leaves[count:])
        return jax.tree.leaves(pullback(*jax.tree.unflatten(fixed_tree, leaves[:count]), cotangent))

    types = tuple(jax.typeof(leaf) for leaf in jax.tree.leaves(known[-1]))
    return jax.tree.unflatten(out_tree, _Linear(apply, transposed, count, types).bind(*fixed, *moving))


@dataclasses.dataclass(frozen=True, eq=False)
class _Linear(Staged):
    """`apply(*fixed, *tangents)`, linear in the tangents, with the transpose `transposed(*fixed, *cotangents)`."""

    apply: Flat
    transposed: Flat
    count: int  # The number of fixed operands, of which the last are the results whose tangents it gives.
    types: Sequence[ShapedArray]
    hides_varying_axes = False

    def eagerly(self, *operands: Array) -> Sequence[Array]:
        return self.apply(*operands)

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        return self.types

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        return self.apply(*operands)

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        count, out = self.count, self.bind(*operands)
        changes = list(map(ad.instantiate_zeros, tangents[count:]))
        moving = {
            at: each
            for at, each in enumerate(tangents[:count])
            if not isinstance(each, ad.Zero) and each.dtype != jax.dtypes.float0
        }
        if not moving:
            # It is its own derivative, and so keeps its transpose.
            return out, self.bind(*operands[:count], *changes)

        def joined(fixed: Sequence[Array], replaced: dict[int, Array]) -> list[Array]:
            return [replaced.get(at, each) for at, each in enumerate(fixed)]

        def function(fixed: Sequence[Array], floats: Any) -> list[Array]:
            return list(self.apply(*joined(fixed, floats[0]), *floats[1]))

        def pullback(fixed: Sequence[Array], floats: Any, _out: Any, cotangents: Sequence[Array]) -> Any:
            # ⟨u, apply(t)⟩ is ⟨transposed(u), t⟩, and only the second has a gradient that was written by hand.
            found, pull = jax.vjp(lambda some: list(self.transposed(*joined(fixed, some), *cotangents)), floats[0])
            return pull(floats[1])[0], found

        floats = {at: operands[at] for at in moving}, list(operands[count:])
        fixed = [None if at in moving else each for at, each in enumerate(operands[:count])]
        return out, _tangent(function, pullback, (fixed, floats, list(out)), (moving, changes))

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Array | None]:
        if all(isinstance(each, ad.Zero) for each in cotangents):
            return [None] * len(operands)
        found = [
            *[None] * self.count,
            *self.transposed(*operands[: self.count], *map(ad.instantiate_zeros, cotangents)),
        ]
        return [each if ad.is_undefined_primal(x) else None for each, x in zip(found, operands, strict=True)]

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
        count, results = self.count, len(self.types)

        def transposed(*leaves: Array) -> Sequence[Array]:
            found = zip(jax.vmap(self.transposed, (*axes[:count], *[0] * results))(*leaves), axes[count:], strict=True)
            return [each.sum(0) if axis is None else jax.numpy.moveaxis(each, 0, axis) for each, axis in found]

        shown: Any = jax.make_jaxpr(jax.vmap(lambda *leaves: leaves[count - results : count], tuple(axes)))(*operands)
        return _Linear(jax.vmap(self.apply, tuple(axes)), transposed, count, shown.out_avals).bind(*operands)
