"""A call on tensors, and its signature: what is left of it once its lengths and varying numbers are taken out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import Overrides
from kernfold._core.torch import structure
from kernfold._core.torch.structure import Arguments, Structure
from kernfold._core.torch.traits import Traits


class Call(NamedTuple):
    """All that decides a call's program. A plain tuple of these fields will do for a key, and is made sooner."""

    traits: Traits
    arguments: Arguments
    # For each tensor: its shape, dtype and device, and whether it needs a gradient.
    types: tuple[tuple[Any, ...], ...]
    writes: tuple[str, ...]
    overrides: Overrides
    # What else a choice of kernels depends on.
    state: Hashable


class Number:
    """`(Number, (kind, interval))` is the structure of a Python number that the program takes at run time."""


class Operand(NamedTuple):
    shape: tuple[int | str, ...]  # A string is the variable of a length: "n0", "n1" and so on.
    dtype: torch.dtype
    needs_gradient: bool


class Signature(NamedTuple):
    traits: Traits
    arguments: Arguments
    operands: tuple[Operand, ...]
    written: tuple[int, ...]  # The last results go into these operands.
    device: torch.device
    overrides: Overrides
    steady: bool

    def with_numbers(self, varies: Callable[[Hashable, float], bool]) -> Signature:
        """With a `Number` for each for which `varies(place, value)`. It is asked in the order of the arguments."""

        def replaced(place: tuple[Hashable, ...], part: Structure) -> Structure:
            if len(part) == 3 and part[0] in (tuple, list) and len(part[2]) == 2:
                return *part[:2], tuple(replaced((*place, at), each) for at, each in enumerate(part[2]))
            if len(part) != 2 or part[0] not in (int, float) or not 2**-30 < abs(value := part[1]) < 2**30:
                return part
            kind = part[0], (value > 0) + (value >= 1) + (value > 1)
            return (Number, kind) if varies((*place, kind), value) else part

        named = self.traits.numbers
        return self._replace(arguments=tuple((n, replaced((n,), x) if n in named else x) for n, x in self.arguments))


def signature_of(call: Call, steady: bool = False) -> tuple[Signature, list[int]]:
    """The signature, and the values of its lengths. Axes of one size share a variable, and 0 and 1 have none."""
    traits, names = call.traits, structure.names(call.arguments)
    axes = [length_axes(traits, name, shape) for name, (shape, *_) in zip(names, call.types, strict=True)]
    declared = (each for name, each in zip(names, axes, strict=True) if name in traits.lengths)
    lengths = list(dict.fromkeys(n for each in declared for n in each if n > 1))
    variables = {n: f"n{at}" for at, n in enumerate(lengths)}
    operands = tuple(
        Operand((*(variables.get(n, n) for n in own), *shape[len(own) :]), dtype, needs_gradient)
        for own, (shape, dtype, _, needs_gradient) in zip(axes, call.types, strict=True)
    )
    written = tuple(at for write in call.writes for at, name in enumerate(names) if name == write)
    device = _device(names, [each[2] for each in call.types])
    return Signature(traits, call.arguments, operands, written, device, call.overrides, steady), lengths


def length_axes(traits: Traits, name: str, shape: Sequence[int]) -> Sequence[int]:
    """The first axes of an argument, which may be lengths."""
    return () if name in traits.weights else shape[: max(len(shape) - traits.lengths.get(name, 0), 0)]


def _device(names: Sequence[str], devices: Sequence[torch.device]) -> torch.device:
    for name, device in zip(names, devices, strict=True):
        if device != devices[0]:
            raise ValidationError(f"{names[0]} is on {devices[0]}, but {name} is on {device}. Move them to one device.")
    if devices[0].type not in ("cpu", "cuda"):
        raise UnsupportedError(f"{names[0]} is on {devices[0]}. Expected tensors on the CPU or on a CUDA device.")
    return devices[0]
