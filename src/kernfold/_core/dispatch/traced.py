"""The kernels of a traced program."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend import core

from kernfold._core.jax.internals import rebind
from kernfold._core.jax.primitive import Recipe, Staged
from kernfold._core.report import KernelReport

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
        if isinstance(params.get("staged"), Staged):
            found = params["staged"].contents(platform, types, inputs)
            if isinstance(found, KernelReport):
                # A routine has no source but the program that it ends.
                reports.append(dataclasses.replace(found, source=found.source or str(jaxpr)))
            elif found is not None:
                collect(found, inputs, platform, reports)
        elif name in _CALLS or name == "scan":
            inner = params.get("jaxpr") or params["call_jaxpr"]
            known = inputs[: params.get("num_consts", 0)] if name == "scan" else inputs
            results = collect(inner, known, platform, reports) * (name != "scan")
        elif inners := list(core.jaxprs_in_params(params)):
            for inner in inners:
                collect(inner, (), platform, reports)
        elif None not in inputs and not equation.effects:
            results = _recipes_of(equation, inputs)
        recipes.update(zip(equation.outvars, results, strict=False))
    return list(map(recipe, jaxpr.outvars))


def _recipes_of(equation: core.JaxprEqn, inputs: Sequence[Recipe]) -> list[Recipe]:
    compute = functools.cache(lambda: rebind(equation, *(each() for each in inputs if each)))
    return [functools.partial(lambda at: compute()[at], at) for at in range(len(equation.outvars))]
