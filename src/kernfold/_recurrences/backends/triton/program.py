"""What the kernels of one call share: its sequences, its constants, and the way to launch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kernfold._core.codegen.triton import constant_lines, kernel_file
from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import Kernel, Output
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import FORGET, LEAST_SCORE, MOST_DRIFT, MOST_RESULT, Named, Packing, least_key
from kernfold._recurrences.backends.matrix import Matrix

MATRIX_TOKENS = ("q", "k", "v", "g", "beta", "a", "b")


class Grid(NamedTuple):
    programs: int
    warps: int
    stages: int = 1
    registers: int | None = None


def working_dtype(dtype: str) -> str:
    """A state, or a gradient, can be out of float16's range."""
    return "bfloat16" if dtype == "bfloat16" else "float32"


def blank(shape: Sequence[int], dtype: Any, is_needed: bool = True) -> Any:
    """A result. A kernel has the same arguments for every model, so one that it does not write is just tiny."""
    return Output(tuple(shape) if is_needed else (1,), jnp.dtype(dtype).name)


def flag(value: bool) -> Array:
    """An operand, where a constant would make a gradient compile its forward kernel twice."""
    return jnp.full(1, value, "int32")


def matrix_constants(core: Matrix, tokens: Named) -> dict[str, Any]:
    size, values = tokens["k"].shape[3], tokens["v"].shape[3]
    return {
        **{"HEADS": core.heads, "SIZE": size, "VALUES": values, "LAG": core.lag},
        **{"ROW_STRIDE": 1 if core.transposed else values, "COLUMN_STRIDE": size if core.transposed else 1},
        **{"HAS_G": "g" in tokens, "DELTA": "beta" in tokens, "FEEDS": "beta" in tokens or "a" in tokens},
    }


@dataclasses.dataclass(frozen=True)
class Program:
    routine: TritonRoutine
    rows: tuple[int, ...]  # B and T
    packing: Packing | None
    chunk: int

    @property
    def is_packed(self) -> bool:
        return self.packing is not None and self.packing.starts is not None

    @property
    def sequences(self) -> int:
        return len(self.packing.slots) if self.packing else self.rows[0]

    @property
    def length(self) -> int:
        """Of each sequence, unless they are packed."""
        return 1 if self.packing else self.rows[1]

    @property
    def chunks(self) -> int:
        """At most."""
        if self.is_packed:
            return min(self.rows[1], (self.rows[1] + self.sequences * (self.chunk - 1)) // self.chunk)
        return self.sequences * ceil_div(self.length, self.chunk)

    @functools.cached_property
    def table(self) -> Array:
        if not self.packing or not self.is_packed:
            return jnp.full(1, self.length, "int32")
        starts = self.packing.bounds
        stops = jnp.cumsum((jnp.diff(starts) + self.chunk - 1) // self.chunk, dtype="int32")
        owners = jnp.searchsorted(stops, jnp.arange(self.chunks, dtype="int32"), "right", method="compare_all")
        parts = jnp.full(1, self.sequences), starts, jnp.pad(stops, (1, 0)), owners.clip(max=self.sequences - 1)
        return jnp.concatenate(parts, dtype="int32")

    def used(self, array: Array) -> Array:
        """No kernel writes a token that is in no sequence."""
        return self.packing.without_unused(array) if self.packing and self.is_packed else array

    def launch(
        self,
        files: Sequence[str],
        name: str,
        constants: Mapping[str, Any],
        grid: Grid,
        inputs: Sequence[Any],
        results: Sequence[Any],
    ) -> Any:
        """The table comes before the inputs, of which any may be None. The results keep their tuples."""
        constants = {
            **{"PACKED": self.is_packed, "CHUNK": self.chunk},
            **{"RAGGED": self.is_packed or self.length % self.chunk != 0, "FORGET": FORGET, "LEAST_SCORE": LEAST_SCORE},
            **{"LEAST_KEY": least_key("float32"), "MOST_DRIFT": MOST_DRIFT, "MOST_RESULT": MOST_RESULT},
            **constants,
        }
        texts = [kernel_file(__package__, f"kernels/{file}") for file in ("common", *files)]
        source = "\n\n".join(["import triton.language as tl", constant_lines(constants), *texts])
        # The table also stands in for what is missing, which no kernel reads.
        given = jax.tree.map(lambda x: self.table if x is None else x, [None, *inputs], is_leaf=lambda x: x is None)
        found = self.routine.launch(Kernel(source, name, *grid), *given, *results)
        return jax.tree.unflatten(jax.tree.structure(results), found)
