"""The matrix core on tensor cores. `prepare` and `gradients` take all chunks at once, and `carry` one by one.

Products multiply what is excluded by 0, and group the factors anew. So the kernels flag each head of a sequence that
comes out huge or NaN, and `Stepwise` computes those again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import triton
from kernfold._core.runtime.arrays import Array
from kernfold._core.runtime.launch import InPlace
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import Named
from kernfold._recurrences.backends.matrix import Matrix
from kernfold._recurrences.backends.triton.program import (
    MATRIX_TOKENS,
    Grid,
    Program,
    blank,
    flag,
    matrix_constants,
    working_dtype,
)
from kernfold._recurrences.backends.triton.stepwise import Stepwise
from kernfold._recurrences.problems import Recurrence

Four = tuple[Array | None, ...]

# A descriptor's rows are multiples of 16 bytes, and a product's sides are at least 16.
_ALIGNMENT, _LEAST_TILE = 8, 16


class _Prepared(NamedTuple):
    """What `carry` takes. Its file explains the names."""

    sides: Four  # q, r, k and b
    factors: Array | None  # for each token and each of those, unless they have their decays in them
    scores: Four  # qk, qb, rk and the inverse
    whole: Array

    def reversed(self) -> _Prepared:
        qk, qb, rk, inverse = self.scores
        return self._replace(sides=(*self.sides[2:], *self.sides[:2]), scores=(qk, rk, qb, inverse))


class Chunked:
    def __init__(self, program: Program, config: Config, problem: Recurrence, core: Matrix, tokens: Named) -> None:
        self.program, self.config, self.core, self.given = program, config, core, tokens
        self.dtype, self.ends = working_dtype(problem.dtype), problem.ends
        self.by_channel = bool(core.lag) or "a" in tokens or ("g" in tokens and tokens["g"].shape[3] > 1)
        self.feeds, self.is_direct = "beta" in tokens or "a" in tokens, "beta" not in tokens
        self.tokens = {
            name: x if name in ("g", "beta", "restart") else _aligned(x.astype(self.dtype))
            for name, x in tokens.items()
        }
        if self.by_channel:
            self.tokens["g"] = _aligned(
                jnp.broadcast_to(tokens["g"], (*program.rows, core.heads, tokens["k"].shape[3]))
            )
        self.size, self.values = self.tokens["k"].shape[3], self.tokens["v"].shape[3]
        self.padded_size = padded(self.size)
        self.value_tile = min(max(config["columns"], _LEAST_TILE), padded(self.values))
        self.padded_values = ceil_div(self.values, self.value_tile) * self.value_tile
        step = 128 if self.dtype == "bfloat16" and program.chunk == 64 else 64 if self.dtype == "bfloat16" else 32
        self.constants = matrix_constants(core, self.tokens) | {
            **{f"{name.upper()}_HEADS": tokens[name].shape[2] for name in "qkv"},
            **{"PADDED_SIZE": self.padded_size, "SIZE_STEP": _step(self.size, step)},
            **{"PADDED_VALUES": self.padded_values, "VALUE_STEP": _step(self.values, step)},
            **{"BY_CHANNEL": self.by_channel, "LEVELS": program.chunk.bit_length() - 1},
            **{"IN_BFLOAT16": self.dtype == "bfloat16", "FLAGS": self.padded_values // self.value_tile},
            "PRECISION": "tf32x3" if problem.dtype == "float32" else "tf32",
        }
        self.steps = Stepwise(program, config, problem, core, self.tokens)

    def forward(self, first: Array, saving: bool) -> tuple[tuple[Array, Array], Any]:
        prepared, wide = self._prepare(), _aligned(first, (2, 3))
        out, fed, states, last, flags = self._carry(prepared, self.tokens["v"], wide, reverse=False, saving=saving)
        out, last = self.steps.forward_again(flags, wide, out, last, self.ends)
        results = out[..., : self.given["v"].shape[3]], _state_like(last, first, self.ends[1])
        return results, (prepared, fed, states) if saving else None

    def backward(self, first: Array, saved: Any, d_out: Array, d_last: Array) -> tuple[list[Array], Named, Array]:
        """The cotangents of the core's weights, of the tokens and of the first state."""
        (prepared, fed, states), d_out, d_last = saved, _aligned(d_out), _aligned(d_last, (2, 3))
        d_v, d_fed, d_states, d_first, flags = self._carry(prepared.reversed(), d_out, d_last, True, saving=True)
        like = {name: self.tokens.get(name, d_v) for name in MATRIX_TOKENS if name != "v"}
        blanks = tuple(self._each_token(x.shape[3], x.dtype, name in self.tokens) for name, x in like.items())
        inputs = (fed, states), (d_out, d_fed if self.is_direct else d_v, d_states)
        results = [blanks, self._each_token(1, "float32"), InPlace(flags)]
        found, d_scale, flags = self._each_chunk("gradients", inputs, results, crowded=not self.feeds)
        changes = dict(zip((*MATRIX_TOKENS, "scale"), (*found[:2], d_v, *found[2:], d_scale), strict=True))
        wide = _aligned(first, (2, 3))
        *found, d_scale, d_first = self.steps.backward_again(flags, wide, d_out, d_last, changes, [d_first], self.ends)
        changes = dict(zip(MATRIX_TOKENS, found, strict=True))
        d_tokens = {
            name: _summed_like(self.program.used(changes[name]), array) if name in changes else jnp.zeros_like(array)
            for name, array in self.given.items()
        }
        return [self.program.used(d_scale).sum()], d_tokens, _state_like(d_first, first, self.ends[0])

    def _each_token(self, width: int, dtype: Any, is_needed: bool = True) -> Any:
        return blank((*self.program.rows, self.core.heads, width), dtype, is_needed)

    def _each_chunk(self, name: str, inputs: Any, results: Any, crowded: bool = False) -> Any:
        """`crowded` says that without a decay the kernel would take just too many registers for a third program."""
        inputs = [tuple(self.tokens.get(name) for name in MATRIX_TOKENS), self.core.scale, *inputs]
        files = "products", "by_channel" if self.by_channel else "by_head"
        constants = self.constants | {"CHANNEL_TILE": _step(self.size, self.config["channels"])}
        fits = crowded and self.dtype == "bfloat16" and "g" not in self.tokens
        # One warp for each 16 tokens, which are the rows of one instruction.
        grid = Grid(
            self.program.chunks * self.core.heads,
            self.program.chunk // 16,
            1,
            triton.THIRD_OF_REGISTERS if fits else None,
        )
        return self.program.launch(files, name, constants, grid, inputs, results)

    def _prepare(self) -> _Prepared:
        count, chunk = self.program.chunks * self.core.heads, self.program.chunk
        has_side = True, self.feeds, self.is_direct, self.feeds
        has_scores = self.is_direct, self.feeds, self.is_direct and self.feeds, self.feeds
        sides = tuple(self._each_token(self.size, self.dtype, each) for each in has_side)
        results = [
            sides if self.by_channel else blank((count, chunk, 4), "float32"),
            tuple(blank((count, chunk, chunk), self.dtype, each) for each in has_scores),
            blank((count, self.padded_size if self.by_channel else 1), "float32"),
        ]
        decayed, scores, whole = self._each_chunk("prepare", (), results, crowded=self.feeds)
        sides, factors = (decayed, None) if self.by_channel else (tuple(self.tokens[name] for name in "qkkk"), decayed)
        return _Prepared(_those(has_side, sides), factors, _those(has_scores, scores), whole)

    def _carry(self, prepared: _Prepared, values: Array, first: Array, reverse: bool, saving: bool) -> Any:
        """Out, what was fed, the chunks' states, the last state and the flags."""
        sides = dict(zip("QRKB", prepared.sides, strict=True))
        tile, (has_first, has_last) = self.value_tile, self.ends[:: -1 if reverse else 1]
        constants = self.constants | {
            **{f"{name}_HEADS": 1 if side is None else side.shape[2] for name, side in sides.items()},
            **{"HAS_Q": sides["Q"] is not None, "HAS_K": sides["K"] is not None},
            **{"V_HEADS": values.shape[2], "VALUE_TILE": tile, "REVERSE": reverse},
            **{"HAS_FIRST": has_first, "HAS_LAST": has_last},
        }
        results = (
            self._each_token(self.values, self.dtype),
            self._each_token(self.values, self.dtype, saving and self.feeds and sides["Q"] is not None),
            blank((self.program.chunks, self.core.heads, self.padded_values, self.size), self.dtype, saving),
        )
        flags = blank((self.program.sequences * self.core.heads, self.padded_values // tile), "float32")
        grid = Grid(flags.shape[0] * flags.shape[1], self.config["warps"], self._stages(tile))
        inputs = [flag(saving), *prepared[:3], values, prepared.whole, first if has_first else None]
        blanks = [results, blank(first.shape, first.dtype, has_last), flags]
        found, *rest = self.program.launch(("products", "carry"), "carry", constants, grid, inputs, blanks)
        return *found, *rest

    def _stages(self, tile: int) -> int:
        """As many as fit in shared memory beside the results, since finding that out by compiling is slow."""
        chunk, size = self.program.chunk, self.padded_size
        sides = 1 + 2 * self.feeds + self.is_direct if self.by_channel else 2
        scores = 1 + self.feeds + 2 * (self.feeds and self.is_direct)
        room = triton.shared_bytes(self.program.routine.site.architecture) // jnp.dtype(self.dtype).itemsize
        fitting = (room - tile * (size + 2 * chunk)) // (chunk * (sides * size + scores * chunk + tile))
        return max(1, min(self.config["stages"], fitting))


def _step(width: int, most: int) -> int:
    """The tile of a loop over a vector. It is half the usual if that covers the vector more closely."""
    step = min(padded(width), most)
    return step // 2 if step >= 64 and -width % step >= step // 2 else step


def _aligned(array: Array, axes: tuple[int, ...] = (3,)) -> Array:
    return jnp.pad(array, [(0, -size % _ALIGNMENT * (axis in axes)) for axis, size in enumerate(array.shape)])


def _state_like(aligned: Array, state: Array, is_written: bool) -> Array:
    return aligned[..., : state.shape[2], : state.shape[3]] if is_written else jnp.zeros_like(state)


def _those(are_there: tuple[bool, ...], arrays: Four) -> Four:
    return tuple(array if is_there else None for is_there, array in zip(are_there, arrays, strict=True))


def _summed_like(change: Array, array: Array) -> Array:
    """Over the heads, or the channels, that share each entry of the array. Those of padding are 0."""
    batch, length, heads, width = array.shape
    change = change[..., :width] if width > 1 else change
    if change.shape != array.shape:
        change = change.reshape(batch, length, heads, change.shape[2] // heads, width, -1).sum((3, 5), "float32")
    return change.astype(array.dtype)
