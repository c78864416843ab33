"""A reduction apart from its arrays, which an iteration runs many times. Equal ones share what JAX has compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from kernfold._core.options import Options, Overrides, resolve
from kernfold._core.runtime.arrays import AnyArray
from kernfold._pairwise.formula.build import Request, build
from kernfold._pairwise.formula.tape import PreparedCall
from kernfold._pairwise.frameworks.base import Framework
from kernfold._pairwise.problems.problem import NUMBERS


@dataclasses.dataclass(frozen=True)
class OpenFold:
    """The operands at `slots` change from one run to the next."""

    framework: Framework
    request: Request
    overrides: Overrides
    options: Options  # They decide the kernels too, so they are compared.
    slots: tuple[int, ...]

    @classmethod
    def of(cls, call: PreparedCall, names: Sequence[str], *rest: Any) -> Self:
        slots = tuple(map([variable.name for variable in call.variables].index, names))
        return cls(call.framework, call.request, call.overrides, resolve(call.overrides), slots, *rest)

    def filled(self, operands: Sequence[AnyArray], *changing: AnyArray) -> list[AnyArray]:
        given = dict(zip(self.slots, changing, strict=True))
        return [given.get(at, operand) for at, operand in enumerate(operands)]

    def run(self, operands: Sequence[AnyArray], *changing: AnyArray) -> AnyArray:
        return self.framework.fold(build, self.request, self.overrides, self.filled(operands, *changing))[0]

    @property
    def layouts(self) -> list[str]:
        return [slot[0] for slot in self.request[2]]

    @property
    def ignores_order(self) -> bool:
        """Whether a pair's value stays the same when points are moved to other rows."""
        return set(self.layouts) <= {"i", "j", "", NUMBERS} and all(line[0] != "index" for line in self.request[0])

    def taken(self, operands: Sequence[AnyArray], **positions: AnyArray) -> list[AnyArray]:
        """The operands, with these rows of those along i or j."""
        return [
            self.framework.gathered(operand)[..., positions[layout], :] if layout in positions else operand
            for operand, layout in zip(operands, self.layouts, strict=True)
        ]
