"""The configuration of a call of a routine: from the caller, from wisdom, or from timing it on made-up data."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray

from kernfold._core.dispatch import tuning, wisdom
from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.dispatch.dry_run import is_dry_run
from kernfold._core.jax.opaque import is_float
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.options import Options
from kernfold._core.runtime.devices import jax_platform


@dataclasses.dataclass(frozen=True)
class Tuner:
    """A call's configurations: one for the forward pass alone, and one for both passes of each gradient."""

    routine: Routine
    options: Options
    problem: Hashable
    default: Config
    topic: wisdom.Topic
    arrays: Sequence[Any]  # with a type in place of each tracer, since a rule for derivatives outlives the trace
    can_time: bool

    @classmethod
    def of(
        cls, operation: str, name: str, routine: Routine, options: Options, problem: Hashable, arrays: Sequence[Any]
    ) -> Tuner:
        leaves, tree = jax.tree.flatten(arrays)
        types = list(map(jax.typeof, leaves))
        key = wisdom.digest(problem, [each.dtype.name for each in types])
        size_class = wisdom.size_class(length for each in types for length in each.shape)
        topic = wisdom.Topic(operation, name, tuning.device_name(jax_platform()), key, size_class)
        held = [each if isinstance(leaf, jax.core.Tracer) else leaf for leaf, each in zip(leaves, types, strict=True)]
        is_known = not routine.has_lengths or all(is_float(each) for each in held if isinstance(each, ShapedArray))
        # A trial runs alone on one device.
        can_time = is_known and jax.sharding.get_abstract_mesh().empty
        default = routine.configure(problem, *arrays)
        return cls(routine, options, problem, default, topic, jax.tree.unflatten(tree, held), can_time)

    def rival(self, name: str, routine: Routine, arrays: Sequence[Any]) -> Tuner:
        """Another backend for the same call. Its wisdom is apart from that of calls which name it."""
        topic = self.topic._replace(
            backend=name, problem=wisdom.digest(self.topic.problem, "against", self.topic.backend)
        )
        return dataclasses.replace(self, routine=routine, default=routine.configure(self.problem, *arrays), topic=topic)

    def may_have_wisdom(self) -> bool:
        return bool(self.options.tune or self.topic.operation in wisdom.operations() or wisdom.find(self.topic))

    def may_differ(self) -> bool:
        """Whether a gradient may be taken, and get another configuration."""
        if self.options.config or not self.routine.choices or not self.may_have_wisdom():
            return False
        return any(isinstance(x, ShapedArray) and is_float(x) for x in jax.tree.leaves(self.arrays))

    def fastest(self, rivals: Sequence[Tuner], moving: tuple[int, ...]) -> tuple[Tuner, tuple[Config, str]]:
        """For the gradient in these leaves, or with none for the forward pass. It is tuned first, if that is wanted."""
        found = self._configured(moving)
        if tuning.is_wanted(self.options, self.routine.choices, found[1]) and self.can_time and not is_dry_run():
            data = functools.cache(functools.partial(self._data, bool(moving)))
            trial = self._tune(moving, data)
            found = self._configured(moving)
            for rival in rivals:
                rival._tune(moving, data, trial(found[0]))
        winner = next((each for each in rivals if wisdom.find(each._topic(moving)) is not None), None)
        return (winner, winner._configured(moving)) if winner else (self, found)

    def _topic(self, moving: tuple[int, ...]) -> wisdom.Topic:
        return (
            self.topic._replace(problem=wisdom.digest(self.topic.problem, "gradient", moving)) if moving else self.topic
        )

    def _configured(self, moving: tuple[int, ...]) -> tuple[Config, str]:
        return tuning.configured(self._topic(moving), self.routine.choices, self.default, self.options)

    def _tune(self, moving: tuple[int, ...], data: Callable[[], Any], rival: tuning.Run | None = None) -> tuning.Trial:
        trial = tuning.in_jax(self._passes(moving), data, jax_platform())
        tuning.tune(self._topic(moving), self.routine.choices, self.default, trial, rival)
        return trial

    def _data(self, with_cotangents: bool) -> tuple[Sequence[Any], Sequence[Any]]:
        def filled(likes: Sequence[Any]) -> list[Any]:
            made = iter(tuning.samples([(x.shape, x.dtype.name) for x in likes if isinstance(x, ShapedArray)]))
            return [next(made) if isinstance(each, ShapedArray) else each for each in likes]

        leaves, tree = jax.tree.flatten(self.arrays)
        arrays = self.routine.tamed(self.problem, *jax.tree.unflatten(tree, filled(leaves)))
        results = (
            jax.eval_shape(functools.partial(self._passes(()), self.default), arrays, ()) if with_cotangents else ()
        )
        return arrays, tuning.samples([(each.shape, each.dtype.name) for each in filter(is_float, results)])

    def _passes(self, moving: tuple[int, ...]) -> Callable[..., list[jax.Array]]:
        @usual_promotion()
        def passes(config: Config, arrays: Sequence[Any], cotangents: Sequence[Any]) -> list[jax.Array]:
            leaves, tree = jax.tree.flatten(arrays)

            def forward(moved: dict[int, Any]) -> tuple[list[jax.Array], list[jax.Array]]:
                operands = jax.tree.unflatten(tree, [moved.get(at, leaf) for at, leaf in enumerate(leaves)])
                results = jax.tree.leaves(self.routine.run(self.problem, config, *operands))
                return list(filter(is_float, results)), results

            if not moving:
                return forward({})[1]
            _, pull, results = jax.vjp(forward, {at: x for at, x in enumerate(leaves) if at in moving}, has_aux=True)
            return [*results, *pull(list(cotangents))[0].values()]

        return passes
