"""Launching the recurrent form, token by token: for decoding, for the diagonal scans, and as the careful path."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime.launch import InPlace, Kernel, Output, Strided
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import Named, Pair
from kernfold._recurrences.backends.chunks import Core
from kernfold._recurrences.backends.diagonal import Selective
from kernfold._recurrences.backends.matrix import Matrix
from kernfold._recurrences.backends.triton.sequences import MATRIX_TOKENS, Sequences, matrix_constants, output
from kernfold._recurrences.problems import Recurrence

# A token's array is one number for each head, a vector along the rows or the columns of the state, or just 1.
_NUMBER, _ROWS, _COLUMNS, _ONE = range(4)
# The careful path has few programs, since each one that finds nothing to do costs time. Each has this many entries of
# a state at once, and looks after at most this many heads.
_CAREFUL_PROGRAMS, _CAREFUL_ENTRIES, _CAREFUL_OWNERS = 128, 4096, 32


class WholeSsd(NamedTuple):
    """It takes a core's place where the kernel does all of `ssd`. Its tokens are the call's, with x as v."""

    rates: Array
    dt_bias: Array | None
    skip: Array | None


class Stepwise:
    def __init__(
        self,
        sequences: Sequences,
        config: Config,
        problem: Recurrence,
        core: Core | WholeSsd,
        tokens: Named,
        ends: tuple[bool, bool] = (True, True),
    ) -> None:
        """`ends` says whether the careful path has a first and a last state, as in `Recurrence`."""
        self.sequences, self.config, self.tokens, self.ends = sequences, config, tokens, ends
        self.weights: tuple[Any, ...] = tuple(jax.tree.leaves(core))
        self.dtype = problem.working_dtype
        self.dv = values = tokens["v"].shape[3]
        if isinstance(core, Matrix):
            self.file, constants = "matrix_step", matrix_constants(core, tokens) | {"PARTS": 1}
            decay = _ROWS if "g" in tokens and tokens["g"].shape[3] > 1 else _NUMBER
            self.along = dict(zip(MATRIX_TOKENS, (_ROWS, _ROWS, _COLUMNS, decay, _NUMBER, _ROWS, _ROWS), strict=True))
        elif isinstance(core, WholeSsd):
            heads, size = problem.shape[2], tokens["B"].shape[3]
            self.file, self.weights, self.dtype = "ssd_step", tuple(core), problem.dtype
            self.along = {"C": _ROWS, "B": _ROWS, "v": _COLUMNS, "dt": _NUMBER, "z": _COLUMNS, "count": _ONE}
            constants = {"HEADS": heads, "DK": size, "PARTS": 1, "ROW_STRIDE": 1, "COLUMN_STRIDE": size}
            constants |= {"SOFTPLUS": problem.softplus, "HAS_BIAS": core.dt_bias is not None, "HAS_Z": "z" in tokens}
            constants |= {"SKIPS": 0 if core.skip is None else core.skip.size // heads}
        elif isinstance(core, Selective):
            heads, size, _ = core.rates.shape
            self.file, self.weights, self.dtype = "selective_step", (core.rates.mT,), "float32"
            self.along = {"dt": _COLUMNS, "v": _COLUMNS, "B": _ROWS, "C": _ROWS}
            constants = {"HEADS": heads, "DK": size, "PARTS": 1, "ROW_STRIDE": 1, "COLUMN_STRIDE": size}
        else:
            self.file, self.along = "mean_step", {"k": _COLUMNS, "v": _COLUMNS, "count": _ONE}
            constants = {"HEADS": 1, "DK": 1, "PARTS": 3, "ROW_STRIDE": 1, "COLUMN_STRIDE": 1}
        self.along["restart"] = _NUMBER
        self.heads, self.dk, tile = constants["HEADS"], constants["DK"], min(config["columns"], padded(values, 1))
        self.tiles, self.parts = ceil_div(values, tile), constants["PARTS"]
        layouts = tuple((tokens[name].shape[2] if name in tokens else 0, along) for name, along in self.along.items())
        self.constants = constants | {
            **{"DV": values, "DV_TILE": tile, "PADDED_DK": padded(self.dk, 1), "HAS_G": "g" in tokens},
            **{"TOKENS": (*layouts, (self.heads, _COLUMNS)), "ROWS": _ROWS, "COLUMNS": _COLUMNS, "ONE": _ONE},
            **{"RESTARTS": "restart" in tokens, "CAREFUL": True},
        }

    def forward(self, first: Array, saving: bool, slots: Array | None = None) -> tuple[Pair, Pair | None]:
        """With the `slots` of `Packing.slot_table`, `first` is a pool that is updated in place."""
        out = output((*self.sequences.rows, self.heads, self.dv), self.dtype)
        # `saving` is no constant, so the kernel needs a pointer of this type anyway.
        states = output((self.sequences.max_chunks, *first.shape[1:]) if saving else (1,), "float32")
        in_place = slots is not None
        results = [out, states, InPlace(first) if in_place else Output.like(first)]
        inputs = [int(saving), slots, *self._operands(), None if in_place else first]
        out, states, last = self._launch("steps", {"IN_PLACE": in_place}, inputs, results)
        return (out, last), (states, last) if saving else None

    def backward(self, first: Array, saved: Pair, d_out: Array, d_last: Array) -> tuple[list[Array], Named, Array]:
        """The cotangents of the core's weights, of the tokens and of the first state."""
        columns, rows = ([name for name in self.along if self.along[name] == each] for each in (_COLUMNS, _ROWS))
        sums = self.tiles if self.sequences.site.deterministic else 1
        shape = (*self.sequences.rows, self.heads, sums, self.dk) if rows else (1,)
        zeros = tuple(InPlace(jnp.zeros(shape, "float32")) for _ in range(max(len(rows), 1)))
        d_weights = tuple(output((self.sequences.count, *weight.shape), "float32") for weight in self.weights)
        (states, last), constants = saved, {"SUMS": sums, "CAREFUL": False}
        inputs = [*self._operands(d_out), states, d_last]
        results = [Output.like(d_last), d_weights, tuple(Output.like(self.tokens[name]) for name in columns), zeros]
        d_first, d_weights, d_columns, d_rows = self._launch("steps_back", constants, inputs, results)

        # A NaN that any token meets ends up in one of these.
        total = sum((0 * each).reshape(last.shape[0], -1).sum(1) for each in (last, d_first, *d_weights))
        flags = jnp.repeat(jnp.isnan(total).astype("float32"), self.heads)[:, None]
        changes = dict(zip(columns, d_columns, strict=True))
        changes |= {name: each.sum(3) for name, each in zip(rows, d_rows, strict=False)}
        *found, d_first = self.backward_again(flags, first, d_out, d_last, changes, [*d_weights, d_first])
        # The other arrays only mark restarts and padding.
        d_tokens = {name: jnp.zeros_like(array) for name, array in self.tokens.items()}
        d_tokens |= {name: self.sequences.used(change) for name, change in zip(changes, found, strict=False)}
        return [each.sum(0).mT if each.ndim > 2 else each.sum(0) for each in found[len(changes) :]], d_tokens, d_first

    def forward_again(self, flags: Array, first: Array, out: Array, last: Array) -> Sequence[Array]:
        """Compute again, in `out` and `last`, each head of a sequence that has one of its `flags` set."""
        inputs = [*self._operands(), first if self.ends[0] else None]
        return self._again("steps_again", {}, flags, inputs, (out, last))

    def backward_again(
        self, flags: Array, first: Array, d_out: Array, d_last: Array, changes: Named, rest: Sequence[Array]
    ) -> Sequence[Array]:
        """Do the same in the cotangents: the tokens' as `step_back` orders them, the weights' and the state's."""
        along = {name: self.along[name] for name in self.tokens} | {"scale": _NUMBER}
        constants = {"CHANGES": tuple(along.get(name, -1) for name in changes)}
        tile = self.parts, padded(self.dk, 1), self._careful_tile
        kept = output((self.sequences.max_chunks, self.heads, *tile), "float32")
        inputs = [*self._operands(d_out), first if self.ends[0] else None, d_last if self.ends[1] else None]
        return self._again("steps_back_again", constants, flags, inputs, (*changes.values(), *rest), kept)

    @property
    def _careful_tile(self) -> int:
        return min(padded(self.dv, 1), 512, max(1, _CAREFUL_ENTRIES // padded(self.dk, 1)))

    def _again(
        self,
        name: str,
        constants: Mapping[str, object],
        flags: Array,
        inputs: Sequence[object],
        results: Sequence[Array],
        *scratch: Output,
    ) -> Sequence[Array]:
        constants = {**self.constants, **constants, "DV_TILE": self._careful_tile, "OWNERS": _CAREFUL_OWNERS}
        constants |= {"FLAGS": flags.shape[1], "HAS_FIRST": self.ends[0], "HAS_LAST": self.ends[1]}
        programs = max(min(flags.shape[0], _CAREFUL_PROGRAMS), ceil_div(flags.shape[0], _CAREFUL_OWNERS))
        kernel = Kernel(self.sequences.source(constants, "steps", self.file, "careful"), name, programs, 8, 1)
        written = jax.tree.map(InPlace, tuple(results))
        return self.sequences.launch(kernel, [flags.shape[0], flags, *inputs], [*scratch, written])[-1]

    def _operands(self, *d_out: Array) -> tuple[tuple[Strided, ...], tuple[Array, ...]]:
        """v stands in for the arrays that the model lacks. Kernels count the tokens of all rows along one axis."""
        arrays = *(self.tokens.get(name, self.tokens["v"]) for name in self.along), *d_out
        return tuple(Strided(x.reshape(-1, *x.shape[2:]), fixed_axes=2) for x in arrays), self.weights

    def _launch(self, name: str, constants: dict[str, int], inputs: list[Any], results: list[Any]) -> Any:
        source = self.sequences.source(self.constants | constants, "steps", self.file)
        kernel = Kernel(source, name, self.sequences.count * self.heads * self.tiles, self.config["warps"], 1)
        return self.sequences.launch(kernel, inputs, results)
