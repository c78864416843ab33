"""Carrying wisdom, the cache of autotuned configurations, between machines."""

from __future__ import annotations

import os
from pathlib import Path

from kernfold._core.dispatch import tuning, wisdom
from kernfold._core.errors import ValidationError
from kernfold._core.files import replacing
from kernfold._core.options import forget_programs
from kernfold._registry import catalogue


def export_wisdom(path: str | os.PathLike[str]) -> None:
    """Write every autotuned configuration to the JSON file `path`."""
    with replacing(path) as file:
        file.write(wisdom.text(wisdom.stored()).encode())


def import_wisdom(path: str | os.PathLike[str]) -> None:
    """Add the configurations in the file `path`, in place of those for the same device, problem and sizes.

    A file with any fault is refused whole, and nothing changes.
    """
    entries = wisdom.read(Path(path))
    for topic, config in entries.items():
        start = f"The wisdom file {path} is refused. For {topic.operation!r} on {topic.backend!r},"
        if (backend := catalogue.backends().get(topic.operation, {}).get(topic.backend)) is None:
            raise ValidationError(f"{start} this kernfold has no kernel. Remove that entry, or upgrade kernfold.")
        try:
            tuning.accepted(topic, backend.choices, config)
        except ValidationError as error:
            raise ValidationError(f"{start} {error} Remove that entry, or tune again.") from None
    for topic, config in entries.items():
        wisdom.store(topic, config)
    forget_programs()


def forget_wisdom() -> None:
    """Delete every autotuned configuration."""
    wisdom.forget()
    forget_programs()
