"""Launching the chunkwise form on tensor cores. `prepare` and `gradients` are parallel over chunks, and `carry` is not.

Matmuls multiply what is masked by 0, and regroup the factors. So the kernels flag each head of a sequence that comes
out huge or NaN, and `Stepwise` computes those again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import triton
from kernfold._core.runtime.launch import InPlace, Kernel, Output
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import Named, Pair
from kernfold._recurrences.backends.chunks import Core
from kernfold._recurrences.backends.matrix import Matrix
from kernfold._recurrences.backends.triton.sequences import MATRIX_TOKENS, Sequences, matrix_constants, output
from kernfold._recurrences.backends.triton.stepwise import Stepwise
from kernfold._recurrences.problems import Recurrence

# `carry` reads q, k and v by TMA, whose rows must start at multiples of 16 bytes. So here they are not `Strided` but
# contiguous, and their head dimension is padded to a multiple of this.
_ALIGNMENT = 8
# A key's size times the value columns that fit in registers beside rows of a transition.
_MOST_OFFSETS = 128 * 128
_JOIN_TILE = 16


class _Prepared(NamedTuple):
    """What `carry` takes. Its file explains the names."""

    sides: tuple[Array | None, ...]  # q, r, k and b
    factors: Array | None  # the decay of each token's four sides, unless it is in them already
    scores: tuple[Array | None, ...]  # qk, qb, rk and the inverse
    whole: Array

    def reversed(self) -> _Prepared:
        qk, qb, rk, inverse = self.scores
        return self._replace(sides=(*self.sides[2:], *self.sides[:2]), scores=(qk, rk, qb, inverse))


# The gradient keeps that, v as the kernels take it, what was fed, and the state before each chunk.
_Saved = tuple[_Prepared, Array, Array | None, Array]


class Chunked:
    def __init__(self, sequences: Sequences, config: Config, problem: Recurrence, core: Core, tokens: Named) -> None:
        assert isinstance(core, Matrix)
        self.sequences, self.config, self.core, self.given = sequences, config, core, tokens
        self.dtype, self.ends, self.owners = problem.working_dtype, problem.ends, sequences.count * core.heads
        self.by_channel = bool(core.lag) or "a" in tokens or ("g" in tokens and tokens["g"].shape[3] > 1)
        self.feeds, self.is_direct = "beta" in tokens or "a" in tokens, "beta" not in tokens
        self.tokens = {
            name: x if name in ("g", "beta", "restart") else _aligned(x.astype(self.dtype))
            for name, x in tokens.items()
        }
        if self.by_channel:
            self.tokens["g"] = _aligned(
                jnp.broadcast_to(tokens["g"], (*sequences.rows, core.heads, tokens["k"].shape[3]))
            )
        self.dk, self.dv = self.tokens["k"].shape[3], self.tokens["v"].shape[3]
        self.padded_dk = padded(self.dk)
        self.dv_tile = padded(min(config["columns"], self.dv))
        self.padded_dv = ceil_div(self.dv, self.dv_tile) * self.dv_tile
        step = 128 if self.dtype == "bfloat16" and sequences.chunk == 64 else 64 if self.dtype == "bfloat16" else 32
        self.constants = matrix_constants(core, self.tokens) | {
            **{f"{name.upper()}_HEADS": tokens[name].shape[2] for name in "qkv"},
            **{"PADDED_DK": self.padded_dk, "DK_STEP": _step(self.dk, step)},
            **{"PADDED_DV": self.padded_dv, "DV_STEP": _step(self.dv, step)},
            **{"BY_CHANNEL": self.by_channel, "LEVELS": sequences.chunk.bit_length() - 1},
            **{"IN_BFLOAT16": self.dtype == "bfloat16", "FLAGS": self.padded_dv // self.dv_tile},
            "PRECISION": "tf32x3" if problem.dtype == "float32" else "tf32",
        }
        self.steps = Stepwise(sequences, config, problem, core, self.tokens, self.ends)

    def forward(self, first: Array, saving: bool) -> tuple[Pair, _Saved | None]:
        prepared, wide = self._prepare(), _aligned(first, (2, 3))
        out, fed, states, last, flags = self._carry(prepared, self.tokens["v"], wide, reverse=False, saving=saving)
        out, last = self.steps.forward_again(flags, wide, out, last)
        results = out[..., : self.given["v"].shape[3]], _state_like(last, first, self.ends[1])
        return results, (prepared, self.tokens["v"], fed, states) if saving else None

    def backward(self, first: Array, saved: _Saved, d_out: Array, d_last: Array) -> tuple[list[Array], Named, Array]:
        """The cotangents of the core's weights, of the tokens and of the first state."""
        (prepared, self.tokens["v"], fed, states), d_out, d_last = saved, _aligned(d_out), _aligned(d_last, (2, 3))
        d_v, d_fed, d_states, d_first, flags = self._carry(prepared.reversed(), d_out, d_last, True, saving=True)
        like = {name: self.tokens.get(name, d_v) for name in MATRIX_TOKENS if name != "v"}
        d_like = tuple(self._each_token(x.shape[3], x.dtype, name in self.tokens) for name, x in like.items())
        inputs = [(fed, states), (d_out, d_fed if self.is_direct else d_v, d_states)]
        results = [d_like, self._each_token(1, "float32"), InPlace(flags)]
        found, d_scale, flags = self._each_chunk(
            "gradients", inputs, results, crowded=not self.feeds and "g" not in self.tokens
        )
        changes = dict(zip((*MATRIX_TOKENS, "scale"), (*found[:2], d_v, *found[2:], d_scale), strict=True))
        wide = _aligned(first, (2, 3))
        *found, d_scale, d_first = self.steps.backward_again(flags, wide, d_out, d_last, changes, [d_first])
        changes = dict(zip(MATRIX_TOKENS, found, strict=True))
        d_tokens = {
            name: _summed_like(self.sequences.used(changes[name]), array) if name in changes else jnp.zeros_like(array)
            for name, array in self.given.items()
        }
        return [self.sequences.used(d_scale).sum()], d_tokens, _state_like(d_first, first, self.ends[0])

    def _each_token(self, width: int, dtype: DTypeLike, is_needed: bool = True) -> Output | None:
        return output((*self.sequences.rows, self.core.heads, width), dtype) if is_needed else None

    def _each_chunk(self, name: str, inputs: list[Any], results: list[Any], crowded: bool) -> Any:
        """`crowded` says that the kernel would take just too many registers for a third program."""
        inputs = [tuple(self.tokens.get(name) for name in MATRIX_TOKENS), self.core.scale, *inputs]
        constants = self.constants | {"DK_TILE": _step(self.dk, self.config["channels"])}
        source = self.sequences.source(constants, "matmuls", "by_channel" if self.by_channel else "by_head")
        registers = triton.THIRD_OF_REGISTERS if crowded and self.dtype == "bfloat16" and not self.by_channel else None
        # A warp takes 16 tokens, which are the rows of one tensor-core instruction.
        programs, warps = self.sequences.max_chunks * self.core.heads, self.sequences.chunk // 16
        return self.sequences.launch(Kernel(source, name, programs, warps, 1, registers), inputs, results)

    def _prepare(self) -> _Prepared:
        count, chunk = self.sequences.max_chunks * self.core.heads, self.sequences.chunk
        has_side = True, self.feeds, self.is_direct, self.feeds
        has_scores = self.is_direct, self.feeds, self.is_direct and self.feeds, self.feeds
        new_sides = tuple(self._each_token(self.dk, self.dtype, each) for each in has_side)
        results = [
            new_sides if self.by_channel else output((count, chunk, 4), "float32"),
            tuple(output((count, chunk, chunk), self.dtype) if each else None for each in has_scores),
            output((count, self.padded_dk if self.by_channel else 1), "float32"),
        ]
        decayed, scores, whole = self._each_chunk("prepare", [], results, crowded=self.feeds)
        sides, factors = (decayed, None) if self.by_channel else (tuple(self.tokens[name] for name in "qkkk"), decayed)
        return _Prepared(_those(has_side, sides), factors, scores, whole)

    def _carry(self, prepared: _Prepared, values: Array, first: Array, reverse: bool, saving: bool) -> list[Array]:
        """Return the output, what was fed, the state before each chunk, the last state and the flags."""
        tile, parts, (has_first, has_last) = self.dv_tile, self.config["parts"], self.ends[:: -1 if reverse else 1]
        constants = self._of_carry(prepared, values, reverse) | {"DV_TILE": tile, "IN_PARTS": parts > 1}
        constants |= {"HAS_FIRST": has_first, "HAS_LAST": has_last}
        states = output((self.sequences.max_chunks, self.core.heads, self.padded_dv, self.dk), self.dtype)
        results = (
            self._each_token(self.dv, self.dtype),
            self._each_token(self.dv, self.dtype, saving and self.feeds and prepared.sides[0] is not None),
            states if saving else None,
        )
        flags: Output | InPlace = output((self.owners, self.padded_dv // tile), "float32")
        firsts, last = first if has_first else None, Output.like(first) if has_last else None
        if parts > 1:
            firsts, cleared = self._before_parts(prepared, values, firsts, reverse, flags)
            flags = InPlace(cleared)
        source, programs = self.sequences.source(constants, "matmuls", "carry"), self.padded_dv // tile * parts
        kernel = Kernel(source, "carry", self.owners * programs, self.config["warps"], self._stages(tile))
        # `saving` is no constant, or a gradient would compile the forward kernel a second time.
        inputs = [int(saving), parts, *prepared[:3], values, prepared.whole, firsts]
        found, *rest = self.sequences.launch(kernel, inputs, [results, last, flags])
        return [*found, *rest]

    def _of_carry(self, prepared: _Prepared, values: Array, reverse: bool) -> dict[str, Any]:
        sides = dict(zip("QRKB", prepared.sides, strict=True))
        return self.constants | {
            **{f"{name}_HEADS": 1 if side is None else side.shape[2] for name, side in sides.items()},
            **{"HAS_Q": sides["Q"] is not None, "HAS_K": sides["K"] is not None},
            **{"V_HEADS": values.shape[2], "REVERSE": reverse},
        }

    def _before_parts(
        self, prepared: _Prepared, values: Array, first: Array | None, reverse: bool, flags: Output | InPlace
    ) -> list[Array]:
        """Return the state before each part of each sequence, and cleared flags."""
        parts, size, warps, other_way = self.config["parts"], self.padded_dk, self.config["warps"], prepared.reversed()
        rows, columns = min(size, 16 * warps), min(padded(self.dv), _MOST_OFFSETS // max(size, 128))
        constants = self._of_carry(other_way, values, not reverse) | {"HAS_K": False, "HAS_FIRST": first is not None}
        constants |= {"MATRIX_TILE": rows, "OFFSET_TILE": columns, "JOIN_TILE": _JOIN_TILE}
        source, count = self.sequences.source(constants, "matmuls", "carry", "parts"), self.owners * (parts - 1)
        programs = count * (size // rows) * ceil_div(self.dv, columns)
        found = self.sequences.launch(
            Kernel(source, "transitions", programs, warps, self._stages(self.dv_tile)),
            [parts, *other_way[:3], values, prepared.whole],
            [output((count, size, size), "float32"), output((count, self.dk, self.dv), "float32")],
        )
        join = Kernel(source, "join", self.owners * ceil_div(self.dv, _JOIN_TILE), max(1, min(size // 16, 8)), 1)
        firsts = output((self.owners * parts, self.dk, self.dv), "float32")
        return self.sequences.launch(join, [parts, *found, first], [firsts, flags])

    def _stages(self, tile: int) -> int:
        """Count the pipeline stages that fit in shared memory, since finding that out by compiling is slow."""
        chunk, size = self.sequences.chunk, self.padded_dk
        sides = 1 + 2 * self.feeds + self.is_direct if self.by_channel else 2
        scores = 1 + self.feeds + 2 * (self.feeds and self.is_direct)
        room = triton.shared_bytes(self.sequences.site.architecture) // jnp.dtype(self.dtype).itemsize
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


def _those(are_there: tuple[bool, ...], arrays: tuple[Array | None, ...]) -> tuple[Array | None, ...]:
    return tuple(array if is_there else None for is_there, array in zip(are_there, arrays, strict=True))


def _summed_like(change: Array, array: Array) -> Array:
    """Sum over the heads, or the channels, that share each entry of the array. Channels of padding hold 0."""
    batch, length, heads, width = array.shape
    change = change[..., :width] if width > 1 else change
    if change.shape != array.shape:
        change = change.reshape(batch, length, heads, change.shape[2] // heads, width, -1).sum((3, 5), "float32")
    return change.astype(array.dtype)
