"""Checking arrays and numbers that users pass, and bringing each into one form."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernfold._core.errors import ValidationError
from kernfold._core.jax.checks import Check, defer
from kernfold._core.jax.wide_integers import is_wide, narrowed, ranks, with_all_bits
from kernfold._core.lengths import value_of
from kernfold._core.options import FLOAT_DTYPES, parse_dtype
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.runtime.containers import is_instance, plain

_OTHER_ARRAYS = ("PyTorch", "torch", "Tensor"), ("CuPy", "cupy", "ndarray"), ("PyOpenCL", "pyopencl.array", "Array")
_KINDS = {"float": jnp.floating, "integer": jnp.integer, "boolean": jnp.bool_}


def unconverted(name: str, value: Any, *kinds: str) -> Any:
    """A JAX array, or a NumPy array that still has all its bits. It is of one of these kinds if any is given."""
    for library, module, kind in _OTHER_ARRAYS:
        if is_instance(value, module, kind):
            raise ValidationError(
                f"{name} is a {library} array, but this operation takes JAX or NumPy arrays. Convert it."
            )
    result = plain(name, value)
    try:
        if not isinstance(result, jax.Array):
            result = jnp.asarray(result) if _is_traced(result) else np.asarray(result)
            jnp.result_type(result)  # This refuses strings, dates and objects.
    except (TypeError, ValueError, OverflowError) as error:
        raise ValidationError(f"{name} is a {type(value).__name__} that JAX cannot read. Expected an array.") from error
    if kinds and not any(jnp.issubdtype(result.dtype, _KINDS[kind]) for kind in kinds):
        dtype = jax.dtypes.canonicalize_dtype(result.dtype, allow_extended_dtype=True)
        raise ValidationError(f"{name} has dtype {dtype}. Expected {' or '.join(kinds)} values.")
    return result


def array(name: str, value: Any, *kinds: str) -> Array:
    """A JAX array, of one of these kinds if any is given."""
    result = unconverted(name, value, *kinds)
    if isinstance(result, np.ndarray) and result.dtype.kind in "iu" and not _holds(jnp.result_type(result), result):
        raise ValidationError(
            f"{name} runs from {result.min()} to {result.max()}, and JAX would keep only the lowest 32 bits. "
            "Subtract an origin from it, or turn on jax_enable_x64."
        )
    return narrowed(name, result) if is_wide(result) else jnp.asarray(result)


def _holds(dtype: Any, integers: NumpyArray) -> bool:
    limits = np.iinfo(dtype)
    return bool(limits.min <= integers.min(initial=0) and integers.max(initial=0) <= limits.max)


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def known(value: Any) -> Any:
    """A NumPy copy of what is not traced, and otherwise None."""
    return None if _is_traced(value) else np.asarray(plain("An argument", value))


def when_known(check: Callable[..., None], *values: Any, **sizes: Any) -> None:
    """Call `check(*values, **sizes)` with NumPy's copies, and None for what is traced, unless all of them are.

    Tensors on the CPU are known at each call, so `check` must take every length from `sizes`.
    """
    found = [None if each is None else known(each) for each in values]
    if any(each is not None for each in found):
        check(*found, **{name: value_of(size) for name, size in sizes.items()})
    defer(Check(check, values, sizes))


def flag(name: str, value: Any) -> bool:
    concrete = known(value)
    if concrete is None or concrete.shape or concrete.dtype.kind not in "biu":
        raise ValidationError(f"{name} is {value!r}. Expected True or False, and under jit a static argument.")
    return bool(concrete)


def number(name: str, value: Any, *kinds: str) -> float | Array:
    """A Python number, or a traced scalar."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or ("float" not in kinds and value % 1):
        value = unconverted(name, value, *kinds)
        if value.shape:
            raise ValidationError(f"{name} has shape {value.shape}. Expected one number.")
        if is_wide(value):
            return array(name, value) if "float" in kinds else clipped(name, value, -(2**31), 2**31 - 1)
        if _is_traced(value):
            is_narrow = "float" in kinds and value.dtype.itemsize < 4
            return value.astype("float32") if is_narrow else value
    if "float" not in kinds:
        return int(value)
    result = math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
    if not math.isfinite(result):
        raise ValidationError(f"{name} is {result}. Expected a finite number.")
    return result


def fitted(name: str, value: Array, batch: Sequence[int], own: Sequence[int], meaning: str) -> Array:
    """With the rank of (*batch, *own), to which it must broadcast. Nothing is expanded."""
    full = (*batch, *own)
    extra = value.ndim - len(full)
    if len(batch) > 1 and value.ndim == len(own) + 1 and value.shape[0] == math.prod(batch) != batch[-1]:
        value = value.reshape(*batch, *value.shape[1:])
    elif extra > 0 and math.prod(value.shape[:extra]) == 1:
        value = value.reshape(value.shape[extra:])
    if value.ndim > len(full) or any(n not in (1, m) for n, m in zip(value.shape[::-1], full[::-1], strict=False)):
        raise ValidationError(f"{name} has shape {value.shape}, which does not broadcast to {meaning} = {full}.")
    return jnp.expand_dims(value, range(len(full) - value.ndim))


def renumbered(parts: Sequence[Any]) -> Sequence[Any]:
    """Ids that need 64 bits as their ranks, since JAX would drop the upper bits and so join segments."""
    parts = [unconverted("segment_ids", ids, "integer", "boolean") for ids in parts]
    if any(map(is_wide, parts)):
        return ranks(parts)
    if _is_traced(parts) or all(isinstance(ids, jax.Array) or _holds("int32", ids) for ids in parts):
        return parts
    # As Python's integers, signed and unsigned ids stay apart.
    exact = [np.asarray(ids, None if len({each.dtype for each in parts}) == 1 else object) for ids in parts]
    distinct = np.unique(np.concatenate(exact, axis=None))
    return [np.searchsorted(distinct, ids).astype("int32") for ids in exact]


def size(name: str, value: Any, least: int = 1) -> int:
    """A whole number that decides shapes, and so cannot be traced."""
    found = number(name, value, "integer")
    if not isinstance(found, int):
        raise ValidationError(f"{name} is traced. Expected a whole number, and under jit a static argument.")
    if found < least:
        raise ValidationError(f"{name} is {found}. Expected at least {least}.")
    return found


def clipped(name: str, value: Any, low: int, high: int) -> Array:
    """As int32. What is out of range becomes the nearer end, where a cast would wrap it into the range."""
    result = unconverted(name, value, "integer")
    if isinstance(result, np.ndarray):
        most = high if isinstance(high, int) else 2**31 - 1  # NumPy cannot take a length that varies.
        result = jnp.asarray(np.clip(result.astype("float64"), low, most).astype("int32"))
        return result if most is high else jnp.minimum(result, high)
    limits = np.iinfo(result.dtype)
    with with_all_bits(result):
        return jnp.clip(result, max(low, limits.min), min(high, limits.max)).astype("int32")


def result_dtype(given: Any, default: Any, name: str = "out_dtype") -> str:
    return jnp.result_type(default if given is None else parse_dtype(name, given, FLOAT_DTYPES)).name
