"""A call of paged attention that is timed: its data, its plain program, and its error against float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

import kernfold as kf
from kernfold._bench.attention_cases import normal
from kernfold._bench.contest import Contest, Entrant, in_float64, in_jax, relative_error

# The result is rounded to q's dtype, and so are the weights.
TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5}
# The arguments of `Paged.attend`.
Arrays = tuple[Array, Array, Array | None, Array, Array, Array | None]


def token_error(out: Any, q: Any, k: Any, v: Any, softcap: float | None = None) -> float:
    """Return the error of one token's query heads (group, Dv), which share the keys (S, D)."""
    queries, keys, values = map(in_float64, (q, k, v))
    logits = queries @ keys.T * keys.shape[1] ** -0.5
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return relative_error(out, weights @ values / weights.sum(1, keepdims=True))


class Paged(NamedTuple):
    """Sequences on shuffled pages. The first `decodes` have one new token, and the others have `new`."""

    lengths: Sequence[int]
    new: int = 1
    dtype: str = "bfloat16"  # of the pages. With pages of 8 bits, q is bfloat16.
    heads: tuple[int, int] = (32, 8)  # query heads and KV heads
    head_dim: int = 128
    v_dim: int | None = None
    page_size: int = 16
    decodes: int = 0
    window: int = 0  # the keys that a query sees
    softcap: float | None = None

    @property
    def q_dtype(self) -> str:
        return self.dtype if self.dtype in TOLERANCES else "bfloat16"

    @property
    def starts(self) -> NDArray[np.int32]:
        return np.cumsum([0, *[1] * self.decodes, *[self.new] * (len(self.lengths) - self.decodes)], dtype="int32")

    @property
    def bytes(self) -> int:
        each_token = self.heads[1] * self.head_dim * jnp.dtype(self.dtype).itemsize * (1 if self.v_dim else 2)
        return sum(self.lengths) * each_token

    def arrays(self, seed: int = 0) -> Arrays:
        counts = -(-np.array(self.lengths) // self.page_size)
        table = np.full((len(counts), counts.max()), -1, "int32")
        table[np.arange(counts.max()) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
        shape = int(counts.sum()), self.page_size, self.heads[1], self.head_dim
        q = normal(3 * seed, (int(self.starts[-1]), self.heads[0], self.head_dim), self.q_dtype)
        k, v = normal(3 * seed + 1, shape, self.dtype), None if self.v_dim else normal(3 * seed + 2, shape, self.dtype)
        starts = None if self.new == 1 else jnp.asarray(self.starts)
        return q, k, v, jnp.asarray(table), jnp.asarray(np.array(self.lengths, "int32")), starts

    def attend(self, q: Any, k: Any, v: Any, table: Any, lengths: Any, starts: Any) -> Any:
        """Make our call, from either framework."""
        window = (self.window - 1, 0) if self.window else None
        return kf.paged_attention(
            q, k, v, table, lengths, q_starts=starts, v_dim=self.v_dim, window=window, softcap=self.softcap
        )

    def plain(self, q: Array, k: Array, v: Array | None, table: Array, lengths: Array, _: Array | None) -> Array:
        """The program that a user writes in JAX: gather the pages, and attend. Decode and prefill are two batches."""

        def batch(q: Array, table: Array, lengths: Array) -> Array:
            keys, values = (
                pages[table].reshape(len(table), -1, *pages.shape[2:]).astype(q.dtype)
                for pages in (k, k if v is None else v)
            )
            q = q.reshape(len(table), -1, self.heads[1], self.heads[0] // self.heads[1], self.head_dim)
            s = jnp.einsum("bigrd,bjgd->bgrij", q, keys, preferred_element_type="float32") * self.head_dim**-0.5
            s = self.softcap * jnp.tanh(s / self.softcap) if self.softcap else s
            back = (lengths[:, None] + jnp.arange(-q.shape[1], 0))[:, None, None, :, None] - jnp.arange(keys.shape[1])
            p = jax.nn.softmax(jnp.where((back >= 0) & (back < (self.window or keys.shape[1])), s, -jnp.inf))
            out = jnp.einsum("bgrij,bjgd->bigrd", p.astype(q.dtype), values[..., : self.v_dim])
            return out.reshape(-1, self.heads[0], out.shape[-1])

        parts = [slice(self.decodes)] * bool(self.decodes) + [slice(self.decodes, None)]
        return jnp.concatenate([batch(q[part], table[part], lengths[part]) for part in parts])

    def entrant(self, share: float = 1.0) -> Entrant:
        return in_jax(self.attend, *self.arrays(), share=share)

    def error(self, arrays: Sequence[Any], out: Any) -> float:
        """Return the worst error of a few tokens and KV heads, from the first to the last."""
        (q, k, v, table, *_), group, starts, errors = arrays, self.heads[0] // self.heads[1], self.starts, []
        for token, head in np.linspace(0, (len(q) - 1, self.heads[1] - 1), 4).astype(int).tolist():
            sequence, own = int(np.searchsorted(starts, token, "right")) - 1, slice(head * group, (head + 1) * group)
            end = self.lengths[sequence] - starts[sequence + 1] + token + 1
            seen = slice(max(0, end - (self.window or end)), end)
            keys, values = (
                np.asarray(_one_head(pages, table, sequence, head))[seen] for pages in (k, k if v is None else v)
            )
            errors.append(token_error(out[token, own], q[token, own], keys, values[:, : self.v_dim], self.softcap))
        return float(np.max(errors))

    def contest(self, peers: Mapping[str, Callable[[Paged, Arrays], Entrant | Iterator[Entrant]]]) -> Contest:
        arrays, new = self.arrays(), np.diff(self.starts)
        pairs = float(new @ (np.array(self.lengths) - (new - 1) / 2))
        operations = 2 * self.heads[0] * (self.head_dim + (self.v_dim or self.head_dim)) * pairs
        work = (self.bytes / 1e12, "TB/s") if self.new == 1 else (operations / 1e12, "TFLOP/s")
        work = (0.0, "") if self.window else work  # A window reads less than these count.
        builds = {name: functools.partial(build, self, arrays) for name, build in peers.items()}
        error = functools.partial(self.error, arrays)
        return Contest(in_jax(self.attend, *arrays), error, TOLERANCES[self.q_dtype], builds, *work)


@jax.jit
def _one_head(pages: Array, table: Array, sequence: int, head: int) -> Array:
    return pages[table[sequence], :, head].reshape(-1, pages.shape[-1])
