"""Any core token by token. The diagonal ones have a gradient here too."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from kernfold._backends.base import Config
from kernfold._backends.recurrences.base import Named, Recurrence
from kernfold._backends.recurrences.chunks import Core
from kernfold._backends.recurrences.diagonal import Selective
from kernfold._backends.recurrences.matrix import Matrix
from kernfold._backends.recurrences.triton.program import (
    MATRIX_TOKENS,
    Grid,
    Program,
    blank,
    flag,
    matrix_constants,
    working_dtype,
)
from kernfold._codegen.layout import ceil_div
from kernfold._codegen.triton import padded
from kernfold._runtime.arrays import Array

# A token's array is one number for each head, or a vector along the rows or the columns of the state.
_NUMBER, _ROWS, _COLUMNS = range(3)


class Stepwise:
    def __init__(self, program: Program, config: Config, problem: Recurrence, core: Core, tokens: Named) -> None:
        self.program, self.config, self.tokens = program, config, tokens
        self.weights, self.dtype = tuple(jax.tree.leaves(core)), working_dtype(problem.dtype)
        self.values = values = tokens["v"].shape[3]
        if isinstance(core, Matrix):
            self.file, constants = "matrix_step", matrix_constants(core, tokens) | {"PARTS": 1}
            decay = _ROWS if "g" in tokens and tokens["g"].shape[3] > 1 else _NUMBER
            self.along = dict(zip(MATRIX_TOKENS, (_ROWS, _ROWS, _COLUMNS, decay, _NUMBER, _ROWS, _ROWS), strict=True))
        elif isinstance(core, Selective):
            heads, size, _ = core.rates.shape
            self.file, self.weights, self.dtype = "selective_step", (core.rates.mT,), "float32"
            self.along = {"dt": _COLUMNS, "v": _COLUMNS, "B": _ROWS, "C": _ROWS, "g": _NUMBER}
            constants = {"HEADS": heads, "SIZE": size, "PARTS": 1, "ROW_STRIDE": 1, "COLUMN_STRIDE": size}
        else:
            self.file, self.along = "mean_step", {"k": _COLUMNS, "v": _COLUMNS, "count": _NUMBER, "forget": _NUMBER}
            constants = {"HEADS": 1, "SIZE": 1, "PARTS": 3, "ROW_STRIDE": 1, "COLUMN_STRIDE": 1}
        self.heads, self.size, tile = constants["HEADS"], constants["SIZE"], min(config["columns"], padded(values, 1))
        self.tiles = ceil_div(values, tile)
        layouts = tuple((tokens[name].shape[2] if name in tokens else 0, along) for name, along in self.along.items())
        self.constants = constants | {
            **{"VALUES": values, "VALUE_TILE": tile, "PADDED_SIZE": padded(self.size, 1), "HAS_G": "g" in tokens},
            **{"TOKENS": (*layouts, (self.heads, _COLUMNS)), "ROWS": _ROWS, "COLUMNS": _COLUMNS},
        }

    def forward(self, first: Array, saving: bool, turns: Array | None = None) -> tuple[tuple[Array, Array], Any]:
        """With the `turns` of a `Packing`, `first` is a pool, which is updated in place."""
        constants = {"IN_PLACE": turns is not None, "SLOTS": 0 if turns is None else len(first)}
        out = blank((*self.program.rows, self.heads, self.values), self.dtype)
        results = [out, blank((self.program.chunks, *first.shape[1:]), "float32", saving), first]
        inputs = [flag(saving), turns, *self._operands(), first]
        out, states, last = self._launch("steps", constants, inputs, results, int(turns is not None))
        return (out, last), states if saving else None

    def backward(self, states: Array, d_out: Array, d_last: Array) -> tuple[list[Array], Named, Array]:
        """The cotangents of the core's weights, of the tokens and of the first state."""
        columns, rows = ([name for name in self.along if self.along[name] == each] for each in (_COLUMNS, _ROWS))
        sums = self.tiles if self.program.routine.site.deterministic else 1
        shape = (*self.program.rows, self.heads, sums, self.size) if rows else (1,)
        zeros = tuple(jnp.zeros(shape, "float32") for _ in range(max(len(rows), 1)))
        d_weights = tuple(blank((self.program.sequences, *weight.shape), "float32") for weight in self.weights)
        inputs = [*self._operands(), states, d_out, d_last, zeros]
        results = [d_last, d_weights, tuple(self.tokens[name] for name in columns), zeros]
        d_first, d_weights, d_columns, d_rows = self._launch("steps_back", {"SUMS": sums}, inputs, results, len(zeros))
        # The other arrays only mark restarts and padding.
        d_tokens = {name: jnp.zeros_like(array) for name, array in self.tokens.items()}
        d_tokens |= {name: self.program.used(change) for name, change in zip(columns, d_columns, strict=True)}
        d_tokens |= {name: change.sum(3) for name, change in zip(rows, d_rows, strict=False)}
        return [each.sum(0).mT if each.ndim > 2 else each.sum(0) for each in d_weights], d_tokens, d_first

    def _operands(self) -> tuple[Any, Any]:
        return tuple(self.tokens.get(name) for name in self.along), self.weights

    def _launch(self, name: str, constants: Any, inputs: Any, results: Any, in_place: int = 0) -> Any:
        grid = Grid(self.program.sequences * self.heads * self.tiles, self.config["warps"])
        return self.program.launch(
            ("steps", self.file), name, self.constants | constants, grid, inputs, results, in_place
        )
