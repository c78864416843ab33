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
from kernfold._backends.products.blocks import COLUMN_CHOICES, Columns, dot, filled, stripes_of
from kernfold._backends.pullback import with_pullback
from kernfold._problems.products import Head, Normalizer
from kernfold._runtime.arrays import Array

_BLOCK = (1, 2)  # the axes of the vocabulary in a block of logits


def _wide(by_token: Array) -> Array:
    return by_token[:, None, None]


def _shaped(products: Array, softcap: Array | None, temperature: Array | None) -> Array:
    logits = products if softcap is None else softcap * jnp.tanh(products / softcap)
    return logits if temperature is None else logits / temperature


def _products(head: Head, columns: Columns, step: Array) -> Array:
    return dot("td,dsv->tsv", head.hidden, columns.read(columns.striped(head.w), step))


def _logits(head: Head, columns: Columns, step: Array) -> Array:
    return _shaped(_products(head, columns, step), head.softcap, head.temperature)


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
        factor, terms = jnp.exp(self.shift - shift), jnp.where(is_new, jnp.exp(logits - _wide(shift)), 0)
        return Softmax(shift, factor * self.total + terms.sum(_BLOCK)), factor, terms

    def finished(self) -> Normalizer:
        return Normalizer(self.shift, jnp.log(self.total))


def _log_softmax(logits: Array, normalizer: Normalizer) -> Array:
    return logits - _wide(normalizer.shift) - _wide(normalizer.log_sum)


def _gradients(heads: Sequence[Head], columns: Columns, slopes: Callable[..., Sequence[Array]]) -> list[Head]:
    """`slopes(step, *logits)` gives the gradient in each head's block of logits."""

    def visit(totals: list[Head], step: Array) -> tuple[list[Head], None]:
        pairs = [jax.vjp(_shaped, _products(head, columns, step), head.softcap, head.temperature) for head in heads]
        found = slopes(step, *(logits for logits, _ in pairs))
        updated = []
        for head, total, (_, pull), slope in zip(heads, totals, pairs, found, strict=True):
            d_products, *d_numbers = pull(jnp.where(columns.is_new(step), slope, 0))
            d_products = d_products.astype(head.w.dtype)
            d_hidden = total.hidden + dot("tsv,dsv->td", d_products, columns.read(columns.striped(head.w), step))
            d_w = columns.write(total.w, dot("td,tsv->dsv", head.hidden, d_products), step)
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
        softmax, picked, total = state
        logits, is_new = _logits(head, columns, step), columns.is_new(step)
        picked += jnp.where(is_new & (columns.indices(step) == _wide(labels)), logits, 0).sum(_BLOCK)
        return (softmax.with_block(logits, is_new)[0], picked, total + jnp.where(is_new, logits, 0).sum(_BLOCK)), None

    softmax, picked, total = lax.scan(visit, (Softmax.empty(head), _by_token(head), _by_token(head)), columns.steps)[0]
    shift, log_sum = normalizer = softmax.finished()
    return jnp.where(labels < 0, 0, shift - picked + log_sum), shift - total / classes + log_sum, normalizer


def _cross_entropy_pullback(config: Config, labels: Array, head: Head, out: Any, cotangents: Any) -> Head:
    classes = head.w.shape[1]
    columns = Columns(classes, config)
    d_label, d_uniform, d_normalizer = cotangents
    d_label = jnp.where(labels < 0, 0, d_label)

    def slopes(step: Array, logits: Array) -> list[Array]:
        target = jnp.where(columns.indices(step) == _wide(labels), _wide(d_label), 0) + _wide(d_uniform / classes)
        return [_wide(d_label + d_uniform + d_normalizer.log_sum) * jnp.exp(_log_softmax(logits, out[2])) - target]

    return _gradients([head], columns, slopes)[0]


def _divergence(config: Config, _: None, heads: list[Head]) -> tuple[Array, Normalizer, Normalizer]:
    columns = Columns(heads[0].w.shape[1], config)

    def visit(state: tuple[Softmax, Softmax, Array], step: Array) -> tuple[Any, None]:
        student, teacher, gap = state
        ours, theirs = (_logits(head, columns, step) for head in heads)
        teacher, factor, terms = teacher.with_block(theirs, columns.is_new(step))
        gap = factor * gap + (terms * (theirs - ours)).sum(_BLOCK)
        return (student.with_block(ours, columns.is_new(step))[0], teacher, gap), None

    start = Softmax.empty(heads[0]), Softmax.empty(heads[1]), _by_token(heads[0])
    student, teacher, gap = lax.scan(visit, start, columns.steps)[0]
    divergence = gap / teacher.total - (teacher.shift - student.shift) - jnp.log(teacher.total / student.total)
    return divergence, student.finished(), teacher.finished()


def _divergence_pullback(config: Config, _: None, heads: list[Head], out: Any, cotangents: Any) -> list[Head]:
    divergence, student, teacher = out
    d_divergence, d_student, d_teacher = jax.tree.map(_wide, cotangents)

    def slopes(step: Array, ours: Array, theirs: Array) -> list[Array]:
        log_q, log_p = _log_softmax(ours, student), _log_softmax(theirs, teacher)
        q, p = jnp.exp(log_q), jnp.exp(log_p)
        d_theirs = p * (d_divergence * (log_p - log_q - _wide(divergence)) + d_teacher.log_sum)
        return [d_divergence * (q - p) + d_student.log_sum * q, d_theirs]

    return _gradients(heads, Columns(heads[0].w.shape[1], config), slopes)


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
