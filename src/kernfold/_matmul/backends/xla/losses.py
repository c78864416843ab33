"""Fused linear cross-entropy and KL divergence on `xla`, by an online softmax over blocks of the vocabulary.

    z = hidden @ w + bias        loss = logsumexp(z) - z[label]        KL = Σ p (log p - log q)

The gradient computes each block of logits again, so they are never all in memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.jax.dots import accumulator
from kernfold._core.jax.pullback import with_pullback
from kernfold._core.jax.softmax import Softmax, along, floored
from kernfold._core.runtime.devices import jax_platform
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.blocks import COLUMN_CHOICES, Columns, filled, stripes_of
from kernfold._matmul.backends.logits import entropies, finite, is_muted, normalizer_of, projected, shaped, times
from kernfold._matmul.backends.scaling import narrowed_dot
from kernfold._matmul.backends.vocabulary import reduced
from kernfold._matmul.problems.products import Divergences, Entropies, Head, Normalizer, Total

Heads = list[Head]

_ROUNDINGS = 4
BLOCK = (1, 2)  # the axes of the vocabulary in a block of logits


def over_block(by_token: Array) -> Array:
    return by_token[:, None, None]


def per_token(head: Head, value: float = 0) -> Array:
    return filled(head.hidden, (head.hidden.shape[0],), accumulator(head.hidden.dtype), value)


def empty_softmax(head: Head) -> Softmax:
    return Softmax.of(over_block(per_token(head, -jnp.inf)))


def with_block(softmax: Softmax, logits: Array, is_new: Array) -> tuple[Softmax, Array, Array]:
    return softmax.step(jnp.where(is_new, logits, -jnp.inf), along(BLOCK))


def _block(head: Head, config: Config, step: Array) -> Array:
    columns = Columns(head.classes, config, head.class_axis)
    return columns.read(columns.striped(head.w), step).astype(head.hidden.dtype)


def _projected(head: Head, config: Config, step: Array) -> Array:
    found, columns = projected(head.hidden, _block(head, config, step)), Columns(head.classes, config)
    return found if head.bias is None else found + columns.read(columns.striped(head.bias), step)


def _logits(head: Head, config: Config, step: Array) -> Array:
    return shaped(_projected(head, config, step), head.softcap, head.temperature)


def _log_softmax(logits: Array, normalizer: Normalizer) -> Array:
    """Computed again, the greatest logit may round another way. If it is huge, its share would then be 0 or inf."""
    shift = over_block(floored(normalizer.shift))
    gaps = logits - shift
    has_all = over_block(normalizer.log_sum == 0)
    is_greatest = has_all & (abs(gaps) <= _ROUNDINGS * jnp.finfo(gaps.dtype).eps * abs(shift))
    return gaps - lax.stop_gradient(jnp.where(is_greatest, gaps, 0)) - over_block(normalizer.log_sum)


def _without(muted: Array, results: Any) -> Any:
    return jax.tree.map(lambda by_token: jnp.where(muted, 0, by_token), results)


def _gradients(heads: Heads, config: Config, muted: Array, slopes: Callable[..., Sequence[Array]]) -> Heads:
    """`slopes(step, *logits)` gives the gradient in each head's block of logits."""
    columns, of_w = (Columns(heads[0].classes, config, axis) for axis in (-1, heads[0].class_axis))

    def visit(totals: Heads, step: Array) -> tuple[Heads, None]:
        pairs = [
            jax.vjp(shaped, jnp.where(over_block(muted), 0, _projected(head, config, step)), *head[3:])
            for head in heads
        ]
        found = slopes(step, *(logits for logits, _ in pairs))
        updated = []
        for head, total, (_, pull), slope in zip(heads, totals, pairs, found, strict=True):
            d_projected, *d_numbers = pull(jnp.where(columns.is_new(step), slope, 0))
            block = finite(_block(head, config, step))
            d_hidden = total.hidden + narrowed_dot("tsv,dsv->td", d_projected, block, BLOCK)
            d_w = of_w.write(total.w, narrowed_dot("tsv,td->dsv", d_projected, finite(head.hidden), (0,)), step)
            d_bias = None if total.bias is None else columns.write(total.bias, d_projected.sum(0), step)
            updated.append(type(head)(d_hidden, d_w, d_bias, *jax.tree.map(jnp.add, list(total[3:]), d_numbers)))
        return updated, None

    def start(head: Head) -> Head:
        zeros = jax.tree.map(lambda array: filled(array, array.shape, array.dtype), head)
        d_hidden = zeros.hidden.astype(accumulator(head.hidden.dtype))
        return zeros._replace(hidden=d_hidden, w=of_w.striped(zeros.w), bias=jax.tree.map(columns.striped, zeros.bias))

    def finish(head: Head, total: Head) -> Head:
        d_hidden = total.hidden.astype(head.hidden.dtype)
        return total._replace(hidden=d_hidden, w=of_w.joined(total.w), bias=jax.tree.map(columns.joined, total.bias))

    # Backwards, so that the zeros of the columns that the last step repeats are written over.
    return list(map(finish, heads, lax.scan(visit, list(map(start, heads)), columns.steps, reverse=True)[0]))


def _cross_entropy(config: Config, labels: Array, head: Head) -> Entropies:
    classes = head.classes
    columns = Columns(classes, config)

    def visit(state: tuple[Softmax, Array, Array], step: Array) -> tuple[Any, None]:
        softmax, picked, mean = state
        logits, is_new = _logits(head, config, step), columns.is_new(step)
        picked += jnp.where(is_new & (columns.indices(step) == over_block(labels)), logits, 0).sum(BLOCK)
        # Each is divided first, since classes that are masked by the least float would overflow their sum.
        mean += jnp.where(is_new, logits / classes, 0).sum(BLOCK)
        return (with_block(softmax, logits, is_new)[0], picked, mean), None

    softmax, picked, mean = lax.scan(visit, (empty_softmax(head), per_token(head), per_token(head)), columns.steps)[0]
    return entropies(softmax, labels, picked, mean)


def _cross_entropy_pullback(config: Config, labels: Array, head: Head, out: Entropies, cotangents: Entropies) -> Head:
    classes = head.classes
    columns = Columns(classes, config)
    d_label, d_uniform, d_normalizer = cotangents
    d_label, muted = jnp.where(labels < 0, 0, d_label), is_muted([out[2].log_sum], cotangents)
    normalizer = _without(muted, out[2])

    def slopes(step: Array, logits: Array) -> list[Array]:
        of_label = jnp.where(columns.indices(step) == over_block(labels), over_block(d_label), 0)
        target = of_label + over_block(d_uniform / classes)
        d_total = over_block(d_label + d_uniform + d_normalizer.log_sum)
        return [d_total * jnp.exp(_log_softmax(logits, normalizer)) - target]

    return _gradients([head], config, muted, slopes)[0]


def _divergence(config: Config, _: None, heads: Heads) -> Divergences:
    classes = heads[0].classes
    # The teacher's terms sum to at most the number of classes, so with this divisor their gaps cannot overflow.
    columns, divisor = Columns(classes, config), 2.0 ** classes.bit_length()

    def visit(state: tuple[Softmax, Softmax, Array], step: Array) -> tuple[Any, None]:
        student, teacher, gap = state
        ours, theirs = (_logits(head, config, step) for head in heads)
        teacher, terms, rescale = with_block(teacher, theirs, columns.is_new(step))
        gap = times(rescale.ravel(), gap) + times(terms, (theirs - ours) / divisor).sum(BLOCK)
        return (with_block(student, ours, columns.is_new(step))[0], teacher, gap), None

    start = empty_softmax(heads[0]), empty_softmax(heads[1]), per_token(heads[0])
    student, teacher, gap = lax.scan(visit, start, columns.steps)[0]
    shifts, log_ratio = teacher.shift - student.shift, jnp.log(teacher.divisor / student.divisor)
    divergence = over_block(gap) / (teacher.divisor / divisor) - shifts - log_ratio
    return divergence.ravel(), normalizer_of(student), normalizer_of(teacher)


def _divergence_pullback(config: Config, _: None, heads: Heads, out: Divergences, cotangents: Divergences) -> Heads:
    muted = is_muted([out[0], out[1].log_sum, out[2].log_sum], cotangents)
    divergence, student, teacher = _without(muted, out)
    d_divergence, d_student, d_teacher = jax.tree.map(over_block, cotangents)

    def slopes(step: Array, ours: Array, theirs: Array) -> list[Array]:
        log_q, log_p = _log_softmax(ours, student), _log_softmax(theirs, teacher)
        q, p = jnp.exp(log_q), jnp.exp(log_p)
        d_theirs = times(d_divergence, times(p, log_p - log_q - over_block(divergence))) + d_teacher.log_sum * p
        return [d_divergence * (q - p) + d_student.log_sum * q, d_theirs]

    return _gradients(heads, config, muted, slopes)


class _Loss(Routine):
    choices, has_lengths = COLUMN_CHOICES, False

    def configure(self, problem: None, head: Head, *_: Any) -> Config:
        (tokens, width), classes = head.hidden.shape, head.classes
        # As many columns as `hidden` has make a block of logits no larger than the sum for its gradient.
        columns = min(max(width, 512), 4096, max(classes // 16, 128))
        columns = 2 ** (columns.bit_length() - 1)
        if jax_platform() == "gpu" and width >= 512 and tokens <= 16384:
            # A step is a dozen launches, which a small block would not outlast. Equal steps repeat few columns.
            steps = max(ceil_div(classes, 16384 if tokens <= 4096 else 4096), 8)
            columns = ceil_div(classes, 128 * steps) * 128
        return {"columns": columns, "stripes": stripes_of(head.w, head.class_axis)}


class CrossEntropy(_Loss):
    def run(self, problem: None, config: Config, head: Head, labels: Array, total: Total | None) -> Any:
        forward, backward = (functools.partial(each, config) for each in (_cross_entropy, _cross_entropy_pullback))
        return reduced(with_pullback(forward, backward, labels, head), labels, total)


class Divergence(_Loss):
    def run(self, problem: None, config: Config, student: Head, teacher: Head) -> Divergences:
        forward, backward = (functools.partial(each, config) for each in (_divergence, _divergence_pullback))
        return with_pullback(forward, backward, None, [student, teacher])
