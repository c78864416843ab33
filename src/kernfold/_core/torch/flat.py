"""A jaxpr as one list of equations: its calls are inlined, and its dead code is gone."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

Atom = Var | Literal

# The parameter that holds each call's function. Derivatives have been taken already, so their rules are of no use.
_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "eval_jaxpr": "call_jaxpr",
}
_IDENTITIES = {"copy", "device_put", "name", "optimization_barrier", "pvary", "stage", "stop_gradient"}


class Flat(NamedTuple):
    constants: dict[Var, Any]
    invars: list[Var]
    eqns: list[JaxprEqn]
    outvars: list[Atom]


def flattened(closed: ClosedJaxpr, platform: str) -> Flat:
    """Loops and branches stay equations, except a branch on the platform."""
    constants: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []
    # The 16-bit floats from which some of 32 bits were made. Rounding those again changes nothing.
    halves: dict[Var, Any] = {}

    def inline(function: ClosedJaxpr | Jaxpr, operands: Sequence[Atom]) -> list[Atom]:
        jaxpr: Any = getattr(function, "jaxpr", function)
        # A function may be inlined twice, so it gets new variables.
        renamed: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
        for old, constant in zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True):
            renamed[old] = new = Var(old.aval)
            constants[new] = constant

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [each if isinstance(each, Literal) else renamed[each] for each in atoms]

        for eqn in jaxpr.eqns:
            name, results = eqn.primitive.name, read(eqn.invars)
            if name in _CALLS:
                results = inline(eqn.params[_CALLS[name]], results)
            elif name == "cond" and (platforms := eqn.params.get("branches_platforms")):
                chosen = next(at for at, each in enumerate(platforms) if each is None or platform in each)
                results = inline(eqn.params["branches"][chosen], results[1:])
            elif name == "pad" and not any(str(n) != "0" for each in eqn.params["padding_config"] for n in each):
                results = results[:1]
            elif (half := _half(eqn, results, halves)) is not None:
                results = [half]
            elif name not in _IDENTITIES:
                eqns.append(eqn.replace(invars=results, outvars=[Var(each.aval) for each in eqn.outvars]))
                if _conversion(eqn) in (("bfloat16", "float32"), ("float16", "float32")):
                    halves[eqns[-1].outvars[0]] = results[0]
                results = list(eqns[-1].outvars)
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    invars = [Var(each) for each in closed.in_avals]
    outvars = inline(closed, invars)
    needed, kept = set(variables(outvars)), []
    for eqn in reversed(eqns):
        if not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return Flat({var: array for var, array in constants.items() if var in needed}, invars, kept[::-1], outvars)


def _conversion(eqn: Any) -> tuple[str, ...]:
    is_one = eqn.primitive.name == "convert_element_type"
    return tuple(str(each.aval.dtype) for each in (*eqn.invars, *eqn.outvars)) if is_one else ()


def _half(eqn: JaxprEqn, operands: Sequence[Atom], halves: Mapping[Var, Any]) -> Atom | None:
    """The 16-bit float that the equation gives back, if it only undoes a widening."""
    half = halves.get(operands[0]) if _conversion(eqn) and isinstance(operands[0], Var) else None
    return half if half is not None and str(half.aval.dtype) == _conversion(eqn)[1] else None


def merged(flat: Flat) -> Flat:
    """Compute a repeated operation once. Across two passes, that would keep what checkpointing means to free."""
    earlier: dict[Any, list[JaxprEqn]] = collections.defaultdict(list)
    same: dict[Var, Var] = {}
    eqns = []

    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [each if isinstance(each, Literal) else same.get(each, each) for each in atoms]

    for eqn in flat.eqns:
        eqn = eqn.replace(invars=read(eqn.invars)) if not same.keys().isdisjoint(variables(eqn.invars)) else eqn
        if not eqn.primitive.multiple_results and not eqn.primitive.name.startswith("empty"):
            operands = ((np.asarray(x.val).tobytes(), x.aval) if isinstance(x, Literal) else x for x in eqn.invars)
            alike = earlier[eqn.primitive, *operands]
            # Parameters may hold lengths, whose comparison would add a guard.
            if twin := next((each for each in alike if repr(each.params) == repr(eqn.params)), None):
                same[eqn.outvars[0]] = twin.outvars[0]
                continue
            alike.append(eqn)
        eqns.append(eqn)
    return flat._replace(eqns=eqns, outvars=read(flat.outvars))


def accumulated(flat: Flat) -> Flat:
    """A matrix product that is only added to an operand, such as a loop's sum, gets that as a third operand."""
    uses = collections.Counter(variables([*(atom for eqn in flat.eqns for atom in eqn.invars), *flat.outvars]))
    products = {eqn.outvars[0]: eqn for eqn in flat.eqns if eqn.primitive.name == "dot_general"}
    eqns = {eqn.outvars[0]: eqn for eqn in flat.eqns}
    for eqn in (each for each in flat.eqns if each.primitive.name in ("add", "add_any")):
        for total, term in itertools.permutations(variables(eqn.invars), 2):
            is_alike = _type(total) == _type(term) and _type(total)[0] in ("float32", "bfloat16")
            if term in products and uses[term] == 1 and total in flat.invars and is_alike:
                product = eqns.pop(term)
                eqns[eqn.outvars[0]] = product.replace(invars=[*product.invars, total], outvars=eqn.outvars)
    return flat._replace(eqns=list(eqns.values()))


def _type(var: Any) -> tuple[str, ...]:
    """As text, since comparing lengths would add a guard."""
    return tuple(map(str, (var.aval.dtype, *var.aval.shape)))


def variables(atoms: Sequence[Atom]) -> list[Var]:
    return [each for each in atoms if not isinstance(each, Literal)]
