"""`paged_attention`, `append_pages` and `turboquant_pages`. JAX is imported by their first call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from kernfold._attention.backends import turboquant
from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.dense import Shape
from kernfold._attention.problems.paged import Paged
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import call_options
from kernfold._core.sizes import Sizes
from kernfold._core.torch.entry import takes_tensors

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

_LENGTHS = {"q": 2, "k": 2, "v": 2, "page_table": 0, "q_starts": 0}
_WEIGHTS = "k_pages v_pages sinks k_scale v_scale"
_LAYOUTS = {
    "q k v": ".h.",
    "k_pages v_pages": "..h.",
    "sinks k_scale v_scale": "h",
    "page_table kv_lengths q_starts window": "*",
}


@operation
@takes_tensors(_LENGTHS, _WEIGHTS, "q", "scale softcap window k_scale v_scale", layouts=_LAYOUTS)
def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike | TurboQuantPages,
    v_pages: ArrayLike | TurboQuantPages | None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    q_starts: ArrayLike | None = None,
    causal: bool = True,
    window: tuple[int | None, int | None] | None = None,
    scale: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    score: Callable[..., Array] | None = None,
    mask: Callable[..., Array] | None = None,
    sinks: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    v_dim: int | None = None,
    interleaved: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Decode and prefill over a paged KV cache, which already holds the new tokens' keys. Forward only.

    q is (tokens, H, D), the pages (P, page_size, G, D), `page_table` (B, max_pages) and `kv_lengths` (B,). Sequence b
    has the tokens from `q_starts[b]` to `q_starts[b + 1]`, or else one, and they are its last. The result is
    (tokens, H, Dv), and with `return_lse` also the logsumexp (tokens, H).

    `score` and `mask` get the sequence as b, and positions within it as i and j. They, `causal`, `window`, `scale`,
    `softcap` and `sinks` mean what they do in `attention`.

    `k_scale` and `v_scale`, numbers or (G,), multiply what the pages hold. With `v_pages=None`, the values are the
    first `v_dim` components of the keys, or with `interleaved` the pages are (P, page_size, 2G, D): K0, V0, K1, V1.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> pages, new = jnp.zeros((4, 16, 1, 8)), jnp.ones((1, 1, 8))  # 4 pages of 16 tokens, with 1 KV head
    >>> table, lengths = jnp.array([[2, 0]]), jnp.array([20])  # one sequence, whose 20th token is new
    >>> k_pages, v_pages = kf.append_pages(pages, pages, new, 20 * new, table, lengths)
    >>> out = kf.paged_attention(jnp.zeros((1, 2, 8)), k_pages, v_pages, table, lengths)
    >>> out.shape, round(float(out[0, 0, 0]), 3)
    ((1, 2, 8), 1.0)
    """
    import jax
    import jax.numpy as jnp

    from kernfold._attention.backends.storage import Operands, nan_where_lost
    from kernfold._attention.calls import paged_arguments
    from kernfold._attention.calls.terms import Terms
    from kernfold._attention.dispatch import paged
    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    options = call_options(backend, config)
    causal, return_lse = arguments.flag("causal", causal), arguments.flag("return_lse", return_lse)
    if mask is not None and not callable(mask):
        raise ValidationError("mask must be a function mask(b, h, i, j). To use an array, index it in that function.")
    with usual_promotion():
        q = paged_arguments.tokens("q", q, "(tokens, H, D)")
        cache, layout = paged_arguments.cache(k_pages, v_pages, k_scale, v_scale, interleaved)
        key_heads = paged_arguments.key_heads(cache.k_pages, layout)
        if q.shape[2] != cache.k_pages.shape[3] or q.shape[1] % key_heads:
            raise ValidationError(
                f"q has shape {q.shape}, but the cache has {key_heads} KV heads of dimension {cache.k_pages.shape[3]}. "
                "Expected q (tokens, H, D) and k_pages (P, page_size, G, D), where G divides H."
            )
        value_width = paged_arguments.value_width(cache, layout, v_dim)
        batch = paged_arguments.Batch(cache, q.shape[0], page_table, kv_lengths, q_starts)
        left, right = paged_arguments.reach(causal, window)
        sequences = batch.to_read((left, right))

        # A sequence is a batch item. Rows and columns are both positions in it, so nothing depends on any length.
        shape = Shape((max(batch.count, 1),), 1, 1, q.shape[1], key_heads, q.shape[2], value_width, q.dtype.name, ())
        terms = Terms(shape, is_paged=True)
        logit = terms.logit(scale, softcap, None, score, deterministic=False)
        pairs = terms.problem(logit, terms.keep(causal, window, mask, None), terms.weight(0.0, None), sinks)
        problem = Paged(pairs, shape, layout, q_starts is None, mask is None)
        attend = jax.custom_jvp(lambda *arrays: paged.attend(options, problem, *arrays))
        attend.defjvp(_no_derivative)
        if 0 in (q.size, batch.count, batch.capacity, cache.k_pages.shape[0]):
            out = jnp.zeros((*q.shape[:2], value_width), q.dtype)
            lse = jnp.full(q.shape[:2], -jnp.inf if sinks is None else jnp.asarray(sinks), shape.accumulator)
            if batch.count:
                out, lse = nan_where_lost(sequences, out, lse)
        else:
            operands = Operands(q, cache, sequences, jnp.array([left, right], "int32"), terms.tables)
            out, lse = attend(operands, batch.unmarked)
        return (out, lse) if return_lse else out


def _no_derivative(*_: object) -> NoReturn:
    raise UnsupportedError(
        "paged_attention is forward only. Train with kf.attention, or put lax.stop_gradient round the arguments."
    )


@operation
@takes_tensors(
    _LENGTHS,
    _WEIGHTS,
    numbers="k_scale v_scale",
    writes=lambda given: ("k_pages", "v_pages"),
    layouts={"k_pages": "..h."} | _LAYOUTS,
)
def append_pages(
    k_pages: ArrayLike | TurboQuantPages,
    v_pages: ArrayLike | TurboQuantPages | None,
    k: ArrayLike,
    v: ArrayLike | None,
    page_table: ArrayLike,
    kv_lengths: ArrayLike,
    *,
    q_starts: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    interleaved: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> tuple[Any, Any]:
    """Write k and v, each (tokens, G, D), to the ends of their sequences in the KV cache. Gives (k_pages, v_pages).

    The other arguments are those of `paged_attention`, so `kv_lengths` counts the new tokens too. Vectors are divided
    by their scale, which int8 pages need. With a scale, pages of 8 bits saturate. A latent cache has None for both
    v_pages and v. Tensors are written in place, and so are donated pages under `jit`.
    """
    import jax

    from kernfold._attention.backends.storage import BothPages, holds_codes
    from kernfold._attention.calls import paged_arguments
    from kernfold._attention.dispatch.ops import OPS
    from kernfold._core.dispatch.routines import run
    from kernfold._core.jax.auto_axes import split_like, with_auto_axes
    from kernfold._core.jax.promotion import usual_promotion

    options = call_options(backend, config)
    with usual_promotion():
        cache, layout = paged_arguments.cache(k_pages, v_pages, k_scale, v_scale, interleaved)
        if (v is None) != (layout == "latent"):
            raise ValidationError(
                "v is None, but only a latent cache, with v_pages=None, takes no values."
                if v is None
                else "v has no pages. Pass v_pages or interleaved=True, or v=None for a latent cache."
            )
        k = paged_arguments.tokens("k", k, "(tokens, G, D)")
        v = None if v is None else paged_arguments.tokens("v", v, "(tokens, G, Dv)")
        heads = paged_arguments.key_heads(cache.k_pages, layout)
        for name, new, pages in (("k", k, cache.k_pages), ("v", v, cache.v_pages)):
            expected = k.shape[0], heads, (cache.k_pages if pages is None else pages).shape[3]
            if new is not None and new.shape != expected:
                raise ValidationError(f"{name} has shape {new.shape}. Expected (tokens, G, D) = {expected}.")
        batch = paged_arguments.Batch(cache, k.shape[0], page_table, kv_lengths, q_starts)
        sequences = batch.to_write()
        if 0 in (k.shape[0], batch.count, batch.capacity, cache.k_pages.shape[0]):
            return cache.k_pages, cache.v_pages

        as_codes = jax.custom_jvp(lambda new, _scale: new)
        as_codes.defjvp(_no_derivative_of_codes)

        def checked(name: str, new: Array, pages: Array | TurboQuantPages, scale: Array | None) -> Array:
            if scale is None:
                batch.require_range(name, new, pages)
            return as_codes(new, scale) if holds_codes(pages) else new

        k = checked("k", k, cache.k_pages, cache.k_scale)
        v = None if v is None else checked("v", v, cache.value_pages, cache.v_scale)

        def append(*arrays: object) -> BothPages:
            return run(OPS["append_pages"], options, layout, Sizes((heads,), k.shape[0], 1), arrays)

        return with_auto_axes(append, (cache, sequences, k, v), jax.tree.map(split_like, cache[:2]))


def _no_derivative_of_codes(*_: object) -> NoReturn:
    raise UnsupportedError(
        "append_pages has no derivative through int8 or TurboQuant pages. "
        "Use pages of a float dtype, or put lax.stop_gradient round k, v and the scales."
    )


def turboquant_pages(
    shape: Sequence[int], *, bits: int = 4, unbiased: bool = False, seed: int = 0, device: Any = None
) -> TurboQuantPages:
    """Empty pages for vectors (P, page_size, G, D), which keep `bits` for each component and each vector's norm.

    They stand in for k_pages or v_pages. By default the squared error is least. With `unbiased`, one of the bits
    makes products with a vector right on average, over the rotations that `seed` chooses from. With one of PyTorch's
    devices as `device`, the pages hold tensors.
    """
    from kernfold._core.jax import arguments

    if not isinstance(shape, tuple | list) or len(shape) != 4:
        raise ValidationError(f"shape is {shape!r}. Expected (P, page_size, G, D).")
    names = "P", "page_size", "G", "D"
    shape = tuple(map(arguments.size, names, shape, (0, 1, 1, 2)))
    if (bits := arguments.size("bits", bits)) > 8:
        raise ValidationError(f"bits is {bits}. Expected 1 to 8.")
    kind = shape, bits, arguments.flag("unbiased", unbiased), arguments.size("seed", seed, 0)
    if device is None:
        import jax.numpy as jnp

        return turboquant.empty(*kind, jnp)
    import torch

    from kernfold._core.torch.context import device_named

    return turboquant.empty(*kind, torch, device=device_named(device))
