"""Attention in which each query has its own keys. JAX is imported by the first call."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kernfold._attention.calls.dense import LAYOUTS, attention
from kernfold._attention.problems.sparse import INITIAL_BLOCKS, LOCAL_BLOCKS, BestBlocks, BestKeys, Pool, Selected
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import Options, call_options
from kernfold._core.torch.entry import takes_tensors

if TYPE_CHECKING:
    from jax import Array
    from jax.typing import ArrayLike

_INDEXED_LAYOUTS = {"q k v": "b.h.", "index_q": "b...", "index_k index_weights indices": "b.."}
# The heads of a group choose their blocks together, so unlike h, g never parts them.
_NATIVE_LAYOUTS = {"q k v compressed_kv window_kv": "b.g.", "g_cmp g_slc g_swa": "b.g"}


@operation
@takes_tensors({"q": 2, "k": 2, "v": 2, "blocks": 2}, casts="q k v", numbers="scale", layouts=LAYOUTS)
def selected_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    blocks: ArrayLike,
    *,
    block_size: int,
    causal: bool = True,
    scale: ArrayLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Block-sparse attention: each query reads the blocks of keys that it lists, and no others.

    q is (B, T, H, D), k (B, S, G, D) and v (B, S, G, Dv). The results, `causal` and `scale` are as in `attention`.
    `blocks` is (B, T, G, n): distinct blocks of `block_size` keys, in any order, with -1 for padding. The last block
    may be partial, and the last query lines up with the last key.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> q, k = jnp.ones((1, 1, 1, 4)), jnp.ones((1, 8, 1, 4))
    >>> v, blocks = jnp.arange(8.0).reshape(1, 8, 1, 1), jnp.array([0, 3]).reshape(1, 1, 1, 2)
    >>> round(kf.selected_attention(q, k, v, blocks, block_size=2).item(), 3)  # the mean of 0, 1, 6 and 7
    3.5
    """
    from kernfold._attention.calls import dense_arguments
    from kernfold._attention.calls import sparse_steps as steps
    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    options = call_options(backend, config)
    problem = Selected(arguments.size("block_size", block_size), arguments.flag("causal", causal))
    return_lse = arguments.flag("return_lse", return_lse)
    with usual_promotion():
        q, k, v = dense_arguments.operands(q, k, v)
        blocks = steps.checked_blocks(blocks, q, k, problem.block_size)
        out, lse = steps.attend(problem, options, q, k, v, blocks, steps.scale_of(scale, q))
    return (out, lse) if return_lse else out


@operation
@takes_tensors(
    {"q": 2, "k": 2, "v": 2, "index_q": 2, "index_k": 1},
    casts="q k v index_q index_k",
    numbers="scale",
    layouts=_INDEXED_LAYOUTS,
)
def indexed_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    index_q: ArrayLike,
    index_k: ArrayLike,
    index_weights: ArrayLike,
    *,
    top_k: int = 2048,
    causal: bool = True,
    scale: ArrayLike | None = None,
    return_lse: bool = False,
    return_indices: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """DeepSeek sparse attention: all of a query's heads attend to the `top_k` keys that a small indexer scores highest.

    Key j scores Σ index_weights[i, h] · relu(index_q[i, h] · index_k[j]) over the indexer's heads, for `index_q`
    (B, T, Hi, Di), `index_k` (B, S, Di) and `index_weights` (B, T, Hi). The choice has no gradient.

    The result is (B, T, H, Dv), then the lse if asked for, and then the keys (B, T, min(top_k, S)): best first, ties
    to the lowest index, and -1 where a query sees fewer.
    """
    import jax.numpy as jnp

    from kernfold._attention.calls import dense_arguments
    from kernfold._attention.calls import sparse_steps as steps
    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    options, causal = call_options(backend, config), arguments.flag("causal", causal)
    wanted = arguments.flag("return_lse", return_lse), arguments.flag("return_indices", return_indices)
    with usual_promotion():
        q, k, v = dense_arguments.operands(q, k, v)
        index_q = steps.floats("index_q", index_q, (*q.shape[:-2], "Hi", "Di"), "(B, T, Hi, Di)")
        index_k = steps.floats("index_k", index_k, (*k.shape[:-2], index_q.shape[-1]), "(B, S, Di)")
        index_weights = steps.floats("index_weights", index_weights, index_q.shape[:-1], "(B, T, Hi)")
        problem = BestKeys(min(arguments.size("top_k", top_k), k.shape[-3]), causal)
        indices, is_unsure = steps.choose_keys(
            problem, _for_choosing(options), index_q.astype(jnp.result_type(index_q, index_k)), index_k, index_weights
        )
        blocks = steps.lost_where(is_unsure, indices)[..., None, :]
        blocks = jnp.broadcast_to(blocks, (*q.shape[:-2], k.shape[-2], problem.kept))
        options = options._replace(config=tuple(entry for entry in options.config if entry[0] != "columns"))
        out, lse = steps.attend(Selected(1, causal), options, q, k, v, blocks, steps.scale_of(scale, q))
    extras = [each for each, is_wanted in zip((lse, indices), wanted, strict=True) if is_wanted]
    return (out, *extras) if extras else out


@operation
@takes_tensors(
    {"q": 2, "k": 2, "v": 2, "compressed_kv": 2},
    casts="q k v compressed_kv window_kv",
    numbers="scale",
    layouts=_NATIVE_LAYOUTS,
)
def native_sparse_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g_cmp: ArrayLike,
    g_slc: ArrayLike,
    g_swa: ArrayLike,
    *,
    block_size: int = 64,
    block_count: int = 16,
    window_size: int = 512,
    compress_size: int = 32,
    compress_stride: int = 16,
    compressed_kv: tuple[ArrayLike, ArrayLike] | None = None,
    window_kv: tuple[ArrayLike, ArrayLike] | None = None,
    scale: ArrayLike | None = None,
    return_blocks: bool = False,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Native sparse attention (Yuan et al., 2025): three causal branches, added with the gates (B, T, H).

    q, k, v, `scale` and the result are as in `attention`.

    - `g_cmp`: compressed keys, each of `compress_size` tokens, every `compress_stride`. They are the means of k and
      v, unless `compressed_kv` gives a pair (B, (S - compress_size) // compress_stride + 1, G, D).
    - `g_slc`: `block_count` blocks of k and v. They are the first, the last two that the query sees, and those on
      which its KV head spent most attention in the first branch.
    - `g_swa`: the last `window_size` keys, the query's own included, of k and v or of `window_kv`.

    `return_blocks` adds the chosen blocks, as `selected_attention` takes them. The defaults are the paper's.
    """
    import jax.numpy as jnp

    from kernfold._attention.calls import dense_arguments
    from kernfold._attention.calls import sparse_steps as steps
    from kernfold._core.jax import arguments
    from kernfold._core.jax.promotion import usual_promotion

    options, return_blocks = call_options(backend, config), arguments.flag("return_blocks", return_blocks)
    block_size, window_size = arguments.size("block_size", block_size), arguments.size("window_size", window_size)
    block_count = arguments.size("block_count", block_count, INITIAL_BLOCKS + LOCAL_BLOCKS)
    size, stride = arguments.size("compress_size", compress_size), arguments.size("compress_stride", compress_stride)
    if size % stride or block_size % stride:
        raise ValidationError(
            f"compress_stride is {stride}. Expected a divisor of compress_size, {size}, and block_size, {block_size}."
        )
    with usual_promotion():
        q, k, v = dense_arguments.operands(q, k, v)
        queries, keys = q.shape[-3], k.shape[-3]
        gates = [
            steps.floats(name, gate, q.shape[:-1], "(B, T, H)")
            for name, gate in (("g_cmp", g_cmp), ("g_slc", g_slc), ("g_swa", g_swa))
        ]
        count = max((keys - size) // stride + 1, 0)
        # Sizes beyond the keys all mean the same, and could pass 32 bits.
        size, stride = (size, stride) if count else (keys + 1, 1)
        block_size = min(block_size, (keys // stride + 1) * stride)
        if compressed_kv is None:
            pooling = _for_choosing(options)._replace(config=())
            pool = functools.partial(steps.pool, Pool(size, stride), pooling, axis=k.ndim - 3)
            compressed_kv = pool(k)[..., :count, :, :], pool(v)[..., :count, :, :]
        compressed_kv = _own_pair("compressed_kv", compressed_kv, k, v, count)
        window_kv = (k, v) if window_kv is None else _own_pair("window_kv", window_kv, k, v, keys)

        factor = steps.scale_of(scale, q)
        problem = BestBlocks(min(block_count, -(-keys // block_size)), block_size, size, stride, keys)
        blocks, is_unsure = steps.choose_blocks(problem, _for_choosing(options), q, compressed_kv[0], factor)
        dense = functools.partial(attention, q, scale=scale, backend=backend, config=config)
        branches = (
            dense(*compressed_kv, mask=lambda b, h, i, j: j * stride + (size - 1) <= i + (keys - queries)),
            steps.attend(Selected(block_size, True), options, q, k, v, steps.lost_where(is_unsure, blocks), factor)[0],
            dense(*window_kv, window=(window_size - 1, 0)),
        )
        gated = [(gate[..., None].astype(factor.dtype), branch) for gate, branch in zip(gates, branches, strict=True)]
        out = steps.for_each_token(lambda gated, _: functools.reduce(jnp.add, (x * y for x, y in gated)), gated, None)
        out = jnp.astype(out, q.dtype)
    return (out, blocks) if return_blocks else out


def _for_choosing(options: Options) -> Options:
    """`triton` has kernels for the attention alone, so `xla` chooses its keys."""
    return options._replace(backend="xla", config=()) if options.backend == "triton" else options


def _own_pair(name: str, pair: object, k: Array, v: Array, tokens: int) -> tuple[Array, Array]:
    """A branch's own keys and values, which are like k and v but for their number."""
    from kernfold._attention.calls.sparse_steps import floats

    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValidationError(f"{name} is a {type(pair).__name__}. Expected a pair of keys and values, or None.")
    keys, values = (
        floats(f"{name}[{at}]", pair[at], (*like.shape[:-3], tokens, *like.shape[-2:]), "(B, tokens, G, D)")
        for at, like in enumerate((k, v))
    )
    return keys, values


@operation
@takes_tensors({"x": 2}, keeps_lengths=False)
def mean_pool(
    x: ArrayLike,
    size: int,
    *,
    stride: int | None = None,
    axis: int = -3,
    backend: str | None = None,
    config: Mapping[str, int] | None = None,
) -> Array:
    """The means of `size` tokens of x (B, T, H, D), every `stride` (default: `size`), until all T are covered.

    The last window may be partial, and is then the mean of the tokens that it has. `axis` is that of the tokens.
    """
    from kernfold._attention.calls import sparse_steps as steps
    from kernfold._core.jax import arguments

    options, x, size = call_options(backend, config), arguments.array("x", x, "float"), arguments.size("size", size)
    stride = size if stride is None else arguments.size("stride", stride)
    if stride > size:
        raise ValidationError(f"stride is {stride}, which would skip tokens. Expected at most size, {size}.")
    if not isinstance(axis, int) or not -x.ndim <= axis < x.ndim:
        raise ValidationError(f"x has shape {x.shape}, and so no axis {axis!r}. Expected (B, T, H, D), or pass axis.")
    return steps.pool(Pool(size, stride), options, x, axis % x.ndim)
