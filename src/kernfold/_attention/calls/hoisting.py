"""Reading `score` and `mask`, a user's functions of (b, h, i, j) as in FlexAttention, into the graph.

What depends on at most one of i, j and i - j is hoisted: JAX itself computes it before the kernel, into a
table. So any operation may appear there, and JAX differentiates it. Only what is left becomes nodes.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import partial_eval
from numpy.typing import NDArray

from kernfold._attention.calls.dense_arguments import unfolded
from kernfold._attention.problems.dense import COLUMN, ROW, Opaque, Shape, lookup
from kernfold._core.errors import ValidationError
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply
from kernfold._core.jax.internals import ShardingTypeError, is_split, rebind, with_replicated_arrays, without_consts
from kernfold._core.jax.jaxprs import name_in_jax, pruned
from kernfold._core.jax.lax_to_graph import InexpressibleError, Nodes, Typed, each, node_dtype, translate
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.jax.pullback import is_zero, with_pullback

# The leading axes of a hoisted array, each of length 1 if it does not vary. d counts the diagonals, by i - j.
_AXES = "bhijd"
# On the indices themselves, these cost less than a load, and have tighter bounds.
_CHEAP_NAMES = "add sub mul neg abs min max lt le gt ge eq ne and or not select_n convert_element_type pvary"
_CHEAP = frozenset(_CHEAP_NAMES.split())
_LOOKUPS = ("dynamic_slice", "gather")
# No slope of these can be NaN or infinite.
_LINEAR = _CHEAP - {"mul"} | {*_LOOKUPS, "broadcast_in_dim", "reshape", "squeeze", "slice", "reduce_sum"}
# The coefficients of each operand, in the operations that keep an integer affine in i and j.
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "convert_element_type": (1,), "pvary": (1,)}
_MOST_COMPONENTS = 64
# A longer jitted function is hoisted in one piece, which JAX traces once.
_MOST_STEPS_APART = 32
# Some of an equation's operands, by their positions.
_Some = dict[int, Array]


@dataclasses.dataclass(eq=False)
class _Value:
    """A variable of the function, as a hoisted array, as nodes, or both."""

    type: Typed
    axes: frozenset[str] | None = None  # None if it cannot be hoisted
    compute: Callable[[], Array] | None = None
    nodes: Nodes | None = None
    # For an integer that is origin + slopes · (i, j).
    slopes: tuple[int, int] | None = None
    origin: _Value | None = None

    @functools.cached_property
    def array(self) -> Array:
        assert self.compute is not None
        return self.compute()

    @property
    def is_uniform(self) -> bool:
        """Whether all the pairs of a head share it."""
        return self.axes is not None and self.axes <= {"b", "h"}


def _along(axes: str, array: Array | NDArray[Any]) -> _Value:
    """Make a hoisted value of an array that has these of the axes in `_AXES`, and then its own."""
    expand = [at for at, axis in enumerate(_AXES) if axis not in axes]
    own = jax.ShapeDtypeStruct(np.shape(array)[len(axes) :], array.dtype)
    return _Value(own, frozenset(axes), lambda: jnp.expand_dims(array, expand))


class Hoisted(NamedTuple):
    """An array (b, h, i, j, d), and those of its axes along which it varies."""

    array: Array
    axes: frozenset[str]


def differences(shape: Shape) -> Array:
    """Return i - j for each diagonal, along the axis d."""
    return jnp.arange(max(shape.rows + shape.columns - 1, 0), dtype="int32") - (shape.columns - 1)


class Reader:
    """Turns functions and arrays into nodes, and collects the tables that they read.

    For a paged KV cache it hoists nothing along i or j, since a table would be as long as the cache's capacity.
    """

    def __init__(self, shape: Shape, is_paged: bool = False) -> None:
        self.tables: list[Array] = []
        # With no rows or columns, no array passes for one with an entry for each position.
        self.shape, self.is_paged = shape._replace(rows=0, columns=0) if is_paged else shape, is_paged
        self._lookups: dict[_Value, Nodes] = {}
        self._positions: dict[_Value, int] = {}

    def add(self, table: Array, *indices: Node) -> Node:
        """Add a table `(*batch, heads, *entries)`, and return a lookup in it."""
        self.tables.append(table)
        return lookup(len(self.tables) - 1, indices, node_dtype(table.dtype))

    def read(
        self,
        name: str,
        function: Callable[..., Array],
        s: Node | None,
        offset: Array | int,
        hoist_lookups: bool = True,
        positions: Sequence[Array] = (),
    ) -> tuple[Node, np.dtype[Any]]:
        """Return the node of function([s,] b, h, i + offset, j), and the dtype of its result.

        `offset` is a number, or one for each item. On a ring, `positions` limit the tables to a device's own i and j.
        """
        arguments = self._indices(offset, positions)
        examples = [jnp.int32(0)] * 4
        if not isinstance(offset, int):
            examples[2] = offset[0]
        if positions:
            examples[2:] = (each + own.sum(dtype="int32") for each, own in zip(examples[2:], positions, strict=True))
        if s is not None:
            arguments.insert(0, _Value(jax.ShapeDtypeStruct((), s.dtype), nodes=np.array(s)))
            examples.insert(0, arguments[0].type)
        traced = _trace(name, function, examples)
        _refuse_wrapped_integers(name, function, traced)
        # A chain of lookups in a function of tensors leaves its first steps unused.
        traced = pruned(traced)
        dtype, count = traced.out_avals[0].dtype, len(self.tables)
        try:
            (result,) = self._run(traced, arguments, hoist_lookups)
            return self._nodes(result).item(), dtype
        except InexpressibleError as error:
            del self.tables[count:]
            self._lookups.clear()
            self._positions.clear()
            args = [self._nodes(argument).item() for argument in arguments]
            opaque = Opaque(without_consts(traced), tuple(map(self._whole, traced.consts)), f"in {name}, {error}")
            node_type = "bool" if dtype == "bool" else (s or args[0]).dtype
            return graph.make("opaque", args, opaque, 1, node_type, I | J), dtype

    def hoisted(self, traced: core.ClosedJaxpr, s: Node | None, offset: Array | int) -> dict[int, Hoisted]:
        """Return those results of a function of ([s,] b, h, i, j) that can be hoisted, by their positions."""
        logit = [] if s is None else [_Value(jax.ShapeDtypeStruct((), s.dtype), nodes=np.array(s))]
        try:
            results = self._run(traced, logit + self._indices(offset, ()), True)
        except InexpressibleError:
            return {}
        return {at: Hoisted(each.array, each.axes) for at, each in enumerate(results) if each.axes is not None}

    def _whole(self, array: Array) -> int:
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        self.tables.append(jnp.expand_dims(unfolded(array), range(len(self.shape.batch) + 1)))
        return len(self.tables) - 1

    def _indices(self, offset: Array | int, positions: Sequence[Array]) -> list[_Value]:
        shape = self.shape
        # Not NumPy's: XLA would compute all that is hoisted while compiling, and in JAX 0.10 crash on a division by 0.
        b, h, i, j = (jnp.arange(n, dtype="int32") for n in (shape.items, shape.heads, shape.rows, shape.columns))
        i, j = positions or (i, j)
        axes = "" if isinstance(offset, int) else "b"
        start, zero = _along(axes, jnp.asarray(offset, "int32")), _along("", jnp.int32(0))
        row = _along(f"{axes}i", jnp.expand_dims(jnp.asarray(offset, "int32"), -1) + i)
        row.nodes = np.array(ROW + (offset if isinstance(offset, int) else self._nodes(start).item()))
        row.slopes, row.origin = (1, 0), start
        column = dataclasses.replace(_along("j", j), nodes=np.array(COLUMN), slopes=(0, 1), origin=zero)
        if self.is_paged:
            row, column = (dataclasses.replace(each, axes=None, slopes=None) for each in (row, column))
        return [_along("b", b), _along("h", h), row, column]

    def _run(self, closed: core.ClosedJaxpr, arguments: Sequence[_Value], hoist_lookups: bool) -> list[_Value]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        consts = (_along("", unfolded(jnp.asarray(each))) for each in closed.consts)
        values.update(zip(jaxpr.constvars, consts, strict=True))

        def value(atom: Any) -> _Value:
            if not isinstance(atom, core.Literal):
                return values[atom]
            number = np.asarray(atom.val, atom.aval.dtype)  # type: ignore[attr-defined]
            nodes = None if number.ndim else np.array(graph.const(number.item(), node_dtype(number.dtype)))
            return dataclasses.replace(_along("", number), nodes=nodes)

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(value, equation.invars)), hoist_lookups)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(value, jaxpr.outvars))

    def _equation(self, equation: core.JaxprEqn, args: Sequence[_Value], hoist_lookups: bool) -> Sequence[_Value]:
        name, params, types = equation.primitive.name, equation.params, _result_types(equation)
        axes = frozenset().union(*("ij" if arg.axes is None else arg.axes for arg in args))
        if name in ("jit", "pjit"):
            if len(axes - {"b", "h"}) <= 1 and hoist_lookups and len(params["jaxpr"].eqns) > _MOST_STEPS_APART:
                return _hoisted(equation, args, axes)
            return self._run(params["jaxpr"], args, hoist_lookups)
        stays = name in _LOOKUPS and not hoist_lookups and jnp.issubdtype(types[0].dtype, jnp.floating)
        hoists = len(axes - {"b", "h"}) <= 1 and not (stays and axes and types[0].size <= _MOST_COMPONENTS)
        results = _hoisted(equation, args, axes) if hoists else [_Value(each) for each in types]
        is_cheap = (
            name in _CHEAP and not types[0].shape and all(arg.nodes is not None or arg.is_uniform for arg in args)
        )
        if hoists and not (is_cheap and (axes - {"b", "h"} or all(arg.nodes is not None for arg in args))):
            return results

        # A function with its own derivative is known by name, since the derivative of its body may differ.
        if name == "custom_jvp_call":
            name = name_in_jax(params["call_jaxpr"]) or "a custom_jvp function"
        if len(types) != 1 or types[0].size > _MOST_COMPONENTS:
            raise InexpressibleError(f"{name} gives many values for each pair")
        (result,) = results
        if name in _LOOKUPS:
            result.nodes = self._look_up(name, params, result.type, *args)
        else:
            result.nodes = translate(name, params, result.type, list(map(self._nodes, args)))
        self._follow_slopes(equation, args, result)
        return results

    def _follow_slopes(self, equation: core.JaxprEqn, args: Sequence[_Value], result: _Value) -> None:
        """Find the values that depend on i - j alone."""
        signs = _SIGNS.get(equation.primitive.name)
        slopes = [(0, 0) if arg.is_uniform else arg.slopes for arg in args]
        if signs is None or None in slopes or result.type.dtype != "int32" or result.type.shape:
            return
        origins = [arg.origin or arg for arg in args]
        uniform = frozenset().union(*(origin.axes or () for origin in origins))
        (origin,) = _hoisted(equation, origins, uniform)
        along_i, along_j = (int(total) for total in np.dot(signs, np.array(slopes)))
        result.slopes, result.origin = (along_i, along_j), origin
        if along_i == -along_j and result.axes is None:
            result.axes, result.compute = uniform | {"d"}, lambda: origin.array + along_i * differences(self.shape)

    def _table(self, value: _Value, array: Array) -> tuple[Array, list[Node]]:
        """Return a hoisted array as a table, and the indices that come before its own."""
        shape, axes = self.shape, value.axes or ()
        # A tile may overhang, so the diagonal is clamped.
        diagonal = _clamped(ROW - COLUMN + (shape.columns - 1), shape.rows + shape.columns - 2)
        varying = [(at, index) for at, index in enumerate((ROW, COLUMN, diagonal), 2) if _AXES[at] in axes]
        batch = shape.batch if "b" in axes else (1,) * len(shape.batch)
        entries = [array.shape[at] for at, _ in varying] + list(array.shape[len(_AXES) :])
        return array.reshape(*batch, array.shape[1], *entries), [index for _, index in varying]

    def _nodes(self, value: _Value) -> Nodes:
        if value.nodes is not None:
            return value.nodes
        if math.prod(value.type.shape) > _MOST_COMPONENTS:
            raise InexpressibleError(f"it uses an array of shape {value.type.shape} whole, for each pair")
        if value not in self._lookups:
            nodes = self._lookups[value] = np.empty(value.type.shape, object)
            for component in np.ndindex(nodes.shape):
                table, indices = self._table(value, value.array[(..., *component)])
                nodes[component] = self.add(table, *indices)
        return self._lookups[value]

    def _look_up(
        self, name: str, params: Mapping[str, Any], result: Typed, source: _Value, *index_values: _Value
    ) -> Nodes:
        lengths, sizes = source.type.shape, params["slice_sizes"]
        given = [self._nodes(index) for index in index_values]
        axes = params["dimension_numbers"].start_index_map if name == "gather" else range(len(lengths))
        flat: list[Node] = [node for nodes in given for node in nodes.ravel().tolist()]
        if source.axes is None or len(flat) != len(axes) or 0 in lengths:
            raise InexpressibleError(f"it indexes by {name} in a way that is no simple lookup")
        starts, inside = [graph.const(0, "int32")] * len(lengths), graph.const(True, "bool")
        for axis, node in zip(axes, flat, strict=True):
            last = lengths[axis] - sizes[axis]
            fits = last + 1 == {ROW: self.shape.rows, COLUMN: self.shape.columns}.get(node) and sizes[axis] == 1
            starts[axis] = node if fits else graph.cast(_clamped(node, last), "int32")
            inside = inside if fits else inside & (node >= 0) & (node <= last)

        table, leading = self._table(source, source.array)
        if source not in self._positions:
            self._positions[source] = len(self.tables)
            self.tables.append(table)
        nodes = np.empty(sizes, object)
        for steps in np.ndindex(nodes.shape):
            indices = [start + step for start, step in zip(starts, steps, strict=True)]
            nodes[steps] = lookup(self._positions[source], [*leading, *indices], node_dtype(result.dtype))
        if name == "gather" and "FILL" in params["mode"].name:
            nodes = each(lambda node: graph.where(inside, node, np.asarray(params["fill_value"]).item()), nodes)
        return nodes.reshape(result.shape)


def _result_types(equation: core.JaxprEqn) -> list[ShapedArray]:
    return [cast(ShapedArray, each.aval) for each in equation.outvars]


def _clamped(index: Node, last: int) -> Node:
    if index.op == "const":
        return graph.const(min(max(index.attr, 0), last), index.dtype)
    return apply("minimum", apply("maximum", index, 0), last)


def _hoisted(equation: core.JaxprEqn, args: Sequence[_Value], axes: frozenset[str]) -> list[_Value]:
    @functools.cache
    def compute() -> list[Array]:
        function: Callable[..., Sequence[Array]] = functools.partial(rebind, equation)
        if axes - {"b", "h"} and equation.primitive.name not in _LINEAR:
            function = functools.partial(_apart_from_unread, equation)
        for axis in reversed([axis for axis in _AXES if axis in axes]):
            function = jax.vmap(function, tuple(0 if axis in (arg.axes or ()) else None for arg in args))
        results = function(*(jnp.squeeze(arg.array, _absent(arg.axes)) for arg in args))
        return [jnp.expand_dims(result, _absent(axes)) for result in results]

    def result(at: int) -> Array:
        return compute()[at]

    return [_Value(each, axes, functools.partial(result, at)) for at, each in enumerate(_result_types(equation))]


def _apart_from_unread(equation: core.JaxprEqn, *args: Array) -> Sequence[Array]:
    """An entry that only masked pairs read has a cotangent of 0, and adds 0 to each gradient whatever its slope."""
    floats = {
        at: arg
        for at, arg in enumerate(args)
        if isinstance(arg, jax.core.Tracer) and jnp.issubdtype(arg.dtype, jnp.floating) and arg.size <= _MOST_COMPONENTS
    }
    is_large = any(jnp.issubdtype(arg.dtype, jnp.floating) and arg.size > _MOST_COMPONENTS for arg in args)
    if not floats or is_large or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in _result_types(equation)):
        return rebind(equation, *args)

    def function(constants: _Some, floats: _Some) -> list[Array]:
        return list(rebind(equation, *(each for _, each in sorted((constants | floats).items()))))

    def pullback(constants: _Some, floats: _Some, _: object, cotangents: list[Array]) -> _Some:
        is_unread = functools.reduce(jnp.logical_and, (is_zero(each).all() for each in cotangents))
        (found,) = jax.vjp(functools.partial(function, constants), floats)[1](cotangents)
        return jax.tree.map(lambda each: jnp.where(is_unread & jnp.isnan(each), 0, each), found)

    return with_pullback(function, pullback, {at: arg for at, arg in enumerate(args) if at not in floats}, floats)


def _absent(axes: frozenset[str] | None) -> list[int]:
    return [at for at, axis in enumerate(_AXES) if axis not in (axes or ())]


@usual_promotion()
def reads_query(name: str, function: object, dtype: str) -> bool:
    """Whether the result of `score` or `mask` depends on i. An array does not count, since it has no position."""
    if not callable(function):
        return False
    examples = [*[jax.ShapeDtypeStruct((), dtype)] * (name == "score"), *[jnp.int32(0)] * 4]
    return partial_eval.dce_jaxpr(_trace(name, function, examples).jaxpr, [True])[1][-2]


def _refuse_wrapped_integers(name: str, function: Callable[..., Array], traced: core.ClosedJaxpr) -> None:
    """JAX drops the upper half of NumPy's 64-bit integers in silence, which shows beside the function's variables."""
    narrow = [each for each in traced.consts if each.dtype in ("int32", "uint32") and not isinstance(each, jax.Array)]
    if not narrow or not inspect.isfunction(function):
        return
    closure = inspect.getclosurevars(function)
    for label, wide in (*closure.nonlocals.items(), *closure.globals.items()):
        if not isinstance(wide, np.ndarray) or wide.dtype not in ("int64", "uint64") or not wide.size:
            continue
        wrapped = wide.astype(wide.dtype.name.replace("64", "32"))
        # Where all have lost the same, the function may have subtracted that itself.
        if np.ptp(wide - wrapped) and any(np.array_equal(wrapped, each) for each in narrow):
            raise ValidationError(
                f"{name} reads {label}, which runs from {wide.min()} to {wide.max()}, and JAX has kept only the "
                "lowest 32 bits. Subtract an origin from it, or turn on jax_enable_x64."
            )


# Mapped over the pairs, a product of vectors becomes one of matrices, which by default may drop digits.
@jax.default_matmul_precision("highest")
def _trace(name: str, function: Callable[..., Array], examples: Sequence[object]) -> core.ClosedJaxpr:
    signature = f"{name}({'s, ' * (len(examples) - 4)}b, h, i, j)"
    try:
        try:
            # A new function each time, or JAX would remember the arrays that this one closed over before.
            traced, result = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*examples)
            gathers = any(map(is_split, traced.consts))
        except ShardingTypeError:
            gathers = True
        if gathers:
            gathering = functools.partial(with_replicated_arrays, function)
            traced, result = jax.make_jaxpr(gathering, return_shape=True)(*examples)
    except (TypeError, IndexError) as error:
        raise ValidationError(
            f"{signature} could not be traced: {str(error).splitlines()[0].rstrip('.')}. Its arguments are traced "
            "scalars, so use &, | and jnp.where in place of and, or and if, and index JAX arrays, not NumPy's or "
            "lists."
        ) from error
    except OverflowError as error:
        raise ValidationError(
            f"{signature} could not be traced: {str(error).splitlines()[0].rstrip('.')}. Its indices are int32, so "
            "subtract an origin from larger numbers."
        ) from error
    except ShardingTypeError as error:
        raise ValidationError(
            f"{signature} indexes an array that is split over an Explicit mesh axis, which JAX refuses. Replicate it "
            "with jax.sharding.reshard(array, PartitionSpec()), or pass it as bias, mask or segment_ids."
        ) from error
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape:
        raise ValidationError(f"{signature} must return one scalar, but it returned {result}.")
    return traced
