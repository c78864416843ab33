"""The attention benchmark's cases, their data, and their errors against float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

# An array of JAX or of PyTorch.
Tensor = TypeVar("Tensor", Array, "torch.Tensor")

SOFTCAP, WINDOW = 30.0, 1024
_DOCUMENTS = (3000, 517, 4096, 1200, 77, 2500, 900, 4094)
_BAND = 1024


class Dense(NamedTuple):
    name: str
    variant: str  # "full", "causal", "softcap", "window", "alibi" or "documents"
    # The least ratios that the project accepts, forward and with the backward pass, over the fastest of `peers`.
    required: tuple[float, float] | None
    items: int = 4
    tokens: int = 4096
    heads: int = 16
    kv_heads: int = 16
    head_dim: int = 128
    peers: tuple[str, ...] = ("cuDNN", "tokamax")
    # Whether it also compares backend="triton" with FlexAttention.
    with_triton: bool = False

    @property
    def slopes(self) -> NDArray[np.float32]:
        return (2.0 ** (-8 * np.arange(1, self.heads + 1) / self.heads)).astype("float32")

    @property
    def documents(self) -> NDArray[np.int32]:
        ends = np.cumsum(_DOCUMENTS) * self.tokens // sum(_DOCUMENTS)
        return np.searchsorted(ends, np.arange(self.tokens), "right").astype("int32")

    def mask(self, documents: Tensor) -> Callable[..., Tensor]:
        """Return the mask as a function, for JAX's arrays or PyTorch's."""
        masks: dict[str, Callable[..., Tensor]] = {
            "full": lambda b, h, i, j: (i >= 0) & (j >= 0),
            "window": lambda b, h, i, j: (i >= j) & (i - j < WINDOW),
            "documents": lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
        }
        return masks.get(self.variant, lambda b, h, i, j: i >= j)

    def score(self, slopes: Tensor, tanh: Callable[..., Tensor]) -> Callable[..., Tensor] | None:
        scores: dict[str, Callable[..., Tensor]] = {
            "softcap": lambda s, b, h, i, j: SOFTCAP * tanh(s / SOFTCAP),
            "alibi": lambda s, b, h, i, j: s + slopes[h] * (j - i),
        }
        return scores.get(self.variant)

    @property
    def flops(self) -> int:
        """The FLOPs of the forward pass, over the pairs that the mask keeps."""
        rows = np.arange(self.tokens)
        first = {
            "window": np.maximum(rows - WINDOW + 1, 0),
            "documents": np.searchsorted(self.documents, self.documents),
        }
        pairs = self.tokens**2 if self.variant == "full" else int((rows - first.get(self.variant, 0) + 1).sum())
        return 4 * self.items * self.heads * pairs * self.head_dim


SHAPES = (
    Dense("not causal", "full", (0.95, 0.95)),
    Dense("causal", "causal", (0.95, 0.95), with_triton=True),
    Dense("B 1, T 16384, 32 heads on 8", "causal", (0.95, 0.95), 1, 16384, 32, 8),
    Dense("B 16, T 1024", "causal", (0.95, 0.95), 16, 1024),
    Dense("32 heads of 64", "causal", (0.95, 0.9), heads=32, kv_heads=32, head_dim=64),
    Dense("8 heads of 256", "causal", (0.9, 0.85), heads=8, kv_heads=8, head_dim=256),
    Dense("softcap 30", "softcap", (0.95, 1), peers=("tokamax",), with_triton=True),
    Dense("window 1024, B 1, T 16384", "window", (1, 1), 1, 16384, with_triton=True),
    Dense("ALiBi as score", "alibi", (1.4, 1.2), peers=("Flex",), with_triton=True),
    Dense("8 documents as mask, B 1, T 16384", "documents", (1.4, 1.2), 1, 16384, peers=("Flex",), with_triton=True),
    # Shapes that no heuristic was made for.
    Dense("T 4001", "causal", None, tokens=4001, peers=("cuDNN",)),
    Dense("B 16, T 777", "causal", None, 16, 777, peers=("cuDNN",)),
    Dense("B 1, T 50000, 4 heads", "causal", None, 1, 50000, 4, 4, peers=("cuDNN",)),
    Dense("heads of 80", "causal", None, head_dim=80, peers=("cuDNN",)),
    Dense("heads of 192", "causal", None, head_dim=192, peers=("cuDNN",)),
    Dense("7 heads on 1", "causal", None, heads=7, kv_heads=1, peers=("cuDNN",)),
    Dense("B 512, T 64", "causal", None, 512, 64, peers=("cuDNN",)),
)


def data(case: Dense) -> list[Array]:
    """Draw q, k, v and a cotangent, on JAX's device."""
    heads = (case.heads, case.kv_heads, case.kv_heads, case.heads)
    shapes = [(case.items, case.tokens, count, case.head_dim) for count in heads]
    return jax.jit(
        lambda: [jax.random.normal(jax.random.key(at), shape).astype("bfloat16") for at, shape in enumerate(shapes)]
    )()


def checker(case: Dense, arrays: Sequence[Array]) -> Callable[[Sequence[Array]], float]:
    """Return a check of out, dq, dk and dv: their worst error over plain attention's, on the last KV head."""
    group = case.heads // case.kv_heads

    def part(results: Sequence[Array], counts: Sequence[int]) -> list[Array]:
        return [each[-1, :, -count:] for each, count in zip(results, counts, strict=False)]

    with jax.enable_x64(True):
        inputs = part(arrays, (group, 1, 1, group))
        exact, plain = (
            [np.asarray(each, "float64") for each in jax.jit(functools.partial(_dense, case, dtype))(*inputs)]
            for dtype in ("float64", "bfloat16")
        )

    def check(results: Sequence[Array]) -> float:
        found = [np.asarray(each, "float64") for each in part(results, (group, group, 1, 1))]
        errors = ([np.linalg.norm(a - b) for a, b in zip(each, exact, strict=False)] for each in (found, plain))
        return float(np.max([ours / theirs for ours, theirs in zip(*errors, strict=False)]))

    return check


def _dense(case: Dense, dtype: str, *arrays: Array) -> list[Array]:
    """Compute the definition and its gradients, some rows at a time."""
    q, k, v, cotangent = (each.astype(dtype) for each in arrays)
    wide, (tokens, group, head_dim) = jnp.promote_types(dtype, "float32"), q.shape
    h, j = jnp.arange(case.heads - group, case.heads)[:, None, None], jnp.arange(tokens)
    mask, score = case.mask(jnp.asarray(case.documents)), case.score(jnp.asarray(case.slopes), jnp.tanh)

    def attend(i: Array, q: Array, k: Array, v: Array) -> Array:
        s = jnp.einsum("ihd,jd->hij", q, k[:, 0], preferred_element_type=wide) * head_dim**-0.5
        s = score(s, 0, h, i, j) if score else s
        return jnp.einsum(
            "hij,jd->ihd", jax.nn.softmax(jnp.where(mask(0, h, i, j), s, -jnp.inf)).astype(dtype), v[:, 0]
        )

    def band(part: Sequence[Array]) -> Sequence[Array]:
        out, pull = jax.vjp(functools.partial(attend, jnp.minimum(part[0], tokens - 1)), part[1], k, v)
        return out, *pull(part[2])

    padded = (jnp.pad(each, [(0, -tokens % _BAND), (0, 0), (0, 0)]) for each in (j[:, None, None], q, cotangent))
    rows, *bands = (each.reshape(-1, _BAND, *each.shape[1:]) for each in padded)
    out, dq, dk, dv = jax.lax.map(band, (rows[..., 0], *bands))
    return [*(each.reshape(-1, group, head_dim)[:tokens] for each in (out, dq)), dk.sum(0), dv.sum(0)]
