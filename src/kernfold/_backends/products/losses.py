"""The losses on `xla`: a running softmax over blocks of the vocabulary, whose logits the gradient computes again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from kernfold._backends.base import Config, Routine
from kernfold._backends.dots import accumulator
from kernfold._backends.products.blocks import COLUMN_CHOICES, Columns, filled, stripes_of
from kernfold._backends.products.logits import finite, is_muted, products, shaped, times
from kernfold._backends.products.scaling import narrowed_dot
from kernfold._backends.pullback import with_pullback
from kernfold._problems.products import Head, Normalizer
from kernfold._runtime.arrays import Array

_BLOCK = (1, 2)  # the axes of the vocabulary in a block of logits
_ROUNDINGS = 4


def _wide(by_token: Array) -> Array:
    return by_token[:, None, None]


def _products(head: Head, columns: Columns, step: Array) -> Array:
    return products(head.hidden, columns.read(columns.striped(head.w), step))


def _logits(head: Head, columns: Columns, step: Array) -> Array:
    return shaped(_products(head, columns, step), head.softcap, head.temperature)


def floored(shift: Array) -> Array:
    """What is subtracted from the logits. If all of them are -inf, it must leave them so."""
    return jnp.maximum(shift, jnp.finfo(shift.dtype).min)


def _by_token(head: Head, value: float = 0) -> Array:
    return filled(head.hidden, (len(head.hidden),), accumulator(head.hidden.dtype), value)


class Softmax(NamedTuple):
    """Σ exp(logit - shift) so far, where shift is the greatest logit."""

    shift: Array
    total: Array

    @classmethod
    def empty(cls, head: Head) -> Softmax:
        return cls(_by_token(head, -jnp.inf), _by_token(head))

    def with_block(self, logits: Array, is_new: Array) -> tuple[Softmax, Array, Array]:
        """The next state, the factor by which earlier terms shrink, and the block's terms."""
        shift = lax.stop_gradient(jnp.maximum(self.shift, logits.max(_BLOCK)))
        factor = jnp.exp(self.shift - floored(shift))
        terms = jnp.where(is_new, jnp.exp(logits - _wide(floored(shift))), 0)
        return Softmax(shift, factor * self.total + terms.sum(_BLOCK)), factor, terms

    @property
    def divisor(self) -> Array:
        return jnp.where(self.total == 0, 1, self.total)

    def finished(self) -> Normalizer:
        return Normalizer(self.shift, jnp.log(self.divisor))

    def entropies(self, labels: Array, picked: Array, mean: Array) -> tuple[Array, Array, Normalizer]:
        """The results of `CrossEntropy`, from the label's logit and the mean of all."""
        normalizer, shift = self.finished(), floored(self.shift)
        of_label, uniform = (shift - logit + normalizer.log_sum for logit in (picked, mean))
        return jnp.where(labels < 0, 0, of_label), uniform, normalizer


def _log_softmax(logits: Array, normalizer: Normalizer) -> Array:
    """Computed again, the greatest logit may round another way. If it is huge, its share would then be 0 or inf."""
    shift = _wide(floored(normalizer.shift))
    gaps = logits - shift
    has_all = _wide(normalizer.log_sum == 0)
    is_greatest = has_all & (abs(gaps) <= _ROUNDINGS * jnp.finfo(gaps.dtype).eps * abs(shift))
    return gaps - lax.stop_gradient(jnp.where(is_greatest, gaps, 0)) - _wide(normalizer.log_sum)


def _without(muted: Array, results: Any) -> Any:
    return jax.tree.map(lambda by_token: jnp.where(muted, 0, by_token), results)


def _gradients(
    heads: Sequence[Head], columns: Columns, muted: Array, slopes: Callable[..., Sequence[Array]]
) -> list[Head]:
    """`slopes(step, *logits)` gives the gradient in each head's block of logits."""

    def visit(totals: list[Head], step: Array) -> tuple[list[Head], None]:
        pairs = [
            jax.vjp(shaped, jnp.where(_wide(muted), 0, _products(head, columns, step)), *head[2:]) for head in heads
        ]
        found = slopes(step, *(logits for logits, _ in pairs))
        updated = []
        for head, total, (_, pull), slope in zip(heads, totals, pairs, found, strict=True):
            d_products, *d_numbers = pull(jnp.where(columns.is_new(step), slope, 0))
            block = finite(columns.read(columns.striped(head.w), step))
            d_hidden = total.hidden + narrowed_dot("tsv,dsv->td", d_products, block, _BLOCK)
            d_w = columns.write(total.w, narrowed_dot("tsv,td->dsv", d_products, finite(head.hidden), (0,)), step)
            updated.append(Head(d_hidden, d_w, *jax.tree.map(jnp.add, list(total[2:]), d_numbers)))
        return updated, None

    def start(head: Head) -> Head:
        zeros = jax.tree.map(lambda array: filled(array, array.shape, array.dtype), head)
        return zeros._replace(hidden=zeros.hidden.astype(accumulator(head.w.dtype)), w=columns.striped(zeros.w))

    # Backwards, so that the zeros of the columns that the last step repeats are written over.
    totals = lax.scan(visit, list(map(start, heads)), columns.steps, reverse=True)[0]
    return [each._replace(hidden=each.hidden.astype(each.w.dtype), w=columns.joined(each.w)) for each in totals]


def _cross_entropy(config: Config, labels: Array, head: Head) -> tuple[Array, Array, Normalizer]:
    classes = head.w.shape[1]
    columns = Columns(classes, config)

    def visit(state: tuple[Softmax, Array, Array], step: Array) -> tuple[Any, None]:
        softmax, picked, mean = state
        logits, is_new = _logits(head, columns, step), columns.is_new(step)
        picked += jnp.where(is_new & (columns.indices(step) == _wide(labels)), logits, 0).sum(_BLOCK)
        # Each is divided first, since classes that are masked by the least float would overflow their sum.
        mean += jnp.where(is_new, logits / classes, 0).sum(_BLOCK)
        return (softmax.with_block(logits, is_new)[0], picked, mean), None

    softmax, picked, mean = lax.scan(visit, (Softmax.empty(head), _by_token(head), _by_token(head)), columns.steps)[0]
    return softmax.entropies(labels, picked, mean)


def _cross_entropy_pullback(config: Config, labels: Array, head: Head, out: Any, cotangents: Any) -> Head:
    classes = head.w.shape[1]
    columns = Columns(classes, config)
    d_label, d_uniform, d_normalizer = cotangents
    d_label, muted = jnp.where(labels < 0, 0, d_label), is_muted([out[2].log_sum], cotangents)
    normalizer = _without(muted, out[2])

    def slopes(step: Array, logits: Array) -> list[Array]:
        target = jnp.where(columns.indices(step) == _wide(labels), _wide(d_label), 0) + _wide(d_uniform / classes)
        return [_wide(d_label + d_uniform + d_normalizer.log_sum) * jnp.exp(_log_softmax(logits, normalizer)) - target]

    return _gradients([head], columns, muted, slopes)[0]


def _divergence(config: Config, _: None, heads: list[Head]) -> tuple[Array, Normalizer, Normalizer]:
    classes = heads[0].w.shape[1]
    # The teacher's terms sum to at most the number of classes, so with this divisor their gaps cannot overflow.
    columns, divisor = Columns(classes, config), 2.0 ** classes.bit_length()

    def visit(state: tuple[Softmax, Softmax, Array], step: Array) -> tuple[Any, None]:
        student, teacher, gap = state
        ours, theirs = (_logits(head, columns, step) for head in heads)
        teacher, factor, terms = teacher.with_block(theirs, columns.is_new(step))
        gap = times(factor, gap) + times(terms, (theirs - ours) / divisor).sum(_BLOCK)
        return (student.with_block(ours, columns.is_new(step))[0], teacher, gap), None

    start = Softmax.empty(heads[0]), Softmax.empty(heads[1]), _by_token(heads[0])
    student, teacher, gap = lax.scan(visit, start, columns.steps)[0]
    shifts = floored(teacher.shift) - floored(student.shift)
    divergence = gap / (teacher.divisor / divisor) - shifts - jnp.log(teacher.divisor / student.divisor)
    return divergence, student.finished(), teacher.finished()


def _divergence_pullback(config: Config, _: None, heads: list[Head], out: Any, cotangents: Any) -> list[Head]:
    muted = is_muted([out[0], out[1].log_sum, out[2].log_sum], cotangents)
    divergence, student, teacher = _without(muted, out)
    d_divergence, d_student, d_teacher = jax.tree.map(_wide, cotangents)

    def slopes(step: Array, ours: Array, theirs: Array) -> list[Array]:
        log_q, log_p = _log_softmax(ours, student), _log_softmax(theirs, teacher)
        q, p = jnp.exp(log_q), jnp.exp(log_p)
        d_theirs = times(d_divergence, times(p, log_p - log_q - _wide(divergence))) + d_teacher.log_sum * p
        return [d_divergence * (q - p) + d_student.log_sum * q, d_theirs]

    return _gradients(heads, Columns(heads[0].w.shape[1], config), muted, slopes)


class _Loss(Routine):
    choices = COLUMN_CHOICES

    def configure(self, problem: None, *arrays: Any) -> Config:
        width, classes = arrays[0].w.shape
        # As many columns as `hidden` has make a block of logits no larger than the sum for its gradient.
        columns = min(max(width, 512), 4096, max(classes // 16, 128))
        return {"columns": 2 ** (columns.bit_length() - 1), "stripes": stripes_of(arrays[0].w)}


class CrossEntropy(_Loss):
    """Against the label, which gives 0 if it is -1, and against the uniform distribution. Then the normalizer."""

    def run(self, problem: None, config: Config, *arrays: Any) -> Any:
        head, labels = arrays
        forward, backward = (functools.partial(each, config) for each in (_cross_entropy, _cross_entropy_pullback))
        return with_pullback(forward, backward, labels, head)


class Divergence(_Loss):
    """KL(teacher ‖ student), and the normalizers of the student and the teacher."""

    def run(self, problem: None, config: Config, *arrays: Any) -> Any:
        forward, backward = (functools.partial(each, config) for each in (_divergence, _divergence_pullback))
        return with_pullback(forward, backward, None, list(arrays))
