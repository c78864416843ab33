"""Containers that look like arrays, but that a kernel would misread. torch.compile traces this file."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.lengths import Length
from kernfold._core.runtime.arrays import AnyArray, NumpyArray


def plain(name: str, value: Any) -> Any:
    """`value`, if it is dense, whole and of a known shape. Otherwise the error calls it `name`.

    A NumPy array comes back as an `ndarray` in the machine's byte order, and a pandas object as such an array too.
    Anything else, such as a list, a number or None, comes back as it is.
    """
    if is_instance(value, "torch", "Tensor"):
        _check_tensor(name, value)
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            raise _masked(name)
        return np.asarray(value, None if value.dtype.isnative else value.dtype.newbyteorder("="))
    elif is_instance(value, "jax", "Array") or is_instance(value, "jax", "ShapeDtypeStruct"):
        _check_jax_array(name, value)
    elif isinstance(value, list | tuple):
        for row in value if len(value) and not isinstance(value[0], int | float) else ():
            plain(name, row)
    elif hasattr(value, "todense"):
        raise _sparse(name, "toarray()" if hasattr(value, "toarray") else "todense()")
    elif hasattr(value, "to_numpy") and hasattr(value, "__array__"):
        return plain(name, _from_table(name, value))
    return value


def is_instance(value: object, module: str, name: str) -> bool:
    """Nothing is imported. A module that another thread is still importing may lack its class."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def _masked(name: str) -> ValidationError:
    return ValidationError(
        f"{name} has masked entries, and a kernel would read what lies behind them. "
        "Fill them, and leave them out with the operation's own where= or mask."
    )


def _sparse(name: str, method: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is a sparse array. Expected a dense one: convert it with {method}.")


def _check_tensor(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.is_nested:
        raise UnsupportedError(f"{name} is a nested tensor. Expected a dense one: pad it, or join its parts.")
    if tensor.layout != torch.strided:
        raise _sparse(name, "to_dense()")
    if type(tensor) is torch.Tensor:
        return
    if is_instance(tensor, "torch.masked", "MaskedTensor"):
        raise _masked(name)
    if is_instance(tensor, "torch.distributed.tensor", "DTensor"):
        raise UnsupportedError(f"{name} is a DTensor. Pass its full_tensor(), or to_local() for this device's part.")
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):
        raise ValidationError(f"{name} belongs to a lazy module, and has no values yet. Run the module once first.")


def _check_jax_array(name: str, array: AnyArray) -> None:
    for length in array.shape:
        if not isinstance(length, int | Length):
            raise UnsupportedError(
                f"{name} has the symbolic shape {array.shape}. Kernels need known sizes, so export once for each size."
            )
    if not is_instance(array, "jax.core", "Tracer") and hasattr(array, "is_deleted") and array.is_deleted():
        raise ValidationError(f"{name} has been deleted or donated. Pass the array that took its place.")


def _from_table(name: str, table: Any) -> NumpyArray:
    """pandas gives objects for nullable columns, and floats for integer columns of different signedness."""
    try:
        array = np.asarray(table)
        kinds = {getattr(dtype, "kind", "") for dtype in getattr(table, "dtypes", ())} if array.ndim == 2 else set()
        if array.dtype != object and not (array.dtype.kind == "f" and kinds and kinds <= set("biu")):
            return array
        entries = np.asarray(table.astype(object))
        if all(isinstance(entry, int | np.integer | np.bool_) for entry in entries.flat):
            return entries.astype("uint64" if entries.max(initial=0) >= 2**63 else "int64")
        return array.astype("float64")
    except (TypeError, ValueError, OverflowError) as error:
        raise ValidationError(f"{name} is not an array of numbers of one type: {error}") from error
