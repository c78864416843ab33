"""`linear_cross_entropy` and `linear_kl_divergence`. JAX is imported by their first call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.torch.entry import takes_tensors

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

_LAYOUTS = {"hidden teacher_hidden": "bt. b.", "labels": "bt b", "w teacher_w bias": "*"}


@operation
@takes_tensors({"hidden": 1}, "w bias", "hidden w", "label_smoothing z_loss softcap", layouts=_LAYOUTS)
def linear_cross_entropy(
    hidden: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transpose_w: bool = False,
    reduction: str = "none",
    ignore_index: int = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    softcap: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """Fused linear cross-entropy: the float32 loss for the logits `hidden @ w + bias`, which are never stored.

    hidden is (..., D), w (D, V), bias (V,), and labels and the result are (...). With `transpose_w`, w is (V, D), as
    tied embeddings are, and is not copied. A token whose label is `ignore_index` gives 0. A `reduction` of "sum", or
    of "mean" over the other tokens, gives a scalar, whose gradient can take less time.
    `label_smoothing` moves that share of the target to the uniform distribution, `z_loss` adds z_loss times the
    squared logsumexp, and `softcap` bounds the logits by softcap * tanh(logit / softcap). Inside shard_map,
    `axis_name` says that w holds this device's part of the vocabulary.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> losses = kf.linear_cross_entropy(jnp.ones((2, 8)), jnp.ones((8, 100)), jnp.array([7, -100]))
    >>> [round(loss, 3) for loss in losses.tolist()]  # log(100), and an ignored token
    [4.605, 0.0]
    >>> hidden, embeddings, labels = jnp.ones((2, 8)), jnp.ones((100, 8)), jnp.array([7, -100])
    >>> round(float(kf.linear_cross_entropy(hidden, embeddings, labels, transpose_w=True, reduction="mean")), 3)
    4.605
    """
    from kernfold._matmul.backends.vocabulary import Vocabulary
    from kernfold._matmul.calls import loss_parts as parts

    options, vocabulary = call_options(backend, config), Vocabulary.along(axis_name)
    head = parts.head("", hidden, w, transpose_w, bias)
    vocabulary.require_parts("w", head.w)
    classes, dtype = head.classes, parts.working_dtype(head)
    head = head._replace(softcap=parts.optional_number("softcap", softcap, dtype))
    labels, ignored = parts.labels(labels, ignore_index, head, classes * vocabulary.devices)
    numbers = parts.number("label_smoothing", label_smoothing, dtype), parts.number("z_loss", z_loss, dtype)
    return parts.run(parts.cross_entropy, options, vocabulary, reduction, [head], ignored, [labels], numbers)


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
    transpose_w: bool = False,
    reduction: str = "none",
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
    to ignore: those with `ignore_index` give 0. `transpose_w`, which is about both matrices, `reduction` and
    `axis_name` are as in `linear_cross_entropy`.
    """
    import jax.numpy as jnp

    from kernfold._matmul.backends.vocabulary import Vocabulary
    from kernfold._matmul.calls import loss_parts as parts

    options, vocabulary = call_options(backend, config), Vocabulary.along(axis_name)
    student, teacher = (
        parts.head("", hidden, w, transpose_w),
        parts.head("teacher_", teacher_hidden, teacher_w, transpose_w),
    )
    vocabulary.require_parts("w", student.w)
    vocabulary.require_parts("teacher_w", teacher.w)
    dtype = parts.working_dtype(student, teacher)
    divisor = parts.optional_number("temperature", temperature, dtype)
    student = student._replace(softcap=parts.optional_number("softcap", softcap, dtype), temperature=divisor)
    teacher = teacher._replace(
        softcap=parts.optional_number("teacher_softcap", teacher_softcap, dtype), temperature=divisor
    )
    tokens = student.hidden.shape[:-1]
    if tokens != teacher.hidden.shape[:-1] or student.classes != teacher.classes:
        raise ValidationError(
            "The student and the teacher must have the same tokens and vocabulary. Their hidden states are "
            f"{student.hidden.shape} and {teacher.hidden.shape}, and their w {student.w.shape} and {teacher.w.shape}."
        )
    ignored = jnp.zeros(tokens, bool) if labels is None else parts.labels(labels, ignore_index, student, None)[1]
    return parts.run(parts.divergence, options, vocabulary, reduction, [student, teacher], ignored)
