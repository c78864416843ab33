"""Options: from a call's arguments, else `with options(...)`, else the environment."""

from __future__ import annotations

import contextlib
import enum
import functools
import operator
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kernfold._core import plugins, threads
from kernfold._core.errors import ValidationError


class Backend(enum.StrEnum):
    """The ways in which kernfold can run an operation."""

    REFERENCE = "reference"
    XLA = "xla"
    PALLAS = "pallas"
    TRITON = "triton"
    CUDA = "cuda"
    LLVM = "llvm"
    OPENCL = "opencl"
    HIP = "hip"
    SYCL = "sycl"


class Platform(enum.StrEnum):
    """The kinds of device."""

    CPU = "cpu"
    GPU = "gpu"
    TPU = "tpu"


class Options(NamedTuple):
    """Every option's value for one call. Plain data, so that it can travel as text."""

    backend: str | None = None
    device: int | None = None
    fast_math: bool = False
    fp_contract: bool = True
    acc_dtype: str | None = None
    index_dtype: str | None = None
    sum_scheme: str = "block"
    prune: bool | None = None
    deterministic: bool = False
    tune: bool = False
    interpret: bool | str = False
    config: tuple[tuple[str, int], ...] = ()
    tolerance: float | None = None


Overrides = tuple[tuple[str, Any], ...]

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_DTYPE_ALIASES = {"half": "float16", "single": "float32", "double": "float64", "float": "float64", "int": "int64"}
_FLAGS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_BACKENDS = tuple(backend.value for backend in Backend)


def _choice(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    text = str(value).strip().lower()
    if text not in allowed:
        raise ValidationError(f"{name} is {value!r}. Expected one of: {', '.join(allowed)}.")
    return text


def backend_name(name: str, value: Any) -> str:
    text = str(value).strip().lower()
    if text in _BACKENDS or plugins.knows(text):
        return text
    return _choice(name, value, (*_BACKENDS, *{**plugins.installed(), **plugins.BACKENDS}))


def parse_dtype(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    """The name of a dtype that is given as text or as any framework's object."""
    text = (value.__name__ if isinstance(value, type) else str(value)).removeprefix("torch.")
    return _choice(name, _DTYPE_ALIASES.get(text, text), allowed)


def _flag(name: str, value: Any) -> bool:
    return _FLAGS[_choice(name, value, tuple(_FLAGS))]


def _interpreter(name: str, value: Any) -> bool | str:
    return _FLAGS.get(_choice(name, value, (*_FLAGS, "tpu")), "tpu")


def _device(name: str, value: Any) -> int:
    index = value if isinstance(value, str) else getattr(value, "index", value)
    if not str(index).strip().isdecimal() or type(value).__module__ == "torch":
        raise ValidationError(f"{name} is {value!r}. Expected an entry of kf.devices(), or its index.")
    return int(index)


def _tolerance(name: str, value: Any) -> float:
    text = str(value).strip()
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text) or not 0 < float(text) < 1:
        raise ValidationError(
            f"{name} is {value!r}. Expected a number between 0 and 1, such as 1e-4, or None for an exact sum."
        )
    return float(text)


def _config(name: str, value: Any) -> tuple[tuple[str, int], ...]:
    if not isinstance(value, Mapping) or not all(hasattr(size, "__index__") for size in value.values()):
        raise ValidationError(f"{name} is {value!r}. Expected a dict of whole numbers, as kf.explain shows it.")
    return tuple(sorted((str(key), operator.index(size)) for key, size in value.items()))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "backend": backend_name,
    "device": _device,
    "fast_math": _flag,
    "fp_contract": _flag,
    "acc_dtype": lambda name, value: parse_dtype(name, value, FLOAT_DTYPES),
    "index_dtype": lambda name, value: parse_dtype(name, value, ("int32", "int64")),
    "sum_scheme": lambda name, value: _choice(name, value, ("direct", "block", "kahan")),
    "prune": _flag,
    "tolerance": _tolerance,
    "deterministic": _flag,
    "tune": _flag,
    "interpret": _interpreter,
    "config": _config,
}
_VARIABLES = {name: f"KERNFOLD_{name.upper()}" for name in _PARSERS if name != "config"}
# os.environ raises and catches an error for each name that it lacks, which took 5% of a small call. Its dict does not.
_ENVIRONMENT: Mapping[str | bytes, str | bytes] = vars(os.environ)["_data"]
_KEYS = tuple(map(os.environ.encodekey, _VARIABLES.values()))
_BACKEND_KEY, _CACHE_KEY = map(os.environ.encodekey, (_VARIABLES["backend"], "KERNFOLD_CACHE_DIR"))


def parse(given: Mapping[str, Any]) -> Overrides:
    """Validate options by name. None stays None, which asks for the default."""
    for name in given:
        if name not in _PARSERS:
            raise ValidationError(f"There is no option {name!r}. The options are: {', '.join(_PARSERS)}.")
    return tuple((name, None if value is None else _PARSERS[name](name, value)) for name, value in given.items())


# A threading.local and not a ContextVar, because torch.compile can trace only the former.
_thread = threading.local()


def active() -> Overrides:
    """What the enclosing `with options(...)` blocks set, outermost first."""
    return getattr(_thread, "overrides", ())


def overrides_of(backend: str | None, config: Mapping[str, int] | None, tolerance: float | None = None) -> Overrides:
    if backend is None and config is None and tolerance is None:
        return ()
    given = ("backend", backend), ("config", config), ("tolerance", tolerance)
    return parse({name: value for name, value in given if value is not None})


def call_options(backend: str | None, config: Mapping[str, int] | None) -> Options:
    """The options of a call that was given these two arguments."""
    return resolve(active() + overrides_of(backend, config))


def resolve(overrides: Overrides) -> Options:
    """The environment's options, with `overrides` on top."""
    return _resolve(tuple(map(_ENVIRONMENT.get, _KEYS)), overrides)


@functools.lru_cache(maxsize=256)
def _resolve(environment: tuple[str | bytes | None, ...], overrides: Overrides) -> Options:
    texts = zip(_VARIABLES.items(), (os.fsdecode(text or "") for text in environment), strict=True)
    values = {name: _PARSERS[name](variable, text) for (name, variable), text in texts if text.strip()}
    values.update(overrides)
    if values.get("backend"):
        values["backend"] = plugins.base(values["backend"]) or values["backend"]
    return Options(**{name: value for name, value in values.items() if value is not None})


def named_backend(given: Any) -> str | None:
    """The backend that a call names, itself or through its options. A plugin keeps its own name."""
    if given is not None:
        return backend_name("backend", given)
    if "backend" in (overrides := dict(active())):
        return overrides["backend"]
    text = _ENVIRONMENT.get(_BACKEND_KEY)
    return backend_name(_VARIABLES["backend"], os.fsdecode(text).strip()) if text and text.strip() else None


def cache_variable() -> str | bytes | None:
    """What KERNFOLD_CACHE_DIR holds, undecoded, for a key."""
    return _ENVIRONMENT.get(_CACHE_KEY)


def amount(variable: str, default: int, unit: str) -> float:
    """The number that an environment variable holds."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not re.fullmatch(r"\d+(\.\d*)?", text):
        raise ValidationError(f"{variable} is {text!r}. Expected a number of {unit}, such as {default}.")
    return float(text)


def forget_backends() -> None:
    """Clear the caches, since a name has come to mean another backend."""
    _resolve.cache_clear()
    forget_programs()


def forget_programs() -> None:
    """Clear JAX's caches, since what it has compiled would keep its backends and configurations."""
    if jax := threads.imported("jax"):
        jax.clear_caches()
    for forget in _forgetters:
        forget()


_forgetters: list[Callable[[], None]] = []


def on_forgetting(forget: Callable[[], None]) -> Callable[[], None]:
    """Have `forget_programs` call this too."""
    _forgetters.append(forget)
    return forget


@contextlib.contextmanager
def exactly(overrides: Overrides) -> Iterator[None]:
    """Inside it, the enclosing blocks count for nothing."""
    outer, _thread.overrides = active(), overrides
    try:
        with options():
            yield
    finally:
        _thread.overrides = outer


@threads.once
def _jit_cache_key() -> Any:
    return threads.imported("jax").make_user_context(())


class options(contextlib.ContextDecorator):  # noqa: N801 - it reads as a function in `with kf.options(...)`
    """Set options for the calls that this thread makes inside a `with` block.

    Blocks nest, and None restores a default. The variable KERNFOLD_<NAME> sets an option for the whole process.

    Parameters
    ----------
    backend, device, config : str, an entry of `devices()`, and dict
        The backend, the device that takes NumPy arrays, and the backend's tile sizes.
    sum_scheme, acc_dtype, index_dtype : str
        How sums add ("block", "direct" or "kahan"), their accumulators' dtype, and the dtype of returned indices.
    fast_math, fp_contract, deterministic, prune, tune, interpret : bool
        Whether to allow approximate arithmetic, fuse multiply-adds, give equal bits from equal calls, skip the pairs
        that cannot matter, autotune, and run GPU kernels in an interpreter on the CPU.
    tolerance : float
        The relative error that sums and their derivatives may have, as in `Formula.sum`.

    Examples
    --------
    >>> import kernfold as kf
    >>> with kf.options(sum_scheme="kahan"):
    ...     (kf.Vi([1.0]) * kf.Vj([1e16, 1.0, -1e16])).sum(over="j").tolist()
    [[1.0]]
    """

    def __init__(self, **given: Any) -> None:
        self._overrides = parse(given)

    def __enter__(self) -> None:
        outer, jit_key = active(), None
        _thread.overrides = outer + self._overrides
        # Without this, a function that JAX has already compiled would keep its old options.
        if "jax" in sys.modules and not is_torch_compiling():
            jit_key = _jit_cache_key()(_thread.overrides)
            jit_key.__enter__()
        _thread.blocks = (*getattr(_thread, "blocks", ()), (outer, jit_key))

    def __exit__(self, *exception: Any) -> None:
        _thread.overrides, jit_key = _thread.blocks[-1]
        _thread.blocks = _thread.blocks[:-1]
        if jit_key is not None:
            jit_key.__exit__(*exception)


def is_torch_compiling() -> bool:
    # Dynamo cannot trace `_threads.imported`, and a PyTorch that another thread is still importing has no compiler.
    torch = sys.modules["torch"] if "torch" in sys.modules else None  # noqa: SIM401
    return hasattr(torch, "compiler") and torch.compiler.is_compiling()  # type: ignore[union-attr]
