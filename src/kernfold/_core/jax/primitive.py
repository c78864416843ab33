"""kernfold's one JAX primitive. Its parameter is a `Staged` call, which gives the rules.

A call is staged when something about it is known only once JAX lowers it: the platform, whether the program is being
exported, and whether XLA will divide it between devices.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from kernfold._core.jax import internals
from kernfold._core.report import KernelReport

# A function of arrays that gives a list of arrays.
Flat = Callable[..., Sequence[Array]]
# Computes an operand for `explain`. None if its value is not given, or would take a kernel or a loop.
Recipe = Callable[[], Array] | None

# JAX hands the devices only to a primitive that asks for them, and refuses to lower that one for an abstract mesh. So
# the same rules go by two names.
_PRIMITIVES = core.Primitive("kernfold"), core.Primitive("kernfold_partitioned")


class Lowering(NamedTuple):
    platform: str  # It is "unknown" in a program for several.
    exported: bool
    is_partitioned: bool
    results: Sequence[ShapedArray]


class Staged(abc.ABC):
    """It must be hashable, since JAX's caches have it in their keys."""

    # Inside shard_map, whether `lowered` sees arrays that do not say along which mesh axes they vary.
    hides_varying_axes = True

    @property
    def partitions(self) -> bool:
        """Whether `lowered` may divide the call between devices."""
        return False

    def bind(self, *operands: Array) -> Sequence[Array]:
        return _PRIMITIVES[self.partitions].bind(*operands, staged=self)

    def eagerly(self, *operands: Array) -> Sequence[Array]:
        with jax.disable_jit(False):
            return _jitted(self)(*operands)

    @abc.abstractmethod
    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]: ...

    @abc.abstractmethod
    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        """The results, computed by what XLA knows."""

    def needs_x64(self, lowering: Lowering, types: Sequence[ShapedArray]) -> bool | None:
        """Whether `lowered` has 64-bit types, whatever the program around it has. None leaves that as it is."""
        return None

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        raise NotImplementedError(f"{type(self).__name__} has no derivative.")

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Array | None]:
        raise NotImplementedError(f"{type(self).__name__} has no transpose.")

    def vmap(self, operands: Sequence[Array], axes: Sequence[int | None]) -> Sequence[Array]:
        """The results, mapped along their first axis."""
        raise NotImplementedError(f"{type(self).__name__} cannot be mapped.")

    def contents(self, platform: str, types: Sequence[ShapedArray], recipes: Sequence[Recipe]) -> KernelReport | Any:
        """For `explain`: the report of this call, or a jaxpr in which to look for others, or None."""
        return None


class Identity(Staged):
    """It marks one array, and the tangent and the cotangent of that array."""

    hides_varying_axes = False

    def result_types(self, *types: ShapedArray) -> Sequence[ShapedArray]:
        return types

    def eagerly(self, *operands: Array) -> Sequence[Array]:
        return operands

    def lowered(self, lowering: Lowering, *operands: Array) -> Sequence[Array]:
        return operands

    def jvp(self, operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[Sequence[Array], Sequence[Any]]:
        return self.bind(*operands), self.transpose(tangents)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> Sequence[Any]:
        return cotangents if isinstance(cotangents[0], ad.Zero) else self.bind(*cotangents)

    def vmap(self, operands: Sequence[Array], axes: Sequence[Any]) -> Sequence[Array]:
        return self.bind(jax.numpy.moveaxis(operands[0], axes[0], 0))


def with_zeros(tangents: Mapping[int, Array], results: Sequence[Array]) -> list[Any]:
    """A tangent for each result, of which only some are given."""
    return [tangents.get(at, ad.Zero(jax.typeof(each).to_tangent_aval())) for at, each in enumerate(results)]


@functools.lru_cache(maxsize=512)
def _jitted(staged: Staged) -> Flat:
    def kernfold(*operands: Array) -> Sequence[Array]:
        return staged.bind(*operands)

    return jax.jit(kernfold)


def _lower(ctx: Any, *values: Any, staged: Staged) -> Any:
    """One rule for all platforms. With one for each, JAX 0.11 can leave a GPU's cumsum in the CPU's branch."""
    module = ctx.module_context
    platform, *others = ctx.platforms or module.platforms
    exported = module.lowering_parameters.for_export
    is_partitioned = internals.is_partitioned(ctx) and not exported
    lowering = Lowering("unknown" if others else platform, exported, is_partitioned, ctx.avals_out)
    function, x64 = functools.partial(staged.lowered, lowering), staged.needs_x64(lowering, ctx.avals_in)
    with contextlib.nullcontext() if x64 is None else jax.enable_x64(x64):
        if staged.hides_varying_axes:
            return internals.lower_without_varying_axes(function, ctx, values)
        return mlir.lower_fun(function)(ctx, *values)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, staged: Staged) -> Any:
    results = staged.vmap(operands, axes)
    return results, [0] * len(results)


for _primitive in _PRIMITIVES:
    _primitive.multiple_results = True
    _primitive.def_impl(lambda *operands, staged: staged.eagerly(*operands))
    _primitive.def_abstract_eval(lambda *types, staged: staged.result_types(*types))
    ad.primitive_jvps[_primitive] = lambda operands, tangents, *, staged: staged.jvp(operands, tangents)
    ad.primitive_transposes[_primitive] = lambda cotangents, *operands, staged: staged.transpose(cotangents, *operands)
    batching.primitive_batchers[_primitive] = _batch
    mlir.register_lowering(_primitive, _lower)
internals.lowers_with_devices(_PRIMITIVES[True])
