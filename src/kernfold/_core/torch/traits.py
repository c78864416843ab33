"""What an operation declares for its calls on tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernfold._core.errors import UnsupportedError

# A call's arguments, by name.
Given = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Traits:
    """A function of JAX arrays, and what cannot be seen from its trace. `takes_tensors` describes the fields."""

    name: str
    function: Callable[..., Any]
    lengths: Mapping[str, int]
    weights: tuple[str, ...]
    casts: tuple[str, ...]
    numbers: tuple[str, ...]
    writes: Callable[[Given], Sequence[str]] | None
    keeps_lengths: bool
    layouts: Mapping[str, str]


TRAITS: dict[str, Traits] = {}


def only_for_jax(name: str) -> UnsupportedError:
    advice = "Use torch.utils.checkpoint" if name == "residual_name" else "Split tensors with torch.distributed"
    return UnsupportedError(f"{name} is for JAX arrays, but this call has PyTorch tensors. {advice} instead.")
