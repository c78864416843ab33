"""The `triton` backend, for NVIDIA GPUs from Ampere on. It runs the three cores by kernels."""

from __future__ import annotations

import functools
from typing import Any, Self

import jax
from jax import Array

from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import Inputs, Named, Packing, Pair
from kernfold._recurrences.backends.chunks import Core
from kernfold._recurrences.backends.models import DIAGONAL, LEAST_CHUNK, MODELS, CoreRoutine, Model
from kernfold._recurrences.backends.triton.chunked import Chunked
from kernfold._recurrences.backends.triton.routine import InTriton
from kernfold._recurrences.backends.triton.sequences import Sequences
from kernfold._recurrences.backends.triton.stepwise import Stepwise, WholeSsd
from kernfold._recurrences.problems import Recurrence

_MOST_SIZE = 256
# Fewer tokens than this make no matrix product.
_LEAST_PRODUCT = 16
# More would take minutes to compile.
_MOST_UNROLLED = 16
# Parts must spare each program this many chunks, to pay for two more launches.
_LEAST_SAVED = 40
# A core's weights, its tokens and the first states.
_Floats = tuple[Core, Named, Array]


class Triton(InTriton, CoreRoutine):
    fallback: CoreRoutine
    choices = {
        "tokens": (1, 4, 8, 16, 32, 64),
        "columns": (4, 8, 16, 32, 64, 128),
        "warps": (1, 2, 4, 8),
        "stages": (1, 2, 3, 4),
        "channels": (16, 32, 64),
        "parts": (1, 2, 3, 4, 6, 8, 12, 16, 24, 32),
    }

    def at(self, site: Site) -> Self:
        """Triton 3.6 fails on these kernels with Blackwell's own instructions. Every later GPU runs Ampere's."""
        return super().at(site._replace(gpu=(86, site.gpu[1])) if site.gpu and site.gpu[0] > 90 else site)

    def why_unsupported(self, problem: Recurrence, inputs: Inputs) -> str | None:
        if reason := super().why_unsupported(problem, inputs):
            return reason
        is_narrow = problem.dtype == "bfloat16" or _is_stepwise(problem, self.configure(problem, inputs))
        if _state_rows(problem, inputs.states) > (most := _MOST_SIZE if is_narrow else _MOST_SIZE // 2):
            return f"a key, or Mamba's state, has more than the {most} components that fit its registers here"
        return None

    def configure(self, problem: Recurrence, inputs: Inputs) -> Config:
        tokens, _, state, _, packing = inputs
        length, size = problem.shape[1], padded(_state_rows(problem, state), 1)
        is_short = length <= 4 * packing.slots.shape[0] if packing else length < LEAST_CHUNK
        by_channel = problem.model in ("rwkv6", "rwkv7") or ("log_decay" in tokens and tokens["log_decay"].ndim == 4)
        config = {"tokens": 32, "columns": 64, "warps": 4, "stages": 3, "channels": 32, "parts": 1}
        if problem.model in DIAGONAL:
            # Within one warp, the sums over the state need no barrier. Longer chunks would compile too slowly.
            config |= {
                "tokens": 1 if is_short else 4 if problem.model == "rwkv4" else 8,
                "columns": min(32, max(8, 128 // size)),
                "warps": min(8, max(1, size // 16)),
            }
        elif is_short:
            config |= {"tokens": 1, "columns": 32}
        else:
            if problem.dtype == "bfloat16" and not by_channel:
                config |= {"tokens": 64, "channels": 64}
            if length <= config["tokens"]:
                # There is nothing to load ahead, which leaves room for more columns.
                is_small = size <= 128 and problem.dtype == "bfloat16"
                config |= {"tokens": padded(length), "stages": 1, "columns": 128 if is_small else 64}
            config["parts"] = self._parts(problem, inputs, config)
        return config

    def _parts(self, problem: Recurrence, inputs: Inputs, config: Config) -> int:
        """Cut sequences until every multiprocessor has a program, as long as that saves more than it costs."""
        chunks = problem.shape[1] // config["tokens"]
        if chunks < _LEAST_SAVED or not self.site.gpu:
            return 1
        count = inputs.packing.slots.shape[0] if inputs.packing else problem.shape[0]
        programs = count * problem.shape[2] * ceil_div(problem.shape[3], config["columns"])
        # Joining a part takes as long as two chunks, and each chunk of a part is visited twice.
        fitting = (
            parts
            for parts in self.choices["parts"][::-1]
            if programs * parts <= self.site.gpu[1] and parts**2 <= chunks
        )
        parts = next(fitting, 1)
        # A transition is taken to stop half way through its part.
        return parts if chunks * (2 * parts - 3) >= 2 * _LEAST_SAVED * parts else 1

    def run(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        """Steps work on a pool in place, and do all of `ssd` in one launch. Derivatives go the way of the chunks."""
        general = functools.partial(super().run, problem, config)
        has_shortcut = inputs.packing is not None or (problem.model == "ssd" and inputs.segment_ids is None)
        if not has_shortcut or not _is_stepwise(problem, config) or inputs.is_empty(problem):
            return general(inputs)
        return self.unless_differentiated(problem, functools.partial(self._decoded, problem, config), general, inputs)

    def _program(self, problem: Recurrence, config: Config, packing: Packing | None) -> Sequences:
        chunk = min(config["tokens"], _MOST_UNROLLED) if problem.model in DIAGONAL else config["tokens"]
        return Sequences(self.launch, self.site, problem.shape[:2], packing, chunk)

    def _decoded(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        tokens, weights, states, _, packing = inputs
        program, slots = self._program(problem, config, packing), packing.slot_table() if packing else None
        if problem.model == "ssd":
            dt, whole = tokens["dt"][..., None], WholeSsd(weights["A"], weights.get("dt_bias"), weights.get("D"))
            # No kernel reads the array of a count.
            steps = Stepwise(program, config, problem, whole, {**tokens, "v": tokens["x"], "dt": dt, "count": dt})
            (out, states), _ = steps.forward(states, False, slots)
            return program.used(out), states
        model = MODELS[problem.model](problem, {**tokens, **weights}, None)
        (out, states), _ = Stepwise(program, config, problem, model.core, model.tokens).forward(states, False, slots)
        return program.used(model.finish(out).astype(problem.dtype)), states

    def over_core(
        self, problem: Recurrence, config: Config, model: Model, states: Array, packing: Packing | None
    ) -> Pair:
        kind = Stepwise if _is_stepwise(problem, config) else Chunked
        has_gradient = kind is Chunked or problem.model in DIAGONAL

        def kernels(packing: Packing | None, floats: _Floats) -> Chunked | Stepwise:
            return kind(self._program(problem, config, packing), config, problem, *floats[:2])

        def plain(packing: Packing | None, floats: _Floats) -> Pair:
            default = self.fallback.configure(problem, Inputs({}, {}, floats[2], None, packing))
            out, last = self.fallback.over_core(problem, default, Model(*floats[:2]), floats[2], packing)
            return out.astype(kernels(packing, floats).dtype), last

        def forward(packing: Packing | None, floats: _Floats, saving: bool) -> tuple[Pair, object]:
            return kernels(packing, floats).forward(floats[2], saving and has_gradient)

        def backward(packing: Packing | None, floats: _Floats, saved: Any, _out: Pair, cotangent: Pair) -> _Floats:
            if not has_gradient:
                return jax.vjp(functools.partial(plain, packing), floats)[1](cotangent)[0]
            d_weights, d_tokens, d_first = kernels(packing, floats).backward(floats[2], saved, *cotangent)
            return jax.tree.unflatten(jax.tree.structure(floats[0]), d_weights), d_tokens, d_first

        return with_kernels(plain, forward, backward, packing, (model.core, model.tokens, states), self.site.expected)


def _is_stepwise(problem: Recurrence, config: Config) -> bool:
    return problem.model in DIAGONAL or config["tokens"] < _LEAST_PRODUCT


def _state_rows(problem: Recurrence, state: Array) -> int:
    """How many entries of the state make one of the output."""
    return 1 if problem.model == "rwkv4" else state.shape[-1 if problem.model in ("ssd", "selective_scan") else -2]
