"""Tuned configurations, as versioned JSON.

The store has a file for each entry, which appears by an atomic rename. So processes need no lock, and none can lose
what another has found.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from kernfold._core import options
from kernfold._core.dispatch.backend import Config
from kernfold._core.errors import ValidationError
from kernfold._core.lengths import Length, value_of
from kernfold._core.runtime import cache

VERSION = 1
# Only files with our own names are ever deleted. A later format's files have other names, so none is overwritten.
_STORED = re.compile(r"v\d+-[0-9a-f]{32}\.json")


class Topic(NamedTuple):
    """What a configuration was tuned for."""

    operation: str
    backend: str
    device: str
    problem: str  # a hash of what is computed, and of the options that change a kernel
    sizes: tuple[int, ...]  # of `size_class`


def size_class(lengths: Iterable[int]) -> tuple[int, ...]:
    """Each length, rounded up to a power of 2."""
    # With no wisdom to find, a program need not be held to the class of its lengths.
    lengths = list(lengths)
    if Length in map(type, lengths) and not (_unsaved or _files()):
        lengths = map(value_of, lengths)
    return tuple([1 << (length - 1).bit_length() if length else 0 for length in lengths])


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def text(entries: Mapping[Topic, Config]) -> str:
    listed = [topic._asdict() | {"config": dict(config)} for topic, config in sorted(entries.items())]
    return json.dumps({"version": VERSION, "entries": listed}, indent=1) + "\n"


def read(path: Path) -> dict[Topic, Config]:
    """A file's entries. Whether a backend can take their configurations is for the caller to check."""

    def refused(cause: str) -> ValidationError:
        return ValidationError(f"The wisdom file {path} {cause}")

    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise refused(f"is not JSON: {error}. Export it again.") from error
    version = found.get("version") if isinstance(found, dict) else None
    if type(version) is not int or version < 1:
        raise refused('has no version. Expected an object with "version" and "entries", as kf.export_wisdom writes.')
    if version > VERSION:
        raise refused(f"has version {version}, and this kernfold reads up to {VERSION}. Upgrade kernfold.")
    if not isinstance(found.get("entries"), list):
        raise refused('has no list of "entries". Export it again.')
    entries: dict[Topic, Config] = {}
    for at, entry in enumerate(found["entries"]):
        for field, (expected, holds) in _FIELDS.items():
            if not isinstance(entry, dict) or not holds(entry.get(field)):
                raise refused(f"is damaged: in entry {at}, {field!r} is missing or is not {expected}. Export it again.")
        topic = Topic(*(entry[field] for field in Topic._fields))
        entries[topic._replace(sizes=tuple(topic.sizes))] = entry["config"]
    return entries


def _are_whole(values: Iterable[Any]) -> bool:
    return all(type(value) is int for value in values)


_FIELDS: Mapping[str, tuple[str, Callable[[Any], bool]]] = {
    **dict.fromkeys(
        Topic._fields[:-1], ("a line of text", lambda value: isinstance(value, str) and value.isprintable())
    ),
    "sizes": ("a list of whole numbers", lambda value: isinstance(value, list) and _are_whole(value)),
    "config": ("an object of whole numbers", lambda value: isinstance(value, dict) and _are_whole(value.values())),
}

# What this process has tuned, in case the folder cannot be written.
_unsaved: dict[Topic, Config] = {}
_changes = 0


def state() -> tuple[int, str | bytes | None]:
    """It changes whenever this process must look again, so it is part of the key of a cached choice."""
    return _changes, options.cache_variable()


def _changed() -> None:
    global _changes
    _changes += 1


def folder() -> Path:
    return cache.folder() / "wisdom"


def _path(topic: Topic) -> Path:
    return folder() / f"v{VERSION}-{digest(*topic)}.json"


def _files() -> list[Path]:
    return sorted(path for path in folder().glob("*.json") if _STORED.fullmatch(path.name))


def _read_stored(path: Path) -> dict[Topic, Config]:
    try:
        return read(path)
    except OSError:
        return {}
    except ValidationError as error:
        warnings.warn(f"{error} It is not used.", RuntimeWarning, stacklevel=2)
        return {}


def find(topic: Topic) -> Config | None:
    return _find(topic, state())


@functools.lru_cache(maxsize=1024)
def _find(topic: Topic, _: Any) -> Config | None:
    return _unsaved.get(topic) or _read_stored(_path(topic)).get(topic)


def operations() -> frozenset[str]:
    """Those that have any wisdom."""
    return _operations(state())


@functools.lru_cache(maxsize=1)
def _operations(_: Any) -> frozenset[str]:
    return frozenset(topic.operation for topic in stored())


def stored() -> dict[Topic, Config]:
    return {topic: config for path in _files() for topic, config in _read_stored(path).items()} | _unsaved


def store(topic: Topic, config: Config) -> None:
    _unsaved[topic] = config
    _changed()
    cache.write(_path(topic), text({topic: config}).encode())
    _unsaved.pop(topic, None)


def forget() -> None:
    _unsaved.clear()
    for path in _files():
        with contextlib.suppress(FileNotFoundError):
            path.unlink()
    _changed()
