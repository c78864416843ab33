"""TurboQuant (Zandieh, Daliri, Hadian and Mirrokni, 2025): vectors in a few bits for each component.

A random rotation gives each component of a unit vector one known distribution, so one codebook serves all data.
The unbiased variant spends its last bit on the signs of a Gaussian sketch of what the codebook missed.

Either way a vector is `coordinates @ basis`. Attention moves its queries into that basis and its result out of it,
so no key or value is ever rotated back.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from kernfold._core.runtime.arrays import Array


class TurboQuantPages(NamedTuple):
    """Pages of keys or values, from `kf.turboquant_pages`. It is a pytree, and its fields' contents are private."""

    codes: Array  # uint8 (P, page_size, G, bits, D / 8): a plane for each bit, the sketch's signs last
    norms: Array  # float32 (P, page_size, G, 1), or 2 with that of the sketch
    basis: Array  # float32 (D, D): the rotation, and below it D more rows if there is a sketch
    codebook: Array  # float32, ascending

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the vectors: (P, page_size, G, D)."""
        return *self.norms.shape[:-1], self.basis.shape[-1]

    @property
    def bits(self) -> int:
        """The bits for each component."""
        return self.codes.shape[-2]

    @property
    def unbiased(self) -> bool:
        """As given to `turboquant_pages`."""
        return self.norms.shape[-1] == 2

    def decode(self) -> Array:
        """Every slot's vector in float32, for inspection."""
        import jax.numpy as jnp

        return jnp.matmul(coordinates(self), self.basis, precision="highest")


def is_intact(pages: TurboQuantPages) -> bool:
    """Whether the fields still fit each other. A kernel would read past the end of one that does not."""
    codes, norms, basis, codebook = pages
    if [(each.ndim, each.dtype.name) for each in pages] != [(5, "uint8"), *((n, "float32") for n in (4, 2, 1))]:
        return False
    width, parts = basis.shape[1], 1 + pages.unbiased
    shapes = (*norms.shape[:3], pages.bits, -(-width // 8)), (*codes.shape[:3], parts), (parts * width, width)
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
    """The codes and norms of float32 or float64 vectors."""
    import jax.numpy as jnp

    width, multiply = vectors.shape[-1], functools.partial(jnp.matmul, precision="highest")
    rotation, sketch, codebook = pages.basis[:width], pages.basis[width:], pages.codebook
    # Squares of the components themselves could overflow or vanish.
    largest = abs(vectors).max(-1, keepdims=True)
    vectors = vectors / jnp.where(largest == 0, 1, largest)
    length = jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    unit, norm = vectors / jnp.maximum(length, 1), largest * length
    levels = (multiply(unit, rotation.T)[..., None] > (codebook[1:] + codebook[:-1]) / 2).sum(-1)
    planes, norms = [levels >> bit & 1 for bit in range(pages.bits - pages.unbiased)], [norm]
    if pages.unbiased:
        missed = unit - multiply(codebook[levels], rotation)
        planes.append(multiply(missed, sketch.T) >= 0)
        norms.append(norm * jnp.linalg.norm(missed, axis=-1, keepdims=True) * (math.sqrt(math.pi / 2) / width))
    return jnp.packbits(jnp.stack(planes, -2), axis=-1), jnp.concatenate(norms, -1).astype("float32")


def empty(shape: tuple[int, ...], bits: int, unbiased: bool, seed: int) -> TurboQuantPages:
    import jax.numpy as jnp

    *slots, width = shape
    # A stream of its own: data that was drawn with the same seed must not line up with the rotation.
    gaussian, sketch = np.random.default_rng([seed, *b"TurboQuant"]).standard_normal((2, width, width))
    rotation, triangle = np.linalg.qr(gaussian)
    rotation *= np.sign(np.diag(triangle))  # Without this, QR's rotations are not uniform.
    return TurboQuantPages(
        jnp.zeros((*slots, bits, -(-width // 8)), "uint8"),
        jnp.zeros((*slots, 1 + unbiased), "float32"),
        jnp.array(np.concatenate([rotation, sketch]) if unbiased else rotation, "float32"),
        jnp.array(_codebook(width, 2 ** (bits - unbiased)), "float32"),
    )


@functools.lru_cache(maxsize=32)
def _codebook(width: int, count: int) -> Any:
    """Lloyd and Max's levels for one component of a uniform unit vector."""
    # The component is sin(angle), and the angle's density is cos(angle) ** (width - 2).
    angles = np.linspace(-1, 1, 2**15 + 1) * min(math.pi / 2, 10 / math.sqrt(width))
    middles = (angles[1:] + angles[:-1]) / 2
    density, grid = np.cos(middles) ** (width - 2), np.sin(angles)
    # Many levels are best spread as the cube root of the component's density, so that is where they start.
    spread = np.cbrt(density * np.cos(middles) ** 2)
    mass, moment, spread = (np.append(0, each.cumsum()) for each in (density, density * np.sin(middles), spread))
    levels = np.interp((np.arange(count) + 0.5) / count * spread[-1], spread, grid)
    for _ in range(300):
        edges = np.concatenate([[-1], (levels[1:] + levels[:-1]) / 2, [1]])
        levels = np.diff(np.interp(edges, grid, moment)) / np.diff(np.interp(edges, grid, mass))
    return levels
