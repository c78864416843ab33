"""Checking the arguments of attention, and bringing each into one form."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kernfold._errors import ValidationError
from kernfold._frameworks.detect import framework_of
from kernfold._options import FLOAT_DTYPES
from kernfold._runtime.arrays import Array
from kernfold._runtime.containers import plain

# Differences of positions must fit in 32 bits.
MOST_TOKENS = 2**30
_KINDS = {"float": jnp.floating, "integer": jnp.integer, "boolean": jnp.bool_}


def unconverted(name: str, value: Any, *kinds: str) -> Array:
    """A JAX array, or a NumPy array that still has all its bits. It is of one of these kinds if any is given."""
    framework = framework_of(value)
    if framework is not None and framework.name not in ("JAX", "NumPy"):
        raise ValidationError(
            f"{name} is a {framework.name} array, but this operation takes JAX or NumPy arrays. Convert it."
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
    return jnp.asarray(result)


def _holds(dtype: Any, integers: Array) -> bool:
    limits = np.iinfo(dtype)
    return bool(limits.min <= integers.min(initial=0) and integers.max(initial=0) <= limits.max)


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def known(value: Any) -> Any:
    """A NumPy copy of what is not traced, and otherwise None."""
    return None if _is_traced(value) else np.asarray(plain("An argument", value))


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
        if _is_traced(value):
            is_narrow = "float" in kinds and value.dtype.itemsize < 4
            return value.astype("float32") if is_narrow else value
    if "float" not in kinds:
        return int(value)
    result = math.inf if isinstance(value, int) and abs(value) > sys.float_info.max else float(value)
    if not math.isfinite(result):
        raise ValidationError(f"{name} is {result}. Expected a finite number.")
    return result


def operands(q: Any, k: Any, v: Any) -> list[Array]:
    """q, k and v, with equal batch axes."""
    q, k, v = arrays = [array(name, value) for name, value in zip("qkv", (q, k, v), strict=True)]
    expected = f"Expected q (B, T, H, D), k (B, S, G, D) and v (B, S, G, Dv); got {q.shape}, {k.shape} and {v.shape}."
    if not q.dtype == k.dtype == v.dtype or q.dtype.name not in FLOAT_DTYPES:
        raise ValidationError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}. "
            f"Cast all three to one of {', '.join(FLOAT_DTYPES)}."
        )
    if min(each.ndim for each in arrays) < 3:
        raise ValidationError(f"q, k and v need at least 3 axes, since only B may be absent. {expected}")
    if k.shape[-3:-1] != v.shape[-3:-1]:
        raise ValidationError(f"k and v differ in their tokens or heads. {expected}")
    if q.shape[-1] != k.shape[-1] or not q.shape[-1]:
        raise ValidationError(f"The heads of q and k must have one size, of at least 1. {expected}")
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        hint = " If the layout is (B, H, T, D), swap axes 1 and 2." * (q.shape[-3] % max(k.shape[-3], 1) == 0)
        raise ValidationError(f"k has {k.shape[-2]} heads, which does not divide q's {q.shape[-2]}. {expected}{hint}")
    if max(q.shape[-3], k.shape[-3]) > MOST_TOKENS:
        raise ValidationError(f"A sequence has at most 2**30 tokens. {expected}")
    try:
        batch = np.broadcast_shapes(*(each.shape[:-3] for each in arrays))
    except ValueError:
        raise ValidationError(f"The batch axes of q, k and v do not broadcast. {expected}") from None
    return [jnp.broadcast_to(each, (*batch, *each.shape[-3:])) for each in arrays]


def fitted(name: str, value: Array, batch: Sequence[int], own: Sequence[int], meaning: str) -> Array:
    """With the rank of (*batch, *own), to which it must broadcast. Nothing is expanded."""
    full = (*batch, *own)
    extra = value.ndim - len(full)
    if len(batch) > 1 and value.ndim == len(own) + 1 and len(value) == math.prod(batch) != batch[-1]:
        value = value.reshape(*batch, *value.shape[1:])
    elif extra > 0 and math.prod(value.shape[:extra]) == 1:
        value = value.reshape(value.shape[extra:])
    if value.ndim > len(full) or any(n not in (1, m) for n, m in zip(value.shape[::-1], full[::-1], strict=False)):
        raise ValidationError(f"{name} has shape {value.shape}, which does not broadcast to {meaning} = {full}.")
    return jnp.expand_dims(value, range(len(full) - value.ndim))


def lengths(name: str, value: Any, batch: Sequence[int], limit: int) -> Array:
    """int32, with the rank of the batch. Traced lengths that are out of range count as the nearer end."""
    concrete = known(unconverted(name, value, "integer"))
    if concrete is not None and ((concrete < 0) | (concrete > limit)).any():
        raise ValidationError(
            f"{name} runs from {concrete.min()} to {concrete.max()}. "
            f"Expected lengths from 0 to {limit}, the padded length."
        )
    result = fitted(name, array(name, value), batch, (), "(B,)")
    return jnp.clip(result, 0, min(limit, np.iinfo(result.dtype).max)).astype("int32")


def renumbered(parts: Sequence[Any]) -> Sequence[Any]:
    """Ids that need 64 bits as their ranks, since JAX would drop the upper bits and so join segments."""
    parts = [unconverted("segment_ids", ids, "integer", "boolean") for ids in parts]
    if _is_traced(parts) or all(isinstance(ids, jax.Array) or _holds("int32", ids) for ids in parts):
        return parts
    # As Python's integers, signed and unsigned ids stay apart.
    exact = [np.asarray(ids, None if len({each.dtype for each in parts}) == 1 else object) for ids in parts]
    distinct = np.unique(np.concatenate(exact, axis=None))
    return [np.searchsorted(distinct, ids).astype("int32") for ids in exact]


def window(value: Any) -> list[Any]:
    """The left and right reach, each None, a number or a traced scalar."""
    if getattr(value, "shape", None) != (2,) and (not isinstance(value, tuple | list) or len(value) != 2):
        raise ValidationError(
            f"window is {value!r}. Expected (left, right), the keys seen on each side besides the query's own, "
            "with None for an open side. A causal window of n keys is (n - 1, 0)."
        )
    sides = [None if side is None else number("window", side, "integer") for side in value]
    if any(isinstance(side, int) and side < 0 for side in sides):
        raise ValidationError(f"window is {value!r}, but neither side may be negative. Use None for an open side.")
    return [min(side, 2**31 - 1) if isinstance(side, int) else side for side in sides]


def key_words(key: Any) -> Array:
    if key is None:
        raise ValidationError("dropout needs a key. Pass key=jax.random.key(seed), or dropout=0.")
    key = array("key", key)
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.shape:
        return jax.random.key_data(key)
    if key.dtype != "uint32" or key.shape not in ((2,), (4,)):
        raise ValidationError(f"key is {key.dtype}{list(key.shape)}. Expected one key, as jax.random.key(seed) gives.")
    return key
