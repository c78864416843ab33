"""What `explain` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from kernfold._core.options import Backend
from kernfold._core.runtime.arrays import NumpyArray


@dataclasses.dataclass(frozen=True, eq=False)
class TileReport:
    """The tiles of an attention kernel. It skips the empty ones, and evaluates the mask on the partial ones only.

    `size` is a tile's queries and keys, and `empty`, `partial` and `full` are shares of all the tiles. `exact` is false
    if the mask reads an array whose values were not given. What that array decides then counts as partial.
    """

    size: tuple[int, int]
    empty: float
    partial: float
    full: float
    exact: bool
    _marks: NumpyArray = dataclasses.field(repr=False)

    def draw(self, item: int = 0, head: int = 0, most: int = 64) -> str:
        """A line for each tile of queries: # is full, + partial and . empty. Past `most` a side, tiles join."""
        items, heads, rows, columns = self._marks.shape
        marks = self._marks[item if items > 1 else 0, head if heads > 1 else 0]
        height, width = -(-rows // most), -(-columns // most)

        def mark(top: int, left: int) -> str:
            found = set(marks[top : top + height, left : left + width].flat)
            return str(found.pop()) if len(found) == 1 else "+"

        return "\n".join(
            "".join(mark(top, left) for left in range(0, columns, width)) for top in range(0, rows, height)
        )

    def __str__(self) -> str:
        shares = f"{self.empty:.0%} empty, {self.partial:.0%} partial, {self.full:.0%} full"
        return f"{self.size[0]} x {self.size[1]}, {shares}{'' if self.exact else ' before the data is known'}"


@dataclasses.dataclass(frozen=True)
class KernelReport:
    """One kernel of a call. `rows` and `columns` are as the kernel sees them: it folds over the columns."""

    name: str
    key: str
    batch: tuple[int, ...]
    rows: int
    columns: int
    backend: Backend | str
    passed_over: Mapping[str, str]
    config: Mapping[str, int]
    config_source: str
    source: str = dataclasses.field(repr=False)
    tiles: TileReport | None = None
    pruning: str | None = None
    far_field: str | None = None

    def __str__(self) -> str:
        lines = [
            f"{self.name} ({self.key[:12]}): {' x '.join(map(str, (*self.batch, self.rows, self.columns)))} pairs",
            f"  backend: {self.backend}",
            *(f"  not {name}: {reason}" for name, reason in self.passed_over.items()),
            f"  config: {dict(self.config)}, from {self.config_source}",
            *[f"  tiles: {self.tiles}; see .tiles.draw()"] * (self.tiles is not None),
            *[f"  pruning: {self.pruning}"] * (self.pruning is not None),
            *[f"  far field: {self.far_field}"] * (self.far_field is not None),
            f"  source: {len(self.source.splitlines())} lines, in .source",
        ]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The kernels that a call would run."""

    kernels: tuple[KernelReport, ...]

    def __repr__(self) -> str:
        return (
            "\n".join(f"kernel {at}: {kernel}" for at, kernel in enumerate(self.kernels)) or "No kernfold kernel runs."
        )
