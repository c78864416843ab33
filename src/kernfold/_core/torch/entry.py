"""What makes an operation that is written for JAX take PyTorch's tensors. It imports neither."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from kernfold._core.torch.traits import TRAITS, Given, Traits, only_for_jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def takes_tensors(
    lengths: Mapping[str, int] | None = None,
    weights: str = "",
    casts: str = "",
    numbers: str = "",
    writes: Callable[[Given], Sequence[str]] | None = None,
    keeps_lengths: bool = True,
    layouts: Mapping[str, str] | None = None,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Send calls on tensors through a trace. Strings list arguments by name.

    Parameters
    ----------
    lengths, weights
        They say which axes a program takes at run time. These are the axes of the arguments in `lengths`, but for so
        many last ones, and any axis of the same size in another argument that is none of the `weights`.
    casts
        What autocast converts.
    numbers
        Python numbers that become operands once they have varied. Whether a value is allowed must depend only on its
        type, its sign and how it compares with 1, unless it is huge or tiny.
    writes
        Gives the arguments into which the last results are written.
    keeps_lengths
        Whether the lengths of its float results are those of its operands, or their sums and differences.
    layouts
        The axes along which DTensors stay split, as `distributed.py` describes.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name, lists = function.__qualname__, (tuple(weights.split()), tuple(casts.split()), tuple(numbers.split()))
        traits = TRAITS[name] = Traits(name, function, lengths or {}, *lists, writes, keeps_lengths, layouts or {})
        parameters = inspect.signature(function).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if first_tensor(args) is not None or first_tensor(kwargs.values()) is not None:
                given = dict(zip(positional, args, strict=False)) | kwargs
                # Otherwise Python refuses the call, in its own words.
                if len(given) == len(args) + len(kwargs):
                    from kernfold._core.torch import calls

                    return calls.run(traits, given)
            return function(*args, **kwargs)

        return call

    return decorate


def jax_only(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if first_tensor((*args, *kwargs.values())) is not None:
            raise only_for_jax(function.__name__)
        return function(*args, **kwargs)

    return call


def first_tensor(values: Iterable[Any]) -> Any:
    """None if they hold no tensor."""
    # A PyTorch that another thread is still importing may lack the class.
    if "torch" not in sys.modules or not hasattr(sys.modules["torch"], "Tensor"):
        return None
    for value in values:
        if isinstance(value, sys.modules["torch"].Tensor):
            return value
        is_nested = isinstance(value, tuple | list) and len(value) and not isinstance(value[0], int | float)
        parts = value if is_nested else value.tree_flatten()[0] if hasattr(value, "tree_flatten") else None
        if parts is not None and (found := first_tensor(parts)) is not None:
            return found
    return None
