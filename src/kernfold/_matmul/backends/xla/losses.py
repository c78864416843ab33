"""Fused linear cross-entropy and KL divergence on `xla`, by an online softmax over blocks of the vocabulary.

    z = hidden @ w + bias        loss = logsumexp(z) - z[label]        KL = Σ p (log p - log q)

The gradient computes each block of logits again, but for some that were saved, so they are never all in memory.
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
from kernfold._core.jax.pullback import with_kernels, with_pullback
from kernfold._core.jax.softmax import Softmax, along, floored
from kernfold._core.lengths import Length
from kernfold._core.runtime.devices import jax_platform
from kernfold._matmul.backends.blocks import COLUMN_CHOICES, Columns, filled, stripes_of
from kernfold._matmul.backends.logits import entropies, finite, is_muted, normalizer_of, projected, shaped, times
from kernfold._matmul.backends.scaling import narrowed_dot
from kernfold._matmul.backends.vocabulary import reduced
from kernfold._matmul.problems.products import Divergences, Entropies, Head, Normalizer, Total

Heads = list[Head]
# For each head, hidden @ w + bias in the first blocks.
Saved = list[Array] | None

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


def _folded(heads: Heads, config: Config, saving: bool, visit: Callable[..., Any], state: Any) -> tuple[Any, Saved]:
    """Go over the blocks by `visit(state, step, *each head's logits)`."""
    columns, saved = Columns(heads[0].classes, config), None
    count = saving * min(config["saved"], heads[0].classes) // (columns.width * columns.stripes)

    def turn(saves: bool, state: Any, step: Array) -> tuple[Any, Saved]:
        blocks = [_projected(head, config, step) for head in heads]
        logits = (shaped(block, *head[3:]) for block, head in zip(blocks, heads, strict=True))
        return visit(state, step, *logits), blocks if saves else None

    if count:
        state, saved = lax.scan(functools.partial(turn, True), state, columns.steps[:count])
    return lax.scan(functools.partial(turn, False), state, columns.steps[count:])[0], saved


def _log_softmax(logits: Array, normalizer: Normalizer) -> Array:
    """Computed again, the greatest logit may round another way. If it is huge, its share would then be 0 or inf."""
    shift = over_block(floored(normalizer.shift))
    gaps = logits - shift
    has_all = over_block(normalizer.log_sum == 0)
    is_greatest = has_all & (abs(gaps) <= _ROUNDINGS * jnp.finfo(gaps.dtype).eps * abs(shift))
    return gaps - lax.stop_gradient(jnp.where(is_greatest, gaps, 0)) - over_block(normalizer.log_sum)


def _without(muted: Array, results: Any) -> Any:
    return jax.tree.map(lambda by_token: jnp.where(muted, 0, by_token), results)


def _gradients(
    heads: Heads, config: Config, saved: Saved, muted: Array, slopes: Callable[..., Sequence[Array]]
) -> Heads:
    """`slopes(step, *logits)` gives the gradient in each head's block of logits."""
    columns, of_w = (Columns(heads[0].classes, config, axis) for axis in (-1, heads[0].class_axis))

    def visit(totals: Heads, turn: tuple[Array, Saved]) -> tuple[Heads, None]:
        step, blocks = turn[0], turn[1] or [_projected(head, config, turn[0]) for head in heads]
        pairs = [
            jax.vjp(shaped, jnp.where(over_block(muted), 0, block), *head[3:])
            for block, head in zip(blocks, heads, strict=True)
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
    totals, count = list(map(start, heads)), len(saved[0]) if saved else 0
    for turns in [(columns.steps[count:], None)] + [(columns.steps[:count], saved)] * bool(saved):
        totals = lax.scan(visit, totals, turns, reverse=True)[0]
    return list(map(finish, heads, totals))


def _cross_entropy(config: Config, labels: Array, heads: Heads, saving: bool) -> tuple[Entropies, Saved]:
    head, classes = heads[0], heads[0].classes
    columns = Columns(classes, config)

    def visit(state: tuple[Softmax, Array, Array], step: Array, logits: Array) -> Any:
        (softmax, picked, mean), is_new = state, columns.is_new(step)
        picked += jnp.where(is_new & (columns.indices(step) == over_block(labels)), logits, 0).sum(BLOCK)
        # Each is divided first, since classes that are masked by the least float would overflow their sum.
        mean += jnp.where(is_new, logits / classes, 0).sum(BLOCK)
        return with_block(softmax, logits, is_new)[0], picked, mean

    start = empty_softmax(head), per_token(head), per_token(head)
    (softmax, picked, mean), saved = _folded(heads, config, saving, visit, start)
    return entropies(softmax, labels, picked, mean), saved


def _cross_entropy_pullback(
    config: Config, labels: Array, heads: Heads, saved: Saved, out: Entropies, cotangents: Entropies
) -> Heads:
    classes = heads[0].classes
    columns = Columns(classes, config)
    d_label, d_uniform, d_normalizer = cotangents
    d_label, muted = jnp.where(labels < 0, 0, d_label), is_muted([out[2].log_sum], cotangents)
    normalizer = _without(muted, out[2])

    def slopes(step: Array, logits: Array) -> list[Array]:
        of_label = jnp.where(columns.indices(step) == over_block(labels), over_block(d_label), 0)
        target = of_label + over_block(d_uniform / classes)
        d_total = over_block(d_label + d_uniform + d_normalizer.log_sum)
        return [d_total * jnp.exp(_log_softmax(logits, normalizer)) - target]

    return _gradients(heads, config, saved, muted, slopes)


def _divergence(config: Config, _: None, heads: Heads, saving: bool) -> tuple[Divergences, Saved]:
    classes = heads[0].classes
    # The teacher's terms sum to at most the number of classes, so with this divisor their gaps cannot overflow.
    columns, divisor = Columns(classes, config), 2.0 ** classes.bit_length()

    def visit(state: tuple[Softmax, Softmax, Array], step: Array, ours: Array, theirs: Array) -> Any:
        student, teacher, gap = state
        teacher, terms, rescale = with_block(teacher, theirs, columns.is_new(step))
        gap = times(rescale.ravel(), gap) + times(terms, (theirs - ours) / divisor).sum(BLOCK)
        return with_block(student, ours, columns.is_new(step))[0], teacher, gap

    start = empty_softmax(heads[0]), empty_softmax(heads[1]), per_token(heads[0])
    (student, teacher, gap), saved = _folded(heads, config, saving, visit, start)
    shifts, log_ratio = teacher.shift - student.shift, jnp.log(teacher.divisor / student.divisor)
    divergence = over_block(gap) / (teacher.divisor / divisor) - shifts - log_ratio
    return (divergence.ravel(), normalizer_of(student), normalizer_of(teacher)), saved


def _divergence_pullback(
    config: Config, _: None, heads: Heads, saved: Saved, out: Divergences, cotangents: Divergences
) -> Heads:
    muted = is_muted([out[0], out[1].log_sum, out[2].log_sum], cotangents)
    divergence, student, teacher = _without(muted, out)
    d_divergence, d_student, d_teacher = jax.tree.map(over_block, cotangents)

    def slopes(step: Array, ours: Array, theirs: Array) -> list[Array]:
        log_q, log_p = _log_softmax(ours, student), _log_softmax(theirs, teacher)
        q, p = jnp.exp(log_q), jnp.exp(log_p)
        d_theirs = times(d_divergence, times(p, log_p - log_q - over_block(divergence))) + d_teacher.log_sum * p
        return [d_divergence * (q - p) + d_student.log_sum * q, d_theirs]

    return _gradients(heads, config, saved, muted, slopes)


def _run(
    forward: Callable[..., Any], backward: Callable[..., Heads], config: Config, labels: Array | None, heads: Heads
) -> Any:
    forward, backward = functools.partial(forward, config), functools.partial(backward, config)

    def plain(labels: Array | None, heads: Heads) -> Any:
        return with_pullback(lambda *x: forward(*x, False)[0], lambda *x: backward(*x[:2], None, *x[2:]), labels, heads)

    if not config["saved"]:
        return plain(labels, heads)
    return with_kernels(plain, forward, backward, labels, heads)


class _Loss(Routine):
    choices, has_lengths = {**COLUMN_CHOICES, "saved": range(2**24 + 1)}, False

    def configure(self, problem: None, head: Head, *_: Any) -> Config:
        (tokens, width), classes = head.hidden.shape, head.classes
        # As many columns as `hidden` has make a block of logits no larger than the sum for its gradient.
        columns, saved = min(max(width, 512), 4096, max(classes // 16, 128)), 0
        if jax_platform() == "gpu" and width >= 512 and 0 < tokens <= 16384:
            # A step is a dozen launches, which a small block would not outlast.
            columns = max(columns, min(16384 if tokens <= 4096 else 4096, classes // 8))
            if not isinstance(tokens, Length):
                saved = min(classes // 2, head.w.size * head.w.dtype.itemsize // (4 * tokens), 2**24)
        stripes = stripes_of(head.w, head.class_axis)
        return {"columns": 2 ** (columns.bit_length() - 1), "stripes": stripes, "saved": saved}


class CrossEntropy(_Loss):
    def run(self, problem: None, config: Config, head: Head, labels: Array, total: Total | None) -> Any:
        return reduced(_run(_cross_entropy, _cross_entropy_pullback, config, labels, [head]), labels, total)


class Divergence(_Loss):
    def run(self, problem: None, config: Config, student: Head, teacher: Head) -> Divergences:
        return _run(_divergence, _divergence_pullback, config, None, [student, teacher])
