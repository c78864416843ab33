"""Launching the short causal convolution: one kernel for the output and the state, and one for every gradient."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.runtime.launch import InPlace, Kernel, Output, Strided
from kernfold._core.sizes import ceil_div
from kernfold._recurrences.backends.base import Inputs, Pair
from kernfold._recurrences.backends.convolution import convolved, last_inputs
from kernfold._recurrences.backends.triton.routine import InTriton
from kernfold._recurrences.backends.triton.sequences import Sequences, output
from kernfold._recurrences.problems import Recurrence

_MOST_TAPS = 8
_UNROLL = 8


class TritonConvolution(InTriton):
    choices = {"tokens": (8, 16, 32, 64, 128), "columns": (32, 64, 128, 256, 512, 1024), "warps": (1, 2, 4, 8)}

    def why_unsupported(self, problem: Recurrence, inputs: Inputs) -> str | None:
        if inputs.weights["w"].shape[0] > _MOST_TAPS:
            return f"w has more than the {_MOST_TAPS} taps that fit its registers"
        return super().why_unsupported(problem, inputs)

    def configure(self, problem: Recurrence, inputs: Inputs) -> Config:
        """A long chunk reads few tokens twice, and short ones fill the card."""
        batch, length, channels = problem.shape
        columns = min(padded(channels, 32), 512)
        tokens = 64 if batch * length * channels >= 2**24 else 16
        return {"tokens": tokens, "columns": columns, "warps": max(1, columns // 128)}

    def run(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        """The kernel writes the state too, and a pool in place. Derivatives gather the state by plain JAX."""
        general = functools.partial(super().run, problem, config)
        if inputs.is_empty(problem) or not inputs.states.size:
            return general(inputs)
        return self.unless_differentiated(problem, functools.partial(self._fused, problem, config), general, inputs)

    def _fused(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        packing, states = inputs.packing, inputs.states
        last = InPlace(states) if packing else Output.like(states) if problem.ends[1] else None
        out, last = self._forward(problem, config, inputs, packing.slot_table() if packing else None, last)
        return out, states if last is None else last

    def scan(self, problem: Recurrence, config: Config, inputs: Inputs) -> Pair:
        def plain(integers: Any, floats: Any) -> Array:
            return convolved(problem, Inputs(*floats, *integers))

        def forward(integers: Any, floats: Any, _saving: bool) -> tuple[Array, None]:
            return self._forward(problem, config, Inputs(*floats, *integers))[0], None

        def backward(integers: Any, floats: Any, _saved: None, _out: Array, d_out: Array) -> Any:
            return self._backward(problem, config, Inputs(*floats, *integers), d_out)

        return with_kernels(plain, forward, backward, inputs[3:], inputs[:3], self.site.expected), last_inputs(inputs)

    def _forward(
        self, problem: Recurrence, config: Config, inputs: Inputs, slots: Array | None = None, last: Any = None
    ) -> Any:
        """With the `slots` of `Packing.slot_table`, `last` is the pool."""
        in_place, out = slots is not None, Output.like(inputs.tokens["x"])
        first = inputs.states if _has_first(problem, inputs) and not in_place else None
        constants = {"IN_PLACE": in_place, "HAS_LAST": last is not None}
        arguments = [slots, *_operands(inputs), first]
        return self._launch("convolve", problem, config, inputs, constants, arguments, [out, last])

    def _backward(self, problem: Recurrence, config: Config, inputs: Inputs, d_out: Array) -> Any:
        weights, states, sequences = inputs.weights, inputs.states, self._sequences(problem, config, inputs)
        (taps, channels), first = weights["w"].shape, states if _has_first(problem, inputs) else None
        d_filter = output((sequences.max_chunks, taps + 1, channels), "float32")
        results = [Output.like(d_out), None if first is None else Output.like(first), d_filter]
        arguments = [*_operands(inputs), first, _by_token(d_out)]
        d_x, d_first, d_filter = self._launch("convolve_back", problem, config, inputs, {}, arguments, results)
        total = d_filter.sum(0)
        found = {"w": total[:-1], "bias": total[-1]}
        d_weights = {name: found[name].astype(weight.dtype) for name, weight in weights.items()}
        return {"x": d_x}, d_weights, jnp.zeros_like(states) if d_first is None else d_first

    def _sequences(self, problem: Recurrence, config: Config, inputs: Inputs) -> Sequences:
        return Sequences(self.launch, self.site, problem.shape[:2], inputs.packing, config["tokens"], covers_all=True)

    def _launch(
        self,
        name: str,
        problem: Recurrence,
        config: Config,
        inputs: Inputs,
        constants: dict[str, bool],
        arguments: list[Any],
        results: list[Any],
    ) -> Any:
        sequences, (taps, channels) = self._sequences(problem, config, inputs), inputs.weights["w"].shape
        tiles, is_short = ceil_div(channels, config["columns"]), sequences.common_length < 2 and not sequences.is_packed
        shared = {
            **{"HEADS": tiles, "TILE": config["columns"], "CHANNELS": channels, "KEPT": taps - 1},
            **{"UNROLL": 1 if is_short else _UNROLL, "SEGMENTS": inputs.segment_ids is not None, "SILU": problem.silu},
            **{"HAS_BIAS": "bias" in inputs.weights, "HAS_FIRST": _has_first(problem, inputs)},
        }
        source = sequences.source(shared | constants, "convolution")
        kernel = Kernel(source, name, sequences.max_chunks * tiles, config["warps"], 1)
        return sequences.launch(kernel, [(sequences.count, problem.shape[1]), *arguments], results)


def _has_first(problem: Recurrence, inputs: Inputs) -> bool:
    return problem.ends[0] and inputs.states.shape[1] > 0


def _by_token(array: Array) -> Strided:
    return Strided(array.reshape(-1, array.shape[2]))


def _operands(inputs: Inputs) -> list[Any]:
    return [_by_token(inputs.tokens["x"]), inputs.segment_ids, inputs.weights["w"], inputs.weights.get("bias")]
