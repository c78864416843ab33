"""The kernels of a traced program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from kernfold._core.dispatch.report import KernelReport
from kernfold._core.dispatch.routines import REPORTS
from kernfold._core.jax.internals import rebind
from kernfold._core.runtime.arrays import Array

# Computes a variable if a mask needs it. None if its value is not given, or would take a kernel or a loop.
Recipe = Callable[[], Array] | None
# For each of our primitives, its report from the platform, its operands' types and recipes, and its parameters.
DESCRIBERS: dict[core.Primitive, Callable[..., KernelReport]] = {}
_CALLS = frozenset({"jit", "pjit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"})


def given(value: Array) -> Recipe:
    return lambda: value


def collect(program: Any, arguments: Sequence[Recipe], platform: str, reports: list[KernelReport]) -> list[Recipe]:
    """Add the program's kernels to `reports`, and return the recipes of its results."""
    jaxpr = getattr(program, "jaxpr", program)
    recipes = dict(zip(jaxpr.invars, arguments, strict=False))
    recipes.update(zip(jaxpr.constvars, map(given, getattr(program, "consts", ())), strict=False))

    def recipe(atom: Any) -> Recipe:
        return given(atom.val) if isinstance(atom, core.Literal) else recipes.get(atom)

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, list(map(recipe, equation.invars))
        types, results = [each.aval for each in equation.invars], list[Recipe]()
        if describe := DESCRIBERS.get(equation.primitive):
            reports.append(describe(platform, types, inputs, **params))
        elif name in _CALLS and params.get("name") in REPORTS:
            reports.append(dataclasses.replace(REPORTS[params["name"]], source=str(params["jaxpr"])))
        elif name in _CALLS or name == "scan":
            inner = params.get("jaxpr") or params["call_jaxpr"]
            known = inputs[: params.get("num_consts", 0)] if name == "scan" else inputs
            results = collect(inner, known, platform, reports) * (name != "scan")
        elif inners := list(core.jaxprs_in_params(params)):
            for inner in inners:
                collect(inner, (), platform, reports)
        elif None not in inputs and not equation.effects:
            compute = functools.cache(functools.partial(_computed, equation, tuple(inputs)))
            results = [functools.partial(_result, compute, at) for at in range(len(equation.outvars))]
        recipes.update(zip(equation.outvars, results, strict=False))
    return list(map(recipe, jaxpr.outvars))


def _computed(equation: Any, inputs: Sequence[Any]) -> Sequence[Array]:
    return rebind(equation, *(each() for each in inputs))


def _result(compute: Callable[[], Sequence[Array]], at: int) -> Array:
    return compute()[at]
