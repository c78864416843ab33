"""Act-order: weights whose groups are scattered along K hold their codes sorted by group.

`group_index` keeps the order of the rows, and `places` says where each row's codes lie. Sorting depends on no value, so
traced weights are the same pytree as others. If the groups are even, the sorted codes are those of ordinary weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.torch.entry import takes_tensors
from kernfold._matmul.backends.packing import pack, rows_at, unpack
from kernfold._matmul.problems.formats import FORMATS, Format, Packed


@takes_tensors()
def _argsort(index: Array) -> Array:
    return jnp.argsort(index, -2, stable=True).astype("int32")


@takes_tensors()
def _moved(codes: Array, rows: Array, format: str) -> Array:
    return _repacked(codes, rows, FORMATS[format])


@functools.partial(jax.jit, static_argnums=2)
def _repacked(codes: Array, rows: Array, format: Format) -> Array:
    return pack(rows_at(unpack(codes, format, rows.shape[-2]), rows), format)


def with_sorted_codes(w: Packed, format: Format) -> Packed:
    """The weights as kernels take them. The arrays may be tensors."""
    if w.group_index is None or w.places is not None:
        return w
    order = _argsort(w.group_index)
    return w._replace(codes=_moved(w.codes, order, format.name), places=_argsort(order))


def with_unsorted_codes(w: Packed, format: Format) -> Packed:
    """The weights as a file has them."""
    return w if w.places is None else w._replace(codes=_moved(w.codes, w.places, format.name), places=None)


def in_order_of_codes(
    multiply: Callable[[Array, Packed], Array], transpose_w: bool, x: Array, w: Packed, *bounds: Array
) -> Array:
    """`multiply(x, w)`, for a kernel that knows nothing of `places`. Without `bounds` there is one matrix."""
    assert w.places is not None
    assert w.group_index is not None

    def permuted(rows: Array, index: Array) -> Array:
        if not bounds:
            return jnp.take(rows, index[:, 0], 1, mode="clip")
        matrix = (bounds[0][1:-1] <= jnp.arange(rows.shape[0])[:, None]).sum(1)
        return jnp.take_along_axis(rows, index[matrix, :, 0], 1, mode="clip")

    # This inverts the permutation. On a CPU, sorting it would take longer than the product.
    rows = jnp.broadcast_to(jnp.arange(w.places.shape[-2], dtype="int32")[:, None], w.places.shape)
    order = jnp.put_along_axis(rows, w.places, rows, -2, inplace=False, mode="drop")
    held = w._replace(group_index=rows_at(w.group_index, order), places=None)
    return permuted(multiply(x, held), w.places) if transpose_w else multiply(permuted(x, order), held)
