"""`linear_cross_entropy` and `linear_kl_divergence`. JAX is imported by their first call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.torch.entry import takes_tensors
from kernfold._matmul.problems.products import Head

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

_LAYOUTS = {"hidden teacher_hidden": "bt. b.", "labels": "bt b", "w teacher_w": "*"}


@operation
@takes_tensors({"hidden": 1}, "w", "hidden w", "label_smoothing z_loss softcap", layouts=_LAYOUTS)
def linear_cross_entropy(
    hidden: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """Fused linear cross-entropy: each token's float32 loss for the logits `hidden @ w`, which are never stored.

    hidden is (..., D), w (D, V), and labels and the result are (...). A token whose label is `ignore_index` gives 0.
    `label_smoothing` moves that share of the target to the uniform distribution, `z_loss` adds z_loss times the
    squared logsumexp, and `softcap` bounds the logits by softcap * tanh(logit / softcap). Inside shard_map,
    `axis_name` says that w holds this device's part of the vocabulary.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> losses = kf.linear_cross_entropy(jnp.ones((2, 8)), jnp.ones((8, 100)), jnp.array([7, -100]))
    >>> [round(loss, 3) for loss in losses.tolist()]  # log(100), and an ignored token
    [4.605, 0.0]
    """
    from kernfold._matmul.calls import loss_parts as parts

    options, vocabulary = call_options(backend, config), parts.Vocabulary.along(axis_name)
    head = parts.head("", hidden, w)
    vocabulary.require_parts("w", head.w)
    classes, dtype = head.w.shape[1], parts.working_dtype(head)
    head = head._replace(softcap=parts.optional_number("softcap", softcap, dtype))
    labels, ignored = parts.labels(labels, ignore_index, head, classes * vocabulary.devices)
    smoothing, z_loss = parts.number("label_smoothing", label_smoothing, dtype), parts.number("z_loss", z_loss, dtype)
    return parts.run(parts.cross_entropy, options, vocabulary, [head], (labels, ignored), smoothing, z_loss)


@operation
@takes_tensors(
    {"hidden": 1, "teacher_hidden": 1},
    "w teacher_w",
    "hidden w teacher_hidden teacher_w",
    "temperature softcap teacher_softcap",
    layouts=_LAYOUTS,
)
def linear_kl_divergence(
    hidden: ArrayLike,
    w: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_w: ArrayLike,
    labels: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike | None = None,
    teacher_softcap: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """The distillation loss: each token's float32 KL(teacher ‖ student), without storing either model's logits.

    hidden is (..., D), w (D, V), teacher_hidden (..., Dt) and teacher_w (Dt, V). The result is (...). Each model's
    logits pass through its own softcap, and are then divided by `temperature`. `labels` (...) only say which tokens
    to ignore: those with `ignore_index` give 0. `axis_name` is as in `linear_cross_entropy`.
    """
    import jax.numpy as jnp

    from kernfold._matmul.calls import loss_parts as parts

    options, vocabulary = call_options(backend, config), parts.Vocabulary.along(axis_name)
    student, teacher = parts.head("", hidden, w), parts.head("teacher_", teacher_hidden, teacher_w)
    vocabulary.require_parts("w", student.w)
    vocabulary.require_parts("teacher_w", teacher.w)
    dtype = parts.working_dtype(student, teacher)
    divisor = parts.optional_number("temperature", temperature, dtype)
    student = Head(*student[:2], parts.optional_number("softcap", softcap, dtype), divisor)
    teacher = Head(*teacher[:2], parts.optional_number("teacher_softcap", teacher_softcap, dtype), divisor)
    tokens = student.hidden.shape[:-1]
    if tokens != teacher.hidden.shape[:-1] or student.w.shape[1] != teacher.w.shape[1]:
        raise ValidationError(
            "The student and the teacher must have the same tokens and vocabulary. Their hidden states are "
            f"{student.hidden.shape} and {teacher.hidden.shape}, and their w {student.w.shape} and {teacher.w.shape}."
        )
    ignored = jnp.zeros(tokens, bool) if labels is None else parts.labels(labels, ignore_index, student, None)[1]
    return parts.run(parts.divergence, options, vocabulary, [student, teacher], ignored)
