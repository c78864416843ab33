"""Arguments and results, taken apart into arrays and a hashable structure. torch.compile traces this file.

A structure is `ARRAY`, a constant as (type, value), or a container as (type, what it keeps, its children's structures).
Besides tuples, lists and dicts, a container is anything with `tree_flatten` and `tree_unflatten`.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from kernfold._core.errors import ValidationError

Structure = tuple[Any, ...]
# A call's arguments, by name.
Arguments = tuple[tuple[str, Structure], ...]
ARRAY: Structure = ()
_CONSTANTS = frozenset({type(None), bool, int, float, str})
_LIBRARIES = {"jax": "JAX", "jaxlib": "JAX", "numpy": "NumPy", "cupy": "CuPy", "pyopencl": "PyOpenCL"}


def flattened(name: str, value: Any, arrays: list[Any], array_type: Any = torch.Tensor) -> Structure:
    """The structure of a value, whose arrays are appended to the list. Errors call it `name`."""
    if isinstance(value, array_type):
        arrays.append(value)
        return ARRAY
    kind = type(value)
    if kind in _CONSTANTS:
        return kind, value
    if isinstance(value, tuple | list):
        children, kept = value, None
    elif isinstance(value, Mapping):
        kind, children, kept = dict, list(value.values()), tuple(value)
    elif hasattr(value, "tree_flatten"):
        children, kept = value.tree_flatten()
    else:
        return _constant(name, value)
    return kind, kept, tuple([flattened(name, each, arrays, array_type) for each in children])


def _constant(name: str, value: Any) -> Structure:
    if isinstance(value, torch.dtype):
        return str, str(value)
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        return type(value.item()), value.item()
    if isinstance(value, str | numbers.Number | type | np.dtype | range):
        return type(value), value
    library = _LIBRARIES.get(type(value).__module__.partition(".")[0])
    if library and hasattr(value, "shape"):
        raise ValidationError(
            f"{name} is a {library} array, but other arguments are PyTorch tensors. Convert them to one framework."
        )
    raise ValidationError(f"{name} is a {type(value).__name__}. Beside tensors, expected a tensor or a plain value.")


def unflattened(structure: Structure, arrays: Iterator[Any]) -> Any:
    if len(structure) < 3:
        return structure[1] if len(structure) else next(arrays)
    kind, kept, children = structure[0], structure[1], [unflattened(each, arrays) for each in structure[2]]
    if kind is dict:
        return dict(zip(kept, children, strict=True))
    if issubclass(kind, tuple | list):
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    return kind.tree_unflatten(kept, children)


def names(arguments: Arguments) -> list[str]:
    """For each array, the argument that holds it."""
    return [name for name, part in arguments for _ in range(_count(part))]


def _count(structure: Structure) -> int:
    return sum([_count(each) for each in structure[2]]) if len(structure) == 3 else int(len(structure) == 0)
