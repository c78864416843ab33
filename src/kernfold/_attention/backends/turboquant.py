"""TurboQuant (Zandieh, Daliri, Hadian and Mirrokni, 2025): a KV cache with a few bits for each component.

A random rotation gives each component of a unit vector one known distribution, so one codebook serves all data.
The unbiased variant spends its last bit on QJL: the signs of a Gaussian sketch of the residual.

Either way a vector is `coordinates @ basis`. Attention moves its queries into that basis and its result out of it,
so no key or value is ever rotated back.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernfold._core.torch.entry import takes_tensors

if TYPE_CHECKING:
    from jax import Array
    from numpy.typing import NDArray


class TurboQuantPages(NamedTuple):
    """Quantized key or value pages, from `kf.turboquant_pages`. It is a pytree, whose fields' contents are private."""

    codes: Array  # uint8 (P, page_size, G, bits, D / 8): a plane for each bit, the sketch's signs last
    norms: Array  # float32 (P, page_size, G, 1), or 2 with that of the sketch
    basis: Array  # float32 (D, D): the rotation, and below it D more rows if there is a sketch
    codebook: Array  # float32, ascending

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded pages, (P, page_size, G, D)."""
        return *self.norms.shape[:-1], self.basis.shape[-1]

    @property
    def bits(self) -> int:
        """The number of bits that each component takes."""
        return self.codes.shape[-2]

    @property
    def unbiased(self) -> bool:
        """Whether one of the bits goes to making dot products unbiased."""
        return self.norms.shape[-1] == 2

    def decode(self) -> Array:
        """Return every slot's vector, as a float32 array (P, page_size, G, D). Attention never needs this."""
        return _decoded(self)


@takes_tensors()
def _decoded(pages: TurboQuantPages) -> Array:
    import jax.numpy as jnp

    return jnp.matmul(coordinates(pages), pages.basis, precision="highest")


def is_intact(pages: TurboQuantPages) -> bool:
    """Whether the fields still fit each other. A kernel would read past the end of one that does not."""
    codes, norms, basis, codebook = pages
    if [(each.ndim, each.dtype.name) for each in pages] != [(5, "uint8"), *((n, "float32") for n in (4, 2, 1))]:
        return False
    head_dim, parts = basis.shape[1], 1 + pages.unbiased
    shapes = (*norms.shape[:3], pages.bits, -(-head_dim // 8)), (*codes.shape[:3], parts), (parts * head_dim, head_dim)
    return (codes.shape, norms.shape, basis.shape) == shapes and len(codebook) == 2 ** (pages.bits - pages.unbiased)


def coordinates(pages: TurboQuantPages) -> Array:
    import jax.numpy as jnp

    planes = jnp.unpackbits(pages.codes, axis=-1, count=pages.shape[-1]).astype("int32")
    levels = jnp.zeros(pages.shape, "int32")
    for bit in range(pages.bits - pages.unbiased):
        levels |= planes[..., bit, :] << bit
    parts = [jnp.asarray(pages.codebook)[levels] * pages.norms[..., :1]]
    if pages.unbiased:
        parts.append(jnp.where(planes[..., -1, :], pages.norms[..., 1:], -pages.norms[..., 1:]))
    return jnp.concatenate(parts, -1)


def encode(pages: TurboQuantPages, vectors: Array) -> tuple[Array, Array]:
    """Return the codes and norms of float32 or float64 vectors."""
    import jax.numpy as jnp

    head_dim, multiply = vectors.shape[-1], functools.partial(jnp.matmul, precision="highest")
    rotation, sketch, codebook = pages.basis[:head_dim], pages.basis[head_dim:], pages.codebook
    # Squares of the components themselves could overflow or vanish.
    largest = abs(vectors).max(-1, keepdims=True)
    vectors = vectors / jnp.where(largest == 0, 1, largest)
    length = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    unit, norm = vectors / jnp.maximum(length, 1), largest * length
    levels = (multiply(unit, rotation.T)[..., None] > (codebook[1:] + codebook[:-1]) / 2).sum(-1)
    planes, norms = [levels >> bit & 1 for bit in range(pages.bits - pages.unbiased)], [norm]
    if pages.unbiased:
        residual = unit - multiply(codebook[levels], rotation)
        planes.append(multiply(residual, sketch.T) >= 0)
        norms.append(norm * jnp.linalg.norm(residual, axis=-1, keepdims=True) * (math.sqrt(math.pi / 2) / head_dim))
    return jnp.packbits(jnp.stack(planes, -2), axis=-1), jnp.concatenate(norms, -1).astype("float32")


def empty(shape: tuple[int, ...], bits: int, unbiased: bool, seed: int, library: Any, **place: Any) -> TurboQuantPages:
    """`library` is jax.numpy or torch, and `place` goes to its functions."""
    *slots, head_dim = shape
    # The stream is our own, so that data drawn with the same seed does not line up with the rotation.
    gaussian, sketch = np.random.default_rng([seed, *b"TurboQuant"]).standard_normal((2, head_dim, head_dim))
    rotation, triangle = np.linalg.qr(gaussian)
    rotation *= np.sign(np.diag(triangle))  # Without this, QR's rotations are not uniform.
    return TurboQuantPages(
        library.zeros((*slots, bits, -(-head_dim // 8)), dtype=library.uint8, **place),
        library.zeros((*slots, 1 + unbiased), dtype=library.float32, **place),
        library.asarray(np.float32(np.concatenate([rotation, sketch]) if unbiased else rotation), **place),
        library.asarray(np.float32(_codebook(head_dim, 2 ** (bits - unbiased))), **place),
    )


@functools.lru_cache(maxsize=32)
def _codebook(head_dim: int, count: int) -> NDArray[np.float64]:
    """Compute the Lloyd-Max quantizer's levels for one component of a uniform unit vector."""
    # The component is sin(angle), and the angle's density is cos(angle) ** (head_dim - 2).
    angles = np.linspace(-1, 1, 2**15 + 1) * min(math.pi / 2, 10 / math.sqrt(head_dim))
    middles = (angles[1:] + angles[:-1]) / 2
    density, grid = np.cos(middles) ** (head_dim - 2), np.sin(angles)
    # Many levels are best spread as the cube root of the component's density, so that is where they start.
    spread = np.cbrt(density * np.cos(middles) ** 2)
    mass, moment, spread = (np.append(0, each.cumsum()) for each in (density, density * np.sin(middles), spread))
    levels = np.interp((np.arange(count) + 0.5) / count * spread[-1], spread, grid)
    for _ in range(300):
        edges = np.concatenate([[-1], (levels[1:] + levels[:-1]) / 2, [1]])
        levels = np.diff(np.interp(edges, grid, moment)) / np.diff(np.interp(edges, grid, mass))
    return levels
