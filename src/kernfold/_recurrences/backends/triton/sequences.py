"""What the kernels of one call share: its sequences, their chunks, and the way to launch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kernfold._core.codegen.triton import constant_lines, kernel_file
from kernfold._core.dispatch.backend import Site
from kernfold._core.jax.indexing import searchsorted
from kernfold._core.lengths import Length, faster_if_steady, is_multiple
from kernfold._core.runtime.launch import Kernel, Launcher, Output
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import (
    FORGET,
    LEAST_SCORE,
    MOST_DRIFT,
    MOST_RESULT,
    NORM_EPSILON,
    Named,
    Packing,
    least_key,
)
from kernfold._recurrences.backends.matrix import Matrix

MATRIX_TOKENS = ("q", "k", "v", "g", "beta", "a", "b")


def output(shape: Sequence[int], dtype: DTypeLike) -> Output:
    return Output(tuple(shape), jnp.dtype(dtype).name)


def matrix_constants(core: Matrix, tokens: Named) -> dict[str, Any]:
    dk, dv = tokens["k"].shape[3], tokens["v"].shape[3]
    return {
        **{"HEADS": core.heads, "DK": dk, "DV": dv, "LAG": core.lag},
        **{"NORMALIZE": core.normalize_qk, "NORM_EPSILON": NORM_EPSILON},
        **{"ROW_STRIDE": 1 if core.transposed else dv, "COLUMN_STRIDE": dk if core.transposed else 1},
        **{"HAS_G": "g" in tokens, "DELTA": "beta" in tokens, "FEEDS": "beta" in tokens or "a" in tokens},
    }


@dataclasses.dataclass(frozen=True)
class Sequences:
    """Their number and their lengths reach a kernel at run time. It is compiled only for whether chunks are ragged."""

    launcher: Launcher[Array]
    site: Site
    rows: tuple[int, ...]  # B and T
    packing: Packing | None
    chunk: int
    # Whether an empty sequence gets a chunk too, and enough chunks are left over for the tokens of no sequence.
    covers_all: bool = False

    @property
    def is_packed(self) -> bool:
        return self.packing is not None and self.packing.starts is not None

    @property
    def count(self) -> int:
        return self.packing.slots.shape[0] if self.packing else self.rows[0]

    @property
    def common_length(self) -> int:
        return 1 if self.packing else self.rows[1]

    @property
    def max_chunks(self) -> int:
        if self.is_packed and self.covers_all:
            return ceil_div(self.rows[1], self.chunk) + self.count
        if self.is_packed:
            return min(self.rows[1], (self.rows[1] + self.count * (self.chunk - 1)) // self.chunk)
        return self.count * ceil_div(self.common_length, self.chunk)

    @functools.cached_property
    def _lengths(self) -> int | tuple[Array, Array, Array]:
        """The first argument of every kernel, which `kernels/common.py` describes."""
        if not self.packing or not self.is_packed:
            return self.common_length
        starts = self.packing.bounds
        stops = jnp.cumsum(
            jnp.maximum((jnp.diff(starts) + self.chunk - 1) // self.chunk, int(self.covers_all)), dtype="int32"
        )
        owners = searchsorted(stops, jnp.arange(self.max_chunks, dtype="int32"), "right")
        return starts, jnp.pad(stops, (1, 0)), owners.clip(max=self.count - 1)

    def used(self, array: Array) -> Array:
        """No kernel writes a token that is in no sequence."""
        return self.packing.without_unused(array) if self.packing and self.is_packed else array

    def source(self, constants: Mapping[str, object], *files: str) -> str:
        length, chunk = self.common_length, self.chunk
        if isinstance(length, Length):
            # The masks of ragged chunks take registers, and make a gradient up to half as slow again.
            faster_if_steady(lambda variables: length.among(variables) % chunk == 0)
        shared = {
            **{"PACKED": self.is_packed, "RAGGED": self.is_packed or not is_multiple(length, chunk)},
            **{"CHUNK": self.chunk, "FORGET": FORGET, "LEAST_SCORE": LEAST_SCORE},
            **{"LEAST_KEY": least_key("float32"), "MOST_DRIFT": MOST_DRIFT, "MOST_RESULT": MOST_RESULT},
        }
        texts = [kernel_file(__package__, f"kernels/{file}") for file in ("common", *files)]
        return "\n\n".join(["import triton.language as tl", constant_lines({**shared, **constants}), *texts])

    def launch(self, kernel: Kernel, inputs: list[Any], results: list[Any]) -> Any:
        """The results come back in their own tuples. A kernel never touches an input or a result that is None."""
        # Some array must stand in for a missing one, since kernels compute addresses that they never use.
        unused = next(each for each in jax.tree.leaves(inputs) if isinstance(each, jax.Array))
        given = jax.tree.map(lambda x: unused if x is None else x, [*inputs, *results], is_leaf=lambda x: x is None)
        return jax.tree.unflatten(jax.tree.structure(results), self.launcher(kernel, self._lengths, *given))
