"""An operation's table of backends, and the one rule by which every operation chooses among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from kernfold._core.dispatch import first_use
from kernfold._core.dispatch.backend import Implementation, Site
from kernfold._core.errors import BackendUnavailableError, UnsupportedError
from kernfold._core.options import Options

Kind = TypeVar("Kind", bound=Implementation[*tuple[Any, ...]])

_UNTIMED = "nobody has timed it on this device, so it runs only when it is named or when tuning finds it faster"


class Probe(Protocol):
    def discrepancy(self, op: Op[Any], name: str, site: Site) -> str | None:
        """How a small call on the named backend differs from the reference. It may raise `first_use.NoCheckError`."""


class Selection(NamedTuple, Generic[Kind]):
    name: str
    backend: Kind
    passed_over: dict[str, str]  # the reason for each other backend


@dataclasses.dataclass(frozen=True, eq=False)
class Op(Generic[Kind]):
    name: str
    # Fastest first, down to the reference, which takes every call.
    backends: dict[str, Kind]
    # Without one, a backend runs on a new kind of device only when it is named.
    probe: Probe | None = None

    def select(
        self, site: Site, options: Options, *job: Any, ruled_out: Callable[[str], str | None] = lambda name: None
    ) -> Selection[Kind]:
        """The backend that was asked for, or else the first that can run. `ruled_out` adds the family's own reasons."""
        asked = options.backend
        site = site._replace(is_named=asked is not None)
        backends = {name: backend.at(site) for name, backend in self.backends.items()}

        def why_not(name: str) -> str | None:
            backend = backends[name]
            return (
                ruled_out(name)
                or (_UNTIMED if backend.is_untimed() and not site.is_named else None)
                or (None if site.is_named else backend.why_not_by_default(options, *job))
                or backend.why_not_here()
                or backend.why_unsupported(*job)
                or backend.why_unavailable()
                or (None if backend.has_run_here(*job) else self.why_not_trusted(name, site))
            )

        if asked is None:
            reasons: dict[str, str] = {}
            for name, backend in backends.items():
                if not (reason := why_not(name)):
                    others = {other: reasons.get(other, f"{name} is faster") for other in backends if other != name}
                    return Selection(name, backend, others)
                reasons[name] = reason
            raise AssertionError(f"No backend takes this call of {self.name}: {reasons}")
        if asked not in backends:
            raise UnsupportedError(
                f"The {asked} backend has no {self.name}. Use None, or one of {', '.join(backends)}."
            )
        require_available(asked, backends[asked])
        if reason := why_not(asked):
            raise UnsupportedError(
                f"The {asked} backend cannot run this call: {reason}. Pass backend=None to let kernfold choose."
            )
        others = {other: f"{asked} was asked for" for other in backends if other != asked}
        return Selection(asked, backends[asked], others)

    def why_not_trusted(self, name: str, site: Site) -> str | None:
        """The first call runs the probe."""

        def check() -> str | None:
            if self.probe is None:
                raise first_use.NoCheckError
            return self.probe.discrepancy(self, name, site)

        key = self.name, name, site.platform, site.ordinal
        return first_use.checked(key, check, f"{name} for {self.name}", site.is_named)


def require_available(name: str, backend: Implementation[*tuple[Any, ...]]) -> None:
    if reason := backend.why_unavailable():
        raise BackendUnavailableError(f"The {name} backend cannot run here. {reason} Or pass backend=None.")
