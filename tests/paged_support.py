"""What the tests of paged attention share: a cache laid out by hand, and the definition in NumPy's float64."""

import functools
import itertools

import jax
import numpy as np
import pytest
from support import normal, quick_jit

import kernfold as kf

on_backends = pytest.mark.parametrize("backend", ["xla", "reference"])
with_the_kernel = pytest.mark.parametrize(
    "backend", ["xla", "llvm", "reference", pytest.param("triton", marks=pytest.mark.gpu)]
)
# So small that short sequences have several bands, spans and steps.
SMALL = {"xla": {"rows": 12, "columns": 6, "lanes": 3}, "triton": {"rows": 32, "columns": 16}, "reference": None}
SMALL["llvm"] = {"queries": 32, "keys": 16}


class Requests:
    """Sequences of these lengths, whose last `counts` tokens are new. Whatever is not in use holds NaN."""

    def __init__(self, lengths, counts=None, *, page_size=4, heads=(6, 2), widths=(8, 5), tokens=None, pages=None):
        rng, items = np.random.default_rng(0), len(lengths)
        self.lengths, self.page_size = np.array(lengths, "int32"), page_size
        self.starts = np.cumsum([0, *([1] * items if counts is None else counts)], dtype="int32")
        pages = pages or -(-max(lengths) // page_size) + 1
        self.q = normal((tokens or self.starts[-1], heads[0], widths[0]), seed=1)
        self.q[self.starts[-1] :] = np.nan
        self.k, self.v = normal(*((items, pages * page_size, heads[1], width) for width in widths))
        self._places = rng.permutation(items * pages).reshape(items, pages).astype("int32")
        in_use = np.arange(pages) * page_size < self.lengths[:, None]
        self.table = np.where(in_use, self._places, rng.choice([-1, -7, 0, 2**31 - 1], in_use.shape)).astype("int32")

    def paged(self, vectors, lengths=None, spare=np.nan):
        in_use = np.arange(vectors.shape[1]) < (self.lengths if lengths is None else lengths)[:, None]
        vectors = np.where(in_use[..., None, None], vectors, np.array(spare, vectors.dtype))
        return vectors.reshape(-1, self.page_size, *vectors.shape[2:])[np.argsort(self._places.ravel())]

    def new(self, vectors):
        """Those of the new tokens, end to end."""
        result = np.full((len(self.q), *vectors.shape[2:]), np.nan, vectors.dtype)
        for b, length in enumerate(self.lengths):
            if length:
                start, end = self.starts[b : b + 2]
                result[start:end] = vectors[b, length - (end - start) : length]
        return result

    @property
    def old_lengths(self):
        return np.maximum(self.lengths - np.diff(self.starts), 0)

    @property
    def arguments(self):
        return self.q, self.paged(self.k), self.paged(self.v), self.table, self.lengths

    @np.errstate(invalid="ignore")
    def dense(
        self, k=None, v=None, *, causal=True, window=(None, None), scale=None, softcap=None, score=None, mask=None,
        sinks=-np.inf,
    ):  # fmt: skip
        q, k, v = (each.astype("float64") for each in (self.q, self.k if k is None else k, self.v if v is None else v))
        group = q.shape[1] // k.shape[2]
        out, lse = np.zeros((*q.shape[:2], v.shape[3])), np.full(q.shape[:2], sinks, "float64")
        left, right = (np.inf if side is None else side for side in window)

        def product(rows, matrices):
            grouped = rows.reshape(len(rows), len(matrices), group, rows.shape[2])
            return (grouped @ matrices).reshape(*rows.shape[:2], matrices.shape[2])

        for b, length in enumerate(self.lengths):
            own = slice(*self.starts[b : b + 2])
            i, h, j = np.indices((len(q[own]), q.shape[1], length), sparse=True)
            i = i + length - len(i)
            s = product(q[own], k[b, :length].transpose(1, 2, 0))
            s = s * (q.shape[2] ** -0.5 if scale is None else scale)
            s = s if softcap is None else softcap * np.tanh(s / softcap)
            s = s if score is None else np.asarray(score(s, b, h, i, j))
            keep = (i - left <= j) & (j <= i + (0 if causal else right)) & (True if mask is None else mask(b, h, i, j))
            s = np.where(keep, s, -np.inf)
            lse[own] = np.logaddexp(lse[own], np.logaddexp.reduce(s, -1))
            weights = np.exp(s - np.nan_to_num(lse[own])[..., None])
            if np.isfinite(v[b, :length]).all():
                out[own] = product(weights, v[b, :length].swapaxes(0, 1))
            else:
                terms = weights[..., None] * np.repeat(v[b, :length], group, 1).swapaxes(0, 1)
                out[own] = np.where((s != -np.inf)[..., None], terms, 0).sum(2)
        return out, lse

    def losing(self, results, *sequences):
        """With NaN for the tokens of these sequences."""
        results = [np.array(each) for each in results]
        for each, b in itertools.product(results, sequences):
            each[self.starts[b] : self.starts[b + 1]] = np.nan
        return results


def mixed():
    """A prefill, a decode, an idle slot, speculative tokens, a sequence with no query, a chunk, and padding."""
    return Requests([27, 13, 0, 18, 9, 31], [27, 1, 1, 4, 0, 14], tokens=50)


@functools.cache
def compiled(operation, backend, **static):
    if operation is kf.paged_attention:
        static |= {"return_lse": True, "config": SMALL[backend]}
    return quick_jit(functools.partial(operation, backend=backend, **static))


def attend(backend, *arguments, **traced):
    with kf.options(backend=backend):
        return jax.tree.map(np.array, compiled(kf.paged_attention, backend)(*arguments, **traced))
