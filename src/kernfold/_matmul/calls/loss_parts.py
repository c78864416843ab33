"""What the losses share: their arguments, running a backend, and joining the parts of a split vocabulary."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from kernfold._core.dispatch import routines
from kernfold._core.dispatch.sharded import sharded
from kernfold._core.errors import ValidationError
from kernfold._core.jax import arguments, wide_integers
from kernfold._core.jax.auto_axes import split_like, with_auto_axes
from kernfold._core.jax.mesh import with_common_varying_axes
from kernfold._core.jax.promotion import usual_promotion
from kernfold._core.jax.sharding import Split, numbered
from kernfold._core.options import Options
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.sizes import Sizes
from kernfold._matmul.backends.logits import weighted
from kernfold._matmul.calls.product_arguments import are_equal, floats, integers, promoted
from kernfold._matmul.dispatch.ops import OPS
from kernfold._matmul.problems.products import Divergences, Entropies, Head, Normalizer

# What each number may be, in words and as a test.
_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "label_smoothing": ("from 0 to 1", lambda value: (value >= 0) & (value <= 1)),
    "z_loss": ("of 0 or more", lambda value: value >= 0),
    **dict.fromkeys(("softcap", "teacher_softcap", "temperature"), ("above 0", lambda value: value > 0)),
}


def working_dtype(*heads: Head) -> DTypeLike:
    return jnp.promote_types(promoted(*(array for each in heads for array in each[:2])), "float32")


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


def head(prefix: str, hidden: ArrayLike, w: ArrayLike) -> Head:
    hidden, w = floats(f"{prefix}hidden", hidden), floats(f"{prefix}w", w)
    if w.ndim != 2 or hidden.shape[-1:] != w.shape[:1] or not w.size:
        hint = f" If {prefix}w is (V, D), pass its transpose." * (w.ndim == 2 and hidden.shape[-1:] == w.shape[1:])
        raise ValidationError(
            f"Expected {prefix}hidden (..., D) and {prefix}w (D, V), with D and V at least 1; "
            f"got {hidden.shape} and {w.shape}.{hint}"
        )
    return Head(hidden, w)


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
    loss: Callable[..., Array], options: Options, vocabulary: Vocabulary, heads: Sequence[Head], *more: Any
) -> Array:
    """`cross_entropy` or `divergence`. The first of `more` has an entry for each token, and the others are numbers."""
    tokens = numbered("t", heads[0].hidden.ndim - 1)
    of_head = Head._make([tokens, ". v", "", ""])
    arrays, labels = (list(heads), *more), ([of_head] * len(heads), tokens, *[""] * (len(more) - 1))
    if set(vocabulary.names) <= set(jax.sharding.get_abstract_mesh().manual_axes):
        return vocabulary.sum(sharded(loss, options, vocabulary, arrays, labels, [tokens], f"{tokens} v"))

    # The name is one of vmap's. It is no longer bound when a shard is lowered, and JAX cannot sum over it an array
    # whose type says that it is split.
    @usual_promotion()
    def whole(*arrays: Any) -> Array:
        return vocabulary.sum(loss(options, vocabulary, Split(), *arrays))

    return with_auto_axes(whole, arrays, jax.P(*split_like(heads[0].hidden)[:-1]))


def cross_entropy(
    options: Options,
    vocabulary: Vocabulary,
    split: Split,
    heads: Sequence[Head],
    targets: Sequence[Array],
    *numbers: Array,
) -> Array:
    """This device's term of each token's loss."""
    vocabulary, (labels, ignored), classes = vocabulary.within(split("v")), targets, heads[0].w.shape[1]
    own = labels.ravel() - classes * vocabulary.position()
    own = jnp.where((own >= 0) & (own < classes), own, -1)
    found = _fold("linear_cross_entropy", options, heads, ignored, own)
    return _entropy(vocabulary, found, own, ignored, (labels >= 0) & (labels < classes * vocabulary.devices), *numbers)


def divergence(options: Options, vocabulary: Vocabulary, split: Split, heads: Sequence[Head], ignored: Array) -> Array:
    return _divergence(vocabulary.within(split("v")), _fold("linear_kl_divergence", options, heads, ignored), ignored)


def _fold(operation: str, options: Options, heads: Sequence[Head], ignored: Array, *more: Array) -> Any:
    """A backend's results, with one axis of tokens. What an ignored token holds reaches nothing, NaN included."""
    wide = working_dtype(*heads)

    def flat(head: Head) -> Head:
        dtype = wide if wide == "float64" else promoted(head.hidden, head.w)
        hidden = jnp.where(ignored[..., None], 0, head.hidden).reshape(ignored.size, len(head.w))
        return Head(hidden.astype(dtype), head.w.astype(dtype), *head[2:])

    sizes = Sizes((), ignored.size, heads[0].w.shape[1])
    return routines.run(OPS[operation], options, None, sizes, [*map(flat, heads), *more])


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The devices of shard_map's `axis_name` hold equal parts of it, in order. With None there is one part."""

    axis_name: Hashable | None
    devices: int

    @classmethod
    def along(cls, axis_name: Hashable | None) -> Vocabulary:
        try:
            names = tuple(axis_name) if isinstance(axis_name, list) else axis_name
            return cls(names, 1 if names is None else lax.axis_size(names))
        except NameError:
            raise ValidationError(
                f"axis_name is {axis_name!r}, but no enclosing shard_map has that axis. "
                "Leave it out under plain jit, where a sharded w needs no argument."
            ) from None

    @property
    def names(self) -> tuple[Hashable, ...]:
        names = self.axis_name
        return names if isinstance(names, tuple) else (names,) * (names is not None)

    def within(self, names: tuple[Hashable, ...]) -> Vocabulary:
        """With each part split further by these mesh axes."""
        return Vocabulary.along((*self.names, *names)) if names else self

    def require_parts(self, name: str, w: Array) -> None:
        """Types show what differs between devices, unless shard_map has `check_vma=False`."""
        same = jax.typeof(self.position()).manual_axis_type.varying - jax.typeof(w).manual_axis_type.varying
        if any(lax.axis_size(axis) > 1 for axis in same):
            raise ValidationError(
                f"axis_name is {self.axis_name!r}, but {name} is the same on the devices along it. Expected the axis "
                f"that splits the vocabulary. Split the columns of {name} in in_specs, or leave out axis_name."
            )

    def position(self) -> Array | int:
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name)

    def sum(self, array: Array) -> Array:
        return array if self.axis_name is None else lax.psum(array, self.axis_name)

    def share(self, normalizer: Normalizer) -> tuple[Array | float, Array, Array]:
        """The log of this part's share of the probability, the logsumexp of all logits, and whether there is none.

        A token that has none gets finite stand-ins, through which a cotangent of 0 stays 0. `Softmax.merged` would give
        the share itself, which underflows to 0 where the loss needs its log.
        """
        own = lax.stop_gradient(jnp.where(jnp.isfinite(normalizer.log_sum), normalizer.shift, jnp.inf))
        shift = own if self.axis_name is None else lax.pmax(own, self.axis_name)
        is_lost = ~jnp.isfinite(shift)
        log_part = jnp.where(is_lost, 0, own - shift + normalizer.log_sum)
        log_whole = log_part if self.axis_name is None else jnp.log(self.sum(jnp.exp(log_part)))
        log_share = 0.0 if self.axis_name is None else log_part - log_whole
        return log_share, jnp.where(is_lost, 0, shift) + log_whole, is_lost


def _weighted(share: Array, value: Array) -> Array:
    return weighted(*with_common_varying_axes([jnp.broadcast_to(share, value.shape), value]))


def _finished(loss: Array, ignored: Array, is_lost: Array) -> Array:
    """The loss of a token that is lost is NaN, and so is its gradient if anything depends on it."""
    factor = jnp.where(is_lost & ~ignored.ravel(), jnp.nan, 1).astype(loss.dtype)
    return jnp.where(ignored, 0, _weighted(factor, loss).reshape(ignored.shape))


@functools.partial(jax.jit, static_argnums=0)
def _entropy(
    vocabulary: Vocabulary,
    found: Entropies,
    own: Array,
    ignored: Array,
    is_valid: Array,
    smoothing: Array,
    z_loss: Array,
) -> Array:
    """This part's term of the loss, from a backend's results. `own` is the label within this part, or -1."""
    of_label, uniform, normalizer = found
    log_share, lse, is_lost = vocabulary.share(normalizer)
    of_label, uniform = jnp.where(own >= 0, of_label - log_share, 0), (uniform - log_share) / vocabulary.devices
    loss = _weighted(1 - smoothing, of_label) + _weighted(smoothing, uniform)
    # The weight comes first, since the square can overflow where the weight is 0.
    loss += _weighted(_weighted(z_loss / vocabulary.devices, lse), lse)
    return _finished(loss, ignored, is_lost | ~is_valid.ravel())


@functools.partial(jax.jit, static_argnums=0)
def _divergence(vocabulary: Vocabulary, found: Divergences, ignored: Array) -> Array:
    """By the chain rule of the divergence: within this device's part, and between the parts."""
    loss, student, teacher = found
    (log_q, _, is_student_lost), (log_p, _, is_teacher_lost) = map(vocabulary.share, (student, teacher))
    if vocabulary.axis_name is not None:
        p = jnp.exp(log_p)
        loss = _weighted(p, jnp.where(p == 0, 0, loss + log_p - log_q))
    return _finished(loss, ignored, is_student_lost | is_teacher_lost)
