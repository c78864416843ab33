"""`moe`. JAX is imported by its first call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.torch.entry import takes_tensors
from kernfold._matmul.calls.quantized import Quantized
from kernfold._matmul.problems.experts import SKIPPED, Layer, Operands
from kernfold._matmul.problems.products import Product

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

# Kernels number the pairs of a token and an expert in 32 bits, and a tile may overhang the last.
_MOST_PAIRS = 2**30


@operation
@takes_tensors(
    {"x": 1, "experts": 1, "weights": 1},
    "w_in w_out bias_in bias_out activation",
    "x w_in w_out",
    layouts={"x experts weights": "t.", "w_in w_out": "...", "bias_in bias_out": ".."},
)
def moe(
    x: ArrayLike,
    w_in: ArrayLike | Quantized,
    w_out: ArrayLike | Quantized,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    activation: str | Callable[[Any, Any], Any] = "swiglu",
    bias_in: ArrayLike | None = None,
    bias_out: ArrayLike | None = None,
    axis_name: Any = None,
    transpose_w: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """A mixture-of-experts (MoE) layer: each token of x (T, D) goes through its k experts, and none is dropped.

    `experts` and `weights` are (T, k). A token's result is the sum, over its experts e, of
    weight · (activation(gate, up) @ w_out[e] + bias_out[e]), where gate and up are the halves of
    x @ w_in[e] + bias_in[e]. An expert of -1 is skipped. w_in is (E, D, 2F) and w_out (E, F, D), or (E, 2F, D) and
    (E, D, F) with `transpose_w`, and either may be quantized. `activation` is "swiglu", "geglu" or a function.

    With `axis_name`, inside `shard_map`, each device holds its own tokens and an equal run of the experts.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> w_in, w_out = jnp.ones((2, 1, 2)), jnp.array([1.0, 10.0]).reshape(2, 1, 1)
    >>> experts, weights = jnp.array([[0, 1], [1, -1]]), jnp.full((2, 2), 0.5)
    >>> kf.moe(jnp.ones((2, 1)), w_in, w_out, experts, weights, activation=jnp.add).ravel().tolist()
    [11.0, 10.0]
    """
    import jax
    from jax import lax

    from kernfold._core.jax import arguments, mesh
    from kernfold._core.jax.dots import accumulator
    from kernfold._matmul.calls import product_arguments as checked
    from kernfold._matmul.dispatch import expert_shards
    from kernfold._matmul.problems.activation import read

    options, transpose_w = call_options(backend, config), arguments.flag("transpose_w", transpose_w)
    names = () if axis_name is None else mesh.manual_axes(axis_name)
    x = checked.floats("x", x)
    (storage_in, first), (storage_out, second) = (
        checked.parts(w) if isinstance(w, Quantized) else (None, checked.floats(name, w))
        for name, w in (("w_in", w_in), ("w_out", w_out))
    )
    x = x.astype(checked.promoted(x, *(w for w in (first, second) if isinstance(w, jax.Array))))
    first, second = (w.astype(x.dtype) if isinstance(w, jax.Array) else w for w in (first, second))
    shapes = Product(x.dtype.name, storage_in).shape_of(first), Product(x.dtype.name, storage_out).shape_of(second)
    count, width = _sizes(x.shape, *shapes, transpose_w)
    chosen, given = checked.integers("experts", experts)
    if chosen.ndim != 2 or chosen.shape[0] != x.shape[0]:
        raise ValidationError(f"experts has shape {chosen.shape}. Expected (T, k), with T = {x.shape[0]}.")
    devices, wide = lax.axis_size(names) if names else 1, accumulator(x.dtype)
    if (pairs := devices * chosen.shape[0] * chosen.shape[1]) > _MOST_PAIRS:
        raise ValidationError(f"There are {pairs} pairs of a token and an expert. Expected at most 2**30: split x.")
    arguments.when_known(_require_experts, given, count=devices * count)

    def fitted(name: str, value: object, meaning: str, *shape: int) -> Array:
        if (array := checked.floats(name, value)).shape != shape:
            raise ValidationError(f"{name} has shape {array.shape}. Expected {meaning} = {shape}.")
        return array.astype(wide) if array.dtype == "float64" else array

    function, captured = read(activation, width, "float64" if options.backend == "reference" else wide)
    operands = Operands(
        *(x, first, second, fitted("weights", weights, "(T, k)", *chosen.shape)),
        None if bias_in is None else fitted("bias_in", bias_in, "(E, 2F)", count, 2 * width),
        None if bias_out is None else fitted("bias_out", bias_out, "(E, D)", count, x.shape[1]),
        captured,
    )
    layer = Layer(x.dtype.name, function, storage_in, storage_out, transpose_w)
    if names:
        return expert_shards.exchanged(options, layer, chosen, operands, names)
    return expert_shards.layer(options, layer, chosen, operands)


def _sizes(x: tuple[int, ...], w_in: tuple[int, ...], w_out: tuple[int, ...], transpose_w: bool) -> tuple[int, int]:
    """E and F."""

    def fit(transposed: bool) -> bool:
        if (len(x), len(w_in), len(w_out)) != (2, 3, 3):
            return False
        step = -1 if transposed else 1
        width, features = w_out[1:][::step]
        return features == x[1] and w_in == (w_out[0], *(features, 2 * width)[::step])

    if not fit(transpose_w):
        expected = "w_in (E, 2F, D) and w_out (E, D, F)" if transpose_w else "w_in (E, D, 2F) and w_out (E, F, D)"
        raise ValidationError(
            f"Expected x (T, D), {expected}; got {x}, {w_in} and {w_out}."
            + f" These fit transpose_w={not transpose_w}." * fit(not transpose_w)
        )
    count, width = w_out[0], w_out[2 if transpose_w else 1]
    if not count or not width:
        raise ValidationError(f"w_out has shape {w_out}. Expected at least one expert, and F of at least 1.")
    return count, width


def _require_experts(experts: NumpyArray, count: int) -> None:
    if (wrong := experts[(experts < SKIPPED) | (experts >= count)]).size:
        raise ValidationError(
            f"experts holds {wrong[0]}, but there are {count} experts. Expected 0 to {count - 1}, or -1 to skip one."
        )
