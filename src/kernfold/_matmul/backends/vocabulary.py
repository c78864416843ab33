"""From a backend's results to each token's loss, over a vocabulary that may be split between devices."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Routine
from kernfold._core.errors import ValidationError
from kernfold._core.jax.mesh import with_common_varying_axes
from kernfold._matmul.backends.logits import weighted
from kernfold._matmul.problems.products import Divergences, Entropies, Head, Normalizer, Total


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
                f"that splits the vocabulary. Split the classes of {name} in in_specs, or leave out axis_name."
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
def entropy(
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


def reduced(found: Entropies, labels: Array, total: Total | None) -> Any:
    """What a backend of the cross-entropy gives: `found`, or with a `total` one number, for a whole vocabulary."""
    if total is None:
        return found
    losses = entropy(Vocabulary(None, 1), found, labels, total.ignored, labels >= 0, total.smoothing, total.z_loss)
    return (losses * total.weight).sum()


def with_d_softcap(
    fallback: Routine, found: Head, head: Head, labels: Array, total: Total | None, cotangent: Any
) -> Head:
    """A softcap is seldom learned, and this is dead code unless it is."""

    def plain(softcap: Array) -> Any:
        return fallback.by_default(None, head._replace(softcap=softcap), labels, total)

    return found if head.softcap is None else found._replace(softcap=jax.vjp(plain, head.softcap)[1](cotangent)[0])


@functools.partial(jax.jit, static_argnums=0)
def divergence(vocabulary: Vocabulary, found: Divergences, ignored: Array) -> Array:
    """By the chain rule of the divergence: within this device's part, and between the parts."""
    loss, student, teacher = found
    (log_q, _, is_student_lost), (log_p, _, is_teacher_lost) = map(vocabulary.share, (student, teacher))
    if vocabulary.axis_name is not None:
        p = jnp.exp(log_p)
        loss = _weighted(p, jnp.where(p == 0, 0, loss + log_p - log_q))
    return _finished(loss, ignored, is_student_lost | is_teacher_lost)
