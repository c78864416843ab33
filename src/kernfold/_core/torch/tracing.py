"""A call on tensors as two jaxprs, for its forward and its backward pass. JAX traces it on shapes alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from kernfold._core.errors import UnsupportedError
from kernfold._core.jax import checks, internals, jaxprs
from kernfold._core.jax.opaque import is_float
from kernfold._core.lengths import Length, value_of
from kernfold._core.torch import structure
from kernfold._core.torch.context import jax_dtype
from kernfold._core.torch.flat import Atom, Flat, flattened, variables
from kernfold._core.torch.functions import Recorded
from kernfold._core.torch.signatures import Number, Signature
from kernfold._core.torch.structure import Structure

# A scalar that the host knows, by the name of its variable. And a cotangent, which becomes an operand of its own.
_LENGTH, _COTANGENT = core.Primitive("length"), core.Primitive("cotangent")
_LENGTH.def_abstract_eval(lambda dim, dtype: ShapedArray((), dtype, weak_type=True))
_COTANGENT.def_abstract_eval(lambda like, result: like)
internals.register_dimension(Length, value_of)
_VIEWS = frozenset({"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice"})
_ARITHMETIC = frozenset({"convert_element_type", "add", "sub", "mul", "neg"})


def on_host(variable: object, kind: type = int) -> Array:
    return _LENGTH.bind(dim=str(variable), dtype=jnp.result_type(kind))


class Trace:
    """`forward` gives `count` results from the operands, and then further arrays.

    `backward` takes the `saved` ones among the operands and all those, and then the cotangents of the results `pulled`.
    It gives a gradient for each operand that needs one. `expands` says whether staged calls are lowered in them.
    """

    def __init__(self, signature: Signature, sizes: Mapping[str, Length | int], platform: str, expands: bool) -> None:
        self.signature, operands = signature, signature.operands
        self._moving = [at for at, each in enumerate(operands) if each.needs_gradient]
        functions = (Recorded.tree_unflatten(x[1], ()) for _, x in signature.arguments if x[:1] == (Recorded,))
        self.x64 = any(each.dtype == torch.float64 for each in operands) or any(each.needs_x64 for each in functions)
        shapes = (tuple(sizes[n] if isinstance(n, str) else n for n in each.shape) for each in operands)
        likes = [ShapedArray(shape, jax_dtype(each.dtype)) for shape, each in zip(shapes, operands, strict=True)]
        self.refusal: UnsupportedError | None = None
        try:
            whole = jaxprs.traced(self._with_gradient if self._moving else self._call, likes, self.x64)
        except UnsupportedError as error:
            if not self._moving:
                raise
            # In PyTorch an operand often needs a gradient that nobody will ask for, so the error waits for that.
            self.refusal, whole = error, jaxprs.traced(self._call, likes, self.x64)

        def finished(part: core.ClosedJaxpr) -> Flat:
            # A staged call may have computed, in a loop, a gradient that no operand needs.
            return flattened(jaxprs.pruned(jaxprs.expanded(part, platform, self.x64)) if expands else part, platform)

        self._cut(flattened(jaxprs.pruned(whole), platform), finished)

    def _call(self, *arrays: Array) -> list[Array]:
        self.numbers, self.operands, leaves, results = list[str](), arrays, iter(arrays), list[Array]()
        given = {name: structure.unflattened(self._with_numbers(x), leaves) for name, x in self.signature.arguments}
        with checks.collected() as self.checks:
            found = self.signature.traits.function(**given)
        self.result, self.count = structure.flattened("A result", found, results, Array | np.ndarray), len(results)
        return results

    def _with_numbers(self, part: Structure) -> Structure:
        if part[:1] == (Number,):
            self.numbers.append(f"x{len(self.numbers)}")
            return Array, on_host(self.numbers[-1], part[1][0])
        return (*part[:2], tuple(map(self._with_numbers, part[2]))) if len(part) == 3 else part

    def _with_gradient(self, *arrays: Array) -> list[Array]:
        def function(*moving: Array) -> tuple[dict[int, Array], list[Array]]:
            replaced = dict(zip(self._moving, moving, strict=True))
            results = self._call(*(replaced.get(at, each) for at, each in enumerate(arrays)))
            return {at: each for at, each in enumerate(results) if is_float(each)}, results

        floats, pull, results = jax.vjp(function, *(arrays[at] for at in self._moving), has_aux=True)
        likes = {at: jax.typeof(each).strip_weak_type() for at, each in floats.items()}
        return [*results, *pull({at: _COTANGENT.bind(like=like, result=at) for at, like in likes.items()})]

    def _cut(self, whole: Flat, finished: Callable[[core.ClosedJaxpr], Flat]) -> None:
        """The forward pass computes only what the results need. The backward pass takes from it what it can."""
        operands, results, gradients = whole.invars, whole.outvars[: self.count], whole.outvars[self.count :]
        known = _worth_saving(operands, _part(whole, operands, results).eqns, variables(results))
        marks = {each.params["result"]: each.outvars[0] for each in whole.eqns if each.primitive is _COTANGENT}
        backward = finished(_part(whole, [*known, *marks.values()], gradients))
        # A second derivative is refused only if it can reach the operands that move, so those are always saved.
        read = {*variables([*backward.outvars, *(x for each in backward.eqns for x in each.invars)])}
        kept = [at for at, each in enumerate(backward.invars[: len(known)]) if each in read or at in self._moving]
        further = [known[at] for at in kept if at >= len(operands) and known[at] not in variables(results)]
        places = {id(each): at for at, each in reversed(list(enumerate([*operands, *results, *further])))}
        self.saved, self.pulled = [places[id(known[at])] for at in kept], list(marks)
        given = [*(backward.invars[at] for at in kept), *backward.invars[len(known) :]]
        forward = finished(_part(whole, operands, [*results, *further]))
        self.forward = _part(forward, forward.invars, forward.outvars)
        self.backward = _part(backward, given, backward.outvars)


def _worth_saving(
    operands: Sequence[core.Var], equations: Sequence[core.JaxprEqn], results: Sequence[core.Var]
) -> list[core.Var]:
    """All but views, arithmetic that is larger than its sources, and what depends on no operand, such as a length."""
    known, sources = list(operands), {each: {each} for each in operands}
    for equation in equations:
        if read := set[core.Var]().union(*(sources.get(each, ()) for each in variables(equation.invars))):
            name, made = equation.primitive.name, equation.outvars[0]
            is_cheap = name in _VIEWS or (name in _ARITHMETIC and _bytes(made) > sum(map(_bytes, read)))
            if is_cheap and made not in results:
                sources[made] = read
            else:
                known += equation.outvars
                sources |= {each: {each} for each in equation.outvars}
    return known


def _bytes(variable: Any) -> int:
    return math.prod(map(value_of, variable.aval.shape)) * variable.aval.dtype.itemsize


def _part(whole: Flat, operands: Sequence[core.Var], results: Sequence[Atom]) -> core.ClosedJaxpr:
    """The program that computes some of a program's variables from others."""
    given, equations = set(operands), []
    wanted = set(variables(results)) - given
    for equation in reversed(whole.eqns):
        if not wanted.isdisjoint(equation.outvars):
            equations.append(equation)
            wanted.update(set(variables(equation.invars)) - given)
    constants = {name: array for name, array in whole.constants.items() if name in wanted}
    info = core.DebugInfo("kernfold", "a call on tensors", None, None)
    jaxpr = core.Jaxpr(list(constants), operands, results, equations[::-1], debug_info=info)
    return core.ClosedJaxpr(jaxpr, list(constants.values()))
