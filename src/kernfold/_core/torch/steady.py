"""Which lengths are steady, and so worth the seconds that compiling faster kernels for just them takes.

A call's first lengths are. Later ones become so once they have outlasted a few steps of the caller's loop. A model
makes the same call in every layer, so a small count of calls would take each new length for a steady one.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernfold._core import options
from kernfold._core.errors import BackendUnavailableError
from kernfold._core.torch import cache, structure
from kernfold._core.torch.cache import Found
from kernfold._core.torch.signatures import Call, length_axes

# In a row: training steps with these lengths, calls on the very same tensor, or more calls than a model has layers.
_STEPS, _REPEATS, _CALLS = 3, 4, 256
_MOST_STEADY = 32


class _Clock:
    """A step begins with the first call after a backward pass."""

    step, has_ended = 0, False


@dataclasses.dataclass(eq=False)
class _History:
    """It is shared by the calls that differ only in their lengths and numbers."""

    steady: set[Hashable] = dataclasses.field(default_factory=set)
    last: Choice | None = None


@functools.lru_cache(maxsize=256)
def _shared(*kind: Hashable) -> _History:
    return _History()


def _history(call: Call) -> _History:
    operands = zip(structure.names(call.arguments), call.types, strict=True)
    kinds = [(name, x[len(length_axes(call.traits, name, x)) :], *rest) for name, (x, *rest) in operands]
    others = [each for each in call.arguments if each[0] not in call.traits.numbers]
    return _shared(call.traits, *kinds, *others, call.state)


def _pinned(call: Call) -> bool | None:
    """Whether lengths are steady, if the device or the options decide. A `config` is for the backend that JAX gets."""
    if call.types[0][2].type != "cuda":
        return False
    own = {
        name: structure.unflattened(each, iter(())) for name, each in call.arguments if name in ("backend", "config")
    }
    chosen = options.resolve(call.overrides + options.overrides_of(own.get("backend"), own.get("config")))
    if chosen.backend or chosen.config:
        return chosen.backend in ("pallas", None)
    return False if chosen.deterministic else None


def is_steady(call: Call) -> bool:
    """Whether such a call would count as steady now."""
    if (pinned := _pinned(call)) is not None:
        return pinned
    return not (known := _history(call).steady) or call.types in known


class Choice:
    """The program for one call, and how such calls have followed each other."""

    def __init__(self, call: Call) -> None:
        self._call, self.is_steady = call, bool(pinned := _pinned(call))
        self.found = found = cache.found(call, self.is_steady)
        # A rehearsal would write twice.
        gains = found.program.gains if pinned is None and not call.writes else ()
        self.may_change = any(holds(found.scalars) for holds in gains)
        if gains and not self.may_change and not (known := _history(call).steady):
            # These were the first lengths, though nothing is faster for them.
            known.add(call.types)
        if self.may_change:
            self._history, self._step, self._steps, self._repeats, self._calls = _history(call), -2, 0, 0, 0
            self._tensor: Callable[[], Tensor | None] = lambda: None
            # A checkpoint will repeat these forward passes, and each must then save the same tensors.
            self._checkpointed: weakref.WeakSet[Any] = weakref.WeakSet()

    def settle(self) -> None:
        """Take the faster kernels from now on, unless they cannot be compiled. `explain` then says so."""
        with contextlib.suppress(BackendUnavailableError):
            self.found, self.is_steady = cache.found(self._call, True), True
        self.may_change = False

    def recorded(self, tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], None]:
        """Count a call before it runs. The result takes the call's results, to watch for their backward pass."""
        known, has_recurred, due = self._history.steady, self._has_recurred(tensors[0]), []
        is_due = not known or self._call.types in known or (has_recurred and len(known) < _MOST_STEADY)
        if is_due and not self._checkpointed:
            # The first call compiles the kernels for all other lengths too, so that no later one waits for them.
            if not known and not torch.cuda.is_current_stream_capturing():
                due.append(functools.partial(_rehearse, self.found, tensors))
                due[0]()
            known.add(self._call.types)
            self.settle()
        return functools.partial(self._watch, due)

    def _has_recurred(self, tensor: Tensor) -> bool:
        is_in_a_row, tensor = self._history.last is self, tensor if tensor._base is None else tensor._base
        self._calls = self._calls * is_in_a_row + 1
        self._repeats = self._repeats * (is_in_a_row and self._tensor() is tensor) + 1
        self._history.last, self._tensor = self, weakref.ref(tensor)
        if torch._C._current_graph_task_id() < 0:
            _Clock.step, _Clock.has_ended = _Clock.step + _Clock.has_ended, False
            if self._step != _Clock.step:
                self._step, self._steps = _Clock.step, self._steps * (self._step == _Clock.step - 1) + 1
        return self._steps >= _STEPS or self._repeats >= _REPEATS or self._calls >= _CALLS

    def _watch(self, due: list[Any], results: Sequence[Tensor]) -> None:
        def before(cotangents: Sequence[Tensor | None]) -> None:
            """The rehearsal comes first, so that its gradients are freed before the true ones are made."""
            _Clock.has_ended = True
            if due:
                due.pop()(cotangents)

        def after(*_: Any) -> None:
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                self._checkpointed.discard(hook())

        hook = weakref.ref(after)
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            self._checkpointed.add(after)
        if node := next((each.grad_fn for each in results if each.grad_fn), None):
            node.register_prehook(before)
            node.register_hook(after)


@torch.no_grad()
def _rehearse(found: Found, tensors: Sequence[Tensor], cotangents: Sequence[Tensor | None] = ()) -> None:
    """Run a program, only to compile its kernels for these layouts."""
    program = found.program
    made = program.forward(*found.scalars, *tensors)
    if cotangents:
        given = [made[at] if cotangents[at] is None else cotangents[at] for at in program.pulled]
        program.backward(*found.scalars, *[(*tensors, *made)[at] for at in program.saved], *given)


@functools.lru_cache(maxsize=2048)
def choice(key: tuple[Any, ...]) -> Choice:
    """`key` has the fields of a `Call`."""
    return Choice(Call(*key))


options.on_forgetting(choice.cache_clear)
options.on_forgetting(_shared.cache_clear)
