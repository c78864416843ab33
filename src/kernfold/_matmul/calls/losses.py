"""`linear_cross_entropy` and `linear_kl_divergence`. JAX is imported by their first call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import call_options
from kernfold._core.runtime.arrays import Array
from kernfold._matmul.problems.products import Head


@operation
def linear_cross_entropy(
    hidden: Array,
    w: Array,
    labels: Array,
    *,
    ignore_index: int = -100,
    label_smoothing: float | Array = 0.0,
    z_loss: float | Array = 0.0,
    softcap: float | Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """Each token's float32 cross-entropy for the logits `hidden @ w`, which are never stored.

    hidden is (..., D), w (D, V) and labels (...). A token whose label is `ignore_index` gives 0. Smoothing moves that
    share of the target to the uniform distribution, and `z_loss` adds z_loss * logsumexp(logits)².
    Inside shard_map, `axis_name` says that w holds this device's part of the vocabulary.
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
def linear_kl_divergence(
    hidden: Array,
    w: Array,
    teacher_hidden: Array,
    teacher_w: Array,
    labels: Array | None = None,
    *,
    ignore_index: int = -100,
    temperature: float | Array = 1.0,
    softcap: float | Array | None = None,
    teacher_softcap: float | Array | None = None,
    axis_name: Hashable | None = None,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """Each token's float32 KL(teacher ‖ student), for the logits `hidden @ w` and `teacher_hidden @ teacher_w`.

    Both are divided by `temperature`, and neither is stored. The two models may differ in width. `labels` only say
    which tokens to ignore, and those give 0. `axis_name` is as in `linear_cross_entropy`.
    """
    import jax.numpy as jnp

    from kernfold._matmul.calls import loss_parts as parts

    options, vocabulary = call_options(backend, config), parts.Vocabulary.along(axis_name)
    student, teacher = parts.head("", hidden, w), parts.head("teacher_", teacher_hidden, teacher_w)
    vocabulary.require_parts("w", student.w)
    vocabulary.require_parts("teacher_w", teacher.w)
    dtype = parts.working_dtype(student, teacher)
    temperature = parts.optional_number("temperature", temperature, dtype)
    student = Head(*student[:2], parts.optional_number("softcap", softcap, dtype), temperature)
    teacher = Head(*teacher[:2], parts.optional_number("teacher_softcap", teacher_softcap, dtype), temperature)
    tokens = student.hidden.shape[:-1]
    if tokens != teacher.hidden.shape[:-1] or student.w.shape[1] != teacher.w.shape[1]:
        raise ValidationError(
            "The student and the teacher must have the same tokens and vocabulary. Their hidden states are "
            f"{student.hidden.shape} and {teacher.hidden.shape}, and their w {student.w.shape} and {teacher.w.shape}."
        )
    ignored = jnp.zeros(tokens, bool) if labels is None else parts.labels(labels, ignore_index, student, None)[1]
    return parts.run(parts.divergence, options, vocabulary, [student, teacher], ignored)
