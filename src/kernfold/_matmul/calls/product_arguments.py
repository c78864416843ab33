"""Checking the arguments of the matrix products and losses, and bringing each into one form."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.jax import arguments, wide_integers
from kernfold._core.jax.arguments import clipped
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.jax.pullback import with_pullback
from kernfold._core.options import FLOAT_DTYPES
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._matmul.calls.quantized import Quantized
from kernfold._matmul.problems.formats import Packed, Storage
from kernfold._matmul.problems.products import Product


def floats(name: str, value: object) -> Array:
    if isinstance(value, Quantized):
        raise ValidationError(f"{name} is quantized, but must be an array here. Pass kf.dequantize({name}).")
    result = arguments.array(name, value)
    if result.dtype.name not in FLOAT_DTYPES:
        raise ValidationError(f"{name} has dtype {result.dtype}. Cast it to one of {', '.join(FLOAT_DTYPES)}.")
    return result


def promoted(*arrays: Array) -> Any:
    with usual_promotion():
        return jnp.result_type(*(array.dtype for array in arrays))


def integers(name: str, value: object) -> tuple[Array, Any]:
    """As int32, where what does not fit saturates, and for `when_known`, which cannot read what is on other hosts."""
    array = arguments.unconverted(name, value)
    if not array.size and not wide_integers.is_wide(array):  # NumPy takes an empty list for floats.
        array = array.astype("int32")
    is_elsewhere = not isinstance(array, jax.core.Tracer) and not getattr(array, "is_fully_addressable", True)
    return clipped(name, array, -(2**31), 2**31 - 1), None if is_elsewhere else array


def are_equal(values: Array | NumpyArray, one: Array | NumpyArray) -> Array:
    """Integers and one integer, as `unconverted` gives them, compared exactly whatever their dtypes."""
    if not values.size:
        return jnp.zeros_like(values, bool)
    if not isinstance(one, jax.core.Tracer):
        limits, number = np.iinfo(values.dtype), int(one)
        if not limits.min <= number <= limits.max:
            return jnp.zeros_like(values, bool)
        return jnp.asarray(values == np.asarray(number, values.dtype))
    narrow = values.astype(one.dtype)
    return (one == narrow) & (narrow.astype(values.dtype) == values) & ((narrow < 0) == (values < 0))


def groups(group_sizes: ArrayLike, group_offset: ArrayLike, rows: int, held: int) -> tuple[Array, Array]:
    """The sizes, and the offset as a scalar. `held` is the number of groups in w."""
    sizes, given = integers("group_sizes", group_sizes)
    offset, first = integers("group_offset", group_offset)
    if sizes.ndim != 1 or len(sizes) < held:
        raise ValidationError(f"group_sizes has shape {sizes.shape}. Expected a size for each of w's {held} groups.")
    if offset.size != 1:
        raise ValidationError(f"group_offset has shape {offset.shape}. Expected one number.")
    arguments.when_known(_require_groups, given, first, rows=rows, held=held, count=len(sizes))
    return sizes, offset.reshape(())


def _require_groups(sizes: NumpyArray | None, first: NumpyArray | None, rows: int, held: int, count: int) -> None:
    if sizes is not None and (sizes < 0).any():
        raise ValidationError(f"group_sizes holds {sizes.min()}. Expected sizes of 0 or more.")
    if sizes is not None and (total := sum(sizes.tolist())) > rows:
        raise ValidationError(f"group_sizes sums to {total}, but x has {rows} rows. Expected a sum of at most {rows}.")
    if first is not None and not 0 <= first.item() <= count - held:
        raise ValidationError(
            f"group_offset is {first.item()}. Expected 0 to {count - held}, "
            f"since w holds {held} of the {count} groups in group_sizes."
        )


def parts(qw: object) -> tuple[Storage, Packed]:
    if not isinstance(qw, Quantized):
        raise ValidationError(f"qw is of type {type(qw).__name__}. Expected a Quantized, as kf.quantize gives.")
    storage, packed = qw._local()
    storage = storage._replace(dtype=jnp.result_type(storage.dtype).name)
    packed = jax.tree.map(lambda leaf: arguments.array("An array of qw", leaf), packed)
    exact = {"codes": "uint8", "group_index": "int32", "places": "int32"}
    exact |= {} if storage.format.scale == "float" else {"scales": "uint8"}
    for name, dtype in exact.items():
        if (array := getattr(packed, name)) is not None and array.dtype != dtype:
            raise ValidationError(
                f"qw holds its {name} as {array.dtype}. Expected {dtype}. When you cast a model, leave integers alone."
            )
    return storage, packed


def with_activations(problem: Product, activations: object, w: Array | Packed) -> Product:
    if activations is None:
        return problem
    if not isinstance(activations, str) or (name := activations.strip().lower()) not in ("fp8", "int8"):
        raise ValidationError(f'activations is {activations!r}. Expected None, "fp8" or "int8".')
    if not (problem.storage and isinstance(w, Packed)) or problem.storage.format.name != name:
        found = problem.storage.format.name if problem.storage else "not quantized"
        raise ValidationError(
            f"activations is {name!r}, but the weights are {found}. Expected the same format for both: "
            f"pass kf.quantize(w, {name!r}), or leave out activations."
        )
    if problem.transpose_w:
        raise ValidationError(
            "With transpose_w, the weights' groups do not run along the rows of x, so activations cannot share them. "
            "Quantize w as (G, K, N), or leave out activations."
        )
    if w.group_index is not None:
        raise ValidationError(
            "activations needs groups of neighbouring rows, but these weights have a group_index, as act-order ones "
            "do. Leave out activations."
        )
    return problem._replace(activations=name)


def untrainable(w: Array) -> Array:
    """The weights for `quantize`, with an error for a gradient that reaches them. It would say nothing of rounding."""

    def refuse(*_: Any) -> Array:
        raise UnsupportedError(
            "A gradient has reached the weights through kf.quantize, whose rounding has none. To keep them fixed, "
            "pass jax.lax.stop_gradient(w). To train them straight through, write "
            "w + jax.lax.stop_gradient(kf.dequantize(kf.quantize(w, ...)) - w)."
        )

    return with_pullback(lambda _, w: w, refuse, None, w) if isinstance(w, jax.core.Tracer) else w
