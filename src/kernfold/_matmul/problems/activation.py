"""The gated activation of an expert layer: a user's function of (gate, up), as a jaxpr and, if it can be, as nodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from kernfold._core.errors import ValidationError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply
from kernfold._core.jax import internals
from kernfold._core.jax.jaxprs import name_in_jax
from kernfold._core.jax.lax_to_graph import InexpressibleError, is_elementwise, node_dtype, translate
from kernfold._core.jax.opaque import opaque_if_mapped
from kernfold._core.jax.promotion import usual_promotion

NAMED: dict[str, Callable[[Array, Array], Array]] = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: jax.nn.gelu(gate, approximate=False) * up,
}
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def leaf(name: str) -> Node:
    return graph.make("code", (), name, 1, "float32")


GATE, UP, COTANGENT = map(leaf, ("gate", "up", "cotangent"))


def captured_leaves(count: int) -> list[Node]:
    return [leaf(f"captured[{at}]") for at in range(count)]


@dataclasses.dataclass(frozen=True)
class Activation:
    """It acts on one row. The jaxpr takes gate and up as (1, F), and its constants are the `captured` arrays."""

    text: str
    # What the text does not show.
    hidden: Hashable = dataclasses.field(repr=False)
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    @property
    def width(self) -> int:
        return self.jaxpr.invars[0].aval.shape[1]

    def of_row(self, gate: Array, up: Array, *captured: Array) -> Array:
        arrays = [each.astype(like.aval.dtype) for each, like in zip(captured, self.jaxpr.constvars, strict=True)]
        return jax.core.eval_jaxpr(self.jaxpr, arrays, gate, up)[0].astype(gate.dtype)

    def __call__(self, both: Array, captured: Sequence[Array]) -> Array:
        """`both` is (rows, 2F), in the dtype for which the function was traced."""

        def of_rows(both: Array, captured: Sequence[Array]) -> Array:
            return jax.vmap(lambda row: self.of_row(*jnp.split(row[None], 2, 1), *captured)[0])(both)

        return opaque_if_mapped(of_rows, both, captured)

    @functools.cached_property
    def formula(self) -> Node | None:
        """None unless it acts on each column alone, with floats that it captures for each column or for all."""
        nodes = self._nodes(self.of_row, GATE, UP)
        return nodes and nodes[0]

    @functools.cached_property
    def with_slopes(self) -> Sequence[Node] | None:
        """The result, and the cotangents of gate and up. JAX differentiates, so a function's own rule counts."""

        def pulled(cotangent: Array, gate: Array, up: Array, *captured: Array) -> Sequence[Array]:
            out, pull = jax.vjp(lambda *pair: self.of_row(*pair, *captured), gate, up)
            return out, *pull(cotangent)

        return self._nodes(pulled, COTANGENT, GATE, UP) if self.formula else None

    def _nodes(self, function: Callable[..., Any], *leaves: Node) -> Any:
        row, captured = self.jaxpr.invars[0].aval, [each.aval for each in self.jaxpr.constvars]
        if not all(jnp.issubdtype(each.dtype, jnp.floating) and _is_row(each.shape, row.shape) for each in captured):
            return None
        traced = internals.jaxpr_without_varying_axes(function, [*[row] * len(leaves), *captured])
        try:
            return _translated(traced, [*leaves, *captured_leaves(len(captured))], row.shape)
        except InexpressibleError:
            return None


def _is_row(shape: tuple[int, ...], row: tuple[int, ...]) -> bool:
    return set(shape[:-1]) <= {1} and set(shape[-1:]) <= set(row)


def _translated(closed: core.ClosedJaxpr, arguments: Sequence[Node], row: tuple[int, ...]) -> list[Node]:
    """Each array is one node, since it has an entry for each column or one for all."""
    values = dict(zip(closed.jaxpr.invars, arguments, strict=True))

    def value(atom: Any) -> Node:
        if not isinstance(atom, core.Literal):
            return values[atom]
        if np.ndim(atom.val):
            raise InexpressibleError("it holds an array")
        number = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
        return graph.const(number.item(), node_dtype(number.dtype))

    if closed.consts:
        raise InexpressibleError("it holds an array")
    for equation in closed.jaxpr.eqns:
        name, args = equation.primitive.name, list(map(value, equation.invars))
        like: Any = equation.outvars[0].aval if equation.outvars else None
        if name in _CALLS:
            results = _translated(equation.params[_CALLS[name]], args, row)
        elif name in ("broadcast_in_dim", "reshape", "squeeze") and _is_row(like.shape, row):
            results = args
        elif name == "logistic" and like.dtype == "float32":  # No slope is taken of it, so the short form is safe.
            results = [1 / (1 + apply("exp", -args[0]))]
        elif name == "add_any" or is_elementwise(name):
            scalar, given = jax.ShapeDtypeStruct((), like.dtype), list(map(np.array, args))
            results = [translate(name.removesuffix("_any"), equation.params, scalar, given).item()]
        else:
            raise InexpressibleError(f"it applies {name}")
        if any(each.dtype.endswith("64") for each in results):
            raise InexpressibleError("it computes in 64 bits")
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(value, closed.jaxpr.outvars))


def read(given: object, width: int, dtype: str) -> tuple[Activation, list[Array]]:
    """The activation for rows of this width and dtype, and the arrays that it closes over."""
    if isinstance(given, str) and (name := given.strip().lower()) in NAMED:
        return _named(name, width, dtype), []
    if not callable(given):
        raise ValidationError(f'activation is {given!r}. Expected "swiglu", "geglu" or a function of (gate, up).')
    return _traced(given, width, dtype)


@functools.lru_cache(maxsize=64)
def _named(name: str, width: int, dtype: str) -> Activation:
    return _traced(NAMED[name], width, dtype)[0]


@usual_promotion()
@jax.default_matmul_precision("highest")
def _traced(function: Callable[..., Any], width: int, dtype: str) -> tuple[Activation, list[Array]]:
    def checked(gate: Array, up: Array) -> Array:
        result = function(gate, up)
        if not isinstance(result, Array) or result.shape != gate.shape:
            found = f"the shape {result.shape}" if isinstance(result, Array) else f"a {type(result).__name__}"
            raise ValidationError(
                f"activation(gate, up) returned {found} for rows of shape {gate.shape}. "
                "Expected one array of their shape."
            )
        return result

    try:
        with jax.enable_x64(dtype == "float64" or jax.enable_x64.value):
            closed = internals.jaxpr_without_varying_axes(checked, [jax.ShapeDtypeStruct((1, width), dtype)] * 2)
    except ValidationError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise ValidationError(
            f"activation(gate, up) could not be traced: {str(error).splitlines()[0].rstrip('.')}. Its arguments are "
            f"traced arrays of shape (1, {width}), so use JAX's functions, and jnp.where in place of if."
        ) from error
    jaxpr = internals.without_consts(closed)
    hidden = tuple(_unprinted(function, jaxpr))
    return Activation(str(jaxpr), hidden, jaxpr), [jnp.asarray(each) for each in closed.consts]


def _unprinted(function: Callable[..., Any], jaxpr: Any) -> Iterator[Hashable]:
    """Two functions with one text may still differ in an array within them, a callback or a rule for derivatives."""
    for equation in jaxpr.eqns:
        name, inner = equation.primitive.name, equation.params.get("jaxpr")
        if any(isinstance(each, core.Literal) and np.ndim(each.val) for each in equation.invars):
            yield jaxpr
        if name in ("jit", "pjit"):
            yield from [inner] if inner.consts else _unprinted(function, inner.jaxpr)
        elif name in _CALLS and not any(_unprinted(function, equation.params["call_jaxpr"].jaxpr)):
            if not name_in_jax(equation.params["call_jaxpr"]):
                yield function if isinstance(function, Hashable) else jaxpr
        elif any(map(_is_opaque, equation.params.values())):
            yield jaxpr


def _is_opaque(parameter: object) -> bool:
    parts = parameter if isinstance(parameter, tuple) else (parameter,)
    return any(hasattr(each, "eqns") or callable(each) for each in parts)
