"""PyTorch's `scaled_dot_product_attention` and `flex_attention`, on kernfold's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, noop_mask

from kernfold._attention.calls import dense
from kernfold._core.errors import UnsupportedError, ValidationError

__all__ = ["flex_attention", "scaled_dot_product_attention"]

# Its annotations name only JAX's arrays.
_attend: Callable[..., Any] = dense.attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, for (..., H, T, D) tensors that are not nested.

    `is_causal` lines up the first query with the first key. Dropout drops other pairs than PyTorch's would.
    """
    _require_tensors(query=query, key=key, value=value, **{} if attn_mask is None else {"attn_mask": attn_mask})
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = _tokens_first(query, key, value, enable_gqa)
    terms: dict[str, Any] = {"causal": True, "q_offset": 0} if is_causal else {}
    if attn_mask is not None:
        if hasattr(attn_mask, "variant"):
            # This is a CausalBias, which holds no values.
            terms = {"causal": True, "q_offset": 0 if attn_mask.variant.name == "UPPER_LEFT" else None}
        elif attn_mask.dtype == torch.bool or attn_mask.is_floating_point():
            terms["mask" if attn_mask.dtype == torch.bool else "bias"] = _with_rank(attn_mask, max(rank, 3))
        else:
            raise ValidationError(f"attn_mask has dtype {attn_mask.dtype}. Expected booleans, or floats to add.")
    if dropout_p not in (0, 1):
        terms["dropout"] = dropout_p
    out = _attend(q, k, v, scale=scale, **terms).transpose(-3, -2)
    out = out * 0 if dropout_p == 1 else out
    return out[0] if rank == 2 else out


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, and fused without `torch.compile`.

    Of a `block_mask` it reads the `mask_mod`, and finds the tiles to skip by itself. `kernel_options` has no effect.
    """
    _require_tensors(query=query, key=key, value=value)
    if not query.ndim == key.ndim == value.ndim == 4:
        raise ValidationError(f"Expected query, key and value (B, H, T, D); got {_shapes(query, key, value)}.")
    if return_aux is not None and return_lse:
        raise ValidationError("Pass return_lse or return_aux, but not both.")
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("flex_attention cannot return max_scores. Ask for lse, which is a bound on them.")
    q, k, v = _tokens_first(query, key, value, enable_gqa)
    mask = None if block_mask is None else _mask_of(block_mask, query.shape[2], key.shape[2])
    if not (return_lse or (return_aux is not None and return_aux.lse)):
        out = _attend(q, k, v, scale=scale, score=score_mod, mask=mask).transpose(1, 2)
        return out if return_aux is None else (out, AuxOutput())
    out, lse = _attend(q, k, v, scale=scale, score=score_mod, mask=mask, return_lse=True)
    out, lse = out.transpose(1, 2), lse.transpose(1, 2)
    return out, lse if return_lse else AuxOutput(lse=lse)


def _require_tensors(**given: object) -> None:
    for name, value in given.items():
        if not isinstance(value, Tensor):
            kind = f"{type(value).__module__}.{type(value).__name__}"
            raise ValidationError(f"{name} is a {kind}. Expected one of PyTorch's tensors, so convert it.")


def _mask_of(block_mask: BlockMask, queries: int, keys: int) -> Any:
    rows, columns = block_mask.BLOCK_SIZE
    # PyTorch's mask of one huge block fits any lengths.
    if rows < 2**30 and tuple(block_mask.seq_lengths) != (queries, keys):
        raise ValidationError(
            f"block_mask was made for the lengths {block_mask.seq_lengths}, but there are {queries} queries and "
            f"{keys} keys. Make one for these."
        )
    if block_mask.mask_mod is not noop_mask:
        return block_mask.mask_mod
    # `from_kv_blocks` may give blocks and no function.
    blocks = _with_rank(block_mask.to_dense().bool(), 4)
    items, heads = blocks.shape[:2]
    return lambda b, h, i, j: blocks[b if items > 1 else 0, h if heads > 1 else 0, i // rows, j // columns]


def _tokens_first(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return views (..., T, H, D), in which k and v have the same heads."""
    if query.is_nested or key.is_nested or value.is_nested:
        raise UnsupportedError("The tensors are nested. Pack them, and call kf.attention with segment_ids.")
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ValidationError(f"Expected query, key and value (..., H, T, D); got {_shapes(query, key, value)}.")
    q, k, v = _with_rank(query, 3), _with_rank(key, 3), _with_rank(value, 3)
    heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if not heads[0] == heads[1] == heads[2]:
        most = heads[0] if enable_gqa else max(heads)
        if not all([each and most % each == 0 if enable_gqa else each in (1, most) for each in heads]):
            advice = "Those of key and value must divide the query's" if enable_gqa else "Pass enable_gqa=True"
            raise ValidationError(f"query, key and value have {heads[0]}, {heads[1]} and {heads[2]} heads. {advice}.")
        shared = heads[1] if heads[1] == heads[2] else math.lcm(heads[1], heads[2])
        q, k, v = _with_heads(q, most), _with_heads(k, shared), _with_heads(v, shared)
    return q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim >= rank else x[(None,) * (rank - x.ndim)]


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(each.shape)) for each in tensors)
