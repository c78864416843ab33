"""JAX: the backends of the matrix products and losses, and running them on any kind of mesh."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from kernfold._backends.base import Routine
from kernfold._backends.products import grouped, losses, pallas, quantized, reference
from kernfold._backends.products.conversions import Conversion
from kernfold._backends.products.triton import Triton
from kernfold._codegen.packing import decode, encode
from kernfold._frameworks.jax import with_common_varying_axes
from kernfold._frameworks.jax_auto_axes import with_auto_axes
from kernfold._runtime.arrays import Array
from kernfold._runtime.promotion import usual_promotion

ROUTINES: Mapping[str, Mapping[str, Routine]] = {
    "grouped_matmul": {
        "pallas": pallas.Grouped(),
        "triton": Triton(),
        "xla": grouped.Grouped(),
        "reference": reference.Grouped(),
    },
    "quantized_matmul": {
        "triton": Triton(),
        "xla": quantized.QuantizedProduct(),
        "reference": reference.QuantizedProduct(),
    },
    "quantize": {"xla": Conversion(encode, "float32"), "reference": Conversion(encode, "float64")},
    "dequantize": {"xla": Conversion(decode, "float32"), "reference": Conversion(decode, "float64")},
    "linear_cross_entropy": {
        "pallas": pallas.CrossEntropy(),
        "xla": losses.CrossEntropy(),
        "reference": reference.CrossEntropy(),
    },
    "linear_kl_divergence": {"xla": losses.Divergence(), "reference": reference.Divergence()},
}


def split_of(array: Array) -> tuple[Any, ...]:
    """For each axis, the Explicit mesh axes that split it."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def on_any_mesh(function: Callable[..., Any], split: Sequence[Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which XLA partitions. On an Explicit mesh, each result is then placed by `split`."""
    leaves, tree = jax.tree.flatten(arguments)
    used: set[str] = set()
    spec = []
    for entry in split:  # A mesh axis can split only one axis of an array, and the first keeps it.
        names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        spec.append(tuple(name for name in names if name not in used) or None)
        used.update(names)
    with usual_promotion():
        arrays = jax.tree.unflatten(tree, with_common_varying_axes(leaves))
        return with_auto_axes(function, arrays, PartitionSpec(*spec))
