"""The file of a `Quantized`: NumPy's .npz, with a JSON header and the arrays of `Packed`."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from typing import Any

import jax
import numpy as np

from kernfold._core.errors import ValidationError
from kernfold._core.files import replacing
from kernfold._core.options import FLOAT_DTYPES, parse_dtype
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.torch.entry import first_tensor
from kernfold._matmul.backends.act_order import with_unsorted_codes
from kernfold._matmul.calls import quantized_arguments as checked
from kernfold._matmul.problems.formats import Packed, Storage, format_named

VERSION = 1
_HEADER = "kernfold_quantized"
_NUMBERS = ("uint8", "float16", "float32")
# What NumPy, zipfile and json raise for a damaged file.
_DAMAGE = (ValueError, TypeError, KeyError, EOFError, OSError, NotImplementedError, zipfile.BadZipFile, zlib.error)


def save(storage: Storage, packed: Packed, path: str | os.PathLike[str]) -> None:
    if any(isinstance(array, jax.core.Tracer) for array in packed):
        raise ValidationError("These weights are traced, so they have no values yet. Save them outside jit.")
    packed = with_unsorted_codes(packed, storage.format)
    header = {"version": VERSION, **storage._asdict(), "format": storage.format.name}
    if first_tensor(packed) is not None:
        from kernfold._core.torch.context import as_numpy

        packed = jax.tree.map(as_numpy, packed)
    arrays: dict[str, Any] = {name: np.asarray(array) for name, array in packed._asdict().items() if array is not None}
    _require_dtypes(storage, arrays)
    arrays[_HEADER] = json.dumps(header)
    with replacing(path) as file:
        np.savez(file, **arrays)


def load(path: str | os.PathLike[str]) -> tuple[Storage, Packed]:
    with open(path, "rb") as file:
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is no whole .npz archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                header = json.loads(archive[_HEADER].item())
                if header["version"] == VERSION:
                    return _read(header, {name: archive[name] for name in archive.files if name != _HEADER})
        except _DAMAGE as error:
            raise ValidationError(
                f"{os.fspath(path)} is damaged, or was not written by Quantized.save: {error}. Save or copy it again."
            ) from error
    raise ValidationError(
        f"{os.fspath(path)} has format version {header['version']!r}, but this kernfold reads version {VERSION}. "
        "Upgrade kernfold."
    )


def _read(header: dict[str, Any], arrays: dict[str, NumpyArray]) -> tuple[Storage, Packed]:
    kind, rows = format_named(header["format"]), int(header["rows"])
    size = checked.group_size(header["group_size"], kind, rows)
    storage = Storage(kind, rows, size, parse_dtype("dtype", header["dtype"], FLOAT_DTYPES))
    _require_dtypes(storage, arrays)
    packed = Packed(**arrays)  # type: ignore[arg-type]
    if (held := storage.held_by(packed).rows) != rows:
        raise ValueError(f"it has the codes of {held} rows, and not of {rows}")
    return storage, packed


def _require_dtypes(storage: Storage, arrays: dict[str, NumpyArray]) -> None:
    allowed = {"codes": ("uint8",), "scales": _NUMBERS if storage.format.scale == "float" else ("uint8",)}
    if storage.format.element is None:
        allowed["zeros"] = _NUMBERS
    if storage.format.scale == "e4m3":
        allowed["tensor_scale"] = ("float32",)
    if "group_index" in arrays:
        allowed["group_index"] = ("int32",)
    found = {name: np.asarray(array).dtype.name for name, array in arrays.items()}
    if found.keys() != allowed.keys() or any(dtype not in allowed[name] for name, dtype in found.items()):
        raise ValidationError(f"The arrays of {storage.format.name} weights must be {allowed}, but are {found}")
