"""One call of a reduction: find its arrays, check them, and hand them to their framework.

torch.compile traces this file, so it keeps to lists, tuples and dicts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernfold._core import options
from kernfold._core.errors import ValidationError
from kernfold._core.options import FLOAT_DTYPES, Overrides
from kernfold._core.runtime.arrays import AnyArray
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.formula import integers, intent
from kernfold._pairwise.formula.build import build
from kernfold._pairwise.formula.edges import Edges
from kernfold._pairwise.formula.pairs import pairs
from kernfold._pairwise.formula.tape import Indexed, PreparedCall, Spec, Tape, Variable
from kernfold._pairwise.formula.terms import MAX_LENGTH, WRAPPERS, Term, plain_number
from kernfold._pairwise.formula.trees import with_trees
from kernfold._pairwise.frameworks.base import NUMPY, Framework
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold._pairwise.problems.far_field import TREE_WIDTH, tree_slot
from kernfold._pairwise.problems.problem import KEPT, MIN_UNCAST_WIDTH
from kernfold._pairwise.problems.pruning import KeptBvh, box_counts

# What the two halves of a complex named variable add to its name.
COMPLEX_PARTS = (".real", ".imag")


def complex_parts(value: Any) -> tuple[Any, Any]:
    """The real and imaginary parts. Taking them in the array's framework gives its convention for gradients."""
    value = plain("An array of the formula", value)
    framework = framework_of(value)
    if framework is None and not isinstance(value, int | float | complex):
        array = np.asarray(value)
        return array.real.tolist(), array.imag.tolist()
    if framework is None or "complex" in framework.dtype(value):
        return value.real, value.imag
    return value, framework.namespace.zeros_like(value)


def _variable(leaf: Term, bound: Mapping[str, Any]) -> Variable:
    if leaf.op == "array":
        return leaf.attr.as_it_is_now()
    if leaf.op == "scalar":
        return Variable(leaf.attr, "", weak=True)
    name, axis = leaf.attr
    variable = Variable(bound[name], axis, name, weak=getattr(bound[name], "ndim", None) == 0)
    if variable.dim != leaf.dim:
        expected = f"(..., {'length, ' if axis else ''}{leaf.dim})"
        raise ValidationError(
            f"{name!r} has width {variable.dim}, but was declared with {leaf.dim}. Expected shape {expected}."
        )
    return variable


def _framework(variables: Sequence[Variable]) -> tuple[Framework, Variable]:
    """The call's framework, and the variable that says on which device it runs."""
    native = [variable for variable in variables if not variable.foreign] or list(variables)
    if any([variable.framework.is_traced(variable.source) for variable in native]):
        # Under a transformation NumPy arrays are constants, as they are to jax.numpy.
        native = [variable for variable in native if variable.framework is not NUMPY]
    leader = ([variable for variable in native if not variable.weak] or native)[0]
    framework, device = leader.framework, ""
    for variable in native:
        if variable.framework is not framework:
            raise ValidationError(
                f"This formula mixes {framework.name} and {variable.framework.name} arrays. Convert them to one kind."
            )
        own = "" if variable.weak else framework.device(variable.source)
        if own and device and own != device:
            raise ValidationError(
                f"This formula has arrays on different devices: {device} and {own}. Move them to one device."
            )
        device = device or own
    return framework, leader


def _float_dtype(framework: Framework, variables: Sequence[Variable]) -> str:
    floats = [variable for variable in variables if variable.dtype in FLOAT_DTYPES]
    strong = [variable for variable in floats if not (variable.weak or variable.foreign)]
    names = [v.dtype for v in strong or [v for v in floats if v.framework is framework and not v.weak]]
    if not names:
        return framework.default_float()
    widest = "float64" if "float64" in names else names[0] if len(set(names)) == 1 else "float32"
    return "float32" if widest == "float64" and framework.widest_int() == "int32" else widest


def _checked_shape(tape: Tape, variables: Sequence[Variable]) -> tuple[int, ...]:
    """(*batch, M, N)."""
    lengths: dict[str, Any] = {}
    batch: list[Any] = []
    for (_, axis), variable in zip(tape.leaves, variables, strict=True):
        shape = variable.shape
        if axis and lengths.setdefault(axis, shape[-2]) != shape[-2]:
            raise ValidationError(
                f"The variables indexed by {axis} have {lengths[axis]} and {shape[-2]} rows. "
                f"Expected the same number in each. {variable.label} has shape {shape}, read as (..., rows, width)."
            )
        if axis and shape[-2] > MAX_LENGTH:
            raise ValidationError(
                f"{variable.label} has {shape[-2]} rows, and the limit is {MAX_LENGTH}. Reduce it in parts."
            )
        for back, length in enumerate(shape[: -1 - len(axis)][::-1]):
            if back == len(batch):
                batch.append(length)
            elif batch[back] == 1:
                batch[back] = length
            elif length != 1 and length != batch[back]:
                raise ValidationError(
                    f"The batch shapes {tuple(batch[::-1])} and {shape[: -1 - len(axis)]} do not broadcast. "
                    f"{variable.label} has shape {shape}. "
                    "Expected batch axes that are equal or 1, counted from the right."
                )
    ranges = tape.spec.ranges
    if ranges is not None and ranges._lengths:
        lengths = {"i": ranges._lengths[0], "j": ranges._lengths[1], **lengths}
    for axis in tape.indices + (tape.spec.over if ranges is None else "ij"):
        if axis not in lengths:
            raise ValidationError(
                f"This formula has no {WRAPPERS[axis]} variable, so nothing says how far {axis} runs. Add one."
            )
    return (*batch[::-1], lengths.get("i", 1), lengths.get("j", 1))


def compute(spec: Spec, bound: Mapping[str, Any], dtype: str | None = None, overrides: Overrides = ()) -> Any:
    """The reduction's result, or a tuple of them. `bound` gives the named variables."""
    call = prepare(spec, bound, dtype, overrides)
    return pairs(call, complete(call)) if spec.reduction == "pairs" else complete(call)


def complete(call: PreparedCall, trees: dict[int, AnyArray] | None = None) -> Any:
    """`trees` keeps a far field's trees for later calls on the same points."""
    spec, request, (operands, poison) = call.tape.spec, call.request, call.poisoned()
    if trees is not None and not options.is_torch_compiling():
        request, operands = with_trees(call.framework, request, call.overrides, operands, trees)
    results = list(call.framework.fold(build, request, call.overrides, operands))
    if poison is not None:
        for at, wanted in enumerate(spec.wanted):
            results[at] = poison.result(results[at], "i" if spec.over == "j" else "j", is_index=wanted > 0)
    if len(results) > len(spec.wanted):
        *results, losses = results
        integers.check_losses(call, losses)
    for edges in call.variables:
        if isinstance(edges, Edges):
            results[0] = edges.marked(results[0], call.framework)
    if spec.is_mean_of_all:
        length = call.shape[-1 if spec.over == "j" else -2]
        results[0] = results[0] / length if length else results[0] * math.nan
    finished = tuple([_finished(result, call.tape, call.framework, call.dtype) for result in results])
    return finished if len(finished) > 1 else finished[0]


def prepare(
    spec: Spec,
    bound: Mapping[str, Any],
    dtype: str | None = None,
    overrides: Overrides = (),
    as_floats: Sequence[str] = (),
    beside: Sequence[Variable] = (),
) -> PreparedCall:
    """The variables with the names `as_floats` are plain operands of floats, even if their arrays are integers.

    Those `beside` the formula are no operands, but have a say in its framework.
    """
    tape = Tape(spec, bound)
    variables = [_variable(leaf, bound) for leaf, _ in tape.leaves]
    if not variables:
        raise ValidationError("This formula has no array. Expected at least one made with kf.Vi, kf.Vj or kf.Param.")
    for requirement in tape.requirements:
        intent.check_requirement(requirement, bound)
    if tape.absent:
        intent.check_absent_variables(tape, variables)
    shape = _checked_shape(tape, variables)
    tables = [] if spec.ranges is None else spec.ranges._tables(shape[-2], shape[-1])
    # Traced ranges make the call JAX's, and concrete ones go wherever it runs.
    traced = [Variable(tables[0], "")] if tables and framework_of(tables[0]) is not NUMPY else []
    framework, leader = _framework(variables + traced + list(beside))
    is_asked, dtype = dtype is not None, dtype or _float_dtype(framework, variables)
    # Halves are computed in float32.
    working = "float64" if dtype == "float64" else "float32"

    exact: dict[int, AnyArray] = {}
    whole = {at: v for at, v in enumerate(variables) if v.dtype not in FLOAT_DTYPES and v.name not in as_floats}
    if whole or integers.has_large_integers(tape, shape):
        exact = integers.keep_exact(tape, whole, framework, working, shape)

    operands = []
    for at, variable in enumerate(variables):
        array = exact.get(at, variable.array)
        if variable.dtype != working and at not in exact and not _stays_uncast(variable, spec, working):
            if variable.dtype == "float64" and not is_asked and _is_narrowed_unasked(variable, variables):
                intent.check_narrowing(tape, at, variable)
            array = variable.cast(working)
        operands.append(framework.adopt(array, leader.source) if variable.weak or variable.foreign else array)
    for table in tables:
        operands.append(framework.adopt(table, leader.source))
    for at, variable in enumerate(variables):
        is_reduced = tape.leaves[at][1] == spec.over and spec.ranges is None and at not in exact
        if is_reduced and not tape.kept and isinstance(variable.given, Indexed) and variable.given._bvh:
            tape.kept = KeptBvh.slots(at, spec.over, variable.dim)
            operands += [framework.adopt(table, leader.source) for table in _bvh(variable, tape.kept, working)]
    overrides = options.active() + overrides + spec.overrides
    for at, variable in enumerate(variables if dict(overrides).get("tolerance") else ()):
        for tree in variable.given._bvh[len(KeptBvh._fields) :] if isinstance(variable.given, Indexed) else ():
            tape.kept = [*tape.kept, tree_slot(at)]
            operands.append(
                framework.adopt(_checked(variable, tree, [variable.shape[-2], TREE_WIDTH], "int32"), leader.source)
            )
    for kind in tape.number_kinds:
        operands.append(framework.numbers(tape.numbers[kind] or [0], working if kind == "float" else kind))

    request = tape.request(working, framework.widest_int())
    return PreparedCall(tape, variables, operands, framework, shape, dtype, request, overrides)


def _bvh(variable: Variable, slots: Sequence[tuple[str, int, str]], working: str) -> list[AnyArray]:
    """The arrays that a `PointIndex` keeps. Rounding is monotonic, so its boxes hold its points in any dtype."""
    tables, length = [], variable.shape[-2]
    for table, (layout, dim, kind) in zip(variable.given._bvh[: len(slots)], slots, strict=True):
        lengths = [] if not layout else [sum(box_counts(length))] if layout[0] == KEPT else [length]
        owner: Any = framework_of(_checked(variable, table, [*lengths, dim], kind))
        tables.append(owner.cast(owner.detach(table), working) if kind == "float" else table)
    return tables


def _checked(variable: Variable, table: Any, shape: Sequence[int], kind: str) -> AnyArray:
    """A table of a `PointIndex`, which has this shape after the batch."""
    owner = framework_of(table)
    if owner is None or list(table.shape) != [*variable.shape[:-2], *shape] or kind not in owner.dtype(table):
        raise ValidationError(f"{variable.label} has had its arrays changed. Build it again from the points.")
    return table


def _stays_uncast(variable: Variable, spec: Spec, working: str) -> bool:
    """A search may read wide points of 16 bits where they lie. See `Problem.uncast`."""
    is_searched = spec.reduction in ("min", "max", "kmin", "kmax") and bool(variable.axis) and not variable.foreign
    is_half = variable.dtype in ("float16", "bfloat16") and working == "float32"
    return is_searched and is_half and variable.dim >= MIN_UNCAST_WIDTH


def _is_narrowed_unasked(variable: Variable, variables: Sequence[Variable]) -> bool:
    """Numbers follow the call's dtype, and a list follows the narrower floats beside it, if there are any."""
    followed = [each for each in variables if each.dtype in FLOAT_DTYPES and each.dtype != "float64" and not each.weak]
    return not variable.weak and not (variable.foreign and followed)


def _finished(result: AnyArray, tape: Tape, framework: Framework, dtype: str) -> AnyArray:
    spec = tape.spec
    if spec.is_complex:
        half = result.shape[-1] // 2
        result = framework.complex(result[..., :half], result[..., half:])
    elif spec.reduction == "evaluate" and spec.formula.kind == "bool":
        result = framework.cast(result, "bool")
    elif dtype.endswith("16") and framework.dtype(result) == "float32":
        result = framework.cast(result, dtype)
    if spec.reduction in ("kmin", "kmax") and result.shape[-1] > spec.k:
        result = framework.transposed(result.reshape((*result.shape[:-1], result.shape[-1] // spec.k, spec.k)))
    if spec.reduction == "evaluate" and not tape.axes:
        result = result[..., 0, :]
    return result[..., 0] if spec.drop_last_axis else result


def as_bound(value: Any, axis: str, dim: int) -> Any:
    """A number for a named parameter travels like the formula's other numbers."""
    number = plain_number(value) if not axis and dim == 1 else value
    if isinstance(number, int | float) and (axis or dim != 1):
        return np.asarray(number)
    return number
