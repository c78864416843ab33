"""`kernel_registry`, `register_backend` and `get_backend`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from kernfold._core import options, plugins
from kernfold._core.dispatch.operations import OPERATIONS
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import Backend, Platform
from kernfold._pairwise.backends.base import FormulaBackend
from kernfold._pairwise.dispatch import choice
from kernfold._registry import catalogue

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _new_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w.-]*", name):
        raise ValidationError(f"The {what}'s name is {name!r}. Expected a letter, then letters, digits, _, . or -.")
    return str(name)


def _sorted_out(*given: Any) -> tuple[str | None, Platform | None]:
    """A backend's name and a platform, from either order."""
    names = [str(getattr(each, "value", each)).lower() for each in given if each is not None]
    platforms = [Platform(name) for name in names if name in tuple(Platform)]
    backends = [name for name in names if name not in tuple(Platform)]
    if len(set(platforms)) > 1 or len(set(backends)) > 1:
        raise ValidationError(f"Got {' and '.join(names)}. Expected at most one backend and one platform.")
    return next(iter(backends), None), next(iter(platforms), None)


def _tied(operation: str, backend: str) -> Callable[..., Any]:
    return functools.wraps(OPERATIONS[operation])(functools.partial(OPERATIONS[operation], backend=backend))


class KernelRegistry:
    """The operations by name, with the backends that can run them."""

    def operations(self) -> list[str]:
        """Every name that `get_kernel` knows."""
        return sorted({*OPERATIONS, *catalogue.ALIASES, *(operation for operation, _ in plugins.KERNELS)})

    def _operation(self, name: str) -> str:
        if name not in self.operations():
            raise ValidationError(f"There is no operation {name!r}. The names are: {', '.join(self.operations())}.")
        return catalogue.ALIASES.get(name, name)

    def get_kernel(self, name: str, backend: str | None = None, platform: str | None = None) -> Callable[..., Any]:
        """The operation `name`, tied to `backend`. Each of the last two arguments may be a `Backend` or a `Platform`.

        Raises `UnsupportedError` if the backend has no such kernel, or none for that platform.
        """
        operation, (backend, platform) = self._operation(name), _sorted_out(backend, platform)
        backend = options.named_backend(backend) if backend else None
        if backend is None and operation in OPERATIONS:
            return OPERATIONS[operation]
        added = [each for added_to, each in plugins.KERNELS if added_to == operation]
        for each in [backend] if backend else added:
            if kernel := plugins.kernel(operation, each, platform):
                return _tied(operation, each) if operation in OPERATIONS and platform is None else kernel
        own = catalogue.backends().get(operation, {})
        able = [each for each in own if platform is None or platform in catalogue.PLATFORMS.get(each, Platform)]
        if backend is None or (plugins.base(backend) or backend) not in able:
            raise UnsupportedError(
                f"{name} has no kernel for {' on '.join(filter(None, (backend, platform)))}. "
                f"Its backends are: {', '.join([*own, *added])}."
            )
        return _tied(operation, backend)

    def register(self, name: str, backend: str, platform: str | None = None) -> Callable[[_Function], _Function]:
        """A decorator that adds a kernel to `backend` for the operation `name`, on one `platform` or on all."""
        operation = catalogue.ALIASES.get(_new_name("operation", name), name)
        backend_name, chosen = _sorted_out(backend, platform)
        key = operation, _new_name("backend", backend_name)

        def add(kernel: _Function) -> _Function:
            if not callable(kernel):
                raise ValidationError(f"The kernel is {kernel!r}. Expected a function.")
            plugins.KERNELS.setdefault(key, {})[chosen] = kernel
            options.forget_backends()
            return kernel

        return add

    def validate_signatures(self, name: str | None = None) -> bool:
        """Return True if the kernels of operation `name`, or of all, have its signature. Else raise `ValidationError`.

        A kernel may leave out `backend` and `config`, and `**` stands for any keywords. The kernels of a new operation
        are held against its first.
        """
        names = self.operations() if name is None else [name]
        faults = [fault for each in sorted(set(map(self._operation, names))) for fault in _faults(each)]
        if faults:
            raise ValidationError(" ".join([*faults, "Give each kernel its operation's parameters and defaults."]))
        return True


def _faults(operation: str) -> Iterator[str]:
    kernels = [
        (backend, kernel)
        for (added_to, backend), each in plugins.KERNELS.items()
        if added_to == operation
        for kernel in each.values()
    ]
    names = [name for name in {**plugins.installed(), **plugins.BACKENDS} if plugins.knows(name)]
    kernels += [(name, kernel) for name in names if (kernel := getattr(plugins.BACKENDS[name], operation, None))]
    expected = inspect.signature(OPERATIONS.get(operation) or kernels[0][1]).parameters
    for backend, kernel in kernels:
        found = inspect.signature(kernel).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in found.values())
        start = f"{operation} on {backend}"
        if _positional(found) != _positional(expected):
            yield f"{start} takes ({', '.join(_positional(found))}), not ({', '.join(_positional(expected))})."
        for parameter in expected.values():
            own = found.get(parameter.name)
            if own is None and parameter.kind is parameter.KEYWORD_ONLY:
                if not takes_any and parameter.name not in ("backend", "config"):
                    yield f"{start} lacks {parameter.name}."
            elif own is not None and own.default != parameter.default:
                yield f"{start} has {own}, not {parameter}."


def _positional(parameters: Any) -> list[str]:
    return [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


kernel_registry = KernelRegistry()


@dataclasses.dataclass(frozen=True)
class _BuiltIn:
    """A backend that has no kernel of its own, and so passes everything to its base."""

    base: Backend

    @property
    def name(self) -> str:
        return self.base.value


def register_backend(name: str, backend: Any) -> None:
    """Make `backend=name` use the methods of `backend`, which are named and called as the operations are.

    If it has an attribute `base`, the built-in backend of that name runs formulas and the other operations.
    A name that is already registered is replaced, and a built-in one is refused.
    """
    name, base = _new_name("backend", name).lower(), getattr(backend, "base", None)
    if name in (*Backend, *Platform):
        raise ValidationError(f"{name!r} is the name of a built-in backend or platform. Choose another.")
    if base is not None and base not in tuple(Backend):
        raise ValidationError(f"The backend's base is {base!r}. Expected one of: {', '.join(Backend)}.")
    if isinstance(backend, FormulaBackend):
        choice.add(name, backend)
    elif base is None and not any(callable(getattr(backend, operation, None)) for operation in OPERATIONS):
        raise ValidationError(
            f"{backend!r} is no backend. Expected an attribute base, or a method for one of: {', '.join(OPERATIONS)}."
        )
    plugins.BACKENDS[name] = backend
    options.forget_backends()


def get_backend(name: str) -> Any:
    """The object that was registered under this name, or one that stands for the built-in backend."""
    found = options.backend_name("name", name)
    if found in tuple(Backend):
        return _BuiltIn(Backend(found))
    if found not in plugins.BACKENDS:
        raise ValidationError(f"{name!r} has single kernels, and no object. Use kernel_registry.get_kernel.")
    return plugins.BACKENDS[found]
