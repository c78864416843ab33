"""FlashAttention-2 for TPUs, in three kernels. With s the logits, w dropout's weight and Δ = d_out · out:

    forward    p = exp(factor · (s - m)), with m and ℓ from the online softmax      out = (w ∘ p) v / ℓ
    dq         ds = factor · p / ℓ ∘ (w ∘ d_out vᵀ - Δ) ∘ ∂s/∂(q·k)                 dq = ds k
    dk, dv     the same ds, recomputed                                              dk = dsᵀ q,  dv = (w ∘ p / ℓ)ᵀ d_out

Each kernel owns what it sums into, so equal calls give equal bits.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import pallas as pl

from kernfold._attention.backends.base import Inputs, Job, Pull
from kernfold._attention.backends.masked import times
from kernfold._attention.backends.pallas.tpu import lookups
from kernfold._attention.backends.pallas.tpu.lookups import LANES
from kernfold._attention.backends.pallas.tpu.sweep import Blocked, Pairs, Ref, Sweep, matmul
from kernfold._attention.problems.dense import dot
from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import reverse
from kernfold._core.ir.graph import J, Node
from kernfold._core.jax.softmax import Softmax, along


def _by_heads(sweep: Sweep, array: Array, axes: str) -> Blocked:
    """Lay out (N, tokens, heads, D) by heads, with the tokens where `axes` has them and D padded to whole lanes."""
    array = jnp.pad(array, [*[(0, 0)] * 3, (0, -array.shape[3] % LANES)])
    return sweep.padded(array.transpose((0, 2, 3, 1) if axes[0] == "." else (0, 2, 1, 3)), axes)


def _by_tokens(result: Array, axes: str, length: int, width: int) -> Array:
    return result.transpose((0, 3, 1, 2) if axes[0] == "." else (0, 2, 1, 3))[:, :length, :, :width]


def _out_type(like: Blocked, dtype: str, *lengths: int | None) -> Blocked:
    """Return the shape and dtype of an output like this input, with these lengths in place of its first ones."""
    shape = [new or old for new, old in zip((*lengths, *[None] * 4), like.array.shape, strict=False)]
    return Blocked(jax.ShapeDtypeStruct(shape, dtype), like.axes)


def _clear(*refs: Ref) -> None:
    for ref in refs:
        ref[...] = jnp.zeros(ref.shape, ref.dtype)


def forward(job: Job, tile: tuple[int, int], inputs: Inputs) -> Sequence[Array]:
    sweep, shape = Sweep(job, tile, inputs.tables), job.shape
    problem, factor = sweep.problem, job.problem.factor

    def start(_: Array, q: Ref, k: Ref, v: Ref, sink: Ref, out: Ref, shift: Ref, total: Ref, weighted: Ref) -> None:
        softmax = Softmax.of(sink[...], factor)
        shift[...], total[...] = softmax.shift, softmax.total
        _clear(weighted)

    def visit(pairs: Pairs, q: Ref, k: Ref, v: Ref, sink: Ref, out: Ref, shift: Ref, total: Ref, weighted: Ref) -> None:
        logits, weight = pairs.at(matmul(k[...], q[...], shape.dtype), problem.logit, problem.weight)
        softmax, p, rescale = Softmax(shift[...], total[...], factor).step(pairs.masked(logits, -np.inf), along(0))
        shift[...], total[...] = softmax.shift, softmax.total
        p = p if problem.weight.equals(1) else p * weight
        weighted[...] = rescale * weighted[...] + matmul(v[...], p, shape.dtype)

    def finish(_: Array, q: Ref, k: Ref, v: Ref, sink: Ref, out: Ref, shift: Ref, total: Ref, weighted: Ref) -> None:
        out[...] = (weighted[...] / Softmax(shift[...], total[...]).divisor).astype(out.dtype)

    q, k, v = (_by_heads(sweep, array, axes) for array, axes in zip(inputs[:3], (".i", "j.", ".j"), strict=True))
    width, each_row = v.array.shape[2], _out_type(q, "float32", None, None, 1)
    given = [q, k, v, sweep.along_tiles(problem.sink, inputs.tables)]
    out_types = [_out_type(q, shape.dtype, None, None, width), each_row, each_row]
    out, shift, total = sweep.call("forward", "i", given, out_types, [(width, tile[0])], start, visit, finish)
    shift, total = (each[:, :, 0, : shape.rows] for each in (shift, total))
    out = _by_tokens(out, ".i", shape.rows, shape.value_width)
    return out, shift, jnp.log(total), _alarm(out)


def _alarm(result: Array) -> Array:
    return jnp.where(jnp.isfinite(result).all(), 0, -1).astype("int32")[None]


class _Backward:
    """Both kernels compute a tile's cotangents. One sums them along the keys, and the other along the queries."""

    def __init__(self, sweep: Sweep, inputs: Inputs, pull: Pull) -> None:
        self._sweep, self._inputs, self._dtype = sweep, inputs, sweep.job.shape.dtype
        moving = [node for node in sweep.lookups if node.attr in pull.tables]
        seed = sweep.problem.logit, graph.const(1, "float32")
        self._slopes = reverse([seed], [dot(), *moving], lookups.is_lookup)
        self._slope = self._slopes.pop(dot(), graph.const(0, "float32"))
        arrays = zip((inputs.q, inputs.k, inputs.v, pull.d_out), (".i", "j.", "j.", ".i"), strict=True)
        self._given = [_by_heads(sweep, *each) for each in arrays]
        self._given += [sweep.padded(each[:, :, None].astype("float32"), ".i") for each in pull.rows]
        # The cotangents of the lookups, laid out as they are.
        self.sums: dict[Node, Array] = {}

    def _cotangents(self, pairs: Pairs, refs: Sequence[Ref], summed: Sequence[Node]) -> list[Array]:
        """Return w ∘ p, and the cotangents of q·k and of these lookups."""
        problem, factor = self._sweep.problem, np.float32(self._sweep.problem.factor)
        q, k, v, d_out, shift, log_sum, delta = (ref[...] for ref in refs[: len(self._given)])
        roots = problem.logit, problem.weight, self._slope, *(self._slopes[node] for node in summed)
        logits, weight, *slopes = pairs.at(matmul(k, q, self._dtype), *roots)
        logits, dp = pairs.masked(logits, -np.inf), matmul(v, d_out, self._dtype)
        p = jnp.exp(factor * (logits - shift) - log_sum)
        d_dot, others = pairs.masked(factor * p * (weight * dp - delta) * slopes[0], 0), []
        if summed:
            # A table's gradient cannot be repaired afterwards, so no masked NaN may enter it.
            is_masked = (logits == -np.inf) | (jnp.broadcast_to(log_sum, p.shape) == np.inf)
            d_logits = factor * times(jnp.where(is_masked, np.float32(0), p), times(weight, dp) - delta)
            others = [times(d_logits, slope) for slope in slopes[1:]]
        return [p * weight, d_dot, *others]

    def queries(self) -> Array:
        sweep, shape, q = self._sweep, self._sweep.job.shape, self._given[0]
        summed, count = [node for node in self._slopes if not node.axes & J], len(self._given)

        def start(_: Array, *refs: Ref) -> None:
            _clear(*refs[count + 2 :])

        def visit(pairs: Pairs, *refs: Ref) -> None:
            k, _, *sums, dq = refs[count:]
            _, d_dot, *others = self._cotangents(pairs, refs, summed)
            dq[...] += matmul(k[...], d_dot, self._dtype)
            for ref, each in zip(sums, others, strict=True):
                ref[...] += each.sum(0, keepdims=True)

        def finish(_: Array, *refs: Ref) -> None:
            refs[count + 1][...] = refs[-1][...].astype(self._dtype)

        given = [*self._given, _by_heads(sweep, self._inputs.k, ".j")]
        out_types = [_out_type(q, self._dtype), *[_out_type(q, "float32", None, None, 1)] * len(summed)]
        scratch = [(q.array.shape[2], sweep.size["i"])]
        dq, *sums = sweep.call("dq", "i", given, out_types, scratch, start, visit, finish)
        self.sums.update(zip(summed, (each[..., : shape.rows] for each in sums), strict=True))
        return _by_tokens(dq, ".i", shape.rows, shape.width)

    def keys(self) -> tuple[Array, Array]:
        sweep, shape, (_, k, v, *_) = self._sweep, self._sweep.job.shape, self._given
        summed, count = [node for node in self._slopes if node.axes & J], len(self._given)

        def start(turn: Array, *refs: Ref) -> None:
            _clear(*refs[count + 2 : -2])
            pl.when(turn == 0)(lambda: _clear(*refs[-2:]))

        def visit(pairs: Pairs, *refs: Ref) -> None:
            q, d_out, (*sums, dk, dv) = refs[0], refs[3], refs[count + 2 :]
            weights, d_dot, *others = self._cotangents(pairs, refs, summed)
            dk[...] += matmul(d_dot, q[...], self._dtype, 1)
            dv[...] += matmul(weights, d_out[...], self._dtype, 1)
            for ref, each in zip(sums, others, strict=True):
                ref[...] += each.sum(1, keepdims=True)

        def finish(_: Array, *refs: Ref) -> None:
            for result, total in zip(refs[count : count + 2], refs[-2:], strict=True):
                result[...] = total[...].astype(self._dtype)

        each_key = _out_type(k, "float32", None, shape.heads, None, 1)
        out_types = [_out_type(k, self._dtype), _out_type(v, self._dtype), *[each_key] * len(summed)]
        scratch = [(sweep.size["j"], each.array.shape[3]) for each in (k, v)]
        dk, dv, *sums = sweep.call("dk", "j", self._given, out_types, scratch, start, visit, finish)
        self.sums.update(zip(summed, (each[:, :, : shape.columns] for each in sums), strict=True))
        return _by_tokens(dk, "j.", shape.columns, shape.width), _by_tokens(dv, "j.", shape.columns, shape.value_width)


def backward(job: Job, tile: tuple[int, int], inputs: Inputs, pull: Pull) -> Sequence[Array]:
    passes, tables = _Backward(Sweep(job, tile, inputs.tables), inputs, pull), pull.tables
    results = passes.queries(), *passes.keys()

    def read(*moving: Array) -> list[Array]:
        replaced = dict(enumerate(inputs.tables)) | dict(zip(tables, moving, strict=True))
        values = (lookups.laid_out(node, job.shape, list(replaced.values())) for node in passes.sums)
        return [jnp.broadcast_to(each, total.shape) for each, total in zip(values, passes.sums.values(), strict=True)]

    sums = jax.vjp(read, *(inputs.tables[at].astype("float32") for at in tables))[1](list(passes.sums.values()))
    matrices = (each.reshape(job.shape.matrix(at)) for at, each in zip(tables, sums, strict=True))
    return *results, *matrices, *map(_alarm, results)
