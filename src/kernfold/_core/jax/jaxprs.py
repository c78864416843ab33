"""Tracing and expanding jaxprs, for programs that XLA will never see."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import partial_eval

from kernfold._core.jax.primitive import Lowering, Staged


def traced(function: Callable[..., Any], types: Sequence[Any], x64: bool) -> core.ClosedJaxpr:
    """Its operands keep their types, even 64-bit ones without `x64`."""
    with jax.enable_x64(True):
        likes = [
            jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=getattr(each, "weak_type", False)) for each in types
        ]
        return jax.make_jaxpr(lambda *arrays: jax.enable_x64(x64)(function)(*arrays))(*likes)


def pruned(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Without what its results do not need, inside calls and loops too."""
    jaxpr = partial_eval.dce_jaxpr(closed.jaxpr, True, instantiate=True)[0]
    # Newer versions have one class for both.
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, closed.consts)  # type: ignore[return-value]


def name_in_jax(closed: core.ClosedJaxpr) -> str | None:
    """The name of a function that is JAX's own."""
    name, _, place = (closed.jaxpr.debug_info.func_src_info or "").partition(" at ")
    return name if place.startswith(os.path.dirname(jax.__file__) + os.sep) else None


def expanded(value: Any, platform: str, x64: bool) -> Any:
    """A program in which each staged call has become a call of what it is lowered to."""
    if type(value) in (tuple, list):
        return type(value)(expanded(each, platform, x64) for each in value)
    if not isinstance(value, core.Jaxpr):
        is_closed = type(value).__name__ == "ClosedJaxpr"
        return value.replace(jaxpr=expanded(value.jaxpr, platform, x64)) if is_closed else value

    def equation(old: core.JaxprEqn) -> core.JaxprEqn:
        if not isinstance(staged := old.params.get("staged"), Staged):
            if not old.primitive.name.startswith("pallas") and next(core.jaxprs_in_params(old.params), None):
                return old.replace(params={name: expanded(each, platform, x64) for name, each in old.params.items()})
            return old
        types, results = ([cast(ShapedArray, x.aval) for x in side] for side in (old.invars, old.outvars))
        lowering = Lowering(platform, False, False, results)
        is_wide = x64 if (wanted := staged.needs_x64(lowering, types)) is None else wanted
        inner = expanded(traced(functools.partial(staged.lowered, lowering), types, is_wide), platform, is_wide)
        return old.replace(primitive=core.primitives.closed_call_p, params={"call_jaxpr": inner})

    return value.replace(eqns=list(map(equation, value.eqns)))
