"""The `xla` backend: the cores in plain `jax.numpy`, and the sizes of their chunks."""

from __future__ import annotations

from jax import Array

from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.dots import stackable
from kernfold._core.runtime.devices import jax_platform
from kernfold._recurrences.backends import chunks
from kernfold._recurrences.backends.base import Inputs, Packing, Pair, RecurrenceRoutine
from kernfold._recurrences.backends.convolution import convolved, last_inputs
from kernfold._recurrences.backends.models import DIAGONAL, LEAST_CHUNK, CoreRoutine, Model
from kernfold._recurrences.problems import Recurrence


class Xla(CoreRoutine):
    choices = {"chunk": tuple(2**n for n in range(9)), "span": tuple(2**n for n in range(13))}

    def configure(self, problem: Recurrence, inputs: Inputs) -> Config:
        """A CPU wants a span that stays in its cache, and an accelerator few steps with much work in each."""
        tokens, packing = inputs.tokens, inputs.packing
        on_cpu = jax_platform() == "cpu"
        if problem.model in DIAGONAL:
            chunk, span = 1 if on_cpu else 64, 64
        else:
            by_channel = any(tokens[name].ndim == 4 for name in ("log_decay", "w") if name in tokens)
            chunk, span = (16 if by_channel else 64, 64) if on_cpu else (64, 1024)
        length = 1 if packing and packing.starts is None else problem.shape[1]
        whole = 1 << max(min(length, span) - 1, 0).bit_length()
        return {"chunk": 1 if length < LEAST_CHUNK else min(chunk, whole), "span": min(64 if packing else span, whole)}

    def over_core(
        self, problem: Recurrence, config: Config, model: Model, states: Array, packing: Packing | None
    ) -> Pair:
        tokens = {name: stackable(array) for name, array in model.tokens.items()}
        if packing:
            return chunks.over_sequences(model.core, tokens, states, packing, **config)
        return chunks.over_rows(model.core, tokens, states, **config)


class XlaConvolution(RecurrenceRoutine):
    def scan(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        return convolved(problem, inputs), last_inputs(inputs)
