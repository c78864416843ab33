"""The statements of a printed function. Its text leaves out the dead ones, and deletes a tensor after its last use."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Tensors, numbers and constant tensors. No other name in a program has this form.
_NAME = re.compile(r"\b_[tnc]\d+\b")


class Line(NamedTuple):
    """It is dead if nothing reads what it assigns or changes. With neither, it always stays."""

    text: str
    assigns: Sequence[str] = ()
    changes: Sequence[str] = ()


class Branches(NamedTuple):
    headers: Sequence[str]
    bodies: Sequence[list[Statement]]


class Loop(NamedTuple):
    header: str
    body: list[Statement]


Statement = Line | Branches | Loop
BREAK = "if not {}: break"


def names(text: str) -> set[str]:
    return set(_NAME.findall(text))


def text_of(block: Sequence[Statement], live: set[str], after_loop: Iterable[str] = ()) -> tuple[list[str], set[str]]:
    """Return the lines, and the names that are live before them, given those that are live after."""
    pieces = []
    for statement in reversed(block):
        if isinstance(statement, Line):
            lines, live = _line(statement, live, after_loop)
        else:
            lines, live = _loop(statement, live) if isinstance(statement, Loop) else _branches(statement, live)
        pieces.append(lines)
    return [line for lines in reversed(pieces) for line in lines], live


def _deleted(dead: set[str]) -> list[str]:
    tensors = sorted(name for name in dead if name.startswith("_t"))
    return [f"del {', '.join(tensors)}"] if tensors else []


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]


def _line(line: Line, live: set[str], after_loop: Iterable[str]) -> tuple[list[str], set[str]]:
    if (line.assigns or line.changes) and live.isdisjoint([*line.assigns, *line.changes]):
        return [], live
    read = names(line.text).union(after_loop if line.text.endswith("break") else ())
    text = f"{', '.join(line.assigns)} = {line.text}" if line.assigns else line.text
    return [text, *_deleted(read.union(line.assigns) - live)], live.difference(line.assigns) | read


def _branches(branches: Branches, live: set[str]) -> tuple[list[str], set[str]]:
    bodies = [text_of(body, live) for body in branches.bodies]
    if not any(lines for lines, _ in bodies):
        return [], live
    before = set().union(*(needed for _, needed in bodies), *map(names, branches.headers))
    pairs = zip(branches.headers, bodies, strict=True)
    return [
        x for header, (lines, needed) in pairs for x in (header, *indented(_deleted(before - needed) + lines))
    ], before


def _loop(loop: Loop, live: set[str]) -> tuple[list[str], set[str]]:
    # What one turn reads must outlive the turn before, which may make more of that turn live.
    at_top, needed = None, live
    while at_top != needed:
        at_top = needed
        lines, first = text_of(loop.body, at_top, live)
        needed = at_top | first
    if not lines:
        return [], live
    # The header assigns a `for` loop's counter.
    counter, _, reads = loop.header.rpartition(" in ")
    return [loop.header, *indented(lines), *_deleted(needed - live)], needed - names(counter) | names(reads)
