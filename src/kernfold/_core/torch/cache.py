"""Finding the program for a call on tensors. A call that has been seen costs one look-up."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernfold._core import options
from kernfold._core.dispatch import wisdom
from kernfold._core.torch import passes
from kernfold._core.torch.passes import Program
from kernfold._core.torch.signatures import Call, Signature, signature_of

_MOST_CALLS, _MOST_SIGNATURES, _MOST_PROGRAMS = 2048, 256, 32
# So many values of a number are constants, each in a program of its own. Kernels are a little faster with those.
_MOST_CONSTANTS = 2


class Found(NamedTuple):
    """A program, and what it takes before the tensors in one call."""

    program: Program
    scalars: tuple[float, ...]
    needs_gradient: tuple[bool, ...]

    def checked(self, tensors: Sequence[Tensor]) -> Program:
        for check in self.program.checks:
            check(self.scalars, tensors)
        return self.program


def state(overrides: options.Overrides) -> Hashable:
    # The default dtype is that of a quotient of integers in `score`.
    return options.resolve(overrides), wisdom.state(), torch.get_default_dtype()


@functools.lru_cache(maxsize=_MOST_CALLS)
def found(call: Call, steady: bool = False) -> Found:
    signature, lengths = signature_of(call, steady)
    constants, met = _constants(signature.with_numbers(lambda *_: True), call.state), []

    def varies(place: Hashable, value: float) -> bool:
        known = constants.setdefault(place, set())
        met.append((known, value, value not in known and len(known) >= _MOST_CONSTANTS))
        return met[-1][2]

    signature = signature.with_numbers(varies)
    programs = _programs(signature, call.state)
    # Threads may trace the same call at once, which only costs time.
    for program in tuple(programs):
        if (variables := program.variables(*lengths)) is not None:
            break
    else:
        programs.append(program := passes.program(signature, lengths))
        variables = program.variables(*lengths)
    assert variables is not None
    # Only now are these values known to be allowed, and with them all the others of their intervals.
    for known, value, _ in (each for each in met if not each[2]):
        known.add(value)
    return Found(program, (*variables, *(value for _, value, is_operand in met if is_operand)), _needs(signature))


def dry(call: Call, steady: bool) -> Found:
    """For `explain`."""
    signature, lengths = signature_of(call, steady)
    return Found(passes.dry_program(signature, lengths), tuple(lengths), _needs(signature))


def _needs(signature: Signature) -> tuple[bool, ...]:
    return tuple(each.needs_gradient for each in signature.operands)


@functools.lru_cache(maxsize=_MOST_SIGNATURES)
def _programs(signature: Signature, state: Hashable) -> collections.deque[Program]:
    return collections.deque(maxlen=_MOST_PROGRAMS)


@functools.lru_cache(maxsize=_MOST_SIGNATURES)
def _constants(signature: Signature, state: Hashable) -> dict[Hashable, set[float]]:
    """The values that each number has had as a constant."""
    return {}


for _cache in (found, _programs, _constants):
    options.on_forgetting(_cache.cache_clear)
