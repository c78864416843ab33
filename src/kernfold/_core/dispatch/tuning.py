"""A configuration from the caller, from wisdom or from a heuristic, and the search that makes wisdom."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kernfold._core.dispatch import wisdom
from kernfold._core.dispatch.backend import Choices, Config
from kernfold._core.dispatch.wisdom import Topic
from kernfold._core.errors import ValidationError
from kernfold._core.options import Options, amount
from kernfold._core.runtime import devices
from kernfold._core.runtime.arrays import AnyArray, numpy_dtype
from kernfold._core.runtime.native import ShapeDtype

# A trial builds a configuration, and gives a function that runs it and waits for its results.
Run = Callable[[], Sequence[AnyArray]]
Trial = Callable[[Config], Run]

HEURISTIC = "a heuristic"
_DEFAULT_SECONDS = 20
# These trade accuracy or repeatability for speed, which only the caller may do.
_FIXED = frozenset({"shortcuts", "ieee", "one_pass"})
# Less than this gain may be noise.
_LEAST_GAIN = 1.03
_TIMING_SECONDS, _LEAST_TIMINGS = 0.05, 3


def configured(topic: Topic, choices: Choices, default: Config, options: Options) -> tuple[Config, str]:
    """The configuration, and where it came from."""
    if options.config:
        return {**default, **checked(topic.backend, choices, dict(options.config))}, "the caller"
    if choices and (found := wisdom.find(topic)) is not None:
        try:
            return {**default, **accepted(topic, choices, found)}, "wisdom"
        except ValidationError as error:
            warnings.warn(f"Wisdom in {wisdom.folder()} is not used. {error}", RuntimeWarning, stacklevel=2)
    return default, HEURISTIC


def accepted(topic: Topic, choices: Choices, config: Config) -> Config:
    """A configuration from a file."""
    if fixed := _FIXED & config.keys():
        raise ValidationError(f"config has {min(fixed)!r}, which changes results, so only a call may set it.")
    return checked(topic.backend, choices, config)


def is_wanted(options: Options, choices: Choices, source: str) -> bool:
    return options.tune and source == HEURISTIC and bool(choices.keys() - _FIXED)


def tune(topic: Topic, choices: Choices, default: Config, trial: Trial, rival: Run | None = None) -> None:
    """Store the fastest configuration that can be reached from the default, one key at a time, within the budget.

    Given another backend's run, it stores nothing unless that is slower.
    """
    budget, start = amount("KERNFOLD_TUNE_SECONDS", _DEFAULT_SECONDS, "seconds"), time.monotonic()
    with _progress(f"Tuning {topic.operation} on {topic.backend}", budget) as show:
        best, run_best = default, trial(default)
        expected, tried = run_best(), [default]
        while time.monotonic() - start < budget:
            candidate = next((each for each in _neighbours(best, choices) if each not in tried), None)
            if candidate is None:
                break
            tried.append(candidate)
            # One that does not fit the device is passed over like a wrong one.
            with contextlib.suppress(Exception):
                run = trial(candidate)
                if _beats(run, run_best, expected):
                    best, run_best = candidate, run
            show(time.monotonic() - start)
    if rival and not _beats(run_best, rival, rival()):
        return
    with contextlib.suppress(OSError):
        wisdom.store(topic, {key: value for key, value in best.items() if key not in _FIXED})


def _beats(new: Run, old: Run, expected: Sequence[AnyArray]) -> bool:
    return _agree(new(), expected) and _gain(old, new) > _LEAST_GAIN


def _neighbours(config: Config, choices: Choices) -> Iterator[Config]:
    for key, value in config.items():
        allowed = () if key in _FIXED else choices.get(key, ())
        if isinstance(allowed, range):
            near = [each for each in (2 * value or 1, value // 2) if each in allowed]
        else:
            near = [each for each in allowed if each > value][:1] + [each for each in allowed if each < value][-1:]
        yield from ({**config, key: each} for each in near)


def _agree(results: Sequence[AnyArray], expected: Sequence[AnyArray]) -> bool:
    """Equal, but for the order of additions."""
    import ml_dtypes

    for result, right in zip(map(np.asarray, results), map(np.asarray, expected), strict=True):
        slack = 0.0
        if right.dtype.kind not in "biu":
            rounding = float(ml_dtypes.finfo(right.dtype).eps) * (2 if right.itemsize < 4 else 256)
            result, right = result.astype("float64"), right.astype("float64")
            slack = rounding * np.abs(right[np.isfinite(right)]).max(initial=0)
        if not np.allclose(result, right, rtol=0, atol=slack, equal_nan=True):
            return False
    return True


def _gain(old: Callable[[], Any], new: Callable[[], Any]) -> float:
    """They take turns, so that a change in the machine's load meets both."""
    least, start, turns = [math.inf, math.inf], time.perf_counter(), 0
    while turns < _LEAST_TIMINGS or time.perf_counter() - start < _TIMING_SECONDS:
        for at, run in enumerate((old, new)):
            before = time.perf_counter()
            run()
            least[at] = min(least[at], time.perf_counter() - before)
        turns += 1
    return least[0] / least[1]


@contextlib.contextmanager
def _progress(title: str, seconds: float) -> Iterator[Callable[[float], None]]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=sys.stderr)
    with Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter)) as bar:
        task = bar.add_task(title, total=seconds)
        yield lambda spent: bar.update(task, completed=spent)


def samples(types: Sequence[ShapeDtype]) -> list[AnyArray]:
    """Data to time with, since a call that is being traced has none. Floats are from 0 to 1, and the rest 0."""
    rng = np.random.default_rng(0)
    return [
        (rng.random(shape, "float32") if "float" in dtype else np.zeros(shape)).astype(numpy_dtype(dtype))
        for shape, dtype in types
    ]


def in_jax(function: Callable[..., Any], arrays: Callable[[], Sequence[Any]], platform: str) -> Trial:
    """Trials of `function(config, *arrays())`. They have a thread of their own, which is outside every trace."""
    import jax

    wide, data = jax.dtypes.canonicalize_dtype("float64") == "float64", functools.cache(arrays)
    thread, tensors = concurrent.futures.ThreadPoolExecutor(1), devices.traced_for()
    placed = functools.cache(lambda: jax.device_put(data(), jax.local_devices(backend=platform)[0]))

    def trial(config: Config) -> Callable[[], Sequence[AnyArray]]:
        if tensors:
            return tensors.runner(tensors, functools.partial(function, config), data(), wide)
        jitted = jax.jit(functools.partial(function, config))

        def run() -> Sequence[AnyArray]:
            with jax.enable_x64(wide):
                return jax.block_until_ready(jax.tree.leaves(jitted(*placed())))

        return lambda: thread.submit(run).result()

    return trial


def device_name(platform: str) -> str:
    """That of the CPU, of the tensors' GPU, or of JAX's first device on another platform."""
    tensors = devices.traced_for()
    return tensors.name if tensors and tensors.gpu else _device_name(platform)


@functools.cache
def _device_name(platform: str) -> str:
    if platform == "cpu":
        return devices.host().name
    return device.device_kind if (device := devices.jax_device(platform)) else platform


def checked(name: str, choices: Choices, config: Config) -> Config:
    for key, value in config.items():
        if key not in choices:
            raise ValidationError(
                f"config has {key!r}, but the keys of the {name} backend are: {', '.join(choices) or 'none'}."
            )
        if value not in (allowed := choices[key]):
            expected = f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
            raise ValidationError(f"config[{key!r}] is {value}. On the {name} backend it must be {expected}.")
    return config
