"""Finding the program for a call on tensors. A call that has been seen costs one look-up."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from kernfold._core import options
from kernfold._core.dispatch import wisdom
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.torch import structure, tracing
from kernfold._core.torch.structure import Arguments, Structure
from kernfold._core.torch.tracing import Number, Operand, Program, Signature
from kernfold._core.torch.traits import Traits

_MOST_CALLS, _MOST_SIGNATURES, _MOST_PROGRAMS = 2048, 256, 32
# So many values of a number are constants, each in a program of its own. Kernels are a little faster with those.
_MOST_CONSTANTS = 2


class Call(NamedTuple):
    """All that decides a call's program. A plain tuple of these fields will do, and is made sooner."""

    traits: Traits
    arguments: Arguments
    # For each tensor: its shape, dtype and device, and whether it needs a gradient.
    types: tuple[tuple[Any, ...], ...]
    writes: tuple[str, ...]
    overrides: options.Overrides
    # What else a choice of kernels depends on.
    state: Hashable


class Found(NamedTuple):
    """A program, and what it takes before the tensors in one call."""

    program: Program
    scalars: tuple[float, ...]
    needs_gradient: tuple[bool, ...]

    def checked(self, tensors: Sequence[torch.Tensor]) -> Program:
        for check in self.program.checks:
            check(self.scalars, tensors)
        return self.program


def state(overrides: options.Overrides) -> Hashable:
    return options.resolve(overrides), wisdom.state()


def may_be_steady(call: Call) -> bool:
    return call.types[0][2].type == "cuda"


def dry(key: tuple[Any, ...], tensors: Sequence[torch.Tensor]) -> Found:
    """For `explain`: its passes record their kernels, and give zeros."""
    signature, lengths = signature_of(Call(*key))
    program = tracing.dry_program(signature, lengths, tensors)
    return Found(program, tuple(lengths), tuple(each.needs_gradient for each in signature.operands))


@functools.lru_cache(maxsize=_MOST_CALLS)
def found(key: tuple[Any, ...], steady: bool = False) -> Found:
    call = Call(*key)
    signature, lengths = signature_of(call, steady)
    numbers: list[float] = []
    general = _with_numbers(signature, lambda *_: True, [])
    constants, met = _constants(general, call.state), []

    def varies(place: Hashable, value: float) -> bool:
        met.append((constants[place], value))
        return value not in constants[place] and len(constants[place]) >= _MOST_CONSTANTS

    signature = _with_numbers(signature, varies, numbers)
    programs = _programs(signature, call.state)
    # Threads may trace the same call at once, which only costs time.
    program = next((each for each in tuple(programs) if each.variables(*lengths) is not None), None)
    if program is None:
        programs.append(program := tracing.program(signature, lengths, is_exact=steady))
    # Only now are these values known to be allowed, and with them all the others of their intervals.
    for values, value in met:
        if len(values) < _MOST_CONSTANTS:
            values.add(value)
    scalars = *(program.variables(*lengths) or ()), *numbers
    return Found(program, scalars, tuple(each.needs_gradient for each in signature.operands))


@functools.lru_cache(maxsize=_MOST_SIGNATURES)
def _programs(signature: Signature, state: Hashable) -> collections.deque[Program]:
    return collections.deque(maxlen=_MOST_PROGRAMS)


@functools.lru_cache(maxsize=_MOST_SIGNATURES)
def _constants(signature: Signature, state: Hashable) -> dict[Hashable, set[float]]:
    return collections.defaultdict(set)


def _with_numbers(signature: Signature, varies: Callable[[Hashable, float], bool], numbers: list[float]) -> Signature:
    """With a `Number` for each that varies, whose value is appended to the list."""

    def replaced(place: tuple[Hashable, ...], part: Structure) -> Structure:
        if len(part) == 3 and part[0] in (tuple, list) and len(part[2]) == 2:
            return *part[:2], tuple(replaced((*place, at), each) for at, each in enumerate(part[2]))
        if len(part) != 2 or part[0] not in (int, float) or not 2**-30 < abs(value := part[1]) < 2**30:
            return part
        if not varies(place, value):
            return part
        numbers.append(value)
        return Number, (part[0], (value > 0) + (value >= 1) + (value > 1))

    named = signature.traits.numbers
    return signature._replace(
        arguments=tuple((name, replaced((name,), x) if name in named else x) for name, x in signature.arguments)
    )


def signature_of(call: Call, steady: bool = False) -> tuple[Signature, list[int]]:
    """The signature, and the values of its lengths. Axes of one size share a variable, and 0 and 1 have none."""
    traits, names = call.traits, structure.names(call.arguments)
    device = _device(names, call.types)
    axes = [length_axes(traits, name, shape) for name, (shape, *_) in zip(names, call.types, strict=True)]
    declared = (each for name, each in zip(names, axes, strict=True) if name in traits.lengths)
    lengths = list(dict.fromkeys(n for each in declared for n in each if n > 1))
    variables = {n: f"n{at}" for at, n in enumerate(lengths)}
    operands = tuple(
        Operand((*(variables.get(n, n) for n in own), *shape[len(own) :]), dtype, needs_gradient)
        for own, (shape, dtype, *_, needs_gradient) in zip(axes, call.types, strict=True)
    )
    written = tuple(at for write in call.writes for at, name in enumerate(names) if name == write)
    return Signature(traits, call.arguments, operands, written, device, call.overrides, steady), lengths


def length_axes(traits: Traits, name: str, shape: Sequence[Any]) -> Sequence[Any]:
    """The first axes of an argument, which may be lengths."""
    return () if name in traits.weights else shape[: max(len(shape) - traits.lengths.get(name, 0), 0)]


def _device(names: Sequence[str], types: Sequence[tuple[Any, ...]]) -> torch.device:
    first = types[0][2]
    for name, (_, _, device, *_) in zip(names, types, strict=True):
        if device != first:
            raise ValidationError(f"{names[0]} is on {first}, but {name} is on {device}. Move them to one device.")
    if first.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{names[0]} is on {first}. Expected tensors on the CPU or on a CUDA device.")
    return first


@options.on_forgetting
def _forget() -> None:
    found.cache_clear()
    _programs.cache_clear()
