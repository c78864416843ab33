"""`grouped_matmul`, `quantize`, `dequantize` and `quantized_matmul`. JAX is imported by their first call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.sizes import Sizes
from kernfold._core.torch.entry import takes_tensors
from kernfold._matmul.calls.quantized import Quantized
from kernfold._matmul.problems.formats import Packed, Storage, format_named
from kernfold._matmul.problems.products import Product

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike


@operation
@takes_tensors({"x": 1}, "w group_sizes", "x w")
def grouped_matmul(
    x: ArrayLike,
    w: ArrayLike | Quantized,
    group_sizes: ArrayLike,
    *,
    group_offset: ArrayLike = 0,
    transpose_w: bool = False,
    activations: str | None = None,
    out_dtype: Any = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """The grouped GEMM of a mixture-of-experts (MoE) layer: each run of rows of x (M, K) times its own matrix.

    The first group_sizes[0] rows are multiplied by w[0], the next group_sizes[1] by w[1], and so on. w is (G, K, N), or
    (G, N, K) with `transpose_w`, and may be quantized. It holds the groups from `group_offset` on. The rows of other
    groups, and those past the last, give 0. The result is (M, N) in `out_dtype`, by default the dtype to which x and w
    promote, or x's if w is quantized. `activations` is as in `quantized_matmul`.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> w = jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> kf.grouped_matmul(jnp.ones((4, 1)), w, [1, 2]).ravel().tolist()
    [1.0, 10.0, 10.0, 0.0]
    """
    from kernfold._core.jax import arguments
    from kernfold._matmul.calls import product_arguments as checked
    from kernfold._matmul.dispatch import shards

    options, transpose_w = call_options(backend, config), arguments.flag("transpose_w", transpose_w)
    x = checked.floats("x", x)
    weights: Array | Packed
    if isinstance(w, Quantized):
        (storage, weights), shape = checked.parts(w), w.shape
    else:
        floats = checked.floats("w", w)
        x, storage, shape = x.astype(checked.promoted(x, floats)), None, floats.shape
        weights = floats.astype(x.dtype)
    inner, outer = (2, 1) if transpose_w else (1, 2)
    if x.ndim != 2 or len(shape) != 3 or x.shape[1] != shape[inner]:
        fits_swapped = x.ndim == 2 and len(shape) == 3 and x.shape[1] == shape[outer]
        raise ValidationError(
            f"Expected x (M, K) and w {'(G, N, K)' if transpose_w else '(G, K, N)'}; got {x.shape} and {shape}."
            + f" These fit transpose_w={not transpose_w}." * fits_swapped
        )
    sizes, offset = checked.groups(group_sizes, group_offset, x.shape[0], shape[0])
    problem = Product(arguments.result_dtype(out_dtype, x.dtype), storage, transpose_w)
    problem = checked.with_activations(problem, activations, weights)
    return shards.grouped(options, problem, x, weights, sizes, offset)


@operation
@takes_tensors()
def quantize(
    w: ArrayLike,
    format: str,
    group_size: int | None = None,
    *,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Quantized:
    """w (..., K, N), rounded to the nearest values of a format, with a scale for each `group_size` rows of a column.

    The formats are int2 to int8, nf4, fp8, mxfp4, mxfp8, nvfp4 and nvfp8. A group is by default 32 rows for mx, 16
    for nv, and otherwise all K. It returns a `Quantized`. A gradient that reaches w through it is refused.
    """
    from kernfold._core.dispatch.routines import run
    from kernfold._core.jax.auto_axes import split_like, with_auto_axes
    from kernfold._matmul.calls import product_arguments as checked
    from kernfold._matmul.calls import quantized_arguments
    from kernfold._matmul.dispatch.ops import OPS

    options, kind, w = call_options(backend, config), format_named(format), checked.floats("w", w)
    if w.ndim < 2:
        raise ValidationError(f"w has shape {w.shape}. Expected (..., K, N).")
    quantized_arguments.require_finite("w", w)
    *batch, rows, columns = w.shape
    storage = Storage(kind, rows, quantized_arguments.group_size(group_size, kind, rows), w.dtype.name)

    def convert(w: Array) -> Packed:
        return run(OPS["quantize"], options, storage, Sizes(tuple(batch), rows, columns), [w])

    return Quantized(storage, with_auto_axes(convert, [checked.untrainable(w)], split_like(w, whole=-2)))


@operation
@takes_tensors()
def dequantize(
    qw: Quantized, dtype: Any = None, *, backend: str | None = None, config: Mapping[str, int] | None = None
) -> Array:
    """The weights (..., K, N) that `qw` stands for, in `dtype`, by default `qw.dtype`."""
    from kernfold._core.dispatch.routines import run
    from kernfold._core.jax.arguments import result_dtype
    from kernfold._core.jax.auto_axes import split_like, with_auto_axes
    from kernfold._matmul.calls import product_arguments as checked
    from kernfold._matmul.dispatch.ops import OPS

    options = call_options(backend, config)
    storage, packed = checked.parts(qw)
    storage = storage._replace(dtype=result_dtype(dtype, storage.dtype, "dtype"))
    sizes = Sizes(qw.shape[:-2], *qw.shape[-2:])

    def convert(packed: Packed) -> Array:
        return run(OPS["dequantize"], options, storage, sizes, [packed])

    return with_auto_axes(convert, [packed], split_like(packed.codes, whole=-2))


@operation
@takes_tensors({"x": 1}, "qw", "x", layouts={"x": "bt. b.", "qw": ".."})
def quantized_matmul(
    x: ArrayLike,
    qw: Quantized,
    *,
    activations: str | None = None,
    out_dtype: Any = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """x (..., K) times the quantized weights (K, N), which are never dequantized all at once.

    The result is (..., N) in `out_dtype`, by default x's. Weights (B, K, N) take x (B, M, K), where B may be several
    axes. Gradients are as through `dequantize`.

    With `activations` "fp8" or "int8", which must be the weights' format, x is rounded to 8 bits too. It has a scale
    for each row and each group of the weights, and its gradient passes straight through the rounding.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> qw = kf.quantize(jnp.ones((64, 8)), "nf4", group_size=32)
    >>> kf.quantized_matmul(jnp.ones((2, 64)), qw)[0, :2].tolist()
    [64.0, 64.0]
    """
    from kernfold._core.jax.arguments import result_dtype
    from kernfold._matmul.calls import product_arguments as checked
    from kernfold._matmul.dispatch import shards

    options, x = call_options(backend, config), checked.floats("x", x)
    storage, packed = checked.parts(qw)
    batch = qw.shape[:-2]
    if x.shape[-1:] != (storage.rows,) or (batch and x.shape[:-2] != batch):
        expected = "x (B, M, K) and qw (B, K, N)" if batch else "x (..., K) and qw (K, N)"
        raise ValidationError(f"Expected {expected}; got {x.shape} and {qw.shape}.")
    problem = checked.with_activations(Product(result_dtype(out_dtype, x.dtype), storage), activations, packed)
    return shards.quantized(options, problem, x, packed)
