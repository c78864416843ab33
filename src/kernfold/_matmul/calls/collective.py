"""`all_gather_matmul` and `reduce_scatter_matmul`. JAX is imported by their first call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import Options, call_options
from kernfold._core.sizes import Sizes
from kernfold._core.torch.entry import jax_only

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike


@operation
@jax_only
def all_gather_matmul(
    x: ArrayLike, w: ArrayLike, *, axis_name: Any, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """`all_gather(x, axis_name, tiled=True) @ w` inside `shard_map`, with the transfers overlapping the matmuls.

    On each of n devices x is (M / n, ..., K) and w is (K, N). The result is (M, ..., N).
    """
    return _matmul(True, x, w, axis_name, call_options(backend, config))


@operation
@jax_only
def reduce_scatter_matmul(
    x: ArrayLike, w: ArrayLike, *, axis_name: Any, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """`psum_scatter(x @ w, axis_name, tiled=True)` inside `shard_map`, with the transfers overlapping the matmuls.

    On each of n devices x is (M, ..., K) and w is (K, N). The result is (M / n, ..., N).
    """
    return _matmul(False, x, w, axis_name, call_options(backend, config))


def _matmul(gathers: bool, x: ArrayLike, w: ArrayLike, axis_name: Any, options: Options) -> Array:
    import jax.numpy as jnp
    from jax import lax

    from kernfold._core.dispatch import routines
    from kernfold._core.jax import arguments, mesh
    from kernfold._matmul.backends.collective import Collective
    from kernfold._matmul.dispatch.ops import OPS

    names = mesh.manual_axes(axis_name)
    x, w = arguments.array("x", x, "float", "integer"), arguments.array("w", w, "float", "integer")
    if x.ndim < 2 or w.ndim != 2 or x.shape[-1] != len(w):
        raise ValidationError(f"On this device x is {x.shape} and w is {w.shape}. Expected (rows, ..., K) and (K, N).")
    devices = lax.axis_size(names)
    if not gathers and len(x) % devices:
        raise ValidationError(
            f"x has {len(x)} rows, which {devices} devices cannot share equally. Pad it to a multiple of {devices}."
        )
    try:
        dtype = jnp.result_type(x, w)
    except ValueError:
        raise ValidationError(f"x is {x.dtype} and w is {w.dtype}, which JAX will not mix. Cast one.") from None
    operands = mesh.with_common_varying_axes([mesh.varying(x, names).astype(dtype), w.astype(dtype)])
    if not x.size or not w.size:
        rows = len(x) * devices if gathers else len(x) // devices
        return jnp.zeros_like(operands[0], shape=(rows, *x.shape[1:-1], w.shape[1]))
    operation = "all_gather_matmul" if gathers else "reduce_scatter_matmul"
    sizes = Sizes((), math.prod(x.shape[:-1]) * (devices if gathers else 1), w.shape[1])
    problem = Collective(gathers, names, options.backend == "pallas", bool(options.interpret))
    return routines.run(OPS[operation], options, problem, sizes, operands)
