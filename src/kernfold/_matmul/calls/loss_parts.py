"""What the losses share: their arguments, and running a backend on each shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from kernfold._core.dispatch import routines
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments, wide_integers
from kernfold._core.jax.auto_axes import split_like, with_auto_axes
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.jax.sharding import Split, numbered
from kernfold._core.options import Options
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.sizes import Sizes
from kernfold._matmul.backends import vocabulary as joined
from kernfold._matmul.backends.vocabulary import Vocabulary
from kernfold._matmul.calls.product_arguments import are_equal, floats, integers, promoted
from kernfold._matmul.dispatch.ops import OPS
from kernfold._matmul.problems.products import Head, Total, TransposedHead

# What each number may be, in words and as a test.
_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "label_smoothing": ("from 0 to 1", lambda value: (value >= 0) & (value <= 1)),
    "z_loss": ("of 0 or more", lambda value: value >= 0),
    **dict.fromkeys(("softcap", "teacher_softcap", "temperature"), ("above 0", lambda value: value > 0)),
}
_REDUCTIONS = "none", "mean", "sum"


def working_dtype(*heads: Head) -> DTypeLike:
    return jnp.promote_types(promoted(*jax.tree.leaves([each[:3] for each in heads])), "float32")


def number(name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    """A scalar of the working dtype. A traced one that is out of range becomes NaN."""
    (expected, is_allowed), limits = _RANGES[name], jnp.finfo(dtype)
    result = arguments.number(name, value, "float", "integer")
    if not isinstance(result, float):
        result = result.astype(dtype)
        return result * jnp.where(is_allowed(result) & jnp.isfinite(result), 1, jnp.nan).astype(dtype)
    if not is_allowed(result):
        raise ValidationError(f"{name} is {result}. Expected a number {expected}.")
    if result > float(limits.max) or (name == "temperature" and result < float(limits.tiny)):
        raise ValidationError(
            f"{name} is {result}, which {dtype} cannot hold. Expected {limits.tiny:.3g} to {limits.max:.3g}. "
            "Leave it out, or pass float64 operands."
        )
    # No loss can tell a smaller cap from this one, which is not flushed to 0.
    return jnp.asarray(max(result, float(limits.tiny)) if "softcap" in name else result, dtype)


def optional_number(name: str, value: ArrayLike | None, dtype: DTypeLike) -> Array | None:
    return None if value is None else number(name, value, dtype)


def head(prefix: str, hidden: ArrayLike, w: ArrayLike, transpose_w: bool, bias: ArrayLike | None = None) -> Head:
    hidden, w = floats(f"{prefix}hidden", hidden), floats(f"{prefix}w", w)
    kind, layout, other = (Head, "(D, V)", "(V, D)")
    if arguments.flag("transpose_w", transpose_w):
        kind, layout, other = TransposedHead, other, layout
    found = kind(hidden, w, None if bias is None else floats("bias", bias))
    if w.ndim != 2 or hidden.shape[-1:] != (w.shape[found.is_transposed],) or not w.size:
        fits = w.ndim == 2 and hidden.shape[-1:] == (found.classes,)
        hint = f" If {prefix}w is {other}, pass its transpose, or transpose_w={not found.is_transposed}." * fits
        raise ValidationError(
            f"Expected {prefix}hidden (..., D) and {prefix}w {layout}, with D and V at least 1; "
            f"got {hidden.shape} and {w.shape}.{hint}"
        )
    if found.bias is not None and found.bias.shape != (found.classes,):
        raise ValidationError(
            f"bias has shape {found.bias.shape}. Expected ({found.classes},), a number for each class of w."
        )
    return found


def labels(value: ArrayLike, ignore_index: ArrayLike, head: Head, classes: int | None) -> tuple[Array, Array]:
    """The labels as int32, and which are ignored. With `classes`, the others must be in range unless traced."""
    (result, concrete), (ignore, known_ignore) = integers("labels", value), integers("ignore_index", ignore_index)
    if result.shape != head.hidden.shape[:-1]:
        raise ValidationError(f"Expected hidden (..., D) and labels (...); got {head.hidden.shape} and {result.shape}.")
    if ignore.shape:
        raise ValidationError(f"ignore_index has shape {ignore.shape}. Expected one number.")
    if classes is not None:
        arguments.when_known(_require_classes, concrete, known_ignore, classes=classes)
    given = arguments.unconverted("labels", value), arguments.unconverted("ignore_index", ignore_index)
    with wide_integers.with_all_bits(*given):
        return result, are_equal(*given)


def _require_classes(labels: NumpyArray | None, ignore: NumpyArray | None, classes: int) -> None:
    if labels is not None and ignore is not None:
        for wrong in labels[((labels < 0) | (labels >= classes)) & (labels != ignore.item())]:
            raise ValidationError(
                f"labels holds {wrong}. Expected classes from 0 to {classes - 1}, or ignore_index ({ignore})."
            )


def run(
    loss: Callable[..., Array],
    options: Options,
    vocabulary: Vocabulary,
    reduction: str,
    heads: Sequence[Head],
    ignored: Array,
    by_token: Sequence[Array] = (),
    numbers: Sequence[Array] = (),
) -> Array:
    """`cross_entropy` or `divergence`, which take the arrays from `heads` on, and then the weight of a sum or None."""
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValidationError(f"reduction is {reduction!r}. Expected one of {', '.join(map(repr, _REDUCTIONS))}.")
    tokens, dtype = numbered("t", ignored.ndim), working_dtype(*heads)
    of_heads = [cast(Any, type(x))(tokens, "v ." if x.is_transposed else ". v", "v", "", "") for x in heads]
    count = (~ignored).sum().astype(dtype) if reduction == "mean" else jnp.ones((), dtype)
    weight = None if reduction == "none" else 1 / jnp.maximum(count, 1)
    arrays, labels = (list(heads), ignored, by_token, numbers, weight), (of_heads, tokens, tokens, "", "")

    @usual_promotion()
    def whole(*arrays: Any) -> Array:
        return vocabulary.sum(loss(options, vocabulary, Split(), *arrays))

    if set(vocabulary.names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        results = [tokens if weight is None else ""]
        found = vocabulary.sum(sharded(loss, options, vocabulary, arrays, labels, results, f"{tokens} v"))
    else:
        # The name is one of vmap's. It is no longer bound when a shard is lowered, and JAX cannot sum over it an array
        # whose type says that it is split.
        found = with_auto_axes(whole, arrays, jax.P(*split_like(heads[0].hidden)[:-1] if weight is None else ()))
    return jnp.where(count == 0, jnp.nan, found) if reduction == "mean" else found


def cross_entropy(
    options: Options,
    vocabulary: Vocabulary,
    split: Split,
    heads: Sequence[Head],
    ignored: Array,
    by_token: Sequence[Array],
    numbers: Sequence[Array],
    weight: Array | None,
) -> Array:
    """This device's term of each token's loss, or of their sum."""
    vocabulary, (labels,), classes = vocabulary.within(split("v")), by_token, heads[0].classes
    own = labels.ravel() - classes * vocabulary.position()
    own = jnp.where((own >= 0) & (own < classes), own, -1)
    if weight is not None and vocabulary.axis_name is None:
        return _fold("linear_cross_entropy", options, heads, ignored, own, Total(ignored.ravel(), weight, *numbers))
    found = _fold("linear_cross_entropy", options, heads, ignored, own, None)
    is_valid = (labels >= 0) & (labels < classes * vocabulary.devices)
    return _summed(joined.entropy(vocabulary, found, own, ignored, is_valid, *numbers), weight)


def divergence(
    options: Options, vocabulary: Vocabulary, split: Split, heads: Sequence[Head], ignored: Array, *rest: Any
) -> Array:
    found = _fold("linear_kl_divergence", options, heads, ignored)
    return _summed(joined.divergence(vocabulary.within(split("v")), found, ignored), rest[-1])


def _summed(losses: Array, weight: Array | None) -> Array:
    return losses if weight is None else (losses * weight).sum()


def _fold(operation: str, options: Options, heads: Sequence[Head], ignored: Array, *more: Any) -> Any:
    """A backend's results, with one axis of tokens. What an ignored token holds reaches nothing, NaN included."""
    wide = working_dtype(*heads)

    def flat(head: Head) -> Head:
        """hidden gets the dtype of the product. A backend widens w only a block at a time."""
        dtype = wide if wide == "float64" else promoted(head.hidden, head.w)
        hidden = jnp.where(ignored[..., None], 0, head.hidden).reshape(ignored.size, head.hidden.shape[-1])
        return head._replace(hidden=hidden.astype(dtype), bias=None if head.bias is None else head.bias.astype(wide))

    sizes = Sizes((), ignored.size, heads[0].classes)
    return routines.run(OPS[operation], options, None, sizes, [*map(flat, heads), *more])
