"""A call of dense attention that is timed: its data, its plain program, and its error against float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from kernfold._attention.calls.dense import attention
from kernfold._bench import passes
from kernfold._bench.contest import Contest, Entrant, in_float64

FP8 = "float8_e4m3fn"
# What a call reads besides q, k and v, as arrays of JAX or of PyTorch. They are traced, so each call plans anew.
Tables = Mapping[str, Any]
# q, k, v, and a cotangent if the case has a backward pass.
Data = tuple[Array, Array, Array, Array | None]

_DOCUMENTS = (3000, 517, 4096, 1200, 77, 2500, 900, 4094)
_BAND = 1024
_BOTH = 3.5  # Forward and backward together count as this many forward passes.
_MOST_ERROR = 2  # in units of plain attention's


class Dense(NamedTuple):
    items: int = 4
    tokens: int = 4096
    heads: int = 16
    kv_heads: int = 16
    head_dim: int = 128
    dtype: str = "bfloat16"
    causal: bool = True
    window: int = 0  # the keys that a causal query sees
    softcap: float | None = None
    alibi: bool = False
    dropout: float = 0.0
    # An array is a random mask for each item. A constant is one too, which the program closes over.
    masking: Literal["", "documents", "padding", "array", "constant"] = ""
    other_keys: int = 0  # of cross-attention
    backward: bool = True

    @property
    def keys(self) -> int:
        return self.other_keys or self.tokens

    @property
    def result_dtype(self) -> str:
        return "bfloat16" if self.dtype == FP8 else self.dtype

    def data(self) -> Data:
        queries, keys = (self.tokens, self.heads), (self.keys, self.kv_heads)
        shapes = [(self.items, *side, self.head_dim) for side in (queries, keys, keys, queries)[: 3 + self.backward]]
        q, k, v, *cotangent = (normal(seed, shape, self.dtype) for seed, shape in enumerate(shapes))
        return q, k, v, cotangent[0] if cotangent else None

    def tables(self) -> dict[str, NDArray[Any]]:
        rng = np.random.default_rng(0)
        tables: dict[str, NDArray[Any]] = {}
        if self.alibi:
            tables["slopes"] = (2.0 ** (-8 * np.arange(1, self.heads + 1) / self.heads)).astype("float32")
        if self.dropout:
            tables["key"] = np.array([0, 7], "uint32")
        if self.masking == "documents":
            ends = np.cumsum(_DOCUMENTS) * self.tokens // sum(_DOCUMENTS)
            tables["documents"] = np.searchsorted(ends, np.arange(self.tokens), "right").astype("int32")
        elif self.masking == "padding":
            tables["lengths"] = rng.integers(1, self.tokens + 1, self.items, "int32")
            tables["lengths"][[0, -1]] = self.tokens * 3 // 4 + 1  # One of these is checked.
        elif self.masking:
            tables["mask"] = rng.integers(2, size=(self.items, 1, self.tokens, self.keys), dtype="bool")
        return tables

    def attend(self, q: Any, k: Any, v: Any, tables: Tables, backend: str | None = None) -> Any:
        """Make our call, from either framework."""

        def alibi(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
            return s + tables["slopes"][h] * (j - i)

        def documents(b: Any, h: Any, i: Any, j: Any) -> Any:
            return tables["documents"][i] == tables["documents"][j]

        return attention(
            *(q, k, v),
            causal=self.causal,
            window=(self.window - 1, 0) if self.window else None,
            softcap=self.softcap,
            score=alibi if self.alibi else None,
            mask=documents if self.masking == "documents" else tables.get("mask"),
            q_lengths=tables.get("lengths"),
            kv_lengths=tables.get("lengths"),
            dropout=self.dropout,
            key=tables.get("key"),
            backend=backend,
        )

    def keep(self, tables: Tables, b: Any, h: Any, i: Any, j: Any) -> Any:
        """The definition of the mask, for the arrays of any framework."""
        keep = i >= j if self.causal else (i >= 0) & (j >= 0)
        if self.window:
            keep = keep & (i - j < self.window)
        if "documents" in tables:
            keep = keep & (tables["documents"][i] == tables["documents"][j])
        if "lengths" in tables:
            keep = keep & (i < tables["lengths"][b]) & (j < tables["lengths"][b])
        return keep & tables["mask"][b, 0, i, j] if "mask" in tables else keep

    def score(self, tables: Tables, tanh: Callable[[Any], Any], s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        s = self.softcap * tanh(s / self.softcap) if self.softcap else s
        return s + tables["slopes"][h] * (j - i) if self.alibi else s

    def plain(self, q: Array, k: Array, v: Array, tables: Tables) -> Array:
        """The program that a user writes in JAX. On a GPU it rounds float32 to TF32, which we do not."""
        b, h, i, j = jnp.ogrid[: self.items, : self.heads, : self.tokens, : self.keys]
        keep = self.keep({name: each for name, each in tables.items() if name != "mask"}, b, h, i, j)
        shape = self.items, self.heads, self.tokens, self.keys
        kept = jax.random.bernoulli(tables["key"], 1 - self.dropout, shape) if self.dropout else None
        return self._unfused(q, k, v, tables, (b, h, i, j), keep & tables.get("mask", True), kept)

    def _unfused(
        self, q: Array, k: Array, v: Array, tables: Tables, at: Sequence[Array], keep: Array, kept: Array | None
    ) -> Array:
        """`keep` is the mask, and `kept` what dropout leaves. Logits have at least 32 bits."""
        wide = "float64" if q.dtype == "float64" else "float32"
        (items, rows, heads, width), (keys, kv_heads) = q.shape, k.shape[1:3]
        s = jnp.einsum("bigrd,bjgd->bgrij", q.reshape(items, rows, kv_heads, -1, width), k, preferred_element_type=wide)
        s = jnp.where(keep, self.score(tables, jnp.tanh, s.reshape(items, heads, rows, keys) * width**-0.5, *at), -1e30)
        if self.dtype == FP8 and wide == "float32":
            # Most weights are too small for fp8 once they are divided by their sum, so they are rounded before.
            p = jnp.exp(s - s.max(-1, keepdims=True))
            p = jax.lax.optimization_barrier(p.astype(FP8)).astype(wide) / p.sum(-1, keepdims=True)
        else:
            p = jax.nn.softmax(s)
        p = jnp.where(keep, p, 0) if self.masking else p
        p = p if kept is None else jnp.where(kept, p / (1 - self.dropout), 0)
        grouped = p.astype(v.dtype).reshape(items, kv_heads, -1, rows, keys)
        return jnp.einsum("bgrij,bjgd->bigrd", grouped, v).reshape(q.shape)

    def _definition(self, dtype: str, item: int, heads: slice, tables: Tables, *arrays: Array) -> list[Array]:
        """Compute the result of the heads that share one KV head, and its gradients, some rows at a time."""
        q, k, v, *cotangent = (each.astype(dtype) for each in arrays)
        b, h, j = jnp.array(item), jnp.arange(heads.start, heads.stop)[:, None, None], jnp.arange(self.keys)

        def attend(i: Array, q: Array, k: Array, v: Array) -> Array:
            kept = tables["kept"][:, i[:, 0]] if self.dropout else None
            return self._unfused(q[None], k[None], v[None], tables, (b, h, i, j), self.keep(tables, b, h, i, j), kept)[
                0
            ]

        def band(part: Sequence[Array]) -> Sequence[Array]:
            some = functools.partial(attend, jnp.minimum(part[0][..., 0], self.tokens - 1))
            return passes.with_gradients(some, part[2], part[1], k, v) if cotangent else [some(part[1], k, v)]

        size = min(_BAND, self.tokens)
        by_row = jnp.arange(self.tokens)[:, None, None], q, *cotangent
        padded = (jnp.pad(each, [(0, -self.tokens % size), (0, 0), (0, 0)]) for each in by_row)
        results = jax.lax.map(band, [each.reshape(-1, size, *each.shape[1:]) for each in padded])
        of_rows = [each.reshape(-1, *q.shape[1:])[: self.tokens] for each in results[:2]]
        return [*of_rows, *(each.sum(0) for each in results[2:])]

    def _kept(self, key: NDArray[Any], heads: int) -> Array:
        """Read dropout's pattern for the first item's first heads from the reference, with one-hot values."""
        q, v = np.zeros((self.tokens, heads, 1), "float32"), np.eye(self.keys, dtype="float32")[:, None]
        call = functools.partial(attention, dropout=self.dropout, key=key, backend="reference")
        return jax.jit(lambda q, v: call(q, v[..., :1], v).swapaxes(0, 1) > 0)(q, v)

    def checker(self, data: Data) -> Callable[[Any], float]:
        """Return a check of out, or of out, dq, dk and dv: the worst error over plain attention's, on one KV head."""
        group, tables = self.heads // self.kv_heads, dict[str, Any](self.tables())
        item, head = (0, 0) if self.dropout else (self.items - 1, self.kv_heads - 1)
        own, shared = slice(head * group, (head + 1) * group), slice(head, head + 1)
        if self.dropout:
            tables["kept"] = self._kept(tables["key"], group)
        inputs = [
            each[item, :, at] for each, at in zip(data, (own, shared, shared, own), strict=True) if each is not None
        ]

        def computed(dtype: str) -> list[NDArray[np.float64]]:
            program = functools.partial(self._definition, dtype, item, own)
            # It runs once, so tuning its matmuls would only cost time.
            return list(
                map(in_float64, jax.jit(program, compiler_options={"xla_gpu_autotune_level": 0})(tables, *inputs))
            )

        with jax.enable_x64(True), jax.default_matmul_precision("highest" if self.dtype == "float32" else None):
            exact, plain = computed("float64"), computed(self.result_dtype)

        def check(results: Any) -> float:
            results = results if isinstance(results, tuple | list) else [results]
            found = [in_float64(x[item, :, at]) for x, at in zip(results, (own, own, shared, shared), strict=False)]
            errors = ([np.linalg.norm(a - b) for a, b in zip(each, exact, strict=False)] for each in (found, plain))
            return float(np.max([ours / theirs for ours, theirs in zip(*errors, strict=False)]))

        return check

    def flops(self) -> float:
        """Count the forward pass's, over the pairs that are kept. A random mask skips nothing."""
        tables, rows = self.tables(), np.arange(self.tokens)
        lengths = tables.get("lengths", np.array([self.keys]))[:, None]
        first = np.maximum(rows - self.window + 1, 0) if self.window else 0
        if (documents := tables.get("documents")) is not None:
            first = np.maximum(first, np.searchsorted(documents, documents))
        seen = ((rows + 1 if self.causal else lengths) - first) * ((rows < lengths) | ("lengths" not in tables))
        return 4.0 * self.items * self.heads * self.head_dim * float(seen.sum(1).mean())

    def entrant(self, function: Callable[..., Array], data: Data) -> Entrant:
        """Time `function(q, k, v, tables)` from JAX."""
        tables = jax.device_put(self.tables())
        if self.masking == "constant":
            return passes.in_jax(lambda *qkv: function(*qkv, tables), data[3], *data[:3])
        return passes.in_jax(function, data[3], *data[:3], tables)

    def contest(self, peers: Mapping[str, Callable[[Dense, Data], Entrant]], backend: str | None = None) -> Contest:
        data, work = self.data(), self.flops() / 1e12
        ours = self.entrant(functools.partial(self.attend, backend=backend), data)
        # The reference is computed by the first check.
        check = functools.cache(lambda: self.checker(data))
        builds = {name: functools.partial(build, self, data) for name, build in peers.items()}
        # A peer's dropout has a pattern of its own.
        shown = "ms", "TFLOP/s", "first call, s", *["error over plain"] * (not self.dropout)
        works = (work, _BOTH * work) if self.backward else work
        return Contest(ours, lambda out: check()(out), _MOST_ERROR, builds, works, "TFLOP/s", "error over plain", shown)


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], dtype: str = "bfloat16") -> Array:
    return jax.random.normal(jax.random.key(seed), shape).astype(dtype)


def plain_xla(case: Dense, data: Data) -> Entrant:
    """It has no fp8, and so gets the same numbers in bfloat16."""
    q, k, v = (each.astype(case.result_dtype) for each in data[:3])
    wide = case._replace(dtype=case.result_dtype)
    return wide.entrant(wide.plain, (q, k, v, data[3]))
