"""Refusing a call that can be computed, but not as its author meant. torch.compile traces this file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._pairwise.formula.build import FLOATS, MIXING
from kernfold._pairwise.formula.tape import Tape, Variable
from kernfold._pairwise.formula.terms import Term
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of

# Operations whose result hangs on the last digits of a large argument.
_SENSITIVE = (*MIXING, "floor", "ceil", "nearest", "sin", "cos", "tan", "first_best")
# Rounding may move a coordinate by this share of its cloud's extent, and by this much at most.
_MAX_SHARE, _MAX_SHIFT = 2.0**-18, 2.0**-13
_FLOAT32_MAX = float(np.finfo("float32").max)


def check_requirement(requirement: Term, bound: Mapping[str, Any]) -> None:
    """A term "requires" says what the arrays under it must be, which for a name is known only in a call."""
    what, *details = requirement.attr
    found = list(requirement.args)
    for term in found:
        # Whoever takes components has said how the array is laid out.
        if what == "booleans" or term.op not in ("slice", "cat", "reduce"):
            found.extend([arg for arg in term.args if arg not in found])
        if term.op in ("array", "name"):
            given = term.attr.source if term.op == "array" else bound[term.attr[0]]
            if what == "booleans":
                _check_booleans(given, *details)
            elif not (term.attr.axis if term.op == "array" else term.attr[1]):
                _check_flat_matrix(tuple(given.shape if framework_of(given) else np.shape(given)), *details)


def _check_booleans(array: Any, what: str) -> None:
    framework = framework_of(array)
    if (dtype := framework.dtype(array) if framework else np.asarray(array).dtype.name) != "bool":
        raise ValidationError(f"{what} needs a condition or booleans, but got {dtype}. Write f != 0 to test numbers.")


def _check_flat_matrix(shape: tuple[int, ...], function: str, rows: int | None, columns: int | None) -> None:
    """`rows` and `columns` are those of a matrix that `function` could take, or None for any number."""
    if len(shape) < 2 or shape[-2] == 1 or shape[-1] == 1:
        return
    if (rows is None or rows == shape[-2]) and (columns is None or columns == shape[-1]):
        raise ValidationError(
            f"{function} got a Param of shape {shape}, which could be a matrix or a batch of {shape[-2]}. Write "
            "kf.Param(a.reshape(-1)) for a matrix, and kf.Param(a)[:] for a batch of weights, one in each row."
        )


def check_absent_variables(tape: Tape, variables: Sequence[Variable]) -> None:
    """The derivative in a variable that a formula lacks is 0, but not if the formula holds a copy of the variable."""
    for line, present in tape.absent:
        for other in present:
            (role, a), (its_role, b) = (_described(tape, variables, at) for at in (line, other))
            # Two names are always meant to differ.
            are_names = tape.leaf_terms[line].op == tape.leaf_terms[other].op == "name"
            # A copy may have been rounded to 16 bits, and values that cannot be read may be equal.
            if role == its_role and not are_names and (a is None or b is None or np.allclose(a, b, 2**-7, 0, True)):
                raise ValidationError(
                    "A derivative is with respect to a variable that its formula does not hold, so it would be 0. The "
                    "formula holds a copy of it, or an equal number. Keep what Vi, Vj or Param gave, and use that."
                )


def _described(tape: Tape, variables: Sequence[Variable], line: int) -> tuple[Any, NumpyArray | float | None]:
    """A leaf's axis and shape, and its values if they can be read."""
    position, place = tape.lines[line][2]
    if position < 0:
        number = tape.numbers["float" if position == FLOATS else "int32"][place]
        return ("", (1,)), None if is_torch_compiling() else float(number)
    variable, values = variables[position], None
    if not is_torch_compiling() and (framework := variable.framework).is_readable(variable.source):
        array = variable.source if variable.dtype != "bfloat16" else framework.cast(variable.source, "float32")
        values = np.asarray(framework.to_numpy(array), "float64").reshape(variable.shape)
    return (variable.axis, variable.shape), values


def check_narrowing(tape: Tape, position: int, variable: Variable) -> None:
    """Refuse to round float64 data to float32 unasked, where that would change the result by more than rounding."""
    if is_torch_compiling() or not variable.framework.is_readable(variable.source):
        return
    array = np.asarray(variable.source).reshape(-1, variable.dim)
    array = np.where(np.isfinite(array), array, np.nan)
    size = np.fmax.reduce(np.abs(array), None, initial=0)
    if size > _FLOAT32_MAX or 0 < size < 1 / _FLOAT32_MAX:
        harm = "float32 cannot hold"
    elif size and _is_coordinate(tape, position):
        shift = np.fmax.reduce(np.abs(NUMPY.cast(array, "float32") - array), None)
        extent = np.fmax.reduce(np.fmax.reduce(array) - np.fmin.reduce(array))
        if shift <= min(_MAX_SHARE * extent or _MAX_SHIFT, _MAX_SHIFT):
            return
        harm = f"float32 would move by {shift:.1g}"
    else:
        return
    raise ValidationError(
        f"{variable.label} has float64 values up to {size:.3g}, which {harm}, and this call would run in float32. Set "
        "jax_enable_x64 under JAX, or pass a float64 tensor under PyTorch. Otherwise centre and scale the data, or "
        "convert it to float32 yourself."
    )


def _is_coordinate(tape: Tape, position: int) -> bool:
    """Rounding a weight or a scale stays a rounding error in the result."""
    reads: list[bool] = []
    for op, args, attr, _, _ in tape.lines:
        reads.append(attr[0] == position if op == "operand" else op != "exp" and any(reads[arg] for arg in args))
        if reads[-1] and op in _SENSITIVE:
            return True
    return tape.spec.reduction not in ("sum", "evaluate") and reads[tape.roots[0] or 0]
