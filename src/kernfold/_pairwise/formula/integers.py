"""The form in which a call's integers reach its kernel, so that none is rounded before a float function takes it.

Two sorts of line take the place of "operand":

- "integers", with the attr (position, first components, bounds, place). It reads floats that are whole, or integers.
  With several first components it reads digits of 31 bits, the highest first. A Python integer is among the call's
  floats too, at `place`.
- "precise", with the attr (places): a Python float that meets large integers, as a sum of float32 parts.

torch.compile traces this file.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.options import is_torch_compiling
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.build import DIGIT, FLOATS, INTEGERS, MIXING, greatest_magnitude
from kernfold._pairwise.formula.tape import SHORT, PreparedCall, Tape, Variable
from kernfold._pairwise.formula.terms import MAX_LENGTH
from kernfold._pairwise.formula.whole import EXACT_IN, INT32, Bounds, magnitude, within
from kernfold._pairwise.frameworks.base import Framework

# Bounds are rounded up to so many bits, so that a few kernels serve all data.
_BITS = (8, 10, 16, 23, 30, 31, 52, 62, 63, 64)
# With fewer pairs, waiting for a device to find the bounds of its data costs more than it saves.
_WORTH_A_WAIT = 2**28


def has_large_integers(tape: Tape, shape: Sequence[int]) -> bool:
    """Whether a call's indices or Python integers, multiplied together, may be too large for float32 to hold."""
    size = 1
    for number in tape.numbers["float"]:
        size *= abs(number) + 1 if isinstance(number, int) else 1
    return size > SHORT or (bool(tape.indices) and (size > 1 or _may_be_long(shape)))


def _may_be_long(shape: Sequence[int]) -> bool:
    # A test of a symbolic length would become a limit on it.
    return is_torch_compiling() or max(shape[-2:]) > SHORT


def keep_exact(
    tape: Tape, integers: dict[int, Variable], framework: Framework, working: str, shape: Sequence[int]
) -> dict[int, AnyArray]:
    """Rewrites the tape's lines. Returns the operands, by position, that must not become floats."""
    lines, forms, arrays = tape.lines, {}, {}
    is_large = not is_torch_compiling() and math.prod(shape) >= _WORTH_A_WAIT
    for position, variable in integers.items():
        bounds = bounds_of(variable, is_large)
        starts = [0]
        if magnitude(bounds) > EXACT_IN[working]:
            arrays[position], kind = _as_integers(variable, bounds, framework)
            tape.stored[position] = arrays[position].shape[-1], kind
            starts = list(range(0, arrays[position].shape[-1], variable.dim))
        forms[position] = position, tuple(starts), bounds, None
    mixing = {arg for line in lines if line[0] in MIXING for arg in line[1]} if integers else set()
    moduli = {arg for line in lines if line[0] == "mod" for arg in line[1][1:]}
    numbers: dict[int, tuple[str, Any]] = {}
    for at, (op, _, attr, dim, kind) in enumerate(lines):
        if op == "index" and _may_be_long(shape):
            lines[at] = op, (), (attr[0], MAX_LENGTH), dim, kind
        elif op == "operand" and attr[0] in forms:
            lines[at] = "integers", (), forms[attr[0]], dim, kind
        elif op == "operand" and attr[0] == FLOATS:
            if attr[1] not in numbers:
                numbers[attr[1]] = _number(tape, attr[1], working, at in moduli, at in mixing)
            lines[at] = numbers[attr[1]][0], (), numbers[attr[1]][1], dim, kind
    return arrays


def bounds_of(variable: Variable, is_large: bool) -> Bounds:
    """The bounds of the data where they are cheap to find, and otherwise those of its dtype."""
    bits = 1 if variable.dtype == "bool" else int(variable.dtype.lstrip("uint"))
    bounds = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if variable.dtype[0] == "i" else (0, 2**bits - 1)
    framework, array = variable.framework, variable.source
    if bits <= 8 or is_torch_compiling() or not framework.is_readable(array) or 0 in variable.shape:
        return bounds
    if not (is_large or framework.is_on_host(array)):
        return bounds
    low, high = framework.extent(array)
    size = 2 ** min([bits for bits in _BITS if -(2**bits) <= low and high < 2**bits])
    return -size if low < 0 else 0, size - 1


def _as_integers(variable: Variable, bounds: Bounds, framework: Framework) -> tuple[AnyArray, str]:
    if within(bounds, INT32) or framework.widest_int() == "int64":
        kind = "int32" if within(bounds, INT32) else "int64"
        return variable.framework.cast(variable.array, kind), kind
    is_traced = variable.framework.is_traced(variable.source)
    if is_traced and variable.dtype != "uint32":
        raise ValidationError(
            f"{variable.label} has dtype {variable.dtype}, but JAX has 64 bits switched off here. Set jax_enable_x64."
        )
    # JAX would wrap an array of 64 bits.
    array: Any
    if variable.dtype == "uint32":
        array, xp = variable.array, variable.framework.namespace
    else:
        array, xp = np.asarray(variable.source).reshape(variable.shape), np
    count = 2 if magnitude(bounds) <= DIGIT**2 else 3
    digits = [array >> 31 * (count - 1), *[array >> 31 * at & DIGIT - 1 for at in range(count - 2, -1, -1)]]
    return xp.concatenate(digits, -1).astype("int32"), "int32"


def _number(tape: Tape, place: int, working: str, is_modulus: bool, is_mixing: bool) -> tuple[str, Any]:
    """The op and attr of a Python number's line."""
    floats, integers = tape.numbers["float"], tape.numbers["int32"]
    number = floats[place]
    if is_modulus and abs(number) < 2**63 and number == int(number):
        number = int(number)
    if isinstance(number, int):
        least = 1 if is_modulus and number > 0 else None
        for size in (2**8, SHORT):
            if -size <= number <= size:
                return "integers", (FLOATS, (place,), (least or -size, size), None)
        digits: list[int] = []
        size = DIGIT
        while not -DIGIT <= number < DIGIT:
            number, digits, size = number // DIGIT, [number % DIGIT, *digits], size * DIGIT
        first = len(integers)
        integers += [number, *digits]
        return "integers", (INTEGERS, tuple(range(first, len(integers))), (least or -size, size - 1), place)
    if not is_mixing or working == "float64" or not abs(number) < 1e38:
        return "operand", (FLOATS, place)
    upper = _first_24_bits(number)
    middle = _first_24_bits(number - upper)
    floats[place] = upper
    floats += [middle, number - upper - middle]
    return "precise", (place, len(floats) - 2, len(floats) - 1)


def _first_24_bits(number: float) -> float:
    """Veltkamp's splitting, which torch.compile can follow."""
    scaled = number * (2.0**29 + 1)
    return scaled - (scaled - number)


def check_losses(call: PreparedCall, losses: AnyArray) -> None:
    """`losses` says in which rows an integer was too large. Where it cannot be read, those rows are NaN."""
    framework, spec = call.framework, call.tape.spec
    dtype, is_integer = framework.widest_int(), spec.formula.kind.startswith("int") and 0 in spec.wanted
    way_out = "Multiply the formula by 1.0 to get floats" + ", or set jax_enable_x64" * (dtype == "int32")
    if is_torch_compiling():
        return
    if not framework.is_readable(losses):
        # An integer has no NaN, so what may not fit is refused.
        if is_integer and _greatest_result(call) >= 2 ** (int(dtype[3:]) - 1):
            raise ValidationError(f"This result is an array of {dtype}, which may not hold its values. {way_out}.")
    elif 0 not in losses.shape and (loss := framework.extent(losses)[1]):
        raise ValidationError(
            f"This result is an array of {dtype}, which does not hold its values. {way_out}."
            if loss == 1
            else "The integers of this formula have no exact result: a modulus is 0 or above 2⁶², or numbers above "
            "2¹⁰⁰ cancel or have their mod taken. Subtract or take the mod before multiplying, or multiply by 1.0 "
            "first to get floats."
        )


def _greatest_result(call: PreparedCall) -> int:
    """Bound an integer result by the call's true lengths and numbers. A traced number is taken to be small."""
    tape, lengths = call.tape, {"i": call.shape[-2], "j": call.shape[-1]}
    lines = list(tape.lines)
    for at, (op, _, attr, dim, kind) in enumerate(lines):
        if op == "index":
            lines[at] = op, (), (attr[0], lengths[attr[0]]), dim, kind
        elif op == "operand" and attr[0] == INTEGERS:
            lines[at] = "const", (), str(tape.numbers["int32"][attr[1]]), dim, kind
        elif op == "integers" and kind != "float":
            lines[at] = "const", (), "1", dim, kind
    terms = lengths[tape.spec.over] if tape.spec.reduction == "sum" else 1
    return terms * greatest_magnitude((tuple(lines), *call.request[1:]))
