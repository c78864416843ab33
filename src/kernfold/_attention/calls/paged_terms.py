"""The arguments that paged attention shares with `attention`, as the same expressions of one pair."""

from __future__ import annotations

import dataclasses
from typing import Any

from jax import Array

from kernfold._attention.calls.hoisting import Reader
from kernfold._attention.calls.terms import Terms
from kernfold._attention.problems.dense import Shape


class _PagedReader(Reader):
    """Hoists nothing along i or j, since a table would be as long as the longest sequence that the cache could hold."""

    def __init__(self, shape: Shape) -> None:
        # So no array passes for one with an entry for each position.
        super().__init__(shape._replace(rows=0, columns=0))

    def _indices(self, *arguments: Any) -> list[Any]:  # type: ignore[override]
        b, h, *positions = super()._indices(*arguments)
        return [b, h, *(dataclasses.replace(each, axes=None, slopes=None) for each in positions)]


class PagedTerms(Terms):
    """A sequence is a batch item. Rows and columns are both positions in it, so nothing depends on any length."""

    def __init__(self, q: Array, sequences: int, key_heads: int, value_width: int) -> None:
        _, heads, width = q.shape
        super().__init__(Shape((sequences,), 1, 1, heads, key_heads, width, value_width, q.dtype.name, ()))
        self._reader = _PagedReader(self.shape)

    @property
    def tables(self) -> list[Array]:
        """Each has an axis for the sequences and one for the heads, of which either may have length 1."""
        return self._reader.tables
